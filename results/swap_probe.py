"""How much of a pretrained ResNet-18's knowledge survives a swap of its norms, before any training.

python results/swap_probe.py cifar.npz

A ridge classifier on the frozen features learns from 1,000 images at 64x64, and 500 others test it.
The file has `x_train`, `y_train`, `x_test` and `y_test`. It takes about two minutes on a CPU.
"""

import sys

import jax
import numpy as np
from sklearn.linear_model import RidgeClassifierCV

from normfed import data, federated, models
from normfed.adapters.swaps import trained
from normfed.adapters.variables import flatten

TRAIN, TEST, SIDE, BATCH, FEATURES = 1000, 500, 64, 100, 512
PENALTIES = np.logspace(-3, 5, 17)  # The training images choose one, by leaving one out.


def features(network: models.Pretrained, norm: models.Norm, images: np.ndarray) -> np.ndarray:
    module = models.create(network.name, FEATURES, norm)
    tree = jax.eval_shape(lambda: module.init(jax.random.key(0), images[:1], False))
    model = federated.adapt(module, tree, images.shape[1:], check_padding=False)
    shapes = model.shapes
    given = trained.with_kept(flatten(network.variables), shapes)
    # A head that is the identity gives the features. Only FedWon's gains are fresh.
    given["params", "classifier", "kernel"] = np.eye(FEATURES, dtype=np.float32)
    given["params", "classifier", "bias"] = np.zeros(FEATURES, np.float32)
    variables = jax.device_put({k: given.get(k, np.ones(x.shape, "f4")) for k, x in shapes.items()})
    apply = jax.jit(lambda variables, x: model.apply(variables, x, np.ones(BATCH, bool)).logits)
    return np.concatenate([apply(variables, x) for x in np.split(images, len(images) // BATCH)])


def accuracy(x: np.ndarray, y: np.ndarray) -> float:
    ridge = RidgeClassifierCV(PENALTIES).fit(x[:TRAIN].astype(float), y[:TRAIN])
    return 100 * ridge.score(x[TRAIN:], y[TRAIN:])


def main(path: str) -> None:
    network, dataset = models.load_pretrained("timm/resnet18.a1_in1k"), data.load(path)
    x = np.concatenate([dataset.train.x[:TRAIN], dataset.test.x[:TEST]])
    y = np.concatenate([dataset.train.y[:TRAIN], dataset.test.y[:TEST]])
    images = jax.image.resize(x.astype(np.float32) / 255, (len(x), SIDE, SIDE, 3), "bilinear")
    images = (np.asarray(images) - network.mean) / network.std

    def score(kind: str, keeps: bool) -> str:
        norm = models.Norm(kind, keeps_statistics=keeps)
        return f"{accuracy(features(network, norm, images), y):.1f}"

    print("| `model.norm` | Statistics dropped | Statistics kept |\n|---|--:|--:|")
    print(f"| `batch`, as trained | | {score('batch', False)} |", flush=True)
    for kind in "layer", "group":
        print(f"| `{kind}` | {score(kind, False)} | {score(kind, True)} |", flush=True)
    print(f"| `fedwon` | {score('fedwon', False)} | |")


if __name__ == "__main__":
    main(sys.argv[1])
