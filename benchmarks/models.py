"""Networks for evaluate.py's --model.

python evaluate.py --model benchmarks/models.py:resnet50 --tests texture
python evaluate.py runs/mine --model ShapeNet=benchmarks/models.py:shape_net=runs/mine
"""

import sys
from pathlib import Path

from torch import nn
from torchvision.transforms import Normalize

sys.path.insert(0, str(Path(__file__).parents[1]))
import inbiased


def resnet50() -> nn.Module:
    """A published model with its normalisation inside. `--model timm/NAME` does the same."""
    import timm

    network = timm.create_model("resnet50.a1_in1k", pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    return nn.Sequential(Normalize(config["mean"], config["std"]), network)


def shape_net(run: str) -> nn.Module:
    return inbiased.load_model(run, "shape")


def ensemble(run: str) -> nn.Module:
    return inbiased.load_model(run, "ensemble")
