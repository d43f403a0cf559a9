"""The nine methods that the entropic paper compares itself with, and standard training.

    python benchmarks/baselines.py --method lff --dataset colored-mnist-mean --preset fast

The classifiers, the run folder and most flags are those of entropic_aug.py.
Each method is a module whose `forward` returns its losses, and whose `final` is the model to keep.
"""

import argparse
import copy
import itertools
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import datasets
import entropic_aug
from entropic_aug import Classifier

__all__ = ["load_model", "parse_args", "train"]

Losses = dict[str, Tensor]
Build = Callable[[], Classifier]  # gives a new classifier each time


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction=reduction)  # even under autocast


def embed(classifier: Classifier, images: Tensor) -> Tensor:
    """What a classifier's last layer reads."""
    return classifier.head[:-1](classifier.features(images))


def last_layer(classifier: Classifier) -> nn.Linear:
    layer = classifier.head[-1]
    assert isinstance(layer, nn.Linear)
    return layer


class Standard(nn.Module):
    """Cross-entropy alone. `index` gives the images' places in the training set."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__()
        self.args = args
        self.final = build()
        self.repeats = nn.Buffer(torch.ones_like(data.train.labels))  # of each image, in an epoch

    def parameter_groups(self, head_lr: float) -> list[dict[str, object]]:
        """For the optimiser. Each classifier's head has a rate of its own."""
        groups: list[dict[str, object]] = []
        for module in self.modules():
            if isinstance(module, Classifier):
                groups.append({"params": module.extractor.parameters()})
                groups.append({"params": module.head.parameters(), "lr": head_lr})
        return groups

    def start_epoch(self, steps_done: int) -> None:
        """Whatever comes before each epoch."""

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        return {"ce": cross_entropy(self.final(x), y)}


# Regularisers, which know nothing of shortcuts


class Dropout(Standard):
    """On the extractor's output, at a rate redrawn each step."""

    def penalty(self, features: Tensor) -> Losses:
        return {}

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        head = self.final.head
        cut = 1 + [type(layer) for layer in head].index(nn.Flatten)  # where the map is a vector
        features = head[:cut](self.final.features(x))
        rate = 0.9 * torch.rand((), device=x.device)  # the paper gives no distribution
        kept = torch.rand(features.shape, device=x.device) >= rate
        logits = head[cut:](features * kept / (1 - rate))
        return {"ce": cross_entropy(logits, y)} | self.penalty(features.float())


class Orthogonality(Dropout):
    """Bansal et al., 2018: the norm of W W^T - I, averaged over the layers.

    The entropic paper prints it without the I, which would only shrink the weights.
    """

    def penalty(self, features: Tensor) -> Losses:
        matrices = [weight.flatten(1) for weight in self.final.parameters() if weight.dim() > 1]
        norms = [(w @ w.T - torch.eye(len(w), device=w.device)).norm() for w in matrices]
        return {"orthogonality": self.args.strength * torch.stack(norms).mean()}


class Covariance(Dropout):
    """DeCov, Cogswell et al., 2016: the norm of the features' covariance, less its diagonal."""

    def penalty(self, features: Tensor) -> Losses:
        precise = torch.float32 if features.is_mps else torch.float64  # a Mac's GPU has no float64
        h = (features - features.mean(0)).to(precise) / math.sqrt(len(features))
        # H H^T has the norm of the covariance H^T H, and is only as large as the batch.
        all_squares = (h @ h.T).square().sum()
        diagonal_squares = h.square().sum(0).square().sum()
        norm = (all_squares - diagonal_squares).clamp(min=1e-12).sqrt()
        return {"covariance": self.args.strength * norm.float()}


def shuffle_tiles(images: Tensor, orders: Tensor) -> Tensor:
    """Tile t of each 2 x 2 puzzle is tile orders[t] of its image. An odd last pixel stays."""
    half = images.shape[-1] // 2
    corners = [(slice(i, i + half), slice(j, j + half)) for i in (0, half) for j in (0, half)]
    tiles = torch.stack([images[:, :, rows, columns] for rows, columns in corners], dim=1)
    tiles = tiles.take_along_dim(orders[:, :, None, None, None], 1)
    puzzles = images.clone()
    for t, (rows, columns) in enumerate(corners):
        puzzles[:, :, rows, columns] = tiles[:, t]
    return puzzles


class Jigsaw(Standard):
    """Carlucci et al., 2019: a second head must tell how an image's tiles were shuffled."""

    WHOLE = 0.6  # the share of images left whole, which the paper does not give

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__(args, data, build)
        self.orders = nn.Buffer(torch.tensor([*itertools.permutations(range(4))]))  # 0 is whole
        self.solver = nn.Linear(last_layer(self.final).in_features, len(self.orders))

    def parameter_groups(self, head_lr: float) -> list[dict[str, object]]:
        return [*super().parameter_groups(head_lr), {"params": self.solver.parameters()}]

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        shuffled = torch.rand(len(x), device=x.device) >= self.WHOLE
        puzzle = torch.randint_like(y, len(self.orders)) * shuffled
        z = embed(self.final, shuffle_tiles(x, self.orders[puzzle]))
        return {
            "ce": cross_entropy(self.final.head[-1](z), y),
            "puzzle": self.args.strength * cross_entropy(self.solver(z), puzzle),
        }


class SpectralDecoupling(Standard):
    """Pezeshki et al., 2021: decay the logits, so that no one feature starves the others."""

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        logits = self.final(x).float()
        decay = self.args.strength * logits.square().mean()
        return {"ce": cross_entropy(logits, y), "logit_decay": decay}


class RSC(Standard):
    """Huang et al., 2020: hide from each image the channels that help its true logit most."""

    def mask(self, features: Tensor, y: Tensor) -> Tensor:
        """True for the channels that each image keeps."""
        probe = features.detach().requires_grad_()
        true_logits = self.final.head(probe).gather(1, y[:, None])
        (gradient,) = torch.autograd.grad(true_logits.sum(), probe)
        helpfulness = gradient.mean((2, 3), keepdim=True)
        rank = helpfulness.argsort(1, descending=True).argsort(1)  # 0 for the most helpful channel
        hidden_count = torch.randint(features.shape[1], (), device=y.device)  # never all of them
        return rank >= hidden_count

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        features = self.final.features(x)
        return {"ce": cross_entropy(self.final.head(features * self.mask(features, y)), y)}


# Debiasing methods, which look for the few images that contradict the shortcut


def generalised_ce(ce: Tensor, q: float = 0.7) -> Tensor:
    """From each image's cross-entropy. It favours easy images, and so the shortcut.

    Its gradient is q times that of the generalised cross-entropy, (1 - p_y^q) / q.
    """
    return (q * torch.exp(-q * ce.detach()) * ce).mean()  # exp(-q CE) is p_y^q


class Difficulty(nn.Module):
    """A weight for each image: near 1 if the biased network finds it the harder, else near 0."""

    def __init__(self, data: datasets.Data) -> None:
        super().__init__()
        self.class_count = len(data.classes)
        self.labels = nn.Buffer(data.train.labels.clone())
        self.averages = nn.Buffer(torch.zeros(2, len(data.train)))  # of each network's loss
        self.seen = nn.Buffer(torch.zeros(len(data.train), dtype=torch.bool))

    @torch.no_grad()
    def forward(self, biased_ce: Tensor, debiased_ce: Tensor, index: Tensor) -> Tensor:
        ce = torch.stack([biased_ce, debiased_ce])
        moving_averages = 0.7 * self.averages[:, index] + 0.3 * ce
        averages = torch.where(self.seen[index], moving_averages, ce)
        self.averages[:, index] = averages
        self.seen.index_fill_(0, index, True)
        # Each loss counts as a share of the highest in its class.
        peaks = ce.new_zeros(2, self.class_count)
        peaks.scatter_reduce_(1, self.labels.expand(2, -1), self.averages, "amax")
        biased, debiased = averages / peaks[:, self.labels[index]].clamp(min=1e-12)
        return biased / (biased + debiased + 1e-8)


class LfF(Standard):
    """Learning from Failure, Nam et al., 2020: learn most where a biased network fails."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__(args, data, build)
        self.biased = build()
        self.difficulty = Difficulty(data)

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        biased = cross_entropy(self.biased(x), y, reduction="none")
        debiased = cross_entropy(self.final(x), y, reduction="none")
        weights = self.difficulty(biased, debiased, index)
        return {"ce": (weights * debiased).mean(), "gce": generalised_ce(biased)}


class JTT(Standard):
    """Just Train Twice, Liu et al., 2021: repeat the images that a short first run gets wrong."""

    def first_run(self, split: datasets.Split, frozen: list[nn.Module]) -> nn.Module:
        """Train a copy of the classifier, until it has got ten batches 99% right."""
        args = self.args
        first = copy.deepcopy(train_mode(self.final, frozen))
        optimiser = build_optimiser([{"params": first.parameters()}], args)
        split = replace(split, chances=None)
        epochs = (
            datasets.shuffled_batches(split, args.batch_size) for _ in range(args.first_epochs)
        )
        good_batches = torch.zeros((), device=args.device)
        next_look = 10
        for step, index in enumerate(itertools.chain.from_iterable(epochs), 1):
            x, y = datasets.take_batch(split, index, args.device)
            logits = first(x)
            optimiser.zero_grad()
            cross_entropy(logits, y).backward()
            optimiser.step()
            good_batches += (logits.argmax(1) == y).float().mean() >= 0.99
            if step == next_look:  # reading stalls a GPU, so only when the tenth can have come
                if good_batches == 10:
                    break
                next_look += 10 - int(good_batches)
        return first.eval()

    def find_errors(self, split: datasets.Split, frozen: list[nn.Module]) -> None:
        """Count the images that the first run gets wrong `--strength` more times in an epoch."""
        first = self.first_run(split, frozen)
        device = self.args.device
        with torch.no_grad():
            parts = split.images.split(self.args.batch_size)
            guesses = torch.cat([first(x.to(device) / 255).argmax(1) for x in parts])
        wrong = guesses != split.labels.to(device)
        self.repeats.add_(round(self.args.strength) * wrong)
        outcome = "" if wrong.any() else ", so the second run is standard training"
        print(f"JTT: the first run gets {int(wrong.sum())} of {len(wrong)} images wrong{outcome}")


class TwoEncoders(nn.Module):
    """LDD's model. Both heads read the intrinsic features z_i, then the bias features z_b."""

    # A model that was loaded from a run also has these:
    classes: list[str]
    image_size: int
    whole: bool  # oblong images were squeezed to that size, and not cropped

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.intrinsic = build()
        self.bias = build()
        for half in (self.intrinsic, self.bias):
            last = last_layer(half)
            half.head[-1] = nn.Linear(2 * last.in_features, last.out_features)

    def forward(self, images: Tensor) -> Tensor:
        z_i = embed(self.intrinsic, images)
        z_b = embed(self.bias, images)
        return self.intrinsic.head[-1](torch.cat([z_i, z_b], 1))


class LDD(Standard):
    """Lee et al., 2021: LfF's weights, and new counter-examples made by swapping bias features."""

    final: TwoEncoders  # type: ignore[assignment]  # it replaces the one classifier of the others

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__(args, data, build)
        self.final = TwoEncoders(build)
        self.difficulty = Difficulty(data)
        self.swapping = False

    def start_epoch(self, steps_done: int) -> None:
        self.swapping = steps_done >= self.args.swap_after

    def errors(self, z_i: Tensor, z_b: Tensor, y_i: Tensor, y_b: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's cross-entropy for each image, which trains only that head's encoder."""
        logits_i = self.final.intrinsic.head[-1](torch.cat([z_i, z_b.detach()], 1))
        logits_b = self.final.bias.head[-1](torch.cat([z_i.detach(), z_b], 1))
        return cross_entropy(logits_i, y_i, "none"), cross_entropy(logits_b, y_b, "none")

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        z_i = embed(self.final.intrinsic, x)
        z_b = embed(self.final.bias, x)
        intrinsic, biased = self.errors(z_i, z_b, y, y)
        weights = self.difficulty(biased, intrinsic, index)
        strength = self.args.strength
        losses = {"ce": (weights * intrinsic).mean(), "gce": strength * generalised_ce(biased)}
        if self.swapping:
            order = torch.randperm(len(x), device=x.device)
            intrinsic, biased = self.errors(z_i, z_b[order], y, y[order])
            losses["swap_ce"] = (weights * intrinsic).mean()
            losses["swap_gce"] = strength * generalised_ce(biased)
        return losses


METHODS: dict[str, type[Standard]] = {
    "standard": Standard,
    "dropout": Dropout,
    "dropout-orthogonality": Orthogonality,
    "dropout-covariance": Covariance,
    "jigsaw": Jigsaw,
    "spectral-decoupling": SpectralDecoupling,
    "rsc": RSC,
    "lff": LfF,
    "jtt": JTT,
    "ldd": LDD,
}

# The loop


def build_optimiser(
    groups: list[dict[str, object]], args: argparse.Namespace
) -> torch.optim.Optimizer:
    if args.optimiser == "sgd":
        return torch.optim.SGD(groups, args.lr, momentum=0.9, fused=True)
    return torch.optim.Adam(groups, args.lr, fused=True)


def train_mode(network: nn.Module, frozen: list[nn.Module]) -> nn.Module:
    network.train()
    for layer in frozen:
        layer.eval()
    return network


def kept_epoch(history: list[datasets.Metrics], keep: str) -> datasets.Metrics:
    """The metrics of the epoch whose model is kept: the last, or the first of the best."""
    if keep == "best" and "val_accuracy" in history[-1]:
        return max(history, key=lambda metrics: metrics["val_accuracy"])
    return history[-1]


def is_good_enough(history: list[datasets.Metrics], stop_at: float | None) -> bool:
    return bool(history and stop_at and history[-1].get("val_accuracy", 0) >= stop_at)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[datasets.Metrics], object] | None = None,
) -> datasets.Saved | None:
    """As `entropic_aug.train`: the content of result.json, or None if time ran out."""
    args = datasets.with_own(args, arch=arch, dataset=data)
    earlier = entropic_aug.find_run(args)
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
    data, record = datasets.load_for_run(args, data, checkpoint)
    split = datasets.move(data.train, args.device)
    examples, _ = datasets.take_batch(split, datasets.one_of_each_class(split), args.device)

    # The networks and the optimiser
    torch.manual_seed(args.seed)
    shape = record["data"]["image_size"], len(data.classes)
    build = partial(entropic_aug.build_classifier, args, *shape, arch, download=not checkpoint)
    method = METHODS[args.method](args, data, build)
    layout = datasets.place(method, args.device, args.arch)
    frozen = []
    if args.freeze or args.preset == "pretrained":  # this also settles args.head_boost
        encoders = [each.extractor for each in method.modules() if isinstance(each, Classifier)]
        frozen = datasets.toolkit("networks").fine_tune(encoders, data.train, args)
    optimiser = build_optimiser(method.parameter_groups(args.head_boost * args.lr), args)
    highest_rates = [group["lr"] for group in optimiser.param_groups]
    history = entropic_aug.restore(checkpoint, method, optimiser) if checkpoint else []
    earlier_seconds = history[-1]["seconds"] if history else 0
    kept = checkpoint["networks"] if checkpoint else {}
    save = partial(
        entropic_aug.save, args, record, method, optimiser, history, {"images": examples}
    )

    # An epoch's images. JTT repeats some, as its first run found or as the checkpoint has it.
    if isinstance(method, JTT) and not checkpoint:
        method.find_errors(split, frozen)
    pool = torch.repeat_interleave(method.repeats.to(split.labels.device))
    pooled = datasets.Split(pool, split.labels[pool])
    if split.chances is not None:
        pooled.chances = split.chances[pool.cpu()]
    steps = datasets.step_count(len(pool), args.batch_size)
    steps = min(steps, args.epoch_steps or steps)
    args.epochs = args.epochs or datasets.epoch_count(steps, args.least_epochs, args.least_steps)
    if isinstance(method, LDD) and (args.epochs - 1) * steps < args.swap_after:
        print("warning: LDD will never swap: lower --swap-after, or add --epochs")

    datasets.introduce(data, args)
    losses_of: Callable[..., Losses] = method
    if args.compile == "default":
        losses_of = torch.compile(method)

    def update(index: Tensor) -> Losses:
        x, y = datasets.take_batch(split, index, args.device, args.crop_padding, args.flip)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=args.bf16):
            index = datasets.send(index, args.device)
            losses = losses_of(x.contiguous(memory_format=layout), y, index)
        optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()}

    take_step: datasets.Update = update
    if args.compile == "cuda-graph":
        take_step = datasets.as_cuda_graphs(update, optimiser, split)

    saved_at = -math.inf
    while len(history) < args.epochs and not is_good_enough(history, args.stop_at):
        epoch = len(history)
        torch.manual_seed(100_003 * args.seed + epoch + 1)
        train_mode(method, frozen)
        method.start_epoch(epoch * steps)
        totals = torch.zeros((), device=args.device)

        batches = datasets.shuffled_batches(pooled, args.batch_size)[:steps]
        for step, places in enumerate(datasets.progress_bar(batches, epoch, args.epochs)):
            share = entropic_aug.SCHEDULES[args.schedule]((epoch + step / steps) / args.epochs)
            for group, highest in zip(optimiser.param_groups, highest_rates, strict=True):
                group["lr"] = share * highest
            losses = take_step(pool[places])
            totals = totals + torch.stack([*losses.values()])

        metrics: datasets.Metrics = {"epoch": epoch + 1}
        for name, total in zip(losses, totals.tolist(), strict=True):
            metrics[name] = total / steps
        datasets.check_finite(metrics, method)
        if data.val:  # only this accuracy may choose the epoch to keep
            metrics["val_accuracy"] = datasets.accuracy(method.final, data.val, args.batch_size)
        metrics["test_accuracy"] = datasets.accuracy(method.final, data.test, args.batch_size)
        metrics["seconds"] = earlier_seconds + time.monotonic() - started
        history.append(metrics)
        datasets.report(metrics, on_epoch)
        if kept_epoch(history, args.keep) is metrics:
            kept = copy.deepcopy(method.final.state_dict(prefix="final."))

        if datasets.is_time_up(started, args.time_limit):
            break
        if time.monotonic() > saved_at + entropic_aug.SAVE_EVERY:
            save(kept)
            saved_at = time.monotonic()

    save(kept)
    if len(history) < args.epochs and not is_good_enough(history, args.stop_at):
        return None
    best = kept_epoch(history, args.keep)
    scores = datasets.Saved(
        test_accuracy=best["test_accuracy"],
        val_accuracy=best.get("val_accuracy"),
        kept_epoch=best["epoch"],
        seconds=earlier_seconds + time.monotonic() - started,
    )
    return entropic_aug.finish(args, record, data, scores)


def load_model(run: str | Path, arch: str | nn.Module | None = None) -> nn.Module:
    """A run's model, on the CPU and in eval mode. Only LDD's needs this function."""
    saved = datasets.read_saved(Path(run), "entropic_aug")
    args = entropic_aug.settings_of(saved)
    if args.method != "ldd":
        return entropic_aug.load_model(run, arch)
    classes = saved["data"]["classes"]
    size = saved["data"]["image_size"]
    if arch is None or args.arch != datasets.CUSTOM:
        arch = args.arch
    build = partial(entropic_aug.build_classifier, args, size, len(classes), arch, download=False)
    model = TwoEncoders(build)
    with datasets.blaming("the saved weights are another network's"):
        nn.ModuleDict({"final": model}).load_state_dict(saved["networks"])
    model.classes = classes
    model.image_size = size
    model.whole = args.whole
    return model.eval()


# Presets and flags

STRENGTHS = {  # supplement, sections C and D
    "dropout-orthogonality": {"resnet": 1.0, "lenet": 1.0, "bar": 1.0},
    "dropout-covariance": {"resnet": 1e-4, "lenet": 1e-3, "bar": 1e-4},
    "jigsaw": {"resnet": 1.0, "lenet": 10.0, "bar": 1.0},
    "spectral-decoupling": {"resnet": 1.0, "lenet": 5.0, "bar": 0.01},
    # The paper does not give JTT's. Its own authors search 20, 50 and 100.
    "jtt": {"resnet": 50.0, "lenet": 50.0, "bar": 50.0},
    "ldd": {"resnet": 1.0, "lenet": 1.0, "bar": 1.0},
}
FAST = {"epochs": 2, "least_steps": 0, "epoch_steps": 1000, "batch_size": 128, "lr": 1e-3}
DEBIASING = "lff", "jtt", "ldd"


def paper_preset(args: argparse.Namespace, is_small: bool) -> dict[str, object]:
    values: dict[str, object] = {}
    if is_small and args.method in ("jigsaw", "spectral-decoupling", "dropout-covariance"):
        values["epochs"] = 20  # section D gives this for "some" methods, and we take it for these
    if args.method in ("jigsaw", "spectral-decoupling"):
        values["stop_at"] = 99.0
    else:
        values["keep"] = "best"
    if args.method in ("lff", "ldd"):
        values |= {"optimiser": "adam", "lr": 1e-4}
    if args.dataset != "bar" and not args.counter_examples:
        values["swap_after"] = 10_000
    return values


def preset(args: argparse.Namespace) -> dict[str, object]:
    """The settings of entropic_aug.py --method plain, with each method's changes."""
    values = entropic_aug.preset(args)
    is_small = (args.arch or values["arch"]) in ("lenet", "stridenet")
    setting = "bar" if args.dataset == "bar" else "lenet" if is_small else "resnet"
    values["strength"] = STRENGTHS.get(args.method, {}).get(setting)
    values["first_epochs"] = 1 if args.dataset == "bar" else 10
    if values["preset"] == "paper":
        values |= paper_preset(args, is_small)
    elif values["preset"] == "fast":
        values |= FAST
        if args.method in DEBIASING:  # these must meet each counter-example several times
            values["epochs"] = 4
    return values


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = entropic_aug.make_parser()
    parser.description = __doc__.splitlines()[0]
    parser.epilog = (
        "The presets are those of entropic_aug.py --method plain: see benchmarks/baselines.md."
    )
    add = parser.add_argument_group("the comparison method").add_argument
    at_least = datasets.at_least
    add("--method", choices=METHODS, default="standard", help="which one (default: standard)")
    add("--strength", type=at_least(0), help="the penalty's weight, or how often JTT repeats")
    add("--first-epochs", type=at_least(1, int), help="the greatest length of JTT's first run")
    about = "LDD swaps in the epochs that start after this many steps"
    add("--swap-after", type=at_least(0, int), default=1, help=about)
    about = "keep the last epoch, or the best by validation accuracy"
    add("--keep", choices=["last", "best"], default="last", help=about)
    add("--stop-at", type=at_least(0), help="stop at this validation accuracy, in percent")
    args = entropic_aug.read_flags(parser, preset, argv)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("a baseline runs in one process; reproduce.py shares runs among several")
    if args.compile == "cuda-graph" and args.method != "standard":  # others decide in Python
        datasets.note("only --method standard can be a CUDA graph, so none is used")
        args.compile = None
    return args


def main() -> None:
    with datasets.command_line("To go on, run the same command with --resume.", tf32=True):
        args = parse_args()
        datasets.print_result(train(args), args)


if __name__ == "__main__":
    main()
