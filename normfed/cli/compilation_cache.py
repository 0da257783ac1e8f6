"""Keeps compiled programs between launches, in such a way that the cache cannot stop a job.

- A damaged entry is compiled and stored again. A folder that cannot be written gives one warning,
  and its programs are still used.
- Several GPU processes get no cache: if process 0 alone found a program, the others would wait for
  its share of the autotuning.
- `JAX_COMPILATION_CACHE_DIR` is used in any case, so all hosts of a GPU job must share it.
- XLA's own autotuning cache is off, because a failed write to it is fatal.
  `JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES` turns it on.
"""

import functools
import math
import os
import re
import tempfile
from logging import LogRecord, captureWarnings, getLogger
from pathlib import Path

import jax
from absl import logging


def set_up(wanted: bool, several_gpu_processes: bool) -> None:
    """Chooses the cache's folder, unless the user has given JAX one."""
    # XLA's autotuning cache would lie in the same folder. Unlike JAX, XLA treats a failed write as
    # fatal, and a folder can become read-only or full at any time.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # GPU processes share out the autotuning, and only process 0 stores programs. If it alone
    # finds one and skips compiling, the others wait for its share.
    if own := jax.config.values["jax_compilation_cache_dir"]:
        if several_gpu_processes:
            logging.warning("The job will hang unless all its hosts share the cache in %s.", own)
    elif wanted and not several_gpu_processes:
        _use(Path(os.environ.get("NORMFED_CACHE") or "~/.cache/normfed").expanduser() / "xla")


def _use(cache: Path) -> None:
    shortest_stored = 0.1
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        logging.warning("Not storing compiled programs (%s). NORMFED_CACHE sets the folder.", error)
        if not os.access(cache, os.R_OK | os.X_OK):
            return
        shortest_stored = math.inf  # JAX still reads, and does not warn again for each program.
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", shortest_stored)
    captureWarnings(True)
    getLogger("py.warnings").addFilter(functools.partial(_is_no_damaged_entry, cache))


def _is_no_damaged_entry(cache: Path, warning: LogRecord) -> bool:
    """JAX warns of an entry that it cannot read, but replaces it only once it is gone.

    The warning names the program and not its file, so all entries of that name are deleted.
    """
    pattern = r"Error reading persistent compilation cache entry for '(\w+)'"
    if found := re.search(pattern, warning.getMessage()):
        try:
            for path in cache.glob(f"{found[1]}-*"):
                path.unlink(missing_ok=True)
            logging.warning("An entry in %s was damaged. It is compiled and stored again.", cache)
        except OSError:
            logging.warning("An entry in %s is damaged. Delete that folder to mend it.", cache)
    return not found
