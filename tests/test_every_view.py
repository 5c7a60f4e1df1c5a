"""Every view of every format shows the same values and the same errors as the dataset under it."""

import pickle
from contextlib import suppress

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import lerobot, ros, scenes
from builders.every_format import BUILDERS, files_in, readable_steps

pytestmark = pytest.mark.filterwarnings("ignore::demoreel.DataWarning")

# The last file with such a name is the one that is damaged.
FILES = {
    "lerobot": ["*.mp4", "data/*/*.parquet"],
    "rlds": ["*.tfrecord-*"],
    "hdf5-folder": ["*.hdf5"],
    "scenes": ["*.npy"],
    "zarr-v2": ["img/1.*"],
    "zarr-v3": ["img/c/1/0/0/0"],
    "zarr-sharded": ["img/c/1/0/0/0"],
    "ros": ["run_2.bag", "*.db3", "*.mcap"],
    "pack": ["*img*.arrow"],
}
# Scenes of two steps would leave nothing to choose from.
WRITERS = BUILDERS | {
    "scenes": lambda folder: (
        [scenes.write_scene(folder / f"scene{n}", scenes.random_frames(5, n)) for n in (1, 2)] and folder
    )
}


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def of_file(patterns, harm):
    return lambda folder: harm([path for path in files_in(folder) if any(map(path.match, patterns))][-1])


def in_hdf5(key, change):
    def harm(folder):
        with h5py.File(files_in(folder)[-1], "a") as file:
            values = change(file.pop(key)[()])
            if values is not None:
                file[key] = values

    return harm


def with_nan(values):
    values[2] = np.nan
    return values


def overstate_steps(folder):
    with h5py.File(folder / "demos.hdf5", "a") as file:
        file["data/demo_1"].attrs["num_samples"] = 9


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def misshape_scene_frame(folder):
    path = sorted(folder.glob("scene2/*.npy"))[2]
    scenes.write_frame(path, np.load(path, allow_pickle=True).item() | {"image": np.zeros((2, 2, 3), np.uint8)})


def corrupt_message(folder):
    ros.write(
        folder / "run_3",
        "bag",
        [
            *ros.demonstration(2),
            ros.compressed("/wrist/compressed", 0.2, b"not a picture", "png"),
            *(one for one in ros.demonstration(2, 2) if one.topic != "/wrist/compressed" or one[1] > 0.25),
        ],
    )


def add_a_topic(folder):
    ros.write(folder / "run_3", "bag", [ros.number("/extra", 0, 1.0), *ros.demonstration(4)])


def shorten_video(folder):
    lerobot.write_video(sorted(folder.rglob("*.mp4"))[-1], lerobot.grey_frames([0, 6], lerobot.SIZE), fps=30, gop=4)


# Damage to a single step is at step 2, which every view keeps.
CASES = {f"{name}, sound": (name, None) for name in WRITERS}
for name in WRITERS:
    for start, patterns in FILES.items():
        for pattern in (patterns if start == "lerobot" else patterns[:1]) if name.startswith(start) else ():
            own = [pattern] if start == "lerobot" else patterns
            kind = " ".join([name, *own[: start == "lerobot"]])
            CASES[f"{kind}, cut off"] = name, of_file(own, cut_off)
            if name not in ("hdf5-folder", "ros1"):  # nothing says that the file should be there
                CASES[f"{kind}, lost"] = name, of_file(own, lambda path: path.unlink())
CASES |= {
    "misshapen frame": ("robomme", in_hdf5("episode_0/timestep_2/obs/front_rgb", lambda frame: frame[:5])),
    "misshapen vector": ("robomme", in_hdf5("episode_0/timestep_2/action/joint_action", lambda row: row[:5])),
    "misshapen scene frame": ("scenes", misshape_scene_frame),
    "short camera": ("hdf5-file", in_hdf5("data/demo_1/obs/agentview_image", lambda frames: frames[:2])),
    "lost field": ("hdf5-file", in_hdf5("data/demo_1/obs/state", lambda values: None)),
    "NaN action": ("hdf5-file", in_hdf5("data/demo_1/actions", with_nan)),
    "overstated steps": ("hdf5-file", overstate_steps),
    "wrong checksum": ("rlds", of_file(FILES["rlds"], flip_a_bit)),
    "rare topic": ("ros1", add_a_topic),
    "corrupt message": ("ros1", corrupt_message),
    "short video": ("lerobot-v3.0", shorten_video),
}


class View:
    """A view, with what it makes of an episode's id, a key, a value, and the steps from `first` in hops of `hop`."""

    def __init__(self, data, ids=lambda id: [id], names=None, flipped=None, first=0, hop=1):
        self.data, self.ids, self.names, self.flipped = data, ids, names or {}, flipped
        self.first, self.hop = first, hop

    def step(self, step):
        """The number of the first step that is kept from this one on."""
        return max(0, -((self.first - step) // self.hop))

    def values(self, stored, kept):
        return {
            (own, self.names.get(key, key), self.step(step)): value[::-1] if key == self.flipped else value
            for (episode, key, step), value in stored.items()
            for own in self.ids(episode)
            if own in kept and step >= self.first and (step - self.first) % self.hop == 0
        }


def views(data, out):
    camera = next(key for key, field in data.fields.items() if field.kind == "image")
    names = {key: f"{key}_2" for key, field in data.fields.items() if field.kind == "image"}
    yield "select", View(data[::-1])
    yield "trim", View(data.edit(trim=(1, 0)), first=1)
    yield "resample", View(data.edit(resample=data.fps / 2), hop=2)
    yield "rename", View(data.edit(rename=names), names=names)
    yield "flip", View(data.edit(flip={camera: "vertical"}), flipped=camera)
    yield "merge", View(dr.merge([data, data]), ids=lambda id: [f"0/{id}", f"1/{id}"])
    stacked = dr.merge({"a": data.edit(flip={camera: "vertical"})}).edit(trim=(1, 0))
    yield "pickle", View(pickle.loads(pickle.dumps(stacked)), lambda id: [f"a/{id}"], flipped=camera, first=1)
    with suppress(dr.DataError):
        yield "pack", View(dr.open(dr.pack(data, out, progress=False)))


def values_of(data):
    return {
        (episode.id, key, step): value
        for episode in data
        for key in episode
        for step, value in readable_steps(episode[key], np.asarray)
    }


def errors_of(data, deep):
    return [one for one in dr.check(data, deep=deep).findings if one.severity == "error"]


@pytest.mark.parametrize("case", CASES)
def test_a_view_has_the_values_and_errors_of_its_dataset(tmp_path, case):
    name, harm = CASES[case]
    path = WRITERS[name](tmp_path / "data")
    if harm:
        harm(tmp_path / "data")
    data = dr.open(path)
    data = data if data.fps else dr.open(path, fps=20)
    deep = case in ("wrong checksum", "corrupt message")
    stored, errors = values_of(data), errors_of(data, deep)
    assert bool(errors) == (harm not in (None, add_a_topic))
    faults, seen = [], []
    for label, view in views(data, tmp_path / "pack"):
        seen.append(label)
        found, expected = values_of(view.data), view.values(stored, {episode.id for episode in view.data})
        faults += [(label, place) for place in sorted(found.keys() ^ expected.keys())][:3]
        faults += [
            (label, place) for place in found.keys() & expected.keys() if not same(found[place], expected[place])
        ][:3]
        expected = {
            (one.code, episode, view.names.get(one.field, one.field), one.step and view.step(one.step))
            for one in errors
            for episode in (view.ids(one.episode) if one.episode else [None])
        }
        found = {(one.code, one.episode, one.field, one.step) for one in errors_of(view.data, deep)}
        if found != expected:
            faults.append((label, "lacks", expected - found, "adds", found - expected))
    assert not faults, "\n".join(map(str, faults))
    assert harm or "pack" in seen


def same(one, other):
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
