"""Show what a classifier has really learned, and compare it with others.

    python evaluate.py runs/plain runs/inbiased runs/entropic
    python evaluate.py runs/inbiased --predict new_photos

The first writes report.html, report.md and results.json into runs/evaluation. The tests are those
of the InBiaseD paper, whose figure and table numbers these are. Accuracies and ECE are in percent.

First come the measures, for any model from RGB in [0, 1] to logits. Then comes the command. It
hands them to toolkit/reports/, which opens the models, applies the measures and writes them up.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, cast

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import cure
    import datasets
    import entropic_aug
    import inbiased
    from toolkit.data.masks import kept, surroundings
    from toolkit.outputs import Outputs
    from toolkit.reports import plan
    from toolkit.reports.export import export, timm_weights
    from toolkit.reports.inputs import Bin, Cue, Measures, Methods, ShapeBias, Swaps
    from toolkit.reports.models import Ensemble, NotApplicable, call, evaluating, floats, predict
    from toolkit.reports.page import PAGES
    from toolkit.reports.predictions import predictions_csv
    from toolkit.reports.report import Report, print_summary, write_report
    from toolkit.reports.results import Results
    from toolkit.reports.runs import Model
    from toolkit.reports.scores import accuracy, percent
    from toolkit.reports.study import Study, open_study
    from toolkit.saved import Config
else:
    from . import cure, datasets, entropic_aug, inbiased
    from .toolkit.data.masks import kept, surroundings
    from .toolkit.outputs import Outputs
    from .toolkit.reports import plan
    from .toolkit.reports.export import export, timm_weights
    from .toolkit.reports.inputs import Bin, Cue, Measures, Methods, ShapeBias, Swaps
    from .toolkit.reports.models import Ensemble, NotApplicable, call, evaluating, floats, predict
    from .toolkit.reports.page import PAGES
    from .toolkit.reports.predictions import predictions_csv
    from .toolkit.reports.report import Report, print_summary, write_report
    from .toolkit.reports.results import Results
    from .toolkit.reports.runs import Model
    from .toolkit.reports.scores import accuracy, percent
    from .toolkit.reports.study import Study, open_study
    from .toolkit.saved import Config

__all__ = [
    "predict",
    "accuracy",
    "reliance",
    "expected_calibration_error",
    "pgd",
    "grad_cam",
    "low_pass",
    "hamming_filter",
    "amplitude_transfer",
    "AdaIN",
    "shape_bias",
    "parse_args",
    "compare",
    "load_model",
    "Ensemble",
    "export",
    "timm_weights",
]

# Reliance, which is ours. A cue is a part of an image that may give its class away.


def swap_border(images: Tensor, donors: Tensor) -> Tensor:
    """Each image's middle, inside the outer eighth of its donor."""
    height, width = images.shape[2:]
    top = round(height / 8)
    left = round(width / 8)
    rows = slice(top, height - top)
    columns = slice(left, width - left)
    swapped = donors.clone()
    swapped[:, :, rows, columns] = images[:, :, rows, columns]
    return swapped


def swap_colours(images: Tensor, donors: Tensor) -> Tensor:
    """Each image's pattern of light and dark, painted in its donor's colours."""
    lightness = F.instance_norm(images.mean(1, keepdim=True))  # with mean 0 and variance 1
    donor_lightness = F.instance_norm(donors.mean(1, keepdim=True))
    # Fit a straight line to the donor's colour against its lightness, and apply it to the image's.
    mean_colour = donors.mean((2, 3), keepdim=True)
    slope = (donors * donor_lightness).mean((2, 3), keepdim=True)
    return (mean_colour + slope * lightness).clamp(0, 1)


def swap(images: Tensor, own: Tensor, donors: Tensor, cue: Cue) -> Tensor:
    """The images at the indices `own`, in [0, 1], with the cue of those at `donors`."""
    own_images = floats(images[own])
    donor_images = floats(images[donors])
    if isinstance(cue, Tensor):
        if len(cue) == 1:  # one mask serves all the images
            return torch.where(kept(cue), own_images, donor_images)
        # The donor's object lies elsewhere than the image's, and must not come along.
        backgrounds = surroundings(donor_images, kept(cue[donors]))
        return torch.where(kept(cue[own]), own_images, backgrounds)
    if cue == "border":
        return swap_border(own_images, donor_images)
    if cue == "colours":
        return swap_colours(own_images, donor_images)
    raise datasets.Refusal(f'the cue must be "border", "colours" or a tensor of masks, not {cue!r}')


def choose_donors(labels: Tensor) -> Tensor:
    """2 x N indices: for each image, a fixed choice from its own class, and one from another."""
    shuffled = torch.randperm(len(labels), generator=datasets.seeded(0))
    donors = torch.empty(2, len(labels), dtype=torch.long)
    for label in labels.unique():
        members = shuffled[labels[shuffled] == label]
        others = shuffled[labels[shuffled] != label]
        if len(others) == 0:
            raise NotApplicable("it needs test images of two classes or more")
        draws = torch.randint(len(others), members.shape, generator=datasets.seeded(int(label)))
        donors[0, members] = members.roll(1)  # each takes the one before it
        donors[1, members] = others[draws]
    return donors


def reliance(
    model: nn.Module, images: Tensor, labels: Tensor, cue: Cue, batch_size: int = 128
) -> Swaps:
    """Give each image the cue of a donor from its own class, and then from another class.

    The cue is "border", "colours", or masks that are white on what stays. Returns the 2 x N
    "donors" and "answers". The drop in accuracy from the first row to the second is the reliance.
    """
    donors = choose_donors(labels)
    answers = torch.empty_like(donors)
    for row in range(2):
        for batch in torch.arange(len(labels)).split(batch_size):
            swapped = swap(images, batch, donors[row, batch], cue)
            answers[row, batch] = predict(model, swapped, batch_size).argmax(1)
    return {"donors": donors, "answers": answers}


# Calibration


def reliability(probabilities: Tensor, labels: Tensor, bins: int) -> list[Bin]:
    """Each bin of confidence, (low, high], with its images' mean confidence and accuracy."""
    in_range = (probabilities >= 0) & (probabilities <= 1)
    if len(labels) == 0 or not in_range.all():
        raise datasets.Refusal(
            "calibration needs probabilities from 0 to 1: apply softmax to logits"
        )
    confidence, guesses = probabilities.detach().cpu().max(1)
    hits = guesses == labels.cpu()
    edges = torch.arange(1, bins).double() / bins
    bin_of_image = torch.bucketize(confidence, edges.to(confidence.dtype))

    rows = []
    for index in range(bins):
        inside = bin_of_image == index
        row = Bin(count=int(inside.sum()), confidence=None, accuracy=None)
        if inside.any():
            in_percent = 100 * confidence[inside].double()
            row["confidence"] = float(in_percent.mean())
            row["accuracy"] = percent(hits[inside])
        rows.append(row)
    return rows


def expected_calibration_error(probabilities: Tensor, labels: Tensor, bins: int = 15) -> float:
    """The gap between confidence and accuracy, averaged over equal bins by their counts."""
    weighted_gaps = []
    for row in reliability(probabilities, labels, bins):
        if row["accuracy"] is not None and row["confidence"] is not None:
            weighted_gaps.append(row["count"] * abs(row["accuracy"] - row["confidence"]))
    return sum(weighted_gaps) / len(labels)


# Filters and textures. Each maps N x 3 x H x W images in [0, 1] to the same shape and range.


def frequencies(height: int, width: int) -> tuple[Tensor, Tensor]:
    """The frequency of each entry of fft2, in cycles an image: H x 1 down, and W across."""
    down = (torch.fft.fftfreq(height) * height).round()
    across = (torch.fft.fftfreq(width) * width).round()
    return down[:, None], across


def low_pass(images: Tensor, cutoff: float) -> Tensor:
    """Keep the frequencies of at most `cutoff` cycles an image, in any direction."""
    height, width = images.shape[-2:]
    down, across = frequencies(height, width)
    is_low = torch.hypot(down, across).to(images.device) <= cutoff
    spectrum = torch.fft.fft2(images)
    return torch.fft.ifft2(spectrum * is_low).real.clamp(0, 1)


def stretch(maps: Tensor) -> Tensor:
    """Scale each H x W map to span [0, 1]. A flat one becomes 0."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    peaks = maps.amax((-2, -1), keepdim=True)
    return maps / peaks.clamp(min=torch.finfo(maps.dtype).tiny)


def hamming_filter(images: Tensor, radius: float) -> Tensor:
    """Table 5's filter, as in the authors' code. A larger "radius" blurs more, and 0 is off."""
    if radius == 0:
        return images
    red, green, blue = images.split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue  # the usual weights, of ITU-R BT.601

    height, width = images.shape[-2:]
    down = torch.hamming_window(height, periodic=False)
    across = torch.hamming_window(width, periodic=False)
    window = torch.outer(down, across) ** (radius / 2)
    window = torch.fft.ifftshift(window)  # its peak moves to where fft2 has the low frequencies

    blurred = torch.fft.ifft2(torch.fft.fft2(grey) * window.to(images.device)).abs()
    return stretch(blurred).repeat(1, 3, 1, 1)


def amplitude_transfer(images: Tensor, style: Tensor, strength: float) -> Tensor:
    """Ours. Keep the Fourier phase, which has the shapes, and take on a style's amplitude."""
    spectrum = torch.fft.fft2(images)
    style_amplitude = torch.fft.fft2(style).abs()
    amplitude = torch.lerp(spectrum.abs(), style_amplitude, strength)
    # A frequency that the image lacks has only rounding errors for a phase. The clamp fades it out.
    phase = spectrum / spectrum.abs().clamp(min=1e-3)
    return torch.fft.ifft2(amplitude * phase).real.clamp(0, 1)


def textures(size: int) -> dict[str, Tensor]:
    """Four fixed styles of 3 x size x size. Each is filtered noise, in two random colours."""
    down, across = frequencies(size, size)
    frequency = torch.hypot(down, across)
    near_8_cycles = torch.exp(-((frequency - 8) ** 2) / 4)
    filters = {  # how much of each frequency a style has
        "clouds": (1 + frequency) ** -1.5,
        "grain": (1 + frequency) ** -0.7,
        "streaks": 1 / (1 + torch.hypot(4 * down, across)),
        "spots": (1 + frequency) ** -1.5 + 0.1 * near_8_cycles,
    }
    generator = datasets.seeded(0)
    styles = {}
    for name, weights in filters.items():
        above_black, below_white = 0.45 * torch.rand(2, 3, 1, 1, generator=generator)
        white_noise = torch.randn(size, size, generator=generator)
        noise = torch.fft.ifft2(torch.fft.fft2(white_noise) * weights).real
        lightness = torch.sigmoid(1.5 * (noise - noise.mean()) / noise.std())
        styles[name] = torch.lerp(above_black, 1 - below_white, lightness)
    return styles


ADAIN_RELEASE = "https://github.com/naoto0804/pytorch-AdaIN/releases/tag/v0.0.0"


def convolutions(*channels: int) -> list[nn.Module]:
    """Padded 3 x 3 convolutions, each with a ReLU, from each number of channels to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(channels):
        layers += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.ReLU()]
    return layers


def load_adain_weights(network: nn.Module, file: Path) -> None:
    """Take the weights that the network has. The encoder's file has the later layers of VGG too."""
    with datasets.blaming(f"cannot load {file}", f"get it from {ADAIN_RELEASE}"):
        weights = torch.load(file, map_location="cpu", weights_only=True)
        network.load_state_dict({key: weights[key] for key in network.state_dict()})


def mean_and_std(features: Tensor) -> tuple[Tensor, Tensor]:
    """Of each channel of each image, over its positions."""
    mean = features.mean((2, 3), keepdim=True)
    variance = features.var((2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()  # never 0, since it is divided by


class AdaIN(nn.Module):
    """Huang and Belongie's style transfer, from a folder with the two public weight files."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # VGG-19, as far as relu4_1
            nn.Conv2d(3, 3, 1),  # this layer normalises
            *convolutions(3, 64, 64),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(64, 128, 128),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(128, 256, 256, 256, 256),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(256, 512),
        )
        self.decoder = nn.Sequential(  # its mirror image
            *convolutions(512, 256),
            nn.Upsample(scale_factor=2),
            *convolutions(256, 256, 256, 256, 128),
            nn.Upsample(scale_factor=2),
            *convolutions(128, 128, 64),
            nn.Upsample(scale_factor=2),
            *convolutions(64, 64),
            nn.ReflectionPad2d(1),
            nn.Conv2d(64, 3, 3),
        )
        load_adain_weights(self.encoder, Path(folder, "vgg_normalised.pth"))
        load_adain_weights(self.decoder, Path(folder, "decoder.pth"))

    @torch.no_grad()
    def forward(self, images: Tensor, style: Tensor, strength: float) -> Tensor:
        """Give the features the mean and spread of those of a 3 x H x W style, and decode."""
        content = self.encoder(images)
        mean, std = mean_and_std(content)
        style_mean, style_std = mean_and_std(self.encoder(style[None]))
        restyled = style_std * (content - mean) / std + style_mean
        decoded = self.decoder(torch.lerp(content, restyled, strength))
        height, width = images.shape[-2:]  # the decoder rounds each side up to a multiple of 8
        return decoded[..., :height, :width].clamp(0, 1)


def shape_bias(answers: Sequence[str], shapes: Sequence[str], textures: Sequence[str]) -> ShapeBias:
    """Geirhos et al.: of the answers that name one of two conflicting cues, the share for shape."""
    result = ShapeBias(shape_bias=None, shape=0, texture=0, conflicts=0)
    for answer, shape, texture in zip(answers, shapes, textures, strict=True):
        if shape == texture:
            continue
        result["conflicts"] += 1
        if answer == shape:
            result["shape"] += 1
        elif answer == texture:
            result["texture"] += 1
    named_either = result["shape"] + result["texture"]
    if named_either:
        result["shape_bias"] = 100 * result["shape"] / named_either
    return result


# The PGD attack


def loss_gradient(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each image's cross-entropy in its pixels. The weights' `.grad` are spared."""
    # The caller may be in inference mode. Tensors from there must be cloned to join a graph.
    with torch.inference_mode(False), torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        logits = call(model, images.clone())  # a model may alter its input
        loss = F.cross_entropy(logits, labels.clone(), reduction="sum")
        gradient = None
        if loss.requires_grad:
            gradient = torch.autograd.grad(loss, images, allow_unused=True)[0]
    if gradient is None:
        raise NotApplicable("no gradient reaches its input: take no_grad and detach out of it")
    return gradient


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
        raise datasets.Refusal(
            "eps must be from 0 to 1, such as 8 / 255; steps and restarts 1 or more"
        )
    images = floats(images).detach()
    if images.min() < 0 or images.max() > 1:
        raise datasets.Refusal("the images must be in [0, 1]: normalise them inside the model")
    if eps == 0:
        return images.clone()
    if step_size is None:
        step_size = 2.5 * eps / steps  # enough to cross from -eps to eps, with some to spare

    # All of one image's starts are drawn before the next's, so that the batch size changes nothing.
    shape = (len(images), restarts, *images.shape[1:])
    device = images.device if generator is None else generator.device
    uniform = torch.rand(shape, generator=generator, device=device).to(images)

    lowest = (images - eps).clamp(min=0)
    highest = (images + eps).clamp(max=1)
    labels = labels.to(images.device)
    result = images.clone()
    fooled = torch.zeros_like(labels, dtype=torch.bool)
    with evaluating(model):
        for restart in range(restarts):
            noise = eps * (2 * uniform[:, restart] - 1)
            attacked = (images + noise).clamp(lowest, highest)
            for _ in range(steps):
                uphill = loss_gradient(model, attacked, labels).sign()
                attacked = (attacked + step_size * uphill).clamp(lowest, highest)
            result[~fooled] = attacked[~fooled]
            with torch.no_grad():
                fooled |= call(model, attacked).argmax(1) != labels
    return result


# Grad-CAM


def has_proportions_of(images: Tensor, rows: int, columns: int) -> bool:
    """Whether a grid is as wide for its height as the images are, to within a row or a column."""
    height, width = images.shape[-2:]
    return abs(rows * width - columns * height) < max(height, width)


def patches_as_map(patches: Tensor, images: Tensor) -> Tensor | None:
    """A ViT's N x patches x C tokens -> N x C x H x W, if they fill a grid like the images."""
    height, width = images.shape[-2:]
    count = patches.shape[1]
    rows = round(math.sqrt(count * height / width))
    if rows == 0 or count % rows != 0:
        return None
    return patches.transpose(1, 2).unflatten(2, (rows, -1))


def as_map(output: object, images: Tensor, prefix_tokens: int | None = None) -> Tensor | None:
    """A layer's output as N x C x H x W, or None if it is no map.

    For a ViT, `prefix_tokens` is how many tokens, such as the class token, precede the patches.
    """
    if not isinstance(output, Tensor):
        return None
    if output.ndim == 3 and prefix_tokens is not None:
        return patches_as_map(output[:, prefix_tokens:], images)
    if output.ndim != 4:
        return None
    fits_channels_first = has_proportions_of(images, output.shape[2], output.shape[3])
    fits_channels_last = has_proportions_of(images, output.shape[1], output.shape[2])
    if fits_channels_last and not fits_channels_first:  # as in Swin
        return output.permute(0, 3, 1, 2)
    return output


def last_feature_map(model: nn.Module, images: Tensor) -> nn.Module:
    """The last layer whose output is a map of several positions, from a convolution onwards."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
            raise NotApplicable("tracing or export has hidden its layers: give the module itself")

    # The layers that give a map, in the order in which they run. None stands for a linear layer
    # that works on many tokens: the features are still changing there, so no earlier map will do.
    found: list[nn.Module | None] = []

    def watch(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(layer, nn.Linear) and isinstance(output, Tensor):
            tokens = output[0, ..., 0].numel()
            if tokens > 1:
                found.append(None)
                return
        features = as_map(output, images)
        has_positions = features is not None and features[0, 0].numel() > 1
        if has_positions and (found or isinstance(layer, nn.Conv2d)):
            found.append(layer)

    with nn.modules.module.register_module_forward_hook(watch):
        predict(model, images[:1].clone())
    if not found or found[-1] is None:
        raise NotApplicable("it has no convolutional feature map at its end, and is no ViT of timm")
    return found[-1]


def find_vit(model: nn.Module) -> nn.Module | None:
    """The vision transformer of timm's inside a model, if there is one."""
    for module in model.modules():
        if hasattr(module, "num_prefix_tokens"):
            return module
    return None


def default_layer(model: nn.Module, images: Tensor) -> nn.Module:
    # In a ViT, it is the norm before the last attention. Later, no patch reaches the class token.
    blocks = getattr(find_vit(model), "blocks", None)
    if blocks is not None and hasattr(blocks[-1], "norm1"):
        return blocks[-1].norm1
    return last_feature_map(model, images)


def evidence(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Grad-CAM at the layer's own resolution -> N x h x w. See `grad_cam`."""
    vit = find_vit(model)
    prefix_tokens = None if vit is None else cast(int, vit.num_prefix_tokens)
    if layer is None:
        layer = default_layer(model, images)
    elif isinstance(layer, str):
        layer = model.get_submodule(layer)
    outputs: list[Tensor] = []

    def keep_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        if as_map(output, images, prefix_tokens) is None:
            return None
        outputs.append(output.detach().requires_grad_())  # even if the weights are frozen
        return outputs[-1].clone()  # the next layer gets a copy, as it may be an in-place ReLU

    hook = layer.register_forward_hook(keep_output)
    with hook, evaluating(model), torch.inference_mode(False), torch.enable_grad():
        logits = call(model, images.clone())
        if not outputs or not logits.requires_grad:
            raise NotApplicable("the layer gives no feature map with a gradient")
        output = outputs[-1]  # a layer may run more than once
        classes = logits.argmax(1) if targets is None else torch.as_tensor(targets).clone()
        scores = logits.gather(1, classes.to(logits.device)[:, None])
        output_gradient = torch.autograd.grad(scores.sum(), output)[0]

    features = as_map(output.detach().float(), images, prefix_tokens)
    gradient = as_map(output_gradient.float(), images, prefix_tokens)
    assert features is not None and gradient is not None
    is_tokens = output.ndim == 3
    if is_tokens and not gradient.any():
        raise NotApplicable("this layer's patches do not reach the answer: take an earlier one")

    # Grad-CAM itself: weigh each channel by its mean gradient, and keep what speaks for the class.
    weights = gradient.mean((2, 3), keepdim=True)
    return stretch((weights * features).sum(1).relu())


def enlarge(maps: Tensor, images: Tensor) -> Tensor:
    """N x h x w maps -> maps of the images' size, each spanning [0, 1]."""
    enlarged = F.interpolate(maps[:, None], images.shape[-2:], mode="bilinear")
    return stretch(enlarged)[:, 0]


def grad_cam(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Selvaraju et al.: where the evidence for each target class is -> N x H x W in [0, 1].

    The layer, a module or its name, is by default the last map; the targets, the model's answers.
    """
    return enlarge(evidence(model, images, layer, targets), images)


# What toolkit/reports/ is told of the method scripts and of this file


def load_model(
    run_or_file: str | Path, network: str | None = None, arch: str | nn.Module | None = None
) -> nn.Module:
    """A run's main network, on the CPU and in eval mode, with its `.classes` and `.image_size`.

    A run of inbiased.py may have a "shape" network too, and an "ensemble". `arch` is your own.
    """
    script = datasets.read_saved(Path(run_or_file))["script"]
    if script == "inbiased":
        return inbiased.load_model(run_or_file, network, arch=arch)
    if network not in (None, "rgb"):
        raise datasets.Refusal(f"{run_or_file} has no {network!r} network, only rgb")
    if script == "cure":
        return cure.load_model(run_or_file)
    return entropic_aug.load_model(run_or_file, arch=arch)


def load_ensemble(run: Path, config: Config, arch: str | None) -> nn.Module | None:
    """InBiaseD's two networks together, unless the second needs an edge function of the user's."""
    if config["method"] == "inbiased" and config.get("edges") != datasets.CUSTOM:
        return load_model(run, "ensemble", arch)
    return None


def methods(arch: str | None) -> Methods:
    """The class `Methods` explains each of these. `arch` is --arch."""
    cures = ["masks", "zoom", "balance_cues", "balance_groups", "adversarial"]
    return Methods(
        load=partial(load_model, arch=arch),
        load_ensemble=partial(load_ensemble, arch=arch),
        ensemble_suffix=" + ShapeNet",
        baseline="plain",
        cures=cures,
        shared_settings=[
            "arch",
            "width",
            "weights",
            "freeze",
            "image_size",
            "limit",
            "counter_examples",
            "epochs",
            "epoch_steps",
            "batch_size",
            "optimiser",
            "lr",
            "schedule",
            "weight_decay",
            "clip",
            "flip",
            "crop_padding",
            "shuffle_channels",
            "balance_classes",
            "adversarial",
        ],
        additions=[*cures, "balance_classes", "shuffle_channels"],
        method_additions=[
            "clip",
            "transplant",
            "train_on_hybrids",
            "instance_norm",
            "gate",
            "decoys",
            "overshoot",
            "leak",
            "edges",
        ],
        cross_entropies=["rgb_ce", "shape_ce", "final_ce", "ce"],
        entropy="entropy",
    )


def measures() -> Measures:
    return Measures(
        swap=swap,
        reliance=reliance,
        reliability=reliability,
        expected_calibration_error=expected_calibration_error,
        low_pass=low_pass,
        hamming_filter=hamming_filter,
        amplitude_transfer=amplitude_transfer,
        textures=textures,
        adain=AdaIN,
        shape_bias=shape_bias,
        loss_gradient=loss_gradient,
        pgd=pgd,
        evidence=evidence,
        enlarge=enlarge,
    )


# The command: compare models, predict with one, or export one

USUAL_OUT = "runs/evaluation"


def write_export(study: Study, model: Model) -> None:
    source = model.run.path if model.run else study.args.model[0]
    outputs = Outputs(study.args.out, USUAL_OUT, f"the export of {source}", "model.pt2")
    with outputs.write("model.pt2") as path:
        export(model.network, path)
    print(f"The model is {outputs.folder / 'model.pt2'}")


def write_predictions(study: Study, model: Model, folder: Path) -> None:
    job = f"the predictions for {folder.resolve()}"
    outputs = Outputs(study.args.out, USUAL_OUT, job, "predictions.csv")
    text = predictions_csv(study, model, folder)
    # Excel reads UTF-8 only after a byte-order mark, which "utf-8-sig" adds.
    outputs.write_text("predictions.csv", text, "ascii" if text.isascii() else "utf-8-sig")
    print(f"The predictions are in {outputs.folder / 'predictions.csv'}")


def write_evaluation(study: Study) -> None:
    """Run the tests, and write results.json as they finish and the report at the end."""
    args = study.args
    data = args.dataset or ", ".join(args.ood) or "cue-conflict"
    outputs = Outputs(args.out, USUAL_OUT, f"the evaluation on {data}", "results.json", *PAGES)
    args.out = outputs.folder
    plan.record_settings(study)
    try:
        plan.place_networks(study)
        for choice, tests in plan.chosen_tests(study).items():
            plan.run_tests(study, choice, tests)
            outputs.write_text("results.json", json.dumps(study.results, indent=1))
    finally:  # after an interruption too, with the tests that had finished
        report = Report(study.results, outputs)
        write_report(report, study.pictures, study.methods)
        outputs.write_text("results.json", json.dumps(study.results, indent=1))
        outputs.clear_stale("*.png")
    print_summary(report)


def compare(args: argparse.Namespace, data: datasets.Data | None = None) -> Results:
    """Do what `parse_args` describes. Returns the content of results.json.

    If you passed your own `data` to `train`, pass it here again.
    """
    study = open_study(args, measures(), methods(args.arch), data)
    if not args.predict and not args.export:
        write_evaluation(study)
        return study.results

    models = study.models()
    if len(models) > 1:
        raise datasets.Refusal("--predict and --export take one run, or one --model")
    if args.export:
        write_export(study, models[0])
    if args.predict:
        write_predictions(study, models[0], args.predict)
    return study.results


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    count = datasets.at_least(1, int)

    add = parser.add_argument_group("what to compare").add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or model.pt files")
    add(
        "--model",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]SOURCE",
        help="timm/NAME, FILE.py:FUNCTION or FILE.pt2",
    )
    add("--arch", metavar="FILE.py:FUNCTION", help="the network of your own that the runs had")
    add(
        "--tests",
        nargs="+",
        action="extend",
        default=[],
        choices=plan.TESTS,
        help="default: all that apply",
    )
    add("--out", type=Path, help=f"default: {USUAL_OUT}")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--batch-size", type=count, default=128, help="changes no result (default: 128)")

    add = parser.add_argument_group("in place of the tests").add_argument
    add("--predict", type=Path, metavar="FOLDER", help="classify its images into predictions.csv")
    add("--export", action="store_true", help="write model.pt2, which needs torch alone")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="the set whose test images to use (default: the runs' own)")
    add(
        "--ood",
        nargs="+",
        action="extend",
        default=[],
        help=f"shifted test sets: folders, .csv lists, corruptions, {', '.join(datasets.SHIFTS)}",
    )
    add("--data-dir", help="where data sets and the cache are kept (default: the runs' own)")
    add("--limit", type=count, help="keep this many images of each test set, stratified")
    add("--sample", type=count, default=500, help="images for each point of a curve (default: 500)")
    datasets.add_reading_flags(add)

    add = parser.add_argument_group("tests").add_argument
    add("--masks", metavar="PATH", help="for reliance: white on the objects (default: the runs')")
    add("--styles", type=Path, help="a folder of paintings (default: generated textures)")
    add("--adain", type=Path, help="a folder with vgg_normalised.pth and decoder.pth")
    radii = [0.25, 0.5, 1, 2, 4, 8]
    add("--eps", type=float, nargs="+", default=radii, help="out of 255 (default: 0.25 to 8)")
    add("--pgd-steps", type=count, default=10, help="usually 10 (the default), 20 or 100")
    add("--restarts", type=count, default=1, help="PGD's random starts (default: 1)")
    add("--layer", help="the name of a --model's layer for Grad-CAM (default: its last map)")
    return parser


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Check the flags, and settle which data sets and which device they name."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if not all(0 <= eps <= 255 for eps in args.eps):
        parser.error("--eps must be from 0 to 255")
    folders = {"--styles": args.styles, "--adain": args.adain, "--predict": args.predict}
    for flag, folder in folders.items():
        if folder and not folder.is_dir():
            parser.error(f"{flag}: there is no folder {folder}")

    if args.dataset:
        args.dataset = datasets.locate(args.dataset)
    shifts = []
    for text in args.ood:
        shift = text if text == "corruptions" else datasets.locate(text)
        if shift not in shifts:
            shifts.append(shift)
    args.ood = shifts
    args.device = datasets.choose_device(args.device)
    return args


def main() -> None:
    with datasets.command_line("Any tests that had finished are in the report."):
        results = compare(parse_args())
    sys.exit(1 if results["failed"] else 0)


if __name__ == "__main__":
    main()
