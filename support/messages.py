"""Notes and errors, in one line each."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def some(names: Iterable[Any], count: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - count} more" if names[count:] else ""
    return ", ".join(map(str, names[:count])) + more


def legible(text: Any) -> str:
    """A file name that is not UTF-8 reaches Python with surrogates: read those as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), str(text))


def note(message: str, kind: str = "note") -> None:
    print(f"{kind}: {legible(message)}", file=sys.stderr)


@contextmanager
def blaming(cause: str, remedy: str = "") -> Iterator[None]:
    """Downloads, damaged files and users' code fail in many ways. Each becomes a ValueError."""
    try:
        yield
    except Exception as error:
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ValueError(f"{cause} ({detail}){remedy and ': '}{remedy}") from error


@contextmanager
def plain_errors(interrupted: str = "") -> Iterator[None]:
    """End with one line, not a traceback, when the fault is not ours."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {interrupted}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("CPUAllocator|out of memory", str(error)):
            sys.exit("error: out of memory: lower --batch-size or --image-size")
        raise
