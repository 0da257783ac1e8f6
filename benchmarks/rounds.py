"""Times whole federated rounds of the same work in normfed and its peers, on Linux.

    python benchmarks/rounds.py                      # everything; the large models take an hour
    python benchmarks/rounds.py --work=cnn:layer --work=mlp:none

The first use installs the peers into environments of their own. With a GPU that JAX can see,
normfed and the PyTorch loop both run on it. Every contender starts from the same weights and gets
the same batches, and its first round's update is compared with normfed's.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from absl import app, flags
from flax import traverse_util

from normfed import models
from normfed.federated.parallel import schedule

WORK = flags.DEFINE_multi_string(
    "work",
    [
        *("cnn:layer", "cnn:batch", "cnn:none", "mlp:none"),
        *("resnet20:batch", "vit:layer", "transformer:layer", "resnet18:layer", "vgg11:layer"),
    ],
    "MODEL:NORM, with the norm none, batch or layer.",
)
REPEATS = flags.DEFINE_integer("repeats", 7, "Timed rounds of each contender.", 1)
COHORT = flags.DEFINE_integer("cohort", 10, "Clients in a round.", 1)
PEERS = flags.DEFINE_string("peers", "~/.cache/normfed/peers", "Holds the peers' environments.")

ENVIRONMENTS = {
    "torch": ["torch==2.13.0", "pfl==0.6.0", "numpy", "psutil"],
    "fedjax": ["fedjax==0.0.17", "jax==0.10.2", "tensorflow-cpu", "psutil"],
}
CONTENDERS = {  # the environment, module and class of each
    "normfed": (None, "with_normfed", "Normfed"),
    "PyTorch, threads": ("torch", "with_torch", "Threads"),
    "PyTorch, processes": ("torch", "with_torch", "Processes"),
    "pfl": ("torch", "with_pfl", "Pfl"),
    "FedJAX": ("fedjax", "with_fedjax", "FedJax"),
}
DU = {"examples": 200, "batch_size": 64, "epochs": 10, "learning_rate": 0.01, "momentum": 0.5}
MCMAHAN = {"examples": 600, "batch_size": 10, "epochs": 1, "learning_rate": 0.01, "momentum": 0}
ONE_EPOCH = {"examples": 80, "batch_size": 20, "epochs": 1, "learning_rate": 0.01, "momentum": 0.9}
PROTOCOLS = {
    "mlp": MCMAHAN,
    "resnet20": ONE_EPOCH,
    "vit": ONE_EPOCH,
    "transformer": ONE_EPOCH | {"examples": 40, "batch_size": 4},
}
DEEP = ("resnet18", "resnet20", "vgg11")


def interpreter(environment: str | None) -> str:
    if environment is None:
        return sys.executable
    folder = Path(PEERS.value).expanduser() / environment
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/pip", "install", "-q", *ENVIRONMENTS[environment]], check=True
        )
        (folder / "installed").touch()
    return str(folder / "bin/python")


def examples(model: str, count: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Synthetic inputs, their labels, and the number of classes."""
    rng = np.random.default_rng(0)
    if model == "transformer":
        tokens = rng.integers(1, 80, (count, 81), np.int32)
        return tokens[:, :-1], tokens[:, 1:], 80
    shape = (28, 28, 1) if model == "mlp" else (32, 32, 3)
    y = rng.integers(0, 10, count, np.int32)
    patterns = rng.integers(0, 128, (10, *shape), np.uint8)
    return patterns[y] + rng.integers(0, 128, (count, *shape), np.uint8), y, 10


def write_work(folder: Path, model: str, norm: str, changes: dict | None = None) -> float:
    """Writes what `serve.read_work` reads, and returns the round's floating-point operations."""
    work = PROTOCOLS.get(model, DU) | (changes or {})
    if model in DEEP:
        # The arithmetic is the same at any rate, but at 0.01 these models amplify rounding so
        # much within a round that two libraries' updates could not be compared.
        work = work | {"learning_rate": 1e-4}
    count = COHORT.value * work["examples"]
    x, y, classes = examples(model, count)
    clients = np.arange(count).reshape(COHORT.value, -1)
    batches = [
        schedule.client_batches(
            0, 1, i, own, schedule.Batching(work["batch_size"], work["epochs"], even=False)
        )
        for i, own in enumerate(clients)
    ]
    np.savez(folder / "data.npz", x=x, y=y, clients=clients, batches=batches)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    settings = {"model": model, "norm": norm, "classes": classes, "device": device}
    settings |= {"dtype": "float32", "form": None, "precision": "highest"}
    (folder / "work.json").write_text(json.dumps(work | settings))

    products = []

    def count_products(call, args, kwargs, context):
        y = call(*args, **kwargs)
        if isinstance(context.module, nn.Conv | nn.Dense) and context.method_name == "__call__":
            products.append(
                y[0].size * context.module.get_variable("params", "kernel")[..., 0].size
            )
        return y

    init = jax.jit(models.create(model, classes, models.Norm(norm)).init, static_argnums=2)
    with nn.intercept_methods(count_products):
        params = init(jax.random.key(0), x[:2] if model == "transformer" else x[:2] / 1, True)[
            "params"
        ]
    np.savez(folder / "params.npz", **traverse_util.flatten_dict(params, sep="/"))
    # Forward and two gradients, but none for the images. Products with padding count, and those
    # within attention do not.
    return 2 * (3 * sum(products) - products[0]) * count * work["epochs"]


def matrix_product_peak() -> float:
    """Float32 operations a second on all devices: the best of several large products."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    product = jax.pmap(lambda a: jax.numpy.dot(a, a, precision="highest"))
    a, seconds = product(np.zeros((jax.device_count(), size, size), np.float32)), []
    for _ in range(50):
        start = time.perf_counter()
        product(a).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * len(a) * size**3 / min(seconds)


def update(folder: Path, name: str) -> np.ndarray:
    before, after = np.load(folder / "params.npz"), np.load(folder / f"{name}.npz")
    return np.concatenate([(after[key] - before[key]).ravel() for key in before]).astype(float)


def one_round(process: subprocess.Popen, save_as: Path | str = "") -> list[float]:
    """The seconds of the round, and the peak memory so far."""
    print(save_as, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(model: str, norm: str, folder: Path) -> None:
    operations = write_work(folder, model, norm)
    names = list(CONTENDERS)
    if jax.default_backend() != "cpu":
        names = names[:2]
    elif model not in ("mlp", "cnn"):  # pfl and FedJAX are compared on the small models only.
        names = names[:3]
    processes, first, rounds = {}, {}, {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        for name in names:
            environment, *target = CONTENDERS[name]
            command = [interpreter(environment), Path(__file__).parent / "contenders/serve.py"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(
                subprocess.Popen([*command, *target, folder], **pipes)
            )
            first[name], _ = one_round(processes[name], folder / f"{name}.npz")
        for _ in range(REPEATS.value):  # in turn, so that a noisy machine slows all alike
            for name in names:
                rounds[name].append(one_round(processes[name]))

    peak, ours = matrix_product_peak(), update(folder, "normfed")
    print(f"\n{model}, {norm} norm, {COHORT.value} clients; peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| Contender | Median s | Range | Ratio | Of peak | Compile s | GB | Cosine | Length |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in names:
        (seconds, memory), theirs = np.transpose(rounds[name]), update(folder, name)
        median = np.median(seconds)
        ratio = np.median(seconds / np.transpose(rounds["normfed"])[0])
        length = np.linalg.norm(theirs) / np.linalg.norm(ours)
        cosine = theirs @ ours / (length * (ours @ ours))
        print(
            f"| {name} | {median:.3g} | {seconds.min():.3g} to {seconds.max():.3g} | {ratio:.2f} | "
            f"{operations / median / peak:.0%} | {max(first[name] - median, 0):.1f} | "
            f"{memory.max() / 1e9:.2f} | {cosine:.4f} | {length:.3f} |",
            flush=True,
        )
        # VGG's dropout masks differ between libraries.
        if cosine < (0.5 if model == "vgg11" else 0.95) or abs(length - 1) > 0.05:
            sys.exit(f"{name}'s update is not normfed's: they do not do the same work.")


def main(_: list[str]) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share a GPU
    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
    for work in WORK.value:
        with tempfile.TemporaryDirectory() as folder:
            compare(*work.split(":"), Path(folder))


if __name__ == "__main__":
    app.run(main)
