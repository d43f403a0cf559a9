"""The flags and presets that the training scripts share, and their command line."""

import argparse
import atexit
import io
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..messages import plain_errors
from .backbones import CUSTOM, is_timm, timm_config
from .devices import choose_device, rank, world_size
from .run import SCHEDULES


def at_least(low: float, kind: type = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= (9e13 if kind is int else 3e38):  # torch would overflow
            raise argparse.ArgumentTypeError(f"must be {low} or more, and not huge: not {text}")
        return kind(text)

    return number


def add_list_flags(add: Callable[..., Any]) -> None:
    add("--columns", nargs="+", metavar="ROLE=NAME", help="a list's, as in path=image_id label=dx")
    add("--images-dir", help="where a list's paths start (default: the list's own folder)")


def add_data_flags(add: Callable[..., Any], sets: Iterable[str]) -> None:
    about = f"a folder, a .csv list, or one of {', '.join(sets)}"
    add("--dataset", default="drawn-digits", help=about)
    add("--data-dir", default="data", help="where data sets and the cache are kept (default: data)")
    add_list_flags(add)
    add("--grey-bits", type=int, choices=range(8, 17), metavar="N", help="of deep grey images")


def add_run_flags(parser: Any, sets: Iterable[str], archs: Iterable[str], *presets: str) -> None:
    switch = argparse.BooleanOptionalAction
    data = parser.add_argument_group("data")
    add_data_flags(add := data.add_argument, sets)
    add("--image-size", type=at_least(8, int), help="resize to this many pixels a side")
    either = data.add_mutually_exclusive_group().add_argument
    either("--masks", metavar="PATH", help="white is kept; the rest is redrawn in training")
    either("--zoom", action="store_true", help="train on the middle half of each image, enlarged")
    add("--limit", type=at_least(2, int), help="keep this many images a split, stratified")
    add("--holdout", action="store_true", help="to tune: score on training images set aside")
    add("--balance-classes", action="store_true", help="draw rare classes as often as common ones")
    either = data.add_mutually_exclusive_group().add_argument
    either("--balance-cues", action="store_true", help="make border, colour and texture useless")
    either("--balance-groups", action="store_true", help="make a list's groups useless")
    chance: dict[str, Any] = {"type": float, "default": 0.0, "metavar": "P"}
    add("--counter-examples", **chance, help="the chance that an image has a random shortcut")
    add("--label-noise", **chance, help="the chance of a random label; the test set is then biased")

    def arch(text: str) -> str:
        if text not in archs and not is_timm(text) and not re.fullmatch(r".+:\w+", text):
            raise argparse.ArgumentTypeError(f"{text} is not {choices}")
        return text

    add = parser.add_argument_group("training").add_argument
    choices = f"{', '.join(archs)}, timm/NAME or FILE.py:FUNCTION"
    about = "default: paper on the paper's data sets, else one for a laptop"
    add("--preset", choices=["paper", "fast", *presets, "pretrained"], help=about)
    add("--arch", type=arch, help=choices)
    add("--weights", help="start --arch resnet18 from: imagenet, a file, or none")
    share: dict[str, Any] = {"type": at_least(0), "nargs": "?", "const": 1.0, "metavar": "SHARE"}
    add("--freeze", **share, help="train the head alone, or freeze only this share of the layers")
    add("--attend", action=switch, help="DINOv2: classify the patches that it attends to")
    add("--epochs", type=at_least(1, int), help="passes over the training images")
    add("--batch-size", type=at_least(2, int), help="images a step, over all processes")
    add("--lr", type=at_least(0), help="the highest learning rate")
    add("--schedule", choices=SCHEDULES, help="how the learning rate falls")
    add("--optimiser", choices=["sgd", "adam"], help="SGD with momentum, or Adam")
    add("--crop-padding", type=at_least(0, int), help="the largest random shift, in pixels")
    add("--flip", action=switch, help="mirror half of the training images")
    add("--seed", type=at_least(0, int), default=0, help="of the weights, order and augmentation")

    add = parser.add_argument_group("speed").add_argument
    add("--bf16", action=switch, help="run the networks in bfloat16 (default: on a GPU with it)")
    add("--channels-last", action=switch, default=True, help="the faster layout for convolutions")
    add("--fused", action=switch, default=True, help="update all weights in one kernel")
    add("--on-device", action=switch, default=True, help="keep the images there, if they fit")
    add("--cuda-graph", action=switch, default=False, help="on a GPU, replay a recorded step")
    add("--compile", action=switch, default=False, help="torch.compile the step: slow to start")

    add = parser.add_argument_group("run").add_argument
    add("--out", help="the run folder (default: runs/<data set>-<method>-<seed>)")
    add("--device", help="default: cuda, else mps, else cpu")
    add("--resume", action="store_true", help="go on from the run folder's checkpoint, if any")
    add("--time-limit", type=at_least(0), help="stop at the first epoch's end after these seconds")


FINE_TUNED = {  # the preset for a pretrained start, before each script's own part of it
    "image_size": 128,
    "freeze": 0.75,
    "epochs": 3,
    "least_steps": 150,  # a small set gets more epochs
    "batch_size": 32,
    "lr": 2e-4,
    "crop_padding": 8,
}
# With no augmentation, a frozen encoder sees each image once.
HEAD_ALONE = {"freeze": 1.0, "epochs": 10, "lr": 3e-3, "crop_padding": 0, "flip": False}


def preset_row(args: argparse.Namespace, in_paper: bool, digits: bool) -> tuple[str, str]:
    """The preset's name, and its row: "paper", "digits", "photos" or "pretrained"."""
    pretrained = is_timm(args.arch) or args.arch and args.weights not in (None, "none")
    pretrained = pretrained or args.freeze
    name = args.preset or ("paper" if in_paper and not pretrained else "fast")
    if name in ("paper", "pretrained"):
        return name, name
    return name, "pretrained" if pretrained else "digits" if digits else "photos"


def pretrained_preset(args: argparse.Namespace, digits: bool) -> dict[str, Any]:
    """A network that has one size, as transformers do, gets that size and stays frozen."""
    row = FINE_TUNED | {"flip": not digits}
    if fixed := is_timm(args.arch) and timm_config(args.arch).fixed_input_size:
        row["image_size"] = timm_config(args.arch).input_size[-1]
        row |= {"image_size": 182, "attend": True} if "dinov2" in args.arch else {}
    return row | HEAD_ALONE if args.freeze == 1 or args.freeze is None and fixed else row


def parse_run_flags(parser: Any, argv: Any, preset: Any, locate: Any) -> argparse.Namespace:
    """Flags -> settings. The preset fills in whatever the flags leave open."""
    args = parser.parse_args(argv)
    if args.dataset != CUSTOM or os.path.exists(CUSTOM):
        args.dataset = locate(args.dataset, to_train=True)
    for key in filter(vars(args).get, ("images_dir", "masks")):
        setattr(args, key, os.path.abspath(os.path.expanduser(getattr(args, key))))
    out = f"runs/{Path(args.dataset).name.removesuffix('.csv')}-{args.method}-{args.seed}"
    values = {"out": out, "freeze": 0.0, "attend": False, "keep_together": True} | preset(args)
    values["head_boost"] = None if is_timm(args.arch) and args.preset != "paper" else 1
    args.keep_together = args.head_boost = None  # these three have no flag
    args.least_steps = values.get("least_steps", 0)
    args.left_open = {key: values.get(key) for key, given in vars(args).items() if given is None}
    vars(args).update(args.left_open)
    args.weights = None if args.weights == "none" else args.weights
    if args.weights and args.arch != "resnet18":
        parser.error("pretrained weights need --arch resnet18; to do without, add --weights none")
    if args.arch == "lenet" and (args.image_size or 16) < 16:
        parser.error("--arch lenet needs an --image-size of 16 or more")
    if args.attend and not (is_timm(args.arch) and "dinov2" in args.arch):
        parser.error("--attend needs one of timm's DINOv2 models as --arch")
    if args.freeze > 1:
        parser.error("--freeze is a share of the layers, from 0 to 1")
    args.device = choose_device(args.device)
    if args.bf16 is None:  # a GPU has it natively from Ampere on
        args.bf16 = "cuda" in args.device and torch.cuda.get_device_capability(args.device)[0] >= 8
    return args


def command_line(interrupted: str = "") -> Any:
    """Make the global settings, which an import must not. Returns a context with plain errors."""
    torch.set_flush_denormal(True)  # decayed weights turn denormal, which is slow on a CPU
    torch.backends.cudnn.benchmark = True  # every batch has one of two shapes
    torch.backends.cudnn.allow_tf32 = False  # what does not run in bfloat16 is true float32
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    return plain_errors(interrupted)


def train_command(parse_args: Callable[[], argparse.Namespace], train: Callable[..., Any]) -> None:
    with command_line("To go on from the last epoch, run the same command with --resume."):
        result = train(args := parse_args())
    if rank() == 0 and result is None:
        print("Time is up. To go on, run the same command with --resume.")
    elif rank() == 0:
        if result["val_accuracy"] is not None:
            print(f"validation accuracy: {result['val_accuracy']:.2f}%")
        title = "holdout accuracy" if args.holdout else "test accuracy"
        scores = {f"{title}, {k}": v for k, v in result.get("test_accuracy_by_network", {}).items()}
        for name, score in (scores or {title: result["test_accuracy"]}).items():
            print(f"{name}: {'none, with no new image' if score is None else f'{score:.2f}%'}")
        for warning in (each for each in result.get("warnings", []) if "left out" in each):
            print(f"({warning})")
        print(f"The run is in {args.out}, with all its settings in result.json")
    if world_size() > 1:  # not after an error: this waits for the others, who may be mid-step
        atexit.register(dist.destroy_process_group)
