"""What the readers share: the names people give to splits, and which files to pass over."""

import os
from collections.abc import Iterator
from pathlib import Path

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "desktop.ini", "icon\r", "thumbs.db"}


def split_of(word: str) -> str | None:
    """Returns `train`, `test` or `validation` if `word` is a name for one of them."""
    return _SPLITS.get(word.lower())


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden and system files."""
    with os.scandir(folder) as listing:
        kept = [e for e in listing if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def walk(folder: str | Path) -> Iterator[str]:
    """Yields the path of each file at any depth, in the order of `entries`."""
    for entry in entries(folder):
        if entry.is_dir():
            yield from walk(entry.path)
        else:
            yield entry.path
