"""The flags and presets that the scripts share."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from ..data.splitting import BY_FAMILY
from .backbones import CUSTOM, is_timm, is_transformer, timm_config
from .devices import choose_device, has_bfloat16

Add = Callable[..., object]  # a parser's or a group's `add_argument`
Preset = dict[str, object]  # settings, under the names that argparse gives their flags
Row = Literal["paper", "pretrained", "digits", "photos"]  # the kind of run that a preset is for
SWITCH = argparse.BooleanOptionalAction  # --name turns it on, and --no-name off
WITHOUT_A_FLAG = "split_rule", "whole", "head_boost", "least_steps"  # settings, all the same


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    """An argparse type for a number with a lower bound."""
    high = 9e13 if kind is int else 3e38  # beyond these, torch would overflow

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be {low} or more, and not huge: not {text}")
        return kind(text)

    return number


def add_reading_flags(add: Add) -> None:
    """How to read the user's own images."""
    about = "a list's, as in path=image_id label=dx; of nested folders, label=inner or label=outer"
    add("--columns", nargs="+", metavar="ROLE=NAME", help=about)
    add("--images-dir", help="where a list's paths start (default: the list's own folder)")
    about = "do not look for copies and clips: score every test image, and split image by image"
    add("--no-find-copies", dest="find_copies", action="store_false", default=None, help=about)


def add_data_flags(add: Add, sets: Iterable[str]) -> None:
    """Which images to read."""
    about = f"a folder, a .csv list, or one of {', '.join(sets)}"
    add("--dataset", default="drawn-digits", help=about)
    add("--data-dir", default="data", help="where data sets and the cache are kept (default: data)")
    add_reading_flags(add)
    add("--grey-bits", type=int, choices=range(8, 17), metavar="N", help="of deep grey images")


def add_shared_flags(
    parser: argparse.ArgumentParser,
    sets: Iterable[str],
    archs: Iterable[str],
    schedules: Iterable[str],
    own_presets: Sequence[str] = (),
) -> None:
    """The flags of every training script."""
    add_image_flags(parser, sets)
    add: Add = parser.add_argument_group("training").add_argument
    add_training_flags(add, archs, schedules, own_presets)

    add = parser.add_argument_group("speed").add_argument
    add("--bf16", action=SWITCH, help="run the networks in bfloat16 (default: on a GPU with it)")
    add("--channels-last", action=SWITCH, default=True, help="the faster layout for convolutions")
    add("--fused", action=SWITCH, default=True, help="update all weights in one kernel")
    add("--on-device", action=SWITCH, default=True, help="keep the images there, if they fit")
    add("--compile", action=SWITCH, default=False, help="torch.compile the step: slow to start")
    add("--cuda-graph", action=SWITCH, default=False, help="on a GPU, compile into CUDA graphs")

    add = parser.add_argument_group("run").add_argument
    add("--out", help="the run folder (default: runs/<data set>-<method>-<seed>)")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--resume", action="store_true", help="go on from the run folder's checkpoint, if any")
    add("--time-limit", type=at_least(0), help="stop at the first epoch's end after these seconds")


def add_image_flags(parser: argparse.ArgumentParser, sets: Iterable[str]) -> None:
    """Which images to train on, and how."""
    group = parser.add_argument_group("data")
    add = group.add_argument
    add_data_flags(add, sets)
    add("--image-size", type=at_least(8, int), help="resize to this many pixels a side")
    either = group.add_mutually_exclusive_group().add_argument
    either("--masks", metavar="PATH", help="white is kept; the rest is redrawn in training")
    either("--zoom", action="store_true", help="train on the middle half of each image, enlarged")
    add("--limit", type=at_least(2, int), help="keep this many images a split, stratified")
    add("--holdout", action="store_true", help="to tune: score on training images set aside")
    add("--balance-classes", action="store_true", help="draw rare classes as often as common ones")
    either = group.add_mutually_exclusive_group().add_argument
    either("--balance-cues", action="store_true", help="make border, colour and texture useless")
    either("--balance-groups", action="store_true", help="make a list's groups useless")
    about = "the chance that an image has a random shortcut"
    add("--counter-examples", type=float, default=0.0, metavar="P", help=about)
    about = "the chance of a random label; the test set is then biased"
    add("--label-noise", type=float, default=0.0, metavar="P", help=about)


def add_training_flags(
    add: Add, archs: Iterable[str], schedules: Iterable[str], own_presets: Sequence[str]
) -> None:
    choices = f"{', '.join(archs)}, timm/NAME or FILE.py:FUNCTION"

    def arch(text: str) -> str:
        if text not in archs and not is_timm(text) and not re.fullmatch(r".+:\w+", text):
            raise argparse.ArgumentTypeError(f"{text} is not {choices}")
        return text

    about = "default: paper on the paper's data sets, else one for a laptop"
    add("--preset", choices=["paper", "fast", *own_presets, "pretrained"], help=about)
    add("--arch", type=arch, help=choices)
    add("--weights", help="start --arch resnet18 from: imagenet, a file, or none")
    about = "train the head alone, or freeze only this share of the layers"
    add("--freeze", type=at_least(0), nargs="?", const=1.0, metavar="SHARE", help=about)
    add("--attend", action=SWITCH, help="DINOv2: classify the patches that it attends to")
    add("--epochs", type=at_least(1, int), help="passes over the training images")
    add("--batch-size", type=at_least(2, int), help="images a step, over all processes")
    add("--lr", type=at_least(0), help="the highest learning rate")
    add("--schedule", choices=schedules, help="how the learning rate falls")
    add("--optimiser", choices=["sgd", "adam"], help="SGD with momentum, or Adam")
    add("--crop-padding", type=at_least(0, int), help="the largest random shift, in pixels")
    add("--flip", action=SWITCH, help="mirror half of the training images")
    add("--seed", type=at_least(0, int), default=0, help="of the weights, order and augmentation")


# Presets

FINE_TUNED: Preset = {  # for a pretrained start, before each script's own part of it
    "image_size": 128,
    "freeze": 0.75,
    "epochs": 3,
    "least_steps": 150,  # a small set gets more epochs
    "batch_size": 32,
    "lr": 2e-4,
    "crop_padding": 8,
}
HEAD_ALONE: Preset = {"freeze": 1.0, "epochs": 10, "lr": 3e-3, "crop_padding": 0, "flip": False}


def preset_row(args: argparse.Namespace, in_paper: bool, digits: bool) -> tuple[str, Row]:
    """The preset's name, and the kind of run. `in_paper` is whether the paper has this data set."""
    has_weights = args.arch and args.weights not in (None, "none")
    is_pretrained = is_timm(args.arch) or has_weights or args.freeze
    name = args.preset or ("paper" if in_paper and not is_pretrained else "fast")
    if name == "paper":
        return name, "paper"
    if name == "pretrained" or is_pretrained:
        return name, "pretrained"
    return name, "digits" if digits else "photos"


def pretrained_preset(args: argparse.Namespace, digits: bool) -> Preset:
    """A transformer gets its own size, and stays frozen."""
    preset = FINE_TUNED | {"flip": not digits}
    is_frozen = is_timm(args.arch) and is_transformer(args.arch)
    if is_frozen:
        preset["image_size"] = timm_config(args.arch).input_size[-1]
    if is_frozen and "dinov2" in args.arch:  # its own 518 pixels are too many for a laptop
        preset |= {"image_size": 182, "attend": True}
    if args.freeze == 1 or (is_frozen and args.freeze is None):
        preset |= HEAD_ALONE
    return preset


def complete_flags(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    preset: Callable[[argparse.Namespace], Preset],
    locate: Callable[..., str],
) -> None:
    """Make the paths absolute, and fill in from the preset whatever the flags leave open.

    `args.left_open` then has those values, since a resumed run takes its own in their place.
    """
    if args.dataset != CUSTOM or os.path.exists(CUSTOM):
        args.dataset = locate(args.dataset, to_train=True)
    if args.images_dir:
        args.images_dir = os.path.abspath(os.path.expanduser(args.images_dir))
    if args.masks:
        args.masks = os.path.abspath(os.path.expanduser(args.masks))

    set_name = Path(args.dataset).name.removesuffix(".csv")
    values: Preset = {
        "out": f"runs/{set_name}-{args.method}-{args.seed}",
        "freeze": 0.0,
        "attend": False,
        "find_copies": True,
        "split_rule": BY_FAMILY,
        "head_boost": None if is_timm(args.arch) and args.preset != "paper" else 1,  # None: measure
        "least_steps": 0,
    }
    values |= preset(args)
    vars(args).update(dict.fromkeys(WITHOUT_A_FLAG))
    args.left_open = {key: values.get(key) for key, given in vars(args).items() if given is None}
    vars(args).update(args.left_open)
    if args.weights == "none":
        args.weights = None
    check_flags(parser, args)

    args.device = choose_device(args.device)
    if args.bf16 is None:
        args.bf16 = "cuda" in args.device and has_bfloat16(args.device)


def check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.weights and args.arch != "resnet18":
        parser.error("pretrained weights need --arch resnet18; to do without, add --weights none")
    if args.attend and not (is_timm(args.arch) and "dinov2" in args.arch):
        parser.error("--attend needs one of timm's DINOv2 models as --arch")
    if args.freeze > 1:
        parser.error("--freeze is a share of the layers, from 0 to 1")
