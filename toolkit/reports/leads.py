"""Set each model against a baseline, the plain run that is most like it, and against the best."""

import torch
from torch import Tensor

from .. import datasets
from . import Charts, Json, Paragraphs, Run, Study, evaluate

CURES = "masks", "zoom", "balance_cues", "balance_groups", "adversarial"  # even of a plain run
TRAINING_DATA = "--dataset", "--limit", "--counter-examples"
SHARED_SETTINGS = (  # a fair comparison keeps these the same
    *("arch", "width", "weights", "freeze", "image_size", "limit", "counter_examples"),
    *("epochs", "epoch_steps", "batch_size", "optimiser", "lr", "schedule", "weight_decay", "clip"),
    *("flip", "crop_padding", "shuffle_channels", "balance_classes", "adversarial"),
)


def paired_difference(
    hits: Tensor, other: Tensor, families: Tensor | None = None, weights: Tensor | None = None
) -> Json:
    """Two seeds x images tables of hits -> the first's lead in accuracy, with a 95% interval.

    It allows for the draw of the images, which the two share, and for the spread of any seeds.
    The images of a family are drawn together. Any `weights` say how much each image counts.
    """
    from scipy.special import stdtrit  # Student's quantile, without the slow scipy.stats

    leads = hits.double().mean(0) - other.double().mean(0)  # one for each image
    weights = torch.ones_like(leads) if weights is None else weights.double()
    shares = weights / weights.sum()
    lead = float(shares @ leads)

    # Each source of chance has a variance and degrees of freedom. The first is the images.
    # The second term is half a family each way (Agresti and Min). Without it, two models that agree
    # on a few images would be known to be equal.
    members = torch.arange(len(leads)) if families is None else families
    _, family = members.unique(return_inverse=True)
    sizes = family.bincount(shares)
    deviations = family.bincount(shares * (leads - lead))
    variances = [float(deviations.square().sum() + sizes.square().mean())]
    freedoms = [max(len(sizes) - 1, 1)]
    for seeds in (hits, other):
        if len(seeds) > 1:
            accuracies = seeds.double().mean(1)
            variances.append(float(accuracies.var()) / len(seeds))
            freedoms.append(len(seeds) - 1)

    # Welch's formula gives the degrees of freedom of their sum.
    variance = sum(variances)
    terms = [part**2 / freedom for part, freedom in zip(variances, freedoms, strict=True)]
    total_freedom = variance**2 / sum(terms)

    margin = float(stdtrit(total_freedom, 0.975)) * variance**0.5
    low = max(lead - margin, -1)
    high = min(lead + margin, 1)
    return {"difference": 100 * lead, "interval": [100 * low, 100 * high]}


def differences(a: Run, b: Run) -> list[str]:
    """The flags in which two runs differ, of those that a fair comparison keeps the same."""
    flags = []
    same_images = a.record["sha256"] == b.record["sha256"]
    if not same_images and a.config["dataset"] != b.config["dataset"]:
        flags.append("--dataset")
    for key in SHARED_SETTINGS:
        if key in a.settings and key in b.settings and a.settings[key] != b.settings[key]:
            flags.append(datasets.flag_of(key))
    return flags


def unfairness(run: Run, baseline: Run) -> str | None:
    """Two runs should differ in their method alone, or in one setting. If not, this says how."""
    flags = differences(run, baseline)
    if run.script != baseline.script:  # their other settings always differ, as the report says
        flags = [flag for flag in flags if flag in TRAINING_DATA]
        return f"its training images ({', '.join(flags)})" if flags else None
    same_method = run.config["method"] == baseline.config["method"]
    if not same_method and flags:
        return f"more than the method ({', '.join(flags)})"
    if same_method and len(flags) > 1:
        return f"more than one setting ({', '.join(flags)})"
    return None


def choose_baseline(name: str, runs: dict[str, Run], study: Study) -> str:
    """The plain row that is most like this one or, if there is none, the first row."""
    plain = [other for other, run in runs.items() if run.config["method"] == "plain"]
    plain.sort(key=lambda other: any(runs[other].config.get(cure) for cure in CURES))
    if not plain:
        return next(iter(study.rows))
    if name in plain or name not in runs:
        return plain[0]
    return min(plain, key=lambda other: len(differences(runs[name], runs[other])))


def leads_test(
    study: Study, charts: Charts, shift: str | None = None, name: str = ""
) -> Paragraphs:
    """Add to a set's results each row's lead over its baseline, and the rows level with the top.

    It has no section: the verdict tells of both. It warns of any comparison that is unfair.
    """
    result = study.results.get("ood", {}).get(name) if shift else study.results.get("accuracy")
    if not result:
        return []
    test = evaluate.scored(study, shift)
    families = test.split.families
    hits = {}
    for row, models in study.rows.items():
        hits[row] = torch.stack([test.hits(model) for model in models])

    top = max(hits, key=lambda row: float(hits[row].double().mean()))
    result["level_with_the_top"] = []
    for row in hits:
        low, _ = paired_difference(hits[top], hits[row], families)["interval"]
        if low <= 0:
            result["level_with_the_top"].append(row)

    runs = {row: model.run for row, (model, *_) in study.rows.items() if model.run}
    result["against"] = {}
    warnings = []
    for row in hits:
        baseline = choose_baseline(row, runs, study)
        if row == baseline:
            continue
        lead = paired_difference(hits[row], hits[baseline], families)
        result["against"][row] = {"baseline": baseline, **lead}
        unfair = row in runs and baseline in runs and unfairness(runs[row], runs[baseline])
        if unfair:
            warnings.append((row, f"differs from {baseline} in {unfair}"))
    study.warn_each(warnings)
    return []
