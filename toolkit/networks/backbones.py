"""Networks that are not a script's own: timm's, the user's, and pretrained weights."""

from __future__ import annotations

import argparse
import copy
import difflib
import importlib
import inspect
import math
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from .. import Refusal, blaming, datasets, seeded

if TYPE_CHECKING:
    from timm.layers import Attention
    from timm.models import PretrainedCfg, VisionTransformer

Arch = str | nn.Module  # "timm/NAME", "FILE.py:FUNCTION" or a module; or a script's own name
ANY_SIZE_TRANSFORMERS = [  # timm's modules
    *("davit", "deepseek_vit", "eva", "gemma4_vit", "hieradet_sam2"),
    *("naflexvit", "pvt_v2", "qwen3_vit", "tiny_vit", "vision_transformer"),
]
WITH_NO_NETWORK = (
    "with no network, run this once on another machine, copy its ~/.cache/huggingface here, "
    "and set HF_HUB_OFFLINE=1"
)
IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225


class Normalise(nn.Module):
    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def is_timm(arch: Arch | None) -> bool:
    return isinstance(arch, str) and re.fullmatch(r"timm/[\w.-]+", arch) is not None


@cache
def timm_config(arch: str) -> PretrainedCfg:
    """A timm model's entry in timm's own tables, so nothing is downloaded."""
    with blaming(f"{arch} needs timm", "pip install timm"):
        import timm
    name = arch.removeprefix("timm/")
    known = timm.list_pretrained()  # each is MODEL.WEIGHTS, and the model alone will do
    models = [each.partition(".")[0] for each in known]
    if not is_timm(arch) or name not in known + models:
        model, _, weights = name.partition(".")
        renamed = timm.models.get_deprecated_models().get(model)  # timm's own successor to it
        near = [renamed] if renamed and not weights else difflib.get_close_matches(name, known, 1)
        hint = f": did you mean timm/{near[0]}?" if near else ""
        raise Refusal(f"timm has no pretrained model {name}{hint}")
    config = timm.get_pretrained_cfg(name)
    assert config
    return config


def is_transformer(arch: str) -> bool:
    """Whether a timm model has one input size, or is of a family of transformers that take any."""
    from timm.models import is_model_in_modules

    model = arch.removeprefix("timm/")
    return timm_config(arch).fixed_input_size or is_model_in_modules(model, ANY_SIZE_TRANSFORMERS)


def in_whole_patches(arch: str, size: int) -> int:
    """The least size from this one up that a transformer sees all of. It drops a part patch."""
    patch = re.search(r"_patch(\d+)", arch)
    side = int(patch[1]) if patch else 1
    return math.ceil(size / side) * side


def timm_model(arch: str, size: int, pretrained: bool = True, **options: int) -> nn.Module:
    """timm's model for images of this size. The options go to timm."""
    if timm_config(arch).fixed_input_size:  # a transformer, with an embedding for each place
        options["img_size"] = size
    import timm

    create: Callable[..., nn.Module] = timm.create_model
    remedy = WITH_NO_NETWORK if pretrained else ""
    with blaming(f"cannot get {arch} for {size} pixels", remedy):
        return create(arch.removeprefix("timm/"), pretrained=pretrained, **options)


def find_function(name: str) -> Callable[..., object]:
    """Import FILE.py:FUNCTION or MODULE:FUNCTION. The name must come from the user, not a file."""
    module, _, function = name.rpartition(":")
    sys.path.append(os.path.dirname(os.path.abspath(module)))
    with blaming(f"{name} failed"):
        is_file = module.endswith(".py")
        scope = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if function not in scope:
        raise Refusal(f"{module} has no {function}")
    return scope[function]


def class_parameter(function: Callable[..., object]) -> str | None:
    """The parameter that takes the number of classes: one named for them, or with no default."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if "class" in parameter.name or parameter.default is parameter.empty:
            return parameter.name
    return None


def own_network(arch: Arch, class_count: int) -> nn.Module:
    """A copy of the user's module, or what their function returns."""
    if isinstance(arch, nn.Module):
        return copy.deepcopy(arch)
    if arch == datasets.CUSTOM:
        remedy = "pass it again, as `arch` in Python or as --arch FILE.py:FUNCTION"
        raise Refusal(f"this run has a network of your own: {remedy}")
    function = find_function(arch)
    with blaming(f"{arch} failed"):
        name = class_parameter(function)
        network = function(**{name: class_count}) if name else function()
    if not isinstance(network, nn.Module):
        raise Refusal(f"{arch} must return an nn.Module, not {type(network).__name__}")
    return network


def attend(vit: VisionTransformer, images: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's token, N x P x D, and its share of the class token's last attention, N x P."""
    attention = cast("Attention", vit.blocks[-1].attn)
    outputs = []
    with attention.qkv.register_forward_hook(lambda layer, inputs, output: outputs.append(output)):
        tokens = vit.forward_features(images)
    # Each is N x tokens x heads x channels. The class token and any registers precede the patches.
    queries, keys, _ = outputs[0].unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    first = vit.num_prefix_tokens
    logits = torch.einsum("nhd,nphd->nhp", queries[:, 0], keys[:, first:]) * attention.scale
    return tokens[:, first:], logits.softmax(2).mean(1)


class Backbone(nn.Module):
    """A timm model or the user's network, less its last layer: RGB in [0, 1] -> N x features."""

    def __init__(self, arch: Arch, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.arch = arch if isinstance(arch, str) else datasets.CUSTOM
        self.normalise = normalise
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        if datasets.is_users_network(self.arch):  # it may call `view`
            images = images.contiguous()
        features = self.network(self.normalise(images))
        for name in ("logits", "pooler_output"):  # as Hugging Face's models wrap them
            features = getattr(features, name, features)
        if not isinstance(features, Tensor):
            raise TypeError(f"it returns a {type(features).__name__}: make it return one tensor")
        return features.mean((2, 3)) if features.ndim == 4 else features


class Attending(Backbone):
    """The mean of the patches that DINOv2 attends to. Runs with the retired --attend have this."""

    network: VisionTransformer

    def forward(self, images: Tensor) -> Tensor:
        tokens, attention = attend(self.network, self.normalise(images))
        return (attention[:, :, None] * tokens).sum(1)


@torch.no_grad()
def trial_pass(encoder: Backbone, size: int) -> tuple[int, str | None]:
    """The encoder's number of outputs, and the name of any linear layer that they come from."""
    linear_outputs: list[tuple[str, Tensor]] = []

    def keep(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        linear_outputs.append((name, output.clone()))

    encoder.float().cpu().eval()
    with ExitStack() as hooks:
        for name, layer in encoder.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        need = f"--arch {encoder.arch} must map N x 3 x {size} x {size} to logits or features"
        with blaming(need, "mend that, or try another --image-size"):
            output = encoder(torch.rand(2, 3, size, size, generator=seeded(0)))
            _, width = output.shape
    encoder.train()

    sums_to_1 = any(each.sum(1).allclose(torch.ones(2)) for each in (output, output.exp()))
    if width > 1 and sums_to_1:
        raise Refusal(f"--arch {encoder.arch} must give logits: drop its last (log_)softmax")
    if linear_outputs and linear_outputs[-1][1].equal(output):
        return width, linear_outputs[-1][0]
    return width, None


def backbone(
    args: argparse.Namespace,
    arch: Arch,
    size: int,
    class_count: int,
    is_new: bool,  # otherwise a saved run will bring the weights
    is_twin: bool = False,  # it must not start as the same network, or it would teach nothing
) -> tuple[Backbone, nn.Linear]:
    """An encoder and a head for it, from timm's model or the user's network."""
    if isinstance(arch, str) and is_timm(arch):
        whole_size = in_whole_patches(arch, size)
        if is_new and size != whole_size:
            cause = f"{arch} would never see the edge of an image of {size} pixels"
            raise Refusal(f"{cause}: give --image-size {whole_size}")
        is_pretrained = args.weights != "none"
        network = timm_model(arch, size, is_new and is_pretrained, num_classes=0)
        config = timm_config(arch)
        kind = Attending if getattr(args, "attend", False) else Backbone
        encoder = kind(arch, network, Normalise(config.mean, config.std))
        width, _ = trial_pass(encoder, size)
        head = nn.Linear(width, class_count)
        if is_pretrained and not is_twin:  # a random head's first gradients damage the features
            nn.init.zeros_(head.weight)
        return encoder, head

    encoder, head = without_its_head(own_network(arch, class_count), arch, size, class_count)
    if is_twin:
        is_pretrained = args.preset == "pretrained" or args.freeze
        for layer in [head] if is_pretrained else [*encoder.modules(), head]:
            reset = getattr(layer, "reset_parameters", None)
            if reset:
                reset()
    return encoder, head


def without_its_head(
    network: nn.Module, arch: Arch, size: int, class_count: int
) -> tuple[Backbone, nn.Linear]:
    """Take any last linear layer off. If it has an output for each class, it is the head."""
    encoder = Backbone(arch, network, nn.Identity())
    width, last_name = trial_pass(encoder, size)
    if last_name:
        last = encoder.get_submodule(last_name)
        assert isinstance(last, nn.Linear)
        encoder.set_submodule(last_name, nn.Identity())
        if last.out_features == class_count:
            return encoder, last
        width = last.in_features
    return encoder, nn.Linear(width, class_count)


def load_weights(source: str, resnet: nn.Module) -> None:
    """Start a ResNet-18 from "imagenet" or a file with torchvision's names, less its last layer."""
    if source == "imagenet":
        resnet.load_state_dict(datasets.imagenet_resnet18())
        return
    with blaming(f"cannot load --weights {source}", "give a state dict of torchvision's ResNet-18"):
        if source.endswith(".safetensors"):
            weights = importlib.import_module("safetensors.torch").load_file(source)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # as trainers save flags
                weights = torch.load(source, map_location="cpu", weights_only=True)
        # A trainer's checkpoint has the weights under one of these keys.
        for key in ("state_dict", "model_state_dict", "model_state", "model", "net", "network"):
            weights = weights.get(key, weights)
        # A wrapper puts a prefix, such as "module.", on each name.
        known = "layer1.0.conv1.weight"
        prefix = next((key.removesuffix(known) for key in weights if key.endswith(known)), "")
        wanted = {
            key.removeprefix(prefix): weight
            for key, weight in weights.items()
            if key.startswith(prefix) and not key.startswith(f"{prefix}fc.")
        }
        resnet.load_state_dict(wanted)
