"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from .. import datasets

# What Markdown may read as markup. An underscore is safe between two letters or digits.
SPECIAL = re.compile(
    r"""
    [\\`*\[\]<>|$&~]
    | (?<![^\W_]) _   # an underscore with no letter or digit before it
    | _ (?![^\W_])    # or with none after it
    """,
    re.VERBOSE,
)
OPENS_A_BLOCK = re.compile(r"^(\d*)([#+.)-])(?=[#\s])")  # a heading, or an item of a list


def escape(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    one_line = " ".join(datasets.legible(text).split())
    escaped = SPECIAL.sub(lambda found: "\\" + found[0], one_line)
    return OPENS_A_BLOCK.sub(r"\1\\\2", escaped)


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    lines = []
    for row in [header, rule, *rows]:
        cells = [escape(cell) for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
