"""A writer whose lock another process has taken stops, and leaves the output to that process."""

import itertools
import threading

import pytest

import demoreel as dr
from builders import hdf5
from builders.buckets import bucket, contents, local_contents, write  # noqa: F401  (a fixture)
from demoreel.output import lease, parts
from demoreel.output.bucket import BucketDestination, BucketParts
from demoreel.output.progress import Report
from demoreel.storage.locations import as_path
from demoreel.storage.remote import uploads

# ruff: noqa: F811
QUIET = Report("", quiet=True)


@pytest.fixture
def source(tmp_path):
    return hdf5.robomimic(tmp_path / "in" / "demo.hdf5")


@pytest.fixture
def stalled(monkeypatch):
    """The writer renews nothing by itself, and each look finds that it has not for long."""
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 250)
    monkeypatch.setattr(parts, "_MAX_THREADS", 1)
    monkeypatch.setattr(uploads, "_REQUESTS_AT_ONCE", 1)
    return lambda: monkeypatch.setattr(lease, "SECONDS_TRUSTED", -1, raising=False)


def take_over(store, place):
    (lock,) = [file for file in store.files(place) if file.endswith(".demoreel.lock")]
    store.write(lock, b"another process")
    return contents(store, place)


@pytest.mark.parametrize(
    ("to", "owner", "method", "after"),
    [
        ("pack", BucketDestination, "begin", 0),
        ("pack", BucketParts, "write", 0),
        ("lerobot-v2.1", BucketParts, "write", 0),
        ("rlds", BucketDestination, "write", 0),
        ("rlds", BucketDestination, "add", 0),
        ("rlds", uploads.Bucket, "join", 0),
        ("rlds", uploads.Bucket, "join", 2),
        ("hdf5", BucketDestination, "write", 1),
        ("hdf5", uploads.Bucket, "join", 0),
    ],
)
def test_nothing_is_written_or_deleted_after_a_takeover(bucket, source, monkeypatch, stalled, to, owner, method, after):
    place, original, calls, taken = bucket.fresh(), getattr(owner, method), itertools.count(), []

    def then_taken_over(*given):
        result = original(*given)
        if next(calls) == after:
            taken.append(take_over(bucket, place))
            stalled()
        return result

    monkeypatch.setattr(owner, method, then_taken_over)
    with pytest.raises(dr.DataError, match="Another process has taken over"):
        write(source, f"{place}/out", to)
    assert [contents(bucket, place)] == taken


def test_a_takeover_that_a_renewal_finds_stops_the_part_in_work(bucket, source, tmp_path, monkeypatch):
    place, found, confirm, original = bucket.fresh(), threading.Event(), lease.Lease.confirm, BucketParts.write

    def noting(self):
        try:
            confirm(self)
        except dr.DataError:
            found.set()
            raise

    def taken_over_first(*given):
        while not found.is_set():  # a renewal that is under way may write over it
            bucket.write(f"{place}/.demoreel.lock", b"another process")
            found.wait(1)
        return original(*given)

    with monkeypatch.context() as patch, pytest.raises(dr.DataError, match="Another process has taken over"):
        patch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.05)
        patch.setattr(parts, "_MAX_THREADS", 1)
        patch.setattr(lease.Lease, "confirm", noting)
        patch.setattr(BucketParts, "write", taken_over_first)
        write(source, place, "pack")
    assert sorted(name.rpartition("/")[2] for name in contents(bucket, place)) == [".demoreel.lock", "begun"]
    monkeypatch.setattr(lease, "SECONDS_UNTIL_ABANDONED", 0)
    write(source, place, "pack")
    assert contents(bucket, place) == local_contents(write(source, tmp_path / "out", "pack"))


def test_an_error_that_follows_from_a_takeover_names_it(bucket, stalled):
    out = as_path(place := bucket.fresh())
    with (
        pytest.raises(dr.DataError, match="has taken over"),
        lease.Lease(out / ".demoreel.lock", out).held(bool, QUIET),
    ):
        take_over(bucket, place)
        raise dr.DataError("A part is gone.")


def test_a_join_that_is_taken_over_is_not_completed_and_leaves_no_upload(s3, monkeypatch, stalled):
    out, (first, last) = as_path(place := s3.fresh()), (bytes(5 << 20), b"new")
    s3.write(f"{place}/first", first)
    s3.write(f"{place}/last", last)

    def then_taken_over(request, items):
        replies = list(map(request, items))
        take_over(s3, place)
        stalled()
        return replies

    monkeypatch.setattr("demoreel.storage.remote.s3.at_once", then_taken_over)
    holding = lease.Lease(out / ".demoreel.lock", out).held(bool, QUIET)
    with pytest.raises(dr.DataError, match="has taken over"), holding as held:
        held.bucket.join(out / "whole", [(out / "first", len(first)), (out / "last", len(last))])
    address = s3._object(f"{place}/whole")
    assert "whole" not in contents(s3, place)
    assert not s3.client.list_multipart_uploads(Bucket=address["Bucket"], Prefix=address["Key"]).get("Uploads")
