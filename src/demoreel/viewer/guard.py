"""Admit only the viewer's own pages, under a name of this machine, and only with the token."""

import hashlib
import hmac
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass, field
from urllib.parse import urlencode

from flask import abort, redirect, request
from werkzeug import Response

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Guard:
    names: frozenset[str]
    is_loopback: bool
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24), repr=False)

    @classmethod
    def for_listening(cls, host: str, address: str) -> "Guard":
        """Make the guard of a server that was asked for `host`, and so listens on the IP address `address`."""
        names = {"localhost", host.lower()}
        if ipaddress.ip_address(address).is_loopback:
            return cls(frozenset(names), True)
        return cls(frozenset({*names, socket.gethostname().lower()}), False)

    def admit(self) -> Response | None:
        """Runs before each request, and ends those that are refused."""
        host = request.headers.get("Host", "").lower()
        if not self._is_own(host):
            abort(403, "The viewer does not answer to this host name. Use the address that it printed.")
        origin = request.headers.get("Origin")
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        is_link = request.endpoint == "page" and request.headers.get("Sec-Fetch-Dest") == "document"
        if (is_foreign and not is_link) or (origin is not None and origin.lower().partition("://")[2] != host):
            abort(403, "The viewer answers only its own pages.")
        return self._require_token()

    def _is_own(self, host: str) -> bool:
        """Any port will do, since a tunnel changes it. Another site can point a name here, but not an IP address."""
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_loopback
        except ValueError:
            return name in self.names

    def _require_token(self) -> Response | None:
        """The token comes in the query, or as "Authorization: token ...", or in a cookie.

        A browser sends its cookies to every port of a machine, and so to other users' servers. So its cookie opens
        only the pages, which hold no data, and they keep the token in the storage of their own port.
        """
        for_pages = hashlib.sha256(self.token.encode()).hexdigest()
        cookie = f"demoreel-{for_pages[:8]}"  # each viewer's has a name of its own
        if request.endpoint == "page" and _equal(request.args.get("token", ""), self.token):
            rest = urlencode({name: value for name, value in request.args.items() if name != "token"})
            is_browser = "text/html" in request.headers.get("Accept", "")
            response = redirect(request.path + f"?{rest}" * bool(rest) + f"#token={self.token}" * is_browser)
            response.set_cookie(cookie, for_pages if is_browser else self.token, httponly=True, samesite="Lax")
            return response
        in_cookie = request.cookies.get(cookie, "")
        in_header = request.headers.get("Authorization", "").removeprefix("token ")
        if any(_equal(given, self.token) for given in (in_header, in_cookie, request.args.get("token", ""))):
            return None
        if request.endpoint not in ("page", "static") or not _equal(in_cookie, for_pages):
            abort(403, "This viewer needs its token. Open the address that it printed.")
        return None


def with_safe_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")  # the next viewer on this port may show other data
    return response


def _equal(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())
