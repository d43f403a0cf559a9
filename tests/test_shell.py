"""The commands that a diagnosis prints can be pasted, whatever the names in them."""

import argparse
import shutil
import subprocess

import pytest

from toolkit.shortcuts import shell


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_gets_the_words_back_from_one_line():
    words = ["plain", "a b", "it's", "new\nline's \\ end", "tab\t1", "$HOME `x` *", "é"]
    line = shell.join(["printf", r"%s\0", *words], windows=False)
    printed = subprocess.check_output(["bash", "-c", line]).decode()
    assert printed.split("\0")[:-1] == words and "\n" not in line


@pytest.mark.parametrize(
    "word, expected",
    [
        (r"C:\photos\set", r"C:\photos\set"),
        (r"C:\My Photos\it's", r'''"C:\My Photos\it's"'''),
        (r"D:\R&D", r'"D:\R&D"'),
        ("D:\\a b\\", r'"D:\a b\\"'),
    ],
)
def test_windows_gets_double_quotes_where_it_needs_any(word, expected):
    assert shell.join([word], windows=True) == expected


@pytest.mark.parametrize("value", ["-dash", "--two", "usual"])
def test_a_value_may_start_with_a_dash(value):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out")
    assert parser.parse_args(shell.flag("--out", value)).out == value


def test_an_installed_tool_prints_commands_for_the_installed_scripts(monkeypatch):
    monkeypatch.setattr(shell, "__name__", "noshortcuts.toolkit.shortcuts.shell")
    assert shell.command("cure", ["--seed", "1"]) == "python -m noshortcuts.cure --seed 1"
