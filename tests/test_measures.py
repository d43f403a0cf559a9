"""evaluate.py's measures, against known answers and against implementations that are not ours."""

import copy
import csv
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import VisionTransformer

import datasets
import evaluate
from toolkit.reports.leads import paired_difference


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
    )


@pytest.fixture(scope="module")
def trained():
    """A network that reads white digits, with test images and labels."""
    torch.manual_seed(0)
    data, model = datasets.drawn_digits(None), convnet()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.arange(8000).split(64):
        optimiser.zero_grad()
        F.cross_entropy(model(data.train.images[batch] / 255), data.train.labels[batch]).backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.eval(), data.test.images / 255, data.test.labels


def score(model, images, labels):
    return evaluate.accuracy(evaluate.predict(model, images).argmax(1), labels)["accuracy"]


def test_accuracy_over_images_classes_and_groups():
    labels = torch.tensor([0] * 8 + [2] * 2)
    guesses = torch.tensor([0] * 7 + [1, 2, 0])
    groups = torch.tensor([0] * 6 + [1] * 2 + [1, 0])
    result = evaluate.accuracy(guesses, labels, groups)
    assert result.pop("interval") == pytest.approx([49.02, 94.33], abs=0.01)  # Wilson's, 8 of 10
    assert result == {
        "accuracy": 80,
        "balanced": 68.75,
        "worst_class": 50,
        "per_class": [87.5, None, 50],
        "worst_group": 0,
        "per_group": [pytest.approx(600 / 7), pytest.approx(200 / 3)],
        "per_class_and_group": [[100, 50], [None, None], [0, 100]],
    }


def test_a_paired_interval_rests_on_the_images_where_two_models_disagree():
    a, b = torch.ones(2, 1, 1000, dtype=torch.bool)
    a[0, :410], b[0, :400], b[0, 500:540] = False, False, False  # a gains 40 images, and loses 10
    lead = paired_difference(a, b)
    margin = 1.962 * 100 * (50 - 30**2 / 1000 + 1) ** 0.5 / 1000
    assert lead["difference"] == pytest.approx(3)
    assert lead["interval"] == pytest.approx([3 - margin, 3 + margin], abs=0.001)
    low, high = paired_difference(torch.cat([a, a | True]), b)["interval"]
    assert low < 0 < high  # two seeds so far apart prove nothing


@pytest.mark.parametrize("sharpness, bins", [(0.5, 15), (3, 15), (3, 7)])
def test_ece_agrees_with_torchmetrics(sharpness, bins):
    from torchmetrics.functional.classification import multiclass_calibration_error

    probabilities = (sharpness * torch.randn(3000, 10)).softmax(1)
    labels = torch.multinomial(probabilities.sqrt(), 1)[:, 0]
    theirs = 100 * float(multiclass_calibration_error(probabilities, labels, 10, bins))
    ours = evaluate.expected_calibration_error(probabilities, labels, bins)
    assert ours == pytest.approx(theirs, abs=1e-4) and ours > 1


def test_ece_keeps_confidences_of_0_and_1_and_refuses_logits():
    probabilities, labels = torch.tensor([[0.95, 0.05], [1, 0]]), torch.tensor([0, 1])
    assert evaluate.expected_calibration_error(probabilities, labels) == pytest.approx(47.5)
    bins = evaluate.reliability(torch.tensor([0, 0.5, 1]), torch.ones(3, dtype=torch.bool), 4)
    assert [each["count"] for each in bins] == [1, 1, 0, 1]
    with pytest.raises(ValueError, match="softmax"):
        evaluate.expected_calibration_error(5 * probabilities, labels)


@pytest.mark.parametrize("count", [60, 3000])
def test_a_calibrated_models_ece_is_what_chance_alone_gives(count):
    confidence = 0.5 + torch.rand(count) / 2
    probabilities = torch.stack([confidence, 1 - confidence], 1)
    draws = [torch.multinomial(probabilities, 1)[:, 0] for _ in range(200)]
    found = np.mean([evaluate.expected_calibration_error(probabilities, y) for y in draws])
    assert evaluate.if_calibrated(confidence, 15) == pytest.approx(found, rel=0.1)


@pytest.mark.parametrize("eps", [4 / 255, 8 / 255])
def test_pgd_agrees_with_torchattacks(trained, eps):
    import torchattacks

    model, images, labels = trained[0], trained[1][:600], trained[2][:600]
    attack = torchattacks.PGD(copy.deepcopy(model), eps, alpha=eps / 4, steps=10)
    theirs = score(model, attack(images, labels), labels)
    ours = score(model, evaluate.pgd(model, images, labels, eps), labels)
    assert ours == pytest.approx(theirs, abs=1)
    assert 5 < ours < score(model, images, labels) - 5


def test_stopping_early_fools_every_image_that_the_whole_attack_does(trained):
    model, images, labels = trained[0], trained[1][:300], trained[2][:300]
    whole, early = (
        evaluate.pgd(model, images, labels, 0.03, generator=datasets.seeded(0), stop_early=stop)
        for stop in (False, True)
    )
    resists_whole, resists_early = (model(each).argmax(1) == labels for each in (whole, early))
    assert not (resists_early & ~resists_whole).any() and 30 < resists_early.sum() < 270
    assert F.cross_entropy(model(early), labels) < F.cross_entropy(model(whole), labels)


def test_the_sweep_is_no_weaker_than_an_attack_at_each_radius(trained):
    network, images, labels = trained[0], trained[1][:600], trained[2][:600]
    model = evaluate.Model(network, [*"0123456789"], datasets.View(28))
    split = datasets.Split((255 * images).round().byte(), labels)
    outputs = {model: torch.arange(10)}
    test = evaluate.TestSet(
        model.classes, [], split, {model.view: split.images}, outputs, {}, False
    )
    study = evaluate.Study(evaluate.parse_args(["--device", "cpu"]), None)
    swept = evaluate.attack_scores(study, test, [0, 2, 4, 8], model)["accuracy"]
    for eps, found in zip([0, 2, 4, 8], swept, strict=True):
        alone = score(network, evaluate.pgd(network, images, labels, eps / 255), labels)
        assert alone - 3 < found < alone + 0.5  # random starts differ by an image or two
    assert swept[-1] < swept[0] - 5


def test_pgd_stays_within_eps_and_the_pixel_range(trained):
    model, images, labels = trained[0], trained[1][:50], trained[2][:50]
    assert torch.equal(evaluate.pgd(model, images, labels, 0), images)
    attacked = evaluate.pgd(model, images, labels, 0.1, step_size=1, restarts=2)
    assert (attacked - images).abs().max() == pytest.approx(0.1)
    assert attacked.min() == 0 and attacked.max() == 1
    with pytest.raises(ValueError, match="such as 8 / 255"):
        evaluate.pgd(model, images, labels, 8)
    with pytest.raises(ValueError, match="normalise them inside the model"):
        evaluate.pgd(model, 2 * images - 1, labels, 0.1)


def test_restarts_strengthen_a_weak_attack(trained):
    model, images, labels = trained[0], trained[1][:300], trained[2][:300]
    once, often = (
        score(model, evaluate.pgd(model, images, labels, 0.4, 1, step_size=0, restarts=n), labels)
        for n in (1, 10)
    )
    assert often < once - 5


@pytest.mark.parametrize("layer", [None, "2"])
def test_grad_cam_agrees_with_the_grad_cam_library(trained, layer):
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    model, images, labels = copy.deepcopy(trained[0]), trained[1][:20], trained[2][:20]
    ours = evaluate.grad_cam(model, images, layer, labels)
    with GradCAM(model, [model[int(layer or 5)]]) as cam:
        theirs = cam(images, [ClassifierOutputTarget(int(label)) for label in labels])
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert ours.amax((1, 2)).mean() > 0.5


SMALL = {"img_size": 64, "num_classes": 5, "embed_dim": 24}
VIT = SMALL | {"depth": 2, "num_heads": 2, "patch_size": 16}


@pytest.mark.parametrize(
    "name, options",
    [
        ("vit_tiny_patch16_224", VIT),
        ("vit_small_patch14_reg4_dinov2", VIT | {"init_values": 1.0}),
        ("swin_tiny_patch4_window7_224", SMALL | {"depths": [1, 1, 1], "window_size": 4}),
    ],
)
def test_grad_cam_on_transformers_agrees_with_the_library(name, options):
    from pytorch_grad_cam import GradCAM

    model, images = timm.create_model(name, **options).eval(), torch.rand(6, 3, 64, 64)
    layer = model.norm if "swin" in name else model.blocks[-1].norm1

    def grid(tokens):
        return tokens.flatten(1, -2)[:, -16:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)

    ours = evaluate.grad_cam(nn.Sequential(nn.Identity(), model), images)
    with GradCAM(model, [layer], grid) as cam:
        theirs = cam(images, None)
    np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert ours.amax((1, 2)).mean() > 0.5


def test_grad_cam_refuses_where_its_map_would_mean_nothing():
    images = torch.rand(2, 3, 64, 64)
    with pytest.raises(ValueError, match="no convolutional feature map at its end"):
        evaluate.grad_cam(VisionTransformer(64, 16, 1, 2, 8, 8), images)
    with pytest.raises(ValueError, match="take an earlier one"):
        evaluate.grad_cam(timm.create_model("vit_tiny_patch16_224", **VIT), images, "norm")


def test_grad_cam_copes_with_frozen_weights_no_grad_and_flat_maps(trained):
    model, images = copy.deepcopy(trained[0]), trained[1][:4]
    expected = evaluate.grad_cam(model, images, "4")  # an in-place ReLU follows
    model.requires_grad_(False)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(evaluate.grad_cam(model, images.clone(), "4"), expected)
    model[-1].weight.zero_()
    assert not evaluate.grad_cam(model, images).any()
    assert not any(layer._forward_hooks for layer in model.modules())


def test_no_measure_changes_a_model(trained):
    model, images, labels = convnet().train(), trained[1][:8], trained[2][:8]
    model[1].eval()
    before = copy.deepcopy(model.state_dict())
    logits = evaluate.predict(model, images)
    torch.testing.assert_close(evaluate.predict(model, images, batch_size=3), logits)
    evaluate.pgd(model, images, labels, 0.1)
    evaluate.grad_cam(model, images)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[4].training and not model[1].training
    assert all(weight.grad is None for weight in model.parameters())


def test_an_ensemble_averages_softmax():
    models, images = [convnet().eval() for _ in range(3)], torch.rand(2, 3, 28, 28)
    expected = sum(model(images).softmax(1) for model in models) / 3
    torch.testing.assert_close(evaluate.Ensemble(models)(images).exp(), expected)


def test_the_low_pass_is_radial_and_in_cycles_an_image():
    y, x = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    wave = (0.5 + 0.3 * torch.sin(2 * torch.pi * (3 * y + 4 * x) / 32)).expand(1, 3, 32, 32)
    torch.testing.assert_close(evaluate.low_pass(wave, 5), wave)
    torch.testing.assert_close(evaluate.low_pass(wave, 4.9), torch.full_like(wave, 0.5))


@pytest.mark.parametrize("size", [16, 21])
def test_the_hamming_filter_follows_its_definition(size):
    images = torch.rand(1, 3, size, size)
    grey = np.tensordot([0.299, 0.587, 0.114], images[0].numpy(), 1)
    window = np.sqrt(np.outer(np.hamming(size), np.hamming(size))) ** 3
    blurred = np.abs(np.fft.ifft2(np.fft.ifftshift(np.fft.fftshift(np.fft.fft2(grey)) * window)))
    expected = (blurred - blurred.min()) / np.ptp(blurred)
    np.testing.assert_allclose(evaluate.hamming_filter(images, 3)[0, 1], expected, atol=1e-4)
    assert torch.equal(evaluate.hamming_filter(images, 0), images)


def test_amplitude_transfer_moves_the_amplitude_and_keeps_the_phase():
    images, style = 0.4 + 0.2 * torch.rand(2, 3, 16, 16), 0.2 + 0.1 * torch.rand(3, 16, 16)
    torch.testing.assert_close(evaluate.amplitude_transfer(images, style, 0), images)
    spectrum = torch.fft.fft2(evaluate.amplitude_transfer(images, style, 1))
    expected = torch.fft.fft2(style).abs() * torch.fft.fft2(images).sgn()
    torch.testing.assert_close(spectrum, expected, atol=1e-3, rtol=0)


# The public files' convolutions: index -> inputs, outputs.
ENCODER = {2: (3, 64), 5: (64, 64), 9: (64, 128), 12: (128, 128), 16: (128, 256), 29: (256, 512)}
ENCODER |= dict.fromkeys([19, 22, 25], (256, 256))
UNUSED = dict.fromkeys([32, 35, 38, 42, 45, 48, 51], (1, 1))
DECODER = {1: (512, 256), 14: (256, 128), 18: (128, 128), 21: (128, 64), 25: (64, 64), 28: (64, 3)}
DECODER |= dict.fromkeys([5, 8, 11], (256, 256))


def test_adain_reads_the_public_layout_and_follows_the_equation(tmp_path):
    def weights(shapes, kernel=3):
        state = {}
        for index, (inputs, outputs) in shapes.items():
            shape, gain = (outputs, inputs, kernel, kernel), (2 / inputs) ** 0.5 / kernel
            state[f"{index}.weight"] = gain * torch.randn(shape)
            state[f"{index}.bias"] = torch.full([outputs], 0.1)
        return state

    def run(x, state, shapes, resample, before, bare=None):
        for i in sorted(shapes):
            x = F.pad(resample(x) if i in before else x, [1] * 4, mode="reflect")
            x = F.conv2d(x, state[f"{i}.weight"], state[f"{i}.bias"])
            x = x if i == bare else x.relu()
        return x

    def encode(x):
        x = F.conv2d(x, vgg["0.weight"], vgg["0.bias"])
        return run(x, vgg, ENCODER, nn.MaxPool2d(2, ceil_mode=True), before=(9, 16, 29))

    vgg, decoder = weights({0: (3, 3)}, 1) | weights(ENCODER | UNUSED), weights(DECODER)
    assert (len(vgg), len(decoder)) == (34, 18)
    torch.save(vgg, tmp_path / "vgg_normalised.pth")
    with pytest.raises(ValueError, match="cannot load .*decoder.pth.*: get it from"):
        evaluate.AdaIN(tmp_path)
    torch.save(decoder, tmp_path / "decoder.pth")

    images, style = torch.rand(2, 3, 20, 20), torch.rand(3, 20, 20) ** 3
    c, s = encode(images), encode(style[None])
    (c_var, c_mean), (s_var, s_mean) = (torch.var_mean(x, (2, 3), keepdim=True) for x in (c, s))
    target = ((s_var + 1e-5) / (c_var + 1e-5)).sqrt() * (c - c_mean) + s_mean
    up = nn.Upsample(scale_factor=2)
    expected = run(0.7 * target + 0.3 * c, decoder, DECODER, up, before=(5, 18, 25), bare=28)
    expected = expected[..., :20, :20].clamp(0, 1)
    ours = evaluate.AdaIN(tmp_path)(images, style, 0.7)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert ((ours > 0) & (ours < 1)).any()


def test_shape_bias_counts_conflicts_and_answers_that_name_a_cue():
    result = evaluate.shape_bias("aabca", "aaaaa", "bbbba")
    assert result == {"shape_bias": 200 / 3, "shape": 2, "texture": 1, "conflicts": 4}
    assert evaluate.shape_bias("c", "a", "b")["shape_bias"] is None


@pytest.mark.real_data("cue-conflict/raw-data")
@pytest.mark.parametrize(
    "files, published",
    [("*-trained-CNNs/*_resnet50_session-1.csv", 22.07), ("*-nomask-experiment/*subject*", 95.87)],
)
def test_the_published_answers_give_the_published_shape_bias(data_dir, files, published):
    paths = (data_dir / "cue-conflict/raw-data").glob(files)
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    textures = [re.search(r"-([a-z]+)\d+\.png", row["imagename"])[1] for row in rows]
    answers, shapes = ([row[key] for row in rows] for key in ("object_response", "category"))
    bias = evaluate.shape_bias(answers, shapes, textures)["shape_bias"]
    assert bias == pytest.approx(published, abs=0.005)


def test_classes_match_by_name_or_wnid_and_never_by_position():
    classes = ["n01443537 goldfish", "Tabby_Cat", "caf\u00e9", "n02012849 crane"]
    names = ["cafe\u0301", "n01443537", "tabby cat", "dog", "n03126707 crane"]
    assert evaluate.match(names, classes) == [2, 0, 1, -1, -1]
    with pytest.raises(ValueError, match="several classes"):
        evaluate.match(["goldfish", "n01443537"], classes)
