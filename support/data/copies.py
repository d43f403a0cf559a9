"""Find the copies of a picture: identical, mirrored, resized, re-encoded, or from one burst."""

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .cache import cached, file_state
from .images import bits_needed, fit, upright
from .splits import Split

SIDE = 32  # a fingerprint is the image in grey at this size, in colour at half of it, and its bits
GREY, COLOUR = slice(SIDE**2), slice(SIDE**2, -1)
WIDTH = SIDE**2 + 3 * SIDE**2 // 4 + 1


def fingerprint(image: Image.Image) -> Tensor:
    bits = 0
    if image.mode.startswith("I"):  # deep grey. A few hot pixels must not set its scale.
        bits = bits_needed(deep := np.asarray(image), np.quantile(deep, 0.9999, method="lower"))
    small = Image.fromarray(fit(image, SIDE, bits).permute(1, 2, 0).numpy())
    parts = small.convert("L").tobytes(), small.reduce(2).tobytes(), bytes([bits])
    return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)


def fingerprints(split: Split, data_dir: Path) -> Tensor:
    """N x WIDTH. The split keeps them, and so do its parts."""
    files = split.files

    def read(i: int) -> Tensor:
        if files is None:
            return fingerprint(Image.fromarray(split.images[i].permute(1, 2, 0).cpu().numpy()))
        with suppress(ValueError), upright(files[i], 4 * SIDE) as image:
            return fingerprint(image)
        return torch.zeros(WIDTH, dtype=torch.uint8)  # decoding names the broken file

    if split.prints is None and files is not None:
        key = "fingerprints", files[0], len(files)
        split.prints = cached(read, (len(files), WIDTH), data_dir, key, file_state(files))[0]
    elif split.prints is None:
        split.prints = torch.stack([*map(read, range(len(split)))])
    return split.prints


def depth(splits: Iterable[Split], data_dir: Path) -> int | None:
    """The fewest bits that hold all the deep grey images, if there are any."""
    return max(int(fingerprints(split, data_dir)[:, -1].max()) for split in splits) or None


def details(prints: Tensor) -> Tensor:
    """Each pixel less its surroundings, squashed so that faint detail counts as edges do."""
    grey = prints[:, GREY].view(-1, 1, SIDE, SIDE).float()
    fine = F.avg_pool2d(grey, 2, 1) - F.avg_pool2d(grey, 6, 1, 2, count_include_pad=False)
    return (fine / (fine.square() + 4**2).sqrt()).flatten(1, 2)


def linked(pairs: np.ndarray, count: int) -> np.ndarray:
    """Number the sets that these pairs of indices join."""
    from scipy import sparse  # slow to import

    links = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def find_copies(prints: Tensor) -> Tensor:
    """For each image, the number of its set of copies.

    A tree finds each image's nearest few by their coarse layout, in time that grows about
    linearly. A copy is far nearer than the crowd, and has the same fine detail too.
    """
    from scipy import spatial

    distinct, inverse = np.unique(prints.numpy().view(f"V{WIDTH}"), return_inverse=True)
    prints = torch.from_numpy(distinct.view(np.uint8).reshape(-1, WIDTH))
    colours = prints[:, COLOUR].unflatten(1, (SIDE // 2, SIDE // 2, 3))
    grey = torch.cat([F.avg_pool2d(part.float().mean(3), 4) for part in colours.split(1024)])
    grey -= grey.mean((1, 2), keepdim=True)  # a burst's exposure varies
    left, right = grey[:, :, :2], grey[:, :, 2:].flip(2)
    layout = torch.cat([left + right, (left - right).abs()], 1).flatten(1)  # the same if mirrored
    layout = layout @ torch.linalg.eigh(layout.T @ layout)[1]  # a tree cuts along the axes
    ranks = [*range(2, 8), min(40, len(prints))]  # the last stands for the crowd
    distances, nearest = spatial.KDTree(layout).query(layout, ranks, eps=2)
    close = (distances < 0.6 * distances[:, -1:]) | (distances < 2) | (len(prints) < 40)
    i, rank = np.nonzero((close & (nearest < len(prints)))[:, :-1])
    triples = torch.from_numpy(np.stack([i, nearest[i, rank], nearest[i, -1]], axis=1))

    same = []
    for a, b, stranger in (part.T for part in triples.split(1024)):
        ours, theirs = details(prints[a]), details(prints[b])
        crowd = 1 - F.cosine_similarity(ours.flatten(1), details(prints[stranger]).flatten(1))
        busy = (ours.abs() > 0.25).float().mean((1, 2))  # plain strokes agree by chance
        limit = 0.45 * busy**3 * crowd.clamp(max=1) ** 2 + 0.003
        found = torch.zeros(len(a), dtype=torch.bool)
        for detail, colour in ((theirs, colours[b]), (theirs.flip(2), colours[b].flip(2))):
            unlike = 1 - F.cosine_similarity(ours.flatten(1), detail.flatten(1))
            shift = colours[a].float() - colour
            light = F.avg_pool2d(shift.mean(3), 4).abs().amax((1, 2))
            found |= (unlike < limit) & (light < 30) & (shift.std(3).mean((1, 2)) < 10)
        same.append(found)
    pairs = triples[torch.cat(same), :2].numpy()
    return torch.from_numpy(linked(pairs, len(prints))[inverse.ravel()])


def families(split: Split, data_dir: Path) -> Tensor:
    """For each image, the first of those that must stay with it: its copies and its subject's."""
    numbers, firsts = find_copies(fingerprints(split, data_dir)).tolist(), dict[Any, int]()
    subjects = [""] * len(split) if split.subjects is None else split.subjects
    ties = [(i, key) for i, n in enumerate(numbers) for key in (n, subjects[i]) if key != ""]
    sets = linked(np.array([(i, firsts.setdefault(key, i)) for i, key in ties]), len(split))
    return torch.from_numpy(np.unique(sets, return_index=True)[1][sets])


def spare(splits: Collection[Split], data_dir: Path) -> list[str]:
    numbers = find_copies(torch.cat([fingerprints(split, data_dir) for split in splits]))
    names: Any = [split.names for split in splits]
    return np.delete(np.concatenate(names), np.unique(numbers, return_index=True)[1]).tolist()


def identities(split: Split, data_dir: Path) -> Tensor:
    """N x 2 hashes, of each image's picture and of its path. A run keeps those it trained on."""
    pictures = [row.tobytes() for row in fingerprints(split, data_dir).numpy()]
    names = [""] * len(split) if split.names is None else split.names
    paths = [os.fsencode(n) if os.path.isabs(n) else pictures[i] for i, n in enumerate(names)]
    digests = bytearray().join(hashlib.sha256(each).digest()[:8] for each in pictures + paths)
    return torch.frombuffer(digests, dtype=torch.long).view(2, -1).T.contiguous()


def copied(split: Split, trained: Sequence[Tensor], data_dir: Path) -> Tensor:
    """Which images are copies of those that have the `trained` fingerprints."""
    numbers = find_copies(torch.cat([fingerprints(split, data_dir), *trained]))
    return torch.isin(numbers[: len(split)], numbers[len(split) :])
