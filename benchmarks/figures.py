"""Draw the manual's figures into docs/figures, from the records and the runs' folders.

    python benchmarks/figures.py [NAME ...]

A figure whose run folder or record is absent is skipped, with the command that makes it.
The two walks need the runs of `make demo`.
"""

import argparse
import shutil
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import plans
import record
import table
import torch
from canny import canny
from diagrams import entropic_diagram, inbiased_diagram
from matplotlib.figure import Figure, FigureBase
from plans import Cell, Run
from torch import Tensor

sys.path.insert(0, str(table.ROOT))
import datasets
import entropic_aug
import inbiased
from evaluate import COLOURS, MARKERS, STYLE, new_figure

OUT = table.ROOT / "docs" / "figures"
DEMO = Path("runs/demo")
CPU = plans.TIERS["cpu"]
PATCHES = ["colored-mnist-mean", "colored-patch-cifar10", "located-patch-cifar10"]
WALKED = 8  # images in a walk through one batch


def run_folder(run: Run) -> Path:
    """Of seed 0."""
    name = f"{run.name}-0"
    if not record.finished(name):
        raise FileNotFoundError(f"run python {run.command.format(seed=0)} --out runs/{name}")
    return Path("runs", name)


def examples(split: datasets.Split, count: int = 10) -> Tensor:
    """The first image of each of the first classes."""
    firsts = [int((split.labels == label).nonzero()[0]) for label in split.labels.unique()]
    return split.images[firsts[:count]] / 255


def redrawn(run: Run) -> dict[str, Tensor]:
    """An entropic run's Figure 3, whose first row is the originals and whose last is entropic."""
    folder = run_folder(run)
    config = datasets.read_saved(folder / "result.json")["config"]
    data = datasets.load(config["dataset"], image_size=config["image_size"], limit=100)
    return entropic_aug.load_networks(folder).figure_3(examples(data.train))


def rows(figure: FigureBase, strips: dict[str, Tensor], title: str = "") -> None:
    """A labelled row for each batch of images."""
    grid = figure.subplots(len(strips), 1, squeeze=False)[:, 0]
    for axes, (name, images) in zip(grid, strips.items(), strict=True):
        framed = torch.nn.functional.pad(images, [1, 1, 0, 0], value=1)
        axes.imshow(torch.cat([*framed], 2).permute(1, 2, 0).clamp(0, 1), interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    grid[0].set_title(title)


def mean(cell: Cell) -> float:
    first_record(cell)
    return statistics.mean(table.scores(cell))


def overview() -> Figure:
    figure = new_figure(9, 3.9)
    panels = figure.subfigures(2, 2, squeeze=False, width_ratios=[2, 1])
    for (left, right), name in zip(panels, PATCHES[::2], strict=True):
        cells = CPU["crossed"][f"`{name}`"]
        images, *_, entropic = redrawn(cells["Entropic"].run).values()
        edges = inbiased.invariant_sobel(images)
        strips = {"Biased images": images, "Our edges": edges, "Our entropic images": entropic}
        rows(left, strips, name)
        axes = right.subplots()
        labels = ["Plain", "InBiaseD,\nour variant", "Entropic,\nour variant"]
        bars = axes.barh(labels, [*map(mean, cells.values())], color=COLOURS[:3])
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(xlim=(0, 108), ylim=(2.6, -0.6), xlabel="Test accuracy without the shortcut (%)")
    return figure


def inbiased_8() -> Figure:
    images = examples(datasets.load("stl10", limit=100).train, 8)
    filters = {"Sobel": inbiased.sobel, "Invariant Sobel": inbiased.invariant_sobel, "Canny": canny}
    figure = new_figure(8, 3.6)
    rows(figure, {"Image": images} | {name: edges(images) for name, edges in filters.items()})
    return figure


def entropic_1() -> Figure:
    figure = new_figure(5, 3.8)
    panels = figure.subfigures(3, 1, squeeze=False)[:, 0]
    for panel, name in zip(panels, PATCHES, strict=True):
        data = datasets.load(name, limit=100)
        rows(panel, {"Training": examples(data.train), "Test": examples(data.test)}, name)
    return figure


def first_record(cell: Cell) -> record.Record:
    found = table.records(cell.run).get(0)
    if not found:
        raise FileNotFoundError(f"run python benchmarks/reproduce.py cpu  # for {cell.run.name}")
    return found


def entropic_4() -> Figure:
    """The runs of Table III, epoch by epoch."""
    figure = new_figure(5.5, 3)
    axes = figure.subplots()
    for i, name in enumerate(["Standard training", "LfF", "LDD"]):
        curve = first_record(CPU["entropic-3"][name][PATCHES[0]])["test_accuracy_by_epoch"]
        axes.plot(range(1, len(curve) + 1), curve, color=COLOURS[i], marker=MARKERS[i], label=name)
    axes.set(xlabel="Epoch", ylabel="Test accuracy (%)", ylim=(0, 104), xticks=[1, 2, 3, 4])
    axes.legend()
    return figure


def entropic_curves() -> Figure:
    """The paper's method with no additions, and the curve by which the paper sets eps."""
    tables = {"The paper's size": plans.TIERS["paper"]["entropic-5"], "Narrow": CPU["narrow"]}
    figure = new_figure(9, 4.6)
    grid = figure.subplots(2, len(PATCHES), sharex=True, sharey="row", squeeze=False)
    for (above, below), name in zip(grid.T, PATCHES, strict=True):
        for colour, (size, cells) in zip(COLOURS, tables.items(), strict=False):
            cell = cells["Entropic"][name]
            for found in table.records(cell.run).values():
                curve = found["test_accuracy_by_epoch"]
                progress = 100 * np.arange(1, len(curve) + 1) / len(curve)
                term = np.array(found["uniform_ce_by_epoch"]) / found["config"]["entropy_weight"]
                above.plot(progress, curve, color=colour, label=size)
                below.plot(progress, term, color=colour)
        above.axhline(cell.published, color="grey", linestyle=":", label="Published")
        above.set(title=name, ylim=(0, 102))
        below.set(xlabel="Share of the run (%)")
    grid[0, 0].set_ylabel("Test accuracy (%)")
    grid[1, 0].set_ylabel("Eq. 2's first term,\nwithout eps")
    grid[0, 0].legend(loc="lower right")
    return figure


def narrow_samples() -> Figure:
    """What the narrow runs' decoders draw at the end."""
    figure = new_figure(6.5, 2.3 * len(PATCHES))
    panels = figure.subfigures(len(PATCHES), 1, squeeze=False)[:, 0]
    for panel, name in zip(panels, PATCHES, strict=True):
        images, _, hybrids, _, entropic = redrawn(CPU["narrow"]["Entropic"][name].run).values()
        *_, ablated = redrawn(CPU["narrow"]["No entropy"][name].run).values()
        strips = {"Originals": images, "Hybrids": hybrids, "Entropic images": entropic}
        rows(panel, strips | {"With no entropy": ablated}, name)
    return figure


def samples() -> Figure:
    """What a run draws as its samples.png, for a colour and for a patch."""
    names = PATCHES[:2]
    figure = new_figure(6.5, 2.7 * len(names))
    panels = figure.subfigures(len(names), 1, squeeze=False)[:, 0]
    for panel, name in zip(panels, names, strict=True):
        rows(panel, redrawn(CPU["crossed"][f"`{name}`"]["Entropic"].run), name)
    return figure


def inbiased_walk() -> Figure:
    """Test digits, whose colours mislead, and what each network makes of them."""
    model = inbiased.load_model(DEMO / "inbiased")
    x = examples(datasets.load("drawn-digits", image_size=model.image_size).test, WALKED)
    pictures = {"The images, x": x, "Their edges, x_ib": model.edges(x)}
    logits = {
        "The ShapeNet\nsays": inbiased.load_model(DEMO / "inbiased", "shape")(x),
        "The RGB network\nsays": model(x),
        "With no peer,\nit would say": inbiased.load_model(DEMO / "plain")(x),
    }

    figure = new_figure(9, 4.8)
    grid = figure.subplots(len(pictures) + len(logits), WALKED, squeeze=False)
    for line, title in zip(grid, pictures | logits, strict=True):
        line[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for digit, axes in enumerate(line):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if title in pictures:
                axes.imshow(pictures[title][digit].permute(1, 2, 0), interpolation="nearest")
                continue
            probabilities = logits[title][digit].softmax(0)
            said = int(probabilities.argmax())
            axes.bar(range(10), probabilities, color=COLOURS[1 if said == digit else 0])
            axes.set(ylim=(0, 1), xlabel=f"{said} ({probabilities[said]:.0%})")
    return figure


def entropic_walk() -> Figure:
    """Training digits, each in its class's colour, and the decoder's two drawings of each."""
    method = entropic_aug.load_networks(DEMO / "entropic")
    x1 = examples(datasets.load("drawn-digits").train, WALKED)
    x1, x2, hybrids, _, entropic = method.figure_3(x1).values()
    strips: dict[str, Tensor] = {
        "The originals, x1": x1,
        "Their neighbours, x2": x2,
        "The hybrids": hybrids,
        "The entropic images": entropic,
    }
    figure = new_figure(9, 3.9)
    rows(figure, strips)
    return figure


def drawn_by(run: str, name: str) -> Path:
    return run_folder(plans.RUNS[run]) / f"{name}.png"


FIGURES: dict[str, Callable[[], Figure | Path]] = {  # a figure to save, or a file to copy
    "overview": overview,
    "inbiased-diagram": inbiased_diagram,
    "entropic-diagram": entropic_diagram,
    "inbiased-walk": inbiased_walk,
    "entropic-walk": entropic_walk,
    "inbiased-8": inbiased_8,
    "entropic-1": entropic_1,
    "entropic-4": entropic_4,
    "entropic-curves": entropic_curves,
    "narrow-samples": narrow_samples,
    "samples": samples,
    "paper-samples": partial(drawn_by, "colored-patch-cifar10-paper-entropic", "samples"),
    "tiny-imagenet-corruptions": partial(drawn_by, "tiny-imagenet-fast-evaluation", "corruptions"),
    "tiny-imagenet-gradcam": partial(drawn_by, "tiny-imagenet-fast-evaluation", "gradcam"),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(FIGURES)} (default: all)")
    names = parser.parse_args(argv).names or FIGURES
    unknown = set(names) - FIGURES.keys()
    if unknown:
        parser.error(f"there is no figure {min(unknown)}, only {', '.join(FIGURES)}")
    OUT.mkdir(exist_ok=True)
    for name in names:
        try:
            with torch.no_grad(), matplotlib.rc_context(STYLE):
                figure = FIGURES[name]()
                if isinstance(figure, Path):
                    shutil.copy(figure, OUT / f"{name}.png")
                else:
                    figure.savefig(OUT / f"{name}.png", dpi=110, bbox_inches="tight")
        except (FileNotFoundError, datasets.Refusal) as missing:
            print(f"{name} is skipped: {missing}")


if __name__ == "__main__":
    main()
