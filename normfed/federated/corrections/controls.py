"""Keeps the control variates of a correction such as SCAFFOLD. Without any, all of it is empty."""

import jax
import jax.numpy as jnp
import optax

from normfed.adapters.variables import Variables


def add_gradient(total: Variables, gradient: Variables) -> Variables:
    """In a local step: sums the raw gradients of the parameters that have a control variate."""
    return {key: value + gradient[key] for key, value in total.items()}


def renew(previous: Variables, total: Variables, steps: jax.Array) -> tuple[Variables, Variables]:
    """After local training: returns the new control variate, and its change, which is uploaded."""
    control = {key: value / jnp.maximum(steps, 1) for key, value in total.items()}
    return control, optax.tree.sub(control, previous)


def update_mean(mean: Variables, change: Variables, participation: jax.Array) -> Variables:
    """On the server: only the cohort's part of the mean over all clients has changed."""
    return optax.tree.add_scale(mean, participation, change)
