"""The sections of a report. Each writes up one key of results.json, a paragraph at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .charts import Report, finish_plot
from .classes import CATEGORIES
from .figures import WRONG, GalleryRow, heat, new_figure
from .headlines import CUES
from .inputs import Bin, Methods
from .markdown import escape, table
from .results import (
    EXTRA_CORRUPTIONS,
    SEVERITIES,
    AccuracyResult,
    Error,
    Errors,
    Pictures,
    ShiftResult,
)
from .tables import ACCURACY_COLUMNS, Keys, accuracy_table, breakdown_table, by_model, cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Paragraphs = Iterator[str]

MOST_MARKED_EPOCHS = 39  # a longer training curve is a line with no markers
MOST_DECODERS = 4
MOST_DECODER_CLASSES = 12
MOST_STYLES = 5
COARSE_BELOW = 4  # positions along a side of a Grad-CAM map


def accuracy_section(report: Report) -> Paragraphs:
    result = report.results["accuracy"]
    rows = {name: result["models"][name] for name in report.rows}
    ensembles = {name: row for name, row in result["models"].items() if name not in rows}
    measured = rows[report.rows[0]]["mean"]

    sentences = ["The interval is how far another draw of as many images could move the accuracy."]
    for column in ACCURACY_COLUMNS:
        if column.key in measured:
            sentences.append(f"*{column.title}* {column.meaning}")
    yield "## Accuracy"
    yield accuracy_table(rows)
    yield " ".join(sentences)
    if ensembles:
        yield "Ensembles average their networks' softmax."
        yield accuracy_table(ensembles)
    # The groups of a planted shortcut need no tables, since "Follows the shortcut" sums them up.
    yield from breakdown_tables(report, result, with_groups="follows_shortcut" not in measured)


def breakdown_tables(
    report: Report, result: AccuracyResult | ShiftResult, with_groups: bool
) -> Paragraphs:
    counts = result["counts"]
    classes = [["per_class", name] for name in counts["per_class"]]
    yield breakdown_table(result, report.drawn, "Class", classes)
    if with_groups and "per_group" in counts:
        groups = [["per_group", group] for group in counts["per_group"]]
        yield breakdown_table(result, report.drawn, "Group", groups)
        pairs = []
        for name, groups_of_class in counts["per_class_and_group"].items():
            pairs += [["per_class_and_group", name, group] for group in groups_of_class]
        yield breakdown_table(result, report.drawn, "Class / group", pairs)


def draw_curves(report: Report, axes: "Axes", label: str, metrics: Sequence[str]) -> None:
    """For each run, a line of the first of these metrics that it recorded."""
    for name in report.drawn:
        for history in report.results["curves"][name]:
            recorded = [metric for metric in metrics if history and metric in history[0]]
            if not recorded:
                continue
            epochs = [epoch["epoch"] for epoch in history]
            values = [epoch[recorded[0]] for epoch in history]
            marker_size = 4 if len(history) <= MOST_MARKED_EPOCHS else 0
            axes.plot(epochs, values, markersize=marker_size, clip_on=False, **report.look(name))
    axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
    axes.locator_params("x", integer=True, min_n_ticks=1)


def curves_section(report: Report, methods: Methods) -> Paragraphs:
    split = "Holdout" if report.results["config"]["holdout"] else "Test"
    panels = {
        f"{split} accuracy (%)": ["test_accuracy"],
        "Training cross-entropy": methods.cross_entropies,
    }
    for name in report.drawn:
        for history in report.results["curves"][name]:
            if history and methods.entropy in history[0]:
                panels["Entropy on entropic images (nats)"] = [methods.entropy]

    figure = new_figure(3 * len(panels), 3)
    for axes, label in zip(figure.subplots(1, len(panels)), panels, strict=True):
        draw_curves(report, axes, label, panels[label])
    yield "## Training"
    yield "A line for each run, as it was scored on its own data set."
    yield report.save(figure, "training")


def error_title(report: Report, error: Error) -> str:
    truth = report.label(error["class"])
    answer = report.label(error["answer"], width=12)
    return f"{truth}\n{WRONG} {answer} {error['confidence']:.0f}%"


def errors_section(report: Report, pictures: Pictures) -> Paragraphs:
    errors = report.results["errors"]
    if any(errors[name]["confusions"] for name in report.drawn):
        yield "## Errors"
        yield from confusions_and_pictures(report, errors, pictures.errors, "errors")


def confusions_and_pictures(
    report: Report, errors: dict[str, Errors], images: dict[str, Tensor], file: str
) -> Paragraphs:
    names = [name for name in report.drawn if errors[name]["confusions"]]
    if not names:
        return
    lines = []
    for name in names:
        for confusion in errors[name]["confusions"]:
            lines.append([name, confusion["class"], confusion["answer"], confusion["images"]])
    yield table(["Model", "True class", "Most often as", "Images"], lines)
    yield "The most confident errors may show a shortcut, or a wrong label. See results.json."

    gallery = []
    for name in names:
        titles = [error_title(report, error) for error in errors[name]["most_confident"]]
        gallery.append((name, images[name], titles))
    yield report.gallery(file, gallery)


def reliance_section(report: Report, pictures: Pictures, cue: str) -> Paragraphs:
    result = report.results["reliance"][cue]
    lines = []
    for name, row in result["models"].items():
        cells = [cell(row, [key]) for key in ("own", "other", "drop")]
        low, high = row["interval"]
        lines.append([name, *cells, f"{low:+.1f} to {high:+.1f}"])
    images = "biased test images" if result["biased"] else "test images"
    yield f"## Reliance on {CUES[cue]}"
    yield (
        f"Each of {result['images']:,} {images} takes {CUES[cue]} of another image: first from its "
        "own class, as a control for the harm of pasting, and then from another class. The drop in "
        "accuracy is the reliance."
    )
    yield table(["Model", "Own class's", "Another class's", "Drop", "95% interval"], lines)

    if cue in pictures.reliance:
        examples = pictures.reliance[cue]
        classes = [report.label(name) for name in examples.classes]
        donor_classes = [report.label(name) for name in examples.donor_classes]
        gallery = [
            ("Image", examples.images, classes),
            ("Other image", examples.donors, donor_classes),
            ("Swapped", examples.swapped, [f"{WRONG} {name}" for name in donor_classes]),
        ]
        yield f"Images on which the answer of {escape(examples.model)} followed the swap:"
        yield report.gallery(f"reliance-{cue}", gallery)


def shortcuts_section(report: Report, pictures: Pictures) -> Paragraphs:
    result = report.results["shortcuts"]
    drawn_first = sorted(result, key=lambda name: name not in report.drawn)
    gallery: list[GalleryRow] = []
    for name in drawn_first[:MOST_DECODERS]:
        changes = pictures.shortcuts[name]
        sizes = changes.distinct.abs().mean(1)  # classes x H x W
        most_changed = sizes.amax((1, 2)).argsort(descending=True)[:MOST_DECODER_CLASSES]
        shown = most_changed.sort().values
        classes = list(result[name])
        titles = [report.label(classes[i], width=13) for i in shown]
        gallery += [
            (name, heat(2 * sizes[shown]), titles),  # the brightest is a change of half of white
            ("Its colour", 0.5 + changes.distinct[shown], []),  # grey is no change
            ("Original", changes.originals[shown, 0], []),
            ("Entropic", changes.entropic[shown, 0], []),
        ]
    yield "## What the decoder changed in each class"
    yield (
        "Each class's mean of original minus entropic image, less what the classes have in common: "
        "where, and in which colour. A bright spot is a lead to check in your images, and no proof "
        "of a shortcut. One that moves about does not show. "
        f"At most {MOST_DECODERS} runs and {MOST_DECODER_CLASSES} classes show."
    )
    yield report.gallery("shortcuts", gallery, scale=("Mean change (% of white)", 0, 50))


def ood_section(report: Report, pictures: Pictures, shift: str) -> Paragraphs:
    result = report.results["ood"][shift]
    rows = result["models"]
    corruptions = list(rows[report.rows[0]]["mean"].get("per_corruption", {}))
    usual = [name for name in corruptions if name not in EXTRA_CORRUPTIONS]
    columns = {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    if usual:
        columns[f"Unmasked, {len(usual)} benchmark corruptions"] = ["without_extras"]
    yield f"## Shifted images: {escape(shift)}"
    yield (
        f"Accuracy on {result['images']:,} of its {result['images_in_all']:,} images, from "
        f"{result['classes']} of its {result['classes_in_all']} classes. *Unmasked*, a model picks "
        "from all its own classes. *Masked*, it picks only from those that this set has."
    )
    yield by_model(rows, columns)
    if not corruptions:
        yield from breakdown_tables(report, result, with_groups=True)
        file = f"errors-ood-{list(report.results['ood']).index(shift) + 1}"
        images = pictures.shift_errors[shift]
        yield from confusions_and_pictures(report, result["errors"], images, file)
        return

    figure = new_figure(9, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
    for name in report.drawn:
        means = list(rows[name]["mean"]["per_corruption"].values())
        left.plot(means, linestyle="", **report.look(name))
    left.set_xticks(range(len(corruptions)), corruptions, rotation=60, ha="right")
    left.set_ylabel("Mean accuracy, not mCE (%)")
    report.plot(right, rows, "per_severity")
    finish_plot(right, SEVERITIES, "Severity", result["chance"])
    yield report.save(figure, shift)


def fourier_section(report: Report, pictures: Pictures) -> Paragraphs:
    result = report.results["fourier"]
    cutoffs = result["cutoffs"]
    radii = result["radii"]
    figure = new_figure(8, 3)
    left, right = figure.subplots(1, 2)
    report.plot(left, result["models"], "low_pass")
    finish_plot(left, cutoffs, "Radial low-pass: cut-off (cycles an image)", result["chance"])
    report.plot(right, result["models"], "hamming")
    finish_plot(right, radii, "The authors' Hamming filter: radius", result["chance"])
    chart = report.save(figure, "fourier")

    yield "## Fourier filters"
    yield (
        f"Accuracy on {result['images']:,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, is grey too."
    )
    yield chart
    gallery = [("Low-pass", pictures.low_pass, cutoffs), ("Hamming", pictures.hamming, radii)]
    yield report.gallery("fourier-examples", gallery)
    columns: dict[str, Keys] = {str(radius): ["hamming", i] for i, radius in enumerate(radii)}
    yield by_model(result["models"], columns, corner="Hamming radius")


def texture_section(report: Report, pictures: Pictures) -> Paragraphs:
    result = report.results["texture"]
    figure = new_figure(4.5, 3)
    axes = figure.subplots()
    report.plot(axes, result["models"], "all_styles")
    finish_plot(axes, result["strengths"], f"{result['method']}: strength", result["chance"])
    chart = report.save(figure, "texture")

    text = (
        f"Accuracy on {result['images']:,} images, redrawn in each of {len(pictures.texture)} "
        "styles. A model that leans on colour or texture falls sooner."
    )
    if not report.results["config"]["adain"]:
        text += " This is not the paper's AdaIN, which needs `--adain DIR`."
    yield "## Texture"
    yield text
    yield chart

    gallery: list[GalleryRow] = []
    for name, examples in pictures.texture.items():
        images = [examples.style, *examples.restyled.values()]
        titles = ["Style", *examples.restyled.keys()]
        gallery.append((Path(name).stem, images, titles))
    yield report.gallery("texture-examples", gallery[:MOST_STYLES])


def shape_bias_section(report: Report) -> Paragraphs:
    result = report.results["shape_bias"]
    conflicts = result["models"][report.rows[0]]["mean"]["conflicts"]
    text = (
        f"{conflicts:,} images have one class's shape and another's texture. The shape bias is the "
        "share of shape among answers that name either."
    )
    known = len(result["categories"])
    if known < len(CATEGORIES):
        text += f" With {known} of the 16 classes, it is not comparable with published figures."
    columns = {
        "Shape bias": ["shape_bias"],
        "Shape answers": ["shape"],
        "Texture answers": ["texture"],
    }
    yield "## Shape bias"
    yield text
    yield by_model(result["models"], columns)


def pgd_section(report: Report) -> Paragraphs:
    result = report.results["pgd"]
    radii = result["eps_out_of_255"]
    figure = new_figure(4.5, 3)
    axes = figure.subplots()
    report.plot(axes, result["models"], "accuracy")
    finish_plot(axes, radii, "eps (out of 255)", result["chance"])
    chart = report.save(figure, "pgd")

    yield "## Adversarial attack"
    yield (
        f"Accuracy on {result['images']:,} images when an attacker may change each pixel by up to "
        f"eps: PGD with {result['steps']} steps from {result['restarts']} random start(s)."
    )
    yield chart
    columns: dict[str, Keys] = {f"{eps:g}": ["accuracy", i] for i, eps in enumerate(radii)}
    yield by_model(result["models"], columns, corner="eps, out of 255")


def ece_section(report: Report, where: str) -> Paragraphs:
    """`where` is "test", or "ood: NAME" for a shifted set."""
    result = report.results["ece"][where]
    figure = new_figure(4, 3.6)
    axes = figure.subplots(subplot_kw={"xlabel": "Confidence (%)", "ylabel": "Accuracy (%)"})
    axes.plot([0, 100], [0, 100], "--", color="grey", linewidth=1)  # perfect calibration
    for name in report.drawn:
        bins: list[Bin] = []
        for run in result["models"][name]["runs"]:
            bins += [each for each in run["bins"] if each["count"]]
        confidences = np.array([each["confidence"] for each in bins])
        accuracies = np.array([each["accuracy"] for each in bins])
        counts = np.array([each["count"] for each in bins])
        areas = 600 * counts / result["images"]  # in square points
        axes.scatter(confidences, accuracies, areas, alpha=0.7, linewidth=0, **report.look(name))

    shifts = [key for key in report.results["ece"] if key != "test"]
    file = f"calibration-ood-{shifts.index(where) + 1}" if where in shifts else "calibration"
    title = where.replace("ood:", "shifted images,", 1)
    yield f"## Calibration: {escape(title)}"
    yield (
        f"ECE is the mean gap between confidence and accuracy, in percent, over {result['bins']} "
        "bins. Each dot is a bin, sized by its images. Those under the diagonal are overconfident."
    )
    chart = report.save(figure, file)
    yield by_model(result["models"], {"ECE": ["ece"]})
    yield chart


def gradcam_section(report: Report, pictures: Pictures) -> Paragraphs:
    result = report.results["gradcam"]
    names = [name for name in pictures.gradcam if name in report.drawn]
    if not names:  # none of the models that are drawn has a map, so show the first that has
        names = list(pictures.gradcam)[:1]

    text = "Bright is where a model finds the evidence for its own answer, which has ✗ if wrong."
    classes = [report.label(name) for name in result["classes"]]
    gallery: list[GalleryRow] = [("True class", pictures.gradcam_images, classes)]
    for name in names:
        titles = []
        for answer, correct in zip(result["answers"][name], result["correct"][name], strict=True):
            label = report.label(answer)
            titles.append(label if correct else f"{WRONG} {label}")
        maps = pictures.gradcam[name]
        grey = maps.images.mean(1, keepdim=True)
        gallery.append((name, 0.4 * grey + 0.6 * heat(maps.evidence), titles))

        height, width = result["map_size"][name]
        if min(height, width) < COARSE_BELOW:
            text += f" The map is only {height} x {width} for {escape(name)}, so it is coarse."
    figure = report.gallery("gradcam", gallery, scale=("Evidence", 0, 1))
    yield "## Grad-CAM"
    yield text
    yield figure
