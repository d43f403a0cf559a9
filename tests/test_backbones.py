"""--arch timm/NAME, a network of the user's own, --freeze and --weights. Nothing is downloaded."""

import sys
from pathlib import Path

import baselines
import pytest
import timm
import torch
import torchvision
from tiny_runs import curve, run, weights
from torch import nn

import datasets
import entropic_aug
import evaluate
import inbiased
import toolkit.networks.backbones
import toolkit.networks.fine_tuning

SCRIPTS = pytest.mark.parametrize(
    "script", [inbiased, entropic_aug, baselines], ids=lambda script: script.__name__
)
CONVOLUTIONAL, TRANSFORMER = "timm/test_resnet.r160_in1k", "timm/test_vit.r160_in1k"
SIZE = "--image-size 32 --limit 20"
MINE = """
from pathlib import Path
from types import SimpleNamespace
from torch import nn

Path("ran").touch()

def features(width=5): return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(5))
def logits(classes): return nn.Sequential(*features(), nn.Flatten(), nn.LazyLinear(classes))
def imagenet(): return logits(1000)
def soft(num_classes=2): return logits(num_classes).append(nn.LogSoftmax(1))
def tutorial(): return nn.Sequential(*features(), View(), nn.LazyLinear(10))
class View(nn.Module):
    def forward(self, x): return x.view(len(x), -1)
class Hidden(nn.Module):
    def __init__(self, name="pooler_output"): super().__init__(); self.name = name
    def forward(self, x): return SimpleNamespace(**{self.name: x.mean((2, 3))})
def unpooled(): return Hidden("last_hidden_state")
def too_wide(): return nn.Linear(99, 10)
"""


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """timm's "pretrained" weights are seeded ones. This lists the requests for them."""
    asked, create = [], timm.create_model

    def offline(name, pretrained, **options):
        asked.extend([name] * pretrained)
        with torch.random.fork_rng():
            torch.manual_seed(int(pretrained))
            return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    return asked


def backbone_of(model):
    return next(
        module
        for module in model.modules()
        if isinstance(module, toolkit.networks.backbones.Backbone)
    )


@SCRIPTS
@pytest.mark.parametrize("arch", [CONVOLUTIONAL, TRANSFORMER])
def test_a_timm_run_resumes_and_opens_offline(script, arch, downloads):
    flags = f"--arch {arch} {SIZE} --epochs 2 --freeze 0.5"
    result = run(script, "whole", flags)
    run(script, "broken", f"{flags} --time-limit 0")
    downloads.clear()
    run(script, "broken", f"{flags} --resume")
    torch.testing.assert_close(weights(Path("broken")), weights(Path("whole")), rtol=0, atol=0)
    model = script.load_model("whole")
    assert not downloads
    test = datasets.load("drawn-digits", image_size=32, limit=20).test
    assert 5 * (model(test.images / 255).argmax(1) == test.labels).sum() == result["test_accuracy"]
    white = backbone_of(model).normalise(torch.ones(1, 3, 1, 1))
    assert white.flatten().tolist() == [1, 1, 1]  # these models' own mean and std are 0.5


@SCRIPTS
@pytest.mark.parametrize(
    "share, moved", [("", (False, False)), ("0.5", (False, True)), ("0", (True, True))]
)
def test_freezing_holds_weights_and_batchnorm_from_the_input_up(script, share, moved):
    run(script, "run", f"--arch {CONVOLUTIONAL} {SIZE} --freeze {share}")
    model = script.load_model("run")
    after = backbone_of(model).network.state_dict()
    before = toolkit.networks.backbones.timm_model(CONVOLUTIONAL, 32, num_classes=0).state_dict()
    for names in (
        ["conv1.0.weight", "layer4.0.bn2.weight"],
        ["bn1.running_mean", "layer4.0.bn2.running_mean"],
    ):
        assert tuple(not after[name].equal(before[name]) for name in names) == moved
    assert [m for m in model.modules() if isinstance(m, nn.Linear)][-1].weight.any()


@SCRIPTS
@pytest.mark.parametrize("function", ["features", "logits", "imagenet", "tutorial"])
def test_a_saved_run_never_runs_the_code_that_it_names(script, function):
    run(script, "run", f"--arch mine.py:{function}")
    Path("ran").unlink()
    with pytest.raises(ValueError, match="pass it again"):
        script.load_model("run")
    with pytest.raises(ValueError, match="pass it again"):
        run(script, "run", "--resume")
    assert not Path("ran").exists()
    model = script.load_model("run", arch=f"mine.py:{function}")
    assert model(torch.rand(2, 3, 16, 16)).shape == (2, 10)
    assert sum(isinstance(module, nn.Linear) for module in model.modules()) == 1


@SCRIPTS
def test_train_starts_from_a_copy_of_a_module(script):
    module, images = nn.Sequential(nn.Flatten(), nn.Linear(768, 10)), torch.rand(2, 3, 16, 16)
    expected = module(images)
    assert run(script, "still", "--lr 0", arch=module)["config"]["arch"] == "custom"
    run(script, "moved", arch=module)
    torch.testing.assert_close(script.load_model("still", arch=module)(images), expected)
    assert not script.load_model("moved", arch=module)(images).allclose(expected)
    assert module(images).equal(expected)
    with pytest.raises(ValueError, match="another network's"):
        script.load_model("moved", arch="mine.py:features")


@pytest.mark.parametrize(
    "arch, message",
    [
        ("mine.py:absent", "has no absent"),
        ("mine.py:soft", "drop its last"),
        ("mine.py:unpooled", "make it return one tensor"),
        ("mine.py:too_wide", "must map N x 3 x 16 x 16"),
    ],
)
def test_a_network_that_does_not_fit_is_named(arch, message):
    with pytest.raises(ValueError, match=message):
        run(inbiased, "run", f"--arch {arch}")


def test_the_component_suits_a_network_that_calls_view():
    method = entropic_aug.EntropicAugmentation(
        toolkit.networks.backbones.own_network("mine.py:tutorial", 10), 10, 16
    )
    method.final(images := torch.rand(4, 3, 16, 16))  # its lazy layer takes its size
    assert all(loss > 0 for loss in method(images, torch.arange(4))[0].values())


def test_twins_from_one_module_differ():
    module = nn.Sequential(nn.Flatten(), nn.Linear(768, 10))
    run(inbiased, "run", "--method self-distil --seed 1", arch=module)
    assert curve(Path("run"))[0]["rgb_decision"] > 0.01


def test_twins_from_one_module_have_other_features():
    module = nn.Sequential(nn.Flatten(), nn.Linear(768, 20), nn.ReLU(), nn.Linear(20, 10))
    run(inbiased, "run", "--method self-distil --lr 0 --seed 1", arch=module)
    assert curve(Path("run"))[0]["rgb_feature"] > 0.01


@SCRIPTS
def test_a_timm_network_with_no_weights_starts_from_scratch(script, downloads):
    config = run(script, "run", f"--arch {CONVOLUTIONAL} --weights none {SIZE}")["config"]
    assert not downloads and (config["preset"], config["freeze"]) == ("fast", 0)
    assert script.load_model("run")(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_timm_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    toolkit.networks.backbones.timm_config.cache_clear()
    with pytest.raises(ValueError, match="pip install timm"):
        inbiased.parse_args(["--arch", CONVOLUTIONAL])


@SCRIPTS
@pytest.mark.parametrize("start", [CONVOLUTIONAL, "resnet18 --weights imagenet"])
def test_a_pretrained_start_gets_its_own_defaults(script, start):
    args = script.parse_args(f"--dataset bar --arch {start}".split())
    assert (
        toolkit.networks.fine_tuning.FINE_TUNED.items() <= vars(args).items()
        and args.optimiser == "adam"
    )
    assert script.parse_args(f"--dataset bar --arch {start} --preset paper".split()).freeze == 0


@pytest.mark.parametrize(
    "prefix, key", [("module.", None), ("_orig_mod.", "model"), ("a.b.", "state_dict")]
)
def test_weights_load_from_a_trainers_checkpoint(prefix, key):
    saved, fresh = torchvision.models.resnet18(), inbiased.resnet18(32)[0]
    state = saved.state_dict(prefix=prefix)
    torch.save({key: state, "epoch": 3} if key else state, "saved.pt")
    toolkit.networks.backbones.load_weights("saved.pt", fresh)
    assert fresh.layer4[1].conv2.weight.equal(saved.layer4[1].conv2.weight)


@SCRIPTS
def test_a_run_that_had_attend_still_reads_dinov2_where_it_attends(script):
    arch, images = "timm/vit_small_patch14_reg4_dinov2.lvd142m", torch.rand(2, 3, 28, 28)
    run(script, "run", f"--arch {arch} --image-size 28 --limit 10")
    saved = torch.load("run/model.pt")
    saved["config"]["attend"] = True
    torch.save(saved, "run/model.pt")
    model = script.load_model("run")
    backbone, seen = backbone_of(model), []
    attention = backbone.network.blocks[-1].attn
    attention.fused_attn = False  # so that timm computes the weights itself
    with attention.attn_drop.register_forward_hook(lambda _, x, y: seen.append(y)):
        patches = backbone.network.forward_features(backbone.normalise(images))[:, 5:]
    shares = torch.nn.functional.normalize(seen[0][:, :, 0, 5:], p=1, dim=2).mean(1)
    torch.testing.assert_close(backbone(images), torch.einsum("np,npd->nd", shares, patches))
    with pytest.raises(ValueError, match="use `export`"):
        evaluate.timm_weights(model)
    if script is inbiased:
        evaluate.export(model, "model.pt2")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(images), model(images))
        assert evaluate.grad_cam(model, images).shape == (2, 28, 28)


def test_a_backbone_that_returns_hidden_states_trains_on_their_pooling():
    run(inbiased, "run", "--arch mine.py:Hidden --method plain")
    assert weights(Path("run"))["rgb.head.weight"].shape == (10, 3)


@pytest.mark.parametrize("name", ["naflexvit_base_patch16_gap", "pvt_v2_b0", "resnet18"])
def test_a_transformer_that_takes_any_size_stays_frozen_too(name):
    args = inbiased.parse_args(["--arch", f"timm/{name}"])
    assert (args.freeze == 1) == (name != "resnet18")


def test_a_renamed_model_is_given_timms_own_successor():
    with pytest.raises(ValueError, match="did you mean timm/resnet18.fb_swsl_ig1b_ft_in1k"):
        inbiased.parse_args(["--arch", "timm/swsl_resnet18"])


def test_a_frozen_network_whose_code_was_corrected_is_trained_afresh():
    def head(out, pooling):
        Path("mine.py").write_text(MINE.replace("x.mean((2, 3))", pooling))
        run(inbiased, out, "--arch mine.py:Hidden --freeze --method plain")
        return [*inbiased.load_model(out, arch="mine.py:Hidden").parameters()][-2]

    assert not head("faulty", "x[..., 0, 0]").equal(head("corrected", "x.mean((2, 3))"))


@pytest.mark.parametrize("arch", [CONVOLUTIONAL, TRANSFORMER])
def test_grad_cam_looks_into_a_frozen_run(arch):
    run(inbiased, "run", f"--arch {arch} --freeze --method plain {SIZE}")
    maps = evaluate.grad_cam(evaluate.load_model("run"), torch.rand(4, 3, 32, 32))
    assert maps.isfinite().all() and maps.max() > maps.min()


def test_the_entropic_script_trains_a_head_on_frozen_weights():
    saved = torchvision.models.resnet18()
    torch.save(saved.state_dict(), "saved.pt")
    run(entropic_aug, "run", f"--arch resnet18 --weights saved.pt --freeze --method plain {SIZE}")
    kept = entropic_aug.load_model("run").parameters()
    assert any(weight.equal(saved.layer4[1].conv2.weight) for weight in kept)
