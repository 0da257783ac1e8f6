"""A finished run, and reading it back."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath
from ml_collections import ConfigDict

from normfed import data
from normfed.adapters.linen import Wrapper
from normfed.adapters.nnx import with_index_keys
from normfed.adapters.variables import Nested, Variables
from normfed.config.choices import config_of
from normfed.data.labels import abridge
from normfed.errors import InputError
from normfed.experiment import own_models
from normfed.experiment.data import as_id
from normfed.experiment.model import Module
from normfed.experiment.predictor import Examples, Predictor
from normfed.workdir import files, metrics, models, partition, record
from normfed.workdir.metrics import Row

ClientId = int | str


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
      variables: the final model, in the tree that Linen's `init` gives or `nnx.update` takes.
        Variables that the clients keep private appear as their weighted mean, for reporting only;
        under privacy or `partition.local`, as their initial values.
      metrics: the rows of `metrics.jsonl`, one for each round.
      config: the resolved config. What was derived is not set in it, so a copy derives it anew.
      client_variables: by client id, the part of the variables that the client kept. Natural
        clients have the ids of the data, as integers where they are whole numbers.
      workdir: the run's folder. `report.load_diagnostics` reads its diagnostics.
      averaged_variables: the final moving average, if `server.average_decay` is set.
    """

    variables: Nested = dataclasses.field(repr=False)
    metrics: list[Row] = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    client_variables: dict[ClientId, Nested] = dataclasses.field(repr=False)
    workdir: epath.Path
    averaged_variables: Nested | None = dataclasses.field(default=None, repr=False)
    # What the `Predictor` is made from. Only a prediction needs it.
    _parts: tuple = dataclasses.field(default=(), repr=False, compare=False)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(*self._parts)

    @functools.cached_property
    def module(self) -> Module | Wrapper:
        """The trained model with its swapped norms, which takes examples that are already scaled.

        It is an NNX module with its weights, or the Linen module to `apply` to `variables`.
        """
        self._variables(False, None)  # It raises if the model is no longer the one that trained.
        return self._predictor.trained(self.variables)

    @property
    def class_names(self) -> np.ndarray:
        """The name of each of the model's outputs: its classes, labels, targets or tokens."""
        return np.array(self._predictor.form.class_names)

    def predict(
        self, x: Examples, *, averaged: bool = False, client: ClientId | None = None
    ) -> np.ndarray:
        """Returns the logits of each example, or for regression its targets in their own units.

            names = result.class_names[result.predict(images).argmax(-1)]

        Args:
          x: unscaled examples like the training data: an array of images or features; a table's
            path, a DataFrame or a list of dicts; or one or more texts.
          averaged: whether to use the moving average of `server.average_decay`.
          client: a client's id as the data spells it, to use what that client kept to itself.
        """
        return self._predictor.predict(self._variables(averaged, client), x)

    def evaluate(
        self,
        x: Examples,
        y: Examples | None = None,
        *,
        averaged: bool = False,
        client: ClientId | None = None,
    ) -> dict[str, float]:
        """Returns `loss` and the task's metrics, such as `accuracy`, on these examples.

        `y` has the labels as the training data spelled them. Leave it out for text, and for a table
        that has the target's column. The other arguments are those of `predict`. Under
        `partition.local` and without a `client`, it is the mean over the clients' models.
        """
        return scores_of(self, self._predictor.labelled(x, y), averaged, client)

    def export(
        self, path: str | os.PathLike, *, averaged: bool = False, client: ClientId | None = None
    ) -> None:
        """Writes `predict`, with the weights and the scaling, as a file that needs only JAX.

            model = jax.export.deserialize(bytearray(Path(path).read_bytes()))
            logits = model.call(images)

        `averaged` and `client` are those of `predict`.
        """
        self._predictor.export(self._variables(averaged, client), path)

    def adapt(
        self,
        x: Examples,
        y: Examples | None = None,
        *,
        steps: int | None = None,
        always: bool = False,
        averaged: bool = False,
    ) -> "Result":
        """Returns the result for one new client, whose examples these are. This one is unchanged.

            scores = result.adapt(some_images).evaluate(other_images, their_labels)

        Batch norm takes the statistics of up to 512 of the examples, if they show a shift of
        features and not only of labels. With `y`, the trainable parameters then take some steps
        with the clients' optimizer. Only `variables` are the client's: no file is written, and
        `metrics` are still the run's.

        Args:
          x: as in `predict`.
          y: as in `evaluate`, or `True` for the labels in `x`: a table's target column, or a text.
          steps: by default `evaluation.tuning_steps`.
          always: whether every batch norm takes the new statistics, whatever they show. That is
            plain AdaBN, which is ruinous if the examples are of few classes.
          averaged: whether to start from the moving average of `server.average_decay`.

        Raises:
          InputError: without `y`, for a model that has no running statistics.
        """
        if self.config.partition.local:
            raise InputError("Under partition.local there is no global model to adapt.")
        predictor = self._predictor
        adapted = predictor.adapt(self._variables(averaged, None), x, y, steps, always)
        variables = predictor.model.unflatten(jax.tree.map(np.array, adapted))
        result = dataclasses.replace(
            self, variables=variables, client_variables={}, averaged_variables=None
        )
        vars(result)["_predictor"] = predictor  # The two share their compiled programs.
        return result

    def _variables(self, averaged: bool, client: ClientId | None) -> Variables:
        shared = self.averaged_variables if averaged else self.variables
        if shared is None:
            raise InputError("This run kept no average. Train it with server.average_decay=0.9.")
        if client is None and self.config.partition.local:
            raise InputError(
                "Under partition.local each client has a model of its own. Name one in "
                f"predict(x, client=...), or take it from client_variables: "
                f"{abridge(self.client_variables)}."
            )
        if client is None:
            return self._predictor.variables(shared)
        if (own := self.client_variables.get(as_id(client))) is None:
            others = f" These did: {abridge(self.client_variables)}." * bool(self.client_variables)
            raise InputError(f"Client {client!r} kept nothing to itself.{others}")
        return self._predictor.variables(shared, own)

    def __getstate__(self) -> dict[str, object]:
        """Compiled functions cannot be pickled, and a user's module may not be."""
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_predictor", "module")
        }
        return state | {"_parts": (*self._parts[:3], None, None)}


def load(
    workdir: str | os.PathLike, *, model: Module | None = None, dataset: data.Dataset | None = None
) -> Result:
    """Returns the finished run in `workdir`. Only its predictions need its plug-ins or own model.

    Args:
      workdir: the run's folder.
      model: the module that `run` was given, if any.
      dataset: the data set that `run` was given. It is needed only for a workdir without
        `preprocessing.json`, and for a task of your own that has a `fit` and no `summary`.
    """
    folder = files.as_path(workdir)
    result = as_result(folder, read_finished(folder), model, dataset)
    warn_of_leak(folder)
    return result


def warn_of_leak(folder: epath.Path) -> None:
    """A finished run is never changed unasked, but whatever is written from now on is covered."""
    if (record.read_record(folder) or {}).get("leaks"):
        logging.warning(
            "Do not release the model of %s: it holds the exact mean of what the clients keep to "
            "themselves. Delete its model.msgpack and launch again, to get it without that.",
            folder,
        )


def predictor_of(result: Result) -> Predictor:
    """For the launcher, which reads its examples from files."""
    return result._predictor


def scores_of(
    result: Result, split: data.Split, averaged: bool = False, client: ClientId | None = None
) -> dict[str, float]:
    """`Result.evaluate`, for examples that have been read."""
    predictor = result._predictor
    clients: list[ClientId | None] = [client]
    if client is None and predictor.settings.partition.local and result.client_variables:
        clients = own_models.sample(list(result.client_variables), predictor.settings.seed)
    return own_models.mean(
        predictor.evaluate(result._variables(averaged, each), split) for each in clients
    )


def read_finished(folder: epath.Path) -> dict[str, Any]:
    """A finished run's content, in a form that can be sent to other processes."""
    found = record.read_record(folder)
    if found is None:
        below = sorted(path.parent.name for path in folder.glob("*/config.json"))
        hint = f" Load one of the folders in it, such as {below[0]}." if below else ""
        raise InputError(f"{folder} holds no run: it has no config.json.{hint}")
    status = record.read_status(folder)
    if status["state"] != "finished":
        raise InputError(f"The run in {folder} is {status['state']}, so it has no final model.")
    rows = metrics.read_metrics(folder)
    metrics.check_complete(folder, rows, status["round"])
    content = {"record": found, "metrics": rows, "preprocessing": record.read_preprocessing(folder)}
    clients = files.read_json(folder / partition.FILE_NAME) or {}
    content["client_names"] = clients.get("client_names")
    return content | models.read(folder, status)


def as_result(
    folder: epath.Path,
    content: Mapping[str, Any],
    model: Module | None,
    dataset: data.Dataset | None,
) -> Result:
    clients = models.from_bytes(content[models.CLIENTS]) if models.CLIENTS in content else {}
    found, settings = content["record"], record.settings_of(content["record"])
    from_file = with_index_keys if record.Traits(**found["traits"]).is_nnx else dict
    averaged, names = content.get(models.AVERAGED), content["client_names"]
    return Result(
        variables=from_file(models.from_bytes(content[models.MODEL])),
        metrics=content["metrics"],
        config=config_of(settings),
        client_variables={
            as_id(names[int(place)] if names else place): from_file(own)
            for place, own in sorted(clients.items(), key=lambda item: int(item[0]))
        },
        workdir=folder,
        averaged_variables=averaged and from_file(models.from_bytes(averaged)),
        _parts=(settings, found["fingerprints"], content["preprocessing"], model, dataset),
    )
