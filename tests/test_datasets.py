"""The benchmarks' definitions, the splits, and augmentation."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny_runs import make_folders

import datasets

UNCACHED = datasets.DATASETS["drawn-digits"]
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
    shortcut = datasets.DATASETS[f"colored-mnist-{variant}"].shortcut
    train = shortcut(grey_levels([threshold - 1, threshold]), torch.arange(10))
    assert (pixels(train, 0), pixels(train, 1)) == (ground, digit)

    test = shortcut(grey_levels([threshold - 1, threshold], 5000), None)
    assert pixels(test, 0) == [ground[group] for group in test.groups]
    assert pixels(test, 1) == [digit[group] for group in test.groups]
    cells = torch.bincount(10 * test.labels + test.groups, minlength=100)
    assert cells.min() > 25 and cells.max() < 75  # 50 each if colour says nothing of the label


def test_tint_is_added_and_clipped_in_training_only():
    clean = grey_levels([0, 240])
    train = datasets.tint(clean, clean.labels)
    tints = ["210", "120", "110", "021", "012", "011", "102", "201", "101", "111"]
    for pixel, text in zip(pixels(train, 0), tints, strict=True):
        t = np.array(list(text), dtype=float)
        assert pixel == pytest.approx(255 * t / (3 * t.sum()), abs=0.5)
    assert pixels(train, 1)[0] == [255, 255, 240]
    assert torch.equal(datasets.tint(clean, None).images, grey_levels([0, 240]).images)


ENTROPIC_PALETTE = [
    *([255, 127, 127], [0, 127, 127], [127, 255, 127], [127, 0, 127], [127, 127, 255]),
    *([127, 127, 0], CYAN, RED, MAGENTA, GREEN),
]
MEAN_COLOUR = [127, 127, 127]


def test_colored_mnist_mean_multiplies_the_ink():
    clean = grey_levels([0, 51, 255])
    train, test = (datasets.colour_ink(clean, groups) for groups in (clean.labels, None))
    assert (pixels(train, 0), pixels(train, 2)) == ([BLACK] * 10, ENTROPIC_PALETTE)
    assert pixels(train, 1)[0] == [51, 25, 25]
    assert np.mean(ENTROPIC_PALETTE, 0).round().tolist() == MEAN_COLOUR
    assert (pixels(test, 0), pixels(test, 2)) == ([BLACK] * 10, [MEAN_COLOUR] * 10)


def flat_photos():
    return datasets.Split(torch.full((10, 3, 32, 32), 100, dtype=torch.uint8), torch.arange(10))


def painted(places, colour):
    image = np.full((32, 32, 3), 100)
    for top, left in places:
        image[top : top + 5, left : left + 5] = colour
    return image.transpose(2, 0, 1)


def test_the_coloured_patch():
    clean = flat_photos()
    train, test = (datasets.coloured_patch(clean, groups) for groups in (clean.labels, None))
    assert np.array_equal(train.images, [painted([(0, 0)], c) for c in ENTROPIC_PALETTE])
    assert np.array_equal(test.images, [painted([(0, 0)], MEAN_COLOUR)] * 10)
    assert (clean.images == 100).all()


def test_the_located_patch():
    places = [(top, left) for left in (0, 27) for top in (0, 9, 18, 27)] + [(0, 13), (27, 13)]
    clean = flat_photos()
    train, test = (datasets.located_patch(clean, groups) for groups in (clean.labels, None))
    assert np.array_equal(train.images, [painted([place], RED) for place in places])
    assert np.array_equal(test.images, [painted(places, [116, 90, 90])] * 10)  # 0.9 x + 0.1 red
    assert (clean.images == 100).all()


@pytest.fixture
def white_mnist(monkeypatch):
    """colored-mnist-mean on white pixels, each of which shows its colour."""
    data = datasets.Data(list("0123456789"), grey_levels([255], 20_000), None, None, "white")
    data.test = grey_levels([255], 10_000)
    recipe = replace(datasets.DATASETS["colored-mnist-mean"], source=lambda _: replace(data))
    monkeypatch.setitem(datasets.DATASETS, "white", recipe)
    return partial(datasets.load, "white")


def share(mask):
    return mask.float().mean().item()


@pytest.mark.parametrize("holdout, count", [(False, 10_000), (True, 4_000)])
def test_validation_is_the_test_images_with_the_shortcut(white_mnist, holdout, count):
    data = white_mnist(holdout=holdout)
    assert len(data.val) == count and torch.equal(data.val.labels, data.test.labels)
    assert pixels(data.val, 0) == [ENTROPIC_PALETTE[label] for label in data.val.labels]
    assert pixels(data.test, 0) == [MEAN_COLOUR] * count


def test_counter_examples_change_the_shortcut_and_not_the_label(white_mnist):
    clean, data = white_mnist(), white_mnist(counter_examples=0.2)
    for split, original in ((data.train, clean.train), (data.val, clean.val)):
        assert torch.equal(split.labels, original.labels)
        assert pixels(split, 0) == [ENTROPIC_PALETTE[group] for group in split.groups]
        assert share(split.groups != split.labels) == pytest.approx(
            0.18, abs=0.01
        )  # 9 in 10 differ
    assert torch.equal(data.test.images, clean.test.images)


def test_label_noise_changes_the_label_and_leaves_no_shift(white_mnist):
    data = white_mnist(label_noise=0.2)
    for split in (data.train, data.val, data.test):
        assert pixels(split, 0) == ENTROPIC_PALETTE * (len(split) // 10)
        assert share(split.groups != split.labels) == pytest.approx(0.18, abs=0.01)


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("drawn-digits", {"label_noise": 5}, "label-noise is a probability"),
        ("drawn-digits", {"counter_examples": float("nan")}, "counter-examples is a probability"),
        ("bar", {"counter_examples": 0.01}, "no planted shortcut"),
    ],
)
def test_impossible_chances_are_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(source, **options)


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


def test_no_draw_depends_on_the_global_seed(monkeypatch):
    checksums = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        monkeypatch.setitem(datasets.DATASETS, "drawn-digits", UNCACHED)
        chances = {"counter_examples": 0.5, "label_noise": 0.5}
        data = datasets.load("drawn-digits", holdout=True, limit=99, **chances)
        checksums.add(data.describe()["sha256"])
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
    batches = datasets.shuffled_batches(grey_levels([0], count), 4)
    assert [len(batch) for batch in batches] == sizes
    assert len(torch.cat(batches).unique()) == sum(sizes)
    assert datasets.step_count(count, 4) == len(sizes)


def test_balanced_batches_draw_each_class_as_often():
    labels = torch.tensor([0] * 2900 + [1] * 99 + [3])
    split = datasets.Split(labels, labels)
    split.chances = datasets.equal_chances(split, by_group=False)
    drawn = labels[torch.cat(datasets.shuffled_batches(split, 64))]
    assert drawn.bincount().tolist() == pytest.approx([1000, 1000, 0, 1000], abs=80)


def test_a_new_biased_set_is_one_recipe_with_any_number_of_classes(tmp_path, monkeypatch):
    def stripe(split, groups):
        images = split.images.clone()
        images[:, :, 0] = 0 if groups is None else groups.byte().view(-1, 1, 1)
        return datasets.Split(images, split.labels, groups)

    make_folders(tmp_path / "cifar100", classes=[f"{i:02}" for i in range(12)], count=1)
    monkeypatch.setitem(datasets.DATASETS, "mine", datasets.Recipe(datasets.cifar100, stripe))
    data = datasets.load("mine", tmp_path)
    assert data.train.images[:, 0, 0, 0].tolist() == [*range(12)]
    assert not data.test.images[:, :, 0].any()
    monkeypatch.setitem(
        datasets.DATASETS, "mine", datasets.Recipe(datasets.cifar100, datasets.tint)
    )
    with pytest.raises(ValueError, match="ten forms, one for a class, and there are 12"):
        datasets.load("mine", tmp_path)


@pytest.mark.parametrize("padding, flip", [(0, False), (0, True), (2, False), (2, True)])
def test_crop_and_flip_gives_every_window_and_nothing_else(padding, flip):
    image = torch.randint(1, 256, (6, 5, 7), dtype=torch.uint8)
    padded, shifts = F.pad(image, [padding] * 4), range(2 * padding + 1)
    windows = [padded[:, top : top + 5, left : left + 7] for top in shifts for left in shifts]
    windows += [window.flip(2) for window in windows if flip]
    crops = datasets.crop_and_flip(image.repeat(1000, 1, 1, 1), padding, flip)
    assert distinct(crops) == distinct(windows)
