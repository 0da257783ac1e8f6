import jax
import numpy as np
import pytest

from normfed import federated
from normfed.federated import policies, transforms
from tests.federated import toy

KERNEL, SCALE = ("params", "before_alpha", "kernel"), ("params", "alpha", "scale")
RNG = np.random.default_rng(0)


def upload(kernel):
    return federated.Upload({KERNEL: kernel, SCALE: np.arange(4, dtype="f4") ** 2}, {}, {})


@pytest.mark.parametrize("bits", [1, 3])
def test_quantization_has_its_levels_is_unbiased_and_spares_the_norms(bits):
    x, transform = (
        RNG.normal(size=(5, 4)).astype("f4"),
        transforms.quantize(bits, toy.model().layers),
    )

    @jax.jit
    @jax.vmap
    def send(key):
        return transform.apply(upload(x), (), federated.Sender(1, 0, key))[0].update

    sent = send(jax.random.split(jax.random.key(0), 10_000))
    levels = np.linspace(x.min(), x.max(), 2**bits)
    assert np.abs(np.unique(sent[KERNEL])[:, None] - levels).min(1).max() < 1e-6
    # One draw's deviation is at most half a step, and so the mean's is a two-hundredth.
    assert np.abs(np.mean(sent[KERNEL], 0) - x).max() < 4 * (levels[1] - levels[0]) / 200
    assert (sent[SCALE] == np.array([[0, 1, 4, 9]])).all()


def test_a_constant_array_is_quantized_exactly():
    transform, sender = (
        transforms.quantize(2, toy.model().layers),
        federated.Sender(1, 0, jax.random.key(0)),
    )
    assert (
        transform.apply(upload(np.full(3, 0.5, "f4")), (), sender)[0].update[KERNEL] == 0.5
    ).all()


def test_top_k_sends_the_largest_and_loses_nothing():
    transform, updates = transforms.top_k(0.07, toy.model().layers), RNG.normal(size=(6, 100))
    unsent, total = transform.init(upload(np.zeros(100, "f4"))), np.zeros(100)
    for round, update in enumerate(updates, 1):
        due = updates[:round].sum(0) - total
        sent, unsent = jax.jit(transform.apply)(upload(update), unsent, None)
        assert set(np.flatnonzero(sent.update[KERNEL])) == set(np.argsort(-abs(due))[:7])
        total += sent.update[KERNEL]
    np.testing.assert_allclose(total + unsent[KERNEL], updates.sum(0), atol=1e-5)


# The toy has dense layers of 20 + 4, 16 + 4 and 12 + 3 values. Its two norms have 16 parameters in
# all, and as many statistics.
DENSE, NORMS, MOMENTS = 4 * 59, 4 * 16, 4 * 16


@pytest.mark.parametrize(
    ("options", "round", "expected"),
    [
        ({}, 1, DENSE + NORMS + MOMENTS),
        ({"norm": "layer"}, 1, DENSE + NORMS),
        ({"policy": policies.local()}, 1, DENSE + NORMS),
        ({"policy": policies.fedbn()}, 1, DENSE),
        ({"policy": policies.freeze(3)}, 2, DENSE + NORMS + MOMENTS),
        ({"policy": policies.freeze(3)}, 3, DENSE + NORMS),
        ({"policy": policies.shared()}, 1, DENSE + NORMS + MOMENTS),
        ({"policy": policies.recompute()}, 1, DENSE + NORMS + MOMENTS),
        ({"policy": policies.hybrid()}, 1, DENSE + NORMS + 2 * MOMENTS),
        ({"policy": policies.hbn()}, 1, DENSE + NORMS + 2 * MOMENTS),
        ({"policy": policies.sync()}, 1, DENSE + NORMS + 3 * MOMENTS),
        ({"correction": federated.scaffold()}, 1, 2 * (DENSE + NORMS) + MOMENTS),
        ({"trainable": "head"}, 1, 4 * 15 + MOMENTS),
    ],
)
def test_the_bytes_that_a_client_uploads(options, round, expected):
    assert toy.federation(**options).upload_bytes(round) == expected


def test_the_bytes_under_compression():
    layers = toy.model().layers
    quantized = toy.federation(upload_transform=transforms.quantize(8, layers))
    assert quantized.upload_bytes(1) == 59 + 6 * 8 + NORMS + MOMENTS
    # Of 20, 16, 12, 4, 4 and 3 values it sends 5, 4, 3, 1, 1 and 1, each with its position.
    bits = 5 * 37 + 4 * 36 + 3 * 36 + 3 * 34
    sparse = toy.federation(upload_transform=transforms.top_k(0.25, layers))
    assert sparse.upload_bytes(1) == -(-bits // 8) + NORMS + MOMENTS
