"""Time whole processes, cold, from a folder to a verdict. speed.py runs this as its case `recipe`.

Run by itself, this file is one of the rivals: `bare` is one pass of timm's model over the images,
and `peer` is what a practitioner writes, with a DataLoader, timm and a linear head.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from record import RESULTS

ROOT = Path(__file__).parents[1]
DINO = "vit_small_patch14_reg4_dinov2.lvd142m"
STYLES = ROOT / "data/planted/styles"


def rival(kind: str, device: str) -> None:
    import timm
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    model = timm.create_model(DINO, pretrained=True, num_classes=0, img_size=182).eval().to(device)
    prepare = timm.data.create_transform(182, crop_pct=1.0)
    sets = []
    for folder in (STYLES / "train", STYLES / "test", f"{STYLES}-shifted"):
        images = ImageFolder(folder, prepare)
        with torch.no_grad():
            features = torch.cat([model(x.to(device)).cpu() for x, _ in DataLoader(images, 32)])
        sets.append((features, torch.tensor(images.targets)))
    if kind == "bare":
        return
    train_features, train_labels = sets[0]
    for seed in (0, 1):
        torch.manual_seed(seed)
        head = torch.nn.Linear(train_features.shape[1], 4)
        optimiser = torch.optim.Adam(head.parameters(), 3e-3)
        for _ in range(10):
            for batch in torch.randperm(len(train_labels)).split(32):
                logits = head(train_features[batch])
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(logits, train_labels[batch]).backward()
                optimiser.step()
        print([(head(x).argmax(1) == y).float().mean().item() for x, y in sets[1:]])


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


def measure(device: str) -> dict[str, float]:
    def train(flags: str, dataset: Path = STYLES) -> str:
        words = shlex.join([str(ROOT / "inbiased.py"), "--dataset", str(dataset)])
        return f"{words} --arch timm/{DINO} --method plain --device {device} {flags}"

    this_file = shlex.quote(__file__)
    comparison = shlex.join([str(ROOT / "evaluate.py"), "0", "1", "--ood", f"{STYLES}-shifted"])
    comparison += f" --tests accuracy ood --device {device}"
    two_seeds = train("--seed 0 --out 0"), train("--seed 1 --out 1")

    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        seconds["`import torch`"] = timed(work, "-c 'import torch'")
        seconds["One bare pass of timm's model"] = timed(work, f"{this_file} bare {device}")
        seconds["A DataLoader, timm and a linear head"] = timed(work, f"{this_file} peer {device}")
        seconds["Two seeds and their evaluation"] = timed(work, *two_seeds, comparison)
        seconds["A further seed"] = timed(work, train("--seed 2 --out 2"))
        seconds["A run with `--balance-cues`"] = timed(work, train("--balance-cues --out cues"))
        for count in (500, 5000):
            folder = work / str(count) / "images"
            write_folder(folder, count)
            command = train("--image-size 56", folder)
            seconds[f"A run on {count:,} images, at 56 pixels"] = timed(folder.parent, command)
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
    rival(*sys.argv[1:])
