"""Turning records of searches into figures and tables. Only searches of the very same files are compared."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median

from msgspec import Struct

from passopt.bench.results import markdown_table

METHODS = ("policy", "random", "greedy", "genetic", "fixed", "opentuner")
SMALLEST_BASELINE = 1024  # bytes; in a smaller file, one instruction is a large share
_LEGEND = (
    "Gain is the geometric mean over files whose baseline is 1 KB or more, with a fallback as no gain, averaged over "
    "seeds; spread is from the lowest seed to the highest. Budget and tries are for each function. IR is the gain in "
    "IR instructions against -Oz. CPU is for searching all the files once, without the front end and the baseline, "
    "from runs that had no cache. Larger counts the objects that came out larger than their baseline."
)
_HEADERS = (
    *("method", "budget", "tries", "gain", "spread", "seeds", "bytes", "total gain", "median file", "IR"),
    *("fallbacks", "larger", "CPU s"),
)


class Run(Struct, frozen=True):
    """The settings that decide a search's result, apart from passopt's own code."""

    engine: str  # with the compiler's version
    split: str
    project: str
    file: str
    target: str
    baseline: str  # its hash
    method: str
    identity: str  # of the weights and actions that the method uses
    budget: int
    seed: int
    without: str = ""  # a lever


class Record(Struct, frozen=True):
    """What one search gave, and what it cost."""

    run: Run
    baseline_bytes: int
    bytes: int
    baseline_instructions: int
    instructions: int
    functions: int
    tries: int
    timeouts: int
    fallback: str | None
    cpu_seconds: float | None  # None where a cache helped


_Seed = Mapping[str, Record]  # by file


@dataclass(frozen=True)
class Cell:
    """The figures of one method at one budget. Gains are fractions, and all but `seed_gains` are means over seeds."""

    method: str
    without: str
    budget: int
    seed_gains: dict[int, float]
    gain: float  # by the geometric mean over files
    median_gain: float
    project_gains: dict[str, float]
    baseline_bytes: int
    bytes: float
    instruction_gain: float  # in IR instructions, by the geometric mean
    tries: float  # spent for each function
    cpu_seconds: float | None  # for all the files, once
    fallbacks: float
    fallback_reasons: dict[str, int]  # these three count over all seeds
    timeouts: int
    larger: int


@dataclass(frozen=True)
class Comparison:
    """The cells that cover the same files of one target."""

    target: str
    files: list[str]
    cells: list[Cell]


def _gain(records: Iterable[Record]) -> float:
    return 1 - geometric_mean(record.bytes / record.baseline_bytes for record in records)


def _reason(fallback: str) -> str:
    return fallback.partition(": ")[0]  # the rest names symbols


def _cell(seeds: Mapping[int, _Seed], files: Sequence[str]) -> Cell:
    rows = {seed: [found[file] for file in files] for seed, found in sorted(seeds.items()) if found.keys() >= {*files}}
    every = [record for row in rows.values() for record in row]
    times = [
        [seconds for found in seeds.values() if file in found and (seconds := found[file].cpu_seconds) is not None]
        for file in files
    ]
    first, seed_gains = next(iter(rows.values())), {seed: _gain(row) for seed, row in rows.items()}
    return Cell(
        method=first[0].run.method,
        without=first[0].run.without,
        budget=first[0].run.budget,
        seed_gains=seed_gains,
        gain=fmean(seed_gains.values()),
        median_gain=fmean(median(_gain([record]) for record in row) for row in rows.values()),
        project_gains={
            project: fmean(_gain(record for record in row if record.run.project == project) for row in rows.values())
            for project in sorted({record.run.project for record in first})
        },
        baseline_bytes=sum(record.baseline_bytes for record in first),
        bytes=sum(record.bytes for record in every) / len(rows),
        instruction_gain=fmean(
            1 - geometric_mean(max(1, record.instructions) / max(1, record.baseline_instructions) for record in row)
            for row in rows.values()
        ),
        tries=sum(record.tries for record in every) / max(1, sum(record.functions for record in every)),
        cpu_seconds=sum(map(fmean, times)) if all(times) else None,
        fallbacks=sum(record.fallback is not None for record in every) / len(rows),
        fallback_reasons=dict(Counter(_reason(record.fallback) for record in every if record.fallback)),
        timeouts=sum(record.timeouts for record in every),
        larger=sum(record.bytes > record.baseline_bytes for record in every),
    )


def compare(records: Sequence[Record], targets: Sequence[str]) -> list[Comparison]:
    """Group `records` into comparisons. A cell with fewer files gets its own, with the others cut down to those."""
    comparisons = []
    for target in targets:
        cells: dict[tuple[int, int, str], dict[int, dict[str, Record]]] = defaultdict(lambda: defaultdict(dict))
        for record in records:
            if (run := record.run).target == target:
                seeds = cells[run.budget, METHODS.index(run.method), run.without]
                seeds[run.seed][f"{run.project}/{run.file}"] = record
        widest = {max((tuple(sorted(found)) for found in seeds.values()), key=len) for seeds in cells.values()}
        for files in sorted(widest, key=lambda files: (-len(files), files)):
            whole = [seeds for _, seeds in sorted(cells.items()) if any(f.keys() >= {*files} for f in seeds.values())]
            comparisons.append(Comparison(target, list(files), [_cell(seeds, files) for seeds in whole]))
    return comparisons


def _name(cell: Cell) -> str:
    return f"{cell.method} without {cell.without}" if cell.without else cell.method


def _row(cell: Cell) -> list[object]:
    gains = cell.seed_gains.values()
    return [
        *(_name(cell), cell.budget, f"{cell.tries:.1f}", f"{cell.gain:.2%}"),
        *(f"{min(gains):.2%} to {max(gains):.2%}" if len(gains) > 1 else "-", len(gains)),
        *(f"{cell.bytes:,.0f}", f"{1 - cell.bytes / cell.baseline_bytes:.2%}", f"{cell.median_gain:.2%}"),
        *(f"{cell.instruction_gain:.2%}", f"{cell.fallbacks:.3g}", cell.larger),
        "-" if cell.cpu_seconds is None else f"{cell.cpu_seconds:.1f}",
    ]


def _section(comparison: Comparison, most_files: int) -> list[str]:
    cells, count = comparison.cells, len(comparison.files)
    share = f"{count} files" if count == most_files else f"only {count} of the {most_files} files"
    projects = Counter(file.partition("/")[0] for file in comparison.files)
    by_project = [[_name(c), c.budget, *(f"{c.project_gains[name]:.2%}" for name in projects)] for c in cells]
    reasons = sum((Counter(cell.fallback_reasons) for cell in cells), Counter[str]())
    notes = [f"- Fallbacks in all, because {reason}: {times}" for reason, times in reasons.most_common()]
    return [
        f"### {comparison.target}, {share}, baseline {cells[0].baseline_bytes:,} bytes",
        markdown_table(_HEADERS, [_row(cell) for cell in cells]),
        markdown_table(["method", "budget", *(f"{name} ({files})" for name, files in projects.items())], by_project),
        "\n".join([*notes, f"- Tries that hit their time limit: {sum(cell.timeouts for cell in cells)}"]),
    ]


def comparison_tables(comparisons: Sequence[Comparison]) -> str:
    blocks = [_LEGEND]
    for comparison in comparisons:
        files = {file for other in comparisons if other.target == comparison.target for file in other.files}
        blocks += _section(comparison, len(files))
    return "\n\n".join(blocks)
