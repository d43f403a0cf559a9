"""A data set in memory: its splits, and fixed random choices of their images."""

import hashlib
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

SHUFFLE_SEED = 3  # fixed, so that no split or subset depends on a run's --seed


@dataclass
class Split:
    """The training, validation or test images of a data set, and what is known of each."""

    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; indices into Data.groups
    files: np.ndarray | None = None  # the paths, which stand in for the images until `decode`
    checksum: bytes | None = None  # of the images, if they are too many to read for each `sha256`
    names: np.ndarray | None = None  # each image's path or, in a set without files, its number
    subjects: np.ndarray | None = None  # whose each image is, such as a patient's, or ""
    prints: Tensor | None = None  # each image's fingerprint, by which copies are found
    # Once `relate` has seen a set, each image has these numbers, which hold across its splits.
    pictures: Tensor | None = None  # shared by an image and its certain copies
    scenes: Tensor | None = None  # shared by all that look to be of one place, clip or camera
    families: Tensor | None = None  # shared by the images of one picture, clip or subject

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> "Split":
        """The images that a boolean mask, or a tensor of indices, picks.

        The checksum is left behind, because it is that of the whole split.
        """
        rows = index.numpy()
        return Split(
            images=self.images[rows],
            labels=self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
            files=None if self.files is None else self.files[rows],
            names=None if self.names is None else self.names[rows],
            subjects=None if self.subjects is None else self.subjects[rows],
            prints=None if self.prints is None else self.prints[rows],
            pictures=None if self.pictures is None else self.pictures[rows],
            scenes=None if self.scenes is None else self.scenes[rows],
            families=None if self.families is None else self.families[rows],
        )

    def at_most(self, count: int | None) -> "Split":
        """A fixed choice of `count` images that keeps each class's share. None means no limit."""
        if not count or count >= len(self):
            return self
        return self[stratified(self.labels, count)]

    def sha256(self, *others: "Split | None") -> str:
        """A checksum of this split's images and labels, and then of any other splits'."""
        digest = hashlib.sha256()
        for split in (self, *others):
            if not split:
                continue
            digest.update(split.checksum or raw_bytes(split.images))
            digest.update(raw_bytes(split.labels))
        return digest.hexdigest()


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
    """A data set: its class names, its splits, and how it was read."""

    classes: list[str]
    train: Split  # empty in a set that is for testing only
    val: Split | None
    test: Split
    source: str = "built by the caller"  # where the images came from, in words
    groups: list[str] = field(default_factory=list)  # the groups' names
    random_split: bool = False  # the test set was cut from the training set, shortcut and all
    planted: bool = False  # an image's group is the class whose shortcut it was given
    warnings: list[str] = field(default_factory=list)  # doubts about how it was read
    grey_bits: int | None = None  # the bit depth by which all its deep grey images are scaled
    whole: bool = False  # its images were squeezed into their squares, and not cropped
    is_unsplit: bool = False  # it is read for testing, but has no test split: these are all of it

    def splits(self) -> dict[str, Split]:
        """The splits that have any images, by name."""
        every_split = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in every_split.items() if split}

    def describe(self) -> DataRecord:
        """The sizes and the checksum, for a run to record."""
        return DataRecord(
            source=self.source,
            classes=self.classes,
            train=len(self.train),
            val=len(self.val) if self.val else 0,
            test=len(self.test),
            image_size=self.test.images.shape[-1],
            sha256=self.train.sha256(self.val, self.test),
        )


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's values as they lie in memory, for a checksum or a file."""
    return tensor.cpu().contiguous().numpy().data


def seeded(seed: int) -> torch.Generator:
    """A random generator of its own, which neither uses nor moves torch's global one."""
    return torch.Generator().manual_seed(seed)


def positions(labels: Tensor) -> Tensor:
    """Each image's place in a fixed shuffle of its class, from 0 up to 1."""
    generator = seeded(SHUFFLE_SEED)
    _, class_sizes = labels.unique(return_counts=True)
    indices_by_class = labels.argsort(stable=True).split(class_sizes.tolist())
    position = torch.empty(len(labels))
    for members in indices_by_class:
        position[members] = torch.randperm(len(members), generator=generator) / len(members)
    return position


def stratified(labels: Tensor, count: int) -> Tensor:
    """A fixed random choice of `count` images that keeps each class's share, as a boolean mask."""
    order = positions(labels).argsort(stable=True)
    rank = order.argsort()  # each image's place in that order
    return rank < count
