"""How the runs of a table differ from the paper's settings, read from their records.

Every recorded setting is compared, unless it is named here as one that changes no result. So a new
flag, or a changed preset, is listed without anyone having to remember it.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import baselines
import record
from plans import Cell, Run, Table
from record import Record

sys.path.insert(0, str(Path(__file__).parents[1]))
import entropic_aug
import inbiased

Place = tuple[str, str]  # a cell's row and column

MOST_IN_SIGHT = 6  # lines. A longer list is folded.
PLACES = "dataset", "data_dir", "out", "device"
SPEED = "compile", "cuda_graph", "channels_last", "fused", "on_device"
LENGTH = "least_epochs", "least_steps"  # a record has the epochs that these gave
READING = "find_copies", "split_rule", "keep_together", "grey_bits"  # of a user's own images
NO_DIFFERENCE = {
    *PLACES,
    *SPEED,
    *LENGTH,
    *READING,
    "method",
    "preset",
    "seed",
    "resume",
    "time_limit",
}
OF_A_PEER = {"decision_weights", "feature_weights", "edges"}
# The paper does without a setting that its script lacks. That is 0 or None, but for these.
NEUTRAL = {"head_boost": 1, "eps": 8.0, "optimiser": "sgd"}


@cache
def papers_settings(run: Run) -> dict[str, object]:
    """Those of a run of the paper tier, less what we add to it: clipping, and bfloat16."""
    scripts = {"inbiased": inbiased, "entropic_aug": entropic_aug, "baselines": baselines}
    args = scripts[Path(run.script).stem].parse_args([*run.command.split()[1:], "--device", "cpu"])
    return NEUTRAL | vars(args) | {"clip": 0.0, "bf16": False}


def in_words(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(in_words, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)


def describe(key: str, ours: object, theirs: object) -> str:
    """Such as: `--lr 0.01` *[0.1]*. A setting that the paper does without has no brackets."""
    flag = key.replace("_", "-")
    if isinstance(ours, bool):
        return f"`--{flag}`" if ours else f"`--no-{flag}`"
    text = f"`--{flag} {in_words(ours)}`"
    return f"{text} *[{in_words(theirs)}]*" if theirs else text


def unread(config: Mapping[str, object]) -> set[str]:
    """The settings that a run has, and that do nothing in it."""
    by_method = {"plain": OF_A_PEER, "shape": OF_A_PEER - {"edges"}, "self-distil": {"edges"}}
    keys = set(by_method.get(str(config["method"]), ()))
    if config["method"] != "ldd":
        keys.add("swap_after")
    if str(config["arch"]).startswith("timm/"):  # it brings its own
        keys.add("weights")
    return keys


def differences(found: Record, theirs: Mapping[str, object]) -> list[str]:
    """Between one training run's record and the paper's settings."""
    config = found["config"]
    texts = []
    for key in sorted(config.keys() - NO_DIFFERENCE - unread(config)):
        ours = config[key]
        if (ours or None) != (theirs.get(key) or None):
            texts.append(describe(key, ours, theirs.get(key)))
    if config["dataset"] == "bar":
        texts.append("centre crops, where the paper squeezes each image to 128 pixels")
    if found["data"]["source"].startswith("class folders"):
        counts = f"{found['data']['train']:,} training and {found['data']['test']:,} test images"
        texts.append(f"a copy in class folders, with {counts}")
    return texts


def of_cell(cell: Cell) -> list[str]:
    """The differences of any of a cell's seeds. An evaluation has those of its training runs."""
    if cell.theirs is None:
        return []
    texts = []
    pairs = zip(cell.run.needs or [cell.run], cell.theirs.needs or [cell.theirs], strict=True)
    for ours, theirs in pairs:
        for found in record.of_seeds(ours.name, ours.seeds).values():
            texts += differences(found, papers_settings(theirs))
    return [*dict.fromkeys(texts)]


def name_cells(places: list[Place], every: list[Place]) -> str:
    """Some of a table's cells in few words: whole rows, whole columns, or rows on columns."""
    if places == every:
        return "All"
    columns_by_row = defaultdict(list)
    for row, column in places:
        columns_by_row[row].append(column)
    rows_by_columns = defaultdict(list)
    for row, columns in columns_by_row.items():
        rows_by_columns[", ".join(columns)].append(row)

    if places == [place for place in every if place[0] in columns_by_row]:
        return "; ".join(columns_by_row)
    named = dict.fromkeys(column for _, column in places)
    if places == [place for place in every if place[1] in named]:
        return ", ".join(named)
    return ". ".join(f"{'; '.join(rows)} ({columns})" for columns, rows in rows_by_columns.items())


def of_table(table: Table) -> str:
    """A list with a line for each set of cells that differ alike. Nothing, if none is compared."""
    compared = {
        (row, column): cell
        for row, cells in table.items()
        for column, cell in cells.items()
        if cell.theirs and record.of_seeds(cell.run.name, cell.run.seeds)
        if cell.keys != ("val_accuracy",)  # it has the run of the cell beside it
    }
    if not compared:
        return ""
    places_by_text = defaultdict(list)
    for place, cell in compared.items():
        for text in of_cell(cell):
            places_by_text[text].append(place)
    if not places_by_text:
        return "These runs have the paper's settings."

    texts_by_places = defaultdict(list)
    for text, places in sorted(places_by_text.items(), key=lambda item: -len(item[1])):
        texts_by_places[name_cells(places, [*compared])].append(text)
    lines = [f"- {cells}: {', '.join(texts)}" for cells, texts in texts_by_places.items()]
    listed = "\n".join(lines)
    if len(lines) <= MOST_IN_SIGHT:
        return f"These settings differ from *[the paper's]*:\n\n{listed}"
    title = f"{len(places_by_text)} settings differ from <i>[the paper's]</i>"
    return f"<details><summary>{title}</summary>\n\n{listed}\n\n</details>"
