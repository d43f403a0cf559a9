"""Networks for evaluate.py's --model.

python evaluate.py runs/mine --model ShapeNet=benchmarks/models.py:shape_net=runs/mine
"""

import sys
from pathlib import Path

from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import inbiased


def shape_net(run: str) -> nn.Module:
    return inbiased.load_model(run, "shape")


def ensemble(run: str) -> nn.Module:
    return inbiased.load_model(run, "ensemble")
