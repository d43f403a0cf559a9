"""Whole runs of inbiased.py: each method, and that it learns."""

import json

import pytest
import torch
from PIL import Image
from tiny_runs import FILES, contents, run, weights

import datasets
import inbiased

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "flags, networks, rows",
    [
        ("--method inbiased", ["rgb", "shape", "ensemble"], 2),
        ("--method plain", ["rgb"], 1),
        ("--method shape", ["shape"], 1),
        ("--method self-distil", ["rgb", "twin", "ensemble"], 2),
        ("--method inbiased --adversarial madry", ["rgb", "shape", "ensemble"], 3),
        ("--method inbiased --adversarial trades", ["rgb", "shape", "ensemble"], 3),
        ("--method plain --adversarial madry", ["rgb"], 2),
        ("--method plain --adversarial trades", ["rgb"], 2),
        pytest.param("--preset paper", ["rgb", "shape", "ensemble"], 2, marks=SLOW),
        pytest.param(
            "--arch resnet18 --batch-size 13", ["rgb", "shape", "ensemble"], 2, marks=SLOW
        ),
        ("--arch mlp --batch-size 500", ["rgb", "shape", "ensemble"], 2),
    ],
)
def test_a_run_saves_models_that_score_as_reported(tmp_path, flags, networks, rows):
    result = run(inbiased, tmp_path, flags)
    assert set(contents(tmp_path)) == FILES
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert list(result["test_accuracy_by_network"]) == networks
    assert result["test_accuracy"] == result["test_accuracy_by_network"][networks[0]]
    assert (result["format_version"], result["data"]["train"]) == (1, 40)
    with Image.open(tmp_path / "samples.png") as samples:
        assert samples.size == (170 + 10 * 132 + 4, rows * 132 + 4)  # labels, then 8 times 16

    test = datasets.load("drawn-digits", "data", 16, limit=40).test
    for network, reported in result["test_accuracy_by_network"].items():
        model = inbiased.load_model(tmp_path, network)
        assert (model.training, model.classes, model.image_size) == (False, list("0123456789"), 16)
        correct = model(test.images / 255).argmax(1) == test.labels
        assert 100 * correct.double().mean() == pytest.approx(reported)


@pytest.mark.parametrize("scheme, passes", [("madry", 1), ("trades", 2)])
def test_only_training_passes_move_batchnorm(tmp_path, scheme, passes):
    run(inbiased, tmp_path, f"--adversarial {scheme} --epochs 2")  # 3 steps an epoch
    counts = {(k.split(".")[0], int(v)) for k, v in weights(tmp_path).items() if "tracked" in k}
    assert counts == {("rgb", 6 * passes), ("shape", 6)}


def test_clipping_bounds_each_networks_step(tmp_path):
    one_step = "--arch mlp --batch-size 40 --weight-decay 0 --clip 0.01"
    run(inbiased, tmp_path / "before", f"{one_step} --lr 0")
    run(inbiased, tmp_path / "after", f"{one_step} --lr 1")
    before, after = weights(tmp_path / "before"), weights(tmp_path / "after")
    for network in ("rgb", "shape"):
        change = [(after[k] - before[k]).flatten() for k in before if k.startswith(network)]
        assert torch.cat(change).double().norm() == pytest.approx(0.01, rel=0.01)


def test_a_custom_edge_function(tmp_path):
    def negative(images):
        return 1 - images

    assert run(inbiased, tmp_path, edges=negative)["config"]["edges"] == "custom"
    with Image.open(tmp_path / "samples.png") as samples:
        assert [samples.getpixel((175, y))[0] for y in (5, 137)] == [0, 255]
    assert inbiased.load_model(tmp_path, "shape", negative).edges is negative
    assert list(inbiased.load_model(tmp_path).networks) == ["rgb"]
    with pytest.raises(ValueError, match="custom edge function"):
        inbiased.load_model(tmp_path, "ensemble")


def test_a_resumed_run_keeps_its_own_edges(tmp_path):
    run(inbiased, tmp_path / "whole", "--epochs 2 --edges paper")
    run(inbiased, tmp_path / "broken", "--epochs 2 --edges paper --time-limit 0")
    run(inbiased, tmp_path / "broken", "--resume --epochs 2")
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    run(inbiased, tmp_path / "custom", "--epochs 2 --time-limit 0", edges=inbiased.sobel)
    with pytest.raises(ValueError, match="your own edges"):
        run(inbiased, tmp_path / "custom", "--epochs 2 --resume")


def gain_over_plain(tmp_path, flags):
    plain, cured = (
        run(inbiased, tmp_path / m, f"--method {m}", flags) for m in ("plain", "inbiased")
    )
    return cured["test_accuracy"] - plain["test_accuracy"]


@SLOW
def test_inbiased_beats_plain_on_drawn_digits(tmp_path):
    assert gain_over_plain(tmp_path, "--epochs 1") > 40


@pytest.mark.real_data("MNIST/raw/t10k-labels-idx1-ubyte")
def test_inbiased_beats_plain_on_colored_mnist(tmp_path, data_dir):
    (tmp_path / "data").symlink_to(data_dir.resolve())
    flags = f"--dataset colored-mnist-both --data-dir {tmp_path}/data --preset fast --holdout"
    assert gain_over_plain(tmp_path, f"{flags} --epochs 1 --limit 20000") > 40


@pytest.mark.gpu
def test_inbiased_beats_plain_on_cuda(tmp_path):
    assert gain_over_plain(tmp_path, "--epochs 1 --device cuda") > 40


@pytest.mark.parametrize(
    "flags, remedy",
    [
        ("--preset gentle", "try --preset strong"),
        ("--preset strong", "try --shuffle-channels"),
        (
            "--preset fast --shuffle-channels",
            "start again with more --epochs, or raise --decision-weights",
        ),
    ],
)
def test_advice_never_names_what_is_already_set(tmp_path, monkeypatch, flags, remedy):
    scores = iter([10.0, 10.0, 100.0, 100.0, None])  # RGB twice, its peer, both, and validation
    monkeypatch.setattr(datasets, "accuracy", lambda *_: next(scores))
    warnings = run(inbiased, tmp_path, flags)["warnings"]
    assert [text.rpartition(": ")[2] for text in warnings if "its peer" in text] == [remedy]
