"""The part of a report that says what each model was."""

import argparse

from .. import datasets
from ..networks.backbones import is_timm
from . import Json, Run, Study, evaluate

HEADER = ["Run", "Method", "Network", "Starting weights", "Size", "Epochs", "Seeds"]
WITH_A_COLUMN = {"method", "seed", "arch", "weights", "freeze", "image_size", "epochs"}
NOT_CHOSEN = {"preset", "whole", "grey_bits", "split_rule", "head_boost"}  # others settle these
IDLE_IN_PLAIN_RUNS = {"decision_weights", "feature_weights", "edges"}  # and the entropic method's


def starting_weights(config: Json) -> str:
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


def usual_settings(run: Run) -> Json:
    """What --preset paper would have given. cure.py has no paper, and so only its defaults."""
    if run.script == "cure":
        return run.settings | {"field": None, "masks": None}
    script = evaluate.script(run.script)
    defaults = vars(script.make_parser().parse_args([]))
    under_paper = defaults | run.config | {"preset": "paper"}
    usual = defaults | script.preset(argparse.Namespace(**under_paper))
    if run.config["method"] == "plain":
        idle = IDLE_IN_PLAIN_RUNS
        if run.script == "entropic_aug":
            idle = script.defaults_of(script.add_our_flags).keys()
        usual |= {key: run.settings.get(key) for key in idle}
    return usual


def departures(run: Run) -> str:
    usual = usual_settings(run)
    flags = []
    for key, value in sorted(run.settings.items()):
        is_usual = value == usual.get(key) or not (value or usual.get(key))
        if is_usual or key in WITH_A_COLUMN | NOT_CHOSEN:
            continue
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(flag if value else f"no-{flag}")
        elif isinstance(value, list):
            flags.append(" ".join(map(str, [flag, *value])))
        else:
            flags.append(f"{flag} {value}")
    return ", ".join(flags)


def describe_models(study: Study) -> list[str]:
    paragraphs = []
    if len(study.rows) > 1 and all(len(row) == 1 for row in study.rows.values()):
        paragraphs.append(
            "With one seed, an interval allows for the draw of the images, but not of training."
        )
    lines = []
    for name, row in study.rows.items():
        view = row[0].view
        run = row[0].run
        if run:
            network = [run.config["arch"], starting_weights(run.config), view.size]
            length = [run.settings["epochs"] or "n/a", len(row)]
            lines.append([name, run.config["method"], *network, *length, departures(run)])
            continue
        pixels = "from 0 to 1"
        if name in study.results["normalised"]:
            pixels = "cropped and normalised as timm's settings say"
        paragraphs.append(
            f"{evaluate.escape(name)} was given images of {view.size} pixels, {pixels}."
        )
    if lines:
        header = [*HEADER, "Whatever else differs from --preset paper"]
        paragraphs += ["## The runs", evaluate.table(header, lines)]
    return paragraphs
