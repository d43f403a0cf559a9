"""cure.py's flags that are left open, and the run folders that it writes."""

import argparse
import hashlib
import json
import os
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock
from torch import Tensor, nn

from .. import datasets
from ..data.copies import subjects_of
from ..data.fingerprints import fingerprints, identities
from ..data.masks import masks_checksum
from ..data.splitting import BY_FAMILY
from ..reports import Outputs, evaluate
from ..reports.page import PAGES
from ..reports.unseen import FIELD_FILE
from .images import Images
from .results import Fitted, Results

WITHOUT_A_FLAG = {  # the settings that every run records, and that cure.py always has so
    "holdout": False,
    "counter_examples": 0.0,
    "label_noise": 0.0,
    "split_rule": BY_FAMILY,
    "limit": None,
    "whole": None,
    "weights": None,
    "freeze": 1.0,
    "epochs": 0,
}


def has_bfloat16(device: str) -> bool:
    """Whether the device has instructions for it. Without them, it is slower than float32."""
    if device == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return datasets.is_gpu_with_bfloat16(device)


def complete_flags(args: argparse.Namespace) -> None:
    vars(args).update(WITHOUT_A_FLAG)
    for key in ("data_dir", "images_dir", "masks"):
        path = getattr(args, key)
        setattr(args, key, path and os.path.abspath(os.path.expanduser(path)))
    args.device = datasets.choose_device(args.device)
    if args.bf16 is None:
        args.bf16 = has_bfloat16(args.device)


def open_outputs(args: argparse.Namespace, images: Images) -> Outputs:
    """The folder to write in. Other images, masks or features make another job, with its own."""
    masks = None if images.masks is None else masks_checksum(images.masks)
    folds = images.folds(args.seed).tolist() if images.check else None
    pixels = images.data.train.sha256(images.field)
    inputs = pixels, images.sources.tolist(), folds, masks, args.arch, args.bf16
    checksum = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:6]
    job = f"the cure of {args.dataset} with {args.field or 'no field'} (inputs {checksum})"
    name = Path(args.dataset).name.removesuffix(".csv")
    files = ["baseline", "chosen", "results.json", "field.png", *PAGES]
    return Outputs(args.out, f"runs/{name}-cure", job, *files)


def turn_to_write(args: argparse.Namespace) -> BaseFileLock:
    """Jobs that finish together must not both take the same free folder."""
    return FileLock(datasets.cache_folder(Path(args.data_dir)) / "cure.lock")


def write_run(
    folder: Path,
    network: nn.Module,
    model: Fitted,
    images: Images,
    test_features: Tensor,
    results: Results,
) -> None:
    """model.pt and result.json, as the method scripts write them."""
    data = images.data
    config = results["config"] | {"method": "plain" if model.name == "baseline" else model.name}
    del config["model"]  # it is no part of this one
    record = data.describe()
    if not model.with_field:
        config["field"] = None
    if model.masked and images.masks is not None:
        record["masks_sha256"] = masks_checksum(images.masks)
    else:
        config["masks"] = None
    about = datasets.Saved(
        format_version=datasets.FORMAT_VERSION, script="cure", config=config, data=record
    )

    trained_on = images.splits if model.with_field else [data.train]
    data_dir = Path(about["config"]["data_dir"])
    trained = torch.cat([identities(split, data_dir) for split in trained_on])
    with datasets.replacing(folder / "model.pt") as file:
        torch.save({**about, "trained": trained, "networks": network.state_dict()}, file)
    if model.with_field and images.field:  # apart, since model.pt may be shared
        field = {"labels": images.field.labels, "subjects": subjects_of(images.field).tolist()}
        torch.save(field | {"prints": fingerprints(images.field, data_dir)}, folder / FIELD_FILE)

    hits = model.head(test_features).argmax(1) == data.test.labels
    result = {
        **about,
        "test_accuracy": evaluate.percent_or_none(hits[images.is_scored]),
        "val_accuracy": None,
        "warnings": results["warnings"],
        "seconds": results["seconds"],
        "versions": results["versions"],
        "hardware": results["hardware"],
    }
    with datasets.replacing(folder / "result.json") as file:
        file.write(f"{json.dumps(result, indent=2)}\n".encode())
