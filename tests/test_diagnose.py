"""diagnose.py names the shortcut that was planted, and no other, and its masks cover it."""

import json

import pytest
import torch
import torch.nn.functional as F
from photographs import diagnoses
from PIL import Image, ImageOps
from torchvision.transforms.functional import gaussian_blur, to_pil_image

import datasets
import diagnose
import toolkit.networks.backbones
from toolkit.data.copies import firsts_of, likeness
from toolkit.data.fingerprints import fingerprints
from toolkit.shortcuts import objects
from toolkit.shortcuts.marks import fixed_mark, local_marks, mark_masks, pair_accuracies
from toolkit.shortcuts.sample import Sample, choose_images
from toolkit.shortcuts.scores import judge, probe

COUNT, SIZE = 60, 32
LABELS = torch.arange(3).repeat_interleave(COUNT)
FIRST = LABELS == 0


def clouds(count=3 * COUNT, size=SIZE):
    """Smooth random pictures with a little grain, which tell nothing."""
    smooth = F.interpolate(torch.rand(count, 3, 4, 4), size, mode="bilinear")
    return (30 + 160 * smooth + 20 * torch.rand(count, 3, size, size)).byte()


def examine(images, labels=LABELS):
    classes = [str(label) for label in labels.unique().tolist()]
    names = [str(number) for number in range(len(images))]
    evidence = diagnose.measure(Sample(images, F.one_hot(labels).bool(), classes, names))
    findings = diagnose.judge_cues(evidence)
    suspects = [cue for cue, finding in findings.items() if finding == "suspect"]
    return suspects, mark_masks(evidence.marks, images, images.shape[-1])


def write(root, images, name=lambda label: ".png"):
    for i, (image, label) in enumerate(zip(images, LABELS.tolist(), strict=False)):
        folder = root / ("test" if i % COUNT == 0 else "train") / "abc"[label]
        folder.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / f"{i}{name(label)}")
    return root


def run(folder, tmp_path, *flags):
    argv = ["--dataset", folder, "--data-dir", tmp_path / "my data", "--out", tmp_path / "out"]
    return diagnose.diagnose(diagnose.parse_args([*map(str, argv), "--image-size", "32", *flags]))


def test_a_score_is_the_mean_of_the_two_rates_whatever_the_balance():
    truth = torch.arange(100) < 20
    values = truth.float()
    values[:4] = 0  # 16 of 20 are found, with no false alarm
    variance = (18 / 24 * 6 / 24 / 24 + 82 / 84 * 2 / 84 / 84) / 4
    score = judge(values, truth)
    assert [score.accuracy.item(), score.variance.item()] == pytest.approx([0.9, variance])


def test_a_probe_is_not_scored_on_what_it_was_fitted_to():
    scores = probe(torch.randn(180, 400), F.one_hot(LABELS).bool())
    assert scores.overall().accuracy < 0.6


@pytest.mark.parametrize("grey", [False, True])
def test_nothing_is_suspected_in_images_that_tell_nothing(grey):
    suspects, keep = examine(clouds()[:, :1].repeat(1, 3, 1, 1) if grey else clouds())
    assert suspects == [] and keep.all()


def test_the_shape_of_a_digit_is_no_shortcut_but_its_colour_is():
    train = datasets.load("drawn-digits", limit=600).train
    train = train[train.labels.argsort(stable=True)]
    white = (255 * train.images.any(1, keepdim=True)).byte().repeat(1, 3, 1, 1)
    assert examine(train.images, train.labels)[0] == ["colour"]
    assert examine(white, train.labels)[0] == []


def test_a_tint_is_not_taken_for_a_background():
    images = clouds()
    images[torch.arange(len(images)), LABELS] += 45
    assert examine(images)[0] == ["colour"]


def test_blur_on_one_class_is_texture():
    images = clouds()
    images[FIRST] = gaussian_blur(images[FIRST], 3)
    assert examine(images)[0] == ["texture"]


def test_a_scene_for_each_class_is_a_background():
    images = clouds()
    for label, grain in enumerate([(3, 3), (3, 32), (32, 3)]):
        scenes = F.interpolate(torch.rand(COUNT, 3, *grain), SIZE, mode="bilinear")
        scenes[:, label] += 1
        images[label == LABELS] = (127 * scenes).byte()
    images[..., 8:24, 8:24] = clouds(size=16)
    assert examine(images)[0] == ["background"]


def test_one_mask_covers_every_class_s_patch_and_nothing_more():
    images, true = clouds(), torch.ones(1, 1, SIZE, SIZE, dtype=torch.bool)
    for label, top in enumerate([0, 12, 27]):
        images[label == LABELS, :, top : top + 5, :5] = 255
        true[..., top : top + 5, :5] = False
    suspects, keep = examine(images)
    assert suspects == ["marks"] and keep.shape == true.shape
    assert not (keep & ~true).any() and (true & ~keep).sum() <= 10


@pytest.mark.parametrize("shade", [0, 5, 13])
def test_a_mark_that_is_nearly_black_is_covered(shade):
    images = clouds()
    images[FIRST, :, :5, :5] = shade
    mark = fixed_mark(0, images[FIRST], images[~FIRST], page=None)
    assert mark is not None
    assert mark.region[:5, :5].all()


@pytest.mark.parametrize(("rows", "mask_count"), [(2, 1), (27, 3 * COUNT)])
def test_a_logo_that_moves_on_one_class_is_covered(rows, mask_count):
    images, logo = clouds(), 255 * torch.randint(2, (6, 6)).byte()
    inked = torch.zeros(len(images), 1, SIZE, SIZE, dtype=torch.bool)
    for i in range(COUNT):
        y, x = torch.randint(rows, ()), torch.randint(27, ())
        images[i, :, y : y + 6, x : x + 6], inked[i, :, y : y + 6, x : x + 6] = logo, True
    suspects, keep = examine(images)
    assert suspects == ["marks"] and len(keep) == mask_count
    assert (keep & inked).sum() < 0.05 * inked.sum() and keep.float().mean() > 0.65
    assert not keep.flatten(1).all(1).any()  # to have a hole must not tell the class


@pytest.mark.parametrize("marked", [[1, 2], [0]])
def test_a_mark_that_varies_or_that_classes_share_is_covered(marked):
    images, chosen = clouds(size=64), torch.isin(LABELS, torch.tensor(marked))
    digits = 255 * torch.randint(2, (int(chosen.sum()), 1, 5, 14)).byte()
    images[chosen, :2, 57:62, 48:62] = digits
    suspects, keep = examine(images)
    assert suspects == ["marks"]
    assert not keep[..., 57:62, 48:62].any() and keep.float().mean() > 0.8


@pytest.mark.parametrize("tip", [13, 9, 0])
def test_a_part_of_an_object_in_a_fixed_pose_is_no_mark(tip):
    images = clouds(size=64)
    for image, has_thumb in zip(images, FIRST, strict=True):
        skin = torch.randint(200, 256, (3, 1, 1), dtype=torch.uint8)
        image[:, 20:52, 28:48] = skin
        if has_thumb:
            top = int(torch.randint(22, 27, ()))
            image[:, top : top + 9, tip:28] = skin
    sample = Sample(images, F.one_hot(LABELS).bool(), ["a", "b", "c"], [])
    assert pair_accuracies(sample).view(8, 8, 3, 3)[3, 1, 0, 1] > 0.95  # its cell does tell
    assert local_marks(sample, diagnose.MARK_BARS.local) == []


def test_a_mark_that_reaches_from_the_edge_to_the_middle_is_no_part():
    images = clouds(size=64)
    images[FIRST, :2, 44:62, 44:62] = 255 * torch.randint(2, (COUNT, 1, 18, 18)).byte()
    sample = Sample(images, F.one_hot(LABELS).bool(), ["a", "b", "c"], [])
    assert [mark.label for mark in local_marks(sample, diagnose.MARK_BARS.local)] == [0]


@pytest.mark.real_data("sign-digits")
@pytest.mark.parametrize("margin", [5, 10, 15])
def test_in_closely_cropped_signs_a_date_is_a_mark_and_a_finger_is_not(data_dir, tmp_path, margin):
    data = datasets.load(str(data_dir / "sign-digits"), tmp_path, 64 + 2 * margin)
    images = data.train.images[..., margin:-margin, margin:-margin].clone()
    truth = F.one_hot(data.train.labels).bool()
    assert local_marks(Sample(images, truth, data.classes, []), diagnose.MARK_BARS.local) == []

    dates = 255 * torch.randint(2, (int(truth[:, 3].sum()), 1, 5, 14)).byte()
    images[truth[:, 3], :2, 57:62, 48:62] = dates
    (mark,) = local_marks(Sample(images, truth, data.classes, []), diagnose.MARK_BARS.local)
    assert mark.label == 3 and mark.region[57:62, 48:62].all()


@pytest.mark.real_data("sign-digits")
def test_hand_signs_have_no_suspect(data_dir, tmp_path):
    argv = [
        "--dataset",
        data_dir / "sign-digits",
        "--data-dir",
        tmp_path,
        "--out",
        tmp_path / "out",
    ]
    assert diagnose.diagnose(diagnose.parse_args([*map(str, argv)]))["suspects"] == []


def test_a_logo_that_the_centre_crop_cuts_off_is_found(tmp_path):
    images = clouds(size=96)[..., :64, :]
    images[FIRST, :, -10:-2, -10:-2] = 255
    assert run(write(tmp_path / "set", images), tmp_path)["suspects"] == ["marks"]


def test_copies_are_counted_and_odd_names_stay_text(tmp_path, capsys, recwarn):
    folder = write(tmp_path / "set", clouds())
    for i in (1, 2, 3):
        ImageOps.mirror(Image.open(folder / f"train/a/{i}.png")).save(folder / f"train/a/{i}b.png")
    for split in ("train", "test"):
        for old, new in (("a", "<b>x`"), ("b", "猫\n$x^$")):
            (folder / split / old).rename(folder / split / new)
    assert not run(folder, tmp_path)["suspects"]
    assert "3 of the 183 files are copies" in capsys.readouterr().out
    report = (tmp_path / "out/report.md").read_text(encoding="utf-8")
    assert "<b>" not in report and r"| 猫 \$x^\$ |" in report and not recwarn


def test_copies_and_small_classes_are_left_out():
    images = clouds()
    images[COUNT : COUNT + 30] = images[COUNT + 30 : 2 * COUNT] + 1
    images[2 * COUNT :] = images[-1].clone()
    prints = fingerprints(datasets.Split(images, LABELS), None)
    family = firsts_of(likeness(prints, LABELS.tolist()).pictures)
    chosen = choose_images(LABELS, family, diagnose.FEWEST_IMAGES)
    assert LABELS[chosen].bincount().tolist() == [COUNT, 30]


def test_a_class_in_another_format_is_suspected(tmp_path):
    folder = write(tmp_path / "set", clouds(), lambda label: ".bmp" if label == 1 else ".png")
    results = run(folder, tmp_path)
    assert results["suspects"] == ["files"] and "*b* can be told" in results["verdict"][0]
    assert json.loads((tmp_path / "out/results.json").read_text()) == results


def test_too_few_images_are_called_so(tmp_path):
    write(tmp_path / "set", clouds(COUNT + 5))
    results = run(tmp_path / "set", tmp_path)
    assert results["too_few"] and results["suspects"] == [] and "too few" in results["verdict"][0]


def test_another_report_is_not_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("{}")
    with pytest.raises(ValueError, match="would be lost"):
        run("drawn-digits", tmp_path)


def test_the_attention_is_the_model_s_own():
    model = toolkit.networks.backbones.timm_model(
        objects.VIT, objects.VIT_SIZE, False, depth=1
    ).eval()
    attention, saved = model.blocks[-1].attn, []
    attention.fused_attn = False  # so that timm computes the whole matrix
    attention.attn_drop.register_forward_hook(lambda module, inputs, output: saved.append(output))
    shares = toolkit.networks.backbones.attend(model, clouds(2, objects.VIT_SIZE) / 255)[1]
    expected = F.normalize(saved[0][:, :, 0, model.num_prefix_tokens :], p=1, dim=2).mean(1)
    torch.testing.assert_close(shares, expected)


def test_rough_attention_becomes_each_image_s_own_object(monkeypatch):
    true = torch.zeros(12, 1, 64, 64, dtype=torch.bool)
    for i, mask in enumerate(true):
        mask[:, 3 * i : 3 * i + 24, 36 - 2 * i : 60 - 2 * i] = True

    def attend(model, images):
        shares = F.adaptive_avg_pool2d((images[:, :1] > 0).float(), 12).flatten(1) ** 0.3
        return shares[..., None] + torch.rand(*shares.shape, 2) / 100, F.normalize(shares, p=1)

    model = toolkit.networks.backbones.timm_model(objects.VIT, objects.VIT_SIZE, False, depth=1)
    monkeypatch.setattr(objects, "timm_model", lambda *args, **options: model)
    monkeypatch.setattr(objects, "attend", attend)
    masks = objects.object_masks(255 * true.byte().repeat(1, 3, 1, 1), "cpu")
    assert (masks & true).sum() / (masks | true).sum() > 0.95


def test_mask_quality_counts_what_is_kept_of_each_part():
    keep, true = torch.tensor([[1, 1, 0, 0, 0], [1, 0, 1, 1, 1]]).bool()
    assert diagnoses.mask_quality(keep, true) == {"kept": 40, "shortcut_kept": 100, "rest_kept": 25}
