"""The report's tables of scores, as mean ± standard deviation over seeds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

from .markdown import table
from .results import AccuracyResult, AccuracyScores, Row, ShiftResult

T = TypeVar("T")
Keys = Sequence[str | int]  # the way to one number in a model's scores, such as ["hamming", 2]


def look_up(scores: object, keys: Keys) -> float | None:
    """Follow the keys through dictionaries and lists. None if there is no such number."""
    for key in keys:
        if isinstance(scores, list):
            scores = scores[int(key)]
        elif isinstance(scores, dict):
            scores = scores.get(key)
    return cast(float | None, scores)


def cell(row: Row[T], keys: Keys) -> str:
    mean = look_up(row["mean"], keys)
    sd = look_up(row["sd"], keys)
    if mean is None:
        return "n/a"
    if sd is not None:
        return f"{mean:.1f} ± {sd:.1f}"
    if isinstance(mean, int):  # a count
        return f"{mean:,}"
    return f"{mean:.1f}"


def by_model(rows: Mapping[str, Row[T]], columns: Mapping[str, Keys], corner: str = "Model") -> str:
    """A line for each model. `columns` has each column's title, and the keys of its number."""
    lines = []
    for name, row in rows.items():
        cells = [cell(row, keys) for keys in columns.values()]
        lines.append([name, *cells])
    return table([corner, *columns], lines)


# Accuracy


class Column(NamedTuple):
    key: str
    title: str
    meaning: str  # a sentence, but for the title with which it begins


ACCURACY_COLUMNS = [  # each is shown where it applies
    Column("balanced", "Balanced", "counts every class alike."),
    Column("worst_class", "Worst class", "is the hardest one."),
    Column("worst_group", "Worst group", "is the hardest pair of a class and a group."),
    Column(
        "follows_shortcut",
        "Follows the shortcut",
        "is how often a wrong shortcut's class is named.",
    ),
    Column("train", "Training", "is the accuracy on a sample of the run's own training images."),
    Column(
        "gap",
        "Gap",
        "is its lead over the test accuracy: if large, suspect memorising or a shortcut.",
    ),
]
MOST_LINES = 10  # in a table of classes or groups


def accuracy_table(rows: Mapping[str, Row[AccuracyScores]]) -> str:
    columns = []
    for column in ACCURACY_COLUMNS:
        if any(column.key in row["mean"] for row in rows.values()):
            columns.append(column)

    lines = []
    for name, row in rows.items():
        title = f"{name} ({len(row['runs'])} seeds)" if row["sd"] else name
        low, high = row["mean"]["interval"]
        cells = [cell(row, [column.key]) for column in columns]
        lines.append([title, cell(row, ["accuracy"]), f"{low:.1f} to {high:.1f}", *cells])
    titles = [column.title for column in columns]
    return table(["Model", "Accuracy", "95% interval", *titles], lines)


def breakdown_table(
    result: AccuracyResult | ShiftResult, names: list[str], title: str, parts: list[list[str]]
) -> str:
    """The named models' accuracy on parts of the test set, or on the hardest if there are many.

    A part is given by its keys, such as ["per_class", "cat"].
    """
    counts = result["counts"]
    rows = [cast(Row[object], result["models"][name]) for name in names]

    def total_accuracy(keys: Keys) -> float:
        return sum(look_up(row["mean"], keys) or 0 for row in rows)

    if len(parts) > MOST_LINES:
        title = f"{title}: the hardest {MOST_LINES}"
        with_images = [keys for keys in parts if look_up(counts, keys)]
        parts = sorted(with_images, key=total_accuracy)[:MOST_LINES]

    lines = []
    for keys in parts:
        part_name = " / ".join(keys[1:])
        cells = [cell(row, keys) for row in rows]
        lines.append([part_name, look_up(counts, keys), *cells])
    return table([title, "Images", *names], lines)
