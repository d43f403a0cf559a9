"""InBiaseD: teach a classifier to look at shape, with a peer that sees nothing else.

Two networks train side by side. The RGB network sees the images and the ShapeNet sees their
edges. Each learns the labels, and is also pulled towards the other's predictions and features.
Colour and tint barely show in edges, so the RGB network cannot agree with its peer by leaning
on them. Only the RGB network is needed afterwards.

Gowda, Zonooz and Arani, "InBiaseD: Inductive Bias Distillation to Improve Generalization and
Robustness through Shape-awareness", 2022. Equation, algorithm and table numbers are theirs.

    python inbiased.py --dataset colored-mnist-fg --preset fast

scores over 90% in under 3 minutes on 2 CPU cores; with `--method plain` it is near chance.
"""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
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

__all__ = ["sobel", "invariant_sobel", "decision_alignment", "feature_alignment", "attack"]
__all__ += ["parse_args", "train", "load_model"]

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
    squares = filter3x3(images, torch.stack([g_x, g_x.T])).square().sum(1, keepdim=True)
    return squares.clamp(min=1e-20).sqrt()  # the square root has no gradient at 0


def sobel(images: Tensor) -> Tensor:
    """Algorithm 1. The grey image, sigma = 3 and the clipping follow the authors' code."""

    def resize(x: Tensor, size: list[int]) -> Tensor:
        if x.is_mps and x.requires_grad:  # before torch 2.14, a Mac's GPU has no backward for it
            return resize(x.cpu(), size).to(x.device)
        return F.interpolate(x, size, mode="bicubic", antialias=True).clamp(0, 1)

    height, width = images.shape[-2:]
    large = resize(images, [2 * height, 2 * width])
    red, green, blue = large.expand(-1, 3, -1, -1).split(1, dim=1)  # a grey image has one channel
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    bell = torch.exp(-torch.tensor([1.0, 0.0, 1.0]) / (2 * 3**2))
    blurred = filter3x3(grey, torch.outer(bell, bell) / bell.sum() ** 2)
    edges = edge_magnitude(blurred).clamp(max=1)
    return resize(edges, [height, width]).repeat(1, 3, 1, 1)


# Networks. An encoder is built for an image size, and comes with its number of features.


def mlp(size: int) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (3 * size * size, 512, 512):
        layers += [nn.Linear(inputs, 512), nn.ReLU()]
    return nn.Sequential(*layers), 512


def resnet18(size: int) -> tuple[nn.Module, int]:
    import torchvision  # slow to import

    encoder = torchvision.models.resnet18()
    encoder.fc = nn.Identity()
    return encoder, 512


def resnet18_cifar(size: int) -> tuple[nn.Module, int]:
    """The paper's ResNet-18*: its stem keeps the resolution of a small image."""
    encoder, features = resnet18(size)
    encoder.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    encoder.maxpool = nn.Identity()
    return encoder, features


class Network(nn.Module):
    """An encoder f and a linear classifier g. Returns the logits g(z) and the features z."""

    def __init__(self, encoder: nn.Module, head: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.normalise, self.encoder, self.head = normalise, encoder, head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(self.normalise(images))
        return self.head(features), features


class Classifier(nn.Module):
    """RGB images in [0, 1] -> logits, from one trained network or the ensemble of several."""

    classes: list[str]
    image_size: int

    def __init__(self, networks: dict[str, nn.Module], edges: EdgeFunction) -> None:
        super().__init__()
        self.networks, self.edges = nn.ModuleDict(networks), edges

    def forward(self, images: Tensor) -> Tensor:
        views = (self.edges(images) if name == "shape" else images for name in self.networks)
        logits = [network(x)[0] for network, x in zip(self.networks.values(), views, strict=True)]
        if len(logits) == 1:
            return logits[0]
        return torch.stack(logits).log_softmax(2).logsumexp(0) - math.log(len(logits))  # log mean p


def classifiers(networks: nn.ModuleDict, edges: EdgeFunction) -> dict[str, Classifier]:
    """Each network alone and, where there are two, their ensemble."""
    alone = {name: Classifier({name: network}, edges) for name, network in networks.items()}
    ensemble = Classifier(dict(networks.items()), edges)
    return alone if len(alone) == 1 else alone | {"ensemble": ensemble}


# Losses


def kl_divergence(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q), batch mean. From logarithms, so that far-apart logits stay finite."""
    log_p, log_q = p_logits.log_softmax(1), q_logits.log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def decision_alignment(logits: Tensor, peer_logits: Tensor) -> Tensor:
    """Eq. 1, as KL(peer || self), the direction in the authors' code. The peer does not move."""
    return kl_divergence(peer_logits.detach(), logits)


def feature_alignment(features: Tensor, peer_features: Tensor) -> Tensor:
    """Eq. 2, as a mean over the features, as in the authors' code. The peer does not move."""
    return F.mse_loss(features, peer_features.detach())


def attack(
    model: Any, images: Tensor, labels: Tensor, eps: float, scheme: str = "madry", steps: int = 10
) -> Tensor:
    """Algorithm 3, lines 4 to 9: the images within eps that `model` (images -> logits) finds worst.

    Madry raises the cross-entropy; TRADES, the divergence from the clean prediction.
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
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    adversarial = (images + noise).clamp(low, high).detach()
    for _ in range(steps):
        with torch.enable_grad():
            logits = model(adversarial.requires_grad_())
            if scheme == "trades":
                loss = kl_divergence(clean_logits, logits)
            else:
                loss = F.cross_entropy(logits, labels)
            (gradient,) = torch.autograd.grad(loss, adversarial)
        # Steps of eps / 4 are the usual 2/255 for 8/255. The paper's 0.03 spans the whole radius.
        adversarial = (adversarial + eps / 4 * gradient.sign()).clamp(low, high).detach()
    for module, mode in modes.items():
        module.training = mode
    return adversarial


# The training step

TRADES_WEIGHT = 5.0  # section A.4


class Step(nn.Module):
    """Algorithms 2 and 3 on one batch: every weighted loss, named for the network it trains."""

    def __init__(self, networks: nn.ModuleDict, args: argparse.Namespace) -> None:
        super().__init__()
        self.networks, self.args = networks, args

    def run(self, name: str, images: Tensor) -> tuple[Tensor, Tensor]:
        """Only the networks run in bfloat16. Edges, attacks and losses stay in float32."""
        with torch.autocast(self.args.device.split(":")[0], torch.bfloat16, self.args.bf16):
            logits, features = self.networks[name](images)
        return logits.float(), features.float()

    def forward(
        self, views: dict[str, Tensor], labels: Tensor, offsets: Tensor | None = None
    ) -> dict[str, Tensor]:
        args, offset = self.args, 0 if offsets is None else offsets  # ours: see --balance-cues
        logits, features, losses = {}, {}, {}
        for name in self.networks:
            madry = name == "rgb" and args.adversarial == "madry"  # Algorithm 3, line 7
            logits[name], features[name] = self.run(name, views["adversarial" if madry else name])
            losses[f"{name}_ce"] = F.cross_entropy(logits[name] + offset, labels)

        if args.adversarial == "trades":
            # Line 10, but with the cross-entropy on clean images, as in standard TRADES.
            clean_logits = logits["rgb"]
            logits["rgb"], features["rgb"] = self.run("rgb", views["adversarial"])
            losses["rgb_trades"] = TRADES_WEIGHT * kl_divergence(clean_logits, logits["rgb"])

        if len(self.networks) == 2:
            rgb, peer = self.networks
            # Eq. 3 and Eq. 4. In Algorithm 3 the peer learns from the labels alone.
            directions = [(rgb, peer)] if args.adversarial else [(rgb, peer), (peer, rgb)]
            for i, (own, other) in enumerate(directions):
                decision = decision_alignment(logits[own], logits[other])
                feature = feature_alignment(features[own], features[other])
                losses[f"{own}_decision"] = args.decision_weights[i] * decision
                losses[f"{own}_feature"] = args.feature_weights[i] * feature
        return losses


# Our additions


def invariant_sobel(images: Tensor) -> Tensor:
    """In a grey image, an edge's strength still tells its colours, so the shortcut leaks into
    the ShapeNet. Measure edges in all three channels, and scale each image's peak to 1.
    """
    edges = edge_magnitude(images)
    peak = edges.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1 / 255)  # a flat image has none
    return (edges / peak).repeat(1, 3, 1, 1)


def convnet(size: int) -> tuple[nn.Module, int]:
    """For a laptop: halve the image and double the channels, down to 4 x 4 or less."""
    layers: list[nn.Module] = []
    inputs, width = 3, 16
    while size > 4:
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        size, inputs, width = size // 2, width, min(2 * width, 128)
    layers += [nn.Conv2d(inputs, inputs, 3, padding=1, bias=False), nn.BatchNorm2d(inputs)]
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()), inputs


def shuffle_channels(images: Tensor) -> Tensor:
    """Other colours on the same shapes. The invariant edges stay as they were."""
    order = torch.rand(len(images), 3, 1, 1, device=images.device).argsort(1)
    return images.take_along_dim(order, 1)


# The loop

EDGES = {"paper": sobel, "invariant": invariant_sobel}
ENCODERS = {"mlp": mlp, "resnet18": resnet18, "resnet18-cifar": resnet18_cifar, "convnet": convnet}
# What each --method trains. "shape" sees edges; the others see RGB. The second is the peer.
METHODS = {
    "inbiased": ["rgb", "shape"],
    "plain": ["rgb"],
    "shape": ["shape"],
    "self-distil": ["rgb", "twin"],
}


def build_networks(record: dict[str, Any], arch: str | nn.Module, download: bool) -> nn.ModuleDict:
    config, networks = record["config"], nn.ModuleDict()
    size, class_count = record["data"]["image_size"], len(record["data"]["classes"])
    for name in METHODS[config["method"]]:
        if arch in ENCODERS:
            encoder, features = ENCODERS[str(arch)](size)
            head = nn.Linear(features, class_count)
        else:
            options = size, class_count, download, config["attend"]
            encoder, head = support.training.backbones.backbone(arch, *options)
            if name == "twin":  # or it would be the same network, and teach nothing
                head.reset_parameters()
        if download and config["weights"]:
            support.training.backbones.load_weights(config["weights"], encoder)
        normalise = support.training.backbones.Normalise() if config["weights"] else nn.Identity()
        networks[name] = Network(encoder, head, normalise)
    return networks


@torch.no_grad()
def stack_edges(images: Tensor, edges: EdgeFunction, batch_size: int = 128) -> Tensor:
    """uint8 images -> N x 6 x H x W with their edges. A crop comes later, or it is outlined."""
    pairs = images.repeat(1, 2, 1, 1)
    for chunk in pairs.split(batch_size):
        chunk[:, 3:] = (255 * edges(chunk[:, :3] / 255).clamp(0, 1)).round()
    return pairs


def make_views(
    run: "support.training.run.Run", batch: Tensor, edges: EdgeFunction, rgb: nn.Module
) -> tuple[dict[str, Tensor], Tensor]:
    """What each network sees of a batch, and its labels."""
    args, (pairs, labels) = run.args, run.take(batch)
    if "shape" in METHODS[args.method] and pairs.shape[1] == 3:
        pairs = stack_edges(pairs, edges)
    pairs = run.augment(pairs) / 255  # one crop and flip for six channels keeps the views aligned
    images = shuffle_channels(pairs[:, :3]) if args.shuffle_channels else pairs[:, :3]
    views = {name: pairs[:, 3:] if name == "shape" else images for name in METHODS[args.method]}
    if args.adversarial:
        views["adversarial"] = attack(rgb, images, labels, args.eps / 255, args.adversarial)
    return views, labels


def build_optimiser(networks: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    options = {"lr": args.lr, "weight_decay": args.weight_decay, "fused": args.fused}
    if args.optimiser == "adam":
        return torch.optim.AdamW(networks.parameters(), **options)
    return torch.optim.SGD(networks.parameters(), momentum=0.9, **options)


def train(
    args: argparse.Namespace,
    edges: EdgeFunction | None = None,
    *,
    arch: nn.Module | None = None,
    data: "datasets.Data | None" = None,
    on_epoch: Callable[[dict[str, float]], Any] | None = None,
) -> dict[str, Any] | None:
    """Train as `parse_args` describes, but with any edge function, network or data that you pass.

    `on_epoch` gets each epoch's metrics. Returns result.json's content, or None if time ran out.
    """
    with support.training.run.Run(
        "inbiased", args, on_epoch, dataset=data, edges=edges, arch=arch
    ) as run:
        args = run.args
        if run.needs_data:
            run.start(data or datasets.load(args.dataset, **run.data_options))
        if run.result:  # it had finished already
            return run.result

        edges = edges or EDGES[args.edges]
        networks = build_networks(run.record, args.arch if arch is None else arch, not run.saved)
        for name in networks:
            run.freeze(networks.get_submodule(f"{name}.encoder"))
        step, models = run.place(Step(networks, args)), classifiers(networks, edges)
        model = models[METHODS[args.method][0]]  # the one to keep
        optimiser = build_optimiser(networks, args)
        run.track(networks, optimiser)
        if "shape" in networks and run.resident and not args.masks:
            # Once for the whole run: a filter in each step would outweigh a small network.
            run.images = stack_edges(run.images, edges, args.batch_size)
        run.save_samples(make_views(run, run.shown, edges, model)[0])

        forward = run.accelerate(step)
        for _ in run.epochs(args.epochs, len(run.batches())):
            for batch in run.steps(run.batches()):
                views, labels = make_views(run, batch, edges, model)
                losses = forward(views, labels, run.offsets(batch))
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()  # each reaches its own network
                for network in networks.values() if args.clip else ():
                    nn.utils.clip_grad_norm_(network.parameters(), args.clip)
                optimiser.step()
                run.log(losses)
            run.score(model)
            run.save()
        return None if run.out_of_time else finish(run, models)


def finish(run: "support.training.run.Run", models: dict[str, Classifier]) -> dict[str, Any]:
    """Score the peer and the ensemble too, and say what to try if the main network is poor."""
    main, *others = models
    scores = {main: run.history[-1]["test_accuracy"]}
    scores |= {name: run.accuracy(models[name]) for name in others}
    if scores.get("shape") and scores["shape"] > scores[main] + 10:
        gap = f"the RGB network is far below its peer ({scores[main]:.1f} to {scores['shape']:.1f})"
        run.warn(f"{gap}, and leans on colour: try --preset strong, or raise --decision-weights")
    advice = "Or lower --decision-weights and --feature-weights. " if others else ""
    advice += "If it fell, a shortcut has won: diagnose.py names it, and its cure."
    return run.finish(models[main], advice, test_accuracy_by_network=scores)


def load_model(
    run_or_file: str | Path, network: str | None = None, edges: Any = None, arch: Any = None
) -> Classifier:
    """A saved model on the CPU, in eval mode: the run's main network, unless you name another.

    A run that had your own `edges` function or network (`arch`) needs it again here.
    """
    saved = support.training.saved.read_saved(Path(run_or_file), "inbiased")
    config = saved["config"]
    arch = support.training.backbones.saved_arch(config["arch"], arch)
    networks = build_networks(saved, arch, download=False)
    support.training.saved.restore(networks, saved["networks"])
    models = classifiers(networks, edges or EDGES.get(config["edges"], sobel))
    network = network or next(iter(networks))
    if network not in models:
        raise ValueError(f"{run_or_file} has no {network!r} network, only {', '.join(models)}")
    model = models[network]
    if "shape" in model.networks and config["edges"] not in EDGES and not edges:
        raise ValueError(f"{run_or_file} had a custom edge function: pass it as `edges`")
    model.classes, model.image_size = saved["data"]["classes"], saved["data"]["image_size"]
    return model.eval()


# Presets and flags

PAPER = {  # Table 4, for photographs
    "arch": "resnet18-cifar",
    "image_size": None,
    "epochs": 200,
    "batch_size": 128,
    "optimiser": "sgd",
    "lr": 0.1,
    "schedule": "cosine",
    "weight_decay": 5e-4,
    "crop_padding": 4,
    "decision_weights": [1.0, 1.0],
    "feature_weights": [1.0, 5.0],
    "edges": "paper",
    "clip": 0.0,
    "shuffle_channels": False,
}
COLORED_MNIST = {
    "arch": "mlp",
    "epochs": 100,
    "lr": 0.01,
    "crop_padding": 0,
    "decision_weights": [50.0, 1.0],
    "feature_weights": [1.0, 50.0],
}
TABLE_4: dict[str, dict[str, Any]] = {  # all its rows, as changes to PAPER
    "tinted-stl10": {"decision_weights": [5.0, 1.0]},
    "colored-mnist-fg": COLORED_MNIST,
    # Clipping is ours. On a bright background, lambda = 50 at this rate makes the MLP diverge.
    "colored-mnist-bg": COLORED_MNIST | {"clip": 2.0},
    "colored-mnist-both": COLORED_MNIST | {"clip": 2.0},
    "skewed-celeba": {"crop_padding": 0, "flip": False},
    **dict.fromkeys(["stl10", "cifar10", "cifar100"], {}),
    "tiny-imagenet": {"epochs": 250},
    "part-imagenet": {"arch": "resnet18", "epochs": 100, "batch_size": 64, "schedule": "multistep"},
}
FAST_DIGITS = {
    "arch": "convnet",
    "epochs": 3,
    "lr": 0.01,
    "crop_padding": 0,
    "decision_weights": [50.0, 0.0],
    "feature_weights": [100.0, 0.0],
    "edges": "invariant",
}
GENTLE = {"arch": "convnet", "image_size": 64, "epochs": 24, "batch_size": 64, "lr": 0.05}
FAST_PHOTOS = GENTLE | {  # strong: for a colour that gives the label away
    "decision_weights": [20.0, 0.0],
    "feature_weights": [20.0, 0.0],
    "edges": "invariant",
    "shuffle_channels": True,
}
PRETRAINED = {  # A pretrained peer is poor on edges, so it pulls gently.
    "optimiser": "adam",
    "decision_weights": [0.2, 0.0],
    "feature_weights": [0.0, 0.0],
    "edges": "invariant",
}


def preset(args: argparse.Namespace) -> dict[str, Any]:
    digits = datasets.has_digits(args.dataset)
    name, row = support.training.flags.preset_row(args, args.dataset in TABLE_4, digits)
    if row == "photos" and not args.preset:  # nothing says that these images have a shortcut
        name = "gentle"
    if row == "paper":  # adversarial training has 100 epochs (section A.4)
        changes = TABLE_4.get(args.dataset, {}) | ({"epochs": 100} if args.adversarial else {})
    elif row == "pretrained":
        changes = support.training.flags.pretrained_preset(args, digits) | PRETRAINED
    elif name == "gentle":
        changes = GENTLE
    else:  # "strong" and "fast" are the same
        changes = FAST_DIGITS if row == "digits" else FAST_PHOTOS
    return PAPER | {"preset": name, "flip": not digits} | changes


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__.splitlines()[0])
    number, switch = support.training.flags.at_least(0), argparse.BooleanOptionalAction
    add = parser.add_argument_group("method").add_argument
    add("--method", choices=METHODS, default="inbiased", help="the method, or a comparison")
    weights: dict[str, Any] = {"type": number, "nargs": 2, "metavar": ("RGB", "PEER")}
    add("--decision-weights", **weights, help="lambda in Eq. 3 and in Eq. 4")
    add("--feature-weights", **weights, help="gamma in Eq. 3 and in Eq. 4")
    add("--adversarial", choices=["madry", "trades"], help="adversarial training, Algorithm 3")
    add("--eps", type=number, default=8.0, help="its radius, out of 255 (default: 8)")
    add("--weight-decay", type=number, help="the optimiser's")

    add = parser.add_argument_group("our additions").add_argument
    add("--edges", choices=EDGES, help="Algorithm 1, or our colour-invariant Sobel")
    add("--shuffle-channels", action=switch, help="reorder each training image's channels")
    add("--clip", type=number, help="each network's largest gradient norm; 0 is off")

    support.training.flags.add_run_flags(parser, datasets.DATASETS, ENCODERS, "gentle", "strong")
    args = support.training.flags.parse_run_flags(parser, argv, preset, datasets.locate)
    if args.adversarial and args.method == "shape":
        parser.error("--adversarial trains the RGB network, and --method shape has none")
    if args.adversarial and (0 < args.eps < 0.25 or args.eps > 255):
        parser.error("--eps is out of 255, from 0.25 up: for 8 / 255 or 0.031, give 8")
    return args


def main() -> None:
    support.training.flags.train_command(parse_args, train)


if __name__ == "__main__":
    main()
