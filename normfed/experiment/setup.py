"""Assembles and checks everything that a run needs, without compiling or writing anything."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import serialization
from ml_collections import ConfigDict

from normfed import data, federated
from normfed.errors import InputError
from normfed.experiment import network
from normfed.experiment.config import flatten
from normfed.experiment.method import is_plain_sgd, make_algorithm
from normfed.experiment.task import Task, make_task, source
from normfed.federated.variables import layer_name


class Programs(NamedTuple):
    """The functions that get compiled. The seed is an argument of all, so seeds share them."""

    initialize: Callable[[int], dict[str, Any]]
    federation: federated.Federation
    evaluator: federated.Evaluator


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is known to be valid.

    Attributes:
      config: resolved.
      task: the data.
      programs: for the config's own `rounds`.
      variables: the pretrained ones, if any.
      fingerprints: what a resumed run must match besides its config.
    """

    config: ConfigDict
    task: Task
    programs: Programs
    variables: dict[str, Any] | None
    fingerprints: dict[str, str | None]

    def lemma(self) -> dict[str, tuple[bool, bool]]:
        """For each weight layer: is it scale-invariant, and does the orthogonality lemma apply?"""
        federation = self.programs.federation
        layers, policy = federation.model.layers, federation.algorithm.policy
        # Statistics that are not the batch's own do not scale with the weights.
        foreign = layers.momentum if policy.changes_training else layers.renormalized
        invariant = {path for path, norm in layers.normalized_by.items() if norm not in foreign}
        plain = is_plain_sgd(self.config)
        return {layer_name(p): (p in invariant, p in invariant and plain) for p in layers.weights}


class Builder:
    """Makes setups, and keeps the latest data and programs for the next run of a sweep."""

    def __init__(
        self,
        module: nn.Module | None = None,
        dataset: data.Dataset | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        if module is not None and not isinstance(module, nn.Module):
            raise InputError(f"model must be an instance of a Linen module, not {module!r}.")
        if dataset is not None and not isinstance(dataset, data.Dataset):
            raise InputError("dataset must be a normfed.data.Dataset: see data.from_arrays.")
        self._module, self._dataset, self._variables = module, dataset, variables
        self._latest: dict[str, tuple[str, Any]] = {}

    def setup(self, config: ConfigDict) -> Setup:
        dataset, data_fingerprint = self._reuse("data", source(config), lambda: self._load(config))
        task = make_task(config, dataset)
        programs = self.programs(config, task, config.rounds)
        model = programs.federation.model

        given = self._variables
        if given is None and config.initial_variables:
            given = network.read_variables(config.initial_variables)
        variables = None if given is None else network.check_variables(given, model)
        own = self._module is not None or not network.is_built_in(model.module)
        fingerprints = {
            "data": data_fingerprint,
            "model": network.describe(model.module) if own else None,
            "initial_variables": None if variables is None else _digest(variables),
        }
        return Setup(config, task, programs, variables, fingerprints)

    def programs(self, config: ConfigDict, task: Task, planned_rounds: int) -> Programs:
        key = flatten(config) | {"seed": None, "rounds": planned_rounds}
        return self._reuse("programs", key, lambda: self._build(config, task, planned_rounds))

    def _reuse(self, name: str, arguments: dict, make: Callable[[], Any]) -> Any:
        key = json.dumps(arguments, sort_keys=True)
        if name not in self._latest or self._latest[name][0] != key:
            self._latest[name] = key, make()
        return self._latest[name][1]

    def _load(self, config: ConfigDict) -> tuple[data.Dataset, str]:
        dataset = self._dataset or data.load(**source(config))
        return dataset, data.fingerprint(dataset)

    def _build(self, config: ConfigDict, task: Task, planned_rounds: int) -> Programs:
        classes, x = len(task.class_names), task.train.x[:2]
        module = self._module or network.make_module(config, classes)
        scaling = data.fit_scaling(task.train.x, config.data.scaling)
        algorithm = make_algorithm(config, scaling, planned_rounds)
        initialize = jax.jit(functools.partial(network.initialize, module, x.shape[1:]))
        try:
            variables = jax.eval_shape(initialize, 0)
        except (ValueError, TypeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"model(x, train=True) fails on examples of shape {x.shape[1:]}: {error}"
            ) from error
        dtype = None if config.compute.dtype == "float32" else jnp.dtype(config.compute.dtype)
        model = federated.adapt(module, variables, x.shape[1:], dtype=dtype)

        def logits(variables: Any, x: jax.Array, zero: jax.Array) -> jax.Array:
            algorithm.policy.private(variables, model.layers)  # raises if it does not fit
            inputs = algorithm.transform(x, federated.Context(True, zero, zero, jax.random.key(0)))
            return model.apply(variables, inputs, jnp.ones(len(x), bool)).logits

        shape = jax.eval_shape(logits, model.shapes, x, 0).shape[1:]
        if len(shape) != 1 or shape[0] < classes:
            raise InputError(f"The model gives logits of shape {shape} for {classes} classes.")
        in_flight = config.compute.clients_in_flight
        federation = federated.Federation(model, algorithm, clients_in_flight=in_flight)
        evaluator = federated.Evaluator(federation, config.evaluation.batch_size)
        return Programs(initialize, federation, evaluator)


def _digest(variables: dict[str, Any]) -> str:
    return hashlib.sha256(serialization.msgpack_serialize(variables)).hexdigest()[:32]
