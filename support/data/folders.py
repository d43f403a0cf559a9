"""List the folders and the images in a folder, past the clutter that real folders have."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from ..files import written_by_us
from ..messages import note, some
from .images import upright
from .rows import nfc

HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")  # how the names that we never look at start
SIDECARS = {".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini"}  # skipped without a note
# Formats that Pillow recognises, but whose files are data, film or documents.
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}

MASK_FOLDERS = {"mask", "masks", "segmentation", "segmentations"}
MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation)(_\d+)?$", re.IGNORECASE)
LIKE_A_MASK = re.compile(
    r"[\\/](mask|segmentation)s?[\\/]"  # a path through a folder such as masks/,
    r"|[\W_](mask|seg\w*)(_\d+)?\.\w+$",  # or one that ends like _mask.png or _seg_2.png
    re.IGNORECASE,
)
MOST_MASK_COLOURS = 32  # one for each kind of object
TWO_TONE_SHARE = 0.8  # of a mask with soft edges is in its two commonest colours


@cache
def image_extensions() -> set[str]:
    """The extensions of the pictures that Pillow can read, such as ".png"."""
    format_of = Image.registered_extensions()
    readable = set(Image.OPEN) - NOT_PICTURES
    readable.add("MPO")  # a camera's MPO file has no reader of its own, and opens as a JPEG
    return {extension for extension in format_of if format_of[extension] in readable}


def is_output(folder: Path) -> bool:
    """Whether our own commands made this folder, and no image of the user's is in it.

    They write data/ and runs/ where they are started, which may be among a user's class folders.
    """
    if folder.name == "data":
        return {path.name for path in folder.iterdir()} == {".cache"}
    inside = folder.glob("**") if folder.name == "runs" else [folder]
    return any(written_by_us(each) for each in inside) and not image_files(folder)


def subfolders(folder: Path) -> list[Path]:
    """The folders in `folder`, sorted, less hidden ones, our own, and masks/ beside images/."""
    found = []
    for entry in os.scandir(folder):
        if entry.is_dir() and not entry.name.startswith(HIDDEN) and not is_output(Path(entry)):
            found.append(Path(entry))
    if any(inner.name.lower() == "images" for inner in found):
        found = [inner for inner in found if inner.name.lower() not in MASK_FOLDERS]
    return sorted(found)


def present(data_dir: Path, name: str) -> Path | None:
    """The folder of this name in `data_dir`, in any letter case, if there is one."""
    if not data_dir.is_dir():
        return None
    for folder in subfolders(data_dir):
        if folder.name.lower() == name.lower():
            return folder
    return None


def refuse_broken_links(folder: Path) -> None:
    """A split or a class behind a broken link would otherwise be left out without a word."""
    for path in folder.glob("[!.]*"):
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a link to {os.readlink(path)}, which is not there")


def innermost(folder: Path) -> Path:
    """Step through folders that only wrap another, as those of unpacked archives do."""
    inner = subfolders(folder)
    while len(inner) == 1 and subfolders(inner[0]):
        refuse_broken_links(folder)
        folder = inner[0]
        inner = subfolders(folder)
    return folder


def image_files(folder: Path) -> list[str]:
    """The paths of the images in a folder, at any depth, in order of name, but for our own."""
    files = []
    skipped = []
    ours = written_by_us(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(HIDDEN) or entry.name in ours:
            continue
        extension = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            files += image_files(Path(entry))
        elif extension in image_extensions():
            files.append(entry.path)
        elif extension not in SIDECARS:
            skipped.append(entry.name)
    if skipped:
        remedy = "If they are pictures, such as HEIC, RAW or DICOM, convert them to JPEG or PNG"
        note(f"skipped {len(skipped)} files in {folder}: {some(skipped)}. {remedy}")
    return files


def shared_name(file: str) -> str:
    """The path that an image and its mask share: a/images/x.jpg, a/masks/x_mask.png -> a/x."""
    without_extension = os.path.splitext(file)[0]
    *folders, stem = nfc(without_extension).split(os.sep)
    folders = [name for name in folders if name.lower() not in ("images", *MASK_FOLDERS)]
    return os.sep.join([*folders, MASK_ENDING.sub("", stem)])


def is_flat(file: str) -> bool:
    """Whether a picture has no more than a mask does: a few colours, or nearly only two."""
    with upright(file) as image:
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
    files = image_files(folder)
    masks = masks_by_name(files, folder) | masks_by_content(files)
    if masks:
        note(f"left out {len(masks)} masks in {folder}, which --masks can use")
    return [file for file in files if file not in masks]
