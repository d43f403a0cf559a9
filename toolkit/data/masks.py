"""Masks: white is kept, and the rest is redrawn at each training step."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .. import Refusal, Split, View, datasets
from .folders import shared_name

MASKS_NOTE = "masks.json"  # marks a folder from `save_masks`, whose masks are square already
SHAPE_TOLERANCE = 0.02  # how far a mask's width over height may be from its image's
MASKS_AT_ONCE = 256  # checked at a time, since they may be larger than memory

# A pixel that is a quarter shortcut still shows it, so only pixels whiter than this are kept.
KEPT_ABOVE = 0.75
RIM_DIVISOR = 20  # a tight mask misses an object's rim, which is taken as width / 20 pixels

HALF_OPAQUE = 127
VOC_OUTLINE = 255  # the palette index with which Pascal VOC outlines its objects
MAX_CLASS_NUMBER = 64  # a mask no brighter than this is read as numbers, of which 0 is background


class MasksNote(TypedDict):
    """The content of masks.json."""

    format_version: int
    one_for_all: bool  # the folder has one mask, all.png, for every image
    whole: NotRequired[bool]  # they are of whole images, squeezed; or else of centre crops


# Files


def save_masks(folder: Path, names: Sequence[str], masks: Tensor, whole: bool = False) -> None:
    """Write N x 1 x H x W masks in [0, 1] for the images of these names, or one for all."""
    one_for_all = len(masks) == 1
    if one_for_all:
        stems = ["all"]
    else:
        root = os.path.dirname(os.path.commonprefix(list(names))) or "."
        stems = [os.path.relpath(name, root) for name in names]

    for stem, mask in zip(stems, masks, strict=True):
        file = folder / f"{stem}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = (255 * mask[0].float()).round().byte()
        Image.fromarray(pixels.cpu().numpy()).save(file)
    about = MasksNote(format_version=datasets.FORMAT_VERSION, one_for_all=one_for_all, whole=whole)
    (folder / MASKS_NOTE).write_text(json.dumps(about))


def made_whole(path: Path) -> bool | None:
    """Whether our own masks were made for whole images. Any others suit either view."""
    if not (path / MASKS_NOTE).is_file():
        return None
    return read_note(path).get("whole", False)


def masks_checksum(masks: Tensor) -> str:
    each = [hashlib.sha256(mask.numpy().tobytes()).digest() for mask in masks]
    return hashlib.sha256(b"".join(each)).hexdigest()


def load_masks(path: Path, split: Split, data_dir: Path, whole: bool = False) -> Tensor:
    """What to keep of each image -> uint8, N x 1 x H x W, or 1 x 1 x H x W if one serves all.

    `whole` is whether the split's images were squeezed into their squares, and not cropped.
    """
    if not path.exists():
        raise Refusal(f"--masks {path}: there is no such folder or picture")
    is_ours = (path / MASKS_NOTE).is_file()
    if is_ours and made_whole(path) != whole:
        made_for = "centre crops, and not whole images" if whole else "whole images, and not crops"
        raise Refusal(f"the masks in {path} are for {made_for}: train with them, or give others")
    if is_ours and read_note(path)["one_for_all"]:
        path = path / "all.png"

    names = image_names(split)
    files = mask_files(path, names) if path.is_dir() else [str(path)]
    size = split.images.shape[-1]

    def read(i: int) -> Tensor:
        if not is_ours:
            check_shape(files[i], names if len(files) == 1 else [names[i]])
        with datasets.upright(files[i]) as mask:
            rgb = datasets.fit(mask if is_ours else as_white(mask), View(size, whole=whole))
        return rgb[1:2]  # one channel, the green

    image_paths = [name for name in names if os.path.isabs(name)]
    state = datasets.file_state(files + image_paths)
    key = ("masks", os.path.abspath(path), len(names), whole)
    masks = datasets.cached(read, (len(files), 1, size, size), data_dir, key, state).rows

    chunks = masks.split(MASKS_AT_ONCE)
    if not any(kept(chunk).any() for chunk in chunks):
        raise Refusal(f"--masks {path} keeps nothing: what is to be kept must not be black")
    if all(kept(chunk).all() for chunk in chunks):
        raise Refusal(f"--masks {path} keeps everything: the rest must be black, and not clear")
    return masks


def read_note(folder: Path) -> MasksNote:
    """What `save_masks` recorded in this folder."""
    about: MasksNote = json.loads((folder / MASKS_NOTE).read_text())
    if about["format_version"] > datasets.FORMAT_VERSION:
        raise Refusal(f"{folder} was written by a newer noshortcuts: upgrade to open it")
    return about


def image_names(split: Split) -> list[str]:
    """Each image's path or, if it has none, its number."""
    if split.names is None:
        return [str(number) for number in range(len(split))]
    return [str(name) for name in split.names]


def mask_files(folder: Path, names: Sequence[str]) -> list[str]:
    """The file in `folder` that is each image's mask. No two images may share one."""
    # The folder may be the images' own, by whatever path it is named.
    images = {os.path.realpath(name) for name in names}
    files = sorted(
        file for file in datasets.image_files(folder) if os.path.realpath(file) not in images
    )
    by_path = {}
    for file in files:
        by_path[shared_name(os.path.relpath(file, folder))] = file
    for file in files:  # second, so that cat/1.png wins over cat/1_mask.png as "cat/1"
        without_extension = os.path.splitext(os.path.relpath(file, folder))[0]
        by_path[datasets.nfc(without_extension)] = file

    owners: dict[str, str] = {}  # a mask -> its image
    for name in names:
        parts = datasets.nfc(name).split(os.sep)
        mask = best_match(parts, by_path)
        if mask is None:
            class_and_stem = os.path.splitext(os.sep.join(parts[-2:]))[0]
            example = folder / f"{class_and_stem}.png"
            raise Refusal(f"{folder} has no mask for the image {name}, such as {example}")
        owner = owners.setdefault(mask, name)
        if owner != name:
            raise Refusal(f"{mask} could be the mask of {owner} or of {name}")
    return list(owners)


def best_match(parts: list[str], by_path: dict[str, str]) -> str | None:
    """The mask whose path is the longest end of an image's path, which has these parts."""
    for start in range(len(parts)):
        end = os.sep.join(parts[start:])
        without_extension = os.path.splitext(end)[0]
        for key in (end, without_extension, shared_name(end)):
            if key in by_path:
                return by_path[key]
    return None


def proportions(name: str) -> float:
    """Width over height, when upright. An image without a file is square."""
    if not os.path.isabs(name):
        return 1.0
    with datasets.upright(name) as image:
        return image.width / image.height


def check_shape(mask_file: str, names: Sequence[str]) -> None:
    """A mask is resized and cropped as its images are, so it must have their proportions."""
    mask_proportions = proportions(os.path.abspath(mask_file))
    for name in names:
        if not math.isclose(mask_proportions, proportions(name), rel_tol=SHAPE_TOLERANCE):
            raise Refusal(f"the mask {mask_file} does not have the shape of {name}")


def as_white(mask: Image.Image) -> Image.Image:
    """A mask, however its tool wrote it -> a picture that is white, or clear, where it keeps."""
    pixels = np.asarray(mask.convert("RGBA"))
    rgb = pixels[..., :3]
    alpha = pixels[..., 3]
    brightness = rgb.max(axis=2)
    opaque = alpha > HALF_OPAQUE

    if not opaque.all():
        if brightness[opaque].any():  # the object is cut out, so what is opaque is kept
            return Image.fromarray(alpha)
        return mask  # black paint on a clear layer, so what is clear is kept
    has_pure_white = (rgb == 255).all(axis=2).any()
    if has_pure_white:
        return mask

    # What remains has an object in some colour or number, on black.
    if np.unique(brightness).tolist() in ([1, 2, 3], [2, 3]):
        raise Refusal("its values 1, 2 and 3 are a trimap's: make the object white, on black")
    peak = brightness.max()
    threshold = peak // 4 if peak > MAX_CLASS_NUMBER else 0
    keep = brightness > threshold
    if mask.mode == "P":  # it has a palette
        keep &= np.asarray(mask) != VOC_OUTLINE
    return Image.fromarray(keep)


# Redrawing


def kept(masks: Tensor) -> Tensor:
    """Which pixels are kept, from masks that are uint8 or in [0, 1]."""
    if masks.dtype == torch.uint8:
        return masks > int(KEPT_ABOVE * 255)
    return masks > KEPT_ABOVE


def widen(keep: Tensor, pixels: int) -> Tensor:
    """Grow what N x 1 x H x W masks keep by this many pixels, sideways and then up and down."""
    window = 2 * pixels + 1
    wider = F.max_pool2d(keep.float(), (1, window), stride=1, padding=(0, pixels))
    return F.max_pool2d(wider, (window, 1), stride=1, padding=(pixels, 0))


def surroundings(images: Tensor, keep: Tensor) -> Tensor:
    """Cover each image's object, which `keep` marks, with what is around it."""
    height, width = images.shape[-2:]
    is_object = widen(keep, width // RIM_DIVISOR)
    # The mask goes along as a last channel, so it always says which pixels still show the object.
    ground = torch.cat([images, is_object.to(images.dtype)], dim=1)
    # Those pixels are taken from the mirror image (a shift of 0), and then from shifted copies.
    across = 3
    down = 2
    moves = [(0, across), (width // 2, across), (height // 2, down), (width // 4, across)]
    for shift, axis in moves:
        moved = ground.roll(shift, axis) if shift else ground.flip(axis)
        still_object = ground[:, -1:] > 0
        ground = torch.where(still_object, moved, ground)
    return ground[:, :-1]


def redraw_unkept(images: Tensor, masks: Tensor) -> Tensor:
    """Where its mask is not white, give each image the background of the one before it.

    The masks are N x 1 x H x W, or 1 x 1 x H x W if one serves all.
    """
    keep = kept(masks)
    # With one mask for all, no image is given any of what its neighbour keeps, so none is covered.
    backgrounds = surroundings(images, keep) if len(masks) > 1 else images
    return torch.where(keep, images, backgrounds.roll(1, dims=0))
