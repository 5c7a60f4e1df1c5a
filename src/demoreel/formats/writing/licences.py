"""Read what a dataset card or a licence's text states. Nothing is concluded from a licence that is only mentioned."""

import re
from contextlib import suppress
from typing import Any

import yaml

OTHER = "other"  # the Hub's word for a licence that it does not list
# The Hub refuses a card with an identifier that it does not list. Any other name is written as `license_name`.
HUB_LICENCE = re.compile(
    r"other|mit|isc|unlicense|pddl|odbl|odc-by|c-uda|openrail|apache-2\.0|bsd(-[23]-clause)?|mpl-2\.0|cc0-1\.0"
    r"|cc-by(-sa|-nc|-nc-sa|-nc-nd)?-[34]\.0|cc-by-nd-4\.0|cc-by(-nc|-nc-sa)?-2\.0|gpl-[23]\.0|lgpl-(2\.1|3\.0)|agpl-3\.0"
    r"|cdla-(sharing-1|permissive-[12])\.0"
)
_TITLES = {
    r"(the )?mit licen[cs]e( \(mit\))?": "mit",
    r"apache licen[cs]e,?( version)? 2\.0(, january 2004)?": "apache-2.0",
    r"bsd 2-clause licen[cs]e": "bsd-2-clause",
    r"bsd 3-clause licen[cs]e": "bsd-3-clause",
    r"(creative commons (legal code )?)?cc0 1\.0 universal": "cc0-1.0",
}
_TERMS = {"noncommercial": "nc", "sharealike": "sa", "noderivatives": "nd"}
_CREATIVE_COMMONS = re.compile(
    rf"(creative commons )?attribution(?P<terms>(-({'|'.join(_TERMS)}))*) 4\.0( international)?( public)?( licen[cs]e)?"
)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_UNFILLED = re.compile(r"\[More Information Needed\]|\bTODO\b")  # what the templates of LeRobot and TFDS leave


def licence_named(text: str) -> str | None:
    """Return the Hub's identifier for a licence's name, or for a text with its title as the first line or two."""
    lines = [" ".join(words) for line in text.lower().splitlines() if (words := line.strip("\ufeff#= \t").split())]
    for title in (" ".join(lines[:1]), " ".join(lines[:2])):
        if HUB_LICENCE.fullmatch(name := title.removeprefix("spdx-license-identifier: ").replace(" ", "-")):
            return name
        if match := _CREATIVE_COMMONS.fullmatch(title):
            return "-".join(["cc-by", *(_TERMS[term] for term in match["terms"].split("-")[1:]), "4.0"])
        if found := [name for pattern, name in _TITLES.items() if re.fullmatch(pattern, title)]:
            return found[0]
    return None


def stated_in_card(card: str) -> dict[str, str]:
    """Return the licence in a card's front matter, and the homepage and the citation in its text, of those it has."""
    card = card.removeprefix("\ufeff").replace("\r\n", "\n")
    front = _front_matter(card)
    given = front.get("license_name") if front.get("license") == OTHER and front.get("license_name") else None
    names = given or front.get("license")
    names = [name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str)]
    homepage = re.search(r"\*\*Homepage:\*\* *<?(https?://[^\s>]+)", card)
    citations = re.findall(r"^```bibtex\n(.*?)^```", card, re.DOTALL | re.MULTILINE)
    return filled_in(
        licence=", ".join(name for name in names if name != "unknown"),
        homepage=homepage and homepage[1],
        citation="\n".join(citations),
    )


def filled_in(**stated: Any) -> dict[str, str]:
    """Keep the statements that are text, and not a template's placeholder."""
    texts = {name: text.strip() for name, text in stated.items() if isinstance(text, str)}
    return {name: text for name, text in texts.items() if text and not _UNFILLED.search(text)}


def _front_matter(card: str) -> dict[str, Any]:
    with suppress(yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError):  # the Hub reads none either
        if (match := _FRONT_MATTER.match(card)) and isinstance(front := yaml.safe_load(match[1]), dict):
            return front
    return {}
