"""An MLP that predicts heart disease, with four hospitals as the clients.

    python launch.py --config=hospitals --config.data.name=heart-disease.csv

The 920 patients are UCI's Heart Disease data (Janosi, Steinbrunn, Pfisterer and Detrano;
CC BY 4.0). Get the four processed.*.data files from
https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/ and join them:

    import pandas as pd

    names = '''age sex chest_pain resting_pressure cholesterol fasting_sugar resting_ecg
    max_heart_rate exercise_angina st_depression st_slope vessels thalassemia disease'''.split()
    table = pd.concat(
        pd.read_csv(f"processed.{site}.data", names=names, na_values="?").assign(hospital=site)
        for site in ["cleveland", "hungarian", "switzerland", "va"]
    )
    table["sex"] = table.sex.map({0: "female", 1: "male"})
    pains = {1: "typical", 2: "atypical", 3: "non-anginal", 4: "none"}
    table["chest_pain"] = table.chest_pain.map(pains)
    table["disease"] = (table.disease > 0).map({False: "no", True: "yes"})
    table.to_csv("heart-disease.csv", index=False)

docs/results.md has the results.
"""

from ml_collections import ConfigDict

from normfed import experiment


def get_config() -> ConfigDict:
    config = experiment.default_config()
    config.rounds = 20
    config.eval_every = 1

    config.data.name = "heart-disease.csv"
    config.data.target = "disease"
    config.data.client_feature = "hospital"
    config.partition.kind = "natural"

    config.model.name = "mlp"
    config.model.norm = "layer"

    config.client.batch_size = 16
    config.client.learning_rate = 0.01
    return config
