"""Reliance tells which model cheats, and the printed advice leads to one that does not."""

import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comparing import compare, measure, report
from stripes import LABELS, scenes, write
from tiny_runs import batches_seen, run
from torch import nn
from torchvision.transforms.functional import to_pil_image

import cure
import datasets
import diagnose
import entropic_aug
import evaluate
import inbiased
import toolkit.networks.backbones
import toolkit.shortcuts.cues


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Reader(nn.Module):
    image_size = 32
    classes = ["a", "b"]

    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        stripes = x[..., 8:24, 8:24].diff(dim=2).abs().mean((1, 2, 3)) - 0.1
        stripes = torch.where(x[:, 0, 0, 0] > 0.9, -stripes, stripes)  # it makes a few mistakes
        score = (
            x[:, :, 0].mean((1, 2)) - 0.5
            if self.what == "edge"
            else stripes * (self.what == "shape")
        )
        return torch.stack([-score, score], 1)


@pytest.fixture
def readers(monkeypatch):
    monkeypatch.setattr(toolkit.networks.backbones, "find_function", lambda name: Reader)
    return "--model cheat=a:b=edge fair=a:b=shape"


def test_the_measure_swaps_within_a_class_and_then_across():
    images = scenes()
    found = evaluate.reliance(Reader("edge"), images, LABELS, "border", batch_size=7)
    assert LABELS[found["donors"]].equal(torch.stack([LABELS, 1 - LABELS]))
    assert found["answers"].equal(LABELS[found["donors"]])
    assert (found["donors"][0] != torch.arange(120)).all()
    keep = F.pad(torch.ones(1, 1, 16, 16), [8] * 4)
    assert evaluate.reliance(Reader("edge"), images, LABELS, keep)["answers"].equal(
        found["answers"]
    )


def test_an_unknown_cue_is_not_taken_for_the_colours():
    with pytest.raises(ValueError, match="not 'borders'"):
        evaluate.reliance(Reader("edge"), scenes(), LABELS, "borders")


def test_the_model_that_cheats_is_named_and_is_not_called_best(readers):
    images = scenes()
    images[:3, 0, 0, 0] = 1
    results = compare(f"{readers} --dataset {write('set', images)} --tests accuracy reliance")
    rows, opening = results["reliance"]["border"]["models"], report().partition("\n## ")[0]
    assert rows["cheat"]["mean"]["drop"] == 100 and abs(rows["fair"]["mean"]["drop"]) < 25
    assert "**cheat** scores 100.0%" in opening and "is best" not in opening
    assert "**cheat relies on the border.**" in opening and "fair relies" not in opening
    assert "(reliance-border.png)" in report()


def test_a_shifted_set_leads_and_guessing_is_not_best(readers):
    write("set", scenes()), write("shifted", scenes(torch.arange(120) // 2 % 2))
    compare("--model cheat=a:b=edge dull=a:b=none --dataset set --ood shifted --tests accuracy")
    first = report().split("\n\n")[1]
    assert "shifted images" in first and "no better than guessing" in first and "best" not in first


def test_too_few_images_give_no_verdict(readers):
    results = measure(f"{readers} --dataset {write('set', scenes())} --limit 6", "reliance")
    assert "reliance" not in results and not results["failed"]
    assert "too few for an interval" in results["skipped"]["reliance on border"]


def test_the_cue_model_is_scored_out_of_fold():
    split = datasets.Split((255 * torch.rand(120, 3, 16, 16)).byte(), LABELS)
    assert (toolkit.shortcuts.cues.cue_beliefs(split, 2).argmax(1) == LABELS).sum() < 75
    split.images[LABELS == 1, 0] //= 2
    assert toolkit.shortcuts.cues.cue_beliefs(split, 2).argmax(1).equal(LABELS)


def advise(folder, *flags):
    return diagnose.diagnose(diagnose.parse_args(["--dataset", folder, *flags]))


def follow(commands):
    """Run each command in this process. Returns the last one's results."""
    scripts = {
        "diagnose": (diagnose, diagnose.diagnose),
        "inbiased": (inbiased, inbiased.train),
        "evaluate": (evaluate, evaluate.compare),
        "cure": (cure, cure.cure),
    }
    for line in commands:
        python, path, *flags = shlex.split(line)
        assert python == "python" and Path(path).is_file() and flags[-1].startswith("runs/")
        script, do = scripts[Path(path).stem]
        found = do(script.parse_args(flags))
    return found


def test_the_commands_for_small_images_run_as_printed_and_cure():
    folder = write("Jo's $scans", scenes(grey=True))
    results = advise(folder, "--data-dir", "my data", "--find", "border")
    found = follow(results["commands"])
    drops = {n: row["mean"]["drop"] for n, row in found["reliance"]["border"]["models"].items()}
    assert drops["cure"] < 10 and drops["cure"] <= drops["baseline"]
    assert Path("my data").is_dir() and not Path("data").exists()


def test_scans_get_a_mask_for_their_border_and_then_cure_py(backbone, monkeypatch):
    monkeypatch.setattr(cure, "DINOV2_SIZE", 28)
    results = advise(write("Jo's $scans", scenes(size=104, grey=True)), "--data-dir", "my data")
    assert results["cure"] == "border" and len(results["commands"]) == 2
    assert follow(results["commands"])["chosen"] == "masks"
    assert Path("my data").is_dir() and not Path("data").exists()


@pytest.mark.parametrize("size, advice", [(32, "--method inbiased"), (104, "backgrounds")])
def test_counter_examples_do_not_change_the_advice(size, advice):
    images = scenes(LABELS ^ (torch.arange(120) % 17 == 0), size=size)
    middle = slice(size // 4, -size // 4)
    images[..., middle, middle] = images[..., : size // 2, :1]  # stripes would be a cue themselves
    results = advise(write("set", images))
    assert results["cure"] == advice and advice in " ".join(results["commands"])


def test_a_tint_that_some_images_contradict_still_gets_edges():
    images = 0.6 * torch.rand(120, 3, 32, 32)
    images[torch.arange(120), LABELS ^ (torch.arange(120) % 17 == 0)] += 0.3
    results = advise(write("set", images))
    assert results["suspects"] == ["colour"]
    assert "--preset strong --method inbiased --out" in results["commands"][1]


def test_any_other_cue_goes_to_cure_py_with_field_images():
    images = torch.rand(120, 3, 32, 32)
    images[LABELS == 1] = F.avg_pool2d(images[LABELS == 1], 3, 1, 1, count_include_pad=False)
    images = 0.5 + 0.1 * F.instance_norm(images.mean(1, keepdim=True)).expand(-1, 3, -1, -1)
    results = advise(write("set", images))
    assert results["cure"] == "cure.py" and "`--field`" in results["verdict"][-1]
    assert advise(write("clean", torch.rand(120, 3, 32, 32)))["commands"] == []


def test_the_frames_of_a_burst_do_not_vouch_for_one_another():
    grounds = F.interpolate(torch.rand(60, 3, 8, 8), 112, mode="bicubic").clamp(0, 1)
    grounds = grounds * torch.rand(60, 3, 1, 1).clamp(min=0.3)
    for burst, ground in enumerate(grounds):
        Path(f"set/{burst % 2}").mkdir(parents=True, exist_ok=True)
        for frame in range(7):
            image = ground[:, :96, frame : frame + 96]
            to_pil_image(image).save(f"set/{burst % 2}/{burst}-{frame}.png")
    results = advise("set")
    assert results["suspects"] == [] and results["images"] < 60 and results["cues_alone"] < 70


def test_a_cue_whose_interval_spans_its_threshold_is_named():
    images = 0.6 * torch.rand(120, 3, 32, 32)
    images[torch.arange(120), LABELS ^ (torch.arange(120) % 9 == 0)] += 0.3
    results = advise(write("set", images))
    (verdict,) = results["verdict"]
    assert "**Unsure: colour or brightness.**" in verdict and "`--field`" in verdict
    assert f"{results['cues']['colour']['accuracy']:.0f}% of the time" in verdict


def test_another_sets_masks_are_kept():
    for site in ("site1", "site2"):
        advise(write(f"{site}/images", scenes()), "--find", "border")
    assert len([*Path("runs").glob("images-diagnosis*/masks/all.png")]) == 2
    with pytest.raises(ValueError, match="is from the diagnosis of .*site1"):
        advise("site2/images", "--find", "border", "--out", "runs/images-diagnosis")


FROZEN = "--dataset set --arch timm/test_resnet.r160_in1k --method plain --image-size 32"


def test_a_pretrained_start_on_few_images_gets_enough_steps(backbone, monkeypatch):
    write("set", scenes())
    seen = batches_seen(inbiased, monkeypatch)
    assert run(inbiased, "run", "--freeze", FROZEN)["config"]["epochs"] == 50 and len(seen) == 150


def test_a_new_head_on_small_features_learns_faster(backbone):
    write("set", scenes())
    assert run(inbiased, "run", "--epochs 1", FROZEN)["config"]["head_boost"] == 10
    encoder, head = torch.load("run/checkpoint.pt")["optimiser"]["param_groups"]
    assert head["lr"] == pytest.approx(10 * encoder["lr"]) and len(head["params"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tour_of_the_product(backbone, device):
    """The first thing to run on a new GPU: defaults, a backbone, masks, a resume and the tests."""
    advise(write("set", scenes()), "--find", "border", "--device", device, "--out", "found")
    extras = ["", f"{FROZEN} --balance-classes", f"{FROZEN} --freeze --masks found/masks"]
    for script in (inbiased, entropic_aug):
        for i, flags in enumerate(extras):
            flags, out = (
                f"--dataset set --epochs 2 --device {device} {flags}",
                f"runs/{script.__name__}{i}",
            )
            assert run(script, out, f"{flags} --time-limit 0", "") is None
            assert run(script, out, f"{flags} --resume", "")["config"]["device"] == device
    flags = [*map(str, Path("runs").iterdir()), "--device", device, "--sample", "20", "--eps", "8"]
    results = evaluate.compare(evaluate.parse_args(flags))
    assert not results["failed"] and results["reliance"].keys() == {"border", "colours", "masks"}
