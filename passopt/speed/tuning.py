"""Tuning one program: whole-file choices, then each hot function's passes, then the proof."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from passopt.errors import ToolchainError
from passopt.proposers import Proposer
from passopt.speed.allowance import Allowance
from passopt.speed.arena import Arena, Failure, Plans
from passopt.speed.branch_counts import branch_counts
from passopt.speed.confirmation import Timing, confirm
from passopt.speed.function_tuning import tune_functions
from passopt.speed.hot_functions import HotFunctions
from passopt.speed.program import Program
from passopt.speed.program_tuning import ProgramTuning, speedup_over
from passopt.speed.running import Runner

_PROGRAM_SHARE = 0.3  # of the candidates, at most
_FEWEST_FOR_THE_PROGRAM = 4
_SELECTION_RUNS = 4


@dataclass(frozen=True)
class Finalist:
    plans: Plans
    program: Program


def whole_file_plans(arena: Arena, allowance: Allowance, count_branches: bool = True) -> Plans:
    counts = b""
    if count_branches and any(file.stageable for file in arena.files.values()):
        try:
            counts = branch_counts(arena)
        except (ToolchainError, *Failure) as error:
            warnings.warn(f"tuning without branch counts, which gains less: {error}", stacklevel=1)
    limit = min(allowance.limit, max(_FEWEST_FOR_THE_PROGRAM, int(_PROGRAM_SHARE * allowance.limit)))
    share = Allowance(limit, progress=lambda _: allowance.spend())
    tuning = ProgramTuning(arena, share)
    tuning.choose_stage(counts)
    tuning.improve()
    return tuning.plans


def finalists(arena: Arena, plans: Plans, proposer: Proposer, allowance: Allowance, seed: int) -> list[Finalist]:
    """`plans`, and `plans` with the best passes found for each hot function."""
    found: list[Finalist] = []
    with suppress(*Failure):
        hot = HotFunctions(arena, plans, proposer.actions)
        found.append(Finalist(plans, hot.reference))
        first = hot.plans()
        # The last candidate puts the functions' best lists together.
        tune_functions(hot, proposer, Allowance(allowance.left - 1, progress=lambda _: allowance.spend()), seed)
        if hot.plans() != first:
            allowance.spend()
            found.append(Finalist(hot.plans(), arena.keep(hot.plans())))
    return found


def select(arena: Arena, candidates: Sequence[Finalist]) -> Finalist | None:
    """The fastest of those whose runs are right."""
    scores = []
    for candidate in candidates:
        with suppress(*Failure):
            scores.append((speedup_over(arena, candidate.program, arena.baseline, _SELECTION_RUNS), candidate))
    return max(scores, key=lambda score: score[0])[1] if scores else None


def prove(arena: Arena, candidates: Sequence[Finalist]) -> tuple[Finalist, Timing] | None:
    """The winner and its timing, from runs that had no part in choosing it. None if no candidate ran right."""
    if winner := select(arena, candidates):
        baseline = arena.baseline.executable
        runner = Runner(arena.workload, baseline) if arena.profiler.short else arena.runner
        with suppress(*Failure):
            return winner, confirm(runner, baseline, [winner.program.executable])[0]
    return None
