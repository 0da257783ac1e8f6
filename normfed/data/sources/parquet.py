"""Reads Parquet files that hold encoded images, as data sets come from Hugging Face.

- Name one file, or the folder that has them, such as a download with `data/train-*.parquet`. The
  name of a file or of its folder says which split it is. A download with several configurations
  needs the folder of one.
- The test split is `test` if that has labels, else `validation`, else a fixed fifth is held out.
  Other splits are left out with a warning.
- The image column holds bytes, or records with `bytes`. Of several, the one named `image` or `img`
  is used, unless `data.drop` names it. Images are decoded as those of class folders are, a few at
  a time, and are then cached.
- `data.target` is by default `label`, `labels`, or the only column of class labels. It may hold
  classes or numbers; several columns are flags or numbers. `data.client_feature` names the columns
  that say whose each image is.
- Where the files list the names of a column's classes, these name the labels or the clients, and
  the labels keep their numbers.
- A row without a label is left out with a warning. The label -1 means none, unless the files list
  no classes and the training split has it too.
"""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from absl import logging

from normfed.data import limits
from normfed.data.arrays import from_arrays
from normfed.data.dataset import Dataset, renumbered
from normfed.data.labels import abridge, need_classes
from normfed.data.options import Options
from normfed.data.sources import cache, files, images, shards
from normfed.data.tables import header, splitting
from normfed.errors import InputError

_POINTER = b"version https://git-lfs"
_ROWS_AT_ONCE, _BUFFER_BYTES = 16, 2**20

_Names = dict[str, list[str]]  # By column, the names of its classes.


def has_images(path: Path) -> bool:
    """Whether this file has a column of images. Of a damaged one, a reader will say so."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise InputError(f"{path} is only Git's pointer to the file. Run: git lfs pull")
    with contextlib.suppress(InputError):
        return bool(_image_columns(path))
    return False


class _Part(NamedTuple):
    """The labels and clients of a split's rows, by file and row from 1, and which have a label."""

    paths: list[Path]
    rows: pd.DataFrame
    labelled: np.ndarray


def load(root: Path, paths: Sequence[Path], options: Options) -> Dataset:
    """Returns the data set in these files, which are `root` or lie below it."""
    splits = shards.by_split(root, paths)
    first = splits["train"][0]
    image, names = _image_column(first, options.drop), _class_names(first)
    targets, owners = _find_columns(first, names, options)
    listed = [] if targets[1:] else names.get(targets[0], [])
    if listed:
        need_classes(root, options.labels)
    parts = _train_and_test(splits, targets, owners, names)
    used = [path for part in parts.values() for path in part.paths]
    if unused := [path.relative_to(root) for path in paths if path not in used]:
        logging.warning("Not using these files of %s: %s.", root, abridge(unused))
    shards.check_complete(used)

    arrays: dict[str, Any] = {}
    for split, (_, rows, labelled) in parts.items():
        y = np.array([rows[name][labelled].tolist() for name in targets]).T
        arrays[f"y_{split}"] = y if targets[1:] else y[:, 0]
        if owners and set(owners) <= set(rows):
            arrays[f"client_{split}"] = _clients(rows[owners][labelled], names)
    wanted = np.concatenate([part.labelled for part in parts.values()])
    x = np.split(_decoded(root, used, wanted, image, options.resize), [len(arrays["y_train"])])
    arrays |= {f"x_{split}": own for split, own in zip(parts, x, strict=False)}
    dataset = from_arrays(
        **(arrays if options.hold_out else files.with_test(arrays)),
        channel_axis=-1,
        labels="classes" if listed else options.labels,
        rules=options.rules,
        encoding=options.encoding,
        unseen=options.unseen,
    )
    kept = parts["train"].labelled
    dataset = renumbered(dataset, np.flatnonzero(kept), len(kept))
    if listed:
        found = tuple(listed[int(number)] for number in dataset.class_names)
        return dataclasses.replace(
            dataset, class_names=found, classes_listed=len(found) == len(listed)
        )
    are_columns = dataset.labels != "classes"
    return dataclasses.replace(dataset, class_names=tuple(targets)) if are_columns else dataset


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        # With a buffer, pyarrow reads a column page by page, however large its row group is.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{path} is truncated, damaged or not Parquet ({cause}). Download it again."
        ) from error


def _cells(path: Path, column: str) -> Iterator[bytes | None]:
    with _opened(path) as file:
        if column not in file.schema_arrow.names:
            raise InputError(f"{path} lacks the column {column!r}, which holds the images.")
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
            for cell in batch[column].to_pylist():
                yield cell["bytes"] if isinstance(cell, dict) else cell


def _features(path: Path) -> dict[str, dict[str, Any]]:
    """What Hugging Face has noted of each column."""
    with _opened(path) as file:
        noted = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(noted)["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _class_names(path: Path) -> _Names:
    listed = {column: each.get("names") for column, each in _features(path).items()}
    return {column: list(map(str, own)) for column, own in listed.items() if isinstance(own, list)}


def _image_columns(path: Path) -> list[str]:
    def is_image(field: pa.Field) -> bool:
        kind = field.type
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        if "binary" not in str(kind) or pa.types.is_nested(kind):
            return False
        if features.get(field.name, {}).get("_type") == "Image":
            return True
        # Some programs store text as bytes too.
        first = itertools.islice(filter(None, _cells(path, field.name)), _ROWS_AT_ONCE)
        return any(images.is_image(io.BytesIO(cell)) for cell in first)

    features = _features(path)
    with _opened(path) as file:
        schema = file.schema_arrow
    return [field.name for field in schema if is_image(field)]


def _image_column(path: Path, drop: str) -> str:
    found = _image_columns(path)
    dropped = header.find_all(pd.DataFrame(columns=found), drop, "Among the images, data.drop")
    left = [name for name in found if name not in dropped]
    left = [name for name in left if name.lower() in ("image", "img")] or left
    if not left:
        raise InputError(f"{path} has no column of images{' besides data.drop' * bool(drop)}.")
    if len(left) > 1:
        raise InputError(
            f"{path} has several columns of images: {abridge(left)}. Name all but one in data.drop."
        )
    return left[0]


def _find_columns(path: Path, names: _Names, options: Options) -> tuple[list[str], list[str]]:
    """The columns of the targets, and those of the clients."""
    with _opened(path) as file:
        schema = file.schema_arrow
    table = pd.DataFrame(columns=schema.names)
    owners = header.find_all(table, options.client_feature, "data.client_feature")
    targets = header.find_all(table, options.target, "data.target")
    if not targets:
        free = [name for name in schema.names if name not in owners]
        targets = [name for name in free if name.lower() in ("label", "labels")]
        targets = targets or [name for name in free if name in names]
        if len(targets) != 1:
            raise InputError(
                f"Set data.target to the column of {path} to predict: {header.listing(table)}."
            )
    for name in *targets, *owners:
        if pa.types.is_nested(schema.field(name).type) or name in _image_columns(path):
            raise InputError(
                f"The column {name!r} of {path} holds lists, records or images. data.target and "
                "data.client_feature need columns with one name or number in each row."
            )
    return targets, owners


def _train_and_test(
    splits: Mapping[str, list[Path]], targets: list[str], owners: list[str], names: _Names
) -> dict[str, _Part]:
    """The training rows, and those of the first other split that has labels."""
    parts: dict[str, _Part] = {}
    for split, paths in splits.items():
        rows = _read_columns(paths, [*targets, *owners], names)
        labels = rows.reindex(columns=targets)
        missing = labels.isna()
        for name in targets:
            minus_one = labels[name].isin([-1])
            # Without a list of classes, -1 may be a class or a quantity.
            is_foreign = split != "train" and not parts["train"].rows[name].isin([-1]).any()
            is_whole = pd.api.types.infer_dtype(labels[name]) == "integer"
            if name in names or (is_foreign and is_whole) or minus_one.all():
                missing[name] |= minus_one
        labelled = ~missing.any(axis=1).to_numpy()
        if not labelled.any():
            if split == "train":
                raise InputError(f"No row of {paths[0]} has a label in {abridge(targets)}.")
            logging.warning("The %s split has no labels, so it cannot be tested on.", split)
            continue
        if not labelled.all():
            logging.warning("Leaving out %d %s rows without a label.", (~labelled).sum(), split)
        parts["train" if split == "train" else "test"] = _Part(paths, rows, labelled)
        if "test" in parts:
            break
    return parts


def _read_columns(paths: Sequence[Path], columns: list[str], names: _Names) -> pd.DataFrame:
    """Those of the columns that the files have. Their numbers must stand for the same classes."""
    frames, size = {}, 0
    for path in paths:
        with _opened(path) as file:
            there = [name for name in dict.fromkeys(columns) if name in file.schema_arrow.names]
            size += file.metadata.num_rows
            limits.check_table(size, len(columns), path)
            numbers = pd.RangeIndex(1, file.metadata.num_rows + 1)
            rows = frames[str(path)] = pd.DataFrame(
                file.read(there).to_pydict(), numbers, dtype="O"
            )
        for name in names.keys() & there:
            count = len(names[name])
            if _class_names(path).get(name, names[name]) != names[name]:
                raise InputError(
                    f"{path} lists other classes for {name!r} than the first training file does. "
                    "Save all files with one list."
                )
            if len(wrong := rows[name][~rows[name].isin(range(-1, count))].dropna()):
                raise InputError(
                    f"Row {wrong.index[0]} of {path} has {wrong.iloc[0]!r} in the column "
                    f"{name!r}, whose classes are 0 to {count - 1}. Correct it."
                )
    return pd.concat(frames)


def _clients(owners: pd.DataFrame, names: _Names) -> np.ndarray:
    """The name of each row's client, spelled as that of a table's row would be."""

    def text(column: pd.Series) -> pd.Series:
        if column.name in names:
            column = column.map(dict(enumerate(names[str(column.name)])))
        return column.astype(header.TEXT).fillna("").str.strip()

    codes, found = splitting.clients(owners.apply(text), list(owners))
    return np.array(found)[codes]


def _decoded(
    root: Path, paths: Sequence[Path], wanted: np.ndarray, column: str, side: int
) -> np.ndarray:
    """The images in those rows of all these files that are `wanted`."""

    def pictures() -> Iterator[images.Picture]:
        rows = ((path, *each) for path in paths for each in enumerate(_cells(path, column), 1))
        for path, number, content in itertools.compress(rows, wanted):
            if not content:
                raise InputError(
                    f"Row {number} of {path} has no bytes of an image in {column!r}. Remove it, or "
                    "if the file holds only paths, save it with its images embedded."
                )
            yield images.Picture(f"row {number} of {path}", io.BytesIO(content))

    digest = hashlib.sha256(wanted.tobytes()).hexdigest()
    source = f"parquet {[root.resolve(), column, side, digest]}"
    entry = cache.Entry(source, map(os.path.abspath, paths))
    count = int(wanted.sum())
    return (entry.fetch() or entry.store({"x": images.decode_all(root, pictures, count, side)}))[
        "x"
    ]
