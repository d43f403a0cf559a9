"""The opening of a report: its conclusions, its warnings, and what each run was."""

from pathlib import Path

from .. import datasets
from ..networks.backbones import is_timm
from ..saved import Config
from .charts import Report
from .headlines import headlines
from .inputs import Methods
from .markdown import escape, table
from .results import RunEntry

HEADER = [
    "Run",
    "Method",
    "Network",
    "Starting weights",
    "Size",
    "Epochs",
    "Seeds",
    "Additions and other settings",
]
WITH_A_COLUMN = {"seed", "arch", "weights", "freeze", "image_size", "epochs"}  # of the settings


def starting_weights(config: Config) -> str:
    if config.get("weights") == "none":
        text = "random"
    elif config.get("weights"):
        text = config["weights"]
    elif is_timm(config["arch"]):
        text = "pretrained"
    elif datasets.is_users_network(config["arch"]):
        text = "your own"
    else:
        text = "random"
    if config.get("freeze"):
        text += f", {config['freeze']:.0%} frozen"
    return text


def distinguishing_settings(run: RunEntry, others: list[RunEntry]) -> set[str]:
    """The settings that tell a run from others of its method, but for switches that it has off."""
    ours = run["settings"]
    keys = set()
    for other in others:
        theirs = other["settings"]
        if theirs["method"] != ours["method"] or theirs.keys() != ours.keys():
            continue
        for key, value in ours.items():
            if value != theirs[key] and value is not False:
                keys.add(key)
    return keys


def other_settings(run: RunEntry, others: list[RunEntry], methods: Methods) -> str:
    """The last column: the additions that a run had on, and whatever tells it from its like."""
    settings = run["settings"]
    additions = list(methods.additions)
    if settings["method"] != methods.baseline:
        additions += methods.method_additions
    keys = {key for key in additions if settings.get(key)}
    keys |= distinguishing_settings(run, others)

    flags = []
    for key in sorted(keys - WITH_A_COLUMN):
        flag = key.replace("_", "-")
        flags.append(flag if settings[key] is True else f"{flag} {settings[key]}")
    return ", ".join(flags)


def runs_table(rows: dict[str, list[RunEntry]], methods: Methods) -> str:
    firsts = {name: runs[0] for name, runs in rows.items() if runs}
    lines = []
    for name, run in firsts.items():
        line = [
            name,
            run["config"]["method"],
            run["config"]["arch"],
            starting_weights(run["config"]),
            run["settings"]["image_size"],
            run["settings"]["epochs"] or "n/a",
            len(rows[name]),
            other_settings(run, list(firsts.values()), methods),
        ]
        lines.append(line)
    return table(HEADER, lines)


def opening(report: Report, methods: Methods) -> list[str]:
    """The paragraphs before the first test's section."""
    results = report.results
    rows = results["runs"]
    title = "# What the models have learned"
    dataset = Path(str(results["config"]["dataset"] or "")).name
    if dataset:
        title += f": {escape(dataset)}"
    paragraphs = [title, *headlines(report)]
    paragraphs += [f"**Warning:** {escape(warning)}" for warning in results["warnings"]]

    for name, runs in rows.items():
        if not runs:  # it is a --model
            size = results["image_sizes"][name]
            pixels = "from 0 to 1, and not normalised"
            if name in results["normalised"]:
                pixels = "normalised as its makers' settings say"
            paragraphs.append(f"{escape(name)} was given images of {size} pixels, {pixels}.")
    if any(rows.values()):
        paragraphs += ["## The runs", runs_table(rows, methods)]

    if any(len(runs) > 1 for runs in rows.values()):
        paragraphs.append(
            "± is the standard deviation over seeds. Pictures of examples are the first seed's."
        )
    elif len(rows) > 1:
        paragraphs.append(
            "With one seed, an interval allows for the draw of the images, but not of training."
        )
    if len(report.drawn) < len(rows):
        paragraphs.append(
            f"Figures have only the baseline and the most accurate: {len(report.drawn)} models."
        )
    return paragraphs
