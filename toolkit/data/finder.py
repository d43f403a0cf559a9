"""Find the image file that a cell of a CSV list means."""

import os
from collections import defaultdict
from pathlib import Path

from .. import datasets


class ImageFinder:
    """Finds files by their path from `folder` or, after `build_index`, by a shorter name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: dict[str, list[str]] = defaultdict(list)  # a short name -> the files with it

    def build_index(self) -> None:
        """Walk the whole folder, so that a/b/1.jpg is also found as "1.jpg", "1" and "a/b/1"."""
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            # os.walk goes on into whatever is left in this list, in its order.
            folders[:] = sorted(name for name in folders if not name.startswith(datasets.HIDDEN))
            relative_parent = os.path.relpath(parent, self.folder)
            for name in names:
                stem, extension = os.path.splitext(name)
                if extension.lower() not in datasets.image_extensions():
                    continue
                path_without_extension = os.path.normpath(os.path.join(relative_parent, stem))
                for short_name in {name, stem, path_without_extension}:
                    self.index[short_name].append(os.path.join(parent, name))

    def find(self, cell: str) -> list[str]:
        """Every file that the cell may mean. Its path may be written as on Windows."""
        relative_path = os.path.normpath(cell.replace("\\", "/"))
        file = os.path.normpath(os.path.join(self.folder, relative_path))
        if os.path.isfile(file):
            return [file]
        return self.index.get(relative_path, [])

    def finds_any(self, cells: list[str]) -> bool:
        """Whether any of these cells names a file."""
        return any(self.find(cell) for cell in cells)
