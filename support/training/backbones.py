"""Networks that are not a script's own: timm's, the user's, and pretrained weights."""

import argparse
import copy
import difflib
import hashlib
import importlib
import inspect
import os
import re
import runpy
import sqlite3
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.cache import cache_folder
from ..data.splits import seeded
from ..messages import blaming

CUSTOM = "custom"  # in a run's settings: something that the caller passed to `train`
Arch = str | nn.Module  # "timm/NAME", "FILE.py:FUNCTION" or a module; or a script's own name


class Normalise(nn.Module):
    def __init__(self, mean: Any = (0.485, 0.456, 0.406), std: Any = (0.229, 0.224, 0.225)) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.std = nn.Buffer(torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def is_timm(arch: Arch | None) -> bool:
    return isinstance(arch, str) and re.fullmatch(r"timm/[\w.-]+", arch) is not None


def is_own(arch: str) -> bool:
    return ":" in arch or arch == CUSTOM


@cache
def timm_config(arch: str) -> Any:
    """A timm model's entry in timm's own tables, so nothing is downloaded."""
    with blaming(f"{arch} needs timm", "pip install timm"):
        import timm
    name, known = arch.removeprefix("timm/"), timm.list_pretrained()
    if not is_timm(arch) or not any(name in (each, each.partition(".")[0]) for each in known):
        near = difflib.get_close_matches(name, known, 1)
        hint = f": did you mean timm/{near[0]}?" if near else ""
        raise ValueError(f"timm has no pretrained model {name}{hint}")
    return timm.get_pretrained_cfg(name)


def timm_model(arch: str, size: int, pretrained: bool = True, **options: Any) -> Any:
    if timm_config(arch).fixed_input_size:  # a transformer, with an embedding for each place
        options["img_size"] = size
    import timm

    with blaming(f"cannot get {arch} for {size} pixels"):
        return timm.create_model(arch.removeprefix("timm/"), pretrained=pretrained, **options)


def find_function(name: str) -> Callable[..., Any]:
    """Import FILE.py:FUNCTION or MODULE:FUNCTION. The name must come from the user, not a file."""
    module, _, function = name.rpartition(":")
    sys.path.append(os.path.dirname(os.path.abspath(module)))
    with blaming(f"{name} failed"):
        is_file = module.endswith(".py")
        scope = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if function not in scope:
        raise ValueError(f"{module} has no {function}")
    return scope[function]


def own_network(arch: Arch, class_count: int) -> nn.Module:
    if isinstance(arch, nn.Module):
        return copy.deepcopy(arch)
    function = find_function(arch)
    with blaming(f"{arch} failed"):  # a parameter named for classes, or with no default, gets them
        named = [p for p in inspect.signature(function).parameters.values() if "*" not in str(p)]
        wanted = [p.name for p in named if "class" in p.name or p.default is p.empty]
        network = function(**dict.fromkeys(wanted[:1], class_count))
    if not isinstance(network, nn.Module):
        raise ValueError(f"{arch} must return an nn.Module, not {type(network).__name__}")
    return network


def attend(vit: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's token, N x P x D, and its share of the class token's last attention, N x P."""
    attention, saved = vit.blocks[-1].attn, []
    with attention.qkv.register_forward_hook(lambda module, inputs, output: saved.append(output)):
        tokens = vit.forward_features(images)
    query, key, _ = saved[0].unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    first = vit.num_prefix_tokens
    logits = torch.einsum("nhd,nphd->nhp", query[:, 0], key[:, first:]) * attention.scale
    return tokens[:, first:], logits.softmax(2).mean(1)


class Backbone(nn.Module):
    """A timm model or the user's network, less its last layer: RGB in [0, 1] -> N x features."""

    def __init__(self, arch: Arch, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.arch = arch if isinstance(arch, str) else CUSTOM
        self.normalise, self.network = normalise, network

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous() if is_own(self.arch) else images  # it may call `view`
        features = self.network(self.normalise(images))
        features = getattr(features, "logits", features)
        return features.mean((2, 3)) if features.ndim == 4 else features


class Attending(Backbone):
    """The mean of the patches that DINOv2 attends to. Its class token holds more of the scene."""

    def forward(self, images: Tensor) -> Tensor:
        tokens, attention = attend(self.network, self.normalise(images))
        return (attention[:, :, None] * tokens).sum(1)


def backbone(arch: Arch, size: int, class_count: int, download: bool, attending: bool) -> Any:
    """An encoder and a head for it. A last linear layer with an output for each class is kept."""
    if is_timm(arch):
        network = timm_model(str(arch), size, download, num_classes=0)
        config, kind = timm_config(str(arch)), Attending if attending else Backbone
        encoder = kind(arch, network, Normalise(config.mean, config.std))
    else:
        encoder = Backbone(arch, own_network(arch, class_count), nn.Identity())

    made_by: list[tuple[str, Tensor]] = []  # a trial pass finds the last layer
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in encoder.float().cpu().eval().named_modules():
            if isinstance(layer, nn.Linear) and not is_timm(arch):
                keep = partial(lambda name, _, x, y: made_by.append((name, y.clone())), name)
                hooks.enter_context(layer.register_forward_hook(keep))
        need = f"--arch {encoder.arch} must map N x 3 x {size} x {size} to logits or features"
        with blaming(need, "try another --image-size"):
            _, width = (output := encoder(torch.rand(2, 3, size, size, generator=seeded(0)))).shape
    encoder.train()
    if width > 1 and any(each.sum(1).allclose(torch.ones(2)) for each in (output, output.exp())):
        raise ValueError(f"--arch {encoder.arch} must give logits: drop its last (log_)softmax")
    if made_by and made_by[-1][1].equal(output):
        last: Any = encoder.get_submodule(made_by[-1][0])
        encoder.set_submodule(made_by[-1][0], nn.Identity())
        if last.out_features == class_count:
            return encoder, last
        width = last.in_features
    head = nn.Linear(width, class_count)
    if is_timm(arch):  # a random head's first gradients would only damage the features
        nn.init.zeros_(head.weight)
    return encoder, head


def saved_arch(arch: str, given: Arch | None) -> Arch:
    """The network to rebuild a run with. A saved file never makes us run code that it names."""
    if is_own(arch) and given is None:
        remedy = "pass it again, as `arch` in Python or as --arch FILE.py:FUNCTION"
        raise ValueError(f"this run has a network of your own ({arch}): {remedy}")
    return given if is_own(arch) and given is not None else arch


def load_weights(source: str, resnet: nn.Module) -> None:
    """Start a ResNet-18 from "imagenet" or a file with torchvision's names, less its last layer."""
    import torchvision

    with blaming(f"cannot load --weights {source}", "give a state dict of torchvision's ResNet-18"):
        if source == "imagenet":
            weights = torchvision.models.ResNet18_Weights.DEFAULT.get_state_dict(check_hash=True)
        elif source.endswith(".safetensors"):
            weights = importlib.import_module("safetensors.torch").load_file(source)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # as trainers save flags
                weights = torch.load(source, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model_state_dict", "model_state", "model", "net", "network"):
            weights = weights.get(key, weights)
        block = "layer1.0.conv1.weight"  # a wrapper puts a prefix, such as "module.", on each name
        prefix = next((key.removesuffix(block) for key in weights if key.endswith(block)), "")
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        resnet.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})


def freeze(encoder: nn.Module, share: float) -> None:
    """Fix this share of an encoder's weight tensors, from the input up, in whole layers."""
    left = share * len([*encoder.parameters()])
    for layer in encoder.modules():
        for weight in layer.parameters(recurse=False) if left > 0 else ():
            weight.requires_grad_(False)
            left -= 1


def remember(encoder: nn.Module, data_dir: Path) -> None:
    """A frozen encoder need see an image only once. All runs share its features, in SQLite."""
    encode = encoder.forward

    def digest(*tensors: Tensor) -> bytes:
        checksum = hashlib.sha1(ascii([each.shape for each in tensors]).encode())
        for each in tensors:
            checksum.update(each.contiguous().numpy().reshape(-1).data)
        return checksum.digest()

    @cache  # on first use, by when a checkpoint's weights are in
    def store(bf16: bool) -> Path:
        weights = digest(*encoder.parameters(), *encoder.buffers())
        name = hashlib.sha1(ascii((repr(encoder), weights, bf16)).encode()).hexdigest()[:16]
        (folder := cache_folder(data_dir)).mkdir(parents=True, exist_ok=True)
        return folder / f"{name}.features"

    @torch.compiler.disable
    def forward(images: Tensor) -> Tensor:
        if images.requires_grad or not images.is_cpu:  # on a GPU, looking up would stall it
            return encode(images)
        keys, path = [*map(digest, images)], store(torch.is_autocast_enabled("cpu"))
        with blaming(f"cannot fill {path}"), closing(sqlite3.connect(path, timeout=600)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS seen (image BLOB PRIMARY KEY, features)")
            ask = "SELECT image, features FROM seen WHERE image = ?"
            known = dict(row for key in keys for row in db.execute(ask, [key]).fetchall())
            if new := [i for i, key in enumerate(keys) if key not in known]:
                features = encode(images[new]).float().numpy()
                rows = [(keys[i], row.tobytes()) for i, row in zip(new, features, strict=True)]
                db.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
                known.update(rows)
        features = np.frombuffer(bytearray().join(known[key] for key in keys), np.float32)
        return torch.from_numpy(features).view(len(keys), -1)

    encoder.forward = forward


def start_training(network: nn.Module) -> None:
    """Training mode, but for the frozen parts: their BatchNorm statistics must not move either."""
    network.train()
    for part in network.modules():
        if (weights := [*part.parameters()]) and not any(w.requires_grad for w in weights):
            part.eval()
