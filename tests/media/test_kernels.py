"""The C kernels against plain NumPy, on awkward sizes and layouts."""

import ctypes
import mmap
import platform
import sys

import av
import numpy as np
import pytest

from builders import pixels
from demoreel import kernels
from demoreel.media import edits, yuv
from demoreel.media.edits import FrameEdit, FramePass
from demoreel.media.resize import nearest_pixels, resize_nearest
from demoreel.media.yuv import YuvFrame

SIDES = [1, 2, 3, 7, 10, 11, 15, 16, 17, 31, 32, 33, 47, 64, 65, 97]
LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda frames: frames[:, ::-1].copy()[:, ::-1],
    lambda frames: frames[:, :, ::-1].copy()[:, :, ::-1],
    lambda frames: np.pad(frames, [(0, 0), (1, 2), (3, 4), (0, 0)])[:, 1:-2, 3:-4],
    lambda frames: frames.repeat(2, axis=0)[::2],
]
SAMPLES, SLOTS = 3, 2
seeds = pytest.mark.parametrize("seed", range(8))
LUMA_SHARES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def run(edit, frames, canvas=None):
    height, width = canvas or edit.size or frames.shape[1:3]
    if edit.to_float is None:
        out = np.empty((SAMPLES, SLOTS, height, width, frames.shape[3]), frames.dtype)
    else:
        out = np.empty((SAMPLES, SLOTS, frames.shape[3], height, width), np.float32)
    FramePass(edit, frames.shape[1:], SAMPLES).run(frames, slice(None), out)
    return out.reshape(-1, *out.shape[2:])


def cases(seed, count=12):
    """Frames, and an edit for each stage."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape, size, channels = rng.choice(SIDES, 2), tuple(rng.choice(SIDES, 2).tolist()), rng.integers(1, 8)
        frames = rng.integers(256, size=(SAMPLES * SLOTS, *shape, channels), dtype=np.uint8)
        frames[0] = frames[0] // 128 * 255
        sides = rng.integers(1, shape + 1, (SAMPLES, 2))
        sides[0] = shape
        jitters = np.column_stack([rng.uniform(-0.5, 0.5, SAMPLES), rng.uniform(0, 2, (SAMPLES, 3))])
        jitters = np.where(rng.random(jitters.shape) < 0.25, [0, 1, 1, 1], jitters)
        crop = FrameEdit(size, np.hstack([rng.integers(shape - sides + 1), sides]))
        to_float = FrameEdit(to_float=rng.normal(size=(2, channels)).astype(np.float32))
        flip = FrameEdit(flips=rng.random((SAMPLES, 2)) < 0.5)
        yield LAYOUTS[rng.integers(len(LAYOUTS))](frames), crop, flip, FrameEdit(jitters=jitters), to_float


@seeds
def test_splitting_channels_is_a_transposition(seed):
    for frames, *_ in cases(seed):
        out = np.empty(np.roll(frames.shape[1:], 1), np.uint8)
        edits.split_channels(frames[1], out)
        np.testing.assert_array_equal(out, frames[1].transpose(2, 0, 1))
    with pytest.raises(ValueError, match="does not suit"):
        edits.split_channels(frames[1], out[:, 1:])


def each_frame(frames, table):
    return zip(frames, table.repeat(SLOTS, axis=0), strict=True)


@seeds
def test_each_stage_follows_its_definition(seed):
    for frames, crop, flip, jitter, to_float in cases(seed):
        boxes = [
            frame[y : y + rows, x : x + columns] for frame, (y, x, rows, columns) in each_frame(frames, crop.boxes)
        ]
        np.testing.assert_allclose(run(crop, frames), [pixels.resized(box, crop.size) for box in boxes], atol=1.25)
        unblended = run(FrameEdit(crop.size, crop.boxes, nearest_pixels), frames)
        np.testing.assert_array_equal(unblended, [resize_nearest(box, crop.size) for box in boxes])

        flipped = [np.flip(frame, tuple(np.flatnonzero(axes))) for frame, axes in each_frame(frames, flip.flips)]
        np.testing.assert_array_equal(run(flip, frames), flipped)

        expected = [pixels.jittered(frame, *by) for frame, by in each_frame(frames, jitter.jitters)]
        np.testing.assert_allclose(run(jitter, frames.astype(np.float32)), expected, rtol=0, atol=0.01)
        for (ours, (hue, brightness, *factors)), plain in zip(
            each_frame(run(jitter, frames), jitter.jitters), expected, strict=True
        ):
            # Bytes are rounded after the hue, which the factors magnify, and again at the end.
            magnified = brightness * np.maximum(1, 2 * np.array(factors) - 1).prod() if hue else 0
            np.testing.assert_allclose(ours, plain, rtol=0, atol=0.51 * (1 + magnified))

        scaled = frames * to_float.to_float[0] + to_float.to_float[1]
        np.testing.assert_array_equal(run(to_float, frames), scaled.transpose(0, 3, 1, 2))


@seeds
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fused_pass_gives_exactly_the_values_of_its_stages(seed, dtype):
    for frames, crop, flip, jitter, to_float in cases(seed, 6):
        frames = frames.astype(dtype, copy=False)
        for stages in ([crop, flip, jitter, to_float], [crop, jitter, flip, flip], [jitter, flip], [flip, to_float]):
            fused, in_turn = FrameEdit(), frames
            for stage in stages:
                fused, in_turn = fused.then(stage), run(stage, in_turn)
            np.testing.assert_array_equal(run(fused, frames), in_turn, strict=True)


@seeds
def test_bars_surround_the_resized_frame(seed):
    for frames, crop, flip, jitter, to_float in cases(seed, 6):
        (height, width), bars = crop.size, np.arange(7, 7 + frames.shape[3], dtype=np.uint8)
        letterbox, canvas = FrameEdit(crop.size, bars=bars), (height + seed, width + seed // 2)
        expected = np.full((len(frames), *canvas, len(bars)), bars)
        expected[:, seed // 2 :, seed // 4 :][:, :height, :width] = run(FrameEdit(crop.size), frames)
        np.testing.assert_array_equal(run(letterbox, frames, canvas), expected)
        np.testing.assert_array_equal(run(letterbox.then(to_float), frames, canvas), run(to_float, expected))
        assert letterbox.then(jitter) is letterbox.then(flip) is None  # they would change the bars too


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_any_samples_can_be_run_on_frames_that_lie_elsewhere(dtype):
    for frames, crop, _, jitter, _ in cases(0, 4):
        frames, edit, samples = frames.astype(dtype), crop.then(jitter), np.array([2, 0])
        whole = run(edit, frames).reshape(SAMPLES, SLOTS, *crop.size, -1)
        out = np.empty_like(whole[samples])
        FramePass(edit, frames.shape[1:], SAMPLES).run(frames[::-1], samples, out, which=np.array([1, 0, 5, 4]))
        np.testing.assert_array_equal(out, whole[samples])


@pytest.mark.parametrize(("shape", "size"), [((3000, 2), (1, 5)), ((2, 3000), (3, 7)), ((200, 190), (6, 6))])
def test_shrinking_by_a_large_factor_does_not_drift(shape, size):
    frames = np.random.default_rng(0).integers(256, size=(SAMPLES * SLOTS, *shape, 3), dtype=np.uint8)
    frames[0], frames[1] = 0, 255
    ours = run(FrameEdit(size), frames)
    np.testing.assert_allclose(ours, [pixels.resized(frame, size) for frame in frames], atol=1.25)
    assert (ours[0] == 0).all() and (ours[1] == 255).all()


def test_a_missing_float_stays_missing_and_spoils_no_other_pixel():
    frames = np.full((SAMPLES * SLOTS, 3, 3, 3), 100, np.float32)
    frames[:, 1, 1] = np.nan
    ours = run(FrameEdit(jitters=np.array([[0.1, 1.1, 0.9, 1.2]])), frames)
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(frames))


def fenced(values, at_end):
    """A copy beside a page that cannot be touched, so that one byte too many ends the process."""
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, room + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(values.shape, values.dtype, memory, mmap.PAGESIZE + (room - values.nbytes) * at_end)
    copy[...] = values
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_touched_outside_the_frames_and_the_output(at_end):
    for frames, crop, flip, jitter, to_float in cases(1, 40):
        for edit in (FrameEdit(crop.size).then(jitter), flip, jitter, to_float):
            expected = run(edit, frames)
            out = fenced(np.zeros_like(expected), at_end).reshape(SAMPLES, SLOTS, *expected.shape[1:])
            FramePass(edit, frames.shape[1:], SAMPLES).run(fenced(frames, at_end), slice(None), out)
            np.testing.assert_array_equal(out.reshape(expected.shape), expected)


@pytest.mark.parametrize("box", [(-1, 0, 2, 2), (0, 0, 0, 2), (3, 0, 2, 2), (0, 1, 4, 6), (0, 0, np.inf, 2)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_box_outside_the_frame_is_refused(box):
    with pytest.raises(ValueError, match="lies outside"):
        FramePass(FrameEdit((2, 2), np.array([box])), (4, 6, 3), 1)


@pytest.mark.parametrize(
    ("frames", "out", "which"),
    [
        (np.zeros((2, 4, 5, 3), "u1"), np.zeros((1, 2, 2, 2, 3), "u1"), None),
        (np.zeros((1, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 2, 3), "u1"), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((2, 1, 2, 2, 3), "u1"), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 1, 3), "u1"), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 2, 1), "u1"), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 2, 3), "f4"), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 2, 6), "u1")[..., ::2], None),
        (np.zeros((2, 4, 6, 3), "u1"), np.frombuffer(bytes(24), "u1").reshape(1, 2, 2, 2, 3), None),
        (np.zeros((2, 4, 6, 3), "u1"), np.zeros((1, 2, 2, 2, 3), "u1"), np.array([0, 2])),
    ],
)
def test_arrays_that_do_not_suit_never_reach_the_kernel(frames, out, which):
    with pytest.raises(ValueError, match=r"do not match|does not suit|not below"):
        FramePass(FrameEdit((2, 2)), (4, 6, 3), 1).run(frames, slice(None), out, which)


def picture_of(height, width, colorspace=2, is_full_range=False):
    planes = np.random.default_rng(0).integers(256, size=(height * 3 // 2, width), dtype=np.uint8)
    picture = av.VideoFrame.from_ndarray(planes, "yuv420p")
    picture.colorspace, picture.color_range = colorspace, 1 + is_full_range
    return picture, (planes[:height], *planes[height:].reshape(2, height // 2, width // 2))


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("colorspace", LUMA_SHARES)
@pytest.mark.parametrize("size", [(2, 16), (6, 30), (10, 66), (4, 1030)])
def test_yuv_gives_the_colours_of_its_tags_and_of_ffmpeg(size, colorspace, is_full_range):
    picture, planes = picture_of(*size, colorspace, is_full_range)
    ours = np.asarray(YuvFrame.of(picture))
    np.testing.assert_allclose(ours, pixels.rgb_of(*planes, *LUMA_SHARES[colorspace], is_full_range), atol=3.1)
    if platform.machine() in ("x86_64", "AMD64"):
        # Older PyAV follows the tags only if those of source and target differ.
        tags = {"dst_colorspace": 6 if colorspace == 1 else 1, "src_color_range": 1 + is_full_range}
        np.testing.assert_array_equal(ours, picture.to_ndarray(format="rgb24", dst_color_range=2, **tags))


def test_a_box_of_yuv_has_the_colours_of_the_whole_frame():
    rng, frame = np.random.default_rng(0), YuvFrame.of(picture_of(14, 110)[0])
    whole = np.asarray(frame)
    for _ in range(200):
        height, width = rng.integers(1, (15, 111)).tolist()
        top, left = rng.integers((15 - height, 111 - width)).tolist()
        frame.write_rgb(out := np.zeros_like(whole), (top, left, height, width))
        box = np.s_[top : top + height, left : left + width]
        np.testing.assert_array_equal(out[box], whole[box])
        out[max(0, top - 1) : top + height + 1, max(0, left - 1) : left + width + 1] = 0
        assert not out.any()
    with pytest.raises(ValueError, match="lies outside"):
        frame.write_rgb(whole, (1, 0, 14, 110))
    with pytest.raises(ValueError, match="does not suit"):
        frame.write_rgb(whole[1:])


def test_the_baseline_build_gives_the_same_values(monkeypatch):
    def results():
        for frames, crop, flip, jitter, to_float in cases(2, 30):
            yield run(crop.then(flip).then(jitter).then(to_float), frames)
            yield run(jitter, frames.astype(np.float32))
        yield np.asarray(YuvFrame.of(picture_of(10, 66)[0]))

    fastest, baseline = list(results()), kernels.load("baseline")
    for module in (edits, yuv):
        monkeypatch.setattr(module, "library", lambda: baseline)
    np.testing.assert_equal(list(results()), fastest)


def test_a_library_of_other_source_is_never_loaded(tmp_path, monkeypatch):
    name = kernels.library_name("baseline")
    (tmp_path / name).write_bytes((kernels.FOLDER / name).read_bytes())
    (tmp_path / "frames.c").write_text("// edited")
    monkeypatch.setattr(kernels, "FOLDER", tmp_path)
    with pytest.raises(ImportError, match="pip install -e"):
        kernels.load("baseline")
