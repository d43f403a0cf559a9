"""Write results up: Markdown, figures, and the opening of an evaluation's report."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..files import Outputs
from ..messages import legible, some
from ..training.backbones import is_own, is_timm
from .figures import COLOURS, MARKERS, Figures
from .markdown import escape, table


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


class Report(Figures):
    """What the sections share: the results, and how each model looks in every figure."""

    def __init__(self, results: dict[str, Any], outputs: Outputs) -> None:
        super().__init__(outputs)
        self.results, self.rows = results, [*results.get("runs", [])]
        # A figure has room for as many models as there are colours: the baseline, and the best.
        ranked = self.rows.copy()
        if found := results.get("accuracy"):
            ranked.sort(key=lambda name: -found["models"][name]["mean"]["accuracy"])
            ranked.sort(key=lambda name: name in found["against"])
        self.drawn = [name for name in self.rows if name in ranked[: len(COLOURS)]]

    def look(self, name: str) -> dict[str, Any]:
        index = self.drawn.index(name)
        return {"color": COLOURS[index], "marker": MARKERS[index % len(MARKERS)]}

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

    def save(self, figure: Any, name: str) -> str:
        lines = [figure.axes[0].plot([], [], **self.look(row))[0] for row in self.drawn]
        labels = [self.label(row, 40) for row in self.drawn]
        figure.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return self.write(figure, name)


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
