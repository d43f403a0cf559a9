"""The folders of support/ say who may use what."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
FORBIDDEN = {
    "data": {"training", "shortcuts", "evaluation", "curing"},
    "training": {"evaluation", "curing"},
    "shortcuts": {"curing"},
    "evaluation": {"curing"},
    "curing": set(),
}


def imported(path):
    """The first part of each name that a file imports from outside its own folder."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_uses_no_script_and_no_later_folder(folder):
    names = {name for path in ROOT.glob(f"support/{folder}/*.py") for name in imported(path)}
    assert "torch" in names and not names & (FORBIDDEN[folder] | SCRIPTS)
