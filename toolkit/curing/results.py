"""What cure.py found, and its results.json. Accuracies are in percent, with each class alike."""

import argparse
from typing import Literal, NamedTuple, TypedDict

from torch import Tensor, nn

from .. import datasets
from .check import Gain, Score, score
from .images import CheckedOn, Images

Verdict = Literal["better", "no better", "unproven"]
Scores = dict[str, Score]  # of "baseline" and "chosen"; in a check, of "cure" and any "model" too


class Fitted(NamedTuple):
    """A head, fitted to all its examples."""

    name: str
    head: nn.Linear
    with_field: bool  # it was trained on the field images too
    masked: bool
    answers: Tensor  # for each example


class Trial(NamedTuple):
    images: Images
    baseline: Fitted
    cure: Fitted
    chosen: Fitted  # one of those two
    verdict: Verdict
    hits: dict[str, Tensor] = {}  # on the check, by the names in `Scores`
    gain: Gain | None = None


class Results(TypedDict):
    """The content of results.json."""

    format_version: int
    versions: dict[str, str]
    hardware: dict[str, object]
    verdict: Verdict
    chosen: str  # the parts of the cure, or "baseline"
    checked_on: CheckedOn
    check: Scores | None  # on the field images or the groups
    gain: Gain | None  # there: the cure's over the baseline, or the chosen model's over --model
    test: Scores | None  # None if no test image is new
    cues_alone: float  # the accuracy of the border, colours and texture on the training images
    absent_from_field: list[str]  # classes
    config: dict[str, object]
    warnings: list[str]
    seconds: float


def scores_on_test(trial: Trial, features: Tensor) -> Scores | None:
    images = trial.images
    test = images.data.test[images.is_scored]
    if not test:
        return None
    scores = {}
    for name, model in (("baseline", trial.baseline), ("chosen", trial.chosen)):
        hits = model.head(features[images.is_scored]).argmax(1) == test.labels
        scores[name] = score(hits, images.class_names(test), test.families)
    return scores


def summarise(
    trial: Trial, test_features: Tensor, args: argparse.Namespace, seconds: float
) -> Results:
    images = trial.images
    data = images.data
    check = None
    if images.check:
        check = {name: images.check.score(hits) for name, hits in trial.hits.items()}
    machine = datasets.environment(args.device)
    return Results(
        format_version=datasets.FORMAT_VERSION,
        verdict=trial.verdict,
        chosen=trial.chosen.name,
        checked_on=images.checked_on,
        check=check,
        gain=trial.gain,
        test=scores_on_test(trial, test_features),
        cues_alone=images.finding.accuracy,
        absent_from_field=images.check.absent if images.check else [],
        config=vars(args) | {"whole": data.whole, "grey_bits": data.grey_bits},
        warnings=images.warnings,
        seconds=seconds,
        versions=machine["versions"],
        hardware=machine["hardware"],
    )
