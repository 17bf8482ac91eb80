"""Testing many programs, several at a time."""

import queue
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from passopt.compiler.toolchain import Toolchain
from passopt.difftest.execution import can_run
from passopt.difftest.lever_trial import SEEDS_WITH_ONE_BACKEND, LeverTrial
from passopt.difftest.programs import REAL_PROGRAMS, csmith_program, real_program
from passopt.difftest.trial import Trial, TrialOptions, TrialTally, WatchedPool

CSMITH, LEVER = "csmith", "lever"


@dataclass(frozen=True)
class Case:
    program: str  # CSMITH, LEVER, or the name of a real one
    target: str
    seed: int


@dataclass(frozen=True)
class Finished:
    settings: str  # a hash of all else that decides the result
    case: Case
    tally: TrialTally


def _generated(kind: str, programs: int, targets: Sequence[str], seed: int) -> list[Case]:
    return [Case(kind, targets[number % len(targets)], number) for number in range(seed, seed + programs)]


def cases(programs: int, real: Sequence[str], targets: Sequence[str], seed: int) -> list[Case]:
    """Return Csmith cases, which take the targets in turn, and one for each real program and target it runs on."""
    runnable = [(name, target) for name in real for target in targets if can_run(REAL_PROGRAMS[name].hosted, target)]
    return [Case(name, target, seed) for name, target in runnable] + _generated(CSMITH, programs, targets, seed)


def lever_cases(programs: int, targets: Sequence[str], seed: int) -> list[Case]:
    """Return lever cases, which take the targets in turn. They are grouped by target, as a change starts a worker."""
    wanted = _generated(LEVER, programs, targets, seed)
    return sorted(wanted, key=lambda case: (case.seed // SEEDS_WITH_ONE_BACKEND, case.target))


def run_cases(
    wanted: Sequence[Case], toolchain: Toolchain, options: TrialOptions, jobs: int
) -> Iterator[tuple[Case, TrialTally]]:
    """Test `wanted`, `jobs` at a time, and yield each with its tally as it finishes."""
    idle: queue.SimpleQueue[WatchedPool] = queue.SimpleQueue()

    def test(case: Case) -> tuple[Case, TrialTally]:
        pool = idle.get()
        try:
            if case.program == LEVER:
                return case, LeverTrial(case.seed, case.target, toolchain.compiler, pool, options).run()
            with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
                if case.program == CSMITH:
                    program = csmith_program(case.seed, case.target, Path(scratch))
                else:
                    program = real_program(case.program, case.target)
                return case, Trial(program, toolchain.compiler, pool, options).run(case.seed)
        finally:
            idle.put(pool)

    with ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(WatchedPool(toolchain.library)))
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for finished in as_completed([threads.submit(test, case) for case in wanted]):
            yield finished.result()
