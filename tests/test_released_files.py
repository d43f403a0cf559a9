"""Files in format version 1, kept as each of the four releases wrote them, open and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import curve, make_folders, picture, run, weights

import datasets
import entropic_aug
import evaluate
import inbiased

FLAGS = {
    inbiased: "--image-size 8",
    entropic_aug: "--image-size 16 --width 0.07 --first-steps 2",
}


@pytest.fixture(params=FLAGS, ids=lambda script: script.__name__)
def released(request, tmp_path, monkeypatch):
    """A script, its run's files, and a function that resumes that run in ./run."""
    script = request.param
    monkeypatch.chdir(tmp_path)
    make_folders(Path("data/cifar10"))
    Path("run").mkdir()
    size = f"--dataset cifar10 --preset fast --epochs 2 --batch-size 4 --resume {FLAGS[script]}"
    files = Path(__file__).parent / "format1" / script.__name__
    return script, files, lambda flags="": run(script, "run", flags, size)


LATEST = Path(__file__).parent / "format1/4854639"
LOSSES = json.loads((LATEST / "losses.json").read_text())


def losses_of(out, epoch):
    line = curve(Path(out))[epoch - 1]
    return {key: line[key] for key in line.keys() - {"seconds", "test_accuracy"}}


def without_retired_flags(path):
    """The oldest entropic runs had two additions that are retired."""
    checkpoint = torch.load(path)
    checkpoint["config"] |= {"noise": 0.0, "entropic_encoder": False}
    torch.save(checkpoint, path)


def check_resumed(script, files):
    assert len(curve(Path("run"))) == 2
    if script is inbiased:
        torch.testing.assert_close(weights(Path("run")), weights(files), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("command", sorted(LOSSES.keys() - {"resumed"}))
def test_a_seed_gives_the_losses_of_4854639(command, tmp_path):
    """So every record stands. The tolerance is for another processor's rounding."""
    name, flags = command.split(" ", 1)
    pixels = np.stack([picture(i % 3, i) for i in range(24)])
    split = datasets.Split(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.arange(24) % 3)
    data = datasets.Data(list("abc"), split, None, split)
    script = inbiased if name == "inbiased" else entropic_aug
    run(script, tmp_path, flags, "--epochs 1 --batch-size 8 --no-find-copies", data=data)
    assert losses_of(tmp_path, 1) == pytest.approx(LOSSES[command], rel=5e-3)


def test_a_checkpoint_of_4854639_goes_on_as_it_did_there(released):
    script, _, resume = released
    shutil.copy(LATEST / f"{script.__name__}.pt", "run/checkpoint.pt")
    resume()
    assert losses_of("run", 2) == pytest.approx(LOSSES["resumed"][script.__name__], rel=5e-3)


@pytest.mark.parametrize("released", [inbiased], indirect=True)
def test_a_run_with_a_retired_flag_opens_and_names_the_release_that_can_finish_it(released):
    _, _, resume = released
    saved = shutil.copy(LATEST / "retired.pt", "run/checkpoint.pt")
    with pytest.raises(ValueError, match="used --zoom, which is retired: release 4854639"):
        resume("--method plain")
    assert inbiased.load_model(saved).classes == ["cat", "dog"]
    results = evaluate.compare(evaluate.parse_args([saved, "--tests", "accuracy", "--out", "out"]))
    assert results["accuracy"]["images"] == 10
    assert not any("has changed" in warning for warning in results["warnings"])
    assert "zoom" in Path("out/report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("script", FLAGS, ids=lambda script: script.__name__)
def test_a_run_of_05fa6ac_opens_and_resumes_with_the_split_that_it_had(
    script, tmp_path, monkeypatch
):
    """Each picture is there twice, so today's split would be another."""
    monkeypatch.chdir(tmp_path)
    for file in [*make_folders(Path("flat"), [""], count=6).rglob("*.png")]:
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    files = Path(__file__).parent / "format1" / "05fa6ac"
    Path("run").mkdir()
    saved = shutil.copy(files / f"{script.__name__}.pt", "run/checkpoint.pt")
    model, images = script.load_model(saved), torch.linspace(0, 1, 192).view(1, 3, 8, 8)
    logits = json.loads((files / "logits.json").read_text())[script.__name__]
    assert model(images)[0].tolist() == pytest.approx(logits, abs=1e-5)
    without_retired_flags(saved)
    size = "--dataset flat --epochs 2 --batch-size 4 --resume"
    result = run(script, "run", "", size)
    assert result["data"]["test"] == 6 and len(curve(Path("run"))) == 2


def test_a_run_of_6cbc4a3_goes_on_with_its_split_its_crop_and_its_length(tmp_path, monkeypatch):
    """The pictures are oblong and come twice, and the run left its epochs to the preset."""
    monkeypatch.chdir(tmp_path)
    for file in [*make_folders(Path("wide"), [""], count=15).rglob("*.png")]:
        Image.open(file).resize((32, 16), Image.Resampling.NEAREST).save(file)
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    Path("run").mkdir()
    shutil.copy(Path(__file__).parent / "format1/6cbc4a3/entropic_aug.pt", "run/checkpoint.pt")
    assert run(entropic_aug, "run", "--resume --time-limit 0", "--dataset wide") is None
    config = torch.load("run/model.pt")["config"]
    assert len(curve(Path("run"))) == 2 and not entropic_aug.load_model("run").whole
    assert config["epochs"] == 73  # of 24 steps, for that release's 1,750


def test_a_checkpoint_of_epoch_1_resumes_to_the_released_model(released):
    script, files, resume = released
    shutil.copy(files / "checkpoint.pt", "run")
    if script is entropic_aug:
        with pytest.raises(ValueError, match="used --noise, which is retired: release 4854639"):
            resume()
        without_retired_flags("run/checkpoint.pt")
    with pytest.raises(ValueError, match="balance_classes was False"):
        resume("--balance-classes")
    resume()
    check_resumed(script, files)


def test_a_result_and_a_model_open(released):
    script, files, resume = released
    shutil.copy(files / "result.json", "run")
    result, written = resume(), json.loads((files / "result.json").read_text())
    assert result.pop("config").items() >= written.pop("config").items() and result == written
    assert script.load_model(files).classes == ["cat", "dog"]


@pytest.mark.parametrize("released", [entropic_aug], indirect=True)
def test_a_checkpoint_resumes_from_its_automatic_eps(released, monkeypatch):
    _, files, resume = released
    saved = Path(shutil.copy(files.with_name("automatic_eps") / "checkpoint.pt", "run"))
    without_retired_flags(saved)
    eps = float(datasets.read_saved(saved)["networks"]["decoder.eps"])
    monkeypatch.setattr(entropic_aug, "EPS_RATE", 0)
    resume("--entropy-weight auto")
    assert curve(Path("run"))[1]["eps"] == pytest.approx(eps)
    assert eps > 1.1 * entropic_aug.EPS_RANGE[0]  # where a new run starts


def test_a_picture_of_the_shortcut_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("data/cifar10"))
    files = Path(__file__).parent / "format1"
    shutil.copy(files / "entropic_aug" / "model.pt", tmp_path)
    shutil.copy(files / "automatic_eps" / "shortcuts.pt", tmp_path)
    flags = [str(tmp_path), "--tests", "shortcuts", "--out", str(tmp_path / "out")]
    found = evaluate.compare(evaluate.parse_args(flags))["shortcuts"][tmp_path.name]
    assert [*found] == ["cat", "dog"] and found["cat"]["peak"] > 0


def test_a_run_goes_on_under_the_same_command_when_its_preset_has_changed(released, monkeypatch):
    script, files, resume = released
    without_retired_flags(shutil.copy(files / "checkpoint.pt", "run"))
    monkeypatch.setitem(script.FAST_PHOTOS, "lr", 7.0)
    assert resume()["config"]["grey_bits"] == 16  # its own preparation of deep grey, too
    check_resumed(script, files)
    with pytest.raises(ValueError, match="lr was .*, not 7"):
        resume("--lr 7")
