"""Pass images through a frozen network once, and keep their features on the disk."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import Refusal, blaming, datasets, seeded

BATCH_SIZE = 16  # larger batches are no quicker on a CPU
GPU_BATCH_SIZE = 128
WAIT = 600  # seconds, for another job that is writing to the same file


def digest(*tensors: Tensor) -> bytes:
    checksum = hashlib.sha256()
    for tensor in tensors:
        checksum.update(ascii((tensor.shape, tensor.dtype)).encode())
        checksum.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return checksum.digest()


class FeatureStore:
    """An encoder from float RGB to features, with an SQLite file of all that it has computed.

    A row's key is a hash of the image's pixels. The file's name is a hash of the encoder's weights
    and of its answer to a fixed image, which changes if its code, precision or library does.
    """

    def __init__(self, encoder: nn.Module, size: int, data_dir: Path) -> None:
        self.encoder = encoder
        self.weight = next(encoder.parameters())  # for its device and precision
        noise = torch.randint(256, (1, 3, size, size), generator=seeded(0), dtype=torch.uint8)
        with blaming(f"--arch cannot take images of {size} pixels", "try another --image-size"):
            answer = self.encode(noise)
        self.width = answer.shape[1]
        name = digest(*encoder.state_dict().values(), answer).hex()[:16]
        self.path = datasets.cache_folder(data_dir) / f"{name}.sqlite"

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        scaled = images.to(self.weight.device) / 255
        return self.encoder(scaled.to(self.weight.dtype)).float().cpu()

    def of_images(self, images: Tensor, title: str) -> Tensor:
        """A row for each uint8 image. `title` stands on the progress bar."""
        return self.of_batches(lambda batch: images[batch], len(images), title)

    def of_batches(self, read: Callable[[slice], Tensor], count: int, title: str) -> Tensor:
        """The same for `count` images that `read` makes, a batch at a time.

        Each batch is saved as it is done, so a pass that was killed goes on where it stopped.
        """
        batch_size = BATCH_SIZE if self.weight.is_cpu else GPU_BATCH_SIZE
        features = torch.empty(count, self.width)
        bar = tqdm(desc=title, total=count, unit="image", delay=2, leave=False)
        with closing(self.connect()) as table, bar:
            for start in range(0, count, batch_size):
                batch = slice(start, start + batch_size)
                features[batch] = self.look_up(table, read(batch))
                bar.update(len(features[batch]))
        if not features.isfinite().all():
            remedy = "another --arch" if self.weight.dtype == torch.float32 else "--no-bf16"
            raise Refusal(f"the network's features are not finite: try {remedy}")
        return features

    def connect(self) -> sqlite3.Connection:
        with blaming(f"cannot use {self.path}", "delete it, or choose another --data-dir"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            table = sqlite3.connect(self.path, timeout=WAIT)
            table.execute("CREATE TABLE IF NOT EXISTS seen (image BLOB PRIMARY KEY, features BLOB)")
        return table

    def look_up(self, table: sqlite3.Connection, images: Tensor) -> Tensor:
        """These images' features. Any that the table lacks are computed, and added to it."""
        keys = [digest(image) for image in images]
        rows: dict[bytes, bytes] = {}
        with blaming(f"cannot read {self.path}", "delete it"):
            for key in keys:
                rows.update(table.execute("SELECT * FROM seen WHERE image = ?", [key]).fetchall())

        new = [i for i, key in enumerate(keys) if key not in rows]
        if new:
            computed = zip(new, self.encode(images[new]).numpy(), strict=True)
            new_rows = {keys[i]: row.tobytes() for i, row in computed}
            with blaming(f"cannot write {self.path}", "make room, and run again"), table:
                table.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", new_rows.items())
            rows.update(new_rows)
        joined = bytearray().join(rows[key] for key in keys)
        return torch.frombuffer(joined, dtype=torch.float32).view(len(keys), -1)
