"""The tests that read what a run recorded as it trained: its curves, and its decoder's changes."""

from torch import Tensor

from .. import datasets
from .models import NotApplicable
from .results import ClassChange, DecoderChanges, Peak
from .runs import folder_of, runs_of
from .study import Study


def curves_test(study: Study) -> None:
    if not any(run.history for run in runs_of(study.models())):
        raise NotApplicable("no model has a metrics.jsonl: give whole run folders")
    curves = {}
    for name, row in study.rows.items():
        curves[name] = [model.run.history if model.run else [] for model in row]
    study.results["curves"] = curves


def peak(change: Tensor) -> Peak:
    """The size and the place of the largest change in a 3 x H x W image."""
    heat = 100 * change.abs().mean(0)
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    return Peak(peak=float(heat.max()), row_and_column=[row, column])


def shortcuts_test(study: Study) -> None:
    """What a run's decoder changed in each class: in all, and beyond the median class."""
    results = {}
    for name, row in study.rows.items():
        model = row[0]
        if model.run is None:
            continue
        path = folder_of(model.run.path) / "shortcuts.pt"
        if not path.exists():
            continue
        saved = datasets.read_saved(path)
        removed = saved["removed"].float()  # classes x 3 x H x W
        distinct = removed - removed.quantile(0.5, dim=0)  # what all classes share tells none apart

        by_class = {}
        for label, whole, own_part in zip(saved["labels"], removed, distinct, strict=True):
            by_class[model.classes[label]] = ClassChange(**peak(whole), distinct=peak(own_part))
        results[name] = by_class
        study.pictures.shortcuts[name] = DecoderChanges(
            distinct, saved["originals"].float(), saved["entropic"].float()
        )
    if not results:
        raise NotApplicable("no model has a shortcuts.pt: give a finished run of entropic_aug.py")
    study.results["shortcuts"] = results
