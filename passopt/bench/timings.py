"""The real `passopt infer` command beside plain clang."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from passopt.bench.journal import Journal
from passopt.bench.selection import Selection
from passopt.bench.tables import markdown_table
from passopt.bench.usage import usage_of
from passopt.compiler.toolchain import embedded_compiler


class Timing(Struct, frozen=True):
    setting: str  # the engine, the policy and the number of workers
    file: str
    budget: int  # 0: clang alone
    clang_seconds: float  # of CPU; measured again just before each run of passopt
    seconds: float = 0.0
    resident_bytes: int = 0
    proportional_bytes: int = 0
    gain: float = 0.0
    tries: int = 0


class Stopwatch:
    """Measures each file and budget once, and from then on answers from its journal."""

    def __init__(self, selection: Selection, jobs: int, journal: Journal[Timing]) -> None:
        self._selection, self._jobs, self._journal = selection, jobs, journal
        self.setting = f"{selection.engine} {selection.identities['policy']} {jobs}"
        self.known = {(old.file, old.budget): old for old in journal.read() if old.setting == self.setting}

    def timing(self, name: str, source: Path, flags: Sequence[str], budget: int) -> Timing:
        if (name, budget) not in self.known:
            with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
                self.known[name, budget] = self._measure(name, source, flags, budget, Path(scratch, "out.o"))
            self._journal.append(self.known[name, budget])
        return self.known[name, budget]

    def _measure(self, name: str, source: Path, flags: Sequence[str], budget: int, output: Path) -> Timing:
        toolchain = self._selection.toolchain
        compiler = toolchain.compiler
        clang = usage_of([*compiler.command, *flags, "-Oz", *compiler.last_flags, "-c", source, "-o", output])
        if not budget:
            return Timing(self.setting, name, budget, clang.cpu_seconds)
        command: list[object] = [sys.executable, "-P", "-m", "passopt", "infer", source, "-o", output, "--json"]
        command += ["--budget", budget, "--jobs", self._jobs, "--policy", self._selection.policy_folder]
        command += ["--engine", toolchain.engine]
        command += [] if compiler == embedded_compiler() else ["--cc", compiler.command[0]]
        used = usage_of([*command, "--", *flags])
        result = json.loads(used.output)
        return Timing(
            setting=self.setting,
            file=name,
            budget=budget,
            clang_seconds=clang.cpu_seconds,
            seconds=used.cpu_seconds,
            resident_bytes=used.resident_bytes,
            proportional_bytes=used.proportional_bytes,
            gain=1 - result["bytes"] / result["baseline_bytes"],
            tries=result["tries"],
        )


def timing_table(timings: Sequence[Timing]) -> str:
    rows = [
        [
            *(each.file, each.budget, each.tries, f"{each.gain:.2%}", f"{each.clang_seconds:.2f}"),
            *(f"{each.seconds:.1f}", f"{each.seconds / each.clang_seconds:.1f}"),
            *(f"{each.resident_bytes / 1e6:.0f}", f"{each.proportional_bytes / 1e6:.0f}"),
        ]
        for each in timings
    ]
    headers = ("file", "budget", "tries", "gain", "clang s", "passopt s", "times clang", "RSS MB", "PSS MB")
    return (
        "Seconds are CPU time, over all processes. Memory is the peak of the sum over processes, sampled every 50 ms: "
        f"RSS counts a shared library in each of them, and PSS divides it.\n\n{markdown_table(headers, rows)}"
    )
