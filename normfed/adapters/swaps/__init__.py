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
- `fedwon`, `whitened` and `fedws` change the weight layer that a norm follows, which keeps its
  kernel and its arguments. It must be a plain `Conv`, `Dense` or `Linear` of Flax, or a sum of such
  convolutions. A norm of the input, of an embedding or of a transformer's residual sum is refused.
- `feature` removes the norms, and normalizes the input of the layer that gives the output.
- A norm is after `conv` or `dense` by the nearest weight layer that its input depends on, through
  any activation, pooling or reshaping. Of several, the last with the most axes counts.
- `model.norm_overrides` refuses `feature`, and a norm that fits none of an entry's places.
- A trained batch norm leaves its statistics as the constants `kept_mean` and `kept_var` in
  `batch_stats`. If the new norm has no scale or bias, those stay too, as `kept_scale` and
  `kept_bias`. A norm that changes the weight layers keeps none of these. A channel without
  variance stays at zero, and an unstable local step is shortened as under the policy `freeze`.
- A class or function with an argument `norm` gets a `models.Norm` there, and nothing is swapped. It
  gets the norm's name if the argument is annotated `str` or has a string as its default. A default
  stays unless `model.norm` or `model.replace_norms` is set.
- The weights fit no other module. Each swapped layer has an entry such as
  `needs_replace_norms_with_group` in them, which `nnx.update` names in its error.
"""

import collections
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import logging
from flax.nnx import Module as NNXModule
from jax.typing import DTypeLike

from normfed import models
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality, linen, nnx, trained
from normfed.adapters.swaps.places import Chart, make_chart
from normfed.adapters.swaps.plan import Plan, assign, make_plan
from normfed.adapters.swaps.stand_in import Swaps
from normfed.adapters.variables import layer_name
from normfed.config.rules import CURRENT, Rules
from normfed.errors import InputError
from normfed.models.norms.overrides import Override, parse


def replace_norms(
    module: nn.Module | NNXModule,
    norm: models.Norm | None,
    example_shape: tuple[int, ...],
    *,
    overrides: str = "",
    keep_statistics: bool | None = None,
    input_dtype: DTypeLike = jnp.float32,
    rules: Rules = CURRENT,
) -> linen.Replaced | NNXModule:
    """Returns the model with `norm` in place of each norm layer, as `model.replace_norms` makes it.

    A new layer has the path of the old one. `module` itself stays as it is.

    Args:
      module: a Linen or an NNX module.
      norm: such as `models.Norm("group")`, or None to swap only what `overrides` names.
      example_shape: the shape of one input, without the batch axis.
      overrides: as `model.norm_overrides`, such as "dense:layer".
      keep_statistics: as `model.keep_statistics`; by default if the module is a trained NNX one.
      input_dtype: the type of the inputs.
      rules: leave them as they are, unless you rebuild the model of a stored run.

    Returns:
      For NNX, a new module. For Linen, an object with `init(rngs, x, train)` and
      `apply(variables, x, train, ...)`, which `federated.adapt` takes too.

    Raises:
      InputError: if there is no norm layer to swap, if a swap would change more than the norm, or
        if it would let a causal model see the future.
    """
    example, entries = jax.ShapeDtypeStruct(example_shape, input_dtype), parse(overrides)
    if not norm and not entries:
        raise InputError("replace_norms needs a norm, or overrides such as dense:layer.")
    plan = Plan(norm)
    if needs_chart(norm, entries):
        chart = chart_of(module, example, rules)
        plan = make_plan(chart, norm, assign(chart, entries))
    keeps = is_trained(module) if keep_statistics is None else keep_statistics
    return swap(module, plan._replace(keeps_statistics=keeps), example, rules)


def is_trained(module: nn.Module | NNXModule) -> bool:
    """Whether the module itself holds running statistics that training has moved."""
    return trained.has_statistics(module)


def needs_chart(default: models.Norm | None, overrides: Sequence[Override]) -> bool:
    """One norm that is only a layer goes in everywhere, whatever stands around it."""
    method = default.method if default else models.NormMethod()
    return bool(overrides) or method.changes_weights or method.changes_features


def chart_of(module: nn.Module | NNXModule, example: jax.ShapeDtypeStruct, rules: Rules) -> Chart:
    framework = nnx if isinstance(module, NNXModule) else linen
    forward, variables = framework.to_trace(module, rules, example)
    return make_chart(forward, variables, example)


def swap(
    module: nn.Module | NNXModule, plan: Plan, example: jax.ShapeDtypeStruct, rules: Rules
) -> linen.Replaced | NNXModule:
    framework, flow = nnx if isinstance(module, NNXModule) else linen, None
    if rules.swap_follows_model:
        forward, variables = framework.to_trace(module, rules, example)
        flow = causality.find_flow(forward, variables, example)
    for norm in plan.norms:
        if flow and flow.has_causal_output and norm.method.sequences == "mixed":
            raise causality.sees_future(norm.kind)
    replaced, swaps = framework.replace(module, rules, plan, flow, batch_like(example, 2))
    if not swaps:
        raise InputError(
            "model.replace_norms would have no effect: the model calls no norm layer. One of your "
            "own needs the class attribute `is_norm = True`."
        )
    _log(swaps)
    if plan.layers and is_trained(module):
        kinds = ", ".join(sorted({norm.kind for norm in plan.layers.values()}))
        logging.warning(
            "%s changes the trained weight layers, so they have much to relearn.", kinds
        )
    return replaced


def _log(swaps: Swaps) -> None:
    paths = collections.defaultdict(list)
    for path, change in swaps.items():
        paths[change].append(layer_name(path))
    for (kind, old, new), names in paths.items():
        text = f"swapped {old} for {new}" if new else f"removed {old}"
        logging.info("The norm %s: %s at %s.", kind, text, ", ".join(names))
    for kind in {kind for kind, _, _ in paths} - {kind for kind, _, new in paths if new} - {"none"}:
        logging.warning("model.norm=%s fits none of these places, so no norm is left.", kind)
