"""Follow diagnose.py's printed commands, word for word, and score the models that they give.

    python benchmarks/photographs/planted.py
    python benchmarks/photographs/advice.py [NAME ...] [--seeds 3]

Each of `SETS` gets a record in benchmarks/results/advice. Further seeds change only --seed and
--out. Afterwards the models meet shifted images, and reliance is measured on biased ones.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path
from typing import TypedDict

sys.path.insert(0, str(Path(__file__).parents[1]))
import record

RECORDS = record.RESULTS / "advice"
PLANTED = "data/planted"
PETS = f"{PLANTED}/pets-on-scenes"
SETS = {  # each set's --dataset
    "styles": f"{PLANTED}/styles",
    "chest-xrays": "data/chest-xrays",
    "watermark": f"{PLANTED}/watermark",
    "colored-mnist-fg": "colored-mnist-fg",
    "tinted-stl10": "tinted-stl10",
    "stl10": "stl10",
    "cifar10": "cifar10",
    "pets-on-scenes-unbiased": f"{PETS}-unbiased/list.csv",
}
# Accuracy is scored on shifted images, where the shortcut is wrong or absent. Reliance is measured
# on biased ones, which share it. A set's own test images serve, unless it is listed here.
SHIFTED = {"styles": f"{PLANTED}/styles-shifted"}
BIASED = {"watermark": f"{PLANTED}/watermark-biased"}
NONE_SHIFTED = ["chest-xrays"]  # its recorded accuracy is on biased images
CLEAN = {  # with no shortcut there are no commands, so these train the models to be measured
    "stl10": "inbiased.py --preset gentle --method plain --image-size 48",
    "cifar10": "entropic_aug.py --preset fast --method plain",
    "pets-on-scenes-unbiased": "inbiased.py --arch timm/resnet18.tv_in1k --method plain --freeze",
}
FAR_APART = 10  # points of shifted accuracy, for a pair of models to count in `ranking`


class Reliance(TypedDict):
    """A model's accuracy when a cue is swapped in from its own class, and from another."""

    own: float
    other: float
    drop: float
    relies: bool  # whether the report says so


class Record(TypedDict):
    """One set's record. A model is "baseline", "cure" or, from cure.py, "chosen"."""

    commit: str | None
    command: str  # of the diagnosis, which gave the next three
    suspects: list[str]
    cure: str | None
    commands: list[str]
    seconds: float  # for the diagnosis and its commands
    accuracy: dict[str, list[float]]  # model -> each seed's, on shifted images
    scoring: list[str]  # the commands that measured the accuracy and the reliance
    reliance: dict[str, dict[str, Reliance]]  # model -> cue -> its reliance
    versions: dict[str, str]
    hardware: dict[str, object]


# Following the advice


def is_training(line: str) -> bool:
    script = shlex.split(line)[1]
    return record.trains(script)


def out_of(line: str) -> Path:
    words = shlex.split(line)
    return Path(words[words.index("--out") + 1])


def execute(line: str) -> Path:
    """Run a command, unless it is a training run that has finished. Returns its --out."""
    _, *words = shlex.split(line)  # the first word is "python"
    out = out_of(line)
    if not (out / "result.json").exists():
        if is_training(line):
            words.append("--resume")
        subprocess.run([sys.executable, *words], check=True)
    return out


def results_text(line: str) -> str:
    """Run a diagnosis or an evaluation, and read its results.json."""
    return (execute(line) / "results.json").read_text(encoding="utf-8")


def first_seconds(out: str, started: float) -> float:
    """How long the recipe took the first time. A second time, nothing is trained."""
    clock = Path(out, "seconds")
    if not clock.exists():
        clock.write_text(str(time.monotonic() - started))
    return float(clock.read_text())


def train_models(name: str, commands: list[str], seeds: int, out: str) -> list[Path]:
    """The run folders of the baseline and the cure at every seed, or of a clean set's one model."""
    if name in CLEAN:
        return [execute(f"python {CLEAN[name]} --dataset {SETS[name]} --out {out}/baseline")]
    if shlex.split(commands[-1])[1] == "cure.py":  # it makes both, and no seed changes a fit
        return [out_of(commands[-1]) / model for model in ("baseline", "chosen")]
    training = [line for line in commands if is_training(line)]
    runs = [execute(line) for line in training]
    for seed in range(1, seeds):
        for line in training:  # each ends with its --out, to which the seed is added
            runs.append(execute(f"{line}-{seed} --seed {seed}"))
    return runs


def read_accuracies(text: str, on_another_set: bool) -> dict[str, list[float]]:
    """From an evaluation's results.json: each model's accuracy at each seed."""
    results = json.loads(text)
    if on_another_set:
        section = next(iter(results["ood"].values()))
        key = "unmasked"
    else:
        section = results["accuracy"]
        key = "accuracy"
    accuracies = {}
    for model in results["runs"]:
        accuracies[model] = [run[key] for run in section["models"][model]["runs"]]
    return accuracies


def read_reliances(text: str) -> dict[str, dict[str, Reliance]]:
    """From an evaluation's results.json: each model's mean reliance on each cue."""
    results = json.loads(text)
    reliances: dict[str, dict[str, Reliance]] = {}
    for model in results["runs"]:
        reliances[model] = {}
        for cue, section in results.get("reliance", {}).items():
            row = section["models"][model]
            reliances[model][cue] = row["mean"] | {"relies": row["relies"]}
    return reliances


def follow(name: str, seeds: int) -> Record:
    """Diagnose a set, run the commands that are printed, and score the models."""
    out = f"runs/advice/{name}"
    started = time.monotonic()
    diagnosing = f"python diagnose.py --dataset {SETS[name]} --out {out}/diagnosis"
    diagnosis = json.loads(results_text(diagnosing))
    for line in diagnosis["commands"]:
        execute(line)
    seconds = first_seconds(out, started)

    runs = train_models(name, diagnosis["commands"], seeds, out)
    compare = f"python evaluate.py {shlex.join(str(run) for run in runs)}"
    tests = f"--tests ood --ood {SHIFTED[name]}" if name in SHIFTED else "--tests accuracy"
    scoring = f"{compare} {tests} --out {out}/shifted"
    scored = results_text(scoring)
    dataset = f"--dataset {BIASED[name]}" if name in BIASED else ""
    measuring = f"{compare} {dataset} --tests reliance --sample 200 --out {out}/biased"
    setting = json.loads(scored)
    return Record(
        commit=record.commit(),
        command=diagnosing,
        suspects=diagnosis["suspects"],
        cure=diagnosis["cure"],
        commands=diagnosis["commands"],
        seconds=seconds,
        accuracy=read_accuracies(scored, on_another_set=name in SHIFTED),
        scoring=[scoring, measuring],
        reliance=read_reliances(results_text(measuring)),
        versions=setting["versions"],
        hardware=setting["hardware"] | record.machine(),
    )


def write_record(name: str, result: Record) -> None:
    """With its keys in the order of `Record`, and its paths relative to the checkout."""
    values = dict(result)
    ordered = {key: values[key] for key in Record.__annotations__ if key in values}
    text = json.dumps(ordered, indent=2).replace(f"{Path.cwd()}/", "")
    (RECORDS / f"advice-{name}.json").write_text(text + "\n")


# The manual's tables. Each is a row's name -> a column's name -> the text there.


def records() -> dict[str, Record]:
    found = {}
    for name in SETS:
        path = RECORDS / f"advice-{name}.json"
        if path.exists():
            found[name] = json.loads(path.read_text())
    return found


def spread(values: list[float]) -> str:
    """The mean and, with several seeds, their standard deviation and number."""
    mean = f"{statistics.mean(values):.1f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values):.1f} ({len(values)})"


def advice_rows() -> dict[str, dict[str, str]]:
    """What was suspected and advised for each set, and what the baseline and the cure scored."""
    rows = {}
    for name, result in records().items():
        if "chosen" in result["accuracy"]:
            continue  # cure.py has its own tables
        row = {"Suspected": ", ".join(result["suspects"]) or "nothing"}
        if result["commands"]:
            row["Advice"] = f"`{result['cure']}`"
            for model, accuracies in result["accuracy"].items():
                row[model.capitalize()] = spread(accuracies)
        else:
            row["Advice"] = "no commands"
        rows[f"`{name}`"] = row
    return rows


def reliance_rows() -> dict[str, dict[str, str]]:
    """The accuracy with each swap, in bold where the report says that the model relies."""
    rows = {}
    for name, result in records().items():
        for model, cues in result["reliance"].items():
            accuracy = statistics.mean(result["accuracy"][model])
            row = {"Shifted accuracy": "" if name in NONE_SHIFTED else f"{accuracy:.0f}"}
            for cue, reliance in cues.items():
                text = f"{reliance['own']:.0f} to {reliance['other']:.0f}"
                row[cue.capitalize()] = f"**{text}**" if reliance["relies"] else text
            rows[f"`{name}`, {model}"] = row
    return rows


def largest_drop(cues: dict[str, Reliance]) -> float:
    return max(reliance["drop"] for reliance in cues.values())


def ranking() -> str:
    """Of the pairs of models that are far apart on shifted images, does the worse one rely more?"""
    pairs = 0
    ranked_rightly = 0
    for name, result in records().items():
        if name in NONE_SHIFTED:
            continue
        accuracy = {model: statistics.mean(each) for model, each in result["accuracy"].items()}
        reliance = result["reliance"]
        for first, second in combinations(reliance, 2):
            lead = accuracy[first] - accuracy[second]
            if abs(lead) < FAR_APART:
                continue
            pairs += 1
            first_is_better = lead > 0
            first_relies_less = largest_drop(reliance[first]) < largest_drop(reliance[second])
            if first_is_better == first_relies_less:
                ranked_rightly += 1
    return (
        f"On {pairs} of these sets, one model is at least {FAR_APART} points worse than the other "
        f"on shifted images. On {ranked_rightly} of those, the worse one has the larger drop."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SETS)}")
    parser.add_argument("--seeds", type=int, default=3, help="default: 3")
    args = parser.parse_args(argv)
    RECORDS.mkdir(exist_ok=True)
    for name in args.names or SETS:
        write_record(name, follow(name, args.seeds))


if __name__ == "__main__":
    main()
