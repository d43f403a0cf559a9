"""Diagnose every set, with a shortcut or without, and judge the masks against the true ones.

    python benchmarks/planted.py
    python benchmarks/diagnoses.py [NAME ...]

Each set gets a record in benchmarks/results/diagnoses, and a folder in runs/diagnoses. Masks of
backgrounds take minutes, so any that are in that folder are judged again, and not made again.
"""

import argparse
import json
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import record
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import diagnose
import support.data.masks
import support.files
import support.messages
import support.training.saved

ROOT = Path(__file__).parents[1]
RECORDS = record.RESULTS / "diagnoses"
# Each set's shortcut. The rules and their thresholds were fixed on the first group alone.
TUNING = {
    "colored-mnist-fg": "colour",
    "tinted-stl10": "colour",
    "colored-patch-cifar10": "marks",
    "watermark": "marks",
    "stamp": "marks",
    "frame": "marks",
    "backdrop": "background",
    "pets-on-scenes": "background",
    "bar": "background",
    **dict.fromkeys(["mnist", "cifar10", "watermark-unbiased", "backdrop-unbiased"]),
}
OTHERS = {
    "drawn-digits": "colour",
    "colored-mnist-bg": "colour",
    "colored-mnist-both": "colour",
    "colored-mnist-mean": "colour",
    "located-patch-cifar10": "marks",
    **dict.fromkeys(["stl10", "cifar100", "tiny-imagenet"]),
    **dict.fromkeys(["stamp-unbiased", "frame-unbiased", "pets-on-scenes-unbiased"]),
}
SETS = TUNING | OTHERS
PICTURED = "watermark"


def source(name: str, data_dir: Path) -> str:
    if name in datasets.DATASETS:
        return name
    folder = data_dir / "planted" / name
    return str(folder / "list.csv" if name.startswith("pets") else folder)


def true_masks(name: str, train: datasets.Split, data_dir: Path) -> torch.Tensor | None:
    """N x 1 x H x W, from 0 on the shortcut to 255 off it."""
    if name.endswith("patch-cifar10"):
        masks = torch.full_like(train.images[:, :1], 255)
        places = datasets.PLACES if name.startswith("located") else 10 * [(0, 0)]
        for label, (y, x) in enumerate(places):
            masks[train.labels == label, :, y : y + datasets.PATCH, x : x + datasets.PATCH] = 0
        return masks
    if name in datasets.DATASETS:
        return None
    folder = Path(name, "true-masks") if name.startswith("pets") else Path("true-masks", name)
    return support.data.masks.load_masks(data_dir / "planted" / folder, train, data_dir)


def mask_quality(keep: torch.Tensor, true_keep: torch.Tensor | None) -> dict[str, float]:
    """In percent of pixels: what is kept of the image, of the shortcut, and of all the rest."""
    quality = {"kept": keep.count_nonzero() / keep.numel()}
    if true_keep is not None:
        for key, part in (("shortcut_kept", ~true_keep), ("rest_kept", true_keep)):
            quality[key] = (keep & part).count_nonzero() / part.count_nonzero()
    return {key: round(100 * share.item(), 2) for key, share in quality.items()}


def judge_masks(name: str, folder: Path, data_dir: Path) -> dict[str, float]:
    size = 128 if name.startswith("pets") else None
    train = datasets.load(source(name, data_dir), data_dir, size).train
    keep = support.data.masks.kept(support.data.masks.load_masks(folder, train, data_dir))
    truth = true_masks(name, train, data_dir)
    return mask_quality(keep, None if truth is None else truth > 127)


def run(name: str, data_dir: Path) -> None:
    out = Path("runs", "diagnoses", name)
    flags = ["--dataset", source(name, data_dir), "--data-dir", str(data_dir), "--out", str(out)]
    find = ["--find", "backgrounds" if SETS[name] == "background" else "marks"]
    made = SETS[name] == "background" and (out / "masks").exists()
    results = diagnose.diagnose(diagnose.parse_args(flags if made else flags + find))
    result = {
        "command": shlex.join(["python", "diagnose.py", *flags, *find]),
        **support.training.saved.environment(torch.device("cpu")),
        "shortcut": SETS[name],
        "fixed_the_thresholds": name in TUNING,
        **{key: results[key] for key in ("suspects", "too_few", "images")},
        "cues": {
            cue: {key: each[key] for key in ("finding", "accuracy", "interval")}
            | {"best_class": next(iter(each["classes"].values()))["accuracy"]}
            for cue, each in results["cues"].items()
        },
        "masks": judge_masks(name, out / "masks", data_dir) if (out / "masks").exists() else None,
    }
    result["hardware"] |= record.machine()
    if name == PICTURED:
        with Image.open(out / "leaks.png") as picture:
            picture.save(ROOT / "docs/figures/diagnosis.png", optimize=True)
    with support.files.replacing(RECORDS / f"diagnosis-{name}.json") as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
    print(f"{name}: has {SETS[name]}, suspects {results['suspects']}, masks {result['masks']}")


def table() -> str:
    """The manual's table, from the records."""
    lines = ["| Shortcut | Suspected | Sets |", "| --- | --- | --- |"]
    groups, notes = defaultdict(list), []
    for name in SETS:
        if not (path := RECORDS / f"diagnosis-{name}.json").exists():
            continue
        result = json.loads(path.read_text())
        key = result["shortcut"] or "none", ", ".join(result["suspects"]) or "nothing"
        groups[key].append(f"`{name}`" + "†" * result["fixed_the_thresholds"])
        if "rest_kept" in (masks := result["masks"] or {}):
            notes.append(f"{masks['shortcut_kept']:.0f}% and {masks['rest_kept']:.0f}% on `{name}`")
    lines += [f"| {' | '.join(key)} | {', '.join(names)} |" for key, names in groups.items()]
    kept = f"Of the true shortcut's pixels and of the rest, the masks keep {', '.join(notes)}."
    return "\n".join([*lines, "", kept])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a set (default: all)")
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in SETS]:
        parser.error(f"there is no set named {unknown[0]}, only {', '.join(SETS)}")
    with support.messages.plain_errors():
        for name in args.names or SETS:
            run(name, args.data_dir)
    print(table())


if __name__ == "__main__":
    main()
