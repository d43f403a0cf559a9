"""The runs behind the manual's tables and pictures, and the programs that work through them."""

import argparse
import json
import math
import re
import shlex
import tomllib
from dataclasses import replace
from pathlib import Path

import baselines
import departures
import figures
import plans
import pytest
import record
import reproduce
import table
import torch
from plans import Cell, Run
from tiny_runs import TINY, curve, picture, weights

import datasets
import entropic_aug
import evaluate
import inbiased
from evaluate import settings

ROOT = Path(__file__).parents[1]
SCRIPTS = {
    "inbiased.py": inbiased,
    "entropic_aug.py": entropic_aug,
    "benchmarks/baselines.py": baselines,
    "benchmarks/canny.py": inbiased,
    "evaluate.py": evaluate,
}
PAPER = plans.TIERS["paper"]
CPU = plans.TIERS["cpu"]
NO_OPTIONS = argparse.Namespace(bf16=False, compile=False, device=None)
RUNS = [run for tier in plans.TIERS for run in reproduce.runs_of(tier)]
FACES = "--arch mlp --image-size 8 --epochs 4 --batch-size 4 --lr 0.01"


def planned(run, seed=0):
    return reproduce.command_of(run, seed, NO_OPTIONS)


@pytest.fixture
def results(tmp_path, monkeypatch):
    """An empty checkout, whose commands run in this process."""

    def call(command):
        script = SCRIPTS[command[1]]
        monkeypatch.setattr("sys.argv", command[1:])
        try:
            script.main()
        except SystemExit as end:
            if end.code:
                raise record.subprocess.CalledProcessError(1, command) from end

    (tmp_path / "results").mkdir()
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "README.md").write_text("<!-- table: tiny -->\n<!-- end -->\nText stays.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(record, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(record.subprocess, "check_call", call)
    monkeypatch.setattr(record.platform, "processor", lambda: "a CPU")
    monkeypatch.setattr(table, "pages", lambda: [tmp_path / "README.md"])
    monkeypatch.setattr("torch.set_flush_denormal", lambda on: None)
    return tmp_path / "results"


@pytest.fixture
def faces(results):
    """A CSV list with groups, in the empty checkout."""
    Path("faces").mkdir()
    lines = ["path,label,group,split"]
    for i in range(24):
        picture(i % 2, i).save(f"faces/{i}.png")
        sex, hair = ("female", "male")[i % 2], ("blond", "not blond")[i // 2 % 2]
        lines.append(f"{i}.png,{sex},{hair},{'train' if i < 12 else 'test'}")
    Path("faces/list.csv").write_text("\n".join(lines))
    return "faces/list.csv"


def offer(monkeypatch, cells):
    """Make this table the whole of the cpu tier."""
    monkeypatch.setitem(plans.TIERS, "cpu", {"tiny": cells})
    for run in plans.runs_of(cells):
        monkeypatch.setitem(plans.RUNS, run.name, run)
    monkeypatch.setitem(table.TABLES, "tiny", lambda: table.of_tier("cpu", "tiny", cells))


# The plans, against the records and the pictures


def test_the_cpu_tier_has_no_run_of_the_papers_size():
    assert not set(reproduce.runs_of("cpu")) & set(reproduce.runs_of("paper"))


def test_a_name_stands_for_one_command():
    commands = {(run.name, run.command) for run in RUNS}
    assert len(commands) == len({name for name, _ in commands})


def test_each_record_belongs_to_a_tier_and_is_in_its_data_sets_folder():
    names = {f"{run.name}-{seed}" for run in RUNS for seed in range(run.seeds)}
    for path in record.RESULTS.rglob("*.json"):
        if path.relative_to(record.RESULTS).parts[0] not in (
            "speed",
            "diagnoses",
            "advice",
            "cures",
        ):
            assert path.stem in names, "add it to a file in tables/, or delete it"
            assert path.parent == record.folder_for(record.read(path))


def test_the_tuning_tier_alone_is_scored_on_held_out_images():
    for tier in plans.TIERS:
        for run in reproduce.runs_of(tier):
            if record.trains(run.script):
                held_out = "--holdout" in run.command
                assert held_out == (tier == "tuning"), run.name


def stale_settings(found, args):
    """The settings of a record, just as it has them, that `args` would not give today."""
    steps = datasets.step_count(found["data"]["train"], args.batch_size)
    steps = min(steps, vars(args).get("epoch_steps") or steps)
    epochs = args.epochs or datasets.epoch_count(steps, args.least_epochs, args.least_steps)
    config = vars(args) | {"epochs": epochs}
    today = settings(json.loads(json.dumps(config).replace(f"{Path.cwd()}/", "")))
    recorded = settings(found["config"])
    # Before there was a setting, a run did without it.
    absent = {key: value for key, value in today.items() if not value}
    absent |= {"optimiser": "sgd", "find_copies": True}

    gone = {key for key in recorded.keys() - today.keys() if recorded[key]}
    changed = {key for key in today if today[key] != (absent | recorded).get(key)}
    if args.method == "plain":  # it has no peer to align with
        changed.discard("decision_weights")
    if args.preset == "pretrained":  # which a record may call "fast"
        changed.discard("preset")
    # The data decides these. No recorded set is oblong or deep grey, or needs a split of ours.
    by_the_data = {"grey_bits", "whole", "head_boost", "split_rule", "keep_together"}
    return (gone | changed) - by_the_data


@pytest.mark.parametrize(
    "change, stale",
    [
        ({}, set()),
        ({"noise": 0.0}, set()),
        ({"noise": 0.025, "entropic_encoder": True}, {"noise", "entropic_encoder"}),
        ({"epochs": 5}, {"epochs"}),
        ({"gamma": 0.1, "seed": 1}, {"gamma", "seed"}),
    ],
)
def test_a_stale_record_is_noticed(change, stale):
    run = CPU["entropic-5"]["Entropic"]["colored-patch-cifar10"].run
    found = table.records(run)[0]
    found["config"] |= change
    assert stale_settings(found, entropic_aug.parse_args(planned(run)[1:])) == stale


def test_each_record_was_made_by_its_command(tmp_path, monkeypatch):
    """And each command parses. A changed preset makes the records of its runs stale."""
    monkeypatch.chdir(tmp_path)
    for path in {Path(word) for run in RUNS for word in planned(run)}:
        if path.parts[0] in ("data", "runs"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch() if path.suffix == ".csv" else path.mkdir(exist_ok=True)

    stale = {}
    for run in dict.fromkeys(RUNS):
        args = SCRIPTS[run.script].parse_args(planned(run)[1:]) if run.script in SCRIPTS else None
        if run.script == "benchmarks/canny.py":
            args.edges = "custom"
        for seed, found in table.records(run).items():
            if record.trains(run.script):
                assert found["config"]["dataset"] == args.dataset.removeprefix(f"{tmp_path}/")
                args.seed = seed
                stale[f"{run.name}-{seed}"] = stale_settings(found, args)
            else:
                command = re.sub(r" --device \S+$", "", found["command"])
                assert shlex.split(command) == ["python", *planned(run, seed)]
    assert not {name: keys for name, keys in stale.items() if keys}


def test_each_picture_has_a_generator():
    """In figures.py, or in another benchmark that writes into docs/figures."""
    scripts = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("benchmarks/**/*.py"))
    elsewhere = re.findall(r"figures\W+([\w-]+)\.png", scripts)
    pictures = {path.stem for path in ROOT.glob("docs/**/*.png")}
    assert pictures == {*figures.FIGURES, *elsewhere}


def test_a_cell_takes_the_nearest_of_its_settings():
    file = """
        columns = ["x", "y"]
        name = "{set}-run"
        command = "inbiased.py --dataset {set}"
        seeds = 2
        column.y = { set = "why", seeds = 3 }
        row.A = { published = [1.5, nan] }
        row.B = { seeds = 4, column.y.seeds = 5 }
    """
    cells = plans.read_table(tomllib.loads(file))
    assert [run.seeds for run in plans.runs_of(cells)] == [2, 3, 4, 5]
    assert cells["A"]["y"] == Cell(Run("why-run", "inbiased.py --dataset why", 3))
    assert (cells["A"]["x"].published, cells["A"]["x"].theirs) == (1.5, cells["A"]["x"].run)


def test_the_readmes_row_can_be_added():
    (row,) = re.findall(r"```toml\n(.*?)```", (ROOT / "benchmarks/README.md").read_text(), re.S)
    text = (plans.FOLDER / "cpu/inbiased-10.toml").read_text(encoding="utf-8")
    *_, added = plans.read_table(tomllib.loads(text + row)).values()
    cell = added["tinted-stl10"]
    assert inbiased.parse_args(planned(cell.run)[1:]).epochs == 6 and cell.published is None


def test_every_cell_of_a_table_beside_the_papers_finds_its_published_figure():
    for name in ("inbiased-10", "narrow", "entropic-2", "entropic-3", "entropic-5", "entropic-6"):
        assert all(cell.published for row in CPU[name].values() for cell in row.values()), name


# The tables


def keep(results, name, accuracy, **config):
    (results / "set").mkdir(exist_ok=True)
    result = {"test_accuracy": accuracy, "test_accuracy_by_network": {"rgb": accuracy}}
    result["config"] = {"dataset": "set", "method": "plain", "arch": "resnet18-cifar"} | config
    result["data"] = {"source": "official files"}
    (results / "set" / f"{name}.json").write_text(json.dumps(result))


def test_a_table_shows_only_what_ran(results):
    ran, once, never = (Run(name, "inbiased.py", seeds=3) for name in ("ran", "once", "never"))
    for name, accuracy in {"ran-0": 10, "ran-1": 20, "ran-2": 60, "once-0": 7}.items():
        keep(results, name, accuracy)
    cells = {
        "A": {"x": Cell(ran, published=12.34), "y": Cell(never), "z": Cell(never, published=5)},
        "B": {"x": Cell(never), "y": Cell(never), "z": Cell(never)},
        "C": {"x": Cell(never), "y": Cell(never), "z": Cell(once)},
    }
    assert table.results(cells).splitlines() == [
        "|  | x | z |",
        "| --- | --- | --- |",
        "| A | 30.0 ± 26.5 (3) *[12.3]* |  |",
        "| C |  | 7.0 |",
    ]


def test_a_table_counts_the_cells_that_have_not_run(results):
    cells = {"A": {"x": Cell(Run("ran", "inbiased.py")), "y": Cell(Run("never", "inbiased.py"))}}
    keep(results, "ran-0", 10)
    assert "Cells that have not been run: 1." in table.of_tier("cpu", "tiny", cells)
    keep(results, "never-0", 10)
    assert table.of_tier("cpu", "tiny", cells) == table.results(cells)


def test_a_papers_table_appears_once_it_has_a_record(results):
    assert "|" not in table.at_the_papers_size()
    keep(results, "stl10-paper-plain-0", 80)
    caption, rows, differences, rest = table.at_the_papers_size().split("\n\n")
    assert "Table 8" in caption and "reproduce.py paper" in rest
    assert rows == "|  | stl10 |\n| --- | --- |\n| Baseline | 80.0 *[81.0]* |"
    assert differences == "These runs have the paper's settings."


def test_a_table_lists_every_setting_that_differs_from_the_papers(results):
    """Even one that no code here has heard of, and even if only one seed has it."""
    cells = CPU["inbiased-10"]
    same = {"arch": "mlp", "lr": 0.01, "clip": 0.0, "seed": 2, "flip": False}
    keep(results, "colored-mnist-fg-fast-plain-0", 10, **same | {"epochs": 3})
    keep(results, "colored-mnist-fg-fast-plain-1", 10, **same | {"epochs": 3, "novel": True})
    keep(results, "colored-mnist-bg-fast-plain-0", 10, **same | {"epochs": 3, "clip": 2.0})
    assert departures.of_table(cells).splitlines()[2:] == [
        "- All: `--epochs 3` *[100]*",
        "- colored-mnist-fg: `--novel`",
        "- colored-mnist-bg: `--clip 2`",  # our preset has it, but the paper has not
    ]


def test_no_published_figure_stands_without_the_papers_settings():
    for cells in (cells for tier in plans.TIERS.values() for cells in tier.values()):
        every = [cell for row in cells.values() for cell in row.values()]
        compared = {cell.run for cell in every if cell.theirs}
        assert {cell.run for cell in every if cell.published is not None} == compared


def test_the_narrow_runs_change_only_the_width_and_the_batch():
    for row in CPU["narrow"].values():
        for name in figures.PATCHES:
            cell = row[name]
            ours = vars(SCRIPTS[cell.run.script].parse_args(planned(cell.run)[1:]))
            theirs = departures.papers_settings(cell.theirs)
            keys = ours.keys() - departures.NO_DIFFERENCE - {"bf16"}
            changed = {key for key in keys if ours[key] != theirs[key]}
            assert changed == {"width", "batch_size", "epochs", "epoch_steps"}
            assert ours["epochs"] * ours["epoch_steps"] == 100 * (50_000 // 128)


def test_the_curve_beside_the_authors_code_is_our_records():
    found = record.read(record.find("colored-mnist-fg-paper-inbiased-0"))
    figures = [found["test_accuracy_by_epoch"][epoch - 1] for epoch in (1, 10, 20, 30, 40, 100)]
    figures.append(found["test_accuracy_by_network"]["shape"])
    row = " | ".join(f"{figure:.1f}" for figure in figures)
    assert f"| Ours | {row} |" in (ROOT / "docs/results.md").read_text(encoding="utf-8")


# Running them


@pytest.mark.parametrize("tier", ["cpu", "paper"])
@pytest.mark.parametrize("processes", [1, 2, 7])
def test_ranks_share_the_runs_and_an_evaluation_follows_its_own(tier, processes):
    runs = reproduce.runs_of(tier)
    shares = [reproduce.share(runs, rank, processes) for rank in range(processes)]
    names = [(run.name, seed) for jobs in shares for run, seed in jobs]
    assert sorted(names) == sorted({(run.name, seed) for run in runs for seed in range(run.seeds)})
    for jobs in shares:
        assert len(jobs) > len(names) / processes / 2
        for i, job in enumerate(jobs):
            assert all(need in jobs[:i] for need in reproduce.needed(*job))


def test_one_diagnosis_comes_before_all_the_seeds_that_use_its_masks(results, monkeypatch, capsys):
    pets = "--dataset data/pets/list.csv"
    marks = Run("pets-marks", f"diagnose.py {pets} --find marks")
    run = Run("pets-fast-plain-masked", f"inbiased.py {pets} --masks runs/pets-marks-0/masks", 2)
    scored = Run("pets-groups", "evaluate.py runs/pets-fast-plain-masked-{seed}", 2)
    monkeypatch.setattr(plans, "RUNS", {each.name: each for each in (marks, run)})
    offer(monkeypatch, {"Masked": {"Accuracy": Cell(scored)}})
    assert reproduce.share(reproduce.runs_of("cpu"), rank=1, processes=2) == []

    def commands():
        reproduce.main(["cpu", "--dry-run", "--bf16"])
        return dict(line.split(": python ") for line in capsys.readouterr().out.splitlines())

    found = commands()
    names = [f"pets-{name}-{seed}" for seed in "01" for name in ("fast-plain-masked", "groups")]
    assert next(iter(found)) == "pets-marks-0" and found.keys() == {"pets-marks-0", *names}
    assert found["pets-marks-0"] == "diagnose.py --dataset data/pets/list.csv --find marks"
    assert found[names[2]].endswith("--masks runs/pets-marks-0/masks --seed 1 --bf16")

    for name in ("pets-marks-0", *names[:3]):  # records from another machine, with no folders
        keep(results, name, 50)
    assert [*commands()] == ["pets-marks-0", *names[2:]]
    Path("runs/pets-marks-0").mkdir(parents=True)
    Path("runs/pets-marks-0/results.json").touch()
    assert [*commands()] == names[2:]


def test_it_stops_in_time_goes_on_skips_and_writes_the_page(results, monkeypatch, capsys):
    good = Run("good", f"inbiased.py {TINY} --epochs 2", seeds=2)
    bad = Run("bad", "inbiased.py --dataset mnst")
    offer(monkeypatch, {"Row": {"A": Cell(good, published=12.3), "B": Cell(bad)}})
    reproduce.main(["cpu", "--time-limit", "0"])
    assert "3 runs left" in capsys.readouterr().out
    assert "reproduce.py cpu --tables tiny" in Path("README.md").read_text()

    assert not record.record("good-0", planned(good), time_limit=0)
    first_epoch = Path("runs/good-0/metrics.jsonl").read_text()
    with pytest.raises(SystemExit, match="these failed.*: bad-0$"):
        reproduce.main(["cpu"])
    assert Path("runs/good-0/metrics.jsonl").read_text().startswith(first_epoch)
    a, b = (record.read(results / f"drawn-digits/good-{s}.json")["test_accuracy"] for s in "01")
    row = f"| Row | {(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f} (2) *[12.3]* |"
    assert Path("README.md").read_text().endswith("<!-- end -->\nText stays.")
    assert row in Path("README.md").read_text().splitlines()

    capsys.readouterr()
    reproduce.main(["cpu", "--dry-run"])
    assert capsys.readouterr().out == "bad-0: python inbiased.py --dataset mnst --seed 0\n"


def test_a_finished_run_is_only_recorded(results, faces):
    command = ["inbiased.py", "--dataset", faces, *FACES.split()]
    result = inbiased.train(inbiased.parse_args([*command[1:], "--out", "runs/mine"]))
    written = Path("runs/mine/checkpoint.pt").stat().st_mtime_ns
    keep(results, "mine", -1)  # the name's last use, on another data set
    assert record.record("mine", command)
    assert Path("runs/mine/checkpoint.pt").stat().st_mtime_ns == written
    assert [*results.glob("*/*")] == [results / "faces/mine.json"]
    found = record.read(results / "faces/mine.json")
    assert found["test_accuracy_by_epoch"][3:] == [result["test_accuracy"]]
    assert found["config"]["dataset"] == faces
    assert found["commit"] == record.commit()


def test_a_diagnosis_gets_no_flag_but_its_folder(results, monkeypatch):
    def diagnose(command):
        assert command[1:] == [*planned(run), "--out", "runs/found"]
        Path("runs/found").mkdir(parents=True)
        Path("runs/found/results.json").write_text('{"suspects": ["marks"]}')

    run = Run("found", "diagnose.py --dataset data/planted/stamp --find marks")
    monkeypatch.setattr(record.subprocess, "check_call", diagnose)
    assert record.record("found", planned(run), time_limit=10)
    assert record.read(results / "stamp/found.json")["suspects"] == ["marks"]


def test_the_cells_of_an_evaluation_find_their_figures(faces, monkeypatch):
    text = (plans.FOLDER / "paper/inbiased-10-celeba.toml").read_text(encoding="utf-8")
    text = text.replace("--dataset skewed-celeba", f"--dataset {faces} {FACES}")
    file = tomllib.loads(text.replace("seeds = 3", "seeds = 1"))
    needs = {name: Run(name, **about) for name, about in file["needs"].items()}
    monkeypatch.setattr(plans, "RUNS", needs)
    cells = plans.read_table(file)
    offer(monkeypatch, cells)
    reproduce.main(["cpu"])
    for name, row in PAPER[
        "inbiased-10"
    ].items():  # the same rows, as the runs themselves score them
        overall, *groups = (table.scores(cell)[0] for cell in cells[name].values())
        own = row["tinted-stl10"]
        run = needs[own.run.name.replace("tinted-stl10", "skewed-celeba")]
        assert [overall] == table.scores(replace(own, run=run))
        assert overall == pytest.approx(sum(groups) / 4)
    assert len({table.scores(row["Overall"])[0] for row in cells.values()}) > 1


@pytest.mark.parametrize(
    "name",
    [
        "colored-mnist-both-paper-inbiased",
        pytest.param("tiny-imagenet-paper-inbiased-trades", marks=pytest.mark.slow),
        "located-patch-cifar10-paper-entropic",
        "bar-paper-entropic",
    ],
)
def test_a_run_of_the_papers_size_trains_all_its_networks(name, results, monkeypatch):
    run = next(run for run in RUNS if run.name == name)
    digits = datasets.load("drawn-digits", image_size=16, limit=10)
    digits.train = digits.val = digits.test = digits.test[torch.arange(2)]
    monkeypatch.setattr(datasets, "load", lambda *args, **kwargs: replace(digits))
    command = [*planned(run), "--epochs", "2", "--batch-size", "2", "--weights", "none"]
    if run.script == "entropic_aug.py":
        command += ["--width", "0.0625"]

    out = Path("runs", name)
    assert not record.record(name, command, time_limit=0)
    before = weights(out)
    assert record.record(name, command)
    moved = {
        key.split(".")[0]
        for key, after in weights(out).items()
        if key.endswith("weight") and not torch.equal(after, before[key])
    }
    assert moved == {key.split(".")[0] for key in before} and len(moved) > 1
    assert all(math.isfinite(value) for value in curve(out)[-1].values() if value is not None)
