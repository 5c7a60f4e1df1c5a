"""Write small LeRobot datasets. Row n of a dataset has the action [n, -n], and frames of grey level `grey(n)`."""

import io
import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from builders.video import grey_frames, write_video

CAMERA = "observation.images.top"
TASKS = ["pick", "place"]
SIZE = (16, 32)
_PATHS = {
    True: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    False: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def grey(rows):
    return 6 * np.asarray(rows) % 252


def png(pixels):
    Image.fromarray(pixels).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


class Built:
    """A dataset on disk, with ways to change it. `files` lists the lengths of the episodes in each file."""

    def __init__(self, root, files=((3, 4), (5,)), version="v3.0", camera=True, fps=30, gop=4):
        self.root, self.fps, self._is_v2 = root, fps, version != "v3.0"
        self._data_path, self._video_path = _PATHS[self._is_v2]
        files = [[length] for lengths in files for length in lengths] if self._is_v2 else files
        records, row = [], 0
        for file, lengths in enumerate(files):
            self._write_table(file, len(records), row, lengths)
            if camera:
                write_video(self.video(file), grey_frames(grey(row + np.arange(sum(lengths))), SIZE), fps=fps, gop=gop)
            for start, stop in pairwise(np.cumsum([0, *lengths]).tolist()):
                records.append(self._record(len(records), file, start, stop, camera))
            row += sum(lengths)
        self._write_meta(version, records, camera)

    def table(self, file):
        return self.root / self._data_path.format(**self._blanks(file))

    def video(self, file):
        return self.root / self._video_path.format(video_key=CAMERA, **self._blanks(file))

    def episode_list(self, file):
        return self.root / f"meta/episodes/chunk-000/file-{file:03d}.parquet"

    def set_column(self, file, key, values, kind=None):
        """Add, replace or, with None, remove a column of a data file."""
        table = pq.read_table(self.table(file))
        table = table.drop_columns([key] if key in table.column_names else [])
        table = table if values is None else table.append_column(key, pa.array(values, kind))
        pq.write_table(table, self.table(file), row_group_size=3)

    def set_info(self, **entries):
        (self.root / "meta/info.json").write_text(json.dumps(self.info() | entries))

    def set_feature(self, key, **entries):
        features = self.info()["features"]
        self.set_info(features=features | {key: features.get(key, {}) | entries})

    def set_episode(self, number, entries):
        """Change an episode's metadata in v3."""
        for path in self.root.glob("meta/episodes/*/*"):
            records = pq.read_table(path).to_pylist()
            changed = [record | entries if record["episode_index"] == number else record for record in records]
            pq.write_table(pa.Table.from_pylist(changed), path)

    def info(self):
        return json.loads((self.root / "meta/info.json").read_text())

    def _blanks(self, file):
        return {"chunk_index": 0, "file_index": file, "episode_chunk": file // 1000, "episode_index": file}

    def _write_table(self, file, first_episode, first_row, lengths):
        rows = first_row + np.arange(sum(lengths))
        episodes = first_episode + np.arange(len(lengths)).repeat(lengths)
        steps = np.concatenate([np.arange(length) for length in lengths])
        columns = {
            "action": pa.FixedSizeListArray.from_arrays(np.stack([rows, -rows], 1).astype(np.float32).ravel(), 2),
            "timestamp": (steps / self.fps).astype(np.float32),
            "episode_index": episodes,
            "task_index": episodes % 2,
        }
        self.table(file).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), self.table(file))

    def _record(self, number, file, start, stop, camera):
        record = {"episode_index": number, "tasks": [TASKS[number % 2]], "length": stop - start}
        if self._is_v2:
            return record
        clip = {
            "chunk_index": 0,
            "file_index": file,
            "from_timestamp": start / self.fps,
            "to_timestamp": stop / self.fps,
        }
        clip = {f"videos/{CAMERA}/{key}": value for key, value in clip.items() if camera}
        return record | {"data/chunk_index": 0, "data/file_index": file} | clip

    def _write_meta(self, version, records, camera):
        meta = self.root / "meta"
        meta.mkdir()
        tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
        if self._is_v2:
            for name, lines in (("episodes", records), ("tasks", tasks)):
                (meta / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        else:
            pq.write_table(pa.Table.from_pylist(tasks), meta / "tasks.parquet")
            self.episode_list(0).parent.mkdir(parents=True)
            for file in {record["data/file_index"] for record in records}:
                own = [record for record in records if record["data/file_index"] == file]
                pq.write_table(pa.Table.from_pylist(own), self.episode_list(file))
        features = {CAMERA: {"dtype": "video", "shape": [*SIZE, 3]}} if camera else {}
        features["action"] = {"dtype": "float32", "shape": [2], "names": ["x", "y"]}
        info = {
            "codebase_version": version,
            "fps": self.fps,
            "total_episodes": len(records),
            "chunks_size": 1000,
            "splits": {"train": f"0:{len(records)}"},
            "data_path": self._data_path,
            "video_path": self._video_path,
            "features": features,
        }
        (meta / "info.json").write_text(json.dumps(info))
