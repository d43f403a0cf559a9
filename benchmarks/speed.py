"""Time epochs of both methods against the usual research code, and against the floor.

    python benchmarks/speed.py
    python benchmarks/speed.py --cases inbiased-mlp --compile
    python benchmarks/speed.py --cases recipe  # whole processes: see recipe.py

Ours is the script's own `train`. After each of its epochs, every other loop runs an epoch of as
many steps, on a copy of the networks. The first round warms up, and the rest give a median.
Scoring and saving are left out. Each case has its own process, so that its peak memory is its own.
"""

import argparse
import copy
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import recipe
import torch
from record import RESULTS, machine
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import inbiased
import support.training.flags
import support.training.run
import support.training.saved

DIGITS, CIFAR, PATCH = (
    "--dataset colored-mnist-fg",
    "--dataset cifar10",
    "--dataset located-patch-cifar10",
)
CASES = {  # flags; on a CPU, the steps of an epoch and the batch size
    "inbiased-mlp": (f"{DIGITS} --preset paper", 40, 128),
    "inbiased-convnet": (f"{DIGITS} --preset fast", 20, 128),
    "inbiased-convnet-cifar10": (f"{CIFAR} --preset fast --image-size 32", 30, 64),
    "inbiased-resnet18": (f"{CIFAR} --preset paper --arch resnet18", 4, 64),
    "inbiased-resnet18-cifar": (f"{CIFAR} --preset paper", 2, 16),
    "entropic-stridenet": (f"{PATCH} --preset fast", 20, 64),
    "entropic-lenet": (f"{PATCH} --preset paper", 2, 32),
    "entropic-resnet18-cifar": (f"{PATCH} --preset paper --arch resnet18-cifar", 2, 4),
}

Loop = Callable[[], None]


class OneAtATime(Dataset):
    """The baseline's data: each image is coloured, filtered, cropped and flipped when asked for."""

    def __init__(self, split: datasets.Split, args: argparse.Namespace) -> None:
        self.split, self.digits = split, datasets.has_digits(args.dataset)
        self.edges = inbiased.EDGES[args.edges] if "edges" in args else None
        if self.digits:
            self.inks = split.images.amax((2, 3), keepdim=True) / 255
            self.greys = split.images.amax(1, keepdim=True)
        padding, size = args.crop_padding, split.images.shape[-1]
        self.augment = transforms.Compose([transforms.RandomCrop(size, padding)] if padding else [])
        if args.flip:
            self.augment.transforms.append(transforms.RandomHorizontalFlip())

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        image = (self.greys[i] * self.inks[i] if self.digits else self.split.images[i]) / 255
        if self.edges:
            image = torch.cat([image, self.edges(image[None])[0]])
        return self.augment(image), self.split.labels[i]


def changed(args: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    args = argparse.Namespace(**vars(args) | changes)
    args.cuda_graph &= args.device.startswith("cuda") and args.fused and not args.compile
    return args


def updater(step: Any, args: argparse.Namespace) -> Callable[..., Tensor]:
    """Forward, backward and update on a copy of the step."""
    step = copy.deepcopy(step)
    step.to(memory_format=torch.channels_last if args.channels_last else torch.contiguous_format)
    if entropic := not isinstance(step, inbiased.Step):
        optimiser = entropic_aug.build_optimiser(step, args)
    else:
        step.args, optimiser = args, inbiased.build_optimiser(step, args)
    for group in optimiser.param_groups:  # the same work, but one batch is never learned by heart
        group |= {"lr": 1e-9, "capturable": args.cuda_graph}
    forward = torch.compile(step, dynamic=False) if args.compile else step

    def update(inputs: Any, labels: Tensor) -> Tensor:
        autocast = args.bf16 and entropic
        with torch.autocast(labels.device.type, torch.bfloat16, autocast, cache_enabled=False):
            losses = forward(inputs, labels)
        loss = torch.stack([*(losses[0] if entropic else losses).values()]).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return update


def baseline(
    step: Any, args: argparse.Namespace, split: datasets.Split, steps: int, workers: int
) -> Loop:
    update = updater(step, changed(args, bf16=False, channels_last=False, fused=False))
    images = OneAtATime(split[torch.arange(min(len(split), steps * args.batch_size))], args)
    options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(
        images, args.batch_size, shuffle=True, pin_memory=args.device != "cpu", **options
    )

    def epoch() -> None:
        for x, y in loader:
            x = x.to(args.device)
            inputs = {"rgb": x[:, :3], "shape": x[:, 3:]} if images.edges else x
            update(inputs, y.to(args.device)).item()

    return epoch


def floor(step: Any, args: argparse.Namespace, batch: Any, steps: int) -> Loop:
    """The same batch again and again."""
    update = updater(step, args)
    if not args.channels_last and isinstance(batch[0], Tensor):
        batch = batch[0].contiguous(), batch[1]
    graph = torch.cuda.CUDAGraph() if args.cuda_graph else None
    if graph:
        with torch.cuda.stream(side := torch.cuda.Stream()):  # capture needs a warm side stream
            side.wait_stream(torch.cuda.default_stream())
            for _ in range(3):
                update(*batch)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            update(*batch)

    def epoch() -> None:
        for _ in range(steps):
            graph.replay() if graph else update(*batch)

    return epoch


def peak_megabytes() -> int:
    """Of this process. Windows does not say."""
    if sys.platform == "win32":
        return 0
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // unit


def measure(case: str, options: argparse.Namespace, extra: list[str]) -> dict[str, Any]:
    script: Any = inbiased if case.startswith("inbiased") else entropic_aug
    flags, steps, batch_size = CASES[case]
    if cuda := options.device.startswith("cuda"):
        steps = 8 if "resnet" in case else 30
    else:
        flags += f" --batch-size {batch_size}"
    seconds: dict[str, list[float]] = {"ours": []}
    loops: dict[str, Loop] = {}
    seen: dict[str, Any] = {}
    real_batches, real_load = support.training.run.Run.batches, datasets.load
    real_accelerate = support.training.run.Run.accelerate

    def now() -> float:
        if cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def load(*args: Any, **kwargs: Any) -> datasets.Data:
        data = seen["data"] = real_load(*args, **kwargs)
        data.val = None
        return data

    def start_epoch(*args: Any) -> list[Tensor]:
        seen["started"] = now()
        return real_batches(*args)[:steps]

    def watch(run: support.training.run.Run, step: nn.Module) -> Callable[..., Any]:
        def forward(*batch: Any) -> Any:
            seen.setdefault("batch", batch[:2])
            return accelerated(*batch)

        seen["step"], accelerated = step, real_accelerate(run, step)
        return forward

    def end_epoch(run: support.training.run.Run, *_: Any) -> float:
        if "started" not in seen:  # the final scores
            return 0.0
        done = run.step_count
        seconds["ours"].append(now() - seen.pop("started"))
        if not loops:
            seen["memory"] = {"host": peak_megabytes()}
            if cuda:
                seen["memory"]["device"] = torch.cuda.max_memory_allocated() // 2**20
            step, split, seen["done"] = seen["step"], seen["data"].train, done
            variants: dict[str, dict[str, bool]] = {"floor": {}}  # first: nearest in time to ours
            variants |= {"--cuda-graph": {"cuda_graph": True}} if cuda else {}
            for switch in ("bf16",) if cuda else ("channels_last", "fused"):
                variants[f"--no-{switch.replace('_', '-')}"] = {switch: False}
            variants |= {"--bf16": {"bf16": True}} if options.bf16 else {}
            variants |= {"--compile": {"compile": True}} if options.compile else {}
            for name, changes in variants.items():
                loops[name] = floor(step, changed(args, **changes), seen["batch"], done)
            for workers in (0, min(4, os.cpu_count() or 1)):
                loops[f"baseline, {workers} workers"] = baseline(step, args, split, done, workers)
        for name, loop in loops.items():
            started = now()
            loop()
            seconds.setdefault(name, []).append(now() - started)
        return 0.0

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(datasets, "load", load),
        patch.object(support.training.saved, "save_run", lambda *_: None),
        patch.multiple(
            support.training.run.Run, accelerate=watch, accuracy=end_epoch, batches=start_epoch
        ),
    ):
        own = ["--epochs", str(options.rounds + 1), "--device", options.device, "--out", out]
        args = script.parse_args([*flags.split(), *own, *extra])
        script.train(args)
    median = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    median["baseline"] = min(time for name, time in median.items() if "baseline" in name)
    result = {"case": case, "flags": flags, "images": seen["done"] * args.batch_size}
    result |= {"seconds": seconds, "median": median, "peak_megabytes": seen["memory"]}
    if options.compile:
        result["compile_seconds"] = seconds["--compile"][0] - median["--compile"]
    environment = support.training.saved.environment(torch.device(options.device))
    environment["hardware"] |= machine()
    return result | environment


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.epilog = "Other flags, such as --data-dir, go to the method script."
    add = parser.add_argument
    add(
        "--cases",
        nargs="+",
        choices=[*CASES, "recipe"],
        default=[*CASES],
        help="default: the loops",
    )
    add(
        "--rounds",
        type=support.training.flags.at_least(1, int),
        default=5,
        help="timed epochs of each loop",
    )
    add("--compile", action="store_true", help="also time the floor under torch.compile")
    add("--bf16", action="store_true", help="also time the floor in bfloat16, on a CPU")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tag", help="added to the record's name, for a case that you give other flags")
    add("--out", type=Path, default=RESULTS / "speed", help="the folder for the records")
    options, extra = parser.parse_known_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    if len(options.cases) > 1:
        for case in options.cases:
            subprocess.run([sys.executable, __file__, *argv, "--cases", case], check=True)
        return

    (case,) = options.cases
    result: dict[str, Any] = {"command": shlex.join(["python", "benchmarks/speed.py", *argv])}
    if case == "recipe":
        result |= recipe.measure(options.device) | support.training.saved.environment(
            torch.device(options.device)
        )
        result["hardware"] |= machine()
        (options.out / "recipe.json").write_text(json.dumps(result, indent=2) + "\n")
        return print(json.dumps(result["seconds"], indent=2))
    result |= measure(case, options, extra)
    case = result["case"] = f"{case}-{options.tag}" if options.tag else case
    (options.out / f"{options.device}-{case}.json").write_text(json.dumps(result, indent=2) + "\n")
    median = result["median"]
    print(f"\n{case} on {result['hardware']}, peak memory {result['peak_megabytes']} MB")
    print(f"{'':22}seconds  baseline / this  this / floor")
    for name, seconds in median.items():
        ratios = median["baseline"] / seconds, seconds / median["floor"]
        print(f"{name:22}{seconds:7.2f}{ratios[0]:17.2f}{ratios[1]:14.2f}")
    if options.compile:
        print(f"Compiling took {result['compile_seconds']:.0f} seconds more, once.")


if __name__ == "__main__":
    support.training.flags.command_line()
    main(sys.argv[1:])
