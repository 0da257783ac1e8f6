"""Finds the places of a model's norms, by tracing it."""

import dataclasses
import glob
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, PyTree

from normfed import models
from normfed.adapters import kinds
from normfed.adapters.calls import Call, Forward
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps.lineage import Lineage, Source
from normfed.adapters.variables import Path, Variables
from normfed.models.norms.base import path_here

ROLES = "conv", "dense"
_BATCH = 131  # No other axis is likely to be a multiple of this prime.


class NormPlace(NamedTuple):
    """A place in a model where a norm stands.

    Attributes:
      name: the text that names it and no other in `model.norm_overrides`.
      after: "conv" or "dense" for the weight layer that it follows, or "" if it follows neither.
      kind: its norm's name in `model.norm`, or else the layer's class.
      shape: that of its input, without the batch axis and with the channels last.
    """

    name: str
    after: str
    kind: str
    shape: tuple[int, ...]


class Chart(NamedTuple):
    """A model's norms, and the weight layers around them.

    Attributes:
      places: by path, in the order of computation.
      before: for each of them, the weight layers that it follows.
      last: those that the model's output follows.
      vacant: the places that the model fills with its `norm`, if that is a `Surveyor`.
      stock: the weight layers that are Flax's own convolution or dense layer, and unwrapped.
    """

    places: Mapping[Path, NormPlace]
    before: Mapping[Path, tuple[Source, ...]]
    last: tuple[Source, ...]
    vacant: frozenset[Path]
    stock: frozenset[Path]


class _Vacancy(nn.Module):
    kind: str

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


@dataclasses.dataclass(frozen=True)
class Surveyor(models.Norm):
    """For a model that takes `norm`: it shows each of its places, even where the norm has no layer.

    Attributes:
      made: gets the paths of the weight layers that the model makes through it, and names.
    """

    made: set[Path] = dataclasses.field(default_factory=set, compare=False)

    @property
    def method(self) -> models.NormMethod:
        return super().method._replace(
            layer=lambda site: _Vacancy(self.kind, name=site.name),
            features=lambda site: None,
            sequences="apart",
        )

    def __call__(self, x: jax.Array, train: bool, **options: Any) -> jax.Array:
        """A signal shows its own shape, and not that of the image which it would be made."""
        options["over_time"] = False
        return super().__call__(x, train, **options)

    def at(self, name: object) -> models.Norm:
        if isinstance(name, str):
            self.made.add((*path_here(), name))
        return self


def make_chart(forward: Forward, variables: Variables, example: jax.ShapeDtypeStruct) -> Chart:
    watcher = _Watcher()

    def run(variables: Variables, x: Array) -> Array:
        return forward(variables, x, True, jax.random.key(0), watcher)[0]

    last = watcher.lineage.follow(jax.make_jaxpr(run)(variables, batch_like(example, _BATCH)).jaxpr)
    before = {path: watcher.lineage.before.get(path, ()) for path in watcher.places}
    places = {
        path: place._replace(after=before[path][-1].kind) if before[path] else place
        for path, place in watcher.places.items()
    }
    return Chart(places, before, last, frozenset(watcher.vacant), frozenset(watcher.stock))


@dataclasses.dataclass
class _Watcher:
    """An interceptor that skips the norms, and notes what `Chart` holds."""

    lineage: Lineage = dataclasses.field(default_factory=Lineage)
    places: dict[Path, NormPlace] = dataclasses.field(default_factory=dict)
    vacant: set[Path] = dataclasses.field(default_factory=set)
    stock: set[Path] = dataclasses.field(default_factory=set)
    wrappers: int = 0  # The weight norms whose calls are under way.

    def __call__(self, call: Call) -> PyTree[Array]:
        layer, path = call.layer, call.path
        if kinds.only_normalizes(call):
            if isinstance(layer, _Vacancy):
                self.vacant.add(path)
            kind = layer.kind if path in self.vacant else kinds.norm_name(layer)
            self.places.setdefault(path, NormPlace(_as_pattern(path), "", kind, _shape(call)))
            return self.lineage.norm_input(path, call.x)

        self.wrappers += kinds.normalizes_weights(layer)
        y = call.unchanged()
        self.wrappers -= kinds.normalizes_weights(layer)
        if not kinds.is_known(call.method):
            return y
        if kinds.is_stock_layer(layer) and not self.wrappers:
            self.stock.add(path)
        return self.lineage.layer_output(path, kinds.weight_kind(layer), y)


def _shape(call: Call) -> tuple[int, ...]:
    channels = max(kinds.channel_axes(call))
    sizes = [size for axis, size in enumerate(call.x.shape) if axis != channels]
    batch = next((axis for axis, size in enumerate(sizes) if size % _BATCH == 0), None)
    if batch is not None:  # What the model has folded into the batch stays.
        sizes[batch : batch + 1] = [sizes[batch] // _BATCH] if sizes[batch] > _BATCH else []
    return *sizes, call.x.shape[channels]


def _as_pattern(path: Path) -> str:
    """A slash in front keeps a layer that is called `dense` from meaning all after dense layers."""
    text = glob.escape("/".join(path)).replace(",", "?")
    return f"/{text}" if text in (*ROLES, "") else text
