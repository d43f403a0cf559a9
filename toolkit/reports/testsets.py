"""Make a test set that is fair to every model: new images, of classes that they all know."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from .. import Data, Refusal, Split, View, datasets, some
from ..data.splitting import shared_scenes, untested_classes
from .classes import match
from .models import NotApplicable
from .results import Origin, Size
from .runs import Model
from .scores import independent_count
from .sources import Sources, is_users
from .unseen import Images, may_be_trained_on, novelty

CORRUPTED = ("imagenet-c", "tiny-imagenet-c", "cifar10-c")  # a group is "corruption/severity"


@dataclass
class TestSet:
    classes: list[str]  # those that every model knows
    groups: list[str]
    split: Split  # for the labels, groups and names
    images: dict[View, Tensor]  # uint8, as each model wants them
    outputs: dict[Model, Tensor]  # each model's output for each of the classes
    about: Origin
    planted: bool  # an image's group is the class whose shortcut it has
    warnings: list[str]  # that its score must be read with
    logits: dict[Model, Tensor] = field(default_factory=dict)  # once it has been scored

    def targets(self, model: Model) -> Tensor:
        """The right answer for each image, as one of this model's outputs."""
        return self.outputs[model][self.split.labels]

    def hits(self, model: Model) -> Tensor:
        return self.logits[model].argmax(1) == self.targets(model)

    def class_names(self, indices: Tensor) -> list[str]:
        """The true class of each of these images."""
        return [self.classes[label] for label in self.split.labels[indices]]

    def largest(self) -> Tensor:
        """The images at the largest size that any model takes."""
        return max(self.images.values(), key=lambda images: images.shape[-1])

    def size(self) -> Size:
        chance = 100 * int(self.split.labels.bincount().max()) / len(self.split)
        if chance == 100:  # there is one class, but a guess would still be among all of a model's
            first_model = next(iter(self.outputs))
            chance = 100 / len(first_model.classes)
        independent = independent_count(len(self.split), self.split.families)
        return Size(images=len(self.split), independent=independent, chance=chance)


def keep_new_images(
    split: Split, data: Data, source: str, models: list[Model], sources: Sources, is_ood: bool
) -> tuple[Split, list[str]]:
    """The images that are new to every model, with their families, and any warning about them."""
    single_models = [model for model in models if not model.is_ensemble]
    found = novelty(Images(split, data.classes), single_models, sources, is_ood)
    if found.is_seen.all():
        cause = f"all {len(split)} images from {source} were trained on, or are copies of such"
        raise Refusal(f"there is no score: {cause}, or of the same subjects. Give new ones")
    is_new = ~found.is_seen
    # Where the split is ours, we tell even of a scene that was too large to keep on one side.
    is_shared = found.shares_a_scene if data.random_split else found.shares_a_clip
    split = replace(split, families=found.families)
    return split if is_new.all() else split[is_new], shared_scenes(is_shared[is_new])


# Choosing and preparing the images


def names_where(mask: Tensor, names: list[str]) -> list[str]:
    return [name for name, is_chosen in zip(names, mask.tolist(), strict=True) if is_chosen]


def keep_known_classes(data: Data, known: Tensor, source: str) -> Split:
    """The test images of the classes that are `known`, which is a mask over all the classes."""
    if known.all():
        return data.test
    if known[data.test.labels.unique()].sum() < 2:
        cause = f"{source} has fewer than two classes that all the models know"
        unknown = names_where(~known, data.classes)
        raise NotApplicable(f"{cause}: name its folders ({some(unknown)}) as they do")
    return data.test[known[data.test.labels]]


def keep_few(split: Split, source: str, limit: int | None, sample: int) -> Split:
    """At most `limit` images. A corrupted set keeps a sample of each corruption and severity."""
    if source not in CORRUPTED or split.groups is None:
        return split.at_most(limit)
    count = min(limit, sample) if limit else sample
    kept = []
    for group in split.groups.unique():
        members = (split.groups == group).nonzero()[:, 0]
        kept.append(members[datasets.stratified(split.labels[members], count)])
    return split[torch.cat(kept)]


def decode_for(
    models: list[Model], split: Split, source: str, data_dir: Path, grey_bits: int | None = None
) -> dict[View, Tensor]:
    """The images in each model's view. A model with no scale for deep grey gets `grey_bits`."""
    cache_key = "evaluate", source, len(split)
    images = {}
    for model in models:
        if model.view not in images:
            view = model.view
            if view.grey_bits is None:
                view = view._replace(grey_bits=grey_bits)
            images[model.view] = datasets.decode(split, view, data_dir, cache_key).images
    return images


def make_test_set(
    data: Data, source: str, models: list[Model], sources: Sources, is_ood: bool, sample: int | None
) -> TestSet:
    """A set's test images, or a `sample` of them. `is_ood` says that it is not --dataset."""
    args = sources.args
    outputs = {model: torch.tensor(match(data.classes, model.classes)) for model in models}
    known = (torch.stack(list(outputs.values())) >= 0).all(0)  # for each class

    split = keep_known_classes(data, known, source)
    split = keep_few(split, source, args.limit if is_ood else args.test_limit, args.sample)
    count_with_copies = len(split)
    warnings: list[str] = []
    if is_users(source):
        split, warnings = keep_new_images(split, data, source, models, sources, is_ood)
    if not is_ood and known.all():  # any unknown classes are named already
        warnings += untested_classes(split, data.classes)
    copies = count_with_copies - len(split)
    split = split.at_most(sample)
    images = decode_for(models, split, source, args.data_dir, data.grey_bits)

    present = torch.zeros_like(known)
    present[split.labels] = True
    about = Origin(
        source=data.source,
        random_split=data.random_split,
        shifted=is_ood,
        maybe_trained_on=is_users(source) and not is_ood and may_be_trained_on(data, models),
        images_in_all=len(data.test),
        copies=copies,
        unknown_classes=names_where(~known, data.classes),
        classes=int(present.sum()),
        classes_in_all=len(data.classes),
    )

    # Number the classes that remain from 0. A shifted set keeps only those that it has images of.
    remaining = present if is_ood else known
    new_label = remaining.cumsum(0) - 1
    return TestSet(
        classes=names_where(remaining, data.classes),
        groups=data.groups,
        split=replace(split, labels=new_label[split.labels]),
        images=images,
        outputs={model: indices[remaining] for model, indices in outputs.items()},
        about=about,
        planted=data.planted,
        warnings=warnings,
    )
