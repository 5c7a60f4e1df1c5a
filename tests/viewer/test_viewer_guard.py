"""These call the application directly: nothing listens."""

import socket

import pytest

from builders import episodes
from builders.viewer import client
from demoreel.viewer.guard import Guard

ROUTES = ["/", "/static/main.js", "/api/dataset", "/api/episode/0/frames?field=0&step=0&count=1", "/nowhere"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return episodes.arm(tmp_path_factory.mktemp("guard"))


@pytest.mark.parametrize("host", ["localhost", "localhost:9000", "127.0.0.1:8642", "[::1]:8642", "LOCALHOST:1"])
def test_loopback_is_served_on_any_port_that_a_tunnel_gives_it(data, host):
    assert client(data).get("/api/dataset", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1", "a@localhost", ""]
)
def test_a_foreign_host_is_refused_everywhere(data, host):
    viewer = client(data)
    assert {viewer.get(route, environ_overrides={"HTTP_HOST": host}).status_code for route in ROUTES} == {403}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:9000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_another_page_can_neither_read_nor_mark(data, headers):
    viewer, marks = client(data), data.path.with_name("marks.json")
    assert {viewer.get(route, headers=headers).status_code for route in ROUTES} == {403}
    mark = {"file": str(marks), "id": "demo_0", "change": {"verdict": "drop"}}
    assert viewer.put("/api/episode/0/mark", json=mark, headers=headers).status_code == 403
    assert not marks.exists()


def test_a_link_from_elsewhere_opens_a_page_and_nothing_else(data):
    viewer, link = client(data), {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    with viewer.get("/episode?id=demo_0", headers=link) as page:
        assert page.status_code == 200
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert viewer.get("/api/dataset", headers=link).status_code == 403
    assert viewer.get("/api/dataset", headers={"Origin": "http://localhost"}).status_code == 200


def test_every_viewer_has_a_token_of_its_own():
    addresses = ("127.0.0.1", "127.0.0.1", "::1", "0.0.0.0", "::", "192.0.2.1")
    tokens = {Guard.for_listening(address, address).token for address in addresses}
    assert len(tokens) == 6
    assert min(map(len, tokens)) >= 32


def test_a_browsers_cookie_opens_the_pages_and_no_data(data):
    guard = Guard.for_listening("127.0.0.1", "127.0.0.1")
    viewer = client(data, guard=guard)
    entered = viewer.get(f"/?token={guard.token}", headers={"Accept": "text/html,*/*"})
    assert (entered.location, guard.token in entered.headers["Set-Cookie"]) == (f"/#token={guard.token}", False)
    assert [viewer.get(route, buffered=True).status_code for route in ROUTES] == [200, 200, 403, 403, 403]


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_the_token_becomes_a_cookie_and_leaves_the_address(data, address):
    guard = Guard.for_listening(address, address)
    viewer, marks = client(data, guard=guard), data.path.with_name("marks.json")
    mark = {"file": str(marks), "id": "demo_0", "change": {"verdict": "drop"}}
    assert (viewer.put("/api/episode/0/mark", json=mark).status_code, marks.exists()) == (403, False)
    assert {viewer.get(route).status_code for route in [*ROUTES, "/?token=", "/?token=wrong", "/?token=é"]} == {403}
    entered = viewer.get(f"/episode?id=demo_1&token={guard.token}")
    assert (entered.status_code, entered.location) == (302, "/episode?id=demo_1")
    assert "HttpOnly" in entered.headers["Set-Cookie"]
    assert viewer.get("/api/dataset").status_code == 200


def test_beyond_loopback_only_names_of_this_machine_are_served(data):
    guard = Guard.for_listening("0.0.0.0", "0.0.0.0")
    viewer = client(data, guard=guard)
    hosts = ["192.0.2.1:8642", socket.gethostname(), "other.example"]
    statuses = [viewer.get(f"/?token={guard.token}", headers={"Host": host}).status_code for host in hosts]
    assert statuses == [302, 302, 403]


@pytest.mark.parametrize("path", ["/static/../routes.py", "/static/%2e%2e/routes.py", "/static/..%5croutes.py"])
def test_no_file_is_served_but_the_pages_own(data, path):
    viewer = client(data)
    for route in (path, f"/static/{data.path}", str(data.path), f"/{data.path.name}"):
        assert viewer.get(route, follow_redirects=True).status_code == 404
