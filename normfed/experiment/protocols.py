"""Published protocols that several presets share."""

from ml_collections import ConfigDict

from normfed.experiment.config import default_config


def du_2022(model: str) -> ConfigDict:
    """FedAvg on CIFAR-10 as in Du et al. 2022, "Rethinking Normalization Methods in FL"."""
    config = default_config()
    config.rounds = 5000
    config.eval_every = 10
    config.diagnostics.every = 50
    config.data.name = "cifar10"
    config.partition.kind = "classes"
    config.partition.num_clients = 100
    config.partition.classes_per_client = 2
    config.partition.examples_per_class = 100
    config.server.clients_per_round = 10
    config.model.name = model
    config.model.norm = "layer"
    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.learning_rate = 0.01
    config.client.momentum = 0.5
    if model != "cnn":
        config.client.schedule = "step"
        config.client.decay_rounds = 1000
        config.client.decay_rate = 0.5
    return config


def mcmahan_2017(partition: str) -> ConfigDict:
    """FedAvg on MNIST as in McMahan et al. 2017: their MLP, one epoch, batches of ten."""
    config = default_config()
    config.eval_every = 1  # their measure is the first round that reaches 97%
    config.diagnostics.every = 0
    config.data.name = "mnist"
    config.data.scaling = "unit"
    config.partition.kind = partition
    config.partition.num_clients = 100
    config.partition.classes_per_client = 2
    config.server.clients_per_round = 10
    config.model.name = "mlp"
    config.model.norm = "none"
    config.client.epochs = 1
    config.client.batch_size = 10
    config.client.learning_rate = 0.1
    return config


def li_2022(partition: str) -> ConfigDict:
    """FedAvg on CIFAR-10 as in NIID-Bench, Li et al. 2022: ten clients, all in every round."""
    config = default_config()
    config.rounds = 50
    config.eval_every = 1
    config.diagnostics.every = 0
    config.data.name = "cifar10"
    config.data.scaling = "unit"
    config.data.crop_padding = 4
    config.data.flip = True
    config.partition.kind = partition
    config.partition.num_clients = 10
    config.partition.classes_per_client = 2
    config.partition.alpha = 0.5
    config.model.name = "cnn"
    config.model.norm = "none"
    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.learning_rate = 0.01
    config.client.momentum = 0.9
    config.client.weight_decay = 1e-5
    return config
