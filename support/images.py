"""Images as tensors: splits of a data set, decoding, and the cache of what was decoded."""

import hashlib
import math
import os
import shutil
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor
from tqdm import tqdm

from .messages import blaming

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

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. The checksum lets it notice a changed image."""
        about = {"source": self.source, "classes": self.classes}
        counts = {name: len(getattr(self, name) or []) for name in ("train", "val", "test")}
        size, checksum = self.test.images.shape[-1], self.train.sha256(self.val, self.test)
        return about | counts | {"image_size": size, "sha256": checksum}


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


PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # a colour profile may be far larger than Pillow's 1 MB


class View(NamedTuple):
    size: int
    grey_bits: int | None = None
    crop: float = 1.0  # the share of the short side that is kept; 0 squeezes the whole image in


def bits_needed(grey: np.ndarray, peak: float) -> int:
    """The fewest that hold a deep grey image. Multiples of 257 are 8 bits widened to 16."""
    return next((n for n in (8, 10, 12, 14) if peak < 2**n and (grey % 257).any()), 16)


def fit(image: Image.Image, size: int, grey_bits: int | None = None, crop: float = 1) -> Tensor:
    """Make 8-bit RGB, resize the short side and crop the centre -> uint8, 3 x size x size."""
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
            raise ValueError("its pixels have no fixed range, so save it with 8 or 16 bits")
        scaled = grey / ((2 ** (grey_bits or bits_needed(grey, grey.max())) - 1) / 255)
        image = Image.fromarray(scaled.round().clip(max=255).astype(np.uint8))
    if image.has_transparency_data:  # the colours under clear pixels are no part of the picture
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image, shape = image.convert("RGB"), (size, size)
    image = ImageOps.fit(image, shape, bleed=max(0, 1 - crop) / 2) if crop else image.resize(shape)
    return torch.from_numpy(np.array(image).transpose(2, 0, 1).copy())


@contextmanager
def upright(path: str | Path, at_least: int | None = None) -> Iterator[Image.Image]:
    """An image file, turned by its EXIF orientation. A JPEG is quicker if it may be small."""
    with blaming(f"cannot read the image {path}"), Image.open(path) as image:
        image.draft(None, (at_least, at_least) if at_least else None)
        image.load()  # which turns a TIFF by itself
        image.getexif()
        image.info.pop("exif", None)  # or Pillow writes the tags back, and fails on odd ones
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def read_image(path: Any, size: int, grey_bits: int | None = None, crop: float = 1) -> Tensor:
    """One image file, prepared as training prepares it -> uint8, 3 x size x size."""
    with upright(path) as image:
        return fit(image, size, grey_bits, crop)


def native_size(split: Split) -> int:
    """The images' own size if they share a modest one, or else at most the usual 224 pixels."""
    sides = []
    for name in split.names[:: 1 + len(split) // 20] if split.names is not None else ():
        with upright(name) as image:
            sides.append(min(image.size))
    return sides[0] if max(sides) == min(sides) <= 512 else min(statistics.median_low(sides), 224)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder. It is locked while in use, so that a killed job's can be deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in {file.parent for file in folder.glob(".partial-*/[!.]*")}:
        with suppress(OSError), FileLock(left / ".lock", timeout=0):
            shutil.rmtree(left)
    with tempfile.TemporaryDirectory("", ".partial-", folder) as name, FileLock(f"{name}/.lock"):
        yield Path(name)


def cache_folder(data_dir: Path) -> Path:
    folder = data_dir / ".cache"
    if data_dir.exists() and not os.access(folder if folder.exists() else data_dir, os.W_OK):
        return Path(torch.hub.get_dir(), "noshortcuts")  # shared data is often read-only
    return folder


def cached(read: Callable[[int], Tensor], shape: Any, data_dir: Path, key: Any, state: str) -> Any:
    """uint8 rows `read(i)`, memory-mapped, and their checksum. A `key` keeps its newest `state`."""
    folder, slot = cache_folder(data_dir), hashlib.sha256(ascii((key, shape[1:])).encode())
    path, length = folder / f"{slot.hexdigest()[:16]}-{state[:16]}.uint8", math.prod(shape)
    if not path.exists() or path.stat().st_size != length + 32:
        checksum, bar = hashlib.sha256(), tqdm(None, "decoding", shape[0], False, delay=2)
        try:  # each job writes its own copy, renamed when whole
            with scratch(folder) as work, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                with open(work / "part", "wb") as file, bar:
                    for start in range(0, shape[0], 64):  # a few at a time: memory stays flat
                        for row in pool.map(read, range(start, min(start + 64, shape[0]))):
                            checksum.update(row.numpy().data)
                            file.write(row.numpy().data)
                            bar.update()
                    file.write(checksum.digest())
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
        except OSError as error:
            cause = f"cannot write {length / 1e6:.0f} MB of images to {folder} ({error.strerror})"
            raise OSError(f"{cause}: make room, or choose another --data-dir") from error
        for outdated in set(folder.glob(f"{path.name[:16]}-*")) - {path}:
            with suppress(OSError):
                outdated.unlink()
    try:
        array = np.memmap(path, mode="c")  # a change to the tensor stays out of the file
    except OSError:
        array = np.memmap(path, mode="r")  # larger than memory, so there is no room for changes
    with warnings.catch_warnings(action="ignore"):  # about a read-only array
        return torch.from_numpy(array[:length]).view(*shape), bytes(array[length:])


def file_state(files: Iterable[str]) -> str:
    state = hashlib.sha256()
    for file in files:
        s = os.stat(file)
        state.update(os.fsencode(f"{file} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n"))
    return state.hexdigest()


def decode(split: Split, view: View, data_dir: Path, key: Any) -> Split:
    """Files -> images, through the cache. Or images -> images of another size."""
    files, shape = split.files, (len(split), 3, view.size, view.size)

    def read(i: int) -> Tensor:
        if files is not None:
            return read_image(files[i], *view)
        return fit(Image.fromarray(split.images[i].permute(1, 2, 0).numpy()), *view)

    if files is not None:
        images, checksum = cached(read, shape, data_dir, (key, view), file_state(files))
        checksum = checksum if images.nbytes > LARGE else b""
        return replace(split, images=images, files=None, checksum=checksum or None)
    if split.images.shape == shape and view.crop in (0, 1):
        return split
    if math.prod(shape) > 4 * LARGE:  # too many for memory
        images = cached(read, shape, data_dir, ("resized", key, view), split.sha256())[0]
    else:
        images = split.images.new_empty(shape)
        for i in range(len(split)):
            images[i] = read(i)
    return replace(split, images=images, checksum=None)
