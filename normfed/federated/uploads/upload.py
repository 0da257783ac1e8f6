"""What a client sends to the server at the end of a round."""

from typing import NamedTuple

from normfed.adapters.variables import Statistics, Variables


class Upload(NamedTuple):
    """All that leaves a client, in at least float32. It is a pytree.

    Attributes:
      update: the trained minus the received value of each shared parameter.
      statistics: the running statistics of each batch norm that does not keep them private. The
        counts are the client's weight, which a transform cannot change.
      control: the change of the client's control variate; empty unless the correction has one.
    """

    update: Variables
    statistics: Statistics
    control: Variables
