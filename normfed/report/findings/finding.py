from typing import NamedTuple


class Finding(NamedTuple):
    """Some sentences about the runs.

    Attributes:
      text: the sentences.
      evidence: the name of the figure that shows it, or `scores` for the table of all scores.
      command: what to run next, if anything.
    """

    text: str
    evidence: str
    command: str = ""
