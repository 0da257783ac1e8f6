"""Reads the examples that `--evaluate` scores a run on, which are not those that it trained on.

- Without `data.name`, or with the run's own data under any path, they are the run's test split,
  which gives its logged score.
- Of the run's table, sorted or with more rows, they are the rows that it did not train on, if its
  own file is still in place.
- Of other data they are the test split, or all of it if it has only one part. LEAF's files and TFDS
  are split as for training.
"""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np
from absl import logging

from normfed import data
from normfed.config.fields import Value
from normfed.config.settings import Settings
from normfed.data import new_examples
from normfed.data.dataset import select
from normfed.errors import InputError
from normfed.experiment.data import RunData, divide, source

_PLACE = "data.name", "data.directory"
# These describe the run's own files, and may not fit others.
_OF_THE_FILES = "data.train_split", "data.test_split", "data.client_feature"
FIELDS = (*_PLACE, *_OF_THE_FILES, "data.channel_axis", "data.target", "data.sequence_length")


def read(
    settings: Settings, changes: Mapping[str, Value], form: new_examples.Form, fingerprint: str
) -> data.Split:
    """The test examples of the data that `changes` name, for the run with this `fingerprint`."""
    changed = {name for name, value in changes.items() if value != settings[name]}
    if "data.sequence_length" in changed:
        raise InputError("--evaluate takes data.sequence_length from each run. Leave it out.")
    there = settings | {name: changes[name] for name in changed & {*_PLACE}}
    is_other_part = bool(changed & {"data.train_split", "data.test_split"})
    if not is_other_part and (own := _own_data(there, form, fingerprint)):
        _check_targets(settings, changes)
        logging.info("%s is the run's own data, so its test split is scored.", there.data.name)
        return own.held_out["test"]

    other = settings | dict.fromkeys(_OF_THE_FILES if "data.name" in changes else (), "") | changes
    owners = other.data.client_feature or settings.data.client_feature
    split = new_examples.read(form=form, text_clients=owners, **source(other))
    if not changed:
        raise InputError(
            f"{settings.data.name} is not the data that the run trained on, so its test split is "
            "not known. To score it as new data, give it another path in --config.data.name."
        )
    if "columns" in (form.encoding or {}) and (own := _own_data(settings, form, fingerprint)):
        return _without_seen_rows(split, own, other.data.name)
    return split


def _own_data(settings: Settings, form: new_examples.Form, fingerprint: str) -> RunData | None:
    """The run's splits, if that is what `settings` name. A copy in another format counts too."""
    with _quietly():
        try:
            dataset = data.load(**source(dataclasses.replace(settings, encoding=form.encoding)))
        except InputError as error:
            public = settings.privacy.public_data
            if (
                public
                and repr(public) in str(error)
                and not os.path.exists(os.path.expanduser(public))
            ):
                raise InputError(
                    f"Without privacy.public_data={public!r}, the run's own data cannot be told "
                    "from new data. Put it back, or call result.evaluate."
                ) from error
            return None
        return divide(settings, dataset) if data.fingerprint(dataset) == fingerprint else None


def _check_targets(settings: Settings, changes: Mapping[str, Value]) -> None:
    from normfed.data.tables.header import key  # pandas is slow to import.

    own, asked = settings.data.target, str(changes.get("data.target", settings.data.target))
    if set(map(key, asked.split(","))) != set(map(key, own.split(","))):
        raise InputError(
            f"The run predicts {own!r} of this table, not data.target={asked!r}. Leave it out."
        )


def _without_seen_rows(split: data.Split, own: RunData, name: str) -> data.Split:
    """Leaves out the run's training rows from a table that is its own, sorted or added to."""
    seen, tested = collections.Counter(_keys(own.train)), collections.Counter[bytes]()
    for part, examples in own.held_out.items():
        (tested if part == "test" else seen).update(_keys(examples))
    keys = _keys(split)
    found = collections.Counter(keys)
    # The rows of a coarse table agree with those of any other by nature.
    is_fine = len(seen) > 0.9 * seen.total()
    if found != seen + tested and not (is_fine and 2 * (found & seen).total() > seen.total()):
        return split
    is_new = np.zeros(len(keys), bool)
    for position, key in enumerate(keys):
        is_new[position] = seen[key] <= 0
        seen[key] -= 1
    if not is_new.any():
        logging.warning("%s has only rows that the run trained on.", name)
        return split
    logging.warning("Leaving out %d rows of %s that the run trained on.", (~is_new).sum(), name)
    return select(split, is_new)


def _keys(split: data.Split) -> list[bytes]:
    return [x.tobytes() + y.tobytes() for x, y in zip(split.x, split.y, strict=True)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What loading says of a split or a column would mislead, if the data is not the run's."""
    level = logging.get_absl_logger().level
    logging.get_absl_logger().setLevel("ERROR")
    try:
        yield
    finally:
        logging.get_absl_logger().setLevel(level)
