"""Download a data set's archives, verify them and unpack them."""

import os
from pathlib import Path

from ..files import scratch
from ..messages import blaming
from .folders import subfolders


def download_and_unpack(archives: dict[str, str], folder: Path) -> None:
    """Unpack archives, given as URL -> MD5, into `folder`, which appears only when it is whole.

    The archives are kept beside the folder. One that is there already is verified and used.
    """
    from torchvision.datasets.utils import (  # slow to import
        check_integrity,
        download_url,
        extract_archive,
    )

    data_dir = folder.parent
    with scratch(data_dir) as work:
        unpacked = work / folder.name
        for url, md5 in archives.items():
            archive = data_dir / url.split("/")[-1]
            if not archive.exists():
                with blaming(f"cannot download {url}", f"put a copy at {archive}"):
                    download_url(url, work, archive.name, md5)
                os.replace(work / archive.name, archive)
            elif not check_integrity(archive, md5):
                raise ValueError(f"{archive} does not have the MD5 of {url}: replace or delete it")
            extract_archive(archive, unpacked)

        inner_names = [inner.name for inner in subfolders(unpacked)]
        if inner_names == [folder.name]:  # the archives hold the folder itself, not its contents
            unpacked = unpacked / folder.name
        if not folder.exists():  # another job may have been quicker
            os.replace(unpacked, folder)
