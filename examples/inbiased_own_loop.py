"""InBiaseD in a loop of your own. It prints the accuracy without the method, and then with it.

Copy inbiased.py alone into your project, and import from it as below. This project only
supplies the digits here.
"""

import sys
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).parents[1]))  # where the copied file is
import datasets
from inbiased import decision_alignment, feature_alignment, invariant_sobel


class ColouredDigits(Dataset):
    """Yours goes here. In training, each digit always has its own colour; at test, it has any."""

    def __init__(self, split: datasets.Split) -> None:
        self.images, self.labels = split.images, split.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return self.images[i] / 255, self.labels[i]  # RGB in [0, 1]


class Network(nn.Module):
    """Any network will do that returns its features beside its logits."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = nn.Sequential(), nn.Linear(64, 10)
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            self.encoder.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.encoder.extend([nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images).mean((2, 3))
        return self.head(features), features


def train(digits: datasets.Data, cure: bool) -> float:
    torch.manual_seed(0)
    network, peer = Network(), Network()
    weights = [*network.parameters(), *peer.parameters()]
    optimiser = torch.optim.SGD(weights, lr=0.01, momentum=0.9, weight_decay=5e-4)
    loader = DataLoader(ColouredDigits(digits.train), 64, shuffle=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2 * len(loader))
    for images, labels in chain(loader, loader):  # two epochs
        logits, features = network(images)
        loss = F.cross_entropy(logits, labels)
        if cure:  # the peer learns the labels from edges, and the network must agree with it
            peer_logits, peer_features = peer(invariant_sobel(images))
            loss = loss + F.cross_entropy(peer_logits, labels)
            loss = loss + 50 * decision_alignment(logits, peer_logits)  # Eq. 1
            loss = loss + 100 * feature_alignment(features, peer_features)  # Eq. 2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    images, labels = next(iter(DataLoader(ColouredDigits(digits.test), len(digits.test))))
    return 100 * (network.eval()(images)[0].argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    digits = datasets.load("drawn-digits")  # drawn from fonts, with no download
    print(f"Plain: {train(digits, cure=False):.1f}%")
    print(f"InBiaseD: {train(digits, cure=True):.1f}%")
