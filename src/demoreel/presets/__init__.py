"""The samples of well-known loaders, on data in any format: their windows, fills, masks and order of operations.

Most take the same first arguments. `observations` lists fields, or maps the names that they get to fields. `action`
is a field, whose window is named "action". A list of fields in the place of one is joined in that order. Left out, they
follow `data.roles`: the cameras under their keys, the state as "state", and the action.

`size` resizes frames. `normalize` is a mode of `Normalize`, by default
the original's, or None for raw values. `stats`, by window name, are used in place of fitted ones. `goals` are
named `goal/<field>`. `transforms` come last, for augmentation and `ToFloat`.
"""

from demoreel.presets.chunking import act, diffusion_policy, lerobot, robomimic, umi, wholearm
from demoreel.presets.generalist import chunk_act_obs, groot, octo, openpi, openvla, openvla_oft

__all__ = [
    "act",
    "chunk_act_obs",
    "diffusion_policy",
    "groot",
    "lerobot",
    "octo",
    "openpi",
    "openvla",
    "openvla_oft",
    "robomimic",
    "umi",
    "wholearm",
]
