"""The size above which a data set is refused, before it is read."""

import psutil

from normfed.errors import InputError

_GIB = 2**30
MAX_BYTES = 16 * _GIB


def check_size(num_bytes: int, source: object) -> None:
    """Raises if arrays of `num_bytes` are too large to hold."""
    # Loading briefly holds a second copy, hence the half.
    limit = min(MAX_BYTES, psutil.virtual_memory().total // 2)
    if num_bytes > limit:
        raise InputError(
            f"{source} needs {num_bytes / _GIB:,.1f} GiB in memory; the limit is "
            f"{limit / _GIB:.1f} GiB ({MAX_BYTES // _GIB} GiB or half of this machine's memory, "
            "whichever is less). Use fewer or smaller examples."
        )
