"""--model: score the user's own model on the field images, as evaluate.py would."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from .. import Refusal, datasets, some
from ..reports import Study, evaluate, unseen
from ..reports.foreign import FUNCTION
from .images import Images


def open_rival(args: argparse.Namespace) -> Study:
    source = os.path.expanduser(args.model)
    is_foreign = source.startswith("timm/") or source.endswith(".pt2") or FUNCTION.fullmatch(source)
    if is_foreign and not os.path.isdir(source):
        flags = [f"--model={source}"]
    else:
        flags = [os.path.abspath(source)]
        if datasets.is_users_network(datasets.read_saved(Path(source))["config"]["arch"]):
            remedy = "give --model FILE.py:FUNCTION, which returns load_model(run, arch=yours)"
            raise Refusal(f"{source} has a network of your own: {remedy}")
    flags += ["--dataset", args.dataset, "--data-dir", args.data_dir, "--device", args.device]
    if not args.find_copies:
        flags.append("--no-find-copies")
    return evaluate.open_study(evaluate.parse_args(flags))


def hits_of_the_rival(args: argparse.Namespace, images: Images) -> Tensor:
    """For each field image, whether --model is right. It chooses among the data set's classes."""
    data = images.data
    if not images.field:
        raise Refusal("no --field image is new, so --model cannot be compared: give others")
    field = replace(images.field, files=images.field.names)
    study = open_rival(args)
    (model,) = study.models()

    outputs = torch.tensor(evaluate.match(data.classes, model.classes))
    unknown = [name for name, output in zip(data.classes, outputs, strict=True) if output < 0]
    if unknown:
        cause = f"--model does not know {some(unknown)}: its classes are {some(model.classes)}"
        raise Refusal(f"{cause}. Spell them alike")
    is_seen = unseen.novelty(study, unseen.Images(field, data.classes), is_ood=True).is_seen
    if is_seen.any():
        cause = f"--model was trained on {int(is_seen.sum())} of the field images, or on their like"
        raise Refusal(f"{cause}, so they cannot test it: give others")

    pixels = evaluate.decode(study, field, args.field, data.grey_bits)
    logits = evaluate.all_logits([model], study.batches(pixels))[model]
    return logits[:, outputs].argmax(1) == field.labels
