"""A wrapper for the user to paste, if a --model does not say what it takes and gives.

A network's config only suggests values here, since it may have outlived a fine-tuning.
"""

import re

from torch import nn

from . import Json

NEEDED = "image_size", "classes"
MOST_CLASSES_SHOWN = 50
TEMPLATE = """--model {source} has no {missing}, and a guess could give a wrong score. \
Save this as wrapper.py, make each marked line say how the network was trained, and give \
--model wrapper.py:Wrapper

{imports}
from torch import nn
from torchvision.transforms import Normalize


class Wrapper(nn.Module):
    image_size = {size}  # CHECK: pixels a side
    classes = {classes}  # CHECK: the name of each output, in order

    def __init__(self):
        super().__init__()
        self.network = {build}
        self.normalise = Normalize(mean={mean}, std={std})  # CHECK: 0 and 1 for none

    def forward(self, images):  # RGB in [0, 1]
        return self.network(self.normalise({pixels}))
"""


def suggestions(network: nn.Module) -> Json:
    """What its parts say, and their timm or Hugging Face configs. The outermost counts most."""
    found: Json = {}
    for module in reversed(list(network.modules())):
        timm = getattr(module, "pretrained_cfg", None) or {}
        hub = getattr(module, "config", None)
        labels = getattr(hub, "id2label", None) or {}
        own = {
            "image_size": timm.get("input_size", [getattr(hub, "image_size", None)])[-1],
            "classes": timm.get("label_names") or [labels[i] for i in sorted(labels, key=int)],
            "mean": timm.get("mean"),
            "std": timm.get("std"),
        }
        found |= {key: value for key, value in own.items() if value}
        found |= {key: getattr(module, key) for key in NEEDED if hasattr(module, key)}
    return found


def how_to_build(source: str, function: re.Match[str] | None, device: str) -> tuple[str, str]:
    """An import, and the expression that gives the network."""
    if not function:
        imports = "import torch\nfrom torch.export.passes import move_to_device_pass"
        return imports, f"move_to_device_pass(torch.export.load({source!r}), {device!r}).module()"
    place, _, name = function[1].rpartition(":")
    argument = repr(function[2]) if function[2] else ""
    if place.endswith(".py"):
        return "import runpy", f"runpy.run_path({place!r})[{name!r}]({argument})"
    return f"from {place} import {name}", f"{name}({argument})"


def ask_for_a_wrapper(
    source: str, function: re.Match[str] | None, network: nn.Module, about: Json, device: str
) -> str:
    """`function` has the parts of FILE.py:FUNCTION, and `about` what the network does say."""
    known = suggestions(network)
    classes = known.pop("classes", None)
    if isinstance(classes, list) and len(classes) <= MOST_CLASSES_SHOWN:
        known["classes"] = classes
    shown = {key: repr(value) for key, value in known.items()}
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    is_grey = first is not None and first.in_channels == 1
    imports, build = how_to_build(source, function, device)
    return TEMPLATE.format(
        source=source,
        missing=" or ".join(f".{key}" for key in NEEDED if key not in about),
        imports=imports,
        size=shown.get("image_size", "..."),
        classes=shown.get("classes", "..."),
        build=build,
        mean=shown.get("mean", "..."),
        std=shown.get("std", "..."),
        pixels="images.mean(1, keepdim=True)" if is_grey else "images",
    )
