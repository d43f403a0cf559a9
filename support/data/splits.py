"""A data set in memory: its splits, and fixed random choices of their images."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor


@dataclass
class Split:
    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; indices into Data.groups
    files: np.ndarray | None = None  # the paths, in place of the images, until `decode`
    checksum: bytes | None = None  # of a LARGE split's images, from the cache
    names: np.ndarray | None = None  # each image's path or, in a set without files, its number
    subjects: np.ndarray | None = None  # whose each image is, such as a patient's, or ""
    prints: Tensor | None = None  # each file's fingerprint, by which copies are found

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> "Split":
        rows: Any = {key: each for key, each in vars(self).items() if hasattr(each, "shape")}
        return Split(**{key: each[index.numpy()] for key, each in rows.items()})

    def at_most(self, count: int | None) -> "Split":
        return self[stratified(self.labels, count)] if count and count < len(self) else self

    def sha256(self, *others: "Split | None") -> str:
        """Of the images and labels, and of any other splits' after them."""
        checksum = hashlib.sha256()
        for split in filter(None, (self, *others)):
            checksum.update(split.checksum or split.images.cpu().contiguous().numpy().data)
            checksum.update(split.labels.cpu().contiguous().numpy().data)
        return checksum.hexdigest()


class DataRecord(TypedDict):
    """What a run records of its data. The checksum lets it notice a changed image."""

    source: str
    classes: list[str]
    train: int  # the number of images, as are `val` and `test`
    val: int
    test: int
    image_size: int
    sha256: str
    masks_sha256: NotRequired[str]


@dataclass
class Data:
    classes: list[str]
    train: Split  # empty in a set that is for testing only
    val: Split | None
    test: Split
    source: str = "built by the caller"  # where the images came from, in words
    groups: list[str] = field(default_factory=list)  # names; a planted shortcut has its class's
    random_split: bool = False  # the test set was cut from the training set, shortcut and all
    planted: bool = False  # an image's group is the class whose shortcut it has
    warnings: list[str] = field(default_factory=list)  # doubts about how it was read
    grey_bits: int | None = None  # the one scale of its deep grey images

    def splits(self) -> dict[str, Split]:
        return {name: split for name in ("train", "val", "test") if (split := getattr(self, name))}

    def describe(self) -> DataRecord:
        return DataRecord(
            source=self.source,
            classes=self.classes,
            train=len(self.train),
            val=len(self.val or []),
            test=len(self.test),
            image_size=self.test.images.shape[-1],
            sha256=self.train.sha256(self.val, self.test),
        )


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def positions(labels: Tensor) -> Tensor:
    """Each image's place in a fixed shuffle of its class, from 0 up to 1."""
    generator, position = seeded(3), torch.empty(len(labels))
    for members in labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()):
        position[members] = torch.randperm(len(members), generator=generator) / len(members)
    return position


def stratified(labels: Tensor, count: int) -> Tensor:
    """A fixed random choice of `count` images that keeps each class's share, as a mask."""
    return positions(labels).argsort(stable=True).argsort() < count
