"""A small CNN on PACS, with its four domains as the clients.

    python launch.py --config=pacs --config.data.name=pacs-32.npz

The photos, paintings, cartoons and sketches of Li et al. 2017 show the same seven classes, so the
clients differ mostly in their features. From a folder with DOMAIN/CLASS/*, this makes the file:

    from pathlib import Path
    import numpy as np
    from PIL import Image

    paths = sorted(Path("PACS").glob("*/*/*.*"))
    np.savez(
        "pacs-32.npz",
        x_train=[Image.open(path).convert("RGB").resize((32, 32)) for path in paths],
        y_train=[path.parts[-2] for path in paths],
        client_train=[path.parts[-3] for path in paths],
    )

One run takes about a minute on two cores, and scores 44% on a test fifth of such a file, where
guessing the commonest class scores 17%. It is still rising then. Published scores are far higher,
as they come from pretrained networks on the full images.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 10
    config.eval_every = 1
    config.diagnostics.every = 0

    config.data.name = "pacs-32.npz"
    config.data.flip = True
    config.partition.kind = "natural"

    config.model.name = "small_cnn"
    config.model.norm = "batch"

    config.client.batch_size = 32
    config.client.learning_rate = 0.05
    return config
