"""The loops that speed.py times ours against. Each trains a copy of the script's networks."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import entropic_aug
import inbiased
from datasets import Split
from support.training.devices import accelerate

Loop = Callable[[], None]  # runs one epoch
Views = dict[str, Tensor]  # InBiaseD's: the images and their edges
Example = tuple[Views | Tensor, Tensor]  # a step's inputs and labels


class OneAtATime(Dataset):
    """The baseline's data: each image is coloured, filtered, cropped and flipped when asked for."""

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


def updater(networks: nn.Module, args: argparse.Namespace) -> Callable[..., Tensor]:
    """A function for the forward pass, the backward pass and the update, on a copy."""
    networks = copy.deepcopy(networks)
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    networks.to(memory_format=layout)
    step: Callable[..., object]
    if isinstance(networks, entropic_aug.EntropicAugmentation):
        assert isinstance(networks.final, entropic_aug.Classifier)
        optimiser = entropic_aug.build_optimiser(networks.final, networks, args, args.lr)
        step = networks
    else:
        children = networks.named_children()
        pair = {name: each for name, each in children if isinstance(each, inbiased.Network)}
        optimiser = inbiased.build_optimiser(pair, args, args.lr)
        step = partial(inbiased.step_losses, pair, args)
    for group in optimiser.param_groups:  # the same work, but one batch is never learned by heart
        group["lr"] = 1e-9
    step = accelerate(step, networks, args)

    def update(inputs: Views | Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=args.bf16):
            losses = step(inputs, labels)
        if isinstance(losses, tuple):  # the entropic step also returns values to watch
            losses = losses[0]
        assert isinstance(losses, dict)
        loss = torch.stack([*losses.values()]).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return update


def baseline(
    networks: nn.Module, args: argparse.Namespace, split: Split, steps: int, workers: int
) -> Loop:
    """Research code as it is usually written: a DataLoader, and a loss read back at each step."""
    plainly = dict.fromkeys(["bf16", "channels_last", "fused"], False)
    update = updater(networks, argparse.Namespace(**vars(args) | plainly))
    images = OneAtATime(split[torch.arange(min(len(split), steps * args.batch_size))], args)
    loader = DataLoader(
        images,
        args.batch_size,
        shuffle=True,
        pin_memory=args.device != "cpu",
        num_workers=workers,
        persistent_workers=workers > 0,
    )

    def epoch() -> None:
        for x, y in loader:
            x = x.to(args.device)
            inputs = {"rgb": x[:, :3], "shape": x[:, 3:]} if images.edges else x
            update(inputs, y.to(args.device)).item()

    return epoch


def floor(networks: nn.Module, args: argparse.Namespace, batch: Example, steps: int) -> Loop:
    """The step alone, on one batch that is in place already."""
    update = updater(networks, args)
    inputs, labels = batch
    if not args.channels_last and isinstance(inputs, Tensor):
        inputs = inputs.contiguous()

    def epoch() -> None:
        for _ in range(steps):
            update(inputs, labels)

    return epoch
