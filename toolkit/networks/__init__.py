"""Networks that are not a script's own, and pretrained starts. The scripts use these names."""

from .backbones import Normalise, backbone, load_weights
from .fine_tuning import fine_tune, preset

__all__ = ["Normalise", "backbone", "fine_tune", "load_weights", "preset"]
