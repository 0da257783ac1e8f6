"""SCAFFOLD under another name, so that the launched jobs also take a plug-in's fingerprint."""

from normfed import experiment, federated

experiment.register("client.correction", "own_scaffold", lambda: federated.scaffold())
