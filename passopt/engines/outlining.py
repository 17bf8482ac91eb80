"""Running LLVM's IR outliner safely. It gives shared code the attributes of the first function that held it."""

import re
from collections import Counter
from contextlib import ExitStack

from passopt.engines.llvm_module import Module
from passopt.stages import OUTLINING
from passopt.survey import survey_module

DISTINCT = b"passopt-distinct"  # unequal attributes never merge

_ASKS_ABOUT_ITS_FRAME = re.compile(
    r"llvm\.(\w*returnaddress|frameaddress|sponentry|stack(save|restore)|\w+_register|eh\.(dwarf|return|sjlj|unwind))"
)
_PROMISES = (b"nounwind", b"nofree", b"norecurse")


def tied_to_their_frames(module: Module) -> set[int]:
    """Functions whose code would mean something else in a callee, as __builtin_return_address does."""
    intrinsics = (each for each in module.members("Function") if _ASKS_ABOUT_ITS_FRAME.match(module.name(each)))
    return {function for intrinsic in intrinsics for function in module.callers(intrinsic)}


def _with_unusual_settings(module: Module) -> set[int]:
    """Code shared with a function for AVX2, say, would run on CPUs that lack it."""
    summaries = survey_module(module.text())
    weights: Counter[str] = Counter()
    for summary in summaries:
        if DISTINCT.decode() not in summary.settings:  # those are not outlined anyway
            weights[summary.settings] += summary.instructions
    usual = max(weights, key=weights.__getitem__, default=None)
    return {each for each, summary in zip(module.definitions(), summaries, strict=True) if summary.settings != usual}


def outline(module: Module) -> None:
    names = set(map(module.name, module.definitions()))
    with ExitStack() as marks:
        for function in tied_to_their_frames(module) | _with_unusual_settings(module):
            marks.enter_context(module.attribute(function, b"nooutline"))
        module.run(OUTLINING)
    for shared in (function for function in module.definitions() if module.name(function) not in names):
        callers = module.callers(shared)
        for promise in _PROMISES:  # or an exception could not pass through it
            if not all(module.has_attribute(caller, promise) for caller in callers):
                module.remove_attribute(shared, promise)
