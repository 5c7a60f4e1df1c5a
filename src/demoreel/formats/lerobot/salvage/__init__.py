"""Read all that can be proved of a damaged LeRobot dataset, such as one whose recorder was killed.

`footers` gives a cut Parquet file its footer back, `rows` finds the episodes and tasks in the tables, `stretches` their
frames in the shared videos, and `frames` those that never got there, with `file_times` to tell takes apart. `lost_info`
stands in for an emptied info.json, and `source` puts them all together.
"""
