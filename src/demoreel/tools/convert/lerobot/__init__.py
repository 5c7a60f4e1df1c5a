"""Write LeRobot v3.0 and v2.1 datasets, without LeRobot."""

from demoreel.tools.convert.lerobot.layout import FilePerEpisode, SharedFiles
from demoreel.tools.convert.lerobot.target import LeRobot

V30 = LeRobot(SharedFiles())
V21 = LeRobot(FilePerEpisode())
