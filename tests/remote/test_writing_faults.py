"""An output in a bucket is complete or does not open, whatever fails, is killed, or runs beside it."""

import io
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import demoreel as dr
from builders import hdf5
from builders.buckets import bucket, changes, contents, local_contents, write  # noqa: F401  (a fixture)
from demoreel.formats.rlds import writer as rlds_writer
from demoreel.output import lease
from demoreel.output.bucket import BucketParts
from demoreel.output.parts import Workspace
from demoreel.output.progress import Report
from demoreel.storage.locations import as_path
from demoreel.storage.remote import retries, services, uploads
from demoreel.storage.remote import s3 as s3_service

# ruff: noqa: F811
OPENED_BY = {"pack": "demoreel-pack.json", "lerobot-v2.1": "meta/info.json", "rlds": "dataset_info.json", "hdf5": ""}
QUIET = Report("", quiet=True)


@pytest.fixture
def source(tmp_path):
    return hdf5.robomimic(tmp_path / "in" / "demo.hdf5")


class Killed(BaseException):
    pass


def kill_after(patch, store, pattern):
    """After an upload whose address holds `pattern`, this process reaches the service no more, even to clear up."""
    call = uploads.Bucket._call
    store.traffic.forget()

    def dying(*given):
        if any(change.startswith("PUT") and pattern in change for change in changes(store)):
            raise Killed
        return call(*given)

    patch.setattr(uploads.Bucket, "_call", dying)


@pytest.mark.parametrize("to", OPENED_BY)
def test_at_every_moment_of_replacing_it_is_old_or_new_or_does_not_open(s3, source, tmp_path, monkeypatch, to):
    write(source, out := f"{s3.fresh()}/out", to)
    seen, ask, one_at_a_time = [contents(s3, out)], s3_service.S3Bucket._ask, threading.Lock()

    def watched(self, method, path, **given):
        with one_at_a_time:
            reply = ask(self, method, path, **given)
            if str(path).startswith(out) and not method.startswith(("head", "list")):
                seen.append({name: one for name, one in contents(s3, out).items() if not name.startswith(".")})
        return reply

    monkeypatch.setattr(s3_service.S3Bucket, "_ask", watched)
    write(dr.open(source)[1:], out, to, **{} if to == "pack" else {"overwrite": True})
    assert seen[0] != seen[-1]
    for number, moment in enumerate(seen):
        if to == "pack":
            assert any(moment.items() >= whole.items() for whole in (seen[0], seen[-1]))
            continue
        if OPENED_BY[to] in moment:
            assert {name: one for name, one in moment.items() if "unfinished" not in name} in (seen[0], seen[-1])
            continue
        for name, content in moment.items():
            (file := tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        with pytest.raises(dr.DataError):
            dr.open(tmp_path / str(number))


@pytest.mark.parametrize(
    ("to", "moment"),
    [
        ("pack", "/out/demoreel-pack.json"),
        ("lerobot-v2.1", "/output/meta/info.json"),
        ("rlds", "/out/features.json"),
        ("rlds", "/out/dataset_info.json"),
        ("hdf5", "/output/data.hdf5"),
    ],
)
def test_a_killed_call_is_continued(s3, source, tmp_path, monkeypatch, to, moment):
    place = s3.fresh()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, s3, moment)
        write(source, f"{place}/out", to)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    s3.traffic.forget()
    write(source, f"{place}/out", to)
    assert not [one for one in changes(s3) if one.startswith("PUT") and ("/state/" in one and ".json" in one)]
    assert contents(s3, f"{place}/out") == local_contents(write(source, tmp_path / "out", to))
    assert not [name for name in contents(s3, place) if "unfinished" in name]


def test_a_pack_whose_process_dies_is_refused_by_name_and_continued(s3, source, tmp_path, monkeypatch):
    code = """
import os, sys, demoreel as dr
from demoreel.output import bucket, parts
parts._MAX_THREADS, write = 1, bucket.BucketParts.write
bucket.BucketParts.write = lambda *given: os._exit(9) if "image" in given[1].name else write(*given)
dr.pack(*sys.argv[1:])
"""
    out, spool = s3.fresh(), tmp_path / "spool"
    spool.mkdir()
    environment = os.environ | {"TMPDIR": str(spool)}
    died = subprocess.run([sys.executable, "-c", code, source, out], capture_output=True, timeout=200, env=environment)
    assert (died.returncode, list(spool.iterdir())) == (9, []), died.stderr
    with pytest.raises(dr.DataError, match="is an unfinished pack"):
        dr.open(out)
    done = [name for name in contents(s3, out) if name.endswith(".arrow")]
    want = local_contents(dr.pack(source, tmp_path / "out"))
    address = s3._object(f"{out}/{next(name for name in want if 'image' in name)}")
    s3.client.create_multipart_upload(**address)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    s3.traffic.forget()
    dr.pack(source, out)
    assert done and not [change for change in changes(s3) for name in done if name in change]
    assert contents(s3, out) == want
    assert not s3.client.list_multipart_uploads(Bucket=address["Bucket"], Prefix=address["Key"]).get("Uploads")


@pytest.mark.parametrize("to", ["pack", "rlds"])
def test_passing_faults_are_outlasted(s3, source, tmp_path, to):
    rules = [s3.traffic.fail(one, share=0.05, seed=seed) for seed, one in enumerate([500, 503, "drop", "lost"])]
    write(source, out := f"{s3.fresh()}/out", to)
    assert sum(rule.hits for rule in rules)
    assert contents(s3, out) == local_contents(write(source, tmp_path / "out", to))


def test_a_lasting_fault_is_told_and_costs_no_finished_pack(s3, source, tmp_path, monkeypatch):
    s3.traffic.fail(503, match="^PUT .*arrow")
    with pytest.raises(dr.DataError, match=r"arrow cannot be reached.*503") as failure:
        dr.pack(source, out := s3.fresh())
    assert not [secret for secret in s3.secrets if secret in str(failure.value)]
    s3.traffic.heal()
    dr.pack(source, out)
    for unreachable in ("^GET .*demoreel-pack.json", "^GET .*prefix=[^&]*shards"):
        s3.traffic.reset()
        s3.traffic.fail(500, match=unreachable)
        monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "empty"))
        with pytest.raises(dr.DataError, match="cannot be reached"):
            dr.pack(source, out)
        assert not changes(s3)


def test_the_read_back_is_of_the_bucket(s3, source, monkeypatch):
    write(dr.open(source)[:2], out := f"{(place := s3.fresh())}/out", "rlds")
    before, encode = contents(s3, place), rlds_writer.encode_rows
    monkeypatch.setattr(
        rlds_writer, "encode_rows", lambda kind, rows: encode(kind, rows * 2 if rows.dtype == "f4" else rows)
    )
    s3.traffic.forget()
    with pytest.raises(dr.DataError, match="did not read back"):
        write(source, out, "rlds", overwrite=True)
    assert any(one.range and "unfinished" in one.target and "tfrecord" in one.target for one in s3.traffic.requests)
    assert contents(s3, place) == before


def test_an_outage_while_reading_back_costs_no_part(s3, source):
    s3.traffic.fail(503, match="^GET .*unfinished.*tfrecord", ranged=True)
    with pytest.raises(dr.DataError, match="cannot be reached") as failure:
        write(source, out := f"{s3.fresh()}/out", "rlds")
    assert "did not read back" not in str(failure.value)
    s3.traffic.reset()
    assert len(dr.open(write(source, out, "rlds"))) == 3
    assert not [one for one in changes(s3) if one.startswith("PUT") and "unfinished" in one and "tfrecord" in one]


@pytest.mark.parametrize(("bucket", "to"), [("s3", "pack"), ("s3", "rlds"), ("gcs", "pack")], indirect=["bucket"])
def test_many_callers_write_one_output_once(bucket, source, tmp_path, monkeypatch, to):
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 250)
    monkeypatch.setattr(lease, "_LONGEST_PAUSE", 0.2)
    written, out, original = [], f"{bucket.fresh()}/out", BucketParts.write
    monkeypatch.setattr(BucketParts, "write", lambda *given: written.append(given[1].name) or original(*given))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: write(source, out, to), range(4), timeout=200))
    assert len(written) == len(set(written))
    assert contents(bucket, out) == local_contents(write(source, tmp_path / "out", to))


def test_a_writer_that_was_taken_for_dead_may_not_go_on(bucket, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 250)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    out = as_path(bucket.fresh())
    with (
        lease.Lease(out / "lock", out).held(bool, QUIET) as first,
        lease.Lease(out / "lock", out).held(bool, QUIET) as second,
    ):
        with pytest.raises(dr.DataError, match="has taken over"):
            first.confirm()
        second.confirm()
    assert not bucket.files(str(out))


def test_a_writer_at_work_keeps_renewing_its_lease(s3, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.01)
    out, renewed, confirm = as_path(s3.fresh()), threading.Semaphore(0), lease.Lease.confirm
    monkeypatch.setattr(lease.Lease, "confirm", lambda self: confirm(self) or renewed.release())
    with lease.Lease(out / "lock", out).held(bool, QUIET):
        assert renewed.acquire(timeout=100) and renewed.acquire(timeout=100)
    assert sum(one.startswith("PUT") for one in changes(s3)) >= 3


@dataclass
class Unsteady:
    """As features from a GPU are."""

    content: bytes
    name, expected_bytes = "part", 5

    def write(self, out, advance):
        out.write(self.content)
        return {"of": self.content.decode()}


def test_of_two_writers_of_a_part_both_get_the_receipt_of_the_one_that_is_kept(bucket):
    out = as_path(bucket.fresh())
    destination = BucketParts(Workspace("key", out, out / "state"))
    assert [destination.write(Unsteady(content), bool) for content in (b"first", b"other")] == [{"of": "first"}] * 2
    assert bucket.read(f"{out}/part") == b"first"


@pytest.mark.parametrize("lost", ["^PUT", "^POST"])
def test_a_large_upload_goes_in_chunks_and_outlasts_lost_replies(bucket, monkeypatch, lost):
    monkeypatch.setattr(uploads, "CHUNK_BYTES", 5 << 20)
    monkeypatch.setattr(bucket, "most_kept", 4 << 20, raising=False)
    path, content = as_path(f"{bucket.fresh()}/a b#?.bin"), hdf5.frames(1, 0, (2048, 1024, 3)).tobytes()
    rule = bucket.traffic.fail("lost", times=1, after=1 if "s3:" in bucket.root or "PUT" in lost else 0, match=lost)
    uploads.bucket_of(path).upload(path, content, over=uploads.ABSENT)
    assert (rule.hits, bucket.read(str(path))) == (1, content)
    assert sum(one.startswith("PUT") for one in changes(bucket)) >= 2


def test_parts_take_turns_where_the_disk_is_small(s3, monkeypatch):
    out, usage = as_path(s3.fresh()), shutil.disk_usage(".")
    destination, inside, most = BucketParts(Workspace("key", out, out / "state")), [], []

    class Counted(Unsteady):
        def write(self, file, advance):
            inside.append(self)
            s3.files(str(out))  # which takes a while
            most.append(len(inside))
            inside.pop()
            return super().write(file, advance)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=12))
    uploads.at_once(lambda _: destination.write(Counted(b"first"), bool), range(4))
    assert most == [1] * 4
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4))
    with pytest.raises(dr.DataError, match=r"needs about 5 B, and 4 B is free.*TMPDIR"):
        destination.write(Counted(b"first"), bool)


def test_an_upload_that_is_spoilt_on_its_way_is_not_stored(bucket, monkeypatch):
    path = as_path(f"{bucket.fresh()}/file")
    checked = s3_service._checked
    monkeypatch.setattr(s3_service, "_checked", lambda body: checked(body) | {"Body": b"spoilt"})
    with pytest.raises(dr.DataError, match=r"(?i)md5"):
        uploads.bucket_of(path).upload(
            path, b"spoilt" if "gs:" in bucket.root else b"intact", md5=uploads.md5_of(io.BytesIO(b"intact"))
        )
    assert not bucket.files(str(path))


def test_a_store_without_conditional_writes_is_written_to_all_the_same(s3):
    path = as_path(f"{s3.fresh()}/file")
    s3.traffic.fail(501, times=1, match="^PUT")
    uploads.bucket_of(path).upload(path, b"content", over=uploads.ABSENT)
    assert s3.read(str(path)) == b"content"


def test_an_upload_that_the_service_never_takes_is_given_up(s3, monkeypatch):
    path = as_path(f"{s3.fresh()}/file")
    uploads.bucket_of(path).head(path)  # connected, with the client's usual patience
    monkeypatch.setattr(retries, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(retries, "TRIES", 2)
    s3.traffic.fail("stall", match="^PUT")
    with pytest.raises(dr.DataError, match=r"2 tries failed \(no reply in time"):
        uploads.bucket_of(path).upload(path, b"content")


def test_an_upload_carries_no_checksum_but_its_md5(s3):
    """Over HTTPS, botocore would send its CRC in a chunked encoding that many stores do not know."""
    path, sent = as_path(f"{s3.fresh()}/file"), []
    uploads.bucket_of(path).head(path)
    events = services.service_for(path).fs.s3.meta.events
    events.register("before-send.s3.PutObject", note := lambda request, **_: sent.extend(request.headers))
    try:
        uploads.bucket_of(path).upload(path, b"content")
    finally:
        events.unregister("before-send.s3.PutObject", note)
    assert [name for name in map(str.lower, sent) if "checksum" in name or name == "content-md5"] == ["content-md5"]


def two_pieces(s3):
    place = as_path(s3.fresh())
    s3.write(f"{place}/first", bytes(5 << 20))
    s3.write(f"{place}/last", b"new")
    return place / "whole", [(place / "first", 5 << 20), (place / "last", 3)]


def test_a_join_asks_for_no_range_of_a_small_piece_and_outlasts_a_lost_reply(s3, monkeypatch):
    """Amazon's S3 refuses such a range, though SeaweedFS does not."""
    (path, pieces), ranges, ask = two_pieces(s3), [], s3_service.S3Bucket._ask
    monkeypatch.setattr(
        s3_service.S3Bucket,
        "_ask",
        lambda *given, **more: ranges.append(more.get("CopySourceRange")) or ask(*given, **more),
    )
    s3.traffic.fail("lost", times=1, match="^POST .*uploadId")
    uploads.bucket_of(path).join(path, pieces)
    assert s3.read(str(path)) == bytes(5 << 20) + b"new"
    assert not any(ranges)


@pytest.mark.parametrize("ending", [b"old", b"older"])
def test_a_cancelled_join_neither_passes_for_done_nor_costs_the_old_file(s3, monkeypatch, ending):
    (path, pieces), complete = two_pieces(s3), s3_service.S3Bucket._complete
    s3.write(str(path), old := bytes(5 << 20) + ending)

    def cancelled_first(self, path, upload, replies):
        s3.client.abort_multipart_upload(**s3._object(str(path)), UploadId=upload)
        return complete(self, path, upload, replies)

    monkeypatch.setattr(s3_service.S3Bucket, "_complete", cancelled_first)
    with pytest.raises(dr.DataError, match="Run the same call again"):
        uploads.bucket_of(path).join(path, pieces)
    assert s3.read(str(path)) == old


def test_a_half_copied_conversion_outlives_another_that_fails(s3, source, tmp_path, monkeypatch):
    out = f"{s3.fresh()}/out"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, s3, "/out/features.json")
        write(source, out, "rlds")
    assert "dataset_info.json" not in contents(s3, out)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, s3, "/output/dataset_info.json")
        write(dr.open(source)[:1], out, "rlds")
    monkeypatch.setattr(BucketParts, "write", lambda *_: pytest.fail("A finished part was written again."))
    write(source, out, "rlds")
    assert contents(s3, out) == local_contents(write(source, tmp_path / "out", "rlds"))


def test_what_a_killed_call_has_completed_is_not_free_for_another_format(s3, source, monkeypatch):
    out = f"{s3.fresh()}/out"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, s3, "/out/dataset_info.json")
        write(source, out, "rlds")
    before = contents(s3, out)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    with pytest.raises(FileExistsError, match="never replaced"):
        write(source, out, "lerobot-v2.1")
    assert "dataset_info.json" in before and contents(s3, out) == before


@pytest.mark.parametrize("bucket", ["gcs"], indirect=True)
@pytest.mark.parametrize("match", ["^GET .*alt=media", "^GET [^?]*$", "^POST .*upload", "rewriteTo", "^PUT", "^DELETE"])
def test_a_request_that_gcs_calls_cancelled_does_not_pass_for_done(bucket, source, tmp_path, match):
    rule = bucket.traffic.fail(499, times=2, match=match)
    write(source, f"{(place := bucket.fresh())}/out", "rlds")
    assert rule.hits and not [name for name in contents(bucket, place) if "unfinished" in name]
    assert contents(bucket, f"{place}/out") == local_contents(write(source, tmp_path / "out", "rlds"))
