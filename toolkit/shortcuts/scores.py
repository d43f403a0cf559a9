"""Score a cue: how well do its features tell each class from all the others?

A score is a balanced accuracy, the mean of the accuracies on the class and on the rest. So guessing
is right half of the time, however many classes there are and however unequal. `truth` is boolean
throughout: N for one class, or N x K for K classes.
"""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

CHANCE = 0.5
FOLDS = 5
RIDGE = 0.05  # the penalty for each image, since features may outnumber images. Set by hand.


@dataclass(frozen=True)
class Score:
    """A balanced accuracy from 0 to 1, and its variance: single numbers, or one for each class."""

    accuracy: Tensor
    variance: Tensor

    def of_class(self, label: int) -> "Score":
        return Score(self.accuracy[label], self.variance[label])

    def overall(self) -> "Score":
        """The mean of K classes' scores. They are K - 1 questions: two classes ask the same one."""
        accuracy, variance = torch.stack([self.accuracy, self.variance], dim=1).mean(0)
        questions = len(self.accuracy) - 1
        return Score(accuracy, variance / questions)

    def margin(self, tries: int = 1) -> Tensor:
        """Half of a 95% interval, widened by Bonferroni's rule for the best of several `tries`."""
        deviations = NormalDist().inv_cdf(1 - 0.025 / tries)
        return deviations * self.variance.sqrt()

    def surely_above(self, bar: float | Tensor, tries: int = 1) -> Tensor:
        """Whether the whole interval is above the bar."""
        return self.accuracy - self.margin(tries) > bar


def stack_scores(scores: list[Score]) -> Score:
    """Each class's own score -> one Score for them all."""
    accuracies = torch.stack([score.accuracy for score in scores])
    variances = torch.stack([score.variance for score in scores])
    return Score(accuracies, variances)


def best_cut(values: Tensor, truth: Tensor, caution: float) -> Tensor:
    """The value above which to say "true". A false alarm costs `caution` times a miss."""
    ranked, order = values.sort(descending=True)
    worth = torch.where(truth, 1 / truth.sum(), -caution / (~truth).sum())  # of saying "true"
    gains = worth[order].cumsum(0)[:-1]  # of a cut just below each of the ranked values
    tied = ranked[:-1] == ranked[1:]  # no cut can fall between equal values
    best = gains.masked_fill(tied, -torch.inf).argmax()
    return (ranked[best] + ranked[best + 1]) / 2


def judge(values: Tensor, truth: Tensor, caution: float = 1) -> Score:
    """Score "a high value means true". Each half of the images is cut where suits the other."""
    even = slice(0, None, 2)
    odd = slice(1, None, 2)
    said = torch.empty_like(truth)
    said[even] = values[even] > best_cut(values[odd], truth[odd], caution)
    said[odd] = values[odd] > best_cut(values[even], truth[even], caution)

    # Each of these has two entries: for the class, and for the rest.
    right = torch.stack([(said & truth).sum(), (~said & ~truth).sum()])
    count = torch.stack([truth.sum(), (~truth).sum()])
    # Agresti and Coull add two right and two wrong answers, so even a perfect score has doubt.
    rate = (right + 2) / (count + 4)
    variances = rate * (1 - rate) / (count + 4)
    return Score(accuracy=(right / count).mean(), variance=variances.sum() / 4)


def held_out(features: Tensor, truth: Tensor) -> Tensor:
    """Ridge regression from N x D features to N x K classes. No image is in its own fit."""
    features = (features - features.mean(0)) / (features.std(0) + 1e-3)
    targets = truth.float() - truth.float().mean(0)
    penalty = RIDGE * len(features) * torch.eye(features.shape[1])
    gram = features.T @ features + penalty  # D x D
    moments = features.T @ targets  # D x K
    predictions = torch.empty_like(targets)
    for fold in range(FOLDS):
        x = features[fold::FOLDS]
        y = targets[fold::FOLDS]
        # Taking this fold's part out of both sums gives the fit to the other folds.
        weights = torch.linalg.solve(gram - x.T @ x, moments - x.T @ y)
        predictions[fold::FOLDS] = x @ weights
    return predictions


def probe(features: Tensor, truth: Tensor) -> Score:
    """Each class's score by these N x D features."""
    predictions = held_out(features, truth)
    class_count = truth.shape[1]
    return stack_scores([judge(predictions[:, k], truth[:, k]) for k in range(class_count)])
