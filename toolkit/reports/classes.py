"""Class names: ImageNet's, and how a data set's are matched to a model's."""

import re
import unicodedata
from typing import NamedTuple

from .. import Refusal, some
from .models import NotApplicable

IMAGENET_CLASS_COUNT = 1000
FIRST_WORDNET_ID = "n01440764"  # of ImageNet's first class, the tench


def imagenet_classes() -> list[str]:
    import torchvision  # slow to import

    return torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def wordnet_ids(class_count: int = IMAGENET_CLASS_COUNT) -> list[str]:
    """Of ImageNet's classes, in order: the usual 1,000, or a larger set that timm knows."""
    try:
        from timm.data import ImageNetInfo, infer_imagenet_subset
    except ImportError as error:
        raise NotApplicable("ImageNet's WordNet ids come from timm: pip install timm") from error
    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []


def is_imagenet(classes: list[str]) -> bool:
    """Whether these are ImageNet's classes, in words and in their usual order."""
    return len(classes) == IMAGENET_CLASS_COUNT and classes[0].lower().startswith("tench")


class Name(NamedTuple):
    """A class's name in a form that can be compared. Either part may be empty."""

    wordnet_id: str
    words: str


def parse_name(name: str) -> Name:
    """For example, "n01443537, Gold_Fish" -> Name("n01443537", "gold fish")."""
    text = unicodedata.normalize("NFC", name).casefold().replace("_", " ")
    wordnet_id = ""
    found = re.search(r"\b(n\d{8})\b[ ,:-]*", text)
    if found:
        wordnet_id = found[1]
        text = text.replace(found[0], "")
    return Name(wordnet_id, " ".join(text.split()))


def same_class(a: Name, b: Name) -> bool:
    if a.wordnet_id and b.wordnet_id:
        return a.wordnet_id == b.wordnet_id
    return a.words == b.words


def match(names: list[str], classes: list[str]) -> list[int]:
    """Each name's index among a model's classes, or -1 if it matches none of them, or several."""
    wanted = [parse_name(name) for name in names]
    known = [parse_name(name) for name in classes]
    if is_imagenet(classes) and any(name.wordnet_id for name in wanted):
        with_ids = zip(wordnet_ids(), known, strict=True)
        known = [Name(wordnet_id, name.words) for wordnet_id, name in with_ids]

    indices = []
    for name, parsed in zip(names, wanted, strict=True):
        if name in classes:
            indices.append(classes.index(name))
        else:
            alike = [i for i, other in enumerate(known) if same_class(parsed, other)]
            indices.append(alike[0] if len(alike) == 1 else -1)

    clashing = []
    for name, index in zip(names, indices, strict=True):
        if index >= 0 and indices.count(index) > 1:
            clashing.append(name)
    if clashing:
        raise Refusal(f"several classes match one of the model's: {some(clashing)}")
    return indices


DOGS = sorted(set(range(152, 269)) - {192, 204, 227, 242, 251, 258, 260, 264})
BIRDS = [8, *range(10, 17), 18, 19, 20, 22, 23, 24, *range(80, 84), *range(87, 97)]
BIRDS += [98, 99, 100, *range(127, 134), *range(135, 146)]
CATEGORIES = {  # Geirhos et al.'s 16, as indices into ImageNet's classes
    "airplane": [404],
    "bear": [294, 295, 296, 297],
    "bicycle": [444, 671],
    "bird": BIRDS,
    "boat": [472, 554, 625, 814, 914],
    "bottle": [440, 720, 737, 898, 899, 901, 907],
    "car": [436, 511, 817],
    "cat": [281, 282, 283, 284, 285, 286],
    "chair": [423, 559, 765, 857],
    "clock": [409, 530, 892],
    "dog": DOGS,
    "elephant": [385, 386],
    "keyboard": [508, 878],
    "knife": [499],
    "oven": [766],
    "truck": [555, 569, 656, 675, 717, 734, 864, 867],
}


def category_outputs(classes: list[str]) -> dict[str, list[int]]:
    """For each of the 16 categories that a model knows, the outputs that stand for it."""
    if is_imagenet(classes):
        return CATEGORIES

    outputs = {}
    if len(classes) == IMAGENET_CLASS_COUNT and min(classes).startswith(FIRST_WORDNET_ID):
        # The classes are WordNet ids, which fall into ImageNet's order when they are sorted.
        in_order = sorted(range(len(classes)), key=lambda output: classes[output])
        for category, members in CATEGORIES.items():
            outputs[category] = [in_order[member] for member in members]
    else:
        for category, index in zip(CATEGORIES, match(list(CATEGORIES), classes), strict=True):
            if index >= 0:
                outputs[category] = [index]
    return outputs
