"""The training images that a diagnosis examines."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .. import Data, seeded
from .features import cells, extract, middle, resized
from .scores import Score, probe

# These were set by hand, to weigh the time taken against the width of a score's interval.
TOTAL = 3000  # images, shared out among the classes, but with a class's quota between the next two
SMALLEST_QUOTA = 50
LARGEST_QUOTA = 500
MOST_IMAGES = 20_000  # with hundreds of classes the quota shrinks again, to bound the memory

PAINT = 128  # mid-grey


@dataclass(frozen=True)
class Sample:
    """N images of K classes. What several detectors need is computed once, at its first use."""

    images: Tensor  # uint8, N x 3 x H x W, square
    truth: Tensor  # bool, N x K: whether each image is of each class
    classes: list[str]
    names: list[str]  # each image's absolute path or, in a set without files, its number
    grey_bits: int | None = None  # the bit depth by which deep grey files were scaled
    groups: Tensor | None = None  # those that a user's list names

    @property
    def size(self) -> int:
        """Pixels a side."""
        return self.images.shape[-1]

    @property
    def labels(self) -> Tensor:
        """Each image's index into `classes`."""
        return self.truth.nonzero()[:, 1]

    @cached_property
    def grid(self) -> Tensor:
        """The features of each place, N x 32 x 8 x 8."""
        return extract(cells, self.images)

    @cached_property
    def middle_score(self) -> Score:
        """How well the middle of the image, where the object most often is, tells each class."""
        return probe(middle(self.grid), self.truth)

    def painted(self, keep: Tensor) -> "Sample":
        """The same images, but grey wherever `keep` is false."""
        return replace(self, images=self.images.where(keep, PAINT))


def choose_images(labels: Tensor, family: Tensor, fewest: int) -> Tensor:
    """Some indices, class by class, of the classes that have at least `fewest` distinct images.

    A held-out image would be given away by its copies, so the first of a family stands for it.
    """
    present = labels.unique()
    quota = min(max(TOTAL // len(present), SMALLEST_QUOTA), LARGEST_QUOTA)
    quota = max(min(quota, MOST_IMAGES // len(present)), fewest)
    shuffled = torch.randperm(len(labels), generator=seeded(0))
    distinct = shuffled[family[shuffled] == shuffled]
    chosen = []
    for label in present:
        members = distinct[labels[distinct] == label][:quota]
        if len(members) >= fewest:
            chosen += members.tolist()
    return torch.tensor(chosen, dtype=torch.long)


def take_sample(data: Data, chosen: Tensor, size: int) -> Sample:
    """The chosen training images at this size, with the classes that occur among them."""
    assert data.train.names is not None
    labels = data.train.labels[chosen]
    present = labels.unique()
    # A planted set's groups are the answer, which the diagnosis must find for itself.
    groups = None if data.train.groups is None or data.planted else data.train.groups[chosen]
    return Sample(
        images=resized(data.train.images, chosen, size),
        truth=labels[:, None] == present,
        classes=[data.classes[label] for label in present],
        names=data.train.names[chosen.numpy()].tolist(),
        grey_bits=data.grey_bits,
        groups=groups,
    )
