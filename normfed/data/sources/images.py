"""Reads images kept as `{train,test}/<class>/...`, or as `<class>/...` alone."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from absl import logging

from normfed.data.labels import abridge
from normfed.data.limits import check_size
from normfed.data.sources import cache, files
from normfed.errors import InputError

_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)

_Listing = dict[str, str]  # the class of each image, by path


def read(folder: Path) -> dict[str, np.ndarray]:
    """Returns the folder's images and class names under the names that `from_arrays` takes."""
    folder = folder.resolve()
    train, test = _list_splits(folder)
    paths = [*train, *test]
    entry = cache.Entry(f"images {folder}", paths)
    x = (entry.fetch() or entry.store({"x": _decode_all(folder, paths)}))["x"]
    arrays = {"x_train": x[: len(train)], "y_train": np.array([*train.values()])}
    if test:
        arrays |= {"x_test": x[len(train) :], "y_test": np.array([*test.values()])}
    return arrays


def _list_splits(folder: Path) -> tuple[_Listing, _Listing]:
    splits = _split_folders(folder)
    train = _list_classes(splits.get("train", folder))
    if not train:
        raise InputError(
            f"Found no images in class folders in {splits.get('train', folder)}. data.name takes "
            "a folder of train/<class>/ and test/<class>/ images, one of IDX files, or an .npz."
        )
    if not splits:
        return train, {}
    test: _Listing = {}
    unused = [path for path in files.subfolders(folder) if path != splits["train"]]
    for split in ("test", "validation"):
        if split in splits and (test := _list_classes(splits[split])):
            unused.remove(splits[split])
            break
    if unused:
        logging.warning("Not using these folders of %s: %s.", folder, _names(unused))
    return train, test


def _split_folders(folder: Path) -> dict[str, Path]:
    """Returns the folder of each split, or nothing if `folder` holds the classes itself."""
    inner = files.subfolders(folder)
    named = {path: split for path in inner if (split := files.split_of(path.name))}
    # Among other classes, `train` or `test tube` with images straight inside is a class too.
    could_be_classes = 2 * len(named) <= len(inner) and all(
        not files.subfolders(path) and (split == "train" or len(files.words(path.name)) > 1)
        for path, split in named.items()
    )
    if could_be_classes:
        for path in inner:
            if any(files.split_of(below.name) == "train" for below in files.subfolders(path)):
                raise InputError(
                    f"{path} has a train folder of its own. Point data.name at the one folder "
                    "that holds train/<class>/ and test/<class>/."
                )
        return {}
    splits = {split: path for path, split in named.items()}
    if "train" not in splits or len(splits) < len(named):
        raise InputError(
            f"{folder} has {_names(named)}; it needs one train folder and at most one each for "
            "test and validation."
        )
    return splits


def _names(paths: Iterable[Path]) -> str:
    return abridge(path.name for path in paths)


def _list_classes(folder: Path) -> _Listing:
    inner = files.subfolders(folder)
    if len(inner) == 1 and inner[0].name == folder.name:  # unzipped into a folder of its own name
        folder = inner[0]
    listing, skipped = {}, []
    for entry in files.entries(folder):
        if not entry.is_dir():
            skipped.append(entry.path)
            continue
        for path in files.walk(entry.path):
            if path.lower().endswith(_EXTENSIONS):
                listing[path] = entry.name
            else:
                skipped.append(path)
    if skipped:
        logging.warning(
            "Skipping %d files in %s that are not images in a class folder: %s.",
            len(skipped),
            folder,
            abridge((os.path.relpath(path, folder) for path in skipped), limit=3),
        )
    return listing


def _decode_all(folder: Path, paths: list[str]) -> np.ndarray:
    logging.info("Decoding %d images in %s.", len(paths), folder)
    first = _decode(paths[0])
    check_size(len(paths) * first.size, folder)
    x = np.empty((len(paths), *first.shape), np.uint8)
    any_grey = False
    for index, path in enumerate(paths):
        image = _decode(path)
        if image.shape[:2] != first.shape[:2]:
            raise InputError(
                f"Images differ in size: {path} is {image.shape[1]}x{image.shape[0]} but "
                f"{paths[0]} is {first.shape[1]}x{first.shape[0]}. Resize them to one size."
            )
        any_grey |= image.shape[2] == 1
        if image.shape[2] > x.shape[3]:
            check_size(3 * x.size, folder)
            x = x.repeat(3, axis=3)
        x[index] = image
    # Some formats have no grey mode, so a grey data set in mixed formats would turn into colour.
    if any_grey and x.shape[3] == 3 and all((image == image[..., :1]).all() for image in x):
        return x[..., :1].copy()
    return x


def _decode(path: str) -> np.ndarray:
    """Returns uint8 (height, width, 1 or 3): the picture as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            ImageOps.exif_transpose(file, in_place=True)
            image: Image.Image = file
            if image.mode.startswith(("I", "F")):
                return _from_16_bits(np.asarray(image), path)
            grey = image.mode in ("1", "L", "LA")
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Replace or remove it."
        ) from error


def _from_16_bits(pixels: np.ndarray, path: str) -> np.ndarray:
    """Pillow's own conversion would clip at 255."""
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 65535:
        raise InputError(
            f"{path} has {pixels.dtype} pixels of no set range. Use an .npz for these."
        )
    return np.round(pixels / 257).astype(np.uint8)[..., None]
