"""Write results up: Markdown, figures, and the opening of an evaluation's report."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .backbones import is_own, is_timm
from .images import some
from .models import floats
from .saved import Outputs


def legible(text: Any) -> str:
    """A file name that is not UTF-8 reaches Python with surrogates: read those as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), str(text))


COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
WRONG = "#C00000"  # for a wrong answer
STYLE: Any = {
    "text.parse_math": False,  # a class may be named $x$
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def escape(text: Any) -> str:
    """Text that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(legible(text).split()))


def table(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def dig(value: Any, keys: Sequence[Any]) -> Any:
    """What lies at a path of keys, or None."""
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
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def show(axes: Any, image: Tensor) -> Any:
    axes.imshow(floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[], frame_on=False)
    return axes


def draw_chance(axes: Any, chance: float) -> None:
    axes.axhline(chance, color="grey", ls=":", lw=1)
    below = {"xytext": (3, -4), "textcoords": "offset points", "va": "top", "color": "grey"}
    axes.annotate("chance", (0, chance), xycoords=axes.get_yaxis_transform(), fontsize=8, **below)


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
        from matplotlib import font_manager

        self.font = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def look(self, name: str) -> dict[str, Any]:
        index = self.drawn.index(name)
        return {"color": COLOURS[index], "marker": MARKERS[index % len(MARKERS)]}

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        name = " ".join(legible(name).split())
        drawable = "".join(letter for letter in name if ord(letter) in self.font)
        if drawable == name and len(name) <= width:
            return name
        if name not in self.notes:
            self.notes.append(name)
        return f"{drawable[: width - 5]}…[{self.notes.index(name) + 1}]"

    def label_row(self, axes: Any, name: str) -> None:
        text = textwrap.fill(self.label(name, 40), 14)
        axes.set_ylabel(text, rotation=0, ha="right", va="center")

    def plot(self, axes: Any, result: dict[str, Any], key: str, xs: Sequence[float]) -> None:
        """Accuracy at evenly spaced settings: a line a model, in a band of one deviation."""
        for name in self.drawn:
            row, look = result["models"][name], self.look(name)
            mean, sd = (np.array(dig(row, [k, key]) or 0, float) for k in ("mean", "sd"))
            axes.plot(mean, markersize=4, clip_on=False, **look)
            band = range(len(xs)), mean - sd, mean + sd
            axes.fill_between(*band, color=look["color"], alpha=0.2, lw=0)
        draw_chance(axes, result["chance"])
        axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
        axes.set(ylabel="Accuracy (%)", ylim=(0, None))
        axes.grid(axis="y", alpha=0.3)

    def save(self, figure: Any, name: str, legend: bool = True) -> str:
        """Write the figure, and return the Markdown that shows it."""
        if legend:
            from matplotlib.lines import Line2D

            lines = [Line2D([], [], **self.look(row)) for row in self.drawn]
            labels = [self.label(row, 40) for row in self.drawn]
            columns = max(1, int(figure.get_figwidth() * 11) // (8 + max(map(len, labels))))
            figure.set_figheight(figure.get_figheight() + 0.2 * ((len(lines) - 1) // columns))
            figure.legend(lines, labels, loc="outside lower center", ncols=columns)
        with self.outputs.write(f"{name}.png") as path:
            figure.savefig(path, dpi=150, bbox_inches="tight")
        notes = "; ".join(escape(f"[{i + 1}] {note}") for i, note in enumerate(self.notes))
        self.notes = []
        return f"![{escape(name)}]({quote(name)}.png)\n\n{notes}".strip()


# The opening


CUES = {
    "border": "the border",
    "colours": "the overall colours",
    "masks": "what is outside the masks",
}


def verdict(report: Report, result: dict[str, Any], key: str, where: str) -> str:
    """Which model is best on a set, if it can say, and whether each lead is more than chance."""
    scores = {name: result["models"][name]["mean"][key] for name in report.rows}
    top, count, chance = max(scores.values()), result["images"], result["chance"]
    best, standing = (
        [name for name, score in scores.items() if score == top],
        "scores highest, with",
    )
    drops = [
        {name: cue["models"][name]["mean"]["drop"] for name in scores}
        for cue in relied_on(report, best)
    ]
    if top <= chance + 1.96 * math.sqrt(chance * (100 - chance) / count):
        doubt = "That is no better than guessing, as far as these images show. "
    elif result["shifted"] or not scores.keys() - best:
        doubt = ""
    elif any(max(each[name] for name in best) > min(each.values()) for each in drops):
        doubt = (
            "But it relies more than its rivals do on a cue that these images share (see below). "
        )
    elif "ood" in report.results or result["random_split"] and "reliance" not in report.results:
        doubt = "Images like the training images share their shortcuts, and so reward cheating. "
    else:
        doubt = ""
    standing = standing if doubt else "tie for best, with" if best[1:] else "is best, with"
    text = (
        f"On {count:,} {where}, **{escape(some(best))}** {standing if len(scores) > 1 else 'scores'} "
        f"{top:.1f}%. {doubt}Guessing would score {chance:.1f}%."
    )
    if result["copies"]:
        text += f" Left out: {result['copies']:,} training images, or copies of them."
    if result["unknown_classes"]:
        text += (
            f" Left out, as not all models know them: {escape(some(result['unknown_classes']))}."
        )
    lines = [f"{text}\n"]
    for name in (name for name in report.drawn if name in result["against"]):
        lead = result["against"][name]
        (low, high), side = lead["interval"], "below" if lead["difference"] < 0 else "above"
        luck = "could be chance" if low <= 0 <= high else "is more than chance"
        lines.append(
            f"- **{escape(name)}** is {abs(lead['difference']):.1f} points {side} "
            f"{escape(lead['baseline'])}, which {luck} (95% interval {low:+.1f} to {high:+.1f})."
        )
    return "\n".join(lines).strip()


def relied_on(report: Report, names: list[str]) -> list[dict[str, Any]]:
    cues = report.results.get("reliance", {}).values()
    return [cue for cue in cues if any(cue["models"][name]["relies"] for name in names)]


def reliance_verdict(report: Report) -> Iterator[str]:
    for name in report.drawn:
        if cues := relied_on(report, [name]):
            cue = max(cues, key=lambda cue: cue["models"][name]["mean"]["drop"])
            found, words = cue["models"][name]["mean"], CUES[cue["cue"]]
            yield (
                f"**{escape(name)} relies on {words}.** It scores {found['own']:.0f}% when an image "
                f"takes {words} of another from its class, but {found['other']:.0f}% when that comes "
                "from another class."
            )
    if relied_on(report, report.drawn):
        yield (
            "A cue can be a true one, as colour is for fruit. It is a shortcut if it will not hold "
            "where the model is used, and the accuracy there will then be lower than here."
        )
    elif cues := report.results.get("reliance", {}):
        tried = " or ".join(CUES[cue] for cue in cues)
        yield f"No model was found to rely heavily on {tried}. Other shortcuts would not show here."


def headlines(report: Report) -> Iterator[str]:
    """A shifted set leads, since it shows what the others can only hint at."""
    results = report.results
    for name, result in results.get("ood", {}).items():
        yield verdict(report, result, "unmasked", f"shifted images ({escape(name)})")
    if "accuracy" in results:
        where = "holdout images" if results["config"]["holdout"] else "test images"
        yield verdict(report, results["accuracy"], "accuracy", where)
    yield from reliance_verdict(report)


ADDITIONS = "masks adversarial balance_classes balance_cues balance_groups shuffle_channels clip"
METHOD_ADDITIONS = " transplant train_on_hybrids instance_norm gate decoys overshoot edges"


def runs_table(runs: dict[str, list[dict[str, Any]]]) -> str:
    """What each run was. The last column also has whatever tells runs of one method apart."""
    firsts = {name: row[0] for name, row in runs.items() if row}
    values, lines = defaultdict(set), []
    for run in firsts.values():
        for key, value in run["settings"].items():
            values[run["script"], run["config"]["method"], key].add(repr(value))
    for name, run in firsts.items():
        config = run["settings"]
        method, arch, flags = config["method"], config["arch"], []
        ours = (ADDITIONS + METHOD_ADDITIONS * (method != "plain")).split()
        for key, value in config.items():
            has_column = key in ("seed", "arch", "weights", "freeze", "image_size", "epochs")
            varies = len(values[run["script"], method, key]) > 1
            if (key in ours and value) or (varies and not has_column):
                flags.append(key.replace("_", "-") + ("" if value is True else f" {value}"))
        weights = "pretrained" if is_timm(arch) else "your own" if is_own(arch) else "random"
        weights = config["weights"] or weights
        if config["freeze"]:
            weights += f", {config['freeze']:.0%} frozen"
        sizes = config["image_size"], config["epochs"] or "n/a", len(runs[name])
        lines.append([name, method, arch, weights, *sizes, ", ".join(flags)])
    header = ["Run", "Method", "Network", "Starting weights", "Size", "Epochs", "Seeds"]
    return table([*header, "Additions and other settings"], lines)


def opening(report: Report) -> Iterator[str]:
    results, config = report.results, report.results["config"]
    dataset = f": {escape(Path(config['dataset']).name)}" if config["dataset"] else ""
    yield f"# What the models have learned{dataset}"
    yield from headlines(report)
    sets = [results.get("accuracy", {}), *results.get("ood", {}).values()]
    if any(each.get("against") for each in sets):
        yield (
            "Each interval is paired: it compares two models on the same images. It allows for the "
            "luck of training only where a model has several seeds."
        )
    yield from (f"**Warning:** {escape(warning)}" for warning in results["warnings"])
    for name in (name for name, row in results["runs"].items() if not row):
        yield f"{escape(name)} was given images of {results['image_sizes'][name]} pixels."
    if any(results["runs"].values()):
        yield from ("## The runs", runs_table(results["runs"]))
    if any(row[1:] for row in results["runs"].values()):
        yield "± is the standard deviation over seeds. Pictures of examples are the first seed's."
    if len(report.drawn) < len(report.rows):
        yield (
            f"The sentences above, the figures and the tables by class have {len(report.drawn)} of "
            f"the {len(report.rows)} models: the baseline and the most accurate, if accuracy was "
            "tested. results.json has them all."
        )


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
