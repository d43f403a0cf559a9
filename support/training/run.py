"""A run's folder: its lock, its checkpoint, its metrics and its clock. The script has the loop."""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self, cast

import torch
from filelock import Timeout
from torch import Tensor, nn
from tqdm import tqdm

from ..data.splits import Data
from ..files import FORMAT_VERSION, locked, replacing
from ..messages import note, some
from .backbones import CUSTOM
from .devices import first_process_first, from_rank_0, gather, join, rank, share_buffers
from .inputs import Inputs, load_options, prepare
from .resuming import check_same_images, find_run, settle
from .samples import draw_samples
from .saved import Config, Metrics, Record, Result, Saved, environment, restore
from .scoring import near_chance

IN_MODEL_FILE = "format_version", "script", "config", "data", "trained"  # beside the weights
ON_THE_BAR = "epoch", "test_accuracy"


class Run:
    """Opens and locks the folder `args.out`. Use it in a `with` block.

    `passed` has what the caller of `train` gave in place of flags, such as dataset=Data.
    """

    def __init__(
        self,
        script: str,
        args: argparse.Namespace,
        on_epoch: Callable[[Metrics], object] | None,
        **passed: object,
    ) -> None:
        self.started = time.monotonic()
        self.script = script
        self.on_epoch = on_epoch
        self.out = Path(args.out)
        join(torch.device(args.device))
        with ExitStack() as opening:  # frees the lock if the run cannot start
            if rank() == 0 and not (self.out / "result.json").exists():
                lock(self.out, opening)
            self.saved = from_rank_0(find_run(self.out, script, args.resume))
            self.args = settle(args, passed, self.saved)
            self.closing = opening.pop_all()
        self.is_new = self.saved is None
        self.is_finished = self.saved is not None and "test_accuracy" in self.saved
        self.history: list[Metrics] = self.saved.get("history", []) if self.saved else []
        self.earlier_seconds = self.history[-1]["seconds"] if self.history else 0.0
        self.totals: dict[str, Tensor] = {}  # of each value over the steps of this epoch
        self.watched: set[str] = set()  # those of them that the progress bar shows
        self.warnings: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.closing.close()

    def begin(self, inputs: Inputs, epochs: int, steps_per_epoch: int, head_boost: int) -> None:
        """Say what is to be trained, and record it. A resumed run must have the same images."""
        if self.saved:
            check_same_images(inputs.record, self.saved, self.out)
        self.inputs = inputs
        self.epochs = epochs
        self.steps_per_epoch = steps_per_epoch

        # The record also has what the flags left to the data and the network to decide.
        config = vars(self.args) | {"epochs": epochs, "head_boost": head_boost}
        del config["least_steps"]
        config["whole"] = inputs.data.whole
        if config["grey_bits"] is None:
            config["grey_bits"] = inputs.data.grey_bits
        self.record = Record(
            format_version=FORMAT_VERSION,
            script=self.script,
            config=cast(Config, config),
            data=inputs.record,
        )

        if rank() == 0:
            introduce(inputs, self.args)
        for message in inputs.warnings:
            self.warn(message)
        if self.saved:
            for key in self.saved["retired"]:
                self.warn(f"--{key.replace('_', '-')} is no more, so this run goes on without it")
        done = len(self.history) * steps_per_epoch
        bar = tqdm(total=epochs * steps_per_epoch, initial=done, mininterval=1, disable=rank() > 0)
        self.bar = self.closing.enter_context(bar)

    def restore(self, networks: nn.Module, optimiser: torch.optim.Optimizer) -> int:
        """Load the checkpoint into these, if there is one. Returns the number of epochs done."""
        if self.saved:
            restore(networks, self.saved.get("method") or self.saved["networks"])
            restore_optimiser(optimiser, self.saved)
            self.write_checkpoint(self.saved)  # it may have been killed between two of the files
        return len(self.history)

    def log(self, losses: dict[str, Tensor], watched: dict[str, Tensor] | None = None) -> None:
        """Add up a step's values. Nothing is read back from the device until the epoch ends."""
        watched = watched or {}
        self.watched.update(watched)
        for name, value in (losses | watched).items():
            self.totals.setdefault(name, torch.zeros_like(value)).add_(value.detach())
        self.bar.update()

    def save(
        self,
        networks: nn.Module,
        optimiser: torch.optim.Optimizer,
        kept: dict[str, Tensor] | None = None,
        **scores: float | None,
    ) -> None:
        """End an epoch: write its line of metrics, the checkpoint and the model.

        The model has the weights of `networks`, unless others are to be `kept`.
        """
        share_buffers(networks)
        metrics = self.mean_values(networks) | scores
        self.history.append(cast(Metrics, metrics | {"seconds": self.seconds()}))
        shown = {*ON_THE_BAR, *self.watched}
        self.bar.set_postfix({key: value for key, value in metrics.items() if key in shown})

        checkpoint: Saved = {**self.record, "networks": networks.state_dict()}
        if kept is not None:
            checkpoint["method"] = checkpoint["networks"]
            checkpoint["networks"] = kept
        checkpoint["optimiser"] = optimiser.state_dict()
        checkpoint["history"] = self.history
        checkpoint["trained"] = self.inputs.trained
        self.write_checkpoint(checkpoint)
        if self.on_epoch and rank() == 0:
            self.on_epoch(dict(self.history[-1]))

    def mean_values(self, networks: nn.Module) -> Metrics:
        """The epoch's number, and its mean of each logged value. All must be finite."""
        epoch = len(self.history) + 1
        means: Metrics = {"epoch": epoch}
        for name, total in self.totals.items():
            means[name] = gather(total[None]).mean().item() / self.steps_per_epoch
            total.zero_()
        are_finite = [weight.isfinite().all() for weight in networks.state_dict().values()]
        if not all(are_finite) or not math.isfinite(sum(means.values())):
            remedy = "start a new run with a lower --lr, or lower weights on the method's losses"
            raise ValueError(f"the loss is not finite in epoch {epoch}: {remedy}")
        return means

    def write_checkpoint(self, checkpoint: Saved) -> None:
        self.write_tensors("checkpoint.pt", checkpoint)
        lines = [f"{json.dumps(metrics)}\n" for metrics in checkpoint["history"]]
        self.write("metrics.jsonl", "".join(lines).encode())
        about = {key: value for key, value in checkpoint.items() if key in IN_MODEL_FILE}
        weights = {key: tensor.cpu() for key, tensor in checkpoint["networks"].items()}
        self.write_tensors("model.pt", about | {"networks": weights})

    def save_samples(self, rows: dict[str, Tensor]) -> None:
        """Write samples.png, with a labelled row for each batch of images."""
        self.write("samples.png", draw_samples(rows))

    def write(self, name: str, content: bytes) -> None:
        if rank() == 0:
            with replacing(self.out / name) as file:
                file.write(content)

    def write_tensors(self, name: str, content: Mapping[str, object]) -> None:
        if rank() == 0:
            with replacing(self.out / name) as file:
                torch.save(content, file)

    def seconds(self) -> float:
        """Of the whole run so far, over all its starts."""
        return self.earlier_seconds + time.monotonic() - self.started

    def out_of_time(self) -> bool:
        """Whether --time-limit has passed, with epochs still to go."""
        if self.args.time_limit is None or len(self.history) == self.epochs:
            return False
        return from_rank_0(time.monotonic() - self.started > self.args.time_limit)

    def warn(self, message: str) -> None:
        """Print a warning, and keep it for result.json."""
        self.warnings.append(message.strip())
        if rank() == 0:
            note(message, "warning")

    def finish(
        self,
        test_accuracy: float | None,
        val_accuracy: float | None,
        advice: str = "",
        **extras: object,
    ) -> Result:
        """Write result.json. `advice` says what to try if the model is near chance."""
        self.bar.close()
        if rank() == 0:
            for doubt in self.inputs.warnings:  # once more, to stand beside the score
                print(f"({doubt})")
        warning = test_accuracy is not None and near_chance(test_accuracy, self.inputs.data)
        if warning and self.args.flip:
            advice = f"If a mirror image may be of another class, add --no-flip. {advice}"
        if warning:
            self.warn(f"{warning} {advice}")
        result = {
            **self.record,
            "test_accuracy": test_accuracy,
            **extras,
            "val_accuracy": val_accuracy,
            "warnings": self.warnings,
            "seconds": self.seconds(),
            **environment(torch.device(self.args.device)),
        }
        self.write("result.json", f"{json.dumps(result, indent=2)}\n".encode())
        return cast(Result, result)


def earlier_result(run: Run, data: Data | None, load: Callable[..., Data]) -> Result:
    """A finished run's result.json. If the images are given anew, they must be the same."""
    assert run.saved
    args = run.args
    then: Mapping[str, object] = run.saved["config"]
    have_moved = any(then[key] != getattr(args, key) for key in ("dataset", "images_dir", "masks"))
    if have_moved or args.dataset == CUSTOM:
        with first_process_first():
            inputs = prepare(data or load(args.dataset, **load_options(args)), args)
        check_same_images(inputs.record, run.saved, run.out)
    content = (run.out / "result.json").read_bytes() if rank() == 0 else b""
    return json.loads(from_rank_0(content))


def lock(out: Path, stack: ExitStack) -> None:
    """One job a run folder, until the stack is closed."""

    def remove_if_empty() -> None:
        if not any(out.iterdir()):
            out.rmdir()

    if not out.exists():  # a run that never starts leaves nothing
        stack.callback(remove_if_empty)
    out.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(locked(out))
    except Timeout:
        raise ValueError(f"another job is training in {out}: give each job its own --out") from None
    if os.name == "posix":  # Windows removes it by itself
        stack.callback((out / ".lock").unlink, missing_ok=True)


def introduce(inputs: Inputs, args: argparse.Namespace) -> None:
    data = inputs.data
    print(f"{args.dataset}: {inputs.size}-pixel images ({data.source})")
    if data.whole:
        print("Each image is squeezed into its square, since a crop would drop much of it")
    for name, split in data.splits().items():
        counts = zip(data.classes, split.labels.bincount().tolist(), strict=False)
        by_class = some((f"{label}: {count}" for label, count in counts), 12)
        print(f"{name}: {len(split)} images ({by_class})")
    print(f"Method {args.method}, preset {args.preset}, network {args.arch}")
    print(f"Batches of {args.batch_size}, learning rate {args.lr:g}, on {args.device}")


def restore_optimiser(optimiser: torch.optim.Optimizer, checkpoint: Saved) -> None:
    """Only each weight's state is loaded. The groups and their rates are the script's."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": checkpoint["optimiser"]["state"]})
    for weight, state in optimiser.state.items():
        for name, tensor in state.items():
            if tensor.dim() == 4:  # a fused kernel needs it in the weight's memory layout
                state[name] = torch.empty_like(weight).copy_(tensor)
