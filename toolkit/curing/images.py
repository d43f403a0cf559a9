"""The images that cure.py learns from and is scored on, and what is known of each."""

import argparse
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from .. import Data, Split, datasets, seeded
from ..data.copies import firsts_of, relate, seen_in_training
from ..data.masks import load_masks, made_whole, redraw_unkept
from ..data.own import new_images
from ..shortcuts import cues
from .check import Check
from .field import read_field

FOLDS = 10  # so that a head which is scored has had nine of a class's ten field images
# Both of these are set by hand, and are in percent.
FEWEST_CONTRADICTED = 3.0  # of the training images, for a cure to learn from them
CUT_ACROSS = 10.0  # that the cues must lose when each group counts alike, for groups to be a check

CheckedOn = Literal["field", "groups"] | None


@dataclass
class Images:
    """The examples are the training images, and after them any field images."""

    data: Data
    field: Split | None
    masks: Tensor | None  # what to keep of each training image
    is_scored: Tensor  # for each test image: no example gives it away
    finding: cues.CueFinding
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
    def cue_beliefs(self) -> Tensor:
        field_images = self.field.images if self.field else None
        return cues.cue_beliefs(self.data.train, len(self.data.classes), field_images)

    @property
    def cue_hits(self) -> Tensor:
        return self.cue_beliefs.argmax(1) == self.labels

    @property
    def has_counter_examples(self) -> bool:
        """The cues must mostly be right, or their mistakes would be mere noise."""
        return self.finding.tells and self.finding.contradicted >= FEWEST_CONTRADICTED

    def class_names(self, split: Split) -> list[str]:
        return [self.data.classes[label] for label in split.labels.tolist()]

    @cached_property
    def across_groups(self) -> Check | None:
        """The check on each pair of a class and a group, if the groups cut across the cues."""
        train = self.data.train
        if train.groups is None or self.data.planted:
            return None
        names = self.class_names(train)
        groups = [self.data.groups[group] for group in train.groups.tolist()]
        pairs = [f"{name} / {group}" for name, group in zip(names, groups, strict=True)]
        families = torch.arange(len(train)) if train.families is None else train.families
        cue_hits = self.cue_hits[~self.is_field]
        by_class = Check(names, families, cue_hits, len(self.data.classes))
        by_pair = replace(by_class, parts=pairs)
        return by_pair if by_pair.cues_alone <= by_class.cues_alone - CUT_ACROSS else None

    @cached_property
    def check(self) -> Check | None:
        """The images that might tell a cure from a cheat."""
        if not self.field:
            return self.across_groups
        families = self.field.families
        assert families is not None
        absent = []
        lone = []
        for label, name in enumerate(self.data.classes):
            count = len(families[self.field.labels == label].unique())
            if count == 0:
                absent.append(name)
            elif count == 1:
                lone.append(name)
        names = self.class_names(self.field)
        cue_hits = self.cue_hits[self.is_field]
        return Check(names, families, cue_hits, len(self.data.classes), absent, lone)

    def field_has_a_shortcut(self) -> bool:
        """Whether the cues, fitted to the field images alone, get nearly all of those right."""
        if not self.field or not self.check:
            return False
        class_count = len(self.field.labels.unique())
        beliefs = cues.cue_beliefs(self.field, len(self.data.classes))
        accuracy = self.check.score(beliefs.argmax(1) == self.field.labels)["accuracy"]
        return cues.get_so_far(accuracy, class_count, cues.SUFFICING)

    @property
    def checked_on(self) -> CheckedOn:
        if self.field:
            return "field"
        return "groups" if self.across_groups else None

    @cached_property
    def sources(self) -> Tensor:
        """For each example: 0 for the field, and otherwise a number for its group."""
        sources = (~self.is_field).long()
        if self.across_groups and self.data.train.groups is not None:
            sources[~self.is_field] += self.data.train.groups
        return sources

    def folds(self, seed: int) -> Tensor:
        """For each example, its fold, or -1 if it is no part of the check.

        Whole families are dealt out, so that each fold has some of each class and group.
        """
        check = self.check
        assert check
        families = firsts_of(check.families)
        firsts = families.unique()
        firsts = firsts[torch.randperm(len(firsts), generator=seeded(seed))]
        in_order = firsts[check.part_numbers[firsts].argsort(stable=True)]
        fold_of_first = torch.zeros_like(families)
        fold_of_first[in_order] = torch.arange(len(firsts)) % FOLDS
        unchecked = torch.full([len(self.labels) - len(families)], -1)
        return torch.cat([unchecked, fold_of_first[families]])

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

    images = Images(data, field, masks, is_scored, cues.cue_finding(data, data_dir), warnings)
    if data.groups and not data.planted and images.checked_on is None:
        warnings.append("the list's groups do not cut across the cues, so they cannot check a cure")
    return images
