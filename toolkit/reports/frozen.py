"""Runs that stand on one frozen network, as cure.py's do, share its pass."""

import torch
from torch import Tensor, nn

from ..networks.backbones import Backbone
from . import Study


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


def are_the_same(a: Backbone, b: Backbone) -> bool:
    if type(a) is not type(b) or a.arch != b.arch:
        return False
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(ours.equal(theirs) for ours, theirs in pairs)


def share_frozen_networks(study: Study) -> None:
    shared: list[tuple[int, Shared]] = []  # each with its image size
    for model in study.models():
        for name, module in list(model.network.named_modules()):
            if not isinstance(module, Backbone):
                continue
            of_its_size = [each for size, each in shared if size == model.view.size]
            same = next((each for each in of_its_size if are_the_same(each.network, module)), None)
            if same is None:
                same = Shared(module)
                shared.append((model.view.size, same))
            model.network.set_submodule(name, same)
