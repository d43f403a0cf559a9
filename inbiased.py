"""InBiaseD: teach a classifier to look at shape, with a peer that sees nothing else.

Two networks train side by side. The RGB network sees the images and the ShapeNet sees their
edges. Each learns the labels, and is also pulled towards the other's predictions and features.
Edges carry far less of a colour or a tint, so the RGB network cannot agree with its peer by leaning
on those. Only the RGB network is needed afterwards.

Gowda, Zonooz and Arani, "InBiaseD: Inductive Bias Distillation to Improve Generalization and
Robustness through Shape-awareness", 2022. Equation, algorithm and table numbers are theirs.

    python inbiased.py --dataset colored-mnist-fg --preset fast

scores over 90% in under 3 minutes on 2 CPU cores; with `--method plain` it is near chance. `fast`
is our variant, with other edges and a pull in one direction only. `--preset paper` is the paper's.

The file has the paper first, then our few additions, the training loop, saving, and the flags.
Its losses and edge filters need only torch. To train, it needs datasets.py beside it.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["sobel", "invariant_sobel", "decision_alignment", "feature_alignment", "attack"]
__all__ += ["algorithm_2", "algorithm_3", "parse_args", "train", "load_model"]

# Edges. An edge function maps images in [0, 1] to N x 3 x H x W in the same range.

EdgeFunction = Callable[[Tensor], Tensor]


def filter3x3(images: Tensor, kernels: Tensor) -> Tensor:
    """Run K 3 x 3 kernels over each channel, with reflected borders -> N x CK x H x W."""
    channels = images.shape[1]
    weight = kernels.repeat(channels, 1, 1)[:, None]
    return F.conv2d(F.pad(images, [1] * 4, mode="reflect"), weight, groups=channels)


def offsets_of(images: Tensor) -> Tensor:
    """A kernel's -1, 0 and 1, made on the images' device, so that no step waits for a copy."""
    return torch.arange(-1, 2, dtype=images.dtype, device=images.device)


def edge_magnitude(images: Tensor) -> Tensor:
    """Algorithm 1, lines 3 to 5, over all channels at once -> N x 1 x H x W."""
    across = offsets_of(images)
    g_x = torch.outer(2 - across.abs(), across)  # its rows are -1 0 1, then -2 0 2, then -1 0 1
    gradients = filter3x3(images, torch.stack([g_x, g_x.T]))
    squares = gradients.square().sum(1, keepdim=True)
    return squares.clamp(min=1e-20).sqrt()  # the square root has no gradient at 0


def resize(images: Tensor, height: int, width: int) -> Tensor:
    # Before torch 2.14, a Mac's GPU cannot take this gradient, which an attack on edges needs.
    if images.is_mps and images.requires_grad:
        return resize(images.cpu(), height, width).to(images.device)
    return F.interpolate(images, (height, width), mode="bicubic", antialias=True).clamp(0, 1)


def sobel(images: Tensor) -> Tensor:
    """Algorithm 1. The grey image, sigma = 3 and the ceiling of 1 follow the authors' code."""
    height, width = images.shape[-2:]
    large = resize(images, 2 * height, 2 * width)
    red, green, blue = large.expand(-1, 3, -1, -1).split(1, dim=1)  # a grey image has one channel
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    gaussian = torch.exp(-offsets_of(images).square() / (2 * 3**2))
    blurred = filter3x3(grey, torch.outer(gaussian, gaussian) / gaussian.sum() ** 2)
    edges = edge_magnitude(blurred).clamp(max=1)
    return resize(edges, height, width).repeat(1, 3, 1, 1)


# Networks. An encoder is built for an image size, and comes with its number of features.


def mlp(size: int) -> tuple[nn.Module, int]:
    """For Colored-MNIST. The sizes are those of the authors' code."""
    encoder = nn.Sequential(nn.Flatten())
    for inputs in (3 * size * size, 512, 512):
        encoder.extend([nn.Linear(inputs, 512), nn.ReLU()])
    return encoder, 512


def resnet18(size: int) -> tuple[nn.Module, int]:
    import torchvision  # slow to import

    encoder = torchvision.models.resnet18()
    encoder.fc = nn.Identity()
    return encoder, 512


def resnet18_cifar(size: int) -> tuple[nn.Module, int]:
    """The paper's ResNet-18*: its stem keeps the resolution of a small image."""
    encoder, feature_count = resnet18(size)
    encoder.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    encoder.maxpool = nn.Identity()
    return encoder, feature_count


class Network(nn.Module):
    """An encoder f and a linear classifier g. Returns the logits g(z) and the features z."""

    def __init__(self, encoder: nn.Module, head: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.normalise = normalise
        self.encoder = encoder
        self.head = head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        z = self.encoder(self.normalise(images))
        return self.head(z).float(), z.float()  # the losses stay in float32 under autocast


class Classifier(nn.Module):
    """RGB images in [0, 1] -> logits, from one trained network or the ensemble of several."""

    # A model that was loaded from a run also has these:
    classes: list[str]
    image_size: int
    whole: bool  # oblong images were squeezed to that size, and not cropped

    def __init__(self, networks: dict[str, Network], edges: EdgeFunction) -> None:
        super().__init__()
        self.networks = nn.ModuleDict(networks)
        self.edges = edges

    def forward(self, images: Tensor) -> Tensor:
        each = []
        for name, network in self.networks.items():
            logits, _ = network(self.edges(images) if name == "shape" else images)
            each.append(logits)
        if len(each) == 1:
            return each[0]
        # The logarithm of the networks' mean probabilities
        return torch.stack(each).log_softmax(2).logsumexp(0) - math.log(len(each))


# Losses

Losses = dict[str, Tensor]  # weighted, and each named for the one network that it trains
TRADES_WEIGHT = 5.0  # alpha in Algorithm 3, from section A.4


def kl_divergence(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q), batch mean. From logarithms, so that far-apart logits stay finite."""
    log_p = p_logits.log_softmax(1)
    log_q = q_logits.log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def decision_alignment(logits: Tensor, peer_logits: Tensor) -> Tensor:
    """Eq. 1, as KL(peer || self), the direction in the authors' code.

    The peer's outputs are detached, here and in Eq. 2, so each term trains one network alone.
    """
    return kl_divergence(peer_logits.detach(), logits)


def feature_alignment(features: Tensor, peer_features: Tensor) -> Tensor:
    """Eq. 2, but a mean over the features and not their sum, as in the authors' code."""
    return F.mse_loss(features, peer_features.detach())


def algorithm_2(
    rgb_net: nn.Module,
    shape_net: nn.Module,
    x: Tensor,  # the images
    x_ib: Tensor,  # their edges
    y: Tensor,
    lambdas: Sequence[float],  # in Eq. 3 and in Eq. 4
    gammas: Sequence[float],
) -> Losses:
    """One step's losses. Each network returns its logits and its features."""
    logits, z = rgb_net(x)
    logits_ib, z_ib = shape_net(x_ib)
    return {
        # Eq. 3
        "rgb_ce": F.cross_entropy(logits, y),
        "rgb_decision": lambdas[0] * decision_alignment(logits, logits_ib),
        "rgb_feature": gammas[0] * feature_alignment(z, z_ib),
        # Eq. 4
        "shape_ce": F.cross_entropy(logits_ib, y),
        "shape_decision": lambdas[1] * decision_alignment(logits_ib, logits),
        "shape_feature": gammas[1] * feature_alignment(z_ib, z),
    }


# Adversarial training


def attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    scheme: str = "madry",
    steps: int = 10,
) -> Tensor:
    """Algorithm 3, lines 4 to 9: the images within eps that `model` (images -> logits) finds worst.

    Madry raises the cross-entropy. TRADES raises the divergence from the clean prediction alone,
    as is standard, where line 9 adds the cross-entropy.
    """
    if not 0 <= eps <= 1 or scheme not in ("madry", "trades"):
        raise ValueError('eps must be from 0 to 1, such as 8 / 255, and scheme "madry" or "trades"')
    modes = {module: module.training for module in model.modules()}
    model.eval()  # the search must not move BatchNorm's statistics
    if scheme == "trades":
        with torch.no_grad():
            clean_logits = model(images)
        noise = 0.001 * torch.randn_like(images)  # the divergence is flat at the image itself
    else:
        noise = torch.empty_like(images).uniform_(-eps, eps)
    low = (images - eps).clamp(min=0)
    high = (images + eps).clamp(max=1)
    adversarial = (images + noise).clamp(low, high).detach()
    for _ in range(steps):
        with torch.enable_grad():
            logits = model(adversarial.requires_grad_())
            if scheme == "trades":
                loss = kl_divergence(clean_logits, logits)
            else:
                loss = F.cross_entropy(logits, labels)
            (gradient,) = torch.autograd.grad(loss, adversarial)
        # A step of eps / 4 is the usual 2/255 for 8/255. The paper's 0.03 is as large as eps.
        adversarial = (adversarial + eps / 4 * gradient.sign()).clamp(low, high).detach()
    for module, mode in modes.items():
        module.training = mode
    return adversarial


def adversarial_loss(
    rgb_net: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, scheme: str
) -> tuple[Losses, Tensor, Tensor]:
    """L_adv of Algorithm 3, and the network's logits and features on the attacked images."""
    if scheme == "madry":  # line 7
        logits, z = rgb_net(x_adv)
        return {"rgb_ce": F.cross_entropy(logits, y)}, logits, z
    # Line 10, but with the cross-entropy on the clean images, as in standard TRADES
    clean_logits, _ = rgb_net(x)
    logits, z = rgb_net(x_adv)
    losses = {
        "rgb_ce": F.cross_entropy(clean_logits, y),
        "rgb_trades": TRADES_WEIGHT * kl_divergence(clean_logits, logits),
    }
    return losses, logits, z


def algorithm_3(
    rgb_net: nn.Module,
    shape_net: nn.Module,
    x: Tensor,
    x_adv: Tensor,  # x + delta*, from `attack`
    x_ib: Tensor,  # the edges of the clean images
    y: Tensor,
    scheme: str,  # "madry" or "trades"
    lambda_: float,
    gamma: float,
) -> Losses:
    """One step's losses in adversarial training (line 11)."""
    l_adv, logits, z = adversarial_loss(rgb_net, x, x_adv, y, scheme)
    logits_ib, z_ib = shape_net(x_ib)
    return {
        # Eq. 3, with L_adv in place of L_cls
        **l_adv,
        "rgb_decision": lambda_ * decision_alignment(logits, logits_ib),
        "rgb_feature": gamma * feature_alignment(z, z_ib),
        # The ShapeNet learns from the labels alone, though section A.4 lists weights for it too.
        "shape_ce": F.cross_entropy(logits_ib, y),
    }


# Our additions


def invariant_sobel(images: Tensor) -> Tensor:
    """Edges that do not tell the colours.

    In a grey image, an edge's strength still tells its colours, so the shortcut leaks into the
    ShapeNet. Measure edges in all three channels, and scale each image's peak to 1.
    """
    edges = edge_magnitude(images)
    peak = edges.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1 / 255)  # a flat image has none
    return (edges / peak).repeat(1, 3, 1, 1)


def convnet(size: int) -> tuple[nn.Module, int]:
    """For a laptop: halve the image and double the channels, down to 4 x 4 or less."""
    encoder = nn.Sequential()
    channels = 3
    width = 16
    while size > 4:
        encoder.extend([nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.MaxPool2d(2)])
        encoder.extend([nn.BatchNorm2d(width), nn.ReLU()])
        size //= 2
        channels = width
        width = min(2 * width, 128)
    encoder.append(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
    encoder.extend([nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return encoder, channels


def shuffle_channels(images: Tensor) -> Tensor:
    """Other colours on the same shapes. The invariant edges stay as they were."""
    order = torch.rand(len(images), 3, 1, 1, device=images.device).argsort(1)
    return images.take_along_dim(order, 1)


# The training loop. All that is above needs torch alone, so this file can be imported by itself.
# To train, it needs our datasets.py beside it, which is not Hugging Face's library of that name.

BESIDE = Path(__file__).with_name("datasets.py")
HAS_DATASETS = BESIDE.is_file() and b"def add_data_flags" in BESIDE.read_bytes()
NEEDS_DATASETS = "to train or to open a run, copy noshortcuts' datasets.py beside inbiased.py"
if TYPE_CHECKING or (HAS_DATASETS and not __package__):
    import datasets
elif HAS_DATASETS:  # installed, or copied into a package
    from . import datasets
elif __name__ == "__main__":
    raise SystemExit(f"error: {NEEDS_DATASETS}")

EDGES = {"paper": sobel, "invariant": invariant_sobel}
ENCODERS = {"mlp": mlp, "resnet18": resnet18, "resnet18-cifar": resnet18_cifar, "convnet": convnet}
# The networks that each --method trains. The first is the one to keep, and any second is its peer.
# "shape" sees edges, and the others see RGB.
METHODS = {
    "inbiased": ["rgb", "shape"],
    "plain": ["rgb"],
    "shape": ["shape"],
    "self-distil": ["rgb", "twin"],
}
# The run's progress, from 0 to 1 -> the share of its highest learning rate that each group gets
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # constant, then to 0 in the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,  # as in InBiaseD's authors' code
}
SAVE_EVERY = 30  # seconds. On a GPU, writing a checkpoint can take longer than an epoch.


class Method(nn.ModuleDict):
    """A method's networks by name, as one module whose `forward` gives a step's losses."""

    def __init__(self, networks: dict[str, Network], args: argparse.Namespace) -> None:
        super().__init__(networks)
        self.args = args

    def forward(self, views: dict[str, Tensor], y: Tensor) -> Losses:
        """Algorithm 2 or 3, or one of the comparisons that the paper makes with them."""
        args = self.args
        main, *peers = METHODS[args.method]
        x = views[main]

        if not peers:  # --method plain or shape
            if args.adversarial:
                return adversarial_loss(self[main], x, views["adversarial"], y, args.adversarial)[0]
            logits, _ = self[main](x)
            return {f"{main}_ce": F.cross_entropy(logits, y)}

        (peer,) = peers
        nets = self[main], self[peer]
        x_ib = views[peer]
        lambdas = args.decision_weights
        gammas = args.feature_weights
        if args.adversarial:
            x_adv = views["adversarial"]
            losses = algorithm_3(*nets, x, x_adv, x_ib, y, args.adversarial, lambdas[0], gammas[0])
        else:
            losses = algorithm_2(*nets, x, x_ib, y, lambdas, gammas)
        # In self-distillation, an RGB twin has taken the ShapeNet's place.
        return {name.replace("shape", peer): loss for name, loss in losses.items()}


def build_networks(
    args: argparse.Namespace, own: str | nn.Module | None, about: datasets.DataRecord, is_new: bool
) -> dict[str, Network]:
    """The networks of --arch, or of your `own`. Unless the run `is_new`, nothing is downloaded."""
    size = about["image_size"]
    class_count = len(about["classes"])
    arch = args.arch if own is None else own
    networks = {}
    for name in METHODS[args.method]:
        normalise: nn.Module = nn.Identity()
        if args.arch in ENCODERS:
            encoder, feature_count = ENCODERS[args.arch](size)
            head = nn.Linear(feature_count, class_count)
        else:  # one of timm's, or the user's own
            backbone = datasets.toolkit("networks", f"--arch {args.arch}").backbone
            encoder, head = backbone(args, arch, size, class_count, is_new, is_twin=name == "twin")
        if args.weights and args.arch == "resnet18":
            pretrained = datasets.toolkit("networks", "--weights")
            normalise = pretrained.Normalise()
            if is_new:
                pretrained.load_weights(args.weights, encoder)
        networks[name] = Network(encoder, head, normalise)
    return networks


def build_optimiser(
    networks: dict[str, Network], args: argparse.Namespace
) -> torch.optim.Optimizer:
    """One optimiser serves both networks, since each weight's update is its own."""
    groups = []
    for network in networks.values():
        groups.append({"params": network.encoder.parameters(), "lr": args.lr})
        groups.append({"params": network.head.parameters(), "lr": args.head_boost * args.lr})
    if args.optimiser == "adam":  # AdamW is Adam with the weight decay applied to the weights
        return torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    return torch.optim.SGD(groups, momentum=0.9, weight_decay=args.weight_decay, fused=True)


def classifiers(networks: dict[str, Network], edges: EdgeFunction) -> dict[str, Classifier]:
    """Each network alone and, where there are two, their ensemble. The main one comes first."""
    models = {name: Classifier({name: network}, edges) for name, network in networks.items()}
    if len(networks) == 2:
        models["ensemble"] = Classifier(networks, edges)
    return models


@torch.no_grad()
def stack_edges(images: Tensor, edges: EdgeFunction, batch_size: int = 128) -> Tensor:
    """uint8 images -> N x 6 x H x W, with their edges in the last three channels.

    So one crop and flip serves both, and the black padding of a crop is not taken for an edge.
    """
    pairs = images.repeat(1, 2, 1, 1)
    for chunk in pairs.split(batch_size):
        chunk[:, 3:] = (255 * edges(chunk[:, :3] / 255).clamp(0, 1)).round()
    return pairs


def make_views(
    batch: Tensor, y: Tensor, model: nn.Module, args: argparse.Namespace
) -> dict[str, Tensor]:
    """What each network sees, and with --adversarial the attack on `model`, which is in float32.

    The batch has three channels of RGB and then, if there is a ShapeNet, three of edges.
    """
    images = batch[:, :3]
    if args.shuffle_channels:
        images = shuffle_channels(images)
    views = {}
    for name in METHODS[args.method]:
        views[name] = batch[:, 3:] if name == "shape" else images
    if args.adversarial:
        views["adversarial"] = attack(model, images, y, args.eps / 255, args.adversarial)
    return views


def train(
    args: argparse.Namespace,
    edges: EdgeFunction | None = None,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[datasets.Metrics], object] | None = None,
) -> datasets.Saved | None:
    """Train as `parse_args` describes, but with any edge function, network or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    args = datasets.with_own(args, edges=edges, arch=arch, dataset=data)
    datasets.join_processes(args.device)
    earlier = find_run(args)
    if earlier and "test_accuracy" in earlier:  # it has finished
        datasets.check_moved_images(args, data, earlier)
        return earlier
    with datasets.one_job_in(Path(args.out)):
        return fit(args, edges or EDGES[args.edges], arch, data, earlier, on_epoch)


def fit(  # noqa: C901 (the loop stays in one piece)
    args: argparse.Namespace,
    edges: EdgeFunction,
    arch: nn.Module | None,
    data: datasets.Data | None,
    checkpoint: datasets.Saved | None,
    on_epoch: Callable[[datasets.Metrics], object] | None,
) -> datasets.Saved | None:
    started = time.monotonic()

    # The data
    data, record = datasets.load_for_run(args, data, checkpoint)
    split = datasets.move(data.train, args.device)
    examples = datasets.one_of_each_class(split)
    steps = datasets.step_count(len(split), args.batch_size)  # of an epoch
    args.epochs = args.epochs or datasets.epoch_count(steps, args.least_epochs, args.least_steps)

    # The networks
    torch.manual_seed(args.seed)
    networks = build_networks(args, arch, record["data"], is_new=not checkpoint)
    method = Method(networks, args)
    layout = datasets.place(method, args.device, args.arch)
    models = classifiers(networks, edges)
    model = models[METHODS[args.method][0]]  # the one to keep
    frozen = []
    if args.freeze or args.preset == "pretrained":  # this also settles args.head_boost
        encoders = [network.encoder for network in networks.values()]
        frozen = datasets.toolkit("networks").fine_tune(encoders, data.train, args)

    # The optimiser
    optimiser = build_optimiser(networks, args)
    highest_rates = [group["lr"] for group in optimiser.param_groups]
    history = restore(checkpoint, method, optimiser) if checkpoint else []
    earlier_seconds = history[-1]["seconds"] if history else 0
    losses_of = accelerate(method, args)

    # The edges. They are taken before any crop, flip or shuffle, and rounded to 8 bits. A filter in
    # each step would outweigh a small network, so they are made now, unless masks will redraw the
    # images or there is no room. In those cases `add_edges` makes them for each batch.
    add_edges = partial(stack_edges, edges=edges) if "shape" in networks else None
    if add_edges and split.masks is None and datasets.fits(split.images, args.device):
        split = replace(split, images=add_edges(split.images))
        add_edges = None
    augment = args.crop_padding, args.flip
    batch, y = datasets.take_batch(split, examples, args.device, *augment, add_edges)
    samples = make_views(batch.contiguous(memory_format=layout), y, model, args)

    # One step, on the training images at `index`
    def update(index: Tensor) -> Losses:
        batch, y = datasets.take_batch(split, index, args.device, *augment, add_edges)
        views = make_views(batch.contiguous(memory_format=layout), y, model, args)
        with torch.autocast(y.device.type, torch.bfloat16, enabled=args.bf16):
            losses = losses_of(views, y)
        optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()  # each term reaches only its own network
        if args.clip:
            for network in networks.values():  # apart, so that one does not slow the other
                nn.utils.clip_grad_norm_(network.parameters(), args.clip)
        optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()}

    take_step: datasets.Update = update
    if args.compile == "cuda-graph":
        take_step = datasets.as_cuda_graphs(update, optimiser, split)

    datasets.introduce(data, args)
    saved_at = -math.inf
    for epoch in range(len(history), args.epochs):
        # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
        torch.manual_seed(100_003 * args.seed + epoch + 1)
        method.train()
        for layer in frozen:
            layer.eval()  # or BatchNorm's statistics would move
        totals = torch.zeros((), device=args.device)  # it becomes a sum for each term

        batches = datasets.shuffled_batches(split, args.batch_size)
        for step, index in enumerate(datasets.progress_bar(batches, epoch, args.epochs)):
            share = SCHEDULES[args.schedule]((epoch + step / steps) / args.epochs)
            for group, highest in zip(optimiser.param_groups, highest_rates, strict=True):
                group["lr"] = share * highest
            losses = take_step(index)
            totals = totals + torch.stack([*losses.values()])  # reading it now would stall a GPU

        # The test accuracy is only for the curve. The model that is kept is the last epoch's.
        metrics: datasets.Metrics = {"epoch": epoch + 1}
        for name, total in zip(losses, totals.tolist(), strict=True):
            metrics[name] = total / steps
        datasets.check_finite(metrics, method)
        metrics["test_accuracy"] = datasets.accuracy(model, data.test, args.batch_size)
        metrics["seconds"] = earlier_seconds + time.monotonic() - started
        history.append(metrics)
        datasets.report(metrics, on_epoch)

        if datasets.is_time_up(started, args.time_limit):
            break
        if time.monotonic() > saved_at + SAVE_EVERY:
            save(args, record, method, optimiser, history, samples)
            saved_at = time.monotonic()

    save(args, record, method, optimiser, history, samples)
    if len(history) < args.epochs:
        return None
    return finish(args, record, data, models, earlier_seconds + time.monotonic() - started)


def accelerate(method: Method, args: argparse.Namespace) -> Callable[..., Losses]:
    """`method` itself, unless torchrun or --compile wraps it."""
    step: nn.Module = method
    if datasets.process_count() > 1:  # each has a share of the batch, and gradients are averaged
        may_be_unused = args.arch not in ENCODERS
        step = nn.parallel.DistributedDataParallel(method, find_unused_parameters=may_be_unused)
    if args.compile == "default":
        return torch.compile(step, dynamic=False)
    return step


# Saving and resuming. entropic_aug.py has its own, so that each script stands alone.

EACH_START = {"out", "device", "resume", "time_limit", "bf16", "compile"}  # never a run's own
MAY_MOVE = {"dataset", "data_dir", "images_dir", "columns", "masks"}  # a checksum guards these
RETIRED = "zoom", "balance_cues", "attend"  # release 4854639 is the last to have these flags


def save(
    args: argparse.Namespace,
    record: datasets.Saved,
    method: nn.Module,
    optimiser: torch.optim.Optimizer,
    history: list[datasets.Metrics],
    samples: dict[str, Tensor],
) -> None:
    """Each file is written whole or not at all. The checkpoint alone is enough to go on from."""
    if datasets.rank() > 0:
        return
    out = Path(args.out)
    weights = {name: tensor.cpu() for name, tensor in method.state_dict().items()}
    model = {**record, "script": "inbiased", "config": vars(args), "networks": weights}
    with datasets.replacing(out / "checkpoint.pt") as file:
        torch.save({**model, "optimiser": optimiser.state_dict(), "history": history}, file)
    with datasets.replacing(out / "model.pt") as file:
        torch.save(model, file)
    with datasets.replacing(out / "metrics.jsonl") as file:
        file.write("".join(f"{json.dumps(metrics)}\n" for metrics in history).encode())
    datasets.draw_samples(samples, out / "samples.png")


def finish(
    args: argparse.Namespace,
    record: datasets.Saved,
    data: datasets.Data,
    models: dict[str, Classifier],
    seconds: float,
) -> datasets.Saved:
    """Score the peer and the ensemble too, say what to try if need be, and write result.json."""
    scores = {}
    for name, model in models.items():
        scores[name] = datasets.accuracy(model, data.test, args.batch_size)
    main = METHODS[args.method][0]
    score = scores[main]

    shape_score = scores.get("shape")
    if score is not None and shape_score and shape_score > score + 10 and not args.adversarial:
        gap = f"the RGB network is far below its peer ({score:.1f} to {shape_score:.1f})"
        remedy = "start again with more --epochs, or raise --decision-weights"
        if args.preset not in ("fast", "strong"):
            remedy = "try --preset strong"
        elif not args.shuffle_channels:
            remedy = "try --shuffle-channels"
        datasets.warn(data, f"{gap}, and may lean on colour: {remedy}")
    advice = "Or lower --decision-weights and --feature-weights. " if len(models) > 1 else ""
    advice += "If it fell, a shortcut has won: diagnose.py names it, and its cure."
    datasets.warn_if_near_chance(data, score, args.flip, advice)

    result = datasets.Saved(
        format_version=record["format_version"],
        script="inbiased",
        config=vars(args),
        data=record["data"],
        test_accuracy=score,
        test_accuracy_by_network=scores,
        val_accuracy=datasets.accuracy(models[main], data.val, args.batch_size),
        warnings=data.warnings,
        seconds=seconds,
    )
    result |= datasets.environment(args.device)
    if datasets.rank() == 0:
        with datasets.replacing(Path(args.out, "result.json")) as file:
            file.write(f"{json.dumps(result, indent=2)}\n".encode())
    return result


def read_run(out: str) -> datasets.Saved | None:
    """The result of a finished run in this folder, or else its checkpoint, if it has one."""
    for path in (Path(out, "result.json"), Path(out, "checkpoint.pt")):
        if path.exists():
            return datasets.read_saved(path, "inbiased")
    return None


def settings_of(saved: datasets.Saved) -> argparse.Namespace:
    """A setting that a run lacks takes its default, so a new flag leaves old runs readable."""
    args = make_parser().parse_args([])
    vars(args).update(saved["config"])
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
        method.load_state_dict(checkpoint["networks"])
    optimiser.load_state_dict(optimiser.state_dict() | {"state": checkpoint["optimiser"]["state"]})
    for weight, state in optimiser.state.items():
        for name, tensor in state.items():
            if tensor.dim() == 4:  # a fused update needs it in the weight's memory layout
                state[name] = torch.empty_like(weight).copy_(tensor)
    return checkpoint["history"]


def load_model(
    run_or_file: str | Path,
    network: str | None = None,
    edges: EdgeFunction | None = None,
    arch: str | nn.Module | None = None,
) -> Classifier:
    """A saved model on the CPU, in eval mode: the run's main network, unless you name another.

    A run that had your own `edges` function or network (`arch`) needs it again here.
    """
    if not HAS_DATASETS:
        raise ImportError(NEEDS_DATASETS)
    saved = datasets.read_saved(Path(run_or_file), "inbiased")
    args = settings_of(saved)
    own = arch if args.arch == datasets.CUSTOM else None
    networks = build_networks(args, own, saved["data"], is_new=False)
    with datasets.blaming("the saved weights are another network's"):
        Method(networks, args).load_state_dict(saved["networks"])

    models = classifiers(networks, edges or EDGES.get(args.edges, sobel))
    network = network or METHODS[args.method][0]
    if network not in models:
        only = ", ".join(models)
        raise datasets.Refusal(f"{run_or_file} has no {network!r} network, only {only}")
    model = models[network]
    if "shape" in model.networks and args.edges not in EDGES and not edges:
        raise datasets.Refusal(f"{run_or_file} had a custom edge function: pass it as `edges`")
    model.classes = saved["data"]["classes"]
    model.image_size = saved["data"]["image_size"]
    model.whole = args.whole
    return model.eval()


# Flags and presets. Each flag's default is Table 4's for photographs. A preset changes some of
# those defaults, and the command line has the last word.

HELP = """example:
  python inbiased.py --dataset colored-mnist-fg --preset fast

presets:
  paper       The paper's Table 4, and the default on its data sets. Photographs need a GPU. It has
              the appendix's weight decay, and our --clip 2 on colored-mnist-bg and -both.
  gentle      The paper's losses and edges on a small network, at 64 pixels. It is the default on
              other photographs, and suits images that may have no shortcut.
  fast        Our variant of gentle, for a colour that gives the label away: other edges, a harder
              pull in one direction, and on photographs shuffled channels. It takes minutes on a
              CPU, and is the default on other digits.
  strong      Another name for fast.
  pretrained  Gentle fine-tuning, and the default for a pretrained --arch. It needs the toolkit.

A run starts by printing the settings that its preset and flags gave.
"""


def make_parser() -> argparse.ArgumentParser:
    if not HAS_DATASETS:
        raise ImportError(NEEDS_DATASETS)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--dataset SOURCE] [--preset NAME] [--method NAME] [other flags]",
        description=__doc__.splitlines()[0],
        epilog=HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    number = datasets.at_least(0)
    switch = argparse.BooleanOptionalAction
    pair = "RGB", "PEER"

    add = parser.add_argument_group("the method").add_argument
    about = "train InBiaseD, or the RGB network alone, the ShapeNet alone, or two RGB networks"
    add("--method", choices=METHODS, default="inbiased", help=about)
    about = "lambda, the weight of the decision alignment, in Eq. 3 and in Eq. 4"
    add("--decision-weights", type=number, nargs=2, default=[1.0, 1.0], metavar=pair, help=about)
    about = "gamma, the weight of the feature alignment, in Eq. 3 and in Eq. 4"
    add("--feature-weights", type=number, nargs=2, default=[1.0, 5.0], metavar=pair, help=about)
    about = "train adversarially by Algorithm 3, in which the PEER weights have no part"
    add("--adversarial", choices=["madry", "trades"], help=about)
    add("--eps", type=number, default=8.0, help="the attack's radius, out of 255 (default: 8)")

    add = parser.add_argument_group("our additions").add_argument
    about = "take the edges by Algorithm 1, or by our colour-invariant Sobel filter"
    add("--edges", choices=EDGES, default="paper", help=about)
    about = "reorder each training image's red, green and blue at random"
    add("--shuffle-channels", action=switch, default=False, help=about)
    add("--clip", type=number, default=0.0, help="limit each network's gradient norm; 0 is off")

    datasets.add_data_flags(parser)
    parser.set_defaults(crop_padding=4)

    add = parser.add_argument_group("training").add_argument
    presets = ["paper", "gentle", "fast", "strong", "pretrained"]
    add("--preset", choices=presets, help="a set of defaults: see below")
    add("--arch", help=f"the network: {', '.join(ENCODERS)}, timm/NAME or FILE.py:FUNCTION")
    add("--weights", help="start resnet18 from `imagenet` or a file; `none` starts from scratch")
    about = "train only the head of a pretrained network, or freeze this share of its layers"
    add("--freeze", type=number, nargs="?", const=1.0, metavar="SHARE", help=about)
    about = "how many passes to make over the training images"
    add("--epochs", type=datasets.at_least(1, int), default=200, help=about)
    about = "how many images a step has; under torchrun, each process takes a share of them"
    add("--batch-size", type=datasets.at_least(2, int), default=128, help=about)
    add("--optimiser", choices=["sgd", "adam"], default="sgd", help="SGD with momentum, or AdamW")
    add("--lr", type=number, default=0.1, help="the highest learning rate")
    add("--schedule", choices=SCHEDULES, default="cosine", help="how the learning rate falls")
    # As in section A.3 and the authors' commands. Table 4's caption says 1e-4.
    add("--weight-decay", type=number, default=5e-4, help="the optimiser's weight decay")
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


Preset = dict[str, object]
COLORED_MNIST: Preset = {  # The authors' code neither crops nor flips these, nor CelebA.
    "arch": "mlp",
    "epochs": 100,
    "lr": 0.01,
    "crop_padding": 0,
    "decision_weights": [50.0, 1.0],
    "feature_weights": [1.0, 50.0],
}
TABLE_4: dict[str, Preset] = {
    "tinted-stl10": {"decision_weights": [5.0, 1.0]},
    "colored-mnist-fg": COLORED_MNIST,
    # Clipping is ours. On a bright background, lambda = 50 at this rate makes the MLP diverge.
    "colored-mnist-bg": COLORED_MNIST | {"clip": 2.0},
    "colored-mnist-both": COLORED_MNIST | {"clip": 2.0},
    "skewed-celeba": {"crop_padding": 0, "flip": False},
    "stl10": {},
    "cifar10": {},
    "cifar100": {},
    "tiny-imagenet": {"epochs": 250},
    "part-imagenet": {"arch": "resnet18", "epochs": 100, "batch_size": 64, "schedule": "multistep"},
}
GENTLE: Preset = {
    "arch": "convnet",
    "image_size": 64,
    "epochs": None,
    "least_epochs": 24,
    "least_steps": 150,  # a small set gets more epochs, or BatchNorm's averages would not settle
    "batch_size": 64,
    "lr": 0.05,
}
# In `fast`, the ShapeNet's weights are 0, so that the shortcut cannot flow back into it.
FAST_DIGITS: Preset = {
    "arch": "convnet",
    "epochs": 3,
    "lr": 0.01,
    "crop_padding": 0,
    "decision_weights": [50.0, 0.0],
    "feature_weights": [100.0, 0.0],
    "edges": "invariant",
}
FAST_PHOTOS: Preset = GENTLE | {
    "decision_weights": [20.0, 0.0],
    "feature_weights": [20.0, 0.0],
    "edges": "invariant",
    "shuffle_channels": True,
}
PRETRAINED: Preset = {  # A pretrained peer is poor on edges, so it pulls gently.
    "optimiser": "adam",
    "decision_weights": [0.2, 0.0],
    "feature_weights": [0.0, 0.0],
    "edges": "invariant",
}


def preset(args: argparse.Namespace) -> Preset:
    """The defaults that --preset changes. If none is named, the network and the data choose it."""
    digits = datasets.has_digits(args.dataset)
    name = args.preset
    if not name and datasets.starts_pretrained(args):
        name = "pretrained"
    elif not name and args.dataset in TABLE_4:
        name = "paper"
    elif not name:
        name = "fast" if digits else "gentle"

    values: Preset = {"preset": name, "arch": "resnet18-cifar", "freeze": 0.0, "flip": not digits}
    if name == "paper":
        values |= TABLE_4.get(args.dataset, {})
        if args.adversarial:
            values["epochs"] = 100  # section A.4
    elif name == "gentle":
        values |= GENTLE
    elif name == "pretrained":
        values |= datasets.toolkit("networks", "a pretrained start").preset(args) | PRETRAINED
    else:
        values |= FAST_DIGITS if digits else FAST_PHOTOS
    return values


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. What they leave open comes from a resumed run, or else from the preset."""
    parser = make_parser()
    args = datasets.read_flags(parser, argv)
    earlier = read_run(args.out) if args.resume else None
    if earlier:
        then = vars(settings_of(earlier))
        open_keys = vars(args).keys() - EACH_START - {"method", "seed"}  # those name the run
        parser.set_defaults(**{key: then[key] for key in open_keys})
    else:
        parser.set_defaults(**preset(args))
    args = datasets.read_flags(parser, argv)

    datasets.check_network_flags(parser, args, ENCODERS)
    if args.adversarial and args.method == "shape":
        parser.error("--adversarial trains the RGB network, and --method shape has none")
    if not args.adversarial and args.eps != parser.get_default("eps"):
        parser.error("--eps does nothing without --adversarial")
    if args.adversarial and (0 < args.eps < 0.25 or args.eps > 255):
        parser.error("--eps is 0, or from 0.25 to 255: for 8 / 255 or 0.031, give 8")
    return args


def main() -> None:
    with datasets.command_line("To go on, run the same command with --resume.", tf32=True):
        args = parse_args()
        datasets.print_result(train(args), args)


if __name__ == "__main__":
    main()
