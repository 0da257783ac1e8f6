"""Corrections that hold a client's gradient closer to the global objective."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

from normfed.federated.variables import Variables


class Drift(NamedTuple):
    """What a correction sees in a local step. Parameters that stay with the client are left out.

    Attributes:
      params: the client's current parameters.
      received: the server's.
      control: the client's mean raw gradient in the last round that it trained in.
      mean_control: the weighted mean of all clients' controls.
    """

    params: Variables
    received: Variables
    control: Variables
    mean_control: Variables


class Correction(NamedTuple):
    """A change to each local gradient. The default changes nothing.

    Attributes:
      correct: gives the gradient that the client optimizer gets.
      init: the initial control, for the parameters that need one.
    """

    correct: Callable[[Variables, Drift], Variables] = lambda gradient, drift: gradient
    init: Callable[[Variables], Variables] = lambda params: {}


def fedprox(mu: float) -> Correction:
    """FedProx (Li et al. 2020): adds `mu * (w - w_server)`."""

    def correct(gradient: Variables, drift: Drift) -> Variables:
        return jax.tree.map(
            lambda g, w, s: g + mu * (w - s), gradient, drift.params, drift.received
        )

    return Correction(correct)


def scaffold() -> Correction:
    """SCAFFOLD (Karimireddy et al. 2020): adds `c - c_k`.

    `c_k` is the mean raw gradient. The usual estimate from the weights' movement equals it only
    for plain SGD.
    """

    def correct(gradient: Variables, drift: Drift) -> Variables:
        controls = drift.mean_control, drift.control
        return jax.tree.map(lambda g, c, own: g + (c - own), gradient, *controls)

    return Correction(correct, optax.tree.zeros_like)
