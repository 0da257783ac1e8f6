"""Normalization in federated learning.

Import what you need: `normfed.ops`, `normfed.linen` and `normfed.nnx` for your own models,
`normfed.experiment` to run simulations. Nothing is imported here, so that the ops stay light.
"""
