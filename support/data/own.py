"""A user's own images, from a folder or a CSV list, and the test set that is cut from them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..messages import some
from .copies import families
from .layouts import layout_warnings, read_folder
from .lists import read_csv
from .rows import RowsBySplit, assemble
from .splits import Data, positions


def own_images(
    path: Path,
    data_dir: Path,
    columns: Sequence[str] | None,
    images_dir: str | Path | None,
    together: bool | None,
) -> Data:
    """Read a folder or a list, and decode nothing. Lacking test images, it sets a fifth aside.

    `columns` and `images_dir` are the flags of those names, for a list. `together` is for
    `set_aside`. If it is None, the set is for testing only, and is never split.
    """
    if path.is_dir():
        source = "class folders"
        rows = read_folder(path)
    else:
        source = "CSV list"
        start = Path(images_dir or path.parent).expanduser()
        rows = read_csv(path, columns or [], Path(os.path.abspath(start)))

    if together is None:
        rows = {"test": rows.get("test") or rows.get("val") or rows["train"]}
    else:
        require_two_classes(rows, path)

    data = assemble(rows, source)
    if path.is_dir():
        data.warnings += layout_warnings(rows.get("train") or rows["test"])
    if not data.test:
        data.source += "; the test set is a seeded, stratified split: a fifth of each class"
        set_aside(data, fifth_of_each_class, data_dir, together=bool(together))
    return data


def require_two_classes(rows: RowsBySplit, path: Path) -> None:
    classes = {row.class_name for row in rows.get("train", [])}
    if len(classes) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise ValueError(f"{path} needs two or more classes to train on, and has {found}")


def fifth_of_each_class(labels: Tensor) -> Tensor:
    """A fixed choice, as a boolean mask. It rounds up, so it has an image of every class."""
    return positions(labels) < 0.2


def set_aside(
    data: Data, choose: Callable[[Tensor], Tensor], data_dir: Path, together: bool
) -> None:
    """Replace the test set with some of the training images, which then are not trained on.

    `choose` maps labels to a boolean mask of those to test on. With `together`, it chooses among
    families, so that a picture's copies and a subject's images all go to the same side.
    """
    train = data.train
    first_of_family = families(train, data_dir) if together else torch.arange(len(train))
    firsts, family_of_image = first_of_family.unique(return_inverse=True)
    family_is_held = choose(train.labels[firsts])
    held = family_is_held[family_of_image]
    data.train = train[~held]
    data.test = train[held]
    data.random_split = True

    untrained = [name for label, name in enumerate(data.classes) if label not in data.train.labels]
    if untrained or not data.test:
        cause = f"too few images to split for training and test: {some(untrained or data.classes)}"
        raise ValueError(f"{cause}. A picture's copies, and a subject's images, count as one")
