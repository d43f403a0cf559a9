"""Write the manual's tables from the records in benchmarks/results, and print them.

A page asks for a table with the two lines `<!-- table: NAME -->` and `<!-- end -->`.
A table shows what has run, and a line under it counts any cells that have not.
"""

import json
import os
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import departures
import plans
import record
from photographs import advice, copies, cures, diagnoses, many_classes, recipe
from plans import Cell, Run, Table
from record import Record

if TYPE_CHECKING:
    from speed import Timing

ROOT = Path(__file__).parents[1]


def records(run: Run) -> dict[int, Record]:
    return record.of_seeds(run.name, run.seeds)


def scores(cell: Cell) -> list[float]:
    """The cell's figure for each seed that has run."""
    found = []
    for seed in range(cell.run.seeds):
        path = record.find(f"{cell.run.name}-{seed}")
        if path:
            value = json.loads(path.read_text())
            for key in cell.keys:
                value = value[key.format(seed=seed) if isinstance(key, str) else key]
            found.append(value)
    return found


def summary(cell: Cell, with_published: bool = True) -> str:
    """Such as `97.2 ± 1.7 (3) *[98.4]*`, and nothing if the cell has not run."""
    values = scores(cell)
    if not values:
        return ""
    text = f"{statistics.mean(values):.1f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.1f} ({len(values)})"
    if with_published and cell.published is not None:
        text += f" *[{cell.published:.1f}]*"
    return text


def markdown(corner: str, rows: dict[str, dict[str, str]]) -> str:
    """A table of row -> column -> text, without its empty rows and columns."""
    rows = {name: row for name, row in rows.items() if any(row.values())}
    if not rows:
        return ""
    named = dict.fromkeys(column for row in rows.values() for column in row)
    columns = [column for column in named if any(row.get(column) for row in rows.values())]
    header = [corner, *columns]
    lines = [header, ["---" for _ in header]]
    for name, row in rows.items():
        lines.append([name, *(row.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def results(table: Table) -> str:
    rows = {
        name: {column: summary(cell) for column, cell in row.items()} for name, row in table.items()
    }
    return markdown("", rows)


def with_settings(table: Table) -> str:
    """The results and, if any is beside a published figure, how its run differs from the paper."""
    return f"{results(table)}\n\n{departures.of_table(table)}".strip()


def headline() -> str:
    """The README's table, in which the published figures have a column of their own."""
    table = plans.TIERS["readme"]["headline"]
    rows = {}
    for name, row in table.items():
        (published,) = [cell.published for cell in row.values() if cell.published]
        ours = {column: summary(cell, with_published=False) for column, cell in row.items()}
        rows[name] = {"Published": f"{published:.1f}", **ours}
    return f"{markdown('', rows)}\n\n{departures.of_table(table)}"


def cells_to_run(table: Table) -> int:
    return sum(not records(cell.run) for row in table.values() for cell in row.values())


def of_tier(tier: str, name: str, table: Table) -> str:
    command = f"`python benchmarks/reproduce.py {tier} --tables {name}`"
    text = with_settings(table)
    if not text:
        return f"This table has not been run: {command} makes it."
    if cells_to_run(table):
        text += f"\n\nCells that have not been run: {cells_to_run(table)}. {command} adds them."
    return text


def at_the_papers_size() -> str:
    """Each table of the paper tier that has any record, and a line on the rest."""
    parts = []
    tables = plans.TIERS["paper"]
    done = {name: {run for run in plans.runs_of(tables[name]) if records(run)} for name in tables}
    for name, runs in done.items():
        is_repeated = any(runs < others for others in done.values())  # by a fuller table
        if runs and not is_repeated:
            caption = plans.FILES["paper", name]["caption"]
            parts.append(f"{caption}:\n\n{with_settings(tables[name])}")
    left = sum(cells_to_run(table) for table in plans.TIERS["paper"].values())
    if left:
        parts.append(
            f"The other {left} cells of the papers' tables have not run:\n"
            "`python benchmarks/reproduce.py paper` adds them."
        )
    return "\n\n".join(parts)


def machines(found: list[Record]) -> str:
    """The devices, threads and torch versions that some records name."""
    devices = set()
    threads = set()
    for each in found:
        hardware = each["hardware"]
        if hardware.get("device", "cpu") == "cpu":
            devices.add(str(hardware["processor"]))
            threads.add(str(hardware.get("threads", hardware["cores"])))
        else:
            devices.add(str(hardware["device"]))
    versions = sorted({each["versions"]["torch"] for each in found})
    text = f"Hardware: {'; '.join(sorted(devices))}."
    if threads:
        text += f" CPU threads: {' or '.join(sorted(threads, key=int))}."
    return f"{text} Torch: {', '.join(versions)}."


def hardware() -> str:
    """Of the training runs."""
    found = [record.read(path) for path in record.RESULTS.glob("*/*.json")]
    found = [each for each in found if "test_accuracy" in each]
    minutes = statistics.median(each["seconds"] for each in found) / 60
    in_bf16 = sum(bool(each["config"].get("bf16")) for each in found)
    return (
        f"{machines(found)}\nOf {len(found)} training runs, {in_bf16} have `--bf16`, "
        f"and the median took {minutes:.0f} minutes."
    )


# The records of speed.py


def speed_files(pattern: str) -> list[Path]:
    return sorted(record.RESULTS.glob(f"speed/{pattern}.json"))


def timings(device: str) -> "list[Timing]":
    return [json.loads(path.read_text()) for path in speed_files(f"{device}-*")]


def speed(device: str) -> str:
    rows = {}
    for case in timings(device):
        seconds = case["median"]
        *_, peak = case["peak_megabytes"].values()  # the GPU's, if there is one
        rows[case["case"]] = {
            "Images an epoch": str(case["images"]),
            "Images a second": f"{case['images'] / seconds['ours']:,.0f}",
            "Speed-up over the usual loop": f"{seconds['baseline'] / seconds['ours']:.2f}",
            "Time over the floor's": f"{seconds['ours'] / seconds['floor']:.2f}",
            "Peak memory (MB)": f"{peak:,}",
        }
    return markdown("Case", rows) or (
        f"This has not been timed: run `python benchmarks/speed.py --device {device}`."
    )


def evaluation_records() -> list[dict[str, Any]]:
    found = [json.loads(path.read_text()) for path in speed_files("evaluate-*")]
    return sorted(found, key=lambda each: (each["network"], each["images"]))


def evaluation_speed() -> str:
    rows: dict[str, dict[str, str]] = {}
    for found in evaluation_records():
        for name, timing in found["tests"].items():
            ratio = (timing["seconds"] - timing["drawing"]) / timing["bare"]
            row = rows.setdefault("ood" if name.startswith("ood") else name, {})
            row[f"{found['network']}, {found['images']:,}"] = (
                f"{timing['seconds']:.1f} ({ratio:.2f})"
            )
    return markdown("Test", rows)


def attack_speed() -> str:
    rows = {}
    for found in evaluation_records():
        for name, attack in found["pgd"].items():
            row = {"Seconds": f"{attack['seconds']:.1f}"}
            for eps, accuracy in zip(found["eps"], attack["accuracy"], strict=True):
                row[f"eps {eps:g}"] = f"{accuracy:.1f}"
            rows[f"{found['network']}, {found['images']:,}: {name}"] = row
    return markdown("Attack", rows)


TABLES: dict[str, Callable[[], str]] = {
    **{
        f"{tier} {name}": partial(of_tier, tier, name, table)
        for tier in ("cpu", "tuning")
        for name, table in plans.TIERS[tier].items()
    },
    "headline": headline,
    "paper": at_the_papers_size,
    "hardware": hardware,
    "diagnoses": diagnoses.table,
    "copies": lambda: markdown("Set", copies.rows()),
    "many classes": lambda: markdown("Classes", many_classes.rows()),
    "speed evaluation": evaluation_speed,
    "speed attack": attack_speed,
    "speed cpu": partial(speed, "cpu"),
    "speed cuda": partial(speed, "cuda"),
    "recipe": lambda: markdown("What is timed", recipe.rows()),
    "cures": lambda: markdown("Set", cures.accuracy_rows()),
    "cures mean": lambda: markdown("", {"Accuracy (%)": cures.accuracy_rows()["Mean"]}),
    "cures verdicts": cures.verdicts,
    "cures parts": lambda: markdown("The part", cures.part_rows()),
    "advice": lambda: markdown("Set", advice.advice_rows()),
    "reliance": lambda: f"{markdown('Model', advice.reliance_rows())}\n\n{advice.ranking()}",
    "speed hardware": lambda: machines([record.read(path) for path in speed_files("*")]),
}


def pages() -> list[Path]:
    return [
        ROOT / "README.md",
        *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")]),
    ]


def filled(text: str) -> str:
    """A page's text, with each table that it asks for written afresh."""
    pattern = re.compile(r"<!-- table: (.*?) -->.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda m: f"<!-- table: {m[1]} -->\n{TABLES[m[1]]()}\n<!-- end -->", text)


def write_pages() -> None:
    for page in pages():
        text = page.read_text(encoding="utf-8")
        new = filled(text)
        if new != text:
            temporary = page.with_suffix(f".{os.getpid()}.tmp")
            temporary.write_text(new, encoding="utf-8")
            os.replace(temporary, page)


if __name__ == "__main__":
    write_pages()
    print(*(f"{name}\n\n{table()}" for name, table in TABLES.items()), sep="\n\n")
