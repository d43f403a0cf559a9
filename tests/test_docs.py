"""The manual's tables come from the records, its links lead somewhere, and its examples run."""

import glob
import json
import re
import shutil
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import baselines
import pytest
import reproduce
import table
import torch
from tiny_runs import TINY, make_folders

import cure
import datasets
import diagnose
import entropic_aug
import evaluate
import inbiased

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in table.pages()
}
SCRIPTS = {  # and the flags that make a run tiny
    "inbiased": (inbiased, f"{TINY} --arch convnet"),
    "entropic_aug": (entropic_aug, f"{TINY} --first-steps 1 --arch stridenet"),
    "baselines": (baselines, TINY),
    "evaluate": (evaluate, "--limit 20 --sample 10 --eps 1 --pgd-steps 1"),
}
SMALL_NETWORK = "--arch timm/test_resnet.r160_in1k --image-size 32"  # for cure.py
# Shell functions that print a command for this test to run, or pass over one that sets up.
SHELL = """python() { echo "$@"; }
torchrun() { while [[ $1 != *.py ]]; do shift; done; echo "$@"; }
make() { :; }; pip() { :; }; source() { :; }; cp() { :; };
set -ef
"""


@pytest.mark.parametrize("page", PAGES)
def test_the_tables_match_the_records(page):
    assert table.filled(PAGES[page]) == PAGES[page], "run: python benchmarks/table.py"


def test_every_table_is_in_the_manual():
    shown = re.findall(r"<!-- table: (.*?) -->", "".join(PAGES.values()))
    assert sorted(shown) == sorted(table.TABLES.keys())


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", ["docs/inbiased.md", "docs/entropic.md"])
def test_a_walk_quotes_the_script_as_it_is(page):
    quotes = re.findall(r"<!-- quote: (.*?) -->\n```py\n(.*?)```", PAGES[page], re.DOTALL)
    assert 0 < len(quotes) == PAGES[page].count("```py\n")
    for script, quote in quotes:
        lines = (ROOT / script).read_text(encoding="utf-8").splitlines()
        assert f"\n{quote}" in "\n".join(line.strip() for line in lines)


@pytest.mark.parametrize(
    "page, script, loss",
    [("inbiased", "inbiased.py", "rgb_logits"), ("entropic", "entropic_aug.py", "smoothness")],
)
def test_a_pages_changes_can_be_made_to_a_copy(page, script, loss, tmp_path):
    text = PAGES[f"docs/{page}.md"]
    for name in (script, "datasets.py"):
        shutil.copy(ROOT / name, tmp_path)
    changes = re.findall(r"```diff\n--- (.*?)\n(.*?)```", text, re.DOTALL)
    assert len(changes) == 3
    for name, change in changes:
        lines = change.splitlines(keepends=True)
        before = "\n" + "".join(line[1:] for line in lines if line[0] == " ")
        after = "\n" + "".join(line[1:] for line in lines)
        code = (tmp_path / name).read_text(encoding="utf-8")
        assert code.count(before) == 1
        (tmp_path / name).write_text(code.replace(before, after), encoding="utf-8")

    (flags,) = re.findall(r"Then run with `(.*?)`", text)
    tiny = "--limit 40 --epochs 1 --device cpu --out run"
    subprocess.run(
        [sys.executable, script, *flags.split(), *tiny.split()], cwd=tmp_path, check=True
    )
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())[loss] > 0


def run_command(words):
    words = words[1:] if words[0] == "-m" else words
    name = re.split(r"[./]", words[0].removesuffix(".py"))[-1]
    argv = [each for word in words[1:] for each in sorted(glob.glob(word)) or [word]]
    if name == "reproduce":
        reproduce.main([*argv, "--dry-run"])
    elif name == "diagnose":
        assert diagnose.diagnose(diagnose.parse_args(argv))["verdict"]
    elif name == "cure":
        assert cure.cure(cure.parse_args(argv + SMALL_NETWORK.split()))["checked_on"] == "field"
    elif words[0].startswith("examples/"):  # test_examples.py runs them
        assert (ROOT / words[0]).exists()
    elif name in SCRIPTS:
        script, tiny = SCRIPTS[name]
        args = script.parse_args(argv + tiny.split())
        assert not evaluate.compare(args)["failed"] if script is evaluate else script.train(args)
    else:  # a benchmark would rewrite a record or a page, so it only has its flags checked
        usage = subprocess.check_output([sys.executable, ROOT / words[0], "--help"], text=True)
        assert all(word in usage for word in argv if word.startswith("--"))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_examples_run(page, tmp_path, monkeypatch, backbone):
    package = types.SimpleNamespace(**{name: script for name, (script, _) in SCRIPTS.items()})
    package.datasets = datasets
    monkeypatch.setitem(sys.modules, "noshortcuts", package)
    digits = datasets.load("drawn-digits", image_size=32, limit=200)
    for name, recipe in datasets.DATASETS.items():  # stand-ins for the downloads
        if name != "drawn-digits":
            stand_in = replace(recipe, source=lambda data_dir: replace(digits))
            monkeypatch.setitem(datasets.DATASETS, name, stand_in)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    make_folders(tmp_path / "photos")
    make_folders(tmp_path / "shifted", [""], count=15)  # the first five are training images
    make_folders(tmp_path / "ten_of_each", [""], count=25)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")

    blocks = re.findall(r"```(python|sh)\n(.*?)```", PAGES[page], re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        else:
            lines = subprocess.check_output(["bash", "-c", SHELL + code], text=True).splitlines()
            for line in lines:
                run_command(line.split())
