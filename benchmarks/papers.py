"""Every table of both papers: its published figures, and the run behind each cell of ours.

Each comes in two sizes. "paper" has the paper's settings, and "fast" is what a CPU can do.
InBiaseD's Table 2 repeats cells of its Tables 8 to 10. The papers' other tables list settings.
"""

from dataclasses import dataclass, replace

INBIASED, ENTROPIC, BASELINES = "inbiased.py", "entropic_aug.py", "benchmarks/baselines.py"
Keys = tuple[str | int, ...]  # the way to a figure in a record


@dataclass(frozen=True)
class Run:
    """A command, less its seed. An evaluation reads the folders of the runs that it `needs`."""

    name: str
    command: str
    seeds: int = 1
    needs: tuple["Run", ...] = ()


@dataclass(frozen=True)
class Cell:
    run: Run
    keys: Keys = ("test_accuracy",)
    published: float | None = None


Table = dict[str, dict[str, Cell]]  # row -> column -> cell


def train(script: str, dataset: str, size: str, method: str, tag: str = "", flags: str = "") -> Run:
    name = "-".join(filter(None, [dataset, size, method, tag]))
    preset = "" if "--preset" in flags else f"--preset {size}"
    command = " ".join(f"{script} --dataset {dataset} {preset} --method {method} {flags}".split())
    headline = not tag and method in ("inbiased", "entropic") and dataset in (*SHORTCUTS, *PATCHES)
    unsteady = name == "colored-mnist-mean-fast-entropic-counter"
    return Run(name, command, seeds=3 if size == "paper" or headline or unsteady else 1)


def folder(run: Run) -> str:
    return f"{run.name}-{{seed}}"


def evaluation(name: str, runs: list[Run], flags: str) -> Run:
    command = " ".join(["evaluate.py", *(f"runs/{folder(run)}" for run in runs), flags])
    return Run(name, command, min(run.seeds for run in runs), tuple(runs))


def with_published(table: Table, figures: list[list[float | None]]) -> Table:
    return {
        name: {c: replace(row[c], published=f) for c, f in zip(row, line, strict=True)}
        for (name, row), line in zip(table.items(), figures, strict=True)
    }


# Gowda et al., 2022

SHORTCUTS = ["tinted-stl10", "colored-mnist-fg", "colored-mnist-bg", "colored-mnist-both"]
APART = "--decision-weights 0 0 --feature-weights 0 0"
SEVEN_ROWS = {  # the method, its tag and flags, and which of its networks is scored
    "Baseline": ("plain", "", "", "rgb"),
    "Baseline (Shape)": ("shape", "", "", "shape"),
    "SelfDistil": ("self-distil", "", "", "rgb"),
    "DeepEnsemble": ("self-distil", "apart", APART, "ensemble"),
    "ShapeNet": ("inbiased", "", "", "shape"),
    "InBiaseD": ("inbiased", "", "", "rgb"),
    "InBiaseD ensemble": ("inbiased", "", "", "ensemble"),
}


def seven_rows(names: list[str], size: str) -> Table:
    return {
        row: {
            name: Cell(train(INBIASED, name, size, *run), ("test_accuracy_by_network", network))
            for name in names
        }
        for row, (*run, network) in SEVEN_ROWS.items()
    }


def seven_evaluations(dataset: str, flags: str, columns: dict[str, tuple[Keys, Keys]]) -> Table:
    """A column has the keys before and after the model's name in results.json."""
    runs, names = {}, {}
    for row, (*settings, network) in SEVEN_ROWS.items():
        run = runs[row] = train(INBIASED, dataset, "paper", *settings)
        function = "ensemble" if network == "ensemble" else "shape_net" if row == "ShapeNet" else ""
        names[row] = f"benchmarks/models.py:{function}=runs/" * bool(function) + folder(run)
    flags += " --model " + " ".join(name for name in names.values() if "=" in name)
    scored = evaluation(f"{dataset}-paper-seven", [*dict.fromkeys(runs.values())], flags)
    return {
        row: {c: Cell(scored, (*a, "models", name, *b)) for c, (a, b) in columns.items()}
        for row, name in names.items()
    }


def inbiased_1(size: str) -> Table:
    dataset, flags = "tiny-imagenet", ""
    if size == "small":
        dataset, flags = "cifar10", "--preset paper --arch convnet --limit 10000 --epochs 6"
    runs = {
        f"{name}, {row}": train(INBIASED, dataset, size, method, s, f"{flags} --adversarial {s}")
        for s, name in (("madry", "Madry"), ("trades", "TRADES"))
        for method, row in (("plain", "Baseline"), ("inbiased", "InBiaseD"))
    }
    table = {row: {"Clean": Cell(run)} for row, run in runs.items()}
    for steps in (10, 20, 100):
        sample = 10_000 if size == "paper" else 500
        flags = f"--tests pgd --eps 8 --pgd-steps {steps} --sample {sample}"
        attack = evaluation(f"{dataset}-{size}-pgd{steps}", [*runs.values()], flags)
        for row, run in runs.items():
            table[row][f"PGD-{steps}"] = Cell(attack, ("pgd", "models", folder(run), "accuracy", 1))
    published: list[list[float | None]] = [
        [40.33, None, 19.69, 18.96],
        [42.18, None, 21.36, 20.79],
        [45.90, None, 18.80, 18.12],
        [47.35, None, 20.51, 19.86],
    ]
    return with_published(table, published) if size == "paper" else table


def tiny_imagenet(size: str, columns: dict[str, tuple[Keys, Keys]]) -> Table:
    runs = [train(INBIASED, "tiny-imagenet", size, method) for method in ("plain", "inbiased")]
    flags = "--styles data/styles --ood corruptions --pgd-steps 10 --sample 200"
    if size == "paper":
        flags = "--tests fourier texture pgd ece --pgd-steps 10 --sample 10000"
        flags += " --styles data/styles --adain data/adain"
    scored = evaluation(f"tiny-imagenet-{size}-evaluation", runs, flags)
    return {
        row: {c: Cell(scored, (*a, "models", folder(run), *b)) for c, (a, b) in columns.items()}
        for row, run in zip(("Baseline", "InBiaseD"), runs, strict=True)
    }


def curve(size: str, test: str, key: str, columns: list[str]) -> Table:
    return tiny_imagenet(size, {c: ((test,), (key, i)) for i, c in enumerate(columns)})


def inbiased_5(size: str) -> Table:
    table = curve(size, "fourier", "hamming", [f"Radius {r}" for r in range(5)])
    published: list[list[float | None]] = [
        [62.20, 29.20, 15.66, 5.65, 1.88],
        [65.66, 33.78, 18.78, 7.34, 2.51],
    ]
    return with_published(table, published) if size == "paper" else table


def inbiased_6(size: str) -> Table:
    return curve(size, "texture", "all_styles", [f"{i / 10}" for i in range(1, 11)])


def inbiased_7(size: str) -> Table:
    table = curve(size, "pgd", "accuracy", [f"eps {e}" for e in (0, 0.25, 0.5, 1, 2, 4)])
    published: list[list[float | None]] = [
        [62.20, 49.00, 36.12, 15.75, 2.43, 0.23],
        [65.66, 54.29, 44.02, 24.87, 6.52, 0.79],
    ]
    return with_published(table, published) if size == "paper" else table


def inbiased_8() -> Table:
    return with_published(
        seven_rows(["cifar10", "cifar100", "stl10", "tiny-imagenet", "part-imagenet"], "paper"),
        [
            [95.43, 78.35, 81.02, 62.20, 82.32],
            [85.19, 61.23, 77.76, 48.98, 74.07],
            [95.50, 79.38, 82.54, 64.10, 80.06],
            [95.95, 79.97, 82.80, 65.40, 81.76],
            [89.23, 63.68, 80.85, 52.73, 78.12],
            [95.45, 80.20, 84.68, 65.66, 85.16],
            [94.61, 77.78, 84.90, 64.23, 83.50],
        ],
    )


def inbiased_9() -> Table:
    names = ["imagenet-r", "imagenet-c", "imagenet-blurry", "imagenet-a"]
    flags = f"--tests ood --ood {' '.join(names)}"
    return with_published(
        seven_evaluations("tiny-imagenet", flags, {n: (("ood", n), ("unmasked",)) for n in names}),
        [
            [15.07, 21.89, 34.29, 2.31],
            [5.18, 16.59, 12.50, 1.72],
            [15.17, 21.66, 34.54, 2.43],
            [16.51, 23.85, 36.30, 2.53],
            [4.47, 17.49, 12.90, 1.66],
            [17.52, 23.37, 33.65, 2.74],
            [13.74, 22.94, 30.53, 2.34],
        ],
    )


def inbiased_10(size: str) -> Table:
    return with_published(
        seven_rows(SHORTCUTS, size),
        [
            [14.67, 9.89, 9.88, 12.41],
            [77.75, 65.73, 66.50, 66.86],
            [13.65, 9.92, 10.31, 13.21],
            [14.54, 12.89, 11.06, 14.21],
            [65.94, 65.28, 65.57, 60.26],
            [57.34, 57.31, 33.83, 20.53],
            [77.11, 65.40, 54.00, 63.59],
        ],
    )


def inbiased_10_celeba() -> Table:
    columns: dict[str, tuple[Keys, Keys]] = {"Overall": (("accuracy",), ("accuracy",))}
    for sex, hair in (
        ("male", "not blond"),
        ("female", "blond"),
        ("male", "blond"),
        ("female", "not blond"),
    ):
        columns[f"{sex}, {hair}"] = ("accuracy",), ("per_class_and_group", sex, hair)
    return with_published(
        seven_evaluations("skewed-celeba", "--tests accuracy", columns),
        [
            [66.10, 96.28, 93.71, 64.26, 35.84],
            [55.90, 41.15, 71.45, 36.11, 63.70],
            [68.36, 95.94, 70.84, 64.44, 31.16],
            [66.11, 96.89, 94.89, 63.70, 35.12],
            [54.22, 65.56, 61.49, 56.38, 43.57],
            [71.78, 97.50, 95.67, 70.19, 45.90],
            [74.22, 95.82, 92.84, 69.72, 43.81],
        ],
    )


# Duboudin et al., 2022

PATCHES = ["colored-mnist-mean", "colored-patch-cifar10", "located-patch-cifar10"]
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


def compared(dataset: str, size: str, method: str, tag: str = "", flags: str = "") -> Cell:
    script = ENTROPIC if method == "entropic" else BASELINES
    if size == "fast" and not tag and method in ("lff", "jtt", "ldd"):
        flags = "--epochs 2"  # as the other rows: there is no counter-example to meet again
    return Cell(train(script, dataset, size, method, tag, flags))


def eleven_rows(size: str, tag: str = "", flags: str = "") -> Table:
    return {
        row: {name: compared(name, size, method, tag, flags) for name in PATCHES}
        for row, method in ELEVEN_ROWS.items()
    }


def ceiling(size: str, tag: str = "", flags: str = "") -> Table:
    mnist = Cell(train(ENTROPIC, "mnist", size, "plain", tag, f"{flags} --image-size 32"))
    cifar = Cell(train(ENTROPIC, "cifar10", size, "plain", tag, flags))
    return {"Plain, on unbiased images": dict(zip(PATCHES, [mnist, cifar, cifar], strict=True))}


def entropic_1() -> Table:
    table = eleven_rows("paper", "resnet", "--arch resnet18-cifar")
    for row, method in ELEVEN_ROWS.items():
        table[row]["bar"] = compared("bar", "paper", method)
    return with_published(
        table | ceiling("paper", "resnet", "--arch resnet18-cifar"),
        [
            [18.8, 10.3, 10.0, 49.1],
            [14.6, 11.0, 10.1, 49.4],
            [10.2, 10.0, 10.0, 48.0],
            [27.2, 21.6, 26.3, 28.0],
            [21.5, 17.8, 12.1, 49.8],
            [24.5, 10.4, 10.2, 44.5],
            [12.5, 10.0, 10.0, 50.2],
            [9.8, 10.2, 10.6, 54.3],
            [12.5, 10.4, 10.0, 50.2],
            [14.8, 10.0, 10.2, 53.6],
            [97.3, 78.9, 75.6, 54.4],
            [99.4, 77.4, 77.4],
        ],
    )


def entropic_2(size: str) -> Table:
    rows = {
        f"No disentanglement, eps {e}": ("no-disentanglement", f"eps{e}", f"--entropy-weight {e}")
        for e in (0.0001, 0.001, 0.01, 0.1, 1)
    } | {"No entropy": ("no-entropy", "", ""), "Entropic": ("entropic", "", "")}
    return with_published(
        {r: {n: Cell(train(ENTROPIC, n, size, *run)) for n in PATCHES} for r, run in rows.items()},
        [
            [67.1, 63.5, 12.1],
            [63.6, 69.3, 53.5],
            [31.2, 62.7, 60.3],
            [49.1, 35.7, 22.4],
            [25.6, 14.4, 16.0],
            [97.7, 16.0, 17.3],
            [98.4, 69.2, 67.3],
        ],
    )


def entropic_3(size: str) -> Table:
    flags = "--label-noise 0.01" + " --arch resnet18-cifar" * (size == "paper")
    rows = ["Standard training", "LfF", "JTT", "LDD", "Entropic"]
    return with_published(
        {r: {PATCHES[0]: compared(PATCHES[0], size, ELEVEN_ROWS[r], "noise", flags)} for r in rows},
        [[99.2], [63.9], [99.3], [99.1], [99.0]],
    )


def entropic_5(size: str) -> Table:
    return with_published(
        eleven_rows(size)
        | (ceiling(size, "lenet", "--arch lenet") if size == "paper" else ceiling(size)),
        [
            [27.2, 13.2, 15.5],
            [43.0, 15.8, 15.2],
            [36.5, 15.6, 24.0],
            [34.9, 14.8, 20.9],
            [65.9, 22.0, 21.3],
            [49.1, 30.5, 29.1],
            [45.0, 14.5, 11.4],
            [23.9, 14.8, 15.3],
            [29.2, 15.4, 16.1],
            [12.2, 14.2, 10.0],
            [98.4, 69.2, 67.3],
            [99.2, 72.8, 72.8],
        ],
    )


def entropic_6(size: str) -> Table:
    return with_published(
        eleven_rows(size, "counter", "--counter-examples 0.01"),
        [
            [65.9, 18.1, 27.1],
            [67.3, 17.3, 22.9],
            [68.0, 26.8, 27.5],
            [59.6, 22.9, 17.0],
            [72.9, 23.6, 20.8],
            [49.6, 30.4, 29.0],
            [72.8, 17.7, 14.9],
            [94.8, 37.7, 40.4],
            [94.1, 30.5, 40.7],
            [98.2, 67.6, 69.4],
            [97.6, 68.9, 64.7],
        ],
    )


# Ours


def bar() -> Table:
    flags = "--arch resnet18 --weights data/resnet18.safetensors --image-size 96"
    flags += " --batch-size 32 --epochs 3"
    adam, sgd = f"--preset fast {flags} --lr 3e-4", f"--preset paper {flags} --lr 0.01"
    runs = {
        "Plain, with Adam": train(ENTROPIC, "bar", "small", "plain", "", adam),
        "LfF": train(BASELINES, "bar", "small", "lff", "", adam),
        "Entropic": train(ENTROPIC, "bar", "small", "entropic", "", f"{adam} --width 0.25"),
        "Plain, with SGD, crops and flips": train(INBIASED, "bar", "small", "plain", "sgd", sgd),
        "InBiaseD": train(INBIASED, "bar", "small", "inbiased", "", sgd),
    }
    table = {row: {"bar": Cell(run)} for row, run in runs.items()}
    return with_published(table, [[49.1], [54.3], [54.4], [None], [None]])


def overview() -> Table:
    columns: dict[str, tuple[Keys, Keys]] = {
        "Accuracy": (("accuracy",), ("accuracy",)),
        "Under 19 corruptions": (("ood", "corruptions"), ("unmasked",)),
        "ECE": (("ece", "test"), ("ece",)),
        "ECE under corruptions": (("ece", "ood: corruptions"), ("ece",)),
    }
    return tiny_imagenet("fast", columns)


def edge_functions() -> Table:
    name = "colored-mnist-both"
    runs = {
        "Sobel, as published": train(INBIASED, name, "fast", "inbiased", "sobel", "--edges paper"),
        "Invariant Sobel": train(INBIASED, name, "fast", "inbiased"),
        "Canny": train("benchmarks/canny.py", name, "fast", "inbiased", "canny"),
    }
    networks = {"InBiaseD": "rgb", "ShapeNet": "shape"}
    return {
        row: {c: Cell(run, ("test_accuracy_by_network", n)) for c, n in networks.items()}
        for row, run in runs.items()
    }


def noise_curve() -> Table:
    """Short epochs, for the entropic paper's Figure 4."""
    flags, name = "--label-noise 0.01 --limit 10000 --epochs 16 --epoch-steps 30", PATCHES[0]
    rows = ["Standard training", "LfF"]
    return {r: {name: compared(name, "fast", ELEVEN_ROWS[r], "curve", flags)} for r in rows}


def crossed() -> Table:
    """Each method's fast preset on the other's benchmarks, with no tuning for them."""
    table = {}
    for name in (*SHORTCUTS, *PATCHES):
        home, tag = (INBIASED, "") if name in SHORTCUTS else (ENTROPIC, "cross")
        size = "--image-size 32 --epochs 4" if "cifar10" in name else ""
        small = "--image-size 32" if "stl10" in name else ""
        table[f"`{name}`"] = {
            "Plain": Cell(train(home, name, "fast", "plain")),
            "InBiaseD": Cell(train(INBIASED, name, "fast", "inbiased", tag, size)),
            "Entropic": Cell(train(ENTROPIC, name, "fast", "entropic", "cross" * (not tag), small)),
        }
    return table


def auto(name: str, flags: str = "") -> Run:
    run = train(ENTROPIC, name, "fast", "entropic", "epsauto", f"--entropy-weight auto {flags}")
    return replace(run, seeds=3 if name in PATCHES else 1)


def automatic_eps() -> Table:
    rows: Table = {}
    for eps in (0.001, 0.003, 0.01, 0.03, 0.1):
        row = rows[f"eps {eps}"] = {}
        for name in PATCHES:
            preset, tried = (0.001, (0.003, 0.01)) if "mnist" in name else (0.03, (0.01, 0.1))
            if eps == preset:
                row[name] = Cell(train(ENTROPIC, name, "fast", "entropic"))
            elif eps in tried:
                flags = f"--entropy-weight {eps}"
                run = train(ENTROPIC, name, "fast", "entropic", f"eps{eps}", flags)
                row[name] = Cell(replace(run, seeds=3))
    return rows | {"auto": {name: Cell(auto(name)) for name in PATCHES}}


def no_shortcut() -> Table:
    """Each cure beside its own script's --method plain."""
    table: Table = {}
    for name, size in (("mnist", ""), ("cifar10", "--limit 10000 --image-size 32")):
        wider = "" if size else "--image-size 32"  # as in Table V's last row
        table[f"`{name}`"] = {
            "Plain (inbiased.py)": Cell(train(INBIASED, name, "fast", "plain", "sgd", size)),
            "InBiaseD": Cell(train(INBIASED, name, "fast", "inbiased", "", size)),
            "Plain (entropic_aug.py)": Cell(train(ENTROPIC, name, "fast", "plain", "", wider)),
            "Entropic": Cell(train(ENTROPIC, name, "fast", "entropic", "", wider)),
            "Entropic, eps auto": Cell(auto(name, wider)),
        }
    return table


def shortcut_maps() -> Table:
    runs = {name: auto(name) for name in (*PATCHES[::2], "cifar10")}
    drawn = evaluation("shortcut-maps", [*runs.values()], "--tests shortcuts --dataset cifar10")
    classes = "airplane automobile bird cat deer dog frog horse ship truck"
    return {
        f"`{name}`": {
            c: Cell(drawn, ("shortcuts", folder(run), c, "peak")) for c in classes.split()
        }
        for name, run in runs.items()
        if "cifar10" in name
    }


def planted() -> Table:
    """The folders of planted.py, with no flags but in the last column."""

    def cell(script: str, name: str, method: str) -> Cell:
        flag = " --method plain" * (method == "plain")
        tag = "-adam" * (script == ENTROPIC and method == "plain")
        return Cell(Run(f"{name}-{method}{tag}", f"{script} --dataset data/planted/{name}{flag}"))

    def adjusted(name: str, flags: str) -> Cell:
        run = cell(ENTROPIC, name, "entropic").run
        return Cell(Run(f"{run.name}-adjusted", f"{run.command} {flags}"))

    remedies = {"watermark": "--first-steps 600", "backdrop": "--entropy-weight 0.03"}
    return {
        name.capitalize(): {
            "Plain (inbiased.py)": cell(INBIASED, name, "plain"),
            "InBiaseD": cell(INBIASED, name, "inbiased"),
            "Plain (entropic_aug.py)": cell(ENTROPIC, name, "plain"),
            "Entropic": cell(ENTROPIC, name, "entropic"),
            "Plain, on unbiased images": cell(INBIASED, f"{name}-unbiased", "plain"),
            "Entropic, adjusted": adjusted(name, flags),
        }
        for name, flags in remedies.items()
    }


def headline(table: Table, method: str, script: str) -> Table:
    """A method beside its own script's --method plain, and the first row's published figure."""
    rows = {}
    for name, first in next(iter(table.values())).items():
        plain = Cell(train(script, name, "fast", "plain"), published=first.published)
        rows[f"`{name}`"] = {"Plain": plain, method: table[method][name]}
    return rows


CPU = {
    "inbiased-10": inbiased_10("fast"),
    "inbiased-1": inbiased_1("small"),
    "inbiased-5": inbiased_5("fast"),
    "inbiased-6": inbiased_6("fast"),
    "inbiased-7": inbiased_7("fast"),
    "entropic-2": entropic_2("fast"),
    "entropic-3": entropic_3("fast"),
    "entropic-5": entropic_5("fast"),
    "entropic-6": entropic_6("fast"),
    "bar": bar(),
    "crossed": crossed(),
    "tiny-imagenet": overview(),
    "edges": edge_functions(),
    "noise-curve": noise_curve(),
    "automatic-eps": automatic_eps(),
    "shortcut-maps": shortcut_maps(),
    "no-shortcut": no_shortcut(),
    "planted": planted(),
}
PAPER = {
    "inbiased-1": inbiased_1("paper"),
    "inbiased-5": inbiased_5("paper"),
    "inbiased-6": inbiased_6("paper"),
    "inbiased-7": inbiased_7("paper"),
    "inbiased-8": inbiased_8(),
    "inbiased-9": inbiased_9(),
    "inbiased-10": inbiased_10("paper"),
    "inbiased-10-celeba": inbiased_10_celeba(),
    "entropic-1": entropic_1(),
    "entropic-2": entropic_2("paper"),
    "entropic-3": entropic_3("paper"),
    "entropic-5": entropic_5("paper"),
    "entropic-6": entropic_6("paper"),
}
HEADLINES = {
    "inbiased": headline(CPU["inbiased-10"], "InBiaseD", INBIASED),
    "entropic": headline(CPU["entropic-5"], "Entropic", ENTROPIC),
}
GPU_SHORT = [  # one seed each, the most telling first
    replace(PAPER[table][row][column].run, seeds=1)
    for table, row, column in [
        ("inbiased-10", "InBiaseD", "tinted-stl10"),
        ("entropic-5", "Entropic", "located-patch-cifar10"),
        ("inbiased-10", "Baseline", "tinted-stl10"),
        ("entropic-5", "Entropic", "colored-patch-cifar10"),
    ]
]
