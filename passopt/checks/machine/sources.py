"""Where a value came from, as a set of bits.

An *origin* is an argument, a callee's result, all static data, or the stack. A *field* is a part of the memory that an
origin points to. Each has two bits: one for its own value, and the next for the memory that it leads to.
"""

from collections.abc import Iterator
from typing import NamedTuple

STATIC, STACK, OUTSIDE = 1, 4, 16  # OUTSIDE is a system register or a routine of the compiler's library
REGISTER_ARGUMENTS, ALL_ARGUMENTS = 20, 37  # later ones share an origin
_FIRST_ARGUMENT = 3
_REACH = 1024  # fields further from an origin are not told apart, which bounds the number of sources
_FIXED = _FIRST_ARGUMENT + ALL_ARGUMENTS
ARGUMENTS = (1 << 2 * _FIXED) - (1 << 2 * _FIRST_ARGUMENT)

CONSTANT = -1  # as a base
# The base, an offset from it, and the sources. The base is a source, CONSTANT, or 0 if the value is not known.
Value = tuple[int, int, int]
UNKNOWN: Value = (0, 0, 0)
NULL: Value = (CONSTANT, 0, 0)


def bits(sources: int) -> Iterator[int]:
    """Yield each source of a set, lowest first."""
    while sources:
        yield (lowest := sources & -sources)
        sources ^= lowest


def joined(old: Value, new: Value) -> Value:
    """Return what a register holds where two paths meet."""
    return (old[0], old[1], old[2] | new[2]) if old[0] == new[0] and old[1] == new[1] else (0, 0, old[2] | new[2])


def argument(position: int) -> Value:
    """Return an argument as a function receives it. Those on the stack count from REGISTER_ARGUMENTS."""
    bit = 1 << 2 * min(_FIRST_ARGUMENT + position, _FIXED - 1)
    return bit, 0, bit


def position_of(source: int) -> int:
    return (source.bit_length() - 1) // 2 - _FIRST_ARGUMENT


class Field(NamedTuple):
    """A part of the memory that an origin points to."""

    origin: int
    offset: int | None  # None if it is not known, as in a loop over an array
    width: int


class Origins:
    """Gives bits to callees' results and to fields, the same in every object that is compared."""

    def __init__(self) -> None:
        self._bits: dict[str | Field, int] = {}
        self._own = int("01" * _FIXED, 2)  # the first bit of each pair
        self._behind: dict[int, int] = {0: STATIC << 1}
        self.fields: dict[int, Field] = {}  # by either of its bits
        self.of_fields = 0  # the bits of all of them

    def _bit(self, key: str | Field) -> int:
        if key not in self._bits:
            self._bits[key] = bit = 1 << 2 * (_FIXED + len(self._bits))
            self._own |= bit
            if isinstance(key, Field):
                self.fields[bit] = self.fields[bit << 1] = key
                self.of_fields |= bit | bit << 1
        return self._bits[key]

    def result_of(self, callee: str) -> Value:
        if callee.startswith("__"):  # an inverted comparison of soft floats calls another routine
            return 0, 0, OUTSIDE
        return (bit := self._bit("memcmp" if callee == "bcmp" else callee)), 0, bit

    def is_own(self, source: int) -> bool:
        """Return whether `source` stands for a value itself, and not for the memory that the value leads to."""
        return bool(source & self._own)

    def behind(self, sources: int) -> int:
        """Return the sources of what is loaded through a pointer of which only the sources are known."""
        if sources not in self._behind:
            found = (sources & self._own) << 1 | sources & ~self._own
            for origin in bits(sources & self._own & ~(self.of_fields | STACK | OUTSIDE)):
                found |= self._bit(Field(origin, None, 0))
            self._behind[sources] = found
        return self._behind[sources]

    def loaded(self, pointer: Value, width: int) -> Value:
        """Return what a load from anywhere but a known place on the stack gives."""
        base, offset, sources = pointer
        if base <= 0 or base in self.fields:
            return 0, 0, self.behind(sources)
        if not -_REACH < offset < _REACH:
            return 0, 0, self.behind(base)
        return (bit := self._bit(Field(base, offset, width))), 0, bit | base << 1
