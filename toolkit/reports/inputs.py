"""What evaluate.py passes in: its flags, its measures, and facts about the methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypedDict

import torch
from torch import Tensor, nn

from ..saved import Config


@dataclass
class Options:
    """evaluate.py's flags, which its --help explains. The runs fill in what those leave open."""

    runs: list[str]
    model: list[str]
    arch: str | None
    tests: list[str]
    out: Path | None
    device: str
    batch_size: int
    predict: Path | None
    export: bool
    dataset: str | None  # a built-in set's name, or the absolute path of a folder or a list
    ood: list[str]  # likewise, or "corruptions"
    data_dir: Path
    limit: int | None
    sample: int
    columns: list[str] | None
    images_dir: str | None
    find_copies: bool
    masks: str | None
    styles: Path | None
    adain: Path | None
    eps: list[float]
    pgd_steps: int
    restarts: int
    layer: str | None
    # These two have no flag.
    holdout: bool  # the test images are training images that the runs set aside
    test_limit: int | None  # for the test set: --limit, or else the limit that the runs had


@dataclass(frozen=True)
class Methods:
    """How to open the method scripts' runs, and what their settings and metrics are called."""

    load: Callable[[Path], nn.Module]  # a run -> its main network
    load_ensemble: Callable[[Path, Config], nn.Module | None]  # -> all its networks, if it has more
    ensemble_suffix: str  # follows the run's name, to name that ensemble
    baseline: str  # the --method that is no cure
    cures: Sequence[str]  # settings that make a run of that method a cure after all
    shared_settings: Sequence[str]  # a fair comparison keeps these the same
    additions: Sequence[str]  # settings that the report lists wherever they are on
    method_additions: Sequence[str]  # likewise, but not for the baseline method
    cross_entropies: Sequence[str]  # in metrics.jsonl: the first that a run has is drawn
    entropy: str  # in metrics.jsonl: the entropy on entropic images


# The measures


Cue = str | Tensor  # "border", "colours", or masks that are white on what stays
Filter = Callable[[Tensor, float], Tensor]  # images, a setting -> images
Transfer = Callable[[Tensor, Tensor, float], Tensor]  # images, a style, a strength -> images


class Swaps(TypedDict):
    """Both are 2 x N. Row 0 has donors from each image's own class, and row 1 from others."""

    donors: Tensor  # the index of the image that gave its cue
    answers: Tensor  # the model's answer after the swap


class Bin(TypedDict):
    """The images in one range of confidence. The means are None if there are none."""

    count: int
    confidence: float | None
    accuracy: float | None


class ShapeBias(TypedDict):
    shape_bias: float | None  # None if no answer named either cue
    shape: int  # the number of answers that named the shape
    texture: int
    conflicts: int  # the number of images whose shape and texture differ


class Attack(Protocol):
    """The signature of `pgd`."""

    def __call__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        eps: float,
        steps: int,
        *,
        restarts: int,
        generator: torch.Generator,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Measures:
    """evaluate.py's functions of these names, which are explained there."""

    swap: Callable[[Tensor, Tensor, Tensor, Cue], Tensor]
    reliance: Callable[[nn.Module, Tensor, Tensor, Cue, int], Swaps]
    reliability: Callable[[Tensor, Tensor, int], list[Bin]]
    expected_calibration_error: Callable[[Tensor, Tensor, int], float]
    low_pass: Filter
    hamming_filter: Filter
    amplitude_transfer: Transfer
    textures: Callable[[int], dict[str, Tensor]]
    adain: Callable[[Path], nn.Module]
    shape_bias: Callable[[list[str], list[str], list[str]], ShapeBias]
    loss_gradient: Callable[[nn.Module, Tensor, Tensor], Tensor]
    pgd: Attack
    evidence: Callable[[nn.Module, Tensor, str | None], Tensor]
    enlarge: Callable[[Tensor, Tensor], Tensor]
