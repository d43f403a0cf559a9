"""The papers' data sets, where each comes from, and how its shortcut is planted.

    data = load("colored-mnist-fg")  # or a folder with train/<class>/ and test/<class>/
    data.train.images  # uint8, N x 3 x H x W

To add a biased set, write a function like `tint`, and give it a `Recipe` in DATASETS.

The file reads in this order: a set in memory, the sources of clean images, the shortcuts, `load`,
the batches, and the data flags. Below those is the plumbing: reading image files, and the few
helpers for devices, files and messages that the scripts share.

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its own, so
all runs see the same images. torchvision and matplotlib are slow to import, so each is imported
where it is used.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import importlib
import io
import json
import math
import os
import platform
import re
import shutil
import string
import sys
import textwrap
import threading
import time
import unicodedata
import warnings
import zipfile
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, NotRequired, TypedDict, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["Data", "Split", "Recipe", "DATASETS", "Refusal", "load", "read_image", "redraw_unkept"]

# The seeds of the draws. Any values would do, but other values would make other data sets.
DRAWN_TRAIN_SEED = 0
DRAWN_TEST_SEED = 1
TEST_COLOURS_SEED = 2
SHUFFLE_SEED = 3
TRAIN_SEED = 10  # of a split's counter-examples. Its label noise has the next seed.
VAL_SEED = 20
TEST_SEED = 30


# A data set in memory

SPLITS = "train", "val", "test"


@dataclass
class Split:
    """The training, validation or test images of a data set, and what is known of each."""

    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; indices into Data.groups
    files: np.ndarray | None = None  # the paths, which stand in for the images until `decode`
    checksum: bytes | None = None  # of the images, if they are too many to read for each `sha256`
    names: np.ndarray | None = None  # each image's path or, in a set without files, its number
    chances: Tensor | None = None  # how likely training is to draw each image, if not all alike
    # Only the toolkit fills in the rest.
    masks: Tensor | None = None  # what training keeps of each image, or one mask for them all
    subjects: np.ndarray | None = None  # whose each image is, such as a patient's, or ""
    prints: Tensor | None = None  # each image's fingerprint, by which copies are found
    pictures: Tensor | None = None  # a number that an image shares with its certain copies
    scenes: Tensor | None = None  # one that it shares with all of its place, clip or camera
    families: Tensor | None = None  # one that it shares with all of its picture, clip or subject

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> Split:
        """The images that a boolean mask, or a tensor of indices, picks."""
        picked = {}
        for name, values in vars(self).items():
            if values is not None and name not in ("checksum", "masks"):  # of the whole split
                picked[name] = values[index.numpy()]
        return Split(**picked)

    def at_most(self, count: int | None) -> Split:
        """A fixed choice of `count` images that keeps each class's share. None means no limit."""
        if not count or count >= len(self):
            return self
        return self[stratified(self.labels, count)]

    def sha256(self, *others: Split | None) -> str:
        """A checksum of this split's images and labels, and then of any other splits'."""
        digest = hashlib.sha256()
        for split in (self, *others):
            if split:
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
    warnings: list[str] = field(default_factory=list)  # doubts about it, or about a run on it
    grey_bits: int | None = None  # the bit depth by which all its deep grey images are scaled
    whole: bool = False  # its images were squeezed into their squares, and not cropped
    is_unsplit: bool = False  # it is read for testing, but has no test split: these are all of it

    def splits(self) -> dict[str, Split]:
        """The splits that have any images, by name."""
        every_split = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in every_split.items() if split}

    def describe(self) -> DataRecord:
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


# Downloads

HENDRYCKS = "https://people.eecs.berkeley.edu/~hendrycks"
ZENODO = "https://zenodo.org/record"
ARCHIVES = {  # a set's folder under the data folder -> its archives, each with its MD5
    "tiny-imagenet-200": {
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"
    },
    "imagenet-r": {f"{HENDRYCKS}/imagenet-r.tar": "a61312130a589d0ca1a8fca1f2bd3337"},
    "imagenet-a": {f"{HENDRYCKS}/imagenet-a.tar": "c3e55429088dc681f30d81f4726b6595"},
    "ImageNet-C": {
        f"{ZENODO}/2235448/files/noise.tar": "e80562d7f6c3f8834afb1ecf27252745",
        f"{ZENODO}/2235448/files/blur.tar": "2d8e81fdd8e07fef67b9334fa635e45c",
        f"{ZENODO}/2235448/files/weather.tar": "33ffea4db4d93fe4a428c40a6ce0c25d",
        f"{ZENODO}/2235448/files/digital.tar": "89157860d7b10d5797849337ca2e5c03",
        f"{ZENODO}/2235448/files/extra.tar": "d492dfba5fc162d8ec2c3cd8ee672984",
    },
    "Tiny-ImageNet-C": {
        f"{ZENODO}/8206060/files/Tiny-ImageNet-C.tar": "f9c9a9dbdc11469f0b850190f7ad8be1",
        f"{ZENODO}/8206060/files/Tiny-ImageNet-C-extra.tar": "0db0588d243cf403ef93449ec52b70eb",
    },
    "CIFAR-10-C": {f"{ZENODO}/2535967/files/CIFAR-10-C.tar": "56bf5dcef84df0e2308c6dcbcbbd8499"},
}
# No checksum is published for these, so a download could not be verified. The user is told what to
# do instead: these words, and then the folder's path.
BY_HAND = {
    "BAR": "git clone https://github.com/alinlab/BAR",
    "cue-conflict": "git clone https://github.com/rgeirhos/texture-vs-shape",
    "blurry_images": f"unpack {HENDRYCKS}/blurry_images.tar as",
    "PartImageNet": "unpack PartImageNet_Seg.zip, from turkeyju/PartImageNet on Hugging Face, as",
}


def fetch(data_dir: Path, name: str) -> Path:
    """The folder of a set in ARCHIVES or BY_HAND. One in ARCHIVES is downloaded on first use."""
    folder = present(data_dir, name) or data_dir / name
    if folder.is_dir():
        return folder
    if name in BY_HAND:
        raise Refusal(f"there is no {folder}: {BY_HAND[name]} {folder}")
    from torchvision.datasets.utils import check_integrity, download_url, extract_archive

    work = data_dir / f".partial-{name}"  # the folder takes its name only when it is whole
    with lock(cache_folder(data_dir) / f".{name}.lock"):
        if folder.is_dir():  # another job was quicker
            return folder
        shutil.rmtree(work, ignore_errors=True)
        for url, md5 in ARCHIVES[name].items():
            archive = data_dir / url.split("/")[-1]
            if not archive.exists():
                with blaming(f"cannot download {url}", f"put a copy at {archive}"):
                    download_url(url, work, archive.name, md5)
                os.replace(work / archive.name, archive)
            elif not check_integrity(archive, md5):
                raise Refusal(f"{archive} does not have the MD5 of {url}: replace or delete it")
            extract_archive(archive, work / name)
        # The archives may hold the folder itself, and not just its contents.
        is_wrapped = subfolders(work / name) == [work / name / name]
        os.replace(work / name / name if is_wrapped else work / name, folder)
        shutil.rmtree(work)
    return folder


@contextmanager
def downloading(name: str, data_dir: Path, files: str) -> Iterator[None]:
    """Wraps a download by torchvision. Other jobs wait, and a failure says what to put where."""
    remedy = f"put {files}, or choose another --data-dir"
    with lock(cache_folder(data_dir) / f".{name}.lock"), blaming(f"cannot get {name}", remedy):
        yield


def imagenet_resnet18() -> dict[str, Tensor]:
    """torchvision's weights, less the last layer's."""
    from torchvision.models import ResNet18_Weights

    with blaming("cannot get ImageNet's weights", "give --weights a copy of them, as a file"):
        weights = ResNet18_Weights.DEFAULT.get_state_dict(check_hash=True)
    return {name: weight for name, weight in weights.items() if not name.startswith("fc.")}


# Sources. Each takes the data folder, and returns a set with no planted shortcut. Some only list
# their files, which `load` decodes once it knows the size.

OFFICIAL = "official files"  # a Data.source
DIGITS = list(string.digits)


def mnist(data_dir: Path, size: int = 28) -> Data:
    """MNIST, with its grey repeated in three channels."""
    from torchvision.datasets import MNIST

    def read(train: bool) -> Split:
        files = f"the four unzipped *-ubyte files in {data_dir / 'MNIST/raw'}"
        with downloading("MNIST", data_dir, files):
            official = MNIST(data_dir, train=train, download=True)
        images = official.data.unsqueeze(1).repeat(1, 3, 1, 1)
        return Split(images, official.targets)

    data = Data(DIGITS, read(train=True), None, read(train=False), OFFICIAL)
    return decode_all(data, size, data_dir, key="mnist")


def cifar10(data_dir: Path) -> Data:
    return copy_in_folders("cifar10", 32, data_dir) or official_cifar("CIFAR10", data_dir)


def cifar100(data_dir: Path) -> Data:
    return copy_in_folders("cifar100", 32, data_dir) or official_cifar("CIFAR100", data_dir)


def stl10(data_dir: Path) -> Data:
    return copy_in_folders("stl10", 96, data_dir) or official_stl10(data_dir)


def copy_in_folders(name: str, size: int, data_dir: Path) -> Data | None:
    """The copy of a set in <name>/train/<class>/ and <name>/test/<class>/, if there is one."""
    folder = data_dir / name
    if not (folder / "train").is_dir():
        return None
    names = [split for split in SPLITS if (folder / split).is_dir()]
    data = assemble({split: class_folders(folder / split) for split in names}, "class folders")
    if not data.test:
        raise Refusal(f"{folder} has no test folder")
    return decode_all(data, size, data_dir, key=name)


def official_cifar(name: str, data_dir: Path) -> Data:
    """CIFAR10 or CIFAR100, through torchvision."""
    from torchvision.datasets import CIFAR10, CIFAR100

    cifar = CIFAR10 if name == "CIFAR10" else CIFAR100
    with downloading(name, data_dir, f"{cifar.url} at {data_dir / cifar.filename}"):
        official_train = cifar(data_dir, train=True, download=True)
        official_test = cifar(data_dir, train=False, download=True)
    channels_first = (0, 3, 1, 2)
    train = from_arrays(official_train.data.transpose(channels_first), official_train.targets)
    test = from_arrays(official_test.data.transpose(channels_first), official_test.targets)
    return Data(official_train.classes, train, None, test, OFFICIAL)


def official_stl10(data_dir: Path) -> Data:
    """STL-10's labelled images, through torchvision."""
    from torchvision.datasets import STL10

    with downloading("STL10", data_dir, f"{STL10.url} at {data_dir / STL10.filename}"):
        official_train = STL10(data_dir, split="train", download=True)
        official_test = STL10(data_dir, split="test", download=True)
    train = from_arrays(official_train.data, official_train.labels)
    test = from_arrays(official_test.data, official_test.labels)
    return Data(official_train.classes, train, None, test, OFFICIAL)


def from_arrays(images: np.ndarray, labels: np.ndarray | list[int]) -> Split:
    return Split(torch.tensor(images).contiguous(), torch.tensor(labels).long())


def labelled_by_name(folder: Path) -> list[Row]:
    """Read folder/<class>_<number>.jpg."""
    rows = []
    for file in image_files(folder):
        class_name, _, _ = Path(file).stem.rpartition("_")
        rows.append(Row(file, class_name))
    if not rows:
        raise Refusal(f"there is no image in {folder}")
    return rows


ACTIONS = ["climbing", "diving", "fishing", "pole vaulting", "racing", "throwing"]
BAR_SIZE = 128  # pixels a side
BAR_VAL_IMAGES = 300  # taken from the training images, but never more than a fifth of them


def bar(data_dir: Path) -> Data:
    """Biased Action Recognition: an action is in its usual place in training, and not at test."""
    root = fetch(data_dir, "BAR")
    rows = {split: labelled_by_name(root / split) for split in ("train", "test")}
    for row in rows["train"] + rows["test"]:
        if row.class_name not in ACTIONS:
            raise Refusal(f"{row.path} is not named <action>_<number>, with one of {ACTIONS}")
    data = assemble(rows, OFFICIAL)

    val_count = min(BAR_VAL_IMAGES, len(data.train) // 5)
    is_val = stratified(data.train.labels, val_count)
    data.val = data.train[is_val]
    data.train = data.train[~is_val]
    return decode_all(data, BAR_SIZE, data_dir, key="bar")


def tiny_imagenet(data_dir: Path) -> Data:
    """Tiny ImageNet. Its test images have no labels, so val stands in for them."""
    root = innermost(fetch(data_dir, "tiny-imagenet-200"))
    val = tiny_imagenet_val(root / "val")
    train = class_folders(root / "train")
    return assemble({"train": train, "val": val}, OFFICIAL)


def tiny_imagenet_val(folder: Path) -> list[Row]:
    """Read val/images/ with its list of labels, as released, or else val/<class>/."""
    images = folder / "images"
    is_as_released = images.is_dir() and image_files(images)
    if not is_as_released:
        return class_folders(folder, may_be_empty=True)
    rows = []
    for line in (folder / "val_annotations.txt").read_text().splitlines():
        cells = line.split()  # the file's name, its class, and a bounding box
        if cells:
            rows.append(Row(str(images / cells[0]), class_name=cells[1]))
    return rows


def part_imagenet(data_dir: Path) -> Data:
    """The Seg release. The OOD release's splits share no class, so `assemble` refuses it."""
    root = innermost(fetch(data_dir, "PartImageNet"))
    images = present(root, "images") or root
    rows = {split: labelled_by_name(images / split) for split in SPLITS}
    return assemble(rows, OFFICIAL)


FACES_PER_CLASS = 1000


def skewed_celeba(data_dir: Path) -> Data:
    """Tell men from women, having seen only blond women, and men who are not blond."""
    root = present(data_dir, "celeba") or data_dir / "celeba"
    is_there = any(root.glob("list_attr_celeba.*")) and (root / "img_align_celeba").is_dir()
    if not is_there:
        from torchvision.datasets import CelebA

        files = f"img_align_celeba/ and two lists in {data_dir / 'celeba'}, or pip install gdown"
        with downloading("CelebA", data_dir, files):
            CelebA(data_dir, download=True)

    rows = celeba_rows(root)
    train = rows["train"]
    women = [row for row in train if row.class_name == "female" and row.group == "blond"]
    men = [row for row in train if row.class_name == "male" and row.group == "not blond"]
    rows["train"] = women[:FACES_PER_CLASS] + men[:FACES_PER_CLASS]
    return assemble(rows, OFFICIAL)


def celeba_rows(root: Path) -> RowsBySplit:
    """All of CelebA, with the sex as the class, and the hair as the group."""
    images = root / "img_align_celeba"
    images = present(images, "img_align_celeba") or images  # Kaggle's copy has it twice over
    attribute_names, *faces = celeba_list(root, "list_attr_celeba")
    split_numbers = {cells[0]: cells[1] for cells in celeba_list(root, "list_eval_partition")}
    if "Male" not in attribute_names or "Blond_Hair" not in attribute_names:
        raise Refusal(f"{root / 'list_attr_celeba'} does not start with the attributes' names")
    male = attribute_names.index("Male")
    blond = attribute_names.index("Blond_Hair")

    rows: RowsBySplit = {split: [] for split in SPLITS}
    for file_name, *attributes in faces:
        if file_name not in split_numbers or len(attributes) != len(attribute_names):
            raise Refusal(f"the two lists in {root} are damaged or disagree, at {file_name}")
        sex = "male" if attributes[male] == "1" else "female"
        hair = "blond" if attributes[blond] == "1" else "not blond"
        split = SPLITS[int(split_numbers[file_name])]
        rows[split].append(Row(str(images / file_name), class_name=sex, group=hair))
    return rows


def celeba_list(root: Path, name: str) -> list[list[str]]:
    """The cells of each line of one of CelebA's lists: Kaggle's .csv, or the official .txt."""
    path = root / f"{name}.csv"
    if not path.exists():
        path = root / f"{name}.txt"
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    text = text.replace(",", " ").replace("image_id", "")  # Kaggle's form -> the official one
    lines = [line.split() for line in text.splitlines()]
    lines = [cells for cells in lines if len(cells) > 1]  # drops the line that counts the images
    if not lines or not lines[-1][0].endswith((".jpg", ".png")):
        raise Refusal(f"{path} is not CelebA's list; it may be the page of a failed download")
    return lines


# Sources with test images only. A wnid is the name of an ImageNet class, such as n01498041.

SEVERITIES = ("1", "2", "3", "4", "5")  # of each corruption
CIFAR10_CLASSES = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]


def natural_shift(name: str, data_dir: Path) -> Data:
    """Read <wnid>/, in the folder of this name."""
    root = innermost(fetch(data_dir, name))
    return assemble({"test": class_folders(root)}, OFFICIAL)


def corrupted(name: str, data_dir: Path) -> Data:
    """Read <corruption>/<severity>/<wnid>/. Each corruption at each severity is a group."""
    root = fetch(data_dir, name)
    rows = []
    for folder in severity_folders(root):
        group = f"{folder.parent.name}/{folder.name}"
        rows += class_folders(folder, group, may_be_empty=True)
    if not rows:
        raise Refusal(f"{root} needs folders <corruption>/<severity>/<wnid>/")
    return assemble({"test": rows}, OFFICIAL)


def severity_folders(folder: Path) -> list[Path]:
    """The folders that are named after a severity, at whatever depth an archive put them."""
    if folder.name in SEVERITIES:
        return [folder]
    found = []
    for inner in subfolders(folder):
        found += severity_folders(inner)
    return found


def cifar10_c(name: str, data_dir: Path) -> Data:
    """Read <corruption>.npy, which has the test set once for each severity. Each is a group."""
    root = fetch(data_dir, name)
    labels = torch.from_numpy(np.load(root / "labels.npy")).long()
    files = sorted(file for file in root.glob("[!.]*.npy") if file.stem != "labels")
    if not files or len(labels) % len(SEVERITIES) != 0:
        raise Refusal(f"{root} needs <corruption>.npy and labels.npy, each with five severities")

    images = torch.empty(len(files), len(labels), 3, 32, 32, dtype=torch.uint8)
    group_names = []
    for index, file in enumerate(files):
        array = np.load(file)
        if array.shape != (len(labels), 32, 32, 3) or array.dtype != np.uint8:
            raise Refusal(f"{file} is not uint8 of shape ({len(labels)}, 32, 32, 3)")
        images[index] = torch.from_numpy(array).permute(0, 3, 1, 2)
        group_names += [f"{file.stem}/{severity}" for severity in SEVERITIES]

    group_size = len(labels) // len(SEVERITIES)
    groups = torch.arange(len(group_names)).repeat_interleave(group_size)
    test = Split(images.flatten(0, 1), labels.repeat(len(files)), groups)
    empty_train = Split(test.images[:0], test.labels[:0])
    return Data(CIFAR10_CLASSES, empty_train, None, test, OFFICIAL, group_names)


def cue_conflict(data_dir: Path) -> Data:
    """Read <shape>/<shape><i>-<texture><j>.png. The shape is the label, the texture the group."""
    root = fetch(data_dir, "cue-conflict")
    folder = next(root.glob("**/style-transfer-preprocessed-512"), root)
    rows = []
    for row in class_folders(folder):
        _, _, numbered_texture = Path(row.path).stem.partition("-")
        texture = numbered_texture.rstrip(string.digits)
        rows.append(Row(row.path, row.class_name, group=texture))
    unnamed = [row.path for row in rows if not row.group]
    if unnamed:
        raise Refusal(f"not named <shape><i>-<texture><j>: {some(unnamed)}")
    return assemble({"test": rows}, OFFICIAL)


# Our own source, which needs no download: digits drawn from the fonts that come with matplotlib.

FONTS = [
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "DejaVuSerif-Italic",
    "DejaVuSansMono-BoldOblique",
    "STIXGeneral",
    "STIXGeneralBol",
    "STIXGeneralBolIta",
    "cmb10",
    "cmss10",
    "cmtt10",
]
DIGIT_SIZE = 28  # pixels a side, as in MNIST
GLYPH_SIZE = 2 * DIGIT_SIZE  # of a printed digit, before it is warped
FONT_SIZE = 50
AFFINE_RANGE = 0.4  # each entry of a warp's matrix is within half of this of the identity's
WOBBLE_POINTS = 5  # a side of the grid of points that are each moved at random
WOBBLE_STD = 0.07  # of those moves, where the image spans -1 to 1


def drawn_digits(data_dir: Path) -> Data:
    """Printed digits under random warps. Nothing is read from `data_dir`."""
    glyphs = printed_digits()
    train = warped_digits(glyphs, 20_000, seeded(DRAWN_TRAIN_SEED))
    test = warped_digits(glyphs, 2_000, seeded(DRAWN_TEST_SEED))
    return Data(DIGITS, train, None, test, "drawn from fonts")


def printed_digits() -> Tensor:
    """Each digit in each font, centred, white on black -> fonts x 10 x 1 x H x W, from 0 to 255."""
    import matplotlib

    glyphs = torch.empty(len(FONTS), len(DIGITS), 1, GLYPH_SIZE, GLYPH_SIZE)
    middle = GLYPH_SIZE / 2
    for font_index, name in enumerate(FONTS):
        font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/{name}.ttf", FONT_SIZE)
        for label, digit in enumerate(DIGITS):
            left, top, right, bottom = font.getbbox(digit)
            corner = (middle - (left + right) / 2, middle - (top + bottom) / 2)
            canvas = Image.new("L", (GLYPH_SIZE, GLYPH_SIZE))
            ImageDraw.Draw(canvas).text(corner, digit, fill=255, font=font)
            glyphs[font_index, label, 0] = torch.from_numpy(np.array(canvas))
    return glyphs


def warped_digits(glyphs: Tensor, count: int, generator: torch.Generator) -> Split:
    """The digits in turn, each in a random font, slanted and wobbled as by an unsteady hand."""
    labels = torch.arange(count) % len(DIGITS)
    fonts = torch.randint(len(FONTS), (count,), generator=generator)

    # The grid says, for each pixel of the result, which point of the glyph it shows.
    centred_noise = torch.rand(count, 2, 3, generator=generator) - 0.5
    affine = torch.eye(2, 3) + AFFINE_RANGE * centred_noise
    grid = F.affine_grid(affine, [count, 1, DIGIT_SIZE, DIGIT_SIZE], align_corners=False)

    moves = WOBBLE_STD * torch.randn(count, 2, WOBBLE_POINTS, WOBBLE_POINTS, generator=generator)
    wobble = F.interpolate(moves, size=DIGIT_SIZE, mode="bicubic")
    grid += wobble.permute(0, 2, 3, 1)

    grey = F.grid_sample(glyphs[fonts, labels], grid, align_corners=False)
    images = grey.round().byte().repeat(1, 3, 1, 1)
    return Split(images, labels)


# Shortcuts. Each takes a split and `groups`, which has a class for each image, and plants that
# class's shortcut in the image. Given None for `groups`, it makes the test images instead, in which
# the shortcut says nothing of the label.

SHORTCUT_CLASSES = 10  # each of the papers' shortcuts has this many forms, one for each class

# InBiaseD's benchmarks, as its authors' code makes them.

BLACK = (0, 0, 0)
RED = (255, 0, 0)
GREEN = (0, 255, 0)
YELLOW = (255, 255, 0)
BLUE = (0, 0, 255)
ORANGE = (255, 165, 0)
PURPLE = (160, 32, 240)
CYAN = (0, 255, 255)
PINK = (255, 192, 203)
LIME = (173, 255, 47)
MAGENTA = (255, 0, 255)

Colours = list[tuple[int, int, int]]  # red, green and blue, for each class
COLOURS = [RED, GREEN, YELLOW, BLUE, ORANGE, PURPLE, CYAN, PINK, LIME, MAGENTA]
ALL_BLACK = [BLACK] * SHORTCUT_CLASSES

TINTS = torch.tensor(  # the proportions of red, green and blue, for each class of STL-10
    [
        (2, 1, 0),  # airplane
        (1, 2, 0),  # bird
        (1, 1, 0),  # car
        (0, 2, 1),  # cat
        (0, 1, 2),  # deer
        (0, 1, 1),  # dog
        (1, 0, 2),  # horse
        (2, 0, 1),  # monkey
        (1, 0, 1),  # ship
        (1, 1, 1),  # truck
    ]
)


def paint(
    split: Split, groups: Tensor | None, digits: Colours, backgrounds: Colours, threshold: int
) -> Split:
    """Paint each digit and its background. At test, use the colours of a random class.

    A pixel belongs to the digit if its grey level is at least `threshold`.
    """
    if groups is None:
        generator = seeded(TEST_COLOURS_SEED)
        groups = torch.randint(SHORTCUT_CLASSES, (len(split),), generator=generator)
    digit = torch.tensor(digits, dtype=torch.uint8)[groups].view(-1, 3, 1, 1)
    background = torch.tensor(backgrounds, dtype=torch.uint8)[groups].view(-1, 3, 1, 1)
    images = torch.where(split.images >= threshold, digit, background)
    return Split(images, split.labels, groups)


def colour_foreground(split: Split, groups: Tensor | None) -> Split:
    """A digit in its class's colour, on black."""
    return paint(split, groups, digits=COLOURS, backgrounds=ALL_BLACK, threshold=75)


def colour_background(split: Split, groups: Tensor | None) -> Split:
    """A black digit, on its class's colour."""
    return paint(split, groups, digits=ALL_BLACK, backgrounds=COLOURS, threshold=75)


def colour_both(split: Split, groups: Tensor | None) -> Split:
    """A pair of colours for each class. As in the authors' code, 2 and 6 have the same pair."""
    digits = [GREEN, BLUE, PURPLE, PURPLE, MAGENTA, CYAN, PURPLE, PINK, BLUE, YELLOW]
    backgrounds = [RED, YELLOW, ORANGE, CYAN, LIME, RED, ORANGE, GREEN, PINK, MAGENTA]
    return paint(split, groups, digits, backgrounds, threshold=50)


def tint(split: Split, groups: Tensor | None) -> Split:
    """Add a third of full brightness, shared among the channels as the class's tint says.

    Test images stay clean.
    """
    if groups is None:
        return split
    added_by_class = 255 * TINTS / (3 * TINTS.sum(dim=1, keepdim=True))
    added = added_by_class.round().short()[groups]  # int16, so that the sum can pass 255
    images = split.images + added.view(-1, 3, 1, 1)
    return Split(images.clamp(max=255).byte(), split.labels, groups)


# The entropic paper's benchmarks. A test image has the average of the ten shortcuts.

PALETTE = torch.tensor(  # red, green and blue, for each class
    [
        (255, 127, 127),
        (0, 127, 127),
        (127, 255, 127),
        (127, 0, 127),
        (127, 127, 255),
        (127, 127, 0),
        (0, 255, 255),
        (255, 0, 0),
        (255, 0, 255),
        (0, 255, 0),
    ],
    dtype=torch.float,
)
PATCH = 5  # pixels a side
PLACES = [  # the top row and left column of each class's patch, measured from the paper's pictures
    (0, 0),
    (9, 0),
    (18, 0),
    (27, 0),
    (0, 27),
    (9, 27),
    (18, 27),
    (27, 27),
    (0, 13),
    (27, 13),
]
IMAGES_AT_ONCE = 256  # turned into floats at a time: all of MNIST would take 0.7 GB


def palette_colours(groups: Tensor | None, count: int) -> Tensor:
    """The colour of each of `count` images: its class's, or the mean -> count x 3 x 1 x 1."""
    colours = PALETTE.mean(dim=0).expand(count, 3) if groups is None else PALETTE[groups]
    return colours.view(count, 3, 1, 1)


def colour_ink(split: Split, groups: Tensor | None) -> Split:
    """Multiply each digit's grey levels by its class's colour."""
    inks = palette_colours(groups, len(split)) / 255
    images = torch.empty_like(split.images)
    for start in range(0, len(split), IMAGES_AT_ONCE):
        part = slice(start, start + IMAGES_AT_ONCE)
        images[part] = (split.images[part] * inks[part]).round().byte()
    return Split(images, split.labels, groups)


def coloured_patch(split: Split, groups: Tensor | None) -> Split:
    """A patch in the top left corner, in the class's colour."""
    images = split.images.clone()
    images[:, :, :PATCH, :PATCH] = palette_colours(groups, len(split)).round()
    return Split(images, split.labels, groups)


def located_patch(split: Split, groups: Tensor | None) -> Split:
    """A red patch in the class's place. At test, a faint one in every place."""
    images = split.images.clone()
    red = torch.tensor(RED, dtype=torch.float).view(3, 1, 1)
    for group, (top, left) in enumerate(PLACES):
        place = images[:, :, top : top + PATCH, left : left + PATCH]  # a view into `images`
        if groups is None:
            place[:] = torch.lerp(place.float(), red, 1 / len(PLACES)).round()
        else:
            place[groups == group] = red.byte()
    return Split(images, split.labels, groups)


WITH_TEN_FORMS = (
    *(colour_foreground, colour_background, colour_both, tint),
    *(colour_ink, coloured_patch, located_patch),
)


# Loading

DEFAULT_SIZE = 64  # pixels a side
MAX_IMAGE_SIZE = 2048
SPLIT_RULE = 2  # the version of the toolkit's rule for splitting a user's images
CUSTOM = "custom"  # in a run's settings: something that the caller passed to `train`
Shortcut = Callable[[Split, Tensor | None], Split]


@dataclass(frozen=True)
class Recipe:
    """How a data set is made."""

    source: Callable[[Path], Data]
    shortcut: Shortcut | None = None
    digits: bool = False  # its images must not be mirrored, as a mirrored digit is another thing
    biased_val: bool = False  # validate on the test images, with the training set's shortcut
    size: int = DEFAULT_SIZE  # at which to decode, if the source only lists its files


DATASETS = {
    "drawn-digits": Recipe(drawn_digits, colour_foreground, digits=True),
    "mnist": Recipe(mnist, digits=True),
    "colored-mnist-fg": Recipe(mnist, colour_foreground, digits=True),
    "colored-mnist-bg": Recipe(mnist, colour_background, digits=True),
    "colored-mnist-both": Recipe(mnist, colour_both, digits=True),
    "cifar10": Recipe(cifar10),
    "stl10": Recipe(stl10),
    "tinted-stl10": Recipe(stl10, tint),
    "colored-mnist-mean": Recipe(partial(mnist, size=32), colour_ink, digits=True, biased_val=True),
    "colored-patch-cifar10": Recipe(cifar10, coloured_patch, biased_val=True),
    "located-patch-cifar10": Recipe(cifar10, located_patch, biased_val=True),
    "bar": Recipe(bar),
    "cifar100": Recipe(cifar100),
    "tiny-imagenet": Recipe(tiny_imagenet),
    "part-imagenet": Recipe(part_imagenet, size=224),
    "skewed-celeba": Recipe(skewed_celeba, size=96),
}
SHIFTS = {  # a shifted test set -> its folder under the data folder
    "imagenet-r": "imagenet-r",
    "imagenet-a": "imagenet-a",
    "imagenet-blurry": "blurry_images",
    "imagenet-c": "ImageNet-C",
    "tiny-imagenet-c": "Tiny-ImageNet-C",
    "cifar10-c": "CIFAR-10-C",
}
TEST_ONLY = {
    "imagenet-r": Recipe(partial(natural_shift, SHIFTS["imagenet-r"]), size=224),
    "imagenet-a": Recipe(partial(natural_shift, SHIFTS["imagenet-a"]), size=224),
    "imagenet-blurry": Recipe(partial(natural_shift, SHIFTS["imagenet-blurry"]), size=224),
    "imagenet-c": Recipe(partial(corrupted, SHIFTS["imagenet-c"]), size=224),
    "tiny-imagenet-c": Recipe(partial(corrupted, SHIFTS["tiny-imagenet-c"]), size=64),
    "cifar10-c": Recipe(partial(cifar10_c, SHIFTS["cifar10-c"])),
    "cue-conflict": Recipe(cue_conflict, size=224),
}
SETS = ChainMap(DATASETS, TEST_ONLY)  # both tables, looked up as one


def locate(source: str | Path, to_train: bool = False) -> str:
    """What a user typed -> a built-in set's name, or the absolute path of a folder or a list."""
    if isinstance(source, str):  # a Path is never a built-in set's name
        name = source.removeprefix("builtin:")
        if name in SETS:
            if name == source and os.path.isdir(name):
                raise Refusal(f"give ./{name} for the folder here, or builtin:{name} for our set")
            if to_train and name in TEST_ONLY:
                raise Refusal(f"{name} has test images only: give it to evaluate.py, with --ood")
            return name

    path = Path(source).expanduser()
    is_list = path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")
    if source != "" and (path.is_dir() or is_list):  # Path("") would be the current folder
        return os.path.abspath(path)

    near = difflib.get_close_matches(str(source).lower(), SETS, n=1)
    hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(DATASETS)}"
    raise Refusal(f"unknown data set {str(source)!r}: no such name, folder or .csv file; {hint}")


def has_digits(source: str) -> bool:
    """Whether this is a built-in set of digits, whose images must not be mirrored."""
    return source in DATASETS and DATASETS[source].digits


def usual_size(source: str, data: Data) -> int:
    """The side in pixels at which a set is loaded, unless another is asked for."""
    is_decoded = data.test.files is None
    if is_decoded:
        return data.test.images.shape[-1]
    return SETS[source].size if source in SETS else DEFAULT_SIZE


def holdout_fifth(labels: Tensor) -> Tensor:
    """The training images that --holdout tests on, as a boolean mask."""
    return stratified(labels, len(labels) // 5)


def set_aside(data: Data, is_held: Tensor) -> None:
    """Replace the test set with these training images, which then are not trained on."""
    data.test = data.train[is_held]
    data.train = data.train[~is_held]
    data.random_split = True
    untrained = [name for label, name in enumerate(data.classes) if label not in data.train.labels]
    if untrained or not data.test:
        cause = f"too few images to split for training and test: {some(untrained or data.classes)}"
        raise Refusal(f"{cause}. A picture's copies, and a subject's images, count as one")


def randomise(labels: Tensor, probability: float, class_count: int, seed: int) -> Tensor:
    """With this probability, replace a label by one drawn from all classes, its own included."""
    generator = seeded(seed)
    is_replaced = torch.rand(len(labels), generator=generator) < probability
    drawn = torch.randint(class_count, labels.shape, generator=generator)
    return torch.where(is_replaced, drawn, labels)


def plant(
    data: Data, recipe: Recipe, counter_examples: float, label_noise: float, biased_test: bool
) -> None:
    """Plant the recipe's shortcut, if it has one, and then add any label noise, in place."""
    class_count = len(data.classes)
    if recipe.shortcut in WITH_TEN_FORMS and class_count > SHORTCUT_CLASSES:
        raise Refusal(f"this shortcut has ten forms, one for a class, and there are {class_count}")

    def plant_in(split: Split, biased: bool, seed: int) -> Split:
        if recipe.shortcut:
            # A counter-example is an image that gets the shortcut of a random class.
            groups = randomise(split.labels, counter_examples, class_count, seed)
            planted = recipe.shortcut(split, groups if biased else None)
            split = replace(planted, names=split.names, checksum=None)
        noisy_labels = randomise(split.labels, label_noise, class_count, seed + 1)
        return replace(split, labels=noisy_labels)

    val = data.test if recipe.biased_val else data.val
    data.train = plant_in(data.train, biased=True, seed=TRAIN_SEED)
    data.val = plant_in(val, biased=True, seed=VAL_SEED) if val else None
    data.test = plant_in(data.test, biased=biased_test, seed=TEST_SEED)
    if recipe.shortcut:
        data.groups = data.classes
        data.planted = True


def plan(
    source: str,
    data_dir: Path,
    holdout: bool = False,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
    find_copies: bool = True,
    split_rule: int = SPLIT_RULE,
    biased_test: bool = False,
) -> Data:
    """The first half of `load`: a whole set, split and planted, with any files not yet decoded.

    `source` is what `locate` returns. The other arguments are those of `load`.
    """

    def read_own(data_dir: Path) -> Data:
        if not HAS_TOOLKIT:
            return plain_folders(Path(source))
        own_images = toolkit("data.own").own_images
        return own_images(Path(source), data_dir, columns, images_dir, split_rule, find_copies)

    recipe = SETS[source] if source in SETS else Recipe(read_own)
    for flag, chance in (("--counter-examples", counter_examples), ("--label-noise", label_noise)):
        if not 0 <= chance <= 1:
            raise Refusal(f"{flag} is a probability from 0 to 1, not {chance}")
    if counter_examples and not recipe.shortcut:
        raise Refusal(f"{source} has no planted shortcut, so it cannot have counter-examples")

    data = recipe.source(Path(os.path.abspath(data_dir)))
    if recipe.shortcut:  # it needs the pixels
        data = decode_all(data, usual_size(source, data), data_dir, key=source)
    if data.train.names is None:  # a mask finds its image by name, so number those without files
        data.train = replace(data.train, names=np.arange(len(data.train)).astype(str))

    if holdout:
        if source not in SETS and HAS_TOOLKIT:  # it keeps a picture's copies on one side
            hold = toolkit("data.splitting").hold
            set_aside(data, hold(data, holdout_fifth, data_dir, split_rule, find_copies))
        else:
            set_aside(data, holdout_fifth(data.train.labels))
        # If a shortcut is to be planted, the held-out images get the test-time shift instead.
        data.random_split = recipe.shortcut is None

    # With label noise, the test set is biased too, as in the entropic paper's Table III.
    plant(data, recipe, counter_examples, label_noise, biased_test or label_noise > 0)
    return data


def load(
    source: str | Path,
    data_dir: str | Path = "data",
    image_size: int | None = None,
    *,
    limit: int | None = None,
    holdout: bool = False,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
    biased_test: bool = False,
    grey_bits: int | None = None,
    whole: bool | None = None,
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
    find_copies: bool = True,
    split_rule: int = SPLIT_RULE,
) -> Data:
    """Load a built-in set, at its own size, or a folder or CSV list, at 64 pixels a side.

    Args:
        source: a built-in set's name, or the path of a folder or a CSV list.
        data_dir: where the downloads and the cache of decoded images go.
        image_size: resize to this many pixels a side, after any shortcut is planted.
        limit: keep at most this many images of each split, with each class's share.
        holdout: test on a fifth of the training images, in place of the test set.
        counter_examples: the chance that a training image gets a random class's shortcut.
        label_noise: the chance that any image gets a random label. The test set is then biased.
        biased_test: plant the training set's shortcut in the test images too.
        grey_bits: the bit depth of your deep grey images. By default, the fewest that hold them.
        whole: squeeze your oblong images into their squares, and do not crop them. By default,
            that is done if a crop would drop much of them.
        columns: which column of a list is which, such as ["path=image_id", "label=dx"]; or which
            level of folders has the classes, as ["label=inner"] or ["label=outer"].
        images_dir: where a list's paths start. By default, the list's own folder.
        find_copies: in a split that we make of your images, keep copies and clips on one side.
        split_rule: how that split is made. A run records its own, so that it keeps its split.
    """
    data_dir = Path(data_dir).expanduser()
    source = str(source) if source in SETS else locate(source)
    if image_size is not None and not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise Refusal(f"--image-size must be from 1 to {MAX_IMAGE_SIZE}, not {image_size}")

    data = plan(
        source,
        data_dir,
        holdout=holdout,
        counter_examples=counter_examples,
        label_noise=label_noise,
        columns=columns,
        images_dir=images_dir,
        find_copies=find_copies,
        split_rule=split_rule,
        biased_test=biased_test,
    )

    if limit is not None and limit < len(data.classes):
        raise Refusal(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    data.train = data.train.at_most(limit)
    data.val = data.val.at_most(limit) if data.val else None
    data.test = data.test.at_most(limit)

    if source not in SETS:
        bits_found, is_oblong = survey(data.splits().values(), data_dir)
        data.grey_bits = bits_found if grey_bits is None else grey_bits
        data.whole = is_oblong if whole is None else whole

    # The cache tells keys apart by their repr, so "no noise" is always 0, and never 0.0.
    cache_key = (source, bool(holdout), limit, label_noise or 0)
    return decode_all(data, image_size or usual_size(source, data), data_dir, cache_key)


# The door to the toolkit, which is an optional extra for a user's own photographs

HAS_TOOLKIT = (Path(__file__).parent / "toolkit/data/own.py").is_file()
COPY_THE_TOOLKIT = "needs the toolkit: copy noshortcuts' folder toolkit/ beside datasets.py"


def toolkit(module: str, purpose: str = "this") -> ModuleType:
    """One of the toolkit's modules. Without the toolkit, `purpose` is refused."""
    if not HAS_TOOLKIT:
        raise Refusal(f"{purpose} {COPY_THE_TOOLKIT}")
    package = f"{__package__}.toolkit" if __package__ else "toolkit"
    return importlib.import_module(f"{package}.{module}")


def redraw_unkept(images: Tensor, masks: Tensor) -> Tensor:
    """Where its mask is not white, give each image the background of the one before it."""
    return toolkit("data.masks", "--masks").redraw_unkept(images, masks)


# Batches. The images live on the device, if they fit, and are augmented there.

LARGE = 2**28  # bytes: more images than this are never copied or read as a whole on the host


def fits(images: Tensor, device: str) -> bool:
    """Whether the device has room for these images, a second copy, and the training itself."""
    if device.startswith("cuda"):
        free, _ = torch.cuda.mem_get_info(torch.device(device).index)
        return images.nbytes <= free // 4
    return images.nbytes <= LARGE


def move(split: Split, device: str) -> Split:
    """A training split on the device. If it does not fit, it stays where it is."""
    if not fits(split.images, device):
        return split
    masks = None if split.masks is None else split.masks.to(device)
    images = split.images.to(device)
    return replace(split, images=images, labels=split.labels.to(device), masks=masks)


def send(tensor: Tensor, device: str | torch.device) -> Tensor:
    """To the device. From pinned memory, the host need not wait for a GPU."""
    if torch.device(device).type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def step_count(image_count: int, batch_size: int) -> int:
    """How many batches `shuffled_batches` makes."""
    processes = process_count()
    if batch_size % processes or min(batch_size, image_count) < 2 * processes:
        need = f"{processes} processes need equal shares of a batch, of 2 images or more"
        raise Refusal(f"{need}: --batch-size is {batch_size}, for {image_count} training images")
    whole, rest = divmod(image_count // processes, batch_size // processes)
    return whole + 1 if rest > 1 else whole


def epoch_count(steps: int, least_epochs: int, least_steps: int) -> int:
    """Where a preset leaves it to the set's size. A tiny set's steps earn it 100 epochs at most."""
    return max(least_epochs, min(math.ceil(least_steps / steps), 100))


def shuffled_batches(split: Split, batch_size: int) -> list[Tensor]:
    """One epoch's batches, as indices, drawn with torch's global seed. The last may be smaller.

    Under torchrun, every process draws the same batches and keeps an equal share of each.
    """
    if split.chances is None:
        order = torch.randperm(len(split))
    else:
        order = torch.multinomial(split.chances, len(split), replacement=True)
    processes = process_count()
    if processes > 1:
        usable = len(order) - len(order) % processes
        order = order[rank() : usable : processes]
        torch.manual_seed(int(torch.randint(2**62, ())) + rank())  # each has its own augmentation
    batches = order.to(split.labels.device).split(batch_size // processes)
    return [index for index in batches if len(index) > 1]  # BatchNorm needs two images


def random_batch(split: Split, batch_size: int) -> Tensor:
    """The indices of one batch, drawn with replacement."""
    if split.chances is None:
        return torch.randint(len(split), [batch_size], device=split.labels.device)
    return torch.multinomial(split.chances, batch_size, replacement=True).to(split.labels.device)


def take_batch(
    split: Split,
    index: Tensor,
    device: str,
    crop_padding: int = 0,
    flip: bool = False,
    add_channels: Callable[[Tensor], Tensor] | None = None,  # uint8 to uint8, before the crop
) -> tuple[Tensor, Tensor]:
    """The images at `index`, as N x C x H x W in [0, 1], and their labels, on the device."""
    images = send(split.images[index], device)
    if split.masks is not None:
        masks = split.masks if len(split.masks) == 1 else split.masks[index]
        images = redraw_unkept(images, send(masks, device))
    if add_channels:
        images = add_channels(images)
    images = crop_and_flip(images, crop_padding, flip)
    return images / 255, send(split.labels[index], device)


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop at random and mirror half: one draw an image, for all its channels."""
    if not padding and not flip:
        return images
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)  # N x H
    columns = left + torch.arange(width, device=device)  # N x W
    if flip:
        mirrored = torch.rand(count, 1, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    image = torch.arange(count, device=device)
    cropped = padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]
    return cropped.permute(0, 3, 1, 2)


def one_of_each_class(split: Split) -> Tensor:
    """The index of the first image of each of the first ten classes."""
    return torch.cat([(split.labels == label).nonzero()[0] for label in split.labels.unique()[:10]])


@torch.no_grad()
def accuracy(model: nn.Module, split: Split | None, batch_size: int) -> float | None:
    """In percent, or None if there is no image to score. The model is left in eval mode."""
    if not split:
        return None
    model.eval()
    device = next(model.parameters()).device
    batches = split.images.split(batch_size // process_count())
    guesses = torch.cat([model(send(images, device) / 255).argmax(1) for images in batches])
    return 100 * int((guesses.cpu() == split.labels.cpu()).sum()) / len(split)


def draw_samples(rows: Mapping[str, Tensor], path: Path) -> None:
    """Write a PNG file with a labelled row for each batch of images in [0, 1]."""
    gap = 4  # pixels
    label_width = 170
    strips = []
    for images in rows.values():
        images = images.float().cpu().clamp(0, 1)
        size = images.shape[-1]
        if size <= 256:  # enlarge by a whole factor, so that the pixels stay sharp
            images = F.interpolate(images, size * math.ceil(128 / size), mode="nearest")
        else:
            images = F.interpolate(images, 256, mode="area")
        framed = F.pad(images, [gap, 0, gap, 0], value=1)
        strips.append(torch.cat([*framed], dim=2))
    grid = F.pad(torch.cat(strips, dim=1), [label_width, gap, 0, gap], value=1)
    picture = to_pillow((255 * grid).round().byte())

    font = ImageFont.load_default(18)
    for row, label in enumerate(rows):
        middle = label_width / 2, (row + 0.5) * strips[0].shape[1]
        text = textwrap.fill(label, 16)
        ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm", align="center")
    with replacing(path) as file:
        picture.save(file, "png", compress_level=1)


# The flags that the scripts share, and the images that a run gets from them

Add = Callable[..., object]  # a parser's or a group's `add_argument`
LOAD_OPTIONS = (  # the settings that go to `load` under their own names
    *("limit", "holdout", "counter_examples", "label_noise", "grey_bits", "whole"),
    *("columns", "images_dir", "find_copies", "split_rule"),
)


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    """An argparse type for a number with a lower bound."""
    high = 9e13 if kind is int else 3e38  # beyond these, torch would overflow

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be {low} or more, and not huge: not {text}")
        return kind(text)

    return number


def add_reading_flags(add: Add) -> None:
    """How to read a user's own images. These need the toolkit."""
    about = "name a list's columns (path=image_id label=dx), or a level of folders (label=inner)"
    add("--columns", nargs="+", metavar="ROLE=NAME", help=about)
    add("--images-dir", metavar="DIR", help="where a list's paths start (default: its own folder)")
    about = "do not look for copies and clips: score every test image, and split image by image"
    add("--no-find-copies", dest="find_copies", action="store_false", help=about)


def add_source_flags(add: Add) -> None:
    """Which images to read."""
    about = f"a folder, a .csv list, or one of {', '.join(DATASETS)}"
    add("--dataset", default="drawn-digits", metavar="SOURCE", help=about)
    about = "where data sets and the cache are kept (default: data)"
    add("--data-dir", default="data", metavar="DIR", help=about)
    about = "the bit depth of your deep grey images (default: the fewest bits that hold them)"
    add("--grey-bits", type=int, choices=range(8, 17), metavar="N", help=about)
    add_reading_flags(add)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Which images to train on, and how to draw and augment them."""
    add = parser.add_argument_group("data").add_argument
    add_source_flags(add)
    add("--image-size", type=at_least(8, int), metavar="N", help="resize to N pixels a side")
    add("--limit", type=at_least(2, int), metavar="N", help="keep at most N images of each split")
    add("--holdout", action="store_true", help="for tuning: test on training images set aside")
    about = "the chance that a training image gets a random class's shortcut"
    add("--counter-examples", type=float, default=0.0, metavar="P", help=about)
    about = "the chance that an image gets a random label; the test set then keeps the shortcut"
    add("--label-noise", type=float, default=0.0, metavar="P", help=about)
    about = "shift each training image at random, by up to N pixels"
    add("--crop-padding", type=at_least(0, int), default=0, metavar="N", help=about)
    about = "mirror half of the training images"
    add("--flip", action=argparse.BooleanOptionalAction, default=False, help=about)
    add("--balance-classes", action="store_true", help="draw each class equally often")
    about = "draw each pair of a class and a list's group equally often"
    add("--balance-groups", action="store_true", help=about)
    about = "keep what these masks have in white, and redraw the rest from another image"
    add("--masks", metavar="PATH", help=about)
    parser.set_defaults(whole=None, split_rule=SPLIT_RULE)  # recorded, but with no flag


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parse them, choose the device, and make the paths absolute, so that they hold anywhere."""
    args = parser.parse_args(argv)
    if args.dataset != CUSTOM or os.path.exists(CUSTOM):
        args.dataset = locate(args.dataset, to_train=True)
    if args.images_dir:
        args.images_dir = os.path.abspath(os.path.expanduser(args.images_dir))
    if args.masks:
        args.masks = os.path.abspath(os.path.expanduser(args.masks))
    set_name = Path(args.dataset).name.removesuffix(".csv")
    args.out = os.path.expanduser(args.out or f"runs/{set_name}-{args.method}-{args.seed}")
    args.device = choose_device(args.device)
    if args.bf16 is None:
        args.bf16 = is_gpu_with_bfloat16(args.device)
    return args


def starts_pretrained(args: argparse.Namespace) -> bool:
    if args.freeze:
        return True
    if not args.arch or args.weights == "none":
        return False
    return bool(args.weights) or args.arch.startswith("timm/")


def check_network_flags(
    parser: argparse.ArgumentParser, args: argparse.Namespace, archs: Collection[str]
) -> None:
    """Of --arch, --weights and --freeze. Only a timm network needs to be told `--weights none`."""
    is_timm = args.arch.startswith("timm/")
    if args.arch not in archs and not is_timm and not is_users_network(args.arch):
        parser.error(f"--arch {args.arch} is not {', '.join(archs)}, timm/NAME or FILE.py:FUNCTION")
    if args.weights not in (None, "none") and args.arch != "resnet18":
        parser.error("pretrained weights need --arch resnet18; to do without, add --weights none")
    is_from_scratch = args.weights == "none" or (args.arch in archs and not args.weights)
    if args.freeze and is_from_scratch:
        parser.error(
            "only pretrained layers can be frozen: give --arch timm/NAME, or resnet18 --weights"
        )
    if args.freeze and args.freeze > 1:
        parser.error("--freeze is a share of the layers, from 0 to 1")
    if args.weights == "none" and not is_timm:
        args.weights = None


def is_users_network(arch: str) -> bool:
    return ":" in arch or arch == CUSTOM


def with_own(args: argparse.Namespace, **passed: object) -> argparse.Namespace:
    """A copy of the settings, with CUSTOM for what the caller of `train` passed in their place."""
    args = argparse.Namespace(**vars(args))
    for key, value in passed.items():
        if value is not None:
            setattr(args, key, CUSTOM)
        elif getattr(args, key) == CUSTOM:
            keyword = "data" if key == "dataset" else key
            raise Refusal(f"this run has your own {key}: pass it again (in Python, as `{keyword}`)")
    return args


def load_options(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in LOAD_OPTIONS}


def check_callers_data(data: Data, args: argparse.Namespace) -> None:
    for key in ("holdout", "limit", "counter_examples", "label_noise"):
        if getattr(args, key):
            raise Refusal(f"your own `data` is used as it is: drop {flag_of(key)}")
    if not data.train or not data.test:
        raise Refusal("`data` needs training images and test images")
    size = data.train.images.shape[-1]
    for split in data.splits().values():
        labels = split.labels
        if split.images.dtype != torch.uint8 or split.images.shape != (len(labels), 3, size, size):
            raise Refusal(f"`data` needs uint8 images of {len(labels)} x 3 x {size} x {size}")
        if labels.dtype != torch.long or labels.min() < 0 or labels.max() >= len(data.classes):
            raise Refusal(f"`data` needs int64 labels from 0 to {len(data.classes) - 1}")


def equal_chances(split: Split, by_group: bool) -> Tensor:
    """With these, training draws each class, or each pair of one and a group, equally often."""
    kinds = split.labels
    if by_group:
        if split.groups is None:
            raise Refusal("--balance-groups needs a list with a `group` column")
        kinds = split.groups * (split.labels.max() + 1) + split.labels
    return 1 / kinds.bincount()[kinds].cpu().double()


def load_for_run(
    args: argparse.Namespace, data: Data | None, earlier: Saved | None
) -> tuple[Data, Saved]:
    """The images that the flags name, or the caller's `data`, and what a run records of them.

    It fills in `args.whole` and `args.grey_bits`. An `earlier` run must have had the same images.
    """
    data_dir = Path(args.data_dir).expanduser()
    if data:
        check_callers_data(data, args)
    else:
        if args.masks and args.whole is None:  # a diagnosis's masks fit the images as it saw them
            args.whole = toolkit("data.masks", "--masks").made_whole(Path(args.masks))
        data = load(args.dataset, data_dir, args.image_size, **load_options(vars(args)))
    data = replace(data, train=replace(data.train), warnings=[*data.warnings])  # ours to change
    args.whole = data.whole
    if args.grey_bits is None:
        args.grey_bits = data.grey_bits
    record = Saved(format_version=FORMAT_VERSION, data=data.describe(), trained=None)

    if args.masks:
        masks = toolkit("data.masks", "--masks")
        data.train.masks = masks.load_masks(Path(args.masks), data.train, data_dir, data.whole)
        record["data"]["masks_sha256"] = masks.masks_checksum(data.train.masks)
    for key in ("classes", "sha256", "masks_sha256"):
        if earlier and earlier["data"].get(key) != record["data"].get(key):
            what = "masks" if key == "masks_sha256" else "images"
            raise Refusal(f"cannot resume {args.out}: the {what} have changed since it was started")

    if args.dataset not in SETS and HAS_TOOLKIT:  # a benchmark keeps its test images
        record["trained"] = toolkit("data.own").score_new_images(data, data_dir, args.find_copies)
    elif args.dataset not in SETS and args.find_copies:
        data.warnings.append("without the toolkit, nothing looked for copies of training images")
    if args.balance_classes or args.balance_groups:
        data.train.chances = equal_chances(data.train, args.balance_groups)
    return data, record


def check_moved_images(args: argparse.Namespace, data: Data | None, finished: Saved) -> None:
    """A finished run needs no images. But if they are given anew, they must be the same."""
    keys = "dataset", "images_dir", "columns", "masks"
    if data or any(getattr(args, key) != finished["config"][key] for key in keys):
        load_for_run(args, data, finished)


# What a run prints


def introduce(data: Data, args: argparse.Namespace) -> None:
    """A run's opening lines: its images, its settings and any warnings."""
    print(f"{args.dataset}: {data.train.images.shape[-1]}-pixel images ({data.source})")
    for name, split in data.splits().items():
        counts = zip(data.classes, split.labels.bincount().tolist(), strict=False)
        by_class = some((f"{label}: {count}" for label, count in counts), 12)
        print(f"{name}: {len(split)} images ({by_class})")
    if data.whole:
        print("Each image is squeezed into its square, since a crop would drop much of it.")
    if args.flip:
        print("Training mirrors images. If a mirror image may be of another class, add --no-flip.")
    settings = [f"{key}={value}" for key, value in vars(args).items() if value or key == "seed"]
    print(textwrap.fill(f"Settings that are not off: {', '.join(settings)}", 100))
    for warning in data.warnings:
        note(warning, "warning")


def progress_bar(batches: list[Tensor], epoch: int, epochs: int) -> Iterable[Tensor]:
    title = f"epoch {epoch + 1} of {epochs}"
    return tqdm(batches, title, leave=False, mininterval=1, delay=1, disable=rank() > 0)


def check_finite(metrics: Metrics, networks: nn.Module) -> None:
    """Stop a run that has diverged, before it replaces its last good checkpoint."""
    are_finite = torch.stack([each.isfinite().all() for each in networks.state_dict().values()])
    if not are_finite.all() or not math.isfinite(sum(metrics.values())):
        remedy = "start a new run with a lower --lr, or lower weights on the method's losses"
        raise Refusal(f"the loss is not finite in epoch {metrics['epoch']}: {remedy}")


def report(metrics: Metrics, on_epoch: Callable[[Metrics], object] | None) -> None:
    print(", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None))
    if on_epoch and rank() == 0:
        on_epoch(dict(metrics))


def print_result(result: Saved | None, args: argparse.Namespace) -> None:
    if result is None:
        print("Time is up. To go on, run the same command with --resume.")
        return
    for warning in result.get("warnings", []):  # once more, to stand beside the score
        print(f"({warning})")
    if result["val_accuracy"] is not None:
        print(f"validation accuracy: {result['val_accuracy']:.2f}%")
    title = "holdout accuracy" if args.holdout else "test accuracy"
    scores = {title: result["test_accuracy"]}
    if "test_accuracy_by_network" in result:
        by_network = result["test_accuracy_by_network"]
        scores = {f"{title}, {name}": score for name, score in by_network.items()}
    for name, score in scores.items():
        print(f"{name}: none, with no new image" if score is None else f"{name}: {score:.2f}%")
    print(f"The run is in {args.out}, with all its settings in result.json")


def warn(data: Data, message: str) -> None:
    """Print a warning, and keep it for result.json."""
    data.warnings.append(message)
    note(message, "warning")


def warn_if_near_chance(data: Data, score: float | None, flip: bool, advice: str) -> None:
    """If a test accuracy is hardly above guessing, or above naming the commonest class."""
    if score is None:
        return
    chance = 100 / len(data.classes)
    commonest = 100 * int(data.test.labels.bincount().max()) / len(data.test)
    if score <= max(chance + min(5, chance / 2), commonest):
        text = f"{score:.1f}% is near chance: one class has {commonest:.1f}%."
        text += " If the loss stayed high, try a lower --lr or more --epochs."
        if flip:
            text += " If a mirror image may be of another class, add --no-flip."
        warn(data, f"{text} {advice}".strip())


# The rest is plumbing. First, listing image files. A set is read into rows, and only then decoded.

HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")  # how the names that we never look at start
SIDECARS = {".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini"}  # skipped without a note
# Formats that Pillow recognises, but whose files are data, film or documents
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
MASK_FOLDERS = {"mask", "masks", "segmentation", "segmentations"}
MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation)(_\d+)?$", re.IGNORECASE)


class Row(NamedTuple):
    """One image file, not yet opened."""

    path: str
    class_name: str
    group: str = ""  # such as the background, if the set says
    subject: str = ""  # whose image it is, such as a patient's, if the set says


RowsBySplit = dict[str, list[Row]]  # the keys are any of SPLITS


def nfc(name: str) -> str:
    """One spelling of a name's accents, since macOS stores them in another way."""
    return unicodedata.normalize("NFC", name)


@cache
def image_extensions() -> set[str]:
    """The extensions of the pictures that Pillow can read, such as ".png"."""
    format_of = Image.registered_extensions()
    readable = set(Image.OPEN) - NOT_PICTURES
    readable.add("MPO")  # a camera's MPO file has no reader of its own, and opens as a JPEG
    return {extension for extension in format_of if format_of[extension] in readable}


def written_by_us(folder: Path) -> set[str]:
    """The names of our own commands' files in a folder, which are no part of any data set."""
    names: set[str] = set()
    if (folder / WRITTEN).exists():
        names.update(json.loads((folder / WRITTEN).read_bytes()))
    if (folder / "checkpoint.pt").exists() or (folder / "model.pt").exists():
        names.update(RUN_FILES)
    return names


def is_output(folder: Path) -> bool:
    """Whether our own commands made this folder, and no image of the user's is in it.

    They write data/ and runs/ where they are started, which may be among a user's class folders.
    """
    if folder.name == "data":
        return {path.name for path in folder.iterdir()} == {".cache"}
    inside = folder.glob("**") if folder.name == "runs" else [folder]
    is_ours = any(written_by_us(each) or (each / ".lock").exists() for each in inside)
    return is_ours and not image_files(folder)


def subfolders(folder: Path) -> list[Path]:
    """The folders in `folder`, sorted, less hidden ones, our own, and masks/ beside images/."""
    found = []
    for entry in os.scandir(folder):
        if entry.is_dir() and not entry.name.startswith(HIDDEN) and not is_output(Path(entry)):
            found.append(Path(entry))
    if any(inner.name.lower() == "images" for inner in found):
        found = [inner for inner in found if inner.name.lower() not in MASK_FOLDERS]
    return sorted(found)


def present(data_dir: Path, name: str) -> Path | None:
    """The folder of this name in `data_dir`, in any letter case, if there is one."""
    folders = subfolders(data_dir) if data_dir.is_dir() else []
    return next((folder for folder in folders if folder.name.lower() == name.lower()), None)


def refuse_broken_links(folder: Path) -> None:
    """A split or a class behind a broken link would otherwise be left out without a word."""
    for path in folder.glob("[!.]*"):
        if path.is_symlink() and not path.exists():
            raise Refusal(f"{path} is a link to {os.readlink(path)}, which is not there")


def innermost(folder: Path) -> Path:
    """Step through folders that only wrap another, as those of unpacked archives do."""
    inner = subfolders(folder)
    while len(inner) == 1 and subfolders(inner[0]):
        refuse_broken_links(folder)
        folder = inner[0]
        inner = subfolders(folder)
    return folder


def image_files(folder: Path) -> list[str]:
    """The paths of the images in a folder, at any depth, in order of name, but for our own."""
    files = []
    skipped = []
    ours = written_by_us(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(HIDDEN) or entry.name in ours:
            continue
        extension = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            files += image_files(Path(entry))
        elif extension in image_extensions():
            files.append(entry.path)
        elif extension not in SIDECARS:
            skipped.append(entry.name)
    if skipped:
        remedy = "If they are pictures, such as HEIC, RAW or DICOM, convert them to JPEG or PNG"
        note(f"skipped {len(skipped)} files in {folder}: {some(skipped)}. {remedy}")
    return files


def class_folders(
    folder: Path,
    group: str = "",
    may_be_empty: bool = False,  # then a class with no image only gets a note
    list_images: Callable[[Path], list[str]] = image_files,
) -> list[Row]:
    """Read folder/<class>/<image>."""
    refuse_broken_links(folder)
    rows = []
    for class_folder in subfolders(folder):
        files = list_images(class_folder)
        if not files:
            problem = f"there is no image in {class_folder}"
            if not may_be_empty:
                raise Refusal(f"{problem}: fill this class folder, or remove it")
            note(problem)
        rows += [Row(file, nfc(class_folder.name), group) for file in files]
    if not rows:
        remedy = "sort its images into those, or give a .csv list of their labels in its place"
        raise Refusal(f"{folder} needs labels, as a folder of images for each class: {remedy}")

    visible = folder.glob("[!.]*.*")
    loose = {path.name for path in visible if path.suffix.lower() in image_extensions()}
    loose -= written_by_us(folder)
    if loose:
        names = some(sorted(loose))
        note(f"skipped {len(loose)} images in {folder} that are in no class folder: {names}")
    return rows


def plain_folders(root: Path) -> Data:
    """Read root/train/<class>/<image>, with test/ or val/ beside it. The toolkit reads the rest."""
    names = [folder.name for folder in subfolders(root)] if root.is_dir() else []
    if "train" not in names or len(names) < 2 or not set(names) <= set(SPLITS):
        cause = f"{root} is not just the folders train and test (or val)"
        raise Refusal(f"{cause}, so it {COPY_THE_TOOLKIT}")
    refuse_broken_links(root)
    rows = {name: class_folders(root / name, may_be_empty=name != "train") for name in names}

    stems = set()
    for name, listed in rows.items():
        for row in listed:
            stem = os.path.splitext(row.path)[0]
            is_nested = os.path.dirname(os.path.dirname(stem)) != os.path.join(root, name)
            if is_nested or stem in stems or MASK_ENDING.search(stem):
                cause = f"{row.path} is in a subfolder of its class, or may be a mask"
                raise Refusal(f"{cause}, so it {COPY_THE_TOOLKIT}")
            stems.add(stem)
    require_two_classes(rows, root)
    return assemble(rows, "class folders")


def require_two_classes(rows: RowsBySplit, path: Path) -> None:
    classes = {row.class_name for row in rows.get("train", [])}
    if len(classes) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise Refusal(f"{path} needs two or more classes to train on, and has {found}")


def assemble(rows: RowsBySplit, source: str) -> Data:
    """Rows -> a data set whose images are not yet decoded.

    The classes are those of the training rows, or of the test rows if there are none, numbered in
    order of name. With no test rows, val serves as the test set.
    """
    classes = sorted({row.class_name for row in rows.get("train") or rows["test"]})
    groups = sorted({row.group for listed in rows.values() for row in listed if row.group})
    splits = {}
    doubts = []
    for name in ("train", "test", "val"):
        listed = rows.get(name, [])
        splits[name] = to_split(listed, classes, groups)
        found = {row.class_name for row in listed}
        unknown = some(sorted(found - set(classes)))
        absent = some(sorted(set(classes) - found))
        if unknown and absent:  # so the names may be misspelt
            cause = f"{name} has classes that train lacks ({unknown}), and lacks {absent}"
            raise Refusal(f"{cause}: spell them alike, or remove those not to be scored")
        if unknown:
            doubts.append(f"left out {len(listed) - len(splits[name])} {name} images of {unknown}")

    val = splits["val"] if "val" in rows else None
    test = splits["test"]
    if val and not test:
        test = val
        val = None
        source += "; val serves as the test set"
    return Data(classes, splits["train"], val, test, source, groups, warnings=doubts)


def to_split(rows: list[Row], classes: list[str], groups: list[str]) -> Split:
    """Number the rows' classes and groups. A row of any other class is left out."""
    label_of = {name: label for label, name in enumerate(classes)}
    rows = [row for row in rows if row.class_name in label_of]
    paths = np.array([row.path for row in rows], dtype=object)
    labels = torch.tensor([label_of[row.class_name] for row in rows], dtype=torch.long)
    no_images_yet = torch.empty(len(rows), 0)
    split = Split(no_images_yet, labels, files=paths, names=paths)
    if groups:
        number_of = {name: number for number, name in enumerate(groups)}
        split.groups = torch.tensor([number_of[row.group] for row in rows], dtype=torch.long)
    if any(row.subject for row in rows):
        split.subjects = np.array([row.subject for row in rows], dtype=object)
    return split


# Decoding. A "deep grey" image has more than 8 bits to a pixel, as many X-rays and scans do.

MAX_16_BIT = 65535
PEAK_QUANTILE = 0.9999  # taken as a deep grey image's peak, so that hot pixels do not set its scale
MOST_CLIPPED = 0.1  # the share of a deep grey image that may be too bright for its set's scale
# A set is seen whole if a centre crop would drop this percentage of this share of its images. A
# 4:3 photograph loses 25%, and may have its evidence there.
MUCH_DROPPED = 20
MANY_IMAGES = 0.1
LARGEST_PROFILE = 2**26  # bytes: a PNG's colour profile may be far larger than Pillow's 1 MB
OPENING = threading.Lock()


class View(NamedTuple):
    """How an image is prepared for a network. Its repr is part of the cache's keys."""

    size: int  # pixels a side
    grey_bits: int | None = None  # the depth of deep grey images; None judges each by itself
    crop: float = 1.0  # the share of each side that is kept, around the centre
    whole: bool = False  # squeeze an oblong image into the square, and do not cut its ends off


def to_pillow(image: Tensor) -> Image.Image:
    """uint8, 3 x H x W -> a Pillow image."""
    return Image.fromarray(image.permute(1, 2, 0).cpu().numpy())


def bits_needed(grey: np.ndarray, quantile: float = PEAK_QUANTILE) -> int:
    """The fewest bits that hold this share of a deep grey image's pixels."""
    is_widened = not (grey % (MAX_16_BIT // 255)).any()  # 8 bits that were stretched to 16
    peak = np.quantile(grey, quantile, method="lower")
    for bits in (8, 10, 12, 14):
        if peak < 2**bits and not is_widened:
            return bits
    return 16


def to_8_bits(image: Image.Image, grey_bits: int | None) -> Image.Image:
    """Scale a deep grey image down to 8 bits. Pillow's own conversion would clip it."""
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > MAX_16_BIT:
        raise Refusal("its pixels have no fixed range, so save it with 8 or 16 bits")
    bits = grey_bits or bits_needed(grey, quantile=1)
    white = 2**bits - 1
    if (grey > white).mean() > MOST_CLIPPED:
        cause = f"it has {bits_needed(grey)} bits, and would be white on a scale of {bits}"
        raise Refusal(f"{cause}: save it with {bits} bits, or train with more --grey-bits")
    scaled = grey / (white / 255)
    return Image.fromarray(scaled.round().clip(max=255).astype(np.uint8))


def fit(image: Image.Image, view: View) -> Tensor:
    """Make an image 8-bit RGB and square -> uint8, 3 x size x size."""
    if image.mode.startswith(("I", "F")):  # Pillow's modes for integer and float grey
        image = to_8_bits(image, view.grey_bits)
    if image.has_transparency_data:  # the colours under clear pixels are no part of the picture
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    square = view.size, view.size
    margin = max(0, 1 - view.crop) / 2  # the share that is cut from each edge
    if view.whole:
        left = margin * image.width
        top = margin * image.height
        image = image.resize(square, box=(left, top, image.width - left, image.height - top))
    else:
        image = ImageOps.fit(image, square, bleed=margin)
    channels_first = np.array(image).transpose(2, 0, 1)
    return torch.from_numpy(channels_first.copy())


def open_image(path: str | Path) -> Image.Image:
    """`Image.open`, with room for a large colour profile. Pillow's own limit is left as it was."""
    with OPENING:
        usual = PngImagePlugin.MAX_TEXT_CHUNK
        PngImagePlugin.MAX_TEXT_CHUNK = LARGEST_PROFILE
        try:
            return Image.open(path)
        finally:
            PngImagePlugin.MAX_TEXT_CHUNK = usual


@contextmanager
def upright(path: str | Path, at_least: int | None = None) -> Iterator[Image.Image]:
    """Open an image file, and turn it as its EXIF orientation says.

    With `at_least`, a JPEG may be decoded at a reduced size, down to that many pixels a side,
    which is quicker. Any error, in the caller's block too, becomes one that names the file.
    """
    with blaming(f"cannot read the image {path}"), open_image(path) as image:
        image.draft(None, (at_least, at_least) if at_least else None)
        image.load()  # first, because loading a TIFF already turns it
        # Parse the tags, and drop their raw form. Otherwise Pillow would write them back after
        # turning the image, which fails if any tag has the wrong type.
        image.getexif()
        image.info.pop("exif", None)
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def read_image(
    path: str | Path, size: int, grey_bits: int | None = None, crop: float = 1, whole: bool = False
) -> Tensor:
    """One image file, prepared as training prepares it -> uint8, 3 x size x size.

    For a model, pass its `.image_size` and its `.whole`.
    """
    with upright(path) as image:
        return fit(image, View(size, grey_bits, crop, whole))


def survey(splits: Iterable[Split], data_dir: Path) -> tuple[int | None, bool]:
    """The fewest bits that hold any deep grey files, and whether a crop would drop too much."""
    files = np.concatenate([split.files for split in splits if split.files is not None])

    def read(i: int) -> Tensor:
        with suppress(Refusal), blaming("a broken file is named if it is decoded"):
            with open_image(files[i]) as image:
                bits = bits_needed(np.asarray(image)) if image.mode.startswith("I") else 0
                dropped = round(100 * (1 - min(image.size) / max(image.size)))
            return torch.tensor([bits, dropped], dtype=torch.uint8)
        return torch.zeros(2, dtype=torch.uint8)

    key = "survey", files[0], len(files)
    bits, dropped = cached(read, (len(files), 2), data_dir, key, file_state(files)).rows.T
    return int(bits.max()) or None, bool((dropped > MUCH_DROPPED).float().mean() >= MANY_IMAGES)


def decode(split: Split, view: View, data_dir: Path, key: Hashable) -> Split:
    """The split with its images as `view` asks: read from its files, or else resized.

    `key` tells this split from others in the cache.
    """
    shape = (len(split), 3, view.size, view.size)
    files = split.files

    def read(i: int) -> Tensor:
        if files is None:
            return fit(to_pillow(split.images[i]), view)
        return read_image(files[i], *view)

    if files is not None:
        images, checksum = cached(read, shape, data_dir, (key, view), file_state(files))
        is_large = images.nbytes > LARGE
        return replace(split, images=images, files=None, checksum=checksum if is_large else None)
    if split.images.shape == shape and view.crop == 1:
        return split
    if math.prod(shape) > 4 * LARGE:  # too many for memory, so they go through the cache
        images = cached(read, shape, data_dir, ("resized", key, view), split.sha256()).rows
    else:
        images = split.images.new_empty(shape)
        for i in range(len(split)):
            images[i] = read(i)
    return replace(split, images=images, checksum=None)


def decode_all(data: Data, size: int, data_dir: Path, key: Hashable) -> Data:
    """Decode each split of `data`, in place."""
    view = View(size, data.grey_bits, whole=data.whole)
    for name, split in data.splits().items():
        setattr(data, name, decode(split, view, data_dir, (key, name)))
    return data


# The cache. A file holds a row of bytes for each image, and then their SHA-256. It is named
# <slot>-<state>.uint8: the slot says what was decoded, and the state from which version of the
# files. Only a slot's newest state is kept.

ROWS_AT_ONCE = 64  # decoded before any more are started, so that memory use stays flat


class Cached(NamedTuple):
    rows: Tensor  # uint8, memory-mapped from the cache file
    checksum: bytes  # the SHA-256 of the rows


def cache_folder(data_dir: Path) -> Path:
    """The data folder's .cache or, since shared data is often read-only, one in torch's hub."""
    folder = data_dir / ".cache"
    written_in = folder if folder.exists() else data_dir
    if not data_dir.exists() or os.access(written_in, os.W_OK):
        return folder
    return Path(torch.hub.get_dir(), "noshortcuts")


def file_state(files: Iterable[str]) -> str:
    """A hash of the files' paths, sizes and times, which changes when any of them does."""
    state = hashlib.sha256()
    for file in files:
        stat = os.stat(file)
        state.update(os.fsencode(f"{file} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n"))
    return state.hexdigest()


def cached(
    read: Callable[[int], Tensor], shape: tuple[int, ...], data_dir: Path, key: Hashable, state: str
) -> Cached:
    """The uint8 tensor of this shape whose row i is `read(i)`, from the cache if it is there.

    `key` says what the rows are. `state` is a hash of what they are read from.
    """
    folder = cache_folder(data_dir)
    slot = hashlib.sha256(ascii((key, shape[1:])).encode()).hexdigest()[:16]
    path = folder / f"{slot}-{state[:16]}.uint8"
    length = math.prod(shape)
    with lock(folder / f".{slot}.lock"):  # another job waits here, and then finds the file
        if not path.exists() or path.stat().st_size != length + hashlib.sha256().digest_size:
            for outdated in folder.glob(f"{slot}-*"):
                with suppress(OSError):  # on Windows, another job may have it open
                    outdated.unlink()
            write_rows(path, read, shape)
        try:
            array = np.memmap(path, mode="c")  # copy on write: changing the tensor leaves the file
        except OSError:
            array = np.memmap(path, mode="r")  # larger than memory, with no room for changes
    with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only array
        rows = torch.from_numpy(array[:length]).view(*shape)
    return Cached(rows, checksum=bytes(array[length:]))


def write_rows(path: Path, read: Callable[[int], Tensor], shape: tuple[int, ...]) -> None:
    checksum = hashlib.sha256()
    count = shape[0]
    progress = tqdm(desc="decoding", total=count, leave=False, delay=2)
    remedy = f"make room for {math.prod(shape) / 1e6:.0f} MB, or choose another --data-dir"
    with whole_file(path, remedy) as file, ThreadPoolExecutor(8) as pool, progress:
        for start in range(0, count, ROWS_AT_ONCE):
            for row in pool.map(read, range(start, min(start + ROWS_AT_ONCE, count))):
                checksum.update(raw_bytes(row))
                file.write(raw_bytes(row))
                progress.update()
        file.write(checksum.digest())


# Files

FORMAT_VERSION = 1  # of each file in a run folder, of results.json, and of a folder of masks
RUN_FILES = "checkpoint.pt", "model.pt", "metrics.jsonl", "samples.png", "shortcuts.pt"
WRITTEN = ".written.json"  # beside a report: what we wrote there
Metrics = dict[str, Any]  # one epoch's numbers, as a line of metrics.jsonl


class Saved(TypedDict, total=False):
    """Any file of a run. Each has the first four, and some of the rest: see docs/runs.md."""

    format_version: int
    script: str
    config: dict[str, Any]  # the settings, under the names that argparse gives their flags
    data: DataRecord
    # model.pt and checkpoint.pt
    networks: dict[str, Tensor]
    trained: Tensor | None  # hashes of the training images, if they are the user's own
    # checkpoint.pt
    optimiser: dict[str, Any]
    history: list[Metrics]
    method: dict[str, Tensor]  # all that a baseline trains, where `networks` is what it keeps
    # result.json. An accuracy is None if there was no image to score.
    test_accuracy: float | None
    test_accuracy_by_network: dict[str, float | None]
    val_accuracy: float | None
    kept_epoch: float
    warnings: list[str]
    seconds: float
    versions: dict[str, str]
    hardware: dict[str, Any]
    # shortcuts.pt
    labels: Tensor
    removed: Tensor
    originals: Tensor
    entropic: Tensor


def read_saved(path: Path, script: str | None = None) -> Saved:
    """A run's .pt or .json file or, given a folder, its model.pt. It runs no code that it names."""
    if path.is_dir():
        path = path / "model.pt"
    if not path.is_file():
        raise Refusal(f"there is no {path}: give a run folder, or the model.pt in it")
    scripts = [script] if script else ["inbiased", "entropic_aug", "cure"]
    foreign = "was not written by " + " or ".join(f"{name}.py" for name in scripts)
    if not script:
        foreign += " (a network of your own goes to --model)"

    with path.open("rb") as file, blaming(f"{path} is damaged, or {foreign}"):
        if path.suffix == ".json":
            saved = json.load(file)
        elif broken := zipfile.ZipFile(file).testzip():  # torch skips the checksums
            raise zipfile.BadZipFile(broken)
        else:
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict) or saved.get("script") not in scripts:
        raise Refusal(f"{path} {foreign}")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer noshortcuts: upgrade to open it")
    own_key = {"checkpoint": "optimiser", "result": "test_accuracy", "shortcuts": "removed"}
    missing = {"config", "data", own_key.get(path.stem, "networks")} - saved.keys()
    if missing:
        raise Refusal(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    saved["config"] = with_data_settings(saved["config"])
    return cast(Saved, saved)


def with_data_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in how a run read its images, if it is from before there was a setting for that."""
    if "split_rule" not in config:
        if "keep_together" not in config:  # then None meant a scale for each deep grey image
            config["grey_bits"] = config.get("grey_bits", 16) or 0
        config["split_rule"] = int(config.pop("keep_together", False))
    absent = {"columns": None, "images_dir": None, "masks": None, "find_copies": True}
    return absent | {"whole": False} | config


@contextmanager
def whole_file(path: Path, remedy: str) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only when it is safely on the disk."""
    temporary = path.with_name(f"{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"cannot write {path} ({error.strerror}): {remedy}") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The same, but gathered in memory first, since torch.save would not name a full disk."""
    content = io.BytesIO()
    yield content
    with whole_file(path, "fix that, and run again; a training run goes on with --resume") as file:
        file.write(content.getbuffer())


@contextmanager
def lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Wait for a lock, or raise Timeout. The system frees the lock of a job that was killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":  # without flock, filelock would use a file that outlives a kill
        import fcntl

        cause = f"the disk of {path.parent} cannot lock files"
        with path.open("a") as file, blaming(cause, "choose an --out and a --data-dir on another"):
            fcntl.flock(file, fcntl.LOCK_UN)
    with FileLock(path, timeout):
        yield


@contextmanager
def one_job_in(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a run's folder. A run that never starts leaves no folder behind."""
    if rank() > 0:
        yield
        return
    is_new = not folder.exists()
    try:
        with lock(folder / ".lock", timeout=0):
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it by itself
                    (folder / ".lock").unlink()
    except Timeout:
        raise Refusal(f"another job is training in {folder}: give each job its own --out") from None
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


# Devices, and the processes of torchrun

Value = TypeVar("Value")


def choose_device(name: str | None) -> str:
    """The device that was named, or else the best one that works."""
    listed = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if listed:
        listed.insert(0, "cuda")
    if torch.mps.is_available() and "LOCAL_RANK" not in os.environ:  # torchrun cannot use it
        listed.append("mps")
    listed.append("cpu")

    device = name or listed[0]
    if device == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    if device not in listed:
        raise Refusal(f"there is no device {device!r} here, only {', '.join(listed)}")
    try:  # a GPU that is listed may still have too old a driver, or be too old itself
        with blaming(f"{device} does not work here"):
            torch.ones(1, device=device).add(1).item()
    except Refusal as error:
        if name or "LOCAL_RANK" in os.environ:  # the other processes would wait for this one
            raise
        note(f"{error}, so the CPU is used")
        return "cpu"
    return device


def is_gpu_with_bfloat16(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.get_device_capability(device)[0] >= 8  # Ampere


def place(network: nn.Module, device: str, arch: str) -> torch.memory_format:
    """Move a network to the device, in the faster channels-last layout if that is safe.

    It is not for a user's own network, which may call `view`, nor on a Mac, where BatchNorm's
    gradient is wrong in it. Returns the layout that the network's images should have.
    """
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    is_safe = not is_users_network(arch) and device != "mps"
    is_safe &= all(weight.ndim <= 4 for weight in network.parameters())
    for layer in convolutions:  # with AVX2, torch crashes on a thin, strided 1 x 1 convolution
        is_safe &= layer.in_channels >= 8 or layer.kernel_size != (1, 1) or layer.stride == (1, 1)
    if convolutions and is_safe:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return torch.channels_last
    network.to(device)
    return torch.contiguous_format


Update = Callable[[Tensor], dict[str, Tensor]]  # a batch's indices -> what its training step logs


def as_cuda_graphs(update: Update, optimiser: torch.optim.Optimizer, split: Split) -> Update:
    """Record a whole training step, and replay it, so that a GPU need not wait for Python.

    A replay takes new indices, learning rates and random numbers. Any other Python value in the
    step stays as it was recorded.
    """
    if not split.images.is_cuda or process_count() > 1:
        note("a CUDA graph needs one process, with all the images on its GPU, so none is used")
        return update
    groups = optimiser.param_groups
    rates = [torch.zeros((), device=split.images.device) for _ in groups]
    sizes_seen = set()

    @cache
    def record(size: int) -> tuple[torch.cuda.CUDAGraph, Tensor, dict[str, Tensor]]:
        graph = torch.cuda.CUDAGraph()
        index = split.labels.new_zeros(size)
        optimiser.param_groups = []
        for group, rate in zip(groups, rates, strict=True):
            optimiser.param_groups.append(group | {"lr": rate, "capturable": True})
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(index.device)):
            logged = update(index)
        optimiser.param_groups = groups
        return graph, index, logged

    def replay(index: Tensor) -> dict[str, Tensor]:
        if len(index) not in sizes_seen:  # cuDNN and the optimiser must first set themselves up
            sizes_seen.add(len(index))
            return update(index)
        graph, recorded_index, logged = record(len(index))
        recorded_index.copy_(index)
        for group, rate in zip(groups, rates, strict=True):
            rate.fill_(group["lr"])
        graph.replay()
        return logged

    return replay


def environment(device: str) -> Saved:
    """The versions and the hardware, which every record of ours names."""
    versions = {name: metadata.version(name) for name in ("torch", "torchvision")}
    hardware = {
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "processes": process_count(),
    }
    return Saved(versions=versions | {"python": platform.python_version()}, hardware=hardware)


def join_processes(device: str) -> None:
    """Under torchrun, meet the other processes. Only the first, of rank 0, prints and writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and process_count() == 1:
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        backend = "nccl" if device.startswith("cuda") else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # a download may be slow


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def from_rank_0(value: Value) -> Value:
    """The value that the first process has, in every process."""
    box = [value]
    if process_count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def is_time_up(started: float, limit: float | None) -> bool:
    """By the first process's clock, so that all stop together."""
    return limit is not None and from_rank_0(time.monotonic() - started > limit)


# Messages


class Refusal(ValueError):
    """Input that we cannot take. Its message names the cause, so a command shows no traceback."""


class NotApplicable(Refusal):
    """A test cannot be run on this model or data. The message says why, and what to do."""


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def some(names: Iterable[object], count: int = 8) -> str:
    """The first few names, and how many more there are: "a, b and 3 more"."""
    texts = [str(name) for name in names]
    listed = ", ".join(texts[:count])
    return f"{listed} and {len(texts) - count} more" if len(texts) > count else listed


def legible(text: object) -> str:
    """A file name that is not UTF-8 reaches Python with surrogates: read those as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), str(text))


def note(message: str, kind: str = "note") -> None:
    if rank() == 0:
        print(f"{kind}: {legible(message)}", file=sys.stderr)


@contextmanager
def blaming(cause: str, remedy: str = "") -> Iterator[None]:
    """Downloads, damaged files and users' code fail in many ways. Each becomes a Refusal."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, Refusal) else f"{type(error).__name__}: "
        detail = " ".join(f"{kind}{error}".split())
        message = f"{cause} ({detail[:300]})"
        raise Refusal(f"{message}: {remedy}" if remedy else message) from error


@contextmanager
def command_line(
    interrupted: str = "", to_lower: str = "--batch-size or --image-size", tf32: bool = False
) -> Iterator[None]:
    """Make the global settings, which an import must not, and end a refusal with one line."""
    torch.set_flush_denormal(True)  # decayed weights turn denormal, which is slow on a CPU
    torch.backends.cudnn.benchmark = True  # every batch has one of two shapes
    torch.backends.cudnn.allow_tf32 = tf32  # a GPU's faster, coarser float32
    torch.backends.cuda.matmul.allow_tf32 = tf32
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    is_silent = os.environ.get("RANK", "0") != "0"  # one of torchrun's other processes
    try:
        with redirect_stdout(io.StringIO() if is_silent else sys.stdout):
            yield
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {interrupted}")
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("CPUAllocator|out of memory", str(error)):
            sys.exit(f"error: out of memory: lower {to_lower}")
        raise
    if process_count() > 1:  # not after an error: this waits for the others, who may be mid-step
        dist.destroy_process_group()
