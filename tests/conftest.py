import gc
import math
import os
from pathlib import Path

import jax
import pytest
from jax._src import compiler

from normfed.config import methods
from normfed.experiment import build

build.MOST_PROGRAMS = math.inf  # Tests share programs; `room_for_programs` releases them.

os.environ["NO_GCE_CHECK"] = "true"  # or TFDS asks the network whether this is a cloud machine

# Tests run on CPU devices even beside a GPU. With JAX_PLATFORMS=cuda,cpu, the workers share that.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_traceback_in_locations_limit", 0)  # Recording them slows tracing down.


def pytest_collection_finish():
    """Tracing makes millions of objects, which Python would search for cycles too often."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `mnist/` and `cifar10-jpeg.tar.xz`."""
    folder = os.environ.get("NORMFED_TEST_DATA")
    if not folder:
        pytest.skip("set NORMFED_TEST_DATA to a folder with real MNIST and CIFAR-10")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
    """Many tests build the same program, and compiling is most of their time."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base if worker_id == "master" else base.parent
    jax.config.update("jax_compilation_cache_dir", str(shared_by_workers / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Tests of logic compile without optimization, which is several times faster.

    The tests of rounding in the ops and layers, and all launched jobs, compile as a user does.
    """
    folder = request.path.parent.name
    quick = folder in ("federated", "experiment", "diagnostics", "models", "tasks", "tests")
    jax.config.update("jax_disable_most_optimizations", quick)
    with pytest.MonkeyPatch.context() as patch:
        # This version of XLA still has its older code generator, which takes a third of the time.
        if (quick or folder == "studies") and jax.__version_info__ < (0, 11):
            patch.setattr(compiler, "get_compile_options", with_older_code_generator)
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program holds memory mappings, and Linux allows a process only 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


def with_older_code_generator(*args, get_options=compiler.get_compile_options, **kwargs):
    options = get_options(*args, **kwargs)
    older = [("xla_cpu_use_fusion_emitters", False), ("xla_cpu_parallel_codegen_split_count", 1)]
    options.env_option_overrides = [*options.env_option_overrides, *older]
    return options


@pytest.fixture
def registry():
    """Forgets the methods that a test has registered."""
    before = {field: dict(factories) for field, factories in methods.REGISTRY.items()}
    yield
    for field, factories in methods.REGISTRY.items():
        factories.clear()
        factories.update(before[field])
