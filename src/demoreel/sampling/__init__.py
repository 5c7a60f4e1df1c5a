"""From a dataset to batches: windows, the planner, gathering, order and prefetch."""
