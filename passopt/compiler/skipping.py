"""Leaving passes of the code generator out for single functions.

LLVM's options hold for a whole run. But its `-opt-bisect` numbers each run of an optional pass, and skips any of them.
"""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from passopt.errors import CompileFailure

Output = TypeVar("Output")
Skips = Mapping[str | None, Collection[str]]  # names of passes, by function. None stands for every other function

OLDEST_LLVM = 22
_RUN = re.compile(r"^BISECT: (NOT )?running pass \((\d+)\) (.*?) on (?:function \((.*)\)|.*)$", re.MULTILINE)
_MOST_RUNS = 4
_LAST = (1 << 31) - 1


def _numbers(log: bytes, skips: Skips) -> tuple[list[int], list[int]]:
    """Return the numbers of the runs in `log` that should be skipped, and of those that were."""
    wanted, skipped, function = [], [], None
    # A run on a loop names no function. It is that of the next run.
    for negated, number, name, on in reversed(_RUN.findall(log.decode(errors="replace"))):
        function = on or function
        wanted += [int(number)] * (name in skips.get(function, skips.get(None, ())))
        skipped += [int(number)] * bool(negated)
    return wanted[::-1], skipped[::-1]


def _all_but(numbers: Sequence[int]) -> str:
    gaps = [(before + 1, after - 1) for before, after in pairwise([0, *numbers, _LAST]) if after - before > 1]
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in gaps)


class Skipper:
    """Runs the code generator on the modules of one unit, with exactly the passes left out that it is told."""

    def __init__(self) -> None:
        self._log = b""  # of the last run, whose numbers hold for the next if no function or loop has come or gone

    def run(self, skips: Skips, generate: Callable[[tuple[str, ...]], tuple[Output, bytes]]) -> Output:
        """Return what `generate` gives. It takes options and returns its log too, by which each run is checked."""
        if not any(skips.values()):
            return generate(())[0]
        wanted = _numbers(self._log, skips)[0]
        for _ in range(_MOST_RUNS):
            with tempfile.NamedTemporaryFile("w", prefix="passopt-") as file:  # it may be too long for a command line
                file.write(f"-opt-bisect={_all_but(wanted)}")
                file.flush()
                output, log = generate(("-opt-bisect-verbose", f"@{file.name}"))
            self._log = log
            wanted, skipped = _numbers(log, skips)
            if skipped == wanted and b"BISECT" in log:
                return output
        raise CompileFailure("error", "the code generator does not leave out the passes that it is told to")

    def options(self, skips: Skips) -> tuple[str, ...]:
        """Return options that quietly repeat the last run, which had these `skips`."""
        wanted = _numbers(self._log, skips)[0]
        return ("-opt-bisect-verbose=false", f"-opt-bisect={_all_but(wanted)}") if any(skips.values()) else ()
