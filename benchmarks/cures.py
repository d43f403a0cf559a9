"""Measure cure.py on the sets of shifts.py. advice.py runs this, and keeps its records.

It calls cure.py's own functions, and leaves out only the writing of the models and the report.
Every accuracy is a mean over the classes, as in cure.py's report.
"""

import argparse
import json
import statistics
import sys
from functools import cache
from pathlib import Path
from typing import TypedDict

import record
import shifts
import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import cure
import diagnose
from datasets import environment
from toolkit import curing
from toolkit.curing.field import read_field

RECORDS = record.RESULTS / "cures"
LISTS = Path("data/shifts")
WITH_FOUND_MASKS = "pets-on-scenes"
WITHOUT_A_SHIFT = ["signs", "stl10", "chest-xrays"]
SIMPLY_ADDED = cure.MEASURED["field images added"]


class Accuracies(TypedDict):
    own: float  # on the set's own test images
    shifted: float  # on the shifted images, but for any that were given as the field


class Outcome(TypedDict):
    """Of one run of cure.py."""

    command: str
    chosen: str
    checked_on: str | None
    baseline: Accuracies
    simply_added: Accuracies | None
    cure: Accuracies
    baseline_interval: list[float] | None  # what the report says of the shifted accuracy
    cure_interval: list[float] | None


class Record(TypedDict):
    commit: str | None
    without_field: list[Outcome]
    with_field: list[Outcome]
    versions: dict[str, str]
    hardware: dict[str, object]


def found_masks(name: str) -> str:
    out = Path("runs/advice", name, "diagnosis")
    if not (out / "masks").exists():
        flags = f"--dataset {LISTS / name / 'own.csv'} --find backgrounds --out {out}"
        diagnose.diagnose(diagnose.parse_args(flags.split()))
    return f"{out}/masks"


def flags_for(name: str, draw: int | None, seed: int) -> str:
    flags = f"--dataset {LISTS / name / 'own.csv'} --seed {seed}"
    if draw is not None:
        flags += f" --field {LISTS / name}/field-{draw}.csv"
    if name.startswith(WITH_FOUND_MASKS):
        flags += f" --masks {found_masks(name)}"
    return flags


@cache
def store_for(size: int) -> curing.FeatureStore:
    args = cure.parse_args(["--image-size", str(size)])
    return cure.open_store(cure.build_encoder(args.arch, size, download=True), args)


class Case:
    """A set with one draw of its field images, or with none, and the images that score a head."""

    def __init__(self, name: str, draw: int | None) -> None:
        self.args = cure.parse_args(flags_for(name, draw, 0).split())
        self.store = store_for(self.args.image_size)
        self.images = curing.read_images(self.args)
        self.examples = cure.make_examples(self.images, self.store, seed=0)

        test = self.images.data.test
        self.test_features = self.store.of_images(test.images, "test images")
        others = LISTS / name / ("shifted.csv" if draw is None else f"rest-{draw}.csv")
        reading = argparse.Namespace(**vars(self.args) | {"field": str(others.absolute())})
        shifted, _, _ = read_field(reading, self.images.data)
        self.shifted_features = self.store.of_images(shifted.images, "shifted images")
        self.shifted_labels = shifted.labels

    def with_seed(self, seed: int) -> cure.Examples:
        return self.examples._replace(folds=self.images.folds(seed))

    def fit(self, candidate: cure.Candidate) -> nn.Linear:
        return cure.fit(candidate, self.examples, torch.ones_like(self.examples.is_field))

    def score(self, head: nn.Linear) -> Accuracies:
        def accuracy(features: Tensor, labels: Tensor) -> float:
            return round(cure.balanced(head(features).argmax(1) == labels, labels), 2)

        scored = self.images.is_scored
        own = accuracy(self.test_features[scored], self.images.data.test.labels[scored])
        return Accuracies(own=own, shifted=accuracy(self.shifted_features, self.shifted_labels))


def outcomes(name: str, draw: int | None, seeds: int) -> list[Outcome]:
    case = Case(name, draw)
    simply_added = None if draw is None else case.score(case.fit(SIMPLY_ADDED))
    found = []
    for seed in range(seeds):
        trial = cure.try_cures(case.images, case.with_seed(seed), case.args.arch)
        results = curing.summarise(trial, case.test_features, case.args, seconds=0)
        check = None if draw is None else results["check"]
        outcome = Outcome(
            command=f"python cure.py {flags_for(name, draw, seed)}",
            chosen=results["chosen"],
            checked_on=results["checked_on"],
            baseline=case.score(trial.baseline.head),
            simply_added=simply_added,
            cure=case.score(trial.chosen.head),
            baseline_interval=check["baseline"]["interval"] if check else None,
            cure_interval=check["chosen"]["interval"] if check else None,
        )
        found.append(outcome)
    return found


def hardware() -> tuple[dict[str, str], dict[str, object]]:
    """The versions and the machine, for a record."""
    args = cure.parse_args([])
    setting = environment(args.device)
    return setting["versions"], {**setting["hardware"], **record.machine(), "bf16": args.bf16}


def measure(name: str, seeds: int) -> None:
    """Write one set's record."""
    with_field = []
    for draw in range(shifts.DRAWS):
        with_field += outcomes(name, draw, seeds)
    versions, machine = hardware()
    result = Record(
        commit=record.commit(),
        without_field=outcomes(name, None, seeds),
        with_field=with_field,
        versions=versions,
        hardware=machine,
    )
    RECORDS.mkdir(exist_ok=True)
    (RECORDS / f"cure-{name}.json").write_text(json.dumps(result, indent=1) + "\n")


# The manual's tables. Each is a row's name -> a column's name -> the text there.


def records() -> dict[str, Record]:
    paths = {name: RECORDS / f"cure-{name}.json" for name in shifts.SETS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def mean_text(scores: list[Accuracies | None], where: str) -> str:
    values = [dict(each)[where] for each in scores if each]
    return f"{statistics.mean(float(str(value)) for value in values):.1f}"


def accuracy_rows(where: str) -> dict[str, dict[str, str]]:
    """`where` is "own" or "shifted". The last row is the mean over the sets."""
    columns: dict[str, dict[str, list[Accuracies | None]]] = {}
    for name, result in records().items():
        columns[f"`{name}`"] = {
            "Baseline": [each["baseline"] for each in result["without_field"]],
            "cure.py, no field images": [each["cure"] for each in result["without_field"]],
            "Ten a class, simply added": [each["simply_added"] for each in result["with_field"]],
            "cure.py, ten a class": [each["cure"] for each in result["with_field"]],
        }
    everything: dict[str, list[Accuracies | None]] = {}
    for row in columns.values():
        for title, scores in row.items():
            everything.setdefault(title, []).extend(scores)
    rows = {}
    for name, row in (columns | {"Mean": everything}).items():
        rows[name] = {title: mean_text(scores, where) for title, scores in row.items()}
    return rows


def coverage() -> str:
    """How often the report's intervals held the accuracy on the other shifted images."""
    runs = [each for result in records().values() for each in result["with_field"]]

    def holds(interval: list[float] | None, scores: Accuracies) -> bool:
        assert interval
        return round(interval[0], 2) <= scores["shifted"] <= round(interval[1], 2)

    baseline = sum(holds(each["baseline_interval"], each["baseline"]) for each in runs)
    chosen = sum(holds(each["cure_interval"], each["cure"]) for each in runs)
    return (
        f"In {len(runs)} runs with field images, the report's 95% interval held the accuracy on "
        f"the other shifted images {chosen} times for the chosen model, and {baseline} times for "
        "the baseline."
    )
