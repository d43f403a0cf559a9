"""The nine methods that the entropic paper compares itself with, and standard training.

    python benchmarks/baselines.py --method lff --dataset colored-mnist-mean --preset fast

The classifiers, the run folder and all flags but the few below are those of entropic_aug.py.
Each method is a module whose `forward` returns its losses, and whose `final` is the model to keep.
"""

import argparse
import copy
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
from entropic_aug import Classifier, at_least, noisy, take

__all__ = ["load_model", "parse_args", "train"]

Losses = dict[str, Tensor]


class Standard(nn.Module):
    """Cross-entropy alone. `index` gives the images' places in the training set."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data) -> None:
        super().__init__()
        self.args, self.shape = args, (data.train.images.shape[-1], len(data.classes))
        self.final: Any = Classifier(args, *self.shape)
        self.repeats = nn.Buffer(torch.ones_like(data.train.labels))  # of each image, in an epoch

    def prepare(self, split: datasets.Split) -> None:
        """Whatever comes before the first epoch."""

    def start_epoch(self, steps_done: int) -> None:
        self.train()

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        return {"ce": F.cross_entropy(self.final(x), y)}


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
        return {"ce": F.cross_entropy(logits, y)} | self.penalty(features.float())


class Orthogonality(Dropout):
    """Bansal et al., 2018: the norm of W W^T - I, averaged over the layers."""

    def penalty(self, features: Tensor) -> Losses:
        rows = [weight.flatten(1) for weight in self.final.parameters() if weight.dim() > 1]
        norms = [(w @ w.T - torch.eye(len(w), device=w.device)).norm() for w in rows]
        return {"orthogonality": self.args.strength * torch.stack(norms).mean()}


class Covariance(Dropout):
    """DeCov, Cogswell et al., 2016: the norm of the features' covariance, less its diagonal."""

    def penalty(self, features: Tensor) -> Losses:
        h = (features - features.mean(0)).double() / math.sqrt(len(features))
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

    def __init__(self, args: argparse.Namespace, data: datasets.Data) -> None:
        super().__init__(args, data)
        self.orders = nn.Buffer(torch.tensor([*itertools.permutations(range(4))]))  # 0 is whole
        self.solver = nn.Linear(self.final.head[-1].in_features, len(self.orders))

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        shuffled = torch.rand(len(x), device=x.device) >= self.WHOLE
        puzzle = torch.randint_like(y, len(self.orders)) * shuffled
        z = embed(self.final, shuffle_tiles(x, self.orders[puzzle]))
        return {
            "ce": F.cross_entropy(self.final.head[-1](z), y),
            "puzzle": self.args.strength * F.cross_entropy(self.solver(z), puzzle),
        }


class SpectralDecoupling(Standard):
    """Pezeshki et al., 2021: decay the logits, so that no one feature starves the others."""

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        logits = self.final(x).float()
        decay = self.args.strength * logits.square().mean()
        return {"ce": F.cross_entropy(logits, y), "logit_decay": decay}


class RSC(Standard):
    """Huang et al., 2020: hide from each image the channels that help its true logit most."""

    def mask(self, features: Tensor, y: Tensor) -> Tensor:
        probe = features.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self.final.head(probe).gather(1, y[:, None]).sum(), probe)
        rank = gradient.mean((2, 3), keepdim=True).argsort(1, descending=True).argsort(1)
        return rank >= torch.randint(features.shape[1], (), device=y.device)  # never all of them

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        features = self.final.features(x)
        return {"ce": F.cross_entropy(self.final.head(features * self.mask(features, y)), y)}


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

    def __init__(self, args: argparse.Namespace, data: datasets.Data) -> None:
        super().__init__(args, data)
        self.biased, self.difficulty = Classifier(args, *self.shape), Difficulty(data)

    def forward(self, x: Tensor, y: Tensor, index: Tensor) -> Losses:
        biased = F.cross_entropy(self.biased(x), y, reduction="none")
        debiased = F.cross_entropy(self.final(x), y, reduction="none")
        weights = self.difficulty(biased, debiased, index)
        return {"ce": (weights * debiased).mean(), "gce": generalised_ce(biased)}


class JTT(Standard):
    """Just Train Twice, Liu et al., 2021: repeat the images that a short first run gets wrong."""

    def prepare(self, split: datasets.Split) -> None:
        args, first, good_batches = self.args, copy.deepcopy(self.final), 0
        optimiser = build_optimiser(first, args)
        epochs = (datasets.batches(split.labels, args.batch_size) for _ in range(args.first_epochs))
        for batch in itertools.chain.from_iterable(epochs):
            x, y = take(split, batch, args)
            logits = first(noisy(x, args))
            optimiser.zero_grad()
            F.cross_entropy(logits, y).backward()
            optimiser.step()
            good_batches += bool((logits.argmax(1) == y).float().mean() >= 0.99)
            if good_batches == 10:
                break
        with torch.no_grad():
            guesses = [first.eval()(x.to(args.device) / 255) for x in split.images.split(128)]
        wrong = torch.cat(guesses).argmax(1) != split.labels.to(args.device)
        self.repeats.add_(round(args.strength) * wrong)
        outcome = "" if wrong.any() else ", so the second run is standard training"
        print(f"JTT: the first run gets {int(wrong.sum())} of {len(wrong)} images wrong{outcome}")


class TwoEncoders(nn.Module):
    """LDD's model. Both heads read the intrinsic features z_i, then the bias features z_b."""

    classes: list[str]
    image_size: int

    def __init__(self, args: argparse.Namespace, size: int, class_count: int) -> None:
        super().__init__()
        halves: list[Any] = [Classifier(args, size, class_count) for _ in range(2)]
        for half in halves:
            half.head[-1] = nn.Linear(2 * half.head[-1].in_features, class_count)
        self.intrinsic, self.bias = halves

    def forward(self, images: Tensor) -> Tensor:
        z_i, z_b = embed(self.intrinsic, images), embed(self.bias, images)
        return self.intrinsic.head[-1](torch.cat([z_i, z_b], 1))


class LDD(Standard):
    """Lee et al., 2021: LfF's weights, and new counter-examples made by swapping bias features."""

    def __init__(self, args: argparse.Namespace, data: datasets.Data) -> None:
        super().__init__(args, data)
        self.final, self.difficulty = TwoEncoders(args, *self.shape), Difficulty(data)
        self.swapping = False
        steps = datasets.batches(data.train.labels, args.batch_size)[: args.epoch_steps]
        if (args.epochs - 1) * len(steps) < args.swap_after:
            print("warning: LDD will never swap: lower --swap-after, or add --epochs")

    def start_epoch(self, steps_done: int) -> None:
        self.train()
        self.swapping = steps_done >= self.args.swap_after

    def errors(self, z_i: Tensor, z_b: Tensor, y_i: Tensor, y_b: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's cross-entropy an image. It trains that head's own encoder only."""
        a = self.final.intrinsic.head[-1](torch.cat([z_i, z_b.detach()], 1))
        b = self.final.bias.head[-1](torch.cat([z_i.detach(), z_b], 1))
        return F.cross_entropy(a, y_i, reduction="none"), F.cross_entropy(b, y_b, reduction="none")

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


def train_epoch(
    method: Any, forward: Any, optimiser: Any, split: datasets.Split, epoch: int
) -> dict[str, float]:
    args = method.args
    torch.manual_seed(100_003 * args.seed + epoch + 1)
    pool = torch.repeat_interleave(method.repeats.to(split.labels.device))
    batches = datasets.batches(split.labels[pool], args.batch_size, args.balance_classes)
    batches = batches[: args.epoch_steps]
    method.start_epoch(epoch * len(batches))
    totals: Losses = {}
    for i, batch in enumerate(tqdm(batches, f"epoch {epoch + 1}", leave=False, mininterval=1)):
        x, y = take(split, pool[batch], args)
        x = noisy(datasets.crop_and_flip(x, 0, args.flip), args)
        with torch.autocast(x.device.type, torch.bfloat16, args.bf16):
            losses = forward(x, y, pool[batch].to(args.device))
        for group in optimiser.param_groups:
            group["lr"] = entropic_aug.learning_rate(args, epoch + i / len(batches))
        optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        optimiser.step()
        totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
    return {name: total.item() / len(batches) for name, total in totals.items()}


def train(args: argparse.Namespace) -> dict[str, Any] | None:
    """As `entropic_aug.train`: the content of result.json, or None if time ran out."""
    started = time.monotonic()
    deadline = math.inf if args.time_limit is None else started + args.time_limit
    out, device, config = Path(args.out), torch.device(args.device), vars(args)
    saved = entropic_aug.open_run(out, config)
    if saved and "test_accuracy" in saved:
        return saved
    options = {key: config[key] for key in ("holdout", "limit", "counter_examples", "label_noise")}
    data = datasets.load(args.dataset, args.data_dir, args.image_size, **options)
    record = {"format_version": entropic_aug.FORMAT_VERSION, "script": entropic_aug.SCRIPT}
    record |= {"config": config, "data": data.describe()}
    if saved and saved["data"] != record["data"]:
        raise ValueError(f"cannot resume {out}: the images have changed since it was started")
    print(" ".join(f"{key}={value}" for key, value in config.items()), data.summary(), sep="\n")

    torch.manual_seed(args.seed)
    split = data.train
    if args.on_device and datasets.fits(split.images, device):
        split = datasets.Split(split.images.to(device), split.labels.to(device))
    method = METHODS[args.method](args, data).to(device)
    method.to(memory_format=entropic_aug.layout(args))
    optimiser = build_optimiser(method, args)
    checkpoint: dict[str, Any] = saved or record | {"history": []}
    history = checkpoint["history"]
    if saved:
        method.load_state_dict(saved["method"])
        entropic_aug.load_optimiser(optimiser, saved["optimiser"])
        entropic_aug.save_run(out, saved)
    else:
        if args.weights:
            resnets = [each.extractor for each in method.modules() if isinstance(each, Classifier)]
            entropic_aug.load_weights(args.weights, resnets)
        method.prepare(split)
    seconds_before = history[-1]["seconds"] if history else 0.0
    out.mkdir(parents=True, exist_ok=True)
    entropic_aug.save_samples(out, [take(split, torch.randperm(len(split))[:10], args)[0]])

    def kept() -> dict[str, Any]:  # max returns the first of equals
        best = args.keep == "best" and data.val
        return max(history, key=lambda line: line["val_accuracy"]) if best else history[-1]

    forward, first_epoch = entropic_aug.accelerate(method, args), len(history)
    for epoch in range(first_epoch, args.epochs):
        if history and data.val and history[-1]["val_accuracy"] >= (args.stop_at or math.inf):
            break
        if epoch > first_epoch and time.monotonic() > deadline:
            return None
        metrics = train_epoch(method, forward, optimiser, split, epoch)
        if not math.isfinite(sum(metrics.values())):
            raise ValueError(f"the loss is not finite in epoch {epoch + 1}: try a lower --lr")
        for name, each in (("val", data.val), ("test", data.test)):
            if each:
                metrics[f"{name}_accuracy"] = entropic_aug.accuracy(method.final, each, device)
        metrics["seconds"] = seconds_before + time.monotonic() - started
        history.append({"epoch": epoch + 1} | metrics)
        if kept() is history[-1]:  # "networks" is what goes into model.pt
            checkpoint["networks"] = copy.deepcopy(method.final.state_dict(prefix="final."))
        checkpoint |= {"method": method.state_dict(), "optimiser": optimiser.state_dict()}
        entropic_aug.save_run(out, checkpoint)

    result = record | {key: kept().get(key) for key in ("test_accuracy", "val_accuracy")}
    result |= {"kept_epoch": kept()["epoch"], "seconds": history[-1]["seconds"]}
    result |= entropic_aug.environment(device)
    with entropic_aug.replacing(out / "result.json") as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
    return result


def load_model(run: str | Path) -> nn.Module:
    """A run's model, on the CPU and in eval mode. Only LDD's needs this function."""
    saved = entropic_aug.read_saved(Path(run, "model.pt") if Path(run).is_dir() else Path(run))
    if saved["config"]["method"] != "ldd":
        return entropic_aug.load_model(run)
    classes, size = saved["data"]["classes"], saved["data"]["image_size"]
    model = TwoEncoders(argparse.Namespace(**saved["config"]), size, len(classes))
    nn.ModuleDict({"final": model}).load_state_dict(saved["networks"])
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
FAST = "--epoch-steps 1000 --batch-size 128 --lr 1e-3"


def preset(method: str, plain: argparse.Namespace) -> str:
    """The flags that a method starts from. `plain` has the settings of --method plain."""
    bar, paper = plain.dataset == "bar", plain.preset == "paper"
    column = 2 if bar else 0 if plain.arch.startswith("resnet") else 1
    flags = f"--strength {STRENGTHS[method][column]}" if method in STRENGTHS else ""
    flags += f" --first-epochs {1 if bar else 10}"
    flags += f" --swap-after {10_000 if paper and not bar and not plain.counter_examples else 1}"
    if not paper:  # the debiasing methods must meet each counter-example several times
        return f"{flags} {FAST} --epochs {4 if method in ('lff', 'jtt', 'ldd') else 2}"
    if method in ("jigsaw", "spectral-decoupling"):
        return f"{flags} --stop-at 99"
    return f"{flags} --keep best" + " --optimiser adam --lr 1e-4" * (method in ("lff", "ldd"))


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,
        description=__doc__.splitlines()[0],
        epilog="For all other flags, see: python entropic_aug.py --help",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--method", choices=METHODS, default="standard", help="default: standard")
    add("--strength", type=at_least(0), help="the penalty's weight; JTT's repeats; LDD's GCE's")
    add("--first-epochs", type=at_least(1, int), help="JTT: the first run's greatest length")
    add("--swap-after", type=at_least(0, int), help="LDD: swap in epochs after this many steps")
    add("--keep", choices=["last", "best"], default="last", help="best: by validation accuracy")
    add("--stop-at", type=at_least(0), help="stop at this validation accuracy, in percent")

    own, rest = parser.parse_known_args(argv)
    plain = entropic_aug.parse_args(["--method", "plain", *rest])
    own, rest = parser.parse_known_args([*preset(own.method, plain).split(), *argv])
    out = f"runs/{Path(plain.dataset).name.removesuffix('.csv')}-{own.method}-{plain.seed}"
    args = entropic_aug.parse_args(["--method", "plain", "--out", out, *rest])
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("a baseline runs in one process; reproduce.py shares runs among several")
    return argparse.Namespace(**vars(args) | vars(own))


def main() -> None:
    torch.set_flush_denormal(True)
    try:
        args = parse_args()
        result = train(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the device is out of memory: lower --batch-size or --image-size")
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on from the last epoch, run the same command with --resume.")
    if result is None:
        print("Time is up. To go on, run the same command with --resume.")
    else:
        print(f"{'holdout' if args.holdout else 'test'} accuracy: {result['test_accuracy']:.2f}%")
        print(f"The run is in {args.out}")


if __name__ == "__main__":
    main()
