"""A user's own images, from a folder or a CSV list."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..messages import some
from .layouts import choose_level, read_folder
from .lists import read_csv
from .rows import RowsBySplit, assemble
from .splits import Data
from .splitting import BY_FAMILY, fifth_of_each_class, set_aside


def own_images(
    path: Path,
    data_dir: Path,
    columns: Sequence[str] | None,
    images_dir: str | Path | None,
    split_rule: int | None,
    find_copies: bool = True,
) -> Data:
    """Read a folder or a list, and decode nothing. Lacking test images, it sets a fifth aside.

    The arguments are those of `datasets.load`. With no `split_rule`, the set is for testing only,
    and is never split.
    """
    if path.is_dir():
        source = "class folders"
        is_new = split_rule in (None, BY_FAMILY)  # an earlier run took the outer folders unasked
        rows = choose_level(read_folder(path), columns or [], must_be_told=is_new)
    else:
        source = "CSV list"
        start = Path(images_dir or path.parent).expanduser()
        rows = read_csv(path, columns or [], Path(os.path.abspath(start)))
    if not any(rows.values()):
        raise ValueError(f"{path} has no image")

    if split_rule is None:
        test_rows = rows.get("test") or rows.get("val")
        data = assemble({"test": test_rows or rows["train"]}, source)
        data.is_unsplit = not test_rows
        return data

    require_two_classes(rows, path)
    data = assemble(rows, source)
    if not data.test:
        data.source += "; the test set is a seeded, stratified split: a fifth of each class"
        set_aside(data, fifth_of_each_class, data_dir, split_rule, find_copies)
    return data


def require_two_classes(rows: RowsBySplit, path: Path) -> None:
    classes = {row.class_name for row in rows.get("train", [])}
    if len(classes) < 2:
        found = f"only one class, {some(classes)}" if classes else f"only {some(rows)} images"
        raise ValueError(f"{path} needs two or more classes to train on, and has {found}")
