"""A published ImageNet model, for evaluate.py's --model. It needs `pip install timm`.

python evaluate.py --model benchmarks/imagenet_model.py:resnet50 --tests texture
"""

import timm
from torch import nn
from torchvision.transforms import Normalize


def resnet50() -> nn.Module:
    network = timm.create_model("resnet50.a1_in1k", pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    return nn.Sequential(Normalize(config["mean"], config["std"]), network)
