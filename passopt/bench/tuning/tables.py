"""The records of the benchmark of tune's gains, and the speed-ups that follow from them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean, median, stdev

from msgspec import Struct
from scipy import stats

from passopt.bench.results import Report, markdown_table
from passopt.bench.tuning import NO_WORKLOAD, ON_PGO, POLICY, QUARTER, RANDOM, TUNINGS
from passopt.tuning.confirmation import PairedTiming

PLAIN, PGO = "-O3", "PGO+LTO"
_TABLES = (  # each column is one method's speed-up over another
    [(POLICY, PLAIN), (PGO, PLAIN), (ON_PGO, PGO), (POLICY, PGO)],
    [(QUARTER, PLAIN), (RANDOM, PLAIN), (QUARTER, RANDOM), (POLICY, RANDOM), (NO_WORKLOAD, PLAIN)],
)
COLUMNS = {f"{method} over {other}": (method, other) for columns in _TABLES for method, other in columns}
_LEGEND = (
    "Speed-ups on an input that neither tune nor PGO saw, with 95% intervals. A bare 1 is the very same program, as "
    "when tune kept its baseline. The mean's first interval is that of timing these programs, and its second that of "
    "drawing other workloads like them. An empty cell is not measured yet, and has no part in the mean."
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
    """One workload's programs by method, and the speed-ups that are timed so far by column."""

    workload: str
    built: dict[str, Built]
    speedups: dict[str, PairedTiming]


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


def _cell(timing: PairedTiming | None) -> str:
    return "" if not timing else f"{timing.speedup:.3f} {_span(timing.interval)}" if timing.pairs else "1"


def _speedups(results: Sequence[Result], columns: Mapping[str, Comparison]) -> str:
    found = columns.values()
    rows = [(result.workload, *(_cell(column.each.get(result.workload)) for column in found)) for result in results]
    rows += [
        ("geometric mean", *(f"{column.mean:.3f} {_span(column.interval)}" for column in found)),
        ("across workloads", *(_span(column.interval_across_workloads) for column in found)),
        ("lowest", *(f"{min(each.speedup for each in column.each.values()):.3f}" for column in found)),
        ("confirmed slower", *(f"{column.confirmed_slower} of {len(column.each)}" for column in found)),
    ]
    return markdown_table(("workload", *columns), rows)


def _searches(results: Sequence[Result]) -> str:
    rows = [
        (
            *(method, built[0].setting.budget, f"{fmean(each.candidates for each in built):.0f}"),
            f"{geometric_mean(each.claimed for each in built):.3f}",
            f"{sum(each.fallback is not None for each in built)} of {len(built)}",
            f"{median(each.cpu_seconds for each in built):.0f}",
        )
        for method in TUNINGS
        if (built := [result.built[method] for result in results if method in result.built]) and built[0].setting.budget
    ]
    headers = ("method", "budget", "candidates", "claimed", "kept the baseline", "median CPU, s")
    return markdown_table(headers, rows) if rows else ""


def gains_report(results: Sequence[Result]) -> Report:
    speedups = {
        name: comparison(timed)
        for name in COLUMNS
        if (timed := {each.workload: each.speedups[name] for each in results if name in each.speedups})
    }
    tables = ({name: each for name, each in speedups.items() if COLUMNS[name] in table} for table in _TABLES)
    parts = [*(_speedups(results, columns) for columns in tables if columns), _LEGEND, _searches(results)]
    return Report("\n\n".join(filter(None, parts)), {"speedups": speedups, "workloads": results})
