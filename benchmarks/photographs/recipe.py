"""Time whole processes, from a folder to a verdict. speed.py runs this as its case `recipe`.

Nothing is stored at the start. Run by itself, this file is the floor: one pass of timm's model over
the same images, in cure.py's precision.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from record import RESULTS

ROOT = Path(__file__).parents[2]
DINO = "vit_small_patch14_reg4_dinov2.lvd142m"
STYLES = ROOT / "data/planted/styles"
FIELDS = [ROOT / f"data/shifts/styles/field-{draw}.csv" for draw in (0, 1)]


def bare_pass(device: str, precision: str) -> None:
    import timm
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    dtype = getattr(torch, precision)
    model = timm.create_model(DINO, pretrained=True, num_classes=0, img_size=182)
    model.eval().to(device, dtype)
    prepare = timm.data.create_transform(182, crop_pct=1.0)
    for split in ("train", "test"):
        for images, _ in DataLoader(ImageFolder(STYLES / split, prepare), 32):
            with torch.no_grad():
                model(images.to(device, dtype)).cpu()


def write_folder(root: Path, count: int) -> None:
    """Unrelated 160 x 120 JPEG files in ten class folders, so that we make the split."""
    import numpy as np
    from PIL import Image

    generator = np.random.default_rng(0)
    for i in range(count):
        folder = root / str(i % 10)
        folder.mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blobs.resize((160, 120), Image.Resampling.BILINEAR).save(folder / f"{i}.jpg")


def timed(folder: Path, *commands: str) -> float:
    """The seconds that these Python commands take in this folder, one after another."""
    started = time.monotonic()
    for command in commands:
        subprocess.run([sys.executable, *shlex.split(command)], cwd=folder, check=True)
    return time.monotonic() - started


def script(name: str, *words: object) -> str:
    return shlex.join([str(ROOT / name), *map(str, words)])


def measure(device: str) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        flags = "--dataset", STYLES, "--device", device
        seconds["The diagnosis"] = timed(work, script("diagnose.py", *flags))
        first, second = (script("cure.py", *flags, "--field", field) for field in FIELDS)
        seconds["cure.py, with ten field images a class"] = timed(work, first)
        seconds["cure.py again, with other field images"] = timed(work, second)
        config = json.loads((work / "runs/styles-cure/results.json").read_text())["config"]
        precision = "bfloat16" if config["bf16"] else "float32"
        floor = script("benchmarks/photographs/recipe.py", device, precision)
        seconds["One bare pass of timm's model, without the field images"] = timed(work, floor)

        for count in (500, 5000):
            folder = work / str(count) / "images"
            write_folder(folder, count)
            command = script("cure.py", "--dataset", folder, "--device", device, "--image-size", 56)
            seconds[f"cure.py on {count:,} images, at 56 pixels"] = timed(folder.parent, command)
        for count in (10_000, 100_000):
            folder = work / str(count) / "images"
            write_folder(folder, count)
            code = f"import datasets; datasets.load({str(folder)!r}, {str(folder.parent)!r})"
            command = shlex.join(["-c", code])
            seconds[f"Loading {count:,} files, and finding their copies"] = timed(ROOT, command)
            seconds[f"The same {count:,}, again"] = timed(ROOT, command)
    return seconds


def rows() -> dict[str, dict[str, str]]:
    path = RESULTS / "speed/recipe.json"
    seconds = json.loads(path.read_text())["seconds"] if path.exists() else {}
    return {name: {"Seconds": f"{each:.0f}"} for name, each in seconds.items()}


if __name__ == "__main__":
    bare_pass(*sys.argv[1:])
