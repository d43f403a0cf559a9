"""What an entropic run's decoder changed in each class: in all, and beyond the median class."""

from torch import Tensor

from .. import datasets
from . import Charts, Json, Paragraphs, Study, evaluate

MOST_RUNS = 4  # in the figure
MOST_CLASSES = 12


def peak(change: Tensor) -> Json:
    """The size, in percent of white, and the place of the largest change in a 3 x H x W image."""
    heat = 100 * change.abs().mean(0)
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    return {"peak": float(heat.max()), "row_and_column": [row, column]}


def shortcuts_test(study: Study, charts: Charts) -> Paragraphs:
    results: Json = {}
    gallery: list[evaluate.GalleryRow] = []
    for name in sorted(study.rows, key=lambda name: name not in charts.drawn):
        model = study.rows[name][0]
        if not model.run or not (model.run.folder / "shortcuts.pt").exists():
            continue
        saved = datasets.read_saved(model.run.folder / "shortcuts.pt")
        removed = saved["removed"].float()  # classes x 3 x H x W
        distinct = removed - removed.quantile(0.5, dim=0)  # what all classes share tells none apart
        classes = [model.classes[label] for label in saved["labels"]]
        results[name] = {}
        for label, whole, own_part in zip(classes, removed, distinct, strict=True):
            results[name][label] = peak(whole) | {"distinct": peak(own_part)}
        if len(results) > MOST_RUNS:
            continue

        sizes = distinct.abs().mean(1)  # classes x H x W
        shown = sizes.amax((1, 2)).argsort(descending=True)[:MOST_CLASSES].sort().values
        titles = [charts.label(classes[i], width=13) for i in shown]
        gallery += [
            (name, evaluate.heat(2 * sizes[shown]), titles),  # the brightest is half of white
            ("Its colour", 0.5 + distinct[shown], []),  # grey is no change
            ("Original", saved["originals"][shown, 0].float(), []),
            ("Entropic", saved["entropic"][shown, 0].float(), []),
        ]
    if not results:
        remedy = "give a finished run of entropic_aug.py"
        raise datasets.NotApplicable(f"no model has a shortcuts.pt: {remedy}")
    study.results["shortcuts"] = results

    yield "## What the decoder changed in each class"
    yield (
        "Each class's mean of original minus entropic image, less what the classes have in common: "
        "where, and in which colour. A bright spot is a lead to check in your images, and no proof "
        "of a shortcut. One that moves about does not show. "
        f"At most {MOST_RUNS} runs and {MOST_CLASSES} classes show."
    )
    yield charts.gallery("shortcuts", gallery, scale=("Mean change (% of white)", 0, 50))
