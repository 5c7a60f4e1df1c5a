"""Every command takes a remote location, and says what it would say of a local copy."""

import json
import subprocess
import sys
import urllib.request

import pytest

import demoreel as dr
from builders import viewer
from builders.command_line import run
from builders.every_format import BUILDERS
from builders.packs import assert_same_dataset

LOOKING = [["info"], ["tree"], ["timeline", "--field", "task"], ["check", "--deep"], ["stats", "--images"], ["sample"]]


def assert_same_report(command, location, local):
    got, want = (run(command[0], path, *command[1:], "--json") for path in (location, local))
    assert want.status in (0, 1), want.err
    assert got.status == want.status, got.err
    report = json.loads(got.out.replace(location, str(local)))
    if command == ["info"] and location.startswith("hf://"):  # only the Hub has revisions
        assert (report["revision"], len(report["commit"])) == ("main", 40)
        report |= {"revision": None, "commit": None}
    assert report == want.json


@pytest.mark.parametrize("name", BUILDERS)
def test_looking_at_every_format(web, small, name):
    location = web.put(small(name))
    for command in LOOKING:
        assert_same_report(command, location, small(name))


def test_looking_through_every_service(store, small):
    location = store.put(local := small("lerobot-v3.0"))
    for command in LOOKING:
        assert_same_report(command, location, local)
        assert run(command[0], location, *command[1:]).status == 0
    assert run("diff", location, local).status == run("diff", local, location).status == 0


def test_the_code_that_info_suggests_runs(store, small):
    location = store.put(small("rlds"))
    code = run("info", location, "--json").json["code"]
    assert location in code
    store.traffic.forget()
    exec(code, {})
    assert store.traffic.requests


@pytest.mark.parametrize("name", BUILDERS)
def test_packing_every_format(web, small, name, tmp_path):
    for source, out in ((web.put(small(name)), "remote"), (small(name), "local")):
        outcome = run("pack", source, tmp_path / out)
        assert outcome.status == 0, outcome.err
    assert_same_dataset(dr.open(tmp_path / "remote"), dr.open(tmp_path / "local"))


@pytest.mark.parametrize("target", ["lerobot", "rlds", "hdf5"])
def test_converting(web, small, target, tmp_path):
    out = tmp_path / ("out.hdf5" if target == "hdf5" else "out")
    outcome = run("convert", web.put(small("lerobot-v3.0")), out, "--to", target)
    assert outcome.status == 0, outcome.err
    assert run("diff", small("lerobot-v3.0"), out, "--field", "action" + "=actions" * (target == "hdf5")).status == 0


def test_drawing(web, small, tmp_path):
    for source, name in ((web.put(small("lerobot-v3.0")), "remote"), (small("lerobot-v3.0"), "local")):
        assert run("export", source, tmp_path / f"{name}.gif").status == 0
        assert run("sample", source, "--out", tmp_path / f"{name}.png").status == 0
    for suffix in ("gif", "png"):
        assert (tmp_path / f"remote.{suffix}").read_bytes() == (tmp_path / f"local.{suffix}").read_bytes()


def test_an_index_of_a_remote_dataset_serves_another_machine(web, small, tmp_path, monkeypatch):
    location = web.put(small("rlds"))
    outcome = run("index", location, "--export", tmp_path / "shared.index")
    assert outcome.status == 0, outcome.err
    monkeypatch.setenv("DEMOREEL_CACHE", str(tmp_path / "another"))
    assert run("index", location, "--import", tmp_path / "shared.index").status == 0
    web.traffic.forget()
    assert dr.open(location)[3]["action"][:].tolist() == dr.open(small("rlds"))[3]["action"][:].tolist()
    assert not [one for one in web.traffic.requests if "tfrecord" in one.target and one.bytes > 1]


def test_bench(web, small):
    outcome = run("bench", web.put(small("rlds")), "--seconds", 0.1, "--batch-size", 2, "--json")
    assert outcome.status == 0, outcome.err
    assert outcome.json["samples"] > 0


def test_view(web, small, tmp_path):
    location = web.with_password(web.put(small("lerobot-v3.0")))
    with (
        viewer.running(location, "--no-browser", "--marks", tmp_path / "marks.json") as running,
        urllib.request.urlopen(running.at("/api/dataset"), timeout=60) as reply,
    ):
        text = reply.read().decode()
    assert web.root in text
    assert not any(secret in text for secret in web.secrets)


def test_cache_lists_a_remote_dataset_and_clears_it(web, large, cache):
    assert run("check", location := web.put(large("hdf5")), "--deep").status == 0
    listed = run("cache", "--json").json
    assert any(dataset["path"].startswith(location) for dataset in listed["datasets"])
    assert listed["remote_bytes"] > 4_000_000
    assert run("cache", "clear").status == 0
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) < 1000


@pytest.mark.parametrize(
    ("kind", "package", "extra"),
    [("s3", "s3fs", "s3"), ("gcs", "gcsfs", "gcs"), ("hub", "huggingface_hub", "hub"), ("web", "fsspec", "remote")],
)
def test_a_missing_client_is_met_with_its_install_command(request, kind, package, extra):
    script = f"import sys; sys.modules[{package!r}] = None; from demoreel.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "info", request.getfixturevalue(kind).fresh()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert f"pip install 'demoreel[{extra}]'" in done.stderr
    assert "Traceback" not in done.stderr


def test_local_data_loads_no_client(small):
    script = (
        "import sys, demoreel as dr; dr.open(sys.argv[1])[0]['action'][:];"
        "print([name for name in ('fsspec', 'aiohttp', 'demoreel.storage.remote') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script, small("rlds")], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "[]", done.stderr
