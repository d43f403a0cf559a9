"""Write up what cure.py found: its verdict, its tables and its figure."""

import json
import textwrap
from pathlib import Path

import torch

from .. import datasets, some
from ..reports import Figures, GalleryRow, Outputs, evaluate
from ..reports.page import write_pages
from ..shortcuts import shell
from .results import Results, Score, Scores, Trial

ENOUGH = 10  # field images of each class
WEAK_CLASS = 50  # percent: a class that is right less often than this is named in the opening
FALL = 15  # points. So is a class that does this much worse than with the baseline.
MOST_LINES = 20  # in a table of classes
IMAGES_SHOWN = 6  # in a row of the figure


def with_interval(score: Score) -> str:
    low, high = score["interval"]
    return f"{score['accuracy']:.0f}% (95% interval {low:.0f} to {high:.0f})"


def keeps_the_baseline(results: Results) -> bool:
    return results["chosen"] == "baseline"


# The verdict


def weakest_parts(scores: Scores, where: str) -> list[str]:
    """A sentence on any class that the chosen model mostly fails, or that it has made worse."""
    before = scores["baseline"]["parts"]
    after = scores["chosen"]["parts"]
    weak = [name for name in after if after[name] < max(WEAK_CLASS, before[name] - FALL)]
    if not weak:
        return []
    weak.sort(key=lambda name: after[name])
    listed = [f"{name} {after[name]:.0f}% (baseline {before[name]:.0f}%)" for name in weak]
    return [f"**Weak {where}:** {evaluate.escape(some(listed, 4))}."]


def field_verdict(results: Results, check: Scores) -> list[str]:
    baseline = check["baseline"]
    paragraphs = [
        f"**In the field, the baseline scores {with_interval(baseline)}**, on "
        f"{baseline['images']:,} images that it was not trained on."
    ]
    if keeps_the_baseline(results):
        paragraphs.append("**Keep the baseline.** No cure did better on these images.")
    else:
        paragraphs.append(
            f"**The chosen model should score {with_interval(check['chosen'])} there.** Its cure "
            f"is *{results['chosen']}*. It was trained on the field images too, so this figure "
            "comes from cross-validation, and allows for the choosing."
        )
    paragraphs += weakest_parts(check, "in the field")

    if results["absent_from_field"]:
        absent = evaluate.escape(some(results["absent_from_field"]))
        paragraphs.append(
            f"**The field has no image of {absent},** so these figures say nothing of that. A "
            "model that has met only the other classes there may take it for one of them."
        )
    if baseline["images"] < ENOUGH * len(baseline["parts"]):
        paragraphs.append(f"With {ENOUGH} field images of each class, this would be surer.")
    return paragraphs


def groups_verdict(results: Results, check: Scores) -> list[str]:
    paragraphs = [
        f"**Across the groups, the baseline scores {with_interval(check['baseline'])}**, on "
        "held-out images, when each pair of a class and a group counts alike."
    ]
    if keeps_the_baseline(results):
        paragraphs.append("**Keep the baseline.** No cure did better across the groups.")
    else:
        paragraphs.append(
            f"**The chosen model should score {with_interval(check['chosen'])}.** Its cure is "
            f"*{results['chosen']}*. This figure allows for the choosing."
        )
    paragraphs += weakest_parts(check, "across the groups")
    paragraphs.append("For a source that is none of the groups, give its images as `--field`.")
    return paragraphs


def unproven_verdict(results: Results) -> list[str]:
    tried = [name for name in results["candidates"] if name != "baseline"]
    before = results["candidates"]["baseline"]["own"]["accuracy"]
    after = results["candidates"][results["chosen"]]["own"]["accuracy"]
    if results["chosen"] == "masks":
        first = (
            f"**The cure is unproven.** We chose *masks*, which score {after:.0f}% on held-out "
            f"images, where the baseline scores {before:.0f}%. Those images share any shortcut, so "
            "a small loss on them is to be expected, and they cannot show that the masks help."
        )
    elif not keeps_the_baseline(results):
        first = (
            f"**The cure is unproven.** We chose *{results['chosen']}*, which does no harm to "
            "held-out images. But they share any shortcut, so they cannot show that it helps."
        )
    elif tried:
        first = (
            "**Keep the baseline, which is unproven too.** Every cure that we tried harmed the "
            "held-out images, or one of the classes."
        )
    else:
        first = "**Keep the baseline, which is unproven.** Nothing here suggests a cure to try."
    cues = (
        f"The border, colours and texture alone get {results['cues_alone']:.0f}% of the held-out "
        "images right."
    )
    proof = (
        f"**To prove it,** label {ENOUGH} images of each class from where the model will be used, "
        "and give their folder as `--field`. Take each class in the places, and with the cameras, "
        "that the other classes have."
    )
    return [f"{first} {cues}", proof]


def own_test_verdict(results: Results, test: Scores) -> list[str]:
    sentence = (
        f"On the data set's {test['baseline']['images']:,} test images, which chose nothing, the "
        f"baseline scores {test['baseline']['accuracy']:.0f}%"
    )
    if not keeps_the_baseline(results):
        sentence += f" and the chosen model {test['chosen']['accuracy']:.0f}%"
    return [*weakest_parts(test, "on the test images"), f"{sentence}."]


def verdict(results: Results) -> list[str]:
    """The opening of the report, as paragraphs of Markdown."""
    check = results["check"]
    if check is None:
        paragraphs = unproven_verdict(results)
    elif results["checked_on"] == "field":
        paragraphs = field_verdict(results, check)
    else:
        paragraphs = groups_verdict(results, check)
    if results["test"]:
        paragraphs += own_test_verdict(results, results["test"])
    return paragraphs + [
        f"**Warning:** {evaluate.escape(warning)}" for warning in results["warnings"]
    ]


# The evidence


def candidates_section(results: Results) -> list[str]:
    header = ["Candidate", "Training images", "Their worst class"]
    if results["checked_on"]:
        header.append("Field images" if results["checked_on"] == "field" else "Across the groups")
    lines = []
    for name, scores in results["candidates"].items():
        own = scores["own"]
        title = f"{name} (chosen)" if name == results["chosen"] else name
        line = [title, f"{own['accuracy']:.1f}", f"{min(own['parts'].values()):.1f}"]
        if scores["check"]:
            line.append(f"{scores['check']['accuracy']:.1f}")
        lines.append(line)
    text = (
        "Accuracy (%) by cross-validation, in which each image is scored by a head that never saw "
        "it, its copies or its subject. Here, as throughout this report, every class counts alike."
    )
    return ["## The candidates", text, evaluate.table(header, lines)]


def parts_section(title: str, scores: Scores | None, corner: str = "Class") -> list[str]:
    if scores is None:
        return []
    before = scores["baseline"]["parts"]
    after = scores["chosen"]["parts"]
    hardest = sorted(after, key=lambda name: after[name])[:MOST_LINES]
    lines = [[name, f"{before[name]:.0f}", f"{after[name]:.0f}"] for name in hardest]
    header = [f"{corner}, hardest first", "Baseline (%)", "Chosen (%)"]
    return [f"## {title}", evaluate.table(header, lines)]


def field_figure(outputs: Outputs, trial: Trial) -> list[str]:
    """The baseline's mistakes in the field, above training images of the classes that it says."""
    images = trial.images
    if not images.field:
        return []
    field = images.field
    answers = trial.baseline.answers[images.is_field]
    in_turn = datasets.positions(field.labels).argsort(stable=True)
    shown = in_turn[(answers != field.labels)[in_turn]][:IMAGES_SHOWN]
    if not len(shown):
        return []

    figures = Figures(outputs)
    train = images.data.train
    titles = []
    said = []
    examples = []
    for place, index in enumerate(shown):
        truth = figures.label(images.data.classes[field.labels[index]])
        answer = figures.label(images.data.classes[answers[index]])
        members = (train.labels == answers[index]).nonzero()[:, 0]
        titles.append(f"{truth}\n{evaluate.WRONG} {answer}")
        said.append(answer)
        examples.append(members[place % len(members)])
    rows: list[GalleryRow] = [
        ("In the field", field.images[shown], titles),
        ("In training", train.images[torch.stack(examples)], said),
    ]
    figure = figures.gallery("field", rows)
    text = (
        "Each field image stands above a training image of the class that the baseline took it "
        "for. What the two share, other than the object, may be the shortcut."
    )
    return ["## Where the baseline goes wrong", text, figure]


def next_steps(outputs: Outputs) -> list[str]:
    chosen = str(outputs.folder / "chosen")
    baseline = str(outputs.folder / "baseline")
    commands = [
        shell.command("evaluate", [chosen, "--predict", "NEW_IMAGES"]),
        shell.command("evaluate", [chosen, "--export"]),
        shell.command("evaluate", [baseline, chosen, "--tests", "accuracy", "gradcam"]),
    ]
    text = "These classify a folder, export the model, and show where the two models look."
    return ["## Using the model", text, textwrap.indent("\n".join(commands), "    ")]


def write_report(outputs: Outputs, results: Results, trial: Trial) -> None:
    """Write results.json and the report, and print its opening."""
    outputs.write_text("results.json", json.dumps(results, indent=2))
    name = Path(str(results["config"]["dataset"])).name
    opening = verdict(results)
    paragraphs = [f"# A cure for {evaluate.escape(name)}", *opening]
    paragraphs += field_figure(outputs, trial)
    paragraphs += candidates_section(results)
    if results["checked_on"] == "field":
        paragraphs += parts_section("In the field", results["check"])
    else:
        paragraphs += parts_section("Across the groups", results["check"], "Class / group")
    paragraphs += parts_section("On the test images", results["test"])
    write_pages(outputs, paragraphs + next_steps(outputs))
    outputs.clear_stale("field.png")

    print(*opening, sep="\n\n")
    print(f"\nThe model is {outputs.folder / 'chosen'}")
    print(f"The report is {outputs.folder / 'report.html'}")
