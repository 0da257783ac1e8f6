"""What the readers share: the names that people give to splits, and which files to ignore."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "desktop.ini", "icon\r", "thumbs.db"}


def words(name: str) -> list[str]:
    """Splits `x_train`, `trainX` or `Train Set` into lower-case words."""
    return re.split(r"[-_ ]", re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower())


def split_of(name: str) -> str | None:
    """Returns `train`, `test` or `validation` if a word of `name` stands for one of them."""
    return next((_SPLITS[word] for word in words(name) if word in _SPLITS), None)


def best_names(split: str, names: Iterable[str]) -> list[str]:
    """Returns the names that stand most exactly for `split`. Several mean that it is ambiguous.

    For `train`, the name `train` itself is best. Next comes a synonym such as `Training`, and
    last a longer name such as `train_extra`.
    """
    ranks = {n: (n != split, len(words(n)) > 1) for n in names if split_of(n) == split}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def train_and_test(found: dict[str, T]) -> dict[str, T]:
    """Keeps the keys `*_train` and `*_test`. Without the latter, `*_validation` becomes them."""
    test = "test" if found.keys() & {"x_test", "y_test"} else "validation"
    return {k.replace(test, "test"): v for k, v in found.items() if k.endswith(("train", test))}


def with_test(arrays: dict[str, T]) -> dict[str, T]:
    """Lets the keys `*_train` serve as `*_test` too, unless there is an `x_test`."""
    if "x_test" in arrays:
        return arrays
    return arrays | {key.replace("train", "test"): value for key, value in arrays.items()}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden and system files."""
    with os.scandir(folder) as listing:
        kept = [e for e in listing if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def walk(folder: str | Path, depth: float = math.inf) -> Iterator[str]:
    """Yields the path of each file up to `depth` folders further down, in `entries`' order."""
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif depth:
            yield from walk(entry.path, depth - 1)
