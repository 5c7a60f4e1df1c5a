"""LeRobot's tables, statistics and metadata can be written from plain arrays, without a dataset to convert."""

from contextlib import closing

import numpy as np

import demoreel as dr
from demoreel.dataset.field import Field
from demoreel.formats.lerobot.writer.features import Feature
from demoreel.formats.lerobot.writer.metadata import SHARED_FILES, EpisodeEntry, FileSpan, write_json
from demoreel.formats.lerobot.writer.steps import ColourHistogram, TableWriter, merge_colours, value_statistics

CAMERA = "observation.images.top"


def test_a_dataset_is_made_of_arrays(tmp_path):
    rng, steps, version = np.random.default_rng(0), np.arange(6), SHARED_FILES
    numbers = {"action": rng.random((6, 2), "f4"), "timestamp": (steps / 10).astype("f4")}
    numbers |= {"frame_index": steps, "index": steps, "episode_index": 0 * steps, "task_index": 0 * steps}
    frames = rng.integers(0, 256, (6, 4, 8, 3), np.uint8)
    features = [Feature("", name, Field(values.shape[1:], values.dtype)) for name, values in numbers.items()]
    features.append(Feature("", CAMERA, Field(frames.shape[1:], frames.dtype, "image"), "image"))

    (path := tmp_path / version.path(0)).parent.mkdir(parents=True)
    with path.open("wb") as file, closing(TableWriter(file, features)) as table:
        table.add([*numbers.values(), frames])
    colours = ColourHistogram(3)
    colours.add(frames)
    colours.end_episode()
    stats = {"action": value_statistics(lambda: iter([numbers["action"]]), (2,), 6)}
    stats[CAMERA] = merge_colours([colours.receipt()])
    (meta := tmp_path / "meta").mkdir()
    version.write_lists(meta, ["wipe"], iter([EpisodeEntry(0, ["wipe"], 0, FileSpan(0, 0, 6), {}, stats, {})]), 10)
    write_json(meta / "stats.json", stats)
    declared = {feature.name: feature.declaration(version, 10) for feature in features}
    write_json(meta / "info.json", version.info(declared, 10, [6], 1, {"train": "0:1"}, None))

    (episode,) = dr.open(tmp_path)
    np.testing.assert_array_equal(episode["action"][:], numbers["action"])
    np.testing.assert_array_equal(episode[CAMERA][:], frames)
    assert episode["task"][0] == "wipe"
    assert not [finding for finding in dr.check(tmp_path).findings if finding.severity == "error"]
