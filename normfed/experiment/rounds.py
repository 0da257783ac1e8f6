"""The loop over rounds: train, check the result, and evaluate."""

import time
from collections.abc import Generator
from typing import Any

import numpy as np
import tqdm
from absl import logging

from normfed import federated, methods
from normfed.experiment import divergence, privacy, processes, scoring
from normfed.experiment.algorithm import checks_batches
from normfed.experiment.build import Setup
from normfed.metric import scored_rounds


def populate(setup: Setup) -> federated.Population:
    settings, data = setup.settings, setup.data
    return setup.programs.federation.populate(
        data.train.x,
        data.train.y,
        data.clients,
        batch_size=settings.client.batch_size,
        epochs=settings.client.epochs,
        cohort_size=min(settings.server.clients_per_round, len(data.clients)),
        seed=settings.seed,
        probe_size=settings.diagnostics.probe_size if settings.diagnostics.every else 0,
        stream=settings.compute.stream,
        max_steps=settings.client.max_steps,
        last_batch=settings.client.last_batch,
        check_batches=checks_batches(settings),
    )


def is_scheduled(round: int, every: int, last: int) -> bool:
    """Whether something that happens every so many rounds, and in the last, happens in this one."""
    return round == last or (every > 0 and round % every == 0)


def train(
    setup: Setup, population: federated.Population, state: federated.State
) -> Generator[tuple[federated.State, dict[str, Any], federated.Report], None, None]:
    """Yields each remaining round's state, its row of metrics and its report."""
    settings, federation, evaluator = (
        setup.settings,
        setup.programs.federation,
        setup.programs.evaluator,
    )
    is_private = federation.algorithm.aggregator.is_private
    _warn_if_schedule_does_not_fit(setup)
    _warn_if_never_frozen(setup)
    privacy.warn_of_no_noise(settings)
    if settings.evaluation.clients and not setup.data.test_sets:
        logging.info("No client has test examples of its own, so there are no scores by client.")
    held_out = {
        name: evaluator.place(each.x, each.y, stream=settings.compute.stream)
        for name, each in setup.data.held_out.items()
    }
    shown: dict[str, str] = {}
    check_divergence = divergence.watch(setup, population, held_out["test"])
    watch_faults = "server.faulty" in methods.arguments(
        "server.aggregator", settings.server.aggregator
    )
    watch_clients, headline = True, setup.data.task.headline
    with tqdm.tqdm(
        initial=state.round,
        total=settings.rounds,
        unit="round",
        mininterval=1,
        disable=not processes.is_leader(),
    ) as bar:
        for round in range(state.round + 1, settings.rounds + 1):
            every = settings.diagnostics.every
            diagnose = every > 0 and (round == 1 or is_scheduled(round, every, settings.rounds))
            start = time.perf_counter()
            state, report = federation.round(state, population, diagnose=diagnose)
            seconds = time.perf_counter() - start
            check_divergence(state, report)
            if watch_clients and not report.finite.all():
                watch_clients = False
                _warn_of_dropped_client(setup, round, report)
            row: dict[str, Any] = {"round": round, "seconds": seconds} | _of_training(
                setup, population, round, report
            )
            if watch_faults and row.get("attack/clients", 0) > settings["server.faulty"]:
                watch_faults = False
                _warn_of_too_many_faults(round, row["attack/clients"], settings["server.faulty"])
            row |= privacy.spent(settings, len(population.clients), round)
            if (loss := row["train/loss"]) is not None:
                shown["loss"] = f"{loss:.3g}"
            elif not is_private:
                logging.warning(
                    "Round %d's clients %s: nothing changed.",
                    round,
                    _why_idle(setup, population, report),
                )
            is_scored = round in scored_rounds(settings.rounds)
            if is_scored or is_scheduled(round, settings.eval_every, settings.rounds):
                row |= scoring.evaluate(setup, population, state, held_out)
                if (score := row[f"test/{headline.name}"]) is not None:
                    shown[headline.name] = f"{score:{'.1%' if headline.is_fraction else '.4g'}}"
            yield state, row, report
            bar.set_postfix(shown, refresh=False)
            bar.update()


def _of_training(
    setup: Setup, population: federated.Population, round: int, report: federated.Report
) -> dict[str, Any]:
    """The entries that every round's row has. The loss leaves out clients that diverged."""
    finite = report._replace(sizes=report.sizes[report.finite], losses=report.losses[report.finite])
    senders = report.clients[report.sizes > 0]
    row = {
        "train/loss": finite.loss,
        "train/examples": int(report.sizes.sum()),
        "upload/bytes": len(senders) * setup.programs.federation.upload_bytes(round),
    }
    if population.faulty is not None:
        row["attack/clients"] = int(np.isin(senders, population.faulty).sum())
    return row


def _warn_of_dropped_client(setup: Setup, round: int, report: federated.Report) -> None:
    logging.warning(
        "Client %s's training is not finite in round %d. Such uploads are left out, here and from "
        "now on without a warning. If that is not expected, lower client.learning_rate.",
        *(setup.data.client_id(int(report.clients[~report.finite][0])), round),
    )


def _warn_of_too_many_faults(round: int, count: int, withstood: int) -> None:
    logging.warning(
        "Round %d's cohort has %d faulty clients, which is more than server.faulty=%d.",
        *(round, count, withstood),
    )


def _why_idle(setup: Setup, population: federated.Population, report: federated.Report) -> str:
    if not population.sizes[report.clients].any():
        return "have no examples"
    least = setup.programs.federation.algorithm.aggregator.least_cohort
    return (
        "all failed" if least == 1 else f"sent fewer than the {least} uploads that the rule needs"
    )


def _warn_if_schedule_does_not_fit(setup: Setup) -> None:
    client, rounds = setup.settings.client, setup.settings.rounds
    end = client.decay_rounds or setup.settings.planned_rounds
    if client.schedule == "step" and 0 < rounds <= end:
        logging.warning(
            "The step schedule first lowers the learning rate in round %d, after the run has "
            "ended. Raise rounds, or set client.decay_rounds below them.",
            end + 1,
        )


def _warn_if_never_frozen(setup: Setup) -> None:
    """Such a run is not refused, because it may be extended until it freezes."""
    settings, policy = setup.settings, setup.programs.federation.algorithm.policy
    is_freeze = settings.statistics.policy == "freeze"
    if is_freeze and settings.rounds and not policy.trains_with_global(settings.rounds):
        logging.warning(
            "The run ends in round %d, before its statistics freeze, so it trains as "
            "statistics.policy=average does. Raise rounds, or lower statistics.freeze_round.",
            settings.rounds,
        )
