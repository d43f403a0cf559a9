"""All that evaluate.py takes from the toolkit."""

from functools import partial

from ..data.own import own_images, score_new_images
from ..data.splitting import untested_classes
from . import Study, evaluate
from .cues_alone import cues_alone_test
from .decoders import shortcuts_test
from .errors import errors_test
from .export import export, timm_weights
from .foreign import add_foreign_models
from .frozen import share_frozen_networks
from .imagenet import shape_bias_test, wordnet_ids
from .leads import leads_test
from .page import write_page
from .predictions import predict_or_export
from .reliance import masks_path, reliance, reliance_test
from .runs import describe_models
from .unseen import keep_new_images
from .verdicts import verdicts

__all__ = [
    "add_foreign_models",
    "describe_models",
    "export",
    "keep_new_images",
    "more_tests",
    "own_images",
    "predict_or_export",
    "reliance",
    "score_new_images",
    "share_frozen_networks",
    "timm_weights",
    "untested_classes",
    "verdicts",
    "wordnet_ids",
    "write_page",
]


def more_tests(study: Study, shifts: dict[str, str]) -> dict[str, evaluate.Tests]:
    """For some choices of --tests, the tests that follow evaluate.py's own."""
    tests: dict[str, evaluate.Tests] = {
        "accuracy": {"leads": leads_test, "errors": errors_test},
        "reliance": {},
        "shortcuts": {"shortcuts": shortcuts_test},
        "ood": {},
        "texture": {"shape bias": shape_bias_test},
    }
    cues = ["border", "colours"]
    if masks_path(study):
        cues.append("masks")
    for cue in cues:
        tests["reliance"][f"reliance on {cue}"] = partial(reliance_test, cue=cue)
    for choice in ("accuracy", "reliance"):  # their verdicts must be read with this
        tests[choice]["the cues alone"] = cues_alone_test
    for shift, name in shifts.items():
        tests["ood"][f"leads on {shift}"] = partial(leads_test, shift=shift, name=name)
        tests["ood"][f"errors on {shift}"] = partial(errors_test, shift=shift, name=name)
    return tests
