"""Serve samples in batches: their order, the ranks' shares, and the threads that read ahead."""
