import itertools

import flax.nnx
import jax
import numpy as np
import pytest
from scipy import linalg

from normfed import linen, nnx, ops


def expected(x, kernel, groups):
    """Whitens each group's patch in float64, and applies the standardized filters to it."""
    patch, colours = kernel.shape[:-1], x.shape[-1] <= 3

    def correlation(a, b):
        steps = sum(abs(i - j) for i, j in zip(a[:-1], b[:-1], strict=True))
        return 0.85**steps * (1 if a[-1] == b[-1] else 0.85 * colours)

    values = list(itertools.product(*map(range, patch)))
    covariance = np.array([[correlation(a, b) for b in values] for a in values])
    root = linalg.sqrtm(covariance + 0.05 * np.eye(len(values)))
    filters = np.asarray(kernel, "f8").reshape(len(values), -1)
    filters = filters - filters.mean(0)
    filters = np.split(filters / np.linalg.norm(filters, axis=0), groups, -1)
    white = [np.linalg.solve(root, p.reshape(len(x), -1).T).T for p in np.split(x, groups, -1)]
    return np.hstack([a @ b for a, b in zip(white, filters, strict=True)])


@pytest.mark.parametrize(
    ("patch", "groups"),
    [((5, 6), 1), ((3, 2, 3), 1), ((2, 3, 2, 1), 1), ((3, 3, 3), 3), ((3, 4), 2), ((1, 1, 3), 1)],
)
def test_both_layers_whiten_their_patches(patch, groups):
    x = np.random.default_rng(0).normal(size=(2, *patch)).astype("f4")
    options = {"padding": "VALID", "feature_group_count": groups}
    layer = nnx.WhitenedConv(patch[-1], 6, patch[:-1], rngs=flax.nnx.Rngs(0), **options)
    params = {name: getattr(layer, name)[...] for name in ("kernel", "gain", "bias")}

    @jax.jit
    def both(layer, params):
        return layer(x), linen.WhitenedConv(6, patch[:-1], **options).apply({"params": params}, x)

    for y in both(layer, params):
        np.testing.assert_allclose(
            y.reshape(2, 6), expected(x, params["kernel"], groups), atol=2e-5
        )


def test_a_kernel_with_nothing_to_whiten_is_refused():
    with pytest.raises(ValueError, match="nothing to whiten"):
        jax.eval_shape(linen.WhitenedConv(4, (1, 1)).init, jax.random.key(0), np.ones((1, 2, 2, 8)))
    with pytest.raises(ValueError, match="a convolution's is"):
        ops.patch_whitening(np.ones((4, 4)))
