"""Reading files: official releases in miniature from a loopback server, and real data."""

import gzip
import hashlib
import http.server
import os
import pickle
import re
import shutil
import struct
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_runs import make_folders
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, STL10, CelebA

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


@pytest.mark.parametrize("dataset", [CIFAR10, CIFAR100])
def test_cifar_downloads(server, tmp_path, monkeypatch, dataset):
    folder = server[0] / dataset.base_folder
    images = {"train": noise(20, 3, 32, 32), "test": noise(20, 3, 32, 32, seed=1)}
    for split, array in images.items():
        batch = pickle.dumps({"data": array.reshape(20, -1), "labels": LABELS.tolist()})
        monkeypatch.setattr(dataset, f"{split}_list", [write(folder / split, batch)])
    _, md5 = write(folder / dataset.meta["filename"], pickle.dumps({dataset.meta["key"]: NAMES}))
    monkeypatch.setitem(dataset.meta, "md5", md5)
    serve_archive(dataset, server, monkeypatch)

    data = datasets.load(dataset.__name__.lower(), tmp_path / "data")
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
    with pytest.raises(ValueError, match="cannot get CIFAR10.*put .* at .*cifar-10-python.tar.gz"):
        datasets.load("cifar10", tmp_path / "data")


def save(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (9, 7), level).save(path, "png")


def levels(split):
    return split.images[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("name, size", [("cifar10", 32), ("cifar100", 32), ("stl10", 96)])
def test_class_folders_stand_in_for_the_official_files(tmp_path, name, size):
    make_folders(tmp_path / name)
    data = datasets.load(name, tmp_path)
    assert (data.source, data.test.images.shape) == ("class folders", (10, 3, size, size))


@pytest.fixture
def tiny_zip(server, monkeypatch):
    """Tiny ImageNet in miniature, served. Each image's grey level is its class."""
    root = server[0] / "tiny-imagenet-200"
    for label, wnid in enumerate(["n01", "n02"]):
        save(root / f"train/{wnid}/images/{wnid}_0.JPEG", label)
        write(root / f"train/{wnid}/{wnid}_boxes.txt", b"")
        save(root / f"val/images/val_{1 - label}.JPEG", label)
    write(root / "wnids.txt", b"n02\nn01\n")
    write(
        root / "val/val_annotations.txt",
        b"val_0.JPEG\tn02\t0\t0\t1\t1\nval_1.JPEG\tn01\t0\t0\t1\t1\n",
    )
    archive = Path(shutil.make_archive(root, "zip", server[0], root.name))
    md5 = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(datasets.ARCHIVES, root.name, {server[1] + archive.name: md5})
    return archive


def test_tiny_imagenet_downloads_and_may_be_re_sorted(tiny_zip, tmp_path):
    data = datasets.load("tiny-imagenet", tmp_path / "data")
    assert (data.classes, data.train.images.shape) == (["n01", "n02"], (2, 3, 64, 64))
    assert levels(data.test) == data.test.labels.tolist() == [1, 0]
    tiny_zip.unlink()
    val = tmp_path / "data/tiny-imagenet-200/val"
    for wnid, name in (("n02", "val_0.JPEG"), ("n01", "val_1.JPEG")):
        (val / wnid).mkdir()
        (val / "images" / name).rename(val / wnid / name)
    data = datasets.load("tiny-imagenet", tmp_path / "data")
    assert levels(data.test) == data.test.labels.tolist() == [0, 1]


def test_a_quota_page_is_not_kept_and_a_manual_copy_is_verified(tiny_zip, tmp_path):
    genuine, copy = tiny_zip.read_bytes(), tmp_path / "data" / tiny_zip.name
    tiny_zip.write_text("<html>quota exceeded</html>")
    with pytest.raises(ValueError, match=f"cannot download.*put a copy at {re.escape(str(copy))}"):
        datasets.load("tiny-imagenet", copy.parent)
    assert not any(copy.parent.glob("[!.]*"))
    copy.write_bytes(genuine[:-9])
    with pytest.raises(ValueError, match="does not have the MD5"):
        datasets.load("tiny-imagenet", copy.parent)
    assert copy.read_bytes() == genuine[:-9]
    copy.write_bytes(genuine)
    assert len(datasets.load("tiny-imagenet", copy.parent).test) == 2


@pytest.mark.parametrize("kaggle", [False, True])
def test_skewed_celeba(tmp_path, kaggle):
    root = tmp_path / "celeba"
    images = root / "img_align_celeba" / ("img_align_celeba" if kaggle else "")
    faces = [(blond, male, 0) for _ in range(1001) for blond in (0, 1) for male in (0, 1)]
    faces += [(blond, male, part) for part in (1, 2) for blond in (0, 1) for male in (0, 1)]
    for level in range(4):
        save(tmp_path / f"{level}.png", level)
    images.mkdir(parents=True)
    attributes, parts = [], []
    for i, (blond, male, part) in enumerate(faces):
        if i not in range(4000, 4004):  # these come after the first 1,000, so are never read
            os.link(tmp_path / f"{2 * blond + male}.png", images / f"{i:06}.jpg")
        attributes.append(f"{i:06}.jpg {2 * blond - 1:2}  1 {2 * male - 1:2}")
        parts.append(f"{i:06}.jpg {part}")
    if kaggle:
        lists = [["image_id Blond_Hair Bald Male", *attributes], ["image_id partition", *parts]]
        lists = [[",".join(line.split()) for line in lines] for lines in lists]
    else:
        lists = [[str(len(faces)), "Blond_Hair Bald Male ", *attributes], parts]
    for name, lines in zip(("list_attr_celeba", "list_eval_partition"), lists, strict=True):
        write(root / f"{name}.{'csv' if kaggle else 'txt'}", "\r\n".join(lines).encode())

    data = datasets.load("skewed-celeba", tmp_path, 8)
    assert (data.classes, data.groups) == (["female", "male"], ["blond", "not blond"])
    assert levels(data.train) == [2] * 1000 + [1] * 1000
    assert data.train.labels.tolist() == [0] * 1000 + [1] * 1000
    for split in (data.val, data.test):
        assert (split.labels.tolist(), split.groups.tolist()) == ([0, 1, 0, 1], [1, 1, 0, 0])


@pytest.mark.parametrize("page", ["<html><body>Quota exceeded for this file</body></html>", ""])
def test_a_web_page_in_place_of_celebas_list_is_named(tmp_path, page):
    (tmp_path / "celeba/img_align_celeba").mkdir(parents=True)
    (tmp_path / "celeba/list_attr_celeba.txt").write_text(page)
    with pytest.raises(ValueError, match="list_attr_celeba.txt is not CelebA's list"):
        datasets.load("skewed-celeba", tmp_path)


def test_celeba_says_what_to_put_where(tmp_path, monkeypatch):
    def refused(self):
        raise RuntimeError("quota exceeded")

    monkeypatch.setattr(CelebA, "download", refused)
    with pytest.raises(ValueError, match="quota exceeded.*two lists in .*celeba"):
        datasets.load("skewed-celeba", tmp_path)


def test_part_imagenet_reads_seg_and_refuses_ood(tmp_path):
    for s, split in enumerate(("train", "val", "test")):
        write(tmp_path / f"seg/PartImageNet/annotations/{split}/{split}.json", b"{}")
        for label in (0, 1):
            save(tmp_path / f"seg/PartImageNet/images/{split}/n0{label}_7.JPEG", label)
            save(tmp_path / f"ood/PartImageNet/{split}/n{s}{label}/n{s}{label}_7.JPEG", label)
    data = datasets.load("part-imagenet", tmp_path / "seg")
    assert (data.classes, data.val.images.shape) == (["n00", "n01"], (2, 3, 224, 224))
    assert levels(data.test) == data.test.labels.tolist()
    with pytest.raises(ValueError, match="classes that train lacks"):
        datasets.load("part-imagenet", tmp_path / "ood")


@pytest.mark.parametrize(
    "name, folder",
    [
        ("imagenet-r", "imagenet-r"),
        ("imagenet-a", "ImageNet-A"),
        ("imagenet-blurry", "blurry_images"),
    ],
)
def test_natural_shifts_take_the_label_from_the_folder(tmp_path, name, folder):
    write(tmp_path / folder / "README.txt", b"")
    save(tmp_path / folder / "n01498041/0.000116_digital clock _ digital clock_0.865662.jpg", 0)
    save(tmp_path / folder / "n01531178/art_0.jpg", 1)
    data = datasets.load(name, tmp_path)
    assert (data.classes, len(data.train)) == (["n01498041", "n01531178"], 0)
    assert levels(data.test) == data.test.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    "name, folder, top",
    [
        ("imagenet-c", "ImageNet-C", "noise"),
        ("tiny-imagenet-c", "Tiny-ImageNet-C", "Tiny-ImageNet-C"),
    ],
)
def test_corruptions_come_from_several_archives(server, tmp_path, monkeypatch, name, folder, top):
    archives = {}
    for level, (part, cell) in enumerate([("main", f"{top}/fog"), ("extra", "spatter")]):
        for severity in (1, 5):
            save(tmp_path / part / cell / f"{severity}/n01/0.JPEG", 10 * level + severity)
        archive = Path(shutil.make_archive(server[0] / part, "tar", tmp_path / part))
        archives[server[1] + archive.name] = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(datasets.ARCHIVES, folder, archives)
    data = datasets.load(name, tmp_path / "data")
    cells = {data.groups[g]: v for g, v in zip(data.test.groups, levels(data.test), strict=True)}
    assert cells == {"fog/1": 1, "fog/5": 5, "spatter/1": 11, "spatter/5": 15}


def test_cifar10_c_unstacks_the_severities(tmp_path):
    (tmp_path / "CIFAR-10-C").mkdir()
    np.save(tmp_path / "CIFAR-10-C/labels.npy", np.tile(LABELS, 5))
    for seed, name in enumerate(("fog", "snow")):
        np.save(tmp_path / f"CIFAR-10-C/{name}.npy", noise(100, 32, 32, 3, seed=seed))
    data = datasets.load("cifar10-c", tmp_path)
    cell = data.test[data.test.groups == data.groups.index("snow/2")]
    assert np.array_equal(cell.images.permute(0, 2, 3, 1), noise(100, 32, 32, 3, seed=1)[20:40])
    assert cell.labels.tolist() == LABELS.tolist()
    np.save(tmp_path / "CIFAR-10-C/fog.npy", noise(20, 32, 32, 3))
    with pytest.raises(ValueError, match=r"fog\.npy is not uint8 of shape"):
        datasets.load("cifar10-c", tmp_path)


def test_bar_takes_labels_from_file_names(tmp_path):
    with pytest.raises(ValueError, match="there is no .*BAR: git clone"):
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


@pytest.mark.real_data("tiny-imagenet-200/val/val_annotations.txt")
def test_real_tiny_imagenet(data_dir):
    data, val = datasets.load("tiny-imagenet", data_dir), data_dir / "tiny-imagenet-200/val"
    assert data.test.labels.bincount().tolist() == [50] * len(data.classes)
    name, wnid, *_ = (val / "val_annotations.txt").read_text().splitlines()[7].split()
    assert data.classes[data.test.labels[7]] == wnid
    assert np.array_equal(data.test.images[7], datasets.read_image(val / "images" / name, 64))


@pytest.mark.real_data("cifar100/train")
def test_real_cifar100(data_dir):
    data = datasets.load("cifar100", data_dir)
    assert (len(data.classes), data.classes[0], data.classes[-1]) == (100, "apple", "worm")
    assert len(data.test.labels.bincount().unique()) == 1


@pytest.mark.real_data("cue-conflict")
def test_real_cue_conflict(data_dir):
    data = datasets.load("cue-conflict", data_dir, 32)
    assert data.classes == data.groups and len(data.classes) == 16
    assert (len(data.test), (data.test.labels != data.test.groups).sum()) == (1280, 1200)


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
