"""Measure the memory that diagnose.py takes as the classes grow in number.

    python benchmarks/photographs/many_classes.py

Each set has 50 generated images of each class, with no shortcut. Windows is not supported.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from record import RESULTS, commit, machine

RECORD = RESULTS / "diagnoses" / "many-classes.json"
DIAGNOSE = Path(__file__).parents[2] / "diagnose.py"
IMAGES_A_CLASS = 50


def write_set(root: Path, class_count: int) -> None:
    generator = np.random.default_rng(0)
    for label in range(class_count):
        folder = root / f"{label:04}"
        folder.mkdir(parents=True)
        for i in range(IMAGES_A_CLASS):
            blobs = Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8))
            blobs.resize((64, 64), Image.Resampling.BILINEAR).save(folder / f"{i}.jpg")


def measure(class_count: int) -> dict[str, float]:
    """The peak memory and the processor time of one whole command, with an empty cache."""
    with tempfile.TemporaryDirectory() as work:
        write_set(Path(work, "set"), class_count)
        process = subprocess.Popen([sys.executable, DIAGNOSE, "--dataset", "set"], cwd=work)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: diagnose.py failed on {class_count} classes")
    unit = 1 if sys.platform == "darwin" else 1024
    return {"gigabytes": usage.ru_maxrss * unit / 1e9, "seconds": usage.ru_utime + usage.ru_stime}


def rows() -> dict[str, dict[str, str]]:
    """For the manual's table."""
    found = json.loads(RECORD.read_text())["by_classes"] if RECORD.exists() else {}
    return {
        f"{int(count):,}": {
            "Peak memory (GB)": f"{row['gigabytes']:.1f}",
            "Processor time (seconds)": f"{row['seconds']:.0f}",
        }
        for count, row in found.items()
    }


if __name__ == "__main__":
    record = {
        "command": "python benchmarks/photographs/many_classes.py",
        "commit": commit(),
        "by_classes": {count: measure(count) for count in (30, 300, 1000)},
        "hardware": machine(),
    }
    RECORD.write_text(json.dumps(record, indent=2) + "\n")
