"""Rebuilds a stored run's model, and applies any weights of it to new examples."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from numpy.typing import ArrayLike

from normfed import data, federated
from normfed.adapters.variables import Nested, Variables
from normfed.config.choices import complete
from normfed.config.fields import Evaluation
from normfed.config.settings import Settings
from normfed.data import new_examples
from normfed.errors import InputError
from normfed.experiment import export, preprocessing, weights
from normfed.experiment import model as model_building
from normfed.experiment.data import divide, given, source
from normfed.experiment.model import Module
from normfed.experiment.new_clients import NO_STATISTICS, ends_frozen, tuning_of
from normfed.federated.adaptation import Adapter, NewClient
from normfed.federated.population import as_examples, check_whole_number
from normfed.tasks.base import named_scores
from normfed.tasks.checks import as_scored, make_task
from normfed.workdir.fingerprints import Fingerprints

# An array, a table's path, its rows in any form that pandas takes, or one or more texts.
Examples = ArrayLike | os.PathLike | Iterable[object]


class Predictor:
    """A run's model, scaling and task, without any weights.

    Args:
      settings: the run's.
      fingerprints: those of its record.
      saved: the content of its `preprocessing.json`, if it has that file.
      module: the model that the run was given, if any.
      dataset: the data set that it was given. It is read only if `saved` is not enough.
    """

    def __init__(
        self,
        settings: Settings,
        fingerprints: Fingerprints,
        saved: Mapping[str, Any] | None,
        module: Module | None,
        dataset: data.Dataset | None,
    ) -> None:
        self.settings = settings = complete(settings)
        task, fitted = make_task(settings), preprocessing.from_json(saved) if saved else None
        if fitted is None or (task.fit and fitted.label_summary is None):
            run_data = divide(settings, _training_data(settings, fingerprints, dataset))
            network = weights.read_network(settings.model.pretrained)
            task, fitted = run_data.task, preprocessing.fit(settings, run_data, network)
        elif task.fit and fitted.label_summary is not None:
            task = task.fit(fitted.label_summary)
        task = as_scored(settings, task, fitted.form.class_names)
        self.task, self.form, self.fingerprint = task, fitted.form, fingerprints["data"]

        own = fingerprints.get("model")
        if own and module is None and model_building.is_built_in(settings):
            raise InputError(f"This run trained {own}. Pass it as experiment.load(..., model=).")
        self._transform = preprocessing.make_transform(settings, fitted.scaling, fitted.channels)
        example = preprocessing.model_input(self._transform, self.form.shape, self.form.dtype)
        classes = len(self.form.class_names)
        built = model_building.build(settings | fitted.settings, module, example, classes)
        if own and built.description != own:
            raise InputError(f"This run trained {own}, not {built.description}.")
        self.trained = built.trained
        self.model = built.model
        self._forward = jax.jit(functools.partial(self._outputs, self.model))
        self._algorithm = algorithm = federated.Algorithm(
            0.0, loss=task.loss, transform=self._transform, valid=task.valid
        )
        federation = federated.Federation(self.model, algorithm, devices=jax.local_devices())
        self._evaluator = federated.Evaluator(
            federation, settings.evaluation.batch_size, task, settings.client.last_batch
        )

    def adapt(
        self, variables: Variables, x: Examples, y: Examples | None, steps: int | None, always: bool
    ) -> Variables:
        """`Result.adapt` describes the arguments."""
        if y is None and steps is not None:
            raise InputError("Local steps need labels. Give them as y, or leave out steps.")
        if (y is None or always) and not self._adapter.layers:
            raise InputError(f"{NO_STATISTICS} Call adapt(x, y).")
        tuning = tuning_of(self.settings)
        if steps is not None:
            check_whole_number("steps", steps, 1)
        if y is None:
            client = NewClient(self._inputs(x))
        else:
            split = self.labelled(x, None if y is True else y)
            client = NewClient(split.x, split.y)
            as_examples(split.x, split.y)  # It raises unless each example has one label.
        frozen = ends_frozen(self.settings, self.model.layers, len(self.form.class_names))
        adapted = self._adapter.with_statistics(variables, client, frozen=frozen, always=always)
        if adapted is variables and self._adapter.layers:
            logging.info("These examples show no sure shift of features, so the statistics stay.")
        if y is None:
            return adapted
        steps = steps or tuning.steps or Evaluation.tuning_steps
        return self._adapter.tuned(adapted, client, tuning._replace(steps=steps))

    @functools.cached_property
    def _adapter(self) -> Adapter:
        trainable = self.settings.model.trainable
        algorithm = dataclasses.replace(self._algorithm, trainable=trainable)
        federation = federated.Federation(self.model, algorithm, devices=jax.local_devices())
        return Adapter(federation, self.task)

    def variables(self, *trees: Nested) -> Variables:
        """The model's flat variables, of which those in a later tree replace the earlier ones."""
        flat = {key: value for tree in trees for key, value in self.model.flatten(tree).items()}
        for key, expected in self.model.shapes.items():
            if key[0] == "params" and np.shape(flat.get(key, ())) != np.shape(expected):
                raise InputError(f"The run's model is another: it differs at {'/'.join(key[1:])}.")
        return {key: value for key, value in flat.items() if key in self.model.shapes}

    def predict(self, variables: Variables, x: Examples) -> np.ndarray:
        examples, variables = self._inputs(x), jax.device_put(variables)
        size, outputs = self.settings.evaluation.batch_size, []
        # A power of two keeps the compilations few, whatever the numbers of examples.
        width = min(size, 1 << (len(examples) - 1).bit_length())
        for start in range(0, len(examples), width):
            indices = np.arange(start, start + width)
            real = indices < len(examples)
            batch = examples[np.where(real, indices, start)]
            outputs.append(np.asarray(self._forward(variables, batch, real))[real])
        return new_examples.in_own_units(self.task.predict(np.concatenate(outputs)), self.form)

    def export(self, variables: Variables, path: str | os.PathLike) -> None:
        # The fast forms of convolution are for training on a CPU, and the file goes anywhere.
        model = dataclasses.replace(self.model, fast_convolutions=False)
        forward = functools.partial(self._outputs, model, jax.device_put(variables))
        export.write(path, forward, model, self.form, self.settings, self.task)

    def labelled(self, x: Examples, y: Examples | None) -> data.Split:
        """Raw examples and labels as they are stored. Without `y`, `x` holds the labels."""
        kind, fields = self.task.labels, self.settings.data
        if y is None:
            return new_examples.with_labels(
                x, self.form, kind, fields.target, fields.client_feature
            )
        return data.Split(self._inputs(x), new_examples.as_labels(y, self.form, kind))

    def evaluate(self, variables: Variables, split: data.Split) -> dict[str, float]:
        examples = self._evaluator.place(split.x, split.y, stream=True)
        scores = self._evaluator.metrics(self.model.unflatten(variables), examples)
        named = named_scores(self.task, scores, self.form.class_names, by_class=True)
        return {name: float(value) for name, value in named.items()}

    def _inputs(self, x: Examples) -> np.ndarray:
        fields = self.settings.data
        return new_examples.as_inputs(x, self.form, fields.channel_axis, fields.resize > 0)

    def _outputs(
        self, model: federated.Model, variables: Variables, x: jax.Array, mask: jax.Array
    ) -> jax.Array:
        if self.task.valid and self.form.inputs == "tokens":
            mask = mask[:, None] & (x != 0)
        context = federated.Context(False, jnp.uint32(0), jnp.int32(-1), jax.random.key(0))
        return model.apply(variables, self._transform(x, context), mask).logits


def _training_data(
    settings: Settings, fingerprints: Fingerprints, dataset: data.Dataset | None
) -> data.Dataset:
    dataset = given(settings, dataset) if dataset else data.load(**source(settings))
    if data.fingerprint(dataset) != fingerprints["data"]:
        raise InputError(
            "This run's scaling must be fitted again, but the data is not what it trained on. Pass "
            "that as experiment.load(..., dataset=)."
        )
    return dataset
