"""What both method scripts promise: the run folder, resuming, weights, and clear errors."""

import copy
import errno
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from tiny_runs import TINY, batches_seen, contents, curve, files, make_folders, run, weights

import datasets
import entropic_aug
import inbiased

SCRIPTS = [inbiased, entropic_aug]
MISTAKES = [
    ("--dataset mnst", "unknown data set 'mnst'.*did you mean mnist"),
    ("--dataset no/such/folder", "no such name, folder or .csv file"),
    ("--dataset imagenet-r", "test images only"),
    ("--image-size 100000", "from 1 to 2048"),
    ("--seed 100000000000000000000", "not huge"),
    ("--limit -3", "must be 2 or more"),
    ("--device cuda:99", "no device 'cuda:99'"),
    ("--epochs -1", "must be 1 or more"),
    ("--lr nan", "must be 0 or more"),
    ("--limit 5", "cannot cover 10 classes"),
    ("--label-noise 10", "a probability from 0 to 1"),
    ("--weights imagenet", "--arch resnet18"),
    ("--arch resnet50", "is not .*timm/NAME or FILE.py:FUNCTION"),
    ("--arch timm/resnet18.tv_in1", "did you mean timm/resnet18.tv_in1k"),
    ("--freeze", "only pretrained layers"),
    ("--arch timm/resnet18 --freeze 2", "from 0 to 1"),
    ("--arch timm/resnet18 --weights none --freeze", "only pretrained layers"),
    ("--zoom", "unrecognized arguments: --zoom"),
    ("--masks absent", "no such folder or picture"),
]


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.__name__)
def script(request):
    return request.param


@pytest.mark.parametrize(
    "script, flags",
    [
        (inbiased, "--crop-padding 2 --shuffle-channels"),
        (inbiased, "--adversarial trades"),
        (inbiased, "--arch mlp"),
        (entropic_aug, "--flip --epoch-steps 2 --entropy-weight auto"),
        (entropic_aug, "--preset paper --width 0.1 --first-steps 0"),
        (entropic_aug, "--preset paper --arch lenet --method plain"),
    ],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(script, tmp_path, flags):
    whole, broken, flags = tmp_path / "whole", tmp_path / "broken", f"{flags} --epochs 3"
    run(script, whole, flags)
    for epochs in (1, 2):
        assert run(script, broken, f"{flags} --resume --time-limit 0") is None
        assert len(curve(broken)) == epochs and not (broken / "result.json").exists()
    run(script, broken, f"{flags} --resume")
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert curve(broken) == curve(whole)


@pytest.mark.parametrize(  # the writes of a two-epoch run
    "script, fatal",
    [(inbiased, n) for n in range(1, 10)] + [(entropic_aug, n) for n in (1, 2, 5, 8, 9, 10)],
)
def test_a_run_killed_while_writing_resumes(script, tmp_path, monkeypatch, fatal):
    run(script, tmp_path / "whole", "--epochs 2")
    replace, writes = os.replace, iter(range(1, 100))

    def dying_replace(temporary, path):
        if next(writes) == fatal:
            temporary.write_bytes(b"half a file")
            raise KeyboardInterrupt
        replace(temporary, path)

    monkeypatch.setattr(os, "replace", dying_replace)
    with pytest.raises(KeyboardInterrupt):
        run(script, tmp_path / "killed", "--epochs 2")
    run(script, tmp_path / "killed", "--epochs 2 --resume")
    assert set(contents(tmp_path / "killed")) == files(script)
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0
    )
    assert curve(tmp_path / "killed") == curve(tmp_path / "whole")


def test_the_seed_matters(script, tmp_path):
    for seed in "01":
        run(script, tmp_path / seed, f"--seed {seed}")
    assert curve(tmp_path / "0") != curve(tmp_path / "1")


def test_a_finished_run_is_left_alone(script, tmp_path):
    result, before = run(script, tmp_path), contents(tmp_path)
    assert run(script, tmp_path, "--resume") == result
    with pytest.raises(ValueError, match="add --resume"):
        run(script, tmp_path)
    with pytest.raises(ValueError, match="seed was 0, not 1"):
        run(script, tmp_path, "--resume --seed 1")
    assert contents(tmp_path) == before


def test_a_model_kept_alone_is_not_overwritten(script, tmp_path):
    (tmp_path / "model.pt").write_bytes(b"precious")
    for flags in ("", "--resume"):
        with pytest.raises(ValueError, match="model.pt would be lost: choose another --out"):
            run(script, tmp_path, flags)
    assert contents(tmp_path) == {"model.pt": b"precious"}


def test_resume_refuses_other_settings_or_images_but_not_another_path(
    script, tmp_path, monkeypatch
):
    run(script, tmp_path / "a", "--epochs 2 --time-limit 0")
    with pytest.raises(ValueError, match="epochs was 2, not 3"):
        run(script, tmp_path / "a", "--epochs 3 --resume")
    other = copy.deepcopy(datasets.load("drawn-digits", image_size=16, limit=40))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="images have changed"):
        patch.setattr(datasets, "load", lambda *args, **kwargs: other)
        other.train.images[0, 0, 0, 0] += 1
        run(script, tmp_path / "a", "--epochs 2 --resume")
    assert run(
        script, (tmp_path / "a").rename(tmp_path / "b"), "--epochs 2 --resume --data-dir elsewhere"
    )


def test_a_non_finite_loss_stops_the_run(script, tmp_path):
    with pytest.raises(ValueError, match="not finite in epoch 1.*lower --lr"):
        run(script, tmp_path, "--lr 1e30")
    assert not contents(tmp_path)


def test_foreign_files_are_refused(script, tmp_path):
    other = "inbiased" if script is entropic_aug else "entropic_aug"
    for saved, message in [
        ({"weight": torch.ones(1)}, f"not written by {script.__name__}.py"),
        ({"script": other, "format_version": 1}, f"not written by {script.__name__}.py"),
        ({"script": script.__name__, "format_version": 99}, "newer"),
    ]:
        torch.save(saved, tmp_path / "model.pt")
        with pytest.raises(ValueError, match=message):
            script.load_model(tmp_path)
    (tmp_path / "model.pt").write_bytes(b"not a model")
    with pytest.raises(ValueError, match="damaged"):
        script.load_model(tmp_path)


def test_the_data_flags_reach_the_data(script, tmp_path):
    result = run(script, tmp_path, "--counter-examples 0.5 --label-noise 0.2 --holdout")
    options = {"holdout": True, "limit": 40, "counter_examples": 0.5, "label_noise": 0.2}
    assert result["data"] == datasets.load("drawn-digits", image_size=16, **options).describe()


@pytest.mark.real_data("MNIST/raw/t10k-labels-idx1-ubyte")
def test_validation_accuracy_is_on_the_biased_images(script, tmp_path, data_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("real").symlink_to(data_dir)
    flags = "--dataset colored-mnist-mean --data-dir real --preset fast --method plain"
    result = run(script, tmp_path / "run", f"{flags} --limit 1000")
    assert result["val_accuracy"] > 90 and result["test_accuracy"] < 70


@pytest.mark.slow
@pytest.mark.parametrize("source", ["resnet.pth", "resnet.safetensors", "imagenet"])
def test_pretrained_weights(script, tmp_path, monkeypatch, source):
    resnet = torchvision.models.resnet18().eval()
    monkeypatch.chdir(tmp_path)
    if source == "imagenet":  # torchvision finds its download in the cache
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        (tmp_path / "hub/checkpoints").mkdir(parents=True)
        torch.save(resnet.state_dict(), "hub/checkpoints/resnet18-f37072fd.pth")
    else:
        (torch.save if source.endswith("pth") else save_file)(resnet.state_dict(), source)
    flags = "--arch resnet18 --lr 0 --limit 10" + " --width 0.1" * (script is entropic_aug)
    run(script, tmp_path / "run", f"{flags} --image-size 16 --weights {source}")
    stems = [w for name, w in weights(tmp_path / "run").items() if w.shape == (64, 3, 7, 7)]
    assert len(stems) == 2 and all(torch.equal(stem, resnet.conv1.weight) for stem in stems)

    model, seen = script.load_model(tmp_path / "run"), []
    stem = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.ones(1, 3, 16, 16))
    assert seen[0][0, :, 0, 0].tolist() == pytest.approx([2.249, 2.429, 2.640], abs=1e-3)


def test_wrong_weights_are_refused(script, tmp_path):
    torch.save({"conv1.weight": torch.ones(64, 3, 7, 7)}, tmp_path / "partial.pth")
    (tmp_path / "page.pth").write_text("<html>quota exceeded</html>")
    for name in ("partial.pth", "page.pth", "absent.pth"):
        with pytest.raises(ValueError, match=f"cannot load --weights .*{name}"):
            run(script, tmp_path / "run", f"--arch resnet18 --weights {tmp_path / name}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "script, flags, message",
    [
        *((script, *mistake) for script in SCRIPTS for mistake in MISTAKES),
        (inbiased, "--method shape --adversarial madry", "--method shape has none"),
        (inbiased, "--adversarial madry --eps 0.031", "give 8"),
        (inbiased, "--eps 4", "--eps does nothing without --adversarial"),
        (entropic_aug, "--preset paper --arch lenet --leak 0.5", "--leak does nothing without"),
        (entropic_aug, "--preset paper --decoys 8", "--decoys does nothing without a --gate"),
        (entropic_aug, "--method no-disentanglement --nu 3", "--nu does nothing without hybrids"),
        (entropic_aug, "--dataset cifar10 --arch lenet --gate 0.1", "--gate needs"),
        (entropic_aug, "--alpha -1", "--alpha must be 0 or more"),
        (entropic_aug, "--arch lenet --image-size 8", "16 or more"),
        (entropic_aug, "--dataset bar --arch lenet", "--weights none"),
        (entropic_aug, "--method no-entropy --entropy-weight 1", "has no --entropy-weight"),
        (entropic_aug, "--method no-disentanglement --train-on-hybrids", "no hybrids"),
        (entropic_aug, "--decoder-momentum 9", "must be below 1"),
        (entropic_aug, "--decoder-batch 1", "needs two images"),
    ],
)
def test_mistakes_get_a_message(script, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(sys, "argv", ["script.py", "--out", str(tmp_path), *flags.split()])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    with pytest.raises(SystemExit) as stop:
        script.main()
    *usage, line = (capsys.readouterr().err or stop.value.code).splitlines()
    assert len(usage) <= 1
    assert stop.value.code and re.search(message, line)
    assert not contents(tmp_path)


@pytest.fixture
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_folders(Path("pets"), classes=("cat", "dog", "fox"))


@pytest.mark.parametrize("size", [9, 18, 21])
@pytest.mark.parametrize(
    "script, arch",
    [
        (inbiased, "convnet"),
        *((entropic_aug, f"{a} --width 0.1") for a in ("stridenet", "resnet18")),
    ],
)
def test_a_folder_trains_at_any_size(script, pets, arch, size):
    run(script, "run", f"--dataset pets --arch {arch} --image-size {size}")
    model = script.load_model("run")
    assert (model.classes, model.image_size) == (["cat", "dog", "fox"], size)
    assert model(datasets.read_image(pets / "test/cat/0.png", size)[None] / 255).shape == (1, 3)


def test_a_memory_mapped_set_trains_like_a_resident_one(script, pets, monkeypatch):
    run(script, "resident", "--dataset pets --epochs 2")
    monkeypatch.setattr(datasets, "LARGE", 0)
    run(script, "mapped", "--dataset pets --epochs 2")
    torch.testing.assert_close(weights(Path("mapped")), weights(Path("resident")), rtol=0, atol=0)


def test_a_run_follows_its_images_to_another_folder_but_not_other_images(script, pets):
    run(script, "run", "--dataset pets --epochs 2 --time-limit 0")
    make_folders(Path("other"), classes=("cat", "dog", "fox"), count=6)
    for moved in ("moved", "moved-again"):  # unfinished, and then finished
        pets = pets.rename(moved)
        with pytest.raises(ValueError, match="images have changed"):
            run(script, "run", "--dataset other --epochs 2 --resume")
        assert run(script, "run", f"--dataset {moved} --epochs 2 --resume")


def test_the_folder_alone_is_enough_to_resume(script, pets):
    run(script, "run", "--dataset pets --epochs 2 --lr 0.125 --holdout --time-limit 0")
    config = run(script, "run", "--resume", size="")["config"]
    assert (config["dataset"], config["lr"], config["holdout"]) == (
        str(pets.resolve()),
        0.125,
        True,
    )


def test_balance_classes_reaches_the_batches(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folders(Path("pets"), count=60)
    for i in range(1, 60):
        Path(f"pets/train/cat/{i}.png").unlink()
    seen = batches_seen(script, monkeypatch)
    run(script, "run", "--dataset pets --limit 100 --balance-classes")
    assert 20 < (torch.cat([y for _, y in seen]) == 0).sum() < 41  # of 61


def test_balance_groups_draws_each_pair_of_a_class_and_a_group_as_often(script, pets, monkeypatch):
    labels = torch.tensor([0] * 190 + [1] * 210)
    groups = (torch.arange(400) >= 180) ^ (torch.arange(400) // 10 == 19)
    groups[190:200] = False  # so the pairs have 180, 10, 10 and 200 images
    images = (255 * groups).byte()[:, None, None, None].expand(-1, 3, 8, 8)
    split = datasets.Split(images, labels, groups.long())
    seen = batches_seen(script, monkeypatch)
    size = "--method plain --epochs 1 --crop-padding 0 --no-find-copies --balance-groups"
    run(script, "run", size=size, data=datasets.Data(["a", "b"], split, None, split))
    drawn = [2 * y + (x["rgb"] if script is inbiased else x)[:, 0, 0, 0].long() for x, y in seen]
    assert torch.cat(drawn).bincount().tolist() == pytest.approx([100] * 4, abs=30)
    with pytest.raises(ValueError, match="needs a list with a `group` column"):
        run(script, "other", "--dataset pets --balance-groups")


def test_a_checkpoint_is_written_at_most_every_30_seconds_and_on_stopping(
    script, pets, monkeypatch
):
    epochs, save = [], script.save
    monkeypatch.setattr(script, "save", lambda *a: epochs.append(len(a[4])) or save(*a))
    monkeypatch.setattr(script, "SAVE_EVERY", 1e9)
    run(script, "seldom", "--epochs 4")
    monkeypatch.setattr(script, "SAVE_EVERY", 0)
    run(script, "often", "--epochs 3")
    assert epochs[:5] == [1, 4, 1, 2, 3] and len(curve(Path("seldom"))) == 4


def test_a_run_opens_with_its_settings_and_says_if_it_mirrors(script, pets, capsys):
    for flag in ("--flip", "--no-flip"):
        run(script, flag[2:], f"--dataset pets --lr 0.125 {flag}")
        opening = capsys.readouterr().out.partition("epoch 1,")[0]
        assert "lr=0.125" in opening and ("add --no-flip" in opening) == (flag == "--flip")


def test_only_a_refusal_loses_its_traceback(script, pets, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", *TINY.split()])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    monkeypatch.setattr(datasets, "accuracy", lambda *_: int("a fault of ours"))
    with pytest.raises(ValueError, match="a fault of ours"):
        script.main()


def test_the_help_has_a_usage_an_example_and_each_preset(script):
    parser = script.make_parser()
    text = parser.format_help()
    assert text.startswith("usage:") and f"python {script.__name__}.py --dataset" in text
    assert all(name in parser.epilog for name in ("paper", "fast", "pretrained"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(script, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(script, tmp_path, "--epochs 2 --time-limit 0")
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left.*--resume"):
        patch.setattr(os, "fsync", full)
        run(script, tmp_path, "--epochs 2 --resume")
    assert contents(tmp_path) == before
    assert run(script, tmp_path, "--epochs 2 --resume")


def test_a_damaged_checkpoint_is_refused_and_kept(script, tmp_path):
    run(script, tmp_path, "--epochs 2 --time-limit 0")
    whole = (tmp_path / "checkpoint.pt").read_bytes()
    stem = next(iter(weights(tmp_path).values())).permute(0, 2, 3, 1).numpy().tobytes()
    one_weight_changed = whole.replace(stem, bytes(4) + stem[4:])
    for content in (whole[:-99], one_weight_changed, (tmp_path / "model.pt").read_bytes()):
        (tmp_path / "checkpoint.pt").write_bytes(content)
        with pytest.raises(ValueError, match="checkpoint.pt is damaged"):
            run(script, tmp_path, "--epochs 2 --resume")
        assert (tmp_path / "checkpoint.pt").read_bytes() == content


def test_ctrl_c_and_the_time_limit_say_how_to_go_on(script, pets, monkeypatch, capsys):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    flags = f"script.py --dataset pets --method plain {TINY} --epochs 2 --time-limit 0 --resume"
    monkeypatch.setattr(sys, "argv", flags.split())
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    script.main()
    assert "same command with --resume" in capsys.readouterr().out
    monkeypatch.setattr(torch.Tensor, "backward", interrupt)
    with pytest.raises(SystemExit, match="same command with --resume"):
        script.main()
    assert len(curve(Path("runs/pets-plain-0"))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--preset paper", "--preset fast"])
@pytest.mark.parametrize("first, then", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(script, tmp_path, flags, first, then):
    run(script, tmp_path, f"{flags} --epochs 2 --device {first} --time-limit 0")
    assert (
        run(script, tmp_path, f"{flags} --epochs 2 --device {then} --resume")["config"]["device"]
        == then
    )
    assert {tensor.device.type for tensor in weights(tmp_path).values()} == {"cpu"}
