"""Start a quick evaluation in the working folder, and read what it wrote."""

from pathlib import Path

import evaluate
import toolkit.reports.study
from toolkit.reports import plan

QUICK = "--device cpu --sample 20 --pgd-steps 2 --out out"


def parse(flags):
    return evaluate.parse_args(f"{flags} {QUICK}".split())


def compare(flags):
    return evaluate.compare(parse(flags))


def open_study(flags):
    args = parse(flags)
    methods = evaluate.methods(args.arch)
    return toolkit.reports.study.open_study(args, evaluate.measures(), methods)


def measure(flags, tests="accuracy"):
    """The results alone, since drawing takes most of the time."""
    study = open_study(f"{flags} --tests {tests}")
    plan.record_settings(study)
    plan.place_networks(study)
    for choice, its_tests in plan.chosen_tests(study).items():
        plan.run_tests(study, choice, its_tests)
    return study.results


def mean(result, name=None):
    return result["models"][name or next(iter(result["models"]))]["mean"]


def warned(results, text):
    return any(text in warning for warning in results["warnings"])


def report():
    return Path("out/report.md").read_text(encoding="utf-8")
