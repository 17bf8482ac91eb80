"""The stores of zeros and the fills that may be wipes, followed along the paths of one function."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from passopt.checks.machine.sources import STACK, Value

_WIDEST_VARIABLE = 8  # bytes
_ANY_LENGTH = 1 << 20  # counted for a loop, or for a length that is not constant
_MOST_FOLLOWED = 64  # on one path, which keeps the time linear. More are taken for wipes


class Clearing(NamedTuple):
    """Bytes that were set to zero or filled."""

    site: object  # the same for all stores between two calls, or else a wipe could hide behind an initialisation
    sources: int  # of the pointer
    base: int  # 0 if the place is not known
    offset: int
    length: int | None  # None if it is not known


def cleared_bytes(clearings: Iterable[Clearing]) -> int:
    """Return the sum, over all sites, of the different bytes that each clears."""
    spans: dict[object, list[tuple[int, int]]] = {}
    loops = set()
    for site, _, base, offset, length in clearings:
        if base and length is not None:
            spans.setdefault((site, base), []).append((offset, offset + length))
        else:
            loops.add(site)
    total = _ANY_LENGTH * len(loops)
    for found in spans.values():
        reached = min(found)[0]
        for start, end in sorted(found):
            total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total


def _rest(each: Clearing, start: int, width: int) -> Iterator[Clearing]:
    """Yield the parts of a clearing that an access to some of its bytes leaves alone."""
    if start > each.offset:
        yield each._replace(length=start - each.offset)
    if (after := each.offset + (each.length or 0) - start - width) > 0:
        yield each._replace(offset=start + width, length=after)


class Clearings:
    """The clearings of one function. `pending` holds those that nothing has used since, on the path being followed."""

    def __init__(self) -> None:
        self.pending: frozenset[Clearing] = frozenset()
        self.left: set[Clearing] = set()  # when it returns
        self.freed: set[Clearing] = set()
        self._unfollowed: set[Clearing] = set()
        self._variables: set[Clearing] = set()
        self._frees: set[int] = set()

    def resume(self, pending: frozenset[Clearing]) -> None:
        if len(pending) > _MOST_FOLLOWED:
            self._unfollowed |= pending
            pending = frozenset()
        self.pending = pending

    def clear(self, site: object, pointer: Value, length: int | None) -> None:
        base, offset, sources = pointer
        if sources:
            self.resume(self.pending | {Clearing(site, sources, base, offset, length)})

    def read(self, pointer: Value, width: int) -> None:
        """Forget the bytes that are used. A variable that is used on one path was set up, not wiped, on all."""
        if before := self.pending:
            self.overwrite(pointer, width)
        if self.pending is not before:
            self._variables |= {each for each in before - self.pending if (each.length or 0) <= _WIDEST_VARIABLE}

    def overwrite(self, pointer: Value, width: int) -> None:
        base, start, _ = pointer
        touched = [
            each
            for each in (self.pending if base else ())
            if each.base == base and each.length is not None and -width < start - each.offset < each.length
        ]
        if touched:
            self.pending = self.pending.difference(touched).union(*(_rest(each, start, width) for each in touched))

    def free(self, pointer: Value) -> None:
        if sources := pointer[2]:
            self._frees.add(sources)
            freed = {each for each in self.pending if _within(each, sources)}
            self.freed |= freed
            self.pending -= freed

    def leave(self) -> None:
        self.left |= self.pending

    def finish(self) -> None:
        self.left = (self.left | self._unfollowed) - self._variables
        self.freed |= {each for each in self._unfollowed if any(_within(each, sources) for sources in self._frees)}


def _within(each: Clearing, block: int) -> bool:
    """Return whether a clearing may lie in the block of memory that a pointer with these sources leads to."""
    return (each.sources & block) in (each.sources, block) and not each.sources & STACK
