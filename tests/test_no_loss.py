"""No command replaces or hides what it did not write, nor masks that a run depends on."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest
import torch
from comparing import measure
from tiny_runs import contents, make_folders, picture, run

import datasets
import diagnose
import entropic_aug
import evaluate
import inbiased
from toolkit.data.masks import save_masks


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.png", "shortcuts.pt"])
def test_training_replaces_no_file_of_the_users(name, flags):
    Path("out").mkdir()
    picture(0, 0).save(Path("out", name), "png")
    before = contents(Path("out"))
    with pytest.raises(ValueError, match=f"{name} would be lost"):
        run(entropic_aug, "out", flags)
    assert contents(Path("out")) == before


def test_a_run_that_failed_before_its_first_checkpoint_can_start_again():
    with pytest.raises(ValueError, match="not finite"):
        run(inbiased, "out", "--lr 1e30")
    assert not Path("out").exists() and run(inbiased, "out")


@pytest.mark.parametrize("out", ["set/test", "set/test/dog", "set", "set/train/cat"])
def test_a_set_reads_as_before_whatever_was_written_into_it(out):
    make_folders(Path("set"))
    before = datasets.load("set").describe()
    run(inbiased, out, "--dataset set")
    evaluate.compare(evaluate.parse_args([out, "--predict", "set/test", "--out", out]))
    evaluate.compare(evaluate.parse_args([out, "--tests", "gradcam", "--out", out]))
    assert Path(out, "gradcam.png").exists() and datasets.load("set").describe() == before


def find(kind, *flags):
    diagnose.diagnose(diagnose.parse_args(["--dataset", "set", "--find", kind, *flags]))


def test_another_search_leaves_the_first_masks_alone(monkeypatch):
    make_folders(Path("set"))
    monkeypatch.setattr(diagnose, "object_masks", lambda x, device: x[:, :1] > 30)
    find("border")
    before = contents(Path("runs/set-diagnosis/masks"))
    find("border")  # the same again takes the same folder
    find("backgrounds")
    find("marks")  # which finds none
    with pytest.raises(ValueError, match="masks is from --find border"):
        find("backgrounds", "--out", "runs/set-diagnosis")
    assert contents(Path("runs/set-diagnosis/masks")) == before
    assert Path("runs/set-diagnosis-2/masks/masks.json").exists()


def test_an_evaluation_does_not_take_other_masks_for_a_runs_own():
    make_folders(Path("set"), count=12)
    save_masks(Path("masks"), [], torch.eye(8)[None, None])
    run(inbiased, "run", "--dataset set --masks masks --no-find-copies")
    assert "masks" in measure("run --sample 24", "reliance")["reliance"]
    shutil.rmtree("masks")
    save_masks(Path("masks"), [], 1 - torch.eye(8)[None, None])
    found = measure("run", "reliance")
    assert "is not as it was" in found["skipped"]["reliance on masks"]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_disk_that_cannot_lock_is_named_and_gets_no_lock_that_outlives_a_kill(
    number, monkeypatch
):
    def refuse(file, operation):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(ValueError, match="cannot lock files.*choose an --out"):
        run(inbiased, "out")
