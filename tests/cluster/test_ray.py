"""Runs the cases beside this file, which share one cluster, in a process that is kept off the network."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import demoreel as dr
from builders import rlds
from builders.command_line import run
from builders.ray_cluster import run_isolated
from demoreel.cli.arguments import with_optional_values
from demoreel.cluster.connecting import connect

_SECONDS = 780


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: pip install 'demoreel[ray]'")
@pytest.mark.skipif(sys.platform != "linux", reason="the two-node cluster needs Linux")
@pytest.mark.timeout(_SECONDS + 200)
def test_on_a_cluster_of_two_nodes(tmp_path):
    cases = Path(__file__).with_name("on_two_nodes.py")
    options = [f"--basetemp={tmp_path}", "-p", "no:cacheprovider", "-v", "--maxfail=3", "--durations=5"]
    status, output = run_isolated([sys.executable, "-m", "pytest", str(cases), *options], _SECONDS)

    print(output)
    assert status == 0, output[-20_000:]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("pack a b --ray", "pack a b --ray="),
        ("pack --ray a b", "pack --ray= a b"),
        ("pack --ray s3://bucket/a:1 b", "pack --ray= s3://bucket/a:1 b"),
        ("pack a b --ray --json", "pack a b --ray= --json"),
        ("pack --ray head:6379 a b", "pack --ray head:6379 a b"),
        ("pack --ray ray://head:10001 a b", "pack --ray ray://head:10001 a b"),
        ("pack --ray auto a b", "pack --ray auto a b"),
        ("check -- --ray", "check -- --ray"),
    ],
)
def test_the_address_may_be_left_out(typed, meant):
    assert with_optional_values(typed.split()) == meant.split()


def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    rlds.write_toy(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = run("stats", tmp_path, "--ray")

    assert (outcome.status, outcome.err) == (2, "error: Work on a cluster needs ray: pip install 'demoreel[ray]'\n")


@pytest.mark.parametrize("address", ["head", "head:99999", "http://head:8265", 6379])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"), dr.on_ray(address):
        pass


def test_an_address_at_which_nothing_listens_fails_at_once(tmp_path, monkeypatch):
    rlds.write_toy(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=bool))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        outcome = run("check", tmp_path, "--ray", address := f"127.0.0.1:{ours.getsockname()[1]}")

    assert outcome.status == 2
    assert outcome.err.startswith(f"error: Ray cannot be reached at {address}: ")


def test_usage_reports_are_off_before_ray_starts(monkeypatch):
    seen = []
    ray = SimpleNamespace(is_initialized=bool, init=lambda *_, **__: seen.append(dict(os.environ)))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(os, "environ", {})
    connect(None)

    assert seen == [{"RAY_USAGE_STATS_ENABLED": "0"}]


def test_local_work_does_not_import_ray(tmp_path):
    rlds.write_toy(source := tmp_path / "source")
    script = "import sys, demoreel as dr; dr.on_ray, dr.ray_dataset; dr.check(dr.pack(*sys.argv[1:])); "
    script += "dr.stats(sys.argv[1]); sys.exit('ray' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", script, source, tmp_path / "out"], check=True, stdin=subprocess.DEVNULL, timeout=200
    )
