"""LeRobot's trainer on data in any format. `demoreel train lerobot` runs it, and `LeRobotDataset` is for own loops."""

from demoreel.trainers.lerobot.dataset import LeRobotDataset

__all__ = ["LeRobotDataset"]
