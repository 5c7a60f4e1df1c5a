"""Say what an output lacks for the target's own trainer, and how to supply it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from demoreel.errors import counted, listing
from demoreel.formats.writing.base import Mapped
from demoreel.formats.writing.request import Request


def lacking_vectors(request: Request, fields: Sequence[Mapped], needed: Mapping[str, str]) -> Iterator[str]:
    """`needed` has the name under which the trainer looks for the "action", and perhaps the "state"."""
    written = {mapped.name: mapped for mapped in fields}
    for role, name in needed.items():
        keys = getattr(request.data.roles, role)
        if name in written:
            source = written[name].source
            if role == "state" and (count := _steps_not_finite(request, source)):
                yield f"{name!r} is absent or not finite in {counted(count, 'step')}, so a loss would be NaN."
        elif keys:
            yield f"There is no {name!r}. To write {keys[0]!r} under that name, map it (--map {keys[0]}={name})."
        else:
            yield (
                f"There is no {name!r}, as the source's {role} is not known or is left out. "
                f"Name its fields with describe({role}=[...]) (--describe), or map one (--map KEY={name})."
            )


def lacking_cameras(request: Request, fields: Sequence[Mapped], pictures: Sequence[str]) -> Iterator[str]:
    """For LeRobot, which gives a policy all of its `pictures`, by their names in the output, and no plain array."""
    cameras = request.data.roles.cameras
    if arrays := [repr(one.source) for one in fields if one.source in cameras and one.name not in pictures]:
        yield f"{listing(arrays)} can only be stored as arrays, which no policy sees. LeRobot's cameras are uint8."
    if thin := [one.source for one in fields if one.name in pictures and one.field.shape[2] == 1]:
        yield (
            f"LeRobot's policies take three channels from every picture, and {listing(list(map(repr, thin)))} "
            f"{'has' if len(thin) == 1 else 'have'} one. Name the policy's input features, or use --map {thin[0]}=."
        )
    if not pictures and not any(one.name == "observation.environment_state" for one in fields):
        yield "There is no camera. Without one, ACT and Diffusion Policy need an 'observation.environment_state'."


def _steps_not_finite(request: Request, key: str) -> int:
    if request.field(key).dtype.kind != "f":
        return 0
    episodes = (request.values(key, position) for position in range(len(request.data)))
    return sum(int((~np.isfinite(values)).any(axis=tuple(range(1, values.ndim))).sum()) for values in episodes)
