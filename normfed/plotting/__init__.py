"""The style, layout and colours that the report, the studies and `results/` share.

This package is internal. Only `colours` can be imported without loading matplotlib.
"""
