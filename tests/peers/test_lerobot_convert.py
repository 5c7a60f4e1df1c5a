"""The installed LeRobot opens what `convert` writes in its version: 0.6 reads v3.0, and 0.3 reads v2.1."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
from synthetic import frames

import demoreel as dr
from builders import episodes

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGET, FPS, CAMERA = f"lerobot-{CODEBASE_VERSION}", 20, "observation.images.top"
LENGTHS = [7, 3, 9, 1, 2, 2, 3, 2, 2, 3, 2, 3, 18]
only_v3 = pytest.mark.skipif(CODEBASE_VERSION != "v3.0", reason="for the newest LeRobot")


def recording(folder, extras=True):
    rng, recorded = np.random.default_rng(0), []
    for length in LENGTHS:
        usual = {
            "action": rng.normal(size=(length, 4)),
            "obs/qpos": rng.normal(size=(length, 4)).astype(np.float32),
            "obs/images/top": frames(rng, length, 64, 96),
        }
        unusual = {
            "obs/images/odd": frames(rng, length, 9, 15),
            "obs/grey_image": frames(rng, length, 16, 16)[..., :1],
            "obs/depth": np.tile(np.uint16([[0, 1], [1234, 65535]]), (length, 1, 1)),
            "obs/far_depth": rng.random((length, 2, 2), np.float32),
            "obs/image_age": rng.random((length, 1), np.float32),
            "obs/pose": rng.normal(size=(length, 2, 3)).astype(np.float32),
            "dones": np.arange(length) == length - 1,
            "note": np.array([f"étape {step}".encode() for step in range(length)]),
        }
        recorded.append(usual | unusual if extras else usual)
    data = episodes.dataset(folder, recorded, fps=FPS, task="öffne die Tür")
    return data.describe(units={"obs/far_depth": "m"}) if extras else data  # the other depth has no unit


def saved(folder, marks):
    (folder / "marks.json").write_text(json.dumps({"format": "demoreel-marks", "version": 3, "episodes": marks}))
    return folder / "marks.json"


def load(conversion, **options):
    return LeRobotDataset("local/converted", root=conversion.path, **options)


def assert_gives_the_source(conversion, source, **options):
    theirs, ours = load(conversion, **options), dr.open(conversion)
    steps = [(number, step) for number, episode in enumerate(source) for step in range(len(episode))]
    assert (len(theirs), theirs.num_episodes, theirs.fps) == (len(steps), len(source), source.fps)
    for index, (number, step) in enumerate(steps):
        item = theirs[index]
        assert (item["index"], item["episode_index"], item["frame_index"]) == (index, number, step)
        for field in conversion.fields:
            right, given = source[number][field.source][step], item[field.name]
            if field.name in theirs.meta.camera_keys:
                given = given.movedim(0, -1) if field.field.kind == "depth" else (given.movedim(0, -1) * 255).round()
                right = right * np.float32(1000) if field.field.unit == "m" else right  # LeRobot gives millimetres
            if field.field.kind == "image":  # v2.1 holds a grey camera in three channels
                right = np.broadcast_to(right, field.field.shape)
            if field.lossy:  # as near to the source as the codec allows, and exactly the frame that was verified
                assert np.abs(given.numpy() - right).mean() < 8
                right = ours[number][field.key][step]
            if isinstance(given, torch.Tensor):  # LeRobot gives float64 as float32
                given, right = given.numpy().ravel(), np.ravel(right).astype(given.numpy().dtype, casting="same_kind")
            np.testing.assert_array_equal(given, right, err_msg=f"{field.name} of item {index}")


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "png"])
def test_lerobot_gives_the_sources_values(tmp_path, codec):
    source = recording(tmp_path)
    interval = {"h264": 6, "hevc": 6}.get(codec)  # long enough for B-frames
    conversion = dr.convert(source, tmp_path / "out", TARGET, codec=codec, keyframe_interval=interval)
    assert_gives_the_source(conversion, source)


# LeRobot 0.3 seeks for every frame, and misses those before an open group's key frame, in the HEVC source too.
@pytest.mark.parametrize("fixture", ["v21", "v30", "v30_h264", pytest.param("v30_hevc", marks=only_v3)])
def test_lerobot_gives_copied_frames_exactly(tmp_path, fixture):
    source = dr.open(FIXTURES / f"lerobot_{fixture}").select([4, 0, 2, 1, 3, 1, 3, 1, 1, 3, 2, 2, 2])
    conversion = dr.convert(source, tmp_path / "out", TARGET)
    assert not any(field.lossy for field in conversion.fields)
    assert_gives_the_source(conversion, source)


def test_lerobot_cuts_windows_from_chosen_episodes(tmp_path):
    source = recording(tmp_path, extras=False)
    conversion = dr.convert(source, tmp_path / "out", TARGET)
    theirs = load(conversion, episodes=[0, 1], delta_timestamps={"action": [0, 1 / FPS], CAMERA: [-1 / FPS, 0]})
    item = theirs[9]
    assert (item["action_is_pad"].tolist(), item[CAMERA].shape) == ([False, True], (2, 3, 64, 96))
    np.testing.assert_array_equal(item["action"], source[1]["action"][[2, 2]].astype(np.float32))
    actions = np.concatenate([episode["action"][:] for episode in source])
    np.testing.assert_allclose(theirs.meta.stats["action"]["std"], actions.std(axis=0))


@only_v3
def test_lerobots_other_decoder_finds_each_frame(tmp_path):
    source = recording(tmp_path, extras=False)
    assert_gives_the_source(dr.convert(source, tmp_path / "out", TARGET), source, video_backend="pyav")


@only_v3
@pytest.mark.parametrize("conversions", [1, 2], ids=["encoded", "copied"])
def test_lerobot_gives_the_depth_and_language_of_its_own_recording(tmp_path, conversions):
    data = source = dr.open(FIXTURES / "lerobot_v30_annotated")
    for number in range(conversions):
        data = dr.open(conversion := dr.convert(data, tmp_path / str(number), TARGET))
    own = LeRobotDataset("local/annotated", root=source.path)
    for unit in ("m", "mm"):
        theirs = load(conversion, depth_output_unit=unit)
        for key in (key for key in theirs.meta.depth_keys if source.fields[key].unit == unit):
            given = np.stack([theirs[index][key].movedim(0, -1) for index in range(len(theirs))])
            np.testing.assert_allclose(given, np.concatenate([episode[key][:] for episode in source]), atol=1e-6)
    for index, key in product(range(len(own)), ("language_persistent", "language_events")):
        assert theirs[index][key] == own.get_raw_item(index)[key]


@only_v3
def test_lerobots_own_tools_edit_it(tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets

    source = recording(tmp_path, extras=False)
    theirs = load(dr.convert(source, tmp_path / "out", TARGET))
    fewer = delete_episodes(theirs, [1, 12], tmp_path / "fewer", "local/fewer")
    merged = merge_datasets([theirs, fewer], "local/merged", tmp_path / "merged")
    assert len(merged) == 2 * sum(LENGTHS) - LENGTHS[1] - LENGTHS[12]
    np.testing.assert_array_equal(merged[sum(LENGTHS) + 7]["observation.state"], source[2]["obs/qpos"][0])


@only_v3
def test_act_trains_on_it(tmp_path):
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    marks = {"demo_0": {"length": LENGTHS[0], "success": True, "subtasks": [[1, 3, "reach"]]}}
    conversion = dr.convert(recording(tmp_path, extras=False).select(saved(tmp_path, marks)), tmp_path / "out", TARGET)
    small = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = ACTConfig(chunk_size=4, n_action_steps=4, pretrained_backbone_weights=None, device="cpu", **small)
    dataset = load(conversion, delta_timestamps={"action": [step / FPS for step in config.action_delta_indices]})
    torch.manual_seed(0)
    policy = make_policy(config, ds_meta=dataset.meta).train()
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    assert set(config.input_features) == {CAMERA, "observation.state"}
    assert not {"subtask", "episode_success"} & prepare(next(iter(torch.utils.data.DataLoader(dataset)))).keys()

    optimizer, losses = torch.optim.AdamW(policy.parameters(), 1e-3), []
    for batch in torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True):
        loss, _ = policy(prepare(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.isfinite(losses).all() and np.mean(losses[-3:]) < np.mean(losses[:3])


def labelled(folder):
    """Episodes with a matrix, a point cloud, metadata of which some is in one episode alone, and labels."""
    rng, shapes = (
        np.random.default_rng(0),
        {"action": (4,), "obs/qpos": (4,), "obs/pose": (2, 3), "obs/cloud": (400, 3)},
    )
    recorded = [
        {key: rng.normal(size=(length, *shape)).astype(np.float32) for key, shape in shapes.items()}
        | {"obs/images/top": frames(rng, length, 64, 96)}
        for length in (6, 4, 5)
    ]
    data = episodes.dataset(folder, recorded, fps=FPS, task="wipe")
    data = data.edit(set_meta={0: {"seed": np.int32(7), "start": np.eye(2)}, 2: {"operator": "Zoë"}})
    marks = {"demo_0": {"length": 6, "success": True, "subtasks": [[1, 3, "reach"]]}}
    marks["demo_1"] = {"length": 4, "success": False, "task": "pour"}
    return data.select(saved(folder, marks))


def test_lerobot_reads_labels_metadata_and_the_card(tmp_path):
    from huggingface_hub import DatasetCard

    theirs = load(done := dr.convert(labelled(tmp_path), tmp_path / "out", TARGET, license="cc-by-4.0"))
    items = [theirs[index] for index in (0, 1, 6, 10)]
    assert [(item["task"], item["subtask"], item["episode_success"]) for item in items] == [
        ("wipe", "", 1),
        ("wipe", "reach", 1),
        ("pour", "", 0),
        ("wipe", "", -1),
    ]
    assert [theirs.meta.episodes[number]["success"] for number in range(3)] == [True, False, None]
    assert DatasetCard.load(done.path / "README.md").data.license == "cc-by-4.0"


def resume(done):
    """Add an episode with LeRobot, and one with demoreel."""
    resumed, first = LeRobotDataset.resume("local/converted", root=done.path), dr.open(done)[0]
    steps = [{one.name: first[one.key][step] for one in done.fields} for step in range(3)]
    for step in steps:
        resumed.add_frame(step | {"episode_success": np.int8([-1])})
    resumed.save_episode()
    resumed.finalize()
    with dr.Recorder(done.path, FPS) as recorder:
        recorder.add(steps[0])
        recorder.end_episode(meta={"success": True, "shift": 2})
    return load(done)


@only_v3
def test_lerobot_merges_and_resumes_an_output_with_matrices(tmp_path):
    """Its tools fail on the matrices of its own recordings, so the merge comes first."""
    from lerobot.datasets.dataset_tools import merge_datasets

    done = dr.convert(source := labelled(tmp_path), tmp_path / "out", TARGET)
    merged = merge_datasets([load(done), load(done)], "local/merged", tmp_path / "merged")
    np.testing.assert_array_equal(merged[15]["observation.pose"], source[0]["obs/pose"][0])
    theirs = resume(done)
    np.testing.assert_array_equal(theirs[16]["observation.cloud"], source[0]["obs/cloud"][1])
    assert theirs.meta.stats["observation.pose"]["mean"].shape == (3,)


@only_v3
def test_lerobot_resumes_and_edits_an_output_with_metadata(tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, split_dataset

    source = labelled(tmp_path).edit(drop_fields=["obs/pose", "obs/cloud"])
    theirs = resume(dr.convert(source, tmp_path / "out", TARGET))
    assert theirs.meta.filter_episodes(lambda episode: episode["success"]) == [0, 4]
    fewer = delete_episodes(theirs, [1, 4], tmp_path / "fewer", "local/fewer")
    parts = split_dataset(theirs, {"train": [0, 1], "val": [2, 3]}, tmp_path / "split")
    merged = merge_datasets([fewer, theirs], "local/merged", tmp_path / "merged")
    assert (len(fewer), len(parts["val"]), len(merged), merged[15]["subtask"]) == (14, 8, 33, "reach")
    metas = [episode.meta for episode in dr.open(tmp_path / "merged")]
    assert [meta.get("success") for meta in metas] == [None, None, None, True, False, None, None, True]
    assert (repr(metas[3]["seed"]), metas[3]["start"].shape, repr(metas[7]["shift"])) == (
        repr(np.int32(7)),
        (2, 2),
        "2",
    )
