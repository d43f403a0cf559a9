"""Somebody else's model gets its right score, or a refusal that names the remedy."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comparing import compare, mean, measure, open_study, report
from tiny_runs import make_folders
from torch import nn

import toolkit.networks.backbones
from toolkit.reports.class_order import far_better_order


class Levels(nn.Module):
    """In make_folders, a cat's mean is about 30 and a dog's 90."""

    def __init__(self, levels=(30, 90)):
        super().__init__()
        self.levels = torch.tensor(levels) / 255

    def forward(self, images):
        return -10 * (images.mean((1, 2, 3))[:, None] - self.levels).abs()


class Published(Levels):
    """Right only on images that were normalised as its settings say."""

    pretrained_cfg = {"input_size": (3, 24, 24), "mean": (0.5,) * 3, "std": (0.1,) * 3}

    def forward(self, images):
        return super().forward(0.1 * images + 0.5)


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """A function that makes a network into a --model."""
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"), count=12)

    def offer(network):
        monkeypatch.setattr(toolkit.networks.backbones, "find_function", lambda _: lambda: network)
        return "--model mine=a:b --no-find-copies"

    return offer


def score(model):
    return mean(measure(f"{model} --dataset pets")["accuracy"])["accuracy"]


@pytest.mark.parametrize("data", ["--dataset pets", "--ood pets"])
def test_outputs_in_another_order_are_refused_until_they_are_named(offer, data):
    network = Levels((90, 30))
    with pytest.raises(ValueError, match="order dog, cat far better .* set its .classes"):
        open_study(f"{offer(network)} {data}")
    network.classes = ["dog", "cat"]
    assert score(offer(network)) == 100


@pytest.mark.parametrize("classes, images", [(2, 10), (10, 30), (10, 500), (100, 300)])
def test_a_model_that_guesses_is_not_taken_to_be_in_another_order(classes, images):
    targets = torch.arange(images) // 2 % classes
    for _ in range(20):
        assert far_better_order(torch.randint(classes, [images]), targets, classes) is None
    assert far_better_order(torch.ones_like(targets), targets, classes) is None


@pytest.mark.parametrize("dataset, is_test", [("pets", True), ("pets/train", False)])
def test_a_folder_with_no_test_split_gives_no_test_score(offer, dataset, is_test):
    results = compare(f"{offer(Levels())} --dataset {dataset} --tests accuracy")
    assert results["accuracy"]["maybe_trained_on"] != is_test
    assert ("On 24 test images" in report()) == is_test
    assert ("not a test score" in report() and "give them as --ood" in report()) != is_test


class Normalising(nn.Module):
    def forward(self, images):
        return (images - 0.5) / 0.1


@pytest.mark.parametrize(
    "before, by_us", [([], True), ([nn.Upsample(24)], True), ([Normalising()], False)]
)
def test_a_wrapped_timm_model_is_normalised_once_and_the_report_says_by_whom(offer, before, by_us):
    model = offer(nn.Sequential(*before, Published()))
    assert mean(compare(f"{model} --dataset pets --tests accuracy")["accuracy"])["accuracy"] == 100
    assert ("24 pixels, normalised as its makers' settings say" in report()) == by_us


def test_a_timm_model_that_was_trained_on_squashed_images_gets_them(offer):
    network = Published()
    network.pretrained_cfg = network.pretrained_cfg | {"crop_mode": "squash"}
    assert open_study(f"{offer(network)} --dataset pets").models()[0].view.whole


def test_a_hugging_face_model_gets_its_processors_settings_or_a_refusal(offer, monkeypatch):
    network = Published()
    vars(network).update(pretrained_cfg=None, main_input_name="pixel_values", name_or_path="x/y")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="image processor .* wrap it in a module that normalises"):
        score(offer(network))

    settings = {"size": {"shortest_edge": 40}, "crop_pct": 0.875}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.1] * 3}
    processor = SimpleNamespace(to_dict=lambda: settings)
    loader = SimpleNamespace(from_pretrained={"x/y": processor}.get)
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(AutoImageProcessor=loader))
    assert open_study(f"{offer(network)} --dataset pets").models()[0].view[:3] == (40, None, 0.875)
    assert score(offer(network)) == 100


def test_a_models_own_eval_is_called_and_never_its_train(offer):
    class Kit(Levels):
        def eval(self):
            calls.append("eval")
            return self

        def train(self, trainer=None):
            calls.append("train")

    calls = []
    assert not measure(f"{offer(Kit())} --dataset pets", "accuracy pgd fourier")["failed"]
    assert set(calls) == {"eval"}
