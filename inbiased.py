"""InBiaseD: teach a classifier to look at shape, with a peer that sees nothing else.

Two networks train side by side. The RGB network sees the images and the ShapeNet sees their
edges. Each learns the labels, and is also pulled towards the other's predictions and features.
Colour and tint barely show in edges, so the RGB network cannot agree with its peer by leaning
on them. Only the RGB network is needed afterwards.

Gowda, Zonooz and Arani, "InBiaseD: Inductive Bias Distillation to Improve Generalization and
Robustness through Shape-awareness", 2022. Equation, algorithm and table numbers are theirs.

    python inbiased.py --dataset colored-mnist-fg --preset fast

scores over 90% in under 3 minutes on 2 CPU cores; with `--method plain` it is near chance. `fast`
is our variant, with other edges and a pull in one direction only. `--preset paper` is as published.

The file has the paper first, then our additions, the training loop, and the presets and flags.
"""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Sequence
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
    weight = kernels.to(images).repeat(channels, 1, 1)[:, None]
    return F.conv2d(F.pad(images, [1] * 4, mode="reflect"), weight, groups=channels)


def edge_magnitude(images: Tensor) -> Tensor:
    """Algorithm 1, lines 3 to 5, over all channels at once -> N x 1 x H x W."""
    g_x = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    gradients = filter3x3(images, torch.stack([g_x, g_x.T]))
    squares = gradients.square().sum(1, keepdim=True)
    return squares.clamp(min=1e-20).sqrt()  # the square root has no gradient at 0


def resize(images: Tensor, height: int, width: int) -> Tensor:
    # Before torch 2.14, a Mac's GPU cannot take the gradient of this resizing.
    if images.is_mps and images.requires_grad:
        return resize(images.cpu(), height, width).to(images.device)
    return F.interpolate(images, (height, width), mode="bicubic", antialias=True).clamp(0, 1)


def sobel(images: Tensor) -> Tensor:
    """Algorithm 1. The grey image, sigma = 3 and the clipping follow the authors' code."""
    height, width = images.shape[-2:]
    large = resize(images, 2 * height, 2 * width)
    red, green, blue = large.expand(-1, 3, -1, -1).split(1, dim=1)  # a grey image has one channel
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    gaussian = torch.exp(-torch.tensor([1.0, 0.0, 1.0]) / (2 * 3**2))  # at -1, 0 and 1 pixels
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
ClassificationLoss = Callable[[Tensor, Tensor], Tensor]  # L_cls, of logits and labels
TRADES_WEIGHT = 5.0  # alpha in Algorithm 3, from section A.4


def kl_divergence(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q), batch mean. From logarithms, so that far-apart logits stay finite."""
    log_p = p_logits.log_softmax(1)
    log_q = q_logits.log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def decision_alignment(logits: Tensor, peer_logits: Tensor) -> Tensor:
    """Eq. 1, as KL(peer || self), the direction in the authors' code. The peer does not move."""
    return kl_divergence(peer_logits.detach(), logits)


def feature_alignment(features: Tensor, peer_features: Tensor) -> Tensor:
    """Eq. 2, as a mean over the features, as in the authors' code. The peer does not move."""
    return F.mse_loss(features, peer_features.detach())


def algorithm_2(
    rgb_net: nn.Module,
    shape_net: nn.Module,
    x: Tensor,  # the images
    x_ib: Tensor,  # their edges
    y: Tensor,
    lambdas: Sequence[float],  # in Eq. 3 and in Eq. 4
    gammas: Sequence[float],
    l_cls: ClassificationLoss = F.cross_entropy,
) -> Losses:
    """One step's losses. Each network returns its logits and its features."""
    logits, z = rgb_net(x)
    logits_ib, z_ib = shape_net(x_ib)
    return {
        # Eq. 3
        "rgb_ce": l_cls(logits, y),
        "rgb_decision": lambdas[0] * decision_alignment(logits, logits_ib),
        "rgb_feature": gammas[0] * feature_alignment(z, z_ib),
        # Eq. 4
        "shape_ce": l_cls(logits_ib, y),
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
    rgb_net: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, scheme: str, l_cls: ClassificationLoss
) -> tuple[Losses, Tensor, Tensor]:
    """L_adv of Algorithm 3, and the network's logits and features on the attacked images."""
    if scheme == "madry":  # line 7
        logits, z = rgb_net(x_adv)
        return {"rgb_ce": l_cls(logits, y)}, logits, z
    # Line 10, but with the cross-entropy on the clean images, as in standard TRADES
    clean_logits, _ = rgb_net(x)
    logits, z = rgb_net(x_adv)
    losses = {
        "rgb_ce": l_cls(clean_logits, y),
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
    l_cls: ClassificationLoss = F.cross_entropy,
) -> Losses:
    """One step's losses in adversarial training (line 11)."""
    l_adv, logits, z = adversarial_loss(rgb_net, x, x_adv, y, scheme, l_cls)
    logits_ib, z_ib = shape_net(x_ib)
    return {
        # Eq. 3, with L_adv in place of L_cls
        **l_adv,
        "rgb_decision": lambda_ * decision_alignment(logits, logits_ib),
        "rgb_feature": gamma * feature_alignment(z, z_ib),
        # The ShapeNet learns from the labels alone.
        "shape_ce": l_cls(logits_ib, y),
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


def offset_cross_entropy(logits: Tensor, labels: Tensor, offsets: Tensor | None) -> Tensor:
    """L_cls for --balance-cues and --balance-groups, and otherwise the usual cross-entropy.

    With those flags, each image has offsets: the log-probability of each class, given only a cue
    such as its colours or its hospital. Once they are added, learning that cue gains nothing.
    """
    return F.cross_entropy(logits if offsets is None else logits + offsets, labels)


# The training loop. All that is above needs torch alone, so this file can be imported by itself.
# To train, it needs datasets.py and support/ beside it.

IN_PROJECT = (Path(__file__).parent / "support" / "training").is_dir()
if TYPE_CHECKING or (IN_PROJECT and not __package__):
    import datasets
    from support import training
elif IN_PROJECT:  # installed, or copied into a package
    from . import datasets
    from .support import training
elif __name__ == "__main__":
    raise SystemExit("error: to train, copy datasets.py and support/ beside this script")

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
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}


def build_networks(
    args: argparse.Namespace, arch: str | nn.Module, size: int, class_count: int, download: bool
) -> dict[str, Network]:
    """The method's networks. Without `download`, pretrained ones wait for a checkpoint."""
    networks = {}
    for name in METHODS[args.method]:
        if isinstance(arch, str) and arch in ENCODERS:
            encoder, feature_count = ENCODERS[arch](size)
            head = nn.Linear(feature_count, class_count)
        else:  # one of timm's, or the user's own
            encoder, head = training.backbone(arch, size, class_count, download, args.attend)
            if name == "twin":  # or it would be the same network, and teach nothing
                head.reset_parameters()
        if download and args.weights:
            training.load_weights(args.weights, encoder)
        normalise = training.Normalise() if args.weights else nn.Identity()
        networks[name] = Network(encoder, head, normalise)
    return networks


def classifiers(networks: dict[str, Network], edges: EdgeFunction) -> dict[str, Classifier]:
    """Each network alone and, where there are two, their ensemble."""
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
    batch: training.Batch, model: nn.Module, args: argparse.Namespace
) -> dict[str, Tensor]:
    """What each network sees of a batch, and with --adversarial the attack on `model`."""
    images = batch.images[:, :3]
    if args.shuffle_channels:
        images = shuffle_channels(images)
    views = {}
    for name in METHODS[args.method]:
        views[name] = batch.images[:, 3:] if name == "shape" else images
    if args.adversarial:
        views["adversarial"] = attack(model, images, batch.labels, args.eps / 255, args.adversarial)
    return views


def step_losses(
    networks: dict[str, Network],
    args: argparse.Namespace,
    views: dict[str, Tensor],
    y: Tensor,
    offsets: Tensor | None = None,
) -> Losses:
    """Algorithm 2 or 3, or one of the comparisons that the paper makes with them."""
    l_cls = partial(offset_cross_entropy, offsets=offsets)
    main, *peers = networks
    net = networks[main]
    x = views[main]

    if not peers:  # --method plain or shape
        if args.adversarial:
            return adversarial_loss(net, x, views["adversarial"], y, args.adversarial, l_cls)[0]
        logits, _ = net(x)
        return {f"{main}_ce": l_cls(logits, y)}

    (peer,) = peers
    peer_net = networks[peer]
    x_ib = views[peer]
    lambdas = args.decision_weights
    gammas = args.feature_weights
    if args.adversarial:
        x_adv = views["adversarial"]
        scheme = args.adversarial
        losses = algorithm_3(net, peer_net, x, x_adv, x_ib, y, scheme, lambdas[0], gammas[0], l_cls)
    else:
        losses = algorithm_2(net, peer_net, x, x_ib, y, lambdas, gammas, l_cls)
    # In self-distillation, an RGB twin has taken the ShapeNet's place.
    return {name.replace("shape", peer): loss for name, loss in losses.items()}


def build_optimiser(
    networks: dict[str, Network], args: argparse.Namespace, head_lr: float
) -> torch.optim.Optimizer:
    groups = []
    for network in networks.values():
        groups.append({"params": network.encoder.parameters(), "lr": args.lr})
        groups.append({"params": network.head.parameters(), "lr": head_lr})
    if args.optimiser == "adam":  # AdamW is Adam with the weight decay applied to the weights
        return torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=args.fused)
    return torch.optim.SGD(groups, momentum=0.9, weight_decay=args.weight_decay, fused=args.fused)


def train(
    args: argparse.Namespace,
    edges: EdgeFunction | None = None,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[training.Metrics], object] | None = None,
) -> training.Result | None:
    """Train as `parse_args` describes, but with any edge function, network or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    with training.Run("inbiased", args, on_epoch, dataset=data, edges=edges, arch=arch) as run:
        args = run.args  # on --resume, what the flags leave open is as the run had it
        if run.is_finished:
            return training.earlier_result(run, data, datasets.load)

        # The data
        with training.first_process_first():
            data = data or datasets.load(args.dataset, **training.load_options(args))
            inputs = training.prepare(data, args)

        # The networks
        torch.manual_seed(args.seed)
        edges = edges or EDGES[args.edges]
        chosen_arch = args.arch if arch is None else arch
        networks = build_networks(args, chosen_arch, inputs.size, inputs.class_count, run.is_new)
        for network in networks.values():
            training.freeze(network.encoder, args.freeze)
        both = nn.ModuleDict(networks)
        layout = training.place(both, args.device, args.channels_last)
        models = classifiers(networks, edges)
        main = METHODS[args.method][0]

        # The optimiser. The boost is 1, unless a pretrained encoder's features are small.
        head_boost = args.head_boost or training.head_boost(networks[main].encoder, inputs)
        optimiser = build_optimiser(networks, args, head_lr=head_boost * args.lr)
        schedule = SCHEDULES[args.schedule]

        # The batches. Each epoch shuffles all the images with torch's seed, and its last batch may
        # be smaller. They are N x 3 x H x W in [0, 1], and 3 channels of edges for a ShapeNet.
        loader = training.Loader(
            inputs,
            args.batch_size,
            args.device,
            layout,
            crop_padding=args.crop_padding,
            flip=args.flip,
            balance_classes=args.balance_classes,
            on_device=args.on_device,
            add_channels=partial(stack_edges, edges=edges) if "shape" in networks else None,
        )
        epochs = training.epoch_count(args, len(loader))  # --epochs, or more for `least_steps`

        run.begin(inputs, epochs, len(loader), head_boost)
        epochs_done = run.restore(both, optimiser)
        run.save_samples(
            make_views(loader.batch(inputs.examples, augment=True), models[main], args)
        )
        losses_of: Callable[..., Losses] = partial(step_losses, networks, args)
        losses_of = training.accelerate(losses_of, both, args)  # only for --compile and torchrun

        for epoch in range(epochs_done, epochs):
            # Each epoch has a seed of its own, so a resumed run draws what an unbroken one would.
            torch.manual_seed(100_003 * args.seed + epoch + 1)
            training.train_mode(both)
            for step, batch in enumerate(loader.epoch()):
                progress = (epoch + step / len(loader)) / epochs
                training.scale_learning_rates(optimiser, schedule(progress))
                views = make_views(batch, models[main], args)
                with torch.autocast(loader.device.type, torch.bfloat16, enabled=args.bf16):
                    losses = losses_of(views, batch.labels, batch.offsets)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()  # each reaches only its network
                if args.clip:
                    clip_gradients(networks, args.clip)
                optimiser.step()
                run.log(losses)

            # The test accuracy is only for the curve. The model that is kept is the last epoch's.
            score = training.accuracy(models[main], inputs.test, args.batch_size)
            run.save(both, optimiser, test_accuracy=score)
            if run.out_of_time():
                return None
        return finish(run, models)


def clip_gradients(networks: dict[str, Network], largest_norm: float) -> None:
    """Ours. Each network's norm counts by itself, so that one does not slow the other."""
    for network in networks.values():
        nn.utils.clip_grad_norm_(network.parameters(), largest_norm)


def finish(run: training.Run, models: dict[str, Classifier]) -> training.Result:
    """Score the peer and the ensemble too, and say what to try if the main network is poor."""
    main, *others = models
    score = run.history[-1]["test_accuracy"]
    scores: dict[str, float | None] = {main: score}
    for name in others:
        scores[name] = training.accuracy(models[name], run.inputs.test, run.args.batch_size)
    val_score = training.accuracy(models[main], run.inputs.val, run.args.batch_size)

    shape_score = scores.get("shape")
    if shape_score and shape_score > score + 10:
        gap = f"the RGB network is far below its peer ({score:.1f} to {shape_score:.1f})"
        remedy = "train for longer, or raise --decision-weights"
        if run.args.preset not in ("fast", "strong"):
            remedy = "try --preset strong"
        elif not run.args.shuffle_channels:
            remedy = "try --shuffle-channels"
        run.warn(f"{gap}, and leans on colour: {remedy}")
    advice = "Or lower --decision-weights and --feature-weights. " if others else ""
    advice += "If it fell, a shortcut has won: diagnose.py names it, and its cure."
    return run.finish(score, val_score, advice, test_accuracy_by_network=scores)


def load_model(
    run_or_file: str | Path,
    network: str | None = None,
    edges: EdgeFunction | None = None,
    arch: str | nn.Module | None = None,
) -> Classifier:
    """A saved model on the CPU, in eval mode: the run's main network, unless you name another.

    A run that had your own `edges` function or network (`arch`) needs it again here.
    """
    saved = training.read_saved(Path(run_or_file), "inbiased")
    args = argparse.Namespace(**saved["config"])
    classes = saved["data"]["classes"]
    size = saved["data"]["image_size"]
    arch = training.saved_arch(args.arch, arch)
    networks = build_networks(args, arch, size, len(classes), download=False)
    training.restore(nn.ModuleDict(networks), saved["networks"])

    models = classifiers(networks, edges or EDGES.get(args.edges, sobel))
    network = network or METHODS[args.method][0]
    if network not in models:
        raise ValueError(f"{run_or_file} has no {network!r} network, only {', '.join(models)}")
    model = models[network]
    if "shape" in model.networks and args.edges not in EDGES and not edges:
        raise ValueError(f"{run_or_file} had a custom edge function: pass it as `edges`")
    model.classes = classes
    model.image_size = size
    model.whole = args.whole
    return model.eval()


# Presets and flags. A preset gives a value to each flag that the command line leaves open.
# Unless a preset says otherwise, the shared flags are off: --seed is 0, no layer is frozen, and
# --image-size is a built-in set's own, or 64 for your images. --bf16 is on for a GPU that has it.

Preset = dict[str, object]
PAPER: Preset = {  # Table 4, for photographs. Every other preset is a change to this one.
    "arch": "resnet18-cifar",
    "image_size": None,
    "epochs": 200,
    "batch_size": 128,
    "optimiser": "sgd",
    "lr": 0.1,
    "schedule": "cosine",
    "weight_decay": 5e-4,  # as in section A.3 and the authors' commands; the table says 1e-4
    "crop_padding": 4,
    "decision_weights": [1.0, 1.0],  # lambda in the RGB network's loss, and in the ShapeNet's
    "feature_weights": [1.0, 5.0],  # gamma, likewise
    "edges": "paper",
    "clip": 0.0,
    "shuffle_channels": False,
}
# The authors' code neither crops nor flips Colored-MNIST or CelebA.
COLORED_MNIST: Preset = {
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
# "gentle" is the paper's method on a small network, for images that may have no shortcut.
GENTLE: Preset = {
    "arch": "convnet",
    "image_size": 64,
    "epochs": 24,
    "least_steps": 150,  # a small set gets more epochs, or BatchNorm's averages would not settle
    "batch_size": 64,
    "lr": 0.05,
}
# "fast" is also called "strong". It is for a colour that gives the label away. The ShapeNet's
# weights are 0, so that the shortcut cannot flow back into it.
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
    """With no --preset, the paper's data sets get "paper", digits "fast", and others "gentle".

    A pretrained --arch has a `row` of its own, and so have "paper", "digits" and "photos".
    """
    digits = datasets.has_digits(args.dataset)
    name, row = training.preset_row(args, in_paper=args.dataset in TABLE_4, digits=digits)
    if row == "photos" and not args.preset:  # nothing says that these images have a shortcut
        name = "gentle"
    values = PAPER | {"preset": name, "flip": not digits}
    if row == "paper":
        values |= TABLE_4.get(args.dataset, {})
        if args.adversarial:
            values["epochs"] = 100  # section A.4
    elif row == "pretrained":
        values |= training.pretrained_preset(args, digits) | PRETRAINED
    elif name == "gentle":
        values |= GENTLE
    else:
        values |= FAST_DIGITS if digits else FAST_PHOTOS
    return values


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    number = training.at_least(0)
    switch = argparse.BooleanOptionalAction
    pair = "RGB", "PEER"

    add = parser.add_argument_group("method").add_argument
    add("--method", choices=METHODS, default="inbiased", help="the method, or a comparison")
    add("--decision-weights", type=number, nargs=2, metavar=pair, help="lambda in Eq. 3 and Eq. 4")
    add("--feature-weights", type=number, nargs=2, metavar=pair, help="gamma in Eq. 3 and Eq. 4")
    add("--adversarial", choices=["madry", "trades"], help="adversarial training, Algorithm 3")
    add("--eps", type=number, default=8.0, help="its radius, out of 255 (default: 8)")
    add("--weight-decay", type=number, help="the optimiser's")

    add = parser.add_argument_group("our additions").add_argument
    add("--edges", choices=EDGES, help="Algorithm 1, or our colour-invariant Sobel")
    add("--shuffle-channels", action=switch, help="reorder each training image's channels")
    add("--clip", type=number, help="each network's largest gradient norm; 0 is off")

    training.add_shared_flags(
        parser, datasets.DATASETS, ENCODERS, SCHEDULES, own_presets=["gentle", "strong"]
    )
    args = parser.parse_args(argv)
    training.complete_flags(parser, args, preset, datasets.locate)
    if args.adversarial and args.method == "shape":
        parser.error("--adversarial trains the RGB network, and --method shape has none")
    if args.adversarial and (0 < args.eps < 0.25 or args.eps > 255):
        parser.error("--eps is out of 255, from 0.25 up: for 8 / 255 or 0.031, give 8")
    return args


def main() -> None:
    training.train_command(parse_args, train)


if __name__ == "__main__":
    main()
