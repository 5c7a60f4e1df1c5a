"""The real clients against the servers, without demoreel: what the other tests, and the reader, take for granted."""

import pytest

DATA = bytes(range(256)) * 40


def client(location):
    import fsspec

    return fsspec.filesystem(location.partition(":")[0], skip_instance_cache=True)


@pytest.mark.parametrize("name", ["a.bin", "a.json"])
def test_a_range_is_served_and_counted(store, name):
    store.write(location := f"{store.fresh()}/deep/{name}", DATA)
    files = client(location)
    assert files.size(location) == len(DATA)
    with files.open(location, cache_type="none") as file:
        store.traffic.forget()
        file.seek(100)
        assert file.read(200) == DATA[100:300]
    assert [exchange.bytes for exchange in store.traffic.requests if exchange.status == 206] == [200]


def test_a_folder_is_listed_and_what_is_absent_is_not_found(store, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/a").write_bytes(DATA)
    (tmp_path / "in/deep/b").write_bytes(b"")
    location = store.put(tmp_path / "in")
    names = {name.rstrip("/").rpartition("/")[2] for name in client(location).ls(f"{location}/", detail=False)}
    assert {"a", "deep"} <= names
    assert store.files(location) == [f"{location}/a", f"{location}/deep/b"]
    assert (store.get(location, tmp_path / "out") / "a").read_bytes() == DATA
    store.delete(f"{location}/a")
    with pytest.raises(FileNotFoundError):
        client(location).cat_file(f"{location}/a")


def test_s3_checks_signatures_and_versions(s3):
    import s3fs

    location = f"{s3.fresh()}/a"
    client(location).pipe_file(location, DATA)
    assert s3.read(location) == DATA
    for options in ({"key": s3.secrets[0], "secret": "wrong"}, {"anon": True}):
        with pytest.raises(PermissionError):
            s3fs.S3FileSystem(**options, skip_instance_cache=True).cat_file(location)
    assert s3fs.S3FileSystem(anon=True, skip_instance_cache=True).cat_file(f"{s3.public_root}/ready") == b"ready"
    with client(location).open(location, cache_type="none") as file:
        s3.write(location, DATA[::-1])
        with pytest.raises(s3fs.utils.FileExpired):
            file.read(10)


@pytest.mark.parametrize(("fault", "length"), [("trimmed", 100), ("whole", len(DATA))])
@pytest.mark.parametrize("kind", ["web", "gcs"])
def test_a_client_passes_on_a_body_of_the_wrong_length(request, kind, fault, length):
    store = request.getfixturevalue(kind)
    store.write(location := f"{store.fresh()}/a", DATA)
    store.traffic.fail(fault, ranged=True)
    assert len(client(location).cat_file(location, start=100, end=300)) == length
