"""Cues: features of images in [0, 1] that keep a border, colour or texture, but no object."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..data.copies import families
from ..data.splits import Data, seeded


def resized(images: Tensor, indices: Tensor, size: int) -> Tensor:
    parts = (images[part] for part in indices.split(64))
    return torch.cat([F.interpolate(p, size, mode="bilinear", antialias=True) for p in parts])


def colours(images: Tensor) -> Tensor:
    """How much there is of each of 6 x 6 x 6 colours, wherever it is."""
    red, green, blue = (images * 5.999).long().flatten(2).unbind(1)
    bins = 36 * red + 6 * green + blue
    counts = torch.zeros(len(images), 216).scatter_add_(1, bins, torch.ones(bins.shape))
    return (counts / bins.shape[1]).sqrt()


def spectrum(images: Tensor) -> Tensor:
    grey = F.instance_norm(images.mean(1, keepdim=True))
    window = torch.hann_window(grey.shape[-1])
    amplitude = torch.fft.rfft2(grey * window * window[:, None], norm="ortho").abs()
    return F.adaptive_avg_pool2d((amplitude + 1e-3).log(), (12, 6)).flatten(1)


def fine_texture(images: Tensor) -> Tensor:
    """The spectrum shows blur and compression. Noise shows best in the smoothest blocks."""
    roughness = F.adaptive_avg_pool2d(images.diff(dim=2).diff(dim=3).abs(), 8).flatten(2)
    smoothest = roughness.sort().values[..., :32:4].flatten(1)
    return torch.cat([spectrum(images), (smoothest + 1e-3).log()], dim=1)


def corner_pattern(images: Tensor) -> Tensor:
    """The spectrum of the corners, which a tint or a plain wall does not change."""
    side = images.shape[-1] // 4
    ends = slice(side), slice(-side, None)
    return torch.stack([spectrum(images[..., y, x]) for y in ends for x in ends]).mean(0)


def cells(images: Tensor) -> Tensor:
    """The response to 32 random filters, most of them edge filters, on an 8 x 8 grid."""
    filters = torch.randn(32, 3, 3, 3, generator=seeded(0))
    filters[8:] -= filters[8:].mean((2, 3), keepdim=True)
    images = F.interpolate(images, 48, mode="bilinear", antialias=True)
    images = F.pad(images - 0.5, [1] * 4, "replicate").to(memory_format=torch.channels_last)
    return F.avg_pool2d(F.conv2d(images, filters).relu_(), 6).sqrt()


def border(grid: Tensor) -> Tensor:
    """The outer ring of cells, pooled along each edge so that no outline is left."""
    top, bottom, sides = grid[:, :, 0], grid[:, :, -1], (grid[..., 0] + grid[..., -1]) / 2
    return torch.cat([top, bottom, sides], dim=1).mean(2)


def corners(grid: Tensor) -> Tensor:
    return grid[:, :, ::7, ::7].mean(3).flatten(1)


def middle(grid: Tensor) -> Tensor:
    """Where the object most often is: the yardstick for cues that may be a glimpse of it."""
    return F.avg_pool2d(grid[:, :, 1:7, 1:7], 2).flatten(1)


def file_facts(names: np.ndarray) -> Tensor:
    """Size, shape, format, colour mode and JPEG quality. Bytes would depend on the object."""
    facts = []
    for name in names:
        with Image.open(name) as image:
            coarseness = sum(map(sum, getattr(image, "quantization", {}).values()))
            width, height = image.size
            facts.append((width, height, width / height, coarseness, f"{image.format}{image.mode}"))
    columns = []
    for values in map(np.array, zip(*facts, strict=True)):
        columns += [values == value for value, _ in Counter(values).most_common(16)]
        columns += [values > value for value in np.sort(values)[:: len(values) // 8]]
    return torch.from_numpy(np.stack(columns, axis=1)).float()


def extract(features: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([features(part / 255) for part in images.split(32)])


def logistic(x: Tensor, y: Tensor, classes: int, penalty: float, offsets: Any = 0) -> nn.Linear:
    """Fit a linear classifier, with a penalty on the squared weights of the standardised x."""
    mean, std = x.mean(0), x.std(0).nan_to_num() + 1e-3
    x, layer = (x - mean) / std, nn.utils.skip_init(nn.Linear, x.shape[1], classes)
    weight, bias = nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(layer(x) + offsets, y) + penalty * weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    weight.data /= std
    bias.data -= weight.data @ mean
    return layer.requires_grad_(False)


def cue_model(images: Tensor, labels: Tensor, classes: int, family: Tensor) -> Tensor:
    """log p(class | cues) for uint8 images, each from a model that has not seen its family."""

    def all_cues(part: Tensor) -> Tensor:
        x = resized(images, part, 64) / 255
        return torch.cat([border(cells(x)), colours(x), fine_texture(x)], dim=1)

    x = torch.cat([all_cues(part) for part in torch.arange(len(images)).split(32)])
    folds = torch.randperm(len(x), generator=seeded(0))[family] % 5
    logits = torch.zeros(len(x), classes)
    for fold in (folds == each for each in folds.unique() if (folds != each).any()):
        logits[fold] = logistic(x[~fold], labels[~fold], classes, 0.01)(x[fold])
    return logits.log_softmax(1)


def cue_offsets(data: Data, by_group: bool, even_classes: bool, data_dir: Path) -> Tensor:
    """log p(class | cue) for each training image, where the cue is its group or its looks.

    Added to the logits inside the training loss, it leaves a network nothing to gain from what
    the cue tells already. This is the product of experts of Clark, Yatskar and Zettlemoyer
    (2019), and the logit adjustment of Menon et al. (2021).
    """
    train, classes = data.train, len(data.classes)
    if by_group:
        if train.groups is None:
            raise ValueError("--balance-groups needs a list with groups; or try --balance-cues")
        counts = torch.full([int(train.groups.max()) + 1, classes], 0.5)
        counts.index_put_((train.groups, train.labels), torch.tensor(1.0), accumulate=True)
        logits = counts.log()[train.groups]
    else:
        family = torch.arange(len(train)) if train.prints is None else families(train, data_dir)
        logits = cue_model(train.images, train.labels, classes, family)
    if even_classes:  # the batches have evened them out already
        logits -= train.labels.bincount(minlength=classes).clamp(min=1).log()
    return logits.log_softmax(1)
