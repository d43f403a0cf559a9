"""How likely each class is by an image's cues alone, for cure.py's offsets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Data, Split, seeded
from ..data.copies import firsts_of
from .features import border, cells, colours, fine_texture, resized

# These were set by hand.
IMAGE_SIZE = 64  # pixels a side, at which the cues are read
FOLDS = 5
PENALTY = 0.01  # on the squared weights, since there may be more features than images
FEWEST_IN_A_PAIR = 2  # images of a class in a group, since a single one may be a slip


def logistic(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Fit a linear classifier to N x D features."""
    mean = features.mean(0)
    std = features.std(0).nan_to_num() + 1e-3
    standardised = (features - mean) / std
    # The usual initialisation would draw random numbers, and so change the training that follows.
    layer = nn.utils.skip_init(nn.Linear, features.shape[1], classes)
    weight = nn.init.zeros_(layer.weight)
    bias = nn.init.zeros_(layer.bias)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss_and_gradients() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(layer(standardised), labels) + PENALTY * weight.square().sum()
        loss.backward()
        return loss

    optimiser.step(loss_and_gradients)
    # Fold the standardisation into the layer, so that it takes the features as they are.
    weight.data /= std
    bias.data -= weight.data @ mean
    return layer.requires_grad_(False)


def cue_features(images: Tensor) -> Tensor:
    """The border, colours and texture of uint8 images, side by side."""
    rows = []
    for part in torch.arange(len(images)).split(32):
        batch = resized(images, part, IMAGE_SIZE) / 255
        rows.append(torch.cat([border(cells(batch)), colours(batch), fine_texture(batch)], dim=1))
    return torch.cat(rows)


def cue_model(images: Tensor, labels: Tensor, classes: int, family: Tensor) -> Tensor:
    """log p(class | cues) for uint8 images, each from a model that has not seen its family.

    A family is the images of one picture, clip or subject. `family` has, for each image,
    the index of the first of them.
    """
    features = cue_features(images)
    folds = torch.randperm(len(images), generator=seeded(0))[family] % FOLDS
    logits = torch.zeros(len(images), classes)
    for fold in folds.unique():
        held_out = folds == fold
        if held_out.all():  # nothing is left to fit to, so the classes stay equally likely
            continue
        classifier = logistic(features[~held_out], labels[~held_out], classes)
        logits[held_out] = classifier(features[held_out])
    return logits.log_softmax(1)


def groups_cross_classes(train: Split) -> bool:
    """Whether a list's groups can tell a class from its source.

    They cannot if each class keeps to one group, or each group to one class.
    """
    if train.groups is None:
        return False
    pairs, sizes = torch.stack([train.labels, train.groups]).unique(dim=1, return_counts=True)
    labels, groups = pairs[:, sizes >= FEWEST_IN_A_PAIR]
    return len(labels) > max(len(labels.unique()), len(groups.unique()))


def cue_offsets(data: Data) -> Tensor:
    """log p(class | cues) for each training image, as if the classes were of one size.

    Added to the logits inside the training loss, it leaves a head nothing to gain from what the
    cues tell already. This is the product of experts of Clark, Yatskar and Zettlemoyer (2019).
    """
    train = data.train
    classes = len(data.classes)
    family = torch.arange(len(train)) if train.families is None else firsts_of(train.families)
    logits = cue_model(train.images, train.labels, classes, family)
    class_sizes = train.labels.bincount(minlength=classes).clamp(min=1)
    return (logits - class_sizes.log()).log_softmax(1)
