"""Start a quick evaluation in the working folder, and read what it wrote."""

from functools import partial
from pathlib import Path

import datasets
import evaluate
import support.evaluation.study

QUICK = "--device cpu --sample 20 --pgd-steps 2 --out out"


def parse(flags):
    return evaluate.parse_args(f"{flags} {QUICK}".split())


def compare(flags):
    return evaluate.compare(parse(flags))


def open_study(flags):
    args = parse(flags)
    return support.evaluation.study.Study(
        args, datasets, partial(evaluate.load_model, arch=args.arch)
    )


def measure(flags, tests="accuracy"):
    """The results alone, since drawing takes most of the time."""
    study = open_study(f"{flags} --tests {tests}")
    list(study.run(evaluate.plan_tests(study)))
    return study.results


def mean(result, name=None):
    return result["models"][name or next(iter(result["models"]))]["mean"]


def warned(results, text):
    return any(text in warning for warning in results["warnings"])


def report():
    return Path("out/report.md").read_text(encoding="utf-8")
