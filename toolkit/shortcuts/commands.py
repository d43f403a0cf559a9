"""The commands that carry a diagnosis's cure out, ready to paste."""

import argparse
import re
from pathlib import Path

from .. import Data
from . import shell
from .results import MASK_CURES, Cure

MANY_IMAGES = 10_000  # above this, train for a fixed time and not for a number of epochs
PLAIN = ["--method", "plain"]


def command(script: str, flags: list[str], out: Path) -> str:
    return shell.command(script, [*flags, *shell.flag("--out", out)])


def data_flags(args: argparse.Namespace) -> list[str]:
    """The flags with which another script reads the same data set."""
    dataset = args.dataset
    if not Path(dataset).is_absolute() and Path(dataset).is_dir():
        dataset = f"builtin:{dataset}"  # a folder here has the same name
    flags = ["--dataset", dataset]
    if args.data_dir != "data":
        flags += shell.flag("--data-dir", args.data_dir)
    if args.columns:
        flags += ["--columns", *args.columns]
    flags += shell.flag("--images-dir", args.images_dir)
    flags += shell.flag("--grey-bits", args.grey_bits)
    if not args.find_copies:
        flags.append("--no-find-copies")
    return flags


def choose_trainer(cure: Cure, image_count: int) -> tuple[str, list[str]]:
    """The script that trains both the baseline and the cure, and the flags that they share."""
    if cure is Cure.INBIASED:
        return "inbiased", ["--preset", "strong"]
    if image_count <= MANY_IMAGES:
        return "inbiased", ["--preset", "gentle"]
    # Its small network trains for a fixed time, however many images there are.
    return "entropic_aug", ["--preset", "fast"]


def from_scratch(
    args: argparse.Namespace, data: Data, cure: Cure, masks: Path | None, out: Path
) -> list[str]:
    """Train a small network plainly, train it with the cure, and compare the two."""
    cured = [*PLAIN, *shell.flag("--masks", masks)] if masks else ["--method", "inbiased"]
    runs = {out / "baseline": PLAIN, out / "cure": cured}
    script, preset = choose_trainer(cure, len(data.train))
    device = shell.flag("--device", args.device)
    shared = [*data_flags(args), *shell.flag("--image-size", args.image_size), *device, *preset]
    lines = [command(script, [*shared, *method], folder) for folder, method in runs.items()]

    folders = [str(folder) for folder in runs]
    tests = ["--tests", "accuracy", "reliance", "--sample", "200"]
    if not args.find_copies:
        tests.append("--no-find-copies")
    return [*lines, command("evaluate", [*device, *folders, *tests], out / "comparison")]


def recipe(
    args: argparse.Namespace, data: Data, is_small: bool, cure: Cure, masks: Path | None
) -> list[str]:
    """Any masks still to be made, and then the training. `masks` are those that --find wrote."""
    checksum = data.describe()["sha256"][:6]
    name = re.sub(r"\s", "-", Path(args.dataset).stem)
    out = Path("runs", f"{name}-{checksum}")
    shared = [*data_flags(args), *shell.flag("--device", args.device)]
    lines = []
    if cure in MASK_CURES and masks is None:
        finding = [*shared, *shell.flag("--image-size", args.image_size), "--find", cure.value]
        lines.append(command("diagnose", finding, out / "diagnosis"))
        masks = out / "diagnosis" / "masks"

    if is_small and cure is not Cure.MEASURE:
        return lines + from_scratch(args, data, cure, masks, out)
    return [*lines, command("cure", [*shared, *shell.flag("--masks", masks)], out / "cure")]
