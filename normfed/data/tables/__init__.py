"""From a file of rows to a data set. It is imported only when needed, because pandas is slow to.

`formats` and `delimited` read a file into a grid of text, `header` finds the table in the grid,
`cells` reads numbers, dates and names, `features` encodes columns, and `examples` joins it all.
"""
