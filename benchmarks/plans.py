"""The commands behind the manual's figures. layouts.py arranges them into tables.

A run's `size` is its preset: "paper" has the paper's settings, and "fast" is what a CPU can do.
"small" and "narrow" are runs cut down by flags of their own, which name the preset.
"""

from dataclasses import dataclass, replace

import record

INBIASED = "inbiased.py"
ENTROPIC = "entropic_aug.py"
BASELINES = "benchmarks/baselines.py"
SHORTCUTS = ["tinted-stl10", "colored-mnist-fg", "colored-mnist-bg", "colored-mnist-both"]
PATCHES = ["colored-mnist-mean", "colored-patch-cifar10", "located-patch-cifar10"]
THREE_SEEDS = {  # these runs have three seeds, as do all of the presets "paper" and "gentle"
    *(f"{dataset}-fast-inbiased" for dataset in SHORTCUTS),
    *(f"{dataset}-fast-plain" for dataset in SHORTCUTS),
    *(f"{dataset}-fast-entropic" for dataset in PATCHES),
    "colored-mnist-mean-fast-entropic-counter",
}


@dataclass(frozen=True)
class Run:
    """A command, less its seed. It reads the folders of the runs that it `needs`."""

    name: str
    command: str
    seeds: int = 1
    needs: tuple["Run", ...] = ()

    @property
    def script(self) -> str:
        return self.command.split()[0]


def folder(run: Run) -> str:
    """The name of a run's folder under runs/, with its seed left open."""
    return f"{run.name}-{{seed}}"


def train(
    script: str,
    dataset: str,
    size: str,
    method: str,
    tag: str = "",
    flags: str = "",
    seeds: int | None = None,
) -> Run:
    """A training run, named DATASET-SIZE-METHOD-TAG. `dataset` may be a folder or a CSV list."""
    name = f"{record.short_name(dataset)}-{size}-{method}"
    if tag:
        name += f"-{tag}"
    preset = "" if "--preset" in flags else f"--preset {size}"
    command = f"{script} --dataset {dataset} {preset} --method {method} {flags}"
    if seeds is None:
        seeds = 3 if size in ("paper", "gentle") or name in THREE_SEEDS else 1
    return Run(name, " ".join(command.split()), seeds)


def held_out(run: Run) -> Run:
    """The run for tuning: it is scored on held-out training images, not on the test set."""
    return replace(run, name=f"{run.name}-holdout", command=f"{run.command} --holdout")


def diagnosis(dataset: str, find: str) -> Run:
    name = f"{record.short_name(dataset)}-{find}"
    return Run(name, f"diagnose.py --dataset {dataset} --find {find}")


def masked(run: Run, found: Run) -> Run:
    """The run with the masks of a diagnosis, which serves all its seeds."""
    command = f"{run.command} --masks runs/{found.name}-0/masks"
    return Run(f"{run.name}-masked", command, run.seeds, (found,))


def evaluation(name: str, runs: list[Run], flags: str) -> Run:
    """For each seed, one evaluation of that seed's runs."""
    command = " ".join(["evaluate.py", *(f"runs/{folder(run)}" for run in runs), flags])
    return Run(name, command, min(run.seeds for run in runs), tuple(runs))


# Gowda et al., 2022

SMALLER = "--image-size 48"  # for Table 8 on a CPU


def adversarial(size: str, method: str, loss: str) -> Run:
    if size == "paper":
        return train(INBIASED, "tiny-imagenet", size, method, loss, f"--adversarial {loss}")
    flags = f"--preset paper --arch convnet --limit 10000 --epochs 6 --adversarial {loss}"
    return train(INBIASED, "cifar10", size, method, loss, flags)


def attack(size: str, runs: list[Run], steps: int) -> Run:
    dataset = "tiny-imagenet" if size == "paper" else "cifar10"
    sample = 10_000 if size == "paper" else 500
    flags = f"--tests pgd --eps 8 --pgd-steps {steps} --sample {sample}"
    return evaluation(f"{dataset}-{size}-pgd{steps}", runs, flags)


def tiny_imagenet(size: str) -> Run:
    """The evaluation of the baseline and of InBiaseD."""
    flags = SMALLER if size == "gentle" else ""
    runs = [train(INBIASED, "tiny-imagenet", size, m, "", flags) for m in ("plain", "inbiased")]
    flags = "--styles data/styles --ood corruptions --pgd-steps 10 --sample 200"
    if size == "gentle":
        flags = "--tests accuracy ood fourier texture pgd ece --styles data/styles"
        flags += " --ood corruptions --pgd-steps 10 --sample 1000"
    if size == "paper":
        flags = "--tests fourier texture pgd ece --pgd-steps 10 --sample 10000"
        flags += " --styles data/styles --adain data/adain"
    return evaluation(f"tiny-imagenet-{size}-evaluation", runs, flags)


# Duboudin et al., 2022


def compared(dataset: str, size: str, method: str, tag: str = "", flags: str = "") -> Run:
    """The entropic method, or one that its paper compares it with."""
    script = ENTROPIC if method == "entropic" else BASELINES
    if size == "fast" and not tag and method in ("lff", "jtt", "ldd"):
        flags = "--epochs 2"  # as the other rows: there is no counter-example to meet again
    return train(script, dataset, size, method, tag, flags)


QUARTER = "--preset paper --width 0.25"
CHANGES = {  # to the paper's settings, chosen on held-out images
    "spectral-decoupling": "--epochs 8",  # after that, it learns the coloured patch too
    "rsc": "--epochs 4 --optimiser adam --lr 3e-4",  # with SGD, it starts too slowly for a CPU
}


def on_lenet(dataset: str, method: str, tag: str = "", flags: str = "") -> Run:
    """A comparison method with the paper's network and settings, at a quarter of the width."""
    own = CHANGES.get(method, "")
    return train(BASELINES, dataset, "small", method, tag, f"{QUARTER} {own} {flags}")


# The paper's 39,000 steps, in half an hour or so. Only the width and the batch are smaller.
NARROW = f"{QUARTER} --batch-size 16 --epochs 39 --epoch-steps 1000"


def narrow(dataset: str, method: str) -> Run:
    """A method of the paper, with its rate, schedule and weights, and none of our additions."""
    script = BASELINES if method == "standard" else ENTROPIC
    return train(script, dataset, "narrow", method, "", NARROW)


HURRIED = f"{QUARTER} --batch-size 32 --lr 5e-4 --schedule linear"


def unaided(dataset: str, method: str, eps: float | None = None) -> Run:
    """The paper's method with no addition, in a short run at a higher rate."""
    flags = f"{HURRIED} --epochs {3 if 'mnist' in dataset else 7}"
    if method == "plain":
        flags += " --optimiser adam"
    if eps:
        flags += f" --entropy-weight {eps}"
    return train(ENTROPIC, dataset, "small", method, f"eps{eps}" if eps else "", flags)


def tuned(dataset: str, tag: str, flags: str, seeds: int = 1) -> Run:
    """`fast` with some flags changed, scored on held-out images."""
    return held_out(train(ENTROPIC, dataset, "fast", "entropic", tag, flags, seeds))


# Ours: pretrained networks, and shortcuts that neither paper has

RESNET = "--arch timm/resnet18.tv_in1k"
A1 = "--arch timm/resnet18.a1_in1k"


def as_a_user(script: str, dataset: str, tag: str, flags: str = "", seeds: int = 1) -> Run:
    """A run that names no preset."""
    command = f"{script} --dataset {dataset} {flags}".strip()
    return Run(f"{record.short_name(dataset)}-{tag}", command, seeds)


# The run behind a sentence, which is in no table

SHAPE_BIAS = Run("resnet50-shape-bias", "evaluate.py --model timm/resnet50.a1_in1k --tests texture")
