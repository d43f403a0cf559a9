"""Running a script from the command line."""

import argparse
import atexit
import io
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist

from ..messages import plain_errors
from .devices import rank, world_size
from .saved import Result


def command_line(
    interrupted: str = "", to_lower: str = "--batch-size or --image-size"
) -> AbstractContextManager[None]:
    """Make the global settings, which an import must not. Returns a context with plain errors."""
    torch.set_flush_denormal(True)  # decayed weights turn denormal, which is slow on a CPU
    torch.backends.cudnn.benchmark = True  # every batch has one of two shapes
    torch.backends.cudnn.allow_tf32 = False  # what does not run in bfloat16 is true float32
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    return plain_errors(interrupted, to_lower)


def print_result(result: Result | None, args: argparse.Namespace) -> None:
    if result is None:
        print("Time is up. To go on, run the same command with --resume.")
        return
    if result["val_accuracy"] is not None:
        print(f"validation accuracy: {result['val_accuracy']:.2f}%")
    title = "holdout accuracy" if args.holdout else "test accuracy"
    scores = {title: result["test_accuracy"]}
    if "test_accuracy_by_network" in result:
        by_network = result["test_accuracy_by_network"]
        scores = {f"{title}, {name}": score for name, score in by_network.items()}
    for name, score in scores.items():
        print(f"{name}: none, with no new image" if score is None else f"{name}: {score:.2f}%")
    print(f"The run is in {args.out}, with all its settings in result.json")


def train_command(
    parse_args: Callable[[], argparse.Namespace],
    train: Callable[[argparse.Namespace], Result | None],
) -> None:
    """A training script's `main`."""
    with command_line("To go on from the last epoch, run the same command with --resume."):
        args = parse_args()
        result = train(args)
    if rank() == 0:
        print_result(result, args)
    if world_size() > 1:  # not after an error: this waits for the others, who may be mid-step
        atexit.register(dist.destroy_process_group)
