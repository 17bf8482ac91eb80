"""The records of the benchmark of tune's gains, and the speed-ups that follow from them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean, median, stdev

from msgspec import Struct
from scipy import stats

from passopt.bench.results import Report, markdown_table
from passopt.bench.tuning import ON_PGO, POLICY, QUARTER, RANDOM, TUNINGS
from passopt.tuning.confirmation import PairedTiming, paired_timing

PLAIN, PGO = "-O3", "PGO+LTO"
_TABLES = (  # each column is one method's speed-up over another
    [(method, PLAIN) for method in (*TUNINGS, PGO)],
    [(ON_PGO, PGO), (POLICY, PGO), (QUARTER, RANDOM), (POLICY, RANDOM)],
)
_LEGEND = (
    "Speed-ups on an input that neither tune nor PGO saw, with 95% intervals. A bare 1 is the very same program, as "
    "when tune kept its baseline. The mean's first interval is that of timing these programs, and its second that of "
    "drawing other workloads like them."
)


class Setting(Struct, frozen=True):
    """All that sets one program of a workload apart from the others."""

    workload: str
    method: str
    budget: int = 0
    policy: str = ""


class Built(Struct, frozen=True):
    """A finished program and, if it was tuned, what tune said of it."""

    setting: Setting
    digest: str  # empty if tune kept its baseline
    fallback: str | None = None  # why it did
    claimed: float = 1.0  # the speed-up on the search's input
    candidates: int = 0
    cpu_seconds: float = 0.0
    failures: dict[str, int] = {}


class Result(Struct, frozen=True):
    """One workload's programs, and the seconds of each in every round, by method."""

    workload: str
    built: dict[str, Built]
    seconds: dict[str, list[float]]

    def speedup(self, method: str, over: str) -> PairedTiming:
        ours, theirs = self.seconds[method], self.seconds[over]
        return PairedTiming(1.0, (1.0, 1.0), 0) if ours == theirs else paired_timing(theirs, ours)


class Comparison(Struct, frozen=True):
    """One method's speed-up over another, on each workload and by geometric mean."""

    each: dict[str, PairedTiming]
    mean: float
    interval: tuple[float, float]  # from the noise of the timings
    interval_across_workloads: tuple[float, float] | None
    confirmed_slower: int


def comparison(each: Mapping[str, PairedTiming]) -> Comparison:
    logs, count = [math.log(timing.speedup) for timing in each.values()], len(each)

    def within(margin: float) -> tuple[float, float]:
        return math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin)

    noise = math.hypot(*(math.log(timing.interval[1] / timing.speedup) for timing in each.values())) / count
    across = within(float(stats.t.ppf(0.975, count - 1)) * stdev(logs) / math.sqrt(count)) if count > 1 else None
    slower = sum(timing.is_slower for timing in each.values())
    return Comparison(dict(each), math.exp(fmean(logs)), within(noise), across, slower)


def _span(interval: tuple[float, float] | None) -> str:
    return f"({interval[0]:.3f} to {interval[1]:.3f})" if interval else ""


def _cell(timing: PairedTiming) -> str:
    return f"{timing.speedup:.3f} {_span(timing.interval)}" if timing.pairs else "1"


def _speedups(results: Sequence[Result], columns: Mapping[str, Comparison]) -> str:
    found = columns.values()
    rows = [(result.workload, *(_cell(column.each[result.workload]) for column in found)) for result in results]
    rows += [
        ("geometric mean", *(f"{column.mean:.3f} {_span(column.interval)}" for column in found)),
        ("across workloads", *(_span(column.interval_across_workloads) for column in found)),
        ("confirmed slower", *(str(column.confirmed_slower) for column in found)),
    ]
    return markdown_table(("workload", *columns), rows)


def _searches(results: Sequence[Result]) -> str:
    rows = []
    for method in (each for each in TUNINGS if each in results[0].built):
        built = [result.built[method] for result in results]
        rows.append(
            (
                *(method, built[0].setting.budget, f"{fmean(each.candidates for each in built):.0f}"),
                f"{geometric_mean(each.claimed for each in built):.3f}",
                f"{sum(each.fallback is not None for each in built)} of {len(built)}",
                f"{median(each.cpu_seconds for each in built):.0f}",
            )
        )
    return markdown_table(("method", "budget", "candidates", "claimed", "kept the baseline", "median CPU, s"), rows)


def gains_report(results: Sequence[Result]) -> Report:
    tables = [
        {
            f"{method} over {other}": comparison({each.workload: each.speedup(method, other) for each in results})
            for method, other in columns
            if {method, other} <= results[0].seconds.keys()
        }
        for columns in _TABLES
    ]
    parts = [*(_speedups(results, columns) for columns in tables if columns), _LEGEND, _searches(results)]
    figures = {"speedups": {name: each for columns in tables for name, each in columns.items()}, "workloads": results}
    return Report("\n\n".join(parts), figures)
