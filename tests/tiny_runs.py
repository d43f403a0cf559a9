"""Start a tiny run of either method script, and read its folder."""

import json

import torch

import entropic_aug

TINY = "--limit 40 --image-size 16 --batch-size 16 --epochs 1"
FILES = {"model.pt", "checkpoint.pt", "metrics.jsonl", "result.json", "samples.png"}


def run(script, out, flags="", size=TINY, **options):
    if script is entropic_aug and size == TINY:
        size += " --first-steps 2"
    argv = ["--out", str(out), "--device", "cpu", *size.split(), *flags.split()]
    return script.train(script.parse_args(argv), **options)


def weights(out):
    return torch.load(out / "model.pt", weights_only=True)["networks"]


def curve(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}
