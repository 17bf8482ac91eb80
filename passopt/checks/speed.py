"""A candidate that is to keep the baseline's speed runs hardly more instructions, as far as its code shows.

Nothing says which code is hot. So each loop and each function is held by itself, and none can pay for another.
"""

from collections.abc import Sequence

from passopt.checks.machine.timing import Cost, Loop
from passopt.checks.pairs import Pair

_MARGIN = 0.1  # smaller code mostly runs fewer instructions, so whole programs stay well within it
_WIDE_MARGIN = 0.2  # for a path that may be a rare one, and for outlining, which a slice does not show
_VECTOR_BYTES = 16


def _slower(ours: Cost, theirs: Cost) -> bool:
    """Return whether `ours` is past a margin. What runs before a loop is set against the time in that loop too."""
    measures = (
        (ours.mean, theirs.mean, _MARGIN),
        (ours.longest, theirs.longest, _MARGIN),
        (ours.shortest, theirs.shortest, _WIDE_MARGIN),
        (ours.mean + ours.detours, theirs.mean + theirs.detours, _WIDE_MARGIN),
    )
    return ours.calls > theirs.calls or any(
        new > old + margin * (old + theirs.in_loops) for new, old, margin in measures
    )


def _stands_for(ours: Loop, theirs: Loop) -> bool:
    """Return whether `ours` may be the same loop as `theirs`, and no slower."""
    alike = bool(ours.cost.in_loops) == bool(theirs.cost.in_loops)
    return alike and not _slower(ours.cost, theirs.cost)


def _vector_loops(loops: Sequence[Loop]) -> int:
    return sum(loop.widest >= _VECTOR_BYTES for loop in loops)


def _matched(ours: Sequence[Loop], theirs: Sequence[Loop]) -> bool:
    """Return whether each of `ours` stands for a different one of `theirs`. Their order in the code says nothing."""
    left = sorted(theirs, key=lambda loop: loop.cost.mean)
    for loop in sorted(ours, key=lambda loop: loop.cost.mean):
        if not (match := next((each for each in left if _stands_for(loop, each)), None)):
            return False
        left.remove(match)
    return True


def speed_flaw(pair: Pair) -> str | None:
    """Return how the candidate's function may be slower than the baseline's, if it may."""
    ours, theirs = pair.with_partial_inlining.timings
    if len(ours.loops) > len(theirs.loops):
        return f"{pair.name} has more loops than in the baseline"
    if _vector_loops(ours.loops) < _vector_loops(theirs.loops):  # a trip looks no longer, but there are more of them
        return f"a loop of {pair.name} no longer works on vectors"
    if not _matched(ours.loops, theirs.loops):
        return f"a loop of {pair.name} runs more instructions than in the baseline"
    return f"{pair.name} runs more instructions than in the baseline" if _slower(ours.once, theirs.once) else None
