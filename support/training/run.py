"""A run's folder, its data, its clock and its progress bar. The script owns the loop."""

import argparse
import hashlib
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn
from tqdm import tqdm

from .. import files
from ..data.copies import copied, fingerprints, identities
from ..data.masks import load_masks, redraw_unkept
from ..data.splits import Data, seeded
from ..evaluation.models import predict
from ..messages import note, some
from ..shortcuts.cues import cue_offsets
from . import backbones, devices, saved
from .backbones import CUSTOM, is_own, is_timm
from .devices import gather, rank, send, world_size
from .samples import draw_samples

SCHEDULES: dict[str, Callable[[float], float]] = {  # progress, from 0 to 1 -> the rate's share
    "constant": lambda progress: 1,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1, 2 * (1 - progress)),  # to 0 over the second half
    "multistep": lambda progress: 1 if progress < 0.6 else 0.1,
}


def lock(out: Path, stack: ExitStack) -> None:
    """One job a run folder, until the stack is closed. The system frees a dead job's lock."""
    if not out.exists():  # a run that never starts leaves nothing
        stack.callback(lambda: None if any(out.iterdir()) else out.rmdir())
    out.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(out / ".lock", timeout=0))
    except Timeout:
        raise ValueError(f"another job is training in {out}: give each job its own --out") from None
    if os.name == "posix":  # Windows removes it by itself
        stack.callback((out / ".lock").unlink, missing_ok=True)


def open_run(out: Path, script: str, resume: bool) -> dict[str, Any] | None:
    """The result of a finished run in `out`, or else its checkpoint, or None for a new run."""
    for path in filter(Path.exists, (out / "result.json", out / "checkpoint.pt")):
        if not resume:
            raise ValueError(f"{out} holds a run: add --resume to go on, or choose another --out")
        found = saved.read_saved(path, script)
        return found | {"result": path.suffix == ".json" and json.loads(path.read_bytes())}
    if (out / "model.pt").exists():
        raise ValueError(f"{out} holds a model but no checkpoint: choose another --out")
    return None


def check_data(data: Data, config: dict[str, Any]) -> None:
    for key in filter(config.get, ("holdout", "limit", "counter_examples", "label_noise", "zoom")):
        raise ValueError(f"your own `data` is used as it is: drop --{key.replace('_', '-')}")
    if not data.train or not data.test:
        raise ValueError("`data` needs training images and test images")
    size = data.train.images.shape[-1]
    for images, labels in ((split.images, split.labels) for split in data.splits().values()):
        if images.dtype != torch.uint8 or images.shape != (len(labels), 3, size, size):
            raise ValueError(f"`data` needs uint8 images of {len(labels)} x 3 x {size} x {size}")
        if labels.dtype != torch.long or not 0 <= labels.min() <= labels.max() < len(data.classes):
            raise ValueError(f"`data` needs int64 labels from 0 to {len(data.classes) - 1}")


class Run(ExitStack):
    """`passed` has the things that the caller gave in place of flags, such as dataset=Data."""

    def __init__(self, script: str, args: argparse.Namespace, on_epoch: Any, **passed: Any) -> None:
        super().__init__()
        self.started, self.on_epoch = time.monotonic(), on_epoch
        given = {k: v if isinstance(v, str) else CUSTOM for k, v in passed.items() if v is not None}
        if "dataset" not in given and args.dataset == CUSTOM:
            raise ValueError("--dataset custom is for Python: pass `data` to train")
        self.out, self.device = Path(args.out), torch.device(args.device)
        self.data_dir, config = Path(args.data_dir).expanduser(), vars(args) | given
        devices.join(self.device)
        with ExitStack() as starting:  # frees the lock if the run cannot start
            if rank() == 0 and not (self.out / "result.json").exists():
                lock(self.out, starting)
            self.saved = devices.from_rank_0(open_run(self.out, script, args.resume))
            self.result = self.saved and self.saved.pop("result", None)
            self.args = self.settle(config)
            self.enter_context(starting.pop_all())
        self.record: dict[str, Any] = {"format_version": files.FORMAT_VERSION, "script": script}
        self.record["config"] = vars(self.args)
        was = self.result["config"] if self.result else {}  # in its old place, it needs no images
        moved = any(was.get(key) != config[key] for key in ("dataset", "images_dir", "masks"))
        self.needs_data = moved or config["dataset"] == CUSTOM
        self.data_options = saved.data_options(config)
        self.data_options.update(data_dir=self.data_dir, image_size=config["image_size"])
        if self.needs_data and rank() > 0:
            devices.wait()  # for the first process's download and cache

    def settle(self, config: dict[str, Any]) -> argparse.Namespace:
        """On --resume, what the command line leaves open comes from the run, not from a preset."""
        left_open, steps = config.pop("left_open", {}), config.pop("least_steps", 0)
        self.least_steps = 0 if self.saved or config["epochs"] != left_open.get("epochs") else steps
        for key, value in saved.settings(self.saved["config"]).items() if self.saved else ():
            if key in left_open and config[key] == left_open[key]:
                if key == "arch" and is_own(value) or value == CUSTOM:  # never run a file's code
                    raise ValueError(f"{self.out} had your own {key} ({value}): pass it again")
                if config[key] not in (value, None) and key != "keep_together":
                    note(f"--{key.replace('_', '-')} is {value}, as when this run was started")
                config[key] = value
            # Masks may have moved, and their checksum is in the data's.
            elif (now := config.get(key)) != value and not (key == "masks" and now and value):
                raise ValueError(f"cannot resume {self.out}: {key} was {value}, not {now}")
        args = argparse.Namespace(**config)
        if args.freeze and not (is_timm(args.arch) or is_own(args.arch) or args.weights):
            raise ValueError("only pretrained layers can be frozen: add --arch timm/NAME")
        return args

    def start(self, data: Data) -> None:
        args, self.data, self.masks, self.log_odds = self.args, data, None, None
        if args.dataset == CUSTOM:
            check_data(data, vars(args))
        about = self.record["data"] = data.describe()
        args.grey_bits = data.grey_bits if args.grey_bits is None else args.grey_bits
        if args.masks:
            self.masks = load_masks(Path(args.masks), data.train, self.data_dir)
            sums = [hashlib.sha256(mask.numpy().tobytes()).digest() for mask in self.masks]
            about["masks_sha256"] = hashlib.sha256(b"".join(sums)).hexdigest()
        if rank() == 0:
            devices.wait()
        keys = "classes", "sha256", "masks_sha256"
        if self.saved and any(about.get(key) != self.saved["data"].get(key) for key in keys):
            what = "the images or their masks" if args.masks else "the images"
            raise ValueError(f"cannot resume {self.out}: {what} have changed since it was started")
        if self.result:
            return

        self.history: list[dict[str, float]] = self.saved["history"] if self.saved else []
        self.earlier = self.saved_at = self.history[-1]["seconds"] if self.history else 0.0
        self.totals, self.warnings = dict[str, Tensor](), list[str]()
        self.images, self.labels = data.train.images, data.train.labels
        self.size, self.class_count = self.images.shape[-1], len(data.classes)
        self.shown = torch.cat([(self.labels == k).nonzero()[0] for k in self.labels.unique()[:10]])
        self.introduce()
        if self.least_steps:  # a few epochs of a small set are too few steps
            steps = math.ceil(len(self.labels) / args.batch_size)
            args.epochs = max(args.epochs, min(math.ceil(self.least_steps / steps), 100))
        if args.balance_cues or args.balance_groups:
            flags = args.balance_groups, args.balance_classes
            self.log_odds = cue_offsets(data, *flags, self.data_dir)
        self.resident = args.on_device and devices.fits(self.images, self.device)
        for name in ("images", "labels", "masks", "log_odds") if self.resident else ():
            if (tensor := getattr(self, name)) is not None:  # or else they stay memory-mapped
                setattr(self, name, tensor.to(self.device))
        torch.manual_seed(args.seed)

    def introduce(self) -> None:
        """Say what is to be trained, and choose what is scored: never a training image's copy."""
        args, data, self.scored, self.trained = self.args, self.data, self.data.splits(), None
        lines = [f"{args.dataset}: {self.size}-pixel images ({data.source})"]
        for name, split in self.scored.items():
            counts = map("{}: {}".format, data.classes, split.labels.bincount().tolist())
            lines.append(f"{name}: {len(split)} images ({some(counts, 12)})")
        lines.append(f"Method {args.method}, preset {args.preset}, network {args.arch}")
        lines.append(f"Batches of {args.batch_size}, learning rate {args.lr:g}, on {args.device}")
        if rank() == 0:
            print(*lines, sep="\n")
        for message in data.warnings:
            self.warn(message)
        for key in (self.saved or {}).get("retired", []):
            self.warn(f"--{key.replace('_', '-')} is no more, so this run goes on without it")
        if args.dataset == CUSTOM or os.path.isabs(args.dataset):  # a benchmark keeps its splits
            self.trained = identities(self.scored.pop("train"), self.data_dir)
            for name, split in self.scored.items():
                seen = copied(split, [fingerprints(data.train, self.data_dir)], self.data_dir)
                if seen.any():
                    self.scored[name], count = split[~seen], f"{seen.sum()} of the {len(split)}"
                    self.warn(f"left out {count} {name} images, as copies of training images")

    def warn(self, message: str) -> None:
        self.warnings.append(message.strip())
        if rank() == 0:
            note(message, "warning")

    def take(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Training images as uint8, and their labels, on the device and with --masks applied."""
        labels, rows = send(self.labels[batch], self.device), slice(None)
        if self.masks is None:
            return send(self.images[batch], self.device), labels
        if self.args.freeze == 1:  # a few fixed neighbours, so that the features can be kept
            turn = len(self.history) % math.ceil(1000 / len(self.labels))
            donors = torch.randperm(len(self.labels), generator=seeded(turn)).to(batch.device)
            batch, rows = torch.stack([donors[batch], batch], 1).flatten(), slice(1, None, 2)
        masks = self.masks if len(self.masks) == 1 else self.masks[batch]
        images = redraw_unkept(send(self.images[batch], self.device), send(masks, self.device))
        return images[rows], labels

    def augment(self, images: Tensor) -> Tensor:
        images = devices.crop_and_flip(images, self.args.crop_padding, self.args.flip)
        return images if self.layout == torch.channels_last else images.contiguous()

    def floats(self, batch: Tensor, augment: bool = False) -> tuple[Tensor, Tensor]:
        images, labels = self.take(batch)
        images = images.contiguous(memory_format=self.layout) / 255
        return self.augment(images) if augment else images, labels

    def offsets(self, batch: Tensor) -> Tensor | None:
        return None if self.log_odds is None else send(self.log_odds[batch], self.device)

    def freeze(self, encoder: nn.Module) -> None:
        backbones.freeze(encoder, share := self.args.freeze)
        if share == 1:
            backbones.remember(encoder, self.data_dir)
        elif self.args.head_boost is None:  # on small features, a new head would learn too slowly
            features = predict(encoder, self.data.train.images[self.shown])
            self.args.head_boost = 10 if features.square().mean() < 1 else 1

    def place(self, step: Any) -> Any:
        quick = self.args.channels_last and not is_own(self.args.arch)  # theirs may call `view`
        self.layout = devices.place(step, self.device, quick)
        return step

    def batches(self) -> list[Tensor]:
        return devices.batches(self.labels, self.args.batch_size, self.args.balance_classes)

    def random_batch(self) -> Tensor:
        if self.args.balance_classes:
            return self.batches()[0]
        return torch.randint(len(self.labels), [self.args.batch_size], device=self.labels.device)

    def track(self, networks: nn.Module, optimiser: Any, key: str = "networks") -> None:
        """These are saved after each epoch, and restored now if there is a checkpoint."""
        self.networks, self.optimiser, self.key = networks, optimiser, key
        if (boost := self.args.head_boost or 1) > 1:
            heads = {w for n, w in networks.named_parameters() if re.match(r"(?!first)\w+.head", n)}
            optimiser.param_groups = [
                group | {"params": [*weights], "lr": group["lr"] * (boost if is_head else 1)}
                for group in optimiser.param_groups
                for is_head, weights in itertools.groupby(group["params"], heads.__contains__)
            ]
        if self.saved:
            saved.restore(networks, self.saved[key])
            states = {"state": self.saved["optimiser"]["state"]}
            optimiser.load_state_dict(optimiser.state_dict() | states)
            for weight, state in optimiser.state.items():  # fused kernels need the weight's layout
                for name in (name for name in state if state[name].dim() == 4):
                    state[name] = torch.empty_like(weight).copy_(state[name])
            saved.save_run(self.out, self.saved)  # it may have been killed between two files

    def accelerate(self, step: nn.Module) -> Callable[..., Any]:
        """The step, with its gradients averaged over torchrun's processes, and compiled."""
        args = self.args  # a CUDA graph needs a step of which we know that none needs the host
        foreign = is_own(args.arch) or is_timm(args.arch) or args.compile or world_size() > 1
        alone = self.device.type == "cuda" and self.resident and args.fused and not args.masks
        graph = args.cuda_graph and alone and not foreign
        self.replay = devices.Replay(self.optimiser, self.device) if graph else None
        step = nn.parallel.DistributedDataParallel(step) if world_size() > 1 else step
        return torch.compile(step, dynamic=False) if args.compile else step

    def epochs(self, count: int, steps: int) -> Iterator[int]:
        limit = math.inf if self.args.time_limit is None else self.args.time_limit
        first, self.epoch_count, self.out_of_time = len(self.history), count, False
        bar = tqdm(total=count * steps, initial=first * steps, mininterval=1, disable=rank() > 0)
        self.bar = self.enter_context(bar)
        for epoch in range(first, count):
            if epoch > first and devices.from_rank_0(time.monotonic() - self.started > limit):
                self.out_of_time = True
                break
            torch.manual_seed(100_003 * self.args.seed + epoch + 1)  # so no random state is saved
            backbones.start_training(self.networks)
            for total in self.totals.values():
                total.zero_()
            yield epoch

    def steps(self, batches: list[Tensor]) -> Iterator[Tensor]:
        """One epoch's batches. The rates follow the share that is done, so none need be saved."""
        self.step_count, schedule = len(batches), SCHEDULES[self.args.schedule]
        for i, batch in enumerate(batches):
            share = schedule((len(self.history) + i / len(batches)) / self.epoch_count)
            for group in self.optimiser.param_groups:
                lr = share * group.setdefault("initial_lr", group["lr"])
                group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
            yield from self.replay.step(batch) if self.replay else [batch]
            self.bar.update()

    def log(self, values: dict[str, Tensor]) -> None:
        """Add up a step's values. Nothing is read back from the device until the epoch ends."""
        for name, value in values.items():
            self.totals.setdefault(name, torch.zeros_like(value)).add_(value.detach())

    @torch.no_grad()
    def accuracy(self, model: nn.Module, name: str = "test") -> Any:
        """In percent, or None if that split has no image to score."""
        if not (split := self.scored.get(name)):
            return None
        parts = devices.shard(split.images).split(self.args.batch_size // world_size())
        guesses = torch.cat([model.eval()(send(x, self.device) / 255).argmax(1) for x in parts])
        hits = (guesses == devices.shard(split.labels).to(self.device)).sum(0, keepdim=True)
        return 100 * int(gather(hits).sum()) / len(split)

    def score(self, model: nn.Module, validate: bool = False) -> None:
        """End an epoch. Test accuracy is for the curve only, and never picks a model."""
        devices.share_buffers(self.networks)
        epoch, steps = len(self.history) + 1, self.step_count
        metrics = {k: gather(v[None]).mean().item() / steps for k, v in self.totals.items()}
        healthy = all(weight.isfinite().all() for weight in self.networks.state_dict().values())
        if not healthy or not math.isfinite(sum(metrics.values())):
            remedy = "start a new run with a lower --lr, or lower weights on the method's losses"
            raise ValueError(f"the loss is not finite in epoch {epoch}: {remedy}")
        if validate and self.scored.get("val"):
            metrics["val_accuracy"] = self.accuracy(model, "val")
        metrics["test_accuracy"] = self.accuracy(model)
        self.history.append({"epoch": epoch} | metrics | {"seconds": self.seconds()})
        watched = {k: v for k, v in metrics.items() if k in ("entropy", "eps", "test_accuracy")}
        self.bar.set_postfix({"epoch": epoch} | watched)

    def save(self, **extras: Any) -> None:
        state = {self.key: self.networks.state_dict(), "optimiser": self.optimiser.state_dict()}
        progress = {"history": self.history, "trained": self.trained}
        # A head's epoch on stored features takes less time than writing the frozen weights does.
        quick = self.args.freeze == 1 and 1 < len(self.history) < self.epoch_count and not extras
        if not quick or self.args.time_limit is not None or self.seconds() > self.saved_at + 10:
            saved.save_run(self.out, self.record | state | extras | progress)
            self.saved_at = self.seconds()
        if self.on_epoch and rank() == 0:
            self.on_epoch(dict(self.history[-1]))

    def save_samples(self, rows: dict[str, Tensor]) -> None:
        with files.replacing(self.out / "samples.png") as file:
            draw_samples(rows).save(file, "png", compress_level=1)

    def seconds(self) -> float:
        return self.earlier + time.monotonic() - self.started

    def finish(self, model: nn.Module, advice: str = "", **extras: Any) -> dict[str, Any]:
        """Write result.json. `advice` names the flags to try if the model is near chance."""
        self.bar.close()
        result = self.record | {"test_accuracy": self.history[-1]["test_accuracy"]} | extras
        if "val_accuracy" not in result:
            result["val_accuracy"] = self.accuracy(model, "val")
        score, chance = result["test_accuracy"], 100 / self.class_count
        commonest = 100 * int(self.data.test.labels.bincount().max()) / len(self.data.test)
        if score is not None and score <= max(chance + min(5, chance / 2), commonest):
            remedy = f"If the loss stayed high, try a lower --lr or more --epochs. {advice}"
            self.warn(f"{score:.1f}% is near chance: one class has {commonest:.1f}%. {remedy}")
        result |= {"warnings": self.warnings, "seconds": self.seconds()}
        result |= saved.environment(self.device)
        with files.replacing(self.out / "result.json") as file:
            file.write(f"{json.dumps(result, indent=2)}\n".encode())
        return result
