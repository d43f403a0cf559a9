"""Batches of training images. The images live on the device, and are augmented there."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.masks import redraw_unkept
from .devices import fits, rank, send, shard, world_size
from .inputs import Inputs


class Batch(NamedTuple):
    images: Tensor  # N x C x H x W, in [0, 1]
    labels: Tensor
    offsets: Tensor | None  # N x classes, with --balance-cues or --balance-groups
    places: Tensor  # each image's place in the training set


def shuffled_batches(labels: Tensor, batch_size: int, balance: bool = False) -> list[Tensor]:
    """One epoch's indices, drawn with torch's global seed.

    Under torchrun, every process draws the same batches and keeps an equal share of each.
    """
    if balance:  # draw with replacement, each class as often as any other
        weights = 1 / labels.bincount()[labels].cpu().double()
        order = torch.multinomial(weights, len(labels), replacement=True)
    else:
        order = torch.randperm(len(labels))
    if world_size() > 1:  # from here on, each process draws its own augmentation
        torch.manual_seed(int(torch.randint(2**62, ())) + rank())
    usable = len(order) - len(order) % world_size()
    own = shard(order[:usable]).to(labels.device)
    batches = own.split(batch_size // world_size())
    return [batch for batch in batches if len(batch) != 1]  # BatchNorm needs two images


def batch_count(image_count: int, batch_size: int) -> int:
    """How many batches `shuffled_batches` makes."""
    whole, rest = divmod(image_count // world_size(), batch_size // world_size())
    return whole + 1 if rest > 1 else whole


def crop_and_flip(images: Tensor, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop at random and mirror half: one draw an image, for all its channels."""
    if not padding and not flip:
        return images
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)  # N x H
    columns = left + torch.arange(width, device=device)  # N x W
    if flip:
        mirrored = torch.rand(count, 1, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    image = torch.arange(count, device=device)
    cropped = padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]
    return cropped.permute(0, 3, 1, 2)


class Loader:
    """Shuffles the training images, applies any masks, and then crops and flips them."""

    def __init__(
        self,
        inputs: Inputs,
        batch_size: int,
        device: str,
        layout: torch.memory_format,
        *,
        crop_padding: int = 0,
        flip: bool = False,
        balance_classes: bool = False,
        on_device: bool = True,  # keep the images there, if they fit
        most_steps: int | None = None,  # end each epoch after these
        repeats: Tensor | None = None,  # how often an epoch has each image; by default, once
        add_channels: Callable[[Tensor], Tensor] | None = None,  # uint8 to uint8, before the crop
    ) -> None:
        train = inputs.data.train
        processes = world_size()
        if processes > 1 and (
            batch_size % processes or min(batch_size, len(train)) < 2 * processes
        ):
            need = f"{processes} processes need equal shares of a batch, of 2 images or more"
            raise ValueError(
                f"{need}: --batch-size is {batch_size}, for {len(train)} training images"
            )
        self.batch_size = batch_size
        self.device = torch.device(device)
        self.layout = layout
        self.crop_padding = crop_padding
        self.flip = flip
        self.balance_classes = balance_classes
        self.most_steps = most_steps
        self.add_channels = add_channels

        is_resident = on_device and fits(train.images, self.device)
        home = self.device if is_resident else train.images.device  # there they stay memory-mapped
        self.images = train.images.to(home)
        self.labels = train.labels.to(home)
        self.masks = None if inputs.masks is None else inputs.masks.to(home)
        self.offsets = None if inputs.offsets is None else inputs.offsets.to(home)
        if repeats is None:
            self.pool = torch.arange(len(train), device=home)
        else:
            self.pool = torch.repeat_interleave(repeats.to(home))
        if add_channels and is_resident and self.masks is None:
            # Once for the whole run: a filter in each step would outweigh a small network.
            self.images = add_channels(self.images)
            self.add_channels = None

    def __len__(self) -> int:
        """The steps of an epoch."""
        count = batch_count(len(self.pool), self.batch_size)
        return min(count, self.most_steps or count)

    def epoch(self) -> Iterator[Batch]:
        """One epoch's batches. Their order, crops and flips come from torch's global seed."""
        batches = shuffled_batches(self.labels[self.pool], self.batch_size, self.balance_classes)
        for batch in batches[: len(self)]:
            yield self.batch(self.pool[batch], augment=True)

    def random_batch(self) -> Batch:
        """Images drawn with replacement, and neither cropped nor flipped."""
        if self.balance_classes:
            return self.batch(shuffled_batches(self.labels, self.batch_size, balance=True)[0])
        shape = [self.batch_size]
        return self.batch(torch.randint(len(self.labels), shape, device=self.labels.device))

    def batch(self, index: Tensor, augment: bool = False) -> Batch:
        """The training images at these places."""
        images = self.masked(index)
        if self.add_channels:
            images = self.add_channels(images)
        if augment:
            images = crop_and_flip(images, self.crop_padding, self.flip)
        if self.layout != torch.channels_last:  # which a crop leaves them in
            images = images.contiguous()
        labels = send(self.labels[index], self.device)
        offsets = None if self.offsets is None else send(self.offsets[index], self.device)
        return Batch(images / 255, labels, offsets, send(index, self.device))

    def masked(self, index: Tensor) -> Tensor:
        """uint8 images on the device. What a mask does not keep comes from the image before."""
        if self.masks is None:
            return send(self.images[index], self.device)
        masks = self.masks if len(self.masks) == 1 else self.masks[index]
        return redraw_unkept(send(self.images[index], self.device), send(masks, self.device))
