"""The `demoreel` command. It only presents what the tools return."""

from demoreel.cli.app import main

__all__ = ["main"]
