"""Hand a batch that was read at once to torch's DataLoader, without taking it apart and stacking it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from demoreel.transforms.schema import Batch


class Item(Mapping[str, Any]):
    """One sample of a batch, whose values may be dicts in turn. A user's own `collate_fn` reads it as a dict."""

    def __init__(self, batch: Batch, position: int, size: int) -> None:
        self.batch, self.position, self.size = batch, position, size

    def __getitem__(self, key: str) -> Any:
        return map_leaves(lambda values: values[self.position], self.batch[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.batch)

    def __len__(self) -> int:
        return len(self.batch)


def as_items(batch: Batch, size: int) -> list[Item]:
    """Make what `__getitems__` returns. torch's `default_collate` turns these back into the batch, as tensors."""
    from torch.utils.data._utils.collate import default_collate_fn_map  # which its manual names for this purpose

    default_collate_fn_map[Item] = _collate
    return [Item(batch, position, size) for position in range(size)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each array in nested dicts."""
    return {key: map_leaves(function, own) for key, own in tree.items()} if isinstance(tree, dict) else function(tree)


def _collate(items: Sequence[Item], *, collate_fn_map: object) -> Batch:
    import torch

    first = items[0]
    if first.size == len(items) and all(
        isinstance(one, Item) and one.batch is first.batch and one.position == at for at, one in enumerate(items)
    ):
        return map_leaves(torch.as_tensor, first.batch)
    return torch.utils.data.default_collate([dict(one) for one in items])  # a wrapper has chosen among them
