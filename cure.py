"""Make a model for the field, and say whether it is better than the one that you would have had.

    python cure.py --dataset photos --field ten_of_each

The field is wherever the model will be used. Often nothing in a training set can tell a cure from
a cheat, but ten labelled images of each class from the field can. A frozen network turns each image
into features, once. A linear head on those takes under a second to fit, so we can afford to fit it
many times, and to score it on field images that it has not seen.

This method is our own, and is in neither paper. It stands on others' work:

- A new last layer on balanced data: Kirichenko, Izmailov and Wilson, "Last Layer Re-Training is
  Sufficient for Robustness to Spurious Correlations", 2023; and Idrissi et al., 2022.
- The cue offset: the product of experts of Clark, Yatskar and Zettlemoyer, 2019.
- The features: Oquab et al., "DINOv2", 2024, with the registers of Darcet et al., 2024.

The file has the features first, then the head, the verdict, and the command.
benchmarks/photographs/cures.py measures what each part of the head is worth.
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


# The head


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


class Examples(NamedTuple):
    """A row for each training image, and then one for each field image."""

    features: Tensor
    redrawn: Tensor | None  # the features when what --masks hides comes from another image
    labels: Tensor
    is_field: Tensor
    sources: Tensor  # a number for each of a list's groups, and one for the field
    cue_beliefs: Tensor  # log p(class | border, colours, texture)


class Recipe(NamedTuple):
    """How the head is fitted. With the defaults, it is the baseline."""

    with_field: bool = False  # train on the field images too
    reweighted: bool = False  # each pair of a class and a source counts equally; else each class
    masked: bool = False  # train on the redrawn images too
    cue_offset: float = 0.0  # the share of the cues' log-probabilities that is added to the logits
    focused: bool = False  # use the first of the readouts alone

    @property
    def name(self) -> str:
        parts = {"reweighted": self.reweighted, "masks": self.masked, "cue offset": self.cue_offset}
        return ", ".join(part for part, is_used in parts.items() if is_used) or "baseline"


BASELINE = Recipe()
FIELD_WEIGHT = 3.0  # how many times as much the field counts as any other source
PENALTY = 0.01  # on the squared weights
STRONG_PENALTY = 0.1  # where a few images weigh as much as all the rest, and could be memorised
UNREDRAWN = 0.2  # of the weight, with masks. Real images have no seams, and masks can be wrong.


def recipe_for(images: curing.Images, arch: str) -> Recipe:
    """The cure uses what there is to go on. With nothing, it is the baseline."""
    recipe = Recipe(
        with_field=images.field is not None,
        reweighted=images.checked_on is not None,
        masked=images.masks is not None,
    )
    # Beside field images or masks, which say more, the offset gains too little to keep.
    if images.has_counter_examples and not recipe.with_field and not recipe.masked:
        return recipe._replace(cue_offset=0.5, focused=has_readouts(arch))
    return recipe


def fit(recipe: Recipe, examples: Examples, held_out: Tensor | None = None) -> nn.Linear:
    """The head, from all the examples but those that the boolean `held_out` marks."""
    rows = torch.ones_like(examples.is_field) if held_out is None else ~held_out
    if not recipe.with_field:
        rows &= ~examples.is_field
    features = examples.features[rows]
    labels = examples.labels[rows]
    weights = equal_weights(labels)
    penalty = PENALTY
    if recipe.reweighted:
        weights = equal_weights(labels, examples.sources[rows])
        weights[examples.is_field[rows]] *= FIELD_WEIGHT
        weights /= weights.sum()
        penalty = STRONG_PENALTY
    offsets = recipe.cue_offset * examples.cue_beliefs[rows]
    offsets[examples.is_field[rows]] = 0

    if recipe.masked:  # each image comes twice: as it is, and redrawn
        assert examples.redrawn is not None
        features = torch.cat([features, examples.redrawn[rows]])
        weights = torch.cat([UNREDRAWN * weights, (1 - UNREDRAWN) * weights])
        labels = labels.repeat(2)
        offsets = offsets.repeat(2, 1)

    width = features.shape[1]
    used = width // READOUTS if recipe.focused else width
    head = fit_head(features[:, :used], labels, weights, offsets, penalty)
    # The readouts that it did not use get weights of 0, so every head takes the same features.
    head.weight = nn.Parameter(F.pad(head.weight, [0, width - used]), requires_grad=False)
    head.in_features = width
    return head


# The verdict


def cross_validate(recipe: Recipe, examples: Examples, folds: Tensor) -> Tensor:
    """Whether each example that has a fold is answered rightly by a head that never saw that fold.

    An example whose fold is -1 is always learned from, and is not scored.
    """
    answers = torch.empty_like(examples.labels)
    for fold in folds[folds >= 0].unique():
        held_out = folds == fold
        head = fit(recipe, examples, held_out)
        answers[held_out] = head(examples.features[held_out]).argmax(1)
    return (answers == examples.labels)[folds >= 0]


def decide(gain: curing.Gain, check: curing.Check) -> curing.Verdict:
    """From a model's gain over another, on the same images."""
    low, _ = gain["interval"]
    if check.too_few or check.cues_suffice:
        return "unproven"
    if low > 0:  # but a head may win here by never naming a class that these images lack
        return "unproven" if check.absent else "better"
    return "no better" if gain["difference"] <= curing.SMALL_GAIN else "unproven"


def try_the_cure(
    images: curing.Images, examples: Examples, recipe: Recipe, seed: int, rival: Tensor | None
) -> curing.Trial:
    """Fit the baseline and the cure, and judge them. `rival` has the hits of any --model."""

    def fitted(recipe: Recipe) -> curing.Fitted:
        head = fit(recipe, examples)
        answers = head(examples.features).argmax(1)
        return curing.Fitted(recipe.name, head, recipe.with_field, recipe.masked, answers)

    baseline = fitted(BASELINE)
    cure = baseline if recipe == BASELINE else fitted(recipe)
    check = images.check
    if check is None:
        return curing.Trial(images, baseline, cure, chosen=cure, verdict="unproven")

    folds = images.folds(seed)
    hits = {"cure": cross_validate(recipe, examples, folds)}
    if images.field:  # the baseline has seen none of it
        hits["baseline"] = (baseline.answers == examples.labels)[examples.is_field]
    else:
        hits["baseline"] = cross_validate(BASELINE, examples, folds)
    gain = check.gain(hits["cure"], hits["baseline"])
    verdict = decide(gain, check)
    _, high = gain["interval"]
    is_worse = high < 0 and not check.too_few
    if verdict == "no better" or is_worse:
        chosen = baseline
        hits["chosen"] = hits["baseline"]
    else:
        chosen = cure
        hits["chosen"] = hits["cure"]

    if rival is not None:  # the question is then whether our model is better than yours
        hits["model"] = rival
        gain = check.gain(hits["chosen"], rival)
        verdict = decide(gain, check)
    return curing.Trial(images, baseline, cure, chosen, verdict, hits, gain)


# The command


def make_examples(images: curing.Images, store: curing.FeatureStore) -> Examples:
    features = store.of_images(images.data.train.images, "training images")
    redrawn = None
    if images.masks is not None:
        redrawn = store.of_batches(images.redrawn, len(features), "redrawn images")
    if images.field:
        field_features = store.of_images(images.field.images, "field images")
        features = torch.cat([features, field_features])
        if redrawn is not None:
            redrawn = torch.cat([redrawn, field_features])
    return Examples(
        features, redrawn, images.labels, images.is_field, images.sources, images.cue_beliefs
    )


def open_store(encoder: nn.Module, args: argparse.Namespace) -> curing.FeatureStore:
    """It has a copy of the encoder, so that the saved models keep their float32 weights."""
    precision = torch.bfloat16 if args.bf16 else torch.float32
    working_copy = copy.deepcopy(encoder).to(args.device, precision)
    return curing.FeatureStore(working_copy, args.image_size, Path(args.data_dir))


def cure(args: argparse.Namespace) -> curing.Results:
    """Write both models and the report, and return the content of results.json."""
    started = time.monotonic()
    images = curing.read_images(args)
    curing.open_outputs(args, images)  # any refusal comes before the work
    rival = curing.hits_of_the_rival(args, images) if args.model else None
    encoder = build_encoder(args.arch, args.image_size, download=True)
    store = open_store(encoder, args)
    examples = make_examples(images, store)
    trial = try_the_cure(images, examples, recipe_for(images, args.arch), args.seed, rival)

    # The verdict is given, and only now are the test images looked at.
    test_features = store.of_images(images.data.test.images, "test images")
    results = curing.summarise(trial, test_features, args, time.monotonic() - started)
    with curing.turn_to_write(args):
        outputs = curing.open_outputs(args, images)  # another job may have finished meanwhile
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
    about = "your model, to compare in the field: a run folder, or any --model of evaluate.py"
    add("--model", metavar="SOURCE", help=about)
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
    args.image_size = backbones.in_whole_patches(args.arch, args.image_size)
    if args.model and not args.field:
        parser.error("--model is compared in the field: give --field too")
    args.dataset = datasets.locate(args.dataset, to_train=True)
    args.field = args.field and datasets.locate(args.field)
    curing.complete_flags(args)
    return args


def main() -> None:
    with datasets.command_line("To go on, run the same command.", to_lower="--image-size"):
        cure(parse_args())


if __name__ == "__main__":
    main()
