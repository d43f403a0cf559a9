"""Write a diagnosis up: its verdict, its tables and its figures."""

import importlib.util
import json
import os
import textwrap

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Data, Split, datasets
from ..data.masks import redraw_unkept
from ..reports import Figures, GalleryRow, Outputs, evaluate
from ..reports.page import write_pages
from .cues import CueFinding
from .features import GRID, each_cell
from .guesses import Entry, Guesses
from .marks import Mark
from .results import Cue, CueResult, Cure, Fact, Finding, Percent, Results, best_class
from .sample import Sample
from .scores import probe

TITLES = {
    Cue.MARKS: "a mark that recurs, such as a logo, patch or frame",
    Cue.BACKGROUND: "the background",
    Cue.COLOUR: "colour or brightness",
    Cue.TEXTURE: "fine texture, such as blur, noise or compression",
    Cue.FILES: "the files' size, shape or format",
    Cue.GROUPS: "the list's groups",
}
FINDINGS = {
    Finding.SUSPECT: "suspected",
    Finding.EXPLAINED: "explained by the object or by another cue",
    Finding.UNSURE: "unsure: its interval spans the threshold",
    Finding.WEAK: "not suspected",
}
CURES = {
    Cure.MASK_MARKS: "The cure to try is masks, with which training redraws the marks.",
    Cure.MASK_BACKGROUNDS: "The cure to try is masks, with which training swaps backgrounds.",
    Cure.MASK_BORDER: "The cure to try is a mask, with which training swaps borders.",
    Cure.INBIASED: "The cure to try is InBiaseD, whose edges hardly show a colour.",
    Cure.MEASURE: "The cure to try is cure.py, with `--field` added to this command.",
}
FIELD = (
    "Only images from where the model will be used can show that it works there. Label ten of each "
    "class, and give their folder to cure.py as `--field`."
)
STANDS_OUT = 10  # points above the mean over classes, at which the verdict names the best class
CLASSES_SHOWN = 4  # in leaks.png
IMAGES_PER_CLASS = 6
MASKS_SHOWN = 10  # in masks.png
COPIES_SHOWN = 100  # in the report. images.csv has them all.


# The verdict


def suspicion(cue: Cue, result: CueResult) -> str:
    """The paragraph on one suspected cue."""
    name = best_class(result)
    best_accuracy = result["classes"][name]["accuracy"]
    if result["in_all_classes"] and best_accuracy < result["accuracy"] + STANDS_OUT:
        who = "a class"
        accuracy = result["accuracy"]
    else:
        who = f"*{evaluate.escape(name)}*"
        accuracy = best_accuracy
    return (
        f"**Suspected shortcut: {TITLES[cue]}.** By this alone, {who} can be told from other "
        f"classes {accuracy:.0f}% of the time, where guessing gives 50%."
    )


def counts(fact: Fact) -> str:
    own, own_total = fact["in_class"]
    others, others_total = fact["in_others"]
    return (
        f"In training, {own:,} of {own_total:,} *{evaluate.escape(fact['label'])}* images "
        f"{evaluate.escape(fact['words'])}, and {others:,} of the {others_total:,} others."
    )


def doubt(cue: Cue, result: CueResult) -> str:
    """On a cue whose interval spans its threshold."""
    low, high = result["interval"]
    return (
        f"**Unsure: {TITLES[cue]}.** By this alone, a class can be told from other classes "
        f"{result['accuracy']:.0f}% of the time (95% interval {low:.0f} to {high:.0f}), where "
        "guessing gives 50%. Four times as many images would halve that interval."
    )


def with_no_suspect(results: Results, finding: CueFinding) -> str:
    doubts = []
    for name, cue in results["cues"].items():
        if cue["finding"] == Finding.UNSURE:
            doubts.append(doubt(Cue(name), cue))
    if doubts:
        return " ".join(doubts)
    return "**No one cue stands out.**" if finding.tells else "**No shortcut is suspected.**"


def describe_findings(
    results: Results, finding: CueFinding | None, fewest: int, asked_for_masks: bool
) -> list[str]:
    """What we found, as paragraphs of Markdown. A class is judged if it has `fewest` images."""
    paragraphs = []
    for name in results["suspects"]:
        paragraphs.append(suspicion(Cue(name), results["cues"][name]))
        if name in results["facts"]:
            paragraphs[-1] += f" {counts(results['facts'][name])}"
    if not finding:
        summary = f"**There are too few images to tell.** A class needs {fewest}, and better 100."
    elif results["suspects"]:
        summary = f"A cue may be a true one, as colour is for fruit. {finding.in_words()}"
    else:
        summary = f"{with_no_suspect(results, finding)} {finding.in_words()} {FIELD}"
    paragraphs.append(summary)
    for warning in results["warnings"]:
        paragraphs.append(f"**Warning:** {evaluate.escape(warning)}")
    if results["masks"]:
        kept = results["masks"]["kept"]
        paragraphs.append(f"The masks keep {kept:.0f}% of an image. Check them in masks.png.")
    elif asked_for_masks:
        paragraphs.append("No mark was found, so there are no masks.")
    return paragraphs


def describe_advice(results: Results, is_small: bool, masks_made: str | None) -> list[str]:
    """What to do next, as paragraphs of Markdown. `masks_made` is the --find that made any."""
    assert results["cure"] is not None and results["contradictions"]
    cure = Cure(results["cure"])
    count, total = results["contradictions"]
    paragraphs = [
        f"The suspected cues point firmly to the wrong class in {count:,} of the {total:,} "
        f"training images. {CURES[cure]}"
    ]
    if masks_made and masks_made != cure:
        paragraphs.append(f"These commands try the masks of your `--find {masks_made}` instead.")
    from_scratch = is_small and cure is not Cure.MEASURE
    if not from_scratch and importlib.util.find_spec("timm") is None:
        paragraphs.append("First run `pip install timm`, for the network.")
    paragraphs.append(textwrap.indent("\n".join(results["commands"]), "    "))
    if from_scratch:
        caveat = "Test images that share the shortcut reward cheating, so judge by the reliance."
        return [*paragraphs, caveat]
    return [*paragraphs, FIELD]


# The figures. A gallery's row is its label, its images and their titles.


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
        rows.append((name, [evaluate.heat(brightness), *examples], ()))
    figure = Figures(outputs).gallery("leaks", rows, ("Told by this place (%)", 50, 100))
    text = "Each map shows how well one place alone tells the class. Only objects should be bright."
    return f"## Where the label leaks\n\n{text}\n\n{figure}"


def draw_contradictions(outputs: Outputs, data: Data, guesses: Guesses) -> list[str]:
    """Write contradictions.png, of the classes that have the most. Returns its section, if any."""
    train = data.train
    firmest_first = guesses.lead[: len(train)].argsort(descending=True, stable=True)
    found = firmest_first[guesses.contradicts[firmest_first]]
    if not len(found):
        return []
    labels, sizes = train.labels[found].unique(return_counts=True)
    figures = Figures(outputs)
    rows: list[GalleryRow] = []
    for label in labels[sizes.argsort(descending=True, stable=True)[:CLASSES_SHOWN]]:
        shown = found[train.labels[found] == label][:IMAGES_PER_CLASS]
        titles = [
            f"{evaluate.WRONG} {figures.label(data.classes[said])}" for said in guesses.said[shown]
        ]
        rows.append((data.classes[label], train.images[shown], titles))
    figure = figures.gallery("contradictions", rows)
    text = (
        "Above each image is the class that the suspected cues take it for. If its label is right, "
        "it is the kind of image to collect more of. images.csv has them all."
    )
    return ["## Images that contradict the cues", text, figure]


def draw_masks(outputs: Outputs, train: Split, masks: Tensor) -> str:
    """Write masks.png: some images, their masks, and what training sees. Returns its section."""
    in_turn = datasets.positions(train.labels).argsort(stable=True)  # the classes take turns
    shown = in_turn[:MASKS_SHOWN]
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
    return evaluate.table(["Cue", "Mean over classes", "Finding"], rows)


def table_of_classes(cues: dict[str, CueResult]) -> str:
    rows = []
    for name in sorted(cues[Cue.MARKS]["classes"]):  # every cue has the same classes
        scores = [with_interval(cue["classes"][name]) for cue in cues.values()]
        rows.append([name, *scores])
    headings = [name.capitalize() for name in cues]
    return evaluate.table(["Class", *headings], rows)


def copies_section(images: list[Entry]) -> list[str]:
    """Each file that repeats another. Those whose labels conflict come first."""
    copies = sorted((each for each in images if each.copy_of), key=lambda each: not each.conflict)
    if not copies:
        return []
    root = os.path.commonpath([image.path for image in images])
    rows = []
    for image in copies[:COPIES_SHOWN]:
        paths = [os.path.relpath(path, root) for path in (image.path, image.copy_of)]
        rows.append([*paths, image.label, ", ".join(image.conflict)])
    section = [
        "## Copies",
        evaluate.table(["File", "Is a copy of", "Its class", "Also labelled"], rows),
    ]
    if len(copies) > COPIES_SHOWN:
        section.append(f"images.csv has the other {len(copies) - COPIES_SHOWN:,}.")
    return section


def write_report(
    outputs: Outputs, results: Results, figures: list[str], images: list[Entry]
) -> None:
    """Write results.json and the report. `figures` are the sections that the drawing returned."""
    name = os.path.basename(results["dataset"])
    paragraphs = [f"# Diagnosis of {evaluate.escape(name)}", *results["verdict"], *figures]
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
    write_pages(outputs, paragraphs + copies_section(images))
