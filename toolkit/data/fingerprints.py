"""A fingerprint of each image: a row of bytes with two thumbnails and a few facts of its file.

They tell which images are copies of others.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import Split, View, datasets

SIDE = 32  # of the grey thumbnail, in pixels
COLOUR_SIDE = SIDE // 2

# Where each part lies in a row
GREY = slice(0, SIDE**2)
COLOUR = slice(GREY.stop, GREY.stop + 3 * COLOUR_SIDE**2)
BITS = COLOUR.stop  # the bit depth of a deep grey image, or else 0
PICTURE = slice(0, BITS + 1)  # the three above, which are all that depends on the pixels
ENCODING = slice(BITS + 1, BITS + 5)  # a hash of the file's size in pixels, format and quality
WIDTH = ENCODING.stop


def fingerprint(image: Image.Image, encoding: object = None, whole: bool = True) -> Tensor:
    """One image -> uint8, WIDTH. Unless `whole`, the thumbnails are of its centre crop."""
    is_deep_grey = image.mode.startswith("I")
    bits = datasets.bits_needed(np.asarray(image)) if is_deep_grey else 0
    thumbnail = datasets.to_pillow(datasets.fit(image, View(SIDE, bits, whole=whole)))
    row = thumbnail.convert("L").tobytes() + thumbnail.reduce(2).tobytes() + bytes([bits])
    row += hashlib.sha256(ascii(encoding).encode()).digest()[:4]
    return torch.frombuffer(bytearray(row), dtype=torch.uint8)


def file_fingerprint(path: str, whole: bool) -> Tensor:
    """A broken file gets noise, which is like no other image. It is refused if it is decoded."""
    try:
        with (
            datasets.upright(path, at_least=4 * SIDE) as image,
            datasets.open_image(path) as header,
        ):
            encoding = header.size, header.format, getattr(header, "quantization", None)
            return fingerprint(image, encoding, whole)
    except ValueError:
        noise = hashlib.shake_256(os.fsencode(path)).digest(BITS)
        return torch.frombuffer(bytearray(noise.ljust(WIDTH, b"\0")), dtype=torch.uint8)


def read_fingerprints(files: np.ndarray, data_dir: Path, whole: bool = True) -> Tensor:
    def read(i: int) -> Tensor:
        return file_fingerprint(files[i], whole)

    key = ("fingerprints", files[0], len(files), whole)
    return datasets.cached(
        read, (len(files), WIDTH), data_dir, key, datasets.file_state(files)
    ).rows


def fingerprints(split: Split, data_dir: Path) -> Tensor:
    """uint8, N x WIDTH. They are stored in the split, and so in any part that is taken from it.

    They come from the files if there are any, since a decoded image may have been cropped.
    """
    if split.prints is None and split.names is not None and os.path.isabs(split.names[0]):
        split.prints = read_fingerprints(split.names, data_dir)
    if split.prints is None:
        split.prints = torch.stack(
            [fingerprint(datasets.to_pillow(image)) for image in split.images]
        )
    return split.prints


def grey_thumbnails(prints: Tensor) -> Tensor:
    """uint8, N x 1 x SIDE x SIDE."""
    return prints[:, GREY].unflatten(1, (1, SIDE, SIDE))


def colour_thumbnails(prints: Tensor) -> Tensor:
    """uint8, N x COLOUR_SIDE x COLOUR_SIDE x 3."""
    return prints[:, COLOUR].unflatten(1, (COLOUR_SIDE, COLOUR_SIDE, 3))


def identities(split: Split, data_dir: Path) -> Tensor:
    """int64, N x 2: a hash of each image's thumbnails, and one of its path.

    A run keeps those of the images that it trained on. An image without a file has the first twice.
    """
    hashes = bytearray()
    for index, row in enumerate(fingerprints(split, data_dir).numpy()):
        picture = row[PICTURE].tobytes()
        name = "" if split.names is None else split.names[index]
        path = os.fsencode(name) if os.path.isabs(name) else picture
        hashes += hashlib.sha256(picture).digest()[:8]
        hashes += hashlib.sha256(path).digest()[:8]
    return torch.frombuffer(hashes, dtype=torch.long).view(-1, 2).clone()
