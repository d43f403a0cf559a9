"""The sections of an evaluation's report. Each takes a test's result and yields paragraphs."""

import math
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .report import (
    CUES,
    STYLE,
    WRONG,
    Report,
    by_model,
    cell,
    dig,
    draw_chance,
    escape,
    new_figure,
    opening,
    show,
    table,
)
from .saved import Outputs
from .scores import EXTRA_CORRUPTIONS
from .study import Study

Paragraphs = Iterator[str]

COLUMNS = {  # of the accuracy table, where they apply: the title, and what it means
    "balanced": ("Balanced", "counts every class alike"),
    "worst_class": ("Worst class", "is the hardest one"),
    "worst_group": ("Worst group", "is the hardest pair of a class and a group"),
    "follows_shortcut": (
        "Follows the shortcut",
        "is how often a model names the class whose shortcut an image has, when that is the wrong "
        "class: lower is better",
    ),
    "train": ("Training", "is the accuracy on a sample of the run's own training images"),
    "gap": (
        "Gap",
        "is its lead over the test accuracy: if large, suspect memorising or a shortcut",
    ),
}


def accuracy_table(rows: dict[str, Any]) -> str:
    keys, lines = [key for key in COLUMNS if any(key in r["mean"] for r in rows.values())], []
    for name, row in rows.items():
        title = f"{name} ({len(row['runs'])} seeds)" if row["sd"] else name
        interval = "{:.1f} to {:.1f}".format(*row["mean"]["interval"])
        lines.append([title, cell(row, "accuracy"), interval, *(cell(row, key) for key in keys)])
    return table(["Model", "Accuracy", "95% interval", *(COLUMNS[key][0] for key in keys)], lines)


def accuracy_section(report: Report, result: Any, _: None) -> Paragraphs:
    rows = {name: result["models"][name] for name in report.rows}
    measured = rows[report.rows[0]]["mean"]
    meanings = [f"*{title}* {text}." for key, (title, text) in COLUMNS.items() if key in measured]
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
    panels = {
        f"{split} accuracy (%)": ["test_accuracy"],
        "Training cross-entropy": ["rgb_ce", "shape_ce", "final_ce", "ce"],
        "Entropy on entropic images (nats)": ["entropy"],
    }
    runs = [(name, run) for name in report.drawn for run in curves[name] if run]
    logged = {key for _, run in runs for key in run[0]} | {"test_accuracy"}
    panels = {label: keys for label, keys in panels.items() if logged & set(keys)}
    figure = new_figure(3 * len(panels), 3)
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    first = next(seeds[0] for seeds in report.results["runs"].values() if seeds)
    draw_chance(row[0], 100 / len(first["data"]["classes"]))
    for axes, (label, keys) in zip(row, panels.items(), strict=True):
        for name, run in runs:
            for key in [key for key in keys if key in run[0]][:1]:
                points = [epoch["epoch"] for epoch in run], [epoch[key] for epoch in run]
                axes.plot(*points, ms=4, markevery=1 + len(run) // 15, **report.look(name))
        axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    yield "## Training"
    yield "A line for each run, as it was scored in training, on its own data set."
    yield report.save(figure, "training")


def errors_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    if not (names := [name for name in report.drawn if result[name]["confusions"]]):
        return
    figure = new_figure(10.5, 1.8 * len(names))
    for row, name in zip(figure.subplots(len(names), 8, squeeze=False), names, strict=True):
        for axes, image, error in zip_longest(row, pictures[name], result[name]["most_confident"]):
            axes.set_visible(error is not None)
            if error:
                truth, answer = report.label(error["class"]), report.label(error["answer"])
                show(axes, image).set_title(truth, fontsize=8)
                axes.set_xlabel(f"{answer}\n{error['confidence']:.0f}%", fontsize=8, color=WRONG)
        report.label_row(row[0], name)
    lines = [[n, *each.values()] for n in names for each in result[n]["confusions"]]
    yield from ("## Errors", "The commonest confusions:")
    yield table(["Model", "True class", "Taken for", "Images"], lines)
    yield (
        "The most confident errors, with the true class above and the answer below. What misled a "
        "model may be its shortcut, or the label may be wrong. results.json names the images."
    )
    yield report.save(figure, "errors", legend=False)


def shortcuts_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    names = sorted(result, key=lambda name: name not in report.drawn)[:4]
    columns = min(12, max(len(result[name]) for name in names))
    figure = new_figure(0.85 * columns + 2.2, 5.4 * len(names))
    panels: Any = figure.subfigures(len(names), 1, squeeze=False)
    for panel, name in zip(panels[:, 0], names, strict=True):
        classes, (distinct, originals, entropic) = [*result[name]], pictures[name]
        heat = 100 * distinct.abs().mean(1)
        shown = heat.amax((1, 2)).argsort(descending=True)[:columns].sort().values
        grid = panel.subplots(4, len(shown), squeeze=False, height_ratios=[1, 1, 2, 2])
        for (top, *below), i in zip(grid.T, shown, strict=True):
            overlay = top.imshow(heat[i].numpy(), cmap="inferno", vmin=0, vmax=50)
            top.set(xticks=[], yticks=[])
            top.set_title(report.label(classes[i], 13), fontsize=8)
            examples = torch.cat([originals[i], entropic[i]], 2)  # one above the other
            for axes, image in zip(below, [0.5 + distinct[i], *examples], strict=True):
                show(axes, image)
        labels = ["Change in this class", "Its colour", *["Original, entropic"] * 2]
        for axes, label in zip(grid[:, 0], labels, strict=True):
            report.label_row(axes, label)
        panel.colorbar(overlay, ax=grid, label="Mean change (% of white)", fraction=0.02)
        panel.suptitle(report.label(name, 60))
    yield "## What the decoder changed in each class"
    yield (
        "The entropic decoder redraws training images to hide their class from a classifier. This "
        "is each class's mean of original minus entropic image, less what the classes have in "
        "common. The first row shows where, always on one scale, and the second in which colour, "
        "with grey for none. A bright spot is a lead to check in your images, and no proof of a "
        "shortcut: it may be a true feature, or something that the decoder added. A shortcut that "
        "moves about does not show. At most 4 runs are drawn, and 12 classes, the strongest."
    )
    yield report.save(figure, "shortcuts", legend=False)


def shift_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, columns = result["models"], {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    corruptions = rows[report.rows[0]]["mean"].get("per_corruption", {})
    if usual := len(corruptions.keys() - EXTRA_CORRUPTIONS):
        columns[f"Unmasked, {usual} benchmark corruptions"] = ["without_extras"]
    text = (
        f"Accuracy on {result['images']:,} of its {result['images_in_all']:,} images, from "
        f"{result['classes']} of its {result['classes_in_all']} classes. *Unmasked*, a model picks "
        "from all its classes; *masked*, from these only."
    )
    yield from (f"## Shifted images: {escape(name)}", text, by_model(rows, columns))
    if not corruptions:
        return
    figure = new_figure(9, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
    for row in report.drawn:
        left.plot([*rows[row]["mean"]["per_corruption"].values()], ls="", **report.look(row))
    ticks = [each.replace("_", " ") for each in corruptions]
    left.set_xticks(range(len(ticks)), ticks, rotation=60, ha="right")
    left.set(xlabel="Corruption", ylabel="Accuracy (%)")
    left.grid(alpha=0.3)
    draw_chance(left, result["chance"])
    report.plot(right, result, "per_severity", range(1, 6))
    right.set(xlabel="Severity", ylabel="")
    yield f"Plain means, and not mCE, over the severities of these {len(ticks)} corruptions:"
    yield report.save(figure, name)


def reliance_section(report: Report, result: Any, pictures: Any, cue: str) -> Paragraphs:
    rows, lines = result["models"], []
    for name, row in rows.items():
        scores = [cell(row, key) for key in ("own", "other", "drop")]
        lines.append([name, *scores, "{:+.1f} to {:+.1f}".format(*row["interval"])])
    yield f"## Reliance on {CUES[cue]}"
    yield (
        f"Each of {result['images']:,} test images{', with the training shortcut,' * result['biased']} "
        f"takes {CUES[cue]} of another image: first from its own class, as a control for the harm "
        "of pasting, and then from another class. The drop in accuracy is the reliance."
    )
    yield table(["Model", "Own class's", "Another class's", "Drop", "95% interval"], lines)
    name, images, titles = pictures
    if titles:
        figure = new_figure(1.3 * len(titles) + 1, 4.2)
        grid = figure.subplots(3, len(titles), squeeze=False)
        for column, triple, classes in zip(grid.T, images, titles, strict=True):
            for axes, image, label in zip(column, triple, classes, strict=True):
                show(axes, image).set_title(report.label(label), fontsize=8)
        for axes, label in zip(grid[:, 0], ["Image", "Other image", "Swapped"], strict=True):
            report.label_row(axes, label)
        yield f"Images on which the answer of {escape(name)} followed the swap:"
        yield report.save(figure, f"reliance-{cue}", legend=False)


def fourier_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    filters = {
        "low_pass": (result["cutoffs"], "Radial low-pass: cut-off (cycles an image)"),
        "hamming": (result["radii"], "The authors' Hamming filter: radius"),
    }
    figure = new_figure(9, 4)
    halves: Any = figure.subfigures(1, 2, width_ratios=[len(result["cutoffs"]), 5])
    for half, (key, (xs, label)) in zip(halves, filters.items(), strict=True):
        top, bottom = half.subfigures(2, 1, height_ratios=[1, 3])
        strip = top.subplots(1, len(xs), squeeze=False)[0]
        for axes, image, x in zip(strip, pictures[key], xs, strict=True):
            show(axes, image).set_title(f"{x:g}", fontsize=8)
        report.plot(bottom.subplots(subplot_kw={"xlabel": label}), result, key, xs)
    yield "## Fourier filters"
    yield (
        f"Accuracy on {result['images']:,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, also removes "
        "colour; its radius 0 is the untouched image."
    )
    yield report.save(figure, "fourier")
    yield by_model(result["models"], {r: ["hamming", r] for r in result["radii"]}, "Hamming radius")


def texture_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    figure, strengths = new_figure(9, 3.8), result["strengths"]
    halves: Any = figure.subfigures(1, 2)
    grid = halves[0].subplots(min(len(pictures), 5), 5, squeeze=False)
    for row, (name, images) in zip(grid, pictures.items(), strict=False):
        for axes, image in zip(row, images, strict=True):
            show(axes, image)
        report.label_row(row[0], Path(name).stem)
    for axes, title in zip(grid[0], ["Style", *strengths[::3]], strict=True):
        axes.set_title(title)
    axes = halves[1].subplots(subplot_kw={"xlabel": f"{result['method']}: strength"})
    report.plot(axes, result, "all_styles", strengths)
    text = (
        f"Accuracy on {result['images']:,} images redrawn in {len(pictures)} styles, averaged over "
        "the styles. A model that leans on colour or texture falls sooner."
    )
    if result["method"] != "AdaIN":
        text += " This is not the paper's AdaIN, which needs `--adain DIR`."
    yield from ("## Texture", text, report.save(figure, "texture"))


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
    figure, radii, steps = new_figure(4.5, 3.3), result["eps_out_of_255"], result["steps"]
    axes = figure.subplots(subplot_kw={"xlabel": f"PGD-{steps}: eps (out of 255)"})
    report.plot(axes, result, "accuracy", radii)
    yield "## Adversarial attack"
    yield (
        f"Accuracy on {result['images']:,} images when an attacker may change each pixel by up to "
        f"eps: PGD with {steps} steps from {result['restarts']} random start(s)."
    )
    yield report.save(figure, "pgd")
    columns = {f"{eps:g}": ["accuracy", i] for i, eps in enumerate(radii)}
    yield by_model(result["models"], columns, "eps, out of 255")


def calibration_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, across = result["models"], min(len(report.drawn), 4)
    down = math.ceil(len(report.drawn) / across)
    figure = new_figure(2.7 * across, 2.9 * down)
    for i, row in enumerate(report.drawn):
        axes, runs = figure.add_subplot(down, across, i + 1), rows[row]["runs"]
        bins = [each for run in runs for each in run["bins"] if each["count"]]
        x, y, counts = (np.array([b[k] for b in bins]) for k in ("confidence", "accuracy", "count"))
        areas, colour = 600 * counts / result["images"], report.look(row)["color"]
        axes.scatter(x, y, areas, colour, alpha=0.7, lw=0, clip_on=False)
        axes.plot([0, 100], [0, 100], "--", color="grey", lw=1)
        axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100))
        axes.set_title(f"{report.label(row, 30)}\nECE {cell(rows[row], 'ece')}%", pad=12)
    shifts = [key for key in report.results["ece"] if key != "test"]
    file = f"calibration-ood-{shifts.index(name) + 1}" if name in shifts else "calibration"
    where = name.replace("ood:", "shifted images,", 1) if name in shifts else "test set"
    yield f"## Calibration: {escape(where)}"
    yield (
        "ECE is the mean gap between a model's confidence and its accuracy, in percent, over "
        f"{result['bins']} bins. Lower is better. Each dot is one run's bin, with an area in "
        "proportion to its images. Dots under the diagonal are overconfidence."
    )
    yield from (by_model(rows, {"ECE": ["ece"]}), report.save(figure, file, legend=False))


def grad_cam_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    originals, maps = pictures
    names = [name for name in maps if name in report.drawn] or [*maps][:1]
    figure = new_figure(1.1 * len(originals) + 1.8, 1.25 * (len(names) + 1))
    top, *grid = figure.subplots(len(names) + 1, len(originals), squeeze=False)
    for axes, image, label in zip(top, originals, result["classes"], strict=True):
        show(axes, image).set_title(report.label(label), fontsize=8)
    report.label_row(top[0], "True class")
    for row, name in zip(grid, names, strict=True):
        columns = row, *maps[name], result["answers"][name], result["correct"][name]
        for axes, image, heat, answer, correct in zip(*columns, strict=True):
            mark, colour = ("", "black") if correct else ("✗ ", WRONG)
            show(axes, image.mean(0).expand_as(image))
            axes.set_title(mark + report.label(answer), fontsize=8, color=colour)
            overlay = axes.imshow(heat.numpy(), cmap="inferno", alpha=0.6, vmin=0, vmax=1)
        report.label_row(row[0], name)
    figure.colorbar(overlay, ax=[*top, *np.ravel(grid)], label="Evidence", fraction=0.02, pad=0.01)
    text = (
        "Bright is where each model finds the evidence for its own answer, which is written above "
        "the image, with ✗ if it is wrong. A map is dark if no place speaks for the answer."
    )
    sizes = {name: result["map_size"][name] for name in names}
    if coarse := [f"{h} x {w} for {name}" for name, (h, w) in sizes.items() if min(h, w) < 4]:
        text += f" The map is only {escape(', '.join(coarse))}: too coarse to outline anything."
    yield from ("## Grad-CAM", text, report.save(figure, "gradcam", legend=False))


SECTIONS: dict[str, Callable[..., Paragraphs]] = {
    "accuracy": accuracy_section,
    "curves": curves_section,
    "errors": errors_section,
    "shortcuts": shortcuts_section,
    "ood": shift_section,
    "reliance": reliance_section,
    "fourier": fourier_section,
    "texture": texture_section,
    "shape_bias": shape_bias_section,
    "pgd": pgd_section,
    "ece": calibration_section,
    "gradcam": grad_cam_section,
}


def write_report(study: Study, outputs: Outputs) -> None:
    import matplotlib

    results, report = study.results, Report(study.results, outputs)
    paragraphs = [*opening(report)]
    for (test, *name), pictures in study.pictures.items():
        with study.carrying_on(f"report on {test}"), matplotlib.rc_context(STYLE):
            paragraphs += SECTIONS[test](report, dig(results, [test, *name]), pictures, *name)
    missing = [
        f"- {escape(name)} ({kind}): {escape(reason)}"
        for kind in ("failed", "skipped")
        for name, reason in results[kind].items()
    ]
    if missing:
        paragraphs += ["## Not run", "\n".join(missing)]
    outputs.write_text("report.md", "\n\n".join(paragraphs) + "\n")
