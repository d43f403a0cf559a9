"""Show what a classifier has really learned, and compare it with others.

    python evaluate.py runs/plain runs/inbiased runs/entropic

It writes results.json, the figures and report.md into runs/evaluation. It needs datasets.py, and
the script that trained each run. The tests are those of the InBiaseD paper. Accuracies and ECE are
in percent.

The file reads in this order: calling a model, what a test is given, and then the tests: accuracy,
shifted sets, Fourier, texture, PGD, calibration and Grad-CAM. Each has its measure, which takes any
model from RGB in [0, 1] to logits, and then a function that applies it and writes it up. After them
come the opening of runs and test sets, the command, and the plumbing of tables, figures and files.
`__all__` has the forms of the measures that are for your own code.

To add a test, write a function like `fourier_test`, and name it in `TESTS` and `all_tests`.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import json
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, cycle, pairwise, product
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import torch
import torch.nn.functional as F
from filelock import Timeout
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import datasets
    from datasets import Data, NotApplicable, Refusal, Split, View
else:
    from . import datasets
    from .datasets import Data, NotApplicable, Refusal, Split, View

if TYPE_CHECKING:  # matplotlib is slow to import, so that waits until its use
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import RcKeyType

__all__ = [
    "predict",
    "accuracy",
    "reliance",
    "expected_calibration_error",
    "pgd",
    "grad_cam",
    "low_pass",
    "hamming_filter",
    "amplitude_transfer",
    "AdaIN",
    "shape_bias",
    "parse_args",
    "compare",
    "load_model",
    "Ensemble",
    "export",
    "timm_weights",
]

# Calling a model


def device_of(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    return tensors[0].device if tensors else torch.get_default_device()


def precision_of(model: nn.Module) -> torch.dtype:
    kinds = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(kinds, torch.float32)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that BatchNorm neither learns nor minds the batch size."""
    modes = {module: module.training for module in model.modules()}
    try:
        with suppress(NotImplementedError):  # an exported model's mode is fixed
            model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def floats(images: Tensor) -> Tensor:
    """Images as uint8, or already in [0, 1] -> images in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images


def call(model: nn.Module, images: Tensor) -> Tensor:
    """A model's logits in float32, whatever its own precision."""
    output = model(floats(images).to(precision_of(model)))
    return getattr(output, "logits", output).float()  # Hugging Face's models wrap them


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, batch_size: int = 128) -> Tensor:
    """Images, as uint8 or in [0, 1] -> N x classes logits, on the CPU."""
    device = device_of(model)
    logits = []
    with evaluating(model):
        for batch in images.split(batch_size):
            logits.append(call(model, batch.to(device)).cpu())
    return torch.cat(logits)


def log_mean_softmax(logits: Sequence[Tensor]) -> Tensor:
    return torch.stack([*logits]).log_softmax(2).logsumexp(0) - math.log(len(logits))


class Ensemble(nn.Module):
    """The logarithm of several models' mean softmax. They must share their classes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        return log_mean_softmax([model(images) for model in self.models])


# What a test is given

Json = dict[str, Any]  # results.json, or a part of it: see docs/evaluation.md
Paragraphs = Iterable[str]  # of Markdown. A test stores its results, and then yields its section.
Batches = Callable[[View], Iterable[Tensor]]  # the same images in [0, 1], in any model's view
FULL_BATCH_UP_TO = 224  # pixels a side. Larger images go in smaller batches, to use no more memory.


@dataclass(eq=False)
class Run:
    """What is known of a model's training, if one of our scripts trained it."""

    path: Path  # as it was given: the folder, or a file in it
    script: str
    config: Json
    record: datasets.DataRecord
    history: list[datasets.Metrics]
    trained: Tensor | None  # hashes of its training images, if they were the user's own
    data: Data | None = None  # what it was trained and tested on, if that is still there unchanged

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def settings(self) -> Json:
        """Those that decide what it learned, with the size and the epochs that it really had."""
        epochs = len(self.history) or self.config["epochs"]
        return settings(self.config) | {"image_size": self.record["image_size"], "epochs": epochs}


@dataclass(eq=False)
class Model:
    network: nn.Module
    classes: list[str]  # the name of each output
    view: View  # how an image file is made into its input
    run: Run | None = None  # None for a --model
    members: Sequence[Model] = ()  # an ensemble's, whose logits make its own


Rows = dict[str, list[Model]]  # by name. A row is one model, or runs that differ only in the seed.


class Answers(NamedTuple):
    """What is kept of a model's logits. Each has an entry for every image."""

    guesses: Tensor  # one of the model's outputs
    confidence: Tensor  # its probability
    masked: Tensor  # its guess as a label, with the classes that the test set lacks masked out


@dataclass
class TestSet:
    classes: list[str]  # those that every model knows
    groups: list[str]
    split: Split  # for the labels, groups and names
    images: dict[View, Tensor]  # uint8, as each model wants them
    outputs: dict[Model, Tensor]  # each model's output for each of the classes
    about: Json  # where it came from, and what was left out of it
    planted: bool  # an image's group is the class whose shortcut it has
    answers: dict[Model, Answers] = field(default_factory=dict)  # once it has been scored

    def targets(self, model: Model) -> Tensor:
        """The right answer for each image, as one of this model's outputs."""
        return self.outputs[model][self.split.labels]

    def hits(self, model: Model) -> Tensor:
        return self.answers[model].guesses == self.targets(model)

    def class_names(self, indices: Tensor | slice = slice(None)) -> list[str]:
        return [self.classes[label] for label in self.split.labels[indices].tolist()]

    def in_turn(self) -> Tensor:
        """The images' indices in a fixed order that takes the classes in turn, to show a few."""
        return datasets.positions(self.split.labels).argsort(stable=True)

    def largest(self) -> Tensor:
        """The images at the largest size that any model takes."""
        return max(self.images.values(), key=lambda images: images.shape[-1])

    def size(self) -> Json:
        """Its images, as how many they count, and the accuracy of naming the commonest class."""
        chance = 100 * int(self.split.labels.bincount().max()) / len(self.split)
        if chance == 100:  # there is one class, but a guess would still be among all of a model's
            first_model = next(iter(self.outputs))
            chance = 100 / len(first_model.classes)
        independent = independent_count(len(self.split), self.split.families)
        return {"images": len(self.split), "independent": independent, "chance": chance}


@dataclass
class Study:
    """The models, their data, and what has been found so far. `open_study` makes one."""

    args: argparse.Namespace  # the flags. The runs fill in what those leave open.
    own_data: Data | None  # the caller's, on which runs of --dataset custom were trained
    results: Json = field(default_factory=lambda: {"warnings": [], "skipped": {}, "failed": {}})
    rows: Rows = field(default_factory=dict)
    ensembles: Rows = field(default_factory=dict)  # only the tests of whole sets score these
    options: Json | None = None  # how the runs read --dataset, if it is theirs
    sets: dict[str, Data] = field(default_factory=dict)  # so that each is read once
    test_sets: dict[Hashable, TestSet] = field(default_factory=dict)  # and each is made once

    def models(self, ensembles: bool = False) -> list[Model]:
        rows = self.rows | self.ensembles if ensembles else self.rows
        return [model for row in rows.values() for model in row]

    def runs(self) -> list[Run]:
        return [model.run for model in self.models() if model.run]

    def score_rows(self, score: Callable[[Model], Json], ensembles: bool = False) -> Json:
        """For each row, each model's scores, and their mean and standard deviation."""
        rows = self.rows | self.ensembles if ensembles else self.rows
        return {name: summarise([score(model) for model in row]) for name, row in rows.items()}

    def batch_size(self, view: View) -> int:
        share = min(1, (FULL_BATCH_UP_TO / view.size) ** 2)
        return max(1, int(self.args.batch_size * share))

    def batches(
        self, images: Mapping[View, Tensor], change: Callable[[Tensor], Tensor] | None = None
    ) -> Batches:
        """These images on the device, a batch at a time, and each after any change."""

        def in_view(view: View) -> Iterator[Tensor]:
            for batch in images[view].split(self.batch_size(view)):
                batch = batch.to(self.args.device) / 255
                yield change(batch) if change else batch

        return in_view

    def warn(self, message: str) -> None:
        if message not in self.results["warnings"]:
            self.results["warnings"].append(message)
            datasets.note(message, "warning")

    def warn_each(self, warnings: Iterable[tuple[object, str]]) -> None:
        """Give warnings that are pairs of who and what. One that several share is given once."""
        sharing = defaultdict(list)
        for who, message in warnings:
            sharing[message].append(who)
        for message, names in sharing.items():
            self.warn(f"{datasets.some(names)}: {message}")

    def leave_out(self, name: str, reason: object, failed: bool) -> None:
        """Record that a test gave no result. One that `failed` makes the exit status 1."""
        one_line = " ".join(str(reason).split())
        self.results["failed" if failed else "skipped"][name] = one_line
        datasets.note(f"{name}: {one_line}", "error" if failed else "skipped")


def all_logits(models: Sequence[Model], batches: Batches) -> dict[Model, Tensor]:
    """Each model's logits, on the CPU. No batch is made twice, and no network run twice on it."""
    parts: dict[Model, list[Tensor]] = {}
    for model in models:
        parts |= {member: [] for member in model.members or [model]}
    for view in dict.fromkeys(model.view for model in parts):
        for batch in batches(view):
            for model in parts:
                if model.view == view:  # a model may alter its input, so it gets a copy
                    parts[model].append(predict(model.network, batch.clone(), len(batch)))

    logits = {model: torch.cat(parts[model]) for model in parts}
    for model, values in logits.items():
        if values.log_softmax(1).isnan().any():
            name = model.run.path if model.run else "--model"
            raise Refusal(f"the logits of {name} are not finite")
    for model in models:
        if model.members:
            logits[model] = log_mean_softmax([logits[member] for member in model.members])
    return {model: logits[model] for model in models}


def all_answers(test: TestSet, batches: Batches) -> dict[Model, Answers]:
    answers = {}
    for model, logits in all_logits([*test.outputs], batches).items():
        confidence = logits.double().softmax(1).amax(1)
        masked = logits[:, test.outputs[model]].argmax(1)
        answers[model] = Answers(logits.argmax(1), confidence, masked)
    return answers


def scored(study: Study, shift: str | None = None) -> TestSet:
    """The test set, or a shifted one, with the answers of every model and ensemble."""
    test = corrupted_set(study) if shift == "corruptions" else test_set(study, shift)
    if not test.answers:
        test.answers = all_answers(test, study.batches(test.images))
    return test


def sweep(
    study: Study, test: TestSet, change: Callable[[Tensor, float], Tensor], values: Sequence[float]
) -> dict[Model, list[float]]:
    """Each model's accuracy at each setting of a change to the images."""

    def logits_at(value: float) -> dict[Model, Tensor]:
        batches = study.batches(test.images, lambda images: change(images, value))
        return all_logits(study.models(), batches)

    accuracies = defaultdict(list)
    for value in progress(values, desc="settings"):
        for model, logits in logits_at(value).items():
            accuracies[model].append(percent(logits.argmax(1) == test.targets(model)))
    return accuracies


# Accuracy. A "hit" is True where an answer is right.

Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations
FEW_PAIRS = 1000  # so many pairs of a class and a group are always listed in full
MOST_LINES = 10  # in a table of classes or groups


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


def percent_or_none(hits: Tensor) -> float | None:
    """None if there is nothing to score: an empty group has no accuracy, which is not 0."""
    return percent(hits) if len(hits) else None


def tally(hits: Tensor, keys: Sequence[Hashable]) -> dict[Hashable, float]:
    """The accuracy for each key that occurs, in time that grows with the images alone."""
    right = Counter(key for key, hit in zip(keys, hits.tolist(), strict=True) if hit)
    return {key: 100 * right[key] / count for key, count in Counter(keys).items()}


def independent_count(count: int, families: Tensor | None) -> float:
    """As how many independent images a set counts, if a family's are all right or all wrong.

    A family is the images of one clip or subject, which the toolkit finds, or one image under many
    corruptions. This is Kish's effective size. For families of one size, it is their number.
    """
    if families is None:
        return count
    sizes = families.unique(return_counts=True)[1]
    return count**2 / int(sizes.square().sum())


def wilson(right: float, count: float) -> list[float]:
    """Wilson's 95% interval for an accuracy, from the right answers among independent ones."""
    z_squared = Z_95**2
    centre = right + z_squared / 2
    margin = (z_squared * right * (1 - right / count) + z_squared**2 / 4) ** 0.5
    low = 100 * (centre - margin) / (count + z_squared)
    high = 100 * (centre + margin) / (count + z_squared)
    return [low, high]


def accuracy(guesses: Tensor, labels: Tensor, groups: Tensor | None = None) -> Json:
    """Class indices -> accuracy over images, classes, groups, and pairs of class and group.

    The lists are indexed by class or group, and have None where there is no image.
    """
    hits = guesses == labels
    all_classes = range(int(labels.max()) + 1)
    by_class = tally(hits, labels.tolist())
    result: Json = {
        "accuracy": percent(hits),
        "worst_class": min(by_class.values()),
        "interval": wilson(int(hits.sum()), len(hits)),
        "balanced": statistics.mean(by_class.values()),
        "per_class": [by_class.get(label) for label in all_classes],
    }
    if groups is None:
        return result

    all_groups = range(int(groups.max()) + 1)
    by_group = tally(hits, groups.tolist())
    pairs = list(zip(labels.tolist(), groups.tolist(), strict=True))
    by_pair = tally(hits, pairs)
    result["worst_group"] = min(by_pair.values())
    result["per_group"] = [by_group.get(group) for group in all_groups]
    result["per_class_and_group"] = []
    for label in all_classes:
        result["per_class_and_group"].append([by_pair.get((label, group)) for group in all_groups])
    return result


def breakdown(test: TestSet, model: Model | None = None) -> Json:
    """A model's accuracy on each class, group and pair of the two. With none, their sizes."""
    measure = partial(tally, test.hits(model)) if model else Counter
    empty = None if model else 0
    classes = test.class_names()
    by_class = measure(classes)
    result: Json = {"per_class": {name: by_class.get(name, empty) for name in test.classes}}
    if test.split.groups is None:
        return result

    groups = [test.groups[group] for group in test.split.groups.tolist()]
    by_group = measure(groups)
    result["per_group"] = {group: by_group.get(group, empty) for group in test.groups}

    # Pairs with no image are listed too, unless they would far outnumber the images.
    pairs = list(zip(classes, groups, strict=True))
    are_few = len(test.classes) * len(test.groups) <= max(FEW_PAIRS, len(pairs))
    by_pair = measure(pairs)
    result["per_class_and_group"] = {}
    for name, group in product(test.classes, test.groups) if are_few else sorted(set(pairs)):
        of_class = result["per_class_and_group"].setdefault(name, {})
        of_class[group] = by_pair.get((name, group), empty)
    return result


def training_accuracies(study: Study) -> dict[Model, float]:
    """Of each run whose data is still there, on a sample of its own training images."""
    accuracies = {}
    for data in {id(run.data): run.data for run in study.runs() if run.data}.values():
        models = [model for model in study.models() if model.run and model.run.data is data]
        train = data.train.at_most(study.args.sample)
        batches = study.batches({model.view: train.images for model in models})
        for model, logits in all_logits(models, batches).items():
            accuracies[model] = percent(logits.argmax(1) == train.labels)
    return accuracies


def accuracy_scores(test: TestSet, on_training_images: dict[Model, float], model: Model) -> Json:
    labels = test.split.labels
    groups = test.split.groups
    hits = test.hits(model)
    by_class = tally(hits, labels.tolist()).values()
    count = independent_count(len(hits), test.split.families)
    scores = {
        "accuracy": percent(hits),
        "worst_class": min(by_class),
        "interval": wilson(int(hits.sum()) * count / len(hits), count),
        "balanced": statistics.mean(by_class),
        **breakdown(test, model),
    }
    if groups is not None:
        pairs = list(zip(labels.tolist(), groups.tolist(), strict=True))
        scores["worst_group"] = min(tally(hits, pairs).values())
    if groups is not None and test.planted:  # a group is then the class that a shortcut points to
        pointed_to = torch.tensor(match(test.groups, model.classes))[groups]
        follows = test.answers[model].guesses == pointed_to
        scores["follows_shortcut"] = percent_or_none(follows[pointed_to != test.targets(model)])
    if model in on_training_images:
        scores["train"] = on_training_images[model]
        scores["gap"] = scores["train"] - scores["accuracy"]
    return scores


ACCURACY_COLUMNS = {  # each is shown where it applies, with its title and its meaning
    "balanced": ("Balanced", "counts every class alike."),
    "worst_class": ("Worst class", "is the hardest one."),
    "worst_group": ("Worst group", "is the hardest pair of a class and a group."),
    "follows_shortcut": ("Follows the shortcut", "is how often a wrong shortcut's class is named."),
    "train": ("Training", "is the accuracy on a sample of the run's own training images."),
    "gap": ("Gap", "is its lead over the test accuracy: if large, suspect memorising or cheating."),
}


def accuracy_table(result: Json, names: Iterable[str]) -> str:
    rows = {name: result["models"][name] for name in names}
    keys = [key for key in ACCURACY_COLUMNS if any(key in row["mean"] for row in rows.values())]
    lines = []
    for name, row in rows.items():
        title = f"{name} ({len(row['runs'])} seeds)" if row["sd"] else name
        low, high = row["mean"]["interval"]
        cells = [cell(row, key) for key in keys]
        lines.append([title, cell(row, "accuracy"), f"{low:.1f} to {high:.1f}", *cells])
    titles = [ACCURACY_COLUMNS[key][0] for key in keys]
    return table(["Model", "Accuracy", "95% interval", *titles], lines)


def breakdown_tables(result: Json, names: list[str], with_groups: bool) -> Paragraphs:
    """The named models' accuracy on each part of a set, or on the hardest if there are many."""
    counts = result["counts"]
    tables: dict[str, list[Keys]] = {"Class": [("per_class", name) for name in counts["per_class"]]}
    if with_groups and "per_group" in counts:
        tables["Group"] = [("per_group", group) for group in counts["per_group"]]
        tables["Class / group"] = []
        for name, groups in counts["per_class_and_group"].items():
            tables["Class / group"] += [("per_class_and_group", name, group) for group in groups]

    rows = [result["models"][name] for name in names]
    for title, parts in tables.items():
        if len(parts) > MOST_LINES:
            title = f"{title}: the hardest {MOST_LINES}"
            parts = [keys for keys in parts if look_up(counts, keys)]
            parts.sort(key=lambda keys: sum(look_up(row["mean"], keys) or 0 for row in rows))
        lines = []
        for keys in parts[:MOST_LINES]:
            cells = [cell(row, *keys) for row in rows]
            lines.append([" / ".join(map(str, keys[1:])), look_up(counts, keys), *cells])
        yield table([title, "Images", *names], lines)


def accuracy_test(study: Study, charts: Charts) -> Paragraphs:
    test = scored(study)
    rows = study.score_rows(
        partial(accuracy_scores, test, training_accuracies(study)), ensembles=True
    )
    result = {**test.about, **test.size(), "counts": breakdown(test), "models": rows}
    study.results["accuracy"] = result

    sentences = ["The interval is how far another draw of as many images could move the accuracy."]
    for key, (title, meaning) in ACCURACY_COLUMNS.items():
        if any(key in row["mean"] for row in rows.values()):
            sentences.append(f"*{title}* {meaning}")
    kind = "holdout images" if study.args.holdout else "images"
    text = f"On {result['images']:,} {kind}, where guessing gets {result['chance']:.1f}%."
    if result["unknown_classes"]:
        text += f" Left out, as unknown to a model: {datasets.some(result['unknown_classes'])}."
    yield "## Accuracy"
    yield escape(text)
    yield accuracy_table(result, study.rows)
    yield " ".join(sentences)
    if study.ensembles:
        yield "Ensembles average their networks' softmax."
        yield accuracy_table(result, study.ensembles)
    # The groups of a planted shortcut need no tables, since "Follows the shortcut" sums them up.
    yield from breakdown_tables(result, charts.drawn, with_groups=not test.planted)


def training_curves(study: Study, charts: Charts) -> Paragraphs:
    if not any(run.history for run in study.runs()):
        raise NotApplicable("no model has a metrics.jsonl: give whole run folders")
    curves = {}
    for name, row in study.rows.items():
        curves[name] = [model.run.history if model.run else [] for model in row]
    study.results["curves"] = curves

    split = "Holdout" if study.args.holdout else "Test"
    panels = {  # each draws the first of its metrics that a run has
        f"{split} accuracy (%)": ["test_accuracy"],
        "Training cross-entropy": ["rgb_ce", "shape_ce", "final_ce", "ce"],
    }
    histories = [(name, history) for name in charts.drawn for history in curves[name] if history]
    if any("entropy" in history[0] for _, history in histories):
        panels["Entropy on entropic images (nats)"] = ["entropy"]

    figure = new_figure(3 * len(panels), 3)
    for axes, (label, metrics) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, history in histories:
            metric = next((metric for metric in metrics if metric in history[0]), None)
            if metric:
                epochs = [epoch["epoch"] for epoch in history]
                values = [epoch[metric] for epoch in history]
                spacing = math.ceil(len(history) / 20)  # of the markers
                axes.plot(epochs, values, markevery=spacing, clip_on=False, **charts.look(name))
        axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    yield "## Training"
    yield "A line for each run, as it was scored on its own data set."
    yield charts.save(figure, "training")


# Shifted sets, or OOD. In a set of corruptions, each group is named "corruption/severity".

CORRUPTED = "corruptions", "imagenet-c", "tiny-imagenet-c", "cifar10-c"
EXTRA_CORRUPTIONS = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}  # beyond the usual 15
SEVERITIES = 1, 2, 3, 4, 5
SMALLEST_CORRUPTED = 32  # pixels a side: the library refuses smaller images
GET_THE_FORK = "run pip uninstall imagecorruptions, and pip install imagecorruptions-imaug"


def corrupt(images: Tensor, name: str, severity: int, seeds: Iterator[int]) -> Tensor:
    """Hendrycks and Dietterich's corruption of images in [0, 1], each with the next seed."""
    import imagecorruptions

    size = images.shape[-1]
    large = F.interpolate(images, max(size, SMALLEST_CORRUPTED), mode="bilinear")
    changed = []
    for array in (255 * large).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        seed = next(seeds)
        np.random.seed(seed)
        own_seed = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        with datasets.blaming(f"cannot make {name}", GET_THE_FORK):
            changed.append(imagecorruptions.corrupt(array, severity, name, **own_seed))
    large = torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2).to(images.device) / 255
    return F.interpolate(large, size, mode="bilinear", antialias=True)


def corrupted_set(study: Study) -> TestSet:
    """A sample of the test set under each corruption and severity, scored as it is made."""
    if "corruptions" in study.test_sets:
        return study.test_sets["corruptions"]
    with datasets.blaming("no corruptions", "run pip install imagecorruptions-imaug"):
        from imagecorruptions import get_corruption_names
    clean = sample(study)
    count = len(clean.split)
    cells = list(product(get_corruption_names("all"), SEVERITIES))
    parts = defaultdict(list)
    for name, severity in progress(cells, desc="corruptions"):
        seeds = cycle(range(count))  # an image's seed is its number, in every model's view
        change = partial(corrupt, name=name, severity=severity, seeds=seeds)
        for model, answers in all_answers(clean, study.batches(clean.images, change)).items():
            parts[model].append(answers)

    labels = clean.split.labels.repeat(len(cells))
    groups = torch.arange(len(cells)).repeat_interleave(count)
    families = torch.arange(count) if clean.split.families is None else clean.split.families
    images_in_all = clean.about["images_in_all"] * len(cells)
    test = replace(
        clean,
        groups=[f"{name}/{severity}" for name, severity in cells],
        split=Split(
            torch.empty(len(labels), 0), labels, groups, families=families.repeat(len(cells))
        ),
        about=clean.about | {"shifted": True, "images_in_all": images_in_all},
        answers={},
    )
    for model, by_cell in parts.items():
        test.answers[model] = Answers(*map(torch.cat, zip(*by_cell, strict=True)))
    study.test_sets["corruptions"] = test
    return test


def corruption_scores(test: TestSet, model: Model) -> Json:
    per_cell: dict[str, dict[str, float]] = {}
    for group, score in breakdown(test, model)["per_group"].items():
        corruption, severity = group.split("/")
        if score is not None:
            per_cell.setdefault(corruption, {})[severity] = score
    means = {corruption: statistics.mean(row.values()) for corruption, row in per_cell.items()}
    usual = [mean for corruption, mean in means.items() if corruption not in EXTRA_CORRUPTIONS]
    per_severity = []
    for severity in map(str, SEVERITIES):
        scores = [row[severity] for row in per_cell.values() if severity in row]
        per_severity.append(mean_or_none(scores))
    return {
        "per_class": {},
        "per_cell": per_cell,
        "per_corruption": means,
        "without_extras": mean_or_none(usual),
        "per_severity": per_severity,
    }


def shift_test(study: Study, charts: Charts, shift: str, name: str) -> Paragraphs:
    """Accuracy on the shifted set `shift`, which the results call `name`."""
    test = scored(study, shift)

    def score(model: Model) -> Json:
        masked = percent(test.answers[model].masked == test.split.labels)
        parts = corruption_scores(test, model) if shift in CORRUPTED else breakdown(test, model)
        return {"unmasked": percent(test.hits(model)), "masked": masked, **parts}

    counts = {"per_class": {}} if shift in CORRUPTED else breakdown(test)
    rows = study.score_rows(score, ensembles=True)
    result = {**test.about, **test.size(), "counts": counts, "models": rows}
    study.results.setdefault("ood", {})[name] = result

    yield f"## {'Shifted images' if result['shifted'] else 'Held-out images'}: {escape(name)}"
    yield (
        f"Accuracy on {result['images']:,} of its {result['images_in_all']:,} images, from "
        f"{result['classes']} of its {result['classes_in_all']} classes. *Unmasked*, a model picks "
        "from all its own classes. *Masked*, it picks only from those that this set has."
    )
    if shift in CORRUPTED:
        yield from corruption_section(study, charts, result, shift)
    else:
        yield by_model(rows, {"Unmasked": ["unmasked"], "Masked": ["masked"]})
        yield from breakdown_tables(result, charts.drawn, with_groups=True)


def corruption_section(study: Study, charts: Charts, result: Json, shift: str) -> Paragraphs:
    rows = result["models"]
    cells = rows[charts.drawn[0]]["mean"]["per_cell"]
    incomplete = [corruption for corruption in cells if len(cells[corruption]) < len(SEVERITIES)]
    if incomplete:
        study.warn(f"{shift} lacks some of the five severities of {', '.join(incomplete)}")
    columns = {"Unmasked": ["unmasked"], "Masked": ["masked"]}
    usual = cells.keys() - EXTRA_CORRUPTIONS
    if usual:
        whose = "at ImageNet-C's strengths" if shift == "corruptions" else f"of {shift}"
        columns[f"Unmasked, {len(usual)} corruptions {whose}"] = ["without_extras"]
    yield by_model(rows, columns)
    if shift == "corruptions" and any(model.view.size <= 64 for model in study.models()):
        yield (
            "Those strengths were set for 224 pixels, and are harsher on images as small as these. "
            "To compare with published figures, use `--ood cifar10-c` or `tiny-imagenet-c`."
        )

    figure = new_figure(9, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[5, 2], sharey=True)
    for name in charts.drawn:
        means = list(rows[name]["mean"]["per_corruption"].values())
        left.plot(means, linestyle="", **charts.look(name))
    left.set_xticks(range(len(cells)), cells, rotation=60, ha="right")
    left.set_ylabel("Mean accuracy, not mCE (%)")
    charts.plot(right, result, "per_severity", SEVERITIES, "Severity")
    yield charts.save(figure, shift)


# Fourier filters. Each maps N x 3 x H x W images in [0, 1] to the same shape and range.

HAMMING_RADII = (0, 1, 2, 3, 4)
CUTOFFS = (768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
CUTOFFS_TRIED = 8


def frequencies(height: int, width: int) -> tuple[Tensor, Tensor]:
    """The frequency of each entry of fft2, in cycles an image: H x 1 down, and W across."""
    down = (torch.fft.fftfreq(height) * height).round()
    across = (torch.fft.fftfreq(width) * width).round()
    return down[:, None], across


def low_pass(images: Tensor, cutoff: float) -> Tensor:
    """Keep the frequencies of at most `cutoff` cycles an image, in any direction."""
    height, width = images.shape[-2:]
    down, across = frequencies(height, width)
    is_low = torch.hypot(down, across).to(images.device) <= cutoff
    spectrum = torch.fft.rfft2(images)  # the left half of fft2's, which the right half mirrors
    filtered = spectrum * is_low[:, : spectrum.shape[-1]]
    return torch.fft.irfft2(filtered, (height, width)).clamp(0, 1)


def stretch(maps: Tensor) -> Tensor:
    """Scale each H x W map to span [0, 1]. A flat one becomes 0."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    peaks = maps.amax((-2, -1), keepdim=True)
    return maps / peaks.clamp(min=torch.finfo(maps.dtype).tiny)


def hamming_filter(images: Tensor, radius: float) -> Tensor:
    """Table 5's filter, as in the authors' code. A larger "radius" blurs more, and 0 is off."""
    if radius == 0:
        return images
    red, green, blue = images.split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue  # the usual weights, of ITU-R BT.601

    height, width = images.shape[-2:]
    down = torch.hamming_window(height, periodic=False)
    across = torch.hamming_window(width, periodic=False)
    window = torch.outer(down, across) ** (radius / 2)
    window = torch.fft.ifftshift(window)  # its peak moves to where fft2 has the low frequencies

    blurred = torch.fft.ifft2(torch.fft.fft2(grey) * window.to(images.device)).abs()
    return stretch(blurred).repeat(1, 3, 1, 1)


def fourier_test(study: Study, charts: Charts) -> Paragraphs:
    test = sample(study)
    example = test.largest()[:1] / 255
    # The highest frequency in an image runs along its diagonal, and is 0.71 of its size.
    cutoffs = [cutoff for cutoff in CUTOFFS if cutoff <= 0.75 * example.shape[-1]][:CUTOFFS_TRIED]
    radii = list(HAMMING_RADII)
    radial = sweep(study, test, low_pass, cutoffs)
    hamming = sweep(study, test, hamming_filter, radii)
    rows = study.score_rows(lambda model: {"low_pass": radial[model], "hamming": hamming[model]})
    result = {**test.size(), "cutoffs": cutoffs, "radii": radii, "models": rows}
    study.results["fourier"] = result

    figure = new_figure(8, 3)
    left, right = figure.subplots(1, 2)
    charts.plot(left, result, "low_pass", cutoffs, "Radial low-pass: cut-off (cycles an image)")
    charts.plot(right, result, "hamming", radii, "The authors' Hamming filter: radius")
    gallery = [
        ("Low-pass", [low_pass(example, cutoff)[0] for cutoff in cutoffs], cutoffs),
        ("Hamming", [hamming_filter(example, radius)[0] for radius in radii], radii),
    ]
    columns = {str(radius): ("hamming", i) for i, radius in enumerate(radii)}
    yield "## Fourier filters"
    yield (
        f"Accuracy on {result['images']:,} images as their fine detail is removed. A model that "
        "reads shape holds up longer. The Hamming filter, of InBiaseD's Table 5, is grey too."
    )
    yield charts.save(figure, "fourier")
    yield charts.gallery("fourier-examples", gallery)
    yield by_model(rows, columns, corner="Hamming radius")


# Texture

STRENGTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
STRENGTHS_SHOWN = (0.1, 0.4, 0.7, 1.0)
STYLES_SHOWN = 5
ADAIN_RELEASE = "https://github.com/naoto0804/pytorch-AdaIN/releases/tag/v0.0.0"


def amplitude_transfer(images: Tensor, style: Tensor, strength: float) -> Tensor:
    """Ours. Keep the Fourier phase, which has the shapes, and take on a style's amplitude."""
    spectrum = torch.fft.rfft2(images)
    own_amplitude = torch.hypot(spectrum.real, spectrum.imag)  # quicker than `abs`
    amplitude = torch.lerp(own_amplitude, torch.fft.rfft2(style).abs(), strength)
    # A frequency that the image lacks has only rounding errors for a phase. The clamp fades it out.
    gain = amplitude / own_amplitude.clamp(min=1e-3)
    return torch.fft.irfft2(gain * spectrum, images.shape[-2:]).clamp(0, 1)


def textures(size: int) -> dict[str, Tensor]:
    """Four fixed styles of 3 x size x size. Each is filtered noise, in two random colours."""
    down, across = frequencies(size, size)
    frequency = torch.hypot(down, across)
    near_8_cycles = torch.exp(-((frequency - 8) ** 2) / 4)
    filters = {  # how much of each frequency a style has
        "clouds": (1 + frequency) ** -1.5,
        "grain": (1 + frequency) ** -0.7,
        "streaks": 1 / (1 + torch.hypot(4 * down, across)),
        "spots": (1 + frequency) ** -1.5 + 0.1 * near_8_cycles,
    }
    generator = datasets.seeded(0)
    styles = {}
    for name, weights in filters.items():
        above_black, below_white = 0.45 * torch.rand(2, 3, 1, 1, generator=generator)
        white_noise = torch.randn(size, size, generator=generator)
        noise = torch.fft.ifft2(torch.fft.fft2(white_noise) * weights).real
        lightness = torch.sigmoid(1.5 * (noise - noise.mean()) / noise.std())
        styles[name] = torch.lerp(above_black, 1 - below_white, lightness)
    return styles


def convolutions(*channels: int) -> list[nn.Module]:
    """Padded 3 x 3 convolutions, each with a ReLU, from each number of channels to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(channels):
        layers += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.ReLU()]
    return layers


def load_adain_weights(network: nn.Module, file: Path) -> None:
    """Take the weights that the network has. The encoder's file has the later layers of VGG too."""
    with datasets.blaming(f"cannot load {file}", f"get it from {ADAIN_RELEASE}"):
        weights = torch.load(file, map_location="cpu", weights_only=True)
        network.load_state_dict({key: weights[key] for key in network.state_dict()})


def mean_and_std(features: Tensor) -> tuple[Tensor, Tensor]:
    """Of each channel of each image, over its positions."""
    mean = features.mean((2, 3), keepdim=True)
    variance = features.var((2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()  # never 0, since it is divided by


class AdaIN(nn.Module):
    """Huang and Belongie's style transfer, from a folder with the two public weight files."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # VGG-19, as far as relu4_1
            nn.Conv2d(3, 3, 1),  # this layer normalises
            *convolutions(3, 64, 64),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(64, 128, 128),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(128, 256, 256, 256, 256),
            nn.MaxPool2d(2, ceil_mode=True),
            *convolutions(256, 512),
        )
        self.decoder = nn.Sequential(  # its mirror image
            *convolutions(512, 256),
            nn.Upsample(scale_factor=2),
            *convolutions(256, 256, 256, 256, 128),
            nn.Upsample(scale_factor=2),
            *convolutions(128, 128, 64),
            nn.Upsample(scale_factor=2),
            *convolutions(64, 64),
            nn.ReflectionPad2d(1),
            nn.Conv2d(64, 3, 3),
        )
        load_adain_weights(self.encoder, Path(folder, "vgg_normalised.pth"))
        load_adain_weights(self.decoder, Path(folder, "decoder.pth"))

    @torch.no_grad()
    def forward(self, images: Tensor, style: Tensor, strength: float) -> Tensor:
        """Give the features the mean and spread of those of a 3 x H x W style, and decode."""
        content = self.encoder(images)
        mean, std = mean_and_std(content)
        style_mean, style_std = mean_and_std(self.encoder(style[None]))
        restyled = style_std * (content - mean) / std + style_mean
        decoded = self.decoder(torch.lerp(content, restyled, strength))
        height, width = images.shape[-2:]  # the decoder rounds each side up to a multiple of 8
        return decoded[..., :height, :width].clamp(0, 1)


def load_styles(folder: Path | None, size: int) -> dict[str, Tensor]:
    """The pictures under --styles, or else generated textures, by name."""
    if not folder:
        return textures(size)
    files = datasets.image_files(folder)
    if not files:
        raise Refusal(f"there is no image in {folder}")
    return {os.path.relpath(file, folder): datasets.read_image(file, size) / 255 for file in files}


def texture_test(study: Study, charts: Charts) -> Paragraphs:
    args = study.args
    test = sample(study)
    styles = {view.size: load_styles(args.styles, view.size) for view in test.images}
    transfer = AdaIN(args.adain).to(args.device) if args.adain else amplitude_transfer
    method = "AdaIN" if args.adain else "Fourier amplitude transfer"

    def restyle(name: str, images: Tensor, strength: float) -> Tensor:
        style = styles[images.shape[-1]][name]
        return transfer(images, style.to(images.device), strength)

    example = test.largest()[:1].to(args.device) / 255
    names = list(styles[example.shape[-1]])
    accuracies = {name: sweep(study, test, partial(restyle, name), STRENGTHS) for name in names}

    def score(model: Model) -> Json:
        per_style = {name: accuracies[name][model] for name in names}
        means = combine(list(per_style.values()), mean_or_none)
        return {"all_styles": means, "per_style": per_style}

    rows = study.score_rows(score)
    result = {**test.size(), "method": method, "strengths": list(STRENGTHS), "models": rows}
    study.results["texture"] = result

    figure = new_figure(4.5, 3)
    charts.plot(figure.subplots(), result, "all_styles", STRENGTHS, f"{method}: strength")
    gallery = []
    for name in names[:STYLES_SHOWN]:
        style = styles[example.shape[-1]][name]
        restyled = [restyle(name, example, strength)[0] for strength in STRENGTHS_SHOWN]
        gallery.append((Path(name).stem, [style, *restyled], ["Style", *STRENGTHS_SHOWN]))
    caveat = "" if args.adain else " This is not the paper's AdaIN, which needs `--adain DIR`."
    yield "## Texture"
    yield (
        f"Accuracy on {result['images']:,} images, redrawn in each of {len(names)} styles. "
        f"A model that leans on colour or texture falls sooner.{caveat}"
    )
    yield charts.save(figure, "texture")
    yield charts.gallery("texture-examples", gallery)


def shape_bias(answers: Sequence[str], shapes: Sequence[str], textures: Sequence[str]) -> Json:
    """Geirhos et al.: of the answers that name one of two conflicting cues, the share for shape."""
    conflicts = for_shape = for_texture = 0
    for answer, shape, texture in zip(answers, shapes, textures, strict=True):
        if shape == texture:
            continue
        conflicts += 1
        if answer == shape:
            for_shape += 1
        elif answer == texture:
            for_texture += 1
    named_either = for_shape + for_texture
    bias = 100 * for_shape / named_either if named_either else None
    return {"shape_bias": bias, "shape": for_shape, "texture": for_texture, "conflicts": conflicts}


# The PGD attack

# A model can seem robust only because its gradients tell the attack nothing. That is called
# gradient masking, and these set the two checks for it.
GRADIENTS_CHECKED = 32  # images whose gradient is checked for being zero
HUGE_EPS = 0.5  # 128 out of 255, which can turn any image into plain grey
HUGE_EPS_IMAGES = 50
MOST_AT_HUGE_EPS = 10  # percent. A model should not be right more often than this.


def logits_and_gradient(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is of each image's cross-entropy, in its pixels. The weights get none."""
    # The caller may be in inference mode. Tensors from there must be cloned to join a graph.
    with torch.inference_mode(False), torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        logits = call(model, images.clone())  # a model may alter its input
        loss = F.cross_entropy(logits, labels.clone(), reduction="sum")
        gradient = None
        if loss.requires_grad:
            gradient = torch.autograd.grad(loss, images, allow_unused=True)[0]
    if gradient is None:
        raise NotApplicable("no gradient reaches its input: take no_grad and detach out of it")
    return logits.detach(), gradient


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    steps: int = 10,
    step_size: float | None = None,
    restarts: int = 1,
    generator: torch.Generator | None = None,
    stop_early: bool = False,
    start: Tensor | None = None,
) -> Tensor:
    """Madry et al.'s attack: images within `eps`, on the scale [0, 1], that the model gets wrong.

    Each restart begins at a uniformly random point, and takes the images that are not yet fooled.
    With `stop_early`, an image stops at the first step that fools the model, which is quicker.
    `start` replaces the first random point. It is a change to each pixel, from -1 to 1 times eps.
    """
    if not 0 <= eps <= 1 or steps < 1 or restarts < 1:
        raise Refusal("eps must be from 0 to 1, such as 8 / 255; steps and restarts 1 or more")
    images = floats(images).detach()
    if images.min() < 0 or images.max() > 1:
        raise Refusal("the images must be in [0, 1]: normalise them inside the model")
    if eps == 0:
        return images.clone()
    usual_step = 2.5 * eps / steps  # enough to cross from -eps to eps, with some to spare
    step_size = usual_step if step_size is None else step_size

    # All of one image's starts are drawn before the next's, so that the batch size changes nothing.
    shape = (len(images), restarts, *images.shape[1:])
    device = images.device if generator is None else generator.device
    noise = eps * (2 * torch.rand(shape, generator=generator, device=device).to(images) - 1)
    if start is not None:
        noise[:, 0] = eps * start

    lowest = (images - eps).clamp(min=0)
    highest = (images + eps).clamp(max=1)
    labels = labels.to(images.device)
    attacked = images.clone()
    left = torch.arange(len(images), device=images.device)  # those that are not yet fooled
    with evaluating(model):
        for restart in range(restarts):
            if restart > 0 and len(left) > 0:
                guesses = predict(model, attacked[left], len(left)).argmax(1)
                left = left[guesses.to(labels.device) == labels[left]]
            moved = images[left] + noise[left, restart]
            attacked[left] = moved.clamp(lowest[left], highest[left])
            for _ in range(steps):
                if len(left) == 0:
                    return attacked
                logits, gradient = logits_and_gradient(model, attacked[left], labels[left])
                if stop_early:
                    is_right = logits.argmax(1) == labels[left]
                    left = left[is_right]
                    gradient = gradient[is_right]
                uphill = attacked[left] + step_size * gradient.sign()
                attacked[left] = uphill.clamp(lowest[left], highest[left])
    return attacked


def survivors(
    study: Study, test: TestSet, model: Model, indices: Tensor, eps: float, starts: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Those of these images that the model still gets right under attack, and how it changed them.

    The changes, which may be another attack's `starts`, are int8 in which 127 stands for eps.
    """
    args = study.args
    if len(indices) == 0:
        return indices, None
    attack = partial(pgd, steps=args.pgd_steps, restarts=args.restarts, stop_early=True)
    generator = datasets.seeded(0)
    left = []
    changes = []
    for batch in torch.arange(len(indices)).split(study.batch_size(model.view)):
        images = test.images[model.view][indices[batch]].to(args.device) / 255
        targets = test.targets(model)[indices[batch]]
        start = None if starts is None else starts[batch].to(args.device) / 127
        attacked = attack(model.network, images, targets, eps, generator=generator, start=start)
        is_right = predict(model.network, attacked, len(batch)).argmax(1) == targets
        left.append(indices[batch][is_right])
        change = (127 * (attacked - images) / eps).round().clamp(-127, 127)
        changes.append(change.to("cpu", torch.int8)[is_right])
    return torch.cat(left), torch.cat(changes)


def zero_gradients(study: Study, test: TestSet, model: Model, indices: Tensor) -> float | None:
    """The share of these images on which the loss has no gradient in any pixel."""
    if len(indices) == 0:
        return None
    is_zero = []
    for batch in indices.split(study.batch_size(model.view)):
        images = test.images[model.view][batch].to(study.args.device) / 255
        targets = test.targets(model)[batch].to(study.args.device)
        with evaluating(model.network):
            _, gradient = logits_and_gradient(model.network, images, targets)
        is_zero.append(~gradient.nan_to_num().flatten(1).any(1))
    return percent(torch.cat(is_zero))


def attack_scores(study: Study, test: TestSet, radii: list[float], model: Model) -> Json:
    """The `radii` are the values of eps, out of 255, rising from 0.

    What fools a model within one radius does so within any larger one, so it is not tried again.
    Any other image starts from its last change, enlarged, which is stronger than a random start.
    """
    count = len(test.split)
    guesses = all_logits([model], study.batches(test.images))[model].argmax(1)
    unattacked = (guesses == test.targets(model)).nonzero()[:, 0]
    accuracies = [100 * len(unattacked) / count]
    left = unattacked
    changes = None
    for eps in progress(radii[1:], desc="pgd"):
        left, changes = survivors(study, test, model, left, eps / 255, changes)
        accuracies.append(100 * len(left) / count)

    order = test.in_turn()
    is_right = torch.isin(order, unattacked)
    first_few = order[:HUGE_EPS_IMAGES][is_right[:HUGE_EPS_IMAGES]]
    at_huge_eps, _ = survivors(study, test, model, first_few, HUGE_EPS, starts=None)
    return {
        "accuracy": accuracies,
        "zero_gradients": zero_gradients(study, test, model, order[is_right][:GRADIENTS_CHECKED]),
        "at_eps_128": 100 * len(at_huge_eps) / min(count, HUGE_EPS_IMAGES),
    }


def pgd_test(study: Study, charts: Charts) -> Paragraphs:
    args = study.args
    test = sample(study)
    radii = sorted({0.0, *args.eps})
    if len(radii) > 1 and (radii[1] < 0.2 or radii[-1] < 1):  # such as 0.031
        study.warn(f"--eps is out of 255: for {radii[1]:g} of white, give {255 * radii[1]:.3g}")
    rows = study.score_rows(partial(attack_scores, study, test, radii))
    attack = {"eps_out_of_255": radii, "steps": args.pgd_steps, "restarts": args.restarts}
    result = {**test.size(), **attack, "models": rows}
    study.results["pgd"] = result

    for name, row in rows.items():
        doubt = f"{name} may mask its gradients, and be weaker than it looks"
        if any(run["zero_gradients"] for run in row["runs"]):
            study.warn(f"{doubt}: its gradient is zero on some images")
        elif any(run["at_eps_128"] > MOST_AT_HUGE_EPS for run in row["runs"]):
            study.warn(f"{doubt}: it withstands even eps = 128")

    figure = new_figure(4.5, 3)
    charts.plot(figure.subplots(), result, "accuracy", radii, "eps (out of 255)")
    columns = {f"{eps:g}": ("accuracy", i) for i, eps in enumerate(radii)}
    yield "## Adversarial attack"
    yield (
        f"Accuracy on {result['images']:,} images when an attacker may change each pixel by up to "
        f"eps: PGD with {args.pgd_steps} steps from {args.restarts} start(s). They are random, but "
        "at each larger eps the first goes on from the last attack."
    )
    yield charts.save(figure, "pgd")
    yield by_model(rows, columns, corner="eps, out of 255")


# Calibration

BINS = 15
CALIBRATED_DRAWS = 200


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    """The bins are equally wide, and each holds its upper edge."""
    edges = torch.arange(1, bins).double() / bins
    return torch.bucketize(confidence, edges.to(confidence.dtype))


def calibration_error(confidence: Tensor, hits: Tensor, bins: int) -> float:
    """The gap between confidence and accuracy in each bin, averaged by the bins' counts."""
    gaps = bin_of(confidence, bins).bincount(weights=hits.double() - confidence.double())
    return 100 * float(gaps.abs().sum()) / len(hits)


def expected_calibration_error(probabilities: Tensor, labels: Tensor, bins: int = BINS) -> float:
    """Naeini et al.'s ECE, from N x classes probabilities."""
    in_range = (probabilities >= 0) & (probabilities <= 1)
    if len(labels) == 0 or not in_range.all():
        raise Refusal("calibration needs probabilities from 0 to 1: apply softmax to logits")
    confidence, guesses = probabilities.detach().cpu().max(1)
    return calibration_error(confidence, guesses == labels.cpu(), bins)


def if_calibrated(confidence: Tensor, bins: int) -> float:
    """The ECE that chance alone gives, on so few images, to a model that is as right as sure."""
    generator = datasets.seeded(0)
    errors = []
    for _ in range(CALIBRATED_DRAWS):
        hits = torch.rand(len(confidence), generator=generator) < confidence
        errors.append(calibration_error(confidence, hits, bins))
    return statistics.mean(errors)


def reliability(confidence: Tensor, hits: Tensor, bins: int) -> list[Json]:
    """Each bin's number of images, and their mean confidence and accuracy, or None for none."""
    bin_of_image = bin_of(confidence, bins)
    rows = []
    for index in range(bins):
        inside = bin_of_image == index
        row = {
            "count": int(inside.sum()),
            "confidence": 100 * float(confidence[inside].mean()) if inside.any() else None,
            "accuracy": percent_or_none(hits[inside]),
        }
        rows.append(row)
    return rows


def calibration_test(study: Study, charts: Charts, shift: str | None, name: str) -> Paragraphs:
    """Calibration on the test set, or on the shifted set that the results call `name`."""
    test = scored(study, shift)

    def score(model: Model) -> Json:
        confidence = test.answers[model].confidence
        return {
            "ece": calibration_error(confidence, test.hits(model), BINS),
            "if_calibrated": if_calibrated(confidence, BINS),
            "bins": reliability(confidence, test.hits(model), BINS),
        }

    rows = study.score_rows(score, ensembles=True)
    by_set = study.results.setdefault("ece", {})
    by_set[f"ood: {name}" if shift else "test"] = {**test.size(), "bins": BINS, "models": rows}

    figure = new_figure(4, 3.6)
    axes = figure.subplots(subplot_kw={"xlabel": "Confidence (%)", "ylabel": "Accuracy (%)"})
    axes.plot([0, 100], [0, 100], "--", color="grey", linewidth=1)  # perfect calibration
    for row in charts.drawn:
        bins = [each for run in rows[row]["runs"] for each in run["bins"] if each["count"]]
        confidences = [each["confidence"] for each in bins]
        accuracies = [each["accuracy"] for each in bins]
        areas = [600 * each["count"] / len(test.split) for each in bins]  # in square points
        axes.scatter(confidences, accuracies, areas, alpha=0.7, linewidth=0, **charts.look(row))
    file = f"calibration-ood-{len(by_set.keys() - {'test'})}" if shift else "calibration"
    yield f"## Calibration: other images, {escape(name)}" if shift else "## Calibration: test"
    yield (
        f"ECE is the mean gap between confidence and accuracy, in percent, over {BINS} bins. "
        f"On {len(test.split):,} images even a calibrated model has some, by chance. "
        "Each dot is a bin, sized by its images. Those under the diagonal are overconfident."
    )
    yield by_model(rows, {"ECE": ["ece"], "If it were calibrated": ["if_calibrated"]})
    yield charts.save(figure, file)


# Grad-CAM

MAPS_SHOWN = 8
COARSE_BELOW = 4  # positions along a side of a map


def has_proportions_of(images: Tensor, rows: int, columns: int) -> bool:
    """Whether a grid is as wide for its height as the images are, to within a row or a column."""
    height, width = images.shape[-2:]
    return abs(rows * width - columns * height) < max(height, width)


def patches_as_map(patches: Tensor, images: Tensor) -> Tensor | None:
    """A ViT's N x patches x C tokens -> N x C x H x W, if they fill a grid like the images."""
    height, width = images.shape[-2:]
    count = patches.shape[1]
    rows = round(math.sqrt(count * height / width))
    if rows == 0 or count % rows != 0:
        return None
    return patches.transpose(1, 2).unflatten(2, (rows, -1))


def as_map(output: object, images: Tensor, prefix_tokens: int | None = None) -> Tensor | None:
    """A layer's output as N x C x H x W, or None if it is no map.

    For a ViT, `prefix_tokens` is how many tokens, such as the class token, precede the patches.
    """
    if not isinstance(output, Tensor):
        return None
    if output.ndim == 3 and prefix_tokens is not None:
        return patches_as_map(output[:, prefix_tokens:], images)
    if output.ndim != 4:
        return None
    fits_channels_first = has_proportions_of(images, output.shape[2], output.shape[3])
    fits_channels_last = has_proportions_of(images, output.shape[1], output.shape[2])
    if fits_channels_last and not fits_channels_first:  # as in Swin
        return output.permute(0, 3, 1, 2)
    return output


def last_feature_map(model: nn.Module, images: Tensor) -> nn.Module:
    """The last layer whose output is a map of several positions, from a convolution onwards."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
            raise NotApplicable("tracing or export has hidden its layers: give the module itself")

    # The layers that give a map, in the order in which they run. None stands for a linear layer
    # that works on many tokens: the features are still changing there, so no earlier map will do.
    found: list[nn.Module | None] = []

    def watch(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(layer, nn.Linear) and isinstance(output, Tensor):
            tokens = output[0, ..., 0].numel()
            if tokens > 1:
                found.append(None)
                return
        features = as_map(output, images)
        has_positions = features is not None and features[0, 0].numel() > 1
        if has_positions and (found or isinstance(layer, nn.Conv2d)):
            found.append(layer)

    hook = nn.modules.module.register_module_forward_hook(watch)
    with hook, evaluating(model), torch.inference_mode(False), torch.enable_grad():
        call(model, images[:1].to(device_of(model), copy=True))
    if not found or found[-1] is None:
        raise NotApplicable("it has no convolutional feature map at its end, and is no ViT of timm")
    return found[-1]


def find_vit(model: nn.Module) -> nn.Module | None:
    """The vision transformer of timm's inside a model, if there is one."""
    for module in model.modules():
        if hasattr(module, "num_prefix_tokens"):
            return module
    return None


def default_layer(model: nn.Module, images: Tensor) -> nn.Module:
    # In a ViT, it is the norm before the last attention. Later, no patch reaches the class token.
    blocks = getattr(find_vit(model), "blocks", None)
    if blocks is not None and hasattr(blocks[-1], "norm1"):
        return blocks[-1].norm1
    return last_feature_map(model, images)


def evidence(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Grad-CAM at the layer's own resolution -> N x h x w. See `grad_cam`."""
    vit = find_vit(model)
    prefix_tokens = None if vit is None else cast(int, vit.num_prefix_tokens)
    if layer is None:
        layer = default_layer(model, images)
    elif isinstance(layer, str):
        layer = model.get_submodule(layer)
    outputs: list[Tensor] = []

    def keep_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        if as_map(output, images, prefix_tokens) is None:
            return None
        outputs.append(output.detach().requires_grad_())  # even if the weights are frozen
        return outputs[-1].clone()  # the next layer gets a copy, as it may be an in-place ReLU

    hook = layer.register_forward_hook(keep_output)
    with hook, evaluating(model), torch.inference_mode(False), torch.enable_grad():
        logits = call(model, images.clone())
        if not outputs or not logits.requires_grad:
            raise NotApplicable("the layer gives no feature map with a gradient")
        output = outputs[-1]  # a layer may run more than once
        classes = logits.argmax(1) if targets is None else torch.as_tensor(targets).clone()
        scores = logits.gather(1, classes.to(logits.device)[:, None])
        output_gradient = torch.autograd.grad(scores.sum(), output)[0]

    features = as_map(output.detach().float(), images, prefix_tokens)
    gradient = as_map(output_gradient.float(), images, prefix_tokens)
    assert features is not None and gradient is not None
    is_tokens = output.ndim == 3
    if is_tokens and not gradient.any():
        raise NotApplicable("this layer's patches do not reach the answer: take an earlier one")

    # Grad-CAM itself: weigh each channel by its mean gradient, and keep what speaks for the class.
    weights = gradient.mean((2, 3), keepdim=True)
    return stretch((weights * features).sum(1).relu())


def enlarge(maps: Tensor, images: Tensor) -> Tensor:
    """N x h x w maps -> maps of the images' size, each spanning [0, 1]."""
    enlarged = F.interpolate(maps[:, None], images.shape[-2:], mode="bilinear")
    return stretch(enlarged)[:, 0]


def grad_cam(
    model: nn.Module,
    images: Tensor,
    layer: nn.Module | str | None = None,
    targets: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Selvaraju et al.: where the evidence for each target class is -> N x H x W in [0, 1].

    The layer, a module or its name, is by default the last map; the targets, the model's answers.
    """
    return enlarge(evidence(model, images, layer, targets), images)


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """The outermost layer of this name, whatever wrappers are around its network."""
    paths = [path for path, _ in model.named_modules() if f".{path}".endswith(f".{name}")]
    if not paths:
        raise NotApplicable(f"it has no layer {name}")
    depth = min(path.count(".") for path in paths)
    outermost = [path for path in paths if path.count(".") == depth]
    if len(outermost) > 1:
        raise NotApplicable(f"--layer {name} could be {datasets.some(outermost)}: name one")
    return model.get_submodule(outermost[0])


def grad_cam_test(study: Study, charts: Charts) -> Paragraphs:
    """Maps of a few images, for each row's first seed. A model with no map is left out alone."""
    args = study.args
    test = sample(study)
    shown = test.in_turn()[:MAPS_SHOWN]
    classes = test.class_names(shown)
    result: Json = {"answers": {}, "correct": {}, "map_size": {}, "classes": classes}
    pictures = {}
    for name, (model, *_) in study.rows.items():
        images = test.images[model.view][shown].to(args.device) / 255
        try:
            layer = find_layer(model.network, args.layer) if args.layer and not model.run else None
            maps = evidence(model.network, images, layer)
        except NotApplicable as reason:
            study.leave_out(f"gradcam of {name}", reason, failed="gradcam" in args.tests)
            continue
        guesses = predict(model.network, images).argmax(1)
        result["answers"][name] = [model.classes[guess] for guess in guesses]
        result["correct"][name] = (guesses == test.targets(model)[shown]).tolist()
        result["map_size"][name] = list(maps.shape[1:])
        grey = images.mean(1, keepdim=True).cpu()
        pictures[name] = 0.4 * grey + 0.6 * heat(enlarge(maps, images))
    if not pictures:
        return
    study.results["gradcam"] = result

    text = "Bright is where a model finds the evidence for its own answer, which has ✗ if wrong."
    gallery = [("True class", test.largest()[shown], [charts.label(name) for name in classes])]
    names = [name for name in pictures if name in charts.drawn]
    if not names:  # no model that is drawn has a map, so show the first that has one
        names = list(pictures)[:1]
    for name in names:
        titles = []
        for answer, correct in zip(result["answers"][name], result["correct"][name], strict=True):
            titles.append(charts.label(answer) if correct else f"{WRONG} {charts.label(answer)}")
        gallery.append((name, pictures[name], titles))
        height, width = result["map_size"][name]
        if min(height, width) < COARSE_BELOW:
            text += f" The map is only {height} x {width} for {escape(name)}, so it is coarse."
    yield "## Grad-CAM"
    yield text
    yield charts.gallery("gradcam", gallery, scale=("Evidence", 0, 1))


# Opening the runs

# These settings change nothing that a run learns. Some are only in earlier releases' runs.
PLACES = "dataset", "data_dir", "images_dir", "out", "device"
SPEED = "bf16", "compile", "channels_last", "fused", "on_device", "cuda_graph"
IDLE = {*PLACES, *SPEED, "time_limit", "resume", "least_epochs", "least_steps"}
RETIRED = "zoom", "balance_cues", "attend", "noise", "entropic_encoder"


def settings(config: Json) -> Json:
    """Those that decide what a run learns. A retired one counts only if it was on."""
    idle = IDLE | {key for key in RETIRED if not config.get(key)}
    return {key: value for key, value in config.items() if key not in idle}


def script(name: str) -> ModuleType:
    """The script that trained a run. `read_saved` lets a run name none but ours."""
    if name == "cure":
        need_the_toolkit("a run of cure.py")
    if not Path(__file__).with_name(f"{name}.py").is_file():
        raise Refusal(f"this run needs the script that made it: copy {name}.py beside evaluate.py")
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


def load_model(
    run_or_file: str | Path, network: str | None = None, arch: str | nn.Module | None = None
) -> nn.Module:
    """A run's main network, on the CPU and in eval mode, with its `.classes` and `.image_size`.

    A run of inbiased.py may have a "shape" network too, and an "ensemble". `arch` is your own.
    """
    name = datasets.read_saved(Path(run_or_file))["script"]
    if name == "inbiased":
        return script(name).load_model(run_or_file, network, arch=arch)
    if network not in (None, "rgb"):
        raise Refusal(f"{run_or_file} has no {network!r} network, only rgb")
    if name == "cure":
        return script(name).load_model(run_or_file)
    return script(name).load_model(run_or_file, arch=arch)


def open_run(path: Path, arch: str | None) -> Model:
    saved = datasets.read_saved(path)
    config = saved["config"]
    run = Run(path, saved["script"], config, saved["data"], [], saved.get("trained"))
    metrics = run.folder / "metrics.jsonl"
    if metrics.exists():
        run.history = [json.loads(line) for line in metrics.read_text().splitlines()]
    view = View(run.record["image_size"], config["grey_bits"], whole=bool(config["whole"]))
    return Model(load_model(path, arch=arch), run.record["classes"], view, run)


def warnings_of(run: Run) -> list[str]:
    if (run.folder / "result.json").exists():
        warnings = datasets.read_saved(run.folder / "result.json").get("warnings", [])
        # A study speaks of copies of training images for itself, so a run's warning about them
        # is dropped. result.json keeps only the text, so nothing else can tell that one apart.
        return [warning for warning in warnings if "training image" not in warning]
    if (run.folder / "checkpoint.pt").exists():
        return [f"the run is unfinished: this is its epoch {len(run.history)}"]
    return []


def open_runs(study: Study) -> list[Model]:
    """The runs that open. Any other is left out, since runs/* takes in whatever lies there."""
    by_file: dict[Path, Path] = {}  # a run that is given twice is opened once
    for path in map(Path, study.args.runs):
        file = path / "model.pt" if path.is_dir() else path
        is_a_report = (path / "results.json").exists() or (path / "predictions.csv").exists()
        if file.exists() or not is_a_report:
            by_file.setdefault(file.resolve(), path)

    models = []
    warnings = []
    reasons = study.results["skipped"]
    for path in by_file.values():
        try:
            model = open_run(path, study.args.arch)
            warnings += [(path, warning) for warning in warnings_of(cast(Run, model.run))]
            models.append(model)
        except (ValueError, OSError) as error:
            if not path.exists():
                raise
            reasons[str(path)] = str(error)
    if not models and not study.args.model:
        raise Refusal(next(iter(reasons.values()), "give at least one run folder, or a --model"))
    study.warn_each((f"left out {path}", reason) for path, reason in reasons.items())
    study.warn_each(warnings)
    return models


def short_name(runs: list[Run]) -> str:
    """A run's folder or, for several, what their folders share: a-seed0 and a-seed1 give "a"."""
    names = []
    for run in runs:
        folder = str(run.path).removesuffix("model.pt")
        names.append(Path(os.path.abspath(folder)).name)
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(names)
    without_seed = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", shared)
    return without_seed or runs[0].config["method"]


def group_seeds(models: list[Model]) -> Rows:
    """Name the rows of a comparison. Runs that differ only in their seed share one."""
    groups: dict[Hashable, dict[Run, Model]] = defaultdict(dict)
    times_seen: Counter[tuple[str, int]] = Counter()
    for model in models:
        run = cast(Run, model.run)
        unseeded = sorted((run.settings | {"seed": None}).items())
        recipe = repr((unseeded, run.record["sha256"], run.record["classes"]))
        times_seen[recipe, run.config["seed"]] += 1
        repeat = times_seen[recipe, run.config["seed"]]  # a seed that comes twice starts a new row
        groups[recipe, repeat][run] = model

    names = [short_name(list(row)) for row in groups.values()]
    rows = {}
    for name, row in zip(names, groups.values(), strict=True):
        first_run = next(iter(row))
        rows[name if names.count(name) == 1 else str(first_run.path)] = list(row.values())
    return rows


def make_ensembles(study: Study) -> Rows:
    """More rows: InBiaseD's two networks together, and each row's seeds together."""
    ensembles = defaultdict(list)
    for name, row in study.rows.items():
        for model in row:
            run = cast(Run, model.run)
            if run.config["method"] == "inbiased" and run.config.get("edges") != datasets.CUSTOM:
                shape = replace(model, network=load_model(run.path, "shape", study.args.arch))
                ensembles[f"{name} + ShapeNet"].append(replace(model, members=[model, shape]))
        if len(row) > 1:
            ensembles[f"{name}, DeepEnsemble of {len(row)}"].append(replace(row[0], members=row))
    return dict(ensembles)


# Choosing the data. Runs meet their own test set, made with their own options. Any other set is
# scored untouched. A source is a built-in set's name, or the absolute path of a folder or a list.

TEST_SET_OPTIONS = "holdout", "counter_examples", "label_noise", "columns", "images_dir"


def is_users(source: str) -> bool:
    return os.path.isabs(source)


def read_set(
    study: Study, source: str, options: Json | None = None, biased_test: bool = False
) -> Data:
    """A whole set, not yet decoded, as a run with these options read it. With none, it is only for
    testing, and so is never split.
    """
    args = study.args
    later = "limit", "grey_bits", "whole"  # runs that differ only in these share one reading
    reading = {key: value for key, value in (options or {}).items() if key not in later}
    key = repr((source, reading, biased_test))
    if key in study.sets:
        return study.sets[key]

    if source == datasets.CUSTOM and study.own_data:
        data = replace(study.own_data)
        if datasets.HAS_TOOLKIT:  # as in training, copies of its training images are not scored
            extras().score_new_images(data, args.data_dir, args.find_copies)
    elif options or not is_users(source):
        data = datasets.plan(source, args.data_dir, biased_test=biased_test, **reading)
    elif datasets.HAS_TOOLKIT:
        data = extras().own_images(Path(source), args.data_dir, args.columns, args.images_dir, None)
    elif source in args.ood and os.path.isdir(source) and not Path(source, "train").exists():
        folder = datasets.present(Path(source), "test") or Path(source)
        data = datasets.assemble({"test": datasets.class_folders(folder)}, "class folders")
    else:
        data = datasets.plain_folders(Path(source))
    if is_users(source):  # any deep grey images in it have one scale
        data.grey_bits, _ = datasets.survey(data.splits().values(), args.data_dir)
    study.sets[key] = data
    return data


def recover(study: Study, run: Run, source: str) -> Data | None:
    """The run's data, decoded, if `source` has exactly its images when read as it read them."""
    if source == datasets.CUSTOM:
        if not study.own_data or study.own_data.describe()["sha256"] != run.record["sha256"]:
            raise Refusal(f"`data` is not what {run.path} was trained and tested on")
        return study.own_data
    options = datasets.load_options(run.config)
    size = run.record["image_size"]
    with suppress(ValueError, OSError):  # what can no longer be read has changed
        # Counting the images is quick, so that comes before decoding them for the checksum.
        count = len(read_set(study, source, options).train)
        if min(count, options["limit"] or count) != run.record["train"]:
            return None
        key = repr((source, options, size))
        if key not in study.sets:
            study.sets[key] = datasets.load(source, study.args.data_dir, size, **options)
        # The retired --zoom changed the pixels, but a built-in set itself never changes.
        was_zoomed = run.config.get("zoom") and not is_users(source)
        if was_zoomed or study.sets[key].describe()["sha256"] == run.record["sha256"]:
            return study.sets[key]
    return None


def is_there(study: Study, source: str) -> bool:
    if source == datasets.CUSTOM:
        return study.own_data is not None
    return source in datasets.DATASETS or os.path.exists(source)


def runs_dataset(study: Study) -> str:
    """The set that the runs were trained on. It may have several paths, if its images are one."""
    names = sorted({run.config["dataset"] for run in study.runs()})
    checksums = {run.record["sha256"] for run in study.runs()}
    if len(names) > 1 and len(checksums) > 1:
        raise Refusal(f"the runs have different data ({datasets.some(names)}): give --dataset")
    for name in names:
        if is_there(study, name):
            return name
    if names == [datasets.CUSTOM]:
        remedy = "pass it again, with evaluate.compare(args, data=data), or give another --dataset"
        raise Refusal(f"the runs were trained on your own `data`: {remedy}")
    raise Refusal(f"the runs' images ({names[0]}) are not there: give --dataset")


def find_own_data(study: Study, run: Run) -> bool:
    """Set `run.data`, if that can be found. Returns whether to read --dataset as the run did."""
    args = study.args
    trained_on = run.config["dataset"]
    may_have_moved = is_users(args.dataset) and trained_on not in datasets.DATASETS
    if trained_on == args.dataset or may_have_moved:
        run.data = recover(study, run, args.dataset)
        if run.data is not None:
            return True

    if trained_on == args.dataset:
        if is_users(trained_on):
            need_the_toolkit(f"finding which images of {trained_on} are new to {run.path}")
        study.warn(f"{trained_on} has changed since {run.path}: only new images are scored")
        args.columns = args.columns or run.config["columns"]
        args.images_dir = args.images_dir or run.config["images_dir"]
        return run.config["holdout"]  # such a run is still scored on held-out training images
    if is_there(study, trained_on):
        run.data = recover(study, run, trained_on)
    return False


def choose_data(study: Study) -> None:
    """Settle --dataset, and how it is read."""
    args = study.args
    args.dataset = args.dataset or runs_dataset(study)
    args.find_copies &= any(run.config["find_copies"] for run in study.runs())
    owners = [run for run in study.runs() if find_own_data(study, run)]
    if not owners:
        return

    each = [datasets.load_options(run.config) for run in owners]
    for options in each:
        if not options["label_noise"]:  # the test images then have no shortcut to counter
            options["counter_examples"] = 0.0
        for key in TEST_SET_OPTIONS:
            if options[key] != each[0][key]:
                flag = datasets.flag_of(key)
                raise Refusal(f"the runs differ in {flag}, and so in their test sets")
    study.options = each[-1]
    args.holdout = each[-1]["holdout"]
    limits = {options["limit"] for options in each}
    if not args.limit and len(limits) == 1:
        args.test_limit = limits.pop()


# Making a test set that is fair to every model: new images, of classes that they all know

WORDNET_ID = re.compile(r"\b(n\d{8})\b[ ,:-]*")


def id_and_words(name: str) -> tuple[str, str]:
    """For example, "n01443537, Gold_Fish" -> "n01443537", "gold fish". Either may be empty."""
    text = datasets.nfc(name).casefold().replace("_", " ")
    found = WORDNET_ID.search(text)
    words = " ".join(WORDNET_ID.sub("", text, count=1).split())
    return found[1] if found else "", words


def is_imagenet(classes: list[str]) -> bool:
    """Whether these are ImageNet's classes, in words and in their usual order."""
    return len(classes) == 1000 and classes[0].lower().startswith("tench")


def match(names: list[str], classes: list[str]) -> list[int]:
    """Each name's index among a model's classes, or -1 if it matches none of them, or several."""
    known = [id_and_words(name) for name in classes]
    if is_imagenet(classes) and any(id_and_words(name)[0] for name in names):
        ids = extras("matching ImageNet's classes").wordnet_ids()
        known = [(wordnet_id, words) for wordnet_id, (_, words) in zip(ids, known, strict=True)]

    def index_of(name: str) -> int:
        if name in classes:
            return classes.index(name)
        own_id, own_words = id_and_words(name)
        alike = []
        for index, (other_id, other_words) in enumerate(known):
            if (own_id == other_id) if own_id and other_id else (own_words == other_words):
                alike.append(index)
        return alike[0] if len(alike) == 1 else -1

    indices = [index_of(name) for name in names]
    counts = Counter(index for index in indices if index >= 0)
    clashing = [name for name, index in zip(names, indices, strict=True) if counts[index] > 1]
    if clashing:
        raise Refusal(f"several classes match one of the model's: {datasets.some(clashing)}")
    return indices


def keep_few(split: Split, source: str, limit: int | None, sample_size: int) -> Split:
    """At most `limit` images. A corrupted set keeps a sample of each corruption and severity."""
    if source not in CORRUPTED or split.groups is None:
        return split.at_most(limit)
    count = min(limit or sample_size, sample_size)
    kept = []
    for group in split.groups.unique():
        members = (split.groups == group).nonzero()[:, 0]
        kept.append(members[datasets.stratified(split.labels[members], count)])
    families = torch.cat([torch.arange(len(each)) for each in kept])  # groups share their originals
    return replace(split[torch.cat(kept)], families=families)


def decode(study: Study, split: Split, source: str, grey_bits: int | None) -> dict[View, Tensor]:
    """The images in each model's view. A model with no scale for deep grey gets `grey_bits`."""
    cache_key = "evaluate", source, len(split)
    images = {}
    for view in dict.fromkeys(model.view for model in study.models()):
        used = view._replace(grey_bits=grey_bits) if view.grey_bits is None else view
        if source in CORRUPTED:  # these were cropped when they were made
            used = used._replace(crop=1.0)
        images[view] = datasets.decode(split, used, study.args.data_dir, cache_key).images
    return images


def test_set(
    study: Study, shift: str | None = None, count: int | None = None, biased_test: bool = False
) -> TestSet:
    """The test images of --dataset, or of the set named `shift`, or `count` of them.

    With `biased_test`, a set with a planted shortcut has it in its test images too.
    """
    args = study.args
    key = shift, count, biased_test
    if key in study.test_sets:
        return study.test_sets[key]
    source = shift or args.dataset
    if not source:
        raise NotApplicable("there is no test set: give --dataset")
    options = None if shift else study.options
    data = read_set(study, source, options, biased_test)
    if options is None:  # otherwise the runs have given these warnings as their own
        study.warn_each((source, warning) for warning in data.warnings)

    models = study.models(ensembles=True)
    outputs = {model: torch.tensor(match(data.classes, model.classes)) for model in models}
    known = (torch.stack(list(outputs.values())) >= 0).all(0)  # for each class
    unknown = list(compress(data.classes, ~known))
    if unknown and known[data.test.labels.unique()].sum() < 2:
        cause = f"{source} has fewer than two classes that all the models know"
        raise NotApplicable(f"{cause}: name its folders ({datasets.some(unknown)}) as they do")
    split = data.test[known[data.test.labels]] if unknown else data.test
    split = keep_few(split, source, args.limit if shift else args.test_limit, args.sample)

    # The test images of a planted set lack its shortcut, unless the labels have noise.
    lacks_the_shortcut = data.planted and not (options and options["label_noise"])
    about = {
        "source": data.source,
        "random_split": data.random_split,  # cut from the training set, so it shares its shortcuts
        "shifted": bool(shift) or lacks_the_shortcut,
        "maybe_trained_on": False,  # it has no test split, and a model's past is unknown
        "images_in_all": len(data.test),
        "copies": 0,  # left out, since a model was trained on them or on their like
        "unknown_classes": unknown,
        "classes_in_all": len(data.classes),
    }
    if is_users(source) and datasets.HAS_TOOLKIT:
        split, findings = extras().keep_new_images(study, split, data, shift)
        about |= findings
    elif is_users(source):
        study.warn("without the toolkit, nothing looked for copies of training images")
    if not shift and not unknown and datasets.HAS_TOOLKIT:
        untested = extras().untested_classes(split, data.classes)
        study.warn_each((source, warning) for warning in untested)
    split = split.at_most(count)

    # Number the classes that remain from 0. A shifted set keeps only those that it has images of.
    present = split.labels.bincount(minlength=len(known)) > 0
    remaining = present if shift else known
    new_label = remaining.cumsum(0) - 1
    study.test_sets[key] = TestSet(
        classes=list(compress(data.classes, remaining)),
        groups=data.groups,
        split=replace(split, labels=new_label[split.labels]),
        images=decode(study, split, source, data.grey_bits),
        outputs={model: indices[remaining] for model, indices in outputs.items()},
        about=about | {"classes": int(present.sum())},
        planted=data.planted,
    )
    return study.test_sets[key]


def sample(study: Study, biased_test: bool = False) -> TestSet:
    """At most --sample of the test images."""
    return test_set(study, count=study.args.sample, biased_test=biased_test)


# The door to the toolkit. It adds other people's models, reliance, the check for trained-on images,
# the verdict, the HTML page, --predict and --export.


def extras(purpose: str = "this") -> ModuleType:
    """Without the toolkit, `purpose` is refused."""
    return datasets.toolkit("reports.extras", purpose)


def need_the_toolkit(purpose: str) -> None:
    if not datasets.HAS_TOOLKIT:
        raise Refusal(f"{purpose} {datasets.COPY_THE_TOOLKIT}")


def reliance(
    model: nn.Module, images: Tensor, labels: Tensor, cue: str | Tensor, batch_size: int = 128
) -> dict[str, Tensor]:
    """Give each image the cue of a donor from its own class, and then from another class.

    The cue is "border", "colours", or masks that are white on what stays. Returns the 2 x N
    "donors" and "answers". The drop in accuracy from the first row to the second is the reliance.
    """
    return extras("reliance").reliance(model, images, labels, cue, batch_size)


def export(model: nn.Module, file: str | Path) -> None:
    """Write what `load_model` gave as a .pt2 file, with its classes and input in about.json."""
    extras("export").export(model, file)


def timm_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of a run with --arch timm/NAME, for timm's model with as many classes."""
    return extras("timm_weights").timm_weights(model)


# The command

USUAL_OUT = "runs/evaluation"
TESTS = ["accuracy", "reliance", "shortcuts", "ood", "fourier", "texture", "pgd", "ece", "gradcam"]
Tests = dict[str, Callable[[Study, "Charts"], Paragraphs]]  # by name


def open_study(flags: argparse.Namespace, data: Data | None = None) -> Study:
    """Open the models that the flags name, and settle which data they are tested on."""
    # Unless --limit is given, `test_limit` becomes the limit that the runs had.
    args = argparse.Namespace(**vars(flags), holdout=False, test_limit=flags.limit)
    study = Study(args, data)
    study.rows = group_seeds(open_runs(study))

    folders = {Path(run.config["data_dir"]).expanduser() for run in study.runs()}
    if not args.data_dir and len(folders) == 1 and min(folders).is_dir():
        args.data_dir = folders.pop()
    args.data_dir = Path(args.data_dir or "data").expanduser()
    if study.rows and not args.predict and not args.export:  # those two need no test set
        choose_data(study)
        study.ensembles = make_ensembles(study)
        for model in study.models(ensembles=True):
            for member in model.members or [model]:
                datasets.place(member.network, args.device, cast(Run, model.run).config["arch"])
        if datasets.HAS_TOOLKIT:
            extras().share_frozen_networks(study)
    if args.model:
        extras("--model").add_foreign_models(study)
    return study


def record_settings(study: Study) -> None:
    """Begin the results with what is compared, with which flags, and on what machine."""
    results = study.results
    results["format_version"] = datasets.FORMAT_VERSION
    results |= datasets.environment(study.args.device)
    results["config"] = json.loads(json.dumps(vars(study.args), default=str))  # paths become text
    results["image_sizes"] = {name: row[0].view.size for name, row in study.rows.items()}
    results.setdefault("normalised", [])  # each --model whose images we normalise
    results["runs"] = {name: [] for name in study.rows}
    for name, row in study.rows.items():
        for run in (model.run for model in row if model.run):
            entry = {"path": str(run.path), "settings": run.settings, "script": run.script}
            results["runs"][name].append(entry | {"config": run.config, "data": run.record})


def shifted_sets(args: argparse.Namespace) -> dict[str, str]:
    """--ood, or else the test-only sets in the data folder. Each source -> its name for short."""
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


def no_shift_test(study: Study, charts: Charts) -> Paragraphs:
    raise NotApplicable("no shifted test set: give --ood a folder, imagenet-r or corruptions")


def all_tests(study: Study) -> dict[str, Tests]:
    """The tests behind each choice of --tests, in the order in which they run."""
    tests: dict[str, Tests] = {choice: {} for choice in TESTS}
    tests["accuracy"] = {"accuracy": accuracy_test, "training curves": training_curves}
    tests["fourier"] = {"fourier": fourier_test}
    tests["texture"] = {"texture": texture_test}
    tests["pgd"] = {"pgd": pgd_test}
    tests["ece"] = {"ece": partial(calibration_test, shift=None, name="test")}
    tests["gradcam"] = {"gradcam": grad_cam_test}

    shifts = shifted_sets(study.args)
    for shift, name in shifts.items():
        tests["ood"][f"ood {shift}"] = partial(shift_test, shift=shift, name=name)
        tests["ece"][f"ece on {shift}"] = partial(calibration_test, shift=shift, name=name)
    if not shifts:
        tests["ood"]["ood"] = no_shift_test

    for choice in study.args.tests:
        if not tests[choice]:
            need_the_toolkit(f"--tests {choice}")
    if datasets.HAS_TOOLKIT:
        for choice, more in extras().more_tests(study, shifts).items():
            tests[choice] |= more
    return tests


def run_tests(study: Study, charts: Charts, choice: str, tests: Tests) -> Paragraphs:
    """Run the tests behind one choice of --tests. None that fails can stop another."""
    sections: list[list[str]] = []
    refusals = {}
    for name, test in tests.items():
        try:
            with house_style():
                sections.append(list(test(study, charts)))
            yield from sections[-1]
        except NotApplicable as reason:
            refusals[name] = reason
        except (ValueError, OSError) as error:  # these have messages that are meant for the user
            study.leave_out(name, error, failed=True)
        except Exception as error:
            study.leave_out(name, f"{type(error).__name__}: {error}", failed=True)

    # A test that does not apply is only skipped, unless the user asked for it and got nothing.
    # Reliance is spared, since the diagnosis's commands ask for it on sets of any size.
    got_nothing = choice in study.args.tests and choice != "reliance" and not any(sections)
    is_a_named_set = choice == "ood" and bool(study.args.ood)
    for name, why in refusals.items():
        study.leave_out(name, why, failed=got_nothing or is_a_named_set)


def write_report(study: Study, charts: Charts, sections: list[str]) -> None:
    results = study.results
    title = "# What the models have learned"
    if study.args.dataset:
        title += f": {escape(Path(study.args.dataset).name)}"
    paragraphs = [title]
    if datasets.HAS_TOOLKIT:
        paragraphs += extras().verdicts(study)
    paragraphs += [f"**Warning:** {escape(warning)}" for warning in results["warnings"]]
    if any(len(row) > 1 for row in study.rows.values()):
        paragraphs.append("± is the standard deviation over seeds. Examples are the first seed's.")
    if len(charts.drawn) < len(study.rows):
        paragraphs.append(f"Figures have {len(charts.drawn)} models: a baseline, and the best.")
    if datasets.HAS_TOOLKIT:
        paragraphs += extras().describe_models(study)
    paragraphs += sections

    if results["failed"] or results["skipped"]:
        paragraphs.append("## Not run")
    for kind in ("failed", "skipped"):
        for name, why in results[kind].items():
            paragraphs.append(f"- {escape(name)} ({kind}): {escape(why)}")

    markdown = "\n\n".join(paragraphs) + "\n"
    charts.outputs.write_text("report.md", markdown)
    if datasets.HAS_TOOLKIT:
        extras().write_page(charts.outputs, markdown)


def compare(args: argparse.Namespace, data: Data | None = None) -> Json:
    """Do what `parse_args` describes. Returns the content of results.json.

    If you passed your own `data` to `train`, pass it here again.
    """
    study = open_study(args, data)
    args = study.args
    if args.predict or args.export:
        extras("--predict" if args.predict else "--export").predict_or_export(study)
        return study.results

    pages = ["report.html", "report.md"] if datasets.HAS_TOOLKIT else ["report.md"]
    job = f"the evaluation on {args.dataset or ', '.join(args.ood) or 'cue-conflict'}"
    outputs = Outputs(args.out, USUAL_OUT, job, "results.json", *pages)
    args.out = outputs.folder
    record_settings(study)
    charts = Charts(outputs, study)
    tests = all_tests(study)
    sections: list[str] = []
    try:
        for choice in TESTS:
            if choice in (args.tests or TESTS) or (choice == "ood" and args.ood):
                sections.extend(run_tests(study, charts, choice, tests[choice]))
                outputs.write_text("results.json", json.dumps(study.results, indent=1))
    finally:  # after an interruption too, with the tests that had finished
        outputs.write_text("results.json", json.dumps(study.results, indent=1))
        write_report(study, charts, sections)
        outputs.clear_stale("*.png")

    if "accuracy" in study.results:
        print(accuracy_table(study.results["accuracy"], study.rows), end="\n\n")
    if datasets.HAS_TOOLKIT:
        for paragraph in extras().verdicts(study):
            print(paragraph, end="\n\n")
    print(f"The report is {outputs.folder / pages[0]}")
    return study.results


HELP = """example:
  python evaluate.py runs/plain runs/inbiased --ood photos_from_elsewhere

--model, --predict, --export, --masks and the tests reliance and shortcuts need the toolkit.
"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s RUN [RUN ...] [--tests NAME ...] [--ood SOURCE ...] [other flags]",
        description=__doc__.splitlines()[0],
        epilog=HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    count = datasets.at_least(1, int)

    add = parser.add_argument_group("what to compare").add_argument
    add("runs", nargs="*", metavar="RUN", help="run folders, or model.pt files")
    add(
        "--model",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]SOURCE",
        help="timm/NAME, FILE.py:FUNCTION or FILE.pt2",
    )
    add("--arch", metavar="FILE.py:FUNCTION", help="the network of your own that the runs had")
    add(
        "--tests",
        nargs="+",
        action="extend",
        default=[],
        choices=TESTS,
        help="default: all that apply",
    )
    add("--out", type=Path, help=f"default: {USUAL_OUT}")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--batch-size", type=count, default=128, help="changes no result (default: 128)")

    add = parser.add_argument_group("in place of the tests").add_argument
    add("--predict", type=Path, metavar="FOLDER", help="classify its images into predictions.csv")
    add("--export", action="store_true", help="write model.pt2, which needs torch alone")

    add = parser.add_argument_group("data").add_argument
    add("--dataset", help="the set whose test images to use (default: the runs' own)")
    add(
        "--ood",
        nargs="+",
        action="extend",
        default=[],
        help=f"shifted test sets: folders, .csv lists, corruptions, {', '.join(datasets.SHIFTS)}",
    )
    add("--data-dir", help="where data sets and the cache are kept (default: the runs' own)")
    add("--limit", type=count, help="keep this many images of each test set, stratified")
    add("--sample", type=count, default=500, help="images for each point of a curve (default: 500)")
    datasets.add_reading_flags(add)

    add = parser.add_argument_group("tests").add_argument
    add("--masks", metavar="PATH", help="for reliance: white on the objects (default: the runs')")
    add("--styles", type=Path, help="a folder of paintings (default: generated textures)")
    add("--adain", type=Path, help="a folder with vgg_normalised.pth and decoder.pth")
    radii = [0.25, 0.5, 1, 2, 4, 8]
    add("--eps", type=float, nargs="+", default=radii, help="out of 255 (default: 0.25 to 8)")
    add("--pgd-steps", type=count, default=10, help="usually 10 (the default), 20 or 100")
    add("--restarts", type=count, default=1, help="PGD's random starts (default: 1)")
    add("--layer", help="the name of a --model's layer for Grad-CAM (default: its last map)")
    return parser


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    """Check the flags, and settle which data sets and which device they name."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if not all(0 <= eps <= 255 for eps in args.eps):
        parser.error("--eps must be from 0 to 255")
    folders = {"--styles": args.styles, "--adain": args.adain, "--predict": args.predict}
    for flag, folder in folders.items():
        if folder and not folder.is_dir():
            parser.error(f"{flag}: there is no folder {folder}")

    for key in ("masks", "columns", "images_dir"):
        if getattr(args, key):
            need_the_toolkit(datasets.flag_of(key))

    if args.dataset:
        args.dataset = datasets.locate(args.dataset)
    shifts = []
    for text in args.ood:
        shift = text if text == "corruptions" else datasets.locate(text)
        if shift not in shifts:
            shifts.append(shift)
    args.ood = shifts
    args.device = datasets.choose_device(args.device)
    return args


def main() -> None:
    with datasets.command_line("Any tests that had finished are in the report."):
        torch.backends.cudnn.benchmark = False  # the attack's batches shrink, to any size
        results = compare(parse_args())
    sys.exit(1 if results["failed"] else 0)


# The rest is plumbing. First, the mean and the spread over seeds.

Statistic = Callable[[list[float]], float | None]


def mean_or_none(numbers: list[float]) -> float | None:
    return statistics.mean(numbers) if numbers else None


def stdev_or_none(numbers: list[float]) -> float | None:
    return statistics.stdev(numbers) if len(numbers) > 1 else None


def combine(scores: Sequence[object], statistic: Statistic) -> object:
    """Apply a statistic to each number in scores of one shape, however deep it lies.

    So the mean of {"a": [1, None]} and {"a": [3, 5]} is {"a": [2, 5]}.
    """
    if isinstance(scores[0], dict):
        dicts = cast(list[dict[str, object]], scores)
        combined = {}
        for key in dicts[0]:
            combined[key] = combine([each.get(key) for each in dicts], statistic)
        return combined
    if isinstance(scores[0], list):
        lists = cast(list[list[object]], scores)
        return [combine(column, statistic) for column in zip(*lists, strict=True)]
    numbers = [score for score in scores if score is not None]
    return statistic(cast(list[float], numbers))


def summarise(runs: list[Json]) -> Json:
    """Each run's scores, and the mean and standard deviation of every number in them."""
    sd = combine(runs, stdev_or_none) if len(runs) > 1 else None
    return {"mean": combine(runs, mean_or_none), "sd": sd, "runs": runs}


# Tables, in Markdown in which users' text stays text

Keys = Sequence[str | int]  # the way to one number in a model's scores, such as ["hamming", 2]
# What Markdown may read as markup. An underscore is safe between two letters or digits.
SPECIAL = re.compile(
    r"""
    [\\`*\[\]<>|$&~]
    | (?<![^\W_]) _   # an underscore with no letter or digit before it
    | _ (?![^\W_])    # or with none after it
    """,
    re.VERBOSE,
)
OPENS_A_BLOCK = re.compile(r"^(\d*)([#+.)-])(?=[#\s])")  # a heading, or an item of a list


def escape(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    one_line = " ".join(datasets.legible(text).split())
    escaped = SPECIAL.sub(lambda found: "\\" + found[0], one_line)
    return OPENS_A_BLOCK.sub(r"\1\\\2", escaped)


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    lines = []
    for row in [header, rule, *rows]:
        cells = [escape(cell) for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def look_up(scores: object, keys: Keys) -> float | None:
    """Follow the keys through dictionaries and lists. None if there is no such number."""
    for key in keys:
        if isinstance(scores, list):
            scores = scores[int(key)]
        elif isinstance(scores, dict):
            scores = scores.get(key)
    return cast(float | None, scores)


def cell(row: Json, *keys: str | int) -> str:
    """A number's mean ± its standard deviation over seeds."""
    mean = look_up(row["mean"], keys)
    sd = look_up(row["sd"], keys)
    if mean is None:
        return "n/a"
    if sd is not None:
        return f"{mean:.1f} ± {sd:.1f}"
    if isinstance(mean, int):  # a count
        return f"{mean:,}"
    return f"{mean:.1f}"


def by_model(rows: Json, columns: Mapping[str, Keys], corner: str = "Model") -> str:
    """A line for each model. `columns` has each column's title, and the keys of its number."""
    lines = []
    for name, row in rows.items():
        lines.append([name, *(cell(row, *keys) for keys in columns.values())])
    return table([corner, *columns], lines)


# Figures

COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe-Ito
MARKERS = "osD^vP"  # so that colour is never the only key
STYLE: dict[RcKeyType, object] = {
    "text.parse_math": False,  # a class may be named $x$
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "lines.markersize": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
HEAT_COLOURS = "inferno"
WRONG = "✗"  # marks a wrong answer. A gallery draws a title that has it in red.

# A gallery's sizes, in inches
IMAGE_SIDE = 1.2
TITLED_ROW_HEIGHT = 1.5
LABEL_WIDTH = 1.6

GalleryRow = tuple[str, Tensor | Sequence[Tensor], Sequence[object]]  # a label, images, any titles
Scale = tuple[str, float, float]  # a heat map's label, and the values of its darkest and brightest
progress = partial(tqdm, delay=2, mininterval=1, leave=False)


@contextmanager
def house_style() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(STYLE):
        yield


def new_figure(width: float, height: float) -> Figure:
    """The sizes are in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def heat(shares: Tensor) -> Tensor:
    """Maps from 0 to 1 -> images from dark to bright."""
    from matplotlib import colormaps

    rgba = colormaps[HEAT_COLOURS](shares.cpu().numpy())  # ... x H x W x 4
    return torch.from_numpy(rgba[..., :3]).movedim(-1, -3)


class Figures:
    """Writes figures into a report's folder, and gives the Markdown that shows them."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        self.notes: list[str] = []  # names that the figure in hand could not hold

    def label(self, name: str, width: int = 16) -> str:
        """A name that is too long, or that the font cannot draw, refers to a note below."""
        from matplotlib.font_manager import findfont, get_font

        font = get_font(findfont("DejaVu Sans"))
        name = " ".join(datasets.legible(name).split())
        drawable = "".join(letter for letter in name if font.get_char_index(ord(letter)))
        if drawable == name and len(name) <= width:
            return name
        if name not in self.notes:
            self.notes.append(name)
        start = drawable[: width - len("…[99]")]
        return f"{start}…[{self.notes.index(name) + 1}]"

    @house_style()
    def gallery(self, name: str, rows: Sequence[GalleryRow], scale: Scale | None = None) -> str:
        """Write rows of images as a figure. With a `scale`, it has a colour bar for heat maps."""
        columns = max(len(images) for _, images, _ in rows)
        height = sum(TITLED_ROW_HEIGHT if titles else IMAGE_SIDE for _, _, titles in rows)
        figure = new_figure(IMAGE_SIDE * columns + LABEL_WIDTH, height)
        bare = {"xticks": [], "yticks": [], "frame_on": False}
        grid = figure.subplots(len(rows), columns, squeeze=False, subplot_kw=bare)

        for line, (label, images, titles) in zip(grid, rows, strict=True):
            wrapped = textwrap.fill(self.label(label, width=40), width=14)
            line[0].set_ylabel(wrapped, rotation=0, ha="right", size=9, parse_math=False)
            for axes, image in zip(line, images, strict=False):
                pixels = floats(image).permute(1, 2, 0).cpu().clamp(0, 1).numpy()
                last_shown = axes.imshow(pixels, HEAT_COLOURS, interpolation="nearest")
            for axes, title in zip(line, titles, strict=False):
                colour = "#C00000" if WRONG in str(title) else "black"
                axes.set_title(title, fontsize=8, color=colour)

        if scale:
            label, low, high = scale
            last_shown.set_clim(low, high)
            figure.colorbar(last_shown, ax=grid, label=label, fraction=0.03)
        return self.write(figure, name)

    def write(self, figure: Figure, name: str, dpi: int = 150) -> str:
        """Write the figure, and return the Markdown that shows it, with any notes below."""
        with self.outputs.write(f"{name}.png") as path:
            figure.savefig(path, dpi=dpi, bbox_inches="tight")
        notes = [f"[{number}] {note}" for number, note in enumerate(self.notes, start=1)]
        self.notes = []
        link = f"![{escape(name)}]({quote(name)}.png)"
        if not notes:
            return link
        return f"{link}\n\n{escape('; '.join(notes))}"


class Charts(Figures):
    """Figures that compare models. A model has one colour and one marker throughout a report."""

    def __init__(self, outputs: Outputs, study: Study) -> None:
        super().__init__(outputs)
        self.study = study

    @property
    def drawn(self) -> list[str]:
        """There is room for as many rows as there are colours: a baseline, and the best."""
        rows = self.study.rows
        names = list(rows)
        configs = {name: row[0].run.config for name, row in rows.items() if row[0].run}
        plain = [name for name, config in configs.items() if config["method"] == "plain"]
        baseline = min(plain, key=lambda name: bool(configs[name]["masks"]), default=names[0])
        scores = self.study.results.get("accuracy", {}).get("models")
        if scores:
            names.sort(key=lambda name: (name != baseline, -scores[name]["mean"]["accuracy"]))
        return [name for name in rows if name in names[: len(COLOURS)]]

    def look(self, name: str) -> Json:
        """Keywords for matplotlib."""
        index = self.drawn.index(name)
        return {"color": COLOURS[index], "marker": MARKERS[index % len(MARKERS)]}

    def plot(self, axes: Axes, result: Json, key: str, ticks: Sequence[float], label: str) -> None:
        """Each row's accuracies under `key`, in a band of one standard deviation, and chance."""
        for name in self.drawn:
            row = result["models"][name]
            look = self.look(name)
            mean = np.array(row["mean"][key], float)  # None becomes NaN, which is not drawn
            sd = np.array(row["sd"][key] if row["sd"] else 0, float)
            axes.plot(mean, clip_on=False, **look)
            axes.fill_between(range(len(mean)), mean - sd, mean + sd, fc=look["color"], alpha=0.2)
        axes.axhline(result["chance"], color="grey", linestyle=":", linewidth=1)
        axes.text(0, result["chance"], "chance", va="top", color="grey")
        axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=label, ylabel="Accuracy (%)", ylim=(0, None))

    def save(self, figure: Figure, name: str) -> str:
        """Write a chart with a legend of the models, and return the Markdown that shows it."""
        lines = []
        for row in self.drawn:
            lines += figure.axes[0].plot([], [], **self.look(row))  # for the legend alone
        labels = [self.label(row, width=40) for row in self.drawn]
        figure.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return self.write(figure, name, dpi=300)


# Files. Each is written whole, and replaces only what we wrote ourselves.


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`.

    It is locked while in use. So one that can be locked was left by a killed job, and is deleted.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(".partial-*"):
        with suppress(Timeout, OSError):  # another job may be using it, or may just have removed it
            if all(name.startswith(".") for name in os.listdir(other)):
                continue  # it is new, and may not have been locked yet
            with datasets.lock(other / ".lock", timeout=0):
                pass  # Windows could not delete the folder while we held its lock
            shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory("", ".partial-", folder) as name,
        datasets.lock(Path(name, ".lock")),
    ):
        yield Path(name)


def checksum(path: Path) -> str:
    """Of a file, or of all the visible files in a folder."""
    digest = hashlib.sha256()
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()


class Outputs:
    """The files of one `job`, such as a command on a data set. It replaces no others.

    With no `folder` given, it takes the `usual` one or, if that has any of these `names` from
    another job, the next with a number. .written.json has each file's job and checksums. A name in
    `own_jobs` counts as of that narrower job, so only that one may replace it.
    """

    def __init__(
        self,
        folder: Path | None,
        usual: str,
        job: str,
        *names: str,
        own_jobs: dict[str, str] | None = None,
    ) -> None:
        self.folder = Path(folder or usual)
        self.job = job
        self.own_jobs = own_jobs or {}
        self.fresh: set[str] = set()  # the names written by this very command
        number = 1
        while not folder and any(self.objection(name) for name in names):
            number += 1
            self.folder = Path(f"{usual}-{number}")
        self.check(*names)

    def written(self) -> dict[str, list[str]]:
        """Each name that we wrote in the folder -> its job, and then its checksums."""
        path = self.folder / datasets.WRITTEN
        return json.loads(path.read_bytes()) if path.exists() else {}

    def objection(self, name: str) -> str | None:
        """Why the file or folder of this name must not be replaced, if it must not."""
        path = self.folder / name
        if not path.exists():
            return None
        ours = self.own_jobs.get(name, self.job)
        job, *checksums = self.written().get(name, [ours])
        if job != ours:
            return f"{path} is from {job}"
        if checksum(path) not in checksums:
            return f"{path} is not as we wrote it"
        return None

    def check(self, *names: str) -> None:
        """Refuse now, before any work is done, if one of these could not be written."""
        for name in names:
            objection = self.objection(name)
            if objection:
                remedy = "move it, or choose another --out"
                raise Refusal(f"{objection}, and would be lost: {remedy}")

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """A place to write a file or a folder, which takes this name when it is whole."""
        self.check(name)
        with scratch(self.folder) as work:
            new = work / name
            yield new
            path = self.folder / name
            # If we are killed now, either the new or the old one is there. So both count as ours.
            entry = [self.own_jobs.get(name, self.job), checksum(new), checksum(path)]
            with datasets.replacing(self.folder / datasets.WRITTEN) as file:
                file.write(json.dumps(self.written() | {name: entry}).encode())
            if path.is_dir():
                os.replace(path, work / "old")
            os.replace(new, path)
        self.fresh.add(name)

    def write_text(self, name: str, text: str, encoding: str = "utf-8") -> None:
        with self.write(name) as path:
            path.write_bytes(text.encode(encoding, "replace"))

    def clear_stale(self, pattern: str) -> None:
        """Delete what this job wrote before, and has not written again."""
        for path in self.folder.glob(pattern):
            if path.name in self.fresh or self.objection(path.name):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


if __name__ == "__main__":
    main()
