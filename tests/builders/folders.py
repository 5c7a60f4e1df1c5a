"""Home-made folders as labs record them. An action is 100 x episode + step, and a frame's grey level tells its step."""

import gzip
import io
import json
import pickle

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pyarrow import feather

LENGTHS = (6, 8, 7)
TASK = "pick up the block"
UNIX_SECONDS = 1_700_000_000


def actions(episode, steps=None, width=3):
    steps = LENGTHS[episode] if steps is None else steps
    return 100.0 * episode + np.arange(steps)[:, None] + np.arange(width) / 4


def frame(episode, step):
    return np.full((16, 32, 3), 20 + 60 * episode + 6 * step, np.uint8)


def frames(episode, steps=None):
    return np.stack([frame(episode, step) for step in range(LENGTHS[episode] if steps is None else steps)])


def steps_shown(pixels, episode):
    """The step that each frame was taken at."""
    return np.round((pixels.reshape(len(pixels), -1).mean(axis=1) - 20 - 60 * episode) / 6).astype(int).tolist()


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def still(path, episode, step):
    Image.fromarray(frame(episode, step)).save(made(path))


def stills(folder, episode, name="{:06d}.jpg", steps=None, number=lambda step: step):
    for step in range(LENGTHS[episode] if steps is None else steps):
        still(folder / name.format(number(step)), episode, step)


def encoded(episode, step):
    Image.fromarray(frame(episode, step)).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def video(path, episode, steps=None):
    film(path, frames(episode, steps))


def film(path, pictures, codec="mpeg4", pixel_format="yuv420p", **options):
    with av.open(str(made(path)), "w") as file:
        stream = file.add_stream(codec, rate=30, options=options or {"qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = pictures.shape[1:3]
        stream.codec_context.pix_fmt = pixel_format
        for pixels in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else pixel_format)))
        file.mux(stream.encode())


def table(path, columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    made(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def named(values, names=("action_0", "action_1", "action_2")):
    return dict(zip(names, values.T.tolist(), strict=True))


def action_table(path, episode, **more):
    table(path, more | named(actions(episode)))


def dump(path, value):
    if path.suffix == ".json":
        made(path).write_text(json.dumps(value, default=lambda array: array.tolist()))
    elif path.suffix == ".npz":
        np.savez_compressed(made(path), **value)
    elif path.suffix == ".npy":
        np.save(made(path), value)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(value), made(path))
    elif path.suffix == ".feather":
        feather.write_feather(pa.table(value), made(path))
    elif path.suffix == ".jsonl":
        made(path).write_text("".join(f"{json.dumps(row)}\n" for row in value))
    elif path.suffix == ".gz":
        made(path).write_bytes(gzip.compress(pickle.dumps(value)))
    elif path.suffix == ".h5":
        with h5py.File(made(path), "w") as file:
            file.update(value)
    else:
        made(path).write_bytes(pickle.dumps(value))


def unix_times(episode, scale, steps=None, rate=10):
    steps = LENGTHS[episode] if steps is None else steps
    return [(UNIX_SECONDS + 60 * episode) * scale + step * scale // rate for step in range(steps)]


def write_small(root):
    """Three short episodes with a table, stills and a video each."""
    for episode in range(3):
        home = root / f"run_{episode}"
        table(home / "log.csv", {"idx": range(4), "task": [TASK] * 4} | named(actions(episode, 4)))
        stills(home / "wrist", episode, steps=4)
        video(home / "top.mp4", episode, 4)
        dump(home / "joints.npy", actions(episode, 4) + 0.5)
    return root
