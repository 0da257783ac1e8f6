"""The sizes above which a request is refused, before it can exhaust memory or time."""

import psutil

from normfed.errors import InputError

_GIB = 2**30
MAX_BYTES = 16 * _GIB
MAX_CROP_PADDING = 1_000
MAX_TEST_EXAMPLES_PER_CLIENT = 100_000
MAX_TEST_EXAMPLES_OF_ALL_CLIENTS = 100_000_000


def memory_limit() -> int:
    """Returns the most bytes of arrays that may be read into memory."""
    # Only half of the memory is allowed, because loading briefly holds a second copy.
    return min(MAX_BYTES, psutil.virtual_memory().total // 2)


def check_size(num_bytes: int, source: object) -> None:
    """Raises if arrays of `num_bytes` are too large to hold."""
    if num_bytes > (limit := memory_limit()):
        raise InputError(
            f"{source} needs {num_bytes / _GIB:,.1f} GiB in memory; the limit is "
            f"{limit / _GIB:.1f} GiB ({MAX_BYTES // _GIB} GiB or half of this machine's memory, "
            "whichever is less). Use fewer or smaller examples, or a form that can be mapped from "
            "its file: uint8 or float32 in an uncompressed .npz, with a test split of its own."
        )
