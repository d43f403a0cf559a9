"""A tiny set with a shortcut: stripes tell the class, and the ground's shade may tell it too."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision.transforms.functional import to_pil_image

LABELS = torch.arange(120) % 2


def scenes(settings=LABELS, size=32, grey=False):
    """The class is the way of some stripes in the middle. The setting is the ground's shade."""
    grounds = torch.rand(len(LABELS), 1 if grey else 3, 6, 6).expand(-1, 3, -1, -1)
    images = (
        0.45 * F.interpolate(grounds, size, mode="bilinear") + 0.5 * settings[:, None, None, None]
    )
    middle, stripes = slice(size // 4, -size // 4), torch.arange(size // 2) // 2 % 2
    for image, label in zip(images, LABELS, strict=True):
        pattern = stripes.roll(int(torch.randint(4, ()))).expand(size // 2, -1)
        image[:, middle, middle] = 0.2 * torch.rand(()) + 0.6 * (pattern.T if label else pattern)
    return images


def write(root, images):
    for i, (image, label) in enumerate(zip(images, LABELS.tolist(), strict=True)):
        (folder := Path(root, "test" if i < 30 else "train", "ab"[label])).mkdir(0o777, True, True)
        to_pil_image(image).save(folder / f"{i}.png")
    return root
