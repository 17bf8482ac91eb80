"""A function in a candidate beside the same function in the baseline, whatever each of the two inlined."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import cached_property

from passopt.checks.machine.code import Code, Function, Unreadable
from passopt.checks.machine.dataflow import Behaviour, Dataflow
from passopt.checks.machine.operations import INDIRECT, SP, Compute, FunctionCall, InstructionSet, Offset, Sum
from passopt.checks.machine.sources import Origins
from passopt.checks.machine.timing import Timing, timing_of
from passopt.objects.object_file import MACHINE_OUTLINED

MAX_INLINED_DEPTH = 64
MAX_EXPANSIONS = 5000  # for one function. Callees that call each other need one for each path among them


@dataclass(frozen=True)
class Calls:
    """The calls and tail calls of one function, and the stack that it holds at them, by callee."""

    calls: Counter[str]
    jumps: Counter[str]
    depths: dict[str, int]  # the most stack that it holds while that callee runs
    deepest: int  # the most that it holds at any time
    through: frozenset[str]  # the callees that count as part of it

    @cached_property
    def sites(self) -> Counter[str]:
        return self.calls + self.jumps


def sized_at_run_time(function: Function, instruction_set: InstructionSet) -> bool:
    """Return whether a function works out a lower stack pointer in a register, as for a variable-length array."""
    copies, lowered = {SP}, set[str]()
    for each in function.operations:
        if type(each) is Offset and each.to == SP:
            if each.source in lowered - instruction_set.frame_pointers:
                return True
        elif type(each) is Offset and each.source in copies and each.to not in instruction_set.frame_pointers:
            (lowered if each.amount < 0 else copies).add(each.to)
        elif type(each) is Sum and each.first in copies and each.to != SP:
            lowered.add(each.to)
        elif type(each) is Compute and not copies.isdisjoint(each.sources):  # Arm shifts the size as it subtracts
            lowered.update(set(each.to) - {SP})
    return False


class Program:
    """Functions, each of which can be read as if chosen callees were inlined into it. `home` has a function's code."""

    def __init__(self, functions: Container[str], home: Callable[[str], Code], origins: Origins) -> None:
        self.functions, self.home, self.origins = functions, home, origins
        self._calls: dict[tuple[str, frozenset[str]], Calls] = {}
        self._behaviours: dict[tuple[str, frozenset[str]], Behaviour] = {}
        self._timings: dict[tuple[str, frozenset[str], frozenset[str]], Timing] = {}

    def calls(self, name: str, inlined: frozenset[str] = frozenset()) -> Calls:
        """Return the calls of a function with the `inlined` callees in place. Raises Unreadable."""
        if (name, inlined) not in self._calls:
            self._calls[name, inlined] = self._expanded(name, inlined, 0, iter(range(MAX_EXPANSIONS)))
        return self._calls[name, inlined]

    def _reached(self, name: str, inlined: frozenset[str]) -> frozenset[str]:
        """Return those of `inlined` that a function leads to through such callees alone, less itself."""
        found, pending = {name}, [name]
        while pending:
            function = self.home(part := pending.pop()).function(part)
            fresh = inlined.intersection((*function.calls, *function.jumps)) - found
            pending += [callee for callee in fresh if callee in self.functions]
            found |= fresh
        return frozenset(found - {name})

    def _expanded(self, name: str, inlined: frozenset[str], depth: int, allowance: Iterator[int]) -> Calls:
        # Only what it reaches can matter. With the rest in the key, each path of calls would be worked out apart.
        inlined = self._reached(name, inlined)
        if (name, inlined) in self._calls:
            return self._calls[name, inlined]
        if depth > MAX_INLINED_DEPTH or next(allowance, None) is None:
            raise Unreadable
        code = self.home(name)
        function, deepest = code.function(name), code.object.frames.get(code.canonical(name), 0)
        held = deepest + code.instruction_set.call_bytes
        calls, jumps, depths, through = Counter[str](), Counter[str](), dict[str, int](), set[str]()
        for sites, counted, below in ((function.calls, calls, held), (function.jumps, jumps, 0)):
            for callee, count in sites.items():
                if callee not in inlined or callee not in self.functions:
                    counted[callee] += count
                    depths[callee] = max(depths.get(callee, 0), below)
                    continue
                inner = self._expanded(callee, inlined, depth + 1, allowance)
                for total, more in ((calls, inner.calls), (counted, inner.jumps)):
                    total.update({each: count * times for each, times in more.items()})
                for each, more_bytes in inner.depths.items():
                    depths[each] = max(depths.get(each, 0), below + more_bytes)
                deepest, through = max(deepest, below + inner.deepest), through | inner.through | {callee}
        self._calls[name, inlined] = Calls(calls, jumps, depths, deepest, frozenset(through))
        return self._calls[name, inlined]

    def named(self, name: str, inlined: frozenset[str]) -> set[str]:
        """Return the symbols that a function's relocations name. Only they show where a long call leads."""
        found = set()
        for part in (name, *self.calls(name, inlined).through):
            code = self.home(part)
            own = {each.symbol.name for each in code.relocations(code.symbols[part])}
            shared = [code.symbols[each] for each in own if each.startswith(MACHINE_OUTLINED) and each in code.symbols]
            own.update(each.symbol.name for symbol in shared for each in code.relocations(symbol))
            found |= {code.canonical(each) for each in own if not each.startswith(MACHINE_OUTLINED)}
        return found

    def sized_at_run_time(self, name: str, inlined: frozenset[str]) -> bool:
        homes = {part: self.home(part) for part in (name, *self.calls(name, inlined).through)}
        return any(sized_at_run_time(code.function(part), code.instruction_set) for part, code in homes.items())

    def behaviour(self, name: str, inlined: frozenset[str]) -> Behaviour:
        """Return what a function branches on and clears, with the `inlined` callees in place."""
        inlined = self.calls(name, inlined).through
        if (name, inlined) not in self._behaviours:
            self._behaviours[name, inlined] = Dataflow(
                self.home(name).function(name),
                self.home(name).instruction_set,
                self.origins,
                lambda callee: self.behaviour(callee, inlined) if callee in inlined else None,
            ).behaviour()
        return self._behaviours[name, inlined]

    def timing(self, name: str, inlined: frozenset[str], fatal: frozenset[str]) -> Timing:
        """Return the instructions that a function runs, with those of the `inlined` callees."""
        inlined = self.calls(name, inlined).through
        if (key := (name, inlined, fatal)) not in self._timings:
            self._timings[key] = timing_of(
                self.home(name).function(name),
                lambda callee: self.timing(callee, inlined, fatal) if callee in inlined else None,
                fatal,
            )
        return self._timings[key]


@dataclass(frozen=True)
class Pair:
    """One function of two objects. Both are read with the `inlined` callees in place, so they do the same work."""

    name: str
    candidate: Program
    baseline: Program
    inlined: frozenset[str]

    @classmethod
    def of(cls, name: str, candidate: Program, baseline: Program) -> "Pair":
        """Return the pair with each callee inlined that only one of the two calls. Raises Unreadable."""
        return cls(name, candidate, baseline, frozenset())._widened(partly=False)

    @property
    def with_partial_inlining(self) -> "Pair":
        """The pair with those callees inlined too that one of the two calls more often."""
        return self._widened(partly=True)

    def _widened(self, partly: bool) -> "Pair":
        pair = self
        while True:
            ours, theirs = pair.calls
            differing = {
                callee
                for program, own, other in ((self.candidate, ours, theirs), (self.baseline, theirs, ours))
                for callee, count in own.sites.items()
                if callee in program.functions and other.sites[callee] != count
                if partly or not other.sites[callee]
            } - {self.name, *pair.inlined}
            if not differing:
                return pair
            # A function that one object lacks goes first: its calls may make up the other differences.
            lacking = {
                each for each in differing if not (each in self.candidate.functions and each in self.baseline.functions)
            }
            pair = Pair(self.name, self.candidate, self.baseline, pair.inlined | (lacking or differing))

    @property
    def calls(self) -> tuple[Calls, Calls]:
        return self.candidate.calls(self.name, self.inlined), self.baseline.calls(self.name, self.inlined)

    @property
    def behaviours(self) -> tuple[Behaviour, Behaviour]:
        return self.candidate.behaviour(self.name, self.inlined), self.baseline.behaviour(self.name, self.inlined)

    @property
    def timings(self) -> tuple[Timing, Timing]:
        """Return the instructions that each runs. A callee with whose call either's code ends never returns."""
        programs = self.candidate, self.baseline
        ends = (
            program.home(part).function(part).operations[-1:]
            for program, calls in zip(programs, self.calls, strict=True)
            for part in (self.name, *calls.through)
        )
        fatal = frozenset(str(each.target) for end in ends for each in end if type(each) is FunctionCall) - {INDIRECT}
        ours, theirs = (program.timing(self.name, self.inlined, fatal) for program in programs)
        return ours, theirs

    @property
    def named(self) -> tuple[set[str], set[str]]:
        return self.candidate.named(self.name, self.inlined), self.baseline.named(self.name, self.inlined)

    @property
    def digests(self) -> list[object]:
        """All that `behaviours` can depend on, with or without partial inlining."""
        wider = self.with_partial_inlining
        parts = [
            [(part, program.home(part).function(part).digest) for part in (self.name, *sorted(calls.through))]
            for program, calls in zip((self.candidate, self.baseline), wider.calls, strict=True)
        ]
        return [self.baseline.home(self.name).contents.word, sorted(self.inlined), sorted(wider.inlined), parts]

    @property
    def unchanged(self) -> bool:
        """Whether both objects have the same operations for it, which spares following their values."""
        ours, theirs = (program.home(self.name).function(self.name) for program in (self.candidate, self.baseline))
        same = ours.operations == theirs.operations  # as tuples, whatever their types
        return same and not self.inlined and list(map(type, ours.operations)) == list(map(type, theirs.operations))
