"""Everything that only watches: a round's diagnostics, its report, and the scores on test data.

Nothing here feeds back into training. The formulas are in `normfed.diagnostics`.
"""
