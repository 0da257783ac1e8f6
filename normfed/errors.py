"""The errors that the launcher prints without a traceback."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A config, data set, model or workdir that cannot be used. The message says what to change."""


class DivergedError(FloatingPointError):
    """Training met a value that is not finite, or its loss exploded.

    Attributes:
      round: the round in which it did.
      client: the client's id, which under the natural partition is the one in the user's data; or
        None if it arose on the server.
      checkpoint: the round of the newest checkpoint, or None if there is none.
    """

    def __init__(self, round: int, client: int | str | None, checkpoint: int | None = None) -> None:
        super().__init__(round, client)
        self.round, self.client, self.checkpoint = round, client, checkpoint

    def __str__(self) -> str:
        what = "the server's update" if self.client is None else f"client {self.client}'s training"
        kept = f" The checkpoint of round {self.checkpoint} is kept." if self.checkpoint else ""
        return (
            f"Diverged in round {self.round}: {what} is not finite, or has exploded.{kept} Try a "
            "lower learning rate or client.clip_norm, in another workdir."
        )


def look_up(field: str, name: str, choices: Mapping[str, T]) -> T:
    """Returns `choices[name]`, or raises an error that lists the valid names."""
    if name not in choices:
        raise InputError(f"{field}={name!r} is not one of: {', '.join(choices)}.")
    return choices[name]
