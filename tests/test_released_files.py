"""Files in format version 1, kept as the first release wrote them, still open and resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_runs import curve, make_folders, run, weights

import entropic_aug
import evaluate
import inbiased
import support.training.saved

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


def check_resumed(script, files):
    warnings = " ".join(json.loads(Path("run/result.json").read_text())["warnings"])
    if script is inbiased:
        torch.testing.assert_close(weights(Path("run")), weights(files), rtol=1e-3, atol=1e-3)
    else:  # it had two additions that are retired
        assert "--noise is no more" in warnings and "--entropic-encoder is no more" in warnings
        assert len(curve(Path("run"))) == 2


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
    with pytest.raises(ValueError, match="balance_classes was False"):
        resume("--balance-classes")
    resume()
    check_resumed(script, files)


def test_a_result_and_a_model_open(released):
    script, files, resume = released
    shutil.copy(files / "result.json", "run")
    assert resume() == json.loads((files / "result.json").read_text())
    assert script.load_model(files).classes == ["cat", "dog"]


@pytest.mark.parametrize("released", [entropic_aug], indirect=True)
def test_a_checkpoint_resumes_from_its_automatic_eps(released, monkeypatch):
    _, files, resume = released
    saved = Path(shutil.copy(files.with_name("automatic_eps") / "checkpoint.pt", "run"))
    eps = float(support.training.saved.read_saved(saved)["networks"]["decoder.eps"])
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
    shutil.copy(files / "checkpoint.pt", "run")
    monkeypatch.setitem(script.FAST_PHOTOS, "lr", 7.0)
    assert resume()["config"]["grey_bits"] == 16  # its own preparation of deep grey, too
    check_resumed(script, files)
    with pytest.raises(ValueError, match="lr was .*, not 7"):
        resume("--lr 7")
