"""Timing a candidate against the baseline by pairs of fresh runs, to a 95% interval."""

import math
import random
import shlex
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from passopt.tuning.running import Runner, copied, on_threads, threads_on_one_core

_CONFIRMING_SECONDS = 20.0  # that the pairs of one run may take, within these counts
_FEWEST_PAIRS, _MOST_PAIRS = 10, 40
_TRIMMED = 0.2  # at each end: a stall of the machine spoils one pair, by a lot


@dataclass(frozen=True)
class PairedTiming:
    """A speed-up over the baseline, with its 95% interval."""

    speedup: float
    interval: tuple[float, float]
    pairs: int

    @property
    def is_faster(self) -> bool:
        return self.interval[0] > 1

    @property
    def is_slower(self) -> bool:
        return self.interval[1] < 1


def paired_timing(baseline_seconds: Sequence[float], seconds: Sequence[float]) -> PairedTiming:
    """Return the trimmed mean of the pairs' log ratios, with its Tukey-McLaughlin interval."""
    from scipy.stats import mstats  # slow to load

    logs = [math.log(theirs / ours) for theirs, ours in zip(baseline_seconds, seconds, strict=True)]
    low, high = map(float, mstats.trimmed_mean_ci(logs, limits=(_TRIMMED, _TRIMMED), alpha=0.05))
    return PairedTiming(math.exp((low + high) / 2), (math.exp(low), math.exp(high)), len(logs))


def _seconds(runner: Runner, program: Path, turns: Executor | None = None) -> float:
    # Where a file's pages lie in memory sways its speed for as long as it lasts, so each run has a new copy.
    with copied(program) as copy:
        return runner.run(copy, turns=turns)


def _round(runner: Runner, programs: Sequence[Path], in_turns: bool) -> list[float]:
    if not in_turns:
        return [_seconds(runner, program) for program in programs]
    with threads_on_one_core(1) as turns:
        return on_threads(lambda program: _seconds(runner, program, turns), programs)


def _rounds_for(runners: Sequence[Runner]) -> int:
    """Return how many rounds to time. That is fixed beforehand, since stopping at a good moment makes false wins."""
    longest = max(runner.baseline_seconds for runner in runners)
    return min(_MOST_PAIRS, max(_FEWEST_PAIRS, int(_CONFIRMING_SECONDS / 2 / longest)))


def timed_rounds(runner: Runner, programs: Sequence[Path], in_turns: bool, rounds: int) -> list[list[float]]:
    """Return each program's seconds in each round. A round runs each program once, in random order."""
    seconds: list[list[float]] = [[] for _ in programs]
    for _ in range(rounds):
        order = random.sample(range(len(programs)), len(programs))
        for index, taken in zip(order, _round(runner, [programs[at] for at in order], in_turns), strict=True):
            seconds[index].append(taken)
    return seconds


def confirm(
    runner: Runner, baseline: Path, candidates: Sequence[Path], in_turns: bool = False, rounds: int | None = None
) -> list[PairedTiming]:
    """Time each candidate against the baseline, by fresh runs: whole, or `in_turns` of some milliseconds on a core."""
    theirs, *ours = timed_rounds(runner, (baseline, *candidates), in_turns, rounds or _rounds_for([runner]))
    return [paired_timing(theirs, own) for own in ours]


@dataclass(frozen=True)
class RunTimings:
    """A candidate's speed-up on several runs: their geometric mean, and that of each by its command."""

    overall: PairedTiming
    each: dict[str, PairedTiming]


def confirm_runs(runners: Sequence[Runner], baseline: Path, candidate: Path, waits: bool) -> RunTimings:
    """Time `candidate` on every run. One that `waits`, for threads or in sleep, is timed in whole runs."""
    rounds, programs = _rounds_for(runners), (baseline, candidate)
    timed = {
        shlex.join(each.command): timed_rounds(each, programs, each.isolated and not waits, rounds) for each in runners
    }
    theirs, ours = (list(map(geometric_mean, zip(*side, strict=True))) for side in zip(*timed.values(), strict=True))
    return RunTimings(paired_timing(theirs, ours), {name: paired_timing(*sides) for name, sides in timed.items()})
