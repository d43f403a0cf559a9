"""A diagnosis shows what it measured: counts, the images that contradict a cue, and images.csv."""

import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from stripes import LABELS, scenes, write
from torchvision.transforms.functional import resize, to_pil_image

import diagnose

IS_ODD = torch.arange(120) % 17 == 0  # these images have the other class's source
SOURCES = LABELS ^ IS_ODD
ODD_IN_TRAINING = {f"{i}.png" for i in range(30, 120) if IS_ODD[i]}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(dataset="set", *flags):
    return diagnose.diagnose(diagnose.parse_args(["--dataset", dataset, "--out", "out", *flags]))


def rows():
    with open("out/images.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def noise():
    return torch.rand(120, 3, 32, 32)


def test_the_sizes_of_the_files_are_counted():
    images = [
        resize(image, 48) if big else image for image, big in zip(noise(), SOURCES, strict=True)
    ]
    results = run(write("set", images), "--image-size", "16")
    assert results["facts"]["files"]["in_class"] == [42, 45]
    equally_plain = "*a* images are 32 x 32", "*b* images are 48 x 48"
    sentences = [f"42 of 45 {fact}, and 3 of the 45 others" for fact in equally_plain]
    assert any(sentence in results["verdict"][0] for sentence in sentences)


def test_counter_examples_in_the_files_alone_are_not_given_up_on():
    write("set", noise())
    for path in Path("set").rglob("*.png"):
        if SOURCES[int(path.stem)]:
            to_pil_image(torch.rand(3, 32, 32)).save(path.with_suffix(".bmp"))
            path.unlink()
    results = run()
    assert results["suspects"] == ["files"] and results["contradictions"] == [6, 90]
    assert "`--field`" in " ".join(results["verdict"])


def test_a_lists_groups_are_evidence():
    write("set", noise())
    lines = ["path,label,split,group"]
    for path in Path("set").rglob("*.png"):
        lines.append(f"{path},{path.parent.name},{path.parts[1]},lab{SOURCES[int(path.stem)]}")
    Path("list.csv").write_text("\n".join(lines))
    results = run("list.csv")
    assert results["suspects"] == ["groups"] and results["cure"] == "cure.py"
    assert "42 of 45 *b* images are in the group lab1" in results["verdict"][0]


def test_the_images_that_contradict_a_cue_are_listed_and_shown():
    images = 0.6 * noise()
    images[:, 0] += 0.4 * SOURCES[:, None, None]
    run(write("set", images))
    found = [row for row in rows() if row["contradicts"]]
    assert {Path(row["path"]).name for row in found} == ODD_IN_TRAINING | {"0.png", "17.png"}
    assert all(
        row["cues_say"] != row["class"] and float(row["p_own_class"]) < 0.25 for row in found
    )
    assert len(rows()) == 120 and "(contradictions.png)" in Path("out/report.md").read_text()


def test_the_cues_do_not_guess_from_having_seen_the_image():
    run(write("set", noise()))
    right = [row["cues_say"] == row["class"] for row in rows() if row["split"] == "train"]
    assert sum(right) < 0.7 * len(right)


def test_every_copy_and_conflict_is_named():
    write("set", scenes())
    for i in range(30, 50, 2):
        shutil.copy(f"set/train/a/{i}.png", f"set/train/a/{i}copy.png")
    shutil.copy("set/train/a/60.png", "set/train/b/=twin.png")
    results = run()
    copies = {Path(row["path"]).name: Path(row["copy_of"]).name for row in rows() if row["copy_of"]}
    assert copies == {f"{i}copy.png": f"{i}.png" for i in range(30, 50, 2)} | {
        "=twin.png": "60.png"
    }
    conflicts = {Path(row["path"]).name: row["conflict"] for row in rows() if row["conflict"]}
    assert conflicts == {"60.png": "b", "=twin.png": "a"}
    assert "also in another class" in " ".join(results["warnings"])
    assert all(name in Path("out/report.md").read_text() for name in copies)


def test_one_folder_gives_one_finding_whatever_is_asked_for():
    write("set", scenes(SOURCES))
    plain = run()
    masked = run("set", "--find", "border")
    for key in ("suspects", "cues", "facts", "contradictions", "cure"):
        assert plain[key] == masked[key]
    assert {line for line in plain["verdict"] if not line.startswith("    ")} < set(
        masked["verdict"]
    )
    assert "--masks" in masked["commands"][1]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text():
    write("set", scenes())
    names = {"a": "<script>alert(1)", "b": "=1+1 ![x](y.png)"}
    for folder in [*Path("set").glob("*/*")]:
        folder.rename(folder.with_name(names[folder.name]))
    run()
    page = Page(Path("out/report.html").read_text(encoding="utf-8"))
    assert all(name in page.text for name in names.values())
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert sources and all(source.startswith("data:image/png;base64,") for source in sources)
    assert {row["class"] for row in rows()} == {"<script>alert(1)", "'=1+1 ![x](y.png)"}
