"""How often `tune`'s timed selection and confirmation claim a win for the baseline's own bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import Struct

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.tuning.arena import Arena
from passopt.tuning.confirmation import Timing
from passopt.tuning.profilers import open_profiler
from passopt.tuning.tuning import prove
from passopt.tuning.workload import Workload

_FINALISTS = 3  # the most that a search leaves


class NullTrial(Struct, frozen=True):
    workload: str
    seconds: float
    timing: Timing


def null_trials(workload: Workload, compiler: Compiler, pool: EnginePool, count: int) -> Iterator[NullTrial]:
    """On the short run, which is the noisier. Neither step looks at the bytes, so equal ones get no short cut."""
    workload = replace(workload, run=workload.short_run or workload.run)
    with Arena(workload, compiler, pool, open_profiler("wall", compiler)) as arena:
        for _ in range(count):
            if proof := prove(arena, [arena.keep({}) for _ in range(_FINALISTS)]):
                yield NullTrial(workload.name, arena.runner.baseline_seconds, proof[1])


def false_win_summary(trials: Sequence[NullTrial]) -> str:
    wins, names = sum(trial.timing.is_faster for trial in trials), {trial.workload for trial in trials}
    return (
        f"Given the baseline as every candidate, tune claimed a win in {wins} of {len(trials)} trials, "
        f"on the short runs of {len(names)} workloads."
    )
