"""What a diagnosis can conclude, and its results.json. An enum's values are those in the file."""

from enum import StrEnum
from typing import TypedDict

from .scores import Score


class Cue(StrEnum):
    """Something other than the object that may tell the class."""

    MARKS = "marks"
    BACKGROUND = "background"
    COLOUR = "colour"
    TEXTURE = "texture"
    FILES = "files"
    GROUPS = "groups"  # those of a list


class Finding(StrEnum):
    SUSPECT = "suspect"
    EXPLAINED = "explained"  # it tells the class, but the object or another cue is the reason
    UNSURE = "unsure"  # there are too few images to tell
    WEAK = "weak"


class Cure(StrEnum):
    MASK_MARKS = "marks"  # these three are also the choices of --find
    MASK_BACKGROUNDS = "backgrounds"
    MASK_BORDER = "border"
    INBIASED = "--method inbiased"
    MEASURE = "cure.py"  # with images from the field


MASK_CURES = [Cure.MASK_MARKS, Cure.MASK_BACKGROUNDS, Cure.MASK_BORDER]


class Percent(TypedDict):
    """A score in percent, with its 95% interval."""

    accuracy: float
    interval: list[float]


class CueResult(Percent):
    """One cue. Its own accuracy and interval are the mean over the classes."""

    finding: str  # a Finding
    in_all_classes: bool
    classes: dict[str, Percent]  # those that it tells best come first


class Fact(TypedDict):
    """Something that is true of many of one class's training images, and of few of the others."""

    label: str
    words: str  # such as "are 512 x 512"
    in_class: list[int]  # how many it is true of, and out of how many
    in_others: list[int]


class MasksResult(TypedDict):
    kept: float  # percent of the pixels
    one_for_all: bool


class Results(TypedDict):
    """The content of results.json."""

    format_version: int
    cues: dict[str, CueResult]  # by Cue; empty unless two classes could be judged
    cues_alone: float | None  # their accuracy together, in percent, as cure.py has it too
    dataset: str
    images: int  # how many were examined
    image_size: int
    masks: MasksResult | None
    not_judged: list[str]  # the classes with too few images
    warnings: list[str]
    commands: list[str]
    cure: str | None  # a Cure, if anything is suspected
    suspects: list[str]  # each a Cue
    facts: dict[str, Fact]  # by suspect, where a plain one was found
    contradictions: list[int] | None  # training images that contradict the suspects, of how many
    too_few: bool
    verdict: list[str]  # paragraphs of Markdown


def percent(score: Score, tries: int = 1) -> Percent:
    accuracy = 100 * score.accuracy.item()
    margin = 100 * score.margin(tries).item()
    low = max(accuracy - margin, 0)
    high = min(accuracy + margin, 100)
    return Percent(accuracy=round(accuracy, 1), interval=[round(low, 1), round(high, 1)])


def summarise(
    finding: Finding, in_all_classes: bool, scores: Score, classes: list[str]
) -> CueResult:
    """One cue's entry in results.json, from its score for each class."""
    by_class = {}
    for label in scores.accuracy.argsort(descending=True, stable=True).tolist():
        by_class[classes[label]] = percent(scores.of_class(label), tries=len(classes))
    overall = percent(scores.overall())
    return CueResult(
        finding=finding.value,
        in_all_classes=in_all_classes,
        classes=by_class,
        accuracy=overall["accuracy"],
        interval=overall["interval"],
    )


def best_class(cue: CueResult) -> str:
    """The name of the class that this cue tells best."""
    return next(iter(cue["classes"]))
