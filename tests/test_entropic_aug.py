"""The mathematics of entropic_aug.py: networks, each term's value and reach, our additions."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from scipy import stats
from torch import nn

import entropic_aug
from evaluate import settings

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
SMALL = "--preset paper --width 0.125"


def build(flags, size=16):
    args = entropic_aug.parse_args(flags.split())
    final = entropic_aug.build_classifier(args, size, 3, args.arch, download=False)
    return entropic_aug.build_method(args, final, size, 3), torch.rand(6, 3, size, size)


def test_table_4():
    def shapes(network):
        return [tuple(p.shape) for name, p in network.named_parameters() if "weight" in name]

    step, x = build("--preset paper --arch lenet", size=32)
    lenet = [(64, 3, 5, 5), (128, 64, 5, 5), (1024, 3200), (1024, 1024), (3, 1024)]
    assert shapes(step.first) == shapes(step.final) == lenet
    assert shapes(step.encoder) == [
        (32, 3, 3, 3),
        (64, 32, 3, 3),
        (64, 64, 3, 3),
        (128, 64, 3, 3),
    ]
    assert shapes(step.decoder) == [
        (256, 64, 4, 4),
        (64, 64, 3, 3),
        (64, 32, 3, 3),
        (32, 6, 3, 3),
    ]
    assert [code.shape[1:] for code in step.encoder(x)] == [(128, 12, 12)]
    assert step.first.features(x).shape[1:] == (128, 5, 5)


def test_resnet18_is_torchvisions():
    theirs = torchvision.models.resnet18().eval()
    extractor, _, head = entropic_aug.resnet18(32, (64, 64), 1000)
    extractor.load_state_dict({k: v for k, v in theirs.state_dict().items() if "fc" not in k})
    head[-1].load_state_dict(theirs.fc.state_dict())
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(head(extractor.eval()(x)), theirs(x))


def test_resnet18_starts_from_torchvisions_distribution():
    theirs = torchvision.models.resnet18().state_dict()
    for name, weight in entropic_aug.resnet18(32, (64, 64), 10)[0].named_parameters():
        if weight.ndim == 4:
            assert weight.std().item() == pytest.approx(theirs[name].std().item(), rel=0.05)


def test_the_unet_decoder_reads_every_encoder_output():
    step, x = build(f"{SMALL} --arch resnet18-cifar", size=32)
    codes = [code.detach().requires_grad_() for code in step.encoder(x)]
    assert [code.shape[-1] for code in codes] == [32, 16, 8, 4]
    for image in step.decoder(codes, step.first.features(x)):
        assert all(g.any() for g in torch.autograd.grad(image.sum(), codes, retain_graph=True))


@pytest.mark.parametrize("arch", entropic_aug.ARCHS)
@pytest.mark.parametrize("size", [16, 18, 28, 30, 50])
def test_every_even_size_works(arch, size):
    step, x = build(f"--preset paper --arch {arch} --width 0.1", size)
    assert all(loss.isfinite() for loss in step(x, LABELS)[0].values())
    assert [row.shape for row in step.figure_3(x).values()] == [x.shape] * 5


def test_uniform_cross_entropy_and_entropy():
    p = torch.tensor([[0.5, 0.25, 0.25], [0.8, 0.1, 0.1]])
    by_hand = -math.log(0.5 * 0.25 * 0.25 * 0.8 * 0.1 * 0.1) / 6
    assert entropic_aug.uniform_cross_entropy(p.log() + 7) == pytest.approx(by_hand)
    assert entropic_aug.entropy(p.log() + 7) == pytest.approx(stats.entropy(p, axis=1).mean())

    sure = torch.tensor([[1000.0, 0.0]], requires_grad=True)
    assert entropic_aug.entropy(sure) == 0
    entropic_aug.uniform_cross_entropy(sure).backward()
    assert sure.grad.tolist() == [[0.5, -0.5]]


def test_every_term_matches_the_equations():
    weights = "--alpha 2 --beta 3 --gamma 5 --entropy-weight 7 --mu 11 --nu 13"
    step, x = build(f"{SMALL} --arch lenet {weights}")
    for weight in step.parameters():  # large enough for every input to matter
        weight.data *= 2.5
    C0, Cf, E = step.first, step.final, step.encoder
    F0, x2 = C0.features, x[[5, 0, 1, 2, 3, 4]]
    reconstructed, entropic = step.decoder(E(x), F0(x))
    hybrid = step.decoder(E(x), F0(x2))[0]
    expected = {
        "first_ce": F.cross_entropy(C0(x), LABELS),
        "reconstruction": 2 * ((2 * reconstructed - 1) - (2 * x - 1)).abs().mean(),
        "hybrid_code": 3 * (E(hybrid)[0] - E(x)[0]).abs().mean(),
        "consistency": 5 * -(C0(x2).softmax(1) * C0(hybrid).softmax(1).log()).sum(1).mean(),
        "uniform_ce": 7 * -(Cf(entropic).softmax(1).log() / 3).sum(1).mean(),
        "expected_image": 11 * ((2 * entropic - 1) - (2 * hybrid - 1)).abs().mean(),
        "entropic_code": 13 * (E(entropic)[0] - E(x)[0]).abs().mean(),
        "final_ce": (F.cross_entropy(Cf(x), LABELS) + F.cross_entropy(Cf(entropic), LABELS)) / 2,
    }
    losses, measures = step(x, LABELS)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(measures, {"entropy": entropic_aug.entropy(Cf(entropic))})


@pytest.mark.parametrize(
    "flags",
    [
        "--arch lenet",
        "--arch resnet18-cifar",
        "--no-running-statistics",
        "--arch torch.nn:Flatten",  # a network of the user's
        "--method no-entropy",
        "--method no-disentanglement",
    ],
)
def test_the_papers_step_runs_with_no_addition_and_ours_agrees_with_it(flags, monkeypatch):
    torch.manual_seed(0)
    twin, _ = build(f"{SMALL} {flags} --decoder-momentum 0.5")  # which changes no loss
    torch.manual_seed(0)
    step, x = build(f"{SMALL} {flags}")
    with monkeypatch.context() as patch:
        patch.delattr(entropic_aug, "our_step")
        theirs = step(x, LABELS)
    monkeypatch.delattr(entropic_aug, "figure_2")
    both = theirs, twin(x, LABELS)
    torch.testing.assert_close(*both)
    for losses, _ in both:
        sum(losses.values()).backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (step, twin)))


@pytest.mark.parametrize(
    "kind, preset",
    [(entropic_aug.AsPublished, "paper"), (entropic_aug.EntropicAugmentation, "fast")],
)
def test_the_components_defaults_are_the_presets_on_digits(kind, preset):
    args = entropic_aug.parse_args(["--preset", preset, "--dataset", "colored-mnist-mean"])
    method = kind(nn.LazyLinear(3), 3, 16)
    keywords = vars(method.settings) | vars(getattr(method, "additions", method.settings))
    assert keywords.items() <= vars(args).items()
    decoder = method.optimiser().param_groups[-1]
    assert (decoder["lr"], decoder["betas"][0]) == (args.lr, args.decoder_momentum)


@pytest.mark.parametrize(
    "keywords", [{"method": "plain"}, {"method": "no-entropy"}, {"entropy_weight": "auto"}]
)
def test_the_published_component_never_passes_for_another_method(keywords):
    with pytest.raises(ValueError, match="must be one of|ablation's weights|not in the paper"):
        entropic_aug.AsPublished(nn.LazyLinear(3), 3, 16, **keywords)


def test_the_published_component_takes_none_of_our_additions():
    with pytest.raises(TypeError, match="no keyword 'gate'"):
        entropic_aug.AsPublished(nn.LazyLinear(3), 3, 16, gate=0.1)
    with pytest.raises(TypeError, match="no keyword 'gait'"):
        entropic_aug.EntropicAugmentation(nn.LazyLinear(3), 3, 16, gait=0.1)


CLASSIFIERS = {"first_ce": {"first"}, "final_ce": {"final"}}
BOTH = {"encoder", "decoder"}
EQ_1 = dict.fromkeys(["reconstruction", "hybrid_code", "consistency"], BOTH)
EQ_2 = dict.fromkeys(["uniform_ce", "expected_image", "entropic_code"], {"decoder"})


@pytest.mark.parametrize("setting", [f"{SMALL} --arch lenet", SMALL, "--decoder-batch 4"])
@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--train-on-hybrids", CLASSIFIERS | EQ_1 | EQ_2),
        ("--method plain", {"final_ce": {"final"}}),
        ("--method no-disentanglement", CLASSIFIERS | {"identity": BOTH, "uniform_ce": BOTH}),
        ("--method no-entropy", CLASSIFIERS | EQ_1 | {"expected_image": {"decoder"}}),
    ],
)
def test_each_term_reaches_only_its_networks(setting, flags, expected):
    assert networks_reached(f"{setting} {flags}") == expected


def networks_reached(flags):
    step, x = build(flags)
    reach = {}
    for term, loss in step(x, LABELS)[0].items():
        step.zero_grad()
        loss.backward(retain_graph=True)
        for name, weight in step.named_parameters():
            if weight.grad is not None and weight.grad.any():
                reach.setdefault(term, set()).add(name.split(".")[0])
    return reach


def test_the_hybrids_in_eq_2_are_a_fixed_target():
    step, x = build(f"{SMALL} --arch lenet")
    losses, bias = step(x, LABELS)[0], step.decoder[-1][-1].bias  # D_R's three, then D_H's
    for terms, moved in ((EQ_1, [True] * 3 + [False] * 3), (EQ_2, [False] * 3 + [True] * 3)):
        (gradient,) = torch.autograd.grad(sum(losses[t] for t in terms), bias, retain_graph=True)
        assert (gradient != 0).tolist() == moved


def test_generated_images_do_not_move_the_first_classifiers_batchnorm():
    step, x = build(SMALL)
    twin = copy.deepcopy(step.first)
    step(x, LABELS)
    twin(x)
    torch.testing.assert_close(step.first.state_dict(), twin.state_dict())
    norms = [m for m in step.final.modules() if isinstance(m, nn.BatchNorm2d)]
    assert {int(norm.num_batches_tracked) for norm in norms} == {1}


@pytest.mark.parametrize("running", [True, False])
def test_the_decoder_attacks_the_final_classifier_under_its_running_statistics(running):
    step, x = build(f"{SMALL} --{'' if running else 'no-'}running-statistics")
    entropic = step.decoder(step.encoder(x), step.first.features(x))[1]
    logits = copy.deepcopy(step.final).train(not running)(entropic)
    expected = 1e-3 * entropic_aug.uniform_cross_entropy(logits)
    assert step(x, LABELS)[0]["uniform_ce"].item() == pytest.approx(expected.item(), rel=1e-5)
    assert all(module.training for module in step.final.modules())


def seen_by_final(step, x):
    seen = []
    step.final.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss = step(x, LABELS)[0]["final_ce"]
    return seen[-1], loss


def test_a_smaller_decoder_batch_and_training_on_hybrids():
    step, x = build(f"{SMALL} --arch lenet --decoder-batch 3 --train-on-hybrids")
    hybrids = step.eval().figure_3(x[:3])["x1 with x2's shortcut"]
    entropic = step.eval().figure_3(x)["entropic x1"]
    seen, loss = seen_by_final(step, x)
    torch.testing.assert_close(seen, torch.cat([x[:3], entropic, hybrids]))
    assert loss == F.cross_entropy(step.final(seen), torch.cat([LABELS[:3], LABELS, LABELS[:3]]))


def test_a_transplant_is_a_share_of_what_the_neighbour_lost():
    step, x = build(f"{SMALL} --arch lenet --transplant")
    entropic = step.eval().figure_3(x)["entropic x1"]
    added = (seen_by_final(step, x)[0][6:] - entropic).flatten(1)
    lost = (x - entropic).roll(1, 0).flatten(1)
    shares = added.norm(dim=1) / lost.norm(dim=1)
    torch.testing.assert_close(added, shares[:, None] * lost)
    assert shares.max() < 1 and shares.std() > 0.1


@pytest.mark.parametrize(
    "flag, normalised", [("--instance-norm", True), ("--no-instance-norm", False)]
)
def test_instance_norm_takes_each_channels_mean_from_the_codes(flag, normalised):
    step, x = build(flag)
    assert (step.encoder(x)[0].mean(dim=(2, 3)).abs().max() < 1e-4) == normalised


@pytest.mark.parametrize("overshoot, darkest", [(0, 0), (0.1, -0.05)])
def test_overshoot_lets_the_decoder_reach_past_black(overshoot, darkest):
    step, x = build(f"--overshoot {overshoot}")
    step.decoder[-1][-3].bias.data.fill_(-100)
    assert step.eval().figure_3(x)["entropic x1"].min() == pytest.approx(darkest)


GATED = "--dataset cifar10"


@pytest.mark.parametrize("bias, opening", [(-100, 0), (100, 1)])
def test_the_gate_chooses_between_the_original_and_the_drawing_at_a_cost(bias, opening):
    step, x = build(f"{GATED} --overshoot 0 --gate 0.2")
    step.decoder[-1][-3].bias.data[3:] = torch.tensor([100, 100, 100, bias])  # it draws white
    expected = torch.ones_like(x) if opening else x
    torch.testing.assert_close(step.eval().figure_3(x)["entropic x1"], expected)
    assert step(x, LABELS)[0]["gate"].item() == pytest.approx(0.2 * opening)


def test_a_gated_image_cannot_learn_the_label_from_the_first_classifier():
    step, x = build(GATED)
    features = step.first.features(x)
    one, other = (step.redraw(x, f) for f in (features, features.roll(1, 0)))
    assert one.equal(other)


def test_with_a_gate_eq_2_trains_the_encoder_too():
    eq_2 = dict.fromkeys([*EQ_2, "gate", "drawn"], BOTH)
    assert networks_reached(GATED) == CLASSIFIERS | EQ_1 | eq_2


@pytest.mark.parametrize("name", ["colored-patch-cifar10", "located-patch-cifar10", "stl10"])
def test_the_fast_preset_treats_a_folder_as_it_does_our_own_photographs(name, tmp_path):
    ours, theirs = (
        settings(vars(entropic_aug.parse_args(["--preset", "fast", "--dataset", dataset])))
        for dataset in (name, str(tmp_path))
    )
    assert ours == theirs


def test_decoys_come_through_small_gates_only():
    images = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, 8, 8)
    gate = torch.zeros(4, 1, 8, 8)
    gate[0, :, 0, 0] = gate[1, :, 1, 1] = gate[2] = 1  # the third would paste a whole object
    pasted = entropic_aug.with_decoys(images, gate, 2)
    expected = images.clone()
    expected[[1, 2], :, 0, 0] = 0
    expected[[2, 3], :, 1, 1] = 1
    assert pasted.equal(expected)


def test_a_gate_needs_the_shallow_decoder():
    assert entropic_aug.parse_args(["--dataset", "cifar10", "--arch", "lenet"]).gate == 0
    with pytest.raises(ValueError, match="a gate needs"):
        entropic_aug.EntropicAugmentation(nn.LazyLinear(3), 3, 16, arch="lenet", gate=0.1)


def test_decoder_momentum_leaves_the_classifiers_alone():
    method = entropic_aug.EntropicAugmentation(nn.LazyLinear(3), 3, 16)  # any classifier
    groups = method.optimiser(lr=1, decoder_lr=2, decoder_momentum=0.3).param_groups
    found = {id(w): (g["lr"], g["betas"][0]) for g in groups for w in g["params"]}
    expected = {"final": (1, 0.9), "first": (2, 0.9), "encoder": (2, 0.3), "decoder": (2, 0.3)}
    assert all(found[id(w)] == expected[n.split(".")[0]] for n, w in method.named_parameters())


@pytest.mark.parametrize("size", [(32, 48), (21, 18)])
@pytest.mark.parametrize("options", [{}, {"arch": "lenet", "width": 0.2}, {"decoder_size": 16}])
def test_the_component_trains_any_classifier_on_any_shape(size, options):
    theirs = nn.Sequential(nn.Flatten(), nn.Linear(3 * size[0] * size[1], 3))
    method = entropic_aug.EntropicAugmentation(theirs, 3, size, **options)
    x, optimiser = torch.rand(6, 3, *size), method.optimiser()
    method.train_first([(x, LABELS)] * 2)
    before = copy.deepcopy(method.state_dict())
    losses, measures = method.train()(x, LABELS)
    sum(losses.values()).backward()
    optimiser.step()
    moved = {k.split(".")[0] for k, v in method.state_dict().items() if not v.equal(before[k])}
    assert moved == {"final", "encoder", "decoder"} and method.final is theirs
    assert measures["eps"] == method.decoder.eps


def test_a_coarse_decoder_keeps_the_fine_detail():
    step, _ = build("--decoder-size 16", size=64)
    checks = (torch.arange(64)[:, None] + torch.arange(64)) % 2 * 0.2 - 0.1
    smooth = torch.full((2, 3, 64, 64), 0.5)
    plain, checked = (step.eval().figure_3(x)["entropic x1"] for x in (smooth, smooth + checks))
    torch.testing.assert_close(checked - plain, checks.expand_as(plain))


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--dataset colored-mnist-mean", "arch=lenet optimiser=adam lr=0.0001 epochs=100"),
        ("--dataset located-patch-cifar10", "alpha=1.0 beta=0.1 gamma=0.1 mu=1.0 nu=0.1"),
        ("--dataset bar", "arch=resnet18 weights=imagenet entropy_weight=0.001 batch_size=128"),
        ("--dataset bar", "transplant=False train_on_hybrids=False decoder_batch=0"),
        ("--dataset bar", "instance_norm=False decoder_momentum=0.9"),
        ("--dataset bar --weights none", "weights=None flip=False epoch_steps=None"),
        ("--dataset bar --method plain", "optimiser=sgd lr=0.001"),
        ("--dataset bar --method no-entropy", "beta=1.0 gamma=1.0 entropy_weight=0.0 nu=0.0"),
        ("--dataset cifar10 --method plain", "arch=stridenet gate=0.0 first_steps=0"),
        ("--dataset cifar10 --no-transplant", "preset=fast transplant=False"),
    ],
)
def test_presets(flags, expected):
    settings = {f"{k}={v}" for k, v in vars(entropic_aug.parse_args(flags.split())).items()}
    assert set(expected.split()) <= settings


@pytest.mark.parametrize("leak", [0, 0.01])
def test_a_blank_decoder_still_learns_through_the_leak(leak):
    step, x = build(f"--leak {leak}")
    last = step.decoder[-1][-3]
    last.bias.data.fill_(-100)
    drawn = step.decoder(step.encoder(x), step.first.features(x))[0]
    assert drawn.max().item() == pytest.approx(-0.005, abs=1e-6)  # the leak changes no value
    (darker,) = torch.autograd.grad(drawn.mean(), last.bias, retain_graph=True)
    (lighter,) = torch.autograd.grad(-drawn.mean(), last.bias)
    assert darker.abs().sum().item() == 0  # it is black already
    assert lighter.sum().item() == pytest.approx(-leak * 1.01 / 2, rel=1e-3)


def test_the_frozen_first_classifier_is_the_one_that_was_trained():
    step, x = build("")
    step.train_first([(x, torch.arange(len(x)) % 2)] * 3)
    frozen = step.first(x)
    torch.testing.assert_close(frozen, step.first.train()(x), rtol=0.05, atol=0.05)
