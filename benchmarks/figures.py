"""Draw the manual's figures into docs/figures, from the records and the cpu tier's run folders.

    python benchmarks/figures.py [NAME ...]

A figure whose run folder or record is absent is skipped, with the command that makes it.
"""

import argparse
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import papers
import table
import torch
from canny import canny
from matplotlib.figure import Figure
from papers import CPU, PATCHES, Cell, Run
from torch import Tensor

sys.path.insert(0, str(table.ROOT))
import datasets
import entropic_aug
import evaluate
import inbiased
from evaluate import COLOURS, new_figure, show

OUT = table.ROOT / "docs" / "figures"


def run_folder(run: Run) -> Path:
    folder, command = Path("runs", f"{run.name}-0"), run.command.format(seed=0)
    if not any(folder.glob("result*.json")):
        raise FileNotFoundError(f"python {command} --out {folder}")
    return folder


def examples(split: datasets.Split, count: int = 10) -> Tensor:
    """The first image of each of the first classes."""
    firsts = [int((split.labels == label).nonzero()[0]) for label in split.labels.unique()]
    return split.images[firsts[:count]] / 255


def redrawn(run: Run) -> list[Tensor]:
    """An entropic run's Figure 3, whose first row is the originals and whose last is entropic."""
    saved = entropic_aug.read_saved(run_folder(run) / "model.pt")
    args, about = argparse.Namespace(**saved["config"]), saved["data"]
    networks = entropic_aug.build_networks(args, about["image_size"], len(about["classes"]))
    networks.load_state_dict(saved["networks"])
    data = datasets.load(args.dataset, image_size=args.image_size, limit=100)
    return entropic_aug.figure_3(networks, examples(data.train), args)


def rows(figure: Any, strips: dict[str, Tensor], title: str = "") -> None:
    """A labelled row for each batch of images."""
    grid = figure.subplots(len(strips), 1, squeeze=False)[:, 0]
    for axes, (name, images) in zip(grid, strips.items(), strict=True):
        framed = torch.nn.functional.pad(images, [1, 1, 0, 0], value=1)
        show(axes, torch.cat([*framed], 2)).set_ylabel(name, rotation=0, ha="right", va="center")
    grid[0].set_title(title)


def mean(cell: Cell) -> float:
    if not (found := table.scores(cell)):
        raise FileNotFoundError(f"python benchmarks/reproduce.py cpu  # for {cell.run.name}")
    return statistics.mean(found)


def overview() -> Figure:
    figure = new_figure(9, 3.9)
    panels: Any = figure.subfigures(2, 2, width_ratios=[2, 1])
    for (left, right), name in zip(panels, PATCHES[::2], strict=True):
        cells = CPU["crossed"][f"`{name}`"]
        images, *_, entropic = redrawn(cells["Entropic"].run)
        strips = {"Biased images": images, "InBiaseD's peer sees": inbiased.invariant_sobel(images)}
        rows(left, strips | {"Entropic images": entropic}, name)
        axes = right.subplots()
        bars = axes.barh([*cells], [*map(mean, cells.values())], color=COLOURS[:3])
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(xlim=(0, 108), ylim=(2.6, -0.6), xlabel="Test accuracy without the shortcut (%)")
    return figure


def inbiased_2() -> Figure:
    figure, names = new_figure(7, 3), papers.SHORTCUTS
    axes = figure.subplots()
    for i, row in enumerate(("Baseline", "InBiaseD")):
        cells, x = CPU["inbiased-10"][row].values(), np.arange(len(names)) + 0.4 * i - 0.2
        axes.bar(x, [*map(mean, cells)], 0.38, color=COLOURS[i], label=f"{row}, fast preset")
        published = [cell.published or 0 for cell in cells]
        axes.plot(x, published, "kD", markersize=4, label="Published" if i else None)
    axes.set_xticks(range(len(names)), names)
    axes.set(ylabel="Test accuracy (%)", ylim=(0, 100))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def inbiased_8() -> Figure:
    images = examples(datasets.load("stl10", limit=100).train, 8)
    filters = {"Sobel": inbiased.sobel, "Invariant Sobel": inbiased.invariant_sobel, "Canny": canny}
    figure = new_figure(8, 3.6)
    rows(figure, {"Image": images} | {name: edges(images) for name, edges in filters.items()})
    return figure


def entropic_1() -> Figure:
    figure = new_figure(5, 3.8)
    panels: Any = figure.subfigures(3, 1)
    for panel, name in zip(panels, PATCHES, strict=True):
        data = datasets.load(name, limit=100)
        rows(panel, {"Training": examples(data.train), "Test": examples(data.test)}, name)
    return figure


def entropic_4() -> Figure:
    figure = new_figure(5, 3)
    axes = figure.subplots()
    for i, (name, row) in enumerate(CPU["noise-curve"].items()):
        mean(cell := row[PATCHES[0]])
        run = table.records(cell.run)[0]
        curve = run["test_accuracy_by_epoch"]
        steps = run["config"]["epoch_steps"] * np.arange(1, len(curve) + 1)
        axes.plot(steps, curve, color=COLOURS[i], marker=evaluate.MARKERS[i], label=name)
    axes.set(xlabel="Step", ylabel="Test accuracy (%)", ylim=(0, 102))
    axes.legend()
    return figure


def entropic_5() -> Figure:
    figure = new_figure(5, 2.6)
    panels: Any = figure.subfigures(2, 1)
    for panel, name in zip(panels, PATCHES[::2], strict=True):
        images, *_, expected = redrawn(CPU["entropic-2"]["No entropy"][name].run)
        rows(panel, {"Original": images, "Expected": expected}, name)
    return figure


def entropic_6() -> Figure:
    figure, strips = new_figure(6, 2.6), {}
    for eps in ("eps 0.001", "eps 0.01", "eps 0.1"):
        run = CPU["entropic-2"][f"No disentanglement, {eps}"][PATCHES[2]].run
        strips["Original"], strips[eps] = redrawn(run)
    rows(figure, strips, PATCHES[2])
    return figure


def entropic_7() -> Figure:
    run = papers.train(
        papers.ENTROPIC, "bar", "fast", "entropic", "", "--image-size 64 --epochs 20"
    )
    figure, strips = new_figure(6.5, 3.6), redrawn(run)
    names = ["x_1", "x_2", "x_1, x_2's shortcut", "x_2, x_1's shortcut", "Entropic x_1"]
    rows(figure, dict(zip(names, strips, strict=True)))
    return figure


def tiny_imagenet() -> None:
    """InBiaseD's Figures 3 to 7, as evaluate.py drew them."""
    folder = run_folder(CPU["inbiased-5"]["InBiaseD"]["Radius 0"].run)
    for name in ("corruptions", "fourier", "texture", "pgd", "calibration", "gradcam"):
        shutil.copy(folder / f"{name}.png", OUT / f"tiny-imagenet-{name}.png")


def shortcuts() -> None:
    folder = run_folder(CPU["shortcut-maps"]["`cifar10`"]["cat"].run)
    shutil.copy(folder / "shortcuts.png", OUT)


FIGURES: list[Callable[[], Figure | None]] = [overview, inbiased_2, inbiased_8, tiny_imagenet]
FIGURES += [entropic_1, entropic_4, entropic_5, entropic_6, entropic_7, shortcuts]


def main() -> None:
    drawers = {draw.__name__.replace("_", "-"): draw for draw in FIGURES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(drawers)} (default: all)")
    names = parser.parse_args().names or drawers
    if unknown := set(names) - drawers.keys():
        parser.error(f"there is no figure {min(unknown)}, only {', '.join(drawers)}")
    OUT.mkdir(exist_ok=True)
    for name in names:
        try:
            with matplotlib.rc_context(evaluate.STYLE):
                if figure := drawers[name]():
                    figure.savefig(OUT / f"{name}.png", dpi=110, bbox_inches="tight")
        except FileNotFoundError as missing:
            print(f"{name} is skipped. First run: {missing}")


if __name__ == "__main__":
    main()
