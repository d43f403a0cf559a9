"""ImageNet's classes, and Geirhos et al.'s test of shape bias, which is made of them."""

import torch

from .. import datasets
from . import Charts, Json, Model, Paragraphs, Study, evaluate

IMAGENET_CLASS_COUNT = 1000
FIRST_WORDNET_ID = "n01440764"  # of ImageNet's first class, the tench
CUE_CONFLICT = "cue-conflict"  # Geirhos et al.'s set. A label is a shape, and a group a texture.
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


def imagenet_classes() -> list[str]:
    import torchvision  # slow to import

    return torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def wordnet_ids(class_count: int = IMAGENET_CLASS_COUNT) -> list[str]:
    """Of ImageNet's classes, in order: the usual 1,000, or a larger set that timm knows."""
    try:
        from timm.data import ImageNetInfo, infer_imagenet_subset
    except ImportError as error:
        raise datasets.NotApplicable(
            "ImageNet's WordNet ids need timm: pip install timm"
        ) from error
    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []


def category_outputs(classes: list[str]) -> dict[str, list[int]]:
    """For each of the 16 categories that a model knows, the outputs that stand for it."""
    if evaluate.is_imagenet(classes):
        return CATEGORIES

    outputs = {}
    if len(classes) == IMAGENET_CLASS_COUNT and min(classes).startswith(FIRST_WORDNET_ID):
        # The classes are WordNet ids, which fall into ImageNet's order when they are sorted.
        in_order = sorted(range(len(classes)), key=lambda output: classes[output])
        for category, members in CATEGORIES.items():
            outputs[category] = [in_order[member] for member in members]
    else:
        for category, index in zip(
            CATEGORIES, evaluate.match(list(CATEGORIES), classes), strict=True
        ):
            if index >= 0:
                outputs[category] = [index]
    return outputs


def shape_bias_test(study: Study, charts: Charts) -> Paragraphs:
    outputs = {model: category_outputs(model.classes) for model in study.models()}
    categories = [name for name in CATEGORIES if all(name in each for each in outputs.values())]
    if len(categories) < 2:
        raise datasets.NotApplicable("it needs ImageNet models, or classes such as cat and dog")
    data_dir = study.args.data_dir
    if not datasets.present(data_dir, CUE_CONFLICT):
        command = f"{datasets.BY_HAND[CUE_CONFLICT]} {data_dir / CUE_CONFLICT}"
        raise datasets.NotApplicable(f"the cue-conflict images are absent: {command}")

    data = evaluate.read_set(study, CUE_CONFLICT)
    is_known_shape = torch.tensor([name in categories for name in data.classes])
    is_known_texture = torch.tensor([name in categories for name in data.groups])
    is_known = is_known_shape[data.test.labels] & is_known_texture[data.test.groups]
    if not is_known.any():
        raise datasets.NotApplicable("no cue-conflict image has two classes that the models know")
    split = data.test[is_known].at_most(study.args.limit)
    assert split.groups is not None
    shapes = [data.classes[label] for label in split.labels]
    textures = [data.groups[group] for group in split.groups]
    images = evaluate.decode(study, split, CUE_CONFLICT, grey_bits=None)
    logits = evaluate.all_logits(study.models(), study.batches(images))

    def score(model: Model) -> Json:
        """A model's answer is the category whose classes have the highest mean probability."""
        probabilities = logits[model].double().softmax(1)
        means = [probabilities[:, outputs[model][category]].mean(1) for category in categories]
        answers = [categories[best] for best in torch.stack(means).argmax(0)]
        return evaluate.shape_bias(answers, shapes, textures)

    rows = study.score_rows(score)
    study.results["shape_bias"] = {"images": len(split), "categories": categories, "models": rows}

    text = (
        f"{rows[charts.drawn[0]]['mean']['conflicts']:,} images have one class's shape and "
        "another's texture. The shape bias is the share of shape among answers that name either."
    )
    if len(categories) < len(CATEGORIES):
        text += f" With {len(categories)} of the 16 classes, it is not like published figures."
    columns = {"Shape bias": ["shape_bias"], "Shape answers": ["shape"]}
    yield "## Shape bias"
    yield text
    yield evaluate.by_model(rows, columns | {"Texture answers": ["texture"]})
