"""Ask whether the test images can tell a cheat from an honest model at all.

They cannot if the cues alone, which hardly show the object, get nearly all of them right.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .. import Data
from ..shortcuts.cues import cue_beliefs
from . import Charts, Paragraphs, Study, TestSet, evaluate
from .unseen import dataset_for_training

MOST_IMAGES = 1000  # to which the cue model is fitted


def training_set(study: Study) -> Data | None:
    """The first run's own or, for any other model, that of --dataset if it has one."""
    run = study.models()[0].run
    if run and run.data:
        return run.data
    data = dataset_for_training(study)
    return data if data and not data.random_split else None


def answers_by_cues(study: Study, test: TestSet) -> Tensor:
    """If there are no training images that can be read, the test images are cross-validated."""
    view = study.models()[0].view
    images = test.images[view]
    data = training_set(study)
    if data is not None:
        with suppress(ValueError, OSError):
            train = data.train.at_most(MOST_IMAGES)
            source = f"training images of {study.args.dataset}"
            seen = evaluate.decode(study, train, source, data.grey_bits)[view]
            beliefs = cue_beliefs(replace(train, images=seen), len(data.classes), images)
            label_of_output = torch.tensor(evaluate.match(data.classes, test.classes))
            return label_of_output[beliefs[len(train) :].argmax(1)]
    split = replace(test.split, images=images, pictures=torch.arange(len(images)))
    return cue_beliefs(split, len(test.classes)).argmax(1)


def cues_alone_test(study: Study, charts: Charts) -> Paragraphs:
    """It has no section. Nothing is measured where there is no test set, or it has one class."""
    if "cues_alone" in study.results or not study.results.keys() & {"accuracy", "reliance"}:
        return []
    test = evaluate.sample(study)
    labels = test.split.labels
    if len(labels.unique()) > 1:
        answers = answers_by_cues(study, test)
        study.results["cues_alone"] = {
            "images": len(labels),
            "right": int((answers == labels).sum()),
            "balanced": evaluate.accuracy(answers, labels)["balanced"],
            "classes": len(labels.unique()),
        }
    return []
