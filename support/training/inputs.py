"""From a data set and the flags to what a run trains on, and what it is scored on."""

import argparse
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..data.copies import copied, fingerprints, identities
from ..data.masks import load_masks
from ..data.splits import Data, DataRecord, Split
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
    few_donors: bool  # masked images take their ground from a few others, so features can be stored
    offsets: Tensor | None  # --balance-cues and --balance-groups: log p(class | cue) of each image
    val: Split | None  # as the data's, but without any copy of a training image
    test: Split | None
    trained: Tensor | None  # the identities of the user's own training images
    record: DataRecord
    warnings: list[str]


def load_options(args: argparse.Namespace) -> LoadOptions:
    """The keyword arguments of `datasets.load` that the flags stand for."""
    data_dir = Path(args.data_dir).expanduser()
    return {**data_options(vars(args)), "data_dir": data_dir, "image_size": args.image_size}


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


def masks_checksum(masks: Tensor) -> str:
    each = [hashlib.sha256(mask.numpy().tobytes()).digest() for mask in masks]
    return hashlib.sha256(b"".join(each)).hexdigest()


def prepare(data: Data, args: argparse.Namespace) -> Inputs:
    """Read any masks, measure any cues, and keep copies of training images out of the scores."""
    if args.dataset == CUSTOM:
        check_callers_data(data, args)
    data_dir = Path(args.data_dir).expanduser()
    record = data.describe()
    warnings = list(data.warnings)

    masks = None
    if args.masks:
        masks = load_masks(Path(args.masks), data.train, data_dir)
        record["masks_sha256"] = masks_checksum(masks)

    scored = {name: split for name, split in data.splits().items() if name != "train"}
    trained = None
    if args.dataset == CUSTOM or os.path.isabs(args.dataset):  # a benchmark keeps its splits
        trained = identities(data.train, data_dir)
        for name, split in scored.items():
            is_copy = copied(split, [fingerprints(data.train, data_dir)], data_dir)
            if is_copy.any():
                scored[name] = split[~is_copy]
                count = f"{is_copy.sum()} of the {len(split)}"
                warnings.append(f"left out {count} {name} images, as copies of training images")

    offsets = None
    if args.balance_cues or args.balance_groups:
        offsets = cue_offsets(data, args.balance_groups, args.balance_classes, data_dir)

    labels = data.train.labels
    firsts = [(labels == label).nonzero()[0] for label in labels.unique()[:10]]
    return Inputs(
        data=data,
        size=data.train.images.shape[-1],
        class_count=len(data.classes),
        examples=torch.cat(firsts),
        masks=masks,
        few_donors=args.freeze == 1,
        offsets=offsets,
        val=scored.get("val"),
        test=scored.get("test"),
        trained=trained,
        record=record,
        warnings=warnings,
    )
