"""Score models on the images that check a cure. Accuracies are in percent."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict

import torch
from torch import Tensor

from ..reports import evaluate
from ..reports.leads import paired_difference
from ..shortcuts.cues import SUFFICING, get_so_far

SMALL_GAIN = 2.0  # points of accuracy. A gain of no more than this is not worth proving.


class Score(TypedDict):
    accuracy: float
    interval: list[float]  # 95%
    images: int
    parts: dict[str, float]  # the accuracy on each class, or each pair of a class and a group


class Gain(TypedDict):
    """One model's accuracy less another's, on the same images."""

    difference: float
    interval: list[float]  # 95%


def weights_of(parts: list[str]) -> Tensor:
    """For each image, a weight with which every part counts alike."""
    sizes = Counter(parts)
    return 1 / torch.tensor([sizes[part] for part in parts], dtype=torch.double)


def exact_interval(right: float, count: float) -> list[float]:
    """Clopper and Pearson's, at 95%. On so few images, Wilson's is too narrow near 100%."""
    from scipy.special import betaincinv  # slow to import

    wrong = count - right
    low = betaincinv(right, wrong + 1, 0.025) if right > 0 else 0
    high = betaincinv(right + 1, wrong, 0.975) if wrong > 0 else 1
    return [100 * float(low), 100 * float(high)]


def score(hits: Tensor, parts: list[str], families: Tensor | None) -> Score:
    """The mean of the accuracies on the parts, of which each image names its own."""
    by_part = {str(part): accuracy for part, accuracy in evaluate.tally(hits, parts).items()}
    accuracy = sum(by_part.values()) / len(by_part)

    # Kish's effective size allows for the unequal weights, and for a family's being drawn as one.
    weights = weights_of(parts)
    if families is not None:
        weights = families.bincount(weights)
    count = float(weights.sum().square() / weights.square().sum())
    interval = exact_interval(count * min(accuracy / 100, 1), count)
    in_order = dict(sorted(by_part.items()))
    return Score(accuracy=accuracy, interval=interval, images=len(hits), parts=in_order)


@dataclass
class Check:
    """The field images or, with none, the training images by their groups. An entry for each."""

    parts: list[str]  # its class, or its pair of a class and a group
    families: Tensor  # a number that it shares with all of its picture, clip or subject
    cue_hits: Tensor  # whether the cues alone name its class
    class_count: int
    absent: list[str] = field(default_factory=list)  # the classes of which the field has no image
    lone: list[str] = field(default_factory=list)  # those of which it has one picture or subject

    def score(self, hits: Tensor) -> Score:
        return score(hits, self.parts, self.families)

    def gain(self, hits: Tensor, other: Tensor) -> Gain:
        found = paired_difference(hits[None], other[None], self.families, weights_of(self.parts))
        return Gain(difference=found["difference"], interval=found["interval"])

    @cached_property
    def part_numbers(self) -> Tensor:
        number_of = {part: number for number, part in enumerate(sorted(set(self.parts)))}
        return torch.tensor([number_of[part] for part in self.parts])

    @property
    def cues_alone(self) -> float:
        return self.score(self.cue_hits)["accuracy"]

    @property
    def cues_suffice(self) -> bool:
        return get_so_far(self.cues_alone, self.class_count, SUFFICING)

    @property
    def too_few(self) -> bool:
        """A lone picture cannot be both learned from and held out. And one class is no test."""
        return bool(self.lone) or len(set(self.parts)) == 1
