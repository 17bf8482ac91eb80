"""What a function branches on, and what it clears before it ends, found by following values through its code."""

import heapq
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import compress
from operator import is_not

from passopt.checks.machine import operations as op
from passopt.checks.machine.clearings import Clearing, Clearings, cleared_bytes
from passopt.checks.machine.code import Function
from passopt.checks.machine.operations import FLAGS, INDIRECT, SP, ZERO, InstructionSet
from passopt.checks.machine.sources import (
    ALL_ARGUMENTS,
    ARGUMENTS,
    CONSTANT,
    NULL,
    OUTSIDE,
    REGISTER_ARGUMENTS,
    STACK,
    UNKNOWN,
    Origins,
    Value,
    argument,
    bits,
    joined,
    position_of,
)

_STACK_IN_USE = "stack in use"  # in a state, once the stack may hold values that were not followed
_MOST_SLOTS = 256  # of the stack that are followed, which keeps the time linear. The rest count as one source
_CASES = -1  # stands for a block that leads to every case of the tables that were not read
# The position of the length among their arguments.
_FILLS = {"memset": 2, "memory.fill": 2, "__memset_chk": 2, "bzero": 1} | {
    f"__aeabi_mem{kind}{size}": 1 for kind in ("set", "clr") for size in ("", 4, 8)
}
_FREES = re.compile(r"free(_\w*sized)?|_Zd[la]Pv\w*")

State = dict[str | int, Value]  # by register, or by the offset of four bytes on the stack


@dataclass(frozen=True)
class Behaviour:
    """What one function does that could give a secret away, in terms of sources."""

    branches: Counter[int]  # conditional branches and jumps through tables, by the sources of their conditions
    selects: Counter[int]  # likewise, conditions that are used with no branch
    result: Value
    loaded: int  # the fields that it reads
    clearings: frozenset[Clearing]  # that it leaves in its caller's memory
    wiped: int  # bytes that it clears and then gives up, on the stack or the heap


def _counted(sites: dict[int, Counter[int] | int]) -> Counter[int]:
    total: Counter[int] = Counter()
    for found in sites.values():
        for sources, count in [(found, 1)] if isinstance(found, int) else found.items():
            total[sources & ~STACK] += count
    del total[0]  # they depend on constants, and on the branches before them
    return total


class Dataflow:
    """Runs a function on sets of sources until nothing changes. `inlined` gives the callees to look into."""

    def __init__(
        self, function: Function, machine: InstructionSet, origins: Origins, inlined: Callable[[str], Behaviour | None]
    ) -> None:
        self._operations, self._machine, self._origins, self._inlined = function.operations, machine, origins, inlined
        self._leaders, self._orphans = function.targets, function.orphans
        self._entries: dict[int, tuple[State, frozenset[Clearing]]] = {}  # at the start of each block
        self._queue: list[tuple[int, int]] = []  # of sweeps and blocks: a jump backwards waits for the next sweep
        self._now = (0, _CASES)
        self._branches: dict[int, Counter[int] | int] = {}  # by operation: visits only ever add sources
        self._selects: dict[int, Counter[int] | int] = {}
        self._inner_wipes: dict[int, int] = {}
        self._loaded = 0
        self._slots: set[int] = set()
        self._results: dict[int, Value] = {}
        self._lowest_object = 1 << 30  # on the stack. Below it are spills and outgoing arguments
        self._kept = machine.preserved | {SP, ZERO, _STACK_IN_USE}
        self._state: State = {}
        self._clearings, self._site = Clearings(), 0

    def behaviour(self) -> Behaviour:
        clearings, start = self._clearings, {SP: (STACK, 0, STACK), ZERO: NULL}
        self._follow(0, {name: argument(n) for n, name in enumerate(self._machine.arguments)} | start)
        for index in self._orphans:
            if index not in self._entries:  # registers there may hold anything
                self._follow(
                    index, dict.fromkeys(self._kept | {*self._machine.results}, (0, 0, OUTSIDE)) | {ZERO: NULL}
                )
        clearings.finish()
        on_stack = {each for each in clearings.left if each.sources & STACK}
        objects = {each for each in on_stack if not each.base or self._lowest_object <= each.offset < 0}
        return Behaviour(
            branches=_counted(self._branches),
            selects=_counted(self._selects),
            result=reduce(joined, self._results.values()) if self._results else UNKNOWN,
            loaded=self._loaded,
            clearings=frozenset(clearings.left - on_stack),
            wiped=cleared_bytes(objects | clearings.freed) + sum(self._inner_wipes.values()),
        )

    def _follow(self, start: int, state: dict[str, Value]) -> None:
        self._state, self._clearings.pending = dict(state.items()), frozenset()
        self._flow_to(start)
        while self._queue:
            self._now = heapq.heappop(self._queue)
            if self._now not in self._queue[:1]:
                known, pending = self._entries[index := self._now[1]]
                self._state = dict(known)
                self._clearings.resume(pending)
                self._run(index)

    def _flow_to(self, index: int) -> None:
        state, more = self._state, self._clearings.pending
        if changed := index not in self._entries:
            self._entries[index] = dict(state), more
        else:
            known, pending = self._entries[index]
            if changed := not more <= pending:
                self._entries[index] = known, pending | more
            # Most values are the very same, and this passes over those with no step in Python.
            for key in compress(state, map(is_not, state.values(), map(known.get, state))):
                old, new = known.get(key), state[key]
                if old and (old[2] | new[2]) == old[2] and (not (old[0] or old[1]) or old[:2] == new[:2]):
                    continue  # joining would change nothing
                if key != SP:
                    known[key], changed = joined(old, new) if old else new, True
        if changed:
            sweep, block = self._now
            heapq.heappush(self._queue, (sweep + (index <= block), index))

    def _run(self, index: int) -> None:
        if index == _CASES:
            for case in self._orphans:
                self._flow_to(case)
            return
        operations, leaders, count, self._site = self._operations, self._leaders, len(self._operations), index
        while index < count and self._step(operations[index], index):
            index += 1
            if index in leaders:
                return self._flow_to(index)

    def _sources(self, registers: tuple[str, ...]) -> int:
        state, found = self._state, 0
        for register in registers:
            found |= state.get(register, UNKNOWN)[2]
        return found

    def _step(self, each: op.Operation, index: int) -> bool:
        """Apply one operation, and return whether the next one follows."""
        state = self._state
        if type(each) is op.Offset:
            to, source, amount = each
            base, offset, sources = value = state.get(source, UNKNOWN)
            if amount and base:
                value = (base, offset + amount, sources)
            if base == STACK and to != SP and to != "base":
                self._lowest_object = min(self._lowest_object, value[1])
            state[to] = value
        elif type(each) is op.Compute:
            sources = self._sources(each.sources) if each.sources else OUTSIDE
            if sources & STACK and SP in each.sources:
                self._lowest_object = min(self._lowest_object, state[SP][1])
            if FLAGS in each.sources:
                self._selects[index] = state.get(FLAGS, UNKNOWN)[2]
            for register in each.to:
                state[register] = (0, 0, sources)
        elif type(each) is op.Load:
            pointer = self._pointer(each.address)
            if self._clearings.pending and not each.popped:
                self._clearings.read(pointer, each.width)
            state[each.to] = value = self._at(pointer, each.width)
            if pointer[0] > 0 and pointer[0] & ARGUMENTS:
                self._loaded |= value[0]
        elif type(each) is op.Constant:
            state[each.to] = (CONSTANT, each.value, 0)
        elif type(each) is op.Store:
            self._store(state.get(each.source, UNKNOWN), self._pointer(each.address), each.width)
        elif type(each) is op.Branch:
            self._branch(each, index)
        elif type(each) is op.FunctionCall:
            self._call(str(each.target), index, 0)
        elif type(each) is op.Sum:
            self._sum(each)
        elif type(each) is op.Shift:
            base, number, sources = state.get(each.source, UNKNOWN)
            state[each.to] = (CONSTANT, number << each.places, 0) if base == CONSTANT else (0, 0, sources)
        elif type(each) is op.Predicated:
            self._predicated(each, index)
        elif type(each) is op.Fill:
            base, count, _ = state.get(each.items, UNKNOWN)
            self._clear(state.get(each.pointer, UNKNOWN), count * each.width if base == CONSTANT else None)
        else:
            self._leave(each, index)
            return False
        return True

    def _sum(self, each: op.Sum) -> None:
        first, second = self._state.get(each.first, UNKNOWN), self._state.get(each.second, UNKNOWN)
        if (first[0] == CONSTANT or second[0] == STACK) and each.sign > 0:
            first, second = second, first
        exact = first[0] and second[0] == CONSTANT
        value = (first[0], first[1] + each.sign * second[1], first[2]) if exact else (0, 0, first[2] | second[2])
        if first[0] == STACK and each.to != SP:
            self._lowest_object = min(self._lowest_object, value[1] if exact else first[1])
        self._state[each.to] = value

    def _predicated(self, each: op.Predicated, index: int) -> None:
        condition = self._selects[index] = self._state.get(FLAGS, UNKNOWN)[2]
        then, otherwise = self._state, dict(self._state)
        for self._state, operations in ((otherwise, each.otherwise), (then, each.then)):
            for inner in operations:
                self._step(op.Constant(inner.to, 1) if type(inner) is op.Literal else inner, index)
        for key in [key for key in then.keys() | otherwise.keys() if then.get(key) is not otherwise.get(key)]:
            first, second = then.get(key, UNKNOWN), otherwise.get(key, UNKNOWN)
            if key == SP:  # the path that gives up the frame is about to return
                then[key] = min(first, second)
            else:
                then[key] = (0, 0, first[2] | second[2] | condition)

    def _branch(self, each: op.Branch, index: int) -> None:
        self._branches[index], self._site = self._sources(each.sources), index
        if isinstance(each.target, int):
            return self._flow_to(each.target)
        state, pending = self._state, self._clearings.pending  # a conditional tail call
        self._state = dict(state)
        self._leave(op.Jump(each.target), ~index)
        self._state, self._clearings.pending = state, pending

    def _leave(self, each: op.Operation, index: int) -> None:
        if type(each) is op.Jump and isinstance(each.target, int):
            return self._flow_to(each.target)
        if type(each) is op.Jump and each.target is None and (each.cases or self._orphans):
            self._branches[index] = self._sources(each.sources)
            for case in each.cases or (_CASES,):
                self._flow_to(case)
            return
        if type(each) is op.Jump:
            self._call(str(each.target or INDIRECT), index, self._machine.call_bytes)
        if type(each) is not op.Trap:
            self._results[index] = self._state.get(self._machine.results[0], UNKNOWN)
        self._clearings.leave()

    def _pointer(self, address: op.Memory) -> Value:
        base, offset, sources = self._state.get(address.base, UNKNOWN)
        if address.indexed_by is None:
            return base, offset + address.offset if base else 0, sources
        if base == STACK:
            self._lowest_object = min(self._lowest_object, offset + address.offset)
        return 0, 0, sources | self._state.get(address.indexed_by, UNKNOWN)[2]

    def _slot(self, offset: int) -> Value:
        value = self._state.get(offset)
        if value is None and offset >= self._machine.call_bytes:
            return argument(REGISTER_ARGUMENTS + (offset - self._machine.call_bytes) // self._machine.word)
        if value is None or (not value[2] and offset >= self._lowest_object):  # a callee may have written there
            return 0, 0, STACK << 1
        return value

    def _at(self, pointer: Value, width: int) -> Value:
        base, offset, _ = pointer
        if base != STACK:
            return self._origins.loaded(pointer, width)
        value = self._slot(offset & ~3)
        for part in range((offset & ~3) + 4, offset + width, 4):
            if (more := self._slot(part)[2]) & ~value[2] and (part in self._state or part >= 0):
                value = (0, 0, value[2] | more)
        return value

    def _store(self, value: Value, pointer: Value, width: int) -> None:
        base, offset, sources = pointer
        if value == NULL:
            self._clear(pointer, width)
        else:
            self._clearings.overwrite(pointer, width)
        if base == STACK:
            parts = range(offset & ~3, offset + width, 4)
            if len(self._slots) < _MOST_SLOTS:
                self._slots.update(parts)
            for part in self._slots.intersection(parts):
                whole = offset <= part <= offset + width - 4
                self._state[part] = value if whole else (0, 0, value[2] | self._state.get(part, UNKNOWN)[2])
        followed = base == STACK and offset & ~3 in self._slots
        if (sources | value[2]) & STACK and not followed and value != NULL:
            self._state[_STACK_IN_USE] = UNKNOWN

    def _clear(self, pointer: Value, length: int | None, site: object = None) -> None:
        _, offset, sources = pointer
        if sources & STACK and _STACK_IN_USE not in self._state:
            held = range(offset & ~3, offset + min(length or 4, 4096), 4)
            if not any(self._state.get(part, UNKNOWN)[2] for part in held):  # it has held nothing, so this sets it up
                return
        self._clearings.clear((self._site, site), pointer, length)

    def _argument(self, position: int, pushed: int) -> Value:
        machine = self._machine
        if position < REGISTER_ARGUMENTS:
            return self._state.get(machine.arguments[position], UNKNOWN)
        return self._slot(self._state.get(SP, UNKNOWN)[1] + pushed + machine.word * (position - REGISTER_ARGUMENTS))

    def _meaning(self, source: int, pushed: int) -> Value:
        """Return the value that an origin or a field of a callee has here, just before the call."""
        if not (field := self._origins.fields.get(source)):
            return self._argument(position_of(source), pushed) if source & ARGUMENTS else (source, 0, source)
        base, offset, sources = self._meaning(field.origin, pushed)
        if field.offset is None:
            return 0, 0, self._origins.behind(sources)
        return self._at((base, offset + field.offset, sources), field.width)

    def _substituted(self, sources: int, pushed: int) -> int:
        """Return a callee's sources in this function's terms."""
        origins = self._origins
        found = sources & ~(ARGUMENTS | origins.of_fields)
        for source in bits(sources ^ found):
            if origins.is_own(source):
                found |= self._meaning(source, pushed)[2]
            elif source in origins.fields:  # the memory behind an argument is all in its fields
                found |= origins.behind(self._meaning(source >> 1, pushed)[2])
        return found

    def _given(self, value: Value, pushed: int) -> Value:
        """Return a callee's value in this function's terms."""
        if value[0] <= STACK:
            return value if value[0] == CONSTANT else (0, 0, self._substituted(value[2], pushed))
        base, offset, sources = self._meaning(value[0], pushed)
        return base, offset + value[1] if base else 0, sources

    def _look_into(self, inner: Behaviour, index: int, pushed: int) -> Value:
        """Apply a callee's behaviour as if it were inlined, and return its result."""
        for own, theirs in ((self._branches, inner.branches), (self._selects, inner.selects)):
            own[index] = counts = Counter[int]()
            for sources, count in theirs.items():
                counts[self._substituted(sources, pushed)] += count
        self._inner_wipes[index] = inner.wiped
        for origin, start, width in map(self._origins.fields.__getitem__, bits(inner.loaded)):
            self._clearings.read(self._given((origin, start or 0, origin), pushed), width)
        given = cache(lambda base, sources: self._given((base, 0, sources), pushed))
        for each in inner.clearings:
            base, offset, sources = given(each.base, each.sources)
            self._clear((base, offset + each.offset if base else 0, sources), each.length, each.site)
        return self._given(inner.result, pushed)

    def _call(self, callee: str, index: int, pushed: int) -> None:
        state, machine, self._site = self._state, self._machine, index
        if callee.startswith("__riscv_restore_"):
            return
        if callee.startswith("__riscv_save_"):  # it pushes that many registers and the return address
            base, offset, sources = state[SP]
            state[SP] = (base, offset + (-machine.word * (int(callee.rpartition("_")[2]) + 1) & ~15), sources)
            return
        first = REGISTER_ARGUMENTS if machine.call_bytes == 4 else 0  # 32-bit x86 passes arguments on the stack
        value, given = self._origins.result_of(callee), self._argument(first, pushed)
        if callee in _FILLS:
            base, length, _ = self._argument(first + _FILLS[callee], pushed)
            self._clear(value := given, length if base == CONSTANT else None)
        elif _FREES.fullmatch(callee):
            self._clearings.free(given)
        else:
            if inner := self._inlined(callee):
                value = self._look_into(inner, index, pushed)
            else:
                for position in range(first, first + machine.integer_arguments) if self._clearings.pending else ():
                    if (pointer := self._argument(position, pushed))[0] == STACK:
                        self._clearings.read(pointer, machine.word)  # a variable that was set to zero for it to fill in
            positions = (*range(machine.integer_arguments), *range(REGISTER_ARGUMENTS, ALL_ARGUMENTS))
            if _STACK_IN_USE not in state and any(self._argument(each, pushed)[2] & STACK for each in positions):
                state[_STACK_IN_USE] = UNKNOWN
        for register in [key for key in state if type(key) is str and key not in self._kept]:
            del state[register]
        for register in machine.results:
            state[register] = value
        self._site = ~index
