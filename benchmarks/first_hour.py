"""The first command to run on a new accelerator: are the results right, and which form is fastest?

    python benchmarks/first_hour.py              # on the accelerator
    python benchmarks/first_hour.py --rehearse   # the same steps on a CPU, with very little work

It checks every statistics policy against the CPU's result. Then it times a round of the CNN, VGG-11
and ResNet-18 in each form and type, beside a PyTorch loop, and prints tables in Markdown. PyTorch
is taken from this environment if it is there, and otherwise installed as `rounds.py` does.
"""

import concurrent.futures
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import rounds
from absl import app, flags
from jax.flatten_util import ravel_pytree

from normfed import data, federated, models
from normfed.config import methods
from normfed.federated import policies

MODELS = flags.DEFINE_list("models", ["cnn", "vgg11", "resnet18"], "The models to time.")
REHEARSE = flags.DEFINE_bool("rehearse", False, "Two clients, each with one batch of eight.")
SAVE = flags.DEFINE_string("save_policies", None, "Only write each policy's result to this .npz.")
flags.FLAGS.set_default("repeats", 3)

FORMS = ("grouped convolutions", "batched products", "clients in turn")
DTYPES = ("float32", "bfloat16")
TOLERANCE = 1e-3  # Of the distance that training moves the model.


def train_each_policy() -> dict[str, np.ndarray]:
    """How far two rounds on the digits move all of the model's variables, by policy."""
    train = data.load("digits").train
    x, module = train.x / np.float32(train.x.max()), models.SmallCNN(10, models.Norm("batch"))
    start = jax.jit(module.init, static_argnums=2)(jax.random.key(0), x[:2], True)
    model = federated.adapt(module, start, x.shape[1:], check_padding=False, precision="highest")
    clients = np.argsort(train.y, kind="stable")[:1400].reshape(10, -1)[:, :32]
    runs, moved = {}, {}
    for name, make in methods.REGISTRY["statistics.policy"].items():
        policy = policies.freeze(2) if name == "freeze" else make()
        federation = federated.Federation(model, federated.Algorithm(0.02, policy=policy))
        population = federation.populate(
            x, train.y, clients, batch_size=16, cohort_size=5, probe_size=0, last_batch="short"
        )
        runs[name] = federation, federation.init(start), population
    # Compiling is nearly all of the time, and XLA can do it for several programs at once.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = [federation.lower(*arguments) for federation, *arguments in runs.values()]
        list(pool.map(lambda program: program.compile(), programs))
    for name, (federation, state, population) in runs.items():
        for _ in range(2):
            state, _ = federation.round(state, population)
        trained = federation.variables(state, population)
        moved[name] = np.asarray(ravel_pytree(trained)[0] - ravel_pytree(start)[0])
    return moved


def check_policies(folder: Path) -> bool:
    command = [sys.executable, __file__, f"--save_policies={folder / 'cpu.npz'}"]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}) as on_cpu:
        here = train_each_policy()
    if on_cpu.returncode:
        sys.exit("The run on the CPU failed.")
    with np.load(folder / "cpu.npz") as cpu:
        errors = {k: np.linalg.norm(v - cpu[k]) / np.linalg.norm(cpu[k]) for k, v in here.items()}
    print("| Policy | Distance from the CPU's result, over the update's length |\n|---|--:|")
    for name, error in errors.items():
        print(f"| `{name}` | {error:.1e}{'' if error < TOLERANCE else ', too far'} |", flush=True)
    return all(error < TOLERANCE for error in errors.values())


def time_model(model: str, folder: Path) -> bool:
    """Prints a row for each type, and returns whether every form did PyTorch's work."""
    changes = {"examples": 8, "batch_size": 8, "epochs": 1} if REHEARSE.value else {}
    rounds.write_work(folder, model, "layer", changes)
    torch = sys.executable if importlib.util.find_spec("torch") else rounds.interpreter("torch")
    serve = Path(__file__).parent / "contenders/serve.py"
    with contextlib.ExitStack() as stack:
        processes = {}
        for dtype in DTYPES:
            for form in ("PyTorch", *FORMS):
                is_torch = form == "PyTorch"
                target = ("with_torch", "Threads") if is_torch else ("with_normfed", "Normfed")
                options = json.dumps({"dtype": dtype, "form": form})
                command = [torch if is_torch else sys.executable, serve, *target, folder, options]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                processes[dtype, form] = stack.enter_context(subprocess.Popen(command, **pipes))
        # All compile at once, in their first round. They are then timed one after the other.
        for (dtype, form), process in processes.items():
            print(folder / f"{dtype} {form}.npz", file=process.stdin, flush=True)
        alive = {key: process for key, process in processes.items() if process.stdout.readline()}
        seconds = {key: [] for key in alive}
        for _ in range(rounds.REPEATS.value):
            for key, process in alive.items():
                seconds[key].append(rounds.one_round(process)[0])

    same_work = len(alive) == len(processes)
    for dtype in DTYPES:
        theirs = seconds.get((dtype, "PyTorch"))
        cells = [f"{np.median(theirs):.3g} s" if theirs else "failed"]
        for form in FORMS:
            ours = seconds.get((dtype, form))
            cells.append(f"{np.median(ours):.3g} s" if ours else "failed")
            if ours and theirs:
                a, b = (rounds.update(folder, f"{dtype} {name}") for name in (form, "PyTorch"))
                cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
                cells[-1] += f" ({np.median(np.divide(theirs, ours)):.2f}x; {cosine:.3f})"
                # VGG's dropout masks differ between the libraries.
                same_work &= cosine > (0.3 if model == "vgg11" else 0.9)
        print(f"| `{model}` | {dtype} | {' | '.join(cells)} |", flush=True)
    return same_work


def main(_: list[str]) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the accelerator.
    if SAVE.value:
        return np.savez(SAVE.value, **train_each_policy())
    if REHEARSE.value:
        flags.FLAGS.cohort = 2
    elif jax.default_backend() == "cpu":
        sys.exit("JAX found no accelerator. Pass --rehearse to try the steps on the CPU.")
    start = time.monotonic()
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        right = check_policies(Path(folder))
        print(
            "\nA round with layer norm. In brackets are PyTorch's time over normfed's, and the "
            "cosine between their first updates.\n\n"
            f"| Model | Type | PyTorch | {' | '.join(map(str.capitalize, FORMS))} |\n"
            "|---|---|--:|--:|--:|--:|"
        )
        for model in MODELS.value:
            right &= time_model(model, Path(folder))
    print(f"\nThis took {time.monotonic() - start:.0f} s.")
    if not right:
        sys.exit("A result differs from its reference, or a contender failed. See the tables.")


if __name__ == "__main__":
    app.run(main)
