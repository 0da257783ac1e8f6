"""Reads images kept as `{train,test}/<class>/...`, or as `<class>/...` alone.

- A split's folder may be named `Training`, `training_set`, `test_set` and the like. `val`, `valid`
  or `validation` is the test split, unless there is a `test` with class folders.
- Of `train` and `train_extra` the most exact name is used, and a tie is refused.
- JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF and PNM are read in any mix, at any depth below a class
  folder. All must have one size, unless `data.resize` is set.
- Hidden files, `Thumbs.db` and `__MACOSX` are ignored. Other files, unused splits and classes
  without images are left out with a warning.
- Grey images have one channel, or three if others are in colour or all are stored as RGB.
  Transparency is drawn on white, and EXIF rotation is undone.
- Unsigned 16-bit grey is reduced to 8 bits, so that 65,535 becomes 255. TIFFs of signed or 32-bit
  integers keep their values: as uint8 if all lie within 0..255, and otherwise as float32. TIFFs of
  floats are refused; use an `.npz`.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from absl import logging

from normfed.data.labels import abridge
from normfed.data.limits import check_size
from normfed.data.resizing import resize_image
from normfed.data.sources import cache, files
from normfed.errors import InputError

_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)

_TIFF_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)  # a tag of the TIFF standard, and its default value
_SIDEWAYS = 5, 6, 7, 8  # the EXIF orientations that swap width and height

_Listing = dict[str, str]  # the class of each image, by path


class Picture(NamedTuple):
    """An encoded image: what a message calls it, and its path or content."""

    name: str
    file: str | IO[bytes]


def read(folder: Path, side: int = 0) -> dict[str, np.ndarray]:
    """Returns the folder's images and class names under the names that `from_arrays` takes.

    With a `side`, the images are resized to it as they are read. Only those that all have one size
    and would grow stay as they are, to save memory.
    """
    folder = folder.resolve()
    train, test = _list_splits(folder)
    paths = [*train, *test]
    entry = cache.Entry(f"images {folder}" + (f" at {side}" if side else ""), paths)
    pictures = [Picture(path, path) for path in paths]
    found = entry.fetch() or entry.store(
        {"x": decode_all(folder, lambda: pictures, len(paths), side)}
    )
    x = found["x"]
    arrays = {"x_train": x[: len(train)], "y_train": np.array([*train.values()])}
    if test:
        arrays |= {"x_test": x[len(train) :], "y_test": np.array([*test.values()])}
    return arrays


def _list_splits(folder: Path) -> tuple[_Listing, _Listing]:
    """Lists the training images and the test images, of which there may be none."""
    has_splits = _has_split_folders(folder)
    train_folder = _split_folder(folder, "train") if has_splits else folder
    if train_folder is None:
        raise _unclear_splits(folder)
    train = _list_classes(train_folder)
    if not train:
        raise InputError(
            f"Found no images in class folders in {train_folder}. data.name takes "
            "a folder of train/<class>/ and test/<class>/ images, one of IDX files, or an .npz."
        )
    if not has_splits:
        return train, {}
    test: _Listing = {}
    unused = [path for path in files.subfolders(folder) if path != train_folder]
    for split in ("test", "validation"):
        if (test_folder := _split_folder(folder, split)) and (test := _list_classes(test_folder)):
            unused.remove(test_folder)
            break
    if unused:
        logging.warning("Not using these folders of %s: %s.", folder, _names(unused))
    return train, test


def _has_split_folders(folder: Path) -> bool:
    """Returns whether the subfolders are splits. Otherwise they are the classes themselves."""
    inner = files.subfolders(folder)
    named = {path: split for path in inner if (split := files.split_of(path.name))}
    # A folder named `train` or `test tube` is a class if it holds its images directly, and at
    # least half of the folders are named like no split.
    could_be_classes = 2 * len(named) <= len(inner) and all(
        not files.subfolders(path) and (split == "train" or len(files.words(path.name)) > 1)
        for path, split in named.items()
    )
    if not could_be_classes:
        return True
    for path in inner:
        if any(files.split_of(below.name) == "train" for below in files.subfolders(path)):
            raise InputError(
                f"{path} has a train folder of its own. Point data.name at the one folder "
                "that holds train/<class>/ and test/<class>/."
            )
    return False


def _split_folder(folder: Path, split: str) -> Path | None:
    """Returns the subfolder whose name stands most exactly for the split, if any does."""
    names = files.best_names(split, (path.name for path in files.subfolders(folder)))
    if len(names) > 1:
        raise _unclear_splits(folder)
    return folder / names[0] if names else None


def _unclear_splits(folder: Path) -> InputError:
    named = _names(path for path in files.subfolders(folder) if files.split_of(path.name))
    return InputError(
        f"{folder} has {named}; it needs one train folder and at most one each for test and "
        "validation. Name the folders to use exactly train and test."
    )


def _names(paths: Iterable[Path]) -> str:
    return abridge(path.name for path in paths)


def _list_classes(folder: Path) -> _Listing:
    inner = files.subfolders(folder)
    # An archive is often unpacked into a folder of its own name, which gives train/train/.
    if len(inner) == 1 and inner[0].name == folder.name:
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
    classes = set(listing.values())
    if empty := [path for path in files.subfolders(folder) if path.name not in classes]:
        logging.warning("These class folders of %s hold no images: %s.", folder, _names(empty))
    return listing


def decode_all(
    folder: Path, pictures: Callable[[], Iterable[Picture]], count: int, side: int
) -> np.ndarray:
    """Returns the images as one array: uint8 if all their values allow it, and else float32.

    Each call of `pictures` goes through all `count` of them anew, so they need not fit in memory.
    """
    logging.info("Decoding %d images in %s.", count, folder)
    first = _decode(leader := next(iter(pictures())))
    if must_resize := bool(side) and _must_resize(pictures(), side):
        first = resize_image(first, side)
    check_size(count * first.nbytes, folder)
    x = np.zeros((count, *first.shape), first.dtype)
    any_grey = False
    for index, picture in enumerate(pictures()):
        image = resize_image(_decode(picture), side) if must_resize else _decode(picture)
        if image.shape[:2] != first.shape[:2]:
            raise InputError(
                f"Images differ in size: {picture.name} is {image.shape[1]}x{image.shape[0]} but "
                f"{leader.name} is {first.shape[1]}x{first.shape[0]}. Resize them to one size, "
                "or set data.resize."
            )
        any_grey |= image.shape[2] == 1
        if image.shape[2] > x.shape[3]:
            check_size(3 * x.nbytes, folder)
            x = x.repeat(3, axis=3)
        if image.itemsize > x.itemsize:
            check_size(image.itemsize * x.size, folder)
            x = x.astype(image.dtype)
        x[index] = image
    # Some formats have no grey mode, so a grey data set in mixed formats would turn into colour.
    if any_grey and x.shape[3] == 3 and all((image == image[..., :1]).all() for image in x):
        return x[..., :1].copy()
    return x


def is_image(file: IO[bytes]) -> bool:
    """Whether the content starts as an image does."""
    from PIL import Image

    try:
        Image.open(file).close()
    except Image.DecompressionBombError:
        return True  # Decoding will refuse it by name.
    except (OSError, SyntaxError, ValueError):
        return False
    return True


def _must_resize(pictures: Iterable[Picture], side: int) -> bool:
    """Whether the images differ in size or are larger than needed, by their headers alone."""
    from PIL import ExifTags, Image

    shapes = set()
    for picture in pictures:
        # `_decode` says what is wrong with a file that cannot be read.
        with (
            contextlib.suppress(OSError, SyntaxError, Image.DecompressionBombError),
            Image.open(picture.file) as file,
        ):
            sideways = file.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            shapes.add(file.size[::-1] if sideways else file.size)
        if len(shapes) > 1 or any(width * height > side**2 for width, height in shapes):
            return True
    return False


def _decode(picture: Picture) -> np.ndarray:
    """Returns the picture as a viewer shows it, with shape (height, width, 1 or 3)."""
    from PIL import Image, ImageOps

    try:
        with Image.open(picture.file) as file:
            ImageOps.exif_transpose(file, in_place=True)
            image: Image.Image = file
            if image.mode.startswith(("I", "F")):
                return _from_wide_pixels(file, picture.name)[..., None]
            grey = image.mode in ("1", "L", "LA")
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = str(error).partition(" <")[0]  # Pillow ends on the address of bytes in memory.
        raise InputError(
            f"Cannot read the image {picture.name} ({cause}). Replace or remove it."
        ) from error


def _from_wide_pixels(image: Any, path: str) -> np.ndarray:
    """Converts a grey image of more than 8 bits a pixel, which Pillow would clip at 255."""
    pixels = np.asarray(image)
    if pixels.dtype.kind == "f":
        raise InputError(
            f"{path} has {pixels.dtype} pixels of no set range. Use an .npz for these."
        )
    if image.mode != "I" or image.format != "TIFF":
        return np.round(pixels / 257).astype(np.uint8)  # These run from black to white at 65535.
    # Signed and 32-bit integers have no agreed value for white, so they keep their values.
    if image.tag_v2.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        pixels = pixels.view(np.uint32)  # Pillow hands them over as signed.
    return pixels.astype(np.uint8 if pixels.min() >= 0 and pixels.max() <= 255 else np.float32)
