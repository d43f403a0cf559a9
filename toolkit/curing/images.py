"""The images that cure.py learns from and is scored on, and what is known of each."""

import argparse
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .. import Data, Refusal, Split, datasets, seeded, some
from ..data.copies import firsts_of, joined_by_subject, relate, seen_in_training, subjects_of
from ..data.masks import load_masks, made_whole, redraw_unkept
from ..data.own import new_images
from ..shortcuts.cues import cue_offsets, groups_cross_classes
from .field import read_field

FOLDS = 5
CheckedOn = Literal["field", "groups"] | None


@dataclass
class Images:
    """The examples are the training images, and after them any field images."""

    data: Data
    field: Split | None
    masks: Tensor | None  # what to keep of each training image
    is_scored: Tensor  # for each test image: no example gives it away
    warnings: list[str]

    @cached_property
    def splits(self) -> list[Split]:
        return [self.data.train, self.field] if self.field else [self.data.train]

    @cached_property
    def labels(self) -> Tensor:
        return torch.cat([split.labels for split in self.splits])

    @cached_property
    def is_field(self) -> Tensor:
        return torch.arange(len(self.labels)) >= len(self.data.train)

    @cached_property
    def has_groups(self) -> bool:
        return groups_cross_classes(self.data.train)

    @cached_property
    def checked_on(self) -> CheckedOn:
        """What there is that can tell a cure from a cheat."""
        if self.field:
            return "field"
        return "groups" if self.has_groups else None

    @cached_property
    def sources(self) -> Tensor:
        """For each example: 0 for the field, and otherwise a number for its group."""
        sources = (~self.is_field).long()
        if self.has_groups and self.data.train.groups is not None:
            sources[~self.is_field] += self.data.train.groups
        return sources

    @cached_property
    def families(self) -> Tensor:
        """For each example, the first of those of its picture, clip or subject."""
        numbers = []
        start = 0
        for split in self.splits:
            alone = torch.arange(len(split))
            numbers.append(start + (alone if split.families is None else firsts_of(split.families)))
            start += len(split)
        subjects = np.concatenate([subjects_of(split) for split in self.splits])
        return joined_by_subject(torch.cat(numbers), subjects)

    def folds(self, seed: int) -> Tensor:
        """Whole families are dealt out, so that each fold has some of each class and source."""
        firsts = self.families.unique()
        firsts = firsts[torch.randperm(len(firsts), generator=seeded(seed))]
        pairs = self.sources[firsts] * len(self.data.classes) + self.labels[firsts]
        fold_of_first = torch.zeros_like(self.families)
        fold_of_first[firsts[pairs.argsort(stable=True)]] = torch.arange(len(firsts)) % FOLDS
        return fold_of_first[self.families]

    def cue_beliefs(self) -> Tensor:
        """log p(class | cues) for each training image, as if the classes were of one size."""
        return cue_offsets(self.data)

    @cached_property
    def donors(self) -> Tensor:
        """The same for every seed, so that the redrawn images' features are stored once."""
        return torch.randperm(len(self.data.train), generator=seeded(0))

    def redrawn(self, batch: slice) -> Tensor:
        """Training images in which what the masks hide comes from a random other image."""
        assert self.masks is not None
        own = torch.arange(len(self.donors))[batch]
        each_after_its_donor = torch.stack([self.donors[own], own], dim=1).flatten()
        masks = self.masks if len(self.masks) == 1 else self.masks[each_after_its_donor]
        return redraw_unkept(self.data.train.images[each_after_its_donor], masks)[1::2]


def check_families(images: Images, finds_copies: bool) -> list[str]:
    """Cross-validation must hold some of a class out, and learn from the rest."""
    classes = images.data.classes
    lone = []
    for label, name in enumerate(classes):
        families = images.families[(images.labels == label) & ~images.is_field]
        if len(families.unique()) < 2:
            lone.append(name)
    cause = f"the training images of {some(lone)} are all of one picture, clip or subject"
    if len(classes) - len(lone) < 2:
        remedy = "add others"
        if finds_copies:
            remedy += " or, if they are of different objects, give --no-find-copies"
        raise Refusal(f"{cause}, so none can be held out: {remedy}")
    return [f"{cause}, so the choice could not allow for them"] if lone else []


def read_images(args: argparse.Namespace) -> Images:
    data_dir = Path(args.data_dir)
    options = datasets.load_options(vars(args))
    if args.masks:  # a diagnosis's masks fit the images as it saw them
        options["whole"] = made_whole(Path(args.masks))
    data = datasets.load(args.dataset, data_dir, args.image_size, **options)
    warnings = list(data.warnings)
    is_scored = torch.ones(len(data.test), dtype=torch.bool)
    if os.path.isabs(args.dataset):  # a benchmark keeps its splits
        relate(data, data_dir, args.find_copies)
        is_scored = ~seen_in_training(data.test, data.train)
        warnings += new_images(data)[1]

    field = None
    if args.field:
        field, is_given_away, doubts = read_field(args, data)
        is_scored &= ~is_given_away
        warnings += doubts
    masks = None
    if args.masks:
        masks = load_masks(Path(args.masks), data.train, data_dir, data.whole)

    images = Images(data, field, masks, is_scored, warnings)
    warnings += check_families(images, args.find_copies)
    if data.groups and not data.planted and images.checked_on is None:
        warnings.append("the list's groups follow its classes, so they cannot check a cure")
    return images
