"""Devices, and the processes of torchrun. With one process, the functions for those do nothing."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..data.images import LARGE
from ..messages import blaming, note

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def listed_devices() -> list[str]:
    """The names of the devices here, the best first."""
    names = []
    if torch.cuda.device_count():
        names.append("cuda")
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.mps.is_available() and "LOCAL_RANK" not in os.environ:  # torchrun cannot use it
        names.append("mps")
    return [*names, "cpu"]


def choose_device(name: str | None) -> str:
    """The device that was named, or else the best one that works."""
    listed = listed_devices()
    device = name or listed[0]
    if device == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: a GPU for each process
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    if device not in listed:
        raise ValueError(f"there is no device {device!r} here, only {', '.join(listed)}")
    try:  # a GPU that is listed may still have too old a driver, or be too old itself
        with blaming(f"{device} does not work here"):
            torch.ones(1, device=device).add(1).item()
    except ValueError as error:
        if name:
            raise
        note(f"{error}, so the CPU is used")
        return "cpu"
    return device


def has_bfloat16(device: str) -> bool:
    """Whether the device has instructions for it. Without them, it is slower than float32."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device)[0] >= 8  # from Ampere on
    if device == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False


def suits_channels_last(network: nn.Module, device: torch.device) -> bool:
    if device.type == "mps":  # there, BatchNorm's gradient is wrong in this layout
        return False
    if any(weight.ndim > 4 for weight in network.parameters()):  # it has no meaning for those
        return False
    for layer in network.modules():
        # With AVX2, torch crashes on a strided 1 x 1 convolution of fewer than 8 channels.
        is_thin = isinstance(layer, nn.Conv2d) and layer.in_channels < 8
        if is_thin and layer.kernel_size == (1, 1) and layer.stride != (1, 1):
            return False
    return True


def place(
    network: nn.Module, device: str | torch.device, channels_last: bool
) -> torch.memory_format:
    """Move a network to the device, in channels-last if wanted and safe. Returns its layout."""
    if channels_last and suits_channels_last(network, torch.device(device)):
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return torch.channels_last
    network.to(device)
    return torch.contiguous_format


def fits(images: Tensor, device: torch.device) -> bool:
    """Whether the device has room for these images, a second copy, and the training itself."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device.index)
        return images.nbytes <= free // 4
    return images.nbytes <= LARGE


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device. From pinned memory, the host need not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class AsModule(nn.Module):
    """A function of some networks as one module, which is what DistributedDataParallel wraps."""

    def __init__(self, function: Callable[..., object], networks: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.networks = networks

    def forward(self, *arguments: object) -> object:
        return self.function(*arguments)


def accelerate(
    step: Callable[Arguments, Value], networks: nn.Module, args: argparse.Namespace
) -> Callable[Arguments, Value]:
    """The same step, compiled if the flags say so. Under torchrun, its gradients are averaged."""
    if world_size() > 1:
        step = nn.parallel.DistributedDataParallel(AsModule(step, networks))
    if args.cuda_graph and args.device.startswith("cuda"):
        return torch.compile(step, dynamic=False, mode="reduce-overhead")
    if args.compile:
        return torch.compile(step, dynamic=False)
    return step


# Several processes


def join(device: torch.device) -> None:
    """Meet the other processes. Only the first one, rank 0, prints and writes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and world_size() == 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # a download may be slow


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def shard(batch: Tensor) -> Tensor:
    """This process's share."""
    return batch[rank() :: world_size()]


def gather(share: Tensor) -> Tensor:
    """The whole batch from its equal shares, without a gradient."""
    if world_size() == 1:
        return share
    shares = [share.new_empty(share.shape) for _ in range(world_size())]
    dist.all_gather(shares, share.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def from_rank_0(value: Value) -> Value:
    """The value that the first process has, in every process."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def share_buffers(network: nn.Module) -> None:
    """Give every process the BatchNorm statistics of rank 0, which are the ones saved."""
    if world_size() > 1:
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)


@contextmanager
def first_process_first() -> Iterator[None]:
    """The other processes wait, and then find what the first one has downloaded and decoded."""
    if rank() > 0:
        dist.barrier()
    yield
    if rank() == 0 and world_size() > 1:
        dist.barrier()
