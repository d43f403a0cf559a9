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
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def trains(script: str) -> bool:
    """Whether a script takes --seed and --resume, and writes result.json."""
    return Path(script).name not in ("evaluate.py", "diagnose.py")


def short_name(dataset: str) -> str:
    """A built-in set's name, a folder's name, or that of the folder that holds a CSV list."""
    path = Path(dataset).absolute()
    return path.parent.name if path.suffix.lower() == ".csv" else path.name


def folder_for(result: dict[str, Any]) -> Path:
    """The folder of the data set that a record's command names, or that its runs do."""
    words = shlex.split(result["command"])
    if "--dataset" in words:
        return RESULTS / short_name(words[words.index("--dataset") + 1])
    # Only shape bias is measured with no data set of the model's own.
    return RESULTS / short_name(result["config"]["dataset"] or "cue-conflict")


def find(name: str) -> Path | None:
    return next(RESULTS.glob(f"*/{name}.json"), None)


def finished(name: str) -> bool:
    """Whether the run itself is here. A record may come from another machine."""
    return any(Path("runs", name, file).exists() for file in ("result.json", "results.json"))


def machine() -> dict[str, Any]:
    names = [platform.processor() or platform.machine()]
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or names
    return {"processor": names[0], "cores": os.cpu_count()}


def training(out: Path) -> dict[str, Any]:
    result = json.loads((out / "result.json").read_text())
    epochs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for key in ("test_accuracy", "entropy", "eps"):
        if key in epochs[0]:
            result[f"{key}_by_epoch"] = [epoch[key] for epoch in epochs]
    return result


def evaluation(out: Path) -> dict[str, Any]:
    """results.json with each model's means alone. The training runs have their own records."""
    text = (out / "results.json").read_text(encoding="utf-8")
    result = json.loads(text, object_hook=lambda row: row["mean"] if "sd" in row else row)
    left_out = "runs", "curves", "gradcam", "errors", "verdict"  # prose and pictures' details
    return {key: value for key, value in result.items() if key not in left_out}


def record(name: str, command: list[str], time_limit: float | None = None) -> bool:
    """Whether the command finished, and so has a record. A failure raises CalledProcessError."""
    out, is_training = Path("runs", name), trains(command[0])
    flags = ["--out", str(out)]
    if is_training:
        flags.append("--resume")
        if time_limit is not None:
            flags += ["--time-limit", str(time_limit)]
    started = time.monotonic()
    subprocess.run([sys.executable, *command, *flags], check=True)
    if is_training and not (out / "result.json").exists():
        return False
    result: dict[str, Any] = {"command": shlex.join(["python", *command])}
    result["seconds"] = time.monotonic() - started  # a training run knows better
    result |= training(out) if is_training else evaluation(out)
    result["hardware"] = result.get("hardware", {}) | machine()
    text = json.dumps(result, indent=2).replace(f'"{Path.cwd()}/', '"')  # paths within the checkout
    (out / "record.tmp").write_text(text + "\n")
    path, earlier = folder_for(result) / f"{name}.json", find(name)
    path.parent.mkdir(exist_ok=True)
    shutil.move(out / "record.tmp", path)
    if earlier and earlier != path:  # the name was last used on another data set
        earlier.unlink()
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
