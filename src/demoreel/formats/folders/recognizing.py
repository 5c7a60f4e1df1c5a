"""Tell from a sample of its files whether a path is a dataset of this format, and which known layout it has.

Every folder of HDF5 files is asked about, so names alone settle most cases, before anything heavy is imported.
"""

import glob
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from demoreel.errors import UNREADABLE, DamageError, RefusedError
from demoreel.formats.folders import CLAIMED, files
from demoreel.formats.folders.files import Listing, suffix_of
from demoreel.formats.folders.layout import EPISODE_WORD, Layout, compiled, filled, placeholders
from demoreel.formats.recorders import entries_of, table_digest
from demoreel.storage.cache import Cache, Draft, digest
from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location

_WILDCARD = re.compile(r"\{\w+/?\}|\*+")
_BELOW_EPISODE = re.compile(rf"(.*{EPISODE_WORD}[_\- ]?[0-9]+[/_-](?:(?:step|frame|chunk|part)_?)?)[0-9.]+\.\w+")
_FILES_TRIED = 3  # for the keys in `holds`, as one may be damaged


class Candidate(NamedTuple):
    """A layout that the listed files suit. It fits if files outside the listing match what is `lacking`."""

    stated: dict[str, Any]
    lacking: list[str]
    sought: list[str]  # patterns of the files of these episodes that lie outside the listing


def claims(path: Location, has_hdf5: bool) -> bool:
    """Decide, and remember a yes. With `has_hdf5`, the reader of HDF5 files could open the path too."""
    sample = Listing(path, is_sample=True)
    own_name = _name_of(sample)
    known = take_layout(sample, candidates(sample))
    is_ours = bool(known) or _is_dataset(sample, has_hdf5)
    if is_ours and not (known and known.get("extends_hdf5")):  # which may rest on files that the sample lacks
        for name in (CLAIMED, own_name):
            Cache(path, is_portable=False).store(name, None, Draft)
    return is_ours


def extends_hdf5(path: Location) -> bool:
    """Whether a known recorder has left more beside this dataset of HDF5 files, such as its instructions."""
    sample = Listing(path, is_sample=True)
    found = [one for one in candidates(sample) if one.stated.get("extends_hdf5") or sample.folder != path]
    return bool(take_layout(sample, found))


def candidates(listing: Listing, stated: dict[str, Any] | None = None) -> list[Candidate]:
    """Return the layouts of the table that may fit, in its order, or else only the `stated` one."""
    if stated:
        return [Candidate(stated, [], _sought(listing, stated))]
    found, text = [], "\n".join(listing.names)

    def matching(pattern: str, lead: str = "") -> list[int]:
        name = _WILDCARD.sub("*", pattern).rpartition("/")[2]
        if not all(piece in text for piece in name.split("*")):  # which is far quicker to tell
            return []
        matches = compiled(pattern).fullmatch
        numbers = (number for number, name in enumerate(listing.names) if matches(lead + name))
        return list(islice(numbers, _FILES_TRIED))

    for entry in entries_of("folders", "layout"):
        lead = listing.lead_from(entry.get("above", 0))[1]
        patterns = [filled(one, {"episode": entry["episode"]}) for one in entry["requires"]]
        own = [matching(pattern, lead) for pattern in patterns]
        if not (any(own) if lead else all(own)) or any(map(matching, entry.get("unless", ()))):
            continue
        if "holds" not in entry or any(_holds(listing[number], entry["holds"]) for number in own[0]):
            lacking = [pattern for pattern, numbers in zip(patterns, own, strict=True) if not numbers]
            found.append(Candidate(entry, lacking, _sought(listing, entry)))
    return found


def take_layout(listing: Listing, found: list[Candidate]) -> dict[str, Any] | None:
    """Return the first layout that fits, and add its files that lie further up to the listing."""
    for stated, lacking, sought in found:
        top, _ = listing.lead_from(above := stated.get("above", 0))
        others: dict[str, SourceFile] = {}
        for pattern in sought:
            others |= _files_like(top, pattern)
        if all(any(map(compiled(pattern).fullmatch, others)) for pattern in lacking):
            if above:
                listing.rise(above, others)
            return stated
    return None


def _sought(listing: Listing, stated: dict[str, Any]) -> list[str]:
    """Fill each stream's pattern in for each listed episode, and keep those that lead out of the listing."""
    if not (lead := listing.lead_from(stated.get("above", 0))[1]):
        return []
    layout = Layout.parse(stated)
    names, patterns = placeholders(layout.episode), [compiled(stream.files).fullmatch for stream in layout.stream]
    matches = (next(filter(None, (one(lead + name) for one in patterns)), None) for name in listing.names)
    episodes = {
        tuple(match[name] for name in names) for match in matches if match and match.groupdict().keys() >= set(names)
    }
    sought = set()
    for values in [dict(zip(names, own, strict=True)) for own in episodes]:
        for stream in layout.stream:
            sought.add(filled(stream.files, values))
            if stream.per == "episode" and set(names) & set(placeholders(stream.files)) == set(names[:1]):
                first = values[names[0]]  # a file in any folder above an episode is its metadata
                folders = [first[: at.end()] for at in re.finditer("^|/", first) if first.endswith("/")]
                sought.update(filled(stream.files, {names[0]: one}) for one in folders)
    is_folder = listing.folder == listing.root
    return sorted(one for one in sought if not (one.startswith(lead) if is_folder else one == lead + listing.names[0]))


def _files_like(top: Location, pattern: str) -> dict[str, SourceFile]:
    """Find the files that match a pattern. A user may have no right to the folders above a dataset."""
    head = _WILDCARD.split(pattern)[0]
    with suppress(*UNREADABLE, PermissionError, RefusedError):
        if head == pattern:
            return {pattern: SourceFile.at(top / pattern)} if (top / pattern).is_file() else {}
        start = head.rpartition("/")[0]
        below = "*".join(map(glob.escape, _WILDCARD.split(pattern[len(start) :].lstrip("/"))))
        paths = {path.relative_to(top).as_posix(): path for path in sorted((top / start).glob(below))}
        return {
            name: SourceFile.at(path)
            for name, path in paths.items()
            if compiled(pattern).fullmatch(name) and not path.name.startswith(".") and path.is_file()
        }
    return {}


def _holds(file: SourceFile, keys: list[str]) -> bool:
    from demoreel.formats.folders.contents import flat
    from demoreel.formats.folders.loading import load
    from demoreel.formats.hdf5.files import open_file

    with suppress(*UNREADABLE):
        if suffix_of(file.path) not in files.HDF5:
            return set(keys) <= flat(load(file).tree).keys()
        with open_file(file) as handle:
            return all(key in handle for key in keys)
    return False


def is_as_claimed(path: Location) -> bool:
    """Whether a sample of the files has the names that it had when the path was claimed."""
    return Cache(path, is_portable=False).has(_name_of(Listing(path, is_sample=True)))


def _name_of(sample: Listing) -> object:
    return CLAIMED, digest(sample.names), table_digest("folders")


def _has_several_in_an_episode(sample: Listing) -> bool:
    """Whether numbered HDF5 files share an episode's number, as its steps or pieces would."""
    found = [_BELOW_EPISODE.fullmatch(name) for name in sample.names if name.endswith(files.HDF5)]
    starts = [one[1] for one in found if one]
    return len(set(starts)) < len(starts)


def _is_dataset(sample: Listing, has_hdf5: bool) -> bool:
    suffixes = list(map(suffix_of, sample.names))
    others = [suffix for suffix in suffixes if suffix in files.READABLE and suffix not in files.HDF5]
    if set(suffixes).isdisjoint(files.DOCUMENTS) or (not has_hdf5 and 2 * len(others) < len(suffixes)):
        return False
    if has_hdf5 and set(others) <= {".json", ".txt", *files.SETTINGS} and not _has_several_in_an_episode(sample):
        return False
    from demoreel.formats.folders.inference import infer

    try:
        found = infer(sample, is_glance=True)
    except DamageError:
        return False
    return found.adds_to_hdf5 if has_hdf5 else found.is_robot_data
