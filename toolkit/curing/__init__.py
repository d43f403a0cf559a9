"""What cure.py stands on: its images, its stored features, its run folders and its report.

These are the names that the script uses.
"""

from ..shortcuts.objects import VIT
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
    "complete_flags",
    "open_outputs",
    "progress",
    "read_images",
    "summarise",
    "write_report",
    "write_run",
]
