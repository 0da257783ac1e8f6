"""Which variants an ablation makes, and that its leads are those of the same runs made by hand."""

import flax.linen as nn
import numpy as np
import pytest

from normfed import data, experiment
from normfed.config.choices import choices_of, with_changes
from normfed.errors import InputError
from normfed.experiment import ablation
from normfed.experiment.build import Materials
from normfed.experiment.plan import Design
from normfed.workdir import files
from tests.experiment import tiny


def planned(root, fields, norm="layer", layers="", model=None, side=8, **design):
    x, y = np.zeros((40, side, side, 3), np.uint8), np.arange(40) % 2
    materials = Materials(model, data.from_arrays(x, y, x, y))
    chosen = choices_of(with_changes({}, {"partition.kind": "iid"} | fields))
    return ablation.add_variants(
        chosen, Design(**design), norm, layers, materials, files.as_path(root)
    )


def test_a_small_model_goes_layer_by_layer_on_three_seeds(tmp_path):
    design, replaced = planned(tmp_path, {"model.name": "cnn"}, side=32)
    assert design.variants == {"original": {}} | {
        f"norm{i} as layer": {"model.norm_overrides": f"norm{i}:layer"} for i in (1, 2, 3)
    }
    assert design.sweep == {"seed": [0, 1, 2]}
    assert [each.depths for each in replaced.values()] == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("name", "side", "norm", "sizes"),
    [
        ("resnet18", 32, "layer", [1, 4, 5, 5, 5]),
        ("resnet18", 8, "layer", [1, 4, 5, 5, 5]),  # Its last three stages have maps of 1x1.
        ("vit", 8, "rms", [2, 2, 2, 2, 1]),
    ],
)
def test_a_deep_model_goes_by_stage(tmp_path, name, side, norm, sizes):
    _, replaced = planned(tmp_path, {"model.name": name}, norm, side=side)
    assert [len(each.layers) for each in replaced.values()] == sizes
    depths = [depth for each in replaced.values() for depth in each.depths]
    assert depths == list(range(1, sum(sizes) + 1))


def test_a_dense_layers_norm_is_not_mixed_into_a_stage():
    place = ablation.NormPlace
    places = [place(f"n{i}", "conv", "batch", (4, 4, 8)) for i in range(9)]
    stages = ablation.stages([*places, place("last", "dense", "batch", (8,))])
    assert [len(stage) for stage in stages] == [3, 2, 2, 2, 1]


def test_the_user_can_go_deeper_and_keeps_their_overrides_and_seed(tmp_path):
    fields = {"model.name": "resnet20", "model.norm_overrides": "norm9_1:layer", "seed": 7}
    design, replaced = planned(tmp_path, fields, layers="norm[89]_*")
    assert [each.depths for each in replaced.values()] == [[16], [17], [19]]
    assert design.variants["norm8_2 as layer"] == {
        "model.norm_overrides": "norm9_1:layer,norm8_2:layer"
    }
    assert not design.sweep


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"norm": "layr"}, "layr"),
        ({"model.norm": "layer"}, {}, "all layer already"),
        ({}, {"model": Plain()}, "calls no norm"),
        ({}, {"layers": "norm7"}, "norm1.*norm2"),
        ({}, {"sweep": {"model.name": ["mlp", "small_cnn"]}}, "model.name cannot be swept"),
        ({}, {"variants": {"original": {"client.epochs": 2}}}, "another name"),
    ],
)
def test_what_makes_no_sense_is_refused(tmp_path, fields, options, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, fields, **options)


class ByHand(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.LayerNorm(1e-5, name="BatchNorm_0")(nn.Dense(12)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


@pytest.mark.slow
def test_the_lead_is_that_of_the_model_written_by_hand(tmp_path):
    config, seeds = tiny.config({"model.name": None}), {"seed": [0, 1]}
    options = {"sweep": seeds, "model": tiny.Tiny(), "report": False}
    table = experiment.ablate(config, tmp_path / "ablation", "layer", **options)
    by_hand = experiment.sweep(config, tmp_path / "hand", seeds, model=ByHand(), report=False)
    gains = [
        tiny.rows(folder)[-1]["test/accuracy"]
        - tiny.rows(tmp_path / f"ablation/variant=original,seed={seed}")[-1]["test/accuracy"]
        for seed, folder in enumerate(by_hand)
    ]
    [row] = table.itertuples()
    assert row.layers == "BatchNorm_0" and abs(np.mean(gains)) > 0.005
    half = 12.706205 * abs(gains[0] - gains[1]) / 2
    expected = np.mean(gains) + np.array([0, -half, half])
    assert [row.lead, row.lead_low, row.lead_high] == pytest.approx(expected, abs=1e-6)

    before = tiny.files(tmp_path / "ablation")
    assert experiment.ablate(config, tmp_path / "ablation", "layer", **options).equals(table)
    assert tiny.files(tmp_path / "ablation") == before
