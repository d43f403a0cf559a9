"""Reliance: the accuracy that is lost when an image gets the cue of another class.

A cue is a part of an image that may give its class away.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Refusal, View, datasets
from ..data.masks import kept, load_masks, made_whole, masks_checksum, surroundings, widen
from ..shortcuts.features import inner_part
from . import Charts, Json, Paragraphs, Run, Study, TestSet, evaluate
from .leads import paired_difference

Cue = str | Tensor  # "border", "colours", or masks that are white on what stays
CUES = {"border": "the border", "colours": "the overall colours", "masks": "what is masked out"}
FEWEST_IMAGES = 20  # for an interval
LEAST_DROP = 10  # points of accuracy. A smaller drop is never called reliance.
FEW_PIXELS = 0.05  # the share of the middle that resizing a mask of the border may take from it
SWAPS_SHOWN = 6


def swap_border(images: Tensor, donors: Tensor) -> Tensor:
    """Each image's middle, inside the outer eighth of its donor."""
    height, width = images.shape[2:]
    top = round(height / 8)
    left = round(width / 8)
    rows = slice(top, height - top)
    columns = slice(left, width - left)
    swapped = donors.clone()
    swapped[:, :, rows, columns] = images[:, :, rows, columns]
    return swapped


def swap_colours(images: Tensor, donors: Tensor) -> Tensor:
    """Each image's pattern of light and dark, painted in its donor's colours."""
    lightness = F.instance_norm(images.mean(1, keepdim=True))  # with mean 0 and variance 1
    donor_lightness = F.instance_norm(donors.mean(1, keepdim=True))
    # Fit a straight line to the donor's colour against its lightness, and apply it to the image's.
    mean_colour = donors.mean((2, 3), keepdim=True)
    slope = (donors * donor_lightness).mean((2, 3), keepdim=True)
    return (mean_colour + slope * lightness).clamp(0, 1)


def swap(images: Tensor, own: Tensor, donors: Tensor, cue: Cue) -> Tensor:
    """The images at the indices `own`, in [0, 1], with the cue of those at `donors`."""
    own_images = evaluate.floats(images[own])
    donor_images = evaluate.floats(images[donors])
    if isinstance(cue, Tensor):
        cue = cue.to(images.device)
        if len(cue) == 1:  # one mask serves all the images
            return torch.where(kept(cue), own_images, donor_images)
        # The donor's object lies elsewhere than the image's, and must not come along.
        backgrounds = surroundings(donor_images, kept(cue[donors]))
        return torch.where(kept(cue[own]), own_images, backgrounds)
    if cue == "border":
        return swap_border(own_images, donor_images)
    if cue == "colours":
        return swap_colours(own_images, donor_images)
    raise Refusal(f'the cue must be "border", "colours" or a tensor of masks, not {cue!r}')


def choose_donors(labels: Tensor) -> Tensor:
    """2 x N indices: for each image, a fixed choice from its own class, and one from another."""
    shuffled = torch.randperm(len(labels), generator=datasets.seeded(0))
    donors = torch.empty(2, len(labels), dtype=torch.long)
    for label in labels.unique():
        members = shuffled[labels[shuffled] == label]
        others = shuffled[labels[shuffled] != label]
        if len(others) == 0:
            raise datasets.NotApplicable("it needs test images of two classes or more")
        draws = torch.randint(len(others), members.shape, generator=datasets.seeded(int(label)))
        donors[0, members] = members.roll(1)  # each takes the one before it
        donors[1, members] = others[draws]
    return donors


def swapped_batches(images: Tensor, donors: Tensor, cue: Cue, size: int) -> Iterator[Tensor]:
    """All the images with their first donors' cue, and then with their second donors'."""
    for row in donors:
        for batch in torch.arange(len(images)).split(size):
            yield swap(images, batch, row[batch], cue)


def reliance(
    model: nn.Module, images: Tensor, labels: Tensor, cue: Cue, batch_size: int
) -> dict[str, Tensor]:
    """See `evaluate.reliance`."""
    donors = choose_donors(labels)
    batches = swapped_batches(images, donors, cue, batch_size)
    logits = torch.cat([evaluate.predict(model, batch, batch_size) for batch in batches])
    return {"donors": donors, "answers": logits.argmax(1).view_as(donors)}


def run_with_masks(study: Study) -> Run | None:
    """The first run that was trained with masks."""
    return next((run for run in study.runs() if run.config["masks"]), None)


def masks_path(study: Study) -> str | None:
    """--masks, or else the first masks that any run was trained with."""
    run = run_with_masks(study)
    return study.args.masks or (run.config["masks"] if run else None)


def check_runs_masks(run: Run, path: str, masks: Tensor, data_dir: Path) -> None:
    """Refuse the test images' `masks` if those that the run trained with are no longer there."""
    if run.data:
        masks = load_masks(Path(path), run.data.train, data_dir, run.data.whole)
    elif masks.shape[::3] != (1, run.record["image_size"]):
        return  # with neither its training images nor its one mask for all, we cannot tell
    if masks_checksum(masks) != run.record.get("masks_sha256"):
        raise datasets.NotApplicable(
            f"{path} is not as it was when {run.path} was trained: give --masks"
        )


def cue_in_view(study: Study, test: TestSet, cue: str, view: View) -> Cue:
    """What `reliance` takes: the cue's name or, for "masks", the masks at this view's size."""
    path = masks_path(study)
    if cue != "masks" or path is None:
        return cue
    try:
        split = replace(test.split, images=test.images[view])
        masks = load_masks(Path(path), split, study.args.data_dir, view.whole)
    except ValueError as error:
        raise datasets.NotApplicable(f"the test images need masks too: {error}") from error
    run = run_with_masks(study)
    if run and not study.args.masks:
        check_runs_masks(run, path, masks, study.args.data_dir)
    if len(masks) == 1 and not study.args.masks:
        # A run was trained against this very swap, and would pass too easily. So more is hidden.
        return 1 - widen(~kept(masks), view.size // 16)
    return masks


def reliance_row(hits: Tensor, test: TestSet) -> Json:
    """A row's scores and verdict, from its seeds x 2 x N hits under the two swaps."""
    runs = []
    for seed_hits in hits:
        own, other = (100 * seed_hits.double().mean(1)).tolist()
        runs.append({"own": own, "other": other, "drop": own - other})
    row = evaluate.summarise(runs)
    interval = paired_difference(hits[:, 0], hits[:, 1], test.split.families)["interval"]

    # A true cue, such as the sky behind planes, also costs some accuracy when it is swapped. So the
    # drop must be large: it must double the errors, or halve the lead over guessing.
    own = row["mean"]["own"]
    doubles_errors = 100 - own
    halves_lead = (own - test.size()["chance"]) / 2
    large_drop = max(min(doubles_errors, halves_lead), LEAST_DROP)
    beyond_chance = interval[0] > 0
    relies = beyond_chance and row["mean"]["drop"] >= large_drop
    return row | {"interval": interval, "relies": relies, "relies_more_than": []}


def rank_reliance(rows: Json, hits: dict[str, Tensor], test: TestSet) -> None:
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


def reliance_test(study: Study, charts: Charts, cue: str) -> Paragraphs:
    """The cue is "border", "colours" or "masks"."""
    test = evaluate.sample(study)
    if test.planted:  # its own test images have no shortcut to swap
        test = evaluate.sample(study, biased_test=True)
    if len(test.split) < FEWEST_IMAGES:
        raise datasets.NotApplicable(f"{len(test.split)} test images are too few for an interval")
    cues = {view: cue_in_view(study, test, cue, view) for view in test.images}
    donors = choose_donors(test.split.labels)

    def batches(view: View) -> Iterator[Tensor]:
        images = test.images[view].to(study.args.device)  # so that a GPU does the swaps too
        return swapped_batches(images, donors, cues[view], study.batch_size(view))

    logits = evaluate.all_logits(study.models(), batches)
    answers = {model: logits[model].argmax(1).view_as(donors) for model in logits}
    hits = {}
    for name, models in study.rows.items():
        hits[name] = torch.stack([answers[model] == test.targets(model) for model in models])
    rows = {name: reliance_row(hits[name], test) for name in hits}
    rank_reliance(rows, hits, test)
    study.results.setdefault("reliance", {})[cue] = {
        **test.size(),
        "biased": test.planted,  # the test images were given the training set's planted shortcut
        "may_hide_the_object": cue == "masks" and may_hide_the_object(study, test),
        "models": rows,
    }

    lines = []
    for name, row in rows.items():
        cells = [evaluate.cell(row, key) for key in ("own", "other", "drop")]
        low, high = row["interval"]
        lines.append([name, *cells, f"{low:+.1f} to {high:+.1f}"])
    yield f"## Reliance on {CUES[cue]}"
    yield (
        f"Each of {len(test.split):,} {'biased ' if test.planted else ''}test images takes "
        f"{CUES[cue]} of another image: first from its own class, as a control for the harm of "
        "pasting, and then from another class. The drop in accuracy is the reliance."
    )
    yield evaluate.table(["Model", "Own class's", "Another class's", "Drop", "95% interval"], lines)

    # Images that the most reliant model got right, until they had the cue of another class
    name = max(rows, key=lambda name: rows[name]["mean"]["drop"])
    model = study.rows[name][0]
    followed = hits[name][0, 0] & (answers[model][1] == test.targets(model)[donors[1]])
    order = test.in_turn()
    shown = order[followed[order]][:SWAPS_SHOWN]
    if len(shown) == 0:
        return
    images = test.images[model.view]
    others = donors[1, shown]
    classes = [charts.label(label) for label in test.class_names(shown)]
    other_classes = [charts.label(label) for label in test.class_names(others)]
    wrong_answers = [f"{evaluate.WRONG} {label}" for label in other_classes]
    gallery = [
        ("Image", images[shown], classes),
        ("Other image", images[others], other_classes),
        ("Swapped", swap(images, shown, others, cues[model.view]), wrong_answers),
    ]
    yield f"Images on which the answer of {evaluate.escape(name)} followed the swap:"
    yield charts.gallery(f"reliance-{cue}", gallery)
