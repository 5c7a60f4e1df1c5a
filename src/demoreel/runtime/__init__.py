"""Run work in parallel, on threads or on a cluster, and show its progress."""
