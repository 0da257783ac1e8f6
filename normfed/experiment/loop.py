"""The loop over rounds: train, check, evaluate."""

import math
import time
from collections.abc import Generator
from typing import Any

import numpy as np
import tqdm
from absl import logging

from normfed import federated
from normfed.experiment import processes
from normfed.experiment.results import DivergedError
from normfed.experiment.setup import Programs, Setup


def populate(setup: Setup, federation: federated.Federation) -> federated.Population:
    config, task = setup.config, setup.task
    return federation.populate(
        task.train.x,
        task.train.y,
        task.clients,
        batch_size=config.client.batch_size,
        epochs=config.client.epochs,
        cohort_size=min(config.server.clients_per_round, len(task.clients)),
        seed=config.seed,
        probe_size=config.diagnostics.probe_size if config.diagnostics.every else 0,
    )


def is_due(round: int, every: int, last: int) -> bool:
    return round == last or (every > 0 and round % every == 0)


def rounds(
    setup: Setup, programs: Programs, population: federated.Population, state: federated.State
) -> Generator[tuple[federated.State, dict[str, Any], federated.Report], None, None]:
    """Yields each remaining round's state, its row of metrics and its report."""
    config, evaluator = setup.config, programs.evaluator
    held_out = {name: evaluator.place(each.x, each.y) for name, each in setup.task.held_out.items()}
    shown: dict[str, str] = {}
    with tqdm.tqdm(
        initial=state.round,
        total=config.rounds,
        unit="round",
        mininterval=1,
        disable=not processes.is_leader(),
    ) as bar:
        for round in range(state.round + 1, config.rounds + 1):
            every = config.diagnostics.every
            diagnose = every > 0 and (round == 1 or is_due(round, every, config.rounds))
            start = time.perf_counter()
            state, report = programs.federation.round(state, population, diagnose=diagnose)
            row = {
                "round": round,
                "seconds": time.perf_counter() - start,
                "train/loss": report.loss,
                "train/examples": int(report.sizes.sum()),
            }
            if not report.finite.all():
                raise DivergedError(round, int(report.clients[~report.finite][0]))
            if not report.server_finite:
                raise DivergedError(round, None)
            if report.loss is None:
                logging.warning("Round %d's clients have no examples: nothing changed.", round)
            else:
                shown["loss"] = f"{report.loss:.3g}"
            if is_due(round, config.eval_every, config.rounds):
                row |= _evaluate(setup, programs, population, state, held_out)
                shown["accuracy"] = f"{row['test/accuracy']:.1%}"
            yield state, row, report
            bar.set_postfix(shown, refresh=False)
            bar.update()


def _evaluate(
    setup: Setup,
    programs: Programs,
    population: federated.Population,
    state: federated.State,
    held_out: dict[str, Any],
) -> dict[str, float | None]:
    federation, evaluator = programs.federation, programs.evaluator
    variables, metrics = federation.variables(state, population), {}
    for name, examples in held_out.items():
        metrics[f"{name}/loss"], metrics[f"{name}/accuracy"] = evaluator.score(variables, examples)
        if federation.model.layers.momentum:
            with_batch = evaluator.score(variables, examples, batch_statistics=True)
            metrics[f"{name}/accuracy_batch_statistics"] = with_batch.accuracy
    if test_sets := setup.task.test_sets:
        scores = evaluator.score_clients(
            variables, state, held_out["test"], test_sets, setup.config.seed
        )
        accuracies = np.sort(scores.accuracy)
        metrics["clients/accuracy_mean"] = accuracies.mean()
        metrics["clients/accuracy_worst_tenth"] = accuracies[: -(-len(accuracies) // 10)].mean()
        metrics["clients/accuracy_std"] = accuracies.std()
    # JSON has no NaN, and finite weights can still overflow the loss.
    return {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}
