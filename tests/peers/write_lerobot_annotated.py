"""Write a small dataset with depth and language columns, and record what LeRobot 0.6 reads back.

Usage: python write_lerobot_annotated.py OUT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import offline  # noqa: F401
import torch
from lerobot.annotations.steerable_pipeline.reader import iter_episodes
from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter, speech_atom
from lerobot.configs.video import DepthEncoderConfig
from lerobot.datasets.depth_utils import dequantize_depth
from lerobot.datasets.io_utils import load_info, write_info
from lerobot.datasets.language import LANGUAGE_COLUMNS, language_feature_info
from lerobot.datasets.language_render import active_at
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from synthetic import Reads, save_expected

REPO, FPS, LENGTHS, SIZE = "local/annotated", 30, [7, 3, 6], (64, 80)
# The storage of each depth camera, and the unit that it is recorded in.
DEPTHS = {
    "observation.images.near": ("video", "mm"),
    "observation.images.far": ("video", "m"),
    "observation.images.exact": ("image", "m"),
}


def write(out: Path, **scale) -> None:
    features = {"action": {"dtype": "float32", "shape": (2,), "names": None}}
    for key, (storage, _) in DEPTHS.items():
        shape, names = SIZE if storage == "video" else (2, 5), ["height", "width", "channels"]
        features[key] = {"dtype": storage, "shape": (*shape, 1), "names": names, "info": {"is_depth_map": True}}
    encoder = DepthEncoderConfig(extra_options={"x265-params": "lossless=1:info=0"}, **scale)
    dataset = LeRobotDataset.create(REPO, fps=FPS, root=out, features=features, depth_encoder=encoder)
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        for _ in range(length):
            metres = rng.uniform(0, 11, (4, 5, 1)).astype(np.float32)
            large = metres.repeat(16, 0).repeat(16, 1)
            depths = dict(zip(DEPTHS, [(large * 1000).astype(np.uint16), large / 2, metres[:2]], strict=True))
            dataset.add_frame({"action": rng.normal(size=2).astype(np.float32), "task": "make tea", **depths})
        dataset.save_episode()
    dataset.finalize()
    shutil.rmtree(out / "images", ignore_errors=True)  # the recorder's emptied scratch folders
    annotate(out)


def annotate(root: Path) -> None:
    """With the writer of LeRobot's annotation pipeline. The second episode gets no messages."""
    records = list(iter_episodes(root))
    with tempfile.TemporaryDirectory() as staging:
        for record in records[::2]:
            times, stage = record.frame_timestamps, EpisodeStaging(Path(staging), record.episode_index)
            said = [("plan", "boil, then pour", 0), ("subtask", "boil", 1), ("subtask", "gieße ein", 4)]
            rows = [{"role": "assistant", "style": style, "content": text} for style, text, _ in said]
            stage.write("plan", [row | {"timestamp": times[step]} for row, (*_, step) in zip(rows, said, strict=True)])
            heard = {"role": "user", "style": "interjection", "content": "no sugar", "timestamp": times[3]}
            stage.write("interjections", [heard, speech_atom(times[3], "as you like")])
        LanguageColumnsWriter().write_all(records, Path(staging), root)
    info = load_info(root)
    info.features = info.features | language_feature_info()
    write_info(info, root)


def read(folder: Path) -> Reads:
    """Depth in the unit that it was recorded in, messages as JSON, and the subtask that LeRobot finds for each step.

    LeRobot fails to seek to some frames of the depth video that it writes, so those are decoded from front to back.
    """
    dataset = LeRobotDataset(REPO, root=folder)
    videos = {key: _played(dataset, key) for key in dataset.meta.video_keys}
    episodes: dict[str, list[dict]] = {}
    for index in range(len(dataset)):
        item = dataset.get_raw_item(index)
        row = {key: videos[key][index] if key in videos else item[key].movedim(0, -1).numpy() for key in DEPTHS}
        row |= {key: json.dumps(item[key], ensure_ascii=False) for key in LANGUAGE_COLUMNS}
        active = active_at(float(item["timestamp"]), persistent=item["language_persistent"], style="subtask")
        row["subtask"] = active["content"] if active else ""
        episodes.setdefault(str(item["episode_index"].item()), []).append(row)
    return {name: {key: np.stack([row[key] for row in rows]) for key in rows[0]} for name, rows in episodes.items()}


def _played(dataset: LeRobotDataset, key: str) -> np.ndarray:
    info = dataset.meta.features[key]["info"]
    scale = {name: info[f"video.{name}"] for name in ("depth_min", "depth_max", "shift", "use_log")}
    with av.open(dataset.root / dataset.meta.get_video_file_path(0, key)) as video:
        codes = torch.from_numpy(np.stack([frame.to_ndarray()[None] for frame in video.decode(video=0)]))
    unit = info["depth_unit"]
    return dequantize_depth(codes, **scale, output_unit=unit, output_tensor=False, output_channel_last=True)


if __name__ == "__main__":
    write(folder := Path(sys.argv[1]))
    save_expected(read(folder), folder)
