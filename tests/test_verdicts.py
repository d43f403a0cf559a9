"""A report says the worst thing first, and clears no model on images that cannot tell."""

from pathlib import Path

import pytest
import torch
from comparing import compare, report
from stripes import LABELS, scenes, write
from torch import nn

import toolkit.networks.backbones
from evaluate import escape
from toolkit.reports.page import to_html

UNBIASED = torch.arange(120) // 2 % 2


class Reader(nn.Module):
    image_size = 32
    classes = ["a", "b"]

    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        scores = {
            "edge": x[:, :, 0].mean((1, 2)) - 0.5,
            "shape": x[..., 8:24, 8:24].diff(dim=2).abs().mean((1, 2, 3)) - 0.1,
            "first": -torch.ones(len(x)),
        }
        return torch.stack([-scores[self.what], scores[self.what]], 1)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toolkit.networks.backbones, "find_function", lambda name: Reader)


def opening():
    return report().partition("\n## ")[0]


def test_images_that_the_cues_get_right_clear_no_model():
    compare(f"--model fair=a:b=shape --dataset {write('set', scenes())} --tests accuracy reliance")
    assert report().split("\n\n")[1].startswith("**These test images cannot tell a cheat")
    assert "That clears no model" in opening()
    assert "cannot tell a cheat" in Path("out/report.html").read_text(encoding="utf-8")


def test_images_that_the_cues_get_wrong_are_not_doubted():
    write("set", torch.rand(120, 3, 32, 32))
    compare("--model fair=a:b=shape --dataset set --tests accuracy")
    assert "cannot tell" not in report()


def test_a_model_relies_more_than_another_only_if_their_difference_shows_it():
    models = "--model one=a:b=edge two=a:b=edge fair=a:b=shape"
    results = compare(f"{models} --dataset {write('set', scenes())} --tests reliance")
    assert results["reliance"]["border"]["models"]["one"]["relies_more_than"] == ["fair"]


def test_a_class_that_collapses_is_in_the_opening():
    write("set", scenes())
    compare("--model fair=a:b=shape dull=a:b=first --dataset set --tests accuracy")
    assert "**dull gets 0% of the class b right**" in opening()


def test_guessing_means_naming_the_commonest_class():
    write("set", scenes())
    for path in sorted(Path("set/test/b").iterdir())[5:]:
        path.unlink()
    compare("--model dull=a:b=first --dataset set --tests accuracy")
    assert "no better than guessing" in opening() and "would score 75.0%" in opening()


def test_the_last_of_eight_models_is_judged():
    fair = " ".join(f"fair{i}=a:b=shape" for i in range(7))
    compare(f"--model {fair} last=a:b=edge --dataset {write('set', scenes())} --tests reliance")
    assert "**last relies on the border.**" in opening()


def test_a_shifted_set_gets_classes_confusions_and_pictures():
    write("set", scenes())
    write("shifted", scenes(UNBIASED * LABELS))
    results = compare("--model cheat=a:b=edge --dataset set --ood shifted --tests ood")
    shifted = next(iter(results["ood"].values()))
    by_class = shifted["models"]["cheat"]["mean"]["per_class"]
    assert by_class["a"] == 100 and 40 < by_class["b"] < 60 and shifted["errors"]["cheat"]
    assert "% of the class b right**" in opening() and "(errors-ood-1.png)" in report()


@pytest.mark.parametrize("name", ["# 1", "- a", "1. b", "+ c", "2) d", "<i>x</i>", "&amp;", "*a*"])
def test_a_name_at_the_start_of_a_line_stays_text(name):
    page = to_html(f"# Title\n\n- {escape(name)}\n", Path())
    shown = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f"<li>{shown}</li>" in page


class Slipping(Reader):
    """It reads the shape, but is wrong where the first pixel is marked."""

    def forward(self, x):
        return torch.where(x[:, 0, 0, :1] > 0.99, -1, 1) * super().forward(x)


@pytest.mark.parametrize("slips, is_best", [(1, False), (12, True)])
def test_no_model_is_best_by_a_lead_that_could_be_chance(monkeypatch, slips, is_best):
    networks = {"a:sure": Reader, "a:slipping": Slipping}
    monkeypatch.setattr(toolkit.networks.backbones, "find_function", networks.get)
    images = scenes(UNBIASED)
    images[:slips, 0, 0, 0] = 1
    models = "--model slipping=a:slipping=shape sure=a:sure=shape"
    compare(f"{models} --ood {write('shifted', images)} --tests ood")
    assert ("**sure** is best" in opening()) == is_best
    assert ("Its lead over slipping could be chance" in opening()) != is_best


def test_advice_never_names_what_was_done():
    write("set", scenes())
    write("shifted", scenes(UNBIASED))
    compare("--model fair=a:b=shape --dataset set/train --ood shifted --tests accuracy")
    assert "cannot tell a cheat" in opening() and "not a test score" in opening()
    assert "--ood" not in report()
