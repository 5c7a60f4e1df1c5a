"""Everything that another package imports to add a format. The manual's guide "Add a format" shows how."""

from demoreel.formats.array_episodes import Recording
from demoreel.formats.options import Option
from demoreel.formats.plugins import Fault, Format
from demoreel.formats.registry import register
from demoreel.storage.locations import Location

__all__ = ["Fault", "Format", "Location", "Option", "Recording", "register"]
