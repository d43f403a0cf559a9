"""What makes each comparison method that method, and the run folder that they share."""

import math

import baselines
import pytest
import torch
import torch.nn.functional as F
from tiny_runs import FILES, contents, curve, make_folders, run, weights

import datasets
import entropic_aug
import evaluate


def builder(args, size, classes):
    return lambda: entropic_aug.build_classifier(args, size, classes, args.arch, download=False)


def build(name, flags=""):
    """A method, and a batch of all its 40 training images."""
    args = baselines.parse_args(f"--method {name} --width 0.25 --device cpu {flags}".split())
    data = datasets.load("drawn-digits", image_size=16, limit=40)
    batch = data.train.images / 255, data.train.labels, torch.arange(40)
    return baselines.METHODS[name](args, data, builder(args, 16, 10)), batch


def reached(loss, module):
    gradients = torch.autograd.grad(
        loss, [*module.parameters()], retain_graph=True, allow_unused=True
    )
    return any(gradient is not None and gradient.any() for gradient in gradients)


def test_dropout_redraws_its_rate_and_keeps_the_mean():
    method, batch = build("dropout")
    seen = []
    method.final.head[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for _ in range(30):
        method(*batch)
    whole = baselines.embed(method.final, batch[0])
    rates = [(features[whole > 0] == 0).float().mean() for features in seen]
    assert min(rates) < 0.2 and 0.7 < max(rates) < 0.95
    torch.testing.assert_close(torch.stack(seen).mean(), whole.mean(), rtol=0.03, atol=0)


def test_orthogonality_is_zero_for_orthonormal_rows():
    method, batch = build("dropout-orthogonality")
    layers = [weight for weight in method.parameters() if weight.dim() > 1]
    for weight in layers:
        torch.nn.init.orthogonal_(weight)
    assert method(*batch)["orthogonality"] < 1e-4
    layers[-1].data *= 2  # W W^T - I = 3 I, with ten rows
    assert method(*batch)["orthogonality"].item() == pytest.approx(3 * 10**0.5 / 5, abs=1e-3)


def test_covariance_is_the_norm_of_the_off_diagonal():
    method, _ = build("dropout-covariance", "--strength 2")
    features = torch.randn(8, 30)
    expected = 2 * torch.cov(features.T, correction=0).fill_diagonal_(0).norm()
    torch.testing.assert_close(method.penalty(features)["covariance"], expected)
    constant = torch.ones(4, 3, requires_grad=True)
    method.penalty(constant)["covariance"].backward()
    assert constant.grad.isfinite().all()


def test_jigsaw_moves_whole_tiles_and_asks_for_their_order(monkeypatch):
    image = torch.arange(25.0).view(1, 1, 5, 5)
    puzzle = baselines.shuffle_tiles(image, torch.tensor([[3, 0, 1, 2]]))[0, 0]
    assert puzzle[::2, ::2].tolist() == [[12, 0, 4], [2, 10, 14], [20, 22, 24]]
    assert puzzle[:2, :2].equal(image[0, 0, 2:4, 2:4])

    method, (x, y, index) = build("jigsaw", "--strength 3")
    shuffle, seen = baselines.shuffle_tiles, []
    monkeypatch.setattr(baselines, "shuffle_tiles", lambda *a: seen.append(a[1]) or shuffle(*a))
    loss = method(x, y, index)["puzzle"]
    answers = (seen[0][:, None] == method.orders).all(2).int().argmax(1)
    logits = method.solver(baselines.embed(method.final, shuffle(x, seen[0])))
    torch.testing.assert_close(loss, 3 * F.cross_entropy(logits, answers))
    assert 0 < (answers == 0).sum() < 40 and reached(loss, method.final)


def test_spectral_decoupling_takes_a_mean_over_images_and_classes():
    method, batch = build("spectral-decoupling", "--strength 0.5")
    method.final.head[-1].weight.data.zero_()
    method.final.head[-1].bias.data.fill_(3)
    assert method(*batch)["logit_decay"] == 4.5


def test_rsc_hides_the_most_helpful_channels_and_never_all():
    method, (x, y, index) = build("rsc", "--arch resnet18")
    help_ = method.final.head[-1].weight[y]  # the gradient, under a pooled linear head
    features, counts = method.final.features(x), set()
    for _ in range(20):
        kept = method.mask(features, y).flatten(1)
        assert kept.any(1).all()
        assert (help_.where(~kept, math.inf).amin(1) >= help_.where(kept, -math.inf).amax(1)).all()
        counts.add(int(kept[0].sum()))
    assert len(counts) > 10
    method.mask = lambda features, y: torch.zeros_like(features)
    assert not reached(method(x, y, index)["ce"], method.final.extractor)


def test_generalised_ce_has_q_times_the_textbook_gradient():
    logits, y = torch.randn(6, 4, requires_grad=True), torch.tensor([0, 1, 2, 3, 0, 1])
    ours = baselines.generalised_ce(F.cross_entropy(logits, y, reduction="none"))
    textbook = ((1 - logits.softmax(1)[range(6), y] ** 0.7) / 0.7).mean()
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (ours, 0.7 * textbook)))


def test_difficulty_averages_losses_and_scales_them_by_class():
    split = datasets.Split(torch.zeros(3, 3, 1, 1), torch.tensor([0, 0, 1]))
    difficulty = baselines.Difficulty(datasets.Data(["a", "b", "empty"], split, None, split, ""))
    first = difficulty(torch.tensor([4.0, 1, 0]), torch.tensor([1.0, 2, 0]), torch.arange(3))
    assert first.tolist() == pytest.approx([1 / (1 + 0.5), 0.25 / (0.25 + 1), 0])
    again = difficulty(torch.tensor([1.0]), torch.tensor([0.0]), torch.tensor([1]))
    assert again.item() == pytest.approx(0.25 / (0.25 + 1))  # 1.4 is still its class's peak
    assert difficulty.averages[:, 1].tolist() == pytest.approx([1, 1.4])


def test_lff_weights_only_the_debiased_network():
    method, (x, y, index) = build("lff")
    losses = method(x, y, index)
    assert reached(losses["ce"], method.final) and not reached(losses["ce"], method.biased)
    assert reached(losses["gce"], method.biased) and not reached(losses["gce"], method.final)
    method.difficulty.forward = lambda *_: (index == 7).float()
    expected = F.cross_entropy(method.final(x)[7], y[7]) / 40
    torch.testing.assert_close(method(x, y, index)["ce"], expected)


@pytest.mark.parametrize("odd_ones", [[], [3, 150]])
def test_jtt_repeats_what_a_first_run_gets_wrong(odd_ones, tmp_path, capsys, monkeypatch):
    labels = torch.arange(400) % 2
    shade = labels.clone()
    shade[odd_ones] ^= 1
    split = datasets.Split((255 * shade).byte()[:, None, None, None].expand(-1, 3, 8, 8), labels)
    seen, heads, forward = [], [], baselines.JTT.forward

    def watched(method, x, y, index):
        seen.extend(index.tolist())
        heads.append(method.final.head[-1].weight.detach().clone())
        return forward(method, x, y, index)

    monkeypatch.setattr(baselines.JTT, "forward", watched)
    flags = "--method jtt --batch-size 16 --lr 0.003 --epochs 1"
    run(baselines, tmp_path, size=flags, data=datasets.Data(["a", "b"], split, None, split))
    assert [seen.count(i) for i in range(400)] == [51 if i in odd_ones else 1 for i in range(400)]
    torch.manual_seed(0)
    untrained = builder(baselines.parse_args([]), 8, 2)()
    assert heads[0].equal(untrained.head[-1].weight)
    printed = capsys.readouterr().out
    assert f"{len(odd_ones)} of 400" in printed and ("standard" in printed) == (not odd_ones)


@pytest.mark.parametrize("steps, warned", [(3, False), (4, True)])
def test_ldd_says_if_it_will_never_swap(steps, warned, tmp_path, capsys):
    run(baselines, tmp_path, f"--method ldd --epochs 2 --swap-after {steps}")  # 3 steps an epoch
    assert ("never swap" in capsys.readouterr().out) == warned


def test_ldd_swaps_bias_features_with_their_labels():
    method, (x, y, index) = build("ldd", "--swap-after 100")
    method.start_epoch(99)
    assert set(method(x, y, index)) == {"ce", "gce"}
    method.start_epoch(100)
    errors, calls = method.errors, []
    method.errors = lambda *args: calls.append(args) or errors(*args)
    losses, model = method(x, y, index), method.final
    (z_i, z_b, _, _), (same_z_i, swapped, y_i, y_b) = calls
    order = torch.cdist(swapped, z_b).argmin(1)
    assert same_z_i is z_i and y_i.equal(y) and y_b.equal(y[order]) and not order.equal(index)
    for name, loss in losses.items():
        biased = name.endswith("gce")
        assert (reached(loss, model.bias), reached(loss, model.intrinsic)) == (biased, not biased)
    assert reached(model(x).sum(), model.bias.extractor)


@pytest.mark.parametrize("name", baselines.METHODS)
def test_a_run_resumes_exactly_and_evaluate_reads_it(name, tmp_path):
    whole, broken, flags = tmp_path / "whole", tmp_path / "broken", f"--method {name} --epochs 2"
    result = run(baselines, whole, flags)
    assert run(baselines, broken, f"{flags} --time-limit 0") is None and len(curve(broken)) == 1
    run(baselines, broken, f"{flags} --resume")
    torch.testing.assert_close(weights(broken), weights(whole), atol=0, rtol=0)
    assert set(contents(whole)) == FILES
    with pytest.raises(ValueError, match=f"method was {name}"):
        run(entropic_aug, whole, "--resume")

    models = [str(whole)]
    if name == "ldd":
        with pytest.raises(ValueError, match="give --model benchmarks/baselines.py:load_model="):
            evaluate.load_model(whole)
        models = ["--model", f"{baselines.__file__}:load_model={whole}", "--dataset=drawn-digits"]
    flags = ["--tests", "accuracy", "--limit", "40", "--out", str(tmp_path)]
    if name in ("lff", "ldd"):
        (row,) = evaluate.compare(evaluate.parse_args(models + flags))["accuracy"][
            "models"
        ].values()
        assert row["mean"]["accuracy"] == result["test_accuracy"]
    assert baselines.load_model(whole).classes == result["data"]["classes"]


@pytest.mark.parametrize("flags, kept, epochs", [("--keep best", 2, 4), ("--stop-at 99", 2, 2)])
def test_the_validation_set_alone_picks_the_epoch(flags, kept, epochs, tmp_path, monkeypatch):
    data = datasets.load("drawn-digits", image_size=16, limit=40)
    data.val = data.test[torch.arange(10)]
    scores, heads = iter([50, 1, 99, 2, 99, 3, 60, 4]), []

    def accuracy(model, split, batch_size):
        heads.append(model.head[-1].weight.detach().clone())
        return next(scores)

    monkeypatch.setattr(datasets, "load", lambda *args, **kwargs: data)
    monkeypatch.setattr(datasets, "accuracy", accuracy)
    result = run(baselines, tmp_path, f"{flags} --epochs 4")
    assert (result["kept_epoch"], result["test_accuracy"], len(curve(tmp_path))) == (2, 2, epochs)
    assert baselines.load_model(tmp_path).head[-1].weight.equal(heads[2 * kept - 1])


def test_a_finished_run_is_not_taken_for_one_on_other_images(tmp_path):
    run(baselines, tmp_path / "run")
    other = f"--dataset {make_folders(tmp_path / 'pets')} --data-dir {tmp_path} --resume"
    with pytest.raises(ValueError, match="images have changed"):
        run(baselines, tmp_path / "run", other)


def test_the_paper_preset_follows_the_supplement():
    def settings(flags, *keys):
        return [getattr(baselines.parse_args(flags.split()), key) for key in keys]

    patch = "--dataset colored-patch-cifar10"
    assert settings(f"{patch} --method rsc", "optimiser", "lr", "keep") == ["sgd", 1e-3, "best"]
    assert settings(f"{patch} --method ldd", "optimiser", "lr", "swap_after") == ["adam", 1e-4, 1e4]
    assert settings(f"{patch} --method ldd --lr 1 --counter-examples 0.01", "lr", "swap_after") == [
        1,
        1,
    ]
    assert settings(f"{patch} --method jigsaw", "strength", "stop_at") == [10, 99]
    assert settings("--dataset bar --method spectral-decoupling", "strength") == [0.01]
