"""Where a centre crop would drop much of a user's images, a run sees them whole."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import compare, measure
from PIL import Image
from tiny_runs import run

import datasets
import diagnose
import evaluate
import inbiased
from toolkit.data.masks import load_masks, save_masks

LEARNS = "--dataset set --method plain --arch mlp --epochs 15 --lr 0.01 --no-flip --crop-padding 0"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(width=80, count=30):
    """Only the left end of an image tells its class."""
    random = np.random.default_rng(0)
    for label in ("dark", "light"):
        Path("set", label).mkdir(parents=True)
        for i in range(count):
            pixels = random.integers(256, size=(32, width, 3), dtype=np.uint8)
            pixels[:, : width // 5] = 255 * (label == "light")
            Image.fromarray(pixels).save(f"set/{label}/{i}.png")


@pytest.mark.parametrize("width, whole", [(32, False), (38, False), (43, True), (20, True)])
def test_the_proportions_decide(width, whole):
    write(width, count=3)
    assert datasets.load("set").whole == whole


def test_a_run_its_evaluation_its_predictions_and_its_export_see_the_ends():
    write()
    result = run(inbiased, "run", LEARNS)
    assert result["config"]["whole"] and result["test_accuracy"] == 100
    assert measure("run")["accuracy"]["models"]["run"]["mean"]["accuracy"] == 100

    compare("run --export")
    extra_files = {"about.json": ""}
    torch.export.load("out/model.pt2", extra_files=extra_files)
    assert json.loads(extra_files["about.json"])["whole"]
    for model in ("run", "--model out/model.pt2"):
        compare(f"{model} --predict set")
        rows = [*csv.DictReader(Path("out/predictions.csv").read_text().splitlines())]
        assert all(row["class"] in row["path"] for row in rows) and len(rows) == 60

    model = evaluate.load_model("run")
    image = datasets.read_image("set/light/0.png", model.image_size, whole=model.whole)
    assert image[:, :, 0].min() == 255


def test_a_run_that_had_the_crop_keeps_it(monkeypatch):
    write()
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "survey", lambda *_: (None, False))
        run(inbiased, "run", f"{LEARNS} --time-limit 0")
    checkpoint = torch.load("run/checkpoint.pt")
    del checkpoint["config"]["whole"]  # as in the releases before there was a choice
    torch.save(checkpoint, "run/checkpoint.pt")
    assert not run(inbiased, "run", f"{LEARNS} --resume")["config"]["whole"]
    assert not evaluate.load_model("run").whole


def test_a_users_mask_is_squeezed_as_its_image_is():
    write(count=3)
    mask = np.full((32, 80), 255, np.uint8)
    mask[:, :20] = 0
    Image.fromarray(mask).save("mask.png")
    data = datasets.load("set", image_size=16)
    masks = load_masks(Path("mask.png"), data.train, Path("data"), data.whole)
    assert (masks[0, 0, 0] > 127).tolist() == [False] * 4 + [True] * 12


def test_the_diagnosis_masks_the_ends_and_training_follows_any_masks_of_ours():
    write()
    diagnose.diagnose(
        diagnose.parse_args(["--dataset", "set", "--find", "marks", "--out", "found"])
    )
    mask = np.array(Image.open("found/masks/all.png"))
    assert mask[:, :10].max() == 0 and mask[:, 32:].min() == 255
    assert run(inbiased, "new", "--dataset set --masks found/masks")["config"]["whole"]

    save_masks(Path("cropped"), [], torch.eye(8)[None, None])
    Path("cropped/masks.json").write_text('{"format_version": 1, "one_for_all": true}')
    assert not run(inbiased, "old", "--dataset set --masks cropped")["config"]["whole"]


@pytest.mark.slow
def test_the_default_training_learns_a_small_set_of_wide_images():
    write(count=40)
    assert run(inbiased, "run", "--dataset set --method plain", size="")["test_accuracy"] == 100
