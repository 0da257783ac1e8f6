"""The presets deal out the data as their papers describe."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from normfed import data, experiment
from normfed.config.choices import choices_of, with_changes
from normfed.experiment import resolution
from normfed.experiment.data import divide
from tests.experiment import tiny

CONFIGS = Path(__file__).parents[2] / "configs"


def class_counts(preset, examples):
    """By client and class, on ten classes of equal size."""
    config = with_changes(runpy.run_path(CONFIGS / f"{preset}.py")["get_config"]())
    split = data.Split(np.zeros((examples, 1), np.uint8), np.arange(examples, dtype=np.int32) % 10)
    clients = divide(
        resolution.resolve(choices_of(config), None),
        data.Dataset(split, split, tuple("0123456789")),
    ).clients
    return np.array([np.bincount(split.y[client], minlength=10) for client in clients])


@pytest.mark.parametrize(
    ("preset", "examples", "clients", "size", "classes"),
    [
        ("paper_cnn", 50_000, 100, 200, 2),
        ("paper_vgg11", 50_000, 100, 200, 2),
        ("paper_resnet18", 50_000, 100, 200, 2),
        ("mcmahan_iid", 60_000, 100, 600, 10),
        ("mcmahan_shards", 60_000, 100, 600, 2),
        ("niid_classes", 50_000, 10, 5000, 2),
    ],
)
def test_clients_have_the_published_size_and_classes(preset, examples, clients, size, classes):
    counts = class_counts(preset, examples)
    assert counts.sum(1).tolist() == [size] * clients
    assert np.count_nonzero(counts, axis=1).max() == classes


def test_best_cnn_changes_only_the_norm_the_smoothing_and_the_averaging_of_the_protocol():
    best, paper = (
        runpy.run_path(CONFIGS / f"{name}_cnn.py")["get_config"]() for name in ("best", "paper")
    )
    paper.model.norm, paper.server.average_decay = "whitened", 0.9
    paper.model.cnn_smoothing = 0.65
    assert best.to_dict() == paper.to_dict()


def test_the_dirichlet_preset_deals_everything_unevenly_to_ten_clients():
    counts = class_counts("niid_dirichlet", 50_000)
    assert counts.shape == (10, 10)
    assert counts.sum(0).tolist() == [5000] * 10
    # A share of Dirichlet(0.5) over ten has deviation sqrt(0.1 * 0.9 / 6) = 0.122.
    assert (counts / 5000).std() == pytest.approx(0.122, abs=0.03)


def on_real_data(preset, path, **changes):
    if not path.exists():
        pytest.skip(f"NORMFED_TEST_DATA has no {path.name}")
    config = runpy.run_path(CONFIGS / f"{preset}.py")["get_config"]()
    return with_changes(config, {"data.name": str(path)} | changes)


def test_the_hospitals_docstring_makes_a_table_that_the_preset_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for site in "cleveland", "hungarian", "switzerland", "va":
        rows = [f"{40 + i},{i % 2},{1 + i % 4},130,?,0,0,150,0,.5,?,?,?,{i % 5}" for i in range(20)]
        Path(f"processed.{site}.data").write_text("\n".join(rows))
    preset = runpy.run_path(CONFIGS / "hospitals.py")
    lines = preset["__doc__"].partition("join them:")[2].splitlines()
    exec("\n".join(line[4:] for line in lines if line.startswith("    ")), {})
    found = tiny.set_up(with_changes(preset["get_config"]())).data
    assert found.client_names == ("cleveland", "hungarian", "switzerland", "va")
    assert found.class_names == ("no", "yes")
    assert found.train.y.sum() + found.held_out["test"].y.sum() == 64  # Grades 1 to 4 are ill.


@pytest.mark.slow
def test_the_hospitals_preset_is_right_for_over_three_patients_in_four(real_data, tmp_path):
    config = on_real_data("hospitals", real_data / "heart-disease.csv", **{"diagnostics.every": 0})
    assert experiment.run(config, tmp_path, report=False).metrics[-1]["test/accuracy"] > 0.75


@pytest.mark.slow
def test_the_other_real_federations_have_their_own_clients(real_data):
    roles = tiny.set_up(on_real_data("shakespeare", real_data / "shakespeare.tsv.gz")).data
    # Of the 71 characters, 66 are in the training text. Padding and <unknown> are the other two.
    assert len(roles.class_names) == 68 and "hamlet/HAMLET" in roles.client_names
    ids = {"data.client_feature": str(real_data / "mnist-writer-ids.npz")}
    writers = tiny.set_up(on_real_data("mnist_writers", real_data / "mnist", **ids)).data
    sizes = sorted(map(len, writers.clients))
    assert (len(sizes), sizes[0], sizes[-1]) == (539, 19, 131)
