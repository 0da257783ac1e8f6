"""Decides which norms an ablation replaces together, and makes a variant of each such group."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from etils import epath

from normfed.adapters.selection import terms_of
from normfed.adapters.swaps.places import NormPlace
from normfed.config import methods
from normfed.config.choices import Choices
from normfed.config.fields import Value
from normfed.errors import InputError, look_up
from normfed.experiment import build, plan
from normfed.experiment.plan import Design
from normfed.workdir.comparison import ORIGINAL, Replaced

_SEEDS = [0, 1, 2]
_FEWEST_STAGES, _USUAL_STAGES, _MOST_STAGES = 3, 5, 6
# What the norms of one stage have in common, from the finest notion of a stage to the coarsest.
_ALIKE: list[Callable[[NormPlace], Hashable]] = [
    lambda place: (place.after, place.shape),
    lambda place: place.shape[:-1],
    lambda place: place.after,
    lambda place: None,
]


def add_variants(
    chosen: Choices,
    design: Design,
    norm: str,
    layers: str,
    materials: build.Materials,
    root: epath.Path,
) -> tuple[Design, dict[str, Replaced]]:
    """Puts the ablation's variants before the design's own, and says what each one replaces."""
    look_up("norm", norm, methods.REGISTRY["model.norm"])
    for field in "model.name", "model.norm", "model.norm_overrides":
        if field in design.sweep or field in design.tune:
            raise InputError(f"An ablation is of one model, so {field} cannot be swept or tuned.")
    settings = plan.first_settings(chosen, design, ORIGINAL, materials, root)

    def overriding(entries: Iterable[str]) -> dict[str, Value]:
        own = terms_of(settings.model.norm_overrides)
        return {"model.norm_overrides": ",".join([*own, *entries])}

    places = build.norm_places(settings, materials)
    wanted = [place for place in places if place.kind != norm]
    if layers:
        named = settings | overriding(f"{where}:{norm}" for where in terms_of(layers))
        changed = {each.name for each in build.norm_places(named, materials) if each.kind == norm}
        wanted = [place for place in wanted if place.name in changed]
    if not wanted:
        raise InputError(
            f"There is nothing to ablate: these norms are all {norm} already. Name another norm."
            if places
            else "There is nothing to ablate: the model calls no norm layer."
        )

    variants: dict[str, plan.Changes] = {ORIGINAL: {}}
    replaced = {}
    for group in [[place] for place in wanted] if layers else stages(wanted):
        part = Replaced(norm, [each.name for each in group], [places.index(p) + 1 for p in group])
        name = f"{part.label} as {norm}"
        variants[name], replaced[name] = overriding([part.overrides]), part
    for name in design.variants.keys() & variants.keys():
        raise InputError(f"The ablation has a variant {name} of its own. Give yours another name.")
    # One seed gives no interval.
    seeds = {} if "seed" in chosen else {"seed": _SEEDS}
    whole = design._replace(variants=variants | {**design.variants}, sweep=seeds | {**design.sweep})
    return whole, replaced


def stages(places: Sequence[NormPlace]) -> list[list[NormPlace]]:
    """Each norm alone, or in a deep model the consecutive norms whose inputs have one shape.

    Where that tells too few apart, as in a transformer, they are cut into even stretches.
    """
    if len(places) <= _MOST_STAGES:
        return [[place] for place in places]
    groupings = ([list(run) for _, run in itertools.groupby(places, key)] for key in _ALIKE)
    groups = next(each for each in groupings if len(each) <= _MOST_STAGES)
    if len(groups) >= _FEWEST_STAGES:
        return groups
    return [
        [group[i] for i in stretch]
        for group in groups
        for stretch in np.array_split(
            range(len(group)), max(_USUAL_STAGES * len(group) // len(places), 1)
        )
    ]
