"""The sizes above which a request is refused, before it can exhaust memory or time.

- Decoded arrays may take 16 GiB or half of the machine's memory, whichever is less. The size comes
  from file headers or the first image, so a refusal is quick. A TFDS data set is measured once it
  is prepared; slice it with `data.train_split`.
- A table may have 20,000 columns, and unpacked an eighth of that size in text.
- There is no limit for uint8 or float32 examples with the channels last that can be mapped from
  their file: an `.npz` from `numpy.savez`, unpacked IDX files, or a `numpy.memmap` passed to
  `from_arrays`. They need a test split of their own and no `data.validation_fraction`, because
  holding examples out copies them.
"""

import psutil

from normfed.errors import InputError

_GIB = 2**30
MAX_BYTES = 16 * _GIB
MAX_CROP_PADDING = 1_000
MAX_COLUMNS = 20_000
MAX_SEQUENCE_LENGTH = 2**16
MAX_VOCABULARY = 1_000_000
MAX_TEST_EXAMPLES_PER_CLIENT = 100_000
MAX_TEST_EXAMPLES_OF_ALL_CLIENTS = 100_000_000


def memory_limit() -> int:
    """Returns the most bytes of arrays that may be read into memory."""
    # Only half of the memory is allowed, because loading briefly holds a second copy.
    return min(MAX_BYTES, psutil.virtual_memory().total // 2)


def text_limit() -> int:
    """Returns the most bytes of unpacked text in a file, whose parsing takes eight times that."""
    return memory_limit() // 8


def check_text(num_bytes: int, source: object) -> None:
    """Raises if a table or a JSON file has too many bytes, once unpacked, to be parsed."""
    if num_bytes > (limit := text_limit()):
        raise InputError(
            f"{source} holds more than the limit of {limit / _GIB:.2f} GiB of unpacked text (an "
            f"eighth of {MAX_BYTES // _GIB} GiB or of half this machine's memory, whichever is "
            "less). Use fewer rows, or save the examples in an .npz."
        )


def check_table(num_rows: int, num_columns: int, source: object) -> None:
    """Raises if a table has too many cells to be parsed, however short they are."""
    if num_columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {num_columns:,} columns; the limit is {MAX_COLUMNS:,}. Use an .npz."
        )
    check_size(32 * num_rows * num_columns, source)


def check_size(num_bytes: int, source: object) -> None:
    """Raises if arrays of `num_bytes` are too large to hold."""
    if num_bytes > (limit := memory_limit()):
        raise InputError(
            f"{source} needs {num_bytes / _GIB:,.1f} GiB in memory; the limit is "
            f"{limit / _GIB:.1f} GiB ({MAX_BYTES // _GIB} GiB or half of this machine's memory, "
            "whichever is less). Use fewer or smaller examples, or a form that can be mapped from "
            "its file: uint8 or float32 in an uncompressed .npz, with a test split of its own."
        )
