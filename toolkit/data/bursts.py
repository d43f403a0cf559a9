"""Find the pictures of one burst: far nearer to one another than to the crowd, in fine detail too.

This alone decides the splits of `split_rule` 1, so a change here would move released runs' splits.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .fingerprints import PICTURE, colour_thumbnails, grey_thumbnails

ROWS_AT_ONCE = 1024  # the fingerprints that are turned into floats at a time

# Which pairs are compared, by the distance between their coarse layouts.
NEIGHBOURS = 6  # the nearest images, which may be of an image's burst
STRANGER_RANK = 40  # the image this far down the list of the nearest stands for unrelated ones
NEAR_SHARE = 0.6  # a neighbour is compared if it is nearer than this share of the stranger,
NEAR_DISTANCE = 2  # or nearer than this

# Which of those pairs are of one burst.
DETAIL_SCALE = 4  # grey levels: a difference far above this counts no more for being larger
BUSY_DETAIL = 0.25  # a pixel is busy if its detail, from -1 to 1, is further than this from 0
UNLIKENESS_SCALE = 0.45  # how unlike a pair's detail may be, at most, in a wholly busy picture
UNLIKENESS_FLOOR = 0.003  # how unlike it may be in any picture
MAX_LIGHT_CHANGE = 30  # grey levels, in any part of the picture
MAX_COLOUR_CHANGE = 10  # grey levels: the mean spread among the three channels' changes


def coarse_layouts(prints: Tensor) -> Tensor:
    """N x 16: each picture's brightness in a 4 x 4 grid, in a form that mirroring leaves alone."""
    chunks = colour_thumbnails(prints).split(ROWS_AT_ONCE)
    grid = torch.cat([F.avg_pool2d(chunk.float().mean(3), 4) for chunk in chunks])
    grid -= grid.mean((1, 2), keepdim=True)  # the exposure varies within a burst
    left = grid[:, :, :2]
    right = grid[:, :, 2:].flip(2)
    layouts = torch.cat([left + right, (left - right).abs()], 1).flatten(1)
    # A k-d tree cuts along the axes, so turn the points until those are their principal axes.
    _, axes = torch.linalg.eigh(layouts.T @ layouts)
    return layouts @ axes


class Nearest(NamedTuple):
    """Pairs of an image and one of its nearest neighbours. Each field has an entry a pair."""

    images: Tensor
    neighbours: Tensor
    strangers: Tensor  # an image that is probably unrelated, to show how near those come
    stand_out: Tensor  # whether the neighbour is far nearer than the stranger


def neighbours(
    points: Tensor, asked: Tensor, ranks: list[int], eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The distances and indices of the `asked` points' neighbours, by a k-d tree."""
    from scipy import spatial  # slow to import

    # The tree parts a run of zeros from the rest at the least number above zero. The scripts flush
    # such numbers to zero, and it would recurse until it crashed. So no coordinate may be zero.
    positive = (points.double() - points.min() + 1).numpy()
    distances, found = spatial.KDTree(positive).query(positive[asked.numpy()], ranks, eps=eps)
    return distances, found


def nearest(prints: Tensor) -> Nearest:
    """A tree finds the neighbours by their coarse layout, in time that grows about linearly."""
    count = len(prints)
    layouts = coarse_layouts(prints)
    neighbour_ranks = list(range(2, 2 + NEIGHBOURS))  # the nearest of all is the image itself
    ranks = [*neighbour_ranks, min(STRANGER_RANK, count)]
    distances, found = neighbours(layouts, torch.arange(count), ranks, eps=2)
    # The tree gives `count` where it has run out of images.
    images, columns = np.nonzero(found[:, :-1] < count)
    distance = distances[images, columns]
    stand_out = (distance < NEAR_SHARE * distances[images, -1]) | (distance < NEAR_DISTANCE)
    stand_out |= count < STRANGER_RANK  # then there is no crowd to stand out from
    fields = images, found[images, columns], found[images, -1], stand_out
    return Nearest(*(torch.from_numpy(field) for field in fields))


def local_means(maps: Tensor, window: int, padding: int = 0) -> Tensor:
    """The mean of each square window. On one channel, this is many times quicker than pooling."""
    identity = torch.eye(maps.shape[-1])
    weights = F.avg_pool1d(identity, window, 1, padding, count_include_pad=False)
    return weights.T @ maps @ weights


def details(prints: Tensor) -> Tensor:
    """Each pixel less its surroundings, squashed so that faint detail counts as edges do."""
    grey = grey_thumbnails(prints).float()
    centre = local_means(grey, 2)
    around = local_means(grey, 6, padding=2)
    fine = centre - around
    squashed = fine / (fine.square() + DETAIL_SCALE**2).sqrt()
    return squashed.squeeze(1)


def unlikeness(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of details: 0 if they agree, and about 1 if they are unrelated."""
    return 1 - F.cosine_similarity(first.flatten(1), second.flatten(1))


def same_colours(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of colour thumbnails, whether they differ only a little in light and hue."""
    change = first.float() - second
    light = change.mean(3, keepdim=True)
    light_change = F.avg_pool2d(light[..., 0], 4).abs().amax((1, 2))
    spread = ((change - light).square().sum(3) / 2).sqrt()  # the channels' standard deviation
    colour_change = spread.mean((1, 2))
    return (light_change < MAX_LIGHT_CHANGE) & (colour_change < MAX_COLOUR_CHANGE)


def are_of_one_burst(ours: Tensor, theirs: Tensor, strangers: Tensor) -> Tensor:
    """For each row of these fingerprints, whether theirs is nearly ours, mirrored or not."""
    our_details = details(ours)
    their_details = details(theirs)
    our_colours = colour_thumbnails(ours)
    their_colours = colour_thumbnails(theirs)

    # Plain strokes agree by chance, and so do pictures that even a stranger resembles. Both must
    # match more closely.
    busy_share = (our_details.abs() > BUSY_DETAIL).float().mean((1, 2))
    unlike_stranger = unlikeness(our_details, details(strangers)).clamp(max=1)
    limit = UNLIKENESS_SCALE * busy_share**3 * unlike_stranger**2 + UNLIKENESS_FLOOR

    as_it_is = unlikeness(our_details, their_details) < limit
    as_it_is &= same_colours(our_colours, their_colours)
    mirrored = unlikeness(our_details, their_details.flip(2)) < limit
    mirrored &= same_colours(our_colours, their_colours.flip(2))
    return as_it_is | mirrored


def linked(pairs: Tensor, count: int) -> Tensor:
    """For each of `count` items, the first of its set. Each of the M x 2 pairs joins two items."""
    from scipy import sparse  # slow to import

    first, second = pairs.numpy().T
    links = sparse.coo_array((np.ones(len(pairs)), (first, second)), shape=(count, count))
    _, set_numbers = sparse.csgraph.connected_components(links, directed=False)
    _, first_of_set = np.unique(set_numbers, return_index=True)
    return torch.from_numpy(first_of_set[set_numbers])


def burst_pairs(prints: Tensor, near: Nearest) -> Tensor:
    """M x 2 indices into the fingerprints."""
    triples = torch.stack([near.images, near.neighbours, near.strangers], dim=1)[near.stand_out]
    pairs = []
    for part in triples.split(ROWS_AT_ONCE):
        images, neighbours, strangers = part.T
        is_burst = are_of_one_burst(prints[images], prints[neighbours], prints[strangers])
        pairs.append(part[is_burst, :2])
    return torch.cat(pairs)


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where each distinct row of bytes first is, in their sorted order, and which each row is."""
    as_values = np.ascontiguousarray(rows.numpy()).view(f"V{rows.shape[1]}").ravel()
    _, firsts, which = np.unique(as_values, return_index=True, return_inverse=True)
    return torch.from_numpy(firsts), torch.from_numpy(which)


def find_bursts(prints: Tensor) -> Tensor:
    """For each fingerprint, a number that it shares with the others of its burst."""
    firsts, which = distinct_rows(prints[:, PICTURE])
    distinct = prints[firsts]
    return linked(burst_pairs(distinct, nearest(distinct)), len(distinct))[which]
