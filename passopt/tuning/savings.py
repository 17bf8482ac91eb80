"""Judging what the changes in one candidate save, each to a function or a file of its own."""

from collections.abc import Callable, Collection, Mapping
from statistics import fmean
from typing import TypeVar

Key = TypeVar("Key")

# Shares of the whole run.
_TO_RERUN, _TO_KEEP, _BEYOND_DOUBT = 0.005, 0.003, 0.03
_FEWEST_FRESH_RUNS, _MOST_FRESH_RUNS = 2, 5


def charged(after: Mapping[Key, float], before: Mapping[Key, float], changed: Collection[Key]) -> dict[Key, float]:
    """Return the cost of each that has changed. Those that seem to have saved pay for any rise in the others."""
    moved = max(0.0, sum(cost - before[key] for key, cost in after.items() if key not in changed))
    savings = {key: max(0.0, before[key] - after[key]) for key in changed}
    saved = sum(savings.values())
    return {key: after[key] + (moved * savings[key] / saved if saved else 0) for key in changed}


def hopeful(savings: Mapping[Key, float]) -> dict[Key, float]:
    return {key: saving for key, saving in savings.items() if saving > _TO_RERUN}


def lasting(
    first: Mapping[Key, float], measure: Callable[[Collection[Key]], Mapping[Key, float]], noisy: bool = True
) -> dict[Key, float]:
    """Return those of the `first` savings that fresh runs bear out, each as the mean of those runs.

    `measure` is told which are still wanted. A saving is dropped as soon as its mean is too small, so noise costs few
    runs and is seldom kept.
    """
    runs: list[Mapping[Key, float]] = []
    means = hopeful(first)
    while means and len(runs) < (_FEWEST_FRESH_RUNS if min(means.values()) > _BEYOND_DOUBT else _MOST_FRESH_RUNS):
        runs.append(measure(means))
        means = {key: mean for key in means if (mean := fmean(run[key] for run in runs)) > _TO_KEEP}
        if not noisy:
            break
    return means
