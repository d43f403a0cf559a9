"""A study: models in rows, the test sets that they share, and what has been found so far."""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from .. import Data, Refusal, datasets, some
from ..data.own import native_size
from ..saved import DataOptions
from .batches import all_logits
from .choose_data import choose_data, choose_data_dir
from .class_order import far_better_order
from .corruptions import corruption_names, score_corruptions
from .foreign import IMAGENET_SIZE, open_network
from .inputs import Measures, Methods, Options
from .models import NotApplicable
from .notes import warn_each
from .results import Pictures, Results, Row
from .runs import Model, Rows, group_seeds, make_ensembles, open_runs, runs_of
from .seeds import summarise
from .sources import Sources, is_users
from .testsets import TestSet, make_test_set

T = TypeVar("T")


class TestSetKey(NamedTuple):
    """The arguments of `Study.test_set`."""

    shift: str | None
    sample: int | None = None
    biased_test: bool = False


@dataclass
class Study:
    """`open_study` makes one. Each test then adds to its `results` and its `pictures`."""

    args: Options
    sources: Sources
    measures: Measures
    methods: Methods
    rows: Rows
    results: Results
    pictures: Pictures = field(default_factory=Pictures)
    ensembles: Rows = field(default_factory=dict)  # only some tests score these
    own_options: DataOptions | None = None  # how the runs read --dataset, if it is theirs
    test_sets: dict[TestSetKey, TestSet] = field(default_factory=dict)  # each is made once

    def all_rows(self, ensembles: bool) -> Rows:
        return self.rows | self.ensembles if ensembles else self.rows

    def models(self, ensembles: bool = False) -> list[Model]:
        models = []
        for row in self.all_rows(ensembles).values():
            models += row
        return models

    def score_rows(self, score: Callable[[Model], T], ensembles: bool = False) -> dict[str, Row[T]]:
        """For each row, each model's scores, and their mean and standard deviation."""
        scores = {}
        for name, row in self.all_rows(ensembles).items():
            scores[name] = summarise([score(model) for model in row])
        return scores

    def test_set(
        self, shift: str | None = None, sample: int | None = None, biased_test: bool = False
    ) -> TestSet:
        """The test images of --dataset, or of the set named `shift`, or a sample of either.

        With `biased_test`, a set with a planted shortcut has it in its test images too.
        """
        key = TestSetKey(shift, sample, biased_test)
        if key in self.test_sets:
            return self.test_sets[key]
        source = shift or self.args.dataset
        if not source:
            raise NotApplicable("there is no test set: give --dataset")

        options = None if shift else self.own_options
        data = self.sources.read(source, options, biased_test)
        models = self.models(ensembles=True)
        test = make_test_set(data, source, models, self.sources, is_ood=bool(shift), sample=sample)

        # The test images of a planted set lack its shortcut, unless the labels have noise.
        has_label_noise = options is not None and options["label_noise"]
        if data.planted and not has_label_noise:
            test.about["shifted"] = True
        if options is None:  # otherwise the runs have given these warnings as their own
            warn_each(self.results, [(source, warning) for warning in data.warnings])
        if sample is None:
            warn_each(self.results, [(source, warning) for warning in test.warnings])
        self.test_sets[key] = test
        return test

    def sample(self, biased_test: bool = False) -> TestSet:
        """At most --sample of the test images."""
        return self.test_set(sample=self.args.sample, biased_test=biased_test)

    def scored(self, shift: str | None = None) -> TestSet:
        """A test set, with the logits of every model and ensemble."""
        models = self.models(ensembles=True)
        key = TestSetKey(shift)
        if shift == "corruptions" and key not in self.test_sets:
            names = corruption_names()
            self.test_sets[key] = score_corruptions(self.sample(), names, models, self.args)
        test = self.test_set(shift)
        if not test.logits:
            test.logits = all_logits(models, test.images, self.args)
        return test


def classes_and_sizes(study: Study) -> tuple[list[str], list[int]]:
    """What the data suggests for a --model that does not say: its classes, and sizes to try."""
    args = study.args
    users_shifts = [shift for shift in args.ood if is_users(shift)]
    if not args.dataset and not users_shifts:
        return [], [IMAGENET_SIZE]

    source = args.dataset or users_shifts[0]
    data = study.sources.read(source, study.own_options)
    sizes = [datasets.usual_size(source, data)]
    if is_users(source):
        sizes = [native_size(data.test), IMAGENET_SIZE, *sizes]
        if not study.own_options:
            with suppress(Refusal):  # any training images may have more classes
                data = study.sources.read_for_training(source)
    without_repeats = list(dict.fromkeys(sizes))
    return data.classes, without_repeats


def name_and_source(text: str) -> tuple[str, str]:
    """The parts of --model [NAME=]SOURCE. With no name, the source serves as one."""
    named = re.fullmatch(r"([^:=]+)=(.+)", text)
    is_path = os.path.exists(text.partition(":")[0])  # such as lr=0.1/mine.py
    if named and not is_path:
        return named[1], named[2]
    return text, text


def check_class_order(study: Study, name: str, model: Model) -> None:
    """Refuse a --model whose outputs fit the data's classes far better in another order."""
    args = study.args
    shift = None if args.dataset else next(each for each in args.ood if is_users(each))
    try:
        test = study.test_set(shift, args.sample)
        guesses = all_logits([model], test.images, args)[model].argmax(1)
    except ValueError:  # every test that needs these images will say what is wrong
        return
    order = far_better_order(guesses, test.targets(model), len(model.classes))
    if order is not None:
        likely = some(model.classes[label] for label in order)
        raise Refusal(
            f"--model {name} names no classes, and its outputs fit the order {likely} far better "
            f"than {some(model.classes)}: set its .classes to their names, in order"
        )


def add_foreign_models(study: Study) -> None:
    """Add a row for each --model."""
    classes, sizes = classes_and_sizes(study)
    for text in study.args.model:
        name, source = name_and_source(text)
        if name in study.rows and name != source:
            raise Refusal(f"two models are named {name}: give one another name")
        study.rows[name] = [open_network(source, classes, sizes, study.args.device)]
    for name, row in study.rows.items():
        if row[0].has_assumed_order:
            check_class_order(study, name, row[0])


def give_models_warnings(study: Study) -> None:
    warnings = []
    for name, row in study.rows.items():
        for model in row:
            who = str(model.run.path) if model.run else name
            warnings += [(who, warning) for warning in model.warnings]
    warn_each(study.results, warnings)


def open_study(
    flags: argparse.Namespace, measures: Measures, methods: Methods, data: Data | None = None
) -> Study:
    """Open the models that the flags name, and settle which data they are tested on."""
    models, unopened = open_runs(flags.runs, methods)
    if not models and not flags.model:
        reasons = list(unopened.values())
        raise Refusal(reasons[0] if reasons else "give at least one run folder, or a --model")
    runs = runs_of(models)

    args = Options(**vars(flags), holdout=False, test_limit=flags.limit)
    args.data_dir = choose_data_dir(flags.data_dir, runs)
    results = Results(warnings=[], skipped=unopened, failed={})
    warn_each(results, [(f"left out {path}", reason) for path, reason in unopened.items()])
    study = Study(args, Sources(args, data), measures, methods, group_seeds(models), results)

    if runs and not args.predict and not args.export:  # those two need no test set
        study.own_options = choose_data(runs, study.sources, results)
        study.ensembles = make_ensembles(study.rows, methods)
    if args.model:
        add_foreign_models(study)
    give_models_warnings(study)
    return study
