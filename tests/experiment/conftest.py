import shutil

import pytest

from tests.experiment import tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory, quick_compilation):
    """A finished run of the tiny config. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("original")
    tiny.run(folder)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")
