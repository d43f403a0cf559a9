"""--entropy-weight auto."""

import math
from pathlib import Path

import pytest
import torch
from tiny_runs import curve, make_folders, run

import entropic_aug
from entropic_aug import DRIFT, EPS_RANGE, EPS_RATE


def steered(eps, distance, steps=1):
    """The originals are at 1 from their hybrids, and the entropic images at `distance(eps)`."""
    eps, hybrids = torch.tensor(eps), torch.zeros(2, 3, 4, 4)
    for _ in range(steps):
        used = entropic_aug.steer(eps, hybrids + distance(eps), hybrids + 1, hybrids)
    assert used == eps
    return float(eps)


@pytest.mark.parametrize("distance, error", [(0, DRIFT), (DRIFT, 0), (1, DRIFT - 1), (50, -1)])
def test_eps_moves_against_the_drift(distance, error):
    assert steered(0.01, lambda _: distance) == pytest.approx(0.01 * math.exp(EPS_RATE * error))


@pytest.mark.parametrize("best", [1e-9, 0.003, 0.05, 1e9])
def test_eps_settles_where_the_drift_is_right_or_at_its_bounds(best):
    expected = min(max(best, EPS_RANGE[0]), EPS_RANGE[1])
    assert steered(0.01, lambda eps: DRIFT * eps / best, 500) == pytest.approx(expected, rel=0.01)


def test_eps_survives_images_that_equal_their_hybrids():
    assert entropic_aug.steer(torch.tensor(0.01), *torch.zeros(3, 2, 3, 4, 4)).isfinite()


def test_the_steered_eps_weighs_the_uniform_cross_entropy():
    def step(weight):
        torch.manual_seed(0)
        final = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
        method = entropic_aug.EntropicAugmentation(final, 3, 16, entropy_weight=weight)
        return method(torch.rand(4, 3, 16, 16), torch.arange(4) % 3)

    losses, measures = step("auto")
    assert measures["eps"] > EPS_RANGE[0]
    torch.testing.assert_close(losses, step(float(measures["eps"]))[0])


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--dataset pets", "auto"),
        ("--dataset pets --entropy-weight 0.5", 0.5),
        ("--dataset pets --preset paper", 0.001),
        ("--dataset pets --method no-disentanglement", 0.03),
        ("--dataset pets --method no-entropy", 0),
        ("--dataset cifar10", "auto"),
    ],
)
def test_auto_is_the_default_outside_the_papers_preset(flags, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"))
    assert entropic_aug.parse_args(flags.split()).entropy_weight == expected


@pytest.mark.parametrize("method", ["no-entropy", "no-disentanglement"])
def test_auto_needs_the_full_method(method, capsys):
    with pytest.raises(SystemExit):
        entropic_aug.parse_args(["--method", method, "--entropy-weight", "auto"])
    assert f"--method {method} has no" in capsys.readouterr().err


def test_a_run_steers_eps_to_its_end(tmp_path):
    run(entropic_aug, tmp_path, "--entropy-weight auto --epochs 4")
    assert len({epoch["eps"] for epoch in curve(tmp_path)}) == 4
    assert entropic_aug.load_model(tmp_path).image_size == 16
