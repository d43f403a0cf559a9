"""Which images are the same picture, and which are of one scene.

The two questions have different costs. A copy of a training image is left out of a score, so that
needs certainty. A scene is only kept on one side of a split, so that can be generous.
"""

import hashlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Data, Split
from .bursts import (
    ROWS_AT_ONCE,
    Nearest,
    burst_pairs,
    details,
    distinct_rows,
    linked,
    local_means,
    nearest,
    neighbours,
    unlikeness,
)
from .fingerprints import ENCODING, PICTURE, colour_thumbnails, fingerprints, grey_thumbnails

# The same picture. Differences are in grey levels, on the thumbnails, averaged over 3 x 3 pixels.
# benchmarks/photographs/copies.py measures what these limits find, and what they join wrongly.
MOST_DIFFERENCE = 24  # anywhere. Resizing to half, or by nearest neighbour, stays below this.
SHARE_OF_STRANGER = 0.2  # where unrelated images are near as well, a copy must be nearer still,
ROUNDING = 2  # but it may always differ by this much
EDGE_ALLOWANCE = 0.06  # resampling moves an edge a little: this share of its contrast is forgiven
MOST_PEAK = 4  # times the usual difference. A higher peak is something that one picture lacks.
MOST_UNLIKENESS = 0.15  # of the fine detail, from 0 to 1
MOST_FADING = 0.15  # the share of a picture's overall contrast that a copy may lose or gain
MOST_IN_A_RIG = 5  # under a fixed camera, different solar cells can be as near as 6
MOST_EXPOSURES = 4  # more files than this, of one size and quality, are from a fixed camera
CORNER = 12  # pixels a side: an object seldom covers all four corners of this size

# One scene: most of the picture has the same ground, cell by cell in a 4 x 4 grid.
GROUND_COLOUR = 20  # the most by which half of the pixels may differ
CELL_LIKENESS = 0.7  # the least cosine of two cells' detail
CELL_DETAIL = 0.2  # a cell with less detail than this is plain, and would match any other
FEWEST_CELLS = 10  # with fewer, different digits or hands in one pose would be one scene
# A scene with several classes and more than this share of a set is its camera's rig, and no clip.
RIG_SHARE = 0.25

NO_PAIRS = torch.empty(0, 2, dtype=torch.long)  # starts a list, since torch.cat needs one tensor


class Likeness(NamedTuple):
    """For each image, numbers that it shares with the others of its picture, scene and clip."""

    pictures: Tensor
    scenes: Tensor
    clips: Tensor  # the scenes, but that in a rig each picture stands alone


def local_differences(first: Tensor, second: Tensor) -> Tensor:
    """Two batches of grey thumbnails -> N x places."""
    return local_means(first - second, 3).abs().flatten(1)


def are_the_same(ours: Tensor, theirs: Tensor, strangers: Tensor, mirrored: bool) -> Tensor:
    """For each row of these fingerprints, whether ours and theirs differ in no place."""
    our_grey = grey_thumbnails(ours).float()
    their_grey = grey_thumbnails(theirs).float()
    their_colours = colour_thumbnails(theirs)
    their_details = details(theirs)
    if mirrored:
        their_grey = their_grey.flip(3)
        their_colours = their_colours.flip(2)
        their_details = their_details.flip(2)

    differences = local_differences(our_grey, their_grey)
    to_stranger = local_differences(our_grey, grey_thumbnails(strangers).float()).amax(1)
    limit = (SHARE_OF_STRANGER * to_stranger).clamp(ROUNDING, MOST_DIFFERENCE)
    is_near = differences.amax(1) <= limit

    # Resizing and compression spread their errors over the picture. An object does not.
    contrast = F.max_pool2d(our_grey, 3, stride=1) + F.max_pool2d(-our_grey, 3, stride=1)
    peak = (differences - EDGE_ALLOWANCE * contrast.flatten(1)).amax(1)
    is_even = peak <= ROUNDING + MOST_PEAK * differences.quantile(0.8, dim=1)

    colour_change = (colour_thumbnails(ours).float() - their_colours).permute(0, 3, 1, 2)
    same_colours = F.avg_pool2d(colour_change, 2).abs().amax((1, 2, 3)) <= MOST_DIFFERENCE
    same_details = unlikeness(details(ours), their_details) <= MOST_UNLIKENESS
    our_spread = our_grey.std((1, 2, 3))
    fading = (our_spread - their_grey.std((1, 2, 3))).abs()
    same_contrast = fading <= ROUNDING + MOST_FADING * our_spread
    return is_near & is_even & same_colours & same_details & same_contrast


def largest_differences(prints: Tensor, pairs: Tensor) -> Tensor:
    """For each of M x 2 pairs, as they are or mirrored, whichever is nearer."""
    if not len(pairs):
        return torch.empty(0)
    largest = []
    for part in pairs.split(ROWS_AT_ONCE):
        ours = grey_thumbnails(prints[part[:, 0]]).float()
        theirs = grey_thumbnails(prints[part[:, 1]]).float()
        as_it_is = local_differences(ours, theirs).amax(1)
        largest.append(as_it_is.minimum(local_differences(ours, theirs.flip(3)).amax(1)))
    return torch.cat(largest)


def have_like_colours(ours: Tensor, theirs: Tensor, mirrored: bool = False) -> Tensor:
    """A quick test, which spares most unrelated pairs the others."""
    their_colours = colour_thumbnails(theirs).flip(2) if mirrored else colour_thumbnails(theirs)
    change = (colour_thumbnails(ours).short() - their_colours).abs().amax(3)
    return (change < GROUND_COLOUR).flatten(1).float().mean(1) >= 0.5


def same_picture_pairs(prints: Tensor, near: Nearest, mirrored: bool) -> Tensor:
    """M x 2 indices of neighbours that differ in no place."""
    triples = torch.stack([near.images, near.neighbours, near.strangers], dim=1)
    pairs = [NO_PAIRS]
    for part in triples.split(ROWS_AT_ONCE):
        likely = part[have_like_colours(prints[part[:, 0]], prints[part[:, 1]], mirrored)]
        if len(likely):
            images, neighbours, strangers = likely.T
            is_same = are_the_same(prints[images], prints[neighbours], prints[strangers], mirrored)
            pairs.append(likely[is_same, :2])
    return torch.cat(pairs)


def share_their_ground(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each row of these fingerprints, whether most of the picture has the same detail."""

    def cell_means(maps: Tensor) -> Tensor:
        return F.avg_pool2d(maps[:, None], 8, ceil_mode=True).flatten(1)

    our_details = details(ours)
    their_details = details(theirs)
    energy = (cell_means(our_details.square()) * cell_means(their_details.square())).sqrt()
    agrees = cell_means(our_details * their_details) > CELL_LIKENESS * energy
    return (agrees & (energy > CELL_DETAIL**2)).sum(1) >= FEWEST_CELLS


def same_ground_pairs(prints: Tensor, near: Nearest) -> Tensor:
    """M x 2 indices of neighbours with the same ground."""
    candidates = torch.stack([near.images, near.neighbours], dim=1)
    pairs = [NO_PAIRS]
    for part in candidates.split(ROWS_AT_ONCE):
        likely = part[have_like_colours(prints[part[:, 0]], prints[part[:, 1]])]
        if len(likely):
            pairs.append(likely[share_their_ground(prints[likely[:, 0]], prints[likely[:, 1]])])
    return torch.cat(pairs)


def find_scenes(prints: Tensor, near: Nearest, known_pairs: Tensor) -> Tensor:
    """For each image, the first of its scene.

    In a long clip, a frame's few nearest neighbours are all from its own moment. So each scene that
    has been found is then stood for by one image, and the search is made again, until none joins.
    """
    pairs = torch.cat([known_pairs, burst_pairs(prints, near), same_ground_pairs(prints, near)])
    while True:
        scenes = linked(pairs, len(prints))
        firsts, sizes = scenes.unique(return_counts=True)
        if len(firsts) in (1, len(prints)):
            return scenes
        near = nearest(prints[firsts])
        has_grown = sizes[near.images] > 1  # lone images have met their neighbours already
        near = Nearest(*(field[has_grown] for field in near))
        new_pairs = firsts[same_ground_pairs(prints[firsts], near)]
        if not len(new_pairs):
            return scenes
        pairs = torch.cat([pairs, new_pairs])


def sizes_of(sets: Tensor) -> Tensor:
    """For each item, the size of its set. A set is known by the index of one of its items."""
    return sets.bincount()[sets]


def has_several_classes(sets: Tensor, labels: Tensor) -> Tensor:
    """For each item, whether its set does."""
    return torch.isin(sets, sets[labels != labels[sets]])


def share_a_corner(prints: Tensor, labels: Tensor, asked: Tensor) -> Tensor:
    """For the images at `asked`, whether one of another class has the very same corner."""
    shares = torch.zeros(len(asked), dtype=torch.bool)
    if not len(asked):
        return shares
    count = min(2 * MOST_EXPOSURES, len(prints))
    ranks = list(range(1, count + 1))
    ends = slice(CORNER), slice(-CORNER, None)
    for rows, columns in product(ends, ends):
        pixels = grey_thumbnails(prints)[:, :, rows, columns].float()
        corners = F.avg_pool2d(pixels, CORNER // 4).flatten(1)  # N x 16
        _, found = neighbours(corners, asked, ranks, eps=1)
        others = torch.from_numpy(found)  # asked x ranks
        is_same = (corners[others] - corners[asked, None]).abs().amax(2) <= ROUNDING
        is_plain = corners[asked].std(1) <= ROUNDING
        shares |= (is_same & (labels[others] != labels[asked, None])).any(1) & ~is_plain
    return shares


def are_certain(
    prints: Tensor, labels: Tensor, scenes: Tensor, pairs: Tensor, upright: Tensor
) -> Tensor:
    """Which of these M x 2 pairs, that differ in no place, are surely copies.

    A fixed camera takes pictures that differ only by noise. They are told from copies by their
    files, which have one size and quality: a copy that differs at all was resized or re-encoded.
    But a whole set may have been saved anew. So that rule holds only where there are signs of a
    fixed camera: another class in the same scene, or many such files that are all alike. Where much
    of a set has those signs, look-alikes are common in it, and the rule holds for all its images.
    """
    encodings = prints[:, ENCODING]
    exposures = upright[(encodings[upright[:, 0]] == encodings[upright[:, 1]]).all(1)]
    exposure_sets = linked(exposures, len(prints))
    exposure_counts = sizes_of(exposure_sets)
    is_fixed = has_several_classes(scenes, labels) | (exposure_counts > MOST_EXPOSURES)
    is_fixed |= is_fixed.float().mean() > RIG_SHARE
    in_doubt = (~is_fixed & (exposure_counts > 1)).nonzero()[:, 0]
    is_fixed[in_doubt] = share_a_corner(prints, labels, in_doubt)

    first, second = pairs.T
    are_exposures = exposure_sets[first] == exposure_sets[second]
    are_far = largest_differences(prints, pairs) > MOST_IN_A_RIG
    may_differ = (is_fixed[first] | is_fixed[second]) & (are_exposures | are_far)
    # Where the labels differ, the slightest difference may be what they are about.
    return ~may_differ & (labels[first] == labels[second])


def search(prints: Tensor, labels: Tensor) -> Likeness:
    """Among images that all differ in their thumbnails, their labels or their files' encoding."""
    count = len(prints)
    near = nearest(prints)
    upright = same_picture_pairs(prints, near, mirrored=False)
    mirrored = same_picture_pairs(prints, near, mirrored=True)
    firsts, which = distinct_rows(prints[:, PICTURE])
    identical = torch.stack([torch.arange(count), firsts[which]], dim=1)
    pairs = torch.cat([upright, mirrored])
    scenes = find_scenes(prints, near, torch.cat([pairs, identical]))
    is_certain = are_certain(prints, labels, scenes, pairs, upright)
    pictures = linked(torch.cat([pairs[is_certain], identical]), count)
    is_rig = has_several_classes(scenes, labels) & (sizes_of(scenes) > RIG_SHARE * count)
    return Likeness(pictures, scenes, torch.where(is_rig, pictures, scenes))


SEARCHED: dict[bytes, Likeness] = {}  # a command may read one set several times, and in any order


def likeness(prints: Tensor, class_names: Sequence[str]) -> Likeness:
    """Search among images with these fingerprints, each of the class that is named."""
    _, numbers = np.unique(np.array(class_names, dtype=object), return_inverse=True)
    labels = torch.from_numpy(numbers)
    rows = torch.cat([prints, labels[:, None].view(torch.uint8)], dim=1)
    firsts, which = distinct_rows(rows)
    key = hashlib.sha256(rows[firsts].numpy().data).digest()
    if key not in SEARCHED:
        SEARCHED[key] = search(prints[firsts], labels[firsts])
    return Likeness(*(numbers[which] for numbers in SEARCHED[key]))


def joined_by_subject(sets: Tensor, subjects: np.ndarray | None) -> Tensor:
    """For each image, the first of those that share its set or its subject, at any remove."""
    first_of: dict[int | str, int] = {}
    pairs = []
    for index, number in enumerate(sets.tolist()):
        pairs.append((index, first_of.setdefault(number, index)))
        if subjects is not None and subjects[index]:
            pairs.append((index, first_of.setdefault(subjects[index], index)))
    return linked(torch.tensor(pairs), len(sets))


def subjects_of(split: Split) -> np.ndarray:
    return np.full(len(split), "", dtype=object) if split.subjects is None else split.subjects


def relate(data: Data, data_dir: Path, find_copies: bool = True) -> None:
    """Give every image of a set its picture, scene and family, unless it has them already."""
    splits = list(data.splits().values())
    if all(split.families is not None for split in splits):
        return
    names = [data.classes[label] for split in splits for label in split.labels.tolist()]
    if find_copies:
        found = likeness(torch.cat([fingerprints(split, data_dir) for split in splits]), names)
    else:
        each_alone = torch.arange(len(names))
        found = Likeness(each_alone, each_alone, each_alone)
    subjects = np.concatenate([subjects_of(split) for split in splits])
    families = joined_by_subject(found.clips, subjects)

    start = 0
    for split in splits:
        own = slice(start, start + len(split))
        split.pictures = found.pictures[own]
        split.scenes = found.scenes[own]
        split.families = families[own]
        start = own.stop


def of_these_subjects(split: Split, subjects: np.ndarray) -> Tensor:
    """Which of a split's images are of one of the subjects that are named."""
    named = set(subjects) - {""}
    return torch.tensor([subject in named for subject in subjects_of(split)], dtype=torch.bool)


def seen_in_training(split: Split, train: Split) -> Tensor:
    """Which images are copies of training images, or of their subjects. See `relate`."""
    assert split.pictures is not None and train.pictures is not None
    return torch.isin(split.pictures, train.pictures) | of_these_subjects(split, subjects_of(train))


def firsts_of(numbers: Tensor) -> Tensor:
    """For each item, the index of the first that has its number."""
    _, firsts, which = np.unique(numbers.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(firsts[which])
