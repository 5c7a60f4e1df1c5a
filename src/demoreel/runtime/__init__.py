"""How work runs: on threads, beside waits for the network, or through an executor."""
