import functools
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import datasets

DATA_DIR = Path(os.environ.get("NOSHORTCUTS_DATA", Path(__file__).parents[1] / "data")).resolve()
draw_once = functools.cache(lambda: datasets.drawn_digits(None))
torch.backends.cudnn.allow_tf32 = False  # as on the scripts' command lines

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_itemcollected(item):
    if item.get_closest_marker("real_data"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("real_data"):
        for folder in marker.args:
            if not (DATA_DIR / folder).exists():
                pytest.skip(f"needs real data at {DATA_DIR / folder}")


@pytest.fixture
def data_dir():
    return DATA_DIR


@pytest.fixture(autouse=True)
def digits_drawn_once(monkeypatch):
    recipe = datasets.DATASETS["drawn-digits"]
    cached = replace(recipe, source=lambda data_dir: replace(draw_once()))
    monkeypatch.setitem(datasets.DATASETS, "drawn-digits", cached)


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    """No test may look up any host but this one."""
    torch.manual_seed(0)
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's network adds its folder to the path, where a later test would find it."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def backbone(monkeypatch):
    """The same small timm model each time. The list gains the size of each batch that it sees."""
    seen, create = [], timm.create_model

    def build(name, pretrained, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network = create(name, **options)
        network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        return network

    monkeypatch.setattr(timm, "create_model", build)
    return seen
