"""Open the runs of our scripts, and sort them into the rows of a comparison."""

import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor, nn

from .. import Data, View, datasets
from ..saved import Config, settings
from .inputs import Methods
from .models import Ensemble


@dataclass(eq=False)
class Run:
    """What is known of a model's training, if one of our scripts trained it."""

    path: Path  # as it was given: the folder, or a file in it
    script: str
    config: Config
    data_record: datasets.DataRecord
    history: list[datasets.Metrics]
    trained: Tensor | None  # the identities of its training images, if it recorded them
    data: Data | None = None  # what it was trained and tested on, if that is still there unchanged

    @property
    def settings(self) -> dict[str, object]:
        """Those that decide what it learned, with the size and the epochs that it really had."""
        found = settings(self.config)
        found["image_size"] = self.data_record["image_size"]
        found["epochs"] = len(self.history) or self.config["epochs"]
        return found


@dataclass(eq=False)
class Model:
    """A network, with what is needed to score it. It can be a dictionary's key."""

    network: nn.Module
    classes: list[str]  # the name of each output
    view: View  # how an image file is made into its input
    run: Run | None = None  # None for a --model
    warnings: list[str] = field(default_factory=list)
    is_ensemble: bool = False
    # Of a --model:
    is_normalised: bool = False  # by us, as its makers' settings say
    has_assumed_order: bool = False  # it names no classes, so they are the data's


# By name. A row is one model, or runs that differ only in their seed.
Rows = dict[str, list[Model]]


def folder_of(path: Path) -> Path:
    """A run's folder, given that or a file in it."""
    return path if path.is_dir() else path.parent


def read_history(folder: Path) -> list[datasets.Metrics]:
    file = folder / "metrics.jsonl"
    if not file.exists():
        return []
    return [json.loads(line) for line in file.read_text().splitlines()]


def read_warnings(folder: Path, epochs_done: int) -> list[str]:
    if (folder / "result.json").exists():
        warnings = datasets.read_saved(folder / "result.json").get("warnings", [])
        # A study counts the copies of training images for itself, so a run's warning about them
        # is dropped. result.json keeps only the text, so nothing else can tell that one apart.
        return [warning for warning in warnings if "training image" not in warning]
    if (folder / "checkpoint.pt").exists():
        return [f"the run is unfinished: this is its epoch {epochs_done}"]
    return []


def open_run(path: Path, methods: Methods) -> Model:
    saved = datasets.read_saved(path)
    config = saved["config"]
    network = methods.load(path)
    history = read_history(folder_of(path))
    return Model(
        network,
        classes=saved["data"]["classes"],
        view=View(saved["data"]["image_size"], config["grey_bits"], whole=bool(config["whole"])),
        run=Run(path, saved["script"], config, saved["data"], history, saved.get("trained")),
        warnings=read_warnings(folder_of(path), len(history)),
    )


def open_runs(paths: list[str], methods: Methods) -> tuple[list[Model], dict[str, str]]:
    """The runs that open, and why any others do not: runs/* takes in whatever lies there."""
    by_file: dict[Path, Path] = {}  # a run that is given twice is opened once
    for text in paths:
        path = Path(text)
        file = path / "model.pt" if path.is_dir() else path
        by_file.setdefault(file.resolve(), path)

    models = []
    reasons = {}
    for file, path in by_file.items():
        try:
            if file.exists() or not holds_a_report(path):
                models.append(open_run(path, methods))
        except (ValueError, OSError) as error:
            if not path.exists():
                raise
            reasons[str(path)] = str(error)
    return models, reasons


def holds_a_report(folder: Path) -> bool:
    """Whether this is the output of an evaluation, a diagnosis or --predict."""
    return (folder / "results.json").exists() or (folder / "predictions.csv").exists()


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


def runs_of(models: list[Model]) -> list[Run]:
    return [model.run for model in models if model.run]


def recipe(run: Run) -> str:
    """All that a run was made from, but for its seed."""
    unseeded = run.settings | {"seed": None}
    return repr((sorted(unseeded.items()), run.data_record["sha256"], run.data_record["classes"]))


def group_seeds(models: list[Model]) -> Rows:
    """Name the rows of a comparison. Runs that differ only in their seed share one."""
    groups = defaultdict(list)
    times_seen: Counter[tuple[str, int]] = Counter()
    for model, run in zip(models, runs_of(models), strict=True):
        recipe_and_seed = recipe(run), run.config["seed"]
        times_seen[recipe_and_seed] += 1
        repeat = times_seen[recipe_and_seed]  # a seed that comes twice starts another row
        groups[recipe(run), repeat].append(model)

    names = [short_name(runs_of(row)) for row in groups.values()]
    rows = {}
    for name, row in zip(names, groups.values(), strict=True):
        if names.count(name) > 1:
            name = str(runs_of(row)[0].path)
        rows[name] = row
    return rows


def make_ensembles(rows: Rows, methods: Methods) -> Rows:
    """More rows: each run's own networks together, and each row's seeds together."""
    ensembles = {}
    for name, row in rows.items():
        own_ensembles = []
        for model, run in zip(row, runs_of(row), strict=True):
            network = methods.load_ensemble(run.path, run.config)
            if network is not None:
                own_ensembles.append(replace(model, network=network, is_ensemble=True))
        if own_ensembles:
            ensembles[name + methods.ensemble_suffix] = own_ensembles

        if len(row) > 1:
            network = Ensemble([model.network for model in row])
            deep_ensemble = replace(row[0], network=network, is_ensemble=True)
            ensembles[f"{name}, DeepEnsemble of {len(row)}"] = [deep_ensemble]
    return ensembles
