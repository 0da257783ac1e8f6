"""Recognizes six activities from a phone's sensors, with each person as a client.

    python launch.py --config=activity --config.data.name=har.npz

An example is 128 steps of an accelerometer and a gyroscope. 21 people train, and the model is
tested on 9 others. The data is UCI's Human Activity Recognition Using Smartphones (Anguita et al.
2013), which is not for commercial use. From its folder, this makes the file:

    import numpy as np

    arrays = {}
    for split in "train", "test":
        folder = f"UCI HAR Dataset/{split}"
        names = [f"{sensor}_{axis}" for sensor in ("total_acc", "body_gyro") for axis in "xyz"]
        signals = [np.loadtxt(f"{folder}/Inertial Signals/{name}_{split}.txt") for name in names]
        arrays[f"x_{split}"] = np.stack(signals, -1)
        arrays[f"y_{split}"] = np.loadtxt(f"{folder}/y_{split}.txt", int)
        arrays[f"client_{split}"] = np.loadtxt(f"{folder}/subject_{split}.txt", int)
    np.savez("har.npz", **arrays)

docs/signals.md has the results.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 20
    config.eval_every = 1

    config.data.name = "har.npz"
    config.partition.kind = "natural"

    config.model.name = "cnn1d"
    config.model.norm = "batch"

    config.client.batch_size = 32
    config.client.learning_rate = 0.05
    config.client.momentum = 0.9
    return config
