"""A dataset on a server. Its pages are in test_viewer_in_browser.py."""

import json

import pytest

import demoreel as dr
from builders import episodes, lerobot
from builders.viewer import client_of, until
from demoreel.dataset.view import view_of
from demoreel.viewer.marking import MarksFile
from demoreel.viewer.state import ViewerState


@pytest.fixture(autouse=True)
def _own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "user" / name)


def viewer_of(location):
    data = dr.open(location)
    viewed = ViewerState(view_of(data), str(location), {}, MarksFile(view_of(data)))
    return client_of(viewed), viewed


def answers(viewer, viewed):
    camera = next(number for number, field in enumerate(viewed.data.fields.values()) if field.kind == "image")
    until(lambda: viewer.get("/api/findings").json["done"])
    routes = ["dataset", "tree", "findings", "histograms", f"episode?id={viewed.ids[1]}", "episode/1/bands"]
    routes += [f"episode/1/frames?field={camera}&step=1&count=3", "episode/1/sample?step=2"]
    found = {route.partition("?")[0].rpartition("/")[2]: viewer.get(f"/api/{route}") for route in routes}
    assert [answer.text for answer in found.values() if answer.status_code != 200] == []
    return found


def test_every_store_shows_what_the_local_copy_does(store, tmp_path):
    root = lerobot.Built(tmp_path / "data").root
    location = store.put(root)
    remote, local = answers(*viewer_of(location)), answers(*viewer_of(root))
    for name in ("findings", "histograms", "bands", "frames", "sample"):
        assert remote[name].data.replace(location.encode(), bytes(root)) == local[name].data
    assert remote["dataset"].json["name"] == remote["episode"].json["dataset"] == "data"
    assert lerobot.CAMERA in remote["tree"].text


def test_a_dataset_that_opens_unindexed_is_shown_whole(web, tmp_path, monkeypatch):
    monkeypatch.setattr("demoreel.formats.lerobot.reader.COSTLY_BYTES", 0)
    location = web.put(lerobot.Built(tmp_path / "data").root)
    assert view_of(dr.open(location)).declared is not None
    found = answers(*viewer_of(location))
    assert (found["dataset"].json["about"]["steps"], found["dataset"].json["lengths"]) == (12, [3, 4, 5])
    assert found["findings"].json["problem"] is None


@pytest.mark.parametrize("way", ["with_password", "with_signature"])
def test_no_secret_reaches_a_page_or_the_marks(web, tmp_path, way):
    location = getattr(web, way)(web.put(episodes.arm(tmp_path).path))
    viewer, viewed = viewer_of(location)
    found = answers(viewer, viewed)
    assert (found["dataset"].json["name"], found["findings"].json["problem"]) == ("data.hdf5", None)
    seen = viewer.get("/api/episode/1/mark").json
    mark = {"file": str(viewed.marks.path), "id": "demo_1", "seen": seen, "change": {"verdict": "drop"}}
    assert viewer.put("/api/episode/1/mark", json=mark).status_code == 200
    everything = b"".join([viewed.marks.path.read_bytes(), *(answer.data for answer in found.values())])
    assert web.secrets
    assert [secret for secret in web.secrets if secret.encode() in everything] == []
    assert list(json.loads(viewed.marks.path.read_text())["episodes"]) == ["demo_1"]
    assert [episode.id for episode in dr.open(location).select(viewed.marks.path)] == ["demo_0", "demo_2"]


def test_each_location_keeps_its_own_marks_on_this_machine(web, tmp_path):
    first, second = (web.put(episodes.arm(tmp_path).path) for _ in range(2))
    paths = [MarksFile(view_of(dr.open(place))).path for place in (second, first)]
    paths.append(MarksFile(view_of(dr.open(web.with_password(first)))).path)
    assert {path.parent for path in paths} == {tmp_path / "user/demoreel/marks"}
    assert paths[0] != paths[1] == paths[2]
