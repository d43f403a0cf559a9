"""Follow diagnose.py's printed commands, word for word, and score the models that they give.

    python benchmarks/planted.py
    python benchmarks/advice.py [NAME ...] [--seeds 3]

Each set gets a record in benchmarks/results/advice. Further seeds change only --seed and --out.
Afterwards the baseline and the cure meet shifted images, and reliance is measured on biased ones.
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
from typing import Any

import record

RECORDS, PLANTED = record.RESULTS / "advice", "data/planted"
PETS = f"{PLANTED}/pets-on-scenes"
SETS = {  # the --dataset
    "styles": f"{PLANTED}/styles",
    "pets-on-scenes": f"{PETS}/list.csv",
    "pets-in-studio": f"{PLANTED}/pets-in-studio",
    "chest-xrays": "data/chest-xrays",
    "watermark": f"{PLANTED}/watermark",
    **{name: name for name in ["bar", "colored-mnist-fg", "tinted-stl10"]},
    **{name: name for name in ["colored-patch-cifar10", "located-patch-cifar10"]},
    **{name: name for name in ["stl10", "cifar10"]},
    "pets-on-scenes-unbiased": f"{PETS}-unbiased/list.csv",
}
# Where a set's own test images are biased, or where they are shifted and we have biased ones.
SHIFTED = {"styles": f"{PLANTED}/styles-shifted"}
BIASED = {"pets-on-scenes": f"{PETS}/biased.csv", "watermark": f"{PLANTED}/watermark-biased"}
NONE_BIASED = "bar", "pets-in-studio"
CLEAN = {  # with no shortcut there are no commands, so these train the models to be measured
    "stl10": "inbiased.py --preset gentle --method plain --image-size 48",
    "cifar10": "entropic_aug.py --preset fast --method plain",
    "pets-on-scenes-unbiased": "inbiased.py --arch timm/resnet18.tv_in1k --method plain --freeze",
}


def execute(line: str) -> Path:
    """Run a command, unless its work is there already. Returns its --out."""
    words = shlex.split(line)
    out = Path(words[words.index("--out") + 1])
    if not (out / "result.json").exists():
        resume = ["--resume"] * record.trains(words[1])
        subprocess.run([sys.executable, *words[1:], *resume], check=True)
    return out


def results_of(line: str) -> dict[str, Any]:
    return json.loads((execute(line) / "results.json").read_text(encoding="utf-8"))


def reliances(found: dict[str, Any]) -> dict[str, Any]:
    """For each model and cue, the mean drop, and whether the report says that it relies."""
    return {
        name: {
            cue: each["models"][name]["mean"] | {"relies": each["models"][name]["relies"]}
            for cue, each in found.get("reliance", {}).items()
        }
        for name in found["runs"]
    }


def follow(name: str, seeds: int) -> dict[str, Any]:
    out, started = f"runs/advice/{name}", time.monotonic()
    first = f"python diagnose.py --dataset {SETS[name]} --out {out}/diagnosis"
    diagnosis = results_of(first)
    result = {key: diagnosis[key] for key in ("suspects", "cure", "commands")}
    lines = diagnosis["commands"]
    for line in lines:
        execute(line)
    if not (clock := Path(out, "seconds")).exists():  # a second time, nothing is trained
        clock.write_text(str(time.monotonic() - started))
    result["seconds"] = float(clock.read_text())

    training = [line for line in lines if record.trains(line.split()[1])]
    if name in CLEAN:
        training, seeds = [f"python {CLEAN[name]} --dataset {SETS[name]} --out {out}/baseline"], 1
    runs = [execute(line) for line in training]
    for seed in range(1, seeds):
        runs += [execute(f"{line}-{seed} --seed {seed}") for line in training]
    compare = f"python evaluate.py {shlex.join(map(str, runs))}"
    shift = f"--tests ood --ood {SHIFTED[name]}" if name in SHIFTED else "--tests accuracy"
    scored = results_of(scoring := f"{compare} {shift} --out {out}/shifted")
    rows = next(iter(scored["ood"].values())) if name in SHIFTED else scored["accuracy"]
    key = "unmasked" if name in SHIFTED else "accuracy"
    result["accuracy"] = {n: [r[key] for r in rows["models"][n]["runs"]] for n in scored["runs"]}
    result["scoring"] = [scoring]
    if name not in NONE_BIASED:
        biased = f"--dataset {BIASED[name]}" if name in BIASED else ""
        line = f"{compare} {biased} --tests reliance --sample 200 --out {out}/biased"
        result["reliance"] = reliances(results_of(line))
        result["scoring"].append(line)
    hardware = scored["hardware"] | record.machine()
    return {"command": first, **result, "versions": scored["versions"], "hardware": hardware}


def records() -> dict[str, Any]:
    paths = {name: RECORDS / f"advice-{name}.json" for name in SETS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def spread(values: list[float]) -> str:
    more = f" ± {statistics.stdev(values):.1f} ({len(values)})" if values[1:] else ""
    return f"{statistics.mean(values):.1f}{more}"


def advice_rows() -> dict[str, dict[str, str]]:
    return {
        f"`{name}`": {
            "Suspected": ", ".join(each["suspects"]) or "nothing",
            "Advice": f"`{each['cure']}`" if each["commands"] else "no commands",
            **{n.capitalize(): spread(v) for n, v in each["accuracy"].items() if each["commands"]},
            "Minutes": f"{each['seconds'] / 60:.0f}" if each["commands"] else "",
        }
        for name, each in records().items()
    }


def reliance_rows() -> dict[str, dict[str, str]]:
    """The accuracy with each swap, in bold where the report says that the model relies."""
    rows = {}
    for name, each in records().items():
        for model, cues in each.get("reliance", {}).items():
            shifted = f"{statistics.mean(each['accuracy'][model]):.0f}"
            row = {"Shifted accuracy": "" if name == "chest-xrays" else shifted}
            for cue, found in cues.items():
                text = f"{found['own']:.0f} to {found['other']:.0f}"
                row[cue.capitalize()] = f"**{text}**" if found["relies"] else text
            rows[f"`{name}`, {model}"] = row
    return rows


def ranking() -> str:
    """Of the pairs 10 points apart on shifted images, does the worse one rely more?"""
    right = []
    for name, each in records().items():
        for a, b in combinations(each.get("reliance", {}), 2) if name != "chest-xrays" else ():
            lead = statistics.mean(each["accuracy"][a]) - statistics.mean(each["accuracy"][b])
            drops = [max(cue["drop"] for cue in each["reliance"][m].values()) for m in (a, b)]
            if abs(lead) >= 10:
                right.append((lead > 0) == (drops[0] < drops[1]))
    return f"Of {len(right)} pairs that are 10 points apart, the largest drop ranks {sum(right)}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SETS)}")
    parser.add_argument("--seeds", type=int, default=3, help="default: 3")
    args = parser.parse_args(argv)
    RECORDS.mkdir(exist_ok=True)
    for name in args.names or SETS:
        text = json.dumps(follow(name, args.seeds), indent=2).replace(f"{Path.cwd()}/", "")
        (RECORDS / f"advice-{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
