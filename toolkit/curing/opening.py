"""The opening of cure.py's report: the verdict, its figures, and the next step."""

import argparse
import math

from .. import some
from ..reports import evaluate
from ..shortcuts import shell
from ..shortcuts.commands import data_flags
from ..shortcuts.objects import VIT
from .check import SMALL_GAIN, Check, Gain, Score
from .results import Results, Scores, Trial

escape = evaluate.escape
POOR = 80  # percent. Below this, a model needs more than a verdict.
WIDE = 10  # points either way. A wider interval is too wide to act on.
NO_FIELD = (
    "**The next step is to label ten images of each class** from where the model will be used, "
    "and to give their folder as `--field`. Take each class in the places, and with the cameras, "
    "that the other classes have."
)

# From the records of benchmarks/photographs/cures.py. A test keeps them the same.
LARGER = "timm/vit_base_patch14_reg4_dinov2.lvd142m"
LARGER_GAIN = 2  # points, on the sets where the usual network is poor
LARGER_TIME = 3  # times as long for each image


def with_interval(score: Score) -> str:
    low, high = score["interval"]
    return f"{score['accuracy']:.0f}% (95% interval {low:.0f} to {high:.0f})"


def unchecked_verdict(trial: Trial) -> str:
    if trial.chosen is trial.baseline:
        outcome = "Nor does anything suggest a cure, so the chosen model is the baseline."
    else:
        outcome = f"The chosen model has the cure *{trial.chosen.name}*, which may or may not help."
    return f"**Unproven.** No image here can tell a cure from a cheat. {outcome}"


def why_unproven(check: Check) -> str:
    if check.lone:
        lone = escape(some(check.lone))
        return f"There is only one picture, clip or subject of {lone}: label several of each."
    if check.cues_suffice:
        return (
            "These images cannot tell a cheat from an honest model, since the border, colours and "
            f"texture alone get {check.cues_alone:.0f}% of them right. If the field has each class "
            "in other settings too, label some of those."
        )
    if check.absent:
        return (
            f"The field has no image of {escape(some(check.absent))}, which the cure may take for "
            "the classes that it has met there. Unless they never occur, label some."
        )
    return "The gain could be chance."


def checked_verdict(trial: Trial, check: Check) -> str:
    has_rival = "model" in trial.hits
    other = "your model" if has_rival else "the baseline"
    if trial.verdict == "better":
        return f"**Better** than {other}. Use the chosen model."
    if trial.verdict == "no better":
        return f"**No better** than {other}, so keep that."
    return f"**Unproven.** {why_unproven(check)}"


def figures(results: Results, trial: Trial, scores: Scores, gain: Gain) -> str:
    """The accuracies on the check, the gain, and the worst class."""
    count = scores["baseline"]["images"]
    where = f"On {count:,} field images"
    if results["checked_on"] == "groups":
        where = f"On {count:,} training images, with each pair of a class and a group alike"
    low, high = gain["interval"]
    sentences = [
        f"{where}, the cure (*{trial.cure.name}*) scores {with_interval(scores['cure'])} by "
        f"cross-validation, and the baseline {scores['baseline']['accuracy']:.0f}%."
    ]
    whose = "The cure's gain"
    if "model" in scores:
        sentences.append(f"Your model scores {with_interval(scores['model'])}.")
        ours = "baseline" if trial.chosen is trial.baseline else "cure"
        whose = f"We chose the {ours}, and its gain over your model"
    sentences.append(
        f"{whose} is {gain['difference']:+z.0f} points (95% interval {low:+z.0f} to {high:+z.0f})."
    )
    parts = scores["chosen"]["parts"]
    worst = min(parts, key=lambda name: parts[name])
    kind = "class" if trial.images.field else "pair"
    sentences.append(f"The chosen model's worst {kind} is {escape(worst)}, at {parts[worst]:.0f}%.")
    if results["absent_from_field"]:
        sentences.append(f"None of this is about {escape(some(results['absent_from_field']))}.")
    if trial.verdict == "better" and trial.images.field_has_a_shortcut():
        sentences.append(
            "**In these field images too, the cues give the class away.** If they will not in use, "
            "expect less, and label each class in the others' settings."
        )
    return " ".join(sentences)


def unmeasured(trial: Trial, scores: Scores) -> str:
    text = f"The chosen model has the cure *{trial.cure.name}*, which these images cannot measure."
    text += f" The baseline scores {with_interval(scores['baseline'])} on them"
    if "model" in scores:
        text += f", and your model {with_interval(scores['model'])}"
    return f"{text}."


def on_own_images(trial: Trial, test: Scores) -> str:
    before = test["baseline"]
    after = test["chosen"]
    text = f"On your own {before['images']:,} test images, the baseline scores "
    text += f"{before['accuracy']:.0f}%"
    if trial.chosen is trial.baseline:
        return f"{text}."
    text += f" and the chosen model {after['accuracy']:.0f}%."
    falls = {name: before["parts"][name] - after["parts"][name] for name in after["parts"]}
    name = max(falls, key=lambda name: falls[name])
    if falls[name] <= 0:
        return f"{text} No class loses."
    change = f"from {before['parts'][name]:.0f}% to {after['parts'][name]:.0f}%"
    return f"{text} The class that loses most is {escape(name)}, {change}."


def more_labels(chosen: Score, gain: Gain, check: Check) -> list[str]:
    """An interval narrows with the square root of the number of images."""
    lowest_gain, _ = gain["interval"]
    if lowest_gain < 0 and gain["difference"] > SMALL_GAIN and not check.cues_suffice:
        aim = "prove a gain of this size"
        narrowing = (gain["difference"] - lowest_gain) / gain["difference"]
    else:
        aim = f"know the accuracy to within {WIDE} points"
        low, high = chosen["interval"]
        narrowing = (high - low) / 2 / WIDE
    each = chosen["images"] / len(chosen["parts"])
    more = math.ceil(each * (narrowing**2 - 1))
    if more <= 0:
        return []
    return [f"**The interval is wide.** To {aim}, label about {more:,} more of each class."]


def larger_network(results: Results) -> list[str]:
    args = argparse.Namespace(**results["config"])
    text = "**The chosen model is still poor.** Labelling more field images should help."
    if args.arch != VIT:
        return [text]
    flags = data_flags(args)
    for name in ("field", "masks", "model"):
        flags += shell.flag(f"--{name}", getattr(args, name))
    text += (
        f" So may a larger network. On our benchmark's sets that score below {POOR}%, it gains "
        f"{LARGER_GAIN} points on average, and takes {LARGER_TIME} times as long:"
    )
    return [text, f"    {shell.command('cure', [*flags, '--arch', LARGER])}"]


def on_the_check(results: Results, trial: Trial) -> tuple[list[str], list[str]]:
    """The verdict with its figures, and the next steps."""
    scores = results["check"]
    check = trial.images.check
    if not scores or not check or not trial.gain:
        return [unchecked_verdict(trial)], [NO_FIELD]
    verdict = checked_verdict(trial, check)
    if check.too_few:
        return [verdict, unmeasured(trial, scores)], []

    next_steps = [NO_FIELD]
    if trial.images.field:
        next_steps = more_labels(scores["chosen"], trial.gain, check)
    if scores["chosen"]["accuracy"] < POOR:
        next_steps += larger_network(results)
    return [verdict, figures(results, trial, scores, trial.gain)], next_steps


def opening(results: Results, trial: Trial) -> list[str]:
    """As paragraphs of Markdown."""
    paragraphs, next_steps = on_the_check(results, trial)
    if results["test"]:
        paragraphs.append(on_own_images(trial, results["test"]))
    paragraphs.append(trial.images.finding.in_words())
    warnings = [f"**Warning:** {escape(warning)}" for warning in results["warnings"]]
    return paragraphs + next_steps + warnings
