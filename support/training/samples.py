"""samples.png: what the networks see."""

import io
import math
import textwrap

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

from ..files import SIGNATURE

GAP, LABEL_WIDTH = 4, 170  # in pixels


def draw_samples(rows: dict[str, Tensor]) -> bytes:
    """A PNG file with a labelled row for each batch of images in [0, 1]."""
    import torchvision  # slow to import

    images = torch.cat([*rows.values()]).float().cpu().clamp(0, 1)
    size = images.shape[-1]
    if size <= 256:  # enlarge by a whole factor, so that the pixels stay sharp
        images = F.interpolate(images, size * math.ceil(128 / size), mode="nearest")
    else:
        images = F.interpolate(images, 256, mode="area")
    grid = torchvision.utils.make_grid(images, len(images) // len(rows), GAP, pad_value=1)
    grid = F.pad(grid, [LABEL_WIDTH, 0], value=1)
    picture = Image.fromarray((255 * grid).round().byte().permute(1, 2, 0).numpy())

    font = ImageFont.load_default(18)
    for row, label in enumerate(rows):
        middle = LABEL_WIDTH / 2, (row + 0.5) * (images.shape[-1] + GAP)
        text = textwrap.fill(label, 16)
        ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm", align="center")
    signature = PngImagePlugin.PngInfo()
    signature.add_text(*SIGNATURE)
    file = io.BytesIO()
    picture.save(file, "png", compress_level=1, pnginfo=signature)
    return file.getvalue()
