"""Runs a user's Python file or module: a plug-in or a model, and explains its errors."""

import contextlib
import importlib
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import normfed
from normfed.errors import InputError

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(normfed.__file__).parent),
    "<",  # Generated code, such as a dataclass's `__init__`, has a file name in angle brackets.
)


def namespace(place: str) -> dict[str, Any]:
    """The names that a `.py` file defines, or a module that can be imported.

    A file is run afresh each time, so that an edit takes effect. It may import the files beside it.
    """
    if not place.endswith(".py"):
        return vars(importlib.import_module(place))
    path = Path(place).expanduser().resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Under the name that an import would give it, the file may register its methods again.
    return runpy.run_path(str(path), run_name=path.stem)


@contextlib.contextmanager
def explaining_errors(what: str) -> Iterator[None]:
    """Turns an error in tracing into one line with the user's file and line, if it arose there.

    JAX's own traceback runs to a hundred frames. In Python it remains the error's cause.
    """
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, NameError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
        place = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        if isinstance(error, jax.errors.ConcretizationTypeError):
            cause = (
                "a traced value is used as a Python number or in an `if`. Choose with jnp.where, "
                "or between moments with policies.where."
            )
        raise InputError(f"{what}{place}: {cause}") from error
