"""Reads TFRecord files, TFDS's default format, which TFDS itself reads only with TensorFlow.

Each record is its length in 8 bytes, a checksum of those, its content, and a checksum of that.
"""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c
from etils import epath

from normfed.errors import InputError


def records(path: str) -> Iterator[bytes]:
    """Yields each record's content, or raises an `InputError` where the file is damaged."""
    with epath.Path(path).open("rb") as file:
        while header := file.read(8):
            (length,) = struct.unpack("<Q", _verified(header, file, path))
            yield _verified(file.read(length), file, path)


def _verified(content: bytes, file: IO[bytes], path: str) -> bytes:
    """Returns `content` if it matches the checksum that comes next in the file."""
    crc = google_crc32c.value(content)
    # The format stores the CRC-32C rotated right by 15 bits, plus a constant.
    expected = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    stored = file.read(4)
    if stored != struct.pack("<I", expected):
        fault = "is truncated" if len(stored) < 4 else "has a record that fails its checksum"
        raise InputError(f"{epath.Path(path).name} {fault}.")
    return content
