import os
from pathlib import Path

import jax
import pytest

os.environ["NO_GCE_CHECK"] = "true"  # or TFDS asks the network whether this is a cloud machine

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `mnist/` and `cifar10-jpeg.tar.xz`."""
    folder = os.environ.get("NORMFED_TEST_DATA")
    if not folder:
        pytest.skip("set NORMFED_TEST_DATA to a folder with real MNIST and CIFAR-10")
    return Path(folder)
