"""Simulated events by function, from Valgrind's callgrind: exact, library code included, and slow."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError, ToolchainError
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile, linked
from passopt.tuning.running import Runner

_SLOWDOWN = 200
_OPTIONS = (
    *("--tool=callgrind", "--quiet", "--vgdb=no", "--trace-children=yes", "--command-line-only=yes"),
    *("--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--compress-strings=no"),
    # Fixed caches, so that every machine gives the same counts.
    *("--branch-sim=yes", "--cache-sim=yes", "--I1=32768,8,64", "--D1=32768,8,64", "--LL=2097152,16,64"),
)
_COLUMNS = (("Ir",), ("Bcm", "Bim"), ("I1mr", "D1mr", "D1mw"), ("ILmr", "DLmr", "DLmw"))  # of each of Events' fields

_Counts = NDArray[np.float64]  # in the order of Events' fields
_Outsider = tuple[str, str]  # a library and a function in it


class Events(NamedTuple):
    instructions: float
    mispredictions: float
    first_level_misses: float
    last_level_misses: float

    @property
    def cost(self) -> float:
        """The cost in instructions, with the weights of KCachegrind's cycle estimate."""
        return self.instructions + 10 * (self.mispredictions + self.first_level_misses) + 100 * self.last_level_misses


def _tally() -> _Counts:
    return np.zeros(len(_COLUMNS))


@dataclass
class _CallGraph:
    """One process's counts. Those of a call include all that ran below it."""

    total: _Counts = field(default_factory=_tally)
    own: dict[FunctionId, _Counts] = field(default_factory=lambda: defaultdict(_tally))
    calls_out: dict[tuple[FunctionId, _Outsider], _Counts] = field(default_factory=lambda: defaultdict(_tally))
    calls_back: dict[_Outsider, _Counts] = field(default_factory=lambda: defaultdict(_tally))
    calls_outside: dict[_Outsider, set[_Outsider]] = field(default_factory=lambda: defaultdict(set))

    def charged(self) -> dict[FunctionId, _Counts]:
        """Return each function's counts, plus its calls out, less what those spent in callbacks."""
        entered: dict[_Outsider, _Counts] = defaultdict(_tally)
        for (_, outsider), counts in self.calls_out.items():
            entered[outsider] += counts
        costs = defaultdict(_tally, {function: counts.copy() for function, counts in self.own.items()})
        for (caller, outsider), counts in self.calls_out.items():
            back = sum((self.calls_back[reached] for reached in self._reached_from(outsider)), _tally())
            costs[caller] += counts * np.clip(1 - back / np.maximum(entered[outsider], 1), 0, 1)
        costs[ELSEWHERE] += np.maximum(self.total - sum(costs.values()), 0)
        return costs

    def _reached_from(self, start: _Outsider) -> set[_Outsider]:
        reached, waiting = {start}, [start]
        while waiting:
            waiting += (found := self.calls_outside[waiting.pop()] - reached)
            reached |= found
        return reached


def _read_call_graph(lines: Iterable[str], program: LinkedProgram) -> _CallGraph:
    """Read one process's dump. Functions are told by address, since two static ones may have one name there."""
    graph, executable = _CallGraph(), str(program.executable.resolve())
    names = {"ob": "", "fn": "", "cfn": ""}
    fields, in_call = np.zeros((0, 0)), False
    for line in lines:
        if line.startswith("0x"):
            address, *numbers = line.split()
            counts = np.array(numbers, float) @ fields[: len(numbers)]  # zeros at the end are left out
            here, callee = (names["ob"], names["fn"]), (names.pop("cob", names["ob"]), names["cfn"])
            function = program.function_at(int(address, 16)) if here[0] == executable else None
            if not in_call:
                graph.total += counts
                if function:
                    graph.own[function] += counts
            elif not function and callee[0] == executable:
                graph.calls_back[here] += counts
            elif not function:
                graph.calls_outside[here].add(callee)
            elif callee[0] != executable:
                graph.calls_out[function, callee] += counts
            in_call = False
        elif line.startswith("events:"):
            fields = np.array([[event in column for column in _COLUMNS] for event in line.split()[1:]], float)
        else:
            key, _, value = line.rstrip("\n").partition("=")
            names[key], in_call = value, key == "calls"
    return graph


class CallgrindProfiler:
    """Gives costs in the unit of `Events.cost`."""

    name, noisy, short = "callgrind", False, True

    def __init__(self, compiler: Compiler) -> None:
        if not shutil.which("valgrind"):
            raise ToolchainError("the callgrind profiler needs valgrind: apt install valgrind")

    def profile(self, program: LinkedProgram, runner: Runner) -> Profile:
        return {function: events.cost for function, events in self.events(program, runner).items()}

    def events(self, program: LinkedProgram, runner: Runner) -> dict[FunctionId, Events]:
        totals: dict[FunctionId, _Counts] = defaultdict(_tally)
        with (
            # Valgrind gives up on debug information that is newer than it is.
            linked(program.workload, program.compiler, program.parts, ["-Wl,--strip-debug"]) as plain,
            tempfile.TemporaryDirectory(prefix="passopt-") as scratch,
        ):
            wrapper = ("valgrind", *_OPTIONS, f"--callgrind-out-file={scratch.replace('%', '%%')}/%p")
            runner.run(plain.executable, wrapper, slowdown=_SLOWDOWN)
            for dump in Path(scratch).iterdir():
                with dump.open(errors="surrogateescape") as lines:
                    graph = _read_call_graph(lines, plain)
                for function, counts in graph.charged().items() if graph.own else ():  # a shell's are not ours
                    totals[function] += counts
        if not totals:
            raise InputError(f"{program.workload.name}: its command never ran the program")
        return {function: Events(*counts.tolist()) for function, counts in totals.items()}
