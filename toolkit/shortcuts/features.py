"""Features that keep an image's border, colours or texture, but hide its object.

Unless a function says otherwise, it takes float images in [0, 1], N x 3 x H x W, and returns a row
of features for each. The sizes here were set by hand.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import datasets, seeded

GRID = 8  # cells a side. The outer ring of cells is the border: an eighth of each side.
CELL_SIZE = 6  # pixels a side, once `cells` has resized the image
FLOOR = 1e-3  # added before a logarithm, which would be infinite on a blank image


def resized(images: Tensor, indices: Tensor, size: int) -> Tensor:
    """The chosen uint8 images at another size. They are read a few at a time, to save memory."""
    parts = []
    for part in indices.split(64):
        parts.append(F.interpolate(images[part], size, mode="bilinear", antialias=True))
    return torch.cat(parts)


def extract(features: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply one of the functions below to uint8 images, a few at a time."""
    return torch.cat([features(part / 255) for part in images.split(32)])


# Colour and texture


def colours(images: Tensor) -> Tensor:
    """How much there is of each of 6 x 6 x 6 colours, wherever it is."""
    levels = (images * 5.999).long().flatten(2)  # N x 3 x pixels, each from 0 to 5
    red, green, blue = levels.unbind(1)
    bins = 36 * red + 6 * green + blue  # N x pixels
    counts = torch.zeros(len(images), 216).scatter_add_(1, bins, torch.ones(bins.shape))
    shares = counts / bins.shape[1]
    return shares.sqrt()  # so that a rare colour counts too


def spectrum(images: Tensor) -> Tensor:
    """The log amplitude in 12 x 6 bands of frequency, whatever the brightness and contrast."""
    grey = F.instance_norm(images.mean(1, keepdim=True))
    window = torch.hann_window(grey.shape[-1])
    faded = grey * window * window[:, None]  # or the image's own edges would count as detail
    amplitude = torch.fft.rfft2(faded, norm="ortho").abs()
    bands = F.adaptive_avg_pool2d((amplitude + FLOOR).log(), (12, 6))
    return bands.flatten(1)


def fine_texture(images: Tensor) -> Tensor:
    """The spectrum shows blur and compression. Noise shows best in the smoothest blocks."""
    grain = images.diff(dim=2).diff(dim=3).abs()
    roughness = F.adaptive_avg_pool2d(grain, 8).flatten(2)  # N x 3 x 64 blocks
    smoothest_first = roughness.sort().values
    noise = smoothest_first[..., :32:4].flatten(1)  # every fourth block of the smoother half
    return torch.cat([spectrum(images), (noise + FLOOR).log()], dim=1)


def corner_pattern(images: Tensor) -> Tensor:
    """The spectrum of the corners, which a tint or a plain wall does not change."""
    side = images.shape[-1] // 4
    ends = slice(None, side), slice(-side, None)
    spectra = []
    for rows in ends:
        for columns in ends:
            spectra.append(spectrum(images[..., rows, columns]))
    return torch.stack(spectra).mean(0)


# Places. `cells` describes each place on a grid, and the functions after it take that grid.


def cells(images: Tensor) -> Tensor:
    """The response to 32 random filters in each cell of a grid -> N x 32 x 8 x 8."""
    filters = torch.randn(32, 3, 3, 3, generator=seeded(0))
    # The first 8 respond to colour. The others are made to sum to zero, and so respond to edges.
    filters[8:] -= filters[8:].mean((2, 3), keepdim=True)
    images = F.interpolate(images, GRID * CELL_SIZE, mode="bilinear", antialias=True)
    images = F.pad(images - 0.5, [1, 1, 1, 1], "replicate")
    images = images.to(memory_format=torch.channels_last)  # for speed
    responses = F.conv2d(images, filters).relu_()
    return F.avg_pool2d(responses, CELL_SIZE).sqrt()


def border(grid: Tensor) -> Tensor:
    """The outer ring of cells, averaged along each edge so that no outline is left."""
    top = grid[:, :, 0]  # N x 32 x 8, as are the next two
    bottom = grid[:, :, -1]
    sides = (grid[..., 0] + grid[..., -1]) / 2
    return torch.cat([top, bottom, sides], dim=1).mean(2)


def corners(grid: Tensor) -> Tensor:
    """The mean of the two upper corner cells, and that of the two lower."""
    four_corners = grid[:, :, :: GRID - 1, :: GRID - 1]  # N x 32 x 2 x 2
    return four_corners.mean(3).flatten(1)


def middle(grid: Tensor) -> Tensor:
    """Where the object most often is: the yardstick for cues that may be a glimpse of it."""
    inside_the_border = grid[:, :, 1:-1, 1:-1]
    return F.avg_pool2d(inside_the_border, 2).flatten(1)


def each_cell(grid: Tensor) -> tuple[Tensor, ...]:
    """The N x 32 features of each of the 64 cells, row by row."""
    return grid.flatten(2).unbind(2)


def inner_part(size: int) -> Tensor:
    """A size x size mask that is true on all but the border."""
    edge = round(size / GRID)
    inside = torch.ones(size - 2 * edge, size - 2 * edge, dtype=torch.bool)
    return F.pad(inside, [edge, edge, edge, edge])


# Files and groups


class FileFacts(NamedTuple):
    """What a file tells without its pixels. Its length is left out: that depends on the object."""

    width: int
    height: int
    proportions: float
    coarseness: int  # the sum of a JPEG's quantisation tables, which grows as its quality falls
    encoding: str  # the format and the colour mode


def read_facts(name: str) -> FileFacts:
    with datasets.open_image(name) as image:
        tables = getattr(image, "quantization", {})
        return FileFacts(
            width=image.width,
            height=image.height,
            proportions=image.width / image.height,
            coarseness=sum(sum(table) for table in tables.values()),
            encoding=f"{image.format} in mode {image.mode}",
        )


def file_facts(names: Iterable[str]) -> Tensor:
    """For each file, yes or no: does a fact have this common value, or lie above this octile?"""
    files = [read_facts(name) for name in names]
    answers = []
    for fact in FileFacts._fields:
        values = np.array([getattr(file, fact) for file in files])
        for common, _ in Counter(values).most_common(16):
            answers.append(values == common)
        for octile in np.sort(values)[:: len(values) // 8]:
            answers.append(values > octile)
    return torch.from_numpy(np.stack(answers, axis=1)).float()


def group_facts(groups: Tensor) -> Tensor:
    """For each image, yes or no: is it in this group, of the 256 largest?"""
    values, sizes = groups.unique(return_counts=True)
    largest = values[sizes.argsort(descending=True, stable=True)[:256]]
    return (groups[:, None] == largest).float()
