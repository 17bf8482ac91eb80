"""Whether time and memory grow faster than the number of functions."""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from passopt.bench.tables import markdown_table
from passopt.bench.timings import Stopwatch, Timing, timing_table

GROWTH = 10

_STATEMENTS = (
    "for (unsigned at = 0; at < count; at++) sum = sum * {0} + data[at];",
    "if (data[{0}] > sum) data[{1}] = sum ^ count; else sum -= data[{1}] >> 3;",
    "switch (sum & 3) {{ case 0: sum += {0}; break; case 1: data[{1}]++; break; case 2: count /= 2; }}",
    "while (count > {0} && data[count] != sum) data[count--] += {1};",
    "sum += report(data + {0}, sum % {1});",
)


def generated_source(functions: int) -> str:
    """C in which each function differs from the rest, and calls earlier ones. A third of them are static."""
    rng, lines = random.Random(0), ["unsigned report(unsigned *, unsigned);"]
    for index in range(functions):
        body = [
            rng.choice(_STATEMENTS).format(rng.randint(2, 99), rng.randint(2, 99)) for _ in range(rng.randint(2, 7))
        ]
        for callee in {index - 1, index - rng.randint(1, 20)}:
            if callee >= 0:
                body.insert(rng.randint(0, len(body)), f"if (sum & 16) sum += step{callee}(data, count - 1);")
        head = f"{'static ' if index % 3 == 1 else ''}unsigned step{index}(unsigned *data, unsigned count)"
        lines.append(f"{head} {{ unsigned sum = data[0]; {' '.join(body)} return sum; }}")
    return "\n".join(lines) + "\n"


def _name(functions: int) -> str:
    return f"{functions} functions"


def time_generated_files(functions: int, budgets: Sequence[int], stopwatch: Stopwatch) -> None:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        source = Path(scratch, "generated.c")
        for budget in budgets:
            for count in (functions, GROWTH * functions):
                source.write_text(generated_source(count))
                stopwatch.timing(_name(count), source, ("-w",), budget)


def scaling_tables(timings: Sequence[Timing]) -> str:
    rows = [
        [
            *(f"{small.file} to {large.file}", small.budget, f"{large.seconds / small.seconds:.1f}"),
            *(f"{large.clang_seconds / small.clang_seconds:.1f}", f"{large.resident_bytes / small.resident_bytes:.1f}"),
        ]
        for small in timings
        for large in timings
        if (large.file, large.budget) == (_name(GROWTH * int(small.file.split()[0])), small.budget)
    ]
    headers = ("from", "budget", "times the CPU", "the same for clang", "times the RSS")
    return f"{timing_table(timings)}\n\n{markdown_table(headers, rows)}"
