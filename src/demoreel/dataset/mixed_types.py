"""A field that episodes store in different dtypes, which readers widen to one."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from demoreel.errors import Problem


def mixed_types(key: str, stored: Mapping[str, tuple[str, np.dtype]], read_as: np.dtype) -> list[Problem]:
    """The episodes that store a field in another dtype than most. `stored` has each one's file and dtype, by id."""
    usual = Counter(dtype for _, dtype in stored.values()).most_common(1)[0][0]
    return [
        Problem(
            f"{file} stores {key!r} as {dtype}, and other episodes have {usual}. It is read as {read_as}.",
            "mixed-precision" if {dtype.kind, usual.kind} in ({usual.kind}, {"i", "u"}) else "changing-field",
            file=file,
            episode=episode,
            field=key,
            expected=str(usual),
            found=str(dtype),
        )
        for episode, (file, dtype) in stored.items()
        if dtype != usual
    ]
