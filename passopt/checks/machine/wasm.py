"""WebAssembly functions, as operations. Locals and the slots of the operand stack become registers.

Only what LLVM's code generator writes is understood, less exceptions. Anything else makes the function unreadable.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from passopt.checks.machine import operations as op
from passopt.checks.machine.operations import ADDRESS, FLAGS, INDIRECT, SCRATCH, SP, ZERO, InstructionSet, Operation
from passopt.checks.machine.sources import REGISTER_ARGUMENTS
from passopt.objects.contents import Contents, Symbol
from passopt.objects.wasm import Instruction, Wasm

_LOCALS = [f"l{number}" for number in range(2048)]  # a function with more of these or of slots is unreadable
_SLOTS = [f"s{number}" for number in range(256)]
_ARGUMENTS = tuple(f"a{number}" for number in range(REGISTER_ARGUMENTS))  # the last stands for all later ones too
_RESULT, _STACK_POINTER, _NO_RESULT = "result", "__stack_pointer", -64
_STATIC = op.Memory(ZERO)

_TYPE = r"(?:[if](?:32|64)|[if]\d+x\d+|v128)\."
_OPERANDS = {  # of the instructions that only compute one value
    1: re.compile(
        rf"{_TYPE}(eqz|clz|ctz|popcnt|abs|neg|not|ceil|floor|nearest|sqrt|splat|bitmask|a\w+_true"
        r"|(relaxed_)?trunc\w*|(wrap|extend|convert|demote|promote|reinterpret|extract_lane|extadd)\w*)|ref\.is_null"
        r"|memory\.grow"
    ),
    2: re.compile(
        rf"{_TYPE}(relaxed_)?(eq|ne|[lg][te]|add|sub|mul|div|rem|and|andnot|x?or|sh[lr]|rot[lr]|p?min|p?max|copysign"
        r"|avgr|q15mulr|shuffle|swizzle|replace_lane|(narrow|extmul|dot)_\w+)(_sat)?(_[su])?"
    ),
    3: re.compile(rf"{_TYPE}(bitselect|relaxed_(n?madd|laneselect))"),
    0: re.compile(r"memory\.size|ref\.null"),
}
_ACCESS = re.compile(
    r"[ifv](?P<bits>\d+)\.(atomic\.)?(?P<way>load|store|rmw)(?P<part>\d*)(x(?P<lanes>\d))?"
    r"(_[su]|_splat|_zero|(?P<lane>_lane)|\.(?P<update>\w+))?"
)
# An engine makes no machine code of these, so they take no time.
_FREE = re.compile(r"local\.\w+|\w+\.const|block|loop|end|drop")


class _Value(NamedTuple):
    """An operand that has not been put in its slot: a register plus a constant. A number is ZERO plus itself."""

    register: str
    amount: int = 0
    is_stack_top: bool = False  # it is the lowest address of the stack in linear memory


@dataclass
class _Block:
    height: int  # of the operand stack outside it
    results: int
    start: int | None  # of a loop. A branch to any other block leads to its end
    exits: list[int] = field(default_factory=list)  # the operations that lead to its end


class _Translation:
    """One function's operations, and for each the instructions that begin with it. Dead code is left out."""

    def __init__(self, module: Wasm, section: int, canonical: Callable[[str], str]) -> None:
        self._module, self._canonical, signature = module, canonical, module.signature(section)
        self.operations: list[Operation] = [
            op.Offset(_LOCALS[number], _ARGUMENTS[min(number, len(_ARGUMENTS) - 1)])
            for number in range(len(signature.parameters))
        ]
        self.counts: Counter[int] = Counter()
        self._stack: list[_Value] = []
        self._blocks = [_Block(0, len(signature.results), None)]
        self._stack_tops: set[str] = set()  # the locals that hold one
        self._has_frame, self._reachable = False, True
        dead_blocks = 0
        for each in module.instructions(section):
            step = _step_for(each.name)  # in dead code too, since it may begin a block
            if self._reachable or (each.name == "end" and not dead_blocks):
                self.counts[len(self.operations)] += not _FREE.fullmatch(each.name)
                step(self, each)
            else:
                dead_blocks += (each.name in ("block", "loop")) - (each.name == "end")
        if self._blocks:
            raise ValueError("a block has no end")

    def _pop(self) -> _Value:
        if len(self._stack) <= self._blocks[-1].height:
            raise ValueError("an instruction lacks an operand")
        return self._stack.pop()

    def _move(self, to: str, value: _Value) -> None:
        if value.register == ZERO:
            self.operations.append(op.Constant(to, value.amount))
        elif (to, 0) != value[:2]:
            self.operations.append(op.Offset(to, value.register, value.amount))

    def _settle(self, at: int) -> None:
        """Put an operand in its own slot."""
        self._move(_SLOTS[at], value := self._stack[at])
        self._stack[at] = _Value(_SLOTS[at], 0, value.is_stack_top)

    def _register(self) -> str:
        """Pop an operand, and return a register that holds it."""
        if self._stack[-1].amount:
            self._settle(len(self._stack) - 1)
        return self._pop().register

    def _sources(self, count: int) -> tuple[str, ...]:
        return tuple(self._pop().register for _ in range(count)) or (ZERO,)

    def _push(self, is_stack_top: bool = False) -> str:
        """Push a new operand, and return its slot."""
        self._stack.append(_Value(slot := _SLOTS[len(self._stack)], 0, is_stack_top))
        return slot

    def nothing(self, _: Instruction) -> None:
        pass

    def drop(self, _: Instruction) -> None:
        self._pop()

    def constant(self, each: Instruction) -> None:
        self._stack.append(_Value(ZERO, ADDRESS if each.symbol else each.immediates[0]))

    def compute(self, operands: int) -> None:
        sources = self._sources(operands)
        self.operations.append(op.Compute((self._push(),), sources))

    def select(self, _: Instruction) -> None:
        condition, sources = self._sources(1), self._sources(2)
        self.operations += op.Compute((FLAGS,), condition), op.Compute((self._push(),), (*sources, FLAGS))

    def _lower_stack(self, by_constant: bool) -> None:
        """Note that the stack grows. Only the first time, and by a constant, is that a frame of a fixed size."""
        if self._has_frame or not by_constant:
            self.operations += op.Sum(SCRATCH, SP, SCRATCH, -1), op.Offset(SP, SCRATCH)
        self._has_frame = True

    def add(self, each: Instruction) -> None:
        sign, (first, second) = -1 if each.name.endswith("sub") else 1, self._stack[-2:]
        by_constant = second.register == ZERO
        if lowers := first.is_stack_top and (sign * second.amount < 0 if by_constant else sign < 0):
            self._lower_stack(by_constant)
        if by_constant:
            self._pop()
            self._stack.append(_Value(self._pop().register, first.amount + sign * second.amount, lowers))
        else:
            right, left = self._register(), self._register()
            self.operations.append(op.Sum(self._push(lowers), left, right, sign))

    def mask(self, _: Instruction) -> None:
        if self._stack[-2].is_stack_top and self._stack[-1].register == ZERO and self._stack[-1].amount < 0:
            self._pop()  # it aligns the frame
        else:
            self.compute(2)

    def get_local(self, each: Instruction) -> None:
        self._stack.append(_Value(local := _LOCALS[each.immediates[0]], 0, local in self._stack_tops))

    def set_local(self, each: Instruction) -> None:
        local, value = _LOCALS[each.immediates[0]], self._pop()
        for at in [at for at, waiting in enumerate(self._stack) if waiting.register == local]:
            self._settle(at)
        self._move(local, value)
        (self._stack_tops.add if value.is_stack_top else self._stack_tops.discard)(local)
        if each.name == "local.tee":
            self.get_local(each)

    def get_global(self, each: Instruction) -> None:
        if each.symbol and each.symbol.name == _STACK_POINTER:
            self._stack.append(_Value(SP, 0, True))
        else:
            self.operations.append(op.Load(self._push(), _STATIC, 4))

    def set_global(self, each: Instruction) -> None:
        if each.symbol and each.symbol.name == _STACK_POINTER:
            self._pop()  # the code finds its frame through a local
        else:
            self.operations.append(op.Store(self._register(), _STATIC, 4))

    def access(self, each: Instruction, parts: re.Match[str]) -> None:
        way, width = parts["way"], int(parts["part"] or parts["bits"]) * int(parts["lanes"] or 1) // 8
        given = [
            self._register() for _ in range((way != "load" or bool(parts["lane"])) + (parts["update"] == "cmpxchg"))
        ]
        base = self._pop()
        address = op.Memory(base.register, base.amount + (ADDRESS if each.symbol else each.immediates[1]))
        if way == "store":
            self.operations.append(op.Store(given[0], address, width))
        elif not given:
            self.operations.append(op.Load(self._push(), address, width))
        else:
            self.operations += op.Load(SCRATCH, address, width), op.Compute((SCRATCH,), (SCRATCH, *given))
            self.operations += [op.Store(SCRATCH, address, width)] * (way == "rmw")
            self.operations.append(op.Offset(self._push(), SCRATCH))

    def bulk(self, each: Instruction) -> None:
        """Treat a fill or a copy as a call, which it is in an engine."""
        self._call(each.name, 3, 0)

    def _call(self, callee: str, parameters: int, results: int, is_tail: bool = False) -> None:
        values = [self._pop() for _ in range(parameters)][::-1]
        for register, value in zip(_ARGUMENTS, values, strict=False):
            self._move(register, value)
        if later := values[len(_ARGUMENTS) :]:
            self.operations.append(op.Compute(_ARGUMENTS[-1:], (_ARGUMENTS[-1], *(each.register for each in later))))
        if is_tail:
            return self._leave(op.Jump(callee))
        self.operations.append(op.FunctionCall(callee))
        self.operations += [op.Offset(self._push(), _RESULT) for _ in range(results)]

    def call(self, each: Instruction) -> None:
        if not each.symbol:
            raise ValueError("a call names no symbol")
        parameters, results = map(len, self._module.callee_signature(each.immediates[0]))
        self._call(self._canonical(each.symbol.name), parameters, results, each.name.startswith("return"))

    def call_indirect(self, each: Instruction) -> None:
        self._pop()
        parameters, results = map(len, self._module.types[each.immediates[0]])
        self._call(INDIRECT, parameters, results, each.name.startswith("return"))

    def _leave(self, last: Operation) -> None:
        self.operations.append(last)
        self._reachable = False

    def trap(self, _: Instruction) -> None:
        self._leave(op.Trap())

    def give_back(self, _: Instruction) -> None:
        if (results := self._blocks[0].results) == 1:
            self._move(_RESULT, self._pop())
        elif results:
            self.operations.append(op.Compute((_RESULT,), self._sources(results)))
        self._leave(op.Return())

    def begin(self, each: Instruction) -> None:
        kind = each.immediates[0]
        parameters, results = map(len, self._module.types[kind]) if kind >= 0 else (0, int(kind != _NO_RESULT))
        if parameters:
            raise ValueError("a block takes operands")
        for at in range(len(self._stack)):
            self._settle(at)
        start = len(self.operations) if each.name == "loop" else None
        self._blocks.append(_Block(len(self._stack), results, start))

    def end(self, each: Instruction) -> None:
        block = self._blocks[-1]
        if self._reachable and len(self._stack) != block.height + block.results:
            raise ValueError("a block leaves other operands than it says")
        if self._reachable and len(self._blocks) == 1:
            self.give_back(each)
        for at in range(block.height, len(self._stack)) if self._reachable else ():
            self._settle(at)
        self._blocks.pop()
        self._stack[block.height :] = [_Value(_SLOTS[block.height + at]) for at in range(block.results)]
        self._reachable |= bool(block.exits)
        for index in block.exits:
            self.operations[index] = _retargeted(self.operations[index], ~len(self._blocks), len(self.operations))

    def _target(self, depth: int) -> int:
        """Return where a branch leads. Until a block has ended, the complement of its level stands for its end."""
        level = len(self._blocks) - 1 - depth
        if level < 1 or ((block := self._blocks[level]).start is None and block.results):
            raise ValueError("a branch carries operands, or leaves the function")
        if block.start is not None:
            return block.start
        block.exits.append(len(self.operations))
        return ~level

    def jump(self, each: Instruction) -> None:
        self._leave(op.Jump(self._target(each.immediates[0])))

    def branch(self, each: Instruction) -> None:
        self.operations.append(op.Branch(self._sources(1), self._target(each.immediates[0])))

    def jump_by_table(self, each: Instruction) -> None:
        self._leave(op.Jump(None, self._sources(1), tuple(map(self._target, sorted(set(each.immediates))))))


def _retargeted(jump: Operation, old: int, new: int) -> Operation:
    assert isinstance(jump, op.Jump | op.Branch)
    if isinstance(jump, op.Jump) and jump.cases:
        return jump._replace(cases=tuple(new if each == old else each for each in jump.cases))
    return jump._replace(target=new)


_Step = Callable[[_Translation, Instruction], None]
_STEPS: dict[str, _Step] = {
    name: step
    for names, step in {
        "nop atomic.fence": _Translation.nothing,
        "drop": _Translation.drop,
        "i32.const i64.const f32.const f64.const v128.const": _Translation.constant,
        "select": _Translation.select,
        "i32.add i32.sub": _Translation.add,
        "i32.and": _Translation.mask,
        "local.get": _Translation.get_local,
        "local.set local.tee": _Translation.set_local,
        "global.get": _Translation.get_global,
        "global.set": _Translation.set_global,
        "memory.fill memory.copy": _Translation.bulk,
        "call return_call": _Translation.call,
        "call_indirect return_call_indirect": _Translation.call_indirect,
        "unreachable": _Translation.trap,
        "return": _Translation.give_back,
        "block loop": _Translation.begin,
        "end": _Translation.end,
        "br": _Translation.jump,
        "br_if": _Translation.branch,
        "br_table": _Translation.jump_by_table,
    }.items()
    for name in names.split()
}


@cache
def _step_for(name: str) -> _Step:
    """Return what translates the instructions of this name. Raises KeyError if nothing does."""
    if name in _STEPS:
        return _STEPS[name]
    if parts := _ACCESS.fullmatch(name):
        return lambda translation, each: translation.access(each, parts)
    if counts := [count for count, pattern in _OPERANDS.items() if pattern.fullmatch(name)]:
        return lambda translation, _: translation.compute(counts[0])
    raise KeyError(name)


def _read(contents: Contents, symbol: Symbol, canonical: Callable[[str], str]) -> tuple[list[Operation], list[int]]:
    assert isinstance(contents, Wasm)
    done = _Translation(contents, symbol.section, canonical)
    return done.operations, [done.counts[index] for index in range(len(done.operations))]


WASM32 = InstructionSet(
    read_function=_read,
    word=4,
    arguments=_ARGUMENTS,
    integer_arguments=len(_ARGUMENTS),
    results=(_RESULT,),
    preserved=frozenset((*_LOCALS, *_SLOTS)),
    frame_pointers=frozenset(),
    call_bytes=16,  # of the engine's own stack, so that no further call comes into a cycle
    alike_relocations={4: 3},
)
