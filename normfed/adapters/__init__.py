"""Adapters, which give the round a model's layers by role, and call it on padded batches.

`base.py` is all that the round knows. `linen.py` and `nnx.py` each turn the calls of a model's
layers into the `Call`s of `calls.py`, and every other file works on those, for both.
`swaps/` exchanges a model's norms.
"""
