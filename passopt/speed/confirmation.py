"""Whether one program is really faster than another: fresh, interleaved, paired runs, and a 95% interval."""

import math
import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from passopt.speed.running import Runner

_SECONDS = 30.0  # that the pairs may take, within these counts
_FEWEST_PAIRS, _MOST_PAIRS = 10, 60
_TRIMMED = 0.2  # at each end: a stall of the machine spoils one pair, by a lot


@dataclass(frozen=True)
class Timing:
    speedup: float
    interval: tuple[float, float]
    pairs: int

    @property
    def is_faster(self) -> bool:
        return self.interval[0] > 1


def paired_timing(baseline_seconds: Sequence[float], seconds: Sequence[float]) -> Timing:
    """The trimmed mean of the pairs' log ratios, with its Tukey-McLaughlin interval."""
    from scipy.stats import mstats  # slow to load

    logs = [math.log(theirs / ours) for theirs, ours in zip(baseline_seconds, seconds, strict=True)]
    low, high = map(float, mstats.trimmed_mean_ci(logs, limits=(_TRIMMED, _TRIMMED), alpha=0.05))
    return Timing(math.exp((low + high) / 2), (math.exp(low), math.exp(high)), len(logs))


def confirm(runner: Runner, baseline: Path, candidates: Sequence[Path], rounds: int | None = None) -> list[Timing]:
    """The number of rounds is fixed beforehand, since stopping at a good moment would make false wins."""
    rounds = rounds or min(_MOST_PAIRS, max(_FEWEST_PAIRS, int(_SECONDS / 2 / runner.baseline_seconds)))
    programs, order = (baseline, *candidates), random.Random()
    seconds: list[list[float]] = [[] for _ in programs]
    for _ in range(rounds):
        for index in order.sample(range(len(programs)), len(programs)):
            # Where a file's pages lie in memory sways its speed for as long as it lasts, so each run has a new copy.
            with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
                seconds[index].append(runner.run(Path(shutil.copy(programs[index], scratch))))
    return [paired_timing(seconds[0], own) for own in seconds[1:]]
