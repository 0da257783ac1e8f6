"""What normfed's own features cost, as ratios of rounds that alternate within one run.

python benchmarks/scaling.py [population_size norms paper_cnn uploads fine_tuning own_model]
"""

import functools
import os
import sys
import time
import timeit
from collections.abc import Callable
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx

from normfed import federated, models
from normfed.federated.monitoring import monitor, step_monitor

RNG = np.random.default_rng(0)


def examples(count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    return RNG.integers(0, 256, (count, *shape), np.uint8), RNG.integers(0, 10, count, np.int32)


def build(module: nn.Module | nnx.Module, shape: tuple[int, ...], **options) -> tuple:
    if isinstance(module, nnx.Module):
        variables = nnx.state(module)
    else:
        init = jax.jit(module.init, static_argnums=2)
        variables = init(jax.random.key(0), np.ones((2, *shape)), True)
    algorithm = federated.Algorithm(0.01, transform=lambda x, context: x / 127.5 - 1, **options)
    model = federated.adapt(module, variables, shape)
    return federated.Federation(model, algorithm), variables


class Rounds:
    """Each call runs the next round on clients of these sizes."""

    def __init__(
        self, federation: federated.Federation, variables: dict, sizes: list[int], **options
    ):
        x, y = examples(sum(sizes), federation.model.example.shape)
        clients = np.split(np.arange(len(x)), np.cumsum(sizes)[:-1])
        self.federation, self.state = federation, federation.init(variables)
        self.population = federation.populate(x, y, clients, **options)
        self()

    def __call__(self, diagnose: bool = False) -> None:
        self.state, _ = self.federation.round(self.state, self.population, diagnose=diagnose)


def compare(label: str, a: Callable, b: Callable, repeats: int = 9) -> None:
    seconds = np.zeros((repeats + 1, 2))
    for row in seconds:
        for i, function in enumerate((a, b)):
            start = time.perf_counter()
            jax.block_until_ready(function())
            row[i] = time.perf_counter() - start
    first, second = np.median(seconds[1:], 0)
    ratio = np.median(seconds[1:, 0] / seconds[1:, 1])
    print(f"| {label} | {first:.3g} s | {second:.3g} s | {ratio:.2f} |", flush=True)


def device_bytes(rounds: Rounds) -> int:
    """What the compiled round holds on one device, apart from the examples."""
    usage = rounds.federation.lower(rounds.state, rounds.population).compile().memory_analysis()
    data = sum(array.nbytes // len(array) for array in rounds.population.examples)
    return (
        usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes - data
    )


def population_size() -> None:
    module = models.SmallCNN(10, models.Norm("batch"))
    built = build(module, (8, 8, 1), policy=federated.policies.fedbn())
    many, few = (Rounds(*built, [32] * n, cohort_size=100, batch_size=16) for n in (10_000, 100))
    many.state = many.state._replace(
        clients=dict.fromkeys(range(10_000), many.state.initial_client)
    )
    compare("10,000 clients with fedbn state against 100; cohort 100", many, few, 21)
    a, b = device_bytes(many), device_bytes(few)
    print(
        f"| their device memory, data aside | {a / 1e6:.2f} MB | {b / 1e6:.2f} MB | {a / b:.2f} |"
    )
    ragged = Rounds(*built, [3200] + [32] * 99, batch_size=16)
    compare("one of 100 clients 100 times larger: 1.99 times the examples", ragged, few, 21)
    tenth = Rounds(*built, [32] * 100, cohort_size=10, batch_size=16)
    compare("cohort 100 against 10", few, tenth, 21)


def norms() -> None:
    momentum = functools.partial(federated.client_optimizer, momentum=0.5)

    def rounds(norm: str) -> Rounds:
        built = build(models.CNN(10, models.Norm(norm)), (32, 32, 3), client_optimizer=momentum)
        return Rounds(*built, [200] * 10, batch_size=64, epochs=10, last_batch="short")

    plain = rounds("none")
    for norm in "layer", "batch":
        compare(f"CNN round with {norm} norm against none", rounds(norm), plain)


def paper_cnn() -> None:
    momentum = functools.partial(federated.client_optimizer, momentum=0.5)
    module, protocol = models.CNN(10, models.Norm("batch")), {"batch_size": 64, "epochs": 10}
    federation, variables = build(module, (32, 32, 3), client_optimizer=momentum)
    default = Rounds(federation, variables, [200] * 10, **protocol)
    with (
        mock.patch.object(monitor, "_weight_norms", lambda *args: {}),
        mock.patch.object(step_monitor, "_terms", lambda *args: {}),
    ):
        built = build(module, (32, 32, 3), client_optimizer=momentum)
        bare = Rounds(*built, [200] * 10, probe_size=0, **protocol)
    compare("CNN round with the every-round diagnostics against none compiled", default, bare, 15)
    compare(
        "CNN round with the periodic diagnostics against without", lambda: default(True), default, 5
    )
    evaluator = federated.Evaluator(federation)
    test = evaluator.place(*examples(10_000, (32, 32, 3)))
    compare(
        "scoring 10,000 images against a CNN round",
        lambda: evaluator.metrics(variables, test),
        default,
        5,
    )


def uploads() -> None:
    momentum = functools.partial(federated.client_optimizer, momentum=0.5)
    module, protocol = models.CNN(10, models.Norm("batch")), {"batch_size": 64, "epochs": 10}

    def rounds(**options) -> Rounds:
        built = build(module, (32, 32, 3), client_optimizer=momentum, **options)
        return Rounds(*built, [200] * 100, cohort_size=10, probe_size=0, **protocol)

    plain = rounds()
    private = rounds(aggregator=federated.aggregators.private_mean(1.0, 1.0))
    # Private cohorts vary in size, so the times are summed over rounds with ten clients on average.
    sizes = np.array([len(private.population.cohort(round)) for round in range(2, 62)])
    count = min(range(20, len(sizes)), key=lambda n: abs(sizes[:n].mean() - 10))
    seconds = np.zeros(2)
    for _ in range(count):
        seconds += [timeit.timeit(each, number=1) / count for each in (private, plain)]
    label = "CNN round with privacy against without"
    print(f"| {label} | {seconds[0]:.3g} s | {seconds[1]:.3g} s | {seconds[0] / seconds[1]:.2f} |")

    layers = plain.federation.model.layers
    for name in "median", "krum", "geometric_median":
        robust = rounds(aggregator=getattr(federated.aggregators, name)())
        compare(f"CNN round with {name} against the mean", robust, plain)
    for name, amount in ("quantize", 8), ("top_k", 0.1):
        compressed = rounds(upload_transform=getattr(federated.transforms, name)(amount, layers))
        compare(f"CNN round with {name} against without", compressed, plain)


def fine_tuning() -> None:
    module, protocol = models.ResNet18(10, models.Norm("batch")), {"batch_size": 32}
    momentum = functools.partial(federated.client_optimizer, momentum=0.9)
    part, whole = (
        Rounds(
            *build(module, (64, 64, 3), client_optimizer=momentum, trainable=trainable),
            [96] * 2,
            probe_size=0,
            **protocol,
        )
        for trainable in ("norms,head", "")
    )
    compare("ResNet-18 at 64x64: training the norms and the head against all", part, whole, 5)


class Stock(nn.Module):
    """A user's model, of Flax's own layers."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for channels in (32, 64, 64):
            x = nn.relu(nn.BatchNorm(not train)(nn.Conv(channels, (3, 3))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class StockTwin(nnx.Module):
    """`Stock` in NNX."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        sizes = (3, 32), (32, 64), (64, 64)
        self.convolutions = nnx.List([nnx.Conv(*size, (3, 3), rngs=rngs) for size in sizes])
        self.norms = nnx.List([nnx.BatchNorm(channels, rngs=rngs) for _, channels in sizes])
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = nnx.max_pool(nnx.relu(norm(convolution(x))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def own_model() -> None:
    federation, variables = build(Stock(), (32, 32, 3))
    x, y = examples(32, (32, 32, 3))

    @jax.jit
    def step(variables: dict) -> dict:
        def loss(params: dict) -> tuple:
            logits, new = Stock().apply(
                variables | {"params": params}, x / 127.5 - 1, True, mutable=True
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, jax.numpy.array(y)
            ).mean(), new

        gradient, new = jax.grad(loss, has_aux=True)(variables["params"])
        return new | {"params": optax.tree.add_scale(variables["params"], -0.01, gradient)}

    rounds = Rounds(federation, variables, [160] * 4, batch_size=32, probe_size=0)
    loop = functools.partial(functools.reduce, lambda v, _: step(v), range(20), variables)
    compare("a round of a stock Flax CNN against its jitted step in a Python loop", rounds, loop, 5)
    twin = Rounds(
        *build(StockTwin(nnx.Rngs(0)), (32, 32, 3)), [160] * 4, batch_size=32, probe_size=0
    )
    compare("a round of that CNN in NNX against in Linen", twin, rounds)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
    print("| A against B | A | B | A / B |\n|---|--:|--:|--:|")
    for part in population_size, norms, paper_cnn, uploads, fine_tuning, own_model:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
