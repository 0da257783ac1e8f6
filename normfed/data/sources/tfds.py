"""Loads a data set of TensorFlow Datasets (TFDS).

TensorFlow is imported only to prepare a data set, and TFDS only if the cache does not have it.

- Any data set with one target works, if it has images of one size or a vector of features.
- `data.directory` is by default `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`.
- A split may be a slice, such as `train[:10%]` or `train+extra`. The test split is by default
  `test`, else `validation`. Beside `train`, a split `train_extra` is used only on request. A sole
  candidate with such a longer name is used with a warning; of several, you must choose.
- EMNIST's images are turned upright, like MNIST's.
- GPUs are hidden from TensorFlow. Prepared TFRecord or ArrayRecord files load without it, and their
  checksums are verified.
- Without a network, TFDS retries for minutes. Point `data.directory` at a prepared copy, or put the
  original files into `downloads/manual/` under it.
- Jobs that prepare a data set together take turns. Without `flock` each prepares a copy, and the
  first is kept.

The tests prepare real MNIST from local files. For `fashion_mnist`, `emnist`, `cifar10`, `cifar100`
and `svhn_cropped` they check only that the features are found. Real downloads and `gs://`
directories have never been run.
"""

import contextlib
import dataclasses
import difflib
import itertools
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
from absl import logging

from normfed.data.arrays import from_arrays
from normfed.data.dataset import Dataset
from normfed.data.labels import abridge, need_classes
from normfed.data.limits import check_size
from normfed.data.options import Options
from normfed.data.sources import cache, files
from normfed.errors import InputError

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

_IF_DAMAGED = "If its files are truncated or damaged, delete them and TFDS will prepare it again."
# TFDS prepares version 1.0.0 in `incomplete.AB12CD_1.0.0`, or formerly `1.0.0.incompleteAB12CD`.
_TEMPORARY = re.compile(r"^incomplete\.|\.incomplete\w+$")


def load(name: str, directory: str, train_split: str, test_split: str, options: Options) -> Dataset:
    """Returns the data set, which TFDS first downloads and prepares if it has to."""
    client_feature = options.client_feature
    # This repeats TFDS's own default, because importing TFDS takes longer than a cached load.
    directory = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" not in directory:
        directory = os.path.abspath(os.path.expanduser(directory))
    # The version of TFDS decides which version of the data set a name stands for.
    version = metadata.version("tensorflow-datasets")
    source = f"tfds {version} {[name, directory, train_split, test_split, client_feature]}"

    arrays: dict[str, Any] | None = cache.Entry(source, _prepared_files(name, directory)).fetch()
    if arrays is None:
        builder = _prepared_builder(name, directory, client_feature, options.labels)
        paths = _prepared_files(name, directory)
        entry = cache.Entry(source, paths)
        arrays = _read(builder, train_split, test_split, client_feature)
        # Files in a bucket are not listed, so the cache could not tell when they change.
        if paths:
            entry.store(arrays)

    label_names, client_names = arrays.pop("label_names"), arrays.pop("client_names")
    if len(label_names):
        need_classes(name, options.labels)
    if options.rules.upright_images and re.split("[/:]", name)[0] == "emnist":
        arrays |= {key: x.swapaxes(1, 2) for key, x in arrays.items() if key.startswith("x_")}
    if options.unseen and len(client_names):  # The user knows the clients by these names.
        arrays |= {key: client_names[a] for key, a in arrays.items() if key.startswith("client_")}
        client_names = client_names[:0]
    dataset = from_arrays(
        **arrays,
        channel_axis=-1 if arrays["x_train"].ndim == 4 else options.channel_axis,
        labels="classes" if len(label_names) else options.labels,
        rules=options.rules,
        encoding=options.encoding,
        unseen=options.unseen,
    )
    return dataclasses.replace(
        dataset,
        class_names=_look_up(dataset.class_names, label_names.tolist()),
        client_names=_look_up(dataset.client_names, client_names.tolist()),
        classes_listed=dataset.num_classes == len(label_names),
    )


def _look_up(values: tuple[str, ...], names: list[str]) -> tuple[str, ...]:
    """Replaces the numbers that a `ClassLabel` feature stores by their names, if it has any."""
    by_number = {str(number): name for number, name in enumerate(names)}
    return tuple(by_number.get(value, value) for value in values)


def _prepared_files(name: str, directory: str) -> list[str]:
    folder = Path(directory, name.partition(":")[0])  # name/config:version
    return list(_finished_files(folder)) if os.path.isdir(folder) else []


def _finished_files(folder: str | Path) -> Iterator[str]:
    """Leaves out what another job is still preparing, since that can vanish at any moment."""
    for entry in files.entries(folder):
        if not _TEMPORARY.search(entry.name):
            yield from _finished_files(entry.path) if entry.is_dir() else [entry.path]


def _builder(name: str, directory: str) -> "DatasetBuilder":
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(name, data_dir=directory)
    except Exception as error:  # TFDS has no one type for a bad name, nor for bad files
        known = tfds.list_builders(with_community_datasets=False)
        base = re.split("[/:]", name)[0]
        if _prepared_files(name, directory):
            raise InputError(
                f"TFDS cannot open {name} in {directory}: {_one_line(error)}\n{_IF_DAMAGED}"
            ) from error
        if base in known and "://" in directory:
            raise _unreachable(name, directory, error) from error
        if base in known:
            configs = list(tfds.builder_cls(base).builder_configs)
            detail = f"Its configs are: {abridge(configs, 20)}." if configs else _one_line(error)
            raise InputError(
                f"data.name={name!r} is no variant of TFDS's {base}. {detail}"
            ) from error
        close = difflib.get_close_matches(base.lower(), ["digits", *known])
        raise InputError(
            f"data.name={name!r} is not digits, an existing path or a TFDS data set."
            + (f" Similar names: {', '.join(close)}." if close else "")
        ) from error


def _prepared_builder(
    name: str, directory: str, client_feature: str, labels: str | None = None
) -> "DatasetBuilder":
    builder = _builder(name, directory)
    # Unusable features are refused here, before a download that would be wasted.
    keys = _feature_keys(builder, client_feature)
    if labels and hasattr(builder.info.features[keys["y"]], "names"):
        need_classes(name, labels)
    try:
        if builder.is_prepared():
            return builder
    except Exception as error:  # A bucket's client has error types of its own.
        raise _unreachable(name, directory, error) from error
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
        with _in_turn(directory, builder.name):
            builder.download_and_prepare()
    except Exception as error:  # each data set runs its own code here, and may raise anything
        # Without a lock several jobs prepare at once, and all but the first fail to rename.
        with contextlib.suppress(Exception):
            if (other := _builder(name, directory)).is_prepared():
                return other
        raise InputError(
            f"TFDS could not download and prepare {name}: {_one_line(error)}\n"
            f"Check the network and {directory}, or prepare it on another machine and set "
            "data.directory to a copy; or set data.name to local files."
        ) from error
    # A new builder sees the files even if another job has prepared them.
    return _builder(name, directory)


@contextlib.contextmanager
def _in_turn(directory: str, name: str) -> Iterator[None]:
    """Lets one of the jobs that start together prepare, while the others wait.

    Where there is no `flock` nobody waits. A marker file in its place would outlive a killed job,
    and block all later ones.
    """
    with contextlib.ExitStack() as stack:
        if "://" not in directory:
            os.makedirs(directory, exist_ok=True)
            lock = filelock.FileLock(Path(directory, f".{name}.lock"), fallback_to_soft=False)
            with contextlib.suppress(OSError):
                stack.enter_context(lock)
        yield


def _unreachable(name: str, directory: str, error: Exception) -> InputError:
    return InputError(f"TFDS cannot open {name} in {directory}: {_one_line(error)}")


def _feature_keys(builder: "DatasetBuilder", client_feature: str) -> dict[str, str]:
    """Returns the names of the features that serve as `x`, `y` and, if asked for, `client`."""
    import tensorflow_datasets as tfds

    info = builder.info
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    tensors = {k: f for k, f in features.items() if isinstance(f, tfds.features.Tensor)}
    scalars = [key for key, feature in tensors.items() if feature.shape == ()]
    images = [k for k, f in features.items() if isinstance(f, tfds.features.Image)]
    labels = [k for k, f in features.items() if isinstance(f, tfds.features.ClassLabel)]
    supervised = info.supervised_keys or (None, None)

    def pick(preferred: list[str | None], allowed: list[str], candidates: list[str]) -> str:
        for key in [*preferred, *(candidates if len(candidates) == 1 else [])]:
            if key is not None and key in allowed:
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
    builder: "DatasetBuilder", train_split: str, test_split: str, client_feature: str
) -> dict[str, np.ndarray]:
    keys = _feature_keys(builder, client_feature)
    splits = {"train": train_split or _default_split(builder, "train", ["train"]) or "train"}
    if test_split := test_split or _default_split(builder, "test", ["test", "validation"]):
        splits["test"] = test_split
    sizes = {purpose: _split_size(builder, purpose, split) for purpose, split in splits.items()}

    label_names = getattr(builder.info.features[keys["y"]], "names", [])
    client_names = (
        getattr(builder.info.features[keys["client"]], "names", []) if client_feature else []
    )
    arrays = {
        "label_names": np.array(label_names, str),
        "client_names": np.array(client_names, str),
    }
    for purpose, split in splits.items():
        logging.info("Decoding %d examples of %s, split %s.", sizes[purpose], builder.name, split)
        columns: dict[str, list[np.ndarray]] = {column: [] for column in keys}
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
        arrays |= {f"{column}_{purpose}": np.array(values) for column, values in columns.items()}
        if label_names and arrays[f"y_{purpose}"].min() < 0:
            raise InputError(
                f"Split {split!r} of {builder.name} has examples without a label. "
                f"Set data.{purpose}_split to another of: {', '.join(builder.info.splits)}."
            )
    return arrays


def _default_split(builder: "DatasetBuilder", purpose: str, wanted: list[str]) -> str:
    """Returns the name of TFDS's split for the first of `wanted` that it has, or an empty string.

    A name such as `train_extra` is taken only if no split has one of the exact names.
    """
    matches = [names for split in wanted if (names := files.best_names(split, builder.info.splits))]
    if not matches:
        return ""
    exact = [names for names in matches if len(files.words(names[0])) == 1]
    names = (exact or matches)[0]
    if len(names) > 1:
        raise InputError(
            f"{builder.name} has no split named {wanted[0]}, and several like it. "
            f"Set data.{purpose}_split to one of: {', '.join(names)}."
        )
    if not exact:
        logging.warning(
            "%s has no split named %s, so %s is used. Set data.%s_split to choose another.",
            builder.name,
            wanted[0],
            names[0],
            purpose,
        )
    return names[0]


def _split_size(builder: "DatasetBuilder", purpose: str, split: str) -> int:
    try:
        size = builder.info.splits[split].num_examples
    except (KeyError, ValueError, AssertionError):
        size = 0
    if not size:
        raise InputError(
            f"data.{purpose}_split={split!r} selects no examples of {builder.name}. Use one of: "
            f"{', '.join(builder.info.splits)}; or a slice such as 'train[:10%]'."
        )
    return size


def _examples(builder: "DatasetBuilder", split: str) -> Iterator[dict[str, np.ndarray]]:
    import tensorflow_datasets as tfds

    from normfed.data.sources import tfrecord

    info = builder.info
    try:
        if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            yield from builder.as_data_source(split)
            return
        for shard in info.splits[split].file_instructions:
            records = itertools.islice(tfrecord.records(shard.filename), shard.skip, None)
            for _ in range(shard.take):
                if (record := next(records, None)) is None:
                    raise InputError(f"{os.path.basename(shard.filename)} is truncated.")
                yield info.features.deserialize_example_np(record)
    except Exception as error:  # from the file system, protobuf or an image decoder
        raise InputError(
            f"Cannot read {builder.data_dir}: {_one_line(error)}\n{_IF_DAMAGED}"
        ) from error


def _one_line(error: Exception) -> str:
    """Shortens another library's error for use within a message."""
    if isinstance(error, InputError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
