"""Norms on sequences, and the two models with attention."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special

from normfed import models
from normfed.config import methods
from normfed.errors import InputError
from tests.ops.reference import cheap_jit

TOKENS = np.array([[3, 1, 4, 1, 5, 2], [2, 6, 5, 3, 0, 0]])
IMAGES = np.random.default_rng(0).normal(size=(2, 4, 6, 3)).astype("f4")
NOT_IN_VIT = {"fedwon", "whitened", "fedws", "filter_response"}
NOT_CAUSAL = NOT_IN_VIT | {"instance", "batch_fixed"}


def transformer(norm, position="before"):
    # The model's own four groups would have two features each, of which only a sign is left.
    return models.Transformer(7, models.Norm(norm, num_groups=2), position, 1, 8, 2)


def vit(norm, position="before"):
    return models.ViT(7, models.Norm(norm), position, 1, 8, 2, 2)


def drawn(module, x):
    """Variables without the zeros and ones that would hide a mistake."""
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, False))
    rng = np.random.default_rng(1)

    def draw(path, leaf):
        low = 0.2 if path[-1].key == "var" else -0.7
        return rng.uniform(low, 0.7, leaf.shape).astype("f4")

    return jax.tree.map_with_path(draw, shapes)


def evaluator(module, x):
    variables = drawn(module, x)
    return cheap_jit(lambda x: module.apply(variables, x, False))


def assert_causal(module):
    logits = evaluator(module, TOKENS)
    other = np.concatenate([TOKENS[:, :3], [[6, 6, 0], [1, 1, 1]]], axis=1)
    before, after = np.asarray(logits(TOKENS)), np.asarray(logits(other))
    assert before.shape == (2, 6, 7)
    np.testing.assert_array_equal(before[:, :3], after[:, :3])
    assert np.abs(before - after)[:, 3].min() > 1e-5


@pytest.mark.parametrize("position", ["before", pytest.param("after", marks=pytest.mark.slow)])
@pytest.mark.parametrize("norm", sorted(set(methods.REGISTRY["model.norm"]) - NOT_CAUSAL))
def test_in_evaluation_no_position_sees_the_future(norm, position):
    assert_causal(transformer(norm, position))


def test_a_plug_in_that_was_written_for_images_does_not_see_the_future(monkeypatch):
    class Centered(nn.Module):
        def __call__(self, x):
            return x - x.mean(tuple(range(1, x.ndim)), keepdims=True)

    class OverTheBatch(Centered):
        mixes_examples = True

    monkeypatch.setitem(methods.REGISTRY["model.norm"], "centered", Centered)
    monkeypatch.setitem(methods.REGISTRY["model.norm"], "over", OverTheBatch)
    assert_causal(transformer("centered"))
    with pytest.raises(InputError, match="would see the future"):
        drawn(transformer("over"), TOKENS)


def test_padding_reaches_neither_the_real_steps_nor_batch_norms_statistics():
    module = transformer("batch")
    variables = drawn(module, TOKENS)
    train = cheap_jit(lambda x: module.apply(variables, x, True, mutable="batch_stats"))
    logits, statistics = train(TOKENS)
    padded_logits, padded_statistics = train(np.pad(TOKENS, [(0, 1), (2, 1)]))
    np.testing.assert_allclose(padded_logits[:2, 2:-1][TOKENS > 0], logits[TOKENS > 0], atol=1e-5)
    for a, b in zip(*map(jax.tree.leaves, (statistics, padded_statistics)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    embedded = variables["params"]["embedding"]["embedding"][TOKENS[TOKENS > 0]]
    expected = 0.9 * variables["batch_stats"]["norm1_1"]["mean"] + 0.1 * embedded.mean(0)
    np.testing.assert_allclose(statistics["batch_stats"]["norm1_1"]["mean"], expected, atol=1e-6)


def plain_block(p, x, position, causal):
    """One block on one example (time, 8), with layer norm and two heads, in float64."""

    def dense(x, name):
        return x @ p[name]["kernel"] + p[name]["bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * p[name]["scale"] + p[name]["bias"]

    def attention(x):
        heads = []
        for q, k, v in dense(x, "qkv1").reshape(-1, 3, 2, 4).transpose(2, 1, 0, 3):
            scores = q @ k.T
            if causal:  # Rotary positions are a product with unit complex numbers.
                turns = np.exp(1j * np.outer(range(len(x)), [1, 0.01]))
                q, k = ((a[:, :2] + 1j * a[:, 2:]) * turns for a in (q, k))
                scores = np.where(np.tri(len(x)), (q @ k.conj().T).real, -np.inf)
            heads.append(special.softmax(scores / 2, axis=1) @ v)
        return dense(np.hstack(heads), "projection1")

    def mlp(x):
        hidden = dense(x, "dense1_1")
        return dense(hidden * (hidden > 0 if causal else special.ndtr(hidden)), "dense1_2")

    if position == "after":
        x = norm(x + attention(x), "norm1_1")
        return dense(norm(x + mlp(x), "norm1_2"), "classifier")
    x = x + attention(norm(x, "norm1_1"))
    return dense(norm(x + mlp(norm(x, "norm1_2")), "norm_last"), "classifier")


@pytest.mark.parametrize("position", ["before", "after"])
def test_the_transformer_equals_plain_numpy(position):
    module = transformer("layer", position)
    p = jax.tree.map(np.float64, drawn(module, TOKENS)["params"])
    expected = plain_block(p, p["embedding"]["embedding"][TOKENS[0]], position, causal=True)
    np.testing.assert_allclose(evaluator(module, TOKENS)(TOKENS)[0], expected, atol=1e-5)


@pytest.mark.parametrize("position", ["before", "after"])
def test_the_vit_equals_plain_numpy(position):
    module = vit("layer", position)
    p = jax.tree.map(np.float64, drawn(module, IMAGES)["params"])
    patches = [IMAGES[1, i : i + 2, j : j + 2].ravel() for i in (0, 2) for j in (0, 2, 4)]
    x = np.vstack(
        [p["tokens"]["class_token"], patches @ p["patches"]["kernel"] + p["patches"]["bias"]]
    )
    expected = plain_block(p, x + p["tokens"]["positions"], position, causal=False)[0]
    np.testing.assert_allclose(evaluator(module, IMAGES)(IMAGES)[1], expected, atol=1e-5)


@pytest.mark.parametrize("norm", methods.REGISTRY["model.norm"])
def test_a_norm_is_placed_or_refused_by_name(norm):
    for make, x, refused in [(vit, IMAGES, NOT_IN_VIT), (transformer, TOKENS, NOT_CAUSAL)]:
        if norm in refused:
            with pytest.raises(InputError, match=f"cannot take model.norm={norm}: it "):
                drawn(make(norm), x)
        else:
            has_no_parameters = norm in ("none", "feature", "batch_fixed")
            assert ("norm1_2" not in drawn(make(norm), x)["params"]) == has_no_parameters


@pytest.mark.parametrize(
    ("module", "x", "message"),
    [
        (transformer("layer", "pre"), TOKENS, "norm_position='pre' is not one of: before, after"),
        (transformer("layer"), IMAGES, "needs rows of token ids"),
        (models.Transformer(7, transformer_heads=3), TOKENS, "128 must be an even multiple of"),
        (vit("layer"), TOKENS, "needs images"),
        (models.ViT(7), IMAGES, "4x6 into patches of 4x4. Set data.resize"),
    ],
)
def test_errors_name_the_field(module, x, message):
    with pytest.raises(InputError, match=message):
        drawn(module, x)
