"""What a training loop stands on. These are the names that the scripts use."""

from .backbones import Normalise, backbone, load_weights, saved_arch
from .command import train_command
from .devices import accelerate, first_process_first, place
from .flags import add_shared_flags, at_least, complete_flags, preset_row, pretrained_preset
from .freezing import freeze, head_boost, train_mode
from .inputs import Inputs, load_options, prepare
from .loader import Batch, Loader
from .run import Run, earlier_result
from .saved import Metrics, Result, read_saved, restore
from .schedules import epoch_count, scale_learning_rates
from .scoring import accuracy

__all__ = [
    "Batch",
    "Inputs",
    "Loader",
    "Metrics",
    "Normalise",
    "Result",
    "Run",
    "accelerate",
    "accuracy",
    "add_shared_flags",
    "at_least",
    "backbone",
    "complete_flags",
    "earlier_result",
    "epoch_count",
    "first_process_first",
    "freeze",
    "head_boost",
    "load_options",
    "load_weights",
    "place",
    "prepare",
    "preset_row",
    "pretrained_preset",
    "read_saved",
    "restore",
    "saved_arch",
    "scale_learning_rates",
    "train_command",
    "train_mode",
]
