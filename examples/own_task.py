"""A task of your own, as a plug-in: segmentation, scored by the mean intersection over union.

python examples/own_task.py  # writes masks.npz
python launch.py --plugin=examples/own_task.py --config=default --workdir=runs/masks \
    --config.data.name=masks.npz --config.task.kind=segmentation --config.partition.kind=iid \
    --config.model.name=pixel_net --sweep=model.norm=batch,group
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from normfed import data, experiment, models, tasks


def segmentation() -> tasks.Task:
    """One class for each pixel. Pixels with a negative label are not trained on or scored."""

    def loss(logits: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        true = jax.nn.one_hot(y, logits.shape[-1])  # All zeros for a negative label.
        return optax.softmax_cross_entropy(logits, true).sum((1, 2)), true.sum((1, 2, 3))

    def tally(logits: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        predicted = jnp.where(y < 0, -1, logits.argmax(-1))
        a, b = (jax.nn.one_hot(each, logits.shape[-1], dtype=bool) for each in (predicted, y))
        return {"intersection": (a & b).sum((1, 2)), "union": (a | b).sum((1, 2))}

    def score(totals: dict[str, np.ndarray]) -> dict[str, np.ndarray | float]:
        iou = tasks.ratio(totals["intersection"], totals["union"])
        return {"mean_iou": tasks.mean_of_defined(iou), "iou": iou}

    mean_iou = tasks.Metric("mean_iou", "mean IoU")
    by_class = tasks.Metric("iou", "IoU by class", by_class=True)
    return tasks.Task("arrays", loss, tally, score, metrics=(mean_iou, by_class))


class PixelNet(nn.Module):
    """Convolutions that keep the image's size, so that each pixel gets logits."""

    num_classes: int
    norm: models.Norm

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for i in (1, 2):
            x = self.norm.conv(16, (3, 3), name=f"conv{i}")(x)
            x = nn.relu(self.norm(x, train, groups=4, name=f"norm{i}"))
        return nn.Dense(self.num_classes, name="classifier")(x)


experiment.register("task.kind", "segmentation", segmentation)
experiment.register("model.name", "pixel_net", PixelNet)


def write_masks(path: str = "masks.npz") -> None:
    """Noisy digits with masks: 0 is paper, 1 a stroke's edge, 2 its core, and -1 the top row."""
    rng, arrays = np.random.default_rng(0), {}
    train, test, _ = data.load("digits")
    for name, split in {"train": train, "test": test}.items():
        ink = split.x[..., 0] / split.x.max()
        masks = np.digitize(ink, [0.1, 0.7])
        masks[:, 0] = -1
        arrays |= {f"x_{name}": ink + rng.normal(0, 0.1, ink.shape), f"y_{name}": masks}
    np.savez(path, **arrays)


if __name__ == "__main__":
    write_masks()
