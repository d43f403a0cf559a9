"""A user's folder: layouts, untidy files, and faults that must be named."""

import shutil
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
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
    assert datasets.load(str(root), tmp_path / "data").train.images.shape == (10, 3, 64, 64)


@pytest.mark.parametrize(
    "names",
    [
        "Train Valid TEST",
        "training validation testing",
        "train_images val_imgs test1",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
        "pets-train pets-val pets-test",
        "TrainSet ValSet TestSet",
    ],
)
def test_other_names_for_the_splits(load, root, tmp_path, names):
    other = make_folders(tmp_path / "zip" / "wrapper", names.split())
    assert load(other.parent).describe() == load(root).describe()


def test_the_splits_may_be_inside_the_classes(load, root, tmp_path):
    for folder in root.glob("*/*"):
        shutil.copytree(folder, tmp_path / "other" / folder.name / folder.parent.name)
    assert load(tmp_path / "other").describe() == load(root).describe()


def test_a_class_may_have_a_splits_word_in_its_name(load, tmp_path):
    names = ["bullet train", "bus", "test tube"]
    assert load(make_folders(tmp_path / "things", [""], names)).classes == names


@pytest.mark.parametrize("layout", ["{}", "train/{}", "{}/train"])
def test_two_levels_that_could_be_the_classes_need_a_choice(load, tmp_path, layout):
    root = make_folders(tmp_path / "set", [layout.format(domain) for domain in ("art", "photo")])
    with pytest.raises(
        ValueError, match="For art, photo, add .*=outer. For cat, dog, add .*=inner"
    ):
        load(root)
    assert load(root, columns=["label=outer"]).classes == ["art", "photo"]
    inner = load(root, columns=["label=inner"])
    assert (inner.classes, inner.groups) == (["cat", "dog"], ["art", "photo"])
    assert load(root, split_rule=1).classes == ["art", "photo"]  # as an earlier run took them


def test_two_levels_are_noticed_even_beside_a_flat_folder(load, tmp_path, capsys):
    root = make_folders(tmp_path / "5pct", ["align", "conflict"], "01")
    (root / "valid").mkdir()
    picture(0, 0).save(root / "valid/0_0_0.png")
    with pytest.raises(ValueError, match="For align, conflict, valid, add .* For 0, 1, add"):
        load(root)
    assert load(root, columns=["label=inner"]).classes == ["0", "1"]
    assert "skipped the images in valid" in capsys.readouterr().err


@pytest.mark.parametrize("inner", ["", "unknown", "test"])
def test_an_unlabelled_test_folder_is_skipped(load, root, capsys, inner):
    val = load(root).val
    shutil.rmtree(root / "test")
    (root / "test" / inner).mkdir(parents=True)
    picture(0, 0).save(root / "test" / inner / "0.png")
    assert load(root).test.images.equal(val.images)
    assert "its images are not in class folders" in capsys.readouterr().err


def test_only_pictures_are_taken_for_images(load, root):
    for name in ("model.h5", "clip.mpg", "plot.ps", "plot.eps"):
        (root / "train/cat" / name).write_bytes(b"something else")
    picture(0, 0).save(root / "train/cat/3d.mpo", save_all=True, append_images=[picture(0, 1)])
    assert load(root).train.labels.bincount().tolist() == [6, 5]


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


def test_test_classes_are_matched_by_name(load, root):
    shutil.rmtree(root / "test/cat")
    assert load(root).test.labels.tolist() == [1] * 5
    shutil.copytree(root / "val/cat", root / "test/Cat")
    with pytest.raises(ValueError, match=r"lacks \(Cat\), and lacks cat: spell them alike"):
        load(root)
    shutil.copytree(root / "val/dog", root / "test/zebra")
    (root / "test/Cat").rename(root / "test/cat")
    assert load(root).warnings == ["left out 5 test images of zebra"]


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

    with pytest.raises(ValueError, match="too few images to split.*bus"):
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
            "test needs labels",
        ),
        (lambda root: [f.rename(f"{f}s") for f in list(root.glob("test/*"))], "spell them alike"),
        (lambda root: shutil.copytree(root / "val", root / "valid"), "two folders for one split"),
        (
            lambda root: [(root / name).rename(root / name[1:]) for name in ("val", "test")],
            "train looks like a split",
        ),
        (lambda root: (root / "test/fox").symlink_to("gone"), "fox is a link to gone"),
        (
            lambda root: [shutil.rmtree(root / "test"), (root / "test").symlink_to("gone")],
            "test is a link to gone",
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


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_grey_keeps_its_contrast(tmp_path, bits, dtype):
    values = (np.array(GREY) / 255 * (2**bits - 1)).round().astype(dtype)
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert np.array_equal(datasets.read_image(tmp_path / "a.tif", 16)[0], GREY)
    assert np.array_equal(
        datasets.read_image(tmp_path / "a.tif", 16, 16)[0], (values / 257).round()
    )


def test_an_image_that_a_scale_would_clip_to_white_is_refused(tmp_path):
    Image.fromarray(DEEP - DEEP // 999).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png.*has 16 bits.*white on a scale of 12"):
        datasets.read_image(tmp_path / "a.png", 16, grey_bits=12)
    labelled = DEEP // 17
    labelled[0] = 65535  # a caption that is burnt in may be clipped
    Image.fromarray(labelled).save(tmp_path / "a.png")
    assert datasets.read_image(tmp_path / "a.png", 16, grey_bits=12)[0, 1].max() < 32


def test_a_dark_image_widened_to_16_bits_stays_dark(tmp_path):
    Image.fromarray(DEEP // 257 // 8 * 257).save(tmp_path / "a.png")
    assert datasets.read_image(tmp_path / "a.png", 16).max() == 31


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    GREY.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(datasets.read_image(tmp_path / "a.png", 16)[0], expected)


def test_a_mistyped_exif_tag_does_no_harm(tmp_path):
    turned = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    GREY.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    read = datasets.read_image(tmp_path / "a.jpg", 16)[0].numpy()
    assert np.abs(read.astype(int) - np.array(GREY)).max() <= 8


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
