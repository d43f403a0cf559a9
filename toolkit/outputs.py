"""A report's files: each is written whole, and replaces only what we wrote ourselves."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from . import Refusal, datasets


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`.

    It is locked while in use. So one that can be locked was left by a killed job, and is deleted.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(".partial-*"):
        with suppress(Timeout, OSError):  # another job may be using it, or may just have removed it
            if all(name.startswith(".") for name in os.listdir(other)):
                continue  # it is new, and may not have been locked yet
            with datasets.lock(other / ".lock", timeout=0):
                pass  # Windows could not delete the folder while we held its lock
            shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory("", ".partial-", folder) as name,
        datasets.lock(Path(name, ".lock")),
    ):
        yield Path(name)


def checksum(path: Path) -> str:
    """Of a file, or of all the visible files in a folder."""
    digest = hashlib.sha256()
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()


class Outputs:
    """The files of one `job`, such as a command on a data set. It replaces no others.

    With no `folder` given, it takes the `usual` one or, if that has any of these `names` from
    another job, the next with a number. .written.json has each file's job and checksums. A name in
    `own_jobs` counts as of that narrower job, so only that one may replace it.
    """

    def __init__(
        self,
        folder: Path | None,
        usual: str,
        job: str,
        *names: str,
        own_jobs: dict[str, str] | None = None,
    ) -> None:
        self.folder = Path(folder or usual)
        self.job = job
        self.own_jobs = own_jobs or {}
        self.fresh: set[str] = set()  # the names written by this very command
        number = 1
        while not folder and any(self.objection(name) for name in names):
            number += 1
            self.folder = Path(f"{usual}-{number}")
        self.check(*names)

    def written(self) -> dict[str, list[str]]:
        """Each name that we wrote in the folder -> its job, and then its checksums."""
        path = self.folder / datasets.WRITTEN
        return json.loads(path.read_bytes()) if path.exists() else {}

    def objection(self, name: str) -> str | None:
        """Why the file or folder of this name must not be replaced, if it must not."""
        path = self.folder / name
        if not path.exists():
            return None
        ours = self.own_jobs.get(name, self.job)
        job, *checksums = self.written().get(name, [ours])
        if job != ours:
            return f"{path} is from {job}"
        if checksum(path) not in checksums:
            return f"{path} is not as we wrote it"
        return None

    def check(self, *names: str) -> None:
        """Refuse now, before any work is done, if one of these could not be written."""
        for name in names:
            objection = self.objection(name)
            if objection:
                remedy = "move it, or choose another --out"
                raise Refusal(f"{objection}, and would be lost: {remedy}")

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """A place to write a file or a folder, which takes this name when it is whole."""
        self.check(name)
        with scratch(self.folder) as work:
            new = work / name
            yield new
            path = self.folder / name
            # If we are killed now, either the new or the old one is there. So both count as ours.
            entry = [self.own_jobs.get(name, self.job), checksum(new), checksum(path)]
            with datasets.replacing(self.folder / datasets.WRITTEN) as file:
                file.write(json.dumps(self.written() | {name: entry}).encode())
            if path.is_dir():
                os.replace(path, work / "old")
            os.replace(new, path)
        self.fresh.add(name)

    def write_text(self, name: str, text: str, encoding: str = "utf-8") -> None:
        with self.write(name) as path:
            path.write_bytes(text.encode(encoding, "replace"))

    def clear_stale(self, pattern: str) -> None:
        """Delete what this job wrote before, and has not written again."""
        for path in self.folder.glob(pattern):
            if path.name in self.fresh or self.objection(path.name):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
