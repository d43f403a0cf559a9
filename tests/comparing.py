"""Start a quick evaluation in the working folder, and read what it wrote."""

import re
from pathlib import Path
from unittest import mock

import pytest

import evaluate

QUICK = "--device cpu --sample 20 --pgd-steps 2 --out out"


def parse(flags):
    return evaluate.parse_args(f"{flags} {QUICK}".split())


def compare(flags):
    return evaluate.compare(parse(flags))


def open_study(flags):
    return evaluate.open_study(parse(flags))


def open_test_set(flags):
    return evaluate.test_set(open_study(flags))


def measure(flags, tests="accuracy"):
    """The results alone, since drawing takes most of the time."""
    blank = mock.Mock(return_value="")
    with (
        mock.patch.multiple(evaluate.Figures, gallery=blank, write=blank),
        mock.patch.object(evaluate.Outputs, "check"),
        mock.patch.object(evaluate.Outputs, "write_text"),
    ):
        return compare(f"{flags} --tests {tests}")


def mean(result, name=None):
    return result["models"][name or next(iter(result["models"]))]["mean"]


def warned(results, text):
    return any(text in warning for warning in results["warnings"])


def report():
    return Path("out/report.md").read_text(encoding="utf-8")


def paste_wrapper(source, **blanks):
    """Save the wrapper that a refused --model is offered, with these values for its blanks."""
    with pytest.raises(ValueError, match="Save this as wrapper.py") as refusal:
        open_study(f"--model {source}")
    code = str(refusal.value).partition("\n")[2]
    for name, value in blanks.items():
        code = re.sub(rf"\b{name}( ?= ?)\.\.\.", rf"{name}\g<1>{value}", code)
    Path("wrapper.py").write_text(code)
    return "wrapper.py:Wrapper"
