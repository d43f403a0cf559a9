"""Read the images from the field, and check them as a test split is checked."""

import argparse
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import Data, Refusal, Split, View, datasets, some
from ..data.copies import (
    firsts_of,
    has_several_classes,
    joined_by_subject,
    likeness,
    of_these_subjects,
    subjects_of,
)
from ..data.finder import ImageFinder
from ..data.fingerprints import fingerprints
from ..data.own import own_images
from ..data.tables import bare, read_table
from ..reports import evaluate


def reading_flags(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """--columns and --images-dir, as far as they suit the field. A list has its own headers."""
    columns = args.columns or []
    if os.path.isdir(args.field):
        return [choice for choice in columns if choice in ("label=inner", "label=outer")], None
    path = Path(args.field)
    lines = read_table(path).lines
    words = {bare(cell) for line in lines for cell in line.cells}
    columns = [choice for choice in columns if bare(choice.partition("=")[2]) in words]
    is_beside = bool(lines) and ImageFinder(path.parent).finds_any(lines[-1].cells)
    return columns, None if is_beside else args.images_dir


def list_field(args: argparse.Namespace, classes: list[str]) -> tuple[Split, list[str]]:
    """The field's files, labelled with the data set's classes, and any warnings."""
    if not os.path.isabs(args.field):
        raise Refusal("--field takes a folder or a list of your own images")
    try:
        columns, images_dir = reading_flags(args)
        listed = own_images(Path(args.field), Path(args.data_dir), columns, images_dir, None)
    except Refusal as error:
        raise Refusal(f"--field: {error}") from error

    warnings = list(listed.warnings)
    if not listed.is_unsplit:
        warnings.append("the field has splits, and only its test images are used")
    label_of = evaluate.match(listed.classes, classes)
    unknown = some(name for name, label in zip(listed.classes, label_of, strict=True) if label < 0)
    absent = some(name for label, name in enumerate(classes) if label not in label_of)
    if unknown and absent:  # so the names may be misspelt
        cause = f"the field has classes that the data set lacks ({unknown}), and lacks {absent}"
        raise Refusal(f"{cause}: spell them alike, or remove those not to be scored")
    field = replace(listed.test, labels=torch.tensor(label_of)[listed.test.labels], groups=None)
    is_known = field.labels >= 0
    if unknown:
        count = int((~is_known).sum())
        warnings.append(f"left out {count} field images of {unknown}, which the data set lacks")
    return field[is_known], warnings


def image_paths(split: Split) -> list[str]:
    if split.names is None:
        return [""] * len(split)
    return [os.path.realpath(name) for name in split.names]


def class_of_each_folder(split: Split) -> dict[str, int]:
    """By the name of each folder whose images are all of one class."""
    labels = defaultdict(set)
    for path, label in zip(image_paths(split), split.labels.tolist(), strict=True):
        labels[Path(path).parent.name].add(label)
    return {folder: min(found) for folder, found in labels.items() if len(found) == 1}


def check_labels(field: Split, data: Data) -> None:
    """Refuse a field whose labels are at odds with the data set's."""
    label_of = dict(zip(image_paths(field), field.labels.tolist(), strict=True))
    for split in data.splits().values():
        for path, label in zip(image_paths(split), split.labels.tolist(), strict=True):
            if label_of.get(path, label) != label:
                cause = f"{path} is in the data set too, in the class {data.classes[label]}"
                raise Refusal(f"--field: {cause}. Move the field out of it, or mend the labels")

    if all(name.isdecimal() for name in data.classes):  # two lists may be numbered differently
        ours = class_of_each_folder(data.train)
        for folder, label in class_of_each_folder(field).items():
            if ours.get(folder, label) != label:
                cause = f"the field numbers the images in {folder}/ as {data.classes[label]}"
                cause += f", and the data set as {data.classes[ours[folder]]}"
                raise Refusal(f"{cause}: number the classes alike, or give them names")


class Overlap(NamedTuple):
    """Each has an entry for every image of a split."""

    is_copy: Tensor  # of an image in the other split, or of the same subject as one
    is_frame: Tensor  # of one of its clips, which a copy is too


def overlap(split: Split, other: Split, args: argparse.Namespace) -> Overlap:
    labels = torch.cat([split.labels, other.labels])
    if args.find_copies:
        prints = [fingerprints(each, Path(args.data_dir)) for each in (split, other)]
        pictures, _, clips = likeness(torch.cat(prints), [str(k) for k in labels.tolist()])
        is_a_place = has_several_classes(firsts_of(clips), labels)  # a clip has one class
        clips = torch.where(is_a_place, pictures + len(labels), clips)
    else:
        names = [*image_paths(split), *image_paths(other)]
        number_of = {name: number for number, name in enumerate(names)}
        pictures = clips = torch.tensor([number_of[name] for name in names])

    count = len(split)
    is_copy = torch.isin(pictures[:count], pictures[count:])
    is_copy |= of_these_subjects(split, subjects_of(other))
    return Overlap(is_copy, is_copy | torch.isin(clips[:count], clips[count:]))


def clips_of(field: Split, args: argparse.Namespace) -> Tensor:
    """They are sought in the field alone, so that its fixed camera is not taken for one clip."""
    if not args.find_copies:
        return torch.arange(len(field))
    prints = fingerprints(field, Path(args.data_dir))
    clips = likeness(prints, [str(label) for label in field.labels.tolist()]).clips
    return clips * (field.labels.max() + 1) + field.labels  # a clip has one class


def read_field(args: argparse.Namespace, data: Data) -> tuple[Split | None, Tensor, list[str]]:
    """The decoded field images that are new, which test images they give away, and warnings."""
    data_dir = Path(args.data_dir)
    field, warnings = list_field(args, data.classes)
    check_labels(field, data)

    trained_on = overlap(field, data.train, args)
    if trained_on.is_copy.all():
        cause = "every --field image is in the training set, or of one of its subjects"
        raise Refusal(f"{cause}: give new ones")
    if trained_on.is_frame.any():
        count = f"{int(trained_on.is_frame.sum())} of the {len(field)} field images"
        names = some(image_paths(field[trained_on.is_frame]), 3)
        warnings.append(f"left out {count}, as the training set has their like: {names}")
        field = field[~trained_on.is_frame]
    if not field:
        return None, torch.zeros(len(data.test), dtype=torch.bool), warnings

    given_away = overlap(data.test, field, args)
    if given_away.is_frame.any():
        count = f"{int(given_away.is_frame.sum())} test images"
        warnings.append(f"left out {count}, as copies, clips or subjects of field images")

    field.families = joined_by_subject(clips_of(field, args), field.subjects)
    grey_bits = data.grey_bits or datasets.survey([field], data_dir)[0]
    view = View(args.image_size, grey_bits, whole=data.whole)
    decoded = datasets.decode(field, view, data_dir, ("field", args.field))
    return decoded, given_away.is_frame, warnings
