"""What a client sends to the server: its parts, its size, and what a faulty client makes of it.

The methods that act on an upload each have a folder: `transforms/`, `attacks/` and `aggregators/`.
"""
