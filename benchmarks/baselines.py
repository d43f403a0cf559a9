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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import support.training.backbones
import support.training.devices
import support.training.flags
import support.training.run
import support.training.saved

__all__ = ["load_model", "parse_args", "train"]

Losses = dict[str, Tensor]
Build = Callable[[], Any]  # gives a new classifier, with `.features` and a sequential `.head`


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction=reduction)  # even under autocast


class Standard(nn.Module):
    """Cross-entropy alone. `index` gives the images' places in the training set."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__()
        self.args, self.final = args, build()
        self.repeats = nn.Buffer(torch.ones_like(data.train.labels))  # of each image, in an epoch

    def prepare(self, run: support.training.run.Run) -> None:
        """Whatever comes before the first epoch."""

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
        cut = 1 + [type(layer) for layer in head].index(nn.Flatten)
        features = head[:cut](self.final.features(x))
        rate = 0.9 * torch.rand((), device=x.device)  # the paper gives no distribution
        kept = torch.rand(features.shape, device=x.device) >= rate
        logits = head[cut:](features * kept / (1 - rate))
        return {"ce": cross_entropy(logits, y)} | self.penalty(features.float())


class Orthogonality(Dropout):
    """Bansal et al., 2018: the norm of W W^T - I, averaged over the layers."""

    def penalty(self, features: Tensor) -> Losses:
        rows = [weight.flatten(1) for weight in self.final.parameters() if weight.dim() > 1]
        norms = [(w @ w.T - torch.eye(len(w), device=w.device)).norm() for w in rows]
        return {"orthogonality": self.args.strength * torch.stack(norms).mean()}


class Covariance(Dropout):
    """DeCov, Cogswell et al., 2016: the norm of the features' covariance, less its diagonal."""

    def penalty(self, features: Tensor) -> Losses:
        precise = torch.float32 if features.is_mps else torch.float64  # a Mac's GPU has no float64
        h = (features - features.mean(0)).to(precise) / math.sqrt(len(features))
        # H H^T has the norm of the covariance H^T H, and is only as large as the batch.
        squares = (h @ h.T).square().sum() - h.square().sum(0).square().sum()
        return {"covariance": self.args.strength * squares.clamp(min=1e-12).sqrt().float()}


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
        self.solver = nn.Linear(self.final.head[-1].in_features, len(self.orders))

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
        probe = features.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self.final.head(probe).gather(1, y[:, None]).sum(), probe)
        rank = gradient.mean((2, 3), keepdim=True).argsort(1, descending=True).argsort(1)
        return rank >= torch.randint(features.shape[1], (), device=y.device)  # never all of them

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        features = self.final.features(x)
        return {"ce": cross_entropy(self.final.head(features * self.mask(features, y)), y)}


# Debiasing methods, which look for the few images that contradict the shortcut


def embed(classifier: Any, images: Tensor) -> Tensor:
    """What a classifier's last layer reads."""
    return classifier.head[:-1](classifier.features(images))


def generalised_ce(ce: Tensor, q: float = 0.7) -> Tensor:
    """From each image's cross-entropy. It favours easy images, and so the shortcut."""
    return (q * torch.exp(-q * ce.detach()) * ce).mean()  # exp(-q CE) is p_y^q


class Difficulty(nn.Module):
    """A weight for each image: near 1 if the biased network finds it the harder, else near 0."""

    def __init__(self, data: datasets.Data) -> None:
        super().__init__()
        self.class_count, self.labels = len(data.classes), nn.Buffer(data.train.labels.clone())
        self.averages = nn.Buffer(torch.zeros(2, len(data.train)))  # of each network's loss
        self.seen = nn.Buffer(torch.zeros(len(data.train), dtype=torch.bool))

    @torch.no_grad()
    def forward(self, biased_ce: Tensor, debiased_ce: Tensor, index: Tensor) -> Tensor:
        ce = torch.stack([biased_ce, debiased_ce])
        averages = torch.where(self.seen[index], 0.7 * self.averages[:, index] + 0.3 * ce, ce)
        self.averages[:, index] = averages
        self.seen.index_fill_(0, index, True)
        peaks = ce.new_zeros(2, self.class_count)
        peaks.scatter_reduce_(1, self.labels.expand(2, -1), self.averages, "amax")
        biased, debiased = averages / peaks[:, self.labels[index]].clamp(min=1e-12)
        return biased / (biased + debiased + 1e-8)


class LfF(Standard):
    """Learning from Failure, Nam et al., 2020: learn most where a biased network fails."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__(args, data, build)
        self.biased, self.difficulty = build(), Difficulty(data)

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        biased = cross_entropy(self.biased(x), y, reduction="none")
        debiased = cross_entropy(self.final(x), y, reduction="none")
        weights = self.difficulty(biased, debiased, index)
        return {"ce": (weights * debiased).mean(), "gce": generalised_ce(biased)}


class JTT(Standard):
    """Just Train Twice, Liu et al., 2021: repeat the images that a short first run gets wrong."""

    def prepare(self, run: support.training.run.Run) -> None:
        args, first = self.args, copy.deepcopy(self.final)
        good_batches, next_look = torch.zeros((), device=run.device), 10
        support.training.backbones.start_training(first)
        optimiser = build_optimiser(first, args)
        epochs = (
            support.training.devices.batches(run.labels, args.batch_size)
            for _ in range(args.first_epochs)
        )
        for step, batch in enumerate(itertools.chain.from_iterable(epochs), 1):
            x, y = run.floats(batch)
            logits = first(x)
            optimiser.zero_grad()
            cross_entropy(logits, y).backward()
            optimiser.step()
            good_batches += (logits.argmax(1) == y).float().mean() >= 0.99
            if step == next_look:  # reading stalls a GPU, so only when the tenth can have come
                next_look += 10 - int(good_batches)
                if step == next_look:
                    break
        with torch.no_grad():
            parts = run.images.split(args.batch_size)
            guesses = torch.cat([first.eval()(x.to(run.device) / 255).argmax(1) for x in parts])
        wrong = guesses != run.labels.to(run.device)
        self.repeats.add_(round(args.strength) * wrong)
        outcome = "" if wrong.any() else ", so the second run is standard training"
        print(f"JTT: the first run gets {int(wrong.sum())} of {len(wrong)} images wrong{outcome}")


class TwoEncoders(nn.Module):
    """LDD's model. Both heads read the intrinsic features z_i, then the bias features z_b."""

    classes: list[str]
    image_size: int

    def __init__(self, build: Build) -> None:
        super().__init__()
        halves = build(), build()
        for half in halves:
            half.head[-1] = nn.Linear(2 * half.head[-1].in_features, half.head[-1].out_features)
        self.intrinsic, self.bias = halves

    def forward(self, images: Tensor) -> Tensor:
        z_i, z_b = embed(self.intrinsic, images), embed(self.bias, images)
        return self.intrinsic.head[-1](torch.cat([z_i, z_b], 1))


class LDD(Standard):
    """Lee et al., 2021: LfF's weights, and new counter-examples made by swapping bias features."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data, build: Build) -> None:
        super().__init__(args, data, build)
        self.final, self.difficulty = TwoEncoders(build), Difficulty(data)
        self.swapping = False
        steps = support.training.devices.batches(data.train.labels, args.batch_size)[
            : args.epoch_steps
        ]
        if (args.epochs - 1) * len(steps) < args.swap_after:
            print("warning: LDD will never swap: lower --swap-after, or add --epochs")

    def start_epoch(self, steps_done: int) -> None:
        self.swapping = steps_done >= self.args.swap_after

    def errors(self, z_i: Tensor, z_b: Tensor, y_i: Tensor, y_b: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's cross-entropy an image. It trains that head's own encoder only."""
        a = self.final.intrinsic.head[-1](torch.cat([z_i, z_b.detach()], 1))
        b = self.final.bias.head[-1](torch.cat([z_i.detach(), z_b], 1))
        return cross_entropy(a, y_i, reduction="none"), cross_entropy(b, y_b, reduction="none")

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        z_i, z_b = embed(self.final.intrinsic, x), embed(self.final.bias, x)
        intrinsic, biased = self.errors(z_i, z_b, y, y)
        weights, strength = self.difficulty(biased, intrinsic, index), self.args.strength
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


def build_optimiser(module: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.optimiser == "sgd":
        return torch.optim.SGD(module.parameters(), args.lr, momentum=0.9, fused=args.fused)
    return torch.optim.Adam(module.parameters(), args.lr, fused=args.fused)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[dict[str, float]], Any] | None = None,
) -> dict[str, Any] | None:
    """As `entropic_aug.train`: the content of result.json, or None if time ran out."""
    with support.training.run.Run("entropic_aug", args, on_epoch, dataset=data, arch=arch) as run:
        if run.needs_data:
            run.start(data or datasets.load(run.args.dataset, **run.data_options))
        if run.result:
            return run.result
        args = run.args

        def build() -> nn.Module:
            network, shape = args.arch if arch is None else arch, (run.size, run.class_count)
            model = entropic_aug.build_classifier(args, *shape, network, not run.saved)
            run.freeze(model.extractor)
            return model

        method = run.place(METHODS[args.method](args, run.data, build))
        optimiser = build_optimiser(method, args)
        run.track(method, optimiser, key="method")
        if not run.saved:
            method.prepare(run)
        run.save_samples({"images": run.floats(run.shown)[0]})

        def kept() -> dict[str, Any]:  # max returns the first of equals
            if args.keep == "best" and "val_accuracy" in run.history[-1]:
                return max(run.history, key=lambda line: line["val_accuracy"])
            return run.history[-1]

        pool = torch.repeat_interleave(method.repeats.to(run.labels.device))
        shuffled = partial(
            support.training.devices.batches,
            run.labels[pool],
            args.batch_size,
            args.balance_classes,
        )
        forward, steps = run.accelerate(method), len(shuffled()[: args.epoch_steps])
        weights = run.saved and run.saved["networks"]  # the kept epoch's, for model.pt
        for epoch in run.epochs(args.epochs, steps):
            if epoch and run.history[-1].get("val_accuracy", 0) >= (args.stop_at or math.inf):
                break
            method.start_epoch(epoch * steps)
            for batch in run.steps(shuffled()[:steps]):
                x, y = run.floats(pool[batch], augment=True)
                index = support.training.devices.send(pool[batch], run.device)
                with torch.autocast(run.device.type, torch.bfloat16, args.bf16):
                    losses = forward(x, y, index)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()
                optimiser.step()
                run.log(losses)
            run.score(method.final, validate=True)
            if kept() is run.history[-1]:
                weights = copy.deepcopy(method.final.state_dict(prefix="final."))
            run.save(networks=weights)
        if run.out_of_time:
            return None
        scores = {key: kept().get(key) for key in ("test_accuracy", "val_accuracy")}
        return run.finish(method.final, "", kept_epoch=kept()["epoch"], **scores)


def load_model(run: str | Path, arch: str | nn.Module | None = None) -> nn.Module:
    """A run's model, on the CPU and in eval mode. Only LDD's needs this function."""
    saved = support.training.saved.read_saved(Path(run), "entropic_aug")
    if saved["config"]["method"] != "ldd":
        return entropic_aug.load_model(run, arch)
    classes, size = saved["data"]["classes"], saved["data"]["image_size"]
    args = argparse.Namespace(**saved["config"])
    arch = support.training.backbones.saved_arch(args.arch, arch)
    build = partial(entropic_aug.build_classifier, args, size, len(classes), arch, download=False)
    model = TwoEncoders(build)
    support.training.saved.restore(nn.ModuleDict({"final": model}), saved["networks"])
    model.classes, model.image_size = classes, size
    return model.eval()


# Presets and flags

STRENGTHS = {  # supplement, sections C and D: with ResNet-18, with LeNet, on BAR
    "dropout-orthogonality": (1.0, 1.0, 1.0),
    "dropout-covariance": (1e-4, 1e-3, 1e-4),
    "jigsaw": (1.0, 10.0, 1.0),
    "spectral-decoupling": (1.0, 5.0, 0.01),
    "jtt": (50.0, 50.0, 50.0),  # not given; JTT's authors search 20, 50 and 100
    "ldd": (1.0, 1.0, 1.0),
}
FAST = {"epoch_steps": 1000, "batch_size": 128, "lr": 1e-3}


def preset(args: argparse.Namespace) -> dict[str, Any]:
    """Each method's changes to the settings of entropic_aug.py --method plain."""
    method, bar = args.method, args.dataset == "bar"
    _, row = support.training.flags.preset_row(
        args, args.preset == "paper", datasets.has_digits(args.dataset)
    )
    small = args.arch in ("lenet", "stridenet")
    column = 2 if bar else 1 if small else 0
    waits = row == "paper" and not bar and not args.counter_examples
    values = {
        "strength": STRENGTHS[method][column] if method in STRENGTHS else None,
        "first_epochs": 1 if bar else 10,
        "swap_after": 10_000 if waits else 1,
        "keep": "last",
        "stop_at": None,
    }
    if row == "pretrained":
        return values
    if row != "paper":  # the debiasing methods must meet each counter-example several times
        return values | FAST | {"epochs": 4 if method in ("lff", "jtt", "ldd") else 2}
    if small and method in ("jigsaw", "spectral-decoupling", "dropout-covariance"):
        values["epochs"] = 20  # section D
    if method in ("jigsaw", "spectral-decoupling"):
        return values | {"stop_at": 99.0}
    if method in ("lff", "ldd"):
        values |= {"optimiser": "adam", "lr": 1e-4}
    return values | {"keep": "best"}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,
        description=__doc__.splitlines()[0],
        epilog="For all other flags, see: python entropic_aug.py --help",
        allow_abbrev=False,
    )
    add, at_least = parser.add_argument, support.training.flags.at_least
    add("--method", choices=METHODS, default="standard", help="default: standard")
    add("--strength", type=at_least(0), help="the penalty's weight, or how often JTT repeats")
    add("--first-epochs", type=at_least(1, int), help="JTT: the first run's greatest length")
    add("--swap-after", type=at_least(0, int), help="LDD: swap in epochs after this many steps")
    add("--keep", choices=["last", "best"], help="best: by validation accuracy")
    add("--stop-at", type=at_least(0), help="stop at this validation accuracy, in percent")
    own, rest = parser.parse_known_args(argv)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("a baseline runs in one process; reproduce.py shares runs among several")
    args = entropic_aug.parse_args(["--method", "plain", *rest])
    if args.balance_cues or args.balance_groups or args.cuda_graph:
        parser.error("--balance-cues, --balance-groups and --cuda-graph are for the two scripts")
    vars(args).update(vars(own))
    args.left_open |= {key: None for key, given in vars(own).items() if given is None}
    for key, value in preset(args).items():
        if key in args.left_open:
            args.left_open[key] = vars(args)[key] = value
    return args


def main() -> None:
    support.training.flags.train_command(parse_args, train)


if __name__ == "__main__":
    main()
