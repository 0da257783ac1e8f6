"""What `load` tells the reader of a source."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from normfed.config.rules import CURRENT, Rules
from normfed.data.dataset import Encoding

DEFAULT_LENGTH = 80


class Options(NamedTuple):
    """The arguments of `data.load`, which describes them.

    `public` is the table of public examples, where the source is a table too.
    """

    target: str = ""
    client_feature: str = ""
    labels: str | None = None
    sequence_length: int = DEFAULT_LENGTH
    drop: str = ""
    keep: str = ""
    group: str = ""
    public: Path | None = None
    rules: Rules = CURRENT
    encoding: Encoding | None = None
    channel_axis: int | None = None
    resize: int = 0
    hold_out: bool = True
    unseen: str = ""
    deciding: np.ndarray | None = None
