"""Files as people really save them give the clean result, or a message that names the cause."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import compare
from PIL import Image
from tiny_runs import contents, make_folders, picture, run

import datasets
import evaluate
import inbiased
import toolkit.data.masks
import toolkit.networks.backbones

INSIDE = np.pad(np.ones((8, 8), bool), 4)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"))


def grey(values):
    return Image.fromarray(values.astype(np.uint8))


def voc():
    image = grey(INSIDE + 255 * np.pad(np.ones((10, 10), int), 3) * ~INSIDE)
    image.putpalette([0, 0, 0, 128, 0, 0] + [224, 224, 192] * 254)
    return image


@pytest.mark.parametrize(
    "mask, ending",
    [
        (grey(INSIDE), ""),
        (voc(), ""),
        (Image.merge("RGBA", [*picture(0, 0).split(), grey(255 * INSIDE)]), ""),
        (grey(255 * INSIDE), "_segmentation"),
        (grey(255 * INSIDE), "_mask"),
    ],
)
def test_masks_load_as_tools_write_them(mask, ending):
    train = datasets.load("pets", image_size=16).train
    for name in map(Path, train.names):
        (folder := Path("masks", name.parent.name)).mkdir(parents=True, exist_ok=True)
        mask.save(folder / f"{name.stem}{ending}.png")
    masks = toolkit.data.masks.load_masks(Path("masks"), train, Path("data"))
    assert (toolkit.data.masks.kept(masks).numpy() == INSIDE).all()


@pytest.mark.parametrize("place", ["{}_mask.png", "masks/{}.png"])
def test_masks_among_the_images_are_no_images(place):
    clean = datasets.load("pets").describe()
    for file in [*Path("pets").rglob("*.png")]:
        (mask := file.parent / place.format(file.stem)).parent.mkdir(exist_ok=True)
        grey(255 * INSIDE).save(mask)
    assert datasets.load("pets").describe() == clean


def test_deep_grey_has_one_scale_whatever_a_hot_pixel_says():
    for i, file in enumerate(sorted(Path("pets").rglob("*.png"))):
        pixels = np.full((128, 128), 4000 if "dog" in file.parts else 1000, np.uint16)
        pixels[0, 0] = 65535 if i == 0 else 1
        Image.fromarray(pixels).save(file)
    data = datasets.load("pets")
    assert data.grey_bits == 12 and data.test.images[[0, -1], 0, 32, 32].tolist() == [62, 249]


def listing(header, cells):
    files = sorted(Path("pets").rglob("*.png"))
    rows = [f"{file},{cells(file.parts[2], file.parts[1] == 'test')}" for file in files]
    Path("list.csv").write_text("\n".join([header, *rows]))
    return "list.csv"


@pytest.mark.parametrize(
    "header, names",
    [
        ("path,label,subset", ("train", "test")),
        ("path,label,is_valid", ("False", "True")),
        ("My pets\n# Exported today\npath,label,partition", ("Training", "Testing")),
    ],
)
def test_a_split_column_is_found_under_any_name(header, names):
    data = datasets.load(listing(header, lambda label, test: f"{label},{names[test]}"))
    assert data.describe()["sha256"] == datasets.load("pets").describe()["sha256"]


@pytest.mark.parametrize(
    "cell, message", [("{}|small", r'several labels, joined by "\|"'), ("", "10 of the 20 rows")]
)
def test_a_cell_needs_one_label(cell, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(
            listing("path,label", lambda label, test: cell.format(label) if test else label)
        )


def test_a_folder_named_like_a_set_of_ours_must_be_spelt_out():
    Path("pets").rename("mnist")
    with pytest.raises(ValueError, match=r"\./mnist .* builtin:mnist"):
        inbiased.parse_args(["--dataset", "mnist"])
    assert inbiased.parse_args(["--dataset", "builtin:mnist"]).dataset == "mnist"


def test_training_from_inside_the_photographs(monkeypatch):
    monkeypatch.chdir("pets/train")
    for seed in (0, 1):
        assert run(inbiased, f"runs/{seed}", "--dataset .")["data"]["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("name", ["report.md", "results.json", "errors.png"])
def test_a_users_file_is_never_replaced(name):
    run(inbiased, "run", "--dataset pets --lr 0")
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    try:
        assert compare("run --tests accuracy")["failed"]
    except ValueError as error:
        assert "would be lost" in str(error)
    assert Path("out", name).read_text() == "mine"


def test_evaluations_of_other_data_are_both_kept():
    run(inbiased, "a", "--dataset pets"), run(inbiased, "b")
    for name in ("a", "a"):
        evaluate.compare(evaluate.parse_args([name, "--tests", "ece"]))
    first = contents(Path("runs/evaluation"))
    evaluate.compare(evaluate.parse_args(["b", "--tests", "ece"]))
    assert (
        contents(Path("runs/evaluation")) == first and Path("runs/evaluation-2/report.md").exists()
    )


def test_a_mask_with_its_images_name_is_no_image(capsys):
    for file in [*Path("pets").rglob("*.png")]:
        Image.open(file).save(file.with_suffix(".jpg"))
        if file.stem != "0":  # that one stays a picture in two formats
            grey(255 * INSIDE).save(file)
    assert len(datasets.load("pets").train) == 12
    assert "left out 4 masks" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["pets", "./pets/../pets", "link"])
def test_no_image_is_its_own_mask_however_the_folder_is_named(path):
    Path("link").symlink_to("pets")
    for file in [*Path("pets").rglob("*.png")]:
        grey(255 * INSIDE).save(file.with_stem(f"{file.stem}_mask"))
    split = datasets.load("pets", image_size=16).test
    masks = toolkit.data.masks.load_masks(Path(path), split, Path("data"))
    assert (toolkit.data.masks.kept(masks) == torch.from_numpy(INSIDE)).all()


def test_a_set_of_float_tiffs_is_refused_by_a_files_name():
    for i in range(12):
        Path("floats", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.rand(16, 16).numpy()).save(f"floats/{'ab'[i % 2]}/{i}.tif")
    with pytest.raises(ValueError, match=r"floats/a/\d+.tif.*8 or 16 bits"):
        datasets.load("floats")


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
def test_a_list_with_spaces_between_its_columns_is_told_so(name):
    Path(name).write_text("pets/train/cat/0.png 0\npets/train/dog/0.png 1\n")
    with pytest.raises(ValueError, match="has spaces between its columns"):
        datasets.load(name)


@pytest.mark.parametrize("flag", ["--flip", "--no-flip"])
def test_a_score_near_chance_names_the_flips_if_they_are_on(flag):
    (warning,) = run(inbiased, "run", f"--dataset pets --method plain --lr 0 {flag}")["warnings"]
    assert ("--no-flip" in warning) == (flag == "--flip")


@pytest.mark.slow
def test_reading_images_changes_no_setting_of_pillows():
    code = "from PIL import PngImagePlugin as p; before = p.MAX_TEXT_CHUNK; import datasets; "
    code += f"datasets.read_image({str(Path('pets/test/cat/0.png').resolve())!r}, 8); "
    code += "assert p.MAX_TEXT_CHUNK == before"
    subprocess.run([sys.executable, "-c", code], cwd=Path(datasets.__file__).parent, check=True)
