"""The scripts run when installed or copied, away from the checkout and beside Hugging Face."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_runs import contents, files, make_folders

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
FLAGS = ["--dataset", "pets", "--image-size", "16", "--epochs", "1", "--device", "cpu"]


def call(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def work(tmp_path):
    return make_folders(tmp_path / "work" / "pets").parent


@pytest.mark.parametrize("route, script", [("wheel", "inbiased"), ("git", "entropic_aug")])
def test_the_installed_package(tmp_path, work, route, script):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for file in [
        *ROOT.glob("*.py"),
        *(ROOT / n for n in ("pyproject.toml", "README.md", "LICENSE")),
    ]:
        shutil.copy(file, source)
    shutil.copytree(ROOT / "support", source / "support")
    if route == "wheel":
        call(*PIP, "wheel", *OFFLINE, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            call("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    call(*PIP, "install", *OFFLINE, "--target", site, package, cwd=tmp_path)
    shutil.rmtree(source)
    assert [p.name for p in site.iterdir() if p.suffix != ".dist-info"] == ["noshortcuts"]

    program = f"""
import datasets, glob, runpy
script = runpy.run_module("noshortcuts.{script}", run_name="__main__")
print(datasets.__version__, script["datasets"].__file__)
from noshortcuts import cure, evaluate
assert cure.datasets is script["datasets"]
evaluate.compare(evaluate.parse_args([*glob.glob("runs/*"), "--tests", "accuracy"]))
"""
    out = call(sys.executable, "-c", program, *FLAGS, cwd=work, PYTHONPATH=str(site))
    assert f"{importlib.metadata.version('datasets')} {site / 'noshortcuts/datasets.py'}" in out
    assert set(contents(next(work.glob("runs/pets-*-0")))) == files(script)
    assert "## Accuracy" in (work / "runs/evaluation/report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "script, start", [("inbiased", "mine/{}.py"), ("entropic_aug", "-m mine.{}")]
)
def test_a_script_trains_when_copied_with_datasets_and_support(work, script, start):
    (work / "mine").mkdir()
    for name in (f"{script}.py", "datasets.py"):
        shutil.copy(ROOT / name, work / "mine")
    shutil.copytree(ROOT / "support", work / "mine/support")
    out = call(sys.executable, *start.format(script).split(), *FLAGS, cwd=work)
    assert "train: 10 images (cat: 5, dog: 5)" in out and "test accuracy" in out
    assert set(contents(next(work.glob("runs/pets-*-0")))) == files(script)


USES = {
    "inbiased": "m.feature_alignment(m.sobel(x), m.invariant_sobel(x))",
    "entropic_aug": "m.EntropicAugmentation(network, 2, 16)(x, torch.arange(2))[0]['final_ce']",
}


@pytest.mark.parametrize("script", USES)
def test_a_method_lifts_out_as_one_file(work, script):
    shutil.copy(ROOT / f"{script}.py", work)
    for name in ("datasets", "support"):
        (work / f"{name}.py").write_text("raise SystemExit('this belongs to the other project')")
    code = f"import torch, {script} as m; x = torch.rand(2, 3, 16, 16); "
    code += "network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2)); "
    assert float(call(sys.executable, "-c", f"{code}print({USES[script]}.item())", cwd=work)) > 0


@pytest.mark.parametrize("script", USES)
def test_a_method_script_loads_no_report_writer(script):
    code = f"import sys, {script}; print(*sys.modules)"
    loaded = call(sys.executable, "-c", code, cwd=ROOT).split()
    assert "support.training" in loaded and "support.evaluation" not in loaded


@pytest.mark.parametrize("script", ["inbiased", "entropic_aug", "evaluate", "diagnose", "cure"])
@pytest.mark.parametrize(
    "name, given, policy",
    [("__main__", None, "PASSIVE"), ("__main__", "ACTIVE", "ACTIVE"), ("imported", None, "None")],
)
def test_a_start_is_light_and_only_a_command_line_sets_the_threads_policy(
    script, name, given, policy, monkeypatch
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    code = f"""
import contextlib, os, runpy, sys
sys.argv[1:] = ["--help"]
with contextlib.suppress(SystemExit):
    runpy.run_path("{script}.py", run_name="{name}")
heavy = {{"torchvision", "matplotlib", "scipy", "timm", "torch._dynamo"}} & sys.modules.keys()
print(os.environ.get("OMP_WAIT_POLICY"), *heavy)
"""
    own = {"OMP_WAIT_POLICY": given} if given else {}
    assert call(sys.executable, "-c", code, cwd=ROOT, **own).splitlines()[-1] == policy
