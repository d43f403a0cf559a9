"""Runs that stand on one frozen network, as cure.py's do, share its pass."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..networks.backbones import Backbone
from . import Model, Study


class Shared(nn.Module):
    """A network that is not run again on the images that it has just seen."""

    def __init__(self, network: Backbone) -> None:
        super().__init__()
        self.network = network
        self.last: tuple[Tensor, Tensor] | None = None  # images, and their features

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # an attack or a heat map needs a pass of its own
            return self.network(images)
        if self.last is None or not self.last[0].equal(images):
            self.last = images.clone(), self.network(images)
        return self.last[1].clone()


class Use(NamedTuple):
    """A backbone, and where it is."""

    model: Model
    name: str
    backbone: Backbone


def are_the_same(a: Use, b: Use) -> bool:
    kinds = {(type(use.backbone), use.backbone.arch, use.model.view) for use in (a, b)}
    ours = a.backbone.state_dict()
    theirs = b.backbone.state_dict()
    if len(kinds) > 1 or ours.keys() != theirs.keys():
        return False
    return all(ours[key].equal(theirs[key]) for key in ours)


def share_frozen_networks(study: Study) -> None:
    uses = []
    for model in study.models():
        for name, module in model.network.named_modules():
            if isinstance(module, Backbone):
                uses.append(Use(model, name, module))
    while uses:
        first = uses.pop()
        others = [use for use in uses if are_the_same(first, use)]
        if others:
            shared = Shared(first.backbone)
            for use in [first, *others]:
                use.model.network.set_submodule(use.name, shared)
            uses = [use for use in uses if use not in others]
