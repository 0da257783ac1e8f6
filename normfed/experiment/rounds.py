"""The loop over rounds: train, check the result, and evaluate."""

import functools
import math
import time
from collections.abc import Callable, Generator, Mapping

import numpy as np
import tqdm
from absl import logging

from normfed import federated
from normfed.adapters.variables import Nested
from normfed.config import methods
from normfed.errors import DivergedError
from normfed.experiment import algorithm, new_clients, own_models, preprocessing
from normfed.experiment.algorithm import checks_batches
from normfed.experiment.build import Setup
from normfed.federated.monitoring.evaluation import HeldOut
from normfed.federated.parallel import processes
from normfed.metric import ACCURACY, Metric, over_clients, scored_rounds
from normfed.tasks.base import Task, named_scores
from normfed.tasks.probabilities import RANKED
from normfed.workdir.metrics import Row

# With more classes, the scores by class would be most of the file, so only the last round has them.
_MOST_CLASSES = 100
# As multiples of a sound loss: what no run recovers from, and what a run must not end with.
_HOPELESS, _EXPLODED = 1e10, 1e3

Check = Callable[[federated.State, federated.Report], None]


def populate(setup: Setup) -> federated.Population:
    settings, data = setup.settings, setup.data
    return setup.programs.federation.populate(
        preprocessing.training_inputs(settings, data),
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
) -> Generator[tuple[federated.State, Row, federated.Report], None, None]:
    """Yields each remaining round's state, its row of metrics and its report."""
    settings, federation, evaluator = (
        setup.settings,
        setup.programs.federation,
        setup.programs.evaluator,
    )
    is_private = federation.algorithm.aggregator.is_private
    _warn_if_schedule_does_not_fit(setup)
    _warn_if_never_frozen(setup)
    algorithm.warn_of_no_noise(settings)
    if algorithm.is_private(setup.recorded) and not is_private:
        logging.warning("This floor or ceiling trains without privacy. Release none of its files.")
    if settings.evaluation.clients and not setup.data.test_sets:
        logging.info("No client has test examples of its own, so there are no scores by client.")
    held_out = {
        name: evaluator.place(each.x, each.y, stream=settings.compute.stream)
        for name, each in setup.data.held_out.items()
    }
    score_unseen = new_clients.scorer(setup)
    shown: dict[str, str] = {}
    check_divergence = watch_divergence(setup, population, held_out["test"])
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
            row: Row = {"round": round, "seconds": seconds} | _of_training(
                setup, population, round, report
            )
            faulty = int(row.get("attack/clients") or 0)
            if watch_faults and faulty > settings["server.faulty"]:
                watch_faults = False
                _warn_of_too_many_faults(round, faulty, settings["server.faulty"])
            row |= algorithm.privacy_spent(settings, len(population.clients), round)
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
                row |= evaluate(setup, population, state, held_out)
                if (score := row[f"test/{headline.name}"]) is not None:
                    shown[headline.name] = f"{score:{'.1%' if headline.is_fraction else '.4g'}}"
            if is_scored:
                row |= own_models.scores(
                    lambda own: score_unseen(own, population), federation, state, settings.seed
                )
            yield state, row, report
            bar.set_postfix(shown, refresh=False)
            bar.update()


def _of_training(
    setup: Setup, population: federated.Population, round: int, report: federated.Report
) -> Row:
    """The entries that every round's row has. The loss leaves out clients that diverged."""
    finite = report._replace(sizes=report.sizes[report.finite], losses=report.losses[report.finite])
    senders = report.clients[report.sizes > 0]
    row: Row = {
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


def evaluate(
    setup: Setup,
    population: federated.Population,
    state: federated.State,
    held_out: Mapping[str, HeldOut],
) -> dict[str, float | None]:
    """Scores the global model on each `held_out` split, and the clients on their own data."""
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    seed, headline = setup.settings.seed, setup.data.task.headline
    on_splits = functools.partial(_on_splits, setup, population, held_out)
    row = dict(own_models.scores(on_splits, federation, state, seed))
    exact = not setup.settings.rules.score_released_model
    variables = federation.variables(state, population, exact=exact)
    score = functools.partial(
        evaluator.client_metrics, variables, state, seed=seed, ranks=headline in RANKED
    )
    if setup.data.validation_sets and not setup.programs.traits.has_global_model:
        clients = score(held_out["validation"], setup.data.validation_sets)
        if summary := over_clients(headline, [client[headline.name] for client in clients]):
            row[f"validation/{headline.name}_clients"] = summary["mean"]
    clients = score(held_out["test"], setup.data.test_sets)
    for metric in _watched(setup.data.task):
        summary = over_clients(metric, [client[metric.name] for client in clients])
        row |= {f"clients/{metric.name}_{name}": value for name, value in summary.items()}
    # JSON has no NaN, and finite weights can still overflow the loss.
    return {n: float(v) if v is not None and math.isfinite(v) else None for n, v in row.items()}


def _on_splits(
    setup: Setup,
    population: federated.Population,
    held_out: Mapping[str, HeldOut],
    state: federated.State,
) -> dict[str, float]:
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    task, class_names = setup.data.task, setup.data.class_names
    by_class = len(class_names) <= _MOST_CLASSES or state.round == setup.settings.rounds
    exact, headline = not setup.settings.rules.score_released_model, task.headline
    variables = federation.variables(state, population, exact=exact)
    row: dict[str, float] = {}
    watched, ranks = _watched(task), headline in RANKED
    other_models = _other_models(setup, population, state, variables)
    for split, examples in held_out.items():
        scores = evaluator.metrics(variables, examples)
        named = named_scores(task, scores, class_names, by_class and split == "test")
        row |= {f"{split}/{name}": value for name, value in named.items()}
        forms, score = {}, functools.partial(evaluator.metrics, examples=examples, ranks=ranks)
        if federation.model.layers.momentum:
            forms["batch_statistics"] = score(variables, batch_statistics=True)
        forms |= {name: score(other) for name, other in other_models.items()}
        for name, form in forms.items():
            row |= {f"{split}/{m.name}_{name}": float(form[m.name]) for m in watched}
    return row


def _watched(task: Task) -> list[Metric]:
    """The metrics that are also logged for the model's other forms and over the clients."""
    return [metric for metric in task.metrics if metric in (task.headline, ACCURACY)]


def _other_models(
    setup: Setup, population: federated.Population, state: federated.State, variables: Nested
) -> dict[str, Nested]:
    """The further forms of the global model that are scored, by the suffix of their metric."""
    federation, models = setup.programs.federation, {}
    if setup.settings.server.average_decay:
        exact = not setup.settings.rules.score_released_model
        models["averaged"] = federation.averaged_variables(state, population, exact=exact)
    if (
        setup.settings.diagnostics.every
        and federation.model.layers.momentum
        and setup.programs.traits.has_global_model
        and not federation.algorithm.policy.trains_with_global(state.round)
    ):
        models["true_statistics"] = federation.with_true_statistics(variables, state, population)
    return models


def watch_divergence(setup: Setup, population: federated.Population, test: HeldOut) -> Check:
    """Returns a function that raises `DivergedError` after the round in which the run diverges."""
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    aggregator = federation.algorithm.aggregator

    @functools.cache
    def sound_loss() -> float:
        """That of the initial model. Guessing gives a few units in every built-in task."""
        initial = abs(float(evaluator.metrics(setup.first_variables(), test)["loss"]))
        is_built_in = methods.is_built_in("task.kind", setup.settings.task.kind)
        return float(np.clip(initial, 1, _EXPLODED if is_built_in else None))

    def has_exploded(state: federated.State, loss: float) -> bool:
        if loss <= _EXPLODED:
            return False
        if loss > _HOPELESS * sound_loss():
            return True
        # A smaller spike may pass, or be one cohort's outlier, so only the final model is judged.
        if state.round < setup.settings.rounds or not loss > _EXPLODED * sound_loss():
            return False
        final = evaluator.metrics(federation.variables(state, population), test)["loss"]
        return not final <= _EXPLODED * sound_loss()

    def check(state: federated.State, report: federated.Report) -> None:
        losses = np.where(report.finite, report.losses, np.inf)[report.sizes > 0]
        # Under privacy no client may stop the run, as that would reveal something about its data.
        if len(losses) and not aggregator.is_private:
            # A robust rule goes on for as long as any client does.
            loss = losses.min() if aggregator.outlives_faults else losses.max()
            if np.isinf(loss) or has_exploded(state, float(loss)):
                client = report.clients[report.sizes > 0][losses.argmax()]
                raise DivergedError(state.round, setup.data.client_id(int(client)))
        if not report.server_finite:
            raise DivergedError(state.round, None)

    return check
