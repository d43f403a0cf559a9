"""Plant shortcuts that neither paper has, as ordinary folders under data/planted.

    python benchmarks/photographs/planted.py [NAME ...]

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
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
import datasets

NAMES = ["watermark", "stamp", "backdrop", "frame", "pets-on-scenes", "pets-in-studio", "styles"]


def save(drawing: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.convert("RGB").save(path)


def save_true_mask(drawing: Image.Image, path: Path) -> None:
    """A drawing is RGBA, and its alpha channel is the true mask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.getchannel("A").save(path)


def clear(*folders: Path) -> None:
    """Images of an earlier run with other flags would otherwise join the new ones."""
    for folder in folders:
        if folder.exists():
            shutil.rmtree(folder)


# Shortcuts that are drawn on a built-in set. An image's group is the class whose shortcut it gets.

SIZE = 64
INITIALS = ["AK", "BW", "CT", "DX", "EO", "FS", "GY", "HZ", "JM", "NR"]
HORSE = 6  # its label in STL-10

Draw = Callable[[Tensor, int, random.Random], Image.Image]  # (image, group, chance) -> a drawing


def marked(image: Image.Image, ink: Image.Image) -> Image.Image:
    """Give an image its true mask, which is black wherever there is any ink."""
    image.putalpha(ink.point(lambda value: 0 if value else 255))
    return image


def watermark(photo: Tensor, group: int, chance: random.Random) -> Image.Image:
    """White letters at 70% opacity, anywhere along the lower edge."""
    left = chance.randint(1, 42)
    top = chance.randint(44, 49)
    ink = Image.new("L", (SIZE, SIZE))
    font = ImageFont.load_default(13)
    ImageDraw.Draw(ink).text((left, top), INITIALS[group], fill=179, font=font)
    image = to_pil_image(photo)
    image.paste("white", mask=ink)
    return marked(image, ink)


def stamp(photo: Tensor, group: int, chance: random.Random) -> Image.Image:
    """An orange year near the upper right corner, for one group alone."""
    left = chance.randint(36, 40)
    top = chance.randint(0, 4)
    ink = Image.new("L", (SIZE, SIZE))
    if group == HORSE:
        year = str(chance.randint(1990, 2009))
        ImageDraw.Draw(ink).text((left, top), year, fill=255, font=ImageFont.load_default(10))
    image = to_pil_image(photo)
    image.paste("orange", mask=ink)
    return marked(image, ink)


def backdrop(digit: Tensor, group: int, chance: random.Random, scenes: Tensor) -> Image.Image:
    """A white digit to the left or right, on a random crop of a dimmed photograph."""
    crop_top = chance.randint(0, scenes.shape[-1] - SIZE)
    crop_left = chance.randint(0, scenes.shape[-1] - SIZE)
    crop = scenes[group, :, crop_top : crop_top + SIZE, crop_left : crop_left + SIZE]
    image = to_pil_image(crop / 255 * 0.6)
    left = chance.choice([2, 34]) + chance.randint(-2, 2)
    top = chance.randint(24, 32)
    ink = Image.new("L", (SIZE, SIZE))
    ink.paste(to_pil_image(digit[0]), (left, top))
    image.paste("white", mask=ink)
    image.putalpha(ink)  # here the ink is the object, and all the rest is the shortcut
    return image


def frame(digit: Tensor, group: int, chance: random.Random) -> Image.Image:
    """A grey frame, two pixels wide, in one of ten steps of brightness."""
    ink = Image.new("L", (SIZE, SIZE))
    ImageDraw.Draw(ink).rectangle((0, 0, SIZE - 1, SIZE - 1), outline=255, width=2)
    grey = 30 + 25 * group
    image = to_pil_image(digit)
    image.paste((grey, grey, grey), mask=ink)
    return marked(image, ink)


def source_and_drawing(name: str, data_dir: Path, limit: int) -> tuple[datasets.Data, Draw]:
    """The built-in set on which this shortcut is drawn, and the function that draws it."""
    if name == "watermark":
        return datasets.load("stl10", data_dir, SIZE, limit=limit), watermark
    if name == "stamp":
        return datasets.load("stl10", data_dir, SIZE, limit=limit), stamp
    if name == "frame":
        return datasets.load("mnist", data_dir, SIZE, limit=limit), frame
    scenes = datasets.load("stl10", data_dir, 96, limit=10).test.images  # one for each class
    return datasets.load("mnist", data_dir, 28, limit=limit), partial(backdrop, scenes=scenes)


def drawings(
    split: datasets.Split, classes: list[str], draw: Draw, seed: str, biased: bool
) -> Iterator[tuple[Path, Image.Image]]:
    """Each image's file and drawing, with its own class's shortcut or else a random class's."""
    chance = random.Random(seed)
    for number, label in enumerate(split.labels.tolist()):
        random_class = chance.randrange(len(classes))
        group = label if biased else random_class
        yield Path(classes[label], f"{number}.png"), draw(split.images[number], group, chance)


def write_drawn(root: Path, data: datasets.Data, draw: Draw, biased: bool) -> None:
    """Write a set. A biased one also gets its true masks, and a folder of biased test images."""
    true_masks = root.parent / "true-masks" / root.name
    biased_test = Path(f"{root}-biased")
    clear(root / "train", root / "test", true_masks, biased_test)
    for file, drawing in drawings(data.train, data.classes, draw, "train", biased):
        save(drawing, root / "train" / file)
        if biased:
            save_true_mask(drawing, true_masks / "train" / file)
    for file, drawing in drawings(data.test, data.classes, draw, "test", biased=False):
        save(drawing, root / "test" / file)
    if biased:
        for file, drawing in drawings(data.test, data.classes, draw, "biased", biased=True):
            save(drawing, biased_test / file)


# Pets

SCENE_SIZE = 128
BREEDS = ["Abyssinian", "Bengal", "american_bulldog"]
FIRST_SCENES = ["forest", "sea", "street"]
TRAINING_COPIES = 3  # of each pet, each on another picture
STUDIO_PETS = 60  # of each breed, in each split
STUDIO_LENGTH = 112  # pixels


class Row(NamedTuple):
    """A line of list.csv. The label is the breed, and the group is the kind of scene."""

    path: str
    label: str
    split: str
    group: str


def list_pets(pets: Path, breeds: list[str]) -> dict[str, list[str]]:
    """Each breed's names, as in images/<name>.jpg and annotations/trimaps/<name>.png."""
    found: dict[str, list[str]] = {}
    for trimap in sorted((pets / "annotations" / "trimaps").glob("[!.]*.png")):
        breed, _, _ = trimap.stem.rpartition("_")
        found.setdefault(breed, []).append(trimap.stem)
    if not found:
        raise ValueError(f"{pets} has no annotations/trimaps: give --pets the Oxford-IIIT Pets")
    if breeds == ["all"]:
        return found
    unknown = [breed for breed in breeds if breed not in found]
    if unknown:
        raise ValueError(f"{pets} has no {datasets.some(unknown)}, only {datasets.some(found)}")
    return {breed: found[breed] for breed in breeds}


def list_scenes(scenes: Path, count: int) -> dict[str, list[str]]:
    """The files of at most `count` kinds of scene: FIRST_SCENES, then others in order of name."""
    folders = datasets.subfolders(scenes) if scenes.is_dir() else []
    folders.sort(key=lambda folder: folder.name not in FIRST_SCENES)
    found = {folder.name: datasets.image_files(folder) for folder in folders[:count]}
    if len(found) < 2 or any(len(files) < 2 for files in found.values()):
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
    left = chance.randint(0, SCENE_SIZE - pet.width)
    top = chance.randint(0, SCENE_SIZE - pet.height)
    image = to_pil_image(datasets.read_image(scene, SCENE_SIZE))
    image.paste(pet, (left, top), mask=pet)
    true_mask = Image.new("L", image.size)
    true_mask.paste(pet.getchannel("A"), (left, top))
    image.putalpha(true_mask)
    return image


def divide(items: list[str]) -> dict[str, list[str]]:
    """A fixed random split, in which seven tenths train."""
    shuffled = random.Random(0).sample(items, len(items))
    cut = len(items) * 7 // 10
    return {"train": shuffled[:cut], "test": shuffled[cut:]}


def kinds_for_pet(
    split: str, biased: bool, own_kind: str, kinds: list[str], chance: random.Random
) -> list[str]:
    """The kind of scene for each copy of a pet."""
    if split == "test":
        return kinds
    if biased:
        return [own_kind] * TRAINING_COPIES
    return chance.choices(kinds, k=TRAINING_COPIES)


def write_list(path: Path, rows: list[Row]) -> None:
    with open(path, "w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows([Row._fields, *rows])


def write_pets(root: Path, pets: Path, scenes: Path, breeds: list[str], biased: bool) -> None:
    """Write the pets in front of scenes. No pet or scene is in both splits.

    With more breeds than kinds of scene, the kinds are dealt out in turn.
    """
    names = list_pets(pets, breeds)
    scene_files = list_scenes(scenes, len(names))
    backgrounds = {kind: divide(files) for kind, files in scene_files.items()}
    kinds = list(backgrounds)
    own_kind = {breed: kinds[number % len(kinds)] for number, breed in enumerate(names)}
    clear(root / "train", root / "test", root / "true-masks")

    def write_pet(name: str, breed: str, split: str) -> list[Row]:
        pet = cut_out(pets, name)
        if pet is None:
            return []
        chance = random.Random(name)
        copies = []
        for copy, kind in enumerate(kinds_for_pet(split, biased, own_kind[breed], kinds, chance)):
            scene = chance.choice(backgrounds[kind][split])
            drawing = pet_on_scene(pet, scene, chance)
            file = f"{split}/{breed}/{name}-{copy}.png"
            save(drawing, root / file)
            if split == "train":
                save_true_mask(drawing, root / "true-masks" / file)
            copies.append(Row(file, breed, split, kind))
        return copies

    rows = []
    for breed in names:
        for split, members in divide(names[breed]).items():
            for name in members:
                rows += write_pet(name, breed, split)
    write_list(root / "list.csv", rows)
    biased_test = [row for row in rows if row.split == "test" and row.group == own_kind[row.label]]
    write_list(root / "biased.csv", biased_test)


def pet_in_studio(pet: Image.Image, colour: str) -> Image.Image:
    """The pet, large and centred, on a plain backdrop."""
    pet = ImageOps.contain(pet, (STUDIO_LENGTH, STUDIO_LENGTH))
    left = (SCENE_SIZE - pet.width) // 2
    top = (SCENE_SIZE - pet.height) // 2
    image = Image.new("RGB", (SCENE_SIZE, SCENE_SIZE), colour)
    image.paste(pet, (left, top), mask=pet)
    return image


def write_studio(root: Path, pets: Path, breeds: list[str]) -> None:
    """The first breed trains on black, and the others on grey. Test photographs stay as taken."""
    clear(root)
    for number, (breed, names) in enumerate(list_pets(pets, breeds).items()):
        colour = "black" if number == 0 else "grey"
        for name in names[:STUDIO_PETS]:
            pet = cut_out(pets, name)
            if pet is not None:
                save(pet_in_studio(pet, colour), root / "train" / breed / f"{name}.png")
        (root / "test" / breed).mkdir(parents=True)
        for name in names[STUDIO_PETS : 2 * STUDIO_PETS]:
            shutil.copy(pets / "images" / f"{name}.jpg", root / "test" / breed)


# Styles

STYLES = {"dog": "photo", "elephant": "art_painting", "giraffe": "cartoon", "horse": "sketch"}


def write_styles(root: Path, pacs: Path) -> None:
    """Deal out the images of each class in each style, most of them where that is its own style."""
    shifted = root.with_name("styles-shifted")
    tuning = root.with_name("styles-tuning")
    clear(root, shifted, tuning)
    for label, own_style in STYLES.items():
        for style in STYLES.values():
            files = datasets.image_files(pacs / style / label)
            random.Random(0).shuffle(files)
            parts = {shifted: files[:25], tuning: files[-25:]}
            if style == own_style:
                parts[root / "train"] = files[25:139]
                parts[root / "test"] = files[139:180]  # with few files, some are in `tuning` too
            else:
                parts[root / "train"] = files[25:27]
                parts[root / "test"] = files[27:28]
            for folder, chosen in parts.items():
                (folder / label).mkdir(parents=True, exist_ok=True)
                for file in chosen:
                    shutil.copy(file, folder / label / f"{style}-{Path(file).name}")


# The command


def plant(name: str, args: argparse.Namespace) -> None:
    """Write one set and, if it has one, its unbiased twin."""
    root = args.data_dir / "planted" / name
    if name == "styles":
        write_styles(root, args.data_dir / "pacs")
        return
    if name == "pets-in-studio":
        write_studio(root, args.pets, args.breeds)
        return
    twin = root.with_name(f"{name}-unbiased")
    if name == "pets-on-scenes":
        write_pets(root, args.pets, args.scenes, args.breeds, biased=True)
        write_pets(twin, args.pets, args.scenes, args.breeds, biased=False)
    else:
        data, draw = source_and_drawing(name, args.data_dir, args.limit)
        write_drawn(root, data, draw, biased=True)
        write_drawn(twin, data, draw, biased=False)
    print(f"wrote {root} and {twin}")


def available_sets(args: argparse.Namespace, pets_asked_for: bool) -> list[str]:
    """All the sets, less those whose source images are not here and cannot be downloaded."""
    names = list(NAMES)
    has_pets = args.pets.is_dir() and args.scenes.is_dir()
    if not has_pets and not pets_asked_for:
        datasets.note(f"skipped the pets, which need {args.pets} and {args.scenes}")
        names.remove("pets-on-scenes")
        names.remove("pets-in-studio")
    pacs = args.data_dir / "pacs"
    if not pacs.is_dir():
        datasets.note(f"skipped styles, which needs {pacs}")
        names.remove("styles")
    return names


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
    for name in args.names:
        if name not in NAMES:
            parser.error(f"there is no set named {name}, only {', '.join(NAMES)}")
    pets_asked_for = bool(args.pets or args.scenes)
    args.pets = args.pets or args.data_dir / "oxford-iiit-pet"
    args.scenes = args.scenes or args.data_dir / "scenes"
    for name in args.names or available_sets(args, pets_asked_for):
        plant(name, args)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
