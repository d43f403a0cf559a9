"""Which of a user's images are new to every model. Only those may be scored."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import Data, Refusal, Split, datasets
from ..data.copies import joined_by_subject, likeness, of_these_subjects, subjects_of
from ..data.fingerprints import fingerprints, identities
from ..data.own import own_images
from ..data.splitting import BY_IMAGE, shared_scenes
from . import Json, Run, Study, evaluate

# If a smaller share of a run's training images can be found, they count as gone. A user may well
# have deleted a few bad ones.
LEAST_FOUND = 0.5
FIELD_FILE = "field.pt"  # what cure.py keeps of the field images, which may well be moved


class Images(NamedTuple):
    split: Split
    classes: list[str]  # that its labels stand for

    def class_names(self) -> list[str]:
        return [self.classes[label] for label in self.split.labels.tolist()]


class Novelty(NamedTuple):
    """Each has an entry for every image of a test set."""

    is_seen: Tensor  # a model was trained on it, on a copy of it, or on its subject
    shares_a_clip: Tensor  # with a training image
    shares_a_scene: Tensor  # likewise, but a rig counts too
    families: Tensor  # a number that the images of one picture, clip or subject share


def dataset_for_training(study: Study) -> Data | None:
    """--dataset with its training images, if it is the user's own and has any."""
    args = study.args
    if args.dataset and evaluate.is_users(args.dataset) and "for training" not in study.sets:
        with suppress(ValueError, OSError):
            path = Path(args.dataset)
            data = own_images(path, args.data_dir, args.columns, args.images_dir, BY_IMAGE)
            data.grey_bits, _ = datasets.survey(data.splits().values(), args.data_dir)
            study.sets["for training"] = data
    return study.sets.get("for training")


def images_of_run(study: Study, run: Run) -> list[Images]:
    """A run's training images, as far as they can be found in its own set or in --dataset."""
    if run.data:
        return [Images(run.data.train, run.data.classes)]
    data = None
    with suppress(ValueError, OSError):
        data = evaluate.read_set(study, run.config["dataset"], datasets.load_options(run.config))
    if not data and run.trained is not None:  # it may have moved
        data = dataset_for_training(study)
    if not data:
        return []

    found = []
    # The set has changed, so a random split may now fall elsewhere than it did.
    for split in [data.train, data.test] if data.random_split else [data.train]:
        if run.trained is not None:
            split = split[torch.isin(identities(split, study.args.data_dir), run.trained).any(1)]
        found.append(Images(split, data.classes))
    return found


def field_images(study: Study, run: Run) -> list[Images]:
    """Any images from the field that a run was trained on too."""
    if (run.folder / FIELD_FILE).exists():
        saved = torch.load(run.folder / FIELD_FILE, weights_only=True)
        labels = saved["labels"]
        subjects = np.array(saved["subjects"], dtype=object)
        split = Split(
            torch.empty(len(labels), 0), labels, subjects=subjects, prints=saved["prints"]
        )
        return [Images(split, run.record["classes"])]
    # A model.pt that has been taken out of its folder, or is older, finds them where they were.
    if run.config.get("field") and run.trained is not None:
        with suppress(ValueError, OSError):
            data = evaluate.read_set(study, run.config["field"])
            was_trained_on = torch.isin(identities(data.test, study.args.data_dir), run.trained)
            return [Images(data.test[was_trained_on.any(1)], data.classes)]
    return []


def training_images(study: Study, is_ood: bool) -> list[Images]:
    """What the models were trained on. Unless the user vouches for a set, that must be known."""
    found = []
    for run in study.runs():
        images = images_of_run(study, run)
        are_gone = sum(len(each.split) for each in images) < LEAST_FOUND * run.record["train"]
        if are_gone and not is_ood and evaluate.is_users(run.config["dataset"]):
            raise Refusal(
                f"there is no score: the training images of {run.path} are gone from "
                f"{run.config['dataset']}, and these may be copies of them. Put them "
                "back; or if these images are new, give them as --ood"
            )
        found += images + field_images(study, run)
    # A --model is taken to have been trained on the training split, if there is one.
    data = dataset_for_training(study) if study.args.model else None
    if data and not data.random_split:
        found.append(Images(data.train, data.classes))
    distinct = {id(each.split): each for each in found if len(each.split)}  # seeds share theirs
    return list(distinct.values())


def novelty(study: Study, test: Images, is_ood: bool) -> Novelty:
    split = test.split
    args = study.args
    trained = training_images(study, is_ood)

    # The very files and pictures that a run recorded
    is_seen = torch.zeros(len(split), dtype=torch.bool)
    test_identities = identities(split, args.data_dir)
    for run in study.runs():
        if run.trained is not None:
            is_known = torch.isin(test_identities, run.trained)
            is_seen |= is_known.any(1) if args.find_copies else is_known[:, 1]

    # Their copies, and their scenes
    clips = torch.arange(len(split))
    shares_a_clip = torch.zeros_like(is_seen)
    shares_a_scene = torch.zeros_like(is_seen)
    if args.find_copies:
        everything = [test, *trained]
        prints = torch.cat([fingerprints(each.split, args.data_dir) for each in everything])
        found = likeness(prints, [name for each in everything for name in each.class_names()])
        count = len(split)
        is_seen |= torch.isin(found.pictures[:count], found.pictures[count:])
        shares_a_clip = torch.isin(found.clips[:count], found.clips[count:])
        shares_a_scene = torch.isin(found.scenes[:count], found.scenes[count:])
        # A clip has one class. Where a scene has more, it is a place, and each class counts apart.
        clips = found.clips[:count] * len(test.classes) + split.labels

    # Their subjects. In a shifted set, a training list's name may be another patient's.
    subjects = [subjects_of(split)[is_seen.numpy()]]
    fields = [images for run in study.runs() for images in field_images(study, run)]
    subjects += [subjects_of(each.split) for each in (fields if is_ood else trained)]
    is_seen |= of_these_subjects(split, np.concatenate(subjects))
    families = joined_by_subject(clips, split.subjects)
    return Novelty(is_seen, shares_a_clip, shares_a_scene, families)


def is_among_training_files(study: Study, split: Split) -> bool:
    """Whether a run's own data set had some of these very files to train on."""
    files = set(() if split.names is None else split.names)
    trained = [images.split.names for run in study.runs() for images in images_of_run(study, run)]
    return any(names is not None and not files.isdisjoint(names) for names in trained)


def keep_new_images(
    study: Study, split: Split, data: Data, shift: str | None
) -> tuple[Split, Json]:
    """The images that are new to every model, and what that changes in their `TestSet.about`."""
    source = shift or study.args.dataset
    found = novelty(study, Images(split, data.classes), is_ood=bool(shift))
    if found.is_seen.all():
        cause = f"all {len(split)} images from {source} were trained on, or are copies of such"
        raise Refusal(f"there is no score: {cause}, or of the same subjects. Give new ones")
    about: Json = {"copies": int(found.is_seen.sum())}
    is_new = ~found.is_seen
    new = replace(split, families=found.families)[is_new]

    # Where the split is ours, we tell even of a scene that was too large to keep on one side.
    is_shared = found.shares_a_scene if data.random_split else found.shares_a_clip
    warnings = shared_scenes(is_shared[is_new])
    if shift and is_among_training_files(study, data.test):
        about["shifted"] = False
        warnings.append("it was trained on, so what is left of it is no shift")
    if not shift:
        has_unknown_past = any(run.config["dataset"] == datasets.CUSTOM for run in study.runs())
        has_no_test_split = data.is_unsplit or data.random_split
        about["maybe_trained_on"] = has_no_test_split and (
            has_unknown_past or bool(study.args.model)
        )
    study.warn_each((source, warning) for warning in warnings)
    return new, about
