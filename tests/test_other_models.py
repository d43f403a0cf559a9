"""evaluate.py on networks that our scripts did not train."""

import runpy
import sys
from pathlib import Path

import pytest
import timm
import torch
from comparing import mean, measure, open_study, paste_wrapper, warned
from tiny_runs import make_folders

import datasets
import evaluate

# In make_folders, a cat's mean is about 30 and a dog's 90.
NETWORKS = """
from types import SimpleNamespace
import torch
from torch import nn
from torchvision.models import ResNet18_Weights

class Levels(nn.Module):
    image_size = 16
    classes = ["cat", "dog"]

    def __init__(self, wrap=lambda z: z, levels=(30, 90)):
        super().__init__()
        self.wrap, self.levels = wrap, nn.Parameter(torch.tensor(levels) / 255)
        self.grey = nn.Conv2d(3, 1, 1, bias=False)
        nn.init.constant_(self.grey.weight, 1 / 3)

    def forward(self, images):
        return self.wrap(-10 * (self.grey(images).mean((2, 3)) - self.levels).abs())

FORMS = {
    "logits": lambda z: z,
    "tuple": lambda z: (z, z.repeat(1, 4)),
    "features-first": lambda z: [z.repeat(1, 4), z],
    "dict": lambda z: {"other": -z, "logits": z},
    "out": lambda z: {"loss": z.sum(), "out": z},
    "object": lambda z: SimpleNamespace(logits=z),
    "one": lambda z: z[:, 1:] - z[:, :1],
    "flat": lambda z: z[:, 1] - z[:, 0],
    "log-softmax": lambda z: z.log_softmax(1),
    "softmax": lambda z: z.softmax(1),
    "sigmoid": lambda z: (z[:, 1:] - z[:, :1]).sigmoid(),
}
def form(name): return Levels(FORMS[name])
def precision(name): return Levels().to(getattr(torch, name))
def imagenet():
    network = Levels(levels=[999] * 134 + [30] + [999] * 382 + [90] + [999] * 482)
    network.classes = ResNet18_Weights.DEFAULT.meta["categories"]
    return network
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"))
    Path("mine.py").write_text(NETWORKS)


def scores(source):
    results = measure(f"--model {source} --dataset pets --eps 24", "accuracy ece pgd")
    assert not results["failed"] and mean(results["accuracy"])["accuracy"] == 100
    return [mean(results["ece"]["test"])["ece"], *mean(results["pgd"])["accuracy"]], results


FORMS = "tuple features-first dict out object one flat log-softmax softmax sigmoid"
SOURCES = [f"form={form}" for form in FORMS.split()] + ["precision=float16", "precision=bfloat16"]


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_of_output_scores_as_the_logits_do(source):
    found, results = scores(f"mine.py:{source}")
    assert found == pytest.approx(scores("mine.py:form=logits")[0], abs=0.3)
    assert warned(results, "look like probabilities") == source.endswith(("=softmax", "sigmoid"))


@pytest.mark.slow
def test_somebody_elses_export_is_scored_through_the_wrapper_that_it_is_offered():
    network = runpy.run_path("mine.py")["form"]("logits")
    example, any_batch = torch.rand(2, 3, 16, 16), [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(network, (example,), dynamic_shapes=any_batch)
    torch.export.save(program, "model.pt2")
    wrapper = paste_wrapper("model.pt2", image_size=16, classes=["cat", "dog"], mean=0, std=1)
    assert scores(wrapper)[0] == pytest.approx(scores("mine.py:form=logits")[0])


def test_an_imagenet_model_meets_wordnet_ids(monkeypatch):
    make_folders(Path("data/imagenet-r"), [""], ["n02012849", "n03126707"])  # both are "crane"
    flags = "--model mine.py:imagenet --ood imagenet-r"
    scores = mean(measure(flags, "ood")["ood"]["imagenet-r"])
    by_class = {"n02012849": 100, "n03126707": 100}
    assert scores == {"unmasked": 100, "masked": 100, "per_class": by_class}
    monkeypatch.setitem(sys.modules, "timm.data", None)
    assert "pip install timm" in measure(flags, "ood")["failed"]["ood imagenet-r"]


def test_a_timm_model_has_its_own_size_and_normalisation_and_may_be_named(monkeypatch):
    name = "test_vit.r160_in1k"
    network = timm.create_model(name).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, **options: network)
    study = open_study(f"--model ViT=timm/{name}")
    (model,) = study.rows["ViT"]
    images = torch.rand(2, 3, 160, 160)
    torch.testing.assert_close(model.network(images), network(2 * images - 1))
    assert (
        model.view == (160, None, network.pretrained_cfg["crop_pct"], False)
        and model.classes[1] == "goldfish"
    )
    with pytest.raises(ValueError, match="has no classifier: train one with --arch"):
        measure("--model timm/vit_small_patch14_dinov2.lvd142m")


def test_imagenet_c_is_not_cropped_again(monkeypatch):
    name = "test_vit.r160_in1k"
    network = timm.create_model(name).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, **options: network)
    make_folders(Path("data/ImageNet-C/fog"), ["1"], ["n01440764", "n01443537"])
    study = open_study(f"--model timm/{name} --ood imagenet-c")
    test = evaluate.test_set(study, "imagenet-c")
    assert study.models()[0].view.crop < 1
    assert test.largest()[0].equal(datasets.read_image(test.split.names[0], 160))
