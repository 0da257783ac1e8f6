"""Finds out how time runs through a model, so that a norm takes it in only where it may.

A convolutional net needs a norm over all its steps: one of each step alone erases the signal's
amplitude. In a causal model, that same norm would show each step the future.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from normfed.adapters import kinds
from normfed.adapters.adapted import AdaptedModel
from normfed.adapters.calls import Around, Call, Forward
from normfed.adapters.samples import (
    QUICK_COMPILATION,
    call_on_host,
    sample_inputs,
    sample_variables,
)
from normfed.adapters.variables import Path, Variables
from normfed.errors import InputError

_BATCH = 2


class Flow(NamedTuple):
    """How time runs through a model without its norms.

    Attributes:
      after_convolution: the norms that follow a convolution over time.
      has_causal_convolutions: whether those convolutions look only at earlier steps.
      has_causal_output: whether it gives an output for each step, that no later step changes.
    """

    after_convolution: frozenset[Path] = frozenset()
    has_causal_convolutions: bool = False
    has_causal_output: bool = False


def skip_norms(call: Call) -> PyTree[Array]:
    return call.x if kinds.only_normalizes(call) else call.unchanged()


def find_flow(forward: Forward, variables: Variables, example: jax.ShapeDtypeStruct) -> Flow:
    """It only traces the model, unless that convolves a sequence or gives one."""
    key, x, watcher = jax.random.key(0), _samples(example), _Watcher(reads_values=False)
    output = jax.eval_shape(lambda v: forward(v, x, True, key, watcher)[0], variables)
    sites = watcher.after_convolution()
    has_steps = _has_steps(getattr(output, "shape", ())[1:], example)
    if not sites and not has_steps:
        return Flow()

    watcher, values = _Watcher(), sample_variables(variables)
    run = _compile(lambda x: forward(values, x, False, key, watcher)[0])
    try:
        run(x)
    except InputError:
        raise
    except ValueError:  # Linen's `scan` takes no callback in its body in newer Flax.
        watcher = _Watcher(reads_values=False)
        run = _compile(lambda x: forward(values, x, False, key, watcher)[0])
        run(x)
    jax.effects_barrier()
    return Flow(sites, set(watcher.is_causal) == {True}, has_steps and _is_causal(run, x))


def check_norm_keeps_causality(model: AdaptedModel, norm: str) -> None:
    """Raises if a step's output in evaluation depends on later steps only because of the norms."""
    if not _has_steps(model.output_shape, model.example):
        return
    x, values = _samples(model.example), sample_variables(model.shapes)

    def is_causal(around: Around | None) -> bool:
        mask = jnp.ones(_BATCH, bool)
        run = _compile(lambda x: model.forward(values, x, mask, False, around=around)[0].logits)
        return _is_causal(run, x)

    if not is_causal(None) and is_causal(lambda _, call: skip_norms(call)):
        raise sees_future(norm)


def sees_future(norm: str) -> InputError:
    return InputError(
        f"model.norm={norm} mixes the time steps of this causal model even in evaluation, so each "
        "would see the future. Choose one that keeps them apart, such as layer or rms on an input "
        "of (batch, time, features)."
    )


@dataclasses.dataclass
class _Watcher:
    """An interceptor that skips the norms, and notes the layers that work on a sequence.

    Attributes:
      convolves: for each linear one in turn, whether it is a convolution.
      sites: for each norm, how many of those came before it.
      is_causal: for each convolution whose windows overlap, whether it looks only backwards. It is
        complete only once the model has run.
      reads_values: whether it looks at how the model has padded a convolution's input. If not,
        that padding counts as causal, which never lets a step see the future.
    """

    convolves: list[bool] = dataclasses.field(default_factory=list)
    sites: dict[Path, int] = dataclasses.field(default_factory=dict)
    is_causal: list[bool] = dataclasses.field(default_factory=list)
    reads_values: bool = True

    def __call__(self, call: Call) -> PyTree[Array]:
        y = skip_norms(call)
        if not kinds.only_normalizes(call) and not kinds.is_known(call.method):
            return y
        if kinds.only_normalizes(call) and y.ndim == 3:
            self.sites.setdefault(call.path, len(self.convolves))
        elif y.ndim == 3:
            self.convolves.append(kinds.is_convolution(call.layer))
            if self.convolves[-1] and _first(call.layer.kernel_size) > _first(call.layer.strides):
                self._note_padding(call.layer, jax.tree.leaves((call.args, call.kwargs))[0])
        return y

    def after_convolution(self) -> frozenset[Path]:
        """A norm of the model's input goes by the first layer after it."""
        sites = self.sites.items() if self.convolves else ()
        return frozenset(path for path, count in sites if self.convolves[max(count - 1, 0)])

    def _note_padding(self, conv: nn.Conv | nnx.Conv, x: jax.Array) -> None:
        """A causal convolution has all of its padding in front, its own or the model's."""
        reach = (_first(conv.kernel_size) - 1) * _first(conv.kernel_dilation)
        named, padding = {"CAUSAL": reach, "VALID": 0}, conv.padding
        own = named.get(padding.upper()) if isinstance(padding, str) else _first(padding)
        if own is None or own >= reach or not self.reads_values:
            self.is_causal.append(own is not None)
            return

        def note(x: jax.Array) -> None:
            front = np.asarray(x)[:, : reach - own + 1]
            is_constant = np.array_equal(front[0, :-1], front[-1, :-1])
            self.is_causal.append(is_constant or bool(np.all(front == front[:, :1])))

        call_on_host(note, x)


def _first(sizes: object) -> int:
    """Flax takes a size as a number, as a sequence of them, or as None for 1."""
    return next(iter(jax.tree.leaves(sizes)), 1)


def _has_steps(output_shape: tuple[int, ...], example: jax.ShapeDtypeStruct) -> bool:
    return output_shape[:1] == example.shape[:1] > (1,)


def _compile(run: Callable[[np.ndarray], Array]) -> Callable[[np.ndarray], Array]:
    return jax.jit(run, compiler_options=QUICK_COMPILATION)


def _samples(example: jax.ShapeDtypeStruct) -> np.ndarray:
    """Two inputs that differ at every step. Token ids avoid 0, which is often padding."""
    if jnp.issubdtype(example.dtype, jnp.floating):
        return sample_inputs(example, _BATCH)
    return (1 + np.indices((_BATCH, *example.shape)).sum(0) % 2).astype(example.dtype)


def _is_causal(run: Callable[[np.ndarray], Array], x: np.ndarray) -> bool:
    """Whether the second half of the input changes only the second half of the output.

    A model that takes each position alone is no model of time, unless it reads tokens.
    """
    half, other_end, other_start = x.shape[1] // 2, x.copy(), x.copy()
    other_end[0, half:], other_start[0, :half] = x[1, half:], x[1, :half]
    y, *others = (np.asarray(run(each), float)[0] for each in (x, other_end, other_start))
    by_end, by_start = (~np.isclose(y, other, 1e-4, 1e-5 * abs(y).max()) for other in others)
    has_order = by_start[half:].any() or jnp.issubdtype(x.dtype, jnp.integer)
    return bool(has_order and by_end[half:].any() and not by_end[:half].any())
