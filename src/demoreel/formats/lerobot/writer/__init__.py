"""Write LeRobot v3.0 and v2.1 datasets, without LeRobot.

`metadata`, and the `TableWriter` and `ColourHistogram` of `steps`, work from plain arrays and counts. `recording` and
`appending` feed them from a control loop, and the rest from a dataset that is being converted.
"""
