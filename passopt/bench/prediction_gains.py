"""What the plans of `infer --objective speed`, which nobody times, do to a workload's speed."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from msgspec import Struct

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.objectives.prediction import predict
from passopt.policy.proposers import Proposer
from passopt.search.options import SearchOptions
from passopt.tuning.arena import Arena
from passopt.tuning.confirmation import Timing, confirm
from passopt.tuning.profilers import open_profiler
from passopt.tuning.program import linked
from passopt.tuning.workload import Workload

_ROUNDS = 12


class PredictionRecord(Struct, frozen=True):
    workload: str
    split: str
    policy: str
    timing: Timing


def measure_prediction(
    workload: Workload, compiler: Compiler, pool: EnginePool, proposer: Proposer, policy: str
) -> PredictionRecord:
    """The files where the run spends no time are left as they are, as they cannot matter."""
    with Arena(workload, compiler, pool, open_profiler("wall", compiler)) as arena:
        parts = list(arena.baseline.parts)
        for index, file in arena.files.items():
            parts[index] = replace(parts[index], object=predict(file.unit, pool, proposer, SearchOptions()).result)
        with linked(workload, compiler, parts) as program:
            (timing,) = confirm(arena.runner, arena.baseline.executable, [program.executable], True, _ROUNDS)
    return PredictionRecord(workload.name, workload.split, policy, timing)


def prediction_table(records: Sequence[PredictionRecord]) -> str:
    speedups = [record.timing.speedup for record in records]
    return (
        f"Predicted plans ran at {geometric_mean(speedups):.3f} times the speed of -O3 on {len(records)} workloads, "
        f"from {min(speedups):.3f} to {max(speedups):.3f}: "
        f"{sum(record.timing.is_faster for record in records)} confirmed faster, "
        f"and {sum(record.timing.interval[1] < 1 for record in records)} slower."
    )
