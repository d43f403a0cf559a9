"""Find what gives a data set's labels away, and print the commands that cure it.

    python diagnose.py --dataset photos

A shortcut is something that tells the class and should not. So we hide the object, and ask how
well each class can still be told from the others: by a mark, the border, the colours, the fine
texture, or the files themselves. Every answer is scored on training images that were held out.

With --find, the script also writes masks, with which either training script redraws the marks, the
backgrounds or the border. All of this is our own, and is in neither paper.
"""

import argparse
import importlib.util
import json
import os
import shlex
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import datasets
    import support
    from support.data.splits import positions, seeded
    from support.evaluation.figures import heat
    from support.evaluation.markdown import escape, table
    from support.evaluation.report import Report
    from support.shortcuts.cues import border, cells, colours, corners, extract, middle, resized
else:
    from . import datasets, support
    from .support.data.splits import positions, seeded
    from .support.evaluation.figures import heat
    from .support.evaluation.markdown import escape, table
    from .support.evaluation.report import Report
    from .support.shortcuts.cues import border, cells, colours, corners, extract, middle, resized

__all__ = ["diagnose", "parse_args"]

FEWEST = 20  # distinct images, for a class to be judged
CHANCE = torch.tensor([0.5, 0.0])  # a score is a balanced accuracy and its variance
# A cue tells the labels if it is surely above these: over all classes, or for one.
BARS = dict.fromkeys(["background", "colour", "texture"], (0.80, 0.90)) | {"files": (0.70, 0.75)}
FIXED_BAR, MOVING_BAR = 0.70, 0.80  # the same for one class's mark; a part of an object may recur
WIDE_CUES = ["background", "colour", "texture"]  # each shows in the other two
VIT, VIT_SIZE = "timm/vit_small_patch14_reg4_dinov2.lvd142m", 168


# Scoring a cue. Each class is told from all the others, so guessing is right half of the time,
# however many classes there are and however unequal.


def sample(labels: Tensor, family: Tensor) -> Tensor:
    """Some indices, class by class. One image stands for its copies, which would give it away."""
    quota = min(max(3000 // len(labels.unique()), 50), 500)
    order = torch.randperm(len(labels), generator=seeded(0))
    order = order[family[order] == order]
    members = (order[labels[order] == label][:quota] for label in labels.unique())
    return torch.cat([order[:0], *(each for each in members if len(each) >= FEWEST)])


def judge(values: Tensor, truth: Tensor, caution: float = 1) -> Tensor:
    """Score "high means true". Each half is cut where the other would best be."""
    said = torch.empty_like(truth)
    for half in (0, 1):
        (ranked, order), other = values[1 - half :: 2].sort(descending=True), truth[1 - half :: 2]
        gain = torch.where(other, 1 / other.sum(), -caution / (~other).sum())[order].cumsum(0)
        cut = gain[:-1].masked_fill(ranked[:-1] == ranked[1:], -torch.inf).argmax()
        said[half::2] = values[half::2] > (ranked[cut] + ranked[cut + 1]) / 2
    right = torch.stack([(said & truth).sum(), (~said & ~truth).sum()])
    count = torch.stack([truth.sum(), (~truth).sum()])
    rate = (right + 2) / (count + 4)  # Agresti and Coull's: even a perfect score has some doubt
    return torch.stack([(right / count).mean(), (rate * (1 - rate) / (count + 4)).sum() / 4])


def held_out(features: Tensor, truth: Tensor) -> Tensor:
    """Ridge regression from N x D features to N x K classes, in five folds."""
    features = (features - features.mean(0)) / (features.std(0) + 1e-3)
    targets = truth.float() - truth.float().mean(0)
    gram = features.T @ features + 0.05 * len(features) * torch.eye(features.shape[1])
    moments = features.T @ targets
    values = torch.empty_like(targets)
    for fold in range(5):
        x, y = features[fold::5], targets[fold::5]
        values[fold::5] = x @ torch.linalg.solve(gram - x.T @ x, moments - x.T @ y)
    return values


def probe(features: Tensor, truth: Tensor) -> Tensor:
    """Each class's score by these features."""
    return torch.stack([*map(judge, held_out(features, truth).T, truth.T)])


def overall(scores: Tensor) -> Tensor:
    """The mean of K classes' scores. They are K - 1 questions: two classes ask the same one."""
    return scores.mean(0) / torch.tensor([1, len(scores) - 1])


def margin(scores: Tensor, tries: int = 1) -> Tensor:
    """Half of a 95% interval, widened by Bonferroni's rule for the best of several `tries`."""
    return NormalDist().inv_cdf(1 - 0.025 / tries) * scores[..., 1].sqrt()


def above(scores: Tensor, bar: float | Tensor, tries: int = 1) -> Tensor:
    return scores[..., 0] - margin(scores, tries) > bar


# Marks. Objects and scenes vary, but a mark is the same pixels in image after image. We look for
# one in some images of a class, and score it on the rest. Images are uint8 here.


@dataclass
class Mark:
    """One class's mark. One that moves also has a template, a shape and a cut."""

    score: Tensor
    region: Tensor  # H x W: everywhere that it was seen
    template: Tensor | None = None  # 1 x 3 x side x side
    shape: Tensor | None = None  # 2H x 2W: its outline, with the template's corner at (H, W)
    cut: Tensor | None = None  # how well the template must match
    label: int = 0


def alike(pixels: Tensor, colour: Tensor) -> Tensor:
    """Where ... x 3 x H x W pixels have this colour, give or take the noise of JPEG."""
    return (pixels - colour.short()).abs().amax(-3) <= 12


def fixed_mark(own: Tensor, others: Tensor, blank: Tensor) -> Mark | None:
    """Pixels that have one colour in most images of this class, and not in the others."""
    from scipy import ndimage

    seen = min(len(own) // 2, len(others) // 2, 64)
    usual = own[:seen].median(0).values
    evidence = (alike(own[:seen], usual).float() - alike(others[:seen], usual).float()).mean(0)
    evidence[alike(usual, blank)] = 0  # a gap in the object is no mark
    core = evidence >= 0.7 * evidence.max()
    distance = torch.from_numpy(ndimage.distance_transform_edt(~core))
    if evidence.max() < 0.4 or core.float().mean() > 1 / 3 or distance.max() <= 3:
        return None
    if evidence[(distance > 2) & (distance <= 4)].quantile(0.75) > evidence.max() / 4:
        return None  # it fades out, as the sky does, where a mark would end
    colour = usual.flatten(1)[:, evidence.argmax(), None, None]
    elsewhere = [alike(x, colour)[:, distance > 3].any(1).float().mean() for x in (own, others)]
    if elsewhere[0] - elsewhere[1] > 0.3:
        return None  # the class has this colour wherever one looks
    # Resizing and JPEG smear a mark. Add the pixels that differ more than those further out do.
    own, others = own.float(), others.float()
    effect = (own.mean(0) - others.mean(0)) / (torch.maximum(own.std(0), others.std(0)) + 16)
    y, x = ndimage.distance_transform_edt(distance <= 3, return_indices=True)[1]
    smeared = (effect - effect[:, y, x]).abs().amax(0) > 0.15 + 2 / len(own) ** 0.5
    shares = [alike(each[seen:], usual)[:, core].float().mean(1) for each in (own, others)]
    return Mark(judge_mark(shares[0], shares[1], caution=1), core | smeared)


def judge_mark(own: Tensor, others: Tensor, caution: float) -> Tensor:
    values = torch.cat([own, others])
    return judge(values, torch.arange(len(values)) < len(own), caution)


def box_sum(images: Tensor, side: int) -> Tensor:
    sums = F.pad(images, [1, 0, 1, 0]).cumsum(-1)
    sums = (sums[..., side:] - sums[..., :-side]).cumsum(-2)
    return sums[..., side:, :] - sums[..., :-side, :]


def detail(images: Tensor) -> Tensor:
    """Each pixel less the mean around it, squashed so that faint edges count as strong ones do."""
    fine = images - box_sum(F.pad(images.float(), [1] * 4, "replicate"), 3) / 9
    return fine / (fine.square().sum(1, keepdim=True) + 13**2).sqrt()


def match(details: Tensor, templates: Tensor) -> tuple[Tensor, Tensor]:
    """Each template's best correlation in each image, N x T, and its corner there, N x T x 2."""
    units = F.normalize(templates.flatten(1)).view_as(templates)
    lengths = (box_sum(details.square().sum(1, keepdim=True), units.shape[-1]) + 1).sqrt()
    pairs = zip(details.split(8), lengths.split(8), strict=True)
    found = [F.conv2d(part, units).div_(length).flatten(2).max(2) for part, length in pairs]
    best, where = map(torch.cat, zip(*found, strict=True))
    return best, torch.stack([where // lengths.shape[-1], where % lengths.shape[-1]], dim=-1)


def learn_template(own: Tensor, others: Tensor) -> Tensor:
    """Try 64 patches with strong edges. Keep those that recur, as the mean of their matches."""
    side = min(max(own.shape[-1] // 6 + 1, 7), 11)
    sources = torch.cat([own, (own.mean(0) - others.mean(0))[None]])  # the mean shows faint marks
    patches = sources.unfold(2, side, 1).unfold(3, side, 1).permute(0, 2, 3, 1, 4, 5)
    energy = box_sum(sources.square().sum(1), side)
    odds = (energy / (energy.amax((1, 2), keepdim=True) + 1e-6)) ** 4 + 1e-9
    odds[-1] *= 0.1 * odds.sum() / odds[-1].sum()
    seeds = torch.multinomial(odds.flatten(), 64, True, generator=seeded(0))
    templates = patches[np.unravel_index(seeds.numpy(), odds.shape)]
    for count, survivors in ((20, 8), (32, 8), (64, 1)):
        best, places = match(own[:count], templates)
        best, images = best.topk(len(best) // 2, dim=0)
        rivals = match(others[:count], templates)[0]
        rivals = rivals.topk(len(rivals) // 4, dim=0).values
        lead = best[1:].mean(0) - rivals.mean(0)  # the first match may be the patch itself
        y, x = places[images, torch.arange(len(templates))].unbind(-1)
        templates = patches[images, y, x].mean(0)[lead.topk(survivors).indices]
    return templates


def moving_mark(own: Tensor, others: Tensor) -> Mark | None:
    """A small pattern that is somewhere in most images of this class, and in few others."""
    from scipy import ndimage

    seen, size = min(len(own) // 2, len(others) // 2, 64), own.shape[-1]
    own, others = detail(own), detail(others)
    template = learn_template(own[:seen], others[:seen])
    best, places = (each[:, 0] for each in match(own, template))
    rivals = match(others[seen:], template)[0][:, 0]
    score = judge_mark(best[seen:], rivals, caution=4)
    cut = rivals.quantile(0.98)
    if not above(score, 0.5) or (best > cut).sum() < 2:
        return None
    # Line the images up on the mark. Their scenes then cancel out, and its whole outline remains.
    total, count = torch.zeros(3, 2 * size, 2 * size), torch.zeros(2 * size, 2 * size)
    hits = places[best > cut].tolist()
    for image, place in zip(own[best > cut], hits, strict=True):
        view(total, place).add_(image)
        view(count, place).add_(1)
    noise = 3 * count.sqrt()
    noise[size : size + template.shape[-1], size : size + template.shape[-1]] = 0
    outline = total.norm(dim=0) > torch.maximum(0.2 * count, noise)
    shape = torch.from_numpy(ndimage.binary_closing(outline, np.ones((5, 5))))
    covered = torch.stack([view(shape, place) for place in hits])
    again = match(own[best > cut].masked_fill(covered[:, None], 0), template)[0]
    if shape.sum() > size**2 / 3 or again.median() > cut:
        return None  # a whole scene recurs, or a texture that is all over the image
    often = covered.float().mean(0)
    region = ndimage.binary_propagation(often > 0.05, mask=often > 0)  # without stray matches
    return Mark(score, torch.from_numpy(region), template, shape, cut)


def view(aligned: Tensor, place: list[int]) -> Tensor:
    """The part of a 2H x 2W picture that lies over an image whose mark is at this place."""
    size, (y, x) = aligned.shape[-1] // 2, place
    return aligned[..., size - y : 2 * size - y, size - x : 2 * size - x]


def local_marks(images: Tensor, truth: Tensor) -> list[Mark]:
    """A few outer cells that tell two classes apart, as the rest of the image does not. This
    finds a mark that varies, as a date does, or one that several classes share.
    """
    grid, labels, counts = extract(cells, images).flatten(2), truth.nonzero()[:, 1], truth.sum(0)
    values = torch.stack([held_out(cell, truth) for cell in grid.unbind(2)])  # 64 x N x K
    lead, mean_by_class = values[:, truth][:, :, None] - values, (truth / counts).T
    means = mean_by_class @ lead  # 64 x K x K: of one class's images, over another class
    right = mean_by_class @ (lead > (means - means.mT)[:, labels] / 2).float()
    accuracy = (right + right.mT) / 2
    usual, outer = accuracy.quantile(0.8, dim=0), F.pad(torch.zeros(4, 4), [2] * 4, value=1)
    best = (accuracy := accuracy * outer.view(64, 1, 1)).amax(0)
    variance = (best * (1 - best) + 0.02) * (1 / counts + 1 / counts[:, None]) / 4
    scores = torch.stack([best, variance], dim=2)
    sure, marks = above(scores, (usual + 0.05).clamp(min=0.75), 16 * best.numel()), []
    telling = (accuracy > (best + usual) / 2) & sure
    for k in (sure.sum(1) == sure.sum(1).max().clamp(min=1)).nonzero()[:, 0].tolist():
        halves = F.interpolate(telling[:, k].any(1).view(1, 1, 8, 8).float(), 16)
        region = F.interpolate(F.max_pool2d(halves, 3, 1, 1), images.shape[-1])[0, 0] > 0
        marks.append(Mark(scores[k, (best[k] * sure[k]).argmax()], region, label=k))
    return marks


def mark_masks(marks: list[Mark], images: Tensor, size: int) -> Tensor:
    """True where there is no mark. Where a mask lies could tell the class, so one serves all."""
    covered = torch.zeros(1, 1, size, size, dtype=torch.bool)
    for mark in marks:
        covered |= mark.region
    moving = [mark for mark in marks if mark.template is not None]
    if covered.float().mean() < 0.5 or not moving:
        return ~covered
    # Marks that roam would hide too much. Every image loses one piece of the same shape instead:
    # its mark or, if it has none, whatever is most like one.
    masks = mark_masks([mark for mark in marks if mark.template is None], images, size)
    masks = masks.repeat(len(images), 1, 1, 1)
    templates, shapes, cuts = zip(*((m.template, m.shape, m.cut) for m in moving), strict=True)
    shape = F.pad(torch.stack(shapes).any(0), [8] * 4)
    for part in torch.arange(len(images)).split(256):
        padded = F.pad(detail(resized(images, part, size)), [4] * 4)  # a mark may touch the edge
        best, places = match(padded, torch.cat(templates))
        likeliest = (best - torch.stack(cuts)).argmax(1)
        for i, place in zip(part, places[torch.arange(len(part)), likeliest].tolist(), strict=True):
            masks[i] &= ~view(shape, place)[4:-4, 4:-4]
    return masks


def find_marks(images: Tensor, truth: Tensor) -> tuple[list[Mark], Tensor, Tensor]:
    """The marks, each class's score by its mark, and the images with the marks painted over."""
    size, class_count = images.shape[-1], truth.shape[1]
    centre = probe(middle(extract(cells, images)), truth)
    order = torch.randperm(len(images), generator=seeded(0))
    blank = images[order[:100]].transpose(0, 1).flatten(1).median(1).values[:, None, None]
    if alike(images[order[:100]], blank).float().mean() < 1 / 3:
        blank = torch.tensor(-255)  # these objects do not stand on an empty page
    inner, marks = slice(size // 4, size - size // 4), list[Mark]()
    scores, painted = CHANCE.repeat(class_count, 1), images
    # What recurs in the middle may be a part of the object. It has to tell more than the whole
    # middle does, or else be the same pixels in nearly every image.
    searches = (partial(fixed_mark, blank=blank), FIXED_BAR, 0.96), (moving_mark, MOVING_BAR, 1.0)
    for search, bar, enough in searches:
        found = []
        for k in tqdm(range(class_count), "looking for marks", delay=10, leave=False):
            own, others = order[truth[order, k]][:200], order[~truth[order, k]]
            if (mark := search(painted[own], painted[others[: max(100, len(own))]])) is None:
                continue
            central = mark.region[inner, inner].sum() >= mark.region.sum() / 4
            if not central or above(mark.score, min(centre[k, 0].item(), enough)):
                found.append(replace(mark, label=k))
                scores[k] = max(scores[k], mark.score, key=lambda score: score[0].item())
        if any(above(mark.score, bar, class_count) for mark in found):
            marks += [mark for mark in found if above(mark.score, bar - 0.1)]  # more are likely
            painted = images.where(mark_masks(marks, images, size), 128)
    for mark in local_marks(painted, truth) if blank.ndim == 0 else ():  # a stroke would pass too
        marks, scores[mark.label] = [*marks, mark], mark.score
        painted = painted.where(~mark.region, 128)
    return marks, scores, painted


# The diagnosis


def examine(images: Tensor, truth: Tensor, names: Any, classes: Any) -> tuple[Any, list[Mark]]:
    """What each cue tells, with any marks painted over so that they do not speak for the others."""
    marks, mark_scores, images = find_marks(images, truth)
    features = {"background": border(grid := extract(cells, images))}
    features["colour"] = extract(colours, images)
    features["texture"] = extract(support.shortcuts.cues.fine_texture, images)
    if os.path.isabs(names[0]):  # the images have files
        features["files"] = support.shortcuts.cues.file_facts(names)
        if not marks and any(
            abs(support.data.masks.proportions(n) - 1) > 0.05 for n in names[::20]
        ):
            whole = [datasets.read_image(name, images.shape[-1], crop=0) for name in names]
            beyond, mark_scores, _ = find_marks(torch.stack(whole), truth)  # what the crop cuts off
            marks = [Mark(m.score, ~inner_part(images.shape[-1]), label=m.label) for m in beyond]
    scores = {cue: probe(each, truth) for cue, each in features.items()}
    centre = probe(middle(grid), truth)

    # From here on, entry 0 is for all the classes together, and entry k + 1 is for class k.
    def accuracy(each: Tensor) -> Tensor:
        return torch.cat([overall(each)[:1], each[:, 0]])

    strong = {}
    for cue, each in scores.items():
        together, alone = above(overall(each), BARS[cue][0]), above(each, BARS[cue][1], len(each))
        strong[cue] = torch.cat([together[None], alone])
    background, colour, texture = (accuracy(scores[cue]) for cue in WIDE_CUES)
    # Set aside glimpses of the object. Its outline shows in the spectrum, and its size in the
    # amounts of colour. It may reach the border, but seldom the corners.
    blame = {cue: each.clone() for cue, each in strong.items()}
    blame["texture"] &= texture >= accuracy(centre)
    blame["colour"] &= colour >= accuracy(centre) - 0.07
    blame["colour"][1:] &= colour[1:] >= centre[:, 0] - 0.01
    blame["background"] &= background >= accuracy(centre) - 0.07
    blame["background"] &= accuracy(probe(corners(grid), truth)) > 0.7
    # A tint or a blur shows in the border too, and a background in the colours and the spectrum.
    # We blame the background if it tells the most, or if both its colours and its pattern tell.
    most = background > torch.maximum(colour, texture) + 0.01
    pattern = accuracy(probe(extract(support.shortcuts.cues.corner_pattern, images), truth))
    both = strong["colour"] & (pattern > 0.8)
    blame["background"] &= most | both | ~(blame["colour"] | blame["texture"])
    blame["colour"] &= ~blame["background"]
    blame["texture"] &= ~blame["background"]
    if any(blame[cue][0] for cue in WIDE_CUES):  # then it explains the single classes too
        blame |= {cue: blame[cue] & blame[cue][0] for cue in WIDE_CUES}
    if (own := backdrops(images, truth)).sum() <= 2:  # no other cue explains a backdrop or two
        blame["background"][1:] |= own

    everywhere = len({mark.label for mark in marks}) == len(mark_scores)
    cues = {"marks": summarise("suspect" if marks else "weak", everywhere, mark_scores, classes)}
    for cue, each in scores.items():
        mean, doubt = overall(each), margin(overall(each))
        finding = "unsure" if doubt > 0.05 and mean[0] + doubt > BARS[cue][0] else "weak"
        finding = "suspect" if blame[cue].any() else "explained" if strong[cue].any() else finding
        cues[cue] = summarise(finding, bool(blame[cue][0]), each, classes)
    return cues, marks


def summarise(finding: str, in_all: bool, scores: Tensor, classes: list[str]) -> dict[str, Any]:
    """One cue's entry in results.json, in percent, with the classes that it tells best first."""

    def percent(score: Tensor, tries: int = 1) -> dict[str, Any]:
        mean, doubt = 100 * score[0].item(), 100 * margin(score, tries).item()
        interval = [round(max(mean - doubt, 0), 1), round(min(mean + doubt, 100), 1)]
        return {"accuracy": round(mean, 1), "interval": interval}

    ranked = scores[:, 0].argsort(descending=True, stable=True)
    each = {classes[k]: percent(scores[k], len(scores)) for k in ranked}
    return dict(finding=finding, in_all_classes=in_all, classes=each, **percent(overall(scores)))


def inner_part(size: int) -> Tensor:
    """True on all but the border, which is an eighth of each side."""
    edge = round(size / 8)
    return F.pad(torch.ones(size - 2 * edge, size - 2 * edge, dtype=torch.bool), [edge] * 4)


def backdrops(images: Tensor, truth: Tensor) -> Tensor:
    """Which classes have a plain border, of a shade of their own, that tells them every time."""
    spread, shade = torch.std_mean(images[..., ~inner_part(images.shape[-1])].float(), 2)
    apart = torch.stack([(shade[own].mean(0) - shade[~own].mean(0)).norm() for own in truth.T])
    plain = torch.stack([spread[own].median() < 20 for own in truth.T]) & (apart > 30)
    return plain & (probe(border(extract(cells, images)), truth)[:, 0] > 0.985)


# Backgrounds. A self-supervised transformer attends to the object, but only roughly.


def follow_edges(belief: Tensor, images: Tensor) -> Tensor:
    """Average N x 1 x h x w beliefs among nearby pixels of like colour -> N x 1 x 64 x 64."""

    def around(maps: Tensor) -> Tensor:  # N x C x 27 x 4096
        rings = [F.unfold(F.pad(maps, [d] * 4, "replicate"), 3, dilation=d) for d in (1, 2, 4)]
        return torch.cat([ring.unflatten(1, (-1, 9)) for ring in rings], dim=2)

    images = F.interpolate(images, 64, mode="area")
    belief = F.interpolate(belief, 64, mode="bilinear").clamp(0, 1)
    difference = (around(images) - images.flatten(2)[:, :, None]).abs().mean(1, keepdim=True)
    weights = (-difference / 0.02).softmax(2)
    for _ in range(10):
        belief = (around(belief) * weights).sum(2).view_as(belief)
    return belief / belief.amax((2, 3), keepdim=True).clamp(min=1e-6)  # each image keeps something


@torch.no_grad()
def object_masks(images: Tensor, device: str) -> Tensor:
    """True on the object. On a few images, we fit a linear map from a patch's token to the object
    in its 3 x 3 parts: first to the attention, then to the map's own answer, moved to the edges."""
    model = support.training.backbones.timm_model(VIT, VIT_SIZE, num_classes=0).eval().to(device)
    normalise = support.training.backbones.Normalise()

    def attend(batch: Tensor) -> list[Tensor]:
        x = F.interpolate(images[batch] / 255, VIT_SIZE, mode="bicubic", antialias=True)
        return [
            each.cpu() for each in support.training.backbones.attend(model, normalise(x).to(device))
        ]

    side, size = model.patch_embed.grid_size[0], min(images.shape[-1], 128)
    order = torch.randperm(len(images), generator=seeded(0))
    batches = iter(tqdm(order.split(8), "finding objects", unit="batch", leave=False))
    seen = ((batch, *attend(batch)) for batch in batches)
    first = list(islice(seen, 32))
    tokens = torch.cat([each for _, each, _ in first]).flatten(0, 1)
    mean, std = tokens.mean(0), tokens.std(0)
    tokens = (tokens - mean) / std
    gram = tokens.T @ tokens + 0.1 * len(tokens) * torch.eye(tokens.shape[1])

    def fit(objects: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        parts = F.pixel_unshuffle(F.adaptive_avg_pool2d(objects.float(), 3 * side), 3)
        targets = parts.permute(0, 2, 3, 1).flatten(0, 2)
        weights = torch.linalg.solve(gram, tokens.T @ targets)

        def predict(batch: Tensor, patches: Tensor) -> Tensor:
            parts = (patches - mean) / std @ weights + targets.mean(0)
            belief = F.pixel_shuffle(parts.mT.unflatten(2, (side, side)), 3)
            return follow_edges(belief, images[batch] / 255)

        return predict

    attention = torch.cat([each for _, _, each in first]).view(-1, 1, side, side)
    predict = fit(F.interpolate(attention, 64, mode="bilinear") > 1.3 / side**2)
    predict = fit(torch.cat([predict(batch, patches) for batch, patches, _ in first]) > 0.5)
    masks = torch.empty(len(images), 1, size, size, dtype=torch.bool)
    for batch, patches, _ in chain(first, seen):
        masks[batch] = F.interpolate(predict(batch, patches), size, mode="bilinear") > 0.5
    return masks


# The advice

CURES = {  # what --find makes or the cure's command gains, and why
    "marks": "The cure is masks, with which training redraws the marks.",
    "border": "The edge tells the source, so the cure is a mask with which training swaps borders.",
    "backgrounds": "Hardly an image contradicts it, so the cure is masks that swap backgrounds.",
    "--zoom": "A plain backdrop gives a class away, so the cure trains on the middle, enlarged.",
    "--balance-cues": "Some images contradict it, so the cure makes the network learn from those.",
    "--method inbiased": "Hardly an image contradicts it, so the cure is InBiaseD's edges.",
    "": "**No training can fix this**: hardly an image contradicts the cue, and nothing can be "
    "masked. Collect images of each class from the others' sources or settings, even one in 20.",
}


def choose_cure(cues: dict[str, Any], images: Tensor, truth: Tensor, kind: str) -> str:
    """By evidence: colour, texture and background show in one another, so a name is not enough."""
    suspects = {name for name, cue in cues.items() if cue["finding"] == "suspect"}
    if "marks" in suspects:
        return "marks"
    if kind == "scans" and cues["background"]["finding"] in ("suspect", "explained"):
        return "border"  # they have no object to cut out
    if kind == "photographs" and backdrops(images, truth).any():
        return "--zoom"
    labels = truth.nonzero()[:, 1]
    odds = support.shortcuts.cues.cue_model(
        images, labels, truth.shape[1], torch.arange(len(images))
    )
    if suspects != {"files"} and (odds[truth].exp() < 0.1).float().mean() > 0.03:
        return "--balance-cues"  # for 3% of the images, the cues speak firmly for another class
    if "background" in suspects and kind == "photographs":
        return "backgrounds"
    if "colour" in suspects:
        return "--method inbiased"
    centre = 100 * probe(middle(extract(cells, images)), truth)[:, 0].mean()
    return "border" if "background" in suspects and cues["background"]["accuracy"] > centre else ""


def recipe(args: argparse.Namespace, data: Any, kind: str, cure: str, masks: Any) -> list[str]:
    """Any masks still to be made, a baseline, the cure, and their comparison, ready to paste."""

    def command(script: str, options: str, *words: Any) -> str:
        path = Path(__file__).with_name(f"{script}.py")
        line: list[Any] = [path.name if path.parent.samefile(".") else path]
        line = ["-m", f"{__package__}.{script}"] if __package__ else line
        for name in (name for name in f"{options} device".split() if given[name]):
            values = given[name] if name == "columns" else [given[name]]
            line += [f"--{name.replace('_', '-')}", *values]
        return shlex.join(map(str, ["python", *line, *words]))

    given = vars(args) | {"data_dir": args.data_dir != "data" and args.data_dir}
    if args.dataset in datasets.SETS and os.path.isdir(args.dataset):
        given["dataset"] = f"builtin:{args.dataset}"
    out = Path("runs", f"{Path(args.dataset).stem}-{data.describe()['sha256'][:6]}")
    reading, lines = "dataset data_dir columns images_dir grey_bits", []
    if not masks and cure in ("marks", "border", "backgrounds"):
        words = "--find", cure, "--out", out / "diagnosis"
        lines.append(command("diagnose", f"{reading} image_size", *words))
        masks = out / "diagnosis" / "masks"
    if kind == "photographs":
        script, flags = "inbiased", ["--arch", VIT]
    elif "inbiased" in cure or len(data.train) <= 10_000:
        script, flags = "inbiased", ["--preset", "strong" if "inbiased" in cure else "gentle"]
    else:  # entropic_aug.py's small network trains for a fixed time, however many images there are
        script, flags = "entropic_aug", ["--preset", "fast"]
    reading += "" if kind == "photographs" else " image_size"
    runs = {out / "baseline": ["--method", "plain"]}
    if masks or cure:
        added = ["--masks", masks] if masks else cure.split()
        runs[out / "cure"] = added if "--method" in added else ["--method", "plain", *added]
    lines += [command(script, reading, *flags, *added, "--out", run) for run, added in runs.items()]
    tests = "--tests", "accuracy", "reliance", "--sample", 200
    return [*lines, command("evaluate", "", *runs, *tests, "--out", out / "comparison")]


# The report

TITLES = {
    "marks": "a mark that recurs, such as a logo, patch or frame",
    "background": "the background",
    "colour": "colour or brightness",
    "texture": "fine texture, such as blur, noise or compression",
    "files": "the files' size, shape or format",
}
FINDINGS = {"suspect": "suspected", "weak": "not suspected", "unsure": "too few images to tell"}
FINDINGS["explained"] = "explained by the object or by another cue"


def verdict(results: dict[str, Any], find: str | None) -> Iterator[str]:
    """What we found and what to do next, as paragraphs of Markdown."""
    for name, cue in ((name, results["cues"][name]) for name in results["suspects"]):
        label, best = next(iter(cue["classes"].items()))
        typical = cue["in_all_classes"] and best["accuracy"] < cue["accuracy"] + 10
        who, score = ("a class", cue) if typical else (f"*{escape(label)}*", best)
        yield (
            f"**Suspected shortcut: {TITLES[name]}.** By this alone, {who} can be told from other "
            f"classes {score['accuracy']:.0f}% of the time, where guessing gives 50%."
        )
    if results["suspects"]:
        yield "A cue may be a true one, as colour is for fruit. Will it hold in the model's use?"
    elif results["too_few"]:
        yield f"**There are too few images to tell.** A class needs {FEWEST}, and better 100."
    else:
        yield "**No shortcut is suspected**, so train as usual. A faint or rare one could be there."
    yield from (f"**Warning:** {escape(warning)}" for warning in results["warnings"])
    if masks := results["masks"]:
        yield f"The masks keep {masks['kept']:.0f}% of an image. Check them in masks.png."
    elif find:
        yield "No mark was found, so there are no masks."
    if lines := results["commands"]:
        needs = VIT in lines[-2] and not importlib.util.find_spec("timm")
        yield CURES[results["cure"]] + " First run `pip install timm`, for the network." * needs
        yield textwrap.indent("\n".join(lines), "    ")
        yield "Test images that share the shortcut reward cheating, so judge by the reliance."


def write_report(report: Report, figures: list[str]) -> None:
    def cell(score: dict[str, Any]) -> str:
        return "{:.0f} ({:.0f} to {:.0f})".format(score["accuracy"], *score["interval"])

    results, cues = report.results, report.results["cues"]
    text = [f"# Diagnosis of {escape(results['dataset'])}", *results["verdict"], *figures]
    if cues:
        rows = [[TITLES[name], cell(cue), FINDINGS[cue["finding"]]] for name, cue in cues.items()]
        labels = sorted(cues["marks"]["classes"])
        by_class = [[k, *(cell(cue["classes"][k]) for cue in cues.values())] for k in labels]
        text += [
            "## What each cue tells",
            "How often a class is told from the others (%), with the 95% interval. Guessing gives "
            f"50. Each of {results['images']:,} training images was scored while held out, at "
            f"{results['image_size']} pixels. Any marks were painted over for the other cues.",
            table(["Cue", "Mean over classes", "Finding"], rows),
            table(["Class", *map(str.capitalize, cues)], by_class),
        ]
    report.outputs.write_text("results.json", json.dumps(results, indent=2))
    report.outputs.write_text("report.md", "\n\n".join(text) + "\n")


def draw_leaks(report: Report, images: Tensor, truth: Tensor, classes: Any, marks: Any) -> str:
    """For the classes that leak most: how well each cell of a grid, or a mark, tells them."""
    cues = report.results["cues"].values()
    leading = max(cues, key=lambda cue: (cue["finding"] == "suspect", cue["accuracy"]))
    grid, rows = extract(cells, images).flatten(2), []
    for k in map(classes.index, [*leading["classes"]][:4]):
        leaks = torch.stack([probe(cell, truth[:, [k]])[0, 0] for cell in grid.unbind(2)])
        leaks = F.interpolate(leaks.view(1, 1, 8, 8), images.shape[-1], mode="nearest-exact")[0, 0]
        for mark in (mark for mark in marks if mark.label == k):
            leaks[mark.region] = mark.score[0]
        rows.append((classes[k], [heat(2 * leaks - 1), *images[truth[:, k]][:6]], ()))
    text = "Each map shows how well one place alone tells the class. Only objects should be bright."
    figure = report.gallery("leaks", rows, ("Told by this place (%)", 50, 100))
    return f"## Where the label leaks\n\n{text}\n\n{figure}"


def write_masks(report: Report, data: datasets.Data, find: Callable[[Tensor], Tensor]) -> str:
    """Test images with files get masks too, with which evaluate.py measures reliance."""
    masks, names = find(data.train.images), [*data.train.names]  # type: ignore[misc]
    if len(masks) > 1 and data.test.names is not None and os.path.isabs(names[0]):
        masks, names = torch.cat([masks, find(data.test.images)]), [*names, *data.test.names]
    with report.outputs.write("masks") as folder:
        support.data.masks.save_masks(folder, names, masks)
    kept = 100 * masks.count_nonzero().item() / masks.numel()
    report.results["masks"] = {"kept": round(kept, 1), "one_for_all": len(masks) == 1}
    shown = positions(data.train.labels).argsort(stable=True)[:10]  # the classes in turn
    images, masks = data.train.images[shown] / 255, masks[shown] if len(masks) > 1 else masks
    masks = F.interpolate(masks.float(), images.shape[-1], mode="bilinear", antialias=True)
    pictures = images, 0.85 * masks.expand_as(images), datasets.redraw_unkept(images, masks)
    rows = zip(["Image", "Kept (light)", "Training sees"], pictures, [()] * 3, strict=True)
    return f"## The masks\n\n{report.gallery('masks', [*rows])}"


# The command


def diagnose(args: argparse.Namespace) -> dict[str, Any]:
    """Write the report, its figures and any masks, and return the content of results.json."""
    usual = f"runs/{Path(args.dataset).name.removesuffix('.csv')}-diagnosis"
    names = "report.md", "results.json", "leaks.png", *["masks", "masks.png"] * bool(args.find)
    outputs = support.files.Outputs(args.out, usual, f"the diagnosis of {args.dataset}", *names)
    options = {name: getattr(args, name) for name in ("columns", "images_dir", "grey_bits")}
    load = partial(datasets.load, args.dataset, data_dir := Path(args.data_dir), **options)
    data, is_own = load(image_size=args.image_size), os.path.isabs(args.dataset)
    train, warnings, data_dir = data.train, [*data.warnings], data_dir.expanduser()
    assert train.names is not None
    family = support.data.copies.families(train, data_dir) if is_own else torch.arange(len(train))
    if copies := support.data.copies.spare(data.splits().values(), data_dir) if is_own else []:
        files, some = sum(map(len, data.splits().values())), support.messages.some(copies, 3)
        warnings.append(f"{len(copies)} of the {files} files are copies of others, such as {some}")
    chosen = sample(train.labels, family)
    size = min(train.images.shape[-1], 128 if args.image_size else 64)
    judged = train.labels[chosen].unique()
    classes, marks, figures = [data.classes[label] for label in judged], list[Mark](), []
    if not_judged := [name for name in data.classes if name not in classes]:
        some = support.messages.some(not_judged)
        warnings.append(f"not judged, with fewer than {FEWEST} distinct training images: {some}")
    results: dict[str, Any] = {"format_version": support.files.FORMAT_VERSION, "cues": {}}
    results |= {"dataset": args.dataset, "images": len(chosen), "image_size": size, "masks": None}
    results |= {"not_judged": not_judged, "warnings": warnings, "commands": [], "cure": None}
    report = Report(results, outputs)
    if len(classes) > 1:
        images, truth = resized(train.images, chosen, size), train.labels[chosen, None] == judged
        results["cues"], marks = examine(images, truth, train.names[chosen.numpy()], classes)
        figures.append(draw_leaks(report, images, truth, classes, marks))
    findings = {name: cue["finding"] for name, cue in results["cues"].items()}
    results["suspects"] = [name for name in findings if findings[name] == "suspect"]
    results["too_few"] = not findings or "unsure" in findings.values()

    if args.find == "backgrounds":
        large = load(image_size=128) if is_own and not args.image_size else data  # 64 is too small
        find = partial(object_masks, device=support.training.devices.choose_device(args.device))
        figures.append(write_masks(report, large, find))
    elif args.find == "border":
        figures.append(write_masks(report, data, lambda images: inner_part(64)[None, None]))
    elif args.find and marks:
        figures.append(write_masks(report, data, partial(mark_masks, marks, size=size)))
    if results["suspects"]:
        side = support.data.images.native_size(train) if is_own else train.images.shape[-1]
        grey = (images.amax(1) - images.amin(1)).float().mean((1, 2)).quantile(0.75) < 3
        kind = "small" if side <= 96 else "scans" if grey else "photographs"
        masks = results["masks"] and outputs.folder / "masks"
        results["cure"] = args.find if masks else choose_cure(results["cues"], images, truth, kind)
        results["commands"] = recipe(args, data, kind, results["cure"], masks)
    results["verdict"] = [*verdict(results, args.find)]
    write_report(report, figures)
    for pattern in ("leaks.png", "masks*") if args.find else ("leaks.png",):
        outputs.clear_stale(pattern)
    print(*results["verdict"], f"The report is {outputs.folder / 'report.md'}", sep="\n\n")
    return results


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    support.training.flags.add_data_flags(add := parser.add_argument, datasets.DATASETS)
    add("--find", choices=["marks", "backgrounds", "border"], help="also write masks, for --masks")
    sizes = "pixels a side (default: 64 at most); up to 128 shows smaller marks"
    add("--image-size", type=support.training.flags.at_least(16, int), help=sizes)
    add("--device", help="for --find backgrounds (default: cuda, else mps, else cpu)")
    add("--out", type=os.path.expanduser, help="default: runs/<data set>-diagnosis")
    args = parser.parse_args(argv)
    args.dataset = datasets.locate(args.dataset, to_train=True)
    return args


def main() -> None:
    with support.training.flags.command_line():
        diagnose(parse_args())


if __name__ == "__main__":
    main()
