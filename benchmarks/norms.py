"""Times each norm beside Flax's and PyTorch's, forward and forward with backward.

    python benchmarks/norms.py --torch_python=/path/to/a/python/with/torch

Prints a Markdown table of median milliseconds. A ratio is Flax's time over normfed's, so above 1
normfed is faster. PyTorch is no dependency of normfed: without the flag it is left out.
"""

import json
import os
import platform
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax
import flax.linen as nn
import jax
from absl import app, flags

from normfed import linen

# Channels last, with the number of groups for group norm.
SHAPES = {
    "small": ((64, 28, 28, 6), 2),
    "large": ((16, 56, 56, 64), 4),
    "transformer": ((8, 256, 768), 32),
}
NORMS = ("batch", "layer", "instance", "group", "rms")

_TORCH = flags.DEFINE_string("torch_python", None, "A Python interpreter that has PyTorch.")
_SHAPES = flags.DEFINE_multi_enum("shape", list(SHAPES), list(SHAPES), "The shapes to time.")
_NORMS = flags.DEFINE_multi_enum("norm", NORMS, NORMS, "The norms to time.")
_MEAN = flags.DEFINE_float("mean", 0.0, "The input's mean. Above 3, normfed takes a second pass.")
_SECONDS = flags.DEFINE_float("seconds", 0.2, "How long to time each cell of the table.")


def make_layer(library: Any, norm: str, rank: int, num_groups: int, **options: Any) -> nn.Module:
    # Layer and RMS norm reduce over a whole image, or over one step of a sequence.
    axes = (1, 2, 3) if rank == 4 else -1
    layers: dict[str, tuple[str, dict[str, Any]]] = {
        "batch": ("BatchNorm", {"use_running_average": False}),
        "layer": ("LayerNorm", {"reduction_axes": axes}),
        "instance": ("InstanceNorm", {}),
        "group": ("GroupNorm", {"num_groups": num_groups}),
        "rms": ("RMSNorm", {"reduction_axes": axes}),
    }
    name, arguments = layers[norm]
    return getattr(library, name)(**arguments, **options)


def make_call(layer: nn.Module, shape: tuple[int, ...], backward: bool) -> Callable[[], Any]:
    """Returns a compiled call. It outputs all that it computes, so XLA can drop nothing."""
    x, cotangent = jax.random.normal(jax.random.key(0), (2, *shape))
    x += _MEAN.value
    variables = layer.init(jax.random.key(1), x)

    @jax.jit
    def step(variables: Any, x: jax.Array, cotangent: jax.Array) -> Any:
        def forward(params: Any, x: jax.Array) -> Any:
            return layer.apply({**variables, "params": params}, x, mutable=["batch_stats"])

        if not backward:
            return forward(variables["params"], x)
        y, pull_back, state = jax.vjp(forward, variables["params"], x, has_aux=True)
        return y, state, pull_back(cotangent)

    return lambda: jax.block_until_ready(step(variables, x, cotangent))


def median_milliseconds(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Times the calls in turn, so that a slow period of the machine affects all of them alike."""
    for call in [*calls, *calls]:
        call()
    samples: list[list[float]] = [[] for _ in calls]
    order = random.Random(0)
    deadline = time.perf_counter() + seconds * len(calls)
    while time.perf_counter() < deadline or len(samples[0]) < 5:
        # The order is shuffled, because a call's time depends on the state in which the previous
        # one left the CPU's cache and the memory allocator.
        for call, times in order.sample(list(zip(calls, samples, strict=True)), len(calls)):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in samples]


def time_jax(case: dict[str, Any]) -> list[float]:
    """Returns the milliseconds of normfed, of Flax, and of Flax with its two-pass variance."""
    arguments = (case["norm"], len(case["shape"]), case["num_groups"])
    layers = [
        make_layer(linen, *arguments),
        make_layer(nn, *arguments),
        make_layer(nn, *arguments, use_fast_variance=False),
    ]
    calls = [make_call(layer, case["shape"], case["backward"]) for layer in layers]
    return median_milliseconds(calls, case["seconds"])


def time_torch(python: str | None, cases: list[dict[str, Any]]) -> tuple[str, list[str]]:
    """Returns PyTorch's version, and a table cell for each case."""
    if python is None:
        return "not run", ["-"] * len(cases)
    command = [python, str(Path(__file__).with_name("norms_torch.py")), json.dumps(cases)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result["version"], [f"{ms:.2f}" for ms in result["milliseconds"]]


def main(_: Sequence[str]) -> None:
    cases: list[dict[str, Any]] = [
        {
            "name": name,
            "shape": SHAPES[name][0],
            "num_groups": SHAPES[name][1],
            "norm": norm,
            "backward": backward,
            "seconds": _SECONDS.value,
        }
        for name in _SHAPES.value
        for norm in _NORMS.value
        for backward in (False, True)
    ]
    torch_version, torch_cells = time_torch(_TORCH.value, cases)
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores; "
        f"jax {jax.__version__}, flax {flax.__version__}, torch (CPU) {torch_version}\n"
    )
    print("| Shape | Norm | Pass | normfed | Flax | ratio | Flax, two-pass | ratio | PyTorch |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    ratios: dict[str, list[float]] = {"Flax": [], "Flax, two-pass": []}
    for case, torch_cell in zip(cases, torch_cells, strict=True):
        ours, *theirs = time_jax(case)
        cells = [case["name"], case["norm"], "both" if case["backward"] else "forward"]
        cells.append(f"{ours:.2f}")
        for column, milliseconds in zip(ratios.values(), theirs, strict=True):
            column.append(milliseconds / ours)
            cells += [f"{milliseconds:.2f}", f"{column[-1]:.2f}"]
        print("| " + " | ".join([*cells, torch_cell]) + " |", flush=True)
    print()
    for peer, column in ratios.items():
        mean = statistics.geometric_mean(column)
        print(f"Against {peer}: geometric mean {mean:.2f}, lowest {min(column):.2f}")


if __name__ == "__main__":
    app.run(main)
