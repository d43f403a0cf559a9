"""What every script's run has: its lock, its warnings, and the caller's own data."""

import signal
import subprocess
import sys
from dataclasses import replace

import baselines
import pytest
import torch
from tiny_runs import contents, curve, make_folders, picture, run

import datasets
import entropic_aug
import evaluate
import inbiased

SCRIPTS = pytest.mark.parametrize(
    "script", [inbiased, entropic_aug, baselines], ids=lambda script: script.__name__
)
OWN = "--dataset custom --batch-size 8 --epochs 2"


@SCRIPTS
def test_a_second_job_on_one_folder_is_refused(script, tmp_path):
    def second_job(metrics):
        with pytest.raises(ValueError, match="another job is training"):
            run(script, tmp_path, "--resume")
        refused.append(metrics["epoch"])

    refused = []
    run(script, tmp_path, on_epoch=second_job)
    assert refused == [1] and ".lock" not in contents(tmp_path)


def test_a_killed_job_leaves_no_lock_that_holds(tmp_path):
    program = "import filelock, os, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); "
    program += "os.kill(os.getpid(), 9)"
    assert subprocess.call([sys.executable, "-c", program, tmp_path / ".lock"]) == -signal.SIGKILL
    assert run(inbiased, tmp_path)["data"]["train"] == 40


@SCRIPTS
def test_the_callers_data_and_a_function_for_each_epoch(script, tmp_path):
    loaded, seen = datasets.load("drawn-digits", image_size=16, limit=20), []
    train, test = (datasets.Split(s.images, s.labels) for s in (loaded.train, loaded.test))
    data = datasets.Data(list("abcdefghij"), train, None, test)
    size = OWN + " --first-steps 1" * (script is entropic_aug)
    assert run(script, tmp_path, "--time-limit 0", size, data=data, on_epoch=seen.append) is None
    with pytest.raises(ValueError, match="images have changed"):
        run(script, tmp_path, "--resume", size, data=replace(data, train=test))
    result = run(script, tmp_path, "--resume", size, data=data, on_epoch=seen.append)
    assert [line | {"seconds": None} for line in seen] == curve(tmp_path) and len(seen) == 2
    assert (result["config"]["dataset"], result["data"]["classes"][0]) == ("custom", "a")


def test_a_run_on_the_callers_data_is_evaluated_with_that_data(tmp_path):
    data = datasets.load("drawn-digits", image_size=16, limit=20)
    data.test.images[0] = data.train.images[0]  # a copy, which neither of the two may score
    result = run(inbiased, tmp_path / "run", "--method plain", OWN, data=data)
    flags = f"{tmp_path}/run --tests accuracy --out {tmp_path}/out".split()
    with pytest.raises(ValueError, match=r"evaluate.compare\(args, data=data\)"):
        evaluate.compare(evaluate.parse_args(flags))
    with pytest.raises(ValueError, match="`data` is not what"):
        evaluate.compare(evaluate.parse_args(flags), data=replace(data, train=data.test))
    found = evaluate.compare(evaluate.parse_args(flags), data=data)["accuracy"]
    assert (found["images"], len(data.test)) == (19, 20)
    assert found["models"]["run"]["mean"]["accuracy"] == pytest.approx(result["test_accuracy"])


@pytest.mark.parametrize(
    "change, flags, message",
    [
        (lambda s: replace(s, images=s.images / 255), "", "needs uint8 images"),
        (lambda s: replace(s, images=s.images.permute(0, 2, 3, 1)), "", "20 x 3 x 16 x 16"),
        (lambda s: replace(s, labels=s.labels + 1), "", "labels from 0 to 9"),
        (lambda s: s, "--holdout", "drop --holdout"),
        (None, "", "pass it again .*`data`"),
    ],
)
def test_faults_in_the_callers_data_are_named(tmp_path, change, flags, message):
    data = datasets.load("drawn-digits", image_size=16, limit=20)
    with pytest.raises(ValueError, match=message):
        run(inbiased, tmp_path, flags, OWN, data=change and replace(data, test=change(data.test)))


def test_warnings_are_printed_and_kept(tmp_path, capsys):
    pets = make_folders(tmp_path / "pets")
    picture(0, 0).save(pets / "test/cat/twin.png")
    flags = f"--dataset {pets} --data-dir {tmp_path} --lr 0"
    twins, chance = run(inbiased, tmp_path / "run", flags)["warnings"]
    assert "left out 1 of the 11 test images" in twins
    assert "near chance" in chance and "--lr" in chance
    assert capsys.readouterr().err.count("warning: ") == 2


@pytest.mark.parametrize(
    "scores, warned", [([60, 60, 90, 90, None], True), ([85, 85, 90, 90, None], False)]
)
def test_a_network_far_below_its_peer_is_a_warning(tmp_path, monkeypatch, scores, warned):
    each = iter(scores)
    monkeypatch.setattr(datasets, "accuracy", lambda *_: next(each))
    found = run(inbiased, tmp_path)["warnings"]
    assert ["below its peer" in warning for warning in found] == [True] * warned


@SCRIPTS
def test_no_network_sees_more_than_a_batch_when_it_is_scored(script, tmp_path):
    sizes = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and not module.training:
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        run(script, tmp_path, "--limit 120 --batch-size 10")
    assert max(sizes) == 10


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytes(2**60)])
def test_running_out_of_host_memory_is_one_line(allocate, monkeypatch):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    with pytest.raises(SystemExit, match="out of memory"), datasets.command_line():
        allocate()
    with pytest.raises(RuntimeError, match="shape"), datasets.command_line():
        torch.ones(2).view(3)
