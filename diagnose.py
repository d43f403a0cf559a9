"""Find what gives a data set's labels away, and print the commands that cure it.

    python diagnose.py --dataset photos

A shortcut is something that tells the class and should not. So we hide the object, and ask how
well each class can still be told from the others: by a mark, the border, the colours, the fine
texture, the files themselves, or a list's groups. Every answer is scored on held-out images.

With --find, the script also writes masks, with which training redraws the marks, the
backgrounds or the border. All of this is our own, and is in neither paper.

This file has the thresholds, the evidence that is measured, the rules that name a suspect and
choose a cure, and the command. The detectors and the report are in toolkit/shortcuts/.
"""

import argparse
import os
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if __name__ == "__main__":  # before torch loads: idle threads that spin would slow other runs
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import datasets
    from datasets import Data
    from toolkit.data.copies import relate
    from toolkit.data.masks import proportions, save_masks
    from toolkit.data.own import native_size
    from toolkit.reports import Outputs
    from toolkit.reports.page import PAGES
    from toolkit.shortcuts import features, report
    from toolkit.shortcuts.commands import recipe
    from toolkit.shortcuts.cues import cue_finding, held_out_together
    from toolkit.shortcuts.facts import plainest_fact
    from toolkit.shortcuts.guesses import Entry, Guesses, entries, guess, write_images
    from toolkit.shortcuts.marks import Mark, MarkBars, find_marks, mark_masks
    from toolkit.shortcuts.objects import object_masks
    from toolkit.shortcuts.results import (
        MASK_CURES,
        Cue,
        CueResult,
        Cure,
        Finding,
        MasksResult,
        Results,
        summarise,
    )
    from toolkit.shortcuts.sample import Sample, choose_images, take_sample
    from toolkit.shortcuts.scores import Score, probe
else:
    from . import datasets
    from .datasets import Data
    from .toolkit.data.copies import relate
    from .toolkit.data.masks import proportions, save_masks
    from .toolkit.data.own import native_size
    from .toolkit.reports import Outputs
    from .toolkit.reports.page import PAGES
    from .toolkit.shortcuts import features, report
    from .toolkit.shortcuts.commands import recipe
    from .toolkit.shortcuts.cues import cue_finding, held_out_together
    from .toolkit.shortcuts.facts import plainest_fact
    from .toolkit.shortcuts.guesses import Entry, Guesses, entries, guess, write_images
    from .toolkit.shortcuts.marks import Mark, MarkBars, find_marks, mark_masks
    from .toolkit.shortcuts.objects import object_masks
    from .toolkit.shortcuts.results import (
        MASK_CURES,
        Cue,
        CueResult,
        Cure,
        Finding,
        MasksResult,
        Results,
        summarise,
    )
    from .toolkit.shortcuts.sample import Sample, choose_images, take_sample
    from .toolkit.shortcuts.scores import Score, probe

__all__ = ["diagnose", "parse_args"]


class Bars(NamedTuple):
    """A cue tells the labels if the whole 95% interval of its score is above one of these."""

    overall: float  # for the mean over the classes
    one_class: float


# The thresholds. A score is the balanced accuracy of telling a class from the rest, from 0 to 1,
# and guessing gives 0.5. Every number was set by hand; none was fitted. The figures beside them are
# from the records in benchmarks/results/.

# Is there enough to go on? No recorded set is too small, so the records do not check these two.
FEWEST_IMAGES = 20  # distinct ones, for a class to be judged at all
WIDEST_MARGIN = 0.05  # a wider half interval that reaches the bar means "unsure"

# Does a cue tell the labels? These and the next group were set on the TUNING sets of
# benchmarks/photographs/diagnoses.py, unless another is named, and are checked on its other sets.
BARS = {
    # Photographs with no shortcut reach 0.75 overall (stl10), and the weakest true background
    # 0.84 (bar). One class may go higher with no shortcut: 0.90 in tiny-imagenet, and 0.93 in
    # cifar100, whose intervals are wide.
    Cue.BACKGROUND: Bars(overall=0.80, one_class=0.90),
    # With no shortcut, up to 0.74 (tiny-imagenet). The weakest planted colour: 0.95 (tinted-stl10).
    Cue.COLOUR: Bars(overall=0.80, one_class=0.90),
    # Photographs with no shortcut reach 0.76 (stl10). No recorded set has a texture planted.
    Cue.TEXTURE: Bars(overall=0.80, one_class=0.90),
    # Files show nothing of the object, so less will do. The Oxford-IIIT Pets came close to bars
    # that were 0.05 lower. No recorded set has such a shortcut, and they all score 0.50.
    Cue.FILES: Bars(overall=0.70, one_class=0.75),
    Cue.GROUPS: Bars(overall=0.70, one_class=0.75),  # nor do a list's groups
}
MARK_BARS = MarkBars(  # in every set with planted marks, the best class scores 0.98 or more
    fixed=0.70,  # STL-10's own black bars came close to 0.65
    moving=0.80,  # higher, since a part of an object may recur too
    local=0.75,  # for one place that tells two classes apart; no record shows what set it
    discount=0.1,  # once one class has a mark, the others are likely to have one
)

# Is the cue itself to blame? In mnist, which has no shortcut, the border scores 0.83 overall and
# the colours 0.96 in one class. They are glimpses of the digit, which the middle shows better.
GLIMPSE_GAP = 0.07  # a border or colour that tells this much less than the middle is a glimpse
GLIMPSE_GAP_OF_ONE_COLOUR = 0.01  # for one class's colour, which may be just its object's size
CORNERS_BAR = 0.7  # a background shows in the corners too, where an object seldom reaches
BACKGROUND_LEAD = 0.01  # over colour and texture, for the background to tell the most
PATTERN_BAR = 0.8  # corners whose pattern tells this much hold a scene, and not just a tint

# Has a class a plain backdrop of its own? These were set on pets-in-studio.
BACKDROP_SPREAD = 20  # out of 255: a plain border's standard deviation is less than this
BACKDROP_CONTRAST = 30  # the distance in RGB from the other classes' borders, to be its own shade
BACKDROP_BAR = 0.985  # a border that scores more leaves no room for counter-examples
MOST_BACKDROPS = 2  # if more classes have one, it may be a tint, and the rules above decide

# Which cure? benchmarks/photographs/advice.py checks these by running the advice.
LARGEST_SMALL_IMAGE = 96  # pixels a side, as in STL-10: larger images go to cure.py
GREY_RANGE = 3  # out of 255: a grey image's channels differ by less, as in chest-xrays
GREY_SHARE = 0.75  # of the images must be grey, for the set to count as scans


# The evidence

USUAL_SIZE = 64  # pixels a side, at which the images are examined
LARGEST_SIZE = 128  # with --image-size, and for finding objects
NEARLY_SQUARE = 0.05  # if width over height is this close to 1, the centre crop loses little


@dataclass(frozen=True)
class Evidence:
    """All that the rules know. Each Score and each tensor has an entry for every class."""

    marks: list[Mark]
    mark_scores: Score
    painted: Sample  # the rest is measured with any marks painted over, or they would tell too
    cues: dict[Cue, Score]  # the background, colour, texture, and any files and groups
    middle: Score  # these three help to tell a cue from a glimpse of the object, or from a tint
    corners: Score
    corner_pattern: Score
    border_spread: Tensor  # how much the border varies within a typical image of the class
    border_contrast: Tensor  # how far its mean colour is from that of the other classes


def is_cropped(sample: Sample) -> bool:
    """Whether loading cut off part of the pictures, judging by one file in 20."""
    return any(abs(proportions(name) - 1) > NEARLY_SQUARE for name in sample.names[::20])


def marks_beyond_the_crop(sample: Sample) -> tuple[list[Mark], Score]:
    """Look for marks in the whole pictures. The nearest that training sees of one is the border."""
    whole = [
        datasets.read_image(name, sample.size, sample.grey_bits, whole=True)
        for name in sample.names
    ]
    found = find_marks(replace(sample, images=torch.stack(whole)), MARK_BARS)
    border = ~features.inner_part(sample.size)
    return [Mark(mark.label, mark.score, border) for mark in found.marks], found.scores


def measure_borders(sample: Sample) -> tuple[Tensor, Tensor]:
    """Each class's `border_spread` and `border_contrast`."""
    border = ~features.inner_part(sample.size)
    pixels = sample.images[..., border].float()  # N x 3 x the border's pixels
    spread, shade = torch.std_mean(pixels, dim=2)  # each N x 3
    spreads = []
    contrasts = []
    for is_own in sample.truth.T:
        spreads.append(spread[is_own].median())
        difference = shade[is_own].mean(0) - shade[~is_own].mean(0)
        contrasts.append(difference.norm())
    return torch.stack(spreads), torch.stack(contrasts)


def measure(sample: Sample, whole: bool = False) -> Evidence:
    """Ask how well each thing that is not the object tells each class.

    `whole` says that the images were squeezed, so that nothing lies beyond a crop.
    """
    marks, mark_scores, painted = find_marks(sample, MARK_BARS)
    if not marks and not whole and is_cropped(sample):
        marks, mark_scores = marks_beyond_the_crop(sample)

    images = painted.images
    truth = painted.truth
    cues = {
        Cue.BACKGROUND: probe(features.border(painted.grid), truth),
        Cue.COLOUR: probe(features.extract(features.colours, images), truth),
        Cue.TEXTURE: probe(features.extract(features.fine_texture, images), truth),
    }
    has_files = os.path.isabs(sample.names[0])
    if has_files:
        cues[Cue.FILES] = probe(features.file_facts(sample.names), truth)
    if sample.groups is not None:
        cues[Cue.GROUPS] = probe(features.group_facts(sample.groups), truth)
    border_spread, border_contrast = measure_borders(painted)
    return Evidence(
        marks=marks,
        mark_scores=mark_scores,
        painted=painted,
        cues=cues,
        middle=painted.middle_score,
        corners=probe(features.corners(painted.grid), truth),
        corner_pattern=probe(features.extract(features.corner_pattern, images), truth),
        border_spread=border_spread,
        border_contrast=border_contrast,
    )


# Which cues are to blame? The rules are asked about all the classes together, where `label` is
# None, and then about each class alone.

ENTANGLED = {Cue.BACKGROUND, Cue.COLOUR, Cue.TEXTURE}  # each of these shows in the other two


def accuracy(score: Score, label: int | None) -> Tensor:
    """Of one class, or the mean over them all."""
    return score.overall().accuracy if label is None else score.accuracy[label]


def strong_cues(evidence: Evidence, label: int | None) -> set[Cue]:
    """The cues that surely tell the labels, for whatever reason."""
    class_count = len(evidence.painted.classes)
    strong = set()
    for cue, score in evidence.cues.items():
        if label is None:
            is_strong = score.overall().surely_above(BARS[cue].overall)
        else:
            is_strong = score.of_class(label).surely_above(BARS[cue].one_class, tries=class_count)
        if is_strong:
            strong.add(cue)
    return strong


def glimpses(evidence: Evidence, label: int | None) -> set[Cue]:
    """The cues that may tell the labels only because they show a little of the object."""
    middle = accuracy(evidence.middle, label)
    found = set()
    # The object's outline shows in the spectrum.
    if accuracy(evidence.cues[Cue.TEXTURE], label) < middle:
        found.add(Cue.TEXTURE)
    # Its size shows in the amounts of colour.
    colour_gap = GLIMPSE_GAP if label is None else GLIMPSE_GAP_OF_ONE_COLOUR
    if accuracy(evidence.cues[Cue.COLOUR], label) < middle - colour_gap:
        found.add(Cue.COLOUR)
    # It may reach the border, but seldom the corners.
    if accuracy(evidence.cues[Cue.BACKGROUND], label) < middle - GLIMPSE_GAP:
        found.add(Cue.BACKGROUND)
    if accuracy(evidence.corners, label) <= CORNERS_BAR:
        found.add(Cue.BACKGROUND)
    return found


def blamed_cues(evidence: Evidence, label: int | None) -> set[Cue]:
    """The strong cues that neither the object nor another cue explains."""
    strong = strong_cues(evidence, label)
    blamed = strong - glimpses(evidence, label)
    rivals = blamed & {Cue.COLOUR, Cue.TEXTURE}
    if Cue.BACKGROUND not in blamed or not rivals:
        return blamed

    # A tint or a blur shows in the border too, and a background in the colours and the spectrum.
    # We blame the background if it tells the most, or if both its colours and its pattern tell.
    background = accuracy(evidence.cues[Cue.BACKGROUND], label)
    colour = accuracy(evidence.cues[Cue.COLOUR], label)
    texture = accuracy(evidence.cues[Cue.TEXTURE], label)
    tells_most = background > torch.maximum(colour, texture) + BACKGROUND_LEAD
    pattern_tells = accuracy(evidence.corner_pattern, label) > PATTERN_BAR
    if tells_most or (Cue.COLOUR in strong and pattern_tells):
        return blamed - rivals
    return blamed - {Cue.BACKGROUND}


def backdrop_count(evidence: Evidence) -> int:
    """How many classes have a plain border, of a shade of their own, that tells them every time."""
    is_plain = evidence.border_spread < BACKDROP_SPREAD
    has_own_shade = evidence.border_contrast > BACKDROP_CONTRAST
    always_tells = evidence.cues[Cue.BACKGROUND].accuracy > BACKDROP_BAR
    return int((is_plain & has_own_shade & always_tells).sum())


def suspected_cues(evidence: Evidence) -> set[Cue]:
    """The cues that are to blame in all the classes together, or in any one."""
    overall = blamed_cues(evidence, None)
    in_one_class = set()
    for label in range(len(evidence.painted.classes)):
        in_one_class |= blamed_cues(evidence, label)
    if overall & ENTANGLED:  # that cue explains what the other two tell of single classes
        in_one_class -= ENTANGLED
    suspects = overall | in_one_class
    if 1 <= backdrop_count(evidence) <= MOST_BACKDROPS:  # no other cue explains a backdrop or two
        suspects.add(Cue.BACKGROUND)
    return suspects


def needs_more_images(score: Score, bar: float) -> bool:
    """Whether the interval of the overall score is wide, and reaches above the bar."""
    overall = score.overall()
    margin = overall.margin()
    return bool(margin > WIDEST_MARGIN and overall.accuracy + margin > bar)


def judge_cues(evidence: Evidence) -> dict[Cue, Finding]:
    """The finding on each cue."""
    suspects = suspected_cues(evidence)
    strong = strong_cues(evidence, None)
    for label in range(len(evidence.painted.classes)):
        strong |= strong_cues(evidence, label)

    findings = {Cue.MARKS: Finding.SUSPECT if evidence.marks else Finding.WEAK}
    for cue, score in evidence.cues.items():
        if cue in suspects:
            findings[cue] = Finding.SUSPECT
        elif cue in strong:
            findings[cue] = Finding.EXPLAINED
        elif needs_more_images(score, BARS[cue].overall):
            findings[cue] = Finding.UNSURE
        else:
            findings[cue] = Finding.WEAK
    return findings


def cue_results(evidence: Evidence, findings: dict[Cue, Finding]) -> dict[str, CueResult]:
    """Each cue's entry in results.json."""
    classes = evidence.painted.classes
    in_all_classes = blamed_cues(evidence, None)
    marked_classes = {mark.label for mark in evidence.marks}
    if len(marked_classes) == len(classes):
        in_all_classes.add(Cue.MARKS)
    scores = {Cue.MARKS: evidence.mark_scores, **evidence.cues}
    return {
        cue.value: summarise(finding, cue in in_all_classes, scores[cue], classes)
        for cue, finding in findings.items()
    }


# Which cure?


class Kind(Enum):
    """A kind of image. It decides which cures can work."""

    SMALL = auto()
    SCANS = auto()  # larger, and grey
    PHOTOGRAPHS = auto()  # larger, and in colour


def kind_of_images(images: Tensor, side: int) -> Kind:
    """`side` is the size of the pictures themselves, before they were resized to these `images`."""
    if side <= LARGEST_SMALL_IMAGE:
        return Kind.SMALL
    channel_range = images.amax(1) - images.amin(1)  # N x H x W
    colourfulness = channel_range.float().mean((1, 2))
    if colourfulness.quantile(GREY_SHARE) < GREY_RANGE:
        return Kind.SCANS
    return Kind.PHOTOGRAPHS


def choose_cure(evidence: Evidence, findings: dict[Cue, Finding], kind: Kind) -> Cure:
    """The first that fits. Cues show in one another, so the suspect's name is not enough."""
    suspects = {cue for cue, finding in findings.items() if finding is Finding.SUSPECT}
    if Cue.MARKS in suspects:
        return Cure.MASK_MARKS
    if kind is Kind.SCANS and findings[Cue.BACKGROUND] in (Finding.SUSPECT, Finding.EXPLAINED):
        return Cure.MASK_BORDER  # a scan has no object to cut out
    if kind is Kind.PHOTOGRAPHS and Cue.BACKGROUND in suspects:
        return Cure.MASK_BACKGROUNDS
    if kind is Kind.SMALL and Cue.COLOUR in suspects:
        return Cure.INBIASED
    # These images are too small to find an object in. If the middle tells as much as the border, as
    # under a blur, then masking the border would change nothing.
    border = accuracy(evidence.cues[Cue.BACKGROUND], None)
    if Cue.BACKGROUND in suspects and border > accuracy(evidence.middle, None):
        return Cure.MASK_BORDER
    return Cure.MEASURE


# The command


def open_outputs(args: argparse.Namespace, data: Data) -> Outputs:
    """The folder to write in. One that has another job's files is refused."""
    name = Path(args.dataset).name.removesuffix(".csv")
    files = [*PAGES, "results.json", "images.csv", "leaks.png", "contradictions.png"]
    if args.find:
        files += ["masks", "masks.png"]
    # A run may depend on the masks, so only a search that would make the same ones replaces them.
    images = data.describe()["sha256"][:6]
    masks_job = f"--find {args.find} in {args.dataset} (images {images})"
    job = f"the diagnosis of {args.dataset}"
    return Outputs(args.out, f"runs/{name}-diagnosis", job, *files, own_jobs={"masks": masks_job})


def is_users_own(args: argparse.Namespace) -> bool:
    """Whether the data set is a folder or a list, and not one that is built in."""
    return os.path.isabs(args.dataset)


def load(args: argparse.Namespace, image_size: int | None) -> Data:
    return datasets.load(
        args.dataset,
        Path(args.data_dir),
        image_size,
        columns=args.columns,
        images_dir=args.images_dir,
        grey_bits=args.grey_bits,
        find_copies=args.find_copies,
    )


def choose_distinct_images(data: Data) -> Tensor:
    """The indices of the training images to examine: one of each picture, clip and subject."""
    return choose_images(data.train.labels, held_out_together([data.train]), FEWEST_IMAGES)


def data_warnings(data: Data, images: list[Entry], not_judged: list[str]) -> list[str]:
    """Any doubts from the loading, then any copies, then any classes that are too small."""
    warnings = list(data.warnings)
    copies = [image.path for image in images if image.copy_of]
    if copies:
        warnings.append(
            f"{len(copies)} of the {len(images)} files are copies of others, "
            f"such as {datasets.some(copies, 3)}"
        )
    conflicts = [image.path for image in images if image.conflict]
    if conflicts:
        warnings.append(
            f"{len(conflicts)} files show a picture that is also in another class: "
            f"{datasets.some(conflicts, 4)}"
        )
    if not_judged:
        warnings.append(
            f"not judged, with fewer than {FEWEST_IMAGES} distinct training images: "
            f"{datasets.some(not_judged)}"
        )
    return warnings


def blank_results(
    args: argparse.Namespace, data: Data, images: list[Entry], chosen: Tensor, size: int
) -> Results:
    """The results as they stand before any cue is judged."""
    judged = [data.classes[label] for label in data.train.labels[chosen].unique()]
    not_judged = [name for name in data.classes if name not in judged]
    return Results(
        format_version=datasets.FORMAT_VERSION,
        cues={},
        cues_alone=None,
        dataset=args.dataset,
        images=len(chosen),
        image_size=size,
        masks=None,
        not_judged=not_judged,
        warnings=data_warnings(data, images, not_judged),
        commands=[],
        cure=None,
        suspects=[],
        facts={},
        contradictions=None,
        too_few=True,
        verdict=[],
    )


def make_masks(args: argparse.Namespace, images: Tensor, marks: list[Mark], size: int) -> Tensor:
    """What --find asks for: true on what to keep of each image, or one mask for them all."""
    if args.find == Cure.MASK_BACKGROUNDS:
        return object_masks(images, datasets.choose_device(args.device))
    if args.find == Cure.MASK_BORDER:
        return features.inner_part(USUAL_SIZE)[None, None]
    return mark_masks(marks, images, size)


def write_masks(
    args: argparse.Namespace, outputs: Outputs, data: Data, marks: list[Mark], size: int
) -> tuple[MasksResult, str]:
    """Write the masks and their figure. Returns their entry in results.json and their section."""
    if args.find == Cure.MASK_BACKGROUNDS and is_users_own(args) and not args.image_size:
        data = load(args, LARGEST_SIZE)  # the usual size is too small to find an object in
    assert data.train.names is not None
    masks = make_masks(args, data.train.images, marks, size)
    names = list(data.train.names)
    one_for_all = len(masks) == 1
    has_files = os.path.isabs(names[0])
    if not one_for_all and has_files and data.test.names is not None:
        # evaluate.py measures reliance with the test images' masks.
        masks = torch.cat([masks, make_masks(args, data.test.images, marks, size)])
        names += list(data.test.names)
    with outputs.write("masks") as folder:
        save_masks(folder, names, masks, data.whole)
    kept = 100 * masks.count_nonzero().item() / masks.numel()
    result = MasksResult(kept=round(kept, 1), one_for_all=one_for_all)
    return result, report.draw_masks(outputs, data.train, masks)


def examine(results: Results, data: Data, evidence: Evidence, chosen: Tensor) -> Guesses:
    """Enter what the evidence shows in the results. Returns what the cues take each image for."""
    findings = judge_cues(evidence)
    suspects = [cue for cue in findings if findings[cue] is Finding.SUSPECT]
    results["cues"] = cue_results(evidence, findings)
    results["suspects"] = [cue.value for cue in suspects]
    results["too_few"] = Finding.UNSURE in findings.values()

    size = results["image_size"]
    judged = data.train.labels[chosen].unique()
    for cue in suspects:
        if fact := plainest_fact(cue, data, evidence.marks, size, judged):
            results["facts"][cue.value] = fact
    guesses = guess(data, chosen, suspects or list(evidence.cues), evidence.marks, size)
    if suspects:
        count = int(guesses.contradicts[: len(data.train)].sum())
        results["contradictions"] = [count, len(data.train)]
    return guesses


def diagnose(args: argparse.Namespace) -> Results:
    """Write the report, images.csv and any masks, and return the content of results.json."""
    data = load(args, args.image_size)
    outputs = open_outputs(args, data)
    if is_users_own(args):  # only a user's set is searched for copies
        relate(data, Path(args.data_dir).expanduser(), args.find_copies)
    images = entries(data)
    chosen = choose_distinct_images(data)
    size = min(data.train.images.shape[-1], LARGEST_SIZE if args.image_size else USUAL_SIZE)
    results = blank_results(args, data, images, chosen, size)
    figures = []

    marks: list[Mark] = []
    guesses = None
    finding = None
    can_judge = len(data.train.labels[chosen].unique()) >= 2
    if can_judge:
        sample = take_sample(data, chosen, size)
        evidence = measure(sample, data.whole)
        marks = evidence.marks
        guesses = examine(results, data, evidence, chosen)
        finding = cue_finding(data, Path(args.data_dir).expanduser())
        results["cues_alone"] = finding.accuracy
        figures.append(report.draw_leaks(outputs, results["cues"], sample, marks))

    masks = None
    nothing_to_mask = args.find == Cure.MASK_MARKS and not marks
    if args.find and not nothing_to_mask:
        results["masks"], figure = write_masks(args, outputs, data, marks, size)
        figures.append(figure)
        masks = outputs.folder / "masks"

    results["verdict"] = report.describe_findings(
        results, finding, FEWEST_IMAGES, asked_for_masks=bool(args.find)
    )
    if guesses and results["suspects"]:
        side = native_size(data.train) if is_users_own(args) else data.train.images.shape[-1]
        kind = kind_of_images(sample.images, side)
        is_small = kind is Kind.SMALL
        cure = choose_cure(evidence, judge_cues(evidence), kind)
        results["cure"] = cure.value
        results["commands"] = recipe(args, data, is_small, cure, masks)
        masks_made = args.find if masks else None
        results["verdict"] += report.describe_advice(results, is_small, masks_made)
        figures += report.draw_contradictions(outputs, data, guesses)

    write_images(outputs, data, images, guesses)
    report.write_report(outputs, results, figures, images)
    outputs.clear_stale("leaks.png")
    outputs.clear_stale("contradictions.png")
    print(*results["verdict"], f"The report is {outputs.folder / 'report.html'}", sep="\n\n")
    return results


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    datasets.add_source_flags(parser.add_argument)
    parser.add_argument(
        "--find", choices=[cure.value for cure in MASK_CURES], help="also write masks, for --masks"
    )
    parser.add_argument(
        "--image-size",
        type=datasets.at_least(16, int),
        help="pixels a side (default: 64 at most); up to 128 shows smaller marks",
    )
    parser.add_argument(
        "--device", help="for --find backgrounds (default: cuda, else mps, else cpu)"
    )
    parser.add_argument("--out", type=os.path.expanduser, help="default: runs/<data set>-diagnosis")
    args = parser.parse_args(argv)
    args.dataset = datasets.locate(args.dataset, to_train=True)
    return args


def main() -> None:
    with datasets.command_line(to_lower="--image-size"):
        diagnose(parse_args())


if __name__ == "__main__":
    main()
