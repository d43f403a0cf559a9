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
from typing import cast

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
from entropic_aug import Classifier
from support import training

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

    def first_run(self, loader: training.Loader) -> nn.Module:
        """Train a copy of the classifier, until it has got ten batches 99% right."""
        first = copy.deepcopy(self.final)
        training.train_mode(first)
        optimiser = build_optimiser([{"params": first.parameters()}], self.args)
        epochs = (loader.epoch() for _ in range(self.args.first_epochs))
        good_batches = torch.zeros((), device=loader.device)
        next_look = 10
        for step, batch in enumerate(itertools.chain.from_iterable(epochs), 1):
            logits = first(batch.images)
            optimiser.zero_grad()
            cross_entropy(logits, batch.labels).backward()
            optimiser.step()
            good_batches += (logits.argmax(1) == batch.labels).float().mean() >= 0.99
            if step == next_look:  # reading stalls a GPU, so only when the tenth can have come
                if good_batches == 10:
                    break
                next_look += 10 - int(good_batches)
        return first.eval()

    def find_errors(self, loader: training.Loader) -> None:
        """Count the images that the first run gets wrong `--strength` more times in an epoch."""
        first = self.first_run(loader)
        with torch.no_grad():
            parts = loader.images.split(loader.batch_size)
            guesses = torch.cat([first(x.to(loader.device) / 255).argmax(1) for x in parts])
        wrong = guesses != loader.labels.to(loader.device)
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
        return torch.optim.SGD(groups, args.lr, momentum=0.9, fused=args.fused)
    return torch.optim.Adam(groups, args.lr, fused=args.fused)


def new_classifier(
    args: argparse.Namespace, inputs: training.Inputs, arch: str | nn.Module, download: bool
) -> Classifier:
    model = entropic_aug.build_classifier(args, inputs.size, inputs.class_count, arch, download)
    training.freeze(model.extractor, args.freeze)
    return model


def kept_epoch(history: list[training.Metrics], keep: str) -> training.Metrics:
    """The metrics of the epoch whose model is kept: the last, or the first of the best."""
    if keep == "best" and "val_accuracy" in history[-1]:
        return max(history, key=lambda metrics: metrics["val_accuracy"])
    return history[-1]


def is_good_enough(history: list[training.Metrics], stop_at: float | None) -> bool:
    return bool(history and stop_at and history[-1].get("val_accuracy", 0) >= stop_at)


def train(
    args: argparse.Namespace,
    *,
    arch: nn.Module | None = None,
    data: datasets.Data | None = None,
    on_epoch: Callable[[training.Metrics], object] | None = None,
) -> training.Result | None:
    """As `entropic_aug.train`: the content of result.json, or None if time ran out."""
    with training.Run("entropic_aug", args, on_epoch, dataset=data, arch=arch) as run:
        args = run.args  # on --resume, what the flags leave open is as the run had it
        if run.is_finished:
            return training.earlier_result(run, data, datasets.load)

        # The data
        data = data or datasets.load(args.dataset, **training.load_options(args))
        inputs = training.prepare(data, args)

        # The networks
        torch.manual_seed(args.seed)
        build = partial(
            new_classifier, args, inputs, args.arch if arch is None else arch, run.is_new
        )
        method = METHODS[args.method](args, data, build)
        layout = training.place(method, args.device, args.channels_last)

        # The optimiser. The boost is 1, unless a pretrained extractor's features are small.
        classifier = next(each for each in method.modules() if isinstance(each, Classifier))
        head_boost = args.head_boost or training.head_boost(classifier.extractor, inputs)
        optimiser = build_optimiser(method.parameter_groups(head_boost * args.lr), args)
        schedule = entropic_aug.SCHEDULES[args.schedule]

        # The batches. JTT's depend on its first run, or on what the checkpoint has of it.
        make_loader = partial(
            training.Loader, inputs, args.batch_size, args.device, layout, on_device=args.on_device
        )
        if isinstance(method, JTT) and run.is_new:
            method.find_errors(make_loader())
        repeats = run.saved["method"]["repeats"] if run.saved else method.repeats
        loader = make_loader(
            crop_padding=args.crop_padding,
            flip=args.flip,
            balance_classes=args.balance_classes,
            most_steps=args.epoch_steps,
            repeats=repeats,
        )
        epochs = training.epoch_count(args, len(loader))
        if isinstance(method, LDD) and (epochs - 1) * len(loader) < args.swap_after:
            print("warning: LDD will never swap: lower --swap-after, or add --epochs")

        run.begin(inputs, epochs, len(loader), head_boost)
        epochs_done = run.restore(method, optimiser)
        run.save_samples({"images": loader.batch(inputs.examples).images})
        losses_of = training.accelerate(step=method, networks=method, args=args)
        kept_weights = run.saved["networks"] if run.saved else {}

        for epoch in range(epochs_done, epochs):
            if is_good_enough(run.history, args.stop_at):
                break
            torch.manual_seed(100_003 * args.seed + epoch + 1)
            training.train_mode(method)
            method.start_epoch(epoch * len(loader))
            for step, batch in enumerate(loader.epoch()):
                progress = (epoch + step / len(loader)) / epochs
                training.scale_learning_rates(optimiser, schedule(progress))
                with torch.autocast(loader.device.type, torch.bfloat16, enabled=args.bf16):
                    losses = losses_of(batch.images, batch.labels, batch.places)
                optimiser.zero_grad()
                torch.stack([*losses.values()]).sum().backward()
                optimiser.step()
                run.log(losses)

            # Only the validation accuracy may choose the epoch to keep.
            scores = score(method.final, inputs, args.batch_size)
            if kept_epoch([*run.history, scores], args.keep) is scores:
                kept_weights = copy.deepcopy(method.final.state_dict(prefix="final."))
            run.save(method, optimiser, kept_weights, **scores)
            if run.out_of_time():
                return None

        kept = kept_epoch(run.history, args.keep)
        return run.finish(kept["test_accuracy"], kept.get("val_accuracy"), kept_epoch=kept["epoch"])


def score(model: nn.Module, inputs: training.Inputs, batch_size: int) -> training.Metrics:
    scores = {}
    if inputs.val:
        scores["val_accuracy"] = training.accuracy(model, inputs.val, batch_size)
    scores["test_accuracy"] = training.accuracy(model, inputs.test, batch_size)
    return cast(training.Metrics, scores)


def load_model(run: str | Path, arch: str | nn.Module | None = None) -> nn.Module:
    """A run's model, on the CPU and in eval mode. Only LDD's needs this function."""
    saved = training.read_saved(Path(run), "entropic_aug")
    args = argparse.Namespace(**saved["config"])
    if args.method != "ldd":
        return entropic_aug.load_model(run, arch)
    classes = saved["data"]["classes"]
    size = saved["data"]["image_size"]
    arch = training.saved_arch(args.arch, arch)
    build = partial(entropic_aug.build_classifier, args, size, len(classes), arch, download=False)
    model = TwoEncoders(build)
    training.restore(nn.ModuleDict({"final": model}), saved["networks"])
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
    """Each method's changes to the settings of entropic_aug.py --method plain."""
    is_small = args.arch in ("lenet", "stridenet")
    setting = "bar" if args.dataset == "bar" else "lenet" if is_small else "resnet"
    values: dict[str, object] = {
        "strength": STRENGTHS.get(args.method, {}).get(setting),
        "first_epochs": 1 if args.dataset == "bar" else 10,
        "swap_after": 1,  # so from the second epoch on
        "keep": "last",
        "stop_at": None,
    }
    digits = datasets.has_digits(args.dataset)
    _, row = training.preset_row(args, in_paper=args.preset == "paper", digits=digits)
    if row == "paper":
        values |= paper_preset(args, is_small)
    elif row != "pretrained":
        values |= FAST
        if args.method in DEBIASING:  # these must meet each counter-example several times
            values["epochs"] = 4
    return values


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,
        description=__doc__.splitlines()[0],
        epilog="For all other flags, see: python entropic_aug.py --help",
        allow_abbrev=False,
    )
    add = parser.add_argument
    at_least = training.at_least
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
        parser.error("a baseline takes no --balance-cues, --balance-groups or --cuda-graph")

    # Add this script's flags. `left_open` has the settings that the command line did not give,
    # and this script's preset has the last word on those.
    vars(args).update(vars(own))
    args.left_open |= {key: None for key, given in vars(own).items() if given is None}
    for key, value in preset(args).items():
        if key in args.left_open:
            args.left_open[key] = value
            setattr(args, key, value)
    return args


def main() -> None:
    training.train_command(parse_args, train)


if __name__ == "__main__":
    main()
