"""Make the index that every later `open` loads: gather the series, find the steps, line up, and store."""

import fnmatch
import json
from typing import Any

import numpy as np

from demoreel.dataset.column import starts_of
from demoreel.dataset.guesses import Hint
from demoreel.errors import Problem
from demoreel.formats.folders.files import Listing
from demoreel.formats.folders.findings import Findings, proposal_of
from demoreel.formats.folders.gathering import Gatherer
from demoreel.formats.folders.headers import settled_headers, take_out_clocks
from demoreel.formats.folders.inference import infer
from demoreel.formats.folders.layout import Layout
from demoreel.formats.folders.lending import path_words
from demoreel.formats.folders.lining_up import add_spans, add_times, line_up, trim
from demoreel.formats.folders.mending import distrust_open_ends, sort_by_time
from demoreel.formats.folders.metadata import plain_meta, rate_of, splits_of, task_of
from demoreel.formats.folders.reporting import report
from demoreel.formats.folders.series import Series, series_by_key
from demoreel.formats.folders.steps import choose_clock, cut_apart, episodes_of
from demoreel.formats.folders.storing import store_field
from demoreel.formats.hdf5.index import Index
from demoreel.storage.cache import HOLDS_FILE_TIMES, Draft, also_depend_on
from demoreel.storage.files import natural_key

_NO_CAMERAS_NAME = {"video", "image", "img", "frame", "ob", "observation", "preview"}  # in the singular


def build_index(listing: Listing, known: dict[str, Any] | None, hdf5: Index | None, faults: list[Problem]) -> Draft:
    """Index by the `known` layout, or else by one that is worked out. `faults` are of HDF5 files that `hdf5` lacks."""
    stated, is_inferred = known or infer(listing).layout, known is None
    (gatherer := Gatherer(Layout.parse(stated), listing, hdf5, faults)).gather()
    streams = stated["stream"] if isinstance(stated["stream"], list) else [stated["stream"]]
    if headers := settled_headers(gatherer):
        streams = [one | {"numbered_header": headers[n]} if n in headers else one for n, one in enumerate(streams)]
        (gatherer := Gatherer(Layout.parse(stated | {"stream": streams}), listing, hdf5, faults)).gather()
    stated = stated | {"stream": [one for number, one in enumerate(streams) if number not in gatherer.idle]}
    notes = take_out_clocks(gatherer, proposal_of(listing, stated) if is_inferred else "")
    findings = Findings(gatherer, stated, is_inferred)
    findings.notes += notes
    arrays: dict[str, np.ndarray] = {}
    recordings = sorted(findings.gatherer.recordings.values(), key=lambda one: natural_key(one.id))
    recordings = [part for whole in recordings for part in cut_apart(findings, whole)]
    for recording in recordings:
        sort_by_time(findings, recording)
    by_key = series_by_key(recordings)
    clock = choose_clock(findings, recordings, by_key)
    distrust_open_ends(by_key, findings.listing)
    episodes = episodes_of(findings, recordings, clock, by_key[clock])
    keys = sorted(by_key, key=lambda key: by_key[key][0].stream)
    keys = [key for key in keys if line_up(findings, key, episodes)]
    for episode in episodes:
        trim(episode, keys)
    for spans in findings.layout.spans:
        keys += add_spans(spans, episodes, keys)
    time_key = add_times(episodes, keys)
    fields = {key: store_field(findings, key, episodes, arrays) for key in keys}
    report(findings, episodes, clock, keys)
    metas = [json.dumps(plain_meta(one.recording.meta)).encode() for one in episodes]
    arrays |= {
        "lengths": np.array([one.kept.stop - one.kept.start for one in episodes], np.int64),
        "files": np.array([one.clock.file for one in episodes]),
        "meta": np.frombuffer(b"".join(metas), np.uint8),
        "meta_starts": starts_of(list(map(len, metas))),
    }
    outside = [findings.listing[number] for number in range(findings.listing.listed, len(findings.listing.names))]
    meta = {
        "ids": [one.recording.id for one in episodes],
        "tasks": [task_of(findings, one.recording.meta) for one in episodes],
        "splits": splits_of(episodes),
        "fields": fields,
        "time_key": time_key,
        "fps": rate_of(findings, episodes),
        "name": findings.layout.name,
        "facts": _facts(findings, keys) | _without_previews(findings, by_key, keys),
        "missing": list(dict.fromkeys(findings.missing)),
        "notes": findings.notes,
        "unread": {key: why for key, why in findings.unread.items() if key not in fields},
        HOLDS_FILE_TIMES: bool(outside),
    }
    also_depend_on(meta, outside)
    return Draft(meta, arrays)


def _without_previews(findings: Findings, by_key: dict[str, list[Series]], keys: list[str]) -> dict[str, Any]:
    """Choose the cameras, if a video is named like a folder of stills. It stays a field, and the stills are sharper."""
    frames = {key: by_key[key][0] for key in keys if key in by_key and by_key[key][0].field.kind == "image"}
    words = {key: path_words(findings.layout, one) - _NO_CAMERAS_NAME for key, one in frames.items()}
    stills = [words[key] for key, one in frames.items() if one.has_file_per_row and words[key]]
    previews = [key for key, one in frames.items() if one.holder == "video" and words[key] in stills]
    if not (previews and findings.is_inferred):
        return {}
    findings.notes += [
        Problem(f"{key!r} is taken for a video of the stills of like name, and so for no camera.") for key in previews
    ]
    return {"cameras": [key for key in frames if key not in previews and not Hint.STILL_PICTURE.search(key)]}


def _facts(findings: Findings, keys: list[str]) -> dict[str, Any]:
    """A recorder's robots differ in their parts, so its roles keep the fields that this one has."""
    facts = dict(findings.layout.facts)
    for role in ("action", "state", "cameras") if findings.layout.requires else ():
        if role in facts:
            facts[role] = [pattern for pattern in facts[role] if fnmatch.filter(keys, pattern)]
    return facts
