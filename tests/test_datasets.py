"""The benchmarks' definitions, the splits, and augmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import datasets

RED, GREEN, YELLOW, BLUE = [255, 0, 0], [0, 255, 0], [255, 255, 0], [0, 0, 255]
ORANGE, PURPLE, CYAN, PINK = [255, 165, 0], [160, 32, 240], [0, 255, 255], [255, 192, 203]
LIME, MAGENTA, BLACK = [173, 255, 47], [255, 0, 255], [0, 0, 0]
PALETTE = [RED, GREEN, YELLOW, BLUE, ORANGE, PURPLE, CYAN, PINK, LIME, MAGENTA]


def grey_levels(levels, count=10):
    """`count` one-row images with these grey levels, labelled 0 to 9 in turn."""
    images = torch.tensor(levels, dtype=torch.uint8).repeat(count, 3, 1, 1)
    return datasets.Split(images, torch.arange(count) % 10)


def pixels(split, column):
    return split.images[:, :, 0, column].tolist()


def distinct(images):
    return {image.numpy().tobytes() for image in images}


@pytest.mark.parametrize(
    "variant, threshold, ground, digit",
    [
        ("fg", 75, [BLACK] * 10, PALETTE),
        ("bg", 75, PALETTE, [BLACK] * 10),
        (
            "both",
            50,
            [RED, YELLOW, ORANGE, CYAN, LIME, RED, ORANGE, GREEN, PINK, MAGENTA],
            [GREEN, BLUE, PURPLE, PURPLE, MAGENTA, CYAN, PURPLE, PINK, BLUE, YELLOW],
        ),
    ],
)
def test_colored_mnist_colours(variant, threshold, ground, digit):
    shortcut = datasets.find(f"colored-mnist-{variant}").shortcut
    train = shortcut(grey_levels([threshold - 1, threshold]), True)
    assert (pixels(train, 0), pixels(train, 1)) == (ground, digit)

    test = shortcut(grey_levels([threshold - 1, threshold], 5000), False)
    assert pixels(test, 0) == [ground[group] for group in test.groups]
    assert pixels(test, 1) == [digit[group] for group in test.groups]
    cells = torch.bincount(10 * test.labels + test.groups, minlength=100)
    assert cells.min() > 25 and cells.max() < 75  # 50 each if colour says nothing of the label


def test_tint_is_added_and_clipped_in_training_only():
    clean = grey_levels([0, 240])
    train = datasets.tint(clean, True)
    tints = ["210", "120", "110", "021", "012", "011", "102", "201", "101", "111"]
    for pixel, text in zip(pixels(train, 0), tints, strict=True):
        t = np.array(list(text), dtype=float)
        assert pixel == pytest.approx(255 * t / (3 * t.sum()), abs=0.5)
    assert pixels(train, 1)[0] == [255, 255, 240]
    assert torch.equal(datasets.tint(clean, False).images, grey_levels([0, 240]).images)


@pytest.fixture(scope="module")
def digits():
    return datasets.load("drawn-digits")


def test_drawn_digits_are_biased_in_training_only(digits):
    assert digits.classes == list("0123456789")
    assert digits.train.images.shape == (20_000, 3, 28, 28)
    assert digits.train.images.dtype == torch.uint8
    brightest = digits.train.images.amax(dim=(2, 3))
    assert torch.equal(brightest.long(), torch.tensor(PALETTE)[digits.train.labels])
    assert (digits.test.groups == digits.test.labels).float().mean() == pytest.approx(0.1, abs=0.03)


def test_drawn_digits_are_more_than_templates(digits):
    train, test = (s.images.amax(1).flatten(1).bool().float() for s in (digits.train, digits.test))
    templates = torch.stack([train[digits.train.labels == label].mean(0) for label in range(10)])
    matched = torch.cdist(test, templates).argmin(1) == digits.test.labels
    assert 0.2 < matched.float().mean() < 0.8


def test_no_draw_depends_on_the_global_seed():
    checksums = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        checksums.add(datasets.load("drawn-digits", holdout=True, limit=99).describe()["sha256"])
    assert len(checksums) == 1


def test_holdout_is_cut_from_the_training_images_and_shifted(digits):
    held = datasets.load("drawn-digits", holdout=True)
    whole, kept, aside = (
        distinct(split.images.amax(1) > 0) for split in (digits.train, held.train, held.test)
    )
    assert kept | aside == whole and not kept & aside
    assert held.test.labels.bincount().tolist() == [400] * 10
    assert torch.equal(held.train.groups, held.train.labels)
    assert (held.test.groups == held.test.labels).float().mean() == pytest.approx(0.1, abs=0.03)


def test_limit_takes_a_balanced_subset(digits):
    few = datasets.load("drawn-digits", limit=50)
    for small, whole in ((few.train, digits.train), (few.test, digits.test)):
        assert small.labels.bincount().tolist() == [5] * 10
        assert distinct(small.images) <= distinct(whole.images)
    with pytest.raises(ValueError, match="cannot cover 10 classes"):
        datasets.load("drawn-digits", limit=9)


def test_stratified_keeps_shares_and_rare_classes():
    labels = torch.tensor([0] * 900 + [1] * 99 + [2])
    assert labels[datasets.stratified(labels, 101)].bincount().tolist() == [90, 10, 1]
    assert labels[datasets.stratified(labels, 3)].tolist() == [0, 1, 2]
    assert datasets.stratified(labels, 5000).all()


def test_read_image_matches_training(tmp_path):
    original = datasets.load("drawn-digits", limit=10).train.images[3]
    Image.fromarray(original.permute(1, 2, 0).numpy()).save(tmp_path / "digit.png")
    resized = datasets.load("drawn-digits", image_size=20, limit=10).train.images[3]
    assert torch.equal(datasets.read_image(tmp_path / "digit.png", 28), original)
    assert torch.equal(datasets.read_image(tmp_path / "digit.png", 20), resized)


@pytest.mark.parametrize("count, sizes", [(10, [4, 4, 2]), (9, [4, 4]), (8, [4, 4]), (3, [3])])
def test_batches_drop_only_a_last_batch_of_one(count, sizes):
    batches = datasets.batches(count, 4, torch.device("cpu"))
    assert [len(batch) for batch in batches] == sizes
    assert len(torch.cat(batches).unique()) == sum(sizes)


@pytest.mark.parametrize("padding, flip", [(0, False), (0, True), (2, False), (2, True)])
def test_crop_and_flip_gives_every_window_and_nothing_else(padding, flip):
    image = torch.randint(1, 256, (6, 5, 7), dtype=torch.uint8)
    padded, shifts = F.pad(image, [padding] * 4), range(2 * padding + 1)
    windows = [padded[:, top : top + 5, left : left + 7] for top in shifts for left in shifts]
    windows += [window.flip(2) for window in windows if flip]
    crops = datasets.crop_and_flip(image.repeat(1000, 1, 1, 1), padding, flip)
    assert distinct(crops) == distinct(windows)
