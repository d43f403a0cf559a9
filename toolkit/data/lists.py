"""Read a CSV list, which has a line for each image, into rows. Whatever is ambiguous is refused."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from .. import Refusal, datasets, some
from .columns import Roles, columns_not_found, header_words, roles_by_content, roles_by_name
from .finder import ImageFinder
from .layouts import SPLIT_NAMES
from .tables import Table, count_title_lines, fit_lines_to_header, read_table, take_header

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}  # how programs write an empty cell
SEPARATOR = re.compile(r" *[|;,] *")  # what may join several labels in one cell
PADDED_NUMBER = re.compile(r"^0*(\d+)([.,]0*)?$")  # 7 as a spreadsheet may write it: 007 or 7.0


def read_csv(path: Path, columns: Sequence[str], images_dir: Path) -> datasets.RowsBySplit:
    """Read a list whose paths start from `images_dir`. `columns` has the choices of --columns."""
    table = read_table(path)
    if len(table.lines) < 2:
        raise Refusal(f"{path} needs a row for each image, with its path and its label")

    # If the last line has no path that exists, the list may give its images by their bare names.
    finder = ImageFinder(images_dir)
    if not finder.finds_any(table.lines[-1].cells):
        finder.build_index()

    title_lines = count_title_lines(table.lines, header_words(columns), finder)
    table.lines = table.lines[title_lines:]
    take_header(table, finder, by_number=bool(columns))

    roles = roles_by_name(table, columns)
    if "path" not in roles:
        raise columns_not_found(table)
    fit_lines_to_header(table, finder)
    roles = roles_by_content(table, roles)

    refuse_missing_labels(table, roles["label"])
    refuse_joined_labels(table, roles["label"])
    return to_rows(table, roles, finder)


def refuse_missing_labels(table: Table, column: int) -> None:
    unlabelled = []
    for line in table.lines:
        label = line.cells[column]
        if not label or label.lower() in MISSING:
            unlabelled.append(line)
    if unlabelled:
        share = f"{len(unlabelled)} of the {len(table.lines)} rows"
        cause = f"{table.where(unlabelled[0])} has no label, like {share}"
        raise Refusal(f"{cause}: fill them in, or drop those rows")


def refuse_joined_labels(table: Table, column: int) -> None:
    """Refuse a cell such as "cat|dog", which would otherwise be a class of its own."""
    # The lines are taken from the last up, so each label ends with the first line that has it.
    first_line = {line.cells[column]: line for line in reversed(table.lines)}
    labels_with_part: Counter[str] = Counter()
    for label in first_line:
        labels_with_part.update(set(label.split("|")))

    for label, line in first_line.items():
        if is_several_labels(label, first_line.keys(), labels_with_part):
            separator = SEPARATOR.search(label)
            joint = separator.group().strip() if separator else " "
            cause = f'{label} is several labels, joined by "{joint}"'
            raise Refusal(f"{table.where(line)}: {cause}, but an image needs one class")


def is_several_labels(label: str, labels: Collection[str], labels_with_part: Counter[str]) -> bool:
    """Whether a label is made of others. One name may have a comma or a space in it too.

    `labels_with_part` counts the labels that have each part, when they are cut at "|".
    """
    parts = SEPARATOR.split(label)
    if len(parts) > 1 and any(part in labels for part in parts):
        return True  # "cat, dog", where "cat" is a label
    if "|" in label and any(labels_with_part[part] > 1 for part in label.split("|")):
        return True  # "cat|small", where "dog|small" is a label
    words = label.split()
    return len(words) > 1 and all(word in labels for word in words)  # "cat dog", where both are


def to_rows(table: Table, roles: Roles, finder: ImageFinder) -> datasets.RowsBySplit:
    """Check each line, find its file, and put it in its split."""
    rows: datasets.RowsBySplit = {}
    listed_on: dict[str, int] = {}  # each file so far -> the number of its line
    spellings: dict[str, dict[str, str]] = {"label": {}, "group": {}}
    for line in table.lines:
        where = table.where(line)
        cells = {role: line.cells[index] for role, index in roles.items()}
        for role, cell in cells.items():
            if not cell and role != "subject":
                raise Refusal(f"{where} has no {role}")
            if role in spellings:
                check_spelling(datasets.nfc(cell), role, spellings[role], where)

        split = SPLIT_NAMES.get(cells.get("split", "train").lower())
        if split is None:
            problem = f"the split must be train, val or test, not {cells['split']!r}"
            raise Refusal(f"{where}: {problem}")

        file = the_one_file(cells["path"], finder, where)
        if file in listed_on:
            raise Refusal(f"{where} lists {cells['path']} again, after line {listed_on[file]}")
        listed_on[file] = line.number

        subject = cells.get("subject", "").lower()
        if subject in MISSING:
            subject = ""
        row = datasets.Row(
            file, datasets.nfc(cells["label"]), datasets.nfc(cells.get("group", "")), subject
        )
        rows.setdefault(split, []).append(row)
    return rows


def check_spelling(name: str, role: str, spellings: dict[str, str], where: str) -> None:
    """Refuse a name that is nearly an earlier one: "Cat" after "cat", or "1.0" after "1".

    `spellings` maps each earlier name's simplest form to that name. This adds to it.
    """
    simplest = " ".join(name.casefold().split())
    simplest = PADDED_NUMBER.sub(r"\1", simplest)
    earlier = spellings.setdefault(simplest, name)
    if earlier != name:
        doubt = f"is the {role} {name!r} the same as {earlier!r}?"
        raise Refusal(f"{where}: {doubt} Spell them alike, or further apart")


def the_one_file(cell: str, finder: ImageFinder, where: str) -> str:
    """The file that a path's cell means. It is refused if it means none, or several."""
    files = finder.find(cell)
    if len(files) == 1:
        return files[0]
    if files:
        problem = f"{cell} could be {some(files)}"
    else:
        problem = f"there is no file {finder.folder / cell}"
    raise Refusal(f"{where}: {problem} (--images-dir says where the paths start)")
