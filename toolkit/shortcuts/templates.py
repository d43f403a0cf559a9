"""Learn a small pattern that recurs in some images, and find it wherever it lies.

Matching works on `detail`, the images' fine edges. Throughout, `own` is the detail of one class's
images and `others` that of the other classes'. A place is the row and column of a template's upper
left corner. The constants were set by hand, and are checked by benchmarks/photographs/diagnoses.py:
`watermark` and `stamp` have marks that move, and their unbiased twins must show none.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import seeded

FAINT_EDGE = 13  # out of 255: all edges well above this contrast count alike
SMALLEST_TEMPLATE = 7  # pixels a side; between these two, it is about a sixth of the image
LARGEST_TEMPLATE = 11
CANDIDATES = 64  # patches that are tried as the template
MEAN_IMAGE_SHARE = 0.1  # about this share of them come from the class's mean image
ROUNDS = [(20, 8), (32, 8), (64, 1)]  # in each: the images to match in, and the templates to keep
OUTLINE_STRENGTH = 0.2  # out of 1: the mean detail that a pixel needs to be part of the outline


class Matches(NamedTuple):
    """The best match of each of T templates in each of N images."""

    strength: Tensor  # N x T: the correlation, from -1 to 1
    places: Tensor  # N x T x 2


def box_sum(images: Tensor, side: int) -> Tensor:
    """The sum over each side x side window, as differences of running totals."""
    running = F.pad(images, [1, 0, 1, 0]).cumsum(-1)
    across = running[..., side:] - running[..., :-side]
    running = across.cumsum(-2)
    return running[..., side:, :] - running[..., :-side, :]


def detail(images: Tensor) -> Tensor:
    """Each pixel less the mean around it, squashed so that faint edges count as strong ones do."""
    padded = F.pad(images.float(), [1, 1, 1, 1], "replicate")
    fine = images - box_sum(padded, 3) / 9
    squared_contrast = fine.square().sum(1, keepdim=True)
    return fine / (squared_contrast + FAINT_EDGE**2).sqrt()


def match(details: Tensor, templates: Tensor) -> Matches:
    """Slide T x 3 x side x side templates over the images, and keep each one's best place."""
    units = F.normalize(templates.flatten(1)).view_as(templates)
    energy = box_sum(details.square().sum(1, keepdim=True), templates.shape[-1])
    lengths = (energy + 1).sqrt()  # of each window; the 1 keeps a blank window from matching
    strengths = []
    indices = []
    for part, part_lengths in zip(details.split(8), lengths.split(8), strict=True):
        correlations = F.conv2d(part, units).div_(part_lengths)  # 8 x T x rows x columns
        best = correlations.flatten(2).max(2)
        strengths.append(best.values)
        indices.append(best.indices)
    index = torch.cat(indices)
    columns = lengths.shape[-1]
    places = torch.stack([index // columns, index % columns], dim=-1)
    return Matches(torch.cat(strengths), places)


def patches_of(details: Tensor, side: int) -> Tensor:
    """A view of every window -> N x rows x columns x 3 x side x side."""
    windows = details.unfold(2, side, 1).unfold(3, side, 1)
    return windows.permute(0, 2, 3, 1, 4, 5)


def candidate_templates(own: Tensor, others: Tensor, side: int) -> Tensor:
    """A random choice of patches, which favours those with strong edges."""
    mean_image = own.mean(0) - others.mean(0)  # it shows a mark too faint to see in one image
    sources = torch.cat([own, mean_image[None]])
    energy = box_sum(sources.square().sum(1), side)  # sources x rows x columns
    strongest = energy.amax((1, 2), keepdim=True)
    odds = (energy / (strongest + 1e-6)) ** 4 + 1e-9
    odds[-1] *= MEAN_IMAGE_SHARE * odds.sum() / odds[-1].sum()
    drawn = torch.multinomial(odds.flatten(), CANDIDATES, replacement=True, generator=seeded(0))
    source, row, column = np.unravel_index(drawn.numpy(), odds.shape)
    return patches_of(sources, side)[source, row, column]


def refine_templates(templates: Tensor, own: Tensor, others: Tensor, survivors: int) -> Tensor:
    """Keep those that favour the class most, and replace each by the mean of its best matches."""
    matches = match(own, templates)
    own_best = matches.strength.topk(len(own) // 2, dim=0)  # images x T
    rival_best = match(others, templates).strength.topk(len(others) // 4, dim=0)
    # The very best match is left out, since it may be the patch that the template was cut from.
    lead = own_best.values[1:].mean(0) - rival_best.values.mean(0)

    images = own_best.indices
    places = matches.places[images, torch.arange(len(templates))]  # images x T x 2
    rows, columns = places.unbind(-1)
    matched = patches_of(own, templates.shape[-1])[images, rows, columns]
    return matched.mean(0)[lead.topk(survivors).indices]


def learn_template(own: Tensor, others: Tensor) -> Tensor:
    """The patch that recurs most in `own` and least in `others` -> 1 x 3 x side x side."""
    side = min(max(own.shape[-1] // 6 + 1, SMALLEST_TEMPLATE), LARGEST_TEMPLATE)
    templates = candidate_templates(own, others, side)
    for count, survivors in ROUNDS:
        templates = refine_templates(templates, own[:count], others[:count], survivors)
    return templates


def over_image(canvas: Tensor, place: list[int]) -> Tensor:
    """A view of the part of a canvas that lies over an image whose template is at this place.

    A canvas is 2H x 2W, and has the template at (H, W). So it can hold any image, lined up.
    """
    size = canvas.shape[-1] // 2
    row, column = place
    top = size - row
    left = size - column
    return canvas[..., top : top + size, left : left + size]


def find_outline(details: Tensor, places: list[list[int]], side: int) -> Tensor:
    """The whole mark, of which the template may be only a part, as a mask on a canvas.

    When the images are lined up on the template, their scenes cancel out and the mark remains.
    """
    from scipy import ndimage  # slow to import

    size = details.shape[-1]
    total = torch.zeros(3, 2 * size, 2 * size)
    count = torch.zeros(2 * size, 2 * size)
    for image, place in zip(details, places, strict=True):
        over_image(total, place).add_(image)
        over_image(count, place).add_(1)
    noise = 3 * count.sqrt()  # what unrelated scenes could add up to by chance
    noise[size : size + side, size : size + side] = 0  # the template is known to be no accident
    edges = total.norm(dim=0) > torch.maximum(OUTLINE_STRENGTH * count, noise)
    filled = ndimage.binary_closing(edges, np.ones((5, 5)))
    return torch.from_numpy(filled)
