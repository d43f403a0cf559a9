"""What a report concludes: which model is best, and which rely on a cue."""

import math

from ..messages import some
from .charts import Report
from .markdown import escape
from .results import Comparison, Lead, Results

CUES = {"border": "the border", "colours": "the overall colours", "masks": "what is masked out"}
SLIGHTLY_MORE = 5  # points. See `relies_more_than_a_rival`.


def no_better_than_guessing(score: float, result: Comparison) -> bool:
    """Whether an accuracy is within the 95% interval of random guesses on as many images."""
    chance = result["chance"]
    standard_error = math.sqrt(chance * (100 - chance) / result["independent"])
    return score <= chance + 1.96 * standard_error


def relies_more_than_a_rival(name: str, results: Results) -> bool:
    """Whether a swap of some cue surely hurts this model, and hurts it more than another.

    If the model is not said to rely on that cue, it must lose over SLIGHTLY_MORE points more.
    """
    for result in results.get("reliance", {}).values():
        row = result["models"][name]
        least_drop = min(other["mean"]["drop"] for other in result["models"].values())
        excess = row["mean"]["drop"] - least_drop
        allowed = 0 if row["relies"] else SLIGHTLY_MORE
        if row["interval"][0] > 0 and excess > allowed:
            return True
    return False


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
    if has_a_shifted_set or is_unchecked_split:
        return "Images like the training images share their shortcuts, and reward cheating."
    return None


def lead_line(name: str, lead: Lead) -> str:
    low, high = lead["interval"]
    side = "below" if lead["difference"] < 0 else "above"
    gap = f"{abs(lead['difference']):.1f} points {side} {escape(lead['baseline'])}"
    luck = "could be chance" if low <= 0 <= high else "is more than chance"
    return f"- **{escape(name)}** is {gap}, which {luck} (95% interval {low:+.1f} to {high:+.1f})."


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
    sentences.append(f"Guessing would score {result['chance']:.1f}%.")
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
    lines = [lead_line(name, leads[name]) for name in report.drawn if name in leads]
    if lines:
        text += "\n\n" + "\n".join(lines)
    return text


def reliance_headlines(report: Report) -> list[str]:
    """For each model that relies on any cue, the cue that costs it most."""
    by_cue = report.results["reliance"]
    paragraphs = []
    for name in report.drawn:
        drops = {}
        for cue, result in by_cue.items():
            if result["models"][name]["relies"]:
                drops[cue] = result["models"][name]["mean"]["drop"]
        if not drops:
            continue
        worst = max(drops, key=lambda cue: drops[cue])
        scores = by_cue[worst]["models"][name]["mean"]
        paragraphs.append(
            f"**{escape(name)} relies on {CUES[worst]}.** It scores {scores['own']:.0f}% when an "
            f"image takes {CUES[worst]} of another from its class, but {scores['other']:.0f}% when "
            "it is from another class."
        )

    if not paragraphs:
        tried = " or ".join(CUES[cue] for cue in by_cue)
        return [f"No model leans heavily on {tried}. Other shortcuts would not show here."]
    caveat = "A cue can be a true one, as colour is for fruit. If it is not, expect less in use."
    return [*paragraphs, caveat]


def headlines(report: Report) -> list[str]:
    """A shifted set comes first, since it shows what the other tests can only hint at."""
    results = report.results
    paragraphs = []
    for shift, shifted in results.get("ood", {}).items():
        scores = {name: shifted["models"][name]["mean"]["unmasked"] for name in report.rows}
        paragraphs.append(verdict(report, shifted, scores, f"shifted images ({escape(shift)})"))
    if "accuracy" in results:
        result = results["accuracy"]
        scores = {name: result["models"][name]["mean"]["accuracy"] for name in report.rows}
        where = "holdout images" if results["config"]["holdout"] else "test images"
        if result["maybe_trained_on"]:
            where = "images that may have been trained on"
        paragraphs.append(verdict(report, result, scores, where))
    if "reliance" in results:
        paragraphs += reliance_headlines(report)
    return paragraphs
