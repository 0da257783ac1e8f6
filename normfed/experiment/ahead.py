"""Compiles the next run's round while this one trains.

Small runs spend most of their time in the compiler, which leaves cores idle. Only compiling goes to
another thread, as the user's code may not expect to be traced in one.
"""

import concurrent.futures
from collections.abc import Iterable

import jax
import numpy as np
from absl import logging

from normfed.config.settings import Settings
from normfed.experiment import build, rounds
from normfed.experiment.data import source


class CompilingAhead:
    """Is told of each run that starts, among `runs` in the order in which they will train."""

    def __init__(self, runs: Iterable[Settings], materials: build.Materials) -> None:
        self._materials = materials
        self._waiting: dict[str, Settings] = {}
        self._begun: dict[str, concurrent.futures.Future] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        # On an accelerator the compiler times kernels, and processes must compile in step.
        if jax.default_backend() == "cpu" and jax.process_count() == 1:
            for settings in runs:
                self._waiting.setdefault(build.program_key(settings), settings)

    def before(self, setup: build.Setup) -> None:
        """Returns when this run's round is compiled, and the next one has its turn.

        The two take turns, since compiling them at once would take half as much memory again.
        """
        key = build.program_key(setup.recorded)
        if self._waiting.pop(key, None) is not None and self._waiting:
            self._begin(key, setup)
        if key not in self._begun:
            return
        following = next(iter(self._waiting), None)
        if (
            following
            and not build.has_too_many_programs()
            # Other data would push this run's out of the memory.
            and source(self._waiting[following]) == source(setup.settings)
        ):
            logging.info("This method and the next are being compiled, or read from the cache.")
            self._begin(following, build.set_up(self._waiting.pop(following), self._materials))
        self._begun.pop(key).result()

    def _begin(self, key: str, setup: build.Setup) -> None:
        federation = setup.programs.federation
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), dict(federation.model.shapes))
        state = federation.init(federation.model.unflatten(zeros))
        lowered = federation.lower(state, rounds.populate(setup))
        self._begun[key] = self._thread.submit(lowered.compile)
