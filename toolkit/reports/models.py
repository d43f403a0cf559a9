"""Call any network, ours or anyone's, in one way: RGB images in, a matrix of logits out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from .. import Refusal


class NotApplicable(Refusal):
    """A test cannot be run on this model or data. The message says why, and what to do."""


def device_of(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    return tensors[0].device if tensors else torch.get_default_device()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that BatchNorm neither learns nor minds the batch size."""
    modes = {module: module.training for module in model.modules()}
    try:
        with suppress(NotImplementedError):  # an exported model's mode is fixed
            model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def floats(images: Tensor) -> Tensor:
    """Images as uint8, or already in [0, 1] -> images in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images


def find_scores(output: object, image_count: int, class_count: int | None) -> Tensor:
    """Take the scores out of a tuple, a dict or an object with `.logits`.

    Of several tensors with a row for each image, one with a column for each class is preferred.
    """
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    parts = output if isinstance(output, tuple | list) else [output]

    matrices = []
    for part in parts:
        if isinstance(part, Tensor) and part.ndim > 0 and len(part) == image_count:
            matrices.append(part.reshape(image_count, -1))
    if not matrices:
        raise Refusal(f"the model returns a {type(output).__name__} with no logits in it")
    for matrix in matrices:
        if matrix.shape[1] == class_count:
            return matrix
    return matrices[0]


def call(model: nn.Module, images: Tensor, class_count: int | None = None) -> Tensor:
    """A model's scores as a matrix, whatever its precision and whatever it wraps them in."""
    images = floats(images)
    for weight in model.parameters():
        if weight.is_floating_point():
            images = images.to(weight.dtype)
            break
    scores = find_scores(model(images), len(images), class_count)
    at_least_float32 = torch.promote_types(scores.dtype, torch.float32)
    return scores.to(at_least_float32)


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, batch_size: int = 128) -> Tensor:
    """Images, as uint8 or in [0, 1] -> N x classes logits, on the CPU."""
    device = device_of(model)
    logits = []
    with evaluating(model):
        for batch in images.split(batch_size):
            logits.append(call(model, batch.to(device)).cpu())
    return torch.cat(logits)


class Ensemble(nn.Module):
    """The logarithm of several models' mean softmax. They must share their classes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([model(images) for model in self.models])  # models x N x classes
        log_of_sum = logits.log_softmax(2).logsumexp(0)
        return log_of_sum - math.log(len(self.models))
