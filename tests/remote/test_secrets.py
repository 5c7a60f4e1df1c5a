"""Credentials open the door, and are never shown or stored."""

import traceback

import pytest

import demoreel as dr
from builders.command_line import run
from builders.every_format import files_in
from builders.packs import assert_same_dataset
from builders.servers.web import PASSWORD


@pytest.fixture(params=["s3", "hub", "password", "signature"])
def guarded(request):
    """A store, and a function that uploads to it and gives the location as its user would type it."""
    if request.param in ("s3", "hub"):
        return (store := request.getfixturevalue(request.param)), store.put
    web = request.getfixturevalue("web")
    return web, lambda path: getattr(web, f"with_{request.param}")(web.put(path))


def assert_hidden(store, *texts):
    for text in texts:
        assert not [secret for secret in store.secrets if secret in text], text[:3000]


def test_no_output_or_stored_file_holds_a_secret(guarded, small, cache, tmp_path):
    store, put = guarded
    location = put(small("lerobot-v3.0"))
    commands = [
        *([name, location, *flags] for name in ("info", "tree", "timeline", "check") for flags in ([], ["--json"])),
        ["sample", location, "--out", tmp_path / "sample.png"],
        ["stats", location, "--out", tmp_path / "stats.json"],
        ["bench", location, "--seconds", 0.1, "--batch-size", 2],
        ["diff", location, location],
        ["diff", location, location, "--json"],
        ["export", location, tmp_path / "episode.gif"],
        ["pack", location, tmp_path / "pack"],
        ["pack", location, location, tmp_path / "merged", "--json"],
        ["convert", location, tmp_path / "converted", "--to", "lerobot"],
        ["convert", location, tmp_path / "converted.hdf5", "--to", "hdf5", "--json"],
        ["index", location, "--export", tmp_path / "shared.index"],
        ["cache"],
    ]
    for command in commands:
        outcome = run(*command)
        assert outcome.status == 0, (command, outcome.err)
        assert_hidden(store, outcome.out, outcome.err)
    data = dr.open(location)
    loader = dr.Loader(samples := dr.Samples(data, {"action": dr.Window("action")}), 2)
    samples.recipe.save(tmp_path / "recipe.json")
    assert_hidden(store, repr(data), repr(data[0]), repr(data.path), data._repr_html_(), str(loader.state_dict()))
    for file in files_in(cache) + files_in(tmp_path):
        assert_hidden(store, str(file), file.read_bytes().decode("latin-1"))
    outcome = run("cache", "clear", location)
    assert_hidden(store, outcome.out, outcome.err)


@pytest.mark.parametrize("fault", [400, 403, 503, "drop", "short", "whole"])
def test_no_error_or_log_holds_a_secret(guarded, large, fault, caplog, capfd):
    store, put = guarded
    field = dr.open(put(large("long") / "demos.hdf5"))[0]["obs/camera"]
    store.traffic.fail(fault, match="Signature" if store.root.startswith("hf:") else "")
    with pytest.raises(dr.DataError) as raised:
        field[66]
    assert_hidden(store, "".join(traceback.format_exception(raised.value)), caplog.text, *capfd.readouterr())
    error = raised.value
    while error is not None:  # which a reporter of errors may walk, whatever a traceback shows
        assert_hidden(store, repr(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("guard", ["password", "signature"])
def test_no_complaint_about_a_command_holds_a_secret(web, small, guard, tmp_path):
    with_secret = getattr(web, f"with_{guard}")
    web.write(f"{(other := web.fresh())}/notes.txt", b"no dataset")
    sound = with_secret(web.put(small("rlds")))
    mistakes = [
        *([name, with_secret(wrong)] for name in ("info", "tree", "check") for wrong in (web.fresh(), f"{other}/x.h5")),
        ["info", with_secret(other)],
        ["info", sound, "--split", "absent"],
        ["info", sound, "--format", "zarr"],
        ["info", sound, sound],
        ["info", sound.replace("http:", "htp:")],
        ["pack", small("rlds"), sound],
        ["stats", small("rlds"), "--out", sound],
        ["export", small("rlds"), with_secret(f"{other}/out.gif")],
        ["sample", sound, "--recipe", with_secret(f"{other}/recipe.json")],
    ]
    leaks = []
    for command in mistakes:
        outcome = run(*command)
        assert outcome.status in (1, 2), command
        leaks += [outcome.err for secret in web.secrets if secret in outcome.out + outcome.err]
    assert not leaks


def test_a_password_goes_only_to_the_location_it_came_with(web, small):
    first, second = web.put(small("rlds")), web.put(small("rlds"))
    assert len(dr.open(web.with_password(first))) == 4
    with pytest.raises(dr.DataError, match="closed to you"):
        dr.open(second)


def test_a_wrong_password_is_not_shown_either(web, small):
    outcome = run("info", web.with_password(web.put(small("rlds"))).replace(PASSWORD, f"{PASSWORD}x"))
    assert outcome.status == 2
    assert "closed to you" in outcome.err
    assert_hidden(web, outcome.err)


def test_keys_in_a_buckets_location_are_refused_unshown(s3):
    outcome = run("info", s3.fresh().replace("://", "://{}:{}@".format(*s3.secrets)))
    assert outcome.status == 2
    assert_hidden(s3, outcome.err)


@pytest.mark.parametrize(("kind", "variable"), [("s3", "AWS_SECRET_ACCESS_KEY"), ("hub", "HF_TOKEN")])
def test_wrong_credentials_are_met_with_advice(request, small, kind, variable, monkeypatch, reconnected):
    store = request.getfixturevalue(kind)
    location = store.put(small("rlds"))
    monkeypatch.setenv(variable, f"{store.environment[variable]}x")
    outcome = run("info", location)
    assert outcome.status == 2
    assert all(words in outcome.err for words in (store.root, "closed to you", variable)), outcome.err
    assert_hidden(store, outcome.err)


def test_a_public_bucket_needs_no_credentials(s3, small, monkeypatch, reconnected):
    private, public = s3.put(small("rlds")), s3.put(small("rlds"), s3.fresh().replace(s3.root, s3.public_root))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_same_dataset(dr.open(public), dr.open(small("rlds")))
    with pytest.raises(dr.DataError, match="AWS_ACCESS_KEY_ID"):
        dr.open(private)


def test_a_public_repository_needs_no_token(hub, small, monkeypatch, reconnected):
    private, public = hub.put(small("rlds")), hub.put(small("rlds"))
    hub.repository(public).private = False
    monkeypatch.delenv("HF_TOKEN")
    assert_same_dataset(dr.open(public), dr.open(small("rlds")))
    with pytest.raises(dr.DataError, match="HF_TOKEN"):
        dr.open(private)
