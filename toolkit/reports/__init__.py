"""What the toolkit adds to evaluate.py's results. That file comes in through `extras`.

Its files take evaluate.py from here, with its commonest names, since that file is
`noshortcuts.evaluate` once it is installed.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "toolkit.reports":
    import evaluate
    from evaluate import (
        Charts,
        Figures,
        GalleryRow,
        Json,
        Model,
        Outputs,
        Paragraphs,
        Run,
        Study,
        TestSet,
    )
else:
    from ... import evaluate
    from ...evaluate import (
        Charts,
        Figures,
        GalleryRow,
        Json,
        Model,
        Outputs,
        Paragraphs,
        Run,
        Study,
        TestSet,
    )

__all__ = [
    "evaluate",
    "Charts",
    "Figures",
    "GalleryRow",
    "Json",
    "Model",
    "Outputs",
    "Paragraphs",
    "Run",
    "Study",
    "TestSet",
]
