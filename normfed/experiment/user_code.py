"""Runs a user's Python file or module: a plug-in, a config or a model."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any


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
