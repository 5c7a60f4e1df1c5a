"""What is special to web servers, to Google Cloud Storage and to the Hub."""

import json
from collections import Counter

import numpy as np
import pytest

import demoreel as dr
from builders.command_line import run
from builders.packs import assert_same_dataset
from builders.remote_data import assert_same_epoch, frames
from builders.servers import hub as hub_server
from builders.servers.server import Reply, serving
from builders.servers.traffic import Traffic
from demoreel.storage.locations import as_path
from demoreel.storage.remote import http_client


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


@pytest.mark.parametrize("name", ["hdf5", "pack"])
def test_each_file_on_the_hub_is_resolved_once_however_many_reads_start_together(hub, large, name):
    assert_same_epoch(hub.put(large(name)), large(name))
    resolves = Counter(one.target for one in hub.traffic.requests if "/resolve/" in one.target)
    assert set(resolves.values()) == {1}
    assert 403 not in [one.status for one in hub.traffic.requests]


def test_a_link_that_runs_out_is_renewed_once(hub, large, monkeypatch):
    camera = dr.open(hub.put(large("long") / "demos.hdf5"))[0]["obs/camera"]
    hub.traffic.forget()
    monkeypatch.setattr(hub_server, "SIGNATURE", "renewed")
    assert np.array_equal(camera[10:70:12], frames(0)[10:70:12])
    assert sum(one.status == 403 for one in hub.traffic.requests) > 1
    assert sum("/resolve/" in one.target for one in hub.traffic.requests) == 1


def published(hub, folder):
    """A repository that is this folder, and its commit. `main` has moved on since, to twice the rate."""
    location = hub.fresh()
    for child in folder.iterdir():
        hub.put(child, location)
    commit, info = hub.repository(location).refs["main"], json.loads(hub.read(f"{location}/meta/info.json"))
    hub.write(f"{location}/meta/info.json", json.dumps(info | {"fps": 2 * info["fps"]}).encode())
    return location, commit


@pytest.mark.parametrize(
    ("kind", "opened", "others"),
    [
        ("tags", "v3.0", ["v2.1", "v3.0.1", "v3.1", "v4.0"]),
        ("refs", "v3.0", []),
        ("tags", "v3.0.10", ["v3.0.9", "v2.1"]),
        ("tags", "v2.1", ["v2.0", "v1.6", "paper"]),
    ],
)
def test_a_lerobot_dataset_opens_at_the_version_that_lerobot_opens(hub, small, kind, opened, others):
    local = small("lerobot-v3.0")
    location, commit = published(hub, local)
    repository = hub.repository(location)
    getattr(repository, kind)[opened] = commit
    repository.tags |= dict.fromkeys(others, repository.refs["main"])
    assert_same_dataset(dr.open(location), dr.open(local))
    assert dr.open(location).fps == dr.open(local).fps
    assert dr.open(f"{location}@main").fps == 2 * dr.open(local).fps


def test_a_version_tag_means_nothing_in_a_repository_that_is_not_lerobots(hub, large):
    repository = hub.repository(location := hub.put(large("hdf5")))
    repository.tags["v3.0"] = repository.refs["main"]
    hub.put(large("hdf5", 1), location.rpartition("/")[0])
    assert np.array_equal(dr.open(location)[0]["obs/camera"][0], frames(1)[0])


def test_tags_that_cannot_be_listed_are_not_taken_for_none(hub, small):
    location, _ = published(hub, small("lerobot-v3.0"))
    hub.traffic.fail(503, match="/refs")
    with pytest.raises(dr.DataError, match="cannot be reached"):
        dr.open(location)


def test_info_names_the_revision(hub, small):
    location, commit = published(hub, small("lerobot-v3.0"))
    repository = hub.repository(location)
    repository.tags["v3.0"] = commit
    for asked, name, sha in (("", "v3.0", commit), ("@main", "main", repository.refs["main"])):
        assert f"{name} (commit {sha[:7]})" in run("info", location + asked).out
        about = run("info", location + asked, "--json").json
        assert (about["revision"], about["commit"]) == (name, sha)
    assert "revision" not in run("info", small("lerobot-v3.0")).out


@pytest.mark.parametrize("name", ["lerobot-v3.0", "hdf5-file", "rlds", "zarr-v2"])
@pytest.mark.parametrize("kind", ["gcs", "web"])
def test_files_stored_with_a_content_encoding_are_read_as_their_content(request, small, kind, name):
    store = request.getfixturevalue(kind)
    store.gzip(location := store.put(small(name)))
    assert_same_dataset(dr.open(location), dr.open(small(name)))


@pytest.mark.parametrize("kind", ["gcs", "web"])
def test_an_encoded_file_is_read_at_any_offset_and_only_as_it_was_listed(request, monkeypatch, kind):
    store, content = request.getfixturevalue(kind), np.arange(200_000).tobytes()
    paths = [as_path(store.fresh()) for _ in range(3)]
    for path in paths:
        store.write(str(path), content)
        store.gzip(str(path))
        assert path.is_file()
    with paths[0].open() as file:
        file.seek(1_000_000)
        assert file.read() == content[1_000_000:]
    store.write(str(paths[1]), b"other")
    with pytest.raises(dr.DataError, match="changed"):
        paths[1].read_bytes()
    monkeypatch.setattr(http_client, "LARGEST_WITHOUT_RANGES", len(content) - 1)
    with pytest.raises(dr.DataError, match=r"Content-Encoding.*Store it without"):
        paths[2].read_bytes()


@pytest.mark.parametrize("is_exempt", [False, True])
def test_google_storage_is_reached_through_the_proxy(gcs, small, monkeypatch, reconnected, is_exempt):
    location, through = gcs.put(small("rlds")), Traffic()
    with serving(gcs.answer, through) as proxy:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1" if is_exempt else "")
        monkeypatch.setenv("http_proxy", proxy)
        assert_same_dataset(dr.open(location), dr.open(small("rlds")))
    assert (bool(gcs.traffic.requests), bool(through.requests)) == (is_exempt, not is_exempt)


def test_s3_is_reached_through_the_proxy(s3, monkeypatch, reconnected):
    through = Traffic()
    with serving(lambda request: Reply(403), through) as proxy:
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("http_proxy", proxy)
        with pytest.raises(dr.DataError, match="closed to you"):
            dr.open(s3.fresh())
    assert through.requests
    assert not s3.traffic.requests
