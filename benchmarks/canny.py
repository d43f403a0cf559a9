"""InBiaseD with another edge function: scikit-image's Canny. The flags are inbiased.py's.

python benchmarks/canny.py --dataset colored-mnist-both --preset fast --out runs/canny
"""

import sys
from pathlib import Path

import numpy as np
import torch
from skimage import color, feature
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import datasets
import inbiased


def canny(images: Tensor) -> Tensor:
    greys = color.rgb2gray(images.detach().cpu().numpy(), channel_axis=1)
    edges = np.stack([feature.canny(grey, mode="nearest") for grey in greys])
    return torch.from_numpy(edges).to(images)[:, None].repeat(1, 3, 1, 1)


if __name__ == "__main__":
    with datasets.command_line(tf32=True):
        args = inbiased.parse_args()
        datasets.print_result(inbiased.train(args, edges=canny), args)
