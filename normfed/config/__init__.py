"""From what the user set to a run's typed settings. It needs no JAX.

fields.py, methods.py   the general fields; the registry of methods, which bring their own
choices.py              the ConfigDict, and what is set in it
stored.py, draft.py     what stored runs pass on; deciding the fields one by one
settings.py, rules.py   the result
"""
