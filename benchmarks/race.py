"""Time whole processes of this checkout and of an earlier commit, side by side.

    python benchmarks/race.py
    python benchmarks/race.py --cases help pair

The commands name no setting that a preset holds, unless a case shortens ours. A case runs on one
thread, except `pair`: two short runs on all cores, first in turn and then at once. Unix only.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from record import RESULTS, machine

ROOT = Path(__file__).parents[1]
INBIASED, ENTROPIC = (f"{name}.py --preset fast --dataset" for name in ("inbiased", "entropic_aug"))
CASES = {  # the command, and the flags that ours adds
    "help": ("inbiased.py --help", ""),
    "pair": ("inbiased.py --limit 6000 --epochs 1", ""),
    "colored-mnist-fg": (f"{INBIASED} colored-mnist-fg", ""),
    "colored-mnist-bg": (f"{INBIASED} colored-mnist-bg", ""),
    "colored-mnist-both": (f"{INBIASED} colored-mnist-both", ""),
    "colored-mnist-mean": (f"{ENTROPIC} colored-mnist-mean", "--epochs 2"),
    "colored-patch-cifar10": (f"{ENTROPIC} colored-patch-cifar10", "--epochs 2"),
    "located-patch-cifar10": (f"{ENTROPIC} located-patch-cifar10", "--epochs 2"),
}


def timed(tree: Path, command: str, copies: int = 1, threads: str = "1") -> dict[str, float]:
    """Seconds until all copies have ended, the last one's peak memory, and its accuracy."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "MALLOC_"))}
    environment |= {"OMP_NUM_THREADS": threads} if threads else {}
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, *shlex.split(command), "--data-dir", str(ROOT / "data")]
        words += ["--device", "cpu", "--out"]
        started = time.perf_counter()
        jobs = [
            subprocess.Popen([*words, f"{out}/{i}"], cwd=tree, env=environment, **quiet)
            for i in range(copies)
        ]
        for job in jobs:
            _, job.returncode, usage = os.wait4(job.pid, 0)
            if job.returncode:
                raise ValueError(f"this failed in {tree}: python {command}")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        found = {"seconds": time.perf_counter() - started, "megabytes": usage.ru_maxrss / unit}
        if (result := Path(out, "0", "result.json")).exists():
            found["accuracy"] = json.loads(result.read_text())["test_accuracy"]
    return found


def measure(case: str, tree: Path, command: str) -> dict[str, dict[str, float]]:
    if case == "pair":
        runs = [timed(tree, command, threads="") for _ in range(2)]
        in_turn = {"seconds": sum(run["seconds"] for run in runs)}
        at_once = {"seconds": timed(tree, command, 2, threads="")["seconds"]}
        return {"Two runs in turn": in_turn, "Two runs at once": at_once}
    if case == "help":
        commands = {"`import torch`": "-c 'import torch'", "`--help`": command}
        return {
            row: {"seconds": min(timed(tree, each)["seconds"] for _ in range(3))}
            for row, each in commands.items()
        }
    return {f"`{case}`": timed(tree, command)}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--against", default="c8c58ea", help="a commit (default: the first release)")
    add("--out", type=Path, default=RESULTS / "speed", help="the folder for the records")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.against], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for case in args.cases:
            command, flags = CASES[case]
            result = {
                "format_version": 1,
                "command": shlex.join(["python", "benchmarks/race.py", *argv]),
                "against": args.against,
                "timed": CASES[case],
                "earlier": measure(case, Path(earlier), command),
                "ours": measure(case, ROOT, f"{command} {flags}"),
                "versions": {"torch": str(torch.__version__)},
                "hardware": machine(),
            }
            print(result["earlier"], result["ours"], sep="\n")
            (args.out / f"race-{case}.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
