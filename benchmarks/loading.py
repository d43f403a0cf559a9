"""Time the loading of a user's folder, at 10,000 and 100,000 images, and keep the record.

    python benchmarks/loading.py

Each start is a new process, timed from after `import torch` to the first batch. Memory is the
peak of what the process owns, less what it owned after its imports: pages of the memory-mapped
cache do not count, since the system takes them back at need. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from record import RESULTS, machine

SIDES = (160, 120)  # of each JPEG file; they are decoded to 64 x 64


def write_folder(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for i in range(count):
        folder = root / ("train" if i // 10 % 5 else "test") / f"class-{i % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blobs.resize(SIDES, Image.Resampling.BILINEAR).save(folder / f"{i}.jpg")


def owned_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def start(root: Path) -> dict[str, float]:
    """What a training script does before its first step, and then one epoch's reading."""
    started = time.perf_counter()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import datasets

    imported, memory = time.perf_counter(), [owned_megabytes()]

    def watch() -> None:
        while True:
            memory.append(owned_megabytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    data = datasets.load(root / "images", root / "data")
    data.describe()
    first, *others = datasets.batches(data.train.labels, 128)
    data.train.images[first].sum()
    ready = time.perf_counter()
    for batch in others:
        data.train.images[batch].sum()
    return {
        "seconds": ready - started,
        "of_which_imports": imported - started,
        "working_megabytes": max(*memory, owned_megabytes()) - memory[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000], help="images")
    parser.add_argument("--out", type=Path, default=RESULTS / "speed/loading.json", help="record")
    parser.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.start:
        print(json.dumps(start(args.start)))
        return

    rows = []
    for count in args.counts:
        with tempfile.TemporaryDirectory() as root:
            write_folder(Path(root, "images"), count)
            row: dict[str, Any] = {"images": count}
            for name in ("first_start", "second_start"):
                command = [sys.executable, __file__, "--start", root]
                row[name] = json.loads(subprocess.check_output(command))
            row["cache_megabytes"] = (
                sum(f.stat().st_size for f in Path(root).glob("data/*/*")) / 1e6
            )
        print(row)
        rows.append(row)
    record = {"format_version": 1, "command": "python benchmarks/loading.py", "rows": rows}
    record |= {"versions": {"torch": str(torch.__version__)}, "hardware": machine()}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
