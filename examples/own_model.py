"""Trains a model of stock Flax layers under a statistics policy, and loads the run again.

python examples/own_model.py
"""

import flax.linen as nn
import jax

from normfed import experiment


class Net(nn.Module):
    num_classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(8, (3, 3))(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes)(x)


def main(workdir: str = "runs/own_model") -> float:
    config = experiment.default_config()
    config.rounds = 20
    config.statistics.policy = "recompute"
    experiment.run(config, workdir, model=Net(), report=False)

    accuracy = experiment.load(workdir).metrics[-1]["test/accuracy"]
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
