"""benchmarks/gpu.py has one try on a machine that we cannot see, so it is rehearsed here."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import gpu
import pytest
import record
import speed
import table
from tiny_runs import make_folders

FILES = {"summary.md", "records.json", "tests.log", "runs.log", "timings.log", "compilation.log"}


def slot_in(folder, minutes=1):
    (folder / "out").mkdir()
    args = argparse.Namespace(minutes=minutes, out=folder / "out", device="cuda", data_dir=folder)
    args.steps = gpu.STEPS
    return gpu.Slot(args, folder)


def records(out):
    return json.loads((out / "records.json").read_text())["records"]


@pytest.mark.slow
def test_the_rehearsal_goes_through_every_step(tmp_path):
    make_folders(tmp_path / "data/cifar10")
    make_folders(tmp_path / "data/stl10")
    before = sorted(record.RESULTS.rglob("*"))
    flags = f"--minutes 20 --device cpu --data-dir {tmp_path}/data --out {tmp_path}/out"
    subprocess.run([sys.executable, gpu.__file__, *flags.split()], check=True, cwd=tmp_path)

    out = tmp_path / "out"
    summary = (out / "summary.md").read_text()
    assert {path.name for path in out.iterdir()} == FILES
    assert "FAILED" not in summary and "lack of time" not in summary
    assert "colored-mnist-fg is not in" in summary
    assert records(out).keys() == {
        "colored-patch-cifar10/colored-patch-cifar10-paper-entropic-0.json",
        "colored-patch-cifar10/colored-patch-cifar10-paper-standard-0.json",
        "tinted-stl10/tinted-stl10-paper-inbiased-0.json",
        "speed/cpu-inbiased-mlp-graph.json",
        "speed/cpu-inbiased-mlp-compiled.json",
    }
    assert {found["commit"] for found in records(out).values()} == {record.commit()}
    assert str(tmp_path) not in (out / "records.json").read_text()
    with pytest.raises(SystemExit, match="rehearsal"):
        gpu.keep(out)
    assert sorted(record.RESULTS.rglob("*")) == before


def test_it_ends_in_time_and_outlives_any_failure(tmp_path, monkeypatch):
    def fails(slot, compiled):
        slot.tell(slot.python(["-c", "print('the cause'); raise SystemExit(3)"]))
        raise KeyError("a fault of ours")

    def hangs(slot):
        for _ in range(2):
            slot.tell(slot.python(["-c", "import time; time.sleep(600)"]))

    monkeypatch.setattr(gpu, "run_tests", fails)
    monkeypatch.setattr(gpu, "run_the_papers", hangs)
    monkeypatch.setattr(gpu, "time_loops", lambda slot, compiled: slot.tell("timed"))
    slot = slot_in(tmp_path, minutes=0.1)
    gpu.use(slot)
    assert time.monotonic() - slot.started < 60
    assert [line for line in slot.lines if "#" not in line][:5] == [
        "FAILED: see tests.log",
        "- FAILED: KeyError('a fault of ours')",
        "stopped, for lack of time",
        "not started, for lack of time",
        "timed",
    ]
    assert "the cause" in (slot.args.out / "tests.log").read_text()
    assert {path.name for path in slot.args.out.iterdir()} == FILES


def test_it_runs_only_the_seeds_that_have_no_record(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/tinted-stl10-paper-inbiased-0.json").touch()
    names = [gpu.name_of(job) for job in gpu.jobs_to_run(gpu.readme_runs())]
    assert len(names) == 7 * 2 * 3 - 1 and "tinted-stl10-paper-inbiased-0" not in names
    assert names[0] == "colored-mnist-mean-paper-entropic-0"
    assert names[12:14] == ["tinted-stl10-paper-plain-0", "colored-mnist-mean-paper-entropic-1"]
    assert gpu.AIMS.keys() == speed.CASES.keys()


def test_a_stopped_run_tells_how_far_it_got(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    job = gpu.Job(gpu.readme_runs()[0], 1)
    out = tmp_path / "runs" / gpu.name_of(job)
    out.mkdir(parents=True)
    (out / "metrics.jsonl").write_text('{"epoch": 7, "seconds": 30.2, "test_accuracy": 55.55}\n')
    slot = slot_in(tmp_path)
    slot.begin("runs", 0)
    gpu.train(slot, job)
    assert "epoch 7, 30 seconds, it has 55." in slot.lines[-1] and not slot.records


def test_records_from_a_copy_with_no_history_get_this_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    monkeypatch.setattr(record, "commit", lambda: None)
    monkeypatch.setattr(table, "write_pages", lambda: Path(tmp_path, "pages").touch())
    slot = slot_in(tmp_path)
    slot.tell("", {"set/a.json": {"commit": None}, "set/b.json": {"commit": "theirs"}})
    monkeypatch.setattr(record, "commit", lambda: "ours")
    gpu.main(["--keep", str(slot.args.out)])
    assert [record.read(record.find(name))["commit"] for name in "ab"] == ["ours", "theirs"]
    assert (tmp_path / "pages").exists()
