"""The picture of the shortcut."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_runs import contents, run

import datasets
import entropic_aug
import evaluate


def draw(out, *runs):
    flags = [*map(str, runs), "--tests", "shortcuts", "--out", str(out)]
    return evaluate.compare(evaluate.parse_args(flags))


@pytest.mark.slow
def test_the_map_finds_a_patch_and_its_colour(tmp_path):
    places = {"left": (2, 1), "right": (9, 10), "$x$": (1, 9)}
    for name, (top, left) in places.items():
        (tmp_path / "set" / name).mkdir(parents=True)
        for i in range(30):
            image = Image.new("RGB", (16, 16), tuple(torch.randint(90, 160, (3,)).tolist()))
            image.paste("red", (left, top, left + 4, top + 4))
            image.save(tmp_path / "set" / name / f"{i}.png")
    size = f"--dataset {tmp_path / 'set'} --data-dir {tmp_path} --image-size 16 --batch-size 12"
    run(entropic_aug, tmp_path / "run", "--epochs 30 --first-steps 20 --width 0.5", size)

    found = draw(tmp_path / "out", tmp_path / "run")["shortcuts"]["run"]
    saved = datasets.read_saved(tmp_path / "run" / "shortcuts.pt")
    for name, removed in zip(saved["data"]["classes"], saved["removed"], strict=True):
        (top, left), (row, column) = places[name], found[name]["row_and_column"]
        assert -1 <= row - top <= 4 and -1 <= column - left <= 4  # so short a run is blurred
        red, green, blue = removed[:, top : top + 4, left : left + 4].mean((1, 2))
        assert red > 0.1 and max(green, blue) < -0.1
    assert "shortcuts.png" in contents(tmp_path / "out")


def test_the_map_is_the_mean_change_of_a_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = [f"class {i:02}" for i in range(14)]
    for i, name in enumerate(classes):
        for split in ("train", "test"):
            Path("set", split, name).mkdir(parents=True)
            for k, level in enumerate([10 * i, 10 * i + 20][: 1 + i % 2]):
                Image.new("L", (8, 8), level).save(f"set/{split}/{name}/{k}.png")
    monkeypatch.setattr(entropic_aug.EntropicAugmentation, "redraw", lambda _, x, f: x / 4)
    run(entropic_aug, "run", "--epochs 1 --first-steps 1", "--dataset set --image-size 72")
    assert datasets.read_saved(Path("run/shortcuts.pt"))["removed"].shape == (
        14,
        3,
        64,
        64,
    )
    found = draw("out", "run/model.pt")["shortcuts"]["run"]
    expected = [75 * 10 * (i + i % 2) / 255 for i in range(14)]
    assert [found[name]["peak"] for name in classes] == pytest.approx(expected, abs=0.1)

    Path("run/shortcuts.pt").write_bytes(b"half a file")
    assert "shortcuts.pt is damaged" in draw("out", "run")["failed"]["shortcuts"]
