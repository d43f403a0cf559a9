"""Diagnose every set, with a shortcut or without, and judge the masks against the true ones.

    python benchmarks/photographs/planted.py
    python benchmarks/photographs/diagnoses.py [NAME ...]

Each set gets a record in benchmarks/results/diagnoses, and a folder in runs/diagnoses. Masks of
backgrounds take minutes, so any that are in that folder are judged again, and not made again.
"""

import argparse
import json
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
import record

import datasets
import diagnose
from datasets import environment
from toolkit.data.masks import kept, load_masks
from toolkit.shortcuts.results import Cue, CueResult, best_class

ROOT = Path(__file__).parents[2]
RECORDS = record.RESULTS / "diagnoses"
# Each set's shortcut, or None. The rules and their thresholds were set on the first group.
TUNING = {
    "colored-mnist-fg": Cue.COLOUR,
    "tinted-stl10": Cue.COLOUR,
    "colored-patch-cifar10": Cue.MARKS,
    "watermark": Cue.MARKS,
    "stamp": Cue.MARKS,
    "frame": Cue.MARKS,
    "backdrop": Cue.BACKGROUND,
    "pets-on-scenes": Cue.BACKGROUND,
    "pets-in-studio": Cue.BACKGROUND,
    "bar": Cue.BACKGROUND,
    "mnist": None,
    "sign-digits": None,
    "cifar10": None,
    "watermark-unbiased": None,
    "backdrop-unbiased": None,
}
OTHERS = {
    "drawn-digits": Cue.COLOUR,
    "colored-mnist-bg": Cue.COLOUR,
    "colored-mnist-both": Cue.COLOUR,
    "colored-mnist-mean": Cue.COLOUR,
    "located-patch-cifar10": Cue.MARKS,
    "stl10": None,
    "cifar100": None,
    "tiny-imagenet": None,
    "stamp-unbiased": None,
    "frame-unbiased": None,
    "pets-on-scenes-unbiased": None,
    "solar-cells": None,
    "office/amazon": None,
    "office/webcam": None,
}
REAL_FOLDERS = ["sign-digits", "solar-cells", "office/amazon", "office/webcam"]  # in --data-dir
SETS = TUNING | OTHERS
PICTURED = "watermark"  # its leaks.png is the manual's figure


class MaskQuality(TypedDict):
    """In percent of pixels: what is kept of the image, of the shortcut, and of all the rest."""

    kept: float
    shortcut_kept: NotRequired[float]  # these two need the true masks
    rest_kept: NotRequired[float]


class CueRecord(TypedDict):
    """A cue's result, with the accuracy of its best class in place of every class's."""

    finding: str
    accuracy: float
    interval: list[float]
    best_class: float


def source(name: str, data_dir: Path) -> str:
    """The --dataset of a set."""
    if name in datasets.DATASETS:
        return name
    if name in REAL_FOLDERS:
        return str(data_dir / name)
    folder = data_dir / "planted" / name
    return str(folder / "list.csv" if name.startswith("pets-on") else folder)


def record_path(name: str) -> Path:
    return RECORDS / f"diagnosis-{name.replace('/', '-')}.json"


def patch_masks(name: str, train: datasets.Split) -> Tensor:
    """The true masks of a patched CIFAR-10."""
    masks = torch.full_like(train.images[:, :1], 255)
    places = datasets.PLACES if name.startswith("located") else 10 * [(0, 0)]
    for label, (top, left) in enumerate(places):
        rows = slice(top, top + datasets.PATCH)
        columns = slice(left, left + datasets.PATCH)
        masks[train.labels == label, :, rows, columns] = 0
    return masks


def true_masks(name: str, train: datasets.Split, data_dir: Path) -> Tensor | None:
    """N x 1 x H x W, from 0 on the shortcut to 255 off it, or None if they are not known."""
    if name.endswith("patch-cifar10"):
        return patch_masks(name, train)
    if name in datasets.DATASETS or name in REAL_FOLDERS:
        return None
    folder = Path(name, "true-masks") if name.startswith("pets-on") else Path("true-masks", name)
    return load_masks(data_dir / "planted" / folder, train, data_dir)


def percent_kept(keep: Tensor, part: Tensor) -> float:
    """How much of this part of the images the masks keep."""
    share = (keep & part).count_nonzero() / part.count_nonzero()
    return round(100 * share.item(), 2)


def mask_quality(keep: Tensor, true_keep: Tensor | None) -> MaskQuality:
    quality = MaskQuality(kept=percent_kept(keep, torch.ones_like(keep)))
    if true_keep is not None:
        quality["shortcut_kept"] = percent_kept(keep, ~true_keep)
        quality["rest_kept"] = percent_kept(keep, true_keep)
    return quality


def judge_masks(name: str, folder: Path, data_dir: Path) -> MaskQuality:
    """Compare the masks in this folder with the set's true ones."""
    size = 128 if name.startswith("pets-on") else None
    train = datasets.load(source(name, data_dir), data_dir, size).train
    keep = kept(load_masks(folder, train, data_dir))
    truth = true_masks(name, train, data_dir)
    return mask_quality(keep, None if truth is None else truth > 127)


def cue_record(cue: CueResult) -> CueRecord:
    return CueRecord(
        finding=cue["finding"],
        accuracy=cue["accuracy"],
        interval=cue["interval"],
        best_class=cue["classes"][best_class(cue)]["accuracy"],
    )


def run(name: str, data_dir: Path) -> None:
    """Diagnose one set, and write its record."""
    out = Path("runs", "diagnoses", name)
    masks = out / "masks"
    flags = ["--dataset", source(name, data_dir), "--data-dir", str(data_dir), "--out", str(out)]
    has_objects = name == "pets-on-scenes"  # the one set of photographs with true masks of them
    find = ["--find", "backgrounds" if has_objects else "marks"]
    reuse_masks = has_objects and masks.exists()
    results = diagnose.diagnose(diagnose.parse_args(flags if reuse_masks else flags + find))
    quality = judge_masks(name, masks, data_dir) if masks.exists() else None
    setting = environment("cpu")
    result = {
        "command": shlex.join(["python", "diagnose.py", *flags, *find]),
        "commit": record.commit(),
        "versions": setting["versions"],
        "hardware": {**setting["hardware"], **record.machine()},
        "shortcut": SETS[name],
        "fixed_the_thresholds": name in TUNING,
        "suspects": results["suspects"],
        "too_few": results["too_few"],
        "images": results["images"],
        "cues": {cue: cue_record(each) for cue, each in results["cues"].items()},
        "masks": quality,
    }
    if name == PICTURED:
        with Image.open(out / "leaks.png") as picture:
            picture.save(ROOT / "docs/figures/diagnosis.png", optimize=True)
    with datasets.replacing(record_path(name)) as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
    print(f"{name}: has {SETS[name]}, suspects {results['suspects']}, masks {quality}")


def table() -> str:
    """The manual's table, from the records. Sets with the same outcome share a row."""
    sets_by_outcome = defaultdict(list)
    mask_lines = [
        "| Set | Kept of the shortcut (%) | Kept of everything else (%) |",
        "| --- | --- | --- |",
    ]
    for name in SETS:
        path = record_path(name)
        if not path.exists():
            continue
        result = json.loads(path.read_text())
        shortcut = result["shortcut"] or "none"
        suspected = ", ".join(result["suspects"]) or "nothing"
        dagger = "†" if result["fixed_the_thresholds"] else ""
        sets_by_outcome[shortcut, suspected].append(f"`{name}`{dagger}")
        masks = result["masks"]
        if masks and "rest_kept" in masks:
            shares = f"{masks['shortcut_kept']:.0f} | {masks['rest_kept']:.0f}"
            mask_lines.append(f"| `{name}` | {shares} |")

    lines = ["| The true shortcut | Suspected | Sets |", "| --- | --- | --- |"]
    for (shortcut, suspected), names in sets_by_outcome.items():
        lines.append(f"| {shortcut} | {suspected} | {', '.join(names)} |")
    note = (
        "Where we know which pixels the shortcut covers, we can also judge the masks of `--find`:"
    )
    return "\n".join([*lines, "", note, "", *mask_lines])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a set (default: all)")
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    args = parser.parse_args(argv)
    for name in args.names:
        if name not in SETS:
            parser.error(f"there is no set named {name}, only {', '.join(SETS)}")
    with datasets.command_line():
        for name in args.names or SETS:
            run(name, args.data_dir)
    print(table())


if __name__ == "__main__":
    main()
