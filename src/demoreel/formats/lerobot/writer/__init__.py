"""Write LeRobot v3.0 and v2.1 datasets, without LeRobot."""

from demoreel.formats.lerobot.writer.conversion import LeRobot
from demoreel.formats.lerobot.writer.layout import FilePerEpisode, SharedFiles

V30 = LeRobot(SharedFiles())
V21 = LeRobot(FilePerEpisode())
