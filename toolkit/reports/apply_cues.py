"""The tests of what a model looks at: reliance on a cue, Grad-CAM, and shape bias."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Data, Split, View, datasets
from ..data.masks import kept, load_masks, made_whole, masks_checksum
from ..shortcuts.features import inner_part
from .batches import all_logits, batch_size
from .classes import CATEGORIES, category_outputs
from .inputs import Cue, ShapeBias, Swaps
from .models import NotApplicable, predict
from .notes import leave_out
from .results import (
    GradCamResult,
    HeatMaps,
    RelianceResult,
    RelianceRow,
    RelianceScores,
    ShapeBiasResult,
    SwapExamples,
)
from .runs import Model, Run, runs_of
from .scores import paired_difference
from .seeds import summarise
from .study import Study
from .testsets import TestSet, decode_for


def in_turn(labels: Tensor) -> Tensor:
    """The images' indices in a fixed order that takes the classes in turn, to show the first."""
    return datasets.positions(labels).argsort(stable=True)


# Reliance

FEWEST_IMAGES = 20  # for an interval
LEAST_DROP = 10  # points of accuracy. A smaller drop is never called reliance.
FEW_PIXELS = 0.05  # the share of the middle that resizing a mask of the border may take from it
SWAPS_SHOWN = 6


def run_with_masks(study: Study) -> Run | None:
    """The first run that was trained with masks."""
    return next((run for run in runs_of(study.models()) if run.config["masks"]), None)


def masks_path(study: Study) -> str | None:
    """--masks, or else the first masks that any run was trained with."""
    run = run_with_masks(study)
    return study.args.masks or (run.config["masks"] if run else None)


def check_runs_masks(run: Run, path: str, masks: Tensor, data_dir: Path) -> None:
    """Refuse the test images' `masks` if those that the run trained with are no longer there."""
    if run.data:
        masks = load_masks(Path(path), run.data.train, data_dir, run.data.whole)
    elif masks.shape[::3] != (1, run.data_record["image_size"]):
        return  # with neither its training images nor its one mask for all, we cannot tell
    if masks_checksum(masks) != run.data_record.get("masks_sha256"):
        raise NotApplicable(f"{path} is not as it was when {run.path} was trained: give --masks")


def widen(mask: Tensor) -> Tensor:
    """Grow the black part of a uint8 mask by a sixteenth of the side -> a mask in [0, 1]."""
    rim = mask.shape[-1] // 16
    # The darkest pixel in each window is the maximum of the negated mask, negated again.
    return -F.max_pool2d(-(mask / 255), kernel_size=2 * rim + 1, stride=1, padding=rim)


def cue_in_view(study: Study, test: TestSet, cue: str, view: View) -> Cue:
    """What `reliance` takes: the cue's name or, for "masks", the masks at this view's size."""
    path = masks_path(study)
    if cue != "masks" or path is None:
        return cue
    try:
        split = replace(test.split, images=test.images[view])
        masks = load_masks(Path(path), split, study.args.data_dir, view.whole)
    except ValueError as error:
        raise NotApplicable(f"the test images need masks too: {error}") from error
    run = run_with_masks(study)
    if run and not study.args.masks:
        check_runs_masks(run, path, masks, study.args.data_dir)
    if len(masks) == 1 and not study.args.masks:
        return widen(masks)  # a run was trained against this very swap, and would pass too easily
    return masks


def reliance_row(hits: Tensor, test: TestSet) -> RelianceRow:
    """A row's scores and verdict, from its seeds x 2 x N hits under the two swaps."""
    runs = []
    for seed_hits in hits:
        own, other = (100 * seed_hits.double().mean(1)).tolist()
        runs.append(RelianceScores(own=own, other=other, drop=own - other))
    row = summarise(runs)
    interval = paired_difference(hits[:, 0], hits[:, 1], test.split.families)["interval"]

    # A true cue, such as the sky behind planes, also costs some accuracy when it is swapped. So the
    # drop must be large: it must double the errors, or halve the lead over guessing.
    own = row["mean"]["own"]
    doubles_errors = 100 - own
    halves_lead = (own - test.size()["chance"]) / 2
    large_drop = max(min(doubles_errors, halves_lead), LEAST_DROP)
    beyond_chance = interval[0] > 0
    relies = beyond_chance and row["mean"]["drop"] >= large_drop
    return RelianceRow(**row, interval=interval, relies=relies, relies_more_than=[])


def rank_reliance(rows: dict[str, RelianceRow], hits: dict[str, Tensor], test: TestSet) -> None:
    """Fill in each row's `relies_more_than`. Two drops are compared on the same swapped images."""
    drops = {name: each[:, 0].double() - each[:, 1].double() for name, each in hits.items()}
    for name, other in permutations(rows, 2):
        low, _ = paired_difference(drops[name], drops[other], test.split.families)["interval"]
        if low > 0 and rows[name]["interval"][0] > 0:
            rows[name]["relies_more_than"].append(other)


def may_hide_the_object(study: Study, test: TestSet) -> bool:
    """Whether the masks hide more than the border, and nobody drew them around each object."""
    path = Path(str(masks_path(study)))
    view = study.models()[0].view
    split = replace(test.split, images=test.images[view])
    masks = load_masks(path, split, study.args.data_dir, view.whole)
    is_found = made_whole(path) is not None
    if len(masks) > 1 and not is_found:
        return False
    hidden_inside = ~kept(masks)[..., inner_part(view.size)]
    return bool(hidden_inside.float().mean() > FEW_PIXELS)


def swap_examples(
    study: Study, test: TestSet, name: str, swaps: Swaps, cue: Cue
) -> SwapExamples | None:
    """Images that a row's first model got right, until they had the cue of another class."""
    model = study.rows[name][0]
    targets = test.targets(model)
    donors = swaps["donors"][1]
    right_with_own_cue = swaps["answers"][0] == targets
    named_the_donor = swaps["answers"][1] == targets[donors]
    followed = right_with_own_cue & named_the_donor
    order = in_turn(test.split.labels)
    shown = order[followed[order]][:SWAPS_SHOWN]
    if len(shown) == 0:
        return None

    images = test.images[model.view]
    return SwapExamples(
        model=name,
        images=images[shown],
        donors=images[donors[shown]],
        swapped=study.measures.swap(images, shown, donors[shown], cue),
        classes=test.class_names(shown),
        donor_classes=test.class_names(donors[shown]),
    )


def reliance_test(study: Study, cue: str) -> None:
    """The accuracy that is lost when the "border", "colours" or "masks" are another class's."""
    test = study.sample()
    if test.planted:  # its own test images have no shortcut to swap
        test = study.sample(biased_test=True)
    if len(test.split) < FEWEST_IMAGES:
        raise NotApplicable(f"{len(test.split)} test images are too few for an interval")
    cues = {view: cue_in_view(study, test, cue, view) for view in test.images}

    swaps = {}
    for model in study.models():
        view = model.view
        swaps[model] = study.measures.reliance(
            model.network,
            test.images[view],
            test.split.labels,
            cues[view],
            batch_size(view, study.args),
        )
    hits = {}
    for name, row in study.rows.items():
        hits[name] = torch.stack([swaps[model]["answers"] == test.targets(model) for model in row])
    rows = {name: reliance_row(hits[name], test) for name in hits}
    rank_reliance(rows, hits, test)

    most_reliant = max(rows, key=lambda name: rows[name]["mean"]["drop"])
    model = study.rows[most_reliant][0]
    examples = swap_examples(study, test, most_reliant, swaps[model], cues[model.view])
    if examples:
        study.pictures.reliance[cue] = examples
    result = RelianceResult(
        **test.size(),
        biased=test.planted,
        may_hide_the_object=cue == "masks" and may_hide_the_object(study, test),
        models=rows,
    )
    study.results.setdefault("reliance", {})[cue] = result


# Grad-CAM

MAPS_SHOWN = 8


def grad_cam_test(study: Study) -> None:
    """Maps of a few images, for each row's first seed. A model with no map is left out alone."""
    args = study.args
    test = study.sample()
    shown = in_turn(test.split.labels)[:MAPS_SHOWN]
    result = GradCamResult(answers={}, correct={}, map_size={}, classes=test.class_names(shown))
    for name, row in study.rows.items():
        model = row[0]
        images = test.images[model.view][shown].to(args.device) / 255
        layer = None
        if args.layer and not model.run:
            layer = f"network.{args.layer}"  # a --model lies inside a `Foreign`, under this name
        try:
            evidence = study.measures.evidence(model.network, images, layer)
        except NotApplicable as reason:
            was_asked_for = "gradcam" in args.tests
            leave_out(study.results, f"gradcam of {name}", str(reason), failed=was_asked_for)
            continue

        guesses = predict(model.network, images).argmax(1)
        result["answers"][name] = [model.classes[guess] for guess in guesses]
        result["correct"][name] = (guesses == test.targets(model)[shown]).tolist()
        result["map_size"][name] = list(evidence.shape[1:])
        enlarged = study.measures.enlarge(evidence, images)
        study.pictures.gradcam[name] = HeatMaps(images.cpu(), enlarged.cpu())

    if study.pictures.gradcam:
        study.pictures.gradcam_images = list(test.largest()[shown])
        study.results["gradcam"] = result


# Shape bias

CUE_CONFLICT = "cue-conflict"  # Geirhos et al.'s set. A label is a shape, and a group a texture.


def shapes_and_textures(data: Data, split: Split) -> tuple[list[str], list[str]]:
    assert split.groups is not None
    shapes = [data.classes[label] for label in split.labels]
    textures = [data.groups[group] for group in split.groups]
    return shapes, textures


def read_cue_conflict(study: Study, categories: list[str]) -> tuple[Data, Split]:
    """The set, and those of its images whose shape and texture are both among the categories."""
    data_dir = study.args.data_dir
    if not datasets.present(data_dir, CUE_CONFLICT):
        command = f"{datasets.BY_HAND[CUE_CONFLICT]} {data_dir / CUE_CONFLICT}"
        raise NotApplicable(f"the cue-conflict images are absent: {command}")
    data = study.sources.read(CUE_CONFLICT)

    shapes, textures = shapes_and_textures(data, data.test)
    known = []
    for shape, texture in zip(shapes, textures, strict=True):
        known.append(shape in categories and texture in categories)
    if not any(known):
        raise NotApplicable("no cue-conflict image has two classes that the models know")
    return data, data.test[torch.tensor(known)].at_most(study.args.limit)


def shape_bias_test(study: Study) -> None:
    models = study.models()
    outputs = {model: category_outputs(model.classes) for model in models}
    categories = []
    for category in CATEGORIES:
        if all(category in outputs[model] for model in models):
            categories.append(category)
    if len(categories) < 2:
        raise NotApplicable("it needs ImageNet models, or classes such as bird, cat and dog")

    data, split = read_cue_conflict(study, categories)
    shapes, textures = shapes_and_textures(data, split)
    images = decode_for(models, split, CUE_CONFLICT, study.args.data_dir)
    logits = all_logits(models, images, study.args)

    def score(model: Model) -> ShapeBias:
        """A model's answer is the category whose classes have the highest mean probability."""
        probabilities = logits[model].double().softmax(1)
        means = [probabilities[:, outputs[model][category]].mean(1) for category in categories]
        answers = [categories[best] for best in torch.stack(means).argmax(0)]
        return study.measures.shape_bias(answers, shapes, textures)

    study.results["shape_bias"] = ShapeBiasResult(
        images=len(split), categories=categories, models=study.score_rows(score)
    )
