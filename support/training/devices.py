"""Devices, batches on them, and torchrun's processes. In one process, those change nothing."""

import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.images import LARGE
from ..messages import blaming, note


def choose_device(name: str | None) -> str:
    listed, local_rank = ["cpu"], os.environ.get("LOCAL_RANK")
    if torch.mps.is_available() and local_rank is None:  # it has no torchrun backend
        listed = ["mps", *listed]
    if count := torch.cuda.device_count():
        listed = ["cuda", *(f"cuda:{index}" for index in range(count)), *listed]
    device = name or listed[0]
    if device == "cuda" and local_rank is not None:  # torchrun: a GPU for each process
        device = f"cuda:{local_rank}"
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


def place(network: Any, device: Any, channels_last: bool) -> Any:
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    # With AVX2, channels_last crashes torch on a strided 1x1 convolution of under 8 channels. It
    # has no meaning in five dimensions, and on a Mac's GPU BatchNorm's gradient is wrong in it.
    unfit = any(c.in_channels < 8 and c.kernel_size == (1, 1) != c.stride for c in layers)
    unfit = unfit or any(weight.ndim > 4 for weight in network.parameters())
    quick = channels_last and not unfit and torch.device(device).type != "mps"
    network.to(device, memory_format=torch.channels_last if quick else torch.preserve_format)
    return torch.channels_last if quick else torch.contiguous_format


def fits(images: Tensor, device: torch.device) -> bool:
    """Whether the device has room for these images, a second copy, and the training itself."""
    if device.type == "cuda":
        return images.nbytes <= torch.cuda.mem_get_info(device.index)[0] // 4
    return images.nbytes <= LARGE


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device. From pinned memory, the host need not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def batches(labels: Tensor, batch_size: int, balance: bool = False) -> list[Tensor]:
    """One epoch's shuffled indices. A last batch of one is dropped: BatchNorm needs two.

    Under torchrun, every process draws the same batches and keeps an equal share of each.
    """
    count, processes = len(labels), world_size()
    if batch_size % processes or min(batch_size, count) < 2 * processes > 2:
        need = f"{processes} processes need equal shares of a batch, of 2 images or more"
        raise ValueError(f"{need}: --batch-size is {batch_size}, for {count} training images")
    if balance:  # draw with replacement, each class as often as any other
        order = torch.multinomial(1 / labels.bincount()[labels].cpu().double(), count, True)
    else:
        order = torch.randperm(count)
    if processes > 1:  # from here on, each draws its own augmentation
        torch.manual_seed(int(torch.randint(2**62, ())) + rank())
    order = shard(order[: count - count % processes]).to(labels.device)
    return [batch for batch in order.split(batch_size // processes) if len(batch) != 1]


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop at random and mirror half: one draw an image, for all its channels."""
    if not padding and not flip:
        return images
    count, _, height, width = images.shape
    arange = partial(torch.arange, device=images.device)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=images.device)
    rows, columns = top + arange(height), left + arange(width)
    if flip:
        columns = columns.flip(1).where(torch.rand(count, 1, device=images.device) < 0.5, columns)
    padded = F.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    return padded[arange(count)[:, None, None], rows[..., None], columns[:, None]].movedim(3, 1)


class Replay:
    """A GPU runs a small network faster than Python can launch its kernels. So three steps warm
    up, the fourth is recorded as a CUDA graph, and every later batch of that size replays it.
    """

    def __init__(self, optimiser: torch.optim.Optimizer, device: torch.device) -> None:
        self.groups, self.device = optimiser.param_groups, device
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self.count, self.batch = 0, torch.empty(0)
        for group in self.groups:  # a recording reads its rate from a tensor
            group |= {"initial_lr": group["lr"], "lr": torch.tensor(group["lr"], device=device)}

    def step(self, batch: Tensor) -> Iterator[Tensor]:
        """Yields the batch only if the loop's body has to run on it."""
        self.batch = self.batch if self.count else batch.clone()
        if usual := len(batch) == len(self.batch):
            self.count, batch = self.count + 1, self.batch.copy_(batch)
        if not usual or self.count < 4:
            torch.cuda.synchronize(self.device)
            with torch.cuda.stream(self.stream):
                yield batch
            torch.cuda.synchronize(self.device)
            return
        if self.count == 4:
            for group in self.groups:
                group["capturable"] = True
            with torch.cuda.device(self.device), torch.cuda.graph(self.graph, stream=self.stream):
                yield batch
            for group in self.groups:  # or Adam warns at an epoch's short last batch
                group["capturable"] = False
        self.graph.replay()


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
    return batch[rank() :: world_size()]


def gather(share: Tensor) -> Tensor:
    """The whole batch from its equal shares, without a gradient."""
    if world_size() == 1:
        return share
    shares = [share.new_empty(share.shape) for _ in range(world_size())]
    dist.all_gather(shares, share.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def from_rank_0(value: Any) -> Any:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def share_buffers(network: nn.Module) -> None:
    """Give every process the BatchNorm statistics of rank 0, which are the ones saved."""
    for buffer in network.buffers() if world_size() > 1 else ():
        dist.broadcast(buffer, 0)


def wait() -> None:
    if world_size() > 1:
        dist.barrier()
