"""Plant copies among real images, and count what the search finds and what it joins wrongly.

    python benchmarks/photographs/copies.py

Of each set, 1,000 images at most stand for the training images. Sixty of them are copied in each
way. A set's other images have no planted copy, so any that are joined are counted as such.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
from record import RESULTS, commit, machine

from toolkit.data.copies import likeness
from toolkit.data.fingerprints import read_fingerprints

RECORD = RESULTS / "diagnoses" / "copies.json"
SETS = {  # under data/; each image lies in its class's folder
    "Photographs (scenes)": "scenes/*/*.jpg",
    "STL-10": "stl10/test/*/*.jpg",
    "CIFAR-10": "cifar10/test/*/*.jpg",
    "Sketches (PACS)": "pacs/sketch/*/*.jpg",
    "Hand signs": "sign-digits/*/*.jpg",
    "Solar cells": "solar-cells/*/*/*.jpg",
}
COPIED = 60
WAYS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {  # and the JPEG quality
    "Mirrored": (ImageOps.mirror, 90),
    "JPEG quality 40": (Image.Image.copy, 40),
    "Half size": (lambda image: ImageOps.scale(image, 0.5), 75),
}


def measure(pattern: str, work: Path) -> dict[str, float]:
    """The percentage found of each way's copies, and of the originals that were joined."""
    every = sorted(Path("data").glob(pattern))
    originals = [every[i] for i in np.random.default_rng(0).permutation(len(every))[:1000]]
    files = list(originals)
    classes = [file.parent.name for file in originals]
    for change, quality in WAYS.values():
        source = len(files) - len(originals)
        for original in originals[source : source + COPIED]:
            files.append(work / f"{len(files)}.jpg")
            classes.append(original.parent.name)
            with Image.open(original) as image:
                change(image).save(files[-1], quality=quality)

    prints = read_fingerprints(np.array([str(file) for file in files]), work)
    pictures = likeness(prints, classes).pictures
    count = len(originals)
    is_found = pictures[count:] == pictures[: len(files) - count]
    shares = is_found.view(len(WAYS), COPIED).float().mean(1).tolist()
    found = {way: 100 * share for way, share in zip(WAYS, shares, strict=True)}
    return found | {"Originals joined": 100 * (1 - len(pictures[:count].unique()) / count)}


def rows() -> dict[str, dict[str, str]]:
    """For the manual's table."""
    found = json.loads(RECORD.read_text())["percent"] if RECORD.exists() else {}
    return {name: {way: f"{x:.1f}" for way, x in row.items()} for name, row in found.items()}


if __name__ == "__main__":
    percent = {}
    for name, pattern in SETS.items():
        with tempfile.TemporaryDirectory() as work:
            percent[name] = measure(pattern, Path(work))
    record = {
        "command": "python benchmarks/photographs/copies.py",
        "commit": commit(),
        "percent": percent,
        "hardware": machine(),
    }
    RECORD.write_text(json.dumps(record, indent=2) + "\n")
    print(json.dumps(percent, indent=2))
