"""A user's folder or CSV list: layouts, untidy files, and faults that must be named."""

import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import make_folders, picture

import datasets


@pytest.fixture
def load(tmp_path):
    return lambda source, **options: datasets.load(source, tmp_path / "data", 16, **options)


@pytest.fixture
def root(tmp_path):
    return make_folders(tmp_path / "my pets", ("train", "val", "test"))


def pixels(label, index):
    return np.array(picture(label, index)).transpose(2, 0, 1)


def test_three_splits(load, root, tmp_path):
    data = load(root)
    assert (data.classes, data.source, data.random_split) == (
        ["cat", "dog"],
        "class folders",
        False,
    )
    for s, split in enumerate((data.train, data.val, data.test)):
        assert split.labels.tolist() == [0] * 5 + [1] * 5
        assert np.array_equal(
            split.images, [pixels(c, 5 * s + i) for c in (0, 1) for i in range(5)]
        )
    assert "train: 10 images (cat: 5, dog: 5)" in data.summary()
    assert datasets.load(str(root), tmp_path / "data").train.images.shape == (10, 3, 64, 64)


@pytest.mark.parametrize("names", ["Train Valid TEST", "training validation testing"])
def test_other_names_for_the_splits(load, root, tmp_path, names):
    other = make_folders(tmp_path / "zip" / "wrapper", names.split())
    assert load(other.parent).describe() == load(root).describe()


def test_a_split_may_be_wrapped_and_a_class_may_have_subfolders(load, root):
    shutil.rmtree(root / "test/cat")
    clean = load(root).describe()
    for folder, inner in ((root / "train", "train"), (root / "test/dog", "2024")):
        moved = folder.rename(root / "moved")
        folder.mkdir()
        moved.rename(folder / inner)
    assert load(root).describe() == clean


def test_untidy_folders_read_like_clean_ones(load, root, capsys):
    clean = load(root).describe()
    for stray in (
        ".DS_Store",
        "Thumbs.db",
        "._0.png",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/a/0.png",
    ):
        for folder in (root, root / "train", root / "train/cat"):
            (folder / stray).parent.mkdir(parents=True, exist_ok=True)
            (folder / stray).write_bytes(b"stray")
    (root / "train/cat/4.png").rename(root / "train/cat/кошка 猫.PNG")
    (root / "train/dog/more").mkdir()
    (root / "train/dog/4.png").rename(root / "train/dog/more/4.JPEG")  # and still a PNG inside
    picture(0, 10).save(root / "test/cat/0.bmp")
    (root / "test/cat/0.png").unlink()
    assert load(root).describe() == clean
    assert not capsys.readouterr().err


def test_whatever_is_left_out_is_counted(load, root, capsys):
    (root / "test/cat/phone.heic").write_bytes(b"no reader")
    picture(0, 0).save(root / "test/loose.png")
    (root / "unsorted").mkdir()
    (root / "val/bird").mkdir()
    assert len(load(root).test) == 10
    notes = capsys.readouterr().err
    assert all(name in notes for name in ("phone.heic", "loose.png", "unsorted", "bird"))


def test_test_classes_are_matched_by_name(load, root, capsys):
    (root / "test/cat").rename(root / "test/zebra")
    data = load(root)
    assert data.test.labels.tolist() == [1] * 5
    assert "dropped 5 test images" in data.source and "zebra" in capsys.readouterr().err


def test_accents_match_however_they_are_spelt(load, root):
    for split, form in (("train", "NFD"), ("val", "NFD"), ("test", "NFC")):
        (root / split / "dog").rename(root / split / unicodedata.normalize(form, "élan"))
    data = load(root)
    assert (data.classes, len(data.test)) == (["cat", "élan"], 10)


def test_val_stands_in_for_a_missing_test_split(load, root):
    val = load(root).val
    shutil.rmtree(root / "test")
    data = load(root)
    assert data.val is None and torch.equal(data.test.images, val.images)
    assert "val serves as the test set" in data.source


@pytest.mark.parametrize("split", ["", "train"])
def test_class_folders_alone_get_a_seeded_stratified_split(load, tmp_path, split):
    root = make_folders(tmp_path / "vehicles", [split], ("bus", "train"), count=20)
    for i in range(2, 20):
        (root / split / "bus" / f"{i}.png").unlink()
    data = load(root)
    assert data.classes == ["bus", "train"] and data.random_split and "seeded" in data.source
    assert data.train.labels.bincount().tolist() == [1, 16]
    assert data.test.labels.bincount().tolist() == [1, 4]
    assert len(torch.cat([data.train.images, data.test.images]).unique(dim=0)) == 22
    torch.manual_seed(1)
    assert load(root).describe() == data.describe()

    with pytest.raises(ValueError, match="too few training images for --holdout: bus"):
        load(root, holdout=True)
    (root / split / "bus/1.png").unlink()
    with pytest.raises(ValueError, match="too few images to split.*bus"):
        load(root)


def truncate(root):
    picture(0, 0, 99).save(root / "test/dog/cut.jpg")
    (root / "test/dog/cut.jpg").write_bytes((root / "test/dog/cut.jpg").read_bytes()[:-500])


@pytest.mark.parametrize(
    "damage, message",
    [
        (truncate, r"cannot read the image .*cut\.jpg"),
        (lambda root: (root / "val/cat/0.png").write_bytes(b""), r"cannot read the image .*0\.png"),
        (
            lambda root: Image.new("1", (14000, 14000)).save(root / "test/cat/map.png"),
            r"map\.png.*limit",
        ),
        (
            lambda root: Image.new("F", (4, 4), 0.5).save(root / "test/cat/f.tif"),
            r"f\.tif.*16 bits",
        ),
        (lambda root: (root / "train/fox").mkdir(), "no image in .*fox"),
        (lambda root: shutil.rmtree(root / "train/dog"), "only one class, cat"),
        (lambda root: shutil.rmtree(root / "train"), "classes to train on, and has only test, val"),
        (
            lambda root: [shutil.rmtree(f) for f in root.iterdir()],
            "a folder of images for each class",
        ),
        (
            lambda root: [shutil.rmtree(f) for f in root.glob("test/*")],
            "test needs a folder of images",
        ),
        (lambda root: [f.rename(f"{f}s") for f in list(root.glob("test/*"))], "share no class"),
        (lambda root: shutil.copytree(root / "val", root / "valid"), "two folders for one split"),
        (
            lambda root: [f.rename(f"{f}_set") for f in list(root.iterdir())],
            "train_set looks like a split",
        ),
    ],
)
def test_faults_in_folders_are_named(load, root, damage, message):
    damage(root)
    with pytest.raises(ValueError, match=message):
        load(root)


GREY = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
DEEP = np.array(GREY).astype(np.uint16) * 257


@pytest.mark.parametrize(
    "name, image",
    [
        *((f"{mode}.png", GREY.convert(mode)) for mode in ("L", "LA", "P", "RGBA")),
        ("cmyk.tiff", GREY.convert("CMYK")),
        ("palette.gif", GREY),
        *((f"deep.{kind}", Image.fromarray(DEEP)) for kind in ("png", "tiff", "pgm")),
        ("big-endian.tiff", Image.fromarray(DEEP.astype(">u2"))),
    ],
)
def test_every_mode_gives_the_same_three_channels(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(datasets.read_image(tmp_path / name, 16), [np.array(GREY)] * 3)


def test_clear_pixels_are_white_whatever_they_hide(tmp_path):
    Image.new("RGBA", (4, 4), (200, 0, 0, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (4, 4), 0).save(tmp_path / "palette.png", transparency=0)
    for name in ("alpha.png", "palette.png"):
        assert (datasets.read_image(tmp_path / name, 4) == 255).all()


@pytest.mark.parametrize("kind", ["png", "tiff", "jpg"])
def test_a_sideways_photo_is_turned_upright(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{kind}", exif=exif)
    read = datasets.read_image(tmp_path / f"a.{kind}", 16)[0].numpy()
    assert np.abs(read.astype(int) - np.array(GREY)).max() <= 8 * (kind == "jpg")


def test_a_wide_image_keeps_its_centre(tmp_path):
    wide = Image.new("L", (48, 16), 255)
    wide.paste(GREY, (16, 0))
    wide.save(tmp_path / "wide.png")
    assert np.array_equal(datasets.read_image(tmp_path / "wide.png", 16)[0], GREY)


@pytest.fixture
def listing(root):
    rows = [
        f"{file.relative_to(root).as_posix()},{file.parent.name},{file.parent.parent.name},"
        + ("water" if file.stem == "0" else "land")
        for file in sorted(root.glob("*/*/*.png"))
    ]
    return "\n".join(["path,label,split,group", *rows, ""])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("path,label,split,group", " Path, LABEL ,Split,Group"),
        lambda text: ",,,\n" + text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace("\n", ",a note\n"),
        lambda text: text.replace("/", "\\").replace(",val,", ",Validation,"),
        lambda text: "\r".join('"' + line.replace(",", '","') + '"' for line in text.split()),
    ],
)
def test_a_list_reads_like_the_folders_however_it_was_saved(load, root, listing, saved):
    (root / "list.CSV").write_bytes(saved(listing).encode())
    data = load(root / "list.CSV")
    assert data.describe() == load(root).describe() | {"source": "CSV list"}
    assert [data.groups[g] for g in data.test.groups] == ["water", *["land"] * 4] * 2


def test_a_list_of_paths_and_labels_alone_is_split(load, root):
    rows = [f"{file},{file.parent.name}" for file in root.glob("*/*/*.png")]
    (root / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    data = load(root / "list.csv")
    assert (len(data.train), len(data.test), data.random_split) == (24, 6, True)
    assert data.test.groups is None


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("path,", "file,", "names the columns path,label.*starts with 'file,"),
        ("group\n", "Label\n", "once each"),
        ("test/cat/1.png,cat", "test/cat/1.png,", "line 3 has no label"),
        ("1.png,cat,test,land", "1.png,cat,test", "line 3 has no group"),
        ("1.png,cat,test", "1.png,cat,tabby,test", "line 3 has more cells"),
        ("1.png,cat,test", "1.png,Cat,test", "line 3: is the label 'Cat' the same as 'cat'"),
        ("1.png,cat,test", "1.png,cat,2", "line 3: the split must be train, val or test, not '2'"),
        ("test/cat/1.png", "test/cat/9.png", r"line 3: there is no file .*9\.png"),
        ("train/cat/1.png", "./test/cat/1.png", "again, after line 3"),
        (",cat,", ",café,", "CSV UTF-8"),
        (",train,", ",test,", "classes to train on"),
    ],
)
def test_faults_in_a_list_are_named(load, root, listing, old, new, message):
    (root / "list.csv").write_bytes(listing.replace(old, new).encode("cp1252"))
    with pytest.raises(ValueError, match=message):
        load(root / "list.csv")


def test_numbers_that_a_spreadsheet_reformatted_are_not_new_classes(load, root, listing):
    text = listing.replace(",cat,", ",1.0,", 1).replace(",cat,", ",1,")
    (root / "list.csv").write_text(text)
    with pytest.raises(ValueError, match="'1' the same as '1.0'"):
        load(root / "list.csv")
