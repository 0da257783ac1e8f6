"""Swaps the norm layers of someone's unedited model for another norm.

- A new layer has the old one's path, channel axis, `use_scale`, `use_bias`, initializers and types.
  It has its epsilon and momentum too, unless `model.norm_epsilon` or `model.norm_momentum` is set.
  In NNX it takes over the variables whose name and shape agree, so what was shared stays shared.
- Layer, RMS and group norm take all of an image, and all the steps of a sequence after a
  convolution. They take each step or position alone after other layers, where the old layer did so,
  and in a causal model.
- A causal model with an output for each step refuses `instance`, `filter_response` and
  `batch_fixed`, under which it would see the future.
- Group norm has `model.num_groups` groups, or the old layer's, or the most up to 32 that leave four
  channels in each.
- `none` removes the norms. `instance` and `filter_response` remove those after dense layers, and
  `filter_response` leaves the activation to the model.
- A class or function with an argument `norm` gets a `models.Norm` there, and nothing is swapped. It
  gets the norm's name if the argument is annotated `str` or has a string as its default. A default
  stays unless `model.norm` or `model.replace_norms` is set.
- The weights fit no other module. Each swapped layer has an entry such as
  `needs_replace_norms_with_group` in them, which `nnx.update` names in its error.
"""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import logging
from flax.nnx import Module as NNXModule
from jax.typing import DTypeLike

from normfed import models
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality, linen, nnx
from normfed.adapters.swaps.stand_in import Swaps, check_norm
from normfed.adapters.variables import layer_name
from normfed.config.rules import CURRENT, Rules
from normfed.errors import InputError


def replace_norms(
    module: nn.Module | NNXModule,
    norm: models.Norm,
    example_shape: tuple[int, ...],
    *,
    input_dtype: DTypeLike = jnp.float32,
    rules: Rules = CURRENT,
) -> linen.Replaced | NNXModule:
    """Returns the model with `norm` in place of each norm layer, as `model.replace_norms` makes it.

    A new layer has the path of the old one. `module` itself stays as it is.

    Args:
      module: a Linen or an NNX module.
      norm: such as `models.Norm("group")`.
      example_shape: the shape of one input, without the batch axis.
      input_dtype: its type.
      rules: leave them as they are, unless you rebuild the model of a stored run.

    Returns:
      For NNX, a new module. For Linen, an object with `init(rngs, x, train)` and
      `apply(variables, x, train, ...)`, which `federated.adapt` takes too.

    Raises:
      InputError: if the model calls no norm layer, if a swap would change more than the norm, or if
        it would let a causal model see the future.
    """
    check_norm(norm)
    example = jax.ShapeDtypeStruct(example_shape, input_dtype)
    framework = nnx if isinstance(module, NNXModule) else linen
    flow = framework.find_flow(module, rules, example) if rules.swap_follows_model else None
    if flow and flow.has_causal_output and norm.method.sequences == "mixed":
        raise causality.sees_future(norm.kind)
    replaced, swaps = framework.replace(module, rules, norm, flow, batch_like(example, 2))
    if not swaps:
        raise InputError(
            "model.replace_norms would have no effect: the model calls no norm layer. One of your "
            "own needs the class attribute `is_norm = True`."
        )
    _log(norm, swaps)
    return replaced


def _log(norm: models.Norm, swaps: Swaps) -> None:
    paths = collections.defaultdict(list)
    for path, classes in swaps.items():
        paths[classes].append(layer_name(path))
    for (old, new), names in paths.items():
        change = f"swapped {old} for {new}" if new else f"removed {old}"
        logging.info("model.norm=%s: %s at %s.", norm.kind, change, ", ".join(names))
    if norm.kind != "none" and not any(new for _, new in paths):
        logging.warning("model.norm=%s fits none of these places, so no norm is left.", norm.kind)
