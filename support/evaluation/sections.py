"""The sections of an evaluation's report. Each has the name of a key in results.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .figures import heat, new_figure
from .markdown import escape, table
from .report import CUES, Report, by_model, cell, dig
from .scores import EXTRA_CORRUPTIONS

Paragraphs = Iterator[str]
COLUMNS = {  # of the accuracy table, where they apply
    "balanced": "*Balanced* counts every class alike.",
    "worst_class": "*Worst class* is the hardest one.",
    "worst_group": "*Worst group* is the hardest pair of a class and a group.",
    "follows_shortcut": "*Follows the shortcut* is how often a wrong shortcut's class is named.",
    "train": "*Training* is the accuracy on a sample of the run's own training images.",
    "gap": "*Gap* is its lead over the test accuracy: if large, suspect memorising or a shortcut.",
}


def accuracy_table(rows: dict[str, Any]) -> str:
    keys, lines = [key for key in COLUMNS if any(key in r["mean"] for r in rows.values())], []
    for name, row in rows.items():
        title = f"{name} ({len(row['runs'])} seeds)" if row["sd"] else name
        interval = "{:.1f} to {:.1f}".format(*row["mean"]["interval"])
        lines.append([title, cell(row, "accuracy"), interval, *(cell(row, key) for key in keys)])
    titles = (COLUMNS[key].split("*")[1] for key in keys)
    return table(["Model", "Accuracy", "95% interval", *titles], lines)


def accuracy_section(report: Report, result: Any, _: None) -> Paragraphs:
    rows = {name: result["models"][name] for name in report.rows}
    measured = rows[report.rows[0]]["mean"]
    meanings = [text for key, text in COLUMNS.items() if key in measured]
    text = "The interval is how far another draw of as many images could move the accuracy."
    yield from ("## Accuracy", accuracy_table(rows), " ".join([text, *meanings]))
    if ensembles := {name: row for name, row in result["models"].items() if name not in rows}:
        yield from ("Ensembles average their networks' softmax.", accuracy_table(ensembles))

    counts, parts = result["counts"], {}
    parts["Class"] = [["per_class", name] for name in counts["per_class"]]
    if "per_group" in counts and "follows_shortcut" not in measured:  # that sums them up
        parts["Group"] = [["per_group", group] for group in counts["per_group"]]
        pairs = counts["per_class_and_group"]
        parts["Class / group"] = [["per_class_and_group", c, g] for c in pairs for g in pairs[c]]
    for title, paths in parts.items():
        if len(paths) > 10:
            title, paths = f"{title}: the hardest 10", [path for path in paths if dig(counts, path)]
            paths.sort(key=lambda path: sum(dig(rows[n]["mean"], path) for n in report.drawn))
        lines = [
            [" / ".join(path[1:]), dig(counts, path), *(cell(rows[n], *path) for n in report.drawn)]
            for path in paths[:10]
        ]
        yield table([title, "Images", *report.drawn], lines)


def curves_section(report: Report, curves: dict[str, Any], _: None) -> Paragraphs:
    split = "Holdout" if report.results["config"]["holdout"] else "Test"
    panels = {f"{split} accuracy (%)": ["test_accuracy"]}
    panels["Training cross-entropy"] = ["rgb_ce", "shape_ce", "final_ce", "ce"]
    runs = [(name, run) for name in report.drawn for run in curves[name] if run]
    if any("entropy" in run[0] for _, run in runs):
        panels["Entropy on entropic images (nats)"] = ["entropy"]
    figure = new_figure(3 * len(panels), 3)
    for axes, (label, keys) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, run in runs:
            for key in [key for key in keys if key in run[0]][:1]:
                points = [epoch["epoch"] for epoch in run], [epoch[key] for epoch in run]
                axes.plot(*points, ms=4 * (len(run) < 40), clip_on=False, **report.look(name))
        axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    yield from ("## Training", "A line for each run, as it was scored on its own data set.")
    yield report.save(figure, "training")


def errors_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    def title(error: dict[str, Any]) -> str:
        truth, answer = report.label(error["class"]), report.label(error["answer"], 12)
        return f"{truth}\n✗ {answer} {error['confidence']:.0f}%"

    if names := [name for name in report.drawn if result[name]["confusions"]]:
        lines = [[n, *each.values()] for n in names for each in result[n]["confusions"]]
        yield from ("## Errors", table(["Model", "True class", "Most often as", "Images"], lines))
        yield "The most confident errors may show a shortcut, or a wrong label. See results.json."
        rows = [(n, pictures[n], [*map(title, result[n]["most_confident"])]) for n in names]
        yield report.gallery("errors", rows)


def shortcuts_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    rows: list[Any] = []
    for name in sorted(result, key=lambda name: name not in report.drawn)[:4]:
        classes, (change, originals, entropic) = [*result[name]], pictures[name]
        shown = change.abs().mean(1).amax((1, 2)).argsort(descending=True)[:12].sort().values
        titles = [report.label(classes[i], 13) for i in shown]
        rows.append((name, heat(2 * change[shown].abs().mean(1)), titles))
        others = 0.5 + change[shown], originals[shown, 0], entropic[shown, 0]
        rows += zip(["Its colour", "Original", "Entropic"], others, [()] * 3, strict=True)
    yield "## What the decoder changed in each class"
    yield (
        "Each class's mean of original minus entropic image, less what the classes have in common: "
        "where, and in which colour. A bright spot is a lead to check in your images, and no proof "
        "of a shortcut. One that moves about does not show. At most 4 runs and 12 classes show."
    )
    yield report.gallery("shortcuts", rows, ("Mean change (% of white)", 0, 50))


def ood_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, columns = result["models"], {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    corruptions = rows[report.rows[0]]["mean"].get("per_corruption", {})
    if usual := len(corruptions.keys() - EXTRA_CORRUPTIONS):
        columns[f"Unmasked, {usual} benchmark corruptions"] = ["without_extras"]
    text = (
        "Accuracy on {images:,} of its {images_in_all:,} images, from {classes} of its "
        "{classes_in_all} classes. *Unmasked*, a model picks from all its classes; *masked*, these."
    ).format_map(result)
    yield from (f"## Shifted images: {escape(name)}", text, by_model(rows, columns))
    if corruptions:
        figure = new_figure(9, 3.8)
        left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
        for row in report.drawn:
            left.plot([*rows[row]["mean"]["per_corruption"].values()], ls="", **report.look(row))
        left.set_xticks(range(len(corruptions)), corruptions, rotation=60, ha="right")
        left.set_ylabel("Mean accuracy, not mCE (%)")
        report.plot(right, result, "per_severity", range(1, 6), "Severity")
        yield report.save(figure, name)


def reliance_section(report: Report, result: Any, pictures: Any, cue: str) -> Paragraphs:
    lines, (name, images, classes) = [], pictures
    for model, row in result["models"].items():
        scores = [cell(row, key) for key in ("own", "other", "drop")]
        lines.append([model, *scores, "{:+.1f} to {:+.1f}".format(*row["interval"])])
    yield f"## Reliance on {CUES[cue]}"
    yield (
        f"Each of {result['images']:,} {'biased ' * result['biased']}test images takes "
        f"{CUES[cue]} of another image: first from its own class, as a control for the harm of "
        "pasting, and then from another class. The drop in accuracy is the reliance."
    )
    yield table(["Model", "Own class's", "Another class's", "Drop", "95% interval"], lines)
    if classes[0]:
        own, other = ([*map(report.label, each)] for each in classes)
        titles = own, other, [f"✗ {each}" for each in other]
        rows = [*zip(["Image", "Other image", "Swapped"], images, titles, strict=True)]
        yield f"Images on which the answer of {escape(name)} followed the swap:"
        yield report.gallery(f"reliance-{cue}", rows)


def fourier_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    left, right = (figure := new_figure(8, 3)).subplots(1, 2)
    cutoffs, radii = result["cutoffs"], result["radii"]
    report.plot(left, result, "low_pass", cutoffs, "Radial low-pass: cut-off (cycles an image)")
    report.plot(right, result, "hamming", radii, "The authors' Hamming filter: radius")
    text = (
        f"Accuracy on {result['images']:,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, is grey too."
    )
    yield from ("## Fourier filters", text, report.save(figure, "fourier"))
    rows = ("Low-pass", pictures["low_pass"], cutoffs), ("Hamming", pictures["hamming"], radii)
    yield report.gallery("fourier-examples", rows)
    yield by_model(result["models"], {r: ["hamming", r] for r in radii}, "Hamming radius")


def texture_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    figure, strengths, method = new_figure(4.5, 3), result["strengths"], result["method"]
    report.plot(figure.subplots(), result, "all_styles", strengths, f"{method}: strength")
    text = f"Accuracy on {result['images']:,} images, redrawn in each of {len(pictures)} styles."
    text += " A model that leans on colour or texture falls sooner."
    text += " This is not the paper's AdaIN, which needs `--adain DIR`." * (method != "AdaIN")
    yield from ("## Texture", text, report.save(figure, "texture"))
    rows = [(Path(name).stem, row, ["Style", *strengths[::3]]) for name, row in pictures.items()]
    yield report.gallery("texture-examples", rows[:5])


def shape_bias_section(report: Report, result: Any, _: None) -> Paragraphs:
    rows, known = result["models"], len(result["categories"])
    text = (
        f"{rows[report.rows[0]]['mean']['conflicts']:,} images have one class's shape and "
        "another's texture. The shape bias is the share of shape among answers that name either."
    )
    if known < 16:
        text += f" With {known} of the 16 classes, it is not comparable with published figures."
    columns = {"Shape bias": "shape_bias", "Shape answers": "shape", "Texture answers": "texture"}
    yield from ("## Shape bias", text, by_model(rows, {t: [key] for t, key in columns.items()}))


def pgd_section(report: Report, result: Any, _: None) -> Paragraphs:
    figure, radii = new_figure(4.5, 3), result["eps_out_of_255"]
    report.plot(figure.subplots(), result, "accuracy", radii, "eps (out of 255)")
    text = "Accuracy on {images:,} images when an attacker may change each pixel by up to eps: PGD"
    text += " with {steps} steps from {restarts} random start(s)."
    yield from ("## Adversarial attack", text.format_map(result), report.save(figure, "pgd"))
    columns = {f"{eps:g}": ["accuracy", i] for i, eps in enumerate(radii)}
    yield by_model(result["models"], columns, "eps, out of 255")


def ece_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, figure = result["models"], new_figure(4, 3.6)
    axes = figure.subplots(subplot_kw={"xlabel": "Confidence (%)", "ylabel": "Accuracy (%)"})
    axes.plot([0, 100], [0, 100], "--", color="grey", lw=1)
    for row in report.drawn:
        bins = [each for run in rows[row]["runs"] for each in run["bins"] if each["count"]]
        x, y, counts = (np.array([b[k] for b in bins]) for k in ("confidence", "accuracy", "count"))
        axes.scatter(x, y, 600 * counts / result["images"], alpha=0.7, lw=0, **report.look(row))
    shifts = [key for key in report.results["ece"] if key != "test"]
    file = f"calibration-ood-{shifts.index(name) + 1}" if name in shifts else "calibration"
    yield f"## Calibration: {escape(name.replace('ood:', 'shifted images,', 1))}"
    yield (
        f"ECE is the mean gap between confidence and accuracy, in percent, over {result['bins']} "
        "bins. Each dot is a bin, sized by its images. Those under the diagonal are overconfident."
    )
    yield from (by_model(rows, {"ECE": ["ece"]}), report.save(figure, file))


def gradcam_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    originals, maps = pictures
    rows = [("True class", originals, [*map(report.label, result["classes"])])]
    text = "Bright is where a model finds the evidence for its own answer, which has ✗ if wrong."
    for name in [name for name in maps if name in report.drawn] or [*maps][:1]:
        answers = zip(result["answers"][name], result["correct"][name], strict=True)
        titles = [("" if correct else "✗ ") + report.label(answer) for answer, correct in answers]
        images, evidence = maps[name]
        rows.append((name, 0.4 * images.mean(1, keepdim=True) + 0.6 * heat(evidence), titles))
        if min(size := result["map_size"][name]) < 4:
            text += f" The map is only {size[0]} x {size[1]} for {escape(name)}, so it is coarse."
    yield from ("## Grad-CAM", text, report.gallery("gradcam", rows, ("Evidence", 0, 1)))
