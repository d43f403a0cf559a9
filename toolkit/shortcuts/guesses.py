"""What the cues take each image for, and images.csv, which says so beside each one's copies."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Data, Split
from ..reports import Outputs
from ..reports.predictions import as_text
from . import features
from .cues import FIRM_LEAD, held_out_beliefs, held_out_together
from .marks import Mark
from .results import Cue

COLUMNS = "path", "split", "class", "copy_of", "conflict", "cues_say", "p_own_class", "contradicts"


class Guesses(NamedTuple):
    """An entry for each image: the training images first, then those of the other splits."""

    said: Tensor  # the class that the cues take it for
    belief: Tensor  # their probability for its own class, or NaN if that class was not judged
    lead: Tensor  # by how much their probability for the class that they say is higher

    @property
    def contradicts(self) -> Tensor:
        return self.lead > FIRM_LEAD


def mark_features(images: Tensor, marks: list[Mark]) -> Tensor:
    """Whether each mark is there. For those that vary, what is in their place."""
    columns = [mark.is_in(images)[:, None].float() for mark in marks if mark.is_in]
    regions = [mark.region for mark in marks if not mark.is_in]
    if regions:
        region = torch.stack(regions).any(0, keepdim=True).float()
        covered = F.adaptive_avg_pool2d(region, features.GRID)[0] > 0.5
        columns.append(features.cells(images / 255)[..., covered].flatten(1))
    return torch.cat(columns, dim=1)


def pixel_features(images: Tensor, cues: list[Cue], marks: list[Mark]) -> Tensor:
    columns = [torch.empty(len(images), 0)]
    if Cue.MARKS in cues:
        columns.append(mark_features(images, marks))
    if Cue.BACKGROUND in cues:
        columns.append(features.border(features.cells(images / 255)))
    if Cue.COLOUR in cues:
        columns.append(features.colours(images / 255))
    if Cue.TEXTURE in cues:
        columns.append(features.fine_texture(images / 255))
    return torch.cat(columns, dim=1)


def all_features(splits: list[Split], cues: list[Cue], marks: list[Mark], size: int) -> Tensor:
    """A row for every image, with the features of these cues side by side."""
    rows = []
    for split in splits:
        for part in torch.arange(len(split)).split(64):
            rows.append(pixel_features(features.resized(split.images, part, size), cues, marks))
    columns = [torch.cat(rows)]
    if Cue.FILES in cues:
        columns.append(features.file_facts(name for split in splits for name in names_of(split)))
    if Cue.GROUPS in cues:
        groups = [torch.full([len(s)], -1) if s.groups is None else s.groups for s in splits]
        columns.append(features.group_facts(torch.cat(groups)))
    return torch.cat(columns, dim=1)


def names_of(split: Split) -> list[str]:
    """Each image's path or, in a set without files, its number."""
    names = range(len(split)) if split.names is None else split.names
    return [str(name) for name in names]


def guess(data: Data, chosen: Tensor, cues: list[Cue], marks: list[Mark], size: int) -> Guesses:
    """Learn from the `chosen` training images. None is guessed by a fit that saw it or its copy."""
    splits = list(data.splits().values())
    labels = torch.cat([split.labels for split in splits])
    judged = labels[chosen].unique()
    truth = labels[chosen, None] == judged
    rows = all_features(splits, cues, marks, size)
    chances = held_out_beliefs(rows, held_out_together(splits), chosen, truth).exp_()
    own_column = torch.searchsorted(judged, labels).clamp(max=len(judged) - 1)
    belief = chances.gather(1, own_column[:, None])[:, 0]
    belief = belief.where(torch.isin(labels, judged), torch.nan)
    return Guesses(judged[chances.argmax(1)], belief, chances.amax(1) - belief)


class Entry(NamedTuple):
    """An image of any split, and its copies."""

    path: str
    split: str
    label: str
    copy_of: str  # the first image of the same picture, unless this is the first
    conflict: list[str]  # the other classes that have this picture


def entries(data: Data) -> list[Entry]:
    """Every image, in the order of `Guesses`."""
    images: list[tuple[str, str, str, int]] = []
    for title, split in data.splits().items():
        alone = range(len(images), len(images) + len(split))
        pictures = alone if split.pictures is None else split.pictures.tolist()
        for path, label, picture in zip(
            names_of(split), split.labels.tolist(), pictures, strict=True
        ):
            images.append((path, title, data.classes[label], picture))

    classes = defaultdict(set)
    for _, _, name, picture in images:
        classes[picture].add(name)
    firsts: dict[int, str] = {}
    found = []
    for path, title, name, picture in images:
        conflict = sorted(classes[picture] - {name})
        found.append(Entry(path, title, name, firsts.get(picture, ""), conflict))
        firsts.setdefault(picture, path)
    return found


def guess_cells(data: Data, guesses: Guesses) -> Iterator[list[str]]:
    columns = guesses.said.tolist(), guesses.belief.tolist(), guesses.contradicts.tolist()
    for said, belief, contradicts in zip(*columns, strict=True):
        probability = f"{belief:.3f}".replace("nan", "")
        yield [data.classes[said], probability, "yes" if contradicts else ""]


def write_images(
    outputs: Outputs, data: Data, images: list[Entry], guesses: Guesses | None
) -> None:
    """Write images.csv. With too few images to judge, the last three columns are empty."""
    by_cues = guess_cells(data, guesses) if guesses else [["", "", ""]] * len(images)
    with (
        outputs.write("images.csv") as path,
        path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for image, cells in zip(images, by_cues, strict=True):
            row = [image.path, image.split, image.label, image.copy_of, "; ".join(image.conflict)]
            writer.writerow(as_text(cell) for cell in row + cells)
