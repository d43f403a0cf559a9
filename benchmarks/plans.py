"""Read the files in tables/, which give the command, the seeds and the figure of each cell.

README.md describes their form.
"""

import math
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "tables"
RUN_FOLDER = re.compile(r"runs/([\w.-]+)-(?:\{seed\}|0)")  # as a command names one that it reads

Settings = dict[str, Any]  # a table's file, or a part of it


@dataclass(frozen=True)
class Run:
    """A command, less its seed."""

    name: str
    command: str
    seeds: int = 1

    @property
    def script(self) -> str:
        return self.command.split()[0]

    @property
    def needs(self) -> list["Run"]:
        """The runs whose folders it reads."""
        return [RUNS[name] for name in dict.fromkeys(RUN_FOLDER.findall(self.command))]


@dataclass(frozen=True)
class Cell:
    run: Run
    keys: tuple[str | int, ...] = ("test_accuracy",)  # the way to the figure in a record
    published: float | None = None
    theirs: Run | None = None  # the run with the settings that gave the published figure


Table = dict[str, dict[str, Cell]]  # row -> column -> cell


def read_cell(settings: Settings, row: str, column: str) -> Cell:
    def filled(text: str) -> str:
        text = text.replace("{set}", settings.get("set", column))
        return text.replace("{model}", settings.get("model", ""))

    run = Run(filled(settings["name"]), filled(settings["command"]), settings.get("seeds", 1))
    keys = settings.get("figure", ["test_accuracy"])
    cell = Cell(run, tuple(filled(key) if isinstance(key, str) else key for key in keys))
    if "published" in settings:
        by_column = dict(zip(settings["columns"], settings["published"], strict=True))
        published = by_column[column]
        if not math.isnan(published):
            return replace(cell, published=published, theirs=run)
    elif "paper_table" in settings:
        papers = TIERS["paper"][settings["paper_table"]]
        their_row = settings.get("paper_row", row)
        their_column = filled(settings.get("paper_column", column))
        theirs = papers.get(their_row, {}).get(their_column, cell)  # the paper may lack this cell
        return replace(cell, published=theirs.published, theirs=theirs.theirs)
    return cell


def read_table(file: Settings) -> Table:
    """A cell has the table's settings, unless its column, its row or it itself has others."""
    table: Table = {}
    for row, of_row in file["row"].items():
        table[row] = {}
        for column in (file | of_row)["columns"]:
            of_column = file.get("column", {}).get(column, {})
            of_cell = of_row.get("column", {}).get(column, {})
            table[row][column] = read_cell(file | of_column | of_row | of_cell, row, column)
    return table


def runs_of(table: Table) -> list[Run]:
    return [cell.run for row in table.values() for cell in row.values()]


TIERS: dict[str, dict[str, Table]] = {"paper": {}, "cpu": {}, "tuning": {}, "readme": {}}
FILES: dict[tuple[str, str], Settings] = {}  # by tier and name
RUNS: dict[str, Run] = {}
for tier, tables in TIERS.items():  # the paper's come first, since the others refer to them
    for path in sorted(FOLDER.glob(f"{tier}/*.toml")):
        file = tomllib.loads(path.read_text(encoding="utf-8"))
        FILES[tier, path.stem] = file
        tables[path.stem] = read_table(file)
        RUNS |= {run.name: run for run in runs_of(tables[path.stem])}
        RUNS |= {name: Run(name, **about) for name, about in file.get("needs", {}).items()}
