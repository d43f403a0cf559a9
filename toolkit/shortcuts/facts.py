"""Put a suspected cue in plain words, with counts that a person can check against their files.

We ask many yes-or-no questions of the training images, and report the one whose answers differ
most between some class and the rest. The facts explain a suspicion, and never raise one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import Data
from .features import inner_part, read_facts, resized
from .marks import Mark
from .results import Cue, Fact

COMMON_VALUES = 16  # of a kind of value, such as a size, are asked about
CUTS = 16  # of a measure, such as brightness, are tried
LEAST_GAP = 0.4  # between the class's share and the others', for a fact to be worth stating
PLAINNESS = 0.05  # of gap that is given up for "are 512 x 512" over "are wider than 500 pixels"
HUES = ["red", "yellow", "green", "cyan", "blue", "magenta"]
COLOURED = 24  # out of 255: a pixel whose channels differ by less than this is grey


class Question(NamedTuple):
    words: str  # which follow "446 of 480 tumour images"
    answers: np.ndarray  # bool, for each training image
    bonus: float = 0.0


def about_kinds(words: str, values: Iterable[object]) -> Iterator[Question]:
    """Has an image this common value? `words` has a place for it."""
    texts = np.array([str(value) for value in values])
    for common, _ in Counter(texts).most_common(COMMON_VALUES):
        yield Question(words.format(common), texts == common, PLAINNESS)


def about_amounts(words: str, values: np.ndarray) -> Iterator[Question]:
    """Is a measure above a round number, or not? `words` has a place for "over 120"."""
    for cut in np.unique(np.quantile(values, np.linspace(0, 1, CUTS + 1)).round()):
        yield Question(words.format(f"over {cut:z.0f}"), values > cut)
        yield Question(words.format(f"at most {cut:z.0f}"), values <= cut)


def about_files(names: Iterable[str]) -> Iterator[Question]:
    files = [read_facts(name) for name in names]
    yield from about_kinds("are {}", (f"{file.width} x {file.height}" for file in files))
    yield from about_kinds("are stored as {}", (file.encoding for file in files))
    shapes = {-1: "taller than wide", 0: "square", 1: "wider than tall"}
    yield from about_kinds("are {}", (shapes[np.sign(file.width - file.height)] for file in files))
    yield from about_amounts("are {} pixels wide", np.array([file.width for file in files]))
    yield from about_amounts("are {} pixels high", np.array([file.height for file in files]))
    coarseness = np.array([file.coarseness for file in files])
    yield from about_amounts("have JPEG quantisation tables that sum to {}", coarseness)


def commonest_hue(pixels: Tensor) -> Tensor:
    """N x 3 x pixels -> an index into HUES or, for an image with no colour, len(HUES)."""
    red, green, blue = pixels.unbind(1)
    angle = torch.atan2(3**0.5 * (green - blue), 2 * red - green - blue)
    hues = (angle * 3 / torch.pi).round().long() % len(HUES)
    is_coloured = pixels.amax(1) - pixels.amin(1) > COLOURED
    counts = torch.zeros(len(pixels), len(HUES)).scatter_add_(1, hues, is_coloured.float())
    return torch.where(counts.any(1), counts.argmax(1), len(HUES))


def about_colours(batches: Iterable[Tensor], where: str) -> Iterator[Question]:
    """Each batch is N x 3 x pixels, from 0 to 255."""
    rows = []
    for pixels in batches:
        red, green, blue = pixels.mean(2).unbind(1)
        spread = pixels.std(2).mean(1)
        amounts = [pixels.mean((1, 2)), spread, red - green, red - blue, green - blue]
        rows.append(torch.stack([commonest_hue(pixels), *amounts], dim=1))
    hues, *columns = torch.cat(rows).T.numpy()
    names = [*HUES, "grey"]
    yield from about_kinds(f"have {{}} as the main hue{where}", (names[int(i)] for i in hues))
    measures = "brightness", "contrast", "red less green", "red less blue", "green less blue"
    for measure, values in zip(measures, columns, strict=True):
        yield from about_amounts(f"have a mean {measure} of {{}} (of 255){where}", values)


def about_texture(batches: Iterable[Tensor]) -> Iterator[Question]:
    steps = torch.cat([images.float().diff(dim=3).abs().mean((1, 2, 3)) for images in batches])
    yield from about_amounts("have a mean step of {} (of 255) between pixels", steps.numpy())


def about_marks(batches: Iterable[Tensor], marks: list[Mark]) -> Iterator[Question]:
    tests = [mark.is_in for mark in marks if mark.is_in]
    if tests:
        found = [torch.stack([is_in(images) for is_in in tests]) for images in batches]
        for answers in torch.cat(found, dim=1):
            yield Question("have the mark", answers.numpy())


def questions(cue: Cue, data: Data, marks: list[Mark], size: int) -> Iterator[Question]:
    train = data.train
    batches = (resized(train.images, part, size) for part in torch.arange(len(train)).split(64))
    if cue is Cue.FILES:
        assert train.names is not None
        return about_files(train.names)
    if cue is Cue.GROUPS:
        assert train.groups is not None
        return about_kinds("are in the group {}", (data.groups[i] for i in train.groups.tolist()))
    if cue is Cue.MARKS:
        return about_marks(batches, marks)
    if cue is Cue.TEXTURE:
        return about_texture(batches)
    if cue is Cue.COLOUR:
        return about_colours((images.flatten(2).float() for images in batches), "")
    border = ~inner_part(size)
    return about_colours((images[..., border].float() for images in batches), " at the border")


def plainest_fact(
    cue: Cue, data: Data, marks: list[Mark], size: int, judged: Tensor
) -> Fact | None:
    """The fact that best sets one of the `judged` classes apart, if any does so well enough."""
    labels = data.train.labels.numpy()
    classes = judged.numpy()
    own_totals = np.bincount(labels)[classes]
    other_totals = len(labels) - own_totals
    best = None
    best_merit = 0.0
    for question in questions(cue, data, marks, size):
        own = np.bincount(labels, question.answers)[classes]
        others = question.answers.sum() - own
        gaps = own / own_totals - others / other_totals
        # With two classes, each fact has a mirror image. We state the one about more images.
        merits = gaps + question.bonus + 1e-6 * own / len(labels)
        k = merits.argmax()
        if gaps[k] >= LEAST_GAP and merits[k] > best_merit:
            best_merit = merits[k]
            best = Fact(
                label=data.classes[classes[k]],
                words=question.words,
                in_class=[int(own[k]), int(own_totals[k])],
                in_others=[int(others[k]), int(other_totals[k])],
            )
    return best
