"""The mathematics: edges, losses, where gradients go, attacks, networks and presets."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import nn

import datasets
import entropic_aug
import inbiased

LN3 = math.log(3)  # logits (LN3, 0) are probabilities (3/4, 1/4)


def settings(flags=""):
    return inbiased.parse_args(["--device", "cpu", *flags.split()])


def build_networks(args, size, classes):
    about = {"image_size": size, "classes": range(classes)}
    return inbiased.Method(inbiased.build_networks(args, None, about, is_new=False), args)


def make_views(pairs, labels, rgb, args):
    images = datasets.crop_and_flip(pairs, args.crop_padding, args.flip) / 255
    return inbiased.make_views(images, labels, rgb, args)


# Edges


def scipy_squares(plane):
    return sum(ndimage.sobel(plane, axis, mode="mirror") ** 2 for axis in (0, 1))


def reference_sobel(image):
    def resize(plane, height, width):
        return np.clip(Image.fromarray(plane).resize((width, height), Image.BICUBIC), 0, 1)

    _, height, width = image.shape
    large = np.stack([resize(plane, 2 * height, 2 * width) for plane in image], axis=-1)
    grey = large @ np.float32([0.299, 0.587, 0.114])
    blurred = ndimage.gaussian_filter(grey, sigma=3, radius=1, mode="mirror")
    return resize(np.minimum(np.sqrt(scipy_squares(blurred)), 1), height, width)


@pytest.mark.parametrize("size", [(28, 28), (9, 14)])
def test_sobel_matches_scipy_and_pillow(size):
    images = torch.rand(3, 3, *size)
    images[1] = images[1].round()  # hard edges, which overshoot and clip
    expected = np.stack([[reference_sobel(image)] * 3 for image in images.numpy()])
    np.testing.assert_allclose(inbiased.sobel(images), expected, atol=1e-5)


def test_invariant_sobel_matches_scipy():
    images = torch.rand(2, 3, 9, 14) * torch.tensor([1, 0.2]).view(2, 1, 1, 1)
    for image, edges in zip(images.numpy(), inbiased.invariant_sobel(images), strict=True):
        magnitude = np.sqrt(sum(scipy_squares(plane) for plane in image))
        np.testing.assert_allclose(edges, [magnitude / magnitude.max()] * 3, atol=1e-5)


def test_only_the_invariant_sobel_hides_the_colours():
    blob = (255 * (torch.rand(1, 1, 12, 12) > 0.7)).byte().repeat(10, 3, 1, 1)
    images = (
        datasets.colour_both(datasets.Split(blob, torch.arange(10)), torch.arange(10)).images / 255
    )
    assert inbiased.invariant_sobel(images).std(0).max() < 1e-5
    assert inbiased.sobel(images).std(0).max() > 0.1


@pytest.mark.parametrize("edges", [inbiased.sobel, inbiased.invariant_sobel])
def test_edges_are_differentiable_even_where_flat(edges):
    flat = torch.tensor([0, 0.3, 1]).view(3, 1, 1, 1).repeat(1, 3, 8, 8).requires_grad_()
    assert edges(flat).max() < 1e-3
    assert torch.autograd.grad(edges(flat).sum(), flat)[0].isfinite().all()
    textured = 0.4 + 0.2 * torch.rand(1, 3, 5, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(edges, textured.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("edges", [inbiased.sobel, inbiased.invariant_sobel])
def test_a_grey_image_has_the_edges_of_its_rgb_copy(edges):
    grey = torch.rand(2, 1, 9, 14)
    torch.testing.assert_close(edges(grey), edges(grey.repeat(1, 3, 1, 1)))


def test_views_share_a_crop_and_flip_and_the_padding_has_no_edge():
    args, images = settings("--dataset cifar10"), torch.randint(256, (32, 3, 8, 8)).byte()
    views = make_views(inbiased.stack_edges(images, lambda x: x), None, None, args)
    assert torch.equal(views["rgb"], views["shape"])
    assert not torch.equal(views["rgb"], images / 255)

    white = inbiased.stack_edges(torch.full_like(images, 255), inbiased.sobel)
    views = make_views(white, None, None, args)
    assert views["rgb"].min() == 0 and views["shape"].max() == 0


def test_shuffled_channels_keep_the_pixels_and_the_invariant_edges():
    args = settings("--method plain --shuffle-channels")
    image = torch.randint(256, (1, 3, 8, 8)).byte()
    shuffled = make_views(image.repeat(100, 1, 1, 1), None, None, args)["rgb"]
    assert len(shuffled.unique(dim=0)) == 6
    assert (shuffled.sort(1).values == (image / 255).sort(1).values).all()
    assert inbiased.invariant_sobel(shuffled).std(0).max() < 1e-6


# Losses


def test_decision_alignment_by_hand():
    own, peer = torch.tensor([[0, 0], [5.0, 1.0]]), torch.tensor([[LN3, 0], [5.0, 1.0]])
    # KL(peer || own) = 3/4 ln(3/2) + 1/4 ln(1/2) = 0.130812, and 0 for the second image.
    # The other direction would give 0.143841.
    assert inbiased.decision_alignment(own, peer) == pytest.approx(0.130812 / 2, abs=1e-6)


def test_decision_alignment_survives_far_apart_logits():
    own = torch.tensor([[1000.0, 0]], requires_grad=True)
    loss = inbiased.decision_alignment(own, torch.tensor([[0, 1000.0]]))
    assert loss.item() == 1000
    assert torch.autograd.grad(loss, own)[0].tolist() == [[1, -1]]


def test_feature_alignment_by_hand():
    own, peer = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[1.0, 0], [0, 5]])
    assert inbiased.feature_alignment(own, peer) == (0 + 4 + 9 + 1) / 4


class Echo(nn.Module):
    """A network whose logits and features are its input."""

    def forward(self, x):
        return x, x


def worked_losses(flags, **views):
    args = settings(f"--decision-weights 2 3 --feature-weights 5 7 {flags}")
    views = {name: torch.tensor([view]) for name, view in views.items()}
    losses = inbiased.Method({"rgb": Echo(), "shape": Echo()}, args)(views, torch.tensor([0]))
    return {name: loss.item() for name, loss in losses.items()}


def test_equations_3_and_4_by_hand():
    expected = {
        "rgb_ce": math.log(2),
        "rgb_decision": 2 * 0.130812,
        "rgb_feature": 5 * LN3**2 / 2,
        "shape_ce": math.log(4 / 3),
        "shape_decision": 3 * 0.143841,
        "shape_feature": 7 * LN3**2 / 2,
    }
    assert worked_losses("", rgb=[0.0, 0], shape=[LN3, 0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("scheme", ["madry", "trades"])
def test_algorithm_3_by_hand(scheme):
    expected = {  # alignment uses the adversarial outputs, and the ShapeNet has no other loss
        "rgb_decision": 2 * LN3 / 2,
        "rgb_feature": 5 * LN3**2,
        "shape_ce": math.log(4 / 3),
    }
    if scheme == "madry":
        expected |= {"rgb_ce": math.log(4)}
    else:
        expected |= {"rgb_ce": math.log(2), "rgb_trades": 5 * 0.143841}
    views = {"rgb": [0.0, 0], "adversarial": [0, LN3], "shape": [LN3, 0]}
    assert worked_losses(f"--adversarial {scheme}", **views) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "flags, count",
    [
        ("--method inbiased", 6),
        ("--method self-distil", 6),
        ("--method plain", 1),
        ("--method shape", 1),
        ("--method inbiased --adversarial madry", 4),
        ("--method inbiased --adversarial trades", 5),
        ("--method plain --adversarial madry", 1),
        ("--method plain --adversarial trades", 2),
    ],
)
def test_each_loss_reaches_only_its_own_network(flags, count):
    args = settings(f"--dataset colored-mnist-fg {flags}")
    networks = build_networks(args, 8, 3)
    pairs = inbiased.stack_edges(torch.randint(256, (4, 3, 8, 8)).byte(), inbiased.sobel)
    labels, rgb = torch.tensor([0, 1, 2, 0]), inbiased.classifiers(networks, None).get("rgb")
    losses = networks(make_views(pairs, labels, rgb, args), labels)
    assert len(losses) == count
    for name, loss in losses.items():
        networks.zero_grad()
        loss.backward(retain_graph=True)
        moved = [k for k, p in networks.named_parameters() if p.grad is not None and p.grad.any()]
        assert {key.split(".")[0] for key in moved} == {name.split("_")[0]}, name


# Attacks


def small_model():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("scheme", ["madry", "trades"])
@pytest.mark.parametrize("eps", [0, 0.1 / 255, 8 / 255, 0.5])
def test_attack_stays_in_the_ball_and_leaves_the_model_alone(scheme, eps):
    model, images = small_model(), (2 * torch.rand(16, 3, 8, 8) - 0.5).clamp(0, 1)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    adversarial = inbiased.attack(model, images, torch.randint(3, (16,)), eps, scheme)
    assert (adversarial - images).abs().max() == pytest.approx(eps, abs=1e-7)
    assert adversarial.min() >= 0 and adversarial.max() <= 1 and not adversarial.requires_grad
    assert model.training and all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_attack_refuses_eps_out_of_255():
    with pytest.raises(ValueError, match="8 / 255"):
        inbiased.attack(small_model(), torch.rand(2, 3, 8, 8), torch.arange(2), eps=8)


def test_attacks_find_the_worst_corner_for_a_linear_model():
    model, images = nn.Linear(12, 2), torch.full((8, 12), 0.5)
    labels = torch.zeros(8, dtype=torch.long)
    corner = 0.1 * (model.weight[1] - model.weight[0]).sign().expand(8, 12)
    torch.testing.assert_close(inbiased.attack(model, images, labels, 0.1), images + corner)
    change = inbiased.attack(model, images, labels, 0.1, "trades") - images
    # TRADES uses no label, so either end of the same line will do.
    torch.testing.assert_close(change * (change * corner).sum(1, keepdim=True).sign(), corner)


# Networks and presets


@pytest.mark.parametrize(
    "arch, size, parameters",
    [("mlp", 28, 1_735_178), ("resnet18-cifar", 32, 11_173_962), ("resnet18", 64, 11_181_642)],
)
def test_the_papers_architectures(arch, size, parameters):
    network = build_networks(settings(f"--arch {arch} --method plain"), size, 10).rgb
    logits, features = network(torch.rand(2, 3, size, size))
    assert (logits.shape, features.shape) == ((2, 10), (2, 512))
    assert sum(p.numel() for p in network.parameters()) == parameters


def test_the_ensemble_averages_probabilities():
    ensemble = inbiased.Classifier({"rgb": Echo(), "shape": Echo()}, edges=torch.zeros_like)
    probabilities = F.softmax(ensemble(torch.tensor([[LN3, 0]])), dim=1)
    assert probabilities[0].tolist() == pytest.approx([5 / 8, 3 / 8])


@pytest.mark.parametrize(
    "dataset, row",
    [
        ("tinted-stl10", ("resnet18-cifar", 200, 0.1, [5, 1], [1, 5], 4, True)),
        ("colored-mnist-fg", ("mlp", 100, 0.01, [50, 1], [1, 50], 0, False)),
        ("colored-mnist-bg", ("mlp", 100, 0.01, [50, 1], [1, 50], 0, False)),
        ("stl10", ("resnet18-cifar", 200, 0.1, [1, 1], [1, 5], 4, True)),
        ("cifar10", ("resnet18-cifar", 200, 0.1, [1, 1], [1, 5], 4, True)),
    ],
)
def test_table_4_is_the_default(dataset, row):
    a = settings(f"--dataset {dataset}")
    weights = (a.decision_weights, a.feature_weights)
    assert (a.arch, a.epochs, a.lr, *weights, a.crop_padding, a.flip) == row
    assert (a.preset, a.batch_size, a.weight_decay, a.schedule) == ("paper", 128, 5e-4, "cosine")
    assert (a.edges, a.shuffle_channels) == ("paper", False)
    assert bool(a.clip) == (dataset == "colored-mnist-bg")  # the stated departure


def test_flags_override_the_preset_even_with_zero():
    args = settings("--dataset cifar10 --crop-padding 0 --no-flip --feature-weights 0 0")
    assert (args.crop_padding, args.flip, args.feature_weights) == (0, False, [0, 0])
    assert args.out == "runs/cifar10-inbiased-0"


def test_a_folder_gets_the_papers_weights_unless_the_strong_preset_is_named(tmp_path):
    def alignment(flags):
        args = settings(flags)
        return args.decision_weights, args.feature_weights, args.edges, args.shuffle_channels

    folder = f"--dataset {tmp_path}"
    assert alignment(folder) == alignment("--dataset stl10 --preset paper")
    assert alignment(f"{folder} --preset strong") == ([20, 0], [20, 0], "invariant", True)
    assert alignment(f"{folder} --preset fast") == alignment(f"{folder} --preset strong")


@pytest.mark.parametrize("preset", ["strong", "gentle"])
def test_a_preset_that_is_named_is_obeyed_with_a_pretrained_network_too(preset):
    own, theirs = (
        vars(settings(f"--dataset stl10 --preset {preset} --arch {arch}"))
        for arch in ("convnet", "timm/resnet18")
    )
    assert own | {"arch": None} == theirs | {"arch": None}


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("dataset", ["drawn-digits", "mnist", "colored-mnist-both"])
def test_digits_are_never_mirrored(dataset, preset):
    assert not settings(f"--dataset {dataset} --preset {preset}").flip


@pytest.mark.parametrize(
    "name, shares",
    [("cosine", [1, 0.5, 0.1464, 0]), ("multistep", [1, 1, 0.1, 0.1]), ("linear", [1, 1, 0.5, 0])],
)
@pytest.mark.parametrize("script", [inbiased, entropic_aug])
def test_learning_rates(script, name, shares):
    found = [script.SCHEDULES[name](progress) for progress in (0, 0.5, 0.75, 1)]
    assert found == pytest.approx(shares, abs=1e-4)
