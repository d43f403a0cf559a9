"""The evaluate.py command, from run folders to report."""

import json
import re
import shutil
import statistics
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from comparing import QUICK, compare, mean, measure, open_study, report
from PIL import Image
from tiny_runs import contents, make_folders, picture, run

import datasets
import entropic_aug
import evaluate
import inbiased
from toolkit.reports.imagenet import CATEGORIES

# In make_folders, a picture's mean is about 30 for the first class, 90 for the next, and so on.
NETWORKS = '''
import torch
from torchvision.models import ResNet18_Weights

class Brightness(torch.nn.Module):
    image_size = 16

    def __init__(self, levels, change=lambda x: x):
        super().__init__()
        self.classes, self.levels, self.change = list(levels), list(levels.values()), change

    def forward(self, images):
        brightness = 255 * self.change(images).mean((1, 2, 3))[:, None]
        return -(brightness - torch.tensor(self.levels)).abs()

def backwards(): return Brightness({"fox": 150, "dog": 90, "cat": 30})
def rounding(): return Brightness({"cat": 30, "dog": 90}, lambda x: (255 * x).round() / 255)
def detached(): return Brightness({"cat": 30, "dog": 90}, torch.Tensor.detach)
def always_wrong(): return Brightness({"cat": 90, "dog": 30})
def seven():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(7))
    network.image_size, network.classes = 16, ["cat", "dog"]
    return network
def number(): return 3

def imagenet():
    """Sure of a tabby cat, which is one of its category's six; a knife is alone in its own."""
    layer = torch.nn.Linear(3, 1000).requires_grad_(False)
    layer.weight.zero_(), layer.bias.fill_(-20)
    layer.bias[281], layer.bias[499] = 1, 0
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), layer)
    network.image_size, network.classes = 16, ResNet18_Weights.DEFAULT.meta["categories"]
    return network
'''


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data = datasets.drawn_digits(None)
    recipe = replace(datasets.DATASETS["drawn-digits"], source=lambda data_dir: replace(data))
    with mock.patch.dict(datasets.DATASETS, {"drawn-digits": recipe}):  # to draw them only once
        for seed in (0, 1):
            run(inbiased, root / f"plain-{seed}", f"--method plain --seed {seed}")
        run(inbiased, root / "inbiased", "--epochs 2")
        run(inbiased, root / "mlp", "--arch mlp --method plain")
        run(entropic_aug, root / "entropic")
    return root


@pytest.fixture(autouse=True)
def work(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "runs")
    make_folders(Path("pets"))
    Path("mine.py").write_text(NETWORKS)


def test_a_comparison_needs_only_the_runs():
    names = ["plain-0", "plain-1", "inbiased", "entropic"]
    before = [contents(Path("runs", name)) for name in names]
    results = compare(" ".join(f"runs/{name}" for name in names) + " --eps 8")
    assert before == [contents(Path("runs", name)) for name in names]
    assert results == json.loads(Path("out/results.json").read_text())
    assert not results["failed"] and set(results["skipped"]) == {"ood", "shape bias"}
    assert report().count("Different scripts trained them") == 1  # of the entropic run
    assert not any("entropic: differs" in warning for warning in results["warnings"])
    drawn = "training errors shortcuts fourier texture pgd calibration gradcam"
    drawn += " fourier-examples texture-examples"
    figures = {f"{name}.png" for name in drawn.split()}
    assert set(re.findall(r"\((?!reliance)([\w-]+\.png)\)", report())) == figures
    figures |= set(re.findall(r"\((reliance-\w+\.png)\)", report()))
    assert set(contents(Path("out"))) == figures | {
        "report.md",
        "report.html",
        "results.json",
        ".written.json",
    }

    own = {n: json.loads(Path("runs", n, "result.json").read_text()) for n in names}
    seeds = [own[name]["test_accuracy"] for name in names[:2]]
    rows = results["accuracy"]["models"]
    assert [run["accuracy"] for run in rows["plain"]["runs"]] == seeds
    assert rows["plain"]["sd"]["accuracy"] == statistics.stdev(seeds)
    assert f"| plain (2 seeds) | {statistics.mean(seeds):.1f} ± " in report()
    assert rows["entropic"]["mean"]["accuracy"] == own["entropic"]["test_accuracy"]
    ensemble = own["inbiased"]["test_accuracy_by_network"]["ensemble"]
    assert rows["inbiased + ShapeNet"]["mean"]["accuracy"] == ensemble
    assert "plain, DeepEnsemble of 2" in rows
    assert "entropy" in results["curves"]["entropic"][0][0]
    assert results["texture"]["method"] == "Fourier amplitude transfer"


def test_the_batch_size_changes_no_result():
    flags = "--model mine.py:backwards --dataset pets --restarts 2 --eps 8"
    small, large = (measure(f"{flags} --batch-size {n}", "accuracy fourier pgd") for n in (3, 128))
    assert small | {"config": None} == large | {"config": None}


def test_load_model_opens_either_scripts_runs():
    images = torch.rand(2, 3, 16, 16)
    rgb, shape, both = (
        evaluate.load_model("runs/inbiased", n) for n in ("rgb", "shape", "ensemble")
    )
    torch.testing.assert_close(both(images), evaluate.Ensemble([rgb, shape])(images))
    model = evaluate.load_model("runs/entropic/model.pt")
    assert model.classes == list("0123456789") and not model.training
    with pytest.raises(ValueError, match="no 'shape' network"):
        evaluate.load_model("runs/entropic", "shape")


def test_load_model_gives_a_shape_runs_only_network():
    run(inbiased, "shape", "--method shape")
    assert [*evaluate.load_model("shape").networks] == ["shape"]


def test_large_images_go_in_smaller_batches_and_lack_of_memory_gets_one_line(monkeypatch):
    study = open_study("runs/mlp")
    assert [study.batch_size(datasets.View(size)) for size in (32, 224, 1024)] == [128, 128, 6]
    monkeypatch.setattr(evaluate, "low_pass", lambda images, cutoff: torch.empty(2**50))
    assert "can't allocate memory" in measure("runs/mlp", "fourier")["failed"]["fourier"]


def test_ood_classes_match_by_name_with_and_without_masking():
    make_folders(Path("shifted"), splits=[""], classes=["cat", "wolf", "Dog"])  # as bright as foxes
    for file in Path("shifted").rglob("*.png"):  # or they would be copies of the training images
        noise = np.random.default_rng(int(file.stem)).permutation(256)
        pixels = np.array(Image.open(file)).reshape(256, 3)[noise]
        Image.fromarray(pixels.reshape(16, 16, 3)).save(file)
    results = measure("--model mine:backwards --dataset pets --ood shifted", "accuracy ece")
    assert mean(results["accuracy"], "mine:backwards")["accuracy"] == 100
    ood = results["ood"]["shifted"]
    by_class = {"Dog": 0, "cat": 100}
    assert mean(ood, "mine:backwards") == {"unmasked": 50, "masked": 100, "per_class": by_class}
    assert (ood["images"], ood["images_in_all"], ood["unknown_classes"]) == (10, 15, ["wolf"])
    assert set(results["ece"]) == {"test", "ood: shifted"}


def test_a_corruption_set_in_the_data_folder_is_found_and_scored_cell_by_cell():
    for name, severities in (("fog", "12345"), ("spatter", "1")):
        for severity in severities:
            classes = ["cat", "dog"] if name == "fog" and severity < "5" else ["dog", "cat"]
            make_folders(Path("data/Tiny-ImageNet-C", name), [severity], classes, count=2)
    results = compare("--model mine.py:backwards --dataset pets --tests ood")
    scores = mean(results["ood"]["tiny-imagenet-c"], "mine.py:backwards")
    assert scores["per_corruption"] == {"fog": 80, "spatter": 0} and scores["without_extras"] == 80
    assert "lacks some of the five severities of spatter" in results["warnings"][0]


def test_the_19_corruptions_come_from_the_library(monkeypatch):
    import imagecorruptions

    calls = []

    def corrupt(image, severity, name, **options):
        calls.append((name, severity))
        return image if severity < 5 else np.zeros_like(image)

    images = torch.rand(2, 3, 16, 16)
    once, again = (evaluate.corrupt(images, "impulse_noise", 3, iter([0, 1])) for _ in "ab")
    assert torch.equal(once, again) and once.shape == images.shape and not once.equal(images)
    monkeypatch.setattr(imagecorruptions, "corrupt", corrupt)
    flags = "--model mine.py:backwards --dataset pets --tests ood --ood corruptions"
    scores = mean(compare(flags)["ood"]["corruptions"], "mine.py:backwards")
    assert len(set(calls)) == 19 * 5 and scores["per_severity"] == [100, 100, 100, 100, 50]
    assert "so intervals count them as 10." in report()
    assert "15 corruptions at ImageNet-C's strengths" in report() and "--ood cifar10-c" in report()
    monkeypatch.setattr(imagecorruptions, "corrupt", lambda image, severity, name: image)
    assert "pip install imagecorruptions-imaug" in measure(flags)["failed"]["ood corruptions"]
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    assert "pip install imagecorruptions-imaug" in compare(flags)["failed"]["ood corruptions"]


def test_odd_class_names_stay_text():
    make_folders(Path("odd"), splits=[""], classes=["$x^$", "a|b", "<b>"], count=6)
    run(inbiased, "run", "--dataset odd --method plain")
    results = compare("run --tests accuracy gradcam")
    assert not results["failed"]
    assert all(f"\n| {name} | " in report() for name in (r"\$x^\$", r"a\|b", r"\<b\>"))


def test_a_csv_lists_groups_are_scored_with_their_sizes():
    lines = ["path,label,split,group"]
    for split in ("train", "test"):
        lines += [f"pets/{split}/{c}/0.png,{c},{split},home" for c in ("cat", "dog")]
    Path("list.csv").write_text("\n".join([*lines, "pets/test/cat/1.png,dog,test,street"]))
    results = compare("--model mine.py:backwards --dataset list.csv --tests accuracy")
    assert mean(results["accuracy"], "mine.py:backwards")["worst_group"] == 0
    assert "| cat / street | 0 | n/a |" in report() and "| home | 2 | 100.0 |" in report()


def test_what_does_not_apply_is_skipped_unless_it_is_asked_for(monkeypatch, capsys):
    skipped = compare("runs/mlp --eps 8")["skipped"]
    assert set(skipped) == {"shortcuts", "ood", "shape bias", "gradcam of mlp"}
    assert "skipped: gradcam of mlp: it has no convolutional" in capsys.readouterr().err
    for test, name in (("gradcam", "gradcam of mlp"), ("ood", "ood")):
        assert set(compare(f"runs/mlp --tests {test}")["failed"]) == {name}


def test_one_failing_test_loses_no_other(monkeypatch):
    monkeypatch.setattr(evaluate, "low_pass", lambda images, cutoff: 1 / 0)
    monkeypatch.setattr(sys, "argv", f"e runs/mlp --tests accuracy fourier ece {QUICK}".split())
    with pytest.raises(SystemExit, match="1"):
        evaluate.main()
    results = json.loads(Path("out/results.json").read_text())
    assert {"accuracy", "ece"} <= set(results) and "ZeroDivision" in results["failed"]["fourier"]


def test_an_interruption_keeps_the_sections_that_had_finished(monkeypatch):
    monkeypatch.setattr(evaluate, "training_curves", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        compare("runs/mlp")
    assert "## Accuracy" in report() and "accuracy" in Path("out/results.json").read_text()


def test_masked_gradients_are_flagged():
    models = "mine.py:backwards mine.py:rounding mine.py:always_wrong"
    results = measure(f"--model {models} --dataset pets --eps 2 8", "pgd")
    (warning,) = results["warnings"]
    assert warning.startswith("mine.py:rounding may mask its gradients") and not results["failed"]
    results = compare("--model mine.py:detached --dataset pets --tests pgd")
    assert "no gradient reaches" in results["failed"]["pgd"]


def test_paintings_become_the_styles():
    results = measure("runs/mlp --styles pets/test/dog", "texture")
    styles = mean(results["texture"], "mlp")["per_style"]
    assert list(styles) == [f"{i}.png" for i in range(5)] and len(styles["0.png"]) == 10


def test_shape_bias_scores_a_category_by_the_mean_of_its_classes():
    for name in ("knife/knife1-cat1", "knife/knife2-cat1", "cat/cat1-knife1", "cat/cat2-cat1"):
        (file := Path(f"data/cue-conflict/{name}.png")).parent.mkdir(parents=True, exist_ok=True)
        picture(0, 0).save(file)
    results = compare("--model mine.py:imagenet --tests texture")
    expected = {"shape_bias": 200 / 3, "shape": 2, "texture": 1, "conflicts": 3}
    assert mean(results["shape_bias"], "mine.py:imagenet") == expected
    assert sum(map(len, CATEGORIES.values())) == 207


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "give at least one run folder"),
        ("runs/absent", "there is no runs/absent"),
        ("mine.py", "a network of your own goes to --model"),
        ("runs/mlp --ood imagnet-r", "did you mean imagenet-r"),
        ("runs/mlp --sample 0", "1 or more"),
        ("runs/mlp --eps -1", "from 0 to 255"),
        ("runs/mlp --styles absent", "no folder absent"),
        ("runs/mlp --predict absent", "no folder absent"),
        ("runs/mlp runs/inbiased --export", "take one run"),
        ("runs/mlp --device cuda:99", "no device"),
        ("--model mine", "must be MODULE:FUNCTION"),
        ("--model mine.py:absent", "has no absent"),
        ("--model mine.py:number", "must return an nn.Module"),
        ("--model mine.py:seven --dataset pets", "7 outputs for 2 classes"),
    ],
)
def test_mistakes_get_a_message(monkeypatch, capsys, flags, message):
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *flags.split()])
    with pytest.raises(SystemExit) as stop:
        evaluate.main()
    error = stop.value.code
    *usage, line = (error if isinstance(error, str) else capsys.readouterr().err).splitlines()
    assert len(usage) <= 1
    assert message in line


@pytest.mark.gpu
def test_every_test_runs_on_a_gpu():
    args = evaluate.parse_args(f"runs/inbiased runs/entropic {QUICK} --device cuda".split())
    results = evaluate.compare(args)
    assert not results["failed"] and "pgd" in results


def test_a_layer_name_that_two_layers_share_is_refused():
    blocks = [torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 3, 1)}) for _ in range(2)]
    network = torch.nn.ModuleDict({"a": blocks[0], "longer": blocks[1]})
    assert evaluate.find_layer(network, "longer.conv") is blocks[1]["conv"]
    with pytest.raises(ValueError, match="could be a.conv, longer.conv"):
        evaluate.find_layer(network, "conv")


def test_a_sweep_keeps_no_settings_images(tmp_path, monkeypatch):
    def change(images, value):
        changed = images * value
        made.append(weakref.ref(changed))
        most_alive.append(sum(each() is not None for each in made))
        return changed

    made, most_alive = [], []
    monkeypatch.chdir(tmp_path)
    run(inbiased, "run")
    study = open_study("run --batch-size 8")
    evaluate.sweep(study, evaluate.sample(study), change, range(20))
    assert len(made) >= 40 and max(most_alive) <= 2
