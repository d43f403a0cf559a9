"""A pretrained start: its defaults, the layers that do not train, and the new head that does."""

import argparse

import torch
from torch import nn

from .. import Split, datasets
from .backbones import is_timm, is_transformer, timm_config

Preset = dict[str, object]
FINE_TUNED: Preset = {  # before each script's own part of the preset
    "image_size": 128,
    "freeze": 0.75,
    "epochs": None,
    "least_epochs": 3,
    "least_steps": 150,  # a small set gets more epochs
    "batch_size": 32,
    "lr": 2e-4,
    "crop_padding": 8,
}
HEAD_ALONE: Preset = {
    "freeze": 1.0,
    "least_epochs": 10,
    "lr": 3e-3,
    "crop_padding": 0,
    "flip": False,
}
DINOV2_SIZE = 182  # pixels a side. Its own 518 are too many for a laptop.


def preset(args: argparse.Namespace) -> Preset:
    """A transformer gets its own size, and stays frozen."""
    values = FINE_TUNED | {"flip": not datasets.has_digits(args.dataset)}
    is_frozen = args.freeze == 1
    if is_timm(args.arch):
        values["head_boost"] = None  # `fine_tune` measures it
        if is_transformer(args.arch):
            own_size = timm_config(args.arch).input_size[-1]
            values["image_size"] = DINOV2_SIZE if "dinov2" in args.arch else own_size
            is_frozen |= args.freeze is None
    return values | HEAD_ALONE if is_frozen else values


def fine_tune(encoders: list[nn.Module], train: Split, args: argparse.Namespace) -> list[nn.Module]:
    """Apply --freeze, and settle `args.head_boost`. Returns the parts that stay in eval mode."""
    frozen = []
    for encoder in encoders:
        freeze(encoder, args.freeze)
        for part in encoder.modules():
            weights = [*part.parameters()]
            if weights and not any(weight.requires_grad for weight in weights):
                frozen.append(part)
    args.head_boost = args.head_boost or head_boost(encoders[0], train)
    return frozen


def freeze(encoder: nn.Module, share: float) -> None:
    """Fix this share of an encoder's weight tensors, from the input up, in whole layers."""
    left = share * len([*encoder.parameters()])
    for layer in encoder.modules():
        if left <= 0:
            break
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)
            left -= 1


@torch.no_grad()
def head_boost(encoder: nn.Module, train: Split) -> int:
    """How many times as fast as this encoder its new head should learn.

    On small features, a head at the encoder's rate would hardly move within a short run.
    """
    weights = [*encoder.parameters()]
    if not any(weight.requires_grad for weight in weights):  # the rate is the head's own
        return 1
    images = train.images[datasets.one_of_each_class(train)].to(weights[0].device) / 255
    features = encoder.eval()(images)
    return 10 if features.square().mean() < 1 else 1
