"""Fits `model.pretrained` to a run: to its model, its inputs and its initial variables."""

import math
from typing import Any

import jax
import numpy as np
from absl import logging

from normfed import data, models
from normfed.errors import InputError
from normfed.federated.adapters.base import Model
from normfed.federated.selection import is_inside
from normfed.federated.variables import Variables, flatten, layer_name
from normfed.settings import Settings

_POSITIONS = "params", "tokens", "positions"


def read(source: str) -> models.Pretrained | None:
    return models.load_pretrained(source) if source else None


def check(settings: Settings, found: models.Pretrained | None, given_model: bool) -> None:
    """Raises unless the network of `model.pretrained` is the run's model."""
    if not found:
        return
    source = settings.model.pretrained
    if given_model or settings.model.name not in ("resnet18", "vit"):
        raise InputError(
            "model.pretrained is for model.name=resnet18 and model.name=vit. Set one of them, or "
            "start your own model from initial_variables."
        )
    needed = {"name": found.name, "norm_position": "before", **found.options}
    for name, value in needed.items():
        # The number of heads is a guess, which the user may correct.
        if name != "vit_heads" and settings[f"model.{name}"] not in (None, value):
            raise InputError(
                f"model.pretrained={source!r} needs model.{name}={value}, not "
                f"{settings[f'model.{name}']}."
            )
    if settings.model.norm != found.norm.kind:
        logging.warning(
            "%s was trained with model.norm=%s. Under %s its weights have much to relearn.",
            *(source, found.norm.kind, settings.model.norm),
        )


def unset_fields(settings: Settings, found: models.Pretrained | None) -> dict[str, Any]:
    """The network's values of the model's fields that are None, by dotted name."""
    own = {"norm_epsilon": found.norm.epsilon, **found.options} if found else {}
    return {f"model.{k}": value for k, value in own.items() if settings[f"model.{k}"] is None}


def scaling(settings: Settings, found: models.Pretrained, x: np.ndarray) -> data.Scaling | None:
    """The scaling that the network was trained with, or None if the user has chosen another."""
    if x.ndim != 4 or x.shape[-1] not in (1, len(found.mean)):
        raise InputError(
            f"model.pretrained needs images that are grey or have {len(found.mean)} channels, but "
            f"the examples have shape {x.shape[1:]}."
        )
    if settings.data.scaling != "pretrained":
        logging.info("data.scaling=%s replaces the pretrained scaling.", settings.data.scaling)
        return None
    white = 255 if x.dtype == np.uint8 else 1
    if white == 1 and not 0 <= x.min() <= x.max() <= 1:
        raise InputError(
            f"model.pretrained scales images from 0..255 or from [0, 1], but these run from "
            f"{x.min():g} to {x.max():g}. If they are scaled already, set data.scaling=none."
        )
    return data.Scaling(white * found.mean, 1 / (white * found.std))


def variables(source: str, found: models.Pretrained, model: Model) -> Variables:
    """The pretrained variables that the model has a place for. The head is always left out."""
    head, shapes = model.layers.head, model.shapes
    given = {k: v for k, v in flatten(found.variables).items() if not is_inside(k[1:], head)}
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
