"""Accuracy on test sets and shifted sets: in all, by class and group, and against a baseline."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..training.saved import read_saved
from .models import Model, NotApplicable, predict
from .study import CORRUPTED, Finding, Study, TestSet, combine


def percent(hits: Tensor) -> float | None:
    """None if there is nothing to score: an empty group has no accuracy, which is not 0."""
    return 100 * int(hits.sum()) / len(hits) if len(hits) else None


def tally(hits: Tensor, keys: Sequence[Any]) -> dict[Any, float]:
    """The accuracy for each key that occurs, in time that grows with the images alone."""
    right = Counter(key for key, hit in zip(keys, hits.tolist(), strict=True) if hit)
    return {key: 100 * right[key] / count for key, count in Counter(keys).items()}


def accuracy(guesses: Tensor, labels: Tensor, groups: Tensor | None = None) -> dict[str, Any]:
    """Class indices -> accuracy over images, classes, groups, and pairs of class and group."""
    hits, classes = guesses == labels, range(int(labels.max()) + 1)
    by_class = tally(hits, labels.tolist())
    right, z2 = int(hits.sum()), 1.959964**2  # Wilson's interval
    margin = (z2 * right * (1 - right / len(hits)) + z2**2 / 4) ** 0.5
    result: dict[str, Any] = {"accuracy": percent(hits), "worst_class": min(by_class.values())}
    result["interval"] = [100 * (right + z2 / 2 + m) / (len(hits) + z2) for m in (-margin, margin)]
    result["balanced"] = statistics.mean(by_class.values())
    result["per_class"] = [by_class.get(label) for label in classes]
    if groups is not None:
        each, by_group = range(int(groups.max()) + 1), tally(hits, groups.tolist())
        by_pair = tally(hits, [*zip(labels.tolist(), groups.tolist(), strict=True)])
        result["worst_group"] = min(by_pair.values())
        result["per_group"] = [by_group.get(group) for group in each]
        result["per_class_and_group"] = [[by_pair.get((c, g)) for g in each] for c in classes]
    return result


def paired_difference(hits: Tensor, other: Tensor) -> dict[str, Any]:
    """Two seeds x images tables of hits -> the first's lead in accuracy, with a 95% interval.

    It allows for the draw of the images, which the two share, and for the spread of any seeds.
    """
    leads = hits.double().mean(0) - other.double().mean(0)
    lead, count = float(leads.mean()), len(leads)
    # Variances, with their degrees of freedom. The + 1 is half an image each way (Agresti and Min),
    # without which models that agree on a few images would be known to be equal.
    terms = [((float((leads - lead).square().sum()) + 1) / count**2, max(count - 1, 1))]
    for seeds in (hits, other):
        if len(seeds) > 1:
            terms.append((float(seeds.double().mean(1).var()) / len(seeds), len(seeds) - 1))
    variance = sum(v for v, _ in terms)
    freedom = variance**2 / sum(v**2 / degrees for v, degrees in terms)  # Welch's
    from scipy.special import stdtrit  # Student's quantile, without the slow scipy.stats

    margin = float(stdtrit(freedom, 0.975)) * variance**0.5
    interval = [100 * max(lead - margin, -1), 100 * min(lead + margin, 1)]
    return {"difference": 100 * lead, "interval": interval}


SHARED_SETTINGS = "arch width weights freeze image_size limit counter_examples epochs epoch_steps"
SHARED_SETTINGS += " batch_size optimiser lr schedule weight_decay clip flip crop_padding"
SHARED_SETTINGS += " shuffle_channels balance_classes adversarial"  # a fair comparison keeps these


def differences(a: Model, b: Model) -> list[str]:
    ours, theirs = a.settings, b.settings
    keys = [key for key in SHARED_SETTINGS.split() if key in ours and key in theirs]
    flags = [f"--{key.replace('_', '-')}" for key in keys if ours[key] != theirs[key]]
    same = a.saved["data"]["sha256"] == b.saved["data"]["sha256"]
    return flags if same or a.config["dataset"] == b.config["dataset"] else ["--dataset", *flags]


def against_plain(study: Study, test: TestSet) -> dict[str, Any]:
    """Each row's lead over the plain run most like it or, if there is none, over the first row."""
    firsts = {name: row[0] for name, row in study.rows.items()}
    plain = [name for name, model in firsts.items() if model.config.get("method") == "plain"]
    cures = "masks", "zoom", "balance_cues", "balance_groups", "adversarial"
    plain.sort(key=lambda name: any(map(firsts[name].config.get, cures)))
    leads, unfair = {}, []
    for name, model in firsts.items():
        baseline = (plain or [*firsts])[0]
        if plain and model.run and name not in plain:
            baseline = min(plain, key=lambda other: len(differences(model, firsts[other])))
        other = firsts[baseline]
        if model.run and other.run:
            flags = differences(model, other)
            is_cure = model.config["method"] != other.config["method"]
            if len(flags) > (0 if is_cure else 1):
                what = f"{'the method' if is_cure else 'one setting'} ({', '.join(flags)})"
                unfair.append((name, f"differs from {baseline} in more than {what}"))
        if name != baseline:
            hits = (torch.stack([*map(test.hits, study.rows[each])]) for each in (name, baseline))
            leads[name] = {"baseline": baseline} | paired_difference(*hits)
    study.warn_all(unfair)
    return leads


def test_accuracy(study: Study) -> Finding:
    test = study.scored()
    labels, groups = test.split.labels, test.split.groups
    classes = [test.classes[label] for label in labels.tolist()]
    pairs = [] if groups is None else [(c, test.groups[groups[i]]) for i, c in enumerate(classes)]
    # Empty pairs are listed too, as None, unless that would outgrow the images.
    is_small = len(test.classes) * len(test.groups) <= max(1000, len(labels))
    listed = [*product(test.classes, test.groups)] if is_small else sorted(set(pairs))

    def breakdown(count: Callable[[list[Any]], dict[Any, Any]], empty: Any) -> dict[str, Any]:
        parts: dict[str, Any] = {"per_class": dict.fromkeys(test.classes, empty) | count(classes)}
        if pairs:
            parts["per_group"] = dict.fromkeys(test.groups, empty) | count([g for _, g in pairs])
            by_pair, nested = count(pairs), parts.setdefault("per_class_and_group", {})
            for name, group in listed:
                nested.setdefault(name, {})[group] = by_pair.get((name, group), empty)
        return parts

    def score(model: Model) -> dict[str, Any]:
        ours, hits = torch.full([len(model.classes)], -1), test.hits(model)
        ours[test.outputs[model]] = torch.arange(len(test.classes))  # -1 is a class not in this set
        guesses = ours[test.logits[model].argmax(1)]
        result = accuracy(guesses, labels) | breakdown(partial(tally, hits), None)
        if pairs:
            result["worst_group"] = min(tally(hits, pairs).values())
        if test.planted and groups is not None:
            result["follows_shortcut"] = percent((guesses == groups)[groups != labels])
        if model.data and model in study.models():  # so not an ensemble
            train = model.data.train.at_most(study.args.sample)
            logits = predict(model.network, train.images, study.batch_size(model.view))
            result["train"] = percent(logits.argmax(1) == train.labels)
            result["gap"] = result["train"] - result["accuracy"]
        return result

    result = test.about | test.size() | {"counts": breakdown(Counter, 0)}
    result["models"] = study.measure(score, ensembles=True)
    return result | {"against": against_plain(study, test)}, None


def test_curves(study: Study) -> Finding:
    if not any(model.history for model in study.models()):
        raise NotApplicable("no model has a metrics.jsonl: give whole run folders")
    return {name: [model.history for model in row] for name, row in study.rows.items()}, None


def test_errors(study: Study) -> Finding:
    test, results, pictures = study.scored(), {}, {}
    names = range(len(test.split)) if test.split.names is None else test.split.names
    for name, (model, *_) in study.rows.items():
        confidence, guesses = test.logits[model].double().softmax(1).max(1)
        order = confidence.argsort(descending=True, stable=True)
        wrong = order[~test.hits(model)[order]].tolist()
        errors = [(test.classes[test.split.labels[i]], model.classes[guesses[i]]) for i in wrong]
        common = Counter(errors).most_common(3)
        confusions = [{"class": c, "answer": answer, "images": n} for (c, answer), n in common]
        worst = [
            {"image": str(names[i]), "class": c, "answer": a, "confidence": round(100 * sure, 1)}
            for i, (c, a), sure in zip(wrong[:8], errors, confidence[wrong].tolist(), strict=False)
        ]
        results[name] = {"confusions": confusions, "most_confident": worst}
        pictures[name] = test.images[model.view][wrong[:8]]
    return results, pictures


def test_shortcuts(study: Study) -> Finding:
    """What the entropic decoder changed in each class: in all, and beyond the median class."""

    def peak(change: Tensor) -> dict[str, Any]:
        heat = 100 * change.abs().mean(0)
        row, column = divmod(int(heat.argmax()), heat.shape[1])
        return {"peak": float(heat.max()), "row_and_column": [row, column]}

    results, pictures = {}, {}
    for name, (model, *_) in study.rows.items():
        folder = model.run and (model.run if model.run.is_dir() else model.run.parent)
        if not folder or not (path := folder / "shortcuts.pt").exists():
            continue
        saved = read_saved(path)
        removed = saved["removed"].float()
        distinct = removed - removed.quantile(0.5, dim=0)  # what all classes share tells none apart
        each = zip(map(model.classes.__getitem__, saved["labels"]), removed, distinct, strict=True)
        results[name] = {k: peak(whole) | {"distinct": peak(part)} for k, whole, part in each}
        pictures[name] = distinct, saved["originals"].float(), saved["entropic"].float()
    if not results:
        raise NotApplicable("no model has a shortcuts.pt: give a finished run of entropic_aug.py")
    return results, pictures


EXTRA_CORRUPTIONS = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}  # beyond the usual 15


def test_shift(study: Study, shift: str | None) -> Finding:
    if shift is None:
        raise NotApplicable("no shifted test set: give --ood a folder, imagenet-r or corruptions")
    test = study.scored(shift)
    labels, groups = test.split.labels, test.split.groups
    cells: dict[str, dict[str, Tensor]] = {}  # corruption -> severity -> which images
    if shift in (*CORRUPTED, "corruptions") and groups is not None:
        for group in groups.unique():
            name, severity = test.groups[group].split("/")
            cells.setdefault(name, {})[severity] = groups == group
    if incomplete := [name for name, row in cells.items() if len(row) < 5]:
        study.warn(f"{shift} lacks some of the five severities of {', '.join(incomplete)}")

    def score(model: Model) -> dict[str, Any]:
        hits = test.hits(model)
        masked = test.logits[model][:, test.outputs[model]].argmax(1) == labels
        result: dict[str, Any] = {"unmasked": percent(hits), "masked": percent(masked)}
        if cells:
            each = {n: {s: percent(hits[i]) for s, i in row.items()} for n, row in cells.items()}
            means = {name: combine([*row.values()]) for name, row in each.items()}
            usual = [mean for name, mean in means.items() if name not in EXTRA_CORRUPTIONS]
            result |= {"per_cell": each, "per_corruption": means}
            result["without_extras"] = statistics.mean(usual) if usual else None
            result["per_severity"] = [combine([r.get(s) for r in each.values()]) for s in "12345"]
        return result

    result = test.about | test.size() | {"models": study.measure(score, ensembles=True)}
    # Copies of one image under many corruptions are not independent, so they get no interval.
    return result | {"against": {} if cells else against_plain(study, test)}, None
