"""Compares the logits of the pretrained networks with timm's own.

python benchmarks/timm_logits.py PYTHON

PYTHON is an interpreter that has timm. It is a process of its own, so that normfed's environment
needs no PyTorch.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

NAMES = (
    *(f"timm/resnet{depth}.a1_in1k" for depth in (18, 34, 50)),
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)


def images(side: int) -> np.ndarray:
    """Two images in [0, 1] of coloured waves, which need no random generator."""
    rows, columns, channels = np.indices((side, side, 3))
    waves = [np.sin(rows / (5 + 9 * i) + channels) * np.cos(columns / (17 - 6 * i)) for i in (0, 1)]
    return (np.stack(waves) / 2 + 0.5).astype(np.float32)


def with_timm(name: str, path: str) -> None:
    import timm
    import torch

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    x = (images(224) - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        np.save(path, model(torch.tensor(x).float().permute(0, 3, 1, 2)).numpy())


def main(python: str) -> None:
    import jax

    from normfed import models

    jax.config.update("jax_default_matmul_precision", "highest")
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([python, __file__, name, Path(folder, "logits.npy")], check=True)
            theirs = np.load(Path(folder, "logits.npy"))
        network = models.load_pretrained(name)
        x = (images(224) - network.mean) / network.std
        ours = jax.jit(network.module(1000).apply, static_argnums=2)(network.variables, x, False)
        print(f"{name}: the largest difference is {abs(ours - theirs).max():.1e}.")
        print(
            f"  timm's first logits of each image: {theirs[:, :3].astype(float).round(5).tolist()}"
        )


if __name__ == "__main__":
    with_timm(*sys.argv[1:]) if sys.argv[2:] else main(sys.argv[1])
