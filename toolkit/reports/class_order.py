"""Check the order that was assumed for the outputs of a --model that names no classes."""

import math

import torch
from torch import Tensor

# Another order must gain this share of the images, and this many standard errors.
LEAST_GAIN = 0.25
STANDARD_ERRORS = 3


def best_order(guesses: Tensor, targets: Tensor, count: int) -> Tensor:
    """For each output, the class that it should stand for, to get the most of each class right."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    weights = 1 / targets.bincount()[targets]
    shares = torch.zeros(count, count).index_put_((guesses, targets), weights, accumulate=True)
    shares += 1e-6 * torch.eye(count)  # where it makes no difference, an output stays as it is
    return torch.from_numpy(linear_sum_assignment(shares, maximize=True)[1])


def far_better_order(guesses: Tensor, targets: Tensor, count: int) -> Tensor | None:
    """An order that would do far better than the assumed one, if there is any.

    Some order always fits a few images. So each half is scored by the best order for the other.
    """
    if len(targets) < 2:
        return None
    reordered = torch.empty_like(guesses)
    for half in (0, 1):
        order = best_order(guesses[1 - half :: 2], targets[1 - half :: 2], count)
        reordered[half::2] = order[guesses[half::2]]
    gains = (reordered == targets).float() - (guesses == targets).float()
    weights = 1 / (targets.bincount()[targets] * len(targets.unique()))  # every class counts alike
    gain = float((weights * gains).sum())
    standard_error = math.sqrt((weights * gains).square().sum())
    if gain < max(LEAST_GAIN, STANDARD_ERRORS * standard_error):
        return None
    return best_order(guesses, targets, count)
