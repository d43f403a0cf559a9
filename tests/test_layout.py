"""Who may use what."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
FORBIDDEN = {
    "data": {"networks", "shortcuts", "reports", "curing"},
    "networks": {"data", "shortcuts", "reports", "curing"},
    "shortcuts": {"curing"},
    "reports": {"curing"},
    "curing": set(),
}


def imported(path):
    """The first part of each name that a file imports from outside its own folder."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level != 1 or path.parent == ROOT):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_uses_no_method_script_and_no_later_folder(folder):
    names = {name for path in ROOT.glob(f"toolkit/{folder}/*.py") for name in imported(path)}
    allowed = {"datasets", "evaluate"} if folder == "reports" else {"datasets"}
    assert "torch" in names and not names & (FORBIDDEN[folder] | SCRIPTS - allowed)


@pytest.mark.parametrize("script", ["inbiased", "entropic_aug", "evaluate", "datasets"])
def test_the_four_files_import_nothing_of_ours_but_datasets(script):
    ours = {*imported(ROOT / f"{script}.py")} & {*SCRIPTS, "toolkit"}
    assert ours == {"datasets"} - {script}


def test_the_paper_comes_before_any_of_our_additions():
    text = (ROOT / "entropic_aug.py").read_text(encoding="utf-8")
    paper, ours = text.split("\n# Our additions.")
    for word in (" gate", ".gate", "decoy", "transplant", "overshoot", "leak"):
        assert word in ours and word not in paper
