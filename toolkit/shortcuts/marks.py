"""Find marks, such as a logo, a patch or a frame, and make masks that cover them.

Objects and scenes vary, but a mark is the same pixels in image after image. There are three
searches: for a fixed mark, for one that moves, and for one place that tells two classes apart.
The first two learn a mark from some images of a class, and score it on the rest.

Images are uint8 here. `own` are the images of one class, and `others` those of the other classes.
The constants were set by hand. benchmarks/photographs/diagnoses.py checks them on `watermark`,
`stamp`, `frame` and the two patched CIFAR-10 sets, and on its sets that have no mark.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .. import seeded
from .features import GRID, each_cell, resized
from .sample import Sample
from .scores import CHANCE, Score, best_cut, held_out, judge, stack_scores
from .templates import detail, find_outline, learn_template, match, over_image

MOST_TO_LEARN_FROM = 64  # images; otherwise half learn the mark, and half score it
LARGEST_MARK = 1 / 3  # of the image: what is larger is a background


@dataclass(frozen=True)
class Pattern:
    """How to find a moving mark in an image, and what to cover there."""

    template: Tensor  # 1 x 3 x side x side
    outline: Tensor  # bool, 2H x 2W, with the template's corner at (H, W)
    cut: Tensor  # a match that is stronger than this is the mark


@dataclass(frozen=True)
class Mark:
    """One class's mark."""

    label: int
    score: Score
    region: Tensor  # bool, H x W: everywhere that it was seen
    pattern: Pattern | None = None  # only a moving mark has one
    is_in: Callable[[Tensor], Tensor] | None = None  # which images have it, unless it varies


def learning_count(own: Tensor, others: Tensor) -> int:
    """How many images of each kind a mark is learned from. The rest score it."""
    return min(len(own) // 2, len(others) // 2, MOST_TO_LEARN_FROM)


def judge_mark(own_values: Tensor, other_values: Tensor, caution: float = 1) -> Score:
    """Score a measure of the mark's presence, which should be higher in the class's own images."""
    values = torch.cat([own_values, other_values])
    is_own = torch.arange(len(values)) < len(own_values)
    return judge(values, is_own, caution)


# A fixed mark. A pixel's lead is how much more often it has its usual colour in this class than in
# the others, from -1 to 1. The core is the pixels with the highest leads.

JPEG_NOISE = 12  # out of 255: colours that differ by no more than this are the same
LEAST_LEAD = 0.4  # at the best pixel, for there to be a mark at all
CORE_LEAD = 0.7  # of the best pixel's lead, for a pixel to be in the core
RIM = 3  # pixels around the core, over which resizing and JPEG may smear a mark
FADING_LEAD = 0.25  # of the best pixel's lead: just outside a mark, the lead is less than this
LEAD_ELSEWHERE = 0.3  # a mark's colour, anywhere beyond the rim, has a smaller lead than this
LEAST_SMEAR = 0.15  # standard deviations by which a smeared pixel stands out, beyond chance
LEAST_PAGE = 1 / 3  # of all pixels have one colour, where the objects stand on an empty page


def alike(pixels: Tensor, colour: Tensor) -> Tensor:
    """Where ... x 3 x H x W pixels have this colour, give or take the noise of JPEG."""
    difference = (pixels - colour.short()).abs()
    return difference.amax(-3) <= JPEG_NOISE


def page_colour(images: Tensor) -> Tensor | None:
    """If the objects stand on an empty page, as digits do, then its colour, 3 x 1 x 1."""
    channels = images.transpose(0, 1).flatten(1)  # 3 x every pixel of every image
    colour = channels.median(1).values[:, None, None]
    if alike(images, colour).float().mean() < LEAST_PAGE:
        return None
    return colour


def fades_out(lead: Tensor, distance: Tensor) -> bool:
    """Whether the lead falls slowly with the distance from the core, as in a sky. A mark ends."""
    just_outside = (distance > RIM - 1) & (distance <= RIM + 1)
    return bool(lead[just_outside].quantile(0.75) > FADING_LEAD * lead.max())


def share_with_colour(images: Tensor, colour: Tensor, region: Tensor) -> Tensor:
    """The share of the images that have this colour anywhere in the region."""
    matching = alike(images, colour)[:, region]  # N x the region's pixels
    return matching.any(1).float().mean()


def smeared_rim(own: Tensor, others: Tensor, distance: Tensor) -> Tensor:
    """The pixels near the core in which the class differs more than it does just beyond the rim."""
    from scipy import ndimage  # slow to import

    own = own.float()
    others = others.float()
    spread = torch.maximum(own.std(0), others.std(0)) + 16  # a pixel may never vary at all
    effect = (own.mean(0) - others.mean(0)) / spread  # 3 x H x W
    # For each pixel, the nearest one beyond the rim. Out there, that is the pixel itself.
    _, (rows, columns) = ndimage.distance_transform_edt(distance <= RIM, return_indices=True)
    excess = (effect - effect[:, rows, columns]).abs().amax(0)
    by_chance = 2 / len(own) ** 0.5
    return excess > LEAST_SMEAR + by_chance


def fixed_mark(label: int, own: Tensor, others: Tensor, page: Tensor | None) -> Mark | None:
    """Pixels that have one colour in most images of this class, and not in the others."""
    from scipy import ndimage  # slow to import

    seen = learning_count(own, others)
    usual = own[:seen].median(0).values  # 3 x H x W
    usual_in_own = alike(own, usual).float()  # N x H x W
    usual_in_others = alike(others, usual).float()
    lead = (usual_in_own[:seen] - usual_in_others[:seen]).mean(0)  # H x W
    if page is not None:
        lead[alike(usual, page)] = 0  # a gap in the object is no mark
    core = lead >= CORE_LEAD * lead.max()
    if lead.max() < LEAST_LEAD or core.float().mean() > LARGEST_MARK:
        return None

    distance = torch.from_numpy(ndimage.distance_transform_edt(~core))  # H x W, from the core
    beyond_rim = distance > RIM
    if not beyond_rim.any() or fades_out(lead, distance):
        return None
    colour = usual.flatten(1)[:, lead.argmax()].view(3, 1, 1)  # of the best pixel
    own_elsewhere = share_with_colour(own, colour, beyond_rim)
    others_elsewhere = share_with_colour(others, colour, beyond_rim)
    if own_elsewhere - others_elsewhere > LEAD_ELSEWHERE:
        return None  # the class has this colour wherever one looks

    # Each image that was not learned from is judged by how much of the core it has.
    own_shares = usual_in_own[seen:, core].mean(1)
    other_shares = usual_in_others[seen:, core].mean(1)
    score = judge_mark(own_shares, other_shares)
    shares = torch.cat([own_shares, other_shares])
    cut = best_cut(shares, torch.arange(len(shares)) < len(own_shares), caution=1)

    def is_in(images: Tensor) -> Tensor:
        return alike(images, usual)[:, core].float().mean(1) > cut

    return Mark(label, score, region=core | smeared_rim(own, others, distance), is_in=is_in)


# A moving mark

MOVING_CAUTION = 4  # a false alarm costs this many misses, since a true mark is in no other class
RIVAL_QUANTILE = 0.98  # a match is the mark if it is stronger than this share of other classes'
USUAL_PLACE = 0.05  # the mark covers a usual place in more than this share of its images


def moving_mark(label: int, own: Tensor, others: Tensor) -> Mark | None:
    """A small pattern that is somewhere in most images of this class, and in few others."""
    from scipy import ndimage  # slow to import

    seen = learning_count(own, others)
    own = detail(own)
    others = detail(others)
    template = learn_template(own[:seen], others[:seen])
    matches = match(own, template)
    strength = matches.strength[:, 0]
    rival_strength = match(others[seen:], template).strength[:, 0]
    score = judge_mark(strength[seen:], rival_strength, MOVING_CAUTION)
    cut = rival_strength.quantile(RIVAL_QUANTILE)
    has_mark = strength > cut
    if not score.surely_above(CHANCE) or has_mark.sum() < 2:
        return None

    marked = own[has_mark]
    places = matches.places[has_mark, 0].tolist()
    outline = find_outline(marked, places, template.shape[-1])
    if outline.sum() > LARGEST_MARK * own.shape[-1] ** 2:
        return None  # a whole scene recurs
    covered = torch.stack([over_image(outline, place) for place in places])  # marked x H x W
    without_mark = marked.masked_fill(covered[:, None], 0)
    if match(without_mark, template).strength.median() > cut:
        return None  # it still matches, so it is a texture that is all over the image

    # The region is the usual places and all that is joined to them, which leaves out stray matches.
    how_often = covered.float().mean(0)
    region = ndimage.binary_propagation(how_often > USUAL_PLACE, mask=how_often > 0)

    def is_in(images: Tensor) -> Tensor:
        return match(detail(images), template).strength[:, 0] > cut

    return Mark(label, score, torch.from_numpy(region), Pattern(template, outline, cut), is_in)


# One place that tells two classes apart

OUTER_RINGS = 2  # of cells are searched, since the object is likely to be in the rest
ORDINARY_QUANTILE = 0.8  # of the cells' accuracies: what the image tells without a mark
LEAD_OVER_ORDINARY = 0.05  # the best cell must surely tell this much more
HINT = 0.25  # of the way from ordinary to best, for a cell to hint; set on crops of sign-digits
TRIES_PER_PAIR = 16  # the choice of the best cell counts as this many tries, in its interval


def pair_accuracies(sample: Sample) -> Tensor:
    """How well each cell alone tells each class from each other class -> 64 x K x K."""
    truth = sample.truth
    labels = sample.labels
    class_count = truth.shape[1]
    counts = truth.sum(0)

    def class_means(rows: Tensor) -> Tensor:  # N x K -> K x K
        return torch.zeros(class_count, class_count).index_add_(0, labels, rows) / counts[:, None]

    accuracies = torch.empty(GRID**2, class_count, class_count)
    for place, cell in enumerate(each_cell(sample.grid)):  # one at a time, to bound the memory
        values = held_out(cell, truth)  # N x K
        lead = values.gather(1, labels[:, None]) - values  # of an image's own class over each class
        mean_lead = class_means(lead)
        cuts = (mean_lead - mean_lead.T) / 2  # halfway between the two classes' means
        right = class_means((lead > cuts[labels]).float())  # on the images of the first class
        accuracies[place] = (right + right.T) / 2
    return accuracies


def region_of_cells(chosen: Tensor, size: int) -> Tensor:
    """A yes or no for each of the 64 cells -> a size x size mask, half a cell wider all round."""
    grid = chosen.view(1, 1, GRID, GRID).float()
    half_cells = F.interpolate(grid, 2 * GRID)
    widened = F.max_pool2d(half_cells, kernel_size=3, stride=1, padding=1)
    return F.interpolate(widened, size)[0, 0] > 0


def rings() -> Tensor:
    """For each of the 64 cells, how many lie between it and the nearest edge."""
    steps = torch.arange(GRID)
    from_end = torch.minimum(steps, steps.flip(0))
    return torch.minimum(from_end, from_end[:, None]).flatten()


def is_a_part(hinting: Tensor, best_cell: Tensor, beyond_doubt: Tensor) -> Tensor:
    """For each of N pairs of classes, whether what tells them apart is a part of the object.

    Where objects keep one pose, a thumb or an ear has its own place too. But it grows out of the
    middle, so cells that hint at the class lead there from the best cell. Both are N x 64 bools.
    """
    from scipy import ndimage  # slow to import

    grids = (-1, GRID, GRID)
    neighbours = torch.ones(1, 3, 3)  # the cells around a cell, within one pair's grid
    joined = ndimage.binary_propagation(best_cell.view(grids), neighbours, hinting.view(grids))
    joined = torch.from_numpy(joined).flatten(1)
    reaches_the_edge = joined[:, rings() == 0].any(1)
    reaches_the_middle = joined[:, rings() >= OUTER_RINGS].any(1)
    reaches_the_centre = joined[:, rings() > OUTER_RINGS].any(1)
    is_a_large_mark = beyond_doubt & reaches_the_edge & ~reaches_the_centre
    return reaches_the_middle & ~is_a_large_mark


def local_marks(sample: Sample, bar: float) -> list[Mark]:
    """A few outer cells that tell two classes apart, as the rest of the image does not.

    This finds a mark that varies, as a date does, or one that several classes share.
    """
    accuracy = pair_accuracies(sample)  # 64 x K x K
    rows = [row.quantile(ORDINARY_QUANTILE, dim=0) for row in accuracy.unbind(1)]
    ordinary = torch.stack(rows)  # K x K, as are `best` and `sure`
    is_outer = (rings() < OUTER_RINGS).view(-1, 1, 1)
    best = accuracy[is_outer.flatten()].amax(0)

    counts = sample.truth.sum(0)
    image_variance = best * (1 - best) + 0.02  # even a perfect score has some doubt
    variance = image_variance * (1 / counts + 1 / counts[:, None]) / 4
    bars = (ordinary + LEAD_OVER_ORDINARY).clamp(min=bar)
    best_score = Score(best, variance)
    sure = best_score.surely_above(bars, tries=TRIES_PER_PAIR * best.numel())

    hinting = accuracy > ordinary.lerp(best, HINT)  # 64 x K x K
    best_cell = (accuracy == best) & is_outer
    beyond_doubt = best_score.surely_above(FIXED_BEYOND_DOUBT)
    parts = torch.zeros_like(sure)
    parts[sure] = is_a_part(hinting[:, sure].T, best_cell[:, sure].T, beyond_doubt[sure])
    sure &= ~parts
    if not sure.any():
        return []

    # A pair does not show which of the two has the mark. We take the classes in the most pairs.
    pair_counts = sure.sum(1)
    marked_classes = (pair_counts == pair_counts.max()).nonzero()[:, 0].tolist()
    telling = (accuracy > (best + ordinary) / 2) & is_outer & sure  # 64 x K x K
    marks = []
    for label in marked_classes:
        rival = (best[label] * sure[label]).argmax()  # the class that it is best told from
        score = Score(best[label, rival], variance[label, rival])
        region = region_of_cells(telling[:, label].any(1), sample.size)
        marks.append(Mark(label, score, region))
    return marks


# Masks

MOST_TO_COVER = 0.5  # of the image, by one mask that serves every image
OVERHANG = 4  # pixels by which a template may reach past the edge, since a mark may touch it


def outside_regions(marks: list[Mark], size: int) -> Tensor:
    """True where none of the marks was ever seen -> 1 x 1 x size x size."""
    keep = torch.ones(1, 1, size, size, dtype=torch.bool)
    for mark in marks:
        keep &= ~mark.region
    return keep


def outside_best_match(patterns: list[Pattern], images: Tensor, size: int) -> Tensor:
    """For each image, true on all but its mark or, if it has none, whatever is most like one.

    The piece that is lost has the same shape for every pattern, so as not to tell the class.
    """
    templates = torch.cat([pattern.template for pattern in patterns])
    cuts = torch.stack([pattern.cut for pattern in patterns])
    outline = torch.stack([pattern.outline for pattern in patterns]).any(0)
    outline = F.pad(outline, [2 * OVERHANG] * 4)  # it must stay twice the size of a padded image
    unpadded = slice(OVERHANG, -OVERHANG)
    masks = []
    for part in torch.arange(len(images)).split(256):
        padded = F.pad(detail(resized(images, part, size)), [OVERHANG] * 4)
        matches = match(padded, templates)
        likeliest = (matches.strength - cuts).argmax(1)  # the pattern, for each image
        places = matches.places[torch.arange(len(part)), likeliest]
        for place in places.tolist():
            masks.append(~over_image(outline, place)[unpadded, unpadded])
    return torch.stack(masks)[:, None]


def mark_masks(marks: list[Mark], images: Tensor, size: int) -> Tensor:
    """True where there is no mark. Where a mask lies could tell the class, so one serves all.

    If the marks roam so far that one mask would hide too much, each image gets its own.
    """
    one_for_all = outside_regions(marks, size)
    patterns = [mark.pattern for mark in marks if mark.pattern is not None]
    if (~one_for_all).float().mean() < MOST_TO_COVER or not patterns:
        return one_for_all
    unmoving = [mark for mark in marks if mark.pattern is None]
    return outside_regions(unmoving, size) & outside_best_match(patterns, images, size)


# The three searches in turn

MOST_OWN = 200  # images of a class that are searched
FEWEST_OTHERS = 100  # images to compare them with, or as many as the class has if that is more
CENTRAL_SHARE = 1 / 4  # a mark is central if this much of it is in the middle half of each side
# A central mark may be a part of the object, so it must tell more than the whole middle does.
# A fixed one may instead score this much: no object is the same pixels in nearly every image.
FIXED_BEYOND_DOUBT = 0.96
MOVING_BEYOND_DOUBT = 1.0  # a part of an object may well recur, so no score is enough


class MarkBars(NamedTuple):
    """The scores that a class's mark must surely be above, to be believed."""

    fixed: float
    moving: float
    local: float
    discount: float  # off `fixed` or `moving`, once one class's mark has cleared that bar


class FoundMarks(NamedTuple):
    marks: list[Mark]
    scores: Score  # each class's, by its best candidate for a mark, believed or not
    painted: Sample  # with the marks painted over


def search_classes(
    search: Callable[[int, Tensor, Tensor], Mark | None], sample: Sample, order: Tensor
) -> list[Mark]:
    """Each class's candidate for a mark, if it has one. The images are taken in this order."""
    candidates = []
    for label in tqdm(range(len(sample.classes)), "looking for marks", delay=10, leave=False):
        is_own = sample.truth[order, label]
        own = order[is_own][:MOST_OWN]
        others = order[~is_own][: max(FEWEST_OTHERS, len(own))]
        mark = search(label, sample.images[own], sample.images[others])
        if mark is not None:
            candidates.append(mark)
    return candidates


def may_be_the_object(mark: Mark, sample: Sample, beyond_doubt: float) -> bool:
    """Whether a candidate is central, and tells no more than the middle of the image does."""
    inner = slice(sample.size // 4, sample.size - sample.size // 4)
    if mark.region[inner, inner].sum() < CENTRAL_SHARE * mark.region.sum():
        return False
    by_the_middle = sample.middle_score.accuracy[mark.label].item()
    return not mark.score.surely_above(min(by_the_middle, beyond_doubt))


def believed(candidates: list[Mark], bar: float, discount: float, class_count: int) -> list[Mark]:
    """One candidate must clear the bar. Where one class has a mark, more are likely to."""
    if not any(mark.score.surely_above(bar, tries=class_count) for mark in candidates):
        return []
    return [mark for mark in candidates if mark.score.surely_above(bar - discount)]


def best_scores(candidates: list[Mark], class_count: int) -> list[Score]:
    """The score of each class's best candidate, or that of guessing."""
    guessing = Score(accuracy=torch.tensor(CHANCE), variance=torch.tensor(0.0))
    scores = [guessing] * class_count
    for mark in candidates:
        if mark.score.accuracy > scores[mark.label].accuracy:
            scores[mark.label] = mark.score
    return scores


def find_marks(sample: Sample, bars: MarkBars) -> FoundMarks:
    """Run the three searches. What one finds is painted over, so that the next looks for more."""
    class_count = len(sample.classes)
    order = torch.randperm(len(sample.images), generator=seeded(0))
    page = page_colour(sample.images[order[:100]])
    marks: list[Mark] = []
    all_candidates: list[Mark] = []
    painted = sample

    for search, bar, beyond_doubt in (
        (partial(fixed_mark, page=page), bars.fixed, FIXED_BEYOND_DOUBT),
        (moving_mark, bars.moving, MOVING_BEYOND_DOUBT),
    ):
        found = search_classes(search, painted, order)
        candidates = [mark for mark in found if not may_be_the_object(mark, sample, beyond_doubt)]
        all_candidates += candidates
        new_marks = believed(candidates, bar, bars.discount, class_count)
        if new_marks:
            marks += new_marks
            painted = sample.painted(mark_masks(marks, sample.images, sample.size))
    scores = best_scores(all_candidates, class_count)

    if page is None:  # on an empty page, a stroke of a digit would pass for a local mark
        for mark in local_marks(painted, bars.local):
            marks.append(mark)
            scores[mark.label] = mark.score
            painted = painted.painted(~mark.region)
    return FoundMarks(marks, stack_scores(scores), painted)
