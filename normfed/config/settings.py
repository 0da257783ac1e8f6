"""A run's settings: every field with its final value, and where that value came from."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from normfed.config import fields
from normfed.config.fields import FIELDS, SECTIONS, Value
from normfed.config.rules import CURRENT, Rules

EARLIER_RUN = "the run that wrote initial_variables"  # As a reason in `Origins.derived`.


class Origins(NamedTuple):
    """Where a run's values came from when it began. Any other field has its general default.

    Attributes:
      chosen: the fields that the user set.
      derived: for each field that follows from a method, the model or the data, what it follows.
      kept: the fields that nobody set, and that keep the default of an earlier release.
    """

    chosen: tuple[str, ...] = ()
    derived: Mapping[str, str] = {}
    kept: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Settings(fields.Run, Mapping[str, Any]):
    """Read a field as `settings.client.batch_size`, or any, a method's too, by its dotted name.

    Attributes:
      of_methods: by dotted name, the values of the fields that methods bring.
      planned_rounds: the rounds of the run's first launch, which its schedules follow.
      rules: the choices that no field makes.
      origins: where the values came from.
      stored: the fields whose values are those of a stored run that this one continues, or of
        which it is another seed.
      recalled: the fields that this launch left unset, and to which a stored run gave another value
        than their default.
      encoding: how that stored run reads its table or its text.
    """

    data: fields.Data = dataclasses.field(default_factory=fields.Data)
    task: fields.Task = dataclasses.field(default_factory=fields.Task)
    partition: fields.Partition = dataclasses.field(default_factory=fields.Partition)
    model: fields.Model = dataclasses.field(default_factory=fields.Model)
    client: fields.Client = dataclasses.field(default_factory=fields.Client)
    server: fields.Server = dataclasses.field(default_factory=fields.Server)
    statistics: fields.Statistics = dataclasses.field(default_factory=fields.Statistics)
    compression: fields.Compression = dataclasses.field(default_factory=fields.Compression)
    privacy: fields.Privacy = dataclasses.field(default_factory=fields.Privacy)
    attack: fields.Attack = dataclasses.field(default_factory=fields.Attack)
    evaluation: fields.Evaluation = dataclasses.field(default_factory=fields.Evaluation)
    diagnostics: fields.Diagnostics = dataclasses.field(default_factory=fields.Diagnostics)
    compute: fields.Compute = dataclasses.field(default_factory=fields.Compute)
    of_methods: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    planned_rounds: int = 0
    rules: Rules = CURRENT
    origins: Origins = dataclasses.field(default_factory=Origins)
    stored: frozenset[str] = frozenset()
    recalled: tuple[str, ...] = ()
    encoding: Mapping[str, Any] | None = None

    def __or__(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values by dotted name."""
        changes: dict[str, Any] = {}
        of_methods = dict(self.of_methods)
        for name, value in values.items():
            section, _, field = name.rpartition(".")
            if name not in FIELDS:
                of_methods[name] = value
            elif section:
                changes.setdefault(section, {})[field] = value
            else:
                changes[field] = value
        for section in changes.keys() & SECTIONS.keys():
            changes[section] = dataclasses.replace(getattr(self, section), **changes[section])
        return dataclasses.replace(self, **changes, of_methods=of_methods)

    def __getitem__(self, name: str) -> Any:
        if name in FIELDS:
            return functools.reduce(getattr, name.split("."), self)
        return self.of_methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*FIELDS, *self.of_methods])

    def __len__(self) -> int:
        return len(FIELDS) + len(self.of_methods)
