"""What passes between a client and a server: counted, delayed, and spoilt by rule."""

import random
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import unquote

# A number is a reply with that status. "drop" hangs up unanswered, and "lost" does so after the server has acted.
# "short" hangs up halfway through the body, and "trimmed" sends half of it with a Content-Length to match.
# "stall" says nothing, and "stall-body" nothing after half the body. "whole" ignores Range.
FAULTS = (403, 429, 500, 503, "drop", "lost", "short", "trimmed", "stall", "stall-body", "whole")


@dataclass
class Exchange:
    method: str
    target: str  # the path and query, as sent
    range: str | None
    fault: int | str | None = None
    status: int | None = None
    bytes: int = 0  # of the reply's body
    is_counted: bool = False


@dataclass
class Rule:
    fault: int | str
    times: int | None
    share: float
    match: str
    ranged: bool
    after: int
    draws: random.Random = field(repr=False)
    hits: int = 0

    def strikes(self, exchange):
        if (self.ranged and not exchange.range) or not re.search(self.match, f"{exchange.method} {exchange.target}"):
            return False
        self.after -= 1
        if self.after >= 0 or self.hits == self.times or self.draws.random() >= self.share:
            return False
        self.hits += 1
        return True


class Traffic:
    def __init__(self):
        self._lock = threading.Condition()
        self._in_flight = 0
        # Locations of tests that are over. Their reads ahead may still arrive, and are neither counted nor spoilt.
        self.retired = set()
        self._healed = threading.Event()
        self.reset()

    def fail(self, fault, *, times=None, share=1.0, match="", ranged=False, after=0, seed=0):
        """Spoil a `share` of the requests whose "METHOD /path?query" holds the pattern `match`, at most `times` times.

        The first `after` of them pass, and with `ranged` so do all without a Range. The rule returned counts `hits`.
        """
        if fault not in FAULTS and not isinstance(fault, int):
            raise ValueError(f"{fault!r} is not one of {FAULTS}")
        rule = Rule(fault, times, share, match, ranged, after, random.Random(seed))
        with self._lock:
            self._rules.append(rule)
        return rule

    def heal(self):
        """Drop every rule, and hang up on the requests that are stalled."""
        with self._lock:
            self._rules = []
            self.stalled = 0  # requests that are being kept waiting
            self._healed.set()
            self._healed = threading.Event()

    def forget(self):
        """Start counting again."""
        self.requests = []
        self.most_at_once = 0

    def reset(self):
        self.latency = 0.0  # seconds added to each request
        self.company = 0  # requests are held until this many have been in flight at once
        self.heal()
        self.forget()

    @property
    def bytes(self):
        return sum(exchange.bytes for exchange in self.requests)

    def begin(self, method, target, range):
        exchange = Exchange(method, target, range)
        with self._lock:
            if not self.retired.isdisjoint(re.findall(r"\w+", unquote(target))):
                return exchange
            exchange.is_counted = True
            exchange.fault = next((rule.fault for rule in self._rules if rule.strikes(exchange)), None)
            self.requests.append(exchange)
            self._in_flight += 1
            self.most_at_once = max(self.most_at_once, self._in_flight)
            if self.company:
                self._lock.notify_all()
                self._lock.wait_for(lambda: self.most_at_once >= self.company, 20)
        return exchange

    def end(self, exchange):
        with self._lock:
            self._in_flight -= exchange.is_counted

    def stall(self, longest=60):
        with self._lock:
            healed = self._healed
            if not self._rules:
                return
            self.stalled += 1
        healed.wait(longest)
        with self._lock:
            if healed is self._healed:
                self.stalled -= 1
