"""Only the leader, a job's first process, opens the workdir. It tells the others what is there."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from normfed.errors import InputError

Result = TypeVar("Result")  # Anything that msgpack can carry.


def is_leader() -> bool:
    return jax.process_index() == 0


def compile_alike() -> None:
    """Keeps Python's call stack out of the programs, since the leader's differs from the others'.

    With the stack they count as different programs, and under JAX 0.12 their
    collectives never meet.
    """
    if jax.process_count() > 1:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def from_leader(function: Callable[[], Result]) -> Result:
    """Calls `function` in the first process. All get its result, or its error."""
    if jax.process_count() == 1:
        return function()
    message = b""
    if is_leader():
        try:
            message = serialization.msgpack_serialize({"result": function()})
        except (InputError, OSError) as error:
            message = serialization.msgpack_serialize({"error": str(error)})
        except Exception as error:
            # The others are waiting for a message, and would hold their machines until it came.
            _broadcast(serialization.msgpack_serialize({"failure": repr(error)}))
            raise
    outcome = serialization.msgpack_restore(_broadcast(message))
    if "failure" in outcome:
        raise RuntimeError(f"The job's first process failed: {outcome['failure']}")
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["result"]


def _broadcast(message: bytes) -> bytes:
    """Returns the leader's message in every process."""
    # The message travels as 32-bit words, because a collective would widen each byte to a word.
    size = multihost_utils.broadcast_one_to_all(np.array(divmod(len(message), 4), np.uint32))
    length = 4 * int(size[0]) + int(size[1])
    words = np.frombuffer(message.ljust(4 * (length // 4 + 1), b"\0"), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()[:length]
