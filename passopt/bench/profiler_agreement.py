"""How well each profiler predicts confirmed timings, over builds with three random edits on each hot function."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from scipy import stats
from tabulate import tabulate

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.policy.actions import default_actions
from passopt.tuning.arena import Arena, Build, Failure, total
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.confirmation import confirm
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.profilers import open_profiler
from passopt.tuning.program import Program
from passopt.tuning.program_tuning import speedup_over
from passopt.tuning.running import Runner
from passopt.tuning.workload import Workload

_ROUNDS = 10
_EDITS = 3  # on each hot function
_CLEAR = math.log(1.02)  # a smaller change has no sign worth predicting


class Agreement(Struct, frozen=True):
    workload: str
    split: str
    confirmed: list[float]  # each build's speed-up over the first
    predicted: dict[str, list[float]]  # the same, by each profiler


def _variants(arena: Arena, count: int) -> list[Build]:
    start = arena.keep({index: file.plan("light") for index, file in arena.files.items()})
    actions, rng = default_actions("speed"), random.Random(arena.workload.name)
    hot, builds = HotFunctions(arena, start, actions), [start]
    for _ in range(count):
        lists = {function: episode.passes for function, episode in hot.episodes.items()}
        for function in [*lists] * _EDITS:
            lists[function] = rng.choice(actions.actions[1:]).apply(lists[function])
        with suppress(*Failure):
            builds.append(arena.keep(hot.plans(lists)))
    return builds


def _counted_costs(arena: Arena, program: Program, runner: Runner) -> dict[str, float]:
    """By each profiler that works here and needs no reference."""
    costs = {}
    with suppress(ToolchainError):
        costs["blocks"] = total(open_profiler("blocks", arena.compiler).profile(program, runner))
    with suppress(ToolchainError):
        events = CallgrindProfiler(arena.compiler).events(program, runner).values()
        costs["callgrind"] = sum(each.cost for each in events)
        costs["callgrind's instructions alone"] = sum(each.instructions for each in events)
    with suppress(ToolchainError):
        costs["perf"] = total(open_profiler("perf", arena.compiler).profile(program, arena.runner))
    return costs


def measure_agreement(workload: Workload, compiler: Compiler, pool: EnginePool, variants: int) -> Agreement:
    with Arena(workload, compiler, pool, open_profiler("wall", compiler)) as arena:
        first, *others = programs = [build.program for build in _variants(arena, variants)]
        short = Runner(workload, first.executable, short=True)
        before, *after = (_counted_costs(arena, program, short) for program in programs)
        predicted = {name: [cost / each[name] for each in after] for name, cost in before.items()}
        predicted["wall"] = [speedup_over(arena, program, first, 1) for program in others]
        timings = confirm(arena.runner, first.executable, [program.executable for program in others], True, _ROUNDS)
    return Agreement(workload.name, workload.split, [timing.speedup for timing in timings], predicted)


def agreement_table(records: Sequence[Agreement]) -> str:
    confirmed, rows = [math.log(speedup) for record in records for speedup in record.confirmed], []
    for name in sorted(set.intersection(*(set(record.predicted) for record in records))):
        predicted = [math.log(speedup) for record in records for speedup in record.predicted[name]]
        pairs = list(zip(predicted, confirmed, strict=True))
        clear = [ours * real > 0 for ours, real in pairs if abs(real) > _CLEAR]
        rows.append(
            (
                name,
                f"{stats.pearsonr(predicted, confirmed).statistic:.2f}",
                f"{stats.spearmanr(predicted, confirmed).statistic:.2f}",
                f"{sum(clear)} of {len(clear)}",
            )
        )
    headers = ("profiler", "Pearson", "Spearman", "right sign, of changes past 2%")
    table = tabulate(rows, headers, "github", disable_numparse=True)
    return f"Log speed-ups of {len(confirmed)} builds of {len(records)} workloads, against confirmed ones.\n\n{table}"
