"""The weights that a run starts from, if they are not random: another run's, or timm's."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from absl import logging

from normfed import data, models
from normfed.adapters.base import Model
from normfed.adapters.selection import is_inside
from normfed.adapters.swaps import trained
from normfed.adapters.variables import Nested, Path, Variables, flatten, layer_name
from normfed.config.fields import Value
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment.model import chosen_norms
from normfed.models.resnet import STAGES
from normfed.workdir import files, record
from normfed.workdir import models as model_files

_POSITIONS = "params", "tokens", "positions"


def load(
    settings: Settings,
    given: Mapping[str, object] | None,
    network: models.Pretrained | None,
    model: Model,
    chooses_norms: bool,
) -> Nested | None:
    """The variables that were passed as an argument or are named in the config, if any.

    They are in the model's own tree and types, and may be only some of its variables. They take the
    place of the weights of `model.pretrained`, which then still gives the sizes and the scaling.
    With `chooses_norms`, they may have batch norms where the config has put other norms.
    """
    if given is None and settings.initial_variables:
        given = read_variables(settings.initial_variables)
    if given is not None:
        flat = model.flatten(given)
        swapped = trained.may_differ(flat, model.shapes) if chooses_norms else set()
        flat = check_variables(trained.with_kept(flat, model.shapes), model, swapped)
        if network:
            logging.info("The initial variables replace the weights of model.pretrained.")
    elif network:
        flat = _of_network(settings.model.pretrained, network, model)
    else:
        return None
    shapes = {key: model.shapes[key] for key in flat}
    return model.unflatten(jax.tree.map(lambda like, x: np.asarray(x, like.dtype), shapes, flat))


def complete(
    loaded: Nested | None, model: Model, initialize: Callable[[int], object], seed: int
) -> Nested:
    """All the variables that a run starts from."""
    flat = model.flatten(loaded or {})
    if flat.keys() != model.shapes.keys():
        flat = model.flatten(initialize(seed)) | flat
    return model.unflatten(flat)


def read_variables(path: str) -> Nested:
    try:
        return model_files.from_bytes(files.as_path(path).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"initial_variables={path!r} is no readable msgpack: {error}") from error


def settings_beside(path: str) -> Settings | None:
    """Those of the run that wrote this file, if it is still in its workdir."""
    with contextlib.suppress(InputError):  # Another program's config.json may lie beside it.
        found = record.read_record(files.as_path(path).parent)
        return record.settings_of(found) if found else None
    return None


def check_variables(flat: Variables, model: Model, swapped: Collection[Path] = ()) -> Variables:
    """The variables that fit the model, or an error that names one that does not.

    The head is left out if it is missing, or if it has another number of outputs. The keys in
    `swapped` may be missing on either side.
    """
    extra, lacking = flat.keys() - model.shapes.keys(), model.shapes.keys() - flat.keys()
    dropped, new = extra.intersection(swapped), lacking.intersection(swapped)
    in_head = [key for key in model.shapes if is_inside(key[1:], model.layers.head)]
    lacks_head = not any(key in flat for key in in_head)
    has_other_head = all(
        key in flat and _differs_in_outputs(np.shape(flat[key]), model.shapes[key].shape)
        for key in in_head
    )
    fresh = set(in_head) if lacks_head or has_other_head else set()
    if fresh == model.shapes.keys():  # Nothing at all would be loaded.
        fresh = set()
    # A head that does not fit is mostly the consequence of another layer's size, so it comes last.
    keys = (flat.keys() | model.shapes.keys()) - fresh - dropped - new
    for key in sorted(keys, key=lambda key: (key in in_head, key)):
        has, needs = (
            jax.tree.map(np.shape, each[key]) if key in each else "nothing"
            for each in (flat, model.shapes)
        )
        if has != needs:
            name = "/".join(key)
            raise InputError(f"The initial variables have {has} at {name}; the model has {needs}.")
    if fresh:
        logging.info(
            "Loaded the initial variables. The head (%s) is fresh, since they have %s.",
            layer_name(model.layers.head[0]),
            "none" if lacks_head else "one for another number of outputs",
        )
    if dropped:
        logging.warning(
            "The new norms have no place for the initial %s, so the weights have much to relearn.",
            _described(dropped, ()),
        )
    return {key: value for key, value in flat.items() if key not in fresh | dropped}


def _differs_in_outputs(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return a != b and a[:-1] == b[:-1]


def read_network(source: str) -> models.Pretrained | None:
    return models.load_pretrained(source) if source else None


def check_network(settings: Settings, found: models.Pretrained | None, given_model: bool) -> None:
    """Raises unless the network of `model.pretrained` is the run's model."""
    if not found:
        return
    source = settings.model.pretrained
    if given_model or settings.model.name not in (*STAGES, "vit"):
        raise InputError(
            f"model.pretrained={source!r} is for model.name={found.name}. Set that, or start your "
            "own model from initial_variables."
        )
    needed = {"name": found.name, "norm_position": "before", **found.options}
    for name, value in needed.items():
        # The number of heads is a guess, which the user may correct.
        if name != "vit_heads" and settings[f"model.{name}"] not in (None, value):
            raise InputError(
                f"model.pretrained={source!r} needs model.{name}={value}, not "
                f"{settings[f'model.{name}']}."
            )
    for norm in chosen_norms(settings, given_model):
        is_kept = settings.model.keep_statistics and not norm.method.changes_weights
        if norm.kind == found.norm.kind or is_kept:
            continue
        logging.warning(
            "%s was trained with model.norm=%s. Under %s its weights have much to relearn.",
            *(source, found.norm.kind, norm.kind),
        )


def unset_fields(settings: Settings, found: models.Pretrained | None) -> dict[str, Value]:
    """The network's values of the model's fields that are None, by dotted name."""
    own = {"norm_epsilon": found.norm.epsilon, **found.options} if found else {}
    return {f"model.{k}": value for k, value in own.items() if settings[f"model.{k}"] is None}


def network_scaling(
    settings: Settings, found: models.Pretrained, x: np.ndarray
) -> data.Scaling | None:
    """The scaling that the network was trained with, or None if the user has chosen another."""
    if x.ndim != 4 or x.shape[-1] not in (1, len(found.mean)):
        raise InputError(
            f"model.pretrained needs images that are grey or have {len(found.mean)} channels, but "
            f"the examples have shape {x.shape[1:]}."
        )
    if settings.data.scaling != "pretrained":
        logging.info(
            "data.scaling=%s replaces the pretrained network_scaling.", settings.data.scaling
        )
        return None
    white = 255 if x.dtype == np.uint8 else 1
    if white == 1 and not 0 <= x.min() <= x.max() <= 1:
        raise InputError(
            f"model.pretrained scales images from 0..255 or from [0, 1], but these run from "
            f"{x.min():g} to {x.max():g}. If they are scaled already, set data.scaling=none."
        )
    return data.Scaling(white * found.mean, 1 / (white * found.std))


def _of_network(source: str, found: models.Pretrained, model: Model) -> Variables:
    """The pretrained variables that the model has a place for. The head is always left out."""
    head, shapes = model.layers.head, model.shapes
    given = {k: v for k, v in flatten(found.variables).items() if not is_inside(k[1:], head)}
    given = trained.with_kept(given, shapes)
    if _POSITIONS in given:
        given[_POSITIONS] = _resized_positions(given[_POSITIONS], model, found)
    loaded = {key: value for key, value in given.items() if key in shapes}
    for key, value in loaded.items():
        if value.shape != shapes[key].shape:
            raise InputError(
                f"model.pretrained={source!r} has shape {value.shape} at {'/'.join(key[1:])}, "
                f"where model.name={found.name} has {shapes[key].shape}."
            )
    logging.info(
        "Loaded %d arrays with %s values from %s. Fresh: %s.",
        *(len(loaded), f"{sum(value.size for value in loaded.values()):,}", source),
        _described(shapes.keys() - loaded.keys(), head),
    )
    if unused := given.keys() - loaded.keys():
        logging.info("The model has no place for the pretrained %s.", _described(unused, head))
    return loaded


def _resized_positions(positions: Any, model: Model, found: models.Pretrained) -> Any:
    """Interpolates the grid of a ViT's position vectors to that of the run's images, like timm."""
    side, width = math.isqrt(len(positions) - 1), positions.shape[-1]
    grid = tuple(size // found.options["vit_patch"] for size in model.example.shape[:2])
    if grid == (side, side):
        return positions
    logging.info("The positions of %d x %d patches are resized to %d x %d.", side, side, *grid)
    patches = positions[1:].reshape(side, side, width)
    patches = np.asarray(jax.image.resize(patches, (*grid, width), "cubic"))
    return np.concatenate([positions[:1], patches.reshape(-1, width)])


def _described(keys: set, head: tuple) -> str:
    """Such as "the head (classifier), and mean, var of 20 layers"."""
    others = [key for key in keys if not is_inside(key[1:], head)]
    parts = [f"the head ({layer_name(head[0])})"] if len(others) < len(keys) else []
    if others:
        names = ", ".join(sorted({key[-1] for key in others}))
        parts.append(f"{names} of {len({key[1:-1] for key in others})} layers")
    return ", and ".join(parts) or "nothing"
