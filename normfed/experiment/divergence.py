"""When a run counts as diverged: a value is not finite, or the loss has exploded."""

import functools
from collections.abc import Callable

import numpy as np

from normfed import federated, methods
from normfed.experiment.build import Setup
from normfed.experiment.results import DivergedError
from normfed.federated.parallel.feed import Examples

# As multiples of a sound loss: what no run recovers from, and what a run must not end with.
_HOPELESS, _EXPLODED = 1e10, 1e3

Check = Callable[[federated.State, federated.Report], None]


def watch(setup: Setup, population: federated.Population, test: Examples) -> Check:
    """Returns a function that raises `DivergedError` after the round in which the run diverges."""
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    aggregator = federation.algorithm.aggregator

    @functools.cache
    def sound_loss() -> float:
        """That of the initial model. Guessing gives a few units in every built-in task."""
        initial = abs(evaluator.metrics(setup.first_variables(), test)["loss"])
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
