"""Markdown in which users' text stays text."""

import re
from typing import Any

from ..messages import legible


def escape(text: Any) -> str:
    """Text that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(legible(text).split()))


def table(header: list[Any], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape, line))} |" for line in lines)
