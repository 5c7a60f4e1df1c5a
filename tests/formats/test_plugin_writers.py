"""What a plug-in's `write` gets from `convert`: its options, the transaction and the read-back."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.buckets import bucket, changes, contents, local_contents  # noqa: F401  (a fixture)
from builders.command_line import run
from demoreel.formats import registry
from demoreel.plugins import Format, Option, Recording, register


class Plain(Format):
    def recognizes(self, path):
        return (path / "episodes.json").is_file()

    def read(self, path):
        episodes = {}
        for number, id in enumerate(json.loads((path / "episodes.json").read_bytes())["ids"]):
            with (path / f"{number}.npz").open("rb") as file:
                episodes[id] = dict(np.load(file))
        return Recording(episodes)

    def write(self, data, folder, options):
        assert isinstance(data, dr.Dataset) and not list(folder.iterdir())
        (folder / "episodes.json").write_text(json.dumps({"ids": [episode.id for episode in data], **options}))
        for number, episode in enumerate(data):
            np.savez(folder / f"{number}.npz", **{key: episode[key][:] for key in data.fields})


class Full(Plain):
    write_options = {"level": Option(int, "From 1 to 9.", 3, valid=lambda level: 1 <= level <= 9)}  # noqa: RUF012
    index_file = "episodes.json"
    file_patterns = ("*.npz",)


@pytest.fixture(autouse=True)
def formats(monkeypatch):
    monkeypatch.setattr(registry, "registered", {})
    register("plain", Plain)
    register("full", Full)


@pytest.fixture
def data(tmp_path):
    return dr.open(hdf5.robomimic(tmp_path / "in" / "demo.hdf5"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out"


def level(out):
    return json.loads((out / "episodes.json").read_bytes())["level"]


def test_one_method_makes_a_target(data, out):
    result = dr.convert(data.select([2, 0]), out, "plain")
    assert (result.to, result.episodes, list(out.parent.iterdir())) == ("plain", 2, [out])
    for got, want in zip(dr.open(result), data.select([2, 0]), strict=True):
        assert got.id == want.id
        for mapped in result.fields:
            np.testing.assert_array_equal(got[mapped.key][:], want[mapped.source][:], strict=True)


def test_the_writer_is_given_the_users_names_and_size(data, out):
    camera, state = data.roles.cameras[0], data.roles.state[0]
    seen = []

    class Watched(Plain):
        def write(self, data, folder, options):
            seen.append(data)
            super().write(data, folder, options)

    register("plain", Watched)
    dr.convert(data, out, "plain", mapping={camera: "eye", "actions": "move", state: None}, size=(4, 6))
    assert (seen[0].roles.action, seen[0].roles.cameras[0], seen[0].fps) == (("move",), "eye", data.fps)
    assert dr.open(out).fields["eye"].shape == (4, 6, 3)
    assert state not in dr.open(out).fields


def test_options_are_checked_and_reach_the_writer(data, out, tmp_path):
    assert level(dr.convert(data, out, "full").path) == 3
    assert level(dr.convert(data, out, "full", level=np.int64(5), overwrite=True).path) == 5
    assert run("convert", data.path, tmp_path / "typed", "--to", "full", "--write-option", "level=7").status == 0
    assert level(tmp_path / "typed") == 7
    for options, message in [
        ({"level": 10}, "From 1 to 9"),
        ({"level": "high"}, "a whole number"),
        ({"levle": 1}, "no option for levle.*level"),
        ({"codec": "png"}, "no option for codec"),
    ]:
        with pytest.raises(ValueError, match=message):
            dr.convert(data, tmp_path / "refused", "full", **options)
    for pair, message in [("level", "NAME=VALUE"), ("level=high", "a whole number"), ("other=1", "no option for")]:
        outcome = run("convert", data.path, tmp_path / "refused", "--to", "full", "--write-option", pair)
        assert (outcome.status, message in outcome.err) == (2, True)
    assert not (tmp_path / "refused").exists()


def test_a_format_without_a_writer_is_no_target(data, out):
    register("read-only", type("ReadOnly", (Format,), {"read": Plain.read}))
    with pytest.raises(ValueError, match=r"no target 'read-only'.*hdf5, plain, full"):
        dr.convert(data, out, "read-only")
    with pytest.raises(TypeError, match="cannot have an option 'size'"):
        register("greedy", type("Greedy", (Plain,), {"write_options": {"size": Option(int, "")}}))


def spoilt(data, folder):
    arrays = dict(np.load(folder / "1.npz"))
    np.savez(folder / "1.npz", **arrays | {"actions": arrays["actions"] + 1})


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (spoilt, dr.DataError, "(?s)did not read back.*actions"),
        (lambda data, folder: 1 / 0, ZeroDivisionError, "division"),
        (lambda data, folder: (folder / "episodes.json").unlink(), dr.DataError, "did not make its index_file"),
    ],
)
def test_a_faulty_writer_leaves_the_old_output(data, out, fault, error, message):
    class Faulty(Full):
        def write(self, data, folder, options):
            super().write(data, folder, options)
            fault(data, folder)

    before = local_contents(dr.convert(data, out, "full").path)
    register("full", Faulty)
    with pytest.raises(error, match=message):
        dr.convert(data, out, "full", overwrite=True)  # without a version, the same call does write again
    assert (local_contents(out), list(out.parent.iterdir())) == (before, [out])


def test_a_stopped_writer_begins_again_in_an_empty_folder(data, out):
    class Stopped(Plain):
        def write(self, data, folder, options):
            (folder / "half").touch()
            raise KeyboardInterrupt

    register("plain", Stopped)
    with pytest.raises(KeyboardInterrupt):
        dr.convert(data, out, "plain")
    assert not out.exists()
    register("plain", Plain)
    assert len(dr.open(dr.convert(data, out, "plain"))) == len(data)
    assert list(out.parent.iterdir()) == [out]


def test_many_callers_write_once(data, out, monkeypatch):
    calls, write = [], Plain.write
    monkeypatch.setattr(Plain, "write", lambda *given: calls.append(write(*given)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: dr.convert(data, out, "plain"), range(3)))
    assert len(calls) == 1


def test_only_the_formats_own_files_are_replaced(data, out):
    dr.convert(data, out, "full")
    with pytest.raises(FileExistsError, match="ask to overwrite"):
        dr.convert(data[:1], out, "full")
    with pytest.raises(FileExistsError, match="never replaced"):  # it does not say which files are its own
        dr.convert(data[:1], out, "plain", overwrite=True)
    (out / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"it holds notes\.txt"):
        dr.convert(data[:1], out, "full", overwrite=True)
    (out / "notes.txt").unlink()
    (out / "episodes.json").rename(out.with_name("aside"))
    with pytest.raises(FileExistsError, match="does not open as one"):
        dr.convert(data[:1], out, "full", overwrite=True)
    out.with_name("aside").rename(out / "episodes.json")
    assert len(dr.open(dr.convert(data[:1], out, "full", overwrite=True))) == 1
    with pytest.raises(FileExistsError, match="source"):
        dr.convert(dr.open(out), out, "full", overwrite=True)


def test_a_bucket_gets_the_index_file_last(s3, data):
    place = s3.fresh()
    with pytest.raises(ValueError, match="names no index_file"):
        dr.convert(data, f"{place}/out", "plain")
    s3.traffic.forget()
    result = dr.convert(data, f"{place}/out", "full")
    assert sorted(contents(s3, f"{place}/out")) == ["0.npz", "1.npz", "2.npz", "episodes.json"]
    assert "/out/episodes.json" in [change for change in changes(s3) if "/out/" in change][-1]
    np.testing.assert_array_equal(dr.open(result)[1]["actions"][:], data[1]["actions"][:])


@pytest.mark.parametrize("to", ["lerobot", "rlds", "hdf5"])
def test_reading_a_format_does_not_import_its_writer(data, out, to):
    code = "import sys, demoreel as dr; dr.check(sys.argv[1]); print([m for m in sys.modules if '.writ' in m])"
    done = subprocess.run([sys.executable, "-c", code, dr.convert(data, out, to)], capture_output=True, check=True)
    assert b"demoreel" not in done.stdout
