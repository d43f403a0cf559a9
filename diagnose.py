"""Find what gives a data set's labels away, with no model and no shifted test set.

    python diagnose.py --dataset photos
    python diagnose.py --dataset photos --find marks
    python diagnose.py --dataset photos --find backgrounds

A shortcut is something that tells the class and should not. So we hide the object, and ask how
well each class can still be told from the others: by a mark, the border, the colours, the fine
texture, or the files themselves. Every answer is scored on training images that were held out.

With --find, the script also writes masks, with which either training script redraws the marks or
the backgrounds at each step. All of this is our own, and is in neither paper.
"""

import argparse
import json
import os
import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable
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
from PIL import Image
from torch import Tensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import datasets
    import support
    from support import cues
    from support.report import escape, new_figure, show, table
else:
    from . import datasets, support
    from .support import cues
    from .support.report import escape, new_figure, show, table

__all__ = ["diagnose", "parse_args"]

FORMAT_VERSION = 1
FEWEST = 20  # distinct images, for a class to be judged
CHANCE = torch.tensor([0.5, 0.0])  # a score is a balanced accuracy and its variance
BARS = {  # a cue tells the labels if it is surely above these: over all classes, or for one
    "background": (0.80, 0.90),
    "colour": (0.80, 0.90),
    "texture": (0.80, 0.90),
    "files": (0.70, 0.75),
}
FIXED_BAR, MOVING_BAR = 0.70, 0.80  # the same for one class's mark; a part of an object may recur
WIDE_CUES = ["background", "colour", "texture"]  # each shows in the other two
VIT, VIT_SIZE = "timm/vit_small_patch14_reg4_dinov2.lvd142m", 168


# Scoring a cue. Each class is told from all the others, so guessing is right half of the time,
# however many classes there are and however unequal.


def sample(split: datasets.Split) -> Tensor:
    """Some indices, class by class. Copies are left out, or one would give another away."""
    counts = split.labels.bincount().tolist()
    quota = min(max(3000 // len(counts), 50), 500)
    order = torch.randperm(len(split), generator=datasets.seeded(0))
    chosen = [order[:0]]
    for members in order[split.labels[order].argsort(stable=True)].split(counts):
        members = members[:quota]
        if len(members) >= FEWEST:
            distances = torch.pdist(resized(split.images, members, 16).flatten(1).float())
            later = members[torch.triu_indices(len(members), len(members), 1)[1]]
            members = members[~torch.isin(members, later[distances <= 0.1 * distances.median()])]
        if len(members) >= FEWEST:
            chosen.append(members)
    return torch.cat(chosen)




def threshold(values: Tensor, truth: Tensor, caution: float) -> Tensor:
    """The cut with the most hits, less `caution` times the false alarms, each as a share."""
    ranked, order = values.sort(descending=True)
    gain = torch.where(truth, 1 / truth.sum(), -caution / (~truth).sum())[order].cumsum(0)
    cut = gain[:-1].masked_fill(ranked[:-1] == ranked[1:], -torch.inf).argmax()
    return (ranked[cut] + ranked[cut + 1]) / 2


def judge(values: Tensor, truth: Tensor, caution: float = 1) -> Tensor:
    """The score of "high values mean true". Each half is cut where the other half would be."""
    said = torch.empty_like(truth)
    for half in (0, 1):
        other = slice(1 - half, None, 2)
        said[half::2] = values[half::2] > threshold(values[other], truth[other], caution)
    right = torch.stack([(said & truth).sum(), (~said & ~truth).sum()])
    count = torch.stack([truth.sum(), (~truth).sum()])
    rate = (right + 2) / (count + 4)  # Agresti and Coull's: even a perfect score has some doubt
    return torch.stack([(right / count).mean(), (rate * (1 - rate) / (count + 4)).sum() / 4])


def probe(features: Tensor, truth: Tensor) -> Tensor:
    """Ridge regression from N x D features to N x K classes, in five folds -> K scores."""
    features = (features - features.mean(0)) / (features.std(0) + 1e-3)
    targets = truth.float() - truth.float().mean(0)
    gram = features.T @ features + 0.05 * len(features) * torch.eye(features.shape[1])
    moments = features.T @ targets
    values = torch.empty_like(targets)
    for fold in range(5):
        x, y = features[fold::5], targets[fold::5]
        values[fold::5] = x @ torch.linalg.solve(gram - x.T @ x, moments - x.T @ y)
    return torch.stack([judge(*pair) for pair in zip(values.T, truth.T, strict=True)])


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
    evidence = alike(own[:seen], usual).float().mean(0) - alike(others[:seen], usual).float().mean(
        0
    )
    evidence[alike(usual, blank)] = 0  # a gap in the object is no mark
    core = evidence >= 0.7 * evidence.max()
    distance = torch.from_numpy(ndimage.distance_transform_edt(~core))
    if evidence.max() < 0.4 or core.float().mean() > 1 / 3 or distance.max() <= 3:
        return None
    if evidence[(distance > 2) & (distance <= 4)].quantile(0.75) > evidence.max() / 4:
        return None  # it fades out, as the sky does, where a mark would end
    colour = usual.flatten(1)[:, evidence.argmax(), None, None]
    elsewhere = [
        alike(each, colour)[:, distance > 3].any(1).float().mean() for each in (own, others)
    ]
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
    """The sum under each side x side window, from running sums."""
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
    seeds = torch.multinomial(odds.flatten(), 64, True, generator=datasets.seeded(0))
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


def find_marks(images: Tensor, truth: Tensor, centre: Tensor) -> tuple[list[Mark], Tensor, Tensor]:
    """The marks, each class's score by its mark, and the images with the marks painted over."""
    size, class_count = images.shape[-1], truth.shape[1]
    order = torch.randperm(len(images), generator=datasets.seeded(0))
    blank = images[order[:100]].transpose(0, 1).flatten(1).median(1).values[:, None, None]
    if alike(images[order[:100]], blank).float().mean() < 1 / 3:
        blank = torch.tensor(-255)  # these objects do not stand on an empty page
    inner = slice(size // 4, size - size // 4)
    marks: list[Mark] = []
    scores, painted = CHANCE.repeat(class_count, 1), images
    # What recurs in the middle may be a part of the object. It has to tell more than the whole
    # middle does, or else be the same pixels in nearly every image.
    searches = (partial(fixed_mark, blank=blank), FIXED_BAR, 0.96), (moving_mark, MOVING_BAR, 1.0)
    for search, bar, enough in searches:
        found = []
        for k in tqdm(range(class_count), "looking for marks", delay=10, leave=False):
            own, others = order[truth[order, k]][:200], order[~truth[order, k]]
            mark = search(painted[own], painted[others[: max(100, len(own))]])
            if mark is None:
                continue
            central = mark.region[inner, inner].sum() >= mark.region.sum() / 4
            if not central or above(mark.score, min(centre[k, 0].item(), enough)):
                found.append(replace(mark, label=k))
                scores[k] = max(scores[k], mark.score, key=lambda score: score[0].item())
        if any(above(mark.score, bar, class_count) for mark in found):
            marks += [mark for mark in found if above(mark.score, bar - 0.1)]  # more are likely
            painted = images.where(mark_masks(marks, images, size), 128)
    return marks, scores, painted


# The diagnosis


def examine(images: Tensor, truth: Tensor, names: np.ndarray) -> tuple[dict[str, Any], list[Mark]]:
    """What each cue tells, with any marks painted over so that they do not speak for the others."""
    grid = extract(cells, images)
    centre = probe(middle(grid), truth)
    marks, mark_scores, images = find_marks(images, truth, centre)
    if marks:
        grid = extract(cells, images)
        centre = probe(middle(grid), truth)
    scores = {
        "background": probe(border(grid), truth),
        "colour": probe(extract(colours, images), truth),
        "texture": probe(extract(fine_texture, images), truth),
    }
    if os.path.isabs(names[0]):  # the images have files
        scores["files"] = probe(file_facts(names), truth)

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
    both = strong["colour"] & (accuracy(probe(extract(corner_pattern, images), truth)) > 0.8)
    blame["background"] &= most | both | ~(blame["colour"] | blame["texture"])
    blame["colour"] &= ~blame["background"]
    blame["texture"] &= ~blame["background"]
    if any(blame[cue][0] for cue in WIDE_CUES):  # then it explains the single classes too
        blame |= {cue: blame[cue] & blame[cue][0] for cue in WIDE_CUES}

    finding = "suspect" if marks else "weak"
    everywhere = len({mark.label for mark in marks}) == len(mark_scores)
    cues = {"marks": {"finding": finding, "all": everywhere, "scores": mark_scores}}
    for cue, each in scores.items():
        mean, doubt = overall(each), margin(overall(each))
        if blame[cue].any():
            finding = "suspect"
        elif strong[cue].any():
            finding = "explained"
        else:
            finding = "unsure" if doubt > 0.05 and mean[0] + doubt > BARS[cue][0] else "weak"
        cues[cue] = {"finding": finding, "all": bool(blame[cue][0]), "scores": each}
    return cues, marks


# Backgrounds. A self-supervised transformer attends to the object, but only roughly.


def attend(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's token and its share of the attention, for images in [0, 1] of any size."""
    normalise = datasets.Normalise(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    images = F.interpolate(images, VIT_SIZE, mode="bicubic", antialias=True)
    tokens, attention = datasets.attend(model, normalise(images).to(model.cls_token.device))
    return tokens.cpu(), attention.cpu()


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
    model = datasets.timm_model(VIT, VIT_SIZE, num_classes=0).eval().to(device)
    side, size = model.patch_embed.grid_size[0], min(images.shape[-1], 128)
    order = torch.randperm(len(images), generator=datasets.seeded(0))
    batches = iter(tqdm(order.split(8), "finding objects", unit="batch", leave=False))
    seen = ((batch, *attend(model, images[batch] / 255)) for batch in batches)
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


# The report

TITLES = {
    "marks": "a mark that recurs, such as a logo, patch or frame",
    "background": "the background",
    "colour": "colour or brightness",
    "texture": "fine texture, such as blur, noise or compression",
    "files": "the files' size, shape or format",
}
ADVICE = {
    "marks": "Make masks, with which training redraws the marks:",
    "background": "Make masks of the objects, with which training swaps the backgrounds:",
    "colour": "Train with InBiaseD, which leans on shape and not on colour:",
    "texture": "If the classes come from different cameras or sources, mix the sources, or shrink "
    "the images with `--image-size` until the difference is gone.",
    "files": "The classes seem to come from different sources, which leave traces in the pixels. "
    "Mix the sources if you can: saving the files alike hides only some of the traces.",
}
NO_TICKS: dict[str, list[float]] = {"xticks": [], "yticks": []}
FINDINGS = {
    "suspect": "**suspected**",
    "explained": "explained by the object or by another cue",
    "unsure": "too few images to tell",
    "weak": "not suspected",
}


def command(script: str, args: argparse.Namespace, *flags: str | Path) -> str:
    """A command that reads the same images, ready to paste."""
    words = (
        ["python", "-m", f"{__package__}.{script}"] if __package__ else ["python", f"{script}.py"]
    )
    for name in ("dataset", "data_dir", "columns", "images_dir", "image_size", "grey_bits"):
        if value := getattr(args, name):
            words += [f"--{name.replace('_', '-')}", *(value if name == "columns" else [value])]
    return shlex.join(map(str, [*words, *flags]))


def summarise(cue: dict[str, Any], classes: list[str]) -> dict[str, Any]:
    """One cue's entry in results.json, in percent, with the classes that it tells best first."""

    def percent(score: Tensor, tries: int = 1) -> dict[str, Any]:
        mean, doubt = 100 * score[0].item(), 100 * margin(score, tries).item()
        interval = [round(max(mean - doubt, 0), 1), round(min(mean + doubt, 100), 1)]
        return {"accuracy": round(mean, 1), "interval": interval}

    scores = cue["scores"]
    ranked = scores[:, 0].argsort(descending=True, stable=True)
    return {
        "finding": cue["finding"],
        "in_all_classes": cue["all"],
        **percent(overall(scores)),
        "classes": {classes[k]: percent(scores[k], len(scores)) for k in ranked},
    }


def verdict(results: dict[str, Any], args: argparse.Namespace) -> list[str]:
    """What we found and what to do next, as paragraphs of Markdown."""
    cues, suspects, masks, text = results["cues"], results["suspects"], results["masks"], []
    for name in suspects:
        cue = cues[name]
        label, best = next(iter(cue["classes"].items()))
        typical = cue["in_all_classes"] and best["accuracy"] < cue["accuracy"] + 10
        who, score = ("a class", cue) if typical else (f"`{label}`", best)
        text.append(
            f"**Suspected shortcut: {TITLES[name]}.** By this alone, {who} can be told from the "
            f"other classes {score['accuracy']:.0f}% of the time, where guessing gives 50%."
        )
        if masks and name == {"marks": "marks", "backgrounds": "background"}[args.find]:
            continue
        text.append(ADVICE[name])
        if name == "colour":
            text.append(f"    {command('inbiased', args, '--preset', 'strong')}")
        elif name in ("marks", "background"):
            find = "marks" if name == "marks" else "backgrounds"
            text.append(f"    {command('diagnose', args, '--find', find, '--out', args.out)}")
    if not suspects and results["too_few"]:
        text.append(
            f"**There are too few images to tell.** Each class needs {FEWEST} distinct training "
            "images to be judged at all, and about 100 for a firm answer."
        )
    elif not suspects:
        text.append(
            "**No shortcut is suspected.** None of the cues tried gives the labels away, so train "
            "as usual. A faint, rare or other kind of shortcut could still be there."
        )
    if masks:
        folder = Path(args.out, "masks")
        text += [
            f"The masks keep {masks['kept']:.0f}% of an image. Check in masks.png that they keep "
            "the objects and lose the shortcut, and then train with them:",
            f"    {command('inbiased', args, '--method', 'plain', '--masks', folder)}",
        ]
    elif args.find:
        text.append("No mark was found, so there are no masks.")
    if suspects:
        text.append(
            "A cue may also be a true one, as colour is for fruit. It is a shortcut only if it "
            "will not hold where the model is used, and only you can know that."
        )
    if cues and results["not_judged"]:
        names = datasets.some(results["not_judged"])
        text.append(f"Not judged, with fewer than {FEWEST} distinct training images: {names}.")
    return text


def report(results: dict[str, Any]) -> str:
    def cell(score: dict[str, Any]) -> str:
        return "{:.0f} ({:.0f} to {:.0f})".format(score["accuracy"], *score["interval"])

    def table(*rows: list[str]) -> str:
        rows = (rows[0], ["---"] * len(rows[0]), *rows[1:])
        lines = (" | ".join(each.replace("|", "\\|") for each in row) for row in rows)
        return "\n".join(f"| {line} |" for line in lines)

    cues, text = results["cues"], [f"# Diagnosis of {results['dataset']}", *results["verdict"]]
    text += [f"Warning: {warning}" for warning in results["warnings"]]
    if results["masks"]:
        text += [
            "![Images, their masks, and what training would see](masks.png)",
            "What is not kept comes from another image at each step, so it cannot tell the class.",
        ]
    if cues:
        rows = [[TITLES[name], cell(c), FINDINGS[c["finding"]]] for name, c in cues.items()]
        by_class = [
            [label, *(cell(cue["classes"][label]) for cue in cues.values())]
            for label in sorted(cues["marks"]["classes"])
        ]
        text += [
            "## Where the label leaks",
            "![Maps of where the label leaks, beside example images](leaks.png)",
            "Each map shows how well one small place alone tells the class. It should be bright "
            "only where the objects are.",
            "## What each cue tells",
            "Each figure is how often a class is told from the others, in percent, with its 95% "
            f"interval. Guessing gives 50. They come from {results['images']:,} training images at "
            f"{results['image_size']} pixels, each scored while it was held out. Any marks were "
            "painted over before the other cues were tried.",
            table(["Cue", "Mean over classes", "Finding"], *rows),
            table(["Class", *(name.capitalize() for name in cues)], *by_class),
        ]
    return "\n\n".join(text) + "\n"


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, as scipy is

    return Figure((width, height), layout="constrained")


def show_row(axis: Any, images: Tensor) -> None:
    row = torch.cat([*F.pad(images, [images.shape[-1] // 32] * 4, value=1)], dim=2)
    axis.imshow(row.permute(1, 2, 0).clamp(0, 1).numpy())
    axis.set_frame_on(False)


def draw_leaks(images: Tensor, truth: Tensor, shown: dict[int, str], marks: list[Mark]) -> Any:
    """For each class shown, how well each cell of a grid, or its mark, tells it; and examples."""
    grid = extract(cells, images).flatten(2)
    maps = torch.stack([probe(cell, truth[:, list(shown)])[:, 0] for cell in grid.unbind(2)], dim=1)
    maps = F.interpolate(maps.view(1, -1, 8, 8), images.shape[-1], mode="nearest-exact")[0]
    figure = new_figure(8.5, 0.4 + 1.08 * len(shown))
    axes = figure.subplots(len(shown), 2, width_ratios=[1, 6], subplot_kw=NO_TICKS)
    for (left, right), leaks, (k, name) in zip(axes, maps, shown.items(), strict=True):
        for mark in marks:
            if mark.label == k:
                leaks[mark.region] = mark.score[0]
        painting = left.imshow(100 * leaks.numpy(), "inferno", vmin=50, vmax=100)
        label = textwrap.fill(name.replace("_", " "), 12, max_lines=3)
        left.set_ylabel(label, parse_math=False)
        show_row(right, images[truth[:, k]][:6] / 255)
    axes[0, 0].set_title("where it leaks", size="medium")
    figure.colorbar(painting, ax=axes, location="left", label="told by this place (%)", pad=0.02)
    return figure


def draw_masks(images: Tensor, masks: Tensor) -> Any:
    masks = F.interpolate(masks.float(), images.shape[-1], mode="bilinear", antialias=True)
    rows = {
        "image": images,
        "kept (light)": 0.85 * masks.expand_as(images),  # darker than the page
        "training sees": datasets.redraw_unkept(images, masks),
    }
    figure = new_figure(0.4 + 1.2 * len(images), 3.9)
    for axis, label in zip(figure.subplots(3, subplot_kw=NO_TICKS), rows, strict=True):
        axis.set_ylabel(label)
        show_row(axis, rows[label])
    return figure


def save_figure(figure: Any, path: Path) -> None:
    with datasets.replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def write_masks(out: Path, train: datasets.Split, masks: Tensor) -> dict[str, Any]:
    datasets.save_masks(out / "masks", train, masks)
    shown = datasets.positions(train.labels).argsort(stable=True)[:10]  # the classes in turn
    figure = draw_masks(train.images[shown] / 255, masks[shown] if len(masks) > 1 else masks)
    save_figure(figure, out / "masks.png")
    kept = 100 * masks.count_nonzero().item() / masks.numel()
    return {"kept": round(kept, 1), "one_for_all": len(masks) == 1}


def check_out(out: Path, find: str | None) -> None:
    """We replace an earlier diagnosis, and nothing else."""
    results = out / "results.json"
    ours = results.is_file() and b'"suspects"' in results.read_bytes()
    if not ours and (results.exists() or (out / "report.md").exists()):
        raise ValueError(f"{out} holds a report that is not a diagnosis: choose another --out")
    if find and (out / "masks").exists() and not (out / "masks" / datasets.MASKS_NOTE).exists():
        raise ValueError(f"{out / 'masks'} holds something else: move it, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)


def diagnose(args: argparse.Namespace) -> dict[str, Any]:
    """Write the report, its figures and any masks to `args.out`, and return results.json."""
    out = Path(args.out)
    check_out(out, args.find)
    options = {name: getattr(args, name) for name in ("columns", "images_dir", "grey_bits")}
    load = partial(datasets.load, args.dataset, args.data_dir, **options)
    data = load(image_size=args.image_size)
    train, chosen = data.train, sample(data.train)
    assert train.names is not None
    size = min(train.images.shape[-1], 128 if args.image_size else 64)
    judged = train.labels[chosen].unique()
    classes = [data.classes[label] for label in judged]

    cues: dict[str, Any] = {}
    marks: list[Mark] = []
    (out / "leaks.png").unlink(missing_ok=True)
    if len(classes) > 1:
        images, truth = resized(train.images, chosen, size), train.labels[chosen, None] == judged
        found, marks = examine(images, truth, train.names[chosen.numpy()])
        cues = {name: summarise(cue, classes) for name, cue in found.items()}
        leading = max(cues.values(), key=lambda cue: (cue["finding"] == "suspect", cue["accuracy"]))
        shown = {classes.index(name): name for name in list(leading["classes"])[:4]}
        save_figure(draw_leaks(images, truth, shown, marks), out / "leaks.png")

    masks = None
    if args.find == "backgrounds":
        if os.path.exists(args.dataset) and not args.image_size:  # 64 pixels are too few for this
            train = load(image_size=128).train
        masks = write_masks(out, train, object_masks(train.images, args.device))
    elif args.find and marks:
        masks = write_masks(out, train, mark_masks(marks, train.images, size))
    elif args.find and (out / "masks").exists():  # an earlier run's
        shutil.rmtree(out / "masks")
        (out / "masks.png").unlink(missing_ok=True)

    results = {
        "format_version": FORMAT_VERSION,
        "dataset": args.dataset,
        "suspects": [name for name, cue in cues.items() if cue["finding"] == "suspect"],
        "too_few": not cues or any(cue["finding"] == "unsure" for cue in cues.values()),
        "images": len(chosen),
        "image_size": size,
        "not_judged": [name for name in data.classes if name not in classes],
        "warnings": data.warnings,
        "masks": masks,
        "cues": cues,
    }
    results["verdict"] = verdict(results, args)
    with datasets.replacing(out / "results.json") as file:
        file.write(json.dumps(results, indent=2).encode())
    with datasets.replacing(out / "report.md") as file:
        file.write(report(results).encode(errors="replace"))
    return results


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    names = ", ".join(datasets.DATASETS)
    add("--dataset", default="drawn-digits", help=f"a folder, a .csv list, or one of {names}")
    add("--find", choices=["marks", "backgrounds"], help="also write masks, for --masks")
    add("--data-dir", default="data", help="where data sets and the cache are kept (default: data)")
    datasets.add_list_flags(add)
    sizes = "pixels a side (default: 64 at most); up to 128 shows smaller marks"
    add("--image-size", type=datasets.at_least(16, int), help=sizes)
    add("--grey-bits", type=int, choices=range(8, 17), metavar="N", help="of deep grey images")
    add("--device", help="for --find backgrounds (default: cuda, else mps, else cpu)")
    add("--out", help="the folder for the report (default: runs/<data set>-diagnosis)")
    args = parser.parse_args(argv)
    args.dataset = datasets.locate(args.dataset, to_train=True)
    name = Path(args.dataset).name.removesuffix(".csv")
    args.out = os.path.expanduser(args.out or f"runs/{name}-diagnosis")
    args.device = datasets.choose_device(args.device)
    return args


def main() -> None:
    with datasets.plain_errors():
        args = parse_args()
        results = diagnose(args)
    print(*results["verdict"], sep="\n\n")
    print(f"\nThe report is {Path(args.out, 'report.md')}")


if __name__ == "__main__":
    main()
