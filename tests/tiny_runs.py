"""Make a tiny data set, start a tiny run of either method script, and read its folder."""

import json

import numpy as np
import torch
from PIL import Image

import entropic_aug

TINY = "--limit 40 --image-size 16 --batch-size 16 --epochs 1"
FILES = {"model.pt", "checkpoint.pt", "metrics.jsonl", "result.json", "samples.png"}


def files(script):
    """What a finished run of a script, or of its name, leaves by default."""
    return (
        FILES | {"shortcuts.pt"} if getattr(script, "__name__", script) == "entropic_aug" else FILES
    )


def run(script, out, flags="", size=TINY, **options):
    if script is entropic_aug and size == TINY:
        size += " --first-steps 2"
    argv = ["--out", str(out), "--device", "cpu", *size.split(), *flags.split()]
    return script.train(script.parse_args(argv), **options)


def batches_seen(script, monkeypatch):
    """A list that gains the inputs and the labels of each training step."""
    seen, accelerate = [], script.accelerate

    def watch(method, args):
        step = accelerate(method, args)
        return lambda *batch: seen.append(batch) or step(*batch)

    monkeypatch.setattr(script, "accelerate", watch)
    return seen


def weights(out):
    return torch.load(out / "model.pt", weights_only=True)["networks"]


def curve(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


def picture(label, index, size=16):
    """The same pixels on any machine: brighter for a higher label, patterned by the index."""
    pattern = np.arange(size * size * 3).reshape(size, size, 3) * (index + 3) % 61
    return Image.fromarray((pattern + 60 * label).astype(np.uint8))


def make_folders(root, splits=("train", "test"), classes=("cat", "dog"), count=5):
    """Write root/<split>/<class>/<i>.png. The split "" gives class folders alone."""
    for s, split in enumerate(splits):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                picture(label, s * count + i).save(root / split / name / f"{i}.png")
    return root
