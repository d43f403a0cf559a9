"""Read a CSV list: a row for each image, with its path and its label."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..messages import note, some
from .folders import HIDDEN, SPLITS, Rows, image_extensions, nfc

COLUMNS = {  # what a column may be called, best first; `bare` says how closely
    "path": "path file_name filename file_path filepath img_filename image_path img_path file "
    "image img image_name id",
    "label": "label class category target y",
    "split": "split is_valid is_val is_test is_train is_training_image",
    "group": "group place",
    "subject": "subject subject_id patient_id patient person_id case_id lesion_id study_id",
}
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}  # how programs write an empty cell
Table = list[tuple[int, list[str]]]  # each row's first line in the file, and its cells


def read_table(path: Path) -> tuple[Table, str]:
    table, line = [], 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = list(file)
        text = ["\n" if re.match(r'"?(# |sep=)', each) else each for each in text]  # comments
        delimiter = max("\t;,", key=lambda mark: sum(mark in each for each in text[:100]))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip("\0").strip() for cell in row]):
                table.append((line, cells))
            line = reader.line_num + 1
    except UnicodeError as error:
        raise ValueError(f'cannot read {path}: save it as "CSV UTF-8" ({error})') from error
    except csv.Error as error:
        raise ValueError(f'{path}, line {line}: is a " left open? ({error})') from error
    return table, delimiter


class ImageFinder:
    """A list's cell -> the files that it may mean, by path or else by bare name at any depth."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, defaultdict[str, list[str]](list)

    def search(self) -> None:
        extensions = image_extensions()
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN))
            inner = os.path.relpath(parent, self.folder)
            for name in names:
                stem, extension = os.path.splitext(name)
                if extension.lower() in extensions:
                    for key in {name, stem, os.path.normpath(os.path.join(inner, stem))}:
                        self.index[key].append(os.path.join(parent, name))

    def __call__(self, cell: str) -> list[str]:
        cell = os.path.normpath(cell.replace("\\", "/"))
        file = os.path.normpath(os.path.join(self.folder, cell))
        return [file] if os.path.isfile(file) else self.index.get(cell, [])


def bare(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower())


def choose_columns(header: list[str], given: Sequence[str], path: Path) -> dict[str, int]:
    names = [*map(bare, header)]
    wanted = {role: [*map(bare, each.split())] for role, each in COLUMNS.items()}
    if {"path", "label"} <= set(names):  # then a "place" is the user's own business
        wanted["group"] = ["group"]
    if "x" in names:  # then y is a coordinate, or a class
        wanted["label"].remove("y")
    for choice in given:
        role, _, name = choice.lower().partition("=")
        if role not in COLUMNS or bare(name) not in names:
            form = f"{'=, '.join(COLUMNS)}=, and then one of the columns of {path}"
            raise ValueError(f"--columns {choice}: write {form}: {some(header, 40)}")
        wanted[role] = [bare(name)]
    places = {}
    for role, choices in wanted.items():
        for name in [name for name in choices if name in names][:1]:
            if names.count(name) > 1:
                raise ValueError(f"{path} must name its columns once each, and has two {name}")
            places[role] = names.index(name)
    return places


def name_splits(header: list[str], table: Table, places: dict[str, int]) -> None:
    """Find the split's column by its values, if need be, and spell them as train, val and test."""
    values = [{cells[i].lower() for _, cells in table} for i in range(len(header))]
    for i in sorted(set(range(len(header))) - set(places.values())):
        if {SPLITS.get(value) for value in values[i]} - {None} > {"train"}:
            places.setdefault("split", i)
    if (i := places.get("split", -1)) < 0:
        return
    names, yes = {}, next((s for s in ("train", "val", "test") if s in header[i].lower()), None)
    if values[i] == {"0", "1", "2"}:  # as in Waterbirds and CelebA
        names = {"0": "train", "1": "val", "2": "test"}
        note("the list's splits 0, 1 and 2 are taken for train, val and test")
    elif yes:  # a column such as is_valid
        no = "test" if yes == "train" else "train"
        names = {"true": yes, "1": yes, "yes": yes, "false": no, "0": no, "no": no}
    for _, cells in table:
        cells[i] = names.get(cells[i].lower(), cells[i])


def read_csv(path: Path, columns: Sequence[str], images_dir: Path) -> dict[str, Rows]:
    table, delimiter = read_table(path)
    if len(table) < 2:
        raise ValueError(f"{path} needs a row for each image, with its path and its label")
    find = ImageFinder(images_dir)
    if not any(map(find, table[-1][1])):
        find.search()
    known = {*map(bare, COLUMNS["path"].split()), *(bare(c.partition("=")[2]) for c in columns)}
    for start, (_, cells) in enumerate(table[:10]):  # past any title, to a header or a first image
        if any(cells[1:]) and any(bare(cell) in known or find(cell) for cell in cells):
            has_header = start and any(map(find, cells)) and any(table[start - 1][1][1:])
            table = table[start - bool(has_header) :]
            break
    header = table[0][1]
    if files := [i for i, cell in enumerate(header) if find(cell) and cell != "path"]:
        has_split = len(header) == 3 and header[2].lower() in SPLITS  # there is no header
        roles = ["label", "path"] if files == [1] else ["path", "label"]
        numbers = [*map(str, range(1, len(header) + 1))]
        plain = not columns and (len(header) == 2 or has_split)
        header = [*roles, "split"][: len(header)] if plain else numbers
    else:
        table = table[1:]
    places = choose_columns(header, columns, path)
    for line, cells in table if "path" in places else ():
        if any(cells[len(header) :]) or header[-1] == "" and any(cells[len(header) - 1 :]):
            raise ValueError(f"{path}, line {line} has more cells than the header: quote a comma")
        swallowed = [part for cell in cells for part in cell.splitlines()[1:]]
        if any(find(part.strip(' "')) for text in swallowed for part in text.split(delimiter)):
            raise ValueError(f'{path}, line {line} leaves a " open, which hides the next rows')
        cells[:] = (cells + [""] * len(header))[: len(header)]
    if "path" in places:
        name_splits(header, table, places)
    others = [i for i, name in enumerate(header) if name and i not in places.values()]
    if "path" in places and "label" not in places:  # perhaps a column of 0 and 1 for each class
        flags = [i for i in others if all(re.fullmatch(r"[01]([.,]0*)?", c[i]) for _, c in table)]
        for line, cells in table if flags[1:] else ():
            if len(marked := [header[i] for i in flags if cells[i][0] == "1"]) != 1:
                cause = f"line {line} has a 1 for {len(marked)} of {some(header[i] for i in flags)}"
                raise ValueError(f"{path}, {cause}, but an image needs one class: see --columns")
            cells.append(marked[0])
            places["label"], others = len(header), [i for i in others if i not in flags]
    if not {"path", "label"} <= places.keys():
        raise ValueError(
            f"the first row of {path} names the columns {some(filter(None, header), 40)}: choose "
            "two with --columns path=NAME label=NAME; if the images are elsewhere, add --images-dir"
        )
    if others:
        note(f"skipped these columns of {path}: {some(header[i] for i in others)}")
    records = {line: {role: cells[i] for role, i in places.items()} for line, cells in table}
    check_labels({line: record["label"] for line, record in records.items()}, path)
    return list_rows(records, find, path)


def check_labels(labels: dict[int, str], path: Path) -> None:
    if blank := [line for line, label in labels.items() if not label or label.lower() in MISSING]:
        cause = f"line {blank[0]} has no label, like {len(blank)} of the {len(labels)} rows"
        raise ValueError(f"{path}, {cause}: fill them in, or drop those rows")
    lines = {label: line for line, label in reversed(labels.items())}
    barred = Counter(part for label in lines for part in set(label.split("|")))
    for label, line in lines.items():
        joint, words = re.search("[|;,]", label), label.split()
        several = bool(joint and lines.keys() & re.split(" *[|;,] *", label))
        several = several or "|" in label and max(map(barred.__getitem__, label.split("|"))) > 1
        if several or words[1:] and lines.keys() >= set(words):
            cause = f'{label} is several labels, joined by "{joint[0] if joint else " "}"'
            raise ValueError(f"{path}, line {line}: {cause}, but an image needs one class")


def list_rows(records: dict[int, dict[str, str]], find: ImageFinder, path: Path) -> dict[str, Rows]:
    splits, listed, spellings = dict[str, Rows](), dict[str, int](), dict[Any, str]()
    for line, row in records.items():
        where = f"{path}, line {line}"
        for column, cell in row.items():
            if not cell and column != "subject":
                raise ValueError(f"{where} has no {column}")
            if column in ("label", "group"):
                name = row[column] = nfc(cell)
                plain = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", " ".join(name.casefold().split()))
                if (other := spellings.setdefault((column, plain), name)) != name:
                    doubt = f"is the {column} {name!r} the same as {other!r}?"
                    raise ValueError(f"{where}: {doubt} Spell them alike, or further apart")
        if not (split := SPLITS.get(row.get("split", "train").lower())):
            raise ValueError(f"{where}: the split must be train, val or test, not {row['split']!r}")
        if len(files := find(row["path"])) != 1:
            absent = f"there is no file {find.folder / row['path']}"
            problem = f"{row['path']} could be {some(files)}" if files else absent
            raise ValueError(f"{where}: {problem} (--images-dir says where the paths start)")
        if listed.setdefault(files[0], line) != line:
            raise ValueError(f"{where} lists {row['path']} again, after line {listed[files[0]]}")
        subject = "" if (subject := row.get("subject", "").lower()) in MISSING else subject
        splits.setdefault(split, []).append((files[0], row["label"], row.get("group", ""), subject))
    return splits
