"""What a study finds: the layout of results.json, and the pictures that go with it.

Accuracies, confidences and ECE are in percent. Wherever models are listed, the key is a row's name.
A row is one model, or the runs that differ only in their seed.
"""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, NotRequired, TypedDict, TypeVar

from torch import Tensor

from .. import datasets
from ..saved import Config
from .inputs import Bin, ShapeBias
from .scores import Difference

T = TypeVar("T")


class Row(TypedDict, Generic[T]):
    """Each run's scores, and the mean and standard deviation of every number in them."""

    mean: T
    sd: T | None  # None if there is one run
    runs: list[T]


class Size(TypedDict):
    images: int  # how many were scored
    independent: float  # as how many they count, since a clip or a subject counts as one
    chance: float  # the accuracy of guessing, which is to name the commonest class every time


class Origin(TypedDict):
    """Where a test set came from, and what was left out of it."""

    source: str
    random_split: bool  # it was cut from the training set, and so shares its shortcuts
    shifted: bool  # it is meant to differ from the training set
    maybe_trained_on: bool  # it has no test split, and a model's training images are unknown
    images_in_all: int
    copies: int  # left out, since a model was trained on them or on their like
    unknown_classes: list[str]  # left out, since some model does not know them
    classes: int
    classes_in_all: int


# Accuracy on the test set and on shifted sets


class Lead(Difference):
    baseline: str


class Comparison(Origin, Size):
    against: dict[str, Lead]  # each row's lead over its baseline


class Breakdown(TypedDict, Generic[T]):
    """A number for each class and, if the set has groups, for each group and each pair."""

    per_class: dict[str, T]
    per_group: NotRequired[dict[str, T]]
    per_class_and_group: NotRequired[dict[str, dict[str, T]]]


class AccuracyScores(Breakdown[float | None]):
    accuracy: float
    worst_class: float
    interval: list[float]
    balanced: float
    worst_group: NotRequired[float]
    follows_shortcut: NotRequired[float | None]  # where a planted shortcut names a wrong class
    train: NotRequired[float]
    gap: NotRequired[float]  # training accuracy less test accuracy


class AccuracyResult(Comparison):
    counts: Breakdown[int]  # of images
    models: dict[str, Row[AccuracyScores]]


SEVERITIES = [1, 2, 3, 4, 5]  # of a corruption
EXTRA_CORRUPTIONS = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}  # beyond the usual 15


# These two are written as calls, since `class` cannot be the name of a field.
Confusion = TypedDict("Confusion", {"class": str, "answer": str, "images": int})
Error = TypedDict("Error", {"image": str, "class": str, "answer": str, "confidence": float})


class Errors(TypedDict):
    confusions: list[Confusion]
    most_confident: list[Error]


class ShiftScores(Breakdown[float | None]):
    unmasked: float  # the model picks from all its classes
    masked: float  # the model picks from the set's classes
    # Only for a set of corruptions:
    per_cell: NotRequired[dict[str, dict[str, float]]]  # by corruption, and then by severity
    per_corruption: NotRequired[dict[str, float]]
    without_extras: NotRequired[float | None]  # the mean of all but EXTRA_CORRUPTIONS
    per_severity: NotRequired[list[float | None]]


class ShiftResult(Comparison):
    counts: Breakdown[int]  # of images
    models: dict[str, Row[ShiftScores]]
    errors: dict[str, Errors]  # by row. A set of corruptions has none.


class CalibrationScores(TypedDict):
    ece: float
    bins: list[Bin]


class CalibrationResult(Size):
    bins: int
    models: dict[str, Row[CalibrationScores]]


# What the models look at


class RelianceScores(TypedDict):
    own: float  # the accuracy when each image has the cue of another from its own class
    other: float  # and when that is from another class
    drop: float


class RelianceRow(Row[RelianceScores]):
    interval: list[float]  # of the drop
    relies: bool
    relies_more_than: list[str]  # the rows whose drop is surely smaller, image by image


class RelianceResult(Size):
    biased: bool  # the test images were given the training set's planted shortcut
    may_hide_the_object: bool  # the swap may take away something that an honest model needs
    models: dict[str, RelianceRow]


class CuesAlone(TypedDict):
    """How well a linear model of the border, colours and texture does on the test images."""

    images: int
    right: int
    balanced: float  # the mean over classes
    classes: int


class GradCamResult(TypedDict):
    """The lists have an entry for each image that is shown."""

    answers: dict[str, list[str]]
    correct: dict[str, list[bool]]
    map_size: dict[str, list[int]]  # height and width
    classes: list[str]


class Peak(TypedDict):
    """The pixel that the decoder changed most."""

    peak: float  # in percent of white
    row_and_column: list[int]


class ClassChange(Peak):
    distinct: Peak  # once the median class's change is taken away


# Accuracy on changed images


class FourierScores(TypedDict):
    low_pass: list[float]  # for each cutoff
    hamming: list[float]  # for each radius


class FourierResult(Size):
    cutoffs: list[int]
    radii: list[int]
    models: dict[str, Row[FourierScores]]


class TextureScores(TypedDict):
    all_styles: list[float]  # for each strength
    per_style: dict[str, list[float]]


class TextureResult(Size):
    method: str
    strengths: list[float]
    models: dict[str, Row[TextureScores]]


class ShapeBiasResult(TypedDict):
    images: int
    categories: list[str]  # those of Geirhos et al.'s that every model knows
    models: dict[str, Row[ShapeBias]]


class AttackScores(TypedDict):
    accuracy: list[float]  # for each eps
    zero_gradients: float | None  # the share of some rightly answered images with no gradient
    at_eps_128: float


class AttackResult(Size):
    eps_out_of_255: list[float]
    steps: int
    restarts: int
    models: dict[str, Row[AttackScores]]


# The whole file


class RunEntry(TypedDict):
    path: str
    settings: dict[str, object]  # the part of `config` that decides what it learned
    script: str
    config: Config
    data: datasets.DataRecord


class Notes(TypedDict):
    warnings: list[str]
    skipped: dict[str, str]  # a test's name, or a run's path -> why
    failed: dict[str, str]


class Results(Notes, total=False):
    """results.json. A test has its key once it has run."""

    format_version: int
    versions: dict[str, str]
    hardware: dict[str, object]
    config: dict[str, object]  # the `Options`
    image_sizes: dict[str, int]
    normalised: list[str]  # each --model whose images we normalised
    runs: dict[str, list[RunEntry]]  # every row is here; a --model's list is empty

    accuracy: AccuracyResult
    curves: dict[str, list[list[datasets.Metrics]]]  # for each run of a row, its epochs
    errors: dict[str, Errors]
    cues_alone: CuesAlone
    reliance: dict[str, RelianceResult]  # by cue
    shortcuts: dict[str, dict[str, ClassChange]]  # by row, and then by class
    ood: dict[str, ShiftResult]  # by shifted set
    fourier: FourierResult
    texture: TextureResult
    shape_bias: ShapeBiasResult
    pgd: AttackResult
    ece: dict[str, CalibrationResult]  # "test", and "ood: NAME" for each shifted set
    gradcam: GradCamResult


# The pictures, which reach the report as tensors and are not saved


class SwapExamples(NamedTuple):
    """Images on which one model's answer followed a swapped cue."""

    model: str
    images: Tensor
    donors: Tensor
    swapped: Tensor
    classes: list[str]
    donor_classes: list[str]


class DecoderChanges(NamedTuple):
    """Each has a row for each class."""

    distinct: Tensor  # the mean change, less that of the median class
    originals: Tensor  # a few examples
    entropic: Tensor  # the same examples, as the decoder redrew them


class StyleExamples(NamedTuple):
    style: Tensor
    restyled: dict[float, Tensor]  # one image, by strength


class HeatMaps(NamedTuple):
    images: Tensor  # as the model saw them
    evidence: Tensor  # N x H x W


@dataclass
class Pictures:
    errors: dict[str, Tensor] = field(default_factory=dict)  # by row
    shift_errors: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by set, then row
    reliance: dict[str, SwapExamples] = field(default_factory=dict)  # by cue
    shortcuts: dict[str, DecoderChanges] = field(default_factory=dict)  # by row
    low_pass: list[Tensor] = field(default_factory=list)  # one image at each cutoff
    hamming: list[Tensor] = field(default_factory=list)  # and at each radius
    texture: dict[str, StyleExamples] = field(default_factory=dict)  # by style
    gradcam_images: list[Tensor] = field(default_factory=list)
    gradcam: dict[str, HeatMaps] = field(default_factory=dict)  # by row
