"""Read a CSV file, however it was saved, into a header and lines of cells."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from .. import Refusal
from .finder import ImageFinder
from .layouts import SPLIT_NAMES

DELIMITERS = ("\t", ";", ",")  # of those that are on equally many lines, the first is taken
DELIMITER_SAMPLE = 100  # the lines at the top of a file from which its delimiter is judged
HEADER_WITHIN = 10  # the lines at the top of a file in which its header is looked for
COMMENT = re.compile(r'"?(# |sep=)')  # a remark, or Excel's line that names the delimiter


@dataclass
class Line:
    number: int  # where it starts in the file, from 1. A quoted cell may run over several lines.
    cells: list[str]


@dataclass
class Table:
    path: Path
    delimiter: str
    lines: list[Line]  # none is blank
    header: list[str]  # empty until `take_header`

    def column(self, index: int) -> list[str]:
        return [line.cells[index] for line in self.lines]

    def where(self, line: Line) -> str:
        """How an error message names a line."""
        return f"{self.path}, line {line.number}"


def bare(name: str) -> str:
    """A column's name as it is compared, so that "File Name" and "file_name" are the same."""
    return re.sub(r"[ _-]", "", name.lower())


def read_table(path: Path) -> Table:
    """Read all of a file's lines but its comments and blank ones."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            # A comment is blanked rather than dropped, so that the lines keep their numbers.
            texts = ["\n" if COMMENT.match(text) else text for text in file]
    except UnicodeError as error:
        raise Refusal(f'cannot read {path}: save it as "CSV UTF-8" ({error})') from error

    delimiter = guess_delimiter(texts)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    lines = []
    number = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip("\0").strip() for cell in raw_cells]
            if any(cells):
                lines.append(Line(number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(f'{path}, line {number}: is a " left open? ({error})') from error
    if lines and all(is_title(line) and " " in line.cells[0] for line in lines):
        raise Refusal(f"{path} has spaces between its columns: put commas or tabs there")
    return Table(path, delimiter, lines, header=[])


def guess_delimiter(texts: list[str]) -> str:
    """The delimiter that is on the most lines."""

    def lines_with(delimiter: str) -> int:
        return sum(delimiter in text for text in texts[:DELIMITER_SAMPLE])

    return max(DELIMITERS, key=lines_with)


def count_title_lines(lines: list[Line], column_names: set[str], finder: ImageFinder) -> int:
    """How many lines stand above the header or, if there is none, above the first image.

    A header is known by having one of `column_names`, or by being just above the first image.
    """
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        if is_title(line):
            continue
        if finder.finds_any(line.cells):
            has_header_above = index > 0 and not is_title(lines[index - 1])
            return index - 1 if has_header_above else index
        if any(bare(cell) in column_names for cell in line.cells):
            return index
    return 0


def is_title(line: Line) -> bool:
    """Whether only a line's first cell is filled."""
    return not any(line.cells[1:])


def take_header(table: Table, finder: ImageFinder, by_number: bool) -> None:
    """Make the first line the table's header. If that line lists an image, make a header up.

    A made-up header numbers the columns from 1, for --columns to choose from. Unless `by_number`,
    it names them instead where they can only be a path, a label and perhaps a split.
    """
    first = table.lines[0].cells
    file_columns = [i for i, cell in enumerate(first) if cell != "path" and finder.find(cell)]
    if not file_columns:
        table.header = first
        table.lines = table.lines[1:]
        return

    has_split = len(first) == 3 and first[2].lower() in SPLIT_NAMES
    is_obvious = len(first) == 2 or has_split
    if by_number or not is_obvious:
        table.header = [str(number) for number in range(1, len(first) + 1)]
        return

    table.header = ["label", "path"] if file_columns == [1] else ["path", "label"]
    if has_split:
        table.header.append("split")


def fit_lines_to_header(table: Table, finder: ImageFinder) -> None:
    """Give each line one cell for each column. Refuse a line that a stray comma or quote spoilt."""
    width = len(table.header)
    # A header that ends with a delimiter has a last column with no name, which must stay empty.
    named_width = width if table.header[-1] else width - 1
    for line in table.lines:
        if any(line.cells[named_width:]):
            raise Refusal(f"{table.where(line)} has more cells than the header: quote a comma")
        if any(hides_rows(cell, table.delimiter, finder) for cell in line.cells):
            raise Refusal(f'{table.where(line)} leaves a " open, which hides the next rows')
        padded = line.cells + [""] * width
        line.cells = padded[:width]


def hides_rows(cell: str, delimiter: str, finder: ImageFinder) -> bool:
    """Whether a cell runs on over lines that list images, as it does if a quote is not closed."""
    for text in cell.splitlines()[1:]:
        parts = [part.strip(' "') for part in text.split(delimiter)]
        if finder.finds_any(parts):
            return True
    return False
