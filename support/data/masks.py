"""Masks: white is kept, and the rest is redrawn at each training step."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..files import FORMAT_VERSION
from .cache import cached, file_state
from .folders import image_files, masked_name, nfc
from .images import fit, upright
from .splits import Split

MASKS_NOTE = "masks.json"  # marks a folder from diagnose.py, whose masks are cropped already


def save_masks(folder: Path, names: Sequence[str], masks: Tensor) -> None:
    """Write N x 1 x H x W masks in [0, 1] for the images of these names, or one for all."""
    root = os.path.dirname(os.path.commonprefix([*names])) or "."
    names = ["all"] if len(masks) == 1 else [os.path.relpath(name, root) for name in names]
    for name, mask in zip(names, masks, strict=True):
        (file := folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * mask[0].float()).round().byte().cpu().numpy()).save(file)
    about = {"format_version": FORMAT_VERSION, "one_for_all": len(masks) == 1}
    (folder / MASKS_NOTE).write_text(json.dumps(about))


def mask_files(folder: Path, names: Sequence[str]) -> list[str]:
    """Each image's mask: the file whose path in `folder` is the longest end of the image's path."""
    files = sorted(set(image_files(folder)) - set(names))
    known = {masked_name(os.path.relpath(file, folder)): file for file in files}
    known |= {nfc(os.path.splitext(os.path.relpath(file, folder))[0]): file for file in files}
    owners: dict[str, str] = {}
    for name in names:
        parts = nfc(name).split(os.sep)
        ends = [os.sep.join(parts[i:]) for i in range(len(parts))]
        keys = (key for end in ends for key in (end, os.path.splitext(end)[0], masked_name(end)))
        if not (file := next((known[key] for key in keys if key in known), None)):
            example = folder / f"{os.path.splitext(os.sep.join(parts[-2:]))[0]}.png"
            raise ValueError(f"{folder} has no mask for the image {name}, such as {example}")
        if (owner := owners.setdefault(file, name)) != name:
            raise ValueError(f"{file} could be the mask of {owner} or of {name}")
    return list(owners)


def as_white(mask: Image.Image) -> Image.Image:
    """A mask, however its tool wrote it -> white where it keeps."""
    pixels = np.asarray(mask.convert("RGBA"))
    colour, opaque = pixels[..., :3].max(2), pixels[..., 3] > 127
    if not opaque.all() and colour[opaque].any():  # a cut-out. Black on clear paints things out.
        return Image.fromarray(pixels[..., 3])
    if not opaque.all() or colour.max() == 255 == pixels[..., :3].min(2).max():
        return mask
    if np.unique(colour).tolist() in ([1, 2, 3], [2, 3]):
        raise ValueError("its values 1, 2 and 3 are a trimap's: make the object white, on black")
    void = (np.asarray(mask) == 255) if mask.mode == "P" else False  # Pascal VOC's outlines
    return Image.fromarray((colour > colour.max() // 4 * (colour.max() > 64)) & ~np.array(void))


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
        with upright(files[i]) as mask:
            return fit(mask if ours else as_white(mask), size)[1:2]

    state = file_state([*files, *filter(os.path.isabs, names)])
    key = "masks", os.path.abspath(path), len(names)
    masks = cached(read, (len(files), 1, size, size), data_dir, key, state)[0]
    if not any(kept(chunk).any() for chunk in masks.split(256)):
        raise ValueError(f"--masks {path} keeps nothing: what is to be kept must not be black")
    if all(kept(chunk).all() for chunk in masks.split(256)):
        raise ValueError(f"--masks {path} keeps everything: the rest must be black, and not clear")
    return masks


def kept(masks: Tensor) -> Tensor:
    """A pixel that is a quarter shortcut still shows it, so only the nearly white are kept."""
    return masks > (191 if masks.dtype == torch.uint8 else 0.75)


def surroundings(images: Tensor, keep: Tensor) -> Tensor:
    """Cover each image's object with what is around it, mirrored or shifted."""
    height, width = images.shape[-2:]
    rim, cover = width // 20, keep.float()  # a tight mask misses the object's rim
    for window in ((1, 2 * rim + 1), (2 * rim + 1, 1)):
        cover = F.max_pool2d(cover, window, 1, [side // 2 for side in window])
    ground = torch.cat([images, cover.to(images.dtype)], 1)  # the last channel: still object
    for shift, axis in ((0, 3), (width // 2, 3), (height // 2, 2), (width // 4, 3)):
        moved = ground.roll(shift, axis) if shift else ground.flip(axis)
        ground = torch.where(ground[:, -1:] > 0, moved, ground)
    return ground[:, :-1]


def redraw_unkept(images: Tensor, masks: Tensor) -> Tensor:
    """Where N x 1 x H x W masks, or one for all, are not white, take a neighbour's ground."""
    ground = surroundings(images, kept(masks)) if len(masks) > 1 else images
    return torch.where(kept(masks), images, ground.roll(1, 0))
