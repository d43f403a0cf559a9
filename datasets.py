"""What goes into a run and what comes out. No method's mathematics is here.

    data = load("colored-mnist-fg")  # or "path/to/folder", or "list.csv"
    data.train.images  # uint8, N x 3 x H x W

Part 1, images: decoding; folders; lists; downloads; sources; shortcuts; loading; masks.
Part 2, runs: devices and batches; torchrun; backbones; saved files; the Run; common flags.

Every draw that defines a data set (its splits, subsets and test colours) has a seed of its
own, so all runs see the same images. torchvision is imported where it is used, since that takes as
long as torch itself.
"""

import argparse
import atexit
import copy
import csv
import difflib
import hashlib
import importlib
import inspect
import io
import json
import math
import os
import platform
import re
import runpy
import shutil
import sys
import tempfile
import textwrap
import time
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock, Timeout
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["Data", "Split", "load", "read_image", "redraw_unkept"]

# ======== Part 1. Images ========

MAX_IMAGE_SIZE = 2048  # pixels a side, after resizing
LARGE = 2**28  # bytes: more images than this are never copied or read as a whole


@dataclass
class Split:
    images: Tensor  # uint8, N x 3 x H x W
    labels: Tensor  # int64, N; indices into Data.classes
    groups: Tensor | None = None  # int64, N; indices into Data.groups
    files: np.ndarray | None = None  # the paths, in place of the images, until `decode`
    checksum: bytes | None = None  # of a LARGE split's images, from the cache
    names: np.ndarray | None = None  # each image's path or, in a set without files, its number

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor) -> "Split":
        groups = None if self.groups is None else self.groups[index]
        files = None if self.files is None else self.files[index.numpy()]
        names = None if self.names is None else self.names[index.numpy()]
        return Split(self.images[index], self.labels[index], groups, files, names=names)

    def sha256(self, *others: "Split") -> str:
        """Of the images and labels, and of any other splits' after them."""
        checksum = hashlib.sha256()
        for split in filter(None, (self, *others)):
            checksum.update(split.checksum or split.images.cpu().contiguous().numpy().data)
            checksum.update(split.labels.cpu().contiguous().numpy().data)
        return checksum.hexdigest()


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

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. The checksums let it notice a changed image."""
        return {
            "source": self.source,
            "classes": self.classes,
            "image_size": self.test.images.shape[-1],
            "train": len(self.train),
            "val": len(self.val) if self.val else 0,
            "test": len(self.test),
            "sha256": self.train.sha256(*filter(None, (self.val, self.test))),
            "test_sha256": self.test.sha256(),
            "identical": identical(self.test, self.train),
        }

    def summary(self) -> str:
        lines = [f"{self.test.images.shape[-1]}-pixel images ({self.source})"]
        for name, split in (("train", self.train), ("val", self.val), ("test", self.test)):
            if split:
                counts = split.labels.bincount(minlength=len(self.classes)).tolist()
                each = [f"{c}: {n}" for c, n in zip(self.classes, counts, strict=True)]
                lines.append(f"{name}: {len(split)} images ({some(each, 12)})")
        return "\n".join(lines)


def identical(split: Split, other: Split) -> int:
    """How many images of `split` are in `other` too: by pixels or, before decoding, by bytes."""
    undecoded = split.files is not None, other.files is not None
    if not split or not other or any(undecoded) != all(undecoded):
        return 0

    def glances(each: Split) -> list[Any]:  # a cheap first test, so that few are read whole
        if each.files is not None:
            return [os.path.getsize(file) for file in each.files]
        middle_rows = each.images[:, 1, each.images.shape[2] // 2].cpu().numpy()
        return [row.tobytes() for row in middle_rows]

    def digest(each: Split, i: int) -> bytes:
        if each.files is not None:
            return hashlib.sha256(Path(each.files[i]).read_bytes()).digest()
        return hashlib.sha256(each.images[i].cpu().numpy().tobytes()).digest()

    ours, theirs = glances(split), glances(other)
    shared = set(ours) & set(theirs)
    known = {digest(other, i) for i, glance in enumerate(theirs) if glance in shared}
    return sum(digest(split, i) in known for i, glance in enumerate(ours) if glance in shared)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def some(names: Iterable[Any], count: int = 8) -> str:
    """The first few, for a message."""
    names = list(names)
    more = f" and {len(names) - count} more" if names[count:] else ""
    return ", ".join(map(str, names[:count])) + more


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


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

UPRIGHT = {  # an EXIF orientation -> what undoes it
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def eight_bits(image: Image.Image, bits: int | None) -> Image.Image:
    """Scale deep grey, which Pillow would clip, from the fewest `bits` that hold its values."""
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
        raise ValueError("its pixels have no fixed range, so save it with 8 or 16 bits")
    if bits is None and (grey % 257).any():  # multiples of 257 are 8 bits widened to 16
        bits = next(count for count in (8, 10, 12, 14, 16) if grey.max() < 2**count)
    scaled = grey / ((2 ** (bits or 16) - 1) / 255)
    return Image.fromarray(scaled.round().clip(max=255).astype(np.uint8))


def fit(image: Image.Image, size: int, grey_bits: int | None = None) -> Tensor:
    """Make 8-bit RGB, resize the short side and crop the centre -> uint8, 3 x size x size."""
    if image.mode.startswith(("I", "F")):
        image = eight_bits(image, grey_bits)
    if image.has_transparency_data:  # the colours under clear pixels are no part of the picture
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image).transpose(2, 0, 1).copy())


@contextmanager
def upright(path: str | Path) -> Iterator[Image.Image]:
    """An image file, turned by its EXIF orientation. No other tag is touched."""
    try:
        with Image.open(path) as image:  # refuses more than 179 million pixels
            image.load()  # which turns a TIFF by itself
            turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            yield image if turn is None else image.transpose(turn)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"cannot read the image {path}: {error}") from error


def read_image(path: str | Path, size: int, grey_bits: int | None = None) -> Tensor:
    """One image file, prepared as training prepares it -> uint8, 3 x size x size."""
    with upright(path) as image:
        return fit(image, size, grey_bits)


@contextmanager
def scratch(folder: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. It is locked while in use, so that a killed job's can be told."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as name, FileLock(f"{name}/.lock"):
        yield Path(name)


def clear_scratch(folder: Path, prefix: str) -> None:
    """Delete what killed jobs left."""
    for each in {file.parent for file in folder.glob(f"{prefix}*/[!.]*")}:
        with suppress(OSError), FileLock(each / ".lock", timeout=0):
            shutil.rmtree(each)


def write_cache(read: Callable[[int], Tensor], count: int, path: Path) -> None:
    """The pixels and then their SHA-256. Each job writes its own copy, renamed when whole."""
    checksum = hashlib.sha256()
    with scratch(path.parent, "tmp") as folder:
        with (
            open(folder / "part", "wb") as file,
            ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
            tqdm(desc="decoding", total=count, delay=2, mininterval=1, leave=False) as bar,
        ):
            for start in range(0, count, 64):  # a few at a time, so that memory stays flat
                for image in pool.map(read, range(start, min(start + 64, count))):
                    checksum.update(image.numpy().data)
                    file.write(image.numpy().data)
                    bar.update()
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def cached(
    read: Callable[[int], Tensor], count: int, size: int, data_dir: Path, key: Any, state: str
) -> tuple[Tensor, bytes]:
    """Images `read(i)`, memory-mapped, and their checksum. Each `key` keeps its newest `state`."""
    folder = data_dir / ".cache"
    if data_dir.exists() and not os.access(folder if folder.exists() else data_dir, os.W_OK):
        folder = Path(torch.hub.get_dir(), "noshortcuts")  # shared data is often read-only
    clear_scratch(folder, "tmp")
    slot = hashlib.sha256(ascii((key, size)).encode()).hexdigest()[:16]
    path, length = folder / f"{slot}-{state[:16]}.uint8", count * 3 * size**2
    if not path.exists() or path.stat().st_size != length + 32:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_cache(read, count, path)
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
        return torch.from_numpy(array[:length]).view(-1, 3, size, size), bytes(array[length:])


def file_state(files: Iterable[str]) -> str:
    """Changes whenever one of the files does."""
    state = hashlib.sha256()
    for file in files:
        s = os.stat(file)
        state.update(os.fsencode(f"{file} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n"))
    return state.hexdigest()


def decode(
    split: Split, size: int, data_dir: Path, key: Any, grey_bits: int | None = None
) -> Split:
    """Files -> images, through the cache."""
    if (files := split.files) is None:
        return split

    def read(i: int) -> Tensor:
        return read_image(files[i], size, grey_bits)

    images, checksum = cached(read, len(files), size, data_dir, (key, grey_bits), file_state(files))
    large = images.nbytes > LARGE
    return replace(split, images=images, files=None, checksum=checksum if large else None)


def resize(split: Split, size: int, data_dir: Path | None = None, key: Any = None) -> Split:
    """Images -> images of another size. Too many for memory go into the cache in `data_dir`."""
    if split.images.shape[-2:] == (size, size):
        return split

    def read(i: int) -> Tensor:
        return fit(Image.fromarray(split.images[i].permute(1, 2, 0).numpy()), size)

    if data_dir and len(split) * 3 * size**2 > 4 * LARGE:
        images, _ = cached(read, len(split), size, data_dir, ("resized", key), split.sha256())
    else:
        images = split.images.new_empty(len(split), 3, size, size)
        for i in range(len(split)):
            images[i] = read(i)
    return replace(split, images=images, checksum=None)


# Folders. A reader gives rows for each split, and `assemble` numbers their classes.

Rows = list[tuple[str, str, str]]  # path, class, and group or ""
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
FILLERS = r"set|data|images?|imgs?|seg|[^a-z]"  # as in seg_train, train_images and test1
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")
SIDECARS = {".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini"}  # skipped without a word
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}  # Pillow only knows them


def image_extensions() -> set[str]:
    kinds = Image.registered_extensions()
    readable = Image.OPEN.keys() - NOT_PICTURES | {"MPO"}  # a camera's MPO opens as a JPEG
    return {extension for extension, kind in kinds.items() if kind in readable}


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e) for e in entries if e.is_dir() and not e.name.startswith(HIDDEN))


def refuse_broken_links(folder: Path) -> None:
    """A split or a class behind one would vanish without a word."""
    for path in folder.glob("[!.]*"):
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a link to {os.readlink(path)}, which is not there")


def innermost(folder: Path) -> Path:
    """Step through folders that only wrap another, as unpacked archives do."""
    while len(inner := subfolders(folder)) == 1 and subfolders(inner[0]):
        refuse_broken_links(folder)
        folder = inner[0]
    return folder


def image_files(folder: Path) -> list[str]:
    """All the images under a folder, at any depth."""
    extensions, files, skipped = image_extensions(), [], []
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


def nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def class_folders(folder: Path, group: str = "", may_be_empty: bool = False) -> Rows:
    """Read folder/<class>/<image>."""
    refuse_broken_links(folder)
    rows: Rows = []
    for each in subfolders(folder):
        files, name = image_files(each), nfc(each.name)
        if not files and not may_be_empty:
            raise ValueError(f"there is no image in {each}: fill this class folder, or remove it")
        if not files:
            note(f"there is no image in {each}")
        rows += [(file, name, group) for file in files]
    if not rows:
        raise ValueError(
            f"{folder} needs a folder of images for each class, and has none; "
            "if a .csv list has the labels, give --dataset that list"
        )
    extensions = image_extensions()
    loose = [p.name for p in folder.glob("[!.]*.*") if p.suffix.lower() in extensions]
    if loose:
        note(f"skipped {len(loose)} images in {folder} that are in no class folder: {some(loose)}")
    return rows


def split_of(folder: Path) -> str | None:
    """The split that a folder's name gives. "bullet train" is a class, unless it has classes."""
    if split := SPLITS.get(re.sub(FILLERS, "", folder.name.lower())):
        return split
    words = [word for word in re.findall("[a-z]+", folder.name.lower()) if word in SPLITS]
    return SPLITS[words[0]] if words and subfolders(innermost(folder))[1:] else None


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split, or nothing if the folders in `root` are classes."""
    refuse_broken_links(root)
    folders = subfolders(root)
    exact = [folder for folder in folders if folder.name.lower() in SPLITS]
    named = exact if exact[1:] else [folder for folder in folders if split_of(folder)]
    splits = {str(split_of(folder)): folder for folder in named}
    if named != folders and len(splits) < 2:
        # "train" may be a class, beside "bus", if it holds images itself.
        if "train" in splits and subfolders(innermost(splits["train"]))[1:]:
            raise ValueError(
                f"{splits['train']} looks like a split, not a class: name the splits train, val "
                "and test, or give --dataset that folder"
            )
        return {}
    if len(splits) < len(named):
        raise ValueError(f"{root} has two folders for one split: {some(f.name for f in named)}")
    if others := [folder.name for folder in folders if folder not in named]:
        note(f"skipped the folders in {root} that are not train, val or test: {some(others)}")
    for split, folder in splits.items():  # train/train/, as Kaggle's often are
        if len(inner := subfolders(folder)) == 1 and split_of(inner[0]) == split:
            splits[split] = inner[0]
    return splits


def read_folder(root: Path) -> dict[str, Rows]:
    """Read root/<split>/<class>/, root/<class>/<split>/ or root/<class>/."""
    root = innermost(root)
    rows: dict[str, Rows] = {}
    if splits := split_folders(root):
        classes = {nfc(f.name) for f in subfolders(splits["train"])} if "train" in splits else None
        for split, folder in splits.items():
            inner = {nfc(each.name) for each in subfolders(folder)}
            no_classes = classes and len(inner) < 2 and not inner & classes  # test/, test/unknown/
            if no_classes and image_files(folder):
                note(f"skipped {folder}: its images are not in class folders")
            else:
                rows[split] = class_folders(folder, may_be_empty=split != "train")
        return rows
    inside = {folder: split_folders(folder) for folder in subfolders(root) if subfolders(folder)}
    if not any(len(splits) > 1 for splits in inside.values()):
        return {"train": class_folders(root)}
    for folder in subfolders(root):
        if "train" not in inside.get(folder, {}):
            raise ValueError(f"{folder} needs a train folder, as the other classes have")
        for split, each in inside[folder].items():
            rows.setdefault(split, []).extend((f, nfc(folder.name), "") for f in image_files(each))
    return rows


def doubts(rows: Rows) -> list[str]:
    """Classes that all have the same subfolders may be domains, with the true classes inside."""
    parents = defaultdict(set)
    for file, name, _ in rows:
        parents[name].add(file.rpartition(os.sep)[0])
    inner = [{os.path.basename(parent) for parent in each} for each in parents.values()]
    if len(inner) < 2 or len(shared := set.intersection(*inner)) < 2:
        return []
    return [
        f"the classes are taken to be {some(parents)}, but each has the subfolders "
        f"{some(sorted(shared))}: if those are the classes, give one outer folder, or a list"
    ]


# Lists

COLUMNS = {  # what a column may be called, best first
    "path": "path file_name filename file_path filepath img_filename image_path img_path file "
    "image img image_name id",
    "label": "label class category target y",
    "split": "split",
    "group": "group place",
}
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}  # how programs write an empty cell
Table = list[tuple[int, list[str]]]  # each row's first line in the file, and its cells


def read_table(path: Path) -> tuple[Table, str]:
    """The rows that are not empty, and the delimiter."""
    table, line = [], 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = list(file)
        first = next((each for each in text if each.strip(",; \t\r\n")), "")
        delimiter = max(",;\t", key=first.count)
        if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', first):  # Excel's hint
            delimiter, text[text.index(first)] = declared[1], ""
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                table.append((line, cells))
            line = reader.line_num + 1
    except UnicodeError as error:
        raise ValueError(f'cannot read {path}: save it as "CSV UTF-8" ({error})') from error
    except csv.Error as error:
        raise ValueError(f'{path}, line {line}: is a " left open? ({error})') from error
    return table, delimiter


class ImageFinder:
    """A list's cell -> the files that it may mean, by path or else by bare name at any depth."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, defaultdict[str, list[str]](list)

    def search(self) -> None:
        extensions = image_extensions()
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN))
            inner = os.path.relpath(parent, self.folder)
            for name in names:
                stem, extension = os.path.splitext(name)
                if extension.lower() in extensions:
                    for key in {name, stem, os.path.normpath(os.path.join(inner, stem))}:
                        self.index[key].append(os.path.join(parent, name))

    def __call__(self, cell: str) -> list[str]:
        cell = os.path.normpath(cell.replace("\\", "/"))
        file = os.path.normpath(os.path.join(self.folder, cell))
        return [file] if os.path.isfile(file) else self.index.get(cell, [])


def choose_columns(header: list[str], given: Sequence[str], path: Path) -> dict[str, int]:
    """The place of the path and of whichever other columns there are."""
    places = {}
    exact = {"path", "label"} <= set(header)  # then any other name is the user's own business
    wanted = {role: [role] if exact else names.split() for role, names in COLUMNS.items()}
    if "x" in header:  # then y is a coordinate, or a class
        wanted["label"] = [name for name in wanted["label"] if name != "y"]
    for choice in given:
        role, _, name = choice.lower().partition("=")
        if role not in COLUMNS or name not in header:
            raise ValueError(
                f"--columns {choice}: write path=, label=, split= or group=, and then one of the "
                f"columns of {path}: {some(header, 40)}"
            )
        wanted[role] = [name]
    for role, names in wanted.items():
        for name in [name for name in names if name in header][:1]:
            if header.count(name) > 1:
                raise ValueError(f"{path} must name its columns once each, and has two {name}")
            places[role] = header.index(name)
    return places


def label_one_hot(header: list[str], table: Table, taken: Iterable[int], path: Path) -> list[int]:
    """The columns of 0 and 1, one a class, if any. Each row gains its class as a last cell."""
    flags = [
        i
        for i in set(range(len(header))) - set(taken)
        if header[i] and all(re.fullmatch(r"[01]([.,]0*)?", cells[i]) for _, cells in table)
    ]
    if len(flags) < 2:
        return []
    for line, cells in table:
        if len(marked := [header[i] for i in flags if cells[i][0] == "1"]) != 1:
            raise ValueError(
                f"{path}, line {line} has a 1 for {len(marked)} of {some(header[i] for i in flags)}"
                ": an image needs one class; to use one column, add --columns label=NAME"
            )
        cells.append(marked[0])
    return flags


def read_csv(path: Path, columns: Sequence[str], images_dir: Path) -> dict[str, Rows]:
    """Read a row for each image: its path, its label, and perhaps its split and its group."""
    table, delimiter = read_table(path)
    if len(table) < 2:
        raise ValueError(f"{path} needs a row for each image, with its path and its label")
    find, (_, names) = ImageFinder(images_dir), table[0]
    if not any(map(find, table[1][1])):
        find.search()
    if files := [i for i, cell in enumerate(names) if find(cell) and cell != "path"]:
        has_split = len(names) == 3 and names[2].lower() in SPLITS  # there is no header
        roles = ["label", "path"] if files == [1] else ["path", "label"]
        known = not columns and (len(names) == 2 or has_split)
        names = [*roles, "split"][: len(names)] if known else [*map(str, range(1, len(names) + 1))]
    else:
        table = table[1:]
    header = [name.lower() for name in names]
    places = choose_columns(header, columns, path)
    unknown = ValueError(
        f"the first row of {path} names the columns {some(filter(None, names), 40)}: choose two "
        "with --columns path=NAME label=NAME and, if the images are elsewhere, add --images-dir"
    )
    if "path" not in places:
        raise unknown

    for line, cells in table:
        if any(cells[len(header) :]) or header[-1] == "" and any(cells[len(header) - 1 :]):
            raise ValueError(
                f"{path}, line {line} has more cells than the header: quote a name with a comma"
            )
        swallowed = [part for cell in cells for part in cell.splitlines()[1:]]
        if any(find(part.strip(' "')) for text in swallowed for part in text.split(delimiter)):
            raise ValueError(f'{path}, line {line} leaves a " open, which hides the next rows')
        cells[:] = (cells + [""] * len(header))[: len(header)]
    one_hot: list[int] = []
    if "label" not in places:
        if not (one_hot := label_one_hot(names, table, places.values(), path)):
            raise unknown
        places["label"] = len(header)
    used = {*places.values(), *one_hot}
    if others := [name for i, name in enumerate(header) if name and i not in used]:
        note(f"skipped columns of {path} other than path, label, split and group: {some(others)}")
    return list_rows(
        [(n, {k: cells[i] for k, i in places.items()}) for n, cells in table], find, path
    )


def list_rows(
    table: list[tuple[int, dict[str, str]]], find: ImageFinder, path: Path
) -> dict[str, Rows]:
    """Check each row, and sort it into its split."""
    names = SPLITS
    if {row.get("split") for _, row in table} == {"0", "1", "2"}:  # as in Waterbirds and CelebA
        names = {"0": "train", "1": "val", "2": "test"}
        note(f"the splits 0, 1 and 2 of {path} are taken for train, val and test")
    splits: dict[str, Rows] = {}
    lines: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    for line, row in table:
        where = f"{path}, line {line}"
        for column, cell in row.items():
            if not cell or column == "label" and cell.lower() in MISSING:
                raise ValueError(f"{where} has no {column}" + (f", only {cell!r}" if cell else ""))
            if column in ("label", "group"):
                name = row[column] = nfc(cell)
                plain = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", " ".join(name.casefold().split()))
                if (other := spellings.setdefault((column, plain), name)) != name:
                    raise ValueError(
                        f"{where}: is the {column} {name!r} the same as {other!r}? "
                        "Spell them alike, or further apart"
                    )
        if not (split := names.get(row.get("split", "train").lower())):
            raise ValueError(f"{where}: the split must be train, val or test, not {row['split']!r}")
        if len(files := find(row["path"])) != 1:
            absent = f"there is no file {find.folder / row['path']}"
            problem = f"{row['path']} could be {some(files)}" if files else absent
            raise ValueError(f"{where}: {problem} (--images-dir says where the paths start)")
        if lines.setdefault(files[0], line) != line:
            raise ValueError(f"{where} lists {row['path']} again, after line {lines[files[0]]}")
        splits.setdefault(split, []).append((files[0], row["label"], row.get("group", "")))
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
        files = np.array([path for path, _, _ in kept], dtype=object)
        splits[split] = Split(
            torch.empty(len(kept), 0),
            torch.tensor([label_of[name] for _, name, _ in kept], dtype=torch.long),
            torch.tensor([group_of[g] for _, _, g in kept], dtype=torch.long) if groups else None,
            files,
            names=files,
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


def own_images(
    path: Path,
    data_dir: Path,
    test_only: bool = False,
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
) -> Data:
    if path.is_dir():
        rows, source = read_folder(path), "class folders"
    else:
        folder = Path(os.path.abspath(Path(images_dir or path.parent).expanduser()))
        rows, source = read_csv(path, columns or [], folder), "CSV list"
    if test_only:
        rows = {"test": rows.get("test") or rows.get("val") or rows["train"]}
    elif len(classes := {name for _, name, _ in rows.get("train", [])}) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise ValueError(f"{path} needs two or more classes to train on, and has {found}")
    unsure = doubts(rows.get("train") or rows["test"]) if path.is_dir() else []
    return replace(assemble(rows, source), warnings=unsure)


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

    data_dir.mkdir(parents=True, exist_ok=True)
    clear_scratch(data_dir, ".download-")
    with scratch(data_dir, ".download-") as work:
        for url, md5 in ARCHIVES[name].items():
            archive = data_dir / url.rpartition("/")[2]
            if not archive.exists():
                try:
                    download_url(url, work, archive.name, md5)
                except Exception as error:  # a connection fails in many ways
                    raise ValueError(
                        f"cannot download {url} ({error}): put a copy at {archive}"
                    ) from error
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
    try:
        return dataset(data_dir, download=True, **split)
    except Exception as error:
        files = {
            "MNIST": f"the four unzipped *-ubyte files in {data_dir / 'MNIST/raw'}",
            "CelebA": "img_align_celeba/, list_attr_celeba.txt and list_eval_partition.txt "
            f"(or Kaggle's two .csv files) in {data_dir / 'celeba'}, or pip install gdown",
        }.get(name) or f"{dataset.url} at {data_dir / dataset.filename}"
        raise ValueError(
            f"cannot get {name} ({one_line(error)}): put {files}, or choose another --data-dir"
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
    sets = [official("MNIST", data_dir, train=t) for t in (True, False)]
    train, test = (Split(s.data[:, None].repeat(1, 3, 1, 1), s.targets) for s in sets)
    return Data(DIGITS, train, None, test, "official files")


def mnist_32(data_dir: Path) -> Data:
    data = mnist(data_dir)
    return replace(data, train=resize(data.train, 32), test=resize(data.test, 32))


def cifar(name: str, data_dir: Path) -> Data:
    if (data_dir / name / "train").is_dir():
        return decoded(own_images(data_dir / name, data_dir), 32, data_dir, name)
    sets = [official(name.upper(), data_dir, train=t) for t in (True, False)]
    train, test = (
        Split(torch.tensor(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets))
        for s in sets
    )
    return Data(sets[0].classes, train, None, test, "official files")


cifar10, cifar100 = partial(cifar, "cifar10"), partial(cifar, "cifar100")


def stl10(data_dir: Path) -> Data:
    if (data_dir / "stl10" / "train").is_dir():
        return decoded(own_images(data_dir / "stl10", data_dir), 96, data_dir, "stl10")
    sets = [official("STL10", data_dir, split=s) for s in ("train", "test")]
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


def randomise(labels: Tensor, probability: float, class_count: int, seed: int) -> Tensor:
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
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
) -> Data:
    """A whole set with its shortcut planted, and any files not yet decoded. See `load`."""
    recipe = find(source)
    for name, chance in (("counter-examples", counter_examples), ("label-noise", label_noise)):
        if not 0 <= chance <= 1:
            raise ValueError(f"--{name} is a probability from 0 to 1, not {chance}")
    if counter_examples and not recipe.shortcut:
        raise ValueError(f"{source} has no planted shortcut, so it cannot have counter-examples")
    if os.path.isabs(path := locate(source)):
        data = own_images(Path(path), data_dir, columns=columns, images_dir=images_dir)
    else:
        data = recipe.source(Path(os.path.abspath(data_dir)))
    if data.train.names is None:
        data.train = replace(data.train, names=np.arange(len(data.train)).astype(str))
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
            groups = randomise(split.labels, counter_examples, class_count, seed)
            split = replace(recipe.shortcut(split, groups if biased else None), names=split.names)
        return replace(split, labels=randomise(split.labels, label_noise, class_count, seed + 1))

    val = data.test if recipe.biased_val else data.val
    return replace(
        data,
        train=plant(data.train, biased=True, seed=10),
        val=plant(val, biased=True, seed=20) if val else None,
        test=plant(data.test, biased=label_noise > 0, seed=30),
        groups=data.classes if recipe.shortcut else data.groups,
        planted=bool(recipe.shortcut),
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
    columns: Sequence[str] | None = None,
    images_dir: str | Path | None = None,
    grey_bits: int | None = None,
    only_test: bool = False,
) -> Data:
    """Load a built-in set, at its own size, or a folder or CSV list, at 64 pixels a side.

    `holdout` is for tuning: a fifth of the training images are set aside, get the test-time
    shift and take the test set's place. `limit` keeps at most that many images in each split.
    `counter_examples` is the chance that a biased image has the shortcut of a random class.
    `label_noise` is the chance of a random label, in every split. As in the entropic paper's
    Table III, the test set is then biased like the training set.
    `columns`, such as ["path=image_id", "label=dx"], and `images_dir` say how to read a list.
    `grey_bits` fixes the range of deep grey images. `only_test` decodes no other split.
    """
    data_dir = Path(data_dir).expanduser()
    if image_size is not None and not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise ValueError(f"--image-size must be from 1 to {MAX_IMAGE_SIZE}, not {image_size}")
    data = plan(source, data_dir, holdout, counter_examples, label_noise, columns, images_dir)
    if limit is not None and limit < len(data.classes):
        raise ValueError(f"a limit of {limit} images cannot cover {len(data.classes)} classes")
    for name in ("test",) if only_test else ("train", "val", "test"):
        if split := getattr(data, name):
            if limit and limit < len(split):
                split = split[stratified(split.labels, limit)]
            key = locate(source), holdout, limit, label_noise, name
            split = decode(split, image_size or find(source).size, data_dir, key, grey_bits)
            setattr(data, name, resize(split, image_size, data_dir, key) if image_size else split)
    return data


# Masks: white is kept, and the rest is redrawn at each training step

MASKS_NOTE = "masks.json"  # marks a folder from diagnose.py, whose masks are cropped already


def save_masks(folder: Path, split: Split, masks: Tensor) -> None:
    """Write N x 1 x H x W masks in [0, 1], or one for all, in place of any that are there."""
    assert split.names is not None
    root = os.path.dirname(os.path.commonprefix(list(split.names))) or "."
    names = ["all"] if len(masks) == 1 else [os.path.relpath(name, root) for name in split.names]
    if folder.exists() and not (folder / MASKS_NOTE).exists():
        raise ValueError(f"{folder} holds something else: move it, or choose another --out")
    folder.parent.mkdir(parents=True, exist_ok=True)
    clear_scratch(folder.parent, ".masks-")
    with scratch(folder.parent, ".masks-") as work:
        for name, mask in zip(names, masks, strict=True):
            (file := work / "new" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * mask[0].float()).round().byte().cpu().numpy()).save(file)
        about = {"format_version": FORMAT_VERSION, "one_for_all": len(masks) == 1}
        (work / "new" / MASKS_NOTE).write_text(json.dumps(about))
        if folder.exists():
            os.replace(folder, work / "old")
        os.replace(work / "new", folder)


def mask_files(folder: Path, names: Sequence[str]) -> list[str]:
    """Each image's mask: the file whose path in `folder` is the longest end of the image's path."""
    known = {}
    for file in image_files(folder):
        known[nfc(os.path.splitext(os.path.relpath(file, folder))[0])] = file
    owners: dict[str, str] = {}
    for name in names:
        parts = nfc(name).split(os.sep)
        ends = [os.sep.join(parts[i:]) for i in range(len(parts))]
        keys = [key for end in ends for key in (end, os.path.splitext(end)[0]) if key in known]
        if not keys:
            example = folder / f"{os.path.splitext(os.sep.join(parts[-2:]))[0]}.png"
            raise ValueError(f"{folder} has no mask for the image {name}, such as {example}")
        if (owner := owners.setdefault(known[keys[0]], name)) != name:
            raise ValueError(f"{known[keys[0]]} could be the mask of {owner} or of {name}")
    return list(owners)


def proportions(name: str) -> float:
    """Width over height, when upright. An image without a file is square."""
    if not os.path.isabs(name):
        return 1.0
    with upright(name) as image:
        return image.width / image.height


def load_masks(path: Path, split: Split, data_dir: Path) -> Tensor:
    """What to keep of each image -> uint8, N x 1 x H x W, or 1 x 1 x H x W if one serves all."""
    if not path.exists():
        raise ValueError(f"--masks {path}: there is no such folder or picture")
    names = [*map(str, range(len(split)) if split.names is None else split.names)]
    if ours := (path / MASKS_NOTE).is_file():
        about = json.loads((path / MASKS_NOTE).read_text())
        if about["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer noshortcuts: upgrade to open it")
        path = path / "all.png" if about["one_for_all"] else path
    files = mask_files(path, names) if path.is_dir() else [str(path)]
    size = split.images.shape[-1]

    def read(i: int) -> Tensor:
        if not ours:  # a mask is resized and cropped as its image is, so their shapes must agree
            shape = proportions(os.path.abspath(files[i]))
            for name in names if len(files) == 1 else [names[i]]:
                if not math.isclose(shape, proportions(name), rel_tol=0.02):
                    raise ValueError(f"the mask {files[i]} does not have the shape of {name}")
        return read_image(files[i], size)

    state = file_state([*files, *filter(os.path.isabs, names)])
    key = "masks", os.path.abspath(path), len(names)
    masks = cached(read, len(files), size, data_dir, key, state)[0][:, 1:2]
    if not any(kept(chunk).any() for chunk in masks.split(256)):
        raise ValueError(f"--masks {path} keeps nothing: what is to be kept must be white, at 255")
    if all(kept(chunk).all() for chunk in masks.split(256)):
        raise ValueError(f"--masks {path} keeps everything: the rest must be black, and not clear")
    return masks


def kept(masks: Tensor) -> Tensor:
    """A pixel that is a quarter shortcut still shows it, so only the nearly white are kept."""
    return masks > (191 if masks.dtype == torch.uint8 else 0.75)


def redraw_unkept(images: Tensor, masks: Tensor) -> Tensor:
    """Where a mask is not white, take the pixels of the neighbour in this shuffled batch.

    The neighbour's own object must not come along, so it is first covered with its own
    surroundings, mirrored or shifted. Masks are N x 1 x H x W, or 1 x 1 x H x W for all.
    """
    keep, ground = kept(masks), images
    if len(masks) > 1:
        height, width = images.shape[-2:]
        rim, cover = width // 20, keep.float()  # a tight mask misses the object's rim
        for window in ((1, 2 * rim + 1), (2 * rim + 1, 1)):
            cover = F.max_pool2d(cover, window, 1, [side // 2 for side in window])
        ground = torch.cat([images, cover.to(images.dtype)], 1)  # the last channel: still object
        for move in (
            partial(torch.flip, dims=[3]),
            partial(torch.roll, shifts=width // 2, dims=3),
            partial(torch.roll, shifts=height // 2, dims=2),
            partial(torch.roll, shifts=width // 4, dims=3),
        ):
            ground = torch.where(ground[:, -1:] > 0, move(ground), ground)
        ground = ground[:, :-1]
    return torch.where(keep, images, ground.roll(1, 0))


# ======== Part 2. Runs ========

# Devices and batches


def choose_device(name: str | None) -> str:
    usable = ["cpu"]
    if torch.mps.is_available() and "LOCAL_RANK" not in os.environ:  # it has no torchrun backend
        usable = ["mps", *usable]
    if count := torch.cuda.device_count():
        usable = ["cuda", *(f"cuda:{index}" for index in range(count)), *usable]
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


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device. From pinned memory, the host need not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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


Update = Callable[[Tensor], dict[str, Tensor]]  # trains on a batch of indices, and gives its losses


def graphed(update: Update, optimiser: torch.optim.Optimizer, device: torch.device) -> Update:
    """A GPU runs a small network faster than Python can launch its kernels. So three steps warm
    up, the fourth is recorded, and every batch of that size replays the recording.
    """
    for group in optimiser.param_groups:  # a recording reads its rate from a tensor
        group |= {"initial_lr": group["lr"], "lr": torch.tensor(group["lr"], device=device)}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    warm, recorded, losses = 0, torch.empty(0), {}

    def detached(batch: Tensor) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in update(batch).items()}

    def replay(batch: Tensor) -> dict[str, Tensor]:
        nonlocal warm, recorded, losses
        if not warm:
            recorded = batch.clone()
        if len(batch) != len(recorded):
            return detached(batch)
        recorded.copy_(batch)
        warm += 1
        if warm <= 3:
            torch.cuda.synchronize(device)
            with torch.cuda.stream(stream):
                losses = detached(recorded)
            torch.cuda.synchronize(device)
            return losses
        if warm == 4:
            for group in optimiser.param_groups:
                group["capturable"] = True
            with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream):
                losses = detached(recorded)
            for group in optimiser.param_groups:  # or Adam warns at an epoch's short last batch
                group["capturable"] = False
        graph.replay()
        return losses

    return replay


# Several processes, under torchrun. In a single one, these functions change nothing.


def join(device: torch.device) -> None:
    """Meet the other processes. Only the first one, rank 0, prints and writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and world_size() == 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # a download may be slow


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


def average(value: Tensor) -> Tensor:
    """The mean over the processes, without a gradient."""
    return gather(value[None]).mean(0)


def neighbours(share: Tensor) -> Tensor:
    """For each image, the one before it in the whole batch, which comes shuffled."""
    return shard(gather(share).roll(1, 0))


def from_rank_0(value: Any) -> Any:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def share_buffers(network: nn.Module) -> None:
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


# Backbones: networks that are not a script's own

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # the mean and std that --weights expect
CUSTOM = "custom"  # in a run's settings: something that the caller passed to `train`
Arch = str | nn.Module  # "timm/NAME", "FILE.py:FUNCTION" or a module; or a script's own name


class Normalise(nn.Module):
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def is_timm(arch: Arch | None) -> bool:
    return isinstance(arch, str) and re.fullmatch(r"timm/[\w.-]+", arch) is not None


def is_own(arch: str) -> bool:
    return ":" in arch or arch == CUSTOM


@cache
def timm_config(arch: str) -> Any:
    """A timm model's entry in timm's own tables, so nothing is downloaded."""
    try:
        import timm
    except ImportError as error:
        raise ValueError(f"{arch} needs timm: pip install timm") from error
    name, known = arch.removeprefix("timm/"), timm.list_pretrained()
    if not is_timm(arch) or not any(name in (each, each.partition(".")[0]) for each in known):
        near = difflib.get_close_matches(name, known, 1)
        hint = f": did you mean timm/{near[0]}?" if near else ""
        raise ValueError(f"timm has no pretrained model {name}{hint}")
    return timm.get_pretrained_cfg(name)


def timm_model(arch: str, size: int, pretrained: bool = True, **options: Any) -> Any:
    if timm_config(arch).fixed_input_size:  # a transformer, with an embedding for each place
        options["img_size"] = size
    import timm

    try:
        return timm.create_model(arch.removeprefix("timm/"), pretrained=pretrained, **options)
    except Exception as error:  # a download, or a size that does not suit, fails in many ways
        raise ValueError(f"cannot get {arch} for {size} pixels: {one_line(error)}") from error


def find_function(name: str) -> Callable[..., Any]:
    """Import FILE.py:FUNCTION or MODULE:FUNCTION. The name must come from the user, not a file."""
    module, _, function = name.rpartition(":")
    sys.path.append(os.path.dirname(os.path.abspath(module)))
    try:
        is_file = module.endswith(".py")
        scope = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except Exception as error:  # the user's code fails in many ways
        raise ValueError(f"{name} failed with {type(error).__name__}: {error}") from error
    if function not in scope:
        raise ValueError(f"{module} has no {function}")
    return scope[function]


def own_network(arch: Arch, class_count: int) -> nn.Module:
    """A copy of the user's module, or what their function returns for this many classes."""
    if isinstance(arch, nn.Module):
        return copy.deepcopy(arch)
    function = find_function(arch)
    try:  # only a parameter without a default, or one named for classes, gets their number
        wanted = [
            name
            for name, each in inspect.signature(function).parameters.items()
            if "class" in name or each.default is each.empty and "*" not in str(each)
        ]
        network = function(**dict.fromkeys(wanted[:1], class_count))
    except Exception as error:
        raise ValueError(f"{arch} failed with {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise ValueError(f"{arch} must return an nn.Module, not {type(network).__name__}")
    return network


def attend(vit: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's token, N x P x D, and its share of the class token's last attention, N x P."""
    attention, saved = vit.blocks[-1].attn, []
    with attention.qkv.register_forward_hook(lambda module, inputs, output: saved.append(output)):
        tokens = vit.forward_features(images)
    query, key, _ = saved[0].unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    first = vit.num_prefix_tokens
    logits = torch.einsum("nhd,nphd->nhp", query[:, 0], key[:, first:]) * attention.scale
    return tokens[:, first:], logits.softmax(2).mean(1)


class Backbone(nn.Module):
    """A timm model or the user's network, less its last layer: RGB in [0, 1] -> N x features."""

    def __init__(self, arch: Arch, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.arch = arch if isinstance(arch, str) else CUSTOM
        self.normalise, self.network = normalise, network

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous() if is_own(self.arch) else images  # it may call `view`
        features = self.network(self.normalise(images))
        return features.mean((2, 3)) if features.ndim == 4 else features


class Attending(Backbone):
    """The mean of the patches that DINOv2 attends to. Its class token holds more of the scene."""

    def forward(self, images: Tensor) -> Tensor:
        tokens, attention = attend(self.network, self.normalise(images))
        return (attention[:, :, None] * tokens).sum(1)


def backbone(
    arch: Arch, size: int, class_count: int, download: bool, attending: bool = False
) -> tuple[Backbone, nn.Linear]:
    """An encoder and a head for it. A last linear layer with an output for each class is kept."""
    if is_timm(arch):
        network = timm_model(str(arch), size, download, num_classes=0)
        config = timm_config(str(arch))
        kind = Attending if attending else Backbone
        encoder = kind(arch, network, Normalise(config.mean, config.std))
    else:
        encoder = Backbone(arch, own_network(arch, class_count), nn.Identity())

    made_by: list[tuple[str, Tensor]] = []  # a trial pass finds the last layer
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in encoder.float().cpu().eval().named_modules():
            if isinstance(layer, nn.Linear) and not is_timm(arch):
                keep = partial(lambda name, _, x, y: made_by.append((name, y.clone())), name)
                hooks.enter_context(layer.register_forward_hook(keep))
        try:
            output = encoder(torch.rand(2, 3, size, size, generator=seeded(0)))
            _, width = output.shape
        except Exception as error:
            raise ValueError(
                f"--arch {encoder.arch} must map N x 3 x {size} x {size} images to a tensor of "
                f"logits or features: try another --image-size ({one_line(error)})"
            ) from error
    encoder.train()
    if width > 1 and any(each.sum(1).allclose(torch.ones(2)) for each in (output, output.exp())):
        raise ValueError(f"--arch {encoder.arch} must give logits: drop its last (log_)softmax")
    if made_by and made_by[-1][1].equal(output):
        last: Any = encoder.get_submodule(made_by[-1][0])
        encoder.set_submodule(made_by[-1][0], nn.Identity())
        if last.out_features == class_count:
            return encoder, last
        width = last.in_features
    head = nn.Linear(width, class_count)
    if is_timm(arch):  # a random head's first gradients would only damage the features
        nn.init.zeros_(head.weight)
    return encoder, head


def saved_arch(config: dict[str, Any], given: Arch | None) -> Arch:
    """The network to rebuild a run with. A saved file never makes us run code that it names."""
    if not is_own(config["arch"]):
        return config["arch"]
    if given is None:
        raise ValueError(
            f"this run has a network of your own ({config['arch']}): pass it again, as `arch` in "
            "Python or as --arch FILE.py:FUNCTION"
        )
    return given


def load_weights(source: str, resnets: list[nn.Module]) -> None:
    """Start ResNet-18s from "imagenet" or a file with torchvision's names, less its last layer."""
    import torchvision

    try:
        if source == "imagenet":
            weights = torchvision.models.ResNet18_Weights.DEFAULT.get_state_dict(check_hash=True)
        elif source.endswith(".safetensors"):
            from safetensors.torch import load_file

            weights = load_file(source)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # as trainers save flags
                weights = torch.load(source, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model_state_dict", "model_state", "model", "net", "network"):
            weights = weights.get(key, weights)
        # Wrappers put the same prefix, such as "module." or "_orig_mod.", on every name.
        block = "layer1.0.conv1.weight"
        prefix = next((key.removesuffix(block) for key in weights if key.endswith(block)), "")
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        for resnet in resnets:
            resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
    except ImportError as error:
        raise ValueError(f"to read {source}, run: pip install safetensors") from error
    except Exception as error:  # a download, or a damaged or foreign file, fails in many ways
        raise ValueError(
            f"cannot load --weights {source}: give a file with the state dict of torchvision's "
            f"ResNet-18 ({one_line(error)})"
        ) from error


def freeze(encoder: nn.Module, share: float) -> None:
    """Fix this share of an encoder's weight tensors, from the input up, in whole layers."""
    left = share * len([*encoder.parameters()])
    for layer in encoder.modules():
        if left > 0:
            for weight in layer.parameters(recurse=False):
                weight.requires_grad_(False)
                left -= 1
    if share == 1:
        encoder.forward = remembering(encoder)


@lru_cache(maxsize=1)
def features_seen(encoder: tuple[str, bytes]) -> dict[bytes, Tensor]:
    """An image's hash -> its features. Copies of one frozen encoder share these."""
    return {}


def remembering(encoder: nn.Module) -> Callable[[Tensor], Tensor]:
    """A frozen encoder always gives an image the same features, so it need see each only once."""
    encode = encoder.forward

    def digest(*tensors: Tensor) -> bytes:
        return hashlib.sha1(b"".join(each.numpy().tobytes() for each in tensors)).digest()

    @cache  # on first use, by when a checkpoint's weights are in
    def identity() -> tuple[str, bytes]:
        return repr(encoder), digest(*encoder.parameters(), *encoder.buffers())

    @torch.compiler.disable
    def forward(images: Tensor) -> Tensor:
        if images.requires_grad or not images.is_cpu:  # on a GPU, looking up would stall it
            return encode(images)
        memory, keys = features_seen(identity()), [digest(image) for image in images]
        if memory and len(memory) * next(iter(memory.values())).nbytes > 4 * LARGE:
            memory.clear()
        if new := [i for i, key in enumerate(keys) if key not in memory]:
            memory.update(zip([keys[i] for i in new], encode(images[new]).float(), strict=True))
        return torch.stack([memory[key] for key in keys])

    return forward


def start_training(network: nn.Module) -> None:
    """Training mode, but for the frozen parts: their BatchNorm statistics must not move either."""
    network.train()
    for part in network.modules():
        if (weights := [*part.parameters()]) and not any(w.requires_grad for w in weights):
            part.eval()


# Saved files

FORMAT_VERSION = 1  # of each file in a run folder, and of a folder of masks
OWN_KEY = {"checkpoint.pt": "optimiser", "result.json": "test_accuracy", "shortcuts.pt": "removed"}
SPEED = {"bf16": False, "compile": False}
SPEED |= dict.fromkeys(["channels_last", "fused", "on_device", "cuda_graph"], True)
PATHS = {"dataset", "data_dir", "images_dir", "out"}
MAY_CHANGE = {*PATHS, *SPEED, "device", "time_limit", "resume"}  # on --resume
IF_ABSENT = SPEED | {  # what a run did before there was a flag for it
    "balance_classes": False,
    "columns": None,
    "images_dir": None,
    "grey_bits": 16,
    "masks": None,
    "freeze": 0.0,
    "attend": False,
    "optimiser": "sgd",
    "crop_padding": 0,
    "decoder_lr": None,
    "decoder_size": 0,
    "running_statistics": False,
    "gate": 0.0,
    "decoys": 0,
    "leak": 0.0,
}


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that decide what a run learns from its images."""
    return {key: value for key, value in (IF_ABSENT | config).items() if key not in MAY_CHANGE}


def data_options(config: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `load` that give a run's own images."""
    keys = "holdout limit counter_examples label_noise columns images_dir grey_bits"
    return {key: (IF_ABSENT | config)[key] for key in keys.split()}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, whenever the run is killed or the disk fills."""
    content, temporary = io.BytesIO(), path.with_name(f"{path.name}.tmp")
    yield content
    if rank() > 0:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise OSError(
            f"cannot write {path} ({error.strerror}): fix that, and run again; "
            "a training run goes on with --resume"
        ) from error


def save_run(out: Path, checkpoint: dict[str, Any]) -> None:
    """The checkpoint, and then the two files that are cut from it."""
    with replacing(out / "checkpoint.pt") as file:
        torch.save(checkpoint, file)
    with replacing(out / "metrics.jsonl") as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in checkpoint["history"]).encode())
    model = {key: checkpoint[key] for key in ("format_version", "script", "config", "data")}
    weights = {key: tensor.cpu() for key, tensor in checkpoint["networks"].items()}
    with replacing(out / "model.pt") as file:
        torch.save(model | {"networks": weights}, file)


def save_samples(out: Path, rows: dict[str, Tensor]) -> None:
    """Draw samples.png: a labelled row for each batch of images in [0, 1]."""
    import torchvision

    images = torch.cat([*rows.values()]).float().cpu().clamp(0, 1)
    size, columns = images.shape[-1], len(images) // len(rows)
    side = size * math.ceil(128 / size) if size <= 256 else 256  # small pixels stay sharp
    images = F.interpolate(images, side, mode="nearest" if size <= 256 else "area")
    grid = torchvision.utils.make_grid(images, columns, padding=4, pad_value=1)
    grid = F.pad(grid, [170, 0], value=1)
    picture = Image.fromarray((255 * grid).round().byte().permute(1, 2, 0).numpy())
    for i, label in enumerate(rows):
        middle, font = (85, (i + 0.5) * (side + 4)), ImageFont.load_default(18)
        text = "\n".join(textwrap.wrap(label, 16))
        ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm", align="center")
    with replacing(out / "samples.png") as file:
        picture.save(file, "png", compress_level=1)


def read_saved(path: Path, script: str | None = None) -> dict[str, Any]:
    """The content of a .pt file or result.json that a method script wrote. A folder's model.pt."""
    path = path / "model.pt" if path.is_dir() else path
    content, scripts = path.read_bytes(), [script] if script else ["inbiased", "entropic_aug"]
    foreign = "was not written by " + " or ".join(f"{name}.py" for name in scripts)
    try:
        if path.suffix == ".json":
            saved = json.loads(content)
        elif broken := zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch skips the checksums
            raise zipfile.BadZipFile(broken)
        else:
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"{path} is damaged, or {foreign}") from error
    if not isinstance(saved, dict) or saved.get("script") not in scripts:
        raise ValueError(f"{path} {foreign}")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer noshortcuts: upgrade to open it")
    if missing := {"config", "data", OWN_KEY.get(path.name, "networks")} - saved.keys():
        raise ValueError(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    return saved


def restore(networks: nn.Module, weights: dict[str, Tensor]) -> None:
    try:
        networks.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the saved weights are another network's: {one_line(error)}") from error


def environment(device: torch.device) -> dict[str, Any]:
    import torchvision

    return {
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": str(torchvision.__version__),
        },
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
            "processes": world_size(),
        },
    }


# The Run

SCHEDULES: dict[str, Callable[[float], float]] = {  # progress, from 0 to 1 -> the rate's share
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # to 0 over the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}
OnEpoch = Callable[[dict[str, float]], Any]  # is given each line of metrics.jsonl


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """One job a run folder. The system frees the lock when a job dies."""
    made = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        (lock := FileLock(out / ".lock", timeout=0)).acquire()
    except Timeout:
        raise ValueError(f"another job is training in {out}: give each job its own --out") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (out / ".lock").unlink()
        lock.release()
        with suppress(OSError):  # a run that never started leaves nothing
            if made:
                out.rmdir()


def open_run(out: Path, script: str, resume: bool) -> dict[str, Any] | None:
    """The result of a finished run in `out`, or else its checkpoint, or None for a new run."""
    for path in (out / "result.json", out / "checkpoint.pt"):
        if path.exists() and not resume:
            raise ValueError(f"{out} holds a run: add --resume to go on, or choose another --out")
        if path.exists():
            return read_saved(path, script)
    if (out / "model.pt").exists():
        raise ValueError(f"{out} holds a model but no checkpoint: choose another --out")
    return None


def check_data(data: Data, config: dict[str, Any]) -> None:
    """Of a Data that the caller built."""
    for key in ("holdout", "limit", "counter_examples", "label_noise"):
        if config[key]:
            raise ValueError(f"your own `data` is used as it is: drop --{key.replace('_', '-')}")
    if not data.train or not data.test:
        raise ValueError("`data` needs training images and test images")
    size = data.train.images.shape[-1]
    for split in filter(None, (data.train, data.val, data.test)):
        images, labels = split.images, split.labels
        if images.dtype != torch.uint8 or images.shape != (len(labels), 3, size, size):
            raise ValueError(
                f"`data` needs uint8 images of {len(labels)} x 3 x {size} x {size}, "
                f"not {images.dtype} of {' x '.join(map(str, images.shape))}"
            )
        if labels.dtype != torch.long or not 0 <= labels.min() <= labels.max() < len(data.classes):
            raise ValueError(f"`data` needs int64 labels from 0 to {len(data.classes) - 1}")


class Run(ExitStack):
    """A run folder with its data, its clock and its progress bar. The script owns the loop.

    `passed` has the things that the caller gave in place of flags, such as edges=function.
    """

    def __init__(
        self,
        script: str,
        args: argparse.Namespace,
        data: Data | None = None,
        on_epoch: OnEpoch | None = None,
        **passed: Any,
    ) -> None:
        super().__init__()
        self.started, self.on_epoch = time.monotonic(), on_epoch
        config = dict(vars(args))
        for key, value in (passed | {"dataset": data}).items():
            if value is not None:
                config[key] = value if isinstance(value, str) else CUSTOM
        self.out, self.device = Path(args.out), torch.device(args.device)
        join(self.device)
        with ExitStack() as starting:  # frees the lock if the run cannot start
            if rank() == 0 and not (self.out / "result.json").exists():
                starting.enter_context(locked(self.out))
            self.saved = from_rank_0(open_run(self.out, script, args.resume))
            self.result = self.saved if self.saved and "test_accuracy" in self.saved else None
            self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "script": script}
            self.settle(config)
            was = self.result["config"] if self.result else {}
            moved = any(
                was.get(key) != config.get(key) for key in ("dataset", "images_dir", "masks")
            )
            if data or moved:  # a finished run in its old place needs no images
                self.open_data(data)
            if not self.result:
                self.start()
            self.enter_context(starting.pop_all())

    def settle(self, config: dict[str, Any]) -> None:
        """On --resume, what the command line leaves open comes from the run, not from a preset."""
        left_open = config.pop("left_open", {})
        for key, value in settings(self.saved["config"]).items() if self.saved else ():
            if key in left_open and config[key] == left_open[key]:
                if key == "arch" and is_own(value) or value == CUSTOM:  # never run a file's code
                    raise ValueError(f"{self.out} had your own {key} ({value}): pass it again")
                if config[key] != value and key != "grey_bits" and rank() == 0:
                    note(f"--{key.replace('_', '-')} is {value}, as when this run was started")
                config[key] = value
            elif key == "masks" and value and config.get(key):
                continue  # they may have moved, and their checksum is in the data's
            elif (now := settings(config).get(key)) != value:
                raise ValueError(f"cannot resume {self.out}: {key} was {value}, not {now}")
        self.record["config"] = config
        args = self.args = argparse.Namespace(**IF_ABSENT | config)
        if args.freeze and not (is_timm(args.arch) or is_own(args.arch) or args.weights):
            raise ValueError("only pretrained layers can be frozen: add --arch timm/NAME")

    def open_data(self, data: Data | None) -> None:
        args, self.masks = self.args, None
        if data:
            check_data(data, vars(args))
        elif args.dataset == CUSTOM:
            raise ValueError("--dataset custom is for Python: pass `data` to train")
        with rank_0_first():
            options = data_options(vars(args))
            self.data = data or load(args.dataset, args.data_dir, args.image_size, **options)
            about = self.record["data"] = self.data.describe()
            if args.masks:
                paths = Path(args.masks).expanduser(), Path(args.data_dir).expanduser()
                self.masks = load_masks(paths[0], self.data.train, paths[1])
                sums = [hashlib.sha256(mask.numpy().tobytes()).digest() for mask in self.masks]
                about["masks_sha256"] = hashlib.sha256(b"".join(sums)).hexdigest()
        if self.saved and any(about.get(key) != was for key, was in self.saved["data"].items()):
            what = "the images or their masks" if args.masks else "the images"
            raise ValueError(f"cannot resume {self.out}: {what} have changed since it was started")

    def start(self) -> None:
        args, data = self.args, self.data
        self.history: list[dict[str, float]] = self.saved["history"] if self.saved else []
        self.earlier = self.history[-1]["seconds"] if self.history else 0.0
        self.totals: dict[str, Tensor] = {}
        self.warnings: list[str] = []
        if rank() == 0:
            print(f"{args.dataset}: {data.summary()}")
            print(
                f"Method {args.method}, preset {args.preset}, network {args.arch}, on {args.device}"
            )
            print(f"Batches of {args.batch_size}, learning rate {args.lr:g}, seed {args.seed}")
        for message in data.warnings:
            self.warn(message)
        if count := self.record["data"]["identical"]:
            self.warn(
                f"{count} of the {len(data.test)} test images are identical to a training image, "
                "so the accuracy is too high"
            )
        # With AVX2, channels_last crashes torch on a strided 1x1 convolution of under 8 channels.
        thin = args.arch.startswith("resnet") and getattr(args, "width", 1) < 1 / 8
        quick = args.channels_last and not thin and not is_own(args.arch)
        self.layout = torch.channels_last if quick else torch.contiguous_format
        self.size, self.class_count = data.train.images.shape[-1], len(data.classes)
        self.images, self.labels = data.train.images, data.train.labels
        self.resident = args.on_device and fits(self.images, self.device)
        if self.resident:  # or else they stay memory-mapped
            self.images, self.labels = self.images.to(self.device), self.labels.to(self.device)
            self.masks = None if self.masks is None else self.masks.to(self.device)
        firsts = [
            (data.train.labels == label).nonzero()[0] for label in data.train.labels.unique()[:10]
        ]
        self.shown = torch.cat(firsts)  # in samples.png
        torch.manual_seed(args.seed)

    def warn(self, message: str) -> None:
        self.warnings.append(message.strip())
        if rank() == 0:
            print(f"warning: {message}", file=sys.stderr)

    def take(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Training images as uint8, and their labels, on the device and with --masks applied."""
        images = send(self.images[batch], self.device)
        if self.masks is not None:
            masks = self.masks if len(self.masks) == 1 else self.masks[batch]
            images = redraw_unkept(images, send(masks, self.device))
        return images, send(self.labels[batch], self.device)

    def floats(self, batch: Tensor, augment: bool = False) -> tuple[Tensor, Tensor]:
        """The same in [0, 1], and perhaps cropped and flipped as the flags ask."""
        images, labels = self.take(batch)
        images = images.contiguous(memory_format=self.layout) / 255
        if augment:
            images = crop_and_flip(images, self.args.crop_padding, self.args.flip)
        return images, labels

    def batches(self) -> list[Tensor]:
        return batches(self.labels, self.args.batch_size, self.args.balance_classes)

    def random_batch(self) -> Tensor:
        """One whole batch, outside any epoch."""
        if self.args.balance_classes:
            return self.batches()[0]
        return torch.randint(len(self.labels), [self.args.batch_size], device=self.labels.device)

    def schedule(self, progress: float) -> None:
        """Set the learning rates from the share of the run that is done, so none need be saved."""
        share = SCHEDULES[self.args.schedule](progress)
        for group in self.optimiser.param_groups:
            lr = share * group.setdefault("initial_lr", group["lr"])
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def track(self, networks: nn.Module, optimiser: Any, key: str = "networks") -> None:
        """These are saved after each epoch, and restored now if there is a checkpoint."""
        self.networks, self.optimiser, self.key = networks, optimiser, key
        if not self.saved:
            return
        restore(networks, self.saved[key])
        optimiser.load_state_dict(
            optimiser.state_dict() | {"state": self.saved["optimiser"]["state"]}
        )
        for weight, state in optimiser.state.items():  # fused kernels need the weight's layout
            state |= {
                k: torch.empty_like(weight).copy_(v) for k, v in state.items() if v.dim() == 4
            }
        save_run(self.out, self.saved)  # it may have been killed between two of its files

    def accelerate(self, step: nn.Module) -> Callable[..., Any]:
        """The step, with its gradients averaged over torchrun's processes, and compiled."""
        if world_size() > 1:
            step = nn.parallel.DistributedDataParallel(step)
        return torch.compile(step, dynamic=False) if self.args.compile else step

    def replaying(self, update: Update) -> Update:
        """`update` as a CUDA graph, where we know that none of it needs the host."""
        args = self.args
        foreign = is_own(args.arch) or is_timm(args.arch) or args.compile or world_size() > 1
        alone = self.device.type == "cuda" and self.resident and args.fused and not args.masks
        if foreign or not alone or not args.cuda_graph:
            return update
        return graphed(update, self.optimiser, self.device)

    def epochs(self, count: int, steps: int) -> Iterator[int]:
        """The epochs still to do, until the time limit."""
        limit = math.inf if self.args.time_limit is None else self.args.time_limit
        first = len(self.history)
        bar = tqdm(total=count * steps, initial=first * steps, mininterval=1, disable=rank() > 0)
        self.bar, self.out_of_time = self.enter_context(bar), False
        for epoch in range(first, count):
            if epoch > first and from_rank_0(time.monotonic() - self.started > limit):
                self.out_of_time = True
                break
            torch.manual_seed(100_003 * self.args.seed + epoch + 1)  # so no random state is saved
            start_training(self.networks)
            self.totals, self.steps = {}, 0
            yield epoch

    def log(self, values: dict[str, Tensor]) -> None:
        """Count a step. Nothing is read back from the device until the epoch ends."""
        self.totals = {k: self.totals.get(k, 0) + value.detach() for k, value in values.items()}
        self.steps += 1
        self.bar.update()

    @torch.no_grad()
    def accuracy(self, model: nn.Module, split: Split) -> float:
        model.eval()
        parts = shard(split.images).split(self.args.batch_size // world_size())
        guesses = torch.cat([model(send(x, self.device) / 255).argmax(1) for x in parts])
        hits = (guesses == shard(split.labels).to(self.device)).sum(0, keepdim=True)
        return 100 * int(gather(hits).sum()) / len(split)

    def score(self, model: nn.Module, validate: bool = False) -> None:
        """End an epoch. Test accuracy is for the curve only, and never picks a model."""
        share_buffers(self.networks)
        epoch = len(self.history) + 1
        metrics = {name: average(total).item() / self.steps for name, total in self.totals.items()}
        healthy = all(weight.isfinite().all() for weight in self.networks.state_dict().values())
        if not healthy or not math.isfinite(sum(metrics.values())):
            raise ValueError(
                f"the loss is not finite in epoch {epoch}: start a new run with a lower --lr, or "
                "lower weights on the method's losses"
            )
        if validate and self.data.val:
            metrics["val_accuracy"] = self.accuracy(model, self.data.val)
        metrics["test_accuracy"] = self.accuracy(model, self.data.test)
        self.history.append({"epoch": epoch} | metrics | {"seconds": self.seconds()})
        watched = {k: v for k, v in metrics.items() if k in ("entropy", "eps", "test_accuracy")}
        self.bar.set_postfix({"epoch": epoch} | watched)

    def save(self, **extras: Any) -> None:
        state = {self.key: self.networks.state_dict(), "optimiser": self.optimiser.state_dict()}
        save_run(self.out, self.record | state | extras | {"history": self.history})
        if self.on_epoch and rank() == 0:
            self.on_epoch(dict(self.history[-1]))

    def seconds(self) -> float:
        return self.earlier + time.monotonic() - self.started

    def finish(self, model: nn.Module, advice: str, **extras: Any) -> dict[str, Any]:
        """Write result.json. `advice` names the flags to try if the model is near chance."""
        self.bar.close()
        result = self.record | {"test_accuracy": self.history[-1]["test_accuracy"]} | extras
        if "val_accuracy" not in result:
            result["val_accuracy"] = self.accuracy(model, self.data.val) if self.data.val else None
        chance = 100 / self.class_count
        commonest = 100 * int(self.data.test.labels.bincount().max()) / len(self.data.test)
        if (score := result["test_accuracy"]) <= max(chance + min(5, chance / 2), commonest):
            self.warn(
                f"{score:.1f}% is near chance: always naming one class scores {commonest:.1f}%. "
                f"If the training loss stayed high, try a lower --lr or more --epochs. {advice}"
            )
        result |= {"warnings": self.warnings, "seconds": self.seconds()} | environment(self.device)
        with replacing(self.out / "result.json") as file:
            file.write(f"{json.dumps(result, indent=2)}\n".encode())
        return result


# Common flags


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text):
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        if kind(text) > (9e13 if kind is int else 3e38):  # torch's seeds and floats would overflow
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return kind(text)

    return number


def add_list_flags(add: Callable[..., Any]) -> None:
    add("--columns", nargs="+", metavar="ROLE=NAME", help="a list's, as in path=image_id label=dx")
    add("--images-dir", help="where a list's paths start (default: the list's own folder)")


def add_run_flags(parser: argparse.ArgumentParser, archs: Iterable[str], *presets: str) -> None:
    """The flags that every training script has."""
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("data").add_argument
    names = ", ".join(DATASETS)
    add("--dataset", default="drawn-digits", help=f"a folder, a .csv list, or one of {names}")
    add("--data-dir", default="data", help="where data sets and the cache are kept (default: data)")
    add_list_flags(add)
    add("--image-size", type=at_least(8, int), help="resize to this many pixels a side")
    add("--grey-bits", type=int, choices=range(8, 17), metavar="N", help="of deep grey images")
    add("--masks", metavar="PATH", help="white is kept; the rest is redrawn at each training step")
    add("--limit", type=at_least(2, int), help="keep this many images a split, stratified")
    add("--holdout", action="store_true", help="to tune: score on training images set aside")
    add("--balance-classes", action="store_true", help="draw rare classes as often as common ones")
    chance: dict[str, Any] = {"type": float, "default": 0.0, "metavar": "P"}
    add("--counter-examples", **chance, help="the chance that an image has a random shortcut")
    add("--label-noise", **chance, help="the chance of a random label; the test set is then biased")

    def arch(text: str) -> str:
        if text not in archs and not is_timm(text) and not re.fullmatch(r".+:\w+", text):
            raise argparse.ArgumentTypeError(f"{text} is not {choices}")
        return text

    add = parser.add_argument_group("training").add_argument
    choices = f"{', '.join(archs)}, timm/NAME or FILE.py:FUNCTION"
    about = "default: paper on the paper's data sets, else one for a laptop"
    add("--preset", choices=["paper", "fast", *presets, "pretrained"], help=about)
    add("--arch", type=arch, help=choices)
    add("--weights", help="start --arch resnet18 from: imagenet, a file, or none")
    share: dict[str, Any] = {"type": at_least(0), "nargs": "?", "const": 1.0, "metavar": "SHARE"}
    add("--freeze", **share, help="train the head alone, or freeze only this share of the layers")
    add("--attend", action=switch, help="DINOv2: classify the patches that it attends to")
    add("--epochs", type=at_least(1, int), help="passes over the training images")
    add("--batch-size", type=at_least(2, int), help="images a step, over all processes")
    add("--lr", type=at_least(0), help="the highest learning rate")
    add("--schedule", choices=SCHEDULES, help="how the learning rate falls")
    add("--optimiser", choices=["sgd", "adam"], help="SGD with momentum, or Adam")
    add("--crop-padding", type=at_least(0, int), help="the largest random shift, in pixels")
    add("--flip", action=switch, help="mirror half of the training images")
    add("--seed", type=at_least(0, int), default=0, help="of the weights, order and augmentation")

    add = parser.add_argument_group("speed").add_argument
    add("--bf16", action=switch, help="run the networks in bfloat16 (default: on a GPU with it)")
    add("--channels-last", action=switch, default=True, help="the faster layout for convolutions")
    add("--fused", action=switch, default=True, help="update all weights in one kernel")
    add("--on-device", action=switch, default=True, help="keep the images there, if they fit")
    add("--cuda-graph", action=switch, default=True, help="on a GPU, replay a recorded step")
    add("--compile", action=switch, default=False, help="torch.compile the step: slow to start")

    add = parser.add_argument_group("run").add_argument
    add("--out", help="the run folder (default: runs/<data set>-<method>-<seed>)")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--resume", action="store_true", help="go on from the run folder's checkpoint, if any")
    add("--time-limit", type=at_least(0), help="stop at the first epoch's end after these seconds")


FINE_TUNED = {  # the preset for a pretrained start, before each script's own part of it
    "image_size": 128,
    "freeze": 0.75,
    "epochs": 3,
    "batch_size": 32,
    "lr": 2e-4,
    "crop_padding": 8,
}
HEAD_ALONE = {  # with no augmentation, the encoder sees each image once
    "freeze": 1.0,
    "epochs": 10,
    "lr": 3e-3,
    "crop_padding": 0,
    "flip": False,
}
DINO = {"image_size": 182, "attend": True}


def is_dino(arch: str | None) -> bool:
    return is_timm(arch) and "dinov2" in str(arch)


def preset_row(args: argparse.Namespace, in_paper: bool) -> tuple[str, str]:
    """The preset's name, and its row: "paper", "digits", "photos" or "pretrained"."""
    pretrained = is_timm(args.arch) or args.arch and args.weights not in (None, "none")
    pretrained = pretrained or args.freeze
    name = args.preset or ("paper" if in_paper and not pretrained else "fast")
    if name in ("paper", "pretrained"):
        return name, name
    return name, "pretrained" if pretrained else "digits" if is_digits(args) else "photos"


def is_digits(args: argparse.Namespace) -> bool:
    return args.dataset in DATASETS and DATASETS[args.dataset].digits


def pretrained_preset(args: argparse.Namespace) -> dict[str, Any]:
    """A transformer is kept frozen unless --freeze says otherwise, and gets its usual size."""
    transformer = is_timm(args.arch) and timm_config(args.arch).fixed_input_size
    row = FINE_TUNED | {"flip": not is_digits(args)} | ({"image_size": 224} if transformer else {})
    row |= DINO if is_dino(args.arch) else {}
    return row | HEAD_ALONE if args.freeze == 1 or args.freeze is None and transformer else row


def default_out(args: argparse.Namespace) -> str:
    return f"runs/{Path(args.dataset).name.removesuffix('.csv')}-{args.method}-{args.seed}"


def parse_run_flags(
    parser: argparse.ArgumentParser, argv: list[str] | None, preset: Callable[..., dict[str, Any]]
) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    args = parser.parse_args(argv)
    if args.dataset != CUSTOM or os.path.exists(CUSTOM):
        args.dataset = locate(args.dataset, to_train=True)
    for key in ("images_dir", "masks"):
        if path := getattr(args, key):
            setattr(args, key, os.path.abspath(os.path.expanduser(path)))
    values = {"out": default_out(args), "freeze": 0.0, "attend": False} | preset(args)
    args.left_open = {key: values.get(key) for key, given in vars(args).items() if given is None}
    vars(args).update(args.left_open)
    args.weights = None if args.weights == "none" else args.weights
    if args.weights and args.arch != "resnet18":
        parser.error("pretrained weights need --arch resnet18; to do without, add --weights none")
    if args.arch == "lenet" and (args.image_size or 16) < 16:
        parser.error("--arch lenet needs an --image-size of 16 or more")
    if args.attend and not is_dino(args.arch):
        parser.error("--attend needs one of timm's DINOv2 models as --arch")
    if args.freeze > 1:
        parser.error("--freeze is a share of the layers, from 0 to 1")
    args.device = choose_device(args.device)
    args.bf16 = has_bf16(args.device) if args.bf16 is None else args.bf16
    return args


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one line, not a traceback, when the fault is not ours."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        on_host = isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        if not on_host and "out of memory" not in str(error):
            raise
        where = "the host" if on_host else "the device"
        sys.exit(f"error: {where} is out of memory: lower --batch-size or --image-size")


def tune_torch() -> None:
    """Global settings, so for a command line only."""
    torch.set_flush_denormal(True)  # decayed weights turn denormal, which is slow on a CPU
    torch.backends.cudnn.benchmark = True  # every batch has one of two shapes
    torch.backends.cudnn.allow_tf32 = False  # what does not run in bfloat16 is true float32


def main(parse_args: Callable[[], argparse.Namespace], train: Callable[..., Any]) -> None:
    """A training script's command line."""
    tune_torch()
    try:
        with plain_errors():
            args = parse_args()
            result = train(args)
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on from the last epoch, run the same command with --resume.")
    if rank() == 0 and result is None:
        print("Time is up. To go on, run the same command with --resume.")
    elif rank() == 0:
        if result["val_accuracy"] is not None:
            print(f"validation accuracy: {result['val_accuracy']:.2f}%")
        title = "holdout accuracy" if args.holdout else "test accuracy"
        scores = {f"{title}, {k}": v for k, v in result.get("test_accuracy_by_network", {}).items()}
        for name, score in (scores or {title: result["test_accuracy"]}).items():
            print(f"{name}: {score:.2f}%")
        print(f"The run is in {args.out}, with all its settings in result.json")
    if world_size() > 1:  # not after an error: this waits for the others, who may be mid-step
        atexit.register(dist.destroy_process_group)
