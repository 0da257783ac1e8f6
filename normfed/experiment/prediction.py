"""Applies a finished run's model to new examples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normfed import data, federated
from normfed.data import new_examples
from normfed.errors import InputError
from normfed.experiment import inputs, preprocessing, pretrained, scoring, unseen_data
from normfed.experiment import model as model_building
from normfed.experiment.config import complete
from normfed.experiment.data import divide, given, source
from normfed.experiment.task import make_task
from normfed.federated.variables import Variables
from normfed.settings import Settings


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
        fingerprints: Mapping[str, Any],
        saved: Mapping[str, Any] | None,
        module: Any,
        dataset: data.Dataset | None,
    ) -> None:
        self._settings = settings = complete(settings)
        task, fitted = make_task(settings), preprocessing.from_json(saved) if saved else None
        if fitted is None or (task.fit and fitted.label_summary is None):
            run_data = divide(settings, _training_data(settings, fingerprints, dataset))
            network = pretrained.read(settings.model.pretrained)
            task, fitted = run_data.task, preprocessing.fit(settings, run_data, network)
        elif task.fit and fitted.label_summary is not None:
            task = task.fit(fitted.label_summary)
        self.task, self.form, self._fingerprint = task, fitted.form, fingerprints["data"]

        own = fingerprints.get("model")
        if own and module is None and model_building.is_built_in(settings):
            raise InputError(f"This run trained {own}. Pass it as experiment.load(..., model=).")
        self._transform = inputs.make_transform(settings, fitted.scaling, fitted.channels)
        example = inputs.example(self._transform, self.form.shape, self.form.dtype)
        classes = len(self.form.class_names)
        built = model_building.build(settings | fitted.settings, module, example, classes)
        if own and built.description != own:
            raise InputError(f"This run trained {own}, not {built.description}.")
        self.trained = built.trained
        self.model, self._forward = built.model, jax.jit(self._outputs)
        algorithm = federated.Algorithm(
            0.0, loss=task.loss, transform=self._transform, valid=task.valid
        )
        federation = federated.Federation(self.model, algorithm, devices=jax.local_devices())
        self._evaluator = federated.Evaluator(
            federation, settings.evaluation.batch_size, task, settings.client.last_batch
        )

    def variables(self, *trees: Mapping[str, Any]) -> Variables:
        """The model's flat variables, of which those in a later tree replace the earlier ones."""
        flat = {key: value for tree in trees for key, value in self.model.flatten(tree).items()}
        for key, expected in self.model.shapes.items():
            if key[0] == "params" and np.shape(flat.get(key, ())) != np.shape(expected):
                raise InputError(f"The run's model is another: it differs at {'/'.join(key[1:])}.")
        return {key: value for key, value in flat.items() if key in self.model.shapes}

    def predict(self, variables: Variables, x: Any) -> np.ndarray:
        examples, variables = self._inputs(x), jax.device_put(variables)
        size, outputs = self._settings.evaluation.batch_size, []
        # A power of two keeps the compilations few, whatever the numbers of examples.
        width = min(size, 1 << (len(examples) - 1).bit_length())
        for start in range(0, len(examples), width):
            indices = np.arange(start, start + width)
            real = indices < len(examples)
            batch = examples[np.where(real, indices, start)]
            outputs.append(np.asarray(self._forward(variables, batch, real))[real])
        return new_examples.in_own_units(self.task.predict(np.concatenate(outputs)), self.form)

    def labelled(self, x: Any, y: Any) -> data.Split:
        """Raw examples and labels as they are stored. Without `y`, `x` holds the labels."""
        kind, fields = self.task.labels, self._settings.data
        if y is None:
            return new_examples.with_labels(
                x, self.form, kind, fields.target, fields.client_feature
            )
        return data.Split(self._inputs(x), new_examples.as_labels(y, self.form, kind))

    def read(self, changes: Mapping[str, Any]) -> data.Split:
        """The examples to test on, from the run's data with these fields changed."""
        return unseen_data.read(self._settings, changes, self.form, self._fingerprint)

    def evaluate(self, variables: Variables, split: data.Split) -> dict[str, float]:
        examples = self._evaluator.place(split.x, split.y, stream=True)
        scores = self._evaluator.metrics(self.model.unflatten(variables), examples)
        named = scoring.by_name(self.task, scores, self.form.class_names, by_class=True)
        return {name: float(value) for name, value in named.items()}

    def _inputs(self, x: Any) -> np.ndarray:
        fields = self._settings.data
        return new_examples.as_inputs(x, self.form, fields.channel_axis, fields.resize > 0)

    def _outputs(self, variables: Variables, x: jax.Array, mask: jax.Array) -> jax.Array:
        if self.task.valid and self.form.inputs == "tokens":
            mask = mask[:, None] & (x != 0)
        context = federated.Context(False, jnp.uint32(0), jnp.int32(-1), jax.random.key(0))
        return self.model.apply(variables, self._transform(x, context), mask).logits


def _training_data(
    settings: Settings, fingerprints: Mapping[str, Any], dataset: data.Dataset | None
) -> data.Dataset:
    dataset = given(settings, dataset) if dataset else data.load(**source(settings))
    if data.fingerprint(dataset) != fingerprints["data"]:
        raise InputError(
            "This run's scaling must be fitted again, but the data is not what it trained on. Pass "
            "that as experiment.load(..., dataset=)."
        )
    return dataset
