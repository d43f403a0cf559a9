"""--predict: a model's answer for each image in a folder, as a table."""

import csv
import io
import os
import re
from pathlib import Path

import torch
from torch import Tensor

from .. import Refusal, datasets
from .batches import batch_size, progress
from .models import predict
from .notes import warn
from .runs import Model
from .study import Study


def as_text(value: str) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it shows it."""
    starts_as_formula = re.match(r"\s*[=+@-]|[\t\r]", value)
    is_negative_number = re.fullmatch(r"-\d+", value)
    if starts_as_formula and not is_negative_number:
        value = f"'{value}"
    return datasets.legible(value)


def read_images(study: Study, model: Model, files: list[str]) -> dict[str, Tensor]:
    """Those that can be read. Any other gets a warning."""
    images = {}
    for file in files:
        try:
            images[file] = datasets.read_image(file, *model.view)
        except ValueError as error:
            warn(study.results, str(error))
    return images


def predictions_csv(study: Study, model: Model, folder: Path) -> str:
    """A row for each image under the folder. One that cannot be read has no class."""
    files = datasets.image_files(folder)
    step = batch_size(model.view, study.args)
    network = model.network.to(study.args.device)
    answers = {}
    for start in progress(range(0, len(files), step), "images"):
        images = read_images(study, model, files[start : start + step])
        if not images:
            continue
        logits = predict(network, torch.stack(list(images.values())), step)
        confidences, guesses = logits.softmax(1).max(1)
        for file, guess, confidence in zip(images, guesses, confidences, strict=True):
            answers[file] = [as_text(model.classes[guess]), f"{confidence:.4f}"]
    if not answers:
        raise Refusal(f"there is no image in {folder} that can be read")

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "class", "confidence"])
    for file in files:
        answer, confidence_text = answers.get(file, ["", ""])
        writer.writerow([as_text(os.path.normpath(file)), answer, confidence_text])
    return text.getvalue()
