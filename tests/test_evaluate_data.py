"""evaluate.py scores the images that it says it scores, and warns when they would mislead."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import compare, mean, measure, open_test_set, report, warned
from PIL import Image
from tiny_runs import make_folders, picture, run

import datasets
import inbiased


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"))
    make_folders(Path("flat"), [""], count=10)


def train(flags, out="run", released=False):
    """With `released`, the run has only what the first release recorded."""
    result = run(inbiased, out, f"--method plain {flags}")
    if released:
        saved = torch.load(f"{out}/model.pt")
        del saved["trained"], saved["config"]["split_rule"], saved["config"]["grey_bits"]
        torch.save(saved, f"{out}/model.pt")
    return result


@pytest.mark.parametrize("flags", ["--label-noise 0.01 --counter-examples 0.3", "--holdout"])
def test_a_run_meets_its_own_test_set(flags):
    result, test = train(flags), open_test_set("run")
    options = datasets.load_options(result["config"])
    assert test.largest().equal(datasets.load("drawn-digits", image_size=16, **options).test.images)
    assert mean(measure("run")["accuracy"])["accuracy"] == result["test_accuracy"]


def test_runs_with_different_test_sets_are_refused():
    train("--label-noise 0.1 --counter-examples 0.3", "a"), train("--label-noise 0.1", "b")
    with pytest.raises(ValueError, match="differ in --counter-examples"):
        measure("a b")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("splits", [[""], ["test"], ["train", "test"]])
def test_another_set_is_scored_whole_and_untouched(splits, released):
    train("--dataset flat --label-noise 0.9 --holdout --limit 4", released=released)
    make_folders(Path("other"), splits, count=10)
    for file in Path("other").rglob("*.png"):
        Image.open(file).rotate(90).save(file)
    test = open_test_set("run --dataset other")
    assert test.split.labels.tolist() == [0] * 10 + [1] * 10 and not test.about["random_split"]


@pytest.mark.parametrize("released", [False, True])
def test_a_moved_folder_keeps_its_split_and_a_changed_one_has_only_new_images_scored(released):
    train("--dataset flat", released=released)
    held = [Path(name).parts[-2:] for name in open_test_set("run").split.names]
    Path("flat").rename("moved")
    assert [
        Path(name).parts[-2:] for name in open_test_set("run --dataset moved").split.names
    ] == held
    picture(0, 40).save("moved/cat/new.png")
    results = measure("run --dataset moved")
    if released:  # nothing says which of these it trained on
        assert "are gone" in results["failed"]["accuracy"] and "accuracy" not in results
    else:
        assert results["accuracy"]["images"] == 5


@pytest.mark.parametrize("released", [False, True])
def test_images_that_were_trained_on_are_counted_once(released):
    for i in range(3):
        shutil.copy(f"pets/train/cat/{i}.png", f"pets/test/cat/{i} copy.png")
    train("--dataset pets", released=released)
    results = measure("run --ood pets/train")
    assert (results["accuracy"]["images"], results["accuracy"]["copies"]) == (10, 3)
    assert "ood" not in results and "all 10 images" in str(results["failed"])


def test_scoring_survives_a_broken_training_image():
    result = train("--dataset pets")
    shutil.rmtree("data")
    Path("pets/train/cat/0.png").write_text("broken")
    results = measure("run")
    assert not results["failed"]
    assert mean(results["accuracy"])["accuracy"] == result["test_accuracy"]


def test_each_run_gets_deep_grey_as_it_was_trained_on_it():
    Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16)).save("pets/test/cat/0.png")
    train("--dataset pets", "new"), train("--dataset pets --lr 0.1", "old", released=True)
    images = open_test_set("new old").images
    assert (
        len(images[16, 8, 1, False][0].unique()),
        len(images[16, 16, 1, False][0].unique()),
    ) == (256, 2)


@pytest.mark.parametrize("given", ["run", "run/model.pt", "run/checkpoint.pt"])
def test_an_unfinished_run_is_flagged_however_it_is_given(given):
    train("--dataset pets --epochs 2 --time-limit 0")
    assert warned(measure(given), "unfinished: this is its epoch 1")


def test_dead_runs_are_left_out_and_a_runs_own_warnings_are_kept():
    result = train("--dataset pets", "runs/good")
    Path("runs/good/result.json").write_text(json.dumps(result | {"warnings": ["mind the gap"]}))
    for name, file in (("empty", "samples.png"), ("torn", "model.pt"), ("old", "results.json")):
        Path("runs", name).mkdir()
        Path("runs", name, file).write_text("half")
    results = measure("runs/empty runs/good runs/good/model.pt runs/old runs/torn")
    assert [*results["runs"]] == ["good"] and [*results["skipped"]] == ["runs/empty", "runs/torn"]
    assert warned(results, "left out runs/torn") and warned(results, "runs/good: mind the gap")


@pytest.mark.parametrize("eps, suspect", [("0.031", True), ("0.3", True), ("0.25 8", False)])
def test_an_eps_in_the_wrong_unit_is_flagged(eps, suspect):
    train("--dataset pets")
    assert warned(measure(f"run --eps {eps}", "pgd"), "--eps is out of 255") == suspect


def test_what_any_run_was_trained_on_is_left_out_for_all():
    make_folders(Path("leaky"), ["test", "val"])
    Path("leaky/val").rename("leaky/train")
    Path("leaky/train/cat/0.png").unlink()
    train("--dataset pets", "fair"), train("--dataset leaky", "cheat")
    found = measure("fair cheat --dataset pets")["accuracy"]
    assert (found["images"], found["copies"]) == (1, 9)


def test_a_domain_that_was_trained_on_is_not_called_a_shift():
    make_folders(Path("set"), ["first", "second", "third"], count=10)
    train("--dataset set --columns label=inner")
    results = compare("run --tests ood --ood set/third")
    assert not results["ood"]["third"]["shifted"] and warned(results, "it was trained on")
    assert "hifted images" not in report()


def test_a_folder_with_no_labels_is_told_so():
    train("--dataset pets")
    ((name, why),) = measure("run --ood flat/cat", "ood")["failed"].items()
    assert name.startswith("ood") and "needs labels" in why and "--dataset" not in why
