import pytest


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that none reads or writes the user's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NORMFED_CACHE", str(folder))
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder / "tfds"))
    return folder
