"""Using a trained model: predictions for a folder, and export."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from comparing import compare, mean, measure
from tiny_runs import make_folders, picture, run

import datasets
import entropic_aug
import evaluate
import inbiased


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"), classes=["=1+1", "猫"])


def test_every_image_gets_a_row_that_a_spreadsheet_shows_as_it_is(monkeypatch, capsys):
    run(inbiased, "run", "--dataset pets --method plain --epochs 12 --batch-size 4 --lr 0.01")
    shutil.rmtree("pets")  # the training images are not needed
    Path("new/deep/er").mkdir(parents=True)
    picture(0, 1).save("new/@a, b.png"), picture(1, 1).save("new/deep/er/é.png")
    Path("new/broken.png").write_text("half")
    monkeypatch.chdir("new")
    compare("../run --predict . --batch-size 2")
    printed = capsys.readouterr()
    assert (
        "broken.png" in printed.err and "  1  =1+1\n" in printed.out and "  1  猫\n" in printed.out
    )
    text = Path("out/predictions.csv").read_text(encoding="utf-8")
    header, first, broken, last = csv.reader(text.splitlines())
    assert header == ["\ufeffpath", "class", "confidence", "p(=1+1)", "p(猫)"]
    assert broken == ["broken.png", "", "", "", ""]
    assert first[:2] == ["'@a, b.png", "'=1+1"] and last[:2] == ["deep/er/é.png", "猫"]
    logits = evaluate.predict(evaluate.load_model("../run"), datasets.read_image(last[0], 16)[None])
    cat, other = logits.softmax(1)[0].flip(0).tolist()
    assert [*map(float, last[2:])] == pytest.approx([cat, other, cat], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("script", [inbiased, entropic_aug])
def test_an_exported_model_needs_torch_alone(script):
    result = run(script, "run", "--dataset pets")
    compare("run --export")
    program = """
import json, torch
extra = {"about.json": ""}
model = torch.export.load("out/model.pt2", extra_files=extra).module()
logits = [model(torch.ones(n, 3, 16, 16))[0].tolist() for n in (1, 5)]
print(json.dumps([json.loads(extra["about.json"]), logits, [*model.state_dict()]]))
"""
    about, logits, keys = json.loads(subprocess.check_output([sys.executable, "-I", "-c", program]))
    assert about == {"classes": ["=1+1", "猫"], "image_size": 16, "whole": False}
    expected = evaluate.load_model("run")(torch.ones(2, 3, 16, 16))
    torch.testing.assert_close(torch.tensor(logits), expected)
    assert not any("shape" in key or "decoder" in key for key in keys)
    results = measure("--model out/model.pt2 --dataset pets")
    assert mean(results["accuracy"])["accuracy"] == result["test_accuracy"]


@pytest.mark.parametrize("script", [inbiased, entropic_aug])
def test_timm_takes_a_runs_weights_as_they_are(script, monkeypatch):
    name, create = "test_resnet.r160_in1k", timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **more: create(name, **more))
    run(script, "run", f"--dataset pets --method plain --arch timm/{name} --image-size 64")
    model, theirs = evaluate.load_model("run"), create(name, num_classes=2).eval()
    theirs.load_state_dict(evaluate.timm_weights(model))
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(theirs(2 * images - 1), model(images))
    assert evaluate.evidence(model, images).shape == (2, 2, 2)


def test_a_network_of_your_own_is_passed_again():
    layers = "nn.Sequential(nn.Flatten(), nn.Linear(768, classes))"
    Path("mine.py").write_text(f"from torch import nn\ndef net(classes): return {layers}")
    result = run(inbiased, "run", "--dataset pets --arch mine.py:net")
    with pytest.raises(ValueError, match="pass it again"):
        measure("run")
    scores = measure("run --arch mine.py:net")["accuracy"]
    assert mean(scores, "run")["accuracy"] == result["test_accuracy"]
    assert "run + ShapeNet" in scores["models"]
