"""Hand a trained model on: as a .pt2 file, or as weights for timm."""

import copy
import json
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from .. import Refusal, blaming, datasets
from ..networks.backbones import Attending, Backbone, is_timm, timm_config, timm_model


def export(model: nn.Module, file: str | Path) -> None:
    """Write what `load_model` gave as a .pt2 file, with its classes and input in about.json."""
    whole = getattr(model, "whole", False)
    about = {"classes": model.classes, "image_size": model.image_size, "whole": whole}
    size = cast(int, model.image_size)
    example = torch.zeros(2, 3, size, size)
    with blaming("torch cannot export this model"):
        model = copy.deepcopy(model).cpu().eval()
        model.to(memory_format=torch.contiguous_format)
        any_batch_size = [{0: torch.export.Dim.AUTO}]
        program = torch.export.export(model, (example,), dynamic_shapes=any_batch_size)
    with datasets.replacing(Path(file)) as opened:
        torch.export.save(program, opened, extra_files={"about.json": json.dumps(about)})


def timm_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of a run with --arch timm/NAME, for timm's model with as many classes."""
    backbones = [module for module in model.modules() if isinstance(module, Backbone)]
    if len(backbones) != 1 or not is_timm(backbones[0].arch):
        raise Refusal("this is not one network that was trained with --arch timm/NAME")
    backbone = backbones[0]
    if isinstance(backbone, Attending):
        raise Refusal("this model pools its patches in a way that timm's cannot: use `export`")

    # Our last linear layer becomes timm's head. A distilled model has two heads, and gets it twice.
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = linear_layers[-1]
    named = timm_config(backbone.arch).classifier
    head_names = [named] if isinstance(named, str) else list(named or ())
    weights = backbone.network.state_dict()
    for name in head_names:
        weights.update(head.state_dict(prefix=f"{name}."))

    # Check that timm's own model takes them.
    size = cast(int, model.image_size)
    theirs = timm_model(backbone.arch, size, pretrained=False, num_classes=len(head.weight))
    with blaming("this timm model has another kind of head", "export the run"):
        theirs.load_state_dict(weights)
    return {key: tensor.contiguous() for key, tensor in weights.items()}
