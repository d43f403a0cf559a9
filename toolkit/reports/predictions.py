"""--predict and --export: what is done with one model in place of the tests."""

import csv
import io
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from .. import Refusal, datasets
from . import Model, Study, evaluate
from .export import export


def as_text(value: str) -> str:
    """A spreadsheet would run a cell such as =1+1. After an apostrophe, it shows it."""
    starts_as_formula = re.match(r"\s*[=+@-]|[\t\r]", value)
    is_negative_number = re.fullmatch(r"-\d+", value)
    if starts_as_formula and not is_negative_number:
        value = f"'{value}"
    return datasets.legible(value)


def probabilities_by_file(study: Study, model: Model, files: list[str]) -> dict[str, Tensor]:
    """Of the files that can be read. Any other gets a warning."""

    def read(file: str) -> Tensor | None:
        try:
            return datasets.read_image(file, *model.view)
        except ValueError as error:
            study.warn(str(error))
            return None

    step = study.batch_size(model.view)
    probabilities: dict[str, Tensor] = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in evaluate.progress(range(0, len(files), step), desc="batches"):
            batch = files[start : start + step]
            pairs = zip(batch, pool.map(read, batch), strict=True)
            images = {file: image for file, image in pairs if image is not None}
            if images:
                logits = evaluate.predict(model.network, torch.stack([*images.values()]), step)
                probabilities.update(zip(images, logits.softmax(1), strict=True))
    return probabilities


def write_predictions(study: Study, model: Model, folder: Path) -> None:
    """A row for each image under the folder. One that cannot be read has no class."""
    job = f"the predictions for {folder.resolve()}"
    outputs = evaluate.Outputs(study.args.out, evaluate.USUAL_OUT, job, "predictions.csv")
    files = datasets.image_files(folder)
    if model.run:  # a --model was moved when it was opened
        datasets.place(model.network, study.args.device, model.run.config["arch"])
    probabilities = probabilities_by_file(study, model, files)
    if not probabilities:
        raise Refusal(f"there is no image in {folder} that can be read")

    header = ["path", "class", "confidence", *(as_text(f"p({name})") for name in model.classes)]
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(header)
    counts: Counter[str] = Counter()
    for file in files:
        cells = [""] * (len(header) - 1)
        if file in probabilities:
            shares = probabilities[file].tolist()
            answer = model.classes[shares.index(max(shares))]
            counts[answer] += 1
            cells = [as_text(answer), *(f"{share:.4f}" for share in [max(shares), *shares])]
        writer.writerow([as_text(os.path.normpath(file)), *cells])
    text = table.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which "utf-8-sig" adds.
    outputs.write_text("predictions.csv", text, "ascii" if text.isascii() else "utf-8-sig")

    for name, count in counts.most_common():
        print(f"{count:>8,}  {datasets.legible(name)}")
    unused = [name for name in model.classes if name not in counts]
    if unused:
        print(f"{0:>8}  {datasets.legible(datasets.some(unused))}")
    print(f"The predictions are in {outputs.folder / 'predictions.csv'}")


def predict_or_export(study: Study) -> None:
    args = study.args
    model, *others = study.models()
    if others:
        raise Refusal("--predict and --export take one run, or one --model")
    if args.export:
        job = f"the export of {model.run.path if model.run else args.model[0]}"
        outputs = evaluate.Outputs(args.out, evaluate.USUAL_OUT, job, "model.pt2")
        with outputs.write("model.pt2") as path:
            export(model.network, path)
        print(f"The model is {outputs.folder / 'model.pt2'}")
    if args.predict:
        write_predictions(study, model, args.predict)
