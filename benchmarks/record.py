"""Run a training command and keep its record, with its curve, as benchmarks/results/NAME.json.

    python benchmarks/record.py NAME inbiased.py --dataset colored-mnist-fg --preset fast

The run folder is runs/NAME. A broken run goes on, and a finished one is only recorded.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def machine() -> dict[str, Any]:
    names = [platform.processor() or platform.machine()]
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or names
    return {"processor": names[0], "cores": os.cpu_count()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="of the run folder and of the record")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its flags")
    args = parser.parse_args()

    out = Path("runs", args.name)
    done = subprocess.run([sys.executable, *args.command, "--out", out, "--resume"])
    if done.returncode or not (out / "result.json").exists():
        sys.exit(f"{out} has not finished, so there is no record")
    command = shlex.join(["python", *args.command])
    record = {"command": command} | json.loads((out / "result.json").read_text())
    record["hardware"] |= machine()
    epochs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for key in ("test_accuracy", "entropy"):
        if key in epochs[0]:
            record[f"{key}_by_epoch"] = [epoch[key] for epoch in epochs]
    (RESULTS / f"{args.name}.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
