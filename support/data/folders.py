"""Read folders of images. A reader gives rows for each split, and `assemble` numbers them."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..messages import note, some
from .splits import Data, Split

Rows = list[Any]  # of tuples: path, class, group or "", and in a list the subject or ""
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
FILLERS = r"set|data|images?|imgs?|seg|[^a-z]"  # as in seg_train, train_images and test1
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir")
SIDECARS = {".txt", ".json", ".xml", ".csv", ".md", ".db", ".ini"}  # skipped without a word
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}  # Pillow only knows them
MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation)(_\d+)?$", re.IGNORECASE)
MASK_FOLDERS = {"mask", "masks", "segmentation", "segmentations"}
LIKE_A_MASK = re.compile(r"(?i)[\\/](mask|segmentation)s?[\\/]|[\W_](mask|seg\w*)(_\d+)?\.\w+$")


@cache
def image_extensions() -> set[str]:
    kinds = Image.registered_extensions()
    readable = Image.OPEN.keys() - NOT_PICTURES | {"MPO"}  # a camera's MPO opens as a JPEG
    return {extension for extension, kind in kinds.items() if kind in readable}


def is_output(folder: Path) -> bool:
    """Whether our own commands made this, as they do in the folder that they are started in."""
    if folder.name == "data":
        return {path.name for path in folder.iterdir()} == {".cache"}
    inside = folder.glob("**") if folder.name == "runs" else [folder]
    marks = ".lock", "checkpoint.pt", ".written.json"
    return any((each / mark).exists() for each in inside for mark in marks)


def subfolders(folder: Path) -> list[Path]:
    found = sorted(Path(e) for e in os.scandir(folder) if e.is_dir())
    found = [each for each in found if not each.name.startswith(HIDDEN) and not is_output(each)]
    beside_images = any(each.name.lower() == "images" for each in found)
    return [each for each in found if not (beside_images and each.name.lower() in MASK_FOLDERS)]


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
    extensions, files, skipped = image_extensions(), [], []
    found = sorted((e.name, e.path, e.is_dir()) for e in os.scandir(folder))
    for name, path, is_folder in (each for each in found if not each[0].startswith(HIDDEN)):
        extension = name[name.rfind(".") :].lower()
        if is_folder:
            files += image_files(Path(path))
        elif extension in extensions:
            files.append(path)
        elif extension not in SIDECARS:
            skipped.append(name)
    if skipped:
        remedy = "If they are pictures, such as HEIC, RAW or DICOM, convert them to JPEG or PNG"
        note(f"skipped {len(skipped)} files in {folder}: {some(skipped)}. {remedy}")
    return files


def masked_name(file: str) -> str:
    """The path that an image and its mask share: a/images/x.jpg, a/masks/x_mask.png -> a/x."""
    *folders, name = nfc(os.path.splitext(file)[0]).split(os.sep)
    folders = [each for each in folders if each.lower() not in ("images", *MASK_FOLDERS)]
    return os.sep.join([*folders, MASK_ENDING.sub("", name)])


def class_images(folder: Path) -> list[str]:
    """A class's images, less any masks of them that lie there too."""
    files, start = image_files(folder), len(str(folder))
    suspects = {file for file in files if LIKE_A_MASK.search(file[start:])}
    pictures = {masked_name(file) for file in files if suspects and file not in suspects}
    if masks := {file for file in suspects if masked_name(file) in pictures}:
        note(f"left out {len(masks)} masks in {folder}, which --masks can use")
    return [file for file in files if file not in masks]


def nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def class_folders(folder: Path, group: str = "", may_be_empty: bool = False) -> Rows:
    """Read folder/<class>/<image>."""
    refuse_broken_links(folder)
    rows: Rows = []
    for each in subfolders(folder):
        files, name = class_images(each), nfc(each.name)
        if not files and not may_be_empty:
            raise ValueError(f"there is no image in {each}: fill this class folder, or remove it")
        if not files:
            note(f"there is no image in {each}")
        rows += [(file, name, group) for file in files]
    if not rows:
        remedy = "if a .csv list has the labels, give --dataset that list"
        raise ValueError(f"{folder} needs a folder of images for each class: {remedy}")
    if loose := [p.name for p in folder.glob("[!.]*.*") if p.suffix.lower() in image_extensions()]:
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
            remedy = "name the splits train, val and test, or give --dataset that folder"
            raise ValueError(f"{splits['train']} looks like a split, not a class: {remedy}")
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
            rows.setdefault(split, []).extend((f, nfc(folder.name), "") for f in class_images(each))
    return rows


def doubts(rows: Rows) -> list[str]:
    """Classes that all have the same subfolders may be domains, with the true classes inside."""
    inner = defaultdict(set)
    for file, name, _ in rows:
        inner[name].add(file.split(os.sep)[-2])
    if len(inner) < 2 or len(shared := sorted(set.intersection(*inner.values()))) < 2:
        return []
    found = f"the classes are taken to be {some(inner)}, but each has the subfolders {some(shared)}"
    return [f"{found}: if those are the classes, give one outer folder, or a list"]


def assemble(rows: dict[str, Rows], source: str) -> Data:
    """Number the classes in order of name, and match the other splits' to them by name."""
    classes = sorted({row[1] for row in rows.get("train") or rows["test"]})
    groups = sorted({row[2] for split in rows.values() for row in split if row[2]})
    label_of, group_of = ({name: i for i, name in enumerate(each)} for each in (classes, groups))
    splits, warnings = dict[str, Any](), []
    for split, listed in (dict[str, Rows](train=[], test=[]) | rows).items():
        kept, named = [row for row in listed if row[1] in label_of], {row[1] for row in listed}
        if unknown := some(sorted(named - set(classes))):
            if absent := some(name for name in classes if name not in named):
                cause = f"{split} has classes that train lacks ({unknown}), and lacks {absent}"
                raise ValueError(f"{cause}: spell them alike, or remove those not to be scored")
            warnings.append(f"left out {len(listed) - len(kept)} {split} images of {unknown}")
        files = np.array([row[0] for row in kept], dtype=object)
        labels = torch.tensor([label_of[row[1]] for row in kept], dtype=torch.long)
        splits[split] = Split(torch.empty(len(kept), 0), labels, None, files, names=files)
        if groups:
            splits[split].groups = torch.tensor([group_of[row[2]] for row in kept]).long()
        if any(subjects := ["".join(row[3:]) for row in kept]):
            splits[split].subjects = np.array(subjects, dtype=object)
    train, val, test = splits["train"], splits.get("val"), splits["test"]
    if val and not test:
        val, test, source = None, val, f"{source}; val serves as the test set"
    return Data(classes, train, val, test, source, groups, warnings=warnings)
