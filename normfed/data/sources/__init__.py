"""Finds the reader for `data.name`. A reader returns the arguments of `from_arrays`."""

import dataclasses
import filecmp
import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from normfed.config.rules import CURRENT, Rules
from normfed.data.arrays import from_arrays
from normfed.data.dataset import LABELS, Dataset, Encoding
from normfed.data.labels import abridge, need_classes
from normfed.data.options import DEFAULT_LENGTH, Options
from normfed.data.public import FIELD, adopt, check_apart, not_public
from normfed.data.sources import digits, files, idx, images, leaf, npz, tfds, writers
from normfed.data.unseen import set_apart
from normfed.errors import InputError, look_up

_TABLE = re.compile(r"\.(csv|tsv|tab|parquet|pq|xlsx|xlsm|xls)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)
_WITH_CLIENT_FEATURE = "tables, Parquet files, IDX files and TFDS"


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
    unseen: str = "",
    deciding: np.ndarray | None = None,
) -> Dataset:
    """Loads a data set into memory.

    Args:
      name: `digits`; the path of a table, of an `.npz`, or of a folder of IDX files, of class
        folders, of LEAF's JSON files or of a training and a test table; that of Parquet files with
        images, or of their folder; or, if no such path exists, a TFDS name such as
        `emnist/letters`.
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
      hold_out: if false, an `.npz`, LEAF's files or a folder of images or IDX files with only one
        split is all test data, as is wanted for evaluating a trained model.
      drop: a table's comma-separated columns to leave out.
      keep: those to use although they look like ids.
      group: a table's column whose rows stay on one side of every split.
      public: a source of public examples, which alone decide the classes, a table's columns and a
        text's vocabulary. They become `Dataset.public`.
      rules: those of a stored run.
      encoding: that of a stored run, by which the examples are then read.
      unseen: the clients to set apart in `Dataset.unseen`, as in `partition.unseen`.
      deciding: the training rows that alone decide a table's columns; by default all.
    """
    name, public = os.fspath(name), os.fspath(public)
    look_up("labels", labels or "classes", dict.fromkeys(LABELS))
    options = Options(
        target=target,
        client_feature=client_feature,
        labels=labels,
        sequence_length=sequence_length,
        drop=drop,
        keep=keep,
        group=group,
        rules=rules,
        encoding=encoding,
        channel_axis=channel_axis,
        resize=resize,
        hold_out=hold_out,
        unseen=unseen,
        deciding=deciding,
    )
    splits = {"directory": directory, "train_split": train_split, "test_split": test_split}
    arguments: dict[str, Any] = options._asdict() | splits | {"public": public}
    if public and _is_same_source(name, public) and not train_split:
        raise not_public()
    try:
        tables = find_tables(name, target) if _is_local(name) else []
        if public and tables:
            options = options._replace(public=_public_table(public, target))
        elif public:
            examples = load_public(public, options, directory)
            options = options._replace(labels=examples.labels, encoding=examples.encoding or {})
        dataset = _read(name, tables, options, **splits)
    except OSError as error:
        raise InputError(f"Cannot read data.name={name!r}: {error}") from error
    if labels is None and dataset.inputs != "tokens":
        _refuse_length(name, sequence_length)
    if public:
        dataset = dataset if tables else adopt(dataset, examples)
        check_apart(dataset)
    if unseen and not dataset.unseen:  # Each client's text is split alone, so it can leave now.
        dataset = set_apart(dataset, unseen)
    return dataset.made_by(functools.partial(load, name, **arguments))


def load_public(name: str, options: Options, directory: str = "") -> Dataset:
    """Loads the public examples for data that is no table, and is read with these options."""
    # They need no clients, and no share of them is held out.
    options = options._replace(client_feature="", hold_out=False, unseen="")
    try:
        if not find_parquet_images(name):
            options = options._replace(target="", drop="")
        if _is_local(name) and find_tables(name, ""):
            raise InputError("It is a table, but the clients' data is none. Save both alike.")
        return _read(name, [], options, directory)
    except (InputError, OSError) as error:
        cause = str(error).replace("data.name", FIELD)
        raise InputError(f"Cannot use {FIELD}={name!r}: {cause}") from error


def _public_table(name: str, target: str) -> Path:
    if not (tables := find_tables(name, target)) or not tables[0].is_file():
        raise InputError(f"{FIELD}={name!r} must be a table with the columns of data.name.")
    return tables[0]


def _is_same_source(name: str, other: str) -> bool:
    one, two = (os.path.expanduser(each) for each in (name, other))
    if os.path.isfile(one) and os.path.isfile(two):
        return filecmp.cmp(one, two, shallow=False)
    return os.path.realpath(one) == os.path.realpath(two)


def _read(
    name: str,
    tables: list[Path],
    options: Options,
    directory: str,
    train_split: str = "",
    test_split: str = "",
) -> Dataset:
    if not name or "://" in name:
        raise InputError(f"data.name={name!r} must be digits, a TFDS name or a local path.")
    # An archive may have token ids for any task, which shows only once it is read.
    if options.labels not in (None, "tokens") and not name.lower().endswith(".npz"):
        _refuse_length(name, options.sequence_length)
    if not tables and (paths := find_parquet_images(name)):
        from normfed.data.sources import parquet  # pandas is slow to import.

        _refuse(name, "tables", keep=options.keep, group=options.group)
        _refuse(name, "TFDS", train_split=train_split, test_split=test_split)
        _refuse_channel_axis(name, options)
        return parquet.load(Path(os.path.expanduser(name)), paths, options)
    if not tables:
        columns = {key: getattr(options, key) for key in ("target", "drop", "keep", "group")}
        _refuse(name, "tables", **columns)
    if is_tfds(name):
        return tfds.load(name, directory, train_split, test_split, options)
    _refuse(name, "TFDS", train_split=train_split, test_split=test_split)
    if name == "digits":
        _refuse(name, _WITH_CLIENT_FEATURE, client_feature=options.client_feature)
        need_classes(name, options.labels)
        _refuse_channel_axis(name, options)
        return digits.load()
    if tables:
        from normfed.data.tables import examples  # pandas is slow to import.

        _refuse(name, "arrays", channel_axis=options.channel_axis)
        return examples.load(tables, options)
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _load_folder(path, options)
    if json_files := leaf.find(path):
        return _load_leaf(path, json_files, options)
    _refuse(name, _WITH_CLIENT_FEATURE, client_feature=options.client_feature)
    return _load_archive(path, options)


def _refuse(name: object, sources: str, **settings: object) -> None:
    for field, value in settings.items():
        if value:
            raise InputError(
                f"data.{field} is for {sources} only. Leave it empty for data.name={str(name)!r}."
            )


def _refuse_channel_axis(name: object, options: Options) -> None:
    # Data to test on is read with the options of the run's own, which may have been arrays.
    if options.rules.judge_arrays and options.hold_out:
        _refuse(name, "arrays", channel_axis=options.channel_axis)


def _refuse_length(name: object, sequence_length: int) -> None:
    if sequence_length != DEFAULT_LENGTH:
        raise InputError(
            f"data.sequence_length={sequence_length} is for text with task.kind=next_token. Leave "
            f"it out for data.name={str(name)!r}, or set that task."
        )


def is_tfds(name: str) -> bool:
    return name not in ("", "digits") and not _is_path(name)


def _is_local(name: str) -> bool:
    return name != "digits" and "://" not in name and _is_path(name)


def _is_path(name: str) -> bool:
    return (
        os.path.lexists(name)
        or os.path.isabs(name)
        or name.startswith((".", "~"))
        or name.lower().endswith((".npz", ".json"))
        or bool(_TABLE.search(name))
    )


def find_parquet_images(source: str) -> list[Path]:
    """Returns the Parquet files at this path or below it, if they hold images; or else nothing."""
    if not _is_local(source):
        return []
    path = Path(os.path.expanduser(source))
    # The deepest layout is CONFIGURATION/SPLIT/0000.parquet.
    found = files.walk(path, depth=2) if path.is_dir() else [str(path)]
    paths = [Path(name) for name in found if name.lower().endswith((".parquet", ".pq"))]
    if not paths:
        return []
    from normfed.data.sources import parquet  # pandas is slow to import.

    return paths if any(map(parquet.has_images, paths)) else []


def find_tables(source: str, target: str) -> list[Path]:
    """Returns the table at this path, or a folder's training and test tables; or else nothing."""
    path = Path(os.path.expanduser(source))
    if not path.is_dir():
        is_table = _TABLE.search(path.name) or (
            target and path.suffix.lower() not in (".npz", ".json")
        )
        return [path] if is_table and not find_parquet_images(source) else []
    # Without a target, a table in a folder may be no more than a list of its images.
    names = [entry.name for entry in files.entries(path) if target and _TABLE.search(entry.name)]
    if any(find_parquet_images(str(path / name)) for name in names):
        return []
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
        if paths := idx.find(candidate, options.rules):
            read = {key: idx.read(path) for key, path in paths.items()}
            if options.rules.upright_images:
                sideways = [k for k, p in paths.items() if idx.is_sideways(p) and read[k].ndim > 2]
                read |= {key: read[key].swapaxes(1, 2) for key in sideways}
            arrays = writers.with_writers(read, candidate, options.client_feature)
            if arrays["y_train"].dtype == np.uint8:  # as in MNIST and all its relatives
                options = options._replace(labels=options.labels or "classes")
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
    need_classes(folder, options.labels)
    _refuse_channel_axis(folder, options)
    dataset = _from_arrays(images.read(folder, options.resize), options._replace(channel_axis=-1))
    return dataclasses.replace(dataset, classes_listed=True)


def _from_arrays(arrays: dict[str, Any], options: Options) -> Dataset:
    arrays = arrays if options.hold_out else files.with_test(arrays)
    return from_arrays(
        **arrays,
        channel_axis=options.channel_axis,
        labels=options.labels,
        rules=options.rules,
        encoding=options.encoding,
        unseen=options.unseen,
    )


def _load_leaf(path: Path, json_files: dict[str, list[Path]], options: Options) -> Dataset:
    # FEMNIST's users are its writers, so one config serves it and MNIST by writer.
    if options.client_feature != "writer":
        _refuse(path, _WITH_CLIENT_FEATURE, client_feature=options.client_feature)
    _refuse(path, "arrays", channel_axis=options.channel_axis)
    return leaf.load(json_files, options)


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
