"""Run work that is split by shard on a Ray cluster. Ray is imported only once one is asked for."""
