"""Work out which folders are splits and which are classes, and read them into rows."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..files import written_by_us
from ..messages import note, some
from .folders import (
    class_images,
    image_extensions,
    image_files,
    innermost,
    refuse_broken_links,
    subfolders,
)
from .rows import SPLIT_NAMES, Row, RowsBySplit, nfc

# What may surround a split's name in a folder's, as in seg_train, train_images and test1.
FILLERS = re.compile(r"set|data|images?|imgs?|seg|[^a-z]")


def read_folder(root: Path) -> RowsBySplit:
    """Read root/<split>/<class>/, root/<class>/<split>/ or root/<class>/."""
    root = innermost(root)
    splits = split_folders(root)
    if splits:
        return read_classes_in_splits(splits)

    splits_by_class = {}
    for folder in subfolders(root):
        splits_by_class[folder] = split_folders(folder) if subfolders(folder) else {}
    if any(len(splits) > 1 for splits in splits_by_class.values()):
        return read_splits_in_classes(splits_by_class)

    return {"train": class_folders(root)}


def read_classes_in_splits(splits: dict[str, Path]) -> RowsBySplit:
    """Read <split>/<class>/, given each split's folder. An unlabelled split is skipped."""
    train_classes = class_names(splits["train"]) if "train" in splits else set()
    rows = {}
    for split, folder in splits.items():
        if is_unlabelled(folder, train_classes):
            note(f"skipped {folder}: its images are not in class folders")
        else:
            rows[split] = class_folders(folder, may_be_empty=split != "train")
    return rows


def read_splits_in_classes(splits_by_class: dict[Path, dict[str, Path]]) -> RowsBySplit:
    """Read <class>/<split>/, given the split folders in each class's folder."""
    rows: RowsBySplit = {}
    for class_folder, splits in splits_by_class.items():
        if "train" not in splits:
            raise ValueError(f"{class_folder} needs a train folder, as the other classes have")
        class_name = nfc(class_folder.name)
        for split, folder in splits.items():
            rows.setdefault(split, [])
            rows[split] += [Row(file, class_name) for file in class_images(folder)]
    return rows


def class_folders(folder: Path, group: str = "", may_be_empty: bool = False) -> list[Row]:
    """Read folder/<class>/<image>. With `may_be_empty`, a class with no image only gets a note."""
    refuse_broken_links(folder)
    rows = []
    for class_folder in subfolders(folder):
        files = class_images(class_folder)
        if not files:
            problem = f"there is no image in {class_folder}"
            if not may_be_empty:
                raise ValueError(f"{problem}: fill this class folder, or remove it")
            note(problem)
        class_name = nfc(class_folder.name)
        rows += [Row(file, class_name, group) for file in files]
    if not rows:
        remedy = "if a .csv list has the labels, give --dataset that list"
        raise ValueError(f"{folder} needs a folder of images for each class: {remedy}")

    visible = folder.glob("[!.]*.*")
    loose = {path.name for path in visible if path.suffix.lower() in image_extensions()}
    loose -= written_by_us(folder)
    if loose:
        names = some(sorted(loose))
        note(f"skipped {len(loose)} images in {folder} that are in no class folder: {names}")
    return rows


def class_names(folder: Path) -> set[str]:
    """The names of the folders in a split's folder."""
    return {nfc(inner.name) for inner in subfolders(folder)}


def is_unlabelled(folder: Path, train_classes: set[str]) -> bool:
    """Whether a split's images lie loose, or all in one folder that is no class: test/unknown/."""
    names = class_names(folder)
    if not train_classes or len(names) > 1 or names & train_classes:
        return False
    return bool(image_files(folder))


def holds_classes(folder: Path) -> bool:
    """Whether a folder has several folders in it, as a split has and a class need not."""
    return len(subfolders(innermost(folder))) > 1


def split_of(folder: Path) -> str | None:
    """The split that a folder's name gives, if any.

    A name with other words too is a split's only if the folder holds classes. So pets-train/ can
    be a split, and "bullet train" a class.
    """
    name = folder.name.lower()
    without_fillers = FILLERS.sub("", name)
    if without_fillers in SPLIT_NAMES:
        return SPLIT_NAMES[without_fillers]
    split_words = [word for word in re.findall("[a-z]+", name) if word in SPLIT_NAMES]
    if split_words and holds_classes(folder):
        return SPLIT_NAMES[split_words[0]]
    return None


def named_as_splits(folders: list[Path]) -> dict[Path, str]:
    """The folders that are named like splits, each with its split.

    If two or more have a split's plain name, looser names such as test1 do not count.
    """
    plainly_named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    candidates = plainly_named if len(plainly_named) > 1 else folders
    named = {}
    for folder in candidates:
        split = split_of(folder)
        if split:
            named[folder] = split
    return named


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split, or nothing if the folders in `root` are classes."""
    refuse_broken_links(root)
    folders = subfolders(root)
    named = named_as_splits(folders)
    splits = {split: folder for folder, split in named.items()}
    others = [folder.name for folder in folders if folder not in named]

    if others and len(splits) < 2:
        # One such name among others is a class, as "train" is beside "bus", unless it has classes.
        if "train" in splits and holds_classes(splits["train"]):
            remedy = "name the splits train, val and test, or give --dataset that folder"
            raise ValueError(f"{splits['train']} looks like a split, not a class: {remedy}")
        return {}
    if len(splits) < len(named):
        names = some(folder.name for folder in named)
        raise ValueError(f"{root} has two folders for one split: {names}")
    if others:
        note(f"skipped the folders in {root} that are not train, val or test: {some(others)}")

    for split, folder in splits.items():
        inner = subfolders(folder)
        if len(inner) == 1 and split_of(inner[0]) == split:  # train/train/, as Kaggle's often are
            splits[split] = inner[0]
    return splits


def shared_subfolders(rows: list[Row]) -> list[str]:
    """The names of the folders that hold images in every class."""
    parents_by_class = defaultdict(set)
    for row in rows:
        parents_by_class[row.class_name].add(parent_name(row))
    if len(parents_by_class) < 2:
        return []
    return sorted(set.intersection(*parents_by_class.values()))


def parent_name(row: Row) -> str:
    return nfc(row.path.split(os.sep)[-2])


def choose_level(rows: RowsBySplit, columns: Sequence[str], must_be_told: bool) -> RowsBySplit:
    """In art/cat/, art/dog/, photo/cat/ and photo/dog/, either level may be the classes.

    --columns says which. If it is the inner one, the outer folders become the groups.
    """
    outer = next(listed for listed in rows.values() if listed)
    inner = shared_subfolders(rows.get("train") or outer)
    if len(inner) < 2 or "label=outer" in columns:
        return rows
    if "label=inner" in columns:
        return {
            split: [Row(row.path, parent_name(row), group=row.class_name) for row in listed]
            for split, listed in rows.items()
        }
    if not must_be_told:
        return rows
    classes = some(sorted({row.class_name for row in outer}))
    raise ValueError(
        f"each of the folders {classes} has the subfolders {some(inner)}. Which are the classes? "
        f"For {classes}, add --columns label=outer. For {some(inner)}, add --columns label=inner"
    )
