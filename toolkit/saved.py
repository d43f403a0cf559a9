"""What the tools make of a run's settings."""

from collections.abc import Mapping
from typing import Any, TypedDict

from . import datasets

Config = dict[str, Any]  # a run's settings, under the names that argparse gives their flags
DataOptions = dict[str, Any]  # those of them that are keyword arguments of `datasets.load`
TEST_SET_OPTIONS = "holdout", "counter_examples", "label_noise", "columns", "images_dir"

# These change nothing that a run learns from its images. Some are only in earlier releases' runs.
PLACES = "dataset", "data_dir", "images_dir", "out", "device"
SPEED = "bf16", "compile", "channels_last", "fused", "on_device", "cuda_graph"
IDLE = {*PLACES, *SPEED, "time_limit", "resume", "least_epochs", "least_steps"}
RETIRED = "zoom", "balance_cues", "attend", "noise", "entropic_encoder"


class Environment(TypedDict):
    versions: dict[str, str]
    hardware: dict[str, Any]


def settings(config: Mapping[str, object]) -> dict[str, object]:
    """Those that decide what a run learns. A retired one counts only if it was on."""
    idle = IDLE | {key for key in RETIRED if not config.get(key)}
    return {key: value for key, value in config.items() if key not in idle}


def environment(device: str) -> Environment:
    found = datasets.environment(device)
    return Environment(versions=found["versions"], hardware=found["hardware"])
