"""A user's own images, from a folder or a CSV list."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from .. import Data, Refusal, Split, datasets
from .copies import relate, seen_in_training
from .fingerprints import identities
from .layouts import choose_level, read_folder
from .lists import read_csv
from .splitting import BY_FAMILY, fifth_of_each_class, hold, shared_scenes, untested_classes

SIZE_SAMPLE = 20  # the most files that `native_size` opens
MAX_NATIVE_SIZE = 512  # pixels a side
USUAL_SIZE = 224  # pixels a side, as most pretrained networks take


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
        raise Refusal(f"{path} has no image")

    if split_rule is None:
        test_rows = rows.get("test") or rows.get("val")
        data = datasets.assemble({"test": test_rows or rows["train"]}, source)
        data.is_unsplit = not test_rows
        return data

    datasets.require_two_classes(rows, path)
    data = datasets.assemble(rows, source)
    if not data.test:
        data.source += "; the test set is a seeded, stratified split: a fifth of each class"
        datasets.set_aside(data, hold(data, fifth_of_each_class, data_dir, split_rule, find_copies))
    return data


def score_new_images(data: Data, data_dir: Path, find_copies: bool) -> Tensor:
    """For a run: keep, of the validation and test images, those that no training image gives away.

    Returns the identities of the training images, for the run to record.
    """
    for name, split in data.splits().items():  # they may have been part of another set before
        setattr(data, name, replace(split, families=None))
    trained = identities(data.train, data_dir)
    relate(data, data_dir, find_copies)
    scored, doubts = new_images(data)
    data.val = scored.get("val")
    data.test = scored["test"]
    data.warnings = [*data.warnings, *doubts]
    return trained


def new_images(data: Data) -> tuple[dict[str, Split], list[str]]:
    """The validation and test images that no training image gives away, and any warnings."""
    scored = {}
    warnings = []
    for name, split in data.splits().items():
        if name == "train":
            continue
        is_seen = seen_in_training(split, data.train)
        scored[name] = split[~is_seen] if is_seen.any() else split
        if is_seen.any():
            count = f"{is_seen.sum()} of the {len(split)} {name} images"
            warnings.append(f"left out {count}, as copies of training images or of their subjects")

    # Where the split is ours, we tell even of a scene that was too large to keep on one side.
    test = scored["test"]
    ours, theirs = test.families, data.train.families
    if data.random_split:
        ours, theirs = test.scenes, data.train.scenes
    assert ours is not None and theirs is not None
    warnings += shared_scenes(torch.isin(ours, theirs))
    warnings += untested_classes(test, data.classes)
    return scored, warnings


def native_size(split: Split) -> int:
    """The short side of a split's files, judged from a sample of them.

    If they differ, or are larger than MAX_NATIVE_SIZE, it is their median, up to USUAL_SIZE.
    """
    assert split.names is not None, "only a split that was read from files has a native size"
    step = 1 + len(split) // SIZE_SAMPLE
    sides = []
    for name in split.names[::step]:
        with datasets.upright(name) as image:
            sides.append(min(image.size))
    all_alike = min(sides) == max(sides)
    if all_alike and sides[0] <= MAX_NATIVE_SIZE:
        return sides[0]
    return min(statistics.median_low(sides), USUAL_SIZE)
