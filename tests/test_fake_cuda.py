"""Each script's step on fake CUDA tensors, which follow CUDA's rules with no GPU and no values."""

import baselines
import pytest
import torch
from torch._subclasses import FakeTensorMode

import datasets
import entropic_aug
import inbiased

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
SHAPE = 4, 3, 16, 16


@pytest.fixture(autouse=True)
def fake_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, memory_format: self)  # fakes cannot
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


def batch():
    return torch.rand(SHAPE, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")


def check(losses, network):
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}
    with torch.autocast("cuda", torch.bfloat16):  # or the check above would be idle
        assert network(batch()[0])[0].dtype == torch.bfloat16


@pytest.mark.parametrize("flags", ["--preset fast", "--preset paper --adversarial trades"])
def test_inbiased(flags):
    args = inbiased.parse_args([*flags.split(), "--bf16"])
    args.device, (images, labels) = "cuda", batch()
    with torch.device("cuda"):
        networks = inbiased.build_networks(args, None, {"image_size": 16, "classes": "ab"}, False)
    views = {"rgb": images, "shape": inbiased.EDGES[args.edges](images), "adversarial": images}
    with torch.autocast("cuda", torch.bfloat16):
        losses = inbiased.Method(networks, args)(views, labels)
    check(losses, networks["rgb"].encoder)


@pytest.mark.parametrize("method", entropic_aug.METHODS)
@pytest.mark.parametrize("flags", ["", "--dataset cifar10 --preset fast", "--preset paper"])
def test_entropic_aug(method, flags):
    args = entropic_aug.parse_args([*flags.split(), "--method", method])
    with torch.device("cuda"):
        final = entropic_aug.build_classifier(args, 16, 2, args.arch, False)
        step = entropic_aug.build_method(args, final, 16, 2)
    with torch.autocast("cuda", torch.bfloat16):
        losses, measures = step(*batch())
    check(losses | measures, final)


@pytest.mark.parametrize("method", sorted(baselines.METHODS.keys() - {"rsc"}))  # RSC needs autograd
def test_baselines(method):
    args, (images, labels) = baselines.parse_args(["--method", method]), batch()
    split = datasets.Split(images, labels)
    args.swap_after = 0

    def build():
        return entropic_aug.build_classifier(args, 16, 2, args.arch, False)

    with torch.device("cuda"):
        step = baselines.METHODS[method](args, datasets.Data(["a", "b"], split, None, split), build)
    with torch.autocast("cuda", torch.bfloat16):
        losses = step(images, labels, labels)
    check(losses, step.final)
