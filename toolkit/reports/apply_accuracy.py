"""The tests of the models' answers on whole sets: accuracy, errors, shifts and calibration."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor

from .baselines import leads_over_baselines
from .batches import batch_size
from .models import NotApplicable, predict
from .notes import warn
from .results import (
    EXTRA_CORRUPTIONS,
    SEVERITIES,
    AccuracyResult,
    AccuracyScores,
    Breakdown,
    CalibrationResult,
    CalibrationScores,
    Confusion,
    Error,
    Errors,
    ShiftResult,
    ShiftScores,
)
from .runs import Model
from .scores import accuracy, percent, percent_or_none, tally, wilson_interval
from .seeds import mean_or_none
from .study import Study
from .testsets import CORRUPTED, TestSet

T = TypeVar("T")

# Accuracy

FEW_PAIRS = 1000  # so many pairs of a class and a group are always listed in full


def image_classes(test: TestSet) -> list[str]:
    return [test.classes[label] for label in test.split.labels.tolist()]


def image_pairs(test: TestSet) -> list[tuple[str, str]]:
    """Each image's class and group, or nothing if the set has no groups."""
    if test.split.groups is None:
        return []
    groups = [test.groups[group] for group in test.split.groups.tolist()]
    return list(zip(image_classes(test), groups, strict=True))


def breakdown(
    test: TestSet, measure: Callable[[Sequence[Hashable]], Mapping[Hashable, T]], empty: T
) -> Breakdown[T]:
    """A number for each class, group and pair of the two. One with no image gets `empty`.

    `measure` takes a key for each image, and gives a number for each key that occurs.
    """
    by_class = measure(image_classes(test))
    result: Breakdown[T] = {"per_class": {name: by_class.get(name, empty) for name in test.classes}}
    pairs = image_pairs(test)
    if not pairs:
        return result

    by_group = measure([group for _, group in pairs])
    result["per_group"] = {group: by_group.get(group, empty) for group in test.groups}

    # Pairs with no image are listed too, unless they would far outnumber the images.
    if len(test.classes) * len(test.groups) <= max(FEW_PAIRS, len(pairs)):
        listed = list(product(test.classes, test.groups))
    else:
        listed = sorted(set(pairs))
    by_pair = measure(pairs)
    result["per_class_and_group"] = {}
    for name, group in listed:
        of_class = result["per_class_and_group"].setdefault(name, {})
        of_class[group] = by_pair.get((name, group), empty)
    return result


def guessed_labels(test: TestSet, model: Model) -> Tensor:
    """The model's answers as the set's labels, with -1 for a class that is not in the set."""
    label_of_output = torch.full([len(model.classes)], -1)
    label_of_output[test.outputs[model]] = torch.arange(len(test.classes))
    return label_of_output[test.logits[model].argmax(1)]


def accuracy_scores(study: Study, test: TestSet, model: Model) -> AccuracyScores:
    labels = test.split.labels
    groups = test.split.groups
    hits = test.hits(model)
    guesses = guessed_labels(test, model)
    overall = accuracy(guesses, labels)
    in_parts: Breakdown[float | None] = breakdown(test, partial(tally, hits), empty=None)
    scores = AccuracyScores(
        accuracy=overall["accuracy"],
        worst_class=overall["worst_class"],
        interval=wilson_interval(hits, test.split.families),
        balanced=overall["balanced"],
        **in_parts,
    )

    if groups is not None:
        scores["worst_group"] = min(tally(hits, image_pairs(test)).values())
        if test.planted:  # an image's group is then the class that its shortcut points to
            misleading = groups != labels
            scores["follows_shortcut"] = percent_or_none(guesses[misleading] == groups[misleading])

    if model.run and model.run.data and not model.is_ensemble:
        train = model.run.data.train.at_most(study.args.sample)
        logits = predict(model.network, train.images, batch_size(model.view, study.args))
        scores["train"] = percent(logits.argmax(1) == train.labels)
        scores["gap"] = scores["train"] - scores["accuracy"]
    return scores


def accuracy_test(study: Study) -> None:
    test = study.scored()
    study.results["accuracy"] = AccuracyResult(
        **test.about,
        **test.size(),
        counts=breakdown(test, Counter, empty=0),
        models=study.score_rows(partial(accuracy_scores, study, test), ensembles=True),
        against=leads_over_baselines(study, test),
    )


# Errors

CONFUSIONS_LISTED = 3
ERRORS_SHOWN = 8


def list_errors(test: TestSet, model: Model) -> tuple[Errors, Tensor]:
    """A model's commonest confusions and most confident errors, and the images of the latter."""
    confidence, guesses = test.logits[model].double().softmax(1).max(1)
    by_confidence = confidence.argsort(descending=True, stable=True)
    is_wrong = ~test.hits(model)
    wrong = by_confidence[is_wrong[by_confidence]]
    truths = test.class_names(wrong)
    answers = [model.classes[guess] for guess in guesses[wrong]]

    confusions: list[Confusion] = []
    counts = Counter(zip(truths, answers, strict=True))
    for (truth, answer), count in counts.most_common(CONFUSIONS_LISTED):
        confusions.append({"class": truth, "answer": answer, "images": count})

    most_confident: list[Error] = []
    shown = wrong[:ERRORS_SHOWN]
    for place, index in enumerate(shown.tolist()):
        name = index if test.split.names is None else test.split.names[index]
        error: Error = {
            "image": str(name),
            "class": truths[place],
            "answer": answers[place],
            "confidence": round(100 * float(confidence[index]), 1),
        }
        most_confident.append(error)
    errors = Errors(confusions=confusions, most_confident=most_confident)
    return errors, test.images[model.view][shown]


def errors_by_row(study: Study, test: TestSet) -> tuple[dict[str, Errors], dict[str, Tensor]]:
    """The errors of each row's first seed, and their images."""
    errors = {}
    images = {}
    for name, row in study.rows.items():
        errors[name], images[name] = list_errors(test, row[0])
    return errors, images


def errors_test(study: Study) -> None:
    study.results["errors"], study.pictures.errors = errors_by_row(study, study.scored())


# Shifted sets

Cells = dict[str, dict[str, Tensor]]  # a corruption -> a severity -> which images have them


def corruption_cells(test: TestSet, shift: str) -> Cells:
    """Empty, unless this is a set of corruptions."""
    groups = test.split.groups
    cells: Cells = {}
    if groups is not None and (shift == "corruptions" or shift in CORRUPTED):
        for group in groups.unique():
            corruption, severity = test.groups[group].split("/")
            cells.setdefault(corruption, {})[severity] = groups == group
    return cells


def shift_scores(test: TestSet, cells: Cells, model: Model) -> ShiftScores:
    hits = test.hits(model)
    masked_logits = test.logits[model][:, test.outputs[model]]  # of the set's classes alone
    masked_hits = masked_logits.argmax(1) == test.split.labels
    if not cells:
        in_parts: Breakdown[float | None] = breakdown(test, partial(tally, hits), empty=None)
        return ShiftScores(unmasked=percent(hits), masked=percent(masked_hits), **in_parts)

    scores = ShiftScores(unmasked=percent(hits), masked=percent(masked_hits), per_class={})
    per_cell = {}
    means = {}
    for corruption, severities in cells.items():
        per_cell[corruption] = {key: percent(hits[which]) for key, which in severities.items()}
        means[corruption] = statistics.mean(per_cell[corruption].values())
    usual = [mean for corruption, mean in means.items() if corruption not in EXTRA_CORRUPTIONS]
    scores["per_cell"] = per_cell
    scores["per_corruption"] = means
    scores["without_extras"] = mean_or_none(usual)
    scores["per_severity"] = []
    for severity in SEVERITIES:
        found = [row[str(severity)] for row in per_cell.values() if str(severity) in row]
        scores["per_severity"].append(mean_or_none(found))
    return scores


def shift_test(study: Study, shift: str, name: str) -> None:
    """Accuracy on the shifted set `shift`, which the results call `name`."""
    test = study.scored(shift)
    cells = corruption_cells(test, shift)
    incomplete = [corruption for corruption in cells if len(cells[corruption]) < len(SEVERITIES)]
    if incomplete:
        warn(study.results, f"{shift} lacks some of the five severities of {', '.join(incomplete)}")

    counts = Breakdown[int](per_class={})
    errors: dict[str, Errors] = {}
    if not cells:
        counts = breakdown(test, Counter, empty=0)
        errors, study.pictures.shift_errors[name] = errors_by_row(study, test)
    result = ShiftResult(
        **test.about,
        **test.size(),
        counts=counts,
        errors=errors,
        models=study.score_rows(partial(shift_scores, test, cells), ensembles=True),
        # Copies of one image under many corruptions are not independent, so they get no interval.
        against={} if cells else leads_over_baselines(study, test),
    )
    study.results.setdefault("ood", {})[name] = result


def no_shift_test() -> None:
    """Stands in for `shift_test` when there is no shifted set, to say so."""
    raise NotApplicable("no shifted test set: give --ood a folder, imagenet-r or corruptions")


# Calibration

BINS = 15


def calibration_test(study: Study, shift: str | None, name: str) -> None:
    """Calibration on the test set or on `shift`, which the results call `name`."""
    test = study.scored(shift)

    def score(model: Model) -> CalibrationScores:
        probabilities = test.logits[model].softmax(1)
        targets = test.targets(model)
        return CalibrationScores(
            ece=study.measures.expected_calibration_error(probabilities, targets, BINS),
            bins=study.measures.reliability(probabilities, targets, BINS),
        )

    models = study.score_rows(score, ensembles=True)
    result = CalibrationResult(**test.size(), bins=BINS, models=models)
    study.results.setdefault("ece", {})[name] = result
