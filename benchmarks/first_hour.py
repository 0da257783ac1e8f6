"""The first command to run on a new accelerator: does a job run, how fast, and is it right?

    python benchmarks/first_hour.py --minutes=10             # on the accelerator
    python benchmarks/first_hour.py --rehearse --models=cnn  # on a CPU, with very little work

The most telling parts come first: `launch.py` with the paper's CNN, the same rounds in PyTorch, and
every statistics policy against the CPU's result. The deep models, the other forms of convolution
and bfloat16 follow while there is time. Both libraries compute in their default precision.

Each part is a process with a time limit, and has the accelerator to itself. Its row is added to
`results.md` at once, and its log goes to a new folder beside that. If it fails, the next one
starts. The exit status is 0 if at least one part finished and none failed.
"""

import concurrent.futures
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import rounds
from absl import app, flags
from jax.flatten_util import ravel_pytree

from normfed import data, experiment, federated, models
from normfed.config import methods
from normfed.federated import policies

PRESETS = {"cnn": "paper_cnn", "resnet18": "paper_resnet18", "vgg11": "paper_vgg11"}
MODELS = flags.DEFINE_list("models", list(PRESETS), "The models to time, in this order.")
MINUTES = flags.DEFINE_float("minutes", 60, "The time limit of all parts together.", 0)
PART_MINUTES = flags.DEFINE_float("part_minutes", None, "That of one part; by default a third.", 0)
OUT = flags.DEFINE_string("out", "runs/first_hour", "The folder for the results and logs.")
TORCH = flags.DEFINE_string("torch_python", None, "A Python that has PyTorch, if this one has not.")
REHEARSE = flags.DEFINE_bool("rehearse", False, "Two policies, and two clients with one batch.")
SAVE = flags.DEFINE_string("save_policies", None, "Only write each policy's result to this .npz.")
flags.register_validator(
    MODELS, lambda names: names and {*names} <= {*PRESETS}, f"Choose among {', '.join(PRESETS)}."
)
flags.register_validator(TORCH, lambda path: not path or shutil.which(path), "It is no program.")
flags.FLAGS.set_default("repeats", 3)

FORMS = ("batched products", "clients in turn", "grouped convolutions")
TOLERANCE = 1e-3  # Of the distance that training moves the model.
TINY_JOB = {
    "partition.num_clients": 10,
    "partition.examples_per_class": 4,
    "server.clients_per_round": 2,
    "client.epochs": 1,
    "diagnostics.every": 0,
}
DESCRIBE = (
    "import jax; print(jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind)"
)
HERE = Path(__file__).parent
ON_CPU = {"JAX_PLATFORMS": "cpu"}


class Result(NamedTuple):
    """The seconds of the first round and of the later ones, if the part has timed any."""

    seconds: list[float]
    note: str = ""
    is_right: bool = True


Run = Callable[..., str]  # Runs a command, with variables added to the environment, for its output.


class Part(NamedTuple):
    model: str
    name: str
    measure: Callable[[Run], Result]


def train_each_policy() -> dict[str, np.ndarray]:
    """How far two rounds on the digits move all of the model's variables, by policy."""
    train = data.load("digits").train
    x, module = train.x / np.float32(train.x.max()), models.SmallCNN(10, models.Norm("batch"))
    start = jax.jit(module.init, static_argnums=2)(jax.random.key(0), x[:2], True)
    # Nothing is timed here, and in TF32 a fault could hide in the rounding.
    model = federated.adapt(module, start, x.shape[1:], check_padding=False, precision="highest")
    clients = np.argsort(train.y, kind="stable")[:1400].reshape(10, -1)[:, :32]
    runs, moved = {}, {}
    chosen = list(methods.REGISTRY["statistics.policy"].items())[: 2 if REHEARSE.value else None]
    for name, make in chosen:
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


def check_policies(folder: Path, run: Run) -> Result:
    def trained(name: str, environment: dict[str, str]) -> dict[str, np.ndarray]:
        path = folder / f"{name}.npz"
        options = f"--save_policies={path}", f"--rehearse={REHEARSE.value}"
        run([sys.executable, __file__, *options], environment)
        return dict(np.load(path))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        here, cpu = pool.map(trained, ["here", "cpu"], [{}, ON_CPU | {"JAX_NUM_CPU_DEVICES": "1"}])
    errors = {k: np.linalg.norm(v - cpu[k]) / np.linalg.norm(cpu[k]) for k, v in here.items()}
    listed = ", ".join(f"`{name}` {error:.0e}" for name, error in errors.items())
    note = f"distance from the CPU's update, which must be under {TOLERANCE:g} of it: {listed}"
    return Result([], note, all(error < TOLERANCE for error in errors.values()))


def time_job(folder: Path, model: str, dtype: str, environment: dict[str, str], run: Run) -> Result:
    """Launches the preset as a user would, on made-up images and with an empty cache."""
    images, workdir = folder / "images.npz", Path(tempfile.mkdtemp(dir=folder))
    if not images.exists():
        x, y, _ = rounds.examples(model, 300 if REHEARSE.value else 30_000)
        test = len(y) // 10
        np.savez(images, x_train=x[test:], y_train=y[test:], x_test=x[:test], y_test=y[:test])
    changes = {"data.name": images, "compute.dtype": dtype, "rounds": rounds.REPEATS.value + 2}
    changes |= TINY_JOB if REHEARSE.value else {}
    command = [sys.executable, HERE.parent / "launch.py", f"--config={PRESETS[model]}"]
    command += [f"--workdir={workdir}", "--num_processes=1", "--nocompilation_cache"]
    run([*command, *(f"--config.{name}={value}" for name, value in changes.items())], environment)
    *ordinary, last = experiment.load(workdir).metrics  # The last has the periodic diagnostics.
    losses = f"{ordinary[0]['train/loss']:.3g} to {last['train/loss']:.3g}"
    return Result([row["seconds"] for row in ordinary], f"the loss, unchecked, goes from {losses}")


def time_contender(
    folder: Path, model: str, dtype: str, form: str, python: str, run: Run
) -> Result:
    """Times PyTorch or a form of normfed on one device, and compares its update with the first."""
    folder = folder / model
    if not (folder / "params.npz").exists():
        folder.mkdir(exist_ok=True)
        changes = {"examples": 8, "batch_size": 8, "epochs": 1} if REHEARSE.value else {}
        rounds.write_work(folder, model, "layer", changes)
    target = ("with_torch", "Threads") if form == "PyTorch" else ("with_normfed", "Normfed")
    options = {"dtype": dtype, "form": form, "precision": "default"}
    options["device"] = "cpu" if REHEARSE.value else "cuda"  # Only PyTorch reads this.
    name = f"{form} in {dtype}"
    earlier = sorted(folder.glob("* in *.npz"), key=os.path.getmtime)
    answers = run(
        [python, HERE / "contenders/serve.py", *target, folder, json.dumps(options)],
        stdin=f"{folder / name}.npz\n" + "\n" * rounds.REPEATS.value,
    )
    seconds = [json.loads(line)[0] for line in answers.splitlines()]
    if not earlier:
        return Result(seconds)
    a, b = rounds.update(folder, name), rounds.update(folder, earlier[0].stem)
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    least = 0.3 if model == "vgg11" else 0.9  # VGG's dropout masks differ between the libraries.
    note = f"its update has a cosine of {cosine:.3f} with that of {earlier[0].stem}"
    return Result(seconds, note, cosine > least)


def plan(folder: Path, platform: str, devices: int, torch: str | None) -> Iterator[Part]:
    """Yields the parts, the most telling first."""
    # PyTorch's loop uses one GPU, and so does the job that it is compared with.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    one_gpu = {"CUDA_VISIBLE_DEVICES": first_gpu} if platform == "gpu" else {}

    def contender(model: str, dtype: str, form: str, python: str = sys.executable) -> Part:
        measure = functools.partial(time_contender, folder, model, dtype, form, python)
        return Part(model, f"{form}, {dtype}", measure)

    def job_and_peer(model: str, dtype: str) -> Iterator[Part]:
        measure = functools.partial(time_job, folder, model, dtype, one_gpu)
        yield Part(model, f"job, {dtype}", measure)
        yield from [contender(model, dtype, "PyTorch", torch)] if torch else []

    first, *others = MODELS.value
    yield from job_and_peer(first, "float32")
    yield Part("small_cnn", "policies", functools.partial(check_policies, folder))
    for model in others:
        yield from job_and_peer(model, "float32")
    if one_gpu and devices > 1:
        measure = functools.partial(time_job, folder, first, "float32", {})
        yield Part(first, f"job on {devices} GPUs, float32", measure)
    yield from (contender(model, "float32", form) for model in MODELS.value for form in FORMS)
    for model in MODELS.value:
        yield from job_and_peer(model, "bfloat16")
    yield from (contender(model, "bfloat16", form) for model in MODELS.value for form in FORMS)


def runner(log: Path, deadline: float) -> Run:
    """Returns a `Run` that kills its commands at the deadline, or when a part's time is over."""
    deadline = min(deadline, time.monotonic() + 60 * (PART_MINUTES.value or MINUTES.value / 3))
    log.write_text("")

    def run(command: list, environment: dict[str, str] | None = None, stdin: str = "") -> str:
        with log.open("a") as errors:
            return subprocess.run(
                command,
                input=stdin,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | (environment or {}),
                timeout=deadline - time.monotonic(),
                check=True,
                text=True,
            ).stdout

    return run


def write(out: Path, line: str) -> None:
    print(line, flush=True)
    with (out / "results.md").open("a") as file:
        print(line, file=file)


def measure_all(parts: Sequence[Part], out: Path, logs: Path, deadline: float) -> bool:
    """Writes a row for each part that there is time for. Returns whether any ended, all well."""
    write(out, "| Model | Part | Round, s | Over the float32 job's | First round, s | Note |")
    write(out, "|---|---|--:|--:|--:|---|")
    all_right, finished, jobs = True, 0, {}
    for number, (model, name, measure) in enumerate(parts):
        if time.monotonic() >= deadline:
            write(out, f"\nNo time was left for {len(parts) - number} of the {len(parts)} parts.")
            break
        print(f"Running {model}: {name}", file=sys.stderr)
        log = logs / f"{model}-{name.replace(',', '').replace(' ', '-')}.log"
        try:
            result = measure(runner(log, deadline))
            finished += 1
        except subprocess.TimeoutExpired:
            result = Result(
                [], f"stopped at its time limit; see {log}", time.monotonic() > deadline
            )
        except subprocess.CalledProcessError as error:
            result = Result([], f"exit status {error.returncode}; see {log}", False)
        except Exception as error:  # Nothing may cost the visit to the accelerator its other parts.
            result = Result([], " ".join(repr(error).split()), False)
        cells = ["", "", ""]
        if result.seconds:
            first, median = result.seconds[0], np.median(result.seconds[1:])
            job = jobs.setdefault(model, median) if name == "job, float32" else jobs.get(model)
            cells = [f"{median:.3g}", f"{median / job:.2f}" if job else "", f"{first:.1f}"]
        note = result.note if result.is_right else f"**Failed:** {result.note}"
        write(out, f"| `{model}` | {name} | {' | '.join(cells)} | {note} |")
        all_right &= result.is_right
    return all_right and finished > 0


def main(_: list[str]) -> None:
    if SAVE.value:
        return np.savez(SAVE.value, **train_each_policy())
    # A TPU serves one process at a time, so this one must leave the accelerator alone.
    jax.config.update("jax_platforms", "cpu")
    if REHEARSE.value:
        flags.FLAGS.cohort = 2
        os.environ.update(ON_CPU)
    deadline, out = time.monotonic() + 60 * MINUTES.value, Path(OUT.value)
    logs = out / time.strftime("%F-%H%M%S")
    logs.mkdir(parents=True, exist_ok=True)
    try:
        found = runner(logs / "devices.log", deadline)([sys.executable, "-c", DESCRIBE])
    except subprocess.SubprocessError:
        sys.exit(f"JAX did not start, or not in time. See {logs / 'devices.log'}.")
    platform, devices, kind = found.splitlines()[-1].split(maxsplit=2)
    if platform == "cpu" and not REHEARSE.value:
        sys.exit("JAX found no accelerator. Pass --rehearse to try the parts on the CPU.")
    machine = "A rehearsal, with very little work" if REHEARSE.value else f"{devices} x {kind}"
    write(out, f"\n## {machine}, JAX {jax.__version__}, {time.strftime('%F %R')}\n")
    torch = TORCH.value or (sys.executable if importlib.util.find_spec("torch") else None)
    if platform == "tpu":
        torch = None
    elif not torch:
        write(out, "PyTorch is left out. Install it, or pass --torch_python.\n")
    with tempfile.TemporaryDirectory() as folder:
        parts = list(plan(Path(folder), platform, int(devices), torch))
        if not measure_all(parts, out, logs, deadline):
            sys.exit(f"A part failed, or none finished. See {out / 'results.md'}.")
    print(f"No part failed. The table is in {out / 'results.md'}.")


if __name__ == "__main__":
    app.run(main)
