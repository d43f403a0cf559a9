"""--ood corruptions: the test images under noise, blur, weather and the like."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Split, blaming
from .batches import all_logits, progress
from .inputs import Options
from .results import SEVERITIES
from .runs import Model
from .testsets import TestSet

SMALLEST_SIZE = 32  # the library refuses smaller images
TAKE_A_SEED = ("impulse_noise", "glass_blur")  # the others draw from numpy's global generator


def corruption_names() -> list[str]:
    with blaming("no corruptions", "run pip install imagecorruptions-imaug"):
        from imagecorruptions import get_corruption_names
    return get_corruption_names("all")


def corrupt(images: Tensor, name: str, severity: int, seeds: Iterator[int]) -> Tensor:
    """Corrupt images in [0, 1], each with the next of the `seeds`."""
    import imagecorruptions

    size = images.shape[-1]
    large = F.interpolate(images, max(size, SMALLEST_SIZE), mode="bilinear")
    arrays = (255 * large).round().byte().permute(0, 2, 3, 1).cpu().numpy()  # N x H x W x 3

    changed = []
    for array in arrays:
        seed = next(seeds)
        np.random.seed(seed)
        if name in TAKE_A_SEED:
            changed.append(imagecorruptions.corrupt(array, severity, name, seed=seed))
        else:
            changed.append(imagecorruptions.corrupt(array, severity, name))

    large = torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2).to(images.device) / 255
    return F.interpolate(large, size, mode="bilinear", antialias=True)


def score_corruptions(
    clean: TestSet, names: list[str], models: list[Model], args: Options
) -> TestSet:
    """A scored set with a group for each corruption and severity. Its images are not kept."""
    count = len(clean.split)
    cells = list(product(names, SEVERITIES))
    parts = []
    for name, severity in progress(cells, "corruptions"):
        seeds = cycle(range(count))  # an image's seed is its number, in every model's view
        change = partial(corrupt, name=name, severity=severity, seeds=seeds)
        parts.append(all_logits(models, clean.images, args, change))
    logits = {}
    for model in models:
        logits[model] = torch.cat([part[model] for part in parts])

    labels = clean.split.labels.repeat(len(cells))
    groups = torch.arange(len(cells)).repeat_interleave(count)
    no_images = torch.empty(len(labels), 0)
    about = clean.about.copy()
    about["shifted"] = True
    about["images_in_all"] *= len(cells)
    return replace(
        clean,
        groups=[f"{name}/{severity}" for name, severity in cells],
        split=Split(no_images, labels, groups),
        about=about,
        logits=logits,
    )
