"""An optional extra for a user's own photographs, which stands on the four files.

    data/       lists, other layouts of folders, the splits that we make, copies and masks
    networks/   timm's networks and the user's own; freezing
    shortcuts/  what finds a cue, for diagnose.py
    reports/    what is added to evaluate.py's results: verdicts, reliance, other models, HTML
    curing/     cure.py's images, stored features and report

It is private: the public names are in the scripts' `__all__`. Its files take datasets.py from here,
with its commonest names, since that file is `noshortcuts.datasets` once it is installed.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "toolkit":
    import datasets
    from datasets import Data, Refusal, Split, View, blaming, note, seeded, some
else:
    from .. import datasets
    from ..datasets import Data, Refusal, Split, View, blaming, note, seeded, some

__all__ = ["datasets", "Data", "Refusal", "Split", "View", "blaming", "note", "seeded", "some"]
