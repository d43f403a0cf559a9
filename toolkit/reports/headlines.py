"""What a report concludes: which model is best, which classes fail, and who relies on a cue."""

import math
from typing import NamedTuple

from .. import some
from .charts import Report
from .markdown import escape
from .results import AccuracyResult, Comparison, Lead, RelianceResult, Results, ShiftResult

CUES = {"border": "the border", "colours": "the overall colours", "masks": "what is masked out"}
NEARLY_ALL = 0.75  # of the way from guessing to certainty, for the cues alone
COLLAPSE = 25  # points by which a class falls short of the model's accuracy, or of the baseline's
FEWEST_ERRORS = 2  # in a class, for it to have collapsed
COLLAPSES_NAMED = 4


def no_better_than_guessing(score: float, result: Comparison) -> bool:
    """Whether an accuracy is within the 95% interval of guessing, on as many images."""
    chance = result["chance"]
    standard_error = math.sqrt(chance * (100 - chance) / result["independent"])
    return score <= chance + 1.96 * standard_error


def cues_suffice(results: Results) -> bool:
    if "cues_alone" not in results:
        return False
    guessing = 100 / results["cues_alone"]["classes"]
    return results["cues_alone"]["balanced"] >= guessing + NEARLY_ALL * (100 - guessing)


def cannot_tell(results: Results) -> list[str]:
    if not cues_suffice(results):
        return []
    cues = results["cues_alone"]
    return [
        "**These test images cannot tell a cheat from an honest model.** The border, colours and "
        f"texture alone get {cues['right']:,} of {cues['images']:,} right. Ten labelled images of "
        "each class from the field, where the model will be used, would tell: give them as `--ood`."
    ]


def relies_more_than_a_rival(name: str, results: Results) -> bool:
    swaps = [
        each for each in results.get("reliance", {}).values() if not each["may_hide_the_object"]
    ]
    return any(swap["models"][name]["relies_more_than"] for swap in swaps)


def doubt(report: Report, result: Comparison, best: list[str], top: float) -> str | None:
    """Any reason not to call the models with the `top` score on a set the best."""
    results = report.results
    if no_better_than_guessing(top, result):
        return "That is no better than guessing, as far as these images show."
    if result["maybe_trained_on"]:
        return (
            "**That is not a test score**, since the set has no test split. If these images are "
            "new to the models, give them as --ood; if not, give some that are."
        )
    if result["shifted"] or len(best) == len(report.rows):
        return None
    if any(relies_more_than_a_rival(name, results) for name in best):
        return "But it relies more than a rival does on a cue that these images share."
    has_a_shifted_set = "ood" in results
    is_unchecked_split = result["random_split"] and "reliance" not in results
    if has_a_shifted_set or is_unchecked_split or cues_suffice(results):
        return "Images like the training images share their shortcuts, and reward cheating."
    return None


def lead_line(name: str, lead: Lead, results: Results) -> str:
    low, high = lead["interval"]
    side = "below" if lead["difference"] < 0 else "above"
    gap = f"{abs(lead['difference']):.1f} points {side} {escape(lead['baseline'])}"
    luck = "could be chance" if low <= 0 <= high else "is more than chance"
    line = f"- **{escape(name)}** is {gap}, which {luck} (95% interval {low:+.1f} to {high:+.1f})."
    runs = results["runs"][name] + results["runs"][lead["baseline"]]
    if len({run["script"] for run in runs}) > 1:
        line += " Different scripts trained them, so they differ in more than the method."
    return line


def verdict(report: Report, result: Comparison, scores: dict[str, float], where: str) -> str:
    """Which model is best on a set, if it can say, and whether each lead is more than chance."""
    top = max(scores.values())
    best = [name for name, score in scores.items() if score == top]
    objection = doubt(report, result, best, top)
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
        sentences.append(f"They come in clips or subjects, so intervals count them as {count}.")
    unknown = escape(some(result["unknown_classes"]))
    if unknown:
        sentences.append(f"Left out, as not all models know them: {unknown}.")
    text = " ".join(sentences)

    leads = result["against"]
    lines = [lead_line(name, leads[name], report.results) for name in report.rows if name in leads]
    if lines:
        text += "\n\n" + "\n".join(lines)
    return text


class Collapse(NamedTuple):
    accuracy: float
    sentence: str


def worst_collapse(
    name: str, result: AccuracyResult | ShiftResult, overall: float
) -> Collapse | None:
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


def collapses(result: AccuracyResult | ShiftResult, scores: dict[str, float]) -> list[str]:
    """A paragraph on the classes that some model fails, the worst first."""
    worst = [worst_collapse(name, result, overall) for name, overall in scores.items()]
    sentences = [each.sentence for each in sorted(each for each in worst if each)]
    if len(sentences) > COLLAPSES_NAMED:
        more = len(sentences) - COLLAPSES_NAMED
        sentences[COLLAPSES_NAMED:] = [f"A class collapses in {more} more of the models."]
    return [" ".join(sentences)] if sentences else []


def reliance_line(name: str, cue: str, result: RelianceResult) -> str:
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


def reliance_headlines(report: Report) -> list[str]:
    """For each model that relies on any cue, the cue that costs it most."""
    by_cue = report.results["reliance"]
    paragraphs = []
    for name in report.rows:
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


def headlines(report: Report) -> list[str]:
    """A shifted set comes first, since it shows what the other tests can only hint at."""
    results = report.results
    paragraphs = []
    for shift, shifted in results.get("ood", {}).items():
        scores = {name: shifted["models"][name]["mean"]["unmasked"] for name in report.rows}
        paragraphs.append(verdict(report, shifted, scores, f"shifted images ({escape(shift)})"))
        paragraphs += collapses(shifted, scores)
    paragraphs += cannot_tell(results)
    if "accuracy" in results:
        result = results["accuracy"]
        scores = {name: result["models"][name]["mean"]["accuracy"] for name in report.rows}
        where = "holdout images" if results["config"]["holdout"] else "test images"
        if result["maybe_trained_on"]:
            where = "images that may have been trained on"
        paragraphs.append(verdict(report, result, scores, where))
        paragraphs += collapses(result, scores)
    if "reliance" in results:
        paragraphs += reliance_headlines(report)
    return paragraphs
