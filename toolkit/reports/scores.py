"""Accuracies and their intervals, in percent. A "hit" is True where an answer is right."""

import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations


class Accuracy(TypedDict):
    """The lists are indexed by class or group, and have None where there is no image."""

    accuracy: float
    worst_class: float
    interval: list[float]
    balanced: float  # the mean over classes
    per_class: list[float | None]
    worst_group: NotRequired[float]  # of the pairs of a class and a group
    per_group: NotRequired[list[float | None]]
    per_class_and_group: NotRequired[list[list[float | None]]]


class Difference(TypedDict):
    difference: float
    interval: list[float]


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


def percent_or_none(hits: Tensor) -> float | None:
    """None if there is nothing to score: an empty group has no accuracy, which is not 0."""
    return percent(hits) if len(hits) else None


def tally(hits: Tensor, keys: Sequence[Hashable]) -> dict[Hashable, float]:
    """The accuracy for each key that occurs, in time that grows with the images alone."""
    right = Counter(key for key, hit in zip(keys, hits.tolist(), strict=True) if hit)
    return {key: 100 * right[key] / count for key, count in Counter(keys).items()}


def independent_count(count: int, families: Tensor | None) -> float:
    """As how many independent images a set counts, if a family's are all right or all wrong.

    This is Kish's effective size. For families of one size, it is their number.
    """
    if families is None:
        return count
    sizes = families.unique(return_counts=True)[1]
    return count**2 / int(sizes.square().sum())


def wilson_interval(hits: Tensor, families: Tensor | None = None) -> list[float]:
    """Wilson's 95% interval for an accuracy. The images of a family count as one."""
    count = independent_count(len(hits), families)
    return wilson(int(hits.sum()) * count / len(hits), count)


def wilson(right: float, count: float) -> list[float]:
    """The same, from the number of right answers among `count` independent ones."""
    z_squared = Z_95**2
    centre = right + z_squared / 2
    margin = (z_squared * right * (1 - right / count) + z_squared**2 / 4) ** 0.5
    low = 100 * (centre - margin) / (count + z_squared)
    high = 100 * (centre + margin) / (count + z_squared)
    return [low, high]


def accuracy(guesses: Tensor, labels: Tensor, groups: Tensor | None = None) -> Accuracy:
    """Class indices -> accuracy over images, classes, groups, and pairs of class and group."""
    hits = guesses == labels
    all_classes = range(int(labels.max()) + 1)
    by_class = tally(hits, labels.tolist())
    result = Accuracy(
        accuracy=percent(hits),
        worst_class=min(by_class.values()),
        interval=wilson_interval(hits),
        balanced=statistics.mean(by_class.values()),
        per_class=[by_class.get(label) for label in all_classes],
    )
    if groups is None:
        return result

    all_groups = range(int(groups.max()) + 1)
    by_group = tally(hits, groups.tolist())
    pairs = list(zip(labels.tolist(), groups.tolist(), strict=True))
    by_pair = tally(hits, pairs)
    result["worst_group"] = min(by_pair.values())
    result["per_group"] = [by_group.get(group) for group in all_groups]
    result["per_class_and_group"] = []
    for label in all_classes:
        result["per_class_and_group"].append([by_pair.get((label, group)) for group in all_groups])
    return result


def paired_difference(hits: Tensor, other: Tensor, families: Tensor | None = None) -> Difference:
    """Two seeds x images tables of hits -> the first's lead in accuracy, with a 95% interval.

    It allows for the draw of the images, which the two share, and for the spread of any seeds.
    The images of a family are drawn together.
    """
    from scipy.special import stdtrit  # Student's quantile, without the slow scipy.stats

    leads = hits.double().mean(0) - other.double().mean(0)  # one for each image
    lead = float(leads.mean())
    count = len(leads)

    # Each source of chance has a variance and degrees of freedom. The first is the images.
    # The second term is half a family each way (Agresti and Min). Without it, two models that agree
    # on a few images would be known to be equal.
    members = torch.arange(count) if families is None else families
    _, family, sizes = members.unique(return_inverse=True, return_counts=True)
    deviations = torch.zeros(len(sizes)).double().index_add_(0, family, leads - lead)
    squares = float(deviations.square().sum() + sizes.double().square().mean())
    variances = [squares / count**2]
    freedoms = [max(len(sizes) - 1, 1)]
    for seeds in (hits, other):
        if len(seeds) > 1:
            accuracies = seeds.double().mean(1)
            variances.append(float(accuracies.var()) / len(seeds))
            freedoms.append(len(seeds) - 1)

    # Welch's formula gives the degrees of freedom of their sum.
    variance = sum(variances)
    terms = [part**2 / freedom for part, freedom in zip(variances, freedoms, strict=True)]
    total_freedom = variance**2 / sum(terms)

    margin = float(stdtrit(total_freedom, 0.975)) * variance**0.5
    low = max(lead - margin, -1)
    high = min(lead + margin, 1)
    return Difference(difference=100 * lead, interval=[100 * low, 100 * high])
