"""The interface of a correction to the clients' gradients."""

from collections.abc import Callable
from typing import NamedTuple

from normfed.adapters.variables import Variables
from normfed.config import methods


class Drift(NamedTuple):
    """What a correction sees in a local step. It covers the shared parameters only.

    Attributes:
      params: the client's current parameters.
      received: the parameters that it received from the server.
      control: its control variate: its mean raw gradient in the last round that it trained in.
      mean_control: the weighted mean of all clients' control variates.
    """

    params: Variables
    received: Variables
    control: Variables
    mean_control: Variables


class Correction(NamedTuple):
    """A change to each local gradient. The default changes nothing.

    Attributes:
      correct: `(gradient, drift) -> gradient`. The client optimizer gets the result.
      init: gives the first control variate from the shared parameters. Those that it leaves out
        have none, and cost no memory.
    """

    correct: Callable[[Variables, Drift], Variables] = lambda gradient, drift: gradient
    init: Callable[[Variables], Variables] = lambda params: {}


def no_correction() -> Correction:
    """The client optimizer gets the gradient as it is."""
    return Correction()


methods.register("client.correction", "none", no_correction)
