"""An object's functions as lists of operations, with the names of what they call."""

import hashlib
import re
import struct
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import pairwise, repeat
from operator import or_

from passopt.checks.machine.aarch64 import AARCH64
from passopt.checks.machine.arm import ARM, THUMB
from passopt.checks.machine.operations import (
    ADDRESS,
    FLAGS,
    INDIRECT,
    SCRATCH,
    SP,
    Branch,
    Compute,
    Constant,
    FunctionCall,
    InstructionSet,
    Jump,
    Literal,
    Memory,
    Offset,
    Operation,
    Operations,
    Predicated,
    Return,
    Store,
    Trap,
)
from passopt.checks.machine.riscv import RISCV_CALLS, riscv
from passopt.checks.machine.wasm import WASM32
from passopt.checks.machine.x86 import X86_32, X86_64
from passopt.objects.contents import Contents, Processor, Relocation, Symbol
from passopt.objects.object_file import MACHINE_OUTLINED, ObjectFile

_CONTROL = (Branch, Jump, FunctionCall)
_NEED_CONTEXT = frozenset({Literal, Constant, *_CONTROL})  # the operations whose meaning depends on their object
_NEVER_RETURNS = re.compile(
    r"abort|_?exit|_?longjmp|__assert_(fail|func)|__\w*chk_fail|_Unwind_Resume|__clang_call_terminate"
    r"|__cxa_(throw\w*|rethrow|end_cleanup|bad_\w+)|_Z(St|NSt3__1)\d+(__throw_|terminate|__libcpp_verbose_abort)\w+"
)
_TABLE_BRANCH = b"\xdf\xe8"  # the first half of tbb and tbh
_INSTRUCTION_SETS = {
    Processor.X86_64: X86_64,
    Processor.X86_32: X86_32,
    Processor.ARM: ARM,
    Processor.AARCH64: AARCH64,
    Processor.WASM32: WASM32,
}


class Unreadable(Exception):
    """The function has an instruction that the disassembler does not know."""


@dataclass(frozen=True, eq=False)
class Function:
    """One function's operations, with outlined code inlined. A target is an index among them, or a callee's name."""

    operations: list[Operation]
    instructions: Sequence[int] = ()  # for each operation, how many begin with it
    detours: Sequence[int] = ()  # likewise, those that only lead to outlined code and back

    @cached_property
    def digest(self) -> bytes:
        text = repr((self.operations, self.instructions, self.detours))
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()

    @cached_property
    def calls(self) -> Counter[str]:
        return Counter(str(each.target) for each in self.operations if type(each) is FunctionCall)

    @cached_property
    def jumps(self) -> Counter[str]:
        """The tail calls, by callee. In a function with no frame, a jump through a table counts as one."""
        leaving = (
            each.target for each in self.operations if type(each) is Branch or (type(each) is Jump and not each.cases)
        )
        frameless = not any(type(each) is Offset and each.to == SP for each in self.operations)
        return Counter(
            target or INDIRECT for target in leaving if isinstance(target, str) or (target is None and frameless)
        )

    @cached_property
    def targets(self) -> set[int]:
        """The indices that branches and jumps lead to, and that of the start."""
        found = (each.target for each in self.operations if type(each) is Jump or type(each) is Branch)
        cases = (case for each in self.operations if type(each) is Jump for case in each.cases)
        return {0, *cases, *(target for target in found if isinstance(target, int))}

    @cached_property
    def orphans(self) -> list[int]:
        """The starts of blocks that no branch leads to: the cases of a table, landing pads and padding."""
        ends = (index for index, each in enumerate(self.operations[:-1], 1) if type(each) in (Jump, Return, Trap))
        return [index for index in ends if index not in self.targets]

    @property
    def callees(self) -> set[str]:
        """The names of all that the function calls or jumps to."""
        return self.calls.keys() | self.jumps.keys()


def _with_tail_calls(operations: list[Operation]) -> list[Operation]:
    """Return `operations` with the jumps through a pointer told from those through a table: they give up the frame."""
    if not any(type(each) is Jump and each.target is None for each in operations):
        return operations
    has_cases, given_up = bool(Function(operations).orphans), False
    for index, each in enumerate(operations):
        if type(each) is Jump and each.target is None and not each.cases and (given_up or not has_cases):
            operations[index] = Jump(INDIRECT)
        if type(each) is Offset and each.to == SP:
            given_up = each.amount > 0 and not (
                type(pushed := operations[index - 2]) is Store and pushed.source == SCRATCH
            )
        elif type(each) in _CONTROL:
            given_up = False
    return operations


def _with_whole_conditions(operations: list[Operation]) -> list[Operation]:
    """Return `operations` with each run under one condition in its last place, so that no stale value seems to last."""
    conditional = [index for index, each in enumerate(operations) if type(each) is Predicated and index]
    targets = Function(operations).targets if conditional else set()
    for index in conditional:
        run, second = operations[index - 1 : index + 1]
        if type(run) is not Predicated or type(second) is not Predicated or index in targets:
            continue
        sets_flags = any(type(each) is Compute and FLAGS in each.to for each in run.then + run.otherwise)
        if run.condition == second.condition and not sets_flags:
            operations[index - 1] = Offset(SCRATCH, SCRATCH)
            operations[index] = Predicated(run.condition, run.then + second.then, run.otherwise + second.otherwise)
    return operations


@lru_cache(maxsize=256)  # most functions are the same after a repair, and many tries give the same code
def _decoded(machine: InstructionSet, content: bytes, start: int) -> list[tuple[int, int, Operations]]:
    """Return the address, size and operations of each instruction in `content`. Raises Unreadable."""
    import capstone  # a replay whose digest matches checks nothing, and need not pay for it

    architecture, *modes = machine.capstone
    mode = reduce(or_, (getattr(capstone, f"CS_MODE_{each}") for each in modes), 0)
    found = capstone.Cs(getattr(capstone, f"CS_ARCH_{architecture}"), mode).disasm_lite(content, start)
    decoded = [(address, size, machine.translate(mnemonic, text)) for address, size, mnemonic, text in found]
    if not decoded or decoded[-1][0] + decoded[-1][1] != start + len(content):
        raise Unreadable
    return decoded


def _instruction_set(contents: Contents) -> InstructionSet:
    if contents.processor == Processor.RISCV:
        return riscv(contents.word, doubles="zcmp" not in contents.extensions)
    return _INSTRUCTION_SETS[Processor(contents.processor)]


class Code:
    """The machine code of one object. Functions are read when they are first asked for."""

    def __init__(self, built: ObjectFile, never_returning: frozenset[str] = frozenset()) -> None:
        self.object, self.contents, self._never_returning = built, built.contents, never_returning
        self.instruction_set = _instruction_set(self.contents)
        self._thumb_bit = int(self.contents.processor == Processor.ARM)
        self._read: dict[str, Function] = {}
        self.symbols = {each.name: each for each in self.contents.symbols if each.is_function and each.section > 0}
        self._names: dict[tuple[int, int], str] = {}  # of aliases, the one that the compiler knows
        for name, symbol in self.symbols.items():
            if name in built.frames or (symbol.section, self._start(symbol)) not in self._names:
                self._names[symbol.section, self._start(symbol)] = name

    @cached_property
    def functions(self) -> list[str]:
        """The names of its functions, less aliases and outlined code."""
        return [name for name in self._names.values() if not name.startswith(MACHINE_OUTLINED)]

    def _start(self, symbol: Symbol) -> int:
        return symbol.value & ~self._thumb_bit

    def canonical(self, name: str) -> str:
        """Return the name by which the compiler knows a function, given any of its aliases."""
        symbol = self.symbols.get(name)
        return self._names[symbol.section, self._start(symbol)] if symbol else name

    @cached_property
    def _starts(self) -> list[tuple[int, int]]:
        return sorted(self._names)

    def function_at(self, section: int, offset: int) -> str | None:
        """Return the last function of a section that starts at or before `offset`, if there is one."""
        place = bisect_right(self._starts, (section, offset)) - 1
        return self._names[self._starts[place]] if place >= 0 and self._starts[place][0] == section else None

    @cached_property
    def _data_marks(self) -> dict[int, list[tuple[int, bool]]]:
        """The offsets in each section at which data (true) or code (false) begins."""
        marks = defaultdict(list)
        for symbol in self.contents.symbols:
            if symbol.kind in ("data mark", "code mark"):
                marks[symbol.section].append((symbol.value, symbol.kind == "data mark"))
        return {section: sorted(found) for section, found in marks.items()}

    def relocations(self, symbol: Symbol) -> list[Relocation]:
        """Return the relocations that stand in a function."""
        found, start = self.contents.relocations.get(symbol.section, []), self._start(symbol)
        first, last = (bisect_left(found, at, key=lambda each: each.offset) for at in (start, start + symbol.size))
        return found[first:last]

    def content(self, name: str) -> tuple[bytes, list[tuple[int, int, str]]]:
        """Return a function's bytes, and its relocations."""
        symbol = self.symbols[name]
        start = self._start(symbol)
        found = [(each.offset - start, each.kind, each.symbol.name) for each in self.relocations(symbol)]
        return self.contents.data(self.contents.sections[symbol.section])[start : start + symbol.size], found

    def _instructions(self, symbol: Symbol) -> Iterator[tuple[int, int, Operations]]:
        """Yield the address, size and operations of each instruction of a function. Raises Unreadable."""
        machine = THUMB if symbol.value & self._thumb_bit else self.instruction_set
        start, marks = self._start(symbol), self._data_marks.get(symbol.section, [])
        end, base = start + symbol.size, self.contents.sections[symbol.section].offset
        runs = [
            (start, False),
            *marks[bisect_right(marks, (start, True)) : bisect_left(marks, (end, False))],
            (end, True),
        ]
        for (first, is_data), (last, _) in pairwise(runs):
            if not is_data and first < last:
                if len(content := self.contents.content[base + first : base + last]) < last - first:
                    raise Unreadable
                yield from _decoded(machine, content, first)

    def _target(self, symbol: Symbol, written: int | str | None, relocation: Relocation | None) -> int | str | None:
        """Return an address within the function, a callee's name, or None for a pointer."""
        section = symbol.section
        if relocation:
            to = relocation.symbol
            if written is None and relocation.kind not in (self.instruction_set.got_relocations or (relocation.kind,)):
                return None  # it names the variable or the table that holds the pointer
            if to.is_function or not to.section:
                return self.canonical(to.name)
            if to.section < 0 or not self.contents.sections[to.section].is_code:
                return None
            section, written = to.section, to.value + relocation.addend
            if to.kind == "section" and self.instruction_set.call_bytes:  # x86 counts from the end of the field
                written = written + 4 if self.contents.word == 8 else 0
        if not isinstance(written, int):
            return None
        if section == symbol.section and 0 <= written - self._start(symbol) < symbol.size:
            return written
        return self.function_at(section, written)

    def _literal(self, symbol: Symbol, address: int, load: Literal) -> Constant:
        place = ((address + (4 if symbol.value & 1 else 8)) & ~3) + load.distance
        place += self.contents.sections[symbol.section].offset
        return Constant(
            load.to, int.from_bytes(self.contents.content[place : place + 4], "little", signed=True) or ADDRESS
        )

    def _cases(self, symbol: Symbol, start: int, end: int) -> set[int]:
        """Return the addresses in the table between `start` and `end`, if it belongs to a Thumb table branch."""
        first = self.contents.sections[symbol.section].offset + start
        branch, table = self.contents.content[first - 4 : first], self.contents.content[first : first + end - start]
        if not symbol.value & self._thumb_bit or branch[:2] != _TABLE_BRANCH:
            return set()
        return {start + 2 * entry for (entry,) in struct.iter_unpack("<H" if branch[2] & 16 else "B", table)}

    def function(self, name: str) -> Function:
        """Return a function that the object defines. Raises Unreadable."""
        if name not in self._read:
            try:
                self._read[name] = self._translated(self.symbols[name])
            except (LookupError, ValueError) as error:  # an instruction has operands that no translation expects
                raise Unreadable from error
        return self._read[name]

    def _translated(self, symbol: Symbol) -> Function:
        if read := self.instruction_set.read_function:
            return Function(*read(self.contents, symbol, self.canonical))
        on_riscv, start = self.contents.processor == Processor.RISCV, self._start(symbol)
        relocations = {
            each.offset + 4 * (on_riscv and each.kind in RISCV_CALLS): each
            for each in self.relocations(symbol)
            if each.symbol.name or each.symbol.section
        }
        done: list[Operation] = []
        indices, local, tables, reached = {}, [], {}, start
        counts, detours = defaultdict[int, int](int), defaultdict[int, int](int)
        for address, size, operations in self._instructions(symbol):
            if address > reached and done and type(done[-1]) is Jump:
                tables[len(done) - 1] = self._cases(symbol, reached, address)
            indices[address], reached = len(done), address + size
            counts[len(done)] += 1
            if _NEED_CONTEXT.isdisjoint(map(type, operations)):
                done += operations
                continue
            for operation in operations:
                if type(operation) is Literal:
                    done.append(self._literal(symbol, address, operation))
                    continue
                if type(operation) is Constant and any(map(relocations.get, range(address, address + size))):
                    operation = operation._replace(value=ADDRESS)
                if not isinstance(operation, _CONTROL):
                    done.append(operation)
                    continue
                if type(operation) is Branch and operation.target is None:
                    target: int | str | None = address + size
                else:
                    relocation = next(filter(None, map(relocations.get, range(address, address + size))), None)
                    target = self._target(symbol, operation.target, relocation)
                if type(operation) is FunctionCall and target == start:
                    target = self.canonical(symbol.name)
                # Thumb-1 makes a far jump with a call, and 32-bit x86 finds its own address with one.
                if isinstance(target, int):
                    if type(operation) is FunctionCall and (pushed := self.instruction_set.call_bytes):
                        done += (
                            Constant(SCRATCH, ADDRESS),
                            Offset(SP, SP, -pushed),
                            Store(SCRATCH, Memory(SP), pushed),
                        )
                    local.append(len(done))
                    done.append(Branch(operation.sources, target) if type(operation) is Branch else Jump(target))
                elif target and target.startswith(MACHINE_OUTLINED) and type(operation) is not Branch:
                    shared, returns = self.function(target), type(operation) is FunctionCall
                    detour = 1 + (returns and type(shared.operations[-1]) is Return)
                    counts[len(done)] += sum(shared.instructions) - detour
                    detours[len(done)] += detour
                    done += self._outlined(target, returns)
                elif type(operation) is FunctionCall:
                    done.append(FunctionCall(target or INDIRECT))
                else:
                    done.append(operation._replace(target=target))
                callee = str(last.target) if type(last := done[-1]) is FunctionCall else None
                if callee and (callee in self._never_returning or _NEVER_RETURNS.fullmatch(callee)):
                    done.append(Trap())  # or its result would seem to flow into the next block
        for index in local:
            jump = done[index]
            assert isinstance(jump, Jump | Branch) and isinstance(jump.target, int)
            done[index] = jump._replace(target=indices.get(jump.target, len(done)))
        for index, cases in tables.items():
            if type(jump := done[index]) is Jump and jump.target is None:
                done[index] = jump._replace(cases=tuple(sorted(indices[each] for each in cases & indices.keys())))
        instructions, extra = (list(map(each.get, range(len(done)), repeat(0))) for each in (counts, detours))
        return Function(_with_whole_conditions(_with_tail_calls(done)), instructions, extra)

    def _outlined(self, name: str, returns: bool) -> list[Operation]:
        """Return the operations of code that the machine outliner shared, which has no branches of its own."""
        *body, last = self.function(name).operations
        if any(type(each) is Branch for each in body):
            raise Unreadable
        if not returns or type(last) not in (Jump, Return):
            return [*body, last]
        return [*body, FunctionCall(last.target or INDIRECT)] if type(last) is Jump else body
