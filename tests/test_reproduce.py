"""The list of runs behind the papers' tables, and the program that works through it."""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path

import baselines
import papers
import pytest
import record
import reproduce
import table
from tiny_runs import TINY, picture

import datasets
import entropic_aug
import evaluate
import inbiased

ROOT = Path(__file__).parents[1]
SCRIPTS = {
    papers.INBIASED: inbiased,
    papers.ENTROPIC: entropic_aug,
    papers.BASELINES: baselines,
    "benchmarks/canny.py": inbiased,
    "evaluate.py": evaluate,
}
NO_OPTIONS = argparse.Namespace(bf16=False, compile=False, device="cpu")
RUNS = [run for tier in ("cpu", "paper") for run in reproduce.runs_of(tier)]


def parsed(run, flags=""):
    script, *argv = reproduce.command_of(run, 0, NO_OPTIONS)
    return SCRIPTS[script], SCRIPTS[script].parse_args(argv + flags.split())


def code_path(run):
    script, args = parsed(run)
    keys = "method", "arch", "adversarial", "schedule"
    return "-".join([script.__name__, *(str(getattr(args, key, None)) for key in keys)])


PATHS = {code_path(run): run for run in reproduce.runs_of("paper") if not run.needs}


@pytest.fixture
def results(tmp_path, monkeypatch):
    """An empty checkout, whose commands run in this process."""

    def call(command, check):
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
    monkeypatch.setattr(record.subprocess, "run", call)
    monkeypatch.setattr(record.platform, "processor", lambda: "a CPU")
    monkeypatch.setattr(table, "ROOT", tmp_path)
    monkeypatch.setattr("torch.set_flush_denormal", lambda on: None)
    return tmp_path / "results"


def offer(monkeypatch, cells):
    monkeypatch.setitem(reproduce.TIERS, "cpu", {"tiny": cells})
    monkeypatch.setitem(table.TABLES, "tiny", lambda: table.results(cells))


def test_a_name_stands_for_one_command():
    commands = {(run.name, tuple(run.command.split())) for run in RUNS}
    assert len(commands) == len({name for name, _ in commands})


def test_each_record_was_made_by_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in {word for run in RUNS for word in run.command.split() if word[:5] == "data/"}:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for run in RUNS:
        script, args = parsed(run)
        for seed, found in table.records(run).items():
            if script is evaluate:
                assert shlex.split(found["command"])[1:] == run.command.format(seed=seed).split()
            else:
                fixed = found["config"].keys() - inbiased.MAY_CHANGE | {"dataset"}
                expected = vars(args) | {"seed": seed}
                expected["dataset"] = args.dataset.removeprefix(f"{Path.cwd()}/")
                expected |= {"edges": "custom"} if "canny" in found["command"] else {}
                assert {k: found["config"][k] for k in fixed} == {k: expected[k] for k in fixed}


@pytest.mark.parametrize("path", PATHS)
def test_each_code_path_of_the_paper_tier_starts(path, tmp_path, monkeypatch):
    narrow = "" if path.startswith("inbiased") else "--width 0.0625"
    flags = f"--epochs 2 --batch-size 2 --weights none --out {tmp_path} {narrow}"
    script, args = parsed(PATHS[path], flags)
    data = datasets.load("drawn-digits", image_size=8 if "inbiased" in path else 16, limit=10)
    data.train = data.val = data.test = data.test[datasets.torch.arange(2)]
    monkeypatch.setattr(datasets, "load", lambda *args, **kwargs: data)
    monkeypatch.setattr(inbiased, "save_run", lambda *_: None)  # its ResNets come in one width
    assert 0 <= script.train(args)["test_accuracy"] <= 100


@pytest.mark.parametrize("tier", ["cpu", "paper"])
@pytest.mark.parametrize("processes", [1, 2, 7])
def test_ranks_share_the_runs_and_an_evaluation_follows_its_own(tier, processes):
    runs = reproduce.runs_of(tier)
    shares = [reproduce.share(runs, rank, processes) for rank in range(processes)]
    names = [(run.name, seed) for jobs in shares for run, seed in jobs]
    assert sorted(names) == sorted({(run.name, seed) for run in runs for seed in range(run.seeds)})
    for jobs in shares:
        assert len(jobs) > len(names) / processes / 2
        for i, (run, seed) in enumerate(jobs):
            assert all((needed, seed) in jobs[:i] for needed in run.needs)


def test_it_stops_in_time_goes_on_skips_and_writes_the_page(results, monkeypatch, capsys):
    good = papers.Run("good", f"inbiased.py {TINY} --epochs 2", seeds=2)
    bad = papers.Run("bad", "inbiased.py --dataset mnst")
    offer(monkeypatch, {"Row": {"A": papers.Cell(good, published=12.3), "B": papers.Cell(bad)}})
    reproduce.main(["cpu", "--time-limit", "0"])
    assert "3 runs left" in capsys.readouterr().out
    assert "| Row | not run *[12.3]* | not run |" in Path("README.md").read_text()

    assert not record.record("good-0", reproduce.command_of(good, 0, NO_OPTIONS), time_limit=0)
    first_epoch = Path("runs/good-0/metrics.jsonl").read_text()
    with pytest.raises(SystemExit, match="these failed.*: bad-0$"):
        reproduce.main(["cpu"])
    assert Path("runs/good-0/metrics.jsonl").read_text().startswith(first_epoch)
    a, b = (json.loads((results / f"good-{s}.json").read_text())["test_accuracy"] for s in "01")
    page = Path("README.md").read_text()
    assert f"| {(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f} (2) *[12.3]* | not run |" in page
    assert "Preset `fast`" in page and page.endswith("<!-- end -->\nText stays.")

    capsys.readouterr()
    reproduce.main(["cpu", "--dry-run"])
    assert capsys.readouterr().out == "bad-0: python inbiased.py --dataset mnst --seed 0\n"


def test_the_cells_of_an_evaluation_find_their_figures(results, monkeypatch):
    lines = ["path,label,group,split"]
    for i in range(24):
        picture(i % 2, i).save(f"{i}.png")
        sex, hair = ("female", "male")[i % 2], ("blond", "not blond")[i // 2 % 2]
        lines.append(f"{i}.png,{sex},{hair},{('train', 'test')[i >= 12]}")
    Path("faces.csv").write_text("\n".join(lines))
    train, tiny = papers.train, "--dataset faces.csv --arch mlp --image-size 8 --epochs 1"

    def small(*args):
        run = train(*args)
        return replace(run, command=f"{run.command} {tiny}", seeds=1)

    monkeypatch.setattr(papers, "train", small)
    cells = papers.inbiased_10_celeba()
    offer(monkeypatch, cells)
    reproduce.main(["cpu"])
    for name, row in papers.seven_rows(["skewed-celeba"], "paper").items():
        overall, *groups = (table.scores(cell)[0] for cell in cells[name].values())
        assert [overall] == table.scores(row["skewed-celeba"])
        assert overall == pytest.approx(sum(groups) / 4)
