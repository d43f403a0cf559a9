"""Which of a user's images are new to every model. Only those may be scored."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import Data, Refusal, Split, datasets
from ..data.copies import joined_by_subject, likeness, of_these_subjects, subjects_of
from ..data.fingerprints import fingerprints, identities
from .runs import Model, Run
from .sources import Sources, is_users

# If a smaller share of a run's training images can be found, they count as gone. A user may well
# have deleted a few bad ones.
LEAST_FOUND = 0.5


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


def images_of_run(run: Run, sources: Sources) -> list[Images]:
    """A run's training images, as far as they can be found in its own set or in --dataset."""
    if run.data:
        return [Images(run.data.train, run.data.classes)]
    sets: list[Data] = []
    with suppress(ValueError, OSError):
        sets.append(sources.read(run.config["dataset"], datasets.load_options(run.config)))
    dataset = sources.args.dataset
    if not sets and run.trained is not None and dataset and is_users(dataset):  # it may have moved
        with suppress(ValueError, OSError):
            sets.append(sources.read_for_training(dataset))

    found = []
    for data in sets:
        # The set has changed, so a random split may now fall elsewhere than it did.
        for split in [data.train, data.test] if data.random_split else [data.train]:
            if run.trained is not None:
                known = torch.isin(identities(split, sources.args.data_dir), run.trained)
                split = split[known.any(1)]
            found.append(Images(split, data.classes))
    return found


def field_images(run: Run, sources: Sources) -> list[Images]:
    """Any images from the field that a run was trained on too, if they are still there."""
    field = run.config.get("field")
    if not field:
        return []
    try:
        data = sources.read(field)
    except (ValueError, OSError):
        return []
    assert run.trained is not None
    was_trained_on = torch.isin(identities(data.test, sources.args.data_dir), run.trained).any(1)
    return [Images(data.test[was_trained_on], data.classes)]


def training_images(models: list[Model], sources: Sources, is_ood: bool) -> list[Images]:
    """What the models were trained on. Unless the user vouches for a set, that must be known."""
    dataset = sources.args.dataset
    found = []
    for model in models:
        if model.run:
            images = images_of_run(model.run, sources)
            count = sum(len(each.split) for each in images)
            are_gone = count < LEAST_FOUND * model.run.data_record["train"]
            if are_gone and not is_ood and is_users(model.run.config["dataset"]):
                raise Refusal(
                    f"there is no score: the training images of {model.run.path} are gone from "
                    f"{model.run.config['dataset']}, and these may be copies of them. Put them "
                    "back; or if these images are new, give them as --ood"
                )
            found += images + field_images(model.run, sources)
        elif dataset and is_users(dataset):
            # A --model is taken to have been trained on the training split, if there is one.
            with suppress(ValueError, OSError):
                data = sources.read_for_training(dataset)
                if not data.random_split:
                    found.append(Images(data.train, data.classes))
    distinct = {id(each.split): each for each in found if len(each.split)}  # seeds share theirs
    return list(distinct.values())


def may_be_trained_on(data: Data, models: list[Model]) -> bool:
    """Whether nothing says that some model has not seen these images of --dataset."""
    has_no_test_split = data.is_unsplit or data.random_split
    has_unknown_past = [
        not model.run or model.run.config["dataset"] == datasets.CUSTOM for model in models
    ]
    return has_no_test_split and any(has_unknown_past)


def novelty(test: Images, models: list[Model], sources: Sources, is_ood: bool) -> Novelty:
    split = test.split
    args = sources.args
    trained = training_images(models, sources, is_ood)

    # The very files and pictures that a run recorded
    is_seen = torch.zeros(len(split), dtype=torch.bool)
    test_identities = identities(split, args.data_dir)
    for model in models:
        if model.run and model.run.trained is not None:
            is_known = torch.isin(test_identities, model.run.trained)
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

    # Their subjects. In another list, the same name may be another patient's.
    subjects = [subjects_of(split)[is_seen.numpy()]]
    if not is_ood:
        subjects += [subjects_of(each.split) for each in trained]
    is_seen |= of_these_subjects(split, np.concatenate(subjects))
    families = joined_by_subject(clips, split.subjects)
    return Novelty(is_seen, shares_a_clip, shares_a_scene, families)
