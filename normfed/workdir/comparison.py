"""`comparison.json`: the part that a run has in a comparison of variants or of tuned values.

A later launch may rewrite it, also for a finished run, because more values can change the winner.
"""

from typing import Any, NamedTuple

from etils import epath

from normfed.config.fields import Value
from normfed.workdir import files

FILE_NAME = "comparison.json"
ORIGINAL = "original"  # The variant of an ablation that replaces nothing.


class Replaced(NamedTuple):
    """What a variant of an ablation replaces.

    Attributes:
      norm: the new norm.
      layers: the names of the norm layers that it stands in for.
      depths: their places among all the model's norms in the order of computation, from 1.
    """

    norm: str
    layers: list[str]
    depths: list[int]

    @property
    def label(self) -> str:
        return " to ".join(dict.fromkeys([self.layers[0], self.layers[-1]]))

    @property
    def overrides(self) -> str:
        return ",".join(f"{layer}:{self.norm}" for layer in self.layers)


class Part(NamedTuple):
    """A run's part in a comparison.

    Attributes:
      variant: its variant's name; empty if the comparison has no variants.
      position: the variant's place in the order in which they were given.
      fields: the names of the fields that the variant sets.
      baseline: the name of the variant that the others are compared with.
      contest: the same for all the runs in a folder among which one choice is made: those of one
        variant with the same swept values, apart from the seed.
      candidates: for each tuned field, the values that are tried.
      values: this run's value of each tuned field.
      tuning_seed: the seed that the values are tried on.
      chosen: whether this run's values have won; None until all have been tried.
      replaced: what its variant replaces, in an ablation.
    """

    variant: str
    position: int
    fields: list[str]
    baseline: str
    contest: str
    candidates: dict[str, list[Value]]
    values: dict[str, Value]
    tuning_seed: int = 0
    chosen: bool | None = None
    replaced: Replaced | None = None


def as_json(part: Part) -> dict[str, Any]:
    return part._asdict() | {"replaced": part.replaced and part.replaced._asdict()}


def from_json(content: dict[str, Any]) -> Part:
    replaced = Replaced(**content["replaced"]) if Part(**content).replaced else None
    return Part(**content)._replace(replaced=replaced)


def read(folder: epath.Path) -> Part | None:
    content = files.read_json(folder / FILE_NAME)
    try:
        return None if content is None else from_json(content)
    except TypeError as error:
        raise files.DamagedError(
            folder / FILE_NAME, error, "Delete it, and launch again."
        ) from None


def write(folder: epath.Path, part: Part | None) -> None:
    """With None, the run no longer belongs to a comparison."""
    if part is None:
        (folder / FILE_NAME).unlink(missing_ok=True)
    else:
        files.write_json(folder / FILE_NAME, as_json(part))


def mark_winner(root: epath.Path, like: Part, winner: dict[str, Value] | None) -> None:
    """Records the choice in every run that has the same fields tuned, also of earlier launches."""
    for folder in root.iterdir() if root.is_dir() else ():
        part = read(folder) if folder.is_dir() else None
        if part and part.contest == like.contest and part.values.keys() == like.values.keys():
            chosen = None if winner is None else part.values == winner
            if chosen != part.chosen:
                write(folder, part._replace(chosen=chosen))
