"""Finding the decisions that a fault needs. `passopt bisect` wants the first one, and the differential test all."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def needed(items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> Iterator[Item]:
    """Yield, from last to first, a few of `items` that fail together. All of them together must fail.

    Each is the item at which a growing run of them starts to fail, so it takes one binary search.
    """
    rest, found = list(items), list[Item]()
    while rest and not fails(found):
        at = bisect_left(range(1, len(rest)), True, key=lambda count: fails(rest[:count] + found))
        yield rest[at]
        rest, found = rest[:at], [rest[at], *found]


def fewest(items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Return all that `needed` yields, in their own order."""
    return list(needed(items, fails))[::-1]
