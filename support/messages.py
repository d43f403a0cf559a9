"""Notes and errors, in one line each."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def some(names: Iterable[object], count: int = 8) -> str:
    """The first few names, and how many more there are: "a, b and 3 more"."""
    texts = [str(name) for name in names]
    listed = ", ".join(texts[:count])
    if len(texts) > count:
        return f"{listed} and {len(texts) - count} more"
    return listed


def legible(text: object) -> str:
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
        detail = " ".join(f"{type(error).__name__}: {error}".split())
        message = f"{cause} ({detail[:300]})"
        if remedy:
            message += f": {remedy}"
        raise ValueError(message) from error


@contextmanager
def plain_errors(
    interrupted: str = "", to_lower: str = "--batch-size or --image-size"
) -> Iterator[None]:
    """End with one line, not a traceback, when the fault is not ours."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {interrupted}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("CPUAllocator|out of memory", str(error)):
            sys.exit(f"error: out of memory: lower {to_lower}")
        raise
