"""Commands that can be pasted into this system's shell."""

import os
import re
import shlex
from pathlib import Path

CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def quote_for_posix(word: str) -> str:
    if not CONTROL.search(word):
        return shlex.quote(word)
    # Inside $'...', a newline and its like can be spelt out, so the command stays on one line.
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + CONTROL.sub(lambda found: f"\\{ord(found[0]):03o}", escaped) + "'"


def quote_for_windows(word: str) -> str:
    """Double quotes, which both cmd.exe and PowerShell take. No Windows path can hold one."""
    if re.fullmatch(r"[\w\\/:.=+-]+", word):
        return word
    # Backslashes before a quote are doubled, or they would escape it.
    escaped = re.sub(r'(\\*)("|$)', lambda found: 2 * found[1] + ('\\"' if found[2] else ""), word)
    return f'"{escaped}"'


def join(words: list[str], windows: bool = os.name == "nt") -> str:
    quote = quote_for_windows if windows else quote_for_posix
    return " ".join(quote(word) for word in words)


def flag(name: str, value: object) -> list[str]:
    """The words that pass a flag on, or none if it was not given."""
    if not value:
        return []
    if str(value).startswith("-"):  # as a word of its own, it would be taken for another flag
        return [f"{name}={value}"]
    return [name, str(value)]


def command(script: str, words: list[str]) -> str:
    """A line that starts one of our scripts, as installed or as a file, like the one in hand."""
    package = __name__.rpartition("toolkit.")[0]  # empty unless we were imported as a package
    path = Path(__file__).parents[2] / f"{script}.py"
    if package:
        start = ["-m", f"{package}{script}"]
    elif path.parent.samefile("."):
        start = [path.name]
    else:
        start = [str(path)]
    return join(["python", *start, *words])
