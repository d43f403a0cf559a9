"""Hold out BAR's least typical training images, as data/planted/bar-atypical/list.csv.

    python benchmarks/atypical.py

A random holdout of BAR keeps the shortcut, so every setting scores alike on it. Here the quarter of
each class whose colours tell its action worst takes the test set's place. No test image is used.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets

HELD_OUT = 0.25  # of each class


def colour_features(images: Tensor) -> Tensor:
    """For uint8 images, a histogram of 6 x 6 x 6 colours beside a thumbnail of 4 x 4 pixels."""
    levels = (images.long() * 6 // 256).flatten(2)  # N x 3 x pixels, each from 0 to 5
    red, green, blue = levels.unbind(1)
    bins = 36 * red + 6 * green + blue  # N x pixels
    counts = torch.stack([row.bincount(minlength=216) for row in bins])
    histograms = (counts / counts.sum(1, keepdim=True)).sqrt()
    thumbnails = F.adaptive_avg_pool2d(images / 255, 4).flatten(1)
    return torch.cat([histograms, thumbnails / 4], dim=1)  # so that both have a like length


def typicality(images: Tensor, labels: Tensor) -> Tensor:
    """Each image's margin under a ridge regression on colour, fitted to all the other images."""
    x = colour_features(images).double()  # N x D
    y = F.one_hot(labels).double()  # N x K
    gram = x.T @ x + torch.eye(x.shape[1])
    hat = x @ torch.linalg.solve(gram, x.T)  # N x N: it turns the targets into the fitted values
    # Dividing by 1 less an image's weight in its own fit gives its error when it is left out.
    errors = (y - hat @ y) / (1 - hat.diagonal()[:, None])
    scores = y - errors
    own_score = (scores * y).sum(1)
    best_other_score = scores.masked_fill(y > 0, -torch.inf).amax(1)
    return own_score - best_other_score


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    args = parser.parse_args(argv)
    root = args.data_dir / "planted" / "bar-atypical"
    data = datasets.load("bar", args.data_dir)
    train = data.train
    assert train.names is not None
    margins = typicality(train.images, train.labels)
    rows = [["path", "label", "split"]]
    for name, label, margin in zip(train.names, train.labels, margins, strict=True):
        cut = margins[train.labels == label].quantile(HELD_OUT)
        split = "test" if margin < cut else "train"
        rows.append([os.path.relpath(name, root), data.classes[label], split])
    root.mkdir(parents=True, exist_ok=True)
    with open(root / "list.csv", "w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows(rows)
    print(f"wrote {root / 'list.csv'}")


if __name__ == "__main__":
    with datasets.command_line():
        main()
