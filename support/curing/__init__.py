"""What cure.py stands on: its images, its stored features, its run folders and its report.

These are the names that the script uses.
"""

from ..shortcuts.objects import VIT
from ..training.command import command_line
from ..training.flags import add_data_flags, at_least
from ..training.saved import read_saved, restore
from .command import complete_flags, open_outputs, progress, write_run
from .images import Images, read_images
from .report import write_report
from .results import Fitted, Results, Trial, summarise
from .store import FeatureStore

__all__ = [
    "VIT",
    "FeatureStore",
    "Fitted",
    "Images",
    "Results",
    "Trial",
    "add_data_flags",
    "at_least",
    "command_line",
    "complete_flags",
    "open_outputs",
    "progress",
    "read_images",
    "read_saved",
    "restore",
    "summarise",
    "write_report",
    "write_run",
]
