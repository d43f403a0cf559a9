"""The manual's figures come from the records, and its examples run."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

import datasets
import entropic_aug
import inbiased

ROOT = Path(__file__).parents[1]


def test_the_tables_match_the_records():
    script = runpy.run_path(str(ROOT / "benchmarks/table.py"))
    for page, tables in (("README.md", "HEADLINES"), ("docs/results.md", "TABLES")):
        for table in script[tables]:
            assert table() in (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["datasets.md", "entropic.md", "inbiased.md", "runs.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    package = types.SimpleNamespace(datasets=datasets, entropic_aug=entropic_aug, inbiased=inbiased)
    monkeypatch.setitem(sys.modules, "noshortcuts", package)
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
