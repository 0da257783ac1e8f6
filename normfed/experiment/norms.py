"""Gives a model the norms that the config asks for, whether it takes `norm` or has its own."""

import dataclasses
from typing import Any, NamedTuple

import jax

from normfed import models
from normfed.adapters import swaps
from normfed.adapters.swaps import plan
from normfed.adapters.swaps.places import Chart, NormPlace, Surveyor
from normfed.adapters.variables import Path
from normfed.config.settings import Settings
from normfed.models import catalogue


class Arrangement(NamedTuple):
    """Which norm goes where.

    Attributes:
      norm: the model's argument `norm`, if it takes one.
      swaps: what changes among the layers that it makes itself.
      places: its places with their new norms, if it had to be traced for them.
    """

    norm: models.Norm
    swaps: plan.Plan
    places: list[NormPlace]


def arrange(
    settings: Settings,
    given: Any,
    example: jax.ShapeDtypeStruct,
    num_classes: int,
    lists_places: bool = False,
) -> Arrangement:
    """It traces the model only if the places matter, and compiles nothing."""
    norm, overrides = catalogue.make_norm(settings), catalogue.make_overrides(settings)
    takes_norm = given is None and catalogue.takes_norm(settings)
    default = norm if settings.model.replace_norms and not takes_norm else None
    keeps, swapping, places = settings.model.keep_statistics, plan.Plan(default), []
    if lists_places or swaps.needs_chart(default, overrides):
        surveyor = Surveyor(**{f.name: getattr(norm, f.name) for f in dataclasses.fields(norm)})
        module = (
            catalogue.make_module(settings, num_classes, 0, surveyor) if given is None else given
        )
        chart = swaps.chart_of(module, example, settings.rules)
        chosen = plan.assign(chart, overrides)
        swapping, places = plan.make_plan(chart, default, chosen), _places(chart, default, chosen)
        filled = plan.fill(chart, norm, chosen, surveyor.made).items()
        norm = norm.but(places=tuple((path, n.but(keeps_statistics=keeps)) for path, n in filled))
    return Arrangement(
        norm.but(keeps_statistics=keeps), swapping._replace(keeps_statistics=keeps), places
    )


def _places(
    chart: Chart, default: models.Norm | None, chosen: dict[Path, models.Norm]
) -> list[NormPlace]:
    return [
        place._replace(kind=norm.kind) if (norm := chosen.get(path, default)) else place
        for path, place in chart.places.items()
    ]
