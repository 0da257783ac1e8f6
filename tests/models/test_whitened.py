import itertools

import jax
import numpy as np
import pytest
from scipy import linalg

from normfed import models


def convolve(norm, x, size):
    layer = models.Norm(norm).conv(4, size, padding="VALID")
    variables = layer.init(jax.random.key(0), x)
    return layer.apply(variables, x), variables["params"]


@pytest.mark.parametrize("patch", [(3, 2, 3), (5, 5, 1), (4, 2)])
def test_an_image_patch_is_whitened_before_the_standardized_filters_see_it(patch):
    x = np.random.default_rng(0).normal(size=(6, *patch)).astype("f4")
    y, params = convolve("whitened", x, patch[:-1])

    def correlation(a, b):
        steps = sum(abs(i - j) for i, j in zip(a[:-1], b[:-1], strict=True))
        return 0.85 ** (steps + (a[-1] != b[-1]))

    values = list(itertools.product(*map(range, patch)))
    covariance = np.array([[correlation(a, b) for b in values] for a in values])
    root = linalg.sqrtm(covariance + 0.05 * np.eye(len(values)))
    white = np.linalg.solve(root, x.reshape(6, -1).T).T
    filters = np.asarray(params["kernel"], "f8").reshape(-1, 4)
    filters = filters - filters.mean(0)
    expected = white @ (filters / np.linalg.norm(filters, axis=0))
    np.testing.assert_allclose(y.reshape(6, 4), expected, atol=1e-5)


def test_a_hidden_convolution_is_fedwons():
    x = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype("f4")
    np.testing.assert_array_equal(
        *(convolve(norm, x, (3, 3))[0] for norm in ("whitened", "fedwon"))
    )
