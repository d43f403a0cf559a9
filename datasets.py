"""Data sets as image tensors: built-in ones with their planted shortcuts, folders and CSV lists.

    data = load("colored-mnist-fg")  # or "path/to/folder", or "list.csv"
    data.train.images  # uint8, N x 3 x H x W

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images.
"""

import atexit
import csv
import difflib
import hashlib
import os
import re
import sys
import tempfile
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torchvision.datasets.utils import check_integrity, download_url, extract_archive
from tqdm import tqdm

__all__ = ["Data", "Split", "load", "read_image"]

MAX_IMAGE_SIZE = 2048  # pixels a side, after resizing
LARGE = 2**28  # bytes: more images than this are never copied or read as a whole


@dataclass
class Split:
    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; indices into Data.groups
    files: np.ndarray | None = None  # the paths, in place of the images, until `decode`
    checksum: bytes | None = None  # of a LARGE split's images, from the cache

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> "Split":
        groups = None if self.groups is None else self.groups[index]
        files = None if self.files is None else self.files[index.numpy()]
        return Split(self.images[index], self.labels[index], groups, files)


@dataclass
class Data:
    classes: list[str]
    train: Split  # empty in a set that is for testing only
    val: Split | None
    test: Split
    source: str  # where the images came from, in words
    groups: list[str] = field(default_factory=list)  # names; a planted shortcut has its class's
    random_split: bool = False  # the test set was cut from the training set, shortcut and all

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. The checksum lets it notice a changed image."""
        checksum = hashlib.sha256()
        for split in filter(None, (self.train, self.val, self.test)):
            checksum.update(split.checksum or split.images.cpu().contiguous().numpy().data)
            checksum.update(split.labels.cpu().contiguous().numpy().data)
        return {
            "source": self.source,
            "classes": self.classes,
            "image_size": self.test.images.shape[-1],
            "train": len(self.train),
            "val": len(self.val) if self.val else 0,
            "test": len(self.test),
            "sha256": checksum.hexdigest(),
        }

    def summary(self) -> str:
        lines = [f"{self.test.images.shape[-1]}-pixel images ({self.source})"]
        for name, split in (("train", self.train), ("val", self.val), ("test", self.test)):
            if split:
                counts = split.labels.bincount(minlength=len(self.classes)).tolist()
                each = ", ".join(f"{c}: {n}" for c, n in zip(self.classes, counts, strict=True))
                lines.append(f"{name}: {len(split)} images ({each})")
        return "\n".join(lines)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def some(names: Iterable[Any]) -> str:
    """The first few, for a message."""
    names = list(names)
    return ", ".join(map(str, names[:8])) + (f" and {len(names) - 8} more" if names[8:] else "")


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def positions(labels: Tensor) -> Tensor:
    """Each image's place in a fixed shuffle of its class, from 0 up to 1."""
    generator, position = seeded(3), torch.empty(len(labels))
    for members in labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()):
        position[members] = torch.randperm(len(members), generator=generator) / len(members)
    return position


def stratified(labels: Tensor, count: int) -> Tensor:
    """A fixed random choice of `count` images that keeps each class's share, as a mask."""
    chosen = torch.zeros(len(labels), dtype=torch.bool)
    chosen[positions(labels).argsort(stable=True)[:count]] = True
    return chosen


# Decoding images


def fit(image: Image.Image, size: int) -> Tensor:
    """Make 8-bit RGB, resize the short side and crop the centre -> uint8, 3 x size x size."""
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip and not scale
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
            raise ValueError("its pixels have no fixed range, so save it with 8 or 16 bits")
        image = Image.fromarray((grey / 257).round().astype(np.uint8))
    if image.has_transparency_data:  # the colours under clear pixels are no part of the picture
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image).transpose(2, 0, 1).copy())


def read_image(path: str | Path, size: int) -> Tensor:
    """One image file, prepared as training prepares it -> uint8, 3 x size x size."""
    try:
        with Image.open(path) as image:  # refuses more than 179 million pixels
            return fit(ImageOps.exif_transpose(image), size)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"cannot read the image {path}: {error}") from error


def resize(split: Split, size: int) -> Split:
    if split.images.shape[-2:] == (size, size):
        return split
    images = split.images.new_empty(len(split), 3, size, size)
    for i, array in enumerate(split.images.permute(0, 2, 3, 1).numpy()):
        images[i] = fit(Image.fromarray(array), size)
    return Split(images, split.labels, split.groups)


def write_cache(files: np.ndarray, size: int, path: Path) -> None:
    """The pixels and then their SHA-256. Each job writes its own copy, renamed when whole."""
    checksum = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with (
            open(Path(scratch, "part"), "wb") as file,
            ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
            tqdm(desc="decoding", total=len(files), delay=2, mininterval=1, leave=False) as bar,
        ):
            for start in range(0, len(files), 256):  # a few at a time, so that memory stays flat
                for image in pool.map(partial(read_image, size=size), files[start : start + 256]):
                    checksum.update(image.numpy().data)
                    file.write(image.numpy().data)
                    bar.update()
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def decode(split: Split, size: int, data_dir: Path, key: Any) -> Split:
    """Files -> images, memory-mapped from a cache. It keeps the newest copy for each `key`."""
    if split.files is None:
        return split
    folder = data_dir / ".cache"
    if data_dir.exists() and not os.access(folder if folder.exists() else data_dir, os.W_OK):
        folder = Path(torch.hub.get_dir(), "noshortcuts")  # shared data is often read-only
    state = hashlib.sha256()
    for file in split.files:
        s = os.stat(file)
        state.update(os.fsencode(f"{file} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n"))
    slot = hashlib.sha256(ascii((key, size)).encode()).hexdigest()[:16]
    path, length = folder / f"{slot}-{state.hexdigest()[:16]}.uint8", len(split) * 3 * size**2
    if not path.exists() or path.stat().st_size != length + 32:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_cache(split.files, size, path)
        except OSError as error:
            raise OSError(
                f"cannot write {length / 1e6:.0f} MB of decoded images to {folder} "
                f"({error.strerror}): make room, or choose another --data-dir"
            ) from error
        for outdated in set(folder.glob(f"{slot}-*")) - {path}:
            with suppress(OSError):
                outdated.unlink()
    try:
        array = np.memmap(path, mode="c")  # a change to the tensor stays out of the file
    except OSError:
        array = np.memmap(path, mode="r")  # larger than memory, so there is no room for changes
    with warnings.catch_warnings(action="ignore"):  # about a read-only array
        images = torch.from_numpy(array[:length]).view(-1, 3, size, size)
    checksum = bytes(array[length:]) if length > LARGE else None
    return Split(images, split.labels, split.groups, checksum=checksum)


# Listing images. A reader gives rows for each split, and `assemble` numbers their classes.

Rows = list[tuple[str, str, str]]  # path, class, and group or ""
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")
SIDECARS = {".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini"}  # skipped without a word


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e) for e in entries if e.is_dir() and not e.name.startswith(HIDDEN))


def innermost(folder: Path) -> Path:
    """Step through folders that only wrap another, as unpacked archives do."""
    while len(inner := subfolders(folder)) == 1 and subfolders(inner[0]):
        folder = inner[0]
    return folder


def image_files(folder: Path) -> list[str]:
    """All the images under a folder, at any depth."""
    extensions = {e for e, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files, skipped = [], []
    with os.scandir(folder) as entries:
        names = sorted((e.name, e.path, e.is_dir()) for e in entries)
    for name, path, is_folder in names:
        extension = name[name.rfind(".") :].lower()
        if name.startswith(HIDDEN):
            continue
        if is_folder:
            files += image_files(Path(path))
        elif extension in extensions:
            files.append(path)
        elif extension not in SIDECARS:
            skipped.append(name)
    if skipped:
        note(f"skipped {len(skipped)} files in {folder} that Pillow cannot read: {some(skipped)}")
    return files


def class_folders(folder: Path, group: str = "", may_be_empty: bool = False) -> Rows:
    """Read folder/<class>/<image>."""
    rows: Rows = []
    for each in subfolders(folder):
        files = image_files(each)
        if not files and not may_be_empty:
            raise ValueError(f"there is no image in {each}: fill this class folder, or remove it")
        if not files:
            note(f"there is no image in {each}")
        name = unicodedata.normalize("NFC", each.name)  # macOS spells accents another way
        rows += [(file, name, group) for file in files]
    if not rows:
        raise ValueError(f"{folder} needs a folder of images for each class, and has none")
    extensions = Image.registered_extensions()
    loose = [p.name for p in folder.glob("[!.]*.*") if p.suffix.lower() in extensions]
    if loose:
        note(f"skipped {len(loose)} images in {folder} that are in no class folder: {some(loose)}")
    return rows


def read_folder(root: Path) -> dict[str, Rows]:
    """Read root/<split>/<class>/, or root/<class>/."""
    root = innermost(root)
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLITS]
    if not (named and named == folders or sum(bool(subfolders(f)) for f in named) > 1):
        for folder in folders:  # "train" may be a class, beside "bus", if it holds images itself
            if re.search(r"(?<![a-z])train", folder.name.lower()) and subfolders(folder)[1:]:
                raise ValueError(
                    f"{folder} looks like a split, not a class: name the splits train, val and "
                    "test, or give --dataset that folder"
                )
        return {"train": class_folders(root)}
    splits = {SPLITS[folder.name.lower()]: folder for folder in named}
    if len(splits) < len(named):
        raise ValueError(f"{root} has two folders for one split: {some(f.name for f in named)}")
    if others := [folder.name for folder in folders if folder not in named]:
        note(f"skipped the folders in {root} that are not train, val or test: {some(others)}")
    for split, folder in splits.items():
        if subfolders(folder) == [folder / folder.name]:  # train/train/, as Kaggle's often are
            splits[split] = folder / folder.name
    return {s: class_folders(folder, may_be_empty=s != "train") for s, folder in splits.items()}


def read_csv(path: Path) -> dict[str, Rows]:
    """Read the columns path,label[,split][,group]. Paths start from the list's own folder."""

    def cells(text: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        return [(line, row) for line, row in rows if any(row)]

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = list(file)
        first = next((line for line in text if line.strip(",; \t\r\n")), "")
        table = cells(text, max(",;\t", key=first.count))
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f'cannot read {path}: save it as "CSV UTF-8" ({error})') from error
    header = [name.lower() for name in table[0][1]] if table else []
    columns = [name for name in header if name in ("path", "label", "split", "group")]
    if not {"path", "label"} <= set(columns) or len(set(columns)) < len(columns) or not table[1:]:
        raise ValueError(
            f"{path} needs a first row that names the columns path,label[,split][,group] once "
            f"each, and then a row for each image; it starts with {first.strip()[:80]!r}"
        )
    if others := [name for name in header if name and name not in columns]:
        note(f"skipped columns of {path} other than path, label, split and group: {some(others)}")

    splits: dict[str, Rows] = {}
    lines: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    for line, values in table[1:]:
        where, row = f"{path}, line {line}", dict(zip(header, values, strict=False))
        if any(values[len(header) :]) or header[-1] == "" and row.get(""):
            raise ValueError(f"{where} has more cells than the header: quote a name with a comma")
        for column in columns:
            if not row.get(column):
                raise ValueError(f"{where} has no {column}")
            if column in ("label", "group"):
                name = row[column] = unicodedata.normalize("NFC", row[column])
                plain = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", " ".join(name.casefold().split()))
                if (other := spellings.setdefault((column, plain), name)) != name:
                    raise ValueError(
                        f"{where}: is the {column} {name!r} the same as {other!r}? "
                        "Spell them alike, or further apart"
                    )
        split = SPLITS.get(row.get("split", "train").lower())
        if not split:
            raise ValueError(f"{where}: the split must be train, val or test, not {row['split']!r}")
        image = os.path.normpath(os.path.join(path.parent, row["path"].replace("\\", "/")))
        if not os.path.isfile(image):
            raise ValueError(
                f"{where}: there is no file {image} (paths start from the list's folder)"
            )
        if lines.setdefault(image, line) != line:
            raise ValueError(f"{where} lists {row['path']} again, after line {lines[image]}")
        splits.setdefault(split, []).append((image, row["label"], row.get("group", "")))
    return splits


def assemble(rows: dict[str, Rows], source: str) -> Data:
    """Number the classes in order of name, and match the other splits' to them by name."""
    classes = sorted({name for _, name, _ in rows.get("train") or rows["test"]})
    groups = sorted({group for split in rows.values() for _, _, group in split if group})
    label_of, group_of = ({name: i for i, name in enumerate(each)} for each in (classes, groups))
    splits = {}
    for split, listed in (rows | {"train": rows.get("train", [])}).items():
        kept = [row for row in listed if row[1] in label_of]
        if len(kept) < len(listed):
            unknown = some(sorted({name for _, name, _ in listed} - set(classes)))
            if not kept:
                raise ValueError(f"{split} ({unknown}) and train ({some(classes)}) share no class")
            dropped = f"{len(listed) - len(kept)} {split} images of classes not in train"
            note(f"dropped {dropped}: {unknown}")
            source += f"; dropped {dropped}"
        splits[split] = Split(
            torch.empty(len(kept), 0),
            torch.tensor([label_of[name] for _, name, _ in kept], dtype=torch.long),
            torch.tensor([group_of[g] for _, _, g in kept], dtype=torch.long) if groups else None,
            np.array([path for path, _, _ in kept], dtype=object),
        )
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    if test:
        return Data(classes, train, val, test, source, groups)
    if val:
        return Data(classes, train, None, val, f"{source}; val serves as the test set", groups)
    if small := [classes[label] for label in (train.labels.bincount() < 2).nonzero()]:
        raise ValueError(
            f"too few images to split for training and test, only one of: {some(small)}"
        )
    held = positions(train.labels) < 0.2
    source += "; the test set is a seeded, stratified split: a fifth of each class"
    return Data(classes, train[~held], None, train[held], source, groups, random_split=True)


def own_images(path: Path, data_dir: Path, test_only: bool = False) -> Data:
    rows, source = (
        (read_folder(path), "class folders") if path.is_dir() else (read_csv(path), "CSV list")
    )
    if test_only:
        return assemble({"test": rows.get("test") or rows.get("val") or rows["train"]}, source)
    classes = {name for _, name, _ in rows.get("train", [])}
    if len(classes) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise ValueError(f"{path} needs two or more classes to train on, and has {found}")
    return assemble(rows, source)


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
    data_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=data_dir) as scratch:
        for url, md5 in ARCHIVES[name].items():
            archive = data_dir / url.rpartition("/")[2]
            if not archive.exists():
                try:
                    download_url(url, scratch, archive.name, md5)
                except Exception as error:  # a connection fails in many ways
                    raise ValueError(
                        f"cannot download {url} ({error}): put a copy at {archive}"
                    ) from error
                os.replace(Path(scratch, archive.name), archive)
            elif not check_integrity(archive, md5):
                raise ValueError(f"{archive} does not have the MD5 of {url}: replace or delete it")
            extract_archive(archive, Path(scratch, name))
        unpacked = Path(scratch, name)
        if [inner.name for inner in subfolders(unpacked)] == [name]:
            unpacked /= name
        if not folder.exists():  # another job may have been quicker
            os.replace(unpacked, folder)
    return folder


def official(dataset: Any, data_dir: Path, **split: Any) -> Any:
    """One split of a torchvision data set, downloaded and verified on first use."""
    try:
        return dataset(data_dir, download=True, **split)
    except Exception as error:
        files = {
            "MNIST": f"the four unzipped *-ubyte files in {data_dir / 'MNIST/raw'}",
            "CelebA": "img_align_celeba/, list_attr_celeba.txt and list_eval_partition.txt "
            f"(or Kaggle's two .csv files) in {data_dir / 'celeba'}",
        }.get(dataset.__name__) or f"{dataset.url} at {data_dir / dataset.filename}"
        reason = " ".join(str(error).split())
        raise ValueError(
            f"cannot get {dataset.__name__} ({reason}): put {files}, or choose another --data-dir"
        ) from error


# Sources: each takes the data folder and returns images with no planted shortcut

DIGITS = list("0123456789")
CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ACTIONS = ["climbing", "diving", "fishing", "pole vaulting", "racing", "throwing"]


def decoded(data: Data, size: int, data_dir: Path, key: Any) -> Data:
    for name in ("train", "val", "test"):
        if split := getattr(data, name):
            setattr(data, name, decode(split, size, data_dir, (key, name)))
    return data


def mnist(data_dir: Path) -> Data:
    sets = [official(torchvision.datasets.MNIST, data_dir, train=t) for t in (True, False)]
    train, test = (Split(s.data[:, None].repeat(1, 3, 1, 1), s.targets) for s in sets)
    return Data(DIGITS, train, None, test, "official files")


def mnist_32(data_dir: Path) -> Data:
    data = mnist(data_dir)
    return replace(data, train=resize(data.train, 32), test=resize(data.test, 32))


def cifar(name: str, data_dir: Path) -> Data:
    if (data_dir / name / "train").is_dir():
        return decoded(own_images(data_dir / name, data_dir), 32, data_dir, name)
    dataset = getattr(torchvision.datasets, name.upper())
    sets = [official(dataset, data_dir, train=t) for t in (True, False)]
    train, test = (
        Split(torch.tensor(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets))
        for s in sets
    )
    return Data(sets[0].classes, train, None, test, "official files")


cifar10, cifar100 = partial(cifar, "cifar10"), partial(cifar, "cifar100")


def stl10(data_dir: Path) -> Data:
    if (data_dir / "stl10" / "train").is_dir():
        return decoded(own_images(data_dir / "stl10", data_dir), 96, data_dir, "stl10")
    sets = [official(torchvision.datasets.STL10, data_dir, split=s) for s in ("train", "test")]
    train, test = (
        Split(torch.tensor(s.data).contiguous(), torch.tensor(s.labels).long()) for s in sets
    )
    return Data(sets[0].classes, train, None, test, "official files")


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
    return decoded(
        replace(data, train=data.train[~held], val=data.train[held]), 128, data_dir, "bar"
    )


def tiny_imagenet(data_dir: Path) -> Data:
    """The test images have no labels, so val stands in for them."""
    root = innermost(fetch(data_dir, "tiny-imagenet-200"))
    flat = root / "val" / "images"
    if flat.is_dir() and image_files(flat):
        lines = (root / "val" / "val_annotations.txt").read_text().splitlines()
        val = [
            (str(flat / name), wnid, "") for name, wnid, *_ in filter(None, map(str.split, lines))
        ]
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
    lines = path.read_text(encoding="utf-8-sig").replace(",", " ").replace("image_id", "")
    return [cells for cells in map(str.split, lines.splitlines()) if cells[1:]]


def skewed_celeba(data_dir: Path) -> Data:
    """Tell men from women, having seen only 1,000 blond women and 1,000 men who are not blond."""
    root = present(data_dir, "celeba") or data_dir / "celeba"
    if not any(root.glob("list_attr_celeba.*")) or not (root / "img_align_celeba").is_dir():
        official(torchvision.datasets.CelebA, data_dir)
    images = root / "img_align_celeba"
    images = present(images, images.name) or images  # Kaggle's is nested
    names, *table = celeba_list(root, "list_attr_celeba")
    partition = dict(cells[:2] for cells in celeba_list(root, "list_eval_partition"))
    male, blond = (names.index(name) + 1 for name in ("Male", "Blond_Hair"))
    rows: dict[str, Rows] = {"train": [], "val": [], "test": []}
    for cells in table:
        if cells[0] not in partition or len(cells) != len(names) + 1:
            raise ValueError(f"the two lists in {root} are damaged or disagree, at {cells[0]}")
        sex = "male" if cells[male] == "1" else "female"
        hair = "blond" if cells[blond] == "1" else "not blond"
        rows[list(rows)[int(partition[cells[0]])]].append((str(images / cells[0]), sex, hair))
    pairs = [("female", "blond"), ("male", "not blond")]
    rows["train"] = [
        r for pair in pairs for r in [r for r in rows["train"] if r[1:] == pair][:1000]
    ]
    return assemble(rows, "official files")


def natural_shift(name: str, data_dir: Path) -> Data:
    return assemble({"test": class_folders(innermost(fetch(data_dir, name)))}, "official files")


def corrupted(name: str, data_dir: Path) -> Data:
    """Read <corruption>/<severity>/<wnid>/, at any depth. Each such cell is a group."""

    def cells(folder: Path) -> list[Path]:
        if folder.name in ("1", "2", "3", "4", "5"):
            return [folder]
        return [cell for inner in subfolders(folder) for cell in cells(inner)]

    root = fetch(data_dir, name)
    rows = [r for c in cells(root) for r in class_folders(c, f"{c.parent.name}/{c.name}", True)]
    if not rows:
        raise ValueError(f"{root} needs folders <corruption>/<severity>/<wnid>/")
    return assemble({"test": rows}, "official files")


def cifar10_c(data_dir: Path) -> Data:
    """Each file stacks five severities of the test set. Each of those is a group."""
    root = fetch(data_dir, "CIFAR-10-C")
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
    rows = [
        (file, shape, Path(file).stem.partition("-")[2].rstrip("0123456789"))
        for file, shape, _ in class_folders(folder)
    ]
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
    inks = (palette(groups) / 255).expand(len(split), 3, 1, 1)
    parts = zip(split.images.split(256), inks.split(256), strict=True)  # as floats, all is 0.7 GB
    images = torch.cat([(part * ink).round_().byte() for part, ink in parts])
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
    "colored-mnist-mean": Recipe(mnist_32, colour_ink, digits=True, biased_val=True),
    "colored-patch-cifar10": Recipe(cifar10, coloured_patch, biased_val=True),
    "located-patch-cifar10": Recipe(cifar10, located_patch, biased_val=True),
    "bar": Recipe(bar),
    "cifar100": Recipe(cifar100),
    "tiny-imagenet": Recipe(tiny_imagenet),
    "part-imagenet": Recipe(part_imagenet, size=224),
    "skewed-celeba": Recipe(skewed_celeba, size=96),
}
TEST_ONLY = {
    "imagenet-r": Recipe(partial(natural_shift, "imagenet-r"), size=224),
    "imagenet-a": Recipe(partial(natural_shift, "imagenet-a"), size=224),
    "imagenet-blurry": Recipe(partial(natural_shift, "blurry_images"), size=224),
    "imagenet-c": Recipe(partial(corrupted, "ImageNet-C"), size=224),
    "tiny-imagenet-c": Recipe(partial(corrupted, "Tiny-ImageNet-C")),
    "cifar10-c": Recipe(cifar10_c),
    "cue-conflict": Recipe(cue_conflict, size=224),
}


def locate(source: str | Path, to_train: bool = False) -> str:
    """A built-in set's name as it is, or else the absolute path of a folder or a list."""
    if to_train and source in TEST_ONLY:
        raise ValueError(f"{source} has test images only: give it to evaluate.py, with --ood")
    if source in DATASETS | TEST_ONLY:
        return str(source)
    path = Path(source).expanduser()
    if source and (path.is_dir() or path.is_file() and path.suffix.lower() in (".csv", ".tsv")):
        return os.path.abspath(path)
    near = difflib.get_close_matches(str(source).lower(), [*DATASETS, *TEST_ONLY], 1)
    hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(DATASETS)}"
    raise ValueError(f"unknown data set {str(source)!r}: no such name, folder or .csv file; {hint}")


def find(source: str | Path) -> Recipe:
    source = locate(source)
    return (DATASETS | TEST_ONLY).get(source) or Recipe(partial(own_images, Path(source)))


def redraw(labels: Tensor, probability: float, class_count: int, seed: int) -> Tensor:
    """With this probability, replace a label by one drawn from all classes, its own included."""
    generator = seeded(seed)
    chosen = torch.rand(len(labels), generator=generator) < probability
    return torch.randint(class_count, labels.shape, generator=generator).where(chosen, labels)


def plan(
    source: str | Path,
    data_dir: Path,
    holdout: bool = False,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
) -> Data:
    """A whole set with its shortcut planted, and any files not yet decoded. See `load`."""
    recipe = find(source)
    for name, chance in (("counter-examples", counter_examples), ("label-noise", label_noise)):
        if not 0 <= chance <= 1:
            raise ValueError(f"--{name} is a probability from 0 to 1, not {chance}")
    if counter_examples and not recipe.shortcut:
        raise ValueError(f"{source} has no planted shortcut, so it cannot have counter-examples")
    data = recipe.source(data_dir)
    class_count = len(data.classes)
    if recipe.shortcut and class_count > 10:
        raise ValueError(f"{source} has 10 classes, but there are {class_count} class folders")
    if holdout:
        held = stratified(data.train.labels, len(data.train) // 5)
        data.train, data.test = data.train[~held], data.train[held]
        kept = data.train.labels.bincount(minlength=class_count).tolist()
        small = [name for name, count in zip(data.classes, kept, strict=True) if not count]
        if small or not data.test:
            raise ValueError(
                f"too few training images for --holdout: {some(small or data.classes)}"
            )
        data.random_split = not recipe.shortcut

    def plant(split: Split, biased: bool, seed: int) -> Split:
        if recipe.shortcut:
            groups = redraw(split.labels, counter_examples, class_count, seed)
            split = recipe.shortcut(split, groups if biased else None)
        return replace(split, labels=redraw(split.labels, label_noise, class_count, seed + 1))

    val = data.test if recipe.biased_val else data.val
    return replace(
        data,
        train=plant(data.train, biased=True, seed=10),
        val=plant(val, biased=True, seed=20) if val else None,
        test=plant(data.test, biased=label_noise > 0, seed=30),
        groups=data.classes if recipe.shortcut else data.groups,
    )


def load(
    source: str | Path,
    data_dir: str | Path = "data",
    image_size: int | None = None,
    *,
    holdout: bool = False,
    limit: int | None = None,
    counter_examples: float = 0.0,
    label_noise: float = 0.0,
) -> Data:
    """Load a built-in set, at its own size, or a folder or CSV list, at 64 pixels a side.

    `holdout` is for tuning: a fifth of the training images are set aside, get the test-time
    shift and take the test set's place. `limit` keeps at most that many images in each split.
    `counter_examples` is the chance that a biased image has the shortcut of a random class.
    `label_noise` is the chance of a random label, in every split. As in the entropic paper's
    Table III, the test set is then biased like the training set.
    """
    data_dir = Path(data_dir).expanduser()
    if image_size is not None and not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise ValueError(f"--image-size must be from 1 to {MAX_IMAGE_SIZE}, not {image_size}")
    data = plan(source, data_dir, holdout, counter_examples, label_noise)
    if limit is not None and limit < len(data.classes):
        raise ValueError(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    for name in ("train", "val", "test"):
        if split := getattr(data, name):
            if limit and limit < len(split):
                split = split[stratified(split.labels, limit)]
            key = locate(source), holdout, limit, label_noise, name
            split = decode(split, image_size or find(source).size, data_dir, key)
            setattr(data, name, resize(split, image_size) if image_size else split)
    return data


# Devices, batches and augmentation


def choose_device(name: str | None) -> str:
    usable = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    mps = torch.mps.is_available() and "LOCAL_RANK" not in os.environ  # it has no torchrun backend
    usable = ["cuda"] * bool(usable) + usable + ["mps"] * mps + ["cpu"]
    if name and name not in usable:
        raise ValueError(f"there is no device {name!r} here, only {', '.join(usable)}")
    name = name or usable[0]
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return name


def has_bf16(device: str) -> bool:
    """Whether this is a GPU that computes in bfloat16 natively: Ampere or later."""
    return device.startswith("cuda") and torch.cuda.get_device_capability(device)[0] >= 8


def fits(images: Tensor, device: torch.device) -> bool:
    """Whether the device has room for these images, a second copy, and the training itself."""
    if device.type == "cuda":
        return images.nbytes <= torch.cuda.mem_get_info(device.index)[0] // 4
    return images.nbytes <= LARGE


def batches(labels: Tensor, batch_size: int, balance: bool = False) -> list[Tensor]:
    """One epoch's shuffled indices. A last batch of one is dropped: BatchNorm needs two.

    Under torchrun, every process draws the same batches and keeps an equal share of each.
    """
    count, processes = len(labels), world_size()
    if batch_size % processes or min(batch_size, count) < 2 * processes > 2:
        raise ValueError(
            f"{processes} processes need equal shares of a batch, of 2 images or more: "
            f"--batch-size is {batch_size}, and there are {count} training images"
        )
    if balance:  # draw with replacement, each class as often as any other
        classes = labels.cpu()
        order = torch.multinomial(1 / classes.bincount()[classes].double(), count, True)
    else:
        order = torch.randperm(count)
    if processes > 1:  # from here on, each draws its own augmentation
        torch.manual_seed(int(torch.randint(2**62, ())) + rank())
    order = shard(order[: count - count % processes]).to(labels.device)
    return [batch for batch in order.split(batch_size // processes) if len(batch) != 1]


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


# Several processes, under torchrun. In a single one, these functions change nothing.


def join(device: torch.device) -> None:
    """Meet the other processes. Only the first one, rank 0, prints and writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and world_size() == 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # a download may be slow
        atexit.register(dist.destroy_process_group)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def shard(batch: Tensor) -> Tensor:
    """This process's share."""
    return batch[rank() :: world_size()]


def gather(share: Tensor) -> Tensor:
    """The whole batch from its equal shares, without a gradient."""
    if world_size() == 1:
        return share
    shares = [share.new_empty(share.shape) for _ in range(world_size())]
    dist.all_gather(shares, share.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def from_rank_0(value: Any) -> Any:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def share_buffers(network: torch.nn.Module) -> None:
    """Give every process the BatchNorm statistics of rank 0, which are the ones saved."""
    if world_size() > 1:
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)


@contextmanager
def rank_0_first() -> Iterator[None]:
    """So that the others find its download and its cache."""
    if rank() > 0:
        dist.barrier()
    yield
    if rank() == 0 and world_size() > 1:
        dist.barrier()
