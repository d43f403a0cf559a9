"""Draw the walk through one batch that opens each method's page, from the demo's runs.

make demo
python benchmarks/walks.py
"""

import argparse
import sys
from pathlib import Path

import matplotlib
import torch
from figures import OUT, examples, rows
from matplotlib.figure import Figure
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import inbiased
from evaluate import COLOURS, STYLE, new_figure

BATCH_SIZE = 8
ROW_LABEL = {"rotation": 0, "ha": "right", "va": "center"}


def inbiased_walk(demo: Path) -> Figure:
    """Test digits, whose colours mislead, and what each network makes of them."""
    model = inbiased.load_model(demo / "inbiased")
    x = examples(datasets.load("drawn-digits", image_size=model.image_size).test, BATCH_SIZE)
    pictures = {"The images, x": x, "Their edges, x_ib": model.edges(x)}
    logits = {
        "The ShapeNet\nsays": inbiased.load_model(demo / "inbiased", "shape")(x),
        "The RGB network\nsays": model(x),
        "With no peer,\nit would say": inbiased.load_model(demo / "plain")(x),
    }

    figure = new_figure(9, 4.8)
    grid = figure.subplots(len(pictures) + len(logits), BATCH_SIZE, squeeze=False)
    for line, title in zip(grid, pictures | logits, strict=True):
        line[0].set_ylabel(title, **ROW_LABEL)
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


def entropic_walk(demo: Path) -> Figure:
    """Training digits, each in its class's colour, and the decoder's two drawings of each."""
    method = entropic_aug.load_networks(demo / "entropic")
    x1 = examples(datasets.load("drawn-digits").train, BATCH_SIZE)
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


FIGURES = {"inbiased-walk": inbiased_walk, "entropic-walk": entropic_walk}


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    with datasets.command_line(), torch.no_grad(), matplotlib.rc_context(STYLE):
        for name, draw in FIGURES.items():
            figure = draw(Path("runs/demo"))
            figure.savefig(OUT / f"{name}.png", dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
