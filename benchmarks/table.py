"""Print the tables of docs/results.md from the records in benchmarks/results."""

import json
import statistics
from pathlib import Path
from typing import Any

Record = dict[str, Any]
RECORDS: list[Record] = [
    json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("results/*.json"))
]
INBIASED = {  # its Table 10, the RGB network: plain, InBiaseD
    "colored-mnist-fg": (9.9, 57.3),
    "colored-mnist-bg": (9.9, 33.8),
    "colored-mnist-both": (12.4, 20.5),
    "tinted-stl10": (14.7, 57.3),
}
ENTROPIC = {  # its Table V: plain, entropic; and the unbiased set that gives our ceiling
    "colored-mnist-mean": (27.2, 98.4, "mnist"),
    "colored-patch-cifar10": (13.2, 69.2, "cifar10"),
    "located-patch-cifar10": (15.5, 67.3, "cifar10"),
}


def runs(script: str, **settings: str) -> list[Record]:
    return [r for r in RECORDS if r["script"] == script and settings.items() <= r["config"].items()]


def summary(scores: list[float]) -> str:
    if not scores:
        return "not run"
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{spread}"


def accuracy(script: str, dataset: str, preset: str, method: str) -> str:
    records = runs(script, dataset=dataset, preset=preset, method=method)
    return summary([record["test_accuracy"] for record in records])


def markdown(header: str, rows: list[list[Any]]) -> str:
    lines = [header, " | ".join(["---"] * len(rows[0]))]
    lines += [" | ".join(map(str, row)) for row in rows]
    return "\n".join(f"| {line} |" for line in lines)


def inbiased_headline() -> str:
    settings = [("paper", "inbiased"), ("fast", "plain"), ("fast", "inbiased")]
    rows = [
        [f"`{name}`", *published, *(accuracy("inbiased", name, *s) for s in settings)]
        for name, published in INBIASED.items()
    ]
    published = "Published: plain | Published: InBiaseD"
    return markdown(f"`--dataset` | {published} | `paper` | `fast`: plain | `fast`", rows)


def inbiased_networks() -> str:
    rows = []
    for name in INBIASED:
        for preset in ("fast", "paper"):
            if records := runs("inbiased", dataset=name, preset=preset, method="inbiased"):
                scores = [r["test_accuracy_by_network"] for r in records]
                others = [summary([s[key] for s in scores]) for key in ("shape", "ensemble")]
                timed = [f"{r['seconds']:.0f}" for r in records if r["hardware"]["threads"] == 2]
                seconds = ", ".join(timed) or "not timed"
                rows.append([f"`{name}`", f"`{preset}`", len(records), *others, seconds])
    header = "`--dataset` | `--preset` | Seeds | ShapeNet | Ensemble | Seconds on 2 threads"
    return markdown(header, rows)


def entropic_headline() -> str:
    rows = []
    for name, (*published, unbiased) in ENTROPIC.items():
        settings = [(name, "plain"), (name, "entropic"), (unbiased, "plain")]
        ours = [accuracy("entropic_aug", dataset, "fast", method) for dataset, method in settings]
        rows.append([f"`{name}`", *published, *ours])
    header = "`--dataset` | Published: plain | Published: entropic"
    return markdown(f"{header} | `fast`: plain | `fast` | `fast`: ceiling", rows)


def entropic_methods() -> str:
    rows = []
    for name in ENTROPIC:
        for method in ("entropic", "no-entropy", "no-disentanglement"):
            if records := runs("entropic_aug", dataset=name, preset="fast", method=method):
                val, test = ([r[f"{s}_accuracy"] for r in records] for s in ("val", "test"))
                seconds = [f"{r['seconds']:.0f} ({r['hardware']['threads']})" for r in records]
                scores = [len(records), summary(val), summary(test), ", ".join(seconds)]
                rows.append([f"`{name}`", f"`{method}`", *scores])
    return markdown(
        "`--dataset` | `--method` | Seeds | Validation | Test | Seconds (threads)", rows
    )


def entropic_as_published() -> str:
    (record,) = runs("entropic_aug", dataset="colored-mnist-mean", preset="paper")
    epochs = range(2, record["config"]["epochs"] + 1, 2)
    steps = " | ".join(str(epoch * record["config"]["epoch_steps"]) for epoch in epochs)
    rows = [
        ["Test accuracy", *(f"{record['test_accuracy_by_epoch'][e - 1]:.1f}" for e in epochs)],
        ["Entropy", *(f"{record['entropy_by_epoch'][e - 1]:.2f}" for e in epochs)],
    ]
    return markdown(f"Step | {steps}", rows)


HEADLINES = [inbiased_headline, entropic_headline]  # the README repeats these
TABLES = [*HEADLINES, inbiased_networks, entropic_methods, entropic_as_published]

if __name__ == "__main__":
    print(*(table() for table in TABLES), sep="\n\n")
