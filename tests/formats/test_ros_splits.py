"""Folders of bags that are named after splits."""

import demoreel as dr
from builders.ros import demonstration, write


def test_folders_named_train_and_val_are_splits(tmp_path):
    for name in ("train/test", "val/a"):
        write(tmp_path / name, "bag", demonstration())
    assert [episode.id for episode in dr.open(tmp_path, split="train")] == ["train/test"]
    assert [episode.id for episode in dr.open(tmp_path, split="val")] == ["val/a"]
