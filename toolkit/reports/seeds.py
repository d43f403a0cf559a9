"""Sum up the scores of runs that differ only in their seed."""

import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from .results import Row

T = TypeVar("T")
Statistic = Callable[[list[float]], float | None]


def mean_or_none(numbers: list[float]) -> float | None:
    return statistics.mean(numbers) if numbers else None


def stdev_or_none(numbers: list[float]) -> float | None:
    return statistics.stdev(numbers) if len(numbers) > 1 else None


def combine(scores: Sequence[object], statistic: Statistic) -> object:
    """Apply a statistic to each number in scores of one shape, however deep it lies.

    So the mean of {"a": [1, None]} and {"a": [3, 5]} is {"a": [2, 5]}.
    """
    if isinstance(scores[0], dict):
        dicts = cast(list[dict[str, object]], scores)
        combined = {}
        for key in dicts[0]:
            combined[key] = combine([each.get(key) for each in dicts], statistic)
        return combined
    if isinstance(scores[0], list):
        lists = cast(list[list[object]], scores)
        return [combine(column, statistic) for column in zip(*lists, strict=True)]
    numbers = [score for score in scores if score is not None]
    return statistic(cast(list[float], numbers))


def summarise(runs: list[T]) -> Row[T]:
    mean = cast(T, combine(runs, mean_or_none))
    sd = cast(T, combine(runs, stdev_or_none)) if len(runs) > 1 else None
    return {"mean": mean, "sd": sd, "runs": runs}
