"""Write results up: Markdown, figures, and the opening of an evaluation's report."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .backbones import is_own, is_timm
from .messages import legible, some
from .models import floats
from .saved import Outputs

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
STYLE: Any = {"text.parse_math": False, "text.usetex": False}  # a class may be named $x$
STYLE |= {"font.size": 9, "axes.titlesize": 9, "axes.spines.top": False, "axes.spines.right": False}


def escape(text: Any) -> str:
    """Text that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(legible(text).split()))


def table(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def dig(value: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        value = value[key] if isinstance(value, list) else (value or {}).get(key)
    return value


def cell(row: dict[str, Any], *keys: Any) -> str:
    mean, sd = dig(row, ["mean", *keys]), dig(row, ["sd", *keys])
    if mean is None or type(mean) is int and sd is None:
        return "n/a" if mean is None else f"{mean:,}"
    return f"{mean:.1f}" + ("" if sd is None else f" ± {sd:.1f}")


def by_model(rows: dict[str, Any], columns: dict[Any, list[Any]], corner: str = "Model") -> str:
    """A line for each model, and a column for each path of keys into its results."""
    lines = [[name, *(cell(row, *keys) for keys in columns.values())] for name, row in rows.items()]
    return table([corner, *columns], lines)


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height), layout="constrained")


def heat(shares: Tensor) -> Tensor:
    """Maps from 0 to 1 -> images from dark to bright."""
    from matplotlib import colormaps

    return torch.from_numpy(colormaps["inferno"](shares.cpu().numpy())[..., :3]).movedim(-1, -3)


class Report:
    """What the sections share: the results, and how each model looks in every figure."""

    def __init__(self, results: dict[str, Any], outputs: Outputs) -> None:
        self.results, self.outputs, self.rows = results, outputs, [*results.get("runs", [])]
        # A figure has room for as many models as there are colours: the baseline, and the best.
        ranked = self.rows.copy()
        if found := results.get("accuracy"):
            ranked.sort(key=lambda name: -found["models"][name]["mean"]["accuracy"])
            ranked.sort(key=lambda name: name in found["against"])
        self.drawn = [name for name in self.rows if name in ranked[: len(COLOURS)]]
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def look(self, name: str) -> dict[str, Any]:
        index = self.drawn.index(name)
        return {"color": COLOURS[index], "marker": MARKERS[index % len(MARKERS)]}

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        from matplotlib.font_manager import findfont, get_font

        name, font = " ".join(legible(name).split()), get_font(findfont("DejaVu Sans"))
        drawable = "".join(letter for letter in name if font.get_char_index(ord(letter)))
        if drawable == name and len(name) <= width:
            return name
        self.notes += [] if name in self.notes else [name]
        return f"{drawable[: width - 5]}…[{self.notes.index(name) + 1}]"

    def plot(self, axes: Any, result: dict[str, Any], key: str, xs: Any, label: str) -> None:
        """Accuracy at evenly spaced settings: a line a model, in a band of one deviation."""
        for name in self.drawn:
            row, look = result["models"][name], self.look(name)
            mean, sd = (np.array(dig(row, [k, key]) or 0, float) for k in ("mean", "sd"))
            axes.plot(mean, markersize=4, clip_on=False, **look)
            axes.fill_between(range(len(xs)), mean - sd, mean + sd, fc=look["color"], alpha=0.2)
        axes.axhline(chance := result["chance"], color="grey", ls=":", lw=1)
        axes.text(0, chance, "chance", va="top", color="grey")
        axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
        axes.set(xlabel=label, ylabel="Accuracy (%)", ylim=(0, None))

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
        return self.save(figure, name, legend=False)

    def save(self, figure: Any, name: str, legend: bool = True) -> str:
        """Write the figure, and return the Markdown that shows it."""
        if legend:
            lines = [figure.axes[0].plot([], [], **self.look(row))[0] for row in self.drawn]
            labels = [self.label(row, 40) for row in self.drawn]
            figure.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        with self.outputs.write(f"{name}.png") as path:
            figure.savefig(path, dpi=150, bbox_inches="tight")
        notes, self.notes = [f"[{i + 1}] {note}" for i, note in enumerate(self.notes)], []
        return f"![{escape(name)}]({quote(name)}.png)\n\n{escape('; '.join(notes))}".strip()


CUES = {"border": "the border", "colours": "the overall colours", "masks": "what is masked out"}


def verdict(report: Report, result: dict[str, Any], key: str, where: str) -> str:
    """Which model is best on a set, if it can say, and whether each lead is more than chance."""
    scores = {name: result["models"][name]["mean"][key] for name in report.rows}
    top, count, chance = max(scores.values()), result["images"], result["chance"]
    best, doubt = [name for name, score in scores.items() if score == top], ""
    cues = [cue["models"] for cue in report.results.get("reliance", {}).values()]
    if top <= chance + 1.96 * math.sqrt(chance * (100 - chance) / count):
        doubt = "That is no better than guessing, as far as these images show. "
    elif not result["shifted"] and scores.keys() - best:
        if "ood" in report.results or result["random_split"] and not cues:
            doubt = "Images like the training images share their shortcuts, and reward cheating. "
        for cue, name in product(cues, best):
            more = cue[name]["mean"]["drop"] - min(row["mean"]["drop"] for row in cue.values())
            if cue[name]["interval"][0] > 0 and more > (0 if cue[name]["relies"] else 5):
                doubt = "But it relies more than a rival does on a cue that these images share. "
    standing = "tie for best, with" if best[1:] else "is best, with"
    standing = "scores" if doubt or len(scores) == 1 else standing
    text = f"On {count:,} {where}, **{escape(some(best))}** {standing} {top:.1f}%. {doubt}"
    text += f"Guessing would score {chance:.1f}%."
    if result["copies"]:
        text += f" Left out: {result['copies']:,} training images, or copies of them."
    if unknown := escape(some(result["unknown_classes"])):
        text += f" Left out, as not all models know them: {unknown}."
    lines = [f"{text}\n"]
    for name, lead in ((n, result["against"][n]) for n in report.drawn if n in result["against"]):
        (low, high), side = lead["interval"], "below" if lead["difference"] < 0 else "above"
        luck = "could be chance" if low <= 0 <= high else "is more than chance"
        gap = f"{abs(lead['difference']):.1f} points {side} {escape(lead['baseline'])}"
        span = f"95% interval {low:+.1f} to {high:+.1f}"
        lines.append(f"- **{escape(name)}** is {gap}, which {luck} ({span}).")
    return "\n".join(lines).strip()


def headlines(report: Report) -> Iterator[str]:
    """A shifted set leads, since it shows what the others can only hint at."""
    results, cues = report.results, report.results.get("reliance", {})
    for name, result in results.get("ood", {}).items():
        yield verdict(report, result, "unmasked", f"shifted images ({escape(name)})")
    if "accuracy" in results:
        where = "holdout images" if results["config"]["holdout"] else "test images"
        yield verdict(report, results["accuracy"], "accuracy", where)
    cheats = [n for n in report.drawn if any(cue["models"][n]["relies"] for cue in cues.values())]
    for name in cheats:
        rows = {CUES[cue]: result["models"][name] for cue, result in cues.items()}
        words = max(rows, key=lambda cue: (rows[cue]["relies"], rows[cue]["mean"]["drop"]))
        own, other = (rows[words]["mean"][key] for key in ("own", "other"))
        yield (
            f"**{escape(name)} relies on {words}.** It scores {own:.0f}% when an image takes "
            f"{words} of another from its class, but {other:.0f}% when it is from another class."
        )
    if cheats:
        yield "A cue can be a true one, as colour is for fruit. If it is not, expect less in use."
    elif tried := " or ".join(map(CUES.__getitem__, cues)):
        yield f"No model leans heavily on {tried}. Other shortcuts would not show here."


ADDITIONS = "masks zoom adversarial balance_classes balance_cues balance_groups shuffle_channels"
OF_A_METHOD = " clip transplant train_on_hybrids instance_norm gate decoys overshoot leak edges"


def runs_table(runs: dict[str, list[dict[str, Any]]]) -> str:
    """What each run was. The last column also has whatever tells runs of one method apart."""
    firsts, lines = {name: row[0]["settings"] for name, row in runs.items() if row}, []
    for name, config in firsts.items():
        method, arch, frozen = config["method"], config["arch"], config["freeze"]
        alike = [c for c in firsts.values() if c["method"] == method and c.keys() == config.keys()]
        ours = filter(config.get, (ADDITIONS + OF_A_METHOD * (method != "plain")).split())
        varying = {k for k, v in config.items() for c in alike if c[k] != v and v is not False}
        keys = {*ours, *varying} - {"seed", "arch", "weights", "freeze", "image_size", "epochs"}
        flags = [f"{k.replace('_', '-')} {config[k]}".removesuffix(" True") for k in sorted(keys)]
        weights = "pretrained" if is_timm(arch) else "your own" if is_own(arch) else "random"
        weights = (config["weights"] or weights) + f", {frozen:.0%} frozen" * bool(frozen)
        sizes = config["image_size"], config["epochs"] or "n/a", len(runs[name])
        lines.append([name, method, arch, weights, *sizes, ", ".join(flags)])
    header = ["Run", "Method", "Network", "Starting weights", "Size", "Epochs", "Seeds"]
    return table([*header, "Additions and other settings"], lines)


def opening(report: Report) -> Iterator[str]:
    results, dataset = report.results, Path(report.results["config"]["dataset"] or "").name
    yield f"# What the models have learned{dataset and ': '}{escape(dataset)}"
    yield from headlines(report)
    yield from (f"**Warning:** {escape(warning)}" for warning in results["warnings"])
    for name in (name for name, row in results["runs"].items() if not row):
        yield f"{escape(name)} was given images of {results['image_sizes'][name]} pixels."
    if any(results["runs"].values()):
        yield from ("## The runs", runs_table(results["runs"]))
    if any(row[1:] for row in results["runs"].values()):
        yield "± is the standard deviation over seeds. Pictures of examples are the first seed's."
    elif report.rows[1:]:
        yield "With one seed, an interval allows for the draw of the images, but not of training."
    if len(report.drawn) < len(report.rows):
        yield f"Figures have only the baseline and the most accurate: {len(report.drawn)} models."


def as_text(value: str) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it shows it."""
    is_formula = re.match(r"\s*[=+@-]|[\t\r]", value) and not re.fullmatch(r"-\d+", value)
    return legible(f"'{value}" if is_formula else value)


def draw_samples(rows: dict[str, Tensor]) -> Image.Image:
    """A labelled row for each batch of images in [0, 1]."""
    import torchvision

    images = torch.cat([*rows.values()]).float().cpu().clamp(0, 1)
    size, columns = images.shape[-1], len(images) // len(rows)
    side = size * math.ceil(128 / size) if size <= 256 else 256  # small pixels stay sharp
    images = F.interpolate(images, side, mode="nearest" if size <= 256 else "area")
    grid = torchvision.utils.make_grid(images, columns, padding=4, pad_value=1)
    grid = F.pad(grid, [170, 0], value=1)
    picture = Image.fromarray((255 * grid).round().byte().permute(1, 2, 0).numpy())
    for i, label in enumerate(rows):
        middle, font = (85, (i + 0.5) * (side + 4)), ImageFont.load_default(18)
        text = "\n".join(textwrap.wrap(label, 16))
        ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm", align="center")
    return picture
