"""Times a round of a swapped model beside that of the same model written by hand.

    python benchmarks/swaps.py

The model is the CNN of Du et al. 2022 with Flax's batch norms, in Linen and in NNX. The two forms
take turns, and each is scored by its fastest round. It fails if a ratio is above 1.05.
"""

import time
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import numpy as np
from absl import app, flags, logging
from flax import nnx

import normfed.linen
import normfed.nnx
from normfed import experiment, federated

REPEATS = flags.DEFINE_integer("repeats", 11, "Timed rounds of each model.", 1)
CASES = {  # By `model.norm_overrides`, the norms after the convolutions and after the dense layer.
    "dense:layer": ("batch", "layer"),
    "*:layer": ("layer", "layer"),
    "*:whitened": ("whitened", "whitened"),
}
CASE = flags.DEFINE_multi_enum("case", list(CASES)[::2], list(CASES), "The overrides to time.")
SHAPE, CLIENTS, EXAMPLES, BATCH, LIMIT = (32, 32, 3), 4, 400, 50, 1.05


def pool(x: jax.Array) -> jax.Array:
    return nn.relu(nn.max_pool(x, (2, 2), (2, 2)))


class Linen(nn.Module):
    after_conv: str = "batch"
    after_dense: str = "batch"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def norm(kind: str, x: jax.Array) -> jax.Array:
            if kind == "layer":
                return normfed.linen.LayerNorm(1e-5, reduction_axes=range(1, x.ndim))(x)
            return nn.BatchNorm(not train)(x) if kind == "batch" else x

        first, second, dense = nn.Conv, nn.Conv, nn.Dense
        if self.after_conv == "whitened":
            first, second = normfed.linen.WhitenedConv, normfed.linen.StandardizedConv
            dense = normfed.linen.StandardizedDense
        for conv, channels in (first, 6), (second, 16):
            x = pool(norm(self.after_conv, conv(channels, (5, 5), padding="VALID")(x)))
        x = nn.relu(norm(self.after_dense, dense(120)(x.reshape(len(x), -1))))
        return nn.Dense(10)(nn.relu(nn.Dense(84)(x)))


def in_nnx(after_conv: str = "batch", after_dense: str = "batch") -> nnx.Module:
    rngs = nnx.Rngs(0)

    def norm(kind: str, channels: int, axes: tuple[int, ...]) -> list[nnx.Module]:
        if kind == "layer":
            return [normfed.nnx.LayerNorm(channels, epsilon=1e-5, reduction_axes=axes, rngs=rngs)]
        return [nnx.BatchNorm(channels, rngs=rngs)] if kind == "batch" else []

    first, second, dense = nnx.Conv, nnx.Conv, nnx.Linear
    if after_conv == "whitened":
        first, second = normfed.nnx.WhitenedConv, normfed.nnx.StandardizedConv
        dense = normfed.nnx.StandardizedLinear
    return nnx.Sequential(
        *(first(3, 6, (5, 5), padding="VALID", rngs=rngs), *norm(after_conv, 6, (1, 2, 3)), pool),
        *(second(6, 16, (5, 5), padding="VALID", rngs=rngs), *norm(after_conv, 16, (1, 2, 3))),
        lambda x: pool(x).reshape(len(x), -1),
        *(dense(400, 120, rngs=rngs), *norm(after_dense, 120, (1,)), nnx.relu),
        *(nnx.Linear(120, 84, rngs=rngs), nnx.relu, nnx.Linear(84, 10, rngs=rngs)),
    )


def timer(module: object) -> Callable[[], float]:
    """Each call of the result trains a round, and gives its seconds."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(CLIENTS * EXAMPLES, *SHAPE)).astype(np.float32)
    if isinstance(module, nnx.Module):
        variables = nnx.state(module)
    else:
        variables = jax.jit(lambda: module.init(jax.random.key(0), x[:2], True))()
    model = federated.adapt(module, variables, SHAPE, check_padding=False)
    federation = federated.Federation(model, federated.Algorithm(0.01))
    clients = np.split(np.arange(len(x)), CLIENTS)
    population = federation.populate(x, rng.integers(0, 10, len(x)), clients, batch_size=BATCH)
    state = federation.init(variables)

    def one_round() -> float:
        nonlocal state
        start = time.perf_counter()
        state, report = federation.round(state, population)
        jax.block_until_ready((state.server, report))
        return time.perf_counter() - start

    return one_round


def main(_: Sequence[str]) -> bool:
    logging.set_verbosity(logging.WARNING)
    print("| Model | `model.norm_overrides` | By hand, ms | Swapped, ms | Ratio |")
    print("|---|---|--:|--:|--:|")
    ratios = []
    for name, make in ("Linen", Linen), ("NNX", in_nnx):
        for overrides in CASE.value:
            swapped = experiment.replace_norms(make(), None, SHAPE, overrides=overrides)
            timers = timer(make(*CASES[overrides])), timer(swapped)
            seconds = [[each() for each in timers] for _ in range(1 + REPEATS.value)]
            by_hand, ours = 1000 * np.min(seconds[1:], axis=0)  # The first round compiles.
            ratios.append(ours / by_hand)
            print(f"| {name} | `{overrides}` | {by_hand:.0f} | {ours:.0f} | {ratios[-1]:.2f} |")
    return bool(max(ratios) > LIMIT)


if __name__ == "__main__":
    app.run(main)
