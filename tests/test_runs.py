"""Whole runs of inbiased.py: the run folder, resuming, mistakes, and that it learns."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import datasets
import inbiased

ROOT = Path(__file__).parents[1]
TINY = "--limit 40 --image-size 16 --batch-size 16 --epochs 1"
FILES = {"model.pt", "checkpoint.pt", "metrics.jsonl", "result.json", "samples.png"}

load_once = functools.cache(datasets.load)


@pytest.fixture(autouse=True)
def draw_the_digits_once(monkeypatch):
    monkeypatch.setattr(datasets, "load", load_once)


def run(out, flags="", size=TINY, edges=None):
    argv = ["--out", str(out), "--device", "cpu", *size.split(), *flags.split()]
    return inbiased.train(inbiased.parse_args(argv), edges)


def weights(out):
    return torch.load(out / "model.pt", weights_only=True)["networks"]


def curve(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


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
        ("--preset paper", ["rgb", "shape", "ensemble"], 2),
        ("--arch resnet18 --batch-size 13", ["rgb", "shape", "ensemble"], 2),
        ("--arch mlp --batch-size 500", ["rgb", "shape", "ensemble"], 2),
    ],
)
def test_a_run_saves_models_that_score_as_reported(tmp_path, flags, networks, rows):
    result = run(tmp_path, flags)
    assert set(contents(tmp_path)) == FILES
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert list(result["test_accuracy_by_network"]) == networks
    assert result["test_accuracy"] == result["test_accuracy_by_network"][networks[0]]
    assert (result["format_version"], result["data"]["train"]) == (1, 40)
    with Image.open(tmp_path / "samples.png") as samples:
        assert samples.size == (10 * 18 + 2, rows * 18 + 2)

    test = datasets.load("drawn-digits", "data", 16, holdout=False, limit=40).test
    for network, reported in result["test_accuracy_by_network"].items():
        model = inbiased.load_model(tmp_path, network)
        assert (model.training, model.classes, model.image_size) == (False, list("0123456789"), 16)
        correct = model(test.images / 255).argmax(1) == test.labels
        assert 100 * correct.double().mean() == pytest.approx(reported)


@pytest.mark.parametrize(
    "flags", ["--crop-padding 2 --shuffle-channels", "--adversarial trades", "--arch mlp"]
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(tmp_path, flags):
    whole, broken, flags = tmp_path / "whole", tmp_path / "broken", f"{flags} --epochs 3"
    run(whole, flags)
    for epochs in (1, 2):
        assert run(broken, f"{flags} --resume --time-limit 0") is None
        assert len(curve(broken)) == epochs and not (broken / "result.json").exists()
    run(broken, f"{flags} --resume")
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert curve(broken) == curve(whole)


@pytest.mark.parametrize("fatal", range(1, 9))  # samples, 3 files an epoch, result
def test_a_run_killed_while_writing_resumes(tmp_path, monkeypatch, fatal):
    run(tmp_path / "whole", "--epochs 2")
    replace, writes = inbiased.os.replace, iter(range(1, 100))

    def dying_replace(temporary, path):
        if next(writes) == fatal:
            temporary.write_bytes(b"half a file")
            raise KeyboardInterrupt
        replace(temporary, path)

    monkeypatch.setattr(inbiased.os, "replace", dying_replace)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "killed", "--epochs 2")
    run(tmp_path / "killed", "--epochs 2 --resume")
    assert set(contents(tmp_path / "killed")) == FILES
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0
    )
    assert curve(tmp_path / "killed") == curve(tmp_path / "whole")


@pytest.mark.parametrize("scheme, passes", [("madry", 1), ("trades", 2)])
def test_only_training_passes_move_batchnorm(tmp_path, scheme, passes):
    run(tmp_path, f"--adversarial {scheme} --epochs 2")  # 3 steps an epoch
    counts = {(k.split(".")[0], int(v)) for k, v in weights(tmp_path).items() if "tracked" in k}
    assert counts == {("rgb", 6 * passes), ("shape", 6)}


def test_clipping_bounds_each_networks_step(tmp_path):
    one_step = "--arch mlp --batch-size 40 --weight-decay 0 --clip 0.01"
    run(tmp_path / "before", f"{one_step} --lr 0")
    run(tmp_path / "after", f"{one_step} --lr 1")
    before, after = weights(tmp_path / "before"), weights(tmp_path / "after")
    for network in ("rgb", "shape"):
        change = [(after[k] - before[k]).flatten() for k in before if k.startswith(network)]
        assert torch.cat(change).double().norm() == pytest.approx(0.01, rel=0.01)


def test_the_seed_matters(tmp_path):
    for seed in "01":
        run(tmp_path / seed, f"--seed {seed}")
    assert curve(tmp_path / "0") != curve(tmp_path / "1")


def test_a_finished_run_is_left_alone(tmp_path):
    result, before = run(tmp_path), contents(tmp_path)
    assert run(tmp_path, "--resume") == result
    with pytest.raises(ValueError, match="add --resume"):
        run(tmp_path)
    with pytest.raises(ValueError, match="seed was 0, not 1"):
        run(tmp_path, "--resume --seed 1")
    assert contents(tmp_path) == before


def test_a_model_kept_alone_is_not_overwritten(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"precious")
    for flags in ("", "--resume"):
        with pytest.raises(ValueError, match="holds a model but no checkpoint"):
            run(tmp_path, flags)
    assert contents(tmp_path) == {"model.pt": b"precious"}


def test_resume_refuses_other_settings_or_images_but_not_another_path(tmp_path, monkeypatch):
    run(tmp_path / "a", "--epochs 2 --time-limit 0")
    with pytest.raises(ValueError, match="epochs was 2, not 3"):
        run(tmp_path / "a", "--epochs 3 --resume")
    other = datasets.load("drawn-digits", image_size=16, limit=40)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="images have changed"):
        patch.setattr(datasets, "load", lambda *args, **kwargs: other)
        other.train.images[0, 0, 0, 0] += 1
        run(tmp_path / "a", "--epochs 2 --resume")
    assert run((tmp_path / "a").rename(tmp_path / "b"), "--epochs 2 --resume --data-dir elsewhere")


def test_a_non_finite_loss_stops_the_run(tmp_path):
    with pytest.raises(ValueError, match="not finite in epoch 1.*lower --lr"):
        run(tmp_path, "--arch mlp --lr 1e30")
    assert set(contents(tmp_path)) == {"samples.png"}


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda path: path.write_bytes(b"not a model"), "damaged"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not written by inbiased.py"),
        (lambda path: torch.save({"script": "inbiased", "format_version": 99}, path), "newer"),
    ],
)
def test_foreign_files_are_refused(tmp_path, write, message):
    write(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        inbiased.load_model(tmp_path)


def test_a_custom_edge_function(tmp_path):
    def negative(images):
        return 1 - images

    assert run(tmp_path, edges=negative)["config"]["edges"] == "custom"
    with Image.open(tmp_path / "samples.png") as samples:
        assert samples.getpixel((2, 2)) == (0, 0, 0) and samples.getpixel((2, 20)) == (255,) * 3
    assert inbiased.load_model(tmp_path, "shape", negative).edges is negative
    assert list(inbiased.load_model(tmp_path).networks) == ["rgb"]
    with pytest.raises(ValueError, match="custom edge function"):
        inbiased.load_model(tmp_path, "ensemble")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset mnst", "unknown data set 'mnst'"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--epochs -1", "must be 1 or more"),
        ("--lr nan", "must be 0 or more"),
        ("--limit 5", "cannot cover 10 classes"),
        ("--method shape --adversarial madry", "--method shape has none"),
    ],
)
def test_mistakes_get_a_message(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(sys, "argv", ["inbiased.py", "--out", str(tmp_path), *flags.split()])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    with pytest.raises(SystemExit) as stop:
        inbiased.main()
    assert stop.value.code and message in f"{stop.value.code}{capsys.readouterr().err}"
    assert not contents(tmp_path)


@pytest.mark.parametrize("start", ["copy/inbiased.py", "-m copy_as_package.inbiased"])
def test_the_two_files_work_when_copied(tmp_path, start):
    for folder in ("copy", "copy_as_package"):
        (tmp_path / folder).mkdir()
        for name in ("inbiased.py", "datasets.py"):
            shutil.copy(ROOT / name, tmp_path / folder)
    (tmp_path / "datasets.py").write_text("raise SystemExit('this is some other datasets module')")
    command = [sys.executable, *start.split(), *TINY.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "test accuracy, ensemble" in done.stdout
    assert set(contents(tmp_path / "runs/drawn-digits-inbiased-0")) == FILES


def gain_over_plain(tmp_path, flags):
    plain, cured = (run(tmp_path / m, f"--method {m}", flags) for m in ("plain", "inbiased"))
    return cured["test_accuracy"] - plain["test_accuracy"]


def test_inbiased_beats_plain_on_drawn_digits(tmp_path):
    assert gain_over_plain(tmp_path, "--epochs 1") > 40


@pytest.mark.real_data("MNIST/raw/t10k-labels-idx1-ubyte")
def test_inbiased_beats_plain_on_colored_mnist(tmp_path, data_dir):
    (tmp_path / "data").symlink_to(data_dir.resolve())
    flags = f"--dataset colored-mnist-both --data-dir {tmp_path}/data --preset fast --holdout"
    assert gain_over_plain(tmp_path, f"{flags} --epochs 1 --limit 20000") > 40


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--preset paper", "--adversarial trades"])
@pytest.mark.parametrize("first, then", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(tmp_path, flags, first, then):
    run(tmp_path, f"{flags} --epochs 2 --device {first} --time-limit 0")
    assert run(tmp_path, f"{flags} --epochs 2 --device {then} --resume")["config"]["device"] == then
    assert {tensor.device.type for tensor in weights(tmp_path).values()} == {"cpu"}


@pytest.mark.gpu
def test_inbiased_beats_plain_on_cuda(tmp_path):
    assert gain_over_plain(tmp_path, "--epochs 1 --device cuda") > 40
