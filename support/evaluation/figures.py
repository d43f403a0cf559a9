"""The figures of a report."""

import textwrap
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor

from ..files import Outputs
from ..messages import legible
from .markdown import escape
from .models import floats

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
STYLE: Any = {"text.parse_math": False, "text.usetex": False}  # a class may be named $x$
STYLE |= {"font.size": 9, "axes.titlesize": 9, "axes.spines.top": False, "axes.spines.right": False}


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height), layout="constrained")


def heat(shares: Tensor) -> Tensor:
    """Maps from 0 to 1 -> images from dark to bright."""
    from matplotlib import colormaps

    return torch.from_numpy(colormaps["inferno"](shares.cpu().numpy())[..., :3]).movedim(-1, -3)


class Figures:
    """Writes figures into a report's folder, and gives the Markdown that shows them."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        from matplotlib.font_manager import findfont, get_font

        name, font = " ".join(legible(name).split()), get_font(findfont("DejaVu Sans"))
        drawable = "".join(letter for letter in name if font.get_char_index(ord(letter)))
        if drawable == name and len(name) <= width:
            return name
        self.notes += [] if name in self.notes else [name]
        return f"{drawable[: width - 5]}…[{self.notes.index(name) + 1}]"

    def gallery(self, name: str, rows: Sequence[tuple[str, Any, Any]], scale: Any = None) -> str:
        """Rows of a label, images and any titles. A `scale` is a heat map's label, low and high."""
        columns = max(len(images) for _, images, _ in rows)
        figure = new_figure(1.2 * columns + 1.6, sum(1.5 if titles else 1.2 for *_, titles in rows))
        bare = {"xticks": [], "yticks": [], "frame_on": False}
        grid = figure.subplots(len(rows), columns, squeeze=False, subplot_kw=bare)
        for line, (label, images, titles) in zip(grid, rows, strict=True):
            label = textwrap.fill(self.label(label, 40), 14)
            line[0].set_ylabel(label, rotation=0, ha="right", size=9, parse_math=False)
            for axes, image in zip(line, images, strict=False):
                pixels = floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy()
                shown = axes.imshow(pixels, "inferno", interpolation="nearest")
            for axes, title in zip(line, titles, strict=False):
                axes.set_title(title, fontsize=8, color="#C00000" if "✗" in str(title) else "k")
        if scale:
            shown.set_clim(*scale[1:])
            figure.colorbar(shown, ax=grid, label=scale[0], fraction=0.03)
        return self.write(figure, name)

    def write(self, figure: Any, name: str) -> str:
        """Write the figure, and return the Markdown that shows it."""
        with self.outputs.write(f"{name}.png") as path:
            figure.savefig(path, dpi=150, bbox_inches="tight")
        notes, self.notes = [f"[{i + 1}] {note}" for i, note in enumerate(self.notes)], []
        return f"![{escape(name)}]({quote(name)}.png)\n\n{escape('; '.join(notes))}".strip()
