"""The manual's figures come from the records, and its examples run."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

import datasets
import inbiased

ROOT = Path(__file__).parents[1]


def test_the_tables_match_the_records():
    headline, detail = runpy.run_path(str(ROOT / "benchmarks/table.py"))["tables"]()
    results = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert headline in results and detail in results
    assert headline in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["datasets.md", "inbiased.md", "runs.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    package = types.SimpleNamespace(datasets=datasets, inbiased=inbiased)
    monkeypatch.setitem(sys.modules, "noshortcuts", package)
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
