"""InBiaseD in a loop of your own: plainly, then with the paper's losses, then in our variant.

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
from inbiased import decision_alignment, feature_alignment, invariant_sobel, sobel


class ColouredDigits(Dataset):
    """Yours goes here. In training, each digit always has its own colour; at test, it has any."""

    def __init__(self, split: datasets.Split) -> None:
        self.images = split.images
        self.labels = split.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return self.images[i] / 255, self.labels[i]  # RGB in [0, 1]


class Network(nn.Module):
    """Any network will do that returns its features beside its logits."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        self.head = nn.Linear(64, 10)
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            self.encoder.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.encoder.extend([nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images).mean((2, 3))
        return self.head(features), features


def train(digits: datasets.Data, cure: str) -> float:
    torch.manual_seed(0)
    network = Network()
    peer = Network()
    weights = [*network.parameters(), *peer.parameters()]
    optimiser = torch.optim.SGD(weights, lr=0.01, momentum=0.9, weight_decay=5e-4)
    loader = DataLoader(ColouredDigits(digits.train), 64, shuffle=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2 * len(loader))
    for images, labels in chain(loader, loader):  # two epochs
        logits, features = network(images)
        loss = F.cross_entropy(logits, labels)
        if cure == "paper":  # a peer learns from edges, and each is pulled towards the other
            peer_logits, peer_features = peer(sobel(images))
            loss = loss + 50 * decision_alignment(logits, peer_logits)  # Eq. 3
            loss = loss + 1 * feature_alignment(features, peer_features)
            loss = loss + F.cross_entropy(peer_logits, labels)  # Eq. 4
            loss = loss + 1 * decision_alignment(peer_logits, logits)
            loss = loss + 50 * feature_alignment(peer_features, features)
        elif cure == "ours":  # edges that hide the colours, and a pull in one direction only
            peer_logits, peer_features = peer(invariant_sobel(images))
            loss = loss + 50 * decision_alignment(logits, peer_logits)
            loss = loss + 100 * feature_alignment(features, peer_features)
            loss = loss + F.cross_entropy(peer_logits, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    images, labels = next(iter(DataLoader(ColouredDigits(digits.test), len(digits.test))))
    return 100 * (network.eval()(images)[0].argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    digits = datasets.load("drawn-digits")  # drawn from fonts, with no download
    print(f"Plain: {train(digits, 'plain'):.1f}%")
    print(f"The paper's losses: {train(digits, 'paper'):.1f}%")
    print(f"Our variant: {train(digits, 'ours'):.1f}%")
