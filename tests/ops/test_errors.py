"""An error names the argument, its value and what would work."""

import jax
import numpy as np
import pytest

from normfed import ops

X = np.ones((2, 3, 4, 6), np.float32)
FITTED = ops.Moments(*np.ones((3, 6)))
SHORT = ops.Moments(1, np.ones(5), np.ones(5))

VALUE_ERRORS = {
    r"num_groups=5 .* 6 channels: use one of 1, 2, 3, 6": lambda: ops.group_norm(X, num_groups=5),
    r"num_groups=0 .* 6 channels": lambda: ops.group_norm(X, num_groups=0),
    r"num_groups=2.0 must be an integer": lambda: ops.group_norm(X, num_groups=2.0),
    r"num_groups=None must be an integer": lambda: ops.group_norm(X, num_groups=None),
    r"num_groups=6 .* single element.* fewer": lambda: ops.group_norm(X[0, 0], num_groups=6),
    r"\(3, 1\) .* single element": lambda: ops.layer_norm(np.ones((3, 1))),
    r"\(4, 6\) .* single element": lambda: ops.instance_norm(X[0, 0]),
    r"axes=None .* \(3, 4, 6\).* axes=-1": lambda: ops.layer_norm(X[0]),
    r"axes=None .* axes=\(1, 2\)": lambda: ops.rms_norm(X[0]),
    r"axes=None .* \(6,\).* axes=0": lambda: ops.layer_norm(X[0, 0, 0]),
    r"axes=\(1, 4\) .* from -4 to 3": lambda: ops.moments(X, (1, 4)),
    r"channel_axis=7 .* from -4 to 3": lambda: ops.batch_norm(X, channel_axis=7),
    r"channel_axis=0 .* the batch": lambda: ops.instance_norm(X, channel_axis=0),
    r"scale has shape \(3,\).* \(6,\)": lambda: ops.batch_norm(X, np.ones(3)),
    r"bias has shape \(6,\).* \(3,\)": lambda: ops.layer_norm(X, None, np.ones(6), channel_axis=1),
    r"gain has shape \(2,\).* \(6,\)": lambda: ops.weight_standardization(X, np.ones(2)),
    r"mask has shape \(2,\).* \(2, 1, 1, 1\)": lambda: ops.batch_norm(X, mask=np.ones(2)),
    r"mask has shape \(1, 2, 3, 4, 6\)": lambda: ops.moments(X, 0, mask=X[None]),
    r"statistics.mean has shape \(5,\).* \(6,\)": lambda: ops.batch_norm(X, statistics=SHORT),
    r"statistics.mean has shape \(5,\)": lambda: ops.standardize(X, SHORT),
    r"epsilon=-1 must be 0 or more": lambda: ops.layer_norm(X, epsilon=-1),
    r"ddof=-1 must be 0 or more": lambda: ops.batch_norm(X, ddof=-1),
    r"r_max=0.5 must be 1 or more": lambda: ops.batch_renorm(X, running=FITTED, r_max=0.5),
    r"d_max=-1 must be 0 or more": lambda: ops.batch_renorm(X, running=FITTED, d_max=-1),
    r"kernel has shape \(1, 6\).* fan-in of 2": lambda: ops.weight_standardization(X[0, 0, :1]),
    r"count \(3,\), mean \(2, 3, 4, 6\)": lambda: ops.pool_moments(ops.Moments(np.ones(3), X, X)),
}
TYPE_ERRORS = {
    r"axes=None must be an integer": lambda: ops.moments(X, None),
    r"statistics is a dict: pass Moments": lambda: ops.batch_norm(X, statistics={"mean": 0}),
    r"statistics is a tuple: pass Moments": lambda: ops.standardize(X, (0, 1)),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_message(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        jax.eval_shape((VALUE_ERRORS | TYPE_ERRORS)[message])  # which compiles nothing


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_instance_norm_refuses_1x1_maps_at_any_batch_size(batch_size):
    with pytest.raises(ValueError, match=r"single element.* leave this norm out"):
        ops.instance_norm(np.ones((batch_size, 1, 1, 4)))
