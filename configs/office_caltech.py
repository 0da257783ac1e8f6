"""Fine-tunes a pretrained ResNet-18 on Office-Caltech-10, with its four domains as the clients.

    pip install ".[pretrained]"
    python launch.py --config=office_caltech --config.data.name=office-caltech10.npz

The domains differ in their cameras and backgrounds, which is FedBN's case of feature shift. The
images are those of Saenko et al. 2010 and Griffin et al. 2007, as Gong et al. 2012 chose them;
FedBN's repository, https://github.com/med-air/FedBN, links to a copy. From a folder with
DOMAIN/CLASS/*.jpg, this makes the file:

    from pathlib import Path
    import numpy as np
    from PIL import Image

    paths = sorted(Path("office_caltech_10").glob("*/*/*.jpg"))
    np.savez(
        "office-caltech10.npz",
        x_train=[Image.open(path).convert("RGB").resize((64, 64)) for path in paths],
        y_train=[path.parts[-2] for path in paths],
        client_train=[path.parts[-3] for path in paths],
    )

docs/models.md has the results.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 10
    config.eval_every = 1
    config.diagnostics.every = 0

    config.data.name = "office-caltech10.npz"
    config.data.resize = 64
    config.data.flip = True
    config.partition.kind = "natural"

    config.model.name = "resnet18"
    config.model.norm = "batch"
    config.model.pretrained = "timm/resnet18.a1_in1k"

    config.client.batch_size = 32
    config.client.learning_rate = 0.01
    config.client.momentum = 0.9
    return config
