import numpy as np
import pytest
from etils import epath

from normfed.workdir import files, partition


@pytest.mark.parametrize("classes", [4, 21_000])
def test_the_file_grows_with_the_examples_and_reads_back(classes, tmp_path):
    labels = [np.array([classes - 1, 2, 2]), np.zeros(0, int), *[np.array([0])] * 3398]
    partition.write(epath.Path(tmp_path), labels, ["c"] * classes, ())
    assert (tmp_path / "partition.json").stat().st_size < 200_000

    content = files.read_json(epath.Path(tmp_path / "partition.json"))
    expected = np.zeros((3, classes))
    expected[0, [2, -1]], expected[2, 0] = [2, 1], 1
    np.testing.assert_array_equal(partition.class_counts(content, [0, 1, 3399]), expected)
    assert partition.count_clients(content) == 3400
