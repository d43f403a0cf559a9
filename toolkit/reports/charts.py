"""Charts that compare models, with one colour and marker for a model throughout a report."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict, TypeVar

import numpy as np

from ..outputs import Outputs
from .figures import COLOURS, MARKERS, Figures
from .results import Results, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

T = TypeVar("T", bound=Mapping[str, object])


class Look(TypedDict):
    """Keywords for matplotlib."""

    color: str
    marker: str


def rows_to_draw(names: list[str], results: Results) -> list[str]:
    """A figure has room for as many models as there are colours: the baseline, and the best."""
    ranked = names
    if "accuracy" in results:
        accuracy = results["accuracy"]

        def rank(name: str) -> tuple[bool, float]:
            has_a_baseline = name in accuracy["against"]  # False, which sorts first, if it is one
            return has_a_baseline, -accuracy["models"][name]["mean"]["accuracy"]

        ranked = sorted(names, key=rank)
    chosen = ranked[: len(COLOURS)]
    return [name for name in names if name in chosen]


class Report(Figures):
    """What a report's sections share: the results, and how each model looks in every figure."""

    def __init__(self, results: Results, outputs: Outputs) -> None:
        super().__init__(outputs)
        self.results = results
        self.rows = list(results.get("runs", {}))  # the names of all but the ensembles
        self.drawn = rows_to_draw(self.rows, results)

    def look(self, name: str) -> Look:
        index = self.drawn.index(name)
        return Look(color=COLOURS[index], marker=MARKERS[index % len(MARKERS)])

    def plot(self, axes: "Axes", rows: Mapping[str, Row[T]], key: str) -> None:
        """Draw each model's list of accuracies under `key`, in a band of one standard deviation."""
        for name in self.drawn:
            row = rows[name]
            look = self.look(name)
            mean = np.array(row["mean"][key], float)  # None becomes NaN, which is not drawn
            sd = np.array(row["sd"][key] if row["sd"] else 0, float)
            axes.plot(mean, markersize=4, clip_on=False, **look)
            axes.fill_between(range(len(mean)), mean - sd, mean + sd, fc=look["color"], alpha=0.2)

    def save(self, figure: "Figure", name: str) -> str:
        """Write a chart with a legend of the models, and return the Markdown that shows it."""
        lines = []
        for row in self.drawn:
            lines += figure.axes[0].plot([], [], **self.look(row))  # for the legend alone
        labels = [self.label(row, width=40) for row in self.drawn]
        figure.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return self.write(figure, name)


def finish_plot(axes: "Axes", settings: Sequence[float], label: str, chance: float) -> None:
    """Label what `Report.plot` drew: evenly spaced settings, and the accuracy of guessing."""
    axes.axhline(chance, color="grey", linestyle=":", linewidth=1)
    axes.text(0, chance, "chance", va="top", color="grey")
    axes.set_xticks(range(len(settings)), [f"{setting:g}" for setting in settings])
    axes.set(xlabel=label, ylabel="Accuracy (%)", ylim=(0, None))
