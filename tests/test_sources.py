"""Reading files: official releases in miniature from a loopback server, folders, real data."""

import gzip
import hashlib
import http.server
import pickle
import shutil
import struct
import threading
from functools import partial

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR10, MNIST, STL10

import datasets

LABELS = np.arange(20, dtype=np.uint8) % 10
NAMES = [f"class {letter}" for letter in "abcdefghij"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def write(path, content):
    """Write a file, and return torchvision's (name, md5) entry for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path.name, hashlib.md5(content).hexdigest()


@pytest.fixture
def server(tmp_path):
    """A folder, and the loopback address that serves it."""
    root = tmp_path / "served"
    root.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield root, f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


def serve_archive(dataset, server, monkeypatch):
    root, address = server
    path = shutil.make_archive(root / "archive", "gztar", root, dataset.base_folder)
    monkeypatch.setattr(dataset, "url", address + "archive.tar.gz")
    with open(path, "rb") as file:
        monkeypatch.setattr(dataset, "tgz_md5", hashlib.file_digest(file, "md5").hexdigest())


def test_mnist_downloads_once(server, tmp_path, monkeypatch):
    root, address = server
    images = {"train": noise(20, 28, 28), "t10k": noise(20, 28, 28, seed=1)}
    resources = []
    for split, array in images.items():
        for name, content in [
            ("images-idx3", struct.pack(">4i", 2051, 20, 28, 28) + array.tobytes()),
            ("labels-idx1", struct.pack(">2i", 2049, 20) + LABELS.tobytes()),
        ]:
            resources.append(write(root / f"{split}-{name}-ubyte.gz", gzip.compress(content)))
    monkeypatch.setattr(MNIST, "mirrors", [address])
    monkeypatch.setattr(MNIST, "resources", resources)

    data = datasets.load("mnist", tmp_path / "data")
    assert (data.train.images.numpy() == images["train"][:, None]).all()
    assert (data.test.images.numpy() == images["t10k"][:, None]).all()
    assert data.test.labels.tolist() == LABELS.tolist()
    shutil.rmtree(root)
    assert datasets.load("mnist", tmp_path / "data").describe() == data.describe()


def test_cifar10_downloads(server, tmp_path, monkeypatch):
    folder = server[0] / CIFAR10.base_folder
    images = {"train": noise(20, 3, 32, 32), "test": noise(20, 3, 32, 32, seed=1)}
    for split, array in images.items():
        batch = pickle.dumps({"data": array.reshape(20, -1), "labels": LABELS.tolist()})
        monkeypatch.setattr(CIFAR10, f"{split}_list", [write(folder / split, batch)])
    _, md5 = write(folder / "batches.meta", pickle.dumps({"label_names": NAMES}))
    monkeypatch.setitem(CIFAR10.meta, "md5", md5)
    serve_archive(CIFAR10, server, monkeypatch)

    data = datasets.load("cifar10", tmp_path / "data")
    assert (data.classes, data.source) == (NAMES, "official files")
    assert np.array_equal(data.train.images, images["train"])
    assert np.array_equal(data.test.images, images["test"])
    assert data.train.labels.tolist() == LABELS.tolist()


def test_stl10_downloads_upright_with_labels_from_zero(server, tmp_path, monkeypatch):
    folder = server[0] / STL10.base_folder
    images = {"train": noise(20, 3, 96, 96), "test": noise(20, 3, 96, 96, seed=1)}
    for split, array in images.items():
        files = [
            write(folder / f"{split}_X.bin", array.swapaxes(2, 3).tobytes()),
            write(folder / f"{split}_y.bin", (LABELS + 1).tobytes()),
        ]
        monkeypatch.setattr(STL10, f"{split}_list", files)
    write(folder / "class_names.txt", "\n".join(NAMES).encode())
    serve_archive(STL10, server, monkeypatch)

    data = datasets.load("stl10", tmp_path / "data")
    assert data.classes == NAMES
    assert np.array_equal(data.train.images, images["train"])
    assert np.array_equal(data.test.images, images["test"])
    assert data.train.labels.tolist() == LABELS.tolist()


def test_a_bad_download_says_what_to_do(server, tmp_path, monkeypatch):
    write(server[0] / "archive.tar.gz", b"<html>quota exceeded</html>")
    monkeypatch.setattr(CIFAR10, "url", server[1] + "archive.tar.gz")
    with pytest.raises(ValueError, match="cannot get CIFAR10.*--data-dir"):
        datasets.load("cifar10", tmp_path / "data")


@pytest.fixture
def folders(tmp_path):
    for split in ("train", "test"):
        for name, level in (("dog", 200), ("cat", 100)):
            (tmp_path / "cifar10" / split / name).mkdir(parents=True)
            Image.new("L", (32, 32), level).save(tmp_path / "cifar10" / split / name / "0.PNG")
    return tmp_path / "cifar10"


def test_class_folders_ignore_stray_files(folders):
    for stray in (".DS_Store", "cat/Thumbs.db", "cat/._0.PNG", ".ipynb_checkpoints/0.png"):
        write(folders / "train" / stray, b"stray")
    data = datasets.load("cifar10", folders.parent)
    assert (data.classes, data.source) == (["cat", "dog"], "class folders")
    assert data.train.labels.tolist() == [0, 1]
    assert data.train.images[:, :, 0, 0].tolist() == [[100] * 3, [200] * 3]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda root: write(root / "test/cat/1.jpg", b"cut short"), r"cannot read.*1\.jpg"),
        (lambda root: (root / "train/dog/0.PNG").unlink(), "no image in .*dog"),
        (lambda root: (root / "test/dog").rename(root / "test/fox"), "same .* class folders"),
    ],
)
def test_faults_in_class_folders_are_named(folders, damage, message):
    damage(folders)
    with pytest.raises(ValueError, match=message):
        datasets.load("cifar10", folders.parent)


def test_bar_takes_labels_from_file_names(tmp_path):
    with pytest.raises(ValueError, match="needs train/ and test/: git clone"):
        datasets.load("bar", tmp_path)
    for split in ("train", "test"):
        write(tmp_path / "BAR" / split / "Thumbs.db", b"stray")
        for label, action in enumerate(datasets.ACTIONS):
            for k in range(5):
                Image.new("L", (9, 7), label).save(tmp_path / "BAR" / split / f"{action}_{k}.png")
    data = datasets.load("bar", tmp_path)
    assert [len(split) for split in (data.train, data.val, data.test)] == [24, 6, 30]
    for split in (data.train, data.val, data.test):
        assert split.images[:, 0, 127, 127].tolist() == split.labels.tolist()
    Image.new("L", (9, 7)).save(tmp_path / "BAR/test/holiday.jpg")
    with pytest.raises(ValueError, match=r"holiday\.jpg is not named"):
        datasets.load("bar", tmp_path)


@pytest.mark.real_data("BAR/train")
def test_real_bar(data_dir):
    data = datasets.load("bar", data_dir)
    assert (len(data.train), len(data.val), data.classes[3]) == (1641, 300, "pole vaulting")
    counts = data.train.labels.bincount() + data.val.labels.bincount()
    assert counts.tolist() == [326, 520, 163, 279, 336, 317]
    assert data.test.labels.bincount().tolist() == [105, 159, 42, 131, 132, 85]


@pytest.mark.real_data("MNIST/raw/t10k-labels-idx1-ubyte")
def test_real_mnist(data_dir):
    data = datasets.load("colored-mnist-fg", data_dir)
    assert (len(data.train), len(data.test)) == (60_000, 10_000)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train.images[0].amax(dim=(1, 2)).tolist() == [160, 32, 240]  # a five is purple


@pytest.mark.real_data("cifar10/train")
def test_real_cifar10(data_dir):
    data = datasets.load("cifar10", data_dir)
    assert data.classes[:3] == ["airplane", "automobile", "bird"]
    assert data.train.labels.bincount().tolist() == [5000] * 10
    means = data.train.images[::10].float().mean(dim=(0, 2, 3)) / 255
    assert means.tolist() == pytest.approx([0.491, 0.482, 0.447], abs=0.01)


@pytest.mark.real_data("stl10/train")
def test_real_tinted_stl10(data_dir):
    clean, tinted = (datasets.load(name, data_dir, limit=100) for name in ("stl10", "tinted-stl10"))
    assert " ".join(tinted.classes) == "airplane bird car cat deer dog horse monkey ship truck"
    assert np.array_equal(tinted.test.images, clean.test.images)
    added = (tinted.train.images - clean.train.images)[clean.train.labels == 3]
    assert added.amax(dim=(0, 2, 3)).tolist() == [0, 57, 28]  # cats: (0, 2, 1) / 9
