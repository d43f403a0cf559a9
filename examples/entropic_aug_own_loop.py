"""Entropic augmentation in a loop of your own: plainly, then as published, then in our variant.

Two epochs are enough for our variant. The paper's method needs about thirty times as many steps, so
it is here to show how it is wired in, and not to show what it can reach.

Copy entropic_aug.py alone into your project, and import from it as below. This project only
supplies the digits here.
"""

import sys
from itertools import chain, islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).parents[1]))  # where the copied file is
import datasets
from entropic_aug import AsPublished, EntropicAugmentation


class ColouredDigits(Dataset):
    """Yours goes here. In training, each digit always has its own colour; at test, it has any."""

    def __init__(self, split: datasets.Split) -> None:
        self.images = split.images
        self.labels = split.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return self.images[i] / 255, self.labels[i]  # RGB in [0, 1]


def build_network() -> nn.Module:
    """Any module from RGB images in [0, 1] to logits will do."""
    network = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 5, stride=2, padding=2)
        network.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
    return network.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 10)])


def train(digits: datasets.Data, cure: str) -> float:
    torch.manual_seed(0)
    network = build_network()
    loader = DataLoader(ColouredDigits(digits.train), 32, shuffle=True)
    if cure == "plain":
        optimiser = torch.optim.Adam(network.parameters(), lr=2e-3)
    elif cure == "paper":  # Table IV's other three networks, narrowed so that a CPU can run them
        method = AsPublished(network, class_count=10, image_size=28, width=0.125)
        optimiser = method.optimiser()
    else:
        method = EntropicAugmentation(network, class_count=10, image_size=28)
        method.train_first(islice(loader, 100))  # its first classifier learns the shortcut
        optimiser = method.optimiser(lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2 * len(loader))

    for images, labels in chain(loader, loader):  # two epochs
        if cure == "plain":
            loss = F.cross_entropy(network(images), labels)
        else:  # the network's own cross-entropy is among these losses
            losses, _ = method(images, labels)
            loss = torch.stack([*losses.values()]).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    images, labels = next(iter(DataLoader(ColouredDigits(digits.test), len(digits.test))))
    return 100 * (network.eval()(images).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    digits = datasets.load("drawn-digits")  # drawn from fonts, with no download
    print(f"Plain: {train(digits, 'plain'):.1f}%")
    print(f"The paper's method, which has hardly begun: {train(digits, 'paper'):.1f}%")
    print(f"Our variant: {train(digits, 'ours'):.1f}%")
