import functools
import os
import socket
from pathlib import Path

import pytest
import torch

import datasets

DATA_DIR = Path(os.environ.get("NOSHORTCUTS_DATA", Path(__file__).parents[1] / "data")).resolve()
load_once = functools.cache(datasets.load)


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


@pytest.fixture
def digits_drawn_once(monkeypatch):
    monkeypatch.setattr(datasets, "load", load_once)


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
