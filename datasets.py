"""The papers' data sets: where each comes from, and how its shortcut is planted.

    data = load("colored-mnist-fg")  # or "path/to/folder", or "list.csv"
    data.train.images  # uint8, N x 3 x H x W

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images. torchvision is slow to import, so that waits until its use.
"""

import difflib
import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import support
    from support.data.folders import (
        Rows,
        assemble,
        class_folders,
        image_files,
        innermost,
        subfolders,
    )
    from support.data.images import View, decode, read_image
    from support.data.masks import redraw_unkept
    from support.data.splits import Data, Split, seeded, stratified
    from support.messages import blaming, some
else:
    from . import support
    from .support.data.folders import (
        Rows,
        assemble,
        class_folders,
        image_files,
        innermost,
        subfolders,
    )
    from .support.data.images import View, decode, read_image
    from .support.data.masks import redraw_unkept
    from .support.data.splits import Data, Split, seeded, stratified
    from .support.messages import blaming, some

__all__ = ["Data", "Split", "load", "read_image", "redraw_unkept"]

# Downloads

HENDRYCKS, ZENODO = "https://people.eecs.berkeley.edu/~hendrycks", "https://zenodo.org/record"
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
BY_HAND = {  # no checksum is published for these, so a download could not be verified
    "BAR": "git clone https://github.com/alinlab/BAR",
    "cue-conflict": "git clone https://github.com/rgeirhos/texture-vs-shape",
    "blurry_images": f"unpack {HENDRYCKS}/blurry_images.tar as",
    "PartImageNet": "unpack PartImageNet_Seg.zip, from turkeyju/PartImageNet on Hugging Face, as",
}


def present(data_dir: Path, name: str) -> Path | None:
    """A set's folder, in any letter case."""
    folders = subfolders(data_dir) if data_dir.is_dir() else []
    return next((folder for folder in folders if folder.name.lower() == name.lower()), None)


def fetch(data_dir: Path, name: str) -> Path:
    """A set's folder. On first use it is downloaded, verified, and renamed when whole."""
    if folder := present(data_dir, name):
        return folder
    folder = data_dir / name
    if name in BY_HAND:
        raise ValueError(f"there is no {folder}: {BY_HAND[name]} {folder}")
    from torchvision.datasets.utils import check_integrity, download_url, extract_archive

    with support.files.scratch(data_dir) as work:
        for url, md5 in ARCHIVES[name].items():
            archive = data_dir / url.rpartition("/")[2]
            if not archive.exists():
                with blaming(f"cannot download {url}", f"put a copy at {archive}"):
                    download_url(url, work, archive.name, md5)
                os.replace(work / archive.name, archive)
            elif not check_integrity(archive, md5):
                raise ValueError(f"{archive} does not have the MD5 of {url}: replace or delete it")
            extract_archive(archive, work / name)
        unpacked = work / name
        if [inner.name for inner in subfolders(unpacked)] == [name]:
            unpacked /= name
        if not folder.exists():  # another job may have been quicker
            os.replace(unpacked, folder)
    return folder


def official(name: str, data_dir: Path, **split: Any) -> Any:
    """One split of a torchvision data set, downloaded and verified on first use."""
    import torchvision

    dataset = getattr(torchvision.datasets, name)
    files = {
        "MNIST": f"the four unzipped *-ubyte files in {data_dir / 'MNIST/raw'}",
        "CelebA": f"img_align_celeba/ and two lists in {data_dir / 'celeba'}, or pip install gdown",
    }.get(name) or f"{dataset.url} at {data_dir / dataset.filename}"
    with blaming(f"cannot get {name}", f"put {files}, or choose another --data-dir"):
        return dataset(data_dir, download=True, **split)


# Sources: each takes the data folder and returns images with no planted shortcut

DIGITS = list("0123456789")
CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ACTIONS = ["climbing", "diving", "fishing", "pole vaulting", "racing", "throwing"]


def decoded(data: Data, size: int, data_dir: Path, key: Any, zoom: bool = False) -> Data:
    for name, split in data.splits().items():
        view = View(size, data.grey_bits, crop=0.5 if zoom and name == "train" else 1.0)
        setattr(data, name, decode(split, view, data_dir, (key, name)))
    return data


def mnist(data_dir: Path, size: int = 28) -> Data:
    sets = [official("MNIST", data_dir, train=t) for t in (True, False)]
    train, test = (Split(s.data[:, None].repeat(1, 3, 1, 1), s.targets) for s in sets)
    return decoded(Data(DIGITS, train, None, test, "official files"), size, data_dir, "mnist")


def photographs(name: str, size: int, data_dir: Path) -> Data:
    """CIFAR or STL-10: a copy as class folders if there is one, or else the official files."""
    if (data_dir / name / "train").is_dir():
        return decoded(own_images(data_dir / name, data_dir, [], None, False), size, data_dir, name)
    if name == "stl10":
        sets = [official("STL10", data_dir, split=s) for s in ("train", "test")]
        pairs = [(s.data, s.labels) for s in sets]
    else:
        sets = [official(name.upper(), data_dir, train=t) for t in (True, False)]
        pairs = [(s.data.transpose(0, 3, 1, 2), s.targets) for s in sets]
    train, test = (Split(torch.tensor(x).contiguous(), torch.tensor(y).long()) for x, y in pairs)
    return Data(sets[0].classes, train, None, test, "official files")


cifar10, cifar100 = partial(photographs, "cifar10", 32), partial(photographs, "cifar100", 32)
stl10 = partial(photographs, "stl10", 96)


def labelled_by_name(folder: Path) -> Rows:
    """Read folder/<class>_<number>.jpg."""
    rows = [(file, Path(file).stem.rpartition("_")[0], "") for file in image_files(folder)]
    if not rows:
        raise ValueError(f"there is no image in {folder}")
    return rows


def bar(data_dir: Path) -> Data:
    """Biased Action Recognition at 128 x 128, with 300 training images kept for validation."""
    rows = {split: labelled_by_name(fetch(data_dir, "BAR") / split) for split in ("train", "test")}
    for file, action, _ in rows["train"] + rows["test"]:
        if action not in ACTIONS:
            raise ValueError(f"{file} is not named <action>_<number>, with one of {ACTIONS}")
    data = assemble(rows, "official files")
    held = stratified(data.train.labels, min(300, len(data.train) // 5))
    data.train, data.val = data.train[~held], data.train[held]
    return decoded(data, 128, data_dir, "bar")


def tiny_imagenet(data_dir: Path) -> Data:
    """The test images have no labels, so val stands in for them."""
    root = innermost(fetch(data_dir, "tiny-imagenet-200"))
    flat = root / "val" / "images"
    if flat.is_dir() and image_files(flat):
        lines = (root / "val" / "val_annotations.txt").read_text().splitlines()
        val = [(str(flat / cells[0]), cells[1], "") for cells in map(str.split, lines) if cells]
    else:  # re-sorted into val/<wnid>/
        val = class_folders(root / "val", may_be_empty=True)
    return assemble({"train": class_folders(root / "train"), "val": val}, "official files")


def part_imagenet(data_dir: Path) -> Data:
    """The Seg release. The OOD release's splits share no class, so `assemble` refuses it."""
    root = innermost(fetch(data_dir, "PartImageNet"))
    root = present(root, "images") or root
    rows = {split: labelled_by_name(root / split) for split in ("train", "val", "test")}
    return assemble(rows, "official files")


def celeba_list(root: Path, name: str) -> list[list[str]]:
    """The cells of an official list or of Kaggle's CSV form, less any line with the count."""
    path = root / f"{name}.csv" if (root / f"{name}.csv").exists() else root / f"{name}.txt"
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = text.replace(",", " ").replace("image_id", "").splitlines()
    table = [cells for cells in map(str.split, lines) if cells[1:]]
    if not table or not table[-1][0].endswith((".jpg", ".png")):
        raise ValueError(f"{path} is not CelebA's list; it may be the page of a failed download")
    return table


def skewed_celeba(data_dir: Path) -> Data:
    """Tell men from women, having seen only 1,000 blond women and 1,000 men who are not blond."""
    root = present(data_dir, "celeba") or data_dir / "celeba"
    if not any(root.glob("list_attr_celeba.*")) or not (root / "img_align_celeba").is_dir():
        official("CelebA", data_dir)
    images = root / "img_align_celeba"
    images = present(images, images.name) or images  # Kaggle's is nested
    names, *table = celeba_list(root, "list_attr_celeba")
    partition = dict(cells[:2] for cells in celeba_list(root, "list_eval_partition"))
    if not {"Male", "Blond_Hair"} <= set(names):
        raise ValueError(f"{root / 'list_attr_celeba'} does not start with the attributes' names")
    male, blond = (names.index(name) + 1 for name in ("Male", "Blond_Hair"))
    rows: dict[str, Rows] = {"train": [], "val": [], "test": []}
    for cells in table:
        if cells[0] not in partition or len(cells) != len(names) + 1:
            raise ValueError(f"the two lists in {root} are damaged or disagree, at {cells[0]}")
        sex = "male" if cells[male] == "1" else "female"
        hair = "blond" if cells[blond] == "1" else "not blond"
        rows[list(rows)[int(partition[cells[0]])]].append((str(images / cells[0]), sex, hair))
    pairs = [("female", "blond"), ("male", "not blond")]
    rows["train"] = sum(([r for r in rows["train"] if r[1:] == pair][:1000] for pair in pairs), [])
    return assemble(rows, "official files")


def shifted(name: str, data_dir: Path) -> Data:
    """Read <wnid>/ or, in a corrupted set, <corruption>/<severity>/<wnid>/, each cell a group."""
    root = fetch(data_dir, name)
    if not name.endswith("-C"):
        return assemble({"test": class_folders(innermost(root))}, "official files")

    def cells(folder: Path) -> list[Path]:
        is_cell = folder.name in ("1", "2", "3", "4", "5")
        return [folder] if is_cell else sum(map(cells, subfolders(folder)), [])

    rows = [r for c in cells(root) for r in class_folders(c, f"{c.parent.name}/{c.name}", True)]
    if not rows:
        raise ValueError(f"{root} needs folders <corruption>/<severity>/<wnid>/")
    return assemble({"test": rows}, "official files")


def cifar10_c(name: str, data_dir: Path) -> Data:
    """Each file stacks five severities of the test set. Each of those is a group."""
    root = fetch(data_dir, name)
    labels = torch.from_numpy(np.load(root / "labels.npy")).long()
    files = sorted(file for file in root.glob("[!.]*.npy") if file.stem != "labels")
    if not files or len(labels) % 5:
        raise ValueError(f"{root} needs <corruption>.npy and labels.npy, each with five severities")
    images = torch.empty(len(files), len(labels), 3, 32, 32, dtype=torch.uint8)
    for block, file in zip(images, files, strict=True):
        array = np.load(file)
        if array.shape != (len(labels), 32, 32, 3) or array.dtype != np.uint8:
            raise ValueError(f"{file} is not uint8 of shape ({len(labels)}, 32, 32, 3)")
        block[:] = torch.from_numpy(array).permute(0, 3, 1, 2)
    names = [f"{file.stem}/{severity}" for file in files for severity in range(1, 6)]
    groups = torch.arange(len(names)).repeat_interleave(len(labels) // 5)
    test = Split(images.flatten(0, 1), labels.repeat(len(files)), groups)
    return Data(CIFAR10, Split(images[0, :0], labels[:0]), None, test, "official files", names)


def cue_conflict(data_dir: Path) -> Data:
    """Read <shape>/<shape><i>-<texture><j>.png. The shape is the label, the texture the group."""
    root = fetch(data_dir, "cue-conflict")
    folder = next(root.glob("**/style-transfer-preprocessed-512"), root)
    shapes = {file: shape for file, shape, _ in class_folders(folder)}
    rows = [(f, shapes[f], Path(f).stem.partition("-")[2].rstrip("0123456789")) for f in shapes]
    if unnamed := [file for file, _, texture in rows if not texture]:
        raise ValueError(f"not named <shape><i>-<texture><j>: {some(unnamed)}")
    return assemble({"test": rows}, "official files")


FONTS = [  # these come with matplotlib
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSansMono-BoldOblique"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralBolIta", "cmb10", "cmss10", "cmtt10"),
]


def drawn_digits(data_dir: Path) -> Data:
    """Printed digits under random warps, 28 x 28. Nothing is read from `data_dir`."""
    import matplotlib  # slow to import, and only needed here

    glyphs = torch.empty(len(FONTS), 10, 1, 56, 56)
    for row, name in zip(glyphs, FONTS, strict=True):
        font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/{name}.ttf", 50)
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
COLOURS = torch.tensor(  # red, green, yellow, blue, orange, purple, cyan, pink, lime, magenta
    [(255, 0, 0), (0, 255, 0), (255, 255, 0), (0, 0, 255), (255, 165, 0), (160, 32, 240)]
    + [(0, 255, 255), (255, 192, 203), (173, 255, 47), (255, 0, 255)]
).byte()
TINTS = torch.tensor(  # of airplane, bird, car, cat, deer; dog, horse, monkey, ship, truck
    [(2, 1, 0), (1, 2, 0), (1, 1, 0), (0, 2, 1), (0, 1, 2)]
    + [(0, 1, 1), (1, 0, 2), (2, 0, 1), (1, 0, 1), (1, 1, 1)]
)


def colour(split: Split, groups: Tensor | None, digit: Tensor, ground: Tensor, ink: int) -> Split:
    """Paint each digit and its background. At test, in the colours of a random class."""
    if groups is None:
        groups = torch.randint(10, (len(split),), generator=seeded(2))
    colours = digit[groups, :, None, None], ground[groups, :, None, None]
    return Split(torch.where(split.images >= ink, *colours), split.labels, groups)


colour_foreground = partial(colour, digit=COLOURS, ground=BLACK, ink=75)
colour_background = partial(colour, digit=BLACK, ground=COLOURS, ink=75)
PAIRS = [1, 3, 5, 5, 9, 6, 5, 7, 3, 2], [0, 2, 4, 6, 8, 0, 4, 1, 7, 9]  # the authors': 2 is as 6
colour_both = partial(colour, digit=COLOURS[PAIRS[0]], ground=COLOURS[PAIRS[1]], ink=50)


def tint(split: Split, groups: Tensor | None) -> Split:
    """Add t / (3 sum(t)) of full brightness, with t the class's tint. Test images stay clean."""
    if groups is None:
        return split
    shift = (255 * TINTS / (3 * TINTS.sum(1, keepdim=True))).round().short()
    images = (split.images + shift[groups, :, None, None]).clamp(max=255).byte()
    return Split(images, split.labels, groups)


# The entropic paper's benchmarks. A test image has the average of the ten shortcuts.

PALETTE = torch.tensor(
    [(255, 127, 127), (0, 127, 127), (127, 255, 127), (127, 0, 127), (127, 127, 255)]
    + [(127, 127, 0), (0, 255, 255), (255, 0, 0), (255, 0, 255), (0, 255, 0)]
).float()[:, :, None, None]
PATCH = 5  # pixels a side, from each class's top row and left column
PLACES = [(top, left) for left in (0, 27) for top in (0, 9, 18, 27)] + [(0, 13), (27, 13)]


def colour_ink(split: Split, groups: Tensor | None) -> Split:
    inks = ((PALETTE.mean(0) if groups is None else PALETTE[groups]) / 255).expand(
        len(split), 3, 1, 1
    )
    parts = zip(split.images.split(256), inks.split(256), strict=True)  # as floats, all is 0.7 GB
    images = torch.cat([(part * ink).round_().byte() for part, ink in parts])
    return Split(images, split.labels, groups)


def coloured_patch(split: Split, groups: Tensor | None) -> Split:
    images = split.images.clone()
    images[:, :, :PATCH, :PATCH] = (PALETTE.mean(0) if groups is None else PALETTE[groups]).round()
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
    size: int = 64  # the default, for a source that lists files and leaves them undecoded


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
SHIFTS = {"imagenet-r": "imagenet-r", "imagenet-a": "imagenet-a"}  # each one's folder
SHIFTS |= {"imagenet-blurry": "blurry_images", "imagenet-c": "ImageNet-C"}
SHIFTS |= {"tiny-imagenet-c": "Tiny-ImageNet-C", "cifar10-c": "CIFAR-10-C"}
TEST_ONLY = {name: Recipe(partial(shifted, folder), size=224) for name, folder in SHIFTS.items()}
TEST_ONLY["tiny-imagenet-c"] = replace(TEST_ONLY["tiny-imagenet-c"], size=64)
TEST_ONLY["cifar10-c"] = Recipe(partial(cifar10_c, SHIFTS["cifar10-c"]))
TEST_ONLY["cue-conflict"] = Recipe(cue_conflict, size=224)
SETS = ChainMap(DATASETS, TEST_ONLY)


def locate(source: str | Path, to_train: bool = False) -> str:
    """What a user typed -> a built-in set's name, or the absolute path of a folder or a list."""
    name = source.removeprefix("builtin:") if isinstance(source, str) else ""
    if name in SETS:
        if name == source and os.path.isdir(name):
            raise ValueError(f"give ./{name} for the folder here, or builtin:{name} for our set")
        if to_train and name in TEST_ONLY:
            raise ValueError(f"{name} has test images only: give it to evaluate.py, with --ood")
        return name
    path = Path(source).expanduser()
    if source and (path.is_dir() or path.is_file() and path.suffix.lower() in (".csv", ".tsv")):
        return os.path.abspath(path)
    near = difflib.get_close_matches(str(source).lower(), SETS, 1)
    hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(DATASETS)}"
    raise ValueError(f"unknown data set {str(source)!r}: no such name, folder or .csv file; {hint}")


def has_digits(source: str) -> bool:
    return source in DATASETS and DATASETS[source].digits


def own_images(
    path: Path, data_dir: Path, columns: Any, images_dir: Any, together: bool | None
) -> Data:
    """A folder or a list. Lacking test images, it sets a fifth aside.

    `together` is for `set_aside`. If it is None, the set is for testing only, and is never split.
    """
    if path.is_dir():
        rows, source = support.data.folders.read_folder(path), "class folders"
    else:
        folder = Path(os.path.abspath(Path(images_dir or path.parent).expanduser()))
        rows, source = support.data.lists.read_csv(path, columns or [], folder), "CSV list"
    if together is None:
        rows = {"test": rows.get("test") or rows.get("val") or rows["train"]}
    elif len(classes := {row[1] for row in rows.get("train", [])}) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise ValueError(f"{path} needs two or more classes to train on, and has {found}")
    data = assemble(rows, source)
    if path.is_dir():
        data.warnings += support.data.folders.doubts(rows.get("train") or rows["test"])
    if not data.test:
        data.source += "; the test set is a seeded, stratified split: a fifth of each class"
        set_aside(
            data, lambda labels: support.data.splits.positions(labels) < 0.2, data_dir, together
        )
    return data


def set_aside(data: Data, choose: Callable[..., Tensor], data_dir: Path, together: Any) -> None:
    """Test on some training images. `together`, an image's copies and subject go where it goes."""
    train = data.train
    family = support.data.copies.families(train, data_dir) if together else torch.arange(len(train))
    firsts, family = family.unique(return_inverse=True)
    held = choose(train.labels[firsts])[family]
    data.train, data.test, data.random_split = train[~held], train[held], True
    small = [name for k, name in enumerate(data.classes) if k not in data.train.labels]
    if small or not data.test:
        cause = f"too few images to split for training and test: {some(small or data.classes)}"
        raise ValueError(f"{cause}. A picture's copies, and a subject's images, count as one")


def randomise(labels: Tensor, probability: float, class_count: int, seed: int) -> Tensor:
    """With this probability, replace a label by one drawn from all classes, its own included."""
    generator = seeded(seed)
    chosen = torch.rand(len(labels), generator=generator) < probability
    return torch.randint(class_count, labels.shape, generator=generator).where(chosen, labels)


def plan(
    source: str,
    data_dir: Path,
    holdout: bool = False,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
    keep_together: bool = True,
    biased_test: bool = False,
) -> Data:
    """A located set with its shortcut planted, and any files not yet decoded.

    Held-out images get the test-time shift. With label noise, the test set is biased (Table III).
    """
    own = partial(own_images, Path(source), columns=columns, images_dir=images_dir)
    recipe = SETS.get(source) or Recipe(partial(own, together=keep_together))
    for name, chance in (("counter-examples", counter_examples), ("label-noise", label_noise)):
        if not 0 <= chance <= 1:
            raise ValueError(f"--{name} is a probability from 0 to 1, not {chance}")
    if counter_examples and not recipe.shortcut:
        raise ValueError(f"{source} has no planted shortcut, so it cannot have counter-examples")
    data = recipe.source(Path(os.path.abspath(data_dir)))
    if data.train.names is None:
        data.train = replace(data.train, names=np.arange(len(data.train)).astype(str))
    class_count = len(data.classes)
    if recipe.shortcut and class_count > 10:
        raise ValueError(f"{source} has 10 classes, but there are {class_count} class folders")
    if holdout:
        together = keep_together and os.path.isabs(source)
        set_aside(data, lambda labels: stratified(labels, len(labels) // 5), data_dir, together)
        data.random_split = not recipe.shortcut

    def plant(split: Split, biased: bool, seed: int) -> Split:
        if recipe.shortcut:
            groups = randomise(split.labels, counter_examples, class_count, seed)
            split = replace(recipe.shortcut(split, groups if biased else None), names=split.names)
        return replace(split, labels=randomise(split.labels, label_noise, class_count, seed + 1))

    val = data.test if recipe.biased_val else data.val
    data.train = plant(data.train, biased=True, seed=10)
    data.val = plant(val, biased=True, seed=20) if val else None
    data.test = plant(data.test, biased=biased_test or label_noise > 0, seed=30)
    return replace(data, groups=data.classes, planted=True) if recipe.shortcut else data


def load(
    source: str | Path,
    data_dir: str | Path = "data",
    image_size: int | None = None,
    *,
    limit: int | None = None,
    grey_bits: int | None = None,
    zoom: bool = False,
    **options: Any,
) -> Data:
    """Load a built-in set, at its own size, or a folder or CSV list, at 64 pixels a side.

    The keywords, these and those of `plan`, are the scripts' flags of the same names.
    """
    data_dir, source = Path(data_dir).expanduser(), source if source in SETS else locate(source)
    if image_size is not None and not 1 <= image_size <= (
        most := support.data.images.MAX_IMAGE_SIZE
    ):
        raise ValueError(f"--image-size must be from 1 to {most}, not {image_size}")
    data = plan(str(source), data_dir, **options)
    if limit is not None and limit < len(data.classes):
        raise ValueError(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    for name, split in data.splits().items():
        setattr(data, name, split.at_most(limit))
    if os.path.isabs(source):
        found = support.data.copies.depth(data.splits().values(), data_dir)
        data.grey_bits = found if grey_bits is None else grey_bits
    key = source, bool(options.get("holdout")), limit, options.get("label_noise") or 0
    return decoded(data, image_size or usual_size(str(source), data), data_dir, key, zoom)


def usual_size(source: str, data: Data) -> int:
    if data.test.files is None:
        return data.test.images.shape[-1]
    return SETS[source].size if source in SETS else Recipe.size
