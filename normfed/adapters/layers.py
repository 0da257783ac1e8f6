"""What an adapter has found out about a model's layers."""

from collections.abc import Mapping
from typing import NamedTuple

from normfed.adapters.variables import Path


class Layers(NamedTuple):
    """The paths of a model's layers by their role, in the order in which the model calls them.

    Attributes:
      weights: the modules that own parameters and are not norms.
      norms: the normalization layers of any kind.
      momentum: for each batch norm that updates its running statistics, the share of them that a
        step keeps.
      renormalized: those among them that are batch renormalization.
      normalized_by: for each linear layer whose output goes into a scale-invariant norm and nowhere
        else, that norm.
      batch_only: the norms that use the batch's own moments even in evaluation.
      one_value_per_example: the norms over the batch that get only one value of each channel from
        an example, as after a dense layer. They erase a batch of one example.
      head: the last weight layer that the model calls, if it has any, and a weight norm around it.
      stacked: for each batch norm that `scan` or `vmap` turns into several layers, their number.
        Its variables have a first axis over them.
      reused: for each batch norm that is called several times with the same variables, how often.
      iterated: the keys of the variables that spectral norm's power iteration carries from one step
        to the next.
      aliases: for the path of each variable that several layers share, its further paths.
    """

    weights: tuple[Path, ...]
    norms: tuple[Path, ...]
    momentum: dict[Path, float]
    renormalized: tuple[Path, ...]
    normalized_by: dict[Path, Path]
    batch_only: tuple[Path, ...] = ()
    one_value_per_example: tuple[Path, ...] = ()
    head: tuple[Path, ...] = ()
    stacked: Mapping[Path, int] = {}
    reused: Mapping[Path, int] = {}
    iterated: tuple[Path, ...] = ()
    aliases: Mapping[Path, tuple[Path, ...]] = {}

    def paths_of(self, path: Path) -> tuple[Path, ...]:
        """All the paths that lead to the variable at this one."""
        return (path, *self.aliases.get(path, ()))

    def is_of_norm(self, path: Path) -> bool:
        """Whether the variable at this path is a norm's own."""
        return any(each[:-1] in self.norms for each in self.paths_of(path))
