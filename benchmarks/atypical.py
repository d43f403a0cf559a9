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
import support.messages


def typicality(images: Tensor, labels: Tensor) -> Tensor:
    """Each image's margin under a ridge regression on colour, fitted to all the other images."""
    red, green, blue = (images.long() * 6 // 256).flatten(2).unbind(1)
    counts = torch.stack([bins.bincount(minlength=216) for bins in 36 * red + 6 * green + blue])
    histograms = (counts / counts.sum(1, keepdim=True)).sqrt()
    thumbnails = F.adaptive_avg_pool2d(images / 255, 4).flatten(1) / 4
    x, y = torch.cat([histograms, thumbnails], 1).double(), F.one_hot(labels).double()
    hat = x @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T)
    scores = y - (y - hat @ y) / (1 - hat.diagonal()[:, None])  # leave-one-out, in closed form
    return (scores * y).sum(1) - scores.masked_fill(y > 0, -torch.inf).amax(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    data_dir = parser.parse_args(argv).data_dir
    data, root = datasets.load("bar", data_dir), data_dir / "planted" / "bar-atypical"
    train, margins = data.train, typicality(data.train.images, data.train.labels)
    assert train.names is not None
    rows = [["path", "label", "split"]]
    for name, label, margin in zip(train.names, train.labels, margins, strict=True):
        split = "test" if margin < margins[train.labels == label].quantile(0.25) else "train"
        rows.append([os.path.relpath(name, root), data.classes[label], split])
    root.mkdir(parents=True, exist_ok=True)
    with open(root / "list.csv", "w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows(rows)
    print(f"wrote {root / 'list.csv'}")


if __name__ == "__main__":
    with support.messages.plain_errors():
        main()
