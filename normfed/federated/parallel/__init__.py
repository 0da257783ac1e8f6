"""How a round's clients and batches are spread over devices. The algorithm does not depend on it.

WORKSPACE.md has a picture of a round, and a glossary of the words used here.
"""
