"""Time epochs of both methods against the usual research code, and against the floor.

    python benchmarks/speed.py
    python benchmarks/speed.py --cases inbiased-mlp --compile cuda-graph --tag graph
    python benchmarks/speed.py --cases recipe  # whole processes: see photographs/recipe.py

Ours is the script's own `train`. After each of its epochs, every loop of rivals.py runs an epoch of
as many steps. The first round warms up, and the rest give a median. The images are random ones of
the case's size, so no data set is needed. Only two of them are scored, and nothing is saved. Each
case has its own process, so that its peak memory is its own.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict
from unittest.mock import patch

import rivals
import torch
from photographs import recipe
from record import RESULTS, commit, machine

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import inbiased


class Case(NamedTuple):
    flags: str  # the data set only chooses the preset's values
    cpu_steps: int  # of an epoch
    cpu_batch_size: int


DIGITS = "--dataset builtin:colored-mnist-fg --image-size 28"
CIFAR = "--dataset builtin:cifar10 --image-size 32"
PATCH = "--dataset builtin:located-patch-cifar10 --image-size 32"
CASES = {
    "inbiased-mlp": Case(f"{DIGITS} --preset paper --arch mlp", 40, 128),
    "inbiased-convnet": Case(f"{DIGITS} --preset fast --arch convnet", 20, 128),
    "inbiased-convnet-cifar10": Case(f"{CIFAR} --preset fast --arch convnet", 30, 64),
    "inbiased-resnet18": Case(f"{CIFAR} --preset paper --arch resnet18", 4, 64),
    "inbiased-resnet18-cifar": Case(f"{CIFAR} --preset paper --arch resnet18-cifar", 2, 16),
    "entropic-stridenet": Case(f"{PATCH} --preset fast --arch stridenet", 20, 64),
    "entropic-lenet": Case(f"{PATCH} --preset paper --arch lenet", 2, 32),
    "entropic-resnet18-cifar": Case(f"{PATCH} --preset paper --arch resnet18-cifar", 2, 4),
}


class Timing(TypedDict):
    """A case's record. The loops are "ours", "floor", and "baseline" with some workers."""

    case: str
    flags: str
    images: int  # an epoch
    seconds: dict[str, list[float]]  # of each loop's epochs
    median: dict[str, float]
    peak_megabytes: dict[str, int]  # of the host, and of any device


def peak_megabytes(is_cuda: bool) -> dict[str, int]:
    """Of this process so far. Windows does not tell the host's."""
    peaks = {"host": 0}
    if sys.platform != "win32":
        import resource

        unit = 2**20 if sys.platform == "darwin" else 2**10
        peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // unit
    if is_cuda:
        peaks["device"] = torch.cuda.max_memory_allocated() // 2**20
    return peaks


class Race:
    """Between the epochs of a script's `train`, it runs an epoch of each other loop."""

    def __init__(self, args: argparse.Namespace, steps: int) -> None:
        self.args = args
        self.is_cuda = args.device.startswith("cuda")
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.loops: dict[str, rivals.Loop] = {}

        count = steps * args.batch_size
        shape = count, 3, args.image_size, args.image_size
        train = datasets.Split(torch.randint(256, shape).byte(), torch.arange(count) % 10)
        self.data = datasets.Data(datasets.DIGITS, train, None, train[torch.arange(2)])
        self.started = self.now()

    def now(self) -> float:
        if self.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_epoch(self, metrics: datasets.Metrics) -> None:
        self.seconds["ours"].append(self.now() - self.started)
        if not self.loops:
            self.memory = peak_megabytes(self.is_cuda)  # before any rival has added to it
            self.loops = self.other_loops()
        for name, loop in self.loops.items():
            started = self.now()
            loop()
            self.seconds[name].append(self.now() - started)
        self.started = self.now()

    def other_loops(self) -> dict[str, rivals.Loop]:
        loops = {"floor": rivals.floor(self.args, self.data)}  # first, so nearest in time to ours
        most = min(4, os.cpu_count() or 1)
        for workers in [most] if self.is_cuda else [0, most]:  # on a CPU, they compete for cores
            loops[f"baseline, {workers} workers"] = rivals.baseline(self.args, self.data, workers)
        return loops


def measure(case: str, options: argparse.Namespace, extra: list[str]) -> Timing:
    flags, steps, cpu_batch_size = CASES[case]
    if options.device == "cuda":
        steps = 20 if "resnet" in case else 60
    else:
        flags += f" --batch-size {cpu_batch_size}"
    script = inbiased if case.startswith("inbiased") else entropic_aug
    with tempfile.TemporaryDirectory() as out, patch.object(script, "save"):
        own = ["--epochs", str(options.rounds + 1), "--device", options.device, "--out", out]
        args = script.parse_args([*flags.split(), *own, "--no-find-copies", *extra])
        race = Race(args, steps)
        script.train(args, data=race.data, on_epoch=race.on_epoch)

    median = {name: statistics.median(each[1:]) for name, each in race.seconds.items()}
    median["baseline"] = min(seconds for name, seconds in median.items() if "baseline" in name)
    return Timing(
        case=f"{case}-{options.tag}" if options.tag else case,
        flags=flags,
        images=len(race.data.train),
        seconds=race.seconds,
        median=median,
        peak_megabytes=race.memory,
    )


def print_timing(timing: Timing) -> None:
    median = timing["median"]
    print(f"\n{timing['case']}, peak memory {timing['peak_megabytes']} MB")
    print(f"{'':22}seconds  baseline / this  this / floor")
    for name, seconds in median.items():
        gain = median["baseline"] / seconds
        print(f"{name:22}{seconds:7.2f}{gain:17.2f}{seconds / median['floor']:14.2f}")
    print(f"Our first epoch took {timing['seconds']['ours'][0]:.0f} seconds.")


def keep(path: Path, command: list[str], device: str, figures: Mapping[str, object]) -> None:
    """Write a record: the command, its figures and the machine."""
    about = datasets.environment(device)
    record = {
        "command": shlex.join(["python", *command]),
        "commit": commit(),
        **figures,
        "versions": about["versions"],
        "hardware": {**about["hardware"], **machine()},
    }
    path.write_text(json.dumps(record, indent=2) + "\n")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.epilog = "Other flags, such as --bf16 or --compile, go to the method script."
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*CASES, "recipe"], default=[*CASES], help="default: loops")
    add("--rounds", type=datasets.at_least(1, int), default=5, help="timed epochs of each loop")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tag", help="added to the record's name, for a case that you give other flags")
    add("--out", type=Path, default=RESULTS / "speed", help="the folder for the records")
    options, extra = parser.parse_known_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)

    command = ["benchmarks/speed.py", *argv]
    if len(options.cases) > 1:
        for case in options.cases:
            subprocess.run([sys.executable, __file__, *argv, "--cases", case], check=True)
    elif options.cases == ["recipe"]:
        seconds = recipe.measure(options.device)
        keep(options.out / "recipe.json", command, options.device, {"seconds": seconds})
        print(json.dumps(seconds, indent=2))
    else:
        timing = measure(options.cases[0], options, extra)
        keep(
            options.out / f"{options.device}-{timing['case']}.json", command, options.device, timing
        )
        print_timing(timing)


if __name__ == "__main__":
    with datasets.command_line(tf32=True):
        main(sys.argv[1:])
