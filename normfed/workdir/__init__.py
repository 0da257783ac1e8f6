"""The format of a run's folder: every file in it is read and written here, and nowhere else.

`docs/launching.md` describes the files. Reading them needs no JAX, apart from the saved models.
`migrations.py` alone knows of earlier formats.
"""
