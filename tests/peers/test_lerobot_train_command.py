"""`demoreel train lerobot` runs LeRobot's real trainer: on every format, to the same losses, and through a resume."""

import json
import math
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import recorded_training
import torch
import write_lerobot
from lerobot.datasets import EpisodeAwareSampler, LeRobotDataset
from lerobot.scripts import lerobot_train
from lerobot.utils.constants import HF_LEROBOT_HUB_CACHE
from safetensors.numpy import load_file
from synthetic import frames

import demoreel as dr
from builders import hdf5, remote, rlds, ros
from builders.command_line import run
from demoreel.trainers import lerobot as stand_in

remote_servers, hub, web = remote.remote_servers, remote.hub, remote.web
JOINTS, LENGTHS, SIZE = ["shoulder", "elbow", "wrist"], (7, 5, 8, 6), (32, 32)
SMALL = {
    "act": "chunk_size=4 n_action_steps=4 dim_model=16 n_heads=2 dim_feedforward=16 n_encoder_layers=1 "
    "n_vae_encoder_layers=1",
    "diffusion": "horizon=4 n_action_steps=2 drop_n_last_frames=1 down_dims=[16,32] diffusion_step_embed_dim=8 "
    "num_train_timesteps=4 spatial_softmax_num_keypoints=2 use_separate_rgb_encoder_per_camera=false "
    "use_group_norm=true",
}
USUAL = "--batch_size=4 --steps=2 --num_workers=0 --log_freq=0 --save_checkpoint=false"


class StoppedError(Exception):
    pass


class Run(NamedTuple):
    losses: list
    batches: list


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


def flags_of(policy, *more):
    """Of a tiny model. A later flag overrides an earlier one."""
    own = f"type={policy} device=cpu push_to_hub=false pretrained_backbone_weights=null {SMALL[policy]}"
    return [*(f"--policy.{word}" for word in own.split()), *USUAL.split(), *map(str, more)]


def resuming(out, *more):
    return ["--resume=true", f"--config_path={out}/checkpoints/last/pretrained_model/train_config.json", *more]


def train(flags, program="demoreel", stop_after=None):
    done = Run([], [])

    def note(loss, batch):
        done.losses.append(loss)
        done.batches.append(batch)
        if len(done.losses) == stop_after:
            raise StoppedError

    with pytest.raises(StoppedError) if stop_after else nullcontext():
        recorded_training.train(program, flags, note)
    assert all(map(math.isfinite, done.losses))
    return done


def train_apart(losses, flags, program="demoreel", kill_after=0, launcher=()):
    """Train in another process, and return the losses of each rank."""
    command = [sys.executable, *launcher, recorded_training.__file__, losses, kill_after, program, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if kill_after else 0), done.stderr[-4000:]
    return [list(map(float, file.read_text().split())) for file in sorted(losses.parent.glob(f"{losses.name}.*"))]


def episodes(seed=0):
    rng = np.random.default_rng(seed)
    for length in LENGTHS:
        yield rng.normal(size=(length, 3)), rng.normal(size=(length, 3)), frames(rng, length, *SIZE)


def write_with_lerobot(path):
    axes = ["height", "width", "channels"]
    features = {  # not in the order of their names
        "observation.images.wrist": {"dtype": "image", "shape": (*SIZE, 3), "names": axes},
        "observation.images.top": {"dtype": "video", "shape": (*SIZE, 3), "names": axes},
        **{key: {"dtype": "float32", "shape": (3,), "names": JOINTS} for key in ("observation.state", "action")},
    }
    dataset = LeRobotDataset.create("local/tiny", fps=10, root=path, features=features)
    for number, (states, actions, pictures) in enumerate(episodes()):
        for state, action, picture in zip(states.astype("f4"), actions.astype("f4"), pictures, strict=True):
            cameras = {"observation.images.top": picture, "observation.images.wrist": picture[::-1].copy()}
            dataset.add_frame({**cameras, "observation.state": state, "action": action, "task": f"task {number % 2}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def write_rlds(path):
    observation = rlds.group({"top": rlds.image(*SIZE, 3), "state": rlds.tensor("float32", 3)})
    records = [
        {"steps/observation/state": states, "steps/action": actions, "steps/observation/top": [*map(rlds.png, film)]}
        for states, actions, film in episodes(1)
    ]
    rlds.write(path, {"action": rlds.tensor("float32", 3), "observation": observation}, {"train": records})


def write_hdf5(path):
    """It has no rate, float64 values, and a validation split whose actions are far from the others."""
    arrays = {"mask/train": np.array([b"demo_0", b"demo_1", b"demo_2"]), "mask/valid": np.array([b"demo_3"])}
    for number, (states, actions, pictures) in enumerate(episodes(2)):
        own = {"actions": actions + 100 * (number == 3), "obs/joint_pos": states, "obs/top_image": pictures}
        arrays |= {f"data/demo_{number}/{key}": values for key, values in own.items()}
    hdf5.write(path, arrays)


def write_bag(path):
    """The first command comes late, so the first steps have no action."""
    pictures = frames(np.random.default_rng(3), 20, *SIZE)
    messages = [ros.image("/camera/image_raw", step / 10, picture) for step, picture in enumerate(pictures)]
    for time in np.arange(100) / 50:
        messages.append(ros.joints(time, JOINTS, np.sin(time + np.arange(3))))
        if time >= 0.5:
            target = {"data": np.sin(time + 0.1 + np.arange(3))}
            messages.append(ros.Sent("/arm_controller/commands", time, "std_msgs/Float64MultiArray", target))
    ros.write(path, "mcap", ros.in_order(messages))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    writers = {"lerobot": write_with_lerobot, "rlds": write_rlds, "demos.hdf5": write_hdf5, "bag": write_bag}
    for name, write in writers.items():
        write(folder / name)
    return folder


def on_lerobot(data):
    return [f"--dataset.root={data}/lerobot", "--dataset.repo_id=local/tiny"]


def mixed(data):
    return [
        *(f"--dataset.root={data}/lerobot", "--mix", data / "demos.hdf5", "--weights", "1,3", "--fps", "10"),
        *("--map", "observation.images.wrist=", "--map", "obs/top_image=observation.images.top"),
    ]


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.parametrize("name", ["rlds", "demos.hdf5", "bag", "mix"])
def test_it_trains_on_every_format_and_on_a_mix(data, policy, name):
    done = train(flags_of(policy, *(mixed(data) if name == "mix" else [f"--dataset.repo_id={data / name}"])))
    assert len(done.losses) == 2
    assert done.batches[0]["action"].shape == (4, 4, 3)


@pytest.mark.parametrize(
    ("policy", "more"),
    [
        ("act", "--batch_size=12 --steps=4"),  # into the second epoch, past a short batch
        ("diffusion", "--dataset.episodes=[3,1] --steps=4 --num_workers=1 --dataloader_multiprocessing_context=fork"),
        ("act", "--dataset.use_imagenet_stats=false --dataset.image_transforms.enable=true"),
        ("act", "--dataset.image_transforms.enable=true --num_workers=2 --dataloader_multiprocessing_context=fork"),
    ],
)
def test_the_losses_equal_those_of_lerobot_train(data, policy, more):
    flags = flags_of(policy, *on_lerobot(data), *more.split())
    ours, theirs = train(flags), train(flags, "lerobot")
    for own, other in zip(ours.batches, theirs.batches, strict=True):
        assert own.keys() == other.keys()
        for key, values in other.items():
            assert torch.equal(own[key], values) if torch.is_tensor(values) else own[key] == values, key
    assert ours.losses == theirs.losses


def test_a_pack_and_spawned_workers_change_no_loss(data, tmp_path):
    flags = flags_of("act", *on_lerobot(data), "--dataset.image_transforms.enable=true", "--num_workers=1")
    forked = train([*flags, "--dataloader_multiprocessing_context=fork"])
    assert train([*flags, "--pack", tmp_path / "pack"]).losses == forked.losses
    assert dr.open(tmp_path / "pack").format == "pack"


def test_a_killed_run_resumes_to_the_same_losses_without_its_flags(data, tmp_path):
    flags = flags_of("act", *mixed(data), "--trim", "1,1", "--batch_size=12", "--steps=7")
    whole = train(flags).losses
    saving = ["--save_checkpoint=true", "--save_freq=4", f"--output_dir={tmp_path}/out"]
    assert train_apart(tmp_path / "losses", [*flags, *saving], kill_after=5) == [whole[:5]]
    assert train(resuming(tmp_path / "out", "--save_checkpoint=false")).losses == whole[4:]


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_pool_serves_every_sample_once_and_resumes_to_the_same_losses(data, tmp_path, is_mix):
    source = mixed(data) if is_mix else [*on_lerobot(data), "--dataset.image_transforms.enable=true"]
    flags = flags_of("act", *source, "--pool", "16", "--batch_size=9", "--steps=5")
    whole = train([*flags, "--save_checkpoint=true", "--save_freq=2", f"--output_dir={tmp_path}/out"], stop_after=4)
    assert is_mix or sorted(torch.cat([batch["index"] for batch in whole.batches[:3]]).tolist()) == [*range(26)]
    assert train(resuming(tmp_path / "out", "--steps=4", "--save_checkpoint=false")).losses == whole.losses[2:]


def test_a_validation_split_is_only_evaluated_and_changed_data_is_refused(data, tmp_path, capfd):
    path, out = Path(shutil.copy(data / "demos.hdf5", tmp_path)), tmp_path / "out"
    workers = ["--num_workers=1", "--dataloader_multiprocessing_context=fork"]
    flags = flags_of("act", f"--dataset.root={path}", "--steps=5", "--eval_steps=2", "--max_eval_samples=3", *workers)
    whole = train(flags)
    assert sorted(torch.cat([batch["index"] for batch in whole.batches]).tolist()) == list(range(sum(LENGTHS[:3])))
    assert "eval_loss=" in capfd.readouterr().err

    train([*flags, "--save_checkpoint=true", "--save_freq=3", f"--output_dir={out}"], stop_after=4)
    model = out / "checkpoints/last/pretrained_model"
    stats = load_file(next(model.glob("policy_preprocessor*normalizer*")))
    actions = np.concatenate([actions for _, actions, _ in episodes(2)][:3]).astype("f4")
    np.testing.assert_allclose(stats["action.mean"], actions.mean(0), atol=1e-6)
    np.testing.assert_allclose(stats["action.q99"], np.quantile(actions, 0.99, axis=0), atol=1e-6)
    assert train(resuming(out, "--save_checkpoint=false")).losses == whole.losses[3:]

    assert "the frames of observation.images.top_image differ" in refusal(resuming(out, "--flip", "vertical"))
    with hdf5.h5py.File(path, "r+") as file:
        file["data/demo_1/actions"][2, 1] += 0.001
    assert "the values of action differ" in refusal(resuming(out))


def refusal(flags):
    done = run("train", "lerobot", *flags)
    assert done.status == 2
    return done.err


IN_PLAIN_LEROBOT = """
import sys
sys.modules["demoreel"] = None  # so that importing it fails
import torch
from lerobot.configs.train import TrainPipelineConfig
from lerobot.policies import make_pre_post_processors
from lerobot.policies.act.modeling_act import ACTPolicy
policy = ACTPolicy.from_pretrained(sys.argv[1])
TrainPipelineConfig.from_pretrained(sys.argv[1])
before, after = make_pre_post_processors(policy.config, pretrained_path=sys.argv[1])
seen = {"observation.state": torch.zeros(3), "observation.images.top": torch.rand(3, 32, 32)}
action = after(policy.select_action(before(seen)))
assert action.shape == (1, 3) and action.isfinite().all()
"""


def test_a_checkpoint_runs_in_plain_lerobot_and_is_fine_tuned_with_a_rename_map(data, tmp_path):
    train(flags_of("act", f"--dataset.root={data}/rlds", "--save_checkpoint=true", f"--output_dir={tmp_path}/out"))
    model = tmp_path / "out/checkpoints/last/pretrained_model"
    assert not any(b"demoreel" in file.read_bytes().replace(bytes(tmp_path), b"") for file in model.glob("*.json"))
    subprocess.run([sys.executable, "-c", IN_PLAIN_LEROBOT, model], check=True)

    renamed = json.dumps({"observation.images.top_image": "observation.images.top"})
    flags = [f"--policy.path={model}", f"--dataset.root={data}/demos.hdf5", f"--rename_map={renamed}", *USUAL.split()]
    assert "observation.images.top" in train(flags).batches[0]


def test_two_processes_of_accelerate_have_lerobots_losses_and_resume(data, tmp_path, monkeypatch):
    def launcher():
        with socket.create_server(("127.0.0.1", 0)) as free:
            where = ["--main_process_ip=127.0.0.1", f"--main_process_port={free.getsockname()[1]}"]
        return ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *where]  # --cpu needs MPI

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags, out = flags_of("act", *on_lerobot(data), "--batch_size=5", "--steps=4"), tmp_path / "out"
    theirs = train_apart(tmp_path / "theirs", flags, "lerobot", launcher=launcher())
    saving = ["--save_checkpoint=true", "--save_freq=2", f"--output_dir={out}"]
    assert train_apart(tmp_path / "ours", [*flags, *saving], launcher=launcher()) == theirs
    assert theirs[0] != theirs[1]
    again = ["--resume=true", f"--config_path={out}/checkpoints/000002/pretrained_model", "--save_checkpoint=false"]
    assert train_apart(tmp_path / "again", again, launcher=launcher()) == [losses[2:] for losses in theirs]


def test_eval_split_holds_out_lerobots_episodes_and_quantiles_normalize(data):
    modes = json.dumps({"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"})
    more = ["--dataset.eval_split=0.5", "--batch_size=12", "--steps=1", f"--policy.normalization_mapping={modes}"]
    flags = flags_of("act", *on_lerobot(data), *more)
    ours, theirs = train(flags).batches[0], train(flags, "lerobot").batches[0]
    assert ours["index"].tolist() == theirs["index"].tolist()
    states = ours["observation.state"].numpy()
    np.testing.assert_allclose(np.quantile(states, [0.01, 0.99], axis=0), [[-1] * 3, [1] * 3], atol=1e-5)


def test_a_url_trains_as_the_file_does_and_its_password_is_not_kept(data, web, tmp_path):
    address = web.put(data / "demos.hdf5").replace("://", "://me:hunter2@")
    saving = ["--save_checkpoint=true", f"--output_dir={tmp_path}/out"]
    local = train(flags_of("act", f"--dataset.root={data}/demos.hdf5"))
    assert train(flags_of("act", f"--dataset.repo_id={address}", *saving)).losses == local.losses
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "out").rglob("*.json"))


@pytest.mark.parametrize(
    ("name", "more", "is_downloaded"),
    [("lerobot", [], True), ("lerobot", ["--dataset.streaming=true"], False), ("rlds", [], False)],
)
def test_only_what_lerobot_would_download_is_downloaded_from_the_hub(data, hub, name, more, is_downloaded):
    address, files = hub.fresh(), [file for file in (data / name).rglob("*") if file.is_file()]
    hub.copy_in({f"{address}/{file.relative_to(data / name)}": file for file in files})
    repository, repo_id = hub.repository(address), address.removeprefix("hf://datasets/")
    repository.tags |= {"v3.0": repository.refs["main"]} if name == "lerobot" else {}
    local = train(flags_of("act", f"--dataset.root={data / name}"))
    assert train(flags_of("act", f"--dataset.repo_id={repo_id}", *more)).losses == local.losses
    assert any(HF_LEROBOT_HUB_CACHE.glob(f"*{repo_id.replace('/', '--')}/**/*.json")) == is_downloaded


def test_items_and_metadata_equal_lerobots(tmp_path):
    write_lerobot.write(tmp_path / "data", "h264")
    deltas = {write_lerobot.VIDEO: [0], write_lerobot.IMAGE: [-1 / 30, 0], "action": [0, 1 / 30], "next.reward": [0]}
    options = {"episodes": [1, 2, 4], "delta_timestamps": deltas}
    theirs = LeRobotDataset(write_lerobot.REPO, tmp_path / "data", **options)
    ours = stand_in.LeRobotDataset(dr.open(tmp_path / "data"), **options)
    orders = []
    for one in (ours, theirs):
        ranges = one.meta.episodes["dataset_from_index"], one.meta.episodes["dataset_to_index"]
        sampler = EpisodeAwareSampler(*ranges, one.episodes, 0, 1, True, 0, one.absolute_to_relative_idx)
        orders.append(list(sampler))
    assert orders[0] == orders[1]
    for index in orders[0]:
        own, other = ours[index], theirs[index]
        assert other.keys() - own.keys() == {"note"}
        for key, values in own.items():
            assert values == other[key] if key == "task" else torch.testing.assert_close(values, other[key]) is None
    for name in ("fps", "camera_keys", "video_keys", "image_keys", "total_episodes", "total_frames"):
        assert getattr(ours.meta, name) == getattr(theirs.meta, name)
    assert list(ours.meta.tasks.index) == list(theirs.meta.tasks.index)
    for key, entry in ours.meta.stats.items():
        np.testing.assert_equal(entry, theirs.meta.stats[key])


@pytest.mark.parametrize("unit", ["mm", "m"])
def test_depth_equals_lerobots_in_either_unit(tmp_path, unit):
    depth = {"shape": (64, 64, 1), "names": ["height", "width", "channels"]}
    keys = {f"observation.images.{kind}": kind for kind in ("video", "image")}
    features = {key: {"dtype": kind, **depth, "info": {"is_depth_map": True}} for key, kind in keys.items()}
    features["action"] = {"dtype": "float32", "shape": (3,), "names": JOINTS}
    written = LeRobotDataset.create("local/depth", fps=10, root=tmp_path / "data", features=features)
    for step in range(3):
        millimetres = (np.arange(64 * 64).reshape(64, 64, 1) // 4 + 500 + 100 * step).astype(np.uint16)
        written.add_frame({**dict.fromkeys(keys, millimetres), "action": np.zeros(3, "f4"), "task": "look"})
    written.save_episode(parallel_encoding=False)
    written.finalize()
    theirs = LeRobotDataset("local/depth", tmp_path / "data", depth_output_unit=unit)
    ours = stand_in.LeRobotDataset(dr.open(tmp_path / "data"), depth_output_unit=unit)
    assert ours.meta.depth_keys == theirs.meta.depth_keys == list(keys)
    for key in keys:
        torch.testing.assert_close(ours[1][key], theirs[1][key], rtol=1e-3, atol=0)
        np.testing.assert_allclose(ours.meta.stats[key]["mean"], theirs.meta.stats[key]["mean"], rtol=0.01)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--job.target=a10g-small", "upload the dataset"),
        ("--eval_steps=1", "--eval_steps needs --dataset.eval_split"),
        ("--dataset.episodes=[9]", "has no episode 9"),
        ("--dataset.root=nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_refused_before_training(data, more, message):
    assert message in refusal(flags_of("act", f"--dataset.root={data}/rlds", more))


def test_a_run_may_not_be_saved_inside_its_dataset(data):
    assert "is in the source" in refusal(flags_of("act", *on_lerobot(data), f"--output_dir={data}/lerobot/run"))


def test_a_lerobot_whose_script_differs_is_refused(data, monkeypatch):
    monkeypatch.delattr(lerobot_train, "make_train_eval_datasets")
    assert "run with LeRobot 0.6.1" in refusal(flags_of("act", *on_lerobot(data)))
