"""Show what a classifier has really learned, and compare it with others.

    python evaluate.py runs/plain runs/inbiased runs/entropic

writes report.md, results.json and the figures into runs/evaluation. The tests are those of the
InBiaseD paper, whose figure and table numbers these are.

The first half of this file is the measures, as functions for any model that maps RGB images in
[0, 1] to logits. The second half runs them on several models and writes the report.
Accuracies and ECE are in percent.
"""

import argparse
import importlib
import json
import math
import os
import platform
import re
import runpy
import statistics
import sys
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.stats import binomtest
from torch import Tensor, nn
from tqdm import tqdm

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
    "grad_cam",
    "hamming_filter",
    "load_model",
    "low_pass",
    "parse_args",
    "pgd",
    "predict",
    "shape_bias",
]


class NotApplicable(ValueError):
    """A test cannot be run on this model or data. The message says why, and what to do."""


# Models


def read_model(run_or_file: str | Path) -> dict[str, Any]:
    """The content of a model.pt, as checked by the script that wrote it."""
    path = Path(run_or_file, "model.pt") if Path(run_or_file).is_dir() else Path(run_or_file)
    if not path.is_file():
        raise ValueError(f"there is no {path}: give a run folder, or the model.pt in it")
    script = None
    with suppress(Exception):  # a damaged or foreign file fails in many ways
        saved = torch.load(path, map_location="meta", weights_only=True)
        script = {"inbiased": inbiased, "entropic_aug": entropic_aug}[saved["script"]]
    if not script:
        raise ValueError(f"{path} is damaged, or is not ours: give your own network to --model")
    return script.read_saved(path)


def load_model(run_or_file: str | Path, network: str = "rgb") -> nn.Module:
    """A run's model, on the CPU and in eval mode, with its `.classes` and `.image_size`.

    A run of inbiased.py may also have a "shape" network, and the "ensemble" of the two.
    """
    saved = read_model(run_or_file)
    if saved["script"] == "inbiased":
        return inbiased.load_model(run_or_file, network)
    if saved["config"]["method"] == "ldd":
        flag = f"--model benchmarks/baselines.py:load_model={run_or_file}"
        raise ValueError(f"LDD has two encoders, which only its own script can build: give {flag}")
    if network != "rgb":
        raise ValueError(f"{run_or_file} has no {network!r} network, only rgb")
    return entropic_aug.load_model(run_or_file)


class Ensemble(nn.Module):
    """The logarithm of several models' mean softmax. They must share their classes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([model(images) for model in self.models])
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[torch.device]:
    """Eval mode for a while, so that BatchNorm neither learns nor minds the batch size."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield next(iter([*model.parameters(), *model.buffers(), torch.empty(0)])).device
    finally:
        for module, mode in modes.items():
            module.training = mode


def floats(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, batch_size: int = 128) -> Tensor:
    """Images, as uint8 or in [0, 1] -> N x classes logits, on the CPU."""
    with evaluating(model) as device:
        return torch.cat([model(floats(x.to(device))).cpu() for x in images.split(batch_size)])


# Accuracy and calibration


def percent(hits: Tensor) -> float | None:
    """None if there is nothing to score: an empty group has no accuracy, which is not 0."""
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def accuracy(guesses: Tensor, labels: Tensor, groups: Tensor | None = None) -> dict[str, Any]:
    """Class indices -> accuracy over images, with its 95% interval, and over classes and groups.

    The worst group is the worst pair of a class and a group, such as "waterbird" on "land".
    """
    hits = guesses == labels
    classes = [labels == label for label in range(int(labels.max()) + 1)]
    per_class = [percent(hits[members]) for members in classes]
    scored = [score for score in per_class if score is not None]
    interval = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    result: dict[str, Any] = {
        "accuracy": percent(hits),
        "interval": [100 * float(bound) for bound in interval],
        "balanced": statistics.mean(scored),
        "worst_class": min(scored),
        "per_class": per_class,
    }
    if groups is not None:
        each = range(int(groups.max()) + 1)
        cells = [[percent(hits[c][groups[c] == g]) for g in each] for c in classes]
        result["worst_group"] = min(score for row in cells for score in row if score is not None)
        result["per_group"] = [percent(hits[groups == group]) for group in each]
        result["per_class_and_group"] = cells
    return result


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
        loss = F.cross_entropy(model(images.clone()), labels.clone(), reduction="sum")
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
                fooled |= model(x).argmax(1) != labels
    return result


def last_feature_map(model: nn.Module, images: Tensor) -> nn.Module:
    """The last layer whose output is a map of several positions, from a convolution onwards."""
    layers: list[nn.Module] = []

    def watch(layer: nn.Module, inputs: Any, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1
        if is_map and (layers or isinstance(layer, nn.Conv2d)):
            layers.append(layer)

    hooks = [layer.register_forward_hook(watch) for layer in model.modules()]
    try:
        predict(model, images[:1].clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not layers:
        raise NotApplicable("it has no convolutional feature map: train one with another --arch")
    return layers[-1]


def grad_cam(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Selvaraju et al.: where the evidence for each target class is -> N x H x W in [0, 1].

    By default the layer is the last feature map, and the targets are the model's own answers.
    """
    layer = model.get_submodule(layer) if isinstance(layer, str) else layer
    layer = last_feature_map(model, images) if layer is None else layer
    maps: list[Tensor] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or output.ndim != 4:
            return None
        maps.append(output.detach().requires_grad_())  # even if the weights are frozen
        return maps[-1].clone()  # an in-place ReLU may follow

    with (
        evaluating(model),
        torch.inference_mode(False),
        torch.enable_grad(),
        layer.register_forward_hook(keep),
    ):
        logits = model(floats(images).clone())
        if not maps or not logits.requires_grad:
            raise NotApplicable("the layer gives no N x C x H x W map with a gradient")
        chosen = logits.argmax(1) if targets is None else torch.as_tensor(targets).clone()
        score = logits.gather(1, chosen.to(logits.device)[:, None]).sum()
        (gradient,) = torch.autograd.grad(score, maps[-1])
    heat = (gradient.mean((2, 3), keepdim=True) * maps[-1].detach()).sum(1, keepdim=True).relu()
    return stretch(F.interpolate(stretch(heat), images.shape[-2:], mode="bilinear"))[:, 0]


# A comparison: the models, grouped into rows, and the test sets that they share


@dataclass(eq=False)
class Model:
    network: nn.Module
    classes: list[str]
    size: int
    run: Path | None = None
    saved: dict[str, Any] = field(default_factory=dict)  # the run's config and data


@dataclass(eq=False)
class Study:
    args: argparse.Namespace
    rows: dict[str, list[Model]]  # a row is one model, or runs that differ only in their seed
    ensembles: dict[str, list[Model]]
    results: dict[str, Any]
    report: list[str] = field(default_factory=list)
    test_sets: dict[Any, "TestSet"] = field(default_factory=dict)

    def models(self, ensembles: bool = False) -> list[Model]:
        rows = self.rows | (self.ensembles if ensembles else {})
        return [model for row in rows.values() for model in row]

    def measure(self, function: Callable[[Model], Any], ensembles: bool = False) -> dict[str, Any]:
        """For each row, each model's result, and their mean and standard deviation."""
        rows = {}
        for name, row in (self.rows | (self.ensembles if ensembles else {})).items():
            runs = [function(model) for model in row]
            sd = combine(runs, statistics.stdev, 2) if runs[1:] else None
            rows[name] = {"mean": combine(runs, statistics.mean, 1), "sd": sd, "runs": runs}
        return rows


def combine(values: Sequence[Any], statistic: Callable[..., float], needs: int) -> Any:
    """A statistic of each number in like results, however deep it lies."""
    if isinstance(values[0], dict):
        return {key: combine([v[key] for v in values], statistic, needs) for key in values[0]}
    if isinstance(values[0], list):
        return [combine(each, statistic, needs) for each in zip(*values, strict=True)]
    numbers = [value for value in values if value is not None]
    return statistic(numbers) if len(numbers) >= needs else None


def open_runs(paths: list[str]) -> tuple[dict[str, list[Model]], dict[str, list[Model]]]:
    """The rows and their ensembles."""
    groups: list[list[Model]] = []

    def settings(model: Model) -> Any:
        config = inbiased.IF_ABSENT | entropic_aug.IF_ABSENT | model.saved["config"]
        fixed = {key: config[key] for key in config.keys() - inbiased.MAY_CHANGE - {"seed"}}
        return fixed, model.saved["data"], len(history(model))

    for path in {Path(path).resolve(): Path(path) for path in paths}.values():
        if (path / "report.md").exists() and not (path / "model.pt").exists():
            continue  # runs/* takes in an earlier evaluation
        saved = read_model(path)
        network = load_model(path, "shape" if saved["config"]["method"] == "shape" else "rgb")
        about = {key: saved[key] for key in ("script", "config", "data")}
        model = Model(network, saved["data"]["classes"], saved["data"]["image_size"], path, about)
        for group in groups:
            seeds = [other.saved["config"]["seed"] for other in group]
            if settings(group[0]) == settings(model) and saved["config"]["seed"] not in seeds:
                group.append(model)
                break
        else:
            groups.append([model])

    def short_name(group: list[Model]) -> str:
        names = [Path(os.path.abspath(str(m.run).removesuffix("model.pt"))).name for m in group]
        shared = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", os.path.commonprefix(names))
        return (shared or group[0].saved["config"]["method"]) if names[1:] else names[0]

    names = [short_name(group) for group in groups]
    rows, ensembles = {}, {}
    for name, group in zip(names, groups, strict=True):
        name, config = (
            name if names.count(name) == 1 else str(group[0].run),
            group[0].saved["config"],
        )
        rows[name] = group
        if config["method"] == "inbiased" and config["edges"] != "custom":
            pairs = [replace(m, network=load_model(str(m.run), "ensemble")) for m in group]
            ensembles[f"{name} + ShapeNet"] = pairs
        if group[1:]:
            deep = replace(group[0], network=Ensemble([model.network for model in group]))
            ensembles[f"{name}, DeepEnsemble of {len(group)}"] = [deep]
    return rows, ensembles


def run_file(model: Model, name: str) -> Path | None:
    path = model.run and (model.run if model.run.is_dir() else model.run.parent) / name
    return path if path and path.exists() else None


def history(model: Model) -> list[dict[str, float]]:
    path = run_file(model, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path else []


def open_network(name: str, args: argparse.Namespace) -> Model:
    """Call MODULE:FUNCTION or FILE.py:FUNCTION, with any text that follows an "=".

    Classes and size default to the data set's.
    """
    if not (parts := re.fullmatch(r"(.+?):(\w+)(?:=(.*))?", name)):
        raise ValueError(f"--model {name} must be MODULE:FUNCTION, such as my_models:resnet")
    module, function, argument = parts.groups()
    sys.path.append(os.path.dirname(os.path.abspath(module)))
    try:
        is_file = module.endswith(".py")
        scope = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
        if function not in scope:
            raise ImportError(f"{module} has no {function}")
        network = scope[function](argument) if argument else scope[function]()
    except Exception as error:  # the user's code fails in many ways
        raise ValueError(f"--model {name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise ValueError(f"--model {name} must return an nn.Module, not {type(network).__name__}")

    classes, size = getattr(network, "classes", None), getattr(network, "image_size", None)
    data = read_test_set(args.dataset, args) if args.dataset else None
    if data and not size:
        decoded = data.test.files is None
        size = data.test.images.shape[-1] if decoded else datasets.find(args.dataset).size
    size = 224 if size is None else size
    if not isinstance(size, int) or not 1 <= size <= datasets.MAX_IMAGE_SIZE:
        raise ValueError(f"the .image_size of {name} must be one number of pixels, not {size!r}")
    try:
        _, outputs = predict(network, torch.zeros(2, 3, size, size)).shape
    except Exception as error:
        raise ValueError(
            f"--model {name} must map N x 3 x {size} x {size} images to N x classes logits: set "
            f"its .image_size, or wrap it ({error})"
        ) from error
    if classes is None and outputs == 1000 and not (data and len(data.classes) == 1000):
        classes = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
        datasets.note(f"{name} has 1,000 outputs and no .classes: taking them for ImageNet's")
    classes = [str(c) for c in (classes if classes is not None else data.classes if data else [])]
    if len(classes) != outputs:
        raise ValueError(
            f"--model {name} has {outputs} outputs for {len(classes)} classes: set its .classes to "
            "their names, in order"
        )
    return Model(network, classes, size)


def match(names: list[str], classes: list[str]) -> list[int]:
    """Each name's index among the classes, or -1. By WordNet id if both have one, else by words."""

    def parts(name: str) -> tuple[str, str]:
        text = unicodedata.normalize("NFC", name).casefold().replace("_", " ")
        wnid = re.search(r"\bn\d{8}\b[ ,:-]*", text)
        words = text.replace(wnid[0], "") if wnid else text
        return wnid[0][:9] if wnid else "", " ".join(words.split())

    known, found = [parts(name) for name in classes], []
    for name in names:
        wnid, words = parts(name)
        alike = [i for i, (w, t) in enumerate(known) if (w == wnid if w and wnid else t == words)]
        found.append(
            classes.index(name) if name in classes else alike[0] if len(alike) == 1 else -1
        )
    if twice := [
        name for name, i in zip(names, found, strict=True) if i >= 0 and found.count(i) > 1
    ]:
        raise ValueError(f"several classes match one of the model's: {datasets.some(twice)}")
    return found


@dataclass
class TestSet:
    classes: list[str]  # those that every model knows
    groups: list[str]
    labels: Tensor
    group_labels: Tensor | None
    images: dict[int, Tensor]  # at each model's size
    outputs: dict[Model, Tensor]  # each model's index for each class
    about: dict[str, Any]
    logits: dict[Model, Tensor] = field(default_factory=dict)

    def targets(self, model: Model) -> Tensor:
        return self.outputs[model][self.labels]

    def hits(self, model: Model, logits: Tensor) -> Tensor:
        return logits.argmax(1) == self.targets(model)


CORRUPTED = ("imagenet-c", "tiny-imagenet-c", "cifar10-c")  # a group is "corruption/severity"


def read_test_set(source: str, args: argparse.Namespace, shifted: bool = False) -> datasets.Data:
    """The test split as training has it. A folder given to --ood is never split."""
    if not shifted:
        return datasets.plan(source, args.data_dir, args.holdout, label_noise=args.label_noise)
    if os.path.isabs(source):
        return datasets.own_images(Path(source), args.data_dir, test_only=True)
    return datasets.plan(source, args.data_dir)


def open_test_set(study: Study, source: str | None = None, sample: int | None = None) -> TestSet:
    """The data set's test images, or an OOD set's, of the classes that all the models know."""
    args, shifted, key = study.args, source is not None, (source, sample)
    if key in study.test_sets:
        return study.test_sets[key]
    if not (source := source or args.dataset):
        raise NotApplicable("there is no test set: give --dataset")
    data = read_test_set(source, args, shifted)
    outputs = {m: torch.tensor(match(data.classes, m.classes)) for m in study.models(True)}
    known = (torch.stack([*outputs.values()]) >= 0).all(0)
    if not known[data.test.labels].any():
        raise NotApplicable(
            f"{source} ({datasets.some(data.classes)}) has no class that all the models know: "
            "name its folders as the models' classes are named"
        )

    chosen, labels, groups = known[data.test.labels].nonzero()[:, 0], data.test.labels, None
    cells, limits = [chosen], [args.limit if shifted else args.test_limit, sample]
    if source in CORRUPTED and (groups := data.test.groups) is not None:
        cells = [chosen[groups[chosen] == group] for group in range(len(data.groups))]
        limits.append(args.sample)
    for limit in filter(None, limits):
        cells = [c[datasets.stratified(labels[c], limit)] if len(c) > limit else c for c in cells]
    chosen = torch.cat(cells)
    split = data.test[chosen] if len(chosen) < len(labels) else data.test
    present = torch.zeros_like(known).index_fill(0, split.labels, True)
    kept = present if shifted else known
    images, slot = {}, ("evaluate", source, shifted, args.holdout, len(split), known.tolist())
    for size in {model.size for model in study.models()}:
        images[size] = datasets.resize(
            datasets.decode(split, size, args.data_dir, slot), size
        ).images
    about = {
        "source": data.source,
        "random_split": data.random_split,
        "images": len(split),
        "images_in_all": len(labels),
        "classes": int(present.sum()),
        "classes_in_all": len(data.classes),
        "unknown_classes": [data.classes[i] for i in (~known).nonzero()],
    }
    classes, numbers = [data.classes[i] for i in kept.nonzero()], kept.cumsum(0) - 1
    outputs = {model: index[kept] for model, index in outputs.items()}
    test = TestSet(
        classes, data.groups, numbers[split.labels], split.groups, images, outputs, about
    )
    study.test_sets[key] = test
    return test


def run_models(
    study: Study,
    images: dict[int, Tensor],
    change: Callable[[Tensor], Tensor] = lambda images: images,
    ensembles: bool = False,
) -> dict[Model, Tensor]:
    """Every model's logits on the changed images. Models of one size share the work of changing."""
    logits: dict[Model, list[Tensor]] = {model: [] for model in study.models(ensembles)}
    for size, all_images in images.items():
        for batch in all_images.split(study.args.batch_size):
            batch = change(batch.to(study.args.device) / 255)
            for model in (model for model in logits if model.size == size):
                logits[model].append(predict(model.network, batch.clone(), len(batch)))
                if logits[model][-1].log_softmax(1).isnan().any():
                    raise ValueError(f"{model.run or 'a --model'} gives logits that are not finite")
    return {model: torch.cat(parts) for model, parts in logits.items()}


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


def scored(study: Study, source: str | None = None) -> TestSet:
    """A test set with every model's logits. "corruptions" is made from the test images."""
    if source == "corruptions" and source not in study.test_sets:
        try:
            from imagecorruptions import get_corruption_names
        except ImportError as error:
            raise NotApplicable(f"run: pip install imagecorruptions-imaug ({error})") from error
        clean = open_test_set(study, sample=study.args.sample)
        count = len(clean.labels)
        cells = [(name, level) for name in get_corruption_names("all") for level in range(1, 6)]
        parts = [
            run_models(
                study,
                clean.images,
                partial(corrupt, name=name, severity=level, seeds=cycle(range(count))),
                ensembles=True,
            )
            for name, level in progress(cells, "corruptions")
        ]
        study.test_sets[source] = replace(
            clean,
            groups=[f"{name}/{level}" for name, level in cells],
            labels=clean.labels.repeat(len(cells)),
            group_labels=torch.arange(len(cells)).repeat_interleave(count),
            about=clean.about
            | {k: clean.about[k] * len(cells) for k in ("images", "images_in_all")},
            logits={model: torch.cat([part[model] for part in parts]) for model in parts[0]},
        )
    test = study.test_sets[source] if source == "corruptions" else open_test_set(study, source)
    test.logits = test.logits or run_models(study, test.images, ensembles=True)
    return test


def progress(items: Sequence[Any], name: str) -> Any:
    return tqdm(items, name, delay=2, mininterval=1, leave=False)


# Tables and figures

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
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
    return re.sub(
        r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(f"{text}".split())
    )


def table(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)


def dig(value: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        value = None if value is None else value[key]
    return value


def cell(row: dict[str, Any], *keys: Any) -> str:
    mean, sd = dig(row["mean"], keys), dig(row["sd"], keys)
    if mean is None or type(mean) is int and sd is None:
        return "n/a" if mean is None else f"{mean:,}"
    return f"{mean:.1f}" + ("" if sd is None else f" ± {sd:.1f}")


def by_model(rows: dict[str, Any], columns: dict[Any, list[Any]], corner: str = "Model") -> str:
    """A line for each model, and a column for each path of keys into its results."""
    lines = [[name, *(cell(row, *keys) for keys in columns.values())] for name, row in rows.items()]
    return table([corner, *columns], lines)


def look(study: Study, name: str) -> dict[str, Any]:
    """A model's colour and marker, the same in every figure."""
    index = list(study.rows).index(name)
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def plot(study: Study, axes: Any, rows: dict[str, Any], xs: Sequence[float], *keys: Any) -> None:
    """Accuracy at evenly spaced settings: a line a model, in a band of one standard deviation."""
    for name in study.rows:
        mean, sd = (np.array(dig(rows[name][k], keys) or 0, float) for k in ("mean", "sd"))
        style = look(study, name)
        axes.plot(mean, markersize=4, clip_on=False, **style)
        axes.fill_between(
            range(len(xs)), mean - sd, mean + sd, color=style["color"], alpha=0.2, lw=0
        )
    axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
    axes.set(ylabel="Accuracy (%)", ylim=(0, None))
    axes.grid(axis="y", alpha=0.3)


def show(axes: Any, image: Tensor) -> Any:
    axes.imshow(floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy(), interpolation="nearest")
    axes.set(xticks=[], yticks=[], frame_on=False)
    return axes


def strip(figure: Any, images: list[Tensor], titles: Sequence[float]) -> None:
    row = figure.subplots(1, len(images), squeeze=False)[0]
    for axes, image, title in zip(row, images, titles, strict=True):
        show(axes, image).set_title(f"{title:g}", fontsize=8)


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def save(study: Study, figure: Figure, name: str, legend: bool = True) -> str:
    """Write the figure, and return the Markdown that shows it."""
    if legend:
        lines = [Line2D([], [], **look(study, row)) for row in study.rows]
        columns = max(1, int(figure.get_figwidth() * 11) // (8 + max(map(len, study.rows))))
        figure.legend(lines, list(study.rows), loc="outside lower center", ncols=columns)
    figure.savefig(study.args.out / f"{name}.png", dpi=150, bbox_inches="tight")
    return f"![{name}]({name}.png)"


def warn(study: Study, message: str) -> None:
    study.results["warnings"].append(message)
    study.report.append(f"**Warning:** {escape(message)}")
    print(f"warning: {message}", file=sys.stderr)


# The tests. Each stores its results, and then adds to the report.


def report_accuracy(study: Study) -> None:
    test = scored(study)
    labels, groups = test.labels, test.group_labels
    planted = groups is not None and test.groups == test.classes

    def score(model: Model) -> dict[str, Any]:
        # An answer that is none of the set's classes becomes -1.
        answered = test.logits[model].argmax(1, keepdim=True) == test.outputs[model]
        guesses = answered.byte().argmax(1).where(answered.any(1), -1)
        result = accuracy(guesses, labels, groups)
        result["per_class"] = dict(zip_longest(test.classes, result["per_class"]))
        if groups is not None:
            result["per_group"] = dict(zip_longest(test.groups, result["per_group"]))
            result["per_class_and_group"] = {
                name: dict(zip_longest(test.groups, row or []))
                for name, row in zip_longest(test.classes, result["per_class_and_group"])
            }
        if planted and groups is not None:
            result["follows_shortcut"] = percent((guesses == groups)[groups != labels])
        return result

    rows = study.measure(score, ensembles=True)
    counts: dict[tuple[str, ...], int] = Counter(("per_class", test.classes[i]) for i in labels)
    for label, group in (
        [] if groups is None else zip(labels.tolist(), groups.tolist(), strict=True)
    ):
        counts["per_group", test.groups[group]] += 1
        counts["per_class_and_group", test.classes[label], test.groups[group]] += 1
    study.results["accuracy"] = test.about | {"models": rows}

    columns = {"Balanced": "balanced", "Worst class": "worst_class"}
    columns |= {} if groups is None else {"Worst group": "worst_group"}
    columns |= {"Follows the shortcut": "follows_shortcut"} if planted else {}

    def summary(names: Iterable[str]) -> str:
        lines = []
        for name in names:
            row, seeds = rows[name], len(rows[name]["runs"])
            interval = "{:.1f} to {:.1f}".format(*row["mean"]["interval"])
            line = [name + f" ({seeds} seeds)" * (seeds > 1), cell(row, "accuracy"), interval]
            lines.append(line + [cell(row, key) for key in columns.values()])
        return table(["Model", "Accuracy", "95% interval", *columns], lines)

    print(summary(study.rows))
    study.report += [
        "## Accuracy",
        f"The percentage of {len(labels):,} {'holdout' if study.args.holdout else 'test'} images "
        f"that each model gets right. Guessing would score {100 / len(test.classes):.1f}.",
        summary(study.rows),
        "The interval is how far another draw of as many images could move one model's accuracy. "
        "*Balanced* counts every class alike."
        + " *Worst group* is the hardest pair of a class and a group."
        * (groups is not None)
        + " *Follows the shortcut* is how often a model names the class whose shortcut an image "
        "has, when that is the wrong class: lower is better." * planted,
    ]
    if unknown := test.about["unknown_classes"]:
        warn(study, f"left out the classes that not all the models know: {datasets.some(unknown)}")
    if test.about["random_split"]:
        warn(
            study,
            "the test images are a random split of the training folder, so they share its "
            "shortcut, and plain training will look best here. To see what a model has learned, "
            "give --ood FOLDER with images from another source.",
        )
    if study.ensembles:
        study.report += ["Ensembles average their networks' softmax.", summary(study.ensembles)]

    parts: dict[str, list[tuple[str, ...]]] = {"Class": [("per_class", c) for c in test.classes]}
    if groups is not None and not planted:  # "Follows the shortcut" sums those up
        parts["Group"] = [("per_group", group) for group in test.groups]
        parts["Class / group"] = [
            ("per_class_and_group", c, group) for c in test.classes for group in test.groups
        ]
    for title, paths in parts.items():
        if len(paths) > 10:
            title, paths = f"{title}: the hardest 10", [path for path in paths if counts[path]]
            paths.sort(key=lambda path: sum(dig(rows[n]["mean"], path) for n in study.rows))
        lines = [
            [" / ".join(path[1:]), counts[path], *(cell(rows[n], *path) for n in study.rows)]
            for path in paths[:10]
        ]
        study.report.append(table([title, "Images", *study.rows], lines))


def report_curves(study: Study) -> None:
    curves = {name: [history(model) for model in row] for name, row in study.rows.items()}
    panels = {
        f"{'Holdout' if study.args.holdout else 'Test'} accuracy (%)": ["test_accuracy"],
        "Training cross-entropy": ["rgb_ce", "shape_ce", "final_ce", "ce"],
        "Entropy on entropic images (nats)": ["entropy"],
    }
    logged = {key for runs in curves.values() for run in runs for epoch in run for key in epoch}
    if not (panels := {label: keys for label, keys in panels.items() if logged & set(keys)}):
        raise NotApplicable("no model has a metrics.jsonl: give whole run folders")
    study.results["curves"] = curves
    figure = new_figure(3 * len(panels), 3)
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (label, keys) in zip(row, panels.items(), strict=True):
        for name, runs in curves.items():
            for run in filter(None, runs):
                for key in [key for key in keys if key in run[0]][:1]:
                    points = [e["epoch"] for e in run], [e[key] for e in run]
                    axes.plot(*points, ms=4, markevery=1 + len(run) // 15, **look(study, name))
        axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    study.report += ["## Training", "A line for each run.", save(study, figure, "training")]


EXTRA_CORRUPTIONS = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}  # beyond the usual 15


def report_ood(study: Study, source: str | None) -> None:
    if source is None:
        raise NotApplicable(
            "no shifted test set: give --ood a folder, a name such as imagenet-r, or corruptions"
        )
    test = scored(study, source)
    cells: dict[str, dict[str, Tensor]] = {}  # corruption -> severity -> which images
    if source in (*CORRUPTED, "corruptions") and test.group_labels is not None:
        for group in test.group_labels.unique():
            name, severity = test.groups[group].split("/")
            cells.setdefault(name, {})[severity] = test.group_labels == group

    def score(model: Model) -> dict[str, Any]:
        hits = test.hits(model, test.logits[model])
        masked = test.logits[model][:, test.outputs[model]].argmax(1) == test.labels
        result: dict[str, Any] = {"unmasked": percent(hits), "masked": percent(masked)}
        if cells:
            each = {n: {s: percent(hits[i]) for s, i in row.items()} for n, row in cells.items()}
            means = {n: combine([*row.values()], statistics.mean, 1) for n, row in each.items()}
            usual = [mean for name, mean in means.items() if name not in EXTRA_CORRUPTIONS]
            result |= {"per_cell": each, "per_corruption": means}
            result["without_extras"] = statistics.mean(usual) if usual else None
            result["per_severity"] = [
                combine([row.get(s) for row in each.values()], statistics.mean, 1) for s in "12345"
            ]
        return result

    rows, about = study.measure(score, ensembles=True), test.about
    study.results.setdefault("ood", {})[short(study, source)] = about | {"models": rows}
    columns = {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    if usual := len(cells.keys() - EXTRA_CORRUPTIONS):
        columns[f"Unmasked, {usual} benchmark corruptions"] = ["without_extras"]
    unknown = about["unknown_classes"]
    study.report += [
        f"## Shifted images: {escape(short(study, source))}",
        f"Accuracy on {about['images']:,} of its {about['images_in_all']:,} images, from "
        f"{about['classes']} of its {about['classes_in_all']} classes. *Unmasked*, a model picks "
        "from all its classes; *masked*, from these only."
        + f" Not known to every model: {escape(datasets.some(unknown))}."
        * bool(unknown),
        by_model(rows, columns),
    ]
    if not cells:
        return
    if partial_rows := [name for name, row in cells.items() if len(row) < 5]:
        warn(study, f"{source} lacks some of the five severities of {', '.join(partial_rows)}")
    figure = new_figure(9, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
    for name in study.rows:
        left.plot([*rows[name]["mean"]["per_corruption"].values()], ls="", **look(study, name))
    left.set_xticks(
        range(len(cells)), [n.replace("_", " ") for n in cells], rotation=60, ha="right"
    )
    left.set(xlabel="Corruption", ylabel="Accuracy (%)")
    left.grid(alpha=0.3)
    plot(study, right, rows, range(1, 6), "per_severity")
    right.set(xlabel="Severity", ylabel="")
    study.report += [
        f"Plain means, and not mCE, over the severities of these {len(cells)} corruptions:",
        save(study, figure, source),
    ]


def short(study: Study, source: str) -> str:
    names = [Path(other).name for other in study.args.ood]
    return Path(source).name if names.count(Path(source).name) < 2 else source


def sweep(
    study: Study, test: TestSet, changes: dict[Any, Callable[[Tensor], Tensor]], name: str
) -> dict[Model, dict[Any, float | None]]:
    """Each model's accuracy under each change."""
    scores: dict[Model, dict[Any, float | None]] = {model: {} for model in study.models()}
    for key in progress(list(changes), name):
        for model, logits in run_models(study, test.images, changes[key]).items():
            scores[model][key] = percent(test.hits(model, logits))
    return scores


def report_fourier(study: Study) -> None:
    test = open_test_set(study, sample=study.args.sample)
    steps = sorted([2**n for n in range(10)] + [3 * 2**n for n in range(9)])
    cutoffs = [cutoff for cutoff in steps if cutoff <= 0.75 * max(test.images)][:-9:-1]
    filters: dict[str, Any] = {
        "low_pass": (low_pass, cutoffs, "Radial low-pass: cut-off (cycles an image)"),
        "hamming": (hamming_filter, [0, 1, 2, 3, 4], "The authors' Hamming filter: radius"),
    }
    changes: Any = {
        (name, x): partial(lambda images, f, x: f(images, x), f=function, x=x)
        for name, (function, xs, _) in filters.items()
        for x in xs
    }
    scores = sweep(study, test, changes, "fourier")
    rows = study.measure(lambda m: {n: [scores[m][n, x] for x in f[1]] for n, f in filters.items()})
    settings = {"images": len(test.labels), "cutoffs": cutoffs, "radii": filters["hamming"][1]}
    study.results["fourier"] = settings | {"models": rows}

    figure, example = new_figure(9, 4), test.images[max(test.images)][:1] / 255
    halves: Any = figure.subfigures(1, 2, width_ratios=[len(cutoffs), 5])
    for half, (name, (function, xs, label)) in zip(halves, filters.items(), strict=True):
        top, bottom = half.subfigures(2, 1, height_ratios=[1, 3])
        strip(top, [function(example, x)[0] for x in xs], xs)
        plot(study, axes := bottom.subplots(), rows, xs, name)
        axes.set_xlabel(label)
    study.report += [
        "## Fourier filters",
        f"Accuracy on {len(test.labels):,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, also removes "
        "colour; its radius 0 is the untouched image.",
        save(study, figure, "fourier"),
        by_model(rows, {r: ["hamming", r] for r in range(5)}, "Hamming radius"),
    ]


def report_styles(study: Study) -> None:
    args, test = study.args, open_test_set(study, sample=study.args.sample)
    styles = {size: textures(size) for size in test.images}
    if args.styles:
        if not (files := datasets.image_files(args.styles)):
            raise ValueError(f"there is no image in {args.styles}")
        names = [os.path.relpath(file, args.styles) for file in files]
        for size in styles:
            paintings = [datasets.read_image(file, size) / 255 for file in files]
            styles[size] = dict(zip(names, paintings, strict=True))
    transfer: Any = AdaIN(args.adain).to(args.device) if args.adain else amplitude_transfer

    def stylise(images: Tensor, name: str, strength: float) -> Tensor:
        return transfer(images, styles[images.shape[-1]][name].to(images.device), strength)

    largest, strengths = max(styles), [i / 10 for i in range(1, 11)]
    names = list(styles[largest])
    changes: Any = {(n, s): partial(stylise, name=n, strength=s) for n in names for s in strengths}
    scores = sweep(study, test, changes, "texture")

    def score(model: Model) -> dict[str, Any]:
        each = {name: [scores[model][name, s] for s in strengths] for name in names}
        return {"all_styles": combine([*each.values()], statistics.mean, 1), "per_style": each}

    rows, method = study.measure(score), "AdaIN" if args.adain else "Fourier amplitude transfer"
    settings = {"images": len(test.labels), "method": method, "strengths": strengths}
    study.results["texture"] = settings | {"models": rows}

    figure, shown = new_figure(9, 3.8), [0.1, 0.4, 0.7, 1.0]
    halves: Any = figure.subfigures(1, 2)
    example = test.images[largest][:1].to(args.device) / 255
    grid = halves[0].subplots(len(names[:5]), 5, squeeze=False)
    for row, name in zip(grid, names, strict=False):
        show(row[0], styles[largest][name]).set_ylabel(
            Path(name).stem[:16], fontsize=7, rotation=0, ha="right", va="center"
        )
        for axes, strength in zip(row[1:], shown, strict=True):
            show(axes, stylise(example, name, strength)[0])
    for axes, title in zip(grid[0], ["Style", *shown], strict=True):
        axes.set_title(title)
    plot(study, axes := halves[1].subplots(), rows, strengths, "all_styles")
    axes.set_xlabel(f"{method}: strength")
    study.report += [
        "## Texture",
        f"Accuracy on {len(test.labels):,} images redrawn in {len(names)} styles, averaged over "
        "the styles. A model that leans on colour or texture falls sooner."
        + " This is not the paper's AdaIN, which needs `--adain DIR`."
        * (not args.adain),
        save(study, figure, "texture"),
    ]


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
    if len(classes) == 1000 and classes[0].lower().startswith("tench"):
        return CATEGORIES
    if len(classes) == 1000 and min(classes).startswith("n01440764"):  # sorted wnids are in order
        order = sorted(range(1000), key=classes.__getitem__)
        return {name: [order[i] for i in members] for name, members in CATEGORIES.items()}
    found = match(list(CATEGORIES), classes)
    return {name: [i] for name, i in zip(CATEGORIES, found, strict=True) if i >= 0}


def report_shape_bias(study: Study) -> None:
    args, members = study.args, {model: categories(model.classes) for model in study.models()}
    names = [name for name in CATEGORIES if all(name in known for known in members.values())]
    if len(names) < 2:
        raise NotApplicable(
            "it needs ImageNet models, or classes named bird, cat, dog and the like"
        )
    if not datasets.present(args.data_dir, "cue-conflict"):
        command = f"{datasets.BY_HAND['cue-conflict']} {args.data_dir / 'cue-conflict'}"
        raise NotApplicable(f"the cue-conflict images are absent: {command}")
    data = datasets.plan("cue-conflict", args.data_dir)
    assert data.test.groups is not None
    shapes = np.array(data.classes)[data.test.labels.numpy()]
    surfaces = np.array(data.groups)[data.test.groups.numpy()]
    chosen = torch.from_numpy(np.isin(shapes, names) & np.isin(surfaces, names)).nonzero()[:, 0]
    if args.limit:
        chosen = chosen[datasets.stratified(data.test.labels[chosen], args.limit)]
    if not len(chosen):
        raise NotApplicable("no cue-conflict image has two classes that the models know")
    split, key = data.test[chosen], ("cue-conflict", names, args.limit)
    sizes = {model.size for model in members}
    images = {size: datasets.decode(split, size, args.data_dir, key).images for size in sizes}
    logits = run_models(study, images)

    def score(model: Model) -> dict[str, Any]:
        probabilities = logits[model].double().softmax(1)
        means = torch.stack([probabilities[:, members[model][name]].mean(1) for name in names])
        cues = (cue[chosen.numpy()].tolist() for cue in (shapes, surfaces))
        return shape_bias([names[i] for i in means.argmax(0)], *cues)

    rows = study.measure(score)
    study.results["shape_bias"] = {"images": len(chosen), "categories": names, "models": rows}
    columns = {"Shape bias": "shape_bias", "Shape answers": "shape", "Texture answers": "texture"}
    study.report += [
        "## Shape bias",
        f"{next(iter(rows.values()))['mean']['conflicts']:,} images have one class's shape and "
        "another's texture. The shape bias is the share of shape among answers that name either."
        + f" With only {len(names)} of the 16 classes, it is not comparable with published figures."
        * (len(names) < 16),
        by_model(rows, {title: [key] for title, key in columns.items()}),
    ]


def report_pgd(study: Study) -> None:
    args, test = study.args, open_test_set(study, sample=study.args.sample)
    radii = sorted({0.0, *args.eps})

    def survivors(model: Model, eps: float, count: int | None = None) -> Tensor:
        generator, hits = datasets.seeded(0), []
        batches = (
            t[:count].split(args.batch_size) for t in (test.images[model.size], test.targets(model))
        )
        for images, labels in zip(*batches, strict=True):
            options: Any = {"restarts": args.restarts, "generator": generator}
            images = pgd(
                model.network, images.to(args.device), labels, eps, args.pgd_steps, **options
            )
            hits.append(predict(model.network, images, len(images)).argmax(1) == labels)
        return torch.cat(hits)

    def score(model: Model) -> dict[str, Any]:
        hits = [survivors(model, eps / 255) for eps in progress(radii, "pgd")]
        images, labels = test.images[model.size][hits[0]][:32], test.targets(model)[hits[0]][:32]
        with evaluating(model.network) as device:
            gradient = loss_gradient(model.network, images.to(device) / 255, labels.to(device))
        return {
            "accuracy": [percent(each) for each in hits],
            "zero_gradients": percent(~gradient.flatten(1).nan_to_num().any(1)),
            "at_eps_128": percent(survivors(model, 128 / 255, 50)),
        }

    rows = study.measure(score)
    settings = {"eps_out_of_255": radii, "steps": args.pgd_steps, "restarts": args.restarts}
    study.results["pgd"] = {"images": len(test.labels)} | settings | {"models": rows}
    figure = new_figure(4.5, 3.3)
    plot(study, axes := figure.subplots(), rows, radii, "accuracy")
    axes.set_xlabel(f"PGD-{args.pgd_steps}: eps (out of 255)")
    study.report += [
        "## Adversarial attack",
        f"Accuracy on {len(test.labels):,} images when an attacker may change each pixel by up to "
        f"eps: PGD with {args.pgd_steps} steps from {args.restarts} random start(s).",
        save(study, figure, "pgd"),
        by_model(rows, {f"{e:g}": ["accuracy", i] for i, e in enumerate(radii)}, "eps, out of 255"),
    ]
    for name, row in rows.items():
        signs = {
            "its gradient is zero on some images": lambda run: run["zero_gradients"],
            "it withstands even eps = 128": lambda run: run["at_eps_128"] > 10,
            "its accuracy rises with eps": lambda run: max(np.diff(run["accuracy"]), default=0) > 2,
        }
        if seen := [sign for sign, shows in signs.items() if any(map(shows, row["runs"]))]:
            warn(
                study,
                f"{name} may mask its gradients, and be weaker than it looks: {'; '.join(seen)}",
            )


def report_calibration(study: Study, source: str | None = None) -> None:
    test, bins = scored(study, source), 15

    def score(model: Model) -> dict[str, Any]:
        arguments = test.logits[model].softmax(1), test.targets(model), bins
        return {"ece": expected_calibration_error(*arguments), "bins": reliability(*arguments)}

    rows = study.measure(score, ensembles=True)
    key, done = (
        f"ood: {short(study, source)}" if source else "test",
        study.results.setdefault("ece", {}),
    )
    done[key] = {"images": len(test.labels), "bins": bins, "models": rows}
    across = min(len(study.rows), 4)
    down = math.ceil(len(study.rows) / across)
    figure, edges = new_figure(2.7 * across, 2.7 * down + 0.4), np.linspace(0, 100, bins + 1)
    for i, name in enumerate(study.rows):
        axes, each = figure.add_subplot(down, across, i + 1), rows[name]["mean"]["bins"]
        heights, colour = [b["accuracy"] or 0 for b in each], look(study, name)["color"]
        axes.bar(edges[:-1], heights, 100 / bins, align="edge", color=colour, edgecolor="white")
        shares = axes.stairs([100 * b["count"] / len(test.labels) for b in each], edges, color="k")
        (perfect,) = axes.plot([0, 100], [0, 100], "--", color="grey", lw=1)
        axes.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 100), ylim=(0, 100))
        axes.set_title(f"{name}\nECE {cell(rows[name], 'ece')}%")
    keys = ["Perfect calibration", "Share of the images (%)"]
    figure.legend([perfect, shares], keys, loc="outside lower center", ncols=min(across, 2))
    file = f"calibration-ood-{study.args.ood.index(source) + 1}" if source else "calibration"
    study.report += [
        f"## Calibration: {escape(short(study, source)) if source else 'test set'}",
        "ECE is the mean gap between a model's confidence and its accuracy, in percent, over "
        f"{bins} bins. Lower is better. Bars under the diagonal are overconfidence.",
        by_model(rows, {"ECE": ["ece"]}),
        save(study, figure, file, legend=False),
    ]


def report_grad_cam(study: Study) -> None:
    test, maps = open_test_set(study, sample=study.args.sample), {}
    shown = datasets.positions(test.labels).argsort(stable=True)[:8]  # chosen blind, across classes
    for name, (model, *_) in study.rows.items():
        images = test.images[model.size][shown].to(study.args.device) / 255
        try:
            heat = grad_cam(model.network, images, None if model.run else study.args.layer).cpu()
        except NotApplicable as reason:
            leave_out(study, f"gradcam of {name}", reason, asked="gradcam" in study.args.tests)
            continue
        answers = [model.classes[i] for i in predict(model.network, images).argmax(1)]
        maps[name] = images.cpu(), heat, answers
    if not maps:
        return
    truth = [test.classes[label] for label in test.labels[shown]]
    answers_by_model = {name: answers for name, (_, _, answers) in maps.items()}
    study.results["gradcam"] = {"classes": truth, "answers": answers_by_model}

    figure = new_figure(1.1 * len(shown) + 1.5, 1.25 * (len(maps) + 1))
    top, *grid = figure.subplots(len(maps) + 1, len(shown), squeeze=False)
    for axes, image, label in zip(top, test.images[max(test.images)][shown], truth, strict=True):
        show(axes, image).set_title(label[:16], fontsize=8)
    top[0].set_ylabel("True class")
    for row, (name, (images, heat, answers)) in zip(grid, maps.items(), strict=True):
        for axes, image, weights, answer in zip(row, images, heat, answers, strict=True):
            show(axes, image.mean(0).expand_as(image)).set_title(answer[:16], fontsize=8)
            overlay = axes.imshow(weights.numpy(), cmap="inferno", alpha=0.6, vmin=0, vmax=1)
        row[0].set_ylabel(textwrap.fill(name, 16), color=look(study, name)["color"])
    figure.colorbar(overlay, ax=np.array(grid), label="Evidence", fraction=0.02, pad=0.01)
    study.report += [
        "## Grad-CAM",
        "Bright is where each model finds the evidence for its own answer, which is written above "
        "the image. Of several seeds, this is the first.",
        save(study, figure, "gradcam", legend=False),
    ]


def report_shortcuts(study: Study) -> None:
    paths = {name: run_file(row[0], "shortcuts.pt") for name, row in study.rows.items()}
    if not (runs := {name: entropic_aug.read_saved(path) for name, path in paths.items() if path}):
        raise NotApplicable("no model has a shortcuts.pt: give a finished run of entropic_aug.py")
    columns = min(12, max(len(run["labels"]) for run in runs.values()))
    figure, results = new_figure(0.75 * columns + 2.2, 5 * len(runs)), {}
    panels: Any = figure.subfigures(len(runs), 1, squeeze=False)
    for panel, (name, run) in zip(panels[:, 0], runs.items(), strict=True):
        classes = [run["data"]["classes"][label] for label in run["labels"]]
        heat = 100 * run["removed"].float().abs().mean(1)  # classes x H x W
        peaks, places = heat.flatten(1).max(1)
        results[name] = {
            each: {"peak": float(peak), "row_and_column": [*divmod(int(place), heat.shape[-1])]}
            for each, peak, place in zip(classes, peaks, places, strict=True)
        }
        shown = peaks.argsort(descending=True)[:columns].sort().values
        grid = panel.subplots(4, len(shown), squeeze=False, height_ratios=[1, 1, 2, 2])
        for (top, *below), i in zip(grid.T, shown, strict=True):
            overlay = top.imshow(heat[i].numpy(), cmap="inferno", vmin=0, vmax=50)
            top.set(xticks=[], yticks=[], title=classes[i][:10])
            pairs = torch.stack([run["originals"][i], run["entropic"][i]], 1)
            examples = [torch.cat([*pair], 1) for pair in pairs]
            for axes, image in zip(below, [0.5 + run["removed"][i], *examples], strict=True):
                show(axes, image.float())
        labels = ["Mean change", "Its colour", *["Original,\nentropic"] * 2]
        for axes, label in zip(grid[:, 0], labels, strict=True):
            axes.set_ylabel(label, rotation=0, ha="right", va="center")
        panel.colorbar(overlay, ax=grid, label="Mean change (% of white)", fraction=0.02)
        panel.suptitle(name, color=look(study, name)["color"])
    study.results["shortcuts"] = results
    study.report += [
        "## The shortcut",
        "What the entropic method took from each class's training images, on average, is what a "
        "classifier was leaning on. A bright spot shows where, and the second row its colour, with "
        "grey for no change. The scale is always the same. Of many classes, these are the 12 that "
        "changed most; of several seeds, this is the first.",
        save(study, figure, "shortcuts", legend=False),
    ]


# The command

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


def leave_out(study: Study, name: str, reason: Any, asked: bool) -> None:
    study.results["failed" if asked else "skipped"][name] = reason = " ".join(str(reason).split())
    print(f"{'error' if asked else 'skipped'}: {name}: {reason}", file=sys.stderr)


def take_settings(args: argparse.Namespace, runs: list[Model]) -> None:
    """Fill in the data set and its options from the runs, so that they meet their own test set."""

    def agreed(key: str, default: Any) -> Any:
        values = {run.saved["config"][key] for run in runs}
        return values.pop() if len(values) == 1 else default

    trained_on = {run.saved["config"]["dataset"] for run in runs}
    same_images = len({run.saved["data"]["sha256"] for run in runs}) == 1
    if not args.dataset and len(trained_on) > 1 and not same_images:
        raise ValueError(
            f"the runs have different data ({datasets.some(sorted(trained_on))}): give --dataset"
        )
    if not args.dataset and runs:
        there = [
            name for name in sorted(trained_on) if not os.path.isabs(name) or Path(name).exists()
        ]
        if not there:
            raise ValueError(f"the runs' images have left {min(trained_on)}: give --dataset")
        args.dataset = there[0]
    folder = Path(agreed("data_dir", "data")).expanduser()
    args.data_dir = Path(args.data_dir or (folder if folder.is_dir() else "data")).expanduser()
    # Another built-in set has its own test images. A folder may be the runs' own, moved.
    own = (
        args.dataset in trained_on
        or any(map(os.path.isabs, trained_on))
        and os.path.isabs(args.dataset)
    )
    args.holdout, args.label_noise, args.test_limit = False, 0.0, args.limit
    if own:
        args.holdout, args.label_noise = agreed("holdout", None), agreed("label_noise", None)
        args.test_limit = args.limit or agreed("limit", None)
    if args.holdout is None or args.label_noise is None:
        raise ValueError("the runs differ in --holdout or --label-noise, and so in their test sets")


def check_runs(study: Study) -> None:
    """Warn of runs whose scores would mislead."""
    args, loaded = study.args, {}
    for model in study.models():
        if not model.run:
            continue
        if (model.run / "checkpoint.pt").exists() and not (model.run / "result.json").exists():
            warn(study, f"{model.run} is unfinished: this is its epoch {len(history(model))}")
        config, data = model.saved["config"], model.saved["data"]
        if os.path.isabs(config["dataset"]) and os.path.isabs(args.dataset):
            options = {key: config[key] for key in ("holdout", "limit", "label_noise")}
            if (key := (model.size, *options.values())) not in loaded:
                now = datasets.load(args.dataset, args.data_dir, model.size, **options)
                loaded[key] = now.describe()["sha256"] if now.random_split else None
            if loaded[key] not in (None, data["sha256"]):
                warn(
                    study,
                    f"{args.dataset} is not what {model.run} was trained on. If the folder has "
                    "changed, its split has too, and some test images were training images.",
                )


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Run the tests that `parse_args` describes. Returns the content of results.json."""
    args = argparse.Namespace(**vars(args))
    rows, ensembles = open_runs(args.runs)
    take_settings(args, [model for row in rows.values() for model in row])
    rows |= {name: [open_network(name, args)] for name in args.model}
    if not rows:
        raise ValueError("give at least one run folder, or --model MODULE:FUNCTION")
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "config": json.loads(json.dumps(vars(args), default=str)),
        "runs": {
            name: [{"path": str(m.run)} | m.saved for m in row if m.run]
            for name, row in rows.items()
        },
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
        "hardware": {
            "device": torch.cuda.get_device_name(args.device)
            if "cuda" in args.device
            else args.device,
            "threads": torch.get_num_threads(),
        },
        "warnings": [],
        "skipped": {},
        "failed": {},
    }
    study = Study(args, rows, ensembles, results)
    for model in study.models(ensembles=True):
        model.network.to(args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    study.report.append(
        "# What the models have learned"
        + (f": {escape(Path(args.dataset).name)}" if args.dataset else "")
    )
    if any(row[1:] for row in rows.values()):
        study.report.append("± is the standard deviation over runs that differ only in their seed.")
    check_runs(study)

    named = args.ood
    at_hand = [n for n, folder in OOD_FOLDERS.items() if datasets.present(args.data_dir, folder)]
    args.ood = named or [name for name in at_hand if name != args.dataset]
    parts: dict[str, dict[str, Callable[[Study], None]]] = {
        "accuracy": {"accuracy": report_accuracy, "training curves": report_curves},
        "shortcuts": {"shortcuts": report_shortcuts},
        "ood": {
            f"ood {s or ''}".strip(): partial(report_ood, source=s) for s in args.ood or [None]
        },
        "fourier": {"fourier": report_fourier},
        "texture": {"texture": report_styles, "shape bias": report_shape_bias},
        "pgd": {"pgd": report_pgd},
        "ece": {"ece": report_calibration}
        | {f"ece on {s}": partial(report_calibration, source=s) for s in args.ood},
        "gradcam": {"gradcam": report_grad_cam},
    }
    for test in TESTS:
        if args.tests and test not in args.tests and not (test == "ood" and named):
            continue
        reasons = {}
        for name, part in parts[test].items():
            try:
                with matplotlib.rc_context(STYLE):
                    part(study)
            except NotApplicable as reason:
                reasons[name] = reason
            except Exception as error:  # whatever went wrong, the other tests still count
                kind = (
                    "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
                )
                leave_out(study, name, f"{kind}{error}", asked=True)
            write(study)
        nothing_ran = test in args.tests and len(reasons) == len(parts[test])
        for name, why in reasons.items():
            leave_out(study, name, why, asked=nothing_ran or test == "ood" and bool(named))
    write(study)
    return results


def write(study: Study) -> None:
    missing = [
        f"- {escape(name)} ({kind}): {escape(reason)}"
        for kind in ("failed", "skipped")
        for name, reason in study.results[kind].items()
    ]
    report = study.report + (["## Not run", "\n".join(missing)] if missing else [])
    files = {"results.json": json.dumps(study.results, indent=1), "report.md": "\n\n".join(report)}
    for name, text in files.items():
        temporary = study.args.out / f"{name}.tmp"
        temporary.write_text(f"{text}\n", encoding="utf-8", errors="replace")
        os.replace(temporary, study.args.out / name)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
        return int(text)

    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument_group("what to compare").add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or model.pt files")
    add("--model", **many, metavar="MODULE:FUNCTION", help="returns your own network")
    add("--tests", **many, choices=TESTS, help="default: all that apply")
    add("--out", type=Path, default=Path("runs/evaluation"), help="default: runs/evaluation")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--batch-size", type=count, default=128, help="changes no result (default: 128)")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="the set whose test images to use (default: the runs' own)")
    sets = ", ".join(OOD_FOLDERS)
    add("--ood", **many, help=f"shifted test sets: folders, .csv lists, corruptions, {sets}")
    add("--data-dir", help="where data sets and the cache are kept (default: the runs' own)")
    add("--limit", type=count, help="keep this many images of each test set, stratified")
    add("--sample", type=count, default=500, help="images for each point of a curve (default: 500)")

    add = parser.add_argument_group("tests").add_argument
    add("--styles", type=Path, help="a folder of paintings (default: generated textures)")
    add("--adain", type=Path, help="a folder with vgg_normalised.pth and decoder.pth")
    radii = [0.25, 0.5, 1, 2, 4, 8]
    add(
        "--eps", type=float, nargs="+", default=radii, help="PGD's, out of 255 (default: 0.25 to 8)"
    )
    add("--pgd-steps", type=count, default=10, help="usually 10 (the default), 20 or 100")
    add("--restarts", type=count, default=1, help="PGD's random starts (default: 1)")
    add("--layer", help="the name of a --model's layer for Grad-CAM (default: its last map)")

    args = parser.parse_args(argv)
    if not all(0 <= eps <= 255 for eps in args.eps):
        parser.error("--eps must be from 0 to 255")
    for flag, folder in (("--styles", args.styles), ("--adain", args.adain)):
        if folder and not folder.is_dir():
            parser.error(f"{flag}: there is no folder {folder}")
    args.dataset = args.dataset and datasets.locate(args.dataset)
    args.ood = list(
        dict.fromkeys(s if s == "corruptions" else datasets.locate(s) for s in args.ood)
    )
    args.device = datasets.choose_device(args.device)
    return args


def main() -> None:
    try:
        args = parse_args()
        results = compare(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The tests that had finished are in the report.")
    print(f"The report is {args.out / 'report.md'}")
    sys.exit(1 if results["failed"] else 0)


if __name__ == "__main__":
    main()
