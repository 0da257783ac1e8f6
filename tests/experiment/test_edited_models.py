"""A workdir is continued only by the model that it was started with."""

import shutil

import pytest

from normfed.errors import InputError
from normfed.experiment import fingerprints
from tests.experiment import tiny

SOURCE = """
import dataclasses, functools
import flax.linen as nn
import jax

class Net(nn.Module):
    norm: object = functools.partial(nn.GroupNorm, num_groups=1)
    options: dict = dataclasses.field(default_factory=lambda: {"depth": 1})

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for _ in range(self.options["depth"]):
            x = nn.relu(self.norm()(nn.Dense(8)(x)))
        x = nn.BatchNorm(not train, momentum=0.9)(x)
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x))
"""
VISIBLE_IN_THE_OUTPUT = [
    ("num_groups=1", "num_groups=4"),
    ('"depth": 1', '"depth": 3'),
    ("relu", "tanh"),
]
ONLY_IN_TRAINING = [
    ("Dropout(0.1", "Dropout(0.2"),
    ("momentum=0.9", "momentum=0.8"),
    ("Dense(8)", "Dense(8, kernel_init=nn.initializers.he_normal())"),
    ("nn.Dense(8)(x)", "jax.lax.stop_gradient(nn.Dense(8)(x))"),
]


def launch(folder, source, rounds=0):
    (folder / "net.py").write_text(source)
    return tiny.run(folder / "run", {"model.name": f"{folder}/net.py:Net", "rounds": rounds})


@pytest.fixture(scope="module")
def started(tmp_path_factory, quick_compilation):
    folder = tmp_path_factory.mktemp("started")
    launch(folder, SOURCE)
    return folder


@pytest.fixture
def folder(started, tmp_path):
    return shutil.copytree(started, tmp_path / "copy")


@pytest.fixture
def newer_jax(started, monkeypatch):
    monkeypatch.setattr(fingerprints.jax, "__version__", "99.0")
    monkeypatch.setattr(fingerprints, "_model_program", lambda *args: "another program")


@pytest.mark.parametrize("edit", VISIBLE_IN_THE_OUTPUT + ONLY_IN_TRAINING, ids=lambda edit: edit[1])
@pytest.mark.slow
def test_an_edited_model_is_refused(edit, folder):
    before = tiny.files(folder / "run")
    with pytest.raises(InputError, match="different content in model"):
        launch(folder, SOURCE.replace(*edit))
    assert tiny.files(folder / "run") == before


@pytest.mark.parametrize("edit", VISIBLE_IN_THE_OUTPUT, ids=lambda edit: edit[1])
def test_an_edited_model_is_refused_under_a_newer_jax(edit, folder, newer_jax):
    with pytest.raises(InputError, match="different content in model"):
        launch(folder, SOURCE.replace(*edit), rounds=1)


@pytest.mark.slow
def test_a_comment_and_other_code_in_the_file_change_nothing(folder):
    source = "# A new comment.\nLEARNING_RATE = 3\n" + SOURCE.replace("for _ in", "for layer in")
    assert len(launch(folder, source, rounds=1).metrics) == 1


def test_the_same_model_goes_on_under_a_newer_jax(folder, newer_jax):
    assert len(launch(folder, SOURCE, rounds=1).metrics) == 1


@pytest.mark.slow
def test_a_model_may_be_mended_in_a_workdir_that_has_saved_nothing(folder):
    (folder / "run/status.json").write_text('{"state": "unfinished"}')
    assert (
        "Dense_3" in launch(folder, SOURCE.replace('"depth": 1', '"depth": 3')).variables["params"]
    )
