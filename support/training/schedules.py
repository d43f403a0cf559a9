"""How long a run is, and setting its learning rates."""

import argparse
import math

import torch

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
