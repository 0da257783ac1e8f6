"""Finds the reader for `data.name`. A reader returns the arguments of `from_arrays`."""

import os
from pathlib import Path

from normfed.data.arrays import from_arrays
from normfed.data.dataset import Dataset
from normfed.data.sources import digits, files, idx, images, npz, tfds
from normfed.errors import InputError


def load(
    name: str | os.PathLike[str],
    *,
    directory: str = "",
    train_split: str = "",
    test_split: str = "",
    client_feature: str = "",
    channel_axis: int | None = None,
) -> Dataset:
    """Loads a data set into memory.

    Args:
      name: `digits`; the path of an `.npz`, of a folder of IDX files or of a folder of class
        folders; or, if no such path exists, a TFDS name such as `emnist/letters`.
      directory: TFDS's data directory, if not its default.
      train_split: a TFDS split such as `train[:10%]`; by default `train`.
      test_split: likewise; by default `test`, else the validation split, else a hold-out.
      client_feature: the TFDS feature that holds each example's client id.
      channel_axis: for `.npz` and IDX files; see `from_arrays`.
    """
    name = os.fspath(name)
    if not name or "://" in name:
        raise InputError(f"data.name={name!r} must be digits, a TFDS name or a local path.")
    if name != "digits" and not _is_path(name):
        return tfds.load(name, directory, train_split, test_split, client_feature)
    if train_split or test_split or client_feature:
        raise InputError(
            "data.train_split, data.test_split and data.client_feature are for TFDS only. "
            f"Leave them empty for data.name={name!r}."
        )
    if name == "digits":
        return digits.load()
    path = Path(os.path.expanduser(name))
    try:
        if path.is_dir():
            return _load_folder(path, channel_axis)
        arrays = npz.read(path)
    except OSError as error:
        raise InputError(f"Cannot read data.name={name!r}: {error}") from error
    return from_arrays(**arrays, channel_axis=channel_axis)


def _is_path(name: str) -> bool:
    return (
        os.path.lexists(name)
        or os.path.isabs(name)
        or name.startswith((".", "~"))
        or name.lower().endswith(".npz")
    )


def _load_folder(folder: Path, channel_axis: int | None) -> Dataset:
    inner = files.subfolders(folder)
    # torchvision keeps its IDX files in MNIST/raw.
    for candidate in [folder, *(path for path in inner if path.name == "raw")]:
        if paths := idx.find(candidate):
            arrays = {key: idx.read(path) for key, path in paths.items()}
            return from_arrays(**arrays, channel_axis=channel_axis)
    # Unpacking an archive often puts everything into one more folder.
    if len(inner) == 1 and (files.subfolders(inner[0]) or idx.is_in(inner[0])):
        return _load_folder(inner[0], channel_axis)
    return from_arrays(**images.read(folder), channel_axis=-1)
