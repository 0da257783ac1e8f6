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


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests build the same program, and compiling is most of their time."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Tests of logic skip LLVM's optimizer. Those of numerics, and all launched jobs, do not."""
    quick = request.path.parent.name in ("federated", "experiment", "diagnostics", "models")
    jax.config.update("jax_disable_most_optimizations", quick)
