"""What cure.py found, and its results.json. Accuracies are in percent, with each class alike."""

import argparse
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from .. import datasets
from ..reports import evaluate
from .images import CheckedOn, Images


class Fitted(NamedTuple):
    """A candidate, fitted to all its examples."""

    name: str
    head: nn.Linear
    with_field: bool  # it was trained on the field images too
    masked: bool
    answers: Tensor  # for each example


class Trial(NamedTuple):
    """Each tensor has a row for every example. A hit is a right answer while it was held out."""

    images: Images
    cue_hits: Tensor  # of the border, colours and texture alone
    hits: dict[str, Tensor]  # of each candidate
    chosen_hits: Tensor  # allowing for the choosing
    baseline: Fitted
    chosen: Fitted


class Score(TypedDict):
    accuracy: float
    interval: list[float]  # 95%
    images: int
    parts: dict[str, float]  # the accuracy on each class, or each pair of a class and a group


class Scores(TypedDict):
    baseline: Score
    chosen: Score


class CandidateScores(TypedDict):
    """By cross-validation."""

    own: Score  # on the training images
    check: Score | None  # on the field images or, with none, on the pairs of a class and a group


class Results(TypedDict):
    """The content of results.json."""

    format_version: int
    versions: dict[str, str]
    hardware: dict[str, object]
    chosen: str  # a candidate's name, or "baseline"
    checked_on: CheckedOn
    check: Scores | None  # on the field images or the groups
    test: Scores | None  # None if no test image is new
    candidates: dict[str, CandidateScores]
    cues_alone: float  # the accuracy of the border, colours and texture on the training images
    absent_from_field: list[str]  # classes
    config: dict[str, object]
    warnings: list[str]
    seconds: float


def score(hits: Tensor, parts: list[str], families: Tensor | None) -> Score:
    """The mean of the accuracies on the parts, of which each image names its own."""
    by_part = {str(part): accuracy for part, accuracy in evaluate.tally(hits, parts).items()}
    accuracy = sum(by_part.values()) / len(by_part)

    # Kish's effective size allows for the unequal weights, and for a family's being drawn as one.
    number_of = {part: number for number, part in enumerate(by_part)}
    numbers = torch.tensor([number_of[part] for part in parts])
    weights = 1 / numbers.bincount()[numbers].double()
    if families is not None:
        weights = families.bincount(weights)
    count = float(weights.sum().square() / weights.square().sum())
    low, high = evaluate.wilson(count * min(accuracy / 100, 1), count)
    interval = [max(min(low, accuracy), 0.0), min(max(high, accuracy), 100.0)]  # despite rounding
    in_order = dict(sorted(by_part.items()))
    return Score(accuracy=accuracy, interval=interval, images=len(hits), parts=in_order)


def class_names(images: Images, labels: Tensor) -> list[str]:
    return [images.data.classes[label] for label in labels.tolist()]


def on_own_images(hits: Tensor, images: Images) -> Score:
    own = ~images.is_field
    return score(hits[own], class_names(images, images.labels[own]), images.families[own])


def on_the_check(hits: Tensor, images: Images) -> Score:
    """On the field images or, if there are none, on each pair of a class and a group."""
    if images.field:
        field = images.is_field
        return score(hits[field], class_names(images, images.labels[field]), images.families[field])
    groups = images.data.train.groups
    assert groups is not None
    pairs = zip(class_names(images, images.labels), groups.tolist(), strict=True)
    parts = [f"{name} / {images.data.groups[group]}" for name, group in pairs]
    return score(hits, parts, images.families)


def on_test_images(model: Fitted, features: Tensor, images: Images) -> Score:
    test = images.data.test
    scored = images.is_scored
    hits = (model.head(features).argmax(1) == test.labels)[scored]
    families = None if test.families is None else test.families[scored]
    return score(hits, class_names(images, test.labels[scored]), families)


def check_scores(trial: Trial) -> Scores | None:
    images = trial.images
    if images.checked_on is None:
        return None
    baseline_hits = trial.hits[trial.baseline.name]
    # The saved baseline can answer for itself wherever it has never met the image's subject.
    own_families = images.families[~images.is_field]
    is_new = ~torch.isin(images.families, own_families)
    baseline_hits = torch.where(is_new, trial.baseline.answers == images.labels, baseline_hits)
    baseline = on_the_check(baseline_hits, images)
    if trial.chosen.name == trial.baseline.name:
        return Scores(baseline=baseline, chosen=baseline)
    # The winner's own score is too high. The one that allows for the choosing tends to be too low,
    # since each fold's winner was picked on fewer images. So the interval covers both of theirs.
    chosen = on_the_check(trial.chosen_hits, images)
    ends = chosen["interval"] + on_the_check(trial.hits[trial.chosen.name], images)["interval"]
    chosen["interval"] = [min(ends), max(ends)]
    return Scores(baseline=baseline, chosen=chosen)


def scores_on_test(trial: Trial, features: Tensor) -> Scores | None:
    if not trial.images.is_scored.any():
        return None
    return Scores(
        baseline=on_test_images(trial.baseline, features, trial.images),
        chosen=on_test_images(trial.chosen, features, trial.images),
    )


def candidate_scores(trial: Trial) -> dict[str, CandidateScores]:
    scores = {}
    for name, hits in trial.hits.items():
        check = on_the_check(hits, trial.images) if trial.images.checked_on else None
        scores[name] = CandidateScores(own=on_own_images(hits, trial.images), check=check)
    return scores


def summarise(
    trial: Trial, test_features: Tensor, args: argparse.Namespace, seconds: float
) -> Results:
    images = trial.images
    data = images.data
    absent = []
    if images.field:
        absent = [name for k, name in enumerate(data.classes) if k not in images.field.labels]
    machine = datasets.environment(args.device)
    return Results(
        format_version=datasets.FORMAT_VERSION,
        chosen=trial.chosen.name,
        checked_on=images.checked_on,
        check=check_scores(trial),
        test=scores_on_test(trial, test_features),
        candidates=candidate_scores(trial),
        cues_alone=on_own_images(trial.cue_hits, images)["accuracy"],
        absent_from_field=absent,
        config=vars(args) | {"whole": data.whole, "grey_bits": data.grey_bits},
        warnings=images.warnings,
        seconds=seconds,
        versions=machine["versions"],
        hardware=machine["hardware"],
    )
