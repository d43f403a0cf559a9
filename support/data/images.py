"""Decode image files into tensors."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from ..messages import blaming
from .cache import cached, file_state
from .splits import Split

MAX_IMAGE_SIZE = 2048  # pixels a side, after resizing
LARGE = 2**28  # bytes: more images than this are never copied or read as a whole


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
