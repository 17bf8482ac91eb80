"""Tuning one program: whole-file choices, then each hot function's passes, then the proof."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

from passopt.errors import ToolchainError
from passopt.policy.proposers import Proposer
from passopt.tuning.allowance import Allowance
from passopt.tuning.arena import Arena, Build, Failure
from passopt.tuning.branch_counts import branch_counts
from passopt.tuning.confirmation import Timing, confirm
from passopt.tuning.function_tuning import tune_functions
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.processes import RunFailure
from passopt.tuning.program_tuning import ProgramTuning, speedup_over
from passopt.tuning.running import Runner

_PROGRAM_SHARE = 0.3  # of the candidates, at most
_FEWEST_FOR_THE_PROGRAM = 4
_SELECTION_RUNS = 4


def whole_file_choices(arena: Arena, allowance: Allowance, count_branches: bool = True) -> Build:
    """The baseline, if no candidate was built and ran right."""
    counts = b""
    if count_branches and any(file.stageable for file in arena.files.values()):
        try:
            counts = branch_counts(arena)
        except (ToolchainError, *Failure) as error:
            warnings.warn(f"tuning without branch counts, which gains less: {error}", stacklevel=1)
    tuning = ProgramTuning(arena, allowance.part(max(_FEWEST_FOR_THE_PROGRAM, int(_PROGRAM_SHARE * allowance.limit))))
    tuning.choose_stage(counts)
    tuning.improve()
    return tuning.best


def finalists(arena: Arena, start: Build, proposer: Proposer, allowance: Allowance, seed: int) -> list[Build]:
    """`start`; then with the best passes found for each hot function; then with what the last candidates add."""
    found = [start]
    with suppress(*Failure):
        hot = HotFunctions(arena, start, proposer.actions)
        first = hot.plans()
        tune_functions(hot, proposer, allowance.part(allowance.left - 1), seed)
        if hot.plans() != first:
            allowance.spend()
            found.append(arena.keep(hot.plans()))
    tuning = ProgramTuning(arena, allowance, found[-1])
    tuning.improve()
    return found if tuning.best is found[-1] else [*found, tuning.best]


def select(arena: Arena, candidates: Sequence[Build]) -> Build | None:
    """The fastest of those whose runs are right."""
    scores = []
    for candidate in candidates:
        with suppress(*Failure):
            scores.append((speedup_over(arena, candidate.program, arena.baseline, _SELECTION_RUNS), candidate))
    return max(scores, key=lambda score: score[0])[1] if scores else None


def prove(arena: Arena, candidates: Sequence[Build]) -> tuple[Build, Timing] | None:
    """The winner and its timing, from runs that had no part in choosing it. None if no candidate ran right."""
    if winner := select(arena, candidates):
        baseline = arena.baseline.executable
        is_short = arena.profiler.short and arena.workload.short_run
        runner = Runner(arena.workload, baseline) if is_short else arena.runner
        try:
            return winner, confirm(runner, baseline, [winner.program.executable], arena.shares_a_core)[0]
        except RunFailure as failure:
            arena.failures[failure.reason] += 1
    return None
