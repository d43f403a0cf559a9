"""Two processes on loopback train as one. They start once, so this is one long test."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tiny_runs import contents, files, make_folders, run, weights

import datasets
import entropic_aug
import evaluate
import inbiased

SCRIPTS = {"inbiased": inbiased, "entropic": entropic_aug}
EXACT = {  # no BatchNorm, and no random draw in a step
    "inbiased": "--arch mlp --crop-padding 0 --no-flip --no-shuffle-channels --lr 0.01",
    "entropic": "--preset paper --arch lenet --width 0.2 --optimiser sgd --lr 0.1 "
    "--method no-disentanglement",  # hybrids are made within each share
}
SHAKY = {"inbiased": "--crop-padding 2 --flip", "entropic": "--first-steps 2 --masks masks"}
AUXILIARY = """from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Conv2d(3, 4, 16), nn.Flatten(), nn.Linear(4, classes))
        self[0].unused = nn.Linear(2, 2)
"""


def torchrun(folder, commands):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    rank = Path(__file__).with_name("torchrun_rank.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, *launch.split(), rank, json.dumps(commands)]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=400)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_processes_train_as_one(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    even = make_folders(tmp_path / "even", count=8)
    odd = make_folders(tmp_path / "odd", classes="abc", count=9)  # a last batch of 3 images
    for file in odd.glob("train/*/*.png"):
        (mask := tmp_path / "masks" / file.relative_to(odd)).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray((torch.rand(16, 16) < 0.7).numpy()).save(mask)
    size = f"--image-size 16 --batch-size 8 --epochs 2 --data-dir {tmp_path}"
    size += f" --device {device} --no-bf16"
    commands = {"uneven": ("inbiased", "uneven", f"{size} --dataset {odd} --batch-size 7")}
    commands["attack"] = "inbiased", "attack", f"{size} --dataset {odd} --adversarial trades"
    (tmp_path / "net.py").write_text(AUXILIARY)
    for name in SCRIPTS:
        flags = f"{size} --dataset {odd} {SHAKY[name]}"
        commands[f"{name} unused"] = name, f"{name}-unused", f"{flags} --arch net.py:Net"
        commands[f"{name} exact"] = name, f"{name}-exact", f"{size} --dataset {even} {EXACT[name]}"
        commands[f"{name} whole"] = name, f"{name}-whole", flags
        commands[f"{name} stopped"] = name, f"{name}-broken", f"{flags} --time-limit 0"
        commands[f"{name} resumed"] = name, f"{name}-broken", f"{flags} --resume"
    first, second = torchrun(tmp_path, commands)

    assert "2 processes need equal shares of a batch" in first["uneven"]["error"]
    assert [name for name, seen in first.items() if "error" in seen] == ["uneven"]
    assert not [path for path in (tmp_path / "1").rglob("*") if path.is_file()]
    assert not any(seen["printed"] for seen in second.values())
    test = datasets.load(str(odd), tmp_path, 16).test
    for name, script in SCRIPTS.items():
        alone, exact = tmp_path / name, tmp_path / "0" / f"{name}-exact"
        run(script, alone, commands[f"{name} exact"][2], size="")
        tolerance = 1e-5 if device == "cpu" else 1e-2
        torch.testing.assert_close(weights(exact), weights(alone), atol=tolerance, rtol=0)

        one, other = (seen[f"{name} whole"] for seen in (first, second))
        whole = tmp_path / "0" / f"{name}-whole"
        torch.testing.assert_close(one["weights"], other["weights"], atol=0, rtol=0)
        assert set(contents(whole)) == files(script)
        result = json.loads((whole / "result.json").read_text())
        guesses = evaluate.predict(script.load_model(whole), test.images).argmax(1)
        assert result["test_accuracy"] == 100 * int((guesses == test.labels).sum()) / 27
        assert result["hardware"]["processes"] == 2

        assert "Time is up" in first[f"{name} stopped"]["printed"]
        if device == "cpu":
            resumed = weights(tmp_path / "0" / f"{name}-broken")
            torch.testing.assert_close(resumed, weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize("count", [12, 13, 29, 30, 32])
def test_the_shares_of_a_batch_are_equal_and_apart(count, monkeypatch):
    torch.manual_seed(1)
    split = datasets.Split(torch.zeros(count), torch.zeros(count))
    whole = datasets.shuffled_batches(split, 12)
    monkeypatch.setattr(datasets, "process_count", lambda: 3)
    shares, draws = [], set()
    for rank in range(3):
        monkeypatch.setattr(datasets, "rank", lambda rank=rank: rank)
        torch.manual_seed(1)
        shares.append(datasets.shuffled_batches(split, 12))
        draws.add(torch.rand(()).item())
    assert {len(share) for share in shares} == {datasets.step_count(count, 12)}
    joined = [torch.stack(parts, 1).flatten() for parts in zip(*shares, strict=True)]
    assert all(len(a) >= 6 and a.equal(b[: len(a)]) for a, b in zip(joined, whole, strict=False))
    assert count - sum(map(len, joined)) < 6 and len(draws) == 3


def test_each_process_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", lambda count, device: torch.zeros(count))  # they "work"
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [datasets.choose_device(name) for name in (None, "cuda", "cpu")] == [
        "cuda:1",
        "cuda:1",
        "cpu",
    ]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="no device 'cuda:2'"):
        datasets.choose_device(None)
