"""The tests of accuracy on changed images: filtered, restyled and attacked."""

import os
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from .. import Refusal, datasets, seeded
from .batches import all_logits, batch_size, progress
from .inputs import Filter, Transfer
from .models import device_of, evaluating, predict
from .notes import warn
from .results import (
    AttackResult,
    AttackScores,
    FourierResult,
    FourierScores,
    StyleExamples,
    TextureResult,
    TextureScores,
)
from .runs import Model
from .scores import percent, percent_or_none
from .study import Study
from .testsets import TestSet


def sweep(
    study: Study, test: TestSet, change: Filter, settings: Sequence[float]
) -> dict[Model, list[float]]:
    """Each model's accuracy at each setting of a change to the images."""
    models = study.models()

    def logits_at(setting: float) -> dict[Model, Tensor]:
        return all_logits(models, test.images, study.args, lambda images: change(images, setting))

    accuracies: dict[Model, list[float]] = {model: [] for model in models}
    for setting in progress(settings, "settings"):
        for model, logits in logits_at(setting).items():
            accuracies[model].append(percent(logits.argmax(1) == test.targets(model)))
    return accuracies


# Fourier filters

HAMMING_RADII = (0, 1, 2, 3, 4)
CUTOFFS = (768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
CUTOFFS_TRIED = 8


def cutoffs_for(size: int) -> list[int]:
    """The highest cutoffs that suit images of this size, in cycles an image."""
    # The highest frequency in an image runs along its diagonal, and is 0.71 of its size.
    suitable = [cutoff for cutoff in CUTOFFS if cutoff <= 0.75 * size]
    return suitable[:CUTOFFS_TRIED]


def fourier_test(study: Study) -> None:
    low_pass = study.measures.low_pass
    hamming_filter = study.measures.hamming_filter
    test = study.sample()
    example = test.largest()[:1] / 255
    cutoffs = cutoffs_for(example.shape[-1])
    under_low_pass = sweep(study, test, low_pass, cutoffs)
    under_hamming = sweep(study, test, hamming_filter, HAMMING_RADII)

    def score(model: Model) -> FourierScores:
        return FourierScores(low_pass=under_low_pass[model], hamming=under_hamming[model])

    study.pictures.low_pass = [low_pass(example, cutoff)[0] for cutoff in cutoffs]
    study.pictures.hamming = [hamming_filter(example, radius)[0] for radius in HAMMING_RADII]
    study.results["fourier"] = FourierResult(
        **test.size(), cutoffs=cutoffs, radii=list(HAMMING_RADII), models=study.score_rows(score)
    )


# Texture

STRENGTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
STRENGTHS_SHOWN = (0.1, 0.4, 0.7, 1.0)


def load_styles(study: Study, sizes: set[int]) -> dict[int, dict[str, Tensor]]:
    """At each size, the pictures under --styles or else generated textures, by name."""
    folder = study.args.styles
    if not folder:
        return {size: study.measures.textures(size) for size in sizes}
    files = datasets.image_files(folder)
    if not files:
        raise Refusal(f"there is no image in {folder}")
    styles: dict[int, dict[str, Tensor]] = {size: {} for size in sizes}
    for size in sizes:
        for file in files:
            styles[size][os.path.relpath(file, folder)] = datasets.read_image(file, size) / 255
    return styles


def texture_test(study: Study) -> None:
    args = study.args
    test = study.sample()
    styles = load_styles(study, {view.size for view in test.images})
    transfer: Transfer = study.measures.amplitude_transfer
    method = "Fourier amplitude transfer"
    if args.adain:
        transfer = study.measures.adain(args.adain).to(args.device)
        method = "AdaIN"

    def restyle(name: str, images: Tensor, strength: float) -> Tensor:
        style = styles[images.shape[-1]][name]
        return transfer(images, style.to(images.device), strength)

    example = test.largest()[:1].to(args.device) / 255
    accuracies = {}
    for name, style in styles[example.shape[-1]].items():
        accuracies[name] = sweep(study, test, partial(restyle, name), STRENGTHS)
        restyled = {strength: restyle(name, example, strength)[0] for strength in STRENGTHS_SHOWN}
        study.pictures.texture[name] = StyleExamples(style, restyled)

    def score(model: Model) -> TextureScores:
        per_style = {name: accuracies[name][model] for name in accuracies}
        by_strength = zip(*per_style.values(), strict=True)
        means = [statistics.mean(over_styles) for over_styles in by_strength]
        return TextureScores(all_styles=means, per_style=per_style)

    study.results["texture"] = TextureResult(
        **test.size(), method=method, strengths=list(STRENGTHS), models=study.score_rows(score)
    )


# The PGD attack
#
# A model can seem robust only because its gradients tell the attack nothing. That is called
# gradient masking, and these set the three checks for it.

GRADIENTS_CHECKED = 32  # images whose gradient is checked for being zero
HUGE_EPS = 0.5  # 128 out of 255, which can turn any image into plain grey
HUGE_EPS_IMAGES = 50
MOST_AT_HUGE_EPS = 10  # percent. A model should not be right more often than this.
LARGEST_RISE = 2  # points. Accuracy should not rise by more from one eps to the next.


def survivors(
    study: Study, test: TestSet, model: Model, eps: float, count: int | None = None
) -> Tensor:
    """Which of the first `count` images the model still gets right under attack."""
    args = study.args
    step = batch_size(model.view, args)
    all_images = test.images[model.view][:count]
    all_targets = test.targets(model)[:count]
    generator = seeded(0)
    hits = []
    for images, targets in zip(all_images.split(step), all_targets.split(step), strict=True):
        attacked = study.measures.pgd(
            model.network,
            images.to(args.device),
            targets,
            eps,
            args.pgd_steps,
            restarts=args.restarts,
            generator=generator,
        )
        hits.append(predict(model.network, attacked, len(attacked)).argmax(1) == targets)
    return torch.cat(hits)


def has_zero_gradient(study: Study, test: TestSet, model: Model, indices: Tensor) -> Tensor:
    """For each of these images, whether the loss has no gradient in any of its pixels."""
    device = device_of(model.network)
    is_zero = []
    with evaluating(model.network):
        for index in indices.tolist():
            image = test.images[model.view][[index]] / 255
            target = test.targets(model)[[index]]
            gradient = study.measures.loss_gradient(
                model.network, image.to(device), target.to(device)
            )
            is_zero.append(not gradient.nan_to_num().any())
    return torch.tensor(is_zero)


def attack_scores(study: Study, test: TestSet, radii: list[float], model: Model) -> AttackScores:
    """The `radii` are the values of eps, out of 255. The first is 0."""
    hits = [survivors(study, test, model, eps / 255) for eps in progress(radii, "pgd")]
    right_unattacked = hits[0].nonzero()[:, 0]
    is_zero = has_zero_gradient(study, test, model, right_unattacked[:GRADIENTS_CHECKED])
    return AttackScores(
        accuracy=[percent(at_one_eps) for at_one_eps in hits],
        zero_gradients=percent_or_none(is_zero),
        at_eps_128=percent(survivors(study, test, model, HUGE_EPS, HUGE_EPS_IMAGES)),
    )


def rises(accuracies: list[float]) -> bool:
    return any(after - before > LARGEST_RISE for before, after in pairwise(accuracies))


def signs_of_masking(runs: list[AttackScores]) -> list[str]:
    signs = []
    if any(run["zero_gradients"] for run in runs):
        signs.append("its gradient is zero on some images")
    if any(run["at_eps_128"] > MOST_AT_HUGE_EPS for run in runs):
        signs.append("it withstands even eps = 128")
    if any(rises(run["accuracy"]) for run in runs):
        signs.append("its accuracy rises with eps")
    return signs


def check_unit(study: Study) -> None:
    """Warn if --eps is so small that it was probably meant as a share of white, such as 0.031."""
    positive = [eps for eps in study.args.eps if eps > 0]
    if not positive:
        return
    least = min(positive)
    if least < 0.2 or max(positive) < 1:
        warn(study.results, f"--eps is out of 255: for {least:g} of white, give {255 * least:.3g}")


def pgd_test(study: Study) -> None:
    args = study.args
    test = study.sample()
    check_unit(study)
    radii = sorted({0.0, *args.eps})
    rows = study.score_rows(partial(attack_scores, study, test, radii))
    for name, row in rows.items():
        signs = signs_of_masking(row["runs"])
        if signs:
            doubt = f"{name} may mask its gradients, and be weaker than it looks"
            warn(study.results, f"{doubt}: {'; '.join(signs)}")
    study.results["pgd"] = AttackResult(
        **test.size(),
        eps_out_of_255=radii,
        steps=args.pgd_steps,
        restarts=args.restarts,
        models=rows,
    )
