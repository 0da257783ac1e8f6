"""The choices that no config field makes, and that a stored run keeps for as long as it lives.

A new run has them all on. `workdir/migrations.py` turns one off for a run that began without it, so
that the run, and each seed that joins it, goes on to the numbers that it would have had.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Rules:
    """How data is read, norms are swapped and the round is taken.

    Attributes:
      screen_columns: only a table's training rows decide how a column is read, an id is no feature,
        and stray text among numbers is refused.
      keep_copies_together: the copies of an example, and the rows of one id, stay on one side of
        every split.
      center_before_rounding: numbers that are far from zero lose their offset before they become
        float32.
      vocabulary_from_training: only the training text decides the vocabulary.
      judge_arrays: rows of numbers are a table and not pixels, and `data.channel_axis` also
        applies to examples of two axes.
      upright_images: images that their source stores on their side are turned upright.
      swap_follows_model: a swapped norm keeps the old layer's epsilon, momentum and ties, and takes
        in time after a convolution.
      adapter_follows_model: a model is put in its mode however it learns that, a variable that
        layers share belongs to each of them, and an argument `norm` gets any `model.norm` that is
        set, unless that would let a causal model see the future.
      steady_freeze: `freeze` and `shared` keep their steps in bounds where the statistics are
        constants.
      enough_uploads: Krum needs 2f + 3 clients, and a round is called off if fewer uploads arrive
        than its aggregator needs.
      second_moment_from_epsilon: the server's second moment starts at its epsilon squared.
      plain_centralized: `partition.centralized` trains without a server's optimizer, policy,
        compression, privacy or attack.
      tight_accounting: epsilon comes from privacy loss distributions, not Renyi divergences.
      score_released_model: a private run logs the scores of the model that it releases, and not of
        the exact mean of its clients' private layers.
    """

    screen_columns: bool = True
    keep_copies_together: bool = True
    center_before_rounding: bool = True
    vocabulary_from_training: bool = True
    judge_arrays: bool = True
    upright_images: bool = True
    swap_follows_model: bool = True
    adapter_follows_model: bool = True
    steady_freeze: bool = True
    enough_uploads: bool = True
    second_moment_from_epsilon: bool = True
    plain_centralized: bool = True
    tight_accounting: bool = True
    score_released_model: bool = True

    @property
    def off(self) -> list[str]:
        return [name for name, is_on in vars(self).items() if not is_on]


CURRENT = Rules()
