"""cure.py gives only a verdict that its images can give, and its models are runs like any other."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from comparing import compare, open_study
from photographs import cures
from PIL import Image
from stripes import LABELS, scenes, write
from torch import nn
from torchvision.transforms.functional import to_pil_image

import cure
import diagnose
import evaluate
import inbiased
from toolkit import curing
from toolkit.curing import opening

SMALL = "--arch timm/test_resnet.r160_in1k --image-size 32"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)


def run(flags="", network=SMALL, out="--out cured"):
    argv = f"--dataset set {out} --device cpu --no-bf16 {network} {flags}".split()
    return cure.cure(cure.parse_args(argv))


def write_field(count=20, classes="ab", grounds=1 - LABELS, root="field"):
    """By default, each class stands on the other's ground."""
    for i, image in enumerate(scenes(grounds)[:count]):
        folder = Path(root, classes[i % len(classes)])
        folder.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / f"{i}.png")


def write_list(name, folder, header="path,label", more=lambda path: "", label=lambda name: name):
    paths = sorted(Path(folder).rglob("*.png"))
    lines = [f"{path},{label(path.parent.name)}{more(path)}" for path in paths]
    Path(name).write_text("\n".join([header, *lines]))


def examples_with(shortcut_in_field, count=200, field=40):
    """Five features tell the class faintly, and ten tell it loudly in training."""
    labels = torch.arange(count + field) % 2
    is_field = torch.arange(count + field) >= count
    shortcut = torch.where(is_field, shortcut_in_field(labels), labels)
    features = torch.randn(len(labels), 15)
    features[:, :5] += 2 * labels[:, None]
    features[:, 5:] += 6 * shortcut[:, None]
    beliefs = torch.zeros(len(labels), 2)
    return cure.Examples(features, None, labels, is_field, (~is_field).long(), beliefs)


def check_of(count, cues_right=False, families=None):
    families = torch.arange(count) if families is None else families
    return curing.Check(list("ab" * (count // 2)), families, torch.full([count], cues_right), 2)


def test_each_pair_of_a_class_and_a_source_weighs_the_same():
    weights = cure.equal_weights(torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 0, 0]))
    torch.testing.assert_close(weights, torch.tensor([1, 1, 2, 1, 1]) / 6)


def test_a_head_is_fitted_until_its_gradient_vanishes():
    features = torch.randn(100, 4) * torch.tensor([1, 10, 100, 0.1]) + 5
    labels = torch.randint(3, (100,))
    weights = cure.equal_weights(labels)
    head = cure.fit_head(features, labels, weights, torch.zeros(100, 3), penalty=0)
    errors = weights[:, None] * (head(features).softmax(1) - F.one_hot(labels))
    standardised = (features - features.mean(0)) / features.std(0)
    assert (standardised.T @ errors).abs().max() < 2e-3


def test_a_head_learns_nothing_that_the_offsets_tell():
    labels = torch.arange(100) % 2
    features = labels[:, None] + 0.1 * torch.randn(100, 1)
    weights = cure.equal_weights(labels)
    heads = [cure.fit_head(features, labels, weights, k * F.one_hot(labels), 0.01) for k in (0, 10)]
    assert heads[1].weight.abs().max() < heads[0].weight.abs().max() / 50


def test_the_cure_learns_the_field_and_keeps_the_own_images():
    examples = examples_with(lambda labels: 1 - labels)
    recipe = cure.Recipe(with_field=True, reweighted=True)
    folds = torch.where(examples.is_field, torch.arange(240) // 2 % 5, -1)
    assert cure.cross_validate(cure.BASELINE, examples, folds).float().mean() < 0.1
    assert cure.cross_validate(recipe, examples, folds).float().mean() > 0.75
    hits = cure.fit(recipe, examples)(examples.features).argmax(1) == examples.labels
    assert hits[~examples.is_field].float().mean() > 0.9


def test_no_field_image_is_scored_by_a_head_that_saw_it():
    examples = examples_with(lambda labels: labels, field=100)
    examples = examples._replace(features=torch.randn(300, 500))  # enough to learn any labels
    folds = torch.where(examples.is_field, torch.arange(300) // 2 % 5, -1)
    hits = cure.cross_validate(cure.Recipe(with_field=True, reweighted=True), examples, folds)
    assert len(hits) == 100 and hits.float().mean() < 0.65


@pytest.mark.parametrize(
    "ours, theirs, cues_right, verdict",
    [
        (36, 20, False, "better"),
        (36, 20, True, "unproven"),
        (28, 28, False, "no better"),
        (40, 40, False, "no better"),
        (20, 30, False, "no better"),
        (31, 28, False, "unproven"),
        (40, 40, True, "unproven"),
    ],
)
def test_the_verdict_on_forty_images(ours, theirs, cues_right, verdict):
    check = check_of(40, cues_right)
    gain = check.gain(torch.arange(40) < ours, torch.arange(40) < theirs)
    assert gain["difference"] == pytest.approx(2.5 * (ours - theirs))
    assert cure.decide(gain, check) == verdict


@pytest.mark.parametrize("right", [0, 1, 28, 40])
def test_the_interval_is_the_exact_binomial_one(right):
    expected = scipy.stats.binomtest(right, 40).proportion_ci(method="exact")
    found = check_of(40).score(torch.arange(40) < right)["interval"]
    assert found == pytest.approx([100 * expected.low, 100 * expected.high])


def test_a_field_that_lacks_a_class_proves_no_gain():
    check = replace(check_of(40), absent=["c"])
    gain = check.gain(torch.arange(40) < 38, torch.arange(40) < 10)
    assert cure.decide(gain, check) == "unproven" and "no image of c" in opening.why_unproven(check)


def test_a_gain_counts_each_class_alike_and_each_subject_once():
    parts = ["a"] * 30 + ["b"] * 10
    ours = torch.ones(40, dtype=torch.bool)
    theirs = torch.arange(40) < 30
    alone = curing.Check(parts, torch.arange(40), ours, 2).gain(ours, theirs)
    in_fives = curing.Check(parts, torch.arange(40) // 5, ours, 2).gain(ours, theirs)
    assert alone["difference"] == in_fives["difference"] == pytest.approx(50)
    assert in_fives["interval"][0] < 0 < alone["interval"][0]


def test_equal_models_are_seldom_called_better():
    check = check_of(30)
    tosses = torch.rand(400, 2, 30) < 0.7
    verdicts = [cure.decide(check.gain(*pair), check) for pair in tosses]
    assert verdicts.count("better") <= 400 / 20


def with_masks(hidden):
    examples = examples_with(lambda labels: labels, count=600, field=0)
    redrawn = examples.features.clone()
    redrawn[:, hidden] = redrawn[torch.randperm(600), hidden]
    return examples._replace(redrawn=redrawn)


@pytest.mark.parametrize("hidden, cures", [(slice(5, 15), True), (slice(0, 5), False)])
def test_masks_cure_what_they_hide_and_wrong_ones_do_no_harm(hidden, cures):
    examples = with_masks(hidden)
    head = cure.fit(cure.Recipe(masked=True), examples)
    field = examples_with(lambda labels: 1 - labels, count=0, field=200)
    assert (head(examples.features).argmax(1) == examples.labels).float().mean() > 0.95
    assert ((head(field.features).argmax(1) == field.labels).float().mean() > 0.8) == cures


def test_copies_and_subjects_stay_in_one_fold():
    write("set", scenes())
    write_field(count=60)
    shutil.copy("field/a/0.png", "field/a/600.png")
    write_list("field.csv", "field", "path,label,subject", lambda path: f",{int(path.stem) // 3}")
    images = curing.read_images(cure.parse_args(f"--dataset set --field field.csv {SMALL}".split()))
    folds = images.folds(0)
    assert (folds[~images.is_field] == -1).all()
    numbers = (int(Path(name).stem) for name in images.field.names)
    fold_of = dict(zip(numbers, folds[images.is_field].tolist(), strict=True))
    assert fold_of[600] == fold_of[0] and len(set(fold_of.values())) == 10
    assert all(fold_of[i] == fold_of[i // 3 * 3] for i in range(60))


def test_the_report_opens_with_the_verdict_and_its_figures(capsys):
    write("set", scenes())
    write_field(count=40)
    results = run("--field field")
    verdict, figures, own, *_ = capsys.readouterr().out.split("\n\n")
    assert results["verdict"] == "better" and verdict.startswith("**Better** than the baseline")
    check = results["check"]
    gain = check["cure"]["accuracy"] - check["baseline"]["accuracy"]
    assert results["gain"]["difference"] == pytest.approx(gain) and f"+{gain:.0f} points" in figures
    assert f"at {min(check['chosen']['parts'].values()):.0f}%" in figures
    assert f"the chosen model {results['test']['chosen']['accuracy']:.0f}%" in own
    assert json.loads(Path("cured/results.json").read_text()) == results
    assert "In these field images too, the cues give the class away" in figures
    assert "<strong>Better</strong>" in Path("cured/report.html").read_text()


def test_with_nothing_to_go_on_there_is_no_cure(capsys):
    write("set", scenes())
    results = run()
    assert (results["verdict"], results["chosen"]) == ("unproven", "baseline")
    assert "label ten images of each class" in capsys.readouterr().out


def test_counter_examples_give_a_cure_that_is_unproven():
    images = scenes(LABELS ^ (torch.arange(120) % 13 == 0))
    images[..., 8:24, 8:24] = images[..., :16, :1]  # the stripes would be a cue themselves
    write("set", images)
    results = run()
    assert (results["verdict"], results["chosen"]) == ("unproven", "cue offset")


@pytest.mark.parametrize("is_relevant", [True, False])
def test_groups_are_a_check_only_if_they_cut_across_the_cues(is_relevant):
    grounds = LABELS ^ (torch.arange(120) % 13 == 0) if is_relevant else LABELS
    images = scenes(grounds)
    images[..., 8:24, 8:24] = images[..., :16, :1]
    write("set", images)
    groups = grounds if is_relevant else torch.arange(120) // 2 % 2
    write_list("list.csv", "set", "path,label,group", lambda path: f",g{groups[int(path.stem)]}")
    results = run("--dataset list.csv")
    assert results["checked_on"] == ("groups" if is_relevant else None)
    assert ("cannot check a cure" in " ".join(results["warnings"])) != is_relevant
    assert is_relevant or results["verdict"] == "unproven"
    if is_relevant:  # without its groups, the list would give another model
        write_list("list.csv", "set")
        with pytest.raises(ValueError, match="would be lost"):
            run("--dataset list.csv")


def test_a_field_that_shares_the_shortcut_proves_nothing(capsys):
    write("set", scenes())
    write_field(grounds=LABELS)
    assert run("--field field")["verdict"] == "unproven"
    assert "cannot tell a cheat" in capsys.readouterr().out.partition("\n")[0]


@pytest.mark.parametrize("subject", [lambda path: path.parent.name, lambda path: ""])
def test_a_class_with_one_subject_or_image_gets_a_cure_and_no_verdict(subject, capsys):
    write("set", scenes())
    write_field()
    if not subject(Path("field/a/0.png")):
        for path in sorted(Path("field/b").iterdir())[1:]:
            path.unlink()
    write_list("field.csv", "field", "path,label,subject", lambda path: f",{subject(path)}")
    results = run("--field field.csv")
    assert (results["verdict"], results["chosen"]) == ("unproven", "reweighted")
    assert "b: label several of each" in capsys.readouterr().out


@pytest.mark.parametrize("split", ["train", "test"])
def test_other_frames_of_the_sets_clips_are_left_out(split):
    grounds = F.interpolate(torch.rand(120, 3, 8, 8), 100, mode="bicubic").clamp(0, 1)
    write("set", grounds[..., :96, :96])
    later = grounds[..., :96, :96].clone()
    later[..., 46:52, 46:52] = 1 - later[..., 46:52, 46:52].round()  # so that it is no copy
    first = 30 if split == "train" else 0
    for i in range(first, first + 20):
        Path("field", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        to_pil_image(later[i]).save(f"field/{'ab'[i % 2]}/{i}.png")
    results = run("--field field")
    if split == "train":
        assert "left out 20 of the 20 field images" in " ".join(results["warnings"])
        assert (results["verdict"], results["check"]) == ("unproven", None)
    else:
        assert results["test"]["chosen"]["images"] == 10


def test_a_field_whose_labels_are_at_odds_is_refused():
    write("set", scenes())
    write_field(classes=["a", "bs"], root="plural")
    with pytest.raises(ValueError, match=r"lacks \(bs\), and lacks b: spell them alike"):
        run("--field plural")

    write_field()
    write_list("own.csv", "set", label="ab".index)
    write_list("field.csv", "field", label="ba".index)
    with pytest.raises(ValueError, match="number the classes alike"):
        run("--dataset own.csv --field field.csv")

    shutil.move("field", "set/train/field")
    with pytest.raises(ValueError, match="in the class field. Move the field out"):
        run("--dataset set/train --columns label=outer --field set/train/field")


def test_each_list_is_read_by_its_own_headers_and_from_its_own_folder():
    write("pictures/set", scenes())
    write_field()
    write_list("field.csv", "field")
    write_list("own.csv", "pictures", "path,label,who", lambda path: f",{path.stem}")
    Path("own.csv").write_text(Path("own.csv").read_text().replace("pictures/", ""))
    results = run("--dataset own.csv --images-dir pictures --columns subject=who --field field.csv")
    assert results["check"]["cure"]["images"] == 20


def test_another_field_replaces_no_model():
    write("set", scenes())
    write_field()
    write_field(root="other")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda flags: run(flags, out=""), ["--field field", "--field other"]))
    run(out="")
    run("--field field", out="")
    configs = [
        json.loads(path.read_text())["config"] for path in Path().glob("runs/*/results.json")
    ]
    assert sorted(Path(config["field"] or "").name for config in configs) == ["", "field", "other"]
    with pytest.raises(ValueError, match="is from the cure of .* with no field"):
        run("--field other", out="--out runs/set-cure-3")


def test_evaluate_knows_the_field_after_it_has_gone():
    write("set", scenes(size=64))
    for i, image in enumerate(scenes(1 - LABELS, size=64)[:60]):
        Path("wild", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(f"wild/{'ab'[i % 2]}/{i}.png")
    shutil.copytree("wild", "field", ignore=lambda _, names: [n for n in names if n[0] in "345"])
    write_list("field.csv", "field", "path,label,subject", lambda path: f",s{path.stem}")
    field_count = run("--field field.csv")["check"]["cure"]["images"]
    shutil.rmtree("field")

    for path in Path("wild").rglob("*.png"):  # no longer the very same pixels
        Image.open(path).save(path, "jpeg", quality=95, subsampling=0)
    subjects = {"50": "s0"}
    write_list("wild.csv", "wild", "path,label,subject", lambda p: f",{subjects.get(p.stem, '')}")
    found = compare("cured/chosen --ood wild.csv --tests ood")["ood"]["wild.csv"]
    assert found["copies"] == field_count + 1


def test_the_cure_is_compared_with_a_run_or_any_other_model(capsys):
    write("set", scenes())
    write_field(count=40)
    flags = "--dataset set --method plain --image-size 16 --epochs 3 --device cpu --out mine"
    inbiased.train(inbiased.parse_args(flags.split()))
    theirs = compare("mine --ood field --tests ood")["ood"]["field"]["models"]["mine"]["mean"]
    compare("mine --export")
    for source in ("mine", "out/model.pt2"):
        capsys.readouterr()
        results = run(f"--field field --model {source}")
        check = results["check"]
        assert check["model"]["accuracy"] == pytest.approx(theirs["unmasked"])
        gain = check["chosen"]["accuracy"] - check["model"]["accuracy"]
        assert results["gain"]["difference"] == pytest.approx(gain)
        assert "Your model scores" in capsys.readouterr().out
    with pytest.raises(ValueError, match="--model was trained on 40 of the field images"):
        run("--field field --model cured/chosen")
    for source in ("cured", "mien"):
        with pytest.raises((ValueError, OSError), match=f"{source}.*model.pt|no .*{source}"):
            run(f"--field field --model {source}")


def test_a_poor_model_is_called_so_with_what_to_do_next(capsys):
    write("set", torch.rand(120, 3, 32, 32))
    write_field()
    results = run("--field field", "--image-size 20")
    printed = capsys.readouterr().out
    assert results["config"]["image_size"] == 28  # two whole patches
    chosen = results["check"]["chosen"] | {"interval": [30, 70]}
    for difference, more in ((0, "within 10 points, label about 30"), (10, "size, label about 80")):
        gain = {"difference": difference, "interval": [difference - 30, difference + 30]}
        assert more in opening.more_labels(chosen, gain, check_of(20))[0]
    assert printed.startswith("**")
    _, command = opening.larger_network(results)
    assert cure.parse_args(command.split()[2:]).arch == opening.LARGER and "--field" in command


def test_what_the_report_says_of_the_larger_network_is_from_the_records():
    gain, time = cures.worth_of_the_larger_network()
    assert (round(gain), round(time)) == (opening.LARGER_GAIN, opening.LARGER_TIME)


def test_the_diagnosis_and_the_cure_say_the_same_of_the_cues(capsys):
    write("set", scenes(LABELS ^ (torch.arange(120) % 5 == 0), size=80))
    found = diagnose.diagnose(diagnose.parse_args(["--dataset", "set"]))
    assert run()["cues_alone"] == found["cues_alone"]
    sentence = f"alone name the class of {found['cues_alone']:.0f}% of the training images"
    assert capsys.readouterr().out.count(sentence) == 2


def test_the_test_images_choose_nothing():
    write("set", scenes())
    write_field()
    before = run("--field field")
    head = cure.load_model("cured/chosen").head.weight
    Path("set/test/a").rename("spare")
    Path("set/test/b").rename("set/test/a")
    Path("spare").rename("set/test/b")
    after = run("--field field")
    assert after["check"] == before["check"] and after["test"] != before["test"]
    assert cure.load_model("cured/chosen").head.weight.equal(head)


def test_an_odd_field_is_used_and_its_faults_are_named():
    write("set", scenes())
    write_field(count=6, classes=["a", "b", "zebra"])
    shutil.copy("set/train/a/30.png", "field/a/again.png")
    results = run("--field field")
    warnings = " ".join(results["warnings"])
    assert "zebra" in warnings and "again.png" in warnings
    assert results["check"]["baseline"]["images"] == 4
    for name in ("b", "zebra"):
        shutil.rmtree(f"field/{name}")
    results = run("--field field", out="")
    assert (results["absent_from_field"], results["verdict"]) == (["b"], "unproven")


def test_a_field_of_training_images_is_refused():
    write("set", scenes())
    with pytest.raises(ValueError, match="every --field image is in the training set"):
        run("--field set/train")


@pytest.mark.parametrize("network", [SMALL, "--image-size 28"])
def test_evaluate_opens_predicts_with_exports_and_looks_into_both_models(network):
    write("set", scenes())
    write_field()
    results = run("--field field", network)
    found = compare("cured/baseline cured/chosen --tests accuracy gradcam")
    assert not found["failed"] and [*Path("out").glob("*cam*.png")]
    scores = [row["mean"]["balanced"] for row in found["accuracy"]["models"].values()]
    expected = [results["test"][name]["accuracy"] for name in ("baseline", "chosen")]
    assert scores == pytest.approx(expected, abs=0.1)

    shutil.rmtree("out")
    compare("cured/chosen --predict set/test")
    with next(Path("out").glob("*.csv")).open(encoding="utf-8-sig") as file:
        hits = [Path(row["path"]).parent.name == row["class"] for row in csv.DictReader(file)]
    assert 100 * sum(hits) / len(hits) == pytest.approx(expected[1], abs=0.1)
    shutil.rmtree("out")
    compare("cured/chosen --export")
    assert [*Path().rglob("*.onnx"), *Path().rglob("*.pt2")]


def test_an_image_passes_through_the_network_once(backbone):
    write("set", scenes())
    run()
    first = sum(backbone)
    run("--seed 1", out="")
    assert 120 <= first < 130 and sum(backbone) - first < 10


class Channel(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.scale = nn.Parameter(torch.ones(1))
        self.seen = 0

    def forward(self, images):
        self.seen += len(images)
        return self.scale * images[:, self.index].flatten(1)


def test_features_are_not_reused_once_the_code_or_the_image_changes():
    images = torch.randint(256, (5, 3, 4, 4), dtype=torch.uint8)
    for index in (0, 1, 1):
        images[0] += 1
        features = curing.FeatureStore(Channel(index), 4, Path("data")).of_images(images, "")
        assert features.equal(images[:, index].flatten(1) / 255)


def test_a_pass_that_was_stopped_goes_on_from_there():
    images = torch.randint(256, (40, 3, 4, 4), dtype=torch.uint8)
    store = curing.FeatureStore(Channel(0), 4, Path("data"))

    def read(batch):
        if batch.start >= 32:
            raise KeyboardInterrupt
        return images[batch]

    with pytest.raises(KeyboardInterrupt):
        store.of_batches(read, 40, "")
    store.encoder.seen = 0
    assert store.of_images(images, "").equal(images[:, 0].flatten(1) / 255)
    assert store.encoder.seen == 8


@pytest.mark.gpu
def test_a_gpu_scores_as_the_processor_does():
    write("set", scenes())
    on_cpu = run()["test"]["baseline"]["accuracy"]
    assert run("--device cuda")["test"]["baseline"]["accuracy"] == pytest.approx(on_cpu, abs=4)


def test_a_field_with_no_labels_is_told_so():
    write("set", scenes())
    write_field()
    with pytest.raises(ValueError, match="--field: .* needs labels"):
        run("--field field/a")


def test_heads_on_one_frozen_network_share_its_pass(backbone):
    write("set", scenes())
    write("shifted", scenes(1 - LABELS))
    write_field()
    run("--field field")
    alone = compare("cured/chosen --ood shifted --tests ood gradcam")["ood"]["shifted"]
    shutil.rmtree("out")
    results = compare("cured/baseline cured/chosen --ood shifted --tests ood gradcam")
    assert results["ood"]["shifted"]["models"]["chosen"] == alone["models"]["chosen"]
    assert results["gradcam"]["answers"].keys() == {"baseline", "chosen"}

    study = open_study("cured/baseline cured/chosen")
    backbone.clear()
    evaluate.scored(study, str(Path("shifted").resolve()))
    assert sum(backbone) == 30
