"""What is written to a bucket, or from a remote source, is what a local run writes, and destroys nothing."""

import shutil
import tempfile

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5
from builders.buckets import TARGETS, bucket, changes, contents, local_contents, write  # noqa: F401  (a fixture)
from builders.command_line import run
from builders.lerobot import CAMERA, Built
from builders.packs import assert_same_dataset
from demoreel.dataset.marks import Marks
from demoreel.output import lease
from demoreel.storage.remote import s3 as s3_service
from demoreel.storage.remote import uploads

# ruff: noqa: F811


@pytest.fixture
def source(tmp_path):
    return hdf5.robomimic(tmp_path / "in" / "demo.hdf5")


@pytest.mark.parametrize(
    ("bucket", "to"),
    [*(("s3", to) for to in ["pack", *TARGETS]), ("gcs", "pack"), ("gcs", "lerobot")],
    indirect=["bucket"],
)
def test_the_output_equals_a_local_one_and_a_second_call_is_free(bucket, tmp_path, monkeypatch, to):
    source, place = Built(tmp_path / "in").root, bucket.fresh()
    want = local_contents(write(source, tmp_path / "out", to))
    assert str(write(source, f"{place}/out", to)) == f"{place}/out"
    assert contents(bucket, f"{place}/out") == want
    assert {name for name in contents(bucket, place) if not name.startswith("out")} <= {".out.demoreel-done"}
    assert not [
        secret for secret in bucket.secrets for one in contents(bucket, place).values() if secret.encode() in one
    ]
    bucket.traffic.forget()
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "another machine's"))
    write(source, f"{place}/out", to)
    assert not changes(bucket)


def colour(frames):
    return frames.mean(axis=(1, 2))


def test_features_are_written_too(s3, source, tmp_path):
    dr.embed(source, out := s3.fresh(), colour)
    assert contents(s3, out) == local_contents(dr.embed(source, tmp_path / "out", colour))


@pytest.mark.parametrize("is_large", [False, True])
def test_features_of_a_remote_source_are_those_of_its_frames(store, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("demoreel.formats.lerobot.reader.COSTLY_BYTES", 0)
    location = store.put(local := Built(tmp_path / "in").root)
    for name, data, expected in [("few", dr.open(location)[1:], dr.open(local)[1:]), ("all", location, dr.open(local))]:
        manifest = (out := dr.embed(data, tmp_path / name, colour)) / "demoreel-pack.json"
        for episode, own in zip(dr.open(out), expected, strict=True):
            np.testing.assert_array_equal(episode[CAMERA][:], colour(own[CAMERA][:]).astype("f4"), strict=True)
            np.testing.assert_array_equal(episode["action"][:], own["action"][:], strict=True)
        stamp = manifest.stat().st_mtime_ns
        dr.embed(data, out, colour)
        assert manifest.stat().st_mtime_ns == stamp


def test_features_go_from_a_bucket_to_a_bucket(bucket, source, tmp_path):
    out = dr.embed(bucket.put(source), bucket.fresh(), colour)
    assert_same_dataset(dr.open(out), dr.open(dr.embed(source, tmp_path / "out", colour)))


@pytest.mark.parametrize("flags", [[], ["--layout", "act", "--rename", "observations/qpos=qpos"]])
def test_statistics_go_from_a_bucket_to_a_bucket(bucket, tmp_path, flags):
    source = hdf5.aloha(tmp_path / "in" / "episode_0.hdf5")
    location, out, local = bucket.put(source.parent), f"{bucket.fresh()}/stats", tmp_path / "stats"
    assert run("stats", source, "--out", local, *flags).status == 0
    assert f"Wrote {out}" in run("stats", location, "--out", out, *flags).err
    assert bucket.read(out) == local.read_bytes()
    bucket.write(out, b"older")
    assert "pass --overwrite" in run("stats", location, "--out", out, *flags).err
    assert bucket.read(out) == b"older"
    assert run("stats", location, "--out", out, "--overwrite", *flags).status == 0
    assert bucket.read(out) == local.read_bytes()


def test_statistics_that_have_no_place_in_a_bucket_are_refused(bucket, source):
    location, place = bucket.put(source), bucket.fresh()
    bucket.write(f"{place}/folder/file", b"kept")
    refusals = {location: "is in the source", f"{place}/folder": "not a plain file", bucket.root: "holds the source"}
    for out, why in refusals.items():
        outcome = run("stats", location, "--out", out, "--overwrite")
        assert outcome.status == 2 and why in outcome.err, outcome.err
    assert (contents(bucket, place), bucket.read(location)) == ({"folder/file": b"kept"}, source.read_bytes())


def test_a_large_hdf5_file_is_joined_from_pieces(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 5 << 20)
    monkeypatch.setattr(s3_service, "COPIED_BYTES", 11 << 20)
    monkeypatch.setattr("demoreel.storage.remote.gcs.MOST_COMPOSED", 2)
    arrays = {}
    for number in range(7):
        arrays[f"data/demo_{number}/obs/camera"] = hdf5.frames(40 + number, number, (128, 128, 3))
        arrays[f"data/demo_{number}/actions"] = hdf5.vectors(40 + number, seed=number)
    source, out = hdf5.write(tmp_path / "in.hdf5", arrays), f"{bucket.fresh()}/out.hdf5"
    sizes, upload = [], uploads.Bucket.upload
    monkeypatch.setattr(
        uploads.Bucket, "upload", lambda *given, **more: sizes.append(upload(*given, **more)) or sizes[-1]
    )
    write(source, out, "hdf5")
    whole = write(source, tmp_path / "out.hdf5", "hdf5").read_bytes()
    assert bucket.read(out) == whole
    assert max(stored.size for stored in sizes) < len(whole) / 2


@pytest.mark.parametrize("to", ["pack", "rlds"])
def test_the_commands(s3, source, to):
    out = f"{s3.fresh()}/out"
    done = run("pack", source, out, "--json") if to == "pack" else run("convert", source, out, "--to", to, "--json")
    assert (done.status, done.json["path"], done.json["episodes"]) == (0, out, 3), done.err


def test_a_pack_is_replaced_when_its_source_options_or_shards_change(s3, source, tmp_path):
    dr.pack(source, out := s3.fresh())
    s3.write(f"{out}/shards/notes.txt", b"mine")
    dr.pack(source, out, size=(4, 4))
    assert dr.open(out).fields["obs/agentview_image"].shape == (4, 4, 3)
    hdf5.robomimic(source, lengths=(2, 2))
    dr.pack(source, out, overwrite=True)
    s3.delete(s3.files(f"{out}/shards")[0])
    dr.pack(source, out)
    assert contents(s3, out) == local_contents(dr.pack(source, tmp_path / "out")) | {"shards/notes.txt": b"mine"}


def test_a_pack_that_may_be_the_only_copy_is_kept(s3, source, tmp_path):
    dr.pack(location := s3.put(source), out := s3.fresh())
    before, other = contents(s3, out), hdf5.robomimic(tmp_path / "other.hdf5", lengths=(2, 2))
    s3.delete(location)
    with pytest.raises(FileExistsError, match=f"only copy.*{location}, is gone"):
        dr.pack(other, out)
    assert contents(s3, out) == before
    s3.write(location, source.read_bytes())
    assert len(dr.open(dr.pack(other, out))) == 2


@pytest.mark.parametrize("to", ["lerobot-v2.1", "hdf5"])
def test_a_conversion_is_replaced_only_on_request(s3, source, tmp_path, to):
    write(source, out := f"{s3.fresh()}/out", to)
    before, fewer = contents(s3, out), dr.open(source)[:2]
    with pytest.raises(FileExistsError, match="ask to overwrite"):
        write(fewer, out, to)
    assert contents(s3, out) == before
    write(fewer, out, to, overwrite=True)
    assert contents(s3, out) == local_contents(write(fewer, tmp_path / "out", to))
    s3.write(s3.files(out)[0], b"changed")
    with pytest.raises(FileExistsError):
        write(fewer, out, to)


@pytest.mark.parametrize("to", ["pack", "rlds", "hdf5"])
def test_what_demoreel_did_not_make_is_never_replaced(bucket, source, to):
    place = bucket.fresh()
    bucket.write(f"{place}/out/data.hdf5", b"mine")
    for out in (f"{place}/out", f"{place}/out/data.hdf5"):
        with pytest.raises(FileExistsError, match=r"did not make it|never replaced"):
            write(source, out, to, **{} if to == "pack" else {"overwrite": True})
    assert contents(bucket, place) == {"out/data.hdf5": b"mine"}


@pytest.mark.parametrize("to", ["pack", "rlds"])
def test_the_source_is_never_written_to(s3, tmp_path, to):
    location = s3.put(Built(tmp_path / "in").root)
    for out in (location, f"{location}/new", location.replace("s3:", "s3a:") + "/a/../b", location.rpartition("/")[0]):
        with pytest.raises(dr.DataError, match=r"is in the source|holds the source"):
            write(location, out, to)
    assert not changes(s3)


@pytest.mark.parametrize("bucket", ["gcs"], indirect=True)  # whose objects are files, as those of a mounted bucket are
def test_a_pack_is_not_replaced_by_way_of_another_name_for_it(bucket, source, tmp_path):
    before = contents(bucket, location := str(dr.pack(source, bucket.fresh())))
    mounted = bucket.folder / location.removeprefix(f"{bucket.root}/")
    for data, out in ((mounted, location), (location, mounted)):
        with pytest.raises(FileExistsError, match="by another name"):
            dr.pack(data, out, size=(4, 4))
        assert local_contents(mounted) == before
    (mounted / ".demoreel.lock").unlink(missing_ok=True)
    dr.pack(shutil.copytree(mounted, tmp_path / "copy"), location, size=(4, 4))
    assert dr.open(location).fields["obs/agentview_image"].shape == (4, 4, 3)


@pytest.mark.parametrize("bucket", ["gcs"], indirect=True)
@pytest.mark.parametrize("to", ["lerobot", "hdf5"])
def test_a_conversion_does_not_replace_its_source_by_way_of_a_mount(bucket, source, tmp_path, monkeypatch, to):
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)  # a local lock's file shows in the bucket
    write(source, location := f"{bucket.fresh()}/out", to)
    before, mounted = contents(bucket, location), bucket.folder / location.removeprefix(f"{bucket.root}/")
    for data, out in ((mounted, location), (location, mounted)):
        with pytest.raises(FileExistsError, match="by another name"):
            write(dr.open(data)[:1], out, to, overwrite=True)
        assert local_contents(mounted) == before
    write(dr.open(write(source, tmp_path / "out", to))[:1], location, to, overwrite=True)
    assert len(dr.open(location)) == 1


@pytest.mark.parametrize("to", ["pack", "lerobot", "rlds", "hdf5"])
def test_a_remote_source_gives_the_same_output(s3, tmp_path, to):
    location = s3.put(local := Built(tmp_path / "in").root)
    got, want = write(location, tmp_path / "a" / "out", to), write(local, tmp_path / "b" / "out", to)
    if to == "pack":  # whose manifest names its source
        assert_same_dataset(dr.open(got), dr.open(want))
    else:
        assert local_contents(got) == local_contents(want)


def test_a_change_to_a_remote_source_is_noticed(store, source, tmp_path):
    location = store.put(source.parent)
    before = local_contents(out := dr.pack(location, tmp_path / "out"))
    stamp = (out / "demoreel-pack.json").stat().st_mtime_ns
    assert (dr.pack(location, out) / "demoreel-pack.json").stat().st_mtime_ns == stamp
    content, actions = source.read_bytes(), dr.open(source)[0]["actions"][:]
    store.write(f"{location}/demo.hdf5", content.replace(actions.tobytes(), (actions + 1).tobytes()))
    assert np.array_equal(dr.open(dr.pack(location, out))[0]["actions"][:], actions + 1)
    assert not [secret for secret in store.secrets for one in before.values() if secret.encode() in one]


def small_writers(source):
    data = dr.open(source)
    recipe = dr.Samples(data, {"actions": dr.Window("actions")}).recipe
    return {
        "stats.json": lambda out: dr.save_stats(dr.stats(data), out),
        "recipe.json": recipe.save,
        "marks.json": Marks().save,
        "episode.gif": data[0].export,
    }


def test_small_files_are_written_whole(s3, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = s3.fresh()
    for name, save in small_writers(source).items():
        save(f"{place}/{name}")
        save(tmp_path / "local" / name)
    for root in (place, tmp_path / "local"):
        for _ in range(2):
            assert run("sample", source, "--out", f"{root}/sample.png").status == 0
        assert run("stats", source, "--out", f"{root}/command.json").status == 0
        assert "exists" in run("stats", source, "--out", f"{root}/command.json").err
        assert "exists" in run("export", source, f"{root}/episode.gif").err
    assert contents(s3, place) == local_contents(tmp_path / "local")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "local"]


@pytest.mark.parametrize(("place", "advice"), [("hf://datasets/me", "hf upload"), ("http://me:pw@127.0.0.1", "s3://")])
def test_places_that_cannot_be_written_are_refused(source, tmp_path, monkeypatch, place, advice):
    monkeypatch.chdir(tmp_path)
    large = {to: lambda out, to=to: write(source, out, to) for to in ("pack", "rlds", "hdf5")}
    for name, save in (small_writers(source) | large).items():
        with pytest.raises(ValueError, match=f"locations cannot be written.*{advice}") as refusal:
            save(f"{place}/{name}")
        assert "pw" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [source.parent]


def test_refusals_say_what_to_do(s3, source, tmp_path, monkeypatch):
    for to in ("pack", "rlds"):
        with pytest.raises(dr.DataError, match="there is no bucket 'absent'"):
            write(source, "s3://absent/out", to)
    with pytest.raises(dr.DataError, match="is a whole bucket"):
        write(source, s3.root, "rlds")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        with pytest.raises(dr.DataError, match="TMPDIR"):
            write(source, s3.fresh(), "pack")
    s3.traffic.fail(403, match="^PUT")
    with pytest.raises(OSError, match=r"closed to you.*AWS_ACCESS_KEY_ID"):
        write(source, s3.fresh(), "pack")
