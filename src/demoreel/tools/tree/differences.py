"""How the siblings that a tree folds differ from the one it shows: in names, shapes and dtypes, but not in values."""

from dataclasses import dataclass, field

from demoreel.formats.outline import Item
from demoreel.tools.tree.nodes import Node, families, gathered

_EXAMPLES = 5
Path = tuple[str, ...]


@dataclass
class Difference:
    path: str  # with N for the number of each repeat
    what: str
    count: int = 0
    examples: list[str] = field(default_factory=list)
    likewise: list[str] = field(default_factory=list)  # other paths whose lengths differ in just the same way


class Comparison:
    """Walks each sibling beside the tree that is shown, which keeps it from following a loop of links."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Difference] = {}
        # Most episodes differ in length, which is told once, as a range.
        self._lengths: dict[tuple[str, str], tuple[int, list[int]]] = {}

    def differences(self) -> list[Difference]:
        alike: dict[object, Difference] = {}
        for key, (shown, others) in self._lengths.items():
            first = alike.setdefault((key[1], shown, *others), self._found[key])
            if first is not self._found[key]:
                first.likewise.append(self._found.pop(key).path)
                continue
            low, high = min(others), max(others)
            span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
            first.what = f"{key[1]} {span}, not {shown:,}"
        return list(self._found.values())

    def below(self, shown: Node, group: Item, pattern: Path = (), path: Path = ()) -> None:
        if shown.same_as or shown.unlisted:
            return
        expected = {child.name: child for child in shown.children}
        # A lone episode or step is not folded, but still stands for those of another parent.
        patterns = {family.pattern: expected[family.names[0]] for family in gathered(list(expected))}
        patterns |= {child.repeats.pattern: child for child in shown.children if child.repeats}
        unmatched = set(expected)
        for family in families(group):
            stand_in = patterns.get(family.pattern) or next((expected[n] for n in family.names if n in expected), None)
            inner = (*pattern, family.pattern)
            if stand_in is None:
                self._add(inner, (*path, family.names[0]), "is not in the one shown")
                continue
            unmatched -= {stand_in.name, *family.names, *family.duplicates}
            count = stand_in.repeats.count if stand_in.repeats else len(expected.keys() & family.names) or 1
            self._add_length(inner, path, "count is", count, len(family.names))
            for name in family.duplicates:
                self._add(inner, (*path, name), "has a duplicate")
            for name in family.names:
                self._compare(expected.get(name, stand_in), group.member(name), inner, (*path, name))
        for name in filter(unmatched.__contains__, expected):
            repeats = expected[name].repeats
            self._add((*pattern, repeats.pattern if repeats else name), path, "is missing")

    def _compare(self, shown: Node, item: Item, pattern: Path, path: Path) -> None:
        if item.kind != shown.kind:
            self._add(pattern, path, f"is {item.problem or f'a {item.kind}'}, not a {shown.kind}")
            return
        if item.dtype != shown.dtype:
            self._add(pattern, path, f"is {item.dtype}, not {shown.dtype}")
        if item.shape and shown.shape and item.shape[1:] == shown.shape[1:]:
            self._add_length(pattern, path, "length is", shown.shape[0], item.shape[0])
        elif item.shape != shown.shape:
            self._add(pattern, path, f"has shape {item.shape}, not {shown.shape}")
        for name in [] if shown.same_as else sorted(item.attributes.keys() ^ shown.attributes.keys()):
            self._add(pattern, path, f"{'has' if name in item.attributes else 'lacks'} the attribute {name}")
        if item.kind == "group":
            self.below(shown, item, pattern, path)

    def _add_length(self, pattern: Path, path: Path, what: str, shown: int, found: int) -> None:
        if found != shown:
            self._add(pattern, path, what)
            self._lengths.setdefault(("/".join(pattern), what), (shown, []))[1].append(found)

    def _add(self, pattern: Path, path: Path, what: str) -> None:
        key = ("/".join(pattern), what)
        difference = self._found.setdefault(key, Difference(*key))
        difference.count += 1
        if len(difference.examples) < _EXAMPLES:
            difference.examples.append("/".join(path))
