"""Somebody else's model gets its right score, or a refusal that names the remedy."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comparing import compare, mean, measure, open_study, paste_wrapper, report
from tiny_runs import make_folders
from torch import nn

import toolkit.networks.backbones


class Levels(nn.Module):
    """In make_folders, a cat's mean is about 30 and a dog's 90."""

    image_size = 16
    classes = ["cat", "dog"]

    def forward(self, images):
        return -10 * (images.mean((1, 2, 3))[:, None] - torch.tensor([30, 90]) / 255).abs()


NAMELESS = """
from types import SimpleNamespace
import torch
from torch import nn

class Dogs(nn.Module):
    '''Right only on normalised images, and with the dog as its first output.'''
    def forward(self, images):
        grey = 0.5 + 0.1 * images.mean((1, 2, 3))
        return -10 * (grey[:, None] - torch.tensor([90, 30]) / 255).abs()

class Timm(Dogs):
    pretrained_cfg = {"input_size": (3, 24, 24), "mean": (0.5,) * 3, "std": (0.1,) * 3}

class Hub(Dogs):
    config = SimpleNamespace(id2label={1: "cat", 0: "dog"}, image_size=24)

def wrapped(text):
    return nn.Sequential(Timm())

def grey():
    layer = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return nn.Sequential(layer, Dogs())
"""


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


@pytest.mark.parametrize(
    "source, blanks",
    [
        ("Dogs", "image_size classes mean std"),
        ("grey", "image_size classes mean std"),
        ("Timm", "classes"),
        ("wrapped=it's", "classes"),
        ("Hub", "mean std"),
    ],
)
def test_a_model_that_does_not_say_is_offered_a_wrapper_that_works(offer, source, blanks):
    Path("mine.py").write_text(NAMELESS)
    wrapper = paste_wrapper(f"mine.py:{source}")
    with pytest.raises(ValueError):  # a blank that is left is not taken for a value
        open_study(f"--model {wrapper}")
    values = {"image_size": 16, "classes": ["dog", "cat"], "mean": 0.5, "std": 0.1}
    wrapper = paste_wrapper(f"mine.py:{source}", **{key: values[key] for key in blanks.split()})
    assert score(f"--model {wrapper} --no-find-copies") == 100


def test_a_layer_is_found_by_its_own_name_inside_a_wrapper(offer):
    Path("mine.py").write_text(NAMELESS)
    wrapper = paste_wrapper(
        "mine.py:grey", image_size=16, classes=["dog", "cat"], mean=0.5, std=0.1
    )
    flags = f"--model mine={wrapper} --dataset pets --layer"
    assert measure(f"{flags} 0", "gradcam")["gradcam"]["map_size"] == {"mine": [16, 16]}
    assert measure(f"{flags} 9", "gradcam")["failed"] == {"gradcam of mine": "it has no layer 9"}


def test_no_config_is_read_of_a_model_that_says_what_it_takes(offer):
    network = Levels()
    network.pretrained_cfg = {"input_size": (3, 24, 24), "crop_pct": 0.5, "mean": 9, "std": 9}
    network.config = SimpleNamespace(id2label={0: "dog", 1: "cat"})
    assert open_study(offer(network)).models()[0].view == (16, None, 1, False)
    assert score(offer(network)) == 100


def test_a_network_for_grey_images_is_told_to_take_rgb(offer):
    network = nn.Sequential(nn.Conv2d(1, 2, 16), nn.Flatten())
    network.image_size, network.classes = 16, ["cat", "dog"]
    with pytest.raises(ValueError, match="it must take RGB"):
        open_study(offer(network))


@pytest.mark.parametrize("dataset, is_test", [("pets", True), ("pets/train", False)])
def test_a_folder_with_no_test_split_gives_no_test_score(offer, dataset, is_test):
    results = compare(f"{offer(Levels())} --dataset {dataset} --tests accuracy")
    assert results["accuracy"]["maybe_trained_on"] != is_test
    assert ("On 24 test images" in report()) == is_test
    assert ("not a test score" in report() and "give them as --ood" in report()) != is_test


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
