"""Measure cure.py on the sets of shifts.py: its accuracy, its verdicts, and each part of its head.

    python benchmarks/photographs/shifts.py
    python benchmarks/photographs/cures.py [NAME ...]

It calls cure.py's own functions, and leaves out only the writing of the models and the report.
Every accuracy is a mean over the classes. The parts are measured on each set's twin for tuning.
"""

import argparse
import json
import sys
import time
from functools import cache
from pathlib import Path
from statistics import mean
from typing import TypedDict

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
import record

import cure
import diagnose
from datasets import environment
from photographs import shifts
from toolkit import curing
from toolkit.curing.field import read_field
from toolkit.curing.opening import LARGER, POOR

RECORDS = record.RESULTS / "cures"
LISTS = Path("data/shifts")
WITH_FOUND_MASKS = "pets-on-scenes"
SEEDS = 3  # of the folds
SIMPLY_ADDED = cure.Recipe(with_field=True)


class Accuracies(TypedDict):
    own: float  # on the set's own test images
    shifted: float  # on the shifted images, but for any that were given as the field


class Outcome(TypedDict):
    """Of one run of cure.py."""

    command: str
    verdict: str
    cure: str
    accuracy: dict[str, Accuracies]  # of "baseline", "cure", "chosen" and "simply added"
    intervals: dict[str, list[float]]  # the report's, for "chosen" and for the cure's "gain"


class Record(TypedDict):
    commit: str | None
    without_field: list[Outcome]
    with_field: list[Outcome]
    with_larger: list[Outcome]
    milliseconds: dict[str, float]  # of processor time for an image, by the network
    parts: dict[str, float]  # the gain on shifted images from each part that applies to the twin
    versions: dict[str, str]
    hardware: dict[str, object]


def found_masks(name: str) -> str:
    out = Path("runs/advice", name, "diagnosis")
    if not (out / "masks").exists():
        flags = f"--dataset {LISTS / name / 'own.csv'} --find backgrounds --out {out}"
        diagnose.diagnose(diagnose.parse_args(flags.split()))
    return f"{out}/masks"


@cache
def store_for(arch: str) -> curing.FeatureStore:
    args = cure.parse_args(["--arch", arch])
    return cure.open_store(cure.build_encoder(arch, args.image_size, download=True), args)


@cache
def milliseconds(arch: str) -> float:
    images = torch.randint(256, (16, 3, cure.DINOV2_SIZE, cure.DINOV2_SIZE), dtype=torch.uint8)
    store_for(arch).encode(images)
    started = time.process_time()
    store_for(arch).encode(images)
    return 1000 * (time.process_time() - started) / len(images)


class Case:
    """A set with one draw of its field images, or with none, and the images that score a head."""

    def __init__(self, name: str, draw: int | None, arch: str = curing.VIT) -> None:
        self.flags = f"--dataset {LISTS / name / 'own.csv'} --arch {arch}"
        if draw is not None:
            self.flags += f" --field {LISTS / name}/field-{draw}.csv"
        if name.startswith(WITH_FOUND_MASKS):
            self.flags += f" --masks {found_masks(name)}"
        args = cure.parse_args(self.flags.split())
        store = store_for(arch)
        self.images = curing.read_images(args)
        self.examples = cure.make_examples(self.images, store)
        self.recipe = cure.recipe_for(self.images, arch)

        test = self.images.data.test[self.images.is_scored]
        self.own = store.of_images(test.images, "test images"), test.labels
        others = LISTS / name / ("shifted.csv" if draw is None else f"rest-{draw}.csv")
        args.field = str(others.absolute())
        shifted, _, _ = read_field(args, self.images.data)
        assert shifted
        self.shifted = store.of_images(shifted.images, "shifted images"), shifted.labels

    def score(self, head: nn.Linear) -> Accuracies:
        def accuracy(features: Tensor, labels: Tensor) -> float:
            hits = head(features).argmax(1) == labels
            return round(100 * float(cure.equal_weights(labels) @ hits.float()), 2)

        return Accuracies(own=accuracy(*self.own), shifted=accuracy(*self.shifted))

    def outcome(self, seed: int) -> Outcome:
        trial = cure.try_the_cure(self.images, self.examples, self.recipe, seed, rival=None)
        heads = {name: getattr(trial, name).head for name in ("baseline", "cure", "chosen")}
        heads["simply added"] = cure.fit(SIMPLY_ADDED, self.examples)
        intervals = {}
        if self.images.check and trial.gain:
            intervals["chosen"] = self.images.check.score(trial.hits["chosen"])["interval"]
            intervals["gain"] = trial.gain["interval"]
        return Outcome(
            command=f"python cure.py {self.flags} --seed {seed}",
            verdict=trial.verdict,
            cure=trial.cure.name,
            accuracy={name: self.score(head) for name, head in heads.items()},
            intervals=intervals,
        )

    def gains(self) -> dict[str, float]:
        """From each part of the recipe, and from two that cure.py does without."""
        recipe = self.recipe
        pairs = {}  # a recipe with the part, and one without
        if recipe.reweighted:
            pairs["Reweighting"] = recipe, recipe._replace(reweighted=False)
        if recipe.masked:
            pairs["Masks"] = recipe, recipe._replace(masked=False)
        if recipe.cue_offset:
            pairs["The cue offset"] = recipe, recipe._replace(cue_offset=0, focused=False)
        if recipe.with_field:
            offset = recipe._replace(cue_offset=0.25)
            pairs["Not used: a quarter of the cue offset beside field images"] = offset, recipe
        elif recipe == cure.BASELINE:
            offset = recipe._replace(cue_offset=0.5, focused=True)
            pairs["Not used: the cue offset with no counter-examples"] = offset, recipe

        gains = {}
        for part, recipes in pairs.items():
            having, lacking = (self.score(cure.fit(each, self.examples)) for each in recipes)
            gains[part] = having["shifted"] - lacking["shifted"]
        return gains


def measure(name: str) -> None:
    """Write one set's record."""
    draws = range(shifts.DRAWS)
    gains = [Case(f"{name}-tuning", draw).gains() for draw in (None, *draws)]
    parts = {part for each in gains for part in each}
    cases = [Case(name, draw) for draw in draws]
    without_field = Case(name, None)
    args = cure.parse_args([])
    setting = environment(args.device)
    result = Record(
        commit=record.commit(),
        without_field=[without_field.outcome(seed) for seed in range(SEEDS)],
        with_field=[case.outcome(seed) for case in cases for seed in range(SEEDS)],
        with_larger=[Case(name, draw, LARGER).outcome(seed=0) for draw in draws],
        milliseconds={arch: milliseconds(arch) for arch in (curing.VIT, LARGER)},
        parts={part: mean(each[part] for each in gains if part in each) for part in sorted(parts)},
        versions=setting["versions"],
        hardware={**setting["hardware"], **record.machine(), "bf16": args.bf16},
    )
    RECORDS.mkdir(exist_ok=True)
    (RECORDS / f"cure-{name}.json").write_text(json.dumps(result, indent=1) + "\n")


# The manual's tables. Each is a row's name -> a column's name -> the text there.


def records() -> dict[str, Record]:
    paths = {name: RECORDS / f"cure-{name}.json" for name in shifts.SETS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def on_shifted(outcomes: list[Outcome], model: str = "chosen") -> float:
    return mean(each["accuracy"][model]["shifted"] for each in outcomes)


def accuracy_row(results: list[Record]) -> dict[str, str]:
    """The mean on the shifted images of these sets and, in brackets, on their own."""
    without_field = [each for result in results for each in result["without_field"]]
    with_field = [each for result in results for each in result["with_field"]]
    columns = {
        "Baseline": (without_field, "baseline"),
        "No field images": (without_field, "chosen"),
        "Ten a class, simply added": (with_field, "simply added"),
        "Ten a class": (with_field, "chosen"),
        "And the larger network": ([o for r in results for o in r["with_larger"]], "chosen"),
    }
    row = {}
    for title, (outcomes, model) in columns.items():
        own = mean(each["accuracy"][model]["own"] for each in outcomes)
        row[title] = f"{on_shifted(outcomes, model):.1f} ({own:.0f})"
    return row


def accuracy_rows() -> dict[str, dict[str, str]]:
    rows = {f"`{name}`": accuracy_row([result]) for name, result in records().items()}
    return rows | {"Mean": accuracy_row([*records().values()])}


def part_rows() -> dict[str, dict[str, str]]:
    by_set = [result["parts"] for result in records().values()]
    rows = {}
    for part in sorted({part for each in by_set for part in each}, key=lambda p: ("Not" in p, p)):
        gains = [each[part] for each in by_set if part in each]
        rows[part] = {"Sets": str(len(gains)), "Mean gain (points)": f"{mean(gains):+.1f}"}
    return rows


def verdicts() -> str:
    """How often the verdicts and the intervals were right about the other shifted images."""
    runs = [each for result in records().values() for each in result["with_field"]]

    def gain(run: Outcome) -> float:
        return on_shifted([run], "cure") - on_shifted([run], "baseline")

    def holds(interval: list[float], value: float) -> bool:
        return round(interval[0], 2) <= value <= round(interval[1], 2)

    better = [gain(run) for run in runs if run["verdict"] == "better"]
    no_better = [gain(run) for run in runs if run["verdict"] == "no better"]
    accuracy_held = sum(holds(run["intervals"]["chosen"], on_shifted([run])) for run in runs)
    gain_held = sum(holds(run["intervals"]["gain"], gain(run)) for run in runs)
    return (
        f"Of {len(runs)} runs with field images, {len(better)} said *better*, and in "
        f"{sum(each <= 0 for each in better)} of those the cure gained nothing on the other "
        f"shifted images. In the {len(no_better)} that said *no better*, it gained "
        f"{mean(no_better):.1f} points on average, and {max(no_better):.0f} at most. The 95% "
        f"interval held the accuracy {accuracy_held} times, and the gain {gain_held} times."
    )


def worth_of_the_larger_network() -> tuple[float, float]:
    """Its gain on the sets where the usual one is poor, and how many times as long it takes."""
    results = records().values()
    poor = [each for each in results if on_shifted(each["with_field"]) < POOR]
    gain = mean(on_shifted(each["with_larger"]) - on_shifted(each["with_field"]) for each in poor)
    times = [each["milliseconds"] for each in results]
    return gain, mean(each[LARGER] / each[curing.VIT] for each in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(shifts.SETS)}")
    for name in parser.parse_args().names or shifts.SETS:
        measure(name)


if __name__ == "__main__":
    main()
