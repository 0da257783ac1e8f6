"""Sends each round's metrics to an experiment tracker, here MLflow.

pip install mlflow && python examples/tracker.py && mlflow ui
"""

from typing import Any

import mlflow

from normfed import experiment


def log(row: dict[str, Any]) -> None:
    # A metric that could not be taken is None. For Weights & Biases, call `wandb.log` instead.
    metrics = {name: value for name, value in row.items() if value is not None}
    mlflow.log_metrics(metrics, step=metrics.pop("round"))


def main(workdir: str = "runs/tracked") -> None:
    config = experiment.default_config()
    config.rounds = 10
    config.model.name = "mlp"
    config.model.norm = "layer"
    with mlflow.start_run():
        mlflow.log_dict(config.to_dict(), "config.json")
        experiment.run(config, workdir, report=False, callback=log)


if __name__ == "__main__":
    main()
