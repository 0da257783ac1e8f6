"""The presets deal out the data as their papers describe."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from normfed import data
from normfed.experiment.config import resolve
from normfed.experiment.data import divide

CONFIGS = Path(__file__).parents[2] / "configs"


def class_counts(preset, examples):
    """By client and class, on ten classes of equal size."""
    config = resolve(runpy.run_path(CONFIGS / f"{preset}.py")["get_config"]())
    split = data.Split(np.zeros((examples, 1), np.uint8), np.arange(examples, dtype=np.int32) % 10)
    clients = divide(config, data.Dataset(split, split, tuple("0123456789"))).clients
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


def test_the_dirichlet_preset_deals_everything_unevenly_to_ten_clients():
    counts = class_counts("niid_dirichlet", 50_000)
    assert counts.shape == (10, 10)
    assert counts.sum(0).tolist() == [5000] * 10
    # A share of Dirichlet(0.5) over ten has deviation sqrt(0.1 * 0.9 / 6) = 0.122.
    assert (counts / 5000).std() == pytest.approx(0.122, abs=0.03)
