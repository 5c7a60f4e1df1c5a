"""Show where an episode's values change."""
