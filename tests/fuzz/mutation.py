"""Seeded changes to bytes, of the kinds that trip parsers."""

import re

_EDGES = [0, 1, 2, 0x7F, 0x80, 0xFF, 0xFFFF, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
_JSON_VALUE = re.compile(rb'-?[0-9][0-9.]*|"[^"]*"|null|\[[^\[\]]*\]')
_JSON_EDGES = b'0 1 -1 3 0.5 1e999 99999999 99999999999999999999 null true "" "NaN" "0xff" [] [0] [[]] {}'.split()


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at = rng.randrange(len(data) + 1)
        stop = at + rng.choice([1, 1, 2, 4, 8, 64])
        kind = rng.randrange(8)
        if kind == 0 and at < len(data):
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 1 and at < len(data):
            data[at] = (data[at] + rng.randint(-4, 4)) % 256
        elif kind == 2:
            width = rng.choice([1, 2, 4, 8])
            data[at : at + width] = (rng.choice(_EDGES) % 256**width).to_bytes(width, rng.choice(["big", "little"]))
        elif kind == 3:
            data[at:stop] = rng.randbytes(stop - at)
        elif kind == 4:
            del data[at : rng.choice([stop, stop, len(data)])]
        elif kind == 5:
            source = rng.randrange(len(data) + 1)
            data[at : rng.choice([at, stop])] = data[source : source + stop - at]
        elif data.startswith(b"{") and (values := list(_JSON_VALUE.finditer(bytes(data)))):
            value = rng.choice(values)
            data[value.start() : value.end()] = rng.choice([*_JSON_EDGES, rng.choice(values)[0]])
        elif at < len(data):
            data[at] = rng.randrange(256)
    return bytes(data)
