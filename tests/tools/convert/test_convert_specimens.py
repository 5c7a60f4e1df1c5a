"""Every sound specimen converts, reads back with equal numbers, and passes `check`."""

import json
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr

SPECIMENS = Path(__file__).parents[4] / "shared" / "specimens"
MANIFEST = SPECIMENS / "manifest.json"
LISTED = json.loads(MANIFEST.read_text())["specimens"] if MANIFEST.exists() else []
_MOST_BYTES, _MOST_STEPS = 100 << 20, 40


@pytest.mark.parametrize("to", ["rlds", "hdf5"])
@pytest.mark.parametrize("path", [specimen["open"] for specimen in LISTED if specimen["expect"] == "opens"])
def test_a_sound_specimen(tmp_path, path, to):
    try:
        data = dr.open(SPECIMENS / path)
    except ImportError as error:
        pytest.skip(str(error))
    step_bytes = sum(field.nbytes for field in data.fields.values())
    if step_bytes * sum(map(len, data)) > _MOST_BYTES:  # to keep this quick
        data = data[-1:].edit(trim=(0, max(0, len(data[-1]) - _MOST_STEPS)))
    result = dr.convert(data, tmp_path / "out", to)
    written = dr.open(result)
    assert len(written) == len(data)
    for episode in written:
        (source,) = data.select([episode.meta["source_episode"]])
        assert episode.task == source.task
        for mapped in result.fields:
            if mapped.field.kind == "numeric":
                parts = [source[key][: len(source)] for key in mapped.source.split(" + ")]
                expected = np.column_stack(parts) if parts[1:] else parts[0]
                np.testing.assert_array_equal(episode[mapped.key][:], expected, strict=True)
    assert [finding for finding in dr.check(written).findings if finding.severity == "error"] == []
