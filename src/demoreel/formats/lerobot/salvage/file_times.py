"""Tell whether the times of a dataset's files are those of its recording, or only those of a copy.

A recorder goes back and forth between its folders. A copy finishes one folder before it begins the next, or else
takes the files in an order that has nothing to do with their age.
"""

from collections.abc import Collection, Iterable

from demoreel.storage.files import SourceFile
from demoreel.storage.locations import Location, as_path, is_remote


def are_original(
    root: Location, files: Iterable[SourceFile], earlier: Collection[SourceFile], later: Collection[SourceFile]
) -> bool:
    """Judge by all `files` of the dataset. The recorder is known to have written the `earlier` before the `later`."""
    if is_remote(root):
        return False
    if earlier and max(file.modified_ns for file in earlier) >= min(file.modified_ns for file in later):
        return False
    by_age = sorted((file.modified_ns, as_path(file.path).relative_to(root).parts) for file in files)
    if by_age[-1][1] == ("meta", "info.json"):  # which may have been mended by hand in a copy
        by_age.pop()
    firsts = {parts[0]: time for time, parts in reversed(by_age)}
    lasts = {parts[0]: time for time, parts in by_age}
    return any(firsts[own] < time < lasts[own] for time, parts in by_age for own in firsts if own != parts[0])
