"""The cache of decoded images.

A cache file holds uint8 rows, one for each image, and then their SHA-256. It is named
<slot>-<state>.uint8. The slot says what was decoded, and the state says from which version of
the files. Only a slot's newest state is kept.
"""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..files import scratch
from .splits import raw_bytes

CHECKSUM_BYTES = hashlib.sha256().digest_size
NAME_DIGITS = 16  # the hexadecimal digits of the slot, and of the state, in a file's name
MAX_THREADS = 8
ROWS_AT_ONCE = 64  # decoded before any more are started, so that memory use stays flat


class Cached(NamedTuple):
    rows: Tensor  # uint8, memory-mapped from the cache file
    checksum: bytes  # the SHA-256 of the rows


def cache_folder(data_dir: Path) -> Path:
    """The data folder's .cache or, since shared data is often read-only, one in torch's hub."""
    folder = data_dir / ".cache"
    if not data_dir.exists():
        return folder
    written_in = folder if folder.exists() else data_dir
    if os.access(written_in, os.W_OK):
        return folder
    return Path(torch.hub.get_dir(), "noshortcuts")


def file_state(files: Iterable[str]) -> str:
    """A hash of the files' paths, sizes and times, which changes when any of them does."""
    state = hashlib.sha256()
    for file in files:
        stat = os.stat(file)
        line = f"{file} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n"
        state.update(os.fsencode(line))
    return state.hexdigest()


def cached(
    read: Callable[[int], Tensor],
    shape: tuple[int, ...],
    data_dir: Path,
    key: Hashable,
    state: str,
) -> Cached:
    """The uint8 tensor of this shape whose row i is `read(i)`, from the cache if it is there.

    `key` says what the rows are, and its repr picks the slot. `state` is a hash of what they are
    read from, such as `file_state` gives.
    """
    folder = cache_folder(data_dir)
    description = ascii((key, shape[1:]))
    slot = hashlib.sha256(description.encode()).hexdigest()[:NAME_DIGITS]
    path = folder / f"{slot}-{state[:NAME_DIGITS]}.uint8"
    length = math.prod(shape)

    is_whole = path.exists() and path.stat().st_size == length + CHECKSUM_BYTES
    if not is_whole:
        try:
            write_rows(path, read, shape[0])
        except OSError as error:
            cause = f"cannot write {length / 1e6:.0f} MB of images to {folder} ({error.strerror})"
            raise OSError(f"{cause}: make room, or choose another --data-dir") from error
        for outdated in set(folder.glob(f"{slot}-*")) - {path}:
            with suppress(OSError):
                outdated.unlink()
    return map_rows(path, shape)


def write_rows(path: Path, read: Callable[[int], Tensor], count: int) -> None:
    """Write a cache file. Jobs may do so at once: each writes its own, and renames it if whole."""
    checksum = hashlib.sha256()
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    progress = tqdm(desc="decoding", total=count, leave=False, delay=2)
    with scratch(path.parent) as work, ThreadPoolExecutor(threads) as pool:
        with open(work / "part", "wb") as file, progress:
            for start in range(0, count, ROWS_AT_ONCE):
                stop = min(start + ROWS_AT_ONCE, count)
                for row in pool.map(read, range(start, stop)):
                    content = raw_bytes(row)
                    checksum.update(content)
                    file.write(content)
                    progress.update()
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def map_rows(path: Path, shape: tuple[int, ...]) -> Cached:
    """Open a cache file as a tensor, without reading it into memory."""
    try:
        array = np.memmap(path, mode="c")  # copy on write: changing the tensor leaves the file
    except OSError:
        array = np.memmap(path, mode="r")  # larger than memory, so there is no room for changes
    length = math.prod(shape)
    with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only array
        rows = torch.from_numpy(array[:length]).view(*shape)
    return Cached(rows, checksum=bytes(array[length:]))
