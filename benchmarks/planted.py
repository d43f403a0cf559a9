"""Plant two shortcuts that neither paper has, as ordinary folders under data/planted.

    python benchmarks/planted.py

watermark  STL-10 photographs, each class signed with its own initials.
backdrop   MNIST digits off the centre, each class in front of its own photograph.

A test image has a random class's shortcut. So has every image of a folder named *-unbiased.
"""

import argparse
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets

SIZE = 64
INITIALS = ["AK", "BW", "CT", "DX", "EO", "FS", "GY", "HZ", "JM", "NR"]


def watermark(photo: Tensor, group: int, chance: random.Random) -> Image.Image:
    """White letters at 70% opacity, anywhere along the lower edge."""
    image, mask = to_pil_image(photo), Image.new("L", (SIZE, SIZE))
    place = chance.randint(1, 42), chance.randint(44, 49)
    ImageDraw.Draw(mask).text(place, INITIALS[group], 179, ImageFont.load_default(13))
    image.paste("white", mask=mask)
    return image


def backdrop(digit: Tensor, group: int, chance: random.Random, scenes: Tensor) -> Image.Image:
    """A white digit to the left or right, on a random crop of a dimmed photograph."""
    top, left = (chance.randint(0, scenes.shape[-1] - SIZE) for _ in "yx")
    image = to_pil_image(scenes[group, :, top : top + SIZE, left : left + SIZE] / 255 * 0.6)
    place = chance.choice([2, 34]) + chance.randint(-2, 2), chance.randint(24, 32)
    image.paste("white", place, to_pil_image(digit[0]))
    return image


def write(root: Path, data: datasets.Data, draw: Callable[..., Image.Image], biased: bool) -> None:
    for name, split in (("train", data.train), ("test", data.test)):
        chance = random.Random(name)
        for i, (image, label) in enumerate(zip(split.images, split.labels.tolist(), strict=True)):
            other = chance.randrange(len(data.classes))
            folder = root / name / data.classes[label]
            folder.mkdir(parents=True, exist_ok=True)
            draw(image, label if biased and name == "train" else other, chance).save(
                folder / f"{i}.png"
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: data")
    parser.add_argument("--limit", type=int, default=2500, help="images a split (default: 2500)")
    args = parser.parse_args(argv)
    load = partial(datasets.load, data_dir=args.data_dir, limit=args.limit)
    scenes = load("stl10", image_size=96, limit=10).test.images
    sets: dict[str, tuple[datasets.Data, Callable[..., Image.Image]]] = {
        "watermark": (load("stl10", image_size=SIZE), watermark),
        "backdrop": (load("mnist", image_size=28), partial(backdrop, scenes=scenes)),
    }
    for name, (data, draw) in sets.items():
        write(args.data_dir / "planted" / name, data, draw, biased=True)
        write(args.data_dir / "planted" / f"{name}-unbiased", data, draw, biased=False)


if __name__ == "__main__":
    main()
