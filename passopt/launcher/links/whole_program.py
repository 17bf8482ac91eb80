"""Another round of full LTO's passes over lld's result. ThinLTO's merged modules gain the most, having had none."""

from dataclasses import replace

from passopt.checks.checker import Checker, reason_not_to_check
from passopt.engines.interface import Transform
from passopt.engines.pool import EnginePool
from passopt.launcher.links.unit import LinkUnit
from passopt.objectives.size import SizeObjective
from passopt.search.options import SearchOptions

_FULL_LTO = "lto<O2>"
_MOST_ROUNDS = 6


def with_another_round(unit: LinkUnit, pool: EnginePool, options: SearchOptions) -> LinkUnit:
    """Return `unit` with optimised IR that has been through full LTO's passes once more, if that links smaller.

    The search falls back on that IR, so it must pass every check. A function that fails one keeps its code and its
    signature. If it fails again, so do the variables, and its callees keep their signatures and then their code.
    """
    if reason_not_to_check(unit.baseline):
        return unit
    objective = SizeObjective(unit, pool, options)
    checker, functions = Checker(unit.baseline, objective.rules), objective.graph("").functions
    frozen = kept = objective.frozen
    for _ in range(_MOST_ROUNDS):
        bitcode = pool.transform(
            unit.after_lto, Transform(pipeline=_FULL_LTO, frozen=frozen, keep=kept | objective.kept)
        )
        bitcode = pool.transform(bitcode, Transform(pipeline="globaldce", keep=objective.kept))
        if not (flaws := checker.flaws(built := unit.emit(bitcode))):
            smaller = (cost := unit.cost(built)) is not None and cost < unit.judge.baseline.size
            return replace(unit, after_lto=bitcode) if smaller else unit
        blamed = {name for flaw in flaws for name in flaw.functions} & functions.keys()
        callees = {callee for name in blamed & frozen for callee in functions[name].calls} & functions.keys()
        variables = pool.names(unit.after_lto).local - functions.keys() if blamed & frozen else frozenset()
        if (more := (frozen | blamed | (callees & kept), kept | blamed | callees | variables)) == (frozen, kept):
            break
        frozen, kept = more
    return unit
