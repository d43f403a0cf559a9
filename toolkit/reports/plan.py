"""Which tests a study runs, and the running of them."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .. import datasets
from ..saved import environment
from .apply_accuracy import accuracy_test, calibration_test, errors_test, no_shift_test, shift_test
from .apply_changes import fourier_test, pgd_test, texture_test
from .apply_cues import grad_cam_test, masks_path, reliance_test, shape_bias_test
from .apply_probe import cues_alone_test
from .apply_training import curves_test, shortcuts_test
from .models import NotApplicable
from .notes import carrying_on, leave_out
from .results import RunEntry
from .runs import Run, runs_of
from .study import Study

# The choices of --tests, in the order in which they run. A choice may stand for several tests.
TESTS = ["accuracy", "reliance", "shortcuts", "ood", "fourier", "texture", "pgd", "ece", "gradcam"]

Tests = dict[str, Callable[[], None]]  # by name. Each adds what it finds to the study.


def run_entry(run: Run) -> RunEntry:
    return RunEntry(
        path=str(run.path),
        settings=run.settings,
        script=run.script,
        config=run.config,
        data=run.data_record,
    )


def record_settings(study: Study) -> None:
    """Begin the results with what is compared, with which flags, and on what machine."""
    results = study.results
    machine = environment(study.args.device)
    results["format_version"] = datasets.FORMAT_VERSION
    results["versions"] = machine["versions"]
    results["hardware"] = machine["hardware"]
    results["config"] = json.loads(json.dumps(vars(study.args), default=str))  # paths become text
    results["image_sizes"] = {name: row[0].view.size for name, row in study.rows.items()}
    results["normalised"] = [name for name, row in study.rows.items() if row[0].is_normalised]
    results["runs"] = {}
    for name, row in study.rows.items():
        results["runs"][name] = [run_entry(run) for run in runs_of(row)]


def place_networks(study: Study) -> None:
    """Move the runs' networks to the device."""
    for model in study.models(ensembles=True):
        if model.run is None:  # a --model was moved when it was opened
            continue
        config = model.run.config
        datasets.place(model.network, study.args.device, config["arch"])


def shifted_sets(study: Study) -> dict[str, str]:
    """--ood, or else the test-only sets in the data folder. Each source -> its name for short."""
    args = study.args
    shifts = list(args.ood)
    if not shifts:
        for name, folder in datasets.SHIFTS.items():
            if name != args.dataset and datasets.present(args.data_dir, folder):
                shifts.append(name)

    short_names = [Path(shift).name for shift in shifts]
    names = {}
    for shift, short_name in zip(shifts, short_names, strict=True):
        names[shift] = short_name if short_names.count(short_name) == 1 else shift
    return names


def all_tests(study: Study) -> dict[str, Tests]:
    """The tests behind each choice of --tests."""
    tests: dict[str, Tests] = {choice: {} for choice in TESTS}
    tests["accuracy"]["accuracy"] = partial(accuracy_test, study)
    tests["accuracy"]["training curves"] = partial(curves_test, study)
    tests["accuracy"]["errors"] = partial(errors_test, study)
    tests["shortcuts"]["shortcuts"] = partial(shortcuts_test, study)
    tests["fourier"]["fourier"] = partial(fourier_test, study)
    tests["texture"]["texture"] = partial(texture_test, study)
    tests["texture"]["shape bias"] = partial(shape_bias_test, study)
    tests["pgd"]["pgd"] = partial(pgd_test, study)
    tests["ece"]["ece"] = partial(calibration_test, study, None, "test")
    tests["gradcam"]["gradcam"] = partial(grad_cam_test, study)

    cues = ["border", "colours"]
    if masks_path(study):
        cues.append("masks")
    for cue in cues:
        tests["reliance"][f"reliance on {cue}"] = partial(reliance_test, study, cue)

    for shift, name in shifted_sets(study).items():
        tests["ood"][f"ood {shift}"] = partial(shift_test, study, shift, name)
        tests["ece"][f"ece on {shift}"] = partial(calibration_test, study, shift, f"ood: {name}")
    if not tests["ood"]:
        tests["ood"]["ood"] = no_shift_test
    return tests


def chosen_tests(study: Study) -> dict[str, Tests]:
    """Those that --tests names, or else all of them. To give --ood is to ask for "ood" too."""
    asked_for = list(study.args.tests or TESTS)
    if study.args.ood:
        asked_for.append("ood")
    return {choice: tests for choice, tests in all_tests(study).items() if choice in asked_for}


def run_tests(study: Study, choice: str, tests: Tests) -> None:
    """Run the tests behind one choice of --tests. None that fails can stop another."""
    refusals = {}
    for name, test in tests.items():
        with carrying_on(study.results, name):
            try:
                test()
            except NotApplicable as reason:
                refusals[name] = str(reason)

    if choice in ("accuracy", "reliance"):  # their verdicts must be read with this
        with carrying_on(study.results, "the cues alone"):
            cues_alone_test(study)

    # A test that does not apply is only skipped, unless the user asked for it.
    if choice == "ood" and study.args.ood:
        failed = True  # each set that --ood names must be scored
    elif choice == "reliance":
        failed = False
    else:
        none_applied = len(refusals) == len(tests)
        failed = choice in study.args.tests and none_applied
    for name, why in refusals.items():
        leave_out(study.results, name, why, failed)
