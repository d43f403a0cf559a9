"""The sets that benchmarks/photographs/planted.py writes."""

import random

import numpy as np
import pytest
import torch
from photographs import planted, shifts
from PIL import Image

import datasets
import toolkit.data.masks

SCENES = {"attic": (0, 0, 200), "sea": (0, 200, 0)}
FUR = (200, 0, 0)


@pytest.fixture
def sources(tmp_path):
    """Three breeds of ten red pets on white, as the official set lays them out, and two scenes."""
    pets, trimaps = tmp_path / "pets", tmp_path / "pets/annotations/trimaps"
    trimaps.mkdir(parents=True)
    (pets / "images").mkdir()
    (trimaps / "._pug_1.png").write_bytes(b"the official archive has such files")
    for breed in ("Sphynx", "great_pyrenees", "pug"):
        for i in range(10):
            photo, trimap = Image.new("RGB", (48, 40), "white"), Image.new("L", (48, 40), 2)
            photo.paste(FUR, (4, 4, 44, 36))
            if (breed, i) != ("pug", 0):  # a few official trimaps are empty
                trimap.paste(1, (10, 10, 38, 30))
            photo.save(pets / "images" / f"{breed}_{i}.jpg")
            trimap.save(trimaps / f"{breed}_{i}.png")
    for kind, colour in SCENES.items():
        (tmp_path / "places" / kind).mkdir(parents=True)
        for i in range(4):
            Image.new("RGB", (30, 20), colour).save(tmp_path / "places" / kind / f"{i}.png")
    flags = ["--data-dir", tmp_path, "--pets", pets, "--scenes", tmp_path / "places"]
    return ["pets-on-scenes", *map(str, flags)]


def test_pets_train_before_one_scene_and_are_tested_before_all(sources, tmp_path):
    planted.main([*sources, "--breeds", "all"])
    root = tmp_path / "planted/pets-on-scenes"
    data = datasets.load(root / "list.csv", tmp_path, 128)
    twin = datasets.load(f"{root}-unbiased/list.csv", tmp_path)

    def pairs(split):
        return set(zip(split.labels.tolist(), split.groups.tolist(), strict=True))

    def pets(split):
        return {name.rpartition("/")[2].rpartition("-")[0] for name in split.names}

    assert data.groups == ["attic", "sea"] and pairs(data.train) == {(0, 1), (1, 0), (2, 1)}
    assert len(pairs(data.test)) == len(pairs(twin.train)) == 6
    assert not pets(data.train) & pets(data.test) and len(pets(data.train) | pets(data.test)) == 29
    masks = toolkit.data.masks.load_masks(root / "true-masks", data.train, tmp_path)
    assert torch.equal(masks > 127, data.train.images[:, :1] > 100)  # the red is the pet


def test_a_missing_breed_is_named(sources):
    with pytest.raises(ValueError, match="has no Abyssinian"):
        planted.main(sources)


@pytest.mark.parametrize("draw", [planted.watermark, planted.stamp, planted.frame])
def test_a_true_mask_is_black_exactly_on_the_mark(draw):
    drawing = np.array(draw(torch.zeros(3, 64, 64).byte(), planted.HORSE, random.Random(0)))
    assert (drawing[..., 3] == 0).any()
    assert np.array_equal(drawing[..., 0] > 0, drawing[..., 3] == 0)


def test_only_one_group_is_stamped_and_each_has_its_own_frame():
    black = torch.zeros(3, 64, 64).byte()
    stamps = [planted.stamp(black, group, random.Random(0)).convert("RGB") for group in range(10)]
    assert [group for group, image in enumerate(stamps) if image.getbbox()] == [planted.HORSE]
    frames = {planted.frame(black, group, random.Random(0)).getpixel((1, 9)) for group in range(10)}
    assert len(frames) == 10


def test_the_least_typical_image_has_another_classs_colour():
    labels = torch.arange(20) % 2
    images = torch.zeros(20, 3, 8, 8, dtype=torch.uint8)
    images[torch.arange(20), labels] = 255
    images[7] = images[0]
    margins = shifts.typicality(images, labels)
    assert (margins < 0).nonzero().flatten().tolist() == [7]
