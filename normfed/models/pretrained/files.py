"""Finds and reads a file of pretrained weights, on disk or on the Hugging Face Hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from normfed.errors import InputError

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
_FILE_ENDINGS = ".safetensors", ".bin", ".pt", ".pth", ".npz", ".msgpack", ".ckpt"


class Config(TypedDict, total=False):
    """What is read of timm's `config.json`. The scaling is at its top, or in `pretrained_cfg`."""

    architecture: str
    global_pool: str
    model_args: dict[str, int]
    pretrained_cfg: "Config"
    mean: Sequence[float]
    std: Sequence[float]


def read(source: str) -> tuple[dict[str, np.ndarray], Config]:
    """Returns the tensors by name, and the content of `config.json`, which may be empty."""
    try:
        import huggingface_hub  # noqa: F401
        import safetensors.numpy
    except ImportError as error:
        raise InputError(
            'model.pretrained needs two more packages: pip install ".[pretrained]".'
        ) from error
    path = _locate(source)
    try:
        tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(
            f"model.pretrained: {path} is no whole .safetensors file ({error}). For a "
            "model.msgpack use initial_variables, and save PyTorch's weights with "
            "safetensors.torch.save_file."
        ) from error
    beside = path.with_name(_CONFIG)
    try:
        return tensors, Config(**json.loads(beside.read_bytes())) if beside.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"model.pretrained: {beside} is no JSON object: {error}") from error


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        found = [path / _WEIGHTS] if (path / _WEIGHTS).exists() else [*path.glob("*.safetensors")]
        if len(found) != 1:
            raise InputError(
                f"model.pretrained: {path} has {len(found)} .safetensors files. Name one file."
            )
        return found[0]
    if path.exists():
        return path
    name = source.removeprefix("hf-hub:").removeprefix("hf_hub:")  # timm's own spellings
    if not re.fullmatch(_HUB_NAME, name) or name.endswith(_FILE_ENDINGS):
        raise InputError(
            f"model.pretrained={source!r} is no file or folder, and no Hugging Face name such as "
            "timm/resnet18.a1_in1k."
        )
    return _download(name)


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, _CONFIG)  # It comes to lie beside the weights.
        return Path(huggingface_hub.hf_hub_download(name, _WEIGHTS))
    except Exception as error:  # Its errors share no base, and differ between its versions.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model.pretrained={name!r} is no file or folder here, and its download from Hugging "
            f"Face failed: {cause}"
        ) from error
