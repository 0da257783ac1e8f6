"""Adapters, which give the round a model's layers by role, and call it on padded batches."""
