"""A network's accuracy during and after training."""

import torch
from torch import nn

from ..data.splits import Data, Split
from .devices import gather, send, shard, share_buffers, world_size


@torch.no_grad()
def accuracy(model: nn.Module, split: Split | None, batch_size: int) -> float | None:
    """In percent, or None if there is no image to score. The model is left in eval mode."""
    if not split:
        return None
    model.eval()
    share_buffers(model)
    device = next(model.parameters()).device
    guesses = []
    for images in shard(split.images).split(batch_size // world_size()):
        guesses.append(model(send(images, device) / 255).argmax(1))
    hits = torch.cat(guesses) == shard(split.labels).to(device)
    return 100 * int(gather(hits.sum(0, keepdim=True)).sum()) / len(split)


def near_chance(score: float, data: Data) -> str | None:
    """A warning, if this test accuracy is hardly above guessing or naming the commonest class."""
    chance = 100 / len(data.classes)
    commonest = 100 * int(data.test.labels.bincount().max()) / len(data.test)
    if score > max(chance + min(5, chance / 2), commonest):
        return None
    remedy = "If the loss stayed high, try a lower --lr or more --epochs."
    return f"{score:.1f}% is near chance: one class has {commonest:.1f}%. {remedy}"
