"""How a reader reports damage: `Problem(text, code, file=, episode=, field=, step=, **numbers)` in place of a string.

Codes for `Source.missing`, gaps and errors: missing-file, empty-file, pointer-file, cut-off-file, corrupt-file,
missing-shard, missing-chunk, missing-rows, missing-field, changing-field, bad-metadata, empty-episode, empty-frame.
For `Source.notes`: stale-total, dropped-frames. A plain string gets the code `damaged`, or `assumed` as a note.
"""

from demoreel.errors import Problem

__all__ = ["Problem"]
