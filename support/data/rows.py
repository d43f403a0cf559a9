"""What every reader of files gives, a row for each image, and how rows become a data set."""

import unicodedata
from typing import NamedTuple

import numpy as np
import torch

from ..messages import some
from .splits import Data, Split

SPLIT_NAMES = {  # what people call a split -> what we call it
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Row(NamedTuple):
    """One image file, not yet opened."""

    path: str
    class_name: str
    group: str = ""  # such as the background, if the set says
    subject: str = ""  # whose image it is, such as a patient's, if the set says


RowsBySplit = dict[str, list[Row]]  # the keys are any of "train", "val" and "test"


def nfc(name: str) -> str:
    """One spelling of a name's accents, since macOS stores them in another way."""
    return unicodedata.normalize("NFC", name)


def assemble(rows: RowsBySplit, source: str) -> Data:
    """Rows -> a data set whose images are not yet decoded.

    The classes are those of the training rows, or of the test rows if there are none, numbered in
    order of name. With no test rows, val serves as the test set.
    """
    classes = sorted({row.class_name for row in rows.get("train") or rows["test"]})
    group_names: set[str] = set()
    for listed in rows.values():
        group_names.update(row.group for row in listed if row.group)
    groups = sorted(group_names)

    splits = {}
    warnings = []
    for name in ("train", "test", "val"):
        listed = rows.get(name, [])
        unknown = unknown_classes(name, listed, classes)
        splits[name] = to_split(listed, classes, groups)
        if unknown:
            left_out = len(listed) - len(splits[name])
            warnings.append(f"left out {left_out} {name} images of {unknown}")

    val = splits["val"] if "val" in rows else None
    test = splits["test"]
    if val and not test:
        test = val
        val = None
        source += "; val serves as the test set"
    return Data(classes, splits["train"], val, test, source, groups, warnings=warnings)


def unknown_classes(split_name: str, rows: list[Row], classes: list[str]) -> str:
    """The classes of these rows that training lacks, in words, or "" if there are none.

    If the rows also lack some of training's classes, the names may be misspelt, so that is refused.
    """
    found = {row.class_name for row in rows}
    unknown = some(sorted(found - set(classes)))
    absent = some(name for name in classes if name not in found)
    if unknown and absent:
        cause = f"{split_name} has classes that train lacks ({unknown}), and lacks {absent}"
        raise ValueError(f"{cause}: spell them alike, or remove those not to be scored")
    return unknown


def to_split(rows: list[Row], classes: list[str], groups: list[str]) -> Split:
    """Number the rows' classes and groups. A row of any other class is left out."""
    label_of = {name: label for label, name in enumerate(classes)}
    rows = [row for row in rows if row.class_name in label_of]
    paths = np.array([row.path for row in rows], dtype=object)
    labels = torch.tensor([label_of[row.class_name] for row in rows], dtype=torch.long)
    no_images_yet = torch.empty(len(rows), 0)
    split = Split(no_images_yet, labels, files=paths, names=paths)
    if groups:
        number_of = {name: number for number, name in enumerate(groups)}
        split.groups = torch.tensor([number_of[row.group] for row in rows], dtype=torch.long)
    if any(row.subject for row in rows):
        split.subjects = np.array([row.subject for row in rows], dtype=object)
    return split
