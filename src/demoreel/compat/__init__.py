"""Drop-in replacements for loaders that people use today. The names in `__all__` are public."""

from demoreel.compat.chunking import chunk_act_obs
from demoreel.compat.wholearm import WholeArmDataset, WholeArmITWDataset

__all__ = ["WholeArmDataset", "WholeArmITWDataset", "chunk_act_obs"]
