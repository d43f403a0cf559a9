"""Cut a test set from the training images, and say what its score must be read with."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .. import Data, Split, datasets, some
from .bursts import find_bursts
from .copies import firsts_of, joined_by_subject, relate
from .fingerprints import read_fingerprints

Choose = Callable[[Tensor], Tensor]  # labels -> a fixed choice of them, as a boolean mask

# The values of `split_rule`. A run records its own, so that it keeps its split.
BY_IMAGE = 0  # each image goes its own way
BY_BURST = 1  # bursts and subjects stay together, and count as one image of their first's class
BY_FAMILY = 2  # pictures, clips and subjects stay together, and each class keeps its share

# A class keeps its share if it has from half to three times the test images that it should.
# So of two clips, one can be tested.
LEAST_SHARE = 0.5
MOST_SHARE = 3


def fifth_of_each_class(labels: Tensor) -> Tensor:
    """A fixed choice, as a boolean mask. It rounds up, so it has an image of every class."""
    return datasets.positions(labels) < 0.2


@dataclass
class Choice:
    """What is held out so far. A family is given as its number of images of each class."""

    totals: list[int]  # of each class's images
    targets: list[int]  # how many of them should be tested
    tested: list[int]  # and how many are

    def can_hold(self, family: Counter[int]) -> bool:
        """Whether each class would still have a training image."""
        return all(self.tested[k] + count < self.totals[k] for k, count in family.items())

    def cost(self, family: Counter[int]) -> float:
        """By how much holding it would take its classes further from their targets."""
        change = 0.0
        for k, count in family.items():
            excess = self.tested[k] - self.targets[k]
            change += ((excess + count) ** 2 - excess**2) / self.totals[k]
        return change

    def hold(self, family: Counter[int]) -> None:
        for k, count in family.items():
            self.tested[k] += count


def hold_families(labels: Tensor, families: Tensor, wanted: Tensor) -> Tensor:
    """Choose whole families with about the `wanted` images of each class, as a boolean mask."""
    members: dict[int, Counter[int]] = defaultdict(Counter)
    queues: dict[int, list[int]] = defaultdict(list)  # each class's families, in a fixed shuffle
    order = datasets.positions(labels)[firsts_of(families)].argsort(stable=True)
    for family, label in zip(families[order].tolist(), labels[order].tolist(), strict=True):
        if label not in members[family]:
            queues[label].append(family)
        members[family][label] += 1

    choice = Choice(labels.bincount().tolist(), wanted.tolist(), [0] * len(wanted))
    held: set[int] = set()
    for label in sorted(queues, key=lambda label: len(queues[label])):  # the least free go first
        free = [family for family in queues[label] if family not in held]
        for family in free:
            is_short = choice.tested[label] < choice.targets[label]
            if is_short and choice.can_hold(members[family]) and choice.cost(members[family]) < 0:
                choice.hold(members[family])
                held.add(family)
        possible = [family for family in free if choice.can_hold(members[family])]
        if possible and choice.targets[label] and not choice.tested[label]:  # all are too large
            least_bad = min(possible, key=lambda family: choice.cost(members[family]))
            choice.hold(members[least_bad])
            held.add(least_bad)
    return torch.isin(families, torch.tensor(sorted(held), dtype=torch.long))


def hold_by_family(train: Split, choose: Choose) -> Tensor:
    """Keep families together. If a class would lose its share by that, its clips are let go."""
    assert train.families is not None and train.pictures is not None
    labels = train.labels
    if len(train.families.unique()) == len(train):
        return choose(labels)
    class_count = int(labels.max()) + 1
    wanted = labels[choose(labels)].bincount(minlength=class_count)
    held = hold_families(labels, train.families, wanted)

    tested = labels[held].bincount(minlength=class_count)
    is_off = (tested < LEAST_SHARE * wanted) | (tested > MOST_SHARE * wanted.clamp(min=1))
    if not is_off.any():
        return held
    must_stay = joined_by_subject(train.pictures, train.subjects)
    is_let_go = torch.isin(train.families, train.families[is_off[labels]])
    families = torch.where(is_let_go, must_stay, firsts_of(train.families))
    return hold_families(labels, families, wanted)


def hold_by_burst(train: Split, choose: Choose, data_dir: Path) -> Tensor:
    assert train.files is not None
    bursts = find_bursts(read_fingerprints(train.files, data_dir, whole=False))
    firsts, family = joined_by_subject(bursts, train.subjects).unique(return_inverse=True)
    return choose(train.labels[firsts])[family]


def hold(data: Data, choose: Choose, data_dir: Path, split_rule: int, find_copies: bool) -> Tensor:
    """Which training images to set aside for testing, as a boolean mask."""
    if split_rule == BY_FAMILY:
        relate(data, data_dir, find_copies)
        return hold_by_family(data.train, choose)
    if split_rule == BY_BURST:
        return hold_by_burst(data.train, choose, data_dir)
    return choose(data.train.labels)


def untested_classes(test: Split, classes: list[str]) -> list[str]:
    """A warning, if some classes have no image among those that are scored."""
    present = set(test.labels.tolist())
    absent = [name for label, name in enumerate(classes) if label not in present]
    if not absent or not present:
        return []
    return [f"the score says nothing of {some(absent)}, of which no image is tested"]


def shared_scenes(shares_a_scene: Tensor) -> list[str]:
    """A warning, if any of the scored images is marked as being of a training image's scene."""
    if not shares_a_scene.any():
        return []
    count = f"{int(shares_a_scene.sum())} of the {len(shares_a_scene)} scored images"
    return [
        f"{count} show the same scene as some training image. That is fine for different objects "
        "under one camera. If they are frames of one clip, the score is too high: keep each clip "
        "in one split, or name it as the subject in a list"
    ]
