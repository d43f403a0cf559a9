"""Saved files: writing them whole, and reading those of any release."""

import hashlib
import io
import json
import os
import platform
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from .devices import rank, world_size
from .images import scratch
from .messages import blaming

FORMAT_VERSION = 1  # of each file in a run folder, of results.json, and of a folder of masks
OWN_KEY = {"checkpoint.pt": "optimiser", "result.json": "test_accuracy", "shortcuts.pt": "removed"}
SPEED = "bf16", "compile", "channels_last", "fused", "on_device", "cuda_graph"
PLACES = "dataset", "data_dir", "images_dir", "out", "device"
DATA_OPTIONS = "holdout", "counter_examples", "label_noise", "columns", "images_dir"

ABSENT = {  # what a run did before there was a setting for it
    **dict.fromkeys(["balance_classes", "balance_cues", "balance_groups", "attend", "zoom"], False),
    **dict.fromkeys(["columns", "images_dir", "masks"]),
    **{"grey_bits": 16, "freeze": 0.0, "optimiser": "sgd", "crop_padding": 0, "head_boost": 1},
}
ABSENT_IN_ENTROPIC: dict[str, Any] = dict.fromkeys(["decoder_size", "gate", "decoys", "leak"], 0)
ABSENT_IN_ENTROPIC |= {"decoder_lr": None, "running_statistics": False}
RETIRED = "noise", "entropic_encoder"


def migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """Make an earlier release's file read as today's. No other code knows that there were any."""
    absent = ABSENT if saved["script"] == "inbiased" else ABSENT | ABSENT_IN_ENTROPIC
    config = absent | saved["config"]
    if "keep_together" not in config:  # then, too, each deep grey image had a scale of its own
        config |= {"keep_together": False, "grey_bits": config["grey_bits"] or 0}
    retired = [key for key in RETIRED if config.pop(key, None)]
    return {"trained": None} | saved | {"config": config, "retired": retired}


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that decide what a run learns from its images. The others may change on --resume."""
    return {k: v for k, v in config.items() if k not in (*SPEED, *PLACES, "time_limit", "resume")}


def data_options(config: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `load` that give a run's own images."""
    return {k: config[k] for k in (*DATA_OPTIONS, "keep_together", "limit", "grey_bits", "zoom")}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, whenever the run is killed or the disk fills."""
    content, temporary = io.BytesIO(), path.with_name(f"{path.name}.tmp")
    yield content
    if rank() > 0:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        remedy = "fix that, and run again; a training run goes on with --resume"
        raise OSError(f"cannot write {path} ({error.strerror}): {remedy}") from error


def save_run(out: Path, checkpoint: dict[str, Any]) -> None:
    with replacing(out / "checkpoint.pt") as file:
        torch.save(checkpoint, file)
    with replacing(out / "metrics.jsonl") as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in checkpoint["history"]).encode())
    model = {k: checkpoint[k] for k in ("format_version", "script", "config", "data", "trained")}
    weights = {key: tensor.cpu() for key, tensor in checkpoint["networks"].items()}
    with replacing(out / "model.pt") as file:
        torch.save(model | {"networks": weights}, file)


def read_saved(path: Path, script: str | None = None) -> dict[str, Any]:
    """The content of a .pt file or result.json that a method script wrote. A folder's model.pt."""
    if not (path := path / "model.pt" if path.is_dir() else path).is_file():
        raise ValueError(f"there is no {path}: give a run folder, or the model.pt in it")
    content, scripts = path.read_bytes(), [script] if script else ["inbiased", "entropic_aug"]
    foreign = "was not written by " + " or ".join(f"{name}.py" for name in scripts)
    foreign += "" if script else " (a network of your own goes to --model)"
    with blaming(f"{path} is damaged, or {foreign}"):
        if path.suffix == ".json":
            saved = json.loads(content)
        elif broken := zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch skips the checksums
            raise zipfile.BadZipFile(broken)
        else:
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    if not isinstance(saved, dict) or saved.get("script") not in scripts:
        raise ValueError(f"{path} {foreign}")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer noshortcuts: upgrade to open it")
    if missing := {"config", "data", OWN_KEY.get(path.name, "networks")} - saved.keys():
        raise ValueError(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    return migrate(saved)


def restore(networks: nn.Module, weights: dict[str, Tensor]) -> None:
    with blaming("the saved weights are another network's"):
        networks.load_state_dict(weights)


def environment(device: torch.device) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("torch", "torchvision")}
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = dict(device=name, cpu=cpu, threads=torch.get_num_threads(), processes=world_size())
    return {"versions": versions | {"python": platform.python_version()}, "hardware": hardware}


class Outputs:
    """The files of one `job`, such as a command on a data set. It replaces no others.

    With no `folder` given, it takes the `usual` one or, if that has any of these `names` from
    another job, the next with a number. .written.json has each file's job and checksum.
    """

    def __init__(self, folder: Path | None, usual: str, job: str, *names: str) -> None:
        self.folder, self.job, self.fresh, number = Path(folder or usual), job, set[str](), 1
        while not folder and any(map(self.objection, names)):
            self.folder = Path(f"{usual}-{(number := number + 1)}")
        self.check(*names)

    def written(self) -> dict[str, list[str]]:
        path = self.folder / ".written.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def checksum(self, path: Path) -> str:
        checksum = hashlib.sha256()
        for file in sorted(path.rglob("[!.]*")) if path.is_dir() else [path]:
            checksum.update(file.read_bytes() if file.is_file() else b"")
        return checksum.hexdigest()

    def objection(self, name: str) -> str:
        path, (job, *checksums) = self.folder / name, self.written().get(name, [self.job])
        if not path.exists() or job == self.job and self.checksum(path) in checksums:
            return ""
        return f"{path} is {'not as we wrote it' if job == self.job else f'from {job}'}"

    def check(self, *names: str) -> None:
        for objection in filter(None, map(self.objection, names)):
            raise ValueError(f"{objection}, and would be lost: move it, or choose another --out")

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """A place to write a file or a folder, which takes this name when it is whole."""
        self.check(name)
        with scratch(self.folder) as work:
            yield work / name
            path = self.folder / name  # either may be there, if we are killed now
            entry = [self.job, self.checksum(work / name), self.checksum(path)]
            with replacing(self.folder / ".written.json") as file:
                file.write(json.dumps(self.written() | {name: entry}).encode())
            if path.is_dir():
                os.replace(path, work / "old")
            os.replace(work / name, path)
        self.fresh.add(name)

    def write_text(self, name: str, text: str, encoding: str = "utf-8") -> None:
        with self.write(name) as path:
            path.write_bytes(text.encode(encoding, "replace"))

    def clear_stale(self, pattern: str) -> None:
        """Delete what this job wrote before, and has not written again."""
        for path in self.folder.glob(pattern):
            if path.name not in self.fresh and not self.objection(path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
