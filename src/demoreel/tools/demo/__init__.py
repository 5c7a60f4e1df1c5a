"""The data behind `demoreel demo`: a simulated arm that reaches for things, its camera, and a recorder."""
