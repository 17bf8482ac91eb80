"""The benchmark's results in Markdown."""

from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from passopt.bench.comparisons import Cell, Comparison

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


def markdown_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    align = ["left", *["right"] * (len(headers) - 1)]
    return str(tabulate(rows, headers, tablefmt="pipe", disable_numparse=True, colalign=align if rows else None))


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
