"""A failing network, or a dataset that is replaced, ends in the right values or a clear error."""

import pickle
import warnings

import numpy as np
import pytest

import demoreel as dr
from builders.command_line import run
from builders.every_format import BUILDERS, files_in, readable_values
from builders.packs import assert_same_dataset
from builders.remote_data import WRITERS, assert_same_epoch, camera, epoch, frames, samples
from demoreel.storage.remote import retries

PASSING = [500, 503, 429, "drop", "short", "trimmed"]


@pytest.fixture
def impatient(monkeypatch, reconnected):
    monkeypatch.setattr(retries, "SILENT_SECONDS", 1)


def test_an_epoch_outlasts_faults_in_its_reads(store, large):
    location = store.put(large("long"))
    faults = enumerate([*PASSING, "whole"])  # in two runs, so that no read comes near its last try
    rules = [store.traffic.fail(fault, times=1, ranged=True, after=1 + number // 4) for number, fault in faults]
    assert_same_epoch(location, large("long"))
    assert all(rule.hits for rule in rules)


@pytest.mark.parametrize("name", ["lerobot-v2.1", "zarr-v2"])
def test_a_fault_in_a_listing_is_not_taken_for_an_absent_file(store, small, name):
    """Zarr reads an absent chunk as zeros."""
    location = store.put(small(name))
    faults = enumerate([503, "drop", "short"])
    rules = [store.traffic.fail(fault, times=2, share=0.4, seed=seed + 1) for seed, fault in faults]
    assert_same_dataset(dr.open(location), dr.open(small(name)))
    assert all(rule.hits for rule in rules)


def test_a_silent_read_is_given_up_and_tried_again(store, large, impatient):
    data = dr.open(store.put(large("long")))
    for fault in ("stall", "stall-body"):
        store.traffic.fail(fault, times=1, ranged=True)
    assert np.array_equal(data[0]["obs/camera"][:], frames(0))
    assert store.traffic.stalled == 2  # so it was the client that gave up


def test_a_silent_listing_is_given_up_and_tried_again(store, small, impatient):
    location = store.put(small("rlds"))
    store.traffic.fail("stall", times=1, match=r"list-type|/o\?|/tree/|/$")
    assert len(dr.open(location)) == 4
    assert store.traffic.stalled == 1


def test_a_lasting_fault_names_the_file_and_is_not_remembered(store, large):
    data = dr.open(location := store.put(large("long")))
    for fault in [*PASSING, 403]:
        rule = store.traffic.fail(fault, ranged=True)
        with pytest.raises(dr.DataError, match="closed to you" if fault == 403 else "cannot be reached") as raised:
            data[0]["obs/camera"][66]
        assert f"{location}/demos.hdf5" in str(raised.value)
        assert rule.hits <= 4 * retries.TRIES, fault  # no client multiplies the tries by its own
        store.traffic.heal()
    assert np.array_equal(data[0]["obs/camera"][66], frames(0)[66])


def test_a_listing_that_keeps_failing_is_tried_a_bounded_number_of_times(store, small):
    location = store.put(small("rlds"))
    rule = store.traffic.fail(503, times=3 * retries.TRIES, match=r"list-type|/o\?|/tree/|/$")
    outcome = run("info", location)
    assert outcome.status == 2
    assert "cannot be reached" in outcome.err
    assert rule.hits <= 2 * retries.TRIES


@pytest.mark.parametrize("name", BUILDERS)
def test_an_outage_at_any_moment_leaves_no_wrong_value_and_no_trace(web, small, name, monkeypatch):
    monkeypatch.setattr(retries, "TRIES", 1)
    want = readable_values(small(name))
    readable_values(web.put(small(name)))
    count = len(web.traffic.requests)
    for moment in sorted({*np.linspace(1, count - 1, 3, dtype=int).tolist()}):
        location = web.put(small(name))
        web.traffic.fail(503, after=moment)
        assert readable_values(location).items() <= want.items()
        web.traffic.heal()
        assert readable_values(location) == want


@pytest.mark.parametrize("name", ["lerobot-v3.0", "rlds", "hdf5-folder", "scenes", "zarr-v2", "ros2-mcap", "pack"])
def test_an_outage_is_not_packed_as_damage(web, small, name, tmp_path, monkeypatch):
    """A pack leaves out what its source lacks. A file that could not be fetched is not lacking."""
    monkeypatch.setattr(retries, "TRIES", 1)
    largest = max(files_in(small(name)), key=lambda file: file.stat().st_size)
    location = web.put(small(name))
    rule = web.traffic.fail(503, match=f"/{largest.relative_to(small(name)).as_posix()}$", after=1)
    outcome = run("pack", location, tmp_path / "out")
    assert rule.hits
    assert outcome.status == 2, outcome.err
    assert "cannot be reached" in outcome.err
    assert not (tmp_path / "out").exists()


def replace(store, location, folder):
    store.put(folder, location.rpartition("/")[0])


@pytest.mark.parametrize(
    ("kind", "name"), [*(("web", name) for name in WRITERS), *((kind, "pack") for kind in ("s3", "gcs", "hub"))]
)
def test_a_dataset_replaced_in_mid_epoch_gives_no_new_value(request, large, kind, name):
    store = request.getfixturevalue(kind)
    location = store.put(large(name))
    batches = zip(epoch(location), epoch(large(name)), strict=True)
    assert np.array_equal(*next(batches))
    replace(store, location, large(name, 1))
    try:
        for got, want in batches:
            assert np.array_equal(got, want)
    except dr.DataError as error:
        assert "changed" in str(error)
        assert location in str(error)
    assert_same_epoch(location, large(name, 1))


@pytest.mark.parametrize("change", ["equal size", "shorter", "deleted"])
def test_an_unread_part_of_a_replaced_object_is_refused(store, large, change):
    """Except on the Hub, which still has the commit that was opened."""
    old, new = (large("long", seed).joinpath("demos.hdf5").read_bytes() for seed in (0, 1))
    assert len(old) == len(new)
    location = store.put(large("long") / "demos.hdf5")
    field = dr.open(location)[0]["obs/camera"]
    if change == "deleted":
        store.delete(location)
    else:
        store.write(location, new if change == "equal size" else new[:1000])
    if location.startswith("hf:"):
        assert np.array_equal(field[66], frames(0)[66])
    else:
        with pytest.raises(dr.DataError, match="changed") as raised:
            field[66]
        assert location in str(raised.value)


@pytest.mark.parametrize("name", WRITERS)
def test_opening_the_new_version_does_not_change_what_the_old_one_gives(web, large, name):
    old = dr.open(location := web.put(large(name)))
    replace(web, location, large(name, 1))
    assert_same_epoch(location, large(name, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dr.DataWarning)
        try:
            assert np.array_equal(old[5][camera(old)][6], frames(0)[66])
        except dr.DataError as error:
            assert "changed" in str(error)


@pytest.mark.parametrize(("kind", "name"), [*(("web", name) for name in WRITERS), ("hub", "hdf5")])
def test_a_worker_never_reads_another_version_than_its_parent(request, large, kind, name):
    """A spawned worker is sent a pickle, and opens the dataset again."""
    store = request.getfixturevalue(kind)
    sent = pickle.dumps(samples(location := store.put(large(name))))
    replace(store, location, large(name, 1))
    try:
        assert np.array_equal(pickle.loads(sent)[66]["frame"], frames(0)[66])
    except dr.DataError as error:
        assert "changed" in str(error)


@pytest.mark.parametrize("match", [r"/o\?", "/o/.*json$|/o/[^?]*$", "alt=media"], ids=["listing", "info", "read"])
def test_a_request_that_gcs_calls_cancelled_is_tried_again(gcs, small, match):
    location = gcs.put(small("rlds"))
    rule = gcs.traffic.fail(499, times=2, match=match)
    assert_same_dataset(dr.open(location), dr.open(small("rlds")))
    assert rule.hits


@pytest.mark.parametrize("status", [202, 299, 300, 308, 399, 418, 499, 599])
@pytest.mark.parametrize("match", ["", "alt=media"], ids=["listing", "read"])
def test_any_other_status_from_gcs_is_named(gcs, small, status, match):
    location = gcs.put(small("rlds"))
    gcs.traffic.fail(status, match=match)
    with pytest.raises(dr.DataError, match=f"cannot be (reached|used).*HTTP {status}"):
        dr.open(location)
