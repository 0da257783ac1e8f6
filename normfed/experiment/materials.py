"""What a launch's runs are made from: the user's objects, and the files that their fields name."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from normfed import data, models
from normfed.errors import InputError
from normfed.experiment import initial_variables, pretrained
from normfed.experiment import model as model_building
from normfed.experiment.data import given, source
from normfed.settings import Settings

T = TypeVar("T")


class Materials:
    """Reads each thing once, and keeps the latest of its kind for the next run of a sweep.

    Attributes:
      module: the model that was passed in Python, if any.
      variables: likewise the initial variables.
      given: which of `model`, `dataset` and `variables` were passed.
    """

    def __init__(
        self, module: Any = None, dataset: data.Dataset | None = None, variables: Any = None
    ) -> None:
        if module is not None:
            model_building.check_given(module)
        if dataset is not None and not isinstance(dataset, data.Dataset):
            raise InputError("dataset must be a normfed.data.Dataset: see data.from_arrays.")
        self.module, self._dataset, self.variables = module, dataset, variables
        passed = {"model": module, "dataset": dataset, "variables": variables}
        self.given = tuple(name for name, value in passed.items() if value is not None)
        self._latest: dict[str, tuple[str, Any]] = {}
        self._judged: dict[str, str] = {}

    def dataset(self, settings: Settings, judge_labels: bool = False) -> data.Dataset:
        """With `judge_labels`, the targets themselves and not the task decide how they are read."""
        if self._dataset is not None:
            own = functools.partial(given, settings, self._dataset, judge_labels)
            return self.reuse(f"given {judge_labels}", source(settings), own)
        arguments = source(settings)
        key = _key(arguments | {"labels": None})
        if judge_labels and key not in self._judged:
            arguments["labels"] = None
            found = data.load(**arguments)
            self._judged[key] = found.labels
            self._latest["data"] = _key(arguments | {"labels": found.labels}), found
        if judge_labels:
            arguments["labels"] = self._judged[key]
        return self.reuse("data", arguments, lambda: data.load(**arguments))

    def fingerprint(self, settings: Settings) -> str:
        return self.reuse(
            "fingerprint", source(settings), lambda: data.fingerprint(self.dataset(settings))
        )

    def network(self, settings: Settings) -> models.Pretrained | None:
        """What `model.pretrained` names, if anything."""
        name = settings.model.pretrained
        return self.reuse("network", {"name": name}, lambda: pretrained.read(name))

    def earlier_run(self, settings: Settings) -> Settings | None:
        """The run that wrote the file in `initial_variables`, if that is in its workdir."""
        if self.variables is not None or not settings.initial_variables:
            return None
        return initial_variables.settings_beside(settings.initial_variables)

    def reuse(self, kind: str, arguments: Mapping[str, Any], make: Callable[[], T]) -> T:
        key = _key(arguments)
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest[kind] = key, make()
        return self._latest[kind][1]


def _key(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, sort_keys=True, default=repr)
