"""A user's CSV list: the headers that people have, and faults that must be named."""

import shutil

import pytest
from tiny_runs import make_folders

import datasets


@pytest.fixture
def load(tmp_path):
    return lambda source, **options: datasets.load(source, tmp_path / "data", 16, **options)


@pytest.fixture
def root(tmp_path):
    return make_folders(tmp_path / "my pets", ("train", "val", "test"))


@pytest.fixture
def listing(root):
    rows = [
        f"{file.relative_to(root).as_posix()},{file.parent.name},{file.parent.parent.name},"
        + ("water" if file.stem == "0" else "land")
        for file in sorted(root.glob("*/*/*.png"))
    ]
    return "\n".join(["path,label,split,group", *rows, ""])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("path,label,split,group", " Path, LABEL ,Split,Group"),
        lambda text: ",,,\n" + text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace(",", ";"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace("path,", "file_name,"),
        lambda text: text.replace("path,", "id,").replace(".png", ""),
        lambda text: text.replace("\n", ',"a note,\nof two, or, three, or, more, lines"\n'),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace("\n", ",a note\n"),
        lambda text: text.replace("/", "\\").replace(",val,", ",Validation,"),
        lambda text: "\r".join('"' + line.replace(",", '","') + '"' for line in text.split()),
    ],
)
def test_a_list_reads_like_the_folders_however_it_was_saved(load, root, listing, saved):
    (root / "list.CSV").write_bytes(saved(listing).encode())
    data = load(root / "list.CSV")
    assert data.describe() == load(root).describe() | {"source": "CSV list"}
    assert [data.groups[g] for g in data.test.groups] == ["water", *["land"] * 4] * 2


def test_a_list_of_paths_and_labels_alone_is_split(load, root):
    rows = [f"{file},{file.parent.name}" for file in root.glob("*/*/*.png")]
    (root / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    data = load(root / "list.csv")
    assert (len(data.train), len(data.test), data.random_split) == (24, 6, True)
    assert data.test.groups is None


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("path,label", "scan,dx", "columns scan, dx, split, group: .*--columns.*--images-dir"),
        *(("1.png,cat", f"1.png,{na}", "line 3 has no label") for na in ("NA", "NaN", "#N/A")),
        ("1.png,cat,test,land", '1.png,cat,test,"land', 'line 3 leaves a " open'),
        ("group\n", "Label\n", "once each"),
        ("test/cat/1.png,cat", "test/cat/1.png,", "line 3 has no label"),
        ("1.png,cat,test,land", "1.png,cat,test", "line 3 has no group"),
        ("1.png,cat,test", "1.png,cat,tabby,test", "line 3 has more cells"),
        ("1.png,cat,test", "1.png,Cat,test", "line 3: is the label 'Cat' the same as 'cat'"),
        ("1.png,cat,test", "1.png,cat,2", "line 3: the split must be train, val or test, not '2'"),
        ("test/cat/1.png", "test/cat/9.png", r"line 3: there is no file .*9\.png"),
        ("train/cat/1.png", "./test/cat/1.png", "again, after line 3"),
        (",cat,", ",café,", "CSV UTF-8"),
        (",train,", ",test,", "classes to train on"),
    ],
)
def test_faults_in_a_list_are_named(load, root, listing, old, new, message):
    (root / "list.csv").write_bytes(listing.replace(old, new).encode("cp1252"))
    with pytest.raises(ValueError, match=message):
        load(root / "list.csv")


def test_numbers_that_a_spreadsheet_reformatted_are_not_new_classes(load, root, listing):
    text = listing.replace(",cat,", ",1.0,", 1).replace(",cat,", ",1,")
    (root / "list.csv").write_text(text)
    with pytest.raises(ValueError, match="'1' the same as '1.0'"):
        load(root / "list.csv")


@pytest.fixture
def kaggle(root, tmp_path):
    """Ten images in one folder, as (name without extension, label)."""
    (tmp_path / "set/train_images").mkdir(parents=True)
    rows = [(f"{file.parent.name}{file.stem}", file) for file in sorted(root.glob("train/*/*"))]
    for name, file in rows:
        shutil.copy(file, tmp_path / f"set/train_images/{name}.png")
    return [(name, file.parent.name) for name, file in rows]


@pytest.mark.parametrize(
    "header, row, options",
    [
        ("id,label", "{name},{label}", {}),
        ("", "train_images/{name}.png,{label}", {}),
        ("", "{label},{name}.png", {}),
        ("", "7,{name},{label}", {"columns": ["path=2", "label=3"]}),
        ("filename, cat, dog", "{name}.png, {cat}, {dog}", {}),
        ("image,x,y,category", "{name},3,4,{label}", {}),
        ("image,dog,cat", "{name},{dog}.0,{cat}.0", {}),
        ("lesion,image_id,dx", "1,{name},{label}", {"columns": ["path=image_id", "label=DX"]}),
    ],
)
def test_other_peoples_lists_read_like_the_folder(
    load, root, kaggle, tmp_path, header, row, options
):
    rows = [
        row.format(name=n, label=c, cat=int(c == "cat"), dog=int(c == "dog")) for n, c in kaggle
    ]
    (tmp_path / "set/list.csv").write_text("\n".join([header, *rows]))
    expected = load(root / "train").describe() | {"source": None}
    assert load(tmp_path / "set/list.csv", **options).describe() | {"source": None} == expected


def test_a_name_in_two_folders_needs_images_dir(load, kaggle, tmp_path):
    shutil.copytree(tmp_path / "set/train_images", tmp_path / "set/masks")
    (path := tmp_path / "set/list.csv").write_text("\n".join(["id,label", *map(",".join, kaggle)]))
    with pytest.raises(ValueError, match="line 2: cat0 could be .*--images-dir"):
        load(path)
    assert len(load(path, images_dir=tmp_path / "set/train_images").train) == 8


def test_a_row_with_two_classes_is_named(load, kaggle, tmp_path):
    (path := tmp_path / "set/list.csv").write_text("id,cat,dog\ncat0,1,0\ndog0,1,1")
    with pytest.raises(ValueError, match="line 3 has a 1 for 2 of cat, dog"):
        load(path)


def test_waterbirds(load, root):
    rows = ["img_id,img_filename,y,split,place,place_filename"]
    for i, file in enumerate(sorted(root.glob("*/*/*.png"))):
        split = ["train", "val", "test"].index(file.parent.parent.name)
        label = int(file.parent.name == "dog")
        rows.append(f"{i},{file.relative_to(root)},{label},{split},{i % 2},/o/ocean/{i}.jpg")
    (root / "metadata.csv").write_text("\n".join(rows))
    data = load(root / "metadata.csv")
    assert data.describe()["sha256"] == load(root).describe()["sha256"]
    assert (data.groups, data.test.groups.tolist(), data.planted) == (["0", "1"], [0, 1] * 5, False)
