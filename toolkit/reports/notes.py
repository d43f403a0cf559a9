"""Warnings, and tests that did not run. Each is printed, and kept in the results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .. import note, some
from .results import Notes


def warn(results: Notes, message: str) -> None:
    if message not in results["warnings"]:
        results["warnings"].append(message)
        note(message, "warning")


def warn_each(results: Notes, warnings: Iterable[tuple[str, str]]) -> None:
    """Give warnings that are pairs of who and what. One that several share is given once."""
    sharing = defaultdict(list)
    for who, message in warnings:
        sharing[message].append(who)
    for message, names in sharing.items():
        warn(results, f"{some(names)}: {message}")


def leave_out(results: Notes, name: str, reason: str, failed: bool) -> None:
    """Record that a test gave no result. One that `failed` makes the command's exit status 1."""
    one_line = " ".join(reason.split())
    if failed:
        results["failed"][name] = one_line
        note(f"{name}: {one_line}", "error")
    else:
        results["skipped"][name] = one_line
        note(f"{name}: {one_line}", "skipped")


@contextmanager
def carrying_on(results: Notes, name: str) -> Iterator[None]:
    """Whatever goes wrong inside is recorded as a failure, so that the other tests still count."""
    try:
        yield
    except (ValueError, OSError) as error:  # these have messages that are meant for the user
        leave_out(results, name, str(error), failed=True)
    except Exception as error:
        leave_out(results, name, f"{type(error).__name__}: {error}", failed=True)
