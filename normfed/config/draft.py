"""Decides a run's fields in their order of precedence, and keeps where each value came from."""

import dataclasses
from collections.abc import Iterator

from absl import logging

from normfed.config.choices import Choices, all_fields, checked, without_requests
from normfed.config.fields import Value
from normfed.config.settings import EARLIER_RUN, Origins, Settings
from normfed.config.stored import Stored

# Fields, each with the value that something calls for, and what that is.
Derived = Iterator[tuple[str, Value, str]]


class Draft:
    """Settings whose fields are decided one by one, each for good."""

    def __init__(self, chosen: Choices, earlier: Stored) -> None:
        self._fields = fields = all_fields()
        own = {name: value for name, (value, _) in without_requests(chosen).items()}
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

    def derive(self, values: Derived) -> None:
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
