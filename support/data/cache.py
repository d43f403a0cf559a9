"""The cache of decoded images."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..files import scratch


def cache_folder(data_dir: Path) -> Path:
    folder = data_dir / ".cache"
    if data_dir.exists() and not os.access(folder if folder.exists() else data_dir, os.W_OK):
        return Path(torch.hub.get_dir(), "noshortcuts")  # shared data is often read-only
    return folder


def cached(read: Callable[[int], Tensor], shape: Any, data_dir: Path, key: Any, state: str) -> Any:
    """uint8 rows `read(i)`, memory-mapped, and their checksum. A `key` keeps its newest `state`."""
    folder, slot = cache_folder(data_dir), hashlib.sha256(ascii((key, shape[1:])).encode())
    path, length = folder / f"{slot.hexdigest()[:16]}-{state[:16]}.uint8", math.prod(shape)
    if not path.exists() or path.stat().st_size != length + 32:
        checksum, bar = hashlib.sha256(), tqdm(None, "decoding", shape[0], False, delay=2)
        try:  # each job writes its own copy, renamed when whole
            with scratch(folder) as work, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                with open(work / "part", "wb") as file, bar:
                    for start in range(0, shape[0], 64):  # a few at a time: memory stays flat
                        for row in pool.map(read, range(start, min(start + 64, shape[0]))):
                            checksum.update(row.numpy().data)
                            file.write(row.numpy().data)
                            bar.update()
                    file.write(checksum.digest())
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
        except OSError as error:
            cause = f"cannot write {length / 1e6:.0f} MB of images to {folder} ({error.strerror})"
            raise OSError(f"{cause}: make room, or choose another --data-dir") from error
        for outdated in set(folder.glob(f"{path.name[:16]}-*")) - {path}:
            with suppress(OSError):
                outdated.unlink()
    try:
        array = np.memmap(path, mode="c")  # a change to the tensor stays out of the file
    except OSError:
        array = np.memmap(path, mode="r")  # larger than memory, so there is no room for changes
    with warnings.catch_warnings(action="ignore"):  # about a read-only array
        return torch.from_numpy(array[:length]).view(*shape), bytes(array[length:])


def file_state(files: Iterable[str]) -> str:
    state = hashlib.sha256()
    for file in files:
        s = os.stat(file)
        state.update(os.fsencode(f"{file} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n"))
    return state.hexdigest()
