"""ROS 1 bags, ROS 2 bags (SQLite or MCAP) and plain MCAP files. A bag is an episode, and a folder of them a dataset."""

from demoreel.dataset.source import OpenOptions, Source
from demoreel.formats.ros.files import recognizes
from demoreel.storage.locations import Location

__all__ = ["read", "recognizes"]

VERIFIED_BY_READING = FIELDS_MAY_DIFFER = ABSENT_FRAMES_ARE_DROPPED = True


def read(path: Location, options: OpenOptions) -> Source:
    from demoreel.formats.ros.reader import read_bags

    return read_bags(path, options)


def environment() -> list[str]:
    from demoreel.formats.ros.index import REVISION

    return [f"ROS reader {REVISION}"]
