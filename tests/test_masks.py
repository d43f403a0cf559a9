"""--masks: each mask stays with its image, and what is not kept never reaches a network."""

from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw
from tiny_runs import batches_seen, run, weights

import datasets
import entropic_aug
import inbiased
import toolkit.data.masks

SIZE = "--dataset set --image-size 16 --batch-size 8 --epochs 2"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """48 x 32 images: a white object, somewhere, on its class's colour. Its mask is that object."""
    monkeypatch.chdir(tmp_path)
    for name in ("red", "blue"):
        for i in range(15):
            for folder, ground in (("set", name), ("masks", "black")):
                Path(folder, name).mkdir(parents=True, exist_ok=True)
                image = Image.new("RGB", (48, 32), ground)
                left, top = 12 + 6 * (i % 3), 4 * (i // 3) + 2 * (name == "red")
                ImageDraw.Draw(image).rectangle((left, top, left + 11, top + 11), "white")
                image.save(f"{folder}/{name}/{i}.{'bmp' if folder == 'set' else 'png'}")


def masks_of(split, path="masks", whole=False):
    return toolkit.data.masks.load_masks(Path(path), split, Path("data"), whole)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("options", [{}, {"limit": 10}, {"holdout": True}])
def test_masks_are_resized_cropped_and_chosen_with_their_images(options, whole):
    split = datasets.load("set", image_size=16, whole=whole, **options).train
    green = split.images[:, 1:2]  # only the object has any
    assert masks_of(split, whole=whole).equal(green)


@pytest.mark.parametrize("source", ["set", "drawn-digits"])
def test_saved_masks_follow_their_images_into_any_subset(source):
    whole = datasets.load(source, image_size=16, limit=40 if source == "drawn-digits" else None)
    toolkit.data.masks.save_masks(
        Path("out/masks"), whole.train.names, whole.train.images[:, 1:2] / 255
    )
    part = whole.train[torch.tensor([7, 3, 20])]
    assert masks_of(part, "out/masks").equal(part.images[:, 1:2])
    toolkit.data.masks.save_masks(Path("out/masks"), whole.train.names, torch.eye(8)[None, None])
    assert masks_of(part, "out/masks").shape == (1, 1, 16, 16)


@pytest.mark.parametrize(
    "script, flags",
    [
        (inbiased, "--edges invariant --crop-padding 0"),
        (entropic_aug, "--first-steps 1 --flip"),
    ],
)
def test_training_sees_the_object_on_any_ground_and_resumes(script, flags, monkeypatch):
    seen = batches_seen(script, monkeypatch)
    run(script, "whole", f"{flags} --masks masks", SIZE)
    images = torch.cat([x["rgb"] if script is inbiased else x for x, _ in seen])
    is_red = images[:, 0].mean((1, 2)) > images[:, 2].mean((1, 2))
    assert 0.25 < (is_red == torch.cat([y for _, y in seen])).float().mean() < 0.75
    assert ((images[:, 1] > 0.75).sum((1, 2)) == 4 * 6).all()  # its own object, and no other
    if script is inbiased:  # the peer sees the edges of what was redrawn
        views = seen[0][0]
        assert (inbiased.invariant_sobel(views["rgb"]) - views["shape"]).abs().max() < 0.01

    run(script, "broken", f"{flags} --masks masks --time-limit 0", SIZE)
    Path("masks").rename("moved")
    run(script, "broken", f"{flags} --masks moved --resume", SIZE)
    torch.testing.assert_close(weights(Path("broken")), weights(Path("whole")), rtol=0, atol=0)
    Path("moved/red/0.png").rename("other.png")
    with pytest.raises(ValueError, match="masks have changed"):
        run(script, "whole", f"{flags} --masks other.png --resume", SIZE)


def repaint(size, value):
    for file in Path("masks").rglob("*.png"):
        Image.new("L", size, value).save(file)


@pytest.mark.parametrize(
    "damage, path, message",
    [
        (lambda: Path("masks/red").rename("red"), "masks", r"no mask for the image .*red/\d+\.bmp"),
        (lambda: repaint((32, 32), 255), "masks", "does not have the shape of"),
        (lambda: repaint((32, 48), 255), "masks/red/0.png", "does not have the shape of"),
        (lambda: repaint((48, 32), 0), "masks", "keeps nothing"),
        (lambda: Image.new("RGBA", (48, 32)).save("a.png"), "a.png", "keeps everything.*clear"),
        (lambda: None, "masks/red", "could be the mask of"),
    ],
)
def test_a_missing_or_misfitting_mask_is_named_before_training(damage, path, message):
    damage()
    with pytest.raises(ValueError, match=message):
        run(inbiased, "run", f"--masks {path}", SIZE)
    assert not Path("run").exists()


def test_the_test_images_need_no_mask():
    data = datasets.load("set", image_size=16)
    for name in data.test.names:
        Path("masks", *Path(name).with_suffix(".png").parts[-2:]).unlink()
    assert len(masks_of(data.train)) == len(data.train) > 20
