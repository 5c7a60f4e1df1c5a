"""The dataset card: a README.md with the front matter that the Hugging Face Hub reads.

It gives no counts, which recording more episodes would make untrue, and no value of any episode's metadata.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import yaml

from demoreel.dataset.outcomes import EPISODE_SUCCESS
from demoreel.formats.writing.credits import Credit, Credits, sealed
from demoreel.formats.writing.licences import HUB_LICENCE, OTHER
from demoreel.formats.writing.privacy import is_private

_MOST_NAMES = 32  # of a feature's dimensions
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is none


def card(info: Mapping[str, Any], credits: Credits, meta_keys: Iterable[str] = ()) -> bytes:
    """Write the card of the dataset with this info.json. `meta_keys` are those of its episodes' metadata."""
    robots = [info["robot_type"]] if info.get("robot_type") else [one.robot for one in credits.sources if one.robot]
    facts = {
        "License": _licence(credits),
        "Robot": _texts(dict.fromkeys(map(str, robots))) or "not stated",
        "Format": f"LeRobot {info['codebase_version']}, at {info['fps']:g} frames per second",
        "Episode metadata": _texts(meta_keys),
    }
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(credits), sort_keys=False)}---",
        "This [LeRobot](https://github.com/huggingface/lerobot) dataset was written with demoreel.",
        "## Dataset Description",
        _bullets(facts),
        *(["## Source"] if credits.sources else []),
        *(section for source in credits.sources for section in _source(source)),
        "## Dataset Structure",
        "[meta/info.json](meta/info.json) has the numbers of episodes, frames and tasks.",
        "\n".join(_features(info["features"])),
    ]
    if info["features"].get(EPISODE_SUCCESS, {}).get("dtype") == "int8":  # a visitor would take -1 for true
        sections.append(
            f"`{EPISODE_SUCCESS}` is 1 if the episode succeeded, 0 if it failed, and -1 if that is not known."
        )
    if citations := dict.fromkeys(one.citation for one in credits.sources if one.citation):
        sections += ["## Citation", *map(_bibtex, citations)]
    return sealed("\n\n".join(sections) + "\n\n")


def _front_matter(credits: Credits) -> dict[str, Any]:
    licence: dict[str, str] = {}
    if HUB_LICENCE.fullmatch(credits.licence):
        licence = {"license": credits.licence}
    elif credits.licence:  # the Hub takes only such letters in a name
        name = re.sub(r"[^a-z0-9.]+", "-", credits.licence.lower()).strip("-.")
        licence = {"license": OTHER} | ({"license_name": name} if name else {})
    configs = [{"config_name": "default", "data_files": "data/*/*.parquet"}]
    return licence | {"task_categories": ["robotics"], "tags": ["LeRobot"], "configs": configs}


def _licence(credits: Credits) -> str:
    if credits.licence not in ("", OTHER):
        return _text(credits.licence)
    if credits.licence:
        return "other; see the source's own files"
    return (
        "not the same for all sources; see each below" if any(one.licence for one in credits.sources) else "not stated"
    )


def _source(source: Credit) -> Iterator[str]:
    yield f"### {_text(source.name) or 'Unnamed'}"
    yield _bullets(
        {
            "Address": _link(source.address),
            "Format": _text(source.format),
            "Recognized as": _text(source.recorder),
            "Robot": _text(source.robot),
            "License": _text(source.licence) or "not stated",
            "Homepage": _link(source.homepage),
            "Its own files": ", ".join(f"[{_text(name)}]({quote(name, errors='replace')})" for name in source.notices),
        }
    )


def _features(features: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    yield "| Feature | Type | Shape | Names |\n|---|---|---|---|"
    for key, feature in features.items():
        names = list(feature["names"] or ())
        listed = _texts(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        yield f"| {_text(key)} | {feature['dtype']} | {' x '.join(map(str, feature['shape']))} | {listed} |"


def _bullets(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- **{name}:** {text}" for name, text in facts.items() if text)


def _texts(texts: Iterable[str]) -> str:
    return ", ".join(filter(None, map(_text, texts)))


def _text(text: str) -> str:
    """Return a user's text as Markdown that shows just that text, on one line."""
    return "" if is_private(text) else _MARKUP.sub(r"\\\g<0>", " ".join(_printable(text).split()))


def _link(address: str) -> str:
    is_web = address.startswith(("https://", "http://")) and not is_private(address)
    return f"<{quote(address, safe=':/?#&=%+,;@', errors='replace')}>" if is_web else ""


def _bibtex(citation: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", citation)))
    return f"{fence}bibtex\n{_printable(citation)}\n{fence}"


def _printable(text: str) -> str:
    return "".join(" " if one != "\n" and unicodedata.category(one) in ("Cc", "Cf", "Cs") else one for one in text)
