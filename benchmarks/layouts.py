"""The manual's tables: which run, and which figure of its record, goes in each cell.

To add one, write a function that returns {row: {column: Cell}} and list it in a tier at the end.
reproduce.py then runs it, and a page shows it between `<!-- table: TIER NAME -->` and
`<!-- end -->`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import plans
import published
from plans import (
    BASELINES,
    ENTROPIC,
    INBIASED,
    PATCHES,
    RESNET,
    SHORTCUTS,
    Run,
    as_a_user,
    folder,
    train,
)

Keys = tuple[str | int, ...]  # the way to a figure in a record


@dataclass(frozen=True)
class Cell:
    run: Run
    keys: Keys = ("test_accuracy",)
    published: float | None = None
    theirs: Run | None = None  # the run with the settings that gave the published figure


Table = dict[str, dict[str, Cell]]  # row -> column -> cell
Measures = dict[str, tuple[Keys, Keys]]  # column -> the keys before and after a model's name

GROUPS: Measures = {  # of `evaluate.py --tests accuracy`
    "Accuracy": (("accuracy",), ("accuracy",)),
    "Worst group": (("accuracy",), ("worst_group",)),
}


def runs_of(table: Table) -> list[Run]:
    return [cell.run for row in table.values() for cell in row.values()]


def measured(evaluation: Run, models: dict[str, Run | str], measures: Measures) -> Table:
    """A row for each model of an evaluation: one of its runs, or the text of a --model."""
    table = {}
    for row, model in models.items():
        name = folder(model) if isinstance(model, Run) else model
        table[row] = {
            column: Cell(evaluation, (*before, "models", name, *after))
            for column, (before, after) in measures.items()
        }
    return table


def with_published(table: Table, figures: published.Figures) -> Table:
    """For a table whose runs have the paper's own settings."""
    for row, columns in figures.items():
        for column, figure in columns.items():
            cell = table[row][column]
            table[row][column] = replace(cell, published=figure, theirs=cell.run)
    return table


def beside(table: Table, papers: Table) -> Table:
    """For any other table: each cell is compared with the paper's of the same row and column."""
    for row, cells in table.items():
        for column in cells.keys() & papers.get(row, {}).keys():
            theirs = papers[row][column]
            cells[column] = replace(cells[column], published=theirs.published, theirs=theirs.theirs)
    return table


def with_validation(table: Table, figures: published.Figures) -> Table:
    """Before each column, the accuracy on the same images with the training set's shortcut."""
    wider: Table = {}
    for row, cells in table.items():
        wider[row] = {}
        for name, cell in cells.items():
            if row in figures:
                biased = Cell(cell.run, ("val_accuracy",), figures[row][name])
                wider[row][f"{name}, validation"] = biased
            wider[row][name] = cell
    return wider


# Gowda et al., 2022


class Row(NamedTuple):
    method: str
    network: str  # the one that is scored
    tag: str = ""
    flags: str = ""


APART = "--decision-weights 0 0 --feature-weights 0 0"
SEVEN_ROWS = {
    "Baseline": Row("plain", "rgb"),
    "Baseline (Shape)": Row("shape", "shape"),
    "SelfDistil": Row("self-distil", "rgb"),
    "DeepEnsemble": Row("self-distil", "ensemble", "apart", APART),
    "ShapeNet": Row("inbiased", "shape"),
    "InBiaseD": Row("inbiased", "rgb"),
    "InBiaseD ensemble": Row("inbiased", "ensemble"),
}


def seven_rows(datasets: list[str], size: str) -> Table:
    table = {}
    for row, (method, network, tag, flags) in SEVEN_ROWS.items():
        keys = "test_accuracy_by_network", network
        table[row] = {
            name: Cell(train(INBIASED, name, size, method, tag, flags), keys) for name in datasets
        }
    return table


def seven_evaluations(dataset: str, flags: str, measures: Measures) -> Table:
    """The seven rows, as evaluate.py measures them. Three are networks that models.py opens."""
    runs = {row: cells[dataset].run for row, cells in seven_rows([dataset], "paper").items()}
    functions = {
        "DeepEnsemble": "ensemble",
        "ShapeNet": "shape_net",
        "InBiaseD ensemble": "ensemble",
    }
    models = {
        row: f"benchmarks/models.py:{function}=runs/{folder(runs[row])}"
        for row, function in functions.items()
    }
    flags += " --model " + " ".join(models.values())
    scored = plans.evaluation(f"{dataset}-paper-seven", [*dict.fromkeys(runs.values())], flags)
    return measured(scored, {**runs, **models}, measures)


def inbiased_1(size: str) -> Table:
    runs = {
        f"{loss}, {row}": plans.adversarial(size, method, loss.lower())
        for loss in ("Madry", "TRADES")
        for row, method in (("Baseline", "plain"), ("InBiaseD", "inbiased"))
    }
    table = {row: {"Clean": Cell(run)} for row, run in runs.items()}
    for steps in (10, 20, 100):
        attack = plans.attack(size, [*runs.values()], steps)
        for row, run in runs.items():
            table[row][f"PGD-{steps}"] = Cell(attack, ("pgd", "models", folder(run), "accuracy", 1))
    return table


def tiny_imagenet(size: str, measures: Measures) -> Table:
    scored = plans.tiny_imagenet(size)
    baseline, inbiased = scored.needs
    return measured(scored, {"Baseline": baseline, "InBiaseD": inbiased}, measures)


def curve(test: str, key: str, points: list[str]) -> Measures:
    """A column for each point of a curve in an evaluation's results."""
    return {column: ((test,), (key, i)) for i, column in enumerate(points)}


HAMMING = curve("fourier", "hamming", [f"Radius {radius}" for radius in range(5)])
RESTYLED = curve("texture", "all_styles", [f"{tenths / 10}" for tenths in range(1, 11)])
PGD = curve("pgd", "accuracy", [f"eps {eps}" for eps in (0, 0.25, 0.5, 1, 2, 4)])
OVERVIEW: Measures = {
    "Accuracy": (("accuracy",), ("accuracy",)),
    "19 corruptions": (("ood", "corruptions"), ("unmasked",)),
    "Hamming filter, radius 2": HAMMING["Radius 2"],
    "Restyled, strength 0.5": RESTYLED["0.5"],
    "PGD-10, eps 1/255": PGD["eps 1"],
    "ECE": (("ece", "test"), ("ece",)),
    "ECE, corrupted": (("ece", "ood: corruptions"), ("ece",)),
}


def inbiased_8() -> Table:
    return seven_rows(["cifar10", "cifar100", "stl10", "tiny-imagenet", "part-imagenet"], "paper")


def ordinary() -> Table:
    """Table 8 with the paper's weights and edges, on a small network."""
    sets = dict.fromkeys(["stl10", "tiny-imagenet"], plans.SMALLER)
    sets["cifar10"] = "--limit 5000 --image-size 32"
    table = {}
    for row in ("Baseline", "SelfDistil", "InBiaseD"):
        method = SEVEN_ROWS[row].method
        runs = {name: train(INBIASED, name, "gentle", method, "", sets[name]) for name in sets}
        table[row] = {name: Cell(run) for name, run in runs.items()}
    return table


def inbiased_9() -> Table:
    names = ["imagenet-r", "imagenet-c", "imagenet-blurry", "imagenet-a"]
    measures: Measures = {name: (("ood", name), ("unmasked",)) for name in names}
    return seven_evaluations("tiny-imagenet", f"--tests ood --ood {' '.join(names)}", measures)


def inbiased_10_digits() -> list[Run]:
    """What a CPU can do of the paper's own Table 10: one seed, but three of InBiaseD."""
    runs = runs_of(seven_rows(SHORTCUTS[1:], "paper"))
    return [run if run.name.endswith("-inbiased") else replace(run, seeds=1) for run in runs]


def inbiased_10_celeba() -> Table:
    measures: Measures = {"Overall": (("accuracy",), ("accuracy",))}
    for column in ("male, not blond", "female, blond", "male, blond", "female, not blond"):
        sex, hair = column.split(", ")
        measures[column] = ("accuracy",), ("per_class_and_group", sex, hair)
    return seven_evaluations("skewed-celeba", "--tests accuracy", measures)


# Duboudin et al., 2022

ELEVEN_ROWS = {
    "Standard training": "standard",
    "Dropout": "dropout",
    "Dropout, orthogonality": "dropout-orthogonality",
    "Dropout, covariance": "dropout-covariance",
    "Jigsaw": "jigsaw",
    "Spectral Decoupling": "spectral-decoupling",
    "RSC": "rsc",
    "LfF": "lff",
    "JTT": "jtt",
    "LDD": "ldd",
    "Entropic": "entropic",
}


def eleven_rows(size: str, tag: str = "", flags: str = "") -> Table:
    return {
        row: {name: Cell(plans.compared(name, size, method, tag, flags)) for name in PATCHES}
        for row, method in ELEVEN_ROWS.items()
    }


def on_lenet(tag: str = "", flags: str = "") -> Table:
    """The comparison methods that `fast` does not suit, once more with the paper's network."""
    table = {}
    for row in ("Jigsaw", "Spectral Decoupling", "RSC"):
        runs = {name: plans.on_lenet(name, ELEVEN_ROWS[row], tag, flags) for name in PATCHES}
        table[row] = {name: Cell(runs[name]) for name in runs}
    return table


def lenet_changes() -> Table:
    """Two comparison methods, before and after `plans.CHANGES`. RSC's SGD run is cut short."""
    digits, coloured, _ = PATCHES
    decoupling = "spectral-decoupling"
    rows = {
        "RSC, on the digits": [
            train(BASELINES, digits, "small", "rsc", "sgd", f"{plans.QUARTER} --epochs 6"),
            plans.on_lenet(digits, "rsc"),
        ],
        "Spectral Decoupling, on the coloured patch": [
            train(BASELINES, coloured, "small", decoupling, "epochs20", plans.QUARTER),
            plans.on_lenet(coloured, decoupling),
        ],
    }
    return {
        row: {"Before": Cell(plans.held_out(before)), "After": Cell(plans.held_out(after))}
        for row, (before, after) in rows.items()
    }


def ceiling(size: str, tag: str = "", flags: str = "") -> Table:
    """The best that a cure could do: the same network on the images with no shortcut."""
    mnist = Cell(train(ENTROPIC, "mnist", size, "plain", tag, f"{flags} --image-size 32"))
    cifar = Cell(train(ENTROPIC, "cifar10", size, "plain", tag, flags))
    row = {name: mnist if "mnist" in name else cifar for name in PATCHES}
    return {"Plain, on unbiased images": row}


def entropic_1() -> Table:
    table = eleven_rows("paper", "resnet", "--arch resnet18-cifar")
    for row, method in ELEVEN_ROWS.items():
        table[row]["bar"] = Cell(plans.compared("bar", "paper", method))
    table |= ceiling("paper", "resnet", "--arch resnet18-cifar")
    return with_published(table, published.ENTROPIC_1)


def entropic_2(size: str) -> Table:
    def row(method: str, tag: str = "", flags: str = "") -> dict[str, Cell]:
        return {name: Cell(train(ENTROPIC, name, size, method, tag, flags)) for name in PATCHES}

    table = {}
    for eps in (0.0001, 0.001, 0.01, 0.1, 1):
        flags = f"--entropy-weight {eps}"
        table[f"No disentanglement, eps {eps}"] = row("no-disentanglement", f"eps{eps}", flags)
    if size == "paper":  # with our additions, this row would not test the paper's claim
        table["No entropy"] = row("no-entropy")
    table["Entropic"] = row("entropic")
    return table


def entropic_3(size: str) -> Table:
    name = "colored-mnist-mean"
    flags = "--label-noise 0.01"
    if size == "paper":
        flags += " --arch resnet18-cifar"
    return {
        row: {name: Cell(plans.compared(name, size, ELEVEN_ROWS[row], "noise", flags))}
        for row in ("Standard training", "LfF", "JTT", "LDD", "Entropic")
    }


def entropic_5(size: str) -> Table:
    unbiased = ceiling(size, "lenet", "--arch lenet") if size == "paper" else ceiling(size)
    return eleven_rows(size) | unbiased


COUNTER = "counter", "--counter-examples 0.01"  # the tag and the flags of Table VI


def narrow() -> Table:
    """The entropic method with no addition, for as many steps as the paper has."""
    methods = {"Standard training": "standard", "No entropy": "no-entropy", "Entropic": "entropic"}
    return {
        row: {name: Cell(plans.narrow(name, method)) for name in PATCHES}
        for row, method in methods.items()
    }


def unaided() -> Table:
    """The same networks in short runs, by eps."""
    digits = PATCHES[0]
    return {
        "Plain": {name: Cell(plans.unaided(name, "plain")) for name in PATCHES},
        "eps 0.001": {digits: Cell(plans.unaided(digits, "entropic"))},
        "eps 0.005": {digits: Cell(plans.unaided(digits, "entropic", 0.005))},
        "eps 0.02": {name: Cell(plans.unaided(name, "entropic", 0.02)) for name in PATCHES},
    }


# Ours


def bar() -> Table:
    """From pretrained networks, with no other flag."""
    runs = {  # the published row, the script, the tag, the flags and the seeds
        "Plain": ("Standard training", INBIASED, "resnet18-plain", f"{RESNET} --method plain", 3),
        "InBiaseD": ("", INBIASED, "resnet18-inbiased", RESNET, 3),
        "Entropic": ("Entropic", ENTROPIC, "resnet18-entropic", RESNET, 3),
        "LfF": ("LfF", BASELINES, "resnet18-lff", f"{RESNET} --method lff", 1),
        "Plain, from `a1_in1k`": ("", INBIASED, "a1-plain", f"{plans.A1} --method plain", 1),
    }
    table = {}
    for row, (theirs, script, tag, flags, seeds) in runs.items():
        run = as_a_user(script, "bar", tag, flags, seeds)
        cell = replace(entropic_1()[theirs]["bar"], run=run) if theirs else Cell(run)
        table[row] = {"bar": cell}
    plain = replace(table["Plain"]["bar"].run, seeds=1)
    masked = plans.masked(plain, plans.diagnosis("bar", "backgrounds"))
    table["Plain, with object masks"] = {"bar": Cell(masked)}
    return table


def pretrained_defaults() -> Table:
    """One change at a time, on a few hundred training images."""
    resnet = f"{RESNET} --limit 400 --epochs 3"
    half = f"{resnet} --freeze 0.5"
    weights = f"{resnet} --decision-weights"
    strong = f"{weights} 5 0 --feature-weights 5 0"
    rows = {  # the script, the method, the tag and the flags
        "ResNet-18, plain": (INBIASED, "plain", "freeze", resnet),
        "Plain, half frozen": (INBIASED, "plain", "base", half),
        "Plain, half frozen, `--lr 6e-4`": (INBIASED, "plain", "lr", f"{half} --lr 6e-4"),
        "Plain, half frozen, 96 pixels": (INBIASED, "plain", "size", f"{half} --image-size 96"),
        "InBiaseD, lambda 0.2": (INBIASED, "inbiased", "gentle", resnet),
        "InBiaseD, lambda 1": (INBIASED, "inbiased", "middle", f"{weights} 1 0"),
        "InBiaseD, lambda and gamma 5": (INBIASED, "inbiased", "strong", strong),
        "Entropic": (ENTROPIC, "entropic", "all", resnet),
    }
    return {
        row: {
            name: Cell(plans.held_out(train(script, name, "pretrained", method, tag, flags)))
            for name in ("bar", "tinted-stl10")
        }
        for row, (script, method, tag, flags) in rows.items()
    }


WITHOUT = {  # each addition of `fast` -> the flags that leave it out
    "short": "",  # none is left out
    "auto": "--entropy-weight 0.001",
    "first": "--first-steps 0",
    "batch": "--decoder-batch 0",
    "momentum": "--decoder-momentum 0.9",
    "overshoot": "--overshoot 0",
    "transplant": "--no-transplant",
    "gate": "--gate 0",
    "decoys": "--decoys 0",
    "hybrids": "--no-train-on-hybrids",
    "norm": "--no-instance-norm",
    "leak": "--leak 0",
}
ALWAYS = ["short", "auto", "first", "batch", "momentum", "overshoot", "transplant"]


def ablations(datasets: list[str], own_additions: list[str]) -> Table:
    """The entropic method's additions, left out in turn, in runs of 700 steps."""
    table = {}
    for tag in ALWAYS + own_additions:
        flags = WITHOUT[tag]
        runs = {name: plans.tuned(name, tag, f"--epochs 2 {flags}", seeds=2) for name in datasets}
        table[f"`{flags}`" if flags else "`fast`"] = {name: Cell(runs[name]) for name in runs}
    return table


def on_a_tint() -> Table:
    name = "tinted-stl10"
    table = {}
    for tag in ("short", "gate", "transplant"):
        flags = WITHOUT[tag]
        run = plans.tuned(name, tag, f"--image-size 32 --epochs 10 {flags}")
        table[f"`{flags}`" if flags else "`fast`"] = {name: Cell(run)}
    return table


def on_black() -> Table:
    """The additions of photographs, on images with a black ground. Some seeds go blank there."""
    name = PATCHES[0]
    short = "--limit 8000 --epochs 2 --epoch-steps 200 --batch-size 64 --lr 2e-3"
    gated = "--gate 0.15 --decoys 8 --no-instance-norm --no-train-on-hybrids --leak 0"
    table = {}
    for overshoot in (0.03, 0):
        flags = f"--overshoot {overshoot}"
        run = plans.tuned(name, f"black{overshoot}", f"{short} {gated} {flags}", seeds=3)
        table[f"`{flags}`"] = {name: Cell(run)}
    return table


def at_full_length() -> Table:
    """The additions that earn little in short runs, left out together for as long as `fast` is."""
    digits, coloured, located = PATCHES
    lean = "--overshoot 0 --no-transplant"
    rows = {
        "`fast`": [
            plans.tuned(digits, "transplant8", "--epochs 8 --transplant"),
            plans.tuned(coloured, "epochs12", "--epochs 12", seeds=2),
            plans.tuned(located, "epochs12", "--epochs 12", seeds=2),
        ],
        f"`{lean} --leak 0`": [
            plans.tuned(digits, "lean", f"{lean} --leak 0"),
            plans.tuned(coloured, "lean", lean),  # photographs have no leak
            plans.tuned(located, "lean", lean, seeds=2),
        ],
    }
    return {row: dict(zip(PATCHES, map(Cell, runs), strict=True)) for row, runs in rows.items()}


def patch_lengths() -> Table:
    shorter = {name: Cell(plans.tuned(name, "epochs8", "--epochs 8")) for name in PATCHES[1:]}
    full = at_full_length()["`fast`"]
    return {"8 epochs": shorter, "12 epochs": {name: full[name] for name in shorter}}


def digit_lengths() -> Table:
    name = PATCHES[0]
    runs = {
        "4 epochs": plans.tuned(name, "transplant4", "--epochs 4 --transplant"),
        "6 epochs": plans.tuned(name, "transplant6", "--epochs 6 --transplant", seeds=2),
        "8 epochs": at_full_length()["`fast`"][name].run,
        "8 epochs, `--no-transplant`": plans.tuned(name, "epochs8", "--epochs 8 --no-transplant"),
    }
    return {row: {name: Cell(run)} for row, run in runs.items()}


def small_set() -> Table:
    """`gentle` on so few images that its 24 epochs have only 48 steps."""
    rows = {"24 epochs": ("epochs24", "--epochs 24"), "150 steps": ("steps150", "")}
    table = {}
    for row, (tag, flags) in rows.items():
        run = train(INBIASED, "stl10", "gentle", "inbiased", tag, f"--limit 100 {flags}")
        table[row] = {"stl10": Cell(plans.held_out(run))}
    return table


def edge_functions() -> Table:
    name = "colored-mnist-both"
    runs = {
        "Sobel, as published": train(INBIASED, name, "fast", "inbiased", "sobel", "--edges paper"),
        "Invariant Sobel": train(INBIASED, name, "fast", "inbiased"),
        "Canny": train("benchmarks/canny.py", name, "fast", "inbiased", "canny"),
    }
    return {
        row: {
            "InBiaseD": Cell(run, ("test_accuracy_by_network", "rgb")),
            "ShapeNet": Cell(run, ("test_accuracy_by_network", "shape")),
        }
        for row, run in runs.items()
    }


def crossed() -> Table:
    """Each method's fast preset on the other's benchmarks, with no tuning for them."""
    table = {}
    for name in SHORTCUTS:
        smaller = "--image-size 32" if "stl10" in name else ""
        table[f"`{name}`"] = {
            "Plain": Cell(train(INBIASED, name, "fast", "plain")),
            "InBiaseD": Cell(train(INBIASED, name, "fast", "inbiased")),
            "Entropic": Cell(train(ENTROPIC, name, "fast", "entropic", "cross", smaller)),
        }
    for name in PATCHES:
        smaller = "--image-size 32 --epochs 4" if "cifar10" in name else ""
        table[f"`{name}`"] = {
            "Plain": Cell(plans.compared(name, "fast", "standard")),
            "InBiaseD": Cell(train(INBIASED, name, "fast", "inbiased", "cross", smaller)),
            "Entropic": Cell(train(ENTROPIC, name, "fast", "entropic")),
        }
    return table


def no_shortcut() -> Table:
    """Each cure beside its own script's --method plain."""
    flags = {  # for inbiased.py, and for entropic_aug.py as in Table V's last row
        "mnist": ("", "--image-size 32"),
        "cifar10": ("--limit 10000 --image-size 32", ""),
    }
    return {
        f"`{name}`": {
            "Plain (inbiased.py)": Cell(train(INBIASED, name, "fast", "plain", "sgd", inbiased)),
            "InBiaseD": Cell(train(INBIASED, name, "fast", "inbiased", "", inbiased)),
            "Plain (entropic_aug.py)": Cell(train(ENTROPIC, name, "fast", "plain", "", entropic)),
            "Entropic": Cell(train(ENTROPIC, name, "fast", "entropic", "", entropic)),
        }
        for name, (inbiased, entropic) in flags.items()
    }


def planted(name: str) -> dict[str, Run]:
    """The runs on a folder of planted.py, with InBiaseD's strong preset."""
    path = f"data/planted/{name}"
    plain = "--preset fast --method plain"
    found = plans.diagnosis(path, "backgrounds" if name == "backdrop" else "marks")
    seeds = 1 if name == "backdrop" else 3
    return {
        "Plain": as_a_user(INBIASED, path, "plain", plain),
        "InBiaseD": as_a_user(INBIASED, path, "inbiased", "--preset fast"),
        "Masks (ours)": plans.masked(as_a_user(INBIASED, path, "plain", plain, seeds), found),
        "No shortcut": as_a_user(INBIASED, f"{path}-unbiased", "plain", plain),
        "Plain (entropic_aug.py)": as_a_user(ENTROPIC, path, "stridenet-plain", "--method plain"),
        "Entropic": as_a_user(ENTROPIC, path, "entropic"),
    }


def headline() -> Table:
    """A row for each of the papers' sets. Only the paper's own method is compared with it."""
    table = {}
    methods = [  # the name, the name of its baseline, the paper's method, and our variant
        ("InBiaseD", "Baseline", PAPER["inbiased-10"], CPU["inbiased-10"]),
        ("Entropic", "Standard training", CPU["narrow"], CPU["entropic-5"]),
    ]
    for method, baseline, as_published, fast in methods:
        for name in SHORTCUTS if method == "InBiaseD" else PATCHES:
            table[f"{method}, on `{name}`"] = {
                "The paper's method": as_published[method][name],
                "`fast`, plain training": Cell(fast[baseline][name].run),
                "`fast`, with our additions": Cell(fast[method][name].run),
            }
    return table


# The tiers

CROPS = train(
    INBIASED, SHORTCUTS[1], "paper", "inbiased", "crops", "--epochs 30 --crop-padding 4 --flip", 1
)
PAPER = {
    "inbiased-1": with_published(inbiased_1("paper"), published.INBIASED_1),
    "inbiased-5": with_published(tiny_imagenet("paper", HAMMING), published.INBIASED_5),
    "inbiased-6": tiny_imagenet("paper", RESTYLED),
    "inbiased-7": with_published(tiny_imagenet("paper", PGD), published.INBIASED_7),
    "inbiased-8": with_published(inbiased_8(), published.INBIASED_8),
    "inbiased-9": with_published(inbiased_9(), published.INBIASED_9),
    "inbiased-10": with_published(seven_rows(SHORTCUTS, "paper"), published.INBIASED_10),
    "inbiased-10-celeba": with_published(inbiased_10_celeba(), published.INBIASED_10_CELEBA),
    "entropic-1": entropic_1(),
    "entropic-2": with_published(entropic_2("paper"), published.ENTROPIC_2),
    "entropic-3": with_published(entropic_3("paper"), published.ENTROPIC_3),
    "entropic-5": with_published(entropic_5("paper"), published.ENTROPIC_5),
    "entropic-6": with_published(eleven_rows("paper", *COUNTER), published.ENTROPIC_6),
}


def table_5(table: Table) -> Table:
    return with_validation(beside(table, PAPER["entropic-5"]), published.ENTROPIC_5_VALIDATION)


def table_6(table: Table) -> Table:
    return with_validation(beside(table, PAPER["entropic-6"]), published.ENTROPIC_6_VALIDATION)


CPU = {
    "inbiased-10": beside(seven_rows(SHORTCUTS, "fast"), PAPER["inbiased-10"]),
    "inbiased-8": ordinary(),
    "robustness": tiny_imagenet("gentle", OVERVIEW),
    "inbiased-1": inbiased_1("small"),
    "narrow": table_5(beside(narrow(), PAPER["entropic-2"])),
    "entropic-2": beside(entropic_2("fast"), PAPER["entropic-2"]),
    "entropic-3": beside(entropic_3("fast"), PAPER["entropic-3"]),
    "entropic-5": table_5(entropic_5("fast")),
    "entropic-5-lenet": table_5(on_lenet()),
    "entropic-6": table_6(eleven_rows("fast", *COUNTER)),
    "entropic-6-lenet": table_6(on_lenet(*COUNTER)),
    "bar": bar(),
    "crossed": crossed(),
    "tiny-imagenet": tiny_imagenet("fast", OVERVIEW),
    "edges": edge_functions(),
    "unaided": unaided(),
    "no-shortcut": no_shortcut(),
    "planted": {
        name.capitalize(): {column: Cell(run) for column, run in planted(name).items()}
        for name in ("watermark", "frame", "backdrop")
    },
}
TUNING = {  # every run here is scored on held-out training images
    "pretrained": pretrained_defaults(),
    "patch-lengths": patch_lengths(),
    "digit-lengths": digit_lengths(),
    "patch-ablations": ablations(PATCHES[1:], ["gate", "decoys"]),
    "digit-ablations": ablations([PATCHES[0], "drawn-digits"], ["hybrids", "norm", "leak"]),
    "full-length": at_full_length(),
    "overshoot": on_black(),
    "lenet-changes": lenet_changes(),
    "small-set": small_set(),
    "tint": on_a_tint(),
    "crops": {"InBiaseD, with crops and flips": {SHORTCUTS[1]: Cell(plans.held_out(CROPS))}},
}
CAPTIONS = {  # of the paper tier's tables, each of which appears once part of it has run
    "inbiased-1": "InBiaseD's Table 1, adversarial training on Tiny ImageNet",
    "inbiased-5": "InBiaseD's Table 5, under the Hamming filter",
    "inbiased-6": "InBiaseD's Table 6, by the strength of AdaIN",
    "inbiased-7": "InBiaseD's Table 7, under PGD-10 with eps out of 255",
    "inbiased-8": "InBiaseD's Table 8, with no shortcut",
    "inbiased-9": "InBiaseD's Table 9, unmasked accuracy from Tiny ImageNet to shifted sets",
    "inbiased-10": "InBiaseD's Table 10",
    "inbiased-10-celeba": "InBiaseD's Table 10, on Skewed-CelebA",
    "entropic-1": "The entropic paper's Table I, with ResNet-18",
    "entropic-2": "The entropic paper's Table II, ablations",
    "entropic-3": "The entropic paper's Table III, label noise",
    "entropic-5": "The entropic paper's Table V, with LeNet",
    "entropic-6": "The entropic paper's Table VI, counter-examples",
}
HEADLINE = headline()


def runs_in(tables: dict[str, Table]) -> dict[str, list[Run]]:
    return {name: runs_of(table) for name, table in tables.items()}


OTHERS = {"inbiased-10-digits": inbiased_10_digits(), "shape-bias": [plans.SHAPE_BIAS]}
TIERS = {  # tier -> a name for reproduce.py's --tables -> runs
    "cpu": runs_in(CPU) | OTHERS,
    "tuning": runs_in(TUNING),
    "paper": runs_in(PAPER),
}
