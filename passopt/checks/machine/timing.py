"""A static estimate of the instructions that a function runs: once through it, and once round each of its loops."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from passopt.checks.machine.code import Function, Unreadable
from passopt.checks.machine.operations import Branch, Fill, FunctionCall, Jump, Load, Return, Store, Trap

_TRIPS = 8  # that a loop is taken to make
_CALLEE = 8  # instructions that a function is taken to run, if it is not looked into
_MOST_LOOPS = 4096  # with those of the callees, whose number can double with each level of calls
_EXIT = -1  # stands for the caller, as a successor


class Cost(NamedTuple):
    """The instructions on the paths through some code, less those in the loops within it."""

    shortest: float = 0
    mean: float = 0  # if each branch goes either way equally often
    longest: float = 0
    calls: float = 0  # the most on any path
    detours: float = 0  # the mean of the jumps to outlined code and back, which the others leave out
    in_loops: float = 0  # the mean of what the loops within it run

    def then(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, other, strict=True)))


def _either(costs: list[Cost]) -> Cost:
    if len(costs) == 1:
        return costs[0]
    shortest, mean, longest, calls, detours, in_loops = zip(*costs, strict=True)
    return Cost(min(shortest), fmean(mean), max(longest), max(calls), fmean(detours), fmean(in_loops))


class Loop(NamedTuple):
    """One trip round a loop."""

    cost: Cost
    widest: int  # of its accesses to memory, in bytes


@dataclass(frozen=True)
class Timing:
    """What one call of a function runs. Paths that never return, such as those that throw, do not count."""

    once: Cost
    loops: tuple[Loop, ...]


def _successors(function: Function, fatal: Container[str]) -> tuple[dict[int, range], dict[int, list[int]]]:
    """Return the operations of each block, and the blocks that may follow it, by the index of its start."""
    operations = function.operations
    after = (index for index, each in enumerate(operations, 1) if type(each) in (Branch, Jump, Return, Trap))
    starts = sorted({*function.targets, *after, len(operations)})
    blocks = {start: range(start, end) for start, end in pairwise(starts)}
    successors: dict[int, list[int]] = defaultdict(list)
    tables = []  # the blocks that end in a jump through a table that was not read
    for start, block in blocks.items():
        if any(type(each) is FunctionCall and each.target in fatal for each in operations[start : block.stop]):
            continue
        last = operations[block[-1]]
        if type(last) is Jump and last.target is None:
            successors[start] += last.cases
            tables += [] if last.cases else [start]
        elif type(last) is Jump or type(last) is Branch:
            successors[start].append(last.target if isinstance(last.target, int) else _EXIT)
        elif type(last) is Return:
            successors[start].append(_EXIT)
        if type(last) not in (Jump, Return, Trap):
            successors[start].append(block.stop)
    for case in function.orphans if tables else ():
        successors[max((each for each in tables if each < case), default=tables[0])].append(case)
    return blocks, successors


class _Graph:
    """A function's blocks and loops. A loop is known by its header, to which its back edges lead."""

    def __init__(self, function: Function, fatal: Container[str]) -> None:
        self.blocks, self.successors = _successors(function, fatal)
        self.order: dict[int, int] = {}  # each block comes after those that it leads to, but for back edges
        self.loops: dict[int, set[int]] = {}  # inner ones first
        predecessors, entered, path = defaultdict(list), {0: 0}, [(0, iter(self.successors[0]))]
        while path:
            block, rest = path[-1]
            if (following := next(rest, None)) is None:
                self.order[path.pop()[0]] = len(self.order)
            elif following in self.blocks:
                predecessors[following].append(block)
                if following not in entered:
                    entered[following] = len(self.order)
                    path.append((following, iter(self.successors[following])))
        for header, place in self.order.items():
            below, body, pending = range(entered[header], place + 1), set[int](), [header]
            while pending:
                fresh = {each for each in predecessors[pending.pop()] if self.order[each] in below} - body
                body |= fresh
                pending += fresh
            if body:
                self.loops[header] = body

    def cost(self, blocks: Iterable[int], start: int, end: int, costs: dict[int, Cost]) -> Cost:
        """Return the cost of the paths from `start` to `end` that stay within `blocks`, and go round no loop."""
        onward: dict[int, Cost] = {}
        for block in sorted(blocks, key=self.order.__getitem__):
            ways = [
                Cost() if each == end else onward[each]
                for each in self.successors[block]
                if each == end or each in onward
            ]
            if ways:
                onward[block] = costs[block].then(_either(ways))
        return onward.get(start, Cost())


def timing_of(function: Function, inlined: Callable[[str], Timing | None], fatal: Container[str]) -> Timing:
    """Return the estimate for a function. Raises Unreadable.

    `inlined` gives the callees to look into, and `fatal` ones never return.
    """
    graph, loops = _Graph(function, fatal), list[Loop]()
    costs, widths = dict[int, Cost](), dict[int, int]()
    for start in graph.order:
        block = graph.blocks.get(start, range(0))
        operations = function.operations[block.start : block.stop]
        count = sum(function.instructions[block.start : block.stop])
        cost = Cost(count, count, count, detours=sum(function.detours[block.start : block.stop]))
        for each in operations:
            callee = each.target if type(each) is FunctionCall or type(each) is Jump or type(each) is Branch else None
            if isinstance(callee, str) and (inner := inlined(callee)):
                cost = cost.then(inner.once)
                loops += inner.loops
            elif isinstance(callee, str) or type(each) is Fill:
                cost = cost.then(Cost(_CALLEE, _CALLEE, _CALLEE, calls=1))
        if len(loops) > _MOST_LOOPS:
            raise Unreadable
        costs[start] = cost
        widths[start] = max((each.width for each in operations if type(each) is Load or type(each) is Store), default=0)
    for header, body in graph.loops.items():
        trip = graph.cost(body, header, header, costs)
        loops.append(Loop(trip, max(map(widths.__getitem__, body))))
        costs |= dict.fromkeys(body, Cost()) | {header: Cost(in_loops=_TRIPS * (trip.mean + trip.in_loops))}
    return Timing(graph.cost(graph.order, 0, _EXIT, costs), tuple(loops))
