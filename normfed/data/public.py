"""Lets public examples decide what a private run may not learn from its clients' data.

With `privacy.public_data`, that file alone decides the classes, the scaling, a vocabulary and a
regression's scale. Examples of any other class are left out. A public table needs no clients, and
also decides the columns, categories, fills and kind of task; a column that it lacks is no feature.
Each client chooses its test rows from its own rows alone.

Without it, a private run uses only what is fixed:

- A table's columns, a vocabulary and a regression's scale are refused.
- The scaling may be that of pixels from 0..255 to [-1, 1], of float images of about unit size, of
  pretrained weights, or `none`.
- The classes are those that the source lists, as `digits`, TFDS and class folders do. Others must
  be numbered from 0 or 1 without a gap, with none held by one client alone; their count is then
  taken for public.

The training data itself is refused as public data, and a run does not resume with other public
data. A stored private run that was fitted to its clients opens and predicts, but is not trained
further.
"""

import collections
import dataclasses

import numpy as np
from absl import logging

from normfed.data import groups, unseen
from normfed.data.dataset import Dataset, Split, select
from normfed.data.labels import abridge
from normfed.errors import InputError

FIELD = "privacy.public_data"


def adopt(dataset: Dataset, public: Dataset) -> Dataset:
    """Returns a data set of arrays with the training split and the outputs of `public`."""
    ours, theirs = dataset.train, public.train
    if _describe(dataset) != _describe(public):
        raise InputError(
            f"{FIELD} has {_describe(public)}, but the clients have {_describe(dataset)}. Save "
            "both alike."
        )
    train, test, names = ours, dataset.test, public.class_names
    apart = dataset.unseen
    if dataset.classes_listed and dataset.labels == "classes":
        names = dataset.class_names
        theirs = theirs._replace(y=_places(public.class_names, names)[theirs.y])
    elif dataset.labels == "classes":
        train, test = (_of_known_classes(split, dataset, names) for split in (train, test))
        apart = apart and unseen.of_classes(apart, dataset.class_names, names)
    elif dataset.num_classes > public.num_classes:
        raise InputError(
            f"The clients' ids run up to {dataset.num_classes - 1}, but those of {FIELD}, which "
            f"decide the model's size, only to {public.num_classes - 1}. Add an example with the "
            "largest id that may occur."
        )
    return dataclasses.replace(
        dataset,
        train=train,
        test=test,
        class_names=names,
        encoding=dataset.encoding and dataset.encoding | {"public": True},
        public=Split(theirs.x, theirs.y),
        classes_listed=True,
        unseen=apart,
    )


def check_apart(dataset: Dataset) -> None:
    """Refuses public examples that are the training data, in whatever file and order."""
    if dataset.public is None or dataset.public.x.shape[1:] != dataset.train.x.shape[1:]:
        return
    public, train, test = (
        collections.Counter(groups.hashes(split.x).tolist())
        for split in (dataset.public, dataset.train, dataset.test)
    )
    # A large coarse table holds all the rows of a small one by nature, but then others besides.
    if train <= public and (len(train) > 0.9 * train.total() or public <= train + test):
        raise not_public()


def not_public() -> InputError:
    return InputError(
        f"{FIELD} is the training data itself, so what is fitted to it would give the clients "
        "away. Name examples that belong to no client."
    )


def _describe(dataset: Dataset) -> str:
    """What two data sets must agree in, for one model and one scaling to serve both."""
    x, y = dataset.train.x, dataset.train.y
    if dataset.inputs == "tokens":
        examples = "text" if dataset.encoding else "token ids"
    elif dataset.inputs == "table":
        examples = f"rows of {x.shape[1]} numbers"
    else:
        examples = f"{x.dtype} examples of shape {('any',) * (x.ndim - 2) + x.shape[-1:]}"
    width = f"{y[0].size} " if dataset.labels in ("flags", "numbers") else ""
    return f"{examples} with {width}{dataset.labels}".replace("'", "")


def _places(names: tuple[str, ...], known: tuple[str, ...]) -> np.ndarray:
    place = {name: i for i, name in enumerate(known)}
    return np.array([place.get(name, -1) for name in names], np.int32)


def _of_known_classes(split: Split, dataset: Dataset, known: tuple[str, ...]) -> Split:
    """Numbers the classes as `known` does, and leaves out the examples of any other."""
    y = _places(dataset.class_names, known)[split.y]
    if (y >= 0).all():
        return split._replace(y=y)
    unknown = abridge(dataset.class_names[i] for i in np.unique(split.y[y < 0]))
    if (y < 0).mean() > 0.5:
        raise InputError(
            f"{FIELD} decides the classes, and lacks those of most examples: {unknown}. Give it "
            "an example of each."
        )
    logging.warning(
        "Leaving out %d examples of classes not in %s: %s.", (y < 0).sum(), FIELD, unknown
    )
    return select(split._replace(y=y), y >= 0)
