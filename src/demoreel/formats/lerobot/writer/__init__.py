"""Write LeRobot v3.0 and v2.1 datasets, without LeRobot.

`tables`, `statistics` and `metadata` write a dataset's files from plain arrays and counts. The other modules feed them
from a dataset that is being converted.
"""
