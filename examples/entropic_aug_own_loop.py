"""Entropic augmentation in a loop of your own. It prints the accuracy without it, then with it.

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
from entropic_aug import EntropicAugmentation


class ColouredDigits(Dataset):
    """Yours goes here. In training, each digit always has its own colour; at test, it has any."""

    def __init__(self, split: datasets.Split) -> None:
        self.images, self.labels = split.images, split.labels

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


def train(digits: datasets.Data, cure: bool) -> float:
    torch.manual_seed(0)
    network = build_network()
    loader = DataLoader(ColouredDigits(digits.train), 32, shuffle=True)
    if cure:
        method = EntropicAugmentation(network, class_count=10, image_size=28)
        method.train_first(islice(loader, 100))  # its first classifier learns the shortcut
    optimiser = method.optimiser(lr=2e-3) if cure else torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2 * len(loader))
    for images, labels in chain(loader, loader):  # two epochs
        if cure:  # the network's own cross-entropy is among these losses
            losses, _ = method(images, labels)
            loss = torch.stack([*losses.values()]).sum()
        else:
            loss = F.cross_entropy(network(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    images, labels = next(iter(DataLoader(ColouredDigits(digits.test), len(digits.test))))
    return 100 * (network.eval()(images).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    digits = datasets.load("drawn-digits")  # drawn from fonts, with no download
    print(f"Plain: {train(digits, cure=False):.1f}%")
    print(f"Entropic augmentation: {train(digits, cure=True):.1f}%")
