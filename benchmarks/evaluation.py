"""Times evaluation beside that of another checkout, and measures its memory.

    git worktree add ../before COMMIT
    python benchmarks/evaluation.py ../before

The model is a small MLP, so the scores are as large a part of the work as they can be. Every score
is taken for the test set and for each client, although a run sorts the clients' predictions only
for a headline that needs it. The two checkouts take turns, and each time is the least of many.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tabulate import tabulate

CASES = [
    *(("classification", classes) for classes in (2, 10, 100)),
    *(("multilabel", labels) for labels in (10, 100)),
]
EXAMPLES, FEATURES, CLIENTS, LABELS_EACH, TURNS = 10_000, 32, 100, 3, 25


def evaluation(kind: str, outputs: int) -> Callable[[int], object]:
    """Returns a function that scores so many clients of 100 examples, or for 0 the test set."""
    import flax.linen as nn
    import jax

    from normfed import federated, tasks

    class MLP(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, train: bool) -> jax.Array:
            return nn.Dense(outputs)(nn.relu(nn.Dense(64)(x)))

    rng, task = np.random.default_rng(0), getattr(tasks, kind)()
    x, y = rng.normal(size=(EXAMPLES, FEATURES)).astype("f4"), rng.integers(outputs, size=EXAMPLES)
    if kind == "multilabel":
        y = (rng.random((EXAMPLES, outputs)) < LABELS_EACH / outputs).astype("u1")
    variables = jax.device_get(jax.jit(MLP().init)(jax.random.key(0), x[:2], False))
    model = federated.adapt(MLP(), variables, (FEATURES,), check_padding=False)
    federation = federated.Federation(model, federated.Algorithm(0.1, loss=task.loss))
    evaluator, state = federated.Evaluator(federation, 128, task), federation.init(variables)
    examples, sets = evaluator.place(x, y), np.arange(EXAMPLES).reshape(-1, 100)

    def evaluate(clients: int) -> object:
        if not clients:
            return evaluator.metrics(variables, examples)
        test_sets = {i: sets[i % len(sets)] for i in range(clients)}
        return evaluator.client_metrics(variables, state, examples, test_sets)

    return evaluate


def serve() -> None:
    """Answers each line with the milliseconds or the megabytes of one evaluation."""
    import jax

    jax.config.update("jax_num_cpu_devices", min(os.cpu_count() or 1, 16))
    cases = [evaluation(*case) for case in CASES]
    for line in sys.stdin:
        case, clients, is_memory = map(int, line.split())
        if is_memory:
            tracemalloc.start()
        start = time.perf_counter()
        scores = cases[case](clients)
        seconds, (kept, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del scores
        print((peak - kept) / 1e6 if is_memory else 1e3 * seconds, flush=True)


def ask(worker: subprocess.Popen, *question: int) -> float:
    print(*question, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(other: Path, turns: int) -> None:
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, str(root), "--serve"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"PYTHONPATH": str(root.resolve())},
                )
            )
            for root in (other, Path(__file__).parents[1])
        ]
        rows = []
        for case, (kind, outputs) in enumerate(CASES):
            times = [
                [[ask(worker, case, clients, 0) for worker in workers] for clients in (0, CLIENTS)]
                for _ in range(turns)
            ]
            test, clients = np.min(times, 0)
            ratios = [each[1] / each[0] for each in (test, clients, test + clients)]
            rows.append([kind, outputs, *test, ratios[0], *clients, *ratios[1:]])
        pair = "other", "this", "ratio"
        names = [f"{part}\n{name}" for part in ("test set", "clients") for name in pair]
        print(f"Milliseconds for {EXAMPLES:,} examples, and for {CLIENTS} clients of 100:")
        print(tabulate(rows, ["\ntask", "\noutputs", *names, "both\nratio"], floatfmt=".2f"))

        rows = [[count, *(ask(w, 2, count, 1) for w in workers)] for count in (300, 1000, 3000)]
        print("\nPeak megabytes on the host for 100 classes, besides the scores that are returned:")
        print(tabulate(rows, ["clients", *pair[:2]], floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve() if arguments.serve else main(arguments.other, arguments.turns)
