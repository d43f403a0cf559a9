"""Find the copies of a picture: identical, mirrored, resized, re-encoded, or from one burst.

Pictures are compared by their fingerprints. A fingerprint is a row of bytes: a grey thumbnail, a
colour thumbnail of half the size, and last the bit depth of a deep grey image, or else 0.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .cache import cached, file_state
from .images import bits_needed, fit, to_pillow, upright
from .splits import Split

SIDE = 32  # of the grey thumbnail, in pixels
COLOUR_SIDE = SIDE // 2
GREY_BYTES = SIDE**2
COLOUR_BYTES = 3 * COLOUR_SIDE**2
WIDTH = GREY_BYTES + COLOUR_BYTES + 1  # of a fingerprint, in bytes

PEAK_QUANTILE = 0.9999  # taken as a deep grey image's peak, so that hot pixels do not set its scale
ROWS_AT_ONCE = 1024  # the fingerprints that are turned into floats at a time

# Which pairs are compared, by the distance between their coarse layouts.
NEIGHBOURS = 6  # the nearest images, which may be an image's copies
STRANGER_RANK = 40  # the image this far down the list of the nearest stands for unrelated ones
NEAR_SHARE = 0.6  # a neighbour is compared if it is nearer than this share of the stranger,
NEAR_DISTANCE = 2  # or nearer than this

# Which of those pairs are copies.
DETAIL_SCALE = 4  # grey levels: a difference far above this counts no more for being larger
BUSY_DETAIL = 0.25  # a pixel is busy if its detail, from -1 to 1, is further than this from 0
UNLIKENESS_SCALE = 0.45  # how unlike a copy's detail may be, at most, in a wholly busy picture
UNLIKENESS_FLOOR = 0.003  # how unlike it may be in any picture
MAX_LIGHT_CHANGE = 30  # grey levels, in any part of the picture
MAX_COLOUR_CHANGE = 10  # grey levels: the mean spread among the three channels' changes


# Fingerprints


def fingerprint(image: Image.Image) -> Tensor:
    """One image -> uint8, WIDTH."""
    bits = 0
    if image.mode.startswith("I"):  # deep grey
        grey = np.asarray(image)
        peak = np.quantile(grey, PEAK_QUANTILE, method="lower")
        bits = bits_needed(grey, peak)
    thumbnail = to_pillow(fit(image, SIDE, bits))
    content = thumbnail.convert("L").tobytes() + thumbnail.reduce(2).tobytes() + bytes([bits])
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def file_fingerprint(path: str) -> Tensor:
    """A broken file's fingerprint is zeros. It is refused later, if it is decoded."""
    try:
        with upright(path, at_least=4 * SIDE) as image:
            return fingerprint(image)
    except ValueError:
        return torch.zeros(WIDTH, dtype=torch.uint8)


def fingerprints(split: Split, data_dir: Path) -> Tensor:
    """uint8, N x WIDTH. They are stored in the split, and so in any part that is taken from it."""
    if split.prints is not None:
        return split.prints
    files = split.files
    if files is None:
        split.prints = torch.stack([fingerprint(to_pillow(image)) for image in split.images])
        return split.prints

    def read(i: int) -> Tensor:
        return file_fingerprint(files[i])

    key = ("fingerprints", files[0], len(files))
    split.prints = cached(read, (len(files), WIDTH), data_dir, key, file_state(files)).rows
    return split.prints


def grey_thumbnails(prints: Tensor) -> Tensor:
    """uint8, N x 1 x SIDE x SIDE."""
    return prints[:, :GREY_BYTES].view(-1, 1, SIDE, SIDE)


def colour_thumbnails(prints: Tensor) -> Tensor:
    """uint8, N x COLOUR_SIDE x COLOUR_SIDE x 3."""
    return prints[:, GREY_BYTES:-1].unflatten(1, (COLOUR_SIDE, COLOUR_SIDE, 3))


def depth(splits: Iterable[Split], data_dir: Path) -> int | None:
    """The fewest bits that hold all the deep grey images, if there are any."""
    most = 0
    for split in splits:
        bits = fingerprints(split, data_dir)[:, -1]
        most = max(most, int(bits.max()))
    return most or None


# Comparing fingerprints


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


def candidates(prints: Tensor) -> Tensor:
    """M x 3 indices: an image, a neighbour that may be its copy, and a stranger to that image.

    A tree finds the neighbours by their coarse layout, in time that grows about linearly.
    """
    from scipy import spatial  # slow to import

    count = len(prints)
    layouts = coarse_layouts(prints)
    neighbour_ranks = list(range(2, 2 + NEIGHBOURS))  # the nearest of all is the image itself
    ranks = [*neighbour_ranks, min(STRANGER_RANK, count)]
    distances, nearest = spatial.KDTree(layouts).query(layouts, ranks, eps=2)
    neighbours = nearest[:, :-1]
    strangers = nearest[:, -1]
    to_neighbours = distances[:, :-1]
    to_stranger = distances[:, -1:]

    is_compared = neighbours < count  # the tree gives `count` where it has run out of images
    if count >= STRANGER_RANK:
        is_compared &= (to_neighbours < NEAR_SHARE * to_stranger) | (to_neighbours < NEAR_DISTANCE)
    images, columns = np.nonzero(is_compared)
    triples = np.stack([images, neighbours[images, columns], strangers[images]], axis=1)
    return torch.from_numpy(triples)


def details(prints: Tensor) -> Tensor:
    """Each pixel less its surroundings, squashed so that faint detail counts as edges do."""
    grey = grey_thumbnails(prints).float()
    centre = F.avg_pool2d(grey, 2, stride=1)
    around = F.avg_pool2d(grey, 6, stride=1, padding=2, count_include_pad=False)
    fine = centre - around
    squashed = fine / (fine.square() + DETAIL_SCALE**2).sqrt()
    return squashed.squeeze(1)


def unlikeness(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of details: 0 if they agree, and about 1 if they are unrelated."""
    return 1 - F.cosine_similarity(first.flatten(1), second.flatten(1))


def same_colours(first: Tensor, second: Tensor) -> Tensor:
    """For each pair of colour thumbnails, whether they differ only a little in light and hue."""
    change = first.float() - second
    light_change = F.avg_pool2d(change.mean(3), 4).abs().amax((1, 2))
    colour_change = change.std(3).mean((1, 2))
    return (light_change < MAX_LIGHT_CHANGE) & (colour_change < MAX_COLOUR_CHANGE)


def are_copies(ours: Tensor, theirs: Tensor, strangers: Tensor) -> Tensor:
    """For each row of these fingerprints, whether theirs is a copy of ours, mirrored or not."""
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


def linked(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` items, the number of its set. Each of the M x 2 pairs joins two items."""
    from scipy import sparse  # slow to import

    ones = np.ones(len(pairs))
    links = sparse.coo_array((ones, (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    _, set_numbers = sparse.csgraph.connected_components(links, directed=False)
    return set_numbers


def find_copies(prints: Tensor) -> Tensor:
    """For each fingerprint, the number of its set of copies.

    A copy is far nearer than a stranger in coarse layout, and has the same fine detail too.
    """
    whole_rows = prints.numpy().view(f"V{WIDTH}")  # each row as one value, to compare at once
    distinct_rows, index_in_distinct = np.unique(whole_rows, return_inverse=True)
    distinct = torch.from_numpy(distinct_rows.view(np.uint8).reshape(-1, WIDTH))

    pairs = []
    for triples in candidates(distinct).split(ROWS_AT_ONCE):
        images, neighbours, strangers = triples.T
        is_copy = are_copies(distinct[images], distinct[neighbours], distinct[strangers])
        pairs.append(triples[is_copy, :2])
    set_numbers = linked(torch.cat(pairs).numpy(), len(distinct))
    return torch.from_numpy(set_numbers[index_in_distinct.ravel()])


# Copies in a data set


def families(split: Split, data_dir: Path) -> Tensor:
    """For each image, the first of those that must stay with it: its copies and its subject's."""
    pairs = []  # each image is linked to the first of its copies, and to its subject's first
    first_copy: dict[int, int] = {}
    for index, number in enumerate(find_copies(fingerprints(split, data_dir)).tolist()):
        pairs.append((index, first_copy.setdefault(number, index)))
    if split.subjects is not None:
        first_of_subject: dict[str, int] = {}
        for index, subject in enumerate(split.subjects):
            if subject != "":
                pairs.append((index, first_of_subject.setdefault(subject, index)))

    family_numbers = linked(np.array(pairs), len(split))
    _, first_of_family = np.unique(family_numbers, return_index=True)
    return torch.from_numpy(first_of_family[family_numbers])


def spare(splits: Collection[Split], data_dir: Path) -> list[str]:
    """The names of the images that are copies of earlier ones, in any of these splits."""
    prints = torch.cat([fingerprints(split, data_dir) for split in splits])
    _, originals = np.unique(find_copies(prints), return_index=True)
    names = []
    for split in splits:
        assert split.names is not None, "only a split that was read from files has spare ones"
        names.append(split.names)
    return np.delete(np.concatenate(names), originals).tolist()


def identities(split: Split, data_dir: Path) -> Tensor:
    """int64, N x 2: a hash of each image's fingerprint, and one of its path.

    A run keeps those of the images that it trained on. An image without a file has the first twice.
    """
    hashes = bytearray()
    for index, row in enumerate(fingerprints(split, data_dir).numpy()):
        picture = row.tobytes()
        name = "" if split.names is None else split.names[index]
        path = os.fsencode(name) if os.path.isabs(name) else picture
        hashes += hash_64_bits(picture)
        hashes += hash_64_bits(path)
    return torch.frombuffer(hashes, dtype=torch.long).view(-1, 2).clone()


def hash_64_bits(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def copied(split: Split, trained: Sequence[Tensor], data_dir: Path) -> Tensor:
    """Which of a split's images are copies of those that have the `trained` fingerprints."""
    numbers = find_copies(torch.cat([fingerprints(split, data_dir), *trained]))
    count = len(split)
    return torch.isin(numbers[:count], numbers[count:])
