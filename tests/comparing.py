"""Start a quick evaluation in the working folder, and read what it wrote."""

from pathlib import Path

import evaluate

QUICK = "--device cpu --sample 20 --pgd-steps 2 --out out"


def parse(flags):
    return evaluate.parse_args(f"{flags} {QUICK}".split())


def compare(flags):
    return evaluate.compare(parse(flags))


def measure(flags, tests="accuracy"):
    """The results alone, since drawing takes most of the time."""
    study = evaluate.open_study(parse(f"{flags} --tests {tests}"))
    evaluate.run_tests(study)
    return study.results


def mean(result, name=None):
    return result["models"][name or next(iter(result["models"]))]["mean"]


def warned(results, text):
    return any(text in warning for warning in results["warnings"])


def report():
    return Path("out/report.md").read_text(encoding="utf-8")
