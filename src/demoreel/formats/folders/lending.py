"""Give a stream that has no times those of a table which lists one for each of its rows."""

import re

from demoreel.dataset.guesses import words_of
from demoreel.formats.folders.files import suffix_of
from demoreel.formats.folders.layout import Layout, filled, placeholders
from demoreel.formats.folders.numbering import is_gapless
from demoreel.formats.folders.series import USUAL_EXTRA_ROWS, Recording, Series
from demoreel.formats.folders.tables import is_bookkeeping
from demoreel.formats.folders.times import slips


def lend_to_arrays(layout: Layout, recordings: list[Recording]) -> None:
    """Give action.npy the times in action_timestamps.npy, if streams ran at different rates."""
    lenders = [_lists_of_times(recording) for recording in recordings]
    spreads = [max(map(len, own)) - min(map(len, own)) for own in lenders if own]
    if 2 * sum(spread > max(USUAL_EXTRA_ROWS) for spread in spreads) <= len(spreads):
        return
    for recording, own in zip(recordings, lenders, strict=True):
        for series in [one for one in recording.series.values() if one.times is None and not one.field.is_picture]:
            if len(named := _named_after(layout, series, own)) == 1 and is_gapless(series, None):
                series.times = named[0].times


def lend_to_frames(layout: Layout, key: str, lead: str, recordings: list[Recording]) -> None:
    """Give frames that do not match the steps by row the times of the one table that has a row for each of them."""
    having = [one for one in recordings if key in one.series and lead in one.series]
    if not having or any(one.series[key].times is not None or one.series[lead].times is None for one in having):
        return
    fits = all(len(one.series[key]) - len(one.series[lead]) in USUAL_EXTRA_ROWS for one in having)
    lent = []
    for recording in having:
        frames = recording.series[key]
        tables_ = {
            one.file: (name, one)
            for name, one in recording.series.items()
            if one.times is not None and len(one) == len(frames) and one.is_small
        }
        tables_.pop(recording.series[lead].file, None)
        named = _named_after(layout, frames, _lists_of_times(recording)) or [
            one
            for name, one in tables_.values()
            if key.lower() in name.lower() or (words_of(name) >= words_of(key) and not any(map(str.isdigit, key)))
        ]
        lenders = named if named or fits else [one for _, one in tables_.values()]
        if len(lenders) == 1 and is_gapless(frames, None):
            lent.append((frames, lenders[0].times, recording.series[lead].times))
    # Counts that fit prove nothing where the camera's own times show that it dropped a frame.
    if not fits or any(slips(times, steps) for _, times, steps in lent):
        for frames, times, _ in lent:
            frames.times = times


def _lists_of_times(recording: Recording) -> list[Series]:
    """Return a timed series of each file that has nothing but times and counters."""
    with_values = {one.file for key, one in recording.series.items() if not is_bookkeeping(key)}
    timed = {one.file: one for one in recording.series.values() if one.times is not None}
    return [one for file, one in timed.items() if file not in with_values]


def _named_after(layout: Layout, series: Series, lenders: list[Series]) -> list[Series]:
    """Return the lists of times that have a row for each of a series, and whose paths say the most of its path."""
    own, fitting = path_words(layout, series), [one for one in lenders if len(one) == len(series)]
    named = [(len(words), one) for one in fitting if (words := path_words(layout, one)) and words <= own]
    return [one for count, one in named if count == max(count for count, _ in named)]


def path_words(layout: Layout, series: Series) -> set[str]:
    """Return the words and numbers in a stream's paths that tell it from the episode's other streams."""

    def words(pattern: str) -> set[str]:
        found = re.findall("[a-z]+|[0-9]+", re.sub(r"\{.*?\}", " ", pattern.lower()))
        return {word.removesuffix("s") for word in found if not is_bookkeeping(word)}

    pattern, of_episode = layout.stream[series.stream].files, placeholders(layout.episode)
    values = {name: own for name, own in series.values.items() if name not in of_episode}
    return words(filled(pattern.removesuffix(suffix_of(pattern)), values)) - words(layout.episode)
