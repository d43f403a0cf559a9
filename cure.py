"""Try several cures for a shortcut, measure them on a few images from the field, and keep the best.

    python cure.py --dataset photos --field ten_of_each

The field is wherever the model will be used. Often nothing in a training set can tell a cure from
a cheat, but ten labelled images of each class from the field can. A frozen network turns each image
into features, once. A linear head on those takes under a second to fit, so we can afford to fit
every candidate several times, and to score it on images that it has not seen.

This method is our own, and is in neither paper. It stands on others' work:

- A new last layer on balanced data: Kirichenko, Izmailov and Wilson, "Last Layer Re-Training is
  Sufficient for Robustness to Spurious Correlations", 2023; and Idrissi et al., 2022.
- The cue offset: the product of experts of Clark, Yatskar and Zettlemoyer, 2019.
- The features: Oquab et al., "DINOv2", 2024, with the registers of Darcet et al., 2024.

The file has the features first, then the candidates, the choice among them, and the command.
benchmarks/candidates.py holds the constants against other values, on images kept for tuning.
"""

from __future__ import annotations

import argparse
import copy
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import datasets
    from toolkit import curing
    from toolkit.networks import backbones
    from toolkit.networks.fine_tuning import DINOV2_SIZE
else:
    from . import datasets
    from .toolkit import curing
    from .toolkit.networks import backbones
    from .toolkit.networks.fine_tuning import DINOV2_SIZE

__all__ = ["fit_head", "equal_weights", "cure", "parse_args", "load_model"]

# Features

READOUTS = 3


class Readouts(backbones.Attending):
    """Three means of DINOv2's patches, side by side, weighted by the class token's attention.

    The first keeps to the patches that get the most attention, and so holds little of the scene.
    The last comes from an earlier block, which still tells fine shapes apart, such as fingers.
    """

    def forward(self, images: Tensor) -> Tensor:
        vit = self.network
        earlier_block = vit.blocks[len(vit.blocks) * 3 // 4 - 1]
        outputs = []
        with earlier_block.register_forward_hook(lambda block, x, output: outputs.append(output)):
            patches, attention = backbones.attend(vit, self.normalise(images))
        earlier_patches = vit.norm(outputs[0])[:, vit.num_prefix_tokens :]

        attention = attention[:, None].float()  # N x 1 x patches
        sharper = F.normalize(attention.square(), p=1, dim=2)
        focused = sharper @ patches.float()
        attended = attention @ patches.float()
        earlier = attention @ earlier_patches.float()
        return torch.cat([focused, attended, earlier], dim=2)[:, 0]


def has_readouts(arch: str) -> bool:
    """Other networks' attention, if they have any, does not find the object."""
    return "dinov2" in arch


def build_encoder(arch: str, size: int, download: bool) -> backbones.Backbone:
    network = backbones.timm_model(arch, size, download, num_classes=0)
    config = backbones.timm_config(arch)
    kind = Readouts if has_readouts(arch) else backbones.Backbone
    encoder = kind(arch, network, backbones.Normalise(config.mean, config.std))
    return encoder.eval().requires_grad_(False)


class Classifier(nn.Module):
    """RGB images in [0, 1] -> logits."""

    # A model that was loaded from a run also has these:
    classes: list[str]
    image_size: int
    whole: bool  # oblong images were squeezed to that size, and not cropped

    def __init__(self, encoder: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))


# Heads


def equal_weights(labels: Tensor, sources: Tensor | None = None) -> Tensor:
    """Weights that sum to 1. Each class, or each pair of one and a source, has an equal share."""
    pairs = labels if sources is None else sources * (labels.max() + 1) + labels
    _, pair, sizes = pairs.unique(return_inverse=True, return_counts=True)
    return 1 / (len(sizes) * sizes[pair])


def fit_head(
    features: Tensor, labels: Tensor, weights: Tensor, offsets: Tensor, penalty: float
) -> nn.Linear:
    """Logistic regression, to convergence. The N x classes `offsets` are added to its logits.

    The offsets are there in training alone, so the head gains nothing from what they tell already.
    """
    mean = features.mean(0)
    std = features.std(0, correction=0) + 1e-3
    standardised = (features - mean) / std
    head = nn.Linear(features.shape[1], offsets.shape[1])
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    optimiser = torch.optim.LBFGS(
        head.parameters(),
        max_iter=200,
        tolerance_grad=1e-4,
        tolerance_change=1e-6,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def loss_and_gradients() -> Tensor:
        optimiser.zero_grad()
        losses = F.cross_entropy(head(standardised) + offsets, labels, reduction="none")
        loss = (weights * losses).sum() + penalty * head.weight.square().sum()
        loss.backward()
        return loss

    optimiser.step(loss_and_gradients)
    # Fold the standardisation into the head, so that it takes the features as they are.
    head.requires_grad_(False)
    head.weight.div_(std)
    head.bias.sub_(head.weight @ mean)
    return head


# The candidates


class Examples(NamedTuple):
    """A row for each training image, and then one for each field image."""

    features: Tensor
    redrawn: Tensor | None  # the features when what --masks hides comes from another image
    labels: Tensor
    is_field: Tensor
    sources: Tensor  # a number for each of a list's groups, and one for the field
    cue_beliefs: Tensor  # log p(class | border, colours, texture), and 0 for a field image
    folds: Tensor  # of the cross-validation. Copies, clips and subjects share one.


class Candidate(NamedTuple):
    """A way to fit a head. With the defaults, it is the baseline."""

    with_field: bool = False  # train on the field images too
    by_source: bool = False  # each pair of a class and a source counts equally; else each class
    field_weight: float = 1.0  # and the field's images then count so many times as much
    cue_offset: float = 0.0  # the share of the cues' log-probabilities that is added to the logits
    focused: bool = False  # use the first of the readouts alone
    masked: bool = False


BASELINE = "baseline"
USUAL_CURE = "reweighted"
MASKS = "masks"
REWEIGHTED = Candidate(with_field=True, by_source=True, field_weight=3.0)
# These are tried when there are field images or groups to measure them on.
MEASURED = {
    BASELINE: Candidate(),
    "field images added": Candidate(with_field=True),
    USUAL_CURE: REWEIGHTED,
    "quarter cue offset": REWEIGHTED._replace(cue_offset=0.25),
    MASKS: REWEIGHTED._replace(masked=True),
}
# These are tried when there are neither. The strongest cure comes last.
UNPROVEN = {
    BASELINE: Candidate(),
    "focused": Candidate(focused=True),
    "half cue offset, focused": Candidate(cue_offset=0.5, focused=True),
    MASKS: Candidate(masked=True),
}
PENALTY = 0.01  # on the squared weights
STRONG_PENALTY = 0.1  # where a few images weigh as much as all the rest, and could be memorised
UNREDRAWN = 0.2  # of the weight, with masks. Real images have no seams, and masks can be wrong.


def fit(candidate: Candidate, examples: Examples, rows: Tensor) -> nn.Linear:
    """The candidate's head, from the examples that the boolean `rows` pick."""
    if not candidate.with_field:
        rows = rows & ~examples.is_field
    features = examples.features[rows]
    labels = examples.labels[rows]
    weights = equal_weights(labels, examples.sources[rows] if candidate.by_source else None)
    weights[examples.is_field[rows]] *= candidate.field_weight
    weights /= weights.sum()
    offsets = candidate.cue_offset * examples.cue_beliefs[rows]
    penalty = STRONG_PENALTY if candidate.by_source else PENALTY

    if candidate.masked:  # each image comes twice: as it is, and redrawn
        assert examples.redrawn is not None
        features = torch.cat([features, examples.redrawn[rows]])
        weights = torch.cat([UNREDRAWN * weights, (1 - UNREDRAWN) * weights])
        labels = labels.repeat(2)
        offsets = offsets.repeat(2, 1)

    width = features.shape[1]
    used = width // READOUTS if candidate.focused else width
    head = fit_head(features[:, :used], labels, weights, offsets, penalty)
    head.weight = nn.Parameter(F.pad(head.weight, [0, width - used]), requires_grad=False)
    head.in_features = width
    return head


def cross_validate(candidate: Candidate, examples: Examples, features: Tensor) -> Tensor:
    """For each example, whether a head fitted to the other folds is right on these features."""
    hits = torch.zeros(len(examples.labels), dtype=torch.bool)
    for fold in examples.folds.unique():
        held_out = examples.folds == fold
        head = fit(candidate, examples, ~held_out)
        hits[held_out] = head(features[held_out]).argmax(1) == examples.labels[held_out]
    return hits


# The choice. `hits` has what `cross_validate` gave for each candidate. Accuracies are in percent.

CLEAR_LEAD = 1.0  # points by which any other candidate must beat the baseline and the usual cure
TOLERATED_LOSS = 7.0  # points of accuracy on the training set's own images, for a gain in the field
HARM = 2.0  # points that an unproven cure may cost on held-out images,
HARM_TO_A_CLASS = 10.0  # and on those of any one class
EXCUSED = 0.33  # of what the baseline loses on redrawn images, that masks may cost on real ones
TELLING_CUES = 0.5  # of the way from guessing to certainty, for the cues to suggest a shortcut


def balanced(hits: Tensor, labels: Tensor, sources: Tensor | None = None) -> float:
    """The mean of the accuracies on each class, or on each pair of a class and a source."""
    return 100 * float((equal_weights(labels, sources) * hits).sum())


def excuse_masks(hits: dict[str, Tensor], examples: Examples) -> dict[str, Tensor]:
    """The hits to choose by, in which the masks are let off some of their cost in each class.

    Held-out images share the shortcut, so even perfect masks lose to the baseline on them. But they
    cost far less than the baseline loses when those images are redrawn.
    """
    if examples.redrawn is None:
        return hits
    baseline_hits = hits[BASELINE].float()
    redrawn_hits = cross_validate(Candidate(), examples, examples.redrawn).float()
    excused = hits[MASKS].float()
    for label in examples.labels.unique():
        own = (examples.labels == label) & ~examples.is_field
        cost = (baseline_hits - excused)[own].mean()
        reliance = (baseline_hits - redrawn_hits)[own].mean()
        excused[own] += torch.minimum(cost, EXCUSED * reliance).clamp(min=0)
    return hits | {MASKS: excused}


def merit(hits: Tensor, baseline_hits: Tensor, examples: Examples, rows: Tensor) -> float:
    """The mean of the accuracies on the set's own images and on the field's.

    The field alone would not do: a head that had learned the shortcut backwards would win there.
    """
    own = rows & ~examples.is_field
    field = rows & examples.is_field
    labels = examples.labels
    own_accuracy = balanced(hits[own], labels[own], examples.sources[own])
    if not field.any():
        return own_accuracy
    field_accuracy = balanced(hits[field], labels[field])
    loss = balanced(baseline_hits[own], labels[own]) - balanced(hits[own], labels[own])
    return (own_accuracy + field_accuracy) / 2 - max(loss - TOLERATED_LOSS, 0)


def choose_measured(hits: dict[str, Tensor], examples: Examples, rows: Tensor) -> str:
    """The candidate that does best on these rows. A tie goes to the earlier, which is plainer."""
    merits = {name: merit(hits[name], hits[BASELINE], examples, rows) for name in hits}
    merits[BASELINE] += CLEAR_LEAD  # on so few images, a small lead is mostly luck
    merits[USUAL_CURE] += CLEAR_LEAD
    return max(merits, key=lambda name: round(merits[name], 3))


def hits_of_the_choice(
    hits: dict[str, Tensor], excused: dict[str, Tensor], examples: Examples
) -> Tensor:
    """The winner's own score flatters it. So each fold is answered by the other folds' winner."""
    fair_hits = torch.zeros_like(hits[BASELINE])
    for fold in examples.folds.unique():
        held_out = examples.folds == fold
        winner = choose_measured(excused, examples, ~held_out)
        fair_hits[held_out] = hits[winner][held_out]
    return fair_hits


def cues_tell_the_classes(examples: Examples) -> bool:
    class_count = examples.cue_beliefs.shape[1]
    guessing = 100 / class_count
    cue_accuracy = balanced(examples.cue_beliefs.argmax(1) == examples.labels, examples.labels)
    return cue_accuracy > guessing + TELLING_CUES * (100 - guessing)


def does_harm(hits: Tensor, baseline_hits: Tensor, labels: Tensor) -> bool:
    lost = 100 * (baseline_hits.float() - hits.float())
    by_class = torch.stack([lost[labels == label].mean() for label in labels.unique()])
    return bool(by_class.mean() > HARM or by_class.max() > HARM_TO_A_CLASS)


def choose_unproven(hits: dict[str, Tensor], labels: Tensor) -> str:
    """The strongest cure that does no harm. Images that share the shortcut can show no more."""
    harmless = [name for name in hits if not does_harm(hits[name], hits[BASELINE], labels)]
    return harmless[-1]


def candidates_for(examples: Examples, is_measured: bool, arch: str) -> dict[str, Candidate]:
    """Those that can be fitted to these examples, and that would not repeat another."""
    has_evidence = is_measured or cues_tell_the_classes(examples)
    candidates: dict[str, Candidate] = {}
    for name, candidate in (MEASURED if is_measured else UNPROVEN).items():
        if not has_readouts(arch):
            candidate = candidate._replace(focused=False)
            name = name.removesuffix(", focused")
        if not examples.is_field.any():
            candidate = candidate._replace(with_field=False)
        is_possible = examples.redrawn is not None if candidate.masked else has_evidence
        if name == BASELINE or (is_possible and candidate not in candidates.values()):
            candidates[name] = candidate
    return candidates


# The command


def make_examples(images: curing.Images, store: curing.FeatureStore, seed: int) -> Examples:
    features = store.of_images(images.data.train.images, "training images")
    redrawn = None
    if images.masks is not None:
        redrawn = store.of_batches(images.redrawn, len(features), "redrawn images")
    cue_beliefs = images.cue_beliefs()

    if images.field:
        field_features = store.of_images(images.field.images, "field images")
        features = torch.cat([features, field_features])
        cue_beliefs = F.pad(cue_beliefs, [0, 0, 0, len(field_features)])
        if redrawn is not None:
            redrawn = torch.cat([redrawn, field_features])
    folds = images.folds(seed)
    return Examples(
        features, redrawn, images.labels, images.is_field, images.sources, cue_beliefs, folds
    )


def open_store(encoder: nn.Module, args: argparse.Namespace) -> curing.FeatureStore:
    """It has a copy of the encoder, so that the saved models keep their float32 weights."""
    precision = torch.bfloat16 if args.bf16 else torch.float32
    working_copy = copy.deepcopy(encoder).to(args.device, precision)
    return curing.FeatureStore(working_copy, args.image_size, Path(args.data_dir))


def try_cures(images: curing.Images, examples: Examples, arch: str) -> curing.Trial:
    """Cross-validate the candidates, choose one, and fit it and the baseline to everything."""
    is_measured = images.checked_on is not None
    candidates = candidates_for(examples, is_measured, arch)
    hits = {}
    for name in curing.progress(candidates):
        hits[name] = cross_validate(candidates[name], examples, examples.features)
    excused = excuse_masks(hits, examples)

    all_rows = torch.ones_like(examples.is_field)
    if is_measured:
        chosen = choose_measured(excused, examples, all_rows)
        chosen_hits = hits_of_the_choice(hits, excused, examples)
    else:
        chosen = choose_unproven(excused, examples.labels)
        chosen_hits = hits[chosen]

    def fitted(name: str) -> curing.Fitted:
        candidate = candidates[name]
        head = fit(candidate, examples, all_rows)
        answers = head(examples.features).argmax(1)
        return curing.Fitted(name, head, candidate.with_field, candidate.masked, answers)

    cue_hits = examples.cue_beliefs.argmax(1) == examples.labels
    return curing.Trial(images, cue_hits, hits, chosen_hits, fitted(BASELINE), fitted(chosen))


def cure(args: argparse.Namespace) -> curing.Results:
    """Write both models and the report, and return the content of results.json."""
    started = time.monotonic()
    outputs = curing.open_outputs(args)
    images = curing.read_images(args)
    encoder = build_encoder(args.arch, args.image_size, download=True)
    store = open_store(encoder, args)
    trial = try_cures(images, make_examples(images, store, args.seed), args.arch)

    # The choice is made, and only now are the test images looked at.
    test_features = store.of_images(images.data.test.images, "test images")
    results = curing.summarise(trial, test_features, args, time.monotonic() - started)
    for folder, model in (("baseline", trial.baseline), ("chosen", trial.chosen)):
        network = Classifier(encoder, model.head)
        with outputs.write(folder) as path:
            curing.write_run(path, network, model, images, test_features, results)
    curing.write_report(outputs, results, trial)
    return results


def load_model(run_or_file: str | Path) -> Classifier:
    """A saved model on the CPU, in eval mode."""
    saved = datasets.read_saved(Path(run_or_file), "cure")
    size = saved["data"]["image_size"]
    encoder = build_encoder(saved["config"]["arch"], size, download=False)
    class_count, width = saved["networks"]["head.weight"].shape
    model = Classifier(encoder, nn.Linear(width, class_count))
    with datasets.blaming("the saved weights are another network's"):
        model.load_state_dict(saved["networks"])
    model.classes = saved["data"]["classes"]
    model.image_size = size
    model.whole = bool(saved["config"]["whole"])
    return model.eval()


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    datasets.add_source_flags(add)
    add("--field", help="a folder or list of a few labelled images from where the model is used")
    add("--masks", metavar="PATH", help="white on what to keep of each training image")
    add("--arch", default=curing.VIT, metavar="timm/NAME", help="default: DINOv2-small")
    add(
        "--image-size",
        type=datasets.at_least(16, int),
        help=f"pixels a side (default: {DINOV2_SIZE} for DINOv2, and else the network's own)",
    )
    add("--seed", type=int, default=0, help="for the folds (default: 0)")
    add("--device", help="default: cuda, else mps, else cpu")
    add(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        help="compute the features in bfloat16 (default: where the device has it)",
    )
    add("--out", type=os.path.expanduser, help="default: runs/<data set>-cure")
    args = parser.parse_args(argv)

    if not backbones.is_timm(args.arch):
        parser.error(f"--arch must be timm/NAME, such as {curing.VIT}")
    own_size = backbones.timm_config(args.arch).input_size[-1]
    args.image_size = args.image_size or (DINOV2_SIZE if has_readouts(args.arch) else own_size)
    args.dataset = datasets.locate(args.dataset, to_train=True)
    args.field = args.field and datasets.locate(args.field)
    curing.complete_flags(args)
    return args


def main() -> None:
    with datasets.command_line("To go on, run the same command.", to_lower="--image-size"):
        cure(parse_args())


if __name__ == "__main__":
    main()
