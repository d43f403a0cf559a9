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
import io
import json
import math
import os
import platform
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import datasets
else:
    from . import datasets

__all__ = [
    "attack",
    "decision_alignment",
    "feature_alignment",
    "invariant_sobel",
    "load_model",
    "parse_args",
    "sobel",
    "train",
]

# Edges. An edge function maps N x 3 x H x W images in [0, 1] to the same shape and range.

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
        return F.interpolate(x, size, mode="bicubic", antialias=True).clamp(0, 1)

    height, width = images.shape[-2:]
    red, green, blue = resize(images, [2 * height, 2 * width]).split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    bell = torch.exp(-torch.tensor([1.0, 0.0, 1.0]) / (2 * 3**2))
    blurred = filter3x3(grey, torch.outer(bell, bell) / bell.sum() ** 2)
    edges = edge_magnitude(blurred).clamp(max=1)
    return resize(edges, [height, width]).repeat(1, 3, 1, 1)


def invariant_sobel(images: Tensor) -> Tensor:
    """Ours. In a grey image, an edge's strength still tells its colours, so the shortcut leaks
    into the ShapeNet. Measure edges in all three channels, and scale each image's peak to 1.
    """
    edges = edge_magnitude(images)
    peak = edges.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1 / 255)  # a flat image has none
    return (edges / peak).repeat(1, 3, 1, 1)


EDGES = {"paper": sobel, "invariant": invariant_sobel}

# Networks. An encoder is built for an image size, and comes with its number of features.


def mlp(size: int) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (3 * size * size, 512, 512):
        layers += [nn.Linear(inputs, 512), nn.ReLU()]
    return nn.Sequential(*layers), 512


def resnet18(size: int) -> tuple[nn.Module, int]:
    encoder = torchvision.models.resnet18()
    encoder.fc = nn.Identity()
    return encoder, 512


def resnet18_cifar(size: int) -> tuple[nn.Module, int]:
    """The paper's ResNet-18*: its stem keeps the resolution of a small image."""
    encoder, features = resnet18(size)
    encoder.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    encoder.maxpool = nn.Identity()
    return encoder, features


def convnet(size: int) -> tuple[nn.Module, int]:
    """Ours, for a laptop: halve the image and double the channels, down to 4 x 4 or less."""
    layers: list[nn.Module] = []
    inputs, width = 3, 16
    while size > 4:
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        size, inputs, width = size // 2, width, min(2 * width, 128)
    layers += [nn.Conv2d(inputs, inputs, 3, padding=1, bias=False), nn.BatchNorm2d(inputs)]
    encoder = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    # Thin layers run much faster on a CPU in this memory layout.
    return encoder.to(memory_format=torch.channels_last), inputs


ENCODERS = {"mlp": mlp, "resnet18": resnet18, "resnet18-cifar": resnet18_cifar, "convnet": convnet}


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # the mean and std that --weights expect


class Normalise(nn.Module):
    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Network(nn.Module):
    """An encoder f and a linear classifier g. Returns the logits g(z) and the features z."""

    def __init__(self, arch: str, size: int, class_count: int, pretrained: bool = False) -> None:
        super().__init__()
        self.normalise = Normalise(*IMAGENET) if pretrained else nn.Identity()
        self.encoder, features = ENCODERS[arch](size)
        self.head = nn.Linear(features, class_count)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(self.normalise(images))
        return self.head(features), features


# What each --method trains. "shape" sees edges; the others see RGB. The second is the peer.
METHODS = {
    "inbiased": ["rgb", "shape"],
    "plain": ["rgb"],
    "shape": ["shape"],
    "self-distil": ["rgb", "twin"],
}


def build_networks(record: dict[str, Any]) -> nn.ModuleDict:
    config, data = record["config"], record["data"]
    settings = config["arch"], data["image_size"], len(data["classes"]), bool(config["weights"])
    return nn.ModuleDict({name: Network(*settings) for name in METHODS[config["method"]]})


class Classifier(nn.Module):
    """RGB images in [0, 1] -> logits, from one trained network or the ensemble of several."""

    classes: list[str]
    image_size: int

    def __init__(self, networks: dict[str, nn.Module], edges: EdgeFunction) -> None:
        super().__init__()
        self.networks, self.edges = nn.ModuleDict(networks), edges

    def forward(self, images: Tensor) -> Tensor:
        logits = [
            network(self.edges(images) if name == "shape" else images)[0]
            for name, network in self.networks.items()
        ]
        if len(logits) == 1:
            return logits[0]
        # The logarithm of the mean softmax.
        return torch.stack(logits).log_softmax(2).logsumexp(0) - math.log(len(logits))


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
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    scheme: str = "madry",
    steps: int = 10,
) -> Tensor:
    """Algorithm 3, lines 4 to 9: the images within eps that `model` (images -> logits) finds worst.

    Madry raises the cross-entropy; TRADES, the divergence from the clean prediction.
    """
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

    def forward(self, views: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
        args = self.args
        logits, features, losses = {}, {}, {}
        for name in self.networks:
            madry = name == "rgb" and args.adversarial == "madry"  # Algorithm 3, line 7
            logits[name], features[name] = self.run(name, views["adversarial" if madry else name])
            losses[f"{name}_ce"] = F.cross_entropy(logits[name], labels)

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


def make_views(
    pairs: Tensor, labels: Tensor, rgb: nn.Module, args: argparse.Namespace
) -> dict[str, Tensor]:
    """What each network sees of a uint8 batch of images stacked on their edges."""
    # Six channels take one crop and flip, so the two views stay aligned.
    pairs = datasets.crop_and_flip(pairs, args.crop_padding, args.flip) / 255
    images, edges = pairs[:, :3], pairs[:, 3:]
    if args.shuffle_channels:  # ours: other colours on the same shapes
        order = torch.rand(len(images), 3, 1, 1, device=images.device).argsort(1)
        images = images.take_along_dim(order, 1)
    views = {name: edges if name == "shape" else images for name in METHODS[args.method]}
    if args.adversarial:
        views["adversarial"] = attack(rgb, images, labels, args.eps / 255, args.adversarial)
    return views


# The loop


@torch.no_grad()
def stack_edges(images: Tensor, edges: EdgeFunction) -> Tensor:
    """uint8 images -> N x 6 x H x W with their edges, taken once and before any crop:
    a filter in each step would outweigh a small network, and would outline the crop's padding.
    """
    pairs = images.repeat(1, 2, 1, 1)
    for chunk in pairs.split(128):
        chunk[:, 3:] = (255 * edges(chunk[:, :3] / 255).clamp(0, 1)).round()
    return pairs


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


def learning_rate(args: argparse.Namespace, epochs_done: float) -> float:
    """A function of the position in the run, so that there is no scheduler to save."""
    progress = epochs_done / args.epochs
    if args.schedule == "multistep":  # the paper gives no milestones; the authors' code has 60
        return args.lr * (1 if progress < 0.6 else 0.1)
    return args.lr * (1 + math.cos(math.pi * progress)) / 2


def train(args: argparse.Namespace, edges: EdgeFunction | None = None) -> dict[str, Any] | None:
    """Train as `parse_args` describes, with your own `edges` function if you pass one.

    Returns the content of result.json, or None if the time limit came first.
    """
    args, started = argparse.Namespace(**IF_ABSENT | vars(args)), time.monotonic()
    deadline = math.inf if args.time_limit is None else started + args.time_limit
    out, device = Path(args.out), torch.device(args.device)
    config: dict[str, Any] = vars(args) | ({"edges": "custom"} if edges else {})
    edges = edges or EDGES[args.edges]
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
    names, networks = METHODS[args.method], build_networks(record)
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    step = Step(networks, args).to(device).to(memory_format=layout)
    models = classifiers(networks, edges)
    model = models[names[0]]  # the one to keep
    optimiser = torch.optim.SGD(
        step.parameters(), args.lr, momentum=0.9, weight_decay=args.weight_decay, fused=args.fused
    )
    history: list[dict[str, float]] = []
    if saved:
        networks.load_state_dict(saved["networks"])
        load_optimiser(optimiser, saved["optimiser"])
        history = saved["history"]
        save_run(out, saved)  # it may have been killed between two of its files
    elif args.weights:
        load_weights(args.weights, [networks.get_submodule(f"{name}.encoder") for name in names])
    seconds_before = history[-1]["seconds"] if history else 0.0

    images, labels = data.train.images, data.train.labels
    shown = torch.stack([(labels == label).nonzero()[0, 0] for label in labels.unique()[:10]])
    if args.on_device and datasets.fits(images, device):  # or else they stay memory-mapped
        images, labels = images.to(device), labels.to(device)
        images = stack_edges(images, edges) if "shape" in networks else images

    def take(batch: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        x, y = images[batch].to(device), labels[batch].to(device)
        x = stack_edges(x, edges) if "shape" in networks and x.shape[1] == 3 else x
        return make_views(x, y, model, args), y

    out.mkdir(parents=True, exist_ok=True)
    save_samples(out, [*take(shown)[0].values()])

    steps = len(datasets.batches(labels, args.batch_size))
    forward, done = accelerate(step, args), len(history) * steps
    with tqdm(total=args.epochs * steps, initial=done, mininterval=1, disable=quiet) as bar:
        for epoch in range(len(history), args.epochs):
            torch.manual_seed(100_003 * args.seed + epoch + 1)  # so no random state is saved
            step.train()
            totals: dict[str, Tensor] = {}
            batches = datasets.batches(labels, args.batch_size, args.balance_classes)
            for i, batch in enumerate(batches):
                losses = forward(*take(batch))
                optimiser.param_groups[0]["lr"] = learning_rate(args, epoch + i / steps)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()  # each reaches its own network
                if args.clip:
                    for network in networks.values():
                        nn.utils.clip_grad_norm_(network.parameters(), args.clip)
                optimiser.step()
                totals = {k: totals.get(k, 0) + loss.detach() for k, loss in losses.items()}
                bar.update()

            datasets.share_buffers(networks)
            metrics = {k: datasets.gather(v[None]).mean().item() / steps for k, v in totals.items()}
            healthy = all(weight.isfinite().all() for weight in networks.state_dict().values())
            if not healthy or not math.isfinite(sum(metrics.values())):
                raise ValueError(
                    f"the loss is not finite in epoch {epoch + 1}: start a new run with a lower "
                    "--lr, --decision-weights or --feature-weights"
                )
            # For the curve only. The model to keep is always the last epoch's.
            metrics["test_accuracy"] = accuracy(model, data.test, device)
            metrics["seconds"] = seconds_before + time.monotonic() - started
            history.append({"epoch": epoch + 1} | metrics)
            state = {"networks": networks.state_dict(), "optimiser": optimiser.state_dict()}
            save_run(out, record | state | {"history": history})
            bar.set_postfix(epoch=epoch + 1, accuracy=f"{metrics['test_accuracy']:.1f}")
            if datasets.from_rank_0(time.monotonic() > deadline) and epoch + 1 < args.epochs:
                return None

    scores = {name: accuracy(each, data.test, device) for name, each in models.items()}
    result = record | {
        "test_accuracy": scores[names[0]],
        "test_accuracy_by_network": scores,
        "val_accuracy": accuracy(model, data.val, device) if data.val else None,
        "seconds": seconds_before + time.monotonic() - started,
        **environment(device),
    }
    with replacing(out / "result.json") as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
    return result


# Files

SCRIPT = "inbiased"
FORMAT_VERSION = 1  # of model.pt, checkpoint.pt and result.json
OWN_KEY = {"checkpoint.pt": "optimiser", "result.json": "test_accuracy"}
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


def load_model(
    run_or_file: str | Path, network: str | None = None, edges: EdgeFunction | None = None
) -> Classifier:
    """A saved model on the CPU, in eval mode: the run's main network, unless you name another.

    A ShapeNet that was trained with your own `edges` function needs it again here.
    """
    path = Path(run_or_file)
    saved = read_saved(path / "model.pt" if path.is_dir() else path)
    config, networks = saved["config"], build_networks(saved)
    networks.load_state_dict(saved["networks"])
    models = classifiers(networks, edges or EDGES.get(config["edges"], sobel))
    network = network or next(iter(networks))
    if network not in models:
        raise ValueError(f"{path} has no {network!r} network, only {', '.join(models)}")
    model = models[network]
    if "shape" in model.networks and config["edges"] == "custom" and not edges:
        raise ValueError(f"{path} was trained with a custom edge function: pass it as `edges`")
    model.classes, model.image_size = saved["data"]["classes"], saved["data"]["image_size"]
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

PAPER = {  # Table 4, for photographs
    "arch": "resnet18-cifar",
    "image_size": None,
    "epochs": 200,
    "batch_size": 128,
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
    "stl10": {},
    "cifar10": {},
    "cifar100": {},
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
FAST_PHOTOS = {
    "arch": "convnet",
    "image_size": 64,
    "epochs": 24,
    "batch_size": 64,
    "lr": 0.05,
    "decision_weights": [20.0, 0.0],
    "feature_weights": [20.0, 0.0],
    "edges": "invariant",
    "shuffle_channels": True,
}


def preset(args: argparse.Namespace) -> dict[str, Any]:
    digits = datasets.find(args.dataset).digits
    name = args.preset or ("paper" if args.dataset in TABLE_4 else "fast")
    if name == "fast":
        changes = FAST_DIGITS if digits else FAST_PHOTOS
    else:  # adversarial training has 100 epochs (section A.4)
        changes = TABLE_4.get(args.dataset, {}) | ({"epochs": 100} if args.adversarial else {})
    out = f"runs/{Path(args.dataset).name.removesuffix('.csv')}-{args.method}-{args.seed}"
    return PAPER | {"preset": name, "flip": not digits, "out": out} | changes


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text):
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        if kind(text) > (9e13 if kind is int else 3e38):  # torch's seeds and floats would overflow
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return kind(text)

    return number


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
    add("--method", choices=METHODS, default="inbiased", help="the method, or a comparison")
    add("--edges", choices=EDGES, help="Algorithm 1, or our colour-invariant Sobel")
    weights: dict[str, Any] = {"type": at_least(0), "nargs": 2, "metavar": ("RGB", "PEER")}
    add("--decision-weights", **weights, help="lambda in Eq. 3 and in Eq. 4")
    add("--feature-weights", **weights, help="gamma in Eq. 3 and in Eq. 4")
    switch = argparse.BooleanOptionalAction
    add("--shuffle-channels", action=switch, help="ours: reorder each training image's channels")
    add("--adversarial", choices=["madry", "trades"], help="adversarial training, Algorithm 3")
    add("--eps", type=at_least(0), default=8.0, help="its radius, out of 255 (default: 8)")

    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=["paper", "fast"], help="default: paper if Table 4 has the data set")
    add("--arch", choices=ENCODERS, help="the architecture of both networks")
    add("--weights", help="start --arch resnet18 from: imagenet, a file, or none")
    add("--epochs", type=at_least(1, int), help="passes over the training images")
    add("--batch-size", type=at_least(2, int), help="images a step, over all processes")
    add("--lr", type=at_least(0), help="SGD's highest learning rate")
    add("--schedule", choices=["cosine", "multistep"], help="how the learning rate falls")
    add("--weight-decay", type=at_least(0), help="SGD's weight decay")
    add("--clip", type=at_least(0), help="ours: each network's largest gradient norm; 0 is off")
    add("--crop-padding", type=at_least(0, int), help="the largest random shift, in pixels")
    add("--no-flip", dest="flip", action="store_false", default=None, help="never mirror images")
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
    if args.adversarial and args.method == "shape":
        parser.error("--adversarial trains the RGB network, and --method shape has none")
    for key, value in preset(args).items():
        if getattr(args, key) is None:
            setattr(args, key, value)
    args.weights = None if args.weights == "none" else args.weights
    if args.weights and args.arch != "resnet18":
        parser.error("--weights needs --arch resnet18")
    args.device = datasets.choose_device(args.device)
    args.bf16 = datasets.has_bf16(args.device) if args.bf16 is None else args.bf16
    return args


def main() -> None:
    torch.set_flush_denormal(True)  # decayed weights turn denormal, which is slow on a CPU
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
    for name, score in result["test_accuracy_by_network"].items():
        print(f"{'holdout' if args.holdout else 'test'} accuracy, {name}: {score:.2f}%")
    print(f"The run is in {args.out}")


if __name__ == "__main__":
    main()
