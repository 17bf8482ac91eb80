"""Which inlining decisions may be changed, which functions each one touches, and what the policy sees of it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from passopt.engines.interface import InliningDecision
from passopt.engines.survey import FunctionSummary

# The body at hand must be the one that runs. `alwaysinline` skips the inliner's own checks, so they are made here.
_FINAL_LINKAGES = frozenset({"external", "internal", "private", "linkonce_odr", "weak_odr"})
_DECIDED = frozenset({"noinline", "alwaysinline", "optnone", "returns_twice", "presplitcoroutine", "noduplicate"})
_LARGEST_FORCED_GROWTH = 2000  # instructions

OVERRIDE_FEATURE_NAMES = (
    *("forced", "local", "shared", "address_taken", "in_baseline", "baseline_bytes", "instructions", "blocks"),
    *("staged_instructions", "staged_blocks", "arguments", "sites", "staged_sites", "callers", "constant_arguments"),
    *("calls_made", "affected", "affected_instructions", "largest_caller", "copied_instructions", "inline_hint"),
    *("no_return", "no_unwind", "unwind_table"),
)


@dataclass(frozen=True)
class Override:
    """The opposite of what the inliner did with one callee."""

    callee: str
    decision: InliningDecision
    affected: frozenset[str]  # the callee, and the functions that hold or would hold its code
    features: tuple[float, ...]


class CallGraph:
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
        """The functions of `after` that may have the code of `names` inlined into them."""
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

    def allows(self, name: str, decision: InliningDecision) -> bool:
        callee = self.functions.get(name)
        if not callee or callee.linkage not in _FINAL_LINKAGES or callee.attributes & _DECIDED:
            return False
        if callee.placed or callee.context_sensitive:
            return False
        return decision == "never" or all(
            caller.settings == callee.settings
            and caller is not callee
            and not caller.placed
            and "optnone" not in caller.attributes
            for caller in self.callers.get(name, ())
        )

    def overrides(self, staged: Mapping[str, FunctionSummary], baseline_code: Mapping[str, int]) -> list[Override]:
        """Every legal change to the inlining that led from these functions to `staged`."""
        after = CallGraph(staged.values())
        found = []
        for name, callee in self.functions.items():
            if name not in self.callers:
                continue
            staged_sites = sum(caller.calls[name] for caller in after.callers.get(name, ()))
            copied = staged[name].instructions * (staged_sites - 1) if name in staged else 0
            options: list[tuple[InliningDecision, set[str]]] = [("never", self.holders([name], staged))]
            if copied <= _LARGEST_FORCED_GROWTH:
                options.append(("always", {caller.name for caller in after.callers.get(name, ())}))
            for decision, touched in options:
                if touched and self.allows(name, decision):
                    sizes = [staged[other].instructions for other in touched]
                    features = self._features(callee, staged.get(name), staged_sites, sizes, baseline_code.get(name, 0))
                    found.append(
                        Override(name, decision, frozenset({name, *touched}), (decision == "always", *features))
                    )
        return found

    def _features(
        self, callee: FunctionSummary, staged: FunctionSummary | None, staged_sites: int, sizes: list[int], code: int
    ) -> tuple[float, ...]:
        callers = self.callers[callee.name]
        sites = sum(caller.calls[callee.name] for caller in callers)
        counts = (
            *(code, callee.instructions, callee.blocks),
            *((staged.instructions, staged.blocks) if staged else (0, 0)),
            *(callee.arguments, sites, staged_sites, len(callers)),
            sum(caller.constant_arguments[callee.name] for caller in callers) / sites,
            *(sum(callee.calls.values()), len(sizes), sum(sizes), max(sizes)),
            (staged or callee).instructions * (sites - 1),
        )
        return (
            callee.linkage in ("internal", "private"),
            callee.linkage.endswith("_odr"),
            callee.address_taken,
            code > 0,
            *map(math.log1p, counts),
            *(attribute in callee.attributes for attribute in ("inlinehint", "noreturn", "nounwind", "uwtable")),
        )
