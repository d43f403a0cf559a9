"""Whole runs of entropic_aug.py: each method, and that it learns."""

import json
import math

import pytest
import torch
from PIL import Image
from tiny_runs import FILES, contents, curve, files, make_folders, run, weights

import datasets
import entropic_aug


@pytest.mark.parametrize(
    "flags, rows",
    [
        ("--method entropic", 5),
        ("--method plain", 1),
        ("--method no-disentanglement", 2),
        ("--method no-entropy", 5),
        ("--preset paper --arch lenet --width 0.25 --batch-size 500", 5),
        ("--preset paper --arch resnet18 --width 0.1 --batch-size 13 --first-steps 0", 5),
    ],
)
def test_a_run_saves_a_model_that_scores_as_reported(tmp_path, capsys, flags, rows):
    result = run(entropic_aug, tmp_path, flags)
    assert set(contents(tmp_path)) == (files(entropic_aug) if rows > 1 else FILES)
    assert json.loads((tmp_path / "result.json").read_text()) == result
    with Image.open(tmp_path / "samples.png") as samples:
        assert samples.size == (170 + 10 * 132 + 4, rows * 132 + 4)  # labels, then 8 times 16
    if rows > 1:
        assert 0 < curve(tmp_path)[0]["entropy"] <= math.log(10)
        printed = capsys.readouterr().out
        assert ", entropy " in printed
        assert ("step is figure_2" if "paper" in flags else "step is our_step") in printed

    model = entropic_aug.load_model(tmp_path)
    assert (model.training, model.classes, model.image_size) == (False, list("0123456789"), 16)
    test = datasets.load("drawn-digits", image_size=16, limit=40).test
    correct = model(test.images / 255).argmax(1) == test.labels
    assert 100 * correct.double().mean() == pytest.approx(result["test_accuracy"])


@pytest.mark.parametrize("steps, moved", [(0, True), (3, False)])
def test_the_first_classifier_trains_alongside_or_is_frozen(tmp_path, steps, moved):
    flags, states = f"--first-steps {steps} --epochs 2 --resume --time-limit 0", []
    for _ in range(2):
        run(entropic_aug, tmp_path, flags)
        states.append({k: v for k, v in weights(tmp_path).items() if k.startswith("first")})
    assert {not torch.equal(states[0][k], states[1][k]) for k in states[0]} == {moved}
    batches = steps + 1 if steps else 6  # one more to measure the statistics before freezing
    assert states[1]["first.extractor.1.num_batches_tracked"] == batches


def test_a_small_folder_gets_more_epochs_unless_they_are_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(entropic_aug.FAST_PHOTOS, "least_steps", 7)
    make_folders(tmp_path / "pets")
    size = "--dataset pets --image-size 17 --batch-size 5 --first-steps 1 --arch lenet --width 0.1"
    assert run(entropic_aug, "run", "--time-limit 0", size) is None
    run(entropic_aug, "run", "--resume", size)
    run(entropic_aug, "given", "--epochs 2", size)
    assert (len(curve(tmp_path / "run")), len(curve(tmp_path / "given"))) == (4, 2)


def test_epoch_steps_cuts_an_epoch_short(tmp_path):
    run(entropic_aug, tmp_path, "--method plain --epochs 2 --epoch-steps 2")
    assert weights(tmp_path)["final.extractor.1.num_batches_tracked"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_method_beats_plain_on_drawn_digits(tmp_path, device):
    size = f"--device {device} --epochs 2"
    plain, cured = (
        run(entropic_aug, tmp_path / method, f"--method {method}", size)["test_accuracy"]
        for method in ("plain", "entropic")
    )
    assert cured > 85 > plain + 50
