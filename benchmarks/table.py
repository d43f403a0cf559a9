"""Write the manual's tables from the records in benchmarks/results, and print them.

A page asks for a table with the two lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import os
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import papers
import record
from papers import Cell, Run, Table

ROOT = Path(__file__).parents[1]
Record = dict[str, Any]


def read(name: str) -> Record:
    return json.loads((record.RESULTS / f"{name}.json").read_text())


def records(run: Run) -> dict[int, Record]:
    seeds = [s for s in range(3) if (record.RESULTS / f"{run.name}-{s}.json").exists()]
    return {seed: read(f"{run.name}-{seed}") for seed in seeds}


def scores(cell: Cell) -> list[float]:
    found: list[Any] = []
    for seed, value in records(cell.run).items():
        for key in cell.keys:
            value = value[key.format(seed=seed) if isinstance(key, str) else key]  # type: ignore[index]
        found.append(value)
    return found


def summary(values: list[float]) -> str:
    if len(values) > 1:
        return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f} ({len(values)})"
    return f"{values[0]:.1f}" if values else "not run"


def markdown(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def hardware(found: list[Record]) -> str:
    names = {
        f"{h['processor']}, {h['threads']} thread{'s' * (h['threads'] > 1)}"
        if h["device"] == "cpu"
        else h["device"]
        for h in (each["hardware"] for each in found)
    }
    return "; ".join(sorted(names))


def behind(cells: list[Cell]) -> list[Record]:
    """The records of the training runs behind some cells."""
    runs = dict.fromkeys(run for cell in cells for run in cell.run.needs or [cell.run])
    return [each for run in runs for each in records(run).values()]


def results(table: Table, details: bool = True) -> str:
    columns = [*dict.fromkeys(column for row in table.values() for column in row)]
    rows = []
    for name, row in table.items():
        line = [name]
        for cell in map(row.get, columns):
            published = f" *[{cell.published:.1f}]*" if cell and cell.published is not None else ""
            line.append(summary(scores(cell)) + published if cell else "")
        cells = [*row.values()] * details
        if minutes := sorted(each["seconds"] / 60 for each in behind(cells)):
            line.append(" to ".join(dict.fromkeys(f"{minutes[i]:.1f}" for i in (0, -1))))
        rows.append(line)
    found = behind([cell for row in table.values() for cell in row.values()])
    if not details or not found:
        return markdown(["", *columns], rows)
    header = ["", *columns, "Minutes a run"]
    presets = " and ".join(sorted({f"`{each['config']['preset']}`" for each in found}))
    halves = sum(bool(each["config"].get("bf16")) for each in found)
    precision = f", {halves} of {len(found)} runs with `--bf16`" * bool(halves)
    footer = f"Preset {presets}{precision}. Hardware: {hardware(found)}."
    return markdown(header, [(line + [""])[: len(header)] for line in rows]) + f"\n\n{footer}"


def entropic_as_published() -> str:
    run = read("colored-mnist-mean-paper-entropic-cut-0")
    epochs = range(2, run["config"]["epochs"] + 1, 2)
    rows = [
        ["Test accuracy", *(f"{run['test_accuracy_by_epoch'][e - 1]:.1f}" for e in epochs)],
        ["Entropy", *(f"{run['entropy_by_epoch'][e - 1]:.2f}" for e in epochs)],
    ]
    return markdown(["Step", *(e * run["config"]["epoch_steps"] for e in epochs)], rows)


def speed(device: str, switches: bool = False) -> str:
    paths = sorted((record.RESULTS / "speed").glob(f"{device}-*.json"))
    if not (found := [json.loads(path.read_text()) for path in paths]):
        return "Not run."
    if switches:
        names = [*dict.fromkeys(k for r in found for k in r["median"] if k[:2] in ("--", "CU"))]
        rows = [
            [r["case"]]
            + [f"{m[name] / m['floor']:.2f}" if name in m else "not run" for name in names]
            + [f"{r['compile_seconds']:.0f}" if "compile_seconds" in r else "not run"]
            for r, m in ((r, r["median"]) for r in found)
        ]
        return markdown(["Case", *(f"`{name}`" for name in names), "Seconds to compile"], rows)
    rows = [
        [r["case"], r["images"], f"{r['images'] / m['ours']:,.0f}"]
        + [f"{m['baseline'] / m['ours']:.2f}", f"{m['ours'] / m['floor']:.2f}"]
        + [f"{[*r['peak_megabytes'].values()][-1]:,}"]
        for r, m in ((r, r["median"]) for r in found)
    ]
    header = ["Case", "Images an epoch", "Images a second", "Baseline / ours", "Ours / floor"]
    return markdown([*header, "Peak MB"], rows) + f"\n\nHardware: {hardware(found)}."


def loading() -> str:
    found = read("speed/loading")
    starts = "first_start", "second_start"
    rows = [
        [f"{row['images']:,}", *(f"{row[start]['seconds']:.1f}" for start in starts)]
        + [f"{row[start]['working_megabytes']:.0f}" for start in starts]
        for row in found["rows"]
    ]
    header = ["Images", "First start, seconds", "Second start", "First start, MB", "Second start"]
    processor, cores = found["hardware"]["processor"], found["hardware"]["cores"]
    return markdown(header, rows) + f"\n\nHardware: {processor}, {cores} cores."


TABLES: dict[str, Callable[[], str]] = {
    **{f"headline {name}": partial(results, t, False) for name, t in papers.HEADLINES.items()},
    **{f"cpu {name}": partial(results, table) for name, table in papers.CPU.items()},
    **{f"paper {name}": partial(results, table) for name, table in papers.PAPER.items()},
    **{f"speed {device}": partial(speed, device) for device in ("cpu", "cuda")},
    "switches cpu": partial(speed, "cpu", switches=True),
    "loading": loading,
    "entropic as published": entropic_as_published,
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def filled(text: str) -> str:
    pattern = re.compile(r"<!-- table: (.*?) -->.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda m: f"<!-- table: {m[1]} -->\n{TABLES[m[1]]()}\n<!-- end -->", text)


def write_pages() -> None:
    for page in pages():
        text = page.read_text(encoding="utf-8")
        if (new := filled(text)) != text:
            temporary = page.with_suffix(f".{os.getpid()}.tmp")
            temporary.write_text(new, encoding="utf-8")
            os.replace(temporary, page)


if __name__ == "__main__":
    write_pages()
    print(*(f"{name}\n\n{table()}" for name, table in TABLES.items()), sep="\n\n")
