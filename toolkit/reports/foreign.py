"""Open a --model: a network that our scripts did not train.

timm/NAME gets timm's own preparation. Any other network takes RGB in [0, 1], and has `.image_size`
and `.classes`. Nothing about it is guessed.
"""

import json
import os
import re
from collections.abc import Mapping
from itertools import product
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Refusal, View, blaming, datasets, seeded
from ..networks import backbones
from . import Json, Model, Study, evaluate
from .imagenet import IMAGENET_CLASS_COUNT, imagenet_classes, wordnet_ids
from .wrapper import NEEDED, ask_for_a_wrapper

SUM_TOLERANCE = 0.02  # outputs that sum to within this of 1 may be from a softmax
FUNCTION = re.compile(r"(.+?:\w+)(?:=(.*))?")  # FILE.py:FUNCTION, and any argument


def find_scores(output: object, image_count: int, class_count: int | None) -> Tensor:
    """Take the scores out of a tuple, a dict or an object with `.logits`.

    Of several tensors with a row for each image, one with a column for each class is preferred.
    """
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    parts = output if isinstance(output, tuple | list) else [output]

    matrices = []
    for part in parts:
        if isinstance(part, Tensor) and part.ndim > 0 and len(part) == image_count:
            matrices.append(part.reshape(image_count, -1))
    if not matrices:
        raise Refusal(f"the model returns a {type(output).__name__} with no logits in it")
    for matrix in matrices:
        if matrix.shape[1] == class_count:
            return matrix
    return matrices[0]


class Foreign(nn.Module):
    """Somebody else's network, made to behave as ours do: a logit for each class."""

    gives_probabilities = False

    def __init__(self, network: nn.Module, about: Json, normalise: nn.Module | None = None) -> None:
        super().__init__()
        self.network = network
        self.normalise = normalise or nn.Identity()
        self.classes = [str(name) for name in about["classes"]]
        self.image_size = about["image_size"]
        self.whole = bool(about.get("whole"))

    def forward(self, images: Tensor) -> Tensor:
        scores = self.raw(images)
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

    def raw(self, images: Tensor) -> Tensor:
        """The network's own outputs, as a matrix."""
        output = self.network(self.normalise(images))
        return find_scores(output, len(images), len(self.classes)).float()

    @torch.no_grad()
    def probe(self) -> int:
        """Find out whether it ends in a softmax or a sigmoid. Returns its number of classes."""
        colours = torch.tensor(list(product([0, 0.8], repeat=3)))  # eight that are far apart
        noise = 0.2 * torch.rand(3, self.image_size, self.image_size, generator=seeded(0))
        images = (colours[:, :, None, None] + noise).to(evaluate.device_of(self))
        images = images.to(evaluate.precision_of(self))
        with evaluate.evaluating(self):
            scores = torch.cat([self.raw(pair) for pair in images.split(2)])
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


def open_timm(source: str, device: str) -> Model:
    config = backbones.timm_config(source)
    if not config.num_classes:
        raise Refusal(f"{source} has no classifier: train one with --arch {source} --freeze")
    if config.num_classes == IMAGENET_CLASS_COUNT:
        classes = config.label_names or imagenet_classes()
    else:
        classes = config.label_names or wordnet_ids(config.num_classes)
    if not classes:
        raise Refusal(f"timm does not name the classes of {source}: wrap it, and set .classes")
    size = config.input_size[-1]
    view = View(size, crop=config.crop_pct or 1.0, whole=config.crop_mode == "squash")
    about = {"classes": classes, "image_size": size, "whole": view.whole}
    normalise = backbones.Normalise(config.mean, config.std)
    network = Foreign(backbones.timm_model(source, size), about, normalise)
    datasets.place(network, device, source)
    return Model(network, network.classes, view)


def load_export(source: str, device: str) -> tuple[nn.Module, Json]:
    from torch.export.passes import move_to_device_pass

    extra_files = {"about.json": "{}"}  # torch fills this in, if our `export` wrote the file
    with blaming(f"--model {source} failed"):
        program = torch.export.load(source, extra_files=extra_files)
    network = move_to_device_pass(program, device).module()  # `to` would leave its constants
    return network, json.loads(extra_files["about.json"])


def call_function(name: str, argument: str | None) -> tuple[nn.Module, Json]:
    function = backbones.find_function(name)
    with blaming(f"--model {name} failed"):
        network = function(argument) if argument else function()
    if not isinstance(network, nn.Module):
        raise Refusal(f"--model {name} must return an nn.Module, not {type(network).__name__}")
    keys = *NEEDED, "whole"
    return network, {key: getattr(network, key) for key in keys if hasattr(network, key)}


def open_network(source: str, device: str) -> Model:
    function = FUNCTION.fullmatch(source)
    if function:
        module, about = call_function(function[1], function[2])
    elif source.endswith(".pt2") and os.path.isfile(source):
        module, about = load_export(source, device)
    elif source.startswith("timm/"):
        return open_timm(source, device)
    else:
        raise Refusal(f"--model {source} must be MODULE:FUNCTION, timm/NAME or a .pt2 file")

    if not about.keys() >= set(NEEDED):
        raise Refusal(ask_for_a_wrapper(source, function, module, about, device))
    size = about["image_size"]
    if not isinstance(size, int) or not 1 <= size <= datasets.MAX_IMAGE_SIZE:
        raise Refusal(f"the .image_size of {source} must be one number, not {size!r}")
    if not isinstance(about["classes"], list | tuple | range | np.ndarray):
        raise Refusal(f"the .classes of {source} must be a list of its outputs' names, in order")

    network = Foreign(module, about).to(device)
    remedy = "it must take RGB in [0, 1] at its .image_size, and any number of images at once"
    with blaming(f"--model {source} fails on N x 3 x {size} x {size}", remedy):
        output_count = network.probe()
    if output_count != len(network.classes):
        cause = f"--model {source} has {output_count} outputs for {len(network.classes)} classes"
        raise Refusal(f"{cause}: set its .classes to their names, in order")
    return Model(network, network.classes, View(size, whole=network.whole))


def name_and_source(text: str) -> tuple[str, str]:
    """The parts of --model [NAME=]SOURCE. With no name, the source serves as one."""
    named = re.fullmatch(r"([^:=]+)=(.+)", text)
    is_path = os.path.exists(text.partition(":")[0])  # such as lr=0.1/mine.py
    if named and not is_path:
        return named[1], named[2]
    return text, text


def add_foreign_models(study: Study) -> None:
    """Add a row for each --model."""
    study.results["normalised"] = []
    for text in study.args.model:
        name, source = name_and_source(text)
        if name in study.rows and name != source:
            raise Refusal(f"two models are named {name}: give one another name")
        model = open_network(source, study.args.device)
        study.rows[name] = [model]
        if isinstance(model.network.normalise, backbones.Normalise):
            study.results["normalised"].append(name)
        if model.network.gives_probabilities:
            doubt = "its outputs look like probabilities, so their logarithms serve as logits"
            study.warn(f"{name}: {doubt}")
