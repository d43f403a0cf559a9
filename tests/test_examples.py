"""The examples cure the shortcut, with public names alone."""

import ast
import importlib
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


@each_example
def test_an_example_uses_public_names_only(path):
    used = re.findall(r"\b(datasets)\.(\w+)", path.read_text())
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module in ("inbiased", "entropic_aug"):
            used += [(node.module, alias.name) for alias in node.names]
    assert used and all(name in importlib.import_module(module).__all__ for module, name in used)


@pytest.mark.slow
@each_example
def test_an_example_takes_the_digits_from_chance_to_over_80(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    plain, published, ours = map(float, re.findall(r"[\d.]+(?=%)", capsys.readouterr().out))
    assert plain < 25 and ours > 80 and published < ours
