"""Work out which column of a CSV list has the paths, which the labels, and so on."""

import re
from collections.abc import Sequence

from .. import Refusal, note, some
from .layouts import SPLIT_NAMES
from .tables import Table, bare

USUAL_NAMES = {  # a column's role -> what it may be called, best first
    "path": [
        "path",
        "file_name",
        "file_path",
        "img_filename",
        "image_path",
        "img_path",
        "file",
        "image",
        "img",
        "image_name",
        "id",
    ],
    "label": ["label", "class", "category", "target", "y"],
    "split": ["split", "is_valid", "is_val", "is_test", "is_train", "is_training_image"],
    "group": ["group", "place"],
    "subject": [
        "subject",
        "subject_id",
        "patient_id",
        "patient",
        "person_id",
        "case_id",
        "lesion_id",
        "study_id",
    ],
}
NAMES_SHOWN = 40  # the most columns that an error message lists
ZERO_OR_ONE = re.compile(r"[01]([.,]0*)?")  # also as a spreadsheet writes them: 1.0 or 1,0

Roles = dict[str, int]  # a role, which is a key of USUAL_NAMES -> the index of its column


def header_words(choices: Sequence[str]) -> set[str]:
    """The names that give a header away: a path column's, and any that --columns chose."""
    chosen = [choice.partition("=")[2] for choice in choices]
    return {bare(name) for name in USUAL_NAMES["path"] + chosen}


def roles_by_name(table: Table, choices: Sequence[str]) -> Roles:
    """The roles that the header's names give. `choices` are those of --columns: "label=dx"."""
    names = [bare(name) for name in table.header]
    roles = {}
    for role, candidates in wanted_names(table, choices).items():
        found = [name for name in candidates if name in names]
        if not found:
            continue
        best = found[0]
        if names.count(best) > 1:
            raise Refusal(f"{table.path} must name its columns once each, and has two {best}")
        roles[role] = names.index(best)
    return roles


def wanted_names(table: Table, choices: Sequence[str]) -> dict[str, list[str]]:
    """For each role, the bare names that its column may have in this table, best first."""
    names = [bare(name) for name in table.header]
    wanted = {}
    for role, usual in USUAL_NAMES.items():
        wanted[role] = [bare(name) for name in usual]
    # "place" is what Waterbirds calls its groups. A list with our own names would say "group".
    if "path" in names and "label" in names:
        wanted["group"] = ["group"]
    # Beside an "x", a "y" need not be the label: it may be a coordinate, or one class's column.
    if "x" in names:
        wanted["label"].remove("y")

    for choice in choices:
        role, _, name = choice.lower().partition("=")
        if role not in USUAL_NAMES or bare(name) not in names:
            roles = ", ".join(f"{known}=" for known in USUAL_NAMES)
            form = f"{roles}, and then one of the columns of {table.path}"
            raise Refusal(f"--columns {choice}: write {form}: {some(table.header, NAMES_SHOWN)}")
        wanted[role] = [bare(name)]
    return wanted


def columns_not_found(table: Table) -> Refusal:
    """The error for a list whose column of paths, or of labels, is not known."""
    names = some([name for name in table.header if name], NAMES_SHOWN)
    return Refusal(
        f"the first row of {table.path} names the columns {names}: choose two with "
        "--columns path=NAME label=NAME; if the images are elsewhere, add --images-dir"
    )


def unused_columns(table: Table, roles: Roles) -> list[int]:
    """The indices of the columns that have a name, but no role."""
    return [i for i, name in enumerate(table.header) if name and i not in roles.values()]


def find_split_column(table: Table, roles: Roles) -> int | None:
    """The first column without a role whose cells name the training split and another."""
    for index in range(len(table.header)):
        if index in roles.values():
            continue
        values = {cell.lower() for cell in table.column(index)}
        splits = {SPLIT_NAMES[value] for value in values if value in SPLIT_NAMES}
        if "train" in splits and len(splits) > 1:
            return index
    return None


def spell_out_splits(table: Table, index: int) -> None:
    """If the split's column has numbers, or yes and no, write the splits' names in their place."""
    if set(table.column(index)) == {"0", "1", "2"}:  # as in Waterbirds and CelebA
        note("the list's splits 0, 1 and 2 are taken for train, val and test")
        meanings = {"0": "train", "1": "val", "2": "test"}
    else:
        meanings = meanings_of_yes_and_no(table.header[index])
    for line in table.lines:
        cell = line.cells[index]
        line.cells[index] = meanings.get(cell.lower(), cell)


def meanings_of_yes_and_no(column_name: str) -> dict[str, str]:
    """The split that each answer means, in a column with a name such as is_valid or is_train."""
    for split in ("train", "val", "test"):
        if split in column_name.lower():
            other = "test" if split == "train" else "train"
            yes = dict.fromkeys(("true", "1", "yes"), split)
            no = dict.fromkeys(("false", "0", "no"), other)
            return yes | no
    return {}


def one_hot_columns(table: Table, candidates: list[int]) -> list[int]:
    """Those of the candidate columns that have a 0 or a 1 on every line."""
    found = []
    for index in candidates:
        if all(ZERO_OR_ONE.fullmatch(cell) for cell in table.column(index)):
            found.append(index)
    return found


def add_label_column(table: Table, one_hot: list[int]) -> int:
    """Add a column that names the one-hot column in which each line has its 1. Return its index."""
    for line in table.lines:
        marked = [table.header[i] for i in one_hot if line.cells[i].startswith("1")]
        if len(marked) != 1:
            classes = some(table.header[i] for i in one_hot)
            cause = f"{table.where(line)} has a 1 for {len(marked)} of {classes}"
            raise Refusal(f"{cause}, but an image needs one class: see --columns")
        line.cells.append(marked[0])
    table.header.append("label")
    return len(table.header) - 1


def roles_by_content(table: Table, named: Roles) -> Roles:
    """Add the roles that only the cells give away, and note the columns that are left over.

    A column of split names is the split. With no label, there may be a column of 0 and 1 for each
    class. The table's cells are changed to spell out both.
    """
    roles = dict(named)
    if "split" not in roles:
        index = find_split_column(table, roles)
        if index is not None:
            roles["split"] = index
    if "split" in roles:
        spell_out_splits(table, roles["split"])

    unused = unused_columns(table, roles)
    if "label" not in roles:
        one_hot = one_hot_columns(table, unused)
        if len(one_hot) < 2 or not table.lines:
            raise columns_not_found(table)
        roles["label"] = add_label_column(table, one_hot)
        unused = [index for index in unused if index not in one_hot]
    if unused:
        names = some(table.header[index] for index in unused)
        note(f"skipped these columns of {table.path}: {names}")
    return roles
