"""Data sets as image tensors, the shortcuts planted in them, and batching.

    data = load("colored-mnist-fg")
    data.train.images  # uint8, N x 3 x H x W

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    groups: Tensor | None = None  # int64, N; the class whose colouring or patch each image has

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
        for split in filter(None, (self.train, self.val, self.test)):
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


def image_files(folder: Path) -> list[Path]:
    extensions = Image.registered_extensions()
    files = [path for path in visible(folder) if path.suffix.lower() in extensions]
    if not files:
        raise ValueError(f"there is no image in {folder}")
    return files


def read_class_folders(root: Path, size: int) -> Data:
    """Read root/{train,test}/<class>/<image>. Classes are numbered in order of name."""
    train, test = ([p.name for p in visible(root / s) if p.is_dir()] for s in ("train", "test"))
    if train != test or len(train) < 2:
        raise ValueError(
            f"{root} needs the same two or more class folders in train/ and test/, "
            f"but has {train} and {test}"
        )

    def read(split: str) -> Split:
        images, labels = [], []
        for label, name in enumerate(train):
            files = image_files(root / split / name)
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


def mnist_32(data_dir: Path) -> Data:
    data = mnist(data_dir)
    return replace(data, train=resize(data.train, 32), test=resize(data.test, 32))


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


ACTIONS = ["climbing", "diving", "fishing", "pole vaulting", "racing", "throwing"]


def bar(data_dir: Path) -> Data:
    """Biased Action Recognition at 128 x 128, with 300 training images kept for validation."""
    root = data_dir / "BAR"
    if not (root / "train").is_dir() or not (root / "test").is_dir():
        raise ValueError(
            f"{root} needs train/ and test/: git clone https://github.com/alinlab/BAR {root}"
        )

    def read(split: str) -> Split:
        files = image_files(root / split)
        actions = [file.stem.rpartition("_")[0] for file in files]
        for file, action in zip(files, actions, strict=True):
            if action not in ACTIONS:
                raise ValueError(f"{file} is not named <action>_<number>, with one of {ACTIONS}")
        labels = torch.tensor([ACTIONS.index(action) for action in actions])
        return Split(torch.stack([read_image(file, 128) for file in files]), labels)

    train = read("train")
    held = stratified(train.labels, min(300, len(train) // 5))
    return Data(ACTIONS, train[~held], train[held], read("test"), "official files")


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


# Shortcuts. Each plants in every image the shortcut of the class that `groups` names or, given
# None, makes the test-time shift. First InBiaseD's benchmarks.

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


def colour(
    split: Split, groups: Tensor | None, *, digit: Tensor, ground: Tensor, threshold: int
) -> Split:
    """Paint each digit and its background. At test, in the colours of a random class."""
    if groups is None:
        groups = torch.randint(10, (len(split),), generator=seeded(2))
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


def tint(split: Split, groups: Tensor | None) -> Split:
    """Add t / (3 sum(t)) of full brightness, with t the class's tint. Test images stay clean."""
    if groups is None:
        return split
    shift = (255 * TINTS / (3 * TINTS.sum(1, keepdim=True))).round().short()
    images = (split.images + shift[groups, :, None, None]).clamp(max=255).byte()
    return Split(images, split.labels, groups)


# The entropic paper's benchmarks. A test image has the average of the ten shortcuts.

PALETTE = torch.tensor(
    [
        *[(255, 127, 127), (0, 127, 127), (127, 255, 127), (127, 0, 127), (127, 127, 255)],
        *[(127, 127, 0), (0, 255, 255), (255, 0, 0), (255, 0, 255), (0, 255, 0)],
    ],
    dtype=torch.float,
)[:, :, None, None]
PATCH = 5  # pixels a side
PLACES = [  # the top row and left column of each class's patch
    *[(0, 0), (9, 0), (18, 0), (27, 0), (0, 27)],
    *[(9, 27), (18, 27), (27, 27), (0, 13), (27, 13)],
]


def palette(groups: Tensor | None) -> Tensor:
    return PALETTE.mean(0) if groups is None else PALETTE[groups]


def colour_ink(split: Split, groups: Tensor | None) -> Split:
    images = (split.images * (palette(groups) / 255)).round_().byte()
    return Split(images, split.labels, groups)


def coloured_patch(split: Split, groups: Tensor | None) -> Split:
    images = split.images.clone()
    images[:, :, :PATCH, :PATCH] = palette(groups).round()
    return Split(images, split.labels, groups)


def located_patch(split: Split, groups: Tensor | None) -> Split:
    images, red = split.images.clone(), torch.tensor([255.0, 0, 0])[:, None, None]
    for group, (top, left) in enumerate(PLACES):
        place = images[:, :, top : top + PATCH, left : left + PATCH]
        opacity = 1 / len(PLACES) if groups is None else (groups == group).view(-1, 1, 1, 1).float()
        place[:] = place.float().lerp(red, opacity).round()
    return Split(images, split.labels, groups)


# Loading


@dataclass(frozen=True)
class Recipe:
    source: Callable[[Path], Data]
    shortcut: Callable[[Split, Tensor | None], Split] | None = None
    digits: bool = False  # a mirrored digit is no longer that digit
    biased_val: bool = False  # validate on the test images, with the training set's shortcut


DATASETS = {
    "drawn-digits": Recipe(drawn_digits, colour_foreground, digits=True),
    "mnist": Recipe(mnist, digits=True),
    "colored-mnist-fg": Recipe(mnist, colour_foreground, digits=True),
    "colored-mnist-bg": Recipe(mnist, colour_background, digits=True),
    "colored-mnist-both": Recipe(mnist, colour_both, digits=True),
    "cifar10": Recipe(cifar10),
    "stl10": Recipe(stl10),
    "tinted-stl10": Recipe(stl10, tint),
    "colored-mnist-mean": Recipe(mnist_32, colour_ink, digits=True, biased_val=True),
    "colored-patch-cifar10": Recipe(cifar10, coloured_patch, biased_val=True),
    "located-patch-cifar10": Recipe(cifar10, located_patch, biased_val=True),
    "bar": Recipe(bar),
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


def redraw(labels: Tensor, probability: float, class_count: int, seed: int) -> Tensor:
    """With this probability, replace a label by one drawn from all classes, its own included."""
    generator = seeded(seed)
    chosen = torch.rand(len(labels), generator=generator) < probability
    return torch.randint(class_count, labels.shape, generator=generator).where(chosen, labels)


def load(
    source: str,
    data_dir: str | Path = "data",
    image_size: int | None = None,
    *,
    holdout: bool = False,
    limit: int | None = None,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
) -> Data:
    """Load a data set by name, at its own size unless `image_size` is given.

    `holdout` is for tuning: a fifth of the training images are set aside, get the test-time
    shift and take the test set's place. `limit` keeps at most that many images in each split.
    `counter_examples` is the chance that a biased image has the shortcut of a random class.
    `label_noise` is the chance of a random label, in every split. As in the entropic paper's
    Table III, the test set is then biased like the training set.
    """
    recipe = find(source)
    for name, chance in (("counter-examples", counter_examples), ("label-noise", label_noise)):
        if not 0 <= chance <= 1:
            raise ValueError(f"--{name} is a probability from 0 to 1, not {chance}")
    if counter_examples and not recipe.shortcut:
        raise ValueError(f"{source} has no planted shortcut, so it cannot have counter-examples")
    data = recipe.source(Path(data_dir).expanduser())
    class_count = len(data.classes)
    if recipe.shortcut and class_count > 10:
        raise ValueError(f"{source} has 10 classes, but there are {class_count} class folders")
    if limit is not None and limit < class_count:
        raise ValueError(f"a limit of {limit} images cannot cover {class_count} classes")
    if holdout:
        held = stratified(data.train.labels, len(data.train) // 5)
        data.train, data.test = data.train[~held], data.train[held]

    def prepare(split: Split, biased: bool, seed: int) -> Split:
        if recipe.shortcut:
            groups = redraw(split.labels, counter_examples, class_count, seed)
            split = recipe.shortcut(split, groups if biased else None)
        split = replace(split, labels=redraw(split.labels, label_noise, class_count, seed + 1))
        if limit:
            split = split[stratified(split.labels, limit)]
        return resize(split, image_size) if image_size else split

    val = data.test if recipe.biased_val else data.val
    return replace(
        data,
        train=prepare(data.train, biased=True, seed=10),
        val=prepare(val, biased=True, seed=20) if val else None,
        test=prepare(data.test, biased=label_noise > 0, seed=30),
    )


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
