"""cure.py keeps a cure only if images show it to help, and its models are runs like any other."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comparing import compare, open_study
from stripes import LABELS, scenes, write
from torch import nn
from torchvision.transforms.functional import to_pil_image

import cure
import evaluate
from toolkit import curing

SMALL = "--arch timm/test_resnet.r160_in1k --image-size 32"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)


def run(flags="", network=SMALL):
    argv = f"--dataset set --out cured --device cpu --no-bf16 {network} {flags}".split()
    return cure.cure(cure.parse_args(argv))


def write_field(count=20, classes="ab"):
    """Each class stands on the other's ground."""
    for i, image in enumerate(scenes(1 - LABELS)[:count]):
        folder = Path("field", classes[i % len(classes)])
        folder.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / f"{i}.png")


def examples_with(shortcut_in_field, count=200, field=40):
    """Five features tell the class faintly, and ten tell it loudly in training."""
    labels = torch.arange(count + field) % 2
    is_field = torch.arange(count + field) >= count
    shortcut = torch.where(is_field, shortcut_in_field(labels), labels)
    features = torch.randn(len(labels), 15)
    features[:, :5] += 2 * labels[:, None]
    features[:, 5:] += 6 * shortcut[:, None]
    folds = torch.arange(len(labels)) // 2 % 5
    beliefs = torch.zeros(len(labels), 2)
    return cure.Examples(features, None, labels, is_field, (~is_field).long(), beliefs, folds)


def choice(examples):
    candidates = cure.candidates_for(examples, is_measured=True, arch="any")
    hits = {
        name: cure.cross_validate(each, examples, examples.features)
        for name, each in candidates.items()
    }
    return cure.choose_measured(hits, examples, torch.ones_like(examples.is_field)), hits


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


def test_a_cure_is_chosen_where_the_shortcut_fails_in_the_field():
    examples = examples_with(lambda labels: 1 - labels)
    chosen, hits = choice(examples)
    assert chosen != "baseline" and hits["baseline"][examples.is_field].float().mean() < 0.1
    assert hits[chosen][examples.is_field].float().mean() > 0.75
    assert hits[chosen][~examples.is_field].float().mean() > 0.9


def test_the_baseline_is_kept_where_the_field_is_like_the_training_set():
    assert choice(examples_with(lambda labels: labels))[0] == "baseline"


def test_the_figure_for_the_field_allows_for_the_choosing():
    examples = examples_with(lambda labels: labels)
    winners = []
    allowed = []
    for _ in range(10):  # every candidate tosses coins in the field
        names = ["baseline", cure.USUAL_CURE, *"abcdefgh"]
        hits = {name: (torch.rand(240) < 0.5) | ~examples.is_field for name in names}
        winner = cure.choose_measured(hits, examples, torch.ones(240, dtype=torch.bool))
        winners.append(hits[winner][examples.is_field])
        allowed.append(cure.hits_of_the_choice(hits, hits, examples)[examples.is_field])
    assert torch.cat(winners).float().mean() > 0.58 > torch.cat(allowed).float().mean()


def test_an_unproven_cure_is_refused_if_it_harms_one_class():
    labels = torch.arange(200) % 10
    right = torch.ones(200, dtype=torch.bool)
    spoils_a_class = ~((labels == 3) & (torch.arange(200) < 30))
    assert cure.choose_unproven({"baseline": right, "cure": spoils_a_class}, labels) == "baseline"
    assert cure.choose_unproven({"baseline": right, "cure": right}, labels) == "cure"


def with_masks(hidden):
    examples = examples_with(lambda labels: labels, count=600, field=0)
    redrawn = examples.features.clone()
    redrawn[:, hidden] = redrawn[torch.randperm(600), hidden]
    return examples._replace(redrawn=redrawn)


@pytest.mark.parametrize(
    "hidden, errors, chosen",
    [(slice(5, 15), 50, "masks"), (slice(5, 15), 200, "baseline"), (slice(0, 0), 50, "baseline")],
)
def test_masks_may_cost_a_part_of_what_the_shortcut_gave(hidden, errors, chosen):
    examples = with_masks(hidden)
    hits = {"baseline": torch.ones(600, dtype=torch.bool), "masks": torch.arange(600) >= errors}
    assert cure.choose_unproven(cure.excuse_masks(hits, examples), examples.labels) == chosen


@pytest.mark.parametrize("hidden, cures", [(slice(5, 15), True), (slice(0, 5), False)])
def test_masks_cure_what_they_hide_and_wrong_ones_do_no_harm(hidden, cures):
    examples = with_masks(hidden)
    head = cure.fit(cure.Candidate(masked=True), examples, torch.ones(600, dtype=torch.bool))
    field = examples_with(lambda labels: 1 - labels, count=0, field=200)
    assert (head(examples.features).argmax(1) == examples.labels).float().mean() > 0.95
    assert ((head(field.features).argmax(1) == field.labels).float().mean() > 0.8) == cures


def test_copies_and_subjects_stay_in_one_fold():
    write("set", scenes())
    shutil.copy("set/train/a/30.png", "set/train/a/copy.png")
    lines = ["path,label,split,subject"]
    for path in Path("set").rglob("*.png"):
        subject = "" if path.stem in ("30", "copy") else int(path.stem) // 6
        lines.append(f"{path},{path.parent.name},{path.parts[1]},{subject}")
    Path("list.csv").write_text("\n".join(lines))
    images = curing.read_images(cure.parse_args(f"--dataset list.csv {SMALL}".split()))
    train = images.data.train
    folds = dict(
        zip((Path(name).stem for name in train.names), images.folds(0).tolist(), strict=True)
    )
    assert folds["30"] == folds["copy"] and len(set(folds.values())) == 5
    assert all(folds[str(i)] == folds[str(i // 6 * 6)] for i in range(36, 120))


def test_the_report_opens_with_the_baseline_in_the_field(capsys):
    write("set", scenes())
    write_field()
    results = run("--field field")
    assert capsys.readouterr().out.startswith("**In the field, the baseline scores")
    low, high = results["check"]["chosen"]["interval"]
    assert low <= results["check"]["chosen"]["accuracy"] <= high and high - low > 10
    assert json.loads(Path("cured/results.json").read_text()) == results
    assert "In the field, the baseline" in Path("cured/report.html").read_text()


def test_without_a_field_nothing_is_called_proven(capsys):
    write("set", scenes())
    assert run()["checked_on"] is None
    printed = capsys.readouterr().out
    assert "unproven" in printed and "`--field`" in printed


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
    write_field(count=4, classes=["a", "zebra"])
    shutil.copy("set/train/a/30.png", "field/a/again.png")
    results = run("--field field")
    warnings = " ".join(results["warnings"])
    assert "zebra" in warnings and "again.png" in warnings
    assert results["absent_from_field"] == ["b"] and results["check"]["baseline"]["images"] == 2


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
    run("--seed 1")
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
