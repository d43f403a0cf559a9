"""Tell a class's images from any masks of them that lie in its folder too."""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from .. import datasets, note

LIKE_A_MASK = re.compile(
    r"[\\/](mask|segmentation)s?[\\/]"  # a path through a folder such as masks/,
    r"|[\W_](mask|seg\w*)(_\d+)?\.\w+$",  # or one that ends like _mask.png or _seg_2.png
    re.IGNORECASE,
)
MOST_MASK_COLOURS = 32  # one for each kind of object
TWO_TONE_SHARE = 0.8  # of a mask with soft edges is in its two commonest colours


def shared_name(file: str) -> str:
    """The path that an image and its mask share: a/images/x.jpg, a/masks/x_mask.png -> a/x."""
    without_extension = os.path.splitext(file)[0]
    *folders, stem = datasets.nfc(without_extension).split(os.sep)
    folders = [name for name in folders if name.lower() not in ("images", *datasets.MASK_FOLDERS)]
    return os.sep.join([*folders, datasets.MASK_ENDING.sub("", stem)])


def is_flat(file: str) -> bool:
    """Whether a picture has no more than a mask does: a few colours, or nearly only two."""
    with datasets.upright(file) as image:
        colours = image.convert("RGB").getcolors(256)  # None if it has more
    if colours is None:
        return False
    counts = np.sort([count for count, _ in colours])
    return len(counts) <= MOST_MASK_COLOURS or counts[-2:].sum() > TWO_TONE_SHARE * counts.sum()


def masks_by_content(files: list[str]) -> set[str]:
    """Of files that differ only in their extension, as x.jpg and x.png do, any that is a mask."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[os.path.splitext(file)[0]].append(file)
    masks = set()
    for namesakes in by_stem.values():
        flat = [file for file in namesakes if len(namesakes) > 1 and is_flat(file)]
        if len(flat) < len(namesakes):
            masks.update(flat)
    return masks


def masks_by_name(files: list[str], folder: Path) -> set[str]:
    """The files that are named like a mask, and whose image is there too."""
    start = len(str(folder))  # only the part of a path below the class's folder counts
    suspects = {file for file in files if LIKE_A_MASK.search(file[start:])}
    if not suspects:
        return set()
    pictures = {shared_name(file) for file in files if file not in suspects}
    return {file for file in suspects if shared_name(file) in pictures}


def class_images(folder: Path) -> list[str]:
    """The images in a class's folder, less any masks of them that lie there too."""
    files = datasets.image_files(folder)
    masks = masks_by_name(files, folder) | masks_by_content(files)
    if masks:
        note(f"left out {len(masks)} masks in {folder}, which --masks can use")
    return [file for file in files if file not in masks]
