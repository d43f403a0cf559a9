"""Write a diagnosis up: its verdict, its tables and its figures."""

import json
import textwrap

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.masks import redraw_unkept
from ..data.splits import Split, positions
from ..evaluation.figures import Figures, heat
from ..evaluation.markdown import escape, table
from ..files import Outputs
from .features import GRID, each_cell
from .marks import Mark
from .results import Cue, CueResult, Cure, Finding, Percent, Results, best_class
from .sample import Sample
from .scores import probe

TITLES = {
    Cue.MARKS: "a mark that recurs, such as a logo, patch or frame",
    Cue.BACKGROUND: "the background",
    Cue.COLOUR: "colour or brightness",
    Cue.TEXTURE: "fine texture, such as blur, noise or compression",
    Cue.FILES: "the files' size, shape or format",
}
FINDINGS = {
    Finding.SUSPECT: "suspected",
    Finding.EXPLAINED: "explained by the object or by another cue",
    Finding.UNSURE: "too few images to tell",
    Finding.WEAK: "not suspected",
}
CURES = {
    Cure.MASK_MARKS: "The cure is masks, with which training redraws the marks.",
    Cure.MASK_BACKGROUNDS: (
        "Hardly an image contradicts it, so the cure is masks that swap backgrounds."
    ),
    Cure.MASK_BORDER: (
        "The edge tells the source, so the cure is a mask with which training swaps borders."
    ),
    Cure.ZOOM: "A plain backdrop gives a class away, so the cure trains on the middle, enlarged.",
    Cure.BALANCE_CUES: "Some images contradict it, so the cure makes the network learn from those.",
    Cure.INBIASED: "Hardly an image contradicts it, so the cure is InBiaseD's edges.",
    Cure.COLLECT_IMAGES: (
        "**No training can fix this**: hardly an image contradicts the cue, and nothing can be "
        "masked. Collect images of each class from the others' sources or settings, even one in 20."
    ),
}
STANDS_OUT = 10  # points above the mean over classes, at which the verdict names the best class
CLASSES_SHOWN = 4  # in leaks.png
IMAGES_PER_CLASS = 6
MASKS_SHOWN = 10  # in masks.png


# The verdict


def suspicion(cue: Cue, result: CueResult) -> str:
    """The paragraph on one suspected cue."""
    name = best_class(result)
    best_accuracy = result["classes"][name]["accuracy"]
    if result["in_all_classes"] and best_accuracy < result["accuracy"] + STANDS_OUT:
        who = "a class"
        accuracy = result["accuracy"]
    else:
        who = f"*{escape(name)}*"
        accuracy = best_accuracy
    return (
        f"**Suspected shortcut: {TITLES[cue]}.** By this alone, {who} can be told from other "
        f"classes {accuracy:.0f}% of the time, where guessing gives 50%."
    )


def describe_findings(results: Results, fewest: int, asked_for_masks: bool) -> list[str]:
    """What we found, as paragraphs of Markdown. A class is judged if it has `fewest` images."""
    paragraphs = [suspicion(Cue(name), results["cues"][name]) for name in results["suspects"]]
    if results["suspects"]:
        summary = (
            "A cue may be a true one, as colour is for fruit. Will it hold in the model's use?"
        )
    elif results["too_few"]:
        summary = f"**There are too few images to tell.** A class needs {fewest}, and better 100."
    else:
        summary = (
            "**No shortcut is suspected**, so train as usual. A faint or rare one could be there."
        )
    paragraphs.append(summary)
    for warning in results["warnings"]:
        paragraphs.append(f"**Warning:** {escape(warning)}")
    if results["masks"]:
        kept = results["masks"]["kept"]
        paragraphs.append(f"The masks keep {kept:.0f}% of an image. Check them in masks.png.")
    elif asked_for_masks:
        paragraphs.append("No mark was found, so there are no masks.")
    return paragraphs


def describe_advice(cure: Cure, commands: list[str], lacks_timm: bool) -> list[str]:
    """What to do next, as paragraphs of Markdown."""
    reason = CURES[cure]
    if lacks_timm:
        reason += " First run `pip install timm`, for the network."
    code_block = textwrap.indent("\n".join(commands), "    ")
    caveat = "Test images that share the shortcut reward cheating, so judge by the reliance."
    return [reason, code_block, caveat]


# The figures. A gallery's row is its label, its images and their titles, of which we have none.


def leak_map(sample: Sample, label: int, marks: list[Mark]) -> Tensor:
    """How well each cell alone, or a mark, tells this class -> H x W accuracies."""
    truth = sample.truth[:, [label]]  # N x 1
    by_cell = torch.cat([probe(cell, truth).accuracy for cell in each_cell(sample.grid)])
    grid = by_cell.view(1, 1, GRID, GRID)
    leaks = F.interpolate(grid, sample.size, mode="nearest-exact")[0, 0]
    for mark in marks:
        if mark.label == label:
            leaks[mark.region] = mark.score.accuracy
    return leaks


def draw_leaks(
    outputs: Outputs, cues: dict[str, CueResult], sample: Sample, marks: list[Mark]
) -> str:
    """Write leaks.png, for the classes that the leading cue tells best. Returns its section."""
    suspects = [cue for cue in cues.values() if cue["finding"] == Finding.SUSPECT]
    leading = max(suspects or cues.values(), key=lambda cue: cue["accuracy"])
    rows = []
    for name in list(leading["classes"])[:CLASSES_SHOWN]:
        label = sample.classes.index(name)
        brightness = 2 * leak_map(sample, label, marks) - 1  # guessing is 0, and certainty 1
        examples = sample.images[sample.truth[:, label]][:IMAGES_PER_CLASS]
        rows.append((name, [heat(brightness), *examples], ()))
    figure = Figures(outputs).gallery("leaks", rows, ("Told by this place (%)", 50, 100))
    text = "Each map shows how well one place alone tells the class. Only objects should be bright."
    return f"## Where the label leaks\n\n{text}\n\n{figure}"


def draw_masks(outputs: Outputs, train: Split, masks: Tensor) -> str:
    """Write masks.png: some images, their masks, and what training sees. Returns its section."""
    shown = positions(train.labels).argsort(stable=True)[:MASKS_SHOWN]  # the classes take turns
    images = train.images[shown] / 255
    if len(masks) > 1:
        masks = masks[shown]
    masks = F.interpolate(masks.float(), images.shape[-1], mode="bilinear", antialias=True)
    rows = [
        ("Image", images, ()),
        ("Kept (light)", 0.85 * masks.expand_as(images), ()),  # white would merge with the page
        ("Training sees", redraw_unkept(images, masks), ()),
    ]
    figure = Figures(outputs).gallery("masks", rows)
    return f"## The masks\n\n{figure}"


# The tables, and the whole report


def with_interval(score: Percent) -> str:
    low, high = score["interval"]
    return f"{score['accuracy']:.0f} ({low:.0f} to {high:.0f})"


def table_of_cues(cues: dict[str, CueResult]) -> str:
    rows = []
    for name, cue in cues.items():
        rows.append([TITLES[Cue(name)], with_interval(cue), FINDINGS[Finding(cue["finding"])]])
    return table(["Cue", "Mean over classes", "Finding"], rows)


def table_of_classes(cues: dict[str, CueResult]) -> str:
    rows = []
    for name in sorted(cues[Cue.MARKS]["classes"]):  # every cue has the same classes
        scores = [with_interval(cue["classes"][name]) for cue in cues.values()]
        rows.append([name, *scores])
    headings = [name.capitalize() for name in cues]
    return table(["Class", *headings], rows)


def write_report(outputs: Outputs, results: Results, figures: list[str]) -> None:
    """Write results.json and report.md. `figures` are the sections that the drawing returned."""
    paragraphs = [f"# Diagnosis of {escape(results['dataset'])}", *results["verdict"], *figures]
    if results["cues"]:
        paragraphs += [
            "## What each cue tells",
            "How often a class is told from the others (%), with the 95% interval. Guessing gives "
            f"50. Each of {results['images']:,} training images was scored while held out, at "
            f"{results['image_size']} pixels. Any marks were painted over for the other cues.",
            table_of_cues(results["cues"]),
            table_of_classes(results["cues"]),
        ]
    outputs.write_text("results.json", json.dumps(results, indent=2))
    outputs.write_text("report.md", "\n\n".join(paragraphs) + "\n")
