"""A pack holds what its source does."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import demoreel as dr
from builders import packs
from builders.command_line import run
from builders.packs import ArrayColumn, assert_identical, assert_same_dataset, frames, open_partial
from demoreel.dataset.column import DecodedColumn, Gap, starts_of
from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.view import view_of
from demoreel.errors import Problem
from demoreel.media import resize, video_decoder
from demoreel.tools import pack as packing
from demoreel.tools.demo.recording import record

FIXTURES = Path(__file__).parents[1] / "fixtures"


def open_quietly(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        return dr.open(path)


def test_everything_survives(tmp_path):
    data = packs.dataset(tmp_path)
    out = dr.pack(data, tmp_path / "deep" / "data.reel")
    assert out == tmp_path / "deep" / "data.reel"
    assert_same_dataset(open_partial(out), data)


def test_what_the_source_lacks_raises_with_its_reason(tmp_path):
    packed = open_partial(dr.pack(packs.dataset(tmp_path), tmp_path / "pack"))
    for key, episode, step, reason in [
        ("obs/camera", 2, 6, r"camera\.mp4 is cut off"),
        ("obs/depth", 0, 1, "step 1: row 1 is torn"),
        ("obs/depth", 0, 2, "The first: row 1 is torn"),
        ("note", 2, 1, "row 7 is torn"),
    ]:
        with pytest.raises(dr.DataError, match=reason):
            packed[episode][key][step]


@pytest.mark.parametrize("width", [1, 300], ids=["held whole", "read by offset"])
def test_absent_values_count_as_padding(tmp_path, width):
    values = np.ones((16, width))
    values[[0, 4, 5, 15]] = np.nan
    data = packs.dataset(tmp_path, {"force": ArrayColumn(values, absent=[0, 4, 5, 15])}).select([3, 0, 1])
    windows = {"force": dr.Window("force", [0])}
    batch = dr.Samples(dr.open(dr.pack(data, tmp_path / "pack")), windows).take(range(9))
    assert np.flatnonzero(batch["force_is_pad"]).tolist() == [2, 3, 7, 8]
    assert_identical(batch, dr.Samples(data, windows).take(range(9)))


def test_an_absent_value_that_raises_does_not_stop_a_sound_source(tmp_path):
    data = packs.dataset(tmp_path, {"stage": ArrayColumn(np.arange(16), absent=[2, 3], faults=[2, 3])})
    assert_same_dataset(dr.open(dr.pack(data, tmp_path / "pack")), data)


@settings(max_examples=20)
@given(
    chosen=st.lists(st.integers(0, 3), min_size=1, max_size=6),
    shard_bytes=st.sampled_from([1200, 3000, 10_000]),
    block_bytes=st.sampled_from([8, 1300, 10_000]),
    encoding=st.sampled_from(["raw", "jpeg"]),
)
def test_any_selection_in_shards_and_blocks_of_any_size(tmp_path_factory, chosen, shard_bytes, block_bytes, encoding):
    folder = tmp_path_factory.mktemp("selection")
    data = packs.dataset(folder).select(chosen)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "MIN_SHARD_BYTES", shard_bytes)
        patch.setattr("demoreel.formats.pack.shards.BLOCK_BYTES", block_bytes)
        packed = open_quietly(dr.pack(data, folder / "pack", frames=encoding))
    assert_same_dataset(packed, data, lossy=["obs/camera"] if encoding == "jpeg" else [])
    assert view_of(packed).source.splits["valid"].tolist() == [
        place for place, number in enumerate(chosen) if number == 2
    ]


@pytest.mark.parametrize("encoding", ["raw", "jpeg"])
def test_batches_take_rows_in_any_order_across_shards(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", 2000)
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16), kind="image")})
    packed = dr.open(dr.pack(data, tmp_path / "pack", frames=encoding))
    windows, order = {"x": dr.Window("camera", [-2, -1, 0, 3])}, [9, 0, 15, 9, 5, 6, 7, 2]
    got, want = (dr.Samples(one, windows).take(order)["x"] for one in (packed, data))
    np.testing.assert_allclose(got, want, atol=6 if encoding == "jpeg" else 0)


def test_text_is_joined_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_BYTES", 40)
    pairs = np.array([[f"step {row}", "same"] for row in range(16)], TEXT)
    data = packs.dataset(tmp_path, {"pairs": ArrayColumn(pairs, kind="text", gaps={1: Gap(0, Problem("lost"))})})
    assert_same_dataset(dr.open(dr.pack(data, tmp_path / "pack")), data)


def test_every_dtype_and_shape(tmp_path):
    rng, columns = np.random.default_rng(0), {}
    for dtype in map(np.dtype, ["i1", "u8", "f2", ">f4", "g", "c8", "S3", "M8[ms]", [("a", "u1"), ("b", "f4", 2)]]):
        for shape in [(), (1,), (0,), (2, 300)]:
            count = 2 * int(np.prod(shape))
            values = rng.integers(100, size=count).astype(dtype).reshape(2, *shape)
            columns[f"{dtype} {shape}/../ü"] = ArrayColumn(values, [2])
    data = packs.dataset(tmp_path, columns, [2])
    assert_same_dataset(dr.open(dr.pack(data, tmp_path / "pack")), data)


def test_a_field_that_is_nowhere_readable(tmp_path):
    gaps = {episode: Gap(0, Problem("no such camera")) for episode in range(4)}
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16), kind="image", gaps=gaps)})
    assert_same_dataset(dr.open(dr.pack(data, tmp_path / "pack", frames="jpeg")), data)


@pytest.mark.parametrize("name", ["lerobot_v30_h264", "lerobot_v21", "rlds"])
def test_raw_frames_equal_a_window_of_that_size(tmp_path, name):
    data = dr.open(FIXTURES / name, flip="vertical", channel_order="bgr", fps=7, split="train")
    packed = dr.open(dr.pack(data, tmp_path / "pack", size=(9, 14)))
    windows = {key: dr.Window(key, [-1, 0], size=(9, 14) if f.is_picture else None) for key, f in data.fields.items()}
    ours, theirs = dr.Samples(packed, windows), dr.Samples(data, windows)
    assert_identical(ours.take(range(len(ours))), theirs.take(range(len(theirs))))
    assert packed.fps == 7
    assert_identical([episode.meta for episode in packed], [episode.meta for episode in data])


def test_a_path_and_a_pack_can_be_packed(tmp_path):
    record(tmp_path / "demo.hdf5", episodes=1)
    first = dr.pack(str(tmp_path / "demo.hdf5"), tmp_path / "first")
    assert_same_dataset(dr.open(dr.pack(first, tmp_path / "second")), dr.open(tmp_path / "demo.hdf5"))


def test_each_video_frame_is_decoded_once(tmp_path, monkeypatch):
    decoded, pictures = [], video_decoder._Decoder._pictures

    def counting(self, video, first, last):
        decoded.extend((video.file.path, packet) for packet in range(first, last + 1))
        return pictures(self, video, first, last)

    data = dr.open(FIXTURES / "lerobot_v30")
    monkeypatch.setattr(video_decoder._Decoder, "_pictures", counting)
    dr.pack(data, tmp_path / "pack")
    assert len(decoded) == len(set(decoded)) == 29


@pytest.mark.parametrize("encoding", ["raw", "jpeg"])
def test_a_window_of_the_stored_size_resizes_nothing(tmp_path, monkeypatch, encoding):
    data = packs.dataset(tmp_path, {"camera": ArrayColumn(frames(16), kind="image")})
    packed = dr.open(dr.pack(data, tmp_path / "pack", size=(6, 8), frames=encoding))
    monkeypatch.setattr(resize, "resize_bilinear", lambda *_: pytest.fail("resized"))
    assert dr.Samples(packed, {"x": dr.Window("camera", size=(6, 8))})[3]["x"].shape == (6, 8, 3)


def test_jpeg_is_for_plain_images_only_and_its_loss_is_measured(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(1, 12, 16, 3), dtype=np.uint8).repeat(16, axis=0)
    lossy = {"colour": frames(16), "grey": frames(16, channels=(1,)), "flat": frames(16, channels=())}
    exact = {"alpha": frames(16, channels=(4,)), "deep": frames(16).astype("u2")}
    columns = {key: ArrayColumn(values, kind="image") for key, values in (lossy | exact).items()}
    columns |= {kind: ArrayColumn(noise, kind=kind) for kind in ("depth", "segmentation")}
    data = packs.dataset(tmp_path, columns)
    assert_same_dataset(dr.open(dr.pack(data, tmp_path / "pack", frames="jpeg")), data, lossy)

    data = packs.dataset(tmp_path, {"noise": ArrayColumn(noise, kind="image")})
    out = dr.pack(data, tmp_path / "noise", frames="jpeg", quality=40)
    error = np.mean((dr.open(out)[0]["noise"][0].astype(float) - noise[0]) ** 2)
    stated = json.loads((out / "demoreel-pack.json").read_text())["fields"]["noise"]["psnr"]
    assert stated == pytest.approx(10 * np.log10(255**2 / error), abs=0.06)


class MixedSizes(DecodedColumn):
    def each(self, rows):
        return (frames(1, height=12 + row % 2)[0] for row in rows.tolist())


def test_frames_of_mixed_sizes_need_a_size(tmp_path):
    camera = MixedSizes(Field((12, 16, 3), np.dtype("u1"), "image"), starts_of(packs.LENGTHS))
    data = packs.dataset(tmp_path, {"camera": camera}, missing=[Problem("something else")])
    with pytest.raises(dr.DataError, match="mixed sizes need a size"):
        dr.pack(data, tmp_path / "pack", frames="jpeg")
    assert open_partial(dr.pack(data, tmp_path / "pack", size=(12, 16)))[0]["camera"][:].shape == (5, 12, 16, 3)


def test_chosen_fields_come_with_the_task_and_timestamps(tmp_path):
    packed = dr.open(dr.pack(packs.dataset(tmp_path), tmp_path / "pack", fields=["done", "action"]))
    assert list(packed.fields) == ["action", "done", "time", "task"]
    with pytest.raises(KeyError, match="left out of the pack"):
        packed[0]["force"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frames": "png"}, ValueError, "'raw' or 'jpeg'"),
        ({"quality": 0}, ValueError, "from 1 to 100"),
        ({"quality": 0.9}, ValueError, "from 1 to 100"),
        ({"size": 224}, ValueError, r"\(height, width\)"),
        ({"size": (10**5, 10**5)}, ValueError, "pixels in all"),
        ({"fields": []}, ValueError, "fields is empty"),
        ({"fields": "actoin"}, dr.DataError, "Did you mean 'action'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        dr.pack(packs.dataset(tmp_path), tmp_path / "pack", **options)
    assert not (tmp_path / "pack").exists()


def test_an_empty_selection_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no episode"):
        dr.pack(packs.dataset(tmp_path).select([]), tmp_path / "pack")


def test_the_command(tmp_path):
    source, top = FIXTURES / "lerobot_v30", "observation.images.top"
    arguments = ("pack", source, tmp_path / "pack", "--size", "8x16", "--frames", "jpeg", "--field", top, "--fps", 5)
    first, second = run(*arguments), run(*arguments, "--json")
    assert (first.status, second.status, second.err) == (0, 0, "")
    assert "5 episodes, 29 steps" in first.out
    assert f"8x16x3  JPEG of quality 95, PSNR {second.json['fields'][top]['psnr']} dB" in first.out
    assert "to write, with" in first.err
    assert list(second.json["fields"]) == [top, "timestamp", "task"]
    assert dr.open(tmp_path / "pack").fps == 5

    refused = run("pack", source, tmp_path)
    assert (refused.status, refused.out) == (2, "")
    assert "demoreel did not make it" in refused.err


def test_the_warning_of_lost_episodes_is_kept_unless_a_choice_was_made(tmp_path):
    data = packs.dataset(tmp_path, {"x": ArrayColumn(np.arange(16))}, missing=[Problem("episode 5 is missing")])
    with pytest.warns(dr.DataWarning, match="episode 5 is missing"):
        dr.open(dr.pack(data, tmp_path / "pack"))
    assert len(dr.open(dr.pack(data[:2], tmp_path / "pack"))) == 2


def test_a_fault_that_only_loading_reveals_is_warned_of(tmp_path):
    class Revealing(ArrayColumn):
        def prepare(self):
            self.gaps = {1: Gap(0, Problem("a page is corrupt"))}

    with pytest.warns(dr.DataWarning, match="a page is corrupt"):
        dr.open(dr.pack(packs.dataset(tmp_path, {"x": Revealing(np.arange(16))}), tmp_path / "pack"))


def test_a_pack_of_a_pack_tells_what_was_done_to_its_frames(tmp_path):
    data = packs.dataset(tmp_path, {key: ArrayColumn(packs.frames(16), kind="image") for key in ("a", "b")})
    lossy = dr.pack(data, tmp_path / "lossy", frames="jpeg", quality=60)
    (note,) = map(str, view_of(dr.open(dr.pack(lossy, tmp_path / "raw", fields=["a"]))).source.notes)
    assert note.startswith("a was read from JPEG of quality 60, PSNR")
    features = dr.embed(data, tmp_path / "features", lambda frames: frames[:, 0, 0])
    (note,) = map(str, view_of(dr.open(dr.pack(features, tmp_path / "fewer", fields=["b"]))).source.notes)
    assert note.startswith("b is stored as features from")
