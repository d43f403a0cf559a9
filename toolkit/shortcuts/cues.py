"""What the cues alone say of an image's class, for diagnose.py, cure.py and evaluate.py alike.

The cues are the border, the colours and the fine texture, which hardly show the object.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Data, Split, View, datasets, seeded
from ..data.copies import firsts_of, joined_by_subject, subjects_of
from ..reports import evaluate
from .features import border, cells, colours, fine_texture, resized
from .scores import FOLDS, RIDGE

# These were set by hand.
IMAGE_SIZE = 64  # pixels a side, at which the cues are read
MOST_IMAGES = 3000  # to which they are fitted
SCALES = torch.logspace(-1, 3, 25)  # that are tried, to turn the regression's outputs into logits
FIRM_LEAD = 0.5  # in probability, of another class over its own, for an image to contradict them
TELLING = 0.6  # of the way from guessing to certainty. Cues that get so far tell the class,
SUFFICING = 0.75  # and on images where they get this far, a cheat does as well as an honest model.


def cue_features(images: Tensor) -> Tensor:
    """The border, colours and texture of uint8 images, side by side."""
    rows = []
    for part in torch.arange(len(images)).split(32):
        batch = resized(images, part, IMAGE_SIZE) / 255
        rows.append(torch.cat([border(cells(batch)), colours(batch), fine_texture(batch)], dim=1))
    return torch.cat(rows)


def held_out_together(splits: list[Split]) -> Tensor:
    """For each image of these splits, the first of those of its picture, clip or subject.

    A clip with more of a class than a fold holds is taken for different objects under one camera.
    It is broken up, since that camera's ground may be the very shortcut.
    """
    labels = torch.cat([split.labels for split in splits])
    families = [split.families for split in splits if split.families is not None]
    pictures = [split.pictures for split in splits if split.pictures is not None]
    if not families or not pictures:
        return torch.arange(len(labels))
    firsts = firsts_of(torch.cat(families))
    pairs = firsts * (labels.max() + 1) + labels  # a number for each pair of a family and a class
    _, pair, sizes = pairs.unique(return_inverse=True, return_counts=True)
    is_too_large = sizes[pair] > labels.bincount()[labels] / FOLDS
    subjects = np.concatenate([subjects_of(split) for split in splits])
    must_stay = joined_by_subject(torch.cat(pictures), subjects)
    return torch.where(torch.isin(firsts, firsts[is_too_large]), must_stay, firsts)


def ridge(rows: Tensor, truth: Tensor) -> Tensor:
    """The weights, D x K, of a regression in which every class counts alike."""
    targets = truth.float()
    weights = targets @ (1 / targets.sum(0).clamp(min=1)) / truth.shape[1]
    weighted = rows.T * weights
    penalty = RIDGE * torch.eye(rows.shape[1])
    return torch.linalg.solve(weighted @ rows + penalty, weighted @ (targets - 1 / truth.shape[1]))


def held_out_beliefs(rows: Tensor, firsts: Tensor, known: Tensor, truth: Tensor) -> Tensor:
    """N x D features -> N x K of log p(class | features), as if the classes were of one size.

    It learns from the rows at the indices `known`, whose classes the boolean `truth` marks. No row
    is answered by a fit that saw any with the same entry in `firsts`.
    """
    std, mean = torch.std_mean(rows[known], dim=0, correction=0)
    rows = F.pad((rows - mean).div_(std + 1e-3), [0, 1], value=1)  # the 1 is for the intercept
    folds = torch.randperm(len(rows), generator=seeded(0))[firsts] % FOLDS
    outputs = torch.empty(len(rows), truth.shape[1])
    for fold in range(FOLDS):
        is_used = folds[known] != fold
        weights = ridge(rows[known[is_used]], truth[is_used])
        outputs[folds == fold] = rows[folds == fold] @ weights
    losses = [F.cross_entropy(scale * outputs[known], truth.float()) for scale in SCALES]
    best_scale = SCALES[torch.stack(losses).argmin()]
    return outputs.mul_(best_scale).log_softmax(1)


def cue_beliefs(train: Split, class_count: int, others: Tensor | None = None) -> Tensor:
    """log p(class | cues) for each training image, held out, and then for any other images."""
    rows = cue_features(train.images)
    if others is not None:
        rows = torch.cat([rows, cue_features(others)])
    firsts = torch.cat([held_out_together([train]), torch.arange(len(train), len(rows))])
    known = datasets.stratified(train.labels, MOST_IMAGES).nonzero()[:, 0]
    return held_out_beliefs(rows, firsts, known, F.one_hot(train.labels[known], class_count))


def get_so_far(accuracy: float, class_count: int, share: float) -> bool:
    """Whether an accuracy, in percent, is this share of the way from guessing to certainty."""
    guessing = 100 / class_count
    return accuracy >= guessing + share * (100 - guessing)


class CueFinding(NamedTuple):
    """On held-out training images. Both figures are in percent."""

    accuracy: float  # the mean over the classes
    contradicted: float  # the images that the cues firmly take for another class
    class_count: int

    @property
    def tells(self) -> bool:
        return get_so_far(self.accuracy, self.class_count, TELLING)

    def in_words(self) -> str:
        text = (
            f"The border, colours and texture alone name the class of {self.accuracy:.0f}% of the "
            f"training images, where guessing gives {100 / self.class_count:.0f}%."
        )
        if self.tells:
            return f"{text} So a model can cheat."
        return f"{text} That clears no model, since a shortcut may be of another kind."


def cue_finding(data: Data, data_dir: Path) -> CueFinding:
    """Files are read again at the cues' own size, so that every command finds the same."""
    train = data.train.at_most(MOST_IMAGES)
    if train.names is not None and os.path.isabs(train.names[0]) and not data.planted:
        view = View(IMAGE_SIZE, data.grey_bits, whole=data.whole)
        train = datasets.decode(replace(train, files=train.names), view, data_dir, train.names[0])
    chances = cue_beliefs(train, len(data.classes)).exp()
    scores = evaluate.accuracy(chances.argmax(1), train.labels)
    own_chances = chances[torch.arange(len(train)), train.labels]
    contradicts = chances.amax(1) - own_chances > FIRM_LEAD
    return CueFinding(
        accuracy=scores["balanced"],
        contradicted=evaluate.percent(contradicts),
        class_count=len(train.labels.unique()),
    )
