"""Sorts the files of a download into its splits, by the names that Hugging Face gives them."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from absl import logging

from normfed.data.labels import abridge
from normfed.data.sources import files
from normfed.errors import InputError

_SHARD = re.compile(r"[-_.](\d+)-of-(\d+).*")
_SYNONYMS = {"dev": "validation", "eval": "test", "evaluation": "test"}


def by_split(root: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of `train`, and of `test` and `validation` if there are any, in their order."""
    by_name, folders = collections.defaultdict(list), set()
    for path in sorted(paths, key=_counting_order):
        above = path.relative_to(root).parts[:-1]
        name = _split_name(path, above)
        by_name[name].append(path)
        folders.add("/".join(part for part in above if _plain(part) != name) or ".")
    if len(folders) > 1 and any(by_name):
        raise InputError(
            f"{root} has splits in several folders: {abridge(sorted(folders))}. Point data.name at "
            "one of them."
        )
    if len(by_name) == 1:
        return {"train": next(iter(by_name.values()))}
    found = {
        split: [path for name in files.best_names(split, by_name) for path in by_name[name]]
        for split in ("train", "test", "validation")
    }
    if not found["train"]:
        raise InputError(
            f"{root} has no file or folder named train among: "
            f"{abridge(path.relative_to(root) for path in paths)}. Rename one, or point data.name "
            "at one file."
        )
    return {split: own for split, own in found.items() if own}


def check_complete(paths: Sequence[Path]) -> None:
    """A name such as train-00001-of-00004 says how many files there should be."""
    shards = collections.Counter(
        (path.parent / path.stem[: found.start()], int(found[2]))
        for path in paths
        if (found := _SHARD.search(path.stem))
    )
    for (stem, expected), count in shards.items():
        if count > expected:
            raise InputError(f"{stem} has {count} files of {expected}. Delete the copies.")
        if count < expected:
            logging.warning("Only %d of the %d files of %s are there.", count, expected, stem)


def _split_name(path: Path, above: Sequence[str]) -> str:
    """The file's name if that stands for a split, or else its folder's, as in train/0.parquet."""
    names = [_plain(name) for name in (*above, _SHARD.sub("", path.stem))]
    names = [name for name in names if files.split_of(name)]
    if len({files.split_of(name) for name in names if len(files.words(name)) == 1}) > 1:
        raise InputError(f"{path} and its folder are named after different splits. Rename one.")
    return names[-1] if names else ""


def _plain(name: str) -> str:
    words = files.words(re.sub(r"[\d.=]+", " ", name))
    return "_".join(_SYNONYMS.get(word, word) for word in words if word)


def _counting_order(path: Path) -> list[str]:
    """Puts train-2 before train-10."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]
