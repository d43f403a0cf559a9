"""Decode image files into tensors.

A "deep grey" image is one with more than 8 bits to a pixel, as many X-rays and scans are.
"""

import math
import statistics
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from ..messages import blaming
from .cache import cached, file_state
from .splits import Data, Split

MAX_IMAGE_SIZE = 2048  # pixels a side, after resizing
LARGE = 2**28  # bytes: more images than this are never copied or read as a whole

MAX_16_BIT = 65535
WIDENING_FACTOR = MAX_16_BIT // 255  # 257: what a tool multiplies by to save 8 bits as 16
ZOOM_CROP = 0.5  # the share of a training image's short side that --zoom keeps

SIZE_SAMPLE = 20  # the most files that `native_size` opens
MAX_NATIVE_SIZE = 512  # pixels a side
USUAL_SIZE = 224  # pixels a side, as most pretrained networks take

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


def is_widened(grey: np.ndarray) -> bool:
    """Whether a deep grey image is an 8-bit one that was stretched to 16 bits."""
    return not (grey % WIDENING_FACTOR).any()


def bits_needed(grey: np.ndarray, peak: float) -> int:
    """The fewest bits that hold a deep grey image whose brightest value is `peak`."""
    for bits in (8, 10, 12, 14):
        if peak < 2**bits and not is_widened(grey):
            return bits
    return 16


def to_8_bits(image: Image.Image, grey_bits: int | None) -> Image.Image:
    """Scale a deep grey image down to 8 bits. Pillow's own conversion would clip it."""
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > MAX_16_BIT:
        raise ValueError("its pixels have no fixed range, so save it with 8 or 16 bits")
    bits = grey_bits or bits_needed(grey, grey.max())
    white = 2**bits - 1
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


def native_size(split: Split) -> int:
    """The short side of a split's files, judged from a sample of them.

    If they differ, or are larger than MAX_NATIVE_SIZE, it is their median, up to USUAL_SIZE.
    """
    assert split.names is not None, "only a split that was read from files has a native size"
    step = 1 + len(split) // SIZE_SAMPLE
    sides = []
    for name in split.names[::step]:
        with upright(name) as image:
            sides.append(min(image.size))
    all_alike = min(sides) == max(sides)
    if all_alike and sides[0] <= MAX_NATIVE_SIZE:
        return sides[0]
    return min(statistics.median_low(sides), USUAL_SIZE)


def decode(split: Split, view: View, data_dir: Path, key: Hashable) -> Split:
    """The split with its images as `view` asks: read from its files, or else resized.

    `key` tells this split from others in the cache.
    """
    files = split.files
    if files is None:
        return resize(split, view, data_dir, key)

    def read(i: int) -> Tensor:
        return read_image(files[i], *view)

    shape = (len(split), 3, view.size, view.size)
    images, checksum = cached(read, shape, data_dir, (key, view), file_state(files))
    is_large = images.nbytes > LARGE
    return replace(split, images=images, files=None, checksum=checksum if is_large else None)


def resize(split: Split, view: View, data_dir: Path, key: Hashable) -> Split:
    """Resize and crop a split whose images are decoded already."""
    shape = (len(split), 3, view.size, view.size)
    if split.images.shape == shape and view.crop == 1:
        return split

    def read(i: int) -> Tensor:
        return fit(to_pillow(split.images[i]), view)

    if math.prod(shape) > 4 * LARGE:  # too many for memory, so they go through the cache
        images = cached(read, shape, data_dir, ("resized", key, view), split.sha256()).rows
    else:
        images = split.images.new_empty(shape)
        for i in range(len(split)):
            images[i] = read(i)
    return replace(split, images=images, checksum=None)


def decode_all(data: Data, size: int, data_dir: Path, key: Hashable, zoom: bool = False) -> Data:
    """Decode each split of `data`, in place. `zoom` keeps only the training images' middles."""
    view = View(size, data.grey_bits, whole=data.whole)
    train_view = view._replace(crop=ZOOM_CROP) if zoom else view
    if data.train:
        data.train = decode(data.train, train_view, data_dir, (key, "train"))
    if data.val:
        data.val = decode(data.val, view, data_dir, (key, "val"))
    if data.test:
        data.test = decode(data.test, view, data_dir, (key, "test"))
    return data
