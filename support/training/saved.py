"""What a run saves, and how the files of any release are read."""

import io
import json
import math
import platform
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from ..data.splits import DataRecord
from ..data.splitting import BY_BURST, BY_IMAGE
from ..files import FORMAT_VERSION
from ..messages import blaming
from .devices import world_size

Metrics = dict[str, float]  # one epoch's, as a line of metrics.jsonl


class DataOptions(TypedDict):
    """The keyword arguments of `datasets.load` that give a run's own images."""

    holdout: bool
    counter_examples: float
    label_noise: float
    columns: list[str] | None
    images_dir: str | None
    find_copies: bool
    split_rule: int
    limit: int | None
    grey_bits: int | None
    whole: bool | None
    zoom: bool


class Config(DataOptions):
    """A run's settings. These are the shared ones, and the script's own flags lie beside them."""

    method: str
    dataset: str
    data_dir: str
    image_size: int | None
    masks: str | None
    arch: str
    weights: str | None
    freeze: float
    attend: bool
    epochs: int
    seed: int
    field: NotRequired[str | None]  # the folder or list of any further training images


class Record(TypedDict):
    """What every file of a run begins with."""

    format_version: int
    script: str
    config: Config
    data: DataRecord


class Hardware(TypedDict):
    device: str
    cpu: str
    threads: int
    processes: int


class Environment(TypedDict):
    versions: dict[str, str]
    hardware: Hardware


class Result(Record, Environment):
    """result.json. An accuracy is None if there was no image to score."""

    test_accuracy: float | None
    val_accuracy: float | None
    warnings: list[str]
    seconds: float
    test_accuracy_by_network: NotRequired[dict[str, float | None]]
    kept_epoch: NotRequired[int]


class Saved(Record, total=False):
    """Any file of a run, as `read_saved` gives it. Each file has only some of these."""

    retired: list[str]  # settings that the run had, and that are no more
    # model.pt and checkpoint.pt
    networks: dict[str, Tensor]
    trained: Tensor | None  # the identities of the training images, if they are the user's own
    # checkpoint.pt
    optimiser: dict[str, object]
    history: list[Metrics]
    method: dict[str, Tensor]  # all that is trained, where `networks` is only what is kept
    # result.json
    warnings: list[str]
    # shortcuts.pt
    labels: Tensor
    removed: Tensor
    originals: Tensor
    entropic: Tensor


# The settings that may change when a run is resumed
SPEED = "bf16", "compile", "channels_last", "fused", "on_device", "cuda_graph"
PLACES = "dataset", "data_dir", "images_dir", "out", "device"
FREE = *SPEED, *PLACES, "time_limit", "resume"

# The data options that decide which images the test set has
DATA_OPTIONS = "holdout", "counter_examples", "label_noise", "columns", "images_dir"


def settings(config: Mapping[str, object]) -> dict[str, object]:
    """Those that decide what a run learns from its images."""
    return {key: value for key, value in config.items() if key not in FREE}


def data_options(config: Mapping[str, object]) -> DataOptions:
    return cast(DataOptions, {key: config[key] for key in DataOptions.__annotations__})


def environment(device: torch.device) -> Environment:
    """The versions and the hardware, which every record of ours names."""
    versions = {name: metadata.version(name) for name in ("torch", "torchvision")}
    versions["python"] = platform.python_version()
    hardware = Hardware(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        cpu=f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        threads=torch.get_num_threads(),
        processes=world_size(),
    )
    return {"versions": versions, "hardware": hardware}


# Reading

ABSENT: dict[str, object] = {  # what a run did before there was a setting for it
    "balance_classes": False,
    "balance_cues": False,
    "balance_groups": False,
    "attend": False,
    "zoom": False,
    "whole": False,
    "find_copies": True,
    "columns": None,
    "images_dir": None,
    "masks": None,
    "grey_bits": 16,
    "freeze": 0.0,
    "optimiser": "sgd",
    "crop_padding": 0,
    "head_boost": 1,
}
ABSENT_IN_ENTROPIC: dict[str, object] = {
    "decoder_size": 0,
    "gate": 0,
    "decoys": 0,
    "leak": 0,
    "decoder_lr": None,
    "running_statistics": False,
}
RETIRED = "noise", "entropic_encoder"


def epochs_of_1750_steps(image_count: int, config: dict[str, int]) -> int:
    """The length of a run on the user's own images, in the releases that did not record it."""
    whole, rest = divmod(image_count, config["batch_size"])
    steps = whole + 1 if rest > 1 else whole
    return min(math.ceil(1750 / min(steps, config["epoch_steps"] or steps)), 100)


def migrate(saved: Saved) -> Saved:
    """Make an earlier release's file read as today's. No other code knows that there were any."""
    config = ABSENT.copy()
    if saved["script"] == "entropic_aug":
        config.update(ABSENT_IN_ENTROPIC)
    config.update(saved["config"])
    if "split_rule" not in config:
        if "keep_together" not in config:
            # In those releases, None meant that each deep grey image had a scale of its own.
            config["grey_bits"] = config["grey_bits"] or 0
        config["split_rule"] = BY_BURST if config.pop("keep_together", False) else BY_IMAGE
    if config["epochs"] is None:
        config["epochs"] = epochs_of_1750_steps(
            saved["data"]["train"], cast(dict[str, int], config)
        )
    current = saved.copy()
    current["retired"] = [key for key in RETIRED if config.pop(key, None)]
    current["config"] = cast(Config, config)
    current.setdefault("trained", None)
    return current


def parse(content: bytes, suffix: str) -> object:
    """The content of a .json or a .pt file. It never runs code that the file names."""
    if suffix == ".json":
        return json.loads(content)
    broken = zipfile.ZipFile(io.BytesIO(content)).testzip()  # torch skips the checksums
    if broken:
        raise zipfile.BadZipFile(broken)
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


# The key without which a file of this name is of no use. Any other file needs "networks".
OWN_KEY = {"checkpoint.pt": "optimiser", "result.json": "test_accuracy", "shortcuts.pt": "removed"}


def read_saved(path: Path, script: str | None = None) -> Saved:
    """A .pt file or result.json that a method script wrote. Given a folder, its model.pt."""
    if path.is_dir():
        path = path / "model.pt"
    if not path.is_file():
        raise ValueError(f"there is no {path}: give a run folder, or the model.pt in it")
    scripts = [script] if script else ["inbiased", "entropic_aug", "cure"]
    foreign = "was not written by " + " or ".join(f"{name}.py" for name in scripts)
    if not script:
        foreign += " (a network of your own goes to --model)"

    content = path.read_bytes()
    with blaming(f"{path} is damaged, or {foreign}"):
        saved = parse(content, path.suffix)
    if not isinstance(saved, dict) or saved.get("script") not in scripts:
        raise ValueError(f"{path} {foreign}")
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer noshortcuts: upgrade to open it")
    missing = {"config", "data", OWN_KEY.get(path.name, "networks")} - saved.keys()
    if missing:
        raise ValueError(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    return migrate(cast(Saved, saved))


def restore(networks: nn.Module, weights: dict[str, Tensor]) -> None:
    with blaming("the saved weights are another network's"):
        networks.load_state_dict(weights)
