"""In each format, each file in turn is deleted, emptied and cut in half."""

import shutil

import pytest

import demoreel as dr
from builders.every_format import BUILDERS, files_in, readable_values

DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
}


@pytest.fixture(scope="module", params=BUILDERS)
def sound(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "dataset"
    path = BUILDERS[request.param](folder)
    assert not [finding for finding in dr.check(path).findings if finding.severity == "error"]
    return folder, path, readable_values(path)


def leaves_no_trace(name, damage):
    """Nothing lists a folder's HDF5 files or bags, so only one that is deleted from amid their numbers is missed."""
    ends = ("episode_0.hdf5", "episode_2.hdf5", "run_0.bag", "run_2.bag", "run_0.mcap", "run_2.mcap")
    return damage == "deleted" and str(name) in ends


def is_named(file, path):
    if not path.exists():
        with pytest.raises(dr.DataError, match=f"{file.name} does not exist"):
            dr.check(path)
        return True
    return any(str(finding.file) == str(file) or str(file) in finding.message for finding in dr.check(path).findings)


def wrong_values(path, truth):
    for (episode, key, step), value in readable_values(path).items():
        folder = episode.partition("/")[0]  # a ROS 2 bag without its metadata is named after its file, too
        if value != truth.get((episode, key, step), truth.get((folder, key, step))):
            yield episode, key, step


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_finding_names_the_file_and_no_read_is_wrong(sound, damage, tmp_path):
    folder, path, truth = sound
    needed = [file.relative_to(folder) for file in files_in(folder) if file.suffix != ".lock"]
    failures = []
    for number, name in enumerate(needed):
        copy = shutil.copytree(folder, tmp_path / str(number) / "dataset")
        opened = copy / path.relative_to(folder)
        DAMAGE[damage](copy / name)
        if not is_named(copy / name, opened) and not leaves_no_trace(name, damage):
            failures.append(f"No finding names {name}.")
        if wrong := next(wrong_values(opened, truth), None):
            failures.append(f"{name} gives a wrong value at {wrong}.")
    assert needed and not failures, " ".join(failures)
