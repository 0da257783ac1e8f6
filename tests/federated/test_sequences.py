"""Integer inputs, and padded positions."""

import flax.linen as nn
import jax
import numpy as np

from normfed import federated
from normfed.adapters.variables import flatten

TOKENS = np.array([[1, 2, 3, 0], [4, 5, 0, 0], [6, 0, 0, 0], [0, 0, 0, 0]])


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.BatchNorm(not train, momentum=0.0, name="steps")(nn.Embed(7, 4, name="e")(tokens))
        return nn.BatchNorm(not train, momentum=0.0, name="rows")(x[:, 0])


def test_padded_positions_stay_out_of_the_statistics_and_the_diagnostics():
    start = jax.jit(Tagger().init, static_argnums=2)(jax.random.key(0), TOKENS, True)
    model = federated.adapt(Tagger(), start, (4,), input_dtype=np.int32)
    apply = jax.jit(lambda v: model.apply(v, TOKENS, TOKENS > 0, train=True, record=True))
    output = apply(flatten(start))
    real = np.asarray(start["params"]["e"]["embedding"], float)[1:]
    for moments in output.inputs["steps",], output.outputs["e",]:
        np.testing.assert_allclose(moments.mean, real.mean(0), atol=1e-6)
        np.testing.assert_allclose(moments.var, real.var(0), atol=1e-6)
    # The first steps have as many channels as a row has steps, but they are no sequence.
    first = ((real - real.mean(0)) / np.sqrt(real.var(0) + 1e-5))[[0, 3, 5]]
    np.testing.assert_allclose(output.inputs["rows",].mean, first.mean(0), atol=1e-5)
