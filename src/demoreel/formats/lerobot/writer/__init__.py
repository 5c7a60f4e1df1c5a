"""Write LeRobot v3.0 and v2.1 datasets, without LeRobot.

`metadata`, and the `TableWriter` and `ColourHistogram` of `steps`, work from plain arrays and counts. The rest feeds
them from a dataset that is being converted.
"""
