"""Any value may be a secret, so a candidate branches on no more than the baseline does, and wipes no less."""

import re
from collections import Counter
from typing import NamedTuple

from passopt.checks.flaw import Rules
from passopt.checks.machine.dataflow import Behaviour
from passopt.checks.machine.sources import ARGUMENTS, STACK, Origins, bits
from passopt.checks.pairs import Pair

_COPIES = re.compile(r"(__aeabi_)?mem(cpy|move|set|clr)\d?|memory\.\w+|__riscv_(save|restore)_\d+|__stack_chk_fail")


class _Byte(NamedTuple):
    """One byte of a field. Two builds may load the same bytes in wider or narrower pieces."""

    origin: int
    offset: int | None  # None stands for any
    own: bool  # if not, it stands for the memory that the field points to


def _bytes(sources: int, origins: Origins) -> frozenset[_Byte]:
    return frozenset(
        _Byte(origin, None if start is None else start + index, start is None or origins.is_own(source))
        for source in bits(sources & origins.of_fields)
        for origin, start, width in [origins.fields[source]]
        for index in range(width or 1)
    )


def _by_source(conditions: Counter[int], kept: int = -1) -> Counter[int]:
    counts: Counter[int] = Counter()
    for sources, count in conditions.items():
        for source in bits(sources & kept):
            counts[source] += count
    return counts


def _more_on_an_origin(ours: Counter[int], theirs: Counter[int], origins: Origins, repeats: bool) -> bool:
    """Return whether `ours` has more branches in all, or more on one origin, which shows one traded for another."""
    more = _by_source(ours, ~origins.of_fields) - (before := _by_source(theirs, ~origins.of_fields))
    if repeats:
        return any(not before[source] for source in more)
    # Results and variables get mixed up where paths meet, in ways that differ between two builds of one program.
    # So of the branches on these, only those on one alone are counted.
    return ours.total() > theirs.total() or any(
        source & ARGUMENTS or max(ours[source], 1) > before[source] for source in more
    )


def _more_on_a_field(ours: Counter[int], theirs: Counter[int], origins: Origins, repeats: bool) -> bool:
    """Return whether `ours` has more branches on one field: a structure may hold a key beside a length."""
    before: Counter[_Byte] = Counter()
    for sources, count in theirs.items():
        before.update(dict.fromkeys(_bytes(sources, origins), count))
    for source, count in _by_source(ours, origins.of_fields).items():
        origin, offset, _ = origins.fields[source]
        allowed = before[_Byte(origin, None, True)]
        if offset is not None:
            allowed += max(before[each] for each in _bytes(source, origins))
        if allowed < (1 if repeats or offset is None else count):
            return True
    return False


def _splits_a_condition(ours: Counter[int], theirs: Counter[int], origins: Origins) -> bool:
    """Return whether a branch on several values has become one on each, as in a comparison that ends early."""
    new, gone = (
        [{*_bytes(sources, origins), *bits(sources & ~(origins.of_fields | STACK << 1))} for sources in conditions]
        for conditions in (ours - theirs, theirs - ours)
    )
    return any({each for part in new if part < whole for each in part} == whole for whole in gone if whole)


def _branches_more(candidate: Behaviour, baseline: Behaviour, origins: Origins, repeats: bool) -> bool:
    """Return whether the candidate branches on more. With `repeats`, a branch may be copied unless a select went."""
    ours, theirs = candidate.branches, baseline.branches
    if ours == theirs:
        return False
    lost = _by_source(baseline.selects) - _by_source(candidate.selects) if repeats else None
    return (
        bool(lost and lost & (_by_source(ours) - _by_source(theirs)))
        or _more_on_an_origin(ours, theirs, origins, repeats)
        or _more_on_a_field(ours, theirs, origins, repeats)
        or _splits_a_condition(ours, theirs, origins)
    )


def secret_flaw(pair: Pair, rules: Rules) -> str | None:
    """Return how the candidate's function could give away a secret that the baseline's keeps, if it could."""
    if not rules.secrets:
        return None
    calls, before = (each.sites.keys() for each in pair.calls)
    # A routine of the C library, or of the compiler's, has branches of its own.
    if routine := min((each for each in calls - before if not _COPIES.fullmatch(each)), default=None):
        return f"{pair.name} calls {routine} where the baseline does not"
    inlined = pair.with_partial_inlining.inlined  # one of several calls to a wiping function may be gone
    wiped = pair.baseline.behaviour(pair.name, inlined).wiped
    if wiped and pair.candidate.behaviour(pair.name, inlined).wiped < wiped:
        return f"{pair.name} no longer clears memory that it is done with"
    if _branches_more(*pair.behaviours, pair.baseline.origins, repeats=not rules.for_size):
        return f"{pair.name} branches on a value where the baseline does not"
    return None
