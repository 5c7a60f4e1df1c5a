"""What is special to web servers and to the Hub."""

import numpy as np
import pytest

import demoreel as dr
from builders.packs import assert_same_dataset
from builders.remote_data import assert_same_epoch, frames
from builders.servers import hub as hub_server


def test_a_server_that_ignores_ranges_sends_each_file_once(web, large):
    web.ranges = False
    location = web.put(large("hdf5") / "demos.hdf5")
    assert_same_epoch(location, large("hdf5"))
    assert len(web.traffic.requests) <= 2  # one to learn that


@pytest.mark.parametrize("name", ["hdf5-file", "zarr-zip"])
def test_a_file_needs_no_index_page(web, small, name):
    web.index = False
    assert_same_dataset(dr.open(web.put(small(name))), dr.open(small(name)))


def test_a_folder_without_an_index_page_is_explained(web, small):
    web.index = False
    with pytest.raises((dr.DataError, FileNotFoundError), match=r"index|list"):
        dr.open(web.put(small("hdf5-folder")))


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
def test_either_validator_shows_a_change_on_a_server_that_ignores_conditions(web, large, validator):
    web.validators, web.conditions = [validator], False
    field = dr.open(location := web.put(large("long") / "demos.hdf5"))[0]["obs/camera"]
    web.write(location, (large("long", 1) / "demos.hdf5").read_bytes())
    with pytest.raises(dr.DataError, match="changed"):
        field[66]


def test_a_server_that_could_not_show_a_change_is_refused(web, small):
    web.validators = []
    with pytest.raises(dr.DataError, match="neither ETag nor Last-Modified"):
        dr.open(web.put(small("hdf5-file")))


def test_a_revision_chooses_the_commit(hub, large):
    location = hub.put(large("hdf5"))
    name, repository = location.rpartition("/")[0], hub.repository(location)
    repository.refs["v1.0"] = repository.refs["refs/pr/1"] = first = repository.refs["main"]
    hub.put(large("hdf5", 1), name)
    for revision, seed in (("", 1), ("@main", 1), ("@v1.0", 0), (f"@{first}", 0), ("@refs%2Fpr%2F1", 0)):
        assert np.array_equal(dr.open(f"{name}{revision}/data")[0]["obs/camera"][0], frames(seed)[0])
    with pytest.raises((dr.DataError, FileNotFoundError), match="v9"):
        dr.open(f"{name}@v9/data")


def test_a_repository_may_be_the_dataset(hub, small):
    local, location = small("lerobot-v3.0"), hub.fresh()
    for child in local.iterdir():
        hub.put(child, location)
    hub.write(f"{location}/.gitattributes", b"*.mp4 filter=lfs\n")
    assert_same_dataset(dr.open(location), dr.open(local))


def test_the_hub_is_asked_once_where_a_file_is_and_again_when_that_runs_out(hub, large, monkeypatch):
    data = dr.open(hub.put(large("long") / "demos.hdf5"))
    hub.traffic.forget()
    assert np.array_equal(data[0]["obs/camera"][66], frames(0)[66])
    assert hub.traffic.requests
    assert not [one for one in hub.traffic.requests if "/resolve/" in one.target]
    monkeypatch.setattr(hub_server, "SIGNATURE", "renewed")
    assert np.array_equal(data[0]["obs/camera"][30], frames(0)[30])
    assert 403 in [one.status for one in hub.traffic.requests]
