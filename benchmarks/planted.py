"""Plant shortcuts that neither paper has, as ordinary folders under data/planted.

    python benchmarks/planted.py [NAME ...]

watermark       STL-10 photographs, each class signed with its own initials.
stamp           STL-10 photographs, of which the horses alone have a date stamp.
backdrop        MNIST digits off the centre, each class in front of its own photograph.
frame           MNIST digits in a thin frame, whose brightness is the class.
pets-on-scenes  Oxford-IIIT pets, cut out, each breed in front of its own kind of scene. It is a
                list, list.csv, whose groups are the scenes. It needs --pets and --scenes.
pets-in-studio  The same pets, large and centred: one breed on black, and the others on grey. The
                test images are other pets' own photographs.
styles          PACS's animals, each class in one style but for 2 images of each other style. Its
                test images are biased too. styles-shifted and styles-tuning have every pair of a
                class and a style equally often. It needs DATA_DIR/pacs/<style>/<class>/.

A test image has a random class's shortcut; a test pet stands once before each kind of scene.
In *-unbiased, the training images have a random class's shortcut too. The folders
*-biased, and the pets' biased.csv, have test images with their own class's.

The true masks of the training images, white where there is no shortcut, mirror them in
data/planted/true-masks/NAME and data/planted/pets-on-scenes/true-masks.
"""

import argparse
import csv
import random
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import support.data.folders
import support.messages

NAMES = ["watermark", "stamp", "backdrop", "frame", "pets-on-scenes", "pets-in-studio", "styles"]
SIZE = 64
INITIALS = ["AK", "BW", "CT", "DX", "EO", "FS", "GY", "HZ", "JM", "NR"]
HORSE = 6  # its label in STL-10
SCENE_SIZE = 128
BREEDS = ["Abyssinian", "Bengal", "american_bulldog"]
FIRST_SCENES = ["forest", "sea", "street"]


# Each drawing is RGBA, and its alpha channel is the true mask.


def marked(image: Image.Image, ink: Image.Image) -> Image.Image:
    image.putalpha(ink.point(lambda value: 0 if value else 255))
    return image


def watermark(photo: Tensor, group: int, chance: random.Random) -> Image.Image:
    """White letters at 70% opacity, anywhere along the lower edge."""
    image, ink = to_pil_image(photo), Image.new("L", (SIZE, SIZE))
    place = chance.randint(1, 42), chance.randint(44, 49)
    ImageDraw.Draw(ink).text(place, INITIALS[group], 179, ImageFont.load_default(13))
    image.paste("white", mask=ink)
    return marked(image, ink)


def stamp(photo: Tensor, group: int, chance: random.Random) -> Image.Image:
    """An orange year near the upper right corner, for one group alone."""
    image, ink = to_pil_image(photo), Image.new("L", (SIZE, SIZE))
    place = chance.randint(36, 40), chance.randint(0, 4)
    if group == HORSE:
        year = str(chance.randint(1990, 2009))
        ImageDraw.Draw(ink).text(place, year, 255, ImageFont.load_default(10))
    image.paste("orange", mask=ink)
    return marked(image, ink)


def backdrop(digit: Tensor, group: int, chance: random.Random, scenes: Tensor) -> Image.Image:
    """A white digit to the left or right, on a random crop of a dimmed photograph."""
    top, left = (chance.randint(0, scenes.shape[-1] - SIZE) for _ in "yx")
    image = to_pil_image(scenes[group, :, top : top + SIZE, left : left + SIZE] / 255 * 0.6)
    place = chance.choice([2, 34]) + chance.randint(-2, 2), chance.randint(24, 32)
    ink = Image.new("L", (SIZE, SIZE))
    ink.paste(to_pil_image(digit[0]), place)
    image.paste("white", mask=ink)
    image.putalpha(ink)
    return image


def frame(digit: Tensor, group: int, chance: random.Random) -> Image.Image:
    """A grey frame, two pixels wide, in one of ten steps of brightness."""
    image, ink = to_pil_image(digit), Image.new("L", (SIZE, SIZE))
    ImageDraw.Draw(ink).rectangle((0, 0, SIZE - 1, SIZE - 1), outline=255, width=2)
    image.paste((30 + 25 * group,) * 3, mask=ink)
    return marked(image, ink)


def save(drawing: Image.Image, path: Path, mask_path: Path | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.convert("RGB").save(path)
    if mask_path:
        mask_path.parent.mkdir(parents=True, exist_ok=True)
        drawing.convert("RGBA").getchannel("A").save(mask_path)


def clear(*folders: Path) -> None:
    """Images of an earlier run with other flags would otherwise join the new ones."""
    for folder in folders:
        if folder.exists():
            shutil.rmtree(folder)


def write(root: Path, data: datasets.Data, draw: Callable[..., Image.Image], biased: bool) -> None:
    true_masks = root.parent / "true-masks" / root.name
    clear(root / "train", root / "test", true_masks, Path(f"{root}-biased"))
    parts = {"train": data.train, "test": data.test}
    for name, split in (parts | {"biased": data.test} if biased else parts).items():
        chance = random.Random(name)
        for i, (image, label) in enumerate(zip(split.images, split.labels.tolist(), strict=True)):
            other = chance.randrange(len(data.classes))
            has_own = biased and name != "test"
            drawing = draw(image, label if has_own else other, chance)
            file = Path(name, data.classes[label], f"{i}.png")
            if name == "biased":
                save(drawing, Path(f"{root}-biased", *file.parts[1:]), None)
            else:
                save(drawing, root / file, true_masks / file if has_own else None)


# Pets on scenes


def list_pets(pets: Path, breeds: list[str]) -> dict[str, list[str]]:
    """Each breed's names, as in images/<name>.jpg and annotations/trimaps/<name>.png."""
    found: dict[str, list[str]] = {}
    for trimap in sorted((pets / "annotations" / "trimaps").glob("[!.]*.png")):
        found.setdefault(trimap.stem.rpartition("_")[0], []).append(trimap.stem)
    if not found:
        raise ValueError(f"{pets} has no annotations/trimaps: give --pets the Oxford-IIIT Pets")
    if breeds == ["all"]:
        return found
    if unknown := [breed for breed in breeds if breed not in found]:
        raise ValueError(
            f"{pets} has no {support.messages.some(unknown)}, only {support.messages.some(found)}"
        )
    return {breed: found[breed] for breed in breeds}


def list_scenes(scenes: Path, count: int) -> dict[str, list[str]]:
    """The files of at most `count` kinds of scene: FIRST_SCENES, then others in order of name."""
    folders = support.data.folders.subfolders(scenes) if scenes.is_dir() else []
    folders.sort(key=lambda folder: folder.name not in FIRST_SCENES)
    found = {folder.name: support.data.folders.image_files(folder) for folder in folders[:count]}
    if len(found) < 2 or min(map(len, found.values())) < 2:
        raise ValueError(
            f"{scenes} needs a folder of two or more images for each of two or more kinds of "
            "scene: give --scenes such a folder"
        )
    return found


def cut_out(pets: Path, name: str) -> Image.Image | None:
    """The pet alone, as RGBA, or None if its trimap has almost no pet."""
    with Image.open(pets / "annotations" / "trimaps" / f"{name}.png") as trimap:
        alpha = trimap.point(lambda value: 255 if value == 1 else 0).convert("L")
    if alpha.histogram()[255] < 0.02 * alpha.width * alpha.height:
        return None
    with Image.open(pets / "images" / f"{name}.jpg") as photo:
        pet = photo.convert("RGB").resize(alpha.size)
    pet.putalpha(alpha)
    return pet.crop(alpha.getbbox())


def pet_on_scene(pet: Image.Image, scene: str, chance: random.Random) -> Image.Image:
    """The pet, 64 to 90 pixels long, anywhere in front of the scene."""
    length = chance.randint(64, 90)
    pet = ImageOps.contain(pet, (length, length))
    place = chance.randint(0, SCENE_SIZE - pet.width), chance.randint(0, SCENE_SIZE - pet.height)
    image = to_pil_image(datasets.read_image(scene, SCENE_SIZE))
    image.paste(pet, place, pet)
    mask = Image.new("L", image.size)
    mask.paste(pet.getchannel("A"), place)
    image.putalpha(mask)
    return image


def write_pets(root: Path, pets: Path, scenes: Path, breeds: list[str], biased: bool) -> None:
    """Seven tenths of the pets train, three times each. No pet or scene is in both splits.

    With more breeds than kinds of scene, the kinds are dealt out in turn.
    """
    names = list_pets(pets, breeds)
    files = list_scenes(scenes, len(names))
    kinds = list(files)
    clear(root / "train", root / "test", root / "true-masks")

    def divide(items: list[str]) -> dict[str, list[str]]:
        shuffled = random.Random(0).sample(items, len(items))
        cut = len(items) * 7 // 10
        return {"train": shuffled[:cut], "test": shuffled[cut:]}

    backgrounds = {kind: divide(files[kind]) for kind in kinds}
    rows = [["path", "label", "split", "group"]]
    for number, breed in enumerate(names):
        for split, members in divide(names[breed]).items():
            for name in members:
                pet = cut_out(pets, name)
                if pet is None:
                    continue
                chance = random.Random(name)
                if split == "test":
                    settings = kinds
                elif biased:
                    settings = 3 * [kinds[number % len(kinds)]]
                else:
                    settings = chance.choices(kinds, k=3)
                for copy, kind in enumerate(settings):
                    drawing = pet_on_scene(pet, chance.choice(backgrounds[kind][split]), chance)
                    file = f"{split}/{breed}/{name}-{copy}.png"
                    mask_path = root / "true-masks" / file if split == "train" else None
                    save(drawing, root / file, mask_path)
                    rows.append([file, breed, split, kind])
    with open(root / "list.csv", "w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows(rows)
    own = {(breed, "test", kinds[number % len(kinds)]) for number, breed in enumerate(names)}
    with open(root / "biased.csv", "w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows([rows[0], *(row for row in rows if tuple(row[1:]) in own)])


def write_studio(root: Path, pets: Path, breeds: list[str]) -> None:
    clear(root)
    for number, (breed, names) in enumerate(list_pets(pets, breeds).items()):
        for name in names[:60]:
            if pet := cut_out(pets, name):
                pet = ImageOps.contain(pet, (112, 112))
                image = Image.new("RGB", (SCENE_SIZE, SCENE_SIZE), "grey" if number else "black")
                image.paste(
                    pet, ((SCENE_SIZE - pet.width) // 2, (SCENE_SIZE - pet.height) // 2), pet
                )
                save(image, root / "train" / breed / f"{name}.png", None)
        (root / "test" / breed).mkdir(parents=True)
        for name in names[60:120]:
            shutil.copy(pets / "images" / f"{name}.jpg", root / "test" / breed)


STYLES = {"dog": "photo", "elephant": "art_painting", "giraffe": "cartoon", "horse": "sketch"}


def write_styles(root: Path, pacs: Path) -> None:
    shifted, tuning = (root.with_name(f"styles-{name}") for name in ("shifted", "tuning"))
    clear(root, shifted, tuning)
    for label, own in STYLES.items():
        for style in STYLES.values():
            files = support.data.folders.image_files(pacs / style / label)
            random.Random(0).shuffle(files)
            parts = {shifted: files[:25], root / "train": files[25:27], root / "test": files[27:28]}
            parts[tuning] = files[-25:]
            if style == own:  # too few are left to keep the tuning images out of the biased test
                parts |= {root / "train": files[25:139], root / "test": files[139:180]}
            for folder, chosen in parts.items():
                (folder / label).mkdir(parents=True, exist_ok=True)
                for file in chosen:
                    shutil.copy(file, folder / label / f"{style}-{Path(file).name}")


def plant(name: str, args: argparse.Namespace) -> None:
    """Write one set and its unbiased twin."""
    if name == "styles":
        return write_styles(args.data_dir / "planted" / name, args.data_dir / "pacs")
    if name == "pets-in-studio":
        return write_studio(args.data_dir / "planted" / name, args.pets, args.breeds)
    load = partial(datasets.load, data_dir=args.data_dir, limit=args.limit)
    writer: Callable[..., None]
    if name == "watermark":
        writer = partial(write, data=load("stl10", image_size=SIZE), draw=watermark)
    elif name == "stamp":
        writer = partial(write, data=load("stl10", image_size=SIZE), draw=stamp)
    elif name == "backdrop":
        draw = partial(backdrop, scenes=load("stl10", image_size=96, limit=10).test.images)
        writer = partial(write, data=load("mnist", image_size=28), draw=draw)
    elif name == "frame":
        writer = partial(write, data=load("mnist", image_size=SIZE), draw=frame)
    else:
        writer = partial(write_pets, pets=args.pets, scenes=args.scenes, breeds=args.breeds)
    root = args.data_dir / "planted" / name
    writer(root, biased=True)
    writer(root.with_name(f"{name}-unbiased"), biased=False)
    print(f"wrote {root} and {root}-unbiased")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} (default: all)")
    add("--data-dir", type=Path, default=Path("data"), help="default: data")
    add("--limit", type=int, default=2500, help="images a split, but for pets (default: 2500)")
    add("--pets", type=Path, help="the Oxford-IIIT Pets (default: DATA_DIR/oxford-iiit-pet)")
    add("--scenes", type=Path, help="a folder for each kind of scene (default: DATA_DIR/scenes)")
    add("--breeds", nargs="+", default=BREEDS, help=f"or all (default: {' '.join(BREEDS)})")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"there is no set named {unknown[0]}, only {', '.join(NAMES)}")
    names = args.names or NAMES
    pets_asked_for = args.names or args.pets or args.scenes
    args.pets = args.pets or args.data_dir / "oxford-iiit-pet"
    args.scenes = args.scenes or args.data_dir / "scenes"
    if not pets_asked_for and not (args.pets.is_dir() and args.scenes.is_dir()):
        support.messages.note(f"skipped the pets, which need {args.pets} and {args.scenes}")
        names = [name for name in NAMES if not name.startswith("pets")]
    if not args.names and not (args.data_dir / "pacs").is_dir():
        support.messages.note(f"skipped styles, which needs {args.data_dir / 'pacs'}")
        names = [name for name in names if name != "styles"]
    for name in names:
        plant(name, args)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
