"""What cure.py stands on: its images, its stored features, its run folders and its report.

These are the names that the script uses.
"""

from ..shortcuts.objects import VIT
from .check import SMALL_GAIN, Check, Gain
from .command import complete_flags, open_outputs, turn_to_write, write_run
from .images import Images, read_images
from .report import write_report
from .results import Fitted, Results, Trial, Verdict, summarise
from .rival import hits_of_the_rival
from .store import FeatureStore

__all__ = [
    "SMALL_GAIN",
    "VIT",
    "Check",
    "FeatureStore",
    "Fitted",
    "Gain",
    "Images",
    "Results",
    "Trial",
    "Verdict",
    "complete_flags",
    "hits_of_the_rival",
    "open_outputs",
    "read_images",
    "summarise",
    "turn_to_write",
    "write_report",
    "write_run",
]
