"""What a report concludes: which model is best, which classes fail, and who relies on a cue."""

import math
from typing import NamedTuple

from .. import some
from ..shortcuts.cues import SUFFICING, get_so_far
from . import Json, Study, evaluate
from .reliance import CUES

escape = evaluate.escape
COLLAPSE = 25  # points by which a class falls short of the model's accuracy, or of the baseline's
FEWEST_ERRORS = 2  # in a class, for it to have collapsed
COLLAPSES_NAMED = 4


def no_better_than_guessing(score: float, result: Json) -> bool:
    """Whether an accuracy is within the 95% interval of guessing, on as many images."""
    chance = result["chance"]
    standard_error = math.sqrt(chance * (100 - chance) / result["independent"])
    return score <= chance + 1.96 * standard_error


def cues_suffice(results: Json) -> bool:
    if "cues_alone" not in results:
        return False
    cues = results["cues_alone"]
    return get_so_far(cues["balanced"], cues["classes"], SUFFICING)


def cannot_tell(results: Json) -> list[str]:
    if not cues_suffice(results):
        return []
    cues = results["cues_alone"]
    text = (
        "**These test images cannot tell a cheat from an honest model.** The border, colours and "
        f"texture alone get {cues['right']:,} of {cues['images']:,} right."
    )
    if not results["config"]["ood"]:
        text += (
            " Ten labelled images of each class from the field, where the model will be used, "
            "would tell: give them as `--ood`."
        )
    return [text]


def relies_more_than_a_rival(name: str, results: Json) -> bool:
    swaps = [
        each for each in results.get("reliance", {}).values() if not each["may_hide_the_object"]
    ]
    return any(swap["models"][name]["relies_more_than"] for swap in swaps)


def doubt(results: Json, result: Json, best: list[str], top: float) -> str | None:
    """Any reason not to call the models with the `top` score on a set the best."""
    if no_better_than_guessing(top, result):
        return "That is no better than guessing, as far as these images show."
    if result["maybe_trained_on"]:
        text = "**That is not a test score**, since the set has no test split."
        if results["config"]["ood"]:
            return text
        return f"{text} If these images are new to the models, give them as --ood."
    if len(best) == len(results["runs"]):
        return None
    if not result["shifted"]:
        if any(relies_more_than_a_rival(name, results) for name in best):
            return "But it relies more than a rival does on a cue that these images share."
        is_unchecked_split = result["random_split"] and "reliance" not in results
        if "ood" in results or is_unchecked_split or cues_suffice(results):
            return "Images like the training images share their shortcuts, and reward cheating."
    level = [name for name in result["level_with_the_top"] if name not in best]
    if level:
        return f"Its lead over {escape(some(level))} could be chance, so no model is called best."
    return None


def lead_line(name: str, lead: Json, results: Json) -> str:
    low, high = lead["interval"]
    side = "below" if lead["difference"] < 0 else "above"
    gap = f"{abs(lead['difference']):.1f} points {side} {escape(lead['baseline'])}"
    luck = "could be chance" if low <= 0 <= high else "is more than chance"
    line = f"- **{escape(name)}** is {gap}, which {luck} (95% interval {low:+.1f} to {high:+.1f})."
    runs = results["runs"][name] + results["runs"][lead["baseline"]]
    if len({run["script"] for run in runs}) > 1:
        line += " Different scripts trained them, so they differ in more than the method."
    return line


def verdict(results: Json, result: Json, scores: dict[str, float], where: str) -> str:
    """Which model is best on a set, if it can say, and whether each lead is more than chance."""
    top = max(scores.values())
    best = [name for name, score in scores.items() if score == top]
    objection = doubt(results, result, best, top)
    if objection or len(scores) == 1:
        standing = "scores"
    elif len(best) > 1:
        standing = "tie for best, with"
    else:
        standing = "is best, with"

    sentences = [
        f"On {result['images']:,} {where}, **{escape(some(best))}** {standing} {top:.1f}%."
    ]
    if objection:
        sentences.append(objection)
    guessing = "Guessing the commonest class" if result["classes"] > 1 else "Guessing"
    sentences.append(f"{guessing} would score {result['chance']:.1f}%.")
    if result["copies"]:
        count = f"{result['copies']:,}"
        sentences.append(f"Left out: {count} training images, or their copies or subjects.")
    if result["independent"] < 0.9 * result["images"]:
        count = f"{result['independent']:.0f}"
        sentences.append(
            f"They come in clips, subjects or versions, so intervals count them as {count}."
        )
    unknown = escape(some(result["unknown_classes"]))
    if unknown:
        sentences.append(f"Left out, as not all models know them: {unknown}.")
    text = " ".join(sentences)

    lines = [lead_line(name, lead, results) for name, lead in result["against"].items()]
    if lines:
        text += "\n\n" + "\n".join(lines)
    return text


class Collapse(NamedTuple):
    accuracy: float
    sentence: str


def worst_collapse(name: str, result: Json, overall: float) -> Collapse | None:
    """A model's worst class, of those far below its `overall` accuracy or below its baseline."""
    by_class = result["models"][name]["mean"]["per_class"]
    baseline = result["against"][name]["baseline"] if name in result["against"] else name
    before = result["models"][baseline]["mean"]["per_class"]
    found = []
    for label, count in result["counts"]["per_class"].items():
        accuracy = by_class[label]
        if accuracy is None or round(count * (1 - accuracy / 100)) < FEWEST_ERRORS:
            continue
        opening = f"**{escape(name)} gets {accuracy:.0f}% of the class {escape(label)} right**"
        opening += f" ({count:,} images)"
        theirs = before[label] or 0
        if accuracy <= theirs - COLLAPSE:
            sentence = f"{opening}, where {escape(baseline)} gets {theirs:.0f}%."
            found.append(Collapse(accuracy, sentence))
        elif accuracy <= overall - COLLAPSE:
            found.append(Collapse(accuracy, f"{opening}."))
    return min(found, default=None)


def collapses(result: Json, scores: dict[str, float]) -> list[str]:
    """A paragraph on the classes that some model fails, the worst first."""
    worst = [worst_collapse(name, result, overall) for name, overall in scores.items()]
    sentences = [each.sentence for each in sorted(each for each in worst if each)]
    if len(sentences) > COLLAPSES_NAMED:
        more = len(sentences) - COLLAPSES_NAMED
        sentences[COLLAPSES_NAMED:] = [f"A class collapses in {more} more of the models."]
    return [" ".join(sentences)] if sentences else []


def reliance_line(name: str, cue: str, result: Json) -> str:
    """On a model that relies on this cue, and on how the others compare."""
    row = result["models"][name]
    scores = (
        f"It scores {row['mean']['own']:.0f}% when an image takes {CUES[cue]} of another from its "
        f"class, but {row['mean']['other']:.0f}% when it is from another class."
    )
    if result["may_hide_the_object"]:
        return (
            f"{escape(name)} uses what the masks hide. {scores} That is no fault if they hide some "
            "of the object, as these may."
        )
    text = f"**{escape(name)} relies on {CUES[cue]}.** {scores}"
    unnamed = [other for other, theirs in result["models"].items() if not theirs["relies"]]
    no_better = [other for other in unnamed if other not in row["relies_more_than"]]
    if row["relies_more_than"]:
        text += f" That costs it more than it costs {escape(some(row['relies_more_than']))}."
    if no_better:
        text += f" These images do not show that it costs {escape(some(no_better))} any less."
    return text


def reliance_headlines(results: Json) -> list[str]:
    """For each model that relies on any cue, the cue that costs it most."""
    by_cue = results["reliance"]
    paragraphs = []
    for name in results["runs"]:
        costs = []  # a cue that is surely no part of the object comes before any other
        for cue, result in by_cue.items():
            row = result["models"][name]
            if row["relies"]:
                costs.append((not result["may_hide_the_object"], row["mean"]["drop"], cue))
        if costs:
            _, _, worst = max(costs, key=lambda cost: cost[:2])
            paragraphs.append(reliance_line(name, worst, by_cue[worst]))

    if not paragraphs:
        tried = " or ".join(CUES[cue] for cue in by_cue)
        return [
            f"Swapping {tried} showed no heavy reliance. That clears no model, since a shortcut "
            "may survive the swap, or be of another kind."
        ]
    caveat = "A cue can be a true one, as colour is for fruit. If it is not, expect less in use."
    return [*paragraphs, caveat]


def verdicts(study: Study) -> list[str]:
    """A shifted set comes first, since it shows what the other tests can only hint at."""
    results = study.results
    paragraphs = []
    for name, result in results.get("ood", {}).items():
        if "against" in result:  # it is absent after an interruption
            scores = {row: result["models"][row]["mean"]["unmasked"] for row in study.rows}
            kind = "shifted images" if result["shifted"] else "held-out images of a training set"
            paragraphs.append(verdict(results, result, scores, f"{kind} ({escape(name)})"))
            paragraphs += collapses(result, scores)
    paragraphs += cannot_tell(results)
    if "against" in results.get("accuracy", {}):
        result = results["accuracy"]
        scores = {row: result["models"][row]["mean"]["accuracy"] for row in study.rows}
        where = "holdout images" if study.args.holdout else "test images"
        if result["maybe_trained_on"]:
            where = "images that may have been trained on"
        paragraphs.append(verdict(results, result, scores, where))
        paragraphs += collapses(result, scores)
    if "reliance" in results:
        paragraphs += reliance_headlines(results)
    return paragraphs
