"""Open a --model: a network that our scripts did not train."""

import json
import os
import re
from itertools import product
from typing import Self, TypedDict, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Refusal, View, blaming, datasets, note, seeded, some
from ..networks import backbones
from .classes import FIRST_WORDNET_ID, IMAGENET_CLASS_COUNT, imagenet_classes, wordnet_ids
from .models import call, device_of, evaluating
from .preparation import preparation
from .runs import Model

IMAGENET_SIZE = 224  # the usual pixels a side
SUM_TOLERANCE = 0.02  # outputs that sum to within this of 1 may be from a softmax


class Declared(TypedDict, total=False):
    """What a network says about itself."""

    classes: list[str] | None
    image_size: int
    crop: float
    whole: bool


class Foreign(nn.Module):
    """Somebody else's network, made to behave as ours do: a logit for each class."""

    classes: list[str]
    image_size: int
    whole: bool
    class_count: int | None = None  # picks the logits out of several outputs
    gives_probabilities = False

    def __init__(self, network: nn.Module, normalise: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.normalise = normalise

    def forward(self, images: Tensor) -> Tensor:
        scores = self.raw(images, self.class_count)
        is_binary = scores.shape[1] == 1  # a single score is that of class 1, against class 0
        if self.gives_probabilities:
            if is_binary:
                scores = torch.cat([1 - scores, scores], 1)
            return (scores + torch.finfo(scores.dtype).tiny).log()
        if is_binary:
            return F.pad(scores, [1, 0])  # the softmax of (0, z) gives class 1 sigmoid(z)
        return scores

    def train(self, mode: bool = True) -> Self:
        """Only ever ask the network for its own `eval`: its `train` may start a training run."""
        self.training = mode
        if not mode:
            self.network.eval()
        return self

    def raw(self, images: Tensor, class_count: int | None = None) -> Tensor:
        """The network's own outputs."""
        return call(self.network, self.normalise(images), class_count)

    @torch.no_grad()
    def probe(self, size: int) -> int:
        """Find out whether it ends in a softmax or a sigmoid. Returns its number of classes."""
        colours = torch.tensor(list(product([0, 0.8], repeat=3)))  # eight that are far apart
        noise = 0.2 * torch.rand(3, size, size, generator=seeded(0))
        images = (colours[:, :, None, None] + noise).to(device_of(self))
        with evaluating(self):
            scores = torch.cat([self.raw(pair, self.class_count) for pair in images.split(2)])
            largest_error = (scores.sum(1) - 1).abs().max()
            sum_to_1 = scores.shape[1] > 1 and largest_error < SUM_TOLERANCE
            if from_0_to_1(scores) and not sum_to_1:
                # These are sigmoids, or logits that happen to be small. On pixels from -20 to 20,
                # logits would grow.
                scores = self.raw(40 * images - 20)
        self.gives_probabilities = from_0_to_1(scores)
        return max(scores.shape[1], 2)


def from_0_to_1(scores: Tensor) -> bool:
    return scores.equal(scores.clamp(0, 1))


# Building the network


def load_source(source: str) -> tuple[object, Declared]:
    """Whatever a --model gives, and what its source says about it."""
    failed = f"--model {source} failed"

    function_and_argument = re.fullmatch(r"(.+?:\w+)(?:=(.*))?", source)
    if function_and_argument:
        name, argument = function_and_argument.groups()
        function = backbones.find_function(name)
        with blaming(failed):
            network = function(argument) if argument else function()
        return network, {}

    if source.endswith(".pt2") and os.path.isfile(source):
        extra_files = {"about.json": "{}"}  # torch fills this in, if our `export` wrote the file
        with blaming(failed):
            program = torch.export.load(source, extra_files=extra_files)
        return program, json.loads(extra_files["about.json"])

    if source.startswith("timm/"):
        config = backbones.timm_config(source)
        if not config.num_classes:
            raise Refusal(f"{source} has no classifier: train one with --arch {source} --freeze")
        if config.num_classes == IMAGENET_CLASS_COUNT:
            classes = imagenet_classes()
        else:
            classes = wordnet_ids(config.num_classes)
        with blaming(failed):
            network = backbones.timm_model(source, config.input_size[-1])
        return network, {"classes": classes or None}

    raise Refusal(f"--model {source} must be MODULE:FUNCTION, timm/NAME or a .pt2 file")


def declared_by_graph(graph: torch.fx.Graph, source: str) -> Declared:
    """An exported graph knows the shape of its input. Any side that is fixed is an int."""
    first_input = graph.find_nodes(op="placeholder")[0]
    example = first_input.meta.get("val")
    if example is None:
        return {}
    batch_size, *_, size = example.shape
    if isinstance(batch_size, int):
        remedy = "export it with dynamic_shapes=[{0: torch.export.Dim.AUTO}], on two images"
        raise Refusal(f"{source} has a fixed batch size of {batch_size}: {remedy}")
    return {"image_size": size} if isinstance(size, int) else {}


def declared_by_timm(module: nn.Module) -> Declared:
    config = getattr(module, "pretrained_cfg", None)
    if not config:
        return {}
    about = Declared(image_size=config["input_size"][-1], crop=config.get("crop_pct") or 1.0)
    about["whole"] = config.get("crop_mode") == "squash"
    if config.get("label_names"):
        about["classes"] = config["label_names"]
    return about


def declared_by_hugging_face(module: nn.Module) -> Declared:
    config = getattr(module, "config", None)
    about = Declared()
    id_to_label = getattr(config, "id2label", None) or {}
    names = {int(i): name for i, name in id_to_label.items()}
    if names and names.get(0) != "LABEL_0":  # which is what it has when nobody named the classes
        about["classes"] = [names[i] for i in sorted(names)]
    size = getattr(config, "image_size", None)
    if size:
        about["image_size"] = size
    return about


def declared(network: nn.Module) -> Declared:
    """What a network says of its classes and its input, as timm, Hugging Face and we say it."""
    about = Declared()
    for module in reversed(list(network.modules())):  # the outermost has the last word
        about.update(declared_by_timm(module))
        about.update(declared_by_hugging_face(module))
    if hasattr(network, "classes"):
        about["classes"] = cast(list[str], network.classes)
    if hasattr(network, "image_size"):
        about["image_size"] = cast(int, network.image_size)
    if hasattr(network, "whole"):
        about["whole"] = cast(bool, network.whole)
    return about


def build_network(source: str, device: str) -> tuple[Foreign, Declared]:
    network, from_source = load_source(source)
    if isinstance(network, torch.export.ExportedProgram):
        from torch.export.passes import move_to_device_pass

        network = move_to_device_pass(network, device).module()  # `to` would leave its constants
    if not isinstance(network, nn.Module):
        raise Refusal(f"--model {source} must return an nn.Module, not {type(network).__name__}")

    about = Declared()
    if isinstance(network, torch.fx.GraphModule):
        about.update(declared_by_graph(network.graph, source))
    about.update(from_source)

    # A model of timm's or Hugging Face's gets its size, crop and normalisation together.
    normalise: nn.Module = nn.Identity()
    needs = preparation(network, source)
    if needs:
        normalise = backbones.Normalise(needs.mean, needs.std)
    about.update(declared(network))
    if needs and not hasattr(network, "image_size"):
        about.update(Declared(image_size=needs.size, crop=needs.crop, whole=needs.whole))
    return Foreign(network, normalise).to(device), about


# Finding out what it leaves open


def try_sizes(network: Foreign, sizes: list[int], source: str) -> tuple[int, int]:
    """The first image size on which the network works, and the number of classes that it gives."""
    cause = f"--model {source} fails on images of {some(sizes)} pixels"
    for size in sizes:
        if not isinstance(size, int) or not 1 <= size <= datasets.MAX_IMAGE_SIZE:
            raise Refusal(f"the .image_size of {source} must be one number, not {size!r}")
        try:
            with blaming(cause, "if it needs another size, set its .image_size"):
                return size, network.probe(size)
        except ValueError as error:
            last_error = error
    raise last_error


def natural_order(name: str) -> str:
    """A key that sorts as a person would: in any letter case, and with 2 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.lower())


def assume_classes(data_classes: list[str], output_count: int) -> tuple[list[str], list[str]]:
    """Classes for a network that names none, and a warning if their order is in doubt."""
    numbers = [str(i) for i in range(len(data_classes))]
    if set(data_classes) == set(numbers):
        classes = numbers
        order = "numeric"
    else:
        classes = data_classes
        order = "text"

    in_doubt = sorted(data_classes, key=natural_order) != data_classes
    if output_count == IMAGENET_CLASS_COUNT and not data_classes[0].startswith(FIRST_WORDNET_ID):
        in_doubt = True  # the outputs may be in ImageNet's order, which only WordNet ids sort into
    if not in_doubt:
        return classes, []
    assumption = f"its outputs are taken to be in {order} order ({some(classes)})"
    return classes, [f"{assumption}: set .classes if they are not"]


def open_network(source: str, data_classes: list[str], sizes: list[int], device: str) -> Model:
    """A --model. What it leaves open comes from the data: its classes, and the `sizes` to try."""
    network, about = build_network(source, device)
    classes = about.get("classes")
    own_size = about.get("image_size")
    network.class_count = len(data_classes if classes is None else classes)
    size, output_count = try_sizes(network, [own_size] if own_size else sizes, source)

    warnings = []
    if network.gives_probabilities:
        warnings.append("its outputs look like probabilities, so their logarithms serve as logits")
    has_assumed_order = False
    if classes is None:
        if output_count == IMAGENET_CLASS_COUNT and len(data_classes) != IMAGENET_CLASS_COUNT:
            classes = imagenet_classes()
            size = own_size or IMAGENET_SIZE
            note(f"{source} has 1,000 outputs and no .classes: taking them for ImageNet's")
        else:
            classes, doubts = assume_classes(data_classes, output_count)
            warnings += doubts
            has_assumed_order = True
    if len(classes) != output_count:
        cause = f"--model {source} has {output_count} outputs for {len(classes)} classes"
        raise Refusal(f"{cause}: set its .classes to their names, in order")

    network.classes = [str(name) for name in classes]
    network.image_size = size
    network.whole = about.get("whole", False)
    return Model(
        network,
        network.classes,
        View(size, crop=about.get("crop", 1.0), whole=network.whole),
        warnings=warnings,
        is_normalised=isinstance(network.normalise, backbones.Normalise),
        has_assumed_order=has_assumed_order,
    )
