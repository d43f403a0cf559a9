"""Hold cure.py's candidates and constants against others, on the sets that are kept for tuning.

    python benchmarks/shifts.py
    python benchmarks/candidates.py [NAME ...]

Each set of shifts.py gets a record in benchmarks/results/cures. It has the accuracies of every
candidate, kept or dropped, and of the choice among them when one thing about it is changed.
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import TypedDict
from unittest.mock import patch

import cures
import shifts
import torch
from cures import Accuracies, Case
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import cure
import datasets

AS_IT_IS = "As it is"
DROPPED = {  # by whether there are field images or groups
    True: {
        "half cue offset": cure.REWEIGHTED._replace(cue_offset=0.5),
        "half cue offset, focused": cure.REWEIGHTED._replace(cue_offset=0.5, focused=True),
        "whole cue offset": cure.REWEIGHTED._replace(cue_offset=1.0),
        "equal weights": cure.REWEIGHTED._replace(field_weight=1.0),
        "reweighted, focused": cure.REWEIGHTED._replace(focused=True),
    },
    False: {
        "half cue offset": cure.Candidate(cue_offset=0.5),
        "whole cue offset, focused": cure.Candidate(cue_offset=1.0, focused=True),
    },
}
OTHER_CONSTANTS = {
    True: [
        ("CLEAR_LEAD", 0.0),
        ("CLEAR_LEAD", 3.0),
        ("TOLERATED_LOSS", 3),
        ("TOLERATED_LOSS", 100),
        ("EXCUSED", 0.0),
    ],
    False: [
        ("HARM", 1.0),
        ("HARM", 5.0),
        ("HARM_TO_A_CLASS", 5.0),
        ("HARM_TO_A_CLASS", 20.0),
        ("EXCUSED", 0.0),
    ],
}


class Comparison(TypedDict):
    """With one draw of the field images, or with none."""

    is_measured: bool
    candidates: dict[str, Accuracies]
    choices: dict[str, str]  # the candidate that is chosen after each change


def zoomed(case: Case) -> cure.Examples:
    """In place of the redrawn images' features, those of each training image's enlarged middle."""
    data = case.images.data
    files = replace(data.train, files=data.train.names)
    middle = datasets.View(case.args.image_size, data.grey_bits, crop=0.5, whole=data.whole)
    train = datasets.decode(files, middle, Path(case.args.data_dir), ("zoomed", case.args.dataset))
    features = case.store.of_images(train.images, "zoomed images")
    in_field = case.examples.features[case.examples.is_field]
    return case.examples._replace(redrawn=torch.cat([features, in_field]))


def choose(hits: dict[str, Tensor], examples: cure.Examples, is_measured: bool) -> str:
    if cure.MASKS in hits:
        hits = cure.excuse_masks(hits, examples)
    if is_measured:
        return cure.choose_measured(hits, examples, torch.ones_like(examples.is_field))
    return cure.choose_unproven(hits, examples.labels)


def compare(name: str, draw: int | None) -> Comparison:
    case = Case(f"{name}-tuning", draw)
    examples = case.examples
    is_measured = case.images.checked_on is not None
    kept = cure.candidates_for(examples, is_measured, case.args.arch)
    trials = {title: (each, examples) for title, each in (kept | DROPPED[is_measured]).items()}
    if name not in cures.WITHOUT_A_SHIFT:
        usual = cure.REWEIGHTED if is_measured else cure.Candidate()
        trials["zoom"] = usual._replace(masked=True), zoomed(case)
    all_rows = torch.ones_like(examples.is_field)
    scores = {title: case.score(cure.fit(*trial, all_rows)) for title, trial in trials.items()}
    if cure.MASKS in trials:
        with patch.object(cure, "UNREDRAWN", 0.0):
            scores["masks, all redrawn"] = case.score(cure.fit(*trials[cure.MASKS], all_rows))
    hits = {
        title: cure.cross_validate(*trial, examples.features) for title, trial in trials.items()
    }

    def among(titles: list[str]) -> str:
        return choose({title: hits[title] for title in titles}, examples, is_measured)

    choices = {AS_IT_IS: among([*kept])}
    for title in trials:
        if title not in kept:
            choices[f"With *{title}* too"] = among([*kept, title])
        elif title not in (cure.BASELINE, cure.USUAL_CURE):
            choices[f"Without *{title}*"] = among([each for each in kept if each != title])
    for constant, value in OTHER_CONSTANTS[is_measured]:
        with patch.object(cure, constant, value):
            choices[f"`{constant}` at {value:g}"] = among([*kept])
    return Comparison(is_measured=is_measured, candidates=scores, choices=choices)


def write_record(name: str) -> None:
    versions, hardware = cures.hardware()
    result = {
        "command": f"python benchmarks/candidates.py {name}",
        "comparisons": [compare(name, draw) for draw in [None, *range(shifts.DRAWS)]],
        "versions": versions,
        "hardware": hardware,
    }
    cures.RECORDS.mkdir(exist_ok=True)
    (cures.RECORDS / f"candidates-{name}.json").write_text(json.dumps(result, indent=1) + "\n")


def rows(is_measured: bool) -> dict[str, dict[str, str]]:
    """The manual's table: the chosen model's mean accuracies after each change."""
    comparisons: list[Comparison] = []
    for path in sorted(cures.RECORDS.glob("candidates-*.json")):
        found = json.loads(path.read_text())["comparisons"]
        comparisons += [each for each in found if each["is_measured"] == is_measured]
    changes = {change for each in comparisons for change in each["choices"]}
    table = {}
    for change in sorted(changes, key=lambda change: (change != AS_IT_IS, change)):
        chosen = [
            each["candidates"][each["choices"].get(change, each["choices"][AS_IT_IS])]
            for each in comparisons
        ]
        table[change] = {
            "Shifted images": f"{statistics.mean(each['shifted'] for each in chosen):.1f}",
            "Own images": f"{statistics.mean(each['own'] for each in chosen):.1f}",
        }
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(shifts.SETS)}")
    for name in parser.parse_args().names or shifts.SETS:
        write_record(name)


if __name__ == "__main__":
    main()
