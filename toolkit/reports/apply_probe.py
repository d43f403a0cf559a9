"""Ask whether the test images can tell a cheat from an honest model at all.

They cannot if the cues alone, which hardly show the object, get nearly all of them right.
"""

from contextlib import suppress

import torch
from torch import Tensor

from .. import Data
from ..data.copies import firsts_of
from ..shortcuts.cues import cue_features, cue_model, logistic
from .classes import match
from .results import CuesAlone
from .runs import Model
from .scores import accuracy
from .sources import is_users
from .study import Study
from .testsets import TestSet, decode_for

MOST_IMAGES = 1000  # to which the cue model is fitted


def training_set(study: Study, model: Model) -> Data | None:
    """The run's own or, for any other model, that of --dataset if it has one."""
    dataset = study.args.dataset
    if model.run and model.run.data:
        return model.run.data
    if dataset and is_users(dataset):
        with suppress(ValueError, OSError):
            data = study.sources.read_for_training(dataset)
            return None if data.random_split else data
    return None


def learn_from(data: Data, study: Study, test: TestSet) -> Tensor:
    """What a cue model that is fitted to these training images says, as labels of the test set."""
    model = study.models()[0]
    train = data.train.at_most(MOST_IMAGES)
    source = f"training images of {study.args.dataset}"
    seen = decode_for([model], train, source, study.args.data_dir, data.grey_bits)[model.view]
    classifier = logistic(cue_features(seen), train.labels, len(data.classes))
    label_of_output = torch.tensor(match(data.classes, test.classes))
    return label_of_output[classifier(cue_features(test.images[model.view])).argmax(1)]


def answers_by_cues(study: Study, test: TestSet) -> Tensor:
    """If there are no training images that can be read, the test images are cross-validated."""
    model = study.models()[0]
    data = training_set(study, model)
    if data is not None:
        with suppress(ValueError, OSError):
            return learn_from(data, study, test)
    images = test.images[model.view]
    families = test.split.families
    family = torch.arange(len(images)) if families is None else firsts_of(families)
    return cue_model(images, test.split.labels, len(test.classes), family).argmax(1)


def cues_alone_test(study: Study) -> None:
    """Nothing is measured where there is no test set, or where it has one class."""
    if "cues_alone" in study.results or not study.results.keys() & {"accuracy", "reliance"}:
        return
    test = study.sample()
    labels = test.split.labels
    if len(labels.unique()) < 2:
        return
    answers = answers_by_cues(study, test)
    study.results["cues_alone"] = CuesAlone(
        images=len(labels),
        right=int((answers == labels).sum()),
        balanced=accuracy(answers, labels)["balanced"],
        classes=len(labels.unique()),
    )
