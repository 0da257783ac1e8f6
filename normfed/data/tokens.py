"""Rows of token ids, each position with the next token as its target. The id 0 is padding."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from absl import logging

from normfed.config.rules import CURRENT, Rules
from normfed.data import limits
from normfed.data.dataset import Dataset, Encoding, Split, fifth, ranks, select
from normfed.data.labels import abridge
from normfed.errors import InputError

PADDING_NAME = "<pad>"
UNKNOWN_NAME = "<unknown>"

_Arrays = dict[str, np.ndarray]
# A stretch of text, and the code of the client that it belongs to.
_Passage = tuple[str, int]


def as_ids(key: str, ids: np.ndarray) -> np.ndarray:
    """Returns `ids` as int32, or says why they are no token ids."""
    if ids.dtype.kind not in "iuf" or (ids.dtype.kind == "f" and (ids != np.round(ids)).any()):
        raise InputError(
            f"{key} has type {ids.dtype}, but token ids are whole numbers. For text, give a table "
            "and name its text column in data.target."
        )
    if ids.min() < 0 or ids.max() >= limits.MAX_VOCABULARY:
        raise InputError(
            f"{key} holds ids from {ids.min()} to {ids.max()}. Token ids must be from 1 to below "
            f"{limits.MAX_VOCABULARY:,}, with 0 for padding."
        )
    limits.check_size(8 * ids.size, key)
    return ids.astype(np.int32, copy=False)


def shift(xs: _Arrays) -> tuple[_Arrays, _Arrays]:
    """Returns the rows without their last token, and as their targets without their first."""
    for key, x in xs.items():
        if x.ndim != 2 or x.shape[1] < 2:
            raise InputError(
                f"{key} has shape {x.shape}, but task.kind=next_token needs rows of at least two "
                "token ids."
            )
    ys = {key.replace("x", "y", 1): x[:, 1:] for key, x in xs.items()}
    return {key: x[:, :-1] for key, x in xs.items()}, ys


def with_targets(xs: _Arrays, ys: _Arrays) -> tuple[_Arrays, _Arrays, tuple[str, ...]]:
    """Returns the rows and their targets with padding in the same places, and the ids' names."""
    rows, targets = {}, {}
    for key, x in xs.items():
        y_key = key.replace("x", "y", 1)
        _check_padding(key, x)
        y = as_ids(y_key, ys[y_key])
        if y.shape != x.shape:
            y = _after_each_position(y_key, x, y)
        real = (x != 0) & (y != 0)
        if not real.any():
            raise InputError(f"{key} has no token with another after it; the id 0 is padding.")
        # A token without a target still gives context, unless no target follows in its row.
        needed = np.logical_or.accumulate(real[:, ::-1], axis=1)[:, ::-1]
        rows[key], targets[y_key] = x * needed, y * real
    largest = max(int(ids.max()) for ids in (*rows.values(), *targets.values()))
    return rows, targets, (PADDING_NAME, *map(str, range(1, largest + 1)))


def last_fifth(split: Split) -> tuple[Split, Split]:
    """Returns `(rest, held)`, where `held` is the last fifth of each client's rows."""
    owners = np.zeros(len(split.x), int) if split.client is None else split.client
    rank, size = ranks(owners, np.arange(len(owners)))
    held = rank >= size - fifth(size)
    if not held.any():
        raise InputError("No row can be held out for testing, because each client has only one.")
    return select(split, ~held), select(split, held)


def from_texts(
    train: Sequence[tuple[str, int]],
    test: Sequence[tuple[str, int]],
    client_names: tuple[str, ...],
    length: int,
    *,
    rules: Rules = CURRENT,
    encoding: Encoding | None = None,
    public: Sequence[str] | None = None,
) -> Dataset:
    """Makes rows of characters from passages, each with the code of its client.

    Without `test`, the last fifth of each client's characters is held out. The vocabulary is that
    of a stored `encoding`, or else of the `public` passages, or else of the training text. One
    more id stands for every other character.
    """
    given = [[(clean(text), client) for text, client in split] for split in (train, test)]
    limits.check_size(8 * sum(len(text) for split in given for text, _ in split), "The text")
    train, test = given if test else _split_passages(given[0])
    if encoding and "vocabulary" in encoding:
        encoding = encoding | {"sequence_length": length}
    else:
        deciding = train if rules.vocabulary_from_training else [*given[0], *given[1]]
        texts = [text for text, _ in deciding] if public is None else map(clean, public)
        encoding = {"vocabulary": sorted(set().union(*texts)), "sequence_length": length}
        if rules.vocabulary_from_training or public is not None:
            encoding["unknown"] = True
        if public is not None:
            encoding["public"] = True
    return Dataset(
        _cut(train, encoding, bool(client_names)),
        _cut(test, encoding, bool(client_names)),
        (PADDING_NAME, *encoding["vocabulary"], *[UNKNOWN_NAME] * encoding.get("unknown", 0)),
        client_names,
        "tokens",
        encoding,
        "tokens",
        None if public is None else as_rows(public, encoding),
    )


def as_rows(texts: Iterable[str], encoding: Encoding) -> Split:
    """Cuts new texts into rows, with the vocabulary and the row length of a data set."""
    return _cut([(clean(text), 0) for text in texts], encoding, has_clients=False)


def clean(text: str) -> str:
    """Gives line ends and accented letters one spelling, whichever system wrote them."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def text_ids(texts: Sequence[str], encoding: Encoding) -> list[np.ndarray]:
    """Returns the id of each character: one more than its place in the sorted vocabulary."""
    text = "".join(texts)
    known, points = _code_points("".join(encoding["vocabulary"])), _code_points(text)
    places = np.minimum(np.searchsorted(known, points), len(known) - 1).astype(np.int32)
    if (unknown := known[places] != points).any():
        if not encoding.get("unknown"):
            raise InputError(f"The character {text[unknown.argmax()]!r} is not in the vocabulary.")
        logging.warning(
            "%d of %d characters are not in the vocabulary, and are read as %s: %s.",
            unknown.sum(),
            len(points),
            UNKNOWN_NAME,
            abridge(repr(chr(point)) for point in np.unique(points[unknown])[:9]),
        )
        places[unknown] = len(known)
    return np.split(places + 1, np.cumsum([len(text) for text in texts])[:-1])


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _check_padding(key: str, x: np.ndarray) -> None:
    stretches = (np.diff(x != 0, axis=1, prepend=False) & (x != 0)).sum(axis=1)
    if (stretches > 1).any():
        raise InputError(
            f"Row {stretches.argmax()} of {key} has the id 0 between other tokens, but 0 is "
            "padding. If it is a real token, add 1 to every id."
        )


def _after_each_position(key: str, x: np.ndarray, after_row: np.ndarray) -> np.ndarray:
    if after_row.size != len(x):
        raise InputError(
            f"{key} has shape {after_row.shape}; it needs the next token for each row or for each "
            f"position of {x.shape}. Without it, the targets are taken from the rows."
        )
    y = np.pad(x[:, 1:], [(0, 0), (0, 1)])
    last = x.shape[1] - 1 - (x[:, ::-1] != 0).argmax(axis=1)
    y[np.arange(len(x)), last] = after_row.reshape(-1)
    return y


def _split_passages(passages: Sequence[_Passage]) -> tuple[list[_Passage], list[_Passage]]:
    """Divides the passages so that the second part has the last fifth of each client's targets."""
    passages = [(text, client) for text, client in passages if len(text) > 1]
    owners = np.array([client for _, client in passages], int)
    totals = np.bincount(owners, [len(text) - 1 for text, _ in passages]).astype(int)
    left_to_train = totals - fifth(totals)
    train, test = [], []
    for text, client in passages:
        count = min(left_to_train[client], len(text) - 1)
        left_to_train[client] -= count
        # The last target of the training part is the first input of the test part.
        train.append((text[: count + 1], client))
        test.append((text[count:], client))
    return train, test


def _cut(passages: Iterable[_Passage], encoding: Encoding, has_clients: bool) -> Split:
    """Cuts each passage into rows that do not overlap, and pads the last."""
    length = encoding["sequence_length"]
    if not 2 <= length <= limits.MAX_SEQUENCE_LENGTH:
        raise InputError(
            f"data.sequence_length={length} must be from 2 to {limits.MAX_SEQUENCE_LENGTH:,}."
        )
    passages = [(text, client) for text, client in passages if len(text) > 1]
    if not passages or not encoding["vocabulary"]:
        raise InputError("The text is too short to give both training and test data.")
    counts = [-(-(len(text) - 1) // length) for text, _ in passages]
    limits.check_size(8 * sum(counts) * length, f"The text at data.sequence_length={length}")
    x, y = np.zeros((2, sum(counts) * length), np.int32)
    starts = (np.cumsum(counts) - counts) * length
    for ids, start in zip(text_ids([text for text, _ in passages], encoding), starts, strict=True):
        x[start : start + len(ids) - 1], y[start : start + len(ids) - 1] = ids[:-1], ids[1:]
    owners = np.repeat(np.array([client for _, client in passages], np.int32), counts)
    return Split(x.reshape(-1, length), y.reshape(-1, length), owners if has_clients else None)
