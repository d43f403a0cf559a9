"""A study: models in rows, the test sets that they share, and what has been found so far."""

import argparse
import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ..data.copies import copied, depth, families, fingerprints, identities
from ..data.images import View, decode, native_size
from ..data.splits import Data, Split, stratified
from ..files import FORMAT_VERSION
from ..messages import blaming, note, some
from ..training.backbones import Backbone, is_own
from ..training.freezing import remember
from ..training.devices import place
from ..training.saved import DATA_OPTIONS, data_options, environment
from . import models
from .models import Loader, Model, NotApplicable, floats, predict

CORRUPTED = ("imagenet-c", "tiny-imagenet-c", "cifar10-c")  # a group is "corruption/severity"
Change = Callable[[Tensor], Tensor]
Finding = tuple[dict[str, Any], Any]  # a test's entry in results.json, and any pictures


@dataclass
class TestSet:
    classes: list[str]  # those that every model knows
    groups: list[str]
    split: Split  # its labels, groups and names
    images: dict[View, Tensor]
    outputs: dict[Model, Tensor]  # each model's index for each class
    about: dict[str, Any]
    planted: bool
    logits: dict[Model, Tensor] = field(default_factory=dict)

    def targets(self, model: Model) -> Tensor:
        return self.outputs[model][self.split.labels]

    def hits(self, model: Model) -> Tensor:
        return self.logits[model].argmax(1) == self.targets(model)

    def largest(self) -> Tensor:
        return max(self.images.values(), key=lambda images: images.shape[-1])

    def size(self) -> dict[str, Any]:
        choices = self.classes if self.classes[1:] else next(iter(self.outputs)).classes
        return {"images": len(self.split), "chance": 100 / len(choices)}


def combine(values: Sequence[Any], statistic: Any = statistics.mean, needs: int = 1) -> Any:
    """A statistic of each number in like results, however deep it lies."""
    if isinstance(values[0], dict):
        return {k: combine([v.get(k) for v in values], statistic, needs) for k in values[0]}
    if isinstance(values[0], list):
        return [combine(each, statistic, needs) for each in zip(*values, strict=True)]
    numbers = [value for value in values if value is not None]
    return statistic(numbers) if len(numbers) >= needs else None


def progress(items: Sequence[Any], name: str) -> Any:
    return tqdm(items, name, delay=2, mininterval=1, leave=False)


def corrupt(images: Tensor, name: str, severity: int, seeds: Iterator[int]) -> Tensor:
    import imagecorruptions

    size, changed = images.shape[-1], []
    large = F.interpolate(images, max(size, 32), mode="bilinear")  # the library's smallest size
    for image in (255 * large).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        np.random.seed(seed := next(seeds))
        own = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        changed.append(imagecorruptions.corrupt(image, severity, name, **own))
    large = torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2).to(images.device) / 255
    return F.interpolate(large, size, mode="bilinear", antialias=True)


class Study:
    """`sets` is datasets.py, and `load` opens a run's network."""

    def __init__(self, args: argparse.Namespace, sets: Any, load: Loader) -> None:
        runs, dead = models.open_runs(args.runs, load)
        if not runs and not args.model:
            raise ValueError([*dead.values(), "give at least one run folder, or a --model"][0])
        args = self.args = argparse.Namespace(**vars(args), holdout=False, test_limit=args.limit)
        folders = {Path(run.config["data_dir"]).expanduser() for run in runs}
        theirs = folders.pop() if len(folders) == 1 else Path("data")
        args.data_dir = Path(args.data_dir or (theirs if theirs.is_dir() else "data")).expanduser()

        self.sets, self.rows = sets, models.group_seeds(runs)  # a row is a model, or a run's seeds
        self.own: dict[str, Any] | None = None  # how the runs read --dataset, if it is theirs
        self.results: dict[str, Any] = {"warnings": [], "skipped": dead, "failed": {}}
        self.pictures: dict[tuple[str, ...], Any] = {}  # tensors, for the figures
        self.data, self.test_sets = dict[str, Data](), dict[Any, TestSet]()
        self.warn_all((f"left out {path}", reason) for path, reason in dead.items())
        if testing := runs and not args.predict and not args.export:
            self.choose_data(runs)
        self.ensembles = models.make_ensembles(self.rows, load) if testing else {}
        self.open_networks()
        named = [(m.run or name, m) for name, row in self.rows.items() for m in row]
        self.warn_all((name, each) for name, model in named for each in model.warnings)

    def models(self, ensembles: bool = False) -> list[Model]:
        return sum((self.rows | (self.ensembles if ensembles else {})).values(), [])

    def read(self, source: str, options: dict[str, Any] | None = None, **more: Any) -> Data:
        """A set as a run read it, but for its limit. With no options: all the test images."""
        args = self.args
        options = options and {key: options[key] for key in (*DATA_OPTIONS, "keep_together")}
        if (key := repr((source, options, more))) not in self.data:
            if options or not os.path.isabs(source):
                data = self.sets.plan(source, args.data_dir, **options or {}, **more)
            else:
                flags = args.data_dir, args.columns, args.images_dir
                data = self.sets.own_images(Path(source), *flags, more.get("together"))
            if os.path.isabs(source):
                data.grey_bits = depth(data.splits().values(), args.data_dir)
            self.data[key] = data
        return self.data[key]

    def recover(self, run: Model, source: str) -> Data | None:
        """The run's data, if `source`, read as the run read it, has exactly those images."""
        options, recorded = data_options(run.config), run.saved["data"]
        with suppress(ValueError, OSError):  # what can no longer be read has changed
            count = len(self.read(source, options).train)
            if min(count, options["limit"] or count) == recorded["train"]:
                if (key := repr((source, options, run.view))) not in self.data:
                    arguments = source, self.args.data_dir, run.view.size
                    self.data[key] = self.sets.load(*arguments, **options)
                same = self.data[key].describe()["sha256"] == recorded["sha256"]
                return self.data[key] if same else None
        return None

    def choose_data(self, runs: list[Model]) -> None:
        """Runs meet their own test set, made with their own options. Any other stays untouched."""
        args, trained_on = self.args, sorted({run.config["dataset"] for run in runs})
        there = [s for s in trained_on if s in self.sets.DATASETS or os.path.exists(s)]
        checksums = {run.saved["data"]["sha256"] for run in runs}
        if not args.dataset and trained_on[1:] and len(checksums) > 1:
            raise ValueError(f"the runs have different data ({some(trained_on)}): give --dataset")
        if not args.dataset and not there:
            raise ValueError(f"the runs' images ({trained_on[0]}) are not there: give --dataset")
        args.dataset, owners = args.dataset or there[0], []
        for run in runs:
            source = run.config["dataset"]
            may_have_moved = os.path.isabs(args.dataset) and source not in self.sets.DATASETS
            if source == args.dataset or may_have_moved:
                run.data = self.recover(run, args.dataset)
            run.at_home = run.data is not None
            if not run.at_home and source in there and source != args.dataset:
                run.data = self.recover(run, source)
            if not run.at_home and source == args.dataset:
                self.warn(f"{source} has changed since {run.run}: only new images are scored")
                args.columns = args.columns or run.config["columns"]
                args.images_dir = args.images_dir or run.config["images_dir"]
            elif not run.data and may_have_moved and source not in there and run.trained is None:
                self.warn(f"{run.run}: its training images are gone, and may be among these")
            if run.at_home or source == args.dataset and run.config["holdout"]:
                owners.append(data_options(run.config))
        for options in owners:
            if not options["label_noise"]:  # the test images then have no shortcut to counter
                options["counter_examples"] = 0.0
            if differing := [key for key in DATA_OPTIONS if options[key] != owners[0][key]]:
                flag = differing[0].replace("_", "-")
                raise ValueError(f"the runs differ in --{flag}, and so in their test sets")
            self.own, args.holdout = options, options["holdout"]
            if not args.limit and len({each["limit"] for each in owners}) == 1:
                args.test_limit = options["limit"]

    def open_networks(self) -> None:
        """Add a row for each --model [NAME=]SOURCE. The data gives what a network leaves open."""
        args, folders, sizes = self.args, [], [224]
        shifts = [shift for shift in args.ood if os.path.isabs(shift)]
        if args.model and (source := args.dataset or next(iter(shifts), None)):
            data = self.read(source, self.own)
            sizes = [self.sets.usual_size(source, data)]
            if os.path.isabs(source):
                sizes = [native_size(data.test), 224, *sizes]
                with suppress(ValueError):  # the training images may have more classes
                    data = data if self.own else self.read(source, together=False)
            if data.random_split and not self.own and args.dataset:
                self.warn(f"{source} has no test split: a model trained on it looks too good")
            folders = data.classes
        for text in args.model:
            named = re.fullmatch(r"([^:=]+)=(.+)", text)
            is_path = os.path.exists(text.partition(":")[0])  # such as lr=0.1/mine.py
            name, source = named.groups() if named and not is_path else (text, text)
            if name in self.rows and name != source:
                raise ValueError(f"two models are named {name}: give one another name")
            self.rows[name] = [
                models.open_network(source, folders, [*dict.fromkeys(sizes)], args.device)
            ]

    def trained_on(self, split: Split) -> Tensor:
        """Which images any model was trained on: the same, a copy, or one of the same subject."""
        data_dir, known = self.args.data_dir, dict[Any, Tensor]()
        ours, seen = identities(split, data_dir), torch.zeros(len(split), dtype=torch.bool)
        for model in self.models():
            parts = [model.data.train] if model.data else []
            with suppress(ValueError, OSError):  # as far as its training images can be found
                if model.run and not model.data:
                    data = self.read(model.config["dataset"], data_options(model.config))
                    parts = [data.train, data.test] if data.random_split else [data.train]
                elif not model.run and os.path.isabs(self.args.dataset or ""):
                    data = self.read(self.args.dataset, together=False)
                    parts = [] if data.random_split else [data.train]
            for part in parts:
                prints, listed = fingerprints(part, data_dir), model.trained
                if listed is not None:
                    prints = prints[torch.isin(identities(part, data_dir), listed).any(1)]
                known[id(part), len(prints)] = prints
            if model.trained is not None:
                seen |= torch.isin(ours, model.trained).any(1)
        seen |= copied(split, [*known.values()], data_dir) if known else False
        if split.subjects is not None:
            family = families(split, data_dir)
            seen = torch.isin(family, family[seen])
        return seen

    def prepare(self, split: Split, view: View, source: str, grey_bits: Any = None) -> Tensor:
        view = view._replace(grey_bits=grey_bits) if view.grey_bits is None else view
        return decode(split, view, self.args.data_dir, ("evaluate", source, len(split))).images

    def test_set(self, shift: str | None = None, sample: int | None = None, **more: Any) -> TestSet:
        """The test images, or a shifted set's, that are new and of classes that all models know."""
        args, source = self.args, shift or self.args.dataset
        if (key := (shift, sample, *more)) in self.test_sets:
            return self.test_sets[key]
        if not source:
            raise NotApplicable("there is no test set: give --dataset")
        data = self.read(source, None if shift else self.own, **more)
        outputs = {
            m: torch.tensor(models.match(data.classes, m.classes)) for m in self.models(True)
        }
        known, split = (torch.stack([*outputs.values()]) >= 0).all(0), data.test
        unknown = [data.classes[i] for i in (~known).nonzero()]
        if unknown and known[split.labels.unique()].sum() < 2:
            cause = f"{source} has fewer than two classes that all the models know"
            raise NotApplicable(f"{cause}: name its folders ({some(unknown)}) as they do")
        split = split[known[split.labels]] if unknown else split
        limit, copies = args.limit if shift else args.test_limit, 0
        if source in CORRUPTED and split.groups is not None:
            cells = [split.groups == group for group in split.groups.unique()]
            count = min(limit or args.sample, args.sample)
            rows = [cell.nonzero()[stratified(split.labels[cell], count), 0] for cell in cells]
            split, limit = split[torch.cat(rows)], None
        split = split.at_most(limit)
        if os.path.isabs(source) and (copies := int((seen := self.trained_on(split)).sum())):
            if copies == len(split):
                cause = f"all {copies} images from {source} were trained on, or are copies of such"
                raise ValueError(f"there is no score: {cause}. Give new ones")
            split = split[~seen]
        split, views = split.at_most(sample), {model.view for model in self.models()}
        images = {view: self.prepare(split, view, source, data.grey_bits) for view in views}

        present = torch.zeros_like(known).index_fill(0, split.labels, True)
        shifted = bool(shift) or data.planted and not (self.own or {}).get("label_noise")
        about = {"source": data.source, "random_split": data.random_split, "shifted": shifted}
        about |= {"images_in_all": len(data.test), "copies": copies, "unknown_classes": unknown}
        about |= {"classes": int(present.sum()), "classes_in_all": len(data.classes)}
        self.warn_all((source, each) for each in data.warnings if shift or not self.own)
        kept = present if shift else known
        classes = [data.classes[i] for i in kept.nonzero()]
        split = replace(split, labels=(kept.cumsum(0) - 1)[split.labels])
        outputs = {model: index[kept] for model, index in outputs.items()}
        test = TestSet(classes, data.groups, split, images, outputs, about, data.planted)
        return self.test_sets.setdefault(key, test)

    def corrupted(self) -> TestSet:
        """A sample of the test images under each corruption and severity, as logits alone."""
        with blaming("no corruptions", "run pip install imagecorruptions-imaug"):
            from imagecorruptions import get_corruption_names
        clean, parts = self.test_set(sample=self.args.sample), []
        count, cells = len(clean.split), [*product(get_corruption_names("all"), range(1, 6))]
        for name, severity in progress(cells, "corruptions"):
            change = partial(corrupt, name=name, severity=severity, seeds=cycle(range(count)))
            parts.append(self.logits(clean.images, change, ensembles=True))
        groups = torch.arange(len(cells)).repeat_interleave(count)
        names = [f"{name}/{severity}" for name, severity in cells]
        split = Split(torch.empty(len(groups), 0), clean.split.labels.repeat(len(cells)), groups)
        about = clean.about | {"shifted": True}
        about["images_in_all"] *= len(cells)
        logits = {model: torch.cat([part[model] for part in parts]) for model in parts[0]}
        return replace(clean, groups=names, split=split, about=about, logits=logits)

    def batch_size(self, view: View) -> int:
        """Above 224 pixels a batch has fewer images, so that it needs no more memory."""
        return max(1, int(self.args.batch_size * min(1, (224 / view.size) ** 2)))

    def logits(self, images: Any, change: Change = floats, ensembles: bool = False) -> Any:
        """Every model's, on the changed images. Models of one size share the work of changing."""
        logits: dict[Model, list[Tensor]] = {model: [] for model in self.models(ensembles)}
        for view, all_images in images.items():
            for batch in all_images.split(self.batch_size(view)):
                batch = change(batch.to(self.args.device) / 255)
                for model in (model for model in logits if model.view == view):
                    logits[model].append(predict(model.network, batch.clone(), len(batch)))
                    if logits[model][-1].log_softmax(1).isnan().any():
                        raise ValueError(f"the logits of {model.run or '--model'} are not finite")
        return {model: torch.cat(parts) for model, parts in logits.items()}

    def scored(self, shift: str | None = None) -> TestSet:
        if shift == "corruptions" and (shift, None) not in self.test_sets:
            self.test_sets[shift, None] = self.corrupted()
        test = self.test_set(shift)
        test.logits = test.logits or self.logits(test.images, ensembles=True)
        return test

    def sweep(self, test: TestSet, changes: list[Change]) -> dict[Model, list[float]]:
        scores = defaultdict(list)
        for change in progress(changes, "settings"):
            for model, logits in self.logits(test.images, change).items():
                hits = logits.argmax(1) == test.targets(model)
                scores[model].append(100 * int(hits.sum()) / len(hits))
        return scores

    def measure(self, function: Callable[[Model], Any], ensembles: bool = False) -> dict[str, Any]:
        """For each row, each model's result, and their mean and standard deviation."""
        rows = {}
        for name, row in (self.rows | (self.ensembles if ensembles else {})).items():
            runs = [function(model) for model in row]
            sd = combine(runs, statistics.stdev, 2) if runs[1:] else None
            rows[name] = {"mean": combine(runs), "sd": sd, "runs": runs}
        return rows

    def run(self, tests: dict[str, dict[str, Any]]) -> Iterator[None]:
        """Fill in the results, pausing after each word of --tests. See `plan_tests`."""
        args, results = self.args, self.results
        results |= {"format_version": FORMAT_VERSION, **environment(torch.device(args.device))}
        results["config"] = json.loads(json.dumps(vars(args), default=str))
        results["image_sizes"] = {name: row[0].view.size for name, row in self.rows.items()}
        runs = {m: {"path": str(m.run), "settings": m.settings} for m in self.models() if m.run}
        results["runs"] = {n: [runs[m] | m.saved for m in r if m.run] for n, r in self.rows.items()}
        for model in (model for model in self.models(ensembles=True) if model.run):
            place(model.network, args.device, not is_own(model.config["arch"]))
            for part in model.network.modules() if model.config["freeze"] == 1 else ():
                if isinstance(part, Backbone) and "forward" not in vars(part):
                    remember(part, args.data_dir)
        asked = [*args.tests, "ood"] if args.ood else args.tests
        for word in (word for word in tests if word in asked or not args.tests):
            reasons = {}
            for name, ((*parents, key), test) in tests[word].items():
                with self.carrying_on(name):
                    try:
                        found, pictures = test(self)
                    except NotApplicable as reason:
                        reasons[name], found = reason, {}
                    if found:
                        parent = results.setdefault(parents[0], {}) if parents else results
                        parent[key], self.pictures[*parents, key] = found, pictures
            # Of what was asked for, each shifted set must run, and some part of any other test.
            is_error = word in asked and len(reasons) == len(tests[word]) and word != "reliance"
            for name, why in reasons.items():
                self.leave_out(name, why, failed=is_error or word == "ood" and bool(args.ood))
            yield

    def warn(self, message: str) -> None:
        if message not in self.results["warnings"]:
            self.results["warnings"].append(message)
            note(message, "warning")

    def warn_all(self, warnings: Iterable[tuple[Any, str]]) -> None:
        """Pairs of who and what. A warning that several share is given once."""
        sharing = defaultdict(list)
        for who, message in warnings:
            sharing[message].append(who)
        for message, about in sharing.items():
            self.warn(f"{some(about)}: {message}")

    def leave_out(self, name: str, reason: Any, failed: bool) -> None:
        reason = " ".join(str(reason).split())
        self.results["failed" if failed else "skipped"][name] = reason
        note(f"{name}: {reason}", "error" if failed else "skipped")

    @contextmanager
    def carrying_on(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in one test is recorded in a line, and the others still count."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
            self.leave_out(name, f"{kind}{error}", failed=True)
