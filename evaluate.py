"""Show what a classifier has really learned, and compare it with others.

    python evaluate.py runs/plain runs/inbiased runs/entropic
    python evaluate.py runs/inbiased --predict new_photos

The first writes report.md, results.json and the figures into runs/evaluation. The tests are those
of the InBiaseD paper, whose figure and table numbers these are. Accuracies and ECE are in percent.

First come the measures, for any model from RGB in [0, 1] to logits; then the tests that apply them.
"""

import argparse
import csv
import io
import json
import math
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import datasets
    import entropic_aug
    import inbiased
    import support
    from support.data.splits import seeded
    from support.evaluation.models import Model, NotApplicable, call, evaluating, floats, predict
    from support.evaluation.scores import accuracy, percent
    from support.evaluation.study import Change, Finding, Study, progress
else:
    from . import datasets, entropic_aug, inbiased, support
    from .support.data.splits import seeded
    from .support.evaluation.models import Model, NotApplicable, call, evaluating, floats, predict
    from .support.evaluation.scores import accuracy, percent
    from .support.evaluation.study import Change, Finding, Study, progress

__all__ = ["predict", "accuracy", "reliance", "expected_calibration_error", "pgd", "grad_cam"]
__all__ += ["low_pass", "hamming_filter", "amplitude_transfer", "AdaIN", "shape_bias"]
__all__ += ["parse_args", "compare", "load_model", "Ensemble", "export", "timm_weights"]
Ensemble, export = support.evaluation.models.Ensemble, support.evaluation.models.export
timm_weights = support.evaluation.models.timm_weights

# Reliance, which is ours


def swap(images: Tensor, own: Tensor, donors: Tensor, cue: str | Tensor) -> Tensor:
    """The images at `own`, in [0, 1], with the cue of those at `donors`. See `reliance`."""
    x, donor = floats(images[own]), floats(images[donors])
    if isinstance(cue, Tensor) and len(cue) > 1:  # the donor's object must not come along
        keep = support.data.masks.kept(cue[own])
        return x.where(
            keep, support.data.masks.surroundings(donor, support.data.masks.kept(cue[donors]))
        )
    if isinstance(cue, Tensor):
        return x.where(support.data.masks.kept(cue), donor)
    if cue == "border":  # an eighth of each side
        down, across = (slice(round(n / 8), n - round(n / 8)) for n in x.shape[2:])
        donor[..., down, across] = x[..., down, across]
        return donor
    # Colours: the donor's mean, and its change of colour from dark to light, on x's lightness.
    lightness, theirs = (F.instance_norm(each.mean(1, keepdim=True)) for each in (x, donor))
    slope = (donor * theirs).mean((2, 3), keepdim=True)
    return (donor.mean((2, 3), keepdim=True) + slope * lightness).clamp(0, 1)


def reliance(
    model: nn.Module, images: Tensor, labels: Tensor, cue: str | Tensor, batch_size: int = 128
) -> dict[str, Tensor]:
    """Give each image the cue of a donor from its own class, and then from another class.

    The cue is "border", "colours", or masks that are white on what stays. Returns the 2 x N
    "donors" and "answers". The drop in accuracy from the first row to the second is the reliance.
    """
    order = torch.randperm(len(labels), generator=seeded(0))
    donors = torch.empty(2, len(labels), dtype=torch.long)
    for label in labels.unique():
        own, others = order[labels[order] == label], order[labels[order] != label]
        if not len(others):
            raise NotApplicable("it needs test images of two classes or more")
        draw = torch.randint(len(others), own.shape, generator=seeded(int(label)))
        donors[0, own], donors[1, own] = own.roll(1), others[draw]
    parts = torch.arange(len(labels)).split(batch_size)
    swapped = (swap(images, part, row[part], cue) for row in donors for part in parts)
    answers = torch.cat([predict(model, each, batch_size).argmax(1) for each in swapped])
    return {"donors": donors, "answers": answers.view(2, -1)}


# Calibration


def reliability(probabilities: Tensor, labels: Tensor, bins: int) -> list[dict[str, Any]]:
    """Each bin of confidence, (low, high], with its images' mean confidence and accuracy."""
    if not len(labels) or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError("calibration needs probabilities from 0 to 1: apply softmax to logits")
    confidence, guesses = probabilities.detach().cpu().max(1)
    index = torch.bucketize(confidence, (torch.arange(1, bins).double() / bins).to(confidence))
    sure, right, rows = 100 * confidence.double(), guesses == labels.cpu(), []
    for inside in index == torch.arange(bins)[:, None]:
        mean, count = float(sure[inside].mean()) if inside.any() else None, int(inside.sum())
        rows.append({"count": count, "confidence": mean, "accuracy": percent(right[inside])})
    return rows


def expected_calibration_error(probabilities: Tensor, labels: Tensor, bins: int = 15) -> float:
    """The gap between confidence and accuracy, averaged over equal bins by their counts."""
    filled = [each for each in reliability(probabilities, labels, bins) if each["count"]]
    return sum(b["count"] * abs(b["accuracy"] - b["confidence"]) for b in filled) / len(labels)


# Filters and textures. Each maps N x 3 x H x W images in [0, 1] to the same shape and range.


def frequencies(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Of each entry of fft2, down and across, in cycles an image."""
    down, across = ((torch.fft.fftfreq(n) * n).round() for n in (height, width))
    return down[:, None], across


def low_pass(images: Tensor, cutoff: float) -> Tensor:
    """Keep the frequencies of at most `cutoff` cycles an image, in any direction."""
    kept = torch.hypot(*frequencies(*images.shape[-2:])).to(images.device) <= cutoff
    return torch.fft.ifft2(torch.fft.fft2(images) * kept).real.clamp(0, 1)


def stretch(maps: Tensor) -> Tensor:
    """Scale each H x W map to span [0, 1]. A flat one becomes 0."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)


def hamming_filter(images: Tensor, radius: float) -> Tensor:
    """Table 5's filter, as in the authors' code. A larger "radius" blurs more, and 0 is off."""
    if not radius:
        return images
    red, green, blue = images.split(1, dim=1)
    spectrum = torch.fft.fft2(0.299 * red + 0.587 * green + 0.114 * blue)
    window = torch.outer(*(torch.hamming_window(n, periodic=False) for n in images.shape[-2:]))
    window = torch.fft.ifftshift(window ** (radius / 2)).to(images.device)
    return stretch(torch.fft.ifft2(spectrum * window).abs()).repeat(1, 3, 1, 1)


def amplitude_transfer(images: Tensor, style: Tensor, strength: float) -> Tensor:
    """Ours. Keep the Fourier phase, which has the shapes, and take on a style's amplitude."""
    spectrum = torch.fft.fft2(images)
    amplitude = spectrum.abs().lerp(torch.fft.fft2(style).abs(), strength)
    # A frequency that the image lacks has only rounding errors for a phase.
    phase = spectrum / spectrum.abs().clamp(min=1e-3)
    return torch.fft.ifft2(amplitude * phase).real.clamp(0, 1)


def textures(size: int) -> dict[str, Tensor]:
    """Four styles: coloured noise, filtered."""
    down, across = frequencies(size, size)
    radius = torch.hypot(down, across)
    filters = {
        "clouds": (1 + radius) ** -1.5,
        "grain": (1 + radius) ** -0.7,
        "streaks": 1 / (1 + torch.hypot(4 * down, across)),
        "spots": (1 + radius) ** -1.5 + 0.1 * torch.exp(-((radius - 8) ** 2) / 4),
    }
    generator, styles = seeded(0), {}
    for name, weights in filters.items():
        dark, light = 0.45 * torch.rand(2, 3, 1, 1, generator=generator)
        noise = torch.fft.fft2(torch.randn(size, size, generator=generator))
        noise = torch.fft.ifft2(noise * weights).real
        styles[name] = dark.lerp(1 - light, (1.5 * (noise - noise.mean()) / noise.std()).sigmoid())
    return styles


ADAIN_RELEASE = "https://github.com/naoto0804/pytorch-AdaIN/releases/tag/v0.0.0"


class AdaIN(nn.Module):
    """Huang and Belongie's style transfer, from a folder with the two public weight files."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()

        def layers(channels: list[int], resample: nn.Module) -> list[nn.Module]:
            built, inputs = [], channels[0]
            for outputs in channels[1:]:  # 0 resamples
                if outputs:
                    built += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.ReLU()]
                else:
                    built.append(resample)
                inputs = outputs or inputs
            return built

        down, up = nn.MaxPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2)
        vgg = layers([3, 64, 64, 0, 128, 128, 0, 256, 256, 256, 256, 0, 512], down)  # to relu4_1
        mirror = layers([512, 256, 0, 256, 256, 256, 128, 0, 128, 64, 0, 64, 3], up)
        self.encoder = nn.Sequential(nn.Conv2d(3, 3, 1), *vgg)  # the first layer normalises
        self.decoder = nn.Sequential(*mirror[:-1])
        files = Path(folder, "vgg_normalised.pth"), Path(folder, "decoder.pth")
        for network, file in zip((self.encoder, self.decoder), files, strict=True):
            with support.messages.blaming(f"cannot load {file}", f"get it from {ADAIN_RELEASE}"):
                weights = torch.load(file, map_location="cpu", weights_only=True)
                network.load_state_dict({key: weights[key] for key in network.state_dict()})

    @torch.no_grad()
    def forward(self, images: Tensor, style: Tensor, strength: float) -> Tensor:
        """Give the features the mean and spread of those of a 3 x H x W style, and decode."""

        def moments(x: Tensor) -> tuple[Tensor, Tensor]:
            return x.mean((2, 3), keepdim=True), (x.var((2, 3), keepdim=True) + 1e-5).sqrt()

        content = self.encoder(images)
        (mean, std), (style_mean, style_std) = moments(content), moments(self.encoder(style[None]))
        target = style_std * (content - mean) / std + style_mean
        height, width = images.shape[-2:]  # the decoder rounds each side up to a multiple of 8
        return self.decoder(content.lerp(target, strength))[..., :height, :width].clamp(0, 1)


def shape_bias(answers: list[str], shapes: list[str], textures: list[str]) -> dict[str, Any]:
    """Geirhos et al.: of the answers that name one of two conflicting cues, the share for shape."""
    conflicts = [(a, s, t) for a, s, t in zip(answers, shapes, textures, strict=True) if s != t]
    shape, texture = (sum(row[0] == row[cue] for row in conflicts) for cue in (1, 2))
    bias = 100 * shape / (shape + texture) if shape + texture else None
    return {"shape_bias": bias, "shape": shape, "texture": texture, "conflicts": len(conflicts)}


# Attacks and attention


def loss_gradient(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Of each image's own cross-entropy. The weights' `.grad` stay as they are."""
    with torch.inference_mode(False), torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        loss = F.cross_entropy(call(model, images.clone()), labels.clone(), reduction="sum")
        found = torch.autograd.grad(loss, images, allow_unused=True) if loss.requires_grad else ()
    if not found or found[0] is None:
        raise NotApplicable("no gradient reaches its input: take no_grad and detach out of it")
    return found[0]


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    steps: int = 10,
    step_size: float | None = None,
    restarts: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Madry et al.'s attack: images within `eps`, on the scale [0, 1], that the model gets wrong.

    Each restart begins at a uniformly random point. An image keeps its first misclassified result.
    """
    if not 0 <= eps <= 1 or steps < 1 or restarts < 1:
        raise ValueError("eps must be from 0 to 1, such as 8 / 255; steps and restarts 1 or more")
    images = floats(images).detach()
    if images.min() < 0 or images.max() > 1:
        raise ValueError("the images must be in [0, 1]: normalise them inside the model")
    if not eps:
        return images.clone()
    step_size = 2.5 * eps / steps if step_size is None else step_size  # enough to cross the ball
    with evaluating(model):
        # Drawn image by image, so that the batch size changes nothing.
        shape, device = (len(images), restarts, *images.shape[1:]), (generator or images).device
        starts = torch.rand(shape, generator=generator, device=device).to(images)
        low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
        labels, result = labels.to(images.device), images.clone()
        fooled = torch.zeros_like(labels, dtype=torch.bool)
        for start in starts.unbind(1):
            x = (images + eps * (2 * start - 1)).clamp(low, high)
            for _ in range(steps):
                x = (x + step_size * loss_gradient(model, x, labels).sign()).clamp(low, high)
            result[~fooled] = x[~fooled]
            with torch.no_grad():
                fooled |= call(model, x).argmax(1) != labels
    return result


def as_map(output: Any, images: Tensor, prefix: int | None = None) -> Tensor | None:
    """A layer's output as N x C x H x W, if it is a map. A ViT has `prefix` tokens, then a grid."""
    height, width = images.shape[-2:]

    def like_image(down: int, across: int) -> bool:
        return abs(down * width - across * height) < max(height, width)

    if isinstance(output, Tensor) and output.ndim == 3 and prefix is not None:
        patches = output[:, prefix:].transpose(1, 2)
        down = round(math.sqrt(patches.shape[2] * height / width))
        return patches.unflatten(2, (down, -1)) if down and patches.shape[2] % down == 0 else None
    if not isinstance(output, Tensor) or output.ndim != 4:
        return None
    channels_last = like_image(*output.shape[1:3]) and not like_image(*output.shape[2:])  # Swin
    return output.permute(0, 3, 1, 2) if channels_last else output


def last_feature_map(model: nn.Module, images: Tensor) -> nn.Module:
    """The last layer whose output is a map of several positions, from a convolution onwards."""
    if any(isinstance(m, torch.jit.ScriptModule | torch.fx.GraphModule) for m in model.modules()):
        raise NotApplicable("tracing or export has hidden its layers: give the module itself")
    layers: list[nn.Module | None] = []

    def watch(layer: nn.Module, inputs: Any, output: Any) -> None:
        features = as_map(output, images)
        is_map = features is not None and features[0, 0].numel() > 1
        if isinstance(layer, nn.Linear) and output[0, ..., 0].numel() > 1:
            layers.append(None)  # it works on tokens, so no map before it is the last
        elif is_map and (layers or isinstance(layer, nn.Conv2d)):
            layers.append(layer)

    with nn.modules.module.register_module_forward_hook(watch):
        predict(model, images[:1].clone())
    if not layers or layers[-1] is None:
        raise NotApplicable("it has no convolutional feature map at its end, and is no ViT of timm")
    return layers[-1]


def evidence(model: nn.Module, images: Tensor, layer: Any = None, targets: Any = None) -> Tensor:
    """Grad-CAM at the layer's own resolution -> N x h x w."""
    vit: Any = next((m for m in model.modules() if hasattr(m, "num_prefix_tokens")), None)  # timm's
    prefix = None if vit is None else vit.num_prefix_tokens
    layer = model.get_submodule(layer) if isinstance(layer, str) else layer
    if layer is None and hasattr(vit, "blocks"):
        layer = getattr(vit.blocks[-1], "norm1", None)  # later, no patch reaches the class token
    layer = last_feature_map(model, images) if layer is None else layer
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        if as_map(output, images, prefix) is None:
            return None
        outputs.append(output.detach().requires_grad_())  # even if the weights are frozen
        return outputs[-1].clone()  # an in-place ReLU may follow

    hook = layer.register_forward_hook(keep)
    with hook, evaluating(model), torch.inference_mode(False), torch.enable_grad():
        logits = call(model, images.clone())
        if not outputs or not logits.requires_grad:
            raise NotApplicable("the layer gives no feature map with a gradient")
        chosen = logits.argmax(1) if targets is None else torch.as_tensor(targets).clone()
        score = logits.gather(1, chosen.to(logits.device)[:, None]).sum()
        pair = outputs[-1].detach(), torch.autograd.grad(score, outputs[-1])[0]
    features, gradient = (as_map(each.float(), images, prefix) for each in pair)
    assert features is not None and gradient is not None
    if pair[0].ndim == 3 and not gradient.any():
        raise NotApplicable("this layer's patches do not reach the answer: take an earlier one")
    return stretch((gradient.mean((2, 3), keepdim=True) * features).sum(1).relu())


def enlarge(maps: Tensor, images: Tensor) -> Tensor:
    return stretch(F.interpolate(maps[:, None], images.shape[-2:], mode="bilinear"))[:, 0]


def grad_cam(model: nn.Module, images: Tensor, layer: Any = None, targets: Any = None) -> Tensor:
    """Selvaraju et al.: where the evidence for each target class is -> N x H x W in [0, 1].

    The layer, a module or its name, is by default the last map; the targets, the model's answers.
    """
    return enlarge(evidence(model, images, layer, targets), images)


# The tests. Each takes the study, and returns its entry in results.json and any pictures.


def test_reliance(study: Study, cue: str) -> Finding:
    args, test = study.args, study.test_set(sample=study.args.sample)
    if test.planted:  # its own test images have no shortcut to swap
        test = study.test_set(sample=args.sample, biased_test=True)
    if len(test.split) < 20:
        raise NotApplicable(f"{len(test.split)} test images are too few for an interval")
    cues: dict[Any, Any] = dict.fromkeys(test.images, cue)
    for view, images in test.images.items() if cue == "masks" else ():
        path = args.masks or next(filter(None, (m.config.get("masks") for m in study.models())))
        try:
            split = replace(test.split, images=images)
            cues[view] = support.data.masks.load_masks(Path(path), split, args.data_dir)
        except ValueError as error:
            raise NotApplicable(f"the test images need masks too: {error}") from error
        if not args.masks and len(cues[view]) == 1:  # a run would pass its own swap too easily
            cues[view] = -F.max_pool2d(cues[view] / -255, 2 * (rim := view.size // 16) + 1, 1, rim)
    found, hits = {}, {}
    for m in study.models():
        arguments = test.images[m.view], test.split.labels, cues[m.view], study.batch_size(m.view)
        found[m] = reliance(m.network, *arguments)
        hits[m] = found[m]["answers"] == test.targets(m)

    def score(model: Model) -> dict[str, Any]:
        own, other = (100 * hits[model].double().mean(1)).tolist()
        return {"own": own, "other": other, "drop": own - other}

    rows = study.measure(score)
    for name, row in rows.items():
        seeds = torch.stack([hits[model] for model in study.rows[name]])
        row["interval"] = support.evaluation.scores.paired_difference(seeds[:, 0], seeds[:, 1])[
            "interval"
        ]
        # It must double the errors, or halve the lead over guessing. The sky for planes costs less.
        bar = min(100 - (own := row["mean"]["own"]), (own - test.size()["chance"]) / 2)
        row["relies"] = row["interval"][0] > 0 and row["mean"]["drop"] >= max(bar, 10)

    name = max(rows, key=lambda name: rows[name]["mean"]["drop"])
    model, labels = study.rows[name][0], test.split.labels
    images, donors = test.images[model.view], found[model]["donors"][1]
    followed = hits[model][0] & (found[model]["answers"][1] == test.targets(model)[donors])
    shown = blind_choice(labels, followed, 6)
    pictures = images[shown], images[donors[shown]]
    swapped = swap(images, shown, donors[shown], cues[model.view]) if len(shown) else None
    classes = [[test.classes[label] for label in labels[i]] for i in (shown, donors[shown])]
    about = {"biased": test.planted, "models": rows}
    return test.size() | about, (name, (*pictures, swapped), classes)


def blind_choice(labels: Tensor, among: Tensor, count: int) -> Tensor:
    """Some examples to show, from the classes in turn."""
    order = support.data.splits.positions(labels).argsort(stable=True)
    return order[among[order]][:count]


def test_fourier(study: Study) -> Finding:
    test, radii = study.test_set(sample=study.args.sample), [0, 1, 2, 3, 4]
    example = test.largest()[:1] / 255
    steps = sorted([2**n for n in range(10)] + [3 * 2**n for n in range(9)])
    cutoffs = [cutoff for cutoff in steps if cutoff <= 0.75 * example.shape[-1]][:-9:-1]
    filters: dict[str, list[Change]] = {"low_pass": [partial(low_pass, cutoff=c) for c in cutoffs]}
    filters["hamming"] = [partial(hamming_filter, radius=radius) for radius in radii]
    scores = {name: study.sweep(test, changes) for name, changes in filters.items()}
    rows = study.measure(lambda model: {name: scores[name][model] for name in filters})
    pictures = {name: [change(example)[0] for change in each] for name, each in filters.items()}
    return test.size() | {"cutoffs": cutoffs, "radii": radii, "models": rows}, pictures


def test_texture(study: Study) -> Finding:
    args, test = study.args, study.test_set(sample=study.args.sample)
    styles = {size: textures(size) for size, *_ in test.images}
    if args.styles:
        if not (files := support.data.folders.image_files(args.styles)):
            raise ValueError(f"there is no image in {args.styles}")
        names = {os.path.relpath(file, args.styles): file for file in files}
        for size in styles:
            styles[size] = {n: datasets.read_image(file, size) / 255 for n, file in names.items()}
    transfer: Any = AdaIN(args.adain).to(args.device) if args.adain else amplitude_transfer

    def stylise(images: Tensor, name: str, strength: float) -> Tensor:
        return transfer(images, styles[images.shape[-1]][name].to(images.device), strength)

    strengths, scores, pictures = [i / 10 for i in range(1, 11)], {}, {}
    example = test.largest()[:1].to(args.device) / 255
    for name, style in styles[example.shape[-1]].items():
        changes: list[Change] = [partial(stylise, name=name, strength=s) for s in strengths]
        scores[name] = study.sweep(test, changes)
        pictures[name] = [style, *(change(example)[0] for change in changes[::3])]

    def score(model: Model) -> dict[str, Any]:
        each = {name: scores[name][model] for name in scores}
        return {"all_styles": support.evaluation.study.combine([*each.values()]), "per_style": each}

    method = "AdaIN" if args.adain else "Fourier amplitude transfer"
    result = {"method": method, "strengths": strengths, "models": study.measure(score)}
    return test.size() | result, pictures


DOGS = sorted(set(range(152, 269)) - {192, 204, 227, 242, 251, 258, 260, 264})
CATEGORIES = {  # Geirhos et al.'s 16, as indices into ImageNet's classes
    "airplane": [404],
    "bear": [294, 295, 296, 297],
    "bicycle": [444, 671],
    "bird": [8, *range(10, 17), 18, 19, 20, 22, 23, 24, *range(80, 84), *range(87, 97)]
    + [98, 99, 100, *range(127, 134), *range(135, 146)],
    "boat": [472, 554, 625, 814, 914],
    "bottle": [440, 720, 737, 898, 899, 901, 907],
    "car": [436, 511, 817],
    "cat": [281, 282, 283, 284, 285, 286],
    "chair": [423, 559, 765, 857],
    "clock": [409, 530, 892],
    "dog": DOGS,
    "elephant": [385, 386],
    "keyboard": [508, 878],
    "knife": [499],
    "oven": [766],
    "truck": [555, 569, 656, 675, 717, 734, 864, 867],
}


def categories(classes: list[str]) -> dict[str, list[int]]:
    """The outputs that stand for each category that a model knows."""
    if support.evaluation.models.is_imagenet(classes):
        return CATEGORIES
    if len(classes) == 1000 and min(classes).startswith("n01440764"):  # sorted wnids are in order
        order = sorted(range(1000), key=classes.__getitem__)
        return {name: [order[i] for i in members] for name, members in CATEGORIES.items()}
    found = support.evaluation.models.match(list(CATEGORIES), classes)
    return {name: [i] for name, i in zip(CATEGORIES, found, strict=True) if i >= 0}


def test_shape_bias(study: Study) -> Finding:
    args, members = study.args, {model: categories(model.classes) for model in study.models()}
    names = [name for name in CATEGORIES if all(name in known for known in members.values())]
    if len(names) < 2:
        raise NotApplicable("it needs ImageNet models, or classes such as bird, cat and dog")
    if not datasets.present(args.data_dir, "cue-conflict"):
        command = f"{datasets.BY_HAND['cue-conflict']} {args.data_dir / 'cue-conflict'}"
        raise NotApplicable(f"the cue-conflict images are absent: {command}")
    data = study.read("cue-conflict")

    def cues(split: Any) -> list[list[str]]:
        return [[data.classes[i] for i in split.labels], [data.groups[i] for i in split.groups]]

    known = torch.from_numpy(np.isin(cues(data.test), names).all(0))
    if not (split := data.test[known].at_most(args.limit)):
        raise NotApplicable("no cue-conflict image has two classes that the models know")
    views = {model.view for model in members}
    logits = study.logits({view: study.prepare(split, view, "cue-conflict") for view in views})

    def score(model: Model) -> dict[str, Any]:
        probabilities = logits[model].double().softmax(1)
        means = torch.stack([probabilities[:, members[model][name]].mean(1) for name in names])
        return shape_bias([names[i] for i in means.argmax(0)], *cues(split))

    return {"images": len(split), "categories": names, "models": study.measure(score)}, None


MASKING = {  # signs that an attack has failed for want of a gradient
    "its gradient is zero on some images": lambda run: run["zero_gradients"],
    "it withstands even eps = 128": lambda run: run["at_eps_128"] > 10,
    "its accuracy rises with eps": lambda run: max(np.diff(run["accuracy"]), default=0) > 2,
}


def test_pgd(study: Study) -> Finding:
    args, test = study.args, study.test_set(sample=study.args.sample)
    radii = sorted({0.0, *args.eps})
    if radii[1:] and (radii[1] < 0.2 or radii[-1] < 1):
        study.warn(f"--eps is out of 255: for {radii[1]:g} of white, give {255 * radii[1]:.3g}")

    def survivors(model: Model, eps: float, count: int | None = None) -> Tensor:
        options: Any = {"restarts": args.restarts, "generator": seeded(0)}
        images, targets, hits = test.images[model.view][:count], test.targets(model), []
        for batch in torch.arange(len(images)).split(study.batch_size(model.view)):
            x, labels = images[batch].to(args.device), targets[batch]
            x = pgd(model.network, x, labels, eps, args.pgd_steps, **options)
            hits.append(predict(model.network, x, len(x)).argmax(1) == labels)
        return torch.cat(hits)

    def score(model: Model) -> dict[str, Any]:
        hits, flat = [survivors(model, eps / 255) for eps in progress(radii, "pgd")], []
        with evaluating(model.network) as device:
            for i in hits[0].nonzero()[:32]:
                image, label = test.images[model.view][i] / 255, test.targets(model)[i]
                gradient = loss_gradient(model.network, image.to(device), label.to(device))
                flat.append(not gradient.nan_to_num().any())
        signs = {"zero_gradients": torch.tensor(flat), "at_eps_128": survivors(model, 0.5, 50)}
        return {"accuracy": [*map(percent, hits)]} | {k: percent(v) for k, v in signs.items()}

    rows = study.measure(score)
    for name, row in rows.items():
        if seen := "; ".join(sign for sign, on in MASKING.items() if any(map(on, row["runs"]))):
            study.warn(f"{name} may mask its gradients, and be weaker than it looks: {seen}")
    settings = {"eps_out_of_255": radii, "steps": args.pgd_steps, "restarts": args.restarts}
    return test.size() | settings | {"models": rows}, None


def test_calibration(study: Study, shift: str | None = None) -> Finding:
    test, bins = study.scored(shift), 15

    def score(model: Model) -> dict[str, Any]:
        arguments = test.logits[model].softmax(1), test.targets(model), bins
        return {"ece": expected_calibration_error(*arguments), "bins": reliability(*arguments)}

    return test.size() | {"bins": bins, "models": study.measure(score, ensembles=True)}, None


def test_grad_cam(study: Study) -> Finding:
    args, test = study.args, study.test_set(sample=study.args.sample)
    shown = blind_choice(test.split.labels, test.split.labels >= 0, 8)
    result: dict[str, Any] = {"answers": {}, "correct": {}, "map_size": {}}
    pictures = {}
    for name, (model, *_) in study.rows.items():
        images = test.images[model.view][shown].to(args.device) / 255
        layer = f"network.{args.layer}" if args.layer and not model.run else None
        try:
            heat = evidence(model.network, images, layer)
        except NotApplicable as reason:
            study.leave_out(f"gradcam of {name}", reason, failed="gradcam" in args.tests)
            continue
        guesses = predict(model.network, images).argmax(1)
        result["answers"][name] = [model.classes[i] for i in guesses]
        result["correct"][name] = (guesses == test.targets(model)[shown]).tolist()
        result["map_size"][name] = [*heat.shape[1:]]
        pictures[name] = images.cpu(), enlarge(heat, images).cpu()
    result["classes"] = [test.classes[label] for label in test.split.labels[shown]]
    return result if pictures else {}, (test.largest()[shown], pictures)


TESTS = ["accuracy", "reliance", "shortcuts", "ood", "fourier", "texture", "pgd", "ece", "gradcam"]


def plan_tests(study: Study) -> dict[str, dict[str, Any]]:
    """For each word of --tests, the tests' names -> their keys in results.json, and functions."""
    args, scores = study.args, support.evaluation.scores
    tests: dict[str, dict[str, Any]] = {word: {} for word in TESTS}

    def add(word: str, name: str, keys: list[str], test: Any, **options: Any) -> None:
        tests[word][name] = keys, partial(test, **options)

    add("accuracy", "accuracy", ["accuracy"], scores.test_accuracy)
    add("accuracy", "training curves", ["curves"], scores.test_curves)
    add("accuracy", "errors", ["errors"], scores.test_errors)
    has_masks = args.masks or any(model.config.get("masks") for model in study.models())
    for cue in ["border", "colours", "masks"] if has_masks else ["border", "colours"]:
        add("reliance", f"reliance on {cue}", ["reliance", cue], test_reliance, cue=cue)
    add("shortcuts", "shortcuts", ["shortcuts"], scores.test_shortcuts)
    add("fourier", "fourier", ["fourier"], test_fourier)
    add("texture", "texture", ["texture"], test_texture)
    add("texture", "shape bias", ["shape_bias"], test_shape_bias)
    add("pgd", "pgd", ["pgd"], test_pgd)
    add("ece", "ece", ["ece", "test"], test_calibration)
    add("gradcam", "gradcam", ["gradcam"], test_grad_cam)
    at_hand = [n for n, each in datasets.SHIFTS.items() if datasets.present(args.data_dir, each)]
    shifts = args.ood or [name for name in at_hand if name != args.dataset]
    for shift, end in zip(shifts, ends := [Path(each).name for each in shifts], strict=True):
        name = end if ends.count(end) == 1 else shift
        add("ood", f"ood {shift}", ["ood", name], scores.test_shift, shift=shift)
        add("ece", f"ece on {shift}", ["ece", f"ood: {name}"], test_calibration, shift=shift)
    if not shifts:
        add("ood", "ood", ["ood"], scores.test_shift, shift=None)
    return tests


# The command: compare models, predict with one, or export one


def load_model(run_or_file: str | Path, network: str | None = None, arch: Any = None) -> nn.Module:
    """A run's main network, on the CPU and in eval mode, with its `.classes` and `.image_size`.

    A run of inbiased.py may have a "shape" network too, and an "ensemble". `arch` is your own.
    """
    if support.training.saved.read_saved(Path(run_or_file))["script"] == "inbiased":
        return inbiased.load_model(run_or_file, network, arch=arch)
    if network not in (None, "rgb"):
        raise ValueError(f"{run_or_file} has no {network!r} network, only rgb")
    return entropic_aug.load_model(run_or_file, arch=arch)


def predictions(study: Study, model: Model) -> str:
    """A CSV row for each image under --predict. One that cannot be read has no class."""
    args, step = study.args, study.batch_size(model.view)
    files, as_text = (
        support.data.folders.image_files(args.predict),
        support.evaluation.report.as_text,
    )
    rows = {file: [as_text(os.path.normpath(file)), "", ""] for file in files}
    for start in progress(range(0, len(files), step), "images"):
        images = {}
        for file in files[start : start + step]:
            try:
                images[file] = datasets.read_image(file, *model.view)
            except ValueError as error:
                study.warn(str(error))
        if images:
            logits = predict(model.network.to(args.device), torch.stack([*images.values()]), step)
            for file, confidence, guess in zip(images, *logits.softmax(1).max(1), strict=True):
                rows[file][1:] = as_text(model.classes[guess]), f"{confidence:.4f}"
    if not any(confidence for _, _, confidence in rows.values()):
        raise ValueError(f"there is no image in {args.predict} that can be read")
    csv.writer(text := io.StringIO()).writerows([["path", "class", "confidence"], *rows.values()])
    return text.getvalue()


def write_report(study: Study, report: "support.evaluation.report.Report") -> None:
    import matplotlib

    results, paragraphs = study.results, [*support.evaluation.report.opening(report)]
    for (test, *name), pictures in study.pictures.items():
        section = getattr(support.evaluation.sections, f"{test}_section")
        found = results[test][name[0]] if name else results[test]
        with (
            study.carrying_on(f"report on {test}"),
            matplotlib.rc_context(support.evaluation.figures.STYLE),
        ):
            paragraphs += section(report, found, pictures, *name)
    left = [f"{n} ({k}): {why}" for k in ("failed", "skipped") for n, why in results[k].items()]
    paragraphs += ["## Not run"] * bool(left) + [
        f"- {support.evaluation.markdown.escape(x)}" for x in left
    ]
    report.outputs.write_text("report.md", "\n\n".join(paragraphs) + "\n")


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Do what `parse_args` describes. Returns the content of results.json."""
    study = Study(args, datasets, partial(load_model, arch=args.arch))
    (model, *others), results = study.models(), study.results
    claim = partial(support.files.Outputs, args.out, "runs/evaluation")
    if others and (args.predict or args.export):
        raise ValueError("--predict and --export take one run, or one --model")
    if args.export:
        outputs = claim(f"the export of {model.run or args.model[0]}", "model.pt2")
        with outputs.write("model.pt2") as path:
            export(model.network, path)
        print(f"The model is {outputs.folder / 'model.pt2'}")
    if args.predict:
        outputs = claim(f"the predictions for {args.predict.resolve()}", "predictions.csv")
        text = predictions(study, model)  # Excel reads UTF-8 only after a byte-order mark
        outputs.write_text("predictions.csv", text, "ascii" if text.isascii() else "utf-8-sig")
        print(f"The predictions are in {outputs.folder / 'predictions.csv'}")
    if args.predict or args.export:
        return results

    data = study.args.dataset or ", ".join(args.ood) or "cue-conflict"
    outputs = claim(f"the evaluation on {data}", "report.md", "results.json")
    study.args.out = outputs.folder
    try:
        for _ in study.run(plan_tests(study)):
            outputs.write_text("results.json", json.dumps(results, indent=1))
    finally:  # after an interruption too, with the tests that had finished
        write_report(study, report := support.evaluation.report.Report(results, outputs))
        outputs.write_text("results.json", json.dumps(results, indent=1))
        outputs.clear_stale("*.png")
    if found := results.get("accuracy"):
        print(
            support.evaluation.sections.accuracy_table({n: found["models"][n] for n in study.rows})
            + "\n"
        )
    print(*support.evaluation.report.headlines(report), sep="\n\n")
    print(f"\nThe report is {outputs.folder / 'report.md'}")
    return results


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    count = support.training.flags.at_least(1, int)
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument_group("what to compare").add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or model.pt files")
    add("--model", **many, metavar="[NAME=]SOURCE", help="timm/NAME, FILE.py:FUNCTION or FILE.pt2")
    add("--arch", metavar="FILE.py:FUNCTION", help="the network of your own that the runs had")
    add("--tests", **many, choices=TESTS, help="default: all that apply")
    add("--out", type=Path, help="default: runs/evaluation")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--batch-size", type=count, default=128, help="changes no result (default: 128)")

    add = parser.add_argument_group("in place of the tests").add_argument
    add("--predict", type=Path, metavar="FOLDER", help="classify its images into predictions.csv")
    add("--export", action="store_true", help="write model.pt2, which needs torch alone")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="the set whose test images to use (default: the runs' own)")
    sets = ", ".join(datasets.SHIFTS)
    add("--ood", **many, help=f"shifted test sets: folders, .csv lists, corruptions, {sets}")
    add("--data-dir", help="where data sets and the cache are kept (default: the runs' own)")
    add("--limit", type=count, help="keep this many images of each test set, stratified")
    add("--sample", type=count, default=500, help="images for each point of a curve (default: 500)")
    support.training.flags.add_list_flags(add)

    add = parser.add_argument_group("tests").add_argument
    add("--masks", metavar="PATH", help="for reliance: white on the objects (default: the runs')")
    add("--styles", type=Path, help="a folder of paintings (default: generated textures)")
    add("--adain", type=Path, help="a folder with vgg_normalised.pth and decoder.pth")
    radii = [0.25, 0.5, 1, 2, 4, 8]
    add("--eps", type=float, nargs="+", default=radii, help="out of 255 (default: 0.25 to 8)")
    add("--pgd-steps", type=count, default=10, help="usually 10 (the default), 20 or 100")
    add("--restarts", type=count, default=1, help="PGD's random starts (default: 1)")
    add("--layer", help="the name of a --model's layer for Grad-CAM (default: its last map)")

    args = parser.parse_args(argv)
    if not all(0 <= eps <= 255 for eps in args.eps):
        parser.error("--eps must be from 0 to 255")
    for flag in ("styles", "adain", "predict"):
        if (folder := getattr(args, flag)) and not folder.is_dir():
            parser.error(f"--{flag}: there is no folder {folder}")
    args.dataset = args.dataset and datasets.locate(args.dataset)
    shifts = [each if each == "corruptions" else datasets.locate(each) for each in args.ood]
    args.ood = [*dict.fromkeys(shifts)]
    args.device = support.training.devices.choose_device(args.device)
    return args


def main() -> None:
    with support.training.flags.command_line("Any tests that had finished are in the report."):
        sys.exit(1 if compare(parse_args())["failed"] else 0)


if __name__ == "__main__":
    main()
