"""Print the tables of docs/results.md from the records in benchmarks/results."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

PUBLISHED = {  # InBiaseD's Table 10, the RGB network: plain, InBiaseD
    "colored-mnist-fg": (9.9, 57.3),
    "colored-mnist-bg": (9.9, 33.8),
    "colored-mnist-both": (12.4, 20.5),
    "tinted-stl10": (14.7, 57.3),
}


def summary(scores: list[float]) -> str:
    if not scores:
        return "not run"
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{spread}"


def tables() -> tuple[str, str]:
    """The headline table, and one with every network of every setting."""
    runs = defaultdict(list)
    for path in sorted((Path(__file__).parent / "results").glob("*.json")):
        record = json.loads(path.read_text())
        config = record["config"]
        runs[config["dataset"], config["preset"], config["method"]].append(record)

    headline = [
        "| `--dataset` | Published: plain | Published: InBiaseD "
        "| `paper` | `fast`: plain | `fast` |",
        "| --- " * 6 + "|",
    ]
    settings = [("paper", "inbiased"), ("fast", "plain"), ("fast", "inbiased")]
    for dataset, (plain, inbiased) in PUBLISHED.items():
        ours = [
            summary([r["test_accuracy"] for r in runs.get((dataset, *s), [])]) for s in settings
        ]
        headline.append(f"| `{dataset}` | {plain} | {inbiased} | {' | '.join(ours)} |")

    detail = [
        "| `--dataset` | `--preset` | Seeds | ShapeNet | Ensemble | Seconds on 2 threads |",
        "| --- " * 6 + "|",
    ]
    for (dataset, preset, method), records in runs.items():
        if method == "inbiased":
            scores = [r["test_accuracy_by_network"] for r in records]
            shape, ensemble = (summary([s[name] for s in scores]) for name in ("shape", "ensemble"))
            timed = [f"{r['seconds']:.0f}" for r in records if r["hardware"]["threads"] == 2]
            seconds = ", ".join(timed) or "not timed"
            detail.append(
                f"| `{dataset}` | `{preset}` | {len(records)} | {shape} | {ensemble} | {seconds} |"
            )
    return "\n".join(headline), "\n".join(detail)


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
