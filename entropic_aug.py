"""Entropic adversarial data augmentation: erase whatever a classifier finds easiest.

A first classifier learns the shortcut, as any classifier would. An encoder and a decoder learn to
take an image apart into that shortcut and all the rest. The decoder then redraws the image so that
a final classifier is as unsure of it as possible, while changing as little as it can, and the
cheapest thing to change is the shortcut. The final classifier trains on these entropic images as
well as the originals, so it must learn the rest too. Only it is needed afterwards.

Duboudin, Dellandréa, Abgrall, Hénaff and Chen, "Look Beyond Bias with Entropic Adversarial Data
Augmentation", 2022. Equation, figure and table numbers are theirs.

    python entropic_aug.py --dataset colored-patch-cifar10 --preset paper --out runs/paper
    python entropic_aug.py --dataset colored-patch-cifar10 --preset fast --out runs/fast

The first is their Table V, for a GPU. The second is our variant, for a laptop.
Then look at samples.png in the run folder: the shortcut should be gone from the entropic images.
For a loop of your own, take `AsPublished`, or `EntropicAugmentation` for our variant.

The file has the paper's networks, equations and step, then the loop, saving and the flags. If you
want only the paper, stop at the heading "Our additions": the few calls that lead below it change no
step of `--preset paper`. To train, the file needs datasets.py beside it.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

__all__ = ["AsPublished", "EntropicAugmentation", "figure_2", "entropy", "uniform_cross_entropy"]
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
    """torchvision's network and names, at any width. CIFAR's stem keeps the resolution.

    Its F is the map before the pooling, since a pooled vector would lose where a shortcut is.
    """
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

    def __init__(self, stages: Stages, size: Size) -> None:
        super().__init__(stages)
        self.size = size

    def forward(self, codes: Codes, features: Tensor) -> tuple[Tensor, ...]:
        x = features
        for stage, code in zip(self, reversed(codes), strict=True):
            x = F.interpolate(x, code.shape[2:])
            x = stage(torch.cat([x, code], dim=1))
        if x.shape[2:] != self.size:  # strides leave an odd size one pixel out
            x = F.pad(x, [0, self.size[1] - x.shape[3], 0, self.size[0] - x.shape[2]], "replicate")
        images = (x.float() + 1) / 2  # from [-1, 1] back to [0, 1]
        return images.split(3, dim=1)


class Arch(NamedTuple):
    classifier: Callable[[int, Size, int], Parts]
    stages: Callable[[int, Size, int], tuple[Stages, Stages]]  # of the encoder and the decoder


ARCHS = {
    "lenet": Arch(lenet, table_4),
    "resnet18": Arch(resnet18, unet),
    "resnet18-cifar": Arch(partial(resnet18, cifar=True), unet),
}


def own_classifier(settings: argparse.Namespace, size: Size, class_count: int) -> Classifier:
    """One of ARCHS. Pretrained weights come in one width, and with ImageNet's normalisation."""
    w = 32 if settings.weights else round(32 * settings.width)
    parts = ARCHS[settings.arch].classifier(w, size, class_count)
    return Classifier(parts, Normalise(imagenet=bool(settings.weights)))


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


def neighbours(batch: Tensor) -> Tensor:
    """From x_1 to x_2: for each image, the one before it in the batch, which comes shuffled."""
    return batch.detach().roll(1, 0)


def fixed(network: nn.Module) -> Callable[[Tensor], Any]:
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
    As printed, the second term pulls on both codes. x_1 and C_0's answer on x_2 are fixed targets.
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
    entropic_codes = fixed(E)(entropic)
    logits = judge(Cf, entropic, running_statistics)
    losses = {
        "uniform_ce": eps * uniform_cross_entropy(logits),
        "expected_image": mu * image_distance(entropic, hybrids),
        "entropic_code": nu * code_distance(entropic_codes, detached(codes)),
    }
    return losses, entropy(logits.detach())


def no_disentanglement(
    Cf: nn.Module, entropic: Tensor, x1: Tensor, alpha: float, eps: float, running_statistics: bool
) -> tuple[Terms, Tensor]:
    """Table II's first ablation, in place of both equations: stay near the original instead."""
    identity = alpha * image_distance(entropic, x1)
    logits = judge(Cf, entropic, running_statistics)
    losses = {"identity": identity, "uniform_ce": eps * uniform_cross_entropy(logits)}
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
    disentangle: bool = True,  # False is Table II's first ablation. Its second has eps = nu = 0.
) -> tuple[Terms, Terms]:
    """One step, as published."""
    # The first classifier learns as any classifier would, and so learns the shortcut.
    features = C0.features(x1)
    first_logits = C0.head(features).float()
    first_ce = F.cross_entropy(first_logits, y)

    codes = E(x1)
    f1 = features.detach()
    if disentangle:
        # Eq. 1 trains the encoder and the decoder.
        eq_1, hybrids = equation_1(
            C0, E, D, x1, codes, f1, first_logits, weights_1, running_statistics
        )
        # Eq. 2 trains the decoder alone, so the codes are detached.
        entropic = D(detached(codes), f1)[1]
        eq_2, doubt = equation_2(E, Cf, entropic, hybrids, codes, weights_2, running_statistics)
        drawing = eq_1 | eq_2
    else:
        entropic = D(codes, f1)[1]
        alpha = weights_1[0]
        eps = weights_2[0]
        drawing, doubt = no_disentanglement(Cf, entropic, x1, alpha, eps, running_statistics)

    # The final classifier learns from the originals and the entropic images.
    final_logits = Cf(torch.cat([x1, entropic.detach()]).contiguous()).float()
    final_ce = F.cross_entropy(final_logits, torch.cat([y, y]))
    return {"first_ce": first_ce, **drawing, "final_ce": final_ce}, {"entropy": doubt}


class AsPublished(nn.Module):
    """The paper's method around any `classifier` from RGB in [0, 1] to logits. See examples/.

    It brings its own first classifier, encoder and decoder: Table IV's, unless you name an `arch`.
    The keywords, and their defaults, are the flags in `add_method_flags`. But `weights` only makes
    the first classifier ready for ImageNet's: it is for you to load them.
    """

    def __init__(
        self,
        classifier: nn.Module,
        class_count: int,
        image_size: int | Size,
        stages: Callable[[int, Size, int], tuple[Stages, Stages]] | None = None,  # if not arch's
        **keywords: object,
    ) -> None:
        super().__init__()
        settings = self.settings = with_defaults(add_method_flags, keywords)
        settings.arch = settings.arch or "lenet"
        if settings.method not in WITH_A_DECODER:
            raise ValueError(f"method must be one of {sorted(WITH_A_DECODER)}")
        if settings.method == "no-entropy" and settings.entropy_weight:
            raise ValueError(
                f"for no-entropy, pass the ablation's weights: {METHODS['no-entropy']}"
            )
        if settings.entropy_weight == "auto" and type(self) is AsPublished:
            raise ValueError("`auto` is not in the paper: give a number, or use our variant")
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        with torch.device("meta"):  # a network with no weights, only to count F_0's channels
            channels = own_classifier(settings, size, class_count).channels
        stages = stages or ARCHS[settings.arch].stages
        encoder, decoder = stages(round(32 * settings.width), size, channels)

        self.final = classifier
        self.first = own_classifier(settings, size, class_count)
        self.encoder = Encoder(encoder)
        self.decoder = Decoder(decoder, size)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Terms, Terms]:
        """Every weighted loss, and what to watch."""
        settings = self.settings
        return figure_2(
            self.first,
            self.encoder,
            self.decoder,
            self.final,
            x,
            y,
            weights_1=(settings.alpha, settings.beta, settings.gamma),
            weights_2=(settings.entropy_weight, settings.mu, settings.nu),
            running_statistics=settings.running_statistics,
            disentangle=settings.method != "no-disentanglement",
        )

    def parameter_groups(self, lr: float) -> list[dict[str, object]]:
        """The optimiser's groups for all but the final classifier."""
        networks = self.first, self.encoder, self.decoder
        return [{"params": network.parameters(), "lr": lr} for network in networks]

    def optimiser(self, lr: float = 1e-4) -> torch.optim.Adam:
        """For a loop of your own. The paper has Adam, with one rate for all four networks."""
        return torch.optim.Adam(self.parameters(), lr)

    def train_first(self, batches: Iterable[Sequence[Tensor]], lr: float = 3e-3) -> None:
        """Train C_0 beforehand on batches of images and labels, and freeze it (section IV-A).

        The hybrids swap only what it has learned by then.
        """
        optimiser = torch.optim.Adam(self.first.parameters(), lr)
        device = next(self.first.parameters()).device
        images = None
        for images, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(self.first(images.to(device)), labels.to(device)).backward()
            optimiser.step()
        if images is not None and self.settings.running_statistics:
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

    def redraw(self, x: Tensor, f: Tensor) -> Tensor:
        """The entropic images of x, whose features under F_0 are f."""
        return self.decoder(self.encoder(x), f)[1]

    @torch.no_grad()
    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        """Images, their hybrids and their entropic images, to look at. Call `eval()` first."""
        f1 = self.first.features(x1)
        rows = {"x1": x1}
        if self.settings.method != "no-disentanglement":
            x2 = rows["x2"] = x1.roll(1, 0)
            rows["x1 with x2's shortcut"] = self.decoder(self.encoder(x1), f1.roll(1, 0))[0]
            rows["x2 with x1's shortcut"] = self.decoder(self.encoder(x2), f1)[0]
        rows["entropic x1"] = self.redraw(x1, f1)
        return rows


class Plain(nn.Module):
    """--method plain: the final classifier alone, on the originals."""

    def __init__(self, final: Classifier) -> None:
        super().__init__()
        self.final = final

    def forward(self, x: Tensor, y: Tensor) -> tuple[Terms, Terms]:
        return {"final_ce": F.cross_entropy(self.final(x.contiguous()).float(), y)}, {}

    def figure_3(self, x1: Tensor) -> dict[str, Tensor]:
        return {"x1": x1}


# The training loop. All that is above needs torch alone, so this file can be imported by itself.
# To train, it needs our datasets.py beside it, which is not Hugging Face's library of that name.

BESIDE = Path(__file__).with_name("datasets.py")
HAS_DATASETS = BESIDE.is_file() and b"def add_data_flags" in BESIDE.read_bytes()
NEEDS_DATASETS = "to train or to open a run, copy noshortcuts' datasets.py beside this script"
if TYPE_CHECKING or (HAS_DATASETS and not __package__):
    import datasets
elif HAS_DATASETS:  # installed, or copied into a package
    from . import datasets
elif __name__ == "__main__":
    raise SystemExit(f"error: {NEEDS_DATASETS}")

# The run's progress, from 0 to 1 -> the share of its highest learning rate that each group gets
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # constant, then to 0 in the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}
SAVE_EVERY = 30  # seconds. On a GPU, writing a checkpoint can take longer than an epoch.


def build_classifier(
    args: argparse.Namespace, size: int, class_count: int, arch: str | nn.Module, download: bool
) -> Classifier:
    """The final classifier. Without `download`, a pretrained one waits for a checkpoint."""
    if args.arch in ARCHS:
        model = own_classifier(args, (size, size), class_count)
        if download and args.weights:
            load_weights(args.weights, model.extractor)
        return model
    # One of timm's, or the user's own. Its features are taken as a map of one place.
    backbone = datasets.toolkit("networks", f"--arch {args.arch}").backbone
    encoder, last = backbone(args, arch, size, class_count, download)
    extractor = nn.Sequential(encoder, nn.Unflatten(1, (-1, 1, 1)))
    head = nn.Sequential(nn.Flatten(), last)
    return Classifier(Parts(extractor, last.in_features, head), nn.Identity())


def load_weights(source: str, resnet: nn.Module) -> None:
    """On BAR, the paper starts both classifiers from ImageNet's. The toolkit reads other files."""
    if source == "imagenet":
        resnet.load_state_dict(datasets.imagenet_resnet18())
    else:
        datasets.toolkit("networks", "a file of --weights").load_weights(source, resnet)


def build_method(
    args: argparse.Namespace, final: Classifier, size: int, class_count: int
) -> AsPublished | Plain:
    """All the networks, as one module whose `forward` is the training step."""
    if args.method not in WITH_A_DECODER:
        return Plain(final)
    settings = {key: getattr(args, key) for key in defaults_of(add_method_flags)}
    if args.arch not in ARCHS:  # beside a network from elsewhere, the other three are small ones
        settings |= {"arch": "stridenet", "weights": None}
    if has_additions(args):
        settings |= {key: getattr(args, key) for key in defaults_of(add_our_flags)}
        return EntropicAugmentation(final, class_count, size, **settings)
    return AsPublished(final, class_count, size, **settings)


def build_optimiser(
    final: Classifier, method: nn.Module, args: argparse.Namespace
) -> torch.optim.Optimizer:
    groups: list[dict[str, object]] = [
        {"params": final.extractor.parameters(), "lr": args.lr},
        {"params": final.head.parameters(), "lr": args.head_boost * args.lr},
    ]
    if isinstance(method, AsPublished):
        groups += method.parameter_groups(args.lr)
    if args.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    return torch.optim.Adam(groups, fused=True)


def start_first_classifier(
    method: AsPublished, split: datasets.Split, args: argparse.Namespace, is_new: bool
) -> None:
    """Give C_0 any pretrained weights. With --first-steps, train it now and freeze it."""
    if is_new and method.settings.weights:
        load_weights(args.weights, method.first.extractor)
    if args.first_steps:
        steps = args.first_steps if is_new else 0  # a resumed run has had them, and only freezes it
        indices = (datasets.random_batch(split, args.batch_size) for _ in range(steps))
        batches = (datasets.take_batch(split, index, args.device) for index in indices)
        method.train_first(batches, args.decoder_lr or args.lr)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[datasets.Metrics], object] | None = None,
) -> datasets.Saved | None:
    """Train as `parse_args` describes, but with any final classifier or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    args = datasets.with_own(args, arch=arch, dataset=data)
    datasets.join_processes(args.device)
    earlier = find_run(args)
    if earlier and "test_accuracy" in earlier:  # it has finished
        datasets.check_moved_images(args, data, earlier)
        return earlier
    with datasets.one_job_in(Path(args.out)):
        return fit(args, args.arch if arch is None else arch, data, earlier, on_epoch)


def fit(  # noqa: C901 (the loop stays in one piece)
    args: argparse.Namespace,
    arch: str | nn.Module,
    data: datasets.Data | None,
    checkpoint: datasets.Saved | None,
    on_epoch: Callable[[datasets.Metrics], object] | None,
) -> datasets.Saved | None:
    started = time.monotonic()

    # The data
    data, record = datasets.load_for_run(args, data, checkpoint)
    size = record["data"]["image_size"]
    split = datasets.move(data.train, args.device)
    examples, _ = datasets.take_batch(split, datasets.one_of_each_class(split), args.device)
    steps = datasets.step_count(len(split), args.batch_size)  # of an epoch
    steps = min(steps, args.epoch_steps or steps)
    args.epochs = args.epochs or datasets.epoch_count(steps, args.least_epochs, args.least_steps)

    # The networks
    torch.manual_seed(args.seed)
    final = build_classifier(args, size, len(data.classes), arch, download=not checkpoint)
    method = build_method(args, final, size, len(data.classes))
    layout = datasets.place(method, args.device, args.arch)
    frozen = []
    if args.freeze or args.preset == "pretrained":  # this also settles args.head_boost
        frozen = datasets.toolkit("networks").fine_tune([final.extractor], data.train, args)

    # The optimiser
    optimiser = build_optimiser(final, method, args)
    highest_rates = [group["lr"] for group in optimiser.param_groups]
    history = restore(checkpoint, method, optimiser) if checkpoint else []
    earlier_seconds = history[-1]["seconds"] if history else 0

    datasets.introduce(data, args)
    if isinstance(method, AsPublished):
        print(f"Each step is {'our_step' if has_additions(args) else 'figure_2'}() in this script.")
        start_first_classifier(method, split, args, is_new=not checkpoint)
    losses_of = accelerate(method, args)

    # One step, on the training images at `index`
    def update(index: Tensor) -> Terms:
        x, y = datasets.take_batch(split, index, args.device, args.crop_padding, args.flip)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=args.bf16):
            losses, watched = losses_of(x.contiguous(memory_format=layout), y)
        optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        optimiser.step()
        return {name: value.detach() for name, value in (losses | watched).items()}

    take_step: datasets.Update = update
    if args.compile == "cuda-graph":
        take_step = datasets.as_cuda_graphs(update, optimiser, split)

    saved_at = -math.inf
    for epoch in range(len(history), args.epochs):
        # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
        torch.manual_seed(100_003 * args.seed + epoch + 1)
        method.train()
        for layer in frozen:
            layer.eval()  # or BatchNorm's statistics would move
        totals = torch.zeros((), device=args.device)  # it becomes a sum for each term

        batches = datasets.shuffled_batches(split, args.batch_size)[:steps]
        for step, index in enumerate(datasets.progress_bar(batches, epoch, args.epochs)):
            share = SCHEDULES[args.schedule]((epoch + step / steps) / args.epochs)
            for group, highest in zip(optimiser.param_groups, highest_rates, strict=True):
                group["lr"] = share * highest
            logged = take_step(index)
            totals = totals + torch.stack([*logged.values()])  # reading it now would stall a GPU

        # The test accuracy is only for the curve. The model that is kept is the last epoch's.
        metrics: datasets.Metrics = {"epoch": epoch + 1}
        for name, total in zip(logged, totals.tolist(), strict=True):
            metrics[name] = total / steps
        datasets.check_finite(metrics, method)
        metrics["test_accuracy"] = datasets.accuracy(final, data.test, args.batch_size)
        metrics["seconds"] = earlier_seconds + time.monotonic() - started
        history.append(metrics)
        datasets.report(metrics, on_epoch)

        if datasets.is_time_up(started, args.time_limit):
            break
        if time.monotonic() > saved_at + SAVE_EVERY:
            save(args, record, method, optimiser, history, method.eval().figure_3(examples))
            saved_at = time.monotonic()

    save(args, record, method, optimiser, history, method.eval().figure_3(examples))
    if len(history) < args.epochs:
        return None
    advice = ""
    if isinstance(method, AsPublished):
        save_shortcuts(method, split, args, record)
    if args.method in ("entropic", "no-disentanglement"):
        advice = "If samples.png ends with the shortcut, try a higher --entropy-weight."
    scores = datasets.Saved(
        test_accuracy=history[-1]["test_accuracy"],
        val_accuracy=datasets.accuracy(final, data.val, args.batch_size),
        seconds=earlier_seconds + time.monotonic() - started,
    )
    return finish(args, record, data, scores, advice)


def accelerate(method: nn.Module, args: argparse.Namespace) -> Callable[..., tuple[Terms, Terms]]:
    """`method` itself, unless torchrun or --compile wraps it."""
    step = method
    if datasets.process_count() > 1:  # each has a share of the batch, and gradients are averaged
        may_be_unused = args.arch not in ARCHS
        step = nn.parallel.DistributedDataParallel(method, find_unused_parameters=may_be_unused)
    if args.compile == "default":
        return torch.compile(step, dynamic=False)
    return step


# Saving and resuming. inbiased.py has its own, so that each script stands alone.

EACH_START = {"out", "device", "resume", "time_limit", "bf16", "compile"}  # never a run's own
MAY_MOVE = {"dataset", "data_dir", "images_dir", "columns", "masks"}  # a checksum guards these
RETIRED = "zoom", "balance_cues", "attend", "noise", "entropic_encoder"  # see CHANGELOG.md


def save(
    args: argparse.Namespace,
    record: datasets.Saved,
    method: nn.Module,
    optimiser: torch.optim.Optimizer,
    history: list[datasets.Metrics],
    samples: dict[str, Tensor],
    kept: dict[str, Tensor] | None = None,  # benchmarks/baselines.py may keep an earlier epoch
) -> None:
    """Each file is written whole or not at all. The checkpoint alone is enough to go on from."""
    if datasets.rank() > 0:
        return
    out = Path(args.out)
    weights = {name: tensor.cpu() for name, tensor in method.state_dict().items()}
    model = {**record, "script": "entropic_aug", "config": vars(args), "networks": weights}
    checkpoint = {**model, "optimiser": optimiser.state_dict(), "history": history}
    if kept:
        model["networks"] = {name: tensor.cpu() for name, tensor in kept.items()}
        checkpoint |= {"networks": model["networks"], "method": weights}
    with datasets.replacing(out / "checkpoint.pt") as file:
        torch.save(checkpoint, file)
    with datasets.replacing(out / "model.pt") as file:
        torch.save(model, file)
    with datasets.replacing(out / "metrics.jsonl") as file:
        file.write("".join(f"{json.dumps(metrics)}\n" for metrics in history).encode())
    datasets.draw_samples(samples, out / "samples.png")


def finish(
    args: argparse.Namespace,
    record: datasets.Saved,
    data: datasets.Data,
    scores: datasets.Saved,
    advice: str = "",  # what to try if the model is near chance
) -> datasets.Saved:
    """Write result.json, which marks the run as finished."""
    datasets.warn_if_near_chance(data, scores["test_accuracy"], args.flip, advice)
    result = datasets.Saved(
        format_version=record["format_version"],
        script="entropic_aug",
        config=vars(args),
        data=record["data"],
        warnings=data.warnings,
    )
    result |= scores | datasets.environment(args.device)
    if datasets.rank() == 0:
        with datasets.replacing(Path(args.out, "result.json")) as file:
            file.write(f"{json.dumps(result, indent=2)}\n".encode())
    return result


def read_run(out: str) -> datasets.Saved | None:
    """The result of a finished run in this folder, or else its checkpoint, if it has one."""
    for path in (Path(out, "result.json"), Path(out, "checkpoint.pt")):
        if path.exists():
            return datasets.read_saved(path, "entropic_aug")
    return None


def settings_of(saved: datasets.Saved) -> argparse.Namespace:
    """A setting that a run lacks takes its default, so a new flag leaves old runs readable."""
    args = make_parser().parse_args([])
    args.running_statistics = False  # as it was before there was a flag for it
    vars(args).update(saved["config"])
    if args.epochs is None:  # release 6cbc4a3 had this many steps, and did not record the epochs
        args.least_steps = 1750
    if ":" in args.arch:  # a saved file must never make us run the code that it names
        args.arch = datasets.CUSTOM
    return args


def check_nothing_is_lost(out: Path) -> None:
    """A new run replaces neither another run, nor a file of the user's."""
    for name in ("result.json", *datasets.RUN_FILES):
        if (out / name).exists():
            can_go_on = name in ("result.json", "checkpoint.pt")
            remedy = (
                "add --resume, or choose another --out" if can_go_on else "choose another --out"
            )
            raise datasets.Refusal(f"{out / name} would be lost: {remedy}")


def find_run(args: argparse.Namespace) -> datasets.Saved | None:
    """The run to resume, which must have had these settings, or None for a new run."""
    is_asked = args.resume and datasets.rank() == 0
    earlier = datasets.from_rank_0(read_run(args.out) if is_asked else None)
    if not earlier:
        check_nothing_is_lost(Path(args.out))
        return None

    config = vars(settings_of(earlier)) | earlier["config"]
    for key in RETIRED:
        if config.get(key) and "test_accuracy" not in earlier:
            cause = f"{args.out} used {datasets.flag_of(key)}, which is retired"
            raise datasets.Refusal(f"{cause}: release 4854639 can finish it")
    for key, now in vars(args).items():
        if key in EACH_START | MAY_MOVE or key not in config:
            continue
        # Only the first process has read the run's flags, since another may not share its disk.
        if now not in (None, config[key]) and datasets.rank() == 0:
            raise datasets.Refusal(f"cannot resume {args.out}: {key} was {config[key]}, not {now}")
        setattr(args, key, config[key])
    return earlier


def restore(
    checkpoint: datasets.Saved, method: nn.Module, optimiser: torch.optim.Optimizer
) -> list[datasets.Metrics]:
    """Load the weights and the optimiser's state. Returns the metrics of the epochs done."""
    with datasets.blaming("the saved weights are another network's"):
        method.load_state_dict(checkpoint.get("method") or checkpoint["networks"])
    optimiser.load_state_dict(optimiser.state_dict() | {"state": checkpoint["optimiser"]["state"]})
    for weight, state in optimiser.state.items():
        for name, tensor in state.items():
            if tensor.dim() == 4:  # a fused update needs it in the weight's memory layout
                state[name] = torch.empty_like(weight).copy_(tensor)
    return checkpoint["history"]


def load_networks(
    run_or_file: str | Path, arch: str | nn.Module | None = None
) -> AsPublished | Plain:
    """All of a run's networks, on the CPU and in eval mode."""
    if not HAS_DATASETS:
        raise ImportError(NEEDS_DATASETS)
    saved = datasets.read_saved(Path(run_or_file), "entropic_aug")
    args = settings_of(saved)
    if args.method == "ldd":  # a run of benchmarks/baselines.py
        flag = f"--model benchmarks/baselines.py:load_model={run_or_file}"
        raise datasets.Refusal(f"only LDD's own script can build its two encoders: give {flag}")
    classes = saved["data"]["classes"]
    size = saved["data"]["image_size"]
    if arch is None or args.arch != datasets.CUSTOM:
        arch = args.arch
    final = build_classifier(args, size, len(classes), arch, download=False)
    final.classes = classes
    final.image_size = size
    final.whole = args.whole
    method = build_method(args, final, size, len(classes))
    with datasets.blaming("the saved weights are another network's"):
        method.load_state_dict(saved["networks"])
    return method.eval()


def load_model(run_or_file: str | Path, arch: str | nn.Module | None = None) -> nn.Module:
    """A run's final classifier. If that was a network of your own, pass it again as `arch`."""
    return load_networks(run_or_file, arch).final


# Flags and presets. A setting is declared once, as a flag whose default is the paper's (supplement,
# sections C and D). A preset changes some defaults, and the command line has the last word.

Preset = dict[str, object]
METHODS: dict[str, Preset] = {  # and what the paper changes for each
    "entropic": {},
    "plain": {"optimiser": "sgd", "lr": 1e-3},
    "no-disentanglement": {},
    "no-entropy": {"beta": 1.0, "gamma": 1.0, "entropy_weight": 0.0, "nu": 0.0},
}
WITH_A_DECODER = METHODS.keys() - {"plain"}
PAPER_DATASETS: dict[str, Preset] = {  # LeNet is Table V's. For Table I, give --arch resnet18-cifar
    "colored-mnist-mean": {"arch": "lenet"},
    "colored-patch-cifar10": {"arch": "lenet"},
    "located-patch-cifar10": {"arch": "lenet"},
    "bar": {"arch": "resnet18", "weights": "imagenet"},
}
HELP = """example:
  python entropic_aug.py --dataset located-patch-cifar10 --preset fast

presets:
  paper       The paper's settings, and the default on its data sets. It needs a GPU. It has the
              LeNet of Table V, but a ResNet on BAR; for Table I, add --arch resnet18-cifar.
  fast        Our variant, with small networks and our additions. It takes minutes on a CPU, and is
              the default on other data. Its epochs have 350 steps at most.
  pretrained  Our variant around a pretrained --arch, and the default for one. It needs the toolkit.

A run starts by printing the settings that its preset and flags gave.
"""


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else float(text)


def add_method_flags(parser: argparse.ArgumentParser) -> None:
    """These are the keywords of `AsPublished` too."""
    add = parser.add_argument_group("the method").add_argument
    about = "train the method, the final classifier alone, or an ablation of Table II"
    add("--method", choices=METHODS, default="entropic", help=about)
    about = "in Eq. 1, the weight of the reconstruction (the paper has 1)"
    add("--alpha", type=float, default=1.0, help=about)
    add("--beta", type=float, default=0.1, help="in Eq. 1, the weight of the hybrid's code (0.1)")
    add("--gamma", type=float, default=0.1, help="in Eq. 1, the weight of C_0's consistency (0.1)")
    about = "in Eq. 2, the weight of the entropy term (0.001); `auto` is ours, and steers it"
    add("--entropy-weight", type=number_or_auto, default=0.001, metavar="EPS", help=about)
    add("--mu", type=float, default=1.0, help="in Eq. 2, the weight of the expected image (1)")
    add("--nu", type=float, default=0.1, help="in Eq. 2, the weight of the image's code (0.1)")
    about = "attack a classifier under its running BatchNorm statistics; the paper does not say"
    add("--running-statistics", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--arch", help=f"the networks: {', '.join(ARCHS)}, timm/NAME or FILE.py:FUNCTION")
    add("--weights", help="start resnet18 from `imagenet` or a file; `none` starts from scratch")
    add("--width", type=float, default=1.0, help="scale the channels of all but pretrained layers")


def defaults_of(add_flags: Callable[[argparse.ArgumentParser], None]) -> dict[str, object]:
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return vars(parser.parse_args([]))


def with_defaults(
    add_flags: Callable[[argparse.ArgumentParser], None], keywords: Mapping[str, object]
) -> argparse.Namespace:
    """Keywords -> settings, as if they had been given as these flags."""
    defaults = defaults_of(add_flags)
    unknown = keywords.keys() - defaults.keys()
    if unknown:
        raise TypeError(f"there is no keyword {min(unknown)!r}, only {', '.join(defaults)}")
    return argparse.Namespace(**defaults | dict(keywords))


def make_parser() -> argparse.ArgumentParser:
    if not HAS_DATASETS:
        raise ImportError(NEEDS_DATASETS)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--dataset SOURCE] [--preset NAME] [--method NAME] [other flags]",
        description=__doc__.splitlines()[0],
        epilog=HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        conflict_handler="resolve",  # benchmarks/baselines.py brings another --method
    )
    number = datasets.at_least(0)
    switch = argparse.BooleanOptionalAction
    add_method_flags(parser)
    add_our_flags(parser)
    datasets.add_data_flags(parser)

    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=["paper", "fast", "pretrained"], help="a set of defaults: see below")
    about = "train only the head of a pretrained network, or freeze this share of its layers"
    add("--freeze", type=number, nargs="?", const=1.0, metavar="SHARE", help=about)
    about = "train the first classifier for N steps and then freeze it; with 0, it trains alongside"
    add("--first-steps", type=datasets.at_least(0, int), default=0, metavar="N", help=about)
    about = "how many passes to make over the training images"
    add("--epochs", type=datasets.at_least(1, int), default=100, help=about)
    about = "end each epoch after N steps, even if images are left"
    add("--epoch-steps", type=datasets.at_least(1, int), metavar="N", help=about)
    about = "how many images a step has; under torchrun, each process takes a share of them"
    add("--batch-size", type=datasets.at_least(2, int), default=128, help=about)
    add("--optimiser", choices=["sgd", "adam"], default="adam", help="SGD with momentum, or Adam")
    add("--lr", type=number, default=1e-4, help="the highest learning rate")
    add("--schedule", choices=SCHEDULES, default="constant", help="how the learning rate falls")
    # These have no flag. A preset may leave --epochs to the size of the set, with these bounds,
    # and a new head on a pretrained network may learn `head_boost` times as fast as the rest.
    parser.set_defaults(least_epochs=1, least_steps=0, head_boost=1)

    add = parser.add_argument_group("the run").add_argument
    about = "the seed of the weights, the order and the augmentation (default: 0)"
    add("--seed", type=datasets.at_least(0, int), default=0, help=about)
    add("--out", metavar="DIR", help="the run's folder (default: runs/<data set>-<method>-<seed>)")
    add("--resume", action="store_true", help="go on from that folder's checkpoint, if it has one")
    about = "stop at the end of the first epoch after this time"
    add("--time-limit", type=number, metavar="SECONDS", help=about)
    add("--device", help="where to train (default: cuda, else mps, else cpu)")
    about = "run the training step in bfloat16, but not the scoring (default: on a GPU that has it)"
    add("--bf16", action=switch, help=about)
    about = "torch.compile the step; or, far faster on a GPU, record and replay it as a cuda-graph"
    add("--compile", nargs="?", const="default", choices=["default", "cuda-graph"], help=about)
    return parser


def preset(args: argparse.Namespace) -> Preset:
    """The defaults that --preset changes. If none is named, the network and the data choose it."""
    name = args.preset
    if not name and datasets.starts_pretrained(args):
        name = "pretrained"
    elif not name:
        name = "paper" if args.dataset in PAPER_DATASETS else "fast"

    values: Preset = {"preset": name, "arch": "resnet18-cifar", "freeze": 0.0}
    if name != "paper":
        return values | our_preset(args, name)
    values |= PAPER_DATASETS.get(args.dataset, {})
    values |= METHODS.get(args.method, METHODS["plain"])  # a comparison method starts from `plain`
    if args.arch and args.arch not in ARCHS:  # it brings its own weights
        values["weights"] = None
    return values


def read_flags(
    parser: argparse.ArgumentParser,
    preset: Callable[[argparse.Namespace], Preset],
    argv: list[str] | None,
) -> argparse.Namespace:
    """What the command line leaves open comes from a resumed run, or else from the preset."""
    args = datasets.read_flags(parser, argv)
    earlier = read_run(args.out) if args.resume else None
    if earlier:
        then = vars(settings_of(earlier))
        shared_keys = vars(args).keys() & then.keys()
        open_keys = shared_keys - EACH_START - {"method", "seed"}  # those name the run
        parser.set_defaults(**{key: then[key] for key in open_keys})
    else:
        parser.set_defaults(**preset(args))
    args = datasets.read_flags(parser, argv)

    datasets.check_network_flags(parser, args, ARCHS)
    for key in defaults_of(add_method_flags) | defaults_of(add_our_flags):
        value = getattr(args, key)
        if isinstance(value, int | float) and not 0 <= value < 1e12:
            parser.error(f"{datasets.flag_of(key)} must be 0 or more, and not huge: not {value}")
    if args.width < 1 / 32:
        parser.error("--width must be 1/32 or more")
    if args.arch == "lenet" and args.image_size and args.image_size < 16:
        parser.error("--arch lenet needs an --image-size of 16 or more")
    return args


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings, for `train`."""
    parser = make_parser()
    args = read_flags(parser, preset, argv)
    if args.method == "no-entropy" and args.entropy_weight:
        parser.error("--method no-entropy has no --entropy-weight")
    if args.method in WITH_A_DECODER:
        check_additions(parser, args)
    return args


def main() -> None:
    with datasets.command_line("To go on, run the same command with --resume.", tf32=True):
        args = parse_args()
        datasets.print_result(train(args), args)


# Our additions. Nothing from here on is in the paper, and `--preset paper` trains with none of it.
#
# The final classifier finds the faintest trace of a shortcut, and most of these work against that.
# The rest make a run short enough for a laptop. benchmarks/tuning.md says what each is worth.


def add_our_flags(parser: argparse.ArgumentParser) -> None:
    """These are keywords of `EntropicAugmentation` too. By default, each is off."""
    add = parser.add_argument_group("our additions").add_argument
    switch = argparse.BooleanOptionalAction
    about = "redraw an image only through a gate, whose open area costs this much; 0 is off"
    add("--gate", type=float, default=0.0, help=about)
    about = "with --gate, paste in the shortcuts of N other images, and erase them too"
    add("--decoys", type=int, default=0, metavar="N", help=about)
    about = "show the final classifier the hybrids too"
    add("--train-on-hybrids", action=switch, default=False, help=about)
    about = "add to each entropic image a random share of what the decoder removed from another"
    add("--transplant", action=switch, default=False, help=about)
    about = "normalise the encoder's first stage within each image"
    add("--instance-norm", action=switch, default=False, help=about)
    about = "let the decoder reach this far past black and white"
    add("--overshoot", type=float, default=0.0, help=about)
    about = "let this share of the gradient lead a saturated decoder back to grey"
    add("--leak", type=float, default=0.0, help=about)
    about = (
        "only N images of a process go through Eq. 1 and 2, and are shown as originals; 0 is all"
    )
    add("--decoder-batch", type=int, default=0, metavar="N", help=about)
    about = (
        "redraw a copy of N pixels a side, and keep the finer detail; 0 redraws the image itself"
    )
    add("--decoder-size", type=int, default=0, metavar="N", help=about)
    about = "Adam's beta_1 for the encoder and the decoder"
    add("--decoder-momentum", type=float, default=0.9, help=about)
    about = "the learning rate of all but the final classifier (default: --lr)"
    add("--decoder-lr", type=float, help=about)


def has_additions(args: argparse.Namespace) -> bool:
    off = defaults_of(add_our_flags)
    return args.entropy_weight == "auto" or any(getattr(args, key) != off[key] for key in off)


def has_our_decoder(args: argparse.Namespace) -> bool:
    """stridenet has it, and so has any network from elsewhere."""
    return args.arch == "stridenet" or args.arch not in ARCHS


def check_additions(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuse what cannot work, and any flag that was given but would do nothing."""
    needs_hybrids = args.train_on_hybrids or args.gate or args.entropy_weight == "auto"
    if args.method == "no-disentanglement" and needs_hybrids:
        parser.error(
            "--method no-disentanglement has no hybrids, for a gate, for auto or to train on"
        )
    if args.gate and (args.decoder_size or not has_our_decoder(args)):
        parser.error("--gate needs --arch stridenet's decoder, and no --decoder-size")
    if 0 < args.decoder_size < 16:
        parser.error("--decoder-size must be 0, or 16 or more")
    if args.decoder_momentum >= 1:
        parser.error("--decoder-momentum must be below 1")
    if args.decoder_batch == 1:
        parser.error("--decoder-batch must be 0, or 2 or more: a hybrid needs two images")

    needs = [  # some settings, whether they can act, and what they need for that
        (["leak"], has_our_decoder(args), "--arch stridenet's decoder"),
        (["decoys"], args.gate, "a --gate"),
        (["decoder_momentum"], args.optimiser == "adam", "--optimiser adam"),
        (["beta", "gamma", "mu", "nu"], args.method != "no-disentanglement", "hybrids"),
    ]
    for keys, can_act, need in needs:
        for key in keys:
            was_given = getattr(args, key) not in (0, parser.get_default(key))
            if was_given and not can_act:
                parser.error(f"{datasets.flag_of(key)} does nothing without {need}")


# The presets `fast` and `pretrained`. First the network and the length, which `plain` has too.
FAST: Preset = {"arch": "stridenet", "epoch_steps": 350, "schedule": "linear"}
FAST_DIGITS: Preset = {"epochs": 8, "batch_size": 48, "lr": 3e-3}
FAST_PHOTOS: Preset = {"epochs": None, "least_steps": 4200, "batch_size": 64, "lr": 2e-3}
# Then what they add to the method
FOR_ALL: Preset = {
    "gamma": 0.03,
    "entropy_weight": "auto",
    "decoder_batch": 16,
    "decoder_momentum": 0.5,
    "overshoot": 0.03,
}
FOR_DIGITS: Preset = FOR_ALL | {
    "transplant": True,
    "overshoot": 0.01,
    "leak": 0.01,
    "instance_norm": True,
    "train_on_hybrids": True,
}
FOR_PHOTOS: Preset = FOR_ALL | {"transplant": True, "gate": 0.15, "decoys": 8}
FOR_PRETRAINED: Preset = FOR_ALL | {"decoder_batch": 0}
COARSE: Preset = {"decoder_size": 32, "decoder_lr": 2e-3}


def our_preset(args: argparse.Namespace, name: str) -> Preset:
    digits = datasets.has_digits(args.dataset)
    if name == "pretrained":
        fine_tuning = datasets.toolkit("networks", "a pretrained start").preset(args)
        values = FAST | fine_tuning | {"epoch_steps": None}
        # With --weights, the paper's ResNet and UNet redraw whole images.
        added = FOR_PRETRAINED if args.weights else FOR_PRETRAINED | COARSE
    else:
        values = FAST | (FAST_DIGITS if digits else FAST_PHOTOS)
        added = FOR_DIGITS if digits else FOR_PHOTOS
    if args.method not in WITH_A_DECODER:
        return values
    values |= added | {"first_steps": 100}

    # Leave out whatever the other flags leave no room for.
    if not has_our_decoder(args):
        values |= {"leak": 0.0, "gate": 0.0, "decoys": 0}
    if args.decoder_size:
        values |= {"gate": 0.0, "decoys": 0}
    if args.method == "no-disentanglement":
        values |= {"train_on_hybrids": False, "gate": 0.0, "decoys": 0}
        values["entropy_weight"] = 0.001 if added is FOR_DIGITS else 0.03
    if args.method == "no-entropy":
        values |= {"entropy_weight": 0.0, "nu": 0.0}
    return values


# Networks for a laptop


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


ARCHS["stridenet"] = Arch(stridenet, shallow_unet)


class Overshoot(nn.Module):
    """--overshoot. A tanh never reaches black, so L1 would push it until its gradient died."""

    def __init__(self, overshoot: float) -> None:
        super().__init__()
        self.gain = 1 + overshoot

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * x.float()


class PullInwards(torch.autograd.Function):
    """Its value is 0. It passes a gradient only where that leads x towards 0."""

    @staticmethod
    def forward(context: FunctionCtx, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return torch.zeros_like(x)

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors  # type: ignore[attr-defined]
        return gradient * (gradient * x > 0)


class LeakyTanh(nn.Module):
    """--leak. A tanh's values, but a decoder that has gone blank can recover from its flat ends."""

    def __init__(self, leak: float) -> None:
        super().__init__()
        self.leak = leak

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh() + self.leak * PullInwards.apply(x)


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


# --entropy-weight auto

DRIFT = 0.75  # how far entropic images should be from their hybrids, if the originals are at 1
EPS_RATE = 0.1  # the most by which the logarithm of eps changes in a step
EPS_RANGE = 0.002, 0.1


@torch.no_grad()
def steer(
    eps: Tensor, drawn: Tensor, x: Tensor, hybrids: Tensor, highest: float = EPS_RANGE[1]
) -> Tensor:
    """Change eps in place, and return its new value.

    Taking the shortcut away brings an image nearer to its hybrids, and taking more moves it off
    again. So eps grows while the drawn images are well nearer to them than the originals are,
    and shrinks when they are not.
    """
    drifted = image_distance(drawn, hybrids)
    original = image_distance(x, hybrids)
    error = (DRIFT - drifted / (original + 1e-8)).clamp(min=-1)
    new = (eps * (EPS_RATE * error).exp()).clamp(EPS_RANGE[0], highest)
    eps.copy_(new)
    return new


# --gate. A decoder blurs a photograph, and a shortcut is often a small part of it. So the drawing
# replaces the image only where a seventh channel of the decoder, the gate, is open. Eq. 2 is then
# about that blend, and gains two terms. One is the open area, whose weight is --gate. The other, of
# weight 1, holds the drawing near the hybrid, so that it learns even behind a shut gate.

EPS_PER_GATE = 5  # --gate over the highest automatic eps. More would pay for opening on the object.


def through_gate(D: Decoder, x: Tensor, codes: Codes, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entropic images, what the decoder drew for them, and the gate (0 is shut, 1 open)."""
    # F_0's features tell the label, and a small drawing would soon learn to pass it on. The paper's
    # decoder reads them all the same; here zeros stand in for them.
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


class EntropicAugmentation(AsPublished):
    """Our variant, around any `classifier` from RGB in [0, 1] to logits. See examples/.

    The keywords are the flags in `add_method_flags` and `add_our_flags`. Their defaults here are
    those of `--preset fast` on digits.
    """

    def __init__(
        self, classifier: nn.Module, class_count: int, image_size: int | Size, **keywords: object
    ) -> None:
        keywords = {"arch": "stridenet"} | FOR_DIGITS | keywords
        our_keys = keywords.keys() & defaults_of(add_our_flags).keys()
        ours = with_defaults(add_our_flags, {key: keywords.pop(key) for key in our_keys})
        if ours.gate and (keywords["arch"] != "stridenet" or ours.decoder_size):
            raise ValueError("a gate needs stridenet's decoder, and no decoder_size")
        stages = partial(shallow_unet, outputs=7) if ours.gate else None
        super().__init__(
            classifier, class_count, ours.decoder_size or image_size, stages, **keywords
        )
        self.additions = ours

        first_stage = cast(nn.Sequential, self.encoder[0])
        last_stage = cast(nn.Sequential, self.decoder[-1])
        if ours.instance_norm:  # after MUNIT: an image's overall look must then come from F_0
            *_, last = (layer for layer in first_stage.modules() if isinstance(layer, nn.Conv2d))
            first_stage.append(nn.GroupNorm(last.out_channels, last.out_channels, affine=False))
        if ours.leak and isinstance(last_stage[-1], nn.Tanh):
            last_stage[-1] = LeakyTanh(ours.leak)
        last_stage.append(Overshoot(ours.overshoot))
        if ours.decoder_size:
            size = self.decoder.size
            self.first.normalise = nn.Sequential(Shrink(size), self.first.normalise)
            self.encoder = CoarseEncoder([*self.encoder], size)
            self.decoder = CoarseDecoder([*self.decoder], size)
        is_auto = self.settings.entropy_weight == "auto"
        if is_auto and self.settings.method == "no-disentanglement":
            raise ValueError("without hybrids there is nothing to steer eps by: give a number")
        if is_auto:  # as a buffer, eps is saved with the weights
            self.decoder.register_buffer("eps", torch.tensor(EPS_RANGE[0]))

    def forward(self, x: Tensor, y: Tensor) -> tuple[Terms, Terms]:
        return our_step(self, x, y)

    def redraw(self, x: Tensor, f: Tensor) -> Tensor:
        if self.additions.gate:
            return through_gate(self.decoder, x, self.encoder(x), f)[0]
        return super().redraw(x, f)

    def parameter_groups(self, lr: float) -> list[dict[str, object]]:
        """With a low momentum, the decoder soon answers a new trace of the shortcut."""
        first, encoder, decoder = super().parameter_groups(self.additions.decoder_lr or lr)
        betas = {"betas": (self.additions.decoder_momentum, 0.999)}
        return [first, encoder | betas, decoder | betas]

    def optimiser(
        self,
        lr: float = 3e-3,
        decoder_lr: float | None = None,
        decoder_momentum: float | None = None,
        fused: bool | None = None,
    ) -> torch.optim.Adam:
        """Adam for a loop of your own. The decoder's settings replace those keywords."""
        if decoder_lr is not None:
            self.additions.decoder_lr = decoder_lr
        if decoder_momentum is not None:
            self.additions.decoder_momentum = decoder_momentum
        groups: list[dict[str, object]] = [{"params": self.final.parameters()}]
        return torch.optim.Adam(groups + self.parameter_groups(lr), lr, fused=fused)


def our_step(method: EntropicAugmentation, x: Tensor, y: Tensor) -> tuple[Terms, Terms]:
    """`figure_2` with our additions. With all of them off, it gives the same losses."""
    C0, E, D, Cf = method.first, method.encoder, method.decoder, method.final
    settings = method.settings
    ours = method.additions
    running_statistics = settings.running_statistics
    features = C0.features(x)
    first_logits = C0.head(features).float()
    losses = {"first_ce": F.cross_entropy(first_logits, y)}
    watched = {}

    # --decoder-batch. Only the first n images train the encoder and the decoder, which saves most
    # of the time. The final classifier sees only those as originals, but an entropic image of all.
    n = ours.decoder_batch or len(x)
    f = features.detach()
    x1 = x[:n]
    f1 = f[:n]

    if settings.method == "no-disentanglement":
        entropic = method.redraw(x1, f1)
        terms, doubt = no_disentanglement(
            Cf, entropic, x1, settings.alpha, settings.entropy_weight, running_statistics
        )
        losses |= terms
    else:
        codes = E(x1)
        weights_1 = settings.alpha, settings.beta, settings.gamma
        eq_1, hybrids = equation_1(
            C0, E, D, x1, codes, f1, first_logits[:n], weights_1, running_statistics
        )
        if ours.gate:
            # The gate does not see F_0, so only the encoder can tell it where the shortcut is.
            # That is why these codes are not detached: with a gate, Eq. 2 trains the encoder too.
            entropic, drawn, gate = through_gate(D, x1, codes, f1)
            highest_eps = ours.gate / EPS_PER_GATE
        else:
            entropic = drawn = D(detached(codes), f1)[1]
            highest_eps = EPS_RANGE[1]
        eps = settings.entropy_weight
        if eps == "auto":
            eps = watched["eps"] = steer(D.get_buffer("eps"), drawn, x1, hybrids, highest_eps)
        weights_2 = eps, settings.mu, settings.nu
        eq_2, doubt = equation_2(E, Cf, entropic, hybrids, codes, weights_2, running_statistics)
        losses |= eq_1 | eq_2
        if ours.gate:
            losses["gate"] = ours.gate * gate.abs().mean()  # --overshoot lets a gate dip below 0
            losses["drawn"] = image_distance(drawn, hybrids)

    # Each of these is a version of the whole batch, or of its first n images.
    shown = [x1, entropic_images(method, x, f, entropic)]
    if ours.train_on_hybrids and settings.method != "no-disentanglement":
        shown.append(hybrids)
    final_logits = Cf(torch.cat(shown).detach().contiguous()).float()
    labels = torch.cat([y[: len(images)] for images in shown])
    losses["final_ce"] = F.cross_entropy(final_logits, labels)
    return losses, {"entropy": doubt, **watched}


@torch.no_grad()
def entropic_images(method: EntropicAugmentation, x: Tensor, f: Tensor, done: Tensor) -> Tensor:
    """An entropic image of each of x for the final classifier. The first few are `done` already.

    Only these have the decoys and transplants: samples.png and the logged entropy are without.
    """
    ours = method.additions
    entropic = done
    if ours.gate:  # decoys need every image's gate, so all are drawn again
        entropic, _, gate = through_gate(method.decoder, x, method.encoder(x), f)
    elif len(done) < len(x):
        entropic = torch.cat([done, method.redraw(x[len(done) :], f[len(done) :])])
    removed = x - entropic  # mostly the shortcut
    if ours.gate and ours.decoys:
        entropic = method.redraw(with_decoys(x, gate, ours.decoys), f)
    return with_transplants(entropic, removed) if ours.transplant else entropic


@torch.no_grad()
def save_shortcuts(
    method: AsPublished, split: datasets.Split, args: argparse.Namespace, record: datasets.Saved
) -> None:
    """Averaged over a class, what the decoder removes is a picture of its shortcut.

    evaluate.py draws these from shortcuts.pt. They are no part of training.
    """
    if datasets.rank() > 0:
        return
    labels = split.labels.unique()
    size = min(split.images.shape[-1], 64)
    pictures: dict[str, list[Tensor]] = {"removed": [], "originals": [], "entropic": []}
    for label in labels:
        members = (split.labels == label).nonzero()[:, 0]
        sample = members[:: 1 + len(members) // 200]  # at most 200 of them
        pairs = []
        for index in sample.split(args.batch_size):
            x, _ = datasets.take_batch(split, index, args.device)
            pair = torch.cat([x, method.redraw(x, method.first.features(x))], dim=1)
            pairs.append(F.adaptive_avg_pool2d(pair.cpu(), size))
        originals, entropic = torch.cat(pairs).chunk(2, dim=1)
        pictures["removed"].append((originals - entropic).mean(0))
        pictures["originals"].append(originals[[0, -1]])  # two examples
        pictures["entropic"].append(entropic[[0, -1]])
    stacked = {name: torch.stack(rows).half() for name, rows in pictures.items()}
    about = {**record, "script": "entropic_aug", "config": vars(args), "labels": labels.cpu()}
    with datasets.replacing(Path(args.out, "shortcuts.pt")) as file:
        torch.save(about | stacked, file)


if __name__ == "__main__":
    main()
