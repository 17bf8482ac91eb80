"""Confirming that one program is faster than another, by fresh, interleaved, paired runs and a 95% interval."""

import math
import random
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from passopt.tuning.processes import on_threads, threads_on_one_core
from passopt.tuning.running import Runner

_SECONDS = 20.0  # that the pairs may take, within these counts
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


def paired_timing(baseline_seconds: Sequence[float], seconds: Sequence[float]) -> PairedTiming:
    """Return the trimmed mean of the pairs' log ratios, with its Tukey-McLaughlin interval."""
    from scipy.stats import mstats  # slow to load

    logs = [math.log(theirs / ours) for theirs, ours in zip(baseline_seconds, seconds, strict=True)]
    low, high = map(float, mstats.trimmed_mean_ci(logs, limits=(_TRIMMED, _TRIMMED), alpha=0.05))
    return PairedTiming(math.exp((low + high) / 2), (math.exp(low), math.exp(high)), len(logs))


def _seconds(runner: Runner, program: Path, turns: Executor | None = None) -> float:
    # Where a file's pages lie in memory sways its speed for as long as it lasts, so each run has a new copy.
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        return runner.run(Path(shutil.copy(program, scratch)), turns=turns)


def _round(runner: Runner, programs: Sequence[Path], in_turns: bool) -> list[float]:
    if not in_turns:
        return [_seconds(runner, program) for program in programs]
    with threads_on_one_core(1) as turns:
        return on_threads(lambda program: _seconds(runner, program, turns), programs)


def confirm(
    runner: Runner, baseline: Path, candidates: Sequence[Path], in_turns: bool = False, rounds: int | None = None
) -> list[PairedTiming]:
    """Time each candidate against the baseline. Runs are whole, or `in_turns` of some milliseconds on one core.

    A round runs each program once, in random order. The number of rounds is fixed beforehand, since stopping at a good
    moment would make false wins.
    """
    rounds = rounds or min(_MOST_PAIRS, max(_FEWEST_PAIRS, int(_SECONDS / 2 / runner.baseline_seconds)))
    programs = (baseline, *candidates)
    seconds: list[list[float]] = [[] for _ in programs]
    for _ in range(rounds):
        order = random.sample(range(len(programs)), len(programs))
        for index, taken in zip(order, _round(runner, [programs[at] for at in order], in_turns), strict=True):
            seconds[index].append(taken)
    return [paired_timing(seconds[0], own) for own in seconds[1:]]
