"""Read a study's data sets, each only once.

A source is a built-in set's name, or the absolute path of the user's own folder or list.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .. import Data, Refusal, datasets
from ..data.own import own_images, score_new_images
from ..data.splitting import BY_IMAGE
from ..saved import DataOptions
from .inputs import Options
from .runs import Run


def is_users(source: str) -> bool:
    """Whether this is a folder or a list, and not a built-in set."""
    return os.path.isabs(source)


class Sources:
    """Calls datasets.py with the study's flags, and keeps what it gives."""

    def __init__(self, args: Options, own: Data | None) -> None:
        self.args = args
        self.own = own  # the caller's `data`, on which runs of --dataset custom were trained
        self.cache: dict[str, Data] = {}

    def read(
        self, source: str, options: DataOptions | None = None, biased_test: bool = False
    ) -> Data:
        """A set as a run with these options read it, but for its limit, and not yet decoded.

        With no options, a folder or a list is only for testing, and so is never split.
        """
        if options is None and is_users(source):
            return self.read_users(source, split_rule=None)

        if options:  # these only matter later, so runs that differ in them share one reading
            options = options | {"limit": None, "grey_bits": None, "whole": None}
        key = repr(("plan", source, options, biased_test))
        if key not in self.cache:
            self.keep(key, source, self.plan(source, options, biased_test))
        return self.cache[key]

    def plan(self, source: str, options: DataOptions | None, biased_test: bool) -> Data:
        if source == datasets.CUSTOM and self.own:  # as in training, its copies are not scored
            data = replace(self.own)
            score_new_images(data, self.args.data_dir, self.args.find_copies)
            return data
        if options is None:
            return datasets.plan(source, self.args.data_dir, biased_test=biased_test)
        return datasets.plan(
            source,
            self.args.data_dir,
            holdout=options["holdout"],
            counter_examples=options["counter_examples"],
            label_noise=options["label_noise"],
            columns=options["columns"],
            images_dir=options["images_dir"],
            find_copies=options["find_copies"],
            split_rule=options["split_rule"],
            biased_test=biased_test,
        )

    def read_for_training(self, source: str) -> Data:
        """A folder or a list, with its training images. It is an error if it has none."""
        return self.read_users(source, split_rule=BY_IMAGE)

    def read_users(self, source: str, split_rule: int | None) -> Data:
        args = self.args
        key = repr(("own_images", source, split_rule))
        if key not in self.cache:
            data = own_images(
                Path(source), args.data_dir, args.columns, args.images_dir, split_rule
            )
            self.keep(key, source, data)
        return self.cache[key]

    def keep(self, key: str, source: str, data: Data) -> None:
        """Put a set in the cache, with the one scale of any deep grey images in it."""
        if is_users(source):
            data.grey_bits = datasets.survey(data.splits().values(), self.args.data_dir)[0]
        self.cache[key] = data

    def recover(self, run: Run, source: str) -> Data | None:
        """The run's data, decoded, if `source` has exactly its images when read as it read them."""
        if source == datasets.CUSTOM:
            if not self.own or self.own.describe()["sha256"] != run.data_record["sha256"]:
                raise Refusal(f"`data` is not what {run.path} was trained and tested on")
            return self.own
        options = datasets.load_options(run.config)
        size = run.data_record["image_size"]
        with suppress(ValueError, OSError):  # what can no longer be read has changed
            # Counting the images is quick, so that comes before decoding them for the checksum.
            count = len(self.read(source, options).train)
            if options["limit"]:
                count = min(count, options["limit"])
            if count != run.data_record["train"]:
                return None

            key = repr(("load", source, options, size))
            if key not in self.cache:
                self.cache[key] = datasets.load(source, self.args.data_dir, size, **options)
            # The retired --zoom changed the pixels, but a built-in set itself never changes.
            was_zoomed = run.config.get("zoom") and not is_users(source)
            if was_zoomed or self.cache[key].describe()["sha256"] == run.data_record["sha256"]:
                return self.cache[key]
        return None
