"""What a run folder holds already, and which settings a run goes on with."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from ..data.splits import DataRecord
from ..files import RUN_FILES, is_signed
from ..messages import note
from .backbones import CUSTOM, is_own, is_timm
from .flags import WITHOUT_A_FLAG
from .saved import Saved, read_saved, settings


def find_run(out: Path, script: str, resume: bool) -> Saved | None:
    """The result of a finished run in `out`, or else its checkpoint, or None for a new run."""
    for path in (out / "result.json", out / "checkpoint.pt"):
        if path.exists() and resume:
            return read_saved(path, script)
        if path.exists():
            raise ValueError(f"{out} holds a run: add --resume to go on, or choose another --out")
    if (out / "model.pt").exists():
        raise ValueError(f"{out} holds a model but no checkpoint: choose another --out")
    for name in sorted(RUN_FILES):
        path = out / name
        # A run of ours may have drawn its samples.png, and stopped before its first checkpoint.
        if path.exists() and not is_signed(path):
            raise ValueError(f"{path} is of no run, and would be lost: choose another --out")
    return None


def settle(
    args: argparse.Namespace, passed: Mapping[str, object], saved: Saved | None
) -> argparse.Namespace:
    """A run's settings, as a new object. They do not change after this.

    `passed` has what the caller of `train` gave in place of flags, such as dataset=Data.
    """
    if args.dataset == CUSTOM and passed["dataset"] is None:
        raise ValueError("--dataset custom is for Python: pass `data` to train")
    config = vars(args).copy()
    for key, value in passed.items():
        if value is not None:
            config[key] = value if isinstance(value, str) else CUSTOM

    # The caller may have changed a setting since the preset filled it in. Then it is theirs.
    left_open = {key for key, value in config.pop("left_open", {}).items() if config[key] == value}
    if saved or "epochs" not in left_open:
        config["least_steps"] = 0
    if saved:
        config.update(settings_to_resume(config, left_open, saved))
    if is_own(config["arch"]):  # it may call `view`, which fails in that layout
        config["channels_last"] = False

    settled = argparse.Namespace(**config)
    is_pretrained = is_timm(settled.arch) or is_own(settled.arch) or settled.weights
    if settled.freeze and not is_pretrained:
        raise ValueError("only pretrained layers can be frozen: add --arch timm/NAME")
    return settled


def settings_to_resume(
    config: Mapping[str, object], left_open: set[str], saved: Saved
) -> dict[str, object]:
    """What the command line leaves open comes from the run. The rest must be as it was."""
    out = config["out"]
    taken = {}
    for key, then in settings(saved["config"]).items():
        now = config.get(key)
        if key not in left_open:
            masks_have_moved = key == "masks" and now and then  # their checksum is checked later
            if now != then and not masks_have_moved:
                raise ValueError(f"cannot resume {out}: {key} was {then}, not {now}")
            continue
        if then == CUSTOM or (key == "arch" and is_own(str(then))):  # never run a file's code
            raise ValueError(f"{out} had your own {key} ({then}): pass it again")
        if now not in (then, None) and key not in WITHOUT_A_FLAG:
            note(f"--{key.replace('_', '-')} is {then}, as when this run was started")
        taken[key] = then
    return taken


def check_same_images(now: DataRecord, saved: Saved, out: Path) -> None:
    then = saved["data"]
    if any(now.get(key) != then.get(key) for key in ("classes", "sha256", "masks_sha256")):
        what = "the images or their masks" if "masks_sha256" in now else "the images"
        raise ValueError(f"cannot resume {out}: {what} have changed since it was started")
