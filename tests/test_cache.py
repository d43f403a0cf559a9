"""The cache of decoded images."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny_runs import make_folders, picture

import datasets
import evaluate


@pytest.fixture
def root(tmp_path):
    return make_folders(tmp_path / "pets")


def load(root, size=16):
    return datasets.load(root, root.parent / "data", size)


def cached(root):
    return sorted((root.parent / "data/.cache").glob("[!.]*"))


def test_images_are_decoded_once_for_each_size(root, monkeypatch):
    first = [load(root, size).describe() for size in (16, 8)]
    monkeypatch.delattr(datasets, "read_image")
    assert [load(root, size).describe() for size in (16, 8)] == first


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(root):
    file = root / "train/cat/9.bmp"
    picture(0, 1).save(file)
    before, stat = load(root), file.stat()
    picture(1, 1).save(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(root)
    assert torch.equal(after.train.images[5], datasets.read_image(file, 16))
    assert torch.equal(after.train.images[5], before.train.images[5] + 60)
    file.rename(root / "train/dog/9.bmp")
    assert load(root).train.labels.bincount().tolist() == [5, 6]
    assert len(cached(root)) == 3  # outdated copies are gone


def test_neither_a_cut_cache_nor_a_changed_tensor_lasts(root):
    clean = load(root).describe()
    load(root).train.images.zero_()
    assert load(root).describe() == clean
    for file in cached(root):
        os.truncate(file, 100)
    assert load(root).describe() == clean


def test_of_two_jobs_at_once_only_one_decodes(root, monkeypatch):
    read, paths = datasets.read_image, []
    monkeypatch.setattr(datasets, "read_image", lambda *a: paths.append(a[0]) or read(*a))
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(load, [root, root])
    assert one.describe() == other.describe() == load(root).describe()
    assert len(paths) == 20


def test_a_full_disk_leaves_no_cache(root, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*another --data-dir"):
        load(root)
    assert not cached(root)


def test_a_read_only_data_folder_is_left_alone(root, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert len(load(root).train) == 10
    assert not any((tmp_path / "data").iterdir()) and any((tmp_path / "home").rglob("*.uint8"))


def test_a_set_larger_than_memory_is_mapped_read_only(root, monkeypatch):
    clean, memmap = load(root).describe(), np.memmap

    def short_of_memory(path, mode):
        if mode == "c":
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return memmap(path, mode=mode)

    monkeypatch.setattr(np, "memmap", short_of_memory)
    assert load(root).describe() == clean


def test_a_large_sets_checksum_follows_its_pixels_without_reading_them(root, monkeypatch):
    monkeypatch.setattr(datasets, "LARGE", 0)
    data = load(root)
    before = data.describe()
    data.train.images.zero_()
    (root / "train/cat/0.png").touch()
    assert data.describe() == load(root).describe() == before
    picture(1, 1).save(root / "train/cat/0.png")
    assert load(root).describe() != before


def test_what_a_killed_job_left_is_cleared(root):
    load(root)
    before = cached(root)
    for file in before:
        file.rename(f"{file}.tmp")
    load(root)
    assert cached(root) == before


def test_what_a_killed_report_left_is_cleared_but_not_a_live_ones(tmp_path):
    (tmp_path / ".partial-dead").mkdir()
    with evaluate.scratch(tmp_path) as live:
        for each in (live, tmp_path / ".partial-dead"):
            (each / "part").write_bytes(b"half")
        with evaluate.scratch(tmp_path) as new:
            assert {*tmp_path.glob(".partial-*")} == {live, new}


def test_a_set_enlarged_beyond_memory_is_mapped_and_has_the_same_checksum(tmp_path, monkeypatch):
    resident = datasets.load("drawn-digits", tmp_path, 40, limit=20).describe()
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(datasets, "LARGE", 0)
    assert datasets.load("drawn-digits", tmp_path, 40, limit=20).describe() == resident
    assert len([*tmp_path.glob(".cache/*.uint8")]) == 2
