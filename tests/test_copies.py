"""A score never counts what was trained on: its copies, or other images of its subject."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import compare, measure, open_test_set, report, warned
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from tiny_runs import run

import datasets
import diagnose
import inbiased
import toolkit.data.copies
from toolkit.data.copies import likeness, relate, seen_in_training
from toolkit.data.fingerprints import fingerprints
from toolkit.data.splitting import BY_BURST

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
    found = likeness(fingerprints(digits, None), digits.labels.tolist())
    assert len(found.pictures.unique()) == len(found.scenes.unique()) == 1000


@pytest.mark.real_data("chest-xrays")
def test_the_x_rays_have_six_copies_among_their_test_images(data_dir):
    data = datasets.load(data_dir / "chest-xrays")
    relate(data, Path("data"))
    assert seen_in_training(data.test, data.train).sum() == 6


@pytest.mark.real_data("solar-cells", "solar-cells-more")
@pytest.mark.parametrize("name", ["solar-cells", "solar-cells-more"])
def test_solar_cells_under_one_camera_are_no_copies(data_dir, name):
    data = datasets.load(data_dir / name)
    relate(data, Path("data"))
    assert seen_in_training(data.test, data.train).float().mean() <= 0.02


@pytest.mark.parametrize("column, columns", [("patient_id", None), ("who", ["subject=who"])])
def test_no_subject_is_on_both_sides(column, columns):
    write("images", range(60))
    rows = [f"{i}-original.png,{'ab'[i % 2]},p{i // 4}" for i in range(60)]
    Path("list.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    data = datasets.load("list.csv", columns=columns)
    train, test = ({int(s) // 4 for s in seeds_in(split)} for split in (data.train, data.test))
    assert test and not train & test


@pytest.mark.parametrize("ending", sorted(CHANGES.keys() - {"burst.png"}))
def test_test_images_that_are_copies_are_left_out_and_counted(ending):
    write("set/train", range(20))
    write("set/test", range(20, 26))
    write("set/test", range(4), ending)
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
    assert seeds_in(open_test_set("run").split) == {*map(str, [*range(40), 100, 101])} - trained


# Fixed cameras and clips

RANDOM = np.random.default_rng


def ground(seed, side=128):
    layers = (Image.fromarray(RANDOM(seed).integers(60, 200, (n, n, 3), np.uint8)) for n in (5, 20))
    return Image.blend(
        *(each.resize((side, side), Image.Resampling.BICUBIC) for each in layers), 0.4
    )


def save_exposure(image, path, random):
    """With a sensor's noise."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    noisy = np.array(image) + random.normal(0, 2, np.shape(image))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def with_object(image, random, side):
    image = image.copy()
    x, y = random.integers(8, image.width - side - 8, 2).tolist()
    ImageDraw.Draw(image).ellipse((x, y, x + side, y + side), tuple(random.integers(40, size=3)))
    return image


def cameras(folder, camera_count, count, object_side, seed=0):
    """Each camera's frames are empty, or have an object of their own."""
    random = RANDOM(seed)
    for camera in range(camera_count):
        for i in range(count):
            name = f"{camera}-{seed}-{i}.jpg"
            save_exposure(ground(camera), f"{folder}/empty/{name}", random)
            image = with_object(ground(camera), random, object_side)
            save_exposure(image, f"{folder}/full/{name}", random)


def clips(folder, numbers, frames):
    """From a hand-held camera, which moves a pixel or two. A clip's label is arbitrary."""
    for clip in numbers:
        random, scene = RANDOM(clip), ground(clip, 136)
        for frame in range(frames):
            x, y = random.integers(3, 6, 2).tolist()
            path = f"{folder}/{'ab'[clip % 2]}/{clip}-{frame}.jpg"
            save_exposure(scene.crop((x, y, x + 128, y + 128)), path, random)


@pytest.mark.parametrize("camera_count, count, side", [(1, 30, 10), (20, 2, 40), (5, 6, 4)])
def test_different_exposures_under_fixed_cameras_are_all_scored(camera_count, count, side):
    cameras("set/train", camera_count, count, side)
    cameras("set/test", camera_count, count // 2, side, seed=1)
    data = datasets.load("set")
    relate(data, Path("data"))
    assert not seen_in_training(data.test, data.train).any()


def test_a_resized_copy_is_found_even_under_a_fixed_camera():
    cameras("set/train", 1, 30, 10)
    cameras("set/test", 1, 5, 10, seed=1)
    Image.open("set/train/full/0-0-3.jpg").resize((80, 80)).save("set/test/full/copy.jpg")
    data = datasets.load("set")
    relate(data, Path("data"))
    found = data.test.names[seen_in_training(data.test, data.train)]
    assert [Path(name).name for name in found] == ["copy.jpg"]


def test_a_mirror_image_with_another_label_is_no_copy():
    write("set/train", range(20))
    for seed in range(4):
        (folder := Path("set/test", "ba"[seed % 2])).mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(photograph(seed)).save(folder / f"{seed}.png")
    data = datasets.load("set")
    relate(data, Path("data"))
    assert not seen_in_training(data.test, data.train).any()


def test_under_one_camera_each_class_keeps_its_share_and_the_score_says_so():
    cameras("set", 1, 60, 10)
    assert datasets.load("set").test.labels.bincount().tolist() == [12, 12]
    result = run(inbiased, "run", "--dataset set --method plain --limit 200")
    assert "24 of the 24 scored images show the same scene" in result["warnings"][0]
    assert warned(measure("run"), "24 of the 24 scored images")
    assert diagnose.diagnose(diagnose.parse_args(["--dataset", "set"]))["not_judged"] == []


def test_different_objects_under_a_few_cameras_all_count_in_a_diagnosis():
    random = RANDOM(0)
    for i in range(60):
        save_exposure(with_object(ground(i % 4), random, 20), f"set/deer/{i}.jpg", random)
        save_exposure(with_object(ground(10 + i), random, 20), f"set/dog/{i}.jpg", random)
    found = diagnose.diagnose(diagnose.parse_args(["--dataset", "set"]))
    assert found["images"] > 80 and found["suspects"]


@pytest.mark.parametrize("clip_count, frames", [(10, 60), (4, 150)])
def test_a_clip_stays_on_one_side_however_long(clip_count, frames):
    clips("set", range(clip_count), frames)
    data = datasets.load("set")
    assert not seeds_in(data.train) & seeds_in(data.test)
    assert data.test.labels.bincount().tolist() == [frames, frames]


def test_intervals_count_clips_and_not_frames():
    clips("set/train", range(4), 5)
    clips("set/test", range(10, 16), 30)
    run(inbiased, "run", "--dataset set --method plain --limit 200")
    found = compare("run --tests accuracy")["accuracy"]
    low, high = found["models"]["run"]["mean"]["interval"]
    assert (found["images"], found["independent"]) == (180, 6) and high - low > 38
    assert "intervals count them as 6" in report()


def test_a_clip_in_both_of_the_users_splits_is_scored_and_named():
    write("set/train", range(20))
    write("set/test", range(20, 26))
    write("set/test", range(4), "burst.png")
    result = run(inbiased, "run", "--dataset set --method plain")
    assert "4 of the 10 scored images show the same scene" in result["warnings"][0]
    assert warned(measure("run"), "4 of the 10 scored images")


def write_list(rows):
    write("images", range(len(rows)))
    lines = [f"{i}-original.png,{row}" for i, row in enumerate(rows)]
    header = "path,label,subject,split" if rows[0].count(",") == 2 else "path,label,subject"
    Path("list.csv").write_text("\n".join([header, *lines]))


def test_a_subject_in_both_of_the_users_splits_is_left_out():
    write_list([f"{'ab'[i % 2]},p{i // 4},{'test' if i > 25 else 'train'}" for i in range(40)])
    result = run(inbiased, "run", "--dataset list.csv --method plain")
    found = measure("run")["accuracy"]
    assert "left out 2 of the 14 test images" in result["warnings"][0]
    assert (found["images"], found["copies"], found["independent"]) == (12, 2, 3)


@pytest.mark.parametrize("sites, is_tested", [((1, 6, 7), True), ((0, 14), True), ((3,), False)])
def test_every_class_that_can_be_is_tested(sites, is_tested):
    labels = [["deer"] * 3 + ["boar"] * 3 + ["lynx"] * 4 * (site in sites) for site in range(15)]
    write_list([f"{label},s{site}" for site in range(15) for label in labels[site]])
    data = datasets.load("list.csv")
    assert not set(data.train.subjects) & set(data.test.subjects)
    assert data.test.labels.bincount()[:2].tolist() == [9, 9]
    result = run(inbiased, "run", "--dataset list.csv --method plain --limit 200")
    assert any("says nothing of lynx" in each for each in result["warnings"]) != is_tested
    assert measure("run")["accuracy"]["chance"] == pytest.approx(100 * 9 / len(data.test))


def test_one_flag_turns_the_search_off(monkeypatch):
    write("set/train", range(20))
    write("set/test", range(6), "mirrored.png")
    monkeypatch.delattr(toolkit.data.copies, "search")
    assert run(inbiased, "run", "--dataset set --no-find-copies")["test_accuracy"] is not None
    assert measure("run")["accuracy"]["images"] == 6
    diagnose.diagnose(diagnose.parse_args(["--dataset", "set", "--no-find-copies"]))


def test_a_command_searches_once(monkeypatch):
    write("set", range(60))
    searches, search = [], toolkit.data.copies.search
    monkeypatch.setattr(toolkit.data.copies, "search", lambda *a: searches.append(1) or search(*a))
    for command in (
        lambda: run(inbiased, "run", "--dataset set --limit 100"),
        lambda: measure("run", "accuracy ece fourier"),
        lambda: diagnose.diagnose(diagnose.parse_args(["--dataset", "set"])),
    ):
        monkeypatch.setattr(toolkit.data.copies, "SEARCHED", {})
        searches.clear()
        command()
        assert searches == [1]


def test_the_split_of_the_release_before_is_kept():
    """These are the test images that 6cbc4a3 chose."""
    for ending in ("original.png", "burst.png"):
        write("set", range(20), ending)
    assert seeds_in(datasets.load("set", split_rule=BY_BURST).test) == {"2", "7", "10", "17"}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_there_is_no_test_score_once_the_training_images_are_gone(is_recorded):
    write("set", range(40))
    run(inbiased, "run", "--dataset set --method plain")
    if not is_recorded:
        torch.save(torch.load("run/model.pt") | {"trained": None}, "run/model.pt")
    write("small", range(40), "resized.png")
    assert measure("run --dataset small")["accuracy"]["images"] == 8
    Path("set").rename("elsewhere")
    assert "give them as --ood" in measure("run --dataset small")["failed"]["accuracy"]
    assert measure("run --dataset elsewhere")["accuracy"]["images"] == 8
    assert measure("run --dataset elsewhere --ood small", "ood")["ood"]["small"]["images"] == 8


def test_many_black_corners_do_not_crash_a_script():
    """The scripts flush the smallest numbers to zero, which a k-d tree may never recover from."""
    code = """
import torch
from toolkit.data.bursts import neighbours
torch.set_flush_denormal(True)
points = torch.rand(200, 4)
points[:150] = 0
print(neighbours(points, torch.tensor([170]), [1], eps=0)[1].item())
"""
    root = Path(datasets.__file__).parent
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"170"
