"""RLDS reads equal TFDS's, bit for bit, on datasets that TFDS writes."""

import numpy as np
import pytest
import write_rlds

import demoreel as dr


# JPEG works in blocks of 16 pixels, and decoders differ most in how they treat a partial block.
@pytest.fixture(scope="module", params=[(256, 256), (91, 123)], ids=["256x256", "91x123"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rlds") / "1.0.0"
    write_rlds.write(folder, size=request.param)
    return folder


@pytest.fixture(scope="module")
def reads(folder):
    return write_rlds.read(folder)


def step_fields(reads) -> list[str]:
    return [name for name in reads["train/0"] if not name.startswith("meta:")]


def assert_same(ours, theirs: np.ndarray, name: str) -> None:
    if theirs.dtype.kind == "U":
        assert np.asarray(ours).tolist() == theirs.tolist(), name
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=name)


def test_episodes_and_fields(folder, reads):
    data = dr.open(folder)
    assert [episode.id for episode in data] == list(reads)
    assert set(data.fields) - {"task"} == set(step_fields(reads))


def test_steps(folder, reads):
    for episode in dr.open(folder):
        for name in step_fields(reads):
            assert_same(episode[name][:], reads[episode.id][name], f"{name} of {episode.id}")


def test_episode_metadata(folder, reads):
    for episode in dr.open(folder):
        theirs = {key.removeprefix("meta:"): value for key, value in reads[episode.id].items() if ":" in key}
        for key, value in theirs.items():
            assert np.asarray(episode.meta[key]).tolist() == value.tolist()


@pytest.mark.parametrize("split", write_rlds.LENGTHS)
def test_windows_over_a_split(folder, reads, split):
    offsets = [-1, 0, 2]
    episodes = [fields for name, fields in reads.items() if name.startswith(f"{split}/")]
    numeric = [name for name in step_fields(reads) if episodes[0][name].dtype.kind != "U"]
    samples = dr.Samples(dr.open(folder, split=split), {name: dr.Window(name, offsets) for name in numeric})
    batch = samples.take(range(len(samples)))

    for name in numeric:
        columns = [episode[name] for episode in episodes]
        windows = [rows.take(np.add(step, offsets), 0, mode="clip") for rows in columns for step in range(len(rows))]
        assert_same(batch[name], np.stack(windows), name)
