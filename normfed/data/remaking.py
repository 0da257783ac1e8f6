"""Fits a data set that the user made to what a run needs of it."""

import dataclasses

from normfed.config.rules import CURRENT, Rules
from normfed.data import sources
from normfed.data.dataset import Dataset, Encoding
from normfed.data.options import Options
from normfed.data.public import FIELD, adopt, check_apart
from normfed.data.unseen import set_apart
from normfed.errors import InputError


def remade(
    dataset: Dataset,
    labels: str | None,
    rules: Rules,
    encoding: Encoding | None,
    public: str,
    unseen: str = "",
) -> Dataset:
    """Returns the data set as `load` would have made it with these arguments.

    Labels that the user named stay. One that was built or changed by hand is not read again.
    """
    remake = dataset.remake
    changes: dict[str, object] = {}
    if remake is None and unseen:
        dataset = set_apart(dataset, unseen)
    if remake is not None:
        if unseen or dataset.unseen:
            changes["unseen"] = unseen
        labels = remake.keywords["labels"] or labels
        if labels not in (None, dataset.labels):
            changes["labels"] = labels
        if rules != CURRENT:
            changes |= {"rules": rules, "encoding": encoding}
        if public and remake.func is sources.load:
            return remake(**changes | {"labels": labels, "public": public})
    if not public:
        return remake(**changes) if remake is not None and changes else dataset

    if remake is not None:
        axis = remake.keywords["channel_axis"]
        examples = sources.load_public(
            public, Options(labels=labels, rules=rules, channel_axis=axis)
        )
        encoding = examples.encoding or {}
        dataset = remake(labels=examples.labels, rules=rules, encoding=encoding, unseen=unseen)
    elif dataset.encoding:
        raise InputError(
            f"{FIELD} cannot be fitted to a data set that was changed after it was read. Pass it "
            "as data.load or data.from_arrays gave it."
        )
    else:
        dataset = dataclasses.replace(dataset, labels=labels or dataset.labels)
        axis = -1 if dataset.train.x.ndim in (3, 5) else None
        options = Options(labels=dataset.labels, rules=rules, channel_axis=axis, encoding={})
        examples = sources.load_public(public, options)
    dataset = adopt(dataset, examples)
    check_apart(dataset)
    return dataset
