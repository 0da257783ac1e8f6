"""Translates the names and the layouts of timm's tensors into those of the built-in models."""

import re
from collections.abc import Mapping

import numpy as np

from normfed.models.norms.base import Norm
from normfed.models.pretrained.files import Config
from normfed.models.resnet import STAGES

Flat = dict[tuple[str, ...], np.ndarray]

# The mean and the standard deviation that timm uses unless a model's config says otherwise.
USUAL_SCALING = {
    **dict.fromkeys(STAGES, ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))),
    "vit": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}
_HEAD_WIDTH = 64  # The weights do not show the number of heads. timm's usual ViTs have this width.


class UnknownModel(ValueError):
    """The tensors are those of another network."""


def convert(
    tensors: Mapping[str, np.ndarray], config: Config
) -> tuple[str, Norm, dict[str, int], Flat]:
    """Returns the model's name, its norm, its options, and its variables."""
    # PyTorch's DataParallel puts "module." in front of every name.
    left = {
        name.removeprefix("module."): np.asarray(value, np.float32)
        for name, value in tensors.items()
        if not name.endswith("num_batches_tracked")
    }
    first_names = ", ".join(sorted(left)[:3])
    try:
        if "cls_token" in left:
            options, variables = _vit(left, config)
            converted = "vit", Norm("layer", epsilon=1e-6), options, variables
        elif "conv1.weight" in left:
            model = _which_resnet(left, config)
            converted = model, Norm("batch"), {}, _resnet(left, model)
        else:
            raise UnknownModel(f"its tensors have names such as {first_names}")
    except KeyError as error:
        raise UnknownModel(f"it has no tensor {error}") from error
    if left:
        raise UnknownModel(f"it has {len(left)} more tensors, such as {min(left)}")
    return converted


def _which_resnet(left: dict[str, np.ndarray], config: Config) -> str:
    # These blur or average before each stride, which leaves no trace in their tensors.
    if re.search("blur|resnetaa", architecture := config.get("architecture", "")):
        raise UnknownModel(f"it is {architecture}, which downsamples in another way")
    if "layer1.0.conv3.weight" in left:
        return "resnet50"
    return "resnet34" if "layer1.2.conv1.weight" in left else "resnet18"


def _resnet(left: dict[str, np.ndarray], model: str) -> Flat:
    layers, convolutions = {"0": ("conv1", "bn1")}, (1, 2, 3) if model == "resnet50" else (1, 2)
    places = [(stage, i) for stage, blocks in enumerate(STAGES[model], 1) for i in range(blocks)]
    for block, (stage, place) in enumerate(places, 1):
        theirs = f"layer{stage}.{place}"
        layers |= {f"{block}_{i}": (f"{theirs}.conv{i}", f"{theirs}.bn{i}") for i in convolutions}
        if place == 0 and (stage > 1 or model == "resnet50"):
            layers[f"{block}_skip"] = f"{theirs}.downsample.0", f"{theirs}.downsample.1"
    variables = _head(left, "fc")
    for ours, (conv, norm) in layers.items():
        variables["params", f"conv{ours}", "kernel"] = _kernel(left.pop(f"{conv}.weight"))
        variables |= _norm(left, norm, f"norm{ours}")
        for name in "mean", "var":
            variables["batch_stats", f"norm{ours}", name] = left.pop(f"{norm}.running_{name}")
    return variables


def _vit(left: dict[str, np.ndarray], config: Config) -> tuple[dict[str, int], Flat]:
    if config.get("global_pool", "token") != "token":
        raise UnknownModel("it does not classify from the class token")
    patches, positions = _kernel(left.pop("patch_embed.proj.weight")), left.pop("pos_embed")[0]
    if not ((len(positions) - 1) ** 0.5).is_integer():
        raise UnknownModel("its positions are not those of a class token and a square of patches")
    width, layers = patches.shape[-1], sum(name.endswith("attn.qkv.weight") for name in left)
    variables = {
        ("params", "patches", "kernel"): patches.reshape(-1, width),
        ("params", "patches", "bias"): left.pop("patch_embed.proj.bias"),
        ("params", "tokens", "class_token"): left.pop("cls_token").ravel(),
        ("params", "tokens", "positions"): positions,
        **_norm(left, "norm", "norm_last"),
        **_head(left, "head"),
    }
    for block in range(1, layers + 1):
        theirs = f"blocks.{block - 1}"
        variables |= _dense(left, f"{theirs}.attn.qkv", f"qkv{block}")
        variables |= _dense(left, f"{theirs}.attn.proj", f"projection{block}")
        for i in 1, 2:
            variables |= _norm(left, f"{theirs}.norm{i}", f"norm{block}_{i}")
            variables |= _dense(left, f"{theirs}.mlp.fc{i}", f"dense{block}_{i}")
    heads = config.get("model_args", {}).get("num_heads") or max(width // _HEAD_WIDTH, 1)
    options = {"layers": layers, "width": width, "heads": heads, "patch": len(patches)}
    return {f"vit_{name}": value for name, value in options.items()}, variables


def _kernel(weight: np.ndarray) -> np.ndarray:
    """PyTorch has the output and the input features first, and Flax has them last."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def _dense(left: dict[str, np.ndarray], theirs: str, ours: str) -> Flat:
    kernel, bias = _kernel(left.pop(f"{theirs}.weight")), left.pop(f"{theirs}.bias")
    return {("params", ours, "kernel"): kernel, ("params", ours, "bias"): bias}


def _norm(left: dict[str, np.ndarray], theirs: str, ours: str) -> Flat:
    scale, bias = left.pop(f"{theirs}.weight"), left.pop(f"{theirs}.bias")
    return {("params", ours, "scale"): scale, ("params", ours, "bias"): bias}


def _head(left: dict[str, np.ndarray], theirs: str) -> Flat:
    return _dense(left, theirs, "classifier") if f"{theirs}.weight" in left else {}
