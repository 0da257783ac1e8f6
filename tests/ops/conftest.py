import jax
import pytest

from normfed.ops import rows


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.endswith("test_numerics"):
        metafunc.parametrize("form", ["large", "small"], indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def form(request):
    """The arrays here are small, but a CPU's form for large ones has more that can go wrong."""
    with pytest.MonkeyPatch.context() as patch:
        if getattr(request, "param", "large") == "large":
            patch.setattr(rows, "_LARGE", 0)
        jax.clear_caches()
        yield
    jax.clear_caches()
