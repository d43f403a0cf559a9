"""evaluate.py on networks that our scripts did not train."""

import sys
from pathlib import Path

import pytest
import timm
import torch
from comparing import mean, measure, open_study, warned
from PIL import Image
from tiny_runs import make_folders

import toolkit.reports.foreign

# In make_folders, a cat's mean is about 30 and a dog's 90.
NETWORKS = """
from types import SimpleNamespace
import torch
from torch import nn

class Levels(nn.Module):
    image_size = 16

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
def exported(): return torch.export.load("model.pt2").module()
def twelve(): return Levels(levels=range(0, 240, 20))
def imagenet(): return Levels(levels=[999] * 134 + [30] + [999] * 382 + [90] + [999] * 482)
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
def test_an_exported_model_is_scored():
    network = toolkit.reports.foreign.build_network("mine.py:form=logits", "cpu")[0].network
    example, any_batch = torch.rand(2, 3, 16, 16), [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(network, (example,), dynamic_shapes=any_batch)
    torch.export.save(program, "model.pt2")
    for source in ("model.pt2", "mine.py:exported"):
        assert scores(source)[0] == pytest.approx(scores("mine.py:form=logits")[0])


@pytest.mark.parametrize("prefix, order, right", [("", "numeric", 12), ("class", "text", 2)])
def test_numbered_folders_get_a_warning_that_names_the_order(prefix, order, right):
    for i in range(12):
        Path(f"set/{prefix}{i}").mkdir(parents=True)
        Image.new("L", (8, 8), 20 * i).save(f"set/{prefix}{i}/0.png")
    results = measure("--model mine.py:twelve --dataset set")
    assert mean(results["accuracy"])["accuracy"] == 100 * right / 12
    assert warned(results, f"in {order} order ({prefix}0, {prefix}1, ")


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
    assert model.view[0] == 160 and model.classes[1] == "goldfish"
    with pytest.raises(ValueError, match="has no classifier: train one with --arch"):
        measure("--model timm/vit_small_patch14_dinov2.lvd142m")
