"""The figures of a report. matplotlib is slow to import, so that waits until its use."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

import torch
from torch import Tensor

from .. import datasets
from ..outputs import Outputs
from .markdown import escape
from .models import floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.typing import RcKeyType

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
STYLE: "dict[RcKeyType, object]" = {
    "text.parse_math": False,  # a class may be named $x$
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
HEAT_COLOURS = "inferno"
WRONG = "✗"  # marks a wrong answer. A gallery draws a title that has it in red.

# A gallery's sizes, in inches
IMAGE_SIDE = 1.2
TITLED_ROW_HEIGHT = 1.5
LABEL_WIDTH = 1.6

GalleryRow = tuple[str, Tensor | Sequence[Tensor], Sequence[object]]  # a label, images, any titles
Scale = tuple[str, float, float]  # a heat map's label, and the values of its darkest and brightest


def new_figure(width: float, height: float) -> "Figure":
    """The sizes are in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def heat(shares: Tensor) -> Tensor:
    """Maps from 0 to 1 -> images from dark to bright."""
    from matplotlib import colormaps

    rgba = colormaps[HEAT_COLOURS](shares.cpu().numpy())  # ... x H x W x 4
    return torch.from_numpy(rgba[..., :3]).movedim(-1, -3)


class Figures:
    """Writes figures into a report's folder, and gives the Markdown that shows them."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        from matplotlib.font_manager import findfont, get_font

        font = get_font(findfont("DejaVu Sans"))
        name = " ".join(datasets.legible(name).split())
        drawable = "".join(letter for letter in name if font.get_char_index(ord(letter)))
        if drawable == name and len(name) <= width:
            return name
        if name not in self.notes:
            self.notes.append(name)
        start = drawable[: width - len("…[99]")]
        return f"{start}…[{self.notes.index(name) + 1}]"

    def gallery(self, name: str, rows: Sequence[GalleryRow], scale: Scale | None = None) -> str:
        """Write rows of images as a figure. With a `scale`, it has a colour bar for heat maps."""
        columns = max(len(images) for _, images, _ in rows)
        height = sum(TITLED_ROW_HEIGHT if titles else IMAGE_SIDE for _, _, titles in rows)
        figure = new_figure(IMAGE_SIDE * columns + LABEL_WIDTH, height)
        bare = {"xticks": [], "yticks": [], "frame_on": False}
        grid = figure.subplots(len(rows), columns, squeeze=False, subplot_kw=bare)

        for line, (label, images, titles) in zip(grid, rows, strict=True):
            wrapped = textwrap.fill(self.label(label, width=40), width=14)
            line[0].set_ylabel(wrapped, rotation=0, ha="right", size=9, parse_math=False)
            for axes, image in zip(line, images, strict=False):
                pixels = floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy()
                last_shown = axes.imshow(pixels, HEAT_COLOURS, interpolation="nearest")
            for axes, title in zip(line, titles, strict=False):
                colour = "#C00000" if WRONG in str(title) else "black"
                axes.set_title(title, fontsize=8, color=colour)

        if scale:
            label, low, high = scale
            last_shown.set_clim(low, high)
            figure.colorbar(last_shown, ax=grid, label=label, fraction=0.03)
        return self.write(figure, name)

    def write(self, figure: "Figure", name: str) -> str:
        """Write the figure, and return the Markdown that shows it, with any notes below."""
        with self.outputs.write(f"{name}.png") as path:
            figure.savefig(path, dpi=150, bbox_inches="tight")
        notes = [f"[{number}] {note}" for number, note in enumerate(self.notes, start=1)]
        self.notes = []
        link = f"![{escape(name)}]({quote(name)}.png)"
        if not notes:
            return link
        return f"{link}\n\n{escape('; '.join(notes))}"
