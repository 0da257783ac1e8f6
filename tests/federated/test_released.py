"""The round gives the results of the released commit 3c50666."""

from pathlib import Path

import numpy as np
import pytest

from tests.federated import released


@pytest.fixture(scope="module")
def recorded():
    with np.load(Path(__file__).with_name("released.npz")) as archive:
        values = np.split(archive["values"], np.cumsum(archive["sizes"])[:-1])
        return dict(zip(archive["names"].tolist(), values, strict=True))


def was_wrong(key):
    """The release measured a norm's output with statistics that these policies do not use."""
    policy, *_, layer = key.split("/")
    return policy in ("freeze", "shared") and "_shift" in key and layer != "before_alpha"


@pytest.mark.slow
@pytest.mark.parametrize("policy", released.CASES)
def test_models_losses_and_diagnostics(policy, recorded):
    results = released.results(policy)
    assert results.keys() == {key for key in recorded if key.startswith(f"{policy}/")}
    for key, value in results.items():
        if not was_wrong(key):
            np.testing.assert_allclose(np.ravel(value), recorded[key], 1e-3, 2e-5, err_msg=key)
