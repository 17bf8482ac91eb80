"""A whole tuning, from a workload to the program and plans that the user keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from passopt.driver.result import summarise_for_speed
from passopt.plans.plan import SpeedPlan
from passopt.policy.proposers import Proposer
from passopt.tuning.allowance import Allowance
from passopt.tuning.arena import Arena, total
from passopt.tuning.confirmation import Timing
from passopt.tuning.profilers import Profile
from passopt.tuning.program import ELSEWHERE, STRIPPING, Program, linked
from passopt.tuning.tuning import finalists, prove, whole_file_choices

_SMALLEST_SHARE_SHOWN = 0.01


@dataclass(frozen=True)
class HotFunction:
    source: str
    name: str
    share: float  # of the profile of the program that was written
    passes: str  # as `opt -passes=` takes them; empty in a file that has no plan
    options: tuple[str, ...]
    summary: str  # of both, for people to read


@dataclass(frozen=True)
class Tuned:
    executable: bytes
    plans: Mapping[Path, SpeedPlan]  # by source; none if the baseline is kept
    timing: Timing | None  # of the best candidate, kept or not
    fallback: str | None  # why the baseline is kept
    functions: tuple[HotFunction, ...]

    @property
    def speedup(self) -> float:
        """Of the program that was written."""
        return self.timing.speedup if self.timing and not self.fallback else 1.0

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.timing.interval if self.timing else (1.0, 1.0)
        return low, max(high, 1.0)


def _executable(arena: Arena, program: Program) -> bytes:
    """Linked again, since the profiled one kept its symbols whatever the flags said."""
    stripping = [flag for flag in arena.workload.flags + arena.workload.link_flags if flag in STRIPPING]
    with linked(arena.workload, arena.compiler, program.parts, stripping) as final:
        return final.executable.read_bytes()


def _functions(arena: Arena, profile: Profile, plans: Mapping[int, SpeedPlan]) -> tuple[HotFunction, ...]:
    found = []
    for function in sorted(profile, key=profile.__getitem__, reverse=True):
        if function != ELSEWHERE and (share := profile[function] / total(profile)) >= _SMALLEST_SHARE_SHOWN:
            plan = plans.get(function.source, SpeedPlan())
            source, name = str(arena.workload.sources[function.source]), function.name
            passes, options = plan.passes_of(name), plan.options.get(name, ())
            found.append(HotFunction(source, name, share, passes, options, summarise_for_speed(plan, name)))
    return tuple(found)


def _reason_to_keep(arena: Arena, timing: Timing | None) -> str | None:
    if not arena.files:
        unseen = arena.profiler.name == "wall" and set(arena.baseline_profile) == {ELSEWHERE}
        hint = ": is it very short, linked statically, or ended by _exit?" * unseen
        return f"the profile shows no time in code that passopt may change{hint}"
    if not timing:
        return "no candidate was built and ran right"
    if timing.interval[1] < 1:
        return "the best candidate is slower"
    return None if timing.is_faster else "the interval includes 1, so the gain is not proved"


def tune(arena: Arena, proposer: Proposer, allowance: Allowance, seed: int, count_branches: bool = True) -> Tuned:
    winner = timing = None
    if arena.files and (start := whole_file_choices(arena, allowance, count_branches)).plans:
        winner, timing = prove(arena, finalists(arena, start, proposer, allowance, seed)) or (None, None)
    if arena.failures and not arena.runner.isolated:
        arena.runner.run(arena.baseline.executable)  # a wrong run may have been the last to write the user's files
    if (reason := _reason_to_keep(arena, timing)) or not (winner and timing):
        functions = _functions(arena, arena.baseline_profile, {})
        return Tuned(_executable(arena, arena.baseline), {}, timing, reason, functions)
    sources, profile = arena.workload.sources, arena.profile(winner.program)
    stamped = {sources[index]: replace(plan, speedup=round(timing.speedup, 4)) for index, plan in winner.plans.items()}
    return Tuned(_executable(arena, winner.program), stamped, timing, None, _functions(arena, profile, winner.plans))
