"""The papers' data sets: where each comes from, and how its shortcut is planted.

    data = load("colored-mnist-fg")  # or "path/to/folder", or "list.csv"
    data.train.images  # uint8, N x 3 x H x W

The file has four parts: the downloads, the sources of clean images, the shortcuts, and `load`,
with the table that pairs a source with a shortcut.

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images. torchvision and matplotlib are slow to import, so each is
imported where it is used.
"""

import difflib
import os
import string
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

if TYPE_CHECKING or not __package__:  # beside a script
    from support.data.downloads import download_and_unpack
    from support.data.fingerprints import depth, needs_whole_images
    from support.data.folders import image_files, innermost, present, subfolders
    from support.data.images import MAX_IMAGE_SIZE, decode_all, read_image
    from support.data.layouts import class_folders
    from support.data.masks import redraw_unkept
    from support.data.own import own_images
    from support.data.rows import Row, RowsBySplit, assemble
    from support.data.splits import Data, Split, seeded, stratified
    from support.data.splitting import BY_FAMILY, BY_IMAGE, set_aside
    from support.messages import blaming, some
else:  # installed, as noshortcuts.datasets
    from .support.data.downloads import download_and_unpack
    from .support.data.fingerprints import depth, needs_whole_images
    from .support.data.folders import image_files, innermost, present, subfolders
    from .support.data.images import MAX_IMAGE_SIZE, decode_all, read_image
    from .support.data.layouts import class_folders
    from .support.data.masks import redraw_unkept
    from .support.data.own import own_images
    from .support.data.rows import Row, RowsBySplit, assemble
    from .support.data.splits import Data, Split, seeded, stratified
    from .support.data.splitting import BY_FAMILY, BY_IMAGE, set_aside
    from .support.messages import blaming, some

__all__ = ["Data", "Split", "load", "read_image", "redraw_unkept"]

# The seeds of the draws. Any values would do, but other values would make other data sets.
DRAWN_TRAIN_SEED = 0
DRAWN_TEST_SEED = 1
TEST_COLOURS_SEED = 2
TRAIN_SEED = 10  # of a split's counter-examples. Its label noise has the next seed.
VAL_SEED = 20
TEST_SEED = 30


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
    folder = present(data_dir, name)
    if folder:
        return folder
    folder = data_dir / name
    if name in BY_HAND:
        raise ValueError(f"there is no {folder}: {BY_HAND[name]} {folder}")
    download_and_unpack(ARCHIVES[name], folder)
    return folder


def advice_on_failure(name: str, files: str) -> AbstractContextManager[None]:
    """Wraps a download by torchvision. If it fails, the error says which files to put where."""
    return blaming(f"cannot get {name}", f"put {files}, or choose another --data-dir")


# Sources. Each takes the data folder, and returns a set with no planted shortcut. Some only list
# their files, which `load` decodes once it knows the size.

OFFICIAL = "official files"  # a Data.source
DIGITS = list(string.digits)


def mnist(data_dir: Path, size: int = 28) -> Data:
    """MNIST, with its grey repeated in three channels."""
    from torchvision.datasets import MNIST

    def read(train: bool) -> Split:
        files = f"the four unzipped *-ubyte files in {data_dir / 'MNIST/raw'}"
        with advice_on_failure("MNIST", files):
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
    data = own_images(folder, data_dir, columns=None, images_dir=None, split_rule=BY_IMAGE)
    return decode_all(data, size, data_dir, key=name)


def official_cifar(name: str, data_dir: Path) -> Data:
    """CIFAR10 or CIFAR100, through torchvision."""
    from torchvision.datasets import CIFAR10, CIFAR100

    cifar = CIFAR10 if name == "CIFAR10" else CIFAR100
    with advice_on_failure(name, f"{cifar.url} at {data_dir / cifar.filename}"):
        official_train = cifar(data_dir, train=True, download=True)
        official_test = cifar(data_dir, train=False, download=True)
    channels_first = (0, 3, 1, 2)
    train = from_arrays(official_train.data.transpose(channels_first), official_train.targets)
    test = from_arrays(official_test.data.transpose(channels_first), official_test.targets)
    return Data(official_train.classes, train, None, test, OFFICIAL)


def official_stl10(data_dir: Path) -> Data:
    """STL-10's labelled images, through torchvision."""
    from torchvision.datasets import STL10

    with advice_on_failure("STL10", f"{STL10.url} at {data_dir / STL10.filename}"):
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
        raise ValueError(f"there is no image in {folder}")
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
            raise ValueError(f"{row.path} is not named <action>_<number>, with one of {ACTIONS}")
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
    rows = {split: labelled_by_name(images / split) for split in ("train", "val", "test")}
    return assemble(rows, OFFICIAL)


CELEBA_SPLITS = ("train", "val", "test")  # CelebA's list numbers them 0, 1 and 2
FACES_PER_CLASS = 1000


def skewed_celeba(data_dir: Path) -> Data:
    """Tell men from women, having seen only blond women, and men who are not blond."""
    root = present(data_dir, "celeba") or data_dir / "celeba"
    is_there = any(root.glob("list_attr_celeba.*")) and (root / "img_align_celeba").is_dir()
    if not is_there:
        from torchvision.datasets import CelebA

        files = f"img_align_celeba/ and two lists in {data_dir / 'celeba'}, or pip install gdown"
        with advice_on_failure("CelebA", files):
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
        raise ValueError(f"{root / 'list_attr_celeba'} does not start with the attributes' names")
    male = attribute_names.index("Male")
    blond = attribute_names.index("Blond_Hair")

    rows: RowsBySplit = {split: [] for split in CELEBA_SPLITS}
    for file_name, *attributes in faces:
        if file_name not in split_numbers or len(attributes) != len(attribute_names):
            raise ValueError(f"the two lists in {root} are damaged or disagree, at {file_name}")
        sex = "male" if attributes[male] == "1" else "female"
        hair = "blond" if attributes[blond] == "1" else "not blond"
        split = CELEBA_SPLITS[int(split_numbers[file_name])]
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
        raise ValueError(f"{path} is not CelebA's list; it may be the page of a failed download")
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
        raise ValueError(f"{root} needs folders <corruption>/<severity>/<wnid>/")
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
        raise ValueError(f"{root} needs <corruption>.npy and labels.npy, each with five severities")

    images = torch.empty(len(files), len(labels), 3, 32, 32, dtype=torch.uint8)
    group_names = []
    for index, file in enumerate(files):
        array = np.load(file)
        if array.shape != (len(labels), 32, 32, 3) or array.dtype != np.uint8:
            raise ValueError(f"{file} is not uint8 of shape ({len(labels)}, 32, 32, 3)")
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
        raise ValueError(f"not named <shape><i>-<texture><j>: {some(unnamed)}")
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

SHORTCUT_CLASSES = 10  # each shortcut has this many forms, one for each class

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


# Loading

DEFAULT_SIZE = 64  # pixels a side


@dataclass(frozen=True)
class Recipe:
    """How a data set is made."""

    source: Callable[[Path], Data]
    shortcut: Callable[[Split, Tensor | None], Split] | None = None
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
                raise ValueError(
                    f"give ./{name} for the folder here, or builtin:{name} for our set"
                )
            if to_train and name in TEST_ONLY:
                raise ValueError(f"{name} has test images only: give it to evaluate.py, with --ood")
            return name

    path = Path(source).expanduser()
    is_list = path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")
    if source != "" and (path.is_dir() or is_list):  # Path("") would be the current folder
        return os.path.abspath(path)

    near = difflib.get_close_matches(str(source).lower(), SETS, n=1)
    hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(DATASETS)}"
    raise ValueError(f"unknown data set {str(source)!r}: no such name, folder or .csv file; {hint}")


def has_digits(source: str) -> bool:
    """Whether this is a built-in set of digits, whose images must not be mirrored."""
    return source in DATASETS and DATASETS[source].digits


def usual_size(source: str, data: Data) -> int:
    """The side in pixels at which a set is loaded, unless another is asked for."""
    is_decoded = data.test.files is None
    if is_decoded:
        return data.test.images.shape[-1]
    if source in SETS:
        return SETS[source].size
    return DEFAULT_SIZE


def check_probability(flag: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{flag} is a probability from 0 to 1, not {value}")


def holdout_fifth(labels: Tensor) -> Tensor:
    """The training images that --holdout tests on, as a boolean mask."""
    return stratified(labels, len(labels) // 5)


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

    def plant_in(split: Split, biased: bool, seed: int) -> Split:
        if recipe.shortcut:
            # A counter-example is an image that gets the shortcut of a random class.
            groups = randomise(split.labels, counter_examples, class_count, seed)
            planted = recipe.shortcut(split, groups if biased else None)
            split = replace(planted, names=split.names)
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
    split_rule: int = BY_FAMILY,
    biased_test: bool = False,
) -> Data:
    """The first half of `load`: a whole set, split and planted, with any files not yet decoded.

    `source` is what `locate` returns. The other arguments are those of `load`.
    """

    def read_own(data_dir: Path) -> Data:
        return own_images(Path(source), data_dir, columns, images_dir, split_rule, find_copies)

    recipe = SETS[source] if source in SETS else Recipe(read_own)
    check_probability("--counter-examples", counter_examples)
    check_probability("--label-noise", label_noise)
    if counter_examples and not recipe.shortcut:
        raise ValueError(f"{source} has no planted shortcut, so it cannot have counter-examples")

    data = recipe.source(Path(os.path.abspath(data_dir)))
    if data.train.names is None:  # a mask finds its image by name, so number those without files
        numbers = np.arange(len(data.train)).astype(str)
        data.train = replace(data.train, names=numbers)
    if recipe.shortcut and len(data.classes) > SHORTCUT_CLASSES:
        found = f"there are {len(data.classes)} class folders"
        raise ValueError(f"{source} has {SHORTCUT_CLASSES} classes, but {found}")

    if holdout:
        rule = split_rule if os.path.isabs(source) else BY_IMAGE
        set_aside(data, holdout_fifth, data_dir, rule, find_copies)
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
    grey_bits: int | None = None,
    whole: bool | None = None,
    zoom: bool = False,
    holdout: bool = False,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
    find_copies: bool = True,
    split_rule: int = BY_FAMILY,
    biased_test: bool = False,
) -> Data:
    """Load a built-in set, at its own size, or a folder or CSV list, at 64 pixels a side.

    Args:
        source: a built-in set's name, or the path of a folder or a CSV list.
        data_dir: where the downloads and the cache of decoded images go.
        image_size: resize to this many pixels a side, after any shortcut is planted.
        limit: keep at most this many images of each split, with each class's share.
        grey_bits: the bit depth of your deep grey images. By default, the fewest that hold them.
        whole: squeeze your oblong images into their squares, and do not crop them. By default,
            that is done if a crop would drop much of them.
        zoom: keep only the middle of each training image.
        holdout: test on a fifth of the training images, in place of the test set.
        counter_examples: the chance that a training image gets a random class's shortcut.
        label_noise: the chance that any image gets a random label. The test set is then biased.
        columns: which column of a list is which, such as ["path=image_id", "label=dx"]; or which
            level of folders has the classes, as ["label=inner"] or ["label=outer"].
        images_dir: where a list's paths start. By default, the list's own folder.
        find_copies: in a split that we make of your images, keep copies and clips on one side.
        split_rule: how that split is made. A run records its own, so that it keeps its split.
        biased_test: plant the training set's shortcut in the test images too.
    """
    data_dir = Path(data_dir).expanduser()
    source = str(source) if source in SETS else locate(source)
    if image_size is not None and not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise ValueError(f"--image-size must be from 1 to {MAX_IMAGE_SIZE}, not {image_size}")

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
        raise ValueError(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    data.train = data.train.at_most(limit)
    data.val = data.val.at_most(limit) if data.val else None
    data.test = data.test.at_most(limit)

    is_own = os.path.isabs(source)
    if is_own:
        bits_found = depth(data.splits().values(), data_dir)
        data.grey_bits = bits_found if grey_bits is None else grey_bits
        data.whole = (
            needs_whole_images(data.splits().values(), data_dir) if whole is None else whole
        )

    size = image_size or usual_size(source, data)
    # The cache tells keys apart by their repr, so "no noise" is always 0, and never 0.0.
    cache_key = (source, bool(holdout), limit, label_noise or 0)
    return decode_all(data, size, data_dir, cache_key, zoom)
