"""Read a CSV list: a row for each image, with its path and its label."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from .folders import HIDDEN, SPLITS, Rows, image_extensions, nfc
from .images import note, some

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
    """The rows that are not empty, and the delimiter."""
    table, line = [], 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = list(file)
        text = ["\n" if re.match(r'"?(# |sep=)', each) else each for each in text]  # comments
        delimiter = max("\t;,", key=lambda mark: sum(mark in each for each in text[:100]))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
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
    """The place of the path and of whichever other columns there are."""
    names = [*map(bare, header)]
    wanted = {role: [*map(bare, each.split())] for role, each in COLUMNS.items()}
    if {"path", "label"} <= set(names):  # then a "place" is the user's own business
        wanted["group"] = ["group"]
    if "x" in names:  # then y is a coordinate, or a class
        wanted["label"].remove("y")
    for choice in given:
        role, _, name = choice.lower().partition("=")
        if role not in COLUMNS or bare(name) not in names:
            raise ValueError(
                f"--columns {choice}: write {'=, '.join(COLUMNS)}=, and then one of the "
                f"columns of {path}: {some(header, 40)}"
            )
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


def label_one_hot(header: list[str], table: Table, taken: Iterable[int], path: Path) -> list[int]:
    """The columns of 0 and 1, one a class, if any. Each row gains its class as a last cell."""
    flags = [
        i
        for i in set(range(len(header))) - set(taken)
        if header[i] and all(re.fullmatch(r"[01]([.,]0*)?", cells[i]) for _, cells in table)
    ]
    if len(flags) < 2:
        return []
    for line, cells in table:
        if len(marked := [header[i] for i in flags if cells[i][0] == "1"]) != 1:
            raise ValueError(
                f"{path}, line {line} has a 1 for {len(marked)} of {some(header[i] for i in flags)}"
                ": an image needs one class; to use one column, add --columns label=NAME"
            )
        cells.append(marked[0])
    return flags


def read_csv(path: Path, columns: Sequence[str], images_dir: Path) -> dict[str, Rows]:
    """Read a row for each image: its path, its label, and perhaps its split and its group."""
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
        plain = not columns and (len(header) == 2 or has_split)
        header = (
            [*roles, "split"][: len(header)] if plain else [*map(str, range(1, len(header) + 1))]
        )
    else:
        table = table[1:]
    places = choose_columns(header, columns, path)
    unknown = ValueError(
        f"the first row of {path} names the columns {some(filter(None, header), 40)}: choose two "
        "with --columns path=NAME label=NAME and, if the images are elsewhere, add --images-dir"
    )
    if "path" not in places:
        raise unknown

    for line, cells in table:
        if any(cells[len(header) :]) or header[-1] == "" and any(cells[len(header) - 1 :]):
            raise ValueError(
                f"{path}, line {line} has more cells than the header: quote a name with a comma"
            )
        swallowed = [part for cell in cells for part in cell.splitlines()[1:]]
        if any(find(part.strip(' "')) for text in swallowed for part in text.split(delimiter)):
            raise ValueError(f'{path}, line {line} leaves a " open, which hides the next rows')
        cells[:] = (cells + [""] * len(header))[: len(header)]
    name_splits(header, table, places)
    one_hot: list[int] = []
    if "label" not in places:
        if not (one_hot := label_one_hot(header, table, places.values(), path)):
            raise unknown
        places["label"] = len(header)
    used = {*places.values(), *one_hot}
    if others := [name for i, name in enumerate(header) if name and i not in used]:
        note(f"skipped columns of {path} other than {', '.join(COLUMNS)}: {some(others)}")
    return list_rows(
        [(n, {k: cells[i] for k, i in places.items()}) for n, cells in table], find, path
    )


def list_rows(
    table: list[tuple[int, dict[str, str]]], find: ImageFinder, path: Path
) -> dict[str, Rows]:
    """Check each row, and sort it into its split."""
    labels = [(line, row["label"]) for line, row in table]
    if blank := [line for line, label in labels if not label or label.lower() in MISSING]:
        raise ValueError(
            f"{path}, line {blank[0]} has no label, as {len(blank)} of the {len(table)} rows have "
            "none: fill them in, or drop those rows"
        )
    lines = {label: line for line, label in reversed(labels)}
    barred = Counter(part for label in lines for part in set(label.split("|")))
    for label, line in lines.items():
        joint, words = re.search("[|;,]", label), label.split()
        several = joint and lines.keys() & re.split(" *[|;,] *", label)
        several = several or "|" in label and max(map(barred.__getitem__, label.split("|"))) > 1
        if several or words[1:] and lines.keys() >= set(words):
            raise ValueError(
                f'{path}, line {line}: {label} is several labels, joined by "'
                f'{joint[0] if joint else " "}", but an image needs one class'
            )
    splits: dict[str, Rows] = {}
    listed: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    for line, row in table:
        where = f"{path}, line {line}"
        for column, cell in row.items():
            if not cell and column != "subject":
                raise ValueError(f"{where} has no {column}")
            if column in ("label", "group"):
                name = row[column] = nfc(cell)
                plain = re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", " ".join(name.casefold().split()))
                if (other := spellings.setdefault((column, plain), name)) != name:
                    raise ValueError(
                        f"{where}: is the {column} {name!r} the same as {other!r}? "
                        "Spell them alike, or further apart"
                    )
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
