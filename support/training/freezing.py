"""Pretrained layers that do not train, and the new head that does."""

import torch
from torch import nn

from .inputs import Inputs


def freeze(encoder: nn.Module, share: float) -> None:
    """Fix this share of an encoder's weight tensors, from the input up, in whole layers."""
    left = share * len([*encoder.parameters()])
    for layer in encoder.modules():
        if left <= 0:
            break
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)
            left -= 1


def train_mode(network: nn.Module) -> None:
    """`network.train()`, but for the frozen parts: their BatchNorm statistics must not move."""
    network.train()
    for part in network.modules():
        weights = [*part.parameters()]
        if weights and not any(weight.requires_grad for weight in weights):
            part.eval()


@torch.no_grad()
def head_boost(encoder: nn.Module, inputs: Inputs) -> int:
    """How many times as fast as this encoder its new head should learn.

    On small features, a head at the encoder's rate would hardly move within a short run.
    """
    weights = [*encoder.parameters()]
    if not any(weight.requires_grad for weight in weights):  # the rate is the head's own
        return 1
    images = inputs.data.train.images[inputs.examples].to(weights[0].device) / 255
    features = encoder.eval()(images)
    return 10 if features.square().mean() < 1 else 1
