"""What a dataset's fields are for, and where each such fact came from.

The facts of a single field, which are its unit and the names and meanings of its dimensions, are on its `Field`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

# Where a fact can come from, in rising authority.
Origin = Literal["names", "values", "table", "files", "user"]
ORIGINS: tuple[Origin, ...] = get_args(Origin)
# A keyword of `Dataset.describe`, and the key of the field that it is about, or "" if it is about the dataset.
Fact = tuple[str, str]
# The colour order of a camera whose datasets differed in it before they were merged.
MIXED = "mixed"


class Roles(NamedTuple):
    """The keys of the fields that a policy is trained on, in order. A role is empty where it is not known.

    Attributes:
        action: What the robot was told to do. Several keys are the parts of one command.
        state: What the robot sensed of itself.
        cameras: The colour or grey frames.
    """

    action: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()


@dataclass(frozen=True)
class Meaning:
    """The facts about a dataset as a whole. A reader gives those that its files state, and `open` adds the rest.

    Attributes:
        roles: The action, the state and the cameras.
        channel_order: For each camera whose order is known, how its recorder stored it: "rgb" or "bgr". Once the
            dataset is open, its columns give RGB either way.
        action_is_next_state: The recorder stores no action, and its own trainers predict the state of the next step.
        recorder: The name of the known recorder or dataset that the files match.
        origins: Where each fact came from. A reader leaves it empty, unless it restores a meaning that demoreel saved.
        is_restored: demoreel wrote these files, so the table of recorders does not apply to them.
        corrected: The cameras whose colours were corrected before it wrote them, which `open` and `edit` leave alone.
    """

    roles: Roles = field(default_factory=Roles)
    channel_order: Mapping[str, str] = field(default_factory=dict)
    action_is_next_state: bool = False
    recorder: str | None = None
    origins: Mapping[Fact, Origin] = field(default_factory=dict)
    is_restored: bool = False
    corrected: frozenset[str] = frozenset()

    def yields_to(self, origin: Origin, fact: Fact) -> bool:
        """Whether a statement from `origin` replaces what is known of `fact`."""
        return fact not in self.origins or ORIGINS.index(origin) >= ORIGINS.index(self.origins[fact])

    def rekeyed(self, new_key: Callable[[str], str | None]) -> "Meaning":
        """Return the same facts after fields were renamed. `new_key` gives None for a field that was dropped."""
        return replace(
            self,
            roles=Roles._make(tuple(filter(None, map(new_key, keys))) for keys in self.roles),
            channel_order={new: order for key, order in self.channel_order.items() if (new := new_key(key))},
            corrected=frozenset(filter(None, map(new_key, self.corrected))),
            origins={
                (name, new): origin
                for (name, key), origin in self.origins.items()
                if (new := key and new_key(key)) is not None
            },
        )


def merged_meaning(meanings: Sequence[Meaning]) -> Meaning:
    """Work out a merge's meaning. The part with the most authority gives each role, and none does if equals differ."""
    origins: dict[Fact, Origin] = {}
    for meaning in meanings:
        for fact, origin in meaning.origins.items():
            origins[fact] = max(origin, origins.get(fact, origin), key=ORIGINS.index)
    roles = []
    for role in Roles._fields:
        stated = [
            getattr(one.roles, role) for one in meanings if one.origins.get((role, "")) == origins.get((role, ""))
        ]
        roles.append(stated[0] if len(set(map(frozenset, stated))) == 1 else ())
    orders = {}
    for key in {key for meaning in meanings for key in meaning.channel_order}:
        own = {meaning.channel_order.get(key, "rgb") for meaning in meanings}
        orders[key] = own.pop() if len(own) == 1 else MIXED
        if any(is_swapped_unasked(meaning, key) for meaning in meanings):
            origins["channel_order", key] = "table"
    recorders = {meaning.recorder for meaning in meanings}
    return Meaning(
        Roles._make(roles),
        dict(sorted(orders.items())),
        all(meaning.action_is_next_state for meaning in meanings),
        recorders.pop() if len(recorders) == 1 else None,
        origins,
        corrected=frozenset.intersection(*(meaning.corrected for meaning in meanings)),
    )


def is_swapped_unasked(meaning: Meaning, key: str) -> bool:
    """Whether demoreel swaps this camera's red and blue because it knows the recorder, and not on the user's word."""
    if key in meaning.corrected:
        return True
    return meaning.channel_order.get(key, "rgb") != "rgb" and meaning.origins.get(("channel_order", key)) != "user"
