"""Any value may be a secret, so a candidate branches on no more than the baseline does, and wipes no less."""

import re
from collections import Counter

from passopt.checks.flaw import Rules
from passopt.checks.machine.dataflow import ARGUMENTS, Behaviour
from passopt.checks.pairs import Pair

_COPIES = re.compile(r"(__aeabi_)?mem(cpy|move|set|clr)\d?|__riscv_(save|restore)_\d+|__stack_chk_fail")


def _by_source(conditions: Counter[int]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for sources, count in conditions.items():
        while sources:
            counts[sources & -sources] += count
            sources &= sources - 1
    return counts


def _branches_more(candidate: Behaviour, baseline: Behaviour, repeats_allowed: bool) -> bool:
    """A count for each source finds one branch traded for another, and the total finds a condition that was split."""
    more = _by_source(candidate.branches) - (before := _by_source(baseline.branches))
    if repeats_allowed:
        lost = _by_source(baseline.selects) - _by_source(candidate.selects)
        return any(not before[source] or lost[source] for source in more)
    # Results and variables get mixed up where paths meet, in ways that differ between two builds of one program.
    return (
        any(source & ARGUMENTS or not before[source] for source in more)
        or candidate.branches.total() > baseline.branches.total()
    )


def secret_flaw(pair: Pair, rules: Rules) -> str | None:
    """Return how the candidate's function could give away a secret that the baseline's keeps, if it could."""
    if not rules.secrets or pair.unchanged:
        return None
    calls, before = (each.sites.keys() for each in pair.calls)
    # A routine of the C library, or of the compiler's, has branches of its own.
    if routine := min((each for each in calls - before if not _COPIES.fullmatch(each)), default=None):
        return f"{pair.name} calls {routine} where the baseline does not"
    ours, theirs = pair.behaviours
    if ours.wiped < theirs.wiped:
        return f"{pair.name} no longer clears memory that it is done with"
    if _branches_more(ours, theirs, repeats_allowed=not rules.for_size):
        return f"{pair.name} branches on a value where the baseline does not"
    return None
