"""The 8x8 digits of Alpaydin and Kaynak (UCI), which come with scikit-learn."""

from importlib import metadata

import numpy as np

from normfed.data.dataset import Dataset, Split, hold_out


def load() -> Dataset:
    """Returns the 1,797 digits as uint8 images, with a fixed fifth as the test split."""
    # The file is read directly, because importing scikit-learn takes far longer than reading it.
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",")
    pixels = np.round(table[:, :-1] * 255 / 16).astype(np.uint8)  # stored as 0..16
    everything = Split(pixels.reshape(-1, 8, 8, 1), table[:, -1].astype(np.int32))
    return Dataset(*hold_out(everything, 0.2, seed=0), class_names=tuple("0123456789"))
