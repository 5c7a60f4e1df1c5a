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
    """It is then sent for that location and those below it, and for no other."""
    if secret != NO_SECRET:
        _kept[location] = secret


def held_for(location: str) -> tuple[str, Secret]:
    """The secret, and the location that it was given with."""
    while _kept and "/" in location:
        if location in _kept:
            return location, _kept[location]
        location = location.rpartition("/")[0]
    return "", NO_SECRET


def without_secrets(text: str) -> str:
    """For a client's own message, which may quote the address that it was sent on to."""
    text = _IN_ADDRESS.sub("", text)
    for secret in list(_kept.values()):
        for hidden in filter(None, (secret.password, secret.query, unquote(secret.query))):
            text = text.replace(hidden, "***")
    return text
