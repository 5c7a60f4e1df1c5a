"""Where a dataset lies changes nothing that is read from it."""

import pickle
import shutil

import pytest

import demoreel as dr
from builders import hdf5
from builders.every_format import BUILDERS, files_in, readable_values
from builders.packs import assert_same_dataset


@pytest.mark.parametrize("name", BUILDERS)
def test_every_format_reads_as_it_does_locally(store, small, name):
    location, local = store.put(small(name)), dr.open(small(name))
    remote = dr.open(location)
    assert (remote.format, str(remote.path)) == (local.format, location)
    assert_same_dataset(remote, local)
    assert all(one.method in ("GET", "HEAD") or "paths-info" in one.target for one in store.traffic.requests)


@pytest.mark.parametrize("name", ["lerobot-v3.0", "hdf5-file"])
def test_a_pool_gives_the_batches_that_it_gives_locally(web, small, name):
    def frames(path):
        data = dr.open(path)
        samples = dr.Samples(data, {"image": dr.Window(data.roles.cameras[0], [-1, 0])})
        return [batch["image"].tobytes() for batch in dr.Loader(samples, 3, pool=8)]

    assert frames(web.put(small(name)) + "/" * small(name).is_dir()) == frames(small(name))


@pytest.mark.parametrize("name", BUILDERS)
def test_every_format_is_verified_and_pickled(web, small, name):
    remote = dr.open(web.put(small(name)) + "/" * small(name).is_dir(), checksums=True)
    assert_same_dataset(pickle.loads(pickle.dumps(remote)), dr.open(small(name)))


@pytest.mark.parametrize("name", ["lerobot-v3.0", "rlds", "hdf5-file", "zarr-v2", "pack"])
def test_a_dataset_is_found_from_the_folder_above(s3, small, name):
    s3.put(small(name), parent := s3.fresh())
    assert_same_dataset(dr.open(parent), dr.open(small(name).parent))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_lost_file_costs_what_it_costs_locally(web, small, name, tmp_path):
    path = small(name) if small(name).is_dir() else small(name).parent
    copy = shutil.copytree(path, tmp_path / "data")
    max(files_in(copy), key=lambda file: file.stat().st_size).unlink()
    assert readable_values(web.put(copy)) == readable_values(copy)


def test_names_may_hold_what_an_address_may_not(store, tmp_path):
    for number, name in enumerate(["a b", "100%", "%41", "a+b", "données", "[v2]*", "x#1", "why?", "a=b&c", "a@b"]):
        hdf5.aloha(tmp_path / "data" / f"{name}_{number}.hdf5", seed=number)
    assert_same_dataset(dr.open(store.put(tmp_path / "data")), dr.open(tmp_path / "data"))


def test_a_neighbour_whose_name_begins_alike_is_left_out(store, small):
    location = store.put(small("hdf5-folder"))
    store.write(f"{location}-old/episode_9.hdf5", (small("hdf5-folder") / "episode_0.hdf5").read_bytes())
    assert len(dr.open(location)) == 3


def test_the_empty_objects_that_stand_for_folders_are_no_files(s3, small):
    location = s3.put(small("lerobot-v3.0"))
    for folder in ("", "meta/", "data/", "videos/"):
        s3.write(f"{location}/{folder}", b"")
    assert_same_dataset(dr.open(location), dr.open(small("lerobot-v3.0")))


def test_a_folder_of_more_than_a_page_is_listed_to_its_end(store, tmp_path):
    """The episodes sort first, last and across the end of the first thousand."""
    for number, name in enumerate(["a_0", "m0997_1", "m0997_2", "z_3"]):
        hdf5.aloha(tmp_path / "data" / f"{name}.hdf5", seed=number)
    for number in range(1010):
        (tmp_path / "data" / f"m{number:04}.txt").write_bytes(b"")
    remote = dr.open(store.put(tmp_path / "data"))
    assert len(remote) == 4
    assert_same_dataset(remote, dr.open(tmp_path / "data"))


def test_a_location_with_nothing_at_it_is_named(store, small):
    beside = store.put(small("hdf5-file"))
    for location in (store.fresh(), f"{beside}.old", f"{beside}/below"):
        with pytest.raises((dr.DataError, FileNotFoundError), match="does not exist") as raised:
            dr.open(location)
        assert location in str(raised.value)


def test_a_dataset_is_found_once_it_has_been_uploaded(store, small):
    with pytest.raises((dr.DataError, FileNotFoundError)):
        dr.open(f"{(parent := store.fresh())}/data")
    assert len(dr.open(store.put(small("rlds"), parent))) == 4
