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
from typing import Any

from record import RESULTS

ROOT = Path(__file__).parents[1]
RELEASE, DINO = "05fa6ac", "vit_small_patch14_reg4_dinov2.lvd142m"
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
    for seed in (0, 1) if kind == "peer" else ():
        torch.manual_seed(seed)
        (x, y), head = sets[0], torch.nn.Linear(features.shape[1], 4)
        optimiser = torch.optim.Adam(head.parameters(), 3e-3)
        for batch in (each for _ in range(10) for each in torch.randperm(len(y)).split(32)):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(head(x[batch]), y[batch]).backward()
            optimiser.step()
        print([(head(x).argmax(1) == y).float().mean().item() for x, y in sets[1:]])


def write_folder(root: Path, count: int) -> None:
    """Unrelated 160 x 120 JPEG files in ten class folders, so that we make the split."""
    import numpy as np
    from PIL import Image

    generator = np.random.default_rng(0)
    for i in range(count):
        (folder := root / str(i % 10)).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blobs.resize((160, 120), Image.Resampling.BILINEAR).save(folder / f"{i}.jpg")


def measure(device: str) -> dict[str, Any]:
    def timed(name: str, folder: Path, *commands: str) -> None:
        folder.mkdir(exist_ok=True)
        started = time.monotonic()
        for command in commands:
            subprocess.run([sys.executable, *shlex.split(command)], cwd=folder, check=True)
        seconds[name] = time.monotonic() - started

    def train(code: Path, flags: str, dataset: Path = STYLES) -> str:
        words = shlex.join(map(str, [code / "inbiased.py", "--dataset", dataset]))
        return f"{words} --arch timm/{DINO} --method plain --device {device} {flags}"

    def two_seeds(code: Path) -> list[str]:
        words = shlex.join([str(code / "evaluate.py"), "0", "1", "--ood", f"{STYLES}-shifted"])
        comparison = f"{words} --tests accuracy ood --device {device}"
        return [*(train(code, f"--seed {seed} --out {seed}") for seed in (0, 1)), comparison]

    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        work, this = Path(name), shlex.quote(__file__)
        subprocess.run(["git", "archive", "-o", work / "old.zip", RELEASE], cwd=ROOT, check=True)
        subprocess.run(
            [sys.executable, "-m", "zipfile", "-e", "old.zip", "old"], cwd=work, check=True
        )
        timed("`import torch`", work, "-c 'import torch'")
        timed("One bare pass of timm's model", work, f"{this} bare {device}")
        timed("A DataLoader, timm and a linear head", work, f"{this} peer {device}")
        timed("Two seeds and their evaluation", work / "new", *two_seeds(ROOT))
        timed(f"The same at {RELEASE}", work / "old", *two_seeds(work / "old"))
        timed("A further seed", work / "new", train(ROOT, "--seed 2 --out 2"))
        timed("A run with `--balance-cues`", work / "new", train(ROOT, "--balance-cues --out cues"))
        for count in (500, 5000):
            write_folder(folder := work / f"{count}/images", count)
            command = train(ROOT, "--image-size 56", folder)
            timed(f"A run on {count:,} images, at 56 pixels", folder.parent, command)
        for count in (10_000, 100_000):
            write_folder(folder := work / f"{count}/images", count)
            code = f"import datasets; datasets.load({str(folder)!r}, {str(folder.parent)!r})"
            for start in ("Loading {:,} files, and finding their copies", "The same {:,}, again"):
                timed(start.format(count), ROOT, shlex.join(["-c", code]))
    return {"seconds": seconds}


def rows() -> dict[str, dict[str, str]]:
    path = RESULTS / "speed/recipe.json"
    seconds = json.loads(path.read_text())["seconds"] if path.exists() else {}
    return {name: {"Seconds": f"{each:.0f}"} for name, each in seconds.items()}


if __name__ == "__main__":
    rival(*sys.argv[1:])
