"""Where a dataset comes from and under which licence, as its own files state it.

Every output saves this record beside its meaning, so it outlasts packs, merges and further conversions. It holds no
local path: a source goes by the name of its folder or file, or by its public address.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from demoreel.dataset.source import Source
from demoreel.dataset.view import View
from demoreel.errors import UNREADABLE, DamageError
from demoreel.formats.registry import member_of
from demoreel.formats.saved_meaning import checksum
from demoreel.formats.writing.licences import OTHER, filled_in, licence_named, stated_in_card
from demoreel.formats.writing.privacy import is_private
from demoreel.storage.decoding import blaming, decode, get_entry
from demoreel.storage.documents import version_fault
from demoreel.storage.files import children
from demoreel.storage.locations import Location, as_path

VERSION = 1
CARD = "README.md"
NOTICE = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b[^/]*", re.IGNORECASE)
_LICENCE_FILE = re.compile(r"(licen[cs]e|copying)(\.(txt|md|rst))?", re.IGNORECASE)
_LARGEST_NOTICE = 1 << 20  # a pack holds notices in its manifest, which every open reads
_LONGEST_NAME = 80  # of a licence; more is its text
_SEAL = re.compile(rb"<!-- demoreel card 1: ([0-9a-f]+) -->\n\Z")
_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)")


@dataclass(frozen=True)
class Credit:
    """One source. What it does not state is empty."""

    name: str = ""
    format: str = ""
    address: str = ""  # on the Hub
    recorder: str = ""
    robot: str = ""
    licence: str = ""
    homepage: str = ""
    citation: str = ""
    notices: tuple[str, ...] = ()  # the names of its README, its licence and the like in an output


@dataclass(frozen=True)
class Credits:
    """A dataset's sources, the licence of the whole if it has one, and the text of each notice by its name."""

    licence: str = ""
    sources: tuple[Credit, ...] = ()
    notices: dict[str, str] = field(default_factory=dict)

    def to_json(self, with_notices: bool) -> dict[str, Any]:
        sources = [{name: value for name, value in asdict(one).items() if value} for one in self.sources]
        return {"version": VERSION, "licence": self.licence, "sources": sources} | (
            {"notices": self.notices} if with_notices else {}
        )

    def files(self) -> dict[str, bytes]:
        return {name: text.encode(errors="surrogateescape") for name, text in self.notices.items()}


def credits_of(data: View, licence: str | None = None) -> Credits:
    """Gather what the sources state. The whole has a licence if all have the same, or if the user states one."""
    parts = [_of_source(source) for source in data.source.parts]
    notices, sources = dict[str, str](), list[Credit]()
    for part in parts:
        names = {}
        for name, text in part.notices.items():  # a plain LICENSE would seem to speak for all the sources
            is_shared = all(other.notices.get(name) == text for other in parts)
            names[name] = _add_notice(notices, name, text, keeps_name=is_shared)
        sources += [replace(one, notices=tuple(names[n] for n in one.notices if n in names)) for one in part.sources]
    stated = licence and (licence_named(licence) or licence.strip())
    return Credits(stated or _agreed([part.licence for part in parts]), tuple(dict.fromkeys(sources)), notices)


def notice_files(source: Source) -> dict[str, Location]:
    """Find the README, the licence and the like in a dataset's own folder."""
    with suppress(*UNREADABLE):  # such as a web server that shows no index
        top = children(source.path) if source.path.is_dir() else []
        return {path.name: path for path in top if NOTICE.fullmatch(path.name) and path.is_file()}
    return {}


def is_carried(notice: Location) -> bool:
    return notice.stat().st_size <= _LARGEST_NOTICE


def sealed(card: str) -> bytes:
    """End a card with its checksum, by which an edit shows."""
    content = card.encode()
    return content + f"<!-- demoreel card 1: {checksum(content)} -->\n".encode()


def is_unedited_card(content: bytes) -> bool:
    return bool((seal := _SEAL.search(content)) and seal[1].decode() == checksum(content[: seal.start()]))


def _of_source(source: Source) -> Credits:
    saved = _saved(source)
    files = {name: path.read_bytes() for name, path in notice_files(source).items() if is_carried(path)}
    texts = {name: content.decode(errors="surrogateescape") for name, content in files.items()}
    card = next((name for name in files if name.lower() == CARD.lower()), None)
    if card and is_unedited_card(files[card]) and (saved.sources or not stated_in_card(texts[card])):
        del texts[card]  # it says no more than what is saved
        card = None
    known = {name for one in saved.sources for name in one.notices}
    notices = {name: text for name, text in (saved.notices | texts).items() if name in known}
    new = {name: text for name, text in texts.items() if name not in known}
    names = tuple(_add_notice(notices, name, text, keeps_name=name != card) for name, text in new.items())
    stated = _stated(source, new, texts[card] if card else "")
    licence = stated.get("licence") or saved.licence
    own = replace(_credit(source), **(stated | {"licence": licence}), notices=names)
    has_new_robot = bool(own.robot) and not any(one.robot for one in saved.sources)
    # A step on the way, such as a pack, is named only if it adds something.
    adds = (
        not saved.sources
        or names
        or own.address
        or has_new_robot
        or licence != _agreed([one.licence for one in saved.sources])
    )
    return Credits(licence, (*saved.sources, own) if adds else saved.sources, notices)


def _saved(source: Source) -> Credits:
    if source.saved_credits is None:
        return Credits()
    with blaming(where := f"The record of sources that demoreel saved in {source.path}"):
        if fault := version_fault(get_entry(source.saved_credits, "version", Any), VERSION):
            raise DamageError(f"{where} {fault}", "unsupported")
        saved: Credits = decode(Credits, source.saved_credits)
        for name in saved.notices:
            if not NOTICE.fullmatch(name) or name.lower() == CARD.lower() or "\\" in name:
                raise ValueError(f"{name!r} is not the name of a notice")
        saved.files()
    return saved


def _credit(source: Source) -> Credit:
    """A pack that records no sources still tells what it was made from."""
    original = source.copied_from if source.saved_credits is None else None
    if (original or source).format == "memory":
        return Credit("Arrays given in Python")
    path = as_path(original.path) if original and not original.merged else source.path
    name, hub = source.name or path.name, _HUB.match(str(path))
    with suppress(RuntimeError):  # there is no home folder
        name = "" if name == Path.home().name or is_private(name) else name
    address = f"https://huggingface.co/datasets/{hub[1]}" if hub else ""
    return Credit(hub[1] if hub else name, (original or source).format, address, source.meaning.recorder or "")


def _stated(source: Source, notices: Mapping[str, str], card: str) -> dict[str, Any]:
    """The card counts most, then a licence's file, and then the format's own metadata."""
    stated = filled_in(**member_of(source.format, "credit", lambda _: {})(source))
    for name, text in notices.items():
        if _LICENCE_FILE.fullmatch(name) and text.strip():
            stated["licence"] = licence_named(text) or OTHER
    stated |= stated_in_card(card)
    if licence := stated.get("licence"):
        stated["licence"] = licence_named(licence) or (OTHER if len(licence) > _LONGEST_NAME else licence)
    # A reference manager notes in a citation where its own copy of the paper lies.
    public = {name: [line for line in text.splitlines() if not is_private(line)] for name, text in stated.items()}
    return filled_in(**{name: "\n".join(lines) for name, lines in public.items()})


def _add_notice(notices: dict[str, str], name: str, text: str, keeps_name: bool) -> str:
    """Add a notice under the first name that is free or has the same text, and return that name."""
    taken = {other.lower(): (other, own) for other, own in notices.items()}
    for candidate in _names_for(name, keeps_name):
        chosen, own = taken.get(candidate.lower(), (candidate, text))
        if own == text:
            break
    notices[chosen] = text
    return chosen


def _names_for(name: str, keeps_name: bool) -> Iterator[str]:
    path = PurePosixPath(re.sub(r"\.source(-[0-9]+)?", "", name))
    if keeps_name:
        yield name
    yield f"{path.stem}.source{path.suffix}"
    yield from (f"{path.stem}.source-{number}{path.suffix}" for number in count(2))


def _agreed(licences: Sequence[str]) -> str:
    return licences[0] if len(set(licences)) == 1 else ""
