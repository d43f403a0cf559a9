"""Data sets as image tensors, the shortcuts planted in them, and batching.

    data = load("colored-mnist-fg")
    data.train.images  # uint8, N x 3 x H x W

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

__all__ = ["Data", "Split", "load", "read_image"]


@dataclass
class Split:
    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; on coloured digits, whose colouring each one has

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> "Split":
        groups = None if self.groups is None else self.groups[index]
        return Split(self.images[index], self.labels[index], groups)


@dataclass
class Data:
    classes: list[str]
    train: Split
    val: Split | None
    test: Split
    source: str  # where the images came from, in words

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. The checksum lets it notice a changed image."""
        checksum = hashlib.sha256()
        for split in (self.train, self.test):
            checksum.update(split.images.cpu().contiguous().numpy().data)
            checksum.update(split.labels.cpu().contiguous().numpy().data)
        return {
            "source": self.source,
            "classes": self.classes,
            "image_size": self.train.images.shape[-1],
            "train": len(self.train),
            "val": len(self.val) if self.val else 0,
            "test": len(self.test),
            "sha256": checksum.hexdigest(),
        }


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


# Reading images


def fit(image: Image.Image, size: int) -> Tensor:
    """Resize the short side and crop the centre -> uint8, 3 x size x size."""
    image = ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_image(path: str | Path, size: int) -> Tensor:
    """One image file, prepared as training prepares it -> uint8, 3 x size x size."""
    try:
        with Image.open(path) as image:
            return fit(ImageOps.exif_transpose(image), size)
    except OSError as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def resize(split: Split, size: int) -> Split:
    if split.images.shape[-2:] == (size, size):
        return split
    arrays = split.images.permute(0, 2, 3, 1).numpy()
    images = torch.stack([fit(Image.fromarray(array), size) for array in arrays])
    return Split(images, split.labels, split.groups)


def visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def read_class_folders(root: Path, size: int) -> Data:
    """Read root/{train,test}/<class>/<image>. Classes are numbered in order of name."""
    train, test = ([p.name for p in visible(root / s) if p.is_dir()] for s in ("train", "test"))
    if train != test or len(train) < 2:
        raise ValueError(
            f"{root} needs the same two or more class folders in train/ and test/, "
            f"but has {train} and {test}"
        )
    extensions = Image.registered_extensions()

    def read(split: str) -> Split:
        images, labels = [], []
        for label, name in enumerate(train):
            files = [p for p in visible(root / split / name) if p.suffix.lower() in extensions]
            if not files:
                raise ValueError(f"there is no image in {root / split / name}")
            images += [read_image(file, size) for file in files]
            labels += [label] * len(files)
        return Split(torch.stack(images), torch.tensor(labels))

    return Data(train, read("train"), None, read("test"), "class folders")


# Sources: each takes the data folder and returns unbiased images

DIGITS = list("0123456789")


def official(dataset: Any, data_dir: Path, **split: Any) -> Any:
    """One split of a torchvision data set, downloaded and verified on first use."""
    try:
        return dataset(data_dir, download=True, **split)
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"cannot get {dataset.__name__}: check the connection, or give a --data-dir that holds "
            f"torchvision's files for it ({' '.join(str(error).split())})"
        ) from error


def mnist(data_dir: Path) -> Data:
    sets = [official(torchvision.datasets.MNIST, data_dir, train=t) for t in (True, False)]
    train, test = (Split(s.data[:, None].repeat(1, 3, 1, 1), s.targets) for s in sets)
    return Data(DIGITS, train, None, test, "official files")


def cifar10(data_dir: Path) -> Data:
    if (data_dir / "cifar10" / "train").is_dir():
        return read_class_folders(data_dir / "cifar10", 32)
    sets = [official(torchvision.datasets.CIFAR10, data_dir, train=t) for t in (True, False)]
    train, test = (
        Split(torch.tensor(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets))
        for s in sets
    )
    return Data(sets[0].classes, train, None, test, "official files")


def stl10(data_dir: Path) -> Data:
    if (data_dir / "stl10" / "train").is_dir():
        return read_class_folders(data_dir / "stl10", 96)
    sets = [official(torchvision.datasets.STL10, data_dir, split=s) for s in ("train", "test")]
    train, test = (
        Split(torch.tensor(s.data).contiguous(), torch.tensor(s.labels).long()) for s in sets
    )
    return Data(sets[0].classes, train, None, test, "official files")


FONTS = [  # these come with matplotlib
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSansMono-BoldOblique"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralBolIta", "cmb10", "cmss10", "cmtt10"),
]


def drawn_digits(data_dir: Path) -> Data:
    """Printed digits under random warps, 28 x 28. Nothing is read from `data_dir`."""
    glyphs = torch.empty(len(FONTS), 10, 1, 56, 56)
    for row, name in zip(glyphs, FONTS, strict=True):
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf"), 50)
        for glyph, digit in zip(row, DIGITS, strict=True):
            canvas = Image.new("L", (56, 56))
            left, top, right, bottom = font.getbbox(digit)
            corner = (28 - (left + right) / 2, 28 - (top + bottom) / 2)
            ImageDraw.Draw(canvas).text(corner, digit, fill=255, font=font)
            glyph[0] = torch.from_numpy(np.array(canvas))

    def draw(count: int, generator: torch.Generator) -> Split:
        labels = torch.arange(count) % 10
        fonts = torch.randint(len(FONTS), (count,), generator=generator)
        # An affine map near the identity, then a smooth wobble, as from an unsteady hand.
        affine = torch.eye(2, 3) + 0.4 * (torch.rand(count, 2, 3, generator=generator) - 0.5)
        wobble = 0.07 * torch.randn(count, 2, 5, 5, generator=generator)
        grid = F.affine_grid(affine, [count, 1, 28, 28], align_corners=False)
        grid += F.interpolate(wobble, size=28, mode="bicubic").permute(0, 2, 3, 1)
        images = F.grid_sample(glyphs[fonts, labels], grid, align_corners=False)
        return Split(images.round().byte().repeat(1, 3, 1, 1), labels)

    return Data(DIGITS, draw(20_000, seeded(0)), None, draw(2_000, seeded(1)), "drawn from fonts")


# Shortcuts: each takes a split, and whether it is to be biased (training) or shifted (test)

BLACK = torch.zeros(10, 3, dtype=torch.uint8)
COLOURS = torch.tensor(
    [
        (255, 0, 0),  # red
        (0, 255, 0),  # green
        (255, 255, 0),  # yellow
        (0, 0, 255),  # blue
        (255, 165, 0),  # orange
        (160, 32, 240),  # purple
        (0, 255, 255),  # cyan
        (255, 192, 203),  # pink
        (173, 255, 47),  # green-yellow
        (255, 0, 255),  # magenta
    ],
    dtype=torch.uint8,
)
TINTS = torch.tensor(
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


def colour(split: Split, biased: bool, *, digit: Tensor, ground: Tensor, threshold: int) -> Split:
    """Paint each digit in its class's colours or, at test, in those of a random class."""
    groups = split.labels if biased else torch.randint(10, (len(split),), generator=seeded(2))
    ink = split.images >= threshold
    images = torch.where(ink, digit[groups, :, None, None], ground[groups, :, None, None])
    return Split(images, split.labels, groups)


colour_foreground = partial(colour, digit=COLOURS, ground=BLACK, threshold=75)
colour_background = partial(colour, digit=BLACK, ground=COLOURS, threshold=75)
colour_both = partial(  # classes 2 and 6 share a pair, as they do in the authors' benchmark
    colour,
    digit=COLOURS[[1, 3, 5, 5, 9, 6, 5, 7, 3, 2]],
    ground=COLOURS[[0, 2, 4, 6, 8, 0, 4, 1, 7, 9]],
    threshold=50,
)


def tint(split: Split, biased: bool) -> Split:
    """Add t / (3 sum(t)) of full brightness, with t the class's tint. Test images stay clean."""
    if not biased:
        return split
    if split.labels.max() >= len(TINTS):
        raise ValueError(f"tinted-stl10 has {len(TINTS)} classes, but there are more class folders")
    shift = (255 * TINTS / (3 * TINTS.sum(1, keepdim=True))).round().short()
    images = (split.images + shift[split.labels, :, None, None]).clamp(max=255).byte()
    return Split(images, split.labels)


# Loading


@dataclass(frozen=True)
class Recipe:
    source: Callable[[Path], Data]
    shortcut: Callable[[Split, bool], Split] | None = None
    digits: bool = False  # a mirrored digit is no longer that digit


DATASETS = {
    "drawn-digits": Recipe(drawn_digits, colour_foreground, digits=True),
    "mnist": Recipe(mnist, digits=True),
    "colored-mnist-fg": Recipe(mnist, colour_foreground, digits=True),
    "colored-mnist-bg": Recipe(mnist, colour_background, digits=True),
    "colored-mnist-both": Recipe(mnist, colour_both, digits=True),
    "cifar10": Recipe(cifar10),
    "stl10": Recipe(stl10),
    "tinted-stl10": Recipe(stl10, tint),
}


def find(name: str) -> Recipe:
    if name not in DATASETS:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def stratified(labels: Tensor, count: int) -> Tensor:
    """A fixed random choice of `count` images that keeps each class's share, as a mask."""
    generator = seeded(3)
    position = torch.empty(len(labels))  # of an image in its shuffled class, from 0 up to 1
    for label in labels.unique():
        size = int((labels == label).sum())
        position[labels == label] = torch.randperm(size, generator=generator) / size
    chosen = torch.zeros(len(labels), dtype=torch.bool)
    chosen[position.argsort(stable=True)[:count]] = True
    return chosen


def load(
    source: str,
    data_dir: str | Path = "data",
    image_size: int | None = None,
    *,
    holdout: bool = False,
    limit: int | None = None,
) -> Data:
    """Load a data set by name, at its own size unless `image_size` is given.

    `holdout` is for tuning: a fifth of the training images are set aside, get the test-time
    shift and take the test set's place. `limit` keeps at most that many images in each split.
    """
    recipe = find(source)
    data = recipe.source(Path(data_dir).expanduser())
    if limit is not None and limit < len(data.classes):
        raise ValueError(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    if holdout:
        held = stratified(data.train.labels, len(data.train) // 5)
        data.train, data.test = data.train[~held], data.train[held]

    def prepare(split: Split, biased: bool) -> Split:
        if recipe.shortcut:
            split = recipe.shortcut(split, biased)
        if limit:
            split = split[stratified(split.labels, limit)]
        return resize(split, image_size) if image_size else split

    data.train, data.test = prepare(data.train, True), prepare(data.test, False)
    return data


# Batches and augmentation


def batches(count: int, batch_size: int, device: torch.device) -> list[Tensor]:
    """One epoch's shuffled indices. A last batch of one is dropped: BatchNorm needs two."""
    indices = list(torch.randperm(count).to(device).split(batch_size))
    return indices[:-1] if count % batch_size == 1 else indices


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop at random and mirror half: one draw an image, for all its channels."""
    if not padding and not flip:
        return images
    count, _, height, width = images.shape
    arange = partial(torch.arange, device=images.device)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=images.device)
    rows, columns = top + arange(height), left + arange(width)
    if flip:
        mirrored = torch.rand(count, 1, device=images.device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    cropped = padded[arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return cropped.permute(0, 3, 1, 2)
