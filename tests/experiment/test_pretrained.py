"""Pretrained weights: timm's own logits, made-up files in timm's layout, and a missing head."""

import dataclasses
import json
import logging
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from normfed import data, experiment, federated, models
from normfed.config.choices import config_of, with_changes
from normfed.errors import InputError
from tests.experiment import tiny
from tests.federated import toy

ROOT = Path(__file__).parents[2]
RESNET, VIT = "timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# What timm 1.0.32 gives for the first three classes; `benchmarks/timm_logits.py` prints them.
LOGITS = {
    RESNET: [[-8.82369, -7.96088, -9.89731], [-11.60113, -8.87278, -12.38214]],
    "timm/resnet34.a1_in1k": [[-10.77308, -7.43788, -9.35162], [-9.86354, -7.18732, -9.9453]],
    "timm/resnet50.a1_in1k": [[-7.91398, -6.65149, -9.12746], [-8.77012, -8.36632, -10.43012]],
    VIT: [[0.30251, 1.11796, -0.61995], [-1.29251, 1.25933, -0.84892]],
}


def download(name):
    try:
        return models.load_pretrained(name)
    except InputError as error:
        if "download from Hugging Face failed" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOGITS)
def test_the_logits_are_timms(name):
    network = download(name)
    x = runpy.run_path(str(ROOT / "benchmarks/timm_logits.py"))["images"](224)
    apply = jax.jit(network.module(1000).apply, static_argnums=2)
    logits = apply(network.variables, (x - network.mean) / network.std, False)
    np.testing.assert_allclose(logits[:, :3], LOGITS[name], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_one_round_of_fine_tuning_is_far_above_chance(real_data, tmp_path):
    if not (path := real_data / "office-caltech10-32.npz").exists():
        pytest.skip(f"NORMFED_TEST_DATA has no {path.name}")
    network = download(RESNET)
    jax.config.update("jax_disable_most_optimizations", False)
    config = runpy.run_path(str(ROOT / "configs/office_caltech.py"))["get_config"]()
    changes = {"data.name": str(path), "rounds": 1, "model.trainable": "norms,head"}
    try:
        result = experiment.run(with_changes(config, changes), tmp_path, report=False)
    finally:
        jax.config.update("jax_disable_most_optimizations", True)
    assert result.metrics[-1]["test/accuracy"] > 0.3  # Chance is 0.1.
    trained, loaded = (
        v["params"]["conv8_2"]["kernel"] for v in (result.variables, network.variables)
    )
    np.testing.assert_array_equal(trained, loaded)


def vit_tensors():
    """One block of width 8 on 2x2 patches of 4x4 pixels, under timm's names."""
    linear = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    layers = {f"blocks.0.{k}": v for k, v in (linear | {"norm1": (8,), "norm2": (8,)}).items()}
    layers |= {"norm": (8,), "head": (10, 8), "patch_embed.proj": (8, 3, 4, 4)}
    shapes = {"cls_token": (1, 1, 8), "pos_embed": (1, 5, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "weights").mkdir()
    save_file(vit_tensors(), folder / "model.safetensors")
    scaling = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 0.1]}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": scaling}))
    return folder


GREY = data.from_arrays(np.full((60, 6, 6, 1), 51, np.uint8), np.arange(60) % 10)


def setup_from(source, dataset=GREY, **changes):
    fields = {"model.name": "vit", "model.norm": "layer", "model.pretrained": str(source)}
    return tiny.set_up(tiny.config(fields | {"data.resize": 8} | changes), dataset=dataset)


@pytest.mark.slow
def test_a_run_gets_the_weights_a_fresh_head_and_the_input_scaling(folder, caplog):
    with caplog.at_level(logging.INFO, "absl"):
        setup = setup_from(folder)
    assert "Loaded 18 arrays" in caplog.text and "Fresh: the head (classifier)." in caplog.text
    params, tensors = setup.first_variables()["params"], vit_tensors()
    np.testing.assert_array_equal(
        params["dense1_1"]["kernel"], tensors["blocks.0.mlp.fc1.weight"].T
    )
    # The patch's pixel in row 1 and column 2, in its last channel.
    pixel = tensors["patch_embed.proj.weight"][:, 2, 1, 2]
    np.testing.assert_array_equal(params["patches"]["kernel"][(1 * 4 + 2) * 3 + 2], pixel)
    assert abs(params["classifier"]["kernel"]).max() <= 8**-0.5  # The file's are far larger.

    context = federated.Context(False, 0, -1, jax.random.key(0))
    x = setup.programs.federation.algorithm.transform(GREY.train.x[:1], context)
    toy.assert_close(x, np.broadcast_to([0.2, 0.0, -1.0], (1, 8, 8, 3)))  # From a grey of 0.2.


def test_a_fine_tuned_run_brings_the_pretrained_sizes_and_scaling(folder):
    config = config_of(setup_from(folder, rounds=0, seed=1).settings)
    first = experiment.run(config, folder / "run", dataset=GREY, report=False)
    start = {"initial_variables": str(folder / "run/model.msgpack")}
    toy.assert_close(setup_from(folder, **start).first_variables(), first.variables, atol=0)
    alone = tiny.set_up(with_changes({}, start), dataset=GREY)
    toy.assert_close(alone.first_variables(), first.variables, atol=0)
    assert (alone.settings.model.name, alone.settings.data.scaling) == ("vit", "pretrained")


def test_other_sizes_and_norms_take_what_fits(folder, caplog):
    tensors = vit_tensors()
    tensors["pos_embed"][0, 1:] = 3
    save_file(
        {f"module.{k}": v.astype("f2") for k, v in tensors.items()}, folder / "half.safetensors"
    )
    changes = {"data.resize": 12, "model.norm": "rms"}
    with caplog.at_level(logging.INFO, "absl"):
        params = setup_from(folder / "half.safetensors", **changes).first_variables()["params"]
    toy.assert_close(params["tokens"]["positions"][1:], np.full((9, 8), 3.0))
    assert "trained with model.norm=layer" in caplog.text
    assert "no place for the pretrained bias of 3 layers" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "resnet18"}, "needs model.name=vit"),
        ({"model.name": "cnn"}, "is for model.name=vit. Set that"),
        ({"model.vit_width": 16}, "needs model.vit_width=8, not 16"),
        ({"model.norm_position": "after"}, "needs model.norm_position=before"),
        ({"model.pretrained": "resnet18"}, "no file or folder, and no Hugging Face name"),
        ({"model.pretrained": "mine/lost.safetensors"}, "no file or folder, and no Hugging"),
        ({"model.pretrained": __file__}, "is no whole .safetensors file"),
        ({"model.pretrained": str(ROOT / "configs")}, "has 0 .safetensors files"),
        ({"dataset": data.from_arrays(np.eye(60), np.arange(60) % 2)}, "needs images"),
        (
            {
                "dataset": dataclasses.replace(
                    GREY, train=GREY.train._replace(x=GREY.train.x - 99.5)
                )
            },
            "run from",
        ),
    ],
)
def test_what_does_not_fit_is_refused(folder, changes, message):
    with pytest.raises(InputError, match=message):
        setup_from(folder, **changes)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"encoder.weight": np.ones(2)}, "names such as encoder.weight"),
        ({"conv1.weight": np.ones((2, 3, 1, 1))}, "no tensor 'bn1.weight'"),
        (vit_tensors() | {"blocks.0.ls1.gamma": np.ones(8)}, "more tensors, such as blocks.0.ls1"),
    ],
)
def test_another_network_is_named_as_such(tensors, message, tmp_path):
    save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=f"neither timm's ResNet-18.*{message}"):
        models.load_pretrained(str(tmp_path))


def test_a_resnet_with_the_same_tensors_and_other_strides_is_refused(tmp_path):
    save_file({"conv1.weight": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnetblur50"}')
    with pytest.raises(InputError, match="it is resnetblur50"):
        models.load_pretrained(str(tmp_path))


@pytest.mark.parametrize("head", [None, {"kernel": np.ones((12, 3)), "bias": np.ones(3)}])
def test_initial_variables_may_lack_the_head_or_have_one_for_other_classes(
    head, original, tmp_path
):
    trained = experiment.load(original).variables
    random = tiny.run(tmp_path / "random", {"rounds": 0}).variables
    body = {name: own for name, own in trained["params"].items() if name != "Dense_1"}
    given = trained | {"params": body | ({"Dense_1": head} if head else {})}
    found = tiny.run(tmp_path / "given", {"rounds": 0}, variables=given).variables
    expected = trained | {"params": body | {"Dense_1": random["params"]["Dense_1"]}}
    toy.assert_close(found, expected, atol=0)
