"""Set each model against a baseline: the plain run that is most like it."""

import torch

from .inputs import Methods
from .notes import warn_each
from .results import Lead
from .runs import Run
from .scores import paired_difference
from .study import Study
from .testsets import TestSet

TRAINING_DATA = ["--dataset", "--limit", "--counter-examples"]


def differences(a: Run, b: Run, methods: Methods) -> list[str]:
    """The flags in which two runs differ, of those that a fair comparison keeps the same."""
    flags = []
    same_images = a.data_record["sha256"] == b.data_record["sha256"]
    if not same_images and a.config["dataset"] != b.config["dataset"]:
        flags.append("--dataset")
    a_settings = a.settings
    b_settings = b.settings
    for key in methods.shared_settings:
        if key in a_settings and key in b_settings and a_settings[key] != b_settings[key]:
            flags.append("--" + key.replace("_", "-"))
    return flags


def unfairness(run: Run, baseline: Run, methods: Methods) -> str | None:
    """Two runs should differ in their method alone, or in one setting. If not, this says how."""
    flags = differences(run, baseline, methods)
    if run.script != baseline.script:  # their other settings always differ, as the report says
        flags = [flag for flag in flags if flag in TRAINING_DATA]
        return f"its training images ({', '.join(flags)})" if flags else None
    same_method = run.config["method"] == baseline.config["method"]
    if not same_method and flags:
        return f"more than the method ({', '.join(flags)})"
    if same_method and len(flags) > 1:
        return f"more than one setting ({', '.join(flags)})"
    return None


def plain_rows(runs: dict[str, Run], methods: Methods) -> list[str]:
    """The rows that had plain training. Those with no other cure either come first."""

    def has_a_cure(name: str) -> bool:
        return any(runs[name].config.get(setting) for setting in methods.cures)

    names = [name for name, run in runs.items() if run.config["method"] == methods.baseline]
    return sorted(names, key=has_a_cure)


def choose_baseline(name: str, runs: dict[str, Run], study: Study) -> str:
    """The plain row that is most like this one or, if there is none, the first row."""
    plain = plain_rows(runs, study.methods)
    if not plain:
        return next(iter(study.rows))
    if name in plain or name not in runs:
        return plain[0]
    return min(plain, key=lambda other: len(differences(runs[name], runs[other], study.methods)))


def leads_over_baselines(study: Study, test: TestSet) -> dict[str, Lead]:
    """Each row's lead in accuracy on a scored set. It warns of any comparison that is unfair."""
    runs = {name: row[0].run for name, row in study.rows.items() if row[0].run}
    leads = {}
    warnings = []
    for name, row in study.rows.items():
        baseline = choose_baseline(name, runs, study)
        if name == baseline:
            continue
        if name in runs and baseline in runs:
            unfair = unfairness(runs[name], runs[baseline], study.methods)
            if unfair:
                warnings.append((name, f"differs from {baseline} in {unfair}"))
        hits = torch.stack([test.hits(model) for model in row])
        baseline_hits = torch.stack([test.hits(model) for model in study.rows[baseline]])
        difference = paired_difference(hits, baseline_hits, test.split.families)
        leads[name] = Lead(baseline=baseline, **difference)
    warn_each(study.results, warnings)
    return leads
