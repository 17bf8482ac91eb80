"""What a function branches on, and what it clears before it ends, found by following values through its code.

A value's *sources* are a set of bits. Each origin, such as an argument or a callee's result, has one bit for itself and
one for the memory that it leads to. All static data is one origin, and so is the stack.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from passopt.checks.machine import operations as op
from passopt.checks.machine.code import INDIRECT, Function
from passopt.checks.machine.operations import FLAGS, SP, ZERO, InstructionSet

STATIC, STACK, OUTSIDE = 1, 4, 16  # origins; OUTSIDE is a system register or a routine of the compiler's library
_FIRST_ARGUMENT, _REGISTER_ARGUMENTS, _STACK_ARGUMENTS = 3, 20, 17
_FIRST_CALLEE = _FIRST_ARGUMENT + _REGISTER_ARGUMENTS + _STACK_ARGUMENTS
_CALLEES = 200  # more share origins
ARGUMENTS = (1 << 2 * _FIRST_CALLEE) - (1 << 2 * _FIRST_ARGUMENT)
_EVEN = int("01" * (_FIRST_CALLEE + _CALLEES), 2)

_CONSTANT = -1  # as a base
_STACK_IN_USE = "stack in use"  # in a state, once a callee or a loop may have written to the stack
_ANY_LENGTH = 1 << 20
# The position of the length among their arguments.
_FILLS = {"memset": 2, "__memset_chk": 2, "bzero": 1} | {
    f"__aeabi_mem{kind}{size}": 1 for kind in ("set", "clr") for size in ("", 4, 8)
}
_FREES = ("free", "_ZdlPv", "_ZdaPv")

# The base, an offset from it, and the sources. The base is an origin's bit, _CONSTANT, or 0 if the value is not known.
Value = tuple[int, int, int]
_UNKNOWN: Value = (0, 0, 0)
State = dict[str | int, Value]  # by register, or by offset on the stack


class Clearing(NamedTuple):
    """Bytes that were set to zero or filled, and have not been read since."""

    sources: int  # of the pointer
    offset: int | None  # None if it is not known
    length: int


@dataclass(frozen=True)
class Behaviour:
    branches: Counter[int]  # conditional branches and jumps through tables, by the sources of their conditions
    selects: Counter[int]  # likewise, conditions that are used with no branch
    result: int
    clearings: frozenset[Clearing]  # through its arguments
    wiped: int  # bytes that it clears and then gives up, on the stack or the heap


def pointed_to(sources: int) -> int:
    return (sources & _EVEN) << 1 | sources & ~_EVEN if sources else STATIC << 1


def _covered(clearings: set[Clearing]) -> int:
    """Return how many different bytes are cleared."""
    total, end, last = 0, 0, None
    for sources, offset, length in sorted(clearings, key=lambda each: (each.sources, each.offset is None, each.offset)):
        if offset is None:  # a loop, which may clear any number
            total += _ANY_LENGTH
            continue
        start = max(offset, end) if sources == last else offset
        total += max(0, offset + length - start)
        end, last = max(start, offset + length), sources
    return total


class Origins:
    """Gives each callee's result an origin, the same in every object that is compared."""

    def __init__(self) -> None:
        self._callees: dict[str, int] = {}

    def of(self, callee: str) -> int:
        if callee.startswith("__"):  # an inverted comparison of soft floats calls another routine
            return OUTSIDE
        index = self._callees.setdefault("memcmp" if callee == "bcmp" else callee, len(self._callees))
        return 1 << 2 * (_FIRST_CALLEE + index % _CALLEES)


class Dataflow:
    """Runs a function on sets of sources until nothing changes. `inlined` gives the callees to look into."""

    def __init__(
        self, function: Function, machine: InstructionSet, origins: Origins, inlined: Callable[[str], Behaviour | None]
    ) -> None:
        self._operations, self._machine, self._origins, self._inlined = function.operations, machine, origins, inlined
        self._leaders, self._orphans = function.targets, function.orphans
        self._entries: dict[int, tuple[State, frozenset[Clearing]]] = {}  # at the start of each block
        self._queue: list[int] = []
        self._branches: dict[int, Counter[int] | int] = {}  # by operation: visits only ever add sources
        self._selects: dict[int, Counter[int] | int] = {}
        self._inner_wipes: dict[str, int] = {}
        self._result = 0
        self._left: set[Clearing] = set()
        self._freed: set[Clearing] = set()
        self._lowest_object = 1 << 30  # on the stack. Below it are spills and outgoing arguments
        self._kept = machine.preserved | {SP, ZERO, _STACK_IN_USE}
        self._state: State = {}
        self._pending: frozenset[Clearing] = frozenset()

    def behaviour(self) -> Behaviour:
        self._state = {
            name: (bit := 1 << 2 * n, 0, bit) for n, name in enumerate(self._machine.arguments, _FIRST_ARGUMENT)
        }
        self._state |= {SP: (STACK, 0, STACK), ZERO: (_CONSTANT, 0, 0)}
        self._flow_to(0)
        self._drain()
        for index in self._orphans:
            if index not in self._entries:  # registers there may hold anything
                self._state = dict.fromkeys(self._kept | {*self._machine.results}, (0, 0, OUTSIDE))
                self._pending = frozenset()
                self._flow_to(index)
                self._drain()
        on_stack = {each for each in self._left if each.sources & STACK}
        objects = {each for each in on_stack if each.offset is None or self._lowest_object <= each.offset < 0}
        return Behaviour(
            branches=self._counted(self._branches),
            selects=self._counted(self._selects),
            result=self._result,
            clearings=frozenset(each for each in self._left - on_stack if each.sources & ARGUMENTS),
            wiped=_covered(objects) + _covered(self._freed) + sum(self._inner_wipes.values()),
        )

    @staticmethod
    def _counted(sites: dict[int, Counter[int] | int]) -> Counter[int]:
        total: Counter[int] = Counter()
        for found in sites.values():
            for sources, count in [(found, 1)] if isinstance(found, int) else found.items():
                total[sources & ~STACK] += count
        del total[0]  # they depend on constants, and on the branches before them
        return total

    def _drain(self) -> None:
        while self._queue:
            start = heapq.heappop(self._queue)
            if start not in self._queue[:1]:
                state, self._pending = self._entries[start]
                self._state = dict(state)
                self._run(start)

    def _flow_to(self, index: int) -> None:
        state = self._state
        if index not in self._entries:
            self._entries[index] = dict(state), self._pending
            heapq.heappush(self._queue, index)
            return
        known, pending = self._entries[index]
        changed = not self._pending <= pending
        if changed:
            self._entries[index] = known, pending | self._pending
        for key, value in state.items() - known.items():
            old = known.get(key)
            if old is None:
                joined = value
            elif (old[0] == value[0] and old[1] == value[1]) or key == SP:
                joined = (old[0], old[1], old[2] | value[2])
            else:
                joined = (0, 0, old[2] | value[2])
            if joined != old:
                known[key], changed = joined, True
        if changed:
            heapq.heappush(self._queue, index)

    def _run(self, index: int) -> None:
        operations, leaders, count = self._operations, self._leaders, len(self._operations)
        while index < count:
            if not self._step(operations[index], index):
                return
            index += 1
            if index in leaders:
                return self._flow_to(index)

    def _sources(self, registers: tuple[str, ...]) -> int:
        state, found = self._state, 0
        for register in registers:
            found |= state.get(register, _UNKNOWN)[2]
        return found

    def _step(self, each: op.Operation, index: int) -> bool:
        """Apply one operation, and return whether the next one follows."""
        state = self._state
        if type(each) is op.Offset:
            base, offset, sources = value = state.get(each.source, _UNKNOWN)
            if each.amount and base:
                value = (base, offset + each.amount, sources)
            if base == STACK and each.to != SP and each.to != "base":
                self._lowest_object = min(self._lowest_object, value[1])
            state[each.to] = value
        elif type(each) is op.Compute:
            sources = self._sources(each.sources) if each.sources else OUTSIDE
            if sources & STACK and SP in each.sources:
                self._lowest_object = min(self._lowest_object, state[SP][1])
            if FLAGS in each.sources:
                self._selects[index] = state.get(FLAGS, _UNKNOWN)[2]
            for register in each.to:
                state[register] = (0, 0, sources)
        elif type(each) is op.Load:
            state[each.to] = self._load(each.address, each.width)
        elif type(each) is op.Constant:
            state[each.to] = (_CONSTANT, each.value, 0)
        elif type(each) is op.Store:
            self._store(state.get(each.source, _UNKNOWN), each.address, each.width)
        elif type(each) is op.Branch:
            self._branches[index] = self._sources(each.sources)
            if isinstance(each.target, int):
                self._flow_to(each.target)
            else:  # a conditional tail call
                pending, self._state = self._pending, dict(state)
                self._step(op.Jump(each.target), ~index)
                self._pending, self._state = pending, state
        elif type(each) is op.Call:
            self._call(str(each.target), index, 0)
        elif type(each) is op.Sum:
            first, second = state.get(each.first, _UNKNOWN), state.get(each.second, _UNKNOWN)
            if first[0] == _CONSTANT and each.sign > 0:
                first, second = second, first
            exact = first[0] and second[0] == _CONSTANT
            state[each.to] = (
                (first[0], first[1] + each.sign * second[1], first[2]) if exact else (0, 0, first[2] | second[2])
            )
            if first[0] == STACK and each.to != SP:
                self._lowest_object = min(self._lowest_object, state[each.to][1] if exact else first[1])
        elif type(each) is op.Predicated:
            self._predicated(each, index)
        elif type(each) is op.Fill:
            base, count, _ = state.get(each.items, _UNKNOWN)
            self._clear(state.get(each.pointer, _UNKNOWN), count * each.width if base == _CONSTANT else None)
        else:
            self._leave(each, index)
            return False
        return True

    def _predicated(self, each: op.Predicated, index: int) -> None:
        state, before = self._state, dict(self._state)
        condition = self._selects[index] = state.get(FLAGS, _UNKNOWN)[2]
        for inner in each.operations:
            self._step(op.Constant(inner.to, 1) if type(inner) is op.Literal else inner, index)
        for key, value in state.items() - before.items():
            if key != SP:  # a conditional return follows
                state[key] = (0, 0, value[2] | before.get(key, _UNKNOWN)[2] | condition)

    def _leave(self, each: op.Operation, index: int) -> None:
        if type(each) is op.Jump and isinstance(each.target, int):
            return self._flow_to(each.target)
        if type(each) is op.Jump and each.target is None and self._orphans:
            self._branches[index] = self._sources(each.sources)
            for case in self._orphans:
                self._flow_to(case)
            return
        if type(each) is op.Jump:
            self._call(str(each.target or INDIRECT), index, self._machine.call_bytes)
        if type(each) is not op.Trap:
            self._result |= self._sources(self._machine.results[:1])
            self._left |= self._pending

    def _pointer(self, address: op.Address) -> Value:
        base, offset, sources = self._state.get(address.base, _UNKNOWN)
        if address.indexed_by is None:
            return base, offset + address.offset, sources
        if base == STACK:
            self._lowest_object = min(self._lowest_object, offset + address.offset)
        return 0, 0, sources | self._state.get(address.indexed_by, _UNKNOWN)[2]

    def _slot(self, offset: int) -> Value:
        value = self._state.get(offset)
        if value is None and offset >= self._machine.call_bytes:
            position = min((offset - self._machine.call_bytes) // self._machine.word, _STACK_ARGUMENTS - 1)
            return (bit := 1 << 2 * (_FIRST_ARGUMENT + _REGISTER_ARGUMENTS + position)), 0, bit
        if value is None or (not value[2] and offset >= self._lowest_object):  # a callee may have written there
            return 0, 0, STACK << 1
        return value

    def _load(self, address: op.Address, width: int) -> Value:
        base, offset, sources = pointer = self._pointer(address)
        if self._pending:
            self._read(pointer, width)
        if base != STACK:
            return 0, 0, pointed_to(sources)
        value = self._slot(offset)
        for part in range(offset + 4, offset + width, 4):
            if (more := self._state.get(part, _UNKNOWN)[2]) & ~value[2]:
                value = (0, 0, value[2] | more)
        return value

    def _store(self, value: Value, address: op.Address, width: int) -> None:
        pointer = self._pointer(address)
        if value == (_CONSTANT, 0, 0):
            self._clear(pointer, width)
        elif self._pending and pointer[0]:
            self._read(pointer, width)
        if pointer[0] == STACK:
            for part in range(pointer[1], pointer[1] + width, 4):
                self._state[part] = value
        elif value != (_CONSTANT, 0, 0) and (pointer[2] | value[2]) & STACK:
            self._state[_STACK_IN_USE] = _UNKNOWN

    def _clear(self, pointer: Value, length: int | None) -> None:
        base, offset, sources = pointer
        if sources & STACK and _STACK_IN_USE not in self._state:
            stored = (self._state.get(at, _UNKNOWN)[2] for at in range(offset, offset + min(length or 0, 4096), 4))
            if not any(stored):  # it has held nothing yet, so this sets it up
                return
        if sources:
            exact = base and length is not None
            self._pending |= {
                Clearing(base, offset, length or 0) if exact else Clearing(sources & STACK or sources, None, 0)
            }

    def _read(self, pointer: Value, length: int) -> None:
        """Forget the clearings that this access may use: they were no wipes."""
        base, start, sources = pointer
        self._pending = frozenset(
            each
            for each in self._pending
            if not each.sources & sources
            or (base and each.offset is not None and not -length < start - each.offset < each.length)
            or (base == STACK and each.offset is None and length < _ANY_LENGTH)
        )

    def _argument(self, position: int, pushed: int) -> Value:
        machine = self._machine
        if position < _REGISTER_ARGUMENTS:
            return self._state.get(machine.arguments[position], _UNKNOWN)
        offset = self._state.get(SP, _UNKNOWN)[1] + pushed + machine.word * (position - _REGISTER_ARGUMENTS)
        return self._slot(offset)

    def _substituted(self, sources: int, pushed: int) -> int:
        """Return a callee's sources in this function's terms."""
        found, rest = sources & ~ARGUMENTS, sources & ARGUMENTS
        while rest:
            bit = rest.bit_length() - 1
            rest ^= 1 << bit
            given = self._argument(bit // 2 - _FIRST_ARGUMENT, pushed)[2]
            found |= pointed_to(given) if bit % 2 else given
        return found

    def _call(self, callee: str, index: int, pushed: int) -> None:
        state, machine = self._state, self._machine
        if callee.startswith(("__riscv_save_", "__riscv_restore_")):  # they are a prologue and an epilogue
            return
        first = _REGISTER_ARGUMENTS if machine.call_bytes == 4 else 0  # 32-bit x86 passes arguments on the stack
        if callee in _FILLS:
            base, length, _ = self._argument(first + _FILLS[callee], pushed)
            self._clear(self._argument(first, pushed), length if base == _CONSTANT else None)
        elif self._pending and callee.startswith(_FREES):
            freed = {each for each in self._pending if each.sources & self._argument(first, pushed)[2]}
            self._freed |= freed
            self._pending -= freed
        else:
            for position in range(first, first + 4 + 2 * (machine.word == 8)):
                if (pointer := self._argument(position, pushed))[2] & STACK:
                    state[_STACK_IN_USE] = _UNKNOWN
                if self._pending:
                    self._read(pointer, _ANY_LENGTH)
        result = self._origins.of(callee)
        value: Value = (0 if result == OUTSIDE else result, 0, result)
        if inner := self._inlined(callee):
            for own, theirs in ((self._branches, inner.branches), (self._selects, inner.selects)):
                own[index] = counts = Counter[int]()
                for sources, count in theirs.items():
                    counts[self._substituted(sources, pushed)] += count
            self._inner_wipes[callee] = inner.wiped
            for sources, start, length in inner.clearings:
                if start is None or not sources & ARGUMENTS:
                    self._clear((0, 0, self._substituted(sources, pushed)), None)
                else:
                    base, offset, given = self._argument(sources.bit_length() // 2 - _FIRST_ARGUMENT, pushed)
                    self._clear((base, offset + start, given), length)
            value = (0, 0, self._substituted(inner.result, pushed))
        for register in [key for key in state if type(key) is str and key not in self._kept]:
            del state[register]
        for register in machine.results:
            state[register] = value
