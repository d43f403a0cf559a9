"""Read the images from the field, and set them against the data set's own."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from .. import Data, Refusal, Split, View, datasets, some
from ..data.copies import joined_by_subject, likeness, of_these_subjects, subjects_of
from ..data.fingerprints import fingerprints
from ..data.own import own_images
from ..reports import evaluate


def list_field(args: argparse.Namespace, classes: list[str]) -> tuple[Split, list[str]]:
    """The field's files, labelled with the data set's classes, and any warnings."""
    if not os.path.isabs(args.field):
        raise Refusal("--field takes a folder or a list of your own images")
    # The flags that say how to read one list may not suit a folder, nor the other way round.
    is_alike = os.path.isdir(args.field) == os.path.isdir(args.dataset)
    has_flags = is_alike or not os.path.isabs(args.dataset)
    columns = args.columns if has_flags else None
    images_dir = args.images_dir if has_flags else None
    try:
        listed = own_images(Path(args.field), Path(args.data_dir), columns, images_dir, None)
    except Refusal as error:
        raise Refusal(f"--field: {error}") from error

    warnings = []
    if not listed.is_unsplit:
        warnings.append("the field has splits, and only its test images are used")
    label_of = torch.tensor(evaluate.match(listed.classes, classes))
    field = replace(listed.test, labels=label_of[listed.test.labels], groups=None)
    unknown = some(name for name, label in zip(listed.classes, label_of, strict=True) if label < 0)
    is_known = field.labels >= 0
    if not is_known.any():
        cause = f"the field's classes ({unknown}) are none of the data set's ({some(classes)})"
        raise Refusal(f"{cause}: spell them alike")
    if unknown:
        count = int((~is_known).sum())
        warnings.append(f"left out {count} field images of {unknown}, which the data set lacks")
    return field[is_known], warnings


def copies_of(field: Split, other: Split, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Which of the field's images are in another split, and which of that split's in the field."""
    if args.find_copies:
        prints = [fingerprints(split, Path(args.data_dir)) for split in (field, other)]
        labels = field.labels.tolist() + other.labels.tolist()
        pictures = likeness(torch.cat(prints), [str(label) for label in labels]).pictures
    else:
        names = [*image_paths(field), *image_paths(other)]
        number_of = {name: number for number, name in enumerate(names)}
        pictures = torch.tensor([number_of[name] for name in names])
    ours, theirs = pictures.split([len(field), len(other)])
    return torch.isin(ours, theirs), torch.isin(theirs, ours)


def image_paths(split: Split) -> list[str]:
    if split.names is None:
        return [""] * len(split)
    return [os.path.realpath(name) for name in split.names]


def clips_of(field: Split, args: argparse.Namespace) -> Tensor:
    """They are sought in the field alone, so that its fixed camera is not taken for one clip."""
    if not args.find_copies:
        return torch.arange(len(field))
    prints = fingerprints(field, Path(args.data_dir))
    clips = likeness(prints, [str(label) for label in field.labels.tolist()]).clips
    return clips * (field.labels.max() + 1) + field.labels  # a clip has one class


def read_field(args: argparse.Namespace, data: Data) -> tuple[Split, Tensor, list[str]]:
    """The decoded field images that are new, which test images they give away, and warnings."""
    data_dir = Path(args.data_dir)
    field, warnings = list_field(args, data.classes)

    is_trained_on, _ = copies_of(field, data.train, args)
    if is_trained_on.all():
        raise Refusal("every --field image is in the training set: give new ones")
    if is_trained_on.any():
        names = some(image_paths(field[is_trained_on]))
        count = int(is_trained_on.sum())
        warnings.append(f"left out {count} field images that are in the training set: {names}")
        field = field[~is_trained_on]
    of_known_subjects = int(of_these_subjects(field, subjects_of(data.train)).sum())
    if of_known_subjects:
        warnings.append(
            f"{of_known_subjects} field images have the subject of a training image, "
            "so each is held out together with that subject's other images"
        )

    _, is_given_away = copies_of(field, data.test, args)
    is_given_away |= of_these_subjects(data.test, subjects_of(field))
    if is_given_away.any():
        count = int(is_given_away.sum())
        warnings.append(f"left out {count} test images, as copies or subjects of field images")

    field.families = joined_by_subject(clips_of(field, args), field.subjects)
    grey_bits = data.grey_bits or datasets.survey([field], data_dir)[0]
    view = View(args.image_size, grey_bits, whole=data.whole)
    return datasets.decode(field, view, data_dir, ("field", args.field)), is_given_away, warnings
