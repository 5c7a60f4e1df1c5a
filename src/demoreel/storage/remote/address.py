"""The password and the signed query of a web address. They are kept here, apart from the location that is shown."""

import re
from typing import NamedTuple
from urllib.parse import unquote


class Secret(NamedTuple):
    user: str = ""
    password: str = ""
    query: str = ""


NO_SECRET = Secret()
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+")
_kept: dict[str, Secret] = {}


def keep(location: str, secret: Secret) -> None:
    """A query is then sent for that location and those below it, and a password also for the files beside it."""
    if secret != NO_SECRET:
        _kept[location] = secret


def is_beside_signed(location: str) -> bool:
    """A signed link opens one file. Whether a sidecar exists beside it cannot be asked."""
    folder = location.rpartition("/")[0]
    beside = (secret for other, secret in list(_kept.items()) if other.rpartition("/")[0] == folder)
    return not held_for(location)[1].query and any(secret.query for secret in beside)


def held_for(location: str) -> tuple[str, Secret]:
    """The secret, and the location that it was given with."""
    above = location
    while _kept and "/" in above:
        if above in _kept:
            return above, _kept[above]
        above = above.rpartition("/")[0]
    for other, secret in list(_kept.items()):
        if other.rpartition("/")[0] == location.rpartition("/")[0] and other.count("/") > 2:
            return location, secret._replace(query="")
    return "", NO_SECRET


def without_secrets(text: str) -> str:
    """For a client's own message, which may quote the address that it was sent on to."""
    text = _IN_ADDRESS.sub("", text)
    for secret in list(_kept.values()):
        for hidden in filter(None, (secret.password, secret.query, unquote(secret.query))):
            text = text.replace(hidden, "***")
    return text
