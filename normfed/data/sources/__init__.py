"""Finds the reader for `data.name`. A reader returns the arguments of `from_arrays`."""

import os
import re
from pathlib import Path
from typing import Any

from absl import logging

from normfed.data.arrays import from_arrays
from normfed.data.dataset import LABELS, Dataset, Encoding
from normfed.data.labels import abridge
from normfed.data.options import DEFAULT_LENGTH, Options
from normfed.data.sources import digits, files, idx, images, leaf, npz, tfds, writers
from normfed.errors import InputError, look_up
from normfed.rules import CURRENT, Rules

_TABLE = re.compile(r"\.(csv|tsv|tab|parquet|pq|xlsx|xlsm|xls)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)
_WITH_CLIENT_FEATURE = "tables, IDX files and TFDS"


def load(
    name: str | os.PathLike[str],
    *,
    directory: str = "",
    train_split: str = "",
    test_split: str = "",
    client_feature: str = "",
    channel_axis: int | None = None,
    target: str = "",
    labels: str | None = None,
    sequence_length: int = DEFAULT_LENGTH,
    resize: int = 0,
    hold_out: bool = True,
    drop: str = "",
    keep: str = "",
    group: str = "",
    public: str | os.PathLike[str] = "",
    rules: Rules = CURRENT,
    encoding: Encoding | None = None,
) -> Dataset:
    """Loads a data set into memory.

    Args:
      name: `digits`; the path of a table, of an `.npz`, or of a folder of IDX files, of class
        folders, of LEAF's JSON files or of a training and a test table; or, if no such path
        exists, a TFDS name such as `emnist/letters`.
      directory: TFDS's data directory, if not its default.
      train_split: a TFDS split such as `train[:10%]`; by default `train`.
      test_split: likewise; by default `test`, else the validation split, else a hold-out.
      client_feature: the TFDS feature that holds each example's client id, or a table's
        comma-separated columns that do. For IDX files, `writer` or the path of an `.npz` of ids.
      channel_axis: for `.npz` and IDX files; see `from_arrays`.
      target: a table's column to predict, or for flags and numbers several, comma-separated. For
        tokens, it is the column with the text.
      labels: `classes`, `flags`, `numbers`, `tokens` or `arrays`; see `from_arrays`. By default
        it is judged from the data, and `Dataset.labels` tells the result.
      sequence_length: the characters in a row, where text is cut into rows.
      resize: the side to which a folder's images are brought, if they differ in size or are larger.
        Other images stay as they are, because a run resizes each batch on the device.
      hold_out: if false, an `.npz` or a folder of images or IDX files with only one split is all
        test data, as is wanted for evaluating a trained model.
      drop: a table's comma-separated columns to leave out.
      keep: those to use although they look like ids.
      group: a table's column whose rows stay on one side of every split.
      public: a source of public examples, which alone decide the classes, a table's columns and a
        text's vocabulary. They become `Dataset.public`.
      rules: those of a stored run.
      encoding: that of a stored run, by which a table or a text is then read.
    """
    name = os.fspath(name)
    look_up("labels", labels or "classes", dict.fromkeys(LABELS))
    columns = {"target": target, "drop": drop, "keep": keep, "group": group}
    options = Options(
        target=target,
        client_feature=client_feature,
        labels=labels,
        sequence_length=sequence_length,
        drop=drop,
        keep=keep,
        group=group,
        public=Path(public).expanduser() if public else None,
        rules=rules,
        encoding=encoding,
        channel_axis=channel_axis,
        resize=resize,
        hold_out=hold_out,
    )
    if not name or "://" in name:
        raise InputError(f"data.name={name!r} must be digits, a TFDS name or a local path.")
    # An archive may have token ids for any task, which shows only once it is read.
    if labels != "tokens" and not name.lower().endswith(".npz"):
        _refuse_length(name, sequence_length)
    if name != "digits" and not _is_path(name):
        _refuse(name, "tables", **columns)
        _need_classes(name, labels)
        return tfds.load(name, directory, train_split, test_split, client_feature)
    _refuse(name, "TFDS", train_split=train_split, test_split=test_split)
    if name == "digits":
        _refuse(name, "tables", **columns)
        _refuse(name, _WITH_CLIENT_FEATURE, client_feature=client_feature)
        _need_classes(name, labels)
        return digits.load()
    path = Path(os.path.expanduser(name))
    try:
        if tables := find_tables(name, target):
            from normfed.data.tables import examples  # pandas is slow to import.

            _refuse(name, "arrays", channel_axis=channel_axis)
            return examples.load(tables, options)
        _refuse(name, "tables", **columns)
        if path.is_dir():
            return _load_folder(path, options)
        if json_files := leaf.find(path):
            return _load_leaf(path, json_files, options)
        _refuse(name, _WITH_CLIENT_FEATURE, client_feature=client_feature)
        return _load_archive(path, options)
    except OSError as error:
        raise InputError(f"Cannot read data.name={name!r}: {error}") from error


def _refuse(name: object, sources: str, **settings: object) -> None:
    for field, value in settings.items():
        if value:
            raise InputError(
                f"data.{field} is for {sources} only. Leave it empty for data.name={str(name)!r}."
            )


def _refuse_length(name: object, sequence_length: int) -> None:
    if sequence_length != DEFAULT_LENGTH:
        raise InputError(
            f"data.sequence_length={sequence_length} is for text with task.kind=next_token. Leave "
            f"it out for data.name={str(name)!r}, or set that task."
        )


def _need_classes(name: object, labels: str | None) -> None:
    if labels not in (None, "classes"):
        raise InputError(
            f"data.name={str(name)!r} has a class for each example, but the task predicts "
            f"{labels}. Set task.kind=classification, or give a table or an .npz."
        )


def _is_path(name: str) -> bool:
    return (
        os.path.lexists(name)
        or os.path.isabs(name)
        or name.startswith((".", "~"))
        or name.lower().endswith((".npz", ".json"))
        or bool(_TABLE.search(name))
    )


def find_tables(source: str, target: str) -> list[Path]:
    """Returns the table at this path, or a folder's training and test tables; or else nothing."""
    path = Path(os.path.expanduser(source))
    if not path.is_dir():
        is_table = _TABLE.search(path.name) or (
            target and path.suffix.lower() not in (".npz", ".json")
        )
        return [path] if is_table else []
    # Without a target, a table in a folder may be no more than a list of its images.
    names = [entry.name for entry in files.entries(path) if target and _TABLE.search(entry.name)]
    if len(names) <= 1:
        return [path / name for name in names]
    stems = {name: _TABLE.sub("", name) for name in names}
    train, test, validation = (
        [name for name in names if stems[name] in files.best_names(split, stems.values())]
        for split in ("train", "test", "validation")
    )
    used = train + (test or validation)
    if len(train) != 1 or len(used) != 2:
        raise InputError(
            f"{path} has the tables {abridge(names)}. Point data.name at one of them, or name two "
            "train and test."
        )
    if unused := [name for name in names if name not in used]:
        logging.warning("Not using these tables of %s: %s.", path, abridge(unused))
    return [path / name for name in used]


def _load_folder(folder: Path, options: Options) -> Dataset:
    inner = files.subfolders(folder)
    # torchvision keeps its IDX files in MNIST/raw.
    for candidate in [folder, *(path for path in inner if path.name == "raw")]:
        if paths := idx.find(candidate):
            read = {key: idx.read(path) for key, path in paths.items()}
            arrays: dict[str, Any] = writers.with_writers(read, candidate, options.client_feature)
            return _from_arrays(arrays, options)
    if json_files := leaf.find(folder):
        return _load_leaf(folder, json_files, options)
    # Unpacking an archive often puts everything into one more folder.
    if len(inner) == 1 and (
        files.subfolders(inner[0]) or idx.is_in(inner[0]) or leaf.find(inner[0])
    ):
        return _load_folder(inner[0], options)
    if not inner and (tables := [e.name for e in files.entries(folder) if _TABLE.search(e.name)]):
        raise InputError(f"To read {abridge(tables)} in {folder}, set data.target.")
    _refuse(folder, _WITH_CLIENT_FEATURE, client_feature=options.client_feature)
    _need_classes(folder, options.labels)
    return _from_arrays(images.read(folder, options.resize), options._replace(channel_axis=-1))


def _from_arrays(arrays: dict[str, Any], options: Options) -> Dataset:
    if not options.hold_out and "x_test" not in arrays:
        arrays = arrays | {key.replace("train", "test"): value for key, value in arrays.items()}
    return from_arrays(
        **arrays, channel_axis=options.channel_axis, labels=options.labels, rules=options.rules
    )


def _load_leaf(path: Path, json_files: dict[str, list[Path]], options: Options) -> Dataset:
    # FEMNIST's users are its writers, so one config serves it and MNIST by writer.
    if options.client_feature != "writer":
        _refuse(path, _WITH_CLIENT_FEATURE, client_feature=options.client_feature)
    _refuse(path, "arrays", channel_axis=options.channel_axis)
    return leaf.load(json_files, options.labels or "classes", options.sequence_length)


def _load_archive(path: Path, options: Options) -> Dataset:
    arrays = npz.read(path, options.labels != "tokens", needs_training=options.hold_out)
    dataset = _from_arrays(arrays, options)
    if dataset.inputs == "tokens":
        lengths = arrays["x_train"].shape[1], dataset.train.x.shape[1]
        if options.sequence_length not in (DEFAULT_LENGTH, *lengths):
            raise InputError(
                f"data.sequence_length={options.sequence_length} is for text, but {path} brings "
                f"its own rows of {lengths[0]} tokens. Leave it out."
            )
    else:
        _refuse_length(path, options.sequence_length)
    return dataset
