"""The loops that speed.py times ours against. Each trains the script's own networks, anew."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import inbiased
from datasets import Data, Split

Loop = Callable[[], None]  # runs one epoch
Update = Callable[[Tensor, Tensor], Tensor]  # images, with any edges, and labels -> the loss


class OneAtATime(Dataset):
    """The usual loop's data: an image is coloured, filtered, cropped and flipped on demand."""

    def __init__(self, split: Split, args: argparse.Namespace) -> None:
        self.split = split
        self.edges = inbiased.EDGES[args.edges] if "edges" in args else None
        self.digits = datasets.has_digits(args.dataset)
        if self.digits:
            self.inks = split.images.amax((2, 3), keepdim=True) / 255
            self.greys = split.images.amax(1, keepdim=True)
        changes = []
        if args.crop_padding:
            changes.append(transforms.RandomCrop(split.images.shape[-1], args.crop_padding))
        if args.flip:
            changes.append(transforms.RandomHorizontalFlip())
        self.augment = transforms.Compose(changes)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        image = (self.greys[i] * self.inks[i] if self.digits else self.split.images[i]) / 255
        if self.edges:
            image = torch.cat([image, self.edges(image[None])[0]])
        return self.augment(image), self.split.labels[i]


def build(args: argparse.Namespace, data: Data) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A script's method and its optimiser."""
    about = data.describe()
    if "edges" in args:
        networks = inbiased.build_networks(args, None, about, is_new=False)
        return inbiased.Method(networks, args), inbiased.build_optimiser(networks, args)
    size = about["image_size"]
    final = entropic_aug.build_classifier(args, size, len(data.classes), args.arch, download=False)
    method = entropic_aug.build_method(args, final, size, len(data.classes))
    if args.first_steps and isinstance(method, entropic_aug.AsPublished):
        method.train_first([])  # which freezes the first classifier
    return method, entropic_aug.build_optimiser(final, method, args)


def updater(
    method: nn.Module, optimiser: torch.optim.Optimizer, args: argparse.Namespace
) -> Update:
    """The forward pass, the backward pass and the update."""
    for group in optimiser.param_groups:  # the same work, but one batch is never learned by heart
        group["lr"] = 1e-9
    losses_of: Callable[..., object] = entropic_aug.accelerate(method, args)

    def update(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(y.device.type, torch.bfloat16, enabled=args.bf16):
            losses = losses_of({"rgb": x[:, :3], "shape": x[:, 3:]} if "edges" in args else x, y)
        if isinstance(losses, tuple):  # the entropic step also returns values to watch
            losses = losses[0]
        assert isinstance(losses, dict)
        loss = torch.stack([*losses.values()]).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return update


def baseline(args: argparse.Namespace, data: Data, workers: int) -> Loop:
    """Research code as it is usually written: a DataLoader, and a loss read back at each step.

    It has torch's default layout, precision and optimiser, and on a GPU it shares our TF32.
    """
    method, optimiser = build(args, data)
    method.to(args.device)
    for group in optimiser.param_groups:
        group["fused"] = None  # torch then chooses, and on a GPU updates many weights at once
    usual = argparse.Namespace(**vars(args) | {"bf16": False, "compile": None})
    update = updater(method, optimiser, usual)
    loader = DataLoader(
        OneAtATime(data.train, args),
        args.batch_size,
        shuffle=True,
        pin_memory=args.device != "cpu",
        num_workers=workers,
        persistent_workers=workers > 0,
    )

    def epoch() -> None:
        for x, y in loader:
            update(x.to(args.device), y.to(args.device)).item()

    return epoch


def floor(args: argparse.Namespace, data: Data) -> Loop:
    """The step alone, on one batch that is in place already."""
    method, optimiser = build(args, data)
    layout = datasets.place(method, args.device, args.arch)
    update = updater(method, optimiser, args)
    x, y = next(iter(DataLoader(OneAtATime(data.train, args), args.batch_size)))
    x = x.to(args.device).contiguous(memory_format=layout)
    y = y.to(args.device)

    def step(index: Tensor) -> dict[str, Tensor]:
        return {"loss": update(x, y)}

    take_step: datasets.Update = step
    if args.compile == "cuda-graph":
        take_step = datasets.as_cuda_graphs(step, optimiser, Split(x, y))

    def epoch() -> None:
        for _ in range(len(data.train) // args.batch_size):
            take_step(y)

    return epoch
