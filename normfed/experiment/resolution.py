"""Resolves a config, once: from what the user set to complete, checked `Settings`.

A field that the user did not set takes the value of the stored run; or else the one that its
method, the model or the data calls for; or else its general default.
"""

import dataclasses
from collections.abc import Mapping

from absl import logging

from normfed import methods
from normfed.errors import InputError
from normfed.experiment import derived, stored, unused
from normfed.experiment.config import Choices, all_fields, checked
from normfed.experiment.data import divide
from normfed.experiment.initial_variables import EARLIER_RUN
from normfed.experiment.materials import Materials
from normfed.settings import Origins, Settings


def resolve_all(
    planned: Mapping[str, Choices], materials: Materials, records: stored.Records
) -> dict[str, Settings]:
    """The settings of a launch's runs, by their folders' names."""
    earlier, runs = stored.match(planned, records), {}
    for name, chosen in planned.items():
        try:
            runs[name] = resolve(chosen, materials, earlier[name])
        except InputError as error:
            if not name:
                raise
            raise InputError(f"In the run {name}: {error}") from error
    unused.check_settings([(planned[name], runs[name]) for name in runs], materials.given)
    return runs


def resolve(
    chosen: Choices, materials: Materials | None, earlier: stored.Stored | None = None
) -> Settings:
    """Without `materials` it is a preview, in which what would follow from them has its default."""
    draft = _Draft(chosen, earlier or stored.Stored())
    given_model = materials is not None and materials.module is not None
    if materials:
        if source := materials.earlier_run(draft.settings):
            same_model = not given_model and "model.name" not in draft.decided
            same_model |= given_model or draft.settings.model.name == source.model.name
            draft.derive(derived.from_earlier_run(draft.settings, source, same_model))
        if network := materials.network(draft.settings):
            draft.derive(derived.from_network(network))
        judged = "task.kind" not in draft.decided
        draft.derive(derived.from_targets(materials.dataset(draft.settings, judged)))
        dataset = materials.dataset(draft.settings)
        draft.derive(derived.from_examples(draft.settings, dataset, given_model))
        if derived.needs_clients(draft.settings):
            clients = divide(draft.settings, materials.dataset(draft.settings)).clients
            draft.derive(derived.from_clients(draft.settings, len(clients)))
    draft.derive(derived.from_methods(draft.settings, given_model))
    # The methods that were called for, such as a model's usual norm, have their own defaults.
    draft.derive(derived.from_methods(draft.settings, given_model))
    draft.derive(derived.from_optimizers(draft.settings))
    settings = draft.finished()
    if materials:
        _check_methods(settings)
        _check_schedule(settings)
    return settings


def log_origins(settings: Settings) -> None:
    """Says which values are neither the user's in this launch nor the general defaults."""
    for name, reason in settings.origins.derived.items():
        logging.info("%s=%s follows from %s.", name, settings[name], reason)
    if settings.recalled:
        values = ", ".join(f"{name}={settings[name]}" for name in settings.recalled)
        logging.info("As in the stored run: %s.", values)
    if settings.rules.off:
        logging.info(
            "The stored run began without these rules, and goes on so: %s. For today's, use "
            "another workdir.",
            ", ".join(settings.rules.off),
        )


class _Draft:
    """Settings whose fields are decided one by one, each for good."""

    def __init__(self, chosen: Choices, earlier: stored.Stored) -> None:
        self._fields = fields = all_fields()
        # None, and a step of no length, ask for the value that a field has when it is unset.
        own = {name: value for name, (value, _) in chosen.items() if value is not None}
        if not own.get("client.decay_rounds"):
            own.pop("client.decay_rounds", None)
        defaults = {name: field.default for name, field in fields.items()}
        self._own = own
        self._chosen, self._derived, self._kept = list(own), dict[str, str](), list[str]()
        planned_rounds, is_stored = 0, frozenset[str]()

        if same := earlier.same:
            before = {n: checked(fields, n, v) for n, v in same.items() if n in fields}
            if not earlier.is_itself:
                del before["seed"]
            self._chosen += [n for n in same.origins.chosen if n in before and n not in own]
            self._derived = {n: why for n, why in same.origins.derived.items() if n not in own}
            self._kept = [n for n in same.origins.kept if n not in own]
            if not same.planned_rounds and "client.decay_rounds" not in self._chosen:
                del before["client.decay_rounds"]  # Nothing was trained, so no schedule has begun.
            self.decided = before | own
            planned_rounds = same.planned_rounds
            is_stored = frozenset(n for n, v in before.items() if self.decided[n] == v)
        else:
            self.decided = dict(earlier.shared) | own
            self._chosen = list(self.decided)
            for name in (name for name in fields if name not in self.decided):
                kept = earlier.kept(name, fields[name].follows, defaults | self.decided)
                self.decided |= kept
                self._kept += kept
        settings = Settings(
            rules=earlier.rules, stored=is_stored, encoding=same.encoding if same else None
        )
        settings |= defaults | self.decided
        self.settings = dataclasses.replace(
            settings, planned_rounds=planned_rounds or settings.rounds
        )

    def derive(self, values: derived.Derived) -> None:
        for name, value, reason in values:
            if name not in self.decided:
                self.decided[name] = value = checked(self._fields, name, value)
                # Initial variables bring a fitted scaling, even under the default's name.
                brings_fit = (name, reason) == ("data.scaling", EARLIER_RUN)
                if value != self.settings[name] or brings_fit:
                    self._derived[name] = reason
                    self.settings |= {name: value}

    def finished(self) -> Settings:
        recalled = [
            name
            for name, field in self._fields.items()
            if name not in self._own and name not in self._derived
            if self.settings[name] != field.default
        ]
        origins = Origins(tuple(self._chosen), self._derived, tuple(self._kept))
        return dataclasses.replace(self.settings, origins=origins, recalled=tuple(recalled))


def _check_methods(settings: Settings) -> None:
    """Methods that share a field may each have their own range for it."""
    for field, factories in methods.REGISTRY.items():
        if settings[field] in factories:
            own = methods.own_fields(field, settings[field])
            for name in own.keys() & settings.of_methods.keys():
                checked(own, name, settings[name])


def _check_schedule(settings: Settings) -> None:
    end, rounds = settings.client.decay_rounds or settings.planned_rounds, settings.rounds
    if settings.client.schedule == "cosine" and rounds > end and "rounds" not in settings.stored:
        raise InputError(
            f"The cosine schedule reaches zero after round {end}, so rounds={rounds} would train "
            f"at the rate 0. Set client.decay_rounds={rounds}, in another workdir if the run has "
            "begun."
        )
