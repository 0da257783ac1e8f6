"""Loads TensorFlow Datasets. Only preparing one needs TensorFlow; a cache hit needs neither."""

import contextlib
import difflib
import itertools
import os
import re
import struct
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from normfed.data.arrays import from_arrays
from normfed.data.dataset import Dataset
from normfed.data.labels import abridge
from normfed.data.limits import check_size
from normfed.data.sources import cache, files
from normfed.errors import InputError

_IF_DAMAGED = "If its files are truncated or damaged, delete them and TFDS will prepare it again."


def load(
    name: str, directory: str, train_split: str, test_split: str, client_feature: str
) -> Dataset:
    """Returns the data set, which TFDS first downloads and prepares if it has to."""
    # TFDS's own default, worked out here because importing TFDS takes longer than a cached load.
    directory = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" not in directory:
        directory = os.path.abspath(os.path.expanduser(directory))
    version = metadata.version("tensorflow-datasets")  # it picks the data set's own version
    source = f"tfds {version} {[name, directory, train_split, test_split, client_feature]}"

    arrays = cache.Entry(source, _prepared_files(name, directory)).fetch()
    if arrays is None:
        builder = _prepared_builder(name, directory, client_feature)
        paths = _prepared_files(name, directory)
        entry = cache.Entry(source, paths)
        arrays = _read(builder, train_split, test_split, client_feature)
        if paths:  # otherwise, as in a bucket, a change to the files would go unseen
            entry.store(arrays)

    label_names, client_names = arrays.pop("label_names"), arrays.pop("client_names")
    dataset = from_arrays(**arrays, channel_axis=-1)
    return dataset._replace(
        class_names=_look_up(dataset.class_names, label_names.tolist()),
        client_names=_look_up(dataset.client_names, client_names.tolist()),
    )


def _look_up(values: tuple[str, ...], names: list[str]) -> tuple[str, ...]:
    """Replaces the numbers that a `ClassLabel` feature stores by their names, if it has any."""
    by_number = {str(number): name for number, name in enumerate(names)}
    return tuple(by_number.get(value, value) for value in values)


def _prepared_files(name: str, directory: str) -> list[str]:
    folder = Path(directory, name.partition(":")[0])  # name/config:version
    return list(files.walk(folder)) if os.path.isdir(folder) else []


def _builder(name: str, directory: str) -> Any:
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(name, data_dir=directory)
    except Exception as error:  # TFDS has no one type for a bad name, nor for bad files
        known = tfds.list_builders(with_community_datasets=False)
        base = re.split("[/:]", name)[0]
        if _prepared_files(name, directory):
            raise InputError(
                f"TFDS cannot open {name} in {directory}: {_summary(error)}\n{_IF_DAMAGED}"
            ) from error
        if base in known:
            configs = list(tfds.builder_cls(base).builder_configs)
            detail = f"Its configs are: {abridge(configs, 20)}." if configs else _summary(error)
            raise InputError(
                f"data.name={name!r} is no variant of TFDS's {base}. {detail}"
            ) from error
        close = difflib.get_close_matches(base.lower(), ["digits", *known])
        raise InputError(
            f"data.name={name!r} is not digits, an existing path or a TFDS data set."
            + (f" Similar names: {', '.join(close)}." if close else "")
        ) from error


def _prepared_builder(name: str, directory: str, client_feature: str) -> Any:
    import filelock

    builder = _builder(name, directory)
    keys = _feature_keys(builder, client_feature)  # before a download that would be of no use
    if builder.is_prepared():
        return builder
    try:
        import tensorflow as tf
    except ImportError:
        raise InputError(
            f"{name} is not prepared in {directory} (data.directory), and preparing it needs "
            'TensorFlow. In the normfed folder, run: pip install ".[tensorflow]"'
        ) from None
    # A RuntimeError means that the caller has already started TensorFlow, with their own devices.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
    if None in builder.info.features[keys["x"]].shape:
        logging.warning("%s can be used only if all its images turn out to be of one size.", name)
    try:
        # The jobs of a sweep or of several hosts start together; one prepares and the rest wait.
        lock = os.path.join(directory, f".{builder.name}.lock")
        with contextlib.nullcontext() if "://" in directory else filelock.FileLock(lock):
            builder.download_and_prepare()
    except Exception as error:  # each data set runs its own code here, and may raise anything
        raise InputError(
            f"TFDS could not download and prepare {name}: {_summary(error)}\n"
            f"Check the network and {directory}, or prepare it on another machine and set "
            "data.directory to a copy; or set data.name to local files."
        ) from error
    return _builder(name, directory)  # afresh, since another job may have done the preparing


def _feature_keys(builder: Any, client_feature: str) -> dict[str, str]:
    """Returns the names of the features that serve as `x`, `y` and, if asked for, `client`."""
    import tensorflow_datasets as tfds

    info = builder.info
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    tensors = {k: f for k, f in features.items() if isinstance(f, tfds.features.Tensor)}
    scalars = [key for key, feature in tensors.items() if feature.shape == ()]
    images = [k for k, f in features.items() if isinstance(f, tfds.features.Image)]
    labels = [k for k, f in features.items() if isinstance(f, tfds.features.ClassLabel)]
    supervised = info.supervised_keys or (None, None)

    def pick(preferred: list[Any], allowed: list[str], candidates: list[str]) -> str:
        for key in [*preferred, *(candidates if len(candidates) == 1 else [])]:
            if key in allowed:
                return key
        raise InputError(
            f"data.name={builder.name!r} does not have one image and one label. "
            f"Its features are: {abridge(features, 20)}."
        )

    keys = {
        "x": pick([supervised[0], "image"], [*images, *(tensors.keys() - scalars)], images),
        "y": pick([supervised[1], "label"], scalars, labels),
    }
    if client_feature:
        if client_feature not in scalars:
            raise InputError(
                f"data.client_feature={client_feature!r} is not one of: {', '.join(scalars)}."
            )
        keys["client"] = client_feature
    return keys


def _read(
    builder: Any, train_split: str, test_split: str, client_feature: str
) -> dict[str, np.ndarray]:
    keys = _feature_keys(builder, client_feature)
    named = {files.split_of(split): split for split in builder.info.splits}
    splits = {"train": train_split or named.get("train", "train")}
    if test_split := test_split or named.get("test") or named.get("validation", ""):
        splits["test"] = test_split
    sizes = {role: _split_size(builder, role, split) for role, split in splits.items()}

    label_names = getattr(builder.info.features[keys["y"]], "names", [])
    client_names = (
        getattr(builder.info.features[keys["client"]], "names", []) if client_feature else []
    )
    arrays = {
        "label_names": np.array(label_names, str),
        "client_names": np.array(client_names, str),
    }
    for role, split in splits.items():
        logging.info("Decoding %d examples of %s, split %s.", sizes[role], builder.name, split)
        columns: dict[str, list[Any]] = {column: [] for column in keys}
        for example in _examples(builder, split):
            x = example[keys["x"]]
            if not columns["x"]:
                check_size(x.nbytes * sum(sizes.values()), f"{builder.name} (data.train_split)")
            elif x.shape != columns["x"][0].shape:
                raise InputError(
                    f"The images of {builder.name} differ in size: {columns['x'][0].shape} and "
                    f"{x.shape}. Resize them to one size and save them as an .npz."
                )
            for column, key in keys.items():
                columns[column].append(example[key])
        arrays |= {f"{column}_{role}": np.array(values) for column, values in columns.items()}
        if label_names and arrays[f"y_{role}"].min() < 0:
            raise InputError(
                f"Split {split!r} of {builder.name} has examples without a label. "
                f"Set data.{role}_split to another of: {', '.join(builder.info.splits)}."
            )
    return arrays


def _split_size(builder: Any, role: str, split: str) -> int:
    try:
        size = builder.info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        size = 0
    if not size:
        raise InputError(
            f"data.{role}_split={split!r} selects no examples of {builder.name}. Use one of: "
            f"{', '.join(builder.info.splits)}; or a slice such as 'train[:10%]'."
        )
    return size


def _examples(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    import tensorflow_datasets as tfds

    info = builder.info
    try:
        if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            yield from builder.as_data_source(split)
            return
        for shard in info.splits[split].file_instructions:
            records = itertools.islice(_tfrecords(shard.filename), shard.skip, None)
            for _ in range(shard.take):
                yield info.features.deserialize_example_np(next(records))
    except Exception as error:  # from the file system, protobuf or an image decoder
        raise InputError(
            f"Cannot read {builder.data_dir}: {_summary(error)}\n{_IF_DAMAGED}"
        ) from error


def _tfrecords(path: str) -> Iterator[bytes]:
    """Yields records until it fails. TFDS needs TensorFlow to read this, its default format."""
    from etils import epath

    with epath.Path(path).open("rb") as file:
        while True:
            (length,) = struct.unpack("<Q4x", file.read(12))  # 4x: a checksum
            yield struct.unpack(f"{length}s4x", file.read(length + 4))[0]


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
