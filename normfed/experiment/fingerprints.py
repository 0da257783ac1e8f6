"""Takes the fingerprints of a user's model and methods. `workdir.fingerprints` compares them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import normfed
from normfed import data, federated, models, user_code
from normfed.adapters.base import Model
from normfed.adapters.samples import sample_inputs, sample_variables
from normfed.adapters.variables import Variables, pick, unflatten
from normfed.federated.algorithm import Tunable
from normfed.workdir import models as model_files
from normfed.workdir.fingerprints import Code

_EXAMPLES, _MOST_OUTPUTS = 4, 40


def of_fields(value: object) -> str:
    """A module's class and fields as text. Workdirs hold this very text, so it must not change."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        if isinstance(value, models.Norm):
            optional = "options", "places", "keeps_statistics"
            names = [name for name in names if name not in optional or getattr(value, name)]
        fields = ", ".join(f"{name}={of_fields(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({fields})"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(of_fields, value))})"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)  # Its repr would hold an address.


def of_variables(variables: Mapping[str, object]) -> str:
    return _hash(model_files.to_bytes(variables))


def of_code(
    federation: federated.Federation,
    initialize: Callable[[int], object],
    train: data.Split,
    *,
    is_nnx: bool,
    own_model: bool,
    own_methods: bool,
) -> Code | None:
    """The `code` entry of a run's fingerprints."""
    if not own_model and not own_methods:
        return None
    model = federation.model
    if is_nnx:
        initialize = functools.partial(_summary, model.flatten(initialize(0)))
    # The default precision is part of a traced program, and differs between a user's programs.
    with jax.default_matmul_precision("highest"), user_code.explaining_errors("Training fails"):
        return {
            "software": _software(),
            "model": _model_program(federation, initialize) if own_model else None,
            "methods": _round_program(federation, train) if own_methods else None,
            "shapes": _hash(str(sorted(jax.tree.map(_shape_and_type, model.shapes).items()))),
            "outputs": _outputs(model) if own_model else [],
        }


def _summary(variables: Variables, seed: int) -> np.ndarray:
    """Stands for the initialization of an NNX module, which has already taken place.

    It is one number for each variable, too coarse to show another CPU model's rounding.
    """
    leaves = [abs(np.asarray(x, float)).ravel() for _, x in sorted(variables.items())]
    return np.array([float(f"{x @ np.linspace(1, 2, len(x)):.5g}") for x in leaves], np.float32)


def _model_program(federation: federated.Federation, initialize: Callable[[int], object]) -> str:
    """Covers the initialization, both modes, and the gradient, which `stop_gradient` can change."""
    model = federation.model

    def everything(seed: int, variables: Variables, x: jax.Array, mask: jax.Array) -> object:
        def training(params: Variables) -> tuple[jax.Array, object]:
            output = model.apply(variables | params, x, mask, train=True)
            return output.logits.sum(), output

        trainable = [key for key in federation.roles.trainable if key in variables]
        gradient = jax.grad(training, has_aux=True)(pick(variables, trainable))
        return initialize(seed), gradient, model.apply(variables, x, mask).logits

    x, mask = sample_inputs(model.example, _EXAMPLES), np.ones(_EXAMPLES, bool)
    program = jax.jit(everything).lower(0, model.shapes, x, mask).as_text()
    # The adapter leaves a batch norm's momentum to the policy, so the program lacks it.
    return _hash(f"{program}{model.layers.momentum}")


def _round_program(federation: federated.Federation, train: data.Split) -> str:
    """The round of one client on one device, so that neither the data nor the machine matters."""

    def for_one_client(numbers: Mapping[str, Any]) -> federated.Algorithm:
        algorithm = federation.tunable.make(numbers)
        aggregator = algorithm.aggregator._replace(least_cohort=1)
        return dataclasses.replace(algorithm, aggregator=aggregator, faulty_fraction=1)

    # The config has the numbers, and a whole sweep over them shares this fingerprint.
    tunable = Tunable(for_one_client, dict.fromkeys(federation.tunable.numbers, 0.5))
    alone = federated.Federation(
        federation.model, tunable, devices=jax.local_devices()[:1], clients_in_flight=1
    )
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), federation.model.shapes)
    # Only the leader comes here, so no choice may be left to a collective of all processes.
    population = alone.populate(train.x, train.y, [np.arange(2)], probe_size=0, stream=False)
    state = alone.init(unflatten(variables))
    # A method's first state is an argument of the round, and so is not in its program.
    first_states = jax.tree.leaves((state.server, state.initial_client))
    content = b"".join(np.asarray(leaf).tobytes() for leaf in first_states)
    return _hash(alone.lower(state, population).as_text().encode() + content)


def _outputs(model: Model) -> list[float]:
    def logits(variables: Variables, x: jax.Array) -> jax.Array:
        return model.apply(variables, x, jnp.ones(len(x), bool)).logits

    found = jax.jit(logits)(sample_variables(model.shapes), sample_inputs(model.example, _EXAMPLES))
    values = np.nan_to_num(np.asarray(found)[:, : _MOST_OUTPUTS // _EXAMPLES])
    return [float(f"{value:.5g}") for value in values.ravel()]


def _software() -> str:
    versions = [library.__version__ for library in (jax, flax, optax)]
    return _hash(f"{_own_source()} {versions} {jax.default_backend()} {jnp.zeros(()).dtype}")


@functools.cache
def _own_source() -> str:
    """In a clone, normfed changes without a new version number."""
    paths = sorted(Path(normfed.__file__).parent.rglob("*.py"))
    return _hash(b"".join(path.read_bytes() for path in paths if path.parent.name != "configs"))


def _shape_and_type(leaf: jax.ShapeDtypeStruct) -> str:
    return f"{np.dtype(leaf.dtype).name}{leaf.shape}"


def _hash(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[
        :32
    ]
