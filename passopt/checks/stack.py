"""A candidate needs no more stack than the baseline round any cycle of calls, and a bounded amount more elsewhere."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from graphlib import TopologicalSorter

from passopt.checks.flaw import Flaw, Rules
from passopt.checks.machine.operations import INDIRECT
from passopt.checks.pairs import Pair

# The compiler's routines and the C library's plain ones call nothing of the program's. Any other function may.
_ROUTINES = re.compile(
    r"__(aeabi_|gnu_|riscv_|aarch64_|atomic_|sync_|ctype_)\w+|__[a-z]+[sdtxh][if]\d?|__\w+_chk(_fail)?|__errno\w*|__tls_get_addr"
    r"|mem(cpy|move|set|cmp|chr)|bcmp|bzero|memory\.\w+"
)
_LIBRARY = re.compile(
    r"str(n?(cpy|cat|cmp|len|dup|casecmp)|r?chr|str|c?spn|pbrk|error|to(u?ll?|d|f))|stpcpy|(m|c|re)alloc|free|abort|_?exit"
    r"|(v?(f|s|sn)?printf|s?scanf|f?put[cs]|putchar|f(read|write|open|close|flush|seek|tell|eof|error|get[cs]))|ato[ilf]"
    r"|(a?(sin|cos|tan)h?|atan2|exp2?|log(2|10)?|pow|sqrt|cbrt|hypot|fabs|floor|ceil|l*round|trunc|fmod|ldexp|frexp)[fl]?"
    r"|to(low|upp)er|is(al(num|pha)|blank|cntrl|x?digit|graph|(low|upp)er|print|punct|space)"
    r"|__assert\w*|_Z(nw|na|dl|da)\w+|_ZSt\d+(__throw_|terminate)\w+|__cxa_\w*(throw|catch|exception)|_Unwind_Resume"
)


def _is_leaf(symbol: str) -> bool:
    return bool(_ROUTINES.fullmatch(symbol) or _LIBRARY.fullmatch(symbol))


def lost_jump(pair: Pair) -> str | None:
    """Return which tail call has become a call, if any has."""
    ours, theirs = pair.calls
    # The loop that the baseline made of a tail call to itself shows only as one call fewer.
    long_call = ours.calls[INDIRECT] > theirs.calls[INDIRECT] and pair.name in pair.named[0]
    if long_call or ours.calls[pair.name] > theirs.calls[pair.name]:
        return f"{pair.name} calls itself in more places than in the baseline"
    lost = (
        each
        for each, jumps in theirs.jumps.items()
        # A jump that is gone may have been merged with a call.
        if ours.calls[each] > (theirs.calls[each] if ours.jumps[each] >= jumps else 0)
    )
    return next((f"{pair.name} calls {each} where the baseline jumps to it" for each in lost), None)


def hidden_callee(pair: Pair) -> str | None:
    """Return which of the object's functions the candidate alone may call through a register, as long calls do."""
    if INDIRECT not in pair.calls[0].sites:
        return None
    (ours, theirs), known = pair.named, {pair.name, *pair.inlined, *pair.calls[0].sites, *pair.calls[1].sites}
    new = (ours - theirs - known) & pair.candidate.home(pair.name).symbols.keys()
    return f"{pair.name} takes the address of {min(new)} where the baseline does not" if new else None


def may_recur(callees: Mapping[str, Collection[str]]) -> Callable[[str], bool]:
    """Return a test of whether a callee leads to a cycle, or to unknown code, which may call back."""
    waiting = {
        name: {each for each in found if each in callees or not _is_leaf(each)} for name, found in callees.items()
    }
    callers = defaultdict(list)
    for name, found in waiting.items():
        for callee in found:
            callers[callee].append(name)
    ending = [name for name, found in waiting.items() if not found]
    for name in ending:  # it grows as callers are found to end too
        for caller in callers[name]:
            waiting[caller].remove(name)
            ending += [] if waiting[caller] else [caller]
    return lambda name: bool(waiting[name]) if name in waiting else not _is_leaf(name)


def frame_flaw(pair: Pair, recurs: Callable[[str], bool], rules: Rules) -> str | None:
    """Return how this function alone needs too much stack, if it does."""
    ours, theirs = pair.calls
    for callee, held in ours.depths.items():
        if held > theirs.depths.get(callee, 0) and (callee == pair.name or recurs(callee)):
            return f"the stack frame of {pair.name} grows where it calls {callee}, which may recur"
    if ours.deepest > theirs.deepest + rules.frame_growth:
        return f"the stack frame of {pair.name} grows by more than {rules.frame_growth} bytes"
    function = pair.name, pair.inlined
    if pair.candidate.sized_at_run_time(*function) and not pair.baseline.sized_at_run_time(*function):
        return f"the stack frame of {pair.name} has no fixed size any more"
    return None


def chain_flaws(pairs: Mapping[str, Pair], recurs: Callable[[str], bool], rules: Rules) -> Iterator[Flaw]:
    """Yield the functions at which the growth of frames, summed down a chain of calls, passes the limit."""
    bounded = {name: [each for each in pair.calls[0].depths if not recurs(each)] for name, pair in pairs.items()}
    growths: dict[str, int] = {}
    for name in TopologicalSorter(bounded).static_order():
        if name in pairs:
            ours, theirs = pairs[name].calls
            below = (
                ours.depths[each] - theirs.depths.get(each, theirs.deepest) + growths.get(each, 0)
                for each in bounded[name]
            )
            growths[name] = max((ours.deepest - theirs.deepest, *below))
            if growths[name] > rules.frame_growth:
                growths[name] = 0  # its repair mends its callers too
                reason = f"the stack frames from {name} down grow by more than {rules.frame_growth} bytes"
                yield Flaw(reason, frozenset({name}), "stack")
