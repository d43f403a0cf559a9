"""Work out which folders are splits and which are classes, and read them into rows."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .. import Refusal, datasets, note, some
from .folders import class_images

SPLIT_NAMES = {  # what people call a split -> what we call it
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# What may surround a split's name in a folder's, as in seg_train, train_images and test1.
FILLERS = re.compile(r"set|data|images?|imgs?|seg|[^a-z]")


def read_folder(root: Path) -> datasets.RowsBySplit:
    """Read root/<split>/<class>/, root/<class>/<split>/ or root/<class>/."""
    root = datasets.innermost(root)
    splits = split_folders(root)
    if splits:
        return read_classes_in_splits(splits)

    splits_by_class = {}
    for folder in datasets.subfolders(root):
        splits_by_class[folder] = split_folders(folder) if datasets.subfolders(folder) else {}
    if any(len(splits) > 1 for splits in splits_by_class.values()):
        return read_splits_in_classes(splits_by_class)

    return {"train": datasets.class_folders(root, list_images=class_images)}


def read_classes_in_splits(splits: dict[str, Path]) -> datasets.RowsBySplit:
    """Read <split>/<class>/, given each split's folder. An unlabelled split is skipped."""
    train_classes = class_names(splits["train"]) if "train" in splits else set()
    rows = {}
    for split, folder in splits.items():
        if is_unlabelled(folder, train_classes):
            note(f"skipped {folder}: its images are not in class folders")
        else:
            rows[split] = datasets.class_folders(folder, "", split != "train", class_images)
    return rows


def read_splits_in_classes(splits_by_class: dict[Path, dict[str, Path]]) -> datasets.RowsBySplit:
    """Read <class>/<split>/, given the split folders in each class's folder."""
    rows: datasets.RowsBySplit = {}
    for class_folder, splits in splits_by_class.items():
        if "train" not in splits:
            raise Refusal(f"{class_folder} needs a train folder, as the other classes have")
        class_name = datasets.nfc(class_folder.name)
        for split, folder in splits.items():
            rows.setdefault(split, [])
            rows[split] += [datasets.Row(file, class_name) for file in class_images(folder)]
    return rows


def class_names(folder: Path) -> set[str]:
    """The names of the folders in a split's folder."""
    return {datasets.nfc(inner.name) for inner in datasets.subfolders(folder)}


def is_unlabelled(folder: Path, train_classes: set[str]) -> bool:
    """Whether a split's images lie loose, or all in one folder that is no class: test/unknown/."""
    names = class_names(folder)
    if not train_classes or len(names) > 1 or names & train_classes:
        return False
    return bool(datasets.image_files(folder))


def holds_classes(folder: Path) -> bool:
    """Whether a folder has several folders in it, as a split has and a class need not."""
    return len(datasets.subfolders(datasets.innermost(folder))) > 1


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
    datasets.refuse_broken_links(root)
    folders = datasets.subfolders(root)
    named = named_as_splits(folders)
    splits = {split: folder for folder, split in named.items()}
    others = [folder.name for folder in folders if folder not in named]

    if others and len(splits) < 2:
        # One such name among others is a class, as "train" is beside "bus", unless it has classes.
        if "train" in splits and holds_classes(splits["train"]):
            remedy = "name the splits train, val and test, or give --dataset that folder"
            raise Refusal(f"{splits['train']} looks like a split, not a class: {remedy}")
        return {}
    if len(splits) < len(named):
        names = some(folder.name for folder in named)
        raise Refusal(f"{root} has two folders for one split: {names}")
    if others:
        note(f"skipped the folders in {root} that are not train, val or test: {some(others)}")

    for split, folder in splits.items():
        inner = datasets.subfolders(folder)
        if len(inner) == 1 and split_of(inner[0]) == split:  # train/train/, as Kaggle's often are
            splits[split] = inner[0]
    return splits


def parent_name(row: datasets.Row) -> str:
    return datasets.nfc(row.path.split(os.sep)[-2])


def shared_subfolders(rows: list[datasets.Row]) -> list[str]:
    """The names of the folders that hold images in more than one class."""
    pairs = {(row.class_name, parent_name(row)) for row in rows}
    class_counts = Counter(parent for _, parent in pairs)
    return sorted(name for name, count in class_counts.items() if count > 1)


def by_inner_folders(rows: list[datasets.Row]) -> list[datasets.Row]:
    """The outer folders become groups. An image that is in no inner folder then has no class."""
    loose = {row.class_name for row in rows if parent_name(row) == row.class_name}
    if loose:
        note(f"skipped the images in {some(sorted(loose))} that are in no inner folder")
    inside = [row for row in rows if parent_name(row) != row.class_name]
    return [datasets.Row(row.path, parent_name(row), group=row.class_name) for row in inside]


def choose_level(
    rows: datasets.RowsBySplit, columns: Sequence[str], must_be_told: bool
) -> datasets.RowsBySplit:
    """In art/cat/, art/dog/, photo/cat/ and photo/dog/, either level may be the classes.

    --columns says which.
    """
    outer = next(listed for listed in rows.values() if listed)
    inner = shared_subfolders(rows.get("train") or outer)
    if len(inner) < 2 or "label=outer" in columns:
        return rows
    if "label=inner" in columns:
        return {split: by_inner_folders(listed) for split, listed in rows.items()}
    if not must_be_told:
        return rows
    classes = some(sorted({row.class_name for row in outer}))
    raise Refusal(
        f"of the folders {classes}, several have the subfolders {some(inner)}. Which are the "
        f"classes? For {classes}, add --columns label=outer. For {some(inner)}, add --columns "
        "label=inner"
    )
