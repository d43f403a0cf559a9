"""samples.png: what the networks see."""

import math
import textwrap

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor


def draw_samples(rows: dict[str, Tensor]) -> Image.Image:
    """A labelled row for each batch of images in [0, 1]."""
    import torchvision

    images = torch.cat([*rows.values()]).float().cpu().clamp(0, 1)
    size, columns = images.shape[-1], len(images) // len(rows)
    side = size * math.ceil(128 / size) if size <= 256 else 256  # small pixels stay sharp
    images = F.interpolate(images, side, mode="nearest" if size <= 256 else "area")
    grid = torchvision.utils.make_grid(images, columns, padding=4, pad_value=1)
    grid = F.pad(grid, [170, 0], value=1)
    picture = Image.fromarray((255 * grid).round().byte().permute(1, 2, 0).numpy())
    for i, label in enumerate(rows):
        middle, font = (85, (i + 0.5) * (side + 4)), ImageFont.load_default(18)
        text = "\n".join(textwrap.wrap(label, 16))
        ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm", align="center")
    return picture
