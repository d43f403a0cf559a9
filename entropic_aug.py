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
"""

import argparse
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# The method needs torch alone. Only the loop and the flags need the rest of the project.
ALONE = not Path(__file__).with_name("support").joinpath("training").exists()
if TYPE_CHECKING or not (ALONE or __package__):
    import datasets
    import support
elif not ALONE:
    from . import datasets, support
elif __name__ == "__main__":
    raise SystemExit("error: to train, copy datasets.py and support/ beside this script")

__all__ = ["EntropicAugmentation", "figure_2", "entropy", "uniform_cross_entropy"]
__all__ += ["parse_args", "train", "build_classifier", "load_model", "load_networks"]

# Classifiers. Each comes as its feature extractor F, F's number of channels, and a head.
# `w` is the narrowest layer's number of channels: 32 in the paper, and scaled by --width.

Size = tuple[int, int]  # height and width
ClassifierParts = tuple[nn.Module, int, nn.Module]


def lenet(w: int, size: Size, class_count: int) -> ClassifierParts:
    """Table IV."""
    features = nn.Sequential(
        *(nn.Conv2d(3, 2 * w, 5), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(2 * w, 4 * w, 5), nn.ReLU(True), nn.MaxPool2d(2)),
    )
    places = math.prod(side // 4 - 3 for side in size)
    head = nn.Sequential(
        *(nn.Flatten(), nn.Linear(4 * w * places, 32 * w), nn.ReLU(True)),
        *(nn.Linear(32 * w, 32 * w), nn.ReLU(True), nn.Linear(32 * w, class_count)),
    )
    return features, 4 * w, head


def resnet18(w: int, size: Size, class_count: int, cifar: bool = False) -> ClassifierParts:
    """torchvision's network and names, at any width. CIFAR's stem keeps the resolution."""
    from torchvision.models.resnet import BasicBlock  # slow to import

    kernel, stride = (3, 1) if cifar else (7, 2)
    stem = nn.Conv2d(3, 2 * w, kernel, stride, kernel // 2, bias=False)
    layers = OrderedDict[str, nn.Module](conv1=stem, bn1=nn.BatchNorm2d(2 * w), relu=nn.ReLU(True))
    layers["maxpool"] = nn.Identity() if cifar else nn.MaxPool2d(3, 2, 1)
    layers["layer1"] = nn.Sequential(BasicBlock(2 * w, 2 * w), BasicBlock(2 * w, 2 * w))
    for i, c in ((2, 4 * w), (3, 8 * w), (4, 16 * w)):
        skip = nn.Sequential(nn.Conv2d(c // 2, c, 1, 2, bias=False), nn.BatchNorm2d(c))
        layers[f"layer{i}"] = nn.Sequential(BasicBlock(c // 2, c, 2, skip), BasicBlock(c, c))
    for layer in (extractor := nn.Sequential(layers)).modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16 * w, class_count))
    return extractor, 16 * w, head


class Normalise(nn.Module):
    """To the paper's [-1, 1], or as ImageNet's weights expect."""

    def __init__(self, imagenet: bool) -> None:
        super().__init__()
        pair = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]] if imagenet else [[0.5], [0.5]]
        self.pair = nn.Buffer(torch.tensor(pair)[:, :, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = self.pair
        return (images - mean) / std


class Classifier(nn.Module):
    """C_0 and C_f: RGB images in [0, 1] -> logits."""

    classes: list[str]
    image_size: int

    def __init__(self, parts: ClassifierParts, normalise: nn.Module) -> None:
        super().__init__()
        self.normalise = normalise
        self.extractor, self.channels, self.head = parts

    def features(self, images: Tensor) -> Tensor:
        return self.extractor(self.normalise(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


# Encoders and decoders, as lists of stages. The decoder also reads F's `channels`, and ends in
# six channels: two images.

Stages = tuple[list[nn.Sequential], list[nn.Sequential]]


def table_4(w: int, size: Size, channels: int) -> Stages:
    """One stage each, so no skip connections. No padding either: 32 -> 12 -> 32 pixels."""
    down, up = nn.Conv2d, nn.ConvTranspose2d
    encoder = nn.Sequential(
        *(down(3, w, 3), nn.ReLU(True), down(w, 2 * w, 3), nn.ReLU(True)),
        *(down(2 * w, 2 * w, 3), nn.ReLU(True), down(2 * w, 4 * w, 3, 2), nn.ReLU(True)),
    )
    decoder = nn.Sequential(
        *(up(4 * w + channels, 2 * w, 4, 2), nn.ReLU(True), up(2 * w, 2 * w, 3), nn.ReLU(True)),
        *(up(2 * w, w, 3), nn.ReLU(True), up(w, 6, 3)),
    )
    return [encoder], [decoder]


def unet(w: int, size: Size, channels: int) -> Stages:
    """The paper gives no sizes. This has four levels, of 64 to 512 channels."""

    def convolutions(inputs: int, outputs: int) -> nn.Sequential:
        first, second = (nn.Conv2d(c, outputs, 3, padding=1) for c in (inputs, outputs))
        return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True))

    encoder, decoder = [convolutions(3, 2 * w)], []
    for c in (4 * w, 8 * w, 16 * w):
        encoder.append(nn.Sequential(nn.MaxPool2d(2), convolutions(c // 2, c)))
    for c in (16 * w, 8 * w, 4 * w):
        decoder.append(convolutions(channels + c, c // 2))
        channels = c // 2
    decoder.append(convolutions(4 * w, 2 * w).append(nn.Conv2d(2 * w, 6, 1)))
    return encoder, decoder


class Encoder(nn.ModuleList):
    """E: images -> codes, the output of each stage. All but the last are skip connections."""

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [2 * images - 1]
        for stage in self:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Decoder(nn.ModuleList):
    """D: E's codes and F_0's features -> the reconstruction D_R and the entropic image D_H."""

    def __init__(self, stages: list[nn.Sequential], size: Size, gain: float = 1.0) -> None:
        super().__init__(stages)
        self.size, self.gain = size, gain

    def forward(self, codes: list[Tensor], features: Tensor) -> tuple[Tensor, ...]:
        x = features
        for stage, code in zip(self, reversed(codes), strict=True):
            x = stage(torch.cat([F.interpolate(x, code.shape[2:]), code], dim=1))
        if x.shape[2:] != self.size:  # strides leave an odd size one pixel out
            x = F.pad(x, [0, self.size[1] - x.shape[3], 0, self.size[0] - x.shape[2]], "replicate")
        return ((self.gain * x.float() + 1) / 2).split(3, dim=1)


# Losses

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


def code_distance(codes: list[Tensor], others: list[Tensor]) -> Tensor:
    pairs = zip(codes, others, strict=True)
    return torch.stack([F.l1_loss(a.float(), b.float()) for a, b in pairs]).mean()


def equation_1(
    x1: Tensor,
    codes: list[Tensor],  # E(x_1)
    reconstructed: Tensor,  # D_R(E(x_1), F_0(x_1))
    hybrid_codes: list[Tensor],  # E(hybrid), where hybrid = D_R(E(x_1), F_0(x_2))
    hybrid_logits: Tensor,  # C_0(hybrid)
    x2_logits: Tensor,  # C_0(x_2)
    alpha: float,
    beta: float,
    gamma: float,
) -> Terms:
    """A hybrid must have x_1's code, and yet look like x_2 to the first classifier."""
    return {
        "reconstruction": alpha * image_distance(reconstructed, x1),
        "hybrid_code": beta * code_distance(hybrid_codes, codes),
        "consistency": gamma * F.cross_entropy(hybrid_logits, x2_logits.detach().softmax(1)),
    }


def equation_2(
    entropic: Tensor,  # D_H(E(x_1), F_0(x_1))
    hybrids: Tensor,
    codes: list[Tensor],  # E(x_1)
    entropic_codes: list[Tensor],  # E(entropic)
    final_logits: Tensor,  # C_f(entropic)
    eps: float | Tensor,
    mu: float,
    nu: float,
) -> Terms:
    """Puzzle C_f, but keep x_1's code and stay near the hybrids, whose shortcuts average out."""
    return {
        "uniform_ce": eps * uniform_cross_entropy(final_logits),
        "expected_image": mu * image_distance(entropic, hybrids),
        "entropic_code": nu * code_distance(entropic_codes, [code.detach() for code in codes]),
    }


# The training step


def whole_batch(share: Tensor) -> Tensor:
    """Under torchrun, each process has only a share. No gradient passes."""
    if not (dist.is_available() and dist.is_initialized()):
        return share
    shares = [share.new_empty(share.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, share.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def neighbours(share: Tensor) -> Tensor:
    """x_2: for each image, the one before it in the batch, which comes shuffled."""
    rolled = whole_batch(share.detach()).roll(1, 0)
    return rolled[dist.get_rank() :: dist.get_world_size()] if len(rolled) > len(share) else rolled


def fixed(network: nn.Module, images: Tensor, running: bool = True) -> Any:
    """Run a network so that gradients reach the images only, and BatchNorm keeps no statistics.

    With `running`, it uses those of its training batches: the decoder must attack that function.
    """
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
    training = [module for module in network.modules() if module.training and running]
    for module in training:
        module.training = False
    output = torch.func.functional_call(network, weights | statistics, images)
    for module in training:
        module.training = True
    return output


def figure_2(
    C0: Classifier,
    E: Encoder,
    D: Decoder,
    Cf: nn.Module,
    x1: Tensor,
    y: Tensor,
    weights_1: tuple[float, float, float] = (1.0, 0.1, 0.1),  # alpha, beta, gamma
    weights_2: tuple[float, float, float] = (0.001, 1.0, 0.1),  # eps, mu, nu
) -> tuple[Terms, Terms]:
    """One step, as published: every weighted loss, and the entropy to watch."""
    # The first classifier learns as any classifier would, and so learns the shortcut.
    features = C0.features(x1)
    first_logits = C0.head(features).float()
    losses = {"first_ce": F.cross_entropy(first_logits, y)}

    # Eq. 1 trains the encoder and the decoder to swap that shortcut, and nothing else.
    codes, f1, x2_logits = E(x1), features.detach(), neighbours(first_logits)
    reconstructed, hybrids = D(codes, f1)[0], D(codes, neighbours(f1))[0]
    logits = fixed(C0, hybrids).float()
    losses |= equation_1(x1, codes, reconstructed, E(hybrids), logits, x2_logits, *weights_1)

    # Eq. 2 trains the decoder alone, to take the shortcut away.
    entropic = D([code.detach() for code in codes], f1)[1]
    entropic_codes, logits = fixed(E, entropic), fixed(Cf, entropic).float()
    losses |= equation_2(entropic, hybrids, codes, entropic_codes, logits, *weights_2)

    # The final classifier learns from the originals and the entropic images.
    final_logits = Cf(torch.cat([x1, entropic.detach()])).float()
    losses["final_ce"] = F.cross_entropy(final_logits, torch.cat([y, y]))
    return losses, {"entropy": entropy(logits.detach())}


# Our additions


def stridenet(w: int, size: Size, class_count: int) -> ClassifierParts:
    """For a laptop. Strides are much cheaper on a CPU than thin layers at full size."""
    layers: list[nn.Module] = []
    for shape in ((3, w, 4, 2), (w, 2 * w, 3, 2), (2 * w, 2 * w, 3, 1), (2 * w, 4 * w, 3, 2)):
        convolution = nn.Conv2d(*shape, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(shape[1]), nn.ReLU(True)]
    places = math.prod((side + 6) // 8 for side in size)
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * w * places, class_count))
    return nn.Sequential(*layers), 4 * w, head


class PixelBias(nn.Module):
    """A learned bias for each pixel, since a convolution cannot tell one place from another."""

    def __init__(self, channels: int, size: Iterable[int]) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, *size))

    def forward(self, x: Tensor) -> Tensor:
        return x + 10 * self.bias  # so that it learns ten times as fast


def shallow_unet(w: int, size: Size, channels: int, outputs: int = 6) -> Stages:
    """For a laptop. It is nearly linear, so it draws sharp images within a minute."""
    down, up, relu = nn.Conv2d, nn.ConvTranspose2d, nn.LeakyReLU(0.2, True)
    half, quarter = [side // 2 for side in size], [(side + 2) // 4 for side in size]
    encoder = [nn.Sequential(down(3, w, 4, 2, 1), relu), nn.Sequential(down(w, w, 3, 2, 1), relu)]
    deep = down(channels + w, w, 1), relu, down(w, w, 3, 1, 1), PixelBias(w, quarter)
    shallow = down(2 * w, w, 1), PixelBias(w, half), relu, up(w, outputs, 4, 2, 1)
    # Without the tanh, a shortcut hides in a black background as shades darker than black.
    return encoder, [nn.Sequential(*deep, relu, up(w, w, 2, 2)), nn.Sequential(*shallow, nn.Tanh())]


ARCHS: dict[str, tuple[Callable[..., ClassifierParts], Callable[..., Stages]]] = {
    "lenet": (lenet, table_4),
    "resnet18": (resnet18, unet),
    "resnet18-cifar": (partial(resnet18, cifar=True), unet),
    "stridenet": (stridenet, shallow_unet),
}


def own_classifier(arch: str, width: float, size: Size, classes: int, weights: Any) -> Classifier:
    """One of ARCHS. Pretrained weights come in one width, and with ImageNet's normalisation."""
    w = 32 if weights else round(32 * width)
    return Classifier(ARCHS[arch][0](w, size, classes), Normalise(imagenet=bool(weights)))


class Shrink(nn.AdaptiveAvgPool2d):
    def forward(self, images: Tensor) -> Tensor:  # a Mac's GPU pools by whole factors only
        return super().forward(images.cpu() if images.is_mps else images).to(images.device)


class LeakyTanh(nn.Module):
    """A tanh that passes some gradient where it is flat, so that a blank decoder can recover."""

    def __init__(self, leak: float) -> None:
        super().__init__()
        self.leak = leak

    def forward(self, x: Tensor) -> Tensor:
        still, through = x.detach(), x.view_as(x)
        if through.requires_grad:  # a gradient away from 0 would make x grow without bound
            through.register_hook(lambda gradient: gradient * (gradient * still > 0))
        return x.tanh() + self.leak * (through - still)


class CoarseEncoder(Encoder):
    """A pretrained classifier needs sharp images, and a young decoder draws blurred ones. So only
    a small copy is redrawn. The fine detail goes round, as the first of the codes.
    """

    size: Size

    def forward(self, images: Tensor) -> list[Tensor]:
        small = Shrink(self.size)(images)
        detail = images - F.interpolate(small, images.shape[2:], mode="bilinear")
        return [detail, *super().forward(small)]


class CoarseDecoder(Decoder):
    def forward(self, codes: list[Tensor], features: Tensor) -> tuple[Tensor, ...]:
        detail, drawn = codes[0], super().forward(codes[1:], features)
        return tuple(detail + F.interpolate(x, detail.shape[2:], mode="bilinear") for x in drawn)


def with_decoys(images: Tensor, gate: Tensor, count: int) -> Tensor:
    """Paste in what is behind the gates of `count` other images, where that is a small part."""
    gate = (gate > 0.5) * (gate.mean((1, 2, 3), keepdim=True) < 0.1)
    others = torch.cat([images, gate], dim=1)
    for _ in range(count):
        others = neighbours(others)
        images = images.lerp(others[:, :3], others[:, 3:])
    return images


DRIFT, EPS_RATE, EPS_RANGE = 0.75, 0.1, (0.002, 0.1)


@torch.no_grad()
def steer(eps: Tensor, entropic: Tensor, x: Tensor, hybrids: Tensor, top: float = 0.1) -> Tensor:
    """Automatic eps. Taking the shortcut away brings an image nearer to its hybrids, and taking
    more moves it off again. So eps grows for as long as the entropic images are well nearer to
    them than the originals are, and shrinks when they are not.
    """
    distances = torch.stack([image_distance(entropic, hybrids), image_distance(x, hybrids)])
    drifted, original = whole_batch(distances[None]).mean(0)
    error = (DRIFT - drifted / (original + 1e-8)).clamp(min=-1)
    return eps.copy_((eps * (EPS_RATE * error).exp()).clamp(EPS_RANGE[0], top)).clone()


@dataclass(eq=False, repr=False)
class EntropicAugmentation(nn.Module):
    """The method around any `classifier` from RGB in [0, 1] to logits. See examples/.

    It brings its own first classifier, encoder and decoder. The keywords are the flags of the
    same names, and their defaults are those of `--preset fast` on digits.
    """

    classifier: InitVar[nn.Module]
    class_count: int
    image_size: int | Size
    _: KW_ONLY
    arch: str = "stridenet"
    width: float = 1.0
    weights: str | None = None  # sizes the first classifier for them
    entropy_weight: Any = "auto"  # or a number
    alpha: float = 1.0
    beta: float = 0.1
    gamma: float = 0.03
    mu: float = 1.0
    nu: float = 0.1
    decoder_batch: int = 16
    decoder_size: int = 0
    transplant: bool = False
    train_on_hybrids: bool = True
    instance_norm: bool = True
    overshoot: float = 0.01
    leak: float = 0.01
    running_statistics: bool = True
    gate: float = 0.0
    decoys: int = 0
    swap = True  # without the hybrids, it is the first ablation of Table II

    def __post_init__(self, classifier: nn.Module) -> None:
        super().__init__()
        size = (self.image_size,) * 2 if isinstance(self.image_size, int) else self.image_size
        size = (self.decoder_size,) * 2 if self.decoder_size else size
        first = partial(own_classifier, self.arch, self.width, size, self.class_count, self.weights)
        with torch.device("meta"):  # only to count F_0's channels
            channels = first().channels
        if self.gate and (self.arch != "stridenet" or self.decoder_size):
            raise ValueError("--gate needs --arch stridenet's decoder, and no --decoder-size")
        stages = partial(shallow_unet, outputs=7) if self.gate else ARCHS[self.arch][1]
        encoder, decoder = stages(round(32 * self.width), size, channels)
        if self.instance_norm:  # after MUNIT: an image's overall look must come from F_0
            *_, last = (m for m in encoder[0].modules() if isinstance(m, nn.Conv2d))
            encoder[0].append(nn.GroupNorm(last.out_channels, last.out_channels, affine=False))
        if self.leak and isinstance(decoder[-1][-1], nn.Tanh):
            decoder[-1][-1] = LeakyTanh(self.leak)
        self.final, self.first, self.encoder = classifier, first(), Encoder(encoder)
        gain = 1 + self.overshoot  # a tanh never reaches black, so L1 would push it until it died
        self.decoder = Decoder(decoder, size, gain)
        if self.decoder_size:
            self.first.normalise = nn.Sequential(Shrink(size), self.first.normalise)
            self.encoder, self.decoder = CoarseEncoder(encoder), CoarseDecoder(decoder, size, gain)
            self.encoder.size = size
        if self.entropy_weight == "auto":
            self.decoder.register_buffer("eps", torch.tensor(EPS_RANGE[0]))

    def train_first(self, batches: Iterable[Any], lr: float = 3e-3) -> None:
        """Train C_0 beforehand, and freeze it. The hybrids swap only what it has learned."""
        optimiser = torch.optim.Adam(self.first.parameters(), lr)
        device, images = next(self.first.parameters()).device, None
        for images, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(self.first(images.to(device)), labels.to(device)).backward()
            optimiser.step()
        if images is not None and self.running_statistics:  # BatchNorm's averages lag the weights
            for layer in self.first.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.momentum = 1.0  # as torch's update_bn, which waits for the device
            self.first.train()(images.to(device))
        self.first.requires_grad_(False).eval().zero_grad()

    def train(self, mode: bool = True) -> "EntropicAugmentation":
        super().train(mode)
        self.first.train(mode and next(self.first.parameters()).requires_grad)
        return self

    def optimiser(
        self, lr: float = 3e-3, decoder_lr: float = 0, decoder_momentum: float = 0.5, **options: Any
    ) -> torch.optim.Adam:
        """Adam for all four networks. A `decoder_lr` is for all but the final classifier."""
        rate, betas = decoder_lr or lr, (decoder_momentum, 0.999)  # quick to answer a new trace
        groups: list[dict[str, Any]] = [{"params": self.final.parameters()}]
        groups.append({"params": self.first.parameters(), "lr": rate})
        for network in (self.encoder, self.decoder):
            groups.append({"params": network.parameters(), "lr": rate, "betas": betas})
        return torch.optim.Adam(groups, lr, **options)

    def forward(self, x: Tensor, y: Tensor, offsets: Tensor | None = None) -> tuple[Terms, Terms]:
        """Every weighted loss, and what to watch. Each loss reaches only its own networks."""
        ours = self.decoder_batch or self.gate or self.transplant or self.train_on_hybrids
        ours = ours or self.entropy_weight == "auto" or not (self.running_statistics and self.swap)
        if ours or offsets is not None or not isinstance(self.final, Classifier):
            return our_step(self, x, y, offsets)
        weights = (self.alpha, self.beta, self.gamma), (self.entropy_weight, self.mu, self.nu)
        return figure_2(self.first, self.encoder, self.decoder, self.final, x, y, *weights)

    def redraw(self, x: Tensor, codes: list[Tensor], f: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The entropic images, what the decoder drew for them, and any gate."""
        if not self.gate:
            drawn = self.decoder(codes, f)[1]
            return drawn, drawn, None
        # The drawing replaces x only where a seventh channel, the gate, is open. F_0 knows the
        # label, which the drawing would leak, so zeros stand in for it.
        _, drawn, gate = self.decoder(codes, torch.zeros_like(f))
        return x.lerp(drawn, gate), drawn, gate

    @torch.no_grad()
    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        """Images, their hybrids and their entropic images, to look at. Call `eval()` first."""
        E, D, x2, f1 = self.encoder, self.decoder, x1.roll(1, 0), self.first.features(x1)
        hybrids = {"x2": x2, "x1 with x2's shortcut": D(E(x1), f1.roll(1, 0))[0]}
        hybrids["x2 with x1's shortcut"] = D(E(x2), f1)[0]
        entropic = self.redraw(x1, E(x1), f1)[0]
        return {"x1": x1, **(hybrids if self.swap else {}), "entropic x1": entropic}


def our_step(m: EntropicAugmentation, x: Tensor, y: Tensor, offsets: Any) -> tuple[Terms, Terms]:
    """Figure 2 with our additions. Any `offsets` are those of --balance-cues."""
    C0, E, D, Cf = m.first, m.encoder, m.decoder, m.final
    features = C0.features(x)
    first_logits = C0.head(features).float()
    losses, watched = {"first_ce": F.cross_entropy(first_logits, y)}, {}

    def laid_out(images: Tensor) -> Tensor:  # a network that is not ours may call `view`
        return images if isinstance(Cf, Classifier) else images.contiguous()

    def judge(classifier: nn.Module, images: Tensor) -> Tensor:
        return fixed(classifier, laid_out(images), m.running_statistics).float()

    # Only n images go through Eq. 1 and Eq. 2, which saves most of a step's time.
    n = math.ceil(m.decoder_batch / (dist.get_world_size() if dist.is_initialized() else 1))
    n, f, eps = n or len(x), features.detach(), m.entropy_weight
    x1, f1, codes = x[:n], f[:n], E(x[:n])
    if m.swap:
        reconstructed, hybrids = D(codes, f1)[0], D(codes, neighbours(f1))[0]
        logits, x2_logits = judge(C0, hybrids), neighbours(first_logits[:n])
        weights = m.alpha, m.beta, m.gamma
        losses |= equation_1(x1, codes, reconstructed, E(hybrids), logits, x2_logits, *weights)

        # The gate does not see F_0, so only the encoder can tell it where the shortcut is.
        # With a gate, therefore, Eq. 2 trains the encoder too.
        read = codes if m.gate else [code.detach() for code in codes]
        entropic, drawn, gate = m.redraw(x1, read, f1)
        if eps == "auto":  # above a fifth of the gate's cost, the gate would open on the object
            top = m.gate / 5 or EPS_RANGE[1]
            eps = watched["eps"] = steer(D.get_buffer("eps"), drawn, x1, hybrids, top)
        entropic_codes, logits = fixed(E, entropic), judge(Cf, entropic)
        losses |= equation_2(entropic, hybrids, codes, entropic_codes, logits, eps, m.mu, m.nu)
        if m.gate:  # an open gate costs, and the drawing goes on learning behind a closed one
            losses |= {"gate": m.gate * gate.abs().mean(), "drawn": image_distance(drawn, hybrids)}
    else:  # with no hybrids, the entropic image is held near the original
        entropic = m.redraw(x1, codes, f1)[0]
        losses["identity"], logits = m.alpha * image_distance(entropic, x1), judge(Cf, entropic)
        losses["uniform_ce"] = eps * uniform_cross_entropy(logits)

    with torch.no_grad():  # what the final classifier sees
        if m.gate:
            entropic, _, gate = m.redraw(x, E(x), f)
        elif n < len(x):  # draw the rest too
            entropic = torch.cat([entropic, m.redraw(x[n:], E(x[n:]), f[n:])[0]])
        removed = x - entropic  # mostly the shortcut
        if m.gate and m.decoys:  # with several scars, an image's own tells nothing
            pasted = with_decoys(x, gate, m.decoys)
            entropic = m.redraw(pasted, E(pasted), f)[0]
        if m.transplant:  # add a random share of another image's
            entropic = entropic + torch.rand(len(x), 1, 1, 1, device=x.device) * neighbours(removed)
        parts = [x1, entropic, hybrids] if m.train_on_hybrids else [x1, entropic]
        seen = laid_out(torch.cat(parts))
    rows = torch.cat([torch.arange(len(part), device=y.device) for part in parts])  # of x and y
    final_logits = Cf(seen).float() + (0 if offsets is None else offsets[rows])
    losses["final_ce"] = F.cross_entropy(final_logits, y[rows])
    return losses, {"entropy": entropy(logits.detach())} | watched


# The loop


def build_classifier(args: Any, size: int, class_count: int, arch: Any, download: bool) -> Any:
    """The final classifier that the flags describe. With `download`, it is ready to train."""
    if arch in ARCHS:
        model = own_classifier(str(arch), args.width, (size, size), class_count, args.weights)
    else:
        encoder, last = support.training.backbones.backbone(
            arch, size, class_count, download, args.attend
        )
        extractor = nn.Sequential(encoder, nn.Unflatten(1, (-1, 1, 1)))  # a map of one place
        parts = extractor, last.in_features, nn.Sequential(nn.Flatten(), last)
        model = Classifier(parts, nn.Identity())
    if download and args.weights:
        support.training.backbones.load_weights(args.weights, model.extractor)
    return model


class Plain(nn.ModuleDict):
    """The final classifier alone, on the originals."""

    def forward(self, x: Tensor, y: Tensor, offsets: Tensor | None = None) -> tuple[Terms, Terms]:
        logits = self["final"](x).float() + (0 if offsets is None else offsets)
        return {"final_ce": F.cross_entropy(logits, y)}, {}

    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        return {"x1": x1}


def build_step(args: argparse.Namespace, final: nn.Module, size: int, class_count: int) -> Any:
    if args.method not in ("entropic", "no-disentanglement", "no-entropy"):
        return Plain({"final": final})
    options = {f.name: getattr(args, f.name) for f in fields(EntropicAugmentation) if f.kw_only}
    if args.arch not in ARCHS:  # beside a backbone, the other networks are the small ones
        options["arch"] = "stridenet"
    step = EntropicAugmentation(final, class_count, size, **options)
    step.swap = args.method != "no-disentanglement"
    return step


def build_optimiser(step: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.optimiser == "sgd":
        return torch.optim.SGD(step.parameters(), args.lr, momentum=0.9, fused=args.fused)
    if isinstance(step, EntropicAugmentation):
        return step.optimiser(args.lr, args.decoder_lr, args.decoder_momentum, fused=args.fused)
    return torch.optim.Adam(step.parameters(), args.lr, fused=args.fused)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: "datasets.Data | None" = None,
    on_epoch: Callable[[dict[str, float]], Any] | None = None,
) -> dict[str, Any] | None:
    """Train as `parse_args` describes, but with any final classifier or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    with support.training.run.Run("entropic_aug", args, on_epoch, dataset=data, arch=arch) as run:
        args, is_new = run.args, not run.saved
        if run.needs_data:
            run.start(data or datasets.load(args.dataset, **run.data_options))
        if run.result:  # it had finished already
            return run.result

        shape = run.size, run.class_count
        final = build_classifier(args, *shape, args.arch if arch is None else arch, is_new)
        run.freeze(final.extractor)
        step = run.place(build_step(args, final, *shape))
        optimiser = build_optimiser(step, args)
        run.track(step, optimiser)
        if args.method != "plain" and args.weights and is_new:
            support.training.backbones.load_weights(args.weights, step.first.extractor)
        if args.method != "plain" and args.first_steps:  # a resumed run has had them
            batches = (run.random_batch() for _ in range(args.first_steps if is_new else 0))
            step.train_first(map(run.floats, batches), args.decoder_lr or args.lr)

        forward, steps = run.accelerate(step), len(run.batches()[: args.epoch_steps])
        epochs = args.epochs or min(math.ceil(FAST_STEPS / steps), 100)  # more for a small set
        for _ in run.epochs(epochs, steps):
            for batch in run.steps(run.batches()[:steps]):
                images, labels = run.floats(batch, augment=True)
                with torch.autocast(run.device.type, torch.bfloat16, args.bf16):
                    losses, watched = forward(images, labels, run.offsets(batch))
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()
                optimiser.step()
                run.log(losses | watched)
            run.score(final)
            run.save_samples(step.eval().figure_3(run.floats(run.shown)[0]))
            run.save()
        if run.out_of_time:
            return None
        if args.method == "plain":
            return run.finish(final)
        with support.files.replacing(run.out / "shortcuts.pt") as file:
            torch.save(run.record | shortcuts(step.eval(), run), file)
        return run.finish(final, "Raise --entropy-weight if samples.png ends with the shortcut.")


def shortcuts(step: EntropicAugmentation, run: "support.training.run.Run") -> dict[str, Tensor]:
    """Ours. Averaged over a class, what the decoder removes is a picture of the shortcut."""
    rows, labels = [], run.data.train.labels
    for label in labels.unique():
        members, pairs = (labels == label).nonzero()[:, 0], []
        for batch in members[:: 1 + len(members) // 200].split(run.args.batch_size):
            x = run.floats(batch)[0]
            pair = torch.cat([x, step.figure_3(x)["entropic x1"]], dim=1)
            pairs.append(F.adaptive_avg_pool2d(pair.cpu(), min(run.size, 64)))
        x, entropic = torch.cat(pairs).chunk(2, dim=1)
        change = (x - entropic).mean(0, keepdim=True)
        rows.append(torch.cat([change, x[[0, -1]], entropic[[0, -1]]]))
    removed, originals, entropic = torch.stack(rows).half().split([1, 2, 2], dim=1)  # a row a class
    pictures = {"removed": removed[:, 0], "originals": originals, "entropic": entropic}
    return {"labels": labels.unique().cpu()} | pictures


def load_networks(run_or_file: str | Path, arch: str | nn.Module | None = None) -> Any:
    """A run's step, with all its networks, on the CPU and in eval mode."""
    saved = support.training.saved.read_saved(Path(run_or_file), "entropic_aug")
    args, classes = argparse.Namespace(**saved["config"]), saved["data"]["classes"]
    if args.method == "ldd":
        flag = f"--model benchmarks/baselines.py:load_model={run_or_file}"
        raise ValueError(f"LDD has two encoders, which only its own script can build: give {flag}")
    shape = saved["data"]["image_size"], len(classes)
    arch = support.training.backbones.saved_arch(args.arch, arch)
    final = build_classifier(args, *shape, arch, download=False)
    final.classes, final.image_size = classes, shape[0]
    step = build_step(args, final, *shape)
    support.training.saved.restore(step, saved["networks"])
    return step.eval()


def load_model(run_or_file: str | Path, arch: str | nn.Module | None = None) -> Classifier:
    """A run's final classifier. If that was a network of your own, pass it again as `arch`."""
    return load_networks(run_or_file, arch).final


# Presets and flags

PAPER = {  # supplement, sections C and D
    "arch": "resnet18-cifar",
    "width": 1.0,
    "epochs": 100,
    "batch_size": 128,
    "optimiser": "adam",
    "lr": 1e-4,
    "schedule": "constant",
    **{"alpha": 1.0, "beta": 0.1, "gamma": 0.1},  # Eq. 1
    **{"entropy_weight": 0.001, "mu": 1.0, "nu": 0.1},  # Eq. 2
    "decoder_momentum": 0.9,
    "running_statistics": True,
    **dict.fromkeys(["first_steps", "decoder_batch", "decoder_size", "decoys", "crop_padding"], 0),
    **dict.fromkeys(["overshoot", "leak", "gate"], 0.0),
    **dict.fromkeys(["transplant", "instance_norm", "train_on_hybrids", "flip"], False),
}
PLANTED = "colored-mnist-mean", "colored-patch-cifar10", "located-patch-cifar10"
PAPER_DATASETS = {name: {"arch": "lenet"} for name in PLANTED}  # as changes to PAPER
PAPER_DATASETS["bar"] = {"arch": "resnet18", "weights": "imagenet"}
PAPER_METHODS: dict[str, dict[str, Any]] = {
    "entropic": {},
    "plain": {"optimiser": "sgd", "lr": 1e-3},
    "no-disentanglement": {},
    "no-entropy": {"beta": 1.0, "gamma": 1.0},
}
FAST = {
    "arch": "stridenet",
    "epoch_steps": 350,
    "schedule": "linear",
    "gamma": 0.03,
    "entropy_weight": "auto",
    "first_steps": 100,
    "decoder_batch": 16,
    "decoder_momentum": 0.5,
    "overshoot": 0.03,
}
FAST_DIGITS = {
    "epochs": 4,
    "batch_size": 48,
    "lr": 3e-3,
    "overshoot": 0.01,
    "leak": 0.01,
    "instance_norm": True,
    "train_on_hybrids": True,
}
FAST_PHOTOS = {"epochs": 5, "batch_size": 64, "lr": 2e-3, "transplant": True}
GATED = {"gate": 0.15, "decoys": 8}  # on photographs, where the decoder is shallow_unet's
FAST_STEPS = 1750  # of a run on your own images, whose number the preset cannot know
PRETRAINED = {"epoch_steps": None, "decoder_batch": 0}
COARSE = {"decoder_size": 32, "decoder_lr": 2e-3}


def preset(args: argparse.Namespace) -> dict[str, Any]:
    digits = datasets.has_digits(args.dataset)
    name, row = support.training.flags.preset_row(args, args.dataset in PAPER_DATASETS, digits)
    if row == "paper":
        changes = PAPER_DATASETS.get(args.dataset, {}) | PAPER_METHODS[args.method]
    elif row == "pretrained":  # --weights starts the paper's networks, which have no coarse copy
        changes = FAST | support.training.flags.pretrained_preset(args, digits) | PRETRAINED
        changes |= {} if args.weights else COARSE
    elif row == "digits":
        changes = FAST | FAST_DIGITS | ({"epochs": 2} if args.dataset == "drawn-digits" else {})
    else:
        shallow = args.arch == "stridenet" or args.arch not in ARCHS
        changes = FAST | FAST_PHOTOS | (GATED if shallow and not args.decoder_size else {})
        changes |= {} if args.dataset in datasets.DATASETS else {"epochs": None}
    if args.arch and args.arch not in ARCHS:
        changes |= {"weights": None}
    if args.method == "no-disentanglement" and row != "paper":  # it has no hybrids to steer by
        changes |= {"train_on_hybrids": False, "gate": 0.0, "decoys": 0}
        changes |= {"entropy_weight": 0.001 if row == "digits" else 0.03}
    changes |= {"entropy_weight": 0.0, "nu": 0.0} if args.method == "no-entropy" else {}
    return PAPER | {"preset": name} | changes


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else support.training.flags.at_least(0)(text)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    number, count = support.training.flags.at_least(0), support.training.flags.at_least(0, int)
    add = parser.add_argument_group("method").add_argument
    add("--method", choices=PAPER_METHODS, default="entropic", help="the method, or a comparison")
    add("--entropy-weight", type=number_or_auto, help="eps in Eq. 2; or auto, which is ours")
    add("--alpha", type=number, help="Eq. 1: the weight of the reconstruction")
    add("--beta", type=number, help="Eq. 1: of the hybrid's code")
    add("--gamma", type=number, help="Eq. 1: of the first classifier's consistency")
    add("--mu", type=number, help="Eq. 2: of the expected image")
    add("--nu", type=number, help="Eq. 2: of the entropic image's code")
    about = "attack the classifiers under their own BatchNorm statistics, not the batch's"
    add("--running-statistics", action=argparse.BooleanOptionalAction, help=about)
    add("--first-steps", type=count, help="train C_0 this long, then freeze it; 0 is alongside")

    add = parser.add_argument_group("our additions").add_argument
    switch = argparse.BooleanOptionalAction
    add("--gate", type=number, help="redraw only through a gate, at this cost an area; 0 is off")
    add("--decoys", type=count, help="with --gate: paste in and erase this many more shortcuts")
    add("--train-on-hybrids", action=switch, help="show the final classifier the hybrids too")
    add("--transplant", action=switch, help="add to an entropic image what another one lost")
    add("--instance-norm", action=switch, help="normalise the encoder's first stage per image")
    add("--decoder-momentum", type=number, help="Adam's beta_1 for encoder and decoder")
    add("--decoder-lr", type=number, help="Adam's for all but the final classifier (default: --lr)")
    add("--overshoot", type=number, help="let the decoder reach past black and white")
    add("--leak", type=number, help="the slope that leads a saturated decoder back to grey")
    add("--decoder-batch", type=count, help="images a step for Eq. 1 and 2; 0 is all")
    add("--decoder-size", type=count, help="redraw at this many pixels, and keep the finer detail")
    add(
        "--width",
        type=support.training.flags.at_least(1 / 32),
        help="scales all but pretrained layers",
    )
    add(
        "--epoch-steps",
        type=support.training.flags.at_least(1, int),
        help="end each epoch after these",
    )

    support.training.flags.add_run_flags(parser, datasets.DATASETS, ARCHS)
    args = support.training.flags.parse_run_flags(parser, argv, preset, datasets.locate)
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
    support.training.flags.train_command(parse_args, train)


if __name__ == "__main__":
    main()
