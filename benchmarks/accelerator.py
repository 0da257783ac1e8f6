"""Compiles norms and presets for an H100 on a machine without one, and reports what XLA makes.

    pip install -e ".[cuda-compiler]"
    python benchmarks/accelerator.py --preset=paper_cnn --preset=paper_vgg11 --devices=1,8

It shows the programs of each norm, beside Flax's, and of an ordinary round, and no times. With
`--check`, each of these is an error:

- a norm with more kernels than Flax's, or with two more passes over the data;
- a loop of unknown length or a conditional, at which a GPU waits for the host each time;
- an estimate of the memory that is off by more than a factor of 1.5.
"""

import collections
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import flax.linen as nn
import jax
import numpy as np
from absl import app, flags
from jax.experimental import topologies

from normfed import data, linen
from normfed.cli import arguments
from normfed.config import choices as configs
from normfed.experiment import build, resolution, rounds
from normfed.experiment.build import Materials
from normfed.federated.parallel import devices, memory
from normfed.federated.round import run_round

PRESETS = flags.DEFINE_multi_string("preset", ["paper_cnn"], "A preset's name or a config file.")
CHANGES = flags.DEFINE_multi_string("set", [], "FIELD=VALUE, for every preset.")
DEVICES = flags.DEFINE_list("devices", ["1", "8"], "The numbers of H100s to compile for.")
CHECK = flags.DEFINE_bool("check", False, "Fail on a costly norm, a stall or a poor estimate.")
WITH_NORMS = flags.DEFINE_bool("norms", True, "Compile the norms alone too.")
DUMP = flags.DEFINE_string("dump", None, "A file for the text of the last program.")

# NVIDIA's figures for the H100 SXM, under the names that XLA's description of a GPU gives them.
MEMORY = 80 * 2**30
H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in H100.items())} }} "
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 7 } '
    "runtime_version { major: 12 minor: 9 }"
)
# The examples and their shape. Other data sets are loaded.
STAND_INS = {"cifar10": (50_000, (32, 32, 3)), "mnist": (60_000, (28, 28, 1))}
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}
IMAGES = (64, 32, 32, 64)
NORMS = {  # The layer's class, its arguments, and the input's shape.
    "batch": ("BatchNorm", {"use_running_average": False}, IMAGES),
    "group, 8 groups": ("GroupNorm", {"num_groups": 8}, IMAGES),
    "layer, over H, W, C": ("LayerNorm", {"reduction_axes": (1, 2, 3)}, IMAGES),
    "layer, over the last axis": ("LayerNorm", {}, (32, 256, 768)),
}
NO_AUTOTUNING = {"xla_gpu_autotune_level": "0"}  # It would need a real GPU.


def h100s(count: int) -> list[jax.Device]:
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=TARGET, topology=topology
    ).devices


def compile_norm(layer: nn.Module, x: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    """Both passes, with the running statistics and all gradients, so that XLA can drop nothing."""

    def both_passes(variables: dict, x: jax.Array, cotangent: jax.Array) -> object:
        def forward(params: dict, x: jax.Array) -> object:
            return layer.apply(variables | {"params": params}, x, mutable=["batch_stats"])

        y, pull_back, statistics = jax.vjp(forward, variables["params"], x, has_aux=True)
        return y, statistics, pull_back(cotangent)

    sharding = jax.sharding.SingleDeviceSharding(h100s(1)[0])
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
        inputs = placed((variables, x, x), sharding)
        return jax.jit(both_passes).lower(*inputs).compile(NO_AUTOTUNING)


def placed(arrays: tuple | list, sharding: jax.sharding.Sharding) -> tuple | list:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def kernels_and_passes(text: str, size: int) -> tuple[int, int]:
    """Counts in a program without loops. A pass reads or writes an array of `size` values."""
    instruction = r"%(\S+) = (.*?[\]})]) ([a-z][\w-]*)\((.*?)\)"
    large, kernels, passes = {}, 0, 0
    for name, types, kind, operands in re.findall(instruction, text[text.index("\nENTRY") :]):
        shapes = [re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", types)]
        large[name] = sum(math.prod(map(int, shape)) >= size for shape in shapes)
        if kind not in NO_KERNEL:
            kernels += 1
            passes += large[name] + sum(large[x] for x in set(re.findall(r"%([\w.-]+)", operands)))
    return kernels, passes


def report_norms() -> list[str]:
    """Prints a table, and returns the norms that cost too much."""
    print(
        "| Norm | Type | Kernels | Flax's | Passes over the data | Flax's |\n|---|---|" + "--:|" * 4
    )
    faults = []
    for name, (kind, options, shape) in NORMS.items():
        for dtype in "float32", "bfloat16":
            x = jax.ShapeDtypeStruct(shape, dtype)
            layers = (getattr(library, kind)(dtype=dtype, **options) for library in (linen, nn))
            (kernels, passes), (flax_kernels, flax_passes) = (
                kernels_and_passes(compile_norm(layer, x).as_text(), x.size) for layer in layers
            )
            print(
                f"| {name} | {dtype} | {kernels} | {flax_kernels} | {passes} | {flax_passes} |",
                flush=True,
            )
            if kernels > flax_kernels or passes > flax_passes + 1:
                faults.append(f"{kind} of {dtype}{list(shape)} costs more than Flax's.")
    print()
    return faults


def stand_in(name: str) -> data.Dataset | None:
    """The program depends only on the data's shapes, so zeros do in place of a download."""
    if name not in STAND_INS:
        return None
    count, shape = STAND_INS[name]
    split = data.Split(np.zeros((count, *shape), np.uint8), np.arange(count, dtype=np.int32) % 10)
    return data.Dataset(split, split, tuple("0123456789"))


def compile_round(preset: str, count: int) -> tuple[jax.stages.Compiled, int, int, int]:
    """Returns the program, the clients in flight, a device's steps and the estimated bytes."""
    changes = {k: configs.parse(k, v) for k, v in (each.split("=", 1) for each in CHANGES.value)}
    config = configs.with_changes(arguments.read_config(preset), changes)
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(jax, "devices", functools.partial(list, jax.devices()[:count])),
        mock.patch.object(memory, "device_memory", lambda: MEMORY * 3 // 4),  # JAX takes as much.
    ):
        materials = Materials(dataset=stand_in(config.data.name))
        setup = build.set_up(resolution.resolve(configs.choices_of(config), materials), materials)
        federation, population = setup.programs.federation, rounds.populate(setup)
        shapes = jax.eval_shape(setup.programs.initialize, 0)
        state = federation.init(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
        _, (layout, *inputs) = federation._arguments(state, population, False)

        # pmap takes only real devices. This is what it does with them.
        def on_device(*inputs: object) -> object:
            static = federation.model, federation.tunable.make, federation.roles, layout
            outputs = run_round(*static, *jax.tree.map(lambda x: x[0], inputs))
            return jax.tree.map(lambda x: x[None], outputs)

        mesh = jax.sharding.Mesh(h100s(count), devices.DEVICE_AXIS)
        split = jax.P(devices.DEVICE_AXIS)
        sharding = jax.NamedSharding(mesh, split)
        program = jax.shard_map(
            on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
        )
        lowered = jax.jit(program).lower(*placed(inputs, sharding))
        estimate = memory.estimate(federation.model, layout.widths[0])
    data_bytes = sum(array.nbytes // count for array in population.examples)
    steps = layout.waves * population.epochs * -(-int(population.sizes.max()) // layout.widths[0])
    compiled = lowered.compile(NO_AUTOTUNING)
    return compiled, layout.in_flight, steps, data_bytes + estimate.total(layout.in_flight)


def executed(text: str) -> Iterator[tuple[str, int]]:
    """Yields each instruction that launches a kernel or stalls, and how often a round runs it.

    The body of a loop of unknown length counts once.
    """
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text))

    def walk(name: str, times: int) -> Iterator[tuple[str, int]]:
        for line in bodies[name].splitlines():
            kind = re.search(r"[\]})] ([a-z][\w-]*)\(", line)[1]
            if kind == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                yield from [] if known else [("unknown loop", 1)]
                body = re.search(r"body=%([\w.-]+)", line)[1]
                yield from walk(body, times * int(known[1] if known else 1))
            elif kind == "call":
                yield from walk(re.search(r"to_apply=%([\w.-]+)", line)[1], times)
            elif kind == "conditional":
                yield kind, 1
            elif kind not in NO_KERNEL:
                is_copy = kind == "copy" or re.match(r"\s*(ROOT )?%(wrapped_)?copy", line)
                yield "copy" if is_copy else "kernel", times

    return walk(re.search(r"ENTRY %(\S+)", text)[1], 1)


def report_rounds(counts: list[int]) -> list[str]:
    """Prints a table, and returns the rounds that stall or whose memory is misjudged."""
    print(
        "| Preset | H100s | Clients in flight | Kernels a step | Copies a round | Loops of unknown "
        "length | Conditionals | Memory, MB | Estimate, MB |\n|---|" + "--:|" * 8
    )
    faults = []
    for preset in PRESETS.value:
        for count in counts:
            compiled, in_flight, steps, estimate = compile_round(preset, count)
            found: collections.Counter = collections.Counter()
            for kind, times in executed(compiled.as_text()):
                found[kind] += times
            usage = compiled.memory_analysis()
            needed = usage.argument_size_in_bytes + usage.output_size_in_bytes
            needed += usage.temp_size_in_bytes
            print(
                f"| `{preset}` | {count} | {in_flight} | "
                f"{(found['kernel'] + found['copy']) / steps:.0f} | {found['copy']} | "
                f"{found['unknown loop']} | {found['conditional']} | {needed / 1e6:,.0f} | "
                f"{estimate / 1e6:,.0f} |",
                flush=True,
            )
            if found["unknown loop"] or found["conditional"] or not 2 / 3 < estimate / needed < 1.5:
                faults.append(f"The round of {preset} on {count} stalls, or misjudges its memory.")
            if DUMP.value:
                with open(DUMP.value, "w") as file:
                    file.write(compiled.as_text())
    return faults


def main(_: list[str]) -> None:
    counts = list(map(int, DEVICES.value))
    jax.config.update("jax_num_cpu_devices", max(counts))
    faults = (report_norms() if WITH_NORMS.value else []) + report_rounds(counts)
    if CHECK.value and faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    app.run(main)
