"""What `Result.adapt` gains under a shift of features, and loses under label skew.

    python results/adaptation.py pacs-32.npz har.npz cifar10.npz runs/adaptation

It trains the preset `pacs` without each domain, a CNN on the activity data's training people, and
one on 12,000 images of CIFAR-10. New clients then adapt on some examples, and are scored on up to
256 others. Each cell is the mean gain in points by the default rule, and in brackets by plain
re-estimation. docs/new-clients.md has the results.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from normfed import data, experiment
from normfed.cli.arguments import read_config

SIZES, TESTED, DRAWS = (4, 16, 128), 256, 3


def gains(result: experiment.Result, x: np.ndarray, y: np.ndarray, seed: int) -> Iterator[dict]:
    """Those of a client that is drawn from these examples."""
    order = np.random.default_rng(seed).permutation(len(y))
    tested, others = np.split(order, [min(TESTED, len(y) - max(SIZES))])

    def accuracy(model: experiment.Result) -> float:
        return 100 * np.mean(model.class_names[model.predict(x[tested]).argmax(-1)] == y[tested])

    before = accuracy(result)
    for size in SIZES:
        rule, plain = (result.adapt(x[others[:size]], always=each) for each in (False, True))
        yield {"size": size, "rule": accuracy(rule) - before, "plain": accuracy(plain) - before}


def shifted(path: str, workdir: Path) -> Iterator[dict]:
    arrays, config = np.load(path), read_config("pacs")
    x, y, owners = (arrays[f"{name}_train"] for name in ("x", "y", "client"))
    config.data.name = path
    for domain in np.unique(owners).tolist():
        config.partition.unseen, own = domain, owners == domain
        result = experiment.run(config, workdir / f"partition.unseen={domain}", report=False)
        for seed in range(DRAWS):
            for row in gains(result, x[own], y[own].astype(str), seed):
                yield row | {"client": f"PACS, {domain}"}


def of_people(path: str, workdir: Path) -> Iterator[dict]:
    arrays, config = np.load(path), experiment.default_config()
    x, y, owners = arrays["x_test"], arrays["y_test"].astype(str), arrays["client_test"]
    config.data.name, config.data.channel_axis, config.model.name = path, -1, "cnn1d"
    config.rounds, config.eval_every, config.diagnostics.every = 5, 0, 0
    result = experiment.run(config, workdir, report=False)
    for name, kinds in ("a new person", owners), ("one activity", y):
        for kind in np.unique(kinds):
            for row in gains(result, x[kinds == kind], y[kinds == kind], 0):
                yield row | {"client": f"Activities, {name}"}


def skewed(path: str, workdir: Path) -> Iterator[dict]:
    arrays, config = np.load(path), experiment.default_config()
    x, y = arrays["x_test"], arrays["y_test"].ravel()
    dataset = data.from_arrays(
        arrays["x_train"][:12000], arrays["y_train"][:12000], x[:500], y[:500]
    )
    config.rounds, config.eval_every, config.diagnostics.every = 8, 0, 0
    config.partition.kind, config.partition.num_clients = "iid", 2
    config.model.name, config.client.batch_size = "cnn", 32
    result = experiment.run(config, workdir, dataset=dataset, report=False)
    classes = np.unique(y)
    for count, name in (1, "one class"), (2, "two classes"):
        for first in range(len(classes)):
            own = np.isin(y, np.roll(classes, -first)[::3][:count])
            for row in gains(result, x[own], y[own].astype(str), first):
                yield row | {"client": f"CIFAR-10, {name}"}


def main(pacs: str, activities: str, cifar: str, workdir: str) -> None:
    rows = [
        *shifted(pacs, Path(workdir, "pacs")),
        *of_people(activities, Path(workdir, "activities")),
        *skewed(cifar, Path(workdir, "cifar")),
    ]
    groups = pd.DataFrame(rows).groupby(["client", "size"], sort=False)
    means = groups.mean().map("{:+.1f}".format)
    print((means.rule + " (" + means.plain + ")").unstack().to_string())
    print("\nThe worst client under the rule:", groups.rule.min().unstack().round(1), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
