"""From a data set and the flags to what a run trains on, and what it is scored on."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..data.copies import relate, seen_in_training
from ..data.fingerprints import identities
from ..data.masks import load_masks, made_whole, masks_checksum
from ..data.splits import Data, DataRecord, Split
from ..data.splitting import shared_scenes, untested_classes
from ..shortcuts.cues import cue_offsets
from .backbones import CUSTOM
from .saved import DataOptions, data_options


class LoadOptions(DataOptions):
    data_dir: Path
    image_size: int | None


@dataclass
class Inputs:
    data: Data
    size: int  # pixels a side
    class_count: int
    examples: Tensor  # the place of one training image of each of the first ten classes
    masks: Tensor | None  # --masks: what is kept of each training image
    offsets: Tensor | None  # --balance-cues and --balance-groups: log p(class | cue) of each image
    val: Split | None  # as the data's, but without what a training image gives away
    test: Split | None
    trained: Tensor | None  # the identities of the user's own training images
    record: DataRecord
    warnings: list[str]


def load_options(args: argparse.Namespace) -> LoadOptions:
    """The keyword arguments of `datasets.load` that the flags stand for."""
    data_dir = Path(args.data_dir).expanduser()
    options = data_options(vars(args))
    if args.whole is None and args.masks:  # the masks of a diagnosis fit the images as it saw them
        options["whole"] = made_whole(Path(args.masks))
    return {**options, "data_dir": data_dir, "image_size": args.image_size}


def check_callers_data(data: Data, args: argparse.Namespace) -> None:
    for key in ("holdout", "limit", "counter_examples", "label_noise", "zoom"):
        if getattr(args, key):
            raise ValueError(f"your own `data` is used as it is: drop --{key.replace('_', '-')}")
    if not data.train or not data.test:
        raise ValueError("`data` needs training images and test images")
    size = data.train.images.shape[-1]
    for split in data.splits().values():
        images, labels = split.images, split.labels
        if images.dtype != torch.uint8 or images.shape != (len(labels), 3, size, size):
            raise ValueError(f"`data` needs uint8 images of {len(labels)} x 3 x {size} x {size}")
        if labels.dtype != torch.long or labels.min() < 0 or labels.max() >= len(data.classes):
            raise ValueError(f"`data` needs int64 labels from 0 to {len(data.classes) - 1}")


def afresh(data: Data) -> Data:
    """The caller's set, without what was found out about any other set that had its splits."""
    val = data.val and replace(data.val, families=None)
    train = replace(data.train, families=None)
    return replace(data, train=train, val=val, test=replace(data.test, families=None))


def new_images(data: Data) -> tuple[dict[str, Split], list[str]]:
    """The validation and test images that no training image gives away, and any warnings."""
    scored = {}
    warnings = []
    for name, split in data.splits().items():
        if name == "train":
            continue
        is_seen = seen_in_training(split, data.train)
        scored[name] = split[~is_seen] if is_seen.any() else split
        if is_seen.any():
            count = f"{is_seen.sum()} of the {len(split)} {name} images"
            warnings.append(f"left out {count}, as copies of training images or of their subjects")

    # Where the split is ours, we tell even of a scene that was too large to keep on one side.
    test = scored["test"]
    ours, theirs = test.families, data.train.families
    if data.random_split:
        ours, theirs = test.scenes, data.train.scenes
    assert ours is not None and theirs is not None
    warnings += shared_scenes(torch.isin(ours, theirs))
    warnings += untested_classes(test, data.classes)
    return scored, warnings


def prepare(data: Data, args: argparse.Namespace) -> Inputs:
    """Read any masks, measure any cues, and keep copies of training images out of the scores."""
    if args.dataset == CUSTOM:
        check_callers_data(data, args)
        data = afresh(data)
    data_dir = Path(args.data_dir).expanduser()
    record = data.describe()
    warnings = list(data.warnings)

    masks = None
    if args.masks:
        masks = load_masks(Path(args.masks), data.train, data_dir, data.whole)
        record["masks_sha256"] = masks_checksum(masks)

    scored = {name: split for name, split in data.splits().items() if name != "train"}
    trained = None
    if args.dataset == CUSTOM or os.path.isabs(args.dataset):  # a benchmark keeps its splits
        trained = identities(data.train, data_dir)
        relate(data, data_dir, args.find_copies)
        scored, doubts = new_images(data)
        warnings += doubts

    offsets = None
    if args.balance_cues or args.balance_groups:
        offsets = cue_offsets(data, args.balance_groups, args.balance_classes)

    labels = data.train.labels
    firsts = [(labels == label).nonzero()[0] for label in labels.unique()[:10]]
    return Inputs(
        data=data,
        size=data.train.images.shape[-1],
        class_count=len(data.classes),
        examples=torch.cat(firsts),
        masks=masks,
        offsets=offsets,
        val=scored.get("val"),
        test=scored.get("test"),
        trained=trained,
        record=record,
        warnings=warnings,
    )
