"""What datasets.py and a script do when the toolkit is not there."""

import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from comparing import measure
from tiny_runs import make_folders, picture, run, weights

import datasets
import entropic_aug
import inbiased


@pytest.fixture(autouse=True)
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "HAS_TOOLKIT", False)
    return make_folders(Path("pets"))


@pytest.mark.parametrize("splits", ["train test", "train val", "train val test"])
@pytest.mark.parametrize("options", [{}, {"holdout": True}, {"limit": 4}])
def test_class_folders_read_as_they_do_with_it(splits, options, monkeypatch):
    make_folders(Path("set"), splits.split())
    Path("set/train/cat/.DS_Store").touch()
    alone = datasets.load("set", **options).describe()
    monkeypatch.setattr(datasets, "HAS_TOOLKIT", True)
    assert datasets.load("set", **options).describe() == alone


@pytest.mark.parametrize(
    "change",
    [
        lambda: shutil.rmtree("pets/test"),
        lambda: shutil.copytree("pets/test", "pets/valid"),
        lambda: shutil.copytree("pets/test/cat", "pets/train/cat/more"),
        lambda: picture(0, 0).save("pets/train/cat/0_mask.png"),
        lambda: picture(0, 0).save("pets/train/cat/0.jpg"),
    ],
)
def test_any_other_layout_is_not_guessed_at(change):
    change()
    with pytest.raises(datasets.Refusal, match="copy noshortcuts' folder toolkit/"):
        datasets.load("pets")


@pytest.mark.parametrize("script", [inbiased, entropic_aug])
@pytest.mark.parametrize(
    "flags", ["--dataset list.csv", "--masks pets", "--arch timm/resnet18", "--arch mine.py:net"]
)
def test_what_needs_it_says_what_to_copy(script, flags):
    Path("list.csv").touch()
    with pytest.raises(datasets.Refusal, match="copy noshortcuts' folder toolkit/"):
        run(script, "run", flags)


def test_the_entropic_papers_start_on_bar_needs_no_toolkit(tmp_path, monkeypatch):
    resnet = torchvision.models.resnet18()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # torchvision finds its download in the cache
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(resnet.state_dict(), "hub/checkpoints/resnet18-f37072fd.pth")
    for split in ("train", "test"):
        Path("data/BAR", split).mkdir(parents=True)
        for i in range(10):
            picture(i % 2, i).save(f"data/BAR/{split}/{datasets.ACTIONS[i % 2]}_{i}.png")
    run(entropic_aug, "run", "--dataset bar --lr 0 --width 0.1 --first-steps 0")
    found = weights(Path("run"))
    for name in ("first", "final"):
        assert found[f"{name}.extractor.conv1.weight"].equal(resnet.conv1.weight)


def test_a_changed_set_is_not_scored_since_its_new_images_cannot_be_told():
    run(inbiased, "run", "--dataset pets")
    Path("pets/train/cat/0.png").rename("pets/test/cat/moved.png")
    with pytest.raises(datasets.Refusal, match="which images of .*pets are new"):
        measure("run")
