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
evaluate.py draws what was removed.
"""

import argparse
import io
import json
import math
import os
import platform
import sys
import time
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import datasets
else:
    from . import datasets

__all__ = ["entropy", "load_model", "parse_args", "train", "uniform_cross_entropy"]

# Classifiers. Each comes as its feature extractor F, F's number of channels, and a head.
# `w` is the narrowest layer's number of channels: 32 in the paper, and scaled by --width.

ClassifierParts = tuple[nn.Module, int, nn.Module]


def lenet(w: int, size: int, class_count: int) -> ClassifierParts:
    """Table IV."""
    features = nn.Sequential(
        *(nn.Conv2d(3, 2 * w, 5), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(2 * w, 4 * w, 5), nn.ReLU(True), nn.MaxPool2d(2)),
    )
    head = nn.Sequential(
        *(nn.Flatten(), nn.Linear(4 * w * (size // 4 - 3) ** 2, 32 * w), nn.ReLU(True)),
        *(nn.Linear(32 * w, 32 * w), nn.ReLU(True), nn.Linear(32 * w, class_count)),
    )
    return features, 4 * w, head


def resnet18(w: int, size: int, class_count: int, cifar: bool = False) -> ClassifierParts:
    """torchvision's network and names, at any width. CIFAR's stem keeps the resolution."""
    kernel, stride = (3, 1) if cifar else (7, 2)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 2 * w, kernel, stride, kernel // 2, bias=False),
        bn1=nn.BatchNorm2d(2 * w),
        relu=nn.ReLU(True),
        maxpool=nn.Identity() if cifar else nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(BasicBlock(2 * w, 2 * w), BasicBlock(2 * w, 2 * w)),
    )
    for i, c in ((2, 4 * w), (3, 8 * w), (4, 16 * w)):
        skip = nn.Sequential(nn.Conv2d(c // 2, c, 1, 2, bias=False), nn.BatchNorm2d(c))
        layers[f"layer{i}"] = nn.Sequential(BasicBlock(c // 2, c, 2, skip), BasicBlock(c, c))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16 * w, class_count))
    return nn.Sequential(layers), 16 * w, head


def stridenet(w: int, size: int, class_count: int) -> ClassifierParts:
    """Ours, for a laptop. Strides are much cheaper on a CPU than thin layers at full size."""
    layers: list[nn.Module] = []
    for shape in ((3, w, 4, 2), (w, 2 * w, 3, 2), (2 * w, 2 * w, 3, 1), (2 * w, 4 * w, 3, 2)):
        layers += [
            nn.Conv2d(*shape, padding=1, bias=False),
            nn.BatchNorm2d(shape[1]),
            nn.ReLU(True),
        ]
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * w * ((size + 6) // 8) ** 2, class_count))
    return nn.Sequential(*layers), 4 * w, head


# Encoders and decoders, as lists of stages. The decoder also reads F's `channels`, and ends in
# six channels: two images.

Stages = tuple[list[nn.Sequential], list[nn.Sequential]]


def table_4(w: int, size: int, channels: int) -> Stages:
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


def unet(w: int, size: int, channels: int) -> Stages:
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


class PixelBias(nn.Module):
    """A learned bias for each pixel, since a convolution cannot tell one place from another."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, size, size))

    def forward(self, x: Tensor) -> Tensor:
        return x + 10 * self.bias  # so that it learns ten times as fast


def shallow_unet(w: int, size: int, channels: int) -> Stages:
    """Ours, for a laptop. It is nearly linear, so it draws sharp images within a minute."""
    down, up, relu = nn.Conv2d, nn.ConvTranspose2d, nn.LeakyReLU(0.2, True)
    encoder = [nn.Sequential(down(3, w, 4, 2, 1), relu), nn.Sequential(down(w, w, 3, 2, 1), relu)]
    deep = down(channels + w, w, 1), relu, down(w, w, 3, 1, 1), PixelBias(w, (size + 2) // 4)
    shallow = down(2 * w, w, 1), PixelBias(w, size // 2), relu, up(w, 6, 4, 2, 1)
    # Without the tanh, a shortcut hides in a black background as shades darker than black.
    return encoder, [nn.Sequential(*deep, relu, up(w, w, 2, 2)), nn.Sequential(*shallow, nn.Tanh())]


ARCHS: dict[str, tuple[Callable[..., ClassifierParts], Callable[..., Stages]]] = {
    "lenet": (lenet, table_4),
    "resnet18": (resnet18, unet),
    "resnet18-cifar": (partial(resnet18, cifar=True), unet),
    "stridenet": (stridenet, shallow_unet),
}


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # the mean and std that --weights expect


class Normalise(nn.Module):
    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Classifier(nn.Module):
    """C_0 and C_f: RGB images in [0, 1] -> logits."""

    classes: list[str]
    image_size: int

    def __init__(self, args: argparse.Namespace, size: int, class_count: int) -> None:
        super().__init__()
        self.normalise = Normalise(*IMAGENET) if args.weights else Normalise([0.5], [0.5])
        w = 32 if args.weights else round(32 * args.width)  # weights come in one width
        self.extractor, self.channels, self.head = ARCHS[args.arch][0](w, size, class_count)

    def features(self, images: Tensor) -> Tensor:
        return self.extractor(self.normalise(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class InstanceNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, num_groups=x.shape[1])  # one group a channel, at any width


class Encoder(nn.ModuleList):
    """E: images -> codes, the output of each stage. All but the last are skip connections."""

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [2 * images - 1]
        for stage in self:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Decoder(nn.ModuleList):
    """D: E's codes and F_0's features -> the reconstruction D_R and the entropic image D_H."""

    def __init__(self, stages: list[nn.Sequential], size: int, overshoot: float) -> None:
        super().__init__(stages)
        self.size = size
        # Ours. A tanh never quite reaches black, so L1 on a black ground pushes it until it dies.
        self.gain = 1 + overshoot

    def forward(self, codes: list[Tensor], features: Tensor) -> tuple[Tensor, ...]:
        x = features
        for stage, code in zip(self, reversed(codes), strict=True):
            x = stage(torch.cat([F.interpolate(x, code.shape[2:]), code], dim=1))
        if gap := self.size - x.shape[-1]:  # strides leave an odd size one pixel out
            x = F.pad(x, [0, gap, 0, gap], mode="replicate")
        return ((self.gain * x.float() + 1) / 2).chunk(2, dim=1)


def build_networks(args: argparse.Namespace, size: int, class_count: int) -> nn.ModuleDict:
    final = Classifier(args, size, class_count)
    networks = nn.ModuleDict({"final": final})
    if args.method in ("entropic", "no-disentanglement", "no-entropy"):
        encoder, decoder = ARCHS[args.arch][1](round(32 * args.width), size, final.channels)
        if args.instance_norm:  # ours, after MUNIT: an image's overall look must come from F_0
            encoder[0].append(InstanceNorm())
        networks["first"] = Classifier(args, size, class_count)
        networks["encoder"] = Encoder(encoder)
        networks["decoder"] = Decoder(decoder, size, args.overshoot)
        if args.entropy_weight == "auto":
            networks["decoder"].register_buffer("eps", torch.tensor(EPS_RANGE[0]))
    return networks.to(memory_format=torch.channels_last)  # much faster for thin layers


# Losses


def uniform_cross_entropy(logits: Tensor) -> Tensor:
    """Eq. 2, line 1. Like the entropy it is best at a uniform prediction, but it keeps a
    gradient when the classifier is sure.
    """
    return -logits.log_softmax(1).mean()


def entropy(logits: Tensor) -> Tensor:
    """The curve to set eps by: from 0 (sure) to ln(classes) (no idea). Batch mean, in nats."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def image_distance(images: Tensor, targets: Tensor) -> Tensor:
    """Mean L1 distance on the paper's scale, [-1, 1]. The targets do not move."""
    return 2 * F.l1_loss(images, targets.detach())


def code_distance(codes: list[Tensor], others: list[Tensor]) -> Tensor:
    return torch.stack([F.l1_loss(a, b) for a, b in zip(codes, others, strict=True)]).mean()


def fixed(network: nn.Module, images: Tensor) -> Any:
    """Run a network so that gradients reach the images only, and BatchNorm keeps no statistics."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
    return torch.func.functional_call(network, weights | statistics, images)


# The training step


def partner(batch: Tensor) -> Tensor:
    """x_2 for each x_1. Batches come shuffled, so the neighbour is a random image."""
    return datasets.shard(datasets.gather(batch).roll(1, 0))


def noisy(images: Tensor, args: argparse.Namespace) -> Tensor:
    """Ours: noise drowns faint traces of a shortcut, which a classifier would find at once."""
    if not args.noise:
        return images
    return images + args.noise * torch.randn(images.shape, device=images.device)


DRIFT, EPS_RATE, EPS_RANGE = 0.75, 0.1, (0.002, 0.1)


@torch.no_grad()
def steer(eps: Tensor, entropic: Tensor, x: Tensor, hybrids: Tensor) -> Tensor:
    """Ours: --entropy-weight auto. Taking the shortcut away brings an image nearer to its hybrids,
    and taking more moves it off again. So eps grows for as long as the entropic images are well
    nearer to them than the originals are, and shrinks when they are not.
    """
    distances = torch.stack([image_distance(entropic, hybrids), image_distance(x, hybrids)])
    drifted, original = datasets.gather(distances[None]).mean(0)
    error = (DRIFT - drifted / (original + 1e-8)).clamp(min=-1)
    return eps.copy_((eps * (EPS_RATE * error).exp()).clamp(*EPS_RANGE)).clone()


class Step(nn.Module):
    """Figure 2 on one batch: every weighted loss, and the entropy on the entropic images."""

    def __init__(self, networks: nn.ModuleDict, args: argparse.Namespace) -> None:
        super().__init__()
        self.networks, self.args = networks, args

    def forward(
        self, images: Tensor, labels: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        args, final = self.args, self.networks["final"]
        if args.method == "plain":
            return {"final_ce": F.cross_entropy(final(noisy(images, args)), labels)}, {}
        networks: Any = self.networks
        first, encoder, decoder = networks["first"], networks["encoder"], networks["decoder"]

        # The first classifier learns as any classifier would, unless it is frozen.
        features = first.features(images)
        first_logits = first.head(features)
        losses = {"first_ce": F.cross_entropy(first_logits, labels)}
        features, first_logits = features.detach(), first_logits.detach().float()

        # The paper has n = the whole batch. A smaller n saves most of a step's time.
        n = math.ceil(args.decoder_batch / datasets.world_size()) or len(images)
        x, f = images[:n], features[:n]
        codes = encoder(x)
        reconstructed, entropic = decoder(codes, f)
        if args.method == "no-disentanglement":  # Table II, 1: trains the encoder too
            losses["identity"] = args.alpha * image_distance(entropic, x)
        else:
            # Eq. 1 trains the encoder and the decoder. A hybrid is x_1 with x_2's shortcut.
            hybrids, _ = decoder(codes, partner(f))
            hybrid_logits = fixed(first, noisy(hybrids, args))
            consistency = F.cross_entropy(hybrid_logits, partner(first_logits[:n]).softmax(1))
            losses["reconstruction"] = args.alpha * image_distance(reconstructed, x)
            losses["hybrid_code"] = args.beta * code_distance(encoder(hybrids), codes)
            losses["consistency"] = args.gamma * consistency

            # Eq. 2 trains the decoder alone. Over many partners, hybrids have the average shortcut.
            codes = [code.detach() for code in codes]
            if not args.entropic_encoder:
                _, entropic = decoder(codes, f)  # the same images, cut off from the encoder
            losses["expected_image"] = args.mu * image_distance(entropic, hybrids)
            losses["entropic_code"] = args.nu * code_distance(fixed(encoder, entropic), codes)
        logits = fixed(final, noisy(entropic, args)).float()
        eps, measures = args.entropy_weight, {"entropy": entropy(logits.detach())}
        if eps == "auto":
            eps = measures["eps"] = steer(decoder.eps, entropic, x, hybrids)
        losses["uniform_ce"] = eps * uniform_cross_entropy(logits)

        # The final classifier learns from the originals and the entropic images.
        with torch.no_grad():
            if n < len(images):
                entropic = torch.cat([entropic, decoder(encoder(images[n:]), features[n:])[1]])
            if args.transplant:  # ours: add a random share of what was taken from another image
                share = torch.rand(len(images), 1, 1, 1, device=images.device)
                entropic = entropic + share * partner(images - entropic)
            inputs, targets = [x, entropic], [labels[:n], labels]
            if args.train_on_hybrids:  # ours: a hybrid keeps x_1's label
                inputs, targets = [*inputs, hybrids], [*targets, labels[:n]]
            seen = noisy(torch.cat(inputs), args)
        losses["final_ce"] = F.cross_entropy(final(seen), torch.cat(targets))
        return losses, measures


@torch.no_grad()
def figure_3(networks: nn.ModuleDict, x1: Tensor, args: argparse.Namespace) -> list[Tensor]:
    """Rows: x_1, x_2, x_1 with x_2's shortcut, x_2 with x_1's shortcut, and entropic x_1."""
    if args.method == "plain":
        return [x1]
    first: Any = networks["first"].eval()
    encoder, decoder = networks["encoder"], networks["decoder"]
    x2 = x1.roll(1, 0)
    e1, e2, f1, f2 = encoder(x1), encoder(x2), first.features(x1), first.features(x2)
    if args.method == "no-disentanglement":
        return [x1, decoder(e1, f1)[1]]
    return [x1, x2, decoder(e1, f2)[0], decoder(e2, f1)[0], decoder(e1, f1)[1]]


# The loop


@torch.no_grad()
def accuracy(model: nn.Module, split: datasets.Split, device: torch.device) -> float:
    model.eval()
    images, labels = datasets.shard(split.images), datasets.shard(split.labels)
    guesses = torch.cat([model(x.to(device) / 255).argmax(1) for x in images.split(128)])
    hits = (guesses == labels.to(device)).sum(0, keepdim=True)
    return 100 * int(datasets.gather(hits).sum()) / len(split)


def accelerate(step: nn.Module, args: argparse.Namespace) -> Callable[..., Any]:
    """The step, with its gradients averaged over torchrun's processes, and compiled."""
    if datasets.world_size() > 1:
        step = nn.parallel.DistributedDataParallel(step)
    return torch.compile(step, dynamic=False) if args.compile else step


def build_optimiser(networks: nn.ModuleDict, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.optimiser == "sgd":
        return torch.optim.SGD(networks.parameters(), args.lr, momentum=0.9, fused=args.fused)
    groups = []
    for network in networks.values():
        momentum = 0.9 if isinstance(network, Classifier) else args.decoder_momentum
        groups.append({"params": network.parameters(), "betas": (momentum, 0.999)})
    return torch.optim.Adam(groups, args.lr, fused=args.fused)


def learning_rate(args: argparse.Namespace, epochs_done: float) -> float:
    """A function of the position in the run, so that there is no scheduler to save."""
    if args.schedule == "constant":
        return args.lr
    return args.lr * min(1, 2 * (1 - epochs_done / args.epochs))  # to 0 over the second half


def layout(args: argparse.Namespace) -> torch.memory_format:
    # With AVX2, channels_last crashes torch on a strided 1x1 convolution of under 8 channels.
    thin = args.arch.startswith("resnet") and args.width < 1 / 8
    return torch.channels_last if args.channels_last and not thin else torch.contiguous_format


def take(split: datasets.Split, batch: Tensor, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    images = split.images[batch].to(args.device).contiguous(memory_format=layout(args))
    return images / 255, split.labels[batch].to(args.device)


def train_first(first: nn.Module, split: datasets.Split, args: argparse.Namespace) -> None:
    """Train the first classifier beforehand. The hybrids swap only what it has learned by then."""
    optimiser = torch.optim.Adam(first.parameters(), args.lr)
    for _ in tqdm(range(args.first_steps), "first classifier", disable=datasets.rank() > 0):
        if args.balance_classes:
            batch = datasets.batches(split.labels, args.batch_size, balance=True)[0]
        else:
            batch = torch.randint(len(split), (args.batch_size,), device=split.labels.device)
        images, labels = take(split, batch, args)
        optimiser.zero_grad()
        F.cross_entropy(first(noisy(images, args)), labels).backward()
        optimiser.step()


@torch.no_grad()
def shortcuts(networks: Any, split: datasets.Split, args: argparse.Namespace) -> dict[str, Tensor]:
    """Ours. Averaged over a class, what the decoder removes is a picture of the shortcut."""
    rows = []
    for label in (labels := split.labels.unique()):
        members = (split.labels == label).nonzero()[:, 0]
        x = take(split, members[:: 1 + len(members) // 200], args)[0]
        entropic = torch.cat([figure_3(networks, b, args)[-1] for b in x.split(args.batch_size)])
        row = torch.cat([(x - entropic).mean(0, keepdim=True), x[[0, -1]], entropic[[0, -1]]])
        rows.append(F.adaptive_avg_pool2d(row.cpu(), min(x.shape[-1], 64)).half())
    removed, originals, entropic = torch.stack(rows).split([1, 2, 2], dim=1)  # a row a class
    pictures = {"removed": removed[:, 0], "originals": originals, "entropic": entropic}
    return {"labels": labels.cpu()} | pictures


def train(args: argparse.Namespace) -> dict[str, Any] | None:
    """Train as `parse_args` describes.

    Returns the content of result.json, or None if the time limit came first.
    """
    args, started = argparse.Namespace(**IF_ABSENT | vars(args)), time.monotonic()
    deadline = math.inf if args.time_limit is None else started + args.time_limit
    out, device, config = Path(args.out), torch.device(args.device), vars(args)
    datasets.join(device)
    saved = datasets.from_rank_0(open_run(out, config))
    finished = saved if saved and "test_accuracy" in saved else None
    if finished and finished["config"]["dataset"] == args.dataset:
        return finished

    options = {key: config[key] for key in ("holdout", "limit", "counter_examples", "label_noise")}
    with datasets.rank_0_first():
        data = datasets.load(args.dataset, args.data_dir, args.image_size, **options)
    record = {"format_version": FORMAT_VERSION, "script": SCRIPT, "config": config}
    record |= {"data": data.describe()}
    if saved and saved["data"] != record["data"]:
        raise ValueError(f"cannot resume {out}: the images have changed since it was started")
    if finished:  # and its images have only moved
        return finished
    if not (quiet := datasets.rank() > 0):
        print(" ".join(f"{k}={v}" for k, v in config.items()), data.summary(), sep="\n")

    torch.manual_seed(args.seed)
    split = data.train
    if args.on_device and datasets.fits(split.images, device):  # or else they stay memory-mapped
        split = datasets.Split(split.images.to(device), split.labels.to(device))
    networks = build_networks(args, split.images.shape[-1], len(data.classes))
    step, model = Step(networks, args).to(device).to(memory_format=layout(args)), networks["final"]
    optimiser = build_optimiser(networks, args)
    history: list[dict[str, float]] = []
    if saved:
        networks.load_state_dict(saved["networks"])
        load_optimiser(optimiser, saved["optimiser"])
        history = saved["history"]
        save_run(out, saved)  # it may have been killed between two of its files
    elif args.weights:
        extractors = [n.extractor for n in networks.values() if isinstance(n, Classifier)]
        load_weights(args.weights, extractors)
    seconds_before = history[-1]["seconds"] if history else 0.0

    frozen = "first" in networks and args.first_steps > 0
    if frozen:
        if not saved:
            train_first(networks["first"], split, args)
        networks["first"].requires_grad_(False)
    out.mkdir(parents=True, exist_ok=True)
    labels = data.train.labels
    shown = torch.stack([(labels == label).nonzero()[0, 0] for label in labels.unique()[:10]])

    steps = len(datasets.batches(labels, args.batch_size)[: args.epoch_steps])
    if args.epochs is None:  # a small set needs more passes to get its steps
        args = argparse.Namespace(**config | {"epochs": min(math.ceil(FAST_STEPS / steps), 100)})
    forward, done = accelerate(step, args), len(history) * steps
    with tqdm(total=args.epochs * steps, initial=done, mininterval=1, disable=quiet) as bar:
        for epoch in range(len(history), args.epochs):
            torch.manual_seed(100_003 * args.seed + epoch + 1)  # so no random state is saved
            step.train()
            if frozen:
                networks["first"].eval()
            totals: dict[str, Tensor] = {}
            batches = datasets.batches(split.labels, args.batch_size, args.balance_classes)
            for i, batch in enumerate(batches[:steps]):
                x, y = take(split, batch, args)
                with torch.autocast(device.type, torch.bfloat16, args.bf16):  # losses stay float32
                    losses, measures = forward(datasets.crop_and_flip(x, 0, args.flip), y)
                for group in optimiser.param_groups:
                    group["lr"] = learning_rate(args, epoch + i / steps)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()  # each reaches its own networks
                optimiser.step()
                totals = {k: totals.get(k, 0) + v.detach() for k, v in (losses | measures).items()}
                bar.update()

            datasets.share_buffers(networks)
            metrics = {k: datasets.gather(v[None]).mean().item() / steps for k, v in totals.items()}
            healthy = all(weight.isfinite().all() for weight in networks.state_dict().values())
            if not healthy or not math.isfinite(sum(metrics.values())):
                raise ValueError(
                    f"the loss is not finite in epoch {epoch + 1}: start anew with a lower --lr"
                )
            # For the curve only. The model to keep is always the last epoch's.
            metrics["test_accuracy"] = accuracy(model, data.test, device)
            metrics["seconds"] = seconds_before + time.monotonic() - started
            history.append({"epoch": epoch + 1} | metrics)
            save_samples(out, figure_3(networks, take(split, shown, args)[0], args))
            state = {"networks": networks.state_dict(), "optimiser": optimiser.state_dict()}
            save_run(out, record | state | {"history": history})
            watched = {k: v for k, v in metrics.items() if k in ("entropy", "eps", "test_accuracy")}
            bar.set_postfix({"epoch": epoch + 1} | watched)
            if datasets.from_rank_0(time.monotonic() > deadline) and epoch + 1 < args.epochs:
                return None

    if "decoder" in networks:
        with replacing(out / "shortcuts.pt") as file:
            torch.save(record | shortcuts(networks, split, args), file)
    result = record | {
        "test_accuracy": history[-1]["test_accuracy"],
        "val_accuracy": accuracy(model, data.val, device) if data.val else None,
        "seconds": seconds_before + time.monotonic() - started,
        **environment(device),
    }
    with replacing(out / "result.json") as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
    return result


# Files

SCRIPT = "entropic_aug"
FORMAT_VERSION = 1  # of each file in a run folder
OWN_KEY = {"checkpoint.pt": "optimiser", "result.json": "test_accuracy", "shortcuts.pt": "removed"}
SPEED = {"bf16": False, "channels_last": True, "fused": True, "on_device": True, "compile": False}
MAY_CHANGE = {"dataset", "data_dir", "out", "device", "time_limit", "resume", *SPEED}  # on --resume
IF_ABSENT = {"balance_classes": False} | SPEED  # settings that a saved config may lack


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, whenever the run is killed or the disk fills."""
    content, temporary = io.BytesIO(), path.with_name(f"{path.name}.tmp")
    yield content
    if datasets.rank() > 0:
        return
    try:
        with temporary.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(
            f"cannot write {path} ({error.strerror}): mend that, then --resume"
        ) from error


def save_samples(out: Path, rows: list[Tensor]) -> None:
    with replacing(out / "samples.png") as file:
        torchvision.utils.save_image(torch.cat(rows), file, "png", nrow=len(rows[0]), pad_value=1)


def save_run(out: Path, checkpoint: dict[str, Any]) -> None:
    """The checkpoint, and then the two files that are cut from it."""
    with replacing(out / "checkpoint.pt") as file:
        torch.save(checkpoint, file)
    with replacing(out / "metrics.jsonl") as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in checkpoint["history"]).encode())
    model = {key: checkpoint[key] for key in ("format_version", "script", "config", "data")}
    weights = {key: tensor.cpu() for key, tensor in checkpoint["networks"].items()}
    with replacing(out / "model.pt") as file:
        torch.save(model | {"networks": weights}, file)


def read_saved(path: Path) -> dict[str, Any]:
    """The content of a .pt file or result.json that this script wrote."""
    content = path.read_bytes()
    try:
        if path.suffix == ".json":
            saved = json.loads(content)
        elif broken := zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch skips the checksums
            raise zipfile.BadZipFile(broken)
        else:
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"{path} is damaged, or was not written by {SCRIPT}.py") from error
    if not isinstance(saved, dict) or saved.get("script") != SCRIPT:
        raise ValueError(f"{path} was not written by {SCRIPT}.py")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer noshortcuts: upgrade to open it")
    if missing := {"config", "data", OWN_KEY.get(path.name, "networks")} - saved.keys():
        raise ValueError(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    return saved


def open_run(out: Path, config: dict[str, Any]) -> dict[str, Any] | None:
    """The result of a finished run in `out`, or else its checkpoint, or None for a new run."""
    for path in (out / "result.json", out / "checkpoint.pt", out / "model.pt"):
        if not path.exists():
            continue
        if path.name == "model.pt":
            raise ValueError(f"{out} holds a model but no checkpoint: choose another --out")
        if not config["resume"]:
            raise ValueError(f"{out} holds a run: add --resume to go on, or choose another --out")
        saved = read_saved(path)
        for key, value in (IF_ABSENT | saved["config"]).items():
            if key not in MAY_CHANGE and config[key] != value:
                raise ValueError(f"cannot resume {out}: {key} was {value}, not {config[key]}")
        return saved
    return None


def load_optimiser(optimiser: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Fused kernels walk through memory, so the state must be laid out as its weights now are."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["state"]})
    for weight, state in optimiser.state.items():
        state |= {k: torch.empty_like(weight).copy_(v) for k, v in state.items() if v.dim() == 4}


def load_weights(source: str, resnets: list[nn.Module]) -> None:
    """Start ResNet-18s from "imagenet" or a file with torchvision's names, less its last layer."""
    try:
        if source == "imagenet":
            weights = torchvision.models.ResNet18_Weights.DEFAULT.get_state_dict(check_hash=True)
        elif source.endswith(".safetensors"):
            from safetensors.torch import load_file

            weights = load_file(source)
        else:
            weights = torch.load(source, map_location="cpu", weights_only=True)
        for resnet in resnets:
            resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
    except ImportError as error:
        raise ValueError(f"to read {source}, run: pip install safetensors") from error
    except Exception as error:  # a download, or a damaged or foreign file, fails in many ways
        reason = " ".join(str(error).split())[:200]
        raise ValueError(
            f"cannot load --weights {source}: give a file with the state dict of torchvision's "
            f"ResNet-18 ({reason})"
        ) from error


def load_model(run_or_file: str | Path) -> Classifier:
    """A run's final classifier, on the CPU and in eval mode."""
    path = Path(run_or_file)
    saved = read_saved(path / "model.pt" if path.is_dir() else path)
    classes, size = saved["data"]["classes"], saved["data"]["image_size"]
    networks = build_networks(argparse.Namespace(**saved["config"]), size, len(classes))
    networks.load_state_dict(saved["networks"])
    model: Any = networks["final"]
    model.classes, model.image_size = classes, size
    return model.eval()


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": str(torchvision.__version__),
        },
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
            "processes": datasets.world_size(),
        },
    }


# Presets and flags

PAPER = {  # supplement, sections C and D
    "arch": "resnet18-cifar",
    "weights": None,
    "image_size": None,
    "epochs": 100,
    "epoch_steps": None,
    "batch_size": 128,
    "optimiser": "adam",
    "lr": 1e-4,
    "schedule": "constant",
    "alpha": 1.0,
    "beta": 0.1,
    "gamma": 0.1,
    "entropy_weight": 1e-3,
    "mu": 1.0,
    "nu": 0.1,
    "first_steps": 0,
    "decoder_batch": 0,
    "decoder_momentum": 0.9,
    "entropic_encoder": False,
    "noise": 0.0,
    "transplant": False,
    "instance_norm": False,
    "overshoot": 0.0,
    "train_on_hybrids": False,
}
PAPER_DATASETS: dict[str, dict[str, Any]] = {  # as changes to PAPER
    "colored-mnist-mean": {"arch": "lenet"},
    "colored-patch-cifar10": {"arch": "lenet"},
    "located-patch-cifar10": {"arch": "lenet"},
    "bar": {"arch": "resnet18", "weights": "imagenet"},
}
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
    "first_steps": 100,
    "decoder_batch": 16,
    "decoder_momentum": 0.5,
    "entropic_encoder": True,
    "noise": 0.025,
}
FAST_PHOTOS = {
    "epochs": 5,
    "batch_size": 64,
    "lr": 2e-3,
    "entropy_weight": 0.03,
    "transplant": True,
}
FAST_STEPS = 1750  # of a run on your own images, whose number the preset cannot know
FAST_DIGITS = {  # a thin stroke is cheap to erase, so eps stays small
    "epochs": 4,
    "batch_size": 48,
    "lr": 3e-3,
    "instance_norm": True,
    "overshoot": 0.01,
    "train_on_hybrids": True,
}


def preset(args: argparse.Namespace) -> dict[str, Any]:
    digits = datasets.find(args.dataset).digits
    name = args.preset or ("paper" if args.dataset in PAPER_DATASETS else "fast")
    if name == "fast":
        changes = FAST | (FAST_DIGITS if digits else FAST_PHOTOS)
        if args.dataset not in datasets.DATASETS:  # your own images
            changes["epochs"] = None
            if args.method == "entropic":
                changes["entropy_weight"] = "auto"
    else:
        changes = PAPER_DATASETS.get(args.dataset, {}) | PAPER_METHODS[args.method]
    if args.method == "no-disentanglement":
        changes = changes | {"train_on_hybrids": False}
    if args.method == "no-entropy":  # Table II, 2
        changes = changes | {"entropy_weight": 0.0, "nu": 0.0}
    out = f"runs/{Path(args.dataset).name.removesuffix('.csv')}-{args.method}-{args.seed}"
    return PAPER | {"preset": name, "out": out} | changes


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text):
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        if kind(text) > (9e13 if kind is int else 3e38):  # torch's seeds and floats would overflow
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return kind(text)

    return number


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else at_least(0)(text)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    add = parser.add_argument_group("data").add_argument
    names = ", ".join(datasets.DATASETS)
    add("--dataset", default="drawn-digits", help=f"a folder, a .csv list, or one of {names}")
    add("--data-dir", default="data", help="where data sets and the cache are kept (default: data)")
    add("--image-size", type=at_least(8, int), help="resize to this many pixels a side")
    add("--limit", type=at_least(2, int), help="keep this many images a split, stratified")
    add("--holdout", action="store_true", help="to tune: score on training images set aside")
    add("--balance-classes", action="store_true", help="draw rare classes as often as common ones")
    chance: dict[str, Any] = {"type": float, "default": 0.0, "metavar": "P"}
    add("--counter-examples", **chance, help="the chance that an image has a random shortcut")
    add("--label-noise", **chance, help="the chance of a random label; the test set is then biased")

    add = parser.add_argument_group("method").add_argument
    add("--method", choices=PAPER_METHODS, default="entropic", help="the method, or a comparison")
    add(
        "--entropy-weight", type=number_or_auto, help="eps in Eq. 2; auto (ours) lets it set itself"
    )
    add("--alpha", type=at_least(0), help="Eq. 1: the weight of the reconstruction")
    add("--beta", type=at_least(0), help="Eq. 1: of the hybrid's code")
    add("--gamma", type=at_least(0), help="Eq. 1: of the first classifier's consistency")
    add("--mu", type=at_least(0), help="Eq. 2: of the expected image")
    add("--nu", type=at_least(0), help="Eq. 2: of the entropic image's code")
    steps = at_least(0, int)
    add("--first-steps", type=steps, help="train C_0 this long, then freeze it; 0 is alongside")

    add = parser.add_argument_group("our additions").add_argument
    switch = argparse.BooleanOptionalAction
    add("--train-on-hybrids", action=switch, help="show the final classifier the hybrids too")
    add("--transplant", action=switch, help="add to an entropic image what another one lost")
    add("--instance-norm", action=switch, help="normalise the encoder's first stage per image")
    add("--entropic-encoder", action=switch, help="let Eq. 2 train the encoder too")
    add("--decoder-momentum", type=at_least(0), help="Adam's beta_1 for encoder and decoder")
    add("--overshoot", type=at_least(0), help="let the decoder reach past black and white")
    add("--noise", type=at_least(0), help="std of the noise on the classifiers' inputs")
    add("--decoder-batch", type=at_least(0, int), help="images a step for Eq. 1 and 2; 0 is all")

    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=["paper", "fast"], help="default: paper on the paper's data sets")
    add("--arch", choices=ARCHS, help="the classifiers; the encoder and decoder go with them")
    add("--width", type=at_least(1 / 32), default=1.0, help="scales all but pretrained layers")
    add("--weights", help="start --arch resnet18 from: imagenet, a file, or none")
    add("--epochs", type=at_least(1, int), help="passes over the training images")
    add("--epoch-steps", type=at_least(1, int), help="cut each epoch short after this many steps")
    add("--batch-size", type=at_least(2, int), help="images a step, over all processes")
    add("--optimiser", choices=["adam", "sgd"], help="for all the networks")
    add("--lr", type=at_least(0), help="the highest learning rate")
    add("--schedule", choices=["constant", "linear"], help="linear: to 0 over the second half")
    add("--flip", action=switch, default=False, help="mirror at random; the paper does not")
    add("--seed", type=at_least(0, int), default=0, help="of the weights, order and augmentation")

    add = parser.add_argument_group("speed").add_argument
    add("--bf16", action=switch, help="run the networks in bfloat16 (default: on a GPU with it)")
    add("--channels-last", action=switch, default=True, help="the faster layout for convolutions")
    add("--fused", action=switch, default=True, help="update all weights in one kernel")
    add("--on-device", action=switch, default=True, help="keep the images there, if they fit")
    add("--compile", action=switch, default=False, help="torch.compile the step: slow to start")

    add = parser.add_argument_group("run").add_argument
    add("--out", help="the run folder (default: runs/<data set>-<method>-<seed>)")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--resume", action="store_true", help="go on from the run folder's checkpoint, if any")
    add("--time-limit", type=at_least(0), help="stop at the first epoch's end after these seconds")

    args = parser.parse_args(argv)
    args.dataset = datasets.locate(args.dataset, to_train=True)
    for key, value in preset(args).items():
        if getattr(args, key) is None:
            setattr(args, key, value)
    args.weights = None if args.weights == "none" else args.weights
    if args.arch == "lenet" and (args.image_size or 16) < 16:
        parser.error("--arch lenet needs an --image-size of 16 or more")
    if args.weights and args.arch != "resnet18":
        parser.error("pretrained weights need --arch resnet18; to do without, add --weights none")
    if args.method == "no-entropy" and args.entropy_weight:
        parser.error("--method no-entropy has no --entropy-weight")
    if args.method == "no-disentanglement" and args.train_on_hybrids:
        parser.error("--method no-disentanglement has no hybrids to train on")
    if args.method == "no-disentanglement" and args.entropy_weight == "auto":
        parser.error("--method no-disentanglement has no hybrids to steer --entropy-weight by")
    if args.decoder_momentum >= 1:
        parser.error("--decoder-momentum must be below 1")
    if args.decoder_batch == 1:
        parser.error("--decoder-batch must be 0, or 2 or more: a hybrid needs two images")
    args.device = datasets.choose_device(args.device)
    args.bf16 = datasets.has_bf16(args.device) if args.bf16 is None else args.bf16
    return args


def main() -> None:
    torch.set_flush_denormal(True)  # vanishing gradients turn denormal, which is slow on a CPU
    try:
        args = parse_args()
        result = train(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the device is out of memory: lower --batch-size or --image-size")
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on from the last epoch, run the same command with --resume.")
    if datasets.rank() > 0:
        return
    if result is None:
        print("Time is up. To go on, run the same command with --resume.")
        return
    if result["val_accuracy"] is not None:
        print(f"validation accuracy: {result['val_accuracy']:.2f}%")
    print(f"{'holdout' if args.holdout else 'test'} accuracy: {result['test_accuracy']:.2f}%")
    print(f"The run is in {args.out}")


if __name__ == "__main__":
    main()
