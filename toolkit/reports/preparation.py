"""How a --model's images must be prepared, if timm or Hugging Face made it or a part of it."""

from contextlib import ExitStack, suppress
from typing import NamedTuple, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from .. import blaming
from .models import call, device_of, evaluating


class Preparation(NamedTuple):
    size: int  # pixels a side
    crop: float  # the share of each side that is kept
    whole: bool  # squeeze an oblong image, and do not cut its ends off
    mean: tuple[float, ...]
    std: tuple[float, ...]


class TimmConfig(TypedDict):
    input_size: tuple[int, int, int]
    crop_pct: NotRequired[float]
    crop_mode: NotRequired[str]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def is_hugging_face(module: nn.Module) -> bool:
    return getattr(module, "main_input_name", None) == "pixel_values"


def published_part(network: nn.Module) -> nn.Module | None:
    """The outermost module that is a model of timm's or of Hugging Face's."""
    for module in network.modules():
        if getattr(module, "pretrained_cfg", None) or is_hugging_face(module):
            return module
    return None


def by_timm(module: nn.Module) -> Preparation:
    config = cast(TimmConfig, module.pretrained_cfg)
    return Preparation(
        size=config["input_size"][-1],
        crop=config.get("crop_pct") or 1.0,
        whole=config.get("crop_mode") == "squash",
        mean=config["mean"],
        std=config["std"],
    )


def by_hugging_face(module: nn.Module, source: str) -> Preparation:
    """From the image processor that lies beside the model's weights."""
    remedy = "wrap it in a module that normalises its images, and set that module's .image_size"
    with blaming(f"cannot find the image processor of --model {source}", remedy):
        from transformers import AutoImageProcessor

        settings = AutoImageProcessor.from_pretrained(module.name_or_path).to_dict()
        resized = settings["size"].get("shortest_edge") or settings["size"]["height"]
        size = settings["crop_size"]["height"] if settings.get("do_center_crop") else resized
        crop = size / resized
        if settings.get("crop_pct") and size < 384:  # as ResNet's and ConvNeXt's processor does
            crop = settings["crop_pct"]
        normalises = settings.get("do_normalize", True)
        return Preparation(
            size=size,
            crop=crop,
            whole=not settings["size"].get("shortest_edge"),
            mean=settings["image_mean"] if normalises else (0.0, 0.0, 0.0),
            std=settings["image_std"] if normalises else (1.0, 1.0, 1.0),
        )


@torch.no_grad()
def gets_raw_pixels(network: nn.Module, part: nn.Module) -> bool:
    """Whether a black and a white image reach this part of a network still as 0 and 1."""
    received: list[Tensor] = []

    def watch(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        received.extend(each for each in [*args, *kwargs.values()] if isinstance(each, Tensor))

    images = torch.tensor([0.0, 1.0], device=device_of(network)).view(2, 1, 1, 1)
    # So small an image may fail inside the part, but by then we have seen what it was given.
    with ExitStack() as hooks, evaluating(network), suppress(Exception):
        for module in part.modules():
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        call(network, images.repeat(1, 3, 32, 32))
    return bool(received) and received[0].float().allclose(images, atol=1e-3)


def preparation(network: nn.Module, source: str) -> Preparation | None:
    """What we must do for the network, or None if it takes images in [0, 1] as they are.

    A wrapper that sets .image_size, or that changes the pixels, prepares its images itself.
    """
    part = published_part(network)
    if part is None:
        return None
    is_wrapped = part is not network
    if is_wrapped and (hasattr(network, "image_size") or not gets_raw_pixels(network, part)):
        return None
    return by_hugging_face(part, source) if is_hugging_face(part) else by_timm(part)
