"""Pretrained layers that do not train, and the new head that does."""

import hashlib
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.cache import cache_folder
from ..messages import blaming
from .inputs import Inputs


def freeze(encoder: nn.Module, share: float, data_dir: str | Path) -> None:
    """Fix this share of an encoder's weight tensors, from the input up, in whole layers.

    The features of a wholly frozen encoder are stored in the cache of `data_dir`.
    """
    left = share * len([*encoder.parameters()])
    for layer in encoder.modules():
        if left <= 0:
            break
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)
            left -= 1
    if share == 1:
        remember(encoder, Path(data_dir).expanduser())


def train_mode(network: nn.Module) -> None:
    """`network.train()`, but for the frozen parts: their BatchNorm statistics must not move."""
    network.train()
    for part in network.modules():
        weights = [*part.parameters()]
        if weights and not any(weight.requires_grad for weight in weights):
            part.eval()


@torch.no_grad()
def head_boost(encoder: nn.Module, inputs: Inputs) -> int:
    """How many times as fast as this encoder its new head should learn.

    On small features, a head at the encoder's rate would hardly move within a short run.
    """
    weights = [*encoder.parameters()]
    if not any(weight.requires_grad for weight in weights):  # the rate is the head's own
        return 1
    images = inputs.data.train.images[inputs.examples].to(weights[0].device) / 255
    features = encoder.eval()(images)
    return 10 if features.square().mean() < 1 else 1


def digest(*tensors: Tensor) -> bytes:
    checksum = hashlib.sha1(ascii([tensor.shape for tensor in tensors]).encode())
    for tensor in tensors:
        checksum.update(tensor.contiguous().numpy().reshape(-1).data)
    return checksum.digest()


def remember(encoder: nn.Module, data_dir: Path) -> None:
    """A frozen encoder need see an image only once. All runs share its features, in SQLite."""
    encode = encoder.forward

    @cache  # worked out on first use, by when a checkpoint's weights are in
    def store(bf16: bool) -> Path:
        weights = digest(*encoder.parameters(), *encoder.buffers())
        name = hashlib.sha1(ascii((repr(encoder), weights, bf16)).encode()).hexdigest()
        folder = cache_folder(data_dir)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{name[:16]}.features"

    @torch.compiler.disable
    def forward(images: Tensor) -> Tensor:
        if images.requires_grad or not images.is_cpu:  # on a GPU, looking up would stall it
            return encode(images)
        keys = [digest(image) for image in images]
        path = store(torch.is_autocast_enabled("cpu"))
        with blaming(f"cannot fill {path}"), closing(sqlite3.connect(path, timeout=600)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS seen (image BLOB PRIMARY KEY, features)")
            known: dict[bytes, bytes] = {}
            for key in keys:
                known.update(db.execute("SELECT * FROM seen WHERE image = ?", [key]).fetchall())
            new = [i for i, key in enumerate(keys) if key not in known]
            if new:
                features = encode(images[new]).float().numpy()
                rows = [(keys[i], row.tobytes()) for i, row in zip(new, features, strict=True)]
                db.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
                known.update(rows)
        joined = bytearray().join(known[key] for key in keys)
        return torch.from_numpy(np.frombuffer(joined, np.float32)).view(len(keys), -1)

    encoder.forward = forward
