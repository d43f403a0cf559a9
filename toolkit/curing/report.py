"""Write up what cure.py found: the opening, and then its tables and its figure."""

import json
import textwrap
from pathlib import Path

import torch

from .. import datasets
from ..reports import Figures, GalleryRow, Outputs, evaluate
from ..reports.page import write_pages
from ..shortcuts import shell
from .opening import opening
from .results import Results, Scores, Trial

MOST_LINES = 20  # in a table of classes
IMAGES_SHOWN = 6  # in a row of the figure
TITLES = {"model": "Your model", "baseline": "Baseline", "chosen": "Chosen"}


def parts_section(title: str, scores: Scores | None, corner: str = "Class") -> list[str]:
    if scores is None:
        return []
    models = [model for model in TITLES if model in scores]
    chosen = scores["chosen"]["parts"]
    lines = []
    for name in sorted(chosen, key=lambda name: chosen[name])[:MOST_LINES]:
        lines.append([name, *(f"{scores[model]['parts'][name]:.0f}" for model in models)])
    header = [f"{corner}, hardest first", *(f"{TITLES[model]} (%)" for model in models)]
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


def using_the_model(outputs: Outputs) -> list[str]:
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
    first = opening(results, trial)
    paragraphs = [f"# A cure for {evaluate.escape(name)}", *first]
    paragraphs += field_figure(outputs, trial)
    if results["checked_on"] == "groups":
        paragraphs += parts_section("Across the groups", results["check"], "Class / group")
    elif trial.images.check and not trial.images.check.too_few:
        paragraphs += parts_section("In the field", results["check"])
    paragraphs += parts_section("On the test images", results["test"])
    write_pages(outputs, paragraphs + using_the_model(outputs))
    outputs.clear_stale("field.png")

    print(*first, sep="\n\n")
    print(f"\nThe model is {outputs.folder / 'chosen'}")
    print(f"The report is {outputs.folder / 'report.html'}")
