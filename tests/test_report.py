"""What report.md concludes, and that it stays legible."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from comparing import compare, mean, measure, report, warned
from PIL import Image
from tiny_runs import make_folders, run

import entropic_aug
import inbiased

# A cat's mean is about 30 and a dog's 90. An image is a dog if it is brighter than `level`.
THRESHOLD = """
import torch

class Threshold(torch.nn.Module):
    image_size = 16
    classes = ["cat", "dog"]

    def __init__(self, level):
        super().__init__()
        self.level = float(level)

    def forward(self, images):
        return (255 * images.mean((1, 2, 3)) - self.level) / 20
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"), count=20)
    Path("mine.py").write_text(THRESHOLD)


def test_it_opens_with_the_top_score_and_shows_the_errors():
    Image.new("L", (16, 16), 200).save("pets/test/cat/white.png")
    models = "lazy=mine.py:Threshold=0 good=mine.py:Threshold=55 same=mine.py:Threshold=1"
    results = compare(f"--model {models} --dataset pets --tests accuracy")
    opening = report().partition("\n## ")[0]
    assert "cannot tell a cheat" in opening  # the classes differ in their brightness alone
    assert "On 41 test images, **good** scores 97.6%." in opening
    assert "Guessing the commonest class would score 51.2%" in opening
    assert "**good** is 48.8 points above lazy, which is more than chance" in opening
    assert "**same** is 0.0 points above lazy, which could be chance" in opening
    assert "| lazy | cat | dog | 21 |" in report() and "(errors.png)" in report()
    worst = results["errors"]["lazy"]["most_confident"]
    assert len(worst) == 8 and worst[0]["image"].endswith("white.png")


def test_a_cure_is_set_against_the_plain_run_most_like_it():
    run(inbiased, "long", "--dataset pets --method plain --epochs 2 --lr 0.1")
    run(inbiased, "short", "--dataset pets --method plain")
    run(inbiased, "cure", "--dataset pets")
    fair = measure("cure long short")
    assert fair["accuracy"]["against"]["cure"]["baseline"] == "short"
    assert not warned(fair, "more than the method")
    scores = mean(compare("cure long --tests accuracy gradcam")["accuracy"], "cure")
    assert scores["gap"] == scores["train"] - scores["accuracy"]
    assert "cure: differs from long in more than the method (--epochs, --lr)" in report()
    assert "| long | plain | convnet | random | 16 | 2 | 1 |" in report()


def test_a_run_is_described_by_whatever_differs_from_the_paper():
    run(entropic_aug, "ours", "--preset paper --arch lenet --decoder-batch 8 --entropy-weight auto")
    run(inbiased, "paper", "--preset paper --arch mlp --no-flip")
    compare("ours paper --tests ece")
    ours, paper = (report().split(f"\n| {name} | ")[1].split("\n")[0] for name in ("ours", "paper"))
    assert "decoder-batch 8, entropy-weight auto" in ours and "alpha" not in ours
    assert "edges" not in paper and "weights" not in paper


def test_runs_of_two_scripts_are_named_if_they_saw_other_images():
    make_folders(Path("more"), count=12)
    run(inbiased, "plain", "--dataset pets --method plain")
    run(entropic_aug, "cure", "--dataset more")
    assert warned(measure("cure plain --dataset pets"), "in its training images (--dataset)")


def test_what_the_decoder_does_to_every_class_is_not_called_a_shortcut():
    make_folders(Path("three"), classes=["a", "b", "c"])
    run(entropic_aug, "run", "--dataset three")
    saved = torch.load("run/shortcuts.pt")
    saved["removed"].zero_()[:, :, 8, 8] = -0.5
    saved["removed"][1, :, 2, 3] = 0.25
    torch.save(saved, "run/shortcuts.pt")
    found = measure("run", "shortcuts")["shortcuts"]["run"]
    assert found["b"]["distinct"] == {"peak": 25, "row_and_column": [2, 3]}
    assert found["a"]["distinct"]["peak"] == 0 and found["a"]["peak"] == 50


def test_groups_that_are_named_as_the_classes_are_still_groups():
    lines = [
        f"pets/test/{c}/{i}.png,{y},{i % 2}" for y, c in enumerate(["cat", "dog"]) for i in range(4)
    ]
    Path("list.csv").write_text("\n".join(["path,label,group", *lines]))
    Path("mine.py").write_text(THRESHOLD.replace('["cat", "dog"]', "[0, 1]"))
    compare("--model mine.py:Threshold=55 --dataset list.csv --tests accuracy")
    assert "| 0 / 1 | 2 | 100.0 |" in report() and "Follows the shortcut" not in report()


def test_results_grow_with_the_images_and_not_with_classes_times_groups():
    lines = ["path,label,group"]
    for i in range(1000):
        os.link("pets/test/cat/0.png", f"{i}.png")
        lines.append(f"{i}.png,{'cat' if i % 2 else 'dog'},patient {i}")
    Path("list.csv").write_text("\n".join(lines))
    scores = mean(measure("--model mine.py:Threshold=55 --dataset list.csv")["accuracy"])
    assert sum(map(len, scores["per_class_and_group"].values())) == 1000
    assert scores["worst_group"] == 0 and scores["per_class_and_group"]["cat"]["patient 1"] == 100


@pytest.mark.slow
def test_many_runs_and_odd_names_stay_legible():
    names = ["a very long name " * 8 + "indeed", "猫", os.fsdecode(b"caf\xe9")]
    make_folders(Path("odd"), classes=names)
    run(entropic_aug, "0", "--dataset odd")
    for i in range(1, 30):
        shutil.copytree("0", str(i))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph|constrained_layout")
        results = compare(f"{' '.join(map(str, range(30)))} --tests accuracy shortcuts ece gradcam")
    assert not results["failed"] and len(results["accuracy"]["models"]) == 30
    assert all(f"\n| {name} | 5 | " in report() for name in (*names[:2], "café"))
    assert max(max(Image.open(file).size) for file in Path("out").glob("*.png")) < 3500
    assert "✗" in report() and "The map is only 2 x 2" in report()
