"""What the training loop and the record owe the report."""

import numpy as np
import pytest

from normfed import data, experiment
from tests.experiment import tiny
from tests.report.workdirs import csv


@pytest.mark.slow
def test_the_score_does_not_move_with_eval_every_and_has_the_trivial_one_beside_it(tmp_path):
    for every in 0, 7:
        config = tiny.config({"rounds": 20, "eval_every": every})
        with tiny.shared_programs():
            result = experiment.run(config, tmp_path / str(every), report=False)
    evaluated = {row["round"]: row["test/accuracy"] for row in result.metrics if "test/loss" in row}
    assert list(evaluated) == [7, 14, 16, 20]
    table, labels = csv(tmp_path), data.load("digits").test.y
    np.testing.assert_allclose(table.accuracy, [(evaluated[16] + evaluated[20]) / 2] * 2)
    np.testing.assert_allclose(table.trivial, np.bincount(labels).max() / len(labels))
