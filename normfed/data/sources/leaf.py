"""Reads the JSON files of LEAF (Caldas et al. 2018), in which FEMNIST and Shakespeare come.

Each file has `user_data`, which maps a user to the lists `x` and `y`. An example is a row of
numbers with its label, or a window of text with the character after it.

Name the folder that has `train/` and `test/`, or one file. The users become natural clients, and
rows of 784 values images of 28x28. Overlapping windows of text that were shuffled are refused,
since the test text would be training text too. The tests use small files in LEAF's layout, and not
its downloads.
"""

import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from normfed.data import limits, tokens
from normfed.data.arrays import from_arrays
from normfed.data.dataset import Dataset, renumbered
from normfed.data.labels import encode
from normfed.data.options import Options
from normfed.data.sources import cache, files
from normfed.errors import InputError

_FEMNIST_SHAPE = 28, 28, 1
_LONGEST_NAME = 256
_KEYS = b'"users"', b'"user_data"', b'"num_samples"', b'"hierarchies"'

_Paths = dict[str, list[Path]]  # the files of each split


class _User(NamedTuple):
    name: str
    x: list[Any]
    y: list[Any]
    where: str
    start: int  # The place of its first example among all those of the split's files.


def find(path: Path) -> _Paths:
    """Returns LEAF's files at `path`, by split; empty if it has none."""
    if not path.is_dir():
        return {"train": [path]} if path.suffix.lower() == ".json" else {}
    inner = {folder.name: folder for folder in files.subfolders(path)}
    found: _Paths = collections.defaultdict(list)
    for split in ("train", "test", "validation"):
        for name in files.best_names(split, inner):
            found[split] += _files_in(inner[name])
    if not found["train"]:
        own = _files_in(path) or (_files_in(inner["all_data"]) if "all_data" in inner else [])
        found.clear()
        for file in own:
            found[files.split_of(file.stem) or "train"].append(file)
        # A folder that holds one split alone is all that there is to train on.
        found["train"] = found["train"] or found.pop("test", []) or found.pop("validation", [])
    if not found["train"]:
        # LEAF's own scripts write into <data set>/data.
        return find(inner["data"]) if "data" in inner else {}
    if found["test"] and found["validation"]:
        logging.warning("Not using the validation files of %s.", path)
    test = found["test"] or found["validation"]
    return {"train": found["train"], **({"test": test} if test else {})}


def load(paths: _Paths, options: Options) -> Dataset:
    """Returns the data set in these files, with each user as a client."""
    everything = [path for split in paths.values() for path in split]
    for path in everything:
        limits.check_text(path.stat().st_size, path)
    if options.labels == "tokens":
        return _load_text(paths, options)
    entry = cache.Entry(f"leaf rows {[p.resolve() for p in everything]}", map(str, everything))
    arrays: dict[str, Any] | None = entry.fetch()
    if arrays is None:
        first = next(_users(paths["train"]), None) if options.labels is None else None
        if first and _is_text(first):
            return _load_text(paths, options)
        arrays = entry.store(_read_numbers(paths))
    rows = arrays.pop("row_train")
    arrays = arrays if options.hold_out else files.with_test(arrays)
    x, y = arrays["x_train"], arrays["y_train"]
    # A sample of FEMNIST's writers may lack many of its 62 classes.
    has_classes = x.shape[1:] == _FEMNIST_SHAPE and y.dtype.kind == "i" and y.ndim == 1
    dataset = from_arrays(
        **arrays,
        channel_axis=-1 if x.ndim == 4 else None,
        labels=options.labels or ("classes" if has_classes else None),
        inputs="table" if x.ndim <= 2 else None,
        rules=options.rules,
        encoding=options.encoding,
        unseen=options.unseen,
    )
    return renumbered(dataset, rows, len(rows))


def _files_in(folder: Path) -> list[Path]:
    """Returns the folder's JSON files, if any of them starts as LEAF's do."""
    paths = [Path(e) for e in files.entries(folder) if e.name.lower().endswith(".json")]
    paths = [path for path in paths if path.is_file()]
    return paths if any(map(_starts_like_leaf, paths)) else []


def _starts_like_leaf(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200).replace(b"\0", b"")  # UTF-16 has a zero beside each letter.
    return any(key in start for key in _KEYS)


def _users(paths: list[Path]) -> Iterator[_User]:
    """Yields each user with examples. Only one file is in memory at a time."""
    count = 0
    for path in paths:
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            if "integer string conversion" in str(error):
                raise InputError(f"{path} has a number with thousands of digits.") from None
            raise InputError(f"{path} is truncated or not JSON ({error}).") from None
        users = content.get("user_data") if isinstance(content, dict) else None
        if not isinstance(users, dict):
            raise InputError(f"{path} is not in LEAF's format: it has no user_data.")
        del content
        starts = {}
        for name, own in users.items():
            starts[name], x = count, own.get("x") if isinstance(own, dict) else None
            count += len(x) if isinstance(x, list) else 0
        for name in sorted(users):
            if len(name) > _LONGEST_NAME:
                raise InputError(
                    f"{path} has a user's name of {len(name):,} characters; the limit is "
                    f"{_LONGEST_NAME}."
                )
            own, where = users.pop(name), f"The user {name!r} in {path}"
            x, y = (own.get(key) if isinstance(own, dict) else None for key in "xy")
            if not isinstance(x, list) or not isinstance(y, list) or len(x) != len(y):
                raise InputError(f"{where} needs lists x and y of one length.")
            if x:
                yield _User(name, x, y, where, starts[name])


def _read_numbers(paths: _Paths) -> dict[str, np.ndarray]:
    arrays, num_bytes = {}, 0
    for split, own in paths.items():
        xs, ys, names, rows = [], [], [], []
        for user in _users(own):
            xs.append(_rows(user))
            if xs[-1].shape[1:] != xs[0].shape[1:]:
                raise InputError(
                    f"{user.where} has examples of shape {xs[-1].shape[1:]}, but the first user "
                    f"has {xs[0].shape[1:]}."
                )
            num_bytes += xs[-1].nbytes
            limits.check_size(num_bytes, own[0].parent)
            _check_labels(user)
            ys += user.y
            names.append(user.name)
            rows.append(user.start + np.arange(len(user.x)))
        if not xs:
            raise InputError(f"No user in {own[0].parent} has any examples.")
        x = np.concatenate(xs)
        is_femnist = x.shape[1:] == (np.prod(_FEMNIST_SHAPE),)
        arrays[f"x_{split}"] = x.reshape(-1, *_FEMNIST_SHAPE) if is_femnist else x
        arrays[f"y_{split}"] = _targets(ys, own[0].parent)
        arrays[f"client_{split}"] = np.repeat(names, [len(x) for x in xs])
        arrays.setdefault("row_train", np.concatenate(rows))  # The training files come first.
    return arrays


def _rows(user: _User) -> np.ndarray:
    if _is_text(user):
        raise InputError(f"{user.where} has text. Set task.kind=next_token.")
    try:
        x = np.array(user.x, np.float64)
    except OverflowError:
        raise InputError(f"{user.where} has a number in x that is too large for a float.") from None
    except (TypeError, ValueError):
        raise InputError(
            f"{user.where} has examples that are not rows of numbers of one length. Of LEAF's data "
            "sets, FEMNIST, Shakespeare and Synthetic can be read."
        ) from None
    # Rows of features keep their precision until they are centred.
    is_table = x.ndim <= 2 and x[0].size != np.prod(_FEMNIST_SHAPE)
    with np.errstate(over="ignore"):
        return x if is_table else x.astype(np.float32)


def _check_labels(user: _User) -> None:
    """NumPy has no type for a huge number, and gives each label the room of the longest."""
    for label in user.y:
        for item in label if isinstance(label, list) else [label]:
            if isinstance(item, int) and not -(2**63) <= item < 2**63:
                raise InputError(f"{user.where} has a label that is too large for 64 bits.")
            if isinstance(item, str) and len(item) > _LONGEST_NAME:
                raise InputError(
                    f"{user.where} has a label of {len(item):,} characters; the limit is "
                    f"{_LONGEST_NAME}."
                )


def _targets(values: Sequence[object], folder: Path) -> np.ndarray:
    try:
        if (y := np.array(values)).dtype != object:
            return y
    except ValueError:
        pass
    raise InputError(f"The lists y in {folder} have missing values, or items of several sizes.")


def _is_text(user: _User) -> bool:
    pairs = zip(user.x, user.y, strict=True)
    return all(isinstance(x, str) and isinstance(y, str) and len(y) == 1 for x, y in pairs)


def _load_text(paths: _Paths, options: Options) -> Dataset:
    passages: dict[str, list[tuple[str, str]]] = {split: [] for split in paths}
    num_windows = 0
    for split, own in paths.items():
        for user in _users(own):
            if not _is_text(user):
                raise InputError(
                    f"{user.where} has no windows of text, each with the next character, which "
                    "task.kind=next_token needs."
                )
            passages[split] += [(text, user.name) for text in _join_windows(user)]
            num_windows += len(user.x)
        if not passages[split]:
            raise InputError(f"No user in {own[0].parent} has any examples.")
    texts = [text for own in passages.values() for text, _ in own]
    if options.rules.keep_copies_together and 2 * len(texts) > num_windows and _overlap(texts):
        raise InputError(
            f"The windows of text in {paths['train'][0].parent} overlap and are out of order, so "
            "the test text would be training text too. Keep each user's windows in their order, as "
            "LEAF's preprocess.sh does with -s niid."
        )
    codes, names = encode({split: np.array([n for _, n in own]) for split, own in passages.items()})
    coded = {
        split: [(text, int(code)) for (text, _), code in zip(own, codes[split], strict=True)]
        for split, own in passages.items()
    }
    return tokens.from_texts(
        coded["train"],
        coded.get("test", [] if options.hold_out else coded["train"]),
        names,
        options.sequence_length,
        rules=options.rules,
        encoding=options.encoding,
    )


def _overlap(texts: list[str]) -> bool:
    """Whether many of the passages go on where another one begins."""
    half = max(1, min(len(texts[0]) // 2, 40))
    starts, some = {text[:half] for text in texts}, texts[:: 1 + len(texts) // 1000]
    overlaps = sum(any(t[i : i + half] in starts for i in range(1, half + 1)) for t in some)
    return overlaps > len(some) / 4


def _join_windows(user: _User) -> list[str]:
    """Restores the text from windows that slide by one character, so that each occurs only once."""
    passages: list[list[str]] = []
    expected = None
    for window, after in zip(user.x, user.y, strict=True):
        if window != expected:
            # Some editions start each line with a window of spaces, which stands for no context.
            passages.append([window if window.strip() else " "])
        passages[-1].append(after)
        expected = window[1:] + after
    return ["".join(parts) for parts in passages]
