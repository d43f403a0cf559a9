"""Entropic adversarial data augmentation: erase whatever a classifier finds easiest.

A first classifier learns the shortcut, as any classifier would. An encoder and a decoder learn to
take an image apart into that shortcut and all the rest. The decoder then redraws the image so that
a final classifier is as unsure of it as possible, while changing as little as it can, and the
cheapest thing to change is the shortcut. The final classifier trains on these entropic images as
well as the originals, so it must learn the rest too. Only it is needed afterwards.

Duboudin, Dellandréa, Abgrall, Hénaff and Chen, "Look Beyond Bias with Entropic Adversarial Data
Augmentation", 2022. Equation, figure and table numbers are theirs.

    python entropic_aug.py --dataset colored-patch-cifar10 --preset fast

Then look at samples.png in the run folder: the shortcut should be gone from the entropic images.
To use the method in a loop of your own, take `EntropicAugmentation`.

The file has the paper first, then our additions, the training loop, and the presets and flags.
"""

from __future__ import annotations

import argparse
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["EntropicAugmentation", "figure_2", "entropy", "uniform_cross_entropy"]
__all__ += ["parse_args", "train", "build_classifier", "load_model", "load_networks"]

# Classifiers. Every network's numbers of channels are multiples of `w`, which is 32 in the paper
# and is scaled by --width.

Size = tuple[int, int]  # height and width


class Parts(NamedTuple):
    extractor: nn.Module  # F: images -> a map of features
    channels: int  # of that map
    head: nn.Sequential  # the map -> logits


def lenet(w: int, size: Size, class_count: int) -> Parts:
    """Table IV."""
    extractor = nn.Sequential(
        nn.Conv2d(3, 2 * w, 5),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Conv2d(2 * w, 4 * w, 5),
        nn.ReLU(True),
        nn.MaxPool2d(2),
    )
    places = math.prod(side // 4 - 3 for side in size)  # in the map: 5 x 5 for 32 pixels
    head = nn.Sequential(
        nn.Flatten(),
        nn.Linear(4 * w * places, 32 * w),
        nn.ReLU(True),
        nn.Linear(32 * w, 32 * w),
        nn.ReLU(True),
        nn.Linear(32 * w, class_count),
    )
    return Parts(extractor, 4 * w, head)


def resnet18(w: int, size: Size, class_count: int, cifar: bool = False) -> Parts:
    """torchvision's network and names, at any width. CIFAR's stem keeps the resolution."""
    from torchvision.models.resnet import BasicBlock  # slow to import

    kernel, stride = (3, 1) if cifar else (7, 2)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["conv1"] = nn.Conv2d(3, 2 * w, kernel, stride, kernel // 2, bias=False)
    layers["bn1"] = nn.BatchNorm2d(2 * w)
    layers["relu"] = nn.ReLU(True)
    layers["maxpool"] = nn.Identity() if cifar else nn.MaxPool2d(3, 2, 1)
    layers["layer1"] = nn.Sequential(BasicBlock(2 * w, 2 * w), BasicBlock(2 * w, 2 * w))
    for name, c in (("layer2", 4 * w), ("layer3", 8 * w), ("layer4", 16 * w)):
        skip = nn.Sequential(nn.Conv2d(c // 2, c, 1, 2, bias=False), nn.BatchNorm2d(c))
        layers[name] = nn.Sequential(BasicBlock(c // 2, c, 2, skip), BasicBlock(c, c))
    extractor = nn.Sequential(layers)
    for layer in extractor.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16 * w, class_count))
    return Parts(extractor, 16 * w, head)


class Normalise(nn.Module):
    """From [0, 1] to the paper's [-1, 1], or to what ImageNet's weights expect."""

    def __init__(self, imagenet: bool) -> None:
        super().__init__()
        mean = [0.485, 0.456, 0.406] if imagenet else [0.5]
        std = [0.229, 0.224, 0.225] if imagenet else [0.5]
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Classifier(nn.Module):
    """C_0 and C_f: RGB images in [0, 1] -> logits."""

    # A model that was loaded from a run also has these:
    classes: list[str]
    image_size: int
    whole: bool  # oblong images were squeezed to that size, and not cropped

    def __init__(self, parts: Parts, normalise: nn.Module) -> None:
        super().__init__()
        self.normalise = normalise
        self.extractor = parts.extractor
        self.channels = parts.channels
        self.head = parts.head

    def features(self, images: Tensor) -> Tensor:
        return self.extractor(self.normalise(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


# Encoders and decoders, each as a list of stages. The decoder also reads the `channels` of F_0,
# the first classifier's extractor, and ends in six channels: two images.

Stages = list[nn.Sequential]
Codes = list[Tensor]  # E(x): the output of each stage. All but the last are skip connections.


def table_4(w: int, size: Size, channels: int) -> tuple[Stages, Stages]:
    """One stage each, so no skip connections. No padding either: 32 -> 12 -> 32 pixels."""
    encoder = nn.Sequential(
        nn.Conv2d(3, w, 3),
        nn.ReLU(True),
        nn.Conv2d(w, 2 * w, 3),
        nn.ReLU(True),
        nn.Conv2d(2 * w, 2 * w, 3),
        nn.ReLU(True),
        nn.Conv2d(2 * w, 4 * w, 3, stride=2),
        nn.ReLU(True),
    )
    decoder = nn.Sequential(
        nn.ConvTranspose2d(4 * w + channels, 2 * w, 4, stride=2),
        nn.ReLU(True),
        nn.ConvTranspose2d(2 * w, 2 * w, 3),
        nn.ReLU(True),
        nn.ConvTranspose2d(2 * w, w, 3),
        nn.ReLU(True),
        nn.ConvTranspose2d(w, 6, 3),
    )
    return [encoder], [decoder]


def unet(w: int, size: Size, channels: int) -> tuple[Stages, Stages]:
    """The paper gives no sizes. This has four levels, of 64 to 512 channels."""

    def convolutions(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.ReLU(True),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.ReLU(True),
        )

    encoder = [convolutions(3, 2 * w)]
    for c in (4 * w, 8 * w, 16 * w):
        encoder.append(nn.Sequential(nn.MaxPool2d(2), convolutions(c // 2, c)))
    decoder = [  # each stage reads the one before it, and the encoder's stage of that level
        convolutions(channels + 16 * w, 8 * w),
        convolutions(8 * w + 8 * w, 4 * w),
        convolutions(4 * w + 4 * w, 2 * w),
        convolutions(2 * w + 2 * w, 2 * w).append(nn.Conv2d(2 * w, 6, 1)),
    ]
    return encoder, decoder


class Encoder(nn.ModuleList):
    """E: images -> codes."""

    def forward(self, images: Tensor) -> Codes:
        x = 2 * images - 1
        codes = []
        for stage in self:
            x = stage(x)
            codes.append(x)
        return codes


class Decoder(nn.ModuleList):
    """D: E's codes and F_0's features -> the reconstruction D_R and the entropic image D_H."""

    def __init__(self, stages: Stages, size: Size, gain: float = 1.0) -> None:
        super().__init__(stages)
        self.size = size
        self.gain = gain  # 1 in the paper

    def forward(self, codes: Codes, features: Tensor) -> tuple[Tensor, ...]:
        x = features
        for stage, code in zip(self, reversed(codes), strict=True):
            x = F.interpolate(x, code.shape[2:])
            x = stage(torch.cat([x, code], dim=1))
        if x.shape[2:] != self.size:  # strides leave an odd size one pixel out
            x = F.pad(x, [0, self.size[1] - x.shape[3], 0, self.size[0] - x.shape[2]], "replicate")
        images = (self.gain * x.float() + 1) / 2  # from [-1, 1] back to [0, 1]
        return images.split(3, dim=1)


# Losses. The classifiers' logits go to float32, in case the networks run in bfloat16.

Terms = dict[str, Tensor]


def uniform_cross_entropy(logits: Tensor) -> Tensor:
    """Eq. 2, line 1. Unlike the entropy, it keeps a gradient when the classifier is sure."""
    return -logits.log_softmax(1).mean()


def entropy(logits: Tensor) -> Tensor:
    """From 0 (sure) to ln(classes) (no idea). Batch mean, in nats."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def image_distance(images: Tensor, targets: Tensor) -> Tensor:
    """Mean L1 distance on the paper's scale, [-1, 1]. The targets do not move."""
    return 2 * F.l1_loss(images, targets.detach())


def code_distance(codes: Codes, others: Codes) -> Tensor:
    """Mean L1 distance, averaged over the encoder's stages."""
    distances = [F.l1_loss(a.float(), b.float()) for a, b in zip(codes, others, strict=True)]
    return torch.stack(distances).mean()


def detached(codes: Codes) -> Codes:
    return [code.detach() for code in codes]


def process_count() -> int:
    """Under torchrun, each process has only a share of the batch. Otherwise this is 1."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def whole_batch(share: Tensor) -> Tensor:
    """All the processes' shares, in the batch's order. No gradient passes."""
    if process_count() == 1:
        return share
    shares = [share.new_empty(share.shape) for _ in range(process_count())]
    dist.all_gather(shares, share.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def neighbours(share: Tensor) -> Tensor:
    """From x_1 to x_2: for each image, the one before it in the batch, which comes shuffled.

    In one process, this is just `roll(1, 0)`.
    """
    rolled = whole_batch(share.detach()).roll(1, 0)
    if process_count() == 1:
        return rolled
    return rolled[dist.get_rank() :: process_count()]


def fixed(network: nn.Module) -> Callable[[Tensor], Tensor]:
    """The network as a function that trains its input only: no weight or statistic of it moves."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
    return partial(torch.func.functional_call, network, weights | statistics)


def judge(classifier: nn.Module, images: Tensor, running_statistics: bool) -> Tensor:
    """A classifier's logits for images that the decoder drew. Only the images get a gradient.

    With `running_statistics`, BatchNorm uses those of the classifier's own training batches, since
    that is the function which the decoder must fool. The paper does not say.
    """
    switched = [each for each in classifier.modules() if each.training and running_statistics]
    for module in switched:
        module.training = False
    logits = fixed(classifier)(images.contiguous())  # a user's network may call `view`
    for module in switched:
        module.training = True
    return logits.float()


def equation_1(
    C0: Classifier,
    E: Encoder,
    D: Decoder,
    x1: Tensor,
    codes: Codes,  # E(x_1)
    f1: Tensor,  # F_0(x_1)
    x1_logits: Tensor,  # C_0(x_1)
    loss_weights: Sequence[float],
    running_statistics: bool,
) -> tuple[Terms, Tensor]:
    """The losses that teach E and D to swap the shortcut and nothing else, and the hybrids.

    A hybrid is x_1 with x_2's shortcut. It must have x_1's code, and yet look like x_2 to C_0.
    """
    alpha, beta, gamma = loss_weights
    reconstructed = D(codes, f1)[0]  # D_R(E(x_1), F_0(x_1))
    hybrids = D(codes, neighbours(f1))[0]  # D_R(E(x_1), F_0(x_2))
    hybrid_logits = judge(C0, hybrids, running_statistics)
    hybrid_codes = E(hybrids)
    x2_probabilities = neighbours(x1_logits).softmax(1)
    losses = {
        "reconstruction": alpha * image_distance(reconstructed, x1),
        "hybrid_code": beta * code_distance(hybrid_codes, codes),
        "consistency": gamma * F.cross_entropy(hybrid_logits, x2_probabilities),
    }
    return losses, hybrids


def equation_2(
    E: Encoder,
    Cf: nn.Module,
    entropic: Tensor,  # D_H(E(x_1), F_0(x_1))
    hybrids: Tensor,
    codes: Codes,  # E(x_1)
    loss_weights: Sequence[float | Tensor],
    running_statistics: bool,
) -> tuple[Terms, Tensor]:
    """The losses that teach D to take the shortcut away, and C_f's entropy on the result.

    An entropic image must leave C_f unsure, and yet keep x_1's code. It must also stay near its
    hybrid, whose shortcut is another at each step, so that the shortcuts average out. That target
    is D_R's, as the paper's prose says, though the printed equation has D_H.
    """
    eps, mu, nu = loss_weights
    entropic_codes = [*fixed(E)(entropic)]
    logits = judge(Cf, entropic, running_statistics)
    losses = {
        "uniform_ce": eps * uniform_cross_entropy(logits),
        "expected_image": mu * image_distance(entropic, hybrids),
        "entropic_code": nu * code_distance(entropic_codes, detached(codes)),
    }
    return losses, entropy(logits.detach())


# The training step. It returns every weighted loss, and the values to watch. Each loss reaches
# only its own networks, so one backward pass through their sum trains all four.


def figure_2(
    C0: Classifier,
    E: Encoder,
    D: Decoder,
    Cf: nn.Module,
    x1: Tensor,
    y: Tensor,
    weights_1: Sequence[float] = (1.0, 0.1, 0.1),  # alpha, beta, gamma
    weights_2: Sequence[float] = (0.001, 1.0, 0.1),  # eps, mu, nu
    running_statistics: bool = True,
) -> tuple[Terms, Terms]:
    """One step, as published.

    Table II's second ablation, "no entropy", is this with eps = nu = 0 and the other weights at 1.
    """
    # The first classifier learns as any classifier would, and so learns the shortcut.
    features = C0.features(x1)
    first_logits = C0.head(features).float()
    first_ce = F.cross_entropy(first_logits, y)

    # Eq. 1 trains the encoder and the decoder.
    codes = E(x1)
    f1 = features.detach()
    eq_1, hybrids = equation_1(C0, E, D, x1, codes, f1, first_logits, weights_1, running_statistics)

    # Eq. 2 trains the decoder alone.
    entropic = D(detached(codes), f1)[1]
    eq_2, unsureness = equation_2(E, Cf, entropic, hybrids, codes, weights_2, running_statistics)

    # The final classifier learns from the originals and the entropic images.
    final_logits = Cf(torch.cat([x1, entropic.detach()]).contiguous()).float()
    final_ce = F.cross_entropy(final_logits, torch.cat([y, y]))
    return {"first_ce": first_ce, **eq_1, **eq_2, "final_ce": final_ce}, {"entropy": unsureness}


def no_disentanglement(
    C0: Classifier,
    E: Encoder,
    D: Decoder,
    Cf: nn.Module,
    x1: Tensor,
    y: Tensor,
    alpha: float,
    eps: float,
    running_statistics: bool = True,
) -> tuple[Terms, Terms]:
    """Table II's first ablation. With no hybrids, the entropic image is held near the original."""
    features = C0.features(x1)
    losses = {"first_ce": F.cross_entropy(C0.head(features).float(), y)}

    entropic = D(E(x1), features.detach())[1]
    losses["identity"] = alpha * image_distance(entropic, x1)
    logits = judge(Cf, entropic, running_statistics)
    losses["uniform_ce"] = eps * uniform_cross_entropy(logits)

    final_logits = Cf(torch.cat([x1, entropic.detach()]).contiguous()).float()
    losses["final_ce"] = F.cross_entropy(final_logits, torch.cat([y, y]))
    return losses, {"entropy": entropy(logits.detach())}


# Our additions. First, networks for a laptop.


def stridenet(w: int, size: Size, class_count: int) -> Parts:
    """Strides are much cheaper on a CPU than thin layers at full size."""

    def layer(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(True)]

    extractor = nn.Sequential(
        *layer(3, w, kernel=4, stride=2),
        *layer(w, 2 * w, kernel=3, stride=2),
        *layer(2 * w, 2 * w, kernel=3, stride=1),
        *layer(2 * w, 4 * w, kernel=3, stride=2),
    )
    places = math.prod((side + 6) // 8 for side in size)  # in the map: 4 x 4 for 32 pixels
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * w * places, class_count))
    return Parts(extractor, 4 * w, head)


class PixelBias(nn.Module):
    """A learned bias for each pixel, since a convolution cannot tell one place from another."""

    def __init__(self, channels: int, size: Iterable[int]) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, *size))

    def forward(self, x: Tensor) -> Tensor:
        return x + 10 * self.bias  # so that it learns ten times as fast


def shallow_unet(w: int, size: Size, channels: int, outputs: int = 6) -> tuple[Stages, Stages]:
    """Two levels. It is nearly linear, so it draws sharp images within a minute."""
    relu = nn.LeakyReLU(0.2, True)
    to_half = nn.Sequential(nn.Conv2d(3, w, 4, stride=2, padding=1), relu)
    to_quarter = nn.Sequential(nn.Conv2d(w, w, 3, stride=2, padding=1), relu)
    from_quarter = nn.Sequential(
        nn.Conv2d(channels + w, w, 1),
        relu,
        nn.Conv2d(w, w, 3, padding=1),
        PixelBias(w, [(side + 2) // 4 for side in size]),
        relu,
    )
    from_half = nn.Sequential(
        nn.Conv2d(2 * w, w, 1),
        PixelBias(w, [side // 2 for side in size]),
        relu,
        nn.ConvTranspose2d(w, outputs, 4, stride=2, padding=1),
        nn.Tanh(),  # without it, a shortcut hides in a black background as shades darker than black
    )
    from_quarter.append(nn.ConvTranspose2d(w, w, 2, stride=2))
    return [to_half, to_quarter], [from_quarter, from_half]


class LeakyTanh(nn.Module):
    """--leak. The values of a tanh, but some gradient passes even where it is flat.

    So a decoder that has gone blank can recover.
    """

    def __init__(self, leak: float) -> None:
        super().__init__()
        self.leak = leak

    def forward(self, x: Tensor) -> Tensor:
        value = x.detach()
        through = x.view_as(x)  # a second path for the gradient
        if through.requires_grad:  # let it pull x only towards 0, or x would grow without bound
            through.register_hook(lambda gradient: gradient * (gradient * value > 0))
        return x.tanh() + self.leak * (through - value)  # the second term is always 0


# --decoder-size. A pretrained classifier needs sharp images, and a young decoder draws blurred
# ones. So only a small copy is redrawn, and the fine detail is added back to it.


class Shrink(nn.AdaptiveAvgPool2d):
    def forward(self, images: Tensor) -> Tensor:  # a Mac's GPU pools by whole factors only
        return super().forward(images.cpu() if images.is_mps else images).to(images.device)


class CoarseEncoder(Encoder):
    """Its codes are the fine detail, and then those of the small copy."""

    def __init__(self, stages: Stages, size: Size) -> None:
        super().__init__(stages)
        self.size = size

    def forward(self, images: Tensor) -> Codes:
        small = Shrink(self.size)(images)
        detail = images - F.interpolate(small, images.shape[2:], mode="bilinear")
        return [detail, *super().forward(small)]


class CoarseDecoder(Decoder):
    def forward(self, codes: Codes, features: Tensor) -> tuple[Tensor, ...]:
        detail, *small_codes = codes
        drawn = super().forward(small_codes, features)
        return tuple(detail + F.interpolate(x, detail.shape[2:], mode="bilinear") for x in drawn)


# Each --arch: its classifier, and its encoder and decoder
ARCHS: dict[str, tuple[Callable[..., Parts], Callable[..., tuple[Stages, Stages]]]] = {
    "lenet": (lenet, table_4),
    "resnet18": (resnet18, unet),
    "resnet18-cifar": (partial(resnet18, cifar=True), unet),
    "stridenet": (stridenet, shallow_unet),
}


def own_classifier(
    arch: str, width: float, size: Size, class_count: int, weights: str | None
) -> Classifier:
    """One of ARCHS. Pretrained weights come in one width, and with ImageNet's normalisation."""
    build, _ = ARCHS[arch]
    w = 32 if weights else round(32 * width)
    return Classifier(build(w, size, class_count), Normalise(imagenet=bool(weights)))


# --entropy-weight auto

DRIFT = 0.75  # how far entropic images should be from their hybrids, if the originals are at 1
EPS_RATE = 0.1  # the most by which the logarithm of eps changes in a step
EPS_RANGE = 0.002, 0.1


@torch.no_grad()
def steer(
    eps: Tensor, entropic: Tensor, x: Tensor, hybrids: Tensor, highest: float = EPS_RANGE[1]
) -> Tensor:
    """Change eps in place, and return its new value.

    Taking the shortcut away brings an image nearer to its hybrids, and taking more moves it off
    again. So eps grows while the entropic images are well nearer to them than the originals are,
    and shrinks when they are not.
    """
    distances = torch.stack([image_distance(entropic, hybrids), image_distance(x, hybrids)])
    drifted, original = whole_batch(distances[None]).mean(0)
    error = (DRIFT - drifted / (original + 1e-8)).clamp(min=-1)
    new = (eps * (EPS_RATE * error).exp()).clamp(EPS_RANGE[0], highest)
    eps.copy_(new)
    return new


# --gate. A decoder blurs a photograph, and a shortcut is often a small part of it. So the drawing
# replaces the image only where a seventh channel of the decoder, the gate, is open.


def through_gate(D: Decoder, x: Tensor, codes: Codes, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entropic images, what the decoder drew for them, and the gate (0 is shut, 1 open)."""
    # F_0's features tell the label, which the drawing would leak. So zeros stand in for them.
    _, drawn, gate = D(codes, torch.zeros_like(f))  # seven channels split into 3, 3 and 1
    return x.lerp(drawn, gate), drawn, gate


def with_decoys(images: Tensor, gate: Tensor, count: int) -> Tensor:
    """Paste in what is behind the gates of `count` other images, where that is a small part.

    An erased patch leaves a scar, whose place would tell the class. Among several, it does not.
    """
    is_small = gate.mean((1, 2, 3), keepdim=True) < 0.1
    others = torch.cat([images, (gate > 0.5) * is_small], dim=1)  # the gate is a fourth channel
    for _ in range(count):
        others = neighbours(others)
        images = images.lerp(others[:, :3], others[:, 3:])
    return images


def with_transplants(entropic: Tensor, removed: Tensor) -> Tensor:
    """Add to each image a random share of what the decoder removed from another.

    Any trace of an image's own shortcut then drowns in a stronger trace of a wrong one.
    """
    shares = torch.rand(len(entropic), 1, 1, 1, device=entropic.device)
    return entropic + shares * neighbours(removed)


class EntropicAugmentation(nn.Module):
    """The method around any `classifier` from RGB in [0, 1] to logits. See examples/.

    It brings its own first classifier, encoder and decoder. The keywords are the flags of the
    same names, and their defaults are those of `--preset fast` on digits.
    """

    def __init__(
        self,
        classifier: nn.Module,
        class_count: int,
        image_size: int | Size,
        *,
        # The other three networks
        arch: str = "stridenet",
        width: float = 1.0,
        weights: str | None = None,  # if pretrained ones will be loaded into the first classifier
        # The paper's settings
        alpha: float = 1.0,
        beta: float = 0.1,
        gamma: float = 0.03,
        entropy_weight: float | Literal["auto"] = "auto",
        mu: float = 1.0,
        nu: float = 0.1,
        running_statistics: bool = True,
        disentangle: bool = True,  # False is --method no-disentanglement
        # Our additions
        decoder_batch: int = 16,
        decoder_size: int = 0,
        transplant: bool = True,
        train_on_hybrids: bool = True,
        instance_norm: bool = True,
        overshoot: float = 0.01,
        leak: float = 0.01,
        gate: float = 0.0,
        decoys: int = 0,
    ) -> None:
        super().__init__()
        if gate and (arch != "stridenet" or decoder_size):
            raise ValueError("--gate needs --arch stridenet's decoder, and no --decoder-size")
        self.weights_1 = alpha, beta, gamma
        self.entropy_weight = entropy_weight
        self.mu = mu
        self.nu = nu
        self.running_statistics = running_statistics
        self.disentangle = disentangle
        self.decoder_batch = decoder_batch
        self.transplant = transplant
        self.train_on_hybrids = train_on_hybrids
        self.gate = gate
        self.decoys = decoys

        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        if decoder_size:
            size = decoder_size, decoder_size
        with torch.device("meta"):  # a network with no weights, only to count F_0's channels
            channels = own_classifier(arch, width, size, class_count, weights).channels
        build_stages = partial(shallow_unet, outputs=7) if gate else ARCHS[arch][1]
        encoder, decoder = build_stages(round(32 * width), size, channels)
        if instance_norm:  # after MUNIT: an image's overall look must then come from F_0
            last = [layer for layer in encoder[0].modules() if isinstance(layer, nn.Conv2d)][-1]
            encoder[0].append(nn.GroupNorm(last.out_channels, last.out_channels, affine=False))
        if leak and isinstance(decoder[-1][-1], nn.Tanh):
            decoder[-1][-1] = LeakyTanh(leak)
        gain = 1 + overshoot  # a tanh never reaches black, so L1 would push it until it died

        self.final = classifier
        self.first = own_classifier(arch, width, size, class_count, weights)
        self.encoder = CoarseEncoder(encoder, size) if decoder_size else Encoder(encoder)
        self.decoder = (CoarseDecoder if decoder_size else Decoder)(decoder, size, gain)
        if decoder_size:
            self.first.normalise = nn.Sequential(Shrink(size), self.first.normalise)
        if entropy_weight == "auto":  # as a buffer, it is saved with the weights
            self.decoder.register_buffer("eps", torch.tensor(EPS_RANGE[0]))

    def forward(self, x: Tensor, y: Tensor, offsets: Tensor | None = None) -> tuple[Terms, Terms]:
        """Every weighted loss, and what to watch. Any `offsets` are those of --balance-cues.

        `--preset paper` runs `figure_2`. `--preset fast` runs one of our steps, which follow this
        class: `whole_image_step` on digits, and `gated_step` on photographs.
        """
        eps = self.entropy_weight
        has_additions = self.gate or self.decoder_batch or self.transplant or self.train_on_hybrids
        if has_additions or eps == "auto" or offsets is not None:
            if not self.disentangle:
                return step_without_hybrids(self, x, y, offsets)
            if self.gate:
                return gated_step(self, x, y, offsets)
            return whole_image_step(self, x, y, offsets)

        networks = self.first, self.encoder, self.decoder, self.final
        if not self.disentangle:
            alpha = self.weights_1[0]
            return no_disentanglement(*networks, x, y, alpha, eps, self.running_statistics)
        weights_2 = eps, self.mu, self.nu
        return figure_2(*networks, x, y, self.weights_1, weights_2, self.running_statistics)

    def train_first(self, batches: Iterable[Sequence[Tensor]], lr: float = 3e-3) -> None:
        """Train C_0 beforehand on batches of images and labels, and freeze it.

        The hybrids swap only what it has learned by then.
        """
        optimiser = torch.optim.Adam(self.first.parameters(), lr)
        device = next(self.first.parameters()).device
        images = None
        for images, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(self.first(images.to(device)), labels.to(device)).backward()
            optimiser.step()
        if images is not None and self.running_statistics:
            # BatchNorm's averages lag behind the weights, so take them from the last batch alone.
            for layer in self.first.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.momentum = 1.0
            self.first.train()
            self.first(images.to(device))
        self.first.requires_grad_(False)
        self.first.eval()
        self.first.zero_grad()

    def train(self, mode: bool = True) -> Self:
        """As any module's, but a frozen first classifier stays in eval mode."""
        super().train(mode)
        self.first.train(mode and next(self.first.parameters()).requires_grad)
        return self

    def parameter_groups(self, lr: float, momentum: float) -> list[dict[str, object]]:
        """Adam's groups for all but the final classifier.

        A low `momentum` lets the encoder and decoder answer a new trace of the shortcut quickly.
        """
        return [
            {"params": self.first.parameters(), "lr": lr},
            {"params": self.encoder.parameters(), "lr": lr, "betas": (momentum, 0.999)},
            {"params": self.decoder.parameters(), "lr": lr, "betas": (momentum, 0.999)},
        ]

    def optimiser(
        self,
        lr: float = 3e-3,
        decoder_lr: float = 0,
        decoder_momentum: float = 0.5,
        fused: bool | None = None,
    ) -> torch.optim.Adam:
        """Adam for a loop of your own. A `decoder_lr` is for all but the final classifier."""
        groups: list[dict[str, object]] = [{"params": self.final.parameters()}]
        groups += self.parameter_groups(decoder_lr or lr, decoder_momentum)
        return torch.optim.Adam(groups, lr, fused=fused)

    def redraw(self, x: Tensor, f: Tensor) -> Tensor:
        """The entropic images of x, whose features under F_0 are f."""
        if self.gate:
            return through_gate(self.decoder, x, self.encoder(x), f)[0]
        return self.decoder(self.encoder(x), f)[1]

    @torch.no_grad()
    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        """Images, their hybrids and their entropic images, to look at. Call `eval()` first."""
        f1 = self.first.features(x1)
        rows = {"x1": x1}
        if self.disentangle:
            x2 = rows["x2"] = x1.roll(1, 0)
            rows["x1 with x2's shortcut"] = self.decoder(self.encoder(x1), f1.roll(1, 0))[0]
            rows["x2 with x1's shortcut"] = self.decoder(self.encoder(x2), f1)[0]
        rows["entropic x1"] = self.redraw(x1, f1)
        return rows


# Our steps. In each, only the first n images of the batch (--decoder-batch) train the encoder and
# the decoder, which saves most of the time. The final classifier sees only those n as originals,
# but an entropic image of every one: 16 and 64 on photographs, where Figure 2 has as many of each.


def whole_image_step(
    m: EntropicAugmentation, x: Tensor, y: Tensor, offsets: Tensor | None
) -> tuple[Terms, Terms]:
    """As in Figure 2, the decoder redraws all of an image. This suits a colour or a tint."""
    C0, E, D, Cf = m.first, m.encoder, m.decoder, m.final
    features = C0.features(x)
    first_logits = C0.head(features).float()
    first_ce = F.cross_entropy(first_logits, y)

    n = decoder_share(m, x)
    f = features.detach()
    codes = E(x[:n])
    eq_1, hybrids = equation_1(
        C0, E, D, x[:n], codes, f[:n], first_logits[:n], m.weights_1, m.running_statistics
    )

    entropic = D(detached(codes), f[:n])[1]
    eps, watched = choose_eps(m, entropic, x[:n], hybrids, highest=EPS_RANGE[1])
    weights_2 = eps, m.mu, m.nu
    eq_2, unsureness = equation_2(E, Cf, entropic, hybrids, codes, weights_2, m.running_statistics)

    shown = [x[:n], redraw_the_rest(m, x, f, entropic)]
    if m.train_on_hybrids:
        shown.append(hybrids)
    losses = {"first_ce": first_ce, **eq_1, **eq_2, "final_ce": final_loss(Cf, shown, y, offsets)}
    return losses, {"entropy": unsureness, **watched}


def gated_step(
    m: EntropicAugmentation, x: Tensor, y: Tensor, offsets: Tensor | None
) -> tuple[Terms, Terms]:
    """The decoder redraws only where it opens its gate. This suits a patch on a photograph.

    Eq. 2 gains two terms, which train the gate and what is drawn behind it.
    """
    C0, E, D, Cf = m.first, m.encoder, m.decoder, m.final
    features = C0.features(x)
    first_logits = C0.head(features).float()
    first_ce = F.cross_entropy(first_logits, y)

    n = decoder_share(m, x)
    f = features.detach()
    codes = E(x[:n])
    eq_1, hybrids = equation_1(
        C0, E, D, x[:n], codes, f[:n], first_logits[:n], m.weights_1, m.running_statistics
    )

    # The gate does not see F_0, so only the encoder can tell it where the shortcut is. That is why
    # the codes are not detached here: Eq. 2 trains the encoder too.
    entropic, drawn, gate = through_gate(D, x[:n], codes, f[:n])
    highest = m.gate / 5  # a higher eps would pay for opening the gate on the object too
    eps, watched = choose_eps(m, drawn, x[:n], hybrids, highest)
    weights_2 = eps, m.mu, m.nu
    eq_2, unsureness = equation_2(E, Cf, entropic, hybrids, codes, weights_2, m.running_statistics)
    eq_2["gate"] = m.gate * gate.abs().mean()  # the open area; --overshoot lets a gate dip below 0
    eq_2["drawn"] = image_distance(drawn, hybrids)  # the drawing learns even behind a shut gate

    shown = [x[:n], erase_with_decoys(m, x, f)]
    if m.train_on_hybrids:
        shown.append(hybrids)
    losses = {"first_ce": first_ce, **eq_1, **eq_2, "final_ce": final_loss(Cf, shown, y, offsets)}
    return losses, {"entropy": unsureness, **watched}


def step_without_hybrids(
    m: EntropicAugmentation, x: Tensor, y: Tensor, offsets: Tensor | None
) -> tuple[Terms, Terms]:
    """`no_disentanglement` with our additions, so that Table II can be made with `fast` too."""
    if m.entropy_weight == "auto":
        raise ValueError("without hybrids there is nothing to steer eps by: give it a number")
    features = m.first.features(x)
    losses = {"first_ce": F.cross_entropy(m.first.head(features).float(), y)}

    n = decoder_share(m, x)
    f = features.detach()
    entropic = m.redraw(x[:n], f[:n])
    alpha = m.weights_1[0]
    losses["identity"] = alpha * image_distance(entropic, x[:n])
    logits = judge(m.final, entropic, m.running_statistics)
    losses["uniform_ce"] = m.entropy_weight * uniform_cross_entropy(logits)

    redrawn = erase_with_decoys(m, x, f) if m.gate else redraw_the_rest(m, x, f, entropic)
    losses["final_ce"] = final_loss(m.final, [x[:n], redrawn], y, offsets)
    return losses, {"entropy": entropy(logits.detach())}


def choose_eps(
    m: EntropicAugmentation, entropic: Tensor, x: Tensor, hybrids: Tensor, highest: float
) -> tuple[float | Tensor, Terms]:
    """This step's eps, and the values to watch. Only `auto` changes it, up to `highest`."""
    if m.entropy_weight != "auto":
        return m.entropy_weight, {}
    eps = steer(m.decoder.get_buffer("eps"), entropic, x, hybrids, highest)
    return eps, {"eps": eps}


def decoder_share(m: EntropicAugmentation, x: Tensor) -> int:
    """n: how many of these images go through Eq. 1 and Eq. 2."""
    return math.ceil(m.decoder_batch / process_count()) if m.decoder_batch else len(x)


@torch.no_grad()
def redraw_the_rest(m: EntropicAugmentation, x: Tensor, f: Tensor, entropic: Tensor) -> Tensor:
    """An entropic image for each of x, given those of the first few."""
    n = len(entropic)
    if n < len(x):
        entropic = torch.cat([entropic, m.redraw(x[n:], f[n:])])
    return with_transplants(entropic, x - entropic) if m.transplant else entropic


@torch.no_grad()
def erase_with_decoys(m: EntropicAugmentation, x: Tensor, f: Tensor) -> Tensor:
    """An entropic image for each of x, through the gate."""
    entropic, _, gate = through_gate(m.decoder, x, m.encoder(x), f)
    removed = x - entropic  # mostly the shortcut
    if m.decoys:
        entropic = m.redraw(with_decoys(x, gate, m.decoys), f)
    return with_transplants(entropic, removed) if m.transplant else entropic


def final_loss(Cf: nn.Module, shown: list[Tensor], y: Tensor, offsets: Tensor | None) -> Tensor:
    """C_f's cross-entropy on several versions of the batch, or of its first few images.

    With --balance-cues, each image has offsets: the log-probability of each class, given only a cue
    such as its colours. Once they are added, learning that cue gains C_f nothing.
    """
    logits = Cf(torch.cat(shown).detach().contiguous()).float()
    source = torch.cat([torch.arange(len(images), device=y.device) for images in shown])
    if offsets is not None:
        logits = logits + offsets[source]
    return F.cross_entropy(logits, y[source])


# The training loop. All that is above needs only torch and torchvision, so this file can be
# imported by itself. To train, it needs datasets.py and support/ beside it.

IN_PROJECT = (Path(__file__).parent / "support" / "training").is_dir()
if TYPE_CHECKING or (IN_PROJECT and not __package__):
    import datasets
    from support import training
elif IN_PROJECT:  # installed, or copied into a package
    from . import datasets
    from .support import training
elif __name__ == "__main__":
    raise SystemExit("error: to train, copy datasets.py and support/ beside this script")

WITH_A_DECODER = "entropic", "no-disentanglement", "no-entropy"  # every method but "plain"
# The run's progress, from 0 to 1 -> the share of its highest learning rate that each group gets
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # constant, then to 0 in the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}


class Plain(nn.Module):
    """--method plain: the final classifier alone, on the originals."""

    def __init__(self, final: Classifier) -> None:
        super().__init__()
        self.final = final

    def forward(self, x: Tensor, y: Tensor, offsets: Tensor | None = None) -> tuple[Terms, Terms]:
        return {"final_ce": final_loss(self.final, [x], y, offsets)}, {}

    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        return {"x1": x1}


def build_classifier(
    args: argparse.Namespace, size: int, class_count: int, arch: str | nn.Module, download: bool
) -> Classifier:
    """The final classifier. Without `download`, a pretrained one waits for a checkpoint."""
    if isinstance(arch, str) and arch in ARCHS:
        model = own_classifier(arch, args.width, (size, size), class_count, args.weights)
    else:  # one of timm's, or the user's own
        encoder, last = training.backbone(arch, size, class_count, download, args.attend)
        extractor = nn.Sequential(encoder, nn.Unflatten(1, (-1, 1, 1)))  # a map of one place
        head = nn.Sequential(nn.Flatten(), last)
        model = Classifier(Parts(extractor, last.in_features, head), nn.Identity())
    if download and args.weights:
        training.load_weights(args.weights, model.extractor)
    return model


def build_method(
    args: argparse.Namespace, final: Classifier, size: int, class_count: int
) -> EntropicAugmentation | Plain:
    """All the networks, as one module whose `forward` is the training step."""
    if args.method not in WITH_A_DECODER:
        return Plain(final)
    return EntropicAugmentation(
        final,
        class_count,
        size,
        arch=args.arch if args.arch in ARCHS else "stridenet",  # small ones beside a backbone
        width=args.width,
        weights=args.weights,
        alpha=args.alpha,
        beta=args.beta,
        gamma=args.gamma,
        entropy_weight=args.entropy_weight,
        mu=args.mu,
        nu=args.nu,
        running_statistics=args.running_statistics,
        disentangle=args.method != "no-disentanglement",
        decoder_batch=args.decoder_batch,
        decoder_size=args.decoder_size,
        transplant=args.transplant,
        train_on_hybrids=args.train_on_hybrids,
        instance_norm=args.instance_norm,
        overshoot=args.overshoot,
        leak=args.leak,
        gate=args.gate,
        decoys=args.decoys,
    )


def build_optimiser(
    final: Classifier, method: nn.Module, args: argparse.Namespace, head_lr: float
) -> torch.optim.Optimizer:
    groups: list[dict[str, object]] = [
        {"params": final.extractor.parameters(), "lr": args.lr},
        {"params": final.head.parameters(), "lr": head_lr},
    ]
    if isinstance(method, EntropicAugmentation):  # the first classifier, encoder and decoder
        lr = args.decoder_lr if args.decoder_lr and args.optimiser == "adam" else args.lr
        groups += method.parameter_groups(lr, args.decoder_momentum)
    if args.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=args.fused)
    return torch.optim.Adam(groups, fused=args.fused)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[training.Metrics], object] | None = None,
) -> training.Result | None:
    """Train as `parse_args` describes, but with any final classifier or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    with training.Run("entropic_aug", args, on_epoch, dataset=data, arch=arch) as run:
        args = run.args  # on --resume, what the flags leave open is as the run had it
        if run.is_finished:
            return training.earlier_result(run, data, datasets.load)

        # The data
        with training.first_process_first():
            data = data or datasets.load(args.dataset, **training.load_options(args))
            inputs = training.prepare(data, args)

        # The networks
        torch.manual_seed(args.seed)
        chosen_arch = args.arch if arch is None else arch
        final = build_classifier(args, inputs.size, inputs.class_count, chosen_arch, run.is_new)
        training.freeze(final.extractor, args.freeze)
        method = build_method(args, final, inputs.size, inputs.class_count)
        layout = training.place(method, args.device, args.channels_last)

        # The optimiser. The boost is 1, unless a pretrained extractor's features are small.
        head_boost = args.head_boost or training.head_boost(final.extractor, inputs)
        optimiser = build_optimiser(final, method, args, head_lr=head_boost * args.lr)
        schedule = SCHEDULES[args.schedule]

        # The batches, of N x 3 x H x W images in [0, 1]. Each epoch shuffles all the images afresh
        # with torch's seed, and ends with them (in a smaller batch) or after --epoch-steps.
        loader = training.Loader(
            inputs,
            args.batch_size,
            args.device,
            layout,
            crop_padding=args.crop_padding,
            flip=args.flip,
            balance_classes=args.balance_classes,
            on_device=args.on_device,
            most_steps=args.epoch_steps,
        )
        epochs = training.epoch_count(args, len(loader))  # --epochs, or more for `least_steps`

        run.begin(inputs, epochs, len(loader), head_boost)
        epochs_done = run.restore(method, optimiser)
        if isinstance(method, EntropicAugmentation):
            start_first_classifier(method, loader, args, run.is_new)
        # This is `method.forward`. Only --compile and torchrun wrap it.
        losses_of = training.accelerate(step=method, networks=method, args=args)

        for epoch in range(epochs_done, epochs):
            # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
            torch.manual_seed(100_003 * args.seed + epoch + 1)
            training.train_mode(method)
            for step, batch in enumerate(loader.epoch()):
                progress = (epoch + step / len(loader)) / epochs
                training.scale_learning_rates(optimiser, schedule(progress))
                x = batch.images.contiguous(memory_format=layout)
                with torch.autocast(loader.device.type, torch.bfloat16, enabled=args.bf16):
                    losses, watched = losses_of(x, batch.labels, batch.offsets)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()
                optimiser.step()
                run.log(losses, watched)

            # The test accuracy is only for the curve. The model that is kept is the last epoch's.
            method.eval()
            score = training.accuracy(final, inputs.test, args.batch_size)
            run.save_samples(method.figure_3(loader.batch(inputs.examples).images))
            run.save(method, optimiser, test_accuracy=score)
            if run.out_of_time():
                return None

        advice = ""
        if isinstance(method, EntropicAugmentation):
            pictures = pictures_of_the_shortcut(method.eval(), loader)
            run.write_tensors("shortcuts.pt", {**run.record, **pictures})
            advice = "Raise --entropy-weight if samples.png ends with the shortcut."
        val_score = training.accuracy(final, inputs.val, args.batch_size)
        return run.finish(run.history[-1]["test_accuracy"], val_score, advice)


def start_first_classifier(
    method: EntropicAugmentation, loader: training.Loader, args: argparse.Namespace, is_new: bool
) -> None:
    """Give C_0 any pretrained weights. With --first-steps, train it now and freeze it."""
    if is_new and args.weights:
        training.load_weights(args.weights, method.first.extractor)
    if args.first_steps:
        steps = args.first_steps if is_new else 0  # a resumed run has had them, and only freezes it
        batches = (loader.random_batch() for _ in range(steps))
        pairs = ((batch.images, batch.labels) for batch in batches)
        method.train_first(pairs, args.decoder_lr or args.lr)


@torch.no_grad()
def pictures_of_the_shortcut(
    method: EntropicAugmentation, loader: training.Loader
) -> dict[str, Tensor]:
    """Ours. Averaged over a class, what the decoder removes is a picture of its shortcut."""
    labels = loader.labels.unique()
    size = min(loader.images.shape[-1], 64)
    pictures: dict[str, list[Tensor]] = {"removed": [], "originals": [], "entropic": []}
    for label in labels:
        members = (loader.labels == label).nonzero()[:, 0]
        sample = members[:: 1 + len(members) // 200]  # at most 200 of them
        pairs = []
        for index in sample.split(loader.batch_size):
            x = loader.batch(index).images
            redrawn = method.redraw(x, method.first.features(x))
            pair = torch.cat([x, redrawn], dim=1)
            pairs.append(F.adaptive_avg_pool2d(pair.cpu(), size))
        originals, entropic = torch.cat(pairs).chunk(2, dim=1)
        pictures["removed"].append((originals - entropic).mean(0))
        pictures["originals"].append(originals[[0, -1]])  # two examples
        pictures["entropic"].append(entropic[[0, -1]])
    stacked = {name: torch.stack(rows).half() for name, rows in pictures.items()}
    return {"labels": labels.cpu(), **stacked}


def load_networks(
    run_or_file: str | Path, arch: str | nn.Module | None = None
) -> EntropicAugmentation | Plain:
    """All of a run's networks, on the CPU and in eval mode."""
    saved = training.read_saved(Path(run_or_file), "entropic_aug")
    args = argparse.Namespace(**saved["config"])
    if args.method == "ldd":  # a run of benchmarks/baselines.py
        flag = f"--model benchmarks/baselines.py:load_model={run_or_file}"
        raise ValueError(f"LDD has two encoders, which only its own script can build: give {flag}")
    classes = saved["data"]["classes"]
    size = saved["data"]["image_size"]
    arch = training.saved_arch(args.arch, arch)
    final = build_classifier(args, size, len(classes), arch, download=False)
    final.classes = classes
    final.image_size = size
    final.whole = args.whole
    method = build_method(args, final, size, len(classes))
    training.restore(method, saved["networks"])
    return method.eval()


def load_model(run_or_file: str | Path, arch: str | nn.Module | None = None) -> nn.Module:
    """A run's final classifier. If that was a network of your own, pass it again as `arch`."""
    return load_networks(run_or_file, arch).final


# Presets and flags. A preset gives a value to each flag that the command line leaves open.
# Unless a preset says otherwise, the shared flags are off: --seed is 0, no layer is frozen, and
# --image-size is a built-in set's own, or 64 for your images. --bf16 is on for a GPU that has it.

Preset = dict[str, object]
PAPER: Preset = {  # supplement, sections C and D. Every other preset is a change to this one.
    "arch": "resnet18-cifar",
    "width": 1.0,
    "epochs": 100,
    "batch_size": 128,
    "optimiser": "adam",
    "lr": 1e-4,
    "schedule": "constant",
    "crop_padding": 0,
    "flip": False,
    # Eq. 1
    "alpha": 1.0,
    "beta": 0.1,
    "gamma": 0.1,
    # Eq. 2
    "entropy_weight": 0.001,
    "mu": 1.0,
    "nu": 0.1,
    # Where the paper is open
    "running_statistics": True,
    "first_steps": 0,
    # Our additions are off.
    "decoder_momentum": 0.9,
    "decoder_batch": 0,
    "decoder_size": 0,
    "transplant": False,
    "train_on_hybrids": False,
    "instance_norm": False,
    "overshoot": 0.0,
    "leak": 0.0,
    "gate": 0.0,
    "decoys": 0,
}
# LeNet is the network of Table V. For Table I, give --arch resnet18-cifar.
PAPER_DATASETS: dict[str, Preset] = {
    "colored-mnist-mean": {"arch": "lenet"},
    "colored-patch-cifar10": {"arch": "lenet"},
    "located-patch-cifar10": {"arch": "lenet"},
    "bar": {"arch": "resnet18", "weights": "imagenet"},
}
PAPER_METHODS: dict[str, Preset] = {
    "entropic": {},
    "plain": {"optimiser": "sgd", "lr": 1e-3},
    "no-disentanglement": {},
    "no-entropy": {"beta": 1.0, "gamma": 1.0},
}

# `fast`: the network and the length of the training, which --method plain has too
FAST: Preset = {"arch": "stridenet", "epoch_steps": 350, "schedule": "linear"}
FAST_DIGITS: Preset = {"epochs": 8, "batch_size": 48, "lr": 3e-3}
# As many epochs as make `least_steps`, but 100 at most: on CIFAR-10, 12 epochs of 350 steps
FAST_PHOTOS: Preset = {"epochs": None, "least_steps": 4200, "batch_size": 64, "lr": 2e-3}

# `fast`: our additions to the method
FOR_ALL: Preset = {
    "gamma": 0.03,
    "entropy_weight": "auto",
    "first_steps": 100,
    "decoder_batch": 16,
    "decoder_momentum": 0.5,
    "overshoot": 0.03,
}
FOR_DIGITS: Preset = {
    "transplant": True,
    "overshoot": 0.01,
    "leak": 0.01,
    "instance_norm": True,
    "train_on_hybrids": True,
}
FOR_PHOTOS: Preset = {"transplant": True}
GATED: Preset = {"gate": 0.15, "decoys": 8}
COARSE: Preset = {"decoder_size": 32, "decoder_lr": 2e-3}


def additions(args: argparse.Namespace, row: str) -> Preset:
    """What `fast` adds to the method, for "digits", "photos" or a "pretrained" classifier."""
    if row == "digits":
        values = FOR_ALL | FOR_DIGITS
    elif row == "photos":
        values = FOR_ALL | FOR_PHOTOS
        has_the_papers_decoder = args.arch in ("lenet", "resnet18", "resnet18-cifar")
        if not has_the_papers_decoder and not args.decoder_size:  # as by default
            values |= GATED
    else:
        values = FOR_ALL | {"decoder_batch": 0}
        if not args.weights:  # --weights is for the paper's ResNet, which redraws whole images
            values |= COARSE
    if args.method == "no-disentanglement":  # leave out all that needs hybrids
        values |= {"train_on_hybrids": False, "gate": 0.0, "decoys": 0}
        values["entropy_weight"] = 0.001 if row == "digits" else 0.03
    return values


def preset(args: argparse.Namespace) -> Preset:
    """With no --preset, the paper's data sets get "paper", and any others "fast".

    A pretrained --arch has a `row` of its own, and so have "paper", "digits" and "photos".
    """
    digits = datasets.has_digits(args.dataset)
    name, row = training.preset_row(args, in_paper=args.dataset in PAPER_DATASETS, digits=digits)
    values = PAPER | {"preset": name}
    if row == "paper":
        values |= PAPER_DATASETS.get(args.dataset, {}) | PAPER_METHODS[args.method]
    elif row == "pretrained":
        values |= FAST | training.pretrained_preset(args, digits) | {"epoch_steps": None}
    else:
        values |= FAST | (FAST_DIGITS if digits else FAST_PHOTOS)
    if row != "paper" and args.method in WITH_A_DECODER:
        values |= additions(args, row)
    if args.method == "no-entropy":
        values |= {"entropy_weight": 0.0, "nu": 0.0}
    if args.arch and args.arch not in ARCHS:  # it brings its own weights
        values["weights"] = None
    return values


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else training.at_least(0)(text)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    number = training.at_least(0)
    count = training.at_least(0, int)
    switch = argparse.BooleanOptionalAction

    add = parser.add_argument_group("method").add_argument
    add("--method", choices=PAPER_METHODS, default="entropic", help="the method, or a comparison")
    add("--alpha", type=number, help="Eq. 1: the weight of the reconstruction")
    add("--beta", type=number, help="Eq. 1: of the hybrid's code")
    add("--gamma", type=number, help="Eq. 1: of the first classifier's consistency")
    add("--entropy-weight", type=number_or_auto, help="eps in Eq. 2; or auto, which is ours")
    add("--mu", type=number, help="Eq. 2: the weight of the expected image")
    add("--nu", type=number, help="Eq. 2: of the entropic image's code")
    about = "attack the classifiers under their own BatchNorm statistics, not the batch's"
    add("--running-statistics", action=switch, help=about)
    add("--first-steps", type=count, help="train C_0 this long, then freeze it; 0 is alongside")

    add = parser.add_argument_group("our additions").add_argument
    add("--gate", type=number, help="redraw only through a gate, whose area costs this; 0 is off")
    add("--decoys", type=count, help="with --gate: paste in and erase this many more shortcuts")
    add("--train-on-hybrids", action=switch, help="show the final classifier the hybrids too")
    add("--transplant", action=switch, help="add to an entropic image what another one lost")
    add("--instance-norm", action=switch, help="normalise the encoder's first stage per image")
    add("--decoder-momentum", type=number, help="Adam's beta_1 for encoder and decoder")
    add("--decoder-lr", type=number, help="Adam's for all but the final classifier (default: --lr)")
    add("--overshoot", type=number, help="let the decoder reach past black and white")
    add("--leak", type=number, help="the slope that leads a saturated decoder back to grey")
    add(
        "--decoder-batch",
        type=count,
        help="images a step for Eq. 1 and 2, and as originals; 0 is all",
    )
    add("--decoder-size", type=count, help="redraw at this many pixels, and keep the finer detail")
    add("--width", type=training.at_least(1 / 32), help="scales all but pretrained layers")
    add("--epoch-steps", type=training.at_least(1, int), help="end each epoch after these")

    training.add_shared_flags(parser, datasets.DATASETS, ARCHS, SCHEDULES)
    args = parser.parse_args(argv)
    training.complete_flags(parser, args, preset, datasets.locate)

    if args.arch == "lenet" and args.image_size and args.image_size < 16:
        parser.error("--arch lenet needs an --image-size of 16 or more")
    if args.method == "no-entropy" and args.entropy_weight:
        parser.error("--method no-entropy has no --entropy-weight")
    needs_hybrids = args.train_on_hybrids or args.entropy_weight == "auto"
    if args.method == "no-disentanglement" and needs_hybrids:
        parser.error("--method no-disentanglement has no hybrids to train on, or to steer eps by")
    if 0 < args.decoder_size < 16:
        parser.error("--decoder-size must be 0, or 16 or more")
    if args.decoder_momentum >= 1:
        parser.error("--decoder-momentum must be below 1")
    if args.decoder_batch == 1:
        parser.error("--decoder-batch must be 0, or 2 or more: a hybrid needs two images")
    return args


def main() -> None:
    training.train_command(parse_args, train)


if __name__ == "__main__":
    main()
