"""Decide which data a study's runs are tested on, and how it is read.

Runs meet their own test set, made with their own options. Any other set is scored untouched.
"""

import os
from pathlib import Path

from .. import Refusal, datasets, some
from ..saved import TEST_SET_OPTIONS, DataOptions
from .notes import warn
from .results import Notes
from .runs import Run
from .sources import Sources, is_users


def choose_data_dir(given: str | None, runs: list[Run]) -> Path:
    """--data-dir, or else the folder that all the runs had, or else the usual one."""
    if given:
        return Path(given).expanduser()
    folders = {Path(run.config["data_dir"]).expanduser() for run in runs}
    if len(folders) == 1:
        shared = folders.pop()
        if shared.is_dir():
            return shared
    return Path("data")


def is_there(source: str, sources: Sources) -> bool:
    if source == datasets.CUSTOM:
        return sources.own is not None
    return source in datasets.DATASETS or os.path.exists(source)


def runs_dataset(runs: list[Run], sources: Sources) -> str:
    """The set that the runs were trained on. It may have several paths, if its images are one."""
    names = sorted({run.config["dataset"] for run in runs})
    checksums = {run.data_record["sha256"] for run in runs}
    if len(names) > 1 and len(checksums) > 1:
        raise Refusal(f"the runs have different data ({some(names)}): give --dataset")
    for name in names:
        if is_there(name, sources):
            return name
    if names == [datasets.CUSTOM]:
        remedy = "pass it again, with evaluate.compare(args, data=data), or give another --dataset"
        raise Refusal(f"the runs were trained on your own `data`: {remedy}")
    raise Refusal(f"the runs' images ({names[0]}) are not there: give --dataset")


def find_own_data(run: Run, dataset: str, sources: Sources, results: Notes) -> bool:
    """Set `run.data`, if that can be found. Returns whether to read `dataset` as the run did."""
    args = sources.args
    trained_on = run.config["dataset"]
    may_have_moved = is_users(dataset) and trained_on not in datasets.DATASETS
    if trained_on == dataset or may_have_moved:
        run.data = sources.recover(run, dataset)
        if run.data is not None:
            return True

    if trained_on == dataset:
        warn(results, f"{dataset} has changed since {run.path}: only new images are scored")
        args.columns = args.columns or run.config["columns"]
        args.images_dir = args.images_dir or run.config["images_dir"]
        return run.config["holdout"]

    if is_there(trained_on, sources):
        run.data = sources.recover(run, trained_on)
    return False


def options_for_testing(run: Run) -> DataOptions:
    options = datasets.load_options(run.config)
    if not options["label_noise"]:  # the test images then have no shortcut to counter
        options["counter_examples"] = 0.0
    return options


def check_same_test_set(runs: list[Run]) -> None:
    first = dict(options_for_testing(runs[0]))
    for run in runs[1:]:
        options = dict(options_for_testing(run))
        for key in TEST_SET_OPTIONS:
            if options[key] != first[key]:
                flag = key.replace("_", "-")
                raise Refusal(f"the runs differ in --{flag}, and so in their test sets")


def choose_data(runs: list[Run], sources: Sources, results: Notes) -> DataOptions | None:
    """Fill in what the flags leave open. Returns how the runs read --dataset, if it is theirs."""
    args = sources.args
    args.dataset = args.dataset or runs_dataset(runs, sources)
    if not any(run.config["find_copies"] for run in runs):
        args.find_copies = False
    owners = []
    for run in runs:
        if find_own_data(run, args.dataset, sources, results):
            owners.append(run)
    if not owners:
        return None

    check_same_test_set(owners)
    options = options_for_testing(owners[-1])
    args.holdout = options["holdout"]
    limits = {run.config["limit"] for run in owners}
    if not args.limit and len(limits) == 1:
        args.test_limit = options["limit"]
    return options
