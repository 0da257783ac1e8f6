"""From a file of rows to a data set. It is imported only when needed, because pandas is slow to.

`formats`, `delimited` and `workbooks` read a file into a grid of text, `header` finds the table in
the grid, and `cells` reads numbers, dates and names. `ids` and `strays` screen the columns, and
`splitting` chooses the test rows. `features` and `target_columns` fit a reading to the training
rows. `examples` joins it all, and `new_rows` applies the same reading to other rows.
"""
