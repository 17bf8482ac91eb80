"""Who calls whom in a module, and which of its inlining decisions may legally be changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from passopt.engines.interface import InliningDecision
from passopt.engines.survey import FunctionSummary

# The body at hand must be the one that runs. `alwaysinline` skips the inliner's own checks, so they are made here.
_FINAL_LINKAGES = frozenset({"external", "internal", "private", "linkonce_odr", "weak_odr"})
_DECIDED = frozenset({"noinline", "alwaysinline", "optnone", "returns_twice", "presplitcoroutine", "noduplicate"})


class CallGraph:
    """The functions that a module defines, with the direct calls between them."""

    def __init__(self, functions: Iterable[FunctionSummary]) -> None:
        self.functions = {function.name: function for function in functions}

    @cached_property
    def callers(self) -> Mapping[str, list[FunctionSummary]]:
        callers = defaultdict(list)
        for function in self.functions.values():
            for callee in function.calls:
                callers[callee].append(function)
        return callers

    def reachable_from(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        pending = list(names)
        while pending:
            fresh = (self.functions[pending.pop()].calls.keys() & self.functions.keys()) - found
            found |= fresh
            pending += fresh
        return found

    def holders(self, names: Iterable[str], after: Mapping[str, FunctionSummary]) -> set[str]:
        """Return the functions of `after` that may have the code of `names` inlined into them."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            callee = pending.pop()
            for caller in self.callers.get(callee, ()):
                still_called = caller.name in after and after[caller.name].calls.get(callee) == caller.calls[callee]
                if not still_called and caller.name not in found:
                    found.add(caller.name)
                    pending.append(caller.name)
        return found & after.keys()

    def allows(self, name: str, decision: InliningDecision, callers: Iterable[str] | None = None) -> bool:
        """Return whether the callee `name` may always, or never, be inlined: into `callers`, or else into all."""
        callee = self.functions.get(name)
        if not callee or callee.linkage not in _FINAL_LINKAGES or callee.attributes & _DECIDED:
            return False
        if callee.placed or callee.context_sensitive:
            return False
        into = self.callers.get(name, ()) if callers is None else map(self.functions.__getitem__, callers)
        return decision == "never" or all(
            caller.settings == callee.settings
            and caller is not callee
            and not caller.placed
            and "optnone" not in caller.attributes
            for caller in into
        )
