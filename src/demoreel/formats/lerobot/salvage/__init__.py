"""Read all that can be proved of a damaged LeRobot dataset, such as one whose recorder was killed.

`footers` gives a cut Parquet file its footer back, `rows` finds the episodes and tasks in the tables, `stretches` their
frames in the shared videos, and `frames` those that never got there. `source` puts them together. No file's time is
used, so a copy gives the same.
"""
