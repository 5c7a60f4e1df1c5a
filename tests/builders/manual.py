"""Runs the Python blocks of a page of the manual, in a folder of the small datasets that they name.

A page's blocks run in order and share their names, as if a reader had pasted them into one script.
"""

import ast
import json
import re
import shutil
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, rlds, ros, scenes, timesteps, zarr
from demoreel.formats import registry
from demoreel.tools.demo.recording import record

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^( *)```(?:python3?|py)\b.*\n((?:.*\n)*?)\1```", re.MULTILINE)
_REMOTE = re.compile(r"""\w+://[^\s"']*""")
_STEPS = 20


def blocks_of(page):
    """Each block's code, after as many blank lines as make a traceback give the page's own line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2]) for found in _BLOCK.finditer(text)]


PAGES = [path.relative_to(ROOT).as_posix() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]]
CODE = {page: "".join(blocks) for page in PAGES if (blocks := blocks_of(page))}
# These run in tests/cluster, which has a cluster that is kept off the network.
ON_RAY = [page for page, code in CODE.items() if re.search(r"on_ray|ray_dataset|import ray", code)]


def _motion(width, seed):
    """A smooth path that stands still at both ends."""
    progress = np.linspace(-0.2, 1.2, _STEPS).clip(0, 1)[:, None]
    return np.sin(progress * np.arange(1, width + 1) / width + seed).astype(np.float32)


def _film(seed):
    """A gradient that brightens, which survives a lossy codec."""
    ramp = np.linspace(0, 60, 32)[:, None, None] + [40, 20, 0]
    return np.stack([np.broadcast_to(ramp + 4 * step + seed, (32, 32, 3)) for step in range(_STEPS)]).astype(np.uint8)


def _rlds(path, name, cameras, state_width, splits):
    observation = {camera: rlds.image(32, 32, 3) for camera in cameras} | {"state": rlds.tensor("float32", state_width)}
    steps = {"action": rlds.tensor("float32", 7), "observation": rlds.group(observation)}

    def episode(seed):
        return {
            "steps/action": _motion(7, seed),
            "steps/observation/state": _motion(state_width, seed + 0.5),
            "steps/language_instruction": ["put the spoon in the pot"] * _STEPS,
            "episode_metadata/file_path": [f"trajectory_{seed}"],
        } | {f"steps/observation/{camera}": list(map(rlds.png, _film(seed))) for camera in cameras}

    episodes = {split: list(map(episode, seeds)) for split, seeds in splits.items()}
    steps["language_instruction"] = rlds.TEXT
    for shard in rlds.write(path / "1.0.0", steps, episodes, {"file_path": rlds.TEXT}, per_shard=9):
        shard.rename(shard.with_name(shard.name.replace("toy", name)))  # the name is what makes it a known dataset
    rlds.edit_json(path / "1.0.0/dataset_info.json", lambda info: info.update(name=name))


def _aloha(path, episodes=8):
    for seed in range(episodes):
        arrays = {key: _motion(14, seed) for key in ("action", "observations/qpos", "observations/effort")}
        arrays |= {f"observations/images/{camera}": _film(seed) for camera in ("top", "wrist")}
        hdf5.write(path / f"episode_{seed}.hdf5", arrays, {"/": {"sim": False}})


def _so101(path):
    joints = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    arrays, attributes = {}, {"data": {"fps": 30, "task": "stack the cubes"}}
    for seed in range(10):
        arrays[f"data/demo_{seed}/obs/top"] = _film(seed)
        for key in ("actions", "obs/state"):
            arrays[f"data/demo_{seed}/{key}"] = _motion(6, seed + (0.05 if key == "actions" else 0))
            attributes[f"data/demo_{seed}/{key}"] = {"names": [f"{joint}.pos" for joint in joints]}
    source = hdf5.write(path.with_name("source.hdf5"), arrays, attributes)
    dr.convert(source, path, "lerobot", codec="h264", progress=False)


def _arm(path):
    """A layout of no known recorder, whose action lies in two fields."""
    arrays = {}
    for seed in range(3):
        fields = {"arm": _motion(6, seed), "grip": _motion(1, seed), "qpos": _motion(9, seed)}
        fields["depth"] = _film(seed)[..., 0].astype(np.uint16)
        arrays |= {f"episode_{seed}/{key}": values for key, values in fields.items()}
    hdf5.write(path, arrays)


def _bags(path):
    messages = []
    for step in range(_STEPS):
        messages += [ros.image("/camera/image_raw", step / 10, ros.frame(step)), ros.joints(step / 10, ["a"], [step])]
        links = [("world", "base_link", [0, 0, 0, 0, 0, 0, 1]), ("base_link", "tool0", [step, 0, 0, 0, 0, 0, 1])]
        messages += [ros.cloud("/lidar", step / 10, ros.points(4)), ros.transforms("/tf", step / 10, links)]
    ros.write(path / "run_0", "mcap", messages)


def _checkpoint(path):
    path.mkdir()
    each = {"mean": 0, "std": 0.5, "min": -1, "max": 1, "q01": -0.9, "q99": 0.9}
    entry = {name: [value] * 7 for name, value in each.items()}
    statistics = {"action": entry | {"mask": [True] * 6 + [False]}, "proprio": entry}
    statistics |= {"num_transitions": 360, "num_trajectories": 18}
    (path / "dataset_statistics.json").write_text(json.dumps({"bridge_orig": statistics}))


def _marks(path):
    episodes = {"episode_2": {"length": _STEPS, "verdict": "drop"}}
    path.write_text(json.dumps({"format": "demoreel-marks", "version": 1, "episodes": episodes}))


def _demo(path):
    path.mkdir()
    record(path / "reach.hdf5")


def _hopper(path):
    ends = np.arange(_STEPS) % 10 == 9
    hdf5.write(path, {"actions": _motion(3, 0), "observations": _motion(11, 0), "terminals": ends, "timeouts": ends})


# Each writes the file or folder of its name. A page gets those that its blocks name.
DATASETS = {
    "aloha": _aloha,
    "annotated": lambda path: shutil.copytree(ROOT / "tests/fixtures/lerobot_v30_annotated", path),
    "arm.hdf5": _arm,
    "bridge": lambda path: _rlds(path, "bridge_dataset", ["image_0"], 7, {"train": range(18), "val": range(18, 20)}),
    "checkpoint": _checkpoint,
    "hopper.hdf5": _hopper,
    "libero_spatial": lambda path: [hdf5.robomimic(path / f"task_{number}.hdf5") for number in range(2)],
    "libero_spatial_no_noops": lambda path: _rlds(path, path.name, ["image", "wrist_image"], 8, {"train": range(2)}),
    "lift.hdf5": lambda path: hdf5.robomimic(path, (_STEPS,) * 3, {"train": [0, 1], "valid": [2]}),
    "marks.json": _marks,
    "monday": lambda path: _aloha(path, 2),
    "my_demo": _demo,
    "my_pack.reel": lambda path: shutil.copytree(ROOT / "tests/fixtures/pack_v1", path),
    "pusht.zarr": lambda path: zarr.write_buffer(path, {"action": _motion(2, 0), "img": _film(0)}, [_STEPS]),
    "record_dataset_PickXtimes.h5": timesteps.write_robomme,
    "recordings": _bags,
    "so101": _so101,
    "task1": lambda path: scenes.write_task(path, dict.fromkeys([1, 2, 3], _STEPS)),
    "tuesday": lambda path: _aloha(path, 3),
}

# What a page says that the reader brings.
_BROUGHT = {
    "docs/guides/deploy.md": {
        "model": lambda inputs: np.zeros((16, 6), np.float32),
        "robot": SimpleNamespace(
            read_camera=lambda: np.zeros((48, 64, 3), np.uint8),
            read_joints=lambda: np.zeros(6, np.float32),
            move_to=lambda joints: np.testing.assert_equal(joints.shape, (6,)),
        ),
    },
}

# The only remote places that a block may name, and the fixture whose local server stands in for each.
_STAND_INS = {"s3://my-bucket": "s3", "hf://datasets/my-lab": "hub"}


def _copy_of(name, folder, request):
    """Each dataset is written once in a process, and copied, since a page may write beside it or into it."""
    original = request.getfixturevalue("tmp_path_factory").getbasetemp() / "manual" / name / name
    if not original.exists():
        original.parent.mkdir(parents=True, exist_ok=True)
        DATASETS[name](original)
    if not (copy := folder / name).exists():
        (shutil.copytree if original.is_dir() else shutil.copy)(original, copy)
    return copy


def _stand_in_for(location, folder, request):
    place, _, name = location.rpartition("/")
    assert place in _STAND_INS, f"No local server stands in for {location}. Use one of {list(_STAND_INS)}."
    store = request.getfixturevalue(_STAND_INS[place])
    return store.put(_copy_of(name, folder, request)) if name in DATASETS else f"{store.fresh()}/{name}"


def _packages_of(block):
    """The packages that a block imports, and torch if it asks demoreel for tensors."""
    for node in ast.walk(ast.parse(block)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]
    if re.search(r"device=|WholeArm", ast.unparse(ast.parse(block))):
        yield "torch"


# Any other import that fails is a mistake in the page.
_OPTIONAL = {"tensorflow", "tensorflow_datasets", "torch"}


def run_page(page, request):
    """Run the page in a folder of its own, and return the names that it defined."""
    folder = request.getfixturevalue("tmp_path")
    patch = request.getfixturevalue("monkeypatch")
    patch.chdir(folder)
    patch.setattr(registry, "registered", {})
    names = {"__name__": "__main__", **_BROUGHT.get(page, {})}
    for block in blocks_of(page):
        line = len(block) - len(block.lstrip("\n"))
        for package in _OPTIONAL.intersection(_packages_of(block)):
            if not find_spec(package):
                pytest.skip(f"{page} needs {package} from line {line} on. The blocks before it passed")
            if package == "tensorflow_datasets":  # or it would look in Google's bucket, and for a metadata address
                patch.setenv("NO_GCE_CHECK", "true")
                patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        for name in DATASETS.keys() & set(re.findall(r'"([\w.]+)["/]', block)):
            _copy_of(name, folder, request)
        block = _REMOTE.sub(lambda found: _stand_in_for(found[0], folder, request), block)
        exec(compile(block, str(ROOT / page), "exec"), names)
    return names
