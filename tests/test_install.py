"""The scripts run when installed or copied, away from the checkout and beside Hugging Face."""

import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_runs import contents, curve, files, make_folders, weights

import entropic_aug
import inbiased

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
    shutil.copytree(ROOT / "toolkit", source / "toolkit")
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


def copy(script, folder):
    folder.mkdir(exist_ok=True)
    for name in (f"{script}.py", "datasets.py"):
        shutil.copy(ROOT / name, folder)


def refusal(*command, cwd):
    done = subprocess.run([sys.executable, *command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("script", [inbiased, entropic_aug], ids=["inbiased", "entropic_aug"])
def test_two_copied_files_train_resume_and_open_a_run_with_the_checkouts_numbers(script, work):
    name = script.__name__
    copy(name, work)
    for file in work.glob("pets/*/*/*.png"):  # oblong, so that they are seen whole
        Image.open(file).resize((32, 16)).save(file)
    flags = [*FLAGS, "--epochs", "2", "--resume", "--out"]
    flags[:0] = ["--first-steps", "2"] if script is entropic_aug else []
    assert "Time is up" in call(
        sys.executable, f"{name}.py", *flags, "a", "--time-limit=0", cwd=work
    )
    out = call(sys.executable, f"{name}.py", *flags, "a", cwd=work)
    assert "train: 10 images (cat: 5, dog: 5)" in out and "nothing looked for copies" in out
    assert set(contents(work / "a")) == files(script)

    call(sys.executable, ROOT / f"{name}.py", *flags, "b", cwd=work)
    torch.testing.assert_close(weights(work / "a"), weights(work / "b"), rtol=0, atol=0)
    code = (
        f"import sys, {name}; m = {name}.load_model('a'); print(m.classes, m.whole, *sys.modules)"
    )
    opened = call(sys.executable, "-c", code, cwd=work)
    assert opened.startswith("['cat', 'dog'] True") and "toolkit" not in opened


def test_three_copied_files_give_the_checkouts_numbers(work):
    copy("inbiased", work)
    shutil.copy(ROOT / "evaluate.py", work)
    for file in make_folders(work / "shifted", [""]).rglob("*.png"):
        Image.open(file).rotate(90).save(file)
    for seed in "01":
        call(sys.executable, "inbiased.py", *FLAGS, "--seed", seed, "--out", f"a-{seed}", cwd=work)
    flags = ["a-0", "a-1", "--ood", "shifted", "--device", "cpu", "--out"]
    call(sys.executable, "evaluate.py", *flags, "copy", cwd=work)
    call(sys.executable, ROOT / "evaluate.py", *flags, "checkout", cwd=work)

    alone, whole = (
        json.loads((work / f"{n}/results.json").read_text()) for n in ("copy", "checkout")
    )
    for key in ("fourier", "texture", "pgd", "ece", "gradcam", "curves"):
        assert alone[key] == whole[key]
    assert alone["accuracy"].items() < whole["accuracy"].items()
    assert alone["ood"]["shifted"].items() < whole["ood"]["shifted"].items()
    assert alone["accuracy"]["models"]["a"]["sd"] and not alone["failed"]

    report = (work / "copy/report.md").read_text(encoding="utf-8")
    figures = set(re.findall(r"\(([\w-]+\.png)\)", report))
    assert figures == {path.name for path in work.glob("copy/*.png")} and len(figures) == 9
    assert report.count("nothing looked for copies") == 1
    for flags in ("--predict pets", "--export", "--tests reliance", "--model a:b"):
        assert "toolkit/" in refusal("evaluate.py", "a-0", *flags.split(), cwd=work)
    (work / "inbiased.py").unlink()
    assert "copy inbiased.py beside" in refusal("evaluate.py", "a-0", cwd=work)
    call(sys.executable, "-c", "from evaluate import pgd", cwd=work)


def test_two_copied_files_train_under_torchrun_on_a_built_in_set(work):
    copy("inbiased", work)
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    make_folders(work / "data/stl10")
    flags = "inbiased.py --dataset tinted-stl10 --preset fast --epochs 1 --device cpu --out run"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    words = f"{launch} {port} {flags}".split()
    out = call(sys.executable, *words, cwd=work, GLOO_SOCKET_IFNAME=loopback)
    assert out.count("test accuracy, rgb") == 1 and set(contents(work / "run")) == files(inbiased)


def test_a_copy_in_a_package_finds_the_toolkit_there_and_without_it_says_what_to_copy(work):
    copy("entropic_aug", work / "mine")
    command = "-m", "mine.entropic_aug", *FLAGS, "--dataset", "pets/train", "--first-steps", "1"
    (line,) = refusal(*command, cwd=work).splitlines()
    assert "copy noshortcuts' folder toolkit/ beside datasets.py" in line
    shutil.copytree(ROOT / "toolkit", work / "mine/toolkit")
    assert "test accuracy" in call(sys.executable, *command, cwd=work)


USES = {
    "inbiased": "m.feature_alignment(m.sobel(x), m.invariant_sobel(x))",
    "entropic_aug": "sum(kind(network, 2, 16)(x, torch.arange(2))[0]['final_ce'] "
    "for kind in (m.AsPublished, m.EntropicAugmentation))",
}


@pytest.mark.parametrize("script", USES)
def test_a_method_lifts_out_as_one_file(work, script):
    shutil.copy(ROOT / f"{script}.py", work)
    for name in ("datasets", "toolkit"):
        (work / f"{name}.py").write_text("raise SystemExit('this belongs to the other project')")
    code = f"import torch, {script} as m; x = torch.rand(2, 3, 16, 16); "
    code += "network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2)); "
    assert float(call(sys.executable, "-c", f"{code}print({USES[script]}.item())", cwd=work)) > 0
    assert "copy noshortcuts' datasets.py" in refusal(f"{script}.py", cwd=work)
    for use in ("parse_args([])", "load_model('run')"):
        code = f"import {script} as m\ntry: m.{use}\nexcept ImportError as error: exit(str(error))"
        assert "copy noshortcuts' datasets.py" in refusal("-c", code, cwd=work)


NEW_LOSS = {  # in three places: the flag, the step, and the call of that step
    '    add("--width",': '    add("--smooth", type=float, default=0.0)\n    add("--width",',
    "    disentangle: bool = True,": "    smooth: float = 0.0,\n    disentangle: bool = True,",
    "    # The final classifier learns from the": (
        '    drawing["smooth"] = smooth * entropic.diff().abs().mean()\n'
        "    # The final classifier learns from the"
    ),
    "            disentangle=settings": "            smooth=settings.smooth,\n"
    "            disentangle=settings",
}


def test_a_new_loss_with_a_flag_is_logged_and_leaves_earlier_runs_readable(work):
    copy("entropic_aug", work)
    flags = [*FLAGS, "--preset=paper", "--arch=lenet", "--width=0.1", "--epochs=2", "--resume"]
    call(sys.executable, "entropic_aug.py", *flags, "--out=old", "--time-limit=0", cwd=work)
    text = (work / "entropic_aug.py").read_text(encoding="utf-8")
    for place, changed in NEW_LOSS.items():
        assert text.count(place) == 1
        text = text.replace(place, changed)
    (work / "entropic_aug.py").write_text(text, encoding="utf-8")

    call(sys.executable, "entropic_aug.py", *flags, "--out=new", "--smooth=2", cwd=work)
    assert curve(work / "new")[0]["smooth"] > 0
    call(sys.executable, "-c", "import entropic_aug as m; m.load_model('old')", cwd=work)
    call(sys.executable, "entropic_aug.py", *flags, "--out=old", cwd=work)
    assert curve(work / "old")[1]["smooth"] == 0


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
