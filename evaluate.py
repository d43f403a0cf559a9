"""Show what a classifier has really learned, and compare it with others.

    python evaluate.py runs/plain runs/inbiased runs/entropic
    python evaluate.py runs/inbiased --predict new_photos

The first writes report.md, results.json and the figures into runs/evaluation. The tests are those
of the InBiaseD paper, whose figure and table numbers these are. Accuracies and ECE are in percent.

The file has three parts, and none knows a later one. The command at the end joins them.

1. Measures: tensors in, numbers out, for any model that maps RGB images in [0, 1] to logits.
2. Tests: models and sets in, results.json out. Each is a function listed in `plan_tests`.
3. The report: results in, Markdown and figures out. Each test has a function in `SECTIONS`.
"""

import argparse
import copy
import csv
import io
import json
import math
import os
import re
import statistics
import sys
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, product, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING:  # matplotlib, scipy and torchvision are slow to import, so --help does without
    from matplotlib.figure import Figure

if TYPE_CHECKING or not __package__:
    import datasets
    import entropic_aug
    import inbiased
else:
    from . import datasets, entropic_aug, inbiased

__all__ = [
    "AdaIN",
    "Ensemble",
    "accuracy",
    "amplitude_transfer",
    "compare",
    "expected_calibration_error",
    "export",
    "grad_cam",
    "hamming_filter",
    "load_model",
    "low_pass",
    "parse_args",
    "pgd",
    "predict",
    "shape_bias",
    "timm_weights",
]

# Part 1. Measures


class NotApplicable(ValueError):
    """A test cannot be run on this model or data. The message says why, and what to do."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Eval mode for a while, so that BatchNorm neither learns nor minds the batch size."""
    modes = {module: module.training for module in model.modules()}
    try:
        with suppress(NotImplementedError):  # an exported model's mode is fixed
            model.eval()
        yield next(iter([*model.parameters(), *model.buffers(), torch.empty(0)])).device
    finally:
        for module, mode in modes.items():
            module.training = mode


def floats(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def call(model: nn.Module, images: Tensor, class_count: int | None = None) -> Tensor:
    """A model's scores as a matrix, whatever its precision and whatever it wraps them in."""
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    output = model(floats(images) if weight is None else floats(images).to(weight.dtype))
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", [*output.values()])
    found = [
        each.reshape(len(images), -1)
        for each in (output if isinstance(output, tuple | list) else [output])
        if isinstance(each, Tensor) and each.shape[:1] == images.shape[:1]
    ]
    if not found:
        raise ValueError(f"the model returns a {type(output).__name__} with no logits in it")
    scores = next((each for each in found if each.shape[1] == class_count), found[0])
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, batch_size: int = 128) -> Tensor:
    """Images, as uint8 or in [0, 1] -> N x classes logits, on the CPU."""
    with evaluating(model) as device:
        return torch.cat([call(model, x.to(device)).cpu() for x in images.split(batch_size)])


class Ensemble(nn.Module):
    """The logarithm of several models' mean softmax. They must share their classes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([model(images) for model in self.models])
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


# Accuracy and calibration


def percent(hits: Tensor) -> float | None:
    """None if there is nothing to score: an empty group has no accuracy, which is not 0."""
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def tally(hits: Tensor, keys: Sequence[Any]) -> dict[Any, float]:
    """The accuracy for each key that occurs, in time that grows with the images alone."""
    right = Counter(key for key, hit in zip(keys, hits.tolist(), strict=True) if hit)
    return {key: 100 * right[key] / count for key, count in Counter(keys).items()}


def accuracy(guesses: Tensor, labels: Tensor, groups: Tensor | None = None) -> dict[str, Any]:
    """Class indices -> accuracy over images, with its 95% interval, and over classes and groups.

    The worst group is the worst pair of a class and a group, such as "waterbird" on "land".
    """
    hits, classes = guesses == labels, range(int(labels.max()) + 1)
    by_class = tally(hits, labels.tolist())
    from scipy import stats

    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    result: dict[str, Any] = {
        "accuracy": percent(hits),
        "interval": [100 * float(bound) for bound in interval],
        "balanced": statistics.mean(by_class.values()),
        "worst_class": min(by_class.values()),
        "per_class": [by_class.get(label) for label in classes],
    }
    if groups is not None:
        each, by_group = range(int(groups.max()) + 1), tally(hits, groups.tolist())
        by_pair = tally(hits, [*zip(labels.tolist(), groups.tolist(), strict=True)])
        result["worst_group"] = min(by_pair.values())
        result["per_group"] = [by_group.get(group) for group in each]
        result["per_class_and_group"] = [[by_pair.get((c, g)) for g in each] for c in classes]
    return result


def paired_difference(hits: Tensor, other: Tensor) -> dict[str, Any]:
    """Two seeds x images tables of hits -> the first's lead in accuracy, with a 95% interval.

    It allows for the draw of the images, which the two share, and for the spread of any seeds.
    """
    leads = hits.double().mean(0) - other.double().mean(0)
    lead, count = float(leads.mean()), len(leads)
    # Variances, with their degrees of freedom. The + 1 is half an image each way (Agresti and Min),
    # without which models that agree on a few images would be known to be equal.
    terms = [((float((leads - lead).square().sum()) + 1) / count**2, max(count - 1, 1))]
    for seeds in (hits, other):
        if len(seeds) > 1:
            terms.append((float(seeds.double().mean(1).var()) / len(seeds), len(seeds) - 1))
    variance = sum(v for v, _ in terms)
    freedom = variance**2 / sum(v**2 / degrees for v, degrees in terms)  # Welch's
    from scipy import stats

    margin = float(stats.t.ppf(0.975, freedom)) * variance**0.5
    interval = [100 * max(lead - margin, -1), 100 * min(lead + margin, 1)]
    return {"difference": 100 * lead, "interval": interval}


def reliability(probabilities: Tensor, labels: Tensor, bins: int) -> list[dict[str, Any]]:
    """Each bin of confidence, (low, high], with its images' mean confidence and accuracy."""
    if not len(labels) or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError("calibration needs probabilities from 0 to 1: apply softmax to logits")
    confidence, guesses = probabilities.detach().cpu().max(1)
    index = torch.bucketize(confidence, (torch.arange(1, bins).double() / bins).to(confidence))
    return [
        {
            "count": int(inside.sum()),
            "confidence": 100 * float(confidence[inside].double().mean()) if inside.any() else None,
            "accuracy": percent((guesses == labels.cpu())[inside]),
        }
        for inside in index == torch.arange(bins)[:, None]
    ]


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
    """Ours, with no weights. Shapes are mostly in the Fourier phase, and colour and texture in the
    amplitude: keep the first, and move the second towards that of a 3 x H x W style.
    """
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
    generator, styles = datasets.seeded(0), {}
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
        for network, name in ((self.encoder, "vgg_normalised.pth"), (self.decoder, "decoder.pth")):
            try:
                weights = torch.load(Path(folder, name), map_location="cpu", weights_only=True)
                network.load_state_dict({key: weights[key] for key in network.state_dict()})
            except Exception as error:  # an absent, damaged or foreign file fails in many ways
                raise ValueError(
                    f"cannot load {Path(folder, name)}: get it from {ADAIN_RELEASE}"
                ) from error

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


def shape_bias(
    answers: Sequence[str], shapes: Sequence[str], textures: Sequence[str]
) -> dict[str, Any]:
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
    *,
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

    if not isinstance(output, Tensor):
        return None
    if output.ndim == 3 and prefix is not None:
        patches = output[:, prefix:].transpose(1, 2)
        down = round(math.sqrt(patches.shape[2] * height / width))
        return patches.unflatten(2, (down, -1)) if down and patches.shape[2] % down == 0 else None
    if output.ndim != 4:
        return None
    channels_last = like_image(*output.shape[1:3]) and not like_image(*output.shape[2:])  # Swin
    return output.permute(0, 3, 1, 2) if channels_last else output


def last_feature_map(model: nn.Module, images: Tensor) -> nn.Module:
    """The last layer whose output is a map of several positions, from a convolution onwards."""
    layers: list[nn.Module | None] = []

    def watch(layer: nn.Module, inputs: Any, output: Any) -> None:
        features = as_map(output, images)
        is_map = features is not None and features[0, 0].numel() > 1
        if isinstance(layer, nn.Linear) and output[0, ..., 0].numel() > 1:
            layers.append(None)  # it works on tokens, so no map before it is the last
        elif is_map and (layers or isinstance(layer, nn.Conv2d)):
            layers.append(layer)

    hooks = [layer.register_forward_hook(watch) for layer in model.modules()]
    try:
        predict(model, images[:1].clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not layers or layers[-1] is None:
        raise NotApplicable("it has no convolutional feature map at its end, and is no ViT of timm")
    return layers[-1]


def evidence(model: nn.Module, images: Tensor, layer: Any = None, targets: Any = None) -> Tensor:
    """Grad-CAM at the layer's own resolution -> N x h x w."""
    vits = [each for each in model.modules() if hasattr(each, "num_prefix_tokens")]  # timm's
    vit: Any = vits[0] if vits else None
    prefix = None if vit is None else vit.num_prefix_tokens
    if isinstance(layer, str):
        layer = model.get_submodule(layer)
    if layer is None and hasattr(vit, "blocks"):
        layer = getattr(vit.blocks[-1], "norm1", None)  # later, no patch reaches the class token
    if layer is None:
        layer = last_feature_map(model, images)
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        if as_map(output, images, prefix) is None:
            return None
        outputs.append(output.detach().requires_grad_())  # even if the weights are frozen
        return outputs[-1].clone()  # an in-place ReLU may follow

    with (
        evaluating(model),
        torch.inference_mode(False),
        torch.enable_grad(),
        layer.register_forward_hook(keep),
    ):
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


def grad_cam(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Selvaraju et al.: where the evidence for each target class is -> N x H x W in [0, 1].

    By default the layer is the last feature map, and the targets are the model's own answers.
    """
    return enlarge(evidence(model, images, layer, targets), images)


# Part 2. Tests. First the models that they run on


def load_model(
    run_or_file: str | Path, network: str | None = None, arch: nn.Module | str | None = None
) -> nn.Module:
    """A run's main network, on the CPU and in eval mode, with its `.classes` and `.image_size`.

    A run of inbiased.py may also have a "shape" network, and the "ensemble" of the two.
    A run that had a network of your own needs it again, as `arch`.
    """
    if read_model(Path(run_or_file))["script"] == "inbiased":
        return inbiased.load_model(run_or_file, network, arch=arch)
    if network not in (None, "rgb"):
        raise ValueError(f"{run_or_file} has no {network!r} network, only rgb")
    return entropic_aug.load_model(run_or_file, arch=arch)


def read_model(run_or_file: Path) -> dict[str, Any]:
    path = run_or_file / "model.pt" if run_or_file.is_dir() else run_or_file
    if not path.is_file():
        raise ValueError(f"there is no {path}: give a run folder, or the model.pt in it")
    try:
        return datasets.read_saved(path)
    except ValueError as error:
        raise ValueError(f"{error} (a network of your own goes to --model)") from error


View = tuple[int, int | None]  # how a model's images are prepared: their size, and `grey_bits`


@dataclass(eq=False)
class Model:
    network: nn.Module
    classes: list[str]
    view: View
    run: Path | None = None  # as it was given: the folder, or a file in it
    saved: dict[str, Any] = field(default_factory=dict)  # the run's script, config and data
    history: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    at_home: bool = False  # --dataset is what it was trained on, unchanged

    @property
    def config(self) -> dict[str, Any]:
        return self.saved.get("config", {})

    @property
    def epochs(self) -> int | None:
        return len(self.history) or self.config["epochs"]


def run_folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def open_run(path: Path, arch: str | None) -> Model:
    saved, folder = read_model(path), run_folder(path)
    view = saved["data"]["image_size"], datasets.data_options(saved["config"])["grey_bits"]
    about = {key: saved[key] for key in ("script", "config", "data")}
    model = Model(load_model(path, arch=arch), saved["data"]["classes"], view, path, about)
    if (folder / "metrics.jsonl").exists():
        model.history = [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]
    if (folder / "result.json").exists():
        model.warnings = datasets.read_saved(folder / "result.json").get("warnings", [])
    elif (folder / "checkpoint.pt").exists():
        model.warnings = [f"the run is unfinished: this is its epoch {len(model.history)}"]
    return model


def open_runs(paths: list[str], arch: str | None) -> tuple[list[Model], dict[str, str]]:
    """The runs that open, and why any others do not: runs/* takes in whatever lies there."""
    runs, dead, seen = [], {}, set()
    for path in map(Path, paths):
        file = (path / "model.pt" if path.is_dir() else path).resolve()
        is_output = (path / "results.json").exists() or (path / "predictions.csv").exists()
        if file in seen or is_output and not file.exists():
            continue
        seen.add(file)
        try:
            runs.append(open_run(path, arch))
        except (ValueError, OSError) as error:
            if not path.exists():
                raise
            dead[str(path)] = str(error)
    return runs, dead


def group_seeds(runs: list[Model]) -> dict[str, list[Model]]:
    """Name the rows of a comparison. Runs that differ only in their seed share one."""

    def recipe(run: Model) -> Any:
        settings = datasets.settings(run.config) | {"seed": None}
        return settings, run.saved["data"]["sha256"], run.classes, len(run.history)

    def short_name(row: list[Model]) -> str:
        names = [Path(os.path.abspath(str(m.run).removesuffix("model.pt"))).name for m in row]
        shared = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", os.path.commonprefix(names))
        return (shared or row[0].config["method"]) if names[1:] else names[0]

    rows: list[list[Model]] = []
    for run in runs:
        for row in rows:
            seeds = [other.config["seed"] for other in row]
            if recipe(row[0]) == recipe(run) and run.config["seed"] not in seeds:
                row.append(run)
                break
        else:
            rows.append([run])
    names = Counter(map(short_name, rows))
    return {short_name(r) if names[short_name(r)] == 1 else str(r[0].run): r for r in rows}


def make_ensembles(rows: dict[str, list[Model]], arch: str | None) -> dict[str, list[Model]]:
    ensembles = {}
    for name, row in rows.items():
        if row[0].config.get("method") == "inbiased" and row[0].config["edges"] != datasets.CUSTOM:
            pairs = [replace(m, network=load_model(str(m.run), "ensemble", arch)) for m in row]
            ensembles[f"{name} + ShapeNet"] = pairs
        if row[1:]:
            deep = replace(row[0], network=Ensemble([model.network for model in row]))
            ensembles[f"{name}, DeepEnsemble of {len(row)}"] = [deep]
    return ensembles


class Foreign(nn.Module):
    """Somebody else's network, made to behave as ours do: a logit for each class."""

    classes: list[str]
    image_size: int

    def __init__(self, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.network, self.normalise = network, normalise
        self.class_count: int | None = None  # picks the logits out of several outputs
        self.gives_probabilities = False

    def forward(self, images: Tensor) -> Tensor:
        scores = call(self.network, self.normalise(images), self.class_count)
        if self.gives_probabilities:
            scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
            return (scores + torch.finfo(scores.dtype).tiny).log()
        return F.pad(scores, [1, 0]) if scores.shape[1] == 1 else scores  # sigmoid(z) for class 1

    def probe(self, size: int) -> int:
        """Find out whether it ends in a softmax or a sigmoid. Returns its number of classes."""
        colours = torch.tensor([*product([0, 0.8], repeat=3)])[:, :, None, None]
        images = colours + 0.2 * torch.rand(3, size, size, generator=datasets.seeded(0))
        raw = nn.Sequential(self.normalise, self.network)
        with evaluating(raw) as device, torch.no_grad():
            scores = torch.cat([call(raw, x, self.class_count) for x in images.to(device).split(2)])
            sum_to_1 = scores.shape[1] > 1 and (scores.sum(1) - 1).abs().max() < 0.02
            if not sum_to_1 and scores.equal(scores.clamp(0, 1)):
                scores = call(raw, 40 * images.to(device) - 20)  # small logits would grow here
        self.gives_probabilities = scores.equal(scores.clamp(0, 1))
        return max(scores.shape[1], 2)


def imagenet_classes() -> list[str]:
    import torchvision

    return torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def wordnet_ids(class_count: int = 1000) -> list[str]:
    """Of ImageNet's classes, in order: the usual 1,000, or a larger set that timm knows."""
    try:
        from timm.data import ImageNetInfo, infer_imagenet_subset
    except ImportError as error:
        raise NotApplicable("ImageNet's WordNet ids come from timm: pip install timm") from error
    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []


def build_network(source: str) -> tuple[Foreign, dict[str, Any]]:
    """What --model names, and its "classes" and "image_size" as far as it knows them."""
    if source.startswith("timm/") and ":" not in source:
        config = datasets.timm_config(source)
        if not (count := config.num_classes):
            raise ValueError(f"{source} has no classifier: train one with --arch {source} --freeze")
        classes = imagenet_classes() if count == 1000 else wordnet_ids(count) or None
        about = {"classes": config.label_names or classes, "image_size": config.input_size[-1]}
        network = datasets.timm_model(source, about["image_size"])
        return Foreign(network, datasets.Normalise(config.mean, config.std)), about

    parts, notes = re.fullmatch(r"(.+?:\w+)(?:=(.*))?", source), {"about.json": ""}
    if parts:
        build = partial(datasets.find_function(parts[1]), *filter(None, [parts[2]]))
    elif source.endswith(".pt2") and os.path.isfile(source):
        build = partial(torch.export.load, source, extra_files=notes)
    else:
        raise ValueError(f"--model {source} must be MODULE:FUNCTION, timm/NAME or a .pt2 file")
    try:
        network = build()
    except Exception as error:  # the user's code fails in many ways
        raise ValueError(f"--model {source} failed with {type(error).__name__}: {error}") from error
    if isinstance(network, torch.export.ExportedProgram):
        network = network.module()
    if not isinstance(network, nn.Module):
        raise ValueError(f"--model {source} must return an nn.Module, not {type(network).__name__}")
    about = json.loads(notes["about.json"] or "{}")
    if isinstance(network, torch.fx.GraphModule):  # an exported graph knows the size of its input
        example = network.graph.find_nodes(op="placeholder")[0].meta.get("val")
        if example is not None and isinstance(example.shape[-1], int):
            about["image_size"] = example.shape[-1]
    about |= {k: getattr(network, k) for k in ("classes", "image_size") if hasattr(network, k)}
    return Foreign(network, nn.Identity()), about


def open_network(source: str, folders: list[str], default_size: int) -> Model:
    """A --model. If it does not name its classes, they are the data set's `folders`."""
    network, about = build_network(source)
    classes, size, warnings = about.get("classes"), about.get("image_size") or default_size, []
    if not isinstance(size, int) or not 1 <= size <= datasets.MAX_IMAGE_SIZE:
        raise ValueError(f"the .image_size of {source} must be one number of pixels, not {size!r}")
    network.class_count = len(folders if classes is None else classes)
    try:
        outputs = network.probe(size)
    except Exception as error:
        raise ValueError(
            f"--model {source} fails on N x 3 x {size} x {size} images: if it needs another size, "
            f"set its .image_size ({datasets.one_line(error)})"
        ) from error
    if network.gives_probabilities:
        warnings.append("its outputs look like probabilities, so their logarithms serve as logits")

    if classes is None and outputs == 1000 != len(folders):
        classes, size = imagenet_classes(), about.get("image_size") or 224
        datasets.note(f"{source} has 1,000 outputs and no .classes: taking them for ImageNet's")
    elif classes is None:
        numbers = [str(i) for i in range(len(folders))]
        classes = numbers if set(folders) == set(numbers) else folders
        natural = sorted(folders, key=lambda c: re.sub(r"\d+", lambda n: n[0].zfill(20), c.lower()))
        if natural != folders or outputs == 1000 and not folders[0].startswith("n01440764"):
            order = "numeric order" if classes is numbers else "text order"
            warnings.append(
                f"it has no .classes, so its outputs are taken to be in {order} "
                f"({datasets.some(classes)}): set .classes if they are not"
            )
    if len(classes) != outputs:
        raise ValueError(
            f"--model {source} has {outputs} outputs for {len(classes)} classes: set its .classes "
            "to their names, in order"
        )
    network.classes, network.image_size = [*map(str, classes)], size
    return Model(network, network.classes, (size, None), warnings=warnings)


def is_imagenet(classes: list[str]) -> bool:
    return len(classes) == 1000 and classes[0].lower().startswith("tench")


def match(names: list[str], classes: list[str]) -> list[int]:
    """Each name's index among the classes, or -1. By WordNet id if both have one, else by words."""

    def parts(name: str) -> tuple[str, str]:
        text = unicodedata.normalize("NFC", name).casefold().replace("_", " ")
        wnid = re.search(r"\bn\d{8}\b[ ,:-]*", text)
        words = text.replace(wnid[0], "") if wnid else text
        return wnid[0][:9] if wnid else "", " ".join(words.split())

    wanted, known, found = [*map(parts, names)], [*map(parts, classes)], []
    if is_imagenet(classes) and any(wnid for wnid, _ in wanted):
        known = [(wnid, words) for wnid, (_, words) in zip(wordnet_ids(), known, strict=True)]
    for name, (wnid, words) in zip(names, wanted, strict=True):
        alike = [i for i, (w, t) in enumerate(known) if (w == wnid if w and wnid else t == words)]
        if name in classes:
            alike = [classes.index(name)]
        found.append(alike[0] if len(alike) == 1 else -1)
    twice = [name for name, i in zip(names, found, strict=True) if i >= 0 and found.count(i) > 1]
    if twice:
        raise ValueError(f"several classes match one of the model's: {datasets.some(twice)}")
    return found


# A study: the models in rows, the images that they share, and what has been found so far


@dataclass
class TestSet:
    classes: list[str]  # those that every model knows
    groups: list[str]
    split: datasets.Split  # its labels, groups and names
    images: dict[View, Tensor]
    outputs: dict[Model, Tensor]  # each model's index for each class
    about: dict[str, Any]
    planted: bool
    logits: dict[Model, Tensor] = field(default_factory=dict)

    def targets(self, model: Model) -> Tensor:
        return self.outputs[model][self.split.labels]

    def hits(self, model: Model) -> Tensor:
        return self.logits[model].argmax(1) == self.targets(model)

    def largest(self) -> Tensor:
        return max(self.images.values(), key=lambda images: images.shape[-1])

    def size(self) -> dict[str, Any]:
        return {"images": len(self.split), "chance": 100 / len(self.classes)}


@dataclass(eq=False)
class Study:
    args: argparse.Namespace
    rows: dict[str, list[Model]] = field(default_factory=dict)  # a model, or a run's seeds
    ensembles: dict[str, list[Model]] = field(default_factory=dict)
    own: dict[str, Any] | None = None  # how the runs read --dataset, if they were trained on it
    results: dict[str, Any] = field(default_factory=dict)
    pictures: dict[tuple[str, ...], Any] = field(default_factory=dict)  # tensors, for the figures
    data: dict[str, datasets.Data] = field(default_factory=dict)
    test_sets: dict[Any, TestSet] = field(default_factory=dict)

    def models(self, ensembles: bool = False) -> list[Model]:
        rows = self.rows | (self.ensembles if ensembles else {})
        return [model for row in rows.values() for model in row]

    def measure(self, function: Callable[[Model], Any], ensembles: bool = False) -> dict[str, Any]:
        """For each row, each model's result, and their mean and standard deviation."""
        rows = {}
        for name, row in (self.rows | (self.ensembles if ensembles else {})).items():
            runs = [function(model) for model in row]
            sd = combine(runs, statistics.stdev, 2) if runs[1:] else None
            rows[name] = {"mean": combine(runs), "sd": sd, "runs": runs}
        return rows

    def batch_size(self, view: View) -> int:
        """Above 224 pixels a batch has fewer images, so that it needs no more memory."""
        return max(1, int(self.args.batch_size * min(1, (224 / view[0]) ** 2)))

    def read(self, source: str, options: dict[str, Any] | None = None) -> datasets.Data:
        """A set as a run read it, but for its limit. With no options: all the test images."""
        args, options = self.args, options and {k: options[k] for k in PLAN_OPTIONS}
        if (key := repr((source, options))) not in self.data:
            if options or not os.path.isabs(source):
                self.data[key] = datasets.plan(source, args.data_dir, **options or {})
            else:
                flags = args.columns, args.images_dir
                self.data[key] = datasets.own_images(Path(source), args.data_dir, True, *flags)
        return self.data[key]

    def prepare(self, split: datasets.Split, view: View, source: str) -> datasets.Split:
        size, grey_bits = view
        key = "evaluate", source, len(split)
        decoded = datasets.decode(split, size, self.args.data_dir, key, grey_bits)
        return datasets.resize(decoded, size, self.args.data_dir, key)

    def warn(self, message: str, about: Iterable[Any] = ()) -> None:
        who = datasets.some(about)
        message = f"{who}: {message}" if who else message
        if message not in self.results["warnings"]:
            self.results["warnings"].append(message)
            print(f"warning: {legible(message)}", file=sys.stderr)

    def warn_all(self, warnings: Iterable[tuple[Any, str]]) -> None:
        """Pairs of who and what. A warning that several share is given once."""
        sharing = defaultdict(list)
        for who, message in warnings:
            sharing[message].append(who)
        for message, about in sharing.items():
            self.warn(message, about)

    def leave_out(self, name: str, reason: Any, failed: bool) -> None:
        reason = " ".join(str(reason).split())
        self.results["failed" if failed else "skipped"][name] = reason
        print(legible(f"{'error' if failed else 'skipped'}: {name}: {reason}"), file=sys.stderr)


def legible(text: Any) -> str:
    """A file name that is not UTF-8 reaches Python with surrogates: read those as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), str(text))


def combine(values: Sequence[Any], statistic: Any = statistics.mean, needs: int = 1) -> Any:
    """A statistic of each number in like results, however deep it lies."""
    if isinstance(values[0], dict):
        return {key: combine([v[key] for v in values], statistic, needs) for key in values[0]}
    if isinstance(values[0], list):
        return [combine(each, statistic, needs) for each in zip(*values, strict=True)]
    numbers = [value for value in values if value is not None]
    return statistic(numbers) if len(numbers) >= needs else None


def at_most(split: datasets.Split, count: int | None) -> datasets.Split:
    """The images that training's --limit would keep."""
    if count and count < len(split):
        return split[datasets.stratified(split.labels, count)]
    return split


PLAN_OPTIONS = ["holdout", "counter_examples", "label_noise", "columns", "images_dir"]


def has_own_images(study: Study, run: Model) -> bool:
    """Whether --dataset, read as the run read its data, gives the images that the run recorded."""
    source, recorded = study.args.dataset, run.saved["data"]
    options = datasets.data_options(run.config)
    with suppress(ValueError, OSError):  # what can no longer be read has changed
        data = study.read(source, options)
        counts = [min(len(each), options["limit"] or len(each)) for each in (data.train, data.test)]
        if [data.classes, *counts] != [recorded[key] for key in ("classes", "train", "test")]:
            return False
        if "test_sha256" in recorded:
            test = study.prepare(at_most(data.test, options["limit"]), run.view, source)
            return test.sha256() == recorded["test_sha256"]
        # An older run has one checksum of all its images. Decode them only if a split may have
        # shifted, or to tell a moved folder from another.
        if source == run.config["dataset"] and not (data.random_split and os.path.isabs(source)):
            return True
        whole = datasets.load(source, study.args.data_dir, run.view[0], **options)
        return whole.describe()["sha256"] == recorded["sha256"]
    return False


def exists(source: str) -> bool:
    return source in datasets.DATASETS or os.path.isabs(source) and os.path.exists(source)


def choose_data(study: Study) -> None:
    """Runs meet their own test set, made with their own options. Any other set stays untouched."""
    args, runs = study.args, study.models()
    trained_on = sorted({run.config["dataset"] for run in runs})
    if runs and not args.dataset:
        if trained_on[1:] and len({run.saved["data"]["sha256"] for run in runs}) > 1:
            names = datasets.some(trained_on)
            raise ValueError(f"the runs have different data ({names}): give --dataset")
        if not any(map(exists, trained_on)):
            raise ValueError(f"the runs' images ({trained_on[0]}) are not there: give --dataset")
        args.dataset = next(filter(exists, trained_on))

    owners, changed, gone = [], [], []
    for run in runs:
        source = run.config["dataset"]
        may_have_moved = os.path.isabs(args.dataset) and source not in datasets.DATASETS
        run.at_home = (source == args.dataset or may_have_moved) and has_own_images(study, run)
        if run.at_home or source == args.dataset:
            owners.append(datasets.data_options(run.config))
        if not run.at_home and source == args.dataset:
            changed.append(run.run)
        elif not run.at_home and may_have_moved and not exists(source):
            gone.append(run.run)
    if changed:
        study.warn(
            f"{args.dataset} has changed since {datasets.some(changed)} trained on it. If it is "
            "split at random, some test images were training images."
        )
    if gone:
        study.warn("its training images are not there, so test images may be among them", gone)

    for options in owners:
        if not options["label_noise"]:  # the test images then have no shortcut to counter
            options["counter_examples"] = 0.0
        if differing := [key for key in PLAN_OPTIONS if options[key] != owners[0][key]]:
            flag = differing[0].replace("_", "-")
            raise ValueError(f"the runs differ in --{flag}, and so in their test sets")
        study.own = options
    if study.own:
        args.holdout, args.label_noise = study.own["holdout"], study.own["label_noise"]
        if not args.limit and len({options["limit"] for options in owners}) == 1:
            args.test_limit = study.own["limit"]


def open_networks(study: Study) -> None:
    """Add a row for each --model [NAME=]SOURCE. The data set gives what a network leaves open."""
    args, folders, size = study.args, [], 224
    if args.model and args.dataset:
        data = study.read(args.dataset, study.own)
        is_decoded = data.test.files is None
        size = data.test.images.shape[-1] if is_decoded else datasets.find(args.dataset).size
        if not study.own and os.path.isabs(args.dataset):
            with suppress(ValueError):  # the training images may have more classes
                flags = {"columns": args.columns, "images_dir": args.images_dir}
                data = datasets.plan(args.dataset, args.data_dir, **flags)
            if data.random_split:
                study.warn(
                    f"{args.dataset} has no test split, so all its images are scored: a model "
                    "that was trained on them will look too good"
                )
        folders = data.classes
    for text in args.model:
        named = re.fullmatch(r"([^:=]+)=(.+)", text)
        is_path = os.path.exists(text.partition(":")[0])  # such as lr=0.1/mine.py
        name, source = named.groups() if named and not is_path else (text, text)
        if name in study.rows and name != source:
            raise ValueError(f"two models are named {name}: give one another name")
        study.rows[name] = [open_network(source, folders, size)]


def open_study(args: argparse.Namespace) -> Study:
    untouched = {"holdout": False, "label_noise": 0.0, "test_limit": args.limit}
    args = argparse.Namespace(**vars(args) | untouched)
    runs, dead = open_runs(args.runs, args.arch)
    if not runs and not args.model:
        raise ValueError(next(iter(dead.values()), "give at least one run folder, or a --model"))
    folders = {Path(run.config["data_dir"]).expanduser() for run in runs}
    theirs = folders.pop() if len(folders) == 1 else Path("data")
    args.data_dir = Path(args.data_dir or (theirs if theirs.is_dir() else "data")).expanduser()

    study = Study(args, group_seeds(runs), results={"warnings": [], "skipped": {}, "failed": {}})
    for path, reason in dead.items():
        study.results["skipped"][path] = reason
        study.warn(f"left out {path}: {reason}")
    if not args.predict and not args.export:
        choose_data(study)
    open_networks(study)
    study.warn_all(
        (model.run or name, warning)
        for name, row in study.rows.items()
        for model in row
        for warning in model.warnings
    )
    return study


# Test sets

CORRUPTED = ("imagenet-c", "tiny-imagenet-c", "cifar10-c")  # a group is "corruption/severity"


def training_images(study: Study, run: Model) -> tuple[list[str], datasets.Split]:
    """A run's classes and its training images, not yet decoded."""
    source = study.args.dataset if run.at_home else run.config["dataset"]  # it may have moved
    if not exists(source):
        raise ValueError(f"there is no {source}")
    options = datasets.data_options(run.config)
    data = study.read(source, options)
    return data.classes, at_most(data.train, options["limit"])


def check_overlap(study: Study, source: str, split: datasets.Split, shifted: bool) -> None:
    """Warn of test images that a run was trained on."""
    sharing = defaultdict(list)
    for run in study.models():
        has_warned = run.at_home and not shifted and any("identical" in w for w in run.warnings)
        if run.run and not has_warned:
            sharing[run.saved["data"]["sha256"]].append(run)
    for runs in sharing.values():
        with suppress(ValueError, OSError):  # the training images are gone
            train, test = training_images(study, runs[0])[1], split
            if train.files is None:  # then compare pixels, not files
                test = study.prepare(split, (train.images.shape[-1], runs[0].view[1]), source)
            if count := datasets.identical(test, train):
                study.warn(
                    f"{count:,} of the {len(split):,} images from {source} are identical to a "
                    "training image, so the accuracy is too high",
                    [run.run for run in runs],
                )


def open_test_set(study: Study, shift: str | None = None, sample: int | None = None) -> TestSet:
    """The data set's test images, or a shifted set's, of the classes that all the models know."""
    args, source = study.args, shift or study.args.dataset
    if (shift, sample) in study.test_sets:
        return study.test_sets[shift, sample]
    if not source:
        raise NotApplicable("there is no test set: give --dataset")
    data = study.read(source, None if shift else study.own)
    outputs = {m: torch.tensor(match(data.classes, m.classes)) for m in study.models(True)}
    known = (torch.stack([*outputs.values()]) >= 0).all(0)
    labels, groups = data.test.labels, data.test.groups
    if not known[labels].any():
        raise NotApplicable(
            f"{source} ({datasets.some(data.classes)}) has no class that all the models know: "
            "name its folders as the models' classes are named"
        )

    chosen = known[labels].nonzero()[:, 0]
    cells, limits = [chosen], [args.limit if shift else args.test_limit, sample]
    if source in CORRUPTED and groups is not None:
        cells = [chosen[groups[chosen] == group] for group in range(len(data.groups))]
        limits.append(args.sample)
    for limit in filter(None, limits):
        cells = [c[datasets.stratified(labels[c], limit)] if len(c) > limit else c for c in cells]
    chosen = torch.cat(cells)
    split = data.test[chosen] if len(chosen) < len(labels) else data.test
    images = {v: study.prepare(split, v, source).images for v in {m.view for m in study.models()}}

    present = torch.zeros_like(known).index_fill(0, split.labels, True)
    unknown = [data.classes[i] for i in (~known).nonzero()]
    about = {
        "source": data.source,
        "random_split": data.random_split,
        "images": len(split),
        "images_in_all": len(labels),
        "classes": int(present.sum()),
        "classes_in_all": len(data.classes),
        "unknown_classes": unknown,
    }
    if unknown and not shift:
        study.warn(f"left out the classes that not all the models know: {datasets.some(unknown)}")
    for message in data.warnings if shift or not study.own else []:
        study.warn(message, [source])
    if not sample:
        check_overlap(study, source, split, bool(shift))

    kept = present if shift else known
    classes = [data.classes[i] for i in kept.nonzero()]
    split = replace(split, labels=(kept.cumsum(0) - 1)[split.labels])
    outputs = {model: index[kept] for model, index in outputs.items()}
    test = TestSet(classes, data.groups, split, images, outputs, about, data.planted)
    return study.test_sets.setdefault((shift, sample), test)


Change = Callable[[Tensor], Tensor]


def run_models(
    study: Study, images: dict[View, Tensor], change: Change = floats, ensembles: bool = False
) -> dict[Model, Tensor]:
    """Every model's logits on the changed images. Models of one size share the work of changing."""
    logits: dict[Model, list[Tensor]] = {model: [] for model in study.models(ensembles)}
    for view, all_images in images.items():
        for batch in all_images.split(study.batch_size(view)):
            batch = change(batch.to(study.args.device) / 255)
            for model in (model for model in logits if model.view == view):
                logits[model].append(predict(model.network, batch.clone(), len(batch)))
                if logits[model][-1].log_softmax(1).isnan().any():
                    raise ValueError(f"{model.run or 'a --model'} gives logits that are not finite")
    return {model: torch.cat(parts) for model, parts in logits.items()}


def answer_files(
    study: Study, model: Model, files: Sequence[str]
) -> Iterator[tuple[int, Tensor | ValueError]]:
    """Each file's place in the list, with its logits or why it cannot be read."""
    step = study.batch_size(model.view)
    for start in progress(range(0, len(files), step), "images"):
        images = {}
        for i in range(start, min(start + step, len(files))):
            try:
                images[i] = datasets.read_image(files[i], *model.view)
            except ValueError as error:
                yield i, error
        if images:
            logits = predict(model.network, torch.stack([*images.values()]), step)
            yield from zip(images, logits, strict=True)


def corrupt(images: Tensor, name: str, severity: int, seeds: Iterator[int]) -> Tensor:
    import imagecorruptions

    size, changed = images.shape[-1], []
    large = F.interpolate(images, max(size, 32), mode="bilinear")  # the library's smallest size
    for image in (255 * large).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        np.random.seed(seed := next(seeds))
        own = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        changed.append(imagecorruptions.corrupt(image, severity, name, **own))
    large = torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2).to(images.device) / 255
    return F.interpolate(large, size, mode="bilinear", antialias=True)


def corrupted_test_set(study: Study) -> TestSet:
    """A sample of the test images under each corruption and severity. Only the logits are kept."""
    try:
        from imagecorruptions import get_corruption_names
    except ImportError as error:
        raise NotApplicable(f"run: pip install imagecorruptions-imaug ({error})") from error
    clean = open_test_set(study, sample=study.args.sample)
    count, cells, parts = len(clean.split), [*product(get_corruption_names("all"), range(1, 6))], []
    for name, severity in progress(cells, "corruptions"):
        change = partial(corrupt, name=name, severity=severity, seeds=cycle(range(count)))
        parts.append(run_models(study, clean.images, change, ensembles=True))
    labels = clean.split.labels.repeat(len(cells))
    groups = torch.arange(len(cells)).repeat_interleave(count)
    return replace(
        clean,
        groups=[f"{name}/{severity}" for name, severity in cells],
        split=datasets.Split(torch.empty(len(labels), 0), labels, groups),
        about=clean.about | {k: clean.about[k] * len(cells) for k in ("images", "images_in_all")},
        logits={model: torch.cat([part[model] for part in parts]) for model in parts[0]},
    )


def scored(study: Study, shift: str | None = None) -> TestSet:
    """A test set with every model's logits."""
    if shift == "corruptions" and (shift, None) not in study.test_sets:
        study.test_sets[shift, None] = corrupted_test_set(study)
    test = open_test_set(study, shift)
    test.logits = test.logits or run_models(study, test.images, ensembles=True)
    return test


def sweep(study: Study, test: TestSet, changes: list[Change]) -> dict[Model, list[float | None]]:
    """Each model's accuracy under each change."""
    scores = defaultdict(list)
    for change in progress(changes, "settings"):
        for model, logits in run_models(study, test.images, change).items():
            scores[model].append(percent(logits.argmax(1) == test.targets(model)))
    return scores


def progress(items: Sequence[Any], name: str) -> Any:
    return tqdm(items, name, delay=2, mininterval=1, leave=False)


# The tests. Each takes the study, and returns its entry in results.json and any pictures.

Finding = tuple[dict[str, Any], Any]
SHARED_SETTINGS = (  # what a fair comparison keeps equal
    "arch width weights freeze image_size limit counter_examples epochs epoch_steps batch_size "
    "optimiser lr schedule weight_decay clip flip crop_padding shuffle_channels noise "
    "balance_classes masks adversarial"
)


def differences(a: Model, b: Model) -> list[str]:
    """The flags, other than the method's own, in which two runs differ."""
    ours, theirs = (
        datasets.settings(run.config) | {"image_size": run.view[0], "epochs": run.epochs}
        for run in (a, b)
    )
    keys = [key for key in SHARED_SETTINGS.split() if key in ours and key in theirs]
    flags = [f"--{key.replace('_', '-')}" for key in keys if ours[key] != theirs[key]]
    same_images = a.saved["data"]["sha256"] == b.saved["data"]["sha256"]
    same_data = same_images or a.config["dataset"] == b.config["dataset"]
    return flags if same_data else ["--dataset", *flags]


def against_plain(study: Study, test: TestSet) -> dict[str, Any]:
    """Each row's lead over the plain run most like it or, if there is none, over the first row."""
    firsts = {name: row[0] for name, row in study.rows.items()}
    plain = [name for name, model in firsts.items() if model.config.get("method") == "plain"]
    plain.sort(key=lambda name: any(map(firsts[name].config.get, ("masks", "adversarial"))))
    leads, unfair = {}, []
    for name, model in firsts.items():
        baseline = (plain or [*firsts])[0]
        if plain and model.run and name not in plain:
            baseline = min(plain, key=lambda other: len(differences(model, firsts[other])))
        other = firsts[baseline]
        if model.run and other.run:
            flags = differences(model, other)
            is_cure = model.config["method"] != other.config["method"]
            if len(flags) > (0 if is_cure else 1):
                what = f"{'the method' if is_cure else 'one setting'} ({', '.join(flags)})"
                unfair.append((name, f"differs from {baseline} in more than {what}"))
        if name != baseline:
            hits = (torch.stack([*map(test.hits, study.rows[each])]) for each in (name, baseline))
            leads[name] = {"baseline": baseline} | paired_difference(*hits)
    study.warn_all(unfair)
    return leads


def answers(test: TestSet, model: Model) -> Tensor:
    """A model's answers as indices into the set's classes, or -1 for any other."""
    ours = torch.full([len(model.classes)], -1)
    ours[test.outputs[model]] = torch.arange(len(test.classes))
    return ours[test.logits[model].argmax(1)]


def training_accuracy(study: Study, run: Model) -> float | None:
    """On a sample of a run's own training images: those that can still be read."""
    classes, split = training_images(study, run)
    split = at_most(split, study.args.sample)
    targets = torch.tensor(match(classes, run.classes))[split.labels]
    if split.files is None:
        images = datasets.resize(split, run.view[0]).images
        logits = predict(run.network, images, study.batch_size(run.view))
        return percent(logits.argmax(1) == targets)
    found = answer_files(study, run, split.files.tolist())
    hits = [logits.argmax() == targets[i] for i, logits in found if isinstance(logits, Tensor)]
    return percent(torch.tensor(hits))


def test_accuracy(study: Study) -> Finding:
    test = scored(study)
    labels, groups = test.split.labels, test.split.groups
    classes, pairs = [test.classes[label] for label in labels.tolist()], []
    if groups is not None:
        pairs = [*zip(classes, [test.groups[group] for group in groups.tolist()], strict=True)]
    # Empty pairs are listed too, as None, unless that would outgrow the images.
    is_small = len(test.classes) * len(test.groups) <= max(1000, len(labels))
    listed = [*product(test.classes, test.groups)] if is_small else sorted(set(pairs))

    def breakdown(count: Callable[[list[Any]], dict[Any, Any]], empty: Any) -> dict[str, Any]:
        parts: dict[str, Any] = {"per_class": dict.fromkeys(test.classes, empty) | count(classes)}
        if pairs:
            parts["per_group"] = dict.fromkeys(test.groups, empty) | count([g for _, g in pairs])
            by_pair, nested = count(pairs), parts.setdefault("per_class_and_group", {})
            for name, group in listed:
                nested.setdefault(name, {})[group] = by_pair.get((name, group), empty)
        return parts

    def score(model: Model) -> dict[str, Any]:
        guesses, hits = answers(test, model), test.hits(model)
        result = accuracy(guesses, labels) | breakdown(partial(tally, hits), None)
        if pairs:
            result["worst_group"] = min(tally(hits, pairs).values())
        if test.planted and groups is not None:
            result["follows_shortcut"] = percent((guesses == groups)[groups != labels])
        if model.run and model in study.models():  # so not an ensemble
            train = None
            with suppress(ValueError, OSError):  # the training images are gone
                train = training_accuracy(study, model)
            result |= {"train": train, "gap": None if train is None else train - result["accuracy"]}
        return result

    if test.about["random_split"]:
        study.warn(
            "the test images are a random split of the training folder, so they share its "
            "shortcut, and plain training will look best here. To see what a model has learned, "
            "give --ood FOLDER with images from another source."
        )
    result = test.about | test.size() | {"counts": breakdown(Counter, 0)}
    result["models"] = study.measure(score, ensembles=True)
    return result | {"against": against_plain(study, test)}, None


def test_curves(study: Study) -> Finding:
    if not any(model.history for model in study.models()):
        raise NotApplicable("no model has a metrics.jsonl: give whole run folders")
    return {name: [model.history for model in row] for name, row in study.rows.items()}, None


def test_errors(study: Study) -> Finding:
    """The commonest confusions and the most confident errors, of each row's first model."""
    test, results, pictures = scored(study), {}, {}
    names = range(len(test.split)) if test.split.names is None else test.split.names
    for name, (model, *_) in study.rows.items():
        confidence, guesses = test.logits[model].double().softmax(1).max(1)
        errors = {
            i: (test.classes[test.split.labels[i]], model.classes[guesses[i]])
            for i in (~test.hits(model)).nonzero()[:, 0].tolist()
        }
        sure = {i: round(100 * float(confidence[i]), 1) for i in errors}
        worst = sorted(errors, key=sure.__getitem__, reverse=True)[:8]
        results[name] = {
            "confusions": [
                {"class": truth, "answer": answer, "images": count}
                for (truth, answer), count in Counter(errors.values()).most_common(3)
            ],
            "most_confident": [
                {"image": str(names[i]), "class": errors[i][0], "answer": errors[i][1]}
                | {"confidence": sure[i]}
                for i in worst
            ],
        }
        pictures[name] = test.images[model.view][worst]
    return results, pictures


def test_shortcuts(study: Study) -> Finding:
    """What the entropic decoder changed in each class: in all, and beyond the median class."""

    def peak(change: Tensor) -> dict[str, Any]:
        heat = 100 * change.abs().mean(0)
        row, column = divmod(int(heat.argmax()), heat.shape[1])
        return {"peak": float(heat.max()), "row_and_column": [row, column]}

    results, pictures = {}, {}
    for name, (model, *_) in study.rows.items():
        if not model.run or not (path := run_folder(model.run) / "shortcuts.pt").exists():
            continue
        saved = datasets.read_saved(path)
        removed = saved["removed"].float()
        distinct = removed - removed.quantile(0.5, dim=0)  # what all classes share tells none apart
        results[name] = {
            saved["data"]["classes"][label]: peak(whole) | {"distinct": peak(part)}
            for label, whole, part in zip(saved["labels"], removed, distinct, strict=True)
        }
        pictures[name] = distinct, saved["originals"].float(), saved["entropic"].float()
    if not results:
        raise NotApplicable("no model has a shortcuts.pt: give a finished run of entropic_aug.py")
    return results, pictures


EXTRA_CORRUPTIONS = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}  # beyond the usual 15


def test_shift(study: Study, shift: str | None) -> Finding:
    if shift is None:
        raise NotApplicable(
            "no shifted test set: give --ood a folder, a name such as imagenet-r, or corruptions"
        )
    test = scored(study, shift)
    labels, groups = test.split.labels, test.split.groups
    cells: dict[str, dict[str, Tensor]] = {}  # corruption -> severity -> which images
    if shift in (*CORRUPTED, "corruptions") and groups is not None:
        for group in groups.unique():
            name, severity = test.groups[group].split("/")
            cells.setdefault(name, {})[severity] = groups == group
    if incomplete := [name for name, row in cells.items() if len(row) < 5]:
        study.warn(f"{shift} lacks some of the five severities of {', '.join(incomplete)}")

    def score(model: Model) -> dict[str, Any]:
        hits = test.hits(model)
        masked = test.logits[model][:, test.outputs[model]].argmax(1) == labels
        result: dict[str, Any] = {"unmasked": percent(hits), "masked": percent(masked)}
        if cells:
            each = {n: {s: percent(hits[i]) for s, i in row.items()} for n, row in cells.items()}
            means = {name: combine([*row.values()]) for name, row in each.items()}
            usual = [mean for name, mean in means.items() if name not in EXTRA_CORRUPTIONS]
            result |= {"per_cell": each, "per_corruption": means}
            result["without_extras"] = statistics.mean(usual) if usual else None
            result["per_severity"] = [combine([r.get(s) for r in each.values()]) for s in "12345"]
        return result

    result = test.about | test.size() | {"models": study.measure(score, ensembles=True)}
    # Copies of one image under many corruptions are not independent, so they get no interval.
    return result | {"against": {} if cells else against_plain(study, test)}, None


def test_fourier(study: Study) -> Finding:
    test, radii = open_test_set(study, sample=study.args.sample), [0, 1, 2, 3, 4]
    example = test.largest()[:1] / 255
    steps = sorted([2**n for n in range(10)] + [3 * 2**n for n in range(9)])
    cutoffs = [cutoff for cutoff in steps if cutoff <= 0.75 * example.shape[-1]][:-9:-1]
    filters: dict[str, list[Change]] = {
        "low_pass": [partial(low_pass, cutoff=cutoff) for cutoff in cutoffs],
        "hamming": [partial(hamming_filter, radius=radius) for radius in radii],
    }
    scores = {name: sweep(study, test, changes) for name, changes in filters.items()}
    rows = study.measure(lambda model: {name: scores[name][model] for name in filters})
    pictures = {name: [change(example)[0] for change in each] for name, each in filters.items()}
    return test.size() | {"cutoffs": cutoffs, "radii": radii, "models": rows}, pictures


def test_texture(study: Study) -> Finding:
    args, test = study.args, open_test_set(study, sample=study.args.sample)
    styles = {size: textures(size) for size, _ in test.images}
    if args.styles:
        if not (files := datasets.image_files(args.styles)):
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
        scores[name] = sweep(study, test, changes)
        pictures[name] = [style, *(change(example)[0] for change in changes[::3])]

    def score(model: Model) -> dict[str, Any]:
        each = {name: scores[name][model] for name in scores}
        return {"all_styles": combine([*each.values()]), "per_style": each}

    method = "AdaIN" if args.adain else "Fourier amplitude transfer"
    result = test.size() | {"method": method, "strengths": strengths}
    return result | {"models": study.measure(score)}, pictures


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
    if is_imagenet(classes):
        return CATEGORIES
    if len(classes) == 1000 and min(classes).startswith("n01440764"):  # sorted wnids are in order
        order = sorted(range(1000), key=classes.__getitem__)
        return {name: [order[i] for i in members] for name, members in CATEGORIES.items()}
    found = match(list(CATEGORIES), classes)
    return {name: [i] for name, i in zip(CATEGORIES, found, strict=True) if i >= 0}


def test_shape_bias(study: Study) -> Finding:
    args, members = study.args, {model: categories(model.classes) for model in study.models()}
    names = [name for name in CATEGORIES if all(name in known for known in members.values())]
    if len(names) < 2:
        raise NotApplicable(
            "it needs ImageNet models, or classes named bird, cat, dog and the like"
        )
    if not datasets.present(args.data_dir, "cue-conflict"):
        command = f"{datasets.BY_HAND['cue-conflict']} {args.data_dir / 'cue-conflict'}"
        raise NotApplicable(f"the cue-conflict images are absent: {command}")
    data = study.read("cue-conflict")

    def cues(split: Any) -> list[list[str]]:
        return [[data.classes[i] for i in split.labels], [data.groups[i] for i in split.groups]]

    known = torch.from_numpy(np.isin(cues(data.test), names).all(0))
    if not (split := at_most(data.test[known], args.limit)):
        raise NotApplicable("no cue-conflict image has two classes that the models know")
    views = {model.view for model in members}
    logits = run_models(study, {v: study.prepare(split, v, "cue-conflict").images for v in views})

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
    args, test = study.args, open_test_set(study, sample=study.args.sample)
    radii = sorted({0.0, *args.eps})
    if radii[1:] and (radii[1] < 0.2 or radii[-1] < 1):
        study.warn(
            f"--eps is out of 255, so {radii[1]:g} is less than one grey level: for {radii[1]:g} "
            f"on the scale 0 to 1, give {255 * radii[1]:.3g}"
        )

    def survivors(model: Model, eps: float, count: int | None = None) -> Tensor:
        options: Any = {"restarts": args.restarts, "generator": datasets.seeded(0)}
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
        return {
            "accuracy": [percent(each) for each in hits],
            "zero_gradients": percent(torch.tensor(flat)),
            "at_eps_128": percent(survivors(model, 128 / 255, 50)),
        }

    rows = study.measure(score)
    suspects = defaultdict(list)
    for name, row in rows.items():
        if seen := "; ".join(sign for sign, on in MASKING.items() if any(map(on, row["runs"]))):
            suspects[seen].append(name)
    for seen, names in suspects.items():
        who = datasets.some(names)
        study.warn(f"{who} may mask its gradients, and be weaker than it looks: {seen}")
    settings = {"eps_out_of_255": radii, "steps": args.pgd_steps, "restarts": args.restarts}
    return test.size() | settings | {"models": rows}, None


def test_calibration(study: Study, shift: str | None = None) -> Finding:
    test, bins = scored(study, shift), 15

    def score(model: Model) -> dict[str, Any]:
        arguments = test.logits[model].softmax(1), test.targets(model), bins
        return {"ece": expected_calibration_error(*arguments), "bins": reliability(*arguments)}

    return test.size() | {"bins": bins, "models": study.measure(score, ensembles=True)}, None


def test_grad_cam(study: Study) -> Finding:
    args, test = study.args, open_test_set(study, sample=study.args.sample)
    shown = datasets.positions(test.split.labels).argsort(stable=True)[:8]  # blind, across classes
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


TESTS = ["accuracy", "shortcuts", "ood", "fourier", "texture", "pgd", "ece", "gradcam"]
FORMAT_VERSION = 1  # of results.json
OOD_FOLDERS = {  # sets that are tried unasked, if they are in the data folder
    "imagenet-r": "imagenet-r",
    "imagenet-a": "imagenet-a",
    "imagenet-blurry": "blurry_images",
    "imagenet-c": "ImageNet-C",
    "tiny-imagenet-c": "Tiny-ImageNet-C",
    "cifar10-c": "CIFAR-10-C",
}


@dataclass
class Test:
    flag: str  # the word in --tests that runs it
    name: str  # in "skipped" and "failed"
    keys: tuple[str, ...]  # its place in results.json
    run: Callable[[Study], Finding]


def plan_tests(args: argparse.Namespace) -> list[Test]:
    at_hand = [n for n, folder in OOD_FOLDERS.items() if datasets.present(args.data_dir, folder)]
    shifts = args.ood or [name for name in at_hand if name != args.dataset]
    ends = Counter(Path(shift).name for shift in shifts)
    short = {s: Path(s).name if ends[Path(s).name] == 1 else s for s in shifts}
    tests = [
        Test("accuracy", "accuracy", ("accuracy",), test_accuracy),
        Test("accuracy", "training curves", ("curves",), test_curves),
        Test("accuracy", "errors", ("errors",), test_errors),
        Test("shortcuts", "shortcuts", ("shortcuts",), test_shortcuts),
        Test("fourier", "fourier", ("fourier",), test_fourier),
        Test("texture", "texture", ("texture",), test_texture),
        Test("texture", "shape bias", ("shape_bias",), test_shape_bias),
        Test("pgd", "pgd", ("pgd",), test_pgd),
        Test("ece", "ece", ("ece", "test"), test_calibration),
        Test("gradcam", "gradcam", ("gradcam",), test_grad_cam),
    ]
    for shift, name in short.items():
        calibration = partial(test_calibration, shift=shift)
        tests.append(Test("ood", f"ood {shift}", ("ood", name), partial(test_shift, shift=shift)))
        tests.append(Test("ece", f"ece on {shift}", ("ece", f"ood: {name}"), calibration))
    if not shifts:
        tests.append(Test("ood", "ood", ("ood",), partial(test_shift, shift=None)))
    return tests


def run_tests(study: Study) -> None:
    """Fill in the results, and write results.json after each test."""
    args, results = study.args, study.results
    results |= {"format_version": FORMAT_VERSION, **datasets.environment(torch.device(args.device))}
    results["config"] = json.loads(json.dumps(vars(args), default=str))
    results["runs"] = {
        name: [{"path": str(m.run), "epochs": m.epochs} | m.saved for m in row if m.run]
        for name, row in study.rows.items()
    }
    study.ensembles = make_ensembles(study.rows, args.arch)
    for model in study.models(ensembles=True):
        model.network.to(args.device)

    planned, asked = plan_tests(args), [*args.tests, "ood"] if args.ood else args.tests
    for flag in (flag for flag in TESTS if flag in asked or not args.tests):
        tests, reasons = [test for test in planned if test.flag == flag], {}
        for test in tests:
            with carrying_on(study, test.name):
                try:
                    found, pictures = test.run(study)
                except NotApplicable as reason:
                    reasons[test.name] = reason
                    continue
                if found:
                    parent = results.setdefault(test.keys[0], {}) if test.keys[1:] else results
                    parent[test.keys[-1]], study.pictures[test.keys] = found, pictures
        # Of what was asked for, each shifted set must run, and some part of any other test.
        is_error = flag in asked and len(reasons) == len(tests) or flag == "ood" and bool(args.ood)
        for name, why in reasons.items():
            study.leave_out(name, why, failed=is_error)
        write_results(study)


@contextmanager
def carrying_on(study: Study, name: str) -> Iterator[None]:
    """Whatever goes wrong in one test is recorded in a line, and the other tests still count."""
    try:
        with datasets.plain_errors():
            yield
    except SystemExit as stop:
        study.leave_out(name, str(stop).removeprefix("error: "), failed=True)
    except Exception as error:
        study.leave_out(name, f"{type(error).__name__}: {error}", failed=True)


def write_results(study: Study) -> None:
    with datasets.replacing(study.args.out / "results.json") as file:
        file.write(f"{json.dumps(study.results, indent=1)}\n".encode())


# Part 3. The report. First its tables and figures

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
WRONG = "#C00000"  # for a wrong answer
STYLE: Any = {
    "text.parse_math": False,  # a class may be named $x$
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def escape(text: Any) -> str:
    """Text that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(legible(text).split()))


def table(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def dig(value: Any, keys: Sequence[Any]) -> Any:
    """What lies at a path of keys, or None."""
    for key in keys:
        value = value[key] if isinstance(value, list) else (value or {}).get(key)
    return value


def cell(row: dict[str, Any], *keys: Any) -> str:
    mean, sd = dig(row, ["mean", *keys]), dig(row, ["sd", *keys])
    if mean is None or type(mean) is int and sd is None:
        return "n/a" if mean is None else f"{mean:,}"
    return f"{mean:.1f}" + ("" if sd is None else f" ± {sd:.1f}")


def by_model(rows: dict[str, Any], columns: dict[Any, list[Any]], corner: str = "Model") -> str:
    """A line for each model, and a column for each path of keys into its results."""
    lines = [[name, *(cell(row, *keys) for keys in columns.values())] for name, row in rows.items()]
    return table([corner, *columns], lines)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def show(axes: Any, image: Tensor) -> Any:
    axes.imshow(floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[], frame_on=False)
    return axes


def draw_chance(axes: Any, chance: float) -> None:
    axes.axhline(chance, color="grey", ls=":", lw=1)
    below = {"xytext": (3, -4), "textcoords": "offset points", "va": "top", "color": "grey"}
    axes.annotate("chance", (0, chance), xycoords=axes.get_yaxis_transform(), fontsize=8, **below)


class Report:
    """What the sections share: the results, and how each model looks in every figure."""

    def __init__(self, results: dict[str, Any], out: Path) -> None:
        self.results, self.out, self.rows = results, out, [*results["runs"]]
        # A figure has room for as many models as there are colours: the baseline, and the best.
        ranked = self.rows.copy()
        if found := results.get("accuracy"):
            ranked.sort(key=lambda name: -found["models"][name]["mean"]["accuracy"])
            ranked.sort(key=lambda name: name in found["against"])
        self.drawn = [name for name in self.rows if name in ranked[: len(COLOURS)]]
        from matplotlib import font_manager

        self.font = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def look(self, name: str) -> dict[str, Any]:
        index = self.drawn.index(name)
        return {"color": COLOURS[index], "marker": MARKERS[index % len(MARKERS)]}

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        name = " ".join(legible(name).split())
        drawable = "".join(letter for letter in name if ord(letter) in self.font)
        if drawable == name and len(name) <= width:
            return name
        if name not in self.notes:
            self.notes.append(name)
        return f"{drawable[: width - 5]}…[{self.notes.index(name) + 1}]"

    def label_row(self, axes: Any, name: str) -> None:
        text = textwrap.fill(self.label(name, 40), 14)
        axes.set_ylabel(text, rotation=0, ha="right", va="center")

    def plot(self, axes: Any, result: dict[str, Any], key: str, xs: Sequence[float]) -> None:
        """Accuracy at evenly spaced settings: a line a model, in a band of one deviation."""
        for name in self.drawn:
            row, look = result["models"][name], self.look(name)
            mean, sd = (np.array(dig(row, [k, key]) or 0, float) for k in ("mean", "sd"))
            axes.plot(mean, markersize=4, clip_on=False, **look)
            band = range(len(xs)), mean - sd, mean + sd
            axes.fill_between(*band, color=look["color"], alpha=0.2, lw=0)
        draw_chance(axes, result["chance"])
        axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
        axes.set(ylabel="Accuracy (%)", ylim=(0, None))
        axes.grid(axis="y", alpha=0.3)

    def save(self, figure: "Figure", name: str, legend: bool = True) -> str:
        """Write the figure, and return the Markdown that shows it."""
        if legend:
            from matplotlib.lines import Line2D

            lines = [Line2D([], [], **self.look(row)) for row in self.drawn]
            labels = [self.label(row, 40) for row in self.drawn]
            columns = max(1, int(figure.get_figwidth() * 11) // (8 + max(map(len, labels))))
            figure.set_figheight(figure.get_figheight() + 0.2 * ((len(lines) - 1) // columns))
            figure.legend(lines, labels, loc="outside lower center", ncols=columns)
        figure.savefig(self.out / f"{name}.png", dpi=150, bbox_inches="tight")
        notes = "; ".join(escape(f"[{i + 1}] {note}") for i, note in enumerate(self.notes))
        self.notes = []
        return f"![{name}]({name}.png)\n\n{notes}".strip()


# The opening


def verdict(report: Report, result: dict[str, Any], key: str, where: str) -> str:
    """Which model is best on a set, and whether each one's lead is more than chance."""
    scores = {name: result["models"][name]["mean"][key] for name in report.rows}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    standing = "tie for best, with" if best[1:] else "is best, with"
    lines = [
        f"On {result['images']:,} {where}, **{escape(datasets.some(best))}** "
        f"{standing if len(scores) > 1 else 'scores'} {scores[best[0]]:.1f}%. "
        f"Guessing would score {result['chance']:.1f}%.\n"
    ]
    for name in (name for name in report.drawn if name in result["against"]):
        lead = result["against"][name]
        (low, high), side = lead["interval"], "below" if lead["difference"] < 0 else "above"
        luck = "could be chance" if low <= 0 <= high else "is more than chance"
        lines.append(
            f"- **{escape(name)}** is {abs(lead['difference']):.1f} points {side} "
            f"{escape(lead['baseline'])}, which {luck} (95% interval {low:+.1f} to {high:+.1f})."
        )
    return "\n".join(lines).strip()


ADDITIONS = ["masks", "adversarial", "balance_classes", "shuffle_channels", "noise", "clip"]
METHOD_ADDITIONS = ["transplant", "train_on_hybrids", "instance_norm", "entropic_encoder"]
METHOD_ADDITIONS += ["gate", "decoys", "overshoot", "leak", "edges"]


def runs_table(runs: dict[str, list[dict[str, Any]]]) -> str:
    """What each run was. The last column also has whatever tells runs of one method apart."""
    firsts = {name: row[0] for name, row in runs.items() if row}
    values, lines = defaultdict(set), []
    for run in firsts.values():
        for key, value in datasets.settings(run["config"]).items():
            values[run["script"], run["config"]["method"], key].add(repr(value))
    for name, run in firsts.items():
        config = datasets.settings(run["config"])
        method, arch, flags = config["method"], config["arch"], []
        ours = ADDITIONS + (METHOD_ADDITIONS if method != "plain" else [])
        for key, value in config.items():
            has_column = key in ("seed", "arch", "weights", "freeze", "image_size", "epochs")
            varies = len(values[run["script"], method, key]) > 1
            if (key in ours and value) or (varies and not has_column):
                flags.append(key.replace("_", "-") + ("" if value is True else f" {value}"))
        weights = config["weights"] or "random"
        if ":" in arch or arch == datasets.CUSTOM or datasets.is_timm(arch):
            weights = "pretrained" if datasets.is_timm(arch) else "your own"
        if config["freeze"]:
            weights += f", {config['freeze']:.0%} frozen"
        sizes = run["data"]["image_size"], run["epochs"] or "n/a", len(runs[name])
        lines.append([name, method, arch, weights, *sizes, ", ".join(flags)])
    header = ["Run", "Method", "Network", "Starting weights", "Size", "Epochs", "Seeds"]
    return table([*header, "Additions and other settings"], lines)


def opening(report: Report) -> Iterator[str]:
    results, config = report.results, report.results["config"]
    dataset = f": {escape(Path(config['dataset']).name)}" if config["dataset"] else ""
    yield f"# What the models have learned{dataset}"
    if "accuracy" in results:
        where = "holdout images" if config["holdout"] else "test images"
        yield verdict(report, results["accuracy"], "accuracy", where)
    for name, result in results.get("ood", {}).items():
        yield verdict(report, result, "unmasked", f"shifted images ({escape(name)})")
    sets = [results.get("accuracy", {}), *results.get("ood", {}).values()]
    if any(each.get("against") for each in sets):
        yield (
            "Each interval is paired: it compares two models on the same images. It allows for the "
            "luck of training only where a model has several seeds."
        )
    yield from (f"**Warning:** {escape(warning)}" for warning in results["warnings"])
    if any(results["runs"].values()):
        yield from ("## The runs", runs_table(results["runs"]))
    if any(row[1:] for row in results["runs"].values()):
        yield "± is the standard deviation over seeds. Pictures of examples are the first seed's."
    if len(report.drawn) < len(report.rows):
        yield (
            f"The sentences above, the figures and the tables by class have {len(report.drawn)} of "
            f"the {len(report.rows)} models: the baseline and the most accurate, if accuracy was "
            "tested. results.json has them all."
        )


# The sections. Each takes a test's result, its pictures and any set's name, and yields paragraphs.

Paragraphs = Iterator[str]

COLUMNS = {  # of the accuracy table, where they apply: the title, and what it means
    "balanced": ("Balanced", "counts every class alike"),
    "worst_class": ("Worst class", "is the hardest one"),
    "worst_group": ("Worst group", "is the hardest pair of a class and a group"),
    "follows_shortcut": (
        "Follows the shortcut",
        "is how often a model names the class whose shortcut an image has, when that is the wrong "
        "class: lower is better",
    ),
    "train": ("Training", "is the accuracy on a sample of the run's own training images"),
    "gap": (
        "Gap",
        "is its lead over the test accuracy: if large, suspect memorising or a shortcut",
    ),
}


def accuracy_table(rows: dict[str, Any]) -> str:
    keys, lines = [key for key in COLUMNS if any(key in r["mean"] for r in rows.values())], []
    for name, row in rows.items():
        title = f"{name} ({len(row['runs'])} seeds)" if row["sd"] else name
        interval = "{:.1f} to {:.1f}".format(*row["mean"]["interval"])
        lines.append([title, cell(row, "accuracy"), interval, *(cell(row, key) for key in keys)])
    return table(["Model", "Accuracy", "95% interval", *(COLUMNS[key][0] for key in keys)], lines)


def accuracy_section(report: Report, result: Any, _: None) -> Paragraphs:
    rows = {name: result["models"][name] for name in report.rows}
    measured = rows[report.rows[0]]["mean"]
    meanings = [f"*{title}* {text}." for key, (title, text) in COLUMNS.items() if key in measured]
    text = "The interval is how far another draw of as many images could move the accuracy."
    yield from ("## Accuracy", accuracy_table(rows), " ".join([text, *meanings]))
    if ensembles := {name: row for name, row in result["models"].items() if name not in rows}:
        yield from ("Ensembles average their networks' softmax.", accuracy_table(ensembles))

    counts, parts = result["counts"], {}
    parts["Class"] = [["per_class", name] for name in counts["per_class"]]
    if "per_group" in counts and "follows_shortcut" not in measured:  # that sums them up
        parts["Group"] = [["per_group", group] for group in counts["per_group"]]
        pairs = counts["per_class_and_group"]
        parts["Class / group"] = [["per_class_and_group", c, g] for c in pairs for g in pairs[c]]
    for title, paths in parts.items():
        if len(paths) > 10:
            title, paths = f"{title}: the hardest 10", [path for path in paths if dig(counts, path)]
            paths.sort(key=lambda path: sum(dig(rows[n]["mean"], path) for n in report.drawn))
        lines = [
            [" / ".join(path[1:]), dig(counts, path), *(cell(rows[n], *path) for n in report.drawn)]
            for path in paths[:10]
        ]
        yield table([title, "Images", *report.drawn], lines)


def curves_section(report: Report, curves: dict[str, Any], _: None) -> Paragraphs:
    split = "Holdout" if report.results["config"]["holdout"] else "Test"
    panels = {
        f"{split} accuracy (%)": ["test_accuracy"],
        "Training cross-entropy": ["rgb_ce", "shape_ce", "final_ce", "ce"],
        "Entropy on entropic images (nats)": ["entropy"],
    }
    runs = [(name, run) for name in report.drawn for run in curves[name] if run]
    logged = {key for _, run in runs for key in run[0]} | {"test_accuracy"}
    panels = {label: keys for label, keys in panels.items() if logged & set(keys)}
    figure = new_figure(3 * len(panels), 3)
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    first = next(seeds[0] for seeds in report.results["runs"].values() if seeds)
    draw_chance(row[0], 100 / len(first["data"]["classes"]))
    for axes, (label, keys) in zip(row, panels.items(), strict=True):
        for name, run in runs:
            for key in [key for key in keys if key in run[0]][:1]:
                points = [epoch["epoch"] for epoch in run], [epoch[key] for epoch in run]
                axes.plot(*points, ms=4, markevery=1 + len(run) // 15, **report.look(name))
        axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    yield "## Training"
    yield "A line for each run, as it was scored in training, on its own data set."
    yield report.save(figure, "training")


def errors_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    if not (names := [name for name in report.drawn if result[name]["confusions"]]):
        return
    figure = new_figure(10.5, 1.8 * len(names))
    for row, name in zip(figure.subplots(len(names), 8, squeeze=False), names, strict=True):
        for axes, image, error in zip_longest(row, pictures[name], result[name]["most_confident"]):
            axes.set_visible(error is not None)
            if error:
                truth, answer = report.label(error["class"]), report.label(error["answer"])
                show(axes, image).set_title(truth, fontsize=8)
                axes.set_xlabel(f"{answer}\n{error['confidence']:.0f}%", fontsize=8, color=WRONG)
        report.label_row(row[0], name)
    lines = [[n, *each.values()] for n in names for each in result[n]["confusions"]]
    yield from ("## Errors", "The commonest confusions:")
    yield table(["Model", "True class", "Taken for", "Images"], lines)
    yield (
        "The most confident errors, with the true class above and the answer below. What misled a "
        "model may be its shortcut, or the label may be wrong. results.json names the images."
    )
    yield report.save(figure, "errors", legend=False)


def shortcuts_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    names = sorted(result, key=lambda name: name not in report.drawn)[:4]
    columns = min(12, max(len(result[name]) for name in names))
    figure = new_figure(0.85 * columns + 2.2, 5.4 * len(names))
    panels: Any = figure.subfigures(len(names), 1, squeeze=False)
    for panel, name in zip(panels[:, 0], names, strict=True):
        classes, (distinct, originals, entropic) = [*result[name]], pictures[name]
        heat = 100 * distinct.abs().mean(1)
        shown = heat.amax((1, 2)).argsort(descending=True)[:columns].sort().values
        grid = panel.subplots(4, len(shown), squeeze=False, height_ratios=[1, 1, 2, 2])
        for (top, *below), i in zip(grid.T, shown, strict=True):
            overlay = top.imshow(heat[i].numpy(), cmap="inferno", vmin=0, vmax=50)
            top.set(xticks=[], yticks=[])
            top.set_title(report.label(classes[i], 13), fontsize=8)
            examples = torch.cat([originals[i], entropic[i]], 2)  # one above the other
            for axes, image in zip(below, [0.5 + distinct[i], *examples], strict=True):
                show(axes, image)
        labels = ["Change in this class", "Its colour", *["Original, entropic"] * 2]
        for axes, label in zip(grid[:, 0], labels, strict=True):
            report.label_row(axes, label)
        panel.colorbar(overlay, ax=grid, label="Mean change (% of white)", fraction=0.02)
        panel.suptitle(report.label(name, 60))
    yield "## What the decoder changed in each class"
    yield (
        "The entropic decoder redraws training images to hide their class from a classifier. This "
        "is each class's mean of original minus entropic image, less what the classes have in "
        "common. The first row shows where, always on one scale, and the second in which colour, "
        "with grey for none. A bright spot is a lead to check in your images, and no proof of a "
        "shortcut: it may be a true feature, or something that the decoder added. A shortcut that "
        "moves about does not show. At most 4 runs are drawn, and 12 classes, the strongest."
    )
    yield report.save(figure, "shortcuts", legend=False)


def shift_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, columns = result["models"], {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    corruptions = rows[report.rows[0]]["mean"].get("per_corruption", {})
    if usual := len(corruptions.keys() - EXTRA_CORRUPTIONS):
        columns[f"Unmasked, {usual} benchmark corruptions"] = ["without_extras"]
    text = (
        f"Accuracy on {result['images']:,} of its {result['images_in_all']:,} images, from "
        f"{result['classes']} of its {result['classes_in_all']} classes. *Unmasked*, a model picks "
        "from all its classes; *masked*, from these only."
    )
    if result["unknown_classes"]:
        text += f" Not known to every model: {escape(datasets.some(result['unknown_classes']))}."
    yield from (f"## Shifted images: {escape(name)}", text, by_model(rows, columns))
    if not corruptions:
        return
    figure = new_figure(9, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
    for row in report.drawn:
        left.plot([*rows[row]["mean"]["per_corruption"].values()], ls="", **report.look(row))
    ticks = [each.replace("_", " ") for each in corruptions]
    left.set_xticks(range(len(ticks)), ticks, rotation=60, ha="right")
    left.set(xlabel="Corruption", ylabel="Accuracy (%)")
    left.grid(alpha=0.3)
    draw_chance(left, result["chance"])
    report.plot(right, result, "per_severity", range(1, 6))
    right.set(xlabel="Severity", ylabel="")
    yield f"Plain means, and not mCE, over the severities of these {len(ticks)} corruptions:"
    yield report.save(figure, name)


def fourier_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    filters = {
        "low_pass": (result["cutoffs"], "Radial low-pass: cut-off (cycles an image)"),
        "hamming": (result["radii"], "The authors' Hamming filter: radius"),
    }
    figure = new_figure(9, 4)
    halves: Any = figure.subfigures(1, 2, width_ratios=[len(result["cutoffs"]), 5])
    for half, (key, (xs, label)) in zip(halves, filters.items(), strict=True):
        top, bottom = half.subfigures(2, 1, height_ratios=[1, 3])
        strip = top.subplots(1, len(xs), squeeze=False)[0]
        for axes, image, x in zip(strip, pictures[key], xs, strict=True):
            show(axes, image).set_title(f"{x:g}", fontsize=8)
        report.plot(bottom.subplots(subplot_kw={"xlabel": label}), result, key, xs)
    yield "## Fourier filters"
    yield (
        f"Accuracy on {result['images']:,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, also removes "
        "colour; its radius 0 is the untouched image."
    )
    yield report.save(figure, "fourier")
    yield by_model(result["models"], {r: ["hamming", r] for r in result["radii"]}, "Hamming radius")


def texture_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    figure, strengths = new_figure(9, 3.8), result["strengths"]
    halves: Any = figure.subfigures(1, 2)
    grid = halves[0].subplots(min(len(pictures), 5), 5, squeeze=False)
    for row, (name, images) in zip(grid, pictures.items(), strict=False):
        for axes, image in zip(row, images, strict=True):
            show(axes, image)
        report.label_row(row[0], Path(name).stem)
    for axes, title in zip(grid[0], ["Style", *strengths[::3]], strict=True):
        axes.set_title(title)
    axes = halves[1].subplots(subplot_kw={"xlabel": f"{result['method']}: strength"})
    report.plot(axes, result, "all_styles", strengths)
    text = (
        f"Accuracy on {result['images']:,} images redrawn in {len(pictures)} styles, averaged over "
        "the styles. A model that leans on colour or texture falls sooner."
    )
    if result["method"] != "AdaIN":
        text += " This is not the paper's AdaIN, which needs `--adain DIR`."
    yield from ("## Texture", text, report.save(figure, "texture"))


def shape_bias_section(report: Report, result: Any, _: None) -> Paragraphs:
    rows, known = result["models"], len(result["categories"])
    text = (
        f"{rows[report.rows[0]]['mean']['conflicts']:,} images have one class's shape and "
        "another's texture. The shape bias is the share of shape among answers that name either."
    )
    if known < 16:
        text += f" With {known} of the 16 classes, it is not comparable with published figures."
    columns = {"Shape bias": "shape_bias", "Shape answers": "shape", "Texture answers": "texture"}
    yield from ("## Shape bias", text, by_model(rows, {t: [key] for t, key in columns.items()}))


def pgd_section(report: Report, result: Any, _: None) -> Paragraphs:
    figure, radii, steps = new_figure(4.5, 3.3), result["eps_out_of_255"], result["steps"]
    axes = figure.subplots(subplot_kw={"xlabel": f"PGD-{steps}: eps (out of 255)"})
    report.plot(axes, result, "accuracy", radii)
    yield "## Adversarial attack"
    yield (
        f"Accuracy on {result['images']:,} images when an attacker may change each pixel by up to "
        f"eps: PGD with {steps} steps from {result['restarts']} random start(s)."
    )
    yield report.save(figure, "pgd")
    columns = {f"{eps:g}": ["accuracy", i] for i, eps in enumerate(radii)}
    yield by_model(result["models"], columns, "eps, out of 255")


def calibration_section(report: Report, result: Any, _: None, name: str) -> Paragraphs:
    rows, across = result["models"], min(len(report.drawn), 4)
    down = math.ceil(len(report.drawn) / across)
    figure = new_figure(2.7 * across, 2.9 * down)
    for i, row in enumerate(report.drawn):
        axes, runs = figure.add_subplot(down, across, i + 1), rows[row]["runs"]
        bins = [each for run in runs for each in run["bins"] if each["count"]]
        x, y, counts = (np.array([b[k] for b in bins]) for k in ("confidence", "accuracy", "count"))
        areas, colour = 600 * counts / result["images"], report.look(row)["color"]
        axes.scatter(x, y, areas, colour, alpha=0.7, lw=0, clip_on=False)
        axes.plot([0, 100], [0, 100], "--", color="grey", lw=1)
        axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100))
        axes.set_title(f"{report.label(row, 30)}\nECE {cell(rows[row], 'ece')}%", pad=12)
    shifts = [key for key in report.results["ece"] if key != "test"]
    file = f"calibration-ood-{shifts.index(name) + 1}" if name in shifts else "calibration"
    where = name.replace("ood:", "shifted images,", 1) if name in shifts else "test set"
    yield f"## Calibration: {escape(where)}"
    yield (
        "ECE is the mean gap between a model's confidence and its accuracy, in percent, over "
        f"{result['bins']} bins. Lower is better. Each dot is one run's bin, with an area in "
        "proportion to its images. Dots under the diagonal are overconfidence."
    )
    yield from (by_model(rows, {"ECE": ["ece"]}), report.save(figure, file, legend=False))


def grad_cam_section(report: Report, result: Any, pictures: Any) -> Paragraphs:
    originals, maps = pictures
    names = [name for name in maps if name in report.drawn] or [*maps][:1]
    figure = new_figure(1.1 * len(originals) + 1.8, 1.25 * (len(names) + 1))
    top, *grid = figure.subplots(len(names) + 1, len(originals), squeeze=False)
    for axes, image, label in zip(top, originals, result["classes"], strict=True):
        show(axes, image).set_title(report.label(label), fontsize=8)
    report.label_row(top[0], "True class")
    for row, name in zip(grid, names, strict=True):
        columns = row, *maps[name], result["answers"][name], result["correct"][name]
        for axes, image, heat, answer, correct in zip(*columns, strict=True):
            mark, colour = ("", "black") if correct else ("✗ ", WRONG)
            show(axes, image.mean(0).expand_as(image))
            axes.set_title(mark + report.label(answer), fontsize=8, color=colour)
            overlay = axes.imshow(heat.numpy(), cmap="inferno", alpha=0.6, vmin=0, vmax=1)
        report.label_row(row[0], name)
    figure.colorbar(overlay, ax=[*top, *np.ravel(grid)], label="Evidence", fraction=0.02, pad=0.01)
    text = (
        "Bright is where each model finds the evidence for its own answer, which is written above "
        "the image, with ✗ if it is wrong. A map is dark if no place speaks for the answer."
    )
    sizes = {name: result["map_size"][name] for name in names}
    if coarse := [f"{h} x {w} for {name}" for name, (h, w) in sizes.items() if min(h, w) < 4]:
        text += f" The map is only {escape(', '.join(coarse))}: too coarse to outline anything."
    yield from ("## Grad-CAM", text, report.save(figure, "gradcam", legend=False))


SECTIONS: dict[str, Callable[..., Paragraphs]] = {
    "accuracy": accuracy_section,
    "curves": curves_section,
    "errors": errors_section,
    "shortcuts": shortcuts_section,
    "ood": shift_section,
    "fourier": fourier_section,
    "texture": texture_section,
    "shape_bias": shape_bias_section,
    "pgd": pgd_section,
    "ece": calibration_section,
    "gradcam": grad_cam_section,
}


def write_report(study: Study) -> None:
    results, report = study.results, Report(study.results, study.args.out)
    paragraphs = [*opening(report)]
    for (test, *name), pictures in study.pictures.items():
        import matplotlib

        with carrying_on(study, f"report on {test}"), matplotlib.rc_context(STYLE):
            paragraphs += SECTIONS[test](report, dig(results, [test, *name]), pictures, *name)
    missing = [
        f"- {escape(name)} ({kind}): {escape(reason)}"
        for kind in ("failed", "skipped")
        for name, reason in results[kind].items()
    ]
    if missing:
        paragraphs += ["## Not run", "\n".join(missing)]
    with datasets.replacing(report.out / "report.md") as file:
        file.write(("\n\n".join(paragraphs) + "\n").encode())


# The command: compare models, predict with one, or export one


def as_text(value: str) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it shows it."""
    is_formula = re.match(r"\s*[=+@-]|[\t\r]", value) and not re.fullmatch(r"-\d+", value)
    return legible(f"'{value}" if is_formula else value)


def write_predictions(study: Study, model: Model) -> None:
    """A row for each image under --predict. One that cannot be read has no class."""
    args = study.args
    if not (files := datasets.image_files(args.predict)):
        raise ValueError(f"there is no image in {args.predict}")
    model.network.to(args.device)
    rows = [[as_text(os.path.normpath(file)), "", ""] for file in files]
    for i, logits in answer_files(study, model, files):
        if isinstance(logits, ValueError):
            study.warn(str(logits))
        else:
            confidence, guess = logits.softmax(0).max(0)
            rows[i][1:] = as_text(model.classes[guess]), f"{confidence:.4f}"
    if not any(confidence for _, _, confidence in rows):
        raise ValueError(f"no image in {args.predict} can be read")
    text = io.StringIO()
    csv.writer(text).writerows([["path", "class", "confidence"], *rows])
    with datasets.replacing(args.out / "predictions.csv") as file:
        # Excel reads UTF-8 only after a byte-order mark.
        file.write(text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))


def export(model: nn.Module, file: str | Path) -> None:
    """Write what `load_model` gave as a .pt2 file, which `torch.export.load` opens without us.

    Its extra file "about.json" has the classes and the image size.
    """
    about: dict[str, Any] = {key: getattr(model, key) for key in ("classes", "image_size")}
    example = torch.zeros(2, 3, about["image_size"], about["image_size"])
    try:
        model = copy.deepcopy(model).cpu().eval().to(memory_format=torch.contiguous_format)
        any_batch = [{0: torch.export.Dim.AUTO}]
        program = torch.export.export(model, (example,), dynamic_shapes=any_batch)
    except Exception as error:  # tracing the user's code fails in many ways
        raise ValueError(f"torch cannot export this model: {datasets.one_line(error)}") from error
    with datasets.replacing(Path(file)) as opened:
        torch.export.save(program, opened, extra_files={"about.json": json.dumps(about)})


def timm_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of a run with --arch timm/NAME, for timm's model with as many classes."""
    backbones = [each for each in model.modules() if isinstance(each, datasets.Backbone)]
    if len(backbones) != 1 or not datasets.is_timm(backbones[0].arch):
        raise ValueError("this is not one network that was trained with --arch timm/NAME")
    if isinstance(backbones[0], datasets.Attending):
        raise ValueError("timm's model reads the class token: train with --no-attend, or export")
    weights = backbones[0].network.state_dict()
    head = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    names = datasets.timm_config(backbones[0].arch).classifier
    for name in [names] if isinstance(names, str) else names:  # a distilled model has two heads
        weights |= head.state_dict(prefix=f"{name}.")
    return {key: tensor.contiguous() for key, tensor in weights.items()}


def use_model(study: Study) -> None:
    args, (model, *others) = study.args, study.models()
    if others:
        raise ValueError("--predict and --export take one run, or one --model")
    if args.export:
        export(model.network, args.out / "model.pt2")
        print(f"The model is {args.out / 'model.pt2'}")
    if args.predict:
        write_predictions(study, model)
        print(f"The predictions are in {args.out / 'predictions.csv'}")


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Do what `parse_args` describes. Returns the content of results.json."""
    study = open_study(args)
    args.out.mkdir(parents=True, exist_ok=True)
    if args.predict or args.export:
        use_model(study)
        return study.results
    try:
        run_tests(study)
    finally:  # after an interruption too, with the tests that had finished
        write_report(study)
        write_results(study)
    if found := study.results.get("accuracy"):
        print(accuracy_table({name: found["models"][name] for name in study.rows}))
    print(f"The report is {args.out / 'report.md'}")
    return study.results


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    count = datasets.at_least(1, int)
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument_group("what to compare").add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or model.pt files")
    add("--model", **many, metavar="[NAME=]SOURCE", help="timm/NAME, FILE.py:FUNCTION or FILE.pt2")
    add("--arch", metavar="FILE.py:FUNCTION", help="the network of your own that the runs had")
    add("--tests", **many, choices=TESTS, help="default: all that apply")
    add("--out", type=Path, default=Path("runs/evaluation"), help="default: runs/evaluation")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--batch-size", type=count, default=128, help="changes no result (default: 128)")

    add = parser.add_argument_group("in place of the tests").add_argument
    add("--predict", type=Path, metavar="FOLDER", help="classify its images into predictions.csv")
    add("--export", action="store_true", help="write model.pt2, which needs torch alone")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="the set whose test images to use (default: the runs' own)")
    sets = ", ".join(OOD_FOLDERS)
    add("--ood", **many, help=f"shifted test sets: folders, .csv lists, corruptions, {sets}")
    add("--data-dir", help="where data sets and the cache are kept (default: the runs' own)")
    add("--limit", type=count, help="keep this many images of each test set, stratified")
    add("--sample", type=count, default=500, help="images for each point of a curve (default: 500)")
    datasets.add_list_flags(add)

    add = parser.add_argument_group("tests").add_argument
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
    args.device = datasets.choose_device(args.device)
    return args


def main() -> None:
    try:
        with datasets.plain_errors():
            results = compare(parse_args())
    except KeyboardInterrupt:
        sys.exit("Interrupted. Any tests that had finished are in the report.")
    sys.exit(1 if results["failed"] else 0)


if __name__ == "__main__":
    main()
