"""Run models over many images, a batch at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from .. import Refusal, View
from .inputs import Options
from .models import predict
from .runs import Model

T = TypeVar("T")
Change = Callable[[Tensor], Tensor]  # of images in [0, 1]

FULL_BATCH_SIZE_UP_TO = 224  # pixels a side


def progress(items: Sequence[T], name: str) -> Iterable[T]:
    """The items, with a progress bar if they take more than two seconds."""
    return tqdm(items, name, delay=2, mininterval=1, leave=False)


def batch_size(view: View, args: Options) -> int:
    """--batch-size. Large images go in smaller batches, so that they need no more memory."""
    share = min(1, (FULL_BATCH_SIZE_UP_TO / view.size) ** 2)
    return max(1, int(args.batch_size * share))


def finite_logits(model: Model, batch: Tensor) -> Tensor:
    logits = predict(model.network, batch.clone(), len(batch))  # a model may alter its input
    if logits.log_softmax(1).isnan().any():
        name = model.run.path if model.run else "--model"
        raise Refusal(f"the logits of {name} are not finite")
    return logits


def all_logits(
    models: list[Model], images: dict[View, Tensor], args: Options, change: Change | None = None
) -> dict[Model, Tensor]:
    """Each model's logits, after any change to the images. Models of one view share that work."""
    parts: dict[Model, list[Tensor]] = {model: [] for model in models}
    for view, images_in_view in images.items():
        for batch in images_in_view.split(batch_size(view, args)):
            batch = batch.to(args.device) / 255
            if change:
                batch = change(batch)
            for model in models:
                if model.view == view:
                    parts[model].append(finite_logits(model, batch))
    return {model: torch.cat(parts[model]) for model in models}
