"""A score never counts what was trained on: its copies, or other images of its subject."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from comparing import measure, open_study
from PIL import Image, ImageEnhance, ImageOps
from tiny_runs import run

import datasets
import inbiased
import support.data.copies

CHANGES = {
    "same.bmp": Image.Image.copy,
    "mirrored.png": ImageOps.mirror,
    "resized.png": lambda image: image.resize((48, 48)),
    "encoded.jpg": Image.Image.copy,
    "burst.png": lambda image: ImageEnhance.Brightness(image.crop((1, 0, 64, 63))).enhance(1.05),
}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photograph(seed):
    blobs = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((64, 64), Image.Resampling.BICUBIC)


def write(folder, seeds, ending="original.png"):
    for seed in seeds:
        (path := Path(folder, "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
        CHANGES.get(ending, Image.Image.copy)(photograph(seed)).save(path / f"{seed}-{ending}")


def seeds_in(split):
    return {Path(name).name.partition("-")[0] for name in split.names}


@pytest.mark.parametrize("holdout", [False, True])
def test_a_split_keeps_a_pictures_copies_together(holdout):
    for ending in ("original.png", *CHANGES):
        write("set", range(50), ending)
    data = datasets.load("set", holdout=holdout)
    assert not seeds_in(data.train) & seeds_in(data.test)
    assert len(data.test) == 6 * (8 if holdout else 10)


def test_look_alikes_stay_apart():
    digits = datasets.load("drawn-digits", limit=1000).train
    assert len(support.data.copies.families(digits, None).unique()) == 1000


@pytest.mark.real_data("chest-xrays")
def test_the_x_rays_have_six_copies_among_their_test_images(data_dir):
    data = datasets.load(data_dir / "chest-xrays")
    assert support.data.copies.copied(data.test, [data.train.prints], Path("data")).sum() == 6


@pytest.mark.parametrize("column, columns", [("patient_id", None), ("who", ["subject=who"])])
def test_no_subject_is_on_both_sides(column, columns):
    write("images", range(60))
    rows = [f"{i}-original.png,{'ab'[i % 2]},p{i // 4}" for i in range(60)]
    Path("list.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    data = datasets.load("list.csv", columns=columns)
    train, test = ({int(s) // 4 for s in seeds_in(split)} for split in (data.train, data.test))
    assert test and not train & test


@pytest.mark.parametrize("ending", CHANGES)
def test_test_images_that_are_copies_are_left_out_and_counted(ending):
    (
        write("set/train", range(20)),
        write("set/test", range(20, 26)),
        write("set/test", range(4), ending),
    )
    result = run(inbiased, "run", "--dataset set --method plain")
    found = measure("run")["accuracy"]
    assert "left out 4 of the 10 test images" in result["warnings"][0]
    assert (found["images"], found["copies"]) == (6, 4)
    assert found["models"]["run"]["mean"]["accuracy"] == result["test_accuracy"]


def test_with_no_new_image_there_is_no_score():
    write("set/train", range(20)), write("set/test", range(6), "mirrored.png")
    assert run(inbiased, "run", "--dataset set --method plain")["test_accuracy"] is None
    assert "there is no score" in measure("run")["failed"]["accuracy"]


def test_adding_a_photograph_moves_no_training_image_into_the_test_set():
    write("set", range(40))
    run(inbiased, "run", "--dataset set --method plain")
    trained = seeds_in(datasets.load("set").train)
    write("set", [100, 101])
    shutil.copy("set/a/2-original.png", "set/a/2-again.png")
    assert (
        seeds_in(open_study("run").test_set().split)
        == {*map(str, [*range(40), 100, 101])} - trained
    )
