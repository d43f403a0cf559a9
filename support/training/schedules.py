"""How long a run is, and how its learning rates fall."""

import argparse
import math
from collections.abc import Callable

import torch

# The run's progress, from 0 to 1 -> the share of the highest learning rate to use
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # to 0 over the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}
MOST_EPOCHS = 100  # that a small set gets for the sake of its steps


def scale_learning_rates(optimiser: torch.optim.Optimizer, share: float) -> None:
    """Set each group's learning rate to this share of the one that it was made with."""
    for group in optimiser.param_groups:
        group.setdefault("initial_lr", group["lr"])
        group["lr"] = share * group["initial_lr"]


def epoch_count(args: argparse.Namespace, steps_per_epoch: int) -> int:
    """--epochs. Where that is left to a preset, a small set gets enough for its `least_steps`."""
    needed = math.ceil(args.least_steps / steps_per_epoch)
    return max(args.epochs or 1, min(needed, MOST_EPOCHS))
