"""List the photographs on which cure.py is measured, under data/shifts.

    python benchmarks/photographs/planted.py styles pets-on-scenes
    python benchmarks/photographs/shifts.py [NAME ...]

Each set has own.csv, a user's training and test images, and shifted.csv, which stands for the
field. Three draws take ten images of each class from that, as field-N.csv, and leave rest-N.csv.

styles          PACS's animals, each class nearly always in one style. In the field, in any style.
pets-on-scenes  Each breed before its own kind of scene. In the field, before any.
bar             Actions in their usual places. In the field, in unusual ones.
office          Three classes from a shop's catalogue, and three from an office. In the field, the
                other way round. It needs DATA_DIR/office/<source>/<class>/.
cells           Neutrophils from one laboratory, and mononuclear cells from another. In the field,
                the other way round. It needs DATA_DIR/blood-cells/<laboratory>/<class>/.
cells-grouped   The same, but 6% of the training cells are from the other laboratory, and the list
                names each cell's laboratory as its group.
laboratories    Four kinds of cell from one laboratory. In the field, from another.
signs, stl10    No shortcut is known, and the field is like the training images. The signs need
                DATA_DIR/sign-digits/<digit>/.
chest-xrays     Likewise with no shift, but grey. Their borders tell the class.
maize           Leaves in a laboratory. In the field, on the plant, and none of them healthy.
brain-mri       The set's training scans. In the field, its test scans, from other sources.
office-more     As office, with four other classes.
pacs-more       As styles, with PACS's guitars, houses and people.
trashnet        Rubbish, with no shift.

Settings are chosen on each set's twin, NAME-tuning, which never scores the set's shifted images. It
holds some training images out or, where those are too few, exchanges the two parts' roles.
"""

import argparse
import csv
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
import datasets

DRAWS = 3
ATYPICAL = 0.25  # of each of BAR's classes: those whose colours tell their action worst
FIELD_IMAGES = 10  # of each class
COUNTER_EXAMPLES = 0.06  # of the training images of cells-grouped


class Row(NamedTuple):
    path: str
    label: str
    split: str = ""
    group: str = ""
    subject: str = ""


class Shift(NamedTuple):
    own: list[Row]  # with no split, a fifth of them become the test set
    shifted: list[Row]


def in_folder(folder: Path, split: str = "") -> list[Row]:
    """The images of a folder of class folders."""
    if not folder.is_dir():
        raise ValueError(f"there is no {folder}: see this script's --help")
    rows = []
    for class_folder in datasets.subfolders(folder):
        rows += [Row(file, class_folder.name, split) for file in datasets.image_files(class_folder)]
    return rows


def in_split(data: datasets.Data, split: datasets.Split) -> list[Row]:
    assert split.names is not None
    pairs = zip(split.names, split.labels.tolist(), strict=True)
    return [Row(name, data.classes[label]) for name, label in pairs]


def in_list(path: Path) -> list[Row]:
    with open(path, encoding="utf-8", newline="") as table:
        lines = list(csv.DictReader(table))
    return [Row(str(path.parent / line["path"]), line["label"], line["split"]) for line in lines]


def take(rows: list[Row], count: int, seed: int = 0) -> tuple[list[Row], list[Row]]:
    """So many random images of each class, and the rest. No subject is in both."""
    by_class = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        by_class[row.label].append(row)
    taken = [row for members in by_class.values() for row in members[:count]]
    used = {row.subject or row.path for row in taken}
    return taken, [row for row in rows if (row.subject or row.path) not in used]


# The sets. Each function takes the data folder, and whether to give the twin for tuning.


def styles(data_dir: Path, tuning: bool) -> Shift:
    root = data_dir / "planted" / "styles"
    own = in_folder(root / "train", "train")
    if not tuning:
        return Shift(own + in_folder(root / "test", "test"), in_folder(Path(f"{root}-shifted")))
    return Shift([row._replace(split="") for row in own], in_folder(Path(f"{root}-tuning")))


def pets_on_scenes(data_dir: Path, tuning: bool) -> Shift:
    def pets(name: str, split: str) -> list[Row]:
        rows = [row for row in in_list(data_dir / "planted" / name) if row.split == split]
        return [row._replace(subject=Path(row.path).stem.rpartition("-")[0]) for row in rows]

    train = pets("pets-on-scenes/list.csv", "train")
    if not tuning:
        own = train + pets("pets-on-scenes/biased.csv", "test")
        return Shift(own, pets("pets-on-scenes/list.csv", "test"))
    _, own = take(train, 50)
    trained = {row.subject for row in own}
    on_any_scene = pets("pets-on-scenes-unbiased/list.csv", "train")
    shifted = [row for row in on_any_scene if row.subject not in trained]
    return Shift([row._replace(split="") for row in own], shifted)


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


def bar(data_dir: Path, tuning: bool) -> Shift:
    """A random holdout would keep the shortcut. So the twin holds out the least typical images."""
    data = datasets.load("bar", data_dir)
    train = data.train
    if not tuning:
        return Shift(in_split(data, train), in_split(data, data.test))
    margins = typicality(train.images, train.labels)
    cuts = [margins[train.labels == label].quantile(ATYPICAL) for label in train.labels.unique()]
    is_atypical = margins < torch.stack(cuts)[train.labels]
    return Shift(in_split(data, train[~is_atypical]), in_split(data, train[is_atypical]))


def exchanged(shift: Shift, tuning: bool) -> Shift:
    return Shift(shift.shifted, shift.own) if tuning else shift


def office(data_dir: Path, tuning: bool, folder: str, from_the_shop: set[str]) -> Shift:
    root = data_dir / folder
    shop = in_folder(root / "amazon")
    desk = in_folder(root / "webcam") + in_folder(root / "dslr")
    own = [row for row in shop if row.label in from_the_shop]
    own += [row for row in desk if row.label not in from_the_shop]
    return exchanged(Shift(own, [row for row in shop + desk if row not in own]), tuning)


def cells(data_dir: Path, tuning: bool, grouped: bool = False) -> Shift:
    kinds = {"neutrophil": "neutrophil", "lymphocyte": "mononuclear", "monocyte": "mononuclear"}
    usual_laboratory = {"neutrophil": "tecom", "mononuclear": "cellavision"}
    rows = []
    for laboratory in ("tecom", "cellavision"):
        for row in in_folder(data_dir / "blood-cells" / laboratory):
            if row.label in kinds:
                rows.append(row._replace(label=kinds[row.label], group=laboratory))
    usual = [row for row in rows if row.group == usual_laboratory[row.label]]
    own, shifted = exchanged(Shift(usual, [row for row in rows if row not in usual]), tuning)
    if not grouped:
        return Shift([row._replace(group="") for row in own], shifted)
    counter_examples, shifted = take(shifted, round(COUNTER_EXAMPLES * len(own) / 2))
    return Shift(own + counter_examples, shifted)


def two_folders(data_dir: Path, tuning: bool, own: str, shifted: str) -> Shift:
    return exchanged(Shift(in_folder(data_dir / own), in_folder(data_dir / shifted)), tuning)


def maize(data_dir: Path, tuning: bool) -> Shift:
    own = in_folder(data_dir / "maize" / "lab")
    if tuning:  # the field has no healthy leaves to train on
        own = [row for row in own if row.label != "Healthy"]
    return exchanged(Shift(own, in_folder(data_dir / "maize" / "field")), tuning)


def more_styles(data_dir: Path, tuning: bool) -> Shift:
    """A class has all its own images in its usual style, but for two in each other style."""
    usual_styles = {"guitar": "cartoon", "house": "photo", "person": "sketch"}
    own = []
    shifted = []
    for folder in datasets.subfolders(data_dir / "pacs-more"):
        for_the_field, rest = take(in_folder(folder), 20)
        if tuning:
            for_the_field, rest = take(rest, 20)
        odd_ones, rest = take(rest, 2)
        shifted += for_the_field
        own += odd_ones + [row for row in rest if usual_styles[row.label] == folder.name]
    return Shift(own, shifted)


def unshifted(data_dir: Path, tuning: bool, folder: str, own_count: int, field_count: int) -> Shift:
    """One folder of class folders, dealt out. The counts are of each class."""
    shifted, rest = take(in_folder(data_dir / folder), field_count)
    own, _ = take(rest, own_count)
    if tuning:
        shifted, own = take(own, field_count)
    return Shift(own, shifted)


SETS: dict[str, Callable[[Path, bool], Shift]] = {
    "styles": styles,
    "pets-on-scenes": pets_on_scenes,
    "bar": bar,
    "office": partial(
        office, folder="office", from_the_shop={"keyboard", "laptop_computer", "mouse"}
    ),
    "cells": cells,
    "cells-grouped": partial(cells, grouped=True),
    "laboratories": partial(
        two_folders, own="blood-cells/tecom", shifted="blood-cells/cellavision"
    ),
    "signs": partial(unshifted, folder="sign-digits", own_count=75, field_count=25),
    "stl10": partial(unshifted, folder="stl10/train", own_count=80, field_count=30),
    "chest-xrays": partial(unshifted, folder="chest-xrays/train", own_count=90, field_count=25),
    "maize": maize,
    "brain-mri": partial(two_folders, own="brain-mri/Training", shifted="brain-mri/Testing"),
    "office-more": partial(office, folder="office-more", from_the_shop={"backpack", "headphones"}),
    "pacs-more": more_styles,
    "trashnet": partial(unshifted, folder="trashnet", own_count=75, field_count=25),
}


def write_list(path: Path, rows: list[Row], columns: list[str]) -> None:
    """Those of the columns that these rows have."""
    columns = [column for column in columns if getattr(rows[0], column)]
    with open(path, "w", encoding="utf-8", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(columns)
        for row in rows:
            row = row._replace(path=os.path.relpath(row.path, path.parent))
            writer.writerow([getattr(row, column) for column in columns])


def write_shift(root: Path, shift: Shift) -> None:
    root.mkdir(parents=True, exist_ok=True)
    write_list(root / "own.csv", shift.own, list(Row._fields))
    lists = {"shifted": shift.shifted}
    for draw in range(DRAWS):
        lists[f"field-{draw}"], lists[f"rest-{draw}"] = take(shift.shifted, FIELD_IMAGES, draw)
    for name, rows in lists.items():
        write_list(root / f"{name}.csv", rows, ["path", "label", "subject"])
    print(f"wrote {root}: {len(shift.own)} own images, and {len(shift.shifted)} shifted")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    args = parser.parse_args(argv)
    for name in args.names or SETS:
        if name not in SETS:
            parser.error(f"there is no set named {name}, only {', '.join(SETS)}")
        root = args.data_dir / "shifts" / name
        write_shift(root, SETS[name](args.data_dir, False))
        write_shift(Path(f"{root}-tuning"), SETS[name](args.data_dir, True))


if __name__ == "__main__":
    with datasets.command_line():
        main()
