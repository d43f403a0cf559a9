"""The speed flags change no result, and an epoch never waits for the host."""

import json
from functools import partial

import baselines
import pytest
import speed
import torch
from tiny_runs import curve, run, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import datasets
import entropic_aug
import evaluate
import inbiased

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SCRIPTS = pytest.mark.parametrize("script", [inbiased, entropic_aug], ids=["inbiased", "entropic"])
STEADY = {  # nothing random in a step, and no Adam to blow up a rounding error
    inbiased: "--decision-weights 1 1 --feature-weights 1 1",
    entropic_aug: "--optimiser sgd --first-steps 0 --entropy-weight auto --no-transplant",
}


def losses(out):
    return [{k: v for k, v in line.items() if v and k != "test_accuracy"} for line in curve(out)]


def trained(script, out, flags):
    run(script, out, f"{STEADY.get(script, '')} {flags}")
    return weights(out)


@SCRIPTS
@pytest.mark.parametrize("device", DEVICES)
def test_the_layout_and_where_the_images_live_change_no_result(
    script, device, tmp_path, monkeypatch
):
    flags = f"--device {device} --no-bf16"
    expected = trained(script, tmp_path / "fast", flags)
    monkeypatch.setattr(datasets, "is_users_network", lambda arch: True)  # so no channels-last
    monkeypatch.setattr(datasets, "fits", lambda images, device: False)
    result = trained(script, tmp_path / "slow", flags)
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=1e-2)
    for found, contiguous in ((expected, False), (result, True)):
        kernels = [w for w in found.values() if w.shape[2:] == (3, 3)]
        assert {kernel.is_contiguous() for kernel in kernels} == {contiguous}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "script, flags",
    [
        (inbiased, "--crop-padding 2 --flip --shuffle-channels --clip 1"),
        (inbiased, "--arch mlp --optimiser adam --lr 1e-4 --adversarial trades"),
        (entropic_aug, "--transplant"),
        (entropic_aug, "--gate 0.15 --decoys 2"),
        (baselines, "--method standard --optimiser sgd --lr 0.01"),
    ],
)
def test_a_step_replayed_as_a_cuda_graph_trains_as_the_plain_one(
    script, flags, tmp_path, monkeypatch
):
    """With random draws, a falling rate, a short last batch and a resumed run."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    flags += " --device cuda --no-bf16 --limit 40 --epochs 3 --schedule cosine"
    expected = trained(script, tmp_path / "plain", flags)
    trained(script, tmp_path / "graphs", f"{flags} --compile cuda-graph --time-limit 0")
    result = trained(script, tmp_path / "graphs", f"{flags} --compile cuda-graph --resume")
    assert len(replays) == 9 - 4  # each start takes its first step of each size as usual
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=1e-2)
    for found, plain in zip(losses(tmp_path / "graphs"), losses(tmp_path / "plain"), strict=True):
        assert found == pytest.approx(plain, rel=1e-2, abs=1e-5)


@SCRIPTS
def test_a_cuda_graph_is_left_out_where_there_can_be_none(script, tmp_path, capsys):
    expected = trained(script, tmp_path / "plain", "")
    result = trained(script, tmp_path / "graphs", "--compile cuda-graph")
    torch.testing.assert_close(result, expected, atol=0, rtol=0)
    assert "so none is used" in capsys.readouterr().err


@SCRIPTS
def test_tf32_is_on_in_training_and_off_in_evaluation(script, monkeypatch):
    def look(args):
        seen.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    monkeypatch.setattr("sys.argv", ["script.py"])
    monkeypatch.setattr(script, "train", look)
    monkeypatch.setattr(evaluate, "compare", look)
    for main in (script.main, evaluate.main):
        with pytest.raises(SystemExit):
            main()
    assert seen == [(True, True), (False, False)]


@pytest.mark.parametrize("arch", ["resnet18", "resnet18-cifar"])
@pytest.mark.parametrize("width, contiguous", [(0.04, True), (0.1, True), (0.125, False)])
def test_a_very_thin_resnet_avoids_the_layout_that_crashes(arch, width, contiguous, tmp_path):
    found = trained(entropic_aug, tmp_path, f"--arch {arch} --width {width} --flip")
    assert found["final.extractor.layer2.0.conv1.weight"].is_contiguous() == contiguous


@SCRIPTS
def test_the_layout_may_change_on_resume(script, tmp_path, monkeypatch):
    expected = trained(script, tmp_path / "whole", "--epochs 2")
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "is_users_network", lambda arch: True)
        trained(script, tmp_path / "a", "--epochs 2 --time-limit 0")
    result = trained(script, tmp_path / "a", "--epochs 2 --resume")
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-3)


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.seen.setdefault(function.overloadpacket.__name__, set()).add(args[0].dtype)
        return function(*args, **kwargs or {})


@SCRIPTS
@pytest.mark.parametrize("device", DEVICES)
def test_bf16_agrees_with_float32_and_leaves_the_losses_alone(script, device, tmp_path):
    trained(script, tmp_path / "full", f"--device {device} --no-bf16")
    with Dtypes() as dtypes:
        result = trained(script, tmp_path / "half", f"--device {device} --bf16")
    assert losses(tmp_path / "half")[0] == pytest.approx(
        losses(tmp_path / "full")[0], rel=0.05, abs=1e-3
    )
    assert torch.bfloat16 in dtypes.seen["convolution"]
    for name in ("_log_softmax", "_softmax", "mse_loss", "abs", "sqrt"):
        assert torch.bfloat16 not in dtypes.seen.get(name, ())
    assert {tensor.dtype for tensor in result.values()} == {torch.float32, torch.int64}


def test_bf16_leaves_edges_and_attacks_in_float32(tmp_path, monkeypatch):
    states = []
    for name in ("attack", "edge_magnitude"):
        function = getattr(inbiased, name)

        def watched(*args, function=function, name=name):
            states.append((name, torch.is_autocast_enabled("cpu")))
            return function(*args)

        monkeypatch.setattr(inbiased, name, watched)
    monkeypatch.setattr(datasets, "fits", lambda images, device: False)
    run(inbiased, tmp_path, "--bf16 --adversarial madry")
    assert set(states) == {("attack", False), ("edge_magnitude", False)}


def test_bf16_is_the_default_only_on_a_gpu_that_has_it(monkeypatch):
    assert not inbiased.parse_args(["--device", "cpu"]).bf16
    monkeypatch.setattr(datasets, "choose_device", lambda name: "cuda")
    for capability, expected in (((7, 5), False), ((8, 0), True)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        for script in (inbiased, entropic_aug):
            assert (script.parse_args([]).device, script.parse_args([]).bf16) == ("cuda", expected)
            assert not script.parse_args(["--no-bf16"]).bf16


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that does not work")
def test_a_gpu_that_is_listed_but_does_not_work_gives_way_to_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    args = inbiased.parse_args([])
    assert args.device == "cpu"
    assert "cuda does not work here" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cuda does not work here"):
        inbiased.parse_args(["--device", "cuda"])


@pytest.mark.slow
@pytest.mark.compiles
@SCRIPTS
@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_step_is_one_graph_and_agrees(script, device, tmp_path, monkeypatch):
    # On a CPU, building the entropic step's C++ takes minutes. aot_eager stops short of that.
    backend = "aot_eager" if (script, device) == (entropic_aug, "cpu") else "inductor"
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    flags = f"--device {device} --no-bf16 --limit 32 " + "--arch mlp" * (script is inbiased)
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    expected = trained(script, tmp_path / "eager", flags)
    result = trained(script, tmp_path / "compiled", f"{flags} --compile")
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=1e-2)
    assert counts["unique_graphs"] == before + 1


class OneDevice(TorchDispatchMode):
    """Fail where a GPU would: when an operation mixes devices. Copies and indexing may."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if function.overloadpacket.__name__ not in ("copy_", "index"):
            assert len({tensor.device for tensor in tensors if tensor.dim()}) < 2, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "script, flags",
    [
        (inbiased, "--edges paper --crop-padding 2 --shuffle-channels --clip 1"),
        (inbiased, "--arch mlp --adversarial trades --balance-classes"),
        (entropic_aug, "--transplant --flip --entropy-weight auto"),
        (entropic_aug, "--preset paper --arch lenet --width 0.1 --first-steps 0"),
    ],
)
def test_an_epoch_stays_on_its_device_and_reads_nothing_back(script, flags, tmp_path, monkeypatch):
    """The meta device has no values, so any read from it is an error."""

    def epoch_over(totals):
        assert totals.is_meta
        raise StopIteration

    def watch(method, args):
        monkeypatch.setattr(torch.Tensor, "tolist", epoch_over)  # the first thing to be read
        return method

    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kw: autocast("cpu", *args, **kw))
    monkeypatch.setattr(datasets, "choose_device", lambda name: "meta")
    monkeypatch.setattr(datasets, "one_of_each_class", lambda split: torch.arange(2))
    monkeypatch.setattr(datasets, "introduce", lambda data, args: None)
    monkeypatch.setattr(script, "accelerate", watch)
    for optimiser in (torch.optim.SGD, torch.optim.Adam):  # there is no fused update here
        monkeypatch.setattr(torch.optim, optimiser.__name__, partial(unfused, optimiser))
    with pytest.raises(StopIteration), OneDevice():
        run(script, tmp_path, f"{flags} --limit 16")


def unfused(optimiser, *args, fused=None, **options):
    return optimiser(*args, **options)


@pytest.mark.parametrize(
    "script, method", [(inbiased, "inbiased"), (entropic_aug, "entropic"), (baselines, "lff")]
)
def test_the_losses_stay_in_float32_where_autocast_leaves_them_alone(
    script, method, tmp_path, monkeypatch
):
    """On CUDA, unlike on a CPU, autocast does not lift the cross-entropy of bfloat16 logits."""
    dtypes, cross_entropy = set(), torch.nn.functional.cross_entropy

    def watched(logits, *args, **options):
        dtypes.add(logits.dtype)
        return cross_entropy(logits, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", watched)
    run(script, tmp_path, f"--method {method} --bf16")
    assert dtypes == {torch.float32}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("case", speed.CASES)
def test_the_benchmark_times_every_loop(case, tmp_path):
    tiny = "--batch-size 4 --image-size 16"
    tiny += " --first-steps 1 --width 0.25" if case.startswith("entropic") else ""
    speed.main(f"--cases {case} --rounds 1 --device cpu --out {tmp_path} {tiny}".split())
    record = json.loads((tmp_path / f"cpu-{case}.json").read_text())
    assert record["images"] % 4 == 0 and record["peak_megabytes"]["host"] > 100
    assert {"ours", "floor", "baseline, 0 workers"} < record["seconds"].keys()
    assert {len(each) for each in record["seconds"].values()} == {2}


@pytest.mark.parametrize("case", speed.CASES)
def test_a_case_keeps_its_network_on_another_data_set(case):
    script = inbiased if case.startswith("inbiased") else entropic_aug
    args = script.parse_args([*speed.CASES[case].flags.split(), "--dataset", "drawn-digits"])
    assert args.arch == case.partition("-")[2].removesuffix("-cifar10")
