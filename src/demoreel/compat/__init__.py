"""Drop-in replacements for loaders that people use today."""

from demoreel.compat.chunking import chunk_act_obs

__all__ = ["chunk_act_obs"]
