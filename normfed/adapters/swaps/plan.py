"""Decides which norm each place gets, and which weight layers change with it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from normfed import models
from normfed.adapters.selection import matches
from normfed.adapters.swaps.lineage import Source
from normfed.adapters.swaps.places import ROLES, Chart, NormPlace
from normfed.adapters.variables import Path, layer_name
from normfed.errors import InputError
from normfed.models.norms.overrides import Override

_MOST_LISTED = 60


class Plan(NamedTuple):
    """What a swap changes.

    Attributes:
      default: the norm of each place that is not among `places`, or None to leave those alone.
      places: the norms of the others.
      layers: the weight layers that change, each with the norm that makes it.
      first: the weight layers that read the model's input.
      head: the layer whose input `default` normalizes, if it does so.
      keeps_statistics: whether the old batch norms leave their statistics behind.
    """

    default: models.Norm | None = None
    places: Mapping[Path, models.Norm] = {}
    layers: Mapping[Path, models.Norm] = {}
    first: Collection[Path] = ()
    head: Path | None = None
    keeps_statistics: bool = False

    def norm_at(self, path: Path) -> models.Norm | None:
        return self.places.get(path, self.default)

    @property
    def norms(self) -> list[models.Norm]:
        return [norm for norm in (self.default, *self.places.values()) if norm]


def assign(chart: Chart, overrides: Sequence[Override]) -> dict[Path, models.Norm]:
    """The norm of each place that an override names. A later one wins."""
    chosen: dict[Path, models.Norm] = {}
    for where, norm in overrides:
        entry = f"model.norm_overrides has {where}:{norm.kind}"
        named = [path for path, place in chart.places.items() if _names(where, path, place)]
        if not named:
            raise InputError(f"{entry}, but {where!r} names no norm. {_listed(chart)}")
        if norm.method.changes_features:
            raise InputError(
                f"{entry}, but that norm stands before the classifier, and at no other place. Set "
                f"model.norm={norm.kind} instead."
            )
        if not any(_fits(norm, chart.places[path]) for path in named):
            place = chart.places[named[0]]
            raise InputError(
                f"{entry}, but that norm does not fit an input of shape {place.shape}, as at "
                f"{place.name}. Choose another, such as layer, or none to remove the norm."
            )
        chosen |= dict.fromkeys(named, norm)
    return chosen


def make_plan(
    chart: Chart, default: models.Norm | None, chosen: Mapping[Path, models.Norm]
) -> Plan:
    """The swaps of the model's own norm layers."""
    places = {path: norm for path, norm in chosen.items() if path not in chart.vacant}
    every = (dict.fromkeys(chart.places, default) if default else {}) | places
    layers = _weight_layers(chart, every, chart.stock, "is no plain Conv, Dense or Linear of Flax")
    first = {s.path for path in every for s in chart.before[path] if s.path and s.is_first}
    head = _head(chart, default) if default and default.method.changes_features else None
    return Plan(default, places, layers, first, head)


def fill(
    chart: Chart, base: models.Norm, chosen: Mapping[Path, models.Norm], made: Collection[Path]
) -> dict[Path, models.Norm]:
    """`Norm.places` for a model that takes `base`, and makes the weight layers in `made` by it."""
    places = {path: norm for path, norm in chosen.items() if path in chart.vacant}
    reason = "is not made by norm.conv or norm.dense with a `name`"
    layers = _weight_layers(chart, places, made, reason)
    if base.method.changes_weights:  # A layer that only the other norms follow becomes plain again.
        still = {s.path for path in chart.vacant - places.keys() for s in chart.before[path]}
        for path, norm in places.items():
            for layer in {s.path for s in chart.before[path] if s.path} - still - layers.keys():
                if layer in made:
                    layers[layer] = norm
                elif layer not in chart.stock:
                    raise _refusal(chart.places[path], norm, f"{layer_name(layer)} {reason}")
    return places | layers


def _weight_layers(
    chart: Chart, norms: Mapping[Path, models.Norm], changeable: Collection[Path], otherwise: str
) -> dict[Path, models.Norm]:
    """The layers in front of those norms that change them."""
    layers: dict[Path, models.Norm] = {}
    for path, norm in norms.items():
        if not norm.method.changes_weights:
            continue
        place, sources = chart.places[path], chart.before[path]
        if reason := _why_no_single_layer(sources):
            raise _refusal(place, norm, reason)
        for layer in (source.path for source in sources):
            if layer is None:
                raise _refusal(place, norm, "that is a product which the model writes out itself")
            if layer not in changeable:
                raise _refusal(place, norm, f"{layer_name(layer)} {otherwise}")
            if (other := layers.setdefault(layer, norm)) != norm:
                raise _refusal(place, norm, f"{other.kind} changes {layer_name(layer)} already")
    return layers


def _why_no_single_layer(sources: Sequence[Source]) -> str | None:
    """A sum of convolutions, as in a pre-activation ResNet, passes: they all change."""
    if not any(source.kind for source in sources):
        return "here is no convolution or dense layer"
    is_sum = len({source.path for source in sources}) > 1
    if is_sum and any(source.kind != "conv" for source in sources):
        return "this norm follows several, as in a residual sum"
    return None


def _head(chart: Chart, norm: models.Norm) -> Path:
    head, *others = {source.path for source in chart.last} or {None}
    if others or head is None or head not in chart.stock:
        raise InputError(
            f"model.norm={norm.kind} normalizes the classifier's input, but the model's output "
            "does not come from one plain Conv, Dense or Linear of Flax. Choose another norm, or "
            "give your model a `norm` argument: see docs/methods.md."
        )
    return head


def _refusal(place: NormPlace, norm: models.Norm, reason: str) -> InputError:
    return InputError(
        f"The norm {norm.kind} cannot go in at {place.name}: the weight layer before it would have "
        f"to change, but {reason}. Choose another norm for that place with model.norm_overrides."
    )


def _names(where: str, path: Path, place: NormPlace) -> bool:
    return place.after == where if where in ROLES else matches(path or ("",), where.strip("/"))


def _fits(norm: models.Norm, place: NormPlace) -> bool:
    """Whether the norm has a layer for this place, unless it has none for any."""
    method, shape = norm.method, place.shape
    shape = shape[1:] if len(shape) == 2 and method.sequences == "folded" else shape
    site = models.Site(place.name, (2, *shape), True, norm.epsilon, norm.momentum, 1)
    return method.layer is models.NormMethod().layer or method.layer(site) is not None


def _listed(chart: Chart) -> str:
    if not chart.places:
        return "The model has none. One of your own needs the class attribute `is_norm = True`."
    names = [p.name + f" (after {p.after})" * bool(p.after) for p in chart.places.values()]
    listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if names[_MOST_LISTED:] else "")
    return f"Use conv, dense, or patterns of the model's places: {listed}."
