"""Find each image's object, so that training can redraw its background.

A self-supervised transformer attends to the object, but only roughly. So on a few images we fit a
linear map from a patch's token to where the object is in that patch: first to the attention, and
then to the map's own answer, moved to the image's edges. The second map makes the masks.

The constants were set by hand. benchmarks/photographs/diagnoses.py checks the masks against the
true ones of `pets-on-scenes`.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .. import seeded
from ..networks.backbones import Normalise, attend, timm_model

if TYPE_CHECKING:
    from timm.models import VisionTransformer

VIT = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
VIT_SIZE = 168  # pixels a side, which makes 12 x 12 patches
BATCH_SIZE = 8
BATCHES_TO_FIT = 32
ATTENTION_BAR = 1.3  # a patch with this many times an even share of the attention is object
PARTS = 3  # the map answers for each of a patch's 3 x 3 parts
RIDGE = 0.1  # the penalty on the map's squared weights, for each token
BELIEF_SIZE = 64  # pixels a side, at which the answer is moved to the edges
LIKE_COLOUR = 0.02  # out of 1: a neighbour whose colour differs by this much has 1/e of the weight
SMOOTHING_STEPS = 10
LARGEST_MASK = 128  # pixels a side


class Batch(NamedTuple):
    """What the transformer makes of n images, each of P patches."""

    indices: Tensor  # n
    tokens: Tensor  # n x P x D
    attention: Tensor  # n x P: each patch's share


class ObjectMap(NamedTuple):
    """A linear map from a standardised token to how much of each part of its patch is object."""

    token_mean: Tensor  # D
    token_std: Tensor  # D
    weights: Tensor  # D x 9
    bias: Tensor  # 9


def run_transformer(images: Tensor, device: str) -> Iterator[Batch]:
    """The uint8 images in a fixed random order, so that the first batches stand for them all."""
    model = cast("VisionTransformer", timm_model(VIT, VIT_SIZE, num_classes=0))
    model.eval().to(device)
    normalise = Normalise()
    order = torch.randperm(len(images), generator=seeded(0))
    for indices in tqdm(order.split(BATCH_SIZE), "finding objects", unit="batch", leave=False):
        inputs = F.interpolate(images[indices] / 255, VIT_SIZE, mode="bicubic", antialias=True)
        tokens, attention = attend(model, normalise(inputs).to(device))
        yield Batch(indices, tokens.cpu(), attention.cpu())


def neighbours(maps: Tensor) -> Tensor:
    """Each pixel's 3 x 3 neighbours at three spacings: N x C x H x W -> N x C x 27 x HW."""
    rings = []
    for spacing in (1, 2, 4):
        padded = F.pad(maps, [spacing] * 4, "replicate")
        ring = F.unfold(padded, kernel_size=3, dilation=spacing)  # N x 9C x HW
        rings.append(ring.unflatten(1, (-1, 9)))
    return torch.cat(rings, dim=2)


def follow_edges(belief: Tensor, images: Tensor) -> Tensor:
    """Average N x 1 x h x w beliefs among nearby pixels of like colour -> N x 1 x 64 x 64."""
    images = F.interpolate(images, BELIEF_SIZE, mode="area")
    belief = F.interpolate(belief, BELIEF_SIZE, mode="bilinear").clamp(0, 1)
    pixels = images.flatten(2)[:, :, None]  # N x 3 x 1 x HW
    difference = (neighbours(images) - pixels).abs().mean(1, keepdim=True)  # N x 1 x 27 x HW
    weights = (-difference / LIKE_COLOUR).softmax(2)
    for _ in range(SMOOTHING_STEPS):
        averaged = (neighbours(belief) * weights).sum(2)
        belief = averaged.view_as(belief)
    highest = belief.amax((2, 3), keepdim=True).clamp(min=1e-6)
    return belief / highest  # so that each image keeps something


def well_attended(attention: Tensor) -> Tensor:
    """A first guess at the objects, from N x P shares of the attention -> N x 1 x 64 x 64."""
    patch_count = attention.shape[1]
    side = math.isqrt(patch_count)
    shares = F.interpolate(attention.view(-1, 1, side, side), BELIEF_SIZE, mode="bilinear")
    return shares > ATTENTION_BAR / patch_count


def fit_map(tokens: Tensor, objects: Tensor) -> ObjectMap:
    """Ridge regression from N x P x D tokens to N x 1 x H x W masks of the objects."""
    side = math.isqrt(tokens.shape[1])
    shares = F.adaptive_avg_pool2d(objects.float(), PARTS * side)
    parts = F.pixel_unshuffle(shares, PARTS)  # N x 9 x side x side
    targets = parts.permute(0, 2, 3, 1).flatten(0, 2)  # NP x 9

    tokens = tokens.flatten(0, 1)  # NP x D
    mean = tokens.mean(0)
    std = tokens.std(0)
    standardised = (tokens - mean) / std
    penalty = RIDGE * len(tokens) * torch.eye(tokens.shape[1])
    gram = standardised.T @ standardised + penalty
    weights = torch.linalg.solve(gram, standardised.T @ targets)
    return ObjectMap(mean, std, weights, bias=targets.mean(0))


def object_belief(object_map: ObjectMap, batch: Batch, images: Tensor) -> Tensor:
    """For a batch of the images, from 0 on the background to 1 on the object -> n x 1 x 64 x 64."""
    side = math.isqrt(batch.tokens.shape[1])
    standardised = (batch.tokens - object_map.token_mean) / object_map.token_std
    answers = standardised @ object_map.weights + object_map.bias  # n x P x 9
    parts = answers.mT.unflatten(2, (side, side))  # n x 9 x side x side
    belief = F.pixel_shuffle(parts, PARTS)  # n x 1 x 3 side x 3 side
    return follow_edges(belief, images[batch.indices] / 255)


@torch.no_grad()
def object_masks(images: Tensor, device: str) -> Tensor:
    """For uint8 images, true on the object -> N x 1 x H x W, of at most 128 pixels a side."""
    batches = run_transformer(images, device)
    first_batches = list(islice(batches, BATCHES_TO_FIT))
    tokens = torch.cat([batch.tokens for batch in first_batches])
    attention = torch.cat([batch.attention for batch in first_batches])
    rough_map = fit_map(tokens, well_attended(attention))
    beliefs = torch.cat([object_belief(rough_map, batch, images) for batch in first_batches])
    final_map = fit_map(tokens, beliefs > 0.5)

    size = min(images.shape[-1], LARGEST_MASK)
    masks = torch.empty(len(images), 1, size, size, dtype=torch.bool)
    for batch in chain(first_batches, batches):  # `batches` goes on from where it stopped
        belief = object_belief(final_map, batch, images)
        masks[batch.indices] = F.interpolate(belief, size, mode="bilinear") > 0.5
    return masks
