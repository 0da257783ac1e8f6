"""A causal transformer that predicts Shakespeare's next character. Each role is a client.

    python launch.py --config=shakespeare --config.data.name=shakespeare.tsv.gz

That is a table with a row for each speech, in the order of the plays, and the columns play, speaker
and text. Ours is from the Moby text, which is in the public domain and at shakespeare.mit.edu.

LEAF (Caldas et al. 2018) divides another edition by role for you. In data/shakespeare of
https://github.com/TalwalkarLab/leaf, run `./preprocess.sh -s niid --sf 1.0 -t sample --tf 0.8`,
and then, as those files have no columns to name:

    python launch.py --config=shakespeare --config.data.name=leaf/data/shakespeare \\
        --config.data.target= --config.data.client_feature=

docs/results.md has the results.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 200
    config.eval_every = 25
    config.checkpoint_every = 25
    config.diagnostics.every = 50

    config.data.name = "shakespeare.tsv.gz"
    config.data.target = "text"
    config.data.client_feature = "play,speaker"
    config.task.kind = "next_token"
    config.partition.kind = "natural"
    config.server.clients_per_round = 10

    config.model.name = "transformer"
    config.model.norm = "layer"

    config.client.batch_size = 8
    config.client.optimizer = "adam"
    config.client.learning_rate = 0.003
    config.client.schedule = "exponential"
    config.client.decay_rounds = 100
    return config
