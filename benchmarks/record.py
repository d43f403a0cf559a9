"""Run a command and keep its record as benchmarks/results/DATASET/NAME.json.

    python benchmarks/record.py NAME inbiased.py --dataset colored-mnist-fg --preset fast
    python benchmarks/record.py NAME evaluate.py runs/mine

The output folder is runs/NAME. A broken training run goes on, and a finished one is only recorded.
An evaluation or a diagnosis is run afresh.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

RESULTS = Path(__file__).parent / "results"


class DataRecord(TypedDict):
    source: str
    train: int  # the number of images
    test: int


class Record(TypedDict, total=False):
    """What the tables read of a record by name. All else that the command wrote is there too."""

    command: str
    commit: str | None  # of the code that ran, with "-dirty" if it had changes. Older ones lack it.
    seconds: float
    config: dict[str, object]
    data: DataRecord
    hardware: dict[str, object]
    versions: dict[str, str]
    test_accuracy: float
    test_accuracy_by_epoch: list[float]
    uniform_ce_by_epoch: list[float]


def trains(script: str) -> bool:
    """Whether a script takes --seed and --resume, and writes result.json."""
    return Path(script).name not in ("evaluate.py", "diagnose.py", "cure.py")


def short_name(dataset: str) -> str:
    """A built-in set's name, a folder's name, or that of the folder that holds a CSV list."""
    path = Path(dataset).absolute()
    return path.parent.name if path.suffix.lower() == ".csv" else path.name


def folder_for(result: Record) -> Path:
    """The folder of the data set that a record's command names, or that its runs do."""
    words = shlex.split(result["command"])
    if "--dataset" in words:
        return RESULTS / short_name(words[words.index("--dataset") + 1])
    # Only shape bias is measured with no data set of the model's own.
    return RESULTS / short_name(str(result["config"]["dataset"] or "cue-conflict"))


def find(name: str) -> Path | None:
    return next(RESULTS.glob(f"*/{name}.json"), None)


def read(path: Path) -> Record:
    return json.loads(path.read_text())


def of_seeds(name: str, seeds: int) -> dict[int, Record]:
    """A run's records by seed, for the seeds that have run."""
    paths = {seed: find(f"{name}-{seed}") for seed in range(seeds)}
    return {seed: read(path) for seed, path in paths.items() if path}


def commit() -> str | None:
    """The checkout's, or None in a copy that has no history. Records and pages are no change."""
    git = ["git", "-C", str(Path(__file__).parents[1])]
    try:
        name = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
        changes = subprocess.check_output([*git, "status", "--porcelain", "--", "*.py"])
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{name}-dirty" if changes else name


def finished(name: str) -> bool:
    """Whether the run itself is here. A record may come from another machine."""
    return any(Path("runs", name, file).exists() for file in ("result.json", "results.json"))


def machine() -> dict[str, object]:
    names = [platform.processor() or platform.machine()]
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or names
    return {"processor": names[0], "cores": os.cpu_count()}


def training(out: Path) -> Record:
    """result.json with the curves of the run."""
    result = json.loads((out / "result.json").read_text())
    epochs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for key in ("test_accuracy", "entropy", "uniform_ce", "eps"):
        if key in epochs[0]:
            result[f"{key}_by_epoch"] = [epoch[key] for epoch in epochs]
    return result


def evaluation(out: Path) -> Record:
    """results.json with each model's means alone. The training runs have their own records."""
    text = (out / "results.json").read_text(encoding="utf-8")
    result = json.loads(text, object_hook=lambda row: row["mean"] if "sd" in row else row)
    for key in ("runs", "curves", "gradcam", "errors", "verdict"):  # prose and pictures' details
        result.pop(key, None)
    return result


def of_folder(out: Path, command: list[str], code: str | None, seconds: float = 0) -> Record:
    """The record of a command that has finished in `out`, at the commit `code`."""
    result = Record(command=shlex.join(["python", *command]), commit=code, seconds=seconds)
    result.update(training(out) if trains(command[0]) else evaluation(out))  # with its own seconds
    result["hardware"] = result.get("hardware", {}) | machine()
    return json.loads(json.dumps(result).replace(f'"{Path.cwd()}/', '"'))  # paths in the checkout


def keep(name: str, result: Record) -> None:
    """Write a record, in place of any earlier one of that name."""
    earlier = find(name)
    path = folder_for(result) / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_suffix(".tmp")
    temporary.write_text(json.dumps(result, indent=2) + "\n")
    os.replace(temporary, path)
    if earlier and earlier != path:  # the name was last used on another data set
        earlier.unlink()


def record(name: str, command: list[str], time_limit: float | None = None) -> bool:
    """Whether the command finished, and so has a record. A failure raises CalledProcessError."""
    out = Path("runs", name)
    is_training = trains(command[0])
    flags = ["--out", str(out)]
    if is_training:
        flags.append("--resume")
        if time_limit is not None:
            flags += ["--time-limit", str(time_limit)]
    code = commit()  # now, since the checkout may move on while the command runs
    started = time.monotonic()
    subprocess.check_call([sys.executable, *command, *flags])
    if is_training and not (out / "result.json").exists():
        return False
    keep(name, of_folder(out, command, code, time.monotonic() - started))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="of the output folder and of the record")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its flags")
    args = parser.parse_args()
    with suppress(subprocess.CalledProcessError):
        if record(args.name, args.command):
            return
    sys.exit(f"runs/{args.name} has not finished, so there is no record")


if __name__ == "__main__":
    main()
