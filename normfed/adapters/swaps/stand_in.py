"""The module that runs a chosen norm in the place of an old norm layer, in Linen and in NNX."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope

from normfed import kept, models
from normfed.adapters import kinds
from normfed.adapters.calls import Call
from normfed.adapters.modes import MODE_NAMES
from normfed.adapters.swaps.causality import Flow
from normfed.adapters.variables import Path, layer_name
from normfed.errors import InputError

# By path: the norm, the old layer's class, and the new one's, which is None if there is none.
Swaps = dict[Path, tuple[str, str, str | None]]

# These attributes are choices of the architecture, such as a residual branch that starts at zero.
_KEPT = "use_scale", "use_bias", "scale_init", "bias_init", "dtype", "param_dtype"
_MOST_GROUPS, _FEWEST_IN_GROUP = 32, 4


@dataclasses.dataclass(frozen=True)
class Place:
    """What a new norm takes over from the old layer.

    Attributes:
      name: the layer's path, for messages.
      channel_axis: the axis of its input that has the channels.
      by_position: whether it normalized each position by itself, as a transformer's norms do.
      over_time: whether its input is a sequence whose steps a new norm takes together.
      groups: the groups for group norm, unless `model.num_groups` is set.
      kept: (name, value) pairs of the attributes that a new layer gets too, if it has them.
      settings: (name, value) pairs of its epsilon and momentum, for a norm that leaves them unset.
      keeps_statistics: whether it is a batch norm that leaves its statistics behind.
    """

    name: str
    channel_axis: int
    by_position: bool
    groups: int
    kept: tuple[tuple[str, object], ...]
    over_time: bool = False
    settings: tuple[tuple[str, float], ...] = ()
    keeps_statistics: bool = False


class StandIn(nn.Module):
    """Applies `norm`. The new layer's variables are this module's own, and so keep their path."""

    norm: models.Norm
    place: Place
    made: Callable[[str | None], None] = lambda name: None  # Is told the new layer's class.
    is_transparent = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, mask: jax.Array | None = None) -> jax.Array:
        place = self.place
        if mask is not None:
            mask = jnp.moveaxis(jnp.broadcast_to(mask, x.shape), place.channel_axis, -1)
            mask = mask.any(-1, keepdims=True)
        x = jnp.moveaxis(x, place.channel_axis, -1)
        shape = x.shape
        # The norms keep a sequence's steps apart. One over the batch takes all positions anyway.
        if place.by_position and x.ndim > 3 and not self._is_over_batch(shape):
            x = x.reshape(len(x), -1, shape[-1])
            mask = None if mask is None else mask.reshape(len(x), -1, 1)
        elif place.over_time and not self._is_over_batch(shape):  # It becomes an image of width 1.
            x, mask = x[:, :, None], None if mask is None else mask[:, :, None]
        fields = {
            each.name: getattr(self.norm, each.name) for each in dataclasses.fields(self.norm)
        }
        fields |= {name: value for name, value in place.settings if name in self.norm.unset}
        fields |= {"places": (), "keeps_statistics": place.keeps_statistics}
        norm = _NormInPlace(**fields, holder=self)
        y = norm(x, train, groups=place.groups, name=place.name, mask=mask)
        return jnp.moveaxis(y.reshape(shape), -1, place.channel_axis)

    def _is_over_batch(self, shape: tuple[int, ...]) -> bool:
        layer = self.norm.method.layer(models.Site("unused", shape, True, 0.0, 0.0, 1))
        return isinstance(layer, nn.BatchNorm) or kinds.mixes_examples(layer)


@dataclasses.dataclass(frozen=True)
class _NormInPlace(models.Norm):
    holder: StandIn = dataclasses.field(kw_only=True)

    @property
    def method(self) -> models.NormMethod:
        method = super().method

        def make_layer(site: models.Site) -> nn.Module | None:
            layer = method.layer(site)
            self.holder.made(None if layer is None else type(layer).__name__)
            if layer is not None:
                vars(layer).update({k: v for k, v in self.holder.place.kept if k in vars(layer)})
                nn.share_scope(self.holder, layer)
            return layer

        return method._replace(layer=make_layer)

    def _scope_of_constants(self, name: str, is_wanted: bool) -> Scope | None:
        has_them = self.holder.has_variable("batch_stats", kept.MEAN)
        return self.holder.scope if is_wanted or has_them else None


def place_of(call: Call, flow: Flow | None, keeps_statistics: bool) -> Place:
    """The place of the norm layer that gets this call.

    Without `flow`, the new norm has its own epsilon and momentum, and the shape of the input alone
    says what it takes together.
    """
    layer, ndim, name = call.layer, call.x.ndim, layer_name(call.path)
    if others := list(_arguments(call).keys() - {"mask", *MODE_NAMES}):
        raise InputError(
            f"No other norm can replace the layer {name}, whose argument {min(others)!r} would be "
            "lost."
        )
    channels = kinds.channel_axes(call)
    reduced = {axis % ndim for axis in jax.tree.leaves(getattr(layer, "reduction_axes", None))}
    count = call.x.shape[max(channels)]
    most = min(_MOST_GROUPS, max(count // _FEWEST_IN_GROUP, 1))
    groups = max(each for each in range(1, most + 1) if count % each == 0)
    if size := getattr(layer, "group_size", None):
        groups = count // size
    place = Place(
        name=name,
        channel_axis=max(channels) - ndim,
        by_position=bool(reduced) and reduced <= {max(channels)},
        groups=getattr(layer, "num_groups", None) or groups,
        kept=tuple((each, getattr(layer, each)) for each in _KEPT if hasattr(layer, each)),
        keeps_statistics=keeps_statistics and kinds.is_batch_norm(call) and len(channels) == 1,
    )
    if flow is None:
        return place
    is_causal = flow.has_causal_output or (flow.has_causal_convolutions and ndim == 3)
    has_time = ndim == 3 and len(channels) == 1 and call.path in flow.after_convolution
    took_time = reduced > set(channels) if reduced else kinds.takes_all_positions(call)
    names = ("epsilon", "momentum") if kinds.is_batch_norm(call) else ("epsilon",)
    settings = {name: getattr(layer, name, None) for name in names}
    return dataclasses.replace(
        place,
        by_position=place.by_position or is_causal,
        over_time=has_time and took_time and not is_causal,
        settings=tuple((k, float(v)) for k, v in settings.items() if isinstance(v, numbers.Real)),
    )


def mask_of(call: Call) -> jax.Array | None:
    return _arguments(call).get("mask")


def _arguments(call: Call) -> dict[str, Any]:
    """The call's arguments by name, without the layer and its input."""
    bound = inspect.signature(call.method).bind(call.layer, *call.args, **call.kwargs)
    return dict(list(bound.arguments.items())[2:])
